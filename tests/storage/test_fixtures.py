"""Files that every release must load. Never regenerate or edit them."""

import json
import os
import pickle
import subprocess
import sys

import matplotlib.pyplot as plt
import pandas as pd
import pytest

from confsens.api.learn import load_policy
from tests.storage.helpers import FIXTURE_DIRECTORY, FUNCTIONS, convert_columns

INPUT = convert_columns(pd.read_csv(FIXTURE_DIRECTORY / "input.csv"))
EXPECTED = pd.read_csv(FIXTURE_DIRECTORY / "expected.csv")


def load_fixture(name):
    return load_policy(FIXTURE_DIRECTORY / f"{name}.json", functions=FUNCTIONS)


@pytest.mark.parametrize("name", EXPECTED.columns)
def test_fixture_gives_expected_predictions(name):
    policy = pickle.loads(pickle.dumps(load_fixture(name)))
    if name == "rejected":
        assert set(policy.predict(INPUT)) == {"defer"}
        policy = policy.rejected_candidate
    steps = (1, 2) if name == "history" else (1,)
    predictions = pd.concat([policy.predict(INPUT, step) for step in steps])
    assert predictions.sort_index().tolist() == EXPECTED[name].tolist()
    assert "loaded from a file" in policy.summary().as_text()


@pytest.mark.parametrize("name", EXPECTED.columns)
def test_fixture_is_stored_again_unchanged(name, tmp_path):
    load_fixture(name).to_json(tmp_path / "copy.json")
    expected = (FIXTURE_DIRECTORY / f"{name}.json").read_text(encoding="utf-8")
    assert json.loads((tmp_path / "copy.json").read_bytes()) == json.loads(expected)


@pytest.mark.parametrize("name", ["tree", "guards"])
def test_loaded_policy_plots(name):
    ax = load_fixture(name).plot()
    assert ax.texts or ax.patches
    plt.close(ax.figure)


def test_stationary_policy_applies_at_any_step():
    policy = load_fixture("stationary")
    assert policy.predict(INPUT, step=9).tolist() == EXPECTED.stationary.tolist()
    with pytest.raises(ValueError, match="A table has no coefficients"):
        policy.coefficients(step=9)
    with pytest.raises(ValueError, match="step"):
        policy.predict(INPUT, step=0)


@pytest.mark.slow
def test_another_process_writes_identical_bytes(tmp_path):
    code = (
        "import sys; from tests.storage.helpers import *;"
        "learn_test_policy(simulate_data(), '~ bs(x, df=4) + I(site in sites)',"
        "variables={'sites': {'north', 'west'}}).to_json(sys.argv[1])"
    )
    for seed in "12":
        environment = {**os.environ, "PYTHONHASHSEED": seed}
        command = [sys.executable, "-c", code, tmp_path / seed]
        subprocess.run(command, env=environment, check=True)
    assert (tmp_path / "1").read_bytes() == (tmp_path / "2").read_bytes()


def test_table_fixture_gives_expected_predictions():
    sites = pd.DataFrame({"site": ["north", "south", "west"]})
    assert load_fixture("table").predict(sites, 3).tolist() == ["drug", "wait", "wait"]


def test_version_2_fixture_predicts_and_checks_its_times():
    policy = load_policy(FIXTURE_DIRECTORY.with_name("v2") / "time_grid.json")
    rows = pd.DataFrame({"id": 1, "t": [0, 6, 12], "x": [2, -2, 0]})
    assert policy.predict(rows).tolist() == [0, 1, 0]
    with pytest.raises(ValueError, match="starts at t = 6"):
        policy.predict(rows[1:])

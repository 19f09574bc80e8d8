"""A stored and loaded policy equals the original."""

import datetime
import math
import os
from contextlib import ExitStack
from decimal import Decimal
from operator import attrgetter
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import pytest
import scipy.special

import confsens as cs
from confsens.api.learn import load_policy
from confsens.data.features import build_decision_view
from confsens.storage.values import decode_value, encode_value
from tests.storage.helpers import FUNCTIONS, learn_test_policy, simulate_data

DATA, NEW_DATA = simulate_data(), simulate_data(60, seed=1)
IS_ROOT = os.name == "posix" and os.geteuid() == 0


@pytest.fixture(scope="module")
def tree_policy():
    return learn_test_policy(DATA, "~ x + site", n_boot=99)


def assert_round_trip(policy, new_data, directory):
    policy.to_json(directory / "original.json")
    loaded = load_policy(directory / "original.json", functions=FUNCTIONS)
    loaded.to_json(directory / "copy.json")
    content = (directory / "original.json").read_bytes()
    assert (directory / "copy.json").read_bytes() == content
    assert str(loaded) == str(policy)
    pd.testing.assert_frame_equal(loaded.tidy(), policy.tidy(), check_exact=True)
    assert loaded.diagnostics.warnings == policy.diagnostics.warnings
    for t, steps in enumerate(zip(policy._steps, loaded._steps, strict=True)):
        view = build_decision_view(
            new_data, steps[0].features.formula, t, *policy._id_columns
        )
        np.testing.assert_array_equal(*(x.features.evaluate(view) for x in steps))
        pd.testing.assert_series_equal(
            loaded.predict(new_data, t + 1), policy.predict(new_data, t + 1)
        )
    return content.decode()


@pytest.mark.parametrize(
    "features",
    [
        "bs(x, knots=knots, degree=2, include_intercept=True) + bs(z, 4) + scale(z)"
        " + te(cr(x, df=3), cc(z, df=3), constraints='center') + center(dose)"
        " + standardize(x, ddof=1):site + center(bs(x, df=3)) + center(x * 0)",
        "C(site, Helmert, levels=sites) + C(grade, Diff) + C(dose, matrix) + C(day)"
        " + C(flag, [[1], [-1]]) + C(z > 3, Treatment(reference=True)):x"
        " + I(grade > 'low') + grade.cat.codes + C(dose, levels=range(3)):z",
        "I(x**2 * cutoff % 3) + np.power(z, 2) + I(1 < z <= 2**2) + Q(name)"
        " + np.where(flag & ~(x > 0), -z, math.pi) + I(x if flag else z / 2)"
        " + np.mean([x, z], axis=0) + x.clip(lower=0).round(1) + flag.astype(int)"
        " + site.map(scores) + site.str[:1] + site.str.contains('th$|^w')"
        " + day.dt.month + I(day > start) + z.apply(square) + compute_ratio(x, z)"
        " + C(pd.cut(z, bins=[0, 2, np.inf])) + site.isin(['west'])",
    ],
    ids=["transforms", "contrasts", "expressions"],
)
def test_features_are_identical(features, tmp_path, monkeypatch):
    monkeypatch.setitem(FUNCTIONS, "square", lambda value: value**2)
    variables = {
        "knots": np.quantile(DATA.x, [0.3, 0.6]),
        "sites": ("west", "north", "south"),
        "matrix": np.array([[1, 0], [0, 1], [-1, -1]]),
        "cutoff": np.float32(0.1),
        "name": "dose",
        "scores": {"north": 1, "south": 2.5, "west": 0},
        "start": pd.Timestamp("2020-03-01"),
        "math": math,
        "pd": pd,
    }
    policy = learn_test_policy(DATA, features, method="q", variables=variables)
    assert_round_trip(policy, NEW_DATA, tmp_path)


def test_history_terms_are_identical(tmp_path):
    # The label "a" is also the name of the action column.
    data, new_data = (x.replace({"a": {"drug": "a"}}) for x in (DATA, NEW_DATA))
    features = (
        "lag(a, initial='a') + lag(x, k, initial='z') + lag('site') + first(grade)"
        " + cumulative(x > 0) + lag(center(z), initial=0)"
    )
    policy = learn_test_policy(data, features, True, variables={"k": 1})
    assert_round_trip(policy, new_data, tmp_path)


@pytest.mark.parametrize(
    "labels",
    [(True, False), (3, 7), (0.5, 1.0), ("defer", "é<b>"), tuple(DATA.day.unique())],
)
def test_labels_and_column_names_keep_their_types(labels, tmp_path):
    data = DATA.assign(a=DATA.a.map(dict(zip(["drug", "wait"], labels, strict=True))))
    data[0], data["base.line"], data["µ g"] = data.z, data.x**2, data.dose
    features = "x + Q(0) + base.line + Q('µ g') + C(grade)"
    assert_round_trip(learn_test_policy(data, features, depth=1), data, tmp_path)


@pytest.mark.parametrize(
    "value",
    [
        2**70,
        -math.inf,
        ("a", 1),
        b"ab",
        Decimal("1.10"),
        datetime.date(2020, 2, 29),
        datetime.time(8, 30),
        pd.Timestamp("2020-10-25 00:30:00.000000001Z").tz_convert("Europe/Paris"),
        pd.Timedelta(-1, "ns"),
        pd.Period("2020Q3"),
        pd.Interval(0.5, math.inf),
        np.float32(0.1),
    ],
    ids=repr,
)
def test_value_round_trip(value):
    assert repr(decode_value(encode_value(value))) == repr(value)


def test_budget_and_costs_stay_in_the_summary(tmp_path):
    policy = learn_test_policy(DATA, "x", budget={"drug": 0.2}, cost={"drug": "z"})
    assert_round_trip(policy, NEW_DATA, tmp_path)
    summary = load_policy(tmp_path / "original.json").summary().as_text()
    assert "20%" in summary
    assert "Shares are of the training decisions" in summary


def test_file_has_no_training_rows(tmp_path):
    def add_email(data):
        return data.assign(email=[f"user{i}@{x}.org" for i, x in enumerate(data.site)])

    features = "email.str.endswith('north.org') + standardize(x) + I(site == 'west')"
    contents = []
    for row_count in (400, 4_000):
        data = add_email(simulate_data(row_count))
        policy = learn_test_policy(data, features, method="q")
        contents.append(assert_round_trip(policy, add_email(NEW_DATA), tmp_path))
    assert "user" not in contents[0]
    assert len(contents[1]) < 1.1 * len(contents[0])


def test_function_input_keeps_category_codes_but_no_text(tmp_path, monkeypatch):
    monkeypatch.setitem(FUNCTIONS, "get_codes", lambda values: values.cat.codes)
    monkeypatch.setitem(FUNCTIONS, "get_length", lambda values: values.str.len())
    data = DATA.assign(grade=DATA.grade.cat.as_unordered())
    policy = learn_test_policy(data, "get_codes(grade) + get_length(site)", depth=1)
    content = assert_round_trip(policy, data[data.grade == "high"], tmp_path)
    assert "north" not in content


def test_analysis_evaluates_a_loaded_policy_as_a_fixed_rule(tree_policy, tmp_path):
    tree_policy.to_json(tmp_path / "policy.json")
    model = cs.DecisionModel(
        DATA.assign(rule=tree_policy.predict(DATA)), "a ~ 1", "y ~ x + site"
    )
    policies = {
        "loaded": load_policy(tmp_path / "policy.json"),
        "column": cs.from_column("rule"),
    }
    result = cs.policy_value(model, policies, n_boot=0)
    loaded, expected = result.tidy().estimate
    assert loaded == pytest.approx(expected, abs=1e-12)
    assert any("optimistic" in note for note in result.diagnostics.notes)


@pytest.mark.parametrize(
    ("features", "message"),
    [
        ("special.expit(x)", "type module"),
        ("z.map(lambda value: value + 1)", "named function"),
        ("np.sinc(x)", "np.sinc is not allowed"),
    ],
)
def test_unsupported_expression_is_not_written(features, message, tmp_path):
    variables = {"special": scipy.special}
    policy = learn_test_policy(DATA, features, depth=1, variables=variables)
    with pytest.raises(cs.ConfsensError, match=f"(?s)Cannot store.*{message}"):
        policy.to_json(tmp_path / "policy.json")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_large_variables_are_stored(tmp_path):
    variables = {"codes": list(range(1, 70_000)), "cutoff": Decimal("2.5")}
    features = "dose.isin(codes) + I(z > cutoff) + I(dose in range(2, 20000))"
    policy = learn_test_policy(DATA, features, depth=1, variables=variables)
    assert_round_trip(policy, NEW_DATA, tmp_path)


def test_policy_above_a_limit_keeps_the_existing_file(tmp_path):
    variables = {"names": ["north", "n" * 10_001]}
    policy = learn_test_policy(DATA, "site.isin(names)", depth=1, variables=variables)
    path = tmp_path / "policy.json"
    path.write_text("previous")
    with pytest.raises(cs.ConfsensError, match=r"Cannot store.*above the limit"):
        policy.to_json(path)
    assert path.read_text() == "previous"


def test_failed_write_keeps_the_existing_file(tree_policy, tmp_path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError("No space left on device")

    path = tmp_path / "policy.json"
    path.write_text("previous")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        tree_policy.to_json(path)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_text() == "previous"


def test_overwritten_file_keeps_its_owner_mode_and_links(tree_policy, tmp_path):
    path, link = tmp_path / "policy.json", tmp_path / "link.json"
    path.write_text("previous" * 10_000)
    path.chmod(0o640)
    link.hardlink_to(path)
    if IS_ROOT:
        os.chown(path, 1234, 5678)
    get_metadata = attrgetter("st_uid", "st_gid", "st_mode")
    expected = get_metadata(path.stat())
    tree_policy.to_json(path)
    assert get_metadata(path.stat()) == expected
    assert str(load_policy(link)) == str(tree_policy)


def test_read_only_file_is_not_overwritten(tree_policy):
    with ExitStack() as stack:
        # Unlike tmp_path, this directory is reachable for another user.
        directory = Path(stack.enter_context(TemporaryDirectory()))
        directory.chmod(0o777)
        tree_policy.to_json(path := directory / "policy.json")
        path.write_text("previous")
        path.chmod(0o444)
        if IS_ROOT:  # root may write to any file
            os.seteuid(1234)
            stack.callback(os.seteuid, 0)
        with pytest.raises(PermissionError, match=r"policy\.json"):
            tree_policy.to_json(path)
        assert path.read_text() == "previous"


def test_invalid_path_is_rejected(tree_policy, tmp_path):
    for path, message in [
        (tmp_path, "not a regular file"),
        (tmp_path / "absent" / "policy.json", "does not exist"),
        (None, "must be a str"),
    ]:
        with pytest.raises(cs.ConfsensError, match=message):
            tree_policy.to_json(path)

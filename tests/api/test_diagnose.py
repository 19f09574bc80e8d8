import pickle
import warnings

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import confsens as cs
from tests.data.helpers import get_summary_text
from tests.expected_warnings import allow_warnings
from tests.learning.helpers import simulate_trial, simulate_visits


@pytest.fixture(scope="module")
def data():
    """The propensity of the drug is 0 for age > 60 at site c."""
    data = (
        simulate_trial()
        .rename(index="patient {}".format)
        .sample(frac=1, random_state=0)
    )
    data.loc[(data.age > 60) & (data.site == "c"), "drug"] = "no"
    return data


@pytest.fixture(scope="module")
def result(data):
    model = cs.DecisionModel(data, "drug ~ I(age > 60) * site", "y ~ bs(z, df=4)")
    policies = {"all": cs.always("yes"), "young": cs.rule("age < 55", "yes", "no")}
    with warnings.catch_warnings(action="error", category=cs.ConfsensWarning):
        return pickle.loads(pickle.dumps(cs.diagnose(model, policies)))


def test_table_matches_directly_computed_weights(data, result):
    is_treated = data.drug == "yes"
    propensity = is_treated.groupby([data.age > 60, data.site]).transform("mean")
    weights, row = 1 / propensity[is_treated], result.tidy().iloc[0]
    assert (row.policy, row.step, row.followers, row.clipped) == (
        "all",
        1,
        is_treated.sum(),
        0,
    )
    assert row.ess == pytest.approx(weights.sum() ** 2 / (weights**2).sum())
    assert row.mean_weight == pytest.approx(weights.sum() / len(data))
    assert row.max_weight == pytest.approx(weights.max())
    assert row.unsupported == pytest.approx(np.mean(propensity == 0))
    assert row.unsupported_rows == np.sum(propensity == 0)


def test_unsupported_rows_are_rows_of_input_frame(data, result):
    expected = data[(data.age > 60) & (data.site == "c")]
    pd.testing.assert_frame_equal(result.unsupported_rows(), expected)
    pd.testing.assert_frame_equal(result.unsupported_rows("all", step=1), expected)
    assert result.unsupported_rows("young").empty
    with pytest.raises(cs.ConfsensError, match=r"No policy is named 'old'.*'young'"):
        result.unsupported_rows("old")


def test_group_query_selects_unsupported_rows(data, result):
    (where,) = result.unsupported_groups()["where"]
    assert data.query(where).index.equals(result.unsupported_rows().index)
    assert f"those where {where}" in get_summary_text(result)


def test_summary_reports_positivity_by_policy(result):
    assert "cannot evaluate 'all' for everyone" in get_summary_text(result)
    assert "can evaluate 'young' for everyone" in get_summary_text(result)
    assert max(map(len, result.summary().as_text().splitlines())) <= 88
    figure, ax = plt.subplots()
    assert result.plot(ax) is ax
    plt.close(figure)


def test_unsupported_rows_exclude_unreachable_decisions():
    data = simulate_visits(400)
    data.loc[(data.t == 2) & (data.x > 1), "a"] = 0
    model = cs.DecisionModel(
        data, ["a ~ 1", "a ~ I(x > 1) + lag(x)"], "y ~ x", episode="id", time="t"
    )
    result = cs.diagnose(model, cs.always(1))
    is_adherent = data.groupby("id").a.transform("first") == 1
    expected = data[(data.t == 2) & (data.x > 1) & is_adherent]
    pd.testing.assert_frame_equal(result.unsupported_rows(step=2), expected)
    assert result.unsupported_rows(step=1).empty
    assert result.unsupported_groups()["where"].tolist() == ["x > 1.5"]


def test_action_absent_at_step_is_unsupported_for_all_rows():
    data = simulate_visits(100).assign(a=lambda d: d.a * (d.t == 2))
    model = cs.DecisionModel(data, "a ~ 1", "y ~ 1", episode="id", time="t")
    result = cs.diagnose(model, {"all": cs.always(1)})
    assert "cannot evaluate 'all' for anyone: at step 1" in get_summary_text(result)


def test_logged_propensity_leaves_positivity_unverified():
    model = cs.DecisionModel(
        simulate_trial().assign(p=0.5), cs.logged("drug", "p"), "y ~ z"
    )
    assert "if its actions were possible" in get_summary_text(
        cs.diagnose(model, cs.always("no"))
    )


@allow_warnings("mean_weight", "clipped_weights")
def test_clipping_count_and_estimate_change_are_reported():
    data = simulate_trial()
    data["p"] = np.where((data.drug == "yes") & (data.age < 25), 0.05, 0.5)
    unclipped, clipped = (
        cs.DecisionModel(
            data, cs.logged("drug", "p"), "y ~ z", min_propensity=min_propensity
        )
        for min_propensity in (None, 0.2)
    )
    result = cs.diagnose(clipped, cs.always("yes"))
    before, after = (
        cs.policy_value(model, cs.always("yes")).tidy().estimate[0]
        for model in (unclipped, clipped)
    )
    assert result.tidy().clipped[0] == np.sum(data.p < 0.2)
    assert result.diagnostics.clipping.moved[0] == pytest.approx(after - before)
    assert "Weight clipping" in get_summary_text(result)


def test_weight_overflow_is_reported_without_raising():
    episode, time = np.divmod(np.arange(200), 20)
    action = np.where(episode > 0, 1, time % 2)
    data = pd.DataFrame({"id": episode, "t": time, "a": action, "p": 1e-25})
    model = cs.DecisionModel(
        data.assign(y=time), cs.logged("a", "p"), "y ~ 1", episode="id", time="t"
    )
    assert "its weights overflow" in get_summary_text(cs.diagnose(model, cs.always(1)))

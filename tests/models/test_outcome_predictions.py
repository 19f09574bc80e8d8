"""`get_outcome_predictions` and `get_propensities` rebuild the scores of "dr"."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import LinearRegression
from sklearn.tree import DecisionTreeRegressor

import confsens as cs
from tests.expected_warnings import allow_warnings
from tests.snapshots.calls import simulate_people, simulate_visits

TREE = DecisionTreeRegressor(max_depth=2)
LONG = {"episode": "id", "time": "t", "repeats": 2}


def get_dr_scores(model, policy):
    return cs.policy_value(model, policy).get_scores().iloc[:, 0]


@pytest.mark.parametrize(
    ("outcome", "column"),
    [
        ("y ~ x + z", "y"),
        ("y ~ a * x", "y"),
        ("d ~ x + group", "d"),
        (cs.sklearn("y ~ x", TREE), "y"),
    ],
)
@allow_warnings("heavy_tail")
def test_predictions_rebuild_the_scores_of_one_step(outcome, column):
    data = simulate_people().set_axis(np.arange(600)[::-1] * 2)
    model = cs.DecisionModel(data, "a ~ x + z", outcome, repeats=2)
    predictions = model.get_outcome_predictions(cs.observed())
    propensities = model.get_propensities()
    pd.testing.assert_index_equal(predictions.index, data.index)
    pd.testing.assert_index_equal(predictions.columns, propensities.columns)
    for action in (0, 1):
        ratios = (data.a == action) / propensities[action]
        expected = predictions[action] + ratios * (data[column] - predictions[action])
        assert_allclose(get_dr_scores(model, cs.always(action)), expected, atol=1e-9)


@pytest.mark.parametrize(
    "outcome",
    [
        "r ~ x",
        cs.pooled("r ~ x"),
        cs.sklearn("r ~ x", TREE),
        cs.pooled(cs.sklearn("r ~ x", TREE)),
    ],
)
def test_predictions_rebuild_the_scores_of_several_steps(outcome):
    data = simulate_visits().sample(frac=1, random_state=0).sort_values("t")
    model = cs.DecisionModel(data, "a ~ x", outcome, discount=0.9, **LONG)
    policy, chosen = cs.rule("x > 0", 1, 0), (data.x > 0).astype(int)
    predictions = model.get_outcome_predictions(policy)
    values = predictions[1].where(chosen == 1, predictions[0])
    weights = model.get_weights(policy)
    earlier_weights = weights.groupby(data.id).shift(fill_value=1)
    rewards = data.r * 0.9 ** (data.t - 1)
    terms = earlier_weights * values + weights * (rewards - values)
    actual = get_dr_scores(model, policy).sort_index()
    assert_allclose(actual, terms.groupby(data.id).sum(), atol=1e-9)


def test_wide_data_have_a_column_for_each_step_and_action():
    visits = simulate_visits(step_count=2)
    data = visits.pivot(index="id", columns="t", values=["x", "a", "r"])
    data.columns = [f"{name}{step}" for name, step in data.columns]
    data = data.astype({"a1": int, "a2": int})
    data.loc[data.index[:3], "x1"] = np.nan
    data["a2"] += data.a1 * data.a2  # action 2 occurs at the second step only
    outcomes = [cs.sklearn(f"r2 ~ x{t}", LinearRegression()) for t in (1, 2)]
    model = cs.DecisionModel(data, ["a1 ~ x1", "a2 ~ x2"], outcomes, missing="drop")
    predictions = model.get_outcome_predictions(cs.always(0))
    pd.testing.assert_index_equal(predictions.columns, model.get_propensities().columns)
    assert predictions.iloc[:3].isna().all(axis=None)
    assert predictions[1, 2].isna().all()
    assert predictions.iloc[3:].drop(columns=[(1, 2)]).notna().all(axis=None)


def test_an_unidentified_prediction_is_nan():
    data = simulate_people().query("group != 'c' or a == 0")
    model = cs.DecisionModel(data, "a ~ group", "y ~ group + x")
    predictions = model.get_outcome_predictions(0)
    assert predictions[0].notna().all()
    assert predictions[1].isna().equals(data.group == "c")


def test_predictions_of_a_time_to_an_event_are_risks_by_the_horizon():
    data = simulate_people()
    data["status"] = (data.status > 0) | (data.months <= 8)  # no earlier censoring
    formulas = ("a ~ x + z", "Surv(months, status) ~ x + z")
    model = cs.DecisionModel(data, *formulas, horizon=5, repeats=2)
    risks = model.get_outcome_predictions(1)[1]
    expected = risks + model.get_weights(1) * ((data.months <= 5) - risks)
    assert_allclose(get_dr_scores(model, cs.always(1)), expected, atol=1e-9)
    with pytest.raises(cs.ConfsensError, match="horizon="):
        cs.DecisionModel(data, *formulas).get_outcome_predictions(1)

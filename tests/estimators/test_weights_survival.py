"""The weighting estimators and the published bounds, for `Surv` outcomes."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import confsens as cs
from confsens.api.plan import ESTIMATORS
from confsens.estimators.base import ScoringTask
from confsens.models.folds import FoldSet

HORIZON = 1.0
TREAT = cs.always(1)


def simulate_people(row_count, strength=1.0):
    """A hidden `u` multiplies the odds of treatment by `strength`, and lowers risk."""
    rng = np.random.default_rng(0)
    x, u = rng.integers(2, size=(2, row_count))
    propensity = expit(x - 0.5 + np.log(strength) * (u - 0.5))
    event_time = rng.exponential(1 / (0.3 + 0.3 * x + 0.6 * (1 - u)))
    exit_time = rng.exponential(1 / (0.3 + 0.6 * x))
    data = pd.DataFrame({"x": x, "a": 1 * (rng.random(row_count) < propensity)})
    data["time"] = np.minimum(event_time, exit_time)
    data["event"] = 1 * (event_time < exit_time)
    return data, 1 - np.exp(-HORIZON * np.array([0.3, 0.6, 0.9, 1.2])).mean()


def build_model(data, terms="x", **options):
    options = {"horizon": HORIZON, "folds": 2, "repeats": 1} | options
    return cs.DecisionModel(
        data, f"a ~ {terms}", f"Surv(time, event) ~ {terms}", **options
    )


def test_per_decision_estimators_equal_ipw_and_wis():
    data, expected = simulate_people(40_000)
    model, names = build_model(data), ["ipw", "pdis", "wis", "wpdis"]
    values = cs.policy_value(model, TREAT, names).tidy()
    assert ((values.estimate - expected).abs() < 3 * values.std_error).all()
    curves = cs.estimate_risk(model, TREAT, [0.5, HORIZON], estimator=names).tidy()
    for table, column in ((values, "std_error"), (curves, "std_error_lower")):
        ipw, pdis, wis, wpdis = np.split(table[["estimate", column]].to_numpy(), 4)
        np.testing.assert_allclose(pdis, ipw)
        np.testing.assert_allclose(wpdis, wis)


def test_published_bounds_contain_the_confounded_risk():
    data, expected = simulate_people(8000, strength=4)
    model = build_model(data)
    table = cs.policy_bounds(model, TREAT, [1, 4], bound=["tight", "namkoong", "naive"])
    table = table.tidy().set_index(["gamma", "bound"])
    assert (table.loc[1].ci_upper < expected).all()
    assert (table.loc[4].upper > expected).all()
    assert table.loc[4].lower.idxmax() == table.loc[4].upper.idxmin() == "tight"
    ipw = cs.policy_value(model, TREAT, "ipw").tidy().estimate.item()
    assert table.lower[4, "naive"] == pytest.approx(ipw / 4)
    assert table.lower[1, "namkoong"] == pytest.approx(ipw, abs=0.005)


@pytest.mark.parametrize("bound", ["namkoong", "naive"])
def test_published_bounds_without_censoring_equal_those_of_a_binary_outcome(bound):
    data = simulate_people(500)[0].assign(event=1)
    data["y"] = 1 * (data.time <= HORIZON)
    binary = cs.DecisionModel(data, "a ~ x", "y ~ x", folds=2, repeats=1)
    actual, expected = (
        cs.policy_bounds(model, TREAT, 1.2, bound=bound).tidy()
        for model in (build_model(data), binary)
    )
    columns = ["lower", "upper", "std_error_lower", "std_error_upper"]
    np.testing.assert_allclose(actual[columns], expected[columns], rtol=1e-6)


def test_product_limit_in_a_population_equals_that_of_its_members():
    """Everyone who is followed longest is outside the population."""
    data = simulate_people(600)[0]
    data["w"] = 1.0 + ((data.x == 1) & (data.time < 2))
    model = build_model(data, "1", weights="w")
    folds = FoldSet(model.fits, ()).reweight(1.0 * (model.fits.weights > 1.001))
    task = ScoringTask(folds, [model.evaluate_policy(TREAT)], model.outcome)
    (scores,) = ESTIMATORS["wis"].compute_scores(task)
    assert np.isfinite(scores.values).all()
    members = build_model(data[data.w > 1], "1")
    expected = cs.policy_value(members, TREAT, "wis").tidy().estimate.item()
    assert folds.fits.compute_mean(scores.values).item() == pytest.approx(expected)


@pytest.mark.parametrize("name", ["ipw", "wis", "pdis", "wpdis"])
def test_risk_curve_in_a_target_equals_that_of_its_members(name):
    """Logged propensities and no censoring, so that no fit differs between the two."""
    data = simulate_people(800)[0]
    data = data.assign(event=1, p0=expit(0.5 - data.x), p1=expit(data.x - 0.5))
    logged, times = cs.logged("a", {0: "p0", 1: "p1"}), [0.5, HORIZON]
    everyone, members = (
        cs.DecisionModel(rows, logged, "Surv(time, event) ~ 1", folds=1)
        for rows in (data, data[data.x == 1])
    )
    actual = cs.estimate_risk(everyone, TREAT, times, estimator=name, target="x == 1")
    expected = cs.estimate_risk(members, TREAT, times, estimator=name)
    actual, expected = actual.tidy(), expected.tidy()
    np.testing.assert_allclose(actual.estimate, expected.estimate)
    np.testing.assert_allclose(
        actual.std_error_lower, expected.std_error_lower, rtol=0.01
    )

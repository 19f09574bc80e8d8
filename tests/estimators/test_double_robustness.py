"""Consistency of each estimator under model misspecification and censoring."""

import numpy as np
import pytest
from scipy.special import expit

import confsens as cs
from tests.expected_warnings import allow_warnings
from tests.oracles.linear_gaussian import (
    compute_normal_shift,
    compute_static_policy_value,
    simulate_linear_gaussian,
)
from tests.oracles.samples import compute_bounds, get_bounds

EPISODE_COUNT = 60_000
LONG_FORMAT = {"episode": "id", "time": "t"}
# By step count: above the largest sampling error and below the smallest bias.
TOLERANCE = {1: 0.04, 3: 0.15}


def compute_absolute_errors(model, policy, truth):
    estimators = ["dr", "ipw", "wis", "regression"]
    actual = cs.policy_value(model, policy, estimators, n_boot=0).tidy()
    return (actual.set_index("estimator").estimate - truth).abs()


@allow_warnings("mean_weight")
@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize(
    ("propensity", "outcome", "consistent"),
    [
        ("x", "x", {"dr", "ipw", "wis", "regression"}),
        ("1", "x", {"dr", "regression"}),
        ("x", "1", {"dr", "ipw", "wis"}),
        ("1", "1", set()),
    ],
)
def test_dr_is_consistent_if_either_model_is_correct(
    steps, propensity, outcome, consistent
):
    data = simulate_linear_gaussian(EPISODE_COUNT, steps)
    model = cs.DecisionModel(data, f"a ~ {propensity}", f"y ~ {outcome}", **LONG_FORMAT)
    absolute_errors = compute_absolute_errors(
        model, cs.always(1), compute_static_policy_value(1, steps)
    )
    assert set(absolute_errors.index[absolute_errors < TOLERANCE[steps]]) == consistent


@allow_warnings("basis_misfit")
@pytest.mark.parametrize(
    ("propensity", "family"), [("x", None), ("1", None), ("x", "gaussian")]
)
def test_binary_outcome_bounds_are_doubly_robust(propensity, family):
    data = simulate_linear_gaussian(EPISODE_COUNT, 1)
    risk, true_propensity = expit(1.5 * data.x - 0.5), expit(0.7 * data.x)
    data["y"] = (np.random.default_rng(1).random(EPISODE_COUNT) < risk).astype(int)
    model = cs.DecisionModel(data, f"a ~ {propensity}", "y ~ x", family=family)
    worst = [risk / (risk + odds * (1 - risk)) for odds in (2, 1 / 2)]
    expected = [
        np.mean(true_propensity * risk + (1 - true_propensity) * worst_risk)
        for worst_risk in worst
    ]
    np.testing.assert_allclose(
        compute_bounds(model, cs.always(1), 2), [expected], atol=0.01
    )


@allow_warnings("mean_weight")
@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize(("censoring", "outcome"), [("x + a", "1"), ("1", "x")])
def test_censoring_adjustment_is_doubly_robust(steps, censoring, outcome):
    data, uncensored_data = (
        simulate_linear_gaussian(EPISODE_COUNT, steps, censoring=True),
        simulate_linear_gaussian(EPISODE_COUNT, steps),
    )
    model = cs.DecisionModel(
        data,
        "a ~ x",
        f"y ~ {outcome}",
        censoring=f"censored ~ {censoring}",
        **LONG_FORMAT,
    )
    observed_value, always_value = (
        uncensored_data.y.sum() / EPISODE_COUNT,
        compute_static_policy_value(1, steps),
    )
    is_uncensored = ~data.id.isin(data.id[data.censored == 1])
    assert data.y[is_uncensored].mean() * steps > observed_value + 3 * TOLERANCE[steps]
    policies = {"observed": cs.observed(), "always": cs.always(1)}
    actual = cs.policy_value(model, policies, n_boot=0).tidy().estimate
    np.testing.assert_allclose(
        actual, [observed_value, always_value], atol=TOLERANCE[steps]
    )
    actual = cs.compare_policies(model, cs.always(1), gamma=1, n_boot=0)
    np.testing.assert_allclose(
        get_bounds(actual), always_value - observed_value, atol=TOLERANCE[steps]
    )


def test_censoring_adjustment_recovers_att_and_its_bounds():
    data = simulate_linear_gaussian(EPISODE_COUNT, 1, censoring=True)
    model = cs.DecisionModel(data, "a ~ x", "y ~ x", censoring="censored ~ x + a")
    actual = cs.treatment_effect(model, 1, 0, "treated", gamma=[1, 3], n_boot=0)
    expected = 1 + np.outer([0, compute_normal_shift(3)], [-1, 1])
    np.testing.assert_allclose(get_bounds(actual), expected, atol=TOLERANCE[1])

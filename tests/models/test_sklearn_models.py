"""Cross-fitting of scikit-learn nuisance models."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.ensemble import StackingRegressor
from sklearn.linear_model import LinearRegression
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.tree import DecisionTreeRegressor

import confsens as cs
from tests.oracles.linear_gaussian import compute_normal_shift, simulate_linear_gaussian
from tests.oracles.samples import compute_bounds, estimate_value


def test_linear_regression_matches_formula_estimate():
    data = simulate_linear_gaussian(1000, 3)
    # With extrapolation, a formula is fitted as declared, without hinge terms.
    settings = {"episode": "id", "time": "t", "on_no_overlap": "extrapolate"}
    formula_value, sklearn_value = (
        estimate_value(
            cs.DecisionModel(data, "a ~ x", outcome, repeats=1, **settings),
            cs.always(1),
        )
        for outcome in ("y ~ x", cs.sklearn("y ~ x", LinearRegression()))
    )
    assert sklearn_value == pytest.approx(formula_value, rel=1e-9)


def test_outcome_predictions_are_out_of_fold():
    """1-NN residuals are 0 in sample, and have twice the variance out of fold."""
    rng, n = np.random.default_rng(0), 4000
    data = pd.DataFrame({"x": rng.random(n), "a": rng.integers(2, size=n)})
    data["y"] = rng.normal(size=n)
    outcome = cs.sklearn("y ~ x", KNeighborsRegressor(1))
    variances = [
        n * cs.policy_value(model, cs.always(1)).tidy().std_error.item() ** 2
        for folds in (1, 5)
        for model in [cs.DecisionModel(data, "a ~ 1", outcome, folds=folds, repeats=1)]
    ]
    assert_allclose(variances, [1, 3], rtol=0.15)


def test_propensity_predictions_are_out_of_fold():
    """In sample a row is one of its k neighbours, which lowers its weight by 1/k."""
    rng, n = np.random.default_rng(0), 20_000
    data = pd.DataFrame({"x": rng.random(n), "a": rng.integers(2, size=n)})
    data["y"] = 1 + rng.normal(size=n) / 100
    propensity = cs.sklearn("a ~ x", KNeighborsClassifier(30))
    in_sample, out_of_fold = (
        estimate_value(
            cs.DecisionModel(data, propensity, "y ~ 1", folds=folds),
            cs.always(1),
            "ipw",
        )
        for folds in (1, 5)
    )
    # At propensity 0.5, E[1/p] is 2 in sample and 2.07 out of fold.
    assert in_sample == pytest.approx(1, abs=0.01)
    assert out_of_fold == pytest.approx(1.037, abs=0.01)


def test_estimator_internal_folds_are_not_sorted_by_outcome():
    data = simulate_linear_gaussian(4000, 1)
    stack = cs.sklearn("y ~ x", StackingRegressor([("line", LinearRegression())]))
    sklearn_value, formula_value = (
        estimate_value(
            cs.DecisionModel(data, "a ~ 1", outcome, repeats=1), cs.always(1)
        )
        for outcome in (stack, "y ~ x")
    )
    assert sklearn_value == pytest.approx(formula_value, abs=0.005)


@pytest.mark.parametrize("noise", ["normal", "spike"])
def test_overfitted_outcome_model_preserves_bound_width(noise):
    rng, n, gamma = np.random.default_rng(0), 20_000, 3
    data = pd.DataFrame({"x": rng.normal(size=n), "a": rng.integers(2, size=n)})
    if noise == "normal":
        errors, shifts = rng.normal(size=n), [compute_normal_shift(gamma)] * 2
    else:
        errors = rng.random(n) < 0.1
        shifts = [abs(0.1 / (0.1 + 0.9 * odds) - 0.1) for odds in (gamma, 1 / gamma)]
    data["y"] = data.x + errors
    outcome = cs.sklearn("y ~ x", DecisionTreeRegressor(min_samples_leaf=3))
    model = cs.DecisionModel(data, "a ~ 1", outcome)
    estimate, actual = compute_bounds(model, cs.always(1), [1, gamma])
    assert_allclose(np.abs(actual - estimate), np.divide(shifts, 2), rtol=0.08)

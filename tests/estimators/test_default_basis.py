"""With a right propensity and `y ~ x`, the default bound is not narrower than sharp."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import confsens as cs
from tests.expected_warnings import allow_warnings

pytestmark = allow_warnings("basis_misfit", "few_tail_episodes", "heavy_tail")

X = special.ndtri((np.arange(50) + 0.5) / 50)[:, None]
LEVELS = (np.arange(100) + 0.5) / 100
NOISE = special.ndtri(LEVELS)
# The quantiles of y given each x, among the treated.
OUTCOMES = {
    "counts": stats.poisson.ppf(LEVELS, np.exp(X)),
    "rare counts": stats.poisson.ppf(LEVELS, np.exp(X - 2)),
    "zero-inflated": np.exp(NOISE / 2) * (special.expit(-X) < LEVELS),
    "ordinal": np.digitize(X + NOISE, [-1, 0, 1, 2]).astype(float),
    "skewed": np.exp(X / 2 + NOISE),
    "heteroscedastic": X + np.exp(X / 2) * NOISE,
    "quadratic": X + X**2 + NOISE,
    "saturating": 3 * np.tanh(2 * X) + NOISE,
}


def compute_expectiles(outcomes, alpha):
    """Return each row's expectile, by iteratively reweighted means."""
    expectiles = outcomes.mean(axis=1)
    for _ in range(30):
        weights = np.where(outcomes > expectiles[:, None], alpha, 1 - alpha)
        expectiles = np.average(outcomes, axis=1, weights=weights)
    return expectiles


def compute_sharp_distances(outcomes, propensity, gamma):
    """Return, for each x, how far the lower and the upper bound lie from the mean."""
    expectiles = [
        compute_expectiles(outcomes, alpha)
        for alpha in (1 / (1 + gamma), gamma / (1 + gamma))
    ]
    return (1 - propensity) * np.abs(expectiles - outcomes.mean(axis=1))


def build_population_model(outcomes, propensity, folds):
    """Repeat the untreated rows, so that each fold has every value of x."""
    x, p = X.repeat(len(LEVELS)), propensity.repeat(len(LEVELS))
    treated = pd.DataFrame({"x": x, "a": 1, "y": outcomes.ravel(), "w": p})
    data = pd.concat([treated, treated.assign(a=0, w=1 - p)])
    return cs.DecisionModel(data, "a ~ x", "y ~ x", weights="w", folds=folds, repeats=1)


@pytest.mark.parametrize("folds", [1, 5])
@pytest.mark.parametrize("slope", [-1.5, 0.5, 2])
@pytest.mark.parametrize("name", OUTCOMES)
def test_bounds_move_at_least_the_sharp_distance(name, slope, folds):
    outcomes, propensity = OUTCOMES[name], special.expit(slope * X[:, 0])
    model = build_population_model(outcomes, propensity, folds)
    table = cs.policy_bounds(model, cs.always(1), [1.5, 3, 10], n_boot=0).tidy()
    for row in table.itertuples():
        sharp = compute_sharp_distances(outcomes, propensity, row.gamma).mean(axis=1)
        ratios = np.array([row.estimate - row.lower, row.upper - row.estimate]) / sharp
        assert ratios.min() >= 0.97 and ratios.max() <= 2


@pytest.mark.parametrize("name", ["counts", "skewed", "heteroscedastic"])
def test_subgroup_bounds_move_at_least_the_sharp_distance(name):
    outcomes, propensity = OUTCOMES[name], special.expit(2 * X[:, 0])
    model = build_population_model(outcomes, propensity, 1)
    result = cs.treatment_effect(
        model, 1, cs.observed(), by="~ 0 + C(x > 0.9)", gamma=3, n_boot=0
    )
    sharp = compute_sharp_distances(outcomes, propensity, 3)
    for row, rows in zip(
        result.tidy().itertuples(), (X[:, 0] <= 0.9, X[:, 0] > 0.9), strict=True
    ):
        distances = np.array([row.estimate - row.lower, row.upper - row.estimate])
        assert (distances >= 0.97 * sharp[:, rows].mean(axis=1)).all()


def test_explicit_basis_is_used_as_written():
    outcomes, propensity = OUTCOMES["counts"], special.expit(2 * X[:, 0])
    model = build_population_model(outcomes, propensity, 1)
    row = cs.policy_bounds(model, cs.always(1), 3, basis="~ x", n_boot=0).tidy().iloc[0]
    sharp = compute_sharp_distances(outcomes, propensity, 3)[0].mean()
    assert row.estimate - row.lower < 0.9 * sharp

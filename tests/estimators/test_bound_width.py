"""Width of the bounds under extrapolation, sparse cells and misspecification."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

import confsens as cs
from tests.expected_warnings import allow_warnings
from tests.oracles.linear_gaussian import compute_normal_shift
from tests.oracles.samples import compute_bounds, estimate_value

GAMMAS = [2, 10]
NORMAL_SHIFTS = np.array([compute_normal_shift(gamma) for gamma in GAMMAS])[:, None]


def compute_half_widths(model, confounded=1):
    """Return the distance of (lower, upper) from the estimate, a row per Γ."""
    actual = compute_bounds(
        model, cs.always(1), [1, *GAMMAS], confounded, solver="newton"
    )
    return (actual[1:] - actual[0]) * [-1, 1]


def simulate_positivity_violation(n, outcome, seed=0):
    """Return the model, x and P(a = 0 | x). The propensity is 0 where x >= 1."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(0, 3, n)
    a = ((x < 1) & (rng.random(n) < 0.5)).astype(int)
    data = pd.DataFrame({"x": x, "a": a, "y": outcome(x, a, rng)})
    model = cs.DecisionModel(
        data, "a ~ C(x < 1)", "y ~ x", on_no_overlap="extrapolate", repeats=1
    )
    return model, x, np.where(x < 1, 0.5, 1)


@allow_warnings("unsupported_decisions", "mean_weight")
def test_decreasing_scale_is_not_extrapolated_below_zero():
    def compute_scale(x):
        return np.maximum(1.2 - x, 0.2)

    model, x, control_probability = simulate_positivity_violation(
        50_000, lambda x, a, rng: compute_scale(x) * rng.normal(size=len(x))
    )
    assert_allclose(
        compute_half_widths(model)
        / (NORMAL_SHIFTS * np.mean(control_probability * compute_scale(x))),
        1,
        atol=0.1,
    )


@allow_warnings("unsupported_decisions", "mean_weight", "estimate_out_of_range")
def test_width_is_preserved_when_mean_leaves_outcome_range():
    model, _, control_probability = simulate_positivity_violation(
        50_000, lambda x, a, rng: 10 * x * a + rng.normal(size=len(x))
    )
    assert_allclose(
        compute_half_widths(model) / (NORMAL_SHIFTS * control_probability.mean()),
        1,
        atol=0.1,
    )


@allow_warnings("unsupported_decisions", "mean_weight")
def test_width_is_preserved_for_extrapolated_risk():
    ratios = []
    for seed in range(30):
        model, x, control_probability = simulate_positivity_violation(
            2000, lambda x, a, rng: (rng.random(len(x)) < expit(x - 1)) * 1, seed
        )
        shifts = np.log(GAMMAS)[:, None, None] * [[-1], [1]]
        truth = (
            np.abs(expit(x - 1 + shifts) - expit(x - 1)) @ control_probability / len(x)
        )
        ratios.append(compute_half_widths(model) / truth)
    assert_allclose(np.median(ratios, axis=0), 1, atol=0.15)


@allow_warnings("in_sample_overfit")
@pytest.mark.parametrize("rows_per_cell", [4, 30])
def test_cross_fitting_preserves_width_in_small_cells(rows_per_cell):
    rng, n = np.random.default_rng(0), 30_000
    data = pd.DataFrame({"a": rng.integers(2, size=n), "y": rng.normal(size=n)})
    data["cell"] = rng.integers(n // rows_per_cell, size=n)
    assert (
        compute_half_widths(cs.DecisionModel(data, "a ~ 1", "y ~ C(cell)"))
        > NORMAL_SHIFTS / 2
    ).all()
    in_sample = cs.DecisionModel(data, "a ~ 1", "y ~ C(cell)", folds=1)
    assert (compute_half_widths(in_sample) < NORMAL_SHIFTS / 2).all()


@allow_warnings("basis_misfit")
@pytest.mark.parametrize("outcome", ["y ~ 1", "y ~ x"])
def test_basis_without_heteroscedasticity_is_conservative(outcome):
    rng, n = np.random.default_rng(0), 50_000
    x = rng.normal(size=n)
    scale, propensity = 0.1 + x**2, expit(0.6 * x)
    data = pd.DataFrame({"x": x, "a": (rng.random(n) < propensity) * 1})
    data["y"] = x + scale * rng.normal(size=n)
    truth = NORMAL_SHIFTS * np.mean((1 - propensity) * scale)
    assert (compute_half_widths(cs.DecisionModel(data, "a ~ x", outcome)) > truth).all()


@allow_warnings("small_ess", "few_tail_episodes", "heavy_tail", "absent_weight")
def test_width_is_preserved_without_adherent_episodes():
    rng, n, steps = np.random.default_rng(0), 200, 15
    data = pd.DataFrame({"id": np.arange(n).repeat(steps), "t": [*range(steps)] * n})
    data["a"], data["y"] = rng.integers(2, size=len(data)), rng.normal(size=len(data))
    assert data.groupby("id").a.sum().max() < steps
    model = cs.DecisionModel(data, "a ~ 1", "y ~ 1", episode="id", time="t", repeats=1)
    assert (compute_half_widths(model) > NORMAL_SHIFTS / 2 * np.sqrt(steps)).all()


@allow_warnings("small_ess", "few_tail_episodes")
def test_unseen_cells_and_actions_fall_back_to_mean():
    """Each cell has 1 row and 1 row is treated; predicting 0 would bias by 1000."""
    data = pd.DataFrame({"cell": range(20), "a": [1] + [0] * 19})
    data["y"] = 1000 + np.random.default_rng(0).random(20) / 100
    model = cs.DecisionModel(data, "a ~ 1", "y ~ C(cell)")
    for action in (0, 1):
        assert estimate_value(model, cs.always(action)) == pytest.approx(1000, abs=0.1)
        assert_allclose(compute_bounds(model, cs.always(action), 3), 1000, atol=0.1)

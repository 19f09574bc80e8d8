"""A three-step autoregressive process, and the population bounds on always treating.

x₁ and the noise at each step are standard normal, the propensity is expit((1 + x)/2),
the next state is 0.8x + a/2 + noise, and the outcome is x₄.
"""

from collections.abc import Collection

import numpy as np
import pandas as pd
from scipy import special

import confsens as cs
from benchmarks.coverage.populations import NORMAL, compute_worst_case_mean
from confsens.arrays import FloatArray

STEPS = (1, 2, 3)
AR_COEFFICIENT, TREATMENT_EFFECT = 0.8, 0.5


def compute_propensity(x: FloatArray) -> FloatArray:
    return special.expit((1 + x) / 2)


def simulate_episodes(
    n: int, rng: np.random.Generator, confounded: int | None = None, gamma: float = 1.0
) -> pd.DataFrame:
    """Simulate episodes with worst-case confounding `gamma` at step `confounded`.

    The confounder is the future noise. Its contribution to the outcome is normal for
    the treated. For the untreated, the density below κ is multiplied by Γ.
    """
    x, noise, columns = rng.normal(size=n), rng.normal(size=(len(STEPS), n)), {}
    for t in STEPS:
        a = (rng.random(n) < compute_propensity(x)).astype(int)
        if t == confounded:
            future_noise, loading = noise[t - 1 :], _compute_loadings(t)
            loading /= np.linalg.norm(loading)
            shift = _sample_tilted_normal(n, gamma, rng) - loading @ future_noise
            future_noise += np.outer(loading, (1 - a) * shift)
        columns |= {f"x{t}": x, f"a{t}": a}
        x = AR_COEFFICIENT * x + TREATMENT_EFFECT * a + noise[t - 1]
    return pd.DataFrame({**columns, "y": x})


def build_model(data: pd.DataFrame) -> cs.DecisionModel:
    return cs.DecisionModel(
        data, [f"a{t} ~ x{t}" for t in STEPS], [f"y ~ x{t}" for t in STEPS]
    )


def compute_true_value(confounded: int, gamma: float) -> float:
    """Return the value of always treating in the process of `simulate_episodes`."""
    state_loadings = AR_COEFFICIENT ** np.arange(confounded)
    state_distribution = NORMAL.dist(
        TREATMENT_EFFECT * state_loadings[:-1].sum(), np.linalg.norm(state_loadings)
    )
    untreated_probability = state_distribution.expect(
        lambda x: 1 - compute_propensity(x)
    )
    mean_shift = np.linalg.norm(
        _compute_loadings(confounded)
    ) * compute_worst_case_mean(NORMAL, gamma)
    return (
        TREATMENT_EFFECT * _compute_loadings(1).sum()
        + untreated_probability * mean_shift
    )


def compute_bounds(confounded: Collection[int], gamma: float) -> FloatArray:
    """Return the population bounds, by dynamic programming on a grid."""
    return np.array(
        [sign * _compute_lower_bound(confounded, gamma, sign) for sign in (1, -1)]
    )


def _compute_lower_bound(confounded: Collection[int], gamma: float, sign: int) -> float:
    """Recurse backward on the lower bound of min(sign · y, cap), by state and cap."""
    grid = np.linspace(-12, 12, 961)
    transition_matrix = NORMAL.pdf(
        grid - (AR_COEFFICIENT * grid + TREATMENT_EFFECT)[:, None]
    )
    transition_matrix /= transition_matrix.sum(axis=1, keepdims=True)
    value, propensity = (
        np.minimum.outer(sign * grid, grid),
        compute_propensity(grid)[:, None],
    )
    for t in reversed(STEPS):
        value = transition_matrix @ value
        if t in confounded:
            # κ is the root of value(cap) − κ + (Γ − 1)(value(κ) − κ).
            kappa = [np.interp(v, gamma * grid - (gamma - 1) * v, grid) for v in value]
            value = propensity * value + (1 - propensity) * np.array(kappa)
    return float(np.average(value[:, -1], weights=NORMAL.pdf(grid)))


def _compute_loadings(step: int) -> FloatArray:
    """Return the outcome's coefficient on each noise term from `step` onward."""
    return AR_COEFFICIENT ** np.arange(len(STEPS) - step, -1, -1.0)


def _sample_tilted_normal(n: int, gamma: float, rng: np.random.Generator) -> FloatArray:
    lower_tail_probability = NORMAL.cdf(compute_worst_case_mean(NORMAL, gamma))
    cumulative_weights = [
        0,
        gamma * lower_tail_probability,
        gamma * lower_tail_probability + 1 - lower_tail_probability,
    ]
    return NORMAL.ppf(
        np.interp(
            rng.random(n) * cumulative_weights[-1],
            cumulative_weights,
            [0, lower_tail_probability, 1],
        )
    )

"""An 11-state autoregression, with the bounds on always treating at every step.

The state x runs from −2.5 to 2.5 with a correlation of 0.7, the reward is x + N(0, 1),
and the propensity is expit(2 + 0.3x). The action changes nothing, so the value is 0,
and each upper bound follows from the lower bound of the mirrored propensities.
"""

from typing import Any

import numpy as np
import pandas as pd
from scipy import signal, special, stats

import confsens as cs
from confsens.arrays import FloatArray

STATES = np.linspace(-2.5, 2.5, 11)
_DENSITIES = stats.norm.pdf(STATES, 0.7 * STATES[:, None], np.sqrt(1 - 0.7**2))
TRANSITIONS = _DENSITIES / _DENSITIES.sum(axis=1, keepdims=True)
INITIAL = np.linalg.matrix_power(TRANSITIONS, 100)[0]
PROPENSITIES = special.expit(2 + 0.3 * STATES)
_SPACING, _MAX_REWARD = 0.02, 9.0
_REWARDS = np.arange(-_MAX_REWARD, _MAX_REWARD + _SPACING / 2, _SPACING)
_REWARD_MASSES = stats.norm.pdf(_REWARDS, STATES[:, None]) * _SPACING


def simulate_data(n: int, step_count: int, rng: np.random.Generator) -> pd.DataFrame:
    states, frames = rng.choice(len(STATES), n, p=INITIAL), []
    for t in range(step_count):
        x, a = STATES[states], 1 * (rng.random(n) < PROPENSITIES[states])
        columns = {"id": range(n), "t": t, "x": x, "a": a, "r": rng.normal(x)}
        frames.append(pd.DataFrame(columns))
        cumulative = TRANSITIONS.cumsum(axis=1)[states, :-1]
        states = (rng.random(n)[:, None] > cumulative).sum(axis=1)
    return pd.concat(frames, ignore_index=True)


def build_model(data: pd.DataFrame, outcome: Any = "r ~ x") -> cs.DecisionModel:
    return cs.DecisionModel(data, "a ~ x", outcome, episode="id", time="t")


def build_drop_out_model(data: pd.DataFrame) -> cs.DecisionModel:
    """Read each episode's first 0 as drop-out, which has the same worst case."""
    kept = data[data.groupby("id").a.shift(fill_value=1).groupby(data.id).cummin() == 1]
    kept = kept.assign(lost=1 - kept.a, a=1, r=kept.r.where(kept.a == 1))
    return cs.DecisionModel(
        kept, "a ~ 1", "r ~ x", episode="id", time="t", censoring="lost ~ x"
    )


def compute_contrast_bounds(
    step_count: int, strength: float, is_memoryless: bool
) -> FloatArray:
    """Return a marginal confounder's worst cases for not treating x > 0 at the end.

    The baseline always treats. A confounder lowers the reward without treatment and
    raises the one with it, by the same gap, and earlier ones make x > 0 more likely.
    """
    gap = compute_lowest_means(_REWARDS, _REWARD_MASSES[5], "marginal", strength)
    chances = 1.0 * (STATES > 0)
    for _ in range(step_count - 1):
        masses, values = TRANSITIONS, -chances
        if not is_memoryless:
            chances = TRANSITIONS @ chances
            masses, values = np.column_stack([chances, 1 - chances]), np.array([-1, 0])
        kappa = compute_lowest_means(values, masses, "marginal", strength)
        chances = -(PROPENSITIES * (masses @ values) + (1 - PROPENSITIES) * kappa)
    return INITIAL @ chances * gap * np.array([1, -1])


def compute_persistent_bounds(step_count: int, strength: float) -> FloatArray:
    """Return the sharp marginal bounds, by tilting the law of the return to go."""

    def compute_lower_bound(propensities: FloatArray) -> float:
        masses, p = np.ones((len(STATES), 1)), propensities[:, None]
        for _ in range(step_count):
            masses = signal.fftconvolve(_REWARD_MASSES, TRANSITIONS @ masses, axes=1)
            cumulative = masses.cumsum(axis=1)
            tilted = np.minimum(strength * cumulative, 1 - (1 - cumulative) / strength)
            masses = p * masses + (1 - p) * np.diff(tilted, prepend=0)
        returns = np.arange(masses.shape[1]) * _SPACING - step_count * _MAX_REWARD
        return float(INITIAL @ masses @ returns)

    return np.array([s * compute_lower_bound(PROPENSITIES[::s]) for s in (1, -1)])


def compute_memoryless_bounds(
    step_count: int, model: str, strength: float
) -> FloatArray:
    """Return the sharp bounds, by dynamic programming on the states."""

    def compute_lower_bound(propensities: FloatArray) -> float:
        values = np.zeros(len(STATES))
        for _ in range(step_count):
            targets = np.add.outer(values, _REWARDS).ravel()
            masses = (TRANSITIONS[:, :, None] * _REWARD_MASSES[:, None]).reshape(11, -1)
            kappa = compute_lowest_means(targets, masses, model, strength)
            values = propensities * (masses @ targets) + (1 - propensities) * kappa
        return float(INITIAL @ values)

    return np.array([s * compute_lower_bound(PROPENSITIES[::s]) for s in (1, -1)])


def compute_lowest_means(
    values: FloatArray, masses: FloatArray, model: str, strength: float
) -> FloatArray:
    """Return the lowest mean of `values` under a tilt of `masses`, by last axis."""
    values = np.broadcast_to(values, masses.shape)
    order = np.argsort(values, axis=-1)
    values, masses = (np.take_along_axis(x, order, -1) for x in (values, masses))
    below, totals = masses.cumsum(axis=-1), (masses * values).cumsum(axis=-1)
    if model == "marginal":
        tilted = np.minimum(strength * below, 1 - (1 - below) / strength)
        return np.vecdot(np.diff(tilted, prepend=0), values)
    means = (totals[..., -1:] + (strength - 1) * totals) / (1 + (strength - 1) * below)
    return means.min(axis=-1)

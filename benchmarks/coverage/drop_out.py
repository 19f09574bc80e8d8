"""Randomised trials with drop-out, and their population bounds.

A worst-case drop-out attains each bound, so an interval must cover it.
"""

import numpy as np
import pandas as pd
from scipy import integrate, special

import confsens as cs
from benchmarks.coverage.autoregression import compute_lowest_means
from confsens.arrays import FloatArray

_NODES, _NODE_WEIGHTS = np.polynomial.hermite_e.hermegauss(20)
_NODE_WEIGHTS /= _NODE_WEIGHTS.sum()
_OTHER_HAZARD = 0.1


def _compute_hazards(
    x: FloatArray, a: FloatArray | int
) -> tuple[FloatArray, FloatArray]:
    """Return the hazards of the event and of drop-out."""
    return 0.4 * np.exp(0.5 * x - 0.6 * a), 0.2 * np.exp(0.4 * x + 0.5 * a)


def simulate_trial(n: int, rng: np.random.Generator) -> pd.DataFrame:
    """Simulate the event, a competing event, drop-out, and the end of the study."""
    x, a = rng.normal(size=n), rng.integers(2, size=n)
    event, lost = (rng.exponential(1 / hazard) for hazard in _compute_hazards(x, a))
    other, end = rng.exponential(1 / _OTHER_HAZARD, n), rng.uniform(0.5, 3, n)
    times = np.array([event, other, lost, end])
    status = np.array(["event", "other", "lost", "study end"])[times.argmin(axis=0)]
    return pd.DataFrame({"x": x, "a": a, "time": times.min(axis=0), "status": status})


def build_trial_model(
    data: pd.DataFrame, administrative: str | None = "status == 'study end'"
) -> cs.DecisionModel:
    return cs.DecisionModel(
        data,
        "a ~ 1",
        "Surv(time, status == 'event') ~ x",
        competing="status == 'other'",
        administrative=administrative,
    )


def compute_risk_bounds(
    arm: int, time: float, model: str, strength: float
) -> FloatArray:
    """Integrate the worst-case risk of those still at risk, back from `time`."""
    hazard, leaving = _compute_hazards(_NODES, arm)

    def compute_slope(_: float, risks: FloatArray, sign: int) -> FloatArray:
        masses = np.column_stack([1 - risks, risks])
        kappa = sign * compute_lowest_means(
            np.array([0, sign]), masses, model, strength
        )
        return hazard * (1 - risks) - _OTHER_HAZARD * risks + leaving * (kappa - risks)

    start = np.zeros(len(_NODES))
    solutions = (
        integrate.solve_ivp(compute_slope, (0, time), start, args=(sign,), rtol=1e-7)
        for sign in (1, -1)
    )
    return np.array([_NODE_WEIGHTS @ each.y[:, -1] for each in solutions])


def simulate_missing_outcomes(n: int, rng: np.random.Generator) -> pd.DataFrame:
    """Simulate y = x + a/2 + N(0, 1), which is missing for about a quarter."""
    x, a = rng.normal(size=n), rng.integers(2, size=n)
    is_lost = rng.random(n) < special.expit(0.5 * x + 0.5 * a - 1.4)
    y = np.where(is_lost, np.nan, rng.normal(x + a / 2))
    return pd.DataFrame({"x": x, "a": a, "lost": 1 * is_lost, "y": y})


def build_missing_model(data: pd.DataFrame) -> cs.DecisionModel:
    return cs.DecisionModel(data, "a ~ 1", "y ~ x", censoring="lost ~ x + a")


def compute_missing_bounds(model: str, strength: float) -> FloatArray:
    """Return the bounds on the effect, with each arm's own worst case."""
    noise = special.ndtri((np.arange(100_000) + 0.5) / 100_000)
    gap = compute_lowest_means(noise, np.full(len(noise), 1e-5), model, strength)
    lost = sum(
        _NODE_WEIGHTS @ special.expit(0.5 * _NODES + 0.5 * a - 1.4) for a in (0, 1)
    )
    return 0.5 + lost * gap * np.array([1, -1])

"""Small simulated data sets with known propensities, for the reporting tests."""

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

import confsens as cs

NAMES_WITH_MARKUP = ["<b>x</b>", "50%_dose", "$x$", "_a", r"$\broken{$"]


def simulate_single_step(
    n=1500, seed=0, log_odds=lambda d: 0.6 * d.x + 0.9 * d.b - 0.3
):
    """Simulate a binary action `a`, with effect 1 + x/2, and a three-level one, `m`."""
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(
        {
            "x": rng.normal(size=n),
            "z": rng.normal(size=n),
            "b": rng.integers(2, size=n),
            "g": rng.choice(["p", "q", "r"], n),
            "cell": rng.integers(20, size=n),
            "site": rng.integers(60, size=n),
            "w": rng.uniform(0.3, 3, n),
        }
    )
    data["a"] = (rng.random(n) < expit(log_odds(data))).astype(int)
    probabilities = softmax(
        [0 * data.x, 0.7 * data.b, 0.3 * data.x - 0.5 * data.b], axis=0
    )
    data["m"] = (rng.random(n) > probabilities.cumsum(axis=0)).sum(axis=0)
    data["y"] = data.a * (1 + data.x / 2) + data.x + rng.normal(size=n)
    return data


def simulate_visits(n=600, seed=0):
    """Simulate three steps with propensity log odds 0.5 x + 1.0 lag(a) − 0.5."""
    rng, action, steps = np.random.default_rng(seed), np.zeros(n), []
    for t in range(3):
        x = rng.normal(size=n)
        action = (rng.random(n) < expit(0.5 * x + action - 0.5)).astype(int)
        y = action + x / 2 + rng.normal(size=n) / 2
        steps.append(
            pd.DataFrame({"id": range(n), "t": t, "x": x, "a": action, "y": y})
        )
    return pd.concat(steps, ignore_index=True)


def build_model(data, propensity="a ~ x + b", **options):
    return cs.DecisionModel(data, propensity, "y ~ x", **{"folds": 1, **options})


def build_long_model(data, propensity="a ~ x + lag(a)", **options):
    return build_model(data, propensity, episode="id", time="t", **options)


def normalize_whitespace(summary):
    """Return the text of `summary` with whitespace collapsed to single spaces."""
    return " ".join(str(summary).split())

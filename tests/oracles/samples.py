"""Simulated wide data with continuous covariates, and accessors for results."""

import numpy as np
import pandas as pd
from scipy.special import expit

import confsens as cs

PROPENSITIES = ["a1 ~ x1", "a2 ~ x1 + a1 + x2", "a3 ~ x2 + a2 + x3"]
OUTCOMES = ["y ~ x1", "y ~ x1 + a1 + x2", "y ~ x1 + a1 + x2 + a2 + x3"]


def simulate_wide_data(n, steps=3, seed=0):
    """Return binary actions and a skewed outcome, heteroscedastic in x1."""
    rng = np.random.default_rng(seed)
    data, x, y = {}, rng.normal(size=n), 0.0
    for t in range(1, steps + 1):
        a = (rng.random(n) < expit(0.6 * x)).astype(int)
        data |= {f"x{t}": x, f"a{t}": a}
        y = y + 0.5 * x + a * (1 + 0.5 * x)
        x = 0.5 * x - 0.5 * a + rng.normal(size=n)
    noise = rng.exponential(size=n) * (1 + expit(data["x1"]))
    return pd.DataFrame(data | {"y": y + noise})


def build_wide_model(data, **settings):
    steps = sum(f"a{t}" in data for t in (1, 2, 3))
    return cs.DecisionModel(data, PROPENSITIES[:steps], OUTCOMES[:steps], **settings)


def get_bounds(result):
    """Return (lower, upper) for each row of `result.tidy()`."""
    return result.tidy()[["lower", "upper"]].to_numpy()


def compute_bounds(model, policy, gamma, confounded=1, **options):
    return get_bounds(
        cs.policy_bounds(model, policy, gamma, confounded, n_boot=0, **options)
    )


def assert_slightly_wider(actual, expected, fraction, tolerance=1e-7):
    """`actual` contains `expected`, and adds at most `fraction` of its width."""
    excess = np.subtract(actual, expected) * [-1, 1]
    assert excess.min() >= -tolerance
    assert excess.sum() <= fraction * (expected[1] - expected[0]) + 2 * tolerance


def estimate_value(model, policy, estimator="dr"):
    return cs.policy_value(model, policy, estimator, n_boot=0).tidy().estimate.item()

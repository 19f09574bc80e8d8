"""Simulated data sets, model builders and result extractors for the data tests."""

import numpy as np
import pandas as pd
from scipy.special import expit

import confsens as cs
from tests.reporting.helpers import normalize_whitespace

ESTIMATORS = ["dr", "ipw", "wis", "regression"]
NHEFS = (
    "sex + race + age + I(age**2) + C(education) + smokeintensity"
    " + I(smokeintensity**2) + smokeyrs + I(smokeyrs**2) + C(exercise) + C(active)"
    " + wt71 + I(wt71**2)"
)


def simulate_cohort(n=200, seed=0):
    """Simulate one decision, with an integer column `k` and a text column `g`."""
    rng = np.random.default_rng(seed)
    x, k = rng.normal(size=n), rng.integers(20, 90, n)
    g = rng.choice(["north", "south", "west"], n)
    a = (rng.random(n) < expit(0.6 * x + 0.4 * (g == "west"))).astype(int)
    y = x + a * (1 + x) + k / 50 + (g == "south") + rng.normal(size=n)
    return pd.DataFrame({"x": x, "k": k, "g": g, "a": a, "y": y, "z": rng.random(n)})


def simulate_visits(n=150, steps=3, seed=0, uneven=False):
    """Simulate long data. With `uneven`, episode lengths vary."""
    rng = np.random.default_rng(seed)
    x, frames = rng.normal(size=n), []
    for t in range(1, steps + 1):
        a = (rng.random(n) < expit(0.5 * x)).astype(int)
        y = x + a + rng.normal(size=n)
        frames.append(pd.DataFrame({"id": range(n), "t": t, "x": x, "a": a, "y": y}))
        x = 0.5 * x + 0.5 * a + rng.normal(size=n)
    data = pd.concat(frames).sort_values(["id", "t"])
    if uneven:
        data = data[data.t <= rng.integers(1, steps + 1, n)[data.id]]
    return data.reset_index(drop=True)


def pivot_to_wide(data):
    wide = data.pivot(index="id", columns="t")
    wide.columns = [f"{name}{t}" for name, t in wide.columns]
    return wide


def build_model(data, propensity="a ~ x + k + g", outcome="y ~ x + k + g", **keywords):
    return cs.DecisionModel(data, propensity, outcome, **{"repeats": 1, **keywords})


def build_long_model(data, propensity="a ~ x + lag(a)", outcome="y ~ x", **keywords):
    return build_model(data, propensity, outcome, episode="id", time="t", **keywords)


def estimate_value(model, policy, estimator="dr"):
    table = cs.policy_value(model, {"it": policy}, estimator, n_boot=0).tidy()
    return table.estimate.item() if isinstance(estimator, str) else table.estimate


def compute_bounds(model, policy=1):
    """Return the estimate, bounds and interval at Γ = 2, which use every input."""
    result = cs.policy_bounds(
        model, {"it": policy}, gamma=2, confounded=1, n_boot=20, solver="newton"
    )
    columns = ["estimate", "lower", "upper", "ci_lower", "ci_upper"]
    return result.tidy()[columns].to_numpy()[0]


def assert_same(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-9, equal_nan=False)


def get_summary_text(report):
    return normalize_whitespace(report.summary())

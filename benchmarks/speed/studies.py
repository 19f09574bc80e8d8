"""Simulated data sets for the speed benchmarks."""

import numpy as np
import pandas as pd
from scipy.special import expit, softmax

import confsens as cs

COVARIATES = [f"x{j}" for j in range(14)]
TERMS = " + ".join(COVARIATES)


def simulate_single_step(n, actions=2):
    """Fourteen normal covariates, and an effect that varies with two of them."""
    rng = np.random.default_rng(1)
    x = rng.normal(size=(len(COVARIATES), n))
    slopes = rng.normal(scale=0.2, size=(actions, len(x)))
    propensities = softmax(slopes @ x, axis=0)
    a = (propensities.cumsum(axis=0)[:-1] < rng.random(n)).sum(axis=0)
    y = x[:4].sum(axis=0) + (a % 2) * (0.5 + x[0] - (x[1] > 0)) + rng.normal(size=n)
    return pd.DataFrame({**dict(zip(COVARIATES, x, strict=True)), "a": a, "y": y})


def simulate_linear_effect(n):
    """A constant effect and standard normal noise, so the bounds have a closed form."""
    data = simulate_single_step(n)
    noise = np.random.default_rng(4).normal(size=n)
    return data.assign(y=data.x0 + data.x1 + data.a + noise)


def build_single_step_model(data, **options):
    return cs.DecisionModel(data, f"a ~ {TERMS}", f"y ~ {TERMS}", **options)


def simulate_visits(n, steps):
    """Long data with text ids, a continuous state and a categorical covariate."""
    rng = np.random.default_rng(2)
    ids = pd.Series(np.arange(n)).map("p{}".format)
    age, site = rng.normal(size=n), rng.choice(list("abcde"), n)
    severity, frames = rng.normal(size=n), []
    for step in range(steps):
        a = (rng.random(n) < expit(0.5 * severity + 0.2 * age)).astype(int)
        y = 0.5 * a * severity - severity + rng.normal(size=n)
        columns = {"age": age, "site": site, "severity": severity, "a": a, "y": y}
        frames.append(pd.DataFrame({"id": ids, "visit": step, **columns}))
        severity = 0.7 * severity - 0.3 * a + 0.5 * rng.normal(size=n)
    return pd.concat(frames, ignore_index=True)


def build_visits_model(data, is_pooled=False, **options):
    history = "severity + age + site + lag(a, initial=0)"
    outcome = cs.pooled(f"y ~ {history}") if is_pooled else f"y ~ {history}"
    return cs.DecisionModel(
        data, f"a ~ {history}", outcome, episode="id", time="visit", **options
    )


def simulate_discrete_scores(n):
    """Ten features of 32 values, and a noisy score for each of three actions."""
    rng = np.random.default_rng(3)
    features = rng.integers(32, size=(10, n))
    best = np.where(features[0] > 12, features[1] > 20, 2 * (features[2] > 8))
    return features, rng.normal(size=(3, n)) + 0.3 * (best == np.arange(3)[:, None])

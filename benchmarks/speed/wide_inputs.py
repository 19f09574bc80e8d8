"""Jobs with many actions, columns or levels, from the frame to the printed summary."""

from functools import partial

import numpy as np
import pandas as pd
from scipy.special import expit

import confsens as cs
from benchmarks.speed import studies


def count_summary_characters(result):
    return len(str(result.summary()))


def prepare_model_summary(n):
    """`n` decisions, with 20 for each action."""
    rng = np.random.default_rng(5)
    actions = rng.permutation(n) % (n // 20)
    data = pd.DataFrame({"a": actions, "y": rng.normal(size=n)})
    return lambda: count_summary_characters(cs.DecisionModel(data, "a ~ 1", "y ~ 1"))


def prepare_benchmark(n, **options):
    """`n` decisions, with 250 for each action."""
    data = studies.simulate_single_step(n, n // 250)

    def run_job():
        model = studies.build_single_step_model(data)
        result = cs.benchmark_gamma(model, ["x0", "x1", "x2"], **options)
        return count_summary_characters(result)

    return run_job


def prepare_pooled_propensity(n):
    """`n` patients, with about 12 decisions each, 25 actions and 40 features."""
    study = cs.datasets.icu(n, features=40)
    terms = " + ".join(f"x{j}" for j in range(1, 41))

    def run_job():
        model = study.model(
            propensity=cs.pooled(f"action ~ {terms}"), on_no_overlap="extrapolate"
        )
        return count_summary_characters(
            cs.policy_value(model, study.policies["cautious"])
        )

    return run_job


def simulate_levels(n, level_count):
    """Two categorical covariates of `level_count` levels, and a continuous one."""
    rng = np.random.default_rng(6)
    g, h = rng.integers(level_count, size=(2, n))
    x, effects = rng.normal(size=n), rng.normal(size=(3, level_count))
    a = (rng.random(n) < expit(0.5 * x)).astype(int)
    y = x + effects[0, g] + effects[1, h] + a * (1 + effects[2, g]) + rng.normal(size=n)
    return pd.DataFrame({"g": g, "h": h, "x": x, "a": a, "y": y})


def prepare_effect_by_level(n):
    """`n` rows, with 100 for each level."""
    data = simulate_levels(n, n // 100)

    def run_job():
        model = cs.DecisionModel(data, "a ~ x", "y ~ x")
        return count_summary_characters(cs.treatment_effect(model, 1, 0, by="~ C(g)"))

    return run_job


def prepare_two_categorical_terms(n, **options):
    """`n` rows, with 25 for each level of either term."""
    data = simulate_levels(n, n // 25)

    def run_job():
        model = cs.DecisionModel(
            data, "a ~ x", "y ~ x + C(g) + C(h)", on_no_overlap="extrapolate"
        )
        return count_summary_characters(
            cs.policy_bounds(model, cs.always(1), **options)
        )

    return run_job


JOBS = [
    ("Model summary, 1,000 actions", 20_000, prepare_model_summary),
    ("Benchmark of Γ, 20 actions", 5_000, prepare_benchmark),
    (
        "Benchmark of Λ, 20 actions",
        5_000,
        partial(prepare_benchmark, sensitivity_model="marginal"),
    ),
    ("Pooled propensity, 25 actions, 40 features", 20_000, prepare_pooled_propensity),
    ("Effect by 100 levels", 10_000, prepare_effect_by_level),
    ("Bounds, two terms of 400 levels", 10_000, prepare_two_categorical_terms),
    (
        "Marginal bounds, two terms of 400 levels",
        10_000,
        partial(prepare_two_categorical_terms, sensitivity_model="marginal"),
    ),
]

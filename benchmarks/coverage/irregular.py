"""Scenarios with a misspecified model, a positivity violation or sparse subgroups."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import special, stats
from sklearn.linear_model import LinearRegression

import confsens as cs
from benchmarks.coverage.populations import Continuous, Counts
from benchmarks.coverage.scenarios import (
    LINEAR_NORMAL,
    Sampler,
    build_population_scenario,
    build_single_step_scenario,
)
from benchmarks.coverage.study import Scenario, Targets

EXCLUDED_FRACTION, EXCLUDED_RISK, BASE_RISK = 0.004, 0.9, 0.01
POLICY_COUNT = 20


def simulate_quadratic(n: int, rng: np.random.Generator) -> pd.DataFrame:
    """Sample an effect of 1, with a propensity and a mean that are quadratic in x."""
    x = rng.normal(size=n)
    a = (rng.random(n) < special.expit(x**2 - 1)).astype(int)
    return pd.DataFrame({"x": x, "a": a, "y": a + x + x**2 + rng.normal(size=n)})


def simulate_contraindication(n: int, rng: np.random.Generator) -> pd.DataFrame:
    """Sample a treatment that is never given to the few whom it would harm."""
    x, is_excluded = rng.normal(size=n), rng.random(n) < EXCLUDED_FRACTION
    a = (rng.random(n) < special.expit(x / 2)) & ~is_excluded
    y = rng.random(n) < BASE_RISK
    return pd.DataFrame({"x": x, "excluded": is_excluded, "a": 1 * a, "y": 1 * y})


def simulate_subgroup(size: int, rng: np.random.Generator) -> pd.DataFrame:
    """Sample a trial of 400 with an effect of 1, in which `size` rows form a group."""
    x, a = rng.normal(size=400), rng.integers(2, size=400)
    y = a + x + rng.normal(size=400)
    return pd.DataFrame({"x": x, "a": a, "y": y, "group": np.arange(400) < size})


def simulate_baseline_treatment(rng: np.random.Generator) -> pd.DataFrame:
    """Sample 8 person-period rows for each of 500 episodes, with an effect of 2."""
    people = LINEAR_NORMAL.simulate_data(500, rng).assign(id=range(500))
    data = people.loc[people.index.repeat(8)].assign(t=np.tile(range(8), 500))
    return data.assign(y=data.a / 4 + data.x + rng.normal(size=len(data)))


def build_scenario(
    name: str,
    sample_data: Sampler,
    formulas: tuple[Any, Any],
    targets: Targets,
    model_options: dict[str, Any] | None = None,
    **effect_options: Any,
) -> Scenario:
    """Return a scenario for the effect of action 1 against action 0."""

    def run_analysis(seed: int) -> Any:
        data = sample_data(np.random.default_rng(seed))
        model = cs.DecisionModel(data, *formulas, **(model_options or {}))
        return cs.treatment_effect(model, 1, 0, **effect_options)

    return Scenario(name, run_analysis, lambda: targets)


def build_subgroup_scenario(size: int) -> Scenario:
    return build_scenario(
        f"subgroup of {size} in 400",
        partial(simulate_subgroup, size),
        ("a ~ x", "y ~ x"),
        {"the rest": 1.0, "the subgroup": 1.0},
        by="~ 0 + C(group)",
    )


def build_many_policies_scenario() -> Scenario:
    """Return a scenario of policies that all have the value of observed practice."""
    cutoffs = stats.norm.ppf(np.arange(1, POLICY_COUNT + 1) / (POLICY_COUNT + 1))
    policies: dict[int, Callable[[pd.DataFrame], pd.Series]] = {
        index: lambda rows, cutoff=cutoff, index=index: (
            1 * (rows[f"z{index % 5}"] > cutoff)
        )
        for index, cutoff in enumerate(cutoffs)
    }

    def sample_data(rng: np.random.Generator) -> pd.DataFrame:
        data = LINEAR_NORMAL.simulate_data(500, rng)
        noise = {f"z{index}": rng.normal(size=500) for index in range(5)}
        return data.assign(y=data.x + rng.normal(size=500), **noise)

    scenario = build_single_step_scenario(
        f"{POLICY_COUNT} useless policies, n = 500",
        sample_data,
        lambda model: cs.compare_policies(model, policies, gamma=1),
        lambda: {"all, by the joint limits": 0.0},
    )
    return replace(scenario, is_joint=True)


SCENARIOS = [
    build_scenario(
        "wrong propensity, right outcome model, n = 2,000",
        partial(simulate_quadratic, 2000),
        ("a ~ x", "y ~ x + I(x**2)"),
        {"ATE": 1.0},
    ),
    build_scenario(
        "the same with a scikit-learn outcome model",
        partial(simulate_quadratic, 2000),
        ("a ~ x", cs.sklearn("y ~ x + I(x**2)", LinearRegression())),
        {"ATE": 1.0},
    ),
    build_scenario(
        "right propensity, wrong outcome model, n = 2,000",
        partial(Continuous(curvature=1).simulate_data, 2000),
        ("a ~ x", "y ~ 1"),
        {"ATE": 1.0},
    ),
    build_scenario(
        f"{EXCLUDED_FRACTION:.1%} never treated, n = 20,000",
        partial(simulate_contraindication, 20_000),
        ("a ~ x + excluded", "y ~ x + excluded"),
        {"ATE": EXCLUDED_FRACTION * (EXCLUDED_RISK - BASE_RISK)},
    ),
    build_population_scenario("Poisson counts", Counts(), 5000, 3),
    build_population_scenario(
        "lognormal with sigma = 2", Continuous(stats.lognorm(2.0)), 1000, 1, 3
    ),
    *map(build_subgroup_scenario, (1, 6, 20)),
    build_many_policies_scenario(),
    build_scenario(
        "baseline treatment on 8 rows each, n = 500",
        simulate_baseline_treatment,
        ("a ~ x", "y ~ x"),
        {"ATE": 2.0},
        {"episode": "id", "time": "t"},
    ),
]

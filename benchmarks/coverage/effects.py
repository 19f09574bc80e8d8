"""Scenarios for ratios, target populations, subgroups and pooled imputations."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import special, stats

import confsens as cs
from benchmarks.coverage.irregular import build_scenario, simulate_subgroup
from benchmarks.coverage.study import Scenario
from confsens.api.imputations import pool_imputations
from confsens.arrays import FloatArray

_NODES = stats.norm.ppf((np.arange(20_000) + 0.5) / 20_000)
_FORMULAS, _ONE_SPLIT = ("a ~ x", "y ~ x"), {"repeats": 1}


def compute_risk(intercept: float, x: FloatArray, a: Any) -> FloatArray:
    return special.expit(intercept + 0.7 * a + x / 2)


def simulate_events(intercept: float, rng: np.random.Generator) -> pd.DataFrame:
    x = rng.normal(size=400)
    a = 1 * (rng.random(400) < special.expit(x / 2))
    y = 1 * (rng.random(400) < compute_risk(intercept, x, a))
    return pd.DataFrame({"x": x, "a": a, "y": y})


def simulate_modified_effect(rng: np.random.Generator) -> pd.DataFrame:
    """Sample poor overlap, with an effect that varies with the propensity."""
    x = rng.normal(size=500)
    a = 1 * (rng.random(500) < special.expit(1.5 * x - 1))
    return pd.DataFrame({"x": x, "a": a, "y": x + a * 2 * x + rng.normal(size=500)})


def simulate_level_confounding(rng: np.random.Generator) -> pd.DataFrame:
    """Sample an effect of 1, which `x` confounds in one level and `z` in the other."""
    (x, z), group = rng.normal(size=(2, 1000)), rng.integers(2, size=1000)
    confounder = np.where(group, x, z)
    a = 1 * (rng.random(1000) < special.expit(confounder / 2))
    y = a + confounder + rng.normal(size=1000)
    return pd.DataFrame({"x": x, "z": z, "group": group, "a": a, "y": y})


def build_ratio_scenario(
    intercept: float, scale: str, target: str, gamma: float
) -> Scenario:
    """Return a scenario whose targets are the sharp bounds in Rosenbaum's model."""
    propensity = special.expit(_NODES / 2)
    treated, controls = propensity, (1 - propensity) * (target == "all")
    shifts = np.log(gamma) * np.array([[-1], [1]])
    first, second = (
        (
            compute_risk(intercept, _NODES, a) @ own
            + compute_risk(intercept + shift, _NODES, a) @ other
        )
        / np.sum(own + other)
        for a, own, other, shift in (
            (1, treated, controls, shifts),
            (0, controls, treated, -shifts),
        )
    )
    bounds = first / second * ((1 - second) / (1 - first)) ** (scale == "odds_ratio")
    return build_scenario(
        f"{scale}, target {target}, risk {special.expit(intercept):.0%}, n = 400",
        partial(simulate_events, intercept),
        _FORMULAS,
        {f"gamma = {gamma:g}": bounds},
        _ONE_SPLIT,
        scale=scale,
        target=target,
        gamma=gamma,
    )


def build_population_scenario(target: str, trim: Any = None) -> Scenario:
    propensity = special.expit(1.5 * _NODES - 1)
    weights = {
        "all": np.ones(len(_NODES)),
        "treated": propensity,
        "overlap": propensity * (1 - propensity),
    }[target]
    if trim is not None:
        weights = weights * (propensity >= trim[0]) * (propensity <= trim[1])
    return build_scenario(
        f"target {target}, trim {trim}, n = 500",
        simulate_modified_effect,
        _FORMULAS,
        {"effect": np.average(2 * _NODES, weights=weights)},
        _ONE_SPLIT,
        target=target,
        trim=trim,
    )


def analyse_imputations(seed: int) -> Any:
    """Impute 40% of the outcomes five times, from their posterior distribution."""
    rng, results = np.random.default_rng(seed), []
    data = simulate_subgroup(0, rng)
    design, is_known = np.c_[np.ones(400), data.a, data.x], rng.random(400) < 0.6
    fit, (residual_sum,), *_ = np.linalg.lstsq(design[is_known], data.y[is_known])
    covariance = np.linalg.inv(design[is_known].T @ design[is_known])
    for _ in range(5):
        variance = residual_sum / rng.chisquare(is_known.sum() - 3)
        means = design @ rng.multivariate_normal(fit, variance * covariance)
        y = np.where(is_known, data.y, rng.normal(means, np.sqrt(variance)))
        model = cs.DecisionModel(data.assign(y=y), *_FORMULAS, folds=1)
        results.append(cs.treatment_effect(model, 1, 0))
    return pool_imputations(results)


SCENARIOS = [
    build_ratio_scenario(-4.0, "ratio", "all", 1),
    build_ratio_scenario(-2.0, "ratio", "treated", 2),
    build_ratio_scenario(-0.5, "odds_ratio", "all", 2),
    build_population_scenario("overlap"),
    build_population_scenario("all", (0.1, 0.9)),
    build_scenario(
        "subgroups= with a level of 12 in 400",
        partial(simulate_subgroup, 12),
        _FORMULAS,
        {"the rest": 1.0, "the subgroup": 1.0},
        _ONE_SPLIT,
        subgroups="group",
    ),
    *(
        build_scenario(
            f"subgroups= with a confounder for each level, {estimator}, n = 1,000",
            simulate_level_confounding,
            ("a ~ x + z + group", "y ~ x + z + group"),
            {"level 0": 1.0, "level 1": 1.0},
            _ONE_SPLIT,
            subgroups="group",
            estimator=estimator,
        )
        for estimator in ("dr", "wis", "regression")
    ),
    build_scenario(
        "target control, n = 400",
        partial(simulate_subgroup, 0),
        _FORMULAS,
        {"ATC": 1.0},
        _ONE_SPLIT,
        target="control",
    ),
    Scenario("5 imputations, n = 400", analyse_imputations, lambda: {"ATE": 1.0}),
]

"""Scenarios for risk curves. Each row is an error from the population's own value."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

import confsens as cs
from benchmarks.coverage.event_populations import Cohort, Registry, Visits
from benchmarks.coverage.study import Scenario

POLICIES = {0: cs.always(0), 1: cs.always(1)}
POSITIONS = {"early": 0.1, "midway": 0.5, "last time": 1.0}


@dataclass(frozen=True)
class CurveErrors:
    """A stand-in for a result, whose bounds and limits are centred on their targets."""

    table: pd.DataFrame
    diagnostics: Any

    def tidy(self):
        return self.table


def build_event_model(population, data, predictors="x", is_pooled=False, **options):
    if isinstance(population, Registry):
        return population.build_model(data, **options)
    if isinstance(population, Cohort):
        outcome = f"Surv(time, status == 1) ~ {predictors}"
        return cs.DecisionModel(
            data, "a ~ x", outcome, competing="status == 2", **options
        )
    return cs.DecisionModel(
        data,
        "a ~ severity",
        cs.pooled("event ~ severity") if is_pooled else "event ~ severity",
        episode="id",
        time="t",
        returns="event",
        competing="competing",
        censoring=("" if population.is_lost_after else "lost") + " ~ severity + a",
        **options,
    )


def compute_population_bounds(population, table, options):
    """Return the lower and the upper bound for each row of `tidy()`."""
    settings = {
        "model": options.get("sensitivity_model", "rosenbaum"),
        "is_direct": options.get("competing_effect") == "direct",
    }
    bounds = np.empty((2, len(table)))
    for (action, gamma), rows in table.groupby(["policy", "gamma"]):
        for bound, side in zip(bounds, (-1, 1), strict=True):
            risk = population.compute_risk(action, rows.time, gamma, side, **settings)
            if "baseline" in options:
                other = population.compute_risk(0, rows.time, gamma, -side, **settings)
                risk = risk / other if options.get("scale") == "ratio" else risk - other
            bound[rows.index] = risk
    return bounds


def build_scenario(
    name,
    population,
    n,
    gamma=(1, 2),
    model_options=None,
    build_model=build_event_model,
    **options,
):
    """Check action 1's curve at three times, and the band for all curves and times."""

    def run_analysis(seed):
        data = population.simulate_data(n, np.random.default_rng(seed))
        model = build_model(population, data, **(model_options or {}))
        result = cs.estimate_risk(
            model, POLICIES, gamma=gamma, confounded="all", **options
        )
        table = result.tidy()
        bounds = compute_population_bounds(population, table, options)
        for side, bound in zip(("lower", "upper"), bounds, strict=True):
            for column in (side, f"ci_{side}", f"joint_ci_{side}"):
                table[column] -= bound
        rows = []
        for _, curves in table.groupby("gamma"):
            curve = curves[curves.policy == 1]
            rows += [curve.iloc[int(x * (len(curve) - 1))] for x in POSITIONS.values()]
            rows.append(rows[-1].copy())
            rows[-1]["ci_lower"] = curves.joint_ci_lower.max()
            rows[-1]["ci_upper"] = curves.joint_ci_upper.min()
        return CurveErrors(pd.DataFrame(rows), result.diagnostics)

    labels = [f"Gamma = {g}, {x}" for g in gamma for x in (*POSITIONS, "band")]
    return Scenario(
        f"{name}, n = {n:,}", run_analysis, lambda: dict.fromkeys(labels, 0.0)
    )


ONE_SPLIT = {"repeats": 1}
CROSSING = Registry(6, event_log_odds=-3, has_crossing=True)
SCENARIOS = [
    build_scenario("Surv", Cohort(), 500),
    build_scenario("Surv, marginal", Cohort(), 500, [2], sensitivity_model="marginal"),
    build_scenario("Surv, yearly ties", Cohort(interval=1), 2000),
    build_scenario("Surv, rare event", Cohort(0.5, event_rate=0.005), 500),
    build_scenario("Surv, direct effect", Cohort(), 500, competing_effect="direct"),
    build_scenario("Surv, difference", Cohort(0.25), 500, baseline=0),
    build_scenario("Surv, ratio", Cohort(0.25), 500, baseline=0, scale="ratio"),
    build_scenario("Surv, wis", Cohort(), 500, [1], estimator="wis"),
    build_scenario("Surv, regression", Cohort(0.25), 500, [1], estimator="regression"),
    build_scenario(
        "Surv, wrong weights",
        Cohort(0.25, propensity_curvature=0.6, censoring_curvature=0.4),
        2000,
        [1],
    ),
    build_scenario("Surv, wrong hazard", Cohort(0.25, event_curvature=0.5), 2000),
    build_scenario(
        "Surv, no outcome covariates", Cohort(0.25), 2000, [1], {"predictors": "1"}
    ),
    build_scenario("4 steps", Visits(), 1000, model_options=ONE_SPLIT),
    build_scenario(
        "4 steps, marginal",
        Visits(),
        1000,
        [2],
        ONE_SPLIT,
        sensitivity_model="marginal",
    ),
    build_scenario(
        "4 steps, direct effect, no censoring column",
        Visits(is_lost_after=True),
        1000,
        [1],
        ONE_SPLIT,
        competing_effect="direct",
    ),
    build_scenario(
        "4 steps, pooled",
        Visits(is_lost_after=True),
        1000,
        model_options={"is_pooled": True, **ONE_SPLIT},
    ),
    build_scenario("6 crossing steps", CROSSING, 4000, [1], ONE_SPLIT),
    build_scenario(
        "6 crossing steps, wrong weights",
        CROSSING,
        4000,
        [1],
        {"weights": "1", **ONE_SPLIT},
    ),
    build_scenario(
        "6 crossing steps, wrong outcome",
        CROSSING,
        4000,
        [1],
        {"outcome": "sex + score", **ONE_SPLIT},
    ),
    build_scenario("4 steps, wis", Visits(), 1000, [1], estimator="wis"),
]

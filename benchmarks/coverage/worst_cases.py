"""Scenarios for drop-out, memoryless confounders, and contrasts with cancellation."""

from typing import Any

import numpy as np

import confsens as cs
from benchmarks.coverage import autoregression, drop_out
from benchmarks.coverage.study import Scenario

_ARMS = {"control": cs.always(0), "treated": cs.always(1)}
_SYMBOLS = {"rosenbaum": "Γ", "marginal": "Λ"}


def build_missing_scenario(n: int, model: str) -> Scenario:
    def run_analysis(seed: int) -> Any:
        data = drop_out.simulate_missing_outcomes(n, np.random.default_rng(seed))
        options = {"gamma": 3, "confounded": "censoring", "sensitivity_model": model}
        return cs.treatment_effect(drop_out.build_missing_model(data), 1, 0, **options)

    return Scenario(
        f"missing outcomes, n = {n:,}",
        run_analysis,
        lambda: {f"{_SYMBOLS[model]} = 3": drop_out.compute_missing_bounds(model, 3)},
    )


def build_trial_scenario(n: int, model: str) -> Scenario:
    def run_analysis(seed: int) -> Any:
        data = drop_out.simulate_trial(n, np.random.default_rng(seed))
        trial = drop_out.build_trial_model(data)
        return cs.estimate_risk(
            trial, _ARMS, 1.5, "control", 3, "censoring", sensitivity_model=model
        )

    def compute_targets() -> dict[str, Any]:
        control, treated = (
            drop_out.compute_risk_bounds(a, 1.5, model, 3) for a in (0, 1)
        )
        return {f"{_SYMBOLS[model]} = 3": treated - control[::-1]}

    return Scenario(f"`Surv` with drop-out, n = {n:,}", run_analysis, compute_targets)


def build_steps_scenario(n: int, step_count: int) -> Scenario:
    def run_analysis(seed: int) -> Any:
        data = autoregression.simulate_data(n, step_count, np.random.default_rng(seed))
        model = autoregression.build_drop_out_model(data)
        return cs.policy_bounds(
            model, cs.observed(), 3, "censoring", sensitivity_model="marginal"
        )

    return Scenario(
        f"drop-out over {step_count} steps, n = {n:,}",
        run_analysis,
        lambda: {"Λ = 3": autoregression.compute_persistent_bounds(step_count, 3)},
        datasets=200,
    )


def build_memoryless_scenario(n: int, model: str, estimator: str) -> Scenario:
    def run_analysis(seed: int) -> Any:
        data = autoregression.simulate_data(n, 20, np.random.default_rng(seed))
        return cs.policy_bounds(
            autoregression.build_model(data),
            cs.always(1),
            3,
            "all",
            sensitivity_model=model,
            estimator=estimator,
            confounder_type="memoryless",
        )

    label = f"{_SYMBOLS[model]} = 3"
    return Scenario(
        f"memoryless, 20 steps, `{estimator}`, n = {n:,}",
        run_analysis,
        lambda: {label: autoregression.compute_memoryless_bounds(20, model, 3)},
        datasets=100 if (model, estimator) == ("marginal", "dr") else 200,
    )


def build_contrast_scenario(n: int, kind: str) -> Scenario:
    def run_analysis(seed: int) -> Any:
        data = autoregression.simulate_data(n, 4, np.random.default_rng(seed))
        return cs.compare_policies(
            autoregression.build_model(data),
            cs.rule("(t == 3) & (x > 0)", 0, 1),
            cs.always(1),
            2,
            "all",
            sensitivity_model="marginal",
            confounder_type=kind,
        )

    bounds = autoregression.compute_contrast_bounds(4, 2, kind == "memoryless")
    return Scenario(
        f"cancellation, 4 steps, {kind}, n = {n:,}",
        run_analysis,
        lambda: {"Λ = 2": bounds},
        datasets=100,
    )


SCENARIOS = [
    build_missing_scenario(300, "rosenbaum"),
    build_missing_scenario(2000, "marginal"),
    build_trial_scenario(300, "rosenbaum"),
    build_trial_scenario(2000, "marginal"),
    build_steps_scenario(3000, 4),
    build_memoryless_scenario(2000, "rosenbaum", "dr"),
    build_memoryless_scenario(2000, "marginal", "dr"),
    build_memoryless_scenario(2000, "rosenbaum", "regression"),
    build_memoryless_scenario(500, "marginal", "regression"),
    build_contrast_scenario(6000, "persistent"),
    build_contrast_scenario(6000, "memoryless"),
]

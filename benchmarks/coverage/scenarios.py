"""The scenarios of the coverage study, by table. All use the public API."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

import confsens as cs
from benchmarks.coverage import chain, markov, populations
from benchmarks.coverage.populations import LOGNORMAL, Binary, Continuous, Population
from benchmarks.coverage.study import Scenario, Targets

type Sampler = Callable[[np.random.Generator], pd.DataFrame]

LINEAR_NORMAL = Continuous()
ALWAYS_TREAT = cs.always(1)


def build_simulator_scenario(
    name: str,
    simulate: Callable[..., Any],
    n: int,
    policies: Sequence[str],
    confounded: int | str,
    gamma: float = 2,
    **overrides: Any,
) -> Scenario:
    """Return a scenario that analyses a `cs.datasets` simulator at its true Γ."""

    def run_analysis(seed: int) -> Any:
        study = simulate(n, confounding=gamma, seed=seed)
        selected_policies = {policy: study.policies[policy] for policy in policies}
        return cs.policy_bounds(
            study.model(**overrides), selected_policies, gamma, confounded
        )

    def compute_targets() -> Targets:
        study = simulate(1, confounding=gamma)
        return {policy: study.true_value(policy) for policy in policies}

    return Scenario(f"{name}, n = {n:,}", run_analysis, compute_targets)


def build_compounding_scenario(steps: int) -> Scenario:
    return build_simulator_scenario(
        f"0/1 outcome, {steps} steps all confounded",
        partial(cs.datasets.compounding, steps=steps),
        2000,
        ["always"],
        "all",
        gamma=4,
    )


def build_worst_case_scenario(step: int, n: int = 1000, gamma: float = 3) -> Scenario:
    """Return a scenario whose population lower bound equals the true value."""

    def run_analysis(seed: int) -> Any:
        data = chain.simulate_episodes(n, np.random.default_rng(seed), step, gamma)
        return cs.policy_bounds(chain.build_model(data), ALWAYS_TREAT, gamma, step)

    return Scenario(
        f"three steps, worst case at step {step}, n = {n:,}",
        run_analysis,
        lambda: {f"bounds, Gamma = {gamma}": chain.compute_bounds([step], gamma)},
    )


def build_multistep_scenario(
    steps: list[int], n: int = 2000, gamma: float = 2
) -> Scenario:
    """Return a scenario with several confounded steps."""

    def run_analysis(seed: int) -> Any:
        model = chain.build_model(
            chain.simulate_episodes(n, np.random.default_rng(seed))
        )
        return cs.policy_bounds(model, ALWAYS_TREAT, gamma, steps)

    return Scenario(
        f"steps {steps} confounded, n = {n:,}",
        run_analysis,
        lambda: {f"bounds, Gamma = {gamma}": chain.compute_bounds(steps, gamma)},
    )


def build_markov_scenario(
    name: str, steps: int, outcome: str, n: int = 1000
) -> Scenario:
    """Return a scenario with every step confounded, under the model `name`."""
    chain, strength = markov.Chain(steps, outcome), 3 if name == "rosenbaum" else 2
    # The default of 5 splits would take hours.
    settings = {"repeats": 1} if steps > 1 else {}

    def run_analysis(seed: int) -> Any:
        model = chain.build_model(
            chain.simulate_data(n, np.random.default_rng(seed)), **settings
        )
        return cs.policy_bounds(
            model, ALWAYS_TREAT, strength, "all", sensitivity_model=name
        )

    return Scenario(
        f"{name}, T = {steps}",
        run_analysis,
        lambda: {outcome: chain.compute_bounds(name, strength)},
    )


def build_single_step_scenario(
    name: str,
    sample_data: Sampler,
    analysis: Callable[[cs.DecisionModel], Any],
    compute_targets: Callable[[], Targets],
    **arguments: Any,
) -> Scenario:
    def run_analysis(seed: int) -> Any:
        data = sample_data(np.random.default_rng(seed))
        return analysis(cs.DecisionModel(data, "a ~ x", "y ~ x", **arguments))

    return Scenario(name, run_analysis, compute_targets)


def build_always_treat_scenario(
    name: str,
    sample_data: Sampler,
    gammas: Sequence[float] = (1, 2),
    population: Population = LINEAR_NORMAL,
    **arguments: Any,
) -> Scenario:
    """Return a scenario for the bounds on always treating."""
    return build_single_step_scenario(
        name,
        sample_data,
        lambda model: cs.policy_bounds(model, ALWAYS_TREAT, gammas),
        lambda: {
            f"bounds, Gamma = {g}": population.compute_bounds(1, g) for g in gammas
        },
        **arguments,
    )


def build_population_scenario(
    name: str, population: Population, n: int, *gammas: float
) -> Scenario:
    sample_data = partial(population.simulate_data, n)
    return build_always_treat_scenario(
        f"{name}, n = {n:,}", sample_data, gammas, population
    )


def build_cluster_scenario(
    name: str, sizes: Any, cluster: str | None = "site", by_site: bool = False
) -> Scenario:
    sample_data = partial(
        populations.simulate_clustered, np.round(sizes).astype(int), by_site
    )
    return build_always_treat_scenario(name, sample_data, cluster=cluster)


def build_effect_scenario(
    name: str, population: Population, n: int, gamma: float, target: str = "all"
) -> Scenario:
    compute_true_bounds = (
        population.compute_ate_bounds
        if target == "all"
        else population.compute_att_bounds
    )
    return build_single_step_scenario(
        f"{name}, n = {n:,}",
        partial(population.simulate_data, n),
        lambda model: cs.treatment_effect(model, 1, 0, target, gamma=[1, gamma]),
        lambda: {f"bounds, Gamma = {g}": compute_true_bounds(g) for g in (1, gamma)},
    )


def build_estimator_scenario(n: int = 200, **options: Any) -> Scenario:
    names = ["dr", "ipw", "wis", "regression"]
    return build_single_step_scenario(
        f"policy_value, n = {n:,}",
        partial(LINEAR_NORMAL.simulate_data, n),
        lambda model: cs.policy_value(model, ALWAYS_TREAT, names, **options),
        lambda: dict.fromkeys(names, LINEAR_NORMAL.compute_bounds(1, 1)),
    )


def build_published_bounds_scenario(n: int = 200, gamma: float = 2) -> Scenario:
    """With one step "namkoong" is sharp; with y > 0 "naive" scales the value by Γ."""
    population, names = Continuous(intercept=10), ["namkoong", "naive"]
    return build_single_step_scenario(
        f"Gamma = {gamma}, n = {n:,}",
        partial(population.simulate_data, n),
        lambda model: cs.policy_bounds(model, ALWAYS_TREAT, gamma, bound=names),
        lambda: {
            "namkoong": population.compute_bounds(1, gamma),
            "naive": population.compute_bounds(1, 1) * [1 / gamma, gamma],
        },
    )


TABLES: dict[str, list[Scenario]] = {
    "main": [
        build_simulator_scenario(
            "sepsis", cs.datasets.sepsis, 10_000, ["with", "without"], 1
        ),
        build_simulator_scenario(
            "autism", cs.datasets.autism, 300, ["adaptive", "aac"], 2
        ),
        build_simulator_scenario(
            "autism", cs.datasets.autism, 5000, ["adaptive", "aac"], 2
        ),
        *map(build_worst_case_scenario, chain.STEPS),
        build_multistep_scenario([1, 2, 3]),
    ],
    "hard": [
        build_population_scenario("1% events", Binary(-5.2), 200, 1, 10),
        build_population_scenario("3% events", Binary(-4), 200, 1, 3),
        build_population_scenario("3% events", Binary(-4), 1000, 1, 3),
        build_effect_scenario("3% events, ATE", Binary(-4), 500, 3),
        build_population_scenario("lognormal", Continuous(LOGNORMAL), 100, 1, 3, 20),
        build_population_scenario("lognormal", Continuous(LOGNORMAL), 1000, 1, 3, 20),
        build_population_scenario("lognormal", Continuous(LOGNORMAL), 1000, 100),
        build_population_scenario(
            "quadratic mean, linear formula", Continuous(curvature=1), 2000, 2, 10
        ),
        build_population_scenario(
            "heteroscedastic noise", Continuous(heteroscedasticity=0.5), 2000, 2, 10
        ),
        build_simulator_scenario(
            "sepsis, saturated propensity",
            cs.datasets.sepsis,
            2000,
            ["with", "without"],
            1,
            propensity="action ~ C(state)",
            on_no_overlap="extrapolate",
        ),
        build_compounding_scenario(steps=4),
        build_compounding_scenario(steps=8),
    ],
    "clusters": [
        # Distinguishing 95% from 93% coverage requires more data sets.
        replace(build_cluster_scenario("50 sites of 20", [20] * 50), datasets=2000),
        build_cluster_scenario(
            "50 sites of 20, without cluster=", [20] * 50, cluster=None
        ),
        build_cluster_scenario("10 sites of 50", [50] * 10),
        build_cluster_scenario("30 sites of 2 to 200", np.geomspace(2, 200, 30)),
        build_cluster_scenario("one site of 300 and 30 of 10", [300] + [10] * 30),
        build_cluster_scenario(
            "30 sites of 20, treated by site", [20] * 30, by_site=True
        ),
    ],
    "analyses": [
        build_population_scenario("normal", LINEAR_NORMAL, 100, 1, 3),
        build_effect_scenario("ATE", LINEAR_NORMAL, 500, 2),
        build_effect_scenario("ATT", LINEAR_NORMAL, 500, 2, "treated"),
        build_single_step_scenario(
            "treating against practice, n = 500",
            partial(LINEAR_NORMAL.simulate_data, 500),
            lambda model: cs.compare_policies(model, ALWAYS_TREAT, gamma=2),
            lambda: {
                "bounds, Gamma = 2": LINEAR_NORMAL.compute_bounds(1, 2)
                - LINEAR_NORMAL.compute_observed_mean()
            },
        ),
        build_single_step_scenario(
            "effect by x, n = 500",
            partial(LINEAR_NORMAL.simulate_data, 500),
            lambda model: cs.treatment_effect(model, 1, 0, by="~ x"),
            lambda: {"intercept": 1.0, "slope": 0.5},
        ),
        build_always_treat_scenario(
            "weights, n = 500", partial(populations.simulate_weighted, 500), weights="w"
        ),
        build_always_treat_scenario(
            "censoring, n = 500",
            partial(populations.simulate_censored, 500),
            censoring="lost ~ x",
        ),
        build_estimator_scenario(),
        build_published_bounds_scenario(),
    ],
    "models": [
        build_markov_scenario(name, steps, outcome)
        for name in ("marginal", "rosenbaum")
        for steps in (1, 5, 20)
        for outcome in ("continuous", "count", "0/1")
    ],
}

"""Long horizons in a tabular problem, with values by dynamic programming."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

import confsens as cs
from benchmarks.coverage.markov import TRANSITIONS, sample_rows
from benchmarks.coverage.study import Scenario
from confsens.arrays import FloatArray

ESTIMATORS = ["pdis", "wpdis", "wdr"]
BEHAVIOR = np.array([0.4, 0.5, 0.6])  # the probability of action 1 in each state
MEAN_REWARDS = np.array([[0.0, 0.5, 1.0], [0.25, 0.75, 1.25]])  # by action and state
END_PROBABILITIES = np.array([0.02, 0.01, 0.0])  # after a decision in each state
DISCOUNT = 0.99


@dataclass(frozen=True)
class Problem:
    """The target policy takes action 1 with the behaviour's probability + `shift`."""

    steps: int
    shift: float
    episode_count: int

    def simulate_data(self, rng: np.random.Generator) -> pd.DataFrame:
        episodes, blocks = np.arange(self.episode_count), []
        states = rng.integers(3, size=self.episode_count)
        for t in range(self.steps):
            actions = 1 * (rng.random(len(states)) < BEHAVIOR[states])
            rewards = rng.normal(MEAN_REWARDS[actions, states], 0.5)
            blocks.append((episodes, np.full(len(states), t), states, actions, rewards))
            is_running = rng.random(len(states)) >= END_PROBABILITIES[states]
            states = sample_rows(TRANSITIONS, actions, states, rng)[is_running]
            episodes = episodes[is_running]
        columns = map(np.concatenate, zip(*blocks, strict=True))
        data = pd.DataFrame(dict(zip(["id", "t", "s", "a", "r"], columns, strict=True)))
        behavior = BEHAVIOR[data.s]
        return data.assign(
            p=np.where(data.a, behavior, 1 - behavior),
            target_0=1 - behavior - self.shift,
            target_1=behavior + self.shift,
        )

    def compute_value(self, probabilities: FloatArray) -> float:
        """Return the value of taking action 1 with `probabilities` by state."""
        values = np.zeros(3)
        for _ in range(self.steps):
            q = MEAN_REWARDS + DISCOUNT * (1 - END_PROBABILITIES) * (
                TRANSITIONS @ values
            )
            values = (1 - probabilities) * q[0] + probabilities * q[1]
        return float(values.mean())


def build_scenario(
    problem: Problem, is_logged: bool, is_contrast: bool, pooled: tuple[str, ...] = ()
) -> Scenario:
    """Return the target's value, or its contrast with observed practice.

    `pooled` names the estimators to run on a pooled outcome model instead.
    """
    estimators = list(pooled or ESTIMATORS)

    def run_analysis(seed: int) -> Any:
        model = cs.DecisionModel(
            problem.simulate_data(np.random.default_rng(seed)),
            cs.logged("a", "p") if is_logged else cs.pooled("a ~ C(s)"),
            cs.pooled("r ~ C(s)") if pooled else "r ~ C(s)",
            episode="id",
            time="t",
            returns="sum",
            discount=DISCOUNT,
            terminal=True,
            # The default of 5 splits of 5 folds would take several times as long.
            folds=2,
            repeats=1,
        )
        policy = cs.stochastic({0: "target_0", 1: "target_1"})
        analyse = cs.compare_policies if is_contrast else cs.policy_value
        return analyse(model, policy, estimator=estimators)

    value = problem.compute_value(BEHAVIOR + problem.shift)
    value -= is_contrast * problem.compute_value(BEHAVIOR)
    return Scenario(
        f"T = {problem.steps}, shift {problem.shift}, n = {problem.episode_count},"
        f" {'logged' if is_logged else 'fitted'},"
        f" {'contrast' if is_contrast else 'value'}{', pooled' * bool(pooled)}",
        run_analysis,
        lambda: dict.fromkeys(estimators, value),
    )


def build_absent_weight_scenario(
    episode_count: int = 1000, steps: int = 20
) -> Scenario:
    """Return `always(1)` after coin flips, so that no long episode follows it."""
    estimators, survival = ["ipw", "wis", "pdis", "wpdis"], 0.85

    def run_analysis(seed: int) -> Any:
        rng = np.random.default_rng(seed)
        lengths = rng.geometric(1 - survival, episode_count).clip(max=steps)
        data = pd.DataFrame({"id": np.repeat(range(episode_count), lengths), "p": 0.5})
        data["t"] = data.groupby("id").cumcount()
        data["a"] = rng.integers(2, size=len(data))
        data["r"] = rng.normal(data.a)
        model = cs.DecisionModel(
            data, cs.logged("a", "p"), "r ~ 1", episode="id", time="t", terminal=True
        )
        return cs.policy_value(model, cs.always(1), estimators)

    value = (1 - survival**steps) / (1 - survival)
    return Scenario(
        f"T = {steps}, absent weight, n = {episode_count}",
        run_analysis,
        lambda: dict.fromkeys(estimators, value),
    )


SHORT, LONG, LONG_SKEWED = (
    Problem(5, 0.3, 300),
    Problem(50, 0.08, 300),
    Problem(50, 0.2, 300),
)
SCENARIOS = [
    build_scenario(SHORT, is_logged=False, is_contrast=False),
    build_scenario(SHORT, is_logged=True, is_contrast=True),
    build_scenario(LONG, is_logged=False, is_contrast=True),
    build_scenario(LONG_SKEWED, is_logged=True, is_contrast=False),
    build_scenario(SHORT, False, True, ("regression", "dr", "wdr")),
    build_scenario(LONG_SKEWED, True, False, ("regression",)),
    build_absent_weight_scenario(),
]

"""A grid of well-behaved designs, on which an interval should waste no width.

x₁ and z₁ are standard normal, each propensity is expit(0.4 (x₁ + z)), and the next z is
a/2 plus standard normal noise. The outcome's index is 0.7 x₁ + 0.3 z + 0.45 a, at the
last step. The other covariates are noise, and only the first step is confounded.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

import confsens as cs
from benchmarks.coverage.populations import NORMAL, compute_worst_case_mean
from benchmarks.coverage.study import Scenario
from confsens.arrays import FloatArray

GAMMAS = (1, 2)
_NODES, _WEIGHTS = special.roots_hermitenorm(30)
_WEIGHTS = _WEIGHTS / _WEIGHTS.sum()


def compute_propensity(x: FloatArray, z: FloatArray) -> FloatArray:
    return special.expit(0.4 * (x + z))


def compute_index(x: FloatArray, z: FloatArray, a: Any) -> FloatArray:
    return 0.7 * x + 0.3 * z + 0.45 * a


@dataclass(frozen=True)
class Design:
    """The effect of always treating against never, with `covariate_count` terms."""

    outcome: str
    steps: int
    covariate_count: int
    n: int

    def simulate_data(self, rng: np.random.Generator) -> pd.DataFrame:
        names = [f"x{j}" for j in range(1, self.covariate_count)]
        data = dict(zip(names, rng.normal(size=(len(names), self.n)), strict=True))
        a = z = np.zeros(self.n)
        for t in range(1, self.steps + 1):
            z = a / 2 + rng.normal(size=self.n)
            a = 1 * (rng.random(self.n) < compute_propensity(data["x1"], z))
            data |= {f"z{t}": z, f"a{t}": a}
        index = compute_index(data["x1"], z, a)
        if self.outcome == "normal":
            return pd.DataFrame({**data, "y": index + rng.normal(size=self.n)})
        return pd.DataFrame({**data, "y": rng.binomial(1, special.expit(index))})

    def build_model(self, seed: int, /, **options: Any) -> cs.DecisionModel:
        terms = " + ".join(f"x{j}" for j in range(1, self.covariate_count))
        steps = range(1, self.steps + 1)
        return cs.DecisionModel(
            self.simulate_data(np.random.default_rng(seed)),
            [f"a{t} ~ {terms} + z{t}" for t in steps],
            [f"y ~ {terms} + z{t}" for t in steps],
            **options,
        )

    def run_analysis(self, seed: int) -> Any:
        model, always, never = self.build_model(seed), cs.always(1), cs.always(0)
        return cs.compare_policies(model, always, never, gamma=GAMMAS, confounded=1)

    def compute_targets(self) -> dict[str, FloatArray]:
        return {
            f"Gamma = {g}": self._compute_bounds(1, g)
            - self._compute_bounds(0, g)[::-1]
            for g in GAMMAS
        }

    def compute_control(self, seed: int) -> float:
        """Return the standardised error of the estimate that knows the true models."""
        data = self.simulate_data(np.random.default_rng(seed))
        error = self._compute_oracle_scores(data).mean() - self._true_effect
        return error * np.sqrt(self.n) / self._oracle_spread

    @cached_property
    def _true_effect(self) -> float:
        return self.compute_targets()["Gamma = 1"][0]

    @cached_property
    def _oracle_spread(self) -> float:
        population = replace(self, covariate_count=2, n=1_000_000)
        data = population.simulate_data(np.random.default_rng([0, 1]))
        return self._compute_oracle_scores(data).std()

    def _compute_oracle_scores(self, data: pd.DataFrame) -> FloatArray:
        """Return each episode's efficient score for the effect at Γ = 1."""
        link = special.expit if self.outcome == "0/1" else np.asarray
        x, scores = data.x1.to_numpy(), []
        for a in (1, 0):
            weights = [np.ones(len(x))]
            for t in range(1, self.steps + 1):
                treated = compute_propensity(x, data[f"z{t}"].to_numpy())
                is_follower = data[f"a{t}"].to_numpy() == a
                weights.append(weights[-1] * is_follower / abs(1 - a - treated))
            mean = link(compute_index(x, data[f"z{self.steps}"].to_numpy(), a))
            # The last z depends on the history only through the action before it.
            prior_mean = link(compute_index(x[:, None], a / 2 + _NODES, a)) @ _WEIGHTS
            scores.append(
                prior_mean
                + weights[-2] * (mean - prior_mean)
                + weights[-1] * (data.y.to_numpy() - mean)
            )
        return scores[0] - scores[1]

    def _compute_bounds(self, a: int, gamma: float) -> FloatArray:
        """Return the sharp bounds on the value of always taking `a`."""
        x, z, later_z = np.meshgrid(_NODES, _NODES, a / 2 + _NODES, indexing="ij")
        index = compute_index(x, z if self.steps == 1 else later_z, a)
        gammas = np.array([gamma, 1 / gamma])[:, None, None]
        if self.outcome == "normal":
            mean, scale = index @ _WEIGHTS, np.hypot(1, 0.3 * (self.steps > 1))
            shift = scale * compute_worst_case_mean(NORMAL, gamma)
            worst = np.array([mean + shift, mean - shift])
        else:
            mean = special.expit(index) @ _WEIGHTS
            worst = mean / (mean + gammas * (1 - mean))
        treated = compute_propensity(x, z)[..., 0]
        share = treated if a else 1 - treated
        return (share * mean + (1 - share) * worst) @ _WEIGHTS @ _WEIGHTS


SCENARIOS = [
    Scenario(
        f"{design.outcome}, T = {design.steps}, {design.covariate_count} covariates,"
        f" n = {design.n:,}",
        design.run_analysis,
        design.compute_targets,
        compute_control=design.compute_control,
    )
    for design in (
        Design(*values)
        for values in product(("normal", "0/1"), (1, 3), (2, 15), (200, 2000, 5000))
    )
]

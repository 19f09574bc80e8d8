"""A three-state Markov chain, with its bounds under both models by dynamic programming.

Rewards lie on a lattice, so distributions of the return are arrays. The bounds are for
always treating, with every step confounded. A worst-case confounder attains the
marginal bounds, and none passes Rosenbaum's.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import signal, stats

import confsens as cs
from confsens.arrays import FloatArray

SPACING = 0.02
LATTICE = np.arange(601) * SPACING
STATES = np.arange(3)
# By action, state and next state.
TRANSITIONS = np.array(
    [
        [[0.7, 0.2, 0.1], [0.4, 0.4, 0.2], [0.2, 0.4, 0.4]],
        [[0.5, 0.3, 0.2], [0.2, 0.5, 0.3], [0.1, 0.3, 0.6]],
    ]
)


@dataclass(frozen=True)
class Chain:
    """`outcome` is "continuous" or "count" at every step, or "0/1" at the last."""

    steps: int
    outcome: str

    @cached_property
    def propensities(self) -> FloatArray:
        """The probability of treatment in each state. About 30% are always treated."""
        return np.array([0.2, 0.3, 0.45]) ** (1 / self.steps)

    def get_reward_distributions(self, step: int, action: int) -> FloatArray:
        """Return the (states, lattice) probabilities of the reward."""
        level = 1 + STATES[:, None] / 2 + action / 4
        is_integer = np.arange(len(LATTICE)) % round(1 / SPACING) == 0
        if self.outcome == "continuous":
            masses = stats.gamma.pdf(LATTICE, 2, scale=level / 2)
        elif self.outcome == "count":
            masses = stats.poisson.pmf(LATTICE.round(), level) * is_integer
        else:
            risk = level / 3 * (step == self.steps - 1)
            masses = stats.bernoulli.pmf(LATTICE.round(), risk) * is_integer
        return masses / masses.sum(axis=1, keepdims=True)

    def simulate_data(self, n: int, rng: np.random.Generator) -> pd.DataFrame:
        state, frames = rng.integers(3, size=n), []
        for t in range(self.steps):
            a = 1 * (rng.random(n) < self.propensities[state])
            rewards = np.array([self.get_reward_distributions(t, b) for b in (0, 1)])
            y = LATTICE[sample_rows(rewards, a, state, rng)]
            frames.append(
                pd.DataFrame({"id": range(n), "t": t, "s": state, "a": a, "y": y})
            )
            state = sample_rows(TRANSITIONS, a, state, rng)
        return pd.concat(frames, ignore_index=True)

    def build_model(self, data: pd.DataFrame, **settings: Any) -> cs.DecisionModel:
        return cs.DecisionModel(
            data,
            "a ~ C(s)",
            "y ~ C(s)",
            episode="id",
            time="t",
            returns="sum",
            **settings,
        )

    def compute_bounds(self, model: str, strength: float) -> FloatArray:
        solve = self._solve_marginal if model == "marginal" else self._solve_rosenbaum
        return np.array([solve(strength, sign) for sign in (1, -1)])

    def _solve_marginal(self, strength: float, sign: int) -> float:
        """Tilt the distribution of the return to go, from the last step back."""
        masses, p = np.ones((3, 1)), self.propensities[:, None]
        for t in reversed(range(self.steps)):
            rewards = self.get_reward_distributions(t, 1)
            masses = signal.fftconvolve(rewards, TRANSITIONS[1] @ masses, axes=1)
            cumulative = masses[:, ::sign].cumsum(axis=1)
            tilted = np.minimum(strength * cumulative, 1 - (1 - cumulative) / strength)
            masses = p * masses + (1 - p) * np.diff(tilted, prepend=0)[:, ::sign]
        return float(masses.mean(axis=0) @ np.arange(masses.shape[1]) * SPACING)

    def _solve_rosenbaum(self, gamma: float, sign: int) -> float:
        """Recurse on the worst-case shortfall below each lattice point.

        For the upper bound, each reward r is replaced by the lattice's maximum minus r.
        """
        cutoffs = np.arange(len(LATTICE) * self.steps + 1) * SPACING
        shortfalls, p = np.tile(cutoffs, (3, 1)), self.propensities[:, None]
        for t in reversed(range(self.steps)):
            rewards = self.get_reward_distributions(t, 1)[:, ::sign]
            shortfalls = signal.fftconvolve(
                rewards, TRANSITIONS[1] @ shortfalls, axes=1
            )
            shortfalls = shortfalls[:, : len(cutoffs)]
            kappa = [
                np.interp(cutoffs - row, cutoffs + (gamma - 1) * row, cutoffs)
                for row in shortfalls
            ]
            shortfalls = p * shortfalls + (1 - p) * (cutoffs - kappa)
        mean = float(cutoffs[-1] - shortfalls[:, -1].mean())
        return mean if sign > 0 else LATTICE[-1] * self.steps - mean


def sample_rows(
    table: FloatArray, actions: Any, states: Any, rng: np.random.Generator
) -> Any:
    """Draw an index from the (actions, states, values) probabilities `table`."""
    cells = np.arange(6).reshape(2, 3)
    cumulative = (table.cumsum(axis=2) + cells[:, :, None]).ravel()
    draws = rng.random(len(states)) + cells[actions, states]
    return np.searchsorted(cumulative, draws) % table.shape[2]

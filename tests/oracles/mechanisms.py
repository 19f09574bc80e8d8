"""Exact populations in which hidden noise drives the decisions, drop-out, or both.

An episode's noise determines its rewards under any actions, so a policy's true value is
a sum. The rows carry the episodes' probabilities as weights, and `history` names a
row's whole past, so that formulas in it are saturated.
"""

from collections import defaultdict
from dataclasses import dataclass
from functools import cache
from itertools import product

import numpy as np
import pandas as pd
from scipy.special import expit

import confsens as cs
from benchmarks.coverage.autoregression import compute_lowest_means

NOISE_PROBABILITIES = (0.5, 0.3, 0.2)


@dataclass(frozen=True)
class Mechanism:
    """`outcome` is "continuous", "final" (0/1 at the last step) or "event".

    The log odds of action 1 and of drop-out rise by the log of their strength where a
    hidden indicator is 1. It is random if `is_worst` is None, and else marks the
    returns that always treating would give above (True) or below (False) a cutoff.
    """

    seed: int
    outcome: str
    step_count: int = 3
    decision_strength: float = 1.0
    drop_out_strength: float | None = None
    is_memoryless: bool = False
    is_worst: bool | None = None
    planned_rate: float = 0.0

    @cache  # noqa: B019
    def draw_uniform(self, *key):
        return np.random.default_rng([self.seed, *key]).random()

    def advance_state(self, step, state, action, noise):
        """Return the reward and the next state."""
        level = self.draw_uniform(0, step, state, action)
        reward = round(3 * level + noise * (1 + level), 1)
        if self.outcome != "continuous":
            is_due = self.outcome == "event" or step == self.step_count - 1
            reward = 1.0 * (
                is_due and noise >= 1 + (self.outcome == "event" or level < 0.5)
            )
        return reward, (state + action + noise) % 2

    def compute_return(self, rule, state, noises, first_step=0):
        total = 0.0
        for step in range(first_step, self.step_count):
            reward, state = self.advance_state(
                step, state, rule(step, state), noises[step]
            )
            total += reward
            if reward and self.outcome == "event":
                break
        return total

    def list_types(self):
        for state, noises in product((0, 1), product(range(3), repeat=self.step_count)):
            yield state, noises, np.prod([NOISE_PROBABILITIES[e] for e in noises]) / 2

    def compute_value(self, rule):
        return sum(p * self.compute_return(rule, s, e) for s, e, p in self.list_types())

    def _compute_probability(self, kind, step, state, noises, base, strength):
        if kind == 1 and self.is_memoryless:
            hidden = noises[step] >= 1 + (self.draw_uniform(3, step, state) < 0.5)
            hidden = hidden == (self.seed % 2 == 0)
        elif self.is_worst is None:
            hidden = self.draw_uniform(4, kind, step, state, *noises[step:]) < 0.5
        else:
            total = self.compute_return(lambda *_: 1, state, noises, step)
            cutoff = (
                2.5 * (self.step_count - step) if self.outcome == "continuous" else 0.5
            )
            hidden = (total > cutoff) == self.is_worst
            hidden = hidden != (kind == 1)
        return expit(
            base + self.draw_uniform(kind, step, state) + hidden * np.log(strength)
        )

    def _iterate_paths(self, state, noises, step=0):
        """Yield each path's rows of state, action, reward and ending, and its mass."""
        treated = self._compute_probability(
            1, step, state, noises, -0.8, self.decision_strength
        )
        lost = 0.0
        if self.drop_out_strength is not None:
            lost = self._compute_probability(
                2, step, state, noises, -2.5, self.drop_out_strength
            )
        for action, mass in enumerate((1 - treated, treated)):
            yield ((state, action, np.nan, "end"),), mass * self.planned_rate
            mass *= 1 - self.planned_rate
            yield ((state, action, np.nan, "left"),), mass * lost
            reward, following = self.advance_state(step, state, action, noises[step])
            row = (state, action, reward, "")
            if step == self.step_count - 1 or (reward and self.outcome == "event"):
                yield (row,), mass * (1 - lost)
                continue
            for rows, later_mass in self._iterate_paths(following, noises, step + 1):
                yield (row, *rows), mass * (1 - lost) * later_mass

    @cache  # noqa: B019
    def build_frame(self):
        masses = defaultdict(float)
        for state, noises, probability in self.list_types():
            for rows, mass in self._iterate_paths(state, noises):
                masses[rows] += probability * mass
        paths = [(rows, mass) for rows, mass in masses.items() if mass]
        return pd.DataFrame(
            [
                (index, t, f"{rows[:t]}{row[0]}", *row, int(bool(row[3])), mass)
                for index, (rows, mass) in enumerate(paths)
                for t, row in enumerate(rows)
            ],
            columns=["id", "t", "history", "s", "a", "r", "reason", "lost", "w"],
        )

    def build_model(self, outcome="r ~ C(history)"):
        has_censoring = self.drop_out_strength is not None
        return cs.DecisionModel(
            self.build_frame(),
            "a ~ C(history)",
            outcome,
            episode="id",
            time="t",
            returns="event" if self.outcome == "event" else "sum",
            weights="w",
            censoring="lost ~ C(history) * a" if has_censoring else None,
            administrative="reason == 'end'" if self.planned_rate else None,
            folds=1,
        )

    def solve_memoryless(self, treat_probability, model, strength, sign):
        """Return a bound by dynamic programming on the recorded histories.

        `treat_probability` maps a step and a state to that of action 1, or to None for
        the observed action. Censored rows are ignored.
        """
        frame, later = self.build_frame(), pd.Series(dtype=float)
        for step in reversed(range(self.step_count)):
            rows = frame[frame.t == step]
            rows = rows.assign(
                z=sign * rows.r + later.reindex(rows.id).fillna(0).to_numpy()
            )
            values = {}
            for history, cell in rows.groupby("history"):
                target, values[history] = treat_probability(step, cell.s.iloc[0]), 0.0
                for action, taken in cell.groupby("a"):
                    p, kept = taken.w.sum() / cell.w.sum(), taken[taken.lost == 0]
                    z, masses = kept.z.to_numpy(), kept.w.to_numpy() / kept.w.sum()
                    kappa = compute_lowest_means(z, masses, model, strength)
                    if target is None:
                        values[history] += p * masses @ z
                    else:
                        share = target if action else 1 - target
                        values[history] += share * (p * masses @ z + (1 - p) * kappa)
            later = rows.set_index("id").history.map(values)
        return sign * np.average(later, weights=rows.w)

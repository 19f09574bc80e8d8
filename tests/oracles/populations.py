"""Finite populations, enumerated from structural causal models with a confounder.

A history is a tuple: the initial state, then an (action, reward, state) per step.
The state TERMINAL terminates an episode.
"""

import itertools
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd

import confsens as cs

TERMINAL = -1
CONFOUNDER_LEVELS = 3


def get_step(history):
    """Return the 1-based step of the decision that follows `history`."""
    return len(history)


@dataclass
class StructuralModel:
    """A structural causal model (SCM) with random probability tables per history.

    The unobserved confounder is constant within an episode, unless `is_fresh`, and
    affects every transition.
    At a step in `gammas`, its odds ratio between actions is exactly Γ.
    """

    seed: int
    step_count: int = 2
    action_count: int = 2
    gammas: dict = field(default_factory=dict)
    discount: float = 1.0
    early_termination: bool = False
    forced_actions: bool = False
    binary: bool = False
    branch_count: int = 2
    is_fresh: bool = False

    def __post_init__(self):
        self.rng = np.random.default_rng(self.seed)
        self.confounder_prior = self.rng.dirichlet(np.full(CONFOUNDER_LEVELS, 3.0))
        self.behaviour, self.transitions = {}, {}
        self.root = ((self.seed,),)
        self._sample_subtree(self.root)

    def _sample_subtree(self, history):
        rng, step = self.rng, get_step(history)
        levels = rng.permutation([0, 1, rng.random()])
        exponents = np.outer(levels, self._sample_action_loadings())
        odds_ratios = self.gammas.get(step, 1) ** exponents
        odds = rng.uniform(0.3, 1, self.action_count) * odds_ratios
        self.behaviour[history] = probabilities = odds / odds.sum(axis=1, keepdims=True)
        for action in range(self.action_count):
            successors = [
                self._sample_successor(step, state)
                for state in range(self.branch_count)
            ]
            # Nearly deterministic given the confounder, so bounds are nearly attained.
            concentration = np.full(self.branch_count, 0.15)
            table = rng.dirichlet(concentration, CONFOUNDER_LEVELS) + 0.002
            table /= table.sum(axis=1, keepdims=True)
            self.transitions[history, action] = successors, table
            for reward, state in successors:
                if state != TERMINAL:
                    self._sample_subtree((*history, (action, reward, state)))
        if self.forced_actions and step > 1 and rng.random() < 0.3:
            forced_action = rng.integers(self.action_count)
            probabilities[:] = np.eye(self.action_count)[forced_action]

    def _sample_action_loadings(self):
        return self.rng.permutation(
            [0, 1, *self.rng.integers(2, size=self.action_count - 2)]
        )

    def _sample_successor(self, step, state):
        """Return (reward, state). Rewards are integers, so returns often tie."""
        is_terminal = step == self.step_count or (
            self.early_termination and self.rng.random() < 0.25
        )
        reward = is_terminal * (state % 2) if self.binary else self.rng.integers(-3, 4)
        return int(reward), TERMINAL if is_terminal else state

    def enumerate_paths(self, policy=None):
        """Return each path's probability under `policy`, or the behaviour policy."""
        distribution = defaultdict(float)

        def visit_history(history, joint):
            probabilities = self.behaviour[history]
            if policy is not None and policy[history] is not None:
                probabilities = np.tile(policy[history], (CONFOUNDER_LEVELS, 1))
            for action in np.flatnonzero(probabilities[0]).tolist():
                successors, table = self.transitions[history, action]
                for (reward, state), transition in zip(
                    successors, table.T, strict=True
                ):
                    next_history = (*history, (action, reward, state))
                    next_joint = joint * probabilities[:, action] * transition
                    if state == TERMINAL:
                        distribution[next_history] += next_joint.sum()
                    elif self.is_fresh:
                        visit_history(
                            next_history, next_joint.sum() * self.confounder_prior
                        )
                    else:
                        visit_history(next_history, next_joint)

        visit_history(self.root, self.confounder_prior)
        return dict(distribution)

    @cached_property
    def population(self):
        return self.enumerate_paths()

    def compute_return(self, path):
        return sum(r * self.discount**t for t, (_, r, _) in enumerate(path[1:]))

    def compute_true_value(self, policy=None):
        """Return the value of `policy`, computed with access to the confounder."""
        return sum(
            p * self.compute_return(path)
            for path, p in self.enumerate_paths(policy).items()
        )

    def sample_policy(self, stochastic=False, defer_rate=0.0):
        """Return action probabilities by history; None defers to `cs.observed()`."""
        policy = {}
        for history, probabilities in self.behaviour.items():
            is_supported = probabilities[0] > 0
            target = self.rng.dirichlet(np.ones(self.action_count)) * is_supported
            if not stochastic:
                target = 1.0 * (target == target.max())
            is_deferred = self.rng.random() < defer_rate
            policy[history] = None if is_deferred else target / target.sum()
        return policy


def build_population_model(scms, *policies, **settings):
    """Return a saturated `DecisionModel`, then `policies` as confsens policies.

    Each of `scms` is a stratum of the population, with total weight 1.
    """
    data, declared = build_long_frame(scms, policies)
    return build_saturated_model(data, discount=scms[0].discount, **settings), *declared


def build_saturated_model(data, **settings):
    return cs.DecisionModel(
        data,
        "a ~ C(cell)",
        "reward ~ C(cell)",
        episode="episode",
        time="step",
        returns="sum",
        weights="weight",
        terminal=True,
        folds=1,
        **settings,
    )


def build_long_frame(scms, policies):
    """Return a frame with a row per step of each path, and policies over it."""
    actions, cells, rows = range(scms[0].action_count), {}, []
    episodes = itertools.count()
    for scm in scms:
        for (path, weight), episode in zip(
            scm.population.items(), episodes, strict=False
        ):
            for step, (action, reward, _) in enumerate(path[1:], 1):
                cell = cells.setdefault(path[:step], len(cells))
                rows.append((scm.seed, episode, step, cell, action, reward, weight))
    data = pd.DataFrame(
        rows, columns=["stratum", "episode", "step", "cell", "a", "reward", "weight"]
    )
    declared = []
    for i, policy in enumerate(policies):
        is_deferred = np.array([policy[history] is None for history in cells])
        uniform = np.full(len(actions), 1 / len(actions))
        target = np.array([uniform if policy[h] is None else policy[h] for h in cells])
        data[f"defer{i}"] = is_deferred[data.cell]
        data[[f"target{i}_{a}" for a in actions]] = target[data.cell]
        stochastic_policy = cs.stochastic({a: f"target{i}_{a}" for a in actions})
        declared.append(
            cs.rule(f"defer{i}", then=cs.observed(), otherwise=stochastic_policy)
        )
    return data, declared

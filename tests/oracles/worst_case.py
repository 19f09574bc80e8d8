"""Bounds on a finite population, by linear programs over likelihood ratios.

They depend only on the observed distribution of paths.
"""

from collections import defaultdict

import numpy as np
from scipy.optimize import linprog

from tests.oracles.populations import TERMINAL, get_step


def solve_worst_case_mean(values, probabilities, gamma):
    """Minimise E[L·Y] subject to E[L] = 1 and c ≤ L ≤ Γc for some c (Lemma 3)."""
    n = len(values)
    ones, identity = np.ones((n, 1)), np.eye(n)
    result = linprog(
        np.append(probabilities * values, 0),
        A_ub=np.block([[-identity, ones], [identity, -gamma * ones]]),
        b_ub=np.zeros(2 * n),
        A_eq=np.append(probabilities, 0)[None],
        b_eq=[1],
    )
    assert result.success
    return result.fun


class HistoryTree:
    """The observed propensities and transition probabilities of each history."""

    def __init__(self, scm):
        self.scm = scm
        self.joint_probabilities = defaultdict(
            lambda: defaultdict(lambda: defaultdict(float))
        )
        for path, probability in scm.population.items():
            for step in range(1, len(path)):
                joint = self.joint_probabilities[path[:step]][path[step][0]]
                joint[path[: step + 1]] += probability

    def get_propensities(self, history):
        totals = {
            a: sum(joint.values())
            for a, joint in self.joint_probabilities[history].items()
        }
        return {a: total / sum(totals.values()) for a, total in totals.items()}

    def get_action_probabilities(self, history, policy):
        if policy[history] is None:
            return self.get_propensities(history)
        return {a: target for a, target in enumerate(policy[history]) if target}

    def get_transitions(self, history, action):
        joint = self.joint_probabilities[history][action]
        total = sum(joint.values())
        return {next_history: p / total for next_history, p in joint.items()}

    def compute_return_distribution(self, history, action, policy):
        """Return the return distribution given `action`, with no later confounding."""
        distribution = defaultdict(float)
        for next_history, transition in self.get_transitions(history, action).items():
            if next_history[-1][2] == TERMINAL:
                distribution[self.scm.compute_return(next_history)] += transition
                continue
            targets = self.get_action_probabilities(next_history, policy)
            for next_action, target in targets.items():
                returns = self.compute_return_distribution(
                    next_history, next_action, policy
                )
                for value, probability in returns.items():
                    distribution[value] += transition * target * probability
        return distribution

    def compute_return_arrays(self, history, action, policy):
        """Return the support and the probabilities of the return distribution."""
        distribution = self.compute_return_distribution(history, action, policy)
        return np.array(list(distribution.items())).T

    def compute_action_bound(self, history, action, policy, gamma, sign):
        """Mix the identified mean given `action` with the worst-case counterfactual."""
        values, probabilities = self.compute_return_arrays(history, action, policy)
        p = self.get_propensities(history)[action]
        worst_case = sign * solve_worst_case_mean(sign * values, probabilities, gamma)
        return p * (values @ probabilities) + (1 - p) * worst_case

    def compute_occupancy(self, policy, step):
        """Return the probabilities of histories at `step`, or terminated earlier."""
        occupancy = {self.scm.root: 1.0}
        for _ in range(step - 1):
            previous, occupancy = occupancy, {}
            for history, p in previous.items():
                if history not in self.joint_probabilities:
                    occupancy[history] = p
                    continue
                targets = self.get_action_probabilities(history, policy)
                for action, target in targets.items():
                    transitions = self.get_transitions(history, action)
                    for next_history, transition in transitions.items():
                        occupancy[next_history] = p * target * transition
        return occupancy

    def compute_bound(self, policy, step, gamma, sign):
        """Return the lower (`sign` 1) or upper (−1) bound with `step` confounded."""
        total = 0.0
        for history, p in self.compute_occupancy(policy, step).items():
            if history not in self.joint_probabilities:
                total += p * self.scm.compute_return(history)
                continue
            assert get_step(history) == step
            step_gamma = 1 if policy[history] is None else gamma
            targets = self.get_action_probabilities(history, policy)
            for action, target in targets.items():
                value = self.compute_action_bound(
                    history, action, policy, step_gamma, sign
                )
                total += p * target * value
        return total

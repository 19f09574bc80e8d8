"""The bound for several confounded steps on a finite population, by root finding."""

from scipy.optimize import brentq

from tests.oracles.populations import TERMINAL, get_step


def compute_nested_bound(tree, policy, gammas, sign):
    """Return the lower (`sign` 1) or upper (−1) bound; `gammas` maps step to Γ.

    The counterfactual mean of episodes with another action is the root κ of
    W(f) − κ + (Γ − 1) W(−(f − κ)₋), where f is `transform` and W is this bound
    over the later steps.
    """

    def compute_history_bound(history, transform):
        if history[-1][-1] == TERMINAL:
            return transform(sign * tree.scm.compute_return(history))
        gamma = 1 if policy[history] is None else gammas.get(get_step(history), 1)
        targets = tree.get_action_probabilities(history, policy)
        return sum(
            target * compute_action_bound(history, action, gamma, transform)
            for action, target in targets.items()
        )

    def compute_action_bound(history, action, gamma, transform):
        transitions = tree.get_transitions(history, action)

        def compute_continuation(transform):
            return sum(
                probability * compute_history_bound(next_history, transform)
                for next_history, probability in transitions.items()
            )

        mean = compute_continuation(transform)
        if gamma == 1:
            return mean

        def evaluate_moment(kappa):
            shortfall = compute_continuation(lambda y: min(transform(y) - kappa, 0))
            return mean - kappa + (gamma - 1) * shortfall

        kappa = brentq(evaluate_moment, mean - 50, mean + 1, xtol=1e-12)
        propensity = tree.get_propensities(history)[action]
        return propensity * mean + (1 - propensity) * kappa

    return sign * compute_history_bound(tree.scm.root, lambda y: y)

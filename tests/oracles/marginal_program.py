"""The sharp bound under the marginal model, by one linear program over a whole tree."""

from collections import defaultdict

import numpy as np
from scipy import optimize, sparse


def solve_marginal_bound(tree, policy, strengths, sign):
    """Return the lower (`sign` 1) or upper (−1) bound; `strengths` maps step to Λ.

    The variable (path, t) is the path's probability given its action at step t, under
    the policy and the confounding from step t on. It sums to 1 for each history and
    action, and the model limits its ratio to the variable of step t + 1.
    """
    paths, index = list(tree.scm.population), {}
    for path in paths:
        for step in range(1, len(path)):
            index[path, step] = len(index)
    cost, limits = np.zeros(len(index)), np.zeros(2 * len(index))
    inequalities = sparse.lil_array((2 * len(index), len(index)))
    members = defaultdict(list)

    def get_target(path, step):
        targets = tree.get_action_probabilities(path[:step], policy)
        return targets.get(path[step][0], 0.0)

    for (path, step), column in index.items():
        history, action = path[:step], path[step][0]
        members[history, action].append(column)
        p = tree.get_propensities(history)[action]
        strength = 1 if policy[history] is None else strengths.get(step, 1)
        transition = tree.get_transitions(history, action)[path[: step + 1]]
        for side, (direction, tilt) in enumerate([(1, strength), (-1, 1 / strength)]):
            row, factor = 2 * column + side, transition * (p + (1 - p) * tilt)
            inequalities[row, column] = direction
            if (path, step + 1) in index:
                factor *= get_target(path, step + 1)
                inequalities[row, index[path, step + 1]] = -direction * factor
            else:
                limits[row] = direction * factor
        if step == 1:
            cost[column] = sign * get_target(path, 1) * tree.scm.compute_return(path)
    equalities = sparse.lil_array((len(members), len(index)))
    for row, columns in enumerate(members.values()):
        equalities[row, columns] = 1
    result = optimize.linprog(
        cost, inequalities, limits, equalities, np.ones(len(members))
    )
    assert result.success
    return sign * result.fun

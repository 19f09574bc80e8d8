"""`tight` equals the worst case over likelihood ratios, on enumerated populations."""

import numpy as np
import pytest

import confsens as cs
from tests.expected_warnings import allow_warnings
from tests.oracles.populations import StructuralModel, build_population_model
from tests.oracles.samples import compute_bounds, get_bounds
from tests.oracles.worst_case import HistoryTree

# The diagnostics treat each enumerated path as one sampled episode.
pytestmark = allow_warnings(
    "small_ess", "few_tail_episodes", "heavy_tail", "in_sample_overfit"
)

GAMMAS = [1.7, 25]
STRUCTURES = {
    "one step": {"step_count": 1, "branch_count": 6},
    "four actions": {"step_count": 1, "action_count": 4, "branch_count": 4},
    "three actions": {"step_count": 2, "action_count": 3, "branch_count": 3},
    "discounted": {"step_count": 3, "discount": 0.8},
    "early termination": {
        "step_count": 3,
        "early_termination": True,
        "discount": 0.9,
        "branch_count": 3,
    },
    "deterministic behaviour": {"step_count": 3, "forced_actions": True},
}


def solve_linear_programs(tree, policy, step):
    """Return (lower, upper) for each Γ in GAMMAS."""
    return [[tree.compute_bound(policy, step, g, s) for s in (1, -1)] for g in GAMMAS]


@pytest.mark.parametrize("structure", STRUCTURES)
@pytest.mark.parametrize(
    ("seed", "policy_options"),
    [(0, {}), (1, {"stochastic": True}), (2, {"stochastic": True, "defer_rate": 0.3})],
    ids=["deterministic", "stochastic", "partly observed"],
)
def test_tight_bound_equals_linear_program(structure, seed, policy_options):
    scm = StructuralModel(seed, **STRUCTURES[structure])
    policy, tree = scm.sample_policy(**policy_options), HistoryTree(scm)
    model, declared = build_population_model([scm], policy)
    for step in range(1, scm.step_count + 1):
        expected = solve_linear_programs(tree, policy, step)
        for solver in ("cvxpy", "newton"):
            actual = compute_bounds(model, declared, GAMMAS, step, solver=solver)
            np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-7)


@pytest.mark.parametrize("step", [1, 2, 3])
def test_closed_form_equals_linear_program(step):
    scm = StructuralModel(
        3, step_count=3, binary=True, early_termination=True, branch_count=3
    )
    policy, tree = scm.sample_policy(stochastic=True, defer_rate=0.2), HistoryTree(scm)
    model, declared = build_population_model([scm], policy, family="gaussian")
    expected = solve_linear_programs(tree, policy, step)
    actual = compute_bounds(model, declared, GAMMAS, step)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-10)


@pytest.mark.parametrize("step", [1, 2, 3])
def test_common_action_probabilities_cancel_in_contrast(step):
    scm = StructuralModel(
        4, step_count=3, action_count=3, early_termination=True, discount=0.9
    )
    first, other = (
        scm.sample_policy(stochastic=True),
        scm.sample_policy(stochastic=True),
    )
    second = {h: (other if len(h) == step else first)[h] for h in first}
    model, *declared = build_population_model([scm], first, second)
    tree, expected = HistoryTree(scm), np.zeros(2)
    for history, occupancy in tree.compute_occupancy(first, step).items():
        if history not in tree.joint_probabilities:
            continue
        for action, difference in enumerate(first[history] - second[history]):
            expected += [
                occupancy
                * difference
                * tree.compute_action_bound(history, action, first, 3, sign)
                for sign in np.sign([difference, -difference])
            ]
    actual = cs.compare_policies(model, *declared, gamma=3, confounded=step, n_boot=0)
    np.testing.assert_allclose(get_bounds(actual)[-1], expected, rtol=0, atol=1e-7)

"""Each bound against a direct transcription of its formulas."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import confsens as cs
from tests.expected_warnings import allow_warnings
from tests.oracles import backward_pass, published
from tests.oracles.logged_sample import simulate_logged_sample
from tests.oracles.populations import StructuralModel, build_population_model
from tests.oracles.samples import compute_bounds
from tests.oracles.worst_case import HistoryTree

SAMPLE = simulate_logged_sample(600)
ARRAYS = SAMPLE.actions, SAMPLE.behaviour, SAMPLE.target


@pytest.fixture(scope="module")
def model():
    return SAMPLE.build_model()


@pytest.mark.parametrize("step", [1, 2, 3])
@pytest.mark.parametrize("gamma", [1.5, 4])
def test_tight_bound_equals_backward_pass_oracle(model, step, gamma):
    expected = [
        sign
        * backward_pass.compute_lower_bound(SAMPLE, sign * SAMPLE.y, step - 1, gamma)
        for sign in (1, -1)
    ]
    actual = compute_bounds(model, SAMPLE.policy, gamma, step, basis="~ x + z")
    assert_allclose(actual, [expected], rtol=0, atol=1e-7)


@pytest.mark.parametrize(("step", "normalize"), [(1, False), (2, False), (3, True)])
def test_namkoong_bound_equals_equation_4(model, step, normalize):
    x = SAMPLE.x[step - 1]
    expected = [
        sign
        * published.evaluate_equation_4(
            sign * SAMPLE.y, x, *ARRAYS, step - 1, 3, normalize
        )
        for sign in (1, -1)
    ]
    actual = compute_bounds(
        model, SAMPLE.policy, 3, step, bound="namkoong", normalize=normalize
    )
    assert_allclose(actual, [expected], rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("confounded", "powers", "product"),
    [(2, None, 2), ([1, 3], None, 4), ("all", {2: 0.5}, 2**2.5)],
)
def test_naive_bound_equals_lemma_2(model, confounded, powers, product):
    rho = published.compute_importance_ratios(*ARRAYS)
    expected = [
        s * published.evaluate_lemma_2(s * SAMPLE.y, rho, product) for s in (1, -1)
    ]
    actual = compute_bounds(
        model, SAMPLE.policy, 2, confounded, bound="naive", gamma_power=powers
    )
    assert_allclose(actual, [expected], rtol=1e-12)


@allow_warnings("small_ess", "heavy_tail")
def test_naive_bound_skips_deferred_and_forced_steps():
    scm = StructuralModel(
        0, step_count=3, early_termination=True, forced_actions=True, branch_count=3
    )
    policy, tree = scm.sample_policy(defer_rate=0.3), HistoryTree(scm)
    expected = np.zeros(2)
    for path, weight in scm.population.items():
        rho, gamma, y = 1.0, 1.0, scm.compute_return(path)
        for step, (action, _, _) in enumerate(path[1:], 1):
            propensities = tree.get_propensities(path[:step])
            rho *= (
                tree.get_action_probabilities(path[:step], policy).get(action, 0)
                / propensities[action]
            )
            if policy[path[:step]] is not None and len(propensities) > 1:
                gamma *= 2
        expected += weight * rho * np.sort([y * gamma, y / gamma])
    actual = compute_bounds(
        *build_population_model([scm], policy), 2, "all", bound="naive"
    )
    assert_allclose(actual, [expected], rtol=1e-10)


@allow_warnings("small_ess", "few_tail_episodes", "heavy_tail", "in_sample_overfit")
@pytest.mark.parametrize("step", [1, 2, 3])
def test_namkoong_contains_tight_and_equals_it_at_last_step(step):
    scm = StructuralModel(5, step_count=3, early_termination=True, branch_count=3)
    model, policy = build_population_model([scm], scm.sample_policy())
    tight, namkoong = compute_bounds(
        model, policy, 3, step, bound=["tight", "namkoong"]
    )
    slack = (tight - namkoong) * [1, -1]
    assert (slack > 1e-3).all() if step < 3 else np.abs(slack).max() < 1e-8


def test_namkoong_rejects_multiple_confounded_steps(model):
    with pytest.raises(cs.ConfsensError, match="tight"):
        compute_bounds(model, SAMPLE.policy, 2, [1, 2], bound="namkoong")

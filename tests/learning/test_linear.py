from itertools import permutations

import cvxpy as cp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from confsens.errors import DataError, LimitError, SolverError
from confsens.learning.rule_fitting import fit_linear_rule
from confsens.solvers import pairwise_logistic
from tests.solvers.patching import transform_solutions


def simulate_scores(n_actions=3, n=120):
    rng = np.random.default_rng(0)
    z = rng.normal(size=(2, n))
    scores = rng.normal(size=(n_actions, 2)) @ z + rng.normal(size=(n_actions, n))
    return z * [[1e3], [1e-2]] + [[5e3], [-1]], scores


def compute_logits(rule, features):
    return rule[:, :1] + rule[:, 1:] @ features


@pytest.mark.parametrize("solver", ["cvxpy", "cvxpy-full", "newton"])
@pytest.mark.parametrize("n_actions", [2, 4])
def test_rule_minimizes_the_documented_loss(n_actions, solver, monkeypatch):
    monkeypatch.setattr(pairwise_logistic, "BLOCK_ROWS", 50)
    features, scores = simulate_scores(n_actions)
    z = (features.T - features.mean(axis=1)) / features.std(axis=1)
    design = np.vstack([np.ones(len(z)), z.T])
    ranges = np.ptp(scores, axis=0)
    beta = cp.Variable((n_actions, 3))
    eta = beta @ design
    loss = sum(
        (ranges + (scores[a] - scores[b])) / 2 @ cp.logistic(eta[b] - eta[a])
        for a, b in permutations(range(n_actions), 2)
    )
    ridge = ranges.sum() * pairwise_logistic.RIDGE / 2 * cp.sum_squares(beta)
    cp.Problem(cp.Minimize(loss + ridge)).solve(solver=cp.CLARABEL)
    # Only the ridge fixes the level, too weakly for the solver's tolerance.
    expected = eta.value - eta.value.mean(axis=0)
    actual = compute_logits(fit_linear_rule(features, scores, solver=solver), features)
    assert_allclose(actual, expected, atol=1e-3)


def test_best_action_is_learned_from_noisy_scores():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(3, 40_000))
    truth = np.array([[0.3, 0, 0, 0], [0, 1, 0, 0], [-0.2, -0.5, 1, 0]])
    means = compute_logits(truth, features)
    rule = fit_linear_rule(features, means + rng.normal(scale=2, size=means.shape))
    chosen = compute_logits(rule, features).argmax(axis=0)
    assert np.mean(chosen == means.argmax(axis=0)) > 0.95


def test_a_saturated_rule_ranks_the_actions_by_their_mean_scores():
    rng = np.random.default_rng(0)
    indicators = np.eye(30)
    scores = rng.lognormal(size=(4, 30, 5)) * rng.choice([-1, 1], size=(4, 30, 1))
    rule = fit_linear_rule(indicators.repeat(5, axis=1), scores.reshape(4, -1))
    expected = scores.mean(axis=2).argsort(axis=0)
    assert np.array_equal(compute_logits(rule, indicators).argsort(axis=0), expected)


@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_shifting_and_scaling_the_scores_changes_nothing(scale):
    features, scores = simulate_scores()
    transformed = scale * (scores + 100 * np.arange(scores.shape[1]))
    expected = fit_linear_rule(features, scores)
    assert_allclose(fit_linear_rule(features, transformed), expected, rtol=1e-7)


def test_separation_with_aliased_and_constant_features_is_finite_and_right():
    x = np.linspace(-1, 1, 50)
    features = np.array([x, 2 * x + 1, np.full(50, 0.1), np.zeros(50)])
    dominated = -np.abs(x)
    rule = fit_linear_rule(features, np.array([-x, x, dominated]))
    assert np.array_equal(compute_logits(rule, features).argmax(axis=0), x > 0)
    assert not rule[:, 3:].any()


def test_rule_without_features_takes_the_best_action():
    rule = fit_linear_rule(np.empty((0, 3)), np.array([[1.0, 1, 0], [0, 0, 5]]))
    assert rule[1, 0] - rule[0, 0] == pytest.approx(np.log(5 / 2), abs=1e-4)


def test_equal_scores_give_the_zero_rule():
    features, scores = simulate_scores()
    assert not fit_linear_rule(features, np.ones_like(scores)).any()


def test_solver_failure_raises(monkeypatch):
    monkeypatch.setattr(cp.Problem, "solve", lambda *args, **kwargs: None)
    with pytest.raises(SolverError, match="cvxpy did not solve the linear rule"):
        fit_linear_rule(*simulate_scores())


@pytest.mark.parametrize("solver", ["cvxpy", "cvxpy-full"])
def test_zeroed_cvxpy_solution_raises(solver, monkeypatch):
    transform_solutions(monkeypatch, np.zeros_like)
    with pytest.raises(SolverError, match="failed the optimality check"):
        fit_linear_rule(*simulate_scores(), solver=solver)


def test_missing_features_are_refused():
    with pytest.raises(DataError, match="missing or infinite"):
        fit_linear_rule(np.array([[1.0, np.nan]]), np.eye(2))


def test_too_many_coefficients_are_refused():
    with pytest.raises(LimitError, match="fewer features"):
        fit_linear_rule(np.zeros((2000, 2)), np.eye(2))

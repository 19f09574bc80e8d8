"""The quantile solvers, against HiGHS, on programs with ties and extreme weights."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special

import confsens as cs
from confsens.formula.design import Design
from confsens.solvers import quantile as quantile_solvers
from confsens.solvers.basis import build_basis
from confsens.solvers.quantile import QuantileProblem


def build_random_problem(seed, row_counts=(3, 12, 60, 300), widths=(0, 1, 2, 5)):
    rng = np.random.default_rng(seed)
    n, n_columns = rng.choice(row_counts), rng.choice(widths)
    x = rng.normal(size=(n_columns, n))
    x = 1.0 * (x > 0) if rng.random() < 0.5 else x
    n_groups = rng.choice([1, 4])
    design = Design(x, rng.integers(4, size=n) if n_groups > 1 else None, n_groups)
    y = [
        rng.standard_t(2, n),
        rng.poisson(1.5, n) * 1.0,
        rng.exponential(size=n) * (rng.random(n) < 0.3),
    ][rng.integers(3)]
    weights = [
        np.ones((2, n)),
        np.exp(3 * rng.normal(size=(2, n))),
        (rng.random((2, n)) < 0.2) + 1e-9,
    ][rng.integers(3)]
    basis = build_basis(design, np.arange(n), np.ones(n))
    level = 1 / (1 + rng.choice([1, 2, 3, 40, 1e4], (2, 1)))
    response = np.array([y, -y])[:, basis.rows] / (y.std() or 1)
    return QuantileProblem(basis, response, weights / weights.mean(1)[:, None], level)


def compute_loss(problem, coefficients):
    residuals = problem.compute_residuals(coefficients)
    return np.vecdot(problem.weights * residuals, problem.level - (residuals < 0))


def solve_with_highs(problem, member):
    """Return the optimum of the dual program."""
    design = problem.basis.compute_fitted(np.eye(problem.basis.size)).T
    weights = np.broadcast_to(problem.weights, problem.response.shape)[member]
    level = problem.level[member]
    limits = np.column_stack([(level - 1) * weights, level * weights])
    return -optimize.linprog(
        -problem.response[member],
        A_eq=design.T,
        b_eq=np.zeros(design.shape[1]),
        bounds=limits,
        options={"presolve": False},
    ).fun


@pytest.mark.parametrize("solver", ["cvxpy", "cvxpy-full"])
@pytest.mark.parametrize("seed", range(40))
def test_loss_equals_that_of_highs(seed, solver):
    problem = build_random_problem(seed)
    (solution,), _ = quantile_solvers.solve_quantile_problems([problem], solver)
    expected = [solve_with_highs(problem, member) for member in (0, 1)]
    actual = compute_loss(problem, solution.coefficients)
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-5)


@pytest.mark.parametrize("seed", range(20))
def test_wide_programs_match_highs(seed):
    problem = build_random_problem(seed, (50, 300), (40,))
    (solution,), _ = quantile_solvers.solve_quantile_problems([problem], "cvxpy")
    expected = [solve_with_highs(problem, member) for member in (0, 1)]
    actual = compute_loss(problem, solution.coefficients)
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-5)


def build_regular_problem():
    x, y = np.random.default_rng(0).normal(size=(2, 1, 500))
    basis = build_basis(Design(x), np.arange(500), np.ones(500))
    return QuantileProblem(basis, y, np.ones((1, 500)), np.array([[0.3]]))


@pytest.mark.parametrize(
    ("solver", "expected"), [("cvxpy", "without cvxpy"), ("cvxpy-full", "on every row")]
)
def test_status_line_names_the_solver_that_ran(solver, expected):
    data = pd.DataFrame({"a": [0, 1] * 100, "y": np.sin(range(200))})
    model = cs.DecisionModel(data, "a ~ 1", "y ~ 1", folds=1)
    result = cs.policy_bounds(
        model, cs.always(1), 2, solver=solver, sensitivity_model="marginal"
    )
    assert expected in result.diagnostics.solver


def test_corrupted_solution_raises(monkeypatch):
    minimize = quantile_solvers.minimize_with_cvxpy

    def minimize_and_corrupt(objective, *arguments):
        minimize(objective, *arguments)
        for variable in objective.variables():
            variable.value = np.abs(variable.value) + 0.01

    monkeypatch.setattr(quantile_solvers, "minimize_with_cvxpy", minimize_and_corrupt)
    with pytest.raises(cs.SolverError, match="duality gap"):
        quantile_solvers.solve_quantile_problems(
            [build_regular_problem()], "cvxpy-full"
        )


@pytest.mark.slow
def test_a_large_zero_inflated_outcome_converges():
    """Long steps alone need 229 iterations to reach the same bound."""
    rng, n = np.random.default_rng(1), 110_000
    data = pd.DataFrame(rng.normal(size=(n, 3)), columns=["x", "z", "v"])
    data["a"] = (rng.random(n) < special.expit(data.x / 2)).astype(int)
    data["y"] = np.maximum(data.x + data.z / 2 + data.a + rng.normal(size=n) - 2, 0)
    model = cs.DecisionModel(data, "a ~ x + z + v", "y ~ x + z + v")
    result = cs.treatment_effect(model, 1, 0, gamma=4.4, sensitivity_model="marginal")
    assert result.tidy().lower.item() == pytest.approx(-0.00111757, abs=1e-7)

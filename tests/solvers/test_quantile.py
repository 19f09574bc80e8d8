"""The quantile solvers, against HiGHS, on programs with ties and extreme weights."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special

import confsens as cs
from confsens.formula.design import Design
from confsens.solvers import quantile
from confsens.solvers.basis import build_basis
from confsens.solvers.quantile import (
    QuantileProblem,
    QuantileSolution,
    solve_quantile_problems,
)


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


@pytest.mark.parametrize("seed", range(40))
def test_loss_equals_that_of_highs(seed):
    problem = build_random_problem(seed)
    expected = [solve_with_highs(problem, member) for member in (0, 1)]
    for solver in ("cvxpy", "cvxpy-full"):
        (solution,), _ = solve_quantile_problems([problem], solver)
        actual = compute_loss(problem, solution.coefficients)
        np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-5)


@pytest.mark.parametrize("seed", range(20))
def test_wide_programs_match_highs(seed):
    problem = build_random_problem(seed, (50, 300), (40,))
    (solution,), _ = solve_quantile_problems([problem], "cvxpy")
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
    minimize = quantile.minimize_with_cvxpy

    def minimize_and_corrupt(objective, *arguments):
        minimize(objective, *arguments)
        for variable in objective.variables():
            variable.value = np.abs(variable.value) + 0.01

    monkeypatch.setattr(quantile, "minimize_with_cvxpy", minimize_and_corrupt)
    with pytest.raises(cs.SolverError, match="duality gap"):
        solve_quantile_problems([build_regular_problem()], "cvxpy-full")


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


KINDS = [
    "normal",
    "heteroscedastic",
    "groups",
    "rare_columns",
    "counts",
    "discrete_design",
    "zero_inflated",
    "constant",
    "tiny_weights",
    "extreme_level",
]


def build_large_problem(kind, row_count=1500, seed=0):
    """Return a problem with enough rows for the presolve to aggregate some."""
    rng = np.random.default_rng(seed)
    x, noise = rng.normal(size=(3, row_count)), rng.normal(size=row_count)
    y, codes, weights, strength = x[0] + noise, None, np.ones((1, row_count)), 2.137
    match kind:
        case "heteroscedastic":
            y = np.exp(y)
        case "groups":
            codes = np.minimum(rng.geometric(0.7, row_count), 7) - 1
        case "rare_columns":
            x[1:] = rng.random((2, row_count)) < 0.003
        case "counts":
            y = 1.0 * rng.poisson(np.exp(0.3 * x[0]))
        case "discrete_design":
            x, y = np.zeros((0, row_count)), y.round()
            codes = rng.integers(7, size=row_count)
        case "zero_inflated":
            y = np.exp(y) * (rng.random(row_count) < 0.5)
        case "constant":
            y = np.zeros(row_count)
        case "tiny_weights":
            weights = (rng.random((2, row_count)) < 0.5) + 1e-9
        case "extreme_level":
            strength = 1e4
    design = Design(x, codes, 1 if codes is None else 7)
    basis = build_basis(design, np.arange(row_count), np.ones(row_count))
    return QuantileProblem(
        basis,
        np.array([y, -y])[:, basis.rows] / (y.std() or 1),
        weights / weights.mean(axis=1, keepdims=True),
        np.full((2, 1), 1 / (1 + strength)),
    )


@pytest.fixture
def explicit_row_counts(monkeypatch):
    """The number of explicit rows in each reduced program that is solved."""
    counts, solve = [], quantile.solve_reduced_problem

    def record_and_solve(problem, start, is_below, rows):
        counts.append(rows.shape[1])
        return solve(problem, start, is_below, rows)

    monkeypatch.setattr(quantile, "solve_reduced_problem", record_and_solve)
    return counts


@pytest.mark.parametrize("kind", KINDS)
def test_presolved_loss_equals_that_of_highs(kind):
    problem = build_large_problem(kind)
    (solution,), _ = solve_quantile_problems([problem], "cvxpy")
    expected = [solve_with_highs(problem, member) for member in (0, 1)]
    actual = compute_loss(problem, solution.coefficients)
    np.testing.assert_allclose(actual, expected, rtol=1e-8, atol=1e-6)


@pytest.mark.parametrize(
    "kind", ["normal", "heteroscedastic", "groups", "tiny_weights"]
)
def test_few_rows_are_explicit(kind, explicit_row_counts, monkeypatch):
    problem = build_large_problem(kind, 20_000)
    expected = quantile.solve_on_all_rows(problem)
    monkeypatch.delattr(quantile, "solve_on_all_rows")
    actual = quantile.presolve_problem(problem)
    assert max(explicit_row_counts) < 2_000
    np.testing.assert_allclose(actual.coefficients, expected.coefficients, atol=1e-5)


@pytest.mark.parametrize("error", [0.1, 0.3, 30])
def test_inaccurate_start_is_repaired(error, explicit_row_counts, monkeypatch):
    problem = build_large_problem("normal")
    expected = quantile.solve_on_all_rows(problem).coefficients
    start = expected + np.array([[0], [error]])
    monkeypatch.setattr(
        quantile,
        "minimize_smoothed_loss",
        lambda *_: (start, np.zeros((2, 1))),
    )
    solution = quantile.presolve_problem(problem)
    assert len(explicit_row_counts) > 1
    np.testing.assert_allclose(solution.coefficients, expected, atol=1e-6)
    assert problem.compute_gap(solution) < 1e-9


def test_tied_rows_have_equal_duals(explicit_row_counts):
    problem = build_large_problem("discrete_design")
    duals = quantile.presolve_problem(problem).duals
    assert explicit_row_counts
    cells = 100 * problem.basis.row_groups + problem.response[0]
    for cell in np.unique(cells):
        assert np.ptp(duals[:, cells == cell], axis=1).max() < 1e-6


def test_gap_includes_the_last_row():
    problem = build_large_problem("normal", 20_000)
    solution = quantile.presolve_problem(problem)
    duals = solution.duals.copy()
    duals[:, -1] = 2 * problem.level[:, 0] - 1 - duals[:, -1]  # the opposite limit
    assert problem.compute_gap(solution) < 1e-9
    assert problem.compute_gap(QuantileSolution(solution.coefficients, duals)) > 1e-5

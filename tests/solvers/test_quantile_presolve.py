"""The presolve on programs that are large enough for it to aggregate rows."""

import numpy as np
import pytest

from confsens.formula.design import Design
from confsens.solvers import quantile as quantile_presolve
from confsens.solvers.basis import build_basis
from confsens.solvers.quantile import (
    QuantileProblem,
    QuantileSolution,
    solve_quantile_problems,
)
from tests.solvers.test_quantile import compute_loss, solve_with_highs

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


def build_problem(kind, row_count=1500, seed=0):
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
    counts, solve = [], quantile_presolve.solve_reduced_problem

    def record_and_solve(problem, start, is_below, rows):
        counts.append(rows.shape[1])
        return solve(problem, start, is_below, rows)

    monkeypatch.setattr(quantile_presolve, "solve_reduced_problem", record_and_solve)
    return counts


@pytest.mark.parametrize("kind", KINDS)
def test_loss_equals_that_of_highs(kind):
    problem = build_problem(kind)
    (solution,), _ = solve_quantile_problems([problem], "cvxpy")
    expected = [solve_with_highs(problem, member) for member in (0, 1)]
    actual = compute_loss(problem, solution.coefficients)
    np.testing.assert_allclose(actual, expected, rtol=1e-8, atol=1e-6)


@pytest.mark.parametrize(
    "kind", ["normal", "heteroscedastic", "groups", "tiny_weights"]
)
def test_few_rows_are_explicit_across_blocks(kind, explicit_row_counts, monkeypatch):
    problem = build_problem(kind, 20_000)
    expected = quantile_presolve.solve_on_all_rows(problem)
    monkeypatch.delattr(quantile_presolve, "solve_on_all_rows")
    actual = quantile_presolve.presolve_problem(problem)
    assert max(explicit_row_counts) < 2_000
    np.testing.assert_allclose(actual.coefficients, expected.coefficients, atol=1e-5)


@pytest.mark.parametrize("error", [0.1, 0.3, 30])
def test_inaccurate_start_is_repaired(error, explicit_row_counts, monkeypatch):
    problem = build_problem("normal")
    expected = quantile_presolve.solve_on_all_rows(problem).coefficients
    start = expected + np.array([[0], [error]])
    monkeypatch.setattr(
        quantile_presolve,
        "minimize_smoothed_loss",
        lambda *_: (start, np.zeros((2, 1))),
    )
    solution = quantile_presolve.presolve_problem(problem)
    assert len(explicit_row_counts) > 1
    np.testing.assert_allclose(solution.coefficients, expected, atol=1e-6)
    assert problem.compute_gap(solution) < 1e-9


def test_tied_rows_have_equal_duals(explicit_row_counts):
    problem = build_problem("discrete_design")
    duals = quantile_presolve.presolve_problem(problem).duals
    assert explicit_row_counts
    cells = 100 * problem.basis.row_groups + problem.response[0]
    for cell in np.unique(cells):
        assert np.ptp(duals[:, cells == cell], axis=1).max() < 1e-6


def test_gap_includes_the_last_block():
    problem = build_problem("normal", 20_000)
    solution = quantile_presolve.presolve_problem(problem)
    duals = solution.duals.copy()
    duals[:, -1] = 2 * problem.level[:, 0] - 1 - duals[:, -1]  # the opposite limit
    assert problem.compute_gap(solution) < 1e-9
    assert problem.compute_gap(QuantileSolution(solution.coefficients, duals)) > 1e-5

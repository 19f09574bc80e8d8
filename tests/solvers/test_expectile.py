"""The updated loss of the ℓ_Γ program, against the loss evaluated from its formula."""

import numpy as np
import pytest

from confsens.formula.design import Design
from confsens.solvers import expectile
from confsens.solvers.basis import build_basis
from confsens.solvers.expectile import ExpectileProblem, solve_expectile_problems

SIGNS = np.array([[1.0], [-1.0], [1.0], [-1.0]])
STRENGTHS = np.array([[0.5], [0.5], [30.0], [1e4]])
# The row counts reach the shared product, the loop over programs and several chunks.
LAYOUTS = pytest.mark.parametrize(
    ("row_count", "group_count", "extra_batch"),
    [(60, 1, 1), (60, 3, 4), (5_000, 1, 4), (20_000, 1, 1), (20_000, 40, 1)],
)


def build_problem(row_count, group_count, extra_batch):
    """Return a problem with tied returns, and its (batch, size, rows) design."""
    rng = np.random.default_rng(row_count + group_count)
    codes = rng.integers(group_count, size=row_count) if group_count > 1 else None
    design = Design(rng.normal(size=(3, row_count)), codes, group_count)
    basis = build_basis(design, np.arange(row_count), rng.uniform(1, 3, row_count))
    basis = basis.append_regressors(rng.normal(size=(extra_batch, 2, row_count)))
    response = (basis.columns[:1] * rng.exponential(size=row_count)).round(1)
    ols = SIGNS * basis.fit_least_squares(response)
    weights = basis.weights * rng.lognormal(size=row_count)
    units = np.tile(np.eye(basis.size)[:, None], (1, len(SIGNS), 1))
    matrix = np.stack([basis.compute_fitted(unit) for unit in units], axis=1)
    return ExpectileProblem(basis, ols, response, SIGNS, STRENGTHS, weights), matrix


def evaluate_directly(problem, matrix, coefficients):
    offset = coefficients - problem.ols_coefficients
    shortfall = np.minimum(
        SIGNS * problem.response - np.vecmat(coefficients, matrix), 0
    )
    weighted = STRENGTHS * problem.row_weights * shortfall
    loss = (np.vecdot(offset, offset) + np.vecdot(weighted, shortfall)) / 2
    return loss, offset - np.matvec(matrix, weighted)


@LAYOUTS
def test_updates_match_the_formula_along_a_path(
    row_count, group_count, extra_batch, monkeypatch
):
    monkeypatch.setattr(expectile, "_MAX_MERGED_ENTRIES", 2_000)  # as on large data
    problem, matrix = build_problem(row_count, group_count, extra_batch)
    rng, iterate = np.random.default_rng(0), problem.build_empty_iterate()
    for step in (1, 0.01, 0.3, 0, 1e-4):
        point = iterate.coefficients + step * rng.normal(size=iterate.gradient.shape)
        iterate = problem.evaluate_loss(point, iterate)
        loss, gradient = evaluate_directly(problem, matrix, point)
        assert iterate.loss == pytest.approx(loss, rel=1e-10)
        assert iterate.gradient == pytest.approx(gradient, rel=1e-9, abs=1e-9)


@LAYOUTS
@pytest.mark.parametrize("solver", ["cvxpy", "newton"])
def test_solution_has_no_gradient(row_count, group_count, extra_batch, solver):
    problem, matrix = build_problem(row_count, group_count, extra_batch)
    (solution,), _ = solve_expectile_problems([problem], solver)
    _, gradient = evaluate_directly(problem, matrix, solution.coefficients)
    assert np.abs(gradient / (1 + STRENGTHS)).max() < 1e-7
    expected = np.matvec(matrix, (solution.residuals < 0) * problem.row_weights)
    assert solution.compute_active_moments(problem.basis) == pytest.approx(expected)

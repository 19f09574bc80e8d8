"""The values of `solver=`. Each solution must pass an optimality check on all rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np

from confsens.arrays import FloatArray, IntArray, find_smallest_entries, make_chunks
from confsens.errors import SolverError
from confsens.solvers.basis import OrthonormalBasis
from confsens.solvers.cvxpy_backend import SolverOptions
from confsens.solvers.expectile import (
    ExpectileIterate,
    ExpectileProblem,
    minimize_by_newton,
)
from confsens.solvers.hinge_program import (
    build_hinge_program,
    solve_hinge_programs,
)
from confsens.solvers.report import SolverReport

# Each attempt's explicit rows, and the relative gradient at which its presolve ends.
_ATTEMPTS = ((8, 1e-5), (64, 1e-13), (1024, 1e-13))
_MAX_POLISHED_GRADIENT = 2e-7
# Limits on one batch of programs. Combining their Hessians is quadratic in its size.
_MAX_HESSIAN_ENTRIES, _MAX_BATCH_SIZE = 4_000_000, 48
# OSQP would replace the process's SIGINT handler, which is not thread-safe.
_BACKENDS: SolverOptions = {
    "CLARABEL": {"tol_gap_abs": 1e-13, "tol_gap_rel": 1e-13, "tol_feas": 1e-11}
}

type _Solutions = list[ExpectileIterate]


@dataclass(frozen=True, eq=False)
class ExpectileSolution:
    """θ, the residuals, and the groups' part of Σ w x x' where those are negative."""

    coefficients: FloatArray
    residuals: FloatArray
    diagonal: FloatArray
    cross: FloatArray

    def compute_active_moments(self, basis: OrthonormalBasis) -> FloatArray:
        """Return Σ w x over the rows with a negative residual."""
        norms = basis.group_norms  # the coefficients of the constant 1
        return np.hstack([self.diagonal * norms, self.cross @ norms])


def solve_expectile_problems(
    problems: Sequence[ExpectileProblem], solver: str
) -> tuple[list[ExpectileSolution], SolverReport]:
    """Return each problem's solution. Raise SolverError unless all are optimal."""
    if not problems:
        return [], SolverReport()
    batches = list(map(_split_problem, problems))
    solutions = SOLVERS[solver](list(chain.from_iterable(batches)))
    gradient = float(np.max([solution.relative_gradient for solution in solutions]))
    if not all(solution.is_optimal for solution in solutions):
        raise SolverError(
            f"cvxpy's solution failed the optimality check (gradient {gradient:.1e}). "
            "Use a smaller gamma, a simpler basis, or solver='newton'."
        )
    parts = iter(solutions)
    joined = [_join_solutions(list(islice(parts, len(each)))) for each in batches]
    count = sum(len(solution.coefficients) for solution in joined)
    return joined, SolverReport(count, gradient, "gradient", solver)


def _join_solutions(iterates: _Solutions) -> ExpectileSolution:
    parts = [
        (each.coefficients, each.residuals, each.gram.diagonal, each.gram.cross[:, :-1])
        for each in iterates
    ]
    if not parts[1:]:
        return ExpectileSolution(*parts[0])
    return ExpectileSolution(*map(np.concatenate, zip(*parts, strict=True)))


def _split_problem(problem: ExpectileProblem) -> list[ExpectileProblem]:
    """Return batches whose Hessians, one for each program, fit in memory."""
    entry_count = problem.basis.size * (1 + problem.basis.n_dense)
    batch_size = min(max(_MAX_HESSIAN_ENTRIES // entry_count, 1), _MAX_BATCH_SIZE)
    chunks = make_chunks(len(problem.ols_coefficients), batch_size)
    return list(map(problem.take_members, chunks)) if chunks[1:] else [problem]


def _solve_by_newton(problems: Sequence[ExpectileProblem]) -> _Solutions:
    return [minimize_by_newton(problem) for problem in problems]


def _solve_reduced(problems: Sequence[ExpectileProblem]) -> _Solutions:
    """Newton's method selects the active set, and cvxpy solves for θ from it."""
    solutions: dict[ExpectileProblem, ExpectileIterate] = {}
    pending = list(problems)
    for row_count, tolerance in _ATTEMPTS:
        iterates = [minimize_by_newton(problem, tolerance) for problem in pending]
        rows = [_find_nearest_rows(each.residuals, row_count) for each in iterates]
        solved = _solve_programs(pending, iterates, rows)
        solutions.update(zip(pending, solved, strict=True))
        if not (pending := [p for p in pending if not solutions[p].is_optimal]):
            break
    return [solutions[problem] for problem in problems]


def _find_nearest_rows(residuals: FloatArray, count: int) -> IntArray:
    """Return each program's `count` rows with the residuals nearest to 0."""
    return find_smallest_entries(map(np.abs, residuals), min(count, residuals.shape[1]))


def _solve_full(problems: Sequence[ExpectileProblem]) -> _Solutions:
    """cvxpy solves with every row explicit, and no presolve."""
    iterates = [problem.build_empty_iterate() for problem in problems]
    rows = [np.indices(iterate.is_active.shape)[1] for iterate in iterates]
    return _solve_programs(problems, iterates, rows)


def _solve_programs(
    problems: Sequence[ExpectileProblem],
    iterates: Sequence[ExpectileIterate],
    explicit_rows: Sequence[IntArray],
) -> _Solutions:
    programs = map(build_hinge_program, problems, iterates, explicit_rows, strict=True)
    coefficients = solve_hinge_programs(list(programs), _BACKENDS)
    evaluate = ExpectileProblem.evaluate_loss
    solutions = map(evaluate, problems, coefficients, iterates, strict=True)
    return list(map(_polish_solution, problems, solutions, strict=True))


def _polish_solution(
    problem: ExpectileProblem, solution: ExpectileIterate
) -> ExpectileIterate:
    """Move a nearly optimal solution to the minimum of its own quadratic piece.

    At a hinge whose residual is 0, as ties give, an interior-point method is accurate
    only to the root of its tolerance.
    """
    if solution.is_optimal or not solution.relative_gradient < _MAX_POLISHED_GRADIENT:
        return solution
    step = problem.build_hessian(solution.gram).solve_system(solution.gradient)
    return problem.evaluate_loss(solution.coefficients - step, solution)


SOLVERS: dict[str, Callable[[Sequence[ExpectileProblem]], _Solutions]] = {
    "cvxpy": _solve_reduced,
    "cvxpy-full": _solve_full,
    "newton": _solve_by_newton,
}

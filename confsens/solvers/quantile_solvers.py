"""The values of `solver=` for quantile regression, each with its optimality check."""

from collections.abc import Sequence

import numpy as np

from confsens.arrays import find_smallest_entries
from confsens.errors import SolverError
from confsens.solvers.quantile import GAP_TOLERANCE, QuantileProblem, QuantileSolution
from confsens.solvers.quantile_presolve import presolve_problem
from confsens.solvers.quantile_program import QuantileProgram, solve_quantile_programs
from confsens.solvers.report import SolverReport

_EXPLICIT_ROWS_PER_COEFFICIENT = (1.1, 20)


def solve_quantile_problems(
    problems: Sequence[QuantileProblem], solver: str
) -> tuple[list[QuantileSolution], SolverReport]:
    """Return each problem's solution. Raise SolverError unless all are optimal."""

    def compute_gap(solutions: Sequence[QuantileSolution]) -> float:
        gaps = map(QuantileProblem.compute_gap, problems, solutions, strict=True)
        return float(np.max(list(gaps)))

    if solver == "cvxpy":
        presolves = list(map(presolve_problem, problems))
        for factor in _EXPLICIT_ROWS_PER_COEFFICIENT:
            solutions = solve_quantile_programs(
                [
                    _keep_nearest_rows(problem, presolve, factor)
                    for problem, presolve in zip(problems, presolves, strict=True)
                ]
            )
            if (gap := compute_gap(solutions)) <= GAP_TOLERANCE:
                break
    elif solver == "cvxpy-full":
        solutions = solve_quantile_programs([_keep_all_rows(p) for p in problems])
        gap = compute_gap(solutions)
    else:
        solutions = list(map(presolve_problem, problems))
        gap = compute_gap(solutions)
    if not gap <= GAP_TOLERANCE:
        raise SolverError(
            f"The quantile program failed the optimality check (duality gap {gap:.1e})."
            " Use a smaller gamma, a simpler basis, or another solver."
        )
    count = sum(len(problem.level) for problem in problems)
    return solutions, SolverReport(count, gap, "duality gap")


def _keep_all_rows(problem: QuantileProblem) -> QuantileProgram:
    batch, n_rows = problem.response.shape
    return QuantileProgram(problem, np.tile(np.arange(n_rows), (batch, 1)), None)


def _keep_nearest_rows(
    problem: QuantileProblem, presolve: QuantileSolution, per_coefficient: float
) -> QuantileProgram:
    distances = np.empty(problem.response.shape, dtype=np.float32)
    for chunk, block in problem.blocks:
        distances[:, chunk] = np.abs(block.compute_residuals(presolve.coefficients))
    count = min(int(per_coefficient * problem.basis.size) + 2, distances.shape[1])
    rows = find_smallest_entries(distances, count)
    return QuantileProgram(problem, rows, presolve)

"""The values of `solver=` for quantile regression, each with its optimality check."""

from collections.abc import Sequence

import numpy as np

from confsens.errors import SolverError
from confsens.solvers.cvxpy_backend import (
    SolverOptions,
    build_sparse_matrix,
    list_design_entries,
    minimize_with_cvxpy,
)
from confsens.solvers.quantile import GAP_TOLERANCE, QuantileProblem, QuantileSolution
from confsens.solvers.quantile_presolve import presolve_problem
from confsens.solvers.report import SolverReport

# Extreme weights scale the program badly, and can stall an interior-point solver.
_BACKENDS: SolverOptions = {
    "CLARABEL": {"tol_gap_abs": 1e-11, "tol_gap_rel": 1e-11, "tol_feas": 1e-10},
    "HIGHS": {},
}


def solve_quantile_problems(
    problems: Sequence[QuantileProblem], solver: str
) -> tuple[list[QuantileSolution], SolverReport]:
    """Return each problem's solution. Raise SolverError unless all are optimal."""
    is_full = solver == "cvxpy-full"
    solutions = list(map(_solve_with_cvxpy if is_full else presolve_problem, problems))
    gaps = map(QuantileProblem.compute_gap, problems, solutions, strict=True)
    if not (gap := float(np.max(list(gaps)))) <= GAP_TOLERANCE:
        raise SolverError(
            f"The quantile program failed the optimality check (duality gap {gap:.1e})."
            " Use a smaller gamma, a simpler basis, or another solver."
        )
    count = sum(len(problem.level) for problem in problems)
    name = solver if is_full else "interior-point"
    return solutions, SolverReport(count, gap, "duality gap", name)


def _solve_with_cvxpy(problem: QuantileProblem) -> QuantileSolution:
    """State the batch as one linear program, with a variable for each row's hinge."""
    import cvxpy as cp

    shape, size = problem.response.shape, problem.response.size
    weights = np.broadcast_to(problem.weights, shape)
    theta, hinges = cp.Variable(shape[0] * problem.basis.size), cp.Variable(size)
    entries = list_design_entries(problem.basis, np.indices(shape)[1], weights)
    fitted = build_sparse_matrix(entries, (size, theta.size)) @ theta
    constraint = fitted + hinges >= (weights * problem.response).ravel()
    slopes = np.broadcast_to(1 - problem.level, shape).ravel()
    minimize_with_cvxpy(
        slopes @ fitted + cp.sum(hinges),
        [constraint, hinges >= 0],
        _BACKENDS,
        "the quantile program",
    )
    return QuantileSolution(
        np.asarray(theta.value).reshape(shape[0], -1),
        np.asarray(constraint.dual_value).reshape(shape) + problem.level - 1,
    )

"""The convex surrogate loss of a linear rule, and its three solvers."""

from dataclasses import dataclass
from itertools import combinations

import numpy as np

from confsens.arrays import FloatArray, make_chunks
from confsens.errors import SolverError
from confsens.solvers.optimizers import (
    MAX_ITERATIONS,
    Iterate,
    minimize_with_cvxpy,
    search_line,
)

RIDGE = 1e-6  # makes the minimiser unique, and finite if the best actions are separable
BLOCK_ROWS = 8_192
_PRESOLVE_TOLERANCE = 1e-6
_GRADIENT_TOLERANCE = 1e-10
# An interior-point method resolves the loss to 1e-10, and the gradient to its root.
_EXPONENTIAL_CONE_TOLERANCE = 1e-5
_MAX_REDUCED_SOLVES = 10
_CLARABEL = {
    "CLARABEL": {"tol_gap_abs": 1e-12, "tol_gap_rel": 1e-12, "tol_feas": 1e-10},
}
_CONE_SOLVERS = {
    "CLARABEL": {"tol_gap_abs": 1e-10, "tol_gap_rel": 1e-10},
    "SCS": {"eps": 1e-9},
}
_DESCRIPTION = "the linear rule's program"


@dataclass(frozen=True, eq=False)
class _SurrogateIterate(Iterate):
    hessian: FloatArray

    @property
    def max_gradient(self) -> float:
        return float(np.abs(self.gradient).max())


@dataclass(frozen=True, eq=False)
class PairwiseLogisticProblem:
    """The loss of `fit_linear_rule`. Each column of `advantages` has a minimum of 0."""

    design: FloatArray
    advantages: FloatArray

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.advantages), len(self.design)

    def evaluate_loss(self, flat: FloatArray) -> _SurrogateIterate:
        """Evaluate the loss, the gradient and the Hessian on all rows."""
        coefficients = flat.reshape(self.shape)
        loss = RIDGE / 2 * np.vecdot(flat, flat)
        gradient = RIDGE * coefficients
        hessian = RIDGE * np.eye(flat.size)
        blocks = hessian.reshape(*self.shape, *self.shape)
        for chunk in make_chunks(self.design.shape[1], BLOCK_ROWS):
            design, advantages = self.design[:, chunk], self.advantages[:, chunk]
            ranges = advantages.max(axis=0)
            for a, b in combinations(range(len(advantages)), 2):
                # The pair's two terms sum to r log(2 cosh(m/2)) − (s_a − s_b) m/2.
                margin = (coefficients[a] - coefficients[b]) @ design
                difference, magnitude = advantages[a] - advantages[b], np.abs(margin)
                odds = np.exp(-magnitude)
                loss += (
                    ranges @ (magnitude / 2 + np.log1p(odds)) - difference @ margin / 2
                )
                tanh = np.copysign((1 - odds) / (1 + odds), margin)
                slope = design @ (ranges * tanh - difference) / 2
                gradient[a] += slope
                gradient[b] -= slope
                gram = (design * (ranges * odds / (1 + odds) ** 2)) @ design.T
                blocks[[a, b], :, [a, b]] += gram
                blocks[[a, b], :, [b, a]] -= gram
        return _SurrogateIterate(
            flat, loss, gradient.reshape(1, -1), (hessian + hessian.T) / 2
        )


def solve_pairwise_logistic(
    problem: PairwiseLogisticProblem, solver: str
) -> FloatArray:
    """Return (actions, terms) coefficients whose gradient on all rows is checked."""
    tolerance = _GRADIENT_TOLERANCE
    if solver == "newton":
        iterate = _minimize_by_newton(problem, tolerance)
    elif solver == "cvxpy-full":
        iterate, tolerance = _solve_full(problem), _EXPONENTIAL_CONE_TOLERANCE
    else:
        iterate = _solve_reduced(problem)
    if not iterate.max_gradient <= tolerance:
        raise SolverError(
            "cvxpy's linear rule failed the optimality check (gradient "
            f"{iterate.max_gradient:.1e}). Check the features and weights for extreme "
            "values, or use solver='newton' or method='tree'."
        )
    return iterate.coefficients.reshape(problem.shape)


def _minimize_by_newton(
    problem: PairwiseLogisticProblem, tolerance: float
) -> _SurrogateIterate:
    iterate = problem.evaluate_loss(np.zeros((1, np.prod(problem.shape))))
    for _ in range(MAX_ITERATIONS):
        direction = -np.linalg.solve(iterate.hessian, iterate.gradient[0])
        iterate = search_line(problem.evaluate_loss, iterate, direction[None])
        if iterate.max_gradient <= tolerance:
            return iterate
    raise SolverError(
        "Newton's method did not converge on the linear rule. Check the features and "
        "weights for extreme values, or use method='tree'."
    )


def _solve_reduced(problem: PairwiseLogisticProblem) -> _SurrogateIterate:
    """cvxpy minimises the quadratic expansion at the presolve's point, for β itself."""
    import cvxpy as cp

    iterate = _minimize_by_newton(problem, _PRESOLVE_TOLERANCE)
    for _ in range(_MAX_REDUCED_SOLVES):
        linear = iterate.gradient[0] - iterate.hessian @ iterate.coefficients[0]
        variable = cp.Variable(len(linear))
        quadratic = cp.quad_form(variable, iterate.hessian / 2, assume_PSD=True)
        minimize_with_cvxpy(quadratic + linear @ variable, [], _CLARABEL, _DESCRIPTION)
        iterate = problem.evaluate_loss(np.asarray(variable.value)[None])
        if iterate.max_gradient <= _GRADIENT_TOLERANCE:
            break
    return iterate


def _solve_full(problem: PairwiseLogisticProblem) -> _SurrogateIterate:
    """cvxpy minimises the loss itself, with exponential cones for every row."""
    import cvxpy as cp

    coefficients, advantages = cp.Variable(problem.shape), problem.advantages
    loss = RIDGE / 2 * cp.sum_squares(coefficients)
    ranges = advantages.max(axis=0)
    for a, b in combinations(range(len(advantages)), 2):
        margin = problem.design.T @ (coefficients[a] - coefficients[b])
        slopes = (ranges + advantages[a] - advantages[b]) / 2
        loss += ranges @ cp.logistic(margin) - slopes @ margin
    # At the scale of one row, the solver's absolute tolerances are meaningful.
    minimize_with_cvxpy(len(ranges) * loss, [], _CONE_SOLVERS, _DESCRIPTION)
    return problem.evaluate_loss(np.asarray(coefficients.value).reshape(1, -1))

"""Weighted quantile regression, solved exactly from few explicit rows.

The program minimises Σ w·max(τ r, (τ − 1) r) over θ, where r = y − xθ. Its dual
maximises Σ w·d·y over d in [τ − 1, τ], subject to Σ w·d·x = 0.

1. Newton's method on a smoothed loss gives an approximate fit.
2. In each group, the rows well below that fit are summed into one row, and so are those
   well above it (Portnoy and Koenker, 1997). The reduced loss never exceeds the full
   loss, and equals it where no aggregated residual changes sign.
3. An interior-point method solves the reduced program, which grows until no sign does.
4. The duality gap on all rows checks the solution.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Protocol

import numpy as np
import scipy

from confsens.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    find_smallest_entries,
    make_chunks,
)
from confsens.errors import SolverError
from confsens.solvers.basis import ArrowheadMatrix, OrthonormalBasis
from confsens.solvers.optimizers import (
    SolverOptions,
    SolverReport,
    build_sparse_matrix,
    list_design_entries,
    minimize_with_cvxpy,
)

GAP_TOLERANCE = 1e-6
_MAX_ITERATIONS = 1_000
# Programs × rows in one interior-point run, which bounds its memory.
_MAX_BATCH_ENTRIES = 100_000
# Above this fraction of explicit rows, a reduced program saves no time.
_MAX_EXPLICIT_FRACTION = 0.8
# These scale the row counts in `presolve_problem`, and affect only its speed.
_KERNEL_FACTOR, _EXPLICIT_FACTOR = 2.0, 3.5
# A row this close to the fit must be explicit, so that tied rows get equal duals.
_TIE_TOLERANCE = 1e-7

_MAX_SMOOTHING_ITERATIONS = 20
_INITIAL_DAMPING = 0.1
# The norm of the last step, in bandwidths. The error after it is far smaller.
_STEP_TOLERANCE = 0.8
# Relative to the initial bandwidth. Tied residuals would shrink it to 0.
_MIN_BANDWIDTH = 0.2

_MAX_REDUCED_ITERATIONS = 40
# The initial complementarity, relative to the explicit rows' mean absolute residual.
_BARRIER_FRACTION = 0.2

_TARGET_GAP = 1e-10
_STEP_FRACTION = 0.9995
# Many tied rows keep long steps off the central path, so slow programs get short ones.
_LONG_STEP_COUNT, _SHORT_STEP_FRACTION = 25, 0.9

# Extreme weights scale the program badly, and can stall an interior-point solver.
_BACKENDS: SolverOptions = {
    "CLARABEL": {"tol_gap_abs": 1e-11, "tol_gap_rel": 1e-11, "tol_feas": 1e-10},
    "HIGHS": {},
}


@dataclass(frozen=True, eq=False)
class QuantileSolution:
    """(batch, size) coefficients θ, and (batch, rows) dual variables d."""

    coefficients: FloatArray
    duals: FloatArray


@dataclass(frozen=True, eq=False)
class QuantileProblem:
    """A batch of programs on the same rows.

    `basis` has no extra columns, `response` is standardised, and `level` (τ) has shape
    (batch, 1). `weights` are positive with a mean of 1, in one row if they are shared.
    """

    basis: OrthonormalBasis
    response: FloatArray
    weights: FloatArray
    level: FloatArray

    def take_members(self, members: IntArray) -> QuantileProblem:
        """Return the programs at the sorted indices `members` of the batch."""
        if len(members) == len(self.level):
            return self
        weights = self.weights if len(self.weights) == 1 else self.weights[members]
        return QuantileProblem(
            self.basis, self.response[members], weights, self.level[members]
        )

    def compute_residuals(self, coefficients: FloatArray) -> FloatArray:
        fitted = self.basis.compute_fitted(coefficients)
        return np.subtract(self.response, fitted, out=fitted)

    def compute_gap(self, solution: QuantileSolution) -> float:
        """Return the largest duality gap or dual infeasibility, per row."""
        residuals = self.compute_residuals(solution.coefficients)
        weighted_duals = self.weights * solution.duals
        moments = self.basis.compute_moments(weighted_duals)
        gaps = self.level[:, 0] * np.vecdot(self.weights, residuals)
        gaps -= np.vecdot(weighted_duals, residuals)
        gaps -= np.vecdot(self.weights, np.minimum(residuals, 0, out=residuals))
        return float(np.max([gaps.max(), np.abs(moments).max()])) / len(self.basis.rows)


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


def presolve_problem(problem: QuantileProblem) -> QuantileSolution:
    """Solve reduced programs of growing size, until no aggregated row changes sign."""
    basis, (batch, row_count) = problem.basis, problem.response.shape
    # Unequal weights increase the variance of the fit, as more coefficients would.
    size = basis.size * np.vecdot(problem.weights, problem.weights).max() / row_count
    kernel_row_count = int(_KERNEL_FACTOR * (size * row_count) ** 0.5)
    # The smoothed fit is about √(size × kernel rows / 12) ranks from the exact one.
    explicit_count = int(_EXPLICIT_FACTOR * (size * kernel_row_count) ** 0.5)
    if 2 * explicit_count > _MAX_EXPLICIT_FRACTION * row_count:
        return solve_on_all_rows(problem)

    # The error of a row's fitted value is proportional to the root of its leverage.
    row_scales = np.sqrt(basis.size * basis.weights / basis.compute_leverages())
    start, bandwidth = minimize_smoothed_loss(problem, row_scales, kernel_row_count)
    distances = problem.compute_residuals(start)
    is_below = distances < 0
    np.abs(distances, out=distances)
    distances *= row_scales
    # Far more rows than intended lie within the bandwidth if many are tied on the fit.
    near_counts = np.array(list(map(np.count_nonzero, distances < bandwidth)))
    tied_counts = np.where(near_counts > 2 * kernel_row_count, near_counts, 0)
    counts = tied_counts + explicit_count

    solution = QuantileSolution(np.empty_like(start), np.empty(distances.shape))
    pending = np.arange(batch)
    while len(pending):
        members = pending[counts[pending] < 1.5 * counts[pending].min()]
        members = members[: max(1, _MAX_BATCH_ENTRIES // counts[members].max())]
        count, subproblem = counts[members].max(), problem.take_members(members)
        if count > _MAX_EXPLICIT_FRACTION * row_count:
            part, is_solved = solve_on_all_rows(subproblem), np.full(len(members), True)
        else:
            rows = find_smallest_entries((distances[i] for i in members), count)
            part, is_solved = solve_reduced_problem(
                subproblem, start[members], is_below[members], rows
            )
            violations = _find_violations(subproblem, part, is_below[members], rows)
            for member, violated in zip(members, violations, strict=True):
                # Many violations mean that θ is far off, and say little about the rows.
                if is_close := len(violated) < count:
                    distances[member, violated] = 0
                counts[member] = count * (2 if is_close else 4)
            is_solved &= [not len(violated) for violated in violations]
        if len(members) == batch and is_solved.all():
            return part
        solution.coefficients[members] = part.coefficients
        solution.duals[members] = part.duals
        pending = np.setdiff1d(pending, members[is_solved])
    return solution


def _find_violations(
    problem: QuantileProblem,
    solution: QuantileSolution,
    is_below: BoolArray,
    explicit_rows: IntArray,
) -> list[IntArray]:
    """Return each program's aggregated rows that are not strictly on their side."""
    residuals = problem.compute_residuals(solution.coefficients)
    is_violated = (residuals < _TIE_TOLERANCE) & ~is_below
    is_violated |= (residuals > -_TIE_TOLERANCE) & is_below
    np.put_along_axis(is_violated, explicit_rows, False, axis=1)
    return list(map(np.flatnonzero, is_violated))


def solve_on_all_rows(problem: QuantileProblem) -> QuantileSolution:
    """Run the interior-point method with every row explicit."""
    batch, row_count = problem.response.shape
    parts = [
        _solve_from_least_squares(problem.take_members(np.arange(batch)[chunk]))
        for chunk in make_chunks(batch, max(1, _MAX_BATCH_ENTRIES // row_count))
    ]
    return QuantileSolution(
        np.vstack([part.coefficients for part in parts]),
        np.vstack([part.duals for part in parts]),
    )


def _solve_from_least_squares(problem: QuantileProblem) -> QuantileSolution:
    basis, weights, level = problem.basis, problem.weights, problem.level
    coefficients = basis.fit_least_squares(problem.response)
    residuals = problem.compute_residuals(coefficients)
    spread = residuals.std(axis=1, keepdims=True)
    shift = spread * scipy.special.ndtri(level)
    coefficients[:, : basis.n_groups] += shift * basis.group_norms
    residuals -= shift
    point = _InteriorPoint(
        coefficients,
        np.array([(1 - level) * weights, level * weights]),
        np.maximum([-residuals, residuals], 0) + (0.3 * spread + 1e-3) / weights,
    )
    if not _follow_central_path(basis, level * weights, point, _MAX_ITERATIONS).all():
        raise SolverError(
            f"The interior-point method did not converge on {len(level)} quantile "
            "programs. Use a smaller gamma or a simpler basis."
        )
    return QuantileSolution(point.coefficients, level - point.primal[1] / weights)


def minimize_smoothed_loss(
    problem: QuantileProblem, row_scales: FloatArray, kernel_row_count: int
) -> tuple[FloatArray, FloatArray]:
    """Return θ and the bandwidth, which covers about `kernel_row_count` rows.

    The loss is convolved with a uniform kernel, so that only those rows enter the
    Hessian. The bandwidth applies to the residuals multiplied by `row_scales`. θ is a
    starting point, and need not have converged.
    """
    basis, level = problem.basis, problem.level
    batch, row_count = problem.response.shape
    stride = max(1, row_count // kernel_row_count)
    sample_basis = basis.take_rows(np.arange(0, row_count, stride))
    sample_response = problem.response[:, ::stride].copy()
    fraction = np.minimum(kernel_row_count / row_count, np.minimum(level, 1 - level))
    coefficients = basis.compute_moments(problem.response * basis.weights)
    residuals = sample_response - sample_basis.compute_fitted(coefficients)
    shift = _compute_quantiles(residuals, level)
    coefficients[:, : basis.n_groups] += shift * basis.group_norms
    bandwidth = fraction * np.abs(residuals - shift).mean(axis=1, keepdims=True) + 1e-6
    floor = _MIN_BANDWIDTH * bandwidth
    step, initial_slope = np.zeros_like(coefficients), np.zeros((batch, 1))
    damping = np.full((batch, 1), _INITIAL_DAMPING)
    ridge = ArrowheadMatrix.build_identity(batch, basis.n_groups, basis.n_dense)
    curvature = problem.weights * row_scales
    for _ in range(_MAX_SMOOTHING_ITERATIONS):
        residuals = sample_response - sample_basis.compute_fitted(coefficients)
        distances = np.abs(residuals) * row_scales[::stride]
        bandwidth = np.maximum(bandwidth / 2, floor)
        bandwidth = np.maximum(bandwidth, _compute_quantiles(distances, fraction))
        moments, is_inside = _evaluate_smoothed_loss(
            problem, coefficients, row_scales, bandwidth
        )
        descent = moments / bandwidth
        is_overshoot = np.vecdot(descent, step)[:, None] < -0.7 * initial_slope
        damping = np.where(is_overshoot, np.minimum(damping * 4, 1), damping / 2)
        # Reweighted least squares has curvature 1/|r| on every row, and never
        # overshoots. A multiple of it damps the step where the kernel has few rows.
        majorizer = (
            curvature[:, ::stride] * bandwidth / np.maximum(distances, bandwidth)
        )
        hessian = ridge + sample_basis.compute_gram(damping * stride * majorizer)
        hessian += basis.sum_outer_products(is_inside, curvature)
        # After an overshoot, backtrack by half of the previous step.
        step = np.where(is_overshoot, step / 2, hessian.solve_system(moments))
        coefficients += np.where(is_overshoot, -step, step)
        slope = np.vecdot(descent, step)[:, None]
        initial_slope = np.where(is_overshoot, initial_slope / 2, slope)
        if (np.linalg.norm(step, axis=1) < _STEP_TOLERANCE * bandwidth[:, 0]).all():
            break
    return coefficients, bandwidth


def _evaluate_smoothed_loss(
    problem: QuantileProblem,
    coefficients: FloatArray,
    row_scales: FloatArray,
    bandwidth: FloatArray,
) -> tuple[FloatArray, BoolArray]:
    """Return the gradient times −2 × `bandwidth`, and a mask of the kernel's rows."""
    residuals = problem.compute_residuals(coefficients)
    residuals *= row_scales
    is_inside = (residuals >= -bandwidth) & (residuals <= bandwidth)
    slopes = residuals.clip(-bandwidth, bandwidth, out=residuals)
    slopes += (2 * problem.level - 1) * bandwidth
    slopes *= problem.weights
    return problem.basis.compute_moments(slopes), is_inside


def _compute_quantiles(values: FloatArray, levels: FloatArray) -> FloatArray:
    """Return each row's quantile at its own entry of (batch, 1) `levels`."""
    ranks = (levels * (values.shape[1] - 1)).round().astype(np.intp)
    return np.take_along_axis(np.sort(values, axis=1), ranks, axis=1)


@dataclass(frozen=True, eq=False)
class _ReducedDesign:
    """Each program's own rows, multiplied by their weights and sorted by group.

    A cell is one group of one program. `cell_starts` indexes the flattened rows.
    """

    intercepts: FloatArray  # (batch, rows)
    columns: FloatArray  # (batch, dense, rows)
    cells: IntArray  # (batch, rows)
    cell_starts: IntArray

    def compute_fitted(self, coefficients: FloatArray) -> FloatArray:
        group_count = coefficients.shape[1] - self.columns.shape[1]
        fitted = (coefficients[:, None, group_count:] @ self.columns)[:, 0]
        return fitted + coefficients[:, :group_count].take(self.cells) * self.intercepts

    def compute_moments(self, weighted: FloatArray) -> FloatArray:
        dense = (self.columns @ weighted[:, :, None])[:, :, 0]
        return np.hstack([self._sum_cells(weighted * self.intercepts), dense])

    def compute_gram(self, row_weights: FloatArray) -> ArrowheadMatrix:
        weighted = self.columns * row_weights[:, None]
        if len(self.cell_starts) == len(weighted):
            cross = weighted @ self.intercepts[:, :, None]
        else:
            products = np.multiply(weighted.swapaxes(0, 1), self.intercepts, order="C")
            cross = self._sum_cells(products).swapaxes(0, 1)
        diagonal = self._sum_cells(row_weights * self.intercepts**2)
        return ArrowheadMatrix(diagonal, cross, weighted @ self.columns.mT)

    def _sum_cells(self, values: FloatArray) -> FloatArray:
        """Reduce the last two axes from (batch, rows) to (batch, groups)."""
        *leading, batch, _ = values.shape
        flat = values.reshape(*leading, self.cells.size)
        sums = np.add.reduceat(flat, self.cell_starts, axis=-1)
        return sums.reshape(*leading, batch, len(self.cell_starts) // batch)


def solve_reduced_problem(
    problem: QuantileProblem, start: FloatArray, is_below: BoolArray, rows: IntArray
) -> tuple[QuantileSolution, BoolArray]:
    """Keep the (batch, count) `rows` explicit, and aggregate the others by `is_below`.

    `start` is an approximate θ. Also return a mask of the programs that converged.
    """
    design, response, positions = _aggregate_rows(problem, is_below, rows)
    residuals = response - design.compute_fitted(start)
    explicit = np.take_along_axis(residuals, positions, axis=1)
    barrier = _BARRIER_FRACTION * np.abs(explicit).mean(axis=1, keepdims=True) + 1e-7
    # These slacks are centered: each product with `primal` equals `barrier`.
    half = np.abs(residuals) / 2
    margin = barrier + barrier**2 / (np.hypot(barrier, half) + half)
    slack = np.maximum([-residuals, residuals], 0) + margin
    point = _InteriorPoint(start.copy(), barrier / slack, slack, 1.0)
    is_converged = _follow_central_path(
        design, problem.level, point, _MAX_REDUCED_ITERATIONS
    )
    duals = problem.level - is_below
    explicit_duals = problem.level - np.take_along_axis(point.primal[1], positions, 1)
    np.put_along_axis(duals, rows, explicit_duals, axis=1)
    return QuantileSolution(point.coefficients, duals), is_converged


def _aggregate_rows(
    problem: QuantileProblem, is_below: BoolArray, rows: IntArray
) -> tuple[_ReducedDesign, FloatArray, IntArray]:
    """Return the reduced design, its response, and the positions of `rows` in them."""
    basis, (batch, count) = problem.basis, rows.shape
    member = np.arange(batch)[:, None]
    # The second axis holds the weight, the response, and then the dense columns.
    table = np.zeros((batch, 2 + basis.n_dense, count + 2 * basis.n_groups))
    table[:, 0, :count] = 1
    table[:, 1, :count] = problem.response[member, rows]
    table[:, 2:, :count] = basis.columns.take(rows, axis=1).swapaxes(0, 1)
    table[:, :, :count] *= np.take_along_axis(problem.weights, rows, 1)[:, None]
    masks = np.array([is_below, ~is_below])
    masks[:, member, rows] = False
    limits = np.append(basis.group_starts, is_below.shape[1])
    for group, (first, end) in enumerate(pairwise(limits)):
        sums = table[:, :, count + 2 * group : count + 2 * group + 2].transpose(2, 0, 1)
        weights = masks[..., first:end] * problem.weights[:, first:end]
        sums[..., 0] = weights.sum(axis=2)
        sums[..., 1] = np.vecdot(weights, problem.response[:, first:end])
        dense = weights.reshape(2 * batch, -1) @ basis.columns[:, first:end].T
        sums[..., 2:] = dense.reshape(2, batch, -1)

    aggregate_groups = np.tile(np.arange(basis.n_groups).repeat(2), (batch, 1))
    groups = np.hstack([basis.row_groups[rows], aggregate_groups])
    order = np.argsort(groups, axis=1, kind="stable")
    if basis.n_groups > 1:
        table = np.take_along_axis(table, order[:, None], axis=2)
        groups = groups[member, order]
    cells = groups + member * basis.n_groups
    design = _ReducedDesign(
        table[:, 0] / basis.group_norms[groups],
        table[:, 2:],
        cells,
        np.flatnonzero(np.diff(cells.ravel(), prepend=-1)),
    )
    return design, table[:, 1], np.argsort(order, axis=1, kind="stable")[:, :count]


class DesignMatrix(Protocol):
    """The batched products with a design matrix X, as in `OrthonormalBasis`."""

    def compute_fitted(self, coefficients: FloatArray) -> FloatArray: ...

    def compute_moments(self, weighted: FloatArray) -> FloatArray: ...

    def compute_gram(self, row_weights: FloatArray) -> ArrowheadMatrix: ...


@dataclass(eq=False)
class _InteriorPoint:
    """A point in the interior, for a batch of programs.

    `primal` holds the distances of w·d from its lower and upper limit, and `slack` the
    negative and the positive part of the residual. Both have shape (2, batch, rows),
    and their products vanish at the optimum. `infeasibility` is the fraction that
    remains of the initial Σ w·d·x, or 0 if that was 0.
    """

    coefficients: FloatArray
    primal: FloatArray
    slack: FloatArray
    infeasibility: FloatArray | float = 0.0


def _follow_central_path(
    design: DesignMatrix,
    upper_limits: FloatArray,
    point: _InteriorPoint,
    max_iterations: int,
) -> BoolArray:
    """Update `point` in place by Mehrotra's predictor-corrector steps.

    `upper_limits` is w·τ. Return a mask of the programs that converged.
    """
    primal, slack, row_count = point.primal, point.slack, point.primal.shape[2]
    for iteration in range(max_iterations):
        gap = np.vecdot(primal, slack).sum(axis=0)[:, None] / row_count
        is_converged = np.maximum(gap, point.infeasibility) < _TARGET_GAP
        if is_converged.all():
            break
        system = _NewtonSystem(design, primal, slack, upper_limits - primal[1])
        _, primal_change, slack_change = system.solve_for_targets(0.0)
        lengths = system.find_step_lengths(primal_change, slack_change)
        predicted = np.vecdot(
            primal + lengths[0] * primal_change, slack + lengths[1] * slack_change
        )
        center = (predicted.sum(axis=0)[:, None] / row_count / gap) ** 3 * gap / 2
        change, primal_change, slack_change = system.solve_for_targets(
            (center - primal_change * slack_change) / primal
        )
        lengths = system.find_step_lengths(primal_change, slack_change)
        is_slow = iteration >= _LONG_STEP_COUNT
        lengths *= (_SHORT_STEP_FRACTION if is_slow else _STEP_FRACTION) * ~is_converged
        primal += lengths[0] * primal_change
        slack += lengths[1] * slack_change
        point.coefficients += lengths[1] * change
        point.infeasibility *= 1 - lengths[0]
    return is_converged[:, 0]


class _NewtonSystem:
    """The optimality conditions, linearised at one iterate."""

    def __init__(
        self,
        design: DesignMatrix,
        primal: FloatArray,
        slack: FloatArray,
        weighted_duals: FloatArray,
    ) -> None:
        self.design, self.primal, self.slack = design, primal, slack
        self.weighted_duals, self.ratios = weighted_duals, slack / primal
        self.curvature = 1 / (self.ratios[0] + self.ratios[1])
        self.gram = design.compute_gram(self.curvature).add_ridge()

    def solve_for_targets(
        self, targets: FloatArray | float
    ) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return the changes in θ, `primal` and `slack` for slack `targets`."""
        offsets = targets - self.slack
        response = self.curvature * (offsets[0] - offsets[1])
        change = self.gram.solve_system(
            self.design.compute_moments(response + self.weighted_duals)
        )
        response -= self.curvature * self.design.compute_fitted(change)
        primal_change = np.array([response, -response])
        offsets -= self.ratios * primal_change
        return change, primal_change, offsets

    def find_step_lengths(
        self, primal_change: FloatArray, slack_change: FloatArray
    ) -> FloatArray:
        """Return the (2, batch, 1) longest steps, up to 1, that keep both positive."""
        rates = [
            (primal_change / self.primal).min(axis=(0, 2)),
            (slack_change / self.slack).min(axis=(0, 2)),
        ]
        return -1 / np.minimum(rates, -1)[:, :, None]

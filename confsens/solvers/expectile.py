"""The ℓ_Γ program: its loss, its optimality check, and its Newton solution.

In an orthonormal basis, ½ Σ u [(g − xθ)² + (Γ − 1) k (y − xθ)₋²] is a constant plus

    ½ ‖θ − ols_coefficients‖² + ½ Σ hinge_weights · (y − xθ)₋²

where `ols_coefficients` is the least-squares fit of g and hinge_weights = (Γ − 1) u k.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from confsens.arrays import BoolArray, FloatArray, IntArray
from confsens.solvers.arrowhead import ArrowheadMatrix
from confsens.solvers.basis import OrthonormalBasis
from confsens.solvers.newton import Iterate, NewtonStep, run_newton

GRADIENT_TOLERANCE = 1e-8
_ROUNDING_TOLERANCE = 1e-13
# Up to this many multiplications, one product for all programs beats a loop over them.
_MAX_SHARED_PRODUCTS, _PRODUCTS_PER_ROW = 270_000, 45
_MAX_MERGED_ROWS = 2_000  # beyond which the copy costs more than it saves
_START_ROWS, _START_ITERATIONS = 2_000, 3


@dataclass(frozen=True, eq=False)
class ExpectileIterate(Iterate):
    """The loss at `coefficients`, and the quadratic piece that they lie in.

    A row is active if its residual r is negative. With z = (x, response), the sums over
    the active rows are `gram` = Σ w z z', `moments` = Σ w r z and `squares` = Σ w r².
    `relative_gradient` is the largest over the batch.
    """

    residuals: FloatArray
    is_active: BoolArray
    gram: ArrowheadMatrix
    moments: FloatArray
    squares: FloatArray
    relative_gradient: float

    @property
    def is_optimal(self) -> bool:
        return self.relative_gradient <= GRADIENT_TOLERANCE


@dataclass(frozen=True, eq=False)
class ExpectileProblem:
    """A batch of programs on the same rows, each for y = `signs` × `response`.

    `response` is standardised, and has one row or one for each program. The hinge
    weights are (batch, 1) `strengths`, Γ − 1, times the shared `row_weights` w.
    """

    basis: OrthonormalBasis
    ols_coefficients: FloatArray
    response: FloatArray
    signs: FloatArray
    strengths: FloatArray
    row_weights: FloatArray

    @cached_property
    def augmented(self) -> OrthonormalBasis:
        """The columns z, which give the residuals at the coefficients (−θ, sign)."""
        basis = self.basis.append_columns(self.response[:, None])
        return basis.merge_columns() if len(basis.rows) <= _MAX_MERGED_ROWS else basis

    @cached_property
    def blocks(self) -> list[tuple[slice, OrthonormalBasis]]:
        return self.augmented.split_rows()

    @cached_property
    def curvature_scale(self) -> FloatArray:
        return 1 + self.strengths[:, 0] * self.row_weights.sum()

    def build_empty_iterate(self) -> ExpectileIterate:
        """Return the minimum of the piece in which no row is active."""
        basis, ols = self.basis, self.ols_coefficients
        batch, width = len(ols), basis.n_dense + 1
        shape, zeros = (batch, len(basis.rows)), np.zeros(batch)
        gram = ArrowheadMatrix(
            np.zeros((batch, basis.n_groups)),
            np.zeros((batch, width, basis.n_groups)),
            np.zeros((batch, width, width)),
        )
        moments = np.zeros((batch, basis.size + 1))
        return ExpectileIterate(
            ols,
            zeros,
            moments[:, 1:],
            np.broadcast_to(0.0, shape),
            np.zeros(shape, dtype=bool),
            gram,
            moments,
            zeros,
            np.inf,
        )

    def evaluate_loss(
        self, coefficients: FloatArray, known: ExpectileIterate
    ) -> ExpectileIterate:
        """Compute every residual, and update `known` by the rows that change side."""
        vector = np.concatenate([-coefficients, self.signs], axis=1)
        residuals = np.empty(known.is_active.shape)
        for rows, block in self.blocks:
            block.compute_fitted(vector, out=residuals[:, rows])
        is_active = residuals < 0
        # Increments, unlike the quadratic form itself, have no cancellation near θ.
        step = np.zeros(vector.shape)
        step[:, :-1] = known.coefficients - coefficients
        gram, moments = known.gram, known.moments + known.gram.multiply_vectors(step)
        squares = known.squares + np.vecdot(step, known.moments + moments)
        changes = is_active.view(np.int8) - known.is_active.view(np.int8)
        if len(changed := np.flatnonzero(changes.any(axis=0))):
            change = self.sum_changes(changes, changed)
            added = change.multiply_vectors(vector)
            gram, moments = gram + change, moments + added
            squares += np.vecdot(vector, added)
        offset = coefficients - self.ols_coefficients
        loss = (np.vecdot(offset, offset) + self.strengths[:, 0] * squares) / 2
        gradient = offset - self.strengths * moments[:, :-1]
        scale = self.curvature_scale * (1 + np.abs(coefficients).max(axis=1))
        relative = float((np.abs(gradient).max(axis=1) / scale).max())
        return ExpectileIterate(
            coefficients,
            loss,
            gradient,
            residuals,
            is_active,
            gram,
            moments,
            squares,
            relative,
        )

    def sum_changes(self, changes: IntArray, rows: IntArray) -> ArrowheadMatrix:
        """Return Σ change · w z z'. (batch, rows) `changes` are 0 outside `rows`."""
        basis, weights = self.augmented, self.row_weights
        if len(rows) * (_PRODUCTS_PER_ROW + basis.n_dense**2) <= _MAX_SHARED_PRODUCTS:
            row_weights = changes.take(rows, axis=1) * weights[rows]
            return basis.take_rows(rows).compute_gram(row_weights)
        # Neighbouring bounds have nearly the same rows, so one can build on another.
        # The largest Γ comes last, and has the fewest active rows.
        following: dict[float, int] = {}
        members, totals = [], np.eye(len(changes))
        for member, sign in reversed(list(enumerate(self.signs[:, 0].tolist()))):
            change, other = changes[member], following.get(sign)
            if other is not None and basis.has_shared_columns:
                difference = change - changes[other]
                if np.count_nonzero(difference) < np.count_nonzero(change):
                    change = difference
                    totals[member] += totals[other]
            changed, following[sign] = np.flatnonzero(change != 0), member
            members.append((changed, change[changed] * weights[changed]))
        return basis.sum_outer_products(members[::-1]).combine_members(totals)

    def build_hessian(self, gram: ArrowheadMatrix) -> ArrowheadMatrix:
        """Return the Hessian of the piece whose active rows have `gram`."""
        strengths = self.strengths[:, None]
        return ArrowheadMatrix(
            1 + self.strengths * gram.diagonal,
            strengths * gram.cross[:, :-1],
            np.eye(self.basis.n_dense) + strengths * gram.dense[:, :-1, :-1],
        )

    def take_members(self, members: slice) -> ExpectileProblem:
        """Return some programs of the batch. Their basis cannot `build_fit`."""

        def select_members(values: FloatArray) -> FloatArray:
            return values if len(values) == 1 else values[members]

        extra = self.basis.extra
        extra = extra and replace(extra, columns=select_members(extra.columns))
        return ExpectileProblem(
            replace(self.basis, extra=extra),
            self.ols_coefficients[members],
            select_members(self.response),
            select_members(self.signs),
            select_members(self.strengths),
            self.row_weights,
        )


def minimize_by_newton(
    problem: ExpectileProblem, tolerance: float = _ROUNDING_TOLERANCE
) -> ExpectileIterate:
    """Return an iterate with a relative gradient under `tolerance`.

    The loss is piecewise quadratic, so a full step within one piece is exact.
    """
    latest = problem.build_empty_iterate()

    def evaluate_loss(coefficients: FloatArray) -> ExpectileIterate:
        nonlocal latest
        latest = problem.evaluate_loss(coefficients, latest)
        return latest

    def compute_direction(iterate: ExpectileIterate) -> FloatArray:
        return -problem.build_hessian(iterate.gram).solve_system(iterate.gradient)

    def has_converged(step: NewtonStep[ExpectileIterate]) -> bool:
        iterate = step.current
        if iterate.relative_gradient <= tolerance:
            return True
        # A residual that is 0 up to rounding can change sign in every iteration.
        is_stalled = iterate.relative_gradient >= step.previous.relative_gradient
        return iterate.is_optimal and is_stalled

    return run_newton(
        evaluate_loss,
        compute_direction,
        has_converged,
        _shift_intercept(problem),
        "Newton's method did not converge on the ℓ_Γ program. Use a smaller gamma, a "
        "simpler basis or a penalty.",
    ).current


def _shift_intercept(problem: ExpectileProblem) -> FloatArray:
    """Return the least-squares fit plus about the best constant, from a subsample."""
    basis, stride = problem.augmented, len(problem.row_weights) // _START_ROWS + 1
    rows, start = slice(None, None, stride), problem.ols_coefficients.copy()
    residuals = basis.take_rows(rows).compute_fitted(np.hstack([-start, problem.signs]))
    weights = stride * problem.row_weights[rows] * problem.strengths
    shift = np.zeros((len(start), 1))
    for _ in range(_START_ITERATIONS):
        active = weights * (residuals < shift)
        shift[:, 0] = np.vecdot(active, residuals) / (1 + active.sum(axis=1))
    start[:, : basis.n_groups] += shift * basis.group_norms
    return start

"""Weighted binomial and multinomial logistic regression.

The Hessian of a multinomial logistic likelihood, and its linear systems.

Probabilities have shape (classes, rows), and right sides (batch, logits, size).
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count

import numpy as np
import scipy

from confsens.arrays import BoolArray, FloatArray, IntArray, make_chunks
from confsens.errors import SolverError
from confsens.solvers.basis import OrthonormalBasis
from confsens.solvers.newton import Iterate, NewtonStep, run_newton

# Keeps the Hessian invertible where probabilities have reached 0 or 1.
JITTER = 1e-14
_CHUNK_ENTRIES = 2**19
# Forming the Hessian costs as much as one Hessian-vector product per this many slopes.
_SLOPES_PER_PRODUCT = 8
_MIN_PRODUCT_BUDGET = 25
# A preconditioner's sample has this fraction of the rows, within limits per column.
_SAMPLE_FRACTION, _SAMPLE_ROWS_PER_COLUMN = 0.03, (50, 400)
_MIN_SAMPLING_RATIO = 4  # a larger fraction of the rows saves too little time


class LogitHessian:
    """The Hessian of the negative log-likelihood, with the groups eliminated."""

    def __init__(self, basis: OrthonormalBasis, probabilities: FloatArray) -> None:
        n_logits, n_groups = len(probabilities) - 1, basis.n_groups
        mixed, dense = _sum_class_products(basis, probabilities[1:])
        for j, row in enumerate(probabilities[1:]):
            # p − p² would lose its precision where p is near 1.
            gram = basis.compute_gram((row * (1 - row) * basis.weights)[None])
            mixed[:, j, j, 0], mixed[:, j, j, 1:] = gram.diagonal[0], gram.cross[0].T
            dense[j, :, j] = gram.dense[0]
        n_slopes = n_logits * basis.n_dense
        self._blocks = mixed[..., 0] + JITTER * np.eye(n_logits)
        self._cross = mixed[..., 1:].reshape(n_groups * n_logits, n_slopes)
        self._eliminated = np.linalg.solve(
            self._blocks, self._cross.reshape(n_groups, n_logits, n_slopes)
        ).reshape(self._cross.shape)
        schur = dense.reshape(n_slopes, n_slopes) + JITTER * np.eye(n_slopes)
        schur -= self._cross.T @ self._eliminated
        self._schur_factors = scipy.linalg.lu_factor(schur, check_finite=False)

    def solve_system(self, right_sides: FloatArray) -> FloatArray:
        """Apply the inverse Hessian to `right_sides`."""
        batch, n_logits, size = right_sides.shape
        n_groups = len(self._blocks)
        head = np.linalg.solve(self._blocks, right_sides[:, :, :n_groups].T)
        head = head.reshape(n_groups * n_logits, batch)
        tail = right_sides[:, :, n_groups:].reshape(batch, self._cross.shape[1]).T
        slopes = scipy.linalg.lu_solve(
            self._schur_factors, tail - self._cross.T @ head, check_finite=False
        )
        intercepts = head - self._eliminated @ slopes
        return np.concatenate(
            [
                intercepts.reshape(n_groups, n_logits, batch).T,
                slopes.T.reshape(batch, n_logits, size - n_groups),
            ],
            axis=2,
        )


class HessianSolver:
    """Solves systems in the Hessian, without forming it if it has many slopes.

    It then runs conjugate gradients, preconditioned by the Hessian of `sample`, until
    their products have cost as much as the full Hessian, which it uses from then on.
    """

    def __init__(
        self,
        basis: OrthonormalBasis,
        probabilities: FloatArray,
        sample: OrthonormalBasis | None,
    ) -> None:
        self._basis, self._probabilities, self._sample = basis, probabilities, sample
        self._product_budget = 0
        if sample is not None:
            self._product_budget = _count_affordable_products(basis, len(probabilities))

    def solve_system(self, right_sides: FloatArray, tolerance: float) -> FloatArray:
        """Apply the inverse Hessian, to a relative `tolerance` in its own norm."""
        if self._product_budget < 5 * len(right_sides):
            return self._hessian.solve_system(right_sides)
        return np.array([self._solve_iteratively(b, tolerance) for b in right_sides])

    @cached_property
    def _hessian(self) -> LogitHessian:
        self._product_budget = 0
        return LogitHessian(self._basis, self._probabilities)

    @cached_property
    def _preconditioner(self) -> LogitHessian:
        assert self._sample is not None
        return LogitHessian(self._sample, self._probabilities[:, self._sample.rows])

    def _solve_iteratively(self, right: FloatArray, tolerance: float) -> FloatArray:
        # scipy's cg stops on the Euclidean residual, which ignores the directions of
        # low curvature that reveal separation. The preconditioned residual does not.
        solution, direction = np.zeros((2, *right.shape))
        residual, previous_error = right.copy(), np.inf
        while self._product_budget > 0:
            step = self._preconditioner.solve_system(residual[None])[0]
            error = np.vdot(residual, step)
            if error < 0:  # rounding error has made the preconditioner indefinite
                break
            if error <= tolerance**2 * np.vdot(solution, right):
                return solution
            direction = step + error / previous_error * direction
            product = self._multiply_hessian(direction)
            length = error / np.vdot(direction, product)
            solution += length * direction
            residual -= length * product
            previous_error = error
        return self._hessian.solve_system(right[None])[0]

    def _multiply_hessian(self, direction: FloatArray) -> FloatArray:
        self._product_budget -= 1
        product = JITTER * direction
        for rows, part, groups in self._chunks:
            probabilities = self._probabilities[1:, rows]
            coordinates = np.r_[groups, self._basis.n_groups : self._basis.size]
            changes = part.compute_fitted(direction[:, coordinates])
            changes -= np.einsum("ji,ji->i", changes, probabilities)
            changes *= probabilities
            changes *= part.weights
            product[:, coordinates] += part.compute_moments(changes)
        return product

    @cached_property
    def _chunks(self) -> list[tuple[slice, OrthonormalBasis, IntArray]]:
        """The rows in slices that fit the CPU cache, with their basis and groups."""
        basis = self._basis
        chunks = make_chunks(
            len(basis.rows), max(2**16 // len(self._probabilities), 256)
        )
        return [
            (rows, _restrict_basis(basis, rows), np.unique(basis.row_groups[rows]))
            for rows in chunks
        ]


def sample_preconditioner_rows(
    basis: OrthonormalBasis, n_classes: int
) -> OrthonormalBasis | None:
    """Return the sample for a `HessianSolver`, or None if the Hessian is cheaper."""
    if _count_affordable_products(basis, n_classes) < _MIN_PRODUCT_BUDGET:
        return None
    limits = np.multiply(_SAMPLE_ROWS_PER_COLUMN, basis.size)
    return sample_rows(basis, int(np.clip(_SAMPLE_FRACTION * len(basis.rows), *limits)))


def sample_rows(basis: OrthonormalBasis, row_count: int) -> OrthonormalBasis | None:
    """Return `basis` on a weighted sample of about `row_count` rows, if that is few.

    Rows are drawn in proportion to leverage, which keeps those of rare levels. The
    sample has the same coefficients, and its `rows` index the rows of `basis`.
    """
    if _MIN_SAMPLING_RATIO * row_count > len(basis.rows):
        return None
    rates = np.minimum(basis.compute_leverages() * (row_count / basis.size), 1)
    rates[basis.group_starts] = 1
    rows = np.flatnonzero(np.random.default_rng(0).random(len(rates)) < rates)
    sample = _restrict_basis(basis, rows)
    weights = sample.weights / rates[rows]
    return replace(sample, rows=rows, weights=weights / weights.sum())


def _restrict_basis(
    basis: OrthonormalBasis, rows: IntArray | slice
) -> OrthonormalBasis:
    """Return the same basis vectors on the sorted `rows`, for the groups that occur."""
    groups, starts = np.unique(basis.row_groups[rows], return_index=True)
    return replace(
        basis,
        rows=basis.rows[rows],
        weights=basis.weights[rows],
        groups=basis.groups[groups],
        group_starts=starts,
        group_norms=basis.group_norms[groups],
        columns=basis.get_dense_columns(0, rows),
        extra=None,
    )


def _count_affordable_products(basis: OrthonormalBasis, n_classes: int) -> int:
    return (n_classes - 1) * basis.n_dense // _SLOPES_PER_PRODUCT


def _sum_class_products(
    basis: OrthonormalBasis, probabilities: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return −Σ weight · p_j p_k x x', which is the Hessian's block for logits j ≠ k.

    The first array, (groups, logits, logits, 1 + dense), pairs each group with itself
    and the dense columns. The second is (logits, dense, logits, dense).
    """
    n_logits, width = len(probabilities), basis.n_dense
    mixed = np.zeros((basis.n_groups, n_logits, n_logits, 1 + width))
    dense = np.zeros((n_logits * (1 + width),) * 2)
    chunk_size = max(_CHUNK_ENTRIES // len(dense), 2048)
    for rows in make_chunks(len(basis.rows) if n_logits > 1 else 0, chunk_size):
        scaled = probabilities[:, rows] * np.sqrt(basis.weights[rows])
        products = np.empty((n_logits, 1 + width, scaled.shape[1]))
        products[:, 0] = scaled
        np.multiply(scaled[:, None], basis.get_dense_columns(0, rows), products[:, 1:])
        flat = products.reshape(len(dense), -1)
        dense -= flat @ flat.T
        groups, starts = np.unique(basis.row_groups[rows], return_index=True)
        if len(groups) < 10 * n_logits:  # a product for each group is then faster
            for group, part in zip(
                groups, np.split(products, starts[1:], 2), strict=True
            ):
                mixed[group] -= part[:, 0] @ part.mT
        else:
            for j, row in enumerate(scaled):
                sums = np.add.reduceat(products * row, starts, axis=2)
                mixed[groups, j] -= sums.transpose(2, 0, 1)
    mixed /= basis.group_norms[:, None, None, None]
    mixed[..., 0] /= basis.group_norms[:, None, None]
    return mixed, dense.reshape((n_logits, 1 + width) * 2)[:, 1:, :, 1:]


_MAX_ITERATIONS = 200
_MAX_LOG_ODDS = 500  # their exponentials cannot overflow
_DECREMENT_TOLERANCE = 1e-11
_STALLED_TOLERANCE = 1e-7  # applies once rounding error stops the loss from falling
_MAX_FLAT_CURVATURE, _MIN_PROBABILITY = 10 * JITTER, 1e-12
# If the maximum is known to be finite, the last step squares this error.
_WARM_START_TOLERANCE = 1e-6
# A fit to a sample of this many rows per coefficient is the start on large data.
_START_ROWS_PER_COEFFICIENT, _MIN_START_ROWS = 30, 30_000
_MAX_START_ITERATIONS = 12  # a sample that needs more is probably separated


@dataclass(frozen=True, eq=False)
class LogitFit:
    """Log-odds coefficients against class 0, and (classes, rows) probabilities.

    `separation_mask` is None unless the data are separated. It then marks the
    probabilities whose maximum-likelihood value is 0.
    """

    coefficients: FloatArray
    probabilities: FloatArray
    separation_mask: BoolArray | None


@dataclass(frozen=True, eq=False)
class _LogitIterate(Iterate):
    probabilities: FloatArray


def fit_logit(
    basis: OrthonormalBasis,
    targets: FloatArray | BoolArray,
    start: FloatArray | None = None,
    max_iterations: int = _MAX_ITERATIONS,
) -> LogitFit:
    """Maximise the likelihood of `targets`, the proportion of each class but class 0.

    Pass `start` only if the data are known not to be separated.
    """
    weighted_targets = targets * basis.weights
    moments = basis.compute_moments(weighted_targets)
    sample = sample_preconditioner_rows(basis, len(targets) + 1)

    def evaluate_loss(flat: FloatArray) -> _LogitIterate:
        coefficients = flat.reshape(moments.shape)
        probabilities, log_normalizer = _apply_softmax(
            basis.compute_fitted(coefficients)
        )
        loss = log_normalizer @ basis.weights - np.vdot(coefficients, moments)
        gradient = basis.compute_moments(probabilities[1:] * basis.weights) - moments
        return _LogitIterate(flat, loss[None], gradient.reshape(1, -1), probabilities)

    def compute_direction(iterate: _LogitIterate) -> FloatArray:
        solver = HessianSolver(basis, iterate.probabilities, sample)
        gradient = iterate.gradient.reshape(1, *moments.shape)
        # A tolerance that falls with the gradient keeps the convergence superlinear.
        tolerance = np.clip(np.linalg.norm(gradient), 1e-3, 0.2)
        return -solver.solve_system(gradient, tolerance).reshape(1, -1)

    initial = _fit_sample(basis, targets) if start is None else start
    if initial is None:
        initial = _fit_intercepts(basis, weighted_targets)
    fit = _maximize_likelihood(
        evaluate_loss,
        compute_direction,
        initial.reshape(1, -1),
        start is not None,
        max_iterations,
    )
    return replace(fit, coefficients=fit.coefficients.reshape(moments.shape))


def find_warm_start(
    basis: OrthonormalBasis, probabilities: FloatArray | None
) -> FloatArray | None:
    """Return the `start` of an earlier fit on the design, unless that was separated."""
    if probabilities is None or probabilities.min() <= 0:
        return None
    logs = np.log(probabilities.take(basis.rows, axis=1))
    return basis.fit_least_squares(logs[1:] - logs[0])


def fit_binary_logits(basis: OrthonormalBasis, proportions: FloatArray) -> LogitFit:
    """Fit each row of `proportions` on its own. Probabilities gain a batch axis."""
    moments = basis.compute_moments(proportions * basis.weights)

    def evaluate_loss(coefficients: FloatArray) -> _LogitIterate:
        probabilities, log_normalizer = _apply_softmax(
            basis.compute_fitted(coefficients)[None]
        )
        loss = np.vecdot(log_normalizer, basis.weights) - np.vecdot(
            coefficients, moments
        )
        gradient = basis.compute_moments(probabilities[1] * basis.weights) - moments
        return _LogitIterate(coefficients, loss, gradient, probabilities)

    def compute_direction(iterate: _LogitIterate) -> FloatArray:
        first, second = iterate.probabilities
        hessian = basis.compute_gram((first * second + JITTER) * basis.weights)
        return -hessian.add_ridge().solve_system(iterate.gradient)

    if np.minimum(proportions, 1 - proportions).min() > 1e-10:
        # This is the solution if the proportions are another fit on the same terms.
        initial = basis.fit_least_squares(np.log(proportions / (1 - proportions)))
    else:
        initial = _fit_intercepts(basis, (proportions * basis.weights)[:, None])[:, 0]
    return _maximize_likelihood(evaluate_loss, compute_direction, initial, False)


def _maximize_likelihood(
    evaluate_loss: Callable[[FloatArray], _LogitIterate],
    compute_direction: Callable[[_LogitIterate], FloatArray],
    initial: FloatArray,
    is_finite: bool,
    max_iterations: int = _MAX_ITERATIONS,
) -> LogitFit:
    """Run Newton's method. Unless the maximum `is_finite`, detect separation.

    Each member of the batch stops on its own, so the others cannot affect its fit.
    """
    is_done: BoolArray = np.zeros((len(initial), 1), dtype=bool)
    is_vanishing: BoolArray = np.zeros((1, 1), dtype=bool)
    iterations = count(1)

    def has_converged(step: NewtonStep[_LogitIterate]) -> bool:
        nonlocal is_done, is_vanishing
        current, previous = step.current, step.previous
        is_stalled = current.loss >= previous.loss
        tolerance = np.where(is_stalled, _STALLED_TOLERANCE, _DECREMENT_TOLERANCE)
        is_small = step.decrements < (_WARM_START_TOLERANCE if is_finite else tolerance)
        is_last = is_small[:, None] & ~is_done
        if next(iterations) == max_iterations and not is_finite:
            is_zero = _find_flat_separation(step) & ~is_done
            is_vanishing = is_vanishing | is_zero
            is_last |= is_zero.any(axis=(0, -1)).reshape(-1, 1)
        if is_last.any() and not is_finite:
            # Near a finite maximum the last step hardly changes the probabilities.
            is_falling = current.probabilities < 0.7 * previous.probabilities
            is_vanishing = is_vanishing | (is_falling & is_last)
        is_done = is_done | is_last
        return bool(is_done.all())

    last = run_newton(
        evaluate_loss,
        lambda iterate: compute_direction(iterate) * ~is_done,
        has_converged,
        initial,
        f"A logistic model did not converge in {max_iterations} iterations. Simplify "
        "its formula, or rescale extreme covariates or weights.",
        max_iterations,
    ).current
    separation_mask = None
    if is_vanishing.any():
        axes = (0, -1)  # the classes and the rows
        is_separated = is_vanishing.any(axis=axes, keepdims=True)
        separation_mask = is_vanishing | (
            is_separated & (last.probabilities < _MIN_PROBABILITY)
        )
    return LogitFit(last.coefficients, last.probabilities, separation_mask)


def _find_flat_separation(step: NewtonStep[_LogitIterate]) -> BoolArray:
    """Mark the vanished probabilities of the members whose step had no curvature.

    Separation by a tiny margin drives the curvature under the Hessian's jitter, and the
    probabilities then vanish too slowly to be seen falling.
    """
    change = step.current.coefficients - step.previous.coefficients
    is_flat = step.decrements < _MAX_FLAT_CURVATURE * np.vecdot(change, change)
    return (step.current.probabilities < _MIN_PROBABILITY) & is_flat[:, None]


def _fit_sample(
    basis: OrthonormalBasis, targets: FloatArray | BoolArray
) -> FloatArray | None:
    """Return a sample's coefficients, unless the rows are few or it is separated."""
    row_count = _START_ROWS_PER_COEFFICIENT * len(targets) * basis.size
    sample = sample_rows(basis, max(row_count, _MIN_START_ROWS))
    if sample is None:
        return None
    try:
        fit = fit_logit(sample, targets[:, sample.rows], None, _MAX_START_ITERATIONS)
    except SolverError:
        return None
    return fit.coefficients if fit.separation_mask is None else None


def _fit_intercepts(
    basis: OrthonormalBasis, weighted_targets: FloatArray
) -> FloatArray:
    proportions = np.maximum(weighted_targets.sum(axis=-1, keepdims=True), 1e-12)
    remainder = 1 - proportions.sum(axis=-2, keepdims=True)
    log_odds = np.log(proportions / np.maximum(remainder, 1e-12))
    coefficients = np.zeros((*log_odds.shape[:-1], basis.size))
    coefficients[..., : basis.n_groups] = log_odds * basis.group_norms
    return coefficients


def _apply_softmax(log_odds: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the probabilities and their log normaliser from one exponentiation."""
    probabilities = np.empty((len(log_odds) + 1, *log_odds.shape[1:]))
    shift: FloatArray | float = 0.0
    if log_odds.max() > _MAX_LOG_ODDS:
        shift = np.maximum(log_odds.max(axis=0), 0)
        log_odds = log_odds - shift
    probabilities[0] = np.exp(-shift)
    np.exp(log_odds, out=probabilities[1:])
    total = probabilities.sum(axis=0)
    probabilities /= total
    return probabilities, np.add(shift, np.log(total, out=total), out=total)

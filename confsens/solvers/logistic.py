"""Weighted binomial and multinomial logistic regression, with detection of separation.

Coefficients are log odds against class 0. Probabilities have shape (classes, rows), and
the right sides of the Hessian's systems (batch, logits, size).
"""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import scipy

from confsens.arrays import BoolArray, FloatArray, make_chunks
from confsens.errors import SolverError
from confsens.solvers.basis import OrthonormalBasis
from confsens.solvers.optimizers import Iterate, search_line

# Keeps the Hessian invertible where probabilities have reached 0 or 1.
JITTER = 1e-14
_MAX_ITERATIONS = 200
_MAX_LOG_ODDS = 500  # their exponentials cannot overflow
_DECREMENT_TOLERANCE = 1e-11
_STALLED_TOLERANCE = 1e-7  # applies once rounding error stops the loss from falling
# If the maximum is known to be finite, the last step squares this error.
_WARM_START_TOLERANCE = 1e-6
# Under separation, each step multiplies a vanishing probability by about 1/e.
_MAX_VANISHING_RATIO = 0.7
_MAX_FLAT_CURVATURE, _MIN_PROBABILITY = 10 * JITTER, 1e-12
# A fit to a sample of this many rows per coefficient is the start on large data.
_START_ROWS_PER_COEFFICIENT, _MIN_START_ROWS = 30, 10_000
_MAX_START_ITERATIONS = 12  # a sample that needs more is probably separated
_MIN_SAMPLING_RATIO = 4  # a larger fraction of the rows saves too little time
_CHUNK_ENTRIES = 2**19
# Forming the Hessian costs as much as one Hessian-vector product per this many slopes.
_SLOPES_PER_PRODUCT = 8
_MIN_PRODUCT_BUDGET = 25
# A preconditioner's sample has this fraction of the rows, within limits per column.
_SAMPLE_FRACTION, _SAMPLE_ROWS_PER_COLUMN = 0.03, (50, 400)


@dataclass(frozen=True, eq=False)
class LogitFit:
    """The coefficients in a basis, and the probabilities on its rows.

    `separation_mask` is None unless the data are separated. It then marks the
    probabilities whose maximum-likelihood value is 0.
    """

    coefficients: FloatArray
    probabilities: FloatArray
    separation_mask: BoolArray | None


def fit_logit(
    basis: OrthonormalBasis,
    targets: FloatArray | BoolArray,
    earlier_probabilities: FloatArray | None = None,
    max_iterations: int = _MAX_ITERATIONS,
) -> LogitFit:
    """Fit one model to `targets`, the proportion of each class but class 0.

    `earlier_probabilities` are its fit under other weights, on all rows of the design.
    Unless that was separated, it is the start, and the maximum is known to be finite.
    """
    if earlier_probabilities is not None and earlier_probabilities.min() > 0:
        logs = np.log(earlier_probabilities.take(basis.rows, axis=1))
        start = basis.fit_least_squares(logs[1:] - logs[0])
        tolerance = _WARM_START_TOLERANCE
    else:
        start, tolerance = _choose_start(basis, targets), 0.0
    sample = sample_preconditioner_rows(basis, len(targets) + 1)
    fit = _maximize_likelihood(
        basis, targets, start.reshape(1, -1), sample, tolerance, max_iterations
    )
    mask = None if fit.separation_mask is None else fit.separation_mask[:, 0]
    return LogitFit(
        fit.coefficients.reshape(start.shape), fit.probabilities[:, 0], mask
    )


def fit_binary_logits(basis: OrthonormalBasis, proportions: FloatArray) -> LogitFit:
    """Fit each row of `proportions` separately. Probabilities are (2, batch, rows)."""
    if np.minimum(proportions, 1 - proportions).min() > 1e-10:
        # This is the solution if the proportions are another fit on the same terms.
        start = basis.fit_least_squares(np.log(proportions / (1 - proportions)))
    else:
        start = _fit_intercepts(basis, (proportions * basis.weights)[:, None])[:, 0]
    return _maximize_likelihood(basis, proportions, start)


def fit_finite_logits(basis: OrthonormalBasis, proportions: FloatArray) -> FloatArray:
    """Return the coefficients of each row of `proportions`, which are inside (0, 1).

    The last step is at most a standard error long, and leaves a small part of that.
    """
    start = _fit_intercepts(basis, (proportions * basis.weights)[:, None])[:, 0]
    tolerance = max(float(basis.weights.min()), _WARM_START_TOLERANCE)
    return _maximize_likelihood(basis, proportions, start, None, tolerance).coefficients


def _choose_start(
    basis: OrthonormalBasis, targets: FloatArray | BoolArray
) -> FloatArray:
    """Return a sample's fit, or intercepts if the rows are few or it is separated."""
    row_count = _START_ROWS_PER_COEFFICIENT * len(targets) * basis.size
    if sample := sample_rows(basis, max(row_count, _MIN_START_ROWS)):
        with suppress(SolverError):
            fit = fit_logit(
                sample, targets[:, sample.rows], None, _MAX_START_ITERATIONS
            )
            if fit.separation_mask is None:
                return fit.coefficients
    return _fit_intercepts(basis, targets * basis.weights)


def _fit_intercepts(
    basis: OrthonormalBasis, weighted_targets: FloatArray
) -> FloatArray:
    proportions = np.maximum(weighted_targets.sum(axis=-1, keepdims=True), 1e-12)
    remainder = 1 - proportions.sum(axis=-2, keepdims=True)
    log_odds = np.log(proportions / np.maximum(remainder, 1e-12))
    coefficients = np.zeros((*log_odds.shape[:-1], basis.size))
    coefficients[..., : basis.n_groups] = log_odds * basis.group_norms
    return coefficients


@dataclass(frozen=True, eq=False)
class _LogitIterate(Iterate):
    probabilities: FloatArray  # (classes, batch, rows)


def _maximize_likelihood(
    basis: OrthonormalBasis,
    targets: FloatArray | BoolArray,
    start: FloatArray,
    sample: OrthonormalBasis | None = None,
    finite_tolerance: float = 0.0,
    max_iterations: int = _MAX_ITERATIONS,
) -> LogitFit:
    """Run Newton's method. Detect separation, unless there is a `finite_tolerance`.

    That is the last squared Newton decrement for a maximum that is known to be finite.
    `start` is (batch, logits × size), for binary models or a single multinomial one.
    Each member of the batch stops separately, so the others cannot affect its fit.
    """
    moments = basis.compute_moments(targets * basis.weights).reshape(start.shape)
    evaluate = partial(_evaluate_loss, basis, moments)
    current, is_finite = evaluate(start), finite_tolerance > 0
    is_done = np.zeros(len(start), dtype=bool)
    is_vanishing = np.zeros(current.probabilities.shape, dtype=bool)
    for iteration in range(1, max_iterations + 1):
        direction = _compute_direction(basis, current, sample)
        direction[is_done] = 0
        previous, current = current, search_line(evaluate, current, direction)
        decrements = previous.compute_decrements(direction)
        is_stalled = current.loss >= previous.loss
        tolerance = np.where(is_stalled, _STALLED_TOLERANCE, _DECREMENT_TOLERANCE)
        is_last = decrements < (finite_tolerance or tolerance)
        is_last &= ~is_done
        if iteration == max_iterations and not is_finite:
            # Separation by a tiny margin drives the curvature under the jitter, and the
            # probabilities then vanish too slowly to be seen falling.
            change = current.coefficients - previous.coefficients
            is_flat = decrements < _MAX_FLAT_CURVATURE * np.vecdot(change, change)
            is_zero = (current.probabilities < _MIN_PROBABILITY) & is_flat[:, None]
            is_vanishing |= is_zero
            is_last |= is_zero.any(axis=(0, 2))
        if is_last.any() and not is_finite:
            # Near a finite maximum the last step hardly changes the probabilities.
            limits = _MAX_VANISHING_RATIO * previous.probabilities
            is_vanishing |= (current.probabilities < limits) & is_last[:, None]
        is_done |= is_last
        if is_done.all():
            break
    else:
        raise SolverError(
            f"A logistic model did not converge in {max_iterations} iterations. "
            "Simplify its formula, or rescale extreme covariates or weights."
        )
    if not is_vanishing.any():
        return LogitFit(current.coefficients, current.probabilities, None)
    is_separated = is_vanishing.any(axis=(0, 2), keepdims=True)
    is_vanishing |= is_separated & (current.probabilities < _MIN_PROBABILITY)
    return LogitFit(current.coefficients, current.probabilities, is_vanishing)


def _evaluate_loss(
    basis: OrthonormalBasis, moments: FloatArray, coefficients: FloatArray
) -> _LogitIterate:
    """Return the negative log-likelihood, given the targets' `moments`."""
    log_odds = basis.compute_fitted(coefficients.reshape(-1, basis.size))
    probabilities, log_normalizer = _apply_softmax(
        log_odds.reshape(-1, len(coefficients), len(basis.rows))
    )
    loss = np.vecdot(log_normalizer, basis.weights) - np.vecdot(coefficients, moments)
    weighted = (probabilities[1:] * basis.weights).reshape(log_odds.shape)
    gradient = basis.compute_moments(weighted).reshape(moments.shape) - moments
    return _LogitIterate(coefficients, loss, gradient, probabilities)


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


def _compute_direction(
    basis: OrthonormalBasis, iterate: _LogitIterate, sample: OrthonormalBasis | None
) -> FloatArray:
    probabilities, gradient = iterate.probabilities, iterate.gradient
    if len(probabilities) == 2 and sample is None:
        curvature = (probabilities[0] * probabilities[1] + JITTER) * basis.weights
        return -basis.compute_gram(curvature).add_ridge().solve_system(gradient)
    solver = HessianSolver(basis, probabilities[:, 0], sample)
    # A tolerance that falls with the gradient keeps the convergence superlinear.
    tolerance = np.clip(np.linalg.norm(gradient), 1e-3, 0.2)
    step = solver.solve_system(gradient.reshape(1, -1, basis.size), tolerance)
    return -step.reshape(1, -1)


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
        chunk_size = max(2**16 // len(direction), 256, self._basis.n_groups)
        for rows in make_chunks(len(self._basis.rows), chunk_size):
            part, probabilities = (
                self._basis.take_rows(rows),
                self._probabilities[1:, rows],
            )
            changes = part.compute_fitted(direction)
            changes -= np.einsum("ji,ji->i", changes, probabilities)
            changes *= probabilities
            changes *= part.weights
            product += part.compute_moments(changes)
        return product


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
    sample = basis.take_rows(rows)
    weights = sample.weights / rates[rows]
    return replace(sample, rows=rows, weights=weights / weights.sum())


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

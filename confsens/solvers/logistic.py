"""Weighted binomial and multinomial logistic regression."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from confsens.arrays import BoolArray, FloatArray
from confsens.errors import SolverError
from confsens.solvers.basis import OrthonormalBasis
from confsens.solvers.logit_hessian import (
    JITTER,
    HessianSolver,
    sample_preconditioner_rows,
    sample_rows,
)
from confsens.solvers.newton import Iterate, NewtonStep, run_newton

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

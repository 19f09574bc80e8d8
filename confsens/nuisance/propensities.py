"""Fitting one propensity or censoring model."""

from collections.abc import Callable

import numpy as np

from confsens.arrays import FloatArray, IntArray
from confsens.data.episodes import PropensityDesign
from confsens.errors import LimitError
from confsens.formula.design import Design
from confsens.nuisance.sklearn_models import predict_class_probabilities
from confsens.solvers.basis import OrthonormalBasis
from confsens.solvers.logistic import find_warm_start, fit_logit
from confsens.solvers.orthonormalize import build_basis

MAX_COEFFICIENTS = 4_000
MAX_OPERATIONS = 2e13


def fit_class_probabilities(
    model: PropensityDesign,
    class_codes: IntArray,
    weights: FloatArray,
    splits: list[IntArray],
    seed: int,
    get_warm_start: Callable[[], FloatArray] | None = None,
) -> tuple[FloatArray, IntArray | None]:
    """Return (classes, rows) probabilities and None, for zero-based `class_codes`.

    If they depend on a group alone, return (classes, groups) and each row's group.
    A formula is fitted once on all rows, so an observed class never has probability 0.
    `get_warm_start` returns the probabilities under other weights.
    """
    design = model.design
    if not class_codes.any():
        return np.ones((1, len(class_codes))), None
    if model.estimator is not None:
        predicted = predict_class_probabilities(
            model.estimator, design, class_codes, weights, splits, seed
        )
        if (terms := model.level_terms) is not None:
            predicted = _recalibrate_classes(predicted, terms, class_codes, weights)
        return predicted, None
    if not len(design.dense):
        return _compute_group_proportions(design, class_codes, weights)
    warm_start = get_warm_start() if get_warm_start else None
    return _fit_logistic_probabilities(design, class_codes, weights, warm_start), None


def build_propensity_basis(design: Design, weights: FloatArray) -> OrthonormalBasis:
    """Return a basis on all rows. It shares the columns if they are orthonormal."""
    rows, columns, shares = (
        np.arange(design.n_rows),
        design.dense,
        weights / weights.sum(),
    )
    if design.group_codes is None and np.abs(columns @ shares).max() < 1e-10:
        identity, origin = np.eye(len(columns)), np.zeros(1, dtype=np.intp)
        means = np.zeros((len(columns), 1))
        basis = OrthonormalBasis(
            rows, shares, origin, origin, np.ones(1), means, identity, columns
        )
        # Only the identity matrix leaves a random vector unchanged (Freivalds's test).
        vector = np.random.default_rng(0).normal(size=len(columns))
        if np.abs(columns @ (vector @ columns * shares) - vector).max() < 1e-10:
            return basis
    return build_basis(design, rows, weights)


def _fit_logistic_probabilities(
    design: Design,
    class_codes: IntArray,
    weights: FloatArray,
    warm_start: FloatArray | None,
) -> FloatArray:
    n_classes = int(class_codes.max()) + 1
    _check_size(design, n_classes)
    basis = build_propensity_basis(design, weights)
    targets = class_codes[basis.rows] == np.arange(n_classes)[:, None]
    fit = fit_logit(basis, targets[1:], find_warm_start(basis, warm_start))
    probabilities = fit.probabilities
    if fit.separation_mask is not None:
        probabilities[fit.separation_mask & ~targets] = 0
        probabilities /= probabilities.sum(axis=0)
    if design.group_codes is None:
        return probabilities
    return probabilities.take(np.argsort(basis.rows), axis=1)


def _recalibrate_classes(
    predicted: FloatArray, terms: FloatArray, class_codes: IntArray, weights: FloatArray
) -> FloatArray:
    """Refit on the predicted log odds and `terms`. A probability of 0 stays 0."""
    logs = np.log(np.maximum(predicted, 1 / len(class_codes)))
    design = Design(np.vstack([logs[1:] - logs[0], terms]))
    fitted = _fit_logistic_probabilities(design, class_codes, weights, None)
    fitted *= predicted > 0
    return fitted / fitted.sum(axis=0)


def _compute_group_proportions(
    design: Design, class_codes: IntArray, weights: FloatArray
) -> tuple[FloatArray, IntArray]:
    """Return the maximum-likelihood fit of a design that has only groups."""
    groups = design.group_codes
    if groups is None:
        groups = np.zeros(len(class_codes), dtype=np.intp)
    shape = (int(class_codes.max()) + 1, int(groups.max()) + 1)
    flat = np.ravel_multi_index((class_codes, groups), shape)
    totals = np.bincount(flat, weights, shape[0] * shape[1]).reshape(shape)
    return totals / totals.sum(axis=0), groups


def _check_size(design: Design, n_classes: int) -> None:
    n_slopes = (n_classes - 1) * len(design.dense)
    if n_slopes > MAX_COEFFICIENTS or design.n_rows * n_slopes**2 > MAX_OPERATIONS:
        raise LimitError(
            f"A propensity model with {n_classes} actions and {len(design.dense)}"
            f" columns has {n_slopes:,} slopes on {design.n_rows:,} rows. The limits"
            f" are {MAX_COEFFICIENTS:,} slopes and {MAX_OPERATIONS:.0e} for rows ×"
            " slopes². Merge actions, drop terms, or use logged()."
        )

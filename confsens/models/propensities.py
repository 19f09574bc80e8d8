"""Fitting one propensity or censoring model, and finding where it extrapolates."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from confsens.arrays import BoolArray, FloatArray, IntArray
from confsens.data.episodes import (
    MIN_EXPECTED_COUNT,
    EpisodeData,
    Propensities,
    PropensityDesign,
)
from confsens.errors import LimitError
from confsens.formula.design import Design
from confsens.models.sklearn_models import predict_class_probabilities
from confsens.solvers.basis import OrthonormalBasis, build_basis
from confsens.solvers.logistic import fit_logit

MAX_COEFFICIENTS = 4_000
MAX_OPERATIONS = 2e13
# The rows next to a boundary are those in which an action is expected this often.
_BOUNDARY_COUNT = 36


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
        return predicted, None
    if not len(design.dense):
        return _compute_group_proportions(design, class_codes, weights)
    warm_start = get_warm_start() if get_warm_start else None
    return _fit_logistic_probabilities(design, class_codes, weights, warm_start), None


def build_propensity_basis(design: Design, weights: FloatArray) -> OrthonormalBasis:
    """Return a basis on all rows. It shares the columns if they are orthonormal."""
    rows, columns = np.arange(design.n_rows), design.dense
    shares = weights / weights.sum()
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
    fit = fit_logit(basis, targets[1:], warm_start)
    probabilities = fit.probabilities
    if fit.separation_mask is not None:
        probabilities[fit.separation_mask & ~targets] = 0
        probabilities /= probabilities.sum(axis=0)
    if design.group_codes is None:
        return probabilities
    return probabilities.take(np.argsort(basis.rows), axis=1)


def recalibrate_classes(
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


def find_rows_beyond_range(
    data: EpisodeData, propensities: Mapping[int, Propensities]
) -> dict[tuple[int, int], BoolArray]:
    """Mark, by step and action, the rows beyond the covariate range of that action.

    A smooth model cannot fit a rule such as "never above age 80". It then expects the
    action in rows where it never occurs, and would hide that violation of positivity.
    """
    masks: dict[tuple[int, int], BoolArray] = {}
    for model in data.propensity_designs:
        if not len(columns := model.design.dense):
            continue
        if model.unwhitener is not None:
            columns = model.unwhitener @ columns
        ends = np.cumsum([len(data.steps[t].actions) for t in model.steps])
        for t, part in zip(model.steps, np.hsplit(columns, ends[:-1]), strict=True):
            by_action = propensities[t].by_action or {}
            for action, is_beyond in _find_empty_tails(data, t, part, by_action):
                masks[t, action] = masks.get((t, action), False) | is_beyond
    return masks


def _find_empty_tails(
    data: EpisodeData, t: int, columns: FloatArray, by_action: Mapping[int, FloatArray]
) -> Iterator[tuple[int, BoolArray]]:
    """Yield each action with a tail of a column in which its absence is significant.

    If it is expected c times in the tail, it is absent with probability e^−c.
    """
    step = data.steps[t]
    test_count = 2 * len(columns) * len(by_action) * len(data.steps)
    limit = MIN_EXPECTED_COUNT + math.log(test_count or 1)
    weights = data.weights[step.rows]
    units = None if data.clusters is None else data.clusters[step.rows]
    actions = np.flatnonzero(np.bincount(step.actions)).tolist()
    action_rows = [np.flatnonzero(step.actions == action) for action in actions]
    # The largest weight is one episode, and a cluster counts at most once.
    scaled = weights / np.array([[weights[rows].max()] for rows in action_rows])
    counts = scaled * [by_action[action] for action in actions]
    for values, cutoffs in _iterate_tails(columns, action_rows):
        rows = np.flatnonzero(values > np.fmin.reduce(cutoffs))
        totals = np.vecdot(counts[:, rows], values[rows] > cutoffs[:, None])
        for index in np.flatnonzero(totals > limit):
            action, is_beyond = actions[index], values > cutoffs[index]
            expected = counts[index, is_beyond]
            if units is not None:
                expected = np.bincount(units[is_beyond], expected).clip(max=1)
            if expected.sum() > limit and _ends_abruptly(
                values[~is_beyond],
                counts[index, ~is_beyond],
                (scaled[index] * (step.actions == action))[~is_beyond],
            ):
                yield action, is_beyond


def _ends_abruptly(
    values: FloatArray, expected: FloatArray, observed: FloatArray
) -> bool:
    """Return whether the action is about as common as expected at the highest `values`.

    If it is rarer, the model also overestimates it in the tail, where it is absent.
    """
    order = np.argsort(-values)
    count = int(np.searchsorted(expected[order].cumsum(), _BOUNDARY_COUNT))
    is_near = values >= values[order[min(count, len(order) - 1)]]
    total = expected[is_near].sum()
    return bool(
        observed[is_near].sum() > min(total - 2 * math.sqrt(total), 2 * total / 3)
    )


def _iterate_tails(
    columns: FloatArray, action_rows: Sequence[IntArray]
) -> Iterator[tuple[FloatArray, FloatArray]]:
    """Yield each column in both directions, with each action's highest value in it."""
    order = np.concatenate(action_rows)
    starts = np.cumsum([0, *map(len, action_rows[:-1])])
    for column in columns:
        # fmin skips the NaN that a scikit-learn estimator's features may hold.
        values = column.take(order)
        minima, maxima = (f.reduceat(values, starts) for f in (np.fmin, np.fmax))
        rounding = 1e-7 * (abs(minima) + abs(maxima))
        yield -column, rounding - minima
        yield column, maxima + rounding

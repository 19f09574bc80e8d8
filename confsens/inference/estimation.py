"""From an estimand to an `Estimate` with its sampling error."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from confsens.arrays import ALL_ROWS, FloatArray, RowIndex, make_chunks
from confsens.errors import ConfsensError, OverlapError
from confsens.estimators.scores import BoundGrid, Scores
from confsens.estimators.weights import compute_effective_size
from confsens.inference.bootstrap import BootstrapOptions, run_refit_bootstrap
from confsens.inference.conditional import ConditionalEffect
from confsens.inference.contrast_weights import (
    count_following_clusters,
    list_arm_weights,
    list_contrast_weights,
)
from confsens.inference.estimand import Estimand
from confsens.inference.estimate import DIFFERENCE, Estimate
from confsens.inference.leverage import build_arm_support, compute_degrees_of_freedom
from confsens.inference.ratios import convert_to_ratio, require_scale_defined
from confsens.inference.tail_correction import combine_excess

_MAX_LEVERAGE = 0.9
_MAX_BATCH_ENTRIES = 500_000  # of influence values, so that they stay in the CPU cache


@dataclass(frozen=True, eq=False)
class Estimation:
    """Each policy's scores, and each term's estimate. `conditional` is for `by=`."""

    scores: Sequence[Scores]
    estimate: Estimate
    conditional: ConditionalEffect | None


def resolve_bootstrap(
    options: BootstrapOptions, estimand: Estimand
) -> BootstrapOptions:
    """Replace `kind="auto"` by a valid bootstrap. Raise if `kind` is invalid."""
    if (
        options.kind == "scores"
        and options.n_boot
        and not estimand.has_influence_function
    ):
        raise ConfsensError(
            "bootstrap='scores' ignores the fitting error of the scikit-learn models"
            f" in {estimand.estimator.name!r}, so its intervals would be wrong. Use"
            " bootstrap='auto' or 'refit'."
        )
    if options.kind != "auto":
        return options
    return replace(
        options, kind="scores" if estimand.has_influence_function else "refit"
    )


def estimate_on_grid(
    estimand: Estimand,
    grid: BoundGrid,
    options: BootstrapOptions,
    solver: str = "newton",
    is_traced: bool = False,
    terms: RowIndex = ALL_ROWS,
) -> Estimation:
    """Score `estimand`, and estimate the sampling error as resolved `options` say.

    `terms` selects among the coefficients of a conditional effect.
    """
    require_scale_defined(estimand.outcome, estimand.effect_scale)
    scores = estimand.compute_scores(
        grid, solver, options.parallel, is_traced, estimand.has_influence_function
    )
    replicates = run_refits(
        estimand, options, partial(_refit_with_arms, estimand, grid)
    )
    return summarize_scores(estimand, grid, options, scores, replicates, terms)


def run_refits(
    estimand: Estimand,
    options: BootstrapOptions,
    statistic: Callable[[FloatArray], FloatArray],
) -> FloatArray | None:
    """Return the replicates of `statistic`, if `options` ask for refits."""
    if not options.n_boot or options.kind != "refit":
        return None
    return run_refit_bootstrap(
        statistic, estimand.units, options.n_boot, options.parallel
    )


def summarize_scores(
    estimand: Estimand,
    grid: BoundGrid,
    options: BootstrapOptions,
    scores: Sequence[Scores],
    replicates: FloatArray | None,
    terms: RowIndex = ALL_ROWS,
) -> Estimation:
    """Estimate from `scores`. `replicates` are refits of `project_with_arms`."""
    values = estimand.project_with_arms(scores, grid)
    if not np.isfinite(values).all():
        raise OverlapError(
            "The importance weights overflow, so there is no estimate. Use fewer "
            "steps, a policy closer to the observed one, or max_weight=."
        )
    errors: FloatArray = np.zeros((*values.shape, 0))
    if replicates is not None:
        # Exponential multipliers on n units understate the variance by (n − 1)/(n + 1).
        errors = (replicates - values[..., None]) * np.sqrt(
            1 + 2 / max(_count_units(estimand) - 1, 1)
        )
    conditional = None
    if estimand.projection.design is None:
        estimate = _estimate_means(estimand, grid, scores, values[0], errors[0])
        if scores[0].arms:
            estimate = _attach_arms(
                estimate, estimand, grid, scores, values[1:], errors[1:]
            )
    else:
        conditional = ConditionalEffect(estimand, grid, scores[0], values[0], errors[0])
        estimate = conditional.estimate_terms(terms)
    if not options.n_boot and (
        options.kind == "refit" or not estimand.has_influence_function
    ):
        estimate = _remove_std_errors(estimate)
    if (scale := estimand.effect_scale) != DIFFERENCE:
        estimate = convert_to_ratio(estimate, scale, estimand.zero_tolerance)
    return Estimation([Scores(s.values, s.log) for s in scores], estimate, conditional)


def _refit_with_arms(
    estimand: Estimand, grid: BoundGrid, multipliers: FloatArray
) -> FloatArray:
    refitted = estimand.refit_models(multipliers)
    return refitted.project_with_arms(refitted.compute_scores(grid), grid)


def _remove_std_errors(estimate: Estimate) -> Estimate:
    return replace(
        estimate,
        std_error=np.full(estimate.value.shape, np.nan),
        arms=tuple(map(_remove_std_errors, estimate.arms)),
    )


def _count_units(estimand: Estimand) -> float:
    return compute_effective_size(
        estimand.units.sum_by_unit(estimand.fits.weights[None])[0]
    )


def _estimate_means(
    estimand: Estimand,
    grid: BoundGrid,
    scores: Sequence[Scores],
    values: FloatArray,
    refit_errors: FloatArray,
) -> Estimate:
    """Return the means `values` of `scores`, with jackknife standard errors."""
    events = estimand.build_event_model(grid)
    event_weights = list_contrast_weights(estimand, events) if events else []
    sums, event_excess = [], []
    for index, projection in enumerate(estimand.projections):
        (multipliers,) = projection.compute_multipliers(estimand.fits.weights)
        sums.append(
            _sum_influence(estimand, index, scores[index], values[index], multipliers)
        )
        if events:
            event_excess.append(
                events.estimate_excess(event_weights[index] * multipliers)
            )
    std_errors, blocks, episode_blocks = map(np.array, zip(*sums, strict=True))
    degrees_of_freedom, sizes = _count_degrees_of_freedom(estimand)
    std_error = refit_errors.std(axis=2, ddof=1) if refit_errors.size else std_errors
    return Estimate(
        values,
        np.where(degrees_of_freedom[:, None] > 0, std_error, np.nan),
        blocks,
        refit_errors,
        combine_excess(
            estimand,
            np.array(event_excess) if events else None,
            episode_blocks,
            blocks,
            sizes,
        ),
        degrees_of_freedom,
        np.tile(estimand.feasible_range, (len(values), 1)),
    )


def _sum_influence(
    estimand: Estimand,
    index: int,
    scores: Scores,
    means: FloatArray,
    multipliers: FloatArray,
) -> list[FloatArray]:
    """Return the standard errors, and the influence by blocks of units and episodes."""
    units, projection = estimand.units, estimand.projections[index]
    leverages = units.sum_by_unit(projection.restrict_weights(multipliers)[None])[0]
    inflation = np.sqrt(1 - 1 / units.count) / (
        1 - np.minimum(leverages, _MAX_LEVERAGE)
    )
    mask = 1.0 if projection.subgroup_mask is None else projection.subgroup_mask
    parts = []
    for rows in make_chunks(len(means), 1 + _MAX_BATCH_ENTRIES // len(multipliers)):
        influence = scores.values[rows] - means[rows, None] * mask
        influence *= multipliers
        if estimand.populations:
            population = estimand.populations[index]
            influence += population.compute_influence(estimand.folds, influence)
        if (correction := scores.nuisance_correction) is not None:
            influence += correction[0, rows if correction.shape[1] > 1 else ALL_ROWS]
        totals = units.sum_by_unit(influence)
        totals *= inflation
        blocks = units.sum_by_block(totals)
        episode_blocks = units.sum_episodes_by_block(influence, blocks)
        parts.append((np.sqrt(np.vecdot(totals, totals)), blocks, episode_blocks))
    return list(map(np.concatenate, zip(*parts, strict=True)))


def _count_degrees_of_freedom(
    estimand: Estimand,
) -> tuple[FloatArray, FloatArray | None]:
    """Return each term's degrees of freedom, and its effective size if restricted."""
    if not estimand.populations:
        sizes = np.minimum(_count_units(estimand), count_following_clusters(estimand))
        return np.maximum(sizes - 1, 1.0), None
    units, weights = estimand.units, estimand.fits.weights / estimand.fits.weights.sum()
    design, is_high = np.ones((1, len(weights))), np.zeros(len(weights), bool)
    results = [
        compute_degrees_of_freedom(
            [
                build_arm_support(design, weights * arm, is_high, units)
                for arm in list_arm_weights(estimand, index)
            ],
            np.ones((1, 1)),
            units.count,
        )
        for index in range(len(estimand.populations))
    ]
    degrees_of_freedom, sizes = np.hstack(results)
    return degrees_of_freedom, sizes


def _attach_arms(
    estimate: Estimate,
    estimand: Estimand,
    grid: BoundGrid,
    scores: Sequence[Scores],
    values: FloatArray,
    refit_errors: FloatArray,
) -> Estimate:
    """Add the estimates of a contrast's policy and of its baseline."""
    first, second = (
        _estimate_means(
            estimand.select_arm(arm),
            grid,
            [s.arms[arm] for s in scores],
            values[arm],
            errors,
        )
        for arm, errors in enumerate(refit_errors)
    )
    names = ("value", "std_error", "influence", "refit_errors", "tail_excess")
    second = replace(
        second, **{name: getattr(second, name)[:, grid.opposite_rows] for name in names}
    )
    estimate = replace(estimate, arms=(first, second))
    if (
        not estimand.has_influence_function
        or estimand.projection.subgroup_mask is not None
        or estimand.populations
    ):
        return estimate
    no_errors = first.refit_errors[..., :0]
    negated = replace(
        second,
        value=-second.value,
        influence=-second.influence,
        refit_errors=no_errors,
        tail_excess=second.tail_excess[..., ::-1],
        feasible_range=-second.feasible_range[:, ::-1],
    )
    return replace(
        estimate, components=(replace(first, refit_errors=no_errors), negated)
    )

"""The sampling error of each cell's mean, and the size of the arms behind it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from confsens.arrays import ALL_ROWS, BoolArray, FloatArray, make_chunks
from confsens.data.episodes import EvaluatedPolicy
from confsens.estimators.scores import BoundGrid, Scores
from confsens.estimators.weights import (
    Weights,
    compute_action_ratio,
    compute_effective_size,
    compute_importance_ratio,
)
from confsens.inference.estimand import Contrast, Estimand
from confsens.inference.estimate import Estimate, select_rows
from confsens.inference.leverage import (
    MAX_LEVERAGE,
    build_arm_support,
    compute_degrees_of_freedom,
)
from confsens.inference.tails import EventModel, combine_excess
from confsens.inference.target import Group
from confsens.models.fits import NuisanceFits

_MAX_BATCH_ENTRIES = 500_000  # of influence values, so that they stay in the CPU cache


def estimate_means(
    estimand: Estimand,
    grid: BoundGrid,
    scores: Sequence[Scores],
    values: FloatArray,
    refit_errors: FloatArray,
) -> Estimate:
    """Return the (parts, cells, rows) `values` of `scores`, with their errors.

    The parts are a contrast and its two arms, or a single value.
    """
    estimate = _estimate_part(estimand, grid, scores, values[0], refit_errors[0])
    if not estimand.has_baseline:
        return estimate
    first, second = (
        _estimate_part(
            estimand.select_arm(arm),
            grid,
            [cell.arms[arm] for cell in scores],
            values[1 + arm],
            refit_errors[1 + arm],
        )
        for arm in range(2)
    )
    second = select_rows(second, np.tile(grid.opposite_rows, (len(scores), 1)))
    estimate = replace(estimate, arms=(first, second))
    if not (estimand.has_influence_function and estimand.target.groups[0].is_everyone):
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
    components = (replace(first, refit_errors=no_errors), negated)
    return replace(estimate, components=components)


def count_units(estimand: Estimand, weights: FloatArray) -> float:
    """Return the effective number of episodes or clusters under `weights`."""
    return compute_effective_size(estimand.units.sum_by_unit(weights[None])[0])


def count_following_clusters(estimand: Estimand) -> FloatArray:
    """Return the effective number of clusters that follow each cell's policies."""
    fits, arm_mask = estimand.fits, estimand.target.arm_mask
    if fits.data.clusters is None:
        return np.full(len(estimand.cells), np.inf)
    masks = [] if arm_mask is None else [arm_mask]
    counts = [
        min(
            count_units(estimand, fits.weights * mask)
            for mask in (*masks, *(Weights(fits, p).final > 0 for p in contrast))
        )
        for contrast in estimand.declared
    ]
    return np.repeat(counts, len(estimand.target.groups))


def count_arms(estimand: Estimand) -> dict[str, FloatArray]:
    """Return the (cells, arms) followers `n`, their `events` if any, and their `ess`.

    The counts include the censored.
    """
    fits, outcome, rows = estimand.fits, estimand.outcome, []
    is_event = (outcome.returns == 1) & fits.data.is_complete
    for contrast, group in estimand.cells:
        members = [_find_followers(fits, policy, group) for policy in contrast]
        weights = estimand.list_arm_weights(contrast, group)
        rows.append(
            {
                "n": [mask.sum() for mask in members],
                "events": [is_event[mask].sum() for mask in members],
                "ess": [compute_effective_size(w * fits.weights) for w in weights],
            }
        )
    kinds = ["n", "events", "ess"] if has_events(estimand) else ["n", "ess"]
    return {kind: np.array([row[kind] for row in rows]) for kind in kinds}


def find_members(
    fits: NuisanceFits, policy: EvaluatedPolicy, group: Group
) -> BoolArray:
    """Mark the episodes that are in `group`, or represent it under `policy`."""
    members = group.population_weights > 0
    if group.arm_mask is not None:
        members &= group.arm_mask | (compute_action_ratio(fits, policy, 0) > 0)
    return members


def has_events(estimand: Estimand) -> bool:
    return estimand.outcome.binary_range == (0, 1)


def compute_event_weights(
    estimand: Estimand, events: EventModel, contrast: Contrast, group: Group
) -> FloatArray:
    """Return a cell's decomposed weights as its estimator uses them, signed by arm."""
    fits, estimator = estimand.fits, estimand.estimator

    def decompose_weights(policy: EvaluatedPolicy) -> FloatArray:
        weights = events.decompose_weights(policy)
        if not estimator.is_normalized_by_step:
            return weights
        # Skewed weights usually average below 1, which would understate one more event.
        return weights / (fits.compute_mean(weights[0] * group.population_weights) or 1)

    weights, *baseline = (
        estimand.compute_arm_weights(policy, group, decompose_weights)
        for policy in contrast
    )
    weights = weights - sum(baseline)
    if estimator.uses_propensities:
        return weights
    signs = np.sign(weights) * group.population_weights
    return signs / (fits.compute_mean(np.abs(signs[0])) or 1)


def _estimate_part(
    estimand: Estimand,
    grid: BoundGrid,
    scores: Sequence[Scores],
    values: FloatArray,
    refit_errors: FloatArray,
) -> Estimate:
    """Return the means `values` of `scores`, with jackknife standard errors."""
    events, sums, event_excess = estimand.build_event_model(grid), [], []
    for (contrast, group), cell, means in zip(
        estimand.cells, scores, values, strict=True
    ):
        (multipliers,) = group.compute_multipliers()
        sums.append(_sum_influence(estimand, group, cell, means, multipliers))
        if events:
            weights = compute_event_weights(estimand, events, contrast, group)
            event_excess.append(events.estimate_excess(weights * multipliers))
    std_errors, blocks, episode_blocks = map(np.array, zip(*sums, strict=True))
    degrees_of_freedom, sizes = _count_degrees_of_freedom(estimand)
    std_error = refit_errors.std(axis=2, ddof=1) if refit_errors.size else std_errors
    excess = np.array(event_excess) if events else None
    return Estimate(
        values,
        np.where(degrees_of_freedom[:, None] > 0, std_error, np.nan),
        blocks,
        refit_errors,
        combine_excess(estimand.outcome, excess, episode_blocks, blocks, sizes),
        degrees_of_freedom,
        np.tile(estimand.feasible_range, (len(values), 1)),
    )


def _sum_influence(
    estimand: Estimand,
    group: Group,
    scores: Scores,
    means: FloatArray,
    multipliers: FloatArray,
) -> list[FloatArray]:
    """Return the standard errors, and the influence by blocks of units and episodes."""
    units, correction, parts = estimand.units, scores.nuisance_correction, []
    leverages = units.sum_by_unit((multipliers * group.mask)[None])[0]
    inflation = np.sqrt(1 - 1 / units.count) / (1 - np.minimum(leverages, MAX_LEVERAGE))
    for rows in make_chunks(len(means), 1 + _MAX_BATCH_ENTRIES // len(multipliers)):
        influence = scores.values[rows] - means[rows, None] * group.mask
        influence *= multipliers
        if group.population is not None:
            influence += group.population.compute_influence(estimand.folds, influence)
        if correction is not None:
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
    """Return each cell's degrees of freedom, and its effective size if restricted."""
    units, weights = estimand.units, estimand.fits.weights
    if not estimand.target.populations:
        unit_count = count_units(estimand, weights)
        sizes = np.minimum(unit_count, count_following_clusters(estimand))
        return np.maximum(sizes - 1, 1.0), None
    design, is_high = np.ones((1, len(weights))), np.zeros(len(weights), bool)
    shares, results = weights / weights.sum(), []
    for contrast, group in estimand.cells:
        arms = [
            build_arm_support(design, shares * arm, is_high, units)
            for arm in estimand.list_arm_weights(contrast, group)
        ]
        results.append(compute_degrees_of_freedom(arms, np.ones((1, 1)), units.count))
    degrees_of_freedom, sizes = np.hstack(results)
    return degrees_of_freedom, sizes


def _find_followers(
    fits: NuisanceFits, policy: EvaluatedPolicy, group: Group
) -> BoolArray:
    is_follower = find_members(fits, policy, group)
    for t, step in enumerate(fits.steps[: len(policy)]):
        is_follower[step.rows] &= compute_importance_ratio(fits, policy, t) > 0
    return is_follower

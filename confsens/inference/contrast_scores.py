"""From policies' scores to those of a contrast and its arms, in a target population."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from confsens.arrays import FloatArray
from confsens.data.episodes import EvaluatedPolicy
from confsens.estimators.base import Estimator, ScoringTask
from confsens.estimators.scores import BoundGrid, FitLog, Scores
from confsens.estimators.weights import compute_weights
from confsens.inference.projection import Projection


def score_policies(
    estimator: Estimator, task: ScoringTask, populations: Sequence[FloatArray]
) -> list[list[Scores]]:
    """Return each policy's scores, for each population or else for everyone.

    The task's multipliers have the same number of rows for each population.
    """
    if not populations:
        return [estimator.compute_scores(task)]
    size = 0 if task.multipliers is None else len(task.multipliers) // len(populations)
    parts = [slice(k * size, (k + 1) * size) for k in range(len(populations))]
    if not estimator.uses_outcome_model:
        return [
            estimator.compute_scores(_restrict_task(task, weights, part))
            for weights, part in zip(populations, parts, strict=True)
        ]
    results = estimator.compute_scores(task)
    # The populations share one set of fits, which the first one reports.
    return [
        [
            replace(_select_terms(scores, part), log=FitLog() if k else scores.log)
            for scores in results
        ]
        for k, part in enumerate(parts)
    ]


def subtract_scores(
    grid: BoundGrid, first: Scores, second: Scores | None = None
) -> Scores:
    """Return `first` minus the opposite bounds of `second`, and keep both as arms."""
    if second is None:
        return first
    values = second.values[grid.opposite_rows]
    np.subtract(first.values, values, out=values)
    traces = tuple(replace(trace, is_baseline=True) for trace in second.log.traces)
    correction = first.nuisance_correction
    if (
        correction is not None
        and (subtracted := second.nuisance_correction) is not None
    ):
        correction = correction - (
            subtracted
            if subtracted.shape[1] == 1
            else subtracted[:, grid.opposite_rows]
        )
    return Scores(
        values, first.log + FitLog(traces=traces), correction, (first, second)
    )


def stack_multipliers(
    projection: Projection,
    by_contrast: Sequence[Projection],
    populations: Sequence[FloatArray],
    weights: FloatArray,
    grid: BoundGrid,
) -> FloatArray:
    """Return the multipliers of the terms that `restrict_to_population` reads."""
    rows = []
    for index in range(len(populations) or 1):
        rows.append(by_contrast[index].split_multipliers(weights, grid))
        if populations:
            rows[-1] *= populations[index]
        if projection.is_masked_mean:
            rows.append(rows[-1] - projection.restrict_weights(rows[-1]))
    return np.vstack(rows)


def restrict_to_population(
    grid: BoundGrid,
    policies: Sequence[EvaluatedPolicy],
    arms: Sequence[Scores],
    projection: Projection,
    weights: FloatArray | None,
) -> Sequence[Scores]:
    """Return the scores of each arm's mean in the target population."""
    if projection.is_masked_mean:
        index = int(bool(policies[0][0].action_probabilities))
        arms = _remove_shared_returns(grid, arms, projection, index)
    if weights is None:
        return arms
    return [replace(arm, values=arm.values * weights) for arm in arms]


def _remove_shared_returns(
    grid: BoundGrid, arms: Sequence[Scores], projection: Projection, observed_index: int
) -> list[Scores]:
    """Remove from both arms the observed returns outside the projection's mask.

    The corrections have a term for all episodes, then one for those outside the mask.
    """
    observed = arms[observed_index]
    outside = replace(
        _select_terms(observed, slice(1, 2)),
        values=observed.values - projection.restrict_weights(observed.values),
        log=FitLog(),
    )
    # In the observed arm each bound loses its own row, not the opposite one.
    swapped = replace(outside, values=outside.values[grid.opposite_rows])
    return [
        replace(
            subtract_scores(
                grid,
                _select_terms(arm, slice(1)),
                swapped if index == observed_index else outside,
            ),
            arms=(),
        )
        for index, arm in enumerate(arms)
    ]


def _select_terms(scores: Scores, terms: slice) -> Scores:
    if scores.nuisance_correction is None:
        return scores
    return replace(scores, nuisance_correction=scores.nuisance_correction[terms])


def _restrict_task(task: ScoringTask, weights: FloatArray, terms: slice) -> ScoringTask:
    """Make a weighting estimator normalise within the population, if it can."""
    fits, folds = task.fits, task.folds
    if all(compute_weights(fits, policy) @ weights > 0 for policy in task.policies):
        folds = replace(folds, fits=replace(fits, weights=fits.weights * weights))
        if task.multipliers is not None:  # the propensities were fitted on everyone
            vars(folds)["propensity_influence"] = task.folds.propensity_influence
    multipliers = None if task.multipliers is None else task.multipliers[terms]
    return replace(task, folds=folds, multipliers=multipliers)

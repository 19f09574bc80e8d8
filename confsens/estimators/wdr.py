"""The weighted doubly robust estimator (Thomas and Brunskill 2016)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from math import prod

import numpy as np

from confsens.arrays import FloatArray, IntArray, divide_or_zero
from confsens.data.episodes import EpisodeData
from confsens.data.step_policy import EvaluatedPolicy
from confsens.estimators import step_weights
from confsens.estimators.backward_pass import (
    PassOptions,
    PassState,
    StepInputs,
    run_backward_pass,
)
from confsens.estimators.base import Estimator, ScoringTask
from confsens.estimators.cross_fitting import list_fold_batches
from confsens.estimators.linearization import list_pass_corrections
from confsens.estimators.scores import Scores
from confsens.estimators.weights import (
    compute_action_ratio,
    compute_importance_ratio,
    list_stage_weights,
)


class WeightedDoublyRobust(Estimator):
    """The mean fitted value v, plus each step's weighted mean residual r + v' − Q."""

    name = "wdr"
    is_cross_fitted = True
    is_normalized_by_step = True

    def compute_scores(self, task: ScoringTask) -> list[Scores]:
        # The outcome models of "dr", so that the two differ only in the normalisation.
        options = PassOptions(use_hinges=task.allows_hinges)
        return [_score_policy(task, policy, options) for policy in task.policies]

    def has_influence_function(self, data: EpisodeData) -> bool:
        return True


@dataclass(frozen=True, eq=False)
class _FoldResiduals:
    """A fold's test episodes: their fitted values, and by step their residuals.

    A step has the indices of its test rows, and their residuals times its own ratio.
    """

    fitted_values: FloatArray
    by_step: dict[int, tuple[IntArray, FloatArray]]


def _score_policy(
    task: ScoringTask, policy: EvaluatedPolicy, options: PassOptions
) -> Scores:
    fitted_values, residuals = _cross_fit_residuals(task, policy, options)
    # `list_pass_corrections` differentiates the terms. With a scikit-learn outcome
    # model it omits the propensities' influence, and then so must the normalisers.
    scores = step_weights.sum_normalized_terms(
        task,
        policy,
        _weight_residuals(task, policy, residuals),
        differentiate_terms=False,
        differentiate_normalizers=not task.fits.data.has_outcome_estimator,
    )
    scores = replace(scores, values=fitted_values + scores.values)
    if scores.nuisance_correction is None:
        return scores
    normalized_task = replace(task, policies=[_normalize_ratios(task, policy)])
    (correction,) = list_pass_corrections(normalized_task, options)
    assert correction is not None
    return replace(scores, nuisance_correction=scores.nuisance_correction + correction)


def _cross_fit_residuals(
    task: ScoringTask, policy: EvaluatedPolicy, options: PassOptions
) -> tuple[FloatArray, list[FloatArray]]:
    """Return the out-of-fold fitted values and residuals, averaged over the splits."""
    folds, row_count = task.folds.folds, task.grid.n_rows
    split_count = len(task.folds.splits) or 1
    fitted_values = np.zeros((row_count, task.fits.n_episodes))
    residuals = [np.zeros((row_count, len(s.actions))) for s in task.outcome.data.steps]
    options = replace(options, row_signs=tuple(task.grid.row_signs))
    results = task.parallel.map_jobs(
        partial(_record_residuals, task, policy, options),
        list_fold_batches(task),
        "cross-fitting",
    )
    for fold, result in zip(folds, chain.from_iterable(results), strict=True):
        fitted_values[:, fold.test_episodes] += result.fitted_values / split_count
        for t, (rows, values) in result.by_step.items():
            residuals[t][:, rows] += values / split_count
    return fitted_values, residuals


def _record_residuals(
    task: ScoringTask, policy: EvaluatedPolicy, options: PassOptions, batch: slice
) -> list[_FoldResiduals]:
    folds = task.folds.folds[batch]
    is_test = np.zeros((len(folds), task.fits.n_episodes), dtype=bool)
    for mask, fold in zip(is_test, folds, strict=True):
        mask[fold.test_episodes] = True
    records: list[dict[int, tuple[IntArray, FloatArray]]] = [{} for _ in folds]

    def record_step(
        inputs: list[StepInputs], updates: list[PassState]
    ) -> list[PassState]:
        t, step = inputs[0].step, task.fits.steps[inputs[0].step]
        for index, update in enumerate(updates):
            rows = np.arange(len(step.actions))[inputs[index].rows.index]
            is_kept = is_test[index, step.rows][rows]
            residuals = update.dr_score - update.fitted_value
            records[index][t] = rows[is_kept], residuals[:, is_kept]
        # With g reset to v, the next update's g − v is that step's residual alone.
        return [replace(each, dr_score=each.fitted_value.copy()) for each in updates]

    states = run_backward_pass(folds, policy, task.outcome, record_step, options)
    for fold in folds:
        fold.trim_cache(len(task.folds.folds))
    values = [state.fitted_value for state in states]
    return list(map(_FoldResiduals, values, records, strict=True))


def _weight_residuals(
    task: ScoringTask, policy: EvaluatedPolicy, residuals: Sequence[FloatArray]
) -> Iterator[step_weights.WeightedTerm]:
    for weights in step_weights.iterate_step_weights(task.fits, task.outcome, policy):
        rows = task.fits.steps[weights.step].rows
        term = np.zeros((task.grid.n_rows, task.fits.n_episodes))
        term[:, rows] = weights.before[rows] * residuals[weights.step]
        yield weights, term


def _normalize_ratios(task: ScoringTask, policy: EvaluatedPolicy) -> EvaluatedPolicy:
    """Scale the ratios so that "dr" gives each residual its weight in "wdr".

    The scales differ by episode, since an `observed()` part and a step without a
    decision have no scale, and the episode's next ratio must compensate for that.
    """
    fits, steps = task.fits, list(policy)
    scaled_weights = np.ones(fits.n_episodes)
    for weights in step_weights.iterate_step_weights(task.fits, task.outcome, policy):
        t, step = weights.step, policy[weights.step]
        rows = fits.steps[t].rows
        scale = divide_or_zero(
            weights.before[rows],
            scaled_weights[rows] * fits.compute_mean(weights.total),
        )
        ratio = (
            compute_action_ratio(fits, policy, t) * scale + step.observed_probability
        )
        censoring_scale = divide_or_zero(
            scale * compute_importance_ratio(fits, policy, t), ratio
        )
        steps[t] = replace(
            step,
            action_scale=step.action_scale * scale,
            censoring_scale=step.censoring_scale * censoring_scale,
        )
        stages = list_stage_weights(fits, task.outcome, tuple(steps), t)
        scaled_weights[rows] *= prod((factor for _, factor in stages), start=ratio)
    return tuple(steps)

"""The estimators that fit outcome models: `dr`, `regression` and `wdr`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from math import prod

import numpy as np

from confsens.arrays import FloatArray, IntArray, divide_or_zero
from confsens.data.episodes import EpisodeData, EvaluatedPolicy
from confsens.estimators import step_weights
from confsens.estimators.backward_pass import (
    DEFAULT_OPTIONS,
    PassOptions,
    PassState,
    StepInputs,
    run_backward_pass,
)
from confsens.estimators.base import Estimator, ScoringTask
from confsens.estimators.cross_fitting import (
    PassRequest,
    cross_fit,
    list_fold_batches,
    list_pass_corrections,
)
from confsens.estimators.horizons import get_horizon_time
from confsens.estimators.risk_scores import Risks, compute_risk_scores, iterate_risks
from confsens.estimators.scores import Scores
from confsens.estimators.weights import (
    compute_action_ratio,
    compute_importance_ratio,
    list_stage_weights,
)
from confsens.models.folds import FoldSet


class OutcomeBasedEstimator(Estimator):
    """Scores from the backward pass or, with `Surv`, from a sweep through time."""

    supports_durations = True
    pass_options = DEFAULT_OPTIONS

    def compute_scores(self, task: ScoringTask) -> list[Scores]:
        return self.run_passes(self.choose_folds(task), self.pass_options)

    def iterate_scores(
        self, task: ScoringTask, horizons: Sequence[float]
    ) -> Iterator[list[Scores]]:
        if not task.fits.data.has_durations:
            return super().iterate_scores(task, horizons)
        task = self.choose_folds(task)
        risks = iterate_risks(task, horizons, self.pass_options.use_fitted_values)
        return map(partial(self._score_risks, task), risks)

    def choose_folds(self, task: ScoringTask) -> ScoringTask:
        """Return `task` with the folds on which to fit the outcome models."""
        return task

    def run_passes(self, task: ScoringTask, options: PassOptions) -> list[Scores]:
        if not task.fits.data.has_durations:
            return cross_fit(task, self.run_pass, options)
        time, is_fitted = get_horizon_time(task.outcome), options.use_fitted_values
        risks = task.corrections.get_or_compute(
            (tuple(task.policies), task.outcome, is_fitted),
            partial(next, iterate_risks(task, [time], is_fitted)),
        )
        return self._score_risks(task, risks)

    def run_pass(self, request: PassRequest) -> list[PassState]:
        return request.run_pass()

    def add_worst_cases(
        self,
        task: ScoringTask,
        policy: EvaluatedPolicy,
        risks: Risks,
        values: FloatArray,
    ) -> None:
        """Turn the rows of `values` into bounds in place, if this estimator has any."""

    def _score_risks(self, task: ScoringTask, risks: Risks) -> list[Scores]:
        results, signs = [], task.grid.row_signs
        for policy, correction in zip(task.policies, risks.corrections, strict=True):
            values = compute_risk_scores(task.fits, policy, risks, signs)
            self.add_worst_cases(task, policy, risks, values)
            results.append(Scores(values, nuisance_correction=correction))
        return results


class DoublyRobust(OutcomeBasedEstimator):
    """The mean of the cross-fitted score g."""

    name = "dr"
    is_cross_fitted = True
    default_bound = "tight"

    def has_influence_function(self, data: EpisodeData) -> bool:
        return True


class Regression(OutcomeBasedEstimator):
    """The mean of the fitted value v."""

    name = "regression"
    uses_propensities = False
    pass_options = PassOptions(use_fitted_values=True)

    def compute_scores(self, task: ScoringTask) -> list[Scores]:
        if not task.outcome.is_pooled:
            return super().compute_scores(task)
        tasks = [replace(task, policies=[policy]) for policy in task.policies]
        return [
            self.run_passes(self.choose_folds(t), self.pass_options)[0] for t in tasks
        ]

    def choose_folds(self, task: ScoringTask) -> ScoringTask:
        rule = task.policies[0][-1].stacked_rule
        if rule is not None and (learning := rule.learning_folds) is not None:
            # A rule takes the actions that were lucky on its training episodes, so a
            # fit to those would overrate it.
            folds = FoldSet(task.fits, (learning.episode_folds,), learning.is_unseen)
            return replace(task, folds=folds)
        # Cross-fitting removes the overfitting bias of flexible estimators only.
        if task.fits.data.has_outcome_estimator:
            return task
        return replace(task, folds=task.folds.in_sample)

    def has_influence_function(self, data: EpisodeData) -> bool:
        return not data.has_outcome_estimator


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

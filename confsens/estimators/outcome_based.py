"""The estimators that fit outcome models: `dr`, `regression` and `wdr`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, starmap
from math import prod

import numpy as np

from confsens.arrays import FloatArray, IntArray, divide_or_zero
from confsens.cache import compute_digest
from confsens.data.episodes import EpisodeData, EvaluatedPolicy
from confsens.estimators.backward_pass import DEFAULT_OPTIONS, PassOptions, PassState
from confsens.estimators.base import Estimator, ScoringTask
from confsens.estimators.cross_fitting import (
    PassRequest,
    build_request,
    cross_fit,
    list_fold_batches,
    list_pass_corrections,
)
from confsens.estimators.horizons import get_horizon_time
from confsens.estimators.importance_sampling import WeightedTerm, sum_normalized_terms
from confsens.estimators.risk_scores import Risks, compute_fitted_risks, iterate_risks
from confsens.estimators.scores import Scores
from confsens.estimators.weights import (
    Weights,
    compute_action_ratio,
    compute_importance_ratio,
    list_stage_weights,
)
from confsens.models.folds import FoldSet

_FITTED_VALUES = PassOptions(use_fitted_values=True)


@dataclass(frozen=True, eq=False, kw_only=True)
class OutcomeBasedEstimator(Estimator):
    """Scores from the backward pass or, with `Surv`, from a sweep through time."""

    pass_options: PassOptions = DEFAULT_OPTIONS

    supports_durations = True

    def compute_scores(self, task: ScoringTask) -> list[Scores]:
        task = self.choose_folds(task)
        if task.fits.data.has_durations:
            return self.score_horizon(task)
        return self.run_passes(task)

    def iterate_scores(
        self, task: ScoringTask, horizons: Sequence[float]
    ) -> Iterator[list[Scores]]:
        if not task.fits.data.has_durations:
            return super().iterate_scores(task, horizons)
        task = self.choose_folds(task)
        sweep = iterate_risks(task, horizons, self._list_residual_weights(task))
        return starmap(partial(self._score_policies, task), sweep)

    def choose_folds(self, task: ScoringTask) -> ScoringTask:
        """Return `task` with the folds on which to fit the outcome models."""
        return task

    def run_passes(self, task: ScoringTask) -> list[Scores]:
        """Return each policy's scores from the backward pass."""
        return cross_fit(task, self.run_pass, self.pass_options)

    def run_pass(self, request: PassRequest) -> list[PassState]:
        return request.run_steps()

    def score_horizon(self, task: ScoringTask) -> list[Scores]:
        """With `Surv`, return each policy's scores of the event by the horizon."""
        times = [get_horizon_time(task.outcome)]
        risks, corrections = task.corrections.get_or_compute(
            compute_digest(self.name, self.pass_options, task.policies, task.outcome),
            lambda: next(iterate_risks(task, times, self._list_residual_weights(task))),
        )
        return self._score_policies(task, risks, corrections)

    def compute_residual_weights(
        self, task: ScoringTask, policy: EvaluatedPolicy
    ) -> FloatArray:
        """With `Surv`, return the weight of each episode's residual in its score."""
        if self.pass_options.use_fitted_values:
            return np.zeros(task.fits.n_episodes)
        return compute_importance_ratio(task.fits, policy, 0)

    def score_risks(
        self, task: ScoringTask, policy: EvaluatedPolicy, risks: Risks
    ) -> Scores:
        """With `Surv`, return the scores at one time, given the Cox models' fits."""
        values = compute_fitted_risks(task.fits, policy, risks, task.grid.row_signs)
        values += self.compute_residual_weights(task, policy) * risks.residuals
        return Scores(values)

    def _list_residual_weights(self, task: ScoringTask) -> list[FloatArray]:
        return [self.compute_residual_weights(task, p) for p in task.policies]

    def _score_policies(
        self, task: ScoringTask, risks: Risks, corrections: Sequence[FloatArray | None]
    ) -> list[Scores]:
        return [
            self.score_risks(task, policy, risks).add_correction(correction)
            for policy, correction in zip(task.policies, corrections, strict=True)
        ]


class DoublyRobust(OutcomeBasedEstimator):
    """The mean of the cross-fitted score g."""

    name = "dr"
    is_cross_fitted = True
    default_bound = "tight"

    def has_influence_function(self, data: EpisodeData) -> bool:
        return True


@dataclass(frozen=True, eq=False, kw_only=True)
class Regression(OutcomeBasedEstimator):
    """The mean of the fitted value v."""

    pass_options: PassOptions = _FITTED_VALUES

    name = "regression"
    uses_propensities = False

    def compute_scores(self, task: ScoringTask) -> list[Scores]:
        if not task.outcome.is_pooled:
            return super().compute_scores(task)
        # Each learned policy has folds of its own.
        tasks = [replace(task, policies=[policy]) for policy in task.policies]
        return [self.run_passes(self.choose_folds(each))[0] for each in tasks]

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


class WeightedDoublyRobust(OutcomeBasedEstimator):
    """The mean fitted value v, plus each step's weighted mean residual r + v' − Q.

    It has the outcome models of "dr", so the two differ only in the normalisation.
    """

    name = "wdr"
    is_cross_fitted = True
    is_normalized_by_step = True

    def has_influence_function(self, data: EpisodeData) -> bool:
        return True

    def run_passes(self, task: ScoringTask) -> list[Scores]:
        return [_score_normalized(task, policy) for policy in task.policies]

    def compute_residual_weights(
        self, task: ScoringTask, policy: EvaluatedPolicy
    ) -> FloatArray:
        (step,) = Weights(task.fits, policy, task.outcome).iterate_steps()
        return divide_or_zero(step.after, task.fits.compute_mean(step.total))

    def score_risks(
        self, task: ScoringTask, policy: EvaluatedPolicy, risks: Risks
    ) -> Scores:
        weights = Weights(task.fits, policy, task.outcome)
        (step,) = weights.iterate_steps()
        # As in "dr", the weights' models are left out, which only lower the variance.
        scores = sum_normalized_terms(
            task,
            weights,
            [(step, (step.after * risks.residuals)[None])],
            differentiate_terms=False,
            differentiate_normalizers=False,
        )
        fitted = compute_fitted_risks(task.fits, policy, risks, task.grid.row_signs)
        return replace(scores, values=fitted + scores.values)


def _score_normalized(task: ScoringTask, policy: EvaluatedPolicy) -> Scores:
    weights = Weights(task.fits, policy, task.outcome)
    fitted_values, residuals = _cross_fit_residuals(task, policy)
    # `list_pass_corrections` differentiates the terms. With a scikit-learn outcome
    # model it omits the propensities' influence, and then so must the normalisers.
    scores = sum_normalized_terms(
        task,
        weights,
        _weight_residuals(weights, residuals),
        differentiate_terms=False,
        differentiate_normalizers=not task.fits.data.has_outcome_estimator,
    )
    scores = replace(scores, values=fitted_values + scores.values)
    if task.multipliers is None:
        return scores
    normalized_task = replace(task, policies=[_normalize_ratios(task, policy)])
    return scores.add_correction(
        *list_pass_corrections(normalized_task, DEFAULT_OPTIONS)
    )


def _cross_fit_residuals(
    task: ScoringTask, policy: EvaluatedPolicy
) -> tuple[FloatArray, list[FloatArray]]:
    """Return the out-of-fold fitted values and residuals, averaged over the splits."""
    row_count, split_count = task.grid.n_rows, len(task.folds.splits) or 1
    fitted_values = np.zeros((row_count, task.fits.n_episodes))
    residuals: list[FloatArray] = [
        np.zeros((row_count, len(s.actions))) for s in task.outcome.data.steps
    ]
    results = task.parallel.map_jobs(
        partial(_record_residuals, task, policy),
        list_fold_batches(task),
        "cross-fitting",
    )
    for fold, (state, by_step) in zip(
        task.folds.folds, chain.from_iterable(results), strict=True
    ):
        fitted_values[:, fold.test_episodes] += state.fitted_value / split_count
        for t, (rows, values) in by_step.items():
            residuals[t][:, rows] += values / split_count
    return fitted_values, residuals


# By step, a fold's test rows, and their residuals times the step's own ratio.
type _StepResiduals = dict[int, tuple[IntArray, FloatArray]]


def _record_residuals(
    task: ScoringTask, policy: EvaluatedPolicy, batch: slice
) -> list[tuple[PassState, _StepResiduals]]:
    """Return the final state and the residuals of each fold of `batch`."""
    request = build_request(task, policy, DEFAULT_OPTIONS, batch)
    is_test = np.zeros((len(request.folds), task.fits.n_episodes), dtype=bool)
    for mask, fold in zip(is_test, request.folds, strict=True):
        mask[fold.test_episodes] = True
    states = request.initial_states
    residuals: list[_StepResiduals] = [{} for _ in request.folds]
    for t in request.steps:
        step = task.fits.steps[t]
        for index, inputs in enumerate(request.prepare_step(t, states)):
            update = inputs.apply_policy()
            rows = np.arange(len(step.actions))[inputs.rows.index]
            is_kept = is_test[index, step.rows][rows]
            values = (update.dr_score - update.fitted_value)[:, is_kept]
            residuals[index][t] = rows[is_kept], values
            # With g reset to v, the next update's g − v is that step's residual alone.
            states[index] = inputs.merge_update(
                replace(update, dr_score=update.fitted_value)
            )
    request.trim_caches(len(task.folds.folds))
    return list(zip(states, residuals, strict=True))


def _weight_residuals(
    weights: Weights, residuals: Sequence[FloatArray]
) -> Iterator[WeightedTerm]:
    for step, values in zip(weights.iterate_steps(), residuals, strict=True):
        term = np.zeros((len(values), weights.fits.n_episodes))
        term[:, weights.fits.steps[step.step].rows] = weights.before[step.step] * values
        yield step, term


def _normalize_ratios(task: ScoringTask, policy: EvaluatedPolicy) -> EvaluatedPolicy:
    """Scale the ratios so that "dr" gives each residual its weight in "wdr".

    The scales differ by episode, since an `observed()` part and a step without a
    decision have no scale, and the episode's next ratio must compensate for that.
    """
    fits, steps = task.fits, list(policy)
    scaled_weights = np.ones(fits.n_episodes)
    for weights in Weights(fits, policy, task.outcome).iterate_steps():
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

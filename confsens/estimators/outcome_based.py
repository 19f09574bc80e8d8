"""The estimators that fit outcome models, and their cross-fitted scores.

The pass runs once in every fold, and each fold scores its test episodes. For the
influence, one in-sample pass at Γ = 1 is differentiated in reverse mode, which runs
from the first step to the last.

A formula's in-sample residuals understate the noise by their leverage, and out-of-fold
ones overstate it by as much. So the influence values use the mean of both scores.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import chain, starmap
from math import prod
from operator import add, attrgetter

import numpy as np

from confsens.arrays import (
    FloatArray,
    IntArray,
    align_batch,
    divide_or_zero,
    make_chunks,
    take_rows,
)
from confsens.cache import Cache, compute_digest
from confsens.data.episodes import EpisodeData, EvaluatedPolicy, Outcome, shares_actions
from confsens.estimators.backward_pass import (
    DEFAULT_OPTIONS,
    BackwardPass,
    PassOptions,
    PassState,
)
from confsens.estimators.base import Estimator, ScoringTask
from confsens.estimators.horizons import get_horizon_time
from confsens.estimators.importance_sampling import WeightedTerm, sum_normalized_terms
from confsens.estimators.scores import BoundGrid, FitLog, Scores
from confsens.estimators.survival import Risks, compute_fitted_risks, iterate_risks
from confsens.estimators.weights import (
    Weights,
    compute_action_ratio,
    compute_importance_ratio,
    list_stage_weights,
    select_taken,
)
from confsens.models.folds import FoldContext, FoldSet, RowSelection
from confsens.models.pooled import PooledAdjoint, PooledRegression
from confsens.models.propensity_influence import PropensityGradient
from confsens.models.regressions import FormulaRegression, OutcomeRegression

# The most scores that one pass holds in each array. Larger grids take several passes.
_MAX_PASS_ENTRIES = 6_000_000
# Up to this many scores, folds share a pass, since a cvxpy call has a fixed cost.
_MAX_BATCH_ENTRIES = 1_000_000
# Without bounds, folds share a pass only for the batched fits of small samples.
_MAX_SMALL_EPISODES = 10_000
# A row of high leverage has almost no residual in sample, so between these leverages
# the in-sample score's share falls from a half to 0.
_AVERAGED_LEVERAGES = (0.3, 0.5)

_FITTED_VALUES = PassOptions(use_fitted_values=True)


@dataclass(frozen=True, eq=False, kw_only=True)
class PassRequest(BackwardPass):
    """A pass with a row for each bound in `grid`. `is_traced` asks for residuals."""

    grid: BoundGrid
    solver: str
    is_traced: bool

    def select_bounds(self, bounds: IntArray, is_traced: bool) -> PassRequest:
        grid = BoundGrid(self.grid.gamma[bounds], self.grid.sign[bounds])
        options = replace(self.options, row_signs=tuple(grid.row_signs))
        return replace(self, grid=grid, options=options, is_traced=is_traced)

    def trim_caches(self, fold_count: int) -> None:
        for fold in self.folds:
            fold.trim_cache(fold_count)

    def add_bound_shifts(
        self, state: PassState, score_shifts: FloatArray, value_shifts: FloatArray
    ) -> PassState:
        """Add the shifts, which are negated for an upper bound, to the bounds' rows."""

        def add_shifts(values: FloatArray, shifts: FloatArray) -> FloatArray:
            bounds = values[-len(self.grid) :] + self.grid.sign * shifts
            return np.vstack([values[:1], bounds])

        return replace(
            state,
            dr_score=add_shifts(state.dr_score, score_shifts),
            fitted_value=add_shifts(state.fitted_value, value_shifts),
        )


type PassRunner = Callable[[PassRequest], list[PassState]]


def cross_fit(
    task: ScoringTask,
    run_pass: PassRunner,
    options: PassOptions,
) -> list[Scores]:
    """Return each policy's out-of-fold scores."""
    # These come first, so that their arrays are freed before the scores fill memory.
    corrections = list_pass_corrections(task, options, _is_averaged(task, options))
    score_folds = partial(_score_folds, task, run_pass, options)
    results = task.parallel.map_jobs(
        score_folds, list_fold_batches(task), "cross-fitting"
    )
    folds = task.folds.folds
    shape = (task.grid.n_rows, *task.outcome.horizon_shape, task.fits.n_episodes)
    last_folds = {fold.split_index: index for index, fold in enumerate(folds)}.values()
    totals = defaultdict[int, FloatArray](lambda: np.zeros(shape))
    logs, pending = [FitLog()] * len(task.policies), []
    for batch_scores in results:
        is_split_complete = any(scores.fold in last_folds for scores in batch_scores)
        pending = sorted([*pending, *batch_scores], key=attrgetter("policy"))
        batch_scores.clear()
        # To lower the peak memory, a policy's totals replace its folds' scores only at
        # the end of a split.
        while is_split_complete and pending:
            scores = pending.pop(0)
            scores.add_to_totals(totals[scores.policy], folds[scores.fold])
            logs[scores.policy] += scores.log
    for total in totals.values() if len(task.folds.splits) > 1 else ():
        total /= len(task.folds.splits)
    return [
        Scores(
            total,
            log,
            None if correction is None else correction.apply_to(task, total[0]),
        )
        for total, log, correction in zip(
            totals.values(), logs, corrections, strict=True
        )
    ]


def _is_averaged(task: ScoringTask, options: PassOptions) -> bool:
    """Return whether every fold fits each step's own formula to the same policy."""
    is_formula = not (task.fits.data.has_outcome_estimator or task.outcome.is_pooled)
    is_cross_fitted = bool(task.folds.splits) and task.folds.training_folds is None
    return is_formula and is_cross_fitted and not options.use_fitted_values


def list_fold_batches(task: ScoringTask) -> list[slice]:
    """Return the folds that share a pass, and so their solver calls and small fits."""
    data = task.fits.data
    entry_count = task.grid.n_rows * prod(task.outcome.horizon_shape) * data.n_decisions
    size = max(1, _MAX_BATCH_ENTRIES // entry_count)
    has_large_fits = data.n_episodes > _MAX_SMALL_EPISODES or (
        data.has_outcome_estimator or task.outcome.is_pooled
    )
    is_batched = len(task.grid) or not has_large_fits
    return make_chunks(len(task.folds.folds), size if is_batched else 1)


def build_request(
    task: ScoringTask,
    policy: EvaluatedPolicy,
    options: PassOptions,
    batch: slice,
) -> PassRequest:
    """Return the pass of `policy` on a `batch` of the task's folds."""
    return PassRequest(
        task.folds.folds[batch],
        policy,
        task.outcome,
        replace(_choose_hinges(task, options), row_signs=tuple(task.grid.row_signs)),
        None if task.later_states is None else task.later_states[batch],
        grid=task.grid,
        solver=task.solver,
        is_traced=task.is_traced and not task.outcome.is_swept,
    )


def _choose_hinges(task: ScoringTask, options: PassOptions) -> PassOptions:
    """Keep the formulas as declared in sample, and where the result relies on them."""
    is_declared = options.use_fitted_values or task.fits.extrapolate
    return replace(options, use_hinges=bool(task.folds.splits) and not is_declared)


@dataclass(frozen=True, eq=False)
class _FoldScores:
    """The test episodes' scores by row of the grid. `policy` and `fold` are indices."""

    policy: int
    fold: int
    rows: Sequence[FloatArray]
    log: FitLog

    def add_to_totals(self, totals: FloatArray, fold: FoldContext) -> None:
        # Indexing one row at a time is several times faster.
        for total, values in zip(totals, self.rows, strict=True):
            if fold.split_index:
                total[..., fold.test_episodes] += values
            else:
                total[..., fold.test_episodes] = values


def _score_folds(
    task: ScoringTask, run_pass: PassRunner, options: PassOptions, batch: slice
) -> list[_FoldScores]:
    """Return the scores of each policy in each fold of `batch`."""
    results = []
    for index, policy in enumerate(task.policies):
        request = build_request(task, policy, options, batch)
        for fold, (rows, log) in enumerate(
            _score_bounds(task, run_pass, request), batch.start
        ):
            results.append(_FoldScores(index, fold, rows, log))
        if not shares_actions(policy, task.policies[index + 1 :]):
            request.trim_caches(len(task.folds.folds))
    return results


def _score_bounds(
    task: ScoringTask, run_pass: PassRunner, request: PassRequest
) -> list[tuple[list[FloatArray], FitLog]]:
    """Return each fold's scores. A bound that is not needed gets the estimate's."""
    needed = np.flatnonzero(task.grid.sign != -task.sides.get(request.policy, 0))
    pair_count = max(1, _MAX_PASS_ENTRIES // task.fits.data.n_decisions // 2)
    chunks = make_chunks(max(len(needed), 1), 2 * pair_count)
    rows: list[list[FloatArray]] = [[] for _ in request.folds]
    logs = [FitLog()] * len(request.folds)
    for chunk in chunks:
        bounds, is_traced = needed[chunk], request.is_traced and chunk is chunks[-1]
        for index, state in enumerate(
            run_pass(request.select_bounds(bounds, is_traced))
        ):
            is_fitted = request.options.use_fitted_values
            values = state.fitted_value if is_fitted else state.dr_score
            rows[index] = rows[index] or [values[0]] * task.grid.n_rows
            # A pass without confounding has only the estimate's row.
            for bound, row in zip(bounds.tolist(), values[1:], strict=False):
                rows[index][1 + bound] = row
            logs[index] += state.log
    return list(zip(rows, logs, strict=True))


def predict_action_values(
    task: ScoringTask, policy: EvaluatedPolicy, action_count: int
) -> list[FloatArray]:
    """Return by step the (actions, rows) out-of-fold predictions of "dr"."""
    fits, folds, steps = task.fits, task.folds, task.outcome.data.steps
    task = replace(task, grid=BoundGrid.build_two_sided())
    tables: list[FloatArray] = [np.zeros((action_count, len(s.actions))) for s in steps]
    for batch in list_fold_batches(task):
        request = build_request(task, policy, DEFAULT_OPTIONS, batch)
        for inputs in chain.from_iterable(request.record_inputs()):
            step, is_test = steps[inputs.step], np.zeros(fits.n_episodes, dtype=bool)
            is_test[inputs.fold.test_episodes] = True
            index = np.flatnonzero(is_test[step.rows])
            rows = RowSelection(index, step.actions[index])
            for action, column in enumerate(tables[inputs.step]):
                column[index] += inputs.regression.predict(action, rows)[0]
        request.trim_caches(len(folds.folds))
    return [table / (len(folds.splits) or 1) for table in tables]


@dataclass(frozen=True, eq=False)
class _Correction:
    """The fits' (terms, episodes) influence, plus `shares` of the in-sample scores.

    Any axis of horizons precedes that of the episodes.
    """

    values: FloatArray
    shares: FloatArray | None = None

    def apply_to(self, task: ScoringTask, scores: FloatArray) -> FloatArray:
        """Return the `Scores.nuisance_correction` of the out-of-fold `scores`."""
        if self.shares is None or task.multipliers is None:
            return self.values[:, None]
        multipliers = align_batch(task.multipliers, self.values)
        return (self.values - multipliers * (self.shares * scores))[:, None]


def list_pass_corrections(
    task: ScoringTask, options: PassOptions, is_averaged: bool = False
) -> Sequence[_Correction | None]:
    """Return each policy's correction. `is_averaged` brings in the in-sample scores."""
    if task.multipliers is None:
        return [None] * len(task.policies)
    options, corrections = _choose_hinges(task, options), []
    for index, policy in enumerate(task.policies):
        compute = partial(
            _sum_corrections, task, task.multipliers, policy, options, is_averaged
        )
        key = compute_digest(policy, task.outcome, options, is_averaged)
        corrections.append(task.corrections.get_or_compute(key, compute))
        if not shares_actions(policy, task.policies[index + 1 :]):
            task.folds.in_sample.folds[0].trim_cache(len(task.folds.folds))
    task.folds.trim_influence()
    return corrections


def _sum_corrections(
    task: ScoringTask,
    multipliers: FloatArray,
    policy: EvaluatedPolicy,
    options: PassOptions,
    is_averaged: bool,
) -> _Correction:
    """Use one in-sample pass, unless each fold evaluates a rule of its own."""
    folds, outcome = task.folds, task.outcome
    has_estimator = task.fits.data.has_outcome_estimator
    if has_estimator:
        # It has no estimating equation, so the formula's linear fit stands in for it.
        outcome = replace(outcome, is_auxiliary=True)

    def compute_correction(fold: FoldContext, multipliers: FloatArray) -> _Correction:
        backward_pass = BackwardPass([fold], policy, outcome, options)
        correction, gradient = differentiate_pass(
            backward_pass, multipliers, is_averaged
        )
        # The propensities' term lowers the variance: too much, with a worse stand-in.
        if not (options.use_fitted_values or has_estimator):
            split = folds.splits[0] if folds.splits else None
            shape, influence = correction.values.shape, folds.propensity_influence
            values = influence.compute_influence(gradient, prod(shape[:-1]), split)
            values = values.reshape(-1, len(multipliers), shape[-1]).swapaxes(0, 1)
            values = values.reshape(shape) + correction.values
            return replace(correction, values=values)
        return correction

    if folds.training_folds is None:
        return compute_correction(folds.in_sample.folds[0], multipliers)
    parts = starmap(compute_correction, iterate_correction_folds(folds, multipliers))
    return _Correction(reduce(add, (part.values for part in parts)))


def iterate_correction_folds(
    folds: FoldSet, multipliers: FloatArray
) -> Iterator[tuple[FoldContext, FloatArray]]:
    """Yield the folds whose passes are differentiated, with their multipliers."""
    for fold in (folds.in_sample if folds.training_folds is None else folds).folds:
        masked = np.zeros(multipliers.shape)
        masked[:, fold.test_episodes] = multipliers[:, fold.test_episodes]
        yield fold, masked


def differentiate_pass(
    backward_pass: BackwardPass,
    multipliers: FloatArray,
    is_averaged: bool = False,
    value_adjoints: Mapping[int, FloatArray] | None = None,
) -> tuple[_Correction, PropensityGradient]:
    """Return the outcome models' influence, and the gradient in the propensities.

    `value_adjoints` has further derivatives in each step's fitted value v.
    """
    (fold,), policy = backward_pass.folds, backward_pass.policy
    fits, outcome = fold.fits, backward_pass.outcome
    # The derivatives of the estimates in the step's fitted value v and score g.
    value_adjoint, score_adjoint = np.zeros((2, *multipliers.shape))
    is_fitted = backward_pass.options.use_fitted_values
    (value_adjoint if is_fitted else score_adjoint)[:] = multipliers
    # No derivative depends on the horizon, since all horizons have the same regressors.
    shape = (prod(outcome.horizon_shape), fits.n_episodes)
    correction, gradient = np.zeros((len(multipliers), *shape)), PropensityGradient()
    pooled = None
    if outcome.is_pooled:
        pooled = PooledAdjoint(fold, outcome, policy, len(multipliers))
    scores, leverages = np.zeros((2, *shape))

    def add_regression(
        regression: OutcomeRegression,
        adjoints: Mapping[int, FloatArray],
        weighted: FloatArray,
        held_out: FloatArray,
    ) -> tuple[FloatArray, FloatArray]:
        """Add its influence. Return the target's adjoint, and each row's fit."""
        adjoint, residuals, predicted, by_row = _backpropagate_regression(
            regression, adjoints, pooled, held_out if is_averaged else None
        )
        residuals = np.atleast_2d(residuals)
        index = np.s_[..., : len(residuals), rows]
        correction[index] += adjoint[:, None] * residuals
        last = len(residuals) - 1, rows  # the later horizons inherit it below
        leverages[last] = np.maximum(leverages[last], by_row * weighted.any(axis=0))
        return adjoint, predicted

    recorded = backward_pass.record_inputs()
    while recorded:  # which frees each step's arrays after their use
        (inputs,) = recorded.pop(0)
        t, step = inputs.step, policy[inputs.step]
        rows, actions = fits.steps[t].rows, fits.steps[t].actions
        if value_adjoints and t in value_adjoints:
            value_adjoint += value_adjoints[t]
        if is_averaged and not t:
            scores = inputs.merge_update(inputs.apply_policy()).dr_score[0]
        value, score = take_rows(value_adjoint, rows), take_rows(score_adjoint, rows)
        if step.action_probabilities:
            taken = score * select_taken(fits, t, step.action_probabilities)
            weighted = taken * inputs.inverse_propensities
            adjoints = {
                action: (value + score) * probability - weighted * (actions == action)
                for action, probability in step.action_probabilities.items()
            }
            target_adjoint, predicted = add_regression(
                inputs.regression, adjoints, weighted, taken - weighted
            )
            errors = predicted - inputs.incoming.dr_score[0]
            gradient.taken[t] = _stack_horizons(weighted, errors)
            for stage in inputs.merged_weights:
                gradient.censoring[t, stage] = gradient.taken[t]
            value = target_adjoint + step.observed_probability * value
            score = weighted + step.observed_probability * score
        for update in inputs.censoring:
            stage = update.regression.stage
            is_reached = fits.steps[t].find_reached(stage)
            weighted = score * update.weights
            adjoint = value + score - weighted
            adjoints = {
                a: adjoint * ((actions == a) & is_reached) for a in update.actions
            }
            value, predicted = add_regression(
                update.regression, adjoints, weighted, score - weighted
            )
            value += adjoint * ~is_reached
            errors = predicted - update.state.dr_score[0]
            gradient.censoring[t, stage] = _stack_horizons(score, errors)
            score = weighted
        value_adjoint[:, rows], score_adjoint[:, rows] = value, score
        if pooled is not None:
            pooled.advance_step()
    if pooled is not None:
        correction[:, 0] += pooled.influence
    leverages = np.maximum.accumulate(leverages[::-1])[::-1]
    shape = (*outcome.horizon_shape, fits.n_episodes)
    correction = correction.reshape(-1, *shape)
    if not is_averaged:
        return _Correction(correction), gradient
    shares = np.interp(leverages, _AVERAGED_LEVERAGES, [0.5, 0.0]).reshape(shape)
    # A row that is alone in its level also sets the level's predictions in the other
    # folds, which about doubles the weight of its out-of-fold residual.
    shares[leverages.reshape(shape) > 1 - 1e-6] = -1
    correction += align_batch(multipliers, correction) * (shares * scores)
    return _Correction(correction, shares), gradient


def _stack_horizons(weights: FloatArray, errors: FloatArray) -> FloatArray:
    """Return the (horizons × terms, rows) products of `errors` and the terms."""
    return (errors[..., None, :] * weights).reshape(-1, weights.shape[1])


def _backpropagate_regression(
    regression: OutcomeRegression,
    adjoints: Mapping[int, FloatArray],
    pooled: PooledAdjoint | None,
    held_out: FloatArray | None,
) -> tuple[FloatArray, FloatArray, FloatArray, FloatArray]:
    """Return the target's adjoint, and each row's residual, fit and leverage."""
    row_count = regression.target.shape[-1]
    predicted = regression.predict_taken(
        list(adjoints), np.ones(row_count, dtype=bool)
    )[0]
    if isinstance(regression, PooledRegression) and regression.stepwise is not None:
        regression = regression.stepwise
    elif pooled is not None:  # its targets are those of all steps
        pooled.add_adjoints(adjoints)
        zeros = np.zeros(row_count)
        return np.zeros((len(pooled.influence), row_count)), zeros, predicted, zeros
    assert isinstance(regression, FormulaRegression)
    target_adjoint, residuals, leverages = regression.backpropagate_adjoints(
        adjoints, held_out=held_out
    )
    return target_adjoint, residuals, predicted, leverages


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
        if task.outcome.is_swept:
            return self._sweep_steps(task, horizons)
        if not task.fits.data.has_durations:
            return super().iterate_scores(task, horizons)
        task = self.choose_folds(task)
        sweep = iterate_risks(task, horizons, self._list_residual_weights(task))
        return starmap(partial(self._score_policies, task), sweep)

    def can_sweep_steps(self, outcome: Outcome) -> bool:
        is_formula = not (outcome.data.has_outcome_estimator or outcome.is_pooled)
        return self.is_cross_fitted and is_formula and outcome.is_binomial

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

    def adjust_risks(self, task: ScoringTask, risks: Risks) -> Risks:
        """With `Surv`, return `risks` plus what all policies' bounds share."""
        return risks

    def score_risks(
        self, task: ScoringTask, policy: EvaluatedPolicy, risks: Risks
    ) -> Scores:
        """With `Surv`, return the scores at one time, given the Cox models' fits."""
        ratio, signs = self.compute_residual_weights(task, policy), task.grid.row_signs
        return Scores(compute_fitted_risks(task.fits, policy, risks, signs, ratio))

    def _sweep_steps(
        self, task: ScoringTask, horizons: Sequence[float]
    ) -> Iterator[list[Scores]]:
        """Yield each horizon's scores from one pass, which starts at the last."""
        steps = [int(horizon) - 1 for horizon in reversed(horizons[:-1])]
        final_rewards = {t: task.outcome.rewards[t] for t in steps}
        outcome = replace(task.outcome, final_rewards=final_rewards)
        # A correction of this size is not worth keeping.
        results = self.compute_scores(
            replace(task, outcome=outcome, corrections=Cache())
        )
        for index in reversed(range(len(horizons))):
            yield [each.select_horizon(index) if steps else each for each in results]

    def _list_residual_weights(self, task: ScoringTask) -> list[FloatArray]:
        return [self.compute_residual_weights(task, p) for p in task.policies]

    def _score_policies(
        self, task: ScoringTask, risks: Risks, corrections: Sequence[FloatArray | None]
    ) -> list[Scores]:
        risks = self.adjust_risks(task, risks)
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

    def _sweep_steps(
        self, task: ScoringTask, horizons: Sequence[float]
    ) -> Iterator[list[Scores]]:
        """The horizons share their regressors, but each normalises its own weights."""
        return Estimator.iterate_scores(self, task, horizons)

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
    (correction,) = list_pass_corrections(normalized_task, DEFAULT_OPTIONS)
    assert correction is not None
    return scores.add_correction(correction.values[:, None])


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
            rows = np.arange(len(step.actions))[inputs.rows.index][update.scored_rows]
            fitted = take_rows(update.fitted_value, update.scored_rows)
            is_kept = is_test[index, step.rows][rows]
            residuals[index][t] = rows[is_kept], (update.dr_score - fitted)[:, is_kept]
            # With g reset to v, the next update's g − v is that step's residual alone.
            states[index] = inputs.merge_update(replace(update, dr_score=fitted))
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

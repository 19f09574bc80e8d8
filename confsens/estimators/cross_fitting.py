"""Cross-fitting: the backward pass in every fold, and the influence of its fits.

The influence of each episode through the formula models of the backward pass.

The estimate is differentiated in reverse mode, which runs from the first step to the
last. It is evaluated on one in-sample pass at Γ = 1.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from confsens.arrays import FloatArray, make_chunks, take_rows
from confsens.data.episodes import EvaluatedPolicy, shares_actions
from confsens.data.outcome import Outcome
from confsens.estimators.backward_pass import (
    DEFAULT_OPTIONS,
    PassOptions,
    PassState,
    StepAdjustment,
    StepInputs,
    run_backward_pass,
)
from confsens.estimators.base import ScoringTask
from confsens.estimators.scores import BoundGrid, FitLog, Scores
from confsens.estimators.weights import compute_action_ratio
from confsens.models.folds import FoldContext
from confsens.models.pooled import PooledAdjoint
from confsens.models.propensity_influence import PropensityGradient
from confsens.models.regressions import OutcomeRegression


def list_pass_corrections(
    task: ScoringTask, options: PassOptions
) -> Sequence[FloatArray | None]:
    """Return each policy's `Scores.nuisance_correction`.

    A scikit-learn outcome model has no estimating equation, so the formula's linear fit
    stands in for it.
    """
    if task.multipliers is None:
        return [None] * len(task.policies)
    (fold,) = task.folds.in_sample.folds
    cache, corrections = task.corrections, []
    for policy in task.policies:
        key = (policy, task.outcome, options)
        compute = partial(_sum_corrections, task, policy, options)
        corrections.append(cache.get_or_compute(key, compute)[:, None])
        if not shares_actions(policy, task.policies[len(corrections) :]):
            fold.trim_cache(1)
    return corrections


def _sum_corrections(
    task: ScoringTask, policy: EvaluatedPolicy, options: PassOptions
) -> FloatArray:
    """Use one in-sample pass, unless each fold evaluates a rule of its own."""
    assert task.multipliers is not None
    if task.folds.training_folds is None:
        return _compute_correction(task, task.folds.in_sample.folds[0], policy, options)
    total = np.zeros(task.multipliers.shape)
    for fold in task.folds.folds:
        multipliers = np.zeros(total.shape)
        multipliers[:, fold.test_episodes] = task.multipliers[:, fold.test_episodes]
        total += _compute_correction(
            replace(task, multipliers=multipliers), fold, policy, options
        )
    return total


def _compute_correction(
    task: ScoringTask, fold: FoldContext, policy: EvaluatedPolicy, options: PassOptions
) -> FloatArray:
    correction, gradient = _differentiate_pass(task, fold, policy, options)
    # The propensity's term lowers the variance, by too much if the stand-in is worse.
    if options.use_fitted_values or task.fits.data.has_outcome_estimator:
        return correction
    split = task.folds.splits[0] if task.folds.splits else None
    influence = task.folds.propensity_influence
    return correction + influence.compute_influence(gradient, len(correction), split)


def _differentiate_pass(
    task: ScoringTask, fold: FoldContext, policy: EvaluatedPolicy, options: PassOptions
) -> tuple[FloatArray, PropensityGradient]:
    """Return the outcome models' influence, and the gradient in the propensities."""
    assert task.multipliers is not None
    fits = task.fits
    tape: list[StepInputs] = []

    def record_step(
        inputs: list[StepInputs], states: list[PassState]
    ) -> list[PassState]:
        # The pass overwrites its arrays when only some episodes decide.
        (step,) = inputs
        tape.append(step.copy_arrays())
        return states

    has_estimator = fits.data.has_outcome_estimator
    outcome = (
        replace(task.outcome, is_auxiliary=True) if has_estimator else task.outcome
    )
    run_backward_pass([fold], policy, outcome, record_step, options)
    # The derivatives of the estimates in the step's fitted value v and score g.
    value_adjoint, score_adjoint = np.zeros((2, *task.multipliers.shape))
    (value_adjoint if options.use_fitted_values else score_adjoint)[:] = (
        task.multipliers
    )
    correction, gradient = np.zeros(task.multipliers.shape), PropensityGradient()
    pooled = None
    if outcome.is_pooled:
        pooled = PooledAdjoint(fold, outcome, policy, len(task.multipliers))
    for inputs in reversed(tape):
        t, step = inputs.step, policy[inputs.step]
        rows, actions = fits.steps[t].rows, fits.steps[t].actions
        value, score = take_rows(value_adjoint, rows), take_rows(score_adjoint, rows)
        if step.action_probabilities:
            weighted = score * compute_action_ratio(fits, policy, t)
            adjoints = {
                action: (value + score) * probability - weighted * (actions == action)
                for action, probability in step.action_probabilities.items()
            }
            target_adjoint, influence, predicted = _backpropagate_regression(
                inputs.regression, adjoints, pooled
            )
            correction[:, rows] += influence
            gradient.taken[t] = weighted * (predicted - inputs.incoming.dr_score[0])
            value = target_adjoint + step.observed_probability * value
            score = weighted + step.observed_probability * score
        for update in inputs.censoring:
            stage = update.regression.stage
            is_reached = fits.steps[t].find_reached(stage)
            weighted = score * update.weights
            adjoint = value + score - weighted
            adjoints = {
                a: adjoint * ((actions == a) & is_reached)
                for a in fits.observed_actions[t]
            }
            value, influence, predicted = _backpropagate_regression(
                update.regression, adjoints, pooled
            )
            value += adjoint * ~is_reached
            correction[:, rows] += influence
            gradient.censoring[t, stage] = score * (predicted - update.dr_score[0])
            score = weighted
        value_adjoint[:, rows], score_adjoint[:, rows] = value, score
        if pooled is not None:
            pooled.advance_step()
    if pooled is not None:
        correction += pooled.influence
    return correction, gradient


def _backpropagate_regression(
    regression: OutcomeRegression,
    adjoints: Mapping[int, FloatArray],
    pooled: PooledAdjoint | None,
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return the target's adjoint, the influence, and the fit for the action taken."""
    rows = regression.fold.get_all_rows(regression.step)
    predicted = np.zeros(len(rows.actions))
    for action in adjoints:
        predicted += regression.predict(action, rows)[0] * (rows.actions == action)
    if pooled is not None:  # its targets are those of all steps
        pooled.add_adjoints(adjoints)
        zeros = np.zeros((len(pooled.influence), len(predicted)))
        return zeros, zeros.copy(), predicted
    target_adjoint, residuals = regression.backpropagate_adjoints(adjoints)
    return target_adjoint, target_adjoint * residuals, predicted


# The most scores that one pass holds in each array. Larger grids take several passes.
_MAX_PASS_ENTRIES = 6_000_000
# Up to this many scores, folds share a pass, since a cvxpy call has a fixed cost.
_MAX_BATCH_ENTRIES = 1_000_000
_MAX_SMALL_EPISODES = 10_000


@dataclass(frozen=True, eq=False)
class PassRequest:
    """One policy's pass on a batch of folds, for the bounds in `grid`."""

    folds: Sequence[FoldContext]
    policy: EvaluatedPolicy
    outcome: Outcome
    grid: BoundGrid
    options: PassOptions
    solver: str
    is_traced: bool

    def run_pass(self, adjust_step: StepAdjustment | None = None) -> list[PassState]:
        return run_backward_pass(
            self.folds, self.policy, self.outcome, adjust_step, self.options
        )

    def add_bound_shifts(self, state: PassState, shifts: PassState) -> PassState:
        """Add `shifts`, which are negated for an upper bound, to the bounds' rows."""
        scores, values = (
            np.vstack([array[:1], array[-len(shift) :] + self.grid.sign * shift])
            for array, shift in (
                (state.dr_score, shifts.dr_score),
                (state.fitted_value, shifts.fitted_value),
            )
        )
        return replace(state, dr_score=scores, fitted_value=values)


type PassRunner = Callable[[PassRequest], list[PassState]]


def cross_fit(
    task: ScoringTask,
    run_pass: PassRunner = PassRequest.run_pass,
    options: PassOptions = DEFAULT_OPTIONS,
) -> list[Scores]:
    """Return each policy's out-of-fold scores."""
    folds = task.folds.folds
    use_hinges = task.allows_hinges and not options.use_fitted_values
    options = replace(options, use_hinges=use_hinges)
    # These come first, so that their arrays are freed before the scores fill memory.
    corrections = list_pass_corrections(task, options)
    totals = np.zeros((len(task.policies), task.grid.n_rows, task.fits.n_episodes))
    logs = [FitLog()] * len(task.policies)
    batches = list_fold_batches(task)
    score_batch = partial(_score_folds, task, run_pass, options)
    results = task.parallel.map_jobs(score_batch, batches, "cross-fitting")
    for batch, batch_scores in zip(batches, results, strict=True):
        for index, policy_scores in enumerate(batch_scores):
            for fold, scores in zip(folds[batch], policy_scores, strict=True):
                # Indexing one row at a time is several times faster.
                for total, values in zip(totals[index], scores.values, strict=True):
                    earlier = total[fold.test_episodes] if fold.split_index else 0
                    total[fold.test_episodes] = earlier + values
                logs[index] += scores.log
    if len(task.folds.splits) > 1:
        totals /= len(task.folds.splits)
    return list(map(Scores, totals, logs, corrections, strict=True))


def list_fold_batches(task: ScoringTask) -> list[slice]:
    """Return the folds that share a pass, and so their solver calls and small fits."""
    data = task.fits.data
    size = max(1, _MAX_BATCH_ENTRIES // (task.grid.n_rows * data.n_decisions))
    has_large_fits = data.n_episodes > _MAX_SMALL_EPISODES or (
        data.has_outcome_estimator or task.outcome.is_pooled
    )
    is_batched = len(task.grid) or not has_large_fits
    return make_chunks(len(task.folds.folds), size if is_batched else 1)


def _score_folds(
    task: ScoringTask,
    run_pass: PassRunner,
    options: PassOptions,
    batch: slice,
) -> list[list[Scores]]:
    """Return the test episodes' scores, by policy and then by fold of `batch`."""
    folds = task.folds.folds[batch]
    pair_count = max(1, _MAX_PASS_ENTRIES // task.fits.data.n_decisions // 2)
    grids = task.grid.split_bounds(2 * pair_count)

    def score_grid(policy: EvaluatedPolicy, grid: BoundGrid) -> list[Scores]:
        is_traced = task.is_traced and grid is grids[-1]
        is_needed = grid.row_signs != -task.sides.get(policy, np.nan)
        is_needed[0] = True
        rows = np.where(is_needed, np.cumsum(is_needed) - 1, 0)  # else the estimate's
        grid = BoundGrid(grid.gamma[is_needed[1:]], grid.sign[is_needed[1:]])
        grid_options = replace(options, row_signs=tuple(grid.row_signs))
        request = PassRequest(
            folds, policy, task.outcome, grid, grid_options, task.solver, is_traced
        )
        scores = []
        for state in run_pass(request):
            values = state.fitted_value if options.use_fitted_values else state.dr_score
            values = np.broadcast_to(values, (grid.n_rows, values.shape[1]))
            scores.append(
                Scores(values if is_needed.all() else values[rows], state.log)
            )
        return scores

    results = []
    for index, policy in enumerate(task.policies):
        by_grid = [score_grid(policy, grid) for grid in grids]
        results.append(list(map(_stack_bounds, *by_grid, strict=True)))
        if not shares_actions(policy, task.policies[index + 1 :]):
            for fold in folds:
                fold.trim_cache(len(task.folds.folds))
    return results


def _stack_bounds(first: Scores, *others: Scores) -> Scores:
    if not others:
        return first
    values = np.vstack([first.values, *(scores.values[1:] for scores in others)])
    return Scores(values, sum((scores.log for scores in others), first.log))

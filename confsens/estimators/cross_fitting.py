"""Cross-fitted scores of the backward pass, and the influence of its fitted models.

The pass runs once in every fold, and each fold scores its test episodes. For the
influence, one in-sample pass at Γ = 1 is differentiated in reverse mode, which runs
from the first step to the last.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter

import numpy as np

from confsens.arrays import FloatArray, IntArray, make_chunks, take_rows
from confsens.cache import compute_digest
from confsens.data.episodes import EvaluatedPolicy, shares_actions
from confsens.estimators.backward_pass import (
    BackwardPass,
    PassOptions,
    PassState,
)
from confsens.estimators.base import ScoringTask
from confsens.estimators.scores import BoundGrid, FitLog, Scores
from confsens.estimators.weights import compute_action_ratio
from confsens.models.folds import FoldContext
from confsens.models.pooled import PooledAdjoint
from confsens.models.propensity_influence import PropensityGradient
from confsens.models.regressions import FormulaRegression, OutcomeRegression

# The most scores that one pass holds in each array. Larger grids take several passes.
_MAX_PASS_ENTRIES = 6_000_000
# Up to this many scores, folds share a pass, since a cvxpy call has a fixed cost.
_MAX_BATCH_ENTRIES = 1_000_000
# Without bounds, folds share a pass only for the batched fits of small samples.
_MAX_SMALL_EPISODES = 10_000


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
    corrections = list_pass_corrections(task, options)
    score_folds = partial(_score_folds, task, run_pass, options)
    results = task.parallel.map_jobs(
        score_folds, list_fold_batches(task), "cross-fitting"
    )
    folds, shape = task.folds.folds, (task.grid.n_rows, task.fits.n_episodes)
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
    return list(map(Scores, totals.values(), logs, corrections, strict=True))


def list_fold_batches(task: ScoringTask) -> list[slice]:
    """Return the folds that share a pass, and so their solver calls and small fits."""
    data = task.fits.data
    size = max(1, _MAX_BATCH_ENTRIES // (task.grid.n_rows * data.n_decisions))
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
        is_traced=task.is_traced,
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
            earlier = total[fold.test_episodes] if fold.split_index else 0
            total[fold.test_episodes] = earlier + values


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


def list_pass_corrections(
    task: ScoringTask, options: PassOptions
) -> Sequence[FloatArray | None]:
    """Return each policy's `Scores.nuisance_correction`."""
    if task.multipliers is None:
        return [None] * len(task.policies)
    options, corrections = _choose_hinges(task, options), []
    for index, policy in enumerate(task.policies):
        compute = partial(_sum_corrections, task, task.multipliers, policy, options)
        key = compute_digest(policy, task.outcome, options)
        corrections.append(task.corrections.get_or_compute(key, compute)[:, None])
        if not shares_actions(policy, task.policies[index + 1 :]):
            task.folds.in_sample.folds[0].trim_cache(len(task.folds.folds))
    return corrections


def _sum_corrections(
    task: ScoringTask,
    multipliers: FloatArray,
    policy: EvaluatedPolicy,
    options: PassOptions,
) -> FloatArray:
    """Use one in-sample pass, unless each fold evaluates a rule of its own."""
    folds, outcome = task.folds, task.outcome
    has_estimator = task.fits.data.has_outcome_estimator
    if has_estimator:
        # It has no estimating equation, so the formula's linear fit stands in for it.
        outcome = replace(outcome, is_auxiliary=True)

    def compute_correction(fold: FoldContext, multipliers: FloatArray) -> FloatArray:
        backward_pass = BackwardPass([fold], policy, outcome, options)
        correction, gradient = _differentiate_pass(backward_pass, multipliers)
        # The propensities' term lowers the variance: too much, with a worse stand-in.
        if not (options.use_fitted_values or has_estimator):
            split = folds.splits[0] if folds.splits else None
            influence = folds.propensity_influence
            correction += influence.compute_influence(gradient, len(correction), split)
        return correction

    if folds.training_folds is None:
        return compute_correction(folds.in_sample.folds[0], multipliers)
    total = np.zeros(multipliers.shape)
    for fold in folds.folds:
        masked = np.zeros(multipliers.shape)
        masked[:, fold.test_episodes] = multipliers[:, fold.test_episodes]
        total += compute_correction(fold, masked)
    return total


def _differentiate_pass(
    backward_pass: BackwardPass, multipliers: FloatArray
) -> tuple[FloatArray, PropensityGradient]:
    """Return the outcome models' influence, and the gradient in the propensities."""
    (fold,), policy = backward_pass.folds, backward_pass.policy
    fits, outcome = fold.fits, backward_pass.outcome
    # The derivatives of the estimates in the step's fitted value v and score g.
    value_adjoint, score_adjoint = np.zeros((2, *multipliers.shape))
    is_fitted = backward_pass.options.use_fitted_values
    (value_adjoint if is_fitted else score_adjoint)[:] = multipliers
    correction, gradient = np.zeros(multipliers.shape), PropensityGradient()
    pooled = None
    if outcome.is_pooled:
        pooled = PooledAdjoint(fold, outcome, policy, len(multipliers))
    for (inputs,) in backward_pass.record_inputs():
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
    assert isinstance(regression, FormulaRegression)
    target_adjoint, residuals = regression.backpropagate_adjoints(adjoints)
    return target_adjoint, target_adjoint * residuals, predicted

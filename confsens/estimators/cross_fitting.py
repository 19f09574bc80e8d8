"""Cross-fitting: the backward pass in every fold, averaged over the splits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from confsens.arrays import make_chunks
from confsens.data.outcome import Outcome
from confsens.data.step_policy import EvaluatedPolicy, shares_actions
from confsens.estimators.backward_pass import (
    DEFAULT_OPTIONS,
    PassOptions,
    PassState,
    StepAdjustment,
    run_backward_pass,
)
from confsens.estimators.base import ScoringTask
from confsens.estimators.linearization import list_pass_corrections
from confsens.estimators.scores import BoundGrid, FitLog, Scores
from confsens.nuisance.folds import FoldContext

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

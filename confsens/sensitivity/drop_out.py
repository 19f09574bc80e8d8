"""The worst case of drop-out with `Surv`: a backward recursion over a few intervals.

Drop-out gets the tangent of the closed form at one risk in each interval. Any tangent
is valid, and the scores use the exact times, so the grid's error is of second order.
The risk is that of the outcome which a bound inflates: the event for an upper bound,
and its absence for a lower one. docs/drop-out.md has the derivation.
"""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from confsens.arrays import FloatArray, IntArray, divide_or_zero, take_rows
from confsens.data.episodes import Stage
from confsens.data.follow_up import Ending, FollowUp
from confsens.errors import ConfsensError
from confsens.estimators.base import ScoringTask
from confsens.estimators.survival import Risks
from confsens.sensitivity.model import Sensitivity

# Up to this many distinct times, the recursion is exact.
_MAX_INTERVALS = 16
# Otherwise an interval has about this cumulative hazard, of failure plus drop-out.
_INTERVAL_HAZARD = 0.08


@dataclass(frozen=True)
class _Interval:
    """The ranks from `start` to `stop`, exclusive, and what they pool.

    `jump_count` is the effective number of times with drop-out, and `later_share` is
    the fraction of the failures that follow a drop-out.
    """

    start: int
    stop: int
    jump_count: float
    later_share: float


def add_drop_out_shifts(
    task: ScoringTask, sensitivity: Sensitivity, risks: Risks
) -> Risks:
    """Return `risks` with the change that drop-out makes to each bound."""
    fits, follow_up = task.fits, task.fits.data.follow_up
    assert follow_up is not None and follow_up.regressors is not None
    if Ending.CENSORED not in follow_up.censoring_designs:
        return risks
    if follow_up.entry is not None:
        raise ConfsensError(
            "confounded='censoring' cannot be combined with delayed entry. Confounded "
            "drop-out biases the hazards behind the weights of entry, and the bounds "
            "would not cover that. Keep only the episodes that have entered by the "
            "origin (a later origin= keeps more), or bound the decisions alone."
        )
    intervals = _list_intervals(follow_up, fits.weights, risks.time)
    (fold,), fitted = task.folds.in_sample.folds, {}
    residuals = np.zeros((len(task.grid), fits.n_episodes))
    for action, risk in risks.fitted.items():
        design = follow_up.regressors.get_design(action)
        basis = fold.get_basis(0, design, action)
        values, scores = _run_recursion(
            task, sensitivity, risks, action, basis.rows, intervals
        )
        # The hazard of drop-out is known under the action taken only, so a regression
        # carries the fitted shift over to the episodes with other actions.
        extra = np.array([[risk, risk**2]])
        basis = basis.append_regressors(take_rows(extra, basis.rows))
        shifts = basis.build_fit(basis.fit_least_squares(values)).predict(design, extra)
        fitted[action] = shifts.clip(*np.quantile(values, [0, 1], axis=1)[..., None])
        if action in fits.observed_actions[0]:
            residuals[:, basis.rows] = scores - take_rows(fitted[action], basis.rows)
    return replace(risks, shifts=replace(risks, fitted=fitted, residuals=residuals))


def _list_intervals(
    follow_up: FollowUp, weights: FloatArray, time: float
) -> list[_Interval]:
    """Split the ranks up to `time` into intervals with equal hazards of any ending."""
    count = int(follow_up.count_times(time, "right"))
    if not count:
        return []
    exits, failures, losses = (
        np.bincount(follow_up.ranks, weights * mask)
        for mask in (1.0, ~follow_up.is_censored, follow_up.endings == Ending.CENSORED)
    )
    at_risk = exits[::-1].cumsum()[::-1]
    failures, losses = (divide_or_zero(x, at_risk)[:count] for x in (failures, losses))
    losses[follow_up.count_times(time) :] = 0  # they follow the events at `time`
    stops = np.arange(count + 1)
    if count > _MAX_INTERVALS:
        totals = np.cumsum(failures + losses)
        size = np.clip(np.ceil(totals[-1] / _INTERVAL_HAZARD), 1, _MAX_INTERVALS)
        levels = totals[-1] * (np.arange(1, size) / size - 1e-9)
        stops = np.union1d([0, count], np.searchsorted(totals, levels) + 1)
    intervals = []
    for start, stop in pairwise(stops.tolist()):
        failed, lost = failures[start:stop], losses[start:stop]
        jump_count = max(divide_or_zero(lost.sum() ** 2, lost @ lost), 1)
        later = lost @ (failed.sum() - failed.cumsum())
        share = divide_or_zero(later, lost.sum() * failed.sum())
        intervals.append(_Interval(start, stop, float(jump_count), float(share)))
    return intervals


def _run_recursion(
    task: ScoringTask,
    sensitivity: Sensitivity,
    risks: Risks,
    action: int,
    rows: IntArray,
    intervals: list[_Interval],
) -> tuple[FloatArray, FloatArray]:
    """Return the (bounds, rows) changes in the fitted risk and in the score."""
    follow_up, hazards = task.fits.data.follow_up, task.fits.censoring_hazards
    assert follow_up is not None
    # Row 0 has no confounding, so that the grid's error cancels from the changes.
    strength = sensitivity.compute_strength(task.grid.gamma, 0, Stage.BEFORE_OUTCOME)
    strength = np.vstack([[1.0], strength])
    is_lower = task.grid.row_signs[:, None] > 0
    last = int(follow_up.count_times(risks.time))
    endings, ranks = follow_up.endings[rows], follow_up.ranks[rows]
    is_censored = follow_up.is_censored[rows]
    ranks = np.where(is_censored & (ranks >= last), len(follow_up.times), ranks)
    risk = np.repeat(1.0 * is_lower, len(rows), axis=1)
    scores, later = risk.copy(), hazards.split_hazards(last, rows)
    for interval in reversed(intervals):
        earlier = hazards.split_hazards(min(interval.start, last), rows)
        (lost, _), (exposure, other) = later - earlier
        event, remaining = (
            x[rows]
            for x in risks.curves[action].compute_hazards(interval.start, interval.stop)
        )
        change = (
            np.where(is_lower, 1 - event - remaining, event) - (1 - remaining) * risk
        )
        middle, leaving = risk + interval.later_share * change, -np.expm1(-lost)
        # Nearer to 0, the tangent's slope would compound into unbounded weights.
        point = np.maximum(middle, (1 - 1 / interval.jump_count) * leaving / 2)
        tilted, slope = sensitivity.model.tilt_risk(point.clip(0, 1), strength)
        gap = tilted + slope * (middle - point) - middle
        risk += change
        risk += (1 - (1 - interval.later_share) * (1 - remaining)) * leaving * gap

        growth = np.log1p(slope * np.expm1(exposure / interval.jump_count))
        weights = np.exp(interval.jump_count * growth + other)
        residuals = scores - middle
        ended = np.flatnonzero((ranks >= interval.start) & (ranks < interval.stop))
        residuals[:, ended] = np.where(
            is_censored[ended],
            gap[:, ended] * (endings[ended] == Ending.CENSORED),
            (is_lower != (endings[ended] == Ending.EVENT)) - middle[:, ended],
        )
        scores, later = middle + weights * residuals, earlier
    values, scores = (np.where(is_lower, 1 - x, x) for x in (risk, scores))
    return values[1:] - values[0], scores[1:] - scores[0]

"""The weighted Kaplan–Meier and Aalen–Johansen estimators, with influence values."""

from collections.abc import Iterator, Sequence

import numpy as np

from confsens.arrays import FloatArray, IntArray, divide_or_zero
from confsens.data.episodes import Ending, EvaluatedPolicy, FollowUp, Stage
from confsens.estimators.base import ScoringTask
from confsens.estimators.scores import Scores
from confsens.estimators.step_weights import add_weight_gradient
from confsens.estimators.support import sum_unsupported
from confsens.estimators.weights import (
    compute_importance_ratio,
    iterate_weights,
    require_followers,
)
from confsens.models.propensity_influence import PropensityGradient


class _ProductLimit:
    """The cumulative incidence, and the derivative in each episode's log weight.

    That derivative is `sums[0] − risk × sums[1]`, where both are sums over time.
    """

    def __init__(self, follow_up: FollowUp) -> None:
        self._follow_up, self.risk, self.survival = follow_up, 0.0, 1.0
        self.sums = np.zeros((2, len(follow_up.ranks)))

    def advance_time(self, start: int, stop: int, weights: FloatArray) -> None:
        """Pass the times of rank `start` to `stop`, exclusive, with fixed `weights`."""
        follow_up, size = self._follow_up, stop - start
        # Index 0 is for those that have left, and the last for those that pass.
        index: IntArray = (follow_up.ranks - start + 1).clip(0, size + 1)
        rows = np.flatnonzero((index > 0) & (index <= size) & ~follow_up.is_censored)
        ranks, is_event = index[rows] - 1, follow_up.endings[rows] == Ending.EVENT
        at_risk = np.bincount(index, weights, size + 2)[:0:-1].cumsum()[:0:-1]
        event, failure = (
            divide_or_zero(np.bincount(ranks, w, size), at_risk)
            for w in (weights[rows] * is_event, weights[rows])
        )
        survival = self.survival * np.cumprod(np.append(1.0, 1 - failure))
        risk = self.risk + np.cumsum(np.append(0.0, survival[:-1] * event))
        event_slopes = divide_or_zero(survival[:-1], at_risk)
        slopes = divide_or_zero(1.0 * (failure < 1 - 1e-12), at_risk * (1 - failure))
        for total, on_event, on_failure in (
            (self.sums[0], event_slopes, risk[1:] * slopes),
            (self.sums[1], 0 * slopes, slopes),
        ):
            expected = np.cumsum(
                np.r_[0.0, on_event * event + on_failure * failure, 0.0]
            )
            total -= weights * expected[index]
            total[rows] += weights[rows] * (
                on_event[ranks] * is_event + on_failure[ranks]
            )
        self.risk, self.survival = float(risk[-1]), float(survival[-1])

    def compute_influence(self, earlier_sums: FloatArray | float = 0.0) -> FloatArray:
        """Return the derivative in the weights since `sums` was `earlier_sums`."""
        return np.array([1, -self.risk]) @ (self.sums - earlier_sums)


def iterate_product_limits(
    task: ScoringTask, policy: EvaluatedPolicy, horizons: Sequence[float]
) -> Iterator[Scores]:
    """Yield the scores of the risk by each of the increasing `horizons`."""
    fits, follow_up = task.fits, task.fits.data.follow_up
    assert follow_up is not None
    curve, unsupported = _ProductLimit(follow_up), 0.0
    cumulative = iterate_weights(fits, policy)
    step_sums: list[FloatArray] = []  # before each decision
    for start, stop, count in follow_up.list_intervals(horizons):
        if (t := len(step_sums)) < len(policy):
            step_sums.append(curve.sums.copy())
            weights = next(cumulative) * fits.weights * (follow_up.ranks >= start)
            fraction = _apply_step(task, policy, t, weights)
            unsupported += curve.survival * fraction
            if curve.survival > 1e-12:
                require_followers(weights)
        if fits.data.has_durations:
            curve.advance_time(
                start, stop, weights * fits.censoring_hazards.compute_weights(start)
            )
        else:
            curve.advance_time(start, stop, weights)
        if count:
            yield from [
                _build_scores(task, policy, curve, step_sums, unsupported)
            ] * count


def _apply_step(
    task: ScoringTask, policy: EvaluatedPolicy, step: int, weights: FloatArray
) -> float:
    """Weight the step's risk set in place. Return its unsupported fraction."""
    fits, rows = task.fits, task.fits.steps[step].rows
    ratio = compute_importance_ratio(fits, policy, step)
    unsupported = sum_unsupported(policy[step], ratio) @ weights[rows]
    fraction = float(divide_or_zero(unsupported, weights.sum()))
    for stage, stage_weights in fits.stage_weights.get(step, {}).items():
        if stage != Stage.AFTER_OUTCOME:
            ratio = ratio * stage_weights
    weights[rows] *= ratio * policy[step].censoring_scale
    return fraction


def _build_scores(
    task: ScoringTask,
    policy: EvaluatedPolicy,
    curve: _ProductLimit,
    step_sums: Sequence[FloatArray],
    unsupported: float,
) -> Scores:
    fits, signs, correction = task.fits, task.grid.row_signs, None
    scale = divide_or_zero(fits.weights.sum(), fits.weights)
    if task.multipliers is not None:
        gradient = PropensityGradient()
        for t, sums in enumerate(step_sums):
            terms = task.multipliers * (curve.compute_influence(sums) * scale)
            add_weight_gradient(gradient, fits, policy, terms, [t])
        correction = task.folds.propensity_influence.compute_influence(
            gradient, len(task.multipliers)
        )[:, None]
    values = (
        curve.risk + curve.compute_influence() * scale - signs[:, None] * unsupported
    )
    return Scores(values, nuisance_correction=correction)

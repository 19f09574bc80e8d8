"""The weighted Kaplan–Meier and Aalen–Johansen estimators, with influence values."""

from collections.abc import Iterator, Sequence

import numpy as np

from confsens.arrays import FloatArray, IntArray, divide_or_zero, take_rows
from confsens.data.episodes import Ending, EvaluatedPolicy, FollowUp, Stage
from confsens.estimators.base import ScoringTask
from confsens.estimators.scores import Scores
from confsens.estimators.weights import Weights, require_followers, sum_unsupported
from confsens.models.propensity_influence import PropensityGradient

_TOLERANCE = 1e-12  # a survival probability below it is 0, apart from rounding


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
        slopes = divide_or_zero(
            1.0 * (failure < 1 - _TOLERANCE), at_risk * (1 - failure)
        )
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
    """Yield the scores of the risk by each of the increasing `horizons`.

    The episodes are weighted by `task.fits.weights`, which may be 0 outside a target
    population. The scores of those episodes then equal the estimate.
    """
    fits, follow_up = task.fits, task.fits.data.follow_up
    assert follow_up is not None
    weights, curve, unsupported = Weights(fits, policy), _ProductLimit(follow_up), 0.0
    steps = weights.iterate_steps()
    step_sums: list[FloatArray] = []  # before each decision
    for start, stop, count in follow_up.list_intervals(horizons):
        if step := next(steps, None):
            step_sums.append(curve.sums.copy())
            at_risk = step.before * fits.weights * (follow_up.ranks >= start)
            at_risk, fraction = _weight_risk_set(weights, step.step, at_risk)
            unsupported += curve.survival * fraction
            if curve.survival > _TOLERANCE:
                require_followers(at_risk)
        censoring = 1.0
        if fits.data.has_durations:
            censoring = fits.censoring_hazards.compute_weights(start)
        curve.advance_time(start, stop, at_risk * censoring)
        if count:
            scores = _build_scores(task, weights, curve, step_sums, unsupported)
            yield from [scores] * count


def _weight_risk_set(
    weights: Weights, step: int, at_risk: FloatArray
) -> tuple[FloatArray, float]:
    """Return `at_risk` at the step's outcome, and the fraction that is unsupported."""
    fits, policy, ratio = weights.fits, weights.policy[step], weights.ratios[step]
    rows, weighted = fits.steps[step].rows, at_risk.copy()
    unsupported = sum_unsupported(policy, ratio) @ at_risk[rows]
    weighted[rows] *= ratio * policy.censoring_scale
    for stage, stage_weights in fits.stage_weights.get(step, {}).items():
        if stage != Stage.AFTER_OUTCOME:
            weighted[rows] *= stage_weights
    return weighted, float(divide_or_zero(unsupported, at_risk.sum()))


def _build_scores(
    task: ScoringTask,
    weights: Weights,
    curve: _ProductLimit,
    step_sums: Sequence[FloatArray],
    unsupported: float,
) -> Scores:
    fits, multipliers = task.fits, task.multipliers
    scale = divide_or_zero(fits.weights.sum(), fits.weights)
    values = curve.risk + curve.compute_influence() * scale
    values = values - task.grid.row_signs[:, None] * unsupported
    if multipliers is None:
        return Scores(values)
    gradient = PropensityGradient()
    for t, sums in enumerate(step_sums):
        terms = multipliers * (curve.compute_influence(sums) * scale)
        weights.add_gradient(gradient, t, take_rows(terms, fits.steps[t].rows))
    influence = task.folds.propensity_influence
    correction = influence.compute_influence(gradient, len(multipliers))
    return Scores(values, nuisance_correction=correction[:, None])

"""Scores of the event by each time: weighted product limits, and doubly robust ones.

One sweep through time serves the whole curve, with memory that does not grow with it.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from confsens.arrays import FloatArray, IntArray, divide_or_zero, take_rows
from confsens.data.episodes import EvaluatedPolicy, Probability
from confsens.data.follow_up import Ending, FollowUp
from confsens.estimators.base import ScoringTask
from confsens.estimators.scores import Scores
from confsens.estimators.weights import Weights, require_followers, sum_unsupported
from confsens.models.fits import NuisanceFits
from confsens.models.propensity_influence import PropensityGradient
from confsens.models.risk_model import RiskCurves, RiskInfluence

_TOLERANCE = 1e-12  # a survival probability below it is 0, apart from rounding


class _ProductLimit:
    """The cumulative incidence, and the derivative in each episode's log weight.

    That derivative is `sums[0] − risk × sums[1]`, where both are sums over time.
    """

    def __init__(self, follow_up: FollowUp) -> None:
        self._follow_up, self.risk, self.survival = follow_up, 0.0, 1.0
        self.sums = np.zeros((2, len(follow_up.ranks)))

    def advance_time(self, start: int, stop: int, weights: FloatArray) -> FloatArray:
        """Pass the times of rank `start` to `stop`, exclusive, with fixed `weights`.

        Return the change in `sums`.
        """
        follow_up, size = self._follow_up, stop - start
        # Index 0 is for those that have left, and the last for those that pass.
        index: IntArray = (follow_up.ranks - start + 1).clip(0, size + 1)
        rows = np.flatnonzero((index > 0) & (index <= size) & ~follow_up.is_censored)
        ranks, is_event = index[rows] - 1, follow_up.endings[rows] == Ending.EVENT
        exits = np.bincount(index, weights, size + 2)
        if (entry := follow_up.entry) is not None:
            # An episode is absent for as long as one with this index would be present.
            absent = (entry.ranks - start).clip(0, size + 1)
            exits -= np.bincount(absent, weights, size + 2)
        at_risk = exits[:0:-1].cumsum()[:0:-1]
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
        changes = np.zeros_like(self.sums)
        for total, on_event, on_failure in (
            (changes[0], event_slopes, risk[1:] * slopes),
            (changes[1], 0 * slopes, slopes),
        ):
            expected = np.cumsum(
                np.r_[0.0, on_event * event + on_failure * failure, 0.0]
            )
            total -= weights * expected[index]
            if entry is not None:
                total += weights * expected[absent]
            total[rows] += weights[rows] * (
                on_event[ranks] * is_event + on_failure[ranks]
            )
        self.risk, self.survival = float(risk[-1]), float(survival[-1])
        self.sums += changes
        return changes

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
    entry_model = fits.censoring_hazards.entry_model if fits.entry else None
    # For each model of entry, `curve.sums` times the slopes of the log weights.
    entry_sums = None
    if entry_model is not None and task.multipliers is not None:
        entry_sums = np.zeros((2, *curve.sums.shape))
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
        changes = curve.advance_time(start, stop, at_risk * censoring)
        if entry_model is not None and entry_sums is not None:
            entry_sums -= entry_model.compute_elasticities(start)[:, None] * changes
        if count:
            scores = _build_scores(task, weights, curve, step_sums, unsupported)
            if entry_sums is not None:
                scores = _add_entry_influence(task, scores, curve, entry_sums)
            yield from [scores] * count


def _add_entry_influence(
    task: ScoringTask, scores: Scores, curve: _ProductLimit, entry_sums: FloatArray
) -> Scores:
    """Add the influence of the models of entry, and that of the weights in their fits.

    The standard error takes each score as proportional to its weight of entry. That
    weight cancels from the risk sets, so its term is subtracted here.
    """
    fits, multipliers = task.fits, task.multipliers
    model, correction = fits.censoring_hazards.entry_model, scores.nuisance_correction
    assert fits.entry and model and multipliers is not None and correction is not None
    multipliers = multipliers * divide_or_zero(fits.weights.sum(), fits.weights)
    gradients = (np.array([1, -curve.risk]) @ entry_sums)[:, None] * multipliers
    influence = model.compute_influence(gradients)
    influence += fits.entry.compute_influence(
        influence + correction[:, 0] - multipliers * curve.compute_influence()
    )
    return scores.add_correction(influence[:, None])


def _weight_risk_set(
    weights: Weights, step: int, at_risk: FloatArray
) -> tuple[FloatArray, float]:
    """Return `at_risk` at the step's outcome, and the fraction that is unsupported."""
    fits, policy, ratio = weights.fits, weights.policy[step], weights.ratios[step]
    rows, weighted = fits.steps[step].rows, at_risk.copy()
    unsupported = sum_unsupported(policy, ratio) @ at_risk[rows]
    weighted[rows] *= ratio * policy.censoring_scale
    for stage, stage_weights in fits.stage_weights.get(step, {}).items():
        if not stage.follows_outcome:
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


@dataclass(frozen=True, eq=False)
class Risks:
    """At one time: the fitted risk m under each action, and what does not depend on Γ.

    `residuals` are the censoring-adjusted score g minus m, under the action taken.
    A bound on drop-out adds the (bounds, episodes) `shifts` of both.
    """

    fitted: Mapping[int, FloatArray]
    residuals: FloatArray
    time: float
    curves: Mapping[int, RiskCurves]
    shifts: Risks | None = None


class _Residuals:
    """Each episode's score g minus its fitted risk, under the action that it took.

    A change in an episode's weight, by censoring or by entry, is a mass with a mean of
    0 that the outcome model carries on. So `values` are weighted martingale residuals.
    """

    def __init__(
        self, fits: NuisanceFits, follow_up: FollowUp, curves: Iterable[RiskCurves]
    ) -> None:
        self._hazards, self._follow_up = fits.censoring_hazards, follow_up
        self._weights = self._hazards.compute_known_weights(0)
        masks = [(curve, fits.steps[0].actions == curve.action) for curve in curves]
        self._arms = [(curve, mask, -self._weights * mask) for curve, mask in masks]
        self.values = np.zeros(fits.n_episodes)

    def advance_time(self, start: int, stop: int) -> None:
        """Pass an interval, and advance the curves with it."""
        weights, values = self._hazards.compute_known_weights(stop), self.values.copy()
        for curve, is_taken, masses in self._arms:
            for rows, hazard, remaining in curve.iterate_chunks(start, stop):
                mass = masses[rows]
                values[rows] += mass * hazard
                mass *= remaining
                mass += (self._weights[rows] - weights[rows]) * is_taken[rows]
        ended = self._follow_up.list_exits(start, stop)
        values[ended] += weights[ended] * self._follow_up.is_event[ended]
        self._weights, self.values = weights, values


def iterate_risks(
    task: ScoringTask, times: Sequence[float], ratios: Sequence[FloatArray]
) -> Iterator[tuple[Risks, list[FloatArray | None]]]:
    """Yield the `Risks` at each of the increasing `times`.

    They come with each policy's influence through the Cox models, if it is requested.
    `ratios` has the weights that the estimator gives each policy's residuals.
    """
    fits, follow_up = task.fits, task.fits.data.follow_up
    assert follow_up is not None
    needed = [merge_observed(fits, policy) for policy in task.policies]
    curves = {a: RiskCurves(task.folds, a) for a in sorted(set().union(*needed))}
    residuals, pending_times = _Residuals(fits, follow_up, curves.values()), iter(times)
    influences = [
        _list_influences(task, policy, curves, ratio)
        for policy, ratio in zip(task.policies, ratios, strict=True)
    ]
    for start, stop, count in follow_up.list_intervals(times):
        residuals.advance_time(start, stop)
        for influence in (each for parts in influences for each in parts):
            influence.advance_time(stop)
        if count:
            fitted = {a: curve.risk for a, curve in curves.items()}
            corrections = [_sum_influences(task, parts) for parts in influences]
            for time in islice(pending_times, count):
                yield Risks(fitted, residuals.values, time, curves), corrections


def compute_fitted_risks(
    fits: NuisanceFits,
    policy: EvaluatedPolicy,
    risks: Risks,
    row_signs: FloatArray,
    ratio: FloatArray | float = 0.0,
) -> FloatArray:
    """Return the (rows, episodes) fitted values at Γ = 1, plus `ratio` × residuals."""
    estimate = ratio * risks.residuals
    for action, probability in merge_observed(fits, policy).items():
        estimate += probability * risks.fitted[action]
    values = np.repeat(estimate[None], len(row_signs), axis=0)
    signs = row_signs[:, None]
    for action, probability in policy[0].unsupported_probabilities.items():
        values += probability * np.where(signs == 0, risks.fitted[action], signs < 0)
    return values


def merge_observed(
    fits: NuisanceFits, policy: EvaluatedPolicy
) -> dict[int, Probability]:
    """Return the action probabilities, with `observed()` as the action taken."""
    probabilities = dict(policy[0].action_probabilities)
    observed = policy[0].observed_probability
    for action in fits.observed_actions[0] if np.any(observed) else ():
        is_taken = fits.steps[0].actions == action
        probabilities[action] = probabilities.get(action, 0.0) + np.where(
            is_taken, observed, 0.0
        )
    return probabilities


def _list_influences(
    task: ScoringTask,
    policy: EvaluatedPolicy,
    curves: Mapping[int, RiskCurves],
    ratio: FloatArray,
) -> list[RiskInfluence]:
    """Leave out the terms of the weights' models, which only lower the variance."""
    fits, influences = task.fits, []
    for action, probability in merge_observed(fits, policy).items():
        slopes = probability - ratio * (fits.steps[0].actions == action)
        if task.multipliers is not None and slopes.any():
            influences.append(RiskInfluence(curves[action], task.multipliers * slopes))
    return influences


def _sum_influences(
    task: ScoringTask, influences: Sequence[RiskInfluence]
) -> FloatArray | None:
    if task.multipliers is None:
        return None
    total = np.zeros(task.multipliers.shape)
    for influence in influences:
        influence.add_influence(total)
    return total[:, None]

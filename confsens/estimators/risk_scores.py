"""Doubly robust scores of the event by each time, for one decision with `Surv`.

One sweep through time serves the whole curve, with memory that does not grow with it.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from confsens.arrays import FloatArray
from confsens.data.episodes import EvaluatedPolicy, FollowUp, Probability
from confsens.estimators.base import ScoringTask
from confsens.models.fits import NuisanceFits
from confsens.models.risk_model import CauseInfluence, RiskCurves


@dataclass(frozen=True, eq=False)
class Risks:
    """At one time: the fitted risk m under each action, and what does not depend on Γ.

    `residuals` are the censoring-adjusted score g minus m, under the action taken.
    """

    fitted: Mapping[int, FloatArray]
    residuals: FloatArray


class _CensoredScores:
    """The score g of the episodes that took one action.

    Each interval's censoring martingale is a mass that the outcome model carries on.
    """

    def __init__(self, fits: NuisanceFits, follow_up: FollowUp, action: int) -> None:
        self.rows = np.flatnonzero(fits.steps[0].actions == action)
        self._hazards, self._ranks = fits.censoring_hazards, follow_up.ranks[self.rows]
        self._failure_weights = self._hazards.failure_weights[self.rows]
        self._event_weights = self._failure_weights * follow_up.is_event[self.rows]
        self._imputed_risk, self._imputed_mass = np.zeros((2, len(self.rows)))
        self._total_weights = np.ones(len(self.rows))

    def advance_time(
        self, stop: int, hazard: FloatArray, remaining: FloatArray
    ) -> None:
        self._imputed_risk += self._imputed_mass * hazard[self.rows]
        weights = np.where(
            self._ranks < stop,
            self._failure_weights,
            self._hazards.compute_weights(stop, self.rows),
        )
        self._imputed_mass *= remaining[self.rows]
        self._imputed_mass += self._total_weights - weights
        self._total_weights = weights

    def get_scores(self, stop: int) -> FloatArray:
        return self._imputed_risk + self._event_weights * (self._ranks < stop)


def iterate_risks(
    task: ScoringTask, times: Sequence[float], ratios: Sequence[FloatArray]
) -> Iterator[tuple[Risks, list[FloatArray | None]]]:
    """Yield the `Risks` at each of the increasing `times`.

    They come with each policy's influence through the Cox models, if it is requested.
    `ratios` has the weights that the estimator gives each policy's residuals.
    """
    fits, follow_up = task.fits, task.fits.data.follow_up
    assert follow_up is not None
    needed = [_merge_observed(fits, policy) for policy in task.policies]
    curves = {a: RiskCurves(task.folds, a) for a in sorted(set().union(*needed))}
    scores = {a: _CensoredScores(fits, follow_up, a) for a in curves}
    influences = [
        _list_influences(task, policy, curves, ratio)
        for policy, ratio in zip(task.policies, ratios, strict=True)
    ]
    has_residuals = any(ratio.any() for ratio in ratios)
    for start, stop, count in follow_up.list_intervals(times):
        for action, curve in curves.items():
            scores[action].advance_time(stop, *curve.advance_time(start, stop))
        for influence in (each for parts in influences for each in parts):
            influence.advance_time(stop)
        if count:
            residuals = np.zeros(fits.n_episodes)
            for action, taken in scores.items() if has_residuals else ():
                residuals[taken.rows] = (
                    taken.get_scores(stop) - curves[action].risk[taken.rows]
                )
            risks = Risks({a: curve.risk for a, curve in curves.items()}, residuals)
            corrections = [_sum_influences(task, parts) for parts in influences]
            yield from [(risks, corrections)] * count


def compute_fitted_risks(
    fits: NuisanceFits, policy: EvaluatedPolicy, risks: Risks, row_signs: FloatArray
) -> FloatArray:
    """Return the (rows, episodes) fitted values v at Γ = 1."""
    estimate = np.zeros(fits.n_episodes)
    for action, probability in _merge_observed(fits, policy).items():
        estimate += probability * risks.fitted[action]
    values = np.repeat(estimate[None], len(row_signs), axis=0)
    signs = row_signs[:, None]
    for action, probability in policy[0].unsupported_probabilities.items():
        values += probability * np.where(signs == 0, risks.fitted[action], signs < 0)
    return values


def _merge_observed(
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
) -> list[CauseInfluence]:
    """Leave out the terms of the weights' models, which only lower the variance."""
    fits, influences = task.fits, []
    for action, probability in _merge_observed(fits, policy).items():
        slopes = probability - ratio * (fits.steps[0].actions == action)
        if task.multipliers is not None and slopes.any():
            influences += [
                CauseInfluence(curves[action], cause, task.multipliers * slopes)
                for cause in range(len(curves[action].models))
            ]
    return influences


def _sum_influences(
    task: ScoringTask, influences: Sequence[CauseInfluence]
) -> FloatArray | None:
    if task.multipliers is None:
        return None
    total = np.zeros(task.multipliers.shape)
    for influence in influences:
        influence.add_influence(total)
    return total[:, None]

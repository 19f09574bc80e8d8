"""Doubly robust scores of the event by each time, for one decision with `Surv`.

One sweep through time serves the whole curve, with memory that does not grow with it.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from confsens.arrays import FloatArray
from confsens.data.episodes import EvaluatedPolicy, FollowUp, Probability
from confsens.estimators.base import ScoringTask
from confsens.estimators.weights import compute_importance_ratio
from confsens.models.fits import NuisanceFits
from confsens.models.risk_model import CauseInfluence, RiskCurves


@dataclass(frozen=True, eq=False)
class Risks:
    """At one time: the fitted risk m under each action, and what does not depend on Γ.

    `residuals` are the censoring-adjusted score g minus m, under the action taken.
    `corrections` has each policy's influence through the Cox models, if requested.
    """

    fitted: Mapping[int, FloatArray]
    residuals: FloatArray
    corrections: Sequence[FloatArray | None]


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
    task: ScoringTask, times: Sequence[float], use_fitted_values: bool
) -> Iterator[Risks]:
    """Yield the `Risks` at each of the increasing `times`."""
    fits, follow_up = task.fits, task.fits.data.follow_up
    assert follow_up is not None
    needed = [_merge_observed(fits, policy) for policy in task.policies]
    curves = {a: RiskCurves(task.folds, a) for a in sorted(set().union(*needed))}
    scores = {a: _CensoredScores(fits, follow_up, a) for a in curves}
    influences = [
        _list_influences(task, policy, curves, use_fitted_values)
        for policy in task.policies
    ]
    for start, stop, count in follow_up.list_intervals(times):
        for action, curve in curves.items():
            scores[action].advance_time(stop, *curve.advance_time(start, stop))
        for influence in (each for parts in influences for each in parts):
            influence.advance_time(stop)
        if count:
            residuals = np.zeros(fits.n_episodes)
            for action, taken in scores.items() if not use_fitted_values else ():
                residuals[taken.rows] = (
                    taken.get_scores(stop) - curves[action].risk[taken.rows]
                )
            risks = Risks(
                {action: curve.risk for action, curve in curves.items()},
                residuals,
                [_sum_influences(task, parts) for parts in influences],
            )
            yield from [risks] * count


def compute_risk_scores(
    fits: NuisanceFits, policy: EvaluatedPolicy, risks: Risks, row_signs: FloatArray
) -> FloatArray:
    """Return the (rows, episodes) scores at Γ = 1."""
    estimate = compute_importance_ratio(fits, policy, 0) * risks.residuals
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
    probabilities, observed = (
        dict(policy[0].action_probabilities),
        policy[0].observed_probability,
    )
    for action in fits.observed_actions[0] if np.any(observed) else ():
        is_taken = fits.steps[0].actions == action
        probabilities[action] = probabilities.get(action, 0.0) + observed * is_taken
    return probabilities


def _list_influences(
    task: ScoringTask,
    policy: EvaluatedPolicy,
    curves: Mapping[int, RiskCurves],
    use_fitted_values: bool,
) -> list[CauseInfluence]:
    """Leave out the terms of the weights' models, which only lower the variance."""
    fits, influences = task.fits, []
    ratio = 0.0 if use_fitted_values else compute_importance_ratio(fits, policy, 0)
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

"""The estimators that only weight: `ipw`, `wis`, `pdis` and `wpdis`."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from confsens.arrays import FloatArray
from confsens.data.episodes import EpisodeData, EvaluatedPolicy
from confsens.errors import OverlapError
from confsens.estimators import step_weights
from confsens.estimators.base import Estimator, ScoringTask
from confsens.estimators.horizons import get_horizon_time
from confsens.estimators.product_limit import iterate_product_limits
from confsens.estimators.scores import Scores
from confsens.estimators.step_weights import (
    compute_total_weights,
    compute_weighting_correction,
    has_formula_propensities,
    impute_returns_to_go,
    weight_returns,
)
from confsens.estimators.weights import compute_weights, require_followers


class InverseProbabilityWeighting(Estimator):
    """The mean of Y ∏ρ."""

    name = "ipw"
    uses_outcome_model = False
    is_range_preserving = False
    supports_durations = True

    def compute_scores(self, task: ScoringTask) -> list[Scores]:
        scores, returns = [], task.outcome.returns[None] * task.outcome.horizon_weights
        for policy in task.policies:
            require_followers(compute_weights(task.fits, policy))
            values = weight_returns(task, policy, returns, range(len(policy)))
            scores.append(build_weighted_scores(task, policy, values))
        return scores

    def has_influence_function(self, data: EpisodeData) -> bool:
        return has_formula_propensities(data)


def build_weighted_scores(
    task: ScoringTask,
    policy: EvaluatedPolicy,
    values: FloatArray,
    elasticities: Mapping[int, FloatArray] | None = None,
) -> Scores:
    """Return the scores `values`, which are proportional to the importance weights."""
    correction = None
    if task.multipliers is not None:
        correction = np.array(
            [
                compute_weighting_correction(task, policy, m * values, elasticities)
                for m in task.multipliers
            ]
        )
    shape = (task.grid.n_rows, task.fits.n_episodes)
    return Scores(np.broadcast_to(values, shape), nuisance_correction=correction)


class WeightedImportanceSampling(Estimator):
    """The mean of Y ∏ρ over the mean of ∏ρ. The scores linearise that ratio.

    For an event, the hazard at each time is such a ratio.
    """

    name = "wis"
    uses_outcome_model = False
    supports_durations = True

    def compute_scores(self, task: ScoringTask) -> list[Scores]:
        if task.fits.data.follow_up is None:
            return [_score_policy(task, policy) for policy in task.policies]
        return next(self.iterate_scores(task, [get_horizon_time(task.outcome)]))

    def iterate_scores(
        self, task: ScoringTask, horizons: Sequence[float]
    ) -> Iterator[list[Scores]]:
        curves = [iterate_product_limits(task, p, horizons) for p in task.policies]
        return map(list, zip(*curves, strict=True))

    def has_influence_function(self, data: EpisodeData) -> bool:
        return has_formula_propensities(data)


def _score_policy(task: ScoringTask, policy: EvaluatedPolicy) -> Scores:
    fits, n_steps = task.fits, len(policy)
    require_followers(compute_weights(fits, policy))
    weights = compute_total_weights(fits, policy, n_steps)
    mean_weight = fits.compute_mean(weights)
    weighted = weight_returns(task, policy, task.outcome.returns[None], range(n_steps))
    value = fits.compute_mean(weighted)[:, None] / mean_weight
    deviations = (weighted - value * weights) / mean_weight
    corrections, shares = [], fits.weights / fits.weights.sum()
    for multiplier in () if task.multipliers is None else task.multipliers:
        # A subgroup's deviations do not sum to 0, so the normaliser's error counts too.
        total = (deviations @ multiplier)[:, None] * shares
        terms = multiplier * deviations - total * weights / mean_weight
        correction = compute_weighting_correction(task, policy, terms)
        corrections.append(correction - total * (weights / mean_weight - 1))
    values = np.broadcast_to(value + deviations, (task.grid.n_rows, fits.n_episodes))
    return Scores(
        values, nuisance_correction=np.array(corrections) if corrections else None
    )


class PerDecisionImportanceSampling(Estimator):
    """The sum over steps of the mean reward times the product of ρ up to that step."""

    name = "pdis"
    uses_outcome_model = False
    is_range_preserving = False

    def compute_scores(self, task: ScoringTask) -> list[Scores]:
        return [
            step_weights.sum_terms(task, policy, _weight_rewards(task, policy))
            for policy in task.policies
        ]

    def has_influence_function(self, data: EpisodeData) -> bool:
        return has_formula_propensities(data)


class WeightedPerDecisionImportanceSampling(Estimator):
    """The sum over steps of the weighted mean reward, with the weights of "pdis"."""

    name = "wpdis"
    uses_outcome_model = False
    is_normalized_by_step = True

    def compute_scores(self, task: ScoringTask) -> list[Scores]:
        return [
            step_weights.sum_normalized_terms(
                task, policy, _weight_rewards(task, policy)
            )
            for policy in task.policies
        ]

    def has_influence_function(self, data: EpisodeData) -> bool:
        return has_formula_propensities(data)


def _weight_rewards(
    task: ScoringTask, policy: EvaluatedPolicy
) -> Iterator[step_weights.WeightedTerm]:
    """Yield each step's weighted rewards, plus the imputed unsupported returns."""
    for weights in step_weights.iterate_step_weights(task.fits, task.outcome, policy):
        t = weights.step
        if not weights.after.any():
            raise OverlapError(
                f"No episode follows the policy through step {t + 1}, so the importance"
                " weights of the rewards from that step on are all 0. Evaluate a policy"
                " closer to the observed one, or use estimator='wdr', which relies on"
                " the outcome model for those steps."
            )
        (rewards,) = task.outcome.rewards[t]
        row_count = task.grid.n_rows if policy[t].has_unsupported else 1
        term = np.zeros((row_count, task.fits.n_episodes))
        term[:, : len(rewards)] = rewards * weights.after[: len(rewards)]
        if policy[t].has_unsupported:
            imputed = impute_returns_to_go(task, t)
            term[:, task.fits.steps[t].rows] += weights.unsupported * imputed
        yield weights, term

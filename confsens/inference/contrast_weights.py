"""The importance weights of an estimand's contrasts, in its target populations."""

import numpy as np

from confsens.arrays import FloatArray, sum_by_group
from confsens.data.episodes import OBSERVED_STEP, EvaluatedPolicy
from confsens.estimators.weights import compute_effective_size, compute_weights
from confsens.inference.estimand import Estimand
from confsens.inference.rare_events import EventModel


def list_contrast_weights(estimand: Estimand, events: EventModel) -> list[FloatArray]:
    """Return each policy's decomposed weights, minus the baseline's."""
    results = []
    for index, (policy, *baseline) in enumerate(estimand.contrasts):
        weights = _decompose_weights(estimand, events, policy, index)
        if baseline:
            weights -= _decompose_weights(estimand, events, baseline[0], index)
        elif estimand.projection.subgroup_mask is not None:
            weights[0] = _remove_shared_weights(estimand, weights[0])
        population = estimand.get_population_weights(index)
        if not estimand.estimator.uses_propensities:
            signs = np.sign(weights)
            fraction = estimand.fits.compute_mean(np.abs(signs[0]) * population)
            weights = signs / (fraction or 1)
        results.append(weights * population)
    return results


def list_arm_weights(estimand: Estimand, index: int) -> list[FloatArray]:
    """Return each arm's importance weights in the contrast's population."""
    horizon_weights = estimand.outcome.horizon_weights
    arms = [
        compute_weights(estimand.fits, policy) * horizon_weights
        for policy in estimand.contrasts[index]
    ]
    if estimand.projection.subgroup_mask is not None:
        arms = [_remove_shared_weights(estimand, weights) for weights in arms]
    return [weights * estimand.get_population_weights(index) for weights in arms]


def count_following_clusters(estimand: Estimand) -> FloatArray:
    """Return the effective number of clusters that follow each contrast."""
    fits, clusters = estimand.fits, estimand.fits.data.clusters
    if clusters is None:
        return np.full(len(estimand.policies), np.inf)

    def count_clusters(weights: FloatArray) -> float:
        return compute_effective_size(sum_by_group(weights[None], clusters)[0])

    def count_followers(policy: EvaluatedPolicy) -> float:
        return count_clusters(fits.weights * (compute_weights(fits, policy) > 0))

    limit = np.inf if estimand.baseline is None else count_followers(estimand.baseline)
    if estimand.projection.subgroup_mask is not None:
        restricted = estimand.projection.restrict_weights(fits.weights)
        limit = min(limit, count_clusters(restricted))
    return np.minimum(list(map(count_followers, estimand.policies)), limit)


def _decompose_weights(
    estimand: Estimand, events: EventModel, policy: EvaluatedPolicy, index: int
) -> FloatArray:
    """Return the decomposed weights, on the scale at which the estimator uses them."""
    weights = events.decompose_weights(policy)
    if not estimand.estimator.is_normalized_by_step:
        return weights
    # Skewed weights usually average below 1, which would understate one more event.
    population = estimand.get_population_weights(index)
    return weights / (estimand.fits.compute_mean(weights[0] * population) or 1)


def _remove_shared_weights(estimand: Estimand, weights: FloatArray) -> FloatArray:
    """Outside the treated, keep only the weight that represents the treated."""
    policy = (OBSERVED_STEP,) * len(estimand.policies[0])
    observed = compute_weights(estimand.fits, policy) * estimand.outcome.horizon_weights
    shared = observed - estimand.projection.restrict_weights(observed)
    return np.maximum(weights - shared, 0)

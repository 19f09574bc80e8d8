"""The episodes, events and effective sample size of each arm of a contrast."""

import numpy as np

from confsens.arrays import BoolArray
from confsens.data.episodes import EvaluatedPolicy
from confsens.estimators.weights import (
    compute_action_ratio,
    compute_effective_size,
    compute_importance_ratio,
)
from confsens.inference.contrast_weights import list_arm_weights
from confsens.inference.estimand import Estimand

ARM_NAMES = ("treated", "control")


def has_events(estimand: Estimand) -> bool:
    return estimand.outcome.binary_range == (0, 1)


def count_arms(estimand: Estimand) -> list[dict[str, float]]:
    """Return a record for each contrast. Unweighted counts include the censored."""
    fits, records = estimand.fits, []
    is_event = (estimand.outcome.returns == 1) & fits.data.is_complete
    followers = [_find_followers(estimand, p) for p in estimand.contrasts[0]]
    for index, population in enumerate(
        estimand.population_weights or [np.ones(fits.n_episodes)]
    ):
        record: dict[str, float] = {}
        for arm, is_follower, weights in zip(
            ARM_NAMES, followers, list_arm_weights(estimand, index), strict=True
        ):
            is_member = is_follower & (population > 0)
            record[f"n_{arm}"] = int(is_member.sum())
            if has_events(estimand):
                record[f"events_{arm}"] = int(is_event[is_member].sum())
            record[f"ess_{arm}"] = compute_effective_size(weights * fits.weights)
        records.append(record)
    return records


def _find_followers(estimand: Estimand, policy: EvaluatedPolicy) -> BoolArray:
    fits, mask = estimand.fits, estimand.projection.subgroup_mask
    if mask is not None:
        is_observed = not policy[0].action_probabilities
        return (mask if is_observed else compute_action_ratio(fits, policy, 0)) > 0
    is_follower = np.ones(fits.n_episodes, dtype=bool)
    for t, step in enumerate(fits.steps):
        is_follower[step.rows] &= compute_importance_ratio(fits, policy, t) > 0
    return is_follower

"""Positivity: the decisions at which a policy's action has no support in the data.

The return of such a decision is not identified. A lower bound gives it the lowest
return to go, and an upper bound the highest.
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import product
from weakref import WeakKeyDictionary

import numpy as np

from confsens.arrays import BoolArray, FloatArray
from confsens.data.episodes import (
    EvaluatedPolicy,
    Probability,
    StepPolicy,
    is_absent_by_chance,
)
from confsens.estimators.weights import compute_importance_ratio, select_taken
from confsens.models.fits import NuisanceFits
from confsens.models.folds import Cache, FoldContext

# Over all steps, for a test of logged ratios. It is small, since one can be refused.
ONE_STEP_FALSE_ALARM_RATE = 0.001

_MIN_CEILINGS: WeakKeyDictionary[NuisanceFits, Cache] = WeakKeyDictionary()


def mark_unsupported(
    fits: NuisanceFits, policy: EvaluatedPolicy, fold: FoldContext | None = None
) -> EvaluatedPolicy:
    """Move the probability of unsupported actions to `unsupported_probabilities`.

    With `fold`, a decision whose design row that fold's outcome model cannot estimate
    is unsupported too. What a contrast has cancelled is left in place.
    """
    return tuple(_mark_step(fits, policy[t], t, fold) for t in range(len(policy)))


def compute_unsupported_probability(
    fits: NuisanceFits, policy: EvaluatedPolicy, step: int
) -> FloatArray:
    """Return the probability that `policy` takes an unsupported action at `step`."""
    marked = _mark_step(fits, policy[step], step, None)
    return sum_unsupported(marked, compute_importance_ratio(fits, policy, step))


def sum_unsupported(marked: StepPolicy, ratio: FloatArray) -> FloatArray:
    """Add the unsupported probability, and the `ratio` of certain censoring."""
    is_unobservable = (
        False if marked.is_unobservable is None else marked.is_unobservable
    )
    return marked.unsupported_probability + is_unobservable * ratio


def get_propensity_ceiling(fits: NuisanceFits, step: int, action: int) -> FloatArray:
    """Return the propensity of `action`, or an upper bound where it is not logged."""
    propensities, actions = fits.propensities[step], fits.steps[step].actions
    if propensities.by_action is None:
        return np.where(actions == action, propensities.taken, 1 - propensities.taken)
    if action in propensities.by_action:
        return propensities.by_action[action]
    # Logged probabilities can leave room for actions that never occur.
    total = sum(propensities.by_action.values(), np.zeros(len(actions)))
    return np.where(total < 1 - 1e-9, 1 - total, 0.0)


def get_support_threshold(fits: NuisanceFits) -> float:
    return min(0.001, 1 / fits.n_episodes)


def is_missing_by_chance(fits: NuisanceFits, step: int, action: int) -> bool:
    """Return whether `action` is absent from a step too small for its overall share."""
    if action in fits.observed_actions[step]:
        return False
    share = fits.action_shares.get(action, 0.0)
    return share > 0 and is_absent_by_chance(share, len(fits.steps[step].actions))


def has_pooled_table(fits: NuisanceFits) -> bool:
    """Return whether the outcome model is a pooled table, which cannot extrapolate."""
    if fits.data.transitions is None:
        return False
    regressors = fits.transitions.regressors
    return regressors.estimator is None and not regressors.design.n_columns


def find_excluded_when_pooled(
    fits: NuisanceFits, step: int, action: int, probability: Probability
) -> BoolArray:
    """Mark the decisions that a pooled outcome model could only extrapolate to.

    An action may be absent from the step itself.
    """
    if has_pooled_table(fits):
        return np.zeros(len(fits.steps[step].actions), dtype=bool)
    return _find_large_ratios(fits, step, action, probability)


def _mark_step(
    fits: NuisanceFits, policy: StepPolicy, step: int, fold: FoldContext | None
) -> StepPolicy:
    unsupported: dict[int, Probability] = {}
    is_pooled = fold is not None and fits.data.transitions is not None
    find_unsupported = find_excluded_when_pooled if is_pooled else _find_unsupported
    beyond_sample = {}
    if not (is_pooled and has_pooled_table(fits)):
        beyond_sample = _find_ratios_beyond_sample(fits, policy, step)
    for action, probability in policy.confounded_probabilities.items():
        total = probability
        if policy.uncancelled_probabilities is not None:
            total = policy.action_probabilities[action]
        is_unsupported = find_unsupported(fits, step, action, total)
        is_unsupported |= beyond_sample.get(action, False)
        if fold is not None:
            is_unsupported |= ~fold.find_estimable_rows(step, action)
        if is_unsupported.any() and np.any(part := probability * is_unsupported):
            unsupported[action] = part
    is_unobservable = _find_unobservable(fits, step, fold)
    if not unsupported and is_unobservable is None:
        return policy

    def remove_unsupported(
        probabilities: Mapping[int, Probability],
    ) -> dict[int, Probability]:
        return {a: p - unsupported.get(a, 0.0) for a, p in probabilities.items()}

    uncancelled = policy.uncancelled_probabilities
    return replace(
        policy,
        action_probabilities=remove_unsupported(policy.action_probabilities),
        uncancelled_probabilities=uncancelled and remove_unsupported(uncancelled),
        unsupported_probabilities=unsupported,
        is_unobservable=is_unobservable,
    )


def _find_unsupported(
    fits: NuisanceFits, step: int, action: int, probability: Probability
) -> BoolArray:
    is_pooled = fits.data.transitions is not None
    if action in fits.observed_actions[step] or (
        is_pooled and is_missing_by_chance(fits, step, action)
    ):
        return _find_large_ratios(fits, step, action, probability)
    # Nothing is known about it, so only a ratio of at most 1 is harmless.
    is_taken_only = fits.propensities[step].by_action is None
    ceiling = get_propensity_ceiling(fits, step, action)
    return is_taken_only | (ceiling * (1 + 1e-6) < probability)


def _find_large_ratios(
    fits: NuisanceFits, step: int, action: int, probability: Probability
) -> BoolArray:
    """Mark the decisions at which `action` would need too large an importance ratio."""
    limit = get_support_threshold(fits) * probability
    is_unsupported = np.zeros(len(fits.steps[step].actions), dtype=bool)
    if _get_min_ceiling(fits, step, action) < np.max(limit):
        is_unsupported = get_propensity_ceiling(fits, step, action) < limit
    is_unsupported |= fits.rows_beyond_range.get((step, action), False)
    if (
        fits.propensities[step].by_action is None
        and len(fits.observed_actions[step]) > 2
    ):
        # The rows that took another action cannot show so small a propensity.
        is_unsupported &= fits.steps[step].actions != action
    return is_unsupported


def _find_ratios_beyond_sample(
    fits: NuisanceFits, policy: StepPolicy, step: int
) -> dict[int, BoolArray]:
    """Mark by action the decisions whose logged ratio exceeds every observed one.

    The limits allow for one more episode, so those decisions count only if they
    outweigh several episodes with the largest ratio.
    """
    if step not in fits.data.logged_propensities or not policy.action_probabilities:
        return {}
    probabilities = policy.action_probabilities
    ratios = select_taken(fits, step, probabilities) / fits.propensities[step].taken
    largest = max(float(ratios.max()), 1.0) * (1 + 1e-6)
    masks = {
        action: probability > largest * get_propensity_ceiling(fits, step, action)
        for action, probability in probabilities.items()
        if np.max(probability) > largest * _get_min_ceiling(fits, step, action)
    }
    mass = sum(np.sum(probabilities[action] * mask) for action, mask in masks.items())
    is_clear = mass > largest * np.log(len(fits.steps) / ONE_STEP_FALSE_ALARM_RATE)
    return masks if is_clear else {}


def _get_min_ceiling(fits: NuisanceFits, step: int, action: int) -> float:
    """Cache the minimum, since each access to logged propensities gathers a column."""
    return _MIN_CEILINGS.setdefault(fits, Cache()).get_or_compute(
        (step, action), lambda: float(get_propensity_ceiling(fits, step, action).min())
    )


def _find_unobservable(
    fits: NuisanceFits, step: int, fold: FoldContext | None
) -> BoolArray | None:
    """Mark the decisions after which censoring is (almost) certain."""
    if step not in fits.censoring_weights:
        return None
    data, stages = fits.steps[step], fits.stage_weights[step]
    is_unobservable = (fits.censoring[step].by_action or {})[0] < get_support_threshold(
        fits
    )
    if fold is not None:
        for stage, action in product(stages, fits.observed_actions[step]):
            rows = data.censoring[stage].rows
            is_estimable = fold.find_estimable_rows(step, action, stage)
            is_unobservable[rows] |= ((data.actions == action) & ~is_estimable)[rows]
    return is_unobservable if is_unobservable.any() else None

"""Cancelling the decisions that two policies share, over several steps.

Both follow the same path until the first step τ at which they differ. Their difference
is therefore unchanged if the return is replaced by 1{τ occurs}·(return from τ on − b),
for any function b of the history at τ. The worst cases before τ then apply to little.

If they differ at the first step only, their difference is linear in its probabilities,
so whatever weight both give to an episode cancels from all later worst cases.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial

import numpy as np

from confsens.arrays import BoolArray, FloatArray
from confsens.data.episodes import (
    EpisodeData,
    EvaluatedPolicy,
    Outcome,
    StepPolicy,
    build_final_rewards,
)
from confsens.data.regressors import Regressors
from confsens.estimators.base import ScoringTask
from confsens.estimators.outcome_based import predict_action_values
from confsens.estimators.weights import Weights, get_inverse_propensities, select_taken
from confsens.formula.design import Design
from confsens.models.fits import NuisanceFits
from confsens.sensitivity.memoryless import is_too_sparse
from confsens.sensitivity.model import Sensitivity

type Pair = tuple[EvaluatedPolicy, EvaluatedPolicy]


def mark_shared_choices(
    fits: NuisanceFits, sensitivity: Sensitivity, pair: Pair
) -> Pair:
    """Return `pair` with its `contrast` set, if both can make a confounded choice."""
    has_drop_out = sensitivity.covers_drop_out
    if differs_only_at_first(pair):
        shared = _find_shared_part(fits, sensitivity, pair)
        masses = (shared.observed_probability, *shared.action_probabilities.values())
        is_followed = has_drop_out or any(
            0 < t < len(pair[0]) for t in sensitivity.powers
        )
        is_marked = is_followed and any(map(np.any, masses))
    else:
        # The new outcome has a fit for each step, which a large pooled table cannot.
        is_marked = not is_too_sparse(fits, pair[0], 0) and any(
            np.any(~mask[fits.steps[t].rows] * mass)
            for t, mask in enumerate(iterate_differences(fits.data, pair))
            for mass in (
                has_drop_out and t in fits.stage_weights,
                *(
                    pair[0][t].confounded_probabilities.values()
                    if t in sensitivity.powers
                    else ()
                ),
            )
        )
    if not is_marked:
        return pair
    first, second = ((replace(p[0], contrast=pair), *p[1:]) for p in pair)
    return (first, first) if pair[0] is pair[1] else (first, second)


def describe_cancellation(
    fits: NuisanceFits, outcome: Outcome, policy: EvaluatedPolicy
) -> Hashable:
    """Return what must be equal for the horizons of a 0/1 return to share a pass."""
    reduced = (
        t for t, s in enumerate(policy) if s.uncancelled_probabilities is not None
    )
    if (pair := policy[0].contrast) is None:
        return next(reduced, None)
    if differs_only_at_first(pair):
        return next(reduced, None), pair[0] is pair[1], None
    return next(reduced, None), False, find_usual_return(fits, outcome, pair)


def differs_only_at_first(pair: Pair) -> bool:
    steps = zip(pair[0][1:], pair[1][1:], strict=True)
    return all(first.has_same_probabilities(second) for first, second in steps)


def remove_shared_part(
    fits: NuisanceFits, sensitivity: Sensitivity, policy: EvaluatedPolicy
) -> EvaluatedPolicy:
    """Return `policy` minus what it shares with the other one of its `contrast`.

    The probability of `observed()` can be negative, but no importance ratio is.
    """
    first = policy[0]
    if first.contrast is None:
        return policy
    shared = _find_shared_part(fits, sensitivity, first.contrast)
    excess = {
        action: np.maximum(mass - shared.action_probabilities.get(action, 0.0), 0.0)
        for action, mass in first.action_probabilities.items()
    }
    reduced = replace(
        first,
        # A step with no action would count as wholly observed.
        action_probabilities=excess or {fits.observed_actions[0][0]: 0.0},
        observed_probability=first.observed_probability - shared.observed_probability,
        uncancelled_probabilities=None,
        contrast=None,
    )
    return (reduced, *policy[1:])


def _find_shared_part(
    fits: NuisanceFits, sensitivity: Sensitivity, pair: Pair
) -> StepPolicy:
    """Return the part of the first step that both policies of `pair` have.

    An episode that took a policy's action counts for it, and for `observed()`. Without
    confounding at that step, it also represents those who took another action.
    """
    first, second = pair[0][0], pair[1][0]
    shared = {
        action: np.minimum(mass, second.action_probabilities[action])
        for action, mass in first.action_probabilities.items()
        if action in second.action_probabilities
    }
    totals = []
    for policy in pair:
        excess = select_taken(fits, 0, policy[0].action_probabilities)
        excess -= select_taken(fits, 0, shared)
        if 0 not in sensitivity.powers:
            excess *= get_inverse_propensities(fits, policy, 0)
        totals.append(excess + policy[0].observed_probability)
    return StepPolicy(shared, np.minimum(*totals))


def iterate_differences(data: EpisodeData, pair: Pair) -> Iterator[BoolArray]:
    """Mark, by step, the episodes in which the policies have differed so far."""
    has_differed = np.zeros(data.n_episodes, dtype=bool)
    for step, first, second in zip(data.steps, *pair, strict=False):
        has_differed = has_differed.copy()
        has_differed[step.rows] |= first.find_differences(second)
        yield has_differed


def build_cancelled_task(
    task: ScoringTask, sensitivity: Sensitivity, pair: Pair
) -> tuple[ScoringTask, Sensitivity]:
    """Return the new outcome's task and settings, stratified by whether τ passed."""
    fits, outcome = task.fits, task.outcome
    count = len(outcome.data.steps)
    pair = pair[0][:count], pair[1][:count]
    masks = list(iterate_differences(outcome.data, pair))
    get_values = cache(partial(_predict_midpoints, task, pair))

    def stratify_terms(step: int, regressors: Regressors) -> Regressors:
        has_differed = masks[step][fits.steps[step].rows]
        columns = np.zeros((0, len(has_differed)))
        if fits.data.has_outcome_estimator:  # the new formulas build on its fit
            returns = outcome.get_return_to_go(step)
            columns = (get_values()[step] - returns.center) / returns.scale
        by_action = regressors.counterfactual_designs
        return Regressors(
            _stratify_design(regressors.design, columns, has_differed),
            {
                a: _stratify_design(d, columns, has_differed)
                for a, d in by_action.items()
            },
        )

    steps = tuple(
        replace(step, regressors=stratify_terms(t, step.regressors))
        for t, step in enumerate(outcome.data.steps)
    )
    data = replace(outcome.data, steps=steps, transitions=None)
    # The closed form needs two returns. A memoryless decision alone has no use for it.
    if outcome.is_binary and (
        sensitivity.covers_drop_out or not sensitivity.is_memoryless
    ):
        usual = find_usual_return(fits, outcome, pair)
        returns = np.where(masks[-1], outcome.returns, usual)
        cancelled = replace(
            outcome,
            data=data,
            rewards=build_final_rewards(returns[None], outcome),
            is_pooled=False,
            final_rewards={
                t: np.where(masks[t][: reward.shape[1]], reward, usual)
                for t, reward in outcome.final_rewards.items()
            },
        )
    else:
        rewards = _cancel_rewards(outcome, masks, get_values())
        cancelled = Outcome(data, rewards, modifiers=outcome.modifiers)
    # The fits keep any censoring that follows the outcome's last reward.
    last = replace(steps[-1], censoring=fits.steps[count - 1].censoring)
    all_steps = (*steps[:-1], last, *fits.steps[count:])
    fits = replace(fits, data=replace(fits.data, steps=all_steps, transitions=None))
    bases = {t: stratify_terms(t, x) for t, x in sensitivity.bases.items() if t < count}
    return (
        replace(
            task,
            folds=replace(task.folds, fits=fits),
            outcome=cancelled,
            is_traced=False,
        ),
        replace(sensitivity, bases=bases),
    )


def _predict_midpoints(task: ScoringTask, pair: Pair) -> list[FloatArray]:
    """Return by step the mean of both policies' out-of-fold values at each history."""
    shares = task.fits.action_shares
    totals = [np.zeros(len(step.actions)) for step in task.outcome.data.steps]
    for policy in pair:
        tables = predict_action_values(task, policy, len(shares))
        for total, step, table in zip(totals, policy, tables, strict=True):
            # The action taken is not part of the history, so its share stands for it.
            for action, values in enumerate(table):
                probability = step.action_probabilities.get(action, 0.0)
                total += values * (
                    probability + step.observed_probability * shares[action]
                )
    return [total / 2 for total in totals]


def _cancel_rewards(
    outcome: Outcome, masks: Sequence[BoolArray], values: Sequence[FloatArray]
) -> list[FloatArray]:
    """Keep the rewards from τ on, and subtract b midway between the policies' values.

    The previous step pays b, so that the return to go at τ is the original one. The
    first step has none before it, and pays its own.
    """
    rewards = [
        reward * mask[: reward.shape[1]]
        for reward, mask in zip(outcome.rewards, masks, strict=True)
    ]
    for t, step in enumerate(outcome.data.steps):
        is_first = (masks[t] & ~masks[t - 1] if t else masks[0])[step.rows]
        rewards[max(t - 1, 0)][0, step.rows] -= is_first * values[t]
    return rewards


def find_usual_return(fits: NuisanceFits, outcome: Outcome, pair: Pair) -> float:
    """Return the likelier of two returns after τ, which serves as b."""
    *_, has_differed = iterate_differences(outcome.data, pair)
    weights = (
        sum(Weights(fits, policy, outcome).final for policy in pair) * has_differed
    )
    weights = (fits.weights * (weights + 1e-12))[outcome.data.is_complete]
    returns = outcome.uncensored_returns
    return float(np.quantile(returns, 0.5, weights=weights, method="inverted_cdf"))


def _stratify_design(design: Design, columns: FloatArray, mask: BoolArray) -> Design:
    """Append `columns`, and give the rows in `mask` coefficients of their own."""
    dense = np.vstack([design.dense, columns])
    if mask.all() or not mask.any():
        return Design(dense, design.group_codes, design.n_groups)
    codes = 0 if design.group_codes is None else design.group_codes.astype(np.intp)
    dense = np.vstack([dense * mask, dense * ~mask])
    return Design(dense, 2 * codes + mask.astype(np.intp), 2 * design.n_groups)

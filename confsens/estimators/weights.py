"""Importance ratios ρ, their products over steps, and their truncation."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from confsens.arrays import BoolArray, FloatArray
from confsens.data.episodes import EvaluatedPolicy, Probability, Stage, StepPolicy
from confsens.data.outcome import Outcome
from confsens.errors import OverlapError
from confsens.models.fits import NuisanceFits

# Below this effective sample size, a few episodes determine a weighted mean.
MIN_ESS = 30


def select_taken(
    fits: NuisanceFits, step: int, probabilities: Mapping[int, Probability]
) -> FloatArray:
    """Return the entry of `probabilities` for the action taken at each decision."""
    actions = fits.steps[step].actions
    total = np.zeros(len(actions))
    for action, probability in probabilities.items():
        total += probability * (actions == action)
    return total


def get_inverse_propensities(
    fits: NuisanceFits, policy: EvaluatedPolicy, step: int
) -> FloatArray:
    """Return 1 / propensity of the action taken, after clipping and truncation."""
    inverse, scale = fits.inverse_propensities[step], policy[step].action_scale
    return inverse * scale if np.ndim(scale) else inverse


def get_censoring_weights(
    fits: NuisanceFits, policy: EvaluatedPolicy, step: int
) -> FloatArray | float:
    """Return the step's censoring weights, which are 0 where censoring is certain."""
    return fits.censoring_weights.get(step, 1.0) * _get_censoring_scale(policy[step])


def list_stage_weights(
    fits: NuisanceFits, outcome: Outcome, policy: EvaluatedPolicy, step: int
) -> list[tuple[Stage, FloatArray]]:
    """Factor `get_censoring_weights` by the stages that precede part of `outcome`."""
    stages = outcome.data.steps[step].censoring
    factors = [x for x in fits.stage_weights.get(step, {}).items() if x[0] in stages]
    scale = _get_censoring_scale(policy[step])
    return [(stage, weights * scale) for stage, weights in factors[:1]] + factors[1:]


def _get_censoring_scale(policy: StepPolicy) -> Probability:
    if policy.is_unobservable is None:
        return policy.censoring_scale
    return policy.censoring_scale * ~policy.is_unobservable


def compute_action_ratio(
    fits: NuisanceFits, policy: EvaluatedPolicy, step: int
) -> FloatArray:
    """Return target probability / propensity, without the `observed()` part."""
    probability = select_taken(fits, step, policy[step].action_probabilities)
    return probability * get_inverse_propensities(fits, policy, step)


def compute_importance_ratio(
    fits: NuisanceFits, policy: EvaluatedPolicy, step: int
) -> FloatArray:
    """Return ρ at `step`. It is 1 for a decision left as `observed()`."""
    return compute_action_ratio(fits, policy, step) + policy[step].observed_probability


def compute_tilted_ratio(
    fits: NuisanceFits, policy: EvaluatedPolicy, step: int
) -> FloatArray:
    """Return the part of ρ that represents the episodes that took another action."""
    probability = select_taken(fits, step, policy[step].confounded_probabilities)
    probability *= 1 - fits.propensities[step].taken
    return probability * get_inverse_propensities(fits, policy, step)


def iterate_weights(
    fits: NuisanceFits, policy: EvaluatedPolicy, steps: Iterable[int] | None = None
) -> Iterator[FloatArray]:
    """Yield the cumulative weights before each of `steps`, and after the last.

    They include the censoring weights. Each array is overwritten by the next.
    """
    weights = np.ones(fits.n_episodes)
    yield weights
    for t in range(len(policy)) if steps is None else steps:
        ratio = compute_importance_ratio(fits, policy, t)
        weights[fits.steps[t].rows] *= ratio * get_censoring_weights(fits, policy, t)
        yield weights


def compute_weights(
    fits: NuisanceFits, policy: EvaluatedPolicy, steps: Iterable[int] | None = None
) -> FloatArray:
    """Return each episode's product of ρ and of the censoring weights over `steps`."""
    *_, weights = iterate_weights(fits, policy, steps)
    return weights


def require_followers(weights: FloatArray) -> None:
    """Raise OverlapError if all importance `weights` are 0."""
    if not weights.any():
        raise OverlapError(
            "No episode follows the policy at every step, so all its importance weights"
            " are 0. Evaluate a policy closer to the observed one."
        )


def compute_effective_size(weights: FloatArray) -> float:
    """Return Kish's effective sample size."""
    largest = weights.max(initial=0)
    if not largest:
        return 0.0
    scaled = weights / largest
    return float(scaled.sum() ** 2 / (scaled @ scaled))


def continue_absorbing_actions(
    fits: NuisanceFits, policy: EvaluatedPolicy
) -> EvaluatedPolicy:
    """Let an episode that has left `policy` continue an absorbing action.

    The policy never reaches those histories, so its value is unchanged. Stopping there
    would count as unsupported, and the extreme returns imputed for it would enter the
    outcome regressions of the earlier steps and distort the confidence limits.
    """
    if len(policy) == 1 or fits.extrapolate:
        return policy
    is_reached, steps = np.ones(fits.n_episodes, dtype=bool), list(policy)
    for t, is_absorbed in enumerate(_find_absorbed_decisions(fits)):
        rows = fits.steps[t].rows
        is_following = compute_importance_ratio(fits, policy, t) > 0
        is_stopped = is_absorbed & ~is_following
        if (is_stopped & is_reached[rows]).any():
            return policy  # a positivity violation, which the overlap checks report
        if is_stopped.any():
            steps[t] = _keep_taken_actions(fits, t, policy[t], is_stopped)
        is_reached[rows] &= is_following
    return tuple(steps)


def _find_absorbed_decisions(fits: NuisanceFits) -> list[BoolArray]:
    """Mark, by step, the decisions that repeat an absorbing action with certainty."""
    previous, is_repeated = np.full(fits.n_episodes, -1), []
    stopped_actions: set[int] = set()
    for step in fits.steps:
        is_repeated.append(previous[step.rows] == step.actions)
        stopped_actions.update(
            np.unique(previous[step.rows][~is_repeated[-1]]).tolist()
        )
        previous[step.rows] = step.actions
    return [
        mask & ~has_alternative & ~np.isin(step.actions, list(stopped_actions))
        for step, mask, has_alternative in zip(
            fits.steps, is_repeated, fits.has_alternative, strict=True
        )
    ]


def _keep_taken_actions(
    fits: NuisanceFits, step: int, policy: StepPolicy, mask: BoolArray
) -> StepPolicy:
    actions = fits.steps[step].actions
    probabilities = {a: p * ~mask for a, p in policy.action_probabilities.items()}
    for action in np.unique(actions[mask]).tolist():
        is_kept = mask & (actions == action)
        probabilities[action] = probabilities.get(action, 0.0) + 1.0 * is_kept
    return replace(
        policy,
        action_probabilities={a: p for a, p in probabilities.items() if np.any(p)},
    )


def truncate_weights(fits: NuisanceFits, policy: EvaluatedPolicy) -> EvaluatedPolicy:
    """Scale each ratio so that every cumulative weight W becomes min(W, max_weight)."""
    is_truncated = any(
        np.ndim(s.action_scale) or np.ndim(s.censoring_scale) for s in policy
    )
    if np.isinf(fits.max_weight) and not is_truncated:
        return policy
    raw = tuple(replace(step, action_scale=1.0, censoring_scale=1.0) for step in policy)
    log_weights, log_limit = np.zeros(fits.n_episodes), np.log(fits.max_weight)

    def apply_ratio(step: int, ratio: FloatArray | float) -> Probability:
        rows = fits.steps[step].rows
        excess_before = np.maximum(log_weights[rows] - log_limit, 0)
        # A weight of 0 stays 0, whatever its scale.
        log_weights[rows] += np.log(np.where(np.greater(ratio, 0), ratio, 1.0))
        scale = np.exp(excess_before - np.maximum(log_weights[rows] - log_limit, 0))
        return scale if (scale != 1).any() else 1.0

    return tuple(
        replace(
            raw[t],
            action_scale=apply_ratio(t, compute_importance_ratio(fits, raw, t)),
            censoring_scale=apply_ratio(t, fits.censoring_weights.get(t, 1.0)),
        )
        for t in range(len(raw))
    )

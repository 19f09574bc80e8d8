"""Importance ratios ρ, and their products over steps."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from confsens.arrays import FloatArray
from confsens.data.episodes import Stage
from confsens.data.outcome import Outcome
from confsens.data.step_policy import EvaluatedPolicy, Probability, StepPolicy
from confsens.errors import OverlapError
from confsens.nuisance.fits import NuisanceFits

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

"""Importance weights: one step's factors, their products, and their truncation.

A step's importance ratio ρ is the policy's probability of the action taken, over its
propensity. `Weights` multiplies the ratios and the censoring weights over the steps.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

import numpy as np

from confsens.arrays import BoolArray, FloatArray, divide_or_zero
from confsens.data.episodes import EvaluatedPolicy, Probability, Stage, StepPolicy
from confsens.data.outcome import Outcome
from confsens.errors import OverlapError
from confsens.models.fits import NuisanceFits
from confsens.models.propensity_influence import PropensityGradient

# Below this effective sample size, a few episodes determine a weighted mean.
MIN_ESS = 30


@dataclass(frozen=True, eq=False)
class StepWeights:
    """The cumulative weights of all episodes, `before` and `after` one step.

    An episode without a decision keeps its last weight. `total` is `after` plus the
    weight of the unsupported decisions so far, and its expectation is 1.
    """

    step: int
    before: FloatArray
    after: FloatArray
    total: FloatArray


@dataclass(frozen=True, eq=False)
class Weights:
    """The importance weights of `policy` under `fits`, computed on first use.

    Each list has an entry for each step, aligned with that step's rows, so memory is
    linear in the number of decisions. Callers must not modify the arrays.

    Attributes
    ----------
    outcome : Outcome, optional
        If given, the censoring after its last reward is not part of the weights.
    first_step : int
        The steps before it do not enter the cumulative weights.
    """

    fits: NuisanceFits
    policy: EvaluatedPolicy
    outcome: Outcome | None = None
    first_step: int = 0

    @property
    def steps(self) -> range:
        return range(len(self.policy))

    @cached_property
    def ratios(self) -> list[FloatArray]:
        """The importance ratios ρ."""
        return [compute_importance_ratio(self.fits, self.policy, t) for t in self.steps]

    @cached_property
    def censoring(self) -> list[FloatArray | float]:
        """The censoring weights, which are 0 where censoring is certain."""
        fits, policy = self.fits, self.policy
        if self.outcome is None:
            return [get_censoring_weights(fits, policy, t) for t in self.steps]
        by_step = [
            list_stage_weights(fits, self.outcome, policy, t) for t in self.steps
        ]
        return [prod((w for _, w in stages), start=1.0) for stages in by_step]

    @property
    def before(self) -> list[FloatArray]:
        """The cumulative weights with which the step's decisions are reached."""
        return self._products[0]

    @property
    def after(self) -> list[FloatArray]:
        """`before`, times the step's ratio and censoring weight."""
        return self._products[1]

    @property
    def final(self) -> FloatArray:
        """Each episode's cumulative weight after its last decision."""
        return self._products[2]

    @cached_property
    def unsupported(self) -> list[FloatArray]:
        """The weight that stops at an unsupported decision or at certain censoring."""
        return [
            self.before[t]
            * sum_unsupported(step, self.ratios[t] * bool(self._list_stages(t)))
            for t, step in enumerate(self.policy)
        ]

    def iterate_steps(self) -> Iterator[StepWeights]:
        """Yield each step's weights for all episodes, including those that ended."""
        before = np.ones(self.fits.n_episodes)
        unsupported = np.zeros(self.fits.n_episodes)
        has_unsupported = any(step.has_unsupported for step in self.policy)
        for t in self.steps:
            rows, after = self.fits.steps[t].rows, before.copy()
            after[rows] = self.after[t]
            total = after
            if has_unsupported:
                unsupported[rows] += self.unsupported[t]
                total = after + unsupported
            yield StepWeights(t, before, after, total)
            before = after

    def add_gradient(
        self, gradient: PropensityGradient, step: int, terms: FloatArray
    ) -> None:
        """Set the gradient of (batch, step rows) `terms`, proportional to ρ at `step`.

        A truncated weight does not depend on the propensities.
        """
        policy = self.policy[step]
        if policy.action_probabilities:
            # Neither does the `observed()` part of ρ.
            elasticity: FloatArray | float = 1.0
            if np.any(observed := policy.observed_probability):
                elasticity = 1 - divide_or_zero(observed, self.ratios[step])
            is_free = np.equal(policy.action_scale, 1)
            gradient.taken[step] = -terms * (elasticity * is_free)
        is_free = np.equal(policy.censoring_scale, 1)
        for stage in self._list_stages(step):
            gradient.censoring[step, stage] = -terms * is_free

    @cached_property
    @np.errstate(over="ignore", invalid="ignore")  # the overlap checks report it
    def _products(self) -> tuple[list[FloatArray], list[FloatArray], FloatArray]:
        before, after, current = [], [], np.ones(self.fits.n_episodes)
        for t in self.steps:
            rows = self.fits.steps[t].rows
            before.append(current[rows].copy())
            factor = self.ratios[t] * self.censoring[t] if t >= self.first_step else 1.0
            after.append(before[t] * factor)
            current[rows] = after[t]
        return before, after, current

    def _list_stages(self, step: int) -> list[Stage]:
        """Return the stages of `step` whose censoring is part of the weights."""
        stages = (self.outcome or self.fits).data.steps[step].censoring
        return [s for s in self.fits.stage_weights.get(step, ()) if s in stages]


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
    return np.where(policy.is_unobservable, 0.0, policy.censoring_scale)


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


def sum_unsupported(marked: StepPolicy, ratio: FloatArray) -> FloatArray:
    """Add the unsupported probability, and the `ratio` of certain censoring."""
    if marked.is_unobservable is None:
        return marked.unsupported_probability + np.zeros(len(ratio))
    return marked.unsupported_probability + marked.is_unobservable * ratio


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
    weights, steps = Weights(fits, policy), list(policy)
    for t, is_absorbed in enumerate(_find_absorbed_decisions(fits)):
        if not is_absorbed.any():
            continue
        is_stopped = is_absorbed & (weights.ratios[t] == 0)
        if (is_stopped & (weights.before[t] > 0)).any():
            return policy  # a positivity violation, which the overlap checks report
        if is_stopped.any():
            steps[t] = _keep_taken_actions(fits, t, policy[t], is_stopped)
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
    # Logarithms, since the untruncated weights may overflow.
    log_weights, log_limit = np.zeros(fits.n_episodes), np.log(fits.max_weight)
    steps = []
    for t, ratio in enumerate(Weights(fits, raw).ratios):
        rows, scales = fits.steps[t].rows, list[Probability]()
        for factor in (ratio, fits.censoring_weights.get(t, 1.0)):
            excess_before = np.maximum(log_weights[rows] - log_limit, 0)
            # A weight of 0 stays 0, whatever its scale.
            log_weights[rows] += np.log(np.where(np.greater(factor, 0), factor, 1.0))
            scale = np.exp(excess_before - np.maximum(log_weights[rows] - log_limit, 0))
            scales.append(scale if (scale != 1).any() else 1.0)
        steps.append(replace(raw[t], action_scale=scales[0], censoring_scale=scales[1]))
    return tuple(steps)

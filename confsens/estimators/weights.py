"""A policy's importance weights, and the decisions at which it has no support.

A step's importance ratio ρ is the policy's probability of the action taken, over its
propensity. `Weights` multiplies the ratios and the censoring weights over the steps.

A decision is unsupported if the policy's action has a propensity near 0 there. Weight
is absent if the importance weights, whose expectation is 1, average clearly less: the
rest belongs to actions or trajectories that are too rare to have occurred. In both
cases, a lower bound assigns the lowest return to go, and an upper bound the highest.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from math import prod
from statistics import NormalDist

import numpy as np

from confsens.arrays import (
    ALL_ROWS,
    BoolArray,
    FloatArray,
    RowIndex,
    divide_or_zero,
    take_rows,
)
from confsens.data.episodes import (
    EvaluatedPolicy,
    Outcome,
    Probability,
    Stage,
    StepPolicy,
    could_be_unsampled,
)
from confsens.errors import OverlapError
from confsens.estimators.scores import BoundGrid, Scores
from confsens.models.fits import NuisanceFits
from confsens.models.folds import FoldContext
from confsens.models.propensity_influence import PropensityGradient

# Below this effective sample size, a few episodes determine a weighted mean.
MIN_ESS = 30

# Over all steps, for a test of logged ratios. It is small, since one can be refused.
_ONE_STEP_FALSE_ALARM_RATE = 0.001
# For a test of the cumulative weights, which can only widen the limits or warn.
_CUMULATIVE_FALSE_ALARM_RATE = 0.05
# A step's weights are degenerate if their effective size is below this share of rows.
_DEGENERATE_SHARE = 0.1
_RATIO_TOLERANCE = 1e-6  # logged probabilities are often rounded to single precision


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


def compute_leaving_probabilities(
    fits: NuisanceFits, step: int, stage: Stage
) -> FloatArray:
    """Return the probability of censoring at `stage`, and 0 where it is not reached."""
    censoring = fits.steps[step].censoring[stage]
    taken = fits.stage_censoring[stage][step].taken
    probabilities = np.zeros(len(fits.steps[step].actions))
    probabilities[censoring.rows] = np.where(censoring.is_censored, taken, 1 - taken)
    return probabilities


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


def has_all_propensities(fits: NuisanceFits, step: int) -> bool:
    """Return whether `get_propensity_ceiling` is the propensity of every action."""
    is_complete = fits.propensities[step].by_action is not None
    return is_complete or len(fits.observed_actions[step]) <= 2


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
    """Return the inverse of the largest importance ratio that counts as supported."""
    return min(0.001, 1 / fits.n_episodes)


def compute_logged_ratio(
    fits: NuisanceFits, policy: StepPolicy, step: int
) -> FloatArray:
    """Return ρ without its `observed()` part, before clipping and truncation."""
    probability = select_taken(fits, step, policy.action_probabilities)
    return probability / fits.propensities[step].taken


def is_unsampled_action(fits: NuisanceFits, step: int, action: int) -> bool:
    """Return whether `action` is absent from a step too small for its overall share."""
    if action in fits.observed_actions[step]:
        return False
    share = fits.action_shares.get(action, 0.0)
    return share > 0 and could_be_unsampled(share, len(fits.steps[step].actions))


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
        if is_unsupported.any() and np.any(probability * is_unsupported):
            unsupported[action] = np.where(is_unsupported, probability, 0.0)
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
        is_pooled and is_unsampled_action(fits, step, action)
    ):
        return _find_large_ratios(fits, step, action, probability)
    # Nothing is known about it, so only a ratio of at most 1 is harmless.
    is_taken_only = fits.propensities[step].by_action is None
    ceiling = get_propensity_ceiling(fits, step, action)
    return is_taken_only | (ceiling * (1 + _RATIO_TOLERANCE) < probability)


def _find_large_ratios(
    fits: NuisanceFits, step: int, action: int, probability: Probability
) -> BoolArray:
    """Mark the decisions at which `action` would need too large an importance ratio."""
    limit = get_support_threshold(fits) * probability
    is_unsupported = get_propensity_ceiling(fits, step, action) < limit
    is_unsupported |= fits.rows_beyond_range.get((step, action), False)
    if not has_all_propensities(fits, step):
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
    largest = max(float(compute_logged_ratio(fits, policy, step).max()), 1.0)
    largest *= 1 + _RATIO_TOLERANCE
    masks = {
        action: probability > largest * get_propensity_ceiling(fits, step, action)
        for action, probability in probabilities.items()
    }
    mass = sum(np.sum(probabilities[a] * m) for a, m in masks.items() if m.any())
    is_clear = mass > largest * np.log(len(fits.steps) / _ONE_STEP_FALSE_ALARM_RATE)
    return masks if is_clear else {}


def _find_unobservable(
    fits: NuisanceFits, step: int, fold: FoldContext | None
) -> BoolArray | None:
    """Mark the decisions after which censoring is (almost) certain."""
    if step not in fits.censoring_weights:
        return None
    data, stages = fits.steps[step], fits.stage_weights[step]
    uncensored = (fits.censoring[step].by_action or {})[0]
    is_unobservable = uncensored < get_support_threshold(fits)
    if fold is not None:
        for stage, action in product(stages, fits.observed_actions[step]):
            rows = data.censoring[stage].rows
            is_estimable = fold.find_estimable_rows(step, action, stage)
            is_unobservable[rows] |= ((data.actions == action) & ~is_estimable)[rows]
    return is_unobservable if is_unobservable.any() else None


def measure_ratio_deficit(
    fits: NuisanceFits,
    marked: StepPolicy,
    step: int,
    reach: FloatArray,
    dropped_count: int = 0,
) -> float:
    """Return the part of `reach`, the step's weights, that logged ratios clearly lack.

    Fitted propensities are exempt: their deficit may be an error of their model. So is
    a deficit that `dropped_count` more episodes with the largest ratio would fill.
    """
    if step not in fits.data.logged_propensities or not marked.action_probabilities:
        return 0.0
    ratio = compute_logged_ratio(fits, marked, step)
    ratio *= ratio * get_support_threshold(fits) <= 1
    rows = fits.steps[step].rows
    # The earlier weights would make the sum too skewed to test.
    weights = fits.weights[rows] * (reach > 0)
    terms = weights * (sum(marked.action_probabilities.values()) - ratio)
    margin = _compute_margin(fits, terms, rows, _ONE_STEP_FALSE_ALARM_RATE)
    margin += dropped_count * float(np.abs(terms).max())
    if (deficit := float(terms.sum())) <= margin:
        return 0.0
    return deficit * float(reach.sum() / weights.sum())


@np.errstate(over="ignore", invalid="ignore")  # the overlap checks report an overflow
def has_ratio_deficit(
    fits: NuisanceFits, marked: EvaluatedPolicy, populations: Sequence[FloatArray] = ()
) -> bool:
    """Return whether a step's logged ratios clearly average less than 1.

    Each of `populations` is tested too, since everyone else could dilute its deficit.
    It ignores `dropped_count`: the return of a dropped episode is unknown too.
    """
    if not fits.data.logged_propensities:
        return False
    return any(
        measure_ratio_deficit(
            fits, marked[t], t, reach * take_rows(weights, fits.steps[t].rows)
        )
        for t, reach in enumerate(Weights(fits, marked).before)
        for weights in (1.0, *populations)
    )


@np.errstate(over="ignore", invalid="ignore")
def measure_weight_deficit(
    fits: NuisanceFits,
    outcome: Outcome,
    marked: EvaluatedPolicy,
    populations: Sequence[FloatArray] = (),
    is_cautious: bool = False,
) -> float:
    """Return the largest clear deficit of the unclipped cumulative weights, or 0.

    Bernstein's inequality has no power where a few episodes hold a step's weight.
    With `is_cautious`, the normal approximation decides there.
    """
    if fits.min_propensity or fits.max_weight < np.inf:
        fits = replace(fits, min_propensity=0.0, max_weight=np.inf)
        marked = truncate_weights(fits, marked)
    expected, first = np.ones(fits.n_episodes), marked[0]
    # The diagnostics scale the first step's probabilities by a target population.
    expected[fits.steps[0].rows] = sum(
        first.action_probabilities.values(),
        first.observed_probability + first.unsupported_probability,
    )
    weightings = [fits.weights * each for each in populations] or [fits.weights]
    rate = _CUMULATIVE_FALSE_ALARM_RATE / len(weightings)
    largest = 0.0
    steps = Weights(fits, marked, outcome).iterate_steps()
    for step, weights in ((step, each) for step in steps for each in weightings):
        terms = weights * (expected - step.total)
        if (deficit := float(terms.sum())) <= 0:
            continue
        rows = fits.steps[step.step].rows
        is_normal = is_cautious and _is_degenerate(weights[rows], step.after[rows])
        if deficit > _compute_margin(fits, terms, ALL_ROWS, rate, is_normal):
            largest = max(largest, deficit / float(weights @ expected))
    return largest


def _is_degenerate(weights: FloatArray, importance: FloatArray) -> bool:
    """Return whether a small part of a step's episodes holds its importance weight."""
    size = compute_effective_size(weights * importance)
    return size < min(MIN_ESS, _DEGENERATE_SHARE * int(np.count_nonzero(weights)))


def widen_for_absent_weight(
    fits: NuisanceFits,
    outcome: Outcome,
    grid: BoundGrid,
    policy: EvaluatedPolicy,
    scores: Scores,
) -> Scores:
    """Move the bounds, so that those at Γ = 1 give absent weight the extreme return."""
    has_rows = grid.lower_rows[0] > 0  # at Γ = 1, apart from the estimate's
    if not (has_rows and policy[0].has_absent_weight):
        return scores
    totals = np.zeros((2, fits.n_episodes))
    extremes = list_extreme_returns(outcome)
    for weights in Weights(fits, policy, outcome).iterate_steps():
        (rewards,) = outcome.rewards[weights.step]
        observed = rewards * outcome.horizon_weights * weights.after[: len(rewards)]
        totals[:, : len(rewards)] += observed
        totals += extremes[weights.step] * (weights.before - weights.after)
    shifts = totals - scores.values[[grid.lower_rows[0], grid.upper_rows[0]]]
    values = scores.values.copy()
    values[grid.lower_rows] += shifts[0]
    values[grid.upper_rows] += shifts[1]
    # These bounds use no outcome model, and ignoring a propensity's fit is cautious.
    if (correction := scores.nuisance_correction) is not None:
        correction = correction * (grid.row_signs == 0)[:, None]
    return replace(scores, values=values, nuisance_correction=correction)


def list_extreme_returns(outcome: Outcome) -> list[FloatArray]:
    """Return by step the (2, 1) lowest and highest return to go of any trajectory.

    An absent trajectory can join rewards that no episode had together.
    """
    if outcome.is_binary:
        signs, steps = np.array([[1.0], [-1.0]]), range(len(outcome.rewards))
        return [outcome.get_extreme_returns(t, signs) for t in steps]
    extremes, later, later_count = [], np.zeros((2, 1)), 0
    for (rewards,) in reversed(outcome.rewards):
        is_running = np.arange(len(rewards)) < later_count
        is_known = outcome.data.is_complete[: len(rewards)]
        used = is_known if is_known.any() else ~is_known
        parts = [
            (rewards[rows], addend)
            for rows, addend in ((used & is_running, later), (used & ~is_running, 0))
            if rows.any()
        ]
        totals = np.hstack([np.array([[r.min()], [r.max()]]) + x for r, x in parts])
        later, later_count = (
            np.array([[totals[0].min()], [totals[1].max()]]),
            len(rewards),
        )
        extremes.append(later)
    return extremes[::-1]


def _compute_margin(
    fits: NuisanceFits,
    terms: FloatArray,
    rows: RowIndex,
    false_alarm_rate: float,
    is_normal: bool = False,
) -> float:
    """Return the largest sum of `terms` that sampling or rounding error explains.

    It uses the observed variance and range. The variance that the propensities imply
    would include the absent weights themselves, and so hide them.
    """
    rounding = 1e-9 * len(terms)
    terms = sum_by_cluster(fits, terms, rows)
    variance, largest = float(terms @ terms), float(np.abs(terms).max())
    if is_normal:
        return rounding - NormalDist().inv_cdf(false_alarm_rate) * variance**0.5
    rate = false_alarm_rate / len(fits.steps)
    return rounding + compute_bernstein_margin(variance, largest, rate)


def sum_by_cluster(fits: NuisanceFits, terms: FloatArray, rows: RowIndex) -> FloatArray:
    """Sum `terms`, which belong to the episodes `rows`, within any clusters."""
    clusters = fits.data.clusters
    return terms if clusters is None else np.bincount(clusters[rows], terms)


def compute_bernstein_margin(variance: float, largest: float, rate: float) -> float:
    """Return what a sum of mean 0 exceeds with a probability of at most `rate`."""
    return float(np.sqrt(-2 * variance * np.log(rate)) - 2 / 3 * largest * np.log(rate))

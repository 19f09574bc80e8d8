"""Overlap and importance weights of one policy, by step."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from confsens.arrays import BoolArray, FloatArray, take_rows
from confsens.data.episodes import (
    MAX_UNSUPPORTED,
    MIN_EXPECTED_COUNT,
    is_absent_by_chance,
)
from confsens.data.step_policy import EvaluatedPolicy
from confsens.diagnostics.findings import Finding, build_finding
from confsens.estimators.absent_weights import measure_ratio_deficit
from confsens.estimators.support import (
    compute_unsupported_probability,
    mark_unsupported,
    sum_unsupported,
)
from confsens.estimators.weights import (
    MIN_ESS,
    compute_effective_size,
    compute_importance_ratio,
    iterate_weights,
)
from confsens.nuisance.fits import NuisanceFits
from confsens.nuisance.folds import FoldContext

MIN_ESS_FOR_VERDICT = 10
MIN_SUPPORT = 0.01
# A propensity model separates fewer rows by chance, once most episodes have ended.
_MIN_STEP_ROWS = 2 * MIN_EXPECTED_COUNT


@dataclass(frozen=True)
class StepOverlap:
    """One policy at one step. The weights are the products of ρ through that step.

    `min_support` is the smallest ratio of an action's propensity to its probability
    under the policy. For a deterministic policy, it is the smallest propensity needed.
    `unsupported` is a share of all episodes, also of those that have ended. `unsampled`
    is the part of it that is no evidence against positivity, since a random policy
    takes the action rarely or the step has few rows. `deficit` is the part that only
    the mean of the logged ratios shows.
    """

    step: int
    decisions: int
    followers: int
    ess: float
    mean_weight: float
    max_weight: float
    max_ratio: float
    min_propensity: float
    max_propensity: float
    min_support: float
    unsupported: float
    unsampled: float
    deficit: float
    clipped: int


@np.errstate(over="ignore", invalid="ignore")  # the caller reports an overflow
def measure_overlap(
    fits: NuisanceFits,
    policy: EvaluatedPolicy,
    is_treated: BoolArray | None = None,
    fold: FoldContext | None = None,
) -> list[StepOverlap]:
    """Measure each step. Pass `is_treated` for an effect on the treated.

    With `fold`, its outcome model must also be able to estimate each decision.
    """
    cumulative_weights, overlaps = iterate_weights(fits, policy), []
    weights = next(cumulative_weights)
    population = fits.weights if is_treated is None else fits.weights * is_treated
    scale = compute_population_scale(fits, policy, is_treated)
    for t, (step, marked) in enumerate(
        zip(fits.steps, mark_unsupported(fits, policy, fold), strict=False)
    ):
        reach = weights * (fits.weights if t else population)
        reach = reach[step.rows] / (reach.sum() or 1)
        # Outside the treated, the controls' ratios stand for the treated too.
        deficit = measure_ratio_deficit(
            fits, marked, t, reach if t else fits.weights[step.rows] / population.sum()
        )
        weights, ratio = (
            next(cumulative_weights) * scale,
            compute_importance_ratio(fits, policy, t),
        )
        is_clipped = (fits.propensities[t].taken < fits.min_propensity) & (
            policy[t].observed_probability == 0
        )
        is_clipped |= np.less(policy[t].action_scale * policy[t].censoring_scale, 1)
        if t in fits.censoring_weights:
            is_clipped |= fits.censoring[t].taken < fits.min_propensity
        unsampled = sum(
            float(np.sum(probability * reach))
            for action, probability in marked.unsupported_probabilities.items()
            if action not in fits.observed_actions[t]
            and is_absent_by_chance(probability, len(reach))
        )
        unsupported = min(float(sum_unsupported(marked, ratio) @ reach) + deficit, 1.0)
        if len(reach) < min(_MIN_STEP_ROWS, fits.n_episodes / 2):
            unsampled = unsupported
        overlaps.append(
            StepOverlap(
                t + 1,
                len(step.actions),
                int(np.count_nonzero(weights)),
                compute_effective_size(weights * fits.weights),
                float(fits.compute_mean(weights)),
                float(weights.max()),
                float(ratio.max()),
                *_measure_propensities(fits, policy, t, reach > 0),
                unsupported=unsupported,
                unsampled=float(unsampled),
                deficit=deficit,
                clipped=int((is_clipped & (weights[step.rows] > 0)).sum()),
            )
        )
    return overlaps


def take_worse_support(first: StepOverlap, second: StepOverlap) -> StepOverlap:
    """Return `first`, with the worse of the two unsupported shares."""
    worse = max(
        first, second, key=lambda x: (x.unsupported - x.unsampled, x.unsupported)
    )
    return replace(
        first,
        unsupported=worse.unsupported,
        unsampled=worse.unsampled,
        deficit=worse.deficit,
    )


def compute_population_scale(
    fits: NuisanceFits, policy: EvaluatedPolicy, is_treated: BoolArray | None
) -> FloatArray:
    """Return the factor that makes the weights represent the treated alone."""
    if is_treated is None:
        return np.ones(1)
    # The controls are weighted by the odds of treatment.
    ratio = compute_importance_ratio(fits, policy, 0)
    odds = np.maximum(ratio - 1, 0) if policy[0].action_probabilities else is_treated
    return odds / np.where(ratio > 0, ratio, 1) / fits.compute_mean(1.0 * is_treated)


def check_overlap(
    name: Hashable, steps: Sequence[StepOverlap], extrapolate: bool
) -> Iterator[Finding]:
    """Check one policy's effective sample size and positivity."""
    smallest = min(steps, key=lambda step: step.ess)
    if smallest.ess < MIN_ESS:
        yield build_finding(
            "small_ess",
            name=name,
            ess=smallest.ess,
            followers=smallest.followers,
            step=smallest.step,
        )
    worst = max(steps, key=lambda step: step.unsupported)
    if worst.unsupported > 0:
        is_refused = worst.unsupported - worst.unsampled > MAX_UNSUPPORTED
        code = "refused_unsupported" if is_refused else "bounded_unsupported"
        yield build_finding(
            "unsupported_decisions" if extrapolate else code,
            name=name,
            step=worst.step,
            fraction=worst.unsupported,
        )


@np.errstate(over="ignore", invalid="ignore")
def find_unsupported_decisions(
    fits: NuisanceFits, policy: EvaluatedPolicy
) -> list[tuple[BoolArray, BoolArray]]:
    """Return, by step, the decisions that `policy` reaches and the unsupported ones."""
    masks = []
    for (t, step), weights in zip(
        enumerate(fits.steps), iterate_weights(fits, policy), strict=False
    ):
        is_reached = weights[step.rows] > 0
        masks.append(
            (
                is_reached,
                is_reached & (compute_unsupported_probability(fits, policy, t) > 0),
            )
        )
    return masks


def _measure_propensities(
    fits: NuisanceFits, policy: EvaluatedPolicy, step: int, is_reached: BoolArray
) -> tuple[float, float, float]:
    """Return the range of the propensities needed (else taken), and `min_support`."""
    propensities, actions = fits.propensities[step], fits.steps[step].actions
    minimum, maximum, support = np.inf, 0.0, 1.0
    for action, probability in policy[step].action_probabilities.items():
        is_needed = is_reached & (probability > 0)
        if propensities.by_action is None:
            is_needed, values = is_needed & (actions == action), propensities.taken
        else:
            values = propensities.by_action.get(action, np.zeros(len(actions)))
        if len(rows := np.flatnonzero(is_needed)):
            needed = values[rows]
            minimum = min(minimum, float(needed.min()))
            maximum = max(maximum, float(needed.max()))
            support = min(support, float((needed / take_rows(probability, rows)).min()))
    if minimum > maximum:
        return float(propensities.taken.min()), float(propensities.taken.max()), support
    return minimum, maximum, support

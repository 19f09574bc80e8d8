"""Overlap and importance weights of one policy by step, and tests of the weights.

Tests of identities that hold if the propensities are right.

Given the history, a one-step importance ratio ρ has mean 1, and the control variate
ρ·q(H, A) − Σ π̄(a) q(H, a) has mean 0 for any q. Their variances follow from the
propensities, whereas a product of many ratios is too skewed to test.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from confsens.arrays import BoolArray, FloatArray, take_rows
from confsens.data.episodes import (
    MAX_UNSUPPORTED,
    MIN_EXPECTED_COUNT,
    EvaluatedPolicy,
    Stage,
    is_absent_by_chance,
)
from confsens.data.outcome import Outcome
from confsens.diagnostics.checks import Finding, build_finding
from confsens.estimators.base import Estimator
from confsens.estimators.support import (
    compute_bernstein_margin,
    compute_unsupported_probability,
    get_propensity_ceiling,
    mark_unsupported,
    measure_ratio_deficit,
    measure_weight_deficit,
)
from confsens.estimators.weights import (
    MIN_ESS,
    compute_effective_size,
    compute_importance_ratio,
    iterate_weights,
    sum_unsupported,
)
from confsens.models.fits import NuisanceFits
from confsens.models.folds import FoldContext
from confsens.models.regressions import OutcomeRegression, fit_together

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
            fits,
            marked,
            t,
            reach if t else fits.weights[step.rows] / population.sum(),
            fits.data.dropped_count,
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


_FALSE_ALARM_RATE = 0.02
_MIN_RELATIVE_ERROR = 0.1
_MAX_Z = 5


@dataclass(frozen=True)
class _ControlVariate:
    """A sum of mean 0, with its variance, largest term and total weight."""

    total: float
    variance: float
    largest: float
    weight: float
    ess: float

    def is_significant(self, n_tests: int) -> bool:
        """Apply Bernstein's inequality, which holds however skewed the terms are."""
        rate = _FALSE_ALARM_RATE / (2 * n_tests)
        margin = compute_bernstein_margin(self.variance, self.largest, rate)
        return abs(self.total) > margin


def check_weights(
    name: Hashable,
    fits: NuisanceFits,
    outcome: Outcome,
    policy: EvaluatedPolicy,
    estimators: Sequence[Estimator],
) -> Iterator[Finding]:
    """Run the checks that matter to `estimators`, or with none, to any estimator."""
    findings = list(_check_mean_ratios(name, fits, policy))
    yield from findings
    if any(e.uses_outcome_model for e in estimators) and not fits.extrapolate:
        yield from _check_control_variates(name, fits, outcome, policy)
    # A wrong propensity model explains a deficit, and the outcome model corrects it.
    is_explained = any(finding.code == "mean_weight" for finding in findings)
    if not is_explained and (
        not estimators
        or any(e.uses_propensities and not e.is_weighting for e in estimators)
    ):
        deficit = measure_weight_deficit(fits, outcome, mark_unsupported(fits, policy))
        if deficit > _MIN_RELATIVE_ERROR:
            yield build_finding("absent_weight", name=name, fraction=deficit)


def _check_mean_ratios(
    name: Hashable, fits: NuisanceFits, policy: EvaluatedPolicy
) -> Iterator[Finding]:
    """Test that ρ averages 1 at each step, and over all steps together."""
    steps = {
        t: _sum_control_variate(fits, marked, t, weights, None)
        for t, marked, weights in _iterate_reached(fits, policy)
    }
    pooled = _ControlVariate(
        sum(s.total for s in steps.values()),
        sum(s.variance for s in steps.values()),
        max((s.largest for s in steps.values()), default=0.0),
        sum(s.weight for s in steps.values()),
        0.0,
    )
    for tested, test in [*(([t], s) for t, s in steps.items()), (list(steps), pooled)]:
        mean = 1 + test.total / (test.weight or 1)
        if abs(np.log(max(mean, 1e-9))) * len(
            tested
        ) > _MIN_RELATIVE_ERROR and test.is_significant(len(steps) + 1):
            is_logged = tested[0] in fits.data.logged_propensities
            code = "mean_logged_weight" if is_logged else "mean_weight"
            yield build_finding(code, name=name, steps=tested, mean=mean)
            return


def _check_control_variates(
    name: Hashable, fits: NuisanceFits, outcome: Outcome, policy: EvaluatedPolicy
) -> Iterator[Finding]:
    """Test the outcome formula's control variate where propensities are logged."""
    if not fits.data.logged_propensities:
        return
    # Out of fold, q is independent of the row's own action, so the mean is exactly 0.
    is_first = np.random.default_rng([fits.seed, 6]).random(fits.n_episodes) < 0.5
    linear = replace(outcome, is_binomial=False, is_auxiliary=True)
    for t, marked, weights in _iterate_reached(fits, policy):
        step, target = fits.steps[t], linear.get_return_to_go(t)
        if (
            t not in fits.data.logged_propensities
            or np.count_nonzero(weights) < MIN_ESS
        ):
            continue
        folds = [FoldContext(fits, is_first), FoldContext(fits, ~is_first)]
        first, second = (
            OutcomeRegression(
                fold, t, linear, target.values, stage=Stage.BEFORE_OUTCOME
            )
            for fold in folds
        )
        rows = folds[0].get_all_rows(t)
        fit_together((first, second), marked[t].action_probabilities)
        predictions = {
            a: np.where(
                is_first[step.rows],
                second.predict(a, rows)[0],
                first.predict(a, rows)[0],
            )
            for a in marked[t].action_probabilities
        }
        test = _sum_control_variate(fits, marked, t, weights, predictions)
        rounding = 1e-9 * target.scale.item() * test.weight
        if test.ess < MIN_ESS:
            continue
        if abs(z := test.total / (np.sqrt(test.variance) + rounding)) > _MAX_Z:
            yield build_finding("control_variate", name=name, step=t + 1, z=z)


def _iterate_reached(
    fits: NuisanceFits, policy: EvaluatedPolicy
) -> Iterator[tuple[int, EvaluatedPolicy, FloatArray]]:
    """Yield each step at which `policy` acts, with its followers' sampling weights."""
    marked = mark_unsupported(fits, policy)
    for t, weights in zip(
        range(len(policy)), iterate_weights(fits, policy), strict=False
    ):
        if policy[t].action_probabilities and weights[fits.steps[t].rows].any():
            yield t, marked, (fits.weights * (weights > 0))[fits.steps[t].rows]


def _sum_control_variate(
    fits: NuisanceFits,
    policy: EvaluatedPolicy,
    step: int,
    weights: FloatArray,
    predictions: dict[int, FloatArray] | None,
) -> _ControlVariate:
    """Sum ρ·q − Σ π̄ q, for centred `predictions` q or else for q = 1."""
    actions, probabilities = fits.steps[step].actions, policy[step].action_probabilities
    observed, expected, second_moment, ratio, mass = np.zeros((5, len(actions)))
    center = 0.0
    for action, probability in probabilities.items():
        mass += probability
        if predictions is not None:
            center += float((probability * predictions[action]) @ weights)
    center /= float(mass @ weights) or 1
    for action, probability in probabilities.items():
        term = probability * (
            1.0 if predictions is None else predictions[action] - center
        )
        inverse = (actions == action) / fits.propensities[step].taken
        observed += term * inverse
        ratio += probability * inverse
        expected += term
        second_moment += term**2 / np.maximum(
            get_propensity_ceiling(fits, step, action), 1e-30
        )
    terms = weights * (observed - expected)
    clusters = fits.data.clusters
    totals = (
        terms
        if clusters is None
        else np.bincount(clusters[fits.steps[step].rows], terms)
    )
    # The propensities give only a lower bound if other actions' are not logged, and
    # they ignore clusters, so the observed variance serves where it is larger.
    implied = float(weights**2 @ np.maximum(second_moment - expected**2, 0))
    total = float(terms.sum())
    largest = totals.max() if total > 0 else -totals.min()
    variance = max(implied, float(totals @ totals))
    return _ControlVariate(
        total,
        variance,
        float(largest),
        float(mass @ weights),
        compute_effective_size(weights * ratio),
    )

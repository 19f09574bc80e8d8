"""Overlap of one policy by step, and tests of its importance weights.

The tests use identities that hold if the propensities are right. Given the history, a
one-step ratio ρ has mean 1, and the control variate ρ·q(H, A) − Σ π̄(a) q(H, a) has
mean 0 for any q. Their variances follow from the propensities, whereas a product of
many ratios is too skewed to test.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy

from confsens.arrays import ALL_ROWS, BoolArray, FloatArray, divide_or_zero, take_rows
from confsens.data.episodes import (
    MAX_UNSUPPORTED,
    MIN_EXPECTED_COUNT,
    EvaluatedPolicy,
    Outcome,
    Probability,
    Stage,
    could_be_unsampled,
)
from confsens.diagnostics.checks import Finding, build_finding
from confsens.estimators.base import Estimator
from confsens.estimators.weights import (
    MIN_ESS,
    StepWeights,
    Weights,
    compute_bernstein_margin,
    compute_effective_size,
    compute_logged_ratio,
    find_excluded_when_pooled,
    get_propensity_ceiling,
    has_pooled_table,
    mark_unsupported,
    measure_ratio_deficit,
    measure_weight_deficit,
    select_taken,
    sum_by_cluster,
    sum_unsupported,
)
from confsens.models.fits import NuisanceFits
from confsens.models.folds import FoldContext
from confsens.models.pooled import PooledAdjoint, get_rule
from confsens.models.regressions import FormulaRegression, fit_in_batches
from confsens.randomness import Stream, make_generator

# Below this effective sample size, a summary draws no conclusion.
MIN_ESS_FOR_VERDICT = 10
# The summary flags a `StepOverlap.min_support` below this.
MIN_SUPPORT = 0.01
# A propensity model separates fewer rows by chance, once most episodes have ended.
_MIN_STEP_ROWS = 2 * MIN_EXPECTED_COUNT
# Over all of a policy's tests of the mean ratio.
_FALSE_ALARM_RATE = 0.02
# A smaller error of the mean weight is not reported, however significant.
_MIN_RELATIVE_ERROR = 0.1
# A control variate beyond this is an error, so a false alarm must be very rare.
_MAX_Z = 5
_STATIONARITY_P_VALUE = 0.001
# The share of a policy's episodes that may outlast the data without a warning.
_MAX_UNFINISHED = 0.01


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


@dataclass(frozen=True, eq=False)
class TargetWeights(Weights):
    """A policy's weights, and the factor that makes them represent a target.

    Attributes
    ----------
    is_treated : (episodes,) array, optional
        A target that the first action defines. The policy's first step is `observed()`
        wherever it agrees with that action.
    population : (episodes,) array, optional
        The target's weights, which the first step's probabilities already include.
    """

    is_treated: BoolArray | None = None
    population: FloatArray | None = None

    @cached_property
    def member_share(self) -> float:
        """The share of the episodes in `population`, by which the weights are divided.

        A ratio is judged and reported without that factor, as in a subset of the data.
        """
        if self.population is None:
            return 1.0
        return float(self.fits.compute_mean(1.0 * (self.population > 0)))

    @property
    def first_factor(self) -> float:
        """The factor that takes `member_share` out of the first step's ratios."""
        return self.member_share if self.is_treated is None else 1.0

    @cached_property
    def marked(self) -> EvaluatedPolicy:
        return self.mark_policy()

    def mark_policy(self, fold: FoldContext | None = None) -> EvaluatedPolicy:
        policy = _scale_first_step(self.policy, self.first_factor)
        marked = mark_unsupported(self.fits, policy, fold)
        return _scale_first_step(marked, 1 / self.first_factor)

    @cached_property
    def scale(self) -> FloatArray | float:
        """Each episode's factor on its cumulative weights after the first step."""
        if self.is_treated is None and self.population is None:
            return 1.0
        fits, rows, ratio = self.fits, self.fits.steps[0].rows, self.ratios[0]
        if self.is_treated is not None:
            # An untreated episode keeps the part of ρ that represents the treated.
            odds = np.maximum(ratio - ~self.is_treated[rows], 0)
            scale = self.is_treated.astype(float)
            scale[rows] = divide_or_zero(odds, ratio)
            return scale / fits.compute_mean(self.is_treated.astype(float))
        scale = np.array(self.population)
        scale[rows] = 1
        return scale

    def compute_reach(self, step: StepWeights) -> FloatArray:
        """Return all episodes' weights in the target, before `step`."""
        if step.step:
            return self.fits.weights * step.before * self.scale
        if self.is_treated is None:
            return self.fits.weights
        return self.fits.weights * self.is_treated

    def iterate_followers(self) -> Iterator[tuple[int, FloatArray]]:
        """Yield each step that sets an action, with its followers' sampling weights."""
        for t, step in enumerate(self.policy):
            rows = self.fits.steps[t].rows
            is_reached = self.before[t] * take_rows(self.scale if t else 1.0, rows) > 0
            if step.action_probabilities and is_reached.any():
                yield t, self.fits.weights[rows] * is_reached


def diagnose_policy(
    name: Hashable,
    fits: NuisanceFits,
    outcome: Outcome,
    policy: EvaluatedPolicy,
    estimators: Sequence[Estimator] = (),
    is_treated: BoolArray | None = None,
    population: FloatArray | BoolArray | None = None,
) -> tuple[list[StepOverlap], list[Finding]]:
    """Measure each step's overlap, and run the checks that matter to `estimators`.

    Without `estimators`, run those that matter to any. Pass `is_treated` for a target
    that the first action defines, and `population` for weights on the episodes.
    """
    weights = _weight_target(fits, policy, is_treated, population)
    marked, findings = weights.marked, list[Finding]()
    # An estimator without propensities needs an outcome model for every decision.
    is_extrapolated = not all(e.uses_propensities for e in estimators)
    if is_extrapolated and not outcome.is_pooled:
        marked = weights.mark_policy(FoldContext(fits))
    with np.errstate(over="ignore", invalid="ignore"):  # the caller reports overflow
        steps = [_measure_step(weights, marked, s) for s in weights.iterate_steps()]
    if is_extrapolated and outcome.is_pooled:
        pooled, findings = _diagnose_pooled(name, weights, outcome, steps)
        if any(e.uses_propensities for e in estimators):
            pooled = list(map(_take_worse_support, steps, pooled, strict=True))
        steps = pooled
    findings += _check_overlap(name, steps, fits.extrapolate)
    if _has_observed_after_intervention(policy, weights):
        findings.append(build_finding("observed_after_intervention", name=name))
    if np.isfinite([step.max_weight for step in steps]).all():
        findings += _check_weights(name, weights, outcome, estimators)
    return steps, findings


@np.errstate(over="ignore", invalid="ignore")
def find_unsupported_decisions(
    fits: NuisanceFits, policy: EvaluatedPolicy
) -> list[tuple[BoolArray, BoolArray]]:
    """Return, by step, the decisions that `policy` reaches and the unsupported ones."""
    weights, masks = TargetWeights(fits, policy), []
    for t, marked in enumerate(weights.marked):
        is_reached = weights.before[t] > 0
        is_unsupported = sum_unsupported(marked, weights.ratios[t]) > 0
        masks.append((is_reached, is_reached & is_unsupported))
    return masks


def _weight_target(
    fits: NuisanceFits,
    policy: EvaluatedPolicy,
    is_treated: BoolArray | None,
    population: FloatArray | BoolArray | None,
) -> TargetWeights:
    """Scale the first step by `population`: a small weight needs less support."""
    if population is None:
        return TargetWeights(fits, policy, is_treated=is_treated)
    shares = population.astype(float)
    if is_treated is None:
        shares /= fits.compute_mean(shares)
    else:  # the mean of the mask normalises the weights
        is_treated, shares = is_treated & (shares > 0), np.sign(shares)
    scaled = _scale_first_step(policy, shares[fits.steps[0].rows])
    return TargetWeights(fits, scaled, is_treated=is_treated, population=shares)


def _scale_first_step(policy: EvaluatedPolicy, factor: Probability) -> EvaluatedPolicy:
    if np.all(factor == 1):
        return policy
    first = policy[0]
    actions, unsupported = (
        {action: probability * factor for action, probability in part.items()}
        for part in (first.action_probabilities, first.unsupported_probabilities)
    )
    first = replace(
        first,
        action_probabilities=actions,
        unsupported_probabilities=unsupported,
        observed_probability=first.observed_probability * factor,
    )
    return (first, *policy[1:])


def _measure_step(
    weights: TargetWeights, marked: EvaluatedPolicy, step: StepWeights
) -> StepOverlap:
    fits, t = weights.fits, step.step
    rows, ratio, after = (
        fits.steps[t].rows,
        weights.ratios[t],
        step.after * weights.scale,
    )
    reach = weights.compute_reach(step)
    total = reach.sum() or 1
    reach = reach[rows] / total
    # At the first step, the ratios of the untreated represent the treated too.
    tested = reach if t else fits.weights[rows] / total
    # The policy is not refused for a deficit that the dropped episodes could explain.
    deficit = measure_ratio_deficit(fits, marked[t], t, tested, fits.data.dropped_count)
    unsupported = min(float(sum_unsupported(marked[t], ratio) @ reach) + deficit, 1.0)
    unsampled = sum(
        float(np.sum(probability * reach))
        for action, probability in marked[t].unsupported_probabilities.items()
        if action not in fits.observed_actions[t]
        and could_be_unsampled(probability, len(reach))
    )
    if len(reach) < min(_MIN_STEP_ROWS, fits.n_episodes / 2):
        unsampled = unsupported
    minimum, maximum, min_support = _measure_propensities(weights, t, reach > 0)
    factor = 1.0 if t else weights.first_factor
    return StepOverlap(
        step=t + 1,
        decisions=fits.steps[t].decision_count,
        followers=int(np.count_nonzero(after != 0)),
        ess=compute_effective_size(after * fits.weights),
        mean_weight=float(fits.compute_mean(after)),
        max_weight=float(after.max()) * weights.member_share,
        max_ratio=float(ratio.max()) * factor,
        min_propensity=minimum,
        max_propensity=maximum,
        min_support=min(min_support / factor, 1.0),
        unsupported=unsupported,
        unsampled=float(unsampled),
        deficit=deficit,
        clipped=int(np.count_nonzero(_find_clipped(weights, t) & (after[rows] > 0))),
    )


def _find_clipped(weights: Weights, step: int) -> BoolArray:
    """Mark the decisions whose weight `min_propensity` or `max_weight` changed."""
    fits, policy = weights.fits, weights.policy[step]
    is_clipped = fits.propensities[step].taken < fits.min_propensity
    is_clipped &= policy.observed_probability == 0
    is_clipped |= np.less(policy.action_scale * policy.censoring_scale, 1)
    if step in fits.censoring_weights:
        is_clipped |= fits.censoring[step].taken < fits.min_propensity
    return is_clipped


def _measure_propensities(
    weights: Weights, step: int, is_reached: BoolArray
) -> tuple[float, float, float]:
    """Return the range of the propensities needed (else taken), and `min_support`."""
    fits = weights.fits
    propensities, actions = fits.propensities[step], fits.steps[step].actions
    minimum, maximum, min_support = np.inf, 0.0, np.inf
    for action, probability in weights.policy[step].action_probabilities.items():
        is_needed = is_reached & (probability > 0)
        if propensities.by_action is None:
            is_needed, values = is_needed & (actions == action), propensities.taken
        else:
            values = propensities.by_action.get(action, np.zeros(len(actions)))
        if is_needed.any():
            rows = ALL_ROWS if is_needed.all() else np.flatnonzero(is_needed)
            needed = values[rows]
            minimum = min(minimum, float(needed.min()))
            maximum = max(maximum, float(needed.max()))
            ratios = needed / take_rows(probability, rows)
            min_support = min(min_support, float(ratios.min()))
    if minimum > maximum:
        minimum, maximum = propensities.taken.min(), propensities.taken.max()
    return float(minimum), float(maximum), min_support


def _check_overlap(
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


def _has_observed_after_intervention(policy: EvaluatedPolicy, weights: Weights) -> bool:
    """Return whether a follower has an `observed()` choice after one that was set."""
    fits = weights.fits
    if fits.data.n_decision_steps == 1:
        return False
    was_set = np.zeros(fits.n_episodes, dtype=bool)
    for t, step in enumerate(policy):
        rows, observed = fits.steps[t].rows, step.observed_probability
        has_choice = (weights.before[t] > 0) & fits.has_alternative[t]
        if np.any(was_set[rows] & has_choice & (observed > 0)):
            return True
        was_set[rows] |= has_choice & (observed < 1)
    return False


@dataclass(frozen=True)
class _ControlVariate:
    """A sum of mean 0, with its variance, largest term and total weight."""

    total: float = 0.0
    variance: float = 0.0
    largest: float = 0.0
    weight: float = 0.0

    def __add__(self, other: _ControlVariate) -> _ControlVariate:
        return _ControlVariate(
            self.total + other.total,
            self.variance + other.variance,
            max(self.largest, other.largest),
            self.weight + other.weight,
        )

    def is_significant(self, test_count: int) -> bool:
        """Apply Bernstein's inequality, which holds however skewed the terms are."""
        rate = _FALSE_ALARM_RATE / (2 * test_count)
        margin = compute_bernstein_margin(self.variance, self.largest, rate)
        return abs(self.total) > margin


def _check_weights(
    name: Hashable,
    weights: TargetWeights,
    outcome: Outcome,
    estimators: Sequence[Estimator],
) -> Iterator[Finding]:
    fits, mean_finding = weights.fits, _check_mean_ratios(name, weights)
    if mean_finding:
        yield mean_finding
    if any(e.uses_outcome_model for e in estimators) and not fits.extrapolate:
        yield from _check_control_variates(name, weights, outcome)
    # A wrong propensity model explains a deficit, and the outcome model corrects it.
    if mean_finding and mean_finding.code == "mean_weight":
        return
    # The limits of a weighting estimator allow for a deficit.
    if not estimators or any(
        e.uses_propensities and not e.is_weighting for e in estimators
    ):
        deficit = measure_weight_deficit(fits, outcome, weights.marked)
        if deficit > _MIN_RELATIVE_ERROR:
            yield build_finding("absent_weight", name=name, fraction=deficit)


def _check_mean_ratios(name: Hashable, weights: TargetWeights) -> Finding | None:
    """Test that ρ averages 1 at each step, and over all steps together."""
    by_step = {
        t: _sum_control_variate(weights, t, followers, {})
        for t, followers in weights.iterate_followers()
    }
    tests = [([t], test) for t, test in by_step.items()]
    tests.append((list(by_step), sum(by_step.values(), _ControlVariate())))
    for steps, test in tests:
        mean = 1 + test.total / (test.weight or 1)
        relative_error = abs(np.log(max(mean, 1e-9))) * len(steps)
        if relative_error > _MIN_RELATIVE_ERROR and test.is_significant(len(tests)):
            is_logged = steps[0] in weights.fits.data.logged_propensities
            code = "mean_logged_weight" if is_logged else "mean_weight"
            return build_finding(code, name=name, steps=steps, mean=mean)
    return None


def _check_control_variates(
    name: Hashable, weights: TargetWeights, outcome: Outcome
) -> Iterator[Finding]:
    """Test the outcome formula's control variate where propensities are logged."""
    fits = weights.fits
    if not fits.data.logged_propensities:
        return
    # Out of fold, q is independent of the row's own action, so the mean is exactly 0.
    rng = make_generator(fits.seed, Stream.CONTROL_VARIATE)
    is_first = rng.random(fits.n_episodes) < 0.5
    linear = replace(outcome, is_binomial=False, is_auxiliary=True)
    for t, followers in weights.iterate_followers():
        if t not in fits.data.logged_propensities:
            continue
        marked = weights.marked[t]
        ratio = compute_logged_ratio(fits, marked, t)
        if compute_effective_size(followers * ratio) < MIN_ESS:
            continue
        probabilities = marked.action_probabilities
        predictions = _predict_out_of_fold(fits, linear, t, probabilities, is_first)
        mean = sum((p * predictions[a]) @ followers for a, p in probabilities.items())
        mean /= np.sum(sum(probabilities.values()) * followers)
        centered = {action: values - mean for action, values in predictions.items()}
        test = _sum_control_variate(weights, t, followers, centered)
        rounding = 1e-9 * linear.get_return_to_go(t).scale.item() * test.weight
        if abs(z := test.total / (np.sqrt(test.variance) + rounding)) > _MAX_Z:
            yield build_finding("control_variate", name=name, step=t + 1, z=z)


def _predict_out_of_fold(
    fits: NuisanceFits,
    outcome: Outcome,
    step: int,
    probabilities: Mapping[int, Probability],
    is_first: BoolArray,
) -> dict[int, FloatArray]:
    """Return by action the return to go, as predicted from the other half."""
    target = outcome.get_return_to_go(step).values
    folds = [FoldContext(fits, is_first), FoldContext(fits, ~is_first)]
    first, second = (
        FormulaRegression(fold, step, outcome, target, stage=Stage.BEFORE_OUTCOME)
        for fold in folds
    )
    fit_in_batches((first, second), probabilities)
    rows, mask = folds[0].get_all_rows(step), is_first[fits.steps[step].rows]
    return {
        a: np.where(mask, second.predict(a, rows)[0], first.predict(a, rows)[0])
        for a in probabilities
    }


def _sum_control_variate(
    weights: TargetWeights,
    step: int,
    followers: FloatArray,
    predictions: Mapping[int, FloatArray],
) -> _ControlVariate:
    """Sum ρ·q − Σ π̄ q over `followers`. Where `predictions` has no q, it is 1."""
    fits, probabilities = weights.fits, weights.marked[step].action_probabilities
    parts = {a: p * predictions.get(a, 1.0) for a, p in probabilities.items()}
    expected, second_moment = sum(parts.values()), np.zeros(len(followers))
    for action, part in parts.items():
        propensity = get_propensity_ceiling(fits, step, action)
        second_moment += part**2 / np.maximum(propensity, 1e-30)
    observed = select_taken(fits, step, parts) / fits.propensities[step].taken
    rows = fits.steps[step].rows
    terms = sum_by_cluster(fits, followers * (observed - expected), rows)
    # The propensities give only a lower bound if other actions' are not logged, and
    # they ignore clusters, so the observed variance serves where it is larger.
    implied = float(followers**2 @ np.maximum(second_moment - expected**2, 0))
    total = float(terms.sum())
    return _ControlVariate(
        total,
        variance=max(implied, float(terms @ terms)),
        largest=float(terms.max() if total > 0 else -terms.min()),
        weight=float(np.sum(sum(probabilities.values()) * followers)),
    )


def _take_worse_support(first: StepOverlap, second: StepOverlap) -> StepOverlap:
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


def _diagnose_pooled(
    name: Hashable,
    target: TargetWeights,
    outcome: Outcome,
    overlaps: Sequence[StepOverlap],
) -> tuple[list[StepOverlap], list[Finding]]:
    """Return `overlaps` with the weights of a pooled outcome model, and its findings.

    The regression estimate is then a weighted sum of the rewards of all transitions.
    Its weights balance states and actions, not whole histories, so they do not grow
    with the horizon.
    """
    fits, policy = target.fits, target.policy
    fold, transitions = FoldContext(fits), fits.transitions
    if fits.data.has_outcome_estimator:  # the formula's linear fit stands in for it
        outcome = replace(outcome, is_auxiliary=True)
    adjoint, results, scores = PooledAdjoint(fold, outcome, policy, 1), [], []
    # The weight of the episodes that have only had observed() decisions so far.
    shares = fits.weights / fits.weights.sum()
    unchanged = shares.copy()
    for t, step in enumerate(fits.steps):
        step_rows, reach = transitions.get_step_rows(t), unchanged[step.rows]
        terms = {
            a: (reach * p)[None] for a, p in policy[t].action_probabilities.items()
        }
        unsupported, unsampled = _measure_pooled_support(
            fold, policy, t, adjoint, reach
        )
        deficit = 0.0 if has_pooled_table(fits) else overlaps[t].deficit
        adjoint.add_adjoints(terms)
        (weights,), residuals = adjoint.advance_step()
        scores.append(
            _compute_z_score(fold, t, weights[step_rows], residuals[step_rows])
        )
        unchanged[step.rows] *= policy[t].observed_probability
        by_episode = np.bincount(transitions.episodes, weights) + unchanged
        # The episodes that have ended count too, as they do in importance weights.
        by_episode += (1 - by_episode.sum()) * shares
        results.append(
            replace(
                overlaps[t],
                followers=int(np.count_nonzero(by_episode)),
                ess=compute_effective_size(np.abs(by_episode)),
                mean_weight=1.0,
                max_weight=float((by_episode / shares).max()) * target.member_share,
                unsupported=min(unsupported + deficit, 1.0),
                unsampled=unsampled,
                deficit=deficit,
                clipped=0,
            )
        )
    # The last step has a fit of its step_rows.
    tested = np.array([z for z in scores[:-1] if z is not None])
    p_value = scipy.special.chdtrc(len(tested), tested @ tested) if len(tested) else 1
    findings = []
    if p_value < _STATIONARITY_P_VALUE:
        findings.append(build_finding("nonstationary", name=name, p_value=p_value))
    if not transitions.is_cut_off and (fraction := weights.sum()) > _MAX_UNFINISHED:
        values = {"name": name, "fraction": min(fraction, 1), "step": len(fits.steps)}
        findings.append(build_finding("unfinished_episodes", **values))
    return results, findings


def _measure_pooled_support(
    fold: FoldContext,
    policy: EvaluatedPolicy,
    step: int,
    adjoint: PooledAdjoint,
    reach: FloatArray,
) -> tuple[float, float]:
    """Return `StepOverlap.unsupported` and `unsampled`, under the pooled weights."""
    fits, transitions = fold.fits, fold.fits.transitions
    step_rows = transitions.get_step_rows(step)
    undiscounted = adjoint.arrivals.clip(0) / (transitions.discount**step or 1)
    arrivals = undiscounted[0, :-1]
    decisions = [
        (step_rows, reach, a, p) for a, p in policy[step].action_probabilities.items()
    ]
    if arrivals.any():
        rule = get_rule(fold, policy[step])
        (merged,) = rule.merge_rows(undiscounted)
        decisions += [(rows, merged[rows], a, p) for a, (rows, p) in rule.parts.items()]
    states, totals = transitions.states, np.zeros(2)
    counts = (
        np.full(len(arrivals), np.inf)
        if states is None
        else np.bincount(states)[states]
    )
    for rows, weights, action, probability in decisions:
        masses = weights * probability * ~fold.find_pooled_estimable(step, action, rows)
        if masses.any():
            # An empty cell of a small state is no evidence against positivity.
            share = np.minimum(probability, fits.action_shares.get(action, 1.0))
            is_unsampled = share * counts[rows] <= MIN_EXPECTED_COUNT
            totals += masses.sum(), masses @ is_unsampled
    # Without their negative part, the weights can sum to more than 1.
    running = reach.sum() + arrivals.sum()
    missing, unsampled = totals / max(running, 1)
    # What the propensities rule out is known at the step's own decisions only.
    weights = reach + arrivals[step_rows]
    excluded = 0.0
    for action, probability in policy[step].action_probabilities.items():
        is_excluded = find_excluded_when_pooled(fits, step, action, probability)
        excluded += weights @ (probability * is_excluded)
    missing += min(running, 1) * excluded / (weights.sum() or 1)
    return float(missing), float(unsampled)


def _compute_z_score(
    fold: FoldContext, step: int, weights: FloatArray, residuals: FloatArray
) -> float | None:
    """Test that the pooled fit is unbiased at the step's own decisions."""
    rows = fold.fits.steps[step].rows
    terms = sum_by_cluster(fold.fits, weights * residuals, rows)
    if compute_effective_size(np.abs(terms)) < MIN_ESS:
        return None
    return float(terms.sum() / np.linalg.norm(terms))

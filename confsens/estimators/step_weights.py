"""The cumulative importance weights of each step, and sums of terms weighted by them.

The cumulative importance weights of each step, and sums of terms weighted by them.

An episode that has ended keeps its last weight. So does the probability of an
unsupported decision, whose return to go is imputed at that step.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from math import prod

import numpy as np

from confsens.arrays import FloatArray, divide_or_zero, sum_by_group, take_rows
from confsens.data.episodes import EpisodeData, EvaluatedPolicy
from confsens.data.outcome import Outcome
from confsens.estimators.base import ScoringTask
from confsens.estimators.scores import Scores
from confsens.estimators.support import sum_unsupported
from confsens.estimators.weights import (
    compute_importance_ratio,
    get_censoring_weights,
    list_stage_weights,
)
from confsens.models.fits import NuisanceFits
from confsens.models.propensity_influence import PropensityGradient


def has_formula_propensities(data: EpisodeData) -> bool:
    """Return whether every propensity and censoring model is logged or a formula."""
    return all(
        m.estimator is None for m in (*data.propensity_designs, *data.censoring_designs)
    )


def weight_returns(
    task: ScoringTask, policy: EvaluatedPolicy, values: FloatArray, steps: Iterable[int]
) -> FloatArray:
    """Multiply (1 or rows, episodes) `values` by the ratios of `steps`, last first."""
    for t in sorted(steps, reverse=True):
        weighted = weight_censoring(task, policy, t, values)
        weighted *= compute_importance_ratio(task.fits, policy, t)
        values = finish_step(task, policy, t, values, weighted)
    return values


def weight_censoring(
    task: ScoringTask, policy: EvaluatedPolicy, step: int, values: FloatArray
) -> FloatArray:
    """Return `values` on the step's rows, times the censoring weights."""
    rows = task.fits.steps[step].rows
    weighted = take_rows(values, rows) * get_censoring_weights(task.fits, policy, step)
    if (is_unobservable := policy[step].is_unobservable) is None:
        return weighted
    return weighted + is_unobservable * _impute_returns(task, step)


def finish_step(
    task: ScoringTask,
    policy: EvaluatedPolicy,
    step: int,
    values: FloatArray,
    weighted: FloatArray,
) -> FloatArray:
    """Set the step's rows of `values` to `weighted` plus unsupported returns."""
    if policy[step].unsupported_probabilities:
        weighted = weighted + policy[step].unsupported_probability * _impute_returns(
            task, step
        )
    if weighted.shape[1] == values.shape[1]:
        return weighted
    values = np.array(np.broadcast_to(values, (len(weighted), values.shape[1])))
    values[:, task.fits.steps[step].rows] = weighted
    return values


def compute_total_weights(
    fits: NuisanceFits, policy: EvaluatedPolicy, n_steps: int
) -> FloatArray:
    """Return the weights of the first `n_steps`, with the unsupported probability."""
    weights = np.ones(fits.n_episodes)
    for t in reversed(range(n_steps)):
        rows, step = fits.steps[t].rows, policy[t]
        later = weights[rows] * get_censoring_weights(fits, policy, t)
        later += 0.0 if step.is_unobservable is None else step.is_unobservable
        weights[rows] = (
            later * compute_importance_ratio(fits, policy, t)
            + step.unsupported_probability
        )
    return weights


def add_weight_gradient(
    gradient: PropensityGradient,
    fits: NuisanceFits,
    policy: EvaluatedPolicy,
    terms: FloatArray,
    steps: Iterable[int],
) -> None:
    """Add the gradient of (batch, episodes) `terms` that are proportional to ∏ρ."""
    for t in steps:
        step_terms = take_rows(terms, fits.steps[t].rows)
        add_step_gradient(gradient, fits, policy, t, step_terms)


def add_step_gradient(
    gradient: PropensityGradient,
    fits: NuisanceFits,
    policy: EvaluatedPolicy,
    step: int,
    terms: FloatArray,
) -> None:
    """Add the gradient of (batch, step rows) `terms`, proportional to the step's ρ."""
    if policy[step].action_probabilities:
        # The `observed()` part of ρ does not depend on the propensity.
        elasticity: FloatArray | float = 1.0
        if np.any(observed := policy[step].observed_probability):
            ratio = compute_importance_ratio(fits, policy, step)
            elasticity = 1 - divide_or_zero(observed, ratio)
        is_free = np.equal(policy[step].action_scale, 1)
        gradient.taken[step] = -terms * (elasticity * is_free)
    for stage in fits.stage_weights.get(step, ()):
        is_free = np.equal(policy[step].censoring_scale, 1)
        gradient.censoring[step, stage] = -terms * is_free


def compute_weighting_correction(
    task: ScoringTask,
    policy: EvaluatedPolicy,
    terms: FloatArray,
    elasticities: Mapping[int, FloatArray] | None = None,
) -> FloatArray:
    """Return the influence of the fitted propensities on the sums of `terms`.

    `elasticities` are those of the terms in 1 / propensity, at steps where it is not 1.
    """
    gradient = PropensityGradient()
    add_weight_gradient(gradient, task.fits, policy, terms, range(len(policy)))
    for t in gradient.taken.keys() & (elasticities := elasticities or {}).keys():
        gradient.taken[t] = gradient.taken[t] * elasticities[t]
    return task.folds.propensity_influence.compute_influence(gradient, len(terms))


def impute_returns_to_go(task: ScoringTask, step: int) -> FloatArray:
    """Return the mean, lowest or highest return to go, for each row of the grid."""
    outcome, signs = task.outcome, task.grid.row_signs[:, None]
    center = outcome.get_return_to_go(step).center
    return np.where(signs == 0, center, outcome.get_extreme_returns(step, signs))


def _impute_returns(task: ScoringTask, step: int) -> FloatArray:
    """Return the rewards so far plus the mean, lowest or highest return to go."""
    returns = task.outcome.returns[task.fits.steps[step].rows]
    accrued = returns - task.outcome.get_return_to_go(step).values
    return accrued + impute_returns_to_go(task, step)


# Only guards a division by 0: a unit with all of a step's weight has a residual of 0.
_MIN_REMAINING_SHARE = 1e-6


@dataclass(frozen=True, eq=False)
class StepWeights:
    """One step's weights, including those of censoring.

    Attributes
    ----------
    before, after : (episodes,) arrays
        The cumulative weights before and after the step.
    unsupported : (step rows,) array
        The weight of the step's unsupported decisions.
    total : (episodes,) array
        `after` plus the unsupported weights so far. Its expectation is 1.
    """

    step: int
    before: FloatArray
    after: FloatArray
    unsupported: FloatArray
    total: FloatArray


# A step's weights, and its (1 or rows, episodes) term, already multiplied by them.
type WeightedTerm = tuple[StepWeights, FloatArray]


def iterate_step_weights(
    fits: NuisanceFits, outcome: Outcome, policy: EvaluatedPolicy
) -> Iterator[StepWeights]:
    """Yield the weights of each step of `policy`."""
    before, unsupported_total = np.ones(fits.n_episodes), np.zeros(fits.n_episodes)
    for t, step in enumerate(policy):
        rows, ratio = fits.steps[t].rows, compute_importance_ratio(fits, policy, t)
        stages = list_stage_weights(fits, outcome, policy, t)
        after = before.copy()
        after[rows] *= prod((weights for _, weights in stages), start=ratio)
        unsupported = before[rows] * sum_unsupported(step, ratio * bool(stages))
        unsupported_total[rows] += unsupported
        yield StepWeights(t, before, after, unsupported, after + unsupported_total)
        before = after


def sum_terms(
    task: ScoringTask, policy: EvaluatedPolicy, terms: Iterable[WeightedTerm]
) -> Scores:
    """Return the scores of the sum over steps of each term's mean."""
    values = np.zeros((task.grid.n_rows, task.fits.n_episodes))
    gradient = _CumulativeGradient(task, policy)
    for weights, term in terms:
        values += term
        if task.multipliers is not None:
            gradient.add_step(weights.step, task.multipliers[:, None] * term)
    if task.multipliers is None:
        return Scores(values)
    return Scores(values, nuisance_correction=gradient.compute_influence())


def sum_normalized_terms(
    task: ScoringTask,
    policy: EvaluatedPolicy,
    terms: Iterable[WeightedTerm],
    *,
    differentiate_terms: bool = True,
    differentiate_normalizers: bool = True,
) -> Scores:
    """Return the scores of the sum over steps of mean(term) / mean(total weight).

    The scores linearise each ratio, and the correction turns them into the jackknife's
    influence values. A step whose weights are all 0 contributes 0. The two flags select
    the parts of the ratios through which the fitted propensities have influence.
    """
    fits, multipliers = task.fits, task.multipliers
    shares = fits.weights / fits.weights.sum()
    values = np.zeros((task.grid.n_rows, fits.n_episodes))
    correction = np.zeros(
        (0 if multipliers is None else len(multipliers), *values.shape)
    )
    gradient = _CumulativeGradient(task, policy)
    # The standard error divides each unit's influence by this, as for a plain mean.
    remaining_share = _compute_remaining_shares(fits, shares)
    for weights, term in terms:
        scale = divide_or_zero(1.0, weights.total @ shares)
        normalized_weights, normalized_term = weights.total * scale, term * scale
        mean = (normalized_term @ shares)[:, None]
        deviations = normalized_term - mean * normalized_weights
        values += mean + deviations
        if multipliers is None:
            continue
        # For a subgroup or a coefficient, the errors of `mean` and `scale` count too.
        mean_slopes = (multipliers @ (1 - normalized_weights))[:, None, None] * shares
        scale_slopes = (multipliers @ deviations.T)[..., None] * shares
        direct = multipliers[:, None] * deviations
        derivatives = (
            direct + mean_slopes * deviations - scale_slopes * normalized_weights
        )
        inflation = remaining_share / _compute_remaining_shares(
            fits, shares * normalized_weights
        )
        correction += (derivatives + scale_slopes) * inflation - direct
        numerator = multipliers[:, None] * normalized_term
        gradient.add_step(
            weights.step,
            differentiate_terms * numerator
            + differentiate_normalizers * (derivatives - numerator),
        )
    if multipliers is None:
        return Scores(values)
    return Scores(values, nuisance_correction=correction + gradient.compute_influence())


def _compute_remaining_shares(fits: NuisanceFits, shares: FloatArray) -> FloatArray:
    """Return 1 minus the sum of `shares` in each episode's cluster, or the episode."""
    if (clusters := fits.data.clusters) is not None:
        shares = sum_by_group(shares[None], clusters)[0][clusters]
    return np.maximum(1 - shares, _MIN_REMAINING_SHARE)


class _CumulativeGradient:
    """Accumulates derivatives in the log cumulative weights, from the first step on.

    A step's ratio is a factor of its own weight and of all later ones. That suffix sum
    is the total minus a prefix sum, so memory is linear in the number of decisions.
    """

    def __init__(self, task: ScoringTask, policy: EvaluatedPolicy) -> None:
        self._task, self._policy = task, policy
        term_count = 0 if task.multipliers is None else len(task.multipliers)
        self._shape = (term_count, task.grid.n_rows, task.fits.n_episodes)
        self._total = np.zeros(self._shape)
        self._prefix_sums: dict[int, FloatArray] = {}

    def add_step(self, step: int, derivatives: FloatArray) -> None:
        """Add (terms, 1 or rows, episodes) `derivatives` in the step's log weights."""
        rows = self._task.fits.steps[step].rows
        self._prefix_sums[step] = take_rows(self._total, rows).copy()
        self._total += derivatives

    def compute_influence(self) -> FloatArray:
        """Return the (terms, rows, episodes) influence of the fitted propensities."""
        task, gradient = self._task, PropensityGradient()
        batch = self._shape[0] * self._shape[1]
        for t, prefix_sum in self._prefix_sums.items():
            suffix_sum = take_rows(self._total, task.fits.steps[t].rows) - prefix_sum
            add_step_gradient(
                gradient, task.fits, self._policy, t, suffix_sum.reshape(batch, -1)
            )
        # The censoring after a horizon's last outcome is not part of the weights.
        gradient.censoring = {
            (t, stage): derivatives
            for (t, stage), derivatives in gradient.censoring.items()
            if stage in task.outcome.data.steps[t].censoring
        }
        influence = task.folds.propensity_influence.compute_influence(gradient, batch)
        return influence.reshape(self._shape)

"""The cumulative importance weights of each step, and sums of terms weighted by them.

An episode that has ended keeps its last weight. So does the probability of an
unsupported decision, whose return to go is imputed at that step.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from math import prod

import numpy as np

from confsens.arrays import FloatArray, divide_or_zero, sum_by_group, take_rows
from confsens.data.outcome import Outcome
from confsens.data.step_policy import EvaluatedPolicy
from confsens.estimators.base import ScoringTask
from confsens.estimators.scores import Scores
from confsens.estimators.support import sum_unsupported
from confsens.estimators.weighting import add_step_gradient
from confsens.estimators.weights import compute_importance_ratio, list_stage_weights
from confsens.nuisance.fits import NuisanceFits
from confsens.nuisance.propensity_influence import PropensityGradient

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

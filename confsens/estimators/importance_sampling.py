"""The estimators that only weight: `ipw`, `wis`, `pdis` and `wpdis`.

Each is a sum of the means of weighted terms. "ipw" and "wis" have one term, the return
times the final weight, and "pdis" and "wpdis" have one for each step's reward. "wis"
and "wpdis" divide each mean by that of its weights.

The return to go of an unsupported decision is imputed, with the weight at that step.
"""

from abc import abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from confsens.arrays import FloatArray, divide_or_zero, sum_by_group, take_rows
from confsens.data.episodes import EpisodeData
from confsens.errors import OverlapError
from confsens.estimators.base import Estimator, ScoringTask
from confsens.estimators.horizons import get_horizon_time
from confsens.estimators.scores import Scores
from confsens.estimators.survival import iterate_product_limits
from confsens.estimators.weights import StepWeights, Weights, require_followers
from confsens.models.fits import NuisanceFits
from confsens.models.propensity_influence import PropensityGradient

# Only guards a division by 0: a unit with all of a step's weight has a residual of 0.
_MIN_REMAINING_SHARE = 1e-6

# A step's weights, and its (1 or rows, episodes) term, already multiplied by them.
type WeightedTerm = tuple[StepWeights, FloatArray]


class WeightingEstimator(Estimator):
    """Scores each policy from its importance weights alone."""

    uses_outcome_model = False
    supports_durations = True

    def compute_scores(self, task: ScoringTask) -> list[Scores]:
        return [
            self.score_policy(task, Weights(task.fits, policy, task.outcome))
            for policy in task.policies
        ]

    @abstractmethod
    def score_policy(self, task: ScoringTask, weights: Weights) -> Scores:
        """Return the scores of `weights.policy`."""

    def has_influence_function(self, data: EpisodeData) -> bool:
        return has_known_weight_influence(data)


class NormalizedEstimator(WeightingEstimator):
    """A ratio of weighted means. For an event, each time's hazard can be that ratio."""

    @abstractmethod
    def uses_product_limit(self, data: EpisodeData) -> bool:
        """Return whether the estimate on `data` is the weighted product-limit one."""

    def has_influence_function(self, data: EpisodeData) -> bool:
        """A product limit includes the influence of the models of entry."""
        return has_formula_propensities(data)

    def compute_scores(self, task: ScoringTask) -> list[Scores]:
        if not self.uses_product_limit(task.fits.data):
            return super().compute_scores(task)
        return next(self.iterate_scores(task, [get_horizon_time(task.outcome)]))

    def iterate_scores(
        self, task: ScoringTask, horizons: Sequence[float]
    ) -> Iterator[list[Scores]]:
        if not self.uses_product_limit(task.fits.data):
            return super().iterate_scores(task, horizons)
        curves = [iterate_product_limits(task, p, horizons) for p in task.policies]
        return map(list, zip(*curves, strict=True))


class InverseProbabilityWeighting(WeightingEstimator):
    """The mean of Y ∏ρ."""

    name = "ipw"
    is_range_preserving = False

    def score_policy(self, task: ScoringTask, weights: Weights) -> Scores:
        return sum_terms(task, weights, [_weight_trajectories(task, weights)])


class WeightedImportanceSampling(NormalizedEstimator):
    """The mean of Y ∏ρ over the mean of ∏ρ. The scores linearise that ratio."""

    name = "wis"

    def uses_product_limit(self, data: EpisodeData) -> bool:
        return data.follow_up is not None

    def score_policy(self, task: ScoringTask, weights: Weights) -> Scores:
        terms = [_weight_trajectories(task, weights)]
        return sum_normalized_terms(task, weights, terms, use_jackknife=False)


class PerDecisionImportanceSampling(WeightingEstimator):
    """The sum over steps of the mean reward times the product of ρ up to that step."""

    name = "pdis"
    is_range_preserving = False

    def score_policy(self, task: ScoringTask, weights: Weights) -> Scores:
        return sum_terms(task, weights, _weight_rewards(task, weights))


class WeightedPerDecisionImportanceSampling(NormalizedEstimator):
    """The sum over steps of the weighted mean reward, with the weights of "pdis".

    With one decision it equals "wis", and so it does for `Surv`.
    """

    name = "wpdis"
    is_normalized_by_step = True

    def uses_product_limit(self, data: EpisodeData) -> bool:
        return data.has_durations

    def score_policy(self, task: ScoringTask, weights: Weights) -> Scores:
        return sum_normalized_terms(task, weights, _weight_rewards(task, weights))


def has_formula_propensities(data: EpisodeData) -> bool:
    """Return whether every propensity and censoring model is logged or a formula."""
    hazards = data.follow_up.censoring_designs.values() if data.follow_up else ()
    models = (*data.propensity_designs, *data.censoring_designs, *hazards)
    return all(model.estimator is None for model in models)


def has_known_weight_influence(data: EpisodeData) -> bool:
    """Return whether a mean of weighted returns has its weights' influence values."""
    return has_formula_propensities(data) and not data.has_late_entry


def _weight_trajectories(task: ScoringTask, weights: Weights) -> WeightedTerm:
    """Return the weighted returns, as the term of the last step."""
    require_followers(weights.final)
    values = weight_returns(task, weights, compute_returns(task), weights.steps)
    return compute_last_step(weights), values


def _weight_rewards(task: ScoringTask, weights: Weights) -> Iterator[WeightedTerm]:
    """Yield each step's weighted rewards, plus the imputed unsupported returns."""
    for step in weights.iterate_steps():
        t = step.step
        if not step.after.any():
            raise OverlapError(
                f"No episode follows the policy through step {t + 1}, so the importance"
                " weights of the rewards from that step on are all 0. Evaluate a policy"
                " closer to the observed one, or use estimator='wdr', which relies on"
                " the outcome model for those steps."
            )
        (rewards,) = task.outcome.rewards[t] * task.outcome.horizon_weights
        has_unsupported = weights.policy[t].has_unsupported
        term = np.zeros((task.grid.n_rows if has_unsupported else 1, len(step.after)))
        term[:, : len(rewards)] = rewards * step.after[: len(rewards)]
        if has_unsupported:
            imputed = _impute_returns_to_go(task, t)
            term[:, task.fits.steps[t].rows] += weights.unsupported[t] * imputed
        yield step, term


def compute_last_step(weights: Weights) -> StepWeights:
    return deque(weights.iterate_steps(), maxlen=1).pop()


def compute_returns(task: ScoringTask) -> FloatArray:
    """Return the (1, episodes) returns; with `Surv`, times their censoring weights."""
    return task.outcome.returns[None] * task.outcome.horizon_weights


def weight_returns(
    task: ScoringTask, weights: Weights, values: FloatArray, steps: range
) -> FloatArray:
    """Multiply (1 or rows, episodes) `values` by the weights of `steps`, last first."""
    for t in reversed(steps):
        weighted = weight_censoring(task, weights, t, values) * weights.ratios[t]
        values = replace_step_values(task, weights, t, values, weighted)
    return values


def weight_censoring(
    task: ScoringTask, weights: Weights, step: int, values: FloatArray
) -> FloatArray:
    """Return `values` on the step's rows, times the censoring weights."""
    weighted = take_rows(values, task.fits.steps[step].rows) * weights.censoring[step]
    if (is_unobservable := weights.policy[step].is_unobservable) is None:
        return weighted
    return weighted + is_unobservable * _impute_returns(task, step)


def replace_step_values(
    task: ScoringTask,
    weights: Weights,
    step: int,
    values: FloatArray,
    weighted: FloatArray,
) -> FloatArray:
    """Return `values`, with `weighted` plus unsupported returns on the step's rows."""
    if (policy := weights.policy[step]).unsupported_probabilities:
        imputed = _impute_returns(task, step)
        weighted = weighted + policy.unsupported_probability * imputed
    if weighted.shape[1] == values.shape[1]:
        return weighted
    values = np.array(np.broadcast_to(values, (len(weighted), values.shape[1])))
    values[:, task.fits.steps[step].rows] = weighted
    return values


def _impute_returns_to_go(task: ScoringTask, step: int) -> FloatArray:
    """Return the mean, lowest or highest return to go, for each row of the grid."""
    outcome, signs = task.outcome, task.grid.row_signs[:, None]
    center = outcome.get_return_to_go(step).center
    return np.where(signs == 0, center, outcome.get_extreme_returns(step, signs))


def _impute_returns(task: ScoringTask, step: int) -> FloatArray:
    """Return the rewards so far plus the mean, lowest or highest return to go."""
    returns = task.outcome.returns[task.fits.steps[step].rows]
    accrued = returns - task.outcome.get_return_to_go(step).values
    return accrued + _impute_returns_to_go(task, step)


def sum_terms(
    task: ScoringTask,
    weights: Weights,
    terms: Iterable[WeightedTerm],
    elasticities: Mapping[int, FloatArray] | None = None,
) -> Scores:
    """Return the scores of the sum over steps of each term's mean.

    `elasticities` are those of the terms in 1 / propensity, at steps where it is not 1.
    """
    total, gradient = np.zeros((1, 1)), _CumulativeGradient(task, weights)
    for step, term in terms:
        total = total + term
        if task.multipliers is not None:
            gradient.add_step(step.step, task.multipliers[:, None] * term)
    values = np.broadcast_to(total, (task.grid.n_rows, task.fits.n_episodes))
    if task.multipliers is None:
        return Scores(values)
    return Scores(values, nuisance_correction=gradient.compute_influence(elasticities))


def sum_normalized_terms(
    task: ScoringTask,
    weights: Weights,
    terms: Iterable[WeightedTerm],
    *,
    use_jackknife: bool = True,
    differentiate_terms: bool = True,
    differentiate_normalizers: bool = True,
) -> Scores:
    """Return the scores of the sum over steps of mean(term) / mean(total weight).

    The scores linearise each ratio, and with `use_jackknife` the correction turns them
    into the jackknife's influence values. A step whose weights are all 0 contributes 0.
    The other two flags select the parts of the ratios through which the fitted
    propensities have influence.
    """
    fits, multipliers = task.fits, task.multipliers
    shares = fits.weights / fits.weights.sum()
    values, correction = np.zeros((task.grid.n_rows, fits.n_episodes)), np.zeros(1)
    gradient = _CumulativeGradient(task, weights)
    # The standard error divides each unit's influence by this, as for a plain mean.
    remaining_shares = _compute_remaining_shares(fits, shares)
    for step, term in terms:
        scale = divide_or_zero(1.0, step.total @ shares)
        normalized_weights, normalized_term = step.total * scale, term * scale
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
        influence = derivatives + scale_slopes
        if use_jackknife:
            weighted_shares = shares * normalized_weights
            influence *= remaining_shares
            influence /= _compute_remaining_shares(fits, weighted_shares)
        correction = correction + influence - direct
        numerator = multipliers[:, None] * normalized_term
        gradient.add_step(
            step.step,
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

    def __init__(self, task: ScoringTask, weights: Weights) -> None:
        self._task, self._weights = task, weights
        self._total = np.zeros((1, 1, task.fits.n_episodes))
        self._prefix_sums: list[FloatArray] = []

    def add_step(self, step: int, derivatives: FloatArray) -> None:
        """Add (terms, 1 or rows, episodes) `derivatives` in the step's log weights."""
        for each in self._task.fits.steps[len(self._prefix_sums) : step + 1]:
            self._prefix_sums.append(take_rows(self._total, each.rows).copy())
        self._total = self._total + derivatives

    def compute_influence(
        self, elasticities: Mapping[int, FloatArray] | None = None
    ) -> FloatArray:
        """Return the (terms, 1 or rows, episodes) influence of the propensity fits."""
        task, gradient = self._task, PropensityGradient()
        term_count, row_count, _ = self._total.shape
        batch = term_count * row_count
        for t, prefix_sum in enumerate(self._prefix_sums):
            suffix_sum = take_rows(self._total, task.fits.steps[t].rows) - prefix_sum
            self._weights.add_gradient(gradient, t, suffix_sum.reshape(batch, -1))
            if elasticities and t in elasticities and t in gradient.taken:
                gradient.taken[t] *= np.tile(elasticities[t], (term_count, 1))
        influence = task.folds.propensity_influence.compute_influence(gradient, batch)
        return influence.reshape(self._total.shape)

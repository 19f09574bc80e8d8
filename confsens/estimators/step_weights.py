"""Superseded by `Weights` and `importance_sampling`."""

from collections.abc import Iterable, Iterator

from confsens.data.episodes import EvaluatedPolicy
from confsens.data.outcome import Outcome
from confsens.estimators import importance_sampling
from confsens.estimators.base import ScoringTask
from confsens.estimators.importance_sampling import WeightedTerm
from confsens.estimators.scores import Scores
from confsens.estimators.weights import StepWeights, Weights
from confsens.models.fits import NuisanceFits


def iterate_step_weights(
    fits: NuisanceFits, outcome: Outcome, policy: EvaluatedPolicy
) -> Iterator[StepWeights]:
    return Weights(fits, policy, outcome).iterate_steps()


def sum_normalized_terms(
    task: ScoringTask,
    policy: EvaluatedPolicy,
    terms: Iterable[WeightedTerm],
    **flags: bool,
) -> Scores:
    weights = Weights(task.fits, policy, task.outcome)
    return importance_sampling.sum_normalized_terms(task, weights, terms, **flags)

"""Per-decision importance sampling, plain and self-normalised (Precup et al. 2000)."""

from collections.abc import Iterator

import numpy as np

from confsens.data.episodes import EpisodeData
from confsens.data.step_policy import EvaluatedPolicy
from confsens.errors import OverlapError
from confsens.estimators import step_weights, weighting
from confsens.estimators.base import Estimator, ScoringTask
from confsens.estimators.scores import Scores


class PerDecisionImportanceSampling(Estimator):
    """The sum over steps of the mean reward times the product of ρ up to that step."""

    name = "pdis"
    uses_outcome_model = False
    is_range_preserving = False

    def compute_scores(self, task: ScoringTask) -> list[Scores]:
        return [
            step_weights.sum_terms(task, policy, _weight_rewards(task, policy))
            for policy in task.policies
        ]

    def has_influence_function(self, data: EpisodeData) -> bool:
        return weighting.has_formula_propensities(data)


class WeightedPerDecisionImportanceSampling(Estimator):
    """The sum over steps of the weighted mean reward, with the weights of "pdis"."""

    name = "wpdis"
    uses_outcome_model = False
    is_normalized_by_step = True

    def compute_scores(self, task: ScoringTask) -> list[Scores]:
        return [
            step_weights.sum_normalized_terms(
                task, policy, _weight_rewards(task, policy)
            )
            for policy in task.policies
        ]

    def has_influence_function(self, data: EpisodeData) -> bool:
        return weighting.has_formula_propensities(data)


def _weight_rewards(
    task: ScoringTask, policy: EvaluatedPolicy
) -> Iterator[step_weights.WeightedTerm]:
    """Yield each step's weighted rewards, plus the imputed unsupported returns."""
    for weights in step_weights.iterate_step_weights(task.fits, task.outcome, policy):
        t = weights.step
        if not weights.after.any():
            raise OverlapError(
                f"No episode follows the policy through step {t + 1}, so the importance"
                " weights of the rewards from that step on are all 0. Evaluate a policy"
                " closer to the observed one, or use estimator='wdr', which relies on"
                " the outcome model for those steps."
            )
        (rewards,) = task.outcome.rewards[t]
        row_count = task.grid.n_rows if policy[t].has_unsupported else 1
        term = np.zeros((row_count, task.fits.n_episodes))
        term[:, : len(rewards)] = rewards * weights.after[: len(rewards)]
        if policy[t].has_unsupported:
            imputed = weighting.impute_returns_to_go(task, t)
            term[:, task.fits.steps[t].rows] += weights.unsupported * imputed
        yield weights, term

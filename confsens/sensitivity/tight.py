"""The default bound: the doubly robust estimator, with a model's worst cases."""

from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from confsens.arrays import FloatArray
from confsens.data.episodes import EvaluatedPolicy
from confsens.data.outcome import Outcome, place_final_rewards
from confsens.estimators.backward_pass import PassState
from confsens.estimators.base import ScoringTask
from confsens.estimators.cross_fitting import PassRequest
from confsens.estimators.outcome_based import DoublyRobust
from confsens.estimators.risk_scores import Risks
from confsens.estimators.scores import Scores
from confsens.estimators.weights import compute_tilted_ratio
from confsens.sensitivity.confounded_step import (
    find_confounded_actions,
    fit_binary_worst_cases,
    make_blocks,
    run_confounded_pass,
)
from confsens.sensitivity.model import Bound

# More slices narrow the bound of a model without a program, at two passes each.
_SLICE_COUNT = 16


@dataclass(frozen=True, eq=False)
class TightBound(Bound, DoublyRobust):
    """The backward pass, with the model's worst case at each confounded step."""

    name: str = "tight"

    def run_pass(self, request: PassRequest) -> list[PassState]:
        sensitivity, policy = self.sensitivity, request.policy
        steps = [
            t
            for t in sensitivity.steps
            if request.options.first_step <= t < len(policy)
            and find_confounded_actions(request.folds[0].fits, policy, t)
        ]
        if not steps or not request.grid.is_confounded:
            return request.run_steps()
        if request.outcome.is_binary:
            return run_confounded_pass(request, sensitivity, fit_binary_worst_cases)
        states = sensitivity.model.run_general_pass(request, sensitivity, steps)
        return states or self._run_sliced_pass(request)

    def is_stepwise(self, outcome: Outcome, first_step: int) -> bool:
        """Return whether a pass can start from the state of the next step's pass."""
        count = sum(t >= first_step for t in self.sensitivity.steps)
        return outcome.is_binary or count <= self.sensitivity.model.max_stepwise_steps

    def score_risks(
        self, task: ScoringTask, policy: EvaluatedPolicy, risks: Risks
    ) -> Scores:
        """Add the closed form for the event to the scores at Γ = 1."""
        scores = super().score_risks(task, policy, risks)
        fits = task.fits
        grid = task.grid
        if not self.sensitivity.steps or not grid.is_confounded:
            return scores
        strength = self.sensitivity.compute_strength(grid.gamma, 0)
        worst, best = 1.0 * (grid.sign < 0), 1.0 * (grid.sign > 0)
        taken_odds = compute_tilted_ratio(fits, policy, 0)
        for action, probability in find_confounded_actions(fits, policy, 0).items():
            is_taken = fits.steps[0].actions == action
            mean = risks.fitted[action].clip(0, 1)
            other_mass = np.where(is_taken, 0.0, probability)
            odds = taken_odds * is_taken
            for block in make_blocks(len(mean), len(grid)):
                worst_case = self.sensitivity.model.compute_binary_worst_case(
                    mean[block],
                    mean[block] + risks.residuals[block],
                    worst,
                    best,
                    strength,
                )
                _, shift = worst_case.compute_shifts(other_mass[block], odds[block])
                scores.values[1:, block] += shift
        return scores

    def _run_sliced_pass(self, request: PassRequest) -> list[PassState]:
        """Bound a general return by the closed form of each slice of its range.

        The return is the sum of its parts between consecutive quantiles. Since
        `tilt_risk` is concave, no part has a worse case than a return with two values,
        the same range and the same mean.
        """
        outcome, sign = request.outcome, request.grid.sign
        levels = np.linspace(0, 1, _SLICE_COUNT + 1)
        edges = np.quantile(outcome.uncensored_returns, levels, method="inverted_cdf")
        states = request.run_steps()
        for low, high in pairwise(np.unique(edges)):
            part: FloatArray = outcome.returns.clip(low, high)[None] - low
            sliced = Outcome(
                outcome.data, place_final_rewards(part, outcome), is_auxiliary=True
            )
            part_request = replace(request, outcome=sliced, is_traced=False)
            states = [
                request.add_bound_shifts(
                    state,
                    sign * (worst.dr_score - plain.dr_score)[-len(sign) :],
                    sign * (worst.fitted_value - plain.fitted_value)[-len(sign) :],
                )
                for state, worst, plain in zip(
                    states,
                    run_confounded_pass(
                        part_request, self.sensitivity, fit_binary_worst_cases
                    ),
                    part_request.run_steps(),
                    strict=True,
                )
            ]
        return states

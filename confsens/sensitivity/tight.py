"""The default bound of a sensitivity model: cross-fitted and doubly robust."""

from dataclasses import dataclass
from functools import partial

from confsens.arrays import FloatArray, make_chunks
from confsens.data.episodes import EpisodeData, EvaluatedPolicy
from confsens.estimators.backward_pass import PassState
from confsens.estimators.base import ScoringTask
from confsens.estimators.cross_fitting import PassRequest
from confsens.estimators.outcome_based import OutcomeBasedEstimator
from confsens.estimators.risk_scores import Risks
from confsens.estimators.weights import compute_tilted_ratio
from confsens.sensitivity.confounded_step import (
    ConfoundingAdjustment,
    find_confounded_actions,
    fit_binary_worst_cases,
)
from confsens.sensitivity.model import Bound

_CHUNK_ROWS = 12_000  # fits the CPU cache


@dataclass(frozen=True, eq=False)
class TightBound(Bound, OutcomeBasedEstimator):
    """The backward pass, with the model's worst case at each confounded step."""

    name: str = "tight"
    is_cross_fitted = True

    def has_influence_function(self, data: EpisodeData) -> bool:
        return True

    def run_pass(self, request: PassRequest) -> list[PassState]:
        fits, policy = request.folds[0].fits, request.policy
        steps = [
            t
            for t in self.sensitivity.steps
            if request.options.first_step <= t < len(policy)
            and find_confounded_actions(fits, policy, t)
        ]
        if not steps or not request.grid.is_confounded:
            return request.run_pass()
        if not request.outcome.is_binary:
            return self.sensitivity.model.run_general_pass(
                request, self.sensitivity, steps
            )
        fit_worst_cases = partial(
            fit_binary_worst_cases, self.sensitivity.model.tilt_risk
        )
        return request.run_pass(
            ConfoundingAdjustment(self.sensitivity, request, fit_worst_cases)
        )

    def add_worst_cases(
        self,
        task: ScoringTask,
        policy: EvaluatedPolicy,
        risks: Risks,
        values: FloatArray,
    ) -> None:
        fits, grid = task.fits, task.grid
        if not self.sensitivity.steps or not grid.is_confounded:
            return
        strength, actions = (
            self.sensitivity.compute_strength(grid.gamma, 0),
            fits.steps[0].actions,
        )
        residuals = compute_tilted_ratio(fits, policy, 0) * risks.residuals
        for action, probability in find_confounded_actions(fits, policy, 0).items():
            is_taken, fitted = actions == action, risks.fitted[action].clip(0, 1)
            other_mass, own_residuals = probability * ~is_taken, residuals * is_taken
            for rows in make_chunks(len(fitted), _CHUNK_ROWS):
                own, mass, high = own_residuals[rows], other_mass[rows], fitted[rows]
                # A lower bound raises the probability of no event.
                sides = {1.0: (1 - high, -mass), -1.0: (high, mass)}
                offsets = {s: own + x * y for s, (x, y) in sides.items()}
                for row, sign, gamma in zip(
                    values[1:, rows], grid.sign[:, 0], strength[:, 0], strict=True
                ):
                    risk, signed_mass = sides[sign]
                    tilted, slope = self.sensitivity.model.tilt_risk(risk, gamma)
                    row += signed_mass * tilted
                    row += own * slope
                    row -= offsets[sign]

"""The default bound of a sensitivity model: cross-fitted and doubly robust."""

from abc import abstractmethod
from functools import partial

from confsens.arrays import FloatArray, make_chunks
from confsens.data.episodes import EpisodeData, EvaluatedPolicy
from confsens.estimators.backward_pass import PassState
from confsens.estimators.base import ScoringTask
from confsens.estimators.cross_fitting import PassRequest
from confsens.estimators.outcome_based import OutcomeBasedEstimator
from confsens.estimators.risk_scores import Risks
from confsens.estimators.weights import compute_tilted_ratio
from confsens.sensitivity.base import SensitivityModel
from confsens.sensitivity.confounded_step import (
    ConfoundingAdjustment,
    find_confounded_actions,
    fit_binary_worst_cases,
)

_CHUNK_ROWS = 12_000  # fits the CPU cache


class TightBound(SensitivityModel, OutcomeBasedEstimator):
    """The backward pass, with the model's worst case at each confounded step."""

    name = "tight"
    is_cross_fitted = True

    def has_influence_function(self, data: EpisodeData) -> bool:
        return True

    @abstractmethod
    def compute_tilt_slope(
        self, probability: FloatArray, strength: FloatArray
    ) -> FloatArray:
        """Return the derivative of `tilt_probability` in `probability`."""

    @abstractmethod
    def run_general_pass(
        self, request: PassRequest, steps: list[int]
    ) -> list[PassState]:
        """Bound a return with more than two values. `steps` are the confounded ones."""

    def run_pass(self, request: PassRequest) -> list[PassState]:
        fits, policy = request.folds[0].fits, request.policy
        steps = [
            t
            for t in self.confounding.steps
            if request.options.first_step <= t < len(policy)
            and find_confounded_actions(fits, policy, t)
        ]
        if not steps or not request.grid.is_confounded:
            return request.run_pass()
        if not request.outcome.is_binary:
            return self.run_general_pass(request, steps)
        fit_worst_cases = partial(
            fit_binary_worst_cases, self.tilt_probability, self.compute_tilt_slope
        )
        return request.run_pass(
            ConfoundingAdjustment(self.confounding, request, fit_worst_cases)
        )

    def add_worst_cases(
        self,
        task: ScoringTask,
        policy: EvaluatedPolicy,
        risks: Risks,
        values: FloatArray,
    ) -> None:
        fits, grid = task.fits, task.grid
        if not self.confounding.steps or not grid.is_confounded:
            return
        strength, actions = (
            self.confounding.compute_strength(grid.gamma, 0),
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
                    row += signed_mass * self.tilt_probability(risk, gamma)
                    row += own * self.compute_tilt_slope(risk, gamma)
                    row -= offsets[sign]

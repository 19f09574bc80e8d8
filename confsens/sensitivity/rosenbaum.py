"""Rosenbaum's sensitivity model, and its default bound."""

from functools import partial

from confsens.arrays import FloatArray
from confsens.estimators.backward_pass import PassState
from confsens.estimators.cross_fitting import PassRequest
from confsens.sensitivity.base import SensitivityModel
from confsens.sensitivity.confounded_step import ConfoundingAdjustment
from confsens.sensitivity.expectile_bound import fit_expectile_worst_cases
from confsens.sensitivity.threshold_pass import run_threshold_pass
from confsens.sensitivity.tight import TightBound


class RosenbaumModel(SensitivityModel):
    """A hidden confounder multiplies the odds between two actions by at most Γ."""

    def tilt_probability(
        self, probability: FloatArray, strength: FloatArray
    ) -> FloatArray:
        return strength * probability / (1 + (strength - 1) * probability)


class RosenbaumBound(RosenbaumModel, TightBound):
    """The ℓ_Γ program for one confounded step, and a threshold grid for several."""

    def compute_tilt_slope(
        self, probability: FloatArray, strength: FloatArray
    ) -> FloatArray:
        return strength / (1 + (strength - 1) * probability) ** 2

    def run_general_pass(
        self, request: PassRequest, steps: list[int]
    ) -> list[PassState]:
        if len(steps) > 1:
            return run_threshold_pass(request, self.confounding, steps)
        fit_worst_cases = partial(fit_expectile_worst_cases, request.solver)
        return request.run_pass(
            ConfoundingAdjustment(self.confounding, request, fit_worst_cases)
        )

"""Tan's marginal sensitivity model, and its default bound."""

import numpy as np

from confsens.arrays import FloatArray
from confsens.estimators.backward_pass import PassState
from confsens.estimators.cross_fitting import PassRequest
from confsens.sensitivity.base import SensitivityModel
from confsens.sensitivity.quantile_pass import run_quantile_pass
from confsens.sensitivity.tight import TightBound
from confsens.spec.scales import MARGINAL


class MarginalModel(SensitivityModel):
    """A hidden confounder moves an action's odds by at most Λ from their average."""

    scale = MARGINAL

    def tilt_probability(
        self, probability: FloatArray, strength: FloatArray
    ) -> FloatArray:
        return np.minimum(strength * probability, 1 - (1 - probability) / strength)


class MarginalBound(MarginalModel, TightBound):
    """A quantile regression at each confounded step."""

    def compute_tilt_slope(
        self, probability: FloatArray, strength: FloatArray
    ) -> FloatArray:
        return np.where(probability * (1 + strength) < 1, strength, 1 / strength)

    def run_general_pass(
        self, request: PassRequest, steps: list[int]
    ) -> list[PassState]:
        return run_quantile_pass(request, self.confounding, steps)

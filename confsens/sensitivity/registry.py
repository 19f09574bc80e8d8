"""The values of `sensitivity_model=` and `bound=`."""

from confsens.sensitivity.marginal import Marginal
from confsens.sensitivity.model import Bound, SensitivityModel
from confsens.sensitivity.published import NaiveBound, NamkoongBound
from confsens.sensitivity.rosenbaum import Rosenbaum
from confsens.sensitivity.tight import TightBound

SENSITIVITY_MODELS: dict[str, SensitivityModel] = {
    model.scale.name: model for model in (Rosenbaum(), Marginal())
}
BOUNDS: list[type[Bound]] = [TightBound, NamkoongBound, NaiveBound]

"""The former base class of the published bounds, until they derive from `Bound`."""

from confsens.sensitivity.model import Bound, Sensitivity

Confounding = Sensitivity


class SensitivityModel(Bound):
    def __init__(self, sensitivity: Sensitivity, normalize: bool = False) -> None:
        super().__init__(sensitivity, self.name, normalize)

    @property
    def confounding(self) -> Sensitivity:
        return self.sensitivity

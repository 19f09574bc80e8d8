"""The interface of a sensitivity model."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar

from confsens.arrays import FloatArray
from confsens.data.episodes import Regressors
from confsens.estimators.base import Estimator
from confsens.validation import ROSENBAUM, Scale


@dataclass(frozen=True, eq=False)
class Confounding:
    """The confounded steps. Step t has strength Γ ** powers[t] and basis `bases[t]`."""

    powers: Mapping[int, float] = field(default_factory=dict)
    bases: Mapping[int, Regressors] = field(default_factory=dict)
    penalty: float = 0.0
    use_hinges: bool = False  # extend the default basis by hinges of the fitted mean

    @property
    def steps(self) -> list[int]:
        return sorted(self.powers)

    def compute_strength(self, gamma: FloatArray, step: int) -> FloatArray:
        return gamma ** self.powers[step]


class SensitivityModel(Estimator):
    """An estimator whose scores also have a row for each bound in `task.grid`."""

    scale: Scale = ROSENBAUM
    supports_normalize: ClassVar[bool] = False

    def __init__(self, confounding: Confounding, normalize: bool = False) -> None:
        self.confounding = confounding
        self.normalize = normalize and self.supports_normalize

    @abstractmethod
    def tilt_probability(
        self, probability: FloatArray, strength: FloatArray
    ) -> FloatArray:
        """Return an event's largest probability among those who took another action.

        `probability` is that among those who took the action. Confidence limits use
        this to allow for an unobserved event.
        """

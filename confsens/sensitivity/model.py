"""The interfaces of a sensitivity model, of its settings, and of a bound under it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from confsens.arrays import FloatArray
from confsens.data.episodes import Regressors
from confsens.estimators.backward_pass import PassState
from confsens.estimators.base import Estimator
from confsens.estimators.cross_fitting import PassRequest
from confsens.models.fits import NuisanceFits
from confsens.validation import Scale


class SensitivityModel(ABC):
    """A limit on how the episodes without an action differ from those with it.

    A subclass sets `scale` and implements `tilt_risk`. An instance is then a value of
    `sensitivity_model=`, for every kind of outcome.

    Attributes
    ----------
    scale : Scale
        The model's name, and the name and the symbol of its strength parameter.
    """

    scale: Scale

    @abstractmethod
    def tilt_risk(
        self, risk: FloatArray, strength: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return an event's largest probability without the action, and its slope.

        `risk` is the event's probability among the episodes with the action, and the
        slope is the derivative in it. The arguments broadcast. The probability must be
        increasing and concave in `risk`, at most 1, and equal to `risk` at strength 1.
        """

    def run_general_pass(
        self, request: PassRequest, sensitivity: Sensitivity, steps: Sequence[int]
    ) -> list[PassState] | None:
        """Bound a return with more than two values, with `steps` confounded.

        The default, None, derives a bound from `tilt_risk`. That bound is valid, but
        a model's own program may be narrower.
        """
        return None


@dataclass(frozen=True, eq=False)
class Sensitivity:
    """A model, and the steps that it applies to.

    Attributes
    ----------
    powers : dict of step to float
        The confounded steps. Step t has the strength Γ ** powers[t].
    bases : dict of step to Regressors
        The terms in which the worst case is fitted, if the user declared any.
    penalty : float
        The ridge penalty on `bases`.
    """

    model: SensitivityModel
    powers: Mapping[int, float] = field(default_factory=dict)
    bases: Mapping[int, Regressors] = field(default_factory=dict)
    penalty: float = 0.0
    use_hinges: bool = False  # extend the default basis by hinges of the fitted mean

    @property
    def steps(self) -> list[int]:
        return sorted(self.powers)

    def compute_strength(self, gamma: FloatArray, step: int) -> FloatArray:
        return gamma ** self.powers[step]

    def get_basis(self, fits: NuisanceFits, step: int) -> Regressors:
        """Return the declared basis of `step`, or else its outcome model's terms."""
        return self.bases.get(step, fits.steps[step].regressors)


@dataclass(frozen=True, eq=False)
class Bound(Estimator):
    """An estimator whose scores also have a row for each bound in `task.grid`.

    Attributes
    ----------
    name : str
        The label in tables. A subclass's default is its value of `bound=`.
    normalize : bool
        Whether to divide the earlier steps' weights by their mean.
    model_names : tuple of str, optional
        The sensitivity models that it is defined for. None is all of them.
    """

    sensitivity: Sensitivity
    name: str
    normalize: bool = False

    supports_normalize: ClassVar[bool] = False
    model_names: ClassVar[tuple[str, ...] | None] = None

    @property
    def scale(self) -> Scale:
        return self.sensitivity.model.scale

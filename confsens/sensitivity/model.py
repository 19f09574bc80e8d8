"""The interfaces of a sensitivity model, of its settings, and of a bound under it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import ClassVar

import numpy as np

from confsens.arrays import ALL_ROWS, FloatArray, RowIndex, take_rows
from confsens.data.episodes import Outcome, Stage
from confsens.data.regressors import Regressors
from confsens.errors import ConfsensError
from confsens.estimators.backward_pass import PassState
from confsens.estimators.base import Estimator
from confsens.estimators.outcome_based import PassRequest
from confsens.estimators.scores import BoundGrid
from confsens.models.fits import NuisanceFits
from confsens.solvers.basis import OrthonormalBasis
from confsens.solvers.optimizers import SolverReport
from confsens.validation import Scale

# More slices narrow the bound of a model without a program, and each has a fit.
_SLICE_COUNT = 16

# A step, and a stage of its censoring or None for its action.
type Choice = tuple[int, Stage | None]
# Maps (bounds, rows) signed targets z to the α and the L of a line α + L·z.
type Tilt = Callable[[FloatArray], tuple[FloatArray, FloatArray]]


@dataclass(frozen=True, eq=False)
class WorstCase:
    """The worst case at a confounded choice, as (bounds or 1, rows) arrays.

    Attributes
    ----------
    scores : array
        The score g of what follows the choice.
    mean : array
        Its mean m among the rows that made the required choice.
    kappa : array
        The worst mean κ of the other rows.
    residuals : array
        α + L·g − κ, for a line in g whose mean is κ among the rows with the choice.
    scored : index
        The rows that `scores` and `residuals` cover.
    """

    scores: FloatArray
    mean: FloatArray
    kappa: FloatArray
    residuals: FloatArray
    scored: RowIndex = ALL_ROWS

    def compute_shifts(
        self, other_mass: FloatArray, odds: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return the changes in the fitted value v and in the doubly robust score g.

        With I marking the rows that made the choice and p its propensity, `other_mass`
        is 1 − I and `odds` is I·(1 − p)/p, both times the policy's probability of it.
        """
        value_shift = self.kappa - self.mean
        value_shift *= other_mass
        score_shift = self.residuals - (self.scores - take_rows(self.mean, self.scored))
        score_shift *= take_rows(odds, self.scored)
        score_shift += take_rows(value_shift, self.scored)
        return value_shift, score_shift


@dataclass(frozen=True, eq=False)
class TiltProblem:
    """The worst case of a (bounds, training rows) `response`, signed as in `grid`.

    `predict` evaluates coefficients of `basis` on the rows that the `Tilt` is for.
    """

    basis: OrthonormalBasis
    response: FloatArray
    grid: BoundGrid
    predict: Callable[[FloatArray], FloatArray]


def find_slice_edges(values: FloatArray) -> FloatArray:
    """Return the quantiles that cut the last axis of `values` into slices."""
    levels = np.linspace(0, 1, _SLICE_COUNT + 1)
    return np.quantile(values, levels, axis=-1, method="inverted_cdf")


class SensitivityModel(ABC):
    """A limit on how the episodes without an action differ from those with it.

    A subclass sets `scale` and implements `tilt_risk`. An instance is then a value of
    `sensitivity_model=`, for every kind of outcome.

    Attributes
    ----------
    scale : Scale
        The model's name, and the name and the symbol of its strength parameter.
    max_stepwise_choices : int
        Up to this many confounded choices, `run_general_pass` is `run_confounded_pass`,
        so that learning can reuse the states of the later steps.
    """

    scale: Scale
    max_stepwise_choices: ClassVar[int] = 0

    @abstractmethod
    def tilt_risk(
        self, risk: FloatArray, strength: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return an event's largest probability without the action, and its slope.

        `risk` is the event's probability among the episodes with the action, and the
        slope is the derivative in it. The arguments broadcast. The probability must be
        increasing and concave in `risk`, at most 1, and equal to `risk` at strength 1.
        """

    @np.errstate(all="ignore")
    def check_tilt(self) -> None:
        """Raise unless `tilt_risk` meets its conditions on a grid of arguments."""
        risk, strength = np.broadcast_arrays(np.linspace(0, 1, 101), [[1], [1.5], [5]])
        tilted, slope = self.tilt_risk(risk, strength)
        changes = np.diff(tilted)
        conditions = {
            "finite, with a finite slope": np.isfinite(tilted + slope),
            "equal to the risk at strength 1": np.isclose(tilted[0], risk[0]),
            "between the risk and 1": np.isclose(tilted, np.clip(tilted, risk, 1)),
            "increasing and concave": (changes > -1e-9).all()
            & (np.diff(changes) < 1e-9),
        }
        for condition, is_met in conditions.items():
            if not np.all(is_met):
                raise ConfsensError(
                    f"The probability from {type(self).__name__}.tilt_risk() must be "
                    f"{condition}, for every risk from 0 to 1."
                )

    def extend_strength(self, strength: FloatArray, outside_share: float) -> FloatArray:
        """Return the strength between an action and only some of the other actions.

        The remaining actions have a propensity of at most `outside_share`. By default
        the model limits every pair of actions, so the strength is the same.
        """
        return strength

    def compute_binary_worst_case(
        self,
        mean: FloatArray,
        scores: FloatArray,
        worst: FloatArray,
        best: FloatArray,
        strength: FloatArray,
        scored: RowIndex = ALL_ROWS,
    ) -> WorstCase:
        """Return the closed form for a return that is either `worst` or `best`."""
        width = worst - best
        risk = (mean - best) * (1 / np.where(width == 0, 1.0, width))
        tilted, slope = self.tilt_risk(risk, strength)
        residuals = take_rows(slope, scored) * (scores - take_rows(mean, scored))
        return WorstCase(scores, mean, best + width * tilted, residuals, scored)

    def run_general_pass(
        self, request: PassRequest, sensitivity: Sensitivity, choices: Sequence[Choice]
    ) -> list[PassState] | None:
        """Bound a return with more than two values, with `choices` confounded.

        The default, None, derives a bound from `tilt_risk`. That bound is valid, but
        a model's own program may be narrower.
        """
        return None

    def fit_tilts(
        self, problems: Sequence[TiltProblem], solver: str
    ) -> tuple[list[Tilt], SolverReport]:
        """Fit the lines whose means are the worst cases of a memoryless confounder.

        By default, each slice of the response's range gets the closed form.
        """
        return list(map(self._fit_sliced_tilt, problems)), SolverReport()

    def _fit_sliced_tilt(self, problem: TiltProblem) -> Tilt:
        edges = find_slice_edges(problem.response)[..., None]

        def compute_line(targets: FloatArray) -> tuple[FloatArray, FloatArray]:
            totals, slopes = targets.copy(), np.ones(targets.shape)
            for low, high in pairwise(edges):
                fit = problem.basis.fit_least_squares(problem.response.clip(low, high))
                mean, part = (
                    problem.predict(fit).clip(low, high),
                    targets.clip(low, high),
                )
                worst = self.compute_binary_worst_case(
                    mean, np.ones(1) + mean, low, high, problem.grid.gamma
                )
                totals += worst.kappa + worst.residuals * (part - mean) - part
                slopes += (worst.residuals - 1) * ((low < targets) & (targets <= high))
            return totals - slopes * targets, slopes

        return compute_line


@dataclass(frozen=True, eq=False)
class Sensitivity:
    """A model, and the choices that it applies to.

    Attributes
    ----------
    powers : dict of step to float
        The confounded decisions. That of step t has the strength Γ ** powers[t].
    bases : dict of step to Regressors
        The terms in which the worst case is fitted, if the user declared any.
    penalty : float
        The ridge penalty on `bases`.
    outside_share : float
        For a target on the first action, as in `SensitivityModel.extend_strength`.
    censoring_power, censoring_factor : float
        Drop-out has the strength `censoring_factor` × Γ ** `censoring_power`.
    is_memoryless : bool
        Whether the decisions' confounder is drawn afresh at each step.
    """

    model: SensitivityModel
    powers: Mapping[int, float] = field(default_factory=dict)
    bases: Mapping[int, Regressors] = field(default_factory=dict)
    penalty: float = 0.0
    outside_share: float = 0.0
    censoring_power: float = 0.0
    censoring_factor: float = 1.0
    is_memoryless: bool = False

    @property
    def use_hinges(self) -> bool:
        """Only the default basis is extended by hinges of the fitted mean."""
        return not self.bases

    @property
    def steps(self) -> list[int]:
        return sorted(self.powers)

    @property
    def covers_drop_out(self) -> bool:
        return self.censoring_power > 0 or self.censoring_factor > 1

    @property
    def has_choices(self) -> bool:
        return bool(self.powers) or self.covers_drop_out

    def covers_choice(self, step: int, stage: Stage | None) -> bool:
        if stage is None:
            return step in self.powers
        return stage.is_drop_out and self.covers_drop_out

    def is_active(self, grid: BoundGrid) -> bool:
        """Return whether some bound of `grid` has a choice with a strength above 1."""
        is_fixed = self.censoring_factor > 1 and len(grid) > 0
        return is_fixed or (self.has_choices and grid.is_confounded)

    def uses_memoryless_pass(self, outcome: Outcome) -> bool:
        """Return whether the decisions of `outcome` get the memoryless worst case.

        That needs the worst case of those who drop out in closed form.
        """
        is_closed = outcome.is_binary or not self.covers_drop_out
        return self.is_memoryless and bool(self.powers) and is_closed

    def compute_strength(
        self, gamma: FloatArray, step: int, stage: Stage | None = None
    ) -> FloatArray:
        if stage is not None:
            return self.censoring_factor * gamma**self.censoring_power
        strength = gamma ** self.powers[step]
        if step:
            return strength
        return self.model.extend_strength(strength, self.outside_share)

    def get_basis(self, fits: NuisanceFits, step: int) -> Regressors:
        """Return the declared basis of `step`, or else its outcome model's terms."""
        return self.bases.get(step, fits.steps[step].regressors)

    def get_penalty(self, step: int) -> float:
        return self.penalty if step in self.bases else 0.0


@dataclass(frozen=True, eq=False)
class Bound(Estimator):
    """An estimator whose scores also have a row for each bound in `task.grid`.

    Attributes
    ----------
    name : str
        The label in tables. A subclass's default is its value of `bound=`.
    normalize : bool
        Whether to divide the earlier steps' weights by their mean.
    supports_all_choices : bool
        Whether it covers drop-out and memoryless confounders.
    model_names : tuple of str, optional
        The sensitivity models that it is defined for. None is all of them.
    """

    sensitivity: Sensitivity
    name: str
    normalize: bool = False

    supports_normalize: ClassVar[bool] = False
    supports_all_choices: ClassVar[bool] = False
    model_names: ClassVar[tuple[str, ...] | None] = None

    @property
    def scale(self) -> Scale:
        return self.sensitivity.model.scale

"""The interface of an estimator."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, ClassVar

from confsens.arrays import FloatArray
from confsens.cache import Cache
from confsens.data.episodes import EpisodeData, EvaluatedPolicy, Outcome
from confsens.estimators.backward_pass import PassState
from confsens.estimators.horizons import restrict_outcome
from confsens.estimators.scores import BoundGrid, Scores
from confsens.models.fits import NuisanceFits
from confsens.models.folds import FoldSet
from confsens.parallel import SERIAL, ParallelConfig


@dataclass(frozen=True, eq=False)
class ScoringTask:
    """The policies and the outcome to score.

    Attributes
    ----------
    is_traced : bool
        Whether to record the residuals of the worst-case fits, for the basis check.
    multipliers : (terms, episodes) array, optional
        They request the nuisance correction of each estimate `multipliers @ scores`.
    sides : dict of policy to float
        A policy with an entry of ±1 needs only the bounds of that sign.
    corrections : Cache
        What does not depend on Γ. It is valid for these folds and `multipliers` only.
    later_states : sequence of PassState, optional
        For each fold, the `BackwardPass.later_states` that all policies share.
    """

    folds: FoldSet
    policies: Sequence[EvaluatedPolicy]
    outcome: Outcome
    grid: BoundGrid = field(default_factory=BoundGrid.build_two_sided)
    solver: str = "newton"
    parallel: ParallelConfig = SERIAL
    is_traced: bool = False
    multipliers: FloatArray | None = None
    sides: Mapping[EvaluatedPolicy, float] = field(default_factory=dict)
    corrections: Cache = field(default_factory=Cache)
    later_states: Sequence[PassState] | None = None

    @property
    def fits(self) -> NuisanceFits:
        return self.folds.fits

    def restrict_to_horizon(self, time: float) -> ScoringTask:
        """Return the task for the event by `time`."""
        outcome = restrict_outcome(self.fits, self.outcome, time)
        policies = [policy[: len(outcome.data.steps)] for policy in self.policies]
        return replace(self, outcome=outcome, policies=policies)


class Estimator(ABC):
    """Computes per-episode scores, from which estimates and intervals follow.

    Attributes
    ----------
    name : str
        The value of `estimator=`, and the label in tables.
    is_cross_fitted : bool
        Whether it always evaluates the outcome models out of fold.
    uses_propensities : bool
        Whether it weights episodes by their inverse propensities. If not, it relies on
        the outcome model alone, which must identify every decision's mean.
    uses_outcome_model : bool
        Whether it reads the covariates of the outcome formula.
    is_range_preserving : bool
        Whether an estimate is clipped to the range of a binary return.
    has_clipped_bounds : bool
        Whether its bounds are clipped to the range of the observed rewards.
    is_normalized_by_step : bool
        Whether it divides each step's importance weights by their mean.
    supports_durations : bool
        Whether it can score a `Surv` outcome.
    default_bound : str or None
        The sensitivity model that equals this estimator at Γ = 1.
    """

    if TYPE_CHECKING:  # read-only, so that a subclass may be a frozen dataclass

        @property
        def name(self) -> str: ...

    is_cross_fitted: ClassVar[bool] = False
    uses_propensities: ClassVar[bool] = True
    uses_outcome_model: ClassVar[bool] = True
    is_range_preserving: ClassVar[bool] = True
    has_clipped_bounds: ClassVar[bool] = False
    is_normalized_by_step: ClassVar[bool] = False
    supports_durations: ClassVar[bool] = False
    default_bound: ClassVar[str | None] = None

    @property
    def is_weighting(self) -> bool:
        """Whether it relies on the importance weights alone."""
        return self.uses_propensities and not self.is_cross_fitted

    @abstractmethod
    def compute_scores(self, task: ScoringTask) -> list[Scores]:
        """Return the scores of each of `task.policies`."""

    def iterate_scores(
        self, task: ScoringTask, horizons: Sequence[float]
    ) -> Iterator[list[Scores]]:
        """Yield the scores of the event by each of the increasing `horizons`."""
        return map(self.compute_scores, map(task.restrict_to_horizon, horizons))

    def can_sweep_steps(self, outcome: Outcome) -> bool:
        """Return whether one pass can score an event by each of several steps."""
        return False

    def compute_range_margin(self, n_steps: int) -> float:
        """Return how far the estimand can lie outside the range of the returns."""
        return 0.0

    def has_influence_function(self, data: EpisodeData) -> bool:
        """Return whether the corrected scores are the influence values on `data`.

        If they are not, each bootstrap replicate refits the models.
        """
        return False

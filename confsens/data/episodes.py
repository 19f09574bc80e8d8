"""The recorded decisions, as plain arrays.

Episodes are ordered by decreasing length. Matrices have shape (columns, rows). Steps
are zero-based. An action code is an index into the action labels, or is negative for
an action that never occurs.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from itertools import pairwise
from typing import Any, Literal

import numpy as np

from confsens.arrays import (
    ALL_ROWS,
    BoolArray,
    FloatArray,
    IntArray,
    RowIndex,
    divide_or_zero,
)
from confsens.data.step_policy import Probability, StackedRule
from confsens.formula.design import Design
from confsens.formula.parsing import Term

# A policy is refused if a larger fraction of its decisions violates positivity.
MAX_UNSUPPORTED = 0.01
# An action expected more often than this and never observed is structurally absent.
MIN_EXPECTED_COUNT = 10
# A censoring model is shrunk or reduced to this many events per effective parameter.
MIN_EVENTS_PER_PARAMETER = 2
MAX_KNOTS = 200


@dataclass(frozen=True, eq=False)
class Regressors:
    """The design of an outcome model or a basis at one step.

    If the formula names the current action, `counterfactual_designs` holds the design
    with every row's action set to each code. A scikit-learn `estimator` is fitted to
    `features`, the same columns before whitening, and recalibrated on `level_terms`.
    """

    design: Design
    counterfactual_designs: Mapping[int, Design] = field(default_factory=dict)
    estimator: Any = None
    features: Regressors | None = None
    level_terms: FloatArray | None = None

    def get_design(self, action: int) -> Design:
        return self.counterfactual_designs.get(action, self.design)


class Stage(IntEnum):
    """A point within a step at which an episode can be censored, in order."""

    BEFORE_OUTCOME = 0
    COMPETING = 1  # for a direct effect
    AFTER_OUTCOME = 2


@dataclass(frozen=True, eq=False)
class Censoring:
    """The `rows` of a step that reach one stage, and which of them are censored."""

    rows: RowIndex
    is_censored: BoolArray


@dataclass(frozen=True, eq=False)
class Step:
    """One decision step. Arrays are aligned with `rows`, the episodes that decide."""

    rows: RowIndex
    actions: IntArray
    regressors: Regressors
    censoring: Mapping[Stage, Censoring] = field(default_factory=dict)

    def get_response(self, stage: Stage | None) -> tuple[RowIndex, IntArray]:
        """Return the rows and the codes of the censoring at `stage`, or the action."""
        if stage is None:
            return ALL_ROWS, self.actions
        censoring = self.censoring[stage]
        return censoring.rows, censoring.is_censored.astype(np.int8)

    def find_reached(self, stage: Stage | None) -> BoolArray:
        """Mark the rows that reach `stage`."""
        is_reached = np.zeros(len(self.actions), dtype=bool)
        is_reached[self.get_response(stage)[0]] = True
        return is_reached

    def find_uncensored(self, stage: Stage | None) -> BoolArray:
        """Mark the rows that reach and pass `stage`; all rows if there is none."""
        is_uncensored = np.full(len(self.actions), stage not in self.censoring)
        if stage is not None and (censoring := self.censoring.get(stage)):
            is_uncensored[censoring.rows] = ~censoring.is_censored
        return is_uncensored


def stack_stage_rows(steps: Sequence[Step], stage: Stage | None) -> RowIndex:
    """Return the rows that reach `stage`, among the stacked decisions of `steps`."""
    if stage in (None, Stage.BEFORE_OUTCOME):
        return ALL_ROWS
    starts = np.cumsum([0, *(len(step.actions) for step in steps[:-1])])
    rows = [step.get_response(stage)[0] for step in steps]
    return np.concatenate(list(map(np.add, starts, rows, strict=True)))


@dataclass(frozen=True, eq=False)
class PropensityDesign:
    """The design of a propensity or censoring model on the stacked rows of `steps`.

    A censoring model has a `stage`, and covers the rows that reach it.
    """

    steps: tuple[int, ...]
    design: Design
    estimator: Any
    unwhitener: FloatArray | None = None  # maps a whitened design to centred columns
    stage: Stage | None = None
    level_terms: FloatArray | None = None  # on which `estimator` is recalibrated


@dataclass(frozen=True, eq=False)
class Propensities:
    """One step's probabilities of the action taken and, if known, of every action."""

    taken: FloatArray
    by_action: Mapping[int, FloatArray] | None


class Ending(IntEnum):
    """Why follow-up ends, in the order that applies at a tied time."""

    EVENT = 0
    COMPETING = 1
    PREVENTED = 2  # a competing event that a direct effect treats as censoring
    CENSORED = 3


@dataclass(frozen=True, eq=False)
class FollowUp:
    """Each episode's `Ending`, and the index of its time among the distinct `times`.

    With `Surv`, `regressors` and `censoring_designs` are those of the Cox models.
    The `stratified` censoring is fitted for each action, and each of `subgroups` needs
    its own follow-up. The Cox models and the `knots` ignore times after `horizon`. A
    requested time is tied with one of `times` within its entry of `tolerances`. The
    default censoring models exclude `omitted_terms`. Without `Surv`, the times are the
    steps, counted from 1.
    """

    times: FloatArray
    ranks: IntArray
    endings: IntArray
    tolerances: FloatArray
    regressors: Regressors | None = None
    censoring_designs: Mapping[Ending, Design] = field(default_factory=dict)
    stratified: frozenset[Ending] = frozenset()
    subgroups: tuple[BoolArray, ...] = ()
    horizon: float = np.inf
    omitted_terms: Mapping[Ending, tuple[Term, ...]] = field(default_factory=dict)

    @cached_property
    def durations(self) -> FloatArray:
        return self.times[self.ranks]

    @cached_property
    def is_event(self) -> BoolArray:
        return self.endings == Ending.EVENT

    @cached_property
    def is_censored(self) -> BoolArray:
        return self.endings > Ending.COMPETING

    @cached_property
    def knots(self) -> FloatArray:
        """At most `MAX_KNOTS` quantiles of the distinct times; all steps."""
        count = self.count_times(self.horizon, "right")
        if count <= MAX_KNOTS or self.regressors is None:
            return self.times[:count]
        return self.times[np.arange(1, MAX_KNOTS + 1) * count // MAX_KNOTS - 1]

    def count_times(self, time: Any, side: Literal["left", "right"] = "left") -> Any:
        """Count the `times` before each `time`; with side="right", a tied one too."""
        limits = self._tie_limits[side == "left"]
        return np.searchsorted(limits, time, side)

    def get_tolerance(self, time: float) -> float:
        """Return the tolerance of the entry of `times` that is nearest to `time`."""
        return float(self.tolerances[np.abs(self.times - time).argmin()])

    @cached_property
    def _tie_limits(self) -> tuple[FloatArray, FloatArray]:
        return self.times - self.tolerances, self.times + self.tolerances

    def is_exhausted(self, rows: RowIndex = ALL_ROWS) -> bool:
        """Return whether none of `rows` is censored at their last time.

        Their survival curve is then 0, so the risk is constant at later times.
        """
        ranks = self.ranks[rows]
        return not self.is_censored[rows][ranks == ranks.max()].any()

    def add_terms(self, terms: FloatArray) -> FollowUp:
        """Append (terms, episodes) `terms` to the design of every Cox model."""
        assert self.regressors is not None
        terms = divide_or_zero(
            terms - terms.mean(1, keepdims=True), terms.std(1)[:, None]
        )

        def extend_design(design: Design) -> Design:
            return Design(np.vstack([design.dense, terms]))

        by_action = self.regressors.counterfactual_designs
        regressors = Regressors(
            extend_design(self.regressors.design),
            {action: extend_design(d) for action, d in by_action.items()},
        )
        designs = {key: extend_design(d) for key, d in self.censoring_designs.items()}
        return replace(self, regressors=regressors, censoring_designs=designs)

    def list_intervals(self, horizons: Sequence[float]) -> list[tuple[int, int, int]]:
        """Split the ranks of the times at the knots, and at increasing `horizons`.

        Return each interval's start and stop, and the number of horizons that it ends.
        """
        assert horizons[-1] <= self.horizon, "the Cox models end at the horizon"
        ends = self.count_times(horizons, "right")
        knots = np.searchsorted(self.times, self.knots, side="right")
        stops, counts = (
            np.union1d(ends, knots[knots < ends[-1]]).tolist(),
            Counter(ends.tolist()),
        )
        return [(a, b, counts[b]) for a, b in pairwise([0, *stops])]


@dataclass(frozen=True, eq=False)
class EpisodeData:
    """Actions, designs, weights and clusters: all the data except the outcome."""

    steps: tuple[Step, ...]
    weights: FloatArray
    clusters: IntArray | None
    is_complete: BoolArray  # never censored
    propensity_designs: tuple[PropensityDesign, ...]
    censoring_designs: tuple[PropensityDesign, ...]
    logged_propensities: Mapping[int, Propensities]
    logged_censoring: Mapping[int, Propensities]  # before the outcome
    follow_up: FollowUp | None = None  # for a time to an event
    is_point_treatment: bool = False  # no episode ever changes its action
    transitions: Transitions | None = None  # for a pooled outcome model
    dropped_count: int = 0  # episodes that missing="drop" removed

    @property
    def has_durations(self) -> bool:
        """Whether the outcome is `Surv(time, event)`."""
        return self.follow_up is not None and self.follow_up.regressors is not None

    @property
    def has_outcome_estimator(self) -> bool:
        """Whether some outcome model is a scikit-learn estimator."""
        return any(step.regressors.estimator is not None for step in self.steps)

    @property
    def n_episodes(self) -> int:
        return len(self.weights)

    @property
    def n_decision_steps(self) -> int:
        return 1 if self.is_point_treatment else len(self.steps)

    @property
    def n_decisions(self) -> int:
        return sum(len(step.actions) for step in self.steps)


@dataclass(frozen=True, eq=False)
class Transitions:
    """The decisions of all steps, as the one step of `data`. Step t has `starts[t]`.

    `next_rows` is the number of rows where no decision follows. If the outcome formula
    has few distinct `states`, `state_rows` has one row for each. Unless the data are
    cut off at the last step, its few rows are selected for ending, and are not used.
    """

    data: EpisodeData
    starts: IntArray
    episodes: IntArray
    next_rows: IntArray
    is_used: BoolArray
    discount: float
    is_cut_off: bool
    states: IntArray | None
    state_rows: IntArray | None
    constant_rules: dict[Any, StackedRule] = field(default_factory=dict)

    @property
    def actions(self) -> IntArray:
        return self.data.steps[0].actions

    @property
    def regressors(self) -> Regressors:
        return self.data.steps[0].regressors

    def get_step_rows(self, step: int, rows: RowIndex = ALL_ROWS) -> RowIndex:
        """Return the stacked index of all rows of `step`, or of the array `rows`."""
        start, stop = self.starts[step : step + 2].tolist()
        return slice(start, stop) if isinstance(rows, slice) else start + rows


def is_absent_by_chance(probability: Probability, n_rows: int) -> bool:
    """Return whether `n_rows` draws could well miss an action of `probability`."""
    expected_count = np.mean(probability) * n_rows
    return bool(np.max(probability) < 1 and expected_count <= MIN_EXPECTED_COUNT)

"""The time and the kind of each episode's ending, for a time to an event."""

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
from confsens.cache import Digestible
from confsens.data.regressors import Regressors
from confsens.formula.design import Design
from confsens.formula.parsing import Term

# The most intervals in a sweep through time, whose cost is intervals × episodes.
MAX_KNOTS = 200


class Ending(IntEnum):
    """Why follow-up ends, in the order that applies at a tied time."""

    EVENT = 0
    COMPETING = 1
    PREVENTED = 2  # a competing event that a direct effect treats as censoring
    PLANNED = 3  # administrative censoring
    CENSORED = 4


@dataclass(frozen=True, eq=False, kw_only=True)
class HazardRegressors(Regressors):
    """The design of a hazard model, which has a baseline for each of the `strata`.

    Strata that depend on the action have `counterfactual_strata`. With `is_by_action`,
    each action has its own fit.
    """

    strata: IntArray
    stratum_count: int
    counterfactual_strata: Mapping[int, IntArray]
    is_by_action: bool

    def list_content(self) -> list[object]:
        return [*super().list_content(), self.strata, self.is_by_action]

    def get_strata(self, action: int | None) -> IntArray:
        return self.counterfactual_strata.get(action, self.strata)


@dataclass(frozen=True, eq=False)
class Entry(Digestible):
    """Each episode's time of entry, and the rank of its first time at risk."""

    times: FloatArray
    ranks: IntArray
    regressors: HazardRegressors  # of the model of entry


@dataclass(frozen=True, eq=False)
class FollowUp(Digestible):
    """Each episode's `Ending`, and the index of its time among the distinct `times`.

    With `Surv`, `regressors` and `censoring_designs` are those of the hazard models,
    and each of `subgroups` needs its own follow-up. Those models and the `knots` ignore
    times after `horizon`. A requested time is tied with one of `times` within its entry
    of `tolerances`. The default censoring models exclude `omitted_terms`. Risks are
    given survival to `origin`, and `entry` is None unless an episode enters after the
    first time. Without `Surv`, the times are the steps, counted from 1.
    """

    times: FloatArray
    ranks: IntArray
    endings: IntArray
    tolerances: FloatArray
    regressors: HazardRegressors | None = None
    censoring_designs: Mapping[Ending, HazardRegressors] = field(default_factory=dict)
    origin: float = 0.0
    entry: Entry | None = None
    subgroups: tuple[BoolArray, ...] = ()
    horizon: float = np.inf
    omitted_terms: Mapping[Ending, tuple[Term, ...]] = field(
        default_factory=dict, compare=False
    )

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
    def causes(self) -> tuple[Ending, ...]:
        """The endings that the outcome has a hazard model for."""
        has_competing = (self.endings == Ending.COMPETING).any()
        return (Ending.EVENT, Ending.COMPETING)[: 1 + has_competing]

    @cached_property
    def is_lost(self) -> BoolArray:
        """Mark the drop-out before the horizon."""
        is_early = self.ranks < self.count_times(self.horizon)
        return (self.endings == Ending.CENSORED) & is_early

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

    def list_exits(self, start: int, stop: int) -> IntArray:
        """Return the episodes that end at a rank from `start` to `stop`, exclusive."""
        order, offsets = self._exit_order
        return order[offsets[start] : offsets[stop]]

    @cached_property
    def _exit_order(self) -> tuple[IntArray, IntArray]:
        counts = np.bincount(self.ranks, minlength=len(self.times))
        return np.argsort(self.ranks), np.cumulative_sum(counts, include_initial=True)

    def compute_pooled_hazard(self, is_counted: BoolArray) -> FloatArray:
        """Return the Nelson–Aalen hazard of `is_counted`, over 0 to all of `times`."""
        size = len(self.times)
        changes = np.bincount(self.ranks, minlength=size)
        if self.entry is not None:
            changes -= np.bincount(self.entry.ranks, minlength=size + 1)[1:]
        counts = np.bincount(self.ranks, is_counted, size)
        increments = divide_or_zero(counts, changes[::-1].cumsum()[::-1])
        return np.cumulative_sum(increments, include_initial=True)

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
        """Append (terms, episodes) `terms` to the design of every hazard model."""
        assert self.regressors is not None
        terms = divide_or_zero(
            terms - terms.mean(1, keepdims=True), terms.std(1)[:, None]
        )

        def extend_design(design: Design) -> Design:
            names = [f"modifier_{k}" for k in range(len(terms)) if design.column_names]
            return Design(
                np.vstack([design.dense, terms]),
                column_names=(*design.column_names, *names),
                has_sampling_weights=design.has_sampling_weights,
            )

        def extend_regressors[R: Regressors](regressors: R) -> R:
            by_action, features = regressors.counterfactual_designs, regressors.features
            return replace(
                regressors,
                design=extend_design(regressors.design),
                counterfactual_designs={
                    action: extend_design(d) for action, d in by_action.items()
                },
                features=features and extend_regressors(features),
            )

        designs, entry = self.censoring_designs, self.entry
        return replace(
            self,
            regressors=extend_regressors(self.regressors),
            censoring_designs={k: extend_regressors(r) for k, r in designs.items()},
            entry=entry
            and replace(entry, regressors=extend_regressors(entry.regressors)),
        )

    def list_intervals(self, horizons: Sequence[float]) -> list[tuple[int, int, int]]:
        """Split the ranks of the times at the knots, and at increasing `horizons`.

        Return each interval's start and stop, and the number of horizons that it ends.
        """
        assert horizons[-1] <= self.horizon, "the Cox models end at the horizon"
        ends = self.count_times(horizons, "right")
        knots = np.searchsorted(self.times, self.knots, side="right")
        stops = np.union1d(ends, knots[knots < ends[-1]]).tolist()
        counts = Counter(ends.tolist())
        return [(a, b, counts[b]) for a, b in pairwise([0, *stops])]

"""Weighted Cox regression, for continuous and for heavily tied times.

It maximises the likelihood of proportional hazards observed in intervals (Prentice and
Gloeckler), with the baseline profiled out. Without ties, that differs by O(1/n) from
the partial likelihood with Breslow's baseline. With ties it stays consistent. Rows may
enter late, and each stratum has its own baseline.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from confsens.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    compute_weighted_gram,
    divide_or_zero,
    sum_by_group,
    take_rows,
)
from confsens.errors import SolverError
from confsens.solvers.optimizers import MAX_ITERATIONS, Iterate, search_line

_DECREMENT_TOLERANCE = 1e-7  # the last step leaves a small part of this error
# A Hessian's relative error is about its distance in whitened coefficients.
_HESSIAN_RADIUS = 0.05
_BASELINE_TOLERANCE = 1e-10
_MAX_BASELINE_ITERATIONS = 100
_MAX_LOG_RISK = 150.0  # keeps products of two relative risks finite
_CERTAIN_HAZARD = 30.0  # at a time that no row survives
_RANK_BITS = 32


@dataclass(frozen=True, eq=False)
class EventTimes:
    """The distinct (stratum, rank) pairs of the events, as sorted integer `keys`.

    A cumulative sum over them has a slot before each, and one after each stratum.
    """

    keys: IntArray
    stratum_count: int

    @classmethod
    def concatenate_parts(cls, parts: Sequence[EventTimes]) -> EventTimes:
        """Join `parts`, and number their strata consecutively."""
        starts = np.cumsum([0, *(part.stratum_count for part in parts)])
        pairs = zip(parts, _encode_keys(0, starts), strict=False)
        return cls(np.concatenate([p.keys + key for p, key in pairs]), int(starts[-1]))

    @cached_property
    def strata(self) -> IntArray:
        return self.keys >> _RANK_BITS

    @cached_property
    def ranks(self) -> IntArray:
        return self.keys - (self.strata << _RANK_BITS)

    @property
    def slot_count(self) -> int:
        return len(self.keys) + self.stratum_count

    @cached_property
    def later_slots(self) -> IntArray:
        """The slot that follows each event time."""
        return np.arange(1, len(self.keys) + 1) + self.strata

    @cached_property
    def segments(self) -> list[slice]:
        """Each stratum's slots."""
        starts = self.find_slots(0, np.arange(self.stratum_count + 1))
        return [slice(*pair) for pair in pairwise(starts.tolist())]

    def find_slots(self, counts: IntArray | int, strata: IntArray) -> IntArray:
        """Return the slots that follow the first `counts` times of `strata`."""
        return self.keys.searchsorted(_encode_keys(counts, strata)) + strata

    def accumulate_increments(self, increments: FloatArray) -> FloatArray:
        """Return the (batch, slots) sums of the earlier `increments` of a stratum."""
        sums = np.zeros((len(increments), self.slot_count))
        sums[:, self.later_slots] = increments
        for segment in self.segments:
            np.cumsum(sums[:, segment], axis=1, out=sums[:, segment])
        return sums

    def sum_later_slots(self, values: FloatArray) -> FloatArray:
        """Sum (batch, slots) `values` after each event time, within its stratum."""
        sums = np.empty_like(values)
        for segment in self.segments:
            sums[:, segment] = values[:, segment][:, ::-1].cumsum(axis=1)[:, ::-1]
        return sums.take(self.later_slots, axis=1)


@dataclass(frozen=True, eq=False)
class RiskSets:
    """The rows at risk at each time. `ranks` index the distinct times.

    `final_exposure` is the fraction of its own time that a row survives; 0 if it fails.
    A row is at risk from the time of rank `entry_ranks`, in one of the `strata`.
    """

    ranks: IntArray
    is_event: BoolArray
    final_exposure: FloatArray
    entry_ranks: IntArray | None = None
    strata: IntArray | None = None
    stratum_count: int = 1

    def take_rows(self, rows: IntArray) -> RiskSets:
        arrays = (self.ranks, self.is_event, self.final_exposure)
        return RiskSets(
            *(values[rows] for values in arrays),
            entry_ranks=take_rows(self.entry_ranks, rows),
            strata=take_rows(self.strata, rows),
            stratum_count=self.stratum_count,
        )

    @cached_property
    def event_rows(self) -> IntArray:
        return np.flatnonzero(self.is_event)

    @cached_property
    def times(self) -> EventTimes:
        keys = _encode_keys(self.ranks, self._strata)[self.event_rows]
        return EventTimes(np.unique(keys), self.stratum_count)

    @cached_property
    def event_index(self) -> IntArray:
        """Each event's index among the event times."""
        return (self._exit_slots - self._strata)[self.event_rows]

    @cached_property
    def _strata(self) -> IntArray:
        return np.zeros_like(self.ranks) if self.strata is None else self.strata

    @cached_property
    def _exit_slots(self) -> IntArray:
        """The slot after the event times that each row survives whole."""
        counts = self.ranks + (self.final_exposure == 1)
        return self.times.find_slots(counts, self._strata)

    @cached_property
    def _entry_slots(self) -> IntArray | None:
        if self.entry_ranks is None:
            return None
        return self.times.find_slots(self.entry_ranks, self._strata)

    @cached_property
    def _partial_rows(self) -> tuple[IntArray, IntArray]:
        """The rows that survive part of an event time, and the index of that time."""
        rows = np.flatnonzero((self.final_exposure > 0) & (self.final_exposure < 1))
        keys = _encode_keys(self.ranks[rows], self._strata[rows])
        rows = rows[np.isin(keys, self.times.keys)]
        return rows, self._exit_slots[rows] - self._strata[rows]

    def sum_events(self, values: FloatArray) -> FloatArray:
        """Sum (batch, events) `values` by event time."""
        return _sum_by_index(values, self.event_index, len(self.times.keys))

    def sum_survivors(self, values: FloatArray) -> FloatArray:
        """Sum (batch, rows) `values` over the rows that survive each event time."""
        size, (rows, index) = self.times.slot_count, self._partial_rows
        sums = _sum_by_index(values, self._exit_slots, size)
        if self._entry_slots is not None:
            sums -= _sum_by_index(values, self._entry_slots, size)
        sums = self.times.sum_later_slots(sums)
        if len(rows):
            partial = values[:, rows] * self.final_exposure[rows]
            sums += _sum_by_index(partial, index, sums.shape[1])
        return sums

    def sum_exposure(self, increments: FloatArray) -> FloatArray:
        """Sum (batch, event times) `increments` over the times each row survives."""
        totals = self.times.accumulate_increments(increments)
        sums, (rows, index) = totals.take(self._exit_slots, axis=1), self._partial_rows
        if self._entry_slots is not None:
            sums -= totals.take(self._entry_slots, axis=1)
        sums[:, rows] += self.final_exposure[rows] * increments[:, index]
        return sums


@dataclass(frozen=True, eq=False)
class _CoxIterate(Iterate):
    """A batch of fits. `scores` and `curvatures` are the events' own terms."""

    risks: FloatArray  # times the row weights
    increments: FloatArray  # of the baseline; 0 where no row survives
    expected: FloatArray  # each row's hazard over the times that it survives
    scores: FloatArray
    curvatures: FloatArray
    information: FloatArray  # about the logarithm of each increment


@dataclass(frozen=True, eq=False)
class CoxInfluence:
    """Each row's influence on one fit's coefficients and cumulative baseline."""

    coefficients: FloatArray  # (columns, rows)
    _risk_sets: RiskSets
    _risks: FloatArray
    _scores: FloatArray
    _increments: FloatArray
    _slopes: FloatArray  # of each increment in its score
    _means: FloatArray

    def project_gradient(
        self, by_increment: FloatArray, by_coefficient: FloatArray
    ) -> FloatArray:
        """Return the (terms, rows) influence on statistics with these derivatives.

        They are in the baseline's (terms, event times) increments, and in β.
        """
        sets, slopes = self._risk_sets, by_increment * self._slopes
        gradient = by_coefficient - (by_increment * self._increments) @ self._means.T
        influence = gradient @ self.coefficients
        influence -= self._risks * sets.sum_exposure(slopes * self._increments)
        jumps = self._scores * slopes.take(sets.event_index, axis=1)
        for row, values in zip(influence, jumps, strict=True):
            row[sets.event_rows] += values
        return influence


@dataclass(frozen=True, eq=False)
class CoxProblem:
    """A batch of fits on the same (columns, rows) `design`, with (batch, rows) weights.

    `penalty` is a ridge, which keeps β finite where the likelihood is monotone.
    """

    design: FloatArray
    risk_sets: RiskSets
    weights: FloatArray
    penalty: float

    def fit_model(
        self, start: FloatArray | None = None
    ) -> tuple[FloatArray, FloatArray]:
        """Return the coefficients, and the baseline's increments by event time."""
        initial = np.zeros((len(self.weights), len(self.design)))
        iterate = self._minimize_loss(initial if start is None else initial + start)
        return iterate.coefficients, self._complete_increments(iterate)

    def fit_baseline(self, coefficients: FloatArray) -> FloatArray:
        """Return the baseline's increments for fixed `coefficients`."""
        return self._complete_increments(self._evaluate_loss(coefficients))

    def _complete_increments(self, iterate: _CoxIterate) -> FloatArray:
        sets = self.risk_sets
        weights, risks = (
            sets.sum_events(x[:, sets.event_rows])
            for x in (self.weights, iterate.risks)
        )
        certain = _CERTAIN_HAZARD * divide_or_zero(weights, risks)
        return np.where(iterate.increments > 0, iterate.increments, certain)

    def compute_influence(self, coefficients: FloatArray) -> CoxInfluence:
        """Differentiate the first member's fit in each row's log weight."""
        iterate, sets = self._evaluate_loss(coefficients), self.risk_sets
        means, increments = self._compute_means(iterate, 0), iterate.increments[0]
        events, index = sets.event_rows, sets.event_index
        scores = iterate.risks[0] * sets.sum_exposure(increments * means)
        scores -= self.design * iterate.expected[0]
        scores[:, events] += iterate.scores[0] * (
            self.design[:, events] - means[:, index]
        )
        return CoxInfluence(
            np.linalg.inv(self._compute_hessian(iterate, 0)) @ scores,
            sets,
            iterate.risks[0],
            iterate.scores[0],
            increments,
            divide_or_zero(increments, iterate.information[0]),
            means,
        )

    @cached_property
    def _has_survivors(self) -> BoolArray:
        """Subtracting the later entries leaves rounding error in an empty risk set."""
        return self.risk_sets.sum_survivors(1.0 * (self.weights > 0)) > 0

    def _minimize_loss(self, start: FloatArray) -> _CoxIterate:
        iterate = self._evaluate_loss(start)
        if not start.size:
            return iterate
        center, members = np.full(start.shape, np.inf), range(len(start))
        hessians: list[FloatArray] = []
        for _ in range(MAX_ITERATIONS):
            if np.linalg.norm(iterate.coefficients - center) > _HESSIAN_RADIUS:
                hessians = [self._compute_hessian(iterate, m) for m in members]
                center = iterate.coefficients
            direction = -np.linalg.solve(hessians, iterate.gradient[..., None])[..., 0]
            decrement = iterate.compute_decrements(direction).max()
            iterate = search_line(self._evaluate_loss, iterate, direction)
            if decrement < _DECREMENT_TOLERANCE:
                return iterate
        raise SolverError(
            "A Cox model did not converge. Simplify its formula, or rescale extreme "
            "covariates or weights."
        )

    def _evaluate_loss(self, coefficients: FloatArray) -> _CoxIterate:
        sets, events = self.risk_sets, self.risk_sets.event_rows
        relative_risks = compute_relative_risks(coefficients, self.design)
        risks, event_risks = self.weights * relative_risks, relative_risks[:, events]
        survivors = sets.sum_survivors(risks).clip(min=0) * self._has_survivors
        # A time that no row survives says nothing about β.
        weights = self.weights[:, events] * (survivors[:, sets.event_index] > 0)
        # Newton's method rises monotonically to each root from the life-table rate.
        increments = divide_or_zero(
            sets.sum_events(weights),
            survivors + sets.sum_events(weights * event_risks) / 2,
        )
        for _ in range(_MAX_BASELINE_ITERATIONS):
            hazards = np.clip(
                event_risks * increments[:, sets.event_index], 1e-300, 700
            )
            ratios = hazards / np.expm1(hazards)
            scores = weights * ratios
            curvatures = scores * np.maximum(ratios + hazards - 1, 0)
            information = increments * survivors + sets.sum_events(curvatures)
            steps = divide_or_zero(
                sets.sum_events(scores) - increments * survivors, information
            )
            if np.abs(steps).max(initial=0) < _BASELINE_TOLERANCE:
                break
            increments *= 1 + steps
        expected = risks * sets.sum_exposure(increments)
        loss = np.vecdot(increments, survivors)
        loss -= np.vecdot(weights, np.log(-np.expm1(-hazards)))
        loss += self.penalty / 2 * np.vecdot(coefficients, coefficients)
        residuals = expected.copy()
        residuals[:, events] -= scores
        gradient = residuals @ self.design.T + self.penalty * coefficients
        return _CoxIterate(
            coefficients,
            loss,
            gradient,
            risks,
            increments,
            expected,
            scores,
            curvatures,
            information,
        )

    def _compute_means(self, iterate: _CoxIterate, member: int) -> FloatArray:
        """Return the (columns, event times) means of the design, by information."""
        sets = self.risk_sets
        sums = sets.sum_survivors(self.design * iterate.risks[member])
        sums *= iterate.increments[member]
        sums += sets.sum_events(
            self.design[:, sets.event_rows] * iterate.curvatures[member]
        )
        return divide_or_zero(sums, iterate.information[member])

    def _compute_hessian(self, iterate: _CoxIterate, member: int) -> FloatArray:
        means = self._compute_means(iterate, member)
        weights = iterate.expected[member].copy()
        weights[self.risk_sets.event_rows] += iterate.curvatures[member]
        hessian = compute_weighted_gram(self.design, weights)
        hessian -= compute_weighted_gram(means, iterate.information[member])
        return hessian + self.penalty * np.eye(len(means))


def compute_relative_risks(coefficients: FloatArray, design: FloatArray) -> FloatArray:
    """Return exp(β'x), which stays finite on rows far from the training data."""
    return np.exp((coefficients @ design).clip(-_MAX_LOG_RISK, _MAX_LOG_RISK))


def _encode_keys(ranks: IntArray | int, strata: IntArray) -> IntArray:
    return (strata.astype(np.int64) << _RANK_BITS) + ranks


def _sum_by_index(values: FloatArray, index: IntArray, size: int) -> FloatArray:
    return sum_by_group(values, index, size).reshape(len(values), size)

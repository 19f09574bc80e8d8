"""Weighted Cox regression, for continuous and for heavily tied times.

It maximises the likelihood of proportional hazards observed in intervals (Prentice and
Gloeckler), with the baseline profiled out. Without ties, that differs by O(1/n) from
the partial likelihood with Breslow's baseline. With ties it stays consistent.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from confsens.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    compute_weighted_gram,
    divide_or_zero,
)
from confsens.errors import SolverError
from confsens.solvers.optimizers import MAX_ITERATIONS, Iterate, search_line

_DECREMENT_TOLERANCE = 1e-7  # the last step squares this error
_BASELINE_TOLERANCE = 1e-10
_MAX_BASELINE_ITERATIONS = 100
_MAX_LOG_RISK = 150.0  # keeps products of two relative risks finite
_CERTAIN_HAZARD = 30.0  # at a time that no row survives


@dataclass(frozen=True, eq=False)
class RiskSets:
    """The rows at risk at each time. `ranks` index the distinct times.

    `final_exposure` is the fraction of its own time that a row survives; 0 if it fails.
    """

    ranks: IntArray
    is_event: BoolArray
    final_exposure: FloatArray

    @cached_property
    def event_rows(self) -> IntArray:
        return np.flatnonzero(self.is_event)

    @cached_property
    def event_ranks(self) -> IntArray:
        return np.unique(self.ranks[self.event_rows])

    @cached_property
    def event_index(self) -> IntArray:
        """Each event's index among the event times."""
        return self._passed_counts[self.event_rows]

    @cached_property
    def _passed_counts(self) -> IntArray:
        """The number of event times that each row survives whole."""
        return np.searchsorted(
            self.event_ranks, self.ranks + (self.final_exposure == 1)
        )

    @cached_property
    def _partial_rows(self) -> IntArray:
        is_partial = (self.final_exposure > 0) & (self.final_exposure < 1)
        return np.flatnonzero(is_partial & np.isin(self.ranks, self.event_ranks))

    def sum_events(self, values: FloatArray) -> FloatArray:
        """Sum (batch, events) `values` by event time."""
        return _sum_by_index(values, self.event_index, len(self.event_ranks))

    def sum_survivors(self, values: FloatArray) -> FloatArray:
        """Sum (batch, rows) `values` over the rows that survive each event time."""
        size, rows = len(self.event_ranks), self._partial_rows
        sums = _sum_by_index(values, self._passed_counts, size + 1)
        sums = sums[:, :0:-1].cumsum(axis=1)[:, ::-1]
        if len(rows):
            partial = values[:, rows] * self.final_exposure[rows]
            sums += _sum_by_index(partial, self._passed_counts[rows], size)
        return sums

    def sum_exposure(self, increments: FloatArray) -> FloatArray:
        """Sum (batch, event times) `increments` over the times each row survives."""
        totals, rows = accumulate_from_zero(increments), self._partial_rows
        sums = totals.take(self._passed_counts, axis=1)
        sums[:, rows] += (
            self.final_exposure[rows] * increments[:, self._passed_counts[rows]]
        )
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
    _jumps: FloatArray
    _risks: FloatArray
    _exposures: FloatArray
    _totals: FloatArray
    _slopes: FloatArray

    def compute_baseline_terms(self, count: int) -> tuple[FloatArray, FloatArray]:
        """Differentiate the cumulative baseline over the first `count` times.

        Return each row's influence at fixed β, and the derivative in β.
        """
        index = int(np.searchsorted(self._risk_sets.event_ranks, count))
        influence = self._jumps * (self._risk_sets.ranks < count)
        influence -= self._risks * np.minimum(self._exposures, self._totals[index])
        return influence, self._slopes[:, index]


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
        initial, sets = np.zeros((len(self.weights), len(self.design))), self.risk_sets
        iterate = self._minimize_loss(initial if start is None else initial + start)
        weights, risks = (
            sets.sum_events(x[:, sets.event_rows])
            for x in (self.weights, iterate.risks)
        )
        certain = _CERTAIN_HAZARD * divide_or_zero(weights, risks)
        return iterate.coefficients, np.where(
            iterate.increments > 0, iterate.increments, certain
        )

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
        slopes = divide_or_zero(increments, iterate.information[:1])
        jumps = np.zeros(len(sets.ranks))
        jumps[events] = iterate.scores[0] * slopes[0, index]
        return CoxInfluence(
            np.linalg.inv(self._compute_hessian(iterate, 0)) @ scores,
            sets,
            jumps,
            iterate.risks[0],
            sets.sum_exposure(slopes * increments)[0],
            accumulate_from_zero(slopes * increments)[0],
            -accumulate_from_zero(means * increments),
        )

    def _minimize_loss(self, start: FloatArray) -> _CoxIterate:
        iterate = self._evaluate_loss(start)
        if not start.size:
            return iterate
        for _ in range(MAX_ITERATIONS):
            hessians = [self._compute_hessian(iterate, m) for m in range(len(start))]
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
        survivors = sets.sum_survivors(risks)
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


def accumulate_from_zero(increments: FloatArray) -> FloatArray:
    return np.cumulative_sum(increments, axis=1, include_initial=True)


def _sum_by_index(values: FloatArray, index: IntArray, size: int) -> FloatArray:
    flat = (index + size * np.arange(len(values))[:, None]).ravel()
    sums = np.bincount(flat, values.ravel(), len(values) * size)
    return sums.reshape(len(values), size).astype(float, copy=False)

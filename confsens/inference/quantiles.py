"""Quantiles, by inverting an increasing curve that has bounds and sampling errors.

The curve is a step function over `points`, such as a risk by time or a distribution
function. A quantile's lower bound comes from the curve's upper bound. A quantile that
is not reached is only known to exceed the last point.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy

from confsens.arrays import FloatArray, IntArray, divide_or_zero
from confsens.estimators.scores import BoundGrid
from confsens.inference.bootstrap import BootstrapOptions
from confsens.inference.estimate import DIFFERENCE, Estimate
from confsens.inference.limits import SamplingDistribution

_TOLERANCE = 1e-10  # a curve this far below the probability has reached it
_MIN_MARGIN, _MAX_MARGIN = 1e-14, 1e6
# Around an interpolated crossing, in multiples of the scale of its error.
_OFFSETS = np.array([-5.5, -3.5, -2.5, -1.5, -0.5, 0.5, 1.5, 2.5, 4.5])
# A contrast's limits read the curves at these numbers of margins from the probability,
# and interpolate between points that are at most `_MAX_SPAN` margins apart.
_WINDOW, _MAX_SPAN = np.linspace(-1.2, 1.2, 13), 0.3
_ANGLES = np.linspace(0, 2 * np.pi, 2048, endpoint=False)


@dataclass(frozen=True, eq=False)
class QuantileBounds:
    """A quantile or a contrast. The arrays are by Γ, starting at 1."""

    estimate: float
    lower: FloatArray
    upper: FloatArray
    ci_lower: FloatArray
    ci_upper: FloatArray


@dataclass(frozen=True, eq=False)
class InvertedCurve:
    """A curve that is evaluated at the increasing `indices` of `points`.

    Attributes
    ----------
    shortfalls : (indices, rows) array
        The probability minus the curve, for each row of `grid`.
    margins : (indices, rows, 2) array
        The distances from the curve to its lower and its upper limit.
    loadings : (indices, rows, any) array
        Unit vectors whose inner products are the correlations of the errors.
    """

    points: FloatArray
    grid: BoundGrid
    options: BootstrapOptions
    indices: IntArray
    shortfalls: FloatArray
    margins: FloatArray
    loadings: FloatArray

    @cached_property
    def distances(self) -> FloatArray:
        """The least multiple of its margin that lifts each row to the probability.

        It is a running minimum, so a curve that is not monotone has one crossing.
        """
        margins = np.where(self.shortfalls > 0, *self.margins.transpose(2, 0, 1)[::-1])
        return np.minimum.accumulate(self.shortfalls / margins)

    @cached_property
    def quantile(self) -> float:
        """That of the estimate, which is infinite if it is not reached."""
        return float(self.find_quantiles(0, 0.0))

    def find_quantiles(self, row: int, shifts: FloatArray | float) -> FloatArray:
        """Return the quantiles of `row` plus `shifts` times its margin, or infinity."""
        *_, found = self._locate_crossings(row, shifts)
        return np.where(self.distances[-1, row] <= shifts, self.points[found], np.inf)

    def find_lower_ends(self, row: int, shifts: FloatArray | float) -> FloatArray:
        """Return the least values that the quantiles of `find_quantiles` can have."""
        return np.minimum(self.find_quantiles(row, shifts), self.points[-1])

    def measure_crossing(self, row: int) -> tuple[FloatArray, float]:
        """Return the loadings at the quantile, and the jump there in margins."""
        index = min(int((self.distances[:, row] > 0).sum()), len(self.indices) - 1)
        shortfalls = self.shortfalls[:, row]
        jump = shortfalls[index - 1] - shortfalls[index] if index else np.inf
        if shortfalls[index] > 0:
            jump = 0.0
        return self.loadings[index, row], jump / self.margins[index, row].mean()

    def propose_indices(self, is_paired: bool) -> Iterator[IntArray]:
        """Yield the indices at which the bounds and limits need the curve next."""
        has_limits = self.options.n_boot > 0
        for row in range(self.grid.n_rows):
            yield self._surround_crossing(row, 0.0)
            if has_limits and is_paired:
                starts, ends, guesses = self._locate_crossings(row, _WINDOW)
                spans = self.distances[starts, row] - self.distances[ends, row]
                is_open = spans > _MAX_SPAN
                middles = (self.indices[starts] + self.indices[ends]) // 2
                yield np.append(guesses[is_open], middles[is_open])
        if has_limits and not is_paired:
            yield from (self._surround_crossing(r, 1.0) for r in self.grid.upper_rows)
            yield from (self._surround_crossing(r, -1.0) for r in self.grid.lower_rows)

    def _surround_crossing(self, row: int, shift: float) -> IntArray:
        """Return indices near an interpolated crossing, and one that bisects."""
        start, end, guess = self._locate_crossings(row, shift)
        first, last = self.indices[[start, end]]
        # Between known points a curve is like a Brownian bridge, with some curvature.
        variance = (guess - first) * (last - guess) / max(last - first, 1)
        offsets = _OFFSETS * max(np.sqrt(variance) + variance / 100, 1)
        near = (guess + np.floor(offsets)).astype(int).clip(first, last)
        return np.append(near, (first + last) // 2)

    def _locate_crossings(
        self, row: int, shifts: FloatArray | float
    ) -> tuple[IntArray, IntArray, IntArray]:
        """Return the two positions in `indices` around each crossing, and its index.

        The index is interpolated, unless the two points are adjacent.
        """
        distances, indices = self.distances[:, row], self.indices
        stops = np.searchsorted(-distances, -np.asarray(shifts))
        starts, ends = np.maximum(stops - 1, 0), np.minimum(stops, len(indices) - 1)
        shares = divide_or_zero(
            shifts - distances[ends], distances[starts] - distances[ends]
        )
        gaps = indices[ends] - indices[starts]
        skipped = np.minimum(shares * gaps, np.maximum(gaps - 1, 0)).astype(int)
        return starts, ends, indices[ends] - skipped


def invert_curves(
    evaluate: Callable[[FloatArray], Estimate],
    points: FloatArray,
    probability: float,
    grid: BoundGrid,
    options: BootstrapOptions,
    scan_size: int,
    is_paired: bool,
) -> list[InvertedCurve]:
    """Evaluate curves at as many of `points` as their quantiles need.

    `evaluate` gets increasing points: first `scan_size` evenly spread ones, and then
    those near the crossings. Its terms are by point, and then by curve. `is_paired`
    prepares for `contrast_quantiles`, in place of `bound_quantile`.
    """
    new = np.unique(np.linspace(0, len(points) - 1, scan_size).round().astype(int))
    batches = []
    while True:
        values, *errors = _measure_errors(evaluate(points[new]), options, len(new))
        batches.append((new, probability - _TOLERANCE - values, *errors))
        indices, *arrays = map(np.concatenate, zip(*batches, strict=True))
        order = indices.argsort()
        indices = indices[order]
        curves = [
            InvertedCurve(
                points, grid, options, indices, *(x[order, k] for x in arrays)
            )
            for k in range(values.shape[1])
        ]
        proposed = [x for curve in curves for x in curve.propose_indices(is_paired)]
        new = np.setdiff1d(np.concatenate(proposed).clip(0), indices)
        if not len(new):
            return curves


def bound_quantile(curve: InvertedCurve) -> QuantileBounds:
    """Invert the bounds and the pointwise limits (Brookmeyer and Crowley's method)."""
    grid = curve.grid
    return _nest_bounds(
        curve.quantile,
        [curve.find_lower_ends(row, np.array([0.0, 1.0])) for row in grid.upper_rows],
        [curve.find_quantiles(row, np.array([0.0, -1.0])) for row in grid.lower_rows],
        curve.options,
    )


@np.errstate(divide="ignore", invalid="ignore")
def contrast_quantiles(
    first: InvertedCurve, second: InvertedCurve, scale: str
) -> QuantileBounds:
    """Return the difference of the quantiles, or their ratio on any other `scale`.

    A limit is the extreme contrast over an ellipse of the two curves' errors. That
    needs no density, so it holds with ties, where percentiles of replicates do not.
    """
    compare = np.subtract if scale == DIFFERENCE else np.divide
    lower, upper = [], []
    for index in range(len(first.grid.lower_rows)):
        early, late = _trace_ellipse(first, second, index)
        values = compare(early, late)
        values[np.isnan(values)] = 0  # a ratio of 0 to 0 may have any value
        lower.append(np.array([values[0], values.min()]))
        early, late = _trace_ellipse(second, first, index)
        values = compare(late, early)
        values[np.isnan(values)] = np.inf
        upper.append(np.array([values[0], values.max()]))
    estimate = float(compare(first.quantile, second.quantile))
    # Past the end of a curve that has not reached its quantile, the order is unknown.
    for curve, other in ((first, second), (second, first)):
        if np.isinf(curve.quantile) and other.quantile > curve.points[-1]:
            estimate = np.nan
    return _nest_bounds(estimate, lower, upper, first.options)


def contrast_with_itself(curve: InvertedCurve, scale: str) -> QuantileBounds:
    """Return the null contrast, which neither confounding nor sampling can move."""
    null = float(scale != DIFFERENCE)
    ends = [np.full(2, null)] * len(curve.grid.lower_rows)
    estimate = null if np.isfinite(curve.quantile) else np.nan
    return _nest_bounds(estimate, ends, ends, curve.options)


def _trace_ellipse(
    early: InvertedCurve, late: InvertedCurve, index: int
) -> tuple[FloatArray, FloatArray]:
    """Return the lower bound of `early` and the upper bound of `late` at one Γ.

    The first entries have no sampling error, and the others go around the ellipse.
    """
    early_row, late_row = early.grid.upper_rows[index], late.grid.lower_rows[index]
    early_loadings, early_jump = early.measure_crossing(early_row)
    late_loadings, late_jump = late.measure_crossing(late_row)
    phase = np.arccos(np.clip(early_loadings @ late_loadings, -1, 1))
    radius = _compute_radius(early_jump, late_jump, phase, early.options.level)
    return (
        early.find_lower_ends(early_row, np.append(0, radius * np.cos(_ANGLES))),
        late.find_quantiles(late_row, np.append(0, radius * np.cos(_ANGLES - phase))),
    )


def _compute_radius(
    first_jump: float, second_jump: float, phase: float, level: float
) -> float:
    """Return the ellipse's radius in margins, which is 1 for continuous curves.

    With ties, the errors that give one contrast form a staircase, not a line. Its
    corners add a uniform error along it, of variance spacing² / 12. The worst case is
    a single corner, whose squared distance has a chi-bar-squared distribution.
    """
    rate = (1 - level) / 2
    deviate, weight = -scipy.special.ndtri(rate), (np.pi - phase) / (2 * np.pi)

    def compute_excess(distance: float) -> float:
        tail = scipy.special.ndtr(-distance) + weight * np.exp(-(distance**2) / 2)
        return tail - rate

    largest = scipy.optimize.brentq(compute_excess, deviate / 2, deviate + 3) / deviate
    spacing = np.hypot(
        first_jump, np.divide(second_jump - np.cos(phase) * first_jump, np.sin(phase))
    )
    return float(np.fmin(np.sqrt(1 + spacing**2 / 12), largest))


def _nest_bounds(
    estimate: float,
    lower: Sequence[FloatArray],
    upper: Sequence[FloatArray],
    options: BootstrapOptions,
) -> QuantileBounds:
    """Take running extremes of each Γ's (bound, limit) pair, from the estimate."""
    lowest = np.minimum.accumulate(np.fmin(lower, estimate)).T
    highest = np.maximum.accumulate(np.fmax(upper, estimate)).T
    if not options.n_boot:
        lowest[1] = highest[1] = np.nan
    return QuantileBounds(estimate, lowest[0], highest[0], lowest[1], highest[1])


def _measure_errors(
    estimate: Estimate, options: BootstrapOptions, point_count: int
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return the values, margins and loadings, with the axes (points, curves, ...)."""
    # A limit that is clipped to the curve's range would understate its margin.
    estimate = estimate.map_field(
        "feasible_range", lambda x: np.broadcast_to([-np.inf, np.inf], x.shape)
    )
    lower, upper = SamplingDistribution(estimate, options).compute_limits(options.level)
    margins = np.stack([estimate.value - lower, upper - estimate.value], axis=-1)
    margins = np.fmin(margins, _MAX_MARGIN).clip(_MIN_MARGIN)
    loadings = estimate.compute_loadings()
    loadings = divide_or_zero(loadings, np.linalg.norm(loadings, axis=2, keepdims=True))

    def split_terms(array: FloatArray) -> FloatArray:
        return array.reshape(point_count, -1, *array.shape[1:])

    return split_terms(estimate.value), split_terms(margins), split_terms(loadings)

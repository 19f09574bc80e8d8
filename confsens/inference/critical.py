"""The critical Γ: the first at which a bound, or its interval, reaches a threshold."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Protocol

import numpy as np

from confsens.arrays import BoolArray, FloatArray, IntArray, make_chunks
from confsens.estimators.scores import BoundGrid
from confsens.inference.bootstrap import BootstrapOptions
from confsens.inference.estimate import DIFFERENCE, Estimate, select_rows
from confsens.inference.limits import BoundCurves, Limits, SamplingDistribution

_MAX_NODES = 4
_ROOT_ITERATIONS = 6
_MAX_REACH = 0.25  # a root this near to a known point may be interpolated
_SCAN_STEPS = np.array([0.4, 1.0, 1.8])
_MAX_EXTRAPOLATION, _BRACKET_STEPS = 3.0, np.array([-0.2, 0.05, 0.3])
_MERGE_RADIUS = 0.1
# Before a root, a curve that is near 0 is checked at this many multiples of a spacing.
_CHECK_COUNT, _CHECK_SPACING_IN_TOLERANCES = 25, 20
_MAX_BATCH_POINTS = 12  # limits the memory of one evaluation
_INTERPOLATED_ROUNDS = 3  # after which every other round bisects


def find_first_roots(
    evaluate: Callable[[Sequence[float], BoolArray], FloatArray],
    points: FloatArray,
    values: FloatArray,
    limit: float,
    tolerance: float,
    roughness: FloatArray,
) -> FloatArray:
    """Return where each curve first falls to 0, or `limit` if it does not.

    `evaluate` maps increasing points to (curves, points) values. Its second argument
    marks the curves that are needed, and the others may be NaN. The search starts from
    the known `values` at the increasing `points`, and evaluates more only for roots
    that interpolation leaves uncertain by more than `tolerance`. A curve deviates from
    a smooth one as a random walk does, by `roughness` over a distance of 1, so it is
    also checked for an earlier root wherever it is that near to 0.
    """
    values, points = values[:, points <= limit], points[points <= limit]
    roots, is_known = np.full(len(values), np.nan), np.ones(values.shape, dtype=bool)
    for round_index in count():
        requests: list[float] = []
        checks: list[float] = []
        windows = np.full((len(values), 2), np.nan)
        for curve in np.flatnonzero(np.isnan(roots)):
            known = points[is_known[curve]], values[curve, is_known[curve]]
            settings = tolerance, roughness[curve]
            root, proposed = _locate_root(*known, limit, *settings, round_index)
            unchecked = _list_unchecked_points(*known, root, *settings)
            roots[curve] = np.nan if unchecked else root
            requests += proposed
            checks += unchecked
            if needed := proposed + unchecked:
                windows[curve] = (
                    min(needed) - _MERGE_RADIUS,
                    max(needed) + _MERGE_RADIUS,
                )
        new = np.union1d(
            checks, _merge_points(requests, _MERGE_RADIUS / 8**round_index)
        )
        if not len(new):
            break
        points, columns = np.unique(np.append(points, new), return_inverse=True)
        old_columns, new_columns = np.split(columns, [values.shape[1]])
        table = np.full((len(values), len(points)), np.nan)
        mask = np.zeros(table.shape, dtype=bool)
        table[:, old_columns], mask[:, old_columns] = values, is_known
        values, is_known = table, mask
        for batch in make_chunks(len(new), _MAX_BATCH_POINTS):
            first, last = new[batch][[0, -1]]
            is_needed = (windows[:, 0] <= last) & (first <= windows[:, 1])
            found = evaluate(new[batch].tolist(), is_needed)
            is_found, index = is_needed[:, None] | ~np.isnan(found), new_columns[batch]
            values[:, index] = np.where(is_found, found, values[:, index])
            is_known[:, index] |= is_found
    return roots


def _locate_root(
    points: FloatArray,
    values: FloatArray,
    limit: float,
    tolerance: float,
    roughness: float,
    round_index: int,
) -> tuple[float, list[float]]:
    """Return the root, or else NaN and the points to evaluate next."""
    if values[0] <= 0:
        return points[0], []
    has_crossed = values <= 0
    stop = int(has_crossed.argmax()) if has_crossed.any() else len(points)
    left, right = points[stop - 1], np.append(points, limit)[stop]
    if left >= limit:
        return limit, []
    root, error, slope = _interpolate_root(points, values, stop)
    distance = np.abs(points - root).min()
    is_smooth = (
        distance <= _MAX_REACH and roughness * distance**0.5 <= tolerance * -slope
    )
    if (
        left <= root <= right
        and error <= tolerance / 4
        and (is_smooth or distance <= tolerance / 2)
    ):
        return root, []
    if stop == len(points):
        # Three points around a smooth curve's extrapolated root usually settle it.
        is_near = left < root < left + _SCAN_STEPS[1]
        if (
            not is_near
            and left < root < left + _MAX_EXTRAPOLATION
            and roughness * _MAX_REACH**0.5 <= tolerance * -slope
        ):
            return np.nan, np.minimum(root + _BRACKET_STEPS, limit).tolist()
        if not is_near:
            return np.nan, np.minimum(left + _SCAN_STEPS, limit).tolist()
        # A curve that flattens must not be approached for ever.
        return np.nan, [min(max(root, left + 0.01 * 2**round_index), limit)]
    if right - left <= tolerance:
        pair = [stop, stop - 1]
        return np.interp(0, values[pair], points[pair]), []
    if not left <= root <= right or (
        round_index > _INTERPOLATED_ROUNDS and round_index % 2
    ):
        root = (left + right) / 2
    return np.nan, [np.clip(root, left + tolerance / 4, right - tolerance / 4)]


def _list_unchecked_points(
    points: FloatArray,
    values: FloatArray,
    root: float,
    tolerance: float,
    roughness: float,
) -> list[float]:
    """Return the points before `root` at which the curve could already be below 0."""
    if not np.isfinite(root + roughness):
        return []
    spacing = _CHECK_SPACING_IN_TOLERANCES * tolerance
    candidates = spacing * (np.floor(root / spacing) - np.arange(_CHECK_COUNT))
    is_before = points < root
    gaps = np.abs(candidates[:, None] - np.append(points, root)).min(axis=1)
    expected = np.interp(
        candidates, np.append(points[is_before], root), np.append(values[is_before], 0)
    )
    is_unchecked = (candidates > points[0]) & (gaps > spacing / 2)
    return candidates[is_unchecked & (expected < roughness)].tolist()


@np.errstate(over="ignore", invalid="ignore")  # the iteration may diverge
def _interpolate_root(
    points: FloatArray, values: FloatArray, stop: int
) -> tuple[float, float, float]:
    """Return the root before index `stop` of a polynomial through the nearest points.

    Return also its error, from the last terms in Newton's form, and the slope.
    """
    last = min(stop, len(points) - 1)
    if not last or not -np.inf < values[last] < values[last - 1] < np.inf:
        return np.nan, np.inf, 0.0
    pair = [last, last - 1]
    (slope,) = np.diff(values[pair]) / np.diff(points[pair])
    root = points[last] - values[last] / slope
    distances = np.abs(points - root)
    distances[pair] = -1
    nodes = np.argsort(distances, kind="stable")[:_MAX_NODES]
    x, differences = points[nodes], values[nodes]
    for order in range(1, len(x)):
        differences[order:] = np.diff(differences)[order - 1 :] / (
            x[order:] - x[:-order]
        )

    def list_terms(point: float) -> FloatArray:
        return differences * np.cumprod(np.append(1, point - x[:-1]))

    linear_root = root
    for _ in range(_ROOT_ITERATIONS):
        root -= list_terms(root).sum() / slope
    corrections = np.abs(list_terms(root) / slope)
    residual = abs(list_terms(root).sum() / slope)
    if not residual < corrections[2:].sum() / 100 + 1e-12:
        return linear_root, np.inf, slope
    if len(x) < _MAX_NODES or (np.diff(values[np.sort(nodes)]) >= 0).any():
        return root, np.inf, slope
    # The last term alone can be small by chance.
    return root, max(corrections[-1], corrections[-2] / 20) + residual, slope


def _merge_points(points: Sequence[float], radius: float) -> list[float]:
    """Replace each run of points within `radius` by its largest."""
    merged: list[float] = []
    for point in sorted(points, reverse=True):
        if not merged or merged[-1] - point > radius:
            merged.append(float(point))
    return merged[::-1]


SEARCH_LIMIT = 1000.0
START_GAMMAS = (1.0, 1.5, 2.0)  # for a search that has no table to start from
_LOG_LIMIT = float(np.log(SEARCH_LIMIT))
_JUMP_FACTOR = 3
# In log Γ. Each round of a refit bootstrap is expensive, and its limits are noisy.
_TOLERANCES = {"scores": 1e-3, "refit": 1e-2}


@dataclass(frozen=True)
class CriticalGamma:
    """Where the bound, the pointwise limit and the joint limit reach the threshold.

    Each is `SEARCH_LIMIT` if it never does. The limits' are NaN without a bootstrap,
    and all are NaN for a term that the data cannot estimate.
    """

    gamma: float
    gamma_ci: float
    gamma_joint: float
    is_above: bool


class BoundSource(Protocol):
    """The terms of one cell, which can be evaluated at any Γ."""

    def build_grid(self, gammas: Sequence[float]) -> BoundGrid: ...

    def compute_values(self, grid: BoundGrid) -> FloatArray: ...

    def estimate_terms(self, grid: BoundGrid, terms: IntArray) -> Estimate: ...


@dataclass(frozen=True, eq=False)
class CriticalSearch:
    """The search for where each term's bound and two limits reach `threshold`."""

    curves: BoundCurves
    options: BootstrapOptions
    threshold: float
    scale: str

    def find_critical_gammas(
        self, source: BoundSource, terms: slice, estimate: Estimate, grid: BoundGrid
    ) -> list[CriticalGamma]:
        """Search from `estimate`, the values of `terms` on the table's `grid`."""
        curves, threshold = self.curves.select_terms(terms), self.threshold
        is_above = curves.estimate > threshold
        logs = self._find_roots(source, terms, is_above, estimate, grid)
        roots = np.where(logs >= _LOG_LIMIT, SEARCH_LIMIT, np.exp(logs))
        # The table's curves are nested or made monotone, so they can cross sooner.
        lower = np.array([curves.lower, curves.ci_lower, curves.joint_ci_lower])
        upper = np.array([curves.upper, curves.ci_upper, curves.joint_ci_upper])
        has_crossed = np.where(is_above[:, None], lower < threshold, upper > threshold)
        crossings = np.where(has_crossed, curves.gammas, np.inf).min(axis=2)
        roots = np.minimum.accumulate(np.minimum(roots, crossings))
        roots = np.where(curves.is_estimable, roots, np.nan)
        return list(map(CriticalGamma, *roots.tolist(), is_above.tolist(), strict=True))

    def _find_roots(
        self,
        source: BoundSource,
        terms: slice,
        is_above: BoolArray,
        estimate: Estimate,
        grid: BoundGrid,
    ) -> FloatArray:
        """Return the (3, terms) log Γ at which the curves cross."""
        options, limits = self.options, self.curves.raw_limits
        pairs = [(estimate.value, estimate.value)]
        if not options.n_boot:
            distances = self._measure_rows(pairs, grid, is_above)
        elif limits is None:
            distances = self._measure_estimate(estimate, grid, is_above)
        else:
            pairs += [(lower[terms], upper[terms]) for lower, upper in limits]
            distances = self._measure_rows(pairs, grid, is_above)
        # A sample's bound jumps when an episode changes side, by about its influence.
        std_errors = estimate.std_error.max(axis=1)
        std_errors = np.nan_to_num(std_errors, nan=np.inf, posinf=np.inf)
        jumps = _JUMP_FACTOR * std_errors / np.sqrt(estimate.degrees_of_freedom + 1)
        found = find_first_roots(
            partial(self._compute_distances, source, is_above),
            np.log(grid.row_gammas[grid.lower_rows]),
            distances,
            _LOG_LIMIT,
            _TOLERANCES[options.kind if options.n_boot else "scores"],
            np.resize(jumps, len(distances)),
        )
        roots = np.full((3, len(is_above)), np.nan)
        roots.flat[: len(found)] = found
        return roots

    def _compute_distances(
        self,
        source: BoundSource,
        is_above: BoolArray,
        log_gammas: Sequence[float],
        is_needed: BoolArray,
    ) -> FloatArray:
        grid = source.build_grid(np.exp(log_gammas).tolist())
        is_needed = is_needed.reshape(-1, len(is_above))
        distances = np.full((*is_needed.shape, len(grid.lower_rows)), np.nan)
        # Limits cost more than bounds, so only the terms that need a value get them.
        if is_needed[1:].any():
            terms = np.flatnonzero(is_needed.any(axis=0))
            estimate = source.estimate_terms(grid, terms)
            found = self._measure_estimate(estimate, grid, is_above[terms])
            distances[:, terms] = found.reshape(3, len(terms), -1)
        else:
            values = source.compute_values(grid)
            distances[0] = self._measure_rows([(values, values)], grid, is_above)
        return np.vstack(list(distances))[:, -len(log_gammas) :]

    def _measure_estimate(
        self, estimate: Estimate, grid: BoundGrid, is_above: BoolArray
    ) -> FloatArray:
        """Return the distances of the bounds, and of the pointwise and joint limits."""
        estimate = select_rows(estimate, _find_rows(grid, is_above))
        distribution = SamplingDistribution(estimate, self.options)
        # Between the table's values of Γ, its joint level is interpolated.
        gammas = grid.row_gammas[grid.lower_rows]
        joint = np.interp(gammas, self.curves.gammas, self.curves.joint_levels)
        limits = map(distribution.compute_limits, (self.options.level, joint))
        pairs = [(estimate.value, estimate.value), *limits]
        return self._measure_distances(pairs, is_above)

    def _measure_rows(
        self, pairs: Sequence[Limits], grid: BoundGrid, is_above: BoolArray
    ) -> FloatArray:
        """Return the distances of `pairs`, which have all the rows of `grid`."""
        select = partial(np.take_along_axis, indices=_find_rows(grid, is_above), axis=1)
        selected = [(select(lower), select(upper)) for lower, upper in pairs]
        return self._measure_distances(selected, is_above)

    def _measure_distances(
        self, pairs: Sequence[Limits], is_above: BoolArray
    ) -> FloatArray:
        """Return the (curves, Γ) distances from the threshold, on each term's side."""
        side = is_above[:, None]
        values = np.array([np.where(side, lower, upper) for lower, upper in pairs])
        distances = values - self.threshold
        if self.scale != DIFFERENCE:
            # The root finder needs finite values, and 0 / 0 excludes no threshold.
            distances = np.nan_to_num(0.5 - self.threshold / (values + self.threshold))
        return np.where(side, distances, -distances).reshape(-1, values.shape[-1])


def _find_rows(grid: BoundGrid, is_above: BoolArray) -> IntArray:
    """Return the (terms, Γ) rows of the bounds on each term's side."""
    return np.where(is_above[:, None], grid.lower_rows, grid.upper_rows)

"""Confidence limits, pointwise and joint, and their curves along a grid of Γ."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import scipy

from confsens.arrays import BoolArray, FloatArray
from confsens.estimators.scores import BoundGrid
from confsens.inference.bootstrap import BootstrapDraws, draw_errors_and_pivots
from confsens.inference.estimate import (
    Estimate,
    compute_ratio_limits,
    list_ratio_sources,
    pool_errors,
    pool_limits,
)

type Limits = tuple[FloatArray, FloatArray]


class BootstrapDistribution:
    """The replicates of an estimate, from which limits at any level follow."""

    def __init__(self, estimate: Estimate, draws: BootstrapDraws) -> None:
        self._estimate, self._errors = estimate, estimate.refit_errors
        self._pivots, n_boot = None, draws.options.n_boot
        sources = estimate.imputations or (
            estimate.components
            if estimate.difference is None
            else list_ratio_sources(estimate)
        )
        self._components = [BootstrapDistribution(c, draws) for c in sources]
        if estimate.imputations:
            replicates = [c._errors for c in self._components]
            self._errors = pool_errors(estimate, replicates, draws.seed)
        elif n_boot and not self._errors.size:
            shape = (*estimate.value.shape, n_boot)
            errors, pivots = draw_errors_and_pivots(
                estimate.influence.reshape(estimate.value.size, -1),
                estimate.tail_excess.max(axis=2).ravel(),
                draws,
            )
            pivots.sort(axis=-1)
            self._errors, self._pivots = errors.reshape(shape), pivots.reshape(shape)

    @cached_property
    def _sorted_margins(self) -> FloatArray:
        return _sort_margins(self._errors, self._estimate.tail_excess)

    def compute_limits(self, level: FloatArray | float) -> Limits:
        """Return the lower and upper limits at `level`, which may differ by row.

        Each is the furthest of Student's limit, the percentile limit with one extra
        episode and, for the score bootstrap, the studentised limit. Without replicates,
        they are NaN.
        """
        estimate, value = self._estimate, self._estimate.value
        if not self._errors.size:
            return np.full_like(value, np.nan), np.full_like(value, np.nan)
        if estimate.imputations or estimate.difference is not None:
            limits = np.array([c.compute_limits(level) for c in self._components])
            if estimate.imputations:
                return pool_limits(estimate, limits, level)
            return compute_ratio_limits(estimate, limits)
        degrees_of_freedom = estimate.degrees_of_freedom[:, None]
        if self._pivots is None:
            # A standard error from few refits has sampling error of its own.
            replicate_count = self._errors.shape[-1] - 1
            effective = degrees_of_freedom / (1 + degrees_of_freedom / replicate_count)
            multiples = compute_t_quantile(level, effective)
        else:
            multiples = compute_t_quantile(level, degrees_of_freedom)
            quantiles = [
                _read_upper_quantile(self._pivots, level),
                -_read_upper_quantile(self._pivots[..., ::-1], level),
            ]
            multiples = np.maximum(multiples, quantiles)
        margins = _read_upper_quantile(self._sorted_margins, level)
        margins = np.maximum(multiples * estimate.std_error, margins)
        below, above = np.where(degrees_of_freedom > 0, margins, np.inf)
        lower, upper = value - below, value + above
        if self._components:
            totals = np.sum([c.compute_limits(level) for c in self._components], axis=0)
            lower, upper = np.maximum(lower, totals[0]), np.minimum(upper, totals[1])
        minimum, maximum = estimate.feasible_range.T[:, :, None]
        return lower.clip(minimum, maximum), upper.clip(minimum, maximum)

    def find_joint_levels(self, grid: BoundGrid, level: float) -> FloatArray:
        """Return, by Γ, the pointwise level at which all terms' limits hold together.

        It comes from the quantile of the largest standardised error (max-t), and lies
        between `level` and Bonferroni's level.
        """
        std_error = self._estimate.std_error
        if self._errors.size and np.isinf(std_error).any():  # a ratio of 0 or infinity
            std_error = np.where(np.isinf(std_error), self._errors.std(2), std_error)
        is_random = (std_error > 0).any(axis=1)
        if not self._errors.size or is_random.sum() < 2:
            return np.full(len(grid.lower_rows), level)
        scales = np.where(std_error > 0, std_error, np.inf)[is_random, :, None]
        pivots = self._errors[is_random] / scales
        largest = np.maximum(
            pivots[:, grid.lower_rows], -pivots[:, grid.upper_rows]
        ).max(axis=0)
        levels = (
            2
            * scipy.special.ndtr(np.quantile(largest, level, axis=1, method="weibull"))
            - 1
        )
        return levels.clip(level, 1 - (1 - level) / is_random.sum())


def compute_percentile_margins(
    errors: FloatArray, tail_excess: FloatArray, level: FloatArray | float
) -> FloatArray:
    """Return the distances to the lower and upper percentile limits, on a first axis.

    Each side has one more unit, whose influence is that entry of `tail_excess`. For a
    proportion, these are the Clopper–Pearson limits.
    """
    return _read_upper_quantile(_sort_margins(errors, tail_excess), level)


def _sort_margins(errors: FloatArray, tail_excess: FloatArray) -> FloatArray:
    n_boot = errors.shape[-1]
    # Replicates are in random order, so that unit's multipliers can be exact quantiles.
    multipliers = -np.log(np.arange(1, n_boot + 1) / (n_boot + 1))
    excess = np.moveaxis(tail_excess, -1, 0)[..., None]
    margins = np.multiply(excess, multipliers, order="C")
    margins[0] -= errors
    margins[1] += errors
    margins.sort(axis=-1)
    return margins


def compute_t_quantile(
    level: FloatArray | float, degrees_of_freedom: FloatArray | float
) -> FloatArray:
    return scipy.special.stdtrit(np.maximum(degrees_of_freedom, 1.0), (1 + level) / 2)


def _read_upper_quantile(draws: FloatArray, level: FloatArray | float) -> FloatArray:
    """Return Weibull's quantile of the sorted last axis. `level` may be an array."""
    n_draws = draws.shape[-1]
    position = np.clip((1 + level) / 2 * (n_draws + 1) - 1, 0, n_draws - 1)
    index = np.broadcast_to(
        np.minimum(position, n_draws - 2).astype(int), draws.shape[:-1]
    )
    pairs = np.take_along_axis(draws, index[..., None] + [0, 1], axis=-1)
    return pairs[..., 0] + (position - index) * (pairs[..., 1] - pairs[..., 0])


_VALUE_FIELDS = (
    "estimate",
    "lower",
    "upper",
    "ci_lower",
    "ci_upper",
    "joint_ci_lower",
    "joint_ci_upper",
)
_ERROR_FIELDS = ("std_error_lower", "std_error_upper")


@dataclass(frozen=True, eq=False)
class BoundCurves:
    """(terms, Γ) arrays over `gammas`, which start at 1. Limits may be NaN.

    `joint_levels` has the pointwise level of the joint limits at each Γ. `raw_limits`
    are the estimate's own pointwise and joint limits, unless the curves were changed.
    """

    gammas: FloatArray
    estimate: FloatArray  # (terms,)
    is_estimable: BoolArray  # (terms,)
    lower: FloatArray
    upper: FloatArray
    std_error_lower: FloatArray
    std_error_upper: FloatArray
    ci_lower: FloatArray
    ci_upper: FloatArray
    joint_ci_lower: FloatArray
    joint_ci_upper: FloatArray
    joint_levels: FloatArray
    was_nested: bool
    was_clipped: bool
    raw_limits: tuple[Limits, Limits] | None = None

    def map_values(self, function: Callable[[FloatArray], FloatArray]) -> BoundCurves:
        """Apply `function` to the estimate, the bounds and the limits."""
        return self._map_fields(function, _VALUE_FIELDS)

    def scale_values(self, factor: float) -> BoundCurves:
        return self._map_fields(lambda x: factor * x, _VALUE_FIELDS + _ERROR_FIELDS)

    def select_terms(self, terms: slice) -> BoundCurves:
        names = (*_VALUE_FIELDS, *_ERROR_FIELDS, "is_estimable")
        return self._map_fields(lambda values: values[terms], names)

    def _map_fields(
        self, function: Callable[[Any], Any], names: tuple[str, ...]
    ) -> BoundCurves:
        changes = {name: function(getattr(self, name)) for name in names}
        return replace(self, **changes, raw_limits=None)


def build_bound_curves(
    estimate: Estimate,
    grid: BoundGrid,
    draws: BootstrapDraws,
    clip_values: bool,
    is_joint: bool = True,
) -> BoundCurves:
    """Compute the limits, and take running extremes from Γ = 1, which only widens.

    Limits are always within the feasible range. `clip_values` puts the estimate and
    the bounds there too.
    """
    value, lower_rows, upper_rows = estimate.value, grid.lower_rows, grid.upper_rows
    distribution, level = BootstrapDistribution(estimate, draws), draws.options.level
    pointwise = joint = distribution.compute_limits(level)
    levels = np.full(len(lower_rows), level)
    if is_joint:
        levels = distribution.find_joint_levels(grid, level)
    if (levels > level).any():
        joint = distribution.compute_limits(
            np.interp(grid.row_gammas, grid.row_gammas[lower_rows], levels)
        )
    minimum, maximum = estimate.feasible_range.T[:, :, None]
    # A ratio of 0 to 0 has no estimate, and may have any value.
    lowest, highest = (np.where(np.isnan(value), x, value) for x in (minimum, maximum))
    # Upper values are negated, so that one running minimum serves both sides.
    raw = np.array(
        [
            [lower[:, lower_rows] for lower in (lowest, pointwise[0], joint[0])],
            [-upper[:, upper_rows] for upper in (highest, pointwise[1], joint[1])],
        ]
    )
    nested = np.minimum.accumulate(raw, axis=-1)
    nested[:, 0] = np.minimum(nested[:, 0], [lowest[:, :1], -highest[:, :1]])
    tolerance = 1e-9 * np.abs(value).max(initial=0, where=np.isfinite(value))
    was_nested = bool((raw[:, :2] > nested[:, :2] + tolerance).any())
    lower, ci_lower, joint_lower = nested[0]
    upper, ci_upper, joint_upper = -nested[1]
    point = value[:, :1]
    if clip_values:
        point, lower, upper = (
            array.clip(minimum, maximum) for array in (point, lower, upper)
        )
    is_estimable = (estimate.degrees_of_freedom > 0) & ~np.isnan(value[:, 0])
    is_at_boundary = (ci_lower <= minimum) | (ci_upper >= maximum)
    is_moved = ~np.isclose([lower, -upper], nested[:, 0], rtol=0, atol=tolerance)
    return BoundCurves(
        gammas=grid.row_gammas[lower_rows],
        estimate=point[:, 0],
        is_estimable=is_estimable,
        lower=lower,
        upper=upper,
        std_error_lower=estimate.std_error[:, lower_rows],
        std_error_upper=estimate.std_error[:, upper_rows],
        ci_lower=ci_lower,
        ci_upper=ci_upper,
        joint_ci_lower=joint_lower,
        joint_ci_upper=joint_upper,
        joint_levels=levels,
        was_nested=was_nested,
        was_clipped=bool(is_at_boundary[is_estimable].any() or is_moved.any()),
        raw_limits=(pointwise, joint),
    )

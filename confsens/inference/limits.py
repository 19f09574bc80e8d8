"""Confidence limits, pointwise and joint, and the curves that are reported."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import scipy

from confsens.arrays import BoolArray, FloatArray, divide_or_zero
from confsens.estimators.scores import BoundGrid
from confsens.inference.bootstrap import (
    DEFAULT_REPLICATES,
    BootstrapOptions,
    ErrorDistribution,
)
from confsens.inference.estimate import (
    Estimate,
    compute_ratio_limits,
    convert_from_additive,
    convert_to_additive,
    list_ratio_sources,
    pool_limits,
    reconcile_limits,
)
from confsens.randomness import Stream, make_generator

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

type Limits = tuple[FloatArray, FloatArray]


class SamplingDistribution:
    """The sampling error of an estimate, from which limits at any level follow."""

    def __init__(self, estimate: Estimate, options: BootstrapOptions) -> None:
        self._estimate, self._options = estimate, options

    def compute_limits(self, level: FloatArray | float) -> Limits:
        """Return the lower and upper limits at `level`, which may differ by row.

        With `n_boot=0`, they are NaN.
        """
        estimate, value = self._estimate, self._estimate.value
        if not self._options.n_boot:
            return np.full_like(value, np.nan), np.full_like(value, np.nan)
        if self._options.is_wald:
            return _compute_wald_limits(estimate, level)
        parts = np.array([each.compute_limits(level) for each in self._sources])
        if estimate.imputations:
            limits = pool_limits(estimate, parts, level)
            if estimate.difference is None:
                return limits
            difference = SamplingDistribution(estimate.difference, self._options)
            return reconcile_limits(estimate, limits, difference.compute_limits(level))
        if estimate.difference is not None:
            return compute_ratio_limits(estimate, parts)
        below, above = self._compute_margins(level)
        lower, upper = value - below, value + above
        if estimate.components:
            totals = parts.sum(axis=0)
            lower, upper = np.maximum(lower, totals[0]), np.minimum(upper, totals[1])
        minimum, maximum = estimate.feasible_range.T[:, :, None]
        return lower.clip(minimum, maximum), upper.clip(minimum, maximum)

    @cached_property
    def _sources(self) -> list[SamplingDistribution]:
        estimate = self._estimate
        sources = estimate.imputations or estimate.components
        if estimate.difference is not None and not estimate.imputations:
            sources = list_ratio_sources(estimate)
        return [SamplingDistribution(each, self._options) for each in sources]

    @cached_property
    def _errors(self) -> ErrorDistribution:
        estimate = self._estimate
        return ErrorDistribution.from_influence(
            estimate.influence, estimate.std_error, estimate.tail_excess
        )

    def _compute_margins(self, level: FloatArray | float) -> FloatArray:
        """Return Student's margins, plus what the bootstrap adds to the normal ones."""
        estimate, deviate = self._estimate, scipy.special.ndtri((1 + level) / 2)
        degrees_of_freedom = estimate.degrees_of_freedom[:, None]
        margins = self._errors.compute_quantiles(deviate)
        refit_count = estimate.refit_errors.shape[-1]
        if refit_count or not estimate.is_binomial:
            effective = degrees_of_freedom
            if refit_count:  # a standard error from few refits has an error of its own
                effective = effective / (1 + effective / (refit_count - 1))
            margins = np.maximum(margins - deviate * estimate.std_error, 0)
            margins += compute_t_quantile(level, effective) * estimate.std_error
        return np.where(degrees_of_freedom > 0, margins, np.inf)


def compute_t_quantile(
    level: FloatArray | float, degrees_of_freedom: FloatArray | float
) -> FloatArray:
    return scipy.special.stdtrit(np.maximum(degrees_of_freedom, 1.0), (1 + level) / 2)


@np.errstate(invalid="ignore")
def _compute_wald_limits(estimate: Estimate, level: FloatArray | float) -> Limits:
    """Imputations need Student's quantile, since few of them estimate a variance."""
    scale, degrees_of_freedom = estimate.effect_scale, estimate.degrees_of_freedom
    counts = degrees_of_freedom[:, None] if estimate.imputations else np.inf
    margins = compute_t_quantile(level, counts) * estimate.std_error
    center = convert_to_additive(estimate.value, scale)
    lower, upper = (
        convert_from_additive(
            np.where(np.isfinite(margins), center + sign * margins, sign * np.inf),
            scale,
        )
        for sign in (-1, 1)
    )
    return lower, upper


class JointErrors:
    """The largest standardised error over all terms (max-t), for normal errors."""

    def __init__(self, estimate: Estimate, seed: int) -> None:
        loadings = estimate.compute_loadings()
        norms = np.linalg.norm(loadings, axis=2, keepdims=True)
        loadings = divide_or_zero(loadings, norms)
        is_random = loadings.any(axis=(1, 2)) & (estimate.degrees_of_freedom > 0)
        self._loadings = loadings[is_random]
        rng, count = make_generator(seed, Stream.JOINT_LEVEL), DEFAULT_REPLICATES
        size = min(2 * len(self._loadings), loadings.shape[2])
        self._normals = rng.normal(size=(size, count))
        self._uniforms = 1 - rng.random(count)

    def build_level_finder(
        self, lower_row: int, upper_row: int
    ) -> Callable[[float], float]:
        """Return the map from a joint level to the pointwise level that gives it.

        Each draw is conditioned on one error being beyond its limit, and counts by the
        reciprocal of the number that are (Owen, Maximov and Chertkov, 2019). That has
        far less noise than a count of rare draws.
        """
        loadings, uniforms = self._loadings, self._uniforms
        errors = np.vstack([loadings[:, lower_row], -loadings[:, upper_row]])
        if len(loadings) < 2 or not len(errors := errors[errors.any(axis=1)]):
            return lambda level: level
        # The errors are `root` times standard normals.
        root, count = np.linalg.qr(errors.T, mode="r").T, len(uniforms)
        normals = self._normals[: root.shape[1]]
        directions = root[(np.arange(count) * len(root) + len(root) // 2) // count].T
        # Each error's correlation with the chosen one, and its independent part.
        correlations = root @ directions
        rest = root @ (normals - directions * np.vecdot(normals, directions, axis=0))

        def find_level(level: float) -> float:
            rate = union_rate = (1 - level) / len(root)
            for _ in range(2):  # the limit hardly changes the mean
                draws = rest + correlations * -scipy.special.ndtri(uniforms * rate)
                counts = (draws >= -scipy.special.ndtri(rate) - 1e-9).sum(axis=0)
                rate = min(union_rate / np.mean(1 / np.maximum(counts, 1)), 0.5)
            return max(1 - 2 * float(rate), level)

        return find_level


def find_joint_levels(
    estimate: Estimate, grid: BoundGrid, options: BootstrapOptions, seed: int
) -> FloatArray:
    """Return, by Γ, the pointwise level at which all terms' limits hold together."""
    if not options.n_boot or len(estimate.value) < 2:
        return np.full(len(grid.lower_rows), options.level)
    errors = JointErrors(estimate, seed)
    finders = map(
        errors.build_level_finder, grid.lower_rows, grid.upper_rows, strict=True
    )
    return np.array([find_level(options.level) for find_level in finders])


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
    options: BootstrapOptions,
    clip_values: bool,
    joint_levels: FloatArray | None = None,
) -> BoundCurves:
    """Compute the limits, and take running extremes from Γ = 1, which only widens.

    Bootstrap limits are within the feasible range, unless a bound is outside it.
    `clip_values` puts the estimate and the bounds there too.
    """
    value, lower_rows, upper_rows = estimate.value, grid.lower_rows, grid.upper_rows
    distribution, level = SamplingDistribution(estimate, options), options.level
    pointwise = joint = distribution.compute_limits(level)
    levels = np.full(len(lower_rows), level) if joint_levels is None else joint_levels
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
    point, (floor, ceiling) = value[:, :1], estimate.bound_range.T[:, :, None]
    lower = np.maximum(lower, np.minimum(floor, lower[:, :1]))
    upper = np.minimum(upper, np.maximum(ceiling, upper[:, :1]))
    if clip_values:
        point, lower, upper = (
            array.clip(minimum, maximum) for array in (point, lower, upper)
        )
    ci_lower, ci_upper = np.minimum(ci_lower, lower), np.maximum(ci_upper, upper)
    joint_lower = np.minimum(joint_lower, ci_lower)
    joint_upper = np.maximum(joint_upper, ci_upper)
    is_estimable = (estimate.degrees_of_freedom > 0) & ~np.isnan(value[:, 0])
    is_at_boundary = (ci_lower == minimum) | (ci_upper == maximum)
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

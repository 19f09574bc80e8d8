"""Bootstrap replicates, and the confidence limits that they give."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import scipy

from confsens.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    divide_or_zero,
    make_chunks,
    sum_by_group,
)
from confsens.cache import Cache
from confsens.estimators.scores import BoundGrid
from confsens.inference.estimate import (
    Estimate,
    compute_ratio_limits,
    list_ratio_sources,
    pool_errors,
    pool_limits,
)
from confsens.parallel import ParallelConfig
from confsens.randomness import Stream, make_generator

MAX_BLOCKS = 1_000
MANY_STATISTICS = 256
_MERGED_BLOCKS = 250
_REPLICATES_PER_JOB = 10
_MAX_KEPT_BATCHES = 16  # those of the default n_boot
_REPLICATES_PER_BATCH = 64  # the multipliers of a batch fit the CPU cache
# An exponential multiplier has twice the skewness of a resampling count. With this
# power of it in the variance, the pivot has the resampling bootstrap's skewness.
_VARIANCE_POWER = 1.25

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


@dataclass(frozen=True)
class BootstrapOptions:
    """The arguments for intervals. `kind` is "auto", "scores" or "refit"."""

    level: float = 0.95
    n_boot: int = 999
    kind: str = "auto"
    parallel: ParallelConfig = field(default_factory=ParallelConfig)


@dataclass(frozen=True, eq=False)
class SamplingUnits:
    """The independent units: episodes, or their clusters."""

    clusters: IntArray | None
    n_episodes: int
    seed: int

    @cached_property
    def count(self) -> int:
        return (
            self.n_episodes if self.clusters is None else int(self.clusters.max()) + 1
        )

    @cached_property
    def blocks(self) -> IntArray:
        """Each unit's random block. Block sums keep a sum's variance and skewness."""
        if self.count <= MAX_BLOCKS:
            return np.arange(self.count)
        return (
            make_generator(self.seed, Stream.REPLICATE_BLOCKS).permutation(self.count)
            % MAX_BLOCKS
        )

    def sum_by_unit(self, values: FloatArray) -> FloatArray:
        """Sum (rows, episodes) `values` within units."""
        return values if self.clusters is None else sum_by_group(values, self.clusters)

    def sum_by_block(self, values: FloatArray) -> FloatArray:
        """Sum (rows, units) `values` within at most `MAX_BLOCKS` blocks."""
        return values if self.count <= MAX_BLOCKS else sum_by_group(values, self.blocks)

    def sum_episodes_by_block(
        self, values: FloatArray, unit_blocks: FloatArray
    ) -> FloatArray:
        """Sum `values` by blocks of episodes. Unclustered, that is `unit_blocks`."""
        if self.clusters is None:
            return unit_blocks
        return SamplingUnits(None, self.n_episodes, self.seed).sum_by_block(values)

    def draw_multipliers(self, replicate: int) -> FloatArray:
        """Return each episode's multiplier, which depends only on `replicate`."""
        rng = make_generator(self.seed, Stream.REFIT_WEIGHTS, replicate)
        multipliers = rng.exponential(size=self.count)
        return multipliers if self.clusters is None else multipliers[self.clusters]


@dataclass(frozen=True, eq=False)
class BootstrapDraws:
    """The multipliers of the score bootstrap, which related estimates share."""

    options: BootstrapOptions
    seed: int
    _batches: Cache = field(default_factory=Cache, init=False)

    def iterate_batches(self, n_blocks: int) -> Iterator[FloatArray]:
        """Yield (2, replicates, blocks) multipliers, then their `_VARIANCE_POWER`."""
        for batch in range(math.ceil(self.options.n_boot / _REPLICATES_PER_BATCH)):
            draw = partial(_draw_with_powers, self.seed, batch, n_blocks)
            is_kept = batch < _MAX_KEPT_BATCHES
            draws = (
                self._batches.get_or_compute((batch, n_blocks), draw)
                if is_kept
                else draw()
            )
            yield draws[:, : self.options.n_boot - batch * _REPLICATES_PER_BATCH]


def run_score_bootstrap(
    statistic: Callable[[FloatArray], FloatArray], n_blocks: int, n_boot: int, seed: int
) -> FloatArray:
    """Evaluate `statistic` on (replicates, blocks) multipliers with a row mean of 1.

    `statistic` returns an array with replicates on its last axis, and so does this.
    """
    batches = BootstrapDraws(BootstrapOptions(n_boot=n_boot), seed).iterate_batches(
        n_blocks
    )
    return np.concatenate([statistic(draws[0]) for draws in batches], axis=-1)


def _draw_with_powers(seed: int, batch: int, n_blocks: int) -> FloatArray:
    multipliers, powers = draws = np.empty((2, _REPLICATES_PER_BATCH, n_blocks))
    make_generator(seed, Stream.MULTIPLIERS, batch).standard_exponential(
        out=multipliers
    )
    multipliers /= multipliers.mean(axis=1, keepdims=True)
    np.sqrt(np.sqrt(multipliers, out=powers), out=powers)
    powers *= multipliers
    return draws


def draw_errors_and_pivots(
    influence: FloatArray, min_std_errors: FloatArray, draws: BootstrapDraws
) -> tuple[FloatArray, FloatArray]:
    """Return each replicate's error, and that error over its own standard error.

    `influence` has shape (statistics, blocks). `min_std_errors` keeps the pivot finite
    in a replicate that gives almost no weight to the only influential block.
    """
    # For many statistics the products dominate, and single precision halves their time.
    dtype = np.float32 if len(influence) > MANY_STATISTICS else np.float64
    n_blocks = influence.shape[1]
    scale = np.abs(influence).max(axis=1, keepdims=True)
    scale[scale == 0] = 1
    centered = influence / scale
    centered -= centered.mean(axis=1, keepdims=True)
    floor = np.maximum(min_std_errors[:, None] / scale, 1e-6)
    centered[np.abs(centered) < 1e-12] = 0  # subnormal squares would be slow
    centered, floor = centered.astype(dtype), np.minimum(floor, 1e12).astype(dtype)
    count = len(centered)
    moments = np.vstack([centered, centered**2, np.ones((1, n_blocks), dtype)])
    parts = []
    for batch in draws.iterate_batches(n_blocks):
        multipliers, powers = batch.astype(dtype, copy=False)
        parts.append(np.vstack([centered @ multipliers.T, moments @ powers.T]))
    errors, sums, squares, totals = np.split(
        np.hstack(parts), [count, 2 * count, 3 * count]
    )
    mean = errors / n_blocks
    variances = (squares + mean * (mean * totals - 2 * sums)) / math.gamma(
        1 + _VARIANCE_POWER
    )
    return errors * scale, errors / np.maximum(np.sqrt(np.abs(variances)), floor)


def merge_blocks(influence: FloatArray, seed: int) -> FloatArray:
    """Sum the blocks at random into `_MERGED_BLOCKS`, and restore each row's norm."""
    if (n_blocks := influence.shape[-1]) <= _MERGED_BLOCKS:
        return influence
    order = make_generator(seed, Stream.BLOCK_ORDER).permutation(n_blocks)
    merged = sum_by_group(influence.reshape(-1, n_blocks), order % _MERGED_BLOCKS)
    merged = merged.reshape(*influence.shape[:-1], -1)
    norms = [np.linalg.norm(x, axis=-1, keepdims=True) for x in (influence, merged)]
    return merged * divide_or_zero(*norms)


def run_refit_bootstrap(
    statistic: Callable[[FloatArray], FloatArray],
    units: SamplingUnits,
    n_boot: int,
    parallel: ParallelConfig,
) -> FloatArray:
    """Evaluate `statistic` on each replicate's episode multipliers, on a last axis."""
    jobs = [range(n_boot)[chunk] for chunk in make_chunks(n_boot, _REPLICATES_PER_JOB)]
    results = parallel.map_jobs(
        partial(_run_replicates, statistic, units), jobs, "bootstrap"
    )
    return np.concatenate(list(results), axis=-1)


def _run_replicates(
    statistic: Callable[[FloatArray], FloatArray],
    units: SamplingUnits,
    replicates: range,
) -> FloatArray:
    return np.stack([statistic(units.draw_multipliers(i)) for i in replicates], axis=-1)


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

"""Bootstraps with exponential multipliers, independent of the statistic."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np

from confsens.arrays import (
    FloatArray,
    IntArray,
    divide_or_zero,
    make_chunks,
    sum_by_group,
)
from confsens.cache import Cache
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

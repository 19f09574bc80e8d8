"""The Bayesian bootstrap, which gives each sampling unit an exponential multiplier.

For a sum of influence values, its quantiles come from a saddlepoint approximation,
which has no simulation error. Any other statistic needs replicates.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np

from confsens.arrays import (
    ALL_ROWS,
    FloatArray,
    IntArray,
    divide_or_zero,
    make_chunks,
    sum_by_group,
)
from confsens.parallel import ParallelConfig
from confsens.randomness import Stream, make_generator

DEFAULT_REPLICATES = 999
MAX_BLOCKS = 1_000
_MERGED_BLOCKS = 250
_REPLICATES_PER_JOB = 10
_REPLICATES_PER_BATCH = 64  # the multipliers of a batch fit the CPU cache
_NEWTON_STEPS = 8
# Nearer to the mean than this many standard deviations, the approximation is 0 / 0.
_MIN_DEVIATE = 0.01


@dataclass(frozen=True)
class BootstrapOptions:
    """The arguments for intervals. `kind` is "auto", "scores" or "refit"."""

    level: float = 0.95
    n_boot: int = DEFAULT_REPLICATES
    kind: str = "auto"
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    is_wald: bool = False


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

    def sum_by_block(self, values: FloatArray, chunk: slice = ALL_ROWS) -> FloatArray:
        """Sum (rows, units in `chunk`) `values` within at most `MAX_BLOCKS` blocks."""
        if self.count <= MAX_BLOCKS:
            return values
        return sum_by_group(values, self.blocks[chunk], MAX_BLOCKS)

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
class ErrorDistribution:
    """The bootstrap's errors, below and above each estimate on a first axis of 2.

    An error is Σ (W − 1)·ψ + W₀·e, for influence values ψ, one extra unit e, and
    standard exponential W. The positive ψ are merged into one gamma variable with their
    variance and third moment, and so are the negative ones. That is exact for events
    of equal weight, whose limits are then Clopper and Pearson's.

    Attributes
    ----------
    scales, variances : (3, 2, ...) arrays
        Of the outward ψ, the inward ψ (with a negative scale) and the extra unit, in
        multiples of `unit`.
    """

    scales: FloatArray
    variances: FloatArray
    unit: FloatArray

    @classmethod
    def from_influence(
        cls, influence: FloatArray, std_error: FloatArray, excess: FloatArray
    ) -> ErrorDistribution:
        """Scale (..., blocks) `influence` to `std_error`. `excess` is (..., 2)."""
        centered = influence - influence.mean(axis=-1, keepdims=True)
        centered = divide_or_zero(centered, np.abs(centered).max(-1, keepdims=True))
        parts = np.maximum([-centered, centered], 0)
        squares = parts * parts
        second, third = squares.sum(axis=-1), np.vecdot(squares, parts)
        factor = divide_or_zero(np.nan_to_num(std_error), np.sqrt(second.sum(axis=0)))
        # With this much, the limit has the studentised bootstrap's term for skewness.
        skew_unit = divide_or_zero(third - third[::-1], 2 * second.sum(axis=0)) * factor
        extra = np.maximum(np.moveaxis(excess, -1, 0), skew_unit)
        unit = np.maximum(np.nan_to_num(std_error), extra)
        factor, extra = divide_or_zero(factor, unit), divide_or_zero(extra, unit)
        scale = divide_or_zero(third, second)
        return cls(
            np.array([scale * factor, -scale[::-1] * factor, extra]),
            np.array([second * factor**2, second[::-1] * factor**2, extra**2]),
            unit,
        )

    def compute_quantiles(self, deviate: FloatArray | float) -> FloatArray:
        """Return the errors that are exceeded as often as a normal `deviate` is.

        It solves Barndorff-Nielsen's r*(s) = `deviate` for the saddlepoint s, by
        Newton's method in a variable whose range is all real numbers.
        """
        variances = self.variances + 1e-12
        scales = np.where(np.abs(self.scales) < 1e-6, 1e-6, self.scales)
        largest = scales.max(axis=0)
        target = np.maximum(deviate, _MIN_DEVIATE)
        odds = target * largest / np.sqrt(variances.sum(axis=0))
        for _ in range(_NEWTON_STEPS):
            point = odds / (1 + odds) / largest
            slopes = 1 / (1 - point * scales)
            gains = point * scales * slopes
            # The series avoids cancellation where a part is nearly normal.
            exponents = np.where(
                np.abs(gains) < 1e-3,
                gains**2 * (1 / 2 - gains / 3 + gains**2 / 4),
                gains - np.log(slopes),
            )
            root = np.sqrt(2 * (variances / scales**2 * exponents).sum(axis=0))
            wald = point * np.sqrt((variances * slopes**2).sum(axis=0))
            target = np.maximum(deviate - np.log(wald / root) / root, _MIN_DEVIATE)
            step = np.log(target / root) * (1 + odds) * (root / wald) ** 2
            odds = np.minimum(odds * np.exp(step.clip(-3, 3)), 1e12)
        point = odds / (1 + odds) / largest
        errors = (variances * point / (1 - point * scales)).sum(axis=0)
        return (errors + self.scales[2]) * self.unit


def run_score_bootstrap(
    statistic: Callable[[FloatArray], FloatArray], n_blocks: int, n_boot: int, seed: int
) -> FloatArray:
    """Evaluate `statistic` on (replicates, blocks) multipliers with a row mean of 1.

    `statistic` returns an array with replicates on its last axis, and so does this.
    """
    results = []
    for index, batch in enumerate(make_chunks(n_boot, _REPLICATES_PER_BATCH)):
        rng = make_generator(seed, Stream.MULTIPLIERS, index)
        multipliers = rng.standard_exponential((len(range(n_boot)[batch]), n_blocks))
        results.append(statistic(multipliers / multipliers.mean(axis=1, keepdims=True)))
    return np.concatenate(results, axis=-1)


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

"""A conditional effect: its coefficients, and its values at given points.

A conditional effect: its coefficients, and its values at given points.

Either is a weighted sum of scores, in which some weights are negative. Those episodes
must contribute their upper score to the lower bound. A fit of the lower scores alone
would be too narrow.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from confsens.arrays import (
    ALL_ROWS,
    BoolArray,
    FloatArray,
    IntArray,
    RowIndex,
    make_chunks,
    sum_by_group,
)
from confsens.data.covariates import encode_distinct_rows
from confsens.errors import LimitError
from confsens.estimators.scores import BoundGrid, Scores
from confsens.inference.bootstrap import SamplingUnits
from confsens.inference.estimand import Estimand
from confsens.inference.estimate import Estimate
from confsens.inference.leverage import (
    ArmSupport,
    build_arm_support,
    compute_degrees_of_freedom,
    inflate_design,
)
from confsens.inference.means import compute_event_weights
from confsens.inference.tails import combine_excess

_ZERO_TOLERANCE = 1e-10  # relative to a term's largest multiplier


@dataclass(frozen=True, eq=False)
class ConditionalDesign:
    """An orthonormal (terms, episodes) design, and its map to the user's terms.

    `mask` has the target population's weights, under which `weights` sum to 1.
    `is_high` marks the episodes with a high return.
    """

    columns: FloatArray
    to_terms: FloatArray
    weights: FloatArray
    mask: FloatArray
    arm_weights: list[FloatArray]
    is_high: BoolArray
    units: SamplingUnits

    @cached_property
    def arms(self) -> list[ArmSupport]:
        return self._build_arms(self.units)

    @cached_property
    def episode_arms(self) -> list[ArmSupport]:
        if self.units.clusters is None:
            return self.arms
        return self._build_arms(replace(self.units, clusters=None))

    @cached_property
    def inflated_multipliers(self) -> FloatArray:
        """The multiplier of each residual in each term's jackknife influence."""
        inflated = inflate_design(self.columns, self.weights * self.mask, self.units)
        scales = self.weights * np.sqrt(1 - 1 / self.units.count)
        return self.to_terms @ inflated * scales

    @cached_property
    def spans(self) -> FloatArray:
        """The factor by which each term's feasible range exceeds that of an effect."""
        return np.abs(self.to_terms @ self.columns) @ (self.weights * self.mask)

    @cached_property
    def sign_patterns(self) -> tuple[BoolArray, IntArray]:
        """The distinct masks of negative multipliers, and each term's index.

        All contrasts with one reference level share a mask, and so their residuals.
        """
        multipliers = self.to_terms @ self.columns
        rounding = _ZERO_TOLERANCE * np.abs(multipliers).max(axis=1, keepdims=True)
        is_negative = multipliers < -rounding
        keys = np.array([row.tobytes() for row in is_negative], object)
        codes, _ = pd.factorize(keys)
        return is_negative[np.unique(codes, return_index=True)[1]], codes

    def compute_residuals(self, scores: FloatArray) -> FloatArray:
        """Return (..., episodes) `scores` minus their least-squares fit."""
        flat = scores.reshape(-1, len(self.weights))
        fitted = (flat * self.weights) @ self.columns.T @ self.columns
        return scores - self.mask * fitted.reshape(scores.shape)

    def _build_arms(self, units: SamplingUnits) -> list[ArmSupport]:
        return [
            build_arm_support(self.columns, self.weights * weights, self.is_high, units)
            for weights in self.arm_weights
        ]


MAX_PAIRS = 2e10
_ROWS_PER_BATCH = 256
_MAX_RESIDUAL_ENTRIES = 250_000


@dataclass(frozen=True, eq=False)
class _Coefficients:
    """(terms, rows) values, with errors that are linear in the terms."""

    directions: FloatArray  # the terms, in the coordinates of the orthonormal design
    value: FloatArray
    covariance: FloatArray  # (rows, terms, terms), or its (rows, terms) diagonal
    influence: FloatArray  # by blocks of units
    episode_influence: FloatArray  # by blocks of episodes
    refit_errors: FloatArray


class ConditionalEffect:
    """One cell's effect. Its arrays are laid out as in `Group.compute_values`."""

    def __init__(
        self,
        estimand: Estimand,
        grid: BoundGrid,
        scores: Scores,
        values: FloatArray,
        refit_errors: FloatArray,
    ) -> None:
        self._estimand, self._grid, self._scores = estimand, grid, scores
        ((self._contrast, self._group),) = estimand.cells
        self._design = self._group.cache.get_or_compute("design", self._build_design)
        self._values = np.split(values, 2)
        self._refit_errors = np.split(refit_errors, 2)

    def estimate_terms(self, terms: RowIndex = ALL_ROWS) -> Estimate:
        """Return the bounds on each of the coefficients `terms`."""
        coefficients = self._build_coefficients(terms, is_bound=True)
        return self._build_estimate(coefficients, None, self._design.spans[terms])

    def estimate_at(self, points: FloatArray) -> Estimate:
        """Return the bounds at `points`, which are in the user's terms."""
        estimate = self._build_estimate(self._fits, points, np.ones(len(points)))
        if not len(self._grid):
            return estimate
        # The standard error of the negative weights' term is added whole: conservative.
        multipliers, gap_sums, gap_squares = self._gaps
        shifts, variances = np.zeros((2, len(points), self._grid.n_rows))
        for chunk in make_chunks(multipliers.shape[1], _ROWS_PER_BATCH):
            negative = np.minimum(points @ multipliers[:, chunk], 0)
            shifts += negative @ gap_sums[:, chunk].T
            variances += np.square(negative, out=negative) @ gap_squares[:, chunk].T
        return replace(
            estimate,
            value=estimate.value + shifts,
            std_error=estimate.std_error + np.sqrt(variances),
        )

    def check_size(self, n_points: int) -> None:
        n_rows = self._gaps[0].shape[1] if len(self._grid) else 0
        if n_points * n_rows > MAX_PAIRS:
            raise LimitError(
                f"Bounds at {n_points:,} distinct rows, from {n_rows:,} distinct rows"
                f" of data, exceed the limit of {MAX_PAIRS:.0e} pairs. Predict on a"
                " grid, or round the covariates."
            )

    def _build_design(self) -> ConditionalDesign:
        estimand, group = self._estimand, self._group
        events, weights = estimand.build_event_model(self._grid), estimand.fits.weights
        assert group.design is not None and group.to_terms is not None
        return ConditionalDesign(
            group.design,
            group.to_terms,
            weights / group.weights.sum(),
            group.mask,
            estimand.list_arm_weights(self._contrast, group),
            np.zeros(len(weights), bool) if events is None else events.is_high,
            estimand.units,
        )

    @cached_property
    def _fits(self) -> _Coefficients:
        return self._build_coefficients(ALL_ROWS, is_bound=False)

    @cached_property
    def _gaps(self) -> tuple[FloatArray, FloatArray, FloatArray]:
        """The distinct rows' multipliers, and their opposite minus own scores."""
        values, clusters = self._scores.values, self._estimand.fits.data.clusters
        design = self._design
        gaps = (values[self._grid.opposite_rows] - values) * design.weights
        groups = encode_distinct_rows(list(design.columns), len(design.weights))
        rows = np.unique(groups, return_index=True)[1]
        # A cluster's variance is at most its size times the sum of its members'.
        sizes = 1 if clusters is None else np.bincount(clusters)[clusters]
        multipliers = design.to_terms @ design.columns[:, rows]
        return (
            multipliers,
            sum_by_group(gaps, groups),
            sum_by_group(sizes * gaps**2, groups),
        )

    def _build_coefficients(self, terms: RowIndex, is_bound: bool) -> _Coefficients:
        design, units, folds = self._design, self._estimand.units, self._estimand.folds
        inflated = design.inflated_multipliers[terms]
        rows = np.arange(self._grid.n_rows)
        opposite_rows = self._grid.opposite_rows if is_bound else rows
        parts = []
        if (correction := self._scores.nuisance_correction) is not None:
            parts = list(np.split(correction, len(correction) // len(design.columns)))
            parts = [part[terms] for part in parts]
        # A correction that all rows share is summed once.
        shared: FloatArray | float = 0.0
        if parts and parts[0].shape[1] == 1:
            shared, parts = np.sum(parts, axis=0)[:, 0], []
        covariances, blocks, episode_blocks = [], [], []
        for row, influence in enumerate(self._iterate_residuals(terms, opposite_rows)):
            influence *= inflated
            if (population := self._group.population) is not None:
                influence += population.compute_influence(folds, influence)
            influence += shared
            for part, index in zip(parts, (row, opposite_rows[row]), strict=False):
                influence += part[:, index]
            totals = units.sum_by_unit(influence)
            covariances.append(
                np.vecdot(totals, totals) if is_bound else totals @ totals.T
            )
            blocks.append(units.sum_by_block(totals))
            episode_blocks.append(units.sum_episodes_by_block(influence, blocks[-1]))
        stacked = np.stack(blocks, axis=1)
        return _Coefficients(
            design.to_terms[terms],
            self._values[not is_bound][terms],
            np.array(covariances),
            stacked,
            stacked if units.clusters is None else np.stack(episode_blocks, axis=1),
            self._refit_errors[not is_bound][terms],
        )

    def _iterate_residuals(
        self, terms: RowIndex, opposite_rows: IntArray
    ) -> Iterator[FloatArray]:
        """Yield each row's (terms, episodes) residuals of the terms' own scores."""
        values, design = self._scores.values, self._design
        patterns = np.zeros((1, 1), dtype=bool)
        index = np.zeros(len(design.to_terms[terms]), dtype=np.intp)
        if (opposite_rows != np.arange(len(values))).any():
            patterns, codes = design.sign_patterns
            used, index = np.unique(codes[terms], return_inverse=True)
            patterns = patterns[used]
        batch_size = 1 + _MAX_RESIDUAL_ENTRIES // (len(patterns) * values.shape[1])
        for rows in make_chunks(len(values), batch_size):
            opposite = values[opposite_rows[rows], None]
            scores = np.where(patterns, opposite, values[rows, None])
            yield from (each[index] for each in design.compute_residuals(scores))

    def _build_estimate(
        self, coefficients: _Coefficients, points: FloatArray | None, spans: FloatArray
    ) -> Estimate:
        """Estimate at `points` or, if that is None, each term.

        `spans` scale the feasible range of an effect to that of each point.
        """
        directions, value, influence, episode_influence, errors = (
            array if points is None else np.tensordot(points, array, axes=1)
            for array in (
                coefficients.directions,
                coefficients.value,
                coefficients.influence,
                coefficients.episode_influence,
                coefficients.refit_errors,
            )
        )
        variances = coefficients.covariance
        if points is not None:
            variances = np.vecdot(points @ variances, points).clip(0)
        std_error = np.sqrt(variances).T
        if errors.size:
            std_error = errors.std(axis=2, ddof=1)
        degrees_of_freedom, sizes = compute_degrees_of_freedom(
            self._design.arms, directions, self._estimand.units.count
        )
        event_excess = self._estimate_event_excess(directions)
        return Estimate(
            value,
            np.where(degrees_of_freedom[:, None] > 0, std_error, np.nan),
            influence,
            errors,
            combine_excess(
                self._estimand.outcome,
                event_excess,
                episode_influence,
                influence,
                sizes,
            ),
            degrees_of_freedom,
            np.outer(spans, self._estimand.feasible_range),
        )

    def _estimate_event_excess(self, directions: FloatArray) -> FloatArray | None:
        """Treat each arm as an unweighted mean of episodes, of the same variance."""
        if (events := self._estimand.build_event_model(self._grid)) is None:
            return None
        weights = compute_event_weights(
            self._estimand, events, self._contrast, self._group
        )
        excess = []
        for arm, sign in zip(self._design.episode_arms, (1, -1), strict=True):
            variance, size = (
                arm.compute_variances(directions),
                arm.compute_sizes(directions),
            )
            rate = arm.compute_high_rates(directions)
            change = events.add_episode(
                rate if sign > 0 else 1 - rate,
                size,
                sign * weights * self._design.weights,
            )
            excess.append(np.sqrt(variance * size)[:, None, None] * change)
        # A coefficient can weigh an arm negatively, which swaps the two directions.
        largest = np.max(excess, axis=0)
        return np.maximum(largest, largest[:, self._grid.opposite_rows, ::-1])

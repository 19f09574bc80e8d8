"""Weighted least squares in an orthonormal basis.

A coefficient vector has one entry for each group and then one for each dense column,
and the Gram matrix is the identity. Methods are batched: targets have shape
(batch, rows) and coefficients (batch, size).
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from confsens.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    RowIndex,
    compute_weighted_gram,
    make_chunks,
    stack_batches,
    sum_by_group,
    take_rows,
)
from confsens.formula.design import Design, compute_whitener

# Designs are whitened on the whole sample, so this variance is relative.
RANK_TOLERANCE = 1e-10
# A row is outside the training rows' span beyond this many standard deviations.
_SPAN_TOLERANCE = 1e-4
# Up to this size, one product for the whole batch is faster than a loop over it.
_MAX_PRODUCT_ENTRIES = 200_000
_CHUNK_ROWS = 2048


@dataclass(frozen=True, eq=False)
class LinearFit:
    """Coefficients on a design's own columns. It holds no training rows."""

    groups: IntArray
    intercepts: FloatArray  # (batch, groups)
    mean_intercept: FloatArray  # for groups without training rows
    slopes: FloatArray
    extra_slopes: FloatArray | None = None  # (batch, 1, extra regressors)
    extra_center: FloatArray | None = None

    def take_members(self, members: slice) -> LinearFit:
        """Return a part of the batch, of a fit without extra regressors."""
        parts = (self.intercepts, self.mean_intercept, self.slopes)
        return LinearFit(self.groups, *(part[members] for part in parts))

    def predict(self, design: Design, extra: FloatArray | None = None) -> FloatArray:
        """Return (batch, rows) predictions; `extra` holds the extra regressors."""
        values = self.intercepts
        if design.group_codes is not None:
            table = np.repeat(self.mean_intercept, design.n_groups, axis=1)
            table[:, self.groups] = self.intercepts
            values = table.take(design.group_codes, axis=1)
        if self.extra_slopes is not None and self.extra_center is not None:
            values = values - (self.extra_slopes @ self.extra_center)[:, 0]
        if self.slopes.size or design.group_codes is None:
            intercepts, values = values, design.multiply_columns(self.slopes)
            values += intercepts
        if self.extra_slopes is not None:
            assert extra is not None
            values += _combine_columns(self.extra_slopes[:, 0], extra)
        return values


def _combine_columns(coefficients: FloatArray, columns: FloatArray) -> FloatArray:
    """Multiply (batch, k) `coefficients` by (batch or 1, k, rows) `columns`."""
    if len(columns) == 1:  # one matrix product is several times faster than a batch
        return coefficients @ columns[0]
    return np.vecmat(coefficients, columns)


@dataclass(frozen=True, eq=False)
class ArrowheadMatrix:
    """A batch of matrices [[diag(diagonal), cross'], [cross, dense]]."""

    diagonal: FloatArray  # (batch, groups)
    cross: FloatArray  # (batch, dense, groups)
    dense: FloatArray  # (batch, dense, dense)

    @classmethod
    def build_identity(cls, batch: int, n_groups: int, n_dense: int) -> ArrowheadMatrix:
        return cls(
            np.ones((batch, n_groups)),
            np.zeros((batch, n_dense, n_groups)),
            np.tile(np.eye(n_dense), (batch, 1, 1)),
        )

    def __add__(self, other: ArrowheadMatrix) -> ArrowheadMatrix:
        return ArrowheadMatrix(
            self.diagonal + other.diagonal,
            self.cross + other.cross,
            self.dense + other.dense,
        )

    def combine_members(self, coefficients: FloatArray) -> ArrowheadMatrix:
        """Return the (batch, batch) linear combinations of the matrices."""
        parts = (self.diagonal, self.cross, self.dense)
        return ArrowheadMatrix(
            *((coefficients @ x.reshape(len(x), -1)).reshape(x.shape) for x in parts)
        )

    def multiply_vectors(self, vectors: FloatArray) -> FloatArray:
        """Multiply each matrix by its row of (batch, size) `vectors`."""
        n_groups = self.diagonal.shape[1]
        head, tail = vectors[:, :n_groups], vectors[:, n_groups:]
        return np.concatenate(
            [
                self.diagonal * head + np.vecmat(tail, self.cross),
                np.matvec(self.cross, head) + np.matvec(self.dense, tail),
            ],
            axis=1,
        )

    def add_ridge(self) -> ArrowheadMatrix:
        """Add a rounding error's worth to the dense diagonal, which may hold zeros."""
        diagonal = np.diagonal(self.dense, axis1=1, axis2=2)
        ridge = (2e-14 * diagonal + 1e-30)[:, None] * np.eye(diagonal.shape[1])
        return ArrowheadMatrix(self.diagonal, self.cross, self.dense + ridge)

    def solve_system(self, right_side: FloatArray) -> FloatArray:
        """Solve each system for its row of (batch, size) `right_side`."""
        return self.solve_systems(right_side[:, None])[:, 0]

    def solve_systems(self, right_sides: FloatArray) -> FloatArray:
        """Solve for (batch, count, size) `right_sides`, by the Schur complement."""
        n_groups = self.diagonal.shape[1]
        head = right_sides[..., :n_groups] / self.diagonal[:, None]
        if not self.dense.size:
            return head
        scaled = self.cross / self.diagonal[:, None]
        tail = np.linalg.solve(
            self.dense - scaled @ self.cross.mT,
            right_sides[..., n_groups:].mT - self.cross @ head.mT,
        ).mT
        return np.concatenate([head - tail @ scaled, tail], axis=2)


@dataclass(frozen=True, eq=False)
class _ExtraColumns:
    """Appended regressors. The leading axis is the batch, or 1 if they are shared.

    `columns` is `whitener @ (regressors − center − their projection on the basis)`.
    """

    columns: FloatArray  # (batch, extra, rows)
    center: FloatArray  # (batch, extra, 1)
    projection: FloatArray  # (batch, extra, size of the unextended basis)
    whitener: FloatArray  # (batch, extra, extra)


@dataclass(frozen=True, eq=False)
class OrthonormalBasis:
    """An orthonormal basis for the column space of a design on the training `rows`."""

    rows: IntArray  # sorted by group
    weights: FloatArray  # summing to 1; a batch of actions has a row for each
    groups: IntArray  # the group codes that have training rows
    group_starts: IntArray
    group_norms: FloatArray  # the square root of each group's weight
    group_means: FloatArray  # (design columns, groups)
    whitener: FloatArray
    columns: FloatArray
    extra: _ExtraColumns | None = None

    @property
    def n_groups(self) -> int:
        return len(self.groups)

    @property
    def n_dense(self) -> int:
        n_extra = 0 if self.extra is None else self.extra.columns.shape[1]
        return len(self.columns) + n_extra

    @property
    def size(self) -> int:
        return self.n_groups + self.n_dense

    @property
    def has_shared_columns(self) -> bool:
        return self.extra is None or len(self.extra.columns) == 1

    @cached_property
    def group_sizes(self) -> IntArray:
        return np.append(self.group_starts[1:], len(self.rows)) - self.group_starts

    @cached_property
    def row_groups(self) -> IntArray:
        """Each training row's index into `groups`."""
        return np.repeat(np.arange(self.n_groups), self.group_sizes)

    def take_rows(self, rows: RowIndex) -> OrthonormalBasis:
        """Return the columns on increasing `rows`, where they are not orthonormal."""
        index = (
            np.arange(*rows.indices(len(self.rows)))
            if isinstance(rows, slice)
            else rows
        )
        extra = self.extra
        return replace(
            self,
            rows=self.rows[rows],
            weights=take_rows(self.weights, rows),
            group_starts=np.searchsorted(index, self.group_starts),
            columns=take_rows(self.columns, rows),
            extra=extra and replace(extra, columns=take_rows(extra.columns, rows)),
        )

    def take_members(self, members: slice) -> OrthonormalBasis:
        """Return the basis of a part of the batch. It cannot `build_fit`."""
        if self.extra is None or self.has_shared_columns:
            return self
        return replace(
            self, extra=replace(self.extra, columns=self.extra.columns[members])
        )

    def compute_moments(self, weighted: FloatArray) -> FloatArray:
        """Return X'v for each row v of `weighted`, where X is the basis matrix."""
        parts = [
            self._sum_groups(weighted) / self.group_norms,
            weighted @ self.columns.T,
        ]
        if self.extra is not None:
            columns = self.extra.columns
            is_shared = len(columns) == 1
            parts.append(
                weighted @ columns[0].T if is_shared else np.matvec(columns, weighted)
            )
        return np.concatenate(parts, axis=1)

    def fit_least_squares(self, targets: FloatArray) -> FloatArray:
        """Return the coefficients of `targets`, given on the training rows."""
        if self.extra is not None and len(targets) < len(self.extra.columns):
            targets, _ = np.broadcast_arrays(targets, self.extra.columns[:, 0])
        # Centering keeps the rounding error of a large mean out of the slopes.
        center = np.vecdot(targets, self.weights)[:, None]
        coefficients = self.compute_moments((targets - center) * self.weights)
        coefficients[:, : self.n_groups] += center * self.group_norms
        return coefficients

    def fit_weighted_least_squares(
        self, targets: FloatArray, weights: FloatArray
    ) -> FloatArray:
        """Return the coefficients under other positive (batch, rows) `weights`."""
        return (
            self.compute_gram(weights)
            .add_ridge()
            .solve_system(self.compute_moments(weights * targets))
        )

    def compute_fitted(self, coefficients: FloatArray) -> FloatArray:
        """Return the fitted values on the training rows."""
        end = self.n_groups + len(self.columns)
        values = coefficients[:, : self.n_groups] / self.group_norms
        if self.n_groups > 1 or not len(self.columns):
            values = np.repeat(values, self.group_sizes, axis=1)
        if len(self.columns):
            intercepts, values = (
                values,
                coefficients[:, self.n_groups : end] @ self.columns,
            )
            values += intercepts
        if self.extra is not None:
            for rows in make_chunks(len(self.rows)):  # without a temporary of all rows
                extra = self.extra.columns[..., rows]
                values[:, rows] += _combine_columns(coefficients[:, end:], extra)
        return values

    def build_fit(self, coefficients: FloatArray) -> LinearFit:
        """Convert `coefficients` to a fit that can predict on any rows."""
        extra_slopes = extra_center = None
        if self.extra is not None:
            end = self.n_groups + len(self.columns)
            extra_slopes = coefficients[:, None, end:] @ self.extra.whitener
            extra_center = self.extra.center
            absorbed = (extra_slopes @ self.extra.projection)[:, 0]
            coefficients = coefficients[:, :end] - absorbed
        slopes = coefficients[:, self.n_groups :] @ self.whitener
        intercepts = coefficients[:, : self.n_groups] / self.group_norms
        intercepts -= slopes @ self.group_means
        mean = (intercepts @ self.group_norms**2)[:, None]
        return LinearFit(
            self.groups, intercepts, mean, slopes, extra_slopes, extra_center
        )

    def compute_design_moments(
        self, design: Design, extra: FloatArray | None, weights: FloatArray
    ) -> FloatArray:
        """Return X'w for any `design`: the transpose of `build_fit().predict`."""
        sums = weights.sum(axis=1, keepdims=True)
        if design.group_codes is not None:
            by_group = sum_by_group(weights, design.group_codes, design.n_groups)
            known = by_group[:, self.groups]
            sums = (
                known + (sums - known.sum(axis=1, keepdims=True)) * self.group_norms**2
            )
        centered = design.sum_columns(weights) - sums @ self.group_means.T
        moments = np.hstack([sums / self.group_norms, centered @ self.whitener.T])
        if self.extra is None:
            return moments
        assert extra is not None
        residuals = np.matvec(extra, weights) - np.matvec(
            self.extra.projection, moments
        )
        residuals -= self.extra.center[..., 0] * weights.sum(axis=1, keepdims=True)
        return np.hstack([moments, np.matvec(self.extra.whitener, residuals)])

    def compute_leverages(self) -> FloatArray:
        """Return the diagonal of the hat matrix, for the first member of the batch."""
        parts = [self.columns, *([] if self.extra is None else self.extra.columns[:1])]
        squares = sum(np.einsum("ji,ji->i", columns, columns) for columns in parts)
        return self.weights * (
            squares + np.repeat(self.group_norms**-2, self.group_sizes)
        )

    def find_estimable_rows(self, design: Design) -> BoolArray:
        """Mark the rows of `design` that lie in the span of the training rows."""
        groups = np.zeros(design.n_rows, dtype=np.intp)
        if design.group_codes is not None:
            lookup = np.full(design.n_groups, -1)
            lookup[self.groups] = np.arange(self.n_groups)
            groups = lookup[design.group_codes]
        if len(self.whitener) == design.n_columns:
            return groups >= 0
        directions = self.whitener / np.linalg.norm(
            self.whitener, axis=1, keepdims=True
        )
        residuals = design.dense - self.group_means[:, groups]
        residuals -= directions.T @ (directions @ residuals)
        return (groups >= 0) & (np.abs(residuals).max(axis=0) < _SPAN_TOLERANCE)

    def append_regressors(
        self, regressors: FloatArray, explained: FloatArray | float = 0.0
    ) -> OrthonormalBasis:
        """Append (batch, extra, rows) regressors. Aliased ones become zero columns.

        If they are residuals, `explained` has the variances that were removed.
        """
        center = np.matvec(regressors, self.weights)[..., None]
        columns = np.subtract(regressors, center, order="C")
        weighted = columns * self.weights[..., None, :]
        gram = weighted @ columns.mT
        projection = self.compute_moments(weighted.reshape(-1, len(self.rows)))
        projection = projection.reshape(*regressors.shape[:2], self.size)
        variances = (np.diagonal(gram, axis1=1, axis2=2) + explained)[..., None]
        tolerance = (RANK_TOLERANCE * variances + 1e-22 * (1 + center**2)).max(axis=1)
        # This Schur complement includes any penalty, unlike the residuals' Gram matrix.
        schur = gram - projection @ projection.mT
        whitener, is_spanned = compute_whitener(schur, tolerance)
        whitener *= is_spanned[..., None]
        whitened = np.matmul(whitener, columns, out=weighted)
        absorbed = (whitener @ projection).reshape(-1, self.size)
        whitened -= self.compute_fitted(absorbed).reshape(whitened.shape)
        return replace(
            self, extra=_ExtraColumns(whitened, center, projection, whitener)
        )

    def merge_columns(self) -> OrthonormalBasis:
        """Return a faster basis for iteration, if the batch shares its extra columns.

        It has the same coefficients, but cannot `build_fit`.
        """
        if self.extra is None or not self.has_shared_columns:
            return self
        columns = np.concatenate([self.columns, self.extra.columns[0]])
        return replace(self, columns=columns, extra=None)

    def append_columns(self, columns: FloatArray) -> OrthonormalBasis:
        """Append (batch or 1, count, rows) `columns` unchanged. `build_fit` is lost."""
        parts = [columns] if self.extra is None else [self.extra.columns, columns]
        unused = np.zeros(0)
        extra = _ExtraColumns(stack_batches(parts), unused, unused, unused)
        return replace(self, extra=extra)

    def compute_gram(self, row_weights: FloatArray) -> ArrowheadMatrix:
        """Return X' diag(w) X for each row w of `row_weights`."""
        if self.n_groups > 1 or row_weights.size * self.n_dense > _MAX_PRODUCT_ENTRIES:
            return self.sum_outer_products(row_weights != 0, row_weights)
        columns, weights = self.columns[None], row_weights
        if self.extra is not None:
            columns = stack_batches([columns, self.extra.columns])
        return ArrowheadMatrix(
            weights.sum(axis=1, keepdims=True) / self.group_norms**2,
            np.matvec(columns, weights)[..., None] / self.group_norms,
            (columns * weights[:, None]) @ columns.mT,
        )

    def sum_outer_products(
        self, counts: IntArray | BoolArray, weights: FloatArray
    ) -> ArrowheadMatrix:
        """Return Σ count · w x x', reading only the rows whose count is not 0.

        `counts` has shape (batch, rows), and `weights` broadcasts to it.
        """
        batch, width = len(counts), self.n_dense
        diagonal = np.zeros((batch, self.n_groups))
        cross = np.zeros((batch, width, self.n_groups))
        dense = np.zeros((batch, width, width))
        for member, all_weights in enumerate(np.broadcast_to(weights, counts.shape)):
            rows = np.flatnonzero(counts[member] != 0)
            for chunk in make_chunks(len(rows), _CHUNK_ROWS):
                index = chunk if len(rows) == len(self.rows) else rows[chunk]
                factors = counts[member, index] * all_weights[index]
                columns = self.get_dense_columns(member, index)
                weighted = columns * factors
                dense[member] += weighted @ columns.T
                if self.n_groups == 1:
                    diagonal[member] += factors.sum()
                    cross[member, :, 0] += columns @ factors
                    continue
                groups = self.row_groups[index]
                starts = np.flatnonzero(np.diff(groups, prepend=-1))
                diagonal[member, groups[starts]] += np.add.reduceat(factors, starts)
                cross[member][:, groups[starts]] += np.add.reduceat(weighted, starts, 1)
        return ArrowheadMatrix(
            diagonal / self.group_norms**2, cross / self.group_norms, dense
        )

    def get_dense_columns(self, member: int, rows: RowIndex) -> FloatArray:
        """Return the (dense, rows) basis columns of one member of the batch."""
        if self.extra is None:
            return take_rows(self.columns, rows)
        extra = self.extra.columns[member % len(self.extra.columns)]
        if isinstance(rows, slice):
            return np.concatenate([self.columns[:, rows], extra[:, rows]])
        columns, count = np.empty((self.n_dense, len(rows))), len(self.columns)
        # With the default mode, numpy would fill a buffer and then copy it to `out`.
        self.columns.take(rows, axis=1, out=columns[:count], mode="clip")
        extra.take(rows, axis=1, out=columns[count:], mode="clip")
        return columns

    def _sum_groups(self, values: FloatArray) -> FloatArray:
        if self.n_groups == 1:
            return values.sum(axis=1, keepdims=True)
        sums, is_present = np.zeros((len(values), self.n_groups)), self.group_sizes > 0
        sums[:, is_present] = np.add.reduceat(
            values, self.group_starts[is_present], axis=1
        )
        return sums


def build_basis(
    design: Design, rows: IntArray, weights: FloatArray, penalty: float = 0.0
) -> OrthonormalBasis:
    """Orthonormalise `design` on `rows`. `weights` covers all rows of `design`.

    `penalty` is a ridge on the dense columns. It is part of the inner product, so it
    applies to every fit in the basis.
    """
    groups = starts = np.zeros(1, dtype=np.intp)
    if design.group_codes is not None:
        codes = design.group_codes[rows].astype(np.min_scalar_type(design.n_groups))
        rows, sizes = rows[np.argsort(codes, kind="stable")], np.bincount(codes)
        groups = np.flatnonzero(sizes)
        starts = (np.cumsum(sizes) - sizes)[groups]
    weights = weights[rows]
    weights /= weights.sum()
    group_weights = np.add.reduceat(weights, starts)
    columns = design.dense.take(rows, axis=1)
    if len(groups) == 1:
        means = (columns @ weights)[:, None]
        columns -= means
    else:
        means = np.add.reduceat(columns * weights, starts, axis=1) / group_weights
        columns -= np.repeat(means, np.diff(starts, append=len(rows)), axis=1)
    whitener = np.zeros((0, 0))
    if len(columns):
        gram = compute_weighted_gram(columns, weights)
        vectors, is_spanned = compute_whitener(
            gram, RANK_TOLERANCE, RANK_TOLERANCE, penalty
        )
        whitener = vectors[is_spanned]
        for chunk in make_chunks(len(rows), _CHUNK_ROWS):  # in place, to save memory
            columns[: len(whitener), chunk] = whitener @ columns[:, chunk]
    norms, whitened = np.sqrt(group_weights), columns[: len(whitener)]
    return OrthonormalBasis(
        rows, weights, groups, starts, norms, means, whitener, whitened
    )

"""Array type aliases, and the indexing and summing that every layer shares."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

type FloatArray = NDArray[np.floating[Any]]
type IntArray = NDArray[np.integer[Any]]
type BoolArray = NDArray[np.bool_]
type RowIndex = IntArray | slice

ALL_ROWS = slice(None)
_CUTOFF_ENTRIES = 1_000


@dataclass(frozen=True, eq=False)
class IndexedColumns(Mapping[Any, FloatArray]):
    """Columns gathered by `index` on access, to avoid an (actions, rows) array."""

    columns: Mapping[Any, FloatArray]
    index: IntArray

    def __getitem__(self, key: Any) -> FloatArray:
        return self.columns[key].take(self.index)

    def __contains__(self, key: object) -> bool:
        return key in self.columns

    def __iter__(self) -> Iterator[Any]:
        return iter(self.columns)

    def __len__(self) -> int:
        return len(self.columns)


def make_chunks(length: int, size: int = 8192) -> list[slice]:
    """Split `range(length)` into slices. The default `size` fits the CPU cache."""
    return [slice(start, start + size) for start in range(0, length, size)]


def split_rows(rows: RowIndex, row_count: int) -> list[RowIndex]:
    """Split an array of `rows`, or all `row_count` rows, into one chunk or more."""
    if isinstance(rows, slice):
        return list(make_chunks(max(row_count, 1)))
    return [rows[chunk] for chunk in make_chunks(max(len(rows), 1))]


def take_rows(values: Any, rows: RowIndex) -> Any:
    """Index the last axis of `values`. A scalar is returned unchanged."""
    if not getattr(values, "ndim", 0):
        return values
    return values[..., rows] if isinstance(rows, slice) else values.take(rows, axis=-1)


def align_batch(values: NDArray[Any], like: FloatArray) -> NDArray[Any]:
    """Give (batch, rows) `values` the axis of horizons that `like` may have."""
    return values[:, None] if values.ndim < like.ndim else values


def sum_by_group(values: FloatArray, groups: IntArray, count: int = 0) -> FloatArray:
    """Sum each row of (batch, rows) `values` by `groups`, into `count` sums or more."""
    return np.array([np.bincount(groups, row, count) for row in values], dtype=float)


def compute_weighted_gram(columns: FloatArray, weights: FloatArray) -> FloatArray:
    """Return Σ w x x' for (columns, rows) `columns`, without a copy of their size."""
    gram = np.zeros((len(columns), len(columns)))
    for rows in make_chunks(len(weights), 2048):
        gram += (columns[:, rows] * weights[rows]) @ columns[:, rows].T
    return gram


def divide_or_zero(numerator: Any, denominator: Any) -> FloatArray:
    """Divide, giving 0 where `denominator` is not positive."""
    return numerator / np.where(denominator > 0, denominator, np.inf)


def stack_batches(parts: Sequence[FloatArray]) -> FloatArray:
    """Concatenate (batch or 1, count, rows) arrays along their second axis."""
    if len(parts) == 1:
        return parts[0]
    batch = max(map(len, parts))
    return np.hstack([np.broadcast_to(p, (batch, *p.shape[1:])) for p in parts])


def find_smallest_entries(values: Iterable[FloatArray], count: int) -> IntArray:
    """Return the sorted indices of the `count` smallest entries in each row."""
    indices = []
    for row in values:
        # The first entries give a cutoff, which leaves few candidates to partition.
        first = row[: _CUTOFF_ENTRIES + 8 * count]
        if len(row) < 4 * len(first):
            indices.append(np.argpartition(row, count - 1)[:count])
        else:
            kept = np.flatnonzero(row <= np.partition(first, count - 1)[count - 1])
            indices.append(kept[np.argpartition(row[kept], count - 1)[:count]])
    return np.sort(indices, axis=1)

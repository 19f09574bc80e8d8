"""A design matrix, with a high-cardinality categorical term stored as codes."""

from dataclasses import dataclass, replace

import numpy as np

from confsens.arrays import FloatArray, IntArray, RowIndex, take_rows

# Limits on the dense part of one design.
MAX_COLUMNS = 2_000
MAX_ENTRIES = 500_000_000


@dataclass(frozen=True, eq=False)
class Design:
    """A design matrix: one intercept per group, plus dense columns.

    A high-cardinality categorical term is stored as `group_codes` instead of dummies.
    Without one, `group_codes` is None and there is a single intercept.

    A design for a scikit-learn estimator has `column_names`, and may contain NaN.
    `has_sampling_weights` tells the user's weights from a bootstrap replicate's.
    """

    dense: FloatArray
    group_codes: IntArray | None = None
    n_groups: int = 1
    column_names: tuple[str, ...] = ()
    has_sampling_weights: bool = False

    @property
    def n_rows(self) -> int:
        return self.dense.shape[1]

    @property
    def n_columns(self) -> int:
        return len(self.dense)

    def multiply_columns(self, slopes: FloatArray) -> FloatArray:
        """Return `slopes @ dense`."""
        return slopes @ self.dense

    def sum_columns(self, weights: FloatArray) -> FloatArray:
        """Return `weights @ dense.T`."""
        return weights @ self.dense.T

    def take_rows(self, rows: RowIndex) -> Design:
        codes = None if self.group_codes is None else self.group_codes[rows]
        return replace(self, dense=take_rows(self.dense, rows), group_codes=codes)

    def select_rows(self, rows: RowIndex) -> Design:
        """Take `rows` for a model of their own, without the groups that they lack."""
        design = self.take_rows(rows)
        if design.group_codes is None or design.n_rows == self.n_rows:
            return design
        groups, codes = np.unique(design.group_codes, return_inverse=True)
        return replace(design, group_codes=codes, n_groups=len(groups))

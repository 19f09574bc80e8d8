"""A design matrix, and the package's two ways to whiten columns.

Whitened columns are uncorrelated, have unit variance and span the same space. Fits are
then well conditioned, and predictions do not depend on units or reference levels.
`fit_whitening` keeps the columns' order, so it can name the aliased ones.
`compute_whitener` favours no column, so it suits a fold or an arm that lacks full rank.
"""

from dataclasses import dataclass, replace

import numpy as np
import scipy

from confsens.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    RowIndex,
    make_chunks,
    take_rows,
)

# Limits on the dense part of one design.
MAX_COLUMNS = 2_000
MAX_ENTRIES = 500_000_000
# A standard deviation under this fraction of the mean is rounding error.
_CONSTANT_TOLERANCE = 1e-13
# A unit-norm column is aliased if the earlier ones leave a smaller residual.
_ALIAS_TOLERANCE = 1e-9
_MIN_CHOLESKY_EIGENVALUE = 1e-6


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


@dataclass(frozen=True, eq=False)
class Whitening:
    """The map `matrix @ (columns − center)`, and a mask of non-aliased columns."""

    center: FloatArray
    matrix: FloatArray
    is_kept: BoolArray

    def invert_matrix(self) -> FloatArray:
        """Return the map from whitened columns to the centred, non-aliased ones."""
        return np.linalg.inv(self.matrix[:, self.is_kept])

    def transform_design(self, design: Design, overwrite: bool = False) -> Design:
        """Return the whitened design. With `overwrite`, it reuses `design.dense`."""
        shape = (len(self.matrix), design.n_rows)
        dense = design.dense[: len(self.matrix)] if overwrite else np.empty(shape)
        for rows in make_chunks(design.n_rows):
            dense[:, rows] = self.matrix @ (
                design.dense[:, rows] - self.center[:, None]
            )
        return replace(design, dense=dense)


def fit_whitening(
    dense: FloatArray, weights: FloatArray, center: FloatArray | None = None
) -> Whitening:
    """Fit the map, dropping the columns that are aliased with earlier ones.

    `center` defaults to the means, which also drops those aliased with an intercept.
    """
    n_columns, n_rows = dense.shape
    shares = weights / weights.sum()
    sqrt_weights = np.sqrt(shares)
    if center is None:
        center = np.where(np.ptp(dense, axis=1) > 0, dense @ shares, dense[:, 0])

    def center_rows(rows: slice) -> FloatArray:
        return (dense[:, rows] - center[:, None]) * sqrt_weights[rows]

    gram = np.zeros((n_columns, n_columns))
    for block in map(center_rows, make_chunks(n_rows)):
        gram += block @ block.T
    std = np.sqrt(np.diag(gram))
    is_kept = std > _CONSTANT_TOLERANCE * np.abs(center)
    scale = std[is_kept]
    correlation = gram[np.ix_(is_kept, is_kept)] / np.outer(scale, scale)
    if np.linalg.eigvalsh(correlation).min(initial=1) > _MIN_CHOLESKY_EIGENVALUE:
        r_factor = np.linalg.cholesky(correlation).T
    else:
        # Use QR, because the Gram matrix squares the condition number.
        r_factor = np.zeros((0, len(scale)))
        for block in map(center_rows, make_chunks(n_rows)):
            stacked = np.vstack([r_factor, block[is_kept].T / scale])
            r_factor = np.asarray(np.linalg.qr(stacked, mode="r"))
        is_independent = _find_independent_columns(r_factor)
        r_factor = np.asarray(np.linalg.qr(r_factor[:, is_independent], mode="r"))
        is_kept[is_kept] = is_independent
    matrix = np.zeros((is_kept.sum(), n_columns))
    if is_kept.any():
        matrix[:, is_kept] = scipy.linalg.solve_triangular(
            r_factor, np.diag(1 / std[is_kept]), trans="T"
        )
    return Whitening(center, matrix, is_kept)


def compute_whitener(
    gram: FloatArray,
    absolute: FloatArray | float = 0.0,
    relative: float = 0.0,
    penalty: float = 0.0,
) -> tuple[FloatArray, BoolArray]:
    """Return the eigenvectors of `gram` as rows, and a mask of those that it spans.

    A spanned one has an eigenvalue above `absolute`, and above `relative` times the
    largest. It is scaled to unit norm under `gram` + `penalty` · I. Batches work too.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    is_spanned = eigenvalues > np.maximum(absolute, relative * eigenvalues[..., -1:])
    norms = np.sqrt(np.where(is_spanned, eigenvalues + penalty, 1.0))
    return eigenvectors.mT / norms[..., None], is_spanned


def _find_independent_columns(matrix: FloatArray) -> BoolArray:
    """Return a mask of the unit-norm columns that the earlier ones do not span."""
    basis = np.zeros_like(matrix.T)
    is_independent = np.zeros(len(basis), dtype=bool)
    for index, column in enumerate(matrix.T):
        for _ in range(2):  # reorthogonalise: one pass leaves error near the tolerance
            column = column - (basis @ column) @ basis
        norm = np.linalg.norm(column)
        if norm > _ALIAS_TOLERANCE:
            basis[index], is_independent[index] = column / norm, True
    return is_independent

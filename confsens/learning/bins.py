"""Discretisation of features into bins at the candidate cuts of a tree search."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from confsens.arrays import BoolArray, FloatArray, IntArray
from confsens.errors import DataError

MAX_CUTS = 256  # a depth-2 search takes time in proportion to its square


@dataclass(frozen=True, eq=False)
class BinnedFeatures:
    """Features encoded as bin indices.

    Attributes
    ----------
    codes : (d, n) array
        The bin index of each row. A feature with m cuts has m + 1 bins.
    cuts : tuple of d arrays
        For a numeric feature, increasing thresholds: cut ``c`` sends bins ``<= c`` to
        the left child. For a categorical feature, its levels: cut ``c`` sends only bin
        ``c`` to the left child.
    is_categorical : (d,) array
    """

    codes: IntArray
    cuts: tuple[FloatArray, ...]
    is_categorical: BoolArray

    @property
    def splittable_features(self) -> list[int]:
        """Indices of the features with at least one cut."""
        return [feature for feature, cuts in enumerate(self.cuts) if len(cuts)]

    def count_bins(self, feature: int) -> int:
        return len(self.cuts[feature]) + 1

    def get_left_mask(self, feature: int, cut: int) -> BoolArray:
        codes = self.codes[feature]
        return codes == cut if self.is_categorical[feature] else codes <= cut

    def take_rows(self, rows: IntArray) -> Self:
        """Return the subset `rows`, with the cuts unchanged."""
        return type(self)(self.codes.take(rows, axis=1), self.cuts, self.is_categorical)

    def drop_empty_bins(self) -> Self:
        """Return a copy that keeps the first of any cuts that induce one partition."""
        codes = np.empty_like(self.codes)
        cuts = []
        for feature, old_codes in enumerate(self.codes):
            is_occupied = np.bincount(old_codes) > 0
            new_codes = (is_occupied.cumsum() - 1).astype(codes.dtype)
            codes[feature] = new_codes.take(old_codes)
            bins = np.flatnonzero(is_occupied)
            keep_last = self.is_categorical[feature] and len(bins) > 1
            cuts.append(self.cuts[feature][bins if keep_last else bins[:-1]])
        return type(self)(codes, tuple(cuts), self.is_categorical)


def bin_features(
    features: FloatArray, is_categorical: BoolArray, max_cuts: int = MAX_CUTS
) -> BinnedFeatures:
    """Return the candidate cuts and bin indices of `features`, shape (d, n).

    A numeric feature is cut between consecutive distinct values, or at `max_cuts`
    quantiles if that gives too many cuts. A categorical feature holds integer codes and
    has one-versus-rest cuts. A constant feature has no cuts.
    """
    features = np.asarray(features, dtype=np.float64)
    is_categorical = np.asarray(is_categorical, dtype=bool)
    if not np.isfinite(features).all():
        raise DataError(
            "features contains missing or infinite values, which a tree cannot "
            "split on. Impute them or drop those rows."
        )
    cuts = tuple(
        _find_levels(features[index])
        if has_levels
        else _find_thresholds(features[index], max_cuts)
        for index, has_levels in enumerate(is_categorical)
    )
    code_dtype = np.min_scalar_type(max(map(len, cuts), default=0))
    codes = np.empty(features.shape, dtype=code_dtype)
    for feature, values in enumerate(features):
        codes[feature] = np.searchsorted(cuts[feature], values)
    return BinnedFeatures(codes, cuts, is_categorical)


def _find_levels(values: FloatArray) -> FloatArray:
    levels = np.unique(values)
    return levels if len(levels) > 1 else levels[:0]


def _find_thresholds(values: FloatArray, max_cuts: int) -> FloatArray:
    sorted_values = np.sort(values)
    boundaries = np.flatnonzero(sorted_values[1:] > sorted_values[:-1]) + 1
    if len(boundaries) > max_cuts:
        # Use the nearest boundary, not the next one, so that a point mass (zero doses,
        # a capped score) is cut on both sides.
        ranks = np.linspace(0, len(values), max_cuts + 2)[1:-1]
        nearest = np.searchsorted(
            boundaries[1:] + boundaries[:-1], (2 * ranks).astype(np.intp)
        )
        boundaries = boundaries[np.unique(nearest)]
    gaps = zip(
        sorted_values[boundaries - 1].tolist(),
        sorted_values[boundaries].tolist(),
        strict=True,
    )
    return np.array([find_shortest_decimal(low, high) for low, high in gaps])


def find_shortest_decimal(low: float, high: float) -> float:
    """Return a threshold with few digits that separates `low` from `high`."""
    if low < 0 < high:
        return 0.0
    midpoint = low / 2 + high / 2
    for decimals in range(17):
        rounded = float(f"{midpoint:.{decimals}e}")
        if low < rounded < high:
            return rounded
    # `low` and `high` are adjacent floats; `x <= low` still separates them.
    return low

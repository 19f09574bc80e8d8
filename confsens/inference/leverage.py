"""Small-sample corrections for the terms of a conditional effect.

Vectors are in the coordinates of the orthonormal design. A unit is an episode or a
cluster, and an arm is the episodes that follow one of the two policies.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from confsens.arrays import BoolArray, FloatArray, make_chunks, sum_by_group
from confsens.inference.bootstrap import SamplingUnits

# A unit that determines a term alone would otherwise make its variance infinite.
MAX_LEVERAGE = 0.9
_TOLERANCE = 1e-8
_MIN_TRACKED_UNITS = 1_000
_TRACKED_UNITS_PER_TERM = 50


def inflate_design(
    design: FloatArray, weights: FloatArray, units: SamplingUnits
) -> FloatArray:
    """Return (I − A)⁻¹ x for each row x, where A is its unit's part of the Gram matrix.

    With it, the sandwich variance is the jackknife's (HC3, or CR3 with clusters).
    """
    if units.clusters is None:
        return design / (
            1 - np.minimum(_compute_row_leverages(design, weights), MAX_LEVERAGE)
        )
    eigenvalues, eigenvectors = _decompose_clusters(design, weights, units)
    inverses = (
        eigenvectors
        / (1 - np.minimum(eigenvalues, MAX_LEVERAGE))[:, None]
        @ eigenvectors.mT
    )
    chunks = make_chunks(design.shape[1], max(1_000_000 // len(design) ** 2, 1))
    return np.hstack(
        [np.matvec(inverses[units.clusters[c]], design[:, c].T).T for c in chunks]
    )


@dataclass(frozen=True, eq=False)
class ArmSupport:
    """What one arm can tell about a linear function of the coefficients.

    Attributes
    ----------
    unidentified : (directions, terms) array
        The directions that the arm does not identify once any one unit is left out.
    gram, high_gram : (terms, terms) arrays
        The sums of squared multipliers: of units, and of episodes with a high return.
    tracked : (terms, units) array
        The multipliers of the units with the highest leverage.
    """

    unidentified: FloatArray
    gram: FloatArray
    high_gram: FloatArray
    tracked: FloatArray

    def find_estimable(self, directions: FloatArray) -> BoolArray:
        loadings = np.abs(directions @ self.unidentified.T).max(axis=1, initial=0)
        return loadings <= 1e-6 * np.linalg.norm(directions, axis=1)

    def compute_variances(self, directions: FloatArray) -> FloatArray:
        """Return the sum of the squared multipliers of the units."""
        return np.maximum(np.vecdot(directions @ self.gram, directions), 0)

    def compute_sizes(self, directions: FloatArray) -> FloatArray:
        """Return Satterthwaite's effective number of units."""
        squares = (directions @ self.tracked) ** 2
        fourth_moments = np.maximum(np.vecdot(squares, squares), 1e-300)
        return np.clip(self.compute_variances(directions) ** 2 / fourth_moments, 1, 1e9)

    def compute_high_rates(self, directions: FloatArray) -> FloatArray:
        """Return the weighted fraction of high returns, if the units are episodes."""
        high, total = (
            np.vecdot(directions @ g, directions) for g in (self.high_gram, self.gram)
        )
        return np.clip(high / np.maximum(total, 1e-300), 0, 1)


def build_arm_support(
    design: FloatArray, weights: FloatArray, is_high: BoolArray, units: SamplingUnits
) -> ArmSupport:
    """`weights` are the importance weights times normalised sampling weights."""
    counts = (weights > 0) / max(int(np.count_nonzero(weights)), 1)
    eigenvalues, eigenvectors = np.linalg.eigh((design * counts) @ design.T)
    is_spanned = eigenvalues > _TOLERANCE * 1e-2 * eigenvalues[-1]
    whitener = eigenvectors.T[is_spanned] / np.sqrt(eigenvalues[is_spanned, None])
    whitened = whitener @ design
    if units.clusters is None:
        sole = whitened.T[_compute_row_leverages(whitened, counts) > 1 - _TOLERANCE]
    else:
        leverages, vectors = _decompose_clusters(whitened, counts, units)
        sole = vectors.mT[leverages > 1 - _TOLERANCE]
    sole = sole @ whitener
    unidentified = np.vstack(
        [
            eigenvectors.T[~is_spanned],
            sole / np.linalg.norm(sole, axis=1, keepdims=True),
        ]
    )

    multipliers = design * weights
    totals = units.sum_by_unit(multipliers)
    gram = totals @ totals.T
    leverages = np.vecdot(totals.T @ np.linalg.pinv(gram, hermitian=True), totals.T)
    count = max(_MIN_TRACKED_UNITS, _TRACKED_UNITS_PER_TERM * len(design))
    tracked = totals[:, np.argsort(leverages)[-count:]]
    high_gram = (multipliers * is_high) @ multipliers.T
    return ArmSupport(unidentified, gram, high_gram, tracked)


def compute_degrees_of_freedom(
    arms: Sequence[ArmSupport], directions: FloatArray, unit_count: int
) -> tuple[FloatArray, FloatArray]:
    """Return Welch's degrees of freedom (0 if inestimable) and the effective size."""
    variances = np.array([arm.compute_variances(directions) for arm in arms]) + 1e-300
    sizes = np.array([arm.compute_sizes(directions) for arm in arms])
    shares = variances / variances.sum(axis=0)
    welch = 1 / (shares**2 / np.maximum(sizes - 1, 1)).sum(axis=0)
    is_estimable = np.all([arm.find_estimable(directions) for arm in arms], axis=0)
    return np.minimum(welch, unit_count - 1) * is_estimable, sizes.sum(axis=0)


def _compute_row_leverages(design: FloatArray, weights: FloatArray) -> FloatArray:
    return weights * np.einsum("ji,ji->i", design, design)


def _decompose_clusters(
    design: FloatArray, weights: FloatArray, units: SamplingUnits
) -> tuple[FloatArray, FloatArray]:
    """Return the eigenvalues and eigenvectors of each cluster's Gram matrix."""
    assert units.clusters is not None
    grams = np.zeros((units.count, len(design), len(design)))
    for index, column in enumerate(design):
        grams[:, index] = sum_by_group(design * (column * weights), units.clusters).T
    return np.linalg.eigh(grams)

"""Target populations that baseline covariates or the fitted propensity define."""

from dataclasses import dataclass

import numpy as np
import scipy

from confsens.arrays import BoolArray, FloatArray
from confsens.estimators.support import get_propensity_ceiling
from confsens.models.fits import NuisanceFits
from confsens.models.folds import FoldSet
from confsens.models.propensity_influence import PropensityGradient

_BOUNDARY_WIDTH = 0.25  # in log odds: the episodes that stand for a trimming boundary


@dataclass(frozen=True, eq=False)
class Population:
    """The `members`, within `trim`, and with overlap weights if `is_overlap`.

    Both refer to the propensity of the first of `actions`, given one of the two.
    """

    members: BoolArray | None = None
    actions: tuple[int, int] | None = None
    trim: tuple[float, float] | None = None
    is_overlap: bool = False

    def compute_weights(self, fits: NuisanceFits) -> FloatArray:
        """Return each episode's weight in the population, scaled to a mean of 1."""
        weights = np.ones(fits.n_episodes)
        if self.members is not None:
            weights *= self.members
        if self.actions is not None:
            share, total = self._compute_propensities(fits)
            if self.trim is not None:
                # A cell's proportion that equals a limit is kept despite rounding.
                weights *= share >= self.trim[0] - 1e-12
                weights *= share <= self.trim[1] + 1e-12
            if self.is_overlap:
                weights *= total * share * (1 - share)
        return weights / (fits.compute_mean(weights) or 1)

    def has_influence_function(self, fits: NuisanceFits) -> bool:
        """Return False for overlap weights from a scikit-learn model."""
        return not self.is_overlap or all(
            model.estimator is None for model in fits.data.propensity_designs
        )

    def compute_influence(
        self, folds: FoldSet, terms: FloatArray
    ) -> FloatArray | float:
        """Return the influence of the fitted propensity on the population's weights.

        (rows, episodes) `terms` are the estimates' derivatives in the log weights.
        """
        if self.actions is None:
            return 0.0
        share, _ = self._compute_propensities(folds.fits)
        slopes = np.array([1 - share, share]) * self.is_overlap
        if self.trim is not None:
            inner = scipy.special.expit(
                scipy.special.logit(self.trim) + np.array([1, -1]) * _BOUNDARY_WIDTH
            )
            # Higher log odds add episodes at the lower limit, and remove at the upper.
            flow = (1.0 * (share < inner[0]) - (share > inner[1])) / _BOUNDARY_WIDTH
            slopes += [flow, -flow]
        gradient = PropensityGradient(
            taken={0: np.zeros_like(terms)},
            by_action={
                (0, action): terms * slope
                for action, slope in zip(self.actions, slopes, strict=True)
            },
        )
        return folds.propensity_influence.compute_influence(gradient, len(terms))

    def _compute_propensities(
        self, fits: NuisanceFits
    ) -> tuple[FloatArray, FloatArray]:
        """Return the first action's share of the two propensities, and their sum."""
        assert self.actions is not None
        first, second = (get_propensity_ceiling(fits, 0, a) for a in self.actions)
        total = first + second
        return first / np.where(total > 0, total, 1), total

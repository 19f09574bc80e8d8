"""Moments of covariates among a policy's followers and in its risk set.

The risk set of a step is the episodes that followed the policy until that step. If the
step's propensities and censoring model are right, the weighted followers have the risk
set's distribution of the history, whatever the earlier actions did to it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from confsens.arrays import BoolArray, FloatArray, IntArray
from confsens.data.balance_terms import TermColumns
from confsens.data.step_policy import EvaluatedPolicy, StepPolicy
from confsens.diagnostics.overlap import compute_population_scale
from confsens.estimators.support import get_propensity_ceiling
from confsens.estimators.weights import iterate_weights, select_taken
from confsens.nuisance.fits import NuisanceFits

# The rows of `StepWeights.matrix`. The first four are normalised to sum to 1.
FOLLOWERS_BEFORE, RISK_SET_BEFORE, FOLLOWERS, RISK_SET = range(4)
_NOISE = slice(4, 6)
_VARIANCE_TOLERANCE = 1e-11


@dataclass(frozen=True, eq=False)
class Moments:
    """Means and variances as (4, columns), in the row order of `StepWeights.matrix`.

    `std_errors` are those of the followers' mean minus the risk set's, after weighting.
    """

    means: FloatArray
    variances: FloatArray
    std_errors: FloatArray


@dataclass(frozen=True, eq=False)
class StepWeights:
    """One policy's weights at one step, before and after importance weighting.

    The last two rows of `matrix` are the observed variance of each decision's weight,
    and the variance that the propensities imply, which `ratio_variances` holds for ρ.
    """

    matrix: FloatArray
    ratio_variances: FloatArray
    clusters: IntArray | None

    def __post_init__(self) -> None:
        """Normalise the first four rows of `matrix`, and fill in the last two."""
        matrix = self.matrix
        matrix[:4] /= matrix[:4].sum(axis=1, keepdims=True)  # NaN without followers
        matrix[_NOISE] = (
            (matrix[FOLLOWERS] - matrix[RISK_SET]) ** 2,
            matrix[RISK_SET] ** 2 * self.ratio_variances,
        )

    @cached_property
    def sizes(self) -> FloatArray:
        """The effective sample sizes of the first four rows of `matrix`."""
        return 1 / np.vecdot(self.matrix[:4], self.matrix[:4])

    def select_rows(self, rows: IntArray) -> StepWeights:
        return StepWeights(
            self.matrix.take(rows, axis=1),
            self.ratio_variances[rows],
            None if self.clusters is None else self.clusters[rows],
        )

    @cached_property
    def _noise_totals(self) -> FloatArray:
        return self.matrix[_NOISE].sum(axis=1, keepdims=True)

    def compute_moments(self, columns: TermColumns) -> Moments:
        sums, squares = columns.sum_powers(self.matrix)
        means, center = sums[:4], sums[RISK_SET]
        variances = squares[:4] - means**2
        variances[variances <= _VARIANCE_TOLERANCE * squares[:4]] = 0
        if not columns.is_binary:
            variances /= np.where(self.sizes > 1, 1 - 1 / self.sizes, 1)[:, None]
        noise = (
            squares[_NOISE] - 2 * center * sums[_NOISE] + center**2 * self._noise_totals
        )
        if self.clusters is not None:
            noise = np.vstack([noise, self._compute_cluster_variance(columns, center)])
        std_errors = np.sqrt(noise.max(axis=0).clip(0))
        return Moments(means + columns.offset, variances, std_errors)

    def _compute_cluster_variance(
        self, columns: TermColumns, center: FloatArray
    ) -> FloatArray:
        """Expand the sum over clusters of (Σ difference · (column − center))²."""
        assert self.clusters is not None
        difference, cells = (
            self.matrix[FOLLOWERS] - self.matrix[RISK_SET],
            self.clusters,
        )
        if columns.codes is not None:
            keys = cells.astype(np.int64) * len(columns.names) + columns.codes
            cells = pd.factorize(keys)[0]
        terms = difference if columns.values is None else difference * columns.values
        totals = np.bincount(self.clusters, difference)
        by_row = np.array([np.bincount(cells, terms)[cells], totals[self.clusters]])
        square, cross = columns.sum_columns(difference * by_row)
        return square - 2 * center * cross + center**2 * (totals @ totals)


def iterate_step_weights(
    fits: NuisanceFits, policy: EvaluatedPolicy, is_treated: BoolArray | None
) -> Iterator[StepWeights]:
    """Yield each step's weights. Pass `is_treated` for an effect on the treated."""
    cumulative_weights = iterate_weights(fits, policy)
    after, before = next(cumulative_weights) * fits.weights, fits.data.weights.copy()
    scale = fits.weights * compute_population_scale(fits, policy, is_treated)
    if is_treated is not None:
        after *= is_treated
    for t, step in enumerate(fits.steps):
        matrix = np.empty((6, len(step.actions)))
        matrix[RISK_SET_BEFORE], matrix[RISK_SET] = before[step.rows], after[step.rows]
        following = select_taken(fits, t, policy[t].action_probabilities)
        if t or is_treated is None:
            following += policy[t].observed_probability
        elif not policy[0].action_probabilities:
            following += is_treated
        if t in fits.censoring_weights:
            following *= fits.censoring_weights[t] > 0
        before[step.rows] *= following
        after = next(cumulative_weights) * scale
        matrix[FOLLOWERS_BEFORE], matrix[FOLLOWERS] = (
            before[step.rows],
            after[step.rows],
        )
        clusters = fits.data.clusters
        yield StepWeights(
            matrix,
            _compute_ratio_variance(fits, t, policy[t]),
            None if clusters is None else clusters[step.rows],
        )


def _compute_ratio_variance(
    fits: NuisanceFits, step: int, policy: StepPolicy
) -> FloatArray:
    """Return the variance of ρ given the history, which counts unsampled large ρ."""
    second_moment = np.zeros(len(fits.steps[step].actions))
    for action, probability in policy.action_probabilities.items():
        propensity = get_propensity_ceiling(fits, step, action)
        second_moment += probability**2 / np.maximum(propensity, 1 / fits.n_episodes)
    return np.maximum(second_moment - (1 - policy.observed_probability) ** 2, 0)

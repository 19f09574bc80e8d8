"""The critical Γ: the first at which a bound, or its interval, reaches a threshold."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from confsens.arrays import BoolArray, FloatArray, IntArray, make_chunks
from confsens.estimators.scores import BoundGrid
from confsens.inference.bootstrap import BootstrapOptions
from confsens.inference.curves import BoundCurves
from confsens.inference.estimand import Estimand
from confsens.inference.estimate import DIFFERENCE, Estimate, select_rows, select_terms
from confsens.inference.estimation import estimate_on_grid
from confsens.inference.intervals import BootstrapDistribution, Limits
from confsens.inference.pooling import pool_estimates, pool_values
from confsens.inference.root_search import find_first_roots

SEARCH_LIMIT = 1000.0
_LOG_LIMIT = float(np.log(SEARCH_LIMIT))
_JUMP_FACTOR = 3
# In log Γ. Each round of a refit bootstrap is expensive, and its limits are noisy.
_TOLERANCES = {"scores": 1e-3, "refit": 1e-2}


@dataclass(frozen=True)
class CriticalGamma:
    """Where the bound, the pointwise limit and the joint limit reach the threshold.

    Each is `SEARCH_LIMIT` if it never does. The limits' are NaN without a bootstrap,
    and all are NaN for a term that the data cannot estimate.
    """

    gamma: float
    gamma_ci: float
    gamma_joint: float
    is_above: bool


def find_critical_gammas(
    estimands: Sequence[Estimand],
    options: BootstrapOptions,
    estimate: Estimate,
    grid: BoundGrid,
    curves: BoundCurves,
    threshold: float,
) -> list[CriticalGamma]:
    """Return the critical Γ of each term of `curves`, which pool `estimands`.

    The search starts from `estimate`, the table's values on `grid`.
    """
    n_terms, is_above = estimands[0].projection.n_terms, curves.estimate > threshold
    log_roots = []
    for index, terms in enumerate(make_chunks(len(is_above), n_terms)):
        sides = is_above[terms]
        selected = [e.select_policy(index).select_side(sides) for e in estimands]
        search = _Search(selected, options, curves, threshold, sides)
        known = curves.raw_limits and [
            (lower[terms], upper[terms]) for lower, upper in curves.raw_limits
        ]
        log_roots.append(search.find_roots(select_terms(estimate, terms), grid, known))
    logs = np.hstack(log_roots)
    roots = np.where(logs >= _LOG_LIMIT, SEARCH_LIMIT, np.exp(logs))
    # The table's curves are nested, and a risk's monotone, so they can cross sooner.
    lower = np.array([curves.lower, curves.ci_lower, curves.joint_ci_lower])
    upper = np.array([curves.upper, curves.ci_upper, curves.joint_ci_upper])
    has_crossed = np.where(is_above[:, None], lower < threshold, upper > threshold)
    roots = np.minimum(roots, np.where(has_crossed, curves.gammas, np.inf).min(axis=2))
    roots = np.where(curves.is_estimable, np.minimum.accumulate(roots), np.nan)
    return [
        CriticalGamma(*row)
        for row in zip(*roots.tolist(), is_above.tolist(), strict=True)
    ]


@dataclass(frozen=True, eq=False)
class _Search:
    """The search for one policy. Its curves are each term's bound and two limits."""

    estimands: Sequence[Estimand]
    options: BootstrapOptions
    curves: BoundCurves
    threshold: float
    is_above: np.ndarray

    def find_roots(
        self, estimate: Estimate, grid: BoundGrid, limits: list[Limits] | None
    ) -> FloatArray:
        """Return the (3, terms) log Γ at which the curves cross.

        `limits` are the pointwise and joint limits of `estimate`, if they are known.
        """
        points, options = np.log(grid.row_gammas[grid.lower_rows]), self.options
        roots = np.full((3, len(self.is_above)), np.nan)
        if limits is None and options.n_boot:
            distances = self._measure_estimate(estimate, grid)
        else:
            pairs = [
                (estimate.value,) * 2,
                *(limits if limits and options.n_boot else ()),
            ]
            distances = self._measure_rows(pairs, grid)
        # A sample's bound jumps when an episode changes side, by about its influence.
        std_errors = np.nan_to_num(
            estimate.std_error.max(axis=1), nan=np.inf, posinf=np.inf
        )
        jumps = _JUMP_FACTOR * std_errors / np.sqrt(estimate.degrees_of_freedom + 1)
        found = find_first_roots(
            self._compute_distances,
            points,
            distances,
            _LOG_LIMIT,
            _TOLERANCES[options.kind if options.n_boot else "scores"],
            np.resize(jumps, len(distances)),
        )
        roots.flat[: len(found)] = found
        return roots

    def _compute_distances(
        self, log_gammas: Sequence[float], is_needed: BoolArray
    ) -> FloatArray:
        gammas, estimands, options = np.exp(log_gammas), self.estimands, self.options
        grid = max((e.build_grid(gammas.tolist()) for e in estimands), key=len)
        is_needed = is_needed.reshape(-1, len(self.is_above))
        distances = np.full((*is_needed.shape, len(grid.lower_rows)), np.nan)
        # Limits cost more than bounds, so only the terms that need a value get them.
        if is_needed[1:].any():
            terms = np.flatnonzero(is_needed.any(axis=0))
            estimate = pool_estimates(
                [
                    estimate_on_grid(e, grid, options, terms=terms).estimate
                    for e in estimands
                ]
            )
            search = replace(self, is_above=self.is_above[terms])
            found = search._measure_estimate(estimate, grid)
            distances[:, terms] = found.reshape(3, len(terms), -1)
        else:
            values = pool_values(
                [e.compute_values(grid, options.parallel) for e in estimands],
                estimands[0].effect_scale,
            )[: len(self.is_above)]
            distances[0] = self._measure_rows([(values, values)], grid)
        return np.vstack(list(distances))[:, -len(gammas) :]

    def _find_rows(self, grid: BoundGrid) -> IntArray:
        """Return the (terms, Γ) rows of the bounds on each term's side."""
        return np.where(self.is_above[:, None], grid.lower_rows, grid.upper_rows)

    def _measure_estimate(self, estimate: Estimate, grid: BoundGrid) -> FloatArray:
        """Return the distances of the bounds, and of the pointwise and joint limits."""
        options, seed = self.options, self.estimands[0].fits.seed
        estimate = select_rows(estimate, self._find_rows(grid))
        distribution = BootstrapDistribution(estimate, options.n_boot, seed)
        # Between the table's values of Γ, its joint level is interpolated.
        gammas = grid.row_gammas[grid.lower_rows]
        joint = np.interp(gammas, self.curves.gammas, self.curves.joint_levels)
        limits = map(distribution.compute_limits, (options.level, joint))
        return self._measure_distances([(estimate.value,) * 2, *limits])

    def _measure_rows(self, pairs: list[Limits], grid: BoundGrid) -> FloatArray:
        """Return the distances of `pairs`, which have all the rows of `grid`."""
        select = partial(np.take_along_axis, indices=self._find_rows(grid), axis=1)
        return self._measure_distances([(select(x), select(y)) for x, y in pairs])

    def _measure_distances(self, pairs: list[Limits]) -> FloatArray:
        """Return the (curves, Γ) distances from the threshold, on each term's side."""
        return np.vstack(
            [
                np.where(
                    self.is_above[:, None],
                    self._subtract_threshold(lower),
                    -self._subtract_threshold(upper),
                )
                for lower, upper in pairs
            ]
        )

    def _subtract_threshold(self, values: FloatArray) -> FloatArray:
        if self.estimands[0].effect_scale == DIFFERENCE:
            return values - self.threshold
        # The root finder needs finite values, and 0 / 0 excludes no threshold.
        return np.nan_to_num(0.5 - self.threshold / (values + self.threshold))

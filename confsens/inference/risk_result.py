"""One estimator's risk curves, with their limits."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np

from confsens.estimators.horizons import truncate_follow_up
from confsens.estimators.scores import BoundGrid
from confsens.inference.bootstrap import BootstrapOptions
from confsens.inference.curves import BoundCurves, build_bound_curves
from confsens.inference.estimand import Estimand
from confsens.inference.estimate import DIFFERENCE, Estimate, select_terms
from confsens.inference.monotone_curves import make_arms_monotone, make_monotone
from confsens.inference.pooling import convert_contrast, pool_estimates
from confsens.inference.result import EstimationResult
from confsens.inference.risk_curves import (
    CurveEstimation,
    estimate_curves,
    estimate_event_free_fraction,
)
from confsens.models.folds import FoldSet


@dataclass(frozen=True, eq=False)
class CurveResult:
    """Curves with a term for each time and, within that, for each policy.

    `parts` has an entry for each imputed data set, or a single one.
    """

    parts: tuple[CurveEstimation, ...]
    times: Sequence[float]
    gammas: Sequence[float]
    options: BootstrapOptions
    effect_scale: str
    _by_time: dict[int, EstimationResult] = field(default_factory=dict, init=False)

    @property
    def estimand(self) -> Estimand:
        return self.parts[0].estimand

    @cached_property
    def curves(self) -> BoundCurves:
        fits, follow_up = self.estimand.fits, self.estimand.fits.data.follow_up
        assert follow_up is not None
        # Late times rest on few episodes, so they must not move the earlier ones.
        at_risk = np.bincount(follow_up.ranks, fits.weights)[::-1].cumsum()[::-1]
        weights = at_risk.take(follow_up.count_times(self.times), mode="clip")
        estimates, grid = [part.estimate for part in self.parts], self.parts[0].grid
        if self.estimand.baseline is None:
            curves = self._build_curves(estimates, grid)
            return curves.map_values(partial(make_monotone, weights=weights))
        return self._build_curves(
            [make_arms_monotone(e, weights) for e in estimates], grid
        )

    def select_time(self, index: int) -> EstimationResult:
        """Return the result at one time, which can search for the critical Γ."""
        index, count = index % len(self.times), len(self.estimand.policies)
        if index in self._by_time:
            return self._by_time[index]
        terms, results = slice(index * count, (index + 1) * count), []
        for part in self.parts:
            estimand = part.estimand.restrict_to_horizon(self.times[index])
            is_last = index == len(self.times) - 1
            results.append(
                EstimationResult(
                    estimand.replace_scale(self.effect_scale),
                    part.grid,
                    self.options,
                    part.last_scores if is_last else estimand.compute_scores(part.grid),
                    self._convert_scale(select_terms(part.estimate, terms)),
                    self.curves.select_terms(terms),
                    None,
                )
            )
        if len(results) > 1:
            estimate = pool_estimates([result.estimate for result in results])
            results[0] = replace(
                results[0], estimate=estimate, imputations=tuple(results)
            )
        return self._by_time.setdefault(index, results[0])

    def compute_restricted_mean(self, horizon: float) -> BoundCurves:
        """Return the mean time free of the event up to `horizon`, or its contrasts."""
        estimands = [_truncate_estimand(part.estimand, horizon) for part in self.parts]
        grid = _build_grid(estimands, horizon, self.gammas)
        estimates = [
            estimate_event_free_fraction(estimand, horizon, grid, self.options).estimate
            for estimand in estimands
        ]
        unit = horizon if self.effect_scale == DIFFERENCE else 1.0
        return self._build_curves(estimates, grid).scale_values(unit)

    def _convert_scale(self, estimate: Estimate) -> Estimate:
        return convert_contrast(
            estimate, self.effect_scale, self.estimand.zero_tolerance
        )

    def _build_curves(self, estimates: list[Estimate], grid: BoundGrid) -> BoundCurves:
        estimate = pool_estimates(list(map(self._convert_scale, estimates)))
        seed = self.estimand.fits.seed
        return build_bound_curves(estimate, grid, self.options, seed, clip_values=True)


def run_curve_estimation(
    estimand: Estimand,
    times: Sequence[float],
    gammas: Sequence[float],
    options: BootstrapOptions,
    effect_scale: str,
) -> CurveResult:
    estimand = _truncate_estimand(estimand, times[-1])
    grid = _build_grid([estimand], times[-1], gammas)
    part = estimate_curves(estimand, times, grid, options)
    return CurveResult((part,), times, gammas, options, effect_scale)


def pool_curve_results(results: Sequence[CurveResult]) -> CurveResult:
    """Pool one estimator's curves from several imputed data sets."""
    first, parts = results[0], [result.parts[0] for result in results]
    # Positivity may fail in only some imputations, which gives those more rows.
    grid = max((part.grid for part in parts), key=len)
    for index, part in enumerate(parts):
        if len(part.grid) < len(grid):
            parts[index] = estimate_curves(
                part.estimand, first.times, grid, first.options
            )
    return replace(first, parts=tuple(parts))


def _truncate_estimand(estimand: Estimand, horizon: float) -> Estimand:
    fits, outcome = truncate_follow_up(estimand.fits, estimand.outcome, horizon)
    if fits is estimand.fits:
        return estimand
    return replace(estimand, folds=FoldSet(fits, fits.splits), outcome=outcome)


def _build_grid(
    estimands: Sequence[Estimand], horizon: float, gammas: Sequence[float]
) -> BoundGrid:
    grids = [e.restrict_to_horizon(horizon).build_grid(gammas) for e in estimands]
    return max(grids, key=len)

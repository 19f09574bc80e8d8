"""One estimand's scores, estimates and curves."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from confsens.arrays import FloatArray
from confsens.errors import ConfsensError
from confsens.estimators.scores import BoundGrid, Scores
from confsens.inference.bootstrap import BootstrapOptions
from confsens.inference.conditional import ConditionalEffect
from confsens.inference.critical import CriticalGamma, find_critical_gammas
from confsens.inference.curves import (
    BoundCurves,
    build_bound_curves,
)
from confsens.inference.estimand import Estimand
from confsens.inference.estimate import Estimate
from confsens.inference.estimation import estimate_on_grid
from confsens.inference.pooling import pool_estimates
from confsens.inference.ratios import convert_to_ratio


@dataclass(frozen=True, eq=False)
class EstimationResult:
    """`scores` has an entry for each policy, and `curves` for each reported term.

    With `imputations`, `estimate` and `curves` pool them, and the rest is the first's.
    """

    estimand: Estimand
    grid: BoundGrid
    options: BootstrapOptions
    scores: Sequence[Scores]
    estimate: Estimate
    curves: BoundCurves
    conditional: ConditionalEffect | None
    imputations: tuple[EstimationResult, ...] = ()
    _critical: dict[float, list[CriticalGamma]] = field(
        default_factory=dict, init=False
    )

    @property
    def method(self) -> str:
        return self.estimand.estimator.name

    def list_estimands(self) -> list[Estimand]:
        return [result.estimand for result in self.imputations or [self]]

    def get_episode_scores(self) -> Sequence[Scores]:
        if self.imputations:
            raise ConfsensError(
                "A pooled result has no scores of its own. Call get_scores() on each "
                "imputation's result."
            )
        return self.scores

    def convert_scale(self, effect_scale: str) -> EstimationResult:
        """Return a difference, in which nothing has cancelled, on `effect_scale`."""
        if effect_scale == self.estimate.effect_scale:
            return self
        estimand = self.estimand.replace_scale(effect_scale)
        ratio = convert_to_ratio(self.estimate, effect_scale, estimand.zero_tolerance)
        curves = build_bound_curves(
            ratio, self.grid, self.options, estimand.fits.seed, clip_values=False
        )
        return replace(self, estimand=estimand, estimate=ratio, curves=curves)

    def compute_curves_at(self, points: FloatArray) -> BoundCurves:
        """Return a conditional effect's curves at `points`, in the user's terms."""
        effects = [result.conditional for result in self.imputations or [self]]
        estimate = pool_estimates([e.estimate_at(points) for e in effects if e])
        seed = self.estimand.fits.seed
        return build_bound_curves(
            estimate, self.grid, self.options, seed, False, is_joint=False
        )

    def get_critical_gammas(self, threshold: float) -> list[CriticalGamma]:
        """Search once for each `threshold`, reusing the folds' cached fits."""
        if self.estimand.sensitivity is None:
            raise ConfsensError(
                f"There is no critical Gamma: estimator={self.method!r} has no bounds. "
                "Leave estimator= out."
            )
        if not self.estimand.confounded_steps:
            raise ConfsensError(
                "There is no critical Gamma: no step was declared confounded. Run the "
                "analysis again with confounded=."
            )
        if threshold not in self._critical:
            self._critical[threshold] = find_critical_gammas(
                self.list_estimands(),
                self.options,
                self.estimate,
                self.grid,
                self.curves,
                threshold,
            )
        return self._critical[threshold]


def run_estimation(
    estimand: Estimand, gammas: Sequence[float], solver: str, options: BootstrapOptions
) -> EstimationResult:
    """Score `estimand` at each Γ, and compute its limits with resolved `options`."""
    grid = estimand.build_grid(gammas)
    estimation = estimate_on_grid(estimand, grid, options, solver, is_traced=True)
    curves = _build_curves(estimand, estimation.estimate, grid, options)
    return EstimationResult(
        estimand,
        grid,
        options,
        estimation.scores,
        estimation.estimate,
        curves,
        estimation.conditional,
    )


def pool_results(results: Sequence[EstimationResult]) -> EstimationResult:
    """Pool one method's results from several imputed data sets."""
    # Positivity may fail in only some imputations, which gives those more rows.
    grid, aligned = max((result.grid for result in results), key=len), []
    for result in results:
        if len(result.grid) < len(grid):
            wider = estimate_on_grid(result.estimand, grid, result.options)
            aligned.append(replace(result, grid=grid, **vars(wider)))
        else:
            aligned.append(result)
    first, estimate = aligned[0], pool_estimates([r.estimate for r in aligned])
    curves = _build_curves(first.estimand, estimate, grid, first.options)
    return replace(first, estimate=estimate, curves=curves, imputations=tuple(aligned))


def _build_curves(
    estimand: Estimand, estimate: Estimate, grid: BoundGrid, options: BootstrapOptions
) -> BoundCurves:
    clip_values = (
        estimand.estimator.is_range_preserving and estimand.projection.design is None
    )
    return build_bound_curves(estimate, grid, options, estimand.fits.seed, clip_values)

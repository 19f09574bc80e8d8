"""From an estimand to one method's estimates, limits and critical Γ."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import product

import numpy as np

from confsens.arrays import ALL_ROWS, FloatArray, IntArray, RowIndex, make_chunks
from confsens.cache import Cache
from confsens.errors import ConfsensError, LimitError, OverlapError
from confsens.estimators.scores import BoundGrid, Scores
from confsens.inference.axes import Axis
from confsens.inference.bootstrap import (
    DEFAULT_REPLICATES,
    BootstrapOptions,
    merge_blocks,
    run_refit_bootstrap,
)
from confsens.inference.critical import CriticalGamma, CriticalSearch
from confsens.inference.estimand import Estimand, ScoreRequest
from confsens.inference.estimate import (
    DIFFERENCE,
    Estimate,
    concatenate_estimates,
    convert_to_ratio,
    pool_estimates,
    pool_values,
    require_scale_defined,
    select_terms,
)
from confsens.inference.limits import BoundCurves, build_bound_curves, find_joint_levels
from confsens.inference.sampling_error import (
    ConditionalEffect,
    count_units,
    estimate_means,
)

MAX_STATISTICS = 50_000
_MANY_STATISTICS = 256


@dataclass(frozen=True, eq=False)
class SampleEstimate:
    """One data set's estimate, as differences.

    Its terms are by the axis's value, then by cell, then by a design's coefficient.
    `scores` and `conditionals` are by cell, at the axis's last value.
    """

    estimand: Estimand
    estimate: Estimate
    scores: Sequence[Scores]
    conditionals: Sequence[ConditionalEffect]


@dataclass(frozen=True, eq=False)
class Estimation:
    """One method's results on `scale`. Several `samples` are pooled imputations.

    `selected_curves` are set for one value of an axis, whose band they are part of.
    """

    samples: tuple[SampleEstimate, ...]
    axis: Axis
    grid: BoundGrid
    options: BootstrapOptions
    scale: str = DIFFERENCE
    selected_curves: BoundCurves | None = None
    _cache: Cache = field(default_factory=Cache, init=False)

    @property
    def estimand(self) -> Estimand:
        """That of the first sample."""
        return self.samples[0].estimand

    @property
    def method(self) -> str:
        return self.estimand.estimator.name

    @property
    def scores(self) -> Sequence[Scores]:
        return self.samples[0].scores

    @property
    def gammas(self) -> list[float]:
        return self.grid.row_gammas[self.grid.lower_rows].tolist()

    @cached_property
    def estimate(self) -> Estimate:
        return self._pool_samples([sample.estimate for sample in self.samples])

    @property
    def adjusted_estimate(self) -> Estimate:
        """The estimate from which `curves` come, after the axis has adjusted it."""
        return self._pool_samples(
            [self.axis.adjust_estimate(s.estimand, s.estimate) for s in self.samples]
        )

    @cached_property
    def curves(self) -> BoundCurves:
        """The bounds and limits of every term, as they are reported."""
        if self.selected_curves is not None:
            return self.selected_curves
        estimand, axis, estimate = self.estimand, self.axis, self.adjusted_estimate
        is_clipped = axis.is_clipped or (
            estimand.estimator.is_range_preserving and not estimand.target.has_design
        )
        levels = find_joint_levels(
            estimate, self.grid, self.options, estimand.fits.seed
        )
        curves = build_bound_curves(
            estimate, self.grid, self.options, is_clipped, levels
        )
        return axis.adjust_curves(estimand, curves, self.scale)

    def replace_scale(self, scale: str) -> Estimation:
        """Return the contrasts on `scale`. In a ratio, nothing may have cancelled."""
        if scale == self.scale:
            return self
        return replace(self, scale=scale, selected_curves=None)

    def replace_axis(self, axis: Axis) -> Estimation:
        """Estimate the same contrasts for the outcomes of another `axis`."""
        estimands = [restrict_estimand(s.estimand, axis) for s in self.samples]
        return run_estimation(estimands, axis, self.gammas, self.options, self.scale)

    def select_value(self, index: int) -> Estimation:
        """Return the results at one value of the axis."""
        if self.axis.name is None:
            return self
        index %= len(self.axis.values)
        return self._cache.get_or_compute(index, partial(self._select_value, index))

    def compute_curves_at(self, cell: int, points: FloatArray) -> BoundCurves:
        """Return a conditional effect's curves at `points`, in the user's terms."""
        estimate = pool_estimates(
            [sample.conditionals[cell].estimate_at(points) for sample in self.samples]
        )
        return build_bound_curves(estimate, self.grid, self.options, False)

    def get_critical_gammas(self, threshold: float) -> list[CriticalGamma]:
        """Return each term's critical Γ. It searches once for each `threshold`."""
        if self.estimand.sensitivity is None:
            raise ConfsensError(
                f"There is no critical Gamma: estimator={self.method!r} has no bounds. "
                "Leave estimator= out."
            )
        if not self.estimand.is_confounded:
            raise ConfsensError(
                "There is no critical Gamma: no step was declared confounded. Run the "
                "analysis again with confounded=."
            )
        if self.axis.name is not None:
            parts = map(self.select_value, range(len(self.axis.values)))
            return [c for part in parts for c in part.get_critical_gammas(threshold)]
        return self._cache.get_or_compute(
            ("critical", threshold), partial(self._search_cells, threshold)
        )

    def _search_cells(self, threshold: float) -> list[CriticalGamma]:
        search = CriticalSearch(self.curves, self.options, threshold, self.scale)
        size, results = self.estimand.target.groups[0].term_count, []
        for cell, terms in enumerate(make_chunks(len(self.curves.estimate), size)):
            side = 1.0 if self.curves.estimate[terms][0] > threshold else -1.0
            estimands = [s.estimand.select_cell(cell, side) for s in self.samples]
            source = _CellSource(estimands, self.options, self.scale)
            results += search.find_critical_gammas(
                source, terms, select_terms(self.estimate, terms), self.grid
            )
        return results

    def _pool_samples(self, estimates: Sequence[Estimate]) -> Estimate:
        return _pool_on_scale(estimates, self.scale, self.estimand)

    def _select_value(self, index: int) -> Estimation:
        size = len(self.samples[0].estimate.value) // len(self.axis.values)
        terms, samples = slice(index * size, (index + 1) * size), []
        for sample in self.samples:
            estimand = self.axis.select_estimand(
                sample.estimand, self.axis.values[index]
            )
            scores = sample.scores
            if index < len(self.axis.values) - 1:
                scores = estimand.compute_scores(ScoreRequest(self.grid))
            estimate = select_terms(sample.estimate, terms)
            samples.append(SampleEstimate(estimand, estimate, scores, ()))
        curves = self.curves.select_terms(terms)
        return replace(
            self, samples=tuple(samples), axis=Axis(), selected_curves=curves
        )


@dataclass(frozen=True, eq=False)
class _CellSource:
    """One cell of each sample, which the search for the critical Γ evaluates."""

    estimands: Sequence[Estimand]
    options: BootstrapOptions
    scale: str

    def build_grid(self, gammas: Sequence[float]) -> BoundGrid:
        return build_common_grid(self.estimands, gammas)

    def compute_values(self, grid: BoundGrid) -> FloatArray:
        request = ScoreRequest(grid, parallel=self.options.parallel)
        values = [each.compute_values(request, self.scale) for each in self.estimands]
        return pool_values(values, self.scale)

    def estimate_terms(self, grid: BoundGrid, terms: IntArray) -> Estimate:
        estimates = [
            estimate_sample(
                each, Axis(), ScoreRequest(grid), self.options, terms
            ).estimate
            for each in self.estimands
        ]
        return _pool_on_scale(estimates, self.scale, self.estimands[0])


def restrict_estimand(estimand: Estimand, axis: Axis) -> Estimand:
    """Return `estimand` on the part of the data that `axis` depends on."""
    fits, outcome = axis.restrict_data(estimand.fits, estimand.outcome)
    if fits is not estimand.fits:
        estimand = replace(estimand.replace_fits(fits), outcome=outcome)
    return estimand.prepare_contrasts()


def resolve_bootstrap(
    options: BootstrapOptions, estimand: Estimand
) -> BootstrapOptions:
    """Replace `kind="auto"` by a valid bootstrap. Raise if `kind` is invalid."""
    has_scores = estimand.has_influence_function
    if options.kind == "scores" and options.n_boot and not has_scores:
        raise ConfsensError(
            "bootstrap='scores' ignores the fitting error of the scikit-learn models"
            f" in {estimand.estimator.name!r}, so its intervals would be wrong. Use"
            " bootstrap='auto' or 'refit'."
        )
    if options.kind == "auto":
        options = replace(options, kind="scores" if has_scores else "refit")
    if options.is_wald and options.kind == "scores" and has_scores:
        return replace(options, n_boot=DEFAULT_REPLICATES)  # n_boot=0 saves nothing
    return options


def run_estimation(
    estimands: Sequence[Estimand],
    axis: Axis,
    gammas: Sequence[float],
    options: BootstrapOptions,
    scale: str = DIFFERENCE,
    solver: str = "newton",
) -> Estimation:
    """Estimate each data set's estimand at each Γ, with resolved `options`."""
    checked = [
        axis.select_estimand(each, axis.values[index])
        for each, index in product(estimands, axis.checked_indices)
    ]
    for each in checked:
        require_scale_defined(each.outcome, scale)
    grid = build_common_grid(checked, gammas)
    count = len(axis.values) * len(estimands[0].cells) * grid.n_rows
    if axis.name is not None and count > MAX_STATISTICS:
        raise LimitError(
            f"These {axis.name}s, policies and values of gamma give {count:,} curve "
            f"values, above the limit of {MAX_STATISTICS:,}. Ask for fewer."
        )
    request = ScoreRequest(grid, solver, is_traced=True)
    samples = tuple(estimate_sample(e, axis, request, options) for e in estimands)
    return Estimation(samples, axis, grid, options, scale)


def pool_estimations(results: Sequence[Estimation], axis: Axis) -> Estimation:
    """Pool one method's results from several imputed data sets, on `axis`."""
    results = [
        each if each.axis == axis else each.replace_axis(axis) for each in results
    ]
    # Positivity may fail in only some imputations, which gives those more rows.
    grid, samples = max((result.grid for result in results), key=len), []
    for result in results:
        (sample,) = result.samples
        if len(result.grid) < len(grid):
            request = ScoreRequest(grid)
            sample = estimate_sample(sample.estimand, axis, request, result.options)
        samples.append(sample)
    return replace(results[0], samples=tuple(samples), grid=grid, selected_curves=None)


def estimate_sample(
    estimand: Estimand,
    axis: Axis,
    request: ScoreRequest,
    options: BootstrapOptions,
    terms: RowIndex = ALL_ROWS,
    merges_blocks: bool = True,
) -> SampleEstimate:
    """Score `estimand`, and estimate the sampling error as resolved `options` say.

    `terms` selects among the coefficients of a conditional effect. Without
    `merges_blocks`, the influence values of separate calls stay paired.
    """
    grid, has_scores = request.grid, estimand.has_influence_function
    request = replace(request, parallel=options.parallel, with_correction=has_scores)
    refits = None
    if options.n_boot and options.kind == "refit":
        statistic = partial(_refit_values, estimand, axis, grid)
        refits = run_refit_bootstrap(
            statistic, estimand.units, options.n_boot, options.parallel
        )
    estimates = []
    for index, (selected, scores) in enumerate(axis.iterate_scores(estimand, request)):
        replicates = None if refits is None else refits[index]
        last = _summarize_scores(selected, grid, scores, replicates, terms)
        estimates.append(last.estimate)
    estimate = concatenate_estimates(estimates)
    if merges_blocks and axis.name and estimate.value.size > _MANY_STATISTICS:
        # A long curve's joint limits would dominate its time.
        merge = partial(merge_blocks, seed=estimand.fits.seed)
        estimate = estimate.map_field("influence", merge)
    if not options.n_boot and (options.kind == "refit" or not has_scores):
        estimate = estimate.map_field("std_error", lambda x: np.full(x.shape, np.nan))
    return replace(last, estimand=estimand, estimate=estimate)


def _summarize_scores(
    estimand: Estimand,
    grid: BoundGrid,
    scores: Sequence[Scores],
    replicates: FloatArray | None,
    terms: RowIndex,
) -> SampleEstimate:
    """Estimate from one outcome's `scores`. `replicates` are its refitted values."""
    values = estimand.project_scores(scores, grid)
    if not np.isfinite(values).all():
        raise OverlapError(
            "The importance weights overflow, so there is no estimate. Use fewer "
            "steps, a policy closer to the observed one, or max_weight=."
        )
    errors = np.zeros((*values.shape, 0))
    if replicates is not None:
        # Exponential multipliers on n units understate the variance by (n − 1)/(n + 1).
        unit_count = count_units(estimand, estimand.fits.weights)
        errors = (replicates - values[..., None]) * np.sqrt(
            1 + 2 / max(unit_count - 1, 1)
        )
    conditionals = []
    if estimand.target.has_design:
        conditionals = [
            ConditionalEffect(
                estimand.select_cell(i), grid, cell, values[0, i], errors[0, i]
            )
            for i, cell in enumerate(scores)
        ]
        estimate = concatenate_estimates(
            [c.estimate_terms(terms) for c in conditionals]
        )
    else:
        estimate = estimate_means(
            estimand, grid, scores, values[:, :, 0], errors[:, :, 0]
        )
    kept = [Scores(cell.values, cell.log) for cell in scores]
    return SampleEstimate(estimand, estimate, kept, conditionals)


def _refit_values(
    estimand: Estimand, axis: Axis, grid: BoundGrid, multipliers: FloatArray
) -> FloatArray:
    pairs = axis.iterate_scores(estimand.refit_models(multipliers), ScoreRequest(grid))
    return np.array([each.project_scores(scores, grid) for each, scores in pairs])


def build_common_grid(
    estimands: Sequence[Estimand], gammas: Sequence[float]
) -> BoundGrid:
    return max((estimand.build_grid(gammas) for estimand in estimands), key=len)


def _pool_on_scale(
    differences: Sequence[Estimate], scale: str, estimand: Estimand
) -> Estimate:
    if scale != DIFFERENCE:
        tolerance = estimand.zero_tolerance
        differences = [convert_to_ratio(each, scale, tolerance) for each in differences]
    return pool_estimates(differences)

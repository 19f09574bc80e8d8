"""Covariates' strengths on the scales of log Γ and log Λ, with sampling error.

Covariates' strengths on the scale of log Λ, with margins for sampling error.

A row's odds ratio compares an action's odds in the full propensity model with those in
the model without the covariate. The strength is the least log Λ whose sharp bound
allows for omitting the covariate, if the outcome equals the log of that ratio. For two
values it is known given the other covariates, and its 90th percentile is taken. It is
maximised over actions.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import scipy

from confsens.arrays import BoolArray, FloatArray, IntArray
from confsens.estimators.weights import compute_effective_size
from confsens.formula.design import Design
from confsens.inference.bootstrap import (
    BootstrapOptions,
    SamplingUnits,
    run_refit_bootstrap,
    run_score_bootstrap,
)
from confsens.inference.limits import compute_t_quantile
from confsens.inference.strength import (
    DIVERGENT_LOG_ODDS,
    LOWER_QUANTILE,
    UPPER_QUANTILE,
    CovariateDesign,
    CovariateGrid,
    cap_divergent_values,
    compute_interdecile_ranges,
    compute_quantiles,
    compute_value_influence,
)
from confsens.models.coefficients import (
    DIVERGENT_VARIANCE,
    LogisticModel,
    fit_logistic,
)

# Separated probabilities stop here, so that two of them have an odds ratio of 1.
_MIN_PROBABILITY = 1e-6
_DIVERGENT_LOG_ODDS = 7
# Rows × actions for the estimate, and for a replicate.
_FINE_ENTRIES, _COARSE_ENTRIES = 2_000_000, 2_000


@dataclass(frozen=True, eq=False)
class _ModelComparison:
    """`models` has the full model, and then the model without each of `covariates`."""

    covariates: Sequence[CovariateDesign]
    models: Sequence[LogisticModel]

    def estimate_strengths(self) -> FloatArray:
        rows = self._select_rows(_FINE_ENTRIES)
        strengths = self._evaluate_fits(rows)[:, 0]
        if self.models[0].n_separated:
            is_divergent = self._measure_separation(rows) >= LOWER_QUANTILE
            strengths[is_divergent | (strengths > _DIVERGENT_LOG_ODDS)] = np.inf
        return strengths

    def estimate_margins(
        self, options: BootstrapOptions, units: SamplingUnits
    ) -> FloatArray:
        if not options.n_boot:
            return np.full(len(self.covariates), np.nan)
        rows, data = self._select_rows(_COARSE_ENTRIES), self.covariates[0].data
        if options.kind == "refit":
            statistic = partial(self._refit_strengths, rows)
            replicates = run_refit_bootstrap(
                statistic, units, options.n_boot, options.parallel
            )
        else:
            blocks = SamplingUnits(None, int(data.units.max()) + 1, units.seed).blocks[
                data.units
            ]
            scores = [model.compute_unit_scores(blocks) for model in self.models]

            def perturb_strengths(multipliers: FloatArray) -> FloatArray:
                coefficients = [
                    model.coefficients
                    + model.compute_coefficient_shifts((multipliers - 1) @ s)
                    for model, s in zip(self.models, scores, strict=True)
                ]
                return self._compute_strengths(
                    coefficients, rows, multipliers[:, blocks[rows]]
                )

            replicates = run_score_bootstrap(
                perturb_strengths, scores[0].shape[0], options.n_boot, units.seed
            )
        errors = np.abs(replicates - self._evaluate_fits(rows))
        return np.quantile(errors, options.level, axis=1, method="weibull")

    def _select_rows(self, max_entries: int) -> IntArray:
        data = self.covariates[0].data
        n_rows = len(data.class_codes)
        count = min(max(max_entries // len(data.classes), 200), n_rows)
        return np.random.default_rng(0).permutation(n_rows)[:count]

    def _compute_strengths(
        self,
        coefficients: Sequence[FloatArray],
        rows: IntArray,
        multipliers: FloatArray,
    ) -> FloatArray:
        """Return (covariates, batch) log Λ, for (batch, rows) `multipliers`."""
        probabilities = (
            _compute_probabilities(model.design.take_rows(rows), values)
            for model, values in zip(self.models, coefficients, strict=True)
        )
        full, strengths = next(probabilities), []
        for covariate, reduced in zip(self.covariates, probabilities, strict=True):
            # Rows that represent more than themselves must vary less.
            spread = np.sqrt(len(rows) / len(covariate.weights))
            weights = covariate.weights[rows] * (1 + spread * (multipliers - 1))
            masses = weights[:, None] * full * (1 - reduced) / reduced
            ratios = reduced * (1 - full) / (full * (1 - reduced))
            measure = (
                _compute_binary_log_lambda
                if covariate.n_values == 2
                else _compute_least_log_lambda
            )
            strengths.append(measure(ratios, masses).max(axis=1))
        return np.array(strengths)

    def _measure_separation(self, rows: IntArray) -> FloatArray:
        """Return the largest share of `rows` where a covariate excludes an action."""
        full, *reduced = (
            _compute_probabilities(m.design.take_rows(rows), m.coefficients[None])[0]
            for m in self.models
        )
        is_excluded = np.log(np.array(reduced) / full) > _DIVERGENT_LOG_ODDS
        weights = self.covariates[0].weights[rows]
        return (is_excluded @ weights).max(axis=1) / weights.sum()

    def _evaluate_fits(self, rows: IntArray) -> FloatArray:
        coefficients = [model.coefficients[None] for model in self.models]
        return self._compute_strengths(coefficients, rows, np.ones((1, len(rows))))

    def _refit_strengths(self, rows: IntArray, multipliers: FloatArray) -> FloatArray:
        data = self.covariates[0].data
        multipliers = multipliers[data.episodes]
        coefficients = [
            fit_logistic(
                m.design, data.class_codes, data.weights * multipliers
            ).coefficients[None]
            for m in self.models
        ]
        return self._compute_strengths(coefficients, rows, multipliers[None, rows])[
            :, 0
        ]


def estimate_marginal_strengths(
    covariates: Sequence[CovariateDesign],
    model: LogisticModel,
    options: BootstrapOptions,
    units: SamplingUnits,
) -> tuple[FloatArray, FloatArray]:
    """Return each covariate's log Λ, and the margin of its interval."""
    models = [model]
    for covariate in covariates:
        data, split = covariate.data, covariate.split
        design = Design(data.design.dense[~split.columns])
        if split.group_parts is None:
            design = Design(design.dense, data.design.group_codes, data.design.n_groups)
        models.append(fit_logistic(design, data.class_codes, data.weights))
    comparison = _ModelComparison(covariates, models)
    return comparison.estimate_strengths(), comparison.estimate_margins(options, units)


def _compute_least_log_lambda(ratios: FloatArray, masses: FloatArray) -> FloatArray:
    """Return the least log Λ whose bound on Y = log `ratios` reaches its target mean.

    Along the last axis, `masses` is the distribution that an analysis without the
    covariate assumes, and `ratios` times `masses` is the target. The sharp bound is the
    minimum over t of t + Λ E(Y − t)₊ − E(t − Y)₊ / Λ, so each t gives a quadratic in Λ.
    """
    order = np.argsort(ratios, axis=-1)
    ratios, masses = (np.take_along_axis(x, order, -1) for x in (ratios, masses))
    masses /= masses.sum(axis=-1, keepdims=True)
    ratios /= np.vecdot(ratios, masses)[..., None]
    outcomes = cap_divergent_values(np.log(ratios), _DIVERGENT_LOG_ODDS)
    weighted = masses * outcomes
    below = outcomes * masses.cumsum(axis=-1) - weighted.cumsum(axis=-1)
    above = below + weighted.sum(axis=-1, keepdims=True) - outcomes
    gaps = np.vecdot(weighted, ratios)[..., None] - outcomes
    sums = np.abs(gaps) + np.sqrt(gaps**2 + 4 * np.abs(above * below))
    with np.errstate(divide="ignore", invalid="ignore"):
        # Each form of the root avoids cancellation for its sign of `gaps`.
        roots = np.where(gaps > 0, sums / (2 * above), 2 * below / sums)
    # The extreme ratio is an upper limit, which also removes rounding noise.
    limits = np.abs(np.log(ratios[..., [0, -1]])).max(axis=-1)
    return np.minimum(np.log(np.fmax.reduce(roots, axis=-1, initial=1)), limits)


def _compute_binary_log_lambda(ratios: FloatArray, masses: FloatArray) -> FloatArray:
    """Return an upper quantile of the least log Λ given the other covariates.

    That is the larger |log ratio| of the two values. Weighted by the mass that they
    gain or lose, both values count equally, however rare one of them is.
    """
    changes = masses * np.abs(ratios - 1)
    return compute_quantiles(np.abs(np.log(ratios)), changes, [UPPER_QUANTILE])[0]


def _compute_probabilities(design: Design, coefficients: FloatArray) -> FloatArray:
    """Return the (batch, actions, rows) probabilities of the actions."""
    n_intercepts = coefficients.shape[2] - len(design.dense)
    groups = [0] if design.group_codes is None else design.group_codes
    coefficients = np.pad(coefficients, ((0, 0), (1, 0), (0, 0)))
    values = np.tensordot(coefficients[..., n_intercepts:], design.dense, 1)
    values += coefficients[..., groups]
    # This softmax works in place, unlike scipy's.
    values -= values.max(axis=1, keepdims=True)
    np.exp(values, out=values)
    values /= values.sum(axis=1, keepdims=True)
    return np.clip(values, _MIN_PROBABILITY, 1 - _MIN_PROBABILITY, out=values)


# The maximum contexts, and contexts × values, for the estimate and for a replicate.
_FINE_GRID, _COARSE_GRID = (200, 2_000_000), (12, 300)


def estimate_strengths(
    covariates: Sequence[CovariateDesign],
    model: LogisticModel,
    options: BootstrapOptions,
    units: SamplingUnits,
) -> tuple[FloatArray, FloatArray]:
    """Return each covariate's log Γ, and the margin of its interval.

    A strength is never negative, so noise inflates it, and percentiles of replicates
    would put every covariate above 0. The margin is instead the strength that the error
    of the coefficients alone would give, which is Wald's for a binary covariate.
    """
    pairs, data, level = (
        np.array(model.competing_pairs),
        covariates[0].data,
        options.level,
    )
    bases = {c: c.compute_base_log_odds(pairs, model.coefficients) for c in covariates}
    grids = [c.build_grid(pairs, bases[c], *_FINE_GRID) for c in covariates]
    strengths = _compute_strengths(grids, model.coefficients[None])[:, 0]
    if model.n_separated:
        is_divergent = (strengths > DIVERGENT_LOG_ODDS) | _find_unidentified(
            grids, model
        )
        strengths[is_divergent] = np.inf
    if not options.n_boot:
        return strengths, np.full(len(strengths), np.nan)
    # The strength of a small error hardly depends on the base, so one base suffices.
    coarse = [
        c.build_grid(pairs, bases[c].mean(axis=0, keepdims=True), *_COARSE_GRID)
        for c in covariates
    ]
    if options.kind == "refit":
        inputs = (data.design, data.class_codes, data.weights, data.episodes)
        statistic = partial(_compute_refit_errors, coarse, *inputs, model.coefficients)
        errors = run_refit_bootstrap(statistic, units, options.n_boot, options.parallel)
    else:
        blocks = SamplingUnits(None, int(data.units.max()) + 1, units.seed).blocks
        scores = model.compute_unit_scores(blocks[data.units])
        errors = run_score_bootstrap(
            lambda multipliers: _compute_strengths(
                coarse, model.compute_coefficient_shifts((multipliers - 1) @ scores)
            ),
            scores.shape[0],
            options.n_boot,
            units.seed,
        )
    coefficient_margins = np.quantile(errors, level, axis=1, method="weibull")
    normal_quantile = scipy.special.ndtri((1 + level) / 2)
    distribution_margins = [
        normal_quantile * _compute_distribution_error(c, grid, model.coefficients)
        for c, grid in zip(covariates, grids, strict=True)
    ]
    size = compute_effective_size(np.bincount(data.units, data.weights).astype(float))
    inflation = compute_t_quantile(level, size - 1) / normal_quantile
    return strengths, np.hypot(coefficient_margins, distribution_margins) * inflation


def _compute_strengths(
    grids: Sequence[CovariateGrid], coefficients: FloatArray
) -> FloatArray:
    return np.array([grid.compute_strength(coefficients) for grid in grids])


def _find_unidentified(
    grids: Sequence[CovariateGrid], model: LogisticModel
) -> BoolArray:
    """Mark the covariates whose log odds diverge on at least a tenth of the rows.

    They do so under a random perturbation of the scores.
    """
    perturbations = np.random.default_rng(0).normal(
        size=(5, model.fit.coefficients.size)
    )
    shifts = model.compute_coefficient_shifts(perturbations)
    ranges = [g.compute_strength(shifts, compute_interdecile_ranges) for g in grids]
    return np.median(ranges, axis=1) > DIVERGENT_VARIANCE


def _compute_refit_errors(
    grids: Sequence[CovariateGrid],
    design: Design,
    class_codes: IntArray,
    weights: FloatArray,
    episodes: IntArray,
    coefficients: FloatArray,
    multipliers: FloatArray,
) -> FloatArray:
    refitted = fit_logistic(design, class_codes, weights * multipliers[episodes])
    return _compute_strengths(grids, (refitted.coefficients - coefficients)[None])[:, 0]


def _compute_distribution_error(
    covariate: CovariateDesign, grid: CovariateGrid, coefficients: FloatArray
) -> float:
    """Return the standard error that comes from sampling the covariate's values."""
    if covariate.n_values == 2:
        return 0.0
    by_value = compute_value_influence(*grid.compute_log_odds_at_strength(coefficients))
    # Each row maps to its own value, or to the next value that the grid kept.
    indices = np.searchsorted(grid.value_codes[:-1], covariate.value_codes)
    influence = covariate.weights * by_value[indices]
    return float(np.linalg.norm(np.bincount(covariate.data.units, influence)))

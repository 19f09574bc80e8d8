"""Covariates' strengths on the scale of log Γ, with margins for sampling error."""

from collections.abc import Sequence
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
from confsens.inference.intervals import compute_t_quantile
from confsens.inference.strength import (
    DIVERGENT_LOG_ODDS,
    CovariateDesign,
    CovariateGrid,
    compute_interdecile_ranges,
    compute_value_influence,
)
from confsens.nuisance.logistic_model import (
    DIVERGENT_VARIANCE,
    LogisticModel,
    fit_logistic,
)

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

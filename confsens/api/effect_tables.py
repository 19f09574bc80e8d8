"""The tables of an effect without hidden confounding: arms, tests and E-values."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from confsens.estimators.weights import compute_effective_size
from confsens.inference import significance
from confsens.inference.arm_counts import ARM_NAMES, has_events
from confsens.inference.curves import BoundCurves, build_bound_curves
from confsens.inference.estimate import DIFFERENCE, Estimate
from confsens.inference.pooling import convert_contrast
from confsens.inference.ratios import ODDS_RATIO, RATIO, is_scale_defined
from confsens.inference.result import EstimationResult, pool_results, run_estimation


def build_journal_frame(result: EstimationResult, counts: pd.DataFrame) -> pd.DataFrame:
    """Return `counts` with each arm's mean, the contrasts and a p-value."""
    estimand, difference = result.estimand, _convert_scale(result, DIFFERENCE)
    columns: dict[Hashable, pd.Series] = {}
    mean = "risk" if has_events(estimand) else "mean"
    for arm, estimate in zip(ARM_NAMES, difference.arms, strict=True):
        columns |= dict(counts.filter([f"n_{arm}", f"events_{arm}"]).items())
        values = estimate.value[:, 0]
        if estimand.estimator.is_range_preserving:
            values = values.clip(*estimate.feasible_range.T)
        columns[f"{mean}_{arm}"] = pd.Series(values, counts.index)
    table = pd.DataFrame(columns)
    scales = [DIFFERENCE, RATIO]
    scales += [ODDS_RATIO] * (result.estimate.effect_scale == ODDS_RATIO)
    for scale in scales:
        if all(is_scale_defined(e.outcome, scale) for e in result.list_estimands()):
            curves = _build_curves(result, scale)
            table[scale] = curves.estimate
            table[f"{scale}_ci_lower"] = curves.ci_lower[:, 0]
            table[f"{scale}_ci_upper"] = curves.ci_upper[:, 0]
    table["p_value"] = significance.compute_p_values(
        difference, result.grid, result.options.n_boot, estimand.fits.seed
    )
    return table


def build_e_value_frame(result: EstimationResult, index: pd.Index) -> pd.DataFrame:
    """Use the ratio of the means if it was requested or is a risk ratio."""
    is_ratio = has_events(result.estimand) or result.estimate.effect_scale != DIFFERENCE
    curves = _build_curves(result, RATIO if is_ratio else DIFFERENCE)
    # Where positivity fails, the bounds at Γ = 1 differ, and the nearer one counts.
    ends = np.array([[curves.lower, curves.ci_lower], [curves.upper, curves.ci_upper]])
    if not is_ratio:
        variance = np.mean(
            [
                np.cov(
                    e.outcome.uncensored_returns,
                    aweights=e.fits.weights[e.fits.data.is_complete],
                )
                for e in result.list_estimands()
            ]
        )
        ends = significance.approximate_risk_ratio(ends / (np.sqrt(variance) or np.inf))
    e_values = significance.compute_e_values(ends[0, ..., 0], ends[1, ..., 0])
    e_values = np.where(curves.is_estimable, e_values, np.nan)
    return pd.DataFrame(e_values.T, index, ["e_value", "e_value_ci"])


def build_heterogeneity_frame(
    result: EstimationResult, columns: Sequence[Hashable]
) -> pd.DataFrame:
    """Test each column's levels for equal effects. `columns` has each term's."""
    codes, names = pd.factorize(pd.Series(columns))
    estimand, rows = result.estimand, []
    for code in range(len(names)):
        terms = np.flatnonzero(codes == code)
        # Each level counts equally, since Wald's statistic standardises them.
        weights = sum(estimand.population_weights[term] for term in terms)
        weights = estimand.projection.restrict_weights(weights * estimand.fits.weights)
        size = compute_effective_size(estimand.units.sum_by_unit(weights[None])[0])
        rows.append(significance.compute_heterogeneity(result.estimate, terms, size))
    table = pd.DataFrame(
        rows, names.rename("variable"), ["levels_tested", "statistic", "p_value"]
    )
    table.insert(0, "levels", np.bincount(codes))
    return table


def _convert_scale(result: EstimationResult, scale: str) -> Estimate:
    return convert_contrast(result.estimate, scale, result.estimand.zero_tolerance)


def _build_curves(result: EstimationResult, scale: str) -> BoundCurves:
    if scale == result.estimate.effect_scale:
        return result.curves
    uncancelled = [replace(e, use_cancellation=False) for e in result.list_estimands()]
    if scale != DIFFERENCE and any(len(e.build_grid(())) for e in uncancelled):
        # Unsupported decisions that cancel in a difference still affect a ratio.
        parts = [
            run_estimation(e, (), "newton", result.options).convert_scale(scale)
            for e in uncancelled
        ]
        return pool_results(parts).curves
    return build_bound_curves(
        _convert_scale(result, scale),
        result.grid,
        result.options,
        result.estimand.fits.seed,
        result.estimand.estimator.is_range_preserving,
        is_joint=False,
    )

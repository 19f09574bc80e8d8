"""What a journal reports of an effect: arms, tests and E-values."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import scipy

from confsens.arrays import BoolArray, FloatArray, IntArray
from confsens.estimators.scores import BoundGrid
from confsens.inference.bootstrap import BootstrapOptions
from confsens.inference.estimate import (
    DIFFERENCE,
    RATIO,
    Estimate,
    convert_to_additive,
    is_scale_defined,
    select_rows,
    select_terms,
)
from confsens.inference.estimation import Estimation, run_estimation
from confsens.inference.limits import BoundCurves, JointErrors, SamplingDistribution
from confsens.inference.sampling_error import count_units, has_events

_MIN_P_VALUE = 1e-15
_MIN_JOINT_P_VALUE = 1e-10  # its pointwise level must still differ from 1
_BISECTION_STEPS = 20
# Chinn's conversion of a standardised difference, as VanderWeele and Ding use it.
_LOG_RATIO_PER_SD = 0.91


def compute_arm_means(result: Estimation) -> list[FloatArray]:
    """Return each term's mean under the policy, and under the baseline."""
    arms = result.replace_scale(DIFFERENCE).estimate.arms
    if not result.estimand.estimator.is_range_preserving:
        return [arm.value[:, 0] for arm in arms]
    return [arm.value[:, 0].clip(*arm.feasible_range.T) for arm in arms]


def tabulate_contrasts(result: Estimation) -> dict[str, FloatArray]:
    """Return the estimate and the interval on each defined scale, and the p-value."""
    columns = {}
    for scale in dict.fromkeys([DIFFERENCE, RATIO, result.scale]):
        if all(is_scale_defined(s.estimand.outcome, scale) for s in result.samples):
            curves = _build_curves(result, scale)
            columns[scale] = curves.estimate
            columns[f"{scale}_ci_lower"] = curves.ci_lower[:, 0]
            columns[f"{scale}_ci_upper"] = curves.ci_upper[:, 0]
    difference = result.replace_scale(DIFFERENCE).estimate
    p_values = compute_p_values(difference, result.grid, result.options)
    return columns | {"p_value": p_values}


def estimate_e_values(result: Estimation) -> FloatArray:
    """Return the (2, terms) E-values of the estimate and of its interval."""
    is_ratio = has_events(result.estimand) or result.scale != DIFFERENCE
    curves = _build_curves(result, RATIO if is_ratio else DIFFERENCE)
    # Where positivity fails, the bounds at Γ = 1 differ, and the nearer one counts.
    ends = np.array([[curves.lower, curves.ci_lower], [curves.upper, curves.ci_upper]])
    if not is_ratio:
        variances = [
            np.cov(
                e.outcome.uncensored_returns,
                aweights=e.fits.weights[e.fits.data.is_complete],
            )
            for e in (sample.estimand for sample in result.samples)
        ]
        with np.errstate(over="ignore"):
            ends = np.exp(
                _LOG_RATIO_PER_SD * ends / (np.sqrt(np.mean(variances)) or np.inf)
            )
    e_values = compute_e_values(ends[0, ..., 0], ends[1, ..., 0])
    return np.where(curves.is_estimable, e_values, np.nan)


def compute_p_values(
    difference: Estimate, grid: BoundGrid, options: BootstrapOptions
) -> FloatArray:
    """Return, by term, the smallest 1 − level at which the interval excludes 0."""
    if not options.n_boot:
        return np.full(len(difference.value), np.nan)
    distribution = SamplingDistribution(difference, options)

    def excludes_zero(levels: FloatArray) -> BoolArray:
        lower, upper = distribution.compute_limits(levels[:, None])
        return (lower[:, grid.lower_rows[0]] > 0) | (upper[:, grid.upper_rows[0]] < 0)

    p_values = _bisect_levels(excludes_zero, len(difference.value), _MIN_P_VALUE)
    return np.where(difference.degrees_of_freedom > 0, p_values, np.nan)


def compute_curve_p_values(result: Estimation) -> FloatArray:
    """Return the (cells, Γ) least 1 − level at which a cell's own band excludes 0.

    The band is over the values of the axis.
    """
    estimate, grid = result.adjusted_estimate, result.grid
    cell_count = len(result.estimand.cells)
    p_values = np.full((cell_count, len(grid.lower_rows)), np.nan)
    # Wald limits exclude 0 too often where one arm has had no event yet.
    options = replace(result.options, is_wald=False)
    for cell in range(cell_count):
        curve = select_terms(estimate, slice(cell, None, cell_count))
        if not options.n_boot or not curve.degrees_of_freedom.any():
            continue
        errors = JointErrors(curve, result.estimand.fits.seed)
        for index, rows in enumerate(
            zip(grid.lower_rows, grid.upper_rows, strict=True)
        ):
            # A ratio's limits exclude 1 where those of its difference exclude 0.
            bounds = select_rows(
                curve.difference or curve, np.tile(rows, (len(curve.value), 1))
            )
            p_values[cell, index] = _invert_band(
                SamplingDistribution(bounds, options), errors.build_level_finder(*rows)
            )
    # The bands are nested in Γ.
    return np.maximum.accumulate(p_values, axis=1)


def _invert_band(
    distribution: SamplingDistribution, find_level: Callable[[float], float]
) -> float:
    """Return the p-value of a curve whose two rows are its lower and upper bound."""

    def excludes_zero(levels: FloatArray) -> BoolArray:
        lower, upper = distribution.compute_limits(find_level(levels.item()))
        return ((lower[:, :1] > 0) | (upper[:, 1:] < 0)).any(axis=0)

    return _bisect_levels(excludes_zero, 1, _MIN_JOINT_P_VALUE).item()


def _bisect_levels(
    excludes_zero: Callable[[FloatArray], BoolArray], count: int, minimum: float
) -> FloatArray:
    """Return the least 1 − level at which each of `count` tests rejects."""
    high = np.zeros(count)
    low = high + np.log(minimum)
    for _ in range(_BISECTION_STEPS):
        middle = (low + high) / 2
        is_rejected = excludes_zero(1 - np.exp(middle))
        low, high = np.where(is_rejected, [low, middle], [middle, high])
    return np.exp(high)


def compute_heterogeneity(
    result: Estimation, terms: IntArray
) -> tuple[int, float, float]:
    """Test that `terms` are equal. Return the number tested, Wald's χ² and a p-value.

    The p-value is the larger of two: Welch's, for variances that few units estimate,
    and Hotelling's, for a covariance matrix that few units estimate.
    """
    estimate, groups = result.estimate, result.estimand.target.groups
    # Each level counts equally, since Wald's statistic standardises them.
    weights = np.sum([groups[term].weights for term in terms], axis=0)
    unit_count = count_units(result.estimand, weights)
    values = convert_to_additive(estimate.value[:, 0], estimate.effect_scale)
    std_errors = estimate.std_error[:, 0]
    is_usable = np.isfinite(values) & np.isfinite(std_errors)
    is_usable &= std_errors > 1e-9 * np.max(std_errors, initial=0, where=is_usable)
    terms = terms[is_usable[terms]]
    if (count := len(terms)) < 2:
        return count, np.nan, np.nan
    contrasts = np.diff(np.eye(count), axis=0)
    differences = contrasts @ values[terms]
    loadings = contrasts @ estimate.compute_loadings()[terms, 0]
    covariance = loadings @ loadings.T
    statistic = differences @ np.linalg.pinv(covariance, hermitian=True) @ differences
    shares = std_errors[terms] ** -2 / np.sum(std_errors[terms] ** -2)
    excess = np.sum((1 - shares) ** 2 / estimate.degrees_of_freedom[terms])
    excess /= count**2 - 1
    f_statistic = statistic / (count - 1) / (1 + 2 * (count - 2) * excess)
    welch = scipy.special.fdtrc(count - 1, 1 / (3 * excess), f_statistic)
    # Blocks of units, or refits, may be fewer than the units.
    sample = (estimate.imputations or [estimate])[0]
    draw_count = sample.refit_errors.shape[-1] or sample.influence.shape[-1]
    size = min(unit_count, draw_count)
    residual = size - count + 1
    if residual < 1:
        return count, np.nan, np.nan
    f_statistic = statistic / (count - 1) * residual / (size - 1)
    hotelling = scipy.special.fdtrc(count - 1, residual, f_statistic)
    return count, float(statistic), float(max(welch, hotelling))


def compute_e_values(lower: FloatArray, upper: FloatArray) -> FloatArray:
    """Return the E-value of the risk ratio nearest 1 between `lower` and `upper`."""
    with np.errstate(divide="ignore", over="ignore"):
        ratio = np.maximum(np.maximum(lower, 1 / upper), 1)
        return ratio + np.sqrt(ratio * (ratio - 1))


def _build_curves(result: Estimation, scale: str) -> BoundCurves:
    estimands = [sample.estimand for sample in result.samples]
    if scale != DIFFERENCE and estimands[0].use_cancellation:
        whole = [
            replace(e, use_cancellation=False).prepare_contrasts() for e in estimands
        ]
        if any(len(each.build_grid(())) for each in whole):
            # Unsupported decisions that cancel in a difference still affect a ratio.
            return run_estimation(whole, result.axis, (), result.options, scale).curves
    return result.replace_scale(scale).curves

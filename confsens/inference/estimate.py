"""An estimate with its influence values, its ratio scales, and Rubin's rules.

A ratio's limits come from those of its arms and of their difference, so they inherit
the allowances for rare events and tails, and exist where an arm has no event.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import scipy

from confsens.arrays import FloatArray, IntArray, RowIndex, divide_or_zero
from confsens.data.episodes import Outcome
from confsens.errors import DataError

DIFFERENCE = "difference"


@dataclass(frozen=True, eq=False)
class Estimate:
    """Estimates of shape (terms, rows), where the rows are those of a `BoundGrid`.

    Attributes
    ----------
    influence : (terms, rows, blocks) array
        The influence values, summed within sampling units and then within blocks.
    refit_errors : (terms, rows, replicates) array
        The refitted values minus `value`. It is empty for the score bootstrap.
    tail_excess : (terms, rows, 2) array
        How far one unobserved episode could move each value, down and up.
    degrees_of_freedom : (terms,) array
        It is 0 for a term that the data cannot estimate.
    feasible_range : (terms, 2) array
        The lowest and highest value possible, which may be infinite.
    bound_range : (terms, 2) array
        The range to which the bounds are clipped, but not the limits.
    is_binomial : bool
        Whether the units are episodes with a return of two values. The variance then
        follows from the mean, so Student's distribution does not apply.
    components : tuple of Estimate
        Estimates that sum to this one. The sums of their limits are limits too.
    arms : tuple of Estimate
        A difference's two means. The baseline has its bounds' rows swapped, so that
        each row is the first arm's minus the second's.
    effect_scale : str
        On a ratio scale, `value` may be 0, infinite or NaN (0 / 0), the standard errors
        and influence values are those of its logarithm, and the limits come from
        `difference`.
    imputations : tuple of Estimate
        The estimates that this one pools, from which its limits come.
    """

    value: FloatArray
    std_error: FloatArray
    influence: FloatArray
    refit_errors: FloatArray
    tail_excess: FloatArray
    degrees_of_freedom: FloatArray
    feasible_range: FloatArray
    bound_range: FloatArray
    is_binomial: bool = False
    components: tuple[Estimate, ...] = ()
    arms: tuple[Estimate, ...] = ()
    effect_scale: str = DIFFERENCE
    difference: Estimate | None = None
    imputations: tuple[Estimate, ...] = ()

    def compute_loadings(self) -> FloatArray:
        """Return (terms, rows, any) values whose inner products are the covariances.

        On a ratio scale, they are those of the logarithms.
        """
        if parts := self.imputations:
            within = [each.compute_loadings() / np.sqrt(len(parts)) for each in parts]
            between = np.moveaxis(_scale_deviations(parts), 0, -1)
            return np.concatenate([*within, between], axis=-1)
        errors = self.refit_errors if self.refit_errors.size else self.influence
        errors = errors - errors.mean(axis=-1, keepdims=True)
        norms = np.linalg.norm(errors, axis=-1)
        scales = np.where(np.isfinite(self.std_error), self.std_error, norms)
        return errors * divide_or_zero(scales, norms)[..., None]

    def map_field(
        self, name: str, function: Callable[[FloatArray], FloatArray]
    ) -> Estimate:
        """Apply `function` to one array of this estimate and of those nested in it."""
        return _combine_arrays(
            [self],
            lambda key, arrays: function(arrays[0]) if key == name else arrays[0],
        )


def concatenate_estimates(estimates: Sequence[Estimate]) -> Estimate:
    """Join estimates with the same grid, units and scale along the terms axis."""
    if not all(each.components for each in estimates):  # they only narrow the limits
        estimates = [replace(each, components=()) for each in estimates]
    return _combine_arrays(estimates, lambda _, arrays: np.concatenate(arrays))


def select_terms(estimate: Estimate, terms: RowIndex) -> Estimate:
    return _combine_arrays([estimate], lambda _, arrays: arrays[0][terms])


def select_rows(estimate: Estimate, rows: IntArray) -> Estimate:
    """Keep each term's own row of the (terms, count) indices `rows`."""
    terms = np.arange(len(rows))[:, None]

    def select_array(name: str, arrays: Sequence[FloatArray]) -> FloatArray:
        has_rows = name not in ("degrees_of_freedom", "feasible_range", "bound_range")
        return arrays[0][terms, rows] if has_rows else arrays[0]

    return _combine_arrays([estimate], select_array)


def _combine_arrays(
    estimates: Sequence[Estimate], combine: Callable[[str, Any], FloatArray]
) -> Estimate:

    def join_values(name: str, values: Sequence[Any]) -> Any:
        match values[0]:
            case np.ndarray():
                return combine(name, values)
            case Estimate():
                return _combine_arrays(values, combine)
            case tuple():
                return tuple(join_values(name, x) for x in zip(*values, strict=True))
        return values[0]

    names = [field.name for field in fields(Estimate)]
    return replace(
        estimates[0],
        **{x: join_values(x, [getattr(e, x) for e in estimates]) for x in names},
    )


@dataclass(frozen=True)
class Link:
    """A ratio scale, which divides an increasing `transform` of two means.

    `inverse_slope` is the reciprocal of the derivative of the transform's logarithm.
    It is 0 where that logarithm is infinite.
    """

    transform: Callable[[FloatArray], FloatArray]
    inverse_slope: Callable[[FloatArray], FloatArray]
    max_return: float = 1.0
    requires_follow_up: bool = False


RATIO, ODDS_RATIO, HAZARD_RATIO = "ratio", "odds_ratio", "hazard_ratio"
_LINKS = {
    RATIO: Link(lambda mean: mean, lambda mean: mean, max_return=np.inf),
    ODDS_RATIO: Link(lambda risk: risk / (1 - risk), lambda risk: risk * (1 - risk)),
    HAZARD_RATIO: Link(
        lambda risk: -np.log1p(-risk),
        lambda risk: -scipy.special.xlog1py(1 - risk, -risk),
        requires_follow_up=True,
    ),
}
EFFECT_SCALES = (DIFFERENCE, *_LINKS)

_ANGLES = np.linspace(0, 2 * np.pi, 256, endpoint=False)


def is_scale_defined(outcome: Outcome, scale: str) -> bool:
    if scale == DIFFERENCE:
        return True
    link, returns = _LINKS[scale], outcome.uncensored_returns
    if link.requires_follow_up and outcome.data.follow_up is None:
        return False
    return bool(returns.min() >= 0 and returns.max() <= link.max_return)


def require_scale_defined(outcome: Outcome, scale: str) -> None:
    """Raise DataError if `outcome` is outside the domain of `scale`."""
    if is_scale_defined(outcome, scale):
        return
    link, returns = _LINKS[scale], outcome.uncensored_returns
    other = RATIO if is_scale_defined(outcome, RATIO) else DIFFERENCE
    if link.requires_follow_up and outcome.data.follow_up is None:
        raise DataError(
            f"scale={scale!r} needs a time to an event. Write the outcome as "
            "'Surv(time, event) ~ ...', pass returns='event' to DecisionModel, or use "
            f"scale={other!r}."
        )
    domain = "of 0 or more" if np.isinf(link.max_return) else "between 0 and 1"
    raise DataError(
        f"scale={scale!r} needs returns {domain}, but they range from "
        f"{returns.min():g} to {returns.max():g}. Code an event as 1 and its absence "
        f"as 0, or use scale={other!r}."
    )


@np.errstate(divide="ignore")
def convert_to_additive(values: FloatArray, scale: str) -> FloatArray:
    return values if scale == DIFFERENCE else np.log(values)


@np.errstate(over="ignore")
def convert_from_additive(values: FloatArray, scale: str) -> FloatArray:
    return values if scale == DIFFERENCE else np.exp(values)


def clip_means(means: FloatArray, scale: str, tolerance: float = 0.0) -> FloatArray:
    """Clip `means` to the domain of `scale`, and round those near an end to it."""
    maximum = _LINKS[scale].max_return
    means = np.where(means >= maximum - tolerance, maximum, means)
    return np.where(means <= tolerance, 0.0, means)


@np.errstate(divide="ignore", invalid="ignore", over="ignore")
def divide_means(first: FloatArray, second: FloatArray, scale: str) -> FloatArray:
    """Return the ratio on `scale`, which may be 0 or infinite, and is NaN for 0 / 0."""
    transform = _LINKS[scale].transform
    return transform(clip_means(first, scale)) / transform(clip_means(second, scale))


def convert_to_ratio(difference: Estimate, scale: str, tolerance: float) -> Estimate:
    """Return the ratio of the arms of `difference`. Its errors are on the log scale.

    A mean within `tolerance` of 0 is 0: that is a separated fit's rounding error.
    """
    first, second = difference.arms
    means = clip_means(np.array([first.value, second.value]), scale, tolerance)
    inverse_slopes = _LINKS[scale].inverse_slope(means)
    is_finite = (inverse_slopes > 0).all(axis=0)
    # Where the logarithm is infinite, max-t uses the errors of the difference.
    slopes = 1 / np.where(is_finite, inverse_slopes, 1.0)
    variance = (
        (slopes[0] * first.std_error) ** 2
        + (slopes[1] * second.std_error) ** 2
        - 2 * slopes[0] * slopes[1] * _compute_covariance(difference)
    )

    extremes = divide_means(first.bound_range, second.bound_range[:, ::-1], scale)

    def linearize_errors(left: FloatArray, right: FloatArray) -> FloatArray:
        return slopes[0, ..., None] * left - slopes[1, ..., None] * right

    return Estimate(
        divide_means(means[0], means[1], scale),
        np.where(is_finite | np.isnan(variance), np.sqrt(variance.clip(0)), np.inf),
        linearize_errors(first.influence, second.influence),
        linearize_errors(first.refit_errors, second.refit_errors),
        np.zeros_like(difference.tail_excess),
        difference.degrees_of_freedom,
        np.tile([0.0, np.inf], (len(difference.value), 1)),
        np.where(np.isnan(extremes), [0.0, np.inf], extremes),
        effect_scale=scale,
        difference=difference,
    )


def list_ratio_sources(ratio: Estimate) -> list[Estimate]:
    """Return the estimates whose limits `compute_ratio_limits` takes."""
    assert ratio.difference is not None
    return [*ratio.difference.arms, ratio.difference]


def compute_ratio_limits(
    ratio: Estimate, source_limits: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the extreme ratios on an ellipse that touches each arm's limits.

    For a ratio of means that is Fieller's interval with the variances recovered from
    the limits (MOVER). The ellipse reaches the difference's limit and is cut off there,
    so both scales agree about the null. `source_limits` has shape (3, 2, terms, rows).
    """
    assert ratio.difference is not None
    scale, (first, second) = ratio.effect_scale, ratio.difference.arms
    means = clip_means(np.array([first.value, second.value]), scale)
    product = first.std_error * second.std_error
    correlation = _compute_covariance(ratio.difference) / np.where(
        product > 0, product, np.inf
    )
    (lower, upper), contrast = source_limits[:2].swapaxes(0, 1), source_limits[2]
    lower, upper = clip_means(lower, scale), clip_means(upper, scale)
    # The upper limit is the reciprocal of the lower limit with the arms swapped.
    minimum, reciprocal = (
        _find_lowest_ratio(means[[i, j]], lower[i], upper[j], limit, correlation, scale)
        for i, j, limit in ((0, 1, contrast[0]), (1, 0, -contrast[1]))
    )
    is_estimable = ratio.degrees_of_freedom[:, None] > 0
    with np.errstate(divide="ignore", over="ignore"):
        limits = minimum * is_estimable, 1 / (reciprocal * is_estimable)
    # A policy against itself has no sampling error, although each arm does.
    is_identity = (np.abs(contrast) < 1e-12 * means[0]).all(axis=0)
    return np.where(is_identity, 1.0, limits[0]), np.where(is_identity, 1.0, limits[1])


def _compute_covariance(difference: Estimate) -> FloatArray:
    first, second = difference.arms
    return (first.std_error**2 + second.std_error**2 - difference.std_error**2) / 2


@np.errstate(divide="ignore", invalid="ignore")
def _find_lowest_ratio(
    means: FloatArray,
    numerator_lower: FloatArray,
    denominator_upper: FloatArray,
    difference_lower: FloatArray,
    correlation: FloatArray,
    scale: str,
) -> FloatArray:
    below = np.maximum(means[0] - numerator_lower, 0)
    above = np.maximum(denominator_upper - means[1], 0)
    margin = np.maximum(means[0] - means[1] - difference_lower, 0)
    # The difference's limit allows for a rare event among the few episodes on which
    # two similar policies differ, so it can need a lower correlation.
    below = np.maximum(below, margin - above)
    implied = (below**2 + above**2 - margin**2) / (2 * below * above)
    phase = np.arccos(np.nan_to_num(np.fmin(correlation, implied)).clip(-1, 1))
    # At this angle the difference is lowest.
    tangent = np.arctan2(-above * np.sin(phase), below - above * np.cos(phase))
    angles = tangent[..., None] + _ANGLES
    denominators = means[1, ..., None] - above[..., None] * np.cos(
        angles - phase[..., None]
    )
    denominators = clip_means(denominators, scale)
    numerators = np.maximum(
        means[0, ..., None] - below[..., None] * np.cos(angles),
        denominators + difference_lower[..., None],
    )
    ratios = divide_means(numerators, denominators, scale)
    # Equal means of 0 or 1 have any ratio, unless the difference excludes them.
    undefined = np.where(difference_lower > 0, np.inf, 0.0)[..., None]
    lowest = np.where(np.isnan(ratios), undefined, ratios).min(axis=-1)
    return np.where(np.isfinite(lowest), lowest, 0.0)


def pool_estimates(estimates: Sequence[Estimate]) -> Estimate:
    """Pool estimates of the same terms, grid and scale. Ratios pool as logarithms.

    The result has no influence values: its limits come from its `imputations`.
    """
    first = estimates[0]
    if len(estimates) == 1:
        return first
    within = np.mean([e.std_error**2 for e in estimates], axis=0)
    between = _compute_between_variance(estimates)
    differences = [e.difference for e in estimates if e.difference is not None]
    arms = zip(*(e.arms for e in estimates), strict=True)
    return replace(
        first,
        value=pool_values([e.value for e in estimates], first.effect_scale),
        std_error=np.sqrt(within + between),
        influence=first.influence[..., :0],
        refit_errors=first.refit_errors[..., :0],
        tail_excess=np.mean([e.tail_excess for e in estimates], axis=0),
        degrees_of_freedom=_compute_degrees_of_freedom(estimates, within, between)[
            :, 0
        ],
        feasible_range=_join_ranges([e.feasible_range for e in estimates]),
        bound_range=_join_ranges([e.bound_range for e in estimates]),
        components=(),
        arms=tuple(map(pool_estimates, arms)),
        difference=pool_estimates(differences) if differences else None,
        imputations=tuple(estimates),
    )


@np.errstate(invalid="ignore")
def pool_values(values: Sequence[FloatArray], scale: str) -> FloatArray:
    if len(values) == 1:
        return values[0]
    mean = convert_to_additive(np.array(values), scale).mean(axis=0)
    return convert_from_additive(mean, scale)


@np.errstate(invalid="ignore")
def pool_limits(
    pooled: Estimate, limits: FloatArray, level: FloatArray | float
) -> tuple[FloatArray, FloatArray]:
    """Apply Rubin's rules to each side of the (imputations, 2, terms, rows) `limits`.

    The variance within an imputation is the one that its limit implies, so that the
    allowances for rare events and tails carry over.
    """
    parts, scale, probability = pooled.imputations, pooled.effect_scale, (1 + level) / 2
    values = convert_to_additive(np.array([e.value for e in parts]), scale)
    signs = np.array([-1, 1])[:, None, None]
    margins = signs * (convert_to_additive(limits, scale) - values[:, None])
    complete = np.array([e.degrees_of_freedom for e in parts])[:, None, :, None]
    implied = margins / scipy.special.stdtrit(complete.clip(1), probability)
    std_errors = np.array([e.std_error for e in parts])
    between = _compute_between_variance(parts)
    variance = np.mean(np.maximum(implied, std_errors[:, None]) ** 2, axis=0) + between
    degrees_of_freedom = _compute_degrees_of_freedom(
        parts, np.mean(std_errors**2, axis=0), between
    )
    quantiles = scipy.special.stdtrit(degrees_of_freedom.clip(1), probability)
    lower, upper = convert_from_additive(
        values.mean(axis=0) + signs * quantiles * np.sqrt(variance), scale
    )
    # An inestimable term, or a ratio of 0 or infinity, gets the union of the intervals.
    is_regular = np.isfinite(std_errors).all(axis=0)
    minimum, maximum = pooled.feasible_range.T[:, :, None]
    return (
        np.where(is_regular, lower, limits[:, 0].min(axis=0)).clip(minimum, maximum),
        np.where(is_regular, upper, limits[:, 1].max(axis=0)).clip(minimum, maximum),
    )


def reconcile_limits(
    ratio: Estimate, limits: Sequence[FloatArray], differences: Sequence[FloatArray]
) -> tuple[FloatArray, FloatArray]:
    """Replace a pooled ratio's limit where the difference's disagrees on the null.

    They are pooled on different scales, so that can happen near it.
    """
    assert ratio.difference is not None
    baseline = ratio.difference.arms[1].value
    lower, upper = (
        np.where(
            (np.sign(limit - 1) == sign) == (np.sign(difference) == sign),
            limit,
            np.nan_to_num(
                divide_means(baseline + difference, baseline, ratio.effect_scale),
                nan=1.0,
                posinf=np.inf,
            ),
        )
        for sign, limit, difference in zip((1, -1), limits, differences, strict=True)
    )
    return lower, upper


def _join_ranges(ranges: Sequence[FloatArray]) -> FloatArray:
    return np.c_[np.min(ranges, axis=0)[:, 0], np.max(ranges, axis=0)[:, 1]]


@np.errstate(invalid="ignore")
def _scale_deviations(estimates: Sequence[Estimate]) -> FloatArray:
    """Return deviations whose squares sum to (1 + 1/m) times the between variance."""
    count, scale = len(estimates), estimates[0].effect_scale
    values = convert_to_additive(np.array([e.value for e in estimates]), scale)
    deviations = np.nan_to_num(values - values.mean(axis=0), posinf=0, neginf=0)
    return deviations * np.sqrt((1 + 1 / count) / (count - 1))


def _compute_between_variance(estimates: Sequence[Estimate]) -> FloatArray:
    return np.sum(_scale_deviations(estimates) ** 2, axis=0)


@np.errstate(invalid="ignore", divide="ignore")
def _compute_degrees_of_freedom(
    estimates: Sequence[Estimate], within: FloatArray, between: FloatArray
) -> FloatArray:
    """Return Barnard and Rubin's (terms, rows) degrees of freedom; 0 if inestimable."""
    complete = np.min([e.degrees_of_freedom for e in estimates], axis=0)[:, None]
    fraction = np.nan_to_num(between / (within + between))
    observed = (complete + 1) / (complete + 3) * complete * (1 - fraction)
    pooled = 1 / (fraction**2 / (len(estimates) - 1) + 1 / observed)
    return np.where(complete > 0, pooled.clip(1), 0.0)

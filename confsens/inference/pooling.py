"""Rubin's rules for the estimates from several imputed data sets."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import scipy

from confsens.arrays import FloatArray
from confsens.inference.estimate import DIFFERENCE, Estimate
from confsens.inference.ratios import (
    convert_from_additive,
    convert_to_additive,
    convert_to_ratio,
)
from confsens.randomness import Stream, make_generator


def pool_estimates(estimates: Sequence[Estimate]) -> Estimate:
    """Pool estimates of the same terms, grid and scale. Ratios pool as logarithms.

    The result has no influence values: its limits come from its `imputations`.
    """
    first = estimates[0]
    if len(estimates) == 1:
        return first
    within = np.mean([e.std_error**2 for e in estimates], axis=0)
    between = _compute_between_variance(estimates)
    ranges = np.array([e.feasible_range for e in estimates])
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
        feasible_range=np.c_[ranges[..., 0].min(axis=0), ranges[..., 1].max(axis=0)],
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


def convert_contrast(estimate: Estimate, scale: str, tolerance: float) -> Estimate:
    """Return a contrast of two arms on `scale`, converting before any pooling."""
    if scale == estimate.effect_scale:
        return estimate
    differences = [e.difference or e for e in estimate.imputations or [estimate]]
    if scale == DIFFERENCE:
        return pool_estimates(differences)
    return pool_estimates([convert_to_ratio(e, scale, tolerance) for e in differences])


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


def pool_errors(
    pooled: Estimate, errors: Sequence[FloatArray], seed: int
) -> FloatArray:
    """Return replicates with Rubin's total covariance, from each imputation's."""
    count, replicate_count = len(errors), errors[0].shape[-1]
    mixed = np.empty_like(errors[0])
    for index, part in enumerate(errors):
        mixed[..., index::count] = part[..., index::count]
    draws = make_generator(seed, Stream.POOLING).normal(size=(count, replicate_count))
    return mixed + np.tensordot(_scale_deviations(pooled.imputations), draws, (0, 0))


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

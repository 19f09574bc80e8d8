"""Checks on estimates that would mislead if taken at face value."""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from confsens.arrays import BoolArray, FloatArray
from confsens.diagnostics.findings import Finding, build_finding
from confsens.estimators.horizons import measure_unobservable
from confsens.estimators.scores import BoundGrid, Scores
from confsens.estimators.weights import MIN_ESS
from confsens.inference.contrast_weights import count_following_clusters
from confsens.inference.estimand import Estimand
from confsens.inference.intervals import compute_t_quantile
from confsens.inference.result import EstimationResult

MAX_VARIANCE_SHARE = 0.4
_MIN_FOLLOWING_CLUSTERS = 10
_MIN_ROWS_PER_COEFFICIENT = 10
_MAX_MARGIN_RATIO = 2  # to Student's margin


def check_estimates(
    names: Sequence[Hashable], result: EstimationResult
) -> Iterator[Finding]:
    """Check one method's result. `names` has an entry for each policy."""
    estimand = result.estimand
    for name, count in zip(names, count_following_clusters(estimand), strict=True):
        if count < _MIN_FOLLOWING_CLUSTERS:
            yield build_finding("few_following_clusters", name=name, count=round(count))
    for name, pair in zip(names, estimand.contrasts, strict=True):
        if any(policy[0].has_absent_weight for policy in pair):
            yield build_finding("bounded_absent_weight", name=name)
    fits, outcome = estimand.fits, estimand.outcome
    policies = (policy for pair in estimand.contrasts for policy in pair)
    if fraction := max(measure_unobservable(fits, p, outcome) for p in policies):
        yield build_finding("short_follow_up", fraction=min(fraction, 1))
    if estimand.estimator.is_cross_fitted and not estimand.folds.splits:
        row_count = _count_rows_per_coefficient(estimand)
        if row_count < _MIN_ROWS_PER_COEFFICIENT:
            yield build_finding("in_sample_overfit", row_count=row_count)
    if estimand.projection.design is None:  # coefficients are on another scale
        yield from _check_values(names, result)
        if wide := list(compress(names, find_wide_margins(result, 0))):
            yield build_finding("wide_interval", names=wide)
    if result.curves.was_nested:
        yield build_finding("bounds_nested")
    if result.curves.was_clipped:
        yield build_finding("clipped_to_range")


def measure_variance_shares(result: EstimationResult) -> list[float]:
    """Return each policy's largest share of the variance from a single episode."""
    weights, grid = result.estimand.fits.weights, result.grid

    def measure_share(scores: Scores, row: int) -> float:
        values = scores.values[row]
        if np.ptp(values) <= 1e-12 * np.abs(values).max():
            return 0.0
        squares = (weights * (values - values @ weights / weights.sum())) ** 2
        return float(squares.max() / (squares.sum() or 1))

    rows = {int(grid.lower_rows[-1]), int(grid.upper_rows[-1])}
    if not result.estimand.estimator.uses_propensities:
        rows = set()
    return [
        max((measure_share(s, row) for row in rows), default=0.0) for s in result.scores
    ]


def check_variance_shares(
    names: Sequence[Hashable], shares: FloatArray, n_episodes: int
) -> Iterator[Finding]:
    for name, share in zip(names, shares, strict=True):
        if share > MAX_VARIANCE_SHARE and n_episodes >= MIN_ESS:
            yield build_finding("heavy_tail", name=name, fraction=share)


def measure_clipping(estimand: Estimand) -> tuple[FloatArray, FloatArray]:
    """Return each policy's estimate without and with clipping and truncation."""
    clipped = replace(estimand, projection=estimand.projection.drop_design())
    unclipped = clipped.replace_fits(
        replace(estimand.fits, min_propensity=0.0, max_weight=np.inf)
    )
    grid = BoundGrid.build_two_sided()
    return unclipped.compute_values(grid)[:, 0], clipped.compute_values(grid)[:, 0]


def _count_rows_per_coefficient(estimand: Estimand) -> float:
    policies, minimum = [*estimand.policies, *filter(None, [estimand.baseline])], np.inf
    for t, step in enumerate(estimand.outcome.data.steps):
        design, is_shared = (
            step.regressors.design,
            bool(step.regressors.counterfactual_designs),
        )
        for action in {
            a for policy in policies for a in policy[t].action_probabilities
        }:
            row_count = int(np.count_nonzero(is_shared | (step.actions == action)))
            minimum = min(minimum, row_count / (design.n_groups + len(design.dense)))
    return minimum


def _check_values(
    names: Sequence[Hashable], result: EstimationResult
) -> Iterator[Finding]:
    """Check the estimates and bounds before they are nested or clipped."""
    outcome, method, grid = result.estimand.outcome, result.method, result.grid
    returns = outcome.uncensored_returns
    minimum, maximum = float(returns.min()), float(returns.max())
    tolerance = 1e-7 * (maximum - minimum) + 1e-12 * max(abs(minimum), abs(maximum))
    minimum, maximum = result.estimand.convert_range(minimum, maximum)
    for name, row in zip(names, result.estimate.value, strict=True):
        if (
            not (outcome.is_binary and result.estimand.estimator.is_range_preserving)
            and not minimum - tolerance <= row[0] <= maximum + tolerance
        ):
            yield build_finding(
                "estimate_out_of_range",
                name=name,
                method=method,
                minimum=minimum,
                maximum=maximum,
            )
        excess = {
            "lower": row[grid.lower_rows] - row[grid.lower_rows[0]],
            "upper": row[grid.upper_rows[0]] - row[grid.upper_rows],
        }
        for side in excess:
            if (excess[side] > tolerance).any():
                yield build_finding(
                    "bound_crosses_estimate", name=name, method=method, side=side
                )


def find_wide_margins(result: EstimationResult, index: int) -> BoolArray:
    """Mark the terms whose limits at the Γ with `index` are far beyond Student's."""
    curves, estimate = result.curves, result.estimate
    quantiles = compute_t_quantile(result.options.level, estimate.degrees_of_freedom)
    margins = np.array([curves.lower - curves.ci_lower, curves.ci_upper - curves.upper])
    std_errors = np.array([curves.std_error_lower, curves.std_error_upper])
    limits = _MAX_MARGIN_RATIO * quantiles * std_errors[..., index] + 1e-12 * np.abs(
        curves.estimate
    )
    return (margins[..., index] > limits).any(axis=0)

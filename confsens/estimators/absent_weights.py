"""Importance weight that the sample lacks.

Weights have an expectation of 1. If they average clearly less, the rest belongs to
actions or trajectories that are too rare to have occurred, whose return is unknown.
"""

from collections.abc import Sequence
from dataclasses import replace
from statistics import NormalDist

import numpy as np

from confsens.arrays import ALL_ROWS, FloatArray, RowIndex
from confsens.data.episodes import EvaluatedPolicy, StepPolicy
from confsens.data.outcome import Outcome
from confsens.estimators.scores import BoundGrid, Scores
from confsens.estimators.step_weights import iterate_step_weights
from confsens.estimators.support import ONE_STEP_FALSE_ALARM_RATE, get_support_threshold
from confsens.estimators.weights import (
    MIN_ESS,
    compute_effective_size,
    iterate_weights,
    select_taken,
    truncate_weights,
)
from confsens.models.fits import NuisanceFits

_CUMULATIVE_FALSE_ALARM_RATE = 0.05
_DEGENERATE_SHARE = 0.1


def measure_ratio_deficit(
    fits: NuisanceFits, marked: StepPolicy, step: int, reach: FloatArray
) -> float:
    """Return the part of `reach`, the step's weights, that logged ratios clearly lack.

    Fitted propensities are exempt: their deficit may be an error of their model.
    """
    if step not in fits.data.logged_propensities or not marked.action_probabilities:
        return 0.0
    probabilities = marked.action_probabilities
    ratio = select_taken(fits, step, probabilities) / fits.propensities[step].taken
    ratio *= ratio * get_support_threshold(fits) <= 1
    rows = fits.steps[step].rows
    # The earlier weights would make the sum too skewed to test.
    weights = fits.weights[rows] * (reach > 0)
    terms = weights * (sum(probabilities.values()) - ratio)
    rate = ONE_STEP_FALSE_ALARM_RATE
    if (deficit := float(terms.sum())) <= _compute_margin(fits, terms, rows, rate):
        return 0.0
    return deficit * float(reach.sum() / weights.sum())


@np.errstate(over="ignore", invalid="ignore")  # the overlap checks report an overflow
def has_ratio_deficit(fits: NuisanceFits, marked: EvaluatedPolicy) -> bool:
    return bool(fits.data.logged_propensities) and any(
        measure_ratio_deficit(fits, step, t, weights[fits.steps[t].rows])
        for (t, step), weights in zip(
            enumerate(marked), iterate_weights(fits, marked), strict=False
        )
    )


@np.errstate(over="ignore", invalid="ignore")
def measure_weight_deficit(
    fits: NuisanceFits,
    outcome: Outcome,
    marked: EvaluatedPolicy,
    populations: Sequence[FloatArray] = (),
    is_cautious: bool = False,
) -> float:
    """Return the largest clear deficit of the unclipped cumulative weights, or 0.

    Bernstein's inequality has no power where a few episodes hold a step's weight.
    With `is_cautious`, the normal approximation decides there.
    """
    if fits.min_propensity or fits.max_weight < np.inf:
        fits = replace(fits, min_propensity=0.0, max_weight=np.inf)
        marked = truncate_weights(fits, marked)
    expected, first = np.ones(fits.n_episodes), marked[0]
    # The diagnostics scale the first step's probabilities by a target population.
    expected[fits.steps[0].rows] = sum(
        first.action_probabilities.values(),
        first.observed_probability + first.unsupported_probability,
    )
    weightings = [fits.weights * each for each in populations] or [fits.weights]
    rate = _CUMULATIVE_FALSE_ALARM_RATE / len(weightings)
    largest = 0.0
    steps = iterate_step_weights(fits, outcome, marked)
    for step, weights in ((step, each) for step in steps for each in weightings):
        terms = weights * (expected - step.total)
        if (deficit := float(terms.sum())) <= 0:
            continue
        rows = fits.steps[step.step].rows
        is_normal = is_cautious and _is_degenerate(weights[rows], step.after[rows])
        if deficit > _compute_margin(fits, terms, ALL_ROWS, rate, is_normal):
            largest = max(largest, deficit / float(weights @ expected))
    return largest


def _is_degenerate(weights: FloatArray, importance: FloatArray) -> bool:
    """Return whether a small part of a step's episodes holds its importance weight."""
    size = compute_effective_size(weights * importance)
    return size < min(MIN_ESS, _DEGENERATE_SHARE * np.count_nonzero(weights))


def widen_for_absent_weight(
    fits: NuisanceFits,
    outcome: Outcome,
    grid: BoundGrid,
    policy: EvaluatedPolicy,
    scores: Scores,
) -> Scores:
    """Move the bounds, so that those at Γ = 1 give absent weight the extreme return."""
    has_rows = grid.lower_rows[0] > 0  # at Γ = 1, apart from the estimate's
    if not (has_rows and policy[0].has_absent_weight):
        return scores
    totals = np.zeros((2, fits.n_episodes))
    extremes = _list_extreme_returns(outcome)
    for weights in iterate_step_weights(fits, outcome, policy):
        (rewards,) = outcome.rewards[weights.step]
        observed = rewards * outcome.horizon_weights * weights.after[: len(rewards)]
        totals[:, : len(rewards)] += observed
        totals += extremes[weights.step] * (weights.before - weights.after)
    shifts = totals - scores.values[[grid.lower_rows[0], grid.upper_rows[0]]]
    values = scores.values.copy()
    values[grid.lower_rows] += shifts[0]
    values[grid.upper_rows] += shifts[1]
    # These bounds use no outcome model, and ignoring a propensity's fit is cautious.
    if (correction := scores.nuisance_correction) is not None:
        correction = correction * (grid.row_signs == 0)[:, None]
    return replace(scores, values=values, nuisance_correction=correction)


def _list_extreme_returns(outcome: Outcome) -> list[FloatArray]:
    """Return by step the (2, 1) lowest and highest return to go of any trajectory.

    An absent trajectory can join rewards that no episode had together.
    """
    if outcome.is_binary:
        signs, steps = np.array([[1], [-1]]), range(len(outcome.rewards))
        return [outcome.get_extreme_returns(t, signs) for t in steps]
    extremes, later, later_count = [], np.zeros((2, 1)), 0
    for (rewards,) in reversed(outcome.rewards):
        totals = rewards + later * (np.arange(len(rewards)) < later_count)
        is_known = outcome.data.is_complete[: len(rewards)]
        lowest, highest = totals[:, is_known] if is_known.any() else totals
        later, later_count = np.array([[lowest.min()], [highest.max()]]), len(rewards)
        extremes.append(later)
    return extremes[::-1]


def _compute_margin(
    fits: NuisanceFits,
    terms: FloatArray,
    rows: RowIndex,
    false_alarm_rate: float,
    is_normal: bool = False,
) -> float:
    """Return the largest sum of `terms` that sampling or rounding error explains.

    It uses the observed variance and range. The variance that the propensities imply
    would include the absent weights themselves, and so hide them.
    """
    # An episode that was dropped for a missing value could have had the largest weight.
    allowance = 1e-9 * len(terms) + fits.data.dropped_count * float(np.abs(terms).max())
    if (clusters := fits.data.clusters) is not None:
        terms = np.bincount(clusters[rows], terms)
    variance, largest = float(terms @ terms), float(np.abs(terms).max())
    if is_normal:
        return allowance - NormalDist().inv_cdf(false_alarm_rate) * variance**0.5
    rate = false_alarm_rate / len(fits.steps)
    return allowance + compute_bernstein_margin(variance, largest, rate)


def compute_bernstein_margin(variance: float, largest: float, rate: float) -> float:
    """Return what a sum of mean 0 exceeds with a probability of at most `rate`."""
    return float(np.sqrt(-2 * variance * np.log(rate)) - 2 / 3 * largest * np.log(rate))

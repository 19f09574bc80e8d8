"""Risk curves and restricted means: an estimand at each of several horizons."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from confsens.arrays import FloatArray, divide_or_zero
from confsens.data.episodes import MAX_UNSUPPORTED, FollowUp
from confsens.data.outcome import Outcome, place_final_rewards
from confsens.errors import LimitError
from confsens.estimators.horizons import (
    count_at_risk,
    measure_unobservable,
    restrict_outcome,
    truncate_follow_up,
)
from confsens.estimators.scores import BoundGrid, Scores
from confsens.inference.bootstrap import MANY_STATISTICS, BootstrapOptions, merge_blocks
from confsens.inference.contrast_scores import subtract_scores
from confsens.inference.estimand import Estimand
from confsens.inference.estimate import Estimate, concatenate_estimates
from confsens.inference.estimation import run_refits, summarize_scores
from confsens.models.fits import NuisanceFits
from confsens.parallel import SERIAL, ParallelConfig

MAX_STATISTICS = 50_000
_MIN_AT_RISK = 30  # later, single episodes determine a curve

# Yields each horizon's estimand with its scores, with or without nuisance corrections.
type Sweep = Callable[
    [Estimand, bool, ParallelConfig], Iterable[tuple[Estimand, list[Scores]]]
]


@dataclass(frozen=True, eq=False)
class CurveEstimation:
    """`estimate` has a term for each time and, within that, for each policy.

    `last_scores` are those of the last time, for diagnostics.
    """

    estimand: Estimand
    grid: BoundGrid
    estimate: Estimate
    last_scores: Sequence[Scores]


def truncate_at_default_horizon(estimand: Estimand) -> tuple[NuisanceFits, Outcome]:
    """Truncate at the model's horizon, or the last knot with enough follow-up."""
    fits, outcome = estimand.fits, estimand.outcome
    if outcome.horizon or not fits.data.has_durations:
        return fits, outcome
    assert fits.data.follow_up is not None
    times = fits.data.follow_up.knots.tolist()
    policies = [policy for pair in estimand.contrasts for policy in pair]
    for policy in policies:
        counts = count_at_risk(fits, policy, np.array(times))
        times = times[: (counts >= min(_MIN_AT_RISK, counts[0] / 2)).sum()]

    def lacks_follow_up(time: float) -> bool:
        restricted = restrict_outcome(fits, outcome, time)
        fractions = [measure_unobservable(fits, p, restricted) for p in policies]
        return max(fractions) > MAX_UNSUPPORTED

    # The censoring models depend on the horizon, so a refit confirms each candidate.
    while outcome.horizon is None or outcome.horizon.time != times[-1]:
        fits, outcome = truncate_follow_up(fits, outcome, times[-1])
        while len(times) > 1 and lacks_follow_up(times[-1]):
            times.pop()
    return fits, outcome


def list_times(follow_up: FollowUp, horizon: float) -> list[float]:
    """Return the knots before `horizon`, followed by `horizon`."""
    knots = follow_up.knots
    is_earlier = follow_up.count_times(knots) < follow_up.count_times(horizon)
    return [*knots[is_earlier].tolist(), horizon]


def estimate_curves(
    estimand: Estimand,
    times: Sequence[float],
    grid: BoundGrid,
    options: BootstrapOptions,
) -> CurveEstimation:
    """Estimate the risk by each of the increasing `times`, or its differences."""
    count = len(times) * len(estimand.policies) * grid.n_rows
    if count > MAX_STATISTICS:
        raise LimitError(
            f"These times, policies and values of gamma give {count:,} curve values, "
            f"above the limit of {MAX_STATISTICS:,}. Ask for fewer times."
        )
    sweep = partial(_sweep_horizons, times, grid)
    return _estimate_sweep(estimand, sweep, grid, options)


def estimate_event_free_fraction(
    estimand: Estimand,
    horizon: float,
    grid: BoundGrid,
    options: BootstrapOptions,
) -> CurveEstimation:
    """Estimate the restricted mean time free of the event, divided by `horizon`."""
    sweep = partial(_integrate_horizons, horizon, grid)
    return _estimate_sweep(estimand, sweep, grid, options)


def _estimate_sweep(
    estimand: Estimand, sweep: Sweep, grid: BoundGrid, options: BootstrapOptions
) -> CurveEstimation:
    statistic, estimates = partial(_refit_sweep, estimand, sweep, grid), []
    replicates = run_refits(estimand, options, statistic)
    for index, (restricted, scores) in enumerate(
        sweep(estimand, estimand.has_influence_function, options.parallel)
    ):
        own = None if replicates is None else replicates[index]
        estimation = summarize_scores(restricted, grid, options, scores, own)
        estimates.append(estimation.estimate)
    estimate = concatenate_estimates(estimates)
    if estimate.value.size > MANY_STATISTICS:
        estimate = _merge_influence(estimate, estimand.fits.seed)
    return CurveEstimation(estimand, grid, estimate, estimation.scores)


def _merge_influence(estimate: Estimate, seed: int) -> Estimate:
    """Use fewer blocks, since a long curve's bootstrap would dominate its time."""
    merge = partial(_merge_influence, seed=seed)
    return replace(
        estimate,
        influence=merge_blocks(estimate.influence, seed),
        components=tuple(map(merge, estimate.components)),
        arms=tuple(map(merge, estimate.arms)),
    )


def _refit_sweep(
    estimand: Estimand, sweep: Sweep, grid: BoundGrid, multipliers: FloatArray
) -> FloatArray:
    pairs = sweep(estimand.refit_models(multipliers), False, SERIAL)
    return np.array([each.project_with_arms(scores, grid) for each, scores in pairs])


def _sweep_horizons(
    times: Sequence[float],
    grid: BoundGrid,
    estimand: Estimand,
    with_correction: bool,
    parallel: ParallelConfig,
) -> Iterator[tuple[Estimand, list[Scores]]]:
    restricted_estimands = map(estimand.restrict_to_horizon, times)
    if not estimand.fits.data.has_durations:
        # What cancels in a contrast depends on the steps before the horizon.
        estimands = list(restricted_estimands)
        score = partial(
            Estimand.compute_scores, grid=grid, with_correction=with_correction
        )
        yield from zip(
            estimands, parallel.map_jobs(score, estimands, "times"), strict=True
        )
        return
    task = estimand.build_task(grid, with_correction=with_correction)
    for restricted, scores in zip(
        restricted_estimands,
        estimand.estimator.iterate_scores(task, times),
        strict=True,
    ):
        yield restricted, restricted.combine_scores(task, [scores])


def _integrate_horizons(
    horizon: float,
    grid: BoundGrid,
    estimand: Estimand,
    with_correction: bool,
    parallel: ParallelConfig,
) -> Iterator[tuple[Estimand, list[Scores]]]:
    fits, follow_up = estimand.fits, estimand.fits.data.follow_up
    assert follow_up is not None
    times = np.array(list_times(follow_up, horizon))
    coefficients = _compute_quadrature(follow_up, fits.weights, times) / horizon
    totals: list[list[Scores]] = []
    for coefficient, (restricted, scores) in zip(  # noqa: B007 (the last is used)
        coefficients.tolist(),
        _sweep_horizons(times.tolist(), grid, estimand, with_correction, parallel),
        strict=True,
    ):
        arms = [s.arms or (s,) for s in scores]
        totals = totals or [[Scores(np.ones((grid.n_rows, 1)))] * len(a) for a in arms]
        totals = [
            [
                _subtract_scaled(grid, total, arm, coefficient)
                for total, arm in zip(pair, terms, strict=True)
            ]
            for pair, terms in zip(totals, arms, strict=True)
        ]
    # The limits allow for one more event, at time 0.
    outcome = restricted.outcome
    rewards = place_final_rewards(1 - outcome.returns[None], outcome)
    yield (
        restricted.replace_outcome(replace(outcome, rewards=rewards)),
        [subtract_scores(grid, *pair) for pair in totals],
    )


def _subtract_scaled(
    grid: BoundGrid, total: Scores, scores: Scores, coefficient: float
) -> Scores:
    values, correction = (
        total.values - coefficient * scores.values[grid.opposite_rows],
        scores.nuisance_correction,
    )
    if correction is not None:
        rows = grid.opposite_rows if correction.shape[1] > 1 else [0]
        correction = -coefficient * correction[:, rows]
        if total.nuisance_correction is not None:
            correction = correction + total.nuisance_correction
    return Scores(values, nuisance_correction=correction)


def _compute_quadrature(
    follow_up: FollowUp, weights: FloatArray, times: FloatArray
) -> FloatArray:
    """Return the coefficients that integrate a risk curve from its values at `times`.

    An interval's rise occurs at the mean time of its events, so a curve that can only
    rise at `times` is integrated exactly.
    """
    is_counted = follow_up.is_event & (follow_up.durations <= times[-1])
    durations, weights = follow_up.durations[is_counted], weights[is_counted]
    intervals = np.searchsorted(times, durations)
    leads = divide_or_zero(
        np.bincount(intervals, weights * (times[intervals] - durations), len(times)),
        np.bincount(intervals, weights, len(times)),
    )
    return np.diff(times - leads, append=times[-1])

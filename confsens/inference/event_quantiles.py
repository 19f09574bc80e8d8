"""Quantiles of the time to an event, from each policy's curve over its follow-up."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from confsens.arrays import FloatArray
from confsens.data.episodes import MAX_UNSUPPORTED, EvaluatedPolicy
from confsens.estimators.horizons import measure_unobservable
from confsens.inference.axes import Times, get_follow_up
from confsens.inference.estimand import Estimand, ScoreRequest
from confsens.inference.estimate import Estimate, pool_estimates
from confsens.inference.estimation import (
    Estimation,
    build_common_grid,
    estimate_sample,
    restrict_estimand,
)
from confsens.inference.quantiles import (
    InvertedCurve,
    QuantileBounds,
    bound_quantile,
    contrast_quantiles,
    contrast_with_itself,
    invert_curves,
)
from confsens.inference.sampling_error import count_arms

# The times of the first sweep. A refit bootstrap repeats each sweep, so it scans more.
_SCAN_SIZES = {"scores": 32, "refit": 128}


@dataclass(frozen=True, eq=False)
class _Arm:
    """One policy's curve in one group, with its estimand in the first sample."""

    curve: InvertedCurve
    estimand: Estimand

    def measure_effective_size(self) -> float:
        """Return the effective sample size at the quantile, if that is reached."""
        if np.isinf(time := self.curve.quantile):
            return np.inf
        return count_arms(self.estimand.select_time(time))["ess"].item()


def estimate_quantiles(
    result: Estimation, probability: float
) -> list[tuple[QuantileBounds, float]]:
    """Return each cell's quantile or contrast, and its least effective sample size."""
    estimand, arms, cells = result.estimand, {}, []
    for index, declared in enumerate(estimand.declared):
        for position, policy in enumerate(declared):
            if policy not in arms:
                policies = [
                    s.estimand.declared[index][position] for s in result.samples
                ]
                arms[policy] = _invert_policy(result, policies, probability)
        for pair in zip(*map(arms.__getitem__, declared), strict=True):
            first, second = pair[0].curve, pair[-1].curve
            if not estimand.has_baseline:
                bounds = bound_quantile(first)
            elif estimand.contrasts[index][0] is estimand.contrasts[index][1]:
                bounds = contrast_with_itself(first, result.scale)
            else:
                bounds = contrast_quantiles(first, second, result.scale)
            cells.append((bounds, min(arm.measure_effective_size() for arm in pair)))
    return cells


def _invert_policy(
    result: Estimation, policies: Sequence[EvaluatedPolicy], probability: float
) -> list[_Arm]:
    """Return the arm in each group. `policies` has the policy in each sample."""
    # Nothing cancels in a contrast of quantiles, so the policy is estimated alone.
    estimands = [
        replace(sample.estimand, declared=((policy,),)).prepare_contrasts()
        for sample, policy in zip(result.samples, policies, strict=True)
    ]
    ends = np.array(
        [
            min(_find_end(each.select_cell(group)) for each in estimands)
            for group in range(len(estimands[0].cells))
        ]
    )
    arms = {}
    for end in np.unique(ends).tolist():
        groups = np.flatnonzero(ends == end).tolist()
        restricted = [
            restrict_estimand(_select_groups(each, groups), Times((end,)))
            for each in estimands
        ]
        arms |= zip(
            groups, _invert_groups(result, restricted, end, probability), strict=True
        )
    return [arms[group] for group in range(len(ends))]


def _invert_groups(
    result: Estimation, estimands: Sequence[Estimand], end: float, probability: float
) -> Iterator[_Arm]:
    options, has_durations = result.options, estimands[0].fits.data.has_durations
    grid = build_common_grid([e.select_time(end) for e in estimands], result.gammas)

    def evaluate_times(times: FloatArray) -> Estimate:
        axis, request = Times(tuple(times.tolist())), ScoreRequest(grid)
        samples = [
            estimate_sample(each, axis, request, options, merges_blocks=False)
            for each in estimands
        ]
        return pool_estimates([sample.estimate for sample in samples])

    times = np.unique(np.concatenate(list(map(_list_times, estimands))))
    times = times[times <= end]
    scan_size = _SCAN_SIZES[options.kind] if has_durations else len(times)
    is_paired = result.estimand.has_baseline
    curves = invert_curves(
        evaluate_times, times, probability, grid, options, scan_size, is_paired
    )
    for group, curve in enumerate(curves):
        yield _Arm(curve, estimands[0].select_cell(group))


def _select_groups(estimand: Estimand, indices: Sequence[int]) -> Estimand:
    groups = tuple(estimand.target.groups[index] for index in indices)
    return replace(estimand, target=replace(estimand.target, groups=groups))


def _list_times(estimand: Estimand) -> FloatArray:
    """Return the distinct times. A lower limit can precede the first of `Surv`."""
    follow_up = get_follow_up(estimand.fits)
    if estimand.fits.data.has_durations:
        return np.union1d(follow_up.origin, follow_up.times)
    return follow_up.times.astype(float)


def _find_end(estimand: Estimand) -> float:
    """Return the last time with follow-up for the one cell of `estimand`."""
    times = _list_times(estimand).tolist()
    # The censoring models depend on the horizon, so a refit confirms each candidate.
    while True:
        restricted = restrict_estimand(estimand, Times((times[-1],)))
        lacks_follow_up = partial(_lacks_follow_up, restricted)
        if len(times) == 1 or not lacks_follow_up(times[-1]):
            return times[-1]
        del times[bisect_left(times, True, 1, len(times) - 1, key=lacks_follow_up) :]


def _lacks_follow_up(estimand: Estimand, time: float) -> bool:
    selected, fits = estimand.select_time(time), estimand.fits
    ((contrast, group),), follow_up = selected.cells, get_follow_up(fits)
    (weights,) = selected.list_arm_weights(contrast, group)
    if not weights[follow_up.ranks >= follow_up.count_times(time)].any():
        return True
    population = group.population_weights
    fraction = measure_unobservable(fits, contrast[0], selected.outcome, population)
    return bool(fraction > MAX_UNSUPPORTED * fits.compute_mean(population))

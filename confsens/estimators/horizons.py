"""The event by a given time as an outcome with two values, and follow-up to it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from confsens.arrays import ALL_ROWS, BoolArray, FloatArray, IntArray, RowIndex
from confsens.data.episodes import (
    MAX_UNSUPPORTED,
    EpisodeData,
    EvaluatedPolicy,
    Horizon,
    Outcome,
)
from confsens.data.follow_up import FollowUp
from confsens.errors import ConfsensError, DataError, LimitError, OverlapError
from confsens.estimators.scores import BoundGrid, Scores
from confsens.estimators.weights import (
    Weights,
    compute_importance_ratio,
    get_support_threshold,
)
from confsens.models.fits import NuisanceFits
from confsens.validation import coerce_list, validate_number, validate_step

MAX_TIMES = 10_000  # of one call


def restrict_outcome(fits: NuisanceFits, outcome: Outcome, time: float) -> Outcome:
    """Return the event by `time`, which in long or wide data is a step."""
    data, follow_up = outcome.data, outcome.data.follow_up
    assert follow_up is not None
    if data.has_durations:
        hazards = fits.censoring_hazards
        is_unobservable = hazards.find_unobservable(time, get_support_threshold(fits))
        horizon = Horizon(
            time,
            hazards.compute_known_weights(follow_up.count_times(time)),
            is_unobservable if is_unobservable.any() else None,
        )
        is_reached = follow_up.ranks < follow_up.count_times(time, "right")
        rewards = 1.0 * (follow_up.is_event & is_reached)
        return replace(outcome, rewards=[rewards[None]], horizon=horizon)
    *steps, last = data.steps[: int(time)]
    stages = {s: each for s, each in last.censoring.items() if not s.follows_outcome}
    data = replace(
        data,
        steps=(*steps, replace(last, censoring=stages)),
        is_complete=data.is_complete | (follow_up.ranks >= len(steps)),
    )
    rewards, count = [*outcome.rewards, *outcome.later_rewards], int(time)
    later = rewards[count:] if outcome.is_pooled else ()
    return replace(outcome, data=data, rewards=rewards[:count], later_rewards=later)


def truncate_follow_up(
    fits: NuisanceFits, outcome: Outcome, horizon: float
) -> tuple[NuisanceFits, Outcome]:
    """With `Surv`, fit the Cox models up to `horizon`, and count the event by then.

    Later follow-up, such as the end of a study, need not have the same hazard ratios.
    """
    follow_up = fits.data.follow_up
    if follow_up is None or not fits.data.has_durations or follow_up.horizon == horizon:
        return fits, outcome
    return _replace_follow_up(fits, outcome, replace(follow_up, horizon=horizon))


def add_modifiers(
    fits: NuisanceFits, outcome: Outcome, subgroups: Sequence[BoolArray]
) -> tuple[NuisanceFits, Outcome]:
    """Give the Cox models the outcome's modifiers, on which censoring may depend."""
    if not fits.data.has_durations or outcome.modifiers is None:
        return fits, outcome
    assert fits.data.follow_up is not None
    follow_up = fits.data.follow_up.add_terms(outcome.modifiers)
    follow_up = replace(
        follow_up, subgroups=tuple(subgroups), horizon=get_horizon_time(outcome)
    )
    return _replace_follow_up(fits, outcome, follow_up)


def _replace_follow_up(
    fits: NuisanceFits, outcome: Outcome, follow_up: FollowUp
) -> tuple[NuisanceFits, Outcome]:
    data = replace(fits.data, follow_up=follow_up)
    fits, outcome = replace(fits, data=data), replace(outcome, data=data)
    return fits, restrict_outcome(fits, outcome, follow_up.horizon)


def validate_times(
    name: str, times: float | Sequence[float], data: EpisodeData
) -> list[float]:
    """Return `times` in increasing order. Raise if one is outside the follow-up."""
    follow_up = data.follow_up
    assert follow_up is not None
    values, last = coerce_list(name, times), follow_up.times[-1]
    if not values or len(values) > MAX_TIMES:
        raise LimitError(
            f"{name} must hold 1 to {MAX_TIMES:,} values, not {len(values):,}."
        )
    if not data.has_durations:
        steps = [
            int(t) if isinstance(t, float) and t.is_integer() else t for t in values
        ]
        return sorted({validate_step(name, t, len(data.steps)) + 1.0 for t in steps})
    values = sorted({validate_number(name, time, 0) for time in values})
    if values[0] < follow_up.origin:
        raise DataError(
            f"{name}={values[0]:g} is before origin={follow_up.origin:g}. Times are "
            "those in Surv(), and do not restart at the origin. Ask for a later time."
        )
    if values[-1] > last + follow_up.tolerances[-1] and not follow_up.is_exhausted():
        raise DataError(
            f"{name}={values[-1]:g} is past the end of follow-up, at {last:g}. Ask for "
            "an earlier time, in the units of the time in Surv()."
        )
    return values


def get_horizon_time(outcome: Outcome) -> float:
    """Return the time by which `outcome` counts the event."""
    if not outcome.data.has_durations:
        return float(len(outcome.data.steps))
    if outcome.horizon is None:
        raise ConfsensError(
            "With Surv(), this analysis reads the risk by one time. Pass that time as "
            "DecisionModel(horizon=), or use estimate_risk() for the whole curve."
        )
    return outcome.horizon.time


def count_at_risk(
    fits: NuisanceFits,
    policy: EvaluatedPolicy,
    times: FloatArray,
    rows: RowIndex = ALL_ROWS,
) -> IntArray:
    """Count the `rows` that have followed `policy`, and are at risk at `times`."""
    follow_up = fits.data.follow_up
    assert follow_up is not None
    exits = follow_up.ranks.copy()
    for t, ratio in reversed(list(enumerate(Weights(fits, policy).ratios))):
        deciding = fits.steps[t].rows
        exits[deciding] = np.where(ratio == 0, t - 1, exits[deciding])
    exits = exits[rows]
    counts = len(exits) - np.searchsorted(np.sort(exits), follow_up.count_times(times))
    if follow_up.entry is None:
        return counts
    entries = follow_up.entry.times[rows]
    late = np.sort(entries[(exits >= 0) & (entries > follow_up.origin)])
    return counts - (len(late) - np.searchsorted(late, times * (1 - 1e-12)))


def _compute_unobservable_mass(
    fits: NuisanceFits, policy: EvaluatedPolicy, outcome: Outcome
) -> FloatArray | float:
    """Return the weights that `policy` gives to episodes with no follow-up so late."""
    if outcome.horizon is None or outcome.horizon.is_unobservable is None:
        return 0.0
    return compute_importance_ratio(fits, policy, 0) * outcome.horizon.is_unobservable


def measure_unobservable(
    fits: NuisanceFits,
    policy: EvaluatedPolicy,
    outcome: Outcome,
    population: FloatArray | float = 1.0,
) -> float:
    """Return the fraction of `population` that has no follow-up under `policy`."""
    mass = _compute_unobservable_mass(fits, policy, outcome)
    if not isinstance(mass, np.ndarray):
        return 0.0
    return float(fits.compute_mean(mass * population))


def check_follow_up(
    fits: NuisanceFits, policy: EvaluatedPolicy, outcome: Outcome
) -> bool:
    """Return whether any episodes lack follow-up. Raise OverlapError if many do.

    A subgroup without follow-up is uninformative, and does not stop the others.
    """
    fraction = measure_unobservable(fits, policy, outcome)
    follow_up = fits.data.follow_up
    if fraction > MAX_UNSUPPORTED and follow_up and not follow_up.subgroups:
        entry_hint = ""
        if follow_up.entry is not None:
            entry_hint = (
                " If some covariates rule out an early entry, pass a later origin= to "
                "DecisionModel."
            )
        raise OverlapError(
            f"At time {get_horizon_time(outcome):g}, nobody is left uncensored to "
            f"represent {min(fraction, 1):.1%} of the population: the follow-up of "
            "their arm has ended, or the censoring model gives their covariates almost "
            "no chance of it. Ask for an earlier time; by default, estimate_risk() "
            "stops at the last one with follow-up. If a covariate such as the date of "
            "entry decides censoring but not the event, pass a censoring formula "
            f"without it. model.summary() shows the current formula.{entry_hint}"
        )
    return fraction > 0


def widen_unobservable(
    fits: NuisanceFits,
    outcome: Outcome,
    grid: BoundGrid,
    policy: EvaluatedPolicy,
    scores: Scores,
) -> Scores:
    """Move each bound outwards by the mass that has no follow-up."""
    if not np.any(mass := _compute_unobservable_mass(fits, policy, outcome)):
        return scores
    return replace(scores, values=scores.values - grid.row_signs[:, None] * mass)

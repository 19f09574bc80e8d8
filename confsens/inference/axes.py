"""Axes: outcomes that one analysis estimates side by side, such as a risk by time."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
import scipy

from confsens.arrays import FloatArray, divide_or_zero
from confsens.data.episodes import MAX_UNSUPPORTED, Outcome, build_final_rewards
from confsens.data.follow_up import FollowUp
from confsens.errors import ConfsensError
from confsens.estimators.horizons import (
    count_at_risk,
    get_horizon_time,
    measure_unobservable,
    restrict_outcome,
    truncate_follow_up,
)
from confsens.estimators.scores import BoundGrid, Scores
from confsens.inference.estimand import Estimand, ScoreRequest, subtract_scores
from confsens.inference.estimate import DIFFERENCE, Estimate
from confsens.inference.limits import BoundCurves
from confsens.models.fits import NuisanceFits
from confsens.parallel import SERIAL

# Once fewer followers are at risk, single episodes determine a curve.
_MIN_AT_RISK = 30
# Each time costs a score for every episode, so large data get fewer quantiles.
_MAX_DEFAULT_SCORES, _MIN_TIMES = 50_000_000, 50


@dataclass(frozen=True)
class Axis:
    """The declared return alone. A subclass has an outcome for each of `values`.

    Attributes
    ----------
    name : str or None
        The column that holds `values` in tables.
    is_clipped : bool
        Whether every estimator's values are clipped to the outcome's range.
    """

    values: tuple[Any, ...] = (None,)
    name: ClassVar[str | None] = None
    is_clipped: ClassVar[bool] = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "values", tuple(self.values))

    @property
    def checked_indices(self) -> Sequence[int]:
        """The indices of the values at which the diagnostics check the estimates."""
        return range(len(self.values))

    def choose_values(self, estimand: Estimand) -> Axis:
        """Return the axis with default values, in place of none."""
        raise ConfsensError(f"Give at least one {self.name}.")

    def select_estimand(self, estimand: Estimand, value: Any) -> Estimand:
        """Return `estimand` for the outcome at one of `values`."""
        return estimand

    def format_value(self, value: Any) -> str:
        """Return the words that follow a term's name in a sentence, after a space."""
        return "" if self.name is None else f" at {self.name} = {value}"

    def restrict_data(
        self, fits: NuisanceFits, outcome: Outcome
    ) -> tuple[NuisanceFits, Outcome]:
        """Return the part of the data that the outcomes at `values` depend on."""
        return fits, outcome

    def count_steps(self, fits: NuisanceFits) -> int:
        """Return the number of steps whose overlap affects the outcomes."""
        return len(fits.steps)

    def iterate_scores(
        self, estimand: Estimand, request: ScoreRequest
    ) -> Iterator[tuple[Estimand, list[Scores]]]:
        """Yield the estimand at each of `values`, with its scores."""
        estimands = [self.select_estimand(estimand, value) for value in self.values]
        if len(estimands) == 1:
            return iter([(estimands[0], estimands[0].compute_scores(request))])
        score = partial(
            Estimand.compute_scores, request=replace(request, parallel=SERIAL)
        )
        results = request.parallel.map_jobs(score, estimands, f"{self.name}s")
        return zip(estimands, results, strict=True)

    def adjust_estimate(self, estimand: Estimand, estimate: Estimate) -> Estimate:
        """Return one data set's differences, before they get a scale and limits."""
        return estimate

    def adjust_curves(
        self, estimand: Estimand, curves: BoundCurves, scale: str
    ) -> BoundCurves:
        """Return the bounds and limits as they are reported."""
        return curves


@dataclass(frozen=True)
class Times(Axis):
    """The event by each of the increasing `values`: times with `Surv`, or else steps.

    `label` names the time in `Surv`.
    """

    label: str | None = None
    name = "time"
    is_clipped = True

    @property
    def checked_indices(self) -> Sequence[int]:
        """The last time alone, which has the fewest followers."""
        return [len(self.values) - 1]

    def choose_values(self, estimand: Estimand) -> Axis:
        fits, horizon = estimand.fits, _find_default_horizon(estimand)
        follow_up, stride = get_follow_up(fits), 1
        times = _list_times(follow_up, horizon)
        # Only quantiles are thinned, since a script may select any of a few times.
        if len(times) < follow_up.count_times(horizon, "right"):
            count = max(_MAX_DEFAULT_SCORES // fits.n_episodes, _MIN_TIMES)
            stride = -(-len(times) // count)
        return replace(self, values=times[::-stride][::-1])

    def select_estimand(self, estimand: Estimand, value: float) -> Estimand:
        return estimand.select_time(value, is_curve=len(self.values) > 1)

    def format_value(self, value: float) -> str:
        return f" by {self.label} = {value:g}" if self.label else f" by step {value:g}"

    def restrict_data(
        self, fits: NuisanceFits, outcome: Outcome
    ) -> tuple[NuisanceFits, Outcome]:
        return truncate_follow_up(fits, outcome, self.values[-1])

    def count_steps(self, fits: NuisanceFits) -> int:
        return len(fits.steps) if fits.data.has_durations else int(self.values[-1])

    def iterate_scores(
        self, estimand: Estimand, request: ScoreRequest
    ) -> Iterator[tuple[Estimand, list[Scores]]]:
        request = replace(request, is_traced=False)
        if estimand.is_swept:
            return estimand.iterate_risk_scores(request, self.values)
        return super().iterate_scores(estimand, request)

    def adjust_estimate(self, estimand: Estimand, estimate: Estimate) -> Estimate:
        """Shift a contrast, so that its estimate is that of monotone arms."""
        if not estimand.has_baseline:
            return estimate
        first, second = (
            self._make_monotone(estimand, arm.value[:, :1]) - arm.value[:, :1]
            for arm in estimate.arms
        )
        return replace(
            estimate,
            value=estimate.value + first - second,
            arms=_shift_values(estimate.arms, first, second),
            components=_shift_values(estimate.components, first, -second),
        )

    def adjust_curves(
        self, estimand: Estimand, curves: BoundCurves, scale: str
    ) -> BoundCurves:
        if estimand.has_baseline:
            return curves
        return curves.map_values(partial(self._make_monotone, estimand))

    def _make_monotone(self, estimand: Estimand, values: FloatArray) -> FloatArray:
        """Project curves onto the increasing ones in [0, 1]. Times are the outer axis.

        The projection preserves order, so bounds stay nested and a band that covers a
        true curve still does.
        """
        follow_up = get_follow_up(estimand.fits)
        # Late times rest on few episodes, so they must not move the earlier ones.
        exits = np.bincount(follow_up.ranks, estimand.fits.weights)
        at_risk = exits[::-1].cumsum()[::-1]
        weights = at_risk.take(follow_up.count_times(self.values), mode="clip")
        curves = values.reshape(len(weights), -1).T.clip(0, 1)
        for curve in curves:
            if (np.diff(curve) < 0).any():
                curve[:] = scipy.optimize.isotonic_regression(curve, weights=weights).x
        return curves.T.reshape(values.shape)


@dataclass(frozen=True)
class RestrictedMean(Times):
    """The mean time free of the event, up to the one time in `values`.

    It is scored as a fraction of the time since the origin, with the range of a risk.
    """

    def iterate_scores(
        self, estimand: Estimand, request: ScoreRequest
    ) -> Iterator[tuple[Estimand, list[Scores]]]:
        (horizon,), grid = self.values, request.grid
        times = Times(_list_times(get_follow_up(estimand.fits), horizon))
        coefficients = _compute_quadrature(estimand.fits, np.array(times.values))
        coefficients /= self._measure_span(estimand)
        ones = Scores(np.ones((grid.n_rows, 1)))
        totals = [[ones] * len(contrast) for contrast, _ in estimand.cells]
        for coefficient, (_, cells) in zip(
            coefficients, times.iterate_scores(estimand, request), strict=True
        ):
            for total, cell in zip(totals, cells, strict=True):
                for arm, risk in enumerate(cell.arms or (cell,)):
                    total[arm] = _subtract_scaled(grid, total[arm], risk, coefficient)
        # A score includes its group's weight, so the whole time does too.
        for total, (_, group) in zip(totals, estimand.cells, strict=True):
            total[:] = [replace(s, values=s.values + (group.mask - 1)) for s in total]
        # The limits allow for one more event, at time 0.
        last = self.select_estimand(estimand, horizon)
        rewards = build_final_rewards(1 - last.outcome.returns[None], last.outcome)
        yield (
            last.replace_outcome(replace(last.outcome, rewards=rewards)),
            [subtract_scores(grid, *arms) for arms in totals],
        )

    def adjust_estimate(self, estimand: Estimand, estimate: Estimate) -> Estimate:
        return estimate

    def adjust_curves(
        self, estimand: Estimand, curves: BoundCurves, scale: str
    ) -> BoundCurves:
        span = self._measure_span(estimand)
        return curves.scale_values(span) if scale == DIFFERENCE else curves

    def _measure_span(self, estimand: Estimand) -> float:
        (horizon,), origin = self.values, get_follow_up(estimand.fits).origin
        if horizon <= origin:
            raise ConfsensError(
                f"horizon={horizon:g} must be after origin={origin:g}, at which the "
                "restricted mean starts."
            )
        return horizon - origin


def get_follow_up(fits: NuisanceFits) -> FollowUp:
    assert fits.data.follow_up is not None
    return fits.data.follow_up


def _list_times(follow_up: FollowUp, horizon: float) -> tuple[float, ...]:
    """Return the knots before `horizon`, followed by `horizon`."""
    knots = follow_up.knots
    is_earlier = follow_up.count_times(knots) < follow_up.count_times(horizon)
    return (*knots[is_earlier].tolist(), horizon)


def _find_default_horizon(estimand: Estimand) -> float:
    """Return the model's horizon, or else the last knot with enough follow-up."""
    fits, outcome, policies = estimand.fits, estimand.outcome, estimand.policies
    if outcome.horizon or not fits.data.has_durations:
        return get_horizon_time(outcome)
    times = get_follow_up(fits).knots.tolist()
    for policy in policies:
        counts = count_at_risk(fits, policy, np.array(times))
        is_followed = counts >= min(_MIN_AT_RISK, counts.max() / 2)
        times = times[: np.flatnonzero(is_followed)[-1] + 1]

    def lacks_follow_up(fits: NuisanceFits, outcome: Outcome, time: float) -> bool:
        restricted = restrict_outcome(fits, outcome, time)
        fractions = [measure_unobservable(fits, p, restricted) for p in policies]
        return max(fractions) > MAX_UNSUPPORTED

    # The censoring models depend on the horizon, so a refit confirms each candidate.
    while outcome.horizon is None or outcome.horizon.time != times[-1]:
        fits, outcome = truncate_follow_up(fits, outcome, times[-1])
        while len(times) > 1 and lacks_follow_up(fits, outcome, times[-1]):
            times.pop()
    return times[-1]


def _shift_values(
    estimates: tuple[Estimate, ...], *shifts: FloatArray
) -> tuple[Estimate, ...]:
    pairs = zip(estimates, shifts, strict=False)
    return tuple(replace(each, value=each.value + shift) for each, shift in pairs)


def _subtract_scaled(
    grid: BoundGrid, total: Scores, scores: Scores, coefficient: float
) -> Scores:
    values = total.values - coefficient * scores.values[grid.opposite_rows]
    correction = scores.nuisance_correction
    if correction is not None:
        rows = grid.opposite_rows if correction.shape[1] > 1 else [0]
        correction = -coefficient * correction[:, rows]
        if total.nuisance_correction is not None:
            correction = correction + total.nuisance_correction
    return Scores(values, nuisance_correction=correction)


def _compute_quadrature(fits: NuisanceFits, times: FloatArray) -> FloatArray:
    """Return the coefficients that integrate a risk curve from its values at `times`.

    An interval's rise occurs at the mean time of its events, so a curve that can only
    rise at `times` is integrated exactly.
    """
    follow_up = get_follow_up(fits)
    is_counted = follow_up.is_event & (follow_up.durations <= times[-1])
    durations, weights = follow_up.durations[is_counted], fits.weights[is_counted]
    intervals = np.searchsorted(times, durations)
    leads = divide_or_zero(
        np.bincount(intervals, weights * (times[intervals] - durations), len(times)),
        np.bincount(intervals, weights, len(times)),
    )
    return np.diff(times - leads, append=times[-1])

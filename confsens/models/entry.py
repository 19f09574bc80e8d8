"""Delayed entry: weights that recover the population at the origin, and who is seen.

The sample holds only those who survived to their entry, so each episode stands for
1 / S(entry | x, a) of the population. In that population, entry is never truncated.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise

import numpy as np

from confsens.arrays import BoolArray, FloatArray, IntArray, divide_or_zero
from confsens.data.episodes import MIN_EXPECTED_COUNT, EpisodeData
from confsens.data.follow_up import Ending, Entry
from confsens.models.hazards import build_risk_sets
from confsens.models.observed_hazards import HazardFitter, ObservedHazard
from confsens.solvers.cox import RiskSets

# Each episode's value over its first `count` times.
type Curve = Callable[[IntArray | int], FloatArray]

_MAX_LOG_WEIGHT = 30.0
_CHECKPOINT_COUNT = 24
_CACHED_COUNTS = 3


class _CachedCurve:
    """Keeps the values at the last few counts, which a sweep asks for repeatedly."""

    def __init__(self, curve: Curve) -> None:
        self._curve = curve
        self._recent: dict[int, FloatArray] = {}

    def __call__(self, count: IntArray | int) -> FloatArray:
        if isinstance(count, np.ndarray):
            return self._curve(count)
        recent = dict(self._recent)  # a copy, since threads may share the curve
        value = recent.pop(count) if count in recent else self._curve(count)
        self._recent = dict([*recent.items(), (count, value)][-_CACHED_COUNTS:])
        return value


@dataclass(frozen=True, eq=False)
class EntryWeights:
    """The inverse probabilities of survival to entry, from the `models` of `data`.

    `factors` are `values` times the constant that keeps the mean of the weights.
    """

    data: EpisodeData
    models: list[ObservedHazard]
    values: FloatArray
    factors: FloatArray

    @property
    def has_influence_function(self) -> bool:
        """No score is orthogonal to these weights, so a classifier's error counts."""
        return not self.data.has_outcome_estimator

    def compute_influence(self, terms: FloatArray) -> FloatArray:
        """Return the influence of the models on (rows, episodes) `terms`.

        Those are the estimates' derivatives in the log of each episode's weight.
        """
        ranks = get_entry(self.data).ranks
        return np.sum([m.project_adjoints(terms, ranks) for m in self.models], axis=0)


def get_entry(data: EpisodeData) -> Entry:
    assert data.follow_up is not None and data.follow_up.entry is not None
    return data.follow_up.entry


def fit_entry_weights(fitter: HazardFitter) -> EntryWeights:
    """Fit the outcome's model of each cause up to the last entry, for any horizon."""
    follow_up, ranks = fitter.follow_up, get_entry(fitter.data).ranks
    assert follow_up.regressors is not None
    # A competing event removes an episode before its entry under a direct effect too.
    endings = follow_up.endings.copy()
    endings[endings == Ending.PREVENTED] = Ending.COMPETING
    total = replace(follow_up, endings=endings)
    models = [
        fitter.fit_observed(
            follow_up.regressors, build_risk_sets(total, (cause,), int(ranks.max()))
        )
        for cause in total.causes
    ]
    hazards = np.sum([m.hazard.compute_cumulative(ranks) for m in models], axis=0)
    values = np.exp(np.minimum(hazards, _MAX_LOG_WEIGHT))
    scale = fitter.weights.sum() / (fitter.weights @ values)
    return EntryWeights(fitter.data, models, values, values * scale)


class EntryModel:
    """The probability of being under observation, given survival and the covariates.

    Entry has two Cox models: of entry by the first time, and of a later entry's time.
    `fitter` has the population's weights, and `censoring` is a cumulative hazard.
    """

    def __init__(self, fitter: HazardFitter, censoring: Curve) -> None:
        follow_up, entry = fitter.follow_up, get_entry(fitter.data)
        ranks, is_late = entry.ranks, entry.ranks > 0
        count = int(follow_up.count_times(follow_up.horizon, "right"))
        is_counted = is_late & (ranks <= count)
        self._models = [
            fitter.fit_observed(entry.regressors, risk_sets, limits_freedom=True)
            for risk_sets in (
                RiskSets(1 * is_late, ~is_late, 1.0 * is_late),
                RiskSets(ranks, is_counted, 1.0 * (is_late & ~is_counted)),
            )
        ]
        self._fitter, self._censoring = fitter, _CachedCurve(censoring)
        self._stack_hazards = _CachedCurve(self._compute_hazards)
        self.compute_elasticities = _CachedCurve(self._compute_elasticities)
        size = min(count, _CHECKPOINT_COUNT)
        self._checkpoints = np.arange(size + 1) * count // max(size, 1)
        self.compute_observed = self._thin_entries(self.compute_entered)

    def compute_entered(self, count: IntArray | int) -> FloatArray:
        """Return the probability of entry before the time of rank `count`."""
        return -np.expm1(-np.add(*self._stack_hazards(count)))

    def find_excluded(self, count: int) -> BoolArray:
        """Mark a group that has no entry within `count` times, and none for long after.

        A Cox model cannot fit such a rule. It expects entries before the group's first.
        """
        data, order = self._fitter.data, np.argsort(self.compute_entered(count))
        ranks, actions = get_entry(data).ranks, data.steps[0].actions
        units = np.arange(len(ranks)) if data.clusters is None else data.clusters
        is_excluded = np.zeros(len(ranks), dtype=bool)
        for rows in (order, *(order[actions[order] == a] for a in np.unique(actions))):
            # Each group is those least likely to enter early, up to a new first entry.
            firsts = np.minimum.accumulate(ranks[rows])
            for first in np.unique(firsts[firsts > count]).tolist():
                members = rows[firsts >= first]
                expected = self.compute_entered(first - 1)[members]
                expected = np.bincount(units[members], expected).clip(max=1)
                is_excluded[members] |= expected.sum() > MIN_EXPECTED_COUNT
        return is_excluded

    def _compute_elasticities(self, count: IntArray | int) -> FloatArray:
        """Return the (2, episodes) slopes of log `compute_observed` in log risks."""
        slopes = np.array([curve(count) for curve in self._slope_curves])
        return divide_or_zero(slopes, self.compute_observed(count))

    def compute_influence(self, gradients: FloatArray) -> FloatArray:
        """Project (2, terms, episodes) `gradients` in each model's log relative risks.

        A baseline's error counts by its level, since its shape cancels from a hazard.
        """
        total = np.zeros(gradients.shape[1:])
        for model, gradient, counts in zip(
            self._models, gradients, self._level_counts, strict=True
        ):
            hazards = model.hazard.compute_cumulative(counts)
            total += model.project_adjoints(divide_or_zero(gradient, hazards), counts)
        return total

    @cached_property
    def _level_counts(self) -> IntArray:
        """For each model, the times up to the median entry of each episode's arm."""
        data = self._fitter.data
        ranks, actions = get_entry(data).ranks, data.steps[0].actions
        counts = np.ones((2, len(ranks)), dtype=np.intp)
        is_counted = (ranks > 0) & (ranks <= self._checkpoints[-1])
        for action in np.unique(actions[is_counted]):
            is_taken = actions == action
            counts[1, is_taken] += int(np.median(ranks[is_taken & is_counted]))
        return counts

    @cached_property
    def _slope_curves(self) -> list[Curve]:
        return [self._thin_entries(partial(self._compute_slope, k)) for k in range(2)]

    def _compute_slope(self, index: int, count: IntArray | int) -> FloatArray:
        hazards = self._stack_hazards(count)
        return hazards[index] * np.exp(-np.add(*hazards))

    def _compute_hazards(self, count: IntArray | int) -> FloatArray:
        return np.array([m.hazard.compute_cumulative(count + 1) for m in self._models])

    def _thin_entries(self, entered: Curve) -> Curve:
        """Return the part of `entered` that is not censored since its entry."""
        states = np.empty((len(self._checkpoints), len(self._fitter.weights)))
        states[0] = entered(0)
        for k, (start, stop) in enumerate(pairwise(self._checkpoints.tolist())):
            states[k + 1] = self._advance_state(entered, states[k], start, stop)
        return _CachedCurve(partial(self._interpolate_states, entered, states))

    def _interpolate_states(
        self, entered: Curve, states: FloatArray, count: IntArray | int
    ) -> FloatArray:
        index = np.searchsorted(self._checkpoints, count, "right") - 1
        state = states[index, np.arange(states.shape[1]) if index.ndim else slice(None)]
        return self._advance_state(entered, state, self._checkpoints[index], count)

    def _advance_state(
        self,
        entered: Curve,
        state: FloatArray,
        start: IntArray | int,
        stop: IntArray | int,
    ) -> FloatArray:
        """Censor `state`, and add the entries after their share of the censoring."""
        hazards, counts, moments = self._pooled_sums
        count = counts[stop] - counts[start]
        share = divide_or_zero(
            hazards[stop] * count - (moments[stop] - moments[start]),
            (hazards[stop] - hazards[start]) * count,
        )
        lost = self._censoring(stop) - self._censoring(start)
        added = entered(stop) - entered(start)
        return state * np.exp(-lost) + added * np.exp(-np.clip(share, 0, 1) * lost)

    @cached_property
    def _pooled_sums(self) -> tuple[FloatArray, FloatArray, FloatArray]:
        """By rank: the censoring hazard, the entry count, and their cross moment."""
        follow_up, ranks = self._fitter.follow_up, get_entry(self._fitter.data).ranks
        hazards = follow_up.compute_pooled_hazard(follow_up.endings >= Ending.PLANNED)
        counts = np.bincount(ranks, minlength=len(hazards)).astype(float)
        return hazards, counts.cumsum(), (counts * hazards).cumsum()

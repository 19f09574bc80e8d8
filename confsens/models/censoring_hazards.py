"""With `Surv`, the inverse probability of being under observation at each time."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import pandas as pd

from confsens.arrays import ALL_ROWS, BoolArray, FloatArray, IntArray, RowIndex
from confsens.data.follow_up import Ending
from confsens.models.entry import EntryModel, EntryWeights
from confsens.models.hazards import Hazard, build_risk_sets
from confsens.models.observed_hazards import HazardFitter

# Keeps a censoring weight finite.
_MIN_PROBABILITY = 1e-12
# An episode must have had a chance to enter before this cumulative hazard of failure.
_MAX_UNOBSERVED_HAZARD = 0.01


class CensoringHazards:
    """The models of censoring and of entry, fitted once on all episodes.

    The weights multiply those of the population, so they are divided by `entry`.
    """

    def __init__(
        self, fitter: HazardFitter, floor: float, entry: EntryWeights | None
    ) -> None:
        self._fitter, self._follow_up, self._entry = fitter, fitter.follow_up, entry
        self._max_hazard = -np.log(max(floor, _MIN_PROBABILITY))
        self._hazards = {
            ending: fitter.fit_observed(
                regressors, build_risk_sets(self._follow_up, (ending,)), True
            ).hazard
            for ending, regressors in self._follow_up.censoring_designs.items()
        }
        self.entry_model = None
        if entry is not None:
            self.entry_model = EntryModel(
                replace(fitter, weights=fitter.weights * entry.factors),
                partial(self._sum_hazards, (Ending.PLANNED, Ending.CENSORED)),
            )

    def compute_weights(self, count: IntArray | int) -> FloatArray:
        """Return the weights in the risk set that follows the first `count` times."""
        hazards = self._compute_log_weights(count)
        weights = np.exp(
            np.minimum(hazards, self._max_hazard, out=hazards), out=hazards
        )
        return weights if self._entry is None else weights / self._entry.values

    def compute_known_weights(self, count: int) -> FloatArray:
        """Return `compute_weights`, as of any earlier failure, or 0 if unobserved."""
        follow_up, weights = self._follow_up, self.compute_weights(count)
        if follow_up.entry is not None:
            weights *= follow_up.entry.ranks <= count
        ended = follow_up.list_exits(0, count)
        weights[ended] = self._exit_weights[: len(ended)]
        return weights

    @cached_property
    def _exit_weights(self) -> FloatArray:
        """The weights of the failures, and 0 if censored, in the order of the exits."""
        follow_up = self._follow_up
        weights = self.compute_weights(follow_up.ranks) * ~follow_up.is_censored
        return weights[follow_up.list_exits(0, len(follow_up.times))]

    def split_hazards(self, count: int, rows: RowIndex = ALL_ROWS) -> FloatArray:
        """Return the cumulative hazards of drop-out, and of all other censoring.

        The first axis of the (2, 2, rows) result has them after `count` times, and
        then stopped at each episode's own ending.
        """
        hazards = np.zeros((2, 2, len(self._fitter.weights[rows])))
        for ending, hazard in self._hazards.items():
            kind = int(ending != Ending.CENSORED)
            hazards[0, kind] += hazard.compute_cumulative(count, rows)
            hazards[1, kind] += self._final_hazards[ending][rows]
        np.minimum(hazards, self._max_hazard, out=hazards)
        np.minimum(*hazards, out=hazards[1])
        return hazards

    def find_unobservable(self, time: float, threshold: float) -> BoolArray:
        """Mark the episodes that could reach `time`, but hardly ever be observed."""
        count = self._follow_up.count_times(time)
        is_unobservable = self._last_ranks < count
        if (model := self.entry_model) is not None:
            is_unobservable |= self._early_probabilities < threshold
        if self._largest_hazard <= -np.log(threshold):
            return is_unobservable
        log_ratio = self._compute_log_weights(count)
        if model is not None:
            log_ratio += np.log(model.compute_entered(count).clip(_MIN_PROBABILITY))
        if log_ratio.max() > -np.log(threshold):
            log_ratio -= self._failure_hazard.compute_cumulative(count)
            is_unobservable |= log_ratio > -np.log(threshold)
        return is_unobservable

    @cached_property
    def _largest_hazard(self) -> float:
        return float(self._sum_hazards(self._hazards, len(self._follow_up.times)).max())

    @cached_property
    def _final_hazards(self) -> dict[Ending, FloatArray]:
        """The hazards before each episode's own ending."""
        ranks, endings = self._follow_up.ranks, self._follow_up.endings
        return {
            ending: hazard.compute_cumulative(ranks + (endings > ending))
            for ending, hazard in self._hazards.items()
        }

    @cached_property
    def _early_probabilities(self) -> FloatArray:
        """The probabilities of entry before the risk is appreciable."""
        model, count = self.entry_model, self._early_count
        assert model is not None
        return model.compute_entered(count) * ~model.find_excluded(count)

    @cached_property
    def _early_count(self) -> int:
        hazards = self._follow_up.compute_pooled_hazard(~self._follow_up.is_censored)
        return int(np.searchsorted(hazards[1:], _MAX_UNOBSERVED_HAZARD))

    @cached_property
    def _last_ranks(self) -> FloatArray:
        """Where the follow-up of each episode's arm ends, in its stratum or a subgroup.

        It never does if the survival curve reaches 0, and at once if all enter late.
        """
        actions, follow_up = self._fitter.data.steps[0].actions, self._follow_up
        assert follow_up.regressors is not None
        last_ranks: FloatArray = np.full(len(actions), np.inf)
        partitions = [
            (np.arange(len(actions)), follow_up.regressors.strata),
            *((np.flatnonzero(mask), 0) for mask in follow_up.subgroups),
        ]
        for members, strata in partitions:
            cells = strata * (int(actions.max()) + 1) + actions[members]
            for index in pd.Series(cells).groupby(cells).indices.values():
                rows, entry = members[index], follow_up.entry
                if entry is not None and entry.ranks[rows].min() > self._early_count:
                    last_ranks[rows] = -1
                elif not follow_up.is_exhausted(rows):
                    last_rank = follow_up.ranks[rows].max()
                    last_ranks[rows] = np.minimum(last_ranks[rows], last_rank)
        return last_ranks

    @cached_property
    def _failure_hazard(self) -> Hazard:
        """A Cox model of any failure, on the terms of the last censoring model."""
        *_, regressors = self._follow_up.censoring_designs.values()
        risk_sets = build_risk_sets(self._follow_up, (Ending.EVENT, Ending.COMPETING))
        regressors = replace(regressors, estimator=None, features=None)
        return self._fitter.fit_observed(regressors, risk_sets).hazard

    def _compute_log_weights(self, count: IntArray | int) -> FloatArray:
        if self.entry_model is None:
            return self._sum_hazards(self._hazards, count)
        # Unlike censoring, a competing event also occurs before entry.
        observed = self.entry_model.compute_observed(count)
        prevented = self._sum_hazards([Ending.PREVENTED], count)
        return prevented - np.log(observed.clip(_MIN_PROBABILITY))

    def _sum_hazards(
        self, endings: Iterable[Ending], count: IntArray | int
    ) -> FloatArray:
        parts = [
            self._hazards[ending].compute_cumulative(count)
            for ending in endings
            if ending in self._hazards
        ]
        return sum(parts[1:], parts[0]) if parts else 0 * self._fitter.weights

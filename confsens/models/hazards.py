"""Cox models of one cause, and the probability of remaining uncensored."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from confsens.arrays import (
    ALL_ROWS,
    BoolArray,
    FloatArray,
    IntArray,
    RowIndex,
    take_rows,
)
from confsens.cache import FitStore, compute_digest
from confsens.data.episodes import MIN_EVENTS_PER_PARAMETER, EpisodeData
from confsens.data.follow_up import Ending, FollowUp
from confsens.formula.design import Design
from confsens.solvers.cox import (
    CoxProblem,
    RiskSets,
    accumulate_from_zero,
    compute_relative_risks,
)

# A normal prior with a standard deviation of 2.5 on each whitened coefficient.
_PRIOR_PRECISION = 0.16
# Keeps relative risks representable if a covariate orders the times, as entry does.
_SHRINKAGE = 1e-3
# Keeps a censoring weight finite.
_MIN_PROBABILITY = 1e-12


@dataclass(frozen=True, eq=False)
class HazardFit:
    """(batch, columns) coefficients, and the cumulative baseline at the event times."""

    coefficients: FloatArray
    event_ranks: IntArray
    cumulative: FloatArray  # it starts with a column of zeros

    def compute_risks(self, design: Design) -> FloatArray:
        return compute_relative_risks(self.coefficients, design.dense)

    def get_baseline(self, count: IntArray | int) -> FloatArray:
        """Return the cumulative baseline hazard over the first `count` times."""
        return self.cumulative[:, np.searchsorted(self.event_ranks, count)]


@dataclass(frozen=True, eq=False)
class HazardSample:
    """The inputs of a Cox model, with a row of `weights` for each fit of a batch."""

    columns: FloatArray
    ranks: IntArray
    is_event: BoolArray
    exposure: FloatArray  # at a censored row's own time
    weights: FloatArray
    penalty: float

    @cached_property
    def problem(self) -> CoxProblem:
        risk_sets = RiskSets(self.ranks, self.is_event, self.exposure)
        return CoxProblem(self.columns, risk_sets, self.weights, self.penalty)

    def fit_hazard(self, store: FitStore, start: FloatArray | None = None) -> HazardFit:
        """Return the stored fit, or iterate from the coefficients `start`."""

        def solve_problem() -> HazardFit:
            coefficients, increments = self.problem.fit_model(start)
            ranks = self.problem.risk_sets.event_ranks
            return HazardFit(coefficients, ranks, accumulate_from_zero(increments))

        return store.get_or_compute(compute_digest(self, start), solve_problem)


def build_hazard_sample(
    data: EpisodeData,
    design: Design,
    weights: FloatArray,
    causes: tuple[Ending, ...],
    rows: RowIndex = ALL_ROWS,
) -> HazardSample:
    """Return the sample of `rows` for the hazard of any of `causes`."""
    follow_up = data.follow_up
    assert follow_up is not None
    # The event and a competing event are simultaneous; other endings follow in order.
    endings, ranks = follow_up.endings[rows], follow_up.ranks[rows]
    is_event = np.isin(endings, causes)
    last_cause = max(*causes, Ending.COMPETING)
    exposure = (1 + np.sign(np.maximum(endings, Ending.COMPETING) - last_cause)) / 2
    # Censoring at the horizon follows the events there, so it does not hide any.
    is_censoring = last_cause > Ending.COMPETING
    is_event &= ranks < follow_up.count_times(
        follow_up.horizon, "left" if is_censoring else "right"
    )
    # Counting in units of the smallest weight makes weights equal to repeated rows.
    unit = max(float(data.weights.min()), 1e-3)
    event_weight = float(data.weights[rows] @ is_event)
    penalty = _PRIOR_PRECISION * unit + _SHRINKAGE * event_weight
    if is_censoring:
        # Each event carries about one unit of information on each whitened coefficient.
        required_weight = MIN_EVENTS_PER_PARAMETER * len(design.dense) * unit
        penalty = max(penalty, required_weight - event_weight)
    columns = take_rows(design.dense, rows)
    return HazardSample(
        columns, ranks, is_event, exposure * ~is_event, weights[None, rows], penalty
    )


class CensoringHazards:
    """The censoring models of `Surv`, fitted once on all episodes."""

    def __init__(
        self, data: EpisodeData, weights: FloatArray, floor: float, store: FitStore
    ) -> None:
        assert data.follow_up is not None
        self._data, self._weights, self._store = data, weights, store
        self._follow_up: FollowUp = data.follow_up
        self._max_hazard = -np.log(max(floor, _MIN_PROBABILITY))
        self._models = {
            ending: self._fit_model(ending, (ending,))
            for ending in data.follow_up.censoring_designs
        }

    def compute_weights(self, count: int, rows: RowIndex = ALL_ROWS) -> FloatArray:
        """Return 1 / the probability of being uncensored after `count` times."""
        return np.exp(np.minimum(self._sum_hazards(count, rows), self._max_hazard))

    @cached_property
    def failure_weights(self) -> FloatArray:
        """The weight of each observed event or competing event, and 0 if censored."""
        hazards = np.sum([m.final_hazards for m in self._models.values()], axis=0)
        weights = np.exp(np.minimum(hazards, self._max_hazard))
        return weights * ~self._follow_up.is_censored

    def split_hazards(self, count: int, rows: RowIndex = ALL_ROWS) -> FloatArray:
        """Return the cumulative hazards of drop-out, and of all other censoring.

        The first axis of the (2, 2, rows) result has them after `count` times, and
        then stopped at each episode's own ending.
        """
        hazards = np.zeros((2, 2, len(self._weights[rows])))
        for ending, model in self._models.items():
            kind = int(ending != Ending.CENSORED)
            hazards[0, kind] += model.compute_hazards(count, rows)
            hazards[1, kind] += model.final_hazards[rows]
        np.minimum(hazards, self._max_hazard, out=hazards)
        np.minimum(*hazards, out=hazards[1])
        return hazards

    def compute_horizon_weights(self, time: float) -> FloatArray:
        """Return the weights of the episodes whose status at `time` is known."""
        count = self._follow_up.count_times(time)
        is_at_risk = self._follow_up.ranks >= count
        return np.where(is_at_risk, self.compute_weights(count), self.failure_weights)

    def find_unobservable(self, time: float, threshold: float) -> BoolArray:
        """Mark the episodes that could reach `time`, but hardly ever uncensored."""
        count = self._follow_up.count_times(time)
        log_ratio = self._sum_hazards(count, ALL_ROWS)
        if log_ratio.max() > -np.log(threshold):
            log_ratio -= self._failure_model.compute_hazards(count, ALL_ROWS)
        return (log_ratio > -np.log(threshold)) | (self._last_ranks < count)

    @cached_property
    def _last_ranks(self) -> FloatArray:
        """Where the follow-up of each episode's arm ends, within any of its subgroups.

        It never does if the survival curve reaches 0.
        """
        actions, follow_up = self._data.steps[0].actions, self._follow_up
        last_ranks: FloatArray = np.full(len(actions), np.inf)
        for is_member in (np.ones(len(actions), dtype=bool), *follow_up.subgroups):
            for action in np.unique(actions[is_member]):
                rows = np.flatnonzero(is_member & (actions == action))
                if not follow_up.is_exhausted(rows):
                    last_rank = follow_up.ranks[rows].max()
                    last_ranks[rows] = np.minimum(last_ranks[rows], last_rank)
        return last_ranks

    @cached_property
    def _failure_model(self) -> _StratifiedHazard:
        *_, ending = self._follow_up.censoring_designs
        return self._fit_model(ending, (Ending.EVENT, Ending.COMPETING))

    def _fit_model(
        self, ending: Ending, causes: tuple[Ending, ...]
    ) -> _StratifiedHazard:
        """Fit the hazard of `causes`, with the design and the strata of `ending`."""
        strata = self._data.steps[0].actions * (ending in self._follow_up.stratified)
        design = self._follow_up.censoring_designs[ending]
        return _StratifiedHazard(
            self._data, design, self._weights, causes, strata, self._store
        )

    def _sum_hazards(self, count: int, rows: RowIndex) -> FloatArray:
        total: FloatArray = np.zeros_like(self._weights[rows])
        for model in self._models.values():
            total += model.compute_hazards(count, rows)
        return total


class _StratifiedHazard:
    """A Cox model for each of the zero-based `strata`, evaluated on its own rows."""

    def __init__(
        self,
        data: EpisodeData,
        design: Design,
        weights: FloatArray,
        causes: tuple[Ending, ...],
        strata: IntArray,
        store: FitStore,
    ) -> None:
        assert data.follow_up is not None
        self._strata = strata
        self._fits: list[HazardFit] = []
        self._risks, self.final_hazards = np.zeros((2, len(strata)))
        counts = data.follow_up.ranks + (data.follow_up.endings > max(causes))
        for stratum in range(strata.max() + 1):
            rows = np.flatnonzero(strata == stratum)
            sample = build_hazard_sample(data, design, weights, causes, rows)
            fit = sample.fit_hazard(store)
            self._fits.append(fit)
            self._risks[rows] = fit.compute_risks(design.take_rows(rows))[0]
            self.final_hazards[rows] = fit.get_baseline(counts[rows])[0]
        self.final_hazards *= self._risks  # before each episode's own ending

    def compute_hazards(self, count: int, rows: RowIndex) -> FloatArray:
        """Return the cumulative hazard of `rows` over the first `count` times."""
        baselines = np.concatenate([fit.get_baseline(count) for fit in self._fits])
        return self._risks[rows] * baselines[self._strata[rows]]

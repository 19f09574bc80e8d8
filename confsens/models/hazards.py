"""The hazard of one cause: its sample, its Cox model, and any model's predictions."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from confsens.arrays import (
    ALL_ROWS,
    BoolArray,
    FloatArray,
    IntArray,
    RowIndex,
    divide_or_zero,
    sum_by_group,
    take_rows,
)
from confsens.cache import FitStore, compute_digest
from confsens.data.episodes import MIN_EVENTS_PER_PARAMETER, EpisodeData
from confsens.data.follow_up import Ending, FollowUp, HazardRegressors
from confsens.solvers.cox import (
    CoxInfluence,
    CoxProblem,
    EventTimes,
    RiskSets,
    compute_relative_risks,
)

# A normal prior with a standard deviation of 2.5 on each whitened coefficient.
_PRIOR_PRECISION = 0.16
# Keeps relative risks representable if a covariate orders the times, as entry does.
_SHRINKAGE = 1e-3


@dataclass(frozen=True, eq=False)
class Hazard:
    """Each row's cumulative hazard: the sum over components of risk × baseline.

    A component is a fold of a Cox model, or a period of a classifier. `risks` is
    (components, rows), and `cumulative` has the baselines at the slots of `times`. A
    stratum with no weight in (components, strata) `sizes` gets the others' average.
    """

    risks: FloatArray
    strata: IntArray
    times: EventTimes
    cumulative: FloatArray
    sizes: FloatArray

    def compute_cumulative(
        self, count: IntArray | int, rows: RowIndex = ALL_ROWS
    ) -> FloatArray:
        """Return the hazard of `rows` over their first `count` times."""
        if isinstance(count, np.ndarray):
            slots = self.times.find_slots(count, self.strata[rows])
            baselines = self.cumulative.take(slots, axis=1)
            return np.einsum("ci,ci->i", baselines, take_rows(self.risks, rows))
        return self.apply_baselines(self.get_baselines(int(count)), rows)

    def get_baselines(self, count: int) -> FloatArray:
        """Return the (components, strata) baselines over the first `count` times."""
        slots = self.times.find_slots(count, np.arange(self.times.stratum_count))
        baselines = self.cumulative.take(slots, axis=1)
        if self.sizes.all():
            return baselines
        failed = np.vecdot(self.sizes, -np.expm1(-baselines))
        risks = divide_or_zero(failed, self.sizes.sum(axis=1)).clip(max=1 - 1e-12)
        return np.where(self.sizes > 0, baselines, -np.log1p(-risks)[:, None])

    def apply_baselines(
        self, baselines: FloatArray, rows: RowIndex = ALL_ROWS
    ) -> FloatArray:
        """Return the hazard of `rows` under (components, strata) `baselines`."""
        risks = take_rows(self.risks, rows)
        if self.times.stratum_count == 1:
            return np.dot(baselines[:, 0], risks)
        products = baselines.take(self.strata[rows], axis=1)
        products *= risks
        return products[0] if len(products) == 1 else products.sum(axis=0)


def merge_hazards(hazards: Sequence[Hazard], rows: Sequence[IntArray]) -> Hazard:
    """Join hazards that are each for some `rows`, with strata of their own."""
    order = np.concatenate(rows)
    risks, strata = np.empty((len(hazards[0].risks), len(order))), np.empty_like(order)
    count = hazards[0].times.stratum_count
    risks[:, order] = np.hstack([each.risks for each in hazards])
    strata[order] = np.hstack([h.strata + k * count for k, h in enumerate(hazards)])
    return Hazard(
        risks,
        strata,
        EventTimes.concatenate_parts([each.times for each in hazards]),
        np.hstack([each.cumulative for each in hazards]),
        np.hstack([each.sizes for each in hazards]),
    )


@dataclass(frozen=True, eq=False)
class CrossFitting:
    """The (folds, episodes) training masks, and each fold's share of a prediction."""

    is_training: BoolArray
    shares: FloatArray

    @classmethod
    def from_splits(cls, splits: Sequence[IntArray]) -> CrossFitting | None:
        masks = np.array([s == fold for s in splits for fold in np.unique(s)])
        return cls(~masks, masks / len(splits)) if splits else None

    def select_training(self, rows: IntArray) -> BoolArray:
        """Return the masks of `rows`. If all are a fold's test rows, it uses them."""
        masks = self.is_training[:, rows]
        masks[~masks.any(axis=1)] = True
        return masks


@dataclass(frozen=True, eq=False)
class HazardSample:
    """The episodes `rows` to which a hazard model is fitted."""

    regressors: HazardRegressors
    rows: IntArray
    risk_sets: RiskSets
    weights: FloatArray
    penalty: float

    def sum_strata(self, weights: FloatArray) -> FloatArray:
        """Sum (batch, rows) `weights` by stratum."""
        regressors = self.regressors
        strata = regressors.strata[self.rows]
        return sum_by_group(weights, strata, regressors.stratum_count)


def build_risk_sets(
    follow_up: FollowUp, causes: tuple[Ending, ...], count: int | None = None
) -> RiskSets:
    """Return the risk sets of any of `causes`, over `count` times or to the horizon."""
    # The event and a competing event are simultaneous; other endings follow in order.
    endings, ranks = follow_up.endings, follow_up.ranks
    last_cause = max(*causes, Ending.COMPETING)
    exposure = (1 + np.sign(np.maximum(endings, Ending.COMPETING) - last_cause)) / 2
    if count is None:
        # Censoring at the horizon follows the events there, so it does not hide any.
        side = "left" if last_cause > Ending.COMPETING else "right"
        count = follow_up.count_times(follow_up.horizon, side)
    is_event = np.isin(endings, causes) & (ranks < count)
    entry_ranks = None if follow_up.entry is None else follow_up.entry.ranks
    return RiskSets(ranks, is_event, exposure * ~is_event, entry_ranks)


def build_hazard_sample(
    data: EpisodeData,
    regressors: HazardRegressors,
    risk_sets: RiskSets,
    weights: FloatArray,
    rows: IntArray,
    limits_freedom: bool = False,
) -> HazardSample:
    """Take `rows`. With `limits_freedom`, few events give a Cox model more ridge."""
    # Counting in units of the smallest weight makes weights equal to repeated rows.
    unit = max(float(data.weights.min()), 1e-3)
    event_weight = float(data.weights[rows] @ risk_sets.is_event[rows])
    penalty = _PRIOR_PRECISION * unit + _SHRINKAGE * event_weight
    if limits_freedom:
        # Each event carries about one unit of information on each whitened coefficient.
        required_weight = MIN_EVENTS_PER_PARAMETER * regressors.design.n_columns * unit
        penalty = max(penalty, required_weight - event_weight)
    risk_sets = replace(
        risk_sets, strata=regressors.strata, stratum_count=regressors.stratum_count
    )
    return HazardSample(
        regressors, rows, risk_sets.take_rows(rows), weights[rows], penalty
    )


class HazardModel(ABC):
    """A model of one cause, fitted to a `HazardSample`."""

    @abstractmethod
    def predict_hazard(self, action: int | None, rows: RowIndex = ALL_ROWS) -> Hazard:
        """Return the hazard of `rows` under `action`, or under the action taken."""


class CoxModel(HazardModel):
    """A Cox model, fitted in sample and, with `cross_fitting`, in each fold."""

    def __init__(
        self,
        sample: HazardSample,
        store: FitStore,
        cross_fitting: CrossFitting | None = None,
    ) -> None:
        self.sample, self._cross_fitting = sample, cross_fitting
        self._fit = self._fold_fit = self._fit_batch(sample.weights[None], store)
        if cross_fitting is not None:
            weights = sample.weights * cross_fitting.select_training(sample.rows)
            self._fold_fit = self._fit_batch(weights, store, self._fit.coefficients)

    def predict_hazard(self, action: int | None, rows: RowIndex = ALL_ROWS) -> Hazard:
        hazard = self._predict_batch(self._fold_fit, action, rows)
        if self._cross_fitting is None:
            return hazard
        shares = take_rows(self._cross_fitting.shares, rows)
        return replace(hazard, risks=hazard.risks * shares)

    def predict_in_sample(self, action: int | None, rows: IntArray) -> Hazard:
        """Return the hazard of the fit that `influence` differentiates."""
        return self._predict_batch(self._fit, action, rows)

    @cached_property
    def influence(self) -> CoxInfluence:
        problem = self._build_problem(self.sample.weights[None])
        return problem.compute_influence(self._fit.coefficients)

    def project_adjoints(self, adjoints: FloatArray, counts: IntArray) -> FloatArray:
        """Return the sample's influence on the sums `adjoints` @ its own hazards.

        Each row's hazard is over its first `counts` times.
        """
        rows, hazard = self.sample.rows, self._own_hazard
        slots = hazard.times.find_slots(counts, hazard.strata)
        adjoints = adjoints * hazard.risks
        by_slot = sum_by_group(adjoints, slots, hazard.times.slot_count)
        design = self.sample.regressors.design.take_rows(rows)
        return self.influence.project_gradient(
            hazard.times.sum_later_slots(by_slot),
            design.sum_columns(adjoints * hazard.cumulative[0, slots]),
        )

    @cached_property
    def _own_hazard(self) -> Hazard:
        return self.predict_in_sample(None, self.sample.rows)

    def _build_problem(self, weights: FloatArray) -> CoxProblem:
        sample = self.sample
        columns = take_rows(sample.regressors.design.dense, sample.rows)
        return CoxProblem(columns, sample.risk_sets, weights, sample.penalty)

    def _fit_batch(
        self, weights: FloatArray, store: FitStore, start: FloatArray | None = None
    ) -> _CoxFit:
        """Return the stored fit, or iterate from the coefficients `start`."""
        problem = self._build_problem(weights)

        def solve_problem() -> _CoxFit:
            coefficients, increments = problem.fit_model(start)
            times = problem.risk_sets.times
            cumulative = times.accumulate_increments(increments)
            return _CoxFit(
                coefficients, times, cumulative, self.sample.sum_strata(weights)
            )

        return store.get_or_compute(compute_digest(problem, start), solve_problem)

    def _predict_batch(
        self, fit: _CoxFit, action: int | None, rows: RowIndex
    ) -> Hazard:
        regressors = self.sample.regressors
        design = regressors.design if action is None else regressors.get_design(action)
        risks = compute_relative_risks(fit.coefficients, take_rows(design.dense, rows))
        strata = regressors.get_strata(action)[rows]
        return Hazard(risks, strata, fit.times, fit.cumulative, fit.sizes)


@dataclass(frozen=True, eq=False)
class _CoxFit:
    """(batch, columns) coefficients, and the other fields of their `Hazard`."""

    coefficients: FloatArray
    times: EventTimes
    cumulative: FloatArray
    sizes: FloatArray

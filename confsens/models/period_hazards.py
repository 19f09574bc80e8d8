"""A discrete-time hazard from a scikit-learn classifier, fitted on person-periods.

The classifier gives each episode's relative hazard in each of a few periods. A baseline
is then fitted as in a Cox model, which restores the exact times and the calibration.
"""

from dataclasses import replace
from functools import cached_property

import numpy as np

from confsens.arrays import (
    ALL_ROWS,
    FloatArray,
    IntArray,
    RowIndex,
    divide_or_zero,
    take_rows,
)
from confsens.cache import FitStore, compute_digest
from confsens.formula.design import Design
from confsens.models.hazards import CrossFitting, Hazard, HazardModel, HazardSample
from confsens.models.sklearn_models import fit_mean_model, require_classifier
from confsens.solvers.cox import CoxProblem

_MAX_PERIODS = 8
_MIN_EVENTS_PER_PERIOD = 20
# A tree predicts exactly 0 or 1, but an observed ending must remain possible.
_MIN_RELATIVE_PROBABILITY, _MAX_PROBABILITY = 0.01, 0.95


class PeriodModel(HazardModel):
    """A classifier of the event in each period, among the episodes at risk in it."""

    def __init__(
        self,
        sample: HazardSample,
        store: FitStore,
        cross_fitting: CrossFitting | None,
        seed: int,
    ) -> None:
        require_classifier(sample.regressors.estimator)
        self._sample, self._cross_fitting, self._seed = sample, cross_fitting, seed
        key = compute_digest("periods", sample, cross_fitting, seed)
        self._risks = store.get_or_compute(key, self._predict_risks)

    def predict_hazard(self, action: int | None, rows: RowIndex = ALL_ROWS) -> Hazard:
        sample = self._sample
        return Hazard(
            take_rows(self._risks.get(action, self._risks[None]), rows),
            sample.regressors.get_strata(action)[rows],
            sample.risk_sets.times,
            self._cumulative,
            sample.sum_strata(sample.weights[None]).repeat(_MAX_PERIODS, axis=0),
        )

    @cached_property
    def _cumulative(self) -> FloatArray:
        """Each period's baseline, which rises in that period only."""
        sample, times = self._sample, self._sample.risk_sets.times
        log_risks = np.log(take_rows(self._risks[None], sample.rows))
        problem = CoxProblem(log_risks, sample.risk_sets, sample.weights[None], 0.0)
        increments = np.zeros((_MAX_PERIODS, len(times.keys)))
        periods = np.searchsorted(self._periods[0], times.ranks, "right") - 1
        for period in np.unique(periods):
            (fitted,) = problem.fit_baseline(np.eye(_MAX_PERIODS)[[period]])
            increments[period] = fitted * (periods == period)
        return times.accumulate_increments(increments)

    @cached_property
    def _periods(self) -> tuple[IntArray, FloatArray]:
        """The ranks that delimit the periods, and the average hazard before each rank.

        That hazard is equal in all periods, so the classifier need not learn it.
        """
        sets, weights = self._sample.risk_sets, self._sample.weights
        pooled = replace(sets, strata=None, stratum_count=1)
        (events,) = pooled.sum_events(weights[None, sets.event_rows])
        increments = np.zeros(sets.ranks.max() + 2)
        increments[pooled.times.ranks + 1] = divide_or_zero(
            events, events + pooled.sum_survivors(weights[None])[0]
        )
        hazards = increments.cumsum()
        count = np.clip(len(sets.event_rows) // _MIN_EVENTS_PER_PERIOD, 1, _MAX_PERIODS)
        levels = hazards[-1] * (np.arange(count + 1) / count)
        return np.unique(np.searchsorted(hazards, levels)), hazards

    def _list_person_periods(self) -> tuple[IntArray, IntArray, FloatArray, FloatArray]:
        """Return each one's index in the sample, period, 0/1 event and weight.

        Without the event, it counts by the share of the period's hazard that it covers.
        """
        sets, (edges, hazards) = self._sample.risk_sets, self._periods
        exits = hazards[sets.ranks]
        exits += sets.final_exposure * (hazards[sets.ranks + 1] - exits)
        entries = 0.0 if sets.entry_ranks is None else hazards[sets.entry_ranks]
        starts, stops = edges[:-1, None], edges[1:, None]
        covered = np.minimum(exits, hazards[stops]) - np.maximum(
            entries, hazards[starts]
        )
        shares = divide_or_zero(covered, hazards[stops] - hazards[starts])
        is_event = sets.is_event & (starts <= sets.ranks) & (sets.ranks < stops)
        weights = np.where(is_event, 1.0, shares) * self._sample.weights
        periods, index = np.nonzero(weights > 0)
        return index, periods, 1.0 * is_event[periods, index], weights[periods, index]

    def _predict_risks(self) -> dict[int | None, FloatArray]:
        """Return the (periods, episodes) hazards, by action if it is a feature."""
        sample, features = self._sample, self._sample.regressors.features
        assert features is not None
        designs = {None: features.design, **features.counterfactual_designs}
        shape = (_MAX_PERIODS, features.design.n_rows)
        if not sample.risk_sets.is_event @ sample.weights:
            return {None: np.ones(shape)}
        index, periods, events, weights = self._list_person_periods()
        lowest = _MIN_RELATIVE_PROBABILITY * (events @ weights) / weights.sum()
        folds = self._cross_fitting or CrossFitting(
            np.ones((1, shape[1]), dtype=bool), np.ones((1, shape[1]))
        )
        totals = {action: np.zeros(shape) for action in designs}
        masks = folds.select_training(sample.rows[index])
        for mask, shares in zip(masks, folds.shares, strict=True):
            used = np.flatnonzero(mask)
            predict = fit_mean_model(
                sample.regressors.estimator,
                _add_period(features.design, sample.rows[index[used]], periods[used]),
                events[used],
                weights[used],
                self._seed,
            )
            rows = np.flatnonzero(shares)
            grid = np.tile(rows, periods.max() + 1)
            for action, design in designs.items():
                stacked = _add_period(design, grid, np.arange(len(grid)) // len(rows))
                predicted = predict(stacked).reshape(-1, len(rows))
                totals[action][: len(predicted), rows] += shares[rows] * predicted
        return {
            action: -np.log1p(-total.clip(lowest, _MAX_PROBABILITY))
            for action, total in totals.items()
        }


def _add_period(design: Design, rows: IntArray, periods: IntArray) -> Design:
    """Return the features of `rows`, and their periods counted from 1."""
    name = "period"
    while name in design.column_names:
        name += "_"
    return Design(
        np.vstack([take_rows(design.dense, rows), periods + 1]),
        column_names=(*design.column_names, name),
        has_sampling_weights=design.has_sampling_weights,
    )

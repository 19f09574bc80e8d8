"""The outcome model of `Surv`: cause-specific hazards under each action."""

from functools import partial

import numpy as np

from confsens.arrays import FloatArray, divide_or_zero, sum_by_group
from confsens.data.follow_up import Ending
from confsens.models.folds import FoldSet
from confsens.models.hazards import (
    CoxModel,
    CrossFitting,
    HazardModel,
    build_risk_sets,
)


class RiskCurves:
    """Every episode's out-of-fold risk and survival under one action, through time."""

    def __init__(self, folds: FoldSet, action: int) -> None:
        data = folds.fits.data
        assert data.follow_up is not None and data.follow_up.regressors is not None
        fitted_action = action if data.follow_up.regressors.is_by_action else None
        self.action = action
        self.models = {
            cause: folds.cache.get_or_compute(
                ("hazard", fitted_action, cause),
                partial(_fit_cause, folds, fitted_action, cause),
            )
            for cause in data.follow_up.causes
        }
        self._hazards = [model.predict_hazard(action) for model in self.models.values()]
        self.risk, self.survival = np.zeros(data.n_episodes), np.ones(data.n_episodes)

    def compute_hazards(self, start: int, stop: int) -> tuple[FloatArray, FloatArray]:
        """Return the probabilities of the event, and of no failure, over an interval.

        It covers the times of rank `start` to `stop`, exclusive.
        """
        event, *competing = (
            each.apply_baselines(each.get_baselines(stop) - each.get_baselines(start))
            for each in self._hazards
        )
        total = sum(competing, event)
        hazard = -np.expm1(-total)
        remaining = 1 - hazard
        if competing:
            hazard *= divide_or_zero(event, total)
        return hazard, remaining

    def advance_time(self, start: int, stop: int) -> tuple[FloatArray, FloatArray]:
        """Pass an interval, and return its `compute_hazards`."""
        hazard, remaining = self.compute_hazards(start, stop)
        self.risk = self.risk + self.survival * hazard
        self.survival = self.survival * remaining
        return hazard, remaining


def predict_risks(folds: FoldSet, action: int, time: float) -> FloatArray:
    """Return every episode's out-of-fold risk by `time` under `action`."""
    curves, follow_up = RiskCurves(folds, action), folds.fits.data.follow_up
    assert follow_up is not None
    for start, stop, _ in follow_up.list_intervals([time]):
        curves.advance_time(start, stop)
    return curves.risk


def _fit_cause(folds: FoldSet, action: int | None, cause: Ending) -> HazardModel:
    fitter = folds.fits.hazard_fitter
    assert fitter.follow_up.regressors is not None
    return fitter.fit_model(
        fitter.follow_up.regressors,
        build_risk_sets(fitter.follow_up, (cause,)),
        folds.in_sample.folds[0].get_training_rows(0, action),
        folds.cache.get_or_compute(CrossFitting, partial(_build_cross_fitting, folds)),
    )


def _build_cross_fitting(folds: FoldSet) -> CrossFitting | None:
    """An episode's hazard is the mean over the folds in which it is held out."""
    if not folds.splits:
        return None
    shares = np.zeros((len(folds.folds), folds.fits.n_episodes))
    for share, fold in zip(shares, folds.folds, strict=True):
        share[fold.test_episodes] = 1 / len(folds.splits)
    return CrossFitting(np.array([fold.is_training for fold in folds.folds]), shares)


class CauseInfluence:
    """The influence, through one Cox model, on the sums `adjoints @ curves.risk`.

    The risk at time s has the derivative D(k) − risk(s) in the hazard at time k, so
    running sums over k give the influence at every s.
    """

    def __init__(
        self, curves: RiskCurves, cause: Ending, model: CoxModel, adjoints: FloatArray
    ) -> None:
        self._curves, self._model, self._is_event = curves, model, cause == Ending.EVENT
        self._design = model.sample.regressors.get_design(curves.action)
        self._hazard = model.predict_in_sample(curves.action)
        self._adjoints = adjoints * self._hazard.risks
        self._exposure, self._stop = np.zeros(adjoints.shape[1]), 0
        self._slopes = np.zeros((len(adjoints), len(self._hazard.times.keys)))

    def advance_time(self, stop: int) -> None:
        """Accumulate the interval that `curves` has just passed."""
        curves, times = self._curves, self._hazard.times
        derivative = curves.risk + curves.survival if self._is_event else curves.risk
        increments = self._get_baselines(stop) - self._get_baselines(self._stop)
        self._exposure += increments * derivative
        index = np.flatnonzero((times.ranks >= self._stop) & (times.ranks < stop))
        self._slopes[:, index] = self._sum_strata(derivative)[:, times.strata[index]]
        self._stop = stop

    def add_influence(self, influence: FloatArray) -> None:
        """Add to the (terms, episodes) `influence`, for the current time."""
        risk, times = self._curves.risk, self._hazard.times
        offsets = self._sum_strata(risk).take(times.strata, axis=1)
        exposure = self._exposure - self._get_baselines(self._stop) * risk
        projected = self._model.influence.project_gradient(
            (self._slopes - offsets) * (times.ranks < self._stop),
            self._design.sum_columns(self._adjoints * exposure),
        )
        for row, values in zip(influence, projected, strict=True):
            row[self._model.sample.rows] += values

    def _get_baselines(self, count: int) -> FloatArray:
        """Return the cumulative baseline of each episode, or one for all."""
        (baselines,) = self._hazard.get_baselines(count)
        return baselines if len(baselines) == 1 else baselines[self._hazard.strata]

    def _sum_strata(self, values: FloatArray) -> FloatArray:
        """Return the (terms, strata) sums of the adjoints times `values`."""
        if (count := self._hazard.times.stratum_count) == 1:
            return (self._adjoints @ values)[:, None]
        return sum_by_group(self._adjoints * values, self._hazard.strata, count)

"""The outcome model of `Surv`: cause-specific hazards under each action."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from confsens.arrays import FloatArray, IntArray, divide_or_zero
from confsens.data.follow_up import Ending
from confsens.formula.design import Design
from confsens.models.folds import FoldSet
from confsens.models.hazards import HazardFit, HazardSample, build_hazard_sample
from confsens.solvers.cox import CoxInfluence


class RiskCurves:
    """Every episode's out-of-fold risk and survival under one action, through time."""

    def __init__(self, folds: FoldSet, action: int) -> None:
        data = folds.fits.data
        assert data.follow_up is not None and data.follow_up.regressors is not None
        regressors = data.follow_up.regressors
        causes = [Ending.EVENT]
        if (data.follow_up.endings == Ending.COMPETING).any():
            causes.append(Ending.COMPETING)
        fitted_action = None if regressors.counterfactual_designs else action
        self.design = regressors.get_design(action)
        self.models = [
            folds.cache.get_or_compute(
                ("hazard", fitted_action, cause),
                partial(_fit_cause, folds, regressors.design, fitted_action, cause),
            )
            for cause in causes
        ]
        # An episode's hazard is the mean over the folds in which it is held out.
        shares = np.zeros((len(folds.folds), data.n_episodes))
        for share, fold in zip(shares, folds.folds, strict=True):
            share[fold.test_episodes] = 1 / max(len(folds.splits), 1)
        self._risks = [
            shares * m.fold_fit.compute_risks(self.design) for m in self.models
        ]
        self.risk, self.survival = np.zeros(data.n_episodes), np.ones(data.n_episodes)

    def compute_hazards(self, start: int, stop: int) -> tuple[FloatArray, FloatArray]:
        """Return the probabilities of the event, and of no failure, over an interval.

        It covers the times of rank `start` to `stop`, exclusive.
        """
        event, *competing = (
            (model.fold_fit.get_baseline(stop) - model.fold_fit.get_baseline(start))
            @ risks
            for model, risks in zip(self.models, self._risks, strict=True)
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


@dataclass(frozen=True, eq=False)
class CauseModel:
    """One cause's Cox model on the episodes `rows`, fitted in sample and by fold."""

    rows: IntArray
    sample: HazardSample
    fit: HazardFit
    fold_fit: HazardFit

    @cached_property
    def influence(self) -> CoxInfluence:
        return self.sample.problem.compute_influence(self.fit.coefficients)


def _fit_cause(
    folds: FoldSet, design: Design, action: int | None, cause: Ending
) -> CauseModel:
    fits = folds.fits
    rows = folds.in_sample.folds[0].get_training_rows(0, action)
    sample = build_hazard_sample(fits.data, design, fits.weights, (cause,), rows)
    fit = fold_fit = sample.fit_hazard(fits.store)
    if folds.splits:
        masks = np.array(
            [f.is_training[rows] for f in folds.folds if f.is_training is not None]
        )
        # An action that only test episodes took has no other rows to fit.
        masks[~masks.any(axis=1)] = True
        fold_sample = replace(sample, weights=sample.weights * masks)
        fold_fit = fold_sample.fit_hazard(fits.store, fit.coefficients)
    return CauseModel(rows, sample, fit, fold_fit)


class CauseInfluence:
    """The influence, through one Cox model, on the sums `adjoints @ curves.risk`.

    The risk at time s has the derivative D(k) − risk(s) in the hazard at time k, so
    running sums over k give the influence at every s.
    """

    def __init__(self, curves: RiskCurves, cause: int, adjoints: FloatArray) -> None:
        self._curves, self._model = curves, curves.models[cause]
        self._is_event = cause == Ending.EVENT
        self._adjoints = adjoints * self._model.fit.compute_risks(curves.design)
        self._exposure, self._baseline = np.zeros(adjoints.shape[1]), 0.0
        self._terms = self._model.influence.compute_baseline_terms(0)
        self._sums = [np.zeros((len(adjoints), len(term))) for term in self._terms]

    def advance_time(self, stop: int) -> None:
        """Accumulate the interval that `curves` has just passed."""
        curves, model = self._curves, self._model
        derivative = curves.risk + curves.survival if self._is_event else curves.risk
        baseline = float(model.fit.get_baseline(stop)[0])
        terms = model.influence.compute_baseline_terms(stop)
        self._exposure += (baseline - self._baseline) * derivative
        slopes = (self._adjoints @ derivative)[:, None]
        for total, term, previous in zip(self._sums, terms, self._terms, strict=True):
            total += slopes * (term - previous)
        self._baseline, self._terms = baseline, terms

    def add_influence(self, influence: FloatArray) -> None:
        """Add to the (terms, episodes) `influence`, for the current time."""
        curves, model = self._curves, self._model
        offsets = (self._adjoints @ curves.risk)[:, None]
        direct, gradient = (
            total - offsets * term
            for total, term in zip(self._sums, self._terms, strict=True)
        )
        exposure = self._exposure - self._baseline * curves.risk
        gradient += curves.design.sum_columns(self._adjoints * exposure)
        direct += gradient @ model.influence.coefficients
        for row, values in zip(influence, direct, strict=True):
            row[model.rows] += values

"""The outcome model of `Surv`: cause-specific hazards under each action."""

from collections import deque
from collections.abc import Iterator
from functools import partial

import numpy as np

from confsens.arrays import (
    ALL_ROWS,
    FloatArray,
    IntArray,
    RowIndex,
    divide_or_zero,
    make_chunks,
    sum_by_group,
    take_rows,
)
from confsens.data.follow_up import Ending
from confsens.models.folds import FoldSet
from confsens.models.hazards import (
    CoxModel,
    CrossFitting,
    HazardModel,
    build_risk_sets,
)

_CHUNK_ROWS = 16_384
# The episodes over which a gradient is averaged: in all, or else for each stratum.
_MAX_GRADIENT_ROWS, _GRADIENT_ROWS_PER_STRATUM = 50_000, 500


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
        return self._apply_baselines(self._list_baselines(start, stop), ALL_ROWS)

    def iterate_chunks(
        self, start: int, stop: int
    ) -> Iterator[tuple[slice, FloatArray, FloatArray]]:
        """Pass an interval in chunks that fit the CPU cache, with `compute_hazards`."""
        baselines, risk = self._list_baselines(start, stop), np.empty_like(self.risk)
        for rows in make_chunks(len(risk), _CHUNK_ROWS):
            hazard, remaining = self._apply_baselines(baselines, rows)
            np.add(self.risk[rows], self.survival[rows] * hazard, out=risk[rows])
            self.survival[rows] *= remaining
            yield rows, hazard, remaining
        self.risk = risk

    def _list_baselines(self, start: int, stop: int) -> list[FloatArray]:
        return [h.get_baselines(stop) - h.get_baselines(start) for h in self._hazards]

    def _apply_baselines(
        self, baselines: list[FloatArray], rows: RowIndex
    ) -> tuple[FloatArray, FloatArray]:
        pairs = zip(self._hazards, baselines, strict=True)
        event, *competing = (hazard.apply_baselines(b, rows) for hazard, b in pairs)
        total = sum(competing, event)
        hazard = -np.expm1(-total)
        remaining = 1 - hazard
        if competing:
            hazard *= event / (total + np.finfo(float).tiny)
        return hazard, remaining


def predict_risks(folds: FoldSet, action: int, time: float) -> FloatArray:
    """Return every episode's out-of-fold risk by `time` under `action`."""
    curves, follow_up = RiskCurves(folds, action), folds.fits.data.follow_up
    assert follow_up is not None
    for start, stop, _ in follow_up.list_intervals([time]):
        deque(curves.iterate_chunks(start, stop), maxlen=0)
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


class RiskInfluence:
    """The influence, through the Cox models, on the sums `adjoints @ curves.risk`.

    Its gradients are means over the episodes, so a large sample of those serves. Every
    episode then gets its own influence.
    """

    def __init__(self, curves: RiskCurves, adjoints: FloatArray) -> None:
        models = {c: m for c, m in curves.models.items() if isinstance(m, CoxModel)}
        counts = [m.sample.regressors.stratum_count for m in models.values()]
        size = max(
            _MAX_GRADIENT_ROWS, _GRADIENT_ROWS_PER_STRATUM * max(counts, default=0)
        )
        self._curves, (self._rows, adjoints) = curves, _sample_adjoints(adjoints, size)
        self._causes = {
            cause: _CauseGradient(model, curves.action, self._rows, adjoints)
            for cause, model in models.items()
        }
        self._risk = np.zeros(len(self._rows))

    def advance_time(self, stop: int) -> None:
        """Accumulate the interval that the curves have just passed."""
        self._risk = self._curves.risk[self._rows]
        for cause, gradient in self._causes.items():
            survival = self._curves.survival[self._rows] if cause == Ending.EVENT else 0
            gradient.advance_time(stop, self._risk + survival)

    def add_influence(self, influence: FloatArray) -> None:
        """Add to the (terms, episodes) `influence`, for the current time."""
        if self._causes:
            first, *others = self._causes.values()
            total = first.compute_influence(self._risk)
            for gradient in others:
                total += gradient.compute_influence(self._risk)
            for row, values in zip(influence, total, strict=True):
                row[first.model.sample.rows] += values


def _sample_adjoints(adjoints: FloatArray, size: int) -> tuple[IntArray, FloatArray]:
    """Return up to `size` episodes a term, and adjoints with about the same sums.

    An episode's chance is proportional to its adjoints. The draws are systematic, in
    the order of the episodes' content, with each pattern of signs apart.
    """
    if adjoints.shape[1] <= size:
        return np.arange(adjoints.shape[1]), adjoints
    magnitudes = np.abs(adjoints)
    shares = divide_or_zero(magnitudes, magnitudes.sum(axis=1, keepdims=True))
    chances = np.minimum(size * shares.max(axis=0), 1)
    order = np.lexsort(adjoints > 0)
    is_drawn = np.diff(np.floor(chances[order].cumsum() + 0.5), prepend=0) > 0
    rows = np.sort(order[is_drawn])
    return rows, adjoints[:, rows] / chances[rows]


class _CauseGradient:
    """The gradient of `adjoints` @ the risks of `rows`, in one cause's Cox model.

    The risk at time s has the derivative D(k) − risk(s) in the hazard at time k, so
    running sums over k give the gradient at every s.
    """

    def __init__(
        self, model: CoxModel, action: int, rows: IntArray, adjoints: FloatArray
    ) -> None:
        self.model, self._hazard = model, model.predict_in_sample(action, rows)
        self._columns = take_rows(
            model.sample.regressors.get_design(action).dense, rows
        )
        self._adjoints = adjoints * self._hazard.risks
        self._exposure, self._stop = np.zeros(len(rows)), 0
        self._slopes = np.zeros((len(adjoints), len(self._hazard.times.keys)))

    def advance_time(self, stop: int, derivative: FloatArray) -> None:
        """Accumulate the times up to rank `stop`, at which D is `derivative`."""
        times = self._hazard.times
        increments = self._get_baselines(stop) - self._get_baselines(self._stop)
        self._exposure += increments * derivative
        index = np.flatnonzero((times.ranks >= self._stop) & (times.ranks < stop))
        self._slopes[:, index] = self._sum_strata(derivative)[:, times.strata[index]]
        self._stop = stop

    def compute_influence(self, risk: FloatArray) -> FloatArray:
        """Return the influence of the model's sample, given the current `risk`."""
        times = self._hazard.times
        offsets = self._sum_strata(risk).take(times.strata, axis=1)
        exposure = self._exposure - self._get_baselines(self._stop) * risk
        return self.model.influence.project_gradient(
            (self._slopes - offsets) * (times.ranks < self._stop),
            (self._adjoints * exposure) @ self._columns.T,
        )

    def _get_baselines(self, count: int) -> FloatArray:
        """Return the cumulative baseline of each episode, or one for all."""
        (baselines,) = self._hazard.get_baselines(count)
        return baselines if len(baselines) == 1 else baselines[self._hazard.strata]

    def _sum_strata(self, values: FloatArray) -> FloatArray:
        """Return the (terms, strata) sums of the adjoints times `values`."""
        if (count := self._hazard.times.stratum_count) == 1:
            return (self._adjoints @ values)[:, None]
        return sum_by_group(self._adjoints * values, self._hazard.strata, count)

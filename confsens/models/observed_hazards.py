"""The hazard models behind weights, which predict under the action that was taken."""

from dataclasses import dataclass

import numpy as np

from confsens.arrays import FloatArray, IntArray
from confsens.cache import FitStore
from confsens.data.episodes import EpisodeData
from confsens.data.follow_up import FollowUp, HazardRegressors
from confsens.models.hazards import (
    CoxModel,
    CrossFitting,
    Hazard,
    HazardModel,
    build_hazard_sample,
    merge_hazards,
)
from confsens.models.period_hazards import PeriodModel
from confsens.solvers.cox import RiskSets


@dataclass(frozen=True, eq=False)
class ObservedHazard:
    """Every episode's `hazard`, from one of `models` for each action or for all."""

    hazard: Hazard
    models: list[HazardModel]

    def project_adjoints(self, adjoints: FloatArray, counts: IntArray) -> FloatArray:
        """Return the influence on `adjoints @ hazard.compute_cumulative(counts)`.

        That of a classifier is unknown, and is left to the refit bootstrap.
        """
        influence = np.zeros(adjoints.shape)
        for model in self.models:
            if isinstance(model, CoxModel):
                rows = model.sample.rows
                influence[:, rows] = model.project_adjoints(
                    adjoints[:, rows], counts[rows]
                )
        return influence


@dataclass(frozen=True, eq=False)
class HazardFitter:
    """Fits hazard models to `data`, with each episode's entry of `weights`."""

    data: EpisodeData
    weights: FloatArray
    splits: tuple[IntArray, ...]
    seed: int
    store: FitStore

    @property
    def follow_up(self) -> FollowUp:
        assert self.data.follow_up is not None
        return self.data.follow_up

    def fit_model(
        self,
        regressors: HazardRegressors,
        risk_sets: RiskSets,
        rows: IntArray,
        cross_fitting: CrossFitting | None,
        limits_freedom: bool = False,
    ) -> HazardModel:
        """Fit a Cox model to `rows`, or the classifier of `regressors`."""
        sample = build_hazard_sample(
            self.data, regressors, risk_sets, self.weights, rows, limits_freedom
        )
        if regressors.estimator is None:
            return CoxModel(sample, self.store, cross_fitting)
        return PeriodModel(sample, self.store, cross_fitting, self.seed)

    def fit_observed(
        self,
        regressors: HazardRegressors,
        risk_sets: RiskSets,
        limits_freedom: bool = False,
    ) -> ObservedHazard:
        """Fit a Cox model in sample, or a classifier out of fold."""
        groups = self.data.steps[0].actions * regressors.is_by_action
        splits = () if regressors.estimator is None else self.splits
        cross_fitting = CrossFitting.from_splits(splits)
        parts = [np.flatnonzero(groups == group) for group in range(groups.max() + 1)]
        models = [
            self.fit_model(regressors, risk_sets, rows, cross_fitting, limits_freedom)
            for rows in parts
        ]
        pairs = zip(models, parts, strict=True)
        hazards = [model.predict_hazard(None, rows) for model, rows in pairs]
        return ObservedHazard(merge_hazards(hazards, parts), models)

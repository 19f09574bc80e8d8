"""Weights that give the recorded decisions a policy's own distribution of histories.

They are importance weights, raked at each step to the policy's distribution of each
covariate and action. See docs/learning.md.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from confsens.arrays import BoolArray, FloatArray, IntArray, divide_or_zero
from confsens.estimators.weights import compute_effective_size
from confsens.learning.cut_search import BinnedFeatures
from confsens.learning.rules import DEFER
from confsens.models.fits import NuisanceFits

# Below this effective size, the earlier ratios are dropped, and only the raking on the
# step's covariates carries their effect. At it, a share's standard error is up to 0.01.
_MIN_HISTORY_SIZE = 2_500
# Coarser bins lose part of the policy's shift, and finer ones lack rows that follow it.
_ROWS_PER_BIN = 3
_MAX_BINS = 32
# Margins can conflict, so raking stops after these sweeps or at this relative error.
_MAX_SWEEPS = 10
_RAKING_TOLERANCE = 1e-3
# The relative weight of a row that is used only if its cell has no other.
_NEGLIGIBLE_WEIGHT = 1e-9


@dataclass(frozen=True, eq=False)
class Occupancy:
    """The distribution of histories at `step`, under a policy's earlier decisions.

    Attributes
    ----------
    covariates : the models' covariates and the rule's features, by step
    sampling_weights : (episodes,) array
        0 outside the training episodes.
    importance_weights : (episodes,) array
        Their sum over a step's rows is proportional to the probability of reaching it
        under the policy, if no episode is censored.
    """

    fits: NuisanceFits
    covariates: Sequence[BinnedFeatures]
    sampling_weights: FloatArray
    importance_weights: FloatArray
    step: int = 0

    @classmethod
    def from_episodes(
        cls,
        fits: NuisanceFits,
        covariates: Sequence[BinnedFeatures],
        is_training: BoolArray,
    ) -> Self:
        """Return the distribution at the first step, which no policy changes."""
        weights = fits.weights * is_training
        return cls(fits, covariates, weights, weights)

    def compute_weights(self, actions: IntArray, *others: IntArray) -> FloatArray:
        """Return a positive weight for each training decision of the step.

        They keep the importance weights' share of each of a rule's `actions`, and those
        of any `others`.
        """
        recorded, target = self._get_step_weights()
        data = self.fits.steps[self.step]
        if not self.step or not recorded.any():
            return recorded[data.decision_rows]
        margins = [data.expand_decisions(other, DEFER) - DEFER for other in others]
        margins += self._list_margins(data.expand_decisions(actions, DEFER))
        raked = _rake_weights(recorded, target, margins)
        # One pseudo-observation of the recorded histories, so that no state is free.
        size = compute_effective_size(target)
        weights = (size * raked + recorded * target.sum() / recorded.sum()) / (size + 1)
        return weights[data.decision_rows]

    def advance_step(self, actions: IntArray) -> Self:
        """Return the distribution at the next step, if this one takes `actions`."""
        fits, step = self.fits, self.step
        recorded, target = self._get_step_weights()
        actions = fits.steps[step].expand_decisions(actions, DEFER)
        is_followed = actions == fits.steps[step].actions
        ratios = np.where(
            actions == DEFER, 1.0, is_followed * fits.inverse_propensities[step]
        )
        ratios = (ratios + _NEGLIGIBLE_WEIGHT) * fits.censoring_weights.get(step, 1.0)
        initial = target * ratios
        if compute_effective_size(initial) < _MIN_HISTORY_SIZE:
            initial = recorded * ratios
        weights = _NEGLIGIBLE_WEIGHT * self.sampling_weights
        if initial.any():
            margins = self._list_margins(actions)
            weights[fits.steps[step].rows] += _rake_weights(initial, target, margins)
        return replace(self, importance_weights=weights, step=step + 1)

    def compute_stacked_weights(self, actions: IntArray) -> FloatArray:
        """Return `compute_weights` for all steps, whose stacked `actions` are given."""
        counts = [s.decision_count for s in self.fits.steps[: len(self.covariates)]]
        *earlier, last = np.split(actions, np.cumsum(counts)[:-1])
        occupancy, by_step = self, []
        for step_actions in earlier:
            by_step.append(occupancy.compute_weights(step_actions))
            occupancy = occupancy.advance_step(step_actions)
        return np.concatenate([*by_step, occupancy.compute_weights(last)])

    def _get_step_weights(self) -> tuple[FloatArray, FloatArray]:
        rows = self.fits.steps[self.step].rows
        return self.sampling_weights[rows], self.importance_weights[rows]

    def _list_margins(self, actions: IntArray) -> list[IntArray]:
        """Return the rows' cell codes for each covariate by action, then the action."""
        action_codes = actions - DEFER
        action_count = action_codes.max() + 1
        cells = [codes * action_count + action_codes for codes in self._covariate_codes]
        return [*cells, action_codes]

    @cached_property
    def _covariate_codes(self) -> list[IntArray]:
        """Each covariate's levels, or as many quantile bins as the weights support."""
        covariates = self.covariates[self.step]
        recorded, target = self._get_step_weights()
        features = covariates.splittable_features
        size = compute_effective_size(target) / (_ROWS_PER_BIN * max(len(features), 1))
        bin_count = np.clip(int(size), 2, _MAX_BINS)
        # The policy's histories may lie in a tail of the recorded ones.
        mixture = (recorded / recorded.sum() + target / target.sum()) / 2
        by_feature = []
        for feature in features:
            codes = covariates.codes[feature].astype(np.intp)
            if not covariates.is_categorical[feature]:
                masses = np.bincount(codes, mixture)
                codes = ((masses.cumsum() - masses / 2) * bin_count).astype(int)[codes]
            by_feature.append(codes)
        return by_feature


def _rake_weights(
    initial: FloatArray, target: FloatArray, margins: Sequence[IntArray]
) -> FloatArray:
    """Scale `initial` to the cell totals of `target`, one margin at a time."""
    weights = initial.copy()
    totals = [np.bincount(cells, target) for cells in margins]
    for _ in range(_MAX_SWEEPS):
        largest_error = 0.0
        for cells, expected in zip(margins, totals, strict=True):
            actual = np.bincount(cells, weights)
            weights *= divide_or_zero(expected, actual)[cells]
            largest_error = max(largest_error, np.abs(actual - expected).sum())
        if largest_error < _RAKING_TOLERANCE * target.sum():
            break
    return weights

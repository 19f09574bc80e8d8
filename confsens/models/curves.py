"""The outcome model of a risk curve over steps, which serves all horizons at once.

Every horizon and bound is fitted by least squares on the same columns: the formula's
terms, and functions of them that give a risk its curvature. Those depend on neither the
policy nor the horizon. See docs/risk-curves.md.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from confsens.arrays import BoolArray, FloatArray, take_rows
from confsens.cache import ENTRY_BYTES, compute_digest
from confsens.data.regressors import Regressors
from confsens.formula.design import Design
from confsens.models.folds import FoldContext, RowSelection
from confsens.models.regressions import (
    FormulaRegression,
    HingeIndex,
    LinearModel,
    evaluate_hinges,
    find_knots,
)
from confsens.solvers.basis import OrthonormalBasis
from confsens.solvers.logistic import fit_finite_logits

_UNIT_RANGE = np.zeros((1, 1)), np.ones((1, 1))


@dataclass(frozen=True, eq=False)
class CurveRegression(FormulaRegression):
    """The fit of a (batch, rows) or a (batch, horizons, rows) target in [0, 1]."""

    source: CurveRegression | None = None  # whose predictions the target is

    def replace_target(
        self, target: FloatArray, is_prediction: bool
    ) -> CurveRegression:
        """A fit to predictions on the same columns would only reproduce them."""
        source = (self.source or self) if is_prediction else None
        return replace(self, target=target, stage=None, source=source)

    def get_linear_model(self, action: int) -> LinearModel:
        if self.source is not None:
            return self.source.get_linear_model(action)
        return super().get_linear_model(action)

    def predict(self, action: int, rows: RowSelection) -> FloatArray:
        design = self.get_fitted_regressors(action).get_design(action)
        return self._predict_design(action, design.take_rows(rows.index))

    def predict_taken(self, actions: Sequence[int], is_used: BoolArray) -> FloatArray:
        """Other actions' rows get the first's fit, which is faster than a selection."""
        first, *others = actions
        values = self._predict_design(first, self.get_fitted_regressors(first).design)
        taken = self.fold.fits.steps[self.step].actions
        for action in [] if self.regressors.counterfactual_designs else others:
            rows = np.flatnonzero(taken == action)
            values[..., rows] = self.predict(action, RowSelection(rows, taken[rows]))
        rows = np.flatnonzero(~is_used)
        values[..., rows] = take_rows(self.target, rows)
        return values

    def get_fitted_regressors(self, action: int) -> Regressors:
        fitted_action = self._get_fitted_action(action)
        extend = partial(_extend_regressors, self.fold, self.step, fitted_action)
        return self.fold.get_row_arrays(("curve", self.step, fitted_action), extend)

    def get_extended_basis(self, action: int) -> OrthonormalBasis:
        design = self.get_fitted_regressors(action).design
        return self.fold.get_basis(
            self.step, design, self._get_fitted_action(action), self.stage, name="curve"
        )

    @property
    def _is_reusable(self) -> bool:
        return False  # hashing the target would cost as much as fitting it

    @property
    def _is_batchable(self) -> bool:
        return False

    def _predict_design(self, action: int, design: Design) -> FloatArray:
        values = self.get_linear_model(action).predict(design, None)
        return values.reshape(*self.target.shape[:-1], design.n_rows)

    def _fit_formula(self, action: int) -> LinearModel:
        basis = self.get_extended_basis(action)
        target = take_rows(self.target, basis.rows).reshape(-1, len(basis.rows))
        target *= basis.weights
        return LinearModel(basis.build_fit(basis.compute_moments(target)), _UNIT_RANGE)


@dataclass(frozen=True, eq=False)
class _RiskFeatures:
    """A step's fitted hazard of the event, and a linear index of any later event."""

    hazard: LinearModel | None
    mean_hazard: float
    index: HingeIndex

    def extend_design(self, design: Design) -> Design:
        columns = [design.dense]
        if self.hazard is not None:
            columns.append(self.hazard.predict(design, None) / self.mean_hazard)
        columns += [*evaluate_hinges(self.index.fit.predict(design), self.index.knots)]
        return Design(np.vstack(columns), design.group_codes, design.n_groups)


def _extend_regressors(fold: FoldContext, step: int, action: int | None) -> Regressors:
    """Append the features of the fit to `action`, or to all actions if it is None."""
    data, follow_up = fold.fits.steps[step], fold.fits.data.follow_up
    regressors = data.regressors
    if not regressors.design.n_columns:  # the groups' means are saturated
        return regressors
    assert follow_up is not None
    stage = max((s for s in data.censoring if not s.follows_outcome), default=None)

    def fit_features() -> _RiskFeatures:
        basis = fold.get_basis(step, regressors.design, action, stage)
        has_event = follow_up.is_event[data.rows][basis.rows]
        is_last = follow_up.ranks[data.rows][basis.rows] == step
        return _fit_features(basis, 1.0 * (has_event & is_last), 1.0 * has_event)

    features = fold.fits.store.get_or_compute(
        compute_digest("risk features", fold.digest, step, data, follow_up, action),
        fit_features,
        ENTRY_BYTES + 64 * (regressors.design.n_columns + regressors.design.n_groups),
    )
    by_action = regressors.counterfactual_designs
    return Regressors(
        features.extend_design(regressors.design),
        {a: features.extend_design(design) for a, design in by_action.items()},
    )


def _fit_features(
    basis: OrthonormalBasis, current: FloatArray, eventual: FloatArray
) -> _RiskFeatures:
    """Fit the indicators of an event at this step, and at this or any later one."""
    slopes = basis.fit_least_squares((eventual - eventual @ basis.weights)[None])
    slopes /= np.linalg.norm(slopes) or 1
    knots = find_knots(basis.compute_fitted(slopes), basis)
    index, mean = HingeIndex(basis.build_fit(slopes), knots), current @ basis.weights
    if not np.ptp(current):
        return _RiskFeatures(None, mean, index)
    # One pseudo-event for each coefficient, spread evenly, keeps the fit finite.
    count = min(mean, 1 - mean) / basis.weights.min()
    share = basis.size / (basis.size + count)
    proportions = current + share * (mean - current)
    fit = basis.build_fit(fit_finite_logits(basis, proportions[None]))
    return _RiskFeatures(LinearModel(fit, _UNIT_RANGE, is_logistic=True), mean, index)

"""The outcome model of a risk curve over steps, which serves all horizons at once.

Every horizon and bound is fitted by least squares on the same columns: the formula's
terms, and functions of them that give a risk its curvature. Those depend on neither the
policy nor the horizon. See docs/survival.md.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from confsens.arrays import BoolArray, FloatArray, make_chunks, take_rows
from confsens.cache import ENTRY_BYTES, compute_digest
from confsens.data.regressors import Regressors
from confsens.formula.design import Design
from confsens.models.folds import FoldContext, RowSelection
from confsens.models.regressions import (
    FormulaRegression,
    LinearModel,
)
from confsens.solvers.basis import OrthonormalBasis
from confsens.solvers.logistic import fit_finite_logits

# A block of the batch stays in the CPU cache, but each one reads the whole design.
_BLOCK_ENTRIES, _MIN_BLOCK_MEMBERS = 50_000, 8
_UNIT_RANGE = np.zeros((1, 1)), np.ones((1, 1))


@dataclass(frozen=True, eq=False)
class CurveRegression(FormulaRegression):
    """The fit of a (batch, rows) or a (batch, horizons, rows) target in [0, 1]."""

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
        fit = self.get_linear_model(action).fit
        values = np.empty((len(fit.slopes), design.n_rows))
        for members in _split_batch(values):
            fit.take_members(members).predict(design).clip(0, 1, out=values[members])
        return values.reshape(*self.target.shape[:-1], design.n_rows)

    def _fit_formula(self, action: int) -> LinearModel:
        basis = self.get_extended_basis(action)
        target = self.target.reshape(-1, self.target.shape[-1])
        blocks = (take_rows(target[part], basis.rows) for part in _split_batch(target))
        moments = [basis.compute_moments(block * basis.weights) for block in blocks]
        return LinearModel(basis.build_fit(np.vstack(moments)), _UNIT_RANGE)


def _split_batch(values: FloatArray) -> list[slice]:
    size = max(_BLOCK_ENTRIES // (values.shape[1] or 1), _MIN_BLOCK_MEMBERS)
    return make_chunks(len(values), size)


def _extend_regressors(fold: FoldContext, step: int, action: int | None) -> Regressors:
    """Append the fitted risks of the event at `step`, and at that or any later step.

    They are fitted to the rows that took `action`, or to all rows if it is None.
    """
    data, follow_up = fold.fits.steps[step], fold.fits.data.follow_up
    regressors = data.regressors
    if not regressors.design.n_columns:  # the groups' means are saturated
        return regressors
    assert follow_up is not None
    stage = max((s for s in data.censoring if not s.follows_outcome), default=None)

    def fit_risks() -> LinearModel | None:
        basis = fold.get_basis(step, regressors.design, action, stage)
        has_event = follow_up.is_event[data.rows][basis.rows]
        is_last = follow_up.ranks[data.rows][basis.rows] == step
        return _fit_indicators(basis, 1.0 * np.array([has_event & is_last, has_event]))

    model = fold.fits.store.get_or_compute(
        compute_digest("risks", fold.digest, step, data, follow_up, action),
        fit_risks,
        ENTRY_BYTES + 32 * (regressors.design.n_columns + regressors.design.n_groups),
    )
    if model is None:
        return regressors

    def extend_design(design: Design) -> Design:
        columns = np.vstack([design.dense, model.predict(design, None)])
        return Design(columns, design.group_codes, design.n_groups)

    by_action = regressors.counterfactual_designs
    return Regressors(
        extend_design(regressors.design),
        {a: extend_design(design) for a, design in by_action.items()},
    )


def _fit_indicators(
    basis: OrthonormalBasis, indicators: FloatArray
) -> LinearModel | None:
    """Return the logistic fits of the rows that vary, relative to their means."""
    indicators = indicators[np.ptp(indicators, axis=1) > 0]
    if not len(indicators):
        return None
    means = (indicators @ basis.weights)[:, None]
    # One pseudo-event for each coefficient, spread evenly, keeps a fit finite. Counting
    # in units of the smallest weight makes weights equal to repeated rows.
    counts = np.minimum(means, 1 - means) / basis.weights.min()
    proportions = indicators + (means - indicators) * basis.size / (basis.size + counts)
    fit = basis.build_fit(fit_finite_logits(basis, proportions))
    return LinearModel(fit, (0 * means, 1 / means), is_logistic=True)

"""Outcome regressions at one step of one fold."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import permutations

import numpy as np

from confsens.arrays import FloatArray, IntArray, RowIndex, take_rows
from confsens.data.episodes import Regressors, Stage
from confsens.data.outcome import Outcome
from confsens.data.step_policy import Probability
from confsens.errors import ConfsensError
from confsens.formula.design import Design
from confsens.nuisance import linear_models, sklearn_models
from confsens.nuisance.folds import Cache, FoldContext, RowSelection
from confsens.solvers.basis import OrthonormalBasis
from confsens.solvers.linear_fit import LinearFit
from confsens.solvers.orthonormalize import build_basis

_MIN_ROWS_PER_COEFFICIENT = 5

type Predictor = Callable[[Design], FloatArray]


@dataclass(frozen=True, eq=False)
class OutcomeRegression:
    """The regression of a (batch, rows) `target` at `step`, fitted lazily by action.

    `target_key` identifies a target that does not depend on Γ. The fits of such a
    target are cached in `fold`, and reused by later passes. `use_hinges` adds hinge
    terms and the outcome's modifiers to a least-squares formula. With `stage`, it is
    fitted on the rows that pass that censoring. `is_shared` fits all actions together.
    """

    fold: FoldContext
    step: int
    outcome: Outcome
    target: FloatArray
    target_key: Hashable | None = None
    stage: Stage | None = None
    use_hinges: bool = False
    is_shared: bool = False
    _local_cache: Cache = field(default_factory=Cache, init=False)

    @property
    def regressors(self) -> Regressors:
        return self.fold.fits.steps[self.step].regressors

    @property
    def uses_estimator(self) -> bool:
        return self.regressors.estimator is not None and not self.outcome.is_auxiliary

    def is_linear_in(self, design: Design, action: int) -> bool:
        """Return whether the predictions for `action` lie in the span of `design`.

        The span includes the hinge terms and modifiers, where those are used.
        """
        return (
            design is self.regressors.get_design(action)
            and not (self.uses_estimator or self.outcome.is_binomial)
            and self.outcome.extra_regressors is None
        )

    def predict(self, action: int, rows: RowSelection) -> FloatArray:
        """Return a new (batch, rows) array of predictions under `action`."""
        if not self.uses_estimator:
            extra = self._extra_regressors
            design = rows.get_design(self.regressors.get_design(action))
            return self.get_linear_model(action).predict(
                design, None if extra is None else take_rows(extra, rows.index)
            )
        values = self._predict_estimator(action, rows.index)
        return self.recalibrate_predictions(action, rows.index, values)

    def recalibrate_predictions(
        self, action: int, rows: RowIndex, values: FloatArray
    ) -> FloatArray:
        """Add the fit of an estimator's residuals on the `level_terms`, if any."""
        if (terms := self.regressors.level_terms) is None or not self.uses_estimator:
            return values
        fit = self._get_cached(
            ("residual fit", action), partial(self._fit_residuals, action, terms)
        )
        values = values + fit.predict(Design(take_rows(terms, rows)))
        return values.clip(*self.value_range) if self.outcome.is_binomial else values

    def _fit_residuals(self, action: int, terms: FloatArray) -> LinearFit:
        fits = self.fold.fits
        rows = self.fold.get_training_rows(self.step, action, self.stage)
        weights = fits.weights[fits.steps[self.step].rows]
        basis = build_basis(Design(terms), rows, weights)
        residuals = take_rows(self.target, rows) - self._predict_estimator(action, rows)
        return basis.build_fit(basis.fit_least_squares(residuals))

    def _predict_estimator(self, action: int, rows: RowIndex) -> FloatArray:
        # Prediction can cost as much as fitting, as with nearest neighbours.
        predictions, is_known = self._get_cached(
            ("predictions", action),
            lambda: (np.empty(self.target.shape), np.zeros(self.target.shape[1], bool)),
        )
        index = np.arange(len(is_known))[rows]
        if len(unknown := index[~is_known[index]]):
            assert self.regressors.features is not None
            features = self.regressors.features.get_design(action).take_rows(unknown)
            predictions[:, unknown] = self._get_estimator(action)(features)
            is_known[unknown] = True
        return predictions.take(index, axis=1)

    def list_unfitted_rows(self, actions: Iterable[int]) -> dict[int, IntArray]:
        """Return the training rows of the `actions` that still need a plain fit."""
        if (
            self.uses_estimator
            or len(self.target) > 1
            or self._get_fitted_action(0) is None
            or self._extra_regressors is not None
            or self.regressors.design.group_codes is not None
        ):
            return {}
        return {
            action: self.fold.get_training_rows(self.step, action, self.stage)
            for action in actions
            if ("fit", action) not in self._cache
        }

    def store_fit(
        self, action: int, model: linear_models.LinearModel, row_count: int, size: int
    ) -> None:
        """Cache a `model` of `size` coefficients that was fitted in a batch."""
        self._cache["fit", action] = self._limit_range(model, row_count, size)

    def replace_target(self, copy: FloatArray) -> OutcomeRegression:
        """Return the regression of a `copy` of the target, with the same fits."""
        regression = replace(self, target=copy)
        regression._local_cache.update(self._local_cache)
        return regression

    def predict_where(
        self, action: int, rows: RowSelection, probability: Probability
    ) -> FloatArray:
        """Return `predict`. An estimator gives 0 where `probability` is 0."""
        if not self.uses_estimator or np.all(probability):
            return self.predict(action, rows)
        values = np.zeros((len(self.target), len(rows.actions)))
        if len(needed := np.flatnonzero(probability)):
            index = np.arange(self.target.shape[1])[rows.index][needed]
            values[:, needed] = self.predict(
                action, RowSelection(index, rows.actions[needed])
            )
        return values

    def get_predictor(self, action: int) -> Predictor:
        """Return the fit, without its training data or any extra regressors."""
        if self.uses_estimator:
            return self._get_estimator(action)
        return partial(self.get_linear_model(action).predict, extra=None)

    def predict_out_of_sample(self, action: int) -> FloatArray:
        """Predict on all rows; on training rows, from a fit to their other half."""

        def cross_predict() -> FloatArray:
            step = self.fold.fits.steps[self.step]
            values = self.predict(action, self.fold.get_all_rows(self.step))
            for used, other in permutations(self.fold.halves):
                assert other.is_training is not None
                if len(rows := np.flatnonzero(other.is_training[step.rows])):
                    refit = replace(self, fold=used)
                    selection = RowSelection(rows, step.actions[rows])
                    values[:, rows] = refit.predict(action, selection)
            return values

        return self._get_cached(("out of sample", action), cross_predict)

    def backpropagate_adjoints(
        self,
        adjoints: Mapping[int, FloatArray],
        rows: Mapping[int, IntArray] | None = None,
    ) -> tuple[FloatArray, FloatArray]:
        """Return the derivative in the target, and leverage-corrected residuals.

        `adjoints` holds the (batch, rows) derivatives in each action's predictions:
        on all rows, or on the action's `rows`.
        """
        regressors, extra = self.regressors, self._extra_regressors
        by_fit: dict[int | None, list[int]] = {}
        for action in adjoints:
            by_fit.setdefault(self._get_fitted_action(action), []).append(action)
        target_adjoint = np.zeros(
            (len(next(iter(adjoints.values()))), self.target.shape[1])
        )
        residuals = np.zeros(self.target.shape[1])
        for actions in by_fit.values():
            model, basis = (
                self.get_linear_model(actions[0]),
                self.get_extended_basis(actions[0]),
            )
            moments: FloatArray = np.zeros((len(target_adjoint), basis.size))
            for action in actions:
                design = regressors.get_design(action)
                design = design if rows is None else design.take_rows(rows[action])
                weights = adjoints[action] * model.compute_link_slopes(design)
                moments += basis.compute_design_moments(
                    design, model.build_regressors(design, extra), weights
                )
            target = self.target[:1, basis.rows]
            if model.value_range is None:
                fitted = basis.compute_fitted(basis.fit_least_squares(target))
            else:
                training = regressors.design.take_rows(basis.rows)
                fitted = model.predict(
                    training, None if extra is None else take_rows(extra, basis.rows)
                )
            if model.is_logistic:
                curvature = basis.weights * model.compute_link_slopes(training)
                moments = basis.compute_gram(curvature[None]).solve_system(moments)
            target_adjoint[:, basis.rows] += basis.weights * basis.compute_fitted(
                moments
            )
            raw = target[0] - fitted[0]
            residuals[basis.rows] = _correct_for_leverage(raw, basis, self.target[0])
        return target_adjoint, residuals

    @property
    def has_hinges(self) -> bool:
        outcome = self.outcome
        return self.use_hinges and not (
            outcome.is_binomial or outcome.is_auxiliary or self.uses_estimator
        )

    @property
    def _extra_regressors(self) -> FloatArray | None:
        if self.has_hinges:
            return self.outcome.get_modifiers(self.step)
        by_step = self.outcome.extra_regressors
        return None if by_step is None else by_step[self.step]

    def _get_fitted_action(self, action: int) -> int | None:
        """Return None if one fit serves all actions."""
        is_shared = self.is_shared or self.regressors.counterfactual_designs
        return None if is_shared else action

    def get_basis(self, action: int) -> OrthonormalBasis:
        fitted_action = self._get_fitted_action(action)
        return self.fold.get_basis(
            self.step, self.regressors.design, fitted_action, self.stage
        )

    def get_extended_basis(self, action: int) -> OrthonormalBasis:
        """Return the formula's basis with its extra regressors and hinges."""
        if self.outcome.is_binomial:
            return self.get_basis(action)
        return self._extend_basis(action)[1]

    def _extend_basis(
        self, action: int
    ) -> tuple[linear_models.HingeIndex | None, OrthonormalBasis]:
        def build_extended_basis() -> tuple[
            linear_models.HingeIndex | None, OrthonormalBasis
        ]:
            basis = self.get_basis(action)
            target = take_rows(self.target[:1], basis.rows)
            return linear_models.extend_basis(
                basis, target, self._extra_regressors, self.hinge_scale
            )

        key = ("extended", self._get_fitted_action(action))
        return self._local_cache.get_or_compute(key, build_extended_basis)

    def get_linear_model(self, action: int) -> linear_models.LinearModel:
        key = self._get_fitted_action(action)
        return self._get_cached(("fit", key), partial(self._fit_formula, action))

    def _get_estimator(self, action: int) -> Predictor:
        key = self._get_fitted_action(action)
        return self._get_cached(("fit", key), partial(self._fit_estimator, key))

    def _get_cached[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        return self._cache.get_or_compute(key, compute)

    @cached_property
    def _cache(self) -> Cache:
        if self.target_key is None:
            return self._local_cache
        key = (self.step, self.stage, self.has_hinges, self.target_key)
        return self.fold.get_outcome_cache(self.outcome).get_or_compute(key, Cache)

    @property
    def value_range(self) -> linear_models.Range:
        returns = self.outcome.get_return_to_go(self.step)
        if self.outcome.is_binomial and not self.outcome.is_binary:
            return np.minimum(returns.minimum, 0), np.maximum(returns.maximum, 1)
        return returns.minimum, returns.maximum

    @property
    def hinge_scale(self) -> float | None:
        scale = self.outcome.get_return_to_go(self.step).scale
        return scale.item() if self.has_hinges else None

    def _fit_formula(self, action: int) -> linear_models.LinearModel:
        basis = self.get_basis(action)
        target = take_rows(self.target, basis.rows)
        if self.outcome.is_binomial:
            return linear_models.fit_binomial(basis, target, self.value_range)
        index, extended = self._extend_basis(action)
        fit = extended.build_fit(extended.fit_least_squares(target))
        model = linear_models.LinearModel(fit, index=index)
        return self._limit_range(
            model, len(basis.rows), basis.size * bool(basis.n_dense)
        )

    def _limit_range(
        self, model: linear_models.LinearModel, row_count: int, size: int
    ) -> linear_models.LinearModel:
        has_few_rows = row_count < _MIN_ROWS_PER_COEFFICIENT * size
        # A nearly aliased extra regressor extrapolates as far as a fit on few rows.
        is_unstable = self.fold.is_training is not None and has_few_rows
        if is_unstable or self.outcome.extra_regressors is not None:
            return replace(model, value_range=self.value_range)
        return model

    def _fit_estimator(self, action: int | None) -> Predictor:
        fits, estimator = self.fold.fits, self.regressors.estimator
        assert self.regressors.features is not None
        rows = self.fold.get_training_rows(self.step, action, self.stage)
        target, returns = (
            take_rows(self.target, rows),
            self.outcome.get_return_to_go(self.step),
        )
        offset: FloatArray | float = 0.0
        scale: FloatArray | float = 1.0
        if sklearn_models.is_probabilistic_classifier(estimator):
            if not self.outcome.is_binomial:
                raise ConfsensError(
                    f"{type(estimator).__name__} is a classifier, but the returns are "
                    "not 0 or 1. Use a regressor for the outcome."
                )
            offset, scale = returns.minimum, returns.maximum - returns.minimum
            target = linear_models.scale_to_unit_interval(
                target, (returns.minimum, returns.maximum)
            )
        design = self.regressors.features.design.take_rows(rows)
        weights = fits.weights[fits.steps[self.step].rows][rows]
        models = [
            sklearn_models.fit_mean_model(estimator, design, values, weights, fits.seed)
            for values in target
        ]
        return lambda new: offset + scale * np.vstack([model(new) for model in models])


def _correct_for_leverage(
    residuals: FloatArray, basis: OrthonormalBasis, target: FloatArray
) -> FloatArray:
    """Return HC2 residuals. A row that is fitted exactly gets a typical one."""
    remaining = 1 - basis.compute_leverages()
    is_exact = remaining < 1e-6
    corrected = residuals / np.sqrt(np.where(is_exact, 1.0, remaining))
    if is_exact.any():
        typical = target.std() if is_exact.all() else corrected[~is_exact].std()
        corrected[is_exact] = typical * (-1.0) ** np.arange(is_exact.sum())
    return corrected

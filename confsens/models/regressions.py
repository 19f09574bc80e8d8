"""Outcome regressions at one step of one fold.

Many small outcome models, fitted as one batch to save the fixed costs.

A member of the batch is one action in one fold, and its basis has only an intercept.
Its rows of the design, padded with rows of weight 0, are its appended regressors.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import permutations

import numpy as np
import scipy

from confsens.arrays import (
    FloatArray,
    IntArray,
    RowIndex,
    make_chunks,
    stack_batches,
    take_rows,
)
from confsens.data.episodes import Probability, Regressors, Stage
from confsens.data.outcome import Outcome
from confsens.errors import ConfsensError
from confsens.formula.design import Design
from confsens.models import sklearn_models
from confsens.models.folds import Cache, FoldContext, RowSelection
from confsens.solvers.basis import LinearFit, OrthonormalBasis, build_basis
from confsens.solvers.logistic import fit_binary_logits

MAX_KNOTS = 4
_ROWS_PER_KNOT = 10
_MAX_QUANTILE_ROWS = 20_000


def find_knots(
    index: FloatArray, basis: OrthonormalBasis, sizes: IntArray | None = None
) -> FloatArray:
    """Return (batch, knots) weighted quantiles of `index`, given on the basis's rows.

    They are the quintiles, or fewer if the basis leaves few residual rows. If members
    have `sizes` and weights of their own, those with fewer knots get infinite ones.
    """
    weights = np.broadcast_to(basis.weights, index.shape)
    # Counting in units of the smallest weight makes weights equal to repeated rows.
    smallest = weights.min(axis=1, where=weights > 0, initial=1)
    residual_rows = (
        1 / np.maximum(smallest, 1e-9) + 1e-6 - (basis.size if sizes is None else sizes)
    )
    counts = np.clip(residual_rows // _ROWS_PER_KNOT, 0, MAX_KNOTS)[:, None]
    ranks, members = np.arange(1, counts.max() + 1), np.arange(len(index))[:, None]
    stride = len(basis.rows) // _MAX_QUANTILE_ROWS + 1
    index, weights = index[:, ::stride], weights[:, ::stride]
    order = np.argsort(index, axis=1)
    cumulative = np.cumsum(weights[members, order], axis=1)
    # Offsets make the members one increasing sequence. The mean of both one-sided
    # quantiles is symmetric under negation.
    levels = np.minimum(ranks, counts) / (counts + 1) + np.array([[[-1e-9]], [[1e-9]]])
    positions = np.searchsorted(
        (cumulative / cumulative[:, -1:] + 2 * members).ravel(), levels + 2 * members
    )
    knots = index[members, order.ravel()[positions]].mean(axis=0)
    return np.where(ranks <= counts, knots, np.inf)


def evaluate_hinges(index: FloatArray, knots: FloatArray) -> FloatArray:
    """Return the (batch, knots, rows) terms max(index, knot): hinges plus constants."""
    return np.maximum(index[:, None], knots[:, :, None])


def stack_regressors(*parts: FloatArray | None) -> FloatArray | None:
    """Concatenate (batch or 1, regressors, rows) arrays. Return None if empty."""
    present = [part for part in parts if part is not None and part.shape[1]]
    return stack_batches(present) if present else None


# A separated group is fitted at this probability, which keeps its log odds finite.
MIN_FITTED_PROBABILITY = 1e-4

type Range = tuple[FloatArray, FloatArray]


@dataclass(frozen=True, eq=False)
class HingeIndex:
    """A standardised least-squares fit, and the knots of its hinge terms."""

    fit: LinearFit
    knots: FloatArray

    def build_regressors(
        self, design: Design, extra: FloatArray | None
    ) -> FloatArray | None:
        """Return `extra` and the hinges, as the regressors to append to `design`."""
        return stack_regressors(
            extra, evaluate_hinges(self.fit.predict(design, extra), self.knots)
        )


@dataclass(frozen=True, eq=False)
class LinearModel:
    """A fitted model. It holds no training rows.

    Predictions are clipped to `value_range`, or with `is_logistic` scaled to it.
    """

    fit: LinearFit
    value_range: Range | None = None
    is_logistic: bool = False
    index: HingeIndex | None = None

    def build_regressors(
        self, design: Design, extra: FloatArray | None
    ) -> FloatArray | None:
        return (
            extra if self.index is None else self.index.build_regressors(design, extra)
        )

    def predict(self, design: Design, extra: FloatArray | None) -> FloatArray:
        values = self.fit.predict(design, self.build_regressors(design, extra))
        if self.value_range is None:
            return values
        minimum, maximum = self.value_range
        if self.is_logistic:
            return minimum + (maximum - minimum) * scipy.special.expit(values)
        return values.clip(minimum, maximum)

    def compute_link_slopes(self, design: Design) -> FloatArray | float:
        """Return the mean's derivative in the predictor, in units of the range."""
        if not self.is_logistic:
            return 1.0
        means = scipy.special.expit(self.fit.predict(design)[0])
        return np.maximum(means * (1 - means), 1e-12)


def extend_basis(
    basis: OrthonormalBasis,
    target: FloatArray,
    extra: FloatArray | None,
    hinge_scale: float | None,
) -> tuple[HingeIndex | None, OrthonormalBasis]:
    """Append `extra`, which covers all rows, and the hinges of a fit to `target`.

    `target` is on the training rows, and `hinge_scale` is the scale of its first row.
    There are no hinges without that, or if the groups alone determine the fit.
    """
    training = None if extra is None else take_rows(extra, basis.rows)
    extended = basis if training is None else basis.append_regressors(training)
    if hinge_scale is None or not extended.n_dense:
        return None, extended
    coefficients = extended.fit_least_squares(
        (target[:1] - target[0] @ basis.weights) / hinge_scale
    )
    fitted = extended.compute_fitted(coefficients)
    index = HingeIndex(extended.build_fit(coefficients), find_knots(fitted, extended))
    regressors = stack_regressors(training, evaluate_hinges(fitted, index.knots))
    return index, basis if regressors is None else basis.append_regressors(regressors)


def fit_binomial(
    basis: OrthonormalBasis, target: FloatArray, value_range: Range
) -> LinearModel:
    proportions = scale_to_unit_interval(target, value_range)
    fit = basis.build_fit(_fit_log_odds(basis, proportions))
    return LinearModel(fit, value_range, is_logistic=True)


def scale_to_unit_interval(values: FloatArray, value_range: Range) -> FloatArray:
    minimum, maximum = value_range
    width = np.where(maximum > minimum, maximum - minimum, 1)
    return np.clip((values - minimum) / width, 0, 1)


def _fit_log_odds(basis: OrthonormalBasis, proportions: FloatArray) -> FloatArray:
    """Return logistic coefficients that stay finite under separation."""
    limits = (MIN_FITTED_PROBABILITY, 1 - MIN_FITTED_PROBABILITY)
    if not basis.n_dense:
        means = basis.fit_least_squares(proportions) / basis.group_norms
        is_separated = np.minimum(means, 1 - means) < 1e-12
        means = np.where(is_separated, np.clip(means, *limits), means)
        return scipy.special.logit(means) * basis.group_norms
    fit = fit_binary_logits(basis, proportions)
    if fit.separation_mask is None:
        return fit.coefficients
    # A constant is fitted as it is, whatever the other members of the batch are.
    is_separated = (
        fit.separation_mask.any(axis=0) & (np.ptp(proportions, axis=1) > 0)[:, None]
    )
    shrunk = np.where(is_separated, np.clip(proportions, *limits), proportions)
    return fit_binary_logits(basis, shrunk).coefficients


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
        self, action: int, model: LinearModel, row_count: int, size: int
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

    def _extend_basis(self, action: int) -> tuple[HingeIndex | None, OrthonormalBasis]:
        def build_extended_basis() -> tuple[HingeIndex | None, OrthonormalBasis]:
            basis = self.get_basis(action)
            target = take_rows(self.target[:1], basis.rows)
            return extend_basis(basis, target, self._extra_regressors, self.hinge_scale)

        key = ("extended", self._get_fitted_action(action))
        return self._local_cache.get_or_compute(key, build_extended_basis)

    def get_linear_model(self, action: int) -> LinearModel:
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
    def value_range(self) -> Range:
        returns = self.outcome.get_return_to_go(self.step)
        if self.outcome.is_binomial and not self.outcome.is_binary:
            return np.minimum(returns.minimum, 0), np.maximum(returns.maximum, 1)
        return returns.minimum, returns.maximum

    @property
    def hinge_scale(self) -> float | None:
        scale = self.outcome.get_return_to_go(self.step).scale
        return scale.item() if self.has_hinges else None

    def _fit_formula(self, action: int) -> LinearModel:
        basis = self.get_basis(action)
        target = take_rows(self.target, basis.rows)
        if self.outcome.is_binomial:
            return fit_binomial(basis, target, self.value_range)
        index, extended = self._extend_basis(action)
        fit = extended.build_fit(extended.fit_least_squares(target))
        model = LinearModel(fit, index=index)
        return self._limit_range(
            model, len(basis.rows), basis.size * bool(basis.n_dense)
        )

    def _limit_range(
        self, model: LinearModel, row_count: int, size: int
    ) -> LinearModel:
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
            target = scale_to_unit_interval(target, (returns.minimum, returns.maximum))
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


MIN_MEMBERS = 4
_MAX_MEMBER_ENTRIES = 20_000  # of one design; above it, the fixed costs are small
_MAX_BATCH_ROWS = 16_000  # fits the CPU cache


def fit_together(
    regressions: Sequence[OutcomeRegression], actions: Collection[int]
) -> None:
    """Cache the fits of `actions` in the folds of one step, where that is faster."""
    first = regressions[0]
    design, fits = first.regressors.design, first.fold.fits
    members = [
        (regression, action, rows)
        for regression in regressions
        for action, rows in regression.list_unfitted_rows(actions).items()
        if 0 < len(rows) * design.n_columns <= _MAX_MEMBER_ENTRIES
    ]
    if len(members) < MIN_MEMBERS:
        return
    weights = fits.weights[fits.steps[first.step].rows]
    members.sort(key=lambda member: len(member[2]))  # which keeps the padding short
    size = max(_MAX_BATCH_ROWS // len(members[-1][2]), MIN_MEMBERS)
    for part in (members[chunk] for chunk in make_chunks(len(members), size)):
        batch = _Batch.from_rows(design, [rows for *_, rows in part], weights)
        targets = np.array(
            [
                each.target[0, rows]
                for (each, *_), rows in zip(part, batch.rows, strict=True)
            ]
        )
        if first.outcome.is_binomial:
            models = batch.fit_binomial(targets, first.value_range)
        else:
            models = batch.fit_least_squares(targets, first.hinge_scale)
        for (regression, action, rows), model, rank in zip(
            part, models, batch.sizes.tolist(), strict=True
        ):
            if rank > 1:  # a lone intercept has a closed form of its own
                regression.store_fit(action, model, len(rows), rank)


@dataclass(frozen=True, eq=False)
class _Batch:
    """`rows` are (members, padded rows), and so are the targets of its fits."""

    rows: IntArray
    intercepts: OrthonormalBasis
    basis: OrthonormalBasis

    @classmethod
    def from_rows(
        cls, design: Design, by_member: Sequence[IntArray], weights: FloatArray
    ) -> _Batch:
        counts = np.array([[len(rows)] for rows in by_member])
        positions = np.arange(counts.max())
        starts = np.cumsum(counts)[:, None] - counts
        rows = np.concatenate(by_member)[starts + np.minimum(positions, counts - 1)]
        shares = weights[rows] * (positions < counts)
        empty = build_basis(
            Design(design.dense[:0]), positions, np.ones(len(positions))
        )
        intercepts = replace(empty, weights=shares / shares.sum(axis=1, keepdims=True))
        columns = design.dense.take(rows, axis=1).transpose(1, 0, 2)
        return cls(rows, intercepts, intercepts.append_regressors(columns))

    @property
    def sizes(self) -> IntArray:
        """Each member's rank, with the intercept."""
        assert self.basis.extra is not None
        return 1 + self.basis.extra.whitener.any(axis=2).sum(axis=1)

    def fit_binomial(
        self, targets: FloatArray, value_range: Range
    ) -> list[LinearModel]:
        model = fit_binomial(self.basis, targets, value_range)
        return [replace(model, fit=fit) for fit in _split_fit(model.fit)]

    def fit_least_squares(
        self, targets: FloatArray, hinge_scale: float | None
    ) -> list[LinearModel]:
        """Return the models that `extend_basis` gives, one member at a time."""
        basis = self.basis
        coefficients = basis.fit_least_squares(targets)
        if hinge_scale is None:
            return list(map(LinearModel, _split_fit(basis.build_fit(coefficients))))
        index = coefficients / hinge_scale
        index[:, 0] = 0
        fitted = basis.compute_fitted(index)
        knots = find_knots(fitted, basis, self.sizes)
        indices = _split_fit(basis.build_fit(index))
        if not knots.size:
            knots = np.full((len(knots), 1), np.inf)
        # The hinges are fitted as residuals, so that an aliased one gets a slope of 0.
        assert basis.extra is not None
        hinges = evaluate_hinges(fitted, np.minimum(knots, fitted.max()))
        columns = basis.extra.columns
        loadings = (hinges * basis.weights[:, None]) @ columns.mT
        hinges -= loadings @ columns
        residual = self.intercepts.append_regressors(
            hinges, np.vecdot(loadings, loadings)
        )
        added = residual.build_fit(residual.fit_least_squares(targets))
        slopes, centers = added.extra_slopes, added.extra_center
        assert slopes is not None and centers is not None
        coefficients[:, 1:] -= (slopes @ loadings)[:, 0]
        fits = _split_fit(basis.build_fit(coefficients))
        return [
            LinearModel(
                replace(
                    fits[i],
                    extra_slopes=slopes[i, None, :, :count],
                    extra_center=centers[i, None, :count],
                )
                if count
                else fits[i],
                index=HingeIndex(indices[i], knots[i, None, :count]),
            )
            for i, count in enumerate(np.isfinite(knots).sum(axis=1).tolist())
        ]


def _split_fit(fit: LinearFit) -> list[LinearFit]:
    """Return each member's fit, with its appended regressors as the design."""
    assert fit.extra_slopes is not None and fit.extra_center is not None
    intercepts = fit.intercepts[:, None] - fit.extra_slopes @ fit.extra_center
    return [
        LinearFit(fit.groups, intercept, intercept, slopes)
        for intercept, slopes in zip(intercepts, fit.extra_slopes, strict=True)
    ]

"""The regression of an outcome at one step of one fold, by formula or by estimator.

`OutcomeRegression` is the interface that the backward pass reads. Fits are lazy, and
are shared between analyses through `NuisanceFits.store`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property, partial
from itertools import batched, permutations

import numpy as np
import scipy

from confsens.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    RowIndex,
    split_rows,
    stack_batches,
    take_rows,
)
from confsens.cache import ENTRY_BYTES, Cache, compute_digest
from confsens.data.episodes import Outcome, Probability, Stage
from confsens.data.regressors import Regressors
from confsens.errors import ConfsensError
from confsens.formula.design import Design
from confsens.models import sklearn_models
from confsens.models.folds import MAX_HINGES, FoldContext, RowSelection
from confsens.solvers.basis import LinearFit, OrthonormalBasis, build_basis
from confsens.solvers.logistic import fit_binary_logits

# A hinge term needs this many rows beyond those of the formula's coefficients.
_ROWS_PER_KNOT = 10
# The knots are quantiles of a subsample of at most this size.
_MAX_QUANTILE_ROWS = 20_000
# A separated group is fitted at this probability, which keeps its log odds finite.
MIN_FITTED_PROBABILITY = 1e-4
# A fit on fewer rows extrapolates erratically, so its predictions are clipped.
_MIN_ROWS_PER_COEFFICIENT = 5
# A row of higher leverage is nearly alone in its level, so few others predict it.
_MAX_HELD_OUT_LEVERAGE = 0.5
# Small fits are batched if there are this many, each with at most so many entries.
MIN_MEMBERS = 4
_MAX_MEMBER_ENTRIES = 20_000
_MAX_BATCH_ROWS = 16_000  # fits the CPU cache

type Range = tuple[FloatArray, FloatArray]
type Predictor = Callable[[Design], FloatArray]


@dataclass(frozen=True, eq=False)
class OutcomeRegression(ABC):
    """The regression of a (batch, rows) `target` at `step`, fitted lazily by action.

    With `stage`, it is fitted on the rows that pass that censoring. `use_hinges` adds
    hinge terms and the outcome's modifiers to a least-squares formula.
    """

    fold: FoldContext
    step: int
    outcome: Outcome
    target: FloatArray
    _: KW_ONLY
    stage: Stage | None = None
    use_hinges: bool = False
    _fits: Cache = field(default_factory=Cache, init=False)

    @abstractmethod
    def predict(self, action: int, rows: RowSelection) -> FloatArray:
        """Return a new (batch, rows) array of predictions under `action`."""

    @property
    def regressors(self) -> Regressors:
        return self.fold.fits.steps[self.step].regressors

    @property
    def uses_estimator(self) -> bool:
        return uses_estimator(self.regressors, self.outcome)

    @property
    def is_costly(self) -> bool:
        """Whether selecting the rows that need a prediction saves time."""
        return self.uses_estimator

    @property
    def value_range(self) -> Range:
        returns = self.outcome.get_return_to_go(self.step)
        if self.outcome.is_binomial and not self.outcome.is_binary:
            return np.minimum(returns.minimum, 0), np.maximum(returns.maximum, 1)
        return returns.minimum, returns.maximum

    def is_linear_in(self, design: Design, action: int) -> bool:
        """Return whether the predictions for `action` lie in the span of `design`.

        The span includes the hinge terms and modifiers, where those are used.
        """
        return False

    def get_basis(self, action: int) -> OrthonormalBasis:
        """Return the formula's basis on the training rows of `action`."""
        fitted_action = self._get_fitted_action(action)
        return self.fold.get_basis(
            self.step, self.regressors.design, fitted_action, self.stage
        )

    def predict_where(
        self, action: int, rows: RowSelection, probability: Probability
    ) -> FloatArray:
        """Return `predict`. A costly model gives 0 where `probability` is 0."""
        if not self.is_costly or np.all(probability):
            return self.predict(action, rows)
        values = np.zeros((len(self.target), len(rows.actions)))
        if len(needed := np.flatnonzero(probability)):
            index = np.arange(self.target.shape[1])[rows.index][needed]
            values[:, needed] = self.predict(
                action, RowSelection(index, rows.actions[needed])
            )
        return values

    def predict_taken(self, actions: Sequence[int], is_used: BoolArray) -> FloatArray:
        """Return the target, with predictions at the action taken on the used rows.

        They are valid only on the rows that took one of `actions`.
        """
        taken, values = self.fold.fits.steps[self.step].actions, self.target.copy()
        for action in actions:
            rows = np.flatnonzero((taken == action) & is_used)
            values[..., rows] = self.predict(action, RowSelection(rows, taken[rows]))
        return values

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

        return self._cache.get_or_compute(("out of sample", action), cross_predict)

    @cached_property
    def digest(self) -> bytes:
        """The digest of everything on which the predictions depend."""
        data = self.fold.fits.steps[self.step]
        inputs = (self.fold.digest, self.step, data, self.outcome, self.target)
        return compute_digest(inputs, self.stage, self._variant)

    @property
    def _variant(self) -> object:
        """The inputs that a subclass adds to `digest`."""
        return None

    @property
    def _is_reusable(self) -> bool:
        """Whether another pass can have this target, which is not so for a bound's."""
        has_bounds = len(self.target) > len(self.outcome.rewards[0])
        return not has_bounds and self.outcome.extra_regressors is None

    @cached_property
    def _cache(self) -> Cache:
        """Per-row results, which the fold keeps for later passes if it can use them."""
        if not self._is_reusable:
            return Cache()
        return self.fold.cache.get_or_compute(self.digest, Cache)

    def _get_fitted_action(self, action: int) -> int | None:
        """Return None if one fit serves all actions."""
        return None if self.regressors.counterfactual_designs else action


def uses_estimator(regressors: Regressors, outcome: Outcome) -> bool:
    """Return whether a scikit-learn estimator models `outcome`."""
    return regressors.estimator is not None and not outcome.is_auxiliary


@dataclass(frozen=True, eq=False)
class EstimatorRegression(OutcomeRegression):
    """A clone of the user's scikit-learn estimator for each row of the target."""

    def predict(self, action: int, rows: RowSelection) -> FloatArray:
        values = self._predict_rows(action, rows.index)
        return self.recalibrate_predictions(action, rows.index, values)

    def get_predictor(self, action: int) -> Predictor:
        """Return the fit, before recalibration. It holds no training data."""
        fitted_action = self._get_fitted_action(action)
        return self._cache.get_or_compute(
            ("fit", fitted_action), partial(self._fit_estimator, fitted_action)
        )

    def recalibrate_predictions(
        self, action: int, rows: RowIndex, values: FloatArray
    ) -> FloatArray:
        """Add the fit of the estimator's residuals on the `level_terms`, if any."""
        if (terms := self.regressors.level_terms) is None:
            return values
        fit = self._cache.get_or_compute(
            ("residual fit", action), partial(self._fit_residuals, action, terms)
        )
        values = values + fit.predict(Design(take_rows(terms, rows)))
        return values.clip(*self.value_range) if self.outcome.is_binomial else values

    @property
    def _features(self) -> Regressors:
        assert self.regressors.features is not None
        return self.regressors.features

    @property
    def _weights(self) -> FloatArray:
        return self.fold.fits.weights[self.fold.fits.steps[self.step].rows]

    def _predict_rows(self, action: int, rows: RowIndex) -> FloatArray:
        # Prediction can cost as much as fitting, as with nearest neighbours.
        predictions, is_known = self._cache.get_or_compute(
            ("predictions", action),
            lambda: (np.empty(self.target.shape), np.zeros(self.target.shape[1], bool)),
        )
        index = np.arange(len(is_known))[rows]
        if len(unknown := index[~is_known[index]]):
            features = self._features.get_design(action).take_rows(unknown)
            predictions[:, unknown] = self.get_predictor(action)(features)
            is_known[unknown] = True
        return predictions.take(index, axis=1)

    def _fit_residuals(self, action: int, terms: FloatArray) -> LinearFit:
        rows = self.fold.get_training_rows(self.step, action, self.stage)
        basis = build_basis(Design(terms), rows, self._weights)
        residuals = take_rows(self.target, rows) - self._predict_rows(action, rows)
        return basis.build_fit(basis.fit_least_squares(residuals))

    def _fit_estimator(self, action: int | None) -> Predictor:
        from sklearn import get_config

        fits, estimator = self.fold.fits, self.regressors.estimator
        rows = self.fold.get_training_rows(self.step, action, self.stage)
        target = take_rows(self.target, rows)
        offset: FloatArray | float = 0.0
        scale: FloatArray | float = 1.0
        if sklearn_models.is_probabilistic_classifier(estimator):
            if not self.outcome.is_binomial:
                raise ConfsensError(
                    f"{type(estimator).__name__} is a classifier, but the returns are "
                    "not 0 or 1. Use a regressor for the outcome."
                )
            returns = self.outcome.get_return_to_go(self.step)
            offset, scale = returns.minimum, returns.maximum - returns.minimum
            target = scale_to_unit_interval(target, (returns.minimum, returns.maximum))
        design, weights = self._features.design.take_rows(rows), self._weights[rows]
        # Within one store, the step identifies the estimator. The other inputs are
        # hashed as it receives them, so that by= and subgroups= find the same fits.
        inputs = compute_digest(self.step, get_config(), design, weights, fits.seed)
        fit_model = partial(sklearn_models.fit_mean_model, estimator, design)
        models = [
            fits.store.get_or_compute(
                compute_digest(inputs, values),
                partial(fit_model, values, weights, fits.seed),
            )
            for values in target
        ]
        return lambda new: offset + scale * np.vstack([model(new) for model in models])


@dataclass(frozen=True, eq=False)
class FormulaRegression(OutcomeRegression):
    """A linear or logistic fit of the formula. `is_shared` pools all actions."""

    is_shared: bool = False

    def predict(self, action: int, rows: RowSelection) -> FloatArray:
        model, design = (
            self.get_linear_model(action),
            self.regressors.get_design(action),
        )
        # Blocks avoid a copy of the design's rows, and of their hinge terms.
        blocks = [
            model.predict(
                design.take_rows(index), take_rows(self._extra_regressors, index)
            )
            for index in split_rows(rows.index, design.n_rows)
        ]
        return np.hstack(blocks) if blocks[1:] else blocks[0]

    def get_predictor(self, action: int) -> Predictor:
        """Return the fit, without its training data or any extra regressors."""
        return partial(self.get_linear_model(action).predict, extra=None)

    def is_linear_in(self, design: Design, action: int) -> bool:
        return (
            design is self.regressors.get_design(action)
            and not self.outcome.is_binomial
            and self.outcome.extra_regressors is None
        )

    @property
    def has_hinges(self) -> bool:
        outcome = self.outcome
        return self.use_hinges and not (outcome.is_binomial or outcome.is_auxiliary)

    @property
    def hinge_scale(self) -> float | None:
        scale = self.outcome.get_return_to_go(self.step).scale
        return scale.item() if self.has_hinges else None

    def get_linear_model(self, action: int) -> LinearModel:
        key = self._get_fitted_action(action)
        if key not in self._fits:
            fit_model = partial(self._fit_formula, action)
            self._fits[key] = (
                self.fold.fits.store.get_or_compute(
                    (self.digest, key), fit_model, self._model_bytes
                )
                if self._is_reusable
                else fit_model()
            )
        return self._fits[key]

    def get_fitted_regressors(self, action: int) -> Regressors:
        """Return the designs to which the model of `action` applies."""
        return self.regressors

    def get_extended_basis(self, action: int) -> OrthonormalBasis:
        """Return the formula's basis with its extra regressors and hinges."""
        if self.outcome.is_binomial:
            return self.get_basis(action)
        return self._extend_basis(action)[1]

    def backpropagate_adjoints(
        self,
        adjoints: Mapping[int, FloatArray],
        rows: Mapping[int, IntArray] | None = None,
        held_out: FloatArray | None = None,
    ) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return the derivative in the target, HC2 residuals, and the leverages.

        `adjoints` holds the (batch, rows) derivatives in each action's predictions:
        on all rows, or on the action's `rows`. `held_out` is their part, at the action
        taken, that belongs to predictions from a fit without the row itself.
        """
        extra, targets = self._extra_regressors, self.target[0]
        by_fit: dict[int | None, list[int]] = {}
        for action in adjoints:
            by_fit.setdefault(self._get_fitted_action(action), []).append(action)
        residuals, all_leverages = np.zeros(targets.shape), np.zeros(targets.shape[-1])
        target_adjoint = np.zeros(
            (len(next(iter(adjoints.values()))), len(all_leverages))
        )
        for actions in by_fit.values():
            regressors = self.get_fitted_regressors(actions[0])
            model, basis = (
                self.get_linear_model(actions[0]),
                self.get_extended_basis(actions[0]),
            )
            moments: FloatArray = np.zeros((len(target_adjoint), basis.size))
            leverages = basis.compute_leverages()
            for action in actions:
                design = regressors.get_design(action)
                design = design if rows is None else design.take_rows(rows[action])
                weights = adjoints[action] * model.compute_link_slopes(design)
                moments += basis.compute_design_moments(
                    design, model.build_regressors(design, extra), weights
                )
            target = np.atleast_2d(take_rows(targets, basis.rows))
            if model.value_range is None:
                fitted = basis.compute_fitted(basis.fit_least_squares(target))
            else:
                training = regressors.design.take_rows(basis.rows)
                fitted = model.predict(
                    training, None if extra is None else take_rows(extra, basis.rows)
                )
            slopes = model.compute_link_slopes(training) if model.is_logistic else 1.0
            if held_out is not None:
                # Leaving a row out changes its prediction by h/(1 − h) of its residual.
                capped = np.minimum(leverages, _MAX_HELD_OUT_LEVERAGE)
                shifts = take_rows(held_out, basis.rows) * (capped / (1 - capped))
                moments += basis.compute_moments(shifts * slopes)
                target_adjoint[:, basis.rows] -= shifts
            if model.is_logistic:
                # A nearly separated level has almost no curvature, which would make one
                # row's influence unbounded. The floor is that of a quarter of an event.
                curvature = basis.weights * np.maximum(slopes, leverages / 4)
                moments = basis.compute_gram(curvature[None]).solve_system(moments)
            target_adjoint[:, basis.rows] += basis.weights * basis.compute_fitted(
                moments
            )
            all_leverages[basis.rows] = leverages
            residuals[..., basis.rows] = _correct_for_leverage(
                target - fitted[: len(target)], leverages, targets
            )
        return target_adjoint, residuals, all_leverages

    @property
    def _variant(self) -> object:
        return "formula", self.has_hinges, self.is_shared

    @property
    def _extra_regressors(self) -> FloatArray | None:
        if self.has_hinges:
            return self.outcome.get_modifiers(self.step)
        by_step = self.outcome.extra_regressors
        return None if by_step is None else by_step[self.step]

    @property
    def _model_bytes(self) -> int:
        """An upper bound on the arrays of a model and its hinge index."""
        design, modifiers = self.regressors.design, self.outcome.modifiers
        size = design.n_columns + design.n_groups + MAX_HINGES
        return (
            32
            * len(self.target)
            * (size + (0 if modifiers is None else len(modifiers)))
        )

    @property
    def _is_batchable(self) -> bool:
        """Whether each action has a fit of one target on the dense columns alone."""
        return (
            len(self.target) == 1
            and self._get_fitted_action(0) is not None
            and self._extra_regressors is None
            and self.regressors.design.group_codes is None
        )

    def _get_fitted_action(self, action: int) -> int | None:
        return None if self.is_shared else super()._get_fitted_action(action)

    def _extend_basis(self, action: int) -> tuple[HingeIndex | None, OrthonormalBasis]:
        def build_extended_basis() -> tuple[HingeIndex | None, OrthonormalBasis]:
            basis = self.get_basis(action)
            target = take_rows(self.target[:1], basis.rows)
            return extend_basis(basis, target, self._extra_regressors, self.hinge_scale)

        key = ("extended", self._get_fitted_action(action))
        return self._fits.get_or_compute(key, build_extended_basis)

    def _fit_formula(self, action: int) -> LinearModel:
        basis = self.get_basis(action)
        target = take_rows(self.target, basis.rows)
        if self.outcome.is_binomial:
            return fit_binomial(basis, target, self.value_range)
        index, extended = self._extend_basis(action)
        fit = extended.build_fit(extended.fit_least_squares(target))
        size = basis.size if basis.n_dense else 0  # group means cannot extrapolate
        return self._limit_range(LinearModel(fit, index=index), len(basis.rows), size)

    def _limit_range(
        self, model: LinearModel, row_count: int, size: int
    ) -> LinearModel:
        has_few_rows = row_count < _MIN_ROWS_PER_COEFFICIENT * size
        # A nearly aliased extra regressor extrapolates as far as a fit on few rows.
        is_unstable = self.fold.is_training is not None and has_few_rows
        if is_unstable or self.outcome.extra_regressors is not None:
            return replace(model, value_range=self.value_range)
        return model


def _correct_for_leverage(
    residuals: FloatArray, leverages: FloatArray, target: FloatArray
) -> FloatArray:
    """Return HC2 residuals. A row that is fitted exactly gets a typical one."""
    remaining = 1 - leverages
    is_exact = remaining < 1e-6
    corrected = residuals / np.sqrt(np.where(is_exact, 1.0, remaining))
    if is_exact.any():
        known = target if is_exact.all() else corrected[:, ~is_exact]
        signs = (-1.0) ** np.arange(is_exact.sum())
        corrected[:, is_exact] = known.std(axis=-1, keepdims=True) * signs
    return corrected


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
        return values.clip(minimum, maximum, out=values)

    def compute_link_slopes(self, design: Design) -> FloatArray | float:
        """Return the mean's derivative in the predictor, in units of the range."""
        if not self.is_logistic:
            return 1.0
        means = scipy.special.expit(self.fit.predict(design)[0])
        return np.maximum(means * (1 - means), 1e-12)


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
    counts = np.clip(residual_rows // _ROWS_PER_KNOT, 0, MAX_HINGES)[:, None]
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


def fit_in_batches(
    regressions: Sequence[OutcomeRegression], actions: Collection[int]
) -> None:
    """Fit the small formulas of `actions` in the folds of one step, all at once.

    That only saves the fixed costs of fitting each on its first use.
    """
    members = [
        _Member(
            each, action, each.fold.get_training_rows(each.step, action, each.stage)
        )
        for each in regressions
        if isinstance(each, FormulaRegression) and each._is_batchable
        for action in actions
    ]
    members = [member for member in members if member.is_small]
    if len(members) < MIN_MEMBERS:
        return
    members.sort(key=lambda member: len(member.rows))  # which keeps the padding short
    first = members[0].regression
    size = max(_MAX_BATCH_ROWS // len(members[-1].rows), MIN_MEMBERS)
    for batch in batched(members, size, strict=False):
        # Rounding depends on the other members, so only a whole batch is reused.
        models = first.fold.fits.store.get_or_compute(
            tuple((member.regression.digest, member.action) for member in batch),
            partial(_fit_batch, batch),
            len(batch) * (first._model_bytes + ENTRY_BYTES),
        )
        for member, model in zip(batch, models, strict=True):
            if model is not None:
                member.regression._fits[member.action] = model


@dataclass(frozen=True, eq=False)
class _Member:
    """One action in one fold, with its training rows."""

    regression: FormulaRegression
    action: int
    rows: IntArray

    @property
    def is_small(self) -> bool:
        entry_count = len(self.rows) * self.regression.regressors.design.n_columns
        return 0 < entry_count <= _MAX_MEMBER_ENTRIES


def _fit_batch(members: Sequence[_Member]) -> list[LinearModel | None]:
    """Return each member's model; None for an intercept, which has a closed form."""
    first = members[0].regression
    weights = first.fold.fits.weights[first.fold.fits.steps[first.step].rows]
    by_member = [member.rows for member in members]
    batch = _PaddedBases.from_rows(first.regressors.design, by_member, weights)
    pairs = zip(members, batch.rows, strict=True)
    targets = np.array([member.regression.target[0, rows] for member, rows in pairs])
    if first.outcome.is_binomial:
        models = batch.fit_binomial(targets, first.value_range)
    else:
        models = batch.fit_least_squares(targets, first.hinge_scale)
    return [
        member.regression._limit_range(model, len(member.rows), rank)
        if rank > 1
        else None
        for member, model, rank in zip(
            members, models, batch.sizes.tolist(), strict=True
        )
    ]


@dataclass(frozen=True, eq=False)
class _PaddedBases:
    """The bases of a batch, whose `rows` and targets are (members, padded rows).

    A member's basis has only an intercept. Its rows of the design, padded with rows of
    weight 0, are its appended regressors.
    """

    rows: IntArray
    intercepts: OrthonormalBasis
    basis: OrthonormalBasis

    @classmethod
    def from_rows(
        cls, design: Design, by_member: Sequence[IntArray], weights: FloatArray
    ) -> _PaddedBases:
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

"""The adjustment that turns a confounded step's doubly robust update into a bound.

The basis in which one action's worst case is fitted at a confounded step.

Values are standardised, and negated for an upper bound so that every bound is a lower
one. The symbols are those of docs/method.md.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np

from confsens.arrays import FloatArray, take_rows
from confsens.cache import Cache
from confsens.data.episodes import EvaluatedPolicy, Probability, Regressors, Stage
from confsens.data.outcome import ReturnToGo
from confsens.estimators.backward_pass import PassState, StepInputs
from confsens.estimators.cross_fitting import PassRequest
from confsens.estimators.scores import BoundGrid, FitLog, ResidualTrace
from confsens.estimators.weights import get_inverse_propensities
from confsens.formula.design import Design
from confsens.models.fits import NuisanceFits
from confsens.models.folds import RowSelection
from confsens.models.regressions import (
    HingeIndex,
    evaluate_hinges,
    extend_basis,
    find_knots,
    stack_regressors,
)
from confsens.sensitivity.model import Sensitivity
from confsens.solvers.basis import OrthonormalBasis
from confsens.solvers.cvxpy_backend import SolverReport

# Larger than the solvers' error, so that rounding does not decide a tie with κ.
TIE_TOLERANCE = 1e-7


@dataclass(frozen=True, eq=False)
class ConfoundedStep:
    """One confounded step of one fold. `grid.gamma` holds the step's own strength.

    `incoming` is `inputs.incoming` without the row of the point estimate.
    """

    inputs: StepInputs
    grid: BoundGrid
    incoming: PassState
    regressors: Regressors
    penalty: float
    use_hinges: bool
    stage: Stage | None = None

    @property
    def returns(self) -> ReturnToGo:
        return self.inputs.outcome.get_return_to_go(self.inputs.step)

    @cached_property
    def excess_strength(self) -> FloatArray:
        return self.grid.gamma - 1

    @cached_property
    def value_range(self) -> tuple[FloatArray, FloatArray]:
        first = self.standardize_signed(self.returns.minimum)
        second = self.standardize_signed(self.returns.maximum)
        return np.minimum(first, second), np.maximum(first, second)

    def standardize_unsigned(self, values: FloatArray) -> FloatArray:
        return (values - self.returns.center) / self.returns.scale

    def standardize_signed(self, values: FloatArray) -> FloatArray:
        return (values - self.returns.center) * (self.grid.sign / self.returns.scale)

    def clip_to_range(self, values: FloatArray) -> FloatArray:
        minimum, maximum = self.value_range
        clipped = np.maximum(values, minimum)
        return np.minimum(clipped, maximum, out=clipped)

    def get_base_basis(self, action: int) -> OrthonormalBasis:
        design = self.regressors.get_design(action)
        return self.inputs.fold.get_basis(
            self.inputs.step, design, action, self.stage, self.penalty
        )


@dataclass(frozen=True, eq=False)
class ActionModel:
    """One action's basis, extended by the outcome model's fit, its hinges and `by=`."""

    step: ConfoundedStep
    action: int
    basis: OrthonormalBasis
    design: Design
    given: FloatArray | None  # on all rows
    index: HingeIndex | None = None  # adds the hinges of a linear fit to them
    _extras: Cache = field(default_factory=Cache, init=False)

    @property
    def extra(self) -> FloatArray | None:
        """The appended regressors, on all rows."""
        inputs = self.step.inputs
        return self._get_extra(inputs.fold.get_all_rows(inputs.step))

    @cached_property
    def mean_coefficients(self) -> FloatArray:
        """The least-squares fit of the score g, without the bounds' signs."""
        scores = take_rows(self.step.incoming.dr_score, self.basis.rows)
        return self.basis.fit_least_squares(self.step.standardize_unsigned(scores))

    @property
    def ols_coefficients(self) -> FloatArray:
        return self.step.grid.sign * self.mean_coefficients

    @cached_property
    def response(self) -> FloatArray:
        """The returns of the training rows, without the bounds' signs."""
        values = take_rows(self.step.returns.values, self.basis.rows)
        return self.step.standardize_unsigned(values)

    def predict_raw(self, coefficients: FloatArray, rows: RowSelection) -> FloatArray:
        fit = self.basis.build_fit(coefficients)
        return fit.predict(rows.get_design(self.design), self._get_extra(rows))

    def predict_mean(self, rows: RowSelection) -> FloatArray:
        """Return m, signed for each bound."""
        unsigned = self.predict_raw(self.mean_coefficients, rows)
        return self.step.clip_to_range(self.step.grid.sign * unsigned)

    def predict_value(self, coefficients: FloatArray, rows: RowSelection) -> FloatArray:
        return self.step.clip_to_range(self.predict_raw(coefficients, rows))

    def _get_extra(self, rows: RowSelection) -> FloatArray | None:
        def build_extra() -> FloatArray | None:
            given = None if self.given is None else take_rows(self.given, rows.index)
            if self.index is None:
                return given
            return self.index.build_regressors(rows.get_design(self.design), given)

        return self._extras.get_or_compute(rows, build_extra)


def build_shared_model(
    inputs: StepInputs, sensitivity: Sensitivity, action: int
) -> ActionModel:
    """Return one unsigned model for all bounds, on the step's uncensored rows."""
    step = ConfoundedStep(
        inputs,
        BoundGrid(np.ones((1, 1)), np.ones((1, 1))),
        inputs.incoming,
        sensitivity.bases.get(inputs.step, inputs.regression.regressors),
        sensitivity.penalty if inputs.step in sensitivity.bases else 0.0,
        sensitivity.use_hinges,
        Stage.BEFORE_OUTCOME if inputs.censoring else None,
    )
    return build_action_model(step, action)


def build_action_model(step: ConfoundedStep, action: int) -> ActionModel:
    inputs, regression = step.inputs, step.inputs.regression
    design, basis = step.regressors.get_design(action), step.get_base_basis(action)
    modifiers = inputs.outcome.get_modifiers(inputs.step) if step.use_hinges else None
    fitted = hinges = None
    is_linear = regression.is_linear_in(design, action) and not step.penalty
    # The hinges of a fit that all actions share have other knots than this action's.
    has_own_hinges = step.use_hinges and not step.regressors.counterfactual_designs
    if not is_linear or (regression.use_hinges and not has_own_hinges):
        if regression.uses_estimator:
            # In sample, a forest's fit is nearly the outcome, so κ has no residual.
            predicted = regression.predict_out_of_sample(action)
        else:
            predicted = regression.predict(
                action, inputs.fold.get_all_rows(inputs.step)
            )
        fitted = step.standardize_unsigned(predicted[-len(step.grid) :])[:, None]
    if step.use_hinges and is_linear:
        if (
            fitted is None
            and basis is regression.get_basis(action)
            and regression.has_hinges
        ):
            model = regression.get_linear_model(action)
            build = partial(regression.get_extended_basis, action)
            basis = inputs.fold.keep_basis(model, build)
            return ActionModel(step, action, basis, design, modifiers, model.index)
        target = take_rows(inputs.incoming.fitted_value[:1], basis.rows)
        index, extended = extend_basis(
            basis, target, modifiers, step.returns.scale.item()
        )
        if fitted is None:
            return ActionModel(step, action, extended, design, modifiers, index)
        if index is not None:
            modifiers = index.build_regressors(design, modifiers)
    elif step.use_hinges:
        assert fitted is not None
        knots = find_knots(take_rows(fitted[:, 0], basis.rows), basis)
        hinges = evaluate_hinges(fitted[:, 0], knots)
    extra = stack_regressors(fitted, modifiers, hinges)
    if extra is not None:
        basis = basis.append_regressors(take_rows(extra, basis.rows))
    return ActionModel(step, action, basis, design, extra)


_MAX_TRACED_ROWS = 10_000


@dataclass(frozen=True, eq=False)
class WorstCaseFit:
    """One action's worst case. `mean` (m) and `kappa` cover the evaluated rows.

    The rest cover those of them that took the action. `residuals` are their influence
    on κ. `tail_weight` is their weight k where the return is below κ.
    """

    mean: FloatArray
    kappa: FloatArray
    residuals: FloatArray
    tail_weight: FloatArray
    likelihood_ratio: FloatArray | None = None  # for an earlier confounded step


# Maps each fold's step, and the actions, to their fits by fold and then by action.
type WorstCaseFitter = Callable[
    [Sequence[ConfoundedStep], Sequence[int]],
    tuple[list[list[WorstCaseFit]], SolverReport],
]


def find_confounded_actions(
    fits: NuisanceFits, policy: EvaluatedPolicy, step: int
) -> dict[int, Probability]:
    """Return the probabilities of the actions that had an alternative at `step`."""
    has_alternative, actions = fits.has_alternative[step], fits.steps[step].actions
    return {
        action: probability
        for action, probability in policy[step].confounded_probabilities.items()
        if np.any((has_alternative | (actions != action)) & (probability > 0))
    }


@dataclass(frozen=True, eq=False)
class ConfoundingAdjustment:
    """A `StepAdjustment` for the bounds that `request` asks for."""

    sensitivity: Sensitivity
    request: PassRequest
    fit_worst_cases: WorstCaseFitter

    def __call__(
        self, inputs: list[StepInputs], states: list[PassState]
    ) -> list[PassState]:
        t, sensitivity, grid = inputs[0].step, self.sensitivity, self.request.grid
        if t not in sensitivity.powers or not (
            probabilities := find_confounded_actions(
                inputs[0].fold.fits, self.request.policy, t
            )
        ):
            return states
        grid = BoundGrid(sensitivity.compute_strength(grid.gamma, t), grid.sign)
        settings = (
            sensitivity.get_basis(inputs[0].fold.fits, t),
            sensitivity.penalty,
            sensitivity.use_hinges,
        )
        steps = [
            ConfoundedStep(i, grid, self._take_bounds(i.incoming), *settings)
            for i in inputs
        ]
        fits, report = self.fit_worst_cases(steps, list(probabilities))
        states = [
            self._update_state(state, step, probabilities, step_fits)
            for state, step, step_fits in zip(states, steps, fits, strict=True)
        ]
        return [replace(states[0], log=states[0].log + FitLog(report)), *states[1:]]

    def _take_bounds(self, state: PassState) -> PassState:
        """Return a view of `state` without the row of the point estimate."""
        return state.map_arrays(lambda values: values[-len(self.request.grid) :])

    def _update_state(
        self,
        state: PassState,
        step: ConfoundedStep,
        probabilities: Mapping[int, Probability],
        fits: Sequence[WorstCaseFit],
    ) -> PassState:
        n_rows = self.request.grid.n_rows
        state = state.map_arrays(
            lambda values: values if len(values) == n_rows else values.repeat(n_rows, 0)
        )
        bounds, traces = self._take_bounds(state), []
        for (action, probability), fit in zip(probabilities.items(), fits, strict=True):
            odds = _add_worst_case(bounds, step, action, probability, fit)
            if self.request.is_traced and step.inputs.fold.split_index == 0:
                traces.append(_build_trace(step, action, fit, odds))
        return replace(
            state, log=state.log + FitLog(traces=tuple(traces)), is_adjusted=True
        )


def _add_worst_case(
    state: PassState,
    step: ConfoundedStep,
    action: int,
    probability: Probability,
    fit: WorstCaseFit,
) -> FloatArray:
    """Add one action's terms to `state` in place. Return its odds o."""
    fits, t, selection = step.inputs.fold.fits, step.inputs.step, step.inputs.rows
    positions, rows = selection.get_action_rows(action)
    unit = step.grid.sign * step.returns.scale
    shift = fit.kappa - fit.mean
    shift *= take_rows(probability, selection.index) * (selection.actions != action)
    shift *= unit
    state.fitted_value[:] += shift
    state.dr_score[:] += shift

    odds = (1 - fits.propensities[t].taken[rows]) * take_rows(probability, rows)
    odds *= get_inverse_propensities(fits, step.inputs.policy, t)[rows]
    scores = step.standardize_signed(take_rows(step.incoming.dr_score, rows))
    ordinary_residuals = scores - take_rows(fit.mean, positions)
    state.dr_score[:, positions] += unit * odds * (fit.residuals - ordinary_residuals)
    if fit.likelihood_ratio is not None:
        weights = take_rows(step.incoming.weight, rows)
        state.weight[:, positions] += odds * weights * (fit.likelihood_ratio - 1)
    return odds


def _build_trace(
    step: ConfoundedStep, action: int, fit: WorstCaseFit, odds: FloatArray
) -> ResidualTrace:
    """Record a subsample of the test rows with positive `odds`, at the largest Γ."""
    fold, t = step.inputs.fold, step.inputs.step
    episodes = fold.fits.steps[t].rows
    positions, rows = step.inputs.rows.get_action_rows(action)
    is_used = odds > 0
    if fold.is_training is not None:
        is_used &= ~fold.is_training[episodes][rows]
    kappa = take_rows(fit.kappa, positions)
    returns = step.standardize_signed(take_rows(step.returns.values, rows))
    shortfall = (fit.tail_weight * np.maximum(kappa - returns, 0))[-2:]
    shortfall *= is_used * odds * fold.fits.weights[episodes][rows]
    kept = np.flatnonzero(is_used)
    kept = kept[:: len(kept) // _MAX_TRACED_ROWS + 1]
    n_columns = step.regressors.design.n_columns
    return ResidualTrace(
        t,
        action,
        rows[kept],
        take_rows(kappa[-2:], kept),
        take_rows(fit.residuals[-2:], kept),
        np.array([shortfall.sum(axis=1), np.vecdot(shortfall, shortfall)]),
        len(step.get_base_basis(action).columns) == n_columns,
    )


# A function of the risk of the low return, and of the step's strength.
type RiskFunction = Callable[[FloatArray, FloatArray], FloatArray]


def fit_binary_worst_cases(
    tilt: RiskFunction,
    steps: Sequence[ConfoundedStep],
    actions: Sequence[int],
) -> tuple[list[list[WorstCaseFit]], SolverReport]:
    """Raise the risk of the low return to `tilt`, whose derivative is `slope`."""
    fits = [[_fit_action(tilt, step, a) for a in actions] for step in steps]
    return fits, SolverReport()


def _fit_action(tilt: RiskFunction, step: ConfoundedStep, action: int) -> WorstCaseFit:
    inputs, strength = step.inputs, step.grid.gamma
    positions, rows = inputs.rows.get_action_rows(action)
    minimum, maximum = step.value_range
    if inputs.outcome.is_binomial and step.regressors is inputs.regression.regressors:
        # A linear refit on the same terms would only extrapolate to 0 or 1.
        predicted = inputs.regression.predict(action, inputs.rows)[-len(step.grid) :]
        mean = step.clip_to_range(step.standardize_signed(predicted))
    else:
        model = build_action_model(step, action)
        mean = model.predict_mean(inputs.rows)
    risk = (maximum - mean) / np.where(maximum > minimum, maximum - minimum, 1.0)
    kappa = maximum - (maximum - minimum) * tilt(risk, strength)[0]
    risk = take_rows(risk, positions).clip(1e-12, 1 - 1e-12)
    scores = step.standardize_signed(take_rows(step.incoming.dr_score, rows))
    returns = step.standardize_signed(take_rows(step.returns.values, rows))
    is_low, (tilted, slope) = returns < (minimum + maximum) / 2, tilt(risk, strength)
    return WorstCaseFit(
        mean,
        kappa,
        slope * (scores - take_rows(mean, positions)),
        take_rows(step.incoming.weight, rows) * is_low,
        np.where(is_low, tilted / risk, (1 - tilted) / (1 - risk)),
    )

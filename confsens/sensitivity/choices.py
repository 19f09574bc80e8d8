"""The backward pass with a worst case at each confounded choice.

A choice is a decision, or staying in the study at one step. A sensitivity model
supplies each action's `WorstCase`, and `add_worst_cases` adds it to the update. Values
are standardised, and negated for an upper bound so that every bound is a lower one. The
symbols are those of docs/method.md.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod

import numpy as np

from confsens.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    RowIndex,
    align_batch,
    make_chunks,
    take_rows,
)
from confsens.data.episodes import EvaluatedPolicy, Probability, ReturnToGo, Stage
from confsens.data.regressors import Regressors
from confsens.estimators.backward_pass import PassState, StepInputs, apply_policies
from confsens.estimators.outcome_based import PassRequest
from confsens.estimators.scores import BoundGrid, FitLog, ResidualTrace
from confsens.estimators.weights import (
    compute_leaving_probabilities,
    list_stage_weights,
)
from confsens.formula.design import Design
from confsens.models.fits import NuisanceFits
from confsens.models.folds import RowSelection
from confsens.models.regressions import (
    FormulaRegression,
    HingeIndex,
    evaluate_hinges,
    extend_basis,
    find_knots,
    stack_regressors,
)
from confsens.sensitivity.model import Choice, Sensitivity, WorstCase
from confsens.solvers.basis import OrthonormalBasis
from confsens.solvers.optimizers import SolverReport

# Larger than the solvers' error, so that rounding does not decide a tie with κ.
TIE_TOLERANCE = 1e-7
# Bounds × rows in one block of the update, whose arrays then fit in the CPU cache.
_BLOCK_ENTRIES = 32_000
# The rows of a fold and an action that the basis check tests.
_MAX_TRACED_ROWS = 10_000
# It keeps the likelihood ratios finite where a fitted risk is 0 or 1.
_MIN_RISK = 1e-12

# Evaluates one action's worst case on some of the step's rows.
type WorstCaseFit = Callable[[RowIndex], WorstCase]
# Maps each fold's step, and the actions, to their fits by fold and then by action.
type WorstCaseFitter = Callable[
    [Sequence[ConfoundedStep], Sequence[int]],
    tuple[list[list[WorstCaseFit]], SolverReport],
]


def run_confounded_pass(
    request: PassRequest, sensitivity: Sensitivity, fit_worst_cases: WorstCaseFitter
) -> list[PassState]:
    """Run the backward pass, with the worst cases at each confounded choice."""
    choices = list_choices(request, sensitivity)
    options = replace(request.options, updates_stages=sensitivity.covers_drop_out)
    request = replace(request, options=options)

    def update_choice(inputs: Sequence[StepInputs]) -> list[PassState]:
        if (inputs[0].step, inputs[0].stage) not in choices:
            return apply_policies(inputs)
        return add_worst_cases(request, sensitivity, fit_worst_cases, inputs)

    return request.run_steps(update_choice)


def add_worst_cases(
    request: PassRequest,
    sensitivity: Sensitivity,
    fit_worst_cases: WorstCaseFitter,
    inputs: Sequence[StepInputs],
) -> list[PassState]:
    """Return each fold's update at a confounded choice."""
    first = inputs[0]
    probabilities = find_tilted_actions(
        first.fold.fits, first.policy, first.step, first.stage
    )
    strength = sensitivity.compute_strength(request.grid.gamma, first.step, first.stage)
    like, updates = first.incoming.dr_score, apply_policies(inputs)
    grid = BoundGrid(align_batch(strength, like), align_batch(request.grid.sign, like))
    steps = [ConfoundedStep(each, sensitivity, grid) for each in inputs]
    by_fold, report = fit_worst_cases(steps, list(probabilities))
    updates = [
        _shift_update(update, step, probabilities, fold_fits, request.is_traced)
        for update, step, fold_fits in zip(updates, steps, by_fold, strict=True)
    ]
    return [updates[0].add_log(FitLog(report)), *updates[1:]]


def list_choices(request: PassRequest, sensitivity: Sensitivity) -> list[Choice]:
    """Return the confounded choices of a pass that had an alternative, in order."""
    fits, policy = request.folds[0].fits, request.policy
    return [
        (t, stage)
        for t in range(request.options.first_step, len(policy))
        for stage in (None, *dict(list_stage_weights(fits, request.outcome, policy, t)))
        if sensitivity.covers_choice(t, stage)
        and find_tilted_actions(fits, policy, t, stage)
    ]


def find_tilted_actions(
    fits: NuisanceFits, policy: EvaluatedPolicy, step: int, stage: Stage | None
) -> dict[int, Probability]:
    """Return by action the weight with which each row gets the choice's worst case.

    At a stage of censoring, that is 1 on the action's rows, if the policy can take it.
    """
    if stage is None:
        return find_confounded_actions(fits, policy, step)
    current, actions = policy[step], fits.steps[step].actions
    is_possible = compute_leaving_probabilities(fits, step, stage) > 0
    if current.is_unobservable is not None:
        is_possible &= ~current.is_unobservable
    return {
        action: 1.0 * mask
        for action in fits.observed_actions[step]
        if action in current.action_probabilities
        or np.any(current.observed_probability)
        if (mask := is_possible & (actions == action)).any()
    }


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


def make_blocks(row_count: int, bound_count: int) -> list[slice]:
    """Split the rows into the blocks on which a worst case is evaluated."""
    return make_chunks(row_count, max(_BLOCK_ENTRIES // bound_count, 1))


@dataclass(frozen=True, eq=False)
class ConfoundedStep:
    """One confounded choice of one fold. `grid.gamma` holds its own strength."""

    inputs: StepInputs
    sensitivity: Sensitivity
    grid: BoundGrid

    @property
    def returns(self) -> ReturnToGo:
        return self.inputs.outcome.get_return_to_go(self.inputs.step)

    @property
    def regressors(self) -> Regressors:
        return self.sensitivity.get_basis(self.inputs.fold.fits, self.inputs.step)

    @property
    def penalty(self) -> float:
        return self.sensitivity.get_penalty(self.inputs.step)

    @cached_property
    def value_range(self) -> tuple[FloatArray, FloatArray]:
        """The lowest and the highest signed return, for each bound."""
        first = self.standardize_signed(self.returns.minimum)
        second = self.standardize_signed(self.returns.maximum)
        return np.minimum(first, second), np.maximum(first, second)

    def take_bounds(self, values: FloatArray) -> FloatArray:
        """Drop the estimate's row of `values`, if the bounds have their own."""
        return values[-len(self.grid) :]

    def get_scores(self, rows: RowIndex) -> FloatArray:
        """Return the signed score g of what follows the step, where it is kept."""
        state = self.inputs.incoming
        scores = take_rows(
            self.take_bounds(state.dr_score), state.locate_scores(rows)[1]
        )
        return self.standardize_signed(scores)

    def get_returns(self, rows: RowIndex) -> FloatArray:
        """Return the signed return to go y."""
        return self.standardize_signed(take_rows(self.returns.values, rows))

    def get_weights(self, rows: RowIndex) -> FloatArray:
        """Return the weight k of the later steps."""
        return take_rows(self.take_bounds(self.inputs.incoming.weight), rows)

    def standardize_unsigned(self, values: FloatArray) -> FloatArray:
        return (values - self.returns.center) / self.returns.scale

    def standardize_signed(self, values: FloatArray) -> FloatArray:
        return (values - self.returns.center) * (self.grid.sign / self.returns.scale)

    def clip_to_range(self, values: FloatArray) -> FloatArray:
        """Clip signed (bounds, rows) `values` in place."""
        minimum, maximum = self.value_range
        return np.minimum(np.maximum(values, minimum, out=values), maximum, out=values)

    def get_base_basis(self, action: int) -> OrthonormalBasis:
        design = self.regressors.get_design(action)
        return self.inputs.fold.get_basis(
            self.inputs.step, design, action, self.inputs.stage, self.penalty
        )

    def fit_mean(self, basis: OrthonormalBasis) -> FloatArray:
        """Return the least-squares coefficients of g, without the bounds' signs."""
        scores = take_rows(self.take_bounds(self.inputs.incoming.dr_score), basis.rows)
        return basis.fit_least_squares(self.standardize_unsigned(scores))

    def compute_response(self, basis: OrthonormalBasis) -> FloatArray:
        """Return the returns of the training rows, without the bounds' signs."""
        return self.standardize_unsigned(take_rows(self.returns.values, basis.rows))


def build_shared_step(inputs: StepInputs, sensitivity: Sensitivity) -> ConfoundedStep:
    """Return a choice whose unsigned models serve all bounds."""
    grid = BoundGrid(np.ones((1, 1)), np.ones((1, 1)))
    return ConfoundedStep(inputs, sensitivity, grid)


@dataclass(frozen=True, eq=False)
class ActionTerms:
    """One action's terms: the basis, the outcome model's fit, its hinges and `by=`.

    `basis` spans them on the training rows. `appended` are the regressors beyond
    `design`, and `hinges` adds those of a linear fit.
    """

    basis: OrthonormalBasis
    design: Design
    appended: FloatArray | None
    hinges: HingeIndex | None = None

    def take_rows(self, rows: RowIndex) -> ActionTerms:
        appended = take_rows(self.appended, rows)
        return replace(self, design=self.design.take_rows(rows), appended=appended)

    def build_extra(self) -> FloatArray | None:
        """Return all regressors beyond `design`."""
        if self.hinges is None:
            return self.appended
        return self.hinges.build_regressors(self.design, self.appended)

    def predict_values(self, coefficients: FloatArray) -> FloatArray:
        return self.basis.build_fit(coefficients).predict(
            self.design, self.build_extra()
        )


def build_action_terms(step: ConfoundedStep, action: int) -> ActionTerms:
    """Return the terms in which the worst case of `action` is fitted."""
    inputs, regression = step.inputs, step.inputs.regression
    use_hinges = step.sensitivity.use_hinges
    design, basis = step.regressors.get_design(action), step.get_base_basis(action)
    modifiers = inputs.outcome.get_modifiers(inputs.step) if use_hinges else None
    fitted = hinges = None
    is_linear = regression.is_linear_in(design, action) and not step.penalty
    # The hinges of a fit that all actions share have other knots than this action's.
    has_own_hinges = use_hinges and not step.regressors.counterfactual_designs
    if not is_linear or (regression.use_hinges and not has_own_hinges):
        if regression.uses_estimator:
            # In sample, a forest's fit is nearly the outcome, so κ has no residual.
            predicted = regression.predict_out_of_sample(action)
        else:
            predicted = regression.predict(
                action, inputs.fold.get_all_rows(inputs.step)
            )
        fitted = step.standardize_unsigned(step.take_bounds(predicted))[:, None]
    if use_hinges and is_linear:
        assert isinstance(regression, FormulaRegression)
        if (
            fitted is None
            and regression.has_hinges
            and basis is regression.get_basis(action)
        ):
            index = regression.get_linear_model(action).index
            return ActionTerms(
                regression.get_extended_basis(action), design, modifiers, index
            )
        target = take_rows(inputs.incoming.fitted_value[:1], basis.rows)
        index, extended = extend_basis(
            basis, target, modifiers, step.returns.scale.item()
        )
        if fitted is None:
            return ActionTerms(extended, design, modifiers, index)
        if index is not None:
            modifiers = index.build_regressors(design, modifiers)
    elif use_hinges and fitted is not None:
        knots = find_knots(take_rows(fitted[:, 0], basis.rows), basis)
        hinges = evaluate_hinges(fitted[:, 0], knots)
    appended = stack_regressors(fitted, modifiers, hinges)
    if appended is not None:
        basis = basis.append_regressors(take_rows(appended, basis.rows))
    return ActionTerms(basis, design, appended)


def fit_binary_worst_cases(
    steps: Sequence[ConfoundedStep], actions: Sequence[int]
) -> tuple[list[list[WorstCaseFit]], SolverReport]:
    """Return the closed form for a return with two values, which needs no solver."""
    fits = [[_fit_closed_form(step, action) for action in actions] for step in steps]
    return fits, SolverReport()


def _fit_closed_form(step: ConfoundedStep, action: int) -> WorstCaseFit:
    inputs, means = step.inputs, None
    regression, actions = inputs.regression, inputs.fold.fits.steps[inputs.step].actions
    # A linear refit on the same terms would only extrapolate to 0 or 1.
    if not inputs.outcome.is_binomial or step.regressors is not regression.regressors:
        terms = build_action_terms(step, action)
        means = terms.predict_values(step.fit_mean(terms.basis))
    index = np.arange(len(actions))

    def evaluate_rows(rows: RowIndex) -> WorstCase:
        if means is None:
            predicted = regression.predict(
                action, RowSelection(index[rows], actions[rows])
            )
            mean = step.standardize_signed(step.take_bounds(predicted))
        else:
            mean = step.grid.sign * take_rows(means, rows)
        return step.sensitivity.model.compute_binary_worst_case(
            step.clip_to_range(mean),
            step.get_scores(rows),
            *step.value_range,
            step.grid.gamma,
            inputs.incoming.locate_scores(rows)[0],
        )

    return evaluate_rows


def _shift_update(
    update: PassState,
    step: ConfoundedStep,
    probabilities: Mapping[int, Probability],
    fits: Sequence[WorstCaseFit],
    is_traced: bool,
) -> PassState:
    """Return the ordinary `update`, with each action's worst case in the bounds' rows.

    A final step shifts the fitted values only if they are the result of the pass.
    """
    inputs, grid = step.inputs, step.grid
    fold, t, index = inputs.fold, inputs.step, inputs.rows.index
    has_values = inputs.options.use_fitted_values or not inputs.is_final
    is_traced &= fold.split_index == 0
    # Only the traces of earlier confounded choices read the worst-case weights k.
    is_later = (t, inputs.stage) != (min(step.sensitivity.powers, default=0), None)
    has_weights = is_traced and inputs.outcome.is_binary and is_later
    scores = _expand_to_bounds(update.dr_score, grid)
    values = (
        _expand_to_bounds(update.fitted_value, grid)
        if has_values
        else update.fitted_value
    )
    weights = _expand_to_bounds(update.weight, grid) if has_weights else update.weight
    taken_odds = take_rows(compute_odds(inputs), index)
    unit, traces = grid.sign * step.returns.scale, []
    for (action, probability), fit in zip(probabilities.items(), fits, strict=True):
        mass = take_rows(probability, index)
        is_taken = inputs.rows.actions == action
        if inputs.stage is not None:
            is_taken = fold.fits.steps[t].find_uncensored(inputs.stage)
        other_mass, odds = mass * ~is_taken, mass * is_taken * taken_odds
        tracer = _Tracer(step, action, odds) if is_traced else None
        blocks: Sequence[RowIndex] = make_blocks(len(odds), len(grid))
        if inputs.outcome.is_swept:
            blocks = _list_needed_blocks(inputs, update, other_mass, odds)
        for block in blocks:
            rows = block if isinstance(index, slice) else index[block]
            worst_case = fit(rows)
            value_shift, score_shift = worst_case.compute_shifts(
                other_mass[block], odds[block]
            )
            scores[1:, ..., update.locate_scores(block)[1]] += unit * score_shift
            if has_values:
                values[1:, ..., block] += unit * value_shift
            if has_weights:
                ratio = _compute_likelihood_ratio(step, worst_case.mean, rows)
                weights[1:, block] += odds[block] * step.get_weights(rows) * (ratio - 1)
            if tracer:
                tracer.add_block(worst_case, block, rows)
        if tracer:
            traces.append(tracer.build_trace())
    update = replace(update, dr_score=scores, fitted_value=values, weight=weights)
    return update.add_log(FitLog(traces=tuple(traces)))


def _list_needed_blocks(
    inputs: StepInputs, update: PassState, other_mass: FloatArray, odds: FloatArray
) -> list[IntArray]:
    """Return only the rows whose shift is read. Most of a sweep's rows have none."""
    is_needed = other_mass > 0
    is_needed[update.scored_rows] |= odds[update.scored_rows] > 0
    rows = np.flatnonzero(is_needed & inputs.find_read_rows())
    width = prod(inputs.outcome.horizon_shape) * len(inputs.options.row_signs)
    return [rows[block] for block in make_blocks(len(rows), width)]


def compute_odds(inputs: StepInputs) -> FloatArray:
    """Return (1 − p)/p for the choice that each row made, with any clipping."""
    fits, t = inputs.fold.fits, inputs.step
    if inputs.stage is None or inputs.stage_weights is None:
        return (1 - fits.propensities[t].taken) * inputs.inverse_propensities
    return compute_leaving_probabilities(fits, t, inputs.stage) * inputs.stage_weights


def _expand_to_bounds(values: FloatArray, grid: BoundGrid) -> FloatArray:
    """Repeat a single row. The arrays of an update are new, so others need no copy."""
    return values.repeat(grid.n_rows, axis=0) if len(values) == 1 else values


def _compute_likelihood_ratio(
    step: ConfoundedStep, mean: FloatArray, rows: RowIndex
) -> FloatArray:
    """Return the worst case's ratio at each row's return, which has two values."""
    low, high = step.value_range
    risk = (high - mean) / np.where(high > low, high - low, 1.0)
    risk = risk.clip(_MIN_RISK, 1 - _MIN_RISK)
    tilted, _ = step.sensitivity.model.tilt_risk(risk, step.grid.gamma)
    is_low = step.get_returns(rows) < (low + high) / 2
    return np.where(is_low, tilted / risk, (1 - tilted) / (1 - risk))


class _Tracer:
    """Records the test rows with positive `odds`, for the bounds at the largest Γ."""

    def __init__(self, step: ConfoundedStep, action: int, odds: FloatArray) -> None:
        fold, index = step.inputs.fold, step.inputs.rows.index
        episodes = fold.fits.steps[step.inputs.step].rows
        self._step, self._action, self._is_used = step, action, odds > 0
        if fold.is_training is not None:
            self._is_used &= ~fold.is_training[episodes][index]
        self._weights = odds * fold.fits.weights[episodes][index]
        used = np.flatnonzero(self._is_used)
        self._is_kept: BoolArray = np.zeros(len(odds), dtype=bool)
        self._is_kept[used[:: len(used) // _MAX_TRACED_ROWS + 1]] = True
        self._kappa: list[FloatArray] = []
        self._residuals: list[FloatArray] = []
        self._sums: list[FloatArray] = []

    def add_block(self, worst_case: WorstCase, block: RowIndex, rows: RowIndex) -> None:
        step, kappa = self._step, worst_case.kappa[-2:]
        shortfall = kappa - step.get_returns(rows)[-2:]
        shortfall *= shortfall > TIE_TOLERANCE
        shortfall *= step.get_weights(rows)[-2:]
        shortfall *= self._weights[block] * self._is_used[block]
        self._sums.append(
            np.array([shortfall.sum(axis=1), np.vecdot(shortfall, shortfall)])
        )
        kept = np.flatnonzero(self._is_kept[block])
        self._kappa.append(take_rows(kappa, kept))
        self._residuals.append(take_rows(worst_case.residuals[-2:], kept))

    def build_trace(self) -> ResidualTrace:
        step, index = self._step, self._step.inputs.rows.index
        kept = np.flatnonzero(self._is_kept)
        rank = len(step.get_base_basis(self._action).columns)
        return ResidualTrace(
            step.inputs.step,
            self._action,
            kept if isinstance(index, slice) else index[kept],
            np.hstack(self._kappa),
            np.hstack(self._residuals),
            np.sum(self._sums, axis=0),
            is_full_rank=rank == step.regressors.design.n_columns,
            is_drop_out=step.inputs.stage is not None,
        )

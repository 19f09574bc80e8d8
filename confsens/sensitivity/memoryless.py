"""The worst case of a confounder that is drawn afresh at each step.

It reaches the future only through the step's reward and the next history, so a decision
tilts z = r + u, where u is the next history's worst-case value. Each bound is fitted as
its distance from the estimate, so the outcome model is fitted only once.
docs/several-steps.md has the derivation.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from math import prod

import numpy as np

from confsens.arrays import (
    ALL_ROWS,
    BoolArray,
    FloatArray,
    IntArray,
    RowIndex,
    take_rows,
)
from confsens.data.episodes import EvaluatedPolicy, Probability
from confsens.estimators.backward_pass import (
    BackwardPass,
    PassState,
    StepInputs,
    apply_policies,
)
from confsens.estimators.outcome_based import PassRequest, differentiate_pass
from confsens.estimators.scores import BoundGrid, FitLog
from confsens.estimators.weights import (
    compute_tilted_ratio,
    get_propensity_ceiling,
    has_all_propensities,
    select_taken,
)
from confsens.formula.design import Design
from confsens.models.fits import NuisanceFits
from confsens.models.folds import RowSelection
from confsens.models.regressions import (
    LinearModel,
    OutcomeRegression,
    evaluate_hinges,
    find_knots,
    fit_in_batches,
    stack_regressors,
)
from confsens.sensitivity.choices import (
    ActionTerms,
    ConfoundedStep,
    add_worst_cases,
    find_confounded_actions,
    fit_binary_worst_cases,
    list_choices,
)
from confsens.sensitivity.model import Choice, Sensitivity, Tilt, TiltProblem
from confsens.solvers.basis import OrthonormalBasis, build_basis

# With fewer, a program on one step's rows understates the spread of z.
_MIN_ROWS_PER_COEFFICIENT = 50


def is_too_sparse(fits: NuisanceFits, policy: EvaluatedPolicy, step: int) -> bool:
    """Return whether `step` has too few rows of its own for a pooled model's terms."""
    if fits.data.transitions is None:
        return False
    data, probabilities = fits.steps[step], policy[step].action_probabilities
    actions = list(probabilities) or fits.observed_actions[step]
    # Counting in units of the smallest weight makes weights equal to repeated rows.
    weights = fits.weights[data.rows] / max(fits.weights.min(), 1e-9)
    design = data.regressors.design
    size = len(actions) * (design.n_groups + design.n_columns)
    return weights @ np.isin(data.actions, actions) < _MIN_ROWS_PER_COEFFICIENT * size


@dataclass(frozen=True, eq=False)
class _Terms:
    """A `basis` for some `actions`: a design, the outcome model and its hinges."""

    actions: Sequence[int]
    basis: OrthonormalBasis
    design: Design
    knots: FloatArray
    modifiers: FloatArray | None

    def select_rows(self, rows: RowIndex, fitted: FloatArray) -> ActionTerms:
        """`fitted` is the standardised (1, rows) outcome model, at those rows only."""
        modifiers, hinges = (
            take_rows(self.modifiers, rows),
            evaluate_hinges(fitted, self.knots),
        )
        appended = stack_regressors(fitted[:, None], modifiers, hinges)
        return ActionTerms(self.basis, self.design.take_rows(rows), appended)


@dataclass(frozen=True, eq=False)
class _Fit:
    """A least-squares fit of a (bounds, training rows) `target`, in the return's units.

    The fit of a loss also has the loss's `slopes` in z.
    """

    terms: _Terms
    target: FloatArray
    slopes: FloatArray | None = None

    @cached_property
    def coefficients(self) -> FloatArray:
        return self.terms.basis.fit_least_squares(self.target)

    @cached_property
    def _model(self) -> LinearModel:
        limits = self.target.min(1, keepdims=True), self.target.max(1, keepdims=True)
        return LinearModel(self.terms.basis.build_fit(self.coefficients), limits)

    def predict_values(self, terms: ActionTerms) -> FloatArray:
        return self._model.predict(terms.design, terms.appended)


class _Choice:
    """One fold's models at one choice. `grid.gamma` holds a decision's strength."""

    def __init__(self, inputs: StepInputs, sensitivity: Sensitivity, grid: BoundGrid):
        self.inputs, self.step = inputs, ConfoundedStep(inputs, sensitivity, grid)
        self.fits, self.policy = inputs.fold.fits, inputs.policy[inputs.step]
        self.data = self.fits.steps[inputs.step]
        self.regression = replace(
            inputs.regression, target=inputs.regression.target[:1]
        )
        self.losses: list[_Fit] = []
        self._fitted: dict[int, FloatArray] = {}

    @cached_property
    def probabilities(self) -> dict[int, Probability]:
        """The weight of each action's prediction in the fitted value v."""
        if self.inputs.stage is None:
            return dict(self.policy.action_probabilities)
        is_reached = self.data.find_reached(self.inputs.stage)
        actions = self.fits.observed_actions[self.inputs.step]
        return {a: 1.0 * (is_reached & (self.data.actions == a)) for a in actions}

    @cached_property
    def actions(self) -> list[int]:
        """The actions that the policy can take, with those of `observed()`."""
        is_deferring = np.any(self.policy.observed_probability)
        deferred = self.fits.observed_actions[self.inputs.step] if is_deferring else []
        return sorted({*self.probabilities, *deferred})

    def get_fitted(self, action: int) -> FloatArray:
        """Return the estimate's outcome model on all rows."""
        if action not in self._fitted:
            regression, rows = (
                self.regression,
                self.inputs.fold.get_all_rows(self.inputs.step),
            )
            # In sample, a forest's fit is nearly the outcome, which is not a history.
            self._fitted[action] = (
                regression.predict_out_of_sample(action)
                if regression.uses_estimator
                else regression.predict(action, rows)
            )
        return self._fitted[action]

    @cached_property
    def taken_fitted(self) -> FloatArray:
        fitted = np.zeros((1, len(self.data.actions)))
        for action in self.actions:
            np.copyto(
                fitted, self.get_fitted(action), where=self.data.actions == action
            )
        return fitted

    def select_terms(
        self, terms: _Terms, action: int | None, rows: RowIndex
    ) -> ActionTerms:
        """Return `terms` at `rows`, under `action` or else under the action taken."""
        fitted = self.taken_fitted if action is None else self.get_fitted(action)
        return terms.select_rows(
            rows, self.step.standardize_unsigned(take_rows(fitted, rows))
        )

    def list_terms(self, weights: FloatArray) -> list[_Terms]:
        """Return each action's terms, or one set for all, with rows of these `weights`.

        The rows of a step may be too few for the terms of a pooled model. Its fit then
        stands for them, on the rows that follow the policy.
        """
        inputs, step, t = self.inputs, self.step, self.inputs.step
        if step.sensitivity.bases or not is_too_sparse(self.fits, inputs.policy, t):
            return [
                self._build_terms([a], step.regressors.get_design(a), weights, a)
                for a in self.actions
            ]
        is_following = (
            self.policy.observed_probability
            + select_taken(self.fits, t, self.policy.action_probabilities)
            > 0
        )
        intercept = Design(np.zeros((0, len(weights))))
        return [
            self._build_terms(self.actions, intercept, weights * is_following, None)
        ]

    def _build_terms(
        self,
        actions: Sequence[int],
        design: Design,
        weights: FloatArray,
        action: int | None,
    ) -> _Terms:
        inputs, step = self.inputs, self.step
        rows = inputs.fold.get_training_rows(inputs.step, action, inputs.stage)
        if weights[rows].any():
            rows = rows[weights[rows] > 0]
        else:
            weights = np.ones(len(weights))
        weights = weights * self.fits.weights[self.data.rows]
        basis = build_basis(design, rows, weights, step.penalty)
        fitted = self.taken_fitted if action is None else self.get_fitted(action)
        fitted = step.standardize_unsigned(take_rows(fitted, basis.rows))
        knots, modifiers = np.zeros((1, 0)), None
        if step.sensitivity.use_hinges:
            knots, modifiers = (
                find_knots(fitted, basis),
                inputs.outcome.get_modifiers(inputs.step),
            )
        terms = _Terms(actions, basis, design, knots, modifiers)
        appended = terms.select_rows(basis.rows, fitted).appended
        assert appended is not None
        return replace(terms, basis=basis.append_regressors(appended))

    @cached_property
    def terms(self) -> list[_Terms]:
        return self.list_terms(np.ones(len(self.data.actions)))

    @cached_property
    def distances(self) -> list[_Fit]:
        """The fits of each bound's value minus the estimate's, if they differ yet."""
        values = self.inputs.incoming.fitted_value
        if len(values) == 1 or not (self.probabilities or self.needs_offset):
            return []
        targets = values[1:] - values[:1]
        return [
            _Fit(terms, take_rows(targets, terms.basis.rows)) for terms in self.terms
        ]

    @property
    def needs_offset(self) -> bool:
        """Whether the previous decision's z includes this step's value."""
        inputs = self.inputs
        is_read = (
            inputs.step - 1 in self.step.sensitivity.powers and not inputs.is_final
        )
        return is_read and inputs.stage is None

    def add_distances(
        self, values: FloatArray, action: int, rows: RowIndex
    ) -> FloatArray:
        """Return the estimate's (1, rows) `values`, followed by the bounds'."""
        for fit in self.distances:
            if action in fit.terms.actions:
                distances = fit.predict_values(
                    self.select_terms(fit.terms, action, rows)
                )
                return np.vstack([values, values + distances])
        return values

    def build_inputs(self) -> StepInputs:
        """Return the inputs, with an outcome model that adds the fitted distances."""
        inputs = self.inputs
        regression = _DistanceRegression(
            inputs.fold,
            inputs.step,
            inputs.outcome,
            inputs.regression.target,
            stage=inputs.stage,
            choice=self,
        )
        return replace(inputs, regression=regression)

    def get_propensity(self, action: int) -> FloatArray:
        """Return it, or the action's indicator if only another's was logged."""
        fits, t = self.fits, self.inputs.step
        if not has_all_propensities(fits, t):
            return 1.0 * (self.data.actions == action)
        return get_propensity_ceiling(fits, t, action)

    def compute_history_offset(self) -> FloatArray:
        """Return the history's value minus the ordinary update's v."""
        inputs, observed = self.inputs, self.policy.observed_probability
        offset = -observed * inputs.incoming.fitted_value
        for action in self.actions:
            if np.any(observed):
                values = self.add_distances(self.get_fitted(action), action, ALL_ROWS)
                offset += observed * self.get_propensity(action) * values
            if self.regression.uses_estimator and action in self.probabilities:
                in_sample = self.regression.predict(action, inputs.rows)
                offset += self.probabilities[action] * (
                    self.get_fitted(action) - in_sample
                )
        return offset


@dataclass(frozen=True, eq=False, kw_only=True)
class _DistanceRegression(OutcomeRegression):
    """The declared model for the estimate, plus each bound's fitted distance."""

    choice: _Choice

    def predict(self, action: int, rows: RowSelection) -> FloatArray:
        values = self.choice.regression.predict(action, rows)
        return self.choice.add_distances(values, action, rows.index)

    @property
    def is_costly(self) -> bool:
        return True

    def predict_out_of_sample(self, action: int) -> FloatArray:
        return self.choice.add_distances(
            self.choice.get_fitted(action), action, ALL_ROWS
        )


class _Decision:
    """The worst case of one fold's confounded decision.

    A loss is α + L·z − z, whose mean among the rows with an action is κ − m. It is
    fitted on the uncensored rows, which represent the others. Those who drop out have
    no next history, so if drop-out is confounded, their z is the return itself.
    """

    def __init__(self, choice: _Choice) -> None:
        self._choice, inputs, step = choice, choice.inputs, choice.step
        self._later = inputs.running.take_rows(choice.data.rows)
        self._odds = compute_tilted_ratio(choice.fits, inputs.policy, inputs.step)
        covers = partial(step.sensitivity.covers_choice, inputs.step)
        is_tilted = [covers(each.regression.stage) for each in inputs.censoring]
        self._drop_out = is_tilted.index(True) if any(is_tilted) else None
        self._weights = self._multiply_weights(len(inputs.censoring))
        self._terms = (
            choice.list_terms(self._weights) if inputs.censoring else choice.terms
        )
        self._targets = self._center_values(self._later.history_value)
        self._is_lost: BoolArray = np.zeros(len(self._weights), dtype=bool)
        if self._drop_out is not None:
            update = inputs.censoring[self._drop_out]
            assert update.regression.stage is not None
            self._is_lost = choice.data.find_censored(update.regression.stage)
            imputed = self._center_values(update.state.fitted_value)
            self._targets = np.where(self._is_lost, imputed, self._targets)

    def _multiply_weights(self, count: int) -> FloatArray:
        """Return the weights of the first `count` stages, without that of drop-out."""
        choice, updates = self._choice, self._choice.inputs.censoring[:count]
        weights = np.ones(len(choice.data.actions))
        if choice.policy.is_unobservable is not None:
            weights *= ~choice.policy.is_unobservable
        factors = (x.weights for i, x in enumerate(updates) if i != self._drop_out)
        return prod(factors, start=weights)

    def _center_values(self, values: FloatArray) -> FloatArray:
        """Return the signed, standardised distances from the outcome model's fit."""
        choice, step = self._choice, self._choice.step
        distances = step.take_bounds(values) - choice.taken_fitted
        return distances * (step.grid.sign / step.returns.scale)

    @cached_property
    def _rows(self) -> list[IntArray]:
        """The rows on which each tilt is evaluated, starting with its training rows."""
        actions, results = self._choice.data.actions, []
        for terms in self._terms:
            is_test = np.isin(actions, terms.actions) & (self._odds > 0)
            is_test[terms.basis.rows] = False
            results.append(np.append(terms.basis.rows, np.flatnonzero(is_test)))
        return results

    def list_problems(self) -> list[TiltProblem]:
        return [
            TiltProblem(
                terms.basis,
                take_rows(self._targets, terms.basis.rows),
                self._choice.step.grid,
                self._choice.select_terms(terms, None, rows).predict_values,
            )
            for terms, rows in zip(self._terms, self._rows, strict=True)
        ]

    def add_worst_case(self, update: PassState, tilts: Iterator[Tilt]) -> PassState:
        """Return the ordinary `update`, with the worst case in the bounds' rows."""
        choice, inputs, grid = self._choice, self._choice.inputs, self._choice.step.grid
        tilted = find_confounded_actions(choice.fits, inputs.policy, inputs.step)
        odds = self._odds
        scores, values, offsets = np.zeros((3, grid.n_rows, len(odds)))
        for terms, rows in zip(self._terms, self._rows, strict=True):
            fit, loss_scores = self._fit_loss(terms, rows, next(tilts))
            choice.losses.append(fit)
            scores[1:, rows] += odds[rows] * loss_scores
            for action in tilted.keys() & terms.actions:
                mass = np.broadcast_to(tilted[action], odds.shape)
                index = np.flatnonzero(mass)
                gaps = fit.predict_values(choice.select_terms(terms, action, index))
                gaps = grid.sign * np.minimum(grid.sign * gaps, 0)
                is_taken = choice.data.actions[index] == action
                values[1:, index] += gaps * (mass[index] * ~is_taken)
                scores[1:, index] -= gaps * ((odds * self._weights)[index] * is_taken)
                surprise = is_taken - choice.get_propensity(action)[index]
                offsets[1:, index] += gaps * (mass[index] * surprise)
        rows, offset = inputs.rows.index, update.history_offset
        return replace(
            update,
            dr_score=update.dr_score + take_rows(scores + values, rows),
            fitted_value=update.fitted_value + take_rows(values, rows),
            history_offset=None if offset is None else offset + offsets,
        )

    def _fit_loss(
        self, terms: _Terms, rows: IntArray, tilt: Tilt
    ) -> tuple[_Fit, FloatArray]:
        """Return the fit of the loss, and its weighted score at `rows`."""
        step, targets = self._choice.step, take_rows(self._targets, rows)
        intercepts, slopes = tilt(targets)
        slopes = slopes - 1
        scores = take_rows(self._center_values(self._later.dr_score), rows)
        losses, scores = intercepts + slopes * targets, intercepts + slopes * scores
        if self._drop_out is None:
            scores *= self._weights[rows]
        else:
            # With two returns, the loss is linear in the return of those who drop out.
            ends = [
                take_rows(self._center_values(end), rows)
                for end in (step.returns.minimum, step.returns.maximum)
            ]
            lines = [tilt(end) for end in ends]
            low, high = (a + (b - 1) * z for (a, b), z in zip(lines, ends, strict=True))
            width = ends[1] - ends[0]
            chord, is_lost = (
                (high - low) / np.where(width, width, 1),
                self._is_lost[rows],
            )
            losses = np.where(is_lost, low + chord * (targets - ends[0]), losses)
            scores = self._weights[rows] * np.where(
                is_lost, low - chord * ends[0], scores
            )
            scores += chord * take_rows(self._lost_scores, rows)
        unit, training = (
            step.grid.sign * step.returns.scale,
            slice(len(terms.basis.rows)),
        )
        fit = _Fit(terms, unit * losses[:, training], slopes[:, training])
        return fit, unit * scores

    @cached_property
    def _lost_scores(self) -> FloatArray:
        """The weighted score of the centred return, counted only after drop-out."""
        assert self._drop_out is not None
        updates = self._choice.inputs.censoring[self._drop_out :]
        with_lost, stayed = (
            self._center_values(state.dr_score)
            for state in [*(each.state for each in updates), self._later][:2]
        )
        weights = self._multiply_weights(self._drop_out)
        return weights * (with_lost - stayed * ~self._is_lost)


@dataclass(frozen=True, eq=False)
class MemorylessPass:
    """The pass. With `is_recorded`, it keeps the first fold's `choices`, last first."""

    request: PassRequest
    sensitivity: Sensitivity
    is_recorded: bool = False
    choices: list[_Choice] = field(default_factory=list)

    def run_steps(self) -> list[PassState]:
        confounded = list_choices(self.request, self.sensitivity)
        return self.request.run_steps(partial(self._update_choice, confounded))

    def _update_choice(
        self, confounded: Sequence[Choice], inputs: Sequence[StepInputs]
    ) -> list[PassState]:
        request, sensitivity, grid = self.request, self.sensitivity, self.request.grid
        t, stage = inputs[0].step, inputs[0].stage
        is_confounded = (t, stage) in confounded
        if is_confounded:
            grid = BoundGrid(
                sensitivity.compute_strength(grid.gamma, t, stage), grid.sign
            )
        choices = [_Choice(each, sensitivity, grid) for each in inputs]
        self.choices.extend(choices[: self.is_recorded])
        fit_in_batches([each.regression for each in choices], choices[0].probabilities)
        inputs = [each.build_inputs() for each in choices]
        if is_confounded and stage is not None:
            untraced = replace(request, is_traced=False)
            return add_worst_cases(
                untraced, sensitivity, fit_binary_worst_cases, inputs
            )
        updates = apply_policies(inputs)
        if stage is None:
            offsets = (
                c.compute_history_offset() if c.needs_offset else None for c in choices
            )
            updates = [
                replace(update, history_offset=offset)
                for update, offset in zip(updates, offsets, strict=True)
            ]
        if not is_confounded:
            return updates
        decisions = list(map(_Decision, choices))
        problems = [each for decision in decisions for each in decision.list_problems()]
        tilts, report = sensitivity.model.fit_tilts(problems, request.solver)
        pending = iter(tilts)
        first, *others = (
            decision.add_worst_case(update, pending)
            for decision, update in zip(decisions, updates, strict=True)
        )
        return [first.add_log(FitLog(report)), *others]


def compute_distance_influence(
    request: PassRequest, sensitivity: Sensitivity, multipliers: FloatArray
) -> FloatArray:
    """Return the (terms, bounds, episodes) influence on each fitted bound's distance.

    The pass of one fold is differentiated in reverse mode. The cutoffs are optimal, so
    their errors are of second order.
    """
    memoryless = MemorylessPass(request, sensitivity, is_recorded=True)
    memoryless.run_steps()
    shape = (len(multipliers), len(request.grid), multipliers.shape[1])
    adjoint = np.repeat(multipliers, len(request.grid), axis=0)
    influence = np.zeros(adjoint.shape)
    # By step, the derivatives that the previous decision's z has in its values.
    through_targets = defaultdict[int, FloatArray](lambda: np.zeros(adjoint.shape))
    for choice in reversed(memoryless.choices):
        inputs, t = choice.inputs, choice.inputs.step
        if inputs.stage is None:
            adjoint += through_targets[t]
        episodes = np.arange(shape[2])[choice.data.rows]
        incoming, actions = take_rows(adjoint, episodes), choice.data.actions
        passed = choice.policy.observed_probability
        if inputs.stage is not None:
            passed = ~choice.data.find_reached(inputs.stage)
        adjoint[:, episodes] *= passed
        tilted = find_confounded_actions(choice.fits, inputs.policy, t)
        others = {a: np.where(actions == a, 0.0, mass) for a, mass in tilted.items()}
        for fit in (*choice.distances, *choice.losses):
            masses = choice.probabilities if fit.slopes is None else others
            basis = fit.terms.basis
            weights = _backpropagate_fit(choice, fit.terms, masses, incoming)
            residuals = fit.target - basis.compute_fitted(fit.coefficients)
            training = episodes[basis.rows]
            influence[:, training] += weights * np.tile(residuals, (shape[0], 1))
            if fit.slopes is None:
                adjoint[:, training] += weights
            else:
                slopes = np.tile(fit.slopes, (shape[0], 1))
                through_targets[t + 1][:, training] += weights * slopes
    plain = BackwardPass(
        request.folds,
        request.policy,
        request.outcome,
        replace(request.options, row_signs=(0.0,)),
    )
    correction, _ = differentiate_pass(
        plain, np.zeros(adjoint.shape), value_adjoints=through_targets
    )
    return (influence + correction.values).reshape(shape)


def _backpropagate_fit(
    choice: _Choice,
    terms: _Terms,
    masses: Mapping[int, Probability],
    adjoint: FloatArray,
) -> FloatArray:
    """Return the derivative in a fit's target, if v adds its predictions × `masses`."""
    basis = terms.basis
    moments = np.zeros((len(adjoint), basis.size))
    for action in masses.keys() & terms.actions:
        mass = np.broadcast_to(masses[action], adjoint.shape[1:])
        rows = np.flatnonzero(mass)
        selected = choice.select_terms(terms, action, rows)
        moments += basis.compute_design_moments(
            selected.design, selected.appended, take_rows(adjoint, rows) * mass[rows]
        )
    return basis.weights * basis.compute_fitted(moments)

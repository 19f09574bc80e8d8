"""The backward pass: doubly robust scores, from the last step to the first."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import batched

import numpy as np

from confsens.arrays import BoolArray, FloatArray, RowIndex, take_rows
from confsens.data.episodes import EvaluatedPolicy
from confsens.data.outcome import Outcome
from confsens.estimators.scores import FitLog
from confsens.estimators.weights import get_inverse_propensities, list_stage_weights
from confsens.models.folds import FoldContext, RowSelection
from confsens.models.pooled import PooledRegression
from confsens.models.regressions import OutcomeRegression, fit_together


@dataclass(frozen=True, eq=False)
class PassState:
    """Each episode's score g, fitted value v and weight k of the later steps.

    Each array has shape (batch, episodes). The batch is that of the outcome until an
    adjustment adds a row for each bound.
    """

    dr_score: FloatArray
    fitted_value: FloatArray
    weight: FloatArray
    log: FitLog = field(default_factory=FitLog)
    is_adjusted: bool = False

    def map_arrays(self, function: Callable[[FloatArray], FloatArray]) -> PassState:
        return replace(
            self,
            dr_score=function(self.dr_score),
            fitted_value=function(self.fitted_value),
            weight=function(self.weight),
        )

    def take_rows(self, rows: RowIndex) -> PassState:
        return self.map_arrays(lambda values: take_rows(values, rows))

    def write_rows(self, rows: RowIndex, new: PassState) -> PassState:
        """Return the state with `rows` set to `new`. It reuses this state's arrays."""
        return replace(
            new,
            dr_score=_write_rows(self.dr_score, rows, new.dr_score),
            fitted_value=_write_rows(self.fitted_value, rows, new.fitted_value),
            weight=_write_rows(self.weight, rows, new.weight),
        )


@dataclass(frozen=True)
class PassOptions:
    """The options of a pass, which scores the return from `first_step` on.

    `use_fitted_values` reports the fitted value v in place of the score g. `test_only`
    returns only each fold's test episodes. `row_signs` has the sign of each row's
    bound, and 0 for the estimate.
    """

    use_fitted_values: bool = False
    first_step: int = 0
    test_only: bool = True
    use_hinges: bool = False
    row_signs: tuple[float, ...] = (0.0,)


DEFAULT_OPTIONS = PassOptions()


@dataclass(frozen=True, eq=False)
class CensoringUpdate:
    """One stage's regression and weights, and the score g that resulted."""

    regression: OutcomeRegression
    weights: FloatArray
    dr_score: FloatArray


@dataclass(frozen=True, eq=False)
class StepInputs:
    """The inputs of one step's update, which is evaluated on `rows`.

    `incoming` is the state after the step, on all of the step's rows.
    """

    fold: FoldContext
    step: int
    policy: EvaluatedPolicy
    outcome: Outcome
    incoming: PassState
    regression: OutcomeRegression
    censoring: tuple[CensoringUpdate, ...]  # first stage first
    rows: RowSelection

    def copy_arrays(self) -> StepInputs:
        """Return inputs that stay valid after the pass has moved on."""
        incoming = self.incoming.map_arrays(np.copy)
        return replace(
            self,
            incoming=incoming,
            regression=self.regression.replace_target(incoming.fitted_value),
            censoring=tuple(
                CensoringUpdate(
                    c.regression.replace_target(c.regression.target.copy()),
                    c.weights,
                    c.dr_score.copy(),
                )
                for c in self.censoring
            ),
        )


# Maps each fold's inputs and doubly robust update to its adjusted update.
type StepAdjustment = Callable[[list[StepInputs], list[PassState]], list[PassState]]


def run_backward_pass(
    folds: Sequence[FoldContext],
    policy: EvaluatedPolicy,
    outcome: Outcome,
    adjust_step: StepAdjustment | None = None,
    options: PassOptions = DEFAULT_OPTIONS,
    resume_from: tuple[int, list[PassState]] | None = None,
) -> list[PassState]:
    """Return each fold's final state.

    `adjust_step` may replace the doubly robust update of any step. It receives all
    folds at once, so that they can share a solver call. `resume_from` has the first
    step of a finished pass and its states on all episodes, which are overwritten.
    """
    steps, n = outcome.data.steps, outcome.data.n_episodes
    shape = (len(outcome.rewards[0]), n)
    stop, states = resume_from or (
        len(steps),
        [PassState(np.zeros(shape), np.zeros(shape), np.ones((1, n))) for _ in folds],
    )
    for t in reversed(range(options.first_step, stop)):
        # No model is fitted after the first step, so its training rows need no scores.
        is_final = (
            options.test_only and t == options.first_step and len(steps[t].actions) == n
        )
        inputs = [
            _prepare_step(fold, t, policy, outcome, state, options, is_final)
            for fold, state in zip(folds, states, strict=True)
        ]
        # A batch keeps no bases, so it saves nothing if the only step needs them.
        size = 1 if adjust_step is not None and len(steps) == 1 else len(folds)
        for batch in batched((each.regression for each in inputs), size, strict=True):
            fit_together(batch, policy[t].action_probabilities)
        updates = [_apply_policy(step, options) for step in inputs]
        if adjust_step is not None:
            updates = adjust_step(inputs, updates)
        if is_final:
            return updates
        states = [
            state.write_rows(steps[t].rows, update)
            for state, update in zip(states, updates, strict=True)
        ]
    return [
        state.take_rows(fold.test_episodes) if options.test_only else state
        for fold, state in zip(folds, states, strict=True)
    ]


def _prepare_step(
    fold: FoldContext,
    step: int,
    policy: EvaluatedPolicy,
    outcome: Outcome,
    state: PassState,
    options: PassOptions,
    test_only: bool,
) -> StepInputs:
    """Add the step's reward to `state` in place, and adjust for its censoring."""
    reward = outcome.rewards[step]
    state.dr_score[:, : reward.shape[1]] += reward
    state.fitted_value[:, : reward.shape[1]] += reward
    target_key = None if state.is_adjusted else policy[step + 1 :]
    incoming = state.take_rows(outcome.data.steps[step].rows)
    regression = OutcomeRegression(
        fold,
        step,
        outcome,
        incoming.fitted_value,
        target_key,
        use_hinges=options.use_hinges,
    )
    if outcome.is_pooled:
        regression = PooledRegression(
            fold,
            step,
            outcome,
            incoming.fitted_value,
            target_key,
            later=policy[step + 1 :],
        )
    censoring: tuple[CensoringUpdate, ...] = ()
    for stage, weights in reversed(
        list_stage_weights(fold.fits, outcome, policy, step)
    ):
        stage_regression = replace(regression, stage=stage)
        incoming = _adjust_for_censoring(
            stage_regression, policy[step].is_unobservable, weights, incoming, options
        )
        censoring = (
            CensoringUpdate(stage_regression, weights, incoming.dr_score),
            *censoring,
        )
        target_key = None if incoming.is_adjusted else target_key
        regression = replace(
            regression, target=incoming.fitted_value, target_key=target_key
        )
    rows = fold.get_test_rows(step) if test_only else fold.get_all_rows(step)
    return StepInputs(
        fold, step, policy, outcome, incoming, regression, censoring, rows
    )


def _adjust_for_censoring(
    regression: OutcomeRegression,
    is_unobservable: BoolArray | None,
    weights: FloatArray,
    state: PassState,
    options: PassOptions,
) -> PassState:
    """Apply the doubly robust update for the policy that prevents censoring."""
    fold, step = regression.fold, regression.step
    all_rows, predicted = fold.get_all_rows(step), state.fitted_value.copy()
    is_reached = fold.fits.steps[step].find_reached(regression.stage)
    for action in fold.fits.observed_actions[step]:
        rows = np.flatnonzero((all_rows.actions == action) & is_reached)
        predicted[:, rows] = regression.predict(
            action, RowSelection(rows, all_rows.actions[rows])
        )
    if is_unobservable is not None:
        imputed = _impute_unsupported(regression, predicted, all_rows, options)
        predicted = np.where(is_unobservable, imputed, predicted)
    return replace(
        state,
        dr_score=predicted + weights * (state.dr_score - predicted),
        fitted_value=predicted,
        weight=weights * state.weight,
        is_adjusted=state.is_adjusted or is_unobservable is not None,
    )


def _apply_policy(inputs: StepInputs, options: PassOptions) -> PassState:
    """Return the doubly robust update on `inputs.rows`."""
    rows, fits, policy = inputs.rows, inputs.fold.fits, inputs.policy[inputs.step]
    state = inputs.incoming.take_rows(rows.index)
    if not policy.action_probabilities:
        return state
    fitted_value, predicted_taken = np.zeros((2, *state.fitted_value.shape))
    ratio = np.zeros(len(rows.actions))
    for action, probability in policy.action_probabilities.items():
        unsupported = policy.unsupported_probabilities.get(action)
        total = probability if unsupported is None else probability + unsupported
        predicted = inputs.regression.predict_where(
            action, rows, take_rows(total, rows.index)
        )
        positions, step_rows = rows.get_action_rows(action)
        predicted_taken[:, positions] = take_rows(predicted, positions)
        ratio[positions] = take_rows(probability, step_rows)
        if unsupported is not None:
            imputed = _impute_unsupported(inputs.regression, predicted, rows, options)
            fitted_value = fitted_value + take_rows(unsupported, rows.index) * imputed
        predicted *= take_rows(probability, rows.index)
        fitted_value += predicted
    ratio *= get_inverse_propensities(fits, inputs.policy, inputs.step)[rows.index]
    dr_score = fitted_value + ratio * (state.dr_score - predicted_taken)
    if np.any(observed := take_rows(policy.observed_probability, rows.index)):
        dr_score += observed * state.dr_score
        fitted_value += observed * state.fitted_value
        ratio += observed
    is_adjusted = state.is_adjusted or bool(policy.unsupported_probabilities)
    return PassState(
        dr_score, fitted_value, ratio * state.weight, state.log, is_adjusted
    )


def _impute_unsupported(
    regression: OutcomeRegression,
    predicted: FloatArray,
    rows: RowSelection,
    options: PassOptions,
) -> FloatArray:
    """Return `predicted` for the estimate, and the extreme return for each bound."""
    signs = np.array(options.row_signs)[:, None]
    extremes = regression.outcome.get_extreme_returns(regression.step, signs)
    if extremes.shape[1] > 1:
        extremes = take_rows(extremes, rows.index)
    return np.where(signs == 0, predicted, extremes)


def _write_rows(values: FloatArray, rows: RowIndex, new: FloatArray) -> FloatArray:
    if new.shape[1] == values.shape[1]:
        return new
    if len(new) > len(values):
        values = np.repeat(values, len(new), axis=0)
    values[:, rows] = new
    return values

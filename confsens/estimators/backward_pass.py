"""The backward pass: doubly robust scores, from the last step to the first.

`BackwardPass.run_steps` is the whole loop. It passes each choice to an `Updater`: first
the step's stages of censoring, last stage first, and then its action. No update
modifies the arrays that it is given, so the caller may keep them. The symbols are those
of docs/method.md.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import batched
from math import prod

import numpy as np

from confsens.arrays import (
    ALL_ROWS,
    BoolArray,
    FloatArray,
    RowIndex,
    align_batch,
    take_rows,
)
from confsens.data.episodes import EvaluatedPolicy, Outcome, Stage
from confsens.estimators.scores import FitLog
from confsens.estimators.weights import get_inverse_propensities, list_stage_weights
from confsens.models.folds import FoldContext, RowSelection
from confsens.models.pooled import build_outcome_regression
from confsens.models.regressions import OutcomeRegression, fit_in_batches


@dataclass(frozen=True)
class PassOptions:
    """The options of a pass, which scores the return from `first_step` on.

    Attributes
    ----------
    use_fitted_values : bool
        Whether the result is the fitted value v, in place of the score g.
    test_only : bool
        Whether to return each fold's test episodes, in place of all running ones.
    use_hinges : bool
        Whether hinge terms join the least-squares outcome formulas.
    row_signs : tuple of float
        The sign of each row's bound, and 0 for the estimate.
    updates_stages : bool
        Whether every stage of censoring needs an update of its own, also in a sweep.
    """

    use_fitted_values: bool = False
    first_step: int = 0
    test_only: bool = True
    use_hinges: bool = False
    row_signs: tuple[float, ...] = (0.0,)
    updates_stages: bool = False


DEFAULT_OPTIONS = PassOptions()


@dataclass(frozen=True, eq=False)
class PassState:
    """Each episode's score g, fitted value v and weight k of the later steps.

    Each array has shape (batch, episodes), for the episodes that are still running.
    Its batch is that of the outcome until it needs a row for each bound. Between the
    two axes, g and v have the part of `Outcome.horizon_shape` that has been reached.
    Adding `history_offset` to v makes it a function of the history alone. If no fit
    reads g, it may cover only the episodes that `is_scored` marks, which may be longer.
    """

    dr_score: FloatArray
    fitted_value: FloatArray
    weight: FloatArray
    log: FitLog = field(default_factory=FitLog)
    history_offset: FloatArray | None = None
    is_scored: BoolArray | None = None

    @cached_property
    def scored_rows(self) -> RowIndex:
        """The episodes of v that g covers."""
        return self._find_scored(self.fitted_value.shape[-1])

    @property
    def history_value(self) -> FloatArray:
        offset = self.history_offset
        return self.fitted_value if offset is None else self.fitted_value + offset

    def locate_scores(self, rows: RowIndex) -> tuple[RowIndex, RowIndex]:
        """Return the `rows` that g covers, as indices into `rows` and into g."""
        if self.is_scored is None:
            return ALL_ROWS, rows
        count = self.fitted_value.shape[-1]
        positions = np.flatnonzero(self.is_scored[:count][rows])
        if isinstance(rows, slice) and not rows.start:
            return positions, slice(len(positions))
        index = np.arange(count)[rows][positions]
        return positions, np.searchsorted(np.arange(count)[self.scored_rows], index)

    def take_rows(self, rows: RowIndex) -> PassState:
        return replace(
            self,
            is_scored=take_rows(self.is_scored, rows),
            dr_score=take_rows(self.dr_score, self.locate_scores(rows)[1]),
            fitted_value=take_rows(self.fitted_value, rows),
            weight=take_rows(self.weight, rows),
            history_offset=take_rows(self.history_offset, rows),
        )

    def replace_rows(self, rows: RowIndex, new: PassState) -> PassState:
        """Return the state with `new` at `rows`. The other rows get no offset."""
        if (offset := new.history_offset) is not None:
            offset = _replace_rows(np.zeros_like(self.weight[:1]), rows, offset)
        return replace(
            new,
            is_scored=self.is_scored,
            dr_score=_replace_rows(
                self.dr_score, self.locate_scores(rows)[1], new.dr_score
            ),
            fitted_value=_replace_rows(self.fitted_value, rows, new.fitted_value),
            weight=_replace_rows(self.weight, rows, new.weight),
            history_offset=offset,
        )

    def add_reward(self, reward: FloatArray) -> PassState:
        """Add a step's `reward`, whose last episodes are those that end at the step."""
        weight, added_count = self.weight, reward.shape[1] - self.weight.shape[1]
        if added_count:
            weight = np.hstack([weight, np.ones((len(weight), added_count))])
        if (offset := self.history_offset) is not None:
            offset = np.pad(offset, ((0, 0), (0, added_count)))
        scored = take_rows(reward, self._find_scored(reward.shape[1]))
        return replace(
            self,
            dr_score=_add_prefix(scored, self.dr_score),
            fitted_value=_add_prefix(reward, self.fitted_value),
            weight=weight,
            history_offset=offset,
        )

    def append_horizon(self, reward: FloatArray) -> PassState:
        """Add the horizon that ends at this step, with its last `reward`."""

        def append_values(values: FloatArray, last: FloatArray) -> FloatArray:
            last = np.broadcast_to(last, (len(values), *last.shape))
            return np.concatenate([values, last], axis=1)

        return replace(
            self,
            dr_score=append_values(self.dr_score, take_rows(reward, self.scored_rows)),
            fitted_value=append_values(self.fitted_value, reward),
        )

    def add_log(self, log: FitLog) -> PassState:
        return replace(self, log=self.log + log)

    def _find_scored(self, count: int) -> RowIndex:
        is_scored = self.is_scored
        return ALL_ROWS if is_scored is None else np.flatnonzero(is_scored[:count])


# Maps each fold's inputs at one choice to its update.
type Updater = Callable[[Sequence[StepInputs]], list[PassState]]


def apply_policies(inputs: Sequence[StepInputs]) -> list[PassState]:
    """Return each fold's update without confounding."""
    return [each.apply_policy() for each in inputs]


@dataclass(frozen=True, eq=False)
class BackwardPass:
    """One policy's pass on a batch of folds, which share small fits and solver calls.

    `later_states` has each fold's state at the step after `options.first_step`, if an
    earlier pass has computed it.
    """

    folds: Sequence[FoldContext]
    policy: EvaluatedPolicy
    outcome: Outcome
    options: PassOptions = DEFAULT_OPTIONS
    later_states: Sequence[PassState] | None = None

    @property
    def steps(self) -> range:
        """The steps to update, last first."""
        first, count = self.options.first_step, len(self.outcome.data.steps)
        return range(count - 1 if self.later_states is None else first, first - 1, -1)

    @property
    def initial_states(self) -> list[PassState]:
        """Each fold's state before the first update. By default no episode runs."""
        values = np.zeros((1, 1, 0) if self.outcome.horizon_shape else (1, 0))
        empty = PassState(values, values, np.ones((1, 0)))
        if self.later_states:
            return list(self.later_states)
        is_sparse = self.outcome.is_swept and self.options.test_only
        return [
            replace(empty, is_scored=fold.is_test if is_sparse else None)
            for fold in self.folds
        ]

    def run_steps(self, update: Updater = apply_policies) -> list[PassState]:
        """Return each fold's final state."""
        states = self.initial_states
        for step in self.steps:
            inputs = self.prepare_step(step, states, update)
            states = list(
                map(StepInputs.merge_update, inputs, update(inputs), strict=True)
            )
        return states

    def record_inputs(self) -> list[list[StepInputs]]:
        """Return each fold's inputs at every step, first step first."""
        states, recorded = self.initial_states, []
        for step in self.steps:
            recorded.insert(0, inputs := self.prepare_step(step, states))
            if step > self.options.first_step:
                states = [each.merge_update(each.apply_policy()) for each in inputs]
        return recorded

    def prepare_step(
        self, step: int, states: Sequence[PassState], update: Updater = apply_policies
    ) -> list[StepInputs]:
        """Return each fold's inputs at the action, given its state at the next step."""
        inputs = [
            self._add_reward(fold, step, state)
            for fold, state in zip(self.folds, states, strict=True)
        ]
        stages = list_stage_weights(self.folds[0].fits, self.outcome, self.policy, step)
        later = [each for each in stages if each[0].follows_outcome]
        inputs = [each.append_horizon() for each in _run_stages(inputs, later, update)]
        earlier = stages[: len(stages) - len(later)]
        if earlier and self._can_merge_stages(step):
            inputs = [each.merge_stages(dict(earlier)) for each in inputs]
        else:
            inputs = _run_stages(inputs, earlier, update)
        # A batch keeps no bases, so it saves nothing if the only step needs them.
        needs_bases = len(self.options.row_signs) > 1 and len(self.policy) == 1
        size = 1 if needs_bases else len(inputs)
        for batch in batched((each.regression for each in inputs), size, strict=True):
            fit_in_batches(batch, self.policy[step].action_probabilities)
        return inputs

    def _can_merge_stages(self, step: int) -> bool:
        """Return whether only the action's fit would read the stages' fitted values.

        In a sweep it has the same columns, and would reproduce them.
        """
        policy = self.policy[step]
        is_read = np.any(policy.observed_probability) or policy.has_unsupported
        return self.outcome.is_swept and not (is_read or self.options.updates_stages)

    def _add_reward(self, fold: FoldContext, step: int, state: PassState) -> StepInputs:
        policy, outcome, options = self.policy, self.outcome, self.options
        running = state.add_reward(outcome.rewards[step])
        incoming = running.take_rows(outcome.data.steps[step].rows)
        regression = build_outcome_regression(
            fold,
            step,
            outcome,
            incoming.fitted_value,
            policy[step + 1 :],
            use_hinges=options.use_hinges,
        )
        return StepInputs(
            fold, step, policy, outcome, options, running, incoming, regression
        )


def _run_stages(
    inputs: list[StepInputs],
    stages: Sequence[tuple[Stage, FloatArray]],
    update: Updater,
) -> list[StepInputs]:
    for stage, weights in reversed(stages):
        inputs = [each.enter_stage(stage, weights) for each in inputs]
        inputs = list(map(StepInputs.leave_stage, inputs, update(inputs), strict=True))
    return inputs


@dataclass(frozen=True, eq=False)
class CensoringUpdate:
    """One stage's regression and weights, and the state that resulted."""

    regression: OutcomeRegression
    actions: Sequence[int]
    weights: FloatArray
    state: PassState


@dataclass(frozen=True, eq=False)
class StepInputs:
    """The inputs of one fold's update at one choice: an action, or staying uncensored.

    Attributes
    ----------
    running : PassState
        The state after the step plus its reward, for all running episodes.
    incoming : PassState
        The same on the step's rows, adjusted for the censoring after the choice.
    regression : OutcomeRegression
        The outcome model q of `incoming.fitted_value`.
    censoring : tuple of CensoringUpdate
        Those adjustments, first stage first.
    stage_weights : array, optional
        The censoring weights, if the choice is a stage of censoring.
    merged_weights : dict of Stage to array
        Those of the stages that form one choice with the action, and do not adjust
        `incoming`. `regression` is then fitted on the rows that pass them.
    """

    fold: FoldContext
    step: int
    policy: EvaluatedPolicy
    outcome: Outcome
    options: PassOptions
    running: PassState
    incoming: PassState
    regression: OutcomeRegression
    censoring: tuple[CensoringUpdate, ...] = ()
    stage_weights: FloatArray | None = None
    merged_weights: Mapping[Stage, FloatArray] = field(default_factory=dict)

    @property
    def stage(self) -> Stage | None:
        """The stage of censoring, or None for the action."""
        return None if self.stage_weights is None else self.regression.stage

    @property
    def inverse_propensities(self) -> FloatArray:
        """Those of the action taken, times the `merged_weights`."""
        inverse = get_inverse_propensities(self.fold.fits, self.policy, self.step)
        return prod(self.merged_weights.values(), start=inverse)

    @property
    def is_final(self) -> bool:
        """Whether no model follows, so that only the test episodes need a score."""
        is_first = self.step == self.options.first_step and self.stage is None
        return self.options.test_only and is_first

    @property
    def rows(self) -> RowSelection:
        """The rows on which the update is evaluated."""
        if self._has_only_test_rows:
            return self.fold.get_test_rows(self.step)
        return self.fold.get_all_rows(self.step)

    def list_read_actions(self, step: int) -> list[int]:
        """Return the actions at `step` whose rows' later values enter the result.

        A pass that is not swept may also be asked about actions outside the policy.
        """
        fits, policy = self.fold.fits, self.policy[step]
        actions = fits.observed_actions[step]
        is_shared = bool(fits.steps[step].regressors.counterfactual_designs)
        if (
            not self.outcome.is_swept
            or is_shared
            or np.any(policy.observed_probability)
        ):
            return actions
        return [a for a in actions if a in policy.action_probabilities] or actions

    def find_read_rows(self) -> BoolArray:
        """Mark the `rows` of the update that the preceding choice reads."""
        fits = self.fold.fits
        step = self.step - (self.stage is None)
        is_read = np.ones(fits.n_episodes, dtype=bool)
        if step >= self.options.first_step:
            data = fits.steps[step]
            is_read[data.rows] = np.isin(data.actions, self.list_read_actions(step))
        return is_read[fits.steps[self.step].rows][self.rows.index]

    @property
    def _has_only_test_rows(self) -> bool:
        fits = self.fold.fits
        return self.is_final and len(fits.steps[self.step].actions) == fits.n_episodes

    def append_horizon(self) -> StepInputs:
        """Add any horizon that ends with this step's outcome."""
        if (reward := self.outcome.final_rewards.get(self.step)) is None:
            return self
        rows = self.fold.fits.steps[self.step].rows
        incoming = self.incoming.append_horizon(take_rows(reward, rows))
        running = replace(incoming, is_scored=self.running.is_scored)
        if incoming.weight.shape[1] < reward.shape[1]:
            running = self.running.append_horizon(reward)
        regression = replace(self.regression, target=incoming.fitted_value)
        return replace(self, running=running, incoming=incoming, regression=regression)

    def merge_stages(self, weights: Mapping[Stage, FloatArray]) -> StepInputs:
        regression = replace(self.regression, stage=max(weights))
        return replace(self, regression=regression, merged_weights=weights)

    def enter_stage(self, stage: Stage, weights: FloatArray) -> StepInputs:
        regression = replace(self.regression, stage=stage)
        return replace(self, regression=regression, stage_weights=weights)

    def leave_stage(self, update: PassState) -> StepInputs:
        """Return the inputs of the action, given the `update` of this stage."""
        assert self.stage_weights is not None
        passed = CensoringUpdate(
            self.regression,
            self.list_read_actions(self.step),
            self.stage_weights,
            update,
        )
        return replace(
            self,
            incoming=update,
            regression=replace(self.regression, target=update.fitted_value, stage=None),
            censoring=(passed, *self.censoring),
            stage_weights=None,
        )

    def apply_policy(self) -> PassState:
        """Return the doubly robust update on `rows`."""
        if self.stage is not None and self.stage_weights is not None:
            return self._prevent_censoring(self.stage, self.stage_weights)
        rows, policy = self.rows, self.policy[self.step]
        state = self.incoming.take_rows(rows.index)
        if not policy.action_probabilities:
            return state
        inverse = self.inverse_propensities[rows.index]
        ratio = np.zeros(len(rows.actions))
        dr_score, fitted_value, scored = None, None, state.scored_rows
        for action, probability in policy.action_probabilities.items():
            unsupported = policy.unsupported_probabilities.get(action)
            total = probability if unsupported is None else probability + unsupported
            predicted = self.regression.predict_where(
                action, rows, take_rows(total, rows.index)
            )
            if unsupported is not None:
                imputed = take_rows(unsupported, rows.index) * _impute_unsupported(
                    self.regression, predicted, rows, self.options
                )
                dr_score = _add_in_place(dr_score, take_rows(imputed, scored).copy())
                fitted_value = _add_in_place(fitted_value, imputed)
            mass = take_rows(probability, rows.index)
            action_ratio = np.where(rows.actions == action, mass * inverse, 0.0)
            ratio += action_ratio
            term = (mass - action_ratio)[scored] * take_rows(predicted, scored)
            dr_score = _add_in_place(dr_score, term)
            if np.any(mass != 1):
                predicted *= mass
            fitted_value = _add_in_place(fitted_value, predicted)
        assert fitted_value is not None
        if np.any(observed := take_rows(policy.observed_probability, rows.index)):
            fitted_value = _add_in_place(fitted_value, observed * state.fitted_value)
            ratio += observed
        return replace(
            state,
            dr_score=_add_in_place(dr_score, ratio[scored] * state.dr_score),
            fitted_value=fitted_value,
            weight=ratio * state.weight,
            history_offset=None,
        )

    def merge_update(self, update: PassState) -> PassState:
        """Return the state at this step, given the `update` of `rows`."""
        if self._has_only_test_rows:
            return update
        fits = self.fold.fits
        state = self.running.replace_rows(fits.steps[self.step].rows, update)
        if not self.is_final:
            return state
        # The episodes that ended before this step have no return to go.
        state = state.add_reward(np.zeros((1, fits.n_episodes)))
        return state.take_rows(self.fold.test_episodes)

    def _prevent_censoring(self, stage: Stage, weights: FloatArray) -> PassState:
        """Apply the update for the policy of staying."""
        fits, regression, state = self.fold.fits, self.regression, self.incoming
        is_reached = fits.steps[self.step].find_reached(stage)
        actions = self.list_read_actions(self.step)
        predicted = regression.predict_taken(actions, is_reached)
        if (is_unobservable := self.policy[self.step].is_unobservable) is not None:
            imputed = _impute_unsupported(
                regression, predicted, self.rows, self.options
            )
            predicted = np.where(is_unobservable, imputed, predicted)
        means = take_rows(predicted, state.scored_rows)
        dr_score = state.dr_score - means
        dr_score *= weights[state.scored_rows]
        dr_score += means
        return replace(
            state,
            dr_score=dr_score,
            fitted_value=predicted,
            weight=weights * state.weight,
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
    return np.where(
        align_batch(signs == 0, predicted), predicted, align_batch(extremes, predicted)
    )


def _add_in_place(total: FloatArray | None, term: FloatArray) -> FloatArray:
    """Return the sum, which overwrites the argument with the larger batch."""
    if total is None:
        return term
    return np.add(total, term, out=total if len(total) >= len(term) else term)


def _add_prefix(values: FloatArray, prefix: FloatArray) -> FloatArray:
    """Return `values` plus `prefix`, which covers its first episodes."""
    values, count = align_batch(values, prefix), prefix.shape[-1]
    if not count:
        return values
    shape = np.broadcast_shapes(values.shape[:-1], prefix.shape[:-1])
    total = np.empty((*shape, values.shape[-1]))
    np.add(values[..., :count], prefix, out=total[..., :count])
    total[..., count:] = values[..., count:]
    return total


def _replace_rows(values: FloatArray, rows: RowIndex, new: FloatArray) -> FloatArray:
    if new.shape[-1] == values.shape[-1]:
        return new
    result = values.repeat(len(new) if len(values) == 1 else 1, axis=0)
    result[..., rows] = new
    return result

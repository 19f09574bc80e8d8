"""The recorded decisions, their outcome and the evaluated policies, as plain arrays.

Episodes are ordered by decreasing length. Matrices have shape (columns, rows). Steps
are zero-based. An action code is an index into the action labels, or is negative for
an action that never occurs.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property, partial, reduce
from operator import or_
from typing import Any

import numpy as np
import pandas as pd

from confsens.arrays import (
    ALL_ROWS,
    BoolArray,
    FloatArray,
    IntArray,
    RowIndex,
    sum_by_group,
    take_rows,
)
from confsens.cache import Cache, Digestible
from confsens.data.follow_up import FollowUp
from confsens.data.regressors import Regressors
from confsens.errors import DataError
from confsens.formula.design import Design

type Probability = FloatArray | float

# A policy is refused if a larger fraction of its decisions violates positivity.
MAX_UNSUPPORTED = 0.01
# An action expected more often than this and never observed is structurally absent.
MIN_EXPECTED_COUNT = 10
# A censoring model is shrunk or reduced to this many events per effective parameter.
MIN_EVENTS_PER_PARAMETER = 2
# Below this discount factor, a step's rewards have underflowed.
MIN_DISCOUNT_FACTOR = 1e-200
# With fewer rows for each distinct state, a table of states saves no time.
_MIN_ROWS_PER_STATE = 4
# The data are cut off if the longest episodes are less likely to end together.
_CUT_OFF_P_VALUE = 0.001


@dataclass(frozen=True, eq=False)
class EpisodeData(Digestible):
    """Actions, designs, weights and clusters: all the data except the outcome."""

    steps: tuple[Step, ...]
    weights: FloatArray
    clusters: IntArray | None
    is_complete: BoolArray  # never censored
    propensity_designs: tuple[PropensityDesign, ...] = ()
    censoring_designs: tuple[PropensityDesign, ...] = ()
    logged_propensities: Mapping[int, Propensities] = field(default_factory=dict)
    # It applies before the outcome.
    logged_censoring: Mapping[int, Propensities] = field(default_factory=dict)
    follow_up: FollowUp | None = None  # for a time to an event
    is_point_treatment: bool = False  # no episode ever changes its action
    transitions: Transitions | None = None  # for a pooled outcome model
    dropped_count: int = 0  # episodes that missing="drop" removed

    @property
    def has_durations(self) -> bool:
        """Whether the outcome is `Surv(time, event)`."""
        return self.follow_up is not None and self.follow_up.regressors is not None

    @property
    def has_late_entry(self) -> bool:
        return self.follow_up is not None and self.follow_up.entry is not None

    @property
    def has_outcome_estimator(self) -> bool:
        """Whether some outcome model is a scikit-learn estimator."""
        return any(step.regressors.estimator is not None for step in self.steps)

    @property
    def n_episodes(self) -> int:
        return len(self.weights)

    @property
    def n_decision_steps(self) -> int:
        return 1 if self.is_point_treatment else len(self.steps)

    @property
    def n_decisions(self) -> int:
        return sum(len(step.actions) for step in self.steps)


@dataclass(frozen=True, eq=False)
class Step(Digestible):
    """One step. Arrays are aligned with `rows`, the episodes that have an action.

    Outside `decision_rows`, an index into those, the action is in force but not chosen.
    """

    rows: RowIndex
    actions: IntArray
    regressors: Regressors
    censoring: Mapping[Stage, Censoring] = field(default_factory=dict)
    decision_rows: RowIndex = ALL_ROWS

    @property
    def decision_count(self) -> int:
        return len(self.actions[self.decision_rows])

    @property
    def has_decision(self) -> BoolArray:
        return self.expand_decisions(np.ones(self.decision_count, dtype=bool), False)

    def expand_decisions(self, values: np.ndarray, default: Any) -> np.ndarray:
        """Return (..., decisions) `values` on all rows, with `default` elsewhere."""
        if isinstance(self.decision_rows, slice):
            return values
        shape = (*values.shape[:-1], len(self.actions))
        expanded = np.full(shape, default, dtype=values.dtype)
        expanded[..., self.decision_rows] = values
        return expanded

    def expand_propensities(self, fitted: Propensities) -> Propensities:
        """Add the rows without a decision to `fitted`, with a propensity of 1."""
        if isinstance(self.decision_rows, slice):
            return fitted
        by_action, zeros = fitted.by_action, np.zeros(len(fitted.taken))
        if by_action is not None:
            by_action = {
                a: self.expand_decisions(by_action.get(a, zeros), self.actions == a)
                for a in sorted({*by_action, *np.unique(self.actions).tolist()})
            }
        return Propensities(self.expand_decisions(fitted.taken, 1), by_action, fitted)

    def build_constant_policy(self, action: int) -> StepPolicy:
        """Return the policy that takes `action` at every decision."""
        if isinstance(self.decision_rows, slice):
            return StepPolicy({action: 1.0})
        return StepPolicy({action: 1.0 * self.has_decision}, 1.0 * ~self.has_decision)

    def get_response(self, stage: Stage | None) -> tuple[RowIndex, IntArray]:
        """Return the rows and the codes of the censoring at `stage`, or the action."""
        if stage is None:
            return self.decision_rows, self.actions[self.decision_rows]
        censoring = self.censoring[stage]
        return censoring.rows, censoring.is_censored.astype(np.int8)

    def find_reached(self, stage: Stage | None) -> BoolArray:
        """Mark the rows that reach `stage`; all rows if there is none."""
        is_reached = np.full(len(self.actions), stage is None)
        is_reached[self.get_response(stage)[0]] = True
        return is_reached

    def find_censored(self, stage: Stage) -> BoolArray:
        """Mark the rows that are censored at `stage`."""
        return self.find_reached(stage) & ~self.find_uncensored(stage)

    def find_uncensored(self, stage: Stage | None) -> BoolArray:
        """Mark the rows that reach and pass `stage`; all rows if there is none."""
        is_uncensored = np.full(len(self.actions), stage not in self.censoring)
        if stage is not None and (censoring := self.censoring.get(stage)):
            is_uncensored[censoring.rows] = ~censoring.is_censored
        return is_uncensored


class Stage(IntEnum):
    """A point within a step at which an episode can be censored, in order."""

    PLANNED_BEFORE_OUTCOME = 0
    BEFORE_OUTCOME = 1
    COMPETING = 2  # for a direct effect
    PLANNED_AFTER_OUTCOME = 3
    AFTER_OUTCOME = 4

    @property
    def is_drop_out(self) -> bool:
        return self in (Stage.BEFORE_OUTCOME, Stage.AFTER_OUTCOME)

    @property
    def is_planned(self) -> bool:
        return self in (Stage.PLANNED_BEFORE_OUTCOME, Stage.PLANNED_AFTER_OUTCOME)

    @property
    def follows_outcome(self) -> bool:
        return self > Stage.COMPETING


@dataclass(frozen=True, eq=False)
class Censoring:
    """The `rows` of a step that reach one stage, and which of them are censored."""

    rows: RowIndex
    is_censored: BoolArray


def stack_stage_rows(steps: Sequence[Step], stage: Stage | None) -> RowIndex:
    """Return the rows that reach `stage`, among the stacked decisions of `steps`."""
    if all(isinstance(step.get_response(stage)[0], slice) for step in steps):
        return ALL_ROWS
    masks = [s.has_decision if stage is None else s.find_reached(stage) for s in steps]
    return np.flatnonzero(np.concatenate(masks))


@dataclass(frozen=True, eq=False)
class PropensityDesign(Digestible):
    """The design of a propensity or censoring model on the stacked rows of `steps`.

    A censoring model has a `stage`, and covers the rows that reach it.
    """

    steps: tuple[int, ...]
    design: Design
    estimator: Any = field(compare=False)
    unwhitener: FloatArray | None = None  # maps a whitened design to centred columns
    stage: Stage | None = None
    level_terms: FloatArray | None = None  # on which `estimator` is recalibrated


@dataclass(frozen=True, eq=False)
class Propensities(Digestible):
    """One step's probabilities of the action taken and, if known, of every action."""

    taken: FloatArray
    by_action: Mapping[int, FloatArray] | None
    at_decisions: Propensities | None = None  # if some rows hold no decision


@dataclass(frozen=True, eq=False)
class StepPolicy(Digestible):
    """A policy at one step: the probability of each action, and of `observed()`.

    Attributes
    ----------
    uncancelled_probabilities : dict, optional
        Set by a contrast, to the part of each probability that is not shared.
    unsupported_probabilities : dict
        The probability that violates positivity. It is not in `action_probabilities`.
    is_unobservable : array, optional
        The decisions after which censoring is certain.
    has_absent_weight : bool
        Whether the limits must allow for importance weight that the sample lacks.
    action_scale, censoring_scale : array or float
        Factors on the step's weights, which truncate their cumulative product.
    stacked_rule : StackedRule, optional
        For a pooled outcome model, this step's rule at the decisions of all steps.
    contrast : pair of policies, optional
        Set at the first step, if confounded choices that both policies share cancel.
    """

    action_probabilities: Mapping[int, Probability]
    observed_probability: Probability = 0.0
    uncancelled_probabilities: Mapping[int, Probability] | None = None
    unsupported_probabilities: Mapping[int, Probability] = field(default_factory=dict)
    is_unobservable: BoolArray | None = None
    has_absent_weight: bool = False
    action_scale: Probability = 1.0
    censoring_scale: Probability = 1.0
    stacked_rule: StackedRule | None = None
    contrast: tuple[EvaluatedPolicy, EvaluatedPolicy] | None = None

    @property
    def unsupported_probability(self) -> Probability:
        return sum(self.unsupported_probabilities.values(), 0.0)

    @property
    def has_unsupported(self) -> bool:
        return bool(self.unsupported_probabilities) or self.is_unobservable is not None

    @property
    def confounded_probabilities(self) -> Mapping[int, Probability]:
        """The part of each action's probability that confounding can bias."""
        if self.uncancelled_probabilities is None:
            return self.action_probabilities
        return self.uncancelled_probabilities

    def find_differences(self, other: StepPolicy) -> BoolArray:
        """Mark the decisions at which some probability differs. It may be a scalar."""
        left, right = self.action_probabilities, other.action_probabilities
        pairs = [(self.observed_probability, other.observed_probability)]
        pairs += [(left.get(a, 0.0), right.get(a, 0.0)) for a in {*left, *right}]
        return reduce(or_, (np.abs(a - b) > 1e-14 for a, b in pairs))

    def has_same_probabilities(self, other: StepPolicy) -> bool:
        return not self.find_differences(other).any()


type EvaluatedPolicy = tuple[StepPolicy, ...]


OBSERVED_STEP = StepPolicy({}, observed_probability=1.0)


def shares_actions(policy: EvaluatedPolicy, others: Iterable[EvaluatedPolicy]) -> bool:
    """Return whether one of `others` takes an action of `policy` at the same step."""
    return any(
        step.action_probabilities.keys() & other_step.action_probabilities.keys()
        for other in others
        for step, other_step in zip(policy, other, strict=False)
    )


def could_be_unsampled(probability: Probability, n_rows: int) -> bool:
    """Return whether `n_rows` draws could well miss an action of `probability`."""
    expected_count = np.mean(probability) * n_rows
    return bool(np.max(probability) < 1 and expected_count <= MIN_EXPECTED_COUNT)


@dataclass(frozen=True, eq=False)
class Transitions(Digestible):
    """The decisions of all steps, as the one step of `data`. Step t has `starts[t]`.

    `next_rows` is the number of rows where no decision follows. If the outcome formula
    has few distinct `states`, `state_rows` has one row for each. Unless the data are
    cut off at the last step, its few rows are selected for ending, and are not used.
    """

    data: EpisodeData
    starts: IntArray
    episodes: IntArray
    next_rows: IntArray
    is_used: BoolArray
    is_lost: BoolArray  # censored after the reward, so that the next state is unknown
    discount: float
    is_cut_off: bool
    states: IntArray | None
    state_rows: IntArray | None

    @property
    def actions(self) -> IntArray:
        return self.data.steps[0].actions

    @property
    def regressors(self) -> Regressors:
        return self.data.steps[0].regressors

    def get_step_rows(self, step: int, rows: RowIndex = ALL_ROWS) -> RowIndex:
        """Return the stacked index of all rows of `step`, or of the array `rows`."""
        start, stop = self.starts[step : step + 2].tolist()
        return slice(start, stop) if isinstance(rows, slice) else start + rows


def build_transitions(
    data: EpisodeData, regressors: Regressors, discount: float
) -> Transitions:
    """Link each stacked decision of long data to the episode's next one."""
    counts = [len(step.actions) for step in data.steps]
    starts = np.cumsum([0, *counts])
    episodes = np.concatenate([np.arange(count) for count in counts])
    steps = np.repeat(np.arange(len(counts)), counts)
    has_next = episodes < np.array([*counts[1:], 0])[steps]
    is_used = ~_find_censored_rows(data, follows_outcome=False)
    # Without a cut-off, the longest episodes would all have ended there by chance.
    hazard = 1 - has_next[: starts[-2]].mean()
    is_cut_off = data.follow_up is not None or hazard ** counts[-1] < _CUT_OFF_P_VALUE
    is_used[starts[-2] :] &= is_cut_off
    actions = np.concatenate([step.actions for step in data.steps])
    step = Step(ALL_ROWS, actions, regressors)
    stacked = EpisodeData(
        (step,), data.weights[episodes], None, data.is_complete[episodes]
    )
    return Transitions(
        stacked,
        starts,
        episodes,
        np.where(has_next, starts[steps + 1] + episodes, starts[-1]),
        is_used & (discount**steps > MIN_DISCOUNT_FACTOR),
        _find_censored_rows(data, follows_outcome=True),
        discount,
        bool(is_cut_off),
        *find_states(regressors),
    )


def _find_censored_rows(data: EpisodeData, follows_outcome: bool) -> BoolArray:
    """Mark the stacked decisions that are censored after their reward, or before it."""
    masks = [np.zeros(len(step.actions), dtype=bool) for step in data.steps]
    for mask, step in zip(masks, data.steps, strict=True):
        for stage in step.censoring:
            if stage.follows_outcome == follows_outcome:
                mask |= step.find_censored(stage)
    return np.concatenate(masks)


def find_states(regressors: Regressors) -> tuple[IntArray | None, IntArray | None]:
    """Return each row's state and a row for each state, if states repeat often.

    Rows share a state if their designs agree under every action.
    """
    rng, keys = np.random.default_rng(0), np.zeros(regressors.design.n_rows)
    for design in regressors.counterfactual_designs.values() or [regressors.design]:
        keys += design.multiply_columns(rng.normal(size=(1, design.n_columns)))[0]
        if design.group_codes is not None:
            keys += rng.normal(size=design.n_groups)[design.group_codes]
    states, rows = _factorize_rows(keys)
    if _MIN_ROWS_PER_STATE * len(rows) > len(keys):
        return None, None
    return states, rows


@dataclass(frozen=True, eq=False)
class StackedRule(Digestible):
    """By action, the stacked rows at which a rule takes it, and its probabilities.

    Rows with the same state and probabilities have the same value, so `parts` has only
    their entry in `representatives`. Its last entry stands for the end of an episode.

    A learned policy has a rule for each fold of its training episodes. `get_fold_rule`
    applies one of them to every episode.
    """

    parts: Mapping[int, tuple[RowIndex, FloatArray]]
    representatives: IntArray
    learning_folds: LearningFolds | None = None
    get_fold_rule: Callable[[int], StackedRule] | None = None
    _fold_rules: Cache = field(default_factory=Cache, init=False, compare=False)

    def select_fold(self, fold: int | None) -> StackedRule:
        """Return the rule that a learned policy has for `fold`, and else this one."""
        if self.get_fold_rule is None or fold is None:
            return self
        return self._fold_rules.get_or_compute(fold, partial(self.get_fold_rule, fold))

    def merge_rows(self, values: FloatArray) -> FloatArray:
        """Sum (batch, stacked rows + 1) `values` into the representative rows."""
        return sum_by_group(values, self.representatives)


@dataclass(frozen=True, eq=False)
class LearningFolds:
    """Each episode's fold. Row f of `is_unseen` marks those that rule f never saw."""

    episode_folds: IntArray
    is_unseen: BoolArray


def stack_rule(transitions: Transitions, steps: Sequence[StepPolicy]) -> StackedRule:
    """Stack a rule's probabilities at the steps after the first."""
    first, *ends = transitions.starts[1:].tolist()
    taken, counts = transitions.actions[first:], np.diff([first, *ends])

    def stack_steps(values: Sequence[FloatArray | float]) -> FloatArray:
        pairs = zip(values, counts, strict=True)
        return np.concatenate([np.broadcast_to(x, count) for x, count in pairs])

    observed = stack_steps([step.observed_probability for step in steps])
    has_observed = observed.any()
    actions = {a for step in steps for a in step.action_probabilities}
    parts: dict[int, tuple[RowIndex, FloatArray]] = {}
    for action in sorted(actions | {*np.unique(taken[observed > 0]).tolist()}):
        values = stack_steps([s.action_probabilities.get(action, 0.0) for s in steps])
        if has_observed:
            values = values + observed * (taken == action)
        index = np.flatnonzero(values != 0)
        rows: RowIndex = slice(first, ends[-1])
        if len(index) < len(values):
            rows, values = first + index, values[index]
        parts[action] = (rows, values)
    return _merge_equal_rows(transitions, parts)


def _merge_equal_rows(
    transitions: Transitions, parts: dict[int, tuple[RowIndex, FloatArray]]
) -> StackedRule:
    """Keep one of the rows that have the same state and the same probabilities."""
    index = np.arange(len(transitions.episodes) + 1)
    if transitions.states is None:
        return StackedRule(parts, index)
    rng = np.random.default_rng(0)
    keys = rng.normal(size=transitions.states.max() + 1)[transitions.states]
    for rows, probabilities in parts.values():
        keys[rows] += rng.normal() * probabilities
    codes, code_rows = _factorize_rows(keys)
    representatives = np.append(code_rows[codes], index[-1])
    is_kept = representatives == index
    for action, (rows, probabilities) in parts.items():
        positions = np.flatnonzero(is_kept[rows])
        parts[action] = (index[rows][positions], probabilities[positions])
    return StackedRule(parts, representatives)


def _factorize_rows(keys: FloatArray) -> tuple[IntArray, IntArray]:
    """Return each key's code, and a row for each code."""
    codes, distinct = pd.factorize(keys)
    rows = np.zeros(len(distinct), dtype=np.intp)
    rows[codes] = np.arange(len(codes))
    return codes, rows


@dataclass(frozen=True, eq=False)
class Outcome(Digestible):
    """Discounted rewards by step, each of shape (n_outcomes, episodes still running).

    Attributes
    ----------
    is_binary : bool
        Whether the return to go takes at most two values at every step.
    is_binomial : bool
        Whether formula models use the logit link rather than the identity.
    is_auxiliary : bool
        Whether to fit by least squares even if a scikit-learn estimator is declared.
    extra_regressors : list of (n_outcomes, n_regressors, n_rows) arrays, optional
        Regressors to append to each step's outcome model.
    modifiers : (n_terms, n_episodes) array, optional
        The terms of `by=`, which join the hinge terms wherever those are used.
    lowest_returns : dict of step to (n_outcomes, n_episodes) array
        Each episode's lowest possible return to go, in place of the sample's minimum.
    horizon : Horizon, optional
        For `Surv`, whose rewards are then the events observed by that time.
    is_pooled : bool
        Whether each step's model is fitted on the transitions of all steps.
    later_rewards : list of arrays
        Those after a horizon, which only a pooled model reads.
    is_swept : bool
        Whether it is a 0/1 return with the outcome model of a whole risk curve.
    final_rewards : dict of step to (1, episodes still running) array
        The last reward of each earlier horizon that a pass scores too, by decreasing
        step. Before that step, the horizon has `rewards`.
    """

    data: EpisodeData
    rewards: Sequence[FloatArray]
    is_binary: bool = False
    is_binomial: bool = False
    is_auxiliary: bool = False
    extra_regressors: Sequence[FloatArray] | None = None
    modifiers: FloatArray | None = None
    lowest_returns: Mapping[int, FloatArray] = field(default_factory=dict)
    horizon: Horizon | None = None
    is_pooled: bool = False
    later_rewards: Sequence[FloatArray] = ()
    is_swept: bool = False
    final_rewards: Mapping[int, FloatArray] = field(default_factory=dict)
    _cache: dict[int, ReturnToGo] = field(
        default_factory=dict, init=False, compare=False
    )

    @property
    def returns(self) -> FloatArray:
        """Each episode's total return, for the first outcome."""
        return self._returns_to_go[0][0]

    @property
    def uncensored_returns(self) -> FloatArray:
        return self.returns[self.data.is_complete]

    @property
    def horizon_shape(self) -> tuple[int, ...]:
        """The axis that a pass has before the episodes', last horizon first."""
        return (1 + len(self.final_rewards),) if self.final_rewards else ()

    @property
    def horizon_weights(self) -> FloatArray | float:
        """The censoring weights of `Surv`, which the policies' weights leave out."""
        return 1.0 if self.horizon is None else self.horizon.censoring_weights

    def get_return_to_go(self, step: int) -> ReturnToGo:
        if step not in self._cache:
            rows = self.data.steps[step].rows
            values = take_rows(self._returns_to_go[step], rows)
            self._cache[step] = (
                # All horizons share this range, also where one of them has no event.
                ReturnToGo(values, *np.reshape([0.0, 1.0, 0.0, 1.0], (4, 1, 1)))
                if self.is_swept
                else _summarize_returns(values, self.data.is_complete[rows])
            )
        return self._cache[step]

    def get_extreme_returns(self, step: int, signs: FloatArray) -> FloatArray:
        """Return the lowest return to go where `signs` is 1, and else the highest."""
        returns = self.get_return_to_go(step)
        lowest = returns.minimum
        if step in self.lowest_returns:
            lowest = take_rows(self.lowest_returns[step], self.data.steps[step].rows)
        elif step == 0 and self.binary_range is not None:
            return np.where(signs > 0, *self.binary_range)
        return np.where(signs > 0, lowest, returns.maximum)

    def get_modifiers(self, step: int) -> FloatArray | None:
        """Return `modifiers` on the step's rows, with a leading batch axis."""
        rows = self.data.steps[step].rows
        return None if self.modifiers is None else take_rows(self.modifiers, rows)[None]

    @cached_property
    def binary_range(self) -> tuple[float, float] | None:
        """The two possible returns of a binary outcome, and otherwise None."""
        if not self.is_binary:
            return None
        returns = self.uncensored_returns
        minimum, maximum = float(returns.min()), float(returns.max())
        if minimum < maximum:
            return minimum, maximum
        return (0.0, 1.0) if minimum in (0, 1) else None

    @cached_property
    def stacked_rewards(self) -> FloatArray:
        """The undiscounted reward of each transition."""
        return self._stack_undiscounted([*self.rewards, *self.later_rewards])

    @cached_property
    def stacked_returns(self) -> Outcome:
        """Each transition's return to go, which gives a pooled model its range."""
        assert self.data.transitions is not None
        totals = _accumulate_rewards([*self.rewards, *self.later_rewards])
        returns = [self._stack_undiscounted(totals)]
        flags = (self.is_binary, self.is_binomial, self.is_auxiliary)
        return Outcome(self.data.transitions.data, returns, *flags)

    def _stack_undiscounted(self, by_step: Sequence[FloatArray]) -> FloatArray:
        assert self.data.transitions is not None
        discount = self.data.transitions.discount
        return np.hstack([x / (discount**t or 1) for t, x in enumerate(by_step)])

    @cached_property
    def _returns_to_go(self) -> list[FloatArray]:
        return _accumulate_rewards(self.rewards)


@dataclass(frozen=True, eq=False)
class ReturnToGo:
    """The return from one step on, for the episodes that decide at that step.

    `values` has shape (n_outcomes, n_rows). The statistics have shape (n_outcomes, 1)
    and exclude censored episodes.
    """

    values: FloatArray
    minimum: FloatArray
    maximum: FloatArray
    center: FloatArray
    scale: FloatArray


@dataclass(frozen=True, eq=False)
class Horizon:
    """The time by which a `Surv` outcome counts the event, and the censoring by then.

    `is_unobservable` marks the episodes that could hardly be followed so long.
    """

    time: float
    censoring_weights: FloatArray
    is_unobservable: BoolArray | None


def build_outcome(
    data: EpisodeData, rewards: Sequence[FloatArray], family: str | None
) -> Outcome:
    """Return the declared outcome. `family=None` is binomial for a binary return."""
    uncensored = [
        values[data.is_complete[: len(values)]]
        for values in _accumulate_rewards(rewards)
    ]
    is_binary = all(map(_has_two_values, uncensored))
    if family == "binomial" and not is_binary:
        minimum = min(values.min() for values in uncensored)
        maximum = max(values.max() for values in uncensored)
        if minimum < 0 or maximum > 1:
            raise DataError(
                "family='binomial' needs returns between 0 and 1, but they range from "
                f"{minimum:g} to {maximum:g}. Use family='gaussian'."
            )
    is_binomial = is_binary if family is None else family == "binomial"
    is_pooled = data.transitions is not None
    batches = [reward[None] for reward in rewards]
    return Outcome(data, batches, is_binary, is_binomial, is_pooled=is_pooled)


def build_final_rewards(totals: FloatArray, like: Outcome) -> list[FloatArray]:
    """Return rewards that pay (n_outcomes, n_episodes) `totals` at the last step."""
    counts = [reward.shape[1] for reward in like.rewards]
    rewards = [np.zeros((len(totals), count)) for count in counts]
    for reward, count, next_count in zip(
        rewards, counts, [*counts[1:], 0], strict=True
    ):
        reward[:, next_count:count] = totals[:, next_count:count]
    return rewards


def _accumulate_rewards(rewards: Sequence[FloatArray]) -> list[FloatArray]:
    totals = [rewards[-1]]
    for reward in reversed(rewards[:-1]):
        total = reward.copy()
        total[..., : totals[-1].shape[-1]] += totals[-1]
        totals.append(total)
    return totals[::-1]


def _summarize_returns(values: FloatArray, is_complete: BoolArray) -> ReturnToGo:
    is_mixed = is_complete.any() and not is_complete.all()
    known = values[:, is_complete] if is_mixed else values
    minimum, maximum = known.min(1, keepdims=True), known.max(1, keepdims=True)
    scale = np.where(maximum > minimum, known.std(1, keepdims=True), 0.0)
    center = known.mean(1, keepdims=True)
    return ReturnToGo(values, minimum, maximum, center, np.where(scale > 0, scale, 1.0))


def _has_two_values(values: FloatArray) -> bool:
    minimum, maximum = values.min(), values.max()
    distances = np.minimum(values - minimum, maximum - values)
    return bool((distances <= 1e-12 * (maximum - minimum)).all())

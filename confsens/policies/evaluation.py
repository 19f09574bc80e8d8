"""Evaluation of a declared policy at every decision in the data."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from confsens.arrays import ALL_ROWS, BoolArray, IndexedColumns, IntArray, take_rows
from confsens.data.episodes import (
    MAX_UNSUPPORTED,
    EvaluatedPolicy,
    LearningFolds,
    Probability,
    StackedRule,
    StepPolicy,
    Transitions,
    is_absent_by_chance,
    stack_rule,
)
from confsens.data.preprocessing import FormulaContext, find_action_code
from confsens.errors import ConfsensError, FormulaError, PolicyError
from confsens.formula.columns import convert_to_floats, factorize_column, suggest_column
from confsens.formula.expressions import Expression, parse_expression
from confsens.formula.history import ColumnReference, HistoryView, broadcast_to_rows
from confsens.formula.matrices import check_row_wise
from confsens.formula.operators import to_boolean
from confsens.formula.parsing import list_references
from confsens.policies.declarations import (
    Always,
    ByStep,
    Condition,
    FromArray,
    FromColumn,
    FromEstimator,
    Function,
    GracePeriod,
    Mixture,
    Observed,
    Policy,
    Rule,
    Stochastic,
    Table,
    list_nested_policies,
)
from confsens.policies.sources import (
    encode_labels,
    evaluate_array_policy,
    evaluate_classifier_policy,
    evaluate_function_policy,
    evaluate_table_policy,
)
from confsens.validation import format_items


@dataclass(frozen=True, eq=False)
class ConditionEvaluator:
    """Evaluates conditions on one context. Each is parsed once for all steps."""

    context: FormulaContext
    _parsed: dict[Rule | Condition, Expression] = field(default_factory=dict)

    def evaluate_condition(
        self, source: Rule | Condition, view: HistoryView
    ) -> BoolArray:
        """Return where `source` holds in `view`, the decisions of one step."""
        name, step = f"The rule {source.expression!r}", view.parts[0][0]
        if source not in self._parsed:
            self._parsed[source] = self.parse_condition(source)
        condition = self._parsed[source]
        self.context.leakage_checker.check_references(
            name, list_references(condition, step), step
        )
        value = condition.evaluate(view)
        required_mask = True if view.required_mask is None else view.required_mask
        try:
            values = broadcast_to_rows(value, len(view))
            if (is_missing := values.isna().to_numpy() & required_mask).any():
                raise FormulaError(
                    f"it is missing at {view.describe_row(is_missing.argmax())}"
                )
            is_true: BoolArray = to_boolean(values) == 1
        except FormulaError as error:
            raise FormulaError(f"{name} is not a condition: {error}.") from None
        if len(self.context.specs) > 1 and view.required_mask is None:
            check_row_wise(condition, view)  # x.median() would differ from step to step
        return is_true

    def parse_condition(self, source: Rule | Condition) -> Expression:
        history = self.context.history
        frame, is_long = history.frame, history.timeline.is_long
        condition = parse_expression(source.expression, frame, source.scope, is_long)
        if condition.variables and not condition.references:
            name = next(iter(condition.variables))
            raise FormulaError(
                f"The rule {source.expression!r} reads no column of the data: {name!r} "
                f"is a Python variable. {suggest_column(frame, name)}"
            )
        return condition


class GracePeriodTracker:
    """Tracks one grace period over increasing steps.

    An episode's history is read only once the policy is required for it, so a nested
    grace period accepts missing values in the episodes that never reach its branch.
    """

    def __init__(
        self,
        policy: GracePeriod,
        conditions: ConditionEvaluator,
        allows_missing: bool = False,
    ) -> None:
        self._policy, self._conditions = policy, conditions
        self._allows_missing = allows_missing
        self._context = context = conditions.context
        if len(policy.conditions) > len(context.specs):
            raise PolicyError(
                f"The grace period has {len(policy.conditions)} conditions, but the "
                f"data end at step {len(context.specs)}. Remove the extra entries."
            )
        if find_action_code(policy.action.action, context.action_labels) is None:
            raise PolicyError(
                f"The grace period requires the action {policy.action.action!r}, which "
                "never occurs in the data. The actions are "
                f"{format_items(context.action_labels)}."
            )
        n_episodes = context.history.timeline.n_episodes
        self._next_steps = np.zeros(n_episodes, dtype=np.intp)
        # Decisions since the condition first held, including the latest one.
        self._decision_counts = np.zeros(n_episodes, dtype=np.intp)
        self._is_taken_earlier = np.zeros(n_episodes, dtype=bool)
        self._is_taken = np.zeros(n_episodes, dtype=bool)

    def list_branches(
        self, step: int, required_mask: BoolArray | None
    ) -> list[tuple[Policy, BoolArray]]:
        """Return the policy of each phase, with a mask of its decisions at `step`."""
        policy, phases = self._policy, self.compute_phases(step, required_mask)
        return [
            (policy.before, phases == 0),
            (Observed(), (phases > 0) & (phases <= policy.steps)),
            (policy.action, phases > policy.steps),
            (policy.after, phases < 0),
        ]

    def compute_phases(self, step: int, required_mask: BoolArray | None) -> IntArray:
        """Count the decisions since the condition first held, up to the deadline.

        The phase is −1 once the action has been taken.
        """
        episodes = self._context.history.timeline.get_episodes(step)
        is_required = np.zeros(len(self._next_steps), dtype=bool)
        is_required[episodes] = True if required_mask is None else required_mask
        for t in range(self._next_steps[is_required].min(initial=step), step + 1):
            self._update_state(t, is_required & (self._next_steps <= t))
        self._next_steps[is_required] = step + 1
        counts = np.minimum(self._decision_counts[episodes], self._policy.steps + 1)
        return np.where(self._is_taken_earlier[episodes], -1, counts)

    def _update_state(self, step: int, is_selected: BoolArray) -> None:
        """Add the decision at `step` to the state of the selected episodes."""
        history, conditions = self._context.history, self._policy.conditions
        episodes, view = history.timeline.get_episodes(step), history.build_view([step])
        is_selected, has_held = (
            is_selected[episodes],
            self._decision_counts[episodes] > 0,
        )
        if (condition := conditions[min(step, len(conditions) - 1)]) is not None:
            mask = is_selected & ~has_held & (not self._allows_missing)
            has_held |= self._conditions.evaluate_condition(
                condition, replace(view, required_mask=None if mask.all() else mask)
            )
        is_active = is_selected & has_held
        self._decision_counts[episodes] += is_active
        self._is_taken_earlier[episodes] |= is_active & self._is_taken[episodes]
        self._is_taken[episodes] |= is_active & self._find_action_rows(view, step)

    def _find_action_rows(self, view: HistoryView, step: int) -> BoolArray:
        column = self._context.specs[step].action
        codes, labels = factorize_column(view.get_values(column))
        code = find_action_code(self._policy.action.action, labels)
        return codes == (-1 if code is None else code)


_SUM_TOLERANCE = 1e-6


class SelfEvaluatingPolicy(Policy, ABC):
    """A policy, such as a learned one, that computes its own action probabilities."""

    @abstractmethod
    def evaluate_step(self, context: FormulaContext, step: int) -> StepPolicy:
        """Return the action probabilities at each decision of `step`."""

    @abstractmethod
    def get_learning_folds(self, context: FormulaContext) -> LearningFolds | None:
        """Return the folds of the episodes, or None if it was trained on none."""

    @abstractmethod
    def list_references(self, step: int) -> list[ColumnReference]:
        """Return the columns that it reads at `step`, with their history terms."""


def evaluate_policy(policy: Policy, context: FormulaContext) -> EvaluatedPolicy:
    """Evaluate a policy at every step."""
    steps = range(len(context.specs))
    conditions = ConditionEvaluator(context)
    trackers: dict[GracePeriod, GracePeriodTracker] = {}
    return tuple(
        _StepEvaluator(context, t, conditions, trackers).evaluate(policy, None)
        for t in steps
    )


def get_action_code(label: Any, labels: tuple[Any, ...]) -> int:
    """Return the index of `label` in `labels`. Raise PolicyError if it is absent."""
    if (code := find_action_code(label, labels)) is None:
        raise PolicyError(
            f"The policy uses the action {format_items([label])}, which never occurs "
            f"in the data. The actions are {format_items(labels)}."
        )
    return code


def _sum_weighted(terms: Iterable[tuple[Any, StepPolicy]]) -> StepPolicy:
    """Sum (weight, policy) pairs. A weight is a number or a mask of decisions."""
    probabilities: dict[int, Probability] = {}
    observed_probability: Probability = 0.0
    for weight, policy in terms:
        for action, probability in policy.action_probabilities.items():
            probabilities[action] = (
                probabilities.get(action, 0.0) + weight * probability
            )
        if np.any(policy.observed_probability):
            observed_probability = (
                observed_probability + weight * policy.observed_probability
            )
    return StepPolicy(
        {a: p for a, p in probabilities.items() if np.any(p)}, observed_probability
    )


@dataclass(frozen=True)
class _StepEvaluator:
    context: FormulaContext
    step: int
    conditions: ConditionEvaluator
    trackers: dict[GracePeriod, GracePeriodTracker]  # shared by all steps

    def evaluate(self, policy: Policy, required_mask: BoolArray | None) -> StepPolicy:
        """Evaluate `policy`. Only rows in `required_mask` must have valid inputs."""
        view = replace(
            self.context.history.build_view([self.step]), required_mask=required_mask
        )
        match policy:
            case Observed():
                return StepPolicy({}, observed_probability=1.0)
            case Always(action):
                is_branch = required_mask is not None and required_mask.any()
                if (
                    is_branch
                    and find_action_code(action, self.context.action_labels) is None
                ):
                    return self._build_step_policy({action: 1.0}, view)
                return StepPolicy(
                    {get_action_code(action, self.context.action_labels): 1.0}
                )
            case ByStep(entries):
                return self.evaluate(self._get_step_entry(entries), required_mask)
            case Rule():
                is_true = self.conditions.evaluate_condition(policy, view)
                branches = [(policy.then, is_true), (policy.otherwise, ~is_true)]
                return self._combine_branches(branches, required_mask)
            case GracePeriod():
                if policy not in self.trackers:
                    self.trackers[policy] = GracePeriodTracker(policy, self.conditions)
                branches = self.trackers[policy].list_branches(self.step, required_mask)
                return self._combine_branches(branches, required_mask)
            case Mixture(weights, components):
                evaluated = (self.evaluate(p, required_mask) for p in components)
                return _sum_weighted(zip(weights, evaluated, strict=True))
            case Stochastic(declared):
                probabilities = {
                    a: self._read_probability(p, view) for a, p in declared.items()
                }
            case Table():
                return self._evaluate_table(policy, view)
            case Function():
                future_columns = self.context.leakage_checker.get_future_columns(
                    self.step
                )
                probabilities = evaluate_function_policy(
                    policy, view, future_columns, self.context.action_labels
                )
            case FromColumn(column):
                self._check_leakage("from_column()", [column])
                probabilities = encode_labels(
                    view.get_values(column), view, f"Column {column!r} has"
                )
            case FromArray():
                probabilities = evaluate_array_policy(
                    policy, view, self.context.action_labels
                )
            case FromEstimator():
                probabilities = evaluate_classifier_policy(policy, view, self.context)
            case SelfEvaluatingPolicy():
                return policy.evaluate_step(self.context, self.step)
            case _:
                raise PolicyError(f"{policy!r} is not a supported policy type.")
        return self._build_step_policy(probabilities, view)

    def _get_step_entry(self, entries: tuple[Policy, ...]) -> Policy:
        if len(entries) > len(self.context.specs):
            raise PolicyError(
                f"by_step() has {len(entries)} entries, but the data end at step "
                f"{len(self.context.specs)}. Remove the extra entries."
            )
        return entries[min(self.context.get_rule_step(self.step), len(entries) - 1)]

    def _check_leakage(self, subject: str, columns: Iterable[Any]) -> None:
        self.context.leakage_checker.check_references(
            subject, [(c, self.step) for c in columns], self.step
        )

    def _combine_branches(
        self,
        branches: Iterable[tuple[Policy, BoolArray]],
        required_mask: BoolArray | None,
    ) -> StepPolicy:
        """Apply each policy on its mask. The masks partition the step's decisions."""
        terms = []
        for branch, mask in branches:
            branch_policy = self.evaluate(
                branch, mask if required_mask is None else mask & required_mask
            )
            if mask.any():
                terms.append((1.0 if mask.all() else mask, branch_policy))
        return _sum_weighted(terms)

    def _evaluate_table(self, table: Table, view: HistoryView) -> StepPolicy:
        """Evaluate a table policy, validating one decision per observed state."""
        self._check_leakage("The table", table.on)
        probabilities, states = evaluate_table_policy(table, view)
        if view.required_mask is not None:
            if not view.required_mask.any():
                return StepPolicy({})
            states = np.where(
                view.required_mask, states, states[view.required_mask.argmax()]
            )
        index, observed_states = pd.factorize(states)
        example_rows = np.zeros(len(observed_states), dtype=np.intp)
        required_rows = ALL_ROWS if view.required_mask is None else view.required_mask
        example_rows[index[required_rows]] = np.arange(len(index))[required_rows]
        sample = HistoryView(view.history, ((self.step, view.rows[example_rows]),))
        step_policy = self._build_step_policy(
            {a: take_rows(p, observed_states) for a, p in probabilities.items()}, sample
        )
        columns = {
            action: np.asarray(p)
            for action, p in step_policy.action_probabilities.items()
        }
        return StepPolicy(
            IndexedColumns(
                columns, index.astype(np.min_scalar_type(len(observed_states)))
            )
        )

    def _read_probability(self, declared: Any, view: HistoryView) -> Probability:
        if pd.api.types.is_number(declared) and not isinstance(declared, complex):
            return float(declared)
        view.history.get_column(declared)
        self._check_leakage("stochastic()", [declared])
        return convert_to_floats(view.get_values(declared), declared, "probability")

    def _build_step_policy(
        self, probabilities: Mapping[Any, Probability], view: HistoryView
    ) -> StepPolicy:
        """Validate and normalise `probabilities`, and encode their action labels."""
        if view.required_mask is not None:
            probabilities = {
                a: np.where(view.required_mask, p, 0.0)
                for a, p in probabilities.items()
            }
        total = sum(
            probabilities.values(),
            0.0 if view.required_mask is None else 1.0 * ~view.required_mask,
        )
        for label, probability in probabilities.items():
            if np.any(is_invalid := ~np.greater_equal(probability, -1e-12)):
                raise PolicyError(
                    f"The policy gives action {format_items([label])} the probability "
                    f"{np.ravel(probability)[np.argmax(is_invalid)]:g} at "
                    f"{view.describe_row(int(np.argmax(is_invalid)))}. It must be "
                    "between 0 and 1."
                )
        if np.any(is_invalid := np.abs(total - 1) > _SUM_TOLERANCE):
            raise PolicyError(
                "The policy's probabilities sum to "
                f"{np.ravel(total)[np.argmax(is_invalid)]:.7g} at "
                f"{view.describe_row(int(np.argmax(is_invalid)))}. They must sum to 1: "
                "list every action, and divide rounded values by their sum."
            )
        used = {a: p for a, p in probabilities.items() if np.any(p > 0)}
        codes = self._encode_actions(used)
        return StepPolicy({codes[a]: np.maximum(p, 0) / total for a, p in used.items()})

    def _encode_actions(
        self, probabilities: Mapping[Any, Probability]
    ) -> dict[Any, int]:
        """Give negative codes to unlogged actions, if the policy rarely takes them."""
        labels, timeline = self.context.action_labels, self.context.history.timeline
        n_rows = len(timeline.get_decision_rows(self.step))
        unlogged = {
            label: probability
            for label, probability in probabilities.items()
            if pd.api.types.is_scalar(label)
            and not pd.isna(label)
            and find_action_code(label, labels) is None
        }
        is_rare = sum(map(np.mean, unlogged.values())) <= MAX_UNSUPPORTED
        return {
            label: -1 - zlib.crc32(repr(label).encode())
            if label in unlogged
            and (is_rare or is_absent_by_chance(probability, n_rows))
            else get_action_code(label, labels)
            for label, probability in probabilities.items()
        }


def attach_stacked_rules(
    policy: Policy,
    evaluated: EvaluatedPolicy,
    context: FormulaContext,
    transitions: Transitions,
) -> EvaluatedPolicy:
    """Set `stacked_rule` after the first step. Steps that agree share one rule."""
    steps, rule = list(evaluated), None
    extended: EvaluatedPolicy = ()
    learned = [
        p for p in list_nested_policies(policy) if isinstance(p, SelfEvaluatingPolicy)
    ]
    folds = next(filter(None, (p.get_learning_folds(context) for p in learned)), None)

    def stack_fold_rule(step: int, fold: int) -> StackedRule:
        return stack_rule(
            transitions, _evaluate_as_step(policy, context, step, fold)[1:]
        )

    for t in reversed(range(1, len(steps))):
        if rule is None or not extended[t].has_same_probabilities(steps[t]):
            extended = _evaluate_as_step(policy, context, t)
            rule = stack_rule(transitions, extended[1:])
            if folds is not None:
                get_fold_rule = partial(stack_fold_rule, t)
                rule = replace(rule, learning_folds=folds, get_fold_rule=get_fold_rule)
        steps[t] = replace(steps[t], stacked_rule=rule)
    return tuple(steps)


def has_common_times(context: FormulaContext) -> bool:
    """Return whether all decisions of a step have the same time."""
    times = context.history.frame[context.settings.time]
    return all(times.iloc[r].nunique() == 1 for r in context.history.timeline.rows)


def _evaluate_as_step(
    policy: Policy, context: FormulaContext, step: int, fold: int | None = None
) -> EvaluatedPolicy:
    """Evaluate `policy` as if every decision after the first were at `step`."""
    history, time = context.history, context.settings.time
    rows, times = history.timeline.rows, history.frame[time]
    if has_common_times(context):
        # The time column counts the steps, so a policy that reads it depends on them.
        source, frame = np.arange(len(times)), history.frame.copy(deep=False)
        source[np.concatenate(rows[1:])] = rows[step][0]
        frame[time] = times.array.take(source)
        columns = {k: v for k, v in history.column_cache.items() if k != time}
        history = replace(history, frame=frame, column_cache=columns)
    try:
        return evaluate_policy(
            policy,
            replace(
                context,
                history=history,
                designs={},
                rule_step=step,
                rule_fold=fold,
                original=context,
            ),
        )
    except ConfsensError as error:
        raise PolicyError(
            f"A pooled outcome model applies the rule of step {step + 1} to the "
            "decisions of every step after the first. Define it on all of them, or "
            f"remove pooled() from the outcome. {error}"
        ) from error

"""The base of all policies, and their evaluation at every decision in the data."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from confsens.arrays import BoolArray
from confsens.data.context import FormulaContext
from confsens.data.episodes import (
    MAX_UNSUPPORTED,
    OBSERVED_STEP,
    EvaluatedPolicy,
    LearningFolds,
    Probability,
    StackedRule,
    StepPolicy,
    Transitions,
    could_be_unsampled,
    stack_rule,
)
from confsens.data.preprocessing import MAX_ACTIONS, find_action_code
from confsens.errors import ConfsensError, PolicyError
from confsens.formula.frames import (
    Column,
    convert_column,
    convert_to_floats,
    factorize_column,
    get_raw_column,
)
from confsens.formula.history import ColumnReference, HistoryView
from confsens.validation import format_items, unwrap_scalar

_SUM_TOLERANCE = 1e-6
# The rounding error of a softmax in each dtype, with a margin.
_DTYPE_TOLERANCES = {"float32": 1e-4, "float16": 4e-3}

# Evaluates a policy on one step's decisions. Only the view's required rows, those that
# reach this branch of a nested policy, must have valid inputs.
type StepEvaluator = Callable[[HistoryView], StepPolicy]
# By action label, a probability for all decisions or for each, or a mask of them.
type LabelProbabilities = Mapping[Any, Any]


class Policy:
    """A mapping from the history at each decision to an action or a distribution."""

    # A kind of policy overrides `compute_probabilities`, or else `build_evaluator` if
    # it has branches or prepares its inputs once for all steps.

    @property
    def branches(self) -> Sequence[Policy]:
        """The policies that are nested directly in this one."""
        return ()

    def build_evaluator(self, context: FormulaContext) -> StepEvaluator:
        """Return the function that evaluates the policy, at increasing steps."""
        return lambda view: build_step_policy(
            self.compute_probabilities(view, context), view, context
        )

    def compute_probabilities(
        self, view: HistoryView, context: FormulaContext
    ) -> LabelProbabilities:
        """Return the probability of each action label at the decisions of `view`."""
        raise PolicyError(f"{self!r} is not a supported policy type.")


class SelfEvaluatingPolicy(Policy, ABC):
    """A policy, such as a learned one, that computes its own action probabilities."""

    def build_evaluator(self, context: FormulaContext) -> StepEvaluator:
        return lambda view: self.evaluate_step(context, view.step)

    @abstractmethod
    def evaluate_step(self, context: FormulaContext, step: int) -> StepPolicy:
        """Return the action probabilities at each decision of `step`."""

    @abstractmethod
    def get_learning_folds(self, context: FormulaContext) -> LearningFolds | None:
        """Return the folds of the episodes, or None if it was trained on none."""

    @abstractmethod
    def list_references(self, step: int) -> list[ColumnReference]:
        """Return the columns that it reads at `step`, with their history terms."""


def list_nested_policies(policy: Policy) -> list[Policy]:
    """Return `policy` and the distinct policies nested in it, at any depth."""
    nested = map(list_nested_policies, policy.branches)
    return list(dict.fromkeys(chain([policy], *nested)))


def evaluate_policy(policy: Policy, context: FormulaContext) -> EvaluatedPolicy:
    """Evaluate a policy at every step."""
    history = replace(context.history)  # so the model does not keep its running sums
    evaluate = policy.build_evaluator(replace(context, history=history))

    def evaluate_step(step: int) -> StepPolicy:
        view = history.build_view([step])
        if isinstance(context.get_decision_index(step), slice):
            return evaluate(view)
        mask = context.find_decisions(step)
        branches = [(evaluate, mask), (lambda _: OBSERVED_STEP, ~mask)]
        return combine_branches(branches, view)

    return tuple(map(evaluate_step, range(len(context.specs))))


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
    shifted = replace(context, history=history, designs={}, original=context)
    try:
        return evaluate_policy(policy, replace(shifted, rule_step=step, rule_fold=fold))
    except ConfsensError as error:
        raise PolicyError(
            f"A pooled outcome model applies the rule of step {step + 1} to the "
            "decisions of every step after the first. Define it on all of them, or "
            f"remove pooled() from the outcome. {error}"
        ) from error


def combine_branches(
    branches: Iterable[tuple[StepEvaluator, BoolArray]], view: HistoryView
) -> StepPolicy:
    """Apply each branch on its mask. The masks partition the decisions of `view`."""
    terms = []
    for evaluate, mask in branches:
        branch = evaluate(replace(view, required_mask=view.select_required(mask)))
        if mask.any():
            terms.append((1.0 if mask.all() else mask, branch))
    return sum_policies(terms)


def sum_policies(terms: Iterable[tuple[Any, StepPolicy]]) -> StepPolicy:
    """Sum (weight, policy) pairs. A weight is a number or a mask of decisions."""
    sums: dict[int, Probability] = {}
    observed: Probability = 0.0
    for weight, policy in terms:
        for action, probability in policy.action_probabilities.items():
            sums[action] = sums.get(action, 0.0) + weight * probability
        if np.any(policy.observed_probability):
            observed = observed + weight * policy.observed_probability
    return StepPolicy({a: p for a, p in sums.items() if np.any(p)}, observed)


def build_step_policy(
    probabilities: LabelProbabilities, view: HistoryView, context: FormulaContext
) -> StepPolicy:
    """Validate and normalise `probabilities`, and encode their action labels."""
    total: Any = 0.0
    if (mask := view.required_mask) is not None:
        probabilities = {a: np.where(mask, p, 0.0) for a, p in probabilities.items()}
        total = 1.0 * ~mask
    for label, probability in probabilities.items():
        if np.any(is_invalid := ~np.greater_equal(probability, -1e-12)):
            raise PolicyError(
                f"The policy gives action {format_items([label])} the probability "
                f"{np.ravel(probability)[np.argmax(is_invalid)]:g} at "
                f"{view.describe_first(is_invalid)}. It must be between 0 and 1."
            )
        total = total + probability
    if np.any(is_invalid := np.abs(total - 1) > _SUM_TOLERANCE):
        raise PolicyError(
            "The policy's probabilities sum to "
            f"{np.ravel(total)[np.argmax(is_invalid)]:.7g} at "
            f"{view.describe_first(is_invalid)}. They must sum to 1: list every "
            "action, and divide rounded values by their sum."
        )
    used = {a: p for a, p in probabilities.items() if np.any(p > 0)}
    codes = _encode_actions(used, context, view.step)
    return StepPolicy({codes[a]: np.maximum(p, 0) / total for a, p in used.items()})


def _encode_actions(
    probabilities: LabelProbabilities, context: FormulaContext, step: int
) -> dict[Any, int]:
    """Give negative codes to unlogged actions, if the policy rarely takes them."""
    labels, n_rows = context.action_labels, len(context.actions[step])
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
        if label in unlogged and (is_rare or could_be_unsampled(probability, n_rows))
        else get_action_code(label, labels)
        for label, probability in probabilities.items()
    }


def get_action_code(label: Any, labels: tuple[Any, ...]) -> int:
    """Return the index of `label` in `labels`. Raise PolicyError if it is absent."""
    if (code := find_action_code(label, labels)) is None:
        raise PolicyError(
            f"The policy uses the action {format_items([label])}, which never occurs "
            f"in the data. The actions are {format_items(labels)}."
        )
    return code


def read_input_column(
    name: Hashable, view: HistoryView, context: FormulaContext, subject: str
) -> Column:
    """Return the column `name` of `view`. Raise if it follows the decision."""
    view.history.get_column(name)  # raises on an invalid name
    context.leakage_checker.check_references(subject, [(name, view.step)], view.step)
    return view.get_values(name)


def encode_labels(
    values: Column, view: HistoryView, subject: str
) -> LabelProbabilities:
    """One-hot encode `values`, the actions at the decisions of `view`."""
    codes, labels = factorize_column(values)
    if len(labels) > MAX_ACTIONS:
        raise PolicyError(
            f"{subject} {len(labels):,} different actions ({format_items(labels, 3)}). "
            "For probabilities, give a matrix or a DataFrame with a column for each "
            "action."
        )
    if (is_missing := view.select_required(codes < 0)).any():
        raise PolicyError(
            f"{subject} no action at {view.describe_first(is_missing)}. Give "
            "one for every row."
        )
    return {label: codes == code for code, label in enumerate(labels)}


def label_matrix(
    matrix: pd.DataFrame, action_labels: Sequence[Any], subject: str
) -> pd.DataFrame:
    """Name the columns of `matrix` by `action_labels`."""
    if matrix.shape[1] != len(action_labels):
        raise PolicyError(
            f"{subject} {matrix.shape[1]:,} columns, but the model has "
            f"{len(action_labels):,} actions ({format_items(action_labels)}). Give a "
            "column for each of model.actions, or a DataFrame with actions as columns."
        )
    return matrix.set_axis(pd.Index(action_labels, dtype=object), axis=1)


def restore_labels(matrix: pd.DataFrame, action_labels: Sequence[Any]) -> pd.DataFrame:
    """Rename columns such as "1" to the action 1. Arrow's names are always text."""
    return matrix.rename(
        columns={str(x): x for x in action_labels if str(x) not in action_labels}
    )


def read_probabilities(matrix: pd.DataFrame) -> LabelProbabilities:
    """Return the columns as float64, without the rounding error of a narrower dtype."""
    columns = {
        unwrap_scalar(label): convert_to_floats(
            convert_column(get_raw_column(matrix, label), label), label, "probability"
        )
        for label in matrix.columns
    }
    names = {str(getattr(dtype, "numpy_dtype", dtype)) for dtype in matrix.dtypes}
    if tolerance := max((_DTYPE_TOLERANCES.get(name, 0) for name in names), default=0):
        total = sum(columns.values())
        divisor = np.where(np.abs(total - 1) <= tolerance, total, 1)
        columns = {label: column / divisor for label, column in columns.items()}
    return columns


def is_permutation(labels: Any, index: pd.Index) -> bool:
    return (
        isinstance(labels, pd.Index)
        and len(labels) == len(index)
        and labels.is_unique
        and bool(labels.isin(index).all())
    )

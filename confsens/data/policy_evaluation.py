"""Evaluation of a declared policy at every decision in the data."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from confsens.arrays import ALL_ROWS, BoolArray, IndexedColumns, take_rows
from confsens.data import policy_lookups
from confsens.data.actions import find_action_code
from confsens.data.conditions import ConditionEvaluator
from confsens.data.episodes import MAX_UNSUPPORTED, is_absent_by_chance
from confsens.data.grace_period import GracePeriodTracker
from confsens.data.policy_arrays import encode_labels, evaluate_array_policy
from confsens.data.policy_classifiers import evaluate_classifier_policy
from confsens.data.preprocessing import FormulaContext
from confsens.data.step_policy import (
    EvaluatedPolicy,
    LearningFolds,
    Probability,
    StepPolicy,
)
from confsens.errors import PolicyError
from confsens.formula.history import HistoryView
from confsens.formula.references import ColumnReference
from confsens.frame.columns import convert_to_floats
from confsens.spec import policies
from confsens.spec.policy_sources import FromArray, FromColumn, FromEstimator
from confsens.spec.validation import format_items

_SUM_TOLERANCE = 1e-6


class SelfEvaluatingPolicy(policies.Policy, ABC):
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


def evaluate_policy(
    policy: policies.Policy, context: FormulaContext
) -> EvaluatedPolicy:
    """Evaluate a policy at every step."""
    steps = range(len(context.specs))
    conditions = ConditionEvaluator(context)
    trackers: dict[policies.GracePeriod, GracePeriodTracker] = {}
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
    trackers: dict[policies.GracePeriod, GracePeriodTracker]  # shared by all steps

    def evaluate(
        self, policy: policies.Policy, required_mask: BoolArray | None
    ) -> StepPolicy:
        """Evaluate `policy`. Only rows in `required_mask` must have valid inputs."""
        view = replace(
            self.context.history.build_view([self.step]), required_mask=required_mask
        )
        match policy:
            case policies.Observed():
                return StepPolicy({}, observed_probability=1.0)
            case policies.Always(action):
                is_branch = required_mask is not None and required_mask.any()
                if (
                    is_branch
                    and find_action_code(action, self.context.action_labels) is None
                ):
                    return self._build_step_policy({action: 1.0}, view)
                return StepPolicy(
                    {get_action_code(action, self.context.action_labels): 1.0}
                )
            case policies.ByStep(entries):
                return self.evaluate(self._get_step_entry(entries), required_mask)
            case policies.Rule():
                is_true = self.conditions.evaluate_condition(policy, view)
                branches = [(policy.then, is_true), (policy.otherwise, ~is_true)]
                return self._combine_branches(branches, required_mask)
            case policies.GracePeriod():
                if policy not in self.trackers:
                    self.trackers[policy] = GracePeriodTracker(policy, self.conditions)
                branches = self.trackers[policy].list_branches(self.step, required_mask)
                return self._combine_branches(branches, required_mask)
            case policies.Mixture(weights, components):
                evaluated = (self.evaluate(p, required_mask) for p in components)
                return _sum_weighted(zip(weights, evaluated, strict=True))
            case policies.Stochastic(declared):
                probabilities = {
                    a: self._read_probability(p, view) for a, p in declared.items()
                }
            case policies.Table():
                return self._evaluate_table(policy, view)
            case policies.Function():
                future_columns = self.context.leakage_checker.get_future_columns(
                    self.step
                )
                probabilities = policy_lookups.evaluate_function_policy(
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

    def _get_step_entry(self, entries: tuple[policies.Policy, ...]) -> policies.Policy:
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
        branches: Iterable[tuple[policies.Policy, BoolArray]],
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

    def _evaluate_table(self, table: policies.Table, view: HistoryView) -> StepPolicy:
        """Evaluate a table policy, validating one decision per observed state."""
        self._check_leakage("The table", table.on)
        probabilities, states = policy_lookups.evaluate_table_policy(table, view)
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

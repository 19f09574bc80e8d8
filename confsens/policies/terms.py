"""The inputs and the memory of policies, as further terms of the outcome formula.

Iterated regression averages over whatever its formula omits. If a policy reads such a
column, the regression evaluates a policy whose input is drawn afresh at every step.
"""

import ast
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import groupby
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd

from confsens.arrays import FloatArray
from confsens.data.context import FormulaContext, cross_terms
from confsens.data.episodes import find_states
from confsens.data.regressors import Regressors
from confsens.errors import ConfsensError
from confsens.formula.history import ColumnReference, History, broadcast_to_rows
from confsens.formula.parsing import (
    Expression,
    list_references,
    normalize_source,
    parse_expression,
)
from confsens.formula.rewriting import list_logical_operands, quote_column
from confsens.policies.declarations import (
    ByStep,
    Condition,
    FromColumn,
    GracePeriod,
    GracePeriodTracker,
    LookupTable,
    Rule,
    Stochastic,
)
from confsens.policies.evaluation import Policy, SelfEvaluatingPolicy, has_common_times
from confsens.policies.external import FromEstimator


@dataclass(frozen=True)
class _Input:
    """An expression that a policy reads, or else the phase of `grace_period`.

    Only the numbers of a rule's column are terms, since its conditions cover labels.
    """

    text: str
    scope: Mapping[str, Any] = field(default_factory=dict, compare=False)
    is_categorical: bool = False
    is_numeric_only: bool = False
    grace_period: GracePeriod | None = None
    variable_ids: tuple[int, ...] = ()  # rules can differ in their variables alone


def add_policy_terms(
    context: FormulaContext,
    declared: Mapping[Hashable, Policy],
    opaque_actions: Mapping[Hashable, Mapping[int, FloatArray]],
) -> tuple[FormulaContext, list[str]]:
    """Cross each outcome formula with the inputs that it lacks, and also name those.

    By policy and step, `opaque_actions` stand in for inputs that are unknown.
    """
    history = context.history
    columns: dict[str, pd.Series] = {}
    names_by_step: list[list[str]] = [[] for _ in context.specs]
    texts: list[str] = []
    for key, policy in declared.items():
        groups = list(_list_terms(policy, context))
        if by_step := opaque_actions.get(key):
            groups += _list_action_terms(f"the action of {key!r}", by_step, context)
        for terms, steps in groups:
            texts += [each.text for each in terms]
            for text, column in _merge_categories(terms):
                name = next((n for n, c in columns.items() if c.equals(column)), None)
                name = name or f"policy input {len(columns) + 1}: {text}"
                columns[name] = column
                for step in steps:
                    names_by_step[step].append(name)
    if not columns:
        return context, []
    frame = history.frame.assign(**{name: c.array for name, c in columns.items()})
    factors = {
        name: parse_expression(f"Q({name!r})", frame, {}, False) for name in columns
    }
    specs = [
        replace(spec, outcome=cross_terms(spec.outcome, map(factors.get, names)))
        for spec, names in zip(context.specs, names_by_step, strict=True)
    ]
    extended = replace(
        context,
        history=replace(history, frame=frame, column_cache=dict(history.column_cache)),
        specs=tuple(specs),
        original=context,
        designs=dict(context.designs),
    )
    return extended, list(dict.fromkeys(texts))


def _list_terms(
    policy: Policy, context: FormulaContext
) -> Iterator[tuple[dict[_Input, pd.Series], list[int]]]:
    """Yield the inputs that a formula lacks, as columns, with the steps that do."""
    all_steps = range(len(context.specs))
    is_long, is_pooled = context.timeline.is_long, context.specs[0].is_pooled
    read_steps: dict[_Input, list[int]] = {}
    for step in all_steps:
        for each in _list_inputs(policy, step, context.history):
            read_steps.setdefault(each, []).append(step)
    terms: list[dict[_Input, pd.Series]] = [{} for _ in all_steps]
    for each, steps in read_steps.items():
        # A step between two that read an input must pass it on.
        span = all_steps if is_pooled else range(steps[0], steps[-1] + 1)
        for group in [span] if is_long else [[step] for step in span]:
            column, lacking_steps = _evaluate_input(each, group, context)
            for step in _drop_determined_steps(column, lacking_steps, context):
                terms[step][each] = column
    # In long data a column serves all steps, so equal inputs mean equal columns.
    for _, run in groupby(all_steps, lambda t: list(terms[t]) if is_long else t):
        steps = list(run)
        yield terms[steps[0]], steps


def _drop_determined_steps(
    column: pd.Series, steps: Sequence[int], context: FormulaContext
) -> list[int]:
    """Drop the `steps` at which a discrete formula's terms determine `column`."""
    kept: list[int] = []
    for group in [steps] if steps and context.specs[0].is_pooled else zip(steps):
        formula = context.resolve_formula(context.specs[group[0]].outcome, group, True)
        design = context.build_whitened(formula, group).design
        states, state_rows = find_states(Regressors(design))
        values = column.to_numpy()[context.history.build_view(group).rows]
        if states is None or (values != values[state_rows][states]).any():
            kept += group
    return kept


def _list_action_terms(
    text: str, by_step: Mapping[int, FloatArray], context: FormulaContext
) -> Iterator[tuple[dict[_Input, pd.Series], list[int]]]:
    """Yield the encoded actions `by_step`, as `_list_terms` yields inputs."""
    is_pooled, all_steps = context.specs[0].is_pooled, range(len(context.specs))
    is_long = context.timeline.is_long
    for steps in [list(by_step)] if is_long else [[step] for step in by_step]:
        values = _stack_steps({t: pd.Series(by_step[t]) for t in steps}, context)
        # A deterministic policy has one value for each action, and for observed().
        is_categorical = values.nunique() <= len(context.action_labels) + 1
        column = _encode_values(values, is_categorical)
        yield {_Input(text): column}, list(all_steps) if is_pooled else steps


def _merge_categories(
    terms: Mapping[_Input, pd.Series],
) -> Iterator[tuple[str, pd.Series]]:
    """Yield each numeric column, and then the cells of the others, with a name."""
    categorical = [each for each in terms if terms[each].dtype.kind != "f"]
    yield from ((each.text, terms[each]) for each in terms if each not in categorical)
    if codes := [terms[each] for each in categorical]:
        cells = codes[0].groupby(codes, sort=False).ngroup()
        yield ", ".join(each.text for each in categorical), cells.astype("category")


def _list_inputs(policy: Policy, step: int, history: History) -> Iterator[_Input]:
    """Yield what `policy` and its branches read at `step`."""
    branches, references = policy.branches, []
    match policy:
        case ByStep(entries):
            branches = [entries[min(step, len(entries) - 1)]]
        case Rule(condition):
            yield from _list_condition_inputs(condition, history)
        case GracePeriod(conditions):
            text = f"the phase of {policy!r}"
            yield _Input(text, is_categorical=True, grace_period=policy)
            if condition := conditions[min(step, len(conditions) - 1)]:
                yield from _list_condition_inputs(condition, history)
        case LookupTable():
            yield from (_Input(quote_column(c), is_categorical=True) for c in policy.on)
        case FromColumn(column):
            yield _Input(quote_column(column), is_categorical=True)
        case Stochastic(probabilities):
            columns = (p for p in probabilities.values() if not isinstance(p, Number))
            yield from (_Input(quote_column(column)) for column in columns)
        case FromEstimator():
            factors = policy.parse_features(history).factors
            references = [r for factor in factors for r in factor.references]
        case SelfEvaluatingPolicy():
            references = policy.list_references(step)
    yield from map(_Input, _format_references(references))
    for branch in branches:
        yield from _list_inputs(branch, step, history)


def _list_condition_inputs(condition: Condition, history: History) -> Iterator[_Input]:
    """Yield the columns of a condition, and each operand of its and, or and not."""
    parsed = condition.parse_expression(history)
    for text in _format_references(parsed.references):
        yield _Input(text, is_numeric_only=True)
    ids = tuple(map(id, parsed.variables.values()))
    root = ast.parse(normalize_source(condition.expression), mode="eval").body
    for text in map(ast.unparse, list_logical_operands(root)):
        yield _Input(text, condition.scope, is_categorical=True, variable_ids=ids)


def _format_references(references: Iterable[ColumnReference]) -> Iterator[str]:
    """Yield each reference as an expression, and for a lag the shorter lags too."""
    for reference in references:
        texts = [quote_column(reference.column)]
        for kind, k in reversed(reference.plain_path):
            lags = ["", *(f", {j}" for j in range(2, k + 1))]
            texts = [f"{kind}({text}{lag})" for text in texts for lag in lags]
        yield from texts


def _evaluate_input(
    policy_input: _Input, steps: Sequence[int], context: FormulaContext
) -> tuple[pd.Series, list[int]]:
    """Return the input as a column, and those of `steps` whose formula lacks it."""
    history, parts = context.history, {}
    if policy_input.grace_period is not None:
        tracker = GracePeriodTracker(
            policy_input.grace_period, context, allows_missing=True
        )
        parts = {t: pd.Series(tracker.compute_phases(t, True)) for t in steps}
    else:
        is_long = history.timeline.is_long
        expression = parse_expression(
            policy_input.text, history.frame, policy_input.scope, is_long
        )
        steps = _find_lacking_steps(expression, steps, context)
        for step in steps:
            view = history.build_view([step])
            view = replace(view, required_mask=np.zeros(len(view), dtype=bool))
            # A lag is undefined at first, and so is a sum of labels.
            with suppress(ConfsensError):
                references = list_references(expression, step)
                context.leakage_checker.check_references(
                    policy_input.text, references, step
                )
                parts[step] = broadcast_to_rows(expression.evaluate(view), len(view))
    if not parts:
        return pd.Series(), []
    values = _stack_steps(_fill_constant_steps(parts, context), context)
    is_numeric = values.dtype.kind in "iuf"
    if values.nunique() < 2 or (policy_input.is_numeric_only and not is_numeric):
        return pd.Series(), []
    return _encode_values(values, policy_input.is_categorical), list(steps)


def _fill_constant_steps(
    parts: Mapping[int, pd.Series], context: FormulaContext
) -> dict[int, pd.Series]:
    """Carry an input through the steps at which it is the same for everyone.

    A pooled model would then confuse those steps with the others.
    """
    filled = dict(parts)
    for step, values in parts.items():
        is_constant = values.nunique(dropna=False) == 1
        if is_constant and step - 1 in filled and not context.specs[0].is_pooled:
            # In long data, a step's episodes are the first ones of the step before.
            filled[step] = filled[step - 1].iloc[: len(values)]
    return filled


def _stack_steps(parts: Mapping[int, pd.Series], context: FormulaContext) -> pd.Series:
    """Return the steps' values as a column of the data, with NaN in the other rows."""
    history = context.history
    get_rows = history.timeline.get_decision_rows
    values = pd.concat([part.set_axis(get_rows(t)) for t, part in parts.items()])
    return values.reindex(range(len(history.frame)))


def _encode_values(values: pd.Series, is_categorical: bool) -> pd.Series:
    """Return finite floats for a numeric input, and otherwise integer codes."""
    if is_categorical or values.dtype.kind not in "iuf" or values.nunique() <= 2:
        return pd.Series(pd.factorize(values)[0])
    values = values.astype(float).where(np.isfinite(values))
    return values.fillna(values.median())


def _find_lacking_steps(
    expression: Expression, steps: Sequence[int], context: FormulaContext
) -> list[int]:
    """Return the `steps` whose outcome formula omits a reference of `expression`."""

    def list_keys(factors: Iterable[Expression]) -> set[Hashable]:
        return {(r.column, r.plain_path) for f in factors for r in f.references}

    keys, time = list_keys([expression]), (context.settings.time, ())
    if time in keys and has_common_times(context):  # it then only counts the steps
        keys.remove(time)
    return [t for t in steps if keys - list_keys(context.specs[t].outcome.factors)]

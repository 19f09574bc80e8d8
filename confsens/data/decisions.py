"""Rows of long data that hold no decision, as declared by `decisions=`.

Such a row stays in its step, with the action that is in force, so that its reward and
its censoring are modelled as on any other row. Its propensity is 1, and every policy
leaves it as observed.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from confsens.arrays import BoolArray
from confsens.data.declaration import (
    Settings,
    StepSpec,
    build_leakage_checker,
    parse_conditions,
)
from confsens.errors import ConfsensError, DataError, FormulaError
from confsens.formula.frames import factorize_column, is_missing
from confsens.formula.history import History
from confsens.formula.parsing import Expression, list_references

# The column that `mark_decisions` adds.
DECISION_COLUMN = "has decision"


def parse_row_condition(history: History, role: str, declared: Any) -> Expression:
    """Parse the argument `role`, a column name or a condition on long data."""
    (condition,) = parse_conditions(role, [declared], history.frame, True, 1)
    if condition is None:
        raise FormulaError(f"{role} must be a column name or a condition, not None.")
    return condition


def find_matching_rows(history: History, role: str, condition: Expression) -> BoolArray:
    """Mark the rows of the frame at which `condition` holds. Raise if there is none."""
    subject = f"{role}={condition.text!r}"
    dict(list_references(condition, 0))  # raises on a lag without an initial value
    view = history.build_view(range(history.timeline.n_steps))
    is_matched = np.zeros(len(history.frame), dtype=bool)
    is_matched[view.rows] = condition.evaluate_condition(view, subject)
    if not is_matched.any():
        raise DataError(f"{subject} matches no row. Check its values against the data.")
    return is_matched


def mark_decisions(
    history: History, specs: Sequence[StepSpec], settings: Settings
) -> History:
    """Add `DECISION_COLUMN`, and fill in what only a decision has on the other rows."""
    if not history.timeline.is_long or specs[0].outcome.duration:
        raise ConfsensError(
            "decisions= marks rows of long data, so it requires episode= and time=, "
            "and an outcome other than Surv(). In wide data, a missing action means no "
            "decision."
        )
    condition = parse_row_condition(history, "decisions", settings.decisions)
    has_decision = find_matching_rows(history, "decisions", condition)
    _check_leakage(condition, specs, settings)
    frame = history.frame.copy(deep=False)
    for name in dict.fromkeys(spec.action for spec in specs):
        frame[name] = _carry_action_forward(history, name, has_decision)
    for name in {x for spec in specs for x in spec.propensity.probability_columns}:
        column = history.get_column(name)
        if isinstance(column, np.ndarray):  # any other is reported as not numeric
            frame[name] = np.where(~has_decision & is_missing(column), 1, column)
    frame[DECISION_COLUMN] = has_decision
    return replace(history, frame=frame, column_cache={})


def _check_leakage(
    condition: Expression, specs: Sequence[StepSpec], settings: Settings
) -> None:
    """Allow only pre-decision columns, and whether the action is missing."""
    checker = build_leakage_checker(specs, True, settings.terminal_column, ())
    for step, spec in enumerate(specs):
        checker.check_references(
            f"decisions={condition.text!r}",
            list_references(condition, step),
            step,
            may_read_action=spec.action in condition.handled_columns,
        )


def _carry_action_forward(
    history: History, name: Hashable, has_decision: BoolArray
) -> Any:
    """Return the action, with its last value where it is missing without a decision."""
    column = history.get_column(name)
    is_filled = is_missing(column) & ~has_decision
    sources, (first, *later) = np.arange(len(column)), history.timeline.rows
    if is_filled[first].any():
        codes, labels = factorize_column(column)
        if 0 not in labels:
            raise DataError(
                f"The action {name!r} is missing at "
                f"{history.describe_first(is_filled[first], 0)}, before any decision, "
                "and no action is labelled 0. On each episode's first row, fill in the "
                "action that is in force until its first decision."
            )
        sources[first[is_filled[first]]] = (codes == labels.index(0)).argmax()
    for previous, rows in zip(history.timeline.rows, later, strict=False):
        sources[rows] = np.where(is_filled[rows], sources[previous[: len(rows)]], rows)
    return pd.Series(history.frame[name].array.take(sources), history.frame.index)

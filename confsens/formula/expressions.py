"""Parsing and evaluation of one factor or condition, with its stateful transforms."""

import ast
import decimal
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import ModuleType
from typing import Any
from uuid import uuid4

import numpy as np
import pandas as pd
from patsy.splines import BS
from patsy.state import Standardize

from confsens.arrays import BoolArray
from confsens.errors import DataError, FormulaError, LimitError
from confsens.formula import operators
from confsens.formula.columns import suggest_column, unwrap_values
from confsens.formula.design import MAX_COLUMNS, MAX_ENTRIES
from confsens.formula.history import (
    ColumnReference,
    History,
    HistoryView,
    broadcast_to_rows,
    select_by_action,
)
from confsens.formula.names import FALLBACKS, HELPERS, Scope
from confsens.formula.operators import promote_bool_to_int, widen_float32
from confsens.formula.rewriting import (
    TRANSFORM_FUNCTION,
    Rewriter,
    format_column_access,
)

# For each transform, the patsy attribute that holds each parameter of a policy file.
_CUBIC_SPLINE_ATTRIBUTES = {"knots": "_all_knots", "constraints": "_constraints"}
_STATE_ATTRIBUTES = {
    "center": {"mean": "_sum"},
    "standardize": {
        "mean": "current_mean",
        "sum_of_squares": "current_M2",
        "row_count": "current_n",
    },
    "bs": {"knots": "_all_knots", "degree": "_degree"},
    "cr": _CUBIC_SPLINE_ATTRIBUTES,
    "cc": _CUBIC_SPLINE_ATTRIBUTES,
    "te": {"constraints": "_constraints"},
}


# int() of a Decimal takes time quadratic in its exponent.
MAX_DECIMAL_EXPONENT = 400


@dataclass(frozen=True, eq=False)
class Expression:
    """A parsed expression with its column references. See `parse_expression`.

    It handles the missing values of `handled_columns` itself, as `x.fillna(0)` does.
    With `allows_missing`, any column may have missing values, and so may the result.
    With `is_condition`, it joins operands with and/or, and a column may be missing on
    the rows where the other operands decide the result.
    """

    text: str
    references: tuple[ColumnReference, ...]
    column: Hashable | None  # set when the expression is a bare column name
    code: str = field(repr=False)
    variables: Scope = field(repr=False)
    handled_columns: frozenset[Hashable] = frozenset()
    allows_missing: bool = False
    is_condition: bool = False

    @property
    def optional_columns(self) -> frozenset[Hashable]:
        """The columns that may have missing values."""
        if self.allows_missing or self.is_condition:
            return frozenset(reference.column for reference in self.references)
        return self.handled_columns

    @property
    def is_stateful(self) -> bool:
        """Whether it fits a transform, such as `center`, to the data."""
        return f"{TRANSFORM_FUNCTION}(" in self.code

    @property
    def has_history_terms(self) -> bool:
        return any(reference.path for reference in self.references)

    @cached_property
    def key(self) -> tuple[str, str]:
        """A cache key. Expressions with equal keys have equal values.

        A function or a container may change between calls, so it gets a unique key.
        """
        is_constant = all(
            np.isscalar(value) or value is np or value is pd
            for value in self.variables.values()
        )
        return self.code, repr(self.variables) if is_constant else uuid4().hex

    def evaluate(self, view: HistoryView) -> Any:
        """Evaluate the expression on the rows of `view`."""
        if self.optional_columns:
            view = replace(view, optional_columns=self.optional_columns)
        value = self._execute(view)
        if self.is_condition and not self.allows_missing:
            self._check_decided(view, value)
        if self._uses_caller_objects and not self.has_history_terms:
            self._check_order_invariant(view, value)
        return value

    def evaluate_condition(self, view: HistoryView, subject: str) -> BoolArray:
        """Return where the expression is true. `subject` names it in an error."""
        value = self.evaluate(view)
        try:
            values = broadcast_to_rows(value, len(view))
            if (is_missing := view.select_required(values.isna().to_numpy())).any():
                raise FormulaError(
                    f"it is missing at {view.describe_first(is_missing)}"
                )
            return operators.to_boolean(values) == 1
        except FormulaError as error:
            raise FormulaError(f"{subject} is not a condition: {error}.") from None

    def find_undecided_rows(self, view: HistoryView) -> BoolArray:
        """Return the rows of `view` where missing values leave a condition unknown."""
        no_rows = np.zeros(len(view), dtype=bool)
        if not view.find_missing_rows(self.references).any():
            return no_rows
        return _find_unknown(self.evaluate(replace(view, required_mask=no_rows)))

    def mask_operand(self, view: HistoryView, value: Any, inputs: list[Any]) -> Any:
        """Return an operand of a condition, with NaN where one of `inputs` is missing.

        `inputs` holds (column, path) pairs. Methods such as `isin` map NaN to False.
        """
        is_unknown = view.find_missing_rows(
            ColumnReference(column, path)
            for column, path in inputs
            if column not in self.handled_columns
        )
        return operators.mask_unknown(is_unknown, value)

    def _check_decided(self, view: HistoryView, value: Any) -> None:
        """Raise DataError, naming the column, if a required row is undecided."""
        if (mask := view.select_required(_find_unknown(value))).any():
            self._execute(
                replace(view, required_mask=mask, optional_columns=self.handled_columns)
            )

    @property
    def _uses_caller_objects(self) -> bool:
        """Whether it uses a function or a container from the caller's scope."""
        return any(
            not (np.isscalar(value) or isinstance(value, ModuleType))
            for value in self.variables.values()
        )

    def _check_order_invariant(self, view: HistoryView, value: Any) -> None:
        """Raise FormulaError unless reversing the rows reverses `value`."""
        parts = tuple((t, rows[::-1]) for t, rows in view.parts[::-1])
        mask = None if view.required_mask is None else view.required_mask[::-1]
        reversed_view = replace(view, parts=parts, required_mask=mask)
        if not _is_reverse_of(value, self._execute(reversed_view), len(view)):
            raise FormulaError(
                f"{self.text!r} changes with the order of the rows, or at random, so "
                "its values cannot be matched to episodes. Use lag(), first() or "
                "cumulative(), or precompute the column."
            )

    def _execute(self, view: HistoryView) -> Any:
        names = FALLBACKS | HELPERS | self.variables | {"_self": self, "_view": view}
        names |= {"_ops": operators, "_select_by_action": select_by_action}
        names[TRANSFORM_FUNCTION] = apply_stateful_transform
        try:
            with (
                np.errstate(all="ignore"),
                decimal.localcontext(Emax=MAX_DECIMAL_EXPONENT),
            ):
                value = eval(self.code, names)
            np.shape(unwrap_values(value))  # raises on a ragged list
            return view.require_rows(value) if self.references else value
        except DataError, LimitError:
            raise
        except Exception as error:
            reason = str(error).rstrip(".") or type(error).__name__
            if "truth value of" in reason:  # from max(x, z), or `if` in a function
                reason = (
                    "it uses a column as a single value. Use the row-wise form, such "
                    "as np.maximum(x, z) or np.where(x > 0, 1, 0)"
                )
            punctuation = "" if reason.endswith("?") else "."
            raise FormulaError(
                f"Cannot evaluate {self.text!r}: {reason}{punctuation}"
            ) from error


def normalize_source(text: str) -> str:
    """Return `text` on one line, as `parse_expression` parses it."""
    return " ".join(text.splitlines()).strip()


def parse_expression(
    text: str,
    frame: pd.DataFrame,
    scope: Mapping[str, Any],
    is_long: bool,
    action: Hashable | None = None,
) -> Expression:
    """Parse `text`, resolving each name to a column, a helper or a variable.

    `action` is the column that `by_action` reads; None makes that term an error.
    """
    source = normalize_source(text)
    try:
        tree = ast.parse(source, mode="eval").body
    except (SyntaxError, ValueError, RecursionError) as error:
        raise FormulaError(
            f"{text!r} is not a Python expression. Write a name with spaces or "
            'punctuation as Q("my column"), and equality as ==.'
        ) from error
    rewriter = Rewriter(source, frame, scope, is_long, action)
    code = ast.unparse(rewriter.rewrite_root(tree))
    references = tuple(dict.fromkeys(rewriter.references))
    is_column = references and code == format_column_access(references[0].column)
    column = references[0].column if is_column else None
    return Expression(
        text,
        references,
        column,
        code,
        rewriter.variables,
        frozenset(rewriter.handled_columns),
        is_condition=bool(rewriter.logical_operands),
    )


def parse_condition(
    text: str, history: History, scope: Mapping[str, Any], subject: str
) -> Expression:
    """Parse a condition. Raise FormulaError if a variable stands in for a column."""
    condition = parse_expression(text, history.frame, scope, history.timeline.is_long)
    if condition.variables and not condition.references:
        name = next(iter(condition.variables))
        raise FormulaError(
            f"{subject} reads no column of the data: {name!r} is a Python variable. "
            f"{suggest_column(history.frame, name)}"
        )
    return condition


def _find_unknown(value: Any) -> BoolArray:
    return np.asarray(pd.isna(unwrap_values(value)))


def _is_reverse_of(value: Any, reversed_value: Any, row_count: int) -> bool:
    forward, backward = (
        np.asarray(unwrap_values(each)) for each in (value, reversed_value)
    )
    if forward.shape[:1] != (row_count,):
        return True  # a constant, or a shape that the caller rejects
    if forward.shape != backward.shape:
        return False
    backward = backward[::-1]
    if forward.dtype.kind == backward.dtype.kind == "f":
        scale = np.abs(forward[np.isfinite(forward)]).max(initial=0)
        return np.allclose(forward, backward, rtol=0, atol=1e-5 * scale, equal_nan=True)
    return pd.Series(forward.ravel()).equals(pd.Series(backward.ravel()))


def apply_stateful_transform(
    transform: Callable[[], Any],
    states: dict[Hashable, Any],
    key: Hashable,
    /,
    *args: Any,
    **keywords: Any,
) -> Any:
    """Apply `transform`, fitting `states[key]` on first use. NaN rows stay NaN."""
    if not args and "x" in keywords:
        args = (keywords.pop("x"),)
    values, *options = map(widen_float32, args)
    values = promote_bool_to_int(values)
    is_missing = np.asarray(pd.isna(values))
    has_missing = is_missing.ndim == 1 and is_missing.any()
    if has_missing and is_missing.all():
        return values
    known = values[~is_missing] if has_missing else values
    instance, is_fitted = transform(), key in states
    if not is_fitted:
        _check_width(keywords.get("df", options[0] if options else None), len(known))
        states[key] = _fit_transform_state(instance, known, options, keywords)
    if states[key] is None:
        transformed = np.zeros(len(known))
    else:
        instance.__dict__.update(states[key])
        if is_fitted and isinstance(instance, BS):  # undefined outside its knots
            known = np.clip(known, *instance._all_knots[[0, -1]])
        transformed = instance.transform(known, *options, **keywords)
    if not has_missing:
        return transformed
    result = np.full((len(values), *np.shape(transformed)[1:]), np.nan)
    result[~is_missing] = transformed
    return result


def _fit_transform_state(
    instance: Any, values: Any, options: list[Any], keywords: dict[str, Any]
) -> dict[str, Any] | None:
    """Return the attributes of the fitted `instance`, which patsy cannot pickle itself.

    Return None if `values` are constant.
    """
    if len(pd.unique(np.ravel(values))) < 2:
        return None
    instance.memorize_chunk(values, *options, **keywords)
    instance.memorize_finish()
    if not isinstance(instance, Standardize):
        return instance.__dict__
    # Round its long doubles, so that a stored policy has the same features.
    parameters = export_parameters("standardize", instance.__dict__)
    return import_parameters("standardize", parameters)


def _check_width(width: Any, row_count: int) -> None:
    if pd.api.types.is_integer(width) and (
        width > MAX_COLUMNS or width * row_count > MAX_ENTRIES
    ):
        raise LimitError(
            f"df={width:,} on {row_count:,} rows exceeds the limits of "
            f"{MAX_COLUMNS:,} columns and {MAX_ENTRIES:,} entries. Lower df."
        )


def export_parameters(name: str, state: dict[str, Any]) -> dict[str, Any]:
    """Return the parameters of the fitted transform `name` as Python numbers."""
    parameters = {key: state[x] for key, x in _STATE_ATTRIBUTES[name].items()}
    if name == "center":
        parameters["mean"] = state["_sum"] / state["_count"]
    return {
        key: x if x is None else np.asarray(x, float if np.ndim(x) else int).tolist()
        for key, x in parameters.items()
    }


def import_parameters(name: str, parameters: dict[str, Any]) -> dict[str, Any]:
    """Return the state that `export_parameters` gave `parameters` for."""
    state = {
        _STATE_ATTRIBUTES[name][key]: np.array(x) if isinstance(x, list) else x
        for key, x in parameters.items()
    }
    return state | {"_count": 1} if name == "center" else state

"""Parsing and evaluation of one formula factor or rule condition."""

import ast
import decimal
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd

from confsens.arrays import BoolArray
from confsens.errors import DataError, FormulaError, LimitError
from confsens.formula import comparisons, operators
from confsens.formula.action_columns import select_by_action
from confsens.formula.history import History, HistoryView
from confsens.formula.names import FALLBACKS, HELPERS
from confsens.formula.references import ColumnReference
from confsens.formula.rewriting import (
    Rewriter,
    format_column_access,
)
from confsens.formula.transforms import apply_stateful_transform
from confsens.spec.scope import Scope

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
        return "_apply_transform(" in self.code

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if not k.startswith("_")}

    @cached_property
    def _function(self) -> Any:
        names = {**FALLBACKS, **HELPERS, **self.variables, "_ops": operators}
        names |= {"_self": self, "_apply_transform": apply_stateful_transform}
        names |= {"_select_by_action": select_by_action, "_comparisons": comparisons}
        return eval(f"lambda _view: {self.code}", names)

    @cached_property
    def _cumulative_cache(self) -> WeakKeyDictionary[History, dict[int, list[Any]]]:
        """Running sums of each `cumulative` term, for time linear in the horizon."""
        return WeakKeyDictionary()

    def evaluate(self, view: HistoryView) -> Any:
        """Evaluate the expression on the rows of `view`."""
        if self.optional_columns:
            view = replace(view, optional_columns=self.optional_columns)
        value = self._execute(view)
        if self.is_condition and not self.allows_missing:
            self._check_decided(view, value)
        if self._uses_caller_objects and not any(
            reference.path for reference in self.references
        ):
            self._check_order_invariant(view, value)
        return value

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
        mask = _find_unknown(value)
        if view.required_mask is not None:
            mask = mask & view.required_mask
        if mask.any():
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
        reversed_view = replace(
            view,
            parts=tuple((t, rows[::-1]) for t, rows in view.parts[::-1]),
            required_mask=None
            if view.required_mask is None
            else view.required_mask[::-1],
        )
        if not _is_reverse_of(value, self._execute(reversed_view), len(view)):
            raise FormulaError(
                f"{self.text!r} changes with the order of the rows, or at random, so "
                "its values cannot be matched to episodes. Use lag(), first() or "
                "cumulative(), or precompute the column."
            )

    def _execute(self, view: HistoryView) -> Any:
        try:
            with (
                np.errstate(all="ignore"),
                decimal.localcontext(Emax=MAX_DECIMAL_EXPONENT),
            ):
                value = self._function(view)
            np.shape(operators.unwrap_values(value))  # raises on a ragged list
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
    is_column = len(references) == 1 and code == format_column_access(
        references[0].column
    )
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


def _find_unknown(value: Any) -> BoolArray:
    return np.asarray(pd.isna(operators.unwrap_values(value)))


def _is_reverse_of(value: Any, reversed_value: Any, row_count: int) -> bool:
    forward, backward = (
        np.asarray(operators.unwrap_values(each)) for each in (value, reversed_value)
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

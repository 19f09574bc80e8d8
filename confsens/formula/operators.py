"""Elementwise three-valued logic and type-checked comparisons for expressions.

Comparing labels with a number, or with a label that never occurs, raises an error
instead of being silently false on every row.
"""

import operator
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd

from confsens.errors import FormulaError
from confsens.validation import suggest_name, unwrap_scalar

_COMPARISONS = {
    "Eq": operator.eq,
    "NotEq": operator.ne,
    "Lt": operator.lt,
    "LtE": operator.le,
    "Gt": operator.gt,
    "GtE": operator.ge,
}


@dataclass(frozen=True, eq=False)
class CategoricalValues:
    """The result of `C(...)`, with the parameter names of patsy's function."""

    data: Any
    contrast: Any = None
    levels: Any = None


def unwrap_values(value: Any) -> Any:
    return value.data if isinstance(value, CategoricalValues) else value


def to_boolean(values: Any) -> Any:
    """Convert booleans or 0/1 to bool, or to floats with NaN if any is missing."""
    array = np.asarray(values)
    if array.dtype == bool:
        return array
    booleans = pd.Series(array.ravel()).dropna()
    invalid = booleans[~booleans.isin([0, 1])]
    if len(invalid):
        raise FormulaError(
            f"{unwrap_scalar(invalid.iloc[0])!r} is neither true nor false. Write a "
            "comparison, such as x > 0"
        )
    is_unknown = pd.isna(array)
    return mask_unknown(is_unknown, np.where(is_unknown, 0, array) == 1)


def logical_and(*values: Any) -> Any:
    """Kleene conjunction: a false operand gives False even if another is NaN."""
    operands = [to_boolean(each) for each in values]
    is_not_false = reduce(np.logical_and, [each != 0 for each in operands])
    is_unknown = reduce(np.logical_or, map(np.isnan, operands))
    return mask_unknown(is_unknown & is_not_false, is_not_false)


def logical_or(*values: Any) -> Any:
    return logical_not(logical_and(*map(logical_not, values)))


def logical_not(value: Any) -> Any:
    booleans = to_boolean(value)
    return ~booleans if booleans.dtype == bool else 1 - booleans


def select_where(condition: Any, then: Any, otherwise: Any) -> Any:
    mask = to_boolean(condition)
    return mask_unknown(np.isnan(mask), np.where(mask == 1, then, otherwise))


def promote_to_float(value: Any) -> Any:
    is_integer = isinstance(value, pd.Series | np.ndarray) and value.dtype.kind in "biu"
    return value.astype(float) if is_integer else value


def widen_float32(value: Any) -> Any:
    is_float32 = getattr(value, "dtype", None) == np.float32
    return value.astype(float) if is_float32 else value


def decode_labels(values: Any) -> Any:
    """Convert a categorical to objects. Its `map` would return another categorical."""
    return values.astype(object) if _has_labels(values) else values


def promote_bool_to_int(value: Any) -> Any:
    """Convert booleans to integers, because in numpy True + True is True."""
    return (
        value.astype(np.int64) if getattr(value, "dtype", None) == np.bool_ else value
    )


def compare(kind: str, left: Any, right: Any) -> Any:
    """Apply the comparison whose `ast` class name is `kind`. NaN propagates."""
    is_unknown = pd.isna(left) | (False if kind in ("In", "NotIn") else pd.isna(right))
    return mask_unknown(np.asarray(is_unknown), _apply_comparison(kind, left, right))


def mask_unknown(is_unknown: Any, values: Any) -> Any:
    if not np.any(is_unknown):
        return values
    is_numeric = np.asarray(values).dtype.kind in "biuf"
    return np.where(
        is_unknown, np.nan, np.asarray(values, float if is_numeric else object)
    )


def check_options(values: pd.Series, options: list[Any]) -> None:
    """Raise FormulaError if `values` can never equal one of the non-null `options`."""
    options = [option for option in options if pd.isna(option) is not True]
    for option in _sample_unmatched_options(values, options):
        _check_comparable(values, option, must_occur=True)


def _apply_comparison(kind: str, left: Any, right: Any) -> Any:
    if kind in ("In", "NotIn"):
        options = [right] if isinstance(right, str) else list(right)
        for option in _sample_unmatched_options(left, options):
            left = _parse_digit_labels(left, option)
            _check_comparable(left, option, must_occur=True)
        if _get_value_dtype(left) == np.float32:  # isin() compares in float64
            options = list(np.array(options, dtype=np.float32))
        is_member = pd.Series(np.atleast_1d(left)).isin(options).to_numpy()
        is_member = is_member if np.ndim(left) else is_member[0]
        return is_member if kind == "In" else ~is_member
    if kind not in _COMPARISONS:
        raise FormulaError("'is' does not work on columns. Use == or !=")
    left, right = _parse_digit_labels(left, right), _parse_digit_labels(right, left)
    is_equality = kind in ("Eq", "NotEq")
    _check_comparable(left, right, must_occur=is_equality)
    _check_comparable(right, left, must_occur=is_equality)
    if not is_equality:
        left, right = _coerce_orderable(left), _coerce_orderable(right)
    elif _has_labels(left) and _has_labels(right):
        left, right = left.astype(object), right.astype(object)
    return _COMPARISONS[kind](left, right)


def _sample_unmatched_options(values: Any, options: list[Any]) -> list[Any]:
    """Return one option of each type that is not a label. Its type decides a check."""
    labels = set(values.cat.categories) if _has_labels(values) else set()
    samples: dict[type, Any] = {}
    for option in options:
        if not (pd.api.types.is_hashable(option) and option in labels):
            samples.setdefault(type(option), option)
    return list(samples.values())


def _parse_digit_labels(values: Any, other: Any) -> Any:
    """Convert labels such as "1" and "2" to floats if `other` is a number."""
    if _has_labels(values) and pd.api.types.is_number(other):
        labels = values.cat.categories
        if all(isinstance(label, str) and label.isdecimal() for label in labels):
            return values.astype(float)
    return values


def _get_value_dtype(values: Any) -> Any:
    """Return the dtype of `values`, or of their categories."""
    return getattr(
        values.cat.categories if _has_labels(values) else values, "dtype", None
    )


def _has_labels(values: Any) -> bool:
    return isinstance(getattr(values, "dtype", None), pd.CategoricalDtype)


def _has_text(values: Any) -> bool:
    return (
        _has_labels(values)
        and values.name is not None
        and not all(pd.api.types.is_number(level) for level in values.cat.categories)
    )


def _coerce_orderable(values: Any) -> Any:
    """Convert numeric categories to floats, unless they declare another order."""
    if not _has_labels(values):
        return values
    categories = values.cat.categories
    if not pd.Index(values.attrs.get("declared_order", [])).is_monotonic_increasing:
        raise FormulaError(
            "initial= is not one of the ordered categories, so it has no rank. Use "
            "one of them, or add it to the categories"
        )
    if all(map(pd.api.types.is_number, categories)) and (
        not values.cat.ordered or categories.is_monotonic_increasing
    ):
        is_float32 = categories.dtype == np.float32
        return values.astype(np.float32 if is_float32 else float)
    if not values.cat.ordered:
        raise FormulaError(
            f"{values.name!r} holds text, such as {values.iloc[0]!r}, which has no "
            "order. Convert it to numbers or to an ordered categorical"
        )
    return values


def _check_comparable(values: Any, other: Any, must_occur: bool) -> None:
    if not isinstance(values, pd.Series):
        return
    if np.ndim(other) > 0:
        if _has_text(values) and np.asarray(other).dtype.kind in "biuf":
            raise FormulaError(
                f"it compares numbers with {values.name!r}, which holds text such as "
                f"{values.iloc[0]!r}. Convert it with pd.to_numeric"
            )
        return
    if not _has_labels(values):
        if values.dtype.kind in "biuf" and isinstance(other, str):
            raise FormulaError(
                f"it compares numbers with the text {other!r}. Remove the quotes"
            )
        return
    levels = list(values.cat.categories)
    is_numeric = all(pd.api.types.is_number(level) for level in levels)
    # An unnamed series comes from a lag's `initial`, and need not take every label.
    if (
        values.name is None
        or other in levels
        or (is_numeric and not isinstance(other, str))
    ):
        return
    if must_occur or is_numeric or not isinstance(other, str) or not values.cat.ordered:
        raise FormulaError(
            f"{values.name!r} is never {other!r}. {suggest_name(other, levels)} To "
            "allow a label that does not occur, add it to the categories of a "
            "categorical column"
        )

"""The operators that rewritten expressions call: three-valued logic and comparisons.

Comparing labels with a number, or with a label that never occurs, raises an error
instead of being silently false on every row.
"""

import operator
from collections.abc import Callable
from functools import reduce
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd

from confsens.errors import DataError, FormulaError
from confsens.formula.frames import is_numeric, normalize_label
from confsens.formula.history import HistoryView
from confsens.validation import suggest_name, unwrap_scalar

# Functions and methods that test equality. Ordering bytes and text raises by itself.
_MAPPING_FUNCTIONS = {"map", "replace"}
EQUALITY_FUNCTIONS = {"isin", "eq", "ne", "equal", "not_equal", *_MAPPING_FUNCTIONS}
_ARRAY_TYPES = (pd.Series, np.ndarray, pd.api.extensions.ExtensionArray)
_COMPARISONS = {
    "Eq": operator.eq,
    "NotEq": operator.ne,
    "Lt": operator.lt,
    "LtE": operator.le,
    "Gt": operator.gt,
    "GtE": operator.ge,
}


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


def mask_unknown(is_unknown: Any, values: Any) -> Any:
    if not np.any(is_unknown):
        return values
    dtype = float if np.asarray(values).dtype.kind in "biuf" else object
    return np.where(is_unknown, np.nan, np.asarray(values, dtype))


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
    is_boolean = getattr(value, "dtype", None) == np.bool_
    return value.astype(np.int64) if is_boolean else value


def compare(view: HistoryView, kind: str, left: Any, right: Any) -> Any:
    """Apply the comparison whose `ast` class name is `kind`. NaN propagates."""
    _check_operands(view, left, right)
    is_unknown = pd.isna(left) | (False if kind in ("In", "NotIn") else pd.isna(right))
    return mask_unknown(np.asarray(is_unknown), _apply_comparison(kind, left, right))


def wrap_function(
    view: HistoryView, target: Any, name: str, is_attribute: bool
) -> Callable[..., Any]:
    """Return `target`, or its attribute `name`, with a check of its first two operands.

    A method's receiver counts as an operand. The function gets text columns as text.
    """
    decode = decode_labels if name == "map" else view.decode_text
    receiver = decode(target)
    function = getattr(receiver, name) if is_attribute else target
    start = 0 if isinstance(target, _ARRAY_TYPES) else 1

    def call_function(*args: Any, **keywords: Any) -> Any:
        encoded = [target, *args, *keywords.values()][start:]
        args = tuple(map(view.decode_text, args))
        keywords = {key: view.decode_text(value) for key, value in keywords.items()}
        operands = [receiver, *args, *keywords.values()][start:]
        if len(operands) > 1:
            _check_operands(view, *operands[:2])
            if "regex" not in keywords:
                _check_labels(view, name, *encoded[:2])
        match operands:
            case [pd.Series() as values, dict() as mapping] if name == "map":
                return _map_values(values, mapping)
        return function(*args, **keywords)

    return call_function


def _check_labels(view: HistoryView, name: str, values: Any, other: Any) -> None:
    """Apply the checks of `==` and `in` to the operands of the function `name`."""
    if not isinstance(values, pd.Series):
        values, other = other, values
    if not isinstance(values, pd.Series):
        return
    fitted_dtype = view.transform_state.get(("labels", values.name))
    if fitted_dtype is not None and (
        fitted_dtype is not view.history.get_column(values.name).dtype
    ):
        return  # a fitted policy on new data; its file may name any label
    options = [other]
    if name in _MAPPING_FUNCTIONS:
        options = _list_misspelled_keys(values, _list_labels(other))
    elif name == "isin" and pd.api.types.is_list_like(other):
        options = [] if isinstance(other, pd.Series) else list(other)
        if set(_list_labels(values)) & set(_list_labels(options)):
            # A code list names many labels that one data set lacks.
            options = _list_misspelled_keys(values, _list_labels(options))
    options = [option for option in options if pd.isna(option) is not True]
    for option in _sample_unmatched_options(values, options):
        _check_comparable(values, option, must_occur=True)


def _list_misspelled_keys(values: pd.Series, keys: list[Any]) -> list[Any]:
    """Return the `keys` that misspell an unmapped label. Other extra keys are valid."""
    if not _has_labels(values):
        return []
    unmapped = set(map(normalize_label, set(values.cat.categories) - set(keys)))
    return [key for key in keys if normalize_label(key) in unmapped]


def _map_values(values: pd.Series, mapping: dict[Any, Any]) -> pd.Series:
    """Apply `Series.map`, which by itself does not match True with 1."""
    if pd.api.types.infer_dtype(values) == "boolean":
        values = values.astype(float)
    if is_numeric(values):
        mapping = mapping.copy()  # keeps a defaultdict's default
        for key in list(filter(pd.api.types.is_bool, mapping)):
            mapping[int(key)] = mapping.pop(key)
    return values.map(mapping)


def _check_operands(view: HistoryView, left: Any, right: Any) -> None:
    if not (left_labels := _list_labels(left)):
        return
    right_labels = _list_labels(right)
    for values, labels, other, other_labels in (
        (left, left_labels, right, right_labels),
        (right, right_labels, left, left_labels),
    ):
        texts = [x for x in other_labels if isinstance(x, str)]
        if texts and (encoded := [x for x in labels if isinstance(x, bytes)]):
            names = [x.name for x in (values, other) if isinstance(x, pd.Series)]
            subject = f" of {names[0]!r}" if names and names[0] is not None else ""
            raise DataError(
                f"A comparison{subject} has bytes, such as {encoded[0]!r}, on one side "
                f"and text, such as {texts[0]!r}, on the other. They are never equal. "
                "Decode the bytes with .str.decode('utf-8'), or pass encoding= to "
                "read_sas."
            )
        if texts and isinstance(values, pd.Series) and not isinstance(other, pd.Series):
            _check_spelling(view, values, texts)


def _list_labels(value: Any) -> list[str | bytes]:
    """Return the text and bytes in a scalar, a column, a collection or dict keys.

    For a column of text without categories, one example is enough.
    """
    dtype = getattr(value, "dtype", None)
    if isinstance(dtype, pd.CategoricalDtype):
        value = dtype.categories
    elif dtype is not None and dtype.kind not in "OSU":
        return []
    elif isinstance(value, pd.Series) and pd.api.types.infer_dtype(value) == "string":
        return list(islice((x for x in value if isinstance(x, str)), 1))
    elif isinstance(value, _ARRAY_TYPES):
        value = np.asarray(value, dtype=object).ravel()
    elif not isinstance(value, list | tuple | set | frozenset | dict | pd.Index):
        value = [value]
    return list(dict.fromkeys(x for x in value if isinstance(x, str | bytes)))


def _check_spelling(view: HistoryView, values: pd.Series, texts: list[str]) -> None:
    """Raise DataError if new data have an unfitted spelling of one of `texts`."""
    fitted_dtype = view.transform_state.get(("labels", values.name))
    if fitted_dtype is None:
        return
    column = view.history.get_column(values.name)
    if column.dtype is fitted_dtype or not isinstance(column, pd.Categorical):
        return
    spellings = {normalize_label(text): text for text in texts}
    is_declared = view.history.has_categorical_dtype(values.name)
    for label in column.categories.difference(fitted_dtype.categories, sort=False):
        expected = spellings.get(normalize_label(label))
        if expected is None or label in texts:
            continue
        if is_declared and expected in column.categories:
            continue
        if (values == label).any():
            raise DataError(
                f"Column {values.name!r} has the label {label!r}, which differs from "
                f"the formula's {expected!r} only in case, surrounding spaces or type. "
                "If they are the same label, correct the spelling. If they are "
                "distinct, make the column a categorical with both as categories."
            )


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
    is_text = isinstance(other, str)
    if not _has_labels(values):
        if values.dtype.kind in "biuf" and is_text:
            raise FormulaError(
                f"it compares numbers with the text {other!r}. Remove the quotes"
            )
        return
    levels = list(values.cat.categories)
    has_numbers = all(map(pd.api.types.is_number, levels))
    # An unnamed series comes from a lag's `initial`, and need not take every label.
    if values.name is None or other in levels or (has_numbers and not is_text):
        return
    if must_occur or has_numbers or not is_text or not values.cat.ordered:
        raise FormulaError(
            f"{values.name!r} is never {other!r}. {suggest_name(other, levels)} To "
            "allow a label that does not occur, add it to the categories of a "
            "categorical column"
        )

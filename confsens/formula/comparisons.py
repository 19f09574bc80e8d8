"""Checks for comparisons that a label's type or spelling would make silently false."""

from collections.abc import Callable
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd

from confsens.errors import DataError
from confsens.formula import operators
from confsens.formula.history import HistoryView
from confsens.frame.columns import is_numeric
from confsens.frame.text_checks import normalize_label

# Functions and methods that test equality. Ordering bytes and text raises by itself.
_MAPPING_FUNCTIONS = {"map", "replace"}
EQUALITY_FUNCTIONS = {"isin", "eq", "ne", "equal", "not_equal", *_MAPPING_FUNCTIONS}
_ARRAY_TYPES = (pd.Series, np.ndarray, pd.api.extensions.ExtensionArray)


def compare_operands(view: HistoryView, kind: str, left: Any, right: Any) -> Any:
    """Check the operands, and apply the comparison operator named `kind`."""
    _check_operands(view, left, right)
    return operators.compare(kind, left, right)


def wrap_function(
    view: HistoryView, target: Any, name: str, is_attribute: bool
) -> Callable[..., Any]:
    """Return `target`, or its attribute `name`, with a check of its first two operands.

    A method's receiver counts as an operand. The function gets text columns as text.
    """
    decode = operators.decode_labels if name == "map" else view.decode_text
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
    operators.check_options(values, options)


def _list_misspelled_keys(values: pd.Series, keys: list[Any]) -> list[Any]:
    """Return the `keys` that misspell an unmapped label. Other extra keys are valid."""
    if not isinstance(values.dtype, pd.CategoricalDtype):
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

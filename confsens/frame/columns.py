"""Validation and conversion of data frame columns.

A converted `Column` is an int64, float32, float64 or bool array, or a Categorical of
labels. Dates, and integers that neither int64 nor float64 holds exactly, are labels.
"""

from collections.abc import Iterable, Set
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from pandas.api import types

from confsens.arrays import BoolArray, FloatArray, IntArray
from confsens.errors import DataError
from confsens.frame.text_checks import (
    check_unambiguous_labels,
    is_numeric_text,
    normalize_label,
    suggest_conversion,
)
from confsens.spec.frames import CONVERSION_ERRORS_KEY
from confsens.spec.frames import coerce_frame as coerce_frame
from confsens.spec.validation import suggest_name, unwrap_scalar

type Column = np.ndarray | pd.Categorical

_NUMBER_KINDS = {
    "integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty",
}  # fmt: skip
_TIME_KINDS = {
    "datetime64", "datetime", "date", "time", "timedelta64", "timedelta", "period",
}  # fmt: skip
_MISSING_MARKERS = {"", "n/a", "na", "nan", "null", "#n/a", "<na>", ".", "?"}


def get_raw_column(frame: pd.DataFrame, name: Any) -> pd.Series:
    """Return column `name`. Raise DataError if it is absent or duplicated."""
    if not types.is_hashable(name):
        raise DataError(
            f"Expected a column name, not a {type(name).__name__}: add the values to "
            "the data as a column first."
        )
    if name not in frame.columns:
        raise DataError(
            f"The data have no column {name!r}. {suggest_column(frame, name)}"
        )
    column = frame.iloc[:, frame.columns.get_loc(name)]
    if isinstance(column, pd.DataFrame):
        raise DataError(f"Several columns are named {name!r}. Rename or drop one.")
    return column


def suggest_column(frame: pd.DataFrame, name: Any) -> str:
    """Return a hint on the likely cause of a missing column `name`."""
    if reason := frame.attrs.get(CONVERSION_ERRORS_KEY, {}).get(name):
        return (
            f"It cannot be converted to pandas: {reason}. Cast it to a string or a "
            "64-bit number."
        )
    if name in frame.index.names:
        return "It is in the index: call reset_index() first."
    if len(frame.columns) == 1 and set(str(frame.columns[0])) & set(";|\t"):
        return "The file was read as one column: pass sep= to read_csv."
    hint = suggest_name(name, frame.columns)
    if hint.startswith("Available") and any(
        "Unnamed: 1" in str(c) for c in frame.columns
    ):
        hint += " If the header is not the first line, pass skiprows= to read_csv."
    return hint


def convert_column(values: pd.Series, name: Any) -> Column:
    """Convert a column of the user's data, with missing-value markers as NaN."""
    column = convert_values(values, name)
    if not isinstance(column, pd.Categorical):
        return column
    if isinstance(values.dtype, pd.CategoricalDtype):
        return _mask_missing_labels(column, {""})
    if not has_text_labels(column):
        return column
    labels = _mask_missing_labels(column, _MISSING_MARKERS)
    check_unambiguous_labels(labels.categories.tolist(), name)
    if has_numeric_labels(labels):  # numbers with missing-value markers
        return _convert_to_numeric(pd.Series(labels).astype(object), "floating")
    return labels


def convert_values(values: pd.Series, name: Any) -> Column:
    """Convert a Series of any dtype to a `Column`, taking its labels as given."""
    if isinstance(values.dtype, pd.CategoricalDtype):
        return values.array
    if is_temporal(values):
        return pd.Categorical(values)
    kind = types.infer_dtype(values, skipna=True)
    if kind in _NUMBER_KINDS:
        return _convert_to_numeric(values, kind)
    try:
        codes, levels = pd.factorize(values)
    except TypeError, NotImplementedError:
        kind = "nested"
    if kind in ("nested", "complex"):
        raise DataError(
            f"Column {name!r} holds values such as {_format_example(values)}, which "
            "are neither real numbers nor labels. Store one scalar in each row."
        )
    return build_sorted_categorical(codes, levels.tolist())


def has_text_labels(values: pd.Categorical) -> bool:
    return any(isinstance(label, str) for label in values.categories)


def has_numeric_labels(values: pd.Categorical) -> bool:
    return all(map(_is_real, values.categories))


def has_mixed_labels(values: Column) -> bool:
    """Return whether `values` has both text and numbers as categories."""
    return (
        isinstance(values, pd.Categorical)
        and has_text_labels(values)
        and bool(list_numeric_labels(values.categories))
    )


def list_numeric_labels(labels: Iterable[Any]) -> list[Any]:
    return [x for x in labels if _is_real(x) and not types.is_bool(x)]


def is_numeric(values: pd.Series) -> bool:
    return types.infer_dtype(values, skipna=True) in _NUMBER_KINDS


def is_temporal(values: pd.Series) -> bool:
    """Return whether `values` holds dates, times or durations."""
    kind = types.infer_dtype(values, skipna=True)
    return values.dtype.kind in "mM" or kind in _TIME_KINDS


def build_sorted_categorical(codes: IntArray, levels: list[Any]) -> pd.Categorical:
    """Build a Categorical whose levels are sorted, numbers before text."""
    keys: list[Any] = levels
    if types.infer_dtype(levels) != "string":
        levels = [unwrap_scalar(level) for level in levels]
        keys = [(0, x) if _is_real(x) else (1, str(x)) for x in levels]
    order = np.array(sorted(range(len(levels)), key=keys.__getitem__), dtype=np.intp)
    # The extra entry maps the missing code, −1, to itself.
    new_codes = np.append(np.argsort(order), -1).astype(np.int32)
    categories = pd.Index(levels, dtype=object, tupleize_cols=False)[order]
    return pd.Categorical.from_codes(new_codes[codes], categories, validate=False)


def factorize_column(values: Column) -> tuple[IntArray, list[Any]]:
    """Return codes (−1 where missing) and the sorted levels that occur."""
    codes, levels = pd.factorize(values, sort=True)
    if isinstance(levels, pd.Categorical) and levels.categories.dtype.kind == "f":
        levels = np.asarray(levels)  # iterating over a Categorical widens float32
    return codes, [unwrap_scalar(level) for level in levels]


def encode_content(values: Column) -> np.ndarray:
    """Return numbers unchanged and labels as uint64 hashes, whatever their dtype."""
    if not isinstance(values, pd.Categorical):
        return values
    if has_numeric_labels(values) and values.categories.astype(float).is_unique:
        return np.asarray(values, dtype=float)
    # The last entry serves the missing code, −1.
    labels = pd.Series([*map(str, values.categories), ""], dtype=object)
    return pd.util.hash_pandas_object(labels, index=False).to_numpy()[values.codes]


def is_missing(values: Column) -> BoolArray:
    return np.asarray(pd.isna(values))


def convert_to_floats(values: Column, name: Any, role: str) -> FloatArray:
    """Convert a column that must be numeric, such as a reward, to floats."""
    if isinstance(values, pd.Categorical):
        texts = [x for x in factorize_column(values)[1] if not _is_real(x)]
        if texts:
            example = next((x for x in texts if not is_numeric_text(x)), texts[0])
            remedy = suggest_conversion(example)
            if is_temporal(pd.Series(values.categories)):
                remedy = "Choose a unit, as in (end - start).dt.days"
            raise DataError(
                f"The {role} {name!r} must be numeric, but it holds values such as "
                f"{example!r}. {remedy}."
            )
    return np.asarray(values, dtype=float)


def convert_to_flags(values: Column, name: Any, role: str) -> BoolArray:
    """Convert a 0/1 column to bool. Missing values become False."""
    numbers = convert_to_floats(values, name, role)
    invalid = numbers[(numbers != 0) & (numbers != 1) & ~np.isnan(numbers)]
    if len(invalid):
        raise DataError(
            f"The {role} {name!r} must be 0 or 1 (or True or False), but it holds "
            f"{invalid[0]:g}. Recode it."
        )
    return numbers == 1


def _convert_to_numeric(values: pd.Series, kind: str) -> Column:
    """Widen integers, which could overflow. Keep float32, to compare as in pandas."""
    if kind in ("boolean", "integer") and not values.hasnans:
        array = np.asarray(values)
        if kind == "boolean":
            return array.astype(bool, copy=False)
        if array.min(initial=0) >= -(2**63) and array.max(initial=0) < 2**63:
            return array.astype(np.int64, copy=False)
    if values.dtype.kind == "f":
        array = values.to_numpy(na_value=np.nan)
        if array.dtype == np.float16:  # overflows at 65,504
            return array.astype(str).astype(float)
        return array if array.dtype == np.float32 else array.astype(float, copy=False)
    numbers = values.to_numpy(dtype=float, na_value=np.nan)
    if any(x != float(x) for x in values[np.abs(numbers) >= 2**53].tolist()):
        codes, levels = pd.factorize(values.astype(object))
        return build_sorted_categorical(codes, levels.tolist())
    return numbers


def _mask_missing_labels(values: pd.Categorical, markers: Set[str]) -> pd.Categorical:
    """Convert labels that match one of the missing-value `markers` to NaN."""
    is_valid = [normalize_label(x) not in markers for x in values.categories.tolist()]
    if all(is_valid):
        return values
    return values.set_categories(values.categories[is_valid])


def _is_real(value: Any) -> bool:
    return isinstance(value, Real | Decimal | np.bool_)


def _format_example(values: pd.Series) -> str:
    return str(next(iter(values.dropna()), "NaT"))

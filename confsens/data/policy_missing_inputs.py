"""Detection of a policy function that maps a missing input to an action silently.

`NaN > 0` is False, but `pd.NA > 0` is NA. So the function is called again on nullable
columns, where an unhandled missing value reaches the result or raises an error.
"""

import re
from collections.abc import Callable, Hashable
from types import CodeType
from typing import Any

import numpy as np
import pandas as pd

from confsens.arrays import BoolArray
from confsens.errors import ConfsensError
from confsens.formula.rewriting import MISSING_VALUE_FUNCTIONS

_FILL_VALUE_COUNT = 9
_NA_ERROR_PATTERN = re.compile(r"\bNA(Type)?\b|NaN|missing values")

type ResultFunction = Callable[[pd.DataFrame], Any]


def find_unhandled_missing(
    function: Callable[..., Any],
    compute_result: ResultFunction,
    rows: pd.DataFrame,
    result: Any,
    is_required: BoolArray | bool,
) -> tuple[Hashable, int] | None:
    """Return a column and a row position where a missing value decides `result`.

    `compute_result` calls `function` and aligns its result; `result` is that on `rows`.
    """
    if _names_missing_value_function(getattr(function, "__code__", None)):
        return None
    masks = {
        index: mask
        for index, (_, values) in enumerate(rows.items())
        if (mask := values.isna().to_numpy() & is_required).any()
    }
    with np.errstate(all="ignore"):  # the fill values can overflow
        if not masks or not _propagates_na(compute_result, rows, list(masks)):
            return None
        for index, mask in masks.items():
            if _propagates_na(compute_result, rows, [index]):
                is_changed = _find_dependent_rows(compute_result, rows, result, index)
                if (is_changed & mask).any():
                    return rows.columns[index], int((is_changed & mask).argmax())
    return None


def _names_missing_value_function(code: Any) -> bool:
    return isinstance(code, CodeType) and (
        not MISSING_VALUE_FUNCTIONS.isdisjoint(code.co_names)
        or any(map(_names_missing_value_function, code.co_consts))
    )


def _propagates_na(
    compute_result: ResultFunction, rows: pd.DataFrame, column_indices: list[int]
) -> bool:
    nullable = rows.copy(deep=False)
    for index in column_indices:
        values = rows.iloc[:, index]
        if isinstance(values.dtype, pd.CategoricalDtype) and not values.cat.ordered:
            values = values.astype(object)
        is_float = values.dtype.kind == "f"  # whole numbers must not become integers
        values = values.astype("Float64") if is_float else values.convert_dtypes()
        nullable.isetitem(index, values.array)
    try:
        return bool(compute_result(nullable).isna().any(axis=None))
    except ConfsensError as error:
        return bool(_NA_ERROR_PATTERN.search(str(error.__cause__)))


def _find_dependent_rows(
    compute_result: ResultFunction, rows: pd.DataFrame, result: Any, column_index: int
) -> BoolArray:
    """Mark the rows whose result changes if the column's missing values are filled."""
    values = rows.iloc[:, column_index]
    is_changed = np.zeros(len(rows), dtype=bool)
    try:
        levels = list(pd.factorize(values, sort=True)[1])
    except TypeError:  # unhashable values
        return is_changed
    positions = np.linspace(0, len(levels) - 1, min(len(levels), _FILL_VALUE_COUNT))
    fill_values = [levels[int(position)] for position in positions]
    if values.dtype.kind == "f":  # a threshold may be outside the observed range
        fill_values += [-1e30, 1e30]
    expected = pd.DataFrame(result).astype(object).to_numpy(na_value=None)
    for value in fill_values:
        filled = rows.copy(deep=False)
        filled.isetitem(column_index, values.fillna(value).array)
        try:
            actual = pd.DataFrame(compute_result(filled)).astype(object)
        except ConfsensError:
            continue
        if actual.shape == expected.shape:
            is_changed |= (actual.to_numpy(na_value=None) != expected).any(axis=1)
    return is_changed

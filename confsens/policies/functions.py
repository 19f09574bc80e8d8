"""The policy of a function of each step's rows, and the checks of its result."""

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any

import numpy as np
import pandas as pd

from confsens.arrays import BoolArray
from confsens.data.preprocessing import FormulaContext
from confsens.errors import ConfsensError, PolicyError
from confsens.formula.columns import coerce_frame, convert_values, is_arrow_table
from confsens.formula.history import HistoryView
from confsens.formula.rewriting import MISSING_VALUE_FUNCTIONS
from confsens.policies.evaluation import (
    LabelProbabilities,
    Policy,
    encode_labels,
    is_permutation,
    label_matrix,
    read_probabilities,
    restore_labels,
)
from confsens.validation import format_items

_PROBED_ROWS = 20  # on which a scalar result is tried again
_FILL_VALUE_COUNT = 9  # the observed values that are tried in place of a missing one
_NA_ERROR_PATTERN = re.compile(r"\bNA(Type)?\b|NaN|missing values")

type ResultFunction = Callable[[pd.DataFrame], Any]


@dataclass(frozen=True, eq=False, repr=False)
class Function(Policy):
    function: ResultFunction

    def __repr__(self) -> str:
        return getattr(self.function, "__name__", "function")

    def compute_probabilities(
        self, view: HistoryView, context: FormulaContext
    ) -> LabelProbabilities:
        """Call the function on the rows in the data's order, without future columns."""
        frame, name = view.history.frame, f"The policy function {self!r}"
        future_columns = context.leakage_checker.get_future_columns(view.step)
        future = [column for column in future_columns if column in frame.columns]
        order = np.argsort(view.rows)
        rows = frame.drop(columns=future).iloc[view.rows[order]]

        def call_function(rows: pd.DataFrame) -> Any:
            try:
                return self.function(rows)
            except Exception as error:
                raise PolicyError(
                    f"{name} failed at step {view.step + 1} with {error!r}. It is "
                    "given that step's rows without the future columns "
                    f"{format_items(future)}."
                ) from error

        def compute_result(rows: pd.DataFrame) -> pd.Series | pd.DataFrame:
            return _read_result(call_function, rows, context.action_labels, name)

        result, inverse_order = compute_result(rows), np.argsort(order)
        if isinstance(result, pd.Series):
            labels = convert_values(result, name).take(inverse_order)
            probabilities = encode_labels(labels, view, f"{name} returned")
        else:
            probabilities = read_probabilities(result.iloc[inverse_order])
        if found := _find_unhandled_missing(
            self.function, compute_result, rows, result, view.is_required[order]
        ):
            column, position = found
            raise PolicyError(
                f"{name} reads {column!r}, which is missing at "
                f"{view.describe_row(order[position])}. A comparison with a missing "
                "value is false, which selects an action silently. Handle it in the "
                "function with fillna() or isna(), or fill in the values."
            )
        return probabilities


def _read_result(
    function: ResultFunction,
    rows: pd.DataFrame,
    action_labels: Sequence[Any],
    name: str,
) -> pd.Series | pd.DataFrame:
    """Return `function(rows)` as labels or probabilities, in the order of `rows`."""
    result = function(rows.copy(deep=False))
    if isinstance(result, Mapping):
        return pd.DataFrame(
            {
                a: _align_result(p, rows, lambda x, a=a: function(x)[a], name)
                for a, p in result.items()
            }
        )
    if isinstance(result, pd.DataFrame):
        return _align_result(result, rows, function, name)
    if is_arrow_table(result):
        result = coerce_frame(result, "The result of a policy function", PolicyError)
        result = restore_labels(result, action_labels)
    elif _is_matrix(result):
        matrix = result if isinstance(result, list) else np.asarray(result)
        result = label_matrix(pd.DataFrame(matrix), action_labels, f"{name} returned")
    else:
        return _align_result(result, rows, function, name)
    _check_shape(result, len(rows), name)
    return result


def _is_matrix(result: Any) -> bool:
    if isinstance(result, list):
        return bool(result) and all(
            isinstance(x, list | np.ndarray) and np.ndim(x) == 1 for x in result
        )
    return len(getattr(result, "shape", ())) == 2


def _check_shape(result: Any, row_count: int, name: str) -> None:
    is_table = isinstance(result, pd.DataFrame)
    if len(result) != row_count or (len(result.shape) != 1 and not is_table):
        raise PolicyError(
            f"{name} returned shape {result.shape} for {row_count:,} rows. Return a "
            "label for each row it is given, or a matrix with a column for each "
            "action. Add precomputed values to the data as a column."
        )


def _align_result(
    result: Any, rows: pd.DataFrame, function: ResultFunction, name: str
) -> Any:
    """Return `result`, which is `function(rows)`, in the order of `rows`."""
    index = rows.index
    if not pd.api.types.is_list_like(result, allow_sets=False):
        result = [np.asarray(result, dtype=object)[()]] * len(index)
        _check_constant(result[0], rows, function, name)
    if not hasattr(result, "shape"):
        result = pd.Series(list(result)).to_numpy()
    _check_shape(result, len(index), name)
    if not isinstance(result, pd.Series | pd.DataFrame):
        return pd.Series(np.asarray(result))
    if result.index.equals(index):
        return result.reset_index(drop=True)
    has_positions = result.index.equals(pd.RangeIndex(len(index)))
    has_labels = is_permutation(result.index, index)
    if has_positions and has_labels:
        # The labels are a permutation of the positions. They differ without label 0.
        subset = rows[index != 0]
        subset_index = getattr(function(subset), "index", None)
        has_positions = pd.RangeIndex(len(subset)).equals(subset_index)
        has_labels = is_permutation(subset_index, subset.index)
    if not (has_positions or has_labels):
        raise PolicyError(
            f"{name} returned an index that cannot be matched to its rows. Return "
            "result.loc[rows.index] to align by label, or "
            "result.set_axis(rows.index) to align by position."
        )
    return (result.loc[index] if has_labels else result).reset_index(drop=True)


def _check_constant(
    value: Any, rows: pd.DataFrame, function: ResultFunction, name: str
) -> None:
    """Refuse a scalar that summarises the rows, by trying single rows."""
    if pd.isna(value):
        return
    for position in range(0, len(rows), len(rows) // _PROBED_ROWS + 1):
        if not np.array_equal(function(rows.iloc[[position]]), value):
            raise PolicyError(
                f"{name} returned a single value that depends on all the rows. Return "
                "one for each row: for example np.maximum(x, z), not np.max([x, z])."
            )


def _find_unhandled_missing(
    function: Callable[..., Any],
    compute_result: ResultFunction,
    rows: pd.DataFrame,
    result: Any,
    is_required: BoolArray,
) -> tuple[Hashable, int] | None:
    """Return a column and a row position where a missing value decides `result`.

    `NaN > 0` is False, but `pd.NA > 0` is NA. So `function` is called again on nullable
    columns, where an unhandled missing value reaches the result or raises an error.
    `compute_result` calls it and aligns its result; `result` is that on `rows`.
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

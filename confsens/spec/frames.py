"""Conversion of a data frame argument to pandas."""

from collections.abc import Collection, Hashable, Mapping
from typing import Any

import pandas as pd

from confsens.errors import ConfsensError, DataError

# The key in `DataFrame.attrs` that maps each omitted column to its conversion error.
CONVERSION_ERRORS_KEY = "confsens_conversion_errors"


def coerce_frame(
    data: Any,
    name: str,
    error_type: type[ConfsensError] = DataError,
    used_columns: Collection[Hashable] | None = None,
) -> pd.DataFrame:
    """Convert the argument `name`, a pandas, polars or Arrow table, to pandas.

    Only `used_columns` are converted, if they are known. A column that pandas cannot
    hold is omitted, and its error is reported by the code that looks it up.
    """
    if not isinstance(data, pd.DataFrame) and not is_arrow_table(data):
        hint = " Call collect() on it first." if hasattr(data, "collect") else ""
        raise error_type(
            f"{name} must be a pandas or polars DataFrame, not a "
            f"{type(data).__name__}.{hint}"
        )
    frame, arrow_columns = _split_arrow_columns(data)
    converted, errors = {}, {}
    for index, column in arrow_columns.items():
        label = frame.columns[index]
        if used_columns is None or label in used_columns:
            try:
                converted[index] = _convert_arrow_column(column)
            except (ValueError, TypeError, NotImplementedError) as error:
                errors[label] = str(error)
    if converted:
        frame = _replace_columns(frame, converted)
    if errors:
        frame = frame.drop(columns=list(errors))
        frame.attrs[CONVERSION_ERRORS_KEY] = errors
    return frame


def coerce_new_data(data: Any, used_columns: Collection[Hashable]) -> pd.DataFrame:
    """Convert a table, a list of records, one record or a dict of columns to pandas.

    Only `used_columns` may be read from the result.
    """
    if hasattr(data, "_asdict"):  # a named tuple
        data = data._asdict()
    if isinstance(data, pd.Series):
        data = pd.DataFrame([data.to_dict()], index=[data.name or 0])
    elif isinstance(data, Mapping):
        values = [data[name] for name in used_columns if name in data] or data.values()
        if not any(map(pd.api.types.is_list_like, values)):
            data = [data]
        else:
            try:
                data = pd.DataFrame(dict(data))
            except ValueError as error:
                raise DataError(f"new_data is not a table: {error}.") from error
    if isinstance(data, list | tuple):
        records = [x._asdict() if hasattr(x, "_asdict") else x for x in data]
        if all(isinstance(x, Mapping) for x in records):
            data = pd.DataFrame(list(map(dict, records)))
    return coerce_frame(data, "new_data", used_columns=used_columns)


def is_arrow_table(data: Any) -> bool:
    return hasattr(data, "__arrow_c_stream__") and hasattr(data, "columns")


def _split_arrow_columns(data: Any) -> tuple[pd.DataFrame, dict[int, Any]]:
    """Return a frame with the labels of `data`, and by index the columns to convert."""
    if isinstance(data, pd.DataFrame):
        # pandas cannot index view types, and a dictionary type is a categorical.
        return data.copy(deep=False), {
            index: data.iloc[:, index].array.__arrow_array__()
            for index, dtype in enumerate(data.dtypes)
            if isinstance(dtype, pd.ArrowDtype)
            and ("_view" in dtype.name or dtype.name.startswith("dictionary"))
        }
    if hasattr(data, "get_columns"):  # polars, which has types that Arrow lacks
        frame = pd.DataFrame(False, index=range(len(data)), columns=data.columns)
        return frame, dict(enumerate(data.get_columns()))
    import pyarrow as pa

    frame = pa.table(data).to_pandas(types_mapper=pd.ArrowDtype)  # without a copy
    columns = (values.array.__arrow_array__() for _, values in frame.items())
    return frame, dict(enumerate(columns))


def _replace_columns(frame: pd.DataFrame, arrays: dict[int, Any]) -> pd.DataFrame:
    """Replace columns by index, at once: `isetitem` splits a block for each."""
    kept = frame.set_axis(range(frame.shape[1]), axis=1).drop(columns=list(arrays))
    parts = [kept, pd.DataFrame(arrays, frame.index, copy=False)]
    return pd.concat(parts, axis=1).sort_index(axis=1).set_axis(frame.columns, axis=1)


def _convert_arrow_column(column: Any) -> Any:
    import pyarrow as pa

    # By default, integers with nulls become floats, which merges ids above 2**53.
    options = {"integer_object_nulls": True, "date_as_object": False}
    return pa.chunked_array(column).to_pandas(**options).array

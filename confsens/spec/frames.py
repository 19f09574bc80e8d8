"""Conversion of a data frame argument to pandas."""

from typing import Any

import pandas as pd

from confsens.errors import ConfsensError, DataError


def coerce_frame(
    data: Any, name: str, error_type: type[ConfsensError] = DataError
) -> pd.DataFrame:
    """Convert the argument `name`, a pandas, polars or Arrow table, to pandas."""
    if isinstance(data, pd.DataFrame):
        data = data.copy(deep=False)
        for index, dtype in enumerate(data.dtypes):
            # pandas cannot index view types, and a dictionary type is a categorical.
            if isinstance(dtype, pd.ArrowDtype) and (
                "_view" in dtype.name or dtype.name.startswith("dictionary")
            ):
                column = data.iloc[:, index].array.__arrow_array__()
                data.isetitem(index, _convert_table({"values": column})["values"].array)
        return data
    if not is_arrow_table(data):
        hint = " Call collect() on it first." if hasattr(data, "collect") else ""
        raise error_type(
            f"{name} must be a pandas or polars DataFrame, not a "
            f"{type(data).__name__}.{hint}"
        )
    try:
        return _convert_table(data)
    except (ValueError, TypeError, NotImplementedError) as error:
        raise error_type(
            f"{name} cannot be converted to pandas: {error}. Cast the column of that "
            "type to a string or a 64-bit number, or drop it."
        ) from error


def is_arrow_table(data: Any) -> bool:
    return hasattr(data, "__arrow_c_stream__") and hasattr(data, "columns")


def _convert_table(data: Any) -> pd.DataFrame:
    import pyarrow as pa

    # By default, integers with nulls become floats, which merges ids above 2**53.
    return pa.table(data).to_pandas(integer_object_nulls=True, date_as_object=False)

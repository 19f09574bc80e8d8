"""Conversion of labels, column names and formula variables to and from the schema."""

import datetime
import math
from decimal import Decimal
from typing import Any, cast
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd

from confsens.errors import ConfsensError
from confsens.formula.parsing import MAX_DECIMAL_EXPONENT
from confsens.storage import schema
from confsens.storage.schema import check_condition, check_limit, check_unique

MAX_INTEGER_BITS = 1_024
MAX_TEXT_LENGTH = 10_000
_SCALAR_PARSERS: dict[str, Any] = {
    "date": datetime.date.fromisoformat,
    "time": datetime.time.fromisoformat,
    "timedelta": pd.Timedelta,
    "bytes": bytes.fromhex,
}
_COLLECTION_TYPES = {"list": list, "tuple": tuple, "set": set}


def encode_value(value: Any) -> schema.Value:
    if type(value) is float and not math.isfinite(value):
        return schema.NonFinite(cast(Any, repr(value)))
    if value is None or type(value) in (bool, int, float, str):
        return value
    match value:
        case datetime.datetime() | np.datetime64():
            timestamp = pd.Timestamp(value)
            time_zone = getattr(timestamp.tz, "key", None)
            return schema.Timestamp(timestamp.isoformat(), time_zone)
        case datetime.timedelta() | np.timedelta64():
            return schema.TextScalar("timedelta", str(pd.Timedelta(value)))
        case np.generic() | np.ndarray() if value.dtype.kind in "biufUO":
            dtype: Any = "str" if value.dtype.kind == "U" else value.dtype.name
            if dtype != "float128":
                return schema.NumpyValue(dtype, encode_value(value.tolist()))
        case datetime.date():
            return schema.TextScalar("date", value.isoformat())
        case datetime.time():
            return schema.TextScalar("time", value.isoformat())
        case Decimal():
            return schema.TextScalar("decimal", str(value))
        case bytes():
            return schema.TextScalar("bytes", value.hex())
        case pd.Period():
            return schema.Period(value.ordinal, value.freqstr)
        case pd.Interval():
            left, right = encode_values([value.left, value.right])
            return schema.Interval(left, right, value.closed)
        case list() | range() | pd.Index() | pd.api.extensions.ExtensionArray():
            return schema.Collection("list", encode_values(value))
        case tuple():
            return schema.Collection("tuple", encode_values(value))
        case set() | frozenset():  # iteration order varies between processes
            return schema.Collection("set", sorted(encode_values(value), key=repr))
        case dict() if not hasattr(value, "__missing__"):
            items = [(encode_value(k), encode_value(v)) for k, v in value.items()]
            return schema.Dictionary(items)
    raise ConfsensError(
        f"A label or variable of type {type(value).__name__} is not supported. Convert "
        "it to text, a number, a boolean, a date, or a list or dict of those."
    )


def encode_values(values: Any) -> list[schema.Value]:
    return [encode_value(value) for value in values]


def decode_value(record: schema.Value) -> Any:
    match record:
        case int():
            check_limit(record.bit_length(), MAX_INTEGER_BITS, "An integer's bit count")
        case str():
            check_limit(len(record), MAX_TEXT_LENGTH, "The length of a text")
        case schema.NonFinite():
            return float(record.value)
        case schema.TextScalar("decimal", text):
            number = Decimal(decode_value(text))
            exponent = abs(number.adjusted())
            check_limit(exponent, MAX_DECIMAL_EXPONENT, "A decimal's exponent")
            return number
        case schema.TextScalar():
            return _SCALAR_PARSERS[record.kind](decode_value(record.value))
        case schema.Timestamp():
            timestamp = pd.Timestamp(decode_value(record.value))
            if record.time_zone is None:
                return timestamp
            return timestamp.tz_convert(ZoneInfo(record.time_zone))
        case schema.Period():
            return pd.Period(ordinal=record.ordinal, freq=record.frequency)
        case schema.Interval():
            left, right = decode_value(record.left), decode_value(record.right)
            return pd.Interval(left, right, record.closed)
        case schema.Collection():
            return _COLLECTION_TYPES[record.kind](map(decode_value, record.items))
        case schema.Dictionary():
            return {decode_value(k): decode_value(v) for k, v in record.items}
        case schema.NumpyValue():
            return np.array(decode_value(record.value), dtype=record.dtype)[()]
    return record


def decode_labels(records: list[schema.Value], name: str) -> list[Any]:
    """Decode values that must be hashable, distinct and not missing."""
    labels = [decode_value(record) for record in records]
    check_condition(
        all(pd.api.types.is_hashable(x) and not pd.isna(x) for x in labels),
        f"{name} has a missing or unhashable entry.",
    )
    check_unique(labels, name)
    return labels

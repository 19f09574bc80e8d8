"""A data frame's columns, validated and converted, and its episodes and steps.

A converted `Column` is an int64, float32, float64 or bool array, or a Categorical of
labels. Dates, and integers that neither int64 nor float64 holds exactly, are labels.
"""

import re
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from datetime import date, timedelta
from decimal import Decimal
from itertools import pairwise
from numbers import Real
from typing import Any, Protocol, cast

import numpy as np
import pandas as pd
from pandas.api import types

from confsens.arrays import BoolArray, FloatArray, IntArray, RowIndex
from confsens.errors import ConfsensError, DataError, LimitError
from confsens.validation import format_items, suggest_name, unwrap_scalar

# The key in `DataFrame.attrs` that maps each omitted column to its conversion error.
CONVERSION_ERRORS_KEY = "confsens_conversion_errors"

type FrameLike = pd.DataFrame | ArrowTable
# One row, or a dict of columns. A tuple is a named tuple.
type Record = Mapping[Any, Any] | tuple[Any, ...]
type NewData = FrameLike | pd.Series | Record | Sequence[Record]

_NUMBER_REGEX = re.compile(r"[\s($€£'+−–-]*[\d.,]*\d[\d.,\s'’]*(e[+-]?\d+)?[%)$€£\s-]*")
_QUANTITY_REGEX = re.compile(r"[<>≤≥~]?\s*[+−-]?[\d.,]*\d\s*([^\d\s]\D{0,12}2?)?")
# Up to this many distinct values, text such as "10 mg" or "<5" is a valid label.
_MAX_QUANTITY_LABELS = 20
_DATE_REGEX = re.compile(r"\s*\d{1,4}[-/.]\w{1,3}[-/.]\d{1,4}([ T].*)?")
MAX_CHECKED_LEVELS = 5000

type Column = np.ndarray | pd.Categorical

_NUMBER_KINDS = {
    "integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty",
}  # fmt: skip
_TIME_KINDS = {
    "datetime64", "datetime", "date", "time", "timedelta64", "timedelta", "period",
}  # fmt: skip
_MISSING_MARKERS = {"", "n/a", "na", "nan", "null", "#n/a", "<na>", ".", "?"}

MAX_STEPS = 10_000
# Relative to the mean interval between steps. Timestamps can be close but distinct.
_DUPLICATE_TOLERANCE = 1e-10
_COMMON_TIME_TOLERANCE = 1e-3


class ArrowTable(Protocol):
    """A polars or Arrow table."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> object: ...


@dataclass(frozen=True, eq=False)
class CategoricalValues:
    """The result of `C(...)`, with the parameter names of patsy's function."""

    data: Any
    contrast: Any = None
    levels: Any = None


def unwrap_values(value: Any) -> Any:
    return value.data if isinstance(value, CategoricalValues) else value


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
        return cast(pd.Categorical, values.array)
    kind = types.infer_dtype(values, skipna=True)
    if values.dtype.kind in "mM" or kind in _TIME_KINDS:
        return pd.Categorical(values)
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
    labels = np.array([*map(str, values.categories), ""], dtype=object)
    return hash_values(labels)[values.codes]


def hash_values(values: np.ndarray) -> IntArray:
    return pd.util.hash_array(values)  # ty: ignore[not-callable]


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


def convert_series_to_floats(values: pd.Series, name: Any, role: str) -> FloatArray:
    """Convert computed `values`, which must be numeric, to floats."""
    return convert_to_floats(convert_values(values, name), name, role)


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
        is_numpy = isinstance(values.dtype, np.dtype)  # na_value= would scan it
        array = np.asarray(values) if is_numpy else values.to_numpy(na_value=np.nan)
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


def normalize_label(label: Any) -> str:
    """Return `label` as case-folded text without surrounding spaces."""
    return str(label).strip().casefold()


def restore_integer_label(label: Any) -> Any:
    """Convert 3.0 to 3. A missing value makes an integer column a float column."""
    return int(label) if isinstance(label, float) and label % 1 == 0 else label


def check_unambiguous_labels(labels: list[Any], name: Any) -> None:
    """Raise DataError if two distinct `labels` are equal after normalisation."""
    first_labels: dict[str, Any] = {}
    for label in labels:
        first = first_labels.setdefault(normalize_label(label), label)
        if first is not label:
            raise DataError(
                f"Column {name!r} has the labels {format_items([first, label])}, which "
                "differ only in case, surrounding spaces or type. If they are the same "
                "label, normalise the spelling, e.g. with .str.strip().str.lower(). If "
                "they are distinct, declare that with .astype('category')."
            )


def check_not_numeric_text(levels: list[Any], name: str) -> None:
    """Raise DataError if most `levels` are numbers or dates stored as text."""
    texts = [x for x in levels if isinstance(x, str)]
    dates = [x for x in texts if _DATE_REGEX.fullmatch(x)]
    if 2 * len(dates) > len(levels):
        raise DataError(
            f"{name!r} holds dates as text, such as {dates[0]!r}. Convert them to a "
            "number, such as days since entry."
        )
    labels = [x for x in texts if not _NUMBER_REGEX.fullmatch(x.lower())]
    if len(texts) > _MAX_QUANTITY_LABELS:
        labels = [x for x in labels if not _QUANTITY_REGEX.fullmatch(x.strip())]
    if texts and 2 * len(labels) <= len(levels):
        example = next((x for x in labels + texts if not is_numeric_text(x)), texts[0])
        raise DataError(
            f"{name!r} holds numbers stored as text, such as {example!r}, so each "
            f"value would become a separate level. {suggest_conversion(example)}, or "
            f"write C({name}) for labels."
        )


def suggest_conversion(example: Any) -> str:
    """Return the remedy for a text column. `example` is non-numeric if any value is."""
    if is_numeric_text(example):
        return "Convert it with pd.to_numeric"
    return (
        "Replace such values with numbers (for a number format or a missing-value "
        "marker, pass decimal=, thousands= or na_values= to read_csv)"
    )


def is_numeric_text(text: Any) -> bool:
    return bool(pd.notna(pd.to_numeric(str(text), errors="coerce")))


@dataclass(frozen=True, eq=False)
class Timeline:
    """Row indices by step, with episodes sorted by descending length.

    `rows[t]` holds the row index at step t of each active episode. In wide data every
    episode is active, and `decision_masks[t]` selects those with a decision.
    """

    rows: tuple[IntArray, ...]
    decision_masks: tuple[BoolArray, ...] | None = None

    @property
    def is_long(self) -> bool:
        return self.decision_masks is None

    @property
    def n_episodes(self) -> int:
        return len(self.rows[0])

    @property
    def n_steps(self) -> int:
        return len(self.rows)

    def get_episodes(self, step: int) -> RowIndex:
        """Return the indices of the episodes with a decision at `step`."""
        if self.decision_masks is None or self.decision_masks[step].all():
            return slice(0, len(self.rows[step]))
        return np.flatnonzero(self.decision_masks[step])

    def get_decision_mask(self, step: int) -> BoolArray:
        """Mark the episodes with a decision, among those active at `step`."""
        if self.decision_masks is None:
            return np.ones(len(self.rows[step]), dtype=bool)
        return self.decision_masks[step]

    def get_decision_rows(self, step: int) -> IntArray:
        """Return the row indices of the decisions at `step`."""
        return self.rows[step][self.get_episodes(step)]

    def compute_last_steps(self) -> IntArray:
        """Return the step of each episode's last decision (0 if it has none)."""
        last_steps = np.zeros(self.n_episodes, dtype=np.int32)
        for step in range(1, self.n_steps):
            last_steps[self.get_episodes(step)] = step
        return last_steps

    def truncate_steps(self, n_steps: int) -> Timeline:
        masks = self.decision_masks
        return Timeline(self.rows[:n_steps], masks and masks[:n_steps])

    def select_episodes(self, episodes: IntArray) -> Timeline:
        """Select and reorder `episodes`, which must be sorted by descending length."""
        if self.decision_masks is not None:
            rows = (self.rows[0][episodes],) * self.n_steps
            return Timeline(rows, tuple(mask[episodes] for mask in self.decision_masks))
        selected = [rows[episodes[episodes < len(rows)]] for rows in self.rows]
        return Timeline(tuple(rows for rows in selected if len(rows)))


def build_wide_timeline(decision_masks: Sequence[BoolArray]) -> Timeline:
    """Build the timeline of wide data, which have one row per episode."""
    rows = np.arange(len(decision_masks[0]))
    return Timeline((rows,) * len(decision_masks), tuple(decision_masks))


def build_long_timeline(
    frame: pd.DataFrame, episode: Hashable, time: Hashable
) -> Timeline:
    """Build the timeline of long data: one row per decision, in any order."""
    ids = get_raw_column(frame, episode)
    codes = encode_identifiers(ids, episode)
    if (codes < 0).any():
        label = unwrap_scalar(ids.index[codes.argmin()])
        raise DataError(
            f"Column {episode!r} is missing in row {label!r}. Every row requires an "
            "episode id: fill it in, or drop the row if it is empty."
        )
    times = read_time_values(frame, time)
    is_sorted = (codes[1:] > codes[:-1]) | (
        (codes[1:] == codes[:-1]) & (times[1:] > times[:-1])
    )
    order = np.arange(len(frame)) if is_sorted.all() else np.lexsort((times, codes))
    has_next = np.diff(codes[order]) == 0
    intervals = np.diff(times[order])[has_next]
    tolerance = 0.0
    if times.dtype.kind == "f" and has_next.any():
        tolerance = _DUPLICATE_TOLERANCE * intervals.mean()
    if (is_duplicate := np.abs(intervals) <= tolerance).any():
        row = order[:-1][has_next][is_duplicate.argmax()]
        raise DataError(
            f"Episode {unwrap_scalar(ids.iloc[row])!r} has more than one row at "
            f"{time} = {frame[time].iloc[row]}. Keep one row for each decision."
        )
    lengths = np.bincount(codes)
    if lengths.max() > MAX_STEPS:
        raise LimitError(
            f"An episode has {lengths.max():,} steps and the limit is {MAX_STEPS:,}. "
            f"Check that {episode!r} identifies episodes, or use coarser steps."
        )
    starts = (np.cumsum(lengths) - lengths)[np.argsort(-lengths, kind="stable")]
    active_counts = len(lengths) - np.cumsum(np.bincount(lengths))[:-1]
    return Timeline(tuple(order[starts[:n] + t] for t, n in enumerate(active_counts)))


def encode_identifiers(values: pd.Series, name: Hashable) -> IntArray:
    """Return integer codes for episode or cluster ids, with −1 where missing."""
    is_text = not (is_numeric(values) or is_temporal(values))
    column = convert_column(values, name) if is_text else values
    try:
        return pd.factorize(column, sort=True)[0]
    except TypeError as error:
        raise DataError(
            f"Column {name!r} mixes date types ({error}). Convert it with "
            "pd.to_datetime(..., utc=True)."
        ) from error


def read_time_values(frame: pd.DataFrame, name: Hashable) -> np.ndarray:
    """Return the time column as numbers with the same sort order."""
    values = get_raw_column(frame, name)
    times = _convert_times(values, name)
    if (is_invalid := values.isna().to_numpy() | ~np.isfinite(times)).any():
        raise DataError(
            f"The time {name!r} is missing or infinite in row "
            f"{unwrap_scalar(values.index[is_invalid.argmax()])!r}, so the decisions "
            "cannot be ordered. Fill it in, or drop the episode."
        )
    return times


def _convert_times(values: pd.Series, name: Hashable) -> np.ndarray:
    if isinstance(values.dtype, pd.CategoricalDtype):
        if values.cat.ordered:
            return values.cat.codes.to_numpy(dtype=np.int64)
        values = pd.Series(np.asarray(values))
    if is_temporal(values):
        codes = encode_identifiers(values, name)  # raises on mixed date types
        if values.dtype.kind == "m":
            return pd.TimedeltaIndex(values).asi8
        if codes.min() >= 0 and isinstance(values.iloc[0], date):
            return pd.DatetimeIndex(pd.to_datetime(values, utc=True)).asi8
        return codes
    column = convert_column(values, name)
    if isinstance(column, pd.Categorical):
        if has_numeric_labels(column):
            return column.codes.astype(np.int64)
        raise DataError(
            f"The time {name!r} holds text, such as {column.categories[-1]!r}, whose "
            "order is unclear ('10' sorts before '2'). Convert it with pd.to_numeric "
            "or pd.to_datetime, or to an ordered categorical."
        )
    return column.astype(np.int64) if column.dtype == bool else column


def has_dates(frame: pd.DataFrame, name: Hashable) -> bool:
    """Return whether column `name` holds calendar values, not numbers or durations."""
    values = get_raw_column(frame, name)
    first = values.iloc[0]
    return is_temporal(pd.Series([first])) and not isinstance(first, timedelta)


def has_uneven_gaps(timeline: Timeline, times: np.ndarray) -> bool:
    """Return whether the time interval between consecutive steps varies."""
    intervals = _compute_intervals(timeline, times)
    # The tolerance admits calendar months, whose lengths differ by 11%.
    return bool(intervals.max() > 1.15 * intervals.min())


def has_common_time(timeline: Timeline, times: np.ndarray, step: int) -> bool:
    """Return whether all episodes have one time at `step`, up to rounding error."""
    tolerance = _COMMON_TIME_TOLERANCE * _compute_intervals(timeline, times).mean()
    values = times[timeline.rows[step]]
    return bool(float(values.max()) - float(values.min()) <= tolerance)


def list_step_intervals(
    times: np.ndarray, rows: Sequence[IntArray]
) -> list[np.ndarray]:
    """Return, for each step after the first, the time since the previous step."""
    return [
        times[later] - times[earlier[: len(later)]] for earlier, later in pairwise(rows)
    ]


def _compute_intervals(timeline: Timeline, times: np.ndarray) -> np.ndarray:
    """Return the time intervals between consecutive steps; [0] for a single step."""
    return np.concatenate(list_step_intervals(times, timeline.rows) or [np.zeros(1)])

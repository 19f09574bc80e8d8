"""The mapping from episodes and steps to rows, and the ties of durations."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from itertools import pairwise

import numpy as np
import pandas as pd

from confsens.arrays import BoolArray, FloatArray, IntArray, RowIndex
from confsens.errors import DataError, LimitError
from confsens.formula.columns import (
    convert_column,
    get_raw_column,
    has_numeric_labels,
    is_numeric,
    is_temporal,
)
from confsens.validation import unwrap_scalar

MAX_STEPS = 10_000
# Relative to the mean interval between steps. Timestamps can be close but distinct.
_DUPLICATE_TOLERANCE = 1e-10
_COMMON_TIME_TOLERANCE = 1e-3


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
    return Timeline(
        (np.arange(len(decision_masks[0])),) * len(decision_masks),
        tuple(decision_masks),
    )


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


def _compute_intervals(timeline: Timeline, times: np.ndarray) -> np.ndarray:
    """Return the time intervals between consecutive steps; [0] for a single step."""
    intervals = [
        times[later] - times[earlier[: len(later)]]
        for earlier, later in pairwise(timeline.rows)
    ]
    return np.concatenate(intervals) if intervals else np.zeros(1)


_RELATIVE_ERROR = 2e-7  # admits float32 storage, followed by a change of units
_MAX_ERROR = 0.25
# Limits on an error that is inferred from the bits of a value. The absolute limit is
# the float32 spacing of calendar years.
_MAX_INFERRED_ERROR, _MAX_INFERRED_RELATIVE_ERROR = 2.0**-12, 0.01
_MAX_DECIMALS = 6


def compute_storage_errors(values: FloatArray) -> FloatArray:
    """Return half the floating-point spacing of `values`, and 0 for whole numbers."""
    spacing = np.spacing(np.abs(values)).astype(float)
    if _has_float32_precision(values):  # the column may have been cast to float64
        inferred = np.spacing(np.abs(values).astype(np.float32))
        spacing = np.where(inferred <= _MAX_INFERRED_ERROR, inferred, spacing)
    return np.where(values == np.floor(values), 0, spacing / 2)


def rank_durations(
    durations: FloatArray, operand_errors: FloatArray | float = 0.0
) -> tuple[FloatArray, IntArray, FloatArray]:
    """Return the distinct times, each duration's index, and each time's tolerance.

    Adjacent durations are one time if their error intervals have a point in common.
    `operand_errors` is the error that each duration inherits from its operands.
    """
    values, ranks = np.unique(durations, return_inverse=True)
    errors = _infer_cancellation_errors(values)
    np.maximum.at(errors, ranks, operand_errors)
    errors = np.minimum(errors + _RELATIVE_ERROR * values, _MAX_ERROR)
    errors[values % 1 == 0] = 0
    lower, upper = values - errors, values + errors

    def intersect_intervals(starts: IntArray) -> tuple[FloatArray, FloatArray]:
        return np.maximum.reduceat(lower, starts), np.minimum.reduceat(upper, starts)

    is_start = np.append(True, lower[1:] > upper[:-1])
    # Overlapping intervals with no common point are dense continuous times.
    is_disjoint = np.greater(*intersect_intervals(np.flatnonzero(is_start)))
    is_start |= is_disjoint[is_start.cumsum() - 1]
    lower, upper = intersect_intervals(np.flatnonzero(is_start))
    times = _round_times(values[is_start].clip(lower, upper), lower, upper)
    tolerances = np.maximum(upper - times, times - lower) + _RELATIVE_ERROR * times
    # A requested time must match at most one of `times`.
    limits = np.minimum(np.diff(times, prepend=-np.inf, append=np.inf) / 3, _MAX_ERROR)
    tolerances = np.minimum(tolerances, np.minimum(limits[:-1], limits[1:]))
    return times, (is_start.cumsum() - 1)[ranks], tolerances


def _has_float32_precision(values: FloatArray) -> bool:
    with np.errstate(over="ignore"):
        return np.array_equal(values.astype(np.float32), values, equal_nan=True)


def _infer_cancellation_errors(values: FloatArray) -> FloatArray:
    """Bound the error of `values` if they are stored differences of float32 operands.

    A difference is a multiple of its operands' spacing, so its lowest set bit is at
    least that spacing. The larger operand can have twice the spacing of the smaller.
    """
    if not _has_float32_precision(values):
        return np.zeros(len(values))
    mantissas, exponents = np.frexp(values)
    bits = np.ldexp(mantissas, 24).astype(np.int64)
    errors = 1.5 * np.ldexp((bits & -bits).astype(float), exponents - 24)
    limits = np.minimum(_MAX_INFERRED_RELATIVE_ERROR * values, _MAX_INFERRED_ERROR)
    # In continuous times, a few values end in many zero bits by chance.
    return np.minimum(errors, limits.clip(max=4 * np.median(errors)))


def _round_times(times: FloatArray, lower: FloatArray, upper: FloatArray) -> FloatArray:
    """Recover decimal times, such as 0.1 from 0.0999756, if all are within bounds."""
    for decimals in range(_MAX_DECIMALS + 1):
        rounded = times.round(decimals)
        is_within = (lower <= rounded) & (rounded <= upper)
        if is_within.all() and (np.diff(rounded) > 0).all():
            return rounded
    return times

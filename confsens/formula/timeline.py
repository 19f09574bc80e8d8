"""The mapping from episodes and steps to rows, and the time column of long data."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from datetime import date, timedelta
from itertools import pairwise

import numpy as np
import pandas as pd

from confsens.arrays import BoolArray, IntArray, RowIndex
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

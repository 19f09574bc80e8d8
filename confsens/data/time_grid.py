"""The training episodes' times, which show whether new rows have their history."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from datetime import date, timedelta
from itertools import pairwise
from typing import Any, Literal

import numpy as np
import pandas as pd

from confsens.arrays import FloatArray, IntArray
from confsens.errors import DataError
from confsens.formula.history import History, HistoryView
from confsens.frame.columns import factorize_column, get_raw_column, is_numeric
from confsens.frame.timeline import read_time_values

type TimeKind = Literal["number", "duration", "date", "label"]

_TIME_TOLERANCE = 1e-7  # relative; admits float32 storage
_INTERVAL_TOLERANCE = 0.15  # relative; admits calendar months
_MAX_INTERVAL_RATIO = 1.5  # an omitted row doubles the interval
_MIN_COMMON_SHARE = 0.95  # a few irregular training episodes leave the checks enabled


@dataclass(frozen=True)
class TimeGrid:
    """The first time and the interval between steps, each None unless it is common.

    Durations and dates are in seconds. Ordered categories are indices into `labels`.
    """

    start: float | None = None
    interval: float | None = None
    kind: TimeKind = "number"
    labels: tuple[Any, ...] = ()


def fit_time_grid(history: History, time: Hashable, is_calendar: bool) -> TimeGrid:
    """Return the grid of the column `time`, which is empty if nothing is common."""
    if time not in history.frame:
        return TimeGrid()
    values = get_raw_column(history.frame, time)
    if isinstance(values.dtype, pd.CategoricalDtype) and values.cat.ordered:
        grid = TimeGrid(kind="label", labels=tuple(factorize_column(values.array)[1]))
    elif kind := _infer_time_kind(values):
        grid = TimeGrid(kind=kind)
    else:
        return TimeGrid()
    times, rows = _read_times(history.frame, time, grid), history.timeline.rows
    # On a calendar, a later cohort starts at another time.
    if not is_calendar and grid.kind != "date":
        grid = replace(grid, start=_find_common_value(times[rows[0]], _TIME_TOLERANCE))
    if len(rows) > 1:
        intervals = np.concatenate(_compute_step_intervals(times, rows))
        grid = replace(
            grid, interval=_find_common_value(intervals, _INTERVAL_TOLERANCE)
        )
    return TimeGrid() if grid.start is None and grid.interval is None else grid


def check_complete_history(
    view: HistoryView,
    grid: TimeGrid,
    episode: Hashable,
    time: Hashable,
    is_step_inferred: bool,
) -> None:
    """Raise DataError if the decisions of `view` come without their earlier rows.

    With `is_step_inferred`, the caller has not declared the step of the rows.
    """
    history, last_step = view.history, view.parts[-1][0]
    if history.episode is None and last_step:
        return  # `build_decision_view` has checked that no earlier step is read
    remedy = (
        "The rule reads earlier steps, so give each episode's rows from its first "
        f"step on, with the columns {episode!r} and {time!r}."
    )
    has_times = grid != TimeGrid() and time in history.frame
    times = _read_times(history.frame, time, grid) if has_times else None
    # Episodes that end before the first step of `view` have no decision in it.
    episode_count = len(view.parts[0][1])
    rows = [each[:episode_count] for each in history.timeline.rows[: last_step + 1]]
    if times is not None and grid.start is not None:
        is_late = times[rows[0]] - grid.start > _TIME_TOLERANCE * abs(grid.start)
        if is_late.any():
            row, start = rows[0][is_late.argmax()], _format_start(grid.start, grid)
            raise DataError(
                f"new_data starts at {time} = {history.frame[time].iloc[row]} "
                f"({history.describe_row(row, 0)}), but the training episodes started "
                f"at {start}. {remedy} If that row is a first decision, count "
                f"{time!r} from {start}."
            )
    elif is_step_inferred and not last_step:
        raise DataError(
            f"new_data has one row for each episode, at an unknown step. {remedy} If "
            "the rows are first decisions, pass step=1."
        )
    if times is None or grid.interval is None:
        return
    for step, intervals in enumerate(_compute_step_intervals(times, rows), start=1):
        index = intervals.argmax()
        if intervals[index] > _MAX_INTERVAL_RATIO * grid.interval:
            row, values = rows[step][index], history.frame[time]
            raise DataError(
                f"new_data skips from {time} = {values.iloc[rows[step - 1][index]]} to "
                f"{values.iloc[row]} ({history.describe_row(row, step)}), which is "
                f"{intervals[index] / grid.interval:.3g} times the interval between "
                f"the training steps. {remedy} If no decision is omitted, renumber "
                f"{time!r}."
            )


def _infer_time_kind(values: pd.Series) -> TimeKind | None:
    values = _decode_categorical(values)
    if is_numeric(values):
        return "number"
    match values.iloc[0]:
        case timedelta():
            return "duration"
        case date() | pd.Period():
            return "date"
    return None


def _read_times(frame: pd.DataFrame, time: Hashable, grid: TimeGrid) -> FloatArray:
    """Return the column `time` in the units of `grid`, whatever its resolution."""
    values = _decode_categorical(get_raw_column(frame, time))
    if grid.kind == "label":
        indices = pd.Index(grid.labels).get_indexer(values)
        # A stationary rule also applies after the last training step.
        return np.where(indices < 0, len(grid.labels), indices).astype(float)
    numbers = read_time_values(values.to_frame(time), time)  # raises if one is missing
    if _infer_time_kind(values) != grid.kind:
        raise DataError(
            f"The time {time!r} of new_data holds values such as {values.iloc[0]}, but "
            f"the training data held {grid.kind}s. Convert it to {grid.kind}s."
        )
    if grid.kind == "number":
        return numbers.astype(float)
    if grid.kind == "date":
        if isinstance(values.iloc[0], pd.Period):
            values = pd.Series(pd.PeriodIndex(values).to_timestamp())
        dates = pd.to_datetime(values, utc=True)
        values = dates - dates.iloc[0]
    return pd.TimedeltaIndex(values).total_seconds().to_numpy()


def _decode_categorical(values: pd.Series) -> pd.Series:
    if isinstance(values.dtype, pd.CategoricalDtype):
        return pd.Series(np.asarray(values), values.index)
    return values


def _compute_step_intervals(
    times: FloatArray, rows: Sequence[IntArray]
) -> list[FloatArray]:
    return [
        times[later] - times[earlier[: len(later)]] for earlier, later in pairwise(rows)
    ]


def _find_common_value(values: FloatArray, tolerance: float) -> float | None:
    """Return the median of `values`, if nearly all are within `tolerance` of it."""
    median = float(np.median(values))
    share = np.isclose(values, median, rtol=tolerance, atol=0).mean()
    return median if share >= _MIN_COMMON_SHARE else None


def _format_start(start: float, grid: TimeGrid) -> str:
    if grid.kind == "label":
        return str(grid.labels[int(start)])
    return str(pd.Timedelta(seconds=start)) if grid.kind == "duration" else f"{start:g}"

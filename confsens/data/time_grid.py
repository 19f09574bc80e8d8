"""The training episodes' times, which show whether new rows have their history."""

from collections.abc import Hashable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pandas as pd

from confsens.arrays import FloatArray
from confsens.errors import DataError
from confsens.formula.history import History, HistoryView
from confsens.frame.columns import get_raw_column, is_numeric
from confsens.frame.timeline import has_uneven_gaps, read_time_values

_TIME_TOLERANCE = 1e-7  # relative; admits float32 storage
_MAX_INTERVAL_RATIO = 1.5  # an omitted row doubles the interval


@dataclass(frozen=True)
class TimeGrid:
    """The first time and the interval between steps, each None unless it is common."""

    start: float | None = None
    interval: float | None = None


def fit_time_grid(history: History, time: Hashable) -> TimeGrid:
    """Return the grid of the column `time`, which is empty unless it holds numbers."""
    if (times := _read_numeric_times(history.frame, time)) is None:
        return TimeGrid()
    rows = history.timeline.rows
    starts = times[rows[0]]
    is_common = np.allclose(starts, starts[0], rtol=_TIME_TOLERANCE, atol=0)
    is_regular = len(rows) > 1 and not has_uneven_gaps(history.timeline, times)
    return TimeGrid(
        float(starts.max()) if is_common else None,
        float(np.max(times[rows[1]] - starts[: len(rows[1])])) if is_regular else None,
    )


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
    times = None if grid == TimeGrid() else _read_numeric_times(history.frame, time)
    # Episodes that end before the first step of `view` have no decision in it.
    episode_count = len(view.parts[0][1])
    rows = [each[:episode_count] for each in history.timeline.rows[: last_step + 1]]
    if times is not None and grid.start is not None:
        is_late = times[rows[0]] - grid.start > _TIME_TOLERANCE * abs(grid.start)
        if is_late.any():
            row = rows[0][is_late.argmax()]
            raise DataError(
                f"new_data starts at {time} = {times[row]:g} "
                f"({history.describe_row(row, 0)}), but every training episode started "
                f"at {grid.start:g}. {remedy} If that row is a first decision, count "
                f"{time!r} from {grid.start:g}."
            )
    elif is_step_inferred and not last_step:
        raise DataError(
            f"new_data has one row for each episode, at an unknown step. {remedy} If "
            "the rows are first decisions, pass step=1."
        )
    if times is None or grid.interval is None:
        return
    for step, (earlier, later) in enumerate(pairwise(rows), start=1):
        intervals = times[later] - times[earlier[: len(later)]]
        index = intervals.argmax()
        if intervals[index] > _MAX_INTERVAL_RATIO * grid.interval:
            location = history.describe_row(later[index], step)
            raise DataError(
                f"new_data skips from {time} = {times[earlier[index]]:g} to "
                f"{times[later[index]]:g} ({location}), but the training steps were "
                f"{grid.interval:g} apart. {remedy} If no decision is omitted, "
                f"renumber {time!r}."
            )


def _read_numeric_times(frame: pd.DataFrame, time: Hashable) -> FloatArray | None:
    if time not in frame or not is_numeric(get_raw_column(frame, time)):
        return None
    return read_time_values(frame, time).astype(float)

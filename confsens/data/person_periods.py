"""From tables of dates to long data, with a row for each person and period."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from confsens.arrays import BoolArray, FloatArray, IntArray
from confsens.data.dates import PeriodLength, format_date, parse_period, read_dates
from confsens.data.endings import CENSORING_LABELS
from confsens.errors import ConfsensError, DataError, LimitError, issue_warning
from confsens.formula.design import MAX_ENTRIES
from confsens.formula.frames import (
    CONVERSION_ERRORS_KEY,
    MAX_STEPS,
    FrameLike,
    coerce_frame,
    convert_column,
    encode_identifiers,
    get_raw_column,
    is_missing,
    suggest_column,
)
from confsens.validation import format_items, format_row_count, unwrap_scalar

_NEW_COLUMNS = ("period", "period_start", "measured", "censored")
# Rounding may change a period's person-time by this share, or by so many standard
# deviations, without a warning.
_MAX_ROUNDING_SHARE, _MAX_ROUNDING_DEVIATIONS = 0.05, 4


def build_person_periods(
    people: FrameLike,
    measurements: FrameLike | Sequence[FrameLike] | None = None,
    *,
    episode: Hashable,
    time: Hashable | None = None,
    start: Hashable,
    end: Hashable,
    period: Any = "30D",
    events: Hashable | Sequence[Hashable] | None = None,
) -> pd.DataFrame:
    """Turn tables of dates into long data, with a row for each person and period.

    Periods count from each person's `start`. A period excludes its start and includes
    its end. Follow-up stops at the first of `events`, or else at `end`.

    Parameters
    ----------
    people : pandas or polars DataFrame
        A row for each person. Its other columns are repeated in every period.
    measurements : DataFrame or list of them, optional
        Dated covariates and actions, in any order. A period gets each column's last
        value on or before its start, ignoring missing values. If there is none yet,
        the value is missing.
    episode : column name
        The person's id, in all tables.
    time : column name
        The date of a measurement.
    start, end : column names
        The dates in `people` at which follow-up starts and ends.
    period : str, timedelta or pandas.DateOffset, default "30D"
        A duration such as "7D" or "6h", or calendar months such as "1M" or "1Y".
    events : column name or list of them, optional
        Dates in `people`, missing for those without the event. Each becomes a column
        that is 1 in the period that holds it, if it is the person's first event. Of
        events on one date, the first in the list counts.

    Returns
    -------
    pandas.DataFrame
        Sorted by person and `period`, which counts from 1. It omits `end`, which is in
        every row's future, and adds these columns. `period_start` is a date.
        `measured` is 1 if a measurement is new since the previous period's start.
        `censored` is "no", except in the last row of a person without an event:
        "before" the outcome if less than half of that period was followed, and
        otherwise "after" it. Pass ``censoring="censored ~ ..."`` to `DecisionModel`.

    Examples
    --------
    >>> people = pd.DataFrame({"id": ["a", "b"], "start": pd.Timestamp("2020-01-01")})
    >>> people["end"] = pd.to_datetime(["2020-02-20", "2020-02-05"])
    >>> people["stroke"] = pd.to_datetime(["2020-02-20", None])
    >>> labs = pd.DataFrame({"id": ["a", "a", "b"], "ldl": [4.1, 3.2, 2.9]})
    >>> labs["date"] = pd.to_datetime(["2019-12-20", "2020-01-02", "2020-01-01"])
    >>> rows = build_person_periods(
    ...     people,
    ...     labs,
    ...     episode="id",
    ...     time="date",
    ...     start="start",
    ...     end="end",
    ...     events=["stroke"],
    ... )
    >>> rows[["id", "period", "ldl", "measured", "stroke", "censored"]]
      id  period  ldl  measured  stroke censored
    0  a       1  4.1         1       0       no
    1  a       2  3.2         1       1       no
    2  b       1  2.9         1       0       no
    3  b       2  2.9         0       0   before
    """
    length = parse_period(period)
    events = _list_arguments(events)
    people = _read_table(people, "people", [episode, start, end, *events])
    events = list(dict.fromkeys(events))
    if start in (end, *events):
        raise ConfsensError(f"start={start!r} must differ from end= and events=.")
    tables = _list_arguments(measurements)
    if tables and time is None:
        raise ConfsensError("Pass time=, the date column of measurements.")
    tables = [_read_table(each, "measurements", [episode, time]) for each in tables]
    people = _sort_people(people, episode, start, end)
    baseline = [name for name in people if name not in (episode, end, *events)]
    measured = [name for each in tables for name in each if name not in (episode, time)]
    names = [episode, *baseline, *measured, *events]
    _check_names(names)
    starts, exits, event_codes = _read_follow_up(people, episode, start, end, events)
    counts = np.maximum(length.count_periods(starts, exits), 1)
    grid = _Grid(_read_ids(people, episode, "people"), starts, counts, length)
    _check_size(grid, exits, len(names) + len(_NEW_COLUMNS))

    persons = grid.persons
    periods = np.arange(len(persons)) - grid.first_rows[persons]
    columns: dict[Hashable, Any] = {
        episode: people[episode].array.take(persons),
        "period": periods + 1,
        "period_start": length.add_periods(starts.take(persons), periods),
    }
    columns |= {name: people[name].array.take(persons) for name in baseline}
    is_measured = np.zeros(len(persons), dtype=np.int8)
    for table in tables:
        dated = _locate_measurements(table, episode, time, grid)
        is_measured[dated.rows] = 1
        columns |= dated.carry_forward(table.drop(columns=[episode, time]))
    columns["measured"] = is_measured
    for code, name in enumerate(events):
        columns[name] = grid.fill_last_rows(1 * (event_codes == code), 0)
    columns |= _build_censoring(grid, exits, event_codes < 0)
    return pd.DataFrame(columns, copy=False)


@dataclass(frozen=True, eq=False)
class _Grid:
    """Each person's id, start and number of periods, in the order of the output."""

    ids: pd.Index
    starts: pd.DatetimeIndex
    counts: IntArray
    length: PeriodLength

    @cached_property
    def first_rows(self) -> IntArray:
        return np.cumsum(self.counts) - self.counts

    @cached_property
    def persons(self) -> IntArray:
        """The person of each row."""
        return np.repeat(np.arange(len(self.counts)), self.counts)

    def fill_last_rows(self, values: np.ndarray, default: float) -> np.ndarray:
        """Return a column with `values` in the last rows, and `default` elsewhere."""
        column = np.full(len(self.persons), default, dtype=values.dtype)
        column[self.first_rows + self.counts - 1] = values
        return column


def _list_arguments(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple | pd.Index) else [value]


def _read_table(data: Any, role: str, required: Sequence[Hashable]) -> pd.DataFrame:
    frame = coerce_frame(data, role)
    for name in [*required, *frame.attrs.get(CONVERSION_ERRORS_KEY, ())]:
        if pd.api.types.is_hashable(name) and name not in frame.columns:
            raise DataError(
                f"{role} has no column {name!r}. {suggest_column(frame, name)}"
            )
    for name in [*required, *frame.columns]:
        get_raw_column(frame, name)  # raises on a repeated name
    return frame


def _check_names(names: Sequence[Hashable]) -> None:
    for name, count in Counter(names).items():
        if name in _NEW_COLUMNS:
            raise DataError(
                f"The input has a column {name!r}, but the result adds its own "
                f"{format_items(_NEW_COLUMNS)}. Rename or drop it."
            )
        if count > 1:
            raise DataError(
                f"Several tables have a column {name!r}, so its value is ambiguous. "
                "Rename or drop one. To continue a baseline value with later ones, add "
                "it to their table as a measurement at the start."
            )


def _read_ids(frame: pd.DataFrame, episode: Hashable, role: str) -> pd.Index:
    """Return the ids as plain values, so that they match across dtypes."""
    ids = frame[episode]
    if (is_absent := ids.isna().to_numpy()).any():
        raise DataError(
            f"Column {episode!r} of {role} is missing in row "
            f"{unwrap_scalar(frame.index[is_absent.argmax()])!r} "
            f"({format_row_count(is_absent.sum())}). Fill it in, or drop those rows."
        )
    is_plain = isinstance(ids.dtype, np.dtype | pd.StringDtype)
    return pd.Index(ids if is_plain else np.asarray(ids), name=episode)


def _describe_person(ids: pd.Index | pd.Series, mask: BoolArray) -> str:
    count = f" (and {mask.sum() - 1:,} more)" if mask.sum() > 1 else ""
    return f"{ids.name} {unwrap_scalar(ids.array[int(mask.argmax())])!r}{count}"


def _sort_people(
    people: pd.DataFrame, episode: Hashable, start: Hashable, end: Hashable
) -> pd.DataFrame:
    """Return one row for each id, in the order of the ids."""
    if not len(people):
        raise DataError("people is empty. Check the filter or the file it came from.")
    if (is_repeated := _read_ids(people, episode, "people").duplicated(False)).any():
        is_copy = np.zeros(len(people), dtype=bool)
        # As text, since a column that nothing uses may hold unhashable values.
        is_copy[is_repeated] = people[is_repeated].astype(str).duplicated()
        _reject_repeated_people(people[~is_copy], episode, start, end)
        issue_warning(
            f"people repeats the row of {_describe_person(people[episode], is_copy)} "
            "exactly, and each person is used once. Call drop_duplicates() first."
        )
        people = people[~is_copy]
    codes = encode_identifiers(people[episode], episode)
    return people.iloc[np.argsort(codes, kind="stable")]


def _reject_repeated_people(
    people: pd.DataFrame, episode: Hashable, start: Hashable, end: Hashable
) -> None:
    ids = people[episode]
    if not (is_repeated := ids.duplicated().to_numpy()).any():
        return
    rows = people[(ids == ids.iloc[is_repeated.argmax()]).to_numpy()]
    starts = read_dates(rows, start)
    first, second = starts.argsort()[:2]
    ends = read_dates(rows, end, starts)
    kind = "separate" if ends[first] <= starts[second] else "overlapping"
    intervals = (
        f"{format_date(starts[i])} to {format_date(ends[i])}" for i in (first, second)
    )
    raise DataError(
        f"people has several rows for {_describe_person(ids, is_repeated)}, with the "
        f"{kind} intervals {' and '.join(intervals)}. Keep one row for each person: "
        "merge the intervals, or keep the first. To use separate intervals, give each "
        "its own id, and pass the person as cluster= to DecisionModel."
    )


def _read_follow_up(
    people: pd.DataFrame,
    episode: Hashable,
    start: Hashable,
    end: Hashable,
    events: Sequence[Hashable],
) -> tuple[pd.DatetimeIndex, pd.DatetimeIndex, IntArray]:
    """Return each person's start, exit, and index of the first event or else −1."""

    def reject_people(mask: Any, problem: str, *shown: pd.DatetimeIndex) -> None:
        if mask.any():
            dates = (f"{x.name} is {format_date(x[mask.argmax()])}" for x in shown)
            person = _describe_person(people[episode], mask)
            raise DataError(f"For {person}, {' and '.join(dates)}: {problem}.")

    starts = read_dates(people, start)
    reject_people(
        starts.isna(), "follow-up needs a start. Fill it in, or drop them", starts
    )
    exits = ends = read_dates(people, end, starts)
    reject_people(
        ends < starts,
        "the end is before the start. Correct the dates, or drop them",
        starts,
        ends,
    )
    codes = np.full(len(people), -1)
    for code, name in enumerate(events):
        dates = read_dates(people, name, starts)
        reject_people(
            dates <= starts,
            "the event is on or before the start, and a period excludes its start. "
            "Drop them as prevalent cases or, if the event followed the start on the "
            "same day, give it a later time",
            starts,
            dates,
        )
        reject_people(
            dates > ends,
            "the event is after the end of follow-up. Correct the end, or ignore such "
            f"events with people[{name!r}].where(people[{name!r}] <= people[{end!r}])",
            dates,
            ends,
        )
        is_first = np.asarray(dates.notna() & ((codes < 0) | (dates < exits)))
        codes[is_first] = code
        exits = pd.DatetimeIndex(exits.where(~is_first, dates))
    reject_people(
        exits.isna(),
        "follow-up without an event needs an end. Fill in the last date of the data",
        ends,
    )
    return starts, exits, codes


def _check_size(grid: _Grid, exits: pd.DatetimeIndex, column_count: int) -> None:
    if (is_long := grid.counts > MAX_STEPS).any():
        index = int(is_long.argmax())
        raise LimitError(
            f"The follow-up of {_describe_person(grid.ids, is_long)}, from "
            f"{format_date(grid.starts[index])} to {format_date(exits[index])}, has "
            f"{grid.counts[index]:,} periods, and the limit is {MAX_STEPS:,}. Use a "
            "longer period, or replace a placeholder end by the last date of the data."
        )
    if (row_count := int(grid.counts.sum())) * column_count > MAX_ENTRIES:
        raise LimitError(
            f"The result would have {row_count:,} rows and {column_count} columns, and "
            f"the limit is {MAX_ENTRIES:,} entries. Use a longer period, an earlier "
            "end, or fewer columns."
        )


@dataclass(frozen=True, eq=False)
class _Measurements:
    """The `indices` of a table's rows that precede a period, by person and date.

    `rows` holds the first row of the output that each may inform.
    """

    grid: _Grid
    indices: IntArray
    dates: pd.DatetimeIndex
    rows: IntArray

    def carry_forward(self, table: pd.DataFrame) -> Iterator[tuple[Hashable, Any]]:
        """Yield each column's last value on or before the start of every period."""
        persons = self.grid.persons
        for name, values in table.items():
            codes = _encode_values(values)[self.indices]
            known = np.flatnonzero(codes >= 0)
            latest = np.full(len(persons), -1)
            np.maximum.at(latest, self.rows[known], known)
            self._check_conflicts(values, codes, known, latest[self.rows[known]])
            latest = np.maximum.accumulate(latest)
            # The appended entries serve the index −1, for no measurement yet.
            is_own = np.append(persons[self.rows], -1)[latest] == persons
            sources = np.where(is_own, np.append(self.indices, -1)[latest], -1)
            yield name, values.array.take(sources, allow_fill=True)

    def _check_conflicts(
        self, values: pd.Series, codes: IntArray, known: IntArray, used: IntArray
    ) -> None:
        """Raise DataError if a `known` value differs from a `used` one of its date."""
        times = self.dates.asi8
        is_conflict = (times[known] == times[used]) & (codes[known] != codes[used])
        if is_conflict.any():
            pair = [known[is_conflict.argmax()], used[is_conflict.argmax()]]
            ids = self.grid.ids.take(self.grid.persons[self.rows[known]])
            raise DataError(
                f"{values.name!r} is measured as both "
                f"{format_items(values.iloc[self.indices[pair]])} on "
                f"{format_date(self.dates[pair[0]])} for "
                f"{_describe_person(ids, is_conflict)}, so its last value is "
                "ambiguous. Keep one value for each person and date, such as their "
                "mean, or add the time of day."
            )


def _encode_values(values: pd.Series) -> IntArray:
    """Return equal codes for equal values, and −1 for what a model reads as missing."""
    with suppress(DataError):  # a model reports it, if it reads the column
        column = convert_column(values, values.name)
        return np.where(is_missing(column), -1, pd.factorize(column)[0])
    return np.where(values.isna(), -1, pd.factorize(values.astype(str))[0])


def _locate_measurements(
    table: pd.DataFrame, episode: Hashable, time: Hashable, grid: _Grid
) -> _Measurements:
    # A spreadsheet's empty rows hold no measurement.
    is_filled = table.notna().any(axis=1).to_numpy()
    table = table[[episode, time]][is_filled]
    ids = _read_ids(table, episode, "measurements")
    persons = _match_people(ids, grid.ids)
    dates = read_dates(table, time, grid.starts)
    if (is_undated := dates.isna() & (persons >= 0)).any():
        raise DataError(
            f"A measurement of {_describe_person(ids, is_undated)} has no {time!r}, so "
            "its period is unknown. Fill in the date, or drop those rows."
        )
    index = np.flatnonzero(persons >= 0)
    periods = grid.length.count_periods(grid.starts[persons[index]], dates[index])
    is_used = periods < grid.counts[persons[index]]
    index = index[is_used]
    rows = grid.first_rows[persons[index]] + periods[is_used]
    order = np.lexsort((dates.asi8[index], rows))
    index = index[order]
    return _Measurements(
        grid, np.flatnonzero(is_filled)[index], dates[index], rows[order]
    )


def _match_people(ids: pd.Index, known: pd.Index) -> IntArray:
    """Return the index in `known` of each of `ids`, or −1 with a warning."""
    persons = known.get_indexer(ids)
    if not (is_unknown := persons < 0).any():
        return persons
    examples = (
        f"such as {format_items(ids[is_unknown].unique(), 3)}, while people has "
        f"{format_items(known[:4], 3)}"
    )
    if is_unknown.all():
        raise DataError(
            f"No {ids.name!r} of measurements is in people: they are ids {examples}. "
            "Give both columns the same type and spelling."
        )
    issue_warning(
        f"The result omits {format_row_count(is_unknown.sum())} of measurements whose "
        f"{ids.name!r} is not in people, {examples}. Correct their spelling, or remove "
        "them first if they are outside the cohort."
    )
    return persons


def _build_censoring(
    grid: _Grid, exits: pd.DatetimeIndex, is_censored: BoolArray
) -> dict[Hashable, Any]:
    """Round each censoring date to the nearest boundary, as a life table does.

    To count every partial period would understate the hazard, and to omit them all
    would overstate it, since an event is also seen in a partial period.
    """
    fractions = grid.length.measure_fractions(grid.starts, grid.counts, exits)
    is_counted = fractions >= 0.5
    _check_rounding(grid.counts, is_censored * (is_counted - fractions))
    codes = (is_censored * (1 + is_counted)).astype(np.int8)
    return {
        "censored": pd.Categorical.from_codes(
            grid.fill_last_rows(codes, 0), pd.Index(CENSORING_LABELS)
        ),
    }


def _check_rounding(counts: IntArray, errors: FloatArray) -> None:
    """Warn if the rounding `errors` of a period's censoring dates do not cancel."""
    totals, squares = (np.bincount(counts - 1, x) for x in (errors, errors**2))
    at_risk = np.bincount(counts - 1)[::-1].cumsum()[::-1]
    is_biased = np.abs(totals) > np.maximum(
        _MAX_ROUNDING_SHARE * at_risk, _MAX_ROUNDING_DEVIATIONS * np.sqrt(squares)
    )
    if is_biased.any():
        index = int(is_biased.argmax())
        horizon = f", or pass horizon={index} to DecisionModel" if index else ""
        issue_warning(
            f"Many people's follow-up ends at the same point in period {index + 1}. "
            "Rounding it to the nearest boundary changes that period's person-time by "
            f"{totals[index] / at_risk[index]:+.0%}, which biases the risk from then "
            f"on. Choose a period that divides their follow-up{horizon}."
        )

"""Date columns on one time scale, and periods that count from each person's start."""

import re
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, timedelta
from typing import Any

import numpy as np
import pandas as pd

from confsens.arrays import FloatArray, IntArray
from confsens.errors import ConfsensError, DataError
from confsens.formula.frames import get_raw_column
from confsens.validation import unwrap_scalar

# pandas reads "1m" as a minute, so only "M" and longer spellings are months.
_MONTHS_REGEX = re.compile(
    r"\s*(\d*)\s*(?:(M[SE]?|(?i:mo|months?))|(Q[SE]?|(?i:quarters?))"
    r"|(Y[SE]?|(?i:y|years?)))\s*"
)
_DAYS_REGEX = re.compile(r"\s*(\d*)\s*(?:(d|days?)|w|weeks?)\s*", re.IGNORECASE)
_MEAN_MONTH = timedelta(days=365.2425 / 12)
_DAY = timedelta(days=1)
_MAX_YEARS = 100  # of one period, which keeps the boundaries from overflowing


def read_dates(
    frame: pd.DataFrame, name: Hashable, origin: pd.DatetimeIndex | None = None
) -> pd.DatetimeIndex:
    """Return column `name` in microseconds, and in the time zone of `origin`."""
    values = get_raw_column(frame, name)
    if isinstance(values.dtype, pd.CategoricalDtype):
        values = pd.Series(np.asarray(values))
    if values.isna().all():  # such as an event that nobody has, whatever its dtype
        zone = None if origin is None else origin.tz
        return pd.DatetimeIndex([pd.NaT] * len(values), tz=zone, name=name).as_unit(
            "us"
        )
    if isinstance(values.dtype, pd.ArrowDtype) and values.dtype.kind == "M":
        arrow = values.array.__arrow_array__()  # ty: ignore[missing-attribute]
        values = arrow.to_pandas(date_as_object=False)
    if values.dtype.kind != "M":
        values = _convert_objects(values, name)
    dates = pd.DatetimeIndex(values, name=name).as_unit("us")
    if origin is None or (dates.tz is None and origin.tz is None):
        return dates
    if dates.tz is None or origin.tz is None:
        aware, naive = (origin, dates) if dates.tz is None else (dates, origin)
        raise DataError(
            f"{aware.name!r} has the time zone {aware.tz} and {naive.name!r} has none, "
            "so their order is ambiguous. Give every date column a time zone with "
            ".dt.tz_localize(...), or remove them all with .dt.tz_localize(None)."
        )
    return dates.tz_convert(origin.tz)


def _convert_objects(values: pd.Series, name: Hashable) -> pd.Series:
    """Convert `date` and `datetime` objects. Raise DataError on anything else."""
    distinct = values.dropna().drop_duplicates()
    for value in distinct:
        if not isinstance(value, date | np.datetime64):
            raise DataError(
                f"Column {name!r} must hold dates, but it holds "
                f"{_describe_conversion(unwrap_scalar(value))}."
            )
    is_aware = {getattr(value, "tzinfo", None) is not None for value in distinct}
    if len(is_aware) > 1:
        raise DataError(
            f"Column {name!r} mixes dates with and without a time zone, so their "
            "order is ambiguous. Give all of them a time zone, or none."
        )
    zones = {str(getattr(value, "tzinfo", None)) for value in distinct}
    return pd.to_datetime(values, utc=len(zones) > 1)


def _describe_conversion(value: Any) -> str:
    if isinstance(value, str | bytes):
        return (
            f"text, such as {value!r}. The order of day and month in text is "
            "ambiguous: convert it with pd.to_datetime(..., format=...)"
        )
    if isinstance(value, pd.Period):
        return f"periods, such as {value}. Choose a day with .dt.to_timestamp()"
    return (
        f"values such as {value!r}. Convert them with pd.to_datetime: for example, "
        "with unit='D' and origin= for days, or format='%Y%m%d' for 20200131"
    )


def format_date(value: pd.Timestamp) -> str:
    """Return the date, and the time of day unless it is midnight."""
    if pd.isna(value):
        return "missing"
    return str(value.date() if value == value.normalize() else value)


@dataclass(frozen=True)
class PeriodLength:
    """A `duration`, or a number of calendar `months` with that mean duration."""

    duration: timedelta
    months: int = 0

    @property
    def is_local(self) -> bool:
        """Whether it keeps the local time of day when daylight saving time changes."""
        return bool(self.months) or not self.duration % _DAY

    def add_periods(
        self, starts: pd.DatetimeIndex, counts: IntArray
    ) -> pd.DatetimeIndex:
        """Return the date that is `counts` periods after each of `starts`."""
        if not self.months and (starts.tz is None or not self.is_local):
            return starts + counts * np.timedelta64(self.duration, "us")
        local = starts.tz_localize(None)
        if self.months:
            local = pd.DatetimeIndex(
                _add_months(local.to_numpy(), counts * self.months)
            )
        else:
            local = self.add_periods(local, counts)
        if starts.tz is None:
            return local
        is_first_occurrence = np.ones(len(local), dtype=bool)
        shifted = local.tz_localize(starts.tz, is_first_occurrence, "shift_forward")
        return pd.DatetimeIndex(shifted.where(counts != 0, starts))

    def count_periods(
        self, starts: pd.DatetimeIndex, dates: pd.DatetimeIndex
    ) -> IntArray:
        """Return the period, from 1, that holds each date; 0 up to its start."""
        elapsed = np.maximum(dates.asi8 - starts.asi8, 0)
        # The nearest boundary by the mean duration is one of those around the date.
        counts = np.rint(elapsed / (self.duration / timedelta(microseconds=1))).astype(
            int
        )
        return counts + (self.add_periods(starts, counts).asi8 < dates.asi8)

    def measure_fractions(
        self, starts: pd.DatetimeIndex, counts: IntArray, dates: pd.DatetimeIndex
    ) -> FloatArray:
        """Return the share of period `counts` that has passed at each of `dates`."""
        if self.is_local:
            starts, dates = starts.tz_localize(None), dates.tz_localize(None)
        opening, closing = (self.add_periods(starts, counts - k).asi8 for k in (1, 0))
        return np.clip((dates.asi8 - opening) / (closing - opening), 0, 1)


def _add_months(dates: np.ndarray, counts: IntArray) -> np.ndarray:
    """Add months, and use the last day of a month that is too short.

    `pd.DateOffset` does the same, but for one count at a time.
    """
    days, months = dates.astype("M8[D]"), dates.astype("M8[M]")
    targets = months + counts.astype("m8[M]")
    last_days = (targets + np.timedelta64(1, "M")) - np.timedelta64(1, "D")
    return np.minimum(targets + (days - months), last_days) + (dates - days)


def parse_period(period: Any) -> PeriodLength:
    """Parse a duration such as "30D", or a number of months such as "3M"."""
    months, duration = 0, pd.NaT
    if type(period) is pd.DateOffset and period.kwds.keys() <= {"months", "years"}:
        keywords = period.kwds
        months = period.n * (keywords.get("months", 0) + 12 * keywords.get("years", 0))
    elif isinstance(period, str) and (match := _MONTHS_REGEX.fullmatch(period)):
        months = int(match[1] or 1) * (1 if match[2] else 3 if match[3] else 12)
    else:
        with suppress(ValueError, TypeError, OverflowError):
            duration = _parse_duration(period)
    if 0 < months <= 12 * _MAX_YEARS:
        return PeriodLength(months * _MEAN_MONTH, months)
    # A shorter duration is a bare number, which pandas reads as nanoseconds.
    if (
        isinstance(duration, pd.Timedelta)
        and 1 <= duration.total_seconds() <= _MAX_YEARS * 366 * 86_400
    ):
        return PeriodLength(duration.floor("us").to_pytimedelta())
    raise ConfsensError(
        "period must be a duration such as '30D', '1W' or '6h', or calendar months "
        f"such as '1M' or '1Y', from 1 second to {_MAX_YEARS} years, not {period!r}."
    )


def _parse_duration(period: Any) -> Any:
    if isinstance(period, str):
        if match := _DAYS_REGEX.fullmatch(period):
            return pd.Timedelta(days=int(match[1] or 1) * (1 if match[2] else 7))
        return pd.Timedelta(period)
    if isinstance(period, pd.offsets.Day):
        return pd.Timedelta(days=period.n)
    if type(period) is pd.DateOffset:
        return period.n * pd.Timedelta(**period.kwds)
    is_duration = isinstance(period, timedelta | np.timedelta64 | pd.offsets.Tick)
    return pd.Timedelta(period) if is_duration else pd.NaT

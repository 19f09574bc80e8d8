"""The times of `Surv`: their validation, and which of them are tied."""

import re
from datetime import date

import numpy as np
import pandas as pd

from confsens.arrays import FloatArray, IntArray
from confsens.data.endings import evaluate_response
from confsens.errors import DataError
from confsens.formula.frames import convert_series_to_floats
from confsens.formula.history import History, broadcast_to_rows
from confsens.formula.parsing import Expression
from confsens.validation import format_row_count

_RELATIVE_ERROR = 2e-7  # admits float32 storage, followed by a change of units
_MAX_ERROR = 0.25  # in units of time, so that consecutive whole times never merge
# Limits on an error that is inferred from the bits of a value. The absolute limit is
# the float32 spacing of calendar years.
_MAX_INFERRED_ERROR, _MAX_INFERRED_RELATIVE_ERROR = 2.0**-12, 0.01
_MAX_DECIMALS = 6  # float32 has about seven significant digits


def read_durations(history: History, expression: Expression) -> FloatArray:
    """Return the times of `Surv`. Raise DataError if one is negative or not finite."""
    view = history.build_episode_view(0)
    values = broadcast_to_rows(expression.evaluate(view), len(view))
    _reject_dates(values, expression.text)
    durations = convert_series_to_floats(values, expression.text, "time")
    if (is_invalid := ~((durations >= 0) & np.isfinite(durations))).any():
        raise DataError(
            f"The time {expression.text!r} is {durations[is_invalid][0]:g} at "
            f"{history.describe_first(is_invalid, 0)} "
            f"({format_row_count(is_invalid.sum())}). A time runs from the decision, "
            "so it must be finite and not negative. Correct it, or remove the episode."
        )
    return durations


def _reject_dates(values: pd.Series, name: str) -> None:
    """Raise DataError on dates, also as text, which need a common time 0 and a unit."""
    if values.dtype.kind in "biuf":
        return
    example = values.iloc[0]
    is_text = isinstance(example, str) and re.match(r"\d+[-/.]\w+[-/.]\d+", example)
    if is_text or isinstance(example, date):
        parsing = "parse them with pd.to_datetime, then " if is_text else ""
        raise DataError(
            f"The time {name!r} must be numeric, but it holds dates"
            f"{' as text' if is_text else ''}, such as {str(example)!r}. To convert, "
            f"{parsing}subtract each episode's time 0 and choose a unit, as in "
            "(end - start).dt.days."
        )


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


def propagate_errors(history: History, expression: Expression) -> FloatArray:
    """Return the error that `expression` inherits from the storage of its columns."""
    total = np.zeros(history.timeline.n_episodes)
    for name in dict.fromkeys(r.column for r in expression.references):
        column = history.get_column(name)
        if not isinstance(column, np.ndarray) or column.dtype.kind != "f":
            continue
        if not (errors := _compute_storage_errors(column)).any():
            continue
        perturbed = [
            history.replace_column(name, column + k * errors) for k in (-4, -2, 2, 4)
        ]
        values = [evaluate_response(each, expression, 0, False) for each in perturbed]
        # The smaller one-sided difference excludes a discontinuity, as in np.floor().
        changes = np.minimum(abs(values[1] - values[0]), abs(values[3] - values[2]))
        total += np.nan_to_num(changes / 2, posinf=0)
    return total


def _compute_storage_errors(values: FloatArray) -> FloatArray:
    """Return half the floating-point spacing of `values`, and 0 for whole numbers."""
    spacing = np.spacing(np.abs(values)).astype(float)
    if _has_float32_precision(values):  # the column may have been cast to float64
        inferred = np.spacing(np.abs(values).astype(np.float32))
        spacing = np.where(inferred <= _MAX_INFERRED_ERROR, inferred, spacing)
    return np.where(values == np.floor(values), 0, spacing / 2)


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

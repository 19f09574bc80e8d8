"""The features of a learned rule, on the training data or on new data.

Features with history terms record the training data's `TimeGrid`, against which new
data are checked for omitted rows.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date, timedelta
from typing import Any, Literal

import numpy as np
import pandas as pd

from confsens.arrays import BoolArray, FloatArray
from confsens.data.preprocessing import FormulaContext
from confsens.errors import DataError
from confsens.formula.columns import (
    factorize_column,
    get_raw_column,
    has_mixed_labels,
    is_missing,
    is_numeric,
    is_temporal,
)
from confsens.formula.expressions import Expression, parse_expression
from confsens.formula.history import History, HistoryView
from confsens.formula.matrices import (
    CategoricalFactor,
    DesignEncoding,
    build_design,
    evaluate_factor,
)
from confsens.formula.names import quote_column
from confsens.formula.parsing import Formula
from confsens.formula.timeline import (
    Timeline,
    build_long_timeline,
    list_step_intervals,
    read_time_values,
)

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


@dataclass(frozen=True, eq=False)
class Features:
    """One row of codes per categorical term in `levels`, then `encoding`'s columns.

    `text_columns` are the input columns that held text without a categorical dtype.
    `time_grid` is fitted only if the formula has history terms.
    """

    formula: Formula
    levels: Mapping[Expression, list[Any]]
    encoding: DesignEncoding
    text_columns: frozenset[Hashable] = frozenset()
    time_grid: TimeGrid = field(default_factory=TimeGrid)

    @property
    def names(self) -> list[str]:
        return [factor.text for factor in self.levels] + list(self.encoding.names)

    @property
    def is_categorical(self) -> BoolArray:
        return np.arange(len(self.names)) < len(self.levels)

    def get_levels(self, feature: int) -> list[Any]:
        return list(list(self.levels.values())[feature])

    def evaluate(self, view: HistoryView) -> FloatArray:
        """Evaluate the features on `view`, with shape (n_features, n_rows)."""
        view = replace(view, transform_state=dict(self.encoding.transform_state))
        encoding = replace(self.encoding, levels=self.levels)
        categoricals = [
            encoding.evaluate_known_factor(factor, view) for factor in self.levels
        ]
        return _stack_features(categoricals, self.encoding.encode_view(view).dense)


def read_features(
    context: FormulaContext,
    formula: Formula,
    steps: Sequence[int],
    use_dummies: bool,
    check_width: Callable[[int], None] | None = None,
) -> tuple[Features, FloatArray]:
    """Evaluate the terms defined at one step, or all terms on several stacked `steps`.

    `use_dummies` dummy-codes categorical terms. For `check_width`, see `build_design`.
    """
    formula = context.resolve_formula(formula, steps)
    view = context.history.build_view(steps)
    features, values = _encode_features(formula, view, use_dummies, check_width)
    first_view = context.history.build_view(steps[:1])
    features.encoding.check_row_wise_factors(first_view, features.formula.factors)
    if formula.has_history_terms:
        features = replace(features, time_grid=_fit_time_grid(context))
    return features, values


def read_covariates(context: FormulaContext, step: int) -> tuple[Features, FloatArray]:
    """Return the untransformed pre-decision covariates of the models at `step`."""
    future_columns = context.leakage_checker.get_future_columns(step)
    terms = {
        raw.text: (raw,)
        for formula in context.list_formulas(step)
        for factor in formula.factors
        for raw in _iter_raw_columns(factor, context.history, step)
        if not any(r.column in future_columns and not r.path for r in raw.references)
    }
    formula = Formula("", None, tuple(terms.values()), has_intercept=True)
    view = context.history.build_view([step])
    return _encode_features(formula, view, use_dummies=False)


def build_decision_view(
    frame: pd.DataFrame,
    formula: Formula,
    step: int,
    episode: Hashable,
    time: Hashable,
    all_steps: bool = False,
) -> HistoryView:
    """Return a view of the rows of new data that are decisions at `step`.

    If `frame` holds long episodes, select their rows at `step`. Otherwise treat every
    row as a decision, which is valid only if `formula` has no history terms. With
    `all_steps`, long episodes keep all their rows.
    """
    if not len(frame):
        raise DataError("new_data must have at least one row.")
    if episode is not None and episode in frame and frame[episode].duplicated().any():
        timeline = build_long_timeline(frame, episode, time)
        if step >= timeline.n_steps:
            raise DataError(
                f"No episode of new_data reaches step {step + 1}. Give each episode's "
                "rows from its first step to that one."
            )
        steps = range(timeline.n_steps) if all_steps else [step]
        return History(frame, timeline, episode).build_view(steps)
    for column, source_step in formula.list_references(step):
        if source_step < step:
            raise DataError(
                f"The rule at step {step + 1} reads earlier values of {column!r}. Give "
                "each episode's rows from its first step to that one, with the "
                f"columns {episode!r} and {time!r}."
            )
    timeline = Timeline((np.arange(len(frame)),) * (step + 1))
    return History(frame, timeline).build_view([step])


def _encode_features(
    formula: Formula,
    view: HistoryView,
    use_dummies: bool,
    check_width: Callable[[int], None] | None = None,
) -> tuple[Features, FloatArray]:
    view = replace(view, transform_state={})
    main_effects = [term[0] for term in formula.terms if len(term) == 1]
    categoricals = {
        factor: value
        for factor in main_effects
        if isinstance(value := evaluate_factor(factor, view), CategoricalFactor)
    }
    coded_terms = [] if use_dummies else [(factor,) for factor in categoricals]
    design, encoding = build_design(
        formula.remove_terms(coded_terms), view, False, check_width=check_width
    )
    state = view.transform_state | encoding.transform_state
    text_columns = frozenset(
        name
        for name in formula.columns
        if ("labels", name) in state and not view.history.has_categorical_dtype(name)
    )
    levels = {factor: value.levels for factor, value in categoricals.items()}
    encoding = replace(encoding, transform_state=state)
    values = _stack_features(list(categoricals.values()), design.dense)
    return Features(formula, levels, encoding, text_columns), values


def _stack_features(categoricals: list[Any], dense: FloatArray) -> FloatArray:
    codes = [each.codes for each in categoricals]
    return np.vstack([*codes, dense]) if codes else dense


def _iter_raw_columns(
    factor: Expression, history: History, step: int
) -> Iterator[Expression]:
    """Yield the columns inside a transform. C() and history terms are kept as is."""
    if factor.text.startswith("C(") or factor.has_history_terms:
        yield factor
        return
    rows = history.timeline.get_decision_rows(step)
    for reference in factor.references:
        text = quote_column(reference.column)
        column = history.get_column(reference.column)
        texts = [text]
        if is_temporal(history.frame[reference.column]) or has_mixed_labels(column):
            texts = [f"C({text})"]
        elif isinstance(column, np.ndarray) and is_missing(column[rows]).any():
            texts = [f"{text}.isna()", f"{text}.fillna(0)"]
        for text in texts:
            raw = parse_expression(text, history.frame, {}, history.timeline.is_long)
            yield replace(raw, allows_missing=True)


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
    for step, intervals in enumerate(list_step_intervals(times, rows), start=1):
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


def _fit_time_grid(context: FormulaContext) -> TimeGrid:
    """Return the grid of the time column, which is empty if nothing is common."""
    history, time = context.history, context.settings.time
    if time not in history.frame:
        return TimeGrid()
    values = get_raw_column(history.frame, time)
    if isinstance(values.dtype, pd.CategoricalDtype) and values.cat.ordered:
        _, labels = factorize_column(pd.Categorical(values))
        grid = TimeGrid(kind="label", labels=tuple(labels))
    elif kind := _infer_time_kind(values):
        grid = TimeGrid(kind=kind)
    else:
        return TimeGrid()
    times, rows = _read_times(history.frame, time, grid), history.timeline.rows
    # On a calendar, a later cohort starts at another time.
    if not context.settings.calendar_time and grid.kind != "date":
        grid = replace(grid, start=_find_common_value(times[rows[0]], _TIME_TOLERANCE))
    if len(rows) > 1:
        intervals = np.concatenate(list_step_intervals(times, rows))
        grid = replace(
            grid, interval=_find_common_value(intervals, _INTERVAL_TOLERANCE)
        )
    return TimeGrid() if grid.start is None and grid.interval is None else grid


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


def _find_common_value(values: FloatArray, tolerance: float) -> float | None:
    """Return the median of `values`, if nearly all are within `tolerance` of it."""
    median = float(np.median(values))
    share = np.isclose(values, median, rtol=tolerance, atol=0).mean()
    return median if share >= _MIN_COMMON_SHARE else None


def _format_start(start: float, grid: TimeGrid) -> str:
    if grid.kind == "label":
        return str(grid.labels[int(start)])
    return str(pd.Timedelta(seconds=start)) if grid.kind == "duration" else f"{start:g}"

"""A learned rule's features, and the hashes that identify its training episodes.

Features with history terms record the training data's `TimeGrid`, against which new
data are checked for omitted rows.
"""

import hashlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date, timedelta
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd
import scipy

from confsens.arrays import BoolArray, FloatArray, IntArray, make_chunks
from confsens.data.context import FormulaContext
from confsens.errors import DataError
from confsens.formula.frames import (
    Timeline,
    build_long_timeline,
    encode_content,
    factorize_column,
    get_raw_column,
    has_mixed_labels,
    hash_values,
    is_missing,
    is_numeric,
    is_temporal,
    list_step_intervals,
    read_time_values,
)
from confsens.formula.history import History, HistoryView
from confsens.formula.matrices import (
    CategoricalFactor,
    DesignEncoding,
    build_design,
    evaluate_factor,
)
from confsens.formula.parsing import Expression, Formula, parse_expression
from confsens.formula.rewriting import quote_column

type TimeKind = Literal["number", "duration", "date", "label"]

_TIME_TOLERANCE = 1e-7  # relative; admits float32 storage
_INTERVAL_TOLERANCE = 0.15  # relative; admits calendar months
_MAX_INTERVAL_RATIO = 1.5  # an omitted row doubles the interval
_MIN_COMMON_SHARE = 0.95  # a few irregular training episodes leave the checks enabled

UNKNOWN = -1
_IGNORED_BITS = 20  # of a float's 52, which leaves about ten significant digits
_SIGNIFICANCE_LEVEL = 1e-3
_CHUNK_SIZE = 32_768  # rows, whose hashes fit the CPU cache

type ColumnNames = tuple[Hashable, ...]
# The columns to hash, and the decimals to round them to first, if any.
type HashKey = tuple[ColumnNames, int | None]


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


@dataclass(frozen=True, eq=False)
class Fingerprints:
    """Hashes of the training episodes under several keys.

    The first key has every model column. The others round the values or omit columns,
    and so still match after the data were rounded or a column transformed.
    """

    hashes: dict[HashKey, IntArray]
    n_steps: int

    @cached_property
    def digest(self) -> bytes:
        """A hash of the whole content."""
        digest = hashlib.sha256(repr((self.n_steps, list(self.hashes))).encode())
        for hashes in self.hashes.values():
            digest.update(hashes.tobytes())
        return digest.digest()

    def match_episodes(self, context: FormulaContext) -> IntArray:
        """Return each episode's index in the training data, or `UNKNOWN`."""
        if self.digest not in context.episode_matches:
            history = (context.original or context).history
            context.episode_matches[self.digest] = self._compute_matches(history)
        return context.episode_matches[self.digest]

    def _compute_matches(self, history: History) -> IntArray:
        """Match the episodes of `history` under each key in turn.

        Equal hashes count if they are too many for an independent sample, or if one
        data set contains the other. In very discrete data an independent sample can be
        contained too. It is then treated as training data, because out-of-fold
        evaluation is conservative and in-sample evaluation is optimistic.
        """
        indices = np.full(history.timeline.n_episodes, UNKNOWN)
        available = [k for k in self.hashes if set(k[0]) <= set(history.frame.columns)]
        has_exact_match = False
        for key in available:
            if has_exact_match and key[1] is not None:
                continue  # rounding would only add chance matches
            training = self.hashes[key]
            hashes = _hash_episodes(history, [key], self.n_steps)[key]
            codes, distinct = pd.factorize(np.concatenate([training, hashes]))
            old, new = np.split(codes, [len(training)])
            counts = np.array(
                [np.bincount(c, minlength=len(distinct)) for c in (old, new)]
            )
            # Containment under a coarser key is no evidence once the first key has
            # contradicted it, so coarser keys require equal multisets.
            is_contained = (counts == counts.min(axis=0)).all(axis=1)
            is_match = is_contained.any() if key == available[0] else is_contained.all()
            if is_match or _compute_overlap_p_value(counts) < _SIGNIFICANCE_LEVEL:
                indices = np.where(indices == UNKNOWN, _pair_codes(old, new), indices)
                has_exact_match |= key[1] is None
            if (indices != UNKNOWN).all():
                break
        return indices


def compute_fingerprints(
    context: FormulaContext, feature_formulas: Sequence[Formula]
) -> Fingerprints:
    """Hash the episodes of `context`. No data values are stored.

    `context` records that each of its episodes matches itself.
    """
    specs = context.specs
    actions = tuple(spec.action for spec in specs)
    features = _list_columns(x for f in feature_formulas for x in f.factors) + actions
    outcomes = _list_columns(spec.reward for spec in specs)
    covariates = _list_columns(x for s in specs for f in s.formulas for x in f.factors)
    covariates = tuple(name for name in covariates if name not in outcomes)
    all_columns, *subsets = (
        tuple(dict.fromkeys(columns))
        for columns in (
            features + outcomes + covariates,
            features + outcomes,
            features + covariates,
            features,
            outcomes,
        )
    )
    keys = dict.fromkeys(
        [(all_columns, decimals) for decimals in (None, *range(6, 0, -1))]
        + [(columns, None) for columns in subsets]
    )
    hashes = _hash_episodes(context.history, [*keys], len(specs))
    fingerprints = Fingerprints(hashes, len(specs))
    n_episodes = context.history.timeline.n_episodes
    context.episode_matches[fingerprints.digest] = np.arange(n_episodes)
    return fingerprints


def _list_columns(expressions: Iterable[Expression]) -> ColumnNames:
    return tuple(r.column for expression in expressions for r in expression.references)


def _hash_episodes(
    history: History, keys: Sequence[HashKey], n_steps: int
) -> dict[HashKey, IntArray]:
    names = {name for columns, _ in keys for name in columns}
    contents = {name: encode_content(history.get_column(name)) for name in names}
    row_hashes = {key: np.zeros(len(history.frame), dtype=np.uint64) for key in keys}
    for chunk in make_chunks(len(history.frame), _CHUNK_SIZE):
        # Keys that start with the same columns share the hashes of those.
        prefixes: dict[HashKey, IntArray] = {}
        for (columns, decimals), output in row_hashes.items():
            hashes = output[chunk]
            for count, name in enumerate(columns, start=1):
                if (prefix := (columns[:count], decimals)) not in prefixes:
                    bits = _encode_bits(contents[name][chunk], decimals)
                    prefixes[prefix] = hash_values(hashes ^ bits)
                hashes = prefixes[prefix]
            output[chunk] = hashes
    return {key: _combine_rows(history, row_hashes.pop(key), n_steps) for key in keys}


def _combine_rows(history: History, row_hashes: IntArray, n_steps: int) -> IntArray:
    timeline = history.timeline
    hashes = np.zeros(timeline.n_episodes, dtype=np.uint64)
    for rows in timeline.rows[: n_steps if timeline.is_long else 1]:
        hashes[: len(rows)] = hash_values(hashes[: len(rows)] + row_hashes[rows])
    return hashes


def _encode_bits(values: np.ndarray, decimals: int | None) -> IntArray:
    """Return uint64 values that survive a change of dtype or a CSV round trip."""
    if values.dtype == np.uint64:
        return values
    numbers = values.astype(float)
    if decimals is not None:
        with np.errstate(over="ignore"):
            numbers = numbers.round(decimals)
    numbers += 0.0  # removes −0.0
    numbers[np.isnan(numbers)] = np.nan  # NaN has several bit patterns
    return (numbers.view(np.uint64) + (1 << _IGNORED_BITS - 1) >> _IGNORED_BITS) + 1


def _compute_overlap_p_value(counts: IntArray) -> float:
    """Test whether two samples share more hashes than independent samples would.

    `counts` has shape (2, n_hashes). Under independence, the copies of a repeated hash
    fall into the two samples at random. The binomial tail at the mean probability of
    falling into both is a conservative approximation of that permutation test.
    """
    totals = counts.sum(axis=0)
    repeats = totals[totals > 1]
    if not len(repeats):
        return 1.0
    fraction = counts[0].sum() / totals.sum()
    probability = np.mean(1 - fraction**repeats - (1 - fraction) ** repeats)
    shared_count = counts.all(axis=0).sum()
    return float(scipy.special.bdtrc(shared_count - 1, len(repeats), probability))


def _pair_codes(old: IntArray, new: IntArray) -> IntArray:
    """Return an index into `old` for each code in `new`, cycling through duplicates."""
    counts = np.bincount(old, minlength=new.max() + 1)
    occurrence = pd.Series(new).groupby(new).cumcount().to_numpy()
    positions = (np.cumsum(counts) - counts)[new] + occurrence % counts[new].clip(1)
    indices = np.argsort(old, kind="stable").take(positions, mode="clip")
    return np.where(counts[new] > 0, indices, UNKNOWN)

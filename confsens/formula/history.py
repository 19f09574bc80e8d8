"""Column access by step: `lag`, `first`, `cumulative` and `by_action`."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cached_property
from string import Formatter
from typing import Any

import numpy as np
import pandas as pd

from confsens.arrays import BoolArray, FloatArray, IntArray
from confsens.errors import DataError, FormulaError
from confsens.formula.frames import (
    Column,
    Timeline,
    build_sorted_categorical,
    convert_column,
    convert_series_to_floats,
    factorize_column,
    get_raw_column,
    has_text_labels,
    is_missing,
    restore_integer_label,
    unwrap_values,
)
from confsens.validation import format_items, format_row_count, unwrap_scalar

type Evaluator = Callable[[HistoryView], Any]


class UndefinedLagError(FormulaError):
    """A lag without `initial` refers to a step before the first."""


@dataclass(frozen=True)
class ColumnReference:
    """A column, and the history terms that wrap it, outermost first.

    Each entry of `path` is a kind and its k. A "strict lag" has no `initial=`, and
    "initial" is that argument itself.
    """

    column: Hashable
    path: tuple[tuple[str, int], ...]

    @property
    def plain_path(self) -> tuple[tuple[str, int], ...]:
        """The path as `lag`, `first` and `cumulative`, regardless of `initial=`."""
        return tuple(
            (kind.removeprefix("strict "), k)
            for kind, k in self.path
            if kind != "initial"
        )

    def get_source_steps(self, step: int) -> range:
        """Return the steps at which the column is read to evaluate `step`."""
        start, stop = step, step + 1
        for kind, k in self.path:
            if start >= stop:
                break
            if kind == "strict lag" and start < k:
                raise UndefinedLagError(self.column)
            if kind == "initial":
                stop = min(stop, k)
            elif kind == "first":
                start, stop = 0, 1
            elif kind == "cumulative":
                start, stop = 0, stop - 1
            else:
                start, stop = max(start - k, 0), stop - k
        return range(start, stop)


@dataclass(frozen=True, eq=False)
class History:
    """A data frame with its timeline. Columns are converted on first use and cached.

    So are the `running_sums` of `cumulative` terms by step, which keeps the time linear
    in the number of steps. They depend on the timeline, so `replace` resets them.
    """

    frame: pd.DataFrame
    timeline: Timeline
    episode: Hashable | None = None
    column_cache: dict[Hashable, Column] = field(default_factory=dict)
    running_sums: dict[Hashable, dict[int, FloatArray]] = field(
        default_factory=dict, init=False
    )

    def get_column(self, name: Any) -> Column:
        """Return the converted column `name`, in the frame's row order."""
        if not isinstance(name, Hashable) or name not in self.column_cache:
            values = get_raw_column(self.frame, name)
            self.column_cache[name] = convert_column(values, name)
        return self.column_cache[name]

    def has_categorical_dtype(self, name: Hashable) -> bool:
        return isinstance(self.frame[name].dtype, pd.CategoricalDtype)

    def select_episodes(self, episodes: IntArray) -> History:
        return replace(self, timeline=self.timeline.select_episodes(episodes))

    def build_view(self, steps: Iterable[int]) -> HistoryView:
        """Return a view of the stacked decisions of `steps`."""
        parts = tuple((t, self.timeline.get_decision_rows(t)) for t in steps)
        return HistoryView(self, parts)

    def build_episode_view(self, step: int) -> HistoryView:
        """Return a view of the episodes active at `step`, even without a decision."""
        return HistoryView(self, ((step, self.timeline.rows[step]),))

    def replace_column(self, name: Hashable, column: Column) -> History:
        return replace(self, column_cache=self.column_cache | {name: column})

    def describe_row(self, row: int, step: int) -> str:
        """Identify a row of the frame for an error message."""
        if self.episode is None:
            return f"row {unwrap_scalar(self.frame.index[row])!r}, step {step + 1}"
        episode_id = unwrap_scalar(self.frame[self.episode].iloc[row])
        return f"episode {episode_id!r}, step {step + 1}"

    def describe_first(self, mask: BoolArray, step: int) -> str:
        """Identify the first episode that `mask` marks among those active at `step`."""
        return self.describe_row(self.timeline.rows[step][mask.argmax()], step)

    def describe_invalid_value(self, name: Hashable, row: int) -> str:
        """Describe a missing or infinite value for an error message."""
        value = unwrap_scalar(self.frame[name].iloc[row])
        if isinstance(value, str):
            return f"missing (stored as {value!r})"
        return "missing" if pd.isna(value) else str(value)


@dataclass(frozen=True, eq=False)
class HistoryView:
    """A set of decisions, as (step, row indices) parts, to evaluate expressions on.

    `overrides` sets columns of the current step to counterfactual values.
    `transform_state` holds the fitted state of transforms such as `bs` and `center`.
    `required_mask` selects the rows whose values must be valid; None means all rows.
    `optional_columns` may have missing values on any row. With `keeps_nan`, a factor
    that allows missing values evaluates to NaN there.
    """

    history: History
    parts: tuple[tuple[int, IntArray], ...]
    overrides: Mapping[Hashable, Any] = field(default_factory=dict)
    transform_state: dict[Hashable, Any] = field(default_factory=dict)
    required_mask: BoolArray | None = None
    optional_columns: Set[Hashable] = frozenset()
    keeps_nan: bool = False

    @cached_property
    def rows(self) -> IntArray:
        parts = [rows for _, rows in self.parts]
        return parts[0] if len(parts) == 1 else np.concatenate(parts)

    @property
    def step(self) -> int:
        """The step of the first part."""
        return self.parts[0][0]

    @property
    def is_required(self) -> BoolArray:
        """The rows whose values must be valid."""
        return self.select_required(np.ones(len(self), dtype=bool))

    def __len__(self) -> int:
        return len(self.rows)

    def describe_row(self, index: int | np.integer) -> str:
        """Identify the decision at `index` for an error message."""
        ends = np.cumsum([len(rows) for _, rows in self.parts])
        step = self.parts[int(np.searchsorted(ends, index, side="right"))][0]
        return self.history.describe_row(self.rows[index], step)

    def describe_first(self, mask: BoolArray) -> str:
        """Identify the first decision that `mask` marks, for an error message."""
        return self.describe_row(np.argmax(mask))

    def select_required(self, mask: BoolArray) -> BoolArray:
        """Restrict `mask` to the rows whose values must be valid."""
        return mask if self.required_mask is None else mask & self.required_mask

    def get_values(self, name: Hashable) -> Column:
        """Return column `name`. Raise DataError on a missing or infinite value."""
        column = self.history.get_column(name)
        if name in self.overrides:
            return repeat_value(self.overrides[name], len(self), template=column)
        values = column.take(self.rows)
        is_float = isinstance(values, np.ndarray) and values.dtype.kind == "f"
        is_invalid = ~np.isfinite(values) if is_float else is_missing(values)
        if name in self.optional_columns:
            is_invalid &= ~is_missing(values)
        if (is_invalid := self.select_required(is_invalid)).any():
            index = is_invalid.argmax()
            description = self.history.describe_invalid_value(name, self.rows[index])
            raise DataError(
                f"Column {name!r} is {description} at {self.describe_row(index)} "
                f"({format_row_count(is_invalid.sum())}). Fill in or correct the "
                "values, or drop those episodes."
            )
        return values

    def find_missing_rows(self, references: Iterable[ColumnReference]) -> BoolArray:
        """Return the decisions at which one of `references` reads a missing value."""
        masks = [np.zeros(len(rows), dtype=bool) for _, rows in self.parts]
        timeline = self.history.timeline
        for reference in references:
            column = self.history.get_column(reference.column)
            for mask, (step, rows) in zip(masks, self.parts, strict=True):
                for t in reference.get_source_steps(step):
                    source_rows = rows if t == step else timeline.rows[t][: len(rows)]
                    mask |= is_missing(column.take(source_rows))
        return np.concatenate(masks)

    def column(self, name: Hashable) -> pd.Series:
        """Return column `name` for an expression, with text as a categorical."""
        values, key = self.get_values(name), ("labels", name)
        if key in self.transform_state:
            # New data may lack labels that a formula compares with, or their order.
            if self.transform_state[key] is not values.dtype:
                values = _extend_categories(
                    pd.Categorical(values), self.transform_state[key]
                )
        elif isinstance(values, pd.Categorical):
            if has_text_labels(values) or self.history.has_categorical_dtype(name):
                self.transform_state[key] = values.dtype
            else:  # dates and large integers
                values = values.astype(values.categories.dtype)
        return pd.Series(values, name=name, copy=False)

    def decode_text(self, value: Any) -> Any:
        """Convert a text column back from the categorical that `column` returns."""
        is_encoded = (
            isinstance(value, pd.Series)
            and isinstance(value.dtype, pd.CategoricalDtype)
            and not value.dtype.ordered
            and ("labels", value.name) in self.transform_state
            and not self.history.has_categorical_dtype(value.name)
        )
        return value.astype(object) if is_encoded else value

    def require_rows(self, value: Any) -> Any:
        """Return `value`, computed from columns. Raise FormulaError on a scalar."""
        if np.ndim(unwrap_values(value)) == 0 and len(self) > 1:
            raise FormulaError(
                "it reduces columns to a single value instead of one value per row. "
                "Use the row-wise form, such as np.maximum(x, z) or "
                "np.mean([x, z], axis=0)"
            )
        return value

    def compute_lag(
        self,
        evaluate: Evaluator,
        k: int,
        initial: Evaluator | None = None,
        name: Hashable | None = None,
    ) -> pd.Series:
        """Return the value `k` steps earlier, or `initial` in the first `k` steps.

        `name` is set if the lagged expression is a bare column.
        """
        initial_parts = tuple(part for part in self.parts if part[0] < k)
        lagged_sizes = [(t - k, len(rows)) for t, rows in self.parts if t >= k]
        # The mask applies only to a segment that has all the rows.
        mask = None if initial_parts and lagged_sizes else self.required_mask
        segments = []
        if initial_parts and initial is not None:
            view = replace(self, parts=initial_parts, required_mask=mask)
            segments.append(broadcast_to_rows(initial(view), len(view)))
        if lagged_sizes:
            segments.append(self._evaluate_earlier(evaluate, lagged_sizes, mask))
        if name is None or not initial_parts:
            return _concatenate_lag(segments, segments[-1].dtype)
        template = self.transform_state.get(
            ("labels", name), self.history.get_column(name).dtype
        )
        return _concatenate_lag(segments, template).rename(name)

    def get_first(self, evaluate: Evaluator) -> pd.Series:
        """Return the value at the episode's first step."""
        sizes = [(0, len(rows)) for _, rows in self.parts]
        return self._evaluate_earlier(evaluate, sizes, self.required_mask)

    def compute_cumulative(self, evaluate: Evaluator, key: Hashable) -> pd.Series:
        """Return the sum over earlier steps, cached under `key` unless that is None."""
        timeline, last_step = self.history.timeline, self.parts[-1][0]
        totals = {}
        if key is not None:
            key = (key, frozenset(self.optional_columns))
            totals = self.history.running_sums.setdefault(key, {})
        if not totals:
            totals[0] = np.zeros(timeline.n_episodes)
        # The last summand is always evaluated, so that the state records its labels.
        for step in range(max(min(len(totals), last_step), 1), last_step + 1):
            count = len(timeline.rows[step])
            summand = self._evaluate_earlier(evaluate, [(step - 1, count)], None)
            values = convert_series_to_floats(summand, summand.name, "summed column")
            totals[step] = totals[step - 1][:count] + values
        return pd.Series(np.concatenate([totals[t][: len(r)] for t, r in self.parts]))

    def _evaluate_earlier(
        self,
        evaluate: Evaluator,
        sizes: Sequence[tuple[int, int]],
        required_mask: BoolArray | None,
    ) -> pd.Series:
        """Evaluate on the first rows of earlier steps, given as (step, row count)."""
        # Episodes are sorted by length, so the active ones are a prefix at each step.
        rows = self.history.timeline.rows
        parts = tuple((t, rows[t][:row_count]) for t, row_count in sizes)
        view = replace(self, parts=parts, overrides={}, required_mask=required_mask)
        return broadcast_to_rows(evaluate(view), len(view))


def broadcast_to_rows(value: Any, row_count: int) -> pd.Series:
    """Return `value` as a Series of length `row_count`, repeating a scalar."""
    if np.ndim(value) == 0:
        return pd.Series(repeat_value(unwrap_scalar(np.asarray(value)[()]), row_count))
    if np.shape(value) != (row_count,):
        raise FormulaError(
            f"it returns shape {np.shape(value)} for {row_count:,} rows. It must "
            "return one value per row"
        )
    return pd.Series(value, copy=False).reset_index(drop=True)


def repeat_value(value: Any, row_count: int, template: Column | None = None) -> Column:
    if isinstance(template, pd.Categorical):
        codes = np.full(row_count, template.categories.get_loc(value))
        return pd.Categorical.from_codes(codes, dtype=template.dtype)
    if isinstance(value, str):
        return build_sorted_categorical(np.zeros(row_count, dtype=np.int8), [value])
    return np.full(row_count, value, dtype=None if template is None else template.dtype)


def _extend_categories(values: pd.Categorical, dtype: Any) -> pd.Categorical:
    """Use the categories of `dtype`, followed by any others in `values`."""
    if "boolean" in (values.categories.inferred_type, dtype.categories.inferred_type):
        # An index does not match True with 1, but a dict does.
        known = {label: label for label in dtype.categories}
        values = values.rename_categories(lambda label: known.get(label, label))
    new_labels = [x for x in factorize_column(values)[1] if x not in dtype.categories]
    labels = pd.Index([*dtype.categories, *new_labels], dtype=object)
    return values.set_categories(labels, ordered=dtype.ordered and not new_labels)


def _concatenate_lag(segments: list[pd.Series], template: Any) -> pd.Series:
    """Concatenate a lag's initial values and lagged values (of dtype `template`)."""
    if template.kind in "biuf":
        if segments[0].dtype.kind not in "biuf":
            raise FormulaError(
                f"initial={segments[0].iloc[0]!r} is not a number but the lagged "
                "values are. Give a number or a column name"
            )
        values = segments[0]
        if len(segments) > 1:
            values = pd.Series(np.concatenate(segments), copy=False)
        return values.astype(template) if template == np.float32 else values
    if len(segments) == 1 and segments[0].dtype is template:
        return segments[0]
    parts = [pd.Categorical(segment) for segment in segments]
    dtype = template if isinstance(template, pd.CategoricalDtype) else parts[-1].dtype
    for part in parts:
        dtype = _extend_categories(part, dtype).dtype
    codes = np.concatenate([_extend_categories(part, dtype).codes for part in parts])
    values = pd.Series(pd.Categorical.from_codes(codes, dtype=dtype))
    if getattr(template, "ordered", False) and not dtype.ordered:
        values.attrs["declared_order"] = template.categories.tolist()
    return values


def find_action_columns(
    template: Any, action: Hashable, frame: pd.DataFrame
) -> dict[str, Hashable]:
    """Return the column that `template` names for each label of the column `action`."""
    _check_template(template)
    labels = factorize_column(convert_column(get_raw_column(frame, action), action))[1]
    columns_by_text = {str(name): name for name in frame.columns}
    columns, missing = {}, []
    for label in labels:
        names = _format_names(template, label)
        if found := [name for name in names if name in columns_by_text]:
            columns[_format_key(label)] = columns_by_text[found[0]]
        else:
            missing.append(names[0])
    if missing:
        raise FormulaError(
            f"by_action({template!r}) requires a column for each value of {action!r}, "
            f"but the data lack {format_items(missing)}. Add them, or correct the "
            "template."
        )
    return columns


def select_by_action(
    view: HistoryView, template: str, action: Hashable, columns: Mapping[str, Hashable]
) -> pd.Series:
    """Return, for each row of `view`, the value in the column of its action."""
    key = ("by_action", template, action)
    if key not in view.transform_state:
        view.transform_state[key] = _find_common_dtype(view, template, columns)
    dtype = view.transform_state[key]
    is_categorical = isinstance(dtype, pd.CategoricalDtype)

    def encode_values(values: Any) -> np.ndarray:
        if is_categorical:
            return np.asarray(values.set_categories(dtype.categories).codes)
        return np.asarray(values, dtype=dtype)

    if action in view.overrides:
        name = columns[_format_key(view.overrides[action])]
        selected = encode_values(view.get_values(name))
    else:
        codes, labels = factorize_column(view.get_values(action))
        selected = np.empty(len(view), dtype=np.intp if is_categorical else dtype)
        if (codes < 0).any():
            raise FormulaError(
                f"{action!r} is missing at {view.describe_row(codes.argmin())}"
            )
        groups = np.split(np.argsort(codes), np.cumsum(np.bincount(codes))[:-1])
        for label, positions in zip(labels, groups, strict=True):
            column = view.history.get_column(columns[_format_key(label)])
            selected[positions] = encode_values(column.take(view.rows[positions]))
    if is_categorical:
        selected = pd.Categorical.from_codes(selected, dtype=dtype)
    return pd.Series(selected, name=template, copy=False)


def _check_template(template: Any) -> None:
    try:
        fields = [field for _, field, _, _ in Formatter().parse(template)]
    except ValueError, TypeError:
        fields = []
    if [field for field in fields if field is not None] != [""]:
        raise FormulaError(
            "by_action() requires a column name with one {} for the action, such as "
            f"'score_{{}}', not {template!r}."
        )


def _format_key(label: Any) -> str:
    return str(restore_integer_label(label))


def _format_names(template: str, label: Any) -> list[str]:
    """Return the accepted names: 3.0 may be written as 3, and True as 1."""
    spellings = [restore_integer_label(label), label]
    if isinstance(label, bool):
        spellings.append(int(label))
    names, reason = [], None
    for spelling in spellings:
        try:
            names.append(template.format(spelling))
        except (ValueError, TypeError, IndexError) as error:
            reason = error
    if not names:
        raise FormulaError(
            f"by_action({template!r}) cannot format the action {label!r}: {reason}."
        )
    return names


def _find_common_dtype(
    view: HistoryView, template: str, columns: Mapping[str, Hashable]
) -> Any:
    dtypes: dict[Hashable, Any] = {
        name: view.history.get_column(name).dtype for name in columns.values()
    }
    categorical = [n for n, d in dtypes.items() if isinstance(d, pd.CategoricalDtype)]
    if not categorical:
        return np.result_type(*set(dtypes.values()))
    if numeric := [name for name in dtypes if name not in categorical]:
        raise FormulaError(
            f"{categorical[0]!r} holds labels and {numeric[0]!r} holds numbers. Give "
            f"all the columns of {template!r} the same type"
        )
    first = dtypes[categorical[0]]
    if all(dtype == first for dtype in dtypes.values()):
        return first
    levels = dict.fromkeys(x for dtype in dtypes.values() for x in dtype.categories)
    return build_sorted_categorical(np.zeros(0, dtype=np.intp), list(levels)).dtype

"""The baseline covariates of `by`, `subgroups` and `target`, and prediction grids."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from confsens.arrays import BoolArray, FloatArray
from confsens.data.context import FormulaContext
from confsens.data.features import build_decision_view
from confsens.errors import ConfsensError, DataError, FormulaError
from confsens.formula.design import fit_whitening
from confsens.formula.frames import (
    check_unambiguous_labels,
    factorize_column,
    restore_integer_label,
)
from confsens.formula.history import HistoryView, repeat_value
from confsens.formula.matrices import DesignEncoding, build_design, check_row_wise
from confsens.formula.parsing import list_references, parse_condition
from confsens.formula.rewriting import capture_caller_scope
from confsens.validation import (
    coerce_list,
    format_row_count,
    suggest_name,
    unwrap_scalar,
)

_MAX_PROFILE_POINTS = 200
_MAX_PROFILE_LEVELS = 30
MAX_SUBGROUP_LEVELS = 50


@dataclass(frozen=True, eq=False)
class EffectModifiers:
    """Baseline effect modifiers, encoded as in the `by` formula."""

    encoding: DesignEncoding
    data: pd.DataFrame  # the columns that the formula reads, a row for each episode
    is_kept: BoolArray  # False for the redundant columns of a spline basis

    @property
    def names(self) -> list[str]:
        return list(compress(_list_names(self.encoding), self.is_kept))

    def build_design(self, frame: Any) -> FloatArray:
        """Build the design for `frame`, with shape (n_terms, n_rows)."""
        view = build_decision_view(
            frame, self.encoding.formula, 0, episode=None, time=None
        )
        dense = self.encoding.encode_view(view).dense
        return _add_intercept(dense, self.encoding)[self.is_kept]


def read_modifiers(
    context: FormulaContext, by: Any, weights: FloatArray
) -> tuple[EffectModifiers, FloatArray, FloatArray]:
    """Return the modifiers, an orthonormal design, and its map to term coefficients."""
    if not isinstance(by, str):
        raise FormulaError(
            f"by must be a formula such as '~ age + C(sex)', not {by!r}."
        )
    formula, history = context.parse_right_sides("by", by)[0], context.history
    context.leakage_checker.check_references(repr(by), formula.list_references(0), 0)
    view = history.build_episode_view(0)
    design, encoding = build_design(
        formula, view, use_groups=False, intercept=formula.has_intercept
    )
    encoding.check_row_wise_factors(view, formula.factors)
    columns = _add_intercept(design.dense, encoding)
    if not len(columns):
        raise FormulaError(f"by={by!r} has no terms. Give one, such as '~ age'.")
    whitening = fit_whitening(columns, weights, center=np.zeros(len(columns)))
    is_kept, matrix = whitening.is_kept, whitening.matrix
    for name in compress(_list_names(encoding), ~is_kept):
        if not any(x in name for x in _list_redundant_columns(encoding, view)):
            raise FormulaError(
                f"In by={by!r}, {name!r} is constant or collinear with earlier terms "
                "in the target population, so its coefficient is not identified. "
                "Remove it, or merge rare levels."
            )
    names = [name for name, _ in formula.list_references(0)]
    data = pd.DataFrame({n: history.get_column(n).take(view.rows) for n in names})
    modifiers = EffectModifiers(encoding, data, is_kept)
    return modifiers, matrix @ columns, matrix[:, is_kept].T


def _list_redundant_columns(encoding: DesignEncoding, view: HistoryView) -> list[str]:
    """Name the last column of each basis whose columns sum to 1, as `cr`'s do."""
    return [
        f"{factor.text}[{len(values) - 1}]"
        for factor, values in encoding.evaluate_factors(view).items()
        if isinstance(values, np.ndarray) and np.allclose(values.sum(axis=0), 1)
    ]


def _list_names(encoding: DesignEncoding) -> list[str]:
    names = list(encoding.names)
    return ["Intercept", *names] if encoding.formula.has_intercept else names


def _add_intercept(dense: FloatArray, encoding: DesignEncoding) -> FloatArray:
    has_intercept = encoding.formula.has_intercept
    return np.vstack([np.ones(dense.shape[1]), dense]) if has_intercept else dense


@dataclass(frozen=True, eq=False)
class Profile:
    """A grid over `covariate`, with the other modifiers at their median or mode.

    `rows` contains only observed values, so every formula can be evaluated on it.
    """

    covariate: Hashable
    rows: pd.DataFrame
    reference_values: dict[Hashable, Any]
    is_categorical: bool


def build_profile(modifiers: EffectModifiers, covariate: Any) -> Profile:
    """Build a grid over the observed values of `covariate` (default: the first)."""
    data = modifiers.data
    covariate = data.columns[0] if covariate is None else covariate
    if covariate not in list(data.columns):
        raise ConfsensError(
            f"by= does not read a column {covariate!r}. {suggest_name(covariate, data)}"
        )
    values = data[covariate].dropna().drop_duplicates().sort_values(ignore_index=True)
    is_categorical = _is_categorical(modifiers, covariate)
    if not is_categorical and len(values) > _MAX_PROFILE_POINTS:
        # Combine uniform and quantile grids, to resolve both the tails and the bulk.
        fractions = np.linspace(0, 1, _MAX_PROFILE_POINTS // 2)
        by_value = values.searchsorted(values.min() + fractions[:-1] * np.ptp(values))
        values = values[
            np.union1d(by_value, (fractions * (len(values) - 1)).astype(int))
        ]
    reference_values = {
        name: _compute_reference_value(modifiers, name)
        for name in data
        if name != covariate
    }
    rows = pd.DataFrame({covariate: values, **reference_values}).astype(
        data.dtypes.to_dict()
    )
    return Profile(covariate, rows, reference_values, is_categorical)


def _is_categorical(modifiers: EffectModifiers, name: Hashable) -> bool:
    column = modifiers.data[name]
    if column.dtype.kind not in "iuf":
        return True
    is_factor = any(
        r.column == name for f in modifiers.encoding.levels for r in f.references
    )
    return column.nunique() <= (_MAX_PROFILE_LEVELS if is_factor else 2)


def _compute_reference_value(modifiers: EffectModifiers, name: Hashable) -> Any:
    column = modifiers.data[name]
    if _is_categorical(modifiers, name):
        return unwrap_scalar(column.mode().iloc[0])
    return unwrap_scalar(column.quantile(0.5, interpolation="lower"))


@dataclass(frozen=True, eq=False)
class Subgroup:
    """The episodes whose `column` has the value `level` at the first step."""

    column: Hashable
    level: Any
    members: BoolArray

    @property
    def name(self) -> str:
        return f"{self.column} = {restore_integer_label(self.level)}"


def read_subgroups(context: FormulaContext, columns: Any) -> list[Subgroup]:
    """Return a subgroup for each level that occurs in each of `columns`."""
    history, subgroups = context.history, {}
    rows = history.timeline.rows[0]
    for column in coerce_list("subgroups", columns):
        values = history.get_column(column).take(rows)
        context.leakage_checker.check_references("subgroups=", [(column, 0)], 0)
        codes, levels = factorize_column(values)
        if (is_missing := codes < 0).any():
            raise DataError(
                f"The subgroups= column {column!r} is missing at "
                f"{history.describe_first(is_missing, 0)} "
                f"({format_row_count(is_missing.sum())}). Impute it, or give those "
                "rows a level of their own."
            )
        if len(levels) > MAX_SUBGROUP_LEVELS:
            raise DataError(
                f"The subgroups= column {column!r} has {len(levels):,} levels, above "
                f"the limit of {MAX_SUBGROUP_LEVELS}. Group its values, as with "
                "pandas.cut, or use by= for a continuous covariate."
            )
        if not history.has_categorical_dtype(column):
            check_unambiguous_labels(levels, column)
        for code, level in enumerate(levels):
            subgroups[column, code] = Subgroup(column, level, codes == code)
    return list(subgroups.values())


@dataclass(frozen=True, eq=False)
class TargetCondition:
    """The episodes whose first row meets the condition of `target`.

    If it reads the first action, `masks_by_action` has the mask with that action set to
    each code that occurs at the first step. Otherwise it is empty.
    """

    mask: BoolArray
    masks_by_action: Mapping[int, BoolArray]

    @property
    def reads_action(self) -> bool:
        return bool(self.masks_by_action)


def evaluate_target_condition(context: FormulaContext, text: str) -> TargetCondition:
    """Evaluate `text`, a condition on the baseline columns and the first action."""
    history, subject = context.history, f"target={text!r}"
    condition = parse_condition(text, history, capture_caller_scope([text]), subject)
    action = context.specs[0].action
    columns = [column for column, _ in list_references(condition, 0)]
    future_columns = context.leakage_checker.get_future_columns(0)
    for column in columns:
        if column != action and column in future_columns:
            raise FormulaError(
                f"{subject} reads {column!r}, which is recorded after the first "
                f"decision: it is {future_columns[column]}. Selecting episodes by it "
                f"would bias the estimate. Use only baseline columns and {action!r}."
            )
    view = history.build_episode_view(0)
    mask = condition.evaluate_condition(view, subject)
    if not mask.any():
        raise DataError(
            f"{subject} matches no episode at the first step. Check its values against "
            "the data."
        )
    if action not in columns:
        return TargetCondition(mask, {})
    check_row_wise(condition, view)  # a.mean() would change with the action that is set
    masks_by_action = {}
    for code in np.unique(context.actions[0]).tolist():
        # The column is replaced, since first() would not see an override of the view.
        column = repeat_value(
            context.action_labels[code], len(history.frame), history.get_column(action)
        )
        changed = replace(view, history=history.replace_column(action, column))
        masks_by_action[code] = condition.evaluate_condition(changed, subject)
    return TargetCondition(mask, masks_by_action)

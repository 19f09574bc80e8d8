"""Evaluation of a factor to a numeric array or to categorical codes."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from patsy.contrasts import code_contrast_matrix

from confsens.arrays import BoolArray, FloatArray, IntArray
from confsens.errors import DataError, FormulaError
from confsens.formula.expressions import Expression
from confsens.formula.history import HistoryView, broadcast_to_rows
from confsens.formula.operators import CategoricalValues, unwrap_values
from confsens.frame.columns import (
    convert_values,
    factorize_column,
    has_mixed_labels,
    has_numeric_labels,
    is_temporal,
    list_numeric_labels,
)
from confsens.frame.text_checks import MAX_CHECKED_LEVELS, check_not_numeric_text
from confsens.spec.validation import format_row_count

MISSING_LEVEL = "(missing)"


@dataclass(frozen=True, eq=False)
class CategoricalFactor:
    """Integer codes into `levels`, with an optional patsy contrast."""

    codes: IntArray
    levels: list[Any]
    contrast: Any = None

    def recode(self, levels: list[Any]) -> CategoricalFactor:
        """Recode to `levels`. A label that is not in `levels` gets the code −1."""
        level_codes = {level: code for code, level in enumerate(levels)}
        codes = np.array([level_codes.get(level, -1) for level in self.levels] + [-1])
        return replace(self, codes=codes[self.codes], levels=levels)


def evaluate_factor(
    factor: Expression, view: HistoryView
) -> FloatArray | CategoricalFactor:
    """Evaluate `factor`. Numeric results have shape (n_columns, n_rows).

    They are finite, unless the factor allows missing values and `view` keeps them.
    """
    value = factor.evaluate(view)
    declared = value if isinstance(value, CategoricalValues) else None
    value = unwrap_values(value)
    if np.ndim(value) == 2 and len(value) == len(view) and not declared:
        if np.asarray(value).dtype.kind not in "biuf" or not np.size(value):
            raise FormulaError(f"{factor.text!r} must evaluate to labels or numbers.")
        return _validate_numbers(np.asarray(value, dtype=float).T, factor, view)
    try:
        values = broadcast_to_rows(value, len(view))
    except FormulaError as error:
        raise FormulaError(f"Cannot use {factor.text!r}: {error}.") from None
    column = convert_values(values, factor.text)
    if isinstance(column, pd.Categorical):  # integers beyond int64 are still numbers
        is_numeric = values.dtype != "category" and has_numeric_labels(column)
    else:
        is_numeric = column.dtype != bool
    if is_numeric and not declared:
        return _validate_numbers(np.asarray(column, dtype=float)[None], factor, view)
    codes, levels = factorize_column(column)
    all_levels = getattr(column, "categories", levels)
    if declared is None and ("checked", factor.text) not in view.transform_state:
        # The non-numeric value may occur at another step, so check all levels.
        _check_undeclared_levels(list(all_levels[:MAX_CHECKED_LEVELS]), factor, view)
        _check_mixed_levels(levels, factor, view)
        view.transform_state["checked", factor.text] = True
    categorical = CategoricalFactor(codes, levels)
    if codes.min() < 0 and not factor.allows_missing:
        raise DataError(
            f"{factor.text!r} is missing at {view.describe_row(int(codes.argmin()))}. "
            "It must evaluate to a label on every row."
        )
    if declared is not None:
        levels = _get_declared_levels(declared, levels, all_levels, factor.text)
        categorical = replace(categorical.recode(levels), contrast=declared.contrast)
    if factor.allows_missing:
        missing_mask = (codes < 0) | _find_missing_inputs(factor, view)
        if missing_mask.any():
            codes = np.where(missing_mask, len(levels), categorical.codes)
            return CategoricalFactor(codes, [*levels, MISSING_LEVEL])
    return categorical


def check_row_wise(factor: Expression, view: HistoryView) -> None:
    """Raise FormulaError if `factor` depends on other rows, as x − x.mean() does."""
    if factor.column is not None:
        return
    full = evaluate_factor(factor, view)
    step, rows = view.parts[0]
    for size in {1, (len(rows) + 1) // 2}:
        try:
            subset = evaluate_factor(
                factor, replace(view, parts=((step, rows[:size]),))
            )
        except DataError, FormulaError:  # such as x.std(), which is NaN for one row
            subset = None
        if isinstance(full, CategoricalFactor):
            is_equal = isinstance(subset, CategoricalFactor) and np.array_equal(
                subset.recode(full.levels).codes, full.codes[:size]
            )
        else:
            is_equal = isinstance(subset, np.ndarray) and np.allclose(
                subset, full[:, :size], rtol=1e-9, atol=0, equal_nan=True
            )
        if not is_equal:
            raise FormulaError(
                f"{factor.text!r} depends on the other rows, so its definition would "
                "change between steps or on new data. Use a stateful transform "
                "(center, standardize, bs) or a constant."
            )


def _validate_numbers(
    numbers: FloatArray, factor: Expression, view: HistoryView
) -> FloatArray:
    if factor.column is not None and not factor.allows_missing:
        return numbers  # validated by the view
    is_invalid = ~np.isfinite(numbers).all(axis=0)
    if factor.allows_missing:
        missing_mask = _find_missing_inputs(factor, view)
        has_history = any(reference.path for reference in factor.references)
        if factor.handled_columns or factor.is_condition or has_history:
            missing_mask |= np.isnan(numbers).any(axis=0)
        is_invalid &= ~missing_mask
        numbers = _encode_missing_numbers(numbers, missing_mask, factor, view)
    if is_invalid.any():
        first = int(is_invalid.argmax())
        hint = ""
        if len(view) == 1:
            hint = " A term that depends on the other rows is undefined for one row."
        raise DataError(
            f"{factor.text!r} is {numbers[:, first].sum()} at "
            f"{view.describe_row(first)} ({format_row_count(is_invalid.sum())}).{hint} "
            "Use a term that is finite on every row, such as np.log1p(x) for np.log(x)."
        )
    return numbers


def _find_missing_inputs(factor: Expression, view: HistoryView) -> BoolArray:
    """Return the rows with an unhandled missing input, which `between` would hide."""
    return view.find_missing_rows(
        reference
        for reference in (() if factor.is_condition else factor.references)
        if not reference.path and reference.column not in factor.handled_columns
    )


def _encode_missing_numbers(
    numbers: FloatArray, missing_mask: BoolArray, factor: Expression, view: HistoryView
) -> FloatArray:
    """Use NaN for an estimator, and 0 with an indicator column for a linear fit."""
    if not view.transform_state.setdefault(
        ("missing", factor.text), missing_mask.any()
    ):
        return numbers
    if view.keeps_nan:
        return np.where(missing_mask, np.nan, numbers)
    return np.vstack([np.where(missing_mask, 0, numbers), missing_mask])


def _check_undeclared_levels(
    levels: list[Any], factor: Expression, view: HistoryView
) -> None:
    """Raise DataError if `levels` are dates or numbers with no categorical dtype."""
    if any(view.history.has_categorical_dtype(r.column) for r in factor.references):
        return
    if levels and is_temporal(pd.Series(levels[-1:])):
        raise DataError(
            f"{factor.text!r} holds dates or durations, such as {levels[-1]}. Convert "
            f"it to a number, such as days since entry, or write C({factor.text}) for "
            "a level per value."
        )
    check_not_numeric_text(levels, factor.text)


def _check_mixed_levels(
    levels: list[Any], factor: Expression, view: HistoryView
) -> None:
    """Raise DataError if `levels` has numbers from a column that also has text."""
    numbers = set(list_numeric_labels(levels))
    for reference in factor.references if numbers else ():
        column: Any = view.history.get_column(reference.column)
        # A number that comes only from lag(..., initial=0) is not in the column.
        if has_mixed_labels(column) and (shared := numbers & set(column.categories)):
            label = next(x for x in column.categories if isinstance(x, str))
            raise DataError(
                f"Column {reference.column!r} mixes numbers, such as {min(shared)}, "
                f"with labels, such as {label!r}, so each number would become a "
                "separate level. Replace the labels with numbers (or pass "
                f"convert_categoricals=False to read_stata), or write C({factor.text})."
            )


def _get_declared_levels(
    declared: CategoricalValues, used_levels: list[Any], all_levels: Any, text: str
) -> list[Any]:
    """Return the levels of `C(...)`, with the unused ones if it requires them."""
    if declared.levels is not None:
        if not pd.api.types.is_list_like(declared.levels):
            raise FormulaError(f"The levels in {text!r} must be a list.")
        levels = list(declared.levels)
        if unlisted := [level for level in used_levels if level not in levels]:
            raise FormulaError(f"The levels in {text!r} omit {unlisted[0]!r}.")
        return levels
    if declared.contrast is None or len(all_levels) == len(used_levels):
        return used_levels
    try:
        matrix = code_contrast_matrix(False, used_levels, declared.contrast).matrix
    except Exception:  # patsy raises it again if the unused levels are not the cause
        return list(all_levels)
    return used_levels if len(matrix) == len(used_levels) else list(all_levels)

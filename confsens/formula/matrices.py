"""Factors and design matrices, under the recorded action and under the others."""

import itertools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import numpy as np
import pandas as pd
from patsy.build import design_matrix_builders
from patsy.categorical import C
from patsy.contrasts import code_contrast_matrix
from patsy.desc import INTERCEPT
from patsy.desc import Term as PatsyTerm
from patsy.eval import EvalEnvironment

from confsens.arrays import BoolArray, FloatArray, IntArray, RowIndex, take_rows
from confsens.errors import DataError, FormulaError, LimitError
from confsens.formula.design import MAX_COLUMNS, MAX_ENTRIES, Design
from confsens.formula.frames import (
    MAX_CHECKED_LEVELS,
    CategoricalValues,
    Column,
    check_not_numeric_text,
    convert_values,
    factorize_column,
    has_mixed_labels,
    has_numeric_labels,
    is_temporal,
    list_numeric_labels,
    unwrap_values,
)
from confsens.formula.history import HistoryView, broadcast_to_rows
from confsens.formula.parsing import Expression, Formula, Term, format_term
from confsens.validation import format_row_count

MISSING_LEVEL = "(missing)"

MAX_MAGNITUDE = 1e100  # sums of squares stay finite
MAX_SPARSE_LEVELS = 1_000
# From this many levels, group intercepts are cheaper than dummies.
_MIN_GROUP_LEVELS = 17

# A numeric factor has shape (n_columns, n_rows).
type FactorValue = FloatArray | CategoricalFactor
type FactorValues = Mapping[Expression, FactorValue]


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


def evaluate_factor(factor: Expression, view: HistoryView) -> FactorValue:
    """Evaluate `factor` on the rows of `view`.

    Numbers are finite, unless the factor allows missing values and `view` keeps them.
    """
    if _is_numeric_column(factor, view):  # skips pandas, whose overhead dominates
        return np.asarray(view.get_values(factor.column), dtype=float)[None]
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
    return _encode_labels(column, declared, factor, view)


def check_row_wise(factor: Expression, view: HistoryView) -> None:
    """Raise FormulaError if `factor` depends on other rows, as x − x.mean() does."""
    if factor.column is not None:
        return
    full = evaluate_factor(factor, view)
    step, rows = view.parts[0]
    for size in {1, (len(rows) + 1) // 2}:
        subset_view = replace(view, parts=((step, rows[:size]),))
        try:
            subset = evaluate_factor(factor, subset_view)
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


def _is_numeric_column(factor: Expression, view: HistoryView) -> bool:
    """Return whether `factor` is a bare column of numbers, which must be finite."""
    return (
        factor.column is not None
        and not factor.allows_missing
        and ("labels", factor.column) not in view.transform_state
        and view.history.get_column(factor.column).dtype.kind in "if"
    )


def _encode_labels(
    column: Column,
    declared: CategoricalValues | None,
    factor: Expression,
    view: HistoryView,
) -> CategoricalFactor:
    """Encode the values of a categorical `factor`. `declared` is its `C(...)` call."""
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
            f"{factor.text!r} is missing at {view.describe_first(codes < 0)}. It must "
            "evaluate to a label on every row."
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


def _validate_numbers(
    numbers: FloatArray, factor: Expression, view: HistoryView
) -> FloatArray:
    is_invalid = ~np.isfinite(numbers).all(axis=0)
    if factor.allows_missing:
        missing_mask = _find_missing_inputs(factor, view)
        if factor.handled_columns or factor.is_condition or factor.has_history_terms:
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
    key = ("missing", factor.text)
    if not view.transform_state.setdefault(key, missing_mask.any()):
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


@dataclass(frozen=True, eq=False)
class DesignEncoding:
    """The fitted mapping from a formula to columns, reusable on new rows.

    `blocks` lists the factors of each block of columns with their contrast matrices
    (None if numeric). `names` and `terms` have one entry per column.
    """

    formula: Formula
    names: tuple[str, ...]
    terms: tuple[Term, ...]
    blocks: tuple[tuple[tuple[Expression, FloatArray | None], ...], ...]
    levels: Mapping[Expression, list[Any]]
    group_term: Term
    group_keys: IntArray
    transform_state: dict[Any, Any]

    def encode_view(self, view: HistoryView) -> Design:
        """Encode new rows. Call `check_row_wise_factors` on the fitted rows first."""
        values = self.evaluate_factors(view)
        dense = _build_dense_columns(self, values, len(view))
        if not self.group_term:
            return Design(dense)
        return Design(dense, self.encode_groups(values), len(self.group_keys) + 1)

    def evaluate_factors(self, view: HistoryView) -> dict[Expression, FactorValue]:
        """Evaluate every factor on `view`, with the fitted transforms and levels."""
        view = replace(view, transform_state=dict(self.transform_state))
        return {f: self.evaluate_known_factor(f, view) for f in self.formula.factors}

    def encode_groups(self, values: FactorValues) -> IntArray:
        """Return each row's group. The last code is for those that were not fitted."""
        keys = _compute_group_keys(self.group_term, values)
        codes = pd.Index(self.group_keys).get_indexer(keys)
        return np.where(codes < 0, len(self.group_keys), codes)

    def check_row_wise_factors(
        self, view: HistoryView, factors: list[Expression]
    ) -> None:
        """Raise FormulaError if one of `factors` depends on other rows."""
        for factor in factors:
            check_row_wise(factor, replace(view, transform_state=self.transform_state))

    def evaluate_known_factor(
        self, factor: Expression, view: HistoryView
    ) -> FactorValue:
        """Evaluate `factor` on new rows, using the fitted levels."""
        values = evaluate_factor(factor, view)
        values = _convert_booleans(values, self.levels.get(factor))
        if isinstance(values, CategoricalFactor) != (factor in self.levels):
            raise DataError(
                f"{factor.text!r} must hold the same kind of values, numbers or "
                "labels, as in the data that were fitted. Convert the column."
            )
        if not isinstance(values, CategoricalFactor):
            return values
        recoded = values.recode(self.levels[factor])
        if recoded.codes.min() < 0:
            first = int(recoded.codes.argmin())
            raise DataError(
                f"{factor.text!r} is {values.levels[values.codes[first]]!r} at "
                f"{view.describe_row(first)}, a level that the fitted data never had. "
                "Merge it with a known level."
            )
        return recoded


def build_design(
    formula: Formula,
    view: HistoryView,
    use_groups: bool = True,
    intercept: bool = True,
    check_width: Callable[[int], None] | None = None,
) -> tuple[Design, DesignEncoding]:
    """Build the design of a formula's right-hand side. The intercept is implicit.

    With `use_groups`, the largest categorical term is stored as codes if it has many
    levels. Without `intercept`, the first categorical term gets a column per level.
    `check_width` is called with the number of columns before they are allocated.
    """
    view = replace(view, transform_state={})
    values = {factor: evaluate_factor(factor, view) for factor in formula.factors}
    group_term = _select_group_term(formula, values) if use_groups else ()
    terms = [term for term in formula.terms if not set(term) <= set(group_term)]
    _check_size(formula, terms, values, len(view))
    codes, keys = None, np.zeros(0, dtype=np.int64)
    if group_term:
        codes, keys = map(
            np.asarray, pd.factorize(_compute_group_keys(group_term, values), sort=True)
        )
        _check_levels(format_term(group_term), len(keys), len(view))
    names, column_terms, blocks = _build_patsy_encoding(terms, values, intercept)
    if check_width is not None:
        check_width(len(names))
    levels = {f: v.levels for f, v in select_categoricals(values, values).items()}
    encoding = DesignEncoding(
        formula,
        names,
        column_terms,
        blocks,
        levels,
        group_term,
        keys,
        view.transform_state,
    )
    dense = _build_dense_columns(encoding, values, len(view))
    # One extra group is reserved for level combinations that only new data have.
    return Design(dense, codes, len(keys) + 1), encoding


def _convert_booleans(
    values: FactorValue, fitted_levels: list[Any] | None
) -> FactorValue:
    """Convert booleans to 0/1 for a numeric factor, and numbers for a boolean one."""
    if isinstance(values, CategoricalFactor):
        if fitted_levels is None and _are_booleans(values.levels):
            return np.array(values.levels, dtype=float)[None, values.codes]
    elif len(values) == 1 and fitted_levels and _are_booleans(fitted_levels):
        return CategoricalFactor(*factorize_column(values[0]))
    return values


def _are_booleans(levels: list[Any]) -> bool:
    return all(map(pd.api.types.is_bool, levels))


def _count_columns(term: Term, values: FactorValues) -> int:
    """Count the columns of `term`, with one for every level."""
    return math.prod(
        len(v.levels if isinstance(v := values[factor], CategoricalFactor) else v)
        for factor in term
    )


def _select_group_term(formula: Formula, values: FactorValues) -> Term:
    sizes = {
        term: _count_columns(term, values)
        for term in formula.terms
        if all(isinstance(values[factor], CategoricalFactor) for factor in term)
    }
    largest = max(sizes, key=lambda term: (sizes[term], len(term)), default=())
    return largest if _MIN_GROUP_LEVELS <= sizes.get(largest, 0) < 2**62 else ()


def _compute_group_keys(term: Term, values: FactorValues) -> IntArray:
    return combine_codes(select_categoricals(values, term).values())


def select_categoricals(
    values: FactorValues, factors: Iterable[Expression]
) -> dict[Expression, CategoricalFactor]:
    """Return the `values` of those of `factors` that are categorical."""
    return {f: v for f in factors if isinstance(v := values[f], CategoricalFactor)}


def combine_codes(factors: Collection[CategoricalFactor]) -> IntArray:
    """Return each row's flat index among the combinations of the factors' levels."""
    shape = [len(each.levels) for each in factors]
    return np.ravel_multi_index([each.codes for each in factors], shape)


def _check_levels(name: str, n_levels: int, n_rows: int) -> None:
    if n_levels > MAX_SPARSE_LEVELS and 2 * n_levels > n_rows:
        raise LimitError(
            f"{name!r} has {n_levels:,} levels for {n_rows:,} rows, which leaves fewer "
            "than 2 rows per level. If it is an identifier, remove it (see cluster=); "
            "otherwise merge levels."
        )


def _check_size(
    formula: Formula, terms: list[Term], values: FactorValues, n_rows: int
) -> None:
    widths = {term: _count_columns(term, values) for term in terms}
    total = sum(widths.values())
    if total > MAX_COLUMNS or total * n_rows > MAX_ENTRIES:
        widest = max(widths, key=widths.__getitem__)
        raise LimitError(
            f"The design of {formula.text!r} would have {n_rows:,} rows × {total:,} "
            f"columns ({8e-9 * n_rows * total:,.1f} GB), {widths[widest]:,} of them "
            f"from {format_term(widest)!r}. The limits are {MAX_COLUMNS:,} columns and "
            f"{MAX_ENTRIES:,} entries. Merge levels or drop terms."
        )


@dataclass(frozen=True, eq=False)
class _StubFactor:
    """A one-row patsy factor, used only to derive contrasts and column names."""

    factor: Expression
    value: FactorValue
    origin = None

    def name(self) -> str:
        # patsy reserves the name of the constant column.
        return "Q('Intercept')" if self.factor.text == "Intercept" else self.factor.text

    def memorize_passes_needed(self, state: Any, environment: Any) -> int:
        return 0

    def eval(self, state: Any, data: Any) -> Any:
        if not isinstance(value := self.value, CategoricalFactor):
            return np.zeros((1, len(value)))
        return C(np.array(value.levels[:1], dtype=object), value.contrast, value.levels)


def _build_patsy_encoding(
    terms: list[Term], values: FactorValues, intercept: bool
) -> tuple[Any, ...]:
    """Return the `names`, `terms` and `blocks` of a `DesignEncoding`."""
    stubs = {factor: _StubFactor(factor, value) for factor, value in values.items()}
    patsy_terms = {PatsyTerm([stubs[f] for f in term]): term for term in terms}
    try:
        (info,) = design_matrix_builders(
            [[INTERCEPT] * intercept + list(patsy_terms)],
            lambda: iter([{}]),
            EvalEnvironment([]),
        )
    except Exception as error:
        raise FormulaError(f"Cannot encode the terms: {error}.") from error
    names, column_terms, blocks = [], [], []
    for key, term in patsy_terms.items():
        columns = info.column_names[info.term_slices[key]]
        names += columns
        column_terms += [term] * len(columns)
        for block in info.term_codings[key]:
            matrices = {f: c.matrix for f, c in block.contrast_matrices.items()}
            blocks.append(tuple((f.factor, matrices.get(f)) for f in block.factors))
    return tuple(names), tuple(column_terms), tuple(blocks)


def list_column_factors(
    encoding: DesignEncoding, values: FactorValues
) -> Iterator[tuple[tuple[Expression, FloatArray], ...]]:
    """Yield, for each design column, the (factor, vector) pairs it is a product of."""
    for block in encoding.blocks:
        factor_columns = []
        for factor, contrast in block:
            value: Any = values[factor]
            if contrast is not None:
                value = contrast.T.take(value.codes, axis=1)
            factor_columns.append([(factor, row) for row in value])
        # patsy varies the first factor fastest.
        yield from itertools.product(*reversed(factor_columns))


def _build_dense_columns(
    encoding: DesignEncoding, values: FactorValues, n_rows: int
) -> FloatArray:
    dense = np.empty((len(encoding.names), n_rows))
    for column, parts in zip(dense, list_column_factors(encoding, values), strict=True):
        column[:] = parts[0][1]
        with np.errstate(over="ignore", invalid="ignore"):
            for _, other in parts[1:]:
                column *= other
    sizes = np.fmax(np.fmax.reduce(dense, axis=1), -np.fmin.reduce(dense, axis=1))
    if (is_too_large := sizes >= MAX_MAGNITUDE).any():
        raise DataError(
            f"{encoding.names[is_too_large.argmax()]!r} reaches "
            f"{sizes[is_too_large.argmax()]:g}, and the limit is {MAX_MAGNITUDE:g}. "
            "Correct the values, or rescale them."
        )
    return dense


@dataclass(frozen=True, eq=False)
class ActionColumns:
    """The unwhitened columns at `index`, and any group codes, under one action.

    Those at `varying_index` differ between rows, and have an entry of 0 in `constants`.
    """

    index: IntArray
    constants: FloatArray
    varying_index: IntArray
    varying: FloatArray
    group_codes: IntArray | None

    def take_rows(self, rows: RowIndex) -> ActionColumns:
        codes = None if self.group_codes is None else self.group_codes[rows]
        return replace(self, varying=take_rows(self.varying, rows), group_codes=codes)


class CounterfactualDesign(Design):
    """`base`, which all actions share, with one action's `columns`.

    If the design is whitened, `loadings` is the whitening matrix, and `base` was
    whitened with those columns set to 0. `dense` is rebuilt on each access.
    """

    def __init__(
        self, base: Design, columns: ActionColumns, loadings: FloatArray | None = None
    ) -> None:
        self.base = base
        self.columns = columns
        self.loadings = loadings

    @property
    def group_codes(self) -> IntArray | None:
        codes = self.columns.group_codes
        return self.base.group_codes if codes is None else codes

    @property
    def n_groups(self) -> int:
        return self.base.n_groups

    @property
    def column_names(self) -> tuple[str, ...]:
        return self.base.column_names

    @property
    def has_sampling_weights(self) -> bool:
        return self.base.has_sampling_weights

    @property
    def dense(self) -> FloatArray:
        if self.loadings is not None:
            return self.multiply_columns(np.eye(self.n_columns))
        dense = self.base.dense.copy()
        dense[self.columns.index] = self.columns.constants[:, None]
        dense[self.columns.varying_index] = self.columns.varying
        return dense

    @property
    def n_rows(self) -> int:
        return self.base.n_rows

    @property
    def n_columns(self) -> int:
        return self.base.n_columns

    def take_rows(self, rows: RowIndex) -> Design:
        base, columns = self.base.take_rows(rows), self.columns.take_rows(rows)
        return CounterfactualDesign(base, columns, self.loadings)

    def multiply_columns(self, slopes: FloatArray) -> FloatArray:
        assert self.loadings is not None
        columns, raw_slopes = self.columns, slopes @ self.loadings
        values = slopes @ self.base.dense
        values += (raw_slopes[:, columns.index] @ columns.constants)[:, None]
        if len(columns.varying):
            values += raw_slopes[:, columns.varying_index] @ columns.varying
        return values

    def sum_columns(self, weights: FloatArray) -> FloatArray:
        assert self.loadings is not None
        columns, raw = self.columns, np.zeros((len(weights), self.loadings.shape[1]))
        raw[:, columns.index] = np.outer(weights.sum(axis=1), columns.constants)
        raw[:, columns.varying_index] = weights @ columns.varying.T
        return self.base.sum_columns(weights) + raw @ self.loadings.T


def iterate_action_columns(
    encoding: DesignEncoding,
    view: HistoryView,
    action_factors: Sequence[Expression],
    overrides: Sequence[dict[Any, Any]],
) -> Iterator[ActionColumns]:
    """Yield the columns that involve `action_factors`, under each of `overrides`."""
    view = replace(view, transform_state=dict(encoding.transform_state))
    factors = set(action_factors)
    values = encoding.evaluate_factors(view)
    first_rows = {f: _take_first_row(value) for f, value in values.items()}
    index = np.flatnonzero(
        [
            any(factor in factors for factor, _ in parts)
            for parts in list_column_factors(encoding, first_rows)
        ]
    )
    blocks = [b for b in encoding.blocks if any(f in factors for f, _ in b)]
    restricted = replace(encoding, blocks=tuple(blocks))
    changes_groups = not factors.isdisjoint(encoding.group_term)
    for override in overrides:
        changed = replace(view, overrides=override)
        values |= {f: encoding.evaluate_known_factor(f, changed) for f in factors}
        compact = values | {f: _compress_constant(values[f]) for f in factors}
        columns = [
            _multiply_parts([vector for _, vector in parts], view.keeps_nan)
            for parts in list_column_factors(restricted, compact)
        ]
        is_varying = np.array([len(column) > 1 for column in columns], dtype=bool)
        yield ActionColumns(
            index,
            np.array([0.0 if len(column) > 1 else column[0] for column in columns]),
            index[is_varying],
            np.array([c for c in columns if len(c) > 1]).reshape(-1, len(view)),
            encoding.encode_groups(values) if changes_groups else None,
        )


def _take_first_row(value: Any) -> Any:
    if isinstance(value, CategoricalFactor):
        return replace(value, codes=value.codes[:1])
    return value[:, :1]


def _compress_constant(value: Any) -> Any:
    """Return one row, which broadcasts, if all rows of a factor are equal."""
    array = value.codes if isinstance(value, CategoricalFactor) else value
    return _take_first_row(value) if (array == array[..., :1]).all() else value


def _multiply_parts(parts: list[FloatArray], keeps_nan: bool) -> FloatArray:
    is_zero = any(len(part) == 1 and part[0] == 0 for part in parts)
    if is_zero and not (keeps_nan and any(np.isnan(part).any() for part in parts)):
        return np.zeros(1)
    return reduce(np.multiply, parts)

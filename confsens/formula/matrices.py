"""Design matrices from formula terms, with patsy's contrasts and column names."""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import patsy

from confsens.arrays import FloatArray, IntArray
from confsens.errors import DataError, FormulaError, LimitError
from confsens.formula.design import MAX_COLUMNS, MAX_ENTRIES, Design
from confsens.formula.expressions import Expression
from confsens.formula.factors import CategoricalFactor, check_row_wise, evaluate_factor
from confsens.formula.history import HistoryView
from confsens.formula.parsing import Formula, Term, format_term
from confsens.frame.columns import factorize_column

MAX_MAGNITUDE = 1e100
MAX_SPARSE_LEVELS = 1_000
# From this many levels, group intercepts are cheaper than dummies.
_MIN_GROUP_LEVELS = 17

type FactorValues = Mapping[Expression, FloatArray | CategoricalFactor]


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
        view = replace(view, transform_state=dict(self.transform_state))
        values = {f: self.evaluate_known_factor(f, view) for f in self.formula.factors}
        dense = _build_dense_columns(self, values, len(view))
        if not self.group_term:
            return Design(dense)
        return Design(dense, self.encode_groups(values), len(self.group_keys) + 1)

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
    ) -> FloatArray | CategoricalFactor:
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
        codes, keys = pd.factorize(_compute_group_keys(group_term, values), sort=True)
        _check_levels(format_term(group_term), len(keys), len(view))
    names, column_terms, blocks = _build_patsy_encoding(terms, values, intercept)
    if check_width is not None:
        check_width(len(names))
    levels = {
        f: v.levels for f, v in values.items() if isinstance(v, CategoricalFactor)
    }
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
    # One extra group is reserved for level combinations that only new data have.
    return Design(
        _build_dense_columns(encoding, values, len(view)), codes, len(keys) + 1
    ), encoding


def _convert_booleans(
    values: FloatArray | CategoricalFactor, fitted_levels: list[Any] | None
) -> FloatArray | CategoricalFactor:
    """Convert booleans to 0/1 for a numeric factor, and numbers for a boolean one."""
    if isinstance(values, CategoricalFactor):
        if fitted_levels is None and _are_booleans(values.levels):
            return np.array(values.levels, dtype=float)[None, values.codes]
    elif len(values) == 1 and fitted_levels and _are_booleans(fitted_levels):
        return CategoricalFactor(*factorize_column(values[0]))
    return values


def _are_booleans(levels: list[Any]) -> bool:
    return all(map(pd.api.types.is_bool, levels))


def _count_columns(values: FloatArray | CategoricalFactor) -> int:
    return len(values.levels) if isinstance(values, CategoricalFactor) else len(values)


def _select_group_term(formula: Formula, values: FactorValues) -> Term:
    sizes = {
        term: math.prod(_count_columns(values[factor]) for factor in term)
        for term in formula.terms
        if all(isinstance(values[factor], CategoricalFactor) for factor in term)
    }
    largest = max(sizes, key=lambda term: (sizes[term], len(term)), default=())
    return largest if _MIN_GROUP_LEVELS <= sizes.get(largest, 0) < 2**62 else ()


def _compute_group_keys(term: Term, values: FactorValues) -> IntArray:
    factors = [
        v for factor in term if isinstance(v := values[factor], CategoricalFactor)
    ]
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
    widths = {
        term: math.prod(_count_columns(values[f]) for f in term) for term in terms
    }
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
    sample: Any
    origin = None

    def name(self) -> str:
        # patsy reserves the name of the constant column.
        return "Q('Intercept')" if self.factor.text == "Intercept" else self.factor.text

    def memorize_passes_needed(self, state: Any, environment: Any) -> int:
        return 0

    def eval(self, state: Any, data: Any) -> Any:
        return self.sample


def _build_patsy_encoding(
    terms: list[Term], values: FactorValues, intercept: bool
) -> tuple[Any, ...]:
    stubs = {
        factor: _StubFactor(
            factor,
            patsy.builtins.C(
                np.array(value.levels[:1], dtype=object), value.contrast, value.levels
            )
            if isinstance(value, CategoricalFactor)
            else np.zeros((1, len(value))),
        )
        for factor, value in values.items()
    }
    patsy_terms = {patsy.Term([stubs[f] for f in term]): term for term in terms}
    try:
        (info,) = patsy.design_matrix_builders(
            [[patsy.INTERCEPT] * intercept + list(patsy_terms)],
            lambda: iter([{}]),
            patsy.EvalEnvironment([]),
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

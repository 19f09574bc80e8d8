"""Designs split by covariate, for benchmarks and for balance."""

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from confsens.arrays import (
    ALL_ROWS,
    BoolArray,
    FloatArray,
    IntArray,
    RowIndex,
    make_chunks,
)
from confsens.data.context import FormulaContext
from confsens.data.preprocessing import group_propensity_specs
from confsens.errors import FormulaError
from confsens.formula.history import ColumnReference, HistoryView
from confsens.formula.matrices import (
    MISSING_LEVEL,
    CategoricalFactor,
    DesignEncoding,
    FactorValue,
    FactorValues,
    combine_codes,
    evaluate_factor,
    list_column_factors,
    select_categoricals,
)
from confsens.formula.parsing import Expression, Term, list_references
from confsens.validation import format_items, suggest_name


@dataclass(frozen=True, eq=False)
class DesignSplit:
    """Each column that involves a covariate, as `covariate_part * other_part`.

    If the covariate is in the group term, `group_parts` holds the codes of both parts.
    """

    columns: BoolArray
    covariate_part: FloatArray
    other_part: FloatArray
    group_parts: tuple[IntArray, IntArray] | None

    def take_rows(self, rows: RowIndex) -> DesignSplit:
        parts = (self.covariate_part[:, rows], self.other_part[:, rows])
        groups = self.group_parts and (
            self.group_parts[0][rows],
            self.group_parts[1][rows],
        )
        return DesignSplit(self.columns, *parts, groups)


def find_factors(
    context: FormulaContext,
    names: Sequence[Any],
    factors: Sequence[Expression],
    location: str,
) -> set[Expression]:
    """Return the factors that read `names`. Raise if one also reads other columns."""
    available = set().union(*map(_get_references, factors))
    requested: set[ColumnReference] = set()
    for name in names:
        references = _resolve_name(context, name, available)
        if not references <= available:
            used = sorted(map(_format_reference, available))
            raise FormulaError(
                f"{name!r} is not in the formula {location}, which reads "
                f"{format_items(used, 20) or 'nothing'}. Choose among those, or pass "
                "formula= with it added."
            )
        requested |= references
    selected = {factor for factor in factors if _get_references(factor) & requested}
    for factor in factors:
        others = sorted(map(_format_reference, _get_references(factor) - requested))
        if factor in selected and others:
            raise FormulaError(
                f"{factor.text!r} mixes {format_items(names)} with "
                f"{format_items(others)}, so they cannot be varied separately. Group "
                f"them, as in [[{format_items([*names, *others])}]], or write a "
                "product as x:z."
            )
    return selected


def split_design(
    encoding: DesignEncoding, view: HistoryView, selected: Set[Expression]
) -> DesignSplit:
    """Factorise the columns and groups that involve the `selected` factors."""
    values, n_rows = encoding.evaluate_factors(view), len(view)
    columns = np.array([not selected.isdisjoint(t) for t in encoding.terms], dtype=bool)
    parts = np.ones((2, columns.sum(), n_rows))  # the covariate's, then the others'
    products = itertools.compress(list_column_factors(encoding, values), columns)
    for index, product in enumerate(products):
        for factor, vector in product:
            parts[0 if factor in selected else 1, index] *= vector
    if selected.isdisjoint(encoding.group_term):
        return DesignSplit(columns, parts[0], parts[1], None)
    factors = select_categoricals(values, encoding.group_term)
    covariate_codes = [v.codes for f, v in factors.items() if f in selected]
    other_codes = [v.codes for f, v in factors.items() if f not in selected]
    group_parts = (
        encode_distinct_rows(covariate_codes, n_rows),
        encode_distinct_rows(other_codes, n_rows),
    )
    return DesignSplit(columns, parts[0], parts[1], group_parts)


def encode_distinct_rows(columns: Sequence[np.ndarray], n_rows: int) -> IntArray:
    """Return an integer code for each distinct row of `columns`, in sorted order."""
    if not columns:
        return np.zeros(n_rows, dtype=np.intp)
    frame = pd.DataFrame(dict(enumerate(columns)))
    return frame.groupby(list(frame.columns)).ngroup().to_numpy()


def _get_references(factor: Expression) -> set[ColumnReference]:
    """Return the references of `factor`, ignoring the `initial=` of lags."""
    return {
        ColumnReference(reference.column, reference.plain_path)
        for reference in factor.references
        if all(kind != "initial" for kind, _ in reference.path)
    }


def _resolve_name(
    context: FormulaContext, name: Any, available: Set[ColumnReference]
) -> set[ColumnReference]:
    """Resolve a column name to its current value if used, else to its history terms."""
    columns = context.history.frame.columns
    if isinstance(name, Hashable) and name in list(columns):
        current = ColumnReference(name, ())
        used = {reference for reference in available if reference.column == name}
        return used if used and current not in used else {current}
    if not isinstance(name, str) or "(" not in name:
        raise FormulaError(
            f"There is no column {name!r}. {suggest_name(name, columns)}"
        )
    factors = context.parse_right_sides("covariates", name)[0].factors
    return set().union(*map(_get_references, factors))


def _format_reference(reference: ColumnReference) -> str:
    text = str(reference.column)
    for kind, k in reversed(reference.path):
        text = f"lag({text}, {k})" if kind == "lag" and k > 1 else f"{kind}({text})"
    return text


@dataclass(frozen=True, eq=False)
class TermColumns:
    """The columns `values * (codes == level)`, one for each name, without dummies.

    A numeric column has no `codes`, and its `values` are centred at `offset`. The
    indicators of a categorical term have no `values`. Rows that `is_missing` marks
    have arbitrary entries.
    """

    names: list[str]
    values: FloatArray | None
    codes: IntArray | None
    offset: float
    is_binary: bool
    is_missing: BoolArray | None = None

    def select_rows(self, rows: IntArray) -> TermColumns:
        values, codes, is_missing = (
            None if array is None else array[rows]
            for array in (self.values, self.codes, self.is_missing)
        )
        return replace(self, values=values, codes=codes, is_missing=is_missing)

    def sum_columns(self, weights: FloatArray) -> FloatArray:
        """Return the (batch, columns) sums for (batch, rows) `weights`."""
        return self._sum_values(weights, self.values)

    def sum_powers(self, weights: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return `sum_columns`, and the same sums of the squared columns."""
        if self.values is None:
            sums = self.sum_columns(weights)
            return sums, sums
        if self.codes is not None:
            return self.sum_columns(weights), self._sum_values(weights, self.values**2)
        sums = np.zeros((2, len(weights)))
        for rows in make_chunks(len(self.values)):  # reads `weights` from memory once
            values = self.values[rows]
            sums += np.array([values, values * values]) @ weights[:, rows].T
        return sums[0, :, None], sums[1, :, None]

    def _sum_values(self, weights: FloatArray, values: FloatArray | None) -> FloatArray:
        if self.codes is None:
            assert values is not None
            return (weights @ values)[:, None]
        weighted = weights if values is None else weights * values
        return np.array([np.bincount(self.codes, w, len(self.names)) for w in weighted])


class BalanceTerms:
    """Evaluates the terms of `covariates`, or by default those of the model."""

    def __init__(self, context: FormulaContext, covariates: Any = None) -> None:
        self._context = context
        self._formulas = None
        if covariates is not None:
            formulas = context.parse_right_sides("covariates", covariates)
            self._formulas = [formula.allow_missing() for formula in formulas]
        self._pooled_state = _fit_pooled_transforms(context)

    def iterate_columns(self, step: int) -> Iterator[TermColumns]:
        """Yield the columns of each distinct term, on the decisions of `step`."""
        view = self._context.history.build_view([step])
        view = replace(view, transform_state=dict(self._pooled_state), keeps_nan=True)
        terms: dict[frozenset[str], Term] = {}
        for term in self._list_terms(step):
            terms.setdefault(frozenset(factor.text for factor in term), term)
        indicators: dict[str, BoolArray] = {}
        for term in terms.values():
            evaluated = {factor: evaluate_factor(factor, view) for factor in term}
            masks = {
                factor.text: mask
                for factor, values in evaluated.items()
                if factor.allows_missing and (mask := _find_missing_rows(values)).any()
            }
            is_missing = np.any(list(masks.values()), axis=0) if masks else None
            if is_missing is None or not is_missing.all():
                yield from _iterate_term_columns(evaluated, is_missing)
            indicators |= masks
        for text, mask in indicators.items():
            yield TermColumns([f"{text}[{MISSING_LEVEL}]"], 1.0 * mask, None, 0.0, True)

    def _list_terms(self, step: int) -> list[Term]:
        context = self._context
        if self._formulas is not None:
            return list(context.resolve_formula(self._formulas[step], [step]).terms)
        # The covariate in an interaction with the action is still a covariate.
        action = (context.specs[step].action, step)
        terms = (
            tuple(f for f in term if action not in list_references(f, step))
            for formula in context.list_formulas(step)
            for term in formula.terms
        )
        return [term for term in terms if term]


def _fit_pooled_transforms(context: FormulaContext) -> dict[Any, Any]:
    """Fit transforms such as `bs(time)` on all the steps of a pooled model."""
    state: dict[Any, Any] = {}
    propensities = [spec.propensity for spec in context.specs]
    for models in (propensities, [spec.censoring for spec in context.specs]):
        for model, steps in group_propensity_specs(models):
            if len(steps) > 1 and model.formula is not None:
                view = replace(context.history.build_view(steps), transform_state=state)
                for factor in model.formula.factors:
                    if factor.column is None:
                        evaluate_factor(factor, view)
    return state


def _find_missing_rows(values: FactorValue) -> BoolArray:
    if isinstance(values, CategoricalFactor):
        return values.recode([MISSING_LEVEL]).codes == 0
    return np.isnan(values).any(axis=0)


def _iterate_term_columns(
    evaluated: FactorValues,
    is_missing: BoolArray | None,
) -> Iterator[TermColumns]:
    """Yield the columns of the product of the `evaluated` factors."""
    available = ALL_ROWS if is_missing is None else np.flatnonzero(~is_missing)
    categoricals = select_categoricals(evaluated, evaluated)
    codes, level_names = _combine_levels(categoricals, available)
    numeric = {f: v for f, v in evaluated.items() if isinstance(v, np.ndarray)}
    choices = [
        [(f"{f.text}[{i}]" if len(rows) > 1 else f.text, x) for i, x in enumerate(rows)]
        for f, rows in numeric.items()
    ]
    for parts in itertools.product(*choices):
        numeric_names = dict(zip(numeric, (name for name, _ in parts), strict=True))
        names = [
            ":".join((numeric_names | levels)[factor] for factor in evaluated)
            for levels in level_names
        ]
        if not parts:
            yield TermColumns(names, None, codes, 0.0, True, is_missing)
            continue
        values = math.prod((row for _, row in parts[1:]), start=parts[0][1])
        known = values[available]
        low, high = known.min(), known.max()
        if codes is not None:
            low = 0  # the value outside each level
        is_binary = bool(((known == low) | (known == high)).all())
        # Centring avoids cancellation in the variance, and is exact for a constant.
        offset = float(np.clip(known.mean(), low, high)) if codes is None else 0.0
        yield TermColumns(names, values - offset, codes, offset, is_binary, is_missing)


def _combine_levels(
    factors: dict[Expression, CategoricalFactor], rows: RowIndex
) -> tuple[IntArray | None, list[dict[Expression, str]]]:
    """Return a code for each combination of levels in `rows`, with their names."""
    if not factors:
        return None, [{}]
    shape = [len(each.levels) for each in factors.values()]
    keys = combine_codes(factors.values())
    codes = np.zeros(len(keys), dtype=np.intp)
    codes[rows], distinct_keys = pd.factorize(keys[rows], sort=True)
    return codes, [
        {
            factor: f"{factor.text}[{each.levels[index]}]"
            for (factor, each), index in zip(factors.items(), indices, strict=True)
        }
        for indices in zip(*np.unravel_index(distinct_keys, shape), strict=True)
    ]

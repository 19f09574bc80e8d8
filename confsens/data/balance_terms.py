"""The covariate terms whose balance is measured, with a column for every level."""

import itertools
import math
from collections.abc import Iterator, Mapping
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
from confsens.data.preprocessing import FormulaContext
from confsens.formula.expressions import Expression
from confsens.formula.factors import MISSING_LEVEL, CategoricalFactor, evaluate_factor
from confsens.formula.parsing import Formula, Term, list_references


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
        powers = np.zeros((2, len(weights), 1))
        for rows in make_chunks(len(self.values)):  # reads `weights` from memory once
            values = self.values[rows]
            powers[0, :, 0] += weights[:, rows] @ values
            powers[1, :, 0] += weights[:, rows] @ (values * values)
        return powers[0], powers[1]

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
        self._formulas = (
            None
            if covariates is None
            else [
                formula.allow_missing()
                for formula in context.parse_right_sides("covariates", covariates)
            ]
        )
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
        context, spec = self._context, self._context.specs[step]
        if self._formulas is not None:
            return list(context.restrict_formula(self._formulas[step], step).terms)
        future_columns = context.leakage_checker.future_columns[step].keys()
        terms = (
            # The covariate in an interaction with the action is still a covariate.
            tuple(
                f for f in term if (spec.action, step) not in list_references(f, step)
            )
            for formula in spec.formulas
            for term in formula.restrict_to_step(step, future_columns).terms
        )
        return [term for term in terms if term]


def _fit_pooled_transforms(context: FormulaContext) -> dict[Any, Any]:
    """Fit transforms such as `bs(time)` on all the steps of a pooled model."""
    steps_by_formula: dict[Formula, list[int]] = {}
    for step, spec in enumerate(context.specs):
        for model in (spec.propensity, spec.censoring):
            if model is not None and model.is_pooled and model.formula is not None:
                steps_by_formula.setdefault(model.formula, []).append(step)
    state: dict[Any, Any] = {}
    for formula, steps in steps_by_formula.items():
        if len(steps) > 1:
            view = replace(context.history.build_view(steps), transform_state=state)
            for factor in formula.factors:
                if factor.column is None:
                    evaluate_factor(factor, view)
    return state


def _find_missing_rows(values: FloatArray | CategoricalFactor) -> BoolArray:
    if isinstance(values, CategoricalFactor):
        return values.recode([MISSING_LEVEL]).codes == 0
    return np.isnan(values).any(axis=0)


def _iterate_term_columns(
    evaluated: Mapping[Expression, FloatArray | CategoricalFactor],
    is_missing: BoolArray | None,
) -> Iterator[TermColumns]:
    """Yield the columns of the product of the `evaluated` factors."""
    available = ALL_ROWS if is_missing is None else np.flatnonzero(~is_missing)
    codes, level_names = _combine_levels(
        {f: v for f, v in evaluated.items() if isinstance(v, CategoricalFactor)},
        available,
    )
    numeric = {f: v for f, v in evaluated.items() if isinstance(v, np.ndarray)}
    choices = [
        [(f"{f.text}[{i}]" if len(rows) > 1 else f.text, x) for i, x in enumerate(rows)]
        for f, rows in numeric.items()
    ]
    for parts in itertools.product(*choices):
        own_names = dict(zip(numeric, (name for name, _ in parts), strict=True))
        names = [
            ":".join((own_names | levels)[factor] for factor in evaluated)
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
    keys = np.ravel_multi_index([each.codes for each in factors.values()], shape)
    codes = np.zeros(len(keys), dtype=np.intp)
    codes[rows], distinct_keys = pd.factorize(keys[rows], sort=True)
    return codes, [
        {
            factor: f"{factor.text}[{each.levels[index]}]"
            for (factor, each), index in zip(factors.items(), indices, strict=True)
        }
        for indices in zip(*np.unravel_index(distinct_keys, shape), strict=True)
    ]

"""Factorisation of a design into one covariate's part and the remainder."""

import itertools
import math
from collections.abc import Hashable, Sequence, Set
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from confsens.arrays import BoolArray, FloatArray, IntArray
from confsens.data.preprocessing import FormulaContext
from confsens.errors import FormulaError
from confsens.formula.expressions import ColumnReference, Expression
from confsens.formula.factors import CategoricalFactor, evaluate_factor
from confsens.formula.history import HistoryView
from confsens.formula.matrices import DesignEncoding, list_column_factors
from confsens.spec.validation import format_items, suggest_name


@dataclass(frozen=True, eq=False)
class DesignSplit:
    """Each column that involves a covariate, as the product `own * other`.

    If the covariate is in the group term, `group_parts` holds the codes of both parts.
    """

    columns: BoolArray
    covariate_part: FloatArray
    other_part: FloatArray
    group_parts: tuple[IntArray, IntArray] | None


def find_factors(
    context: FormulaContext,
    names: Sequence[Any],
    factors: Sequence[Expression],
    location: str,
) -> set[Expression]:
    """Return the factors that read `names`. Raise if one also reads other columns."""
    available = {
        reference for factor in factors for reference in _get_references(factor)
    }
    requested: set[ColumnReference] = set()
    for name in names:
        references = _resolve_name(context, name, available)
        if not references <= available:
            used = sorted(map(_format_reference, available))
            raise FormulaError(
                f"{name!r} is not in the propensity formula {location}, which reads "
                f"{format_items(used, 20) or 'nothing'}. Choose among those, or pass "
                "formula= with it added."
            )
        requested |= references
    selected = {factor for factor in factors if _get_references(factor) & requested}
    for factor in factors:
        if factor in selected and (
            others := sorted(
                map(_format_reference, _get_references(factor) - requested)
            )
        ):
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
    view, n_rows = replace(view, transform_state=encoding.transform_state), len(view)
    values = {
        factor: evaluate_factor(factor, view) for factor in encoding.formula.factors
    }
    columns = np.array(
        [not selected.isdisjoint(term) for term in encoding.terms], dtype=bool
    )
    parts = list(itertools.compress(list_column_factors(encoding, values), columns))
    own_part, other_part = (
        np.array(
            [
                math.prod(
                    (r for f, r in part if (f in selected) == is_own),
                    start=np.ones(n_rows),
                )
                for part in parts
            ]
        ).reshape(-1, n_rows)
        for is_own in (True, False)
    )
    if selected.isdisjoint(encoding.group_term):
        return DesignSplit(columns, own_part, other_part, None)
    group_factors = {
        f: v
        for f in encoding.group_term
        if isinstance(v := values[f], CategoricalFactor)
    }
    own_groups, other_groups = (
        encode_distinct_rows(
            [v.codes for f, v in group_factors.items() if (f in selected) == is_own],
            n_rows,
        )
        for is_own in (True, False)
    )
    return DesignSplit(columns, own_part, other_part, (own_groups, other_groups))


def encode_distinct_rows(columns: Sequence[np.ndarray], n_rows: int) -> IntArray:
    """Return an integer code for each distinct row of `columns`, in sorted order."""
    if not columns:
        return np.zeros(n_rows, dtype=np.intp)
    frame = pd.DataFrame(dict(enumerate(columns)))
    return frame.groupby(list(frame.columns)).ngroup().to_numpy()


def _get_references(factor: Expression) -> set[ColumnReference]:
    """Return the references of `factor`, ignoring the `initial=` of lags."""
    return {
        ColumnReference(
            reference.column,
            tuple((kind.removeprefix("strict "), k) for kind, k in reference.path),
        )
        for reference in factor.references
        if all(kind != "initial" for kind, _ in reference.path)
    }


def _resolve_name(
    context: FormulaContext, name: Any, available: Set[ColumnReference]
) -> set[ColumnReference]:
    """Resolve a column name to its current value if used, else to its history terms."""
    columns = context.history.frame.columns
    if isinstance(name, Hashable) and name in list(columns):
        column_references = {
            reference for reference in available if reference.column == name
        }
        return (
            column_references
            if column_references and ColumnReference(name, ()) not in available
            else {ColumnReference(name, ())}
        )
    if not isinstance(name, str) or "(" not in name:
        raise FormulaError(
            f"There is no column {name!r}. {suggest_name(name, columns)}"
        )
    factors = context.parse_right_sides("covariates", name)[0].factors
    return {reference for factor in factors for reference in _get_references(factor)}


def _format_reference(reference: ColumnReference) -> str:
    text = str(reference.column)
    for kind, k in reversed(reference.path):
        text = f"lag({text}, {k})" if kind == "lag" and k > 1 else f"{kind}({text})"
    return text

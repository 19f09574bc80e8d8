"""The design of the effect modifiers (`by`), on the fitted data or new data."""

from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd

from confsens.arrays import BoolArray, FloatArray
from confsens.data.features import build_decision_view
from confsens.data.preprocessing import FormulaContext
from confsens.errors import FormulaError
from confsens.formula.factors import evaluate_factor
from confsens.formula.history import HistoryView
from confsens.formula.matrices import DesignEncoding, build_design
from confsens.formula.whitening import find_independent_columns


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
    view = HistoryView(history, ((0, history.timeline.rows[0]),))
    design, encoding = build_design(
        formula, view, use_groups=False, intercept=formula.has_intercept
    )
    encoding.check_row_wise_factors(view, formula.factors)
    columns = _add_intercept(design.dense, encoding)
    if not len(columns):
        raise FormulaError(f"by={by!r} has no terms. Give one, such as '~ age'.")
    weighted = columns * np.sqrt(weights / weights.sum())
    r_factor = np.linalg.qr(weighted.T, mode="r")
    norms = np.linalg.norm(r_factor, axis=0)
    is_kept = find_independent_columns(r_factor / np.where(norms > 0, norms, 1))
    for name in compress(_list_names(encoding), ~is_kept):
        if not any(x in name for x in _list_redundant_columns(encoding, view)):
            raise FormulaError(
                f"In by={by!r}, {name!r} is constant or collinear with earlier terms "
                "in the target population, so its coefficient is not identified. "
                "Remove it, or merge rare levels."
            )
    data = pd.DataFrame(
        {
            name: history.get_column(name).take(view.rows)
            for name, _ in formula.list_references(0)
        }
    )
    r_inverse = np.linalg.inv(np.linalg.qr(r_factor[:, is_kept], mode="r"))
    modifiers = EffectModifiers(encoding, data, is_kept)
    return modifiers, r_inverse.T @ columns[is_kept], r_inverse


def _list_redundant_columns(encoding: DesignEncoding, view: HistoryView) -> list[str]:
    """Name the last column of each basis whose columns sum to 1, as `cr`'s do."""
    view = replace(view, transform_state=encoding.transform_state)
    return [
        f"{factor.text}[{len(values) - 1}]"
        for factor in encoding.formula.factors
        if isinstance(values := evaluate_factor(factor, view), np.ndarray)
        and np.allclose(values.sum(axis=0), 1)
    ]


def _list_names(encoding: DesignEncoding) -> list[str]:
    return ["Intercept"] * encoding.formula.has_intercept + list(encoding.names)


def _add_intercept(dense: FloatArray, encoding: DesignEncoding) -> FloatArray:
    return np.vstack(
        [np.ones((int(encoding.formula.has_intercept), dense.shape[1])), dense]
    )

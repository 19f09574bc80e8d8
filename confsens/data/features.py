"""The features of a learned rule at one step, on the training data or new data."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from keyword import iskeyword
from typing import Any

import numpy as np
import pandas as pd

from confsens.arrays import BoolArray, FloatArray
from confsens.data.preprocessing import FormulaContext
from confsens.data.time_grid import TimeGrid, fit_time_grid
from confsens.errors import DataError
from confsens.formula.expressions import Expression, parse_expression
from confsens.formula.factors import CategoricalFactor, evaluate_factor
from confsens.formula.history import History, HistoryView
from confsens.formula.matrices import DesignEncoding, build_design
from confsens.formula.parsing import Formula
from confsens.frame.columns import has_mixed_labels, is_missing, is_temporal
from confsens.frame.timeline import Timeline, build_long_timeline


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
    view, restricted = (
        context.history.build_view(steps),
        context.restrict_formula(formula, steps[0]),
    )
    if len(steps) > 1:
        references = formula.list_references(steps[0])
        context.leakage_checker.check_references(
            repr(formula.text), references, steps[0]
        )
        restricted = formula
    features, values = _encode_features(restricted, view, use_dummies, check_width)
    first_view = context.history.build_view(steps[:1])
    features.encoding.check_row_wise_factors(first_view, features.formula.factors)
    if restricted.has_history_terms:
        settings = context.settings
        time_grid = fit_time_grid(
            context.history, settings.time, settings.calendar_time
        )
        features = replace(features, time_grid=time_grid)
    return features, values


def read_covariates(context: FormulaContext, step: int) -> tuple[Features, FloatArray]:
    """Return the untransformed pre-decision covariates of the models at `step`."""
    future_columns = context.leakage_checker.get_future_columns(step)
    terms: dict[str, Expression] = {}
    for formula in context.specs[step].formulas:
        for factor in formula.restrict_to_step(
            step, context.leakage_checker.future_columns[step].keys()
        ).factors:
            for raw in _iter_raw_columns(factor, context.history, step):
                if not any(
                    r.column in future_columns and not r.path for r in raw.references
                ):
                    terms[raw.text] = raw
    formula = Formula("", None, tuple((term,) for term in terms.values()), True)
    return _encode_features(
        formula, context.history.build_view([step]), use_dummies=False
    )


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
    return History(frame, Timeline((np.arange(len(frame)),) * (step + 1))).build_view(
        [step]
    )


def _encode_features(
    formula: Formula,
    view: HistoryView,
    use_dummies: bool,
    check_width: Callable[[int], None] | None = None,
) -> tuple[Features, FloatArray]:
    view = replace(view, transform_state={})
    main_effects = {
        t[0]: evaluate_factor(t[0], view) for t in formula.terms if len(t) == 1
    }
    categoricals = {
        f: value
        for f, value in main_effects.items()
        if isinstance(value, CategoricalFactor)
    }
    del main_effects
    terms = [
        t
        for t in formula.terms
        if use_dummies or len(t) > 1 or t[0] not in categoricals
    ]
    design, encoding = build_design(
        replace(formula, terms=tuple(terms)),
        view,
        use_groups=False,
        check_width=check_width,
    )
    transform_state = {**view.transform_state, **encoding.transform_state}
    features = Features(
        formula,
        {factor: value.levels for factor, value in categoricals.items()},
        replace(encoding, transform_state=transform_state),
        frozenset(
            reference.column
            for factor in formula.factors
            for reference in factor.references
            if ("labels", reference.column) in transform_state
            and not view.history.has_categorical_dtype(reference.column)
        ),
    )
    return features, _stack_features(list(categoricals.values()), design.dense)


def _stack_features(categoricals: list[Any], dense: FloatArray) -> FloatArray:
    return (
        np.vstack([*(each.codes for each in categoricals), dense])
        if categoricals
        else dense
    )


def _iter_raw_columns(
    factor: Expression, history: History, step: int
) -> Iterator[Expression]:
    """Yield the columns inside a transform. C() and history terms are kept as is."""
    if factor.text.startswith("C(") or any(
        reference.path for reference in factor.references
    ):
        yield factor
        return
    rows = history.timeline.get_decision_rows(step)
    for reference in factor.references:
        name = str(reference.column)
        is_identifier = name.isidentifier() and not iskeyword(name)
        text = name if is_identifier else f"Q({reference.column!r})"
        column = history.get_column(reference.column)
        texts = [text]
        if is_temporal(history.frame[reference.column]) or has_mixed_labels(column):
            texts = [f"C({text})"]
        elif isinstance(column, np.ndarray) and is_missing(column[rows]).any():
            texts = [f"{text}.isna()", f"{text}.fillna(0)"]
        for text in texts:
            raw = parse_expression(text, history.frame, {}, history.timeline.is_long)
            yield replace(raw, allows_missing=True)

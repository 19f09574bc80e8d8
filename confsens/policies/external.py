"""Action probabilities from classifiers, arrays, lookup tables and functions.

Its features are defined by the formula and the classifier alone. `build_design` is
unsuitable, because it fits levels and transforms to the rows of each step.
"""

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import reduce
from operator import mul
from types import CodeType
from typing import Any

import numpy as np
import pandas as pd

from confsens.arrays import BoolArray, IntArray
from confsens.data.context import FormulaContext
from confsens.errors import ConfsensError, DataError, FormulaError, PolicyError
from confsens.formula.frames import (
    CategoricalValues,
    coerce_frame,
    convert_values,
    factorize_column,
    is_arrow_table,
    unwrap_values,
)
from confsens.formula.history import History, HistoryView, broadcast_to_rows
from confsens.formula.matrices import check_row_wise
from confsens.formula.parsing import (
    Expression,
    Formula,
    Term,
    format_term,
    parse_formula,
)
from confsens.formula.rewriting import (
    MISSING_VALUE_FUNCTIONS,
    Scope,
    capture_caller_scope,
    format_column_access,
)
from confsens.policies.evaluation import (
    LabelProbabilities,
    Policy,
    encode_labels,
    is_permutation,
    label_matrix,
    read_probabilities,
    restore_labels,
)
from confsens.validation import format_items, may_accept_nan, unwrap_scalar

_INTERCEPT_NAMES = ("Intercept", "const")

_PROBED_ROWS = 20  # on which a scalar result is tried again
_FILL_VALUE_COUNT = 9  # the observed values that are tried in place of a missing one
_NA_ERROR_PATTERN = re.compile(r"\bNA(Type)?\b|NaN|missing values")

type ResultFunction = Callable[[pd.DataFrame], Any]


def from_estimator(classifier: Any, formula: str) -> Policy:
    """Draw each action with the probability that a fitted classifier predicts.

    The classifier is copied, and evaluated as a fixed rule. If its training used the
    outcomes, evaluate it on other episodes.

    Parameters
    ----------
    classifier : fitted classifier
        It has `predict_proba`, and its `classes_` are action labels.
    formula : str
        Its features, such as ``"~ x + z"``, with no intercept. They are matched to
        `feature_names_in_` if it has them, and otherwise passed in the order written.
        Stateful transforms, such as `center` and `bs`, belong in a `Pipeline`.
    """
    name = type(classifier).__name__
    if not hasattr(classifier, "predict_proba") or not hasattr(classifier, "classes_"):
        raise PolicyError(
            "from_estimator() requires a fitted classifier with predict_proba and "
            f"classes_, which this {name} lacks. Call fit() first, or for hard labels "
            "pass a function, such as lambda rows: classifier.predict(rows[columns])."
        )
    if not all(map(pd.api.types.is_scalar, classifier.classes_)):
        raise PolicyError(f"This {name} has several outputs. Fit it to one action.")
    if not isinstance(formula, str):
        raise PolicyError(
            f"from_estimator() requires a formula such as '~ x + z', not {formula!r}."
        )
    return FromEstimator(deepcopy(classifier), formula, capture_caller_scope([formula]))


@dataclass(frozen=True, eq=False, repr=False)
class FromEstimator(Policy):
    classifier: Any
    formula: str
    scope: Scope

    def __repr__(self) -> str:
        return f"from_estimator({type(self.classifier).__name__})"

    def parse_features(self, history: History) -> Formula:
        is_long = history.timeline.is_long
        return parse_formula(self.formula, history.frame, self.scope, is_long, False)

    def compute_probabilities(
        self, view: HistoryView, context: FormulaContext
    ) -> LabelProbabilities:
        """Return `predict_proba` at the required decisions, and 0 elsewhere."""
        classifier, step = self.classifier, view.step
        formula = self.parse_features(view.history)
        if not len(positions := np.flatnonzero(view.is_required)):
            return {}
        references = formula.list_references(step)
        context.leakage_checker.check_references("from_estimator()", references, step)
        if may_accept_nan(classifier):
            formula = formula.allow_missing()
        features = [_evaluate_term(term, view, positions) for term in formula.terms]
        if names := _get_feature_names(classifier):
            inputs = _build_named_inputs(features, names)
        else:
            inputs = _build_positional_inputs(features, classifier)
        try:
            predicted = np.asarray(classifier.predict_proba(inputs))
        except Exception as error:
            raise PolicyError(
                f"predict_proba failed at step {step + 1} with {error!r}. Check that "
                f"{self.formula!r} gives the features that the classifier was fitted "
                "to."
            ) from error
        matrix = np.zeros((len(view), *predicted.shape[1:]), dtype=predicted.dtype)
        matrix[positions] = predicted
        labels = [unwrap_scalar(label) for label in classifier.classes_]
        return read_probabilities(
            label_matrix(pd.DataFrame(matrix), labels, "predict_proba returned")
        )


@dataclass(frozen=True, eq=False)
class _Feature:
    """One term's values, and the names that a classifier may know it by."""

    names: tuple[str, ...]  # the term's text is first
    values: pd.Series
    is_column: bool
    is_categorical: bool = False
    levels: Sequence[Any] | None = None  # if declared


def _get_feature_names(classifier: Any) -> list[str]:
    names = [str(name) for name in getattr(classifier, "feature_names_in_", ())]
    # LightGBM generates these names for an array.
    return [] if all(re.fullmatch(r"Column_\d+", name) for name in names) else names


def _evaluate_term(term: Term, view: HistoryView, positions: IntArray) -> _Feature:
    factors = [_evaluate_factor(factor, view, positions) for factor in term]
    if len(factors) == 1:
        return factors[0]
    text = format_term(term)
    if any(factor.is_categorical for factor in factors):
        raise FormulaError(
            f"from_estimator() cannot infer the coding of {text!r}, an interaction "
            "with labels. Write each column, as in I(x * (site == 'b')), or use a "
            "Pipeline."
        )
    product = reduce(mul, (factor.values.astype(float) for factor in factors))
    return _Feature((text,), product, is_column=False)


def _evaluate_factor(
    factor: Expression, view: HistoryView, positions: IntArray
) -> _Feature:
    if factor.is_stateful:
        raise FormulaError(
            f"{factor.text!r} is fitted to the data, so it may differ from the feature "
            "that the classifier was trained on. Put the transform in a Pipeline, or "
            "write its constants, as in I((x - 50) / 10)."
        )
    view, text = replace(view, transform_state={}, keeps_nan=True), factor.text
    value = factor.evaluate(view)
    declared = value if isinstance(value, CategoricalValues) else None
    has_contrast = declared is not None and declared.contrast is not None
    if np.ndim(unwrap_values(value)) != 1 or has_contrast:
        raise FormulaError(
            f"from_estimator() cannot infer the columns of {text!r}. Write a term for "
            "each column, or use a Pipeline."
        )
    series = broadcast_to_rows(unwrap_values(value), len(view))
    column = convert_values(series, text)
    values = pd.Series(column.take(positions))
    is_invalid = values.isin([np.inf, -np.inf])
    if not factor.allows_missing:
        is_invalid |= values.isna()
    if is_invalid.any():
        raise DataError(
            f"{text!r} is {values[is_invalid].iloc[0]} at "
            f"{view.describe_row(positions[is_invalid.argmax()])}. The classifier "
            "requires a finite value on every row."
        )
    if not series.isin([np.inf, -np.inf]).any():
        all_rows = replace(view, required_mask=None)
        check_row_wise(replace(factor, allows_missing=True), all_rows)
    source = factor.column
    if declared and factor.code.startswith(
        tuple(f"C({format_column_access(series.name)}{end}" for end in ",)")
    ):
        source = series.name  # C(site) is also known as site
    levels = None if declared is None else declared.levels
    if source in view.history.frame and view.history.has_categorical_dtype(source):
        levels = values.cat.categories if levels is None else levels
    elif isinstance(column, pd.Categorical):
        values = values.astype(object).infer_objects()
    return _Feature(
        (text,) if source is None else (text, str(source)),
        values,
        is_column=factor.column is not None,
        is_categorical=bool(declared) or isinstance(column, pd.Categorical),
        levels=None if levels is None else list(levels),
    )


def _build_named_inputs(features: list[_Feature], names: list[str]) -> pd.DataFrame:
    """Return a column for each of `names`, the classifier's `feature_names_in_`."""
    columns: dict[str, Any] = {}
    unmatched = []
    term_names = {name for feature in features for name in feature.names}
    for index, feature in enumerate(features):
        # A term such as site_size is not a dummy of site.
        candidates = [n for n in names if n in feature.names or n not in term_names]
        if matched := _match_columns(feature, candidates):
            columns |= matched
        else:
            unmatched.append(index)
    # An expression has no column name, so it is matched by position if the rest agree.
    if len(features) == len(names) and all(
        not feature.is_column if index in unmatched else names[index] in feature.names
        for index, feature in enumerate(features)
    ):
        columns |= {names[index]: features[index].values for index in unmatched}
        unmatched = []
    columns = dict.fromkeys(set(_INTERCEPT_NAMES) & set(names), 1.0) | columns
    if unmatched or len(columns) < len(names):
        raise PolicyError(
            f"The classifier was fitted to the features {format_items(names)}, but the "
            f"formula has {format_items(f.names[0] for f in features)}. Write a term "
            "for each feature; I(column) matches a feature of another name by position."
        )
    return pd.DataFrame(columns)[names]


def _match_columns(feature: _Feature, names: list[str]) -> dict[str, Any]:
    """Return the feature's column, or its dummies as patsy or pandas name them."""
    for name in (*feature.names, f"{feature.names[0]}[T.True]"):
        if name in names:
            return {name: feature.values}
    if not feature.is_categorical:
        return {}
    prefix = "|".join(map(re.escape, feature.names))
    pattern = re.compile(rf"(?:{prefix})(?:\[(?:T\.)?(.*)\]|_(.*))")
    level_texts = {
        name: match[1] or match[2]
        for name in names
        if (match := pattern.fullmatch(name))
    }
    codes, levels = _factorize_feature(feature)
    level_codes = {str(level): code for code, level in enumerate(levels)}
    unknown = [text for text in level_codes if text not in level_texts.values()]
    if level_texts and len(unknown) > 1:  # one level is the reference
        raise PolicyError(
            f"{feature.names[0]!r} has the levels {format_items(unknown)}, which the "
            "classifier has no feature for. Only one can be the reference level: merge "
            "the others with known levels."
        )
    return {
        name: (codes == level_codes.get(text, -1)).astype(float)
        for name, text in level_texts.items()
    }


def _build_positional_inputs(features: list[_Feature], classifier: Any) -> np.ndarray:
    """Return the terms in order, with a dummy for each declared level but the first."""
    columns = []
    for feature in features:
        if not feature.is_categorical:
            columns.append(feature.values.to_numpy(dtype=float))
            continue
        codes, levels = _factorize_feature(feature)
        if feature.levels is None or not set(levels) <= set(feature.levels):
            raise PolicyError(
                f"{feature.names[0]!r} holds the labels {format_items(levels)}, and "
                "the classifier has no feature names that identify their dummies. "
                "Declare all its training levels, as in C(site, levels=['a', 'b']), or "
                "fit it to a DataFrame."
            )
        declared_codes = np.array(list(map(feature.levels.index, levels)))[codes]
        columns += [1.0 * (declared_codes == i) for i in range(1, len(feature.levels))]
    expected_count = getattr(classifier, "n_features_in_", len(columns))
    if len(columns) != expected_count or not columns:
        raise PolicyError(
            f"The classifier was fitted to {expected_count} features, but the formula "
            f"gives {len(columns)}. Write its features in order; no intercept is added."
        )
    return np.column_stack(columns)


def _factorize_feature(feature: _Feature) -> tuple[IntArray, list[Any]]:
    codes, levels = factorize_column(convert_values(feature.values, feature.names[0]))
    if codes.min() < 0:
        raise DataError(
            f"{feature.names[0]!r} has missing labels, which have no dummy coding. "
            "Fill them in, or encode the column in a Pipeline."
        )
    return codes, levels


@dataclass(frozen=True, eq=False, repr=False)
class Function(Policy):
    function: ResultFunction

    def __repr__(self) -> str:
        return getattr(self.function, "__name__", "function")

    def compute_probabilities(
        self, view: HistoryView, context: FormulaContext
    ) -> LabelProbabilities:
        """Call the function on the rows in the data's order, without future columns."""
        frame, name = view.history.frame, f"The policy function {self!r}"
        future_columns = context.leakage_checker.get_future_columns(view.step)
        future = [column for column in future_columns if column in frame.columns]
        order = np.argsort(view.rows)
        rows = frame.drop(columns=future).iloc[view.rows[order]]

        def call_function(rows: pd.DataFrame) -> Any:
            try:
                return self.function(rows)
            except Exception as error:
                raise PolicyError(
                    f"{name} failed at step {view.step + 1} with {error!r}. It is "
                    "given that step's rows without the future columns "
                    f"{format_items(future)}."
                ) from error

        def compute_result(rows: pd.DataFrame) -> pd.Series | pd.DataFrame:
            return _read_result(call_function, rows, context.action_labels, name)

        result, inverse_order = compute_result(rows), np.argsort(order)
        if isinstance(result, pd.Series):
            labels = convert_values(result, name).take(inverse_order)
            probabilities = encode_labels(labels, view, f"{name} returned")
        else:
            probabilities = read_probabilities(result.iloc[inverse_order])
        if found := _find_unhandled_missing(
            self.function, compute_result, rows, result, view.is_required[order]
        ):
            column, position = found
            raise PolicyError(
                f"{name} reads {column!r}, which is missing at "
                f"{view.describe_row(order[position])}. A comparison with a missing "
                "value is false, which selects an action silently. Handle it in the "
                "function with fillna() or isna(), or fill in the values."
            )
        return probabilities


def _read_result(
    function: ResultFunction,
    rows: pd.DataFrame,
    action_labels: Sequence[Any],
    name: str,
) -> pd.Series | pd.DataFrame:
    """Return `function(rows)` as labels or probabilities, in the order of `rows`."""
    result = function(rows.copy(deep=False))
    if isinstance(result, Mapping):
        return pd.DataFrame(
            {
                a: _align_result(p, rows, lambda x, a=a: function(x)[a], name)
                for a, p in result.items()
            }
        )
    if isinstance(result, pd.DataFrame):
        return _align_result(result, rows, function, name)
    if is_arrow_table(result):
        result = coerce_frame(result, "The result of a policy function", PolicyError)
        result = restore_labels(result, action_labels)
    elif _is_matrix(result):
        matrix = result if isinstance(result, list) else np.asarray(result)
        result = label_matrix(pd.DataFrame(matrix), action_labels, f"{name} returned")
    else:
        return _align_result(result, rows, function, name)
    _check_shape(result, len(rows), name)
    return result


def _is_matrix(result: Any) -> bool:
    if isinstance(result, list):
        return bool(result) and all(
            isinstance(x, list | np.ndarray) and np.ndim(x) == 1 for x in result
        )
    return len(getattr(result, "shape", ())) == 2


def _check_shape(result: Any, row_count: int, name: str) -> None:
    is_table = isinstance(result, pd.DataFrame)
    if len(result) != row_count or (len(result.shape) != 1 and not is_table):
        raise PolicyError(
            f"{name} returned shape {result.shape} for {row_count:,} rows. Return a "
            "label for each row it is given, or a matrix with a column for each "
            "action. Add precomputed values to the data as a column."
        )


def _align_result(
    result: Any, rows: pd.DataFrame, function: ResultFunction, name: str
) -> Any:
    """Return `result`, which is `function(rows)`, in the order of `rows`."""
    index = rows.index
    if not pd.api.types.is_list_like(result, allow_sets=False):
        result = [np.asarray(result, dtype=object)[()]] * len(index)
        _check_constant(result[0], rows, function, name)
    if not hasattr(result, "shape"):
        result = pd.Series(list(result)).to_numpy()
    _check_shape(result, len(index), name)
    if not isinstance(result, pd.Series | pd.DataFrame):
        return pd.Series(np.asarray(result))
    if result.index.equals(index):
        return result.reset_index(drop=True)
    has_positions = result.index.equals(pd.RangeIndex(len(index)))
    has_labels = is_permutation(result.index, index)
    if has_positions and has_labels:
        # The labels are a permutation of the positions. They differ without label 0.
        subset = rows[index != 0]
        subset_index = getattr(function(subset), "index", None)
        has_positions = pd.RangeIndex(len(subset)).equals(subset_index)
        has_labels = is_permutation(subset_index, subset.index)
    if not (has_positions or has_labels):
        raise PolicyError(
            f"{name} returned an index that cannot be matched to its rows. Return "
            "result.loc[rows.index] to align by label, or "
            "result.set_axis(rows.index) to align by position."
        )
    return (result.loc[index] if has_labels else result).reset_index(drop=True)


def _check_constant(
    value: Any, rows: pd.DataFrame, function: ResultFunction, name: str
) -> None:
    """Refuse a scalar that summarises the rows, by trying single rows."""
    if pd.isna(value):
        return
    for position in range(0, len(rows), len(rows) // _PROBED_ROWS + 1):
        if not np.array_equal(function(rows.iloc[[position]]), value):
            raise PolicyError(
                f"{name} returned a single value that depends on all the rows. Return "
                "one for each row: for example np.maximum(x, z), not np.max([x, z])."
            )


def _find_unhandled_missing(
    function: Callable[..., Any],
    compute_result: ResultFunction,
    rows: pd.DataFrame,
    result: Any,
    is_required: BoolArray,
) -> tuple[Hashable, int] | None:
    """Return a column and a row position where a missing value decides `result`.

    `NaN > 0` is False, but `pd.NA > 0` is NA. So `function` is called again on nullable
    columns, where an unhandled missing value reaches the result or raises an error.
    `compute_result` calls it and aligns its result; `result` is that on `rows`.
    """
    if _names_missing_value_function(getattr(function, "__code__", None)):
        return None
    masks = {
        index: mask
        for index, (_, values) in enumerate(rows.items())
        if (mask := values.isna().to_numpy() & is_required).any()
    }
    with np.errstate(all="ignore"):  # the fill values can overflow
        if not masks or not _propagates_na(compute_result, rows, list(masks)):
            return None
        for index, mask in masks.items():
            if _propagates_na(compute_result, rows, [index]):
                is_changed = _find_dependent_rows(compute_result, rows, result, index)
                if (is_changed & mask).any():
                    return rows.columns[index], int((is_changed & mask).argmax())
    return None


def _names_missing_value_function(code: Any) -> bool:
    return isinstance(code, CodeType) and (
        not MISSING_VALUE_FUNCTIONS.isdisjoint(code.co_names)
        or any(map(_names_missing_value_function, code.co_consts))
    )


def _propagates_na(
    compute_result: ResultFunction, rows: pd.DataFrame, column_indices: list[int]
) -> bool:
    nullable = rows.copy(deep=False)
    for index in column_indices:
        values = rows.iloc[:, index]
        if isinstance(values.dtype, pd.CategoricalDtype) and not values.cat.ordered:
            values = values.astype(object)
        is_float = values.dtype.kind == "f"  # whole numbers must not become integers
        values = values.astype("Float64") if is_float else values.convert_dtypes()
        nullable.isetitem(index, values.array)
    try:
        return bool(compute_result(nullable).isna().any(axis=None))
    except ConfsensError as error:
        return bool(_NA_ERROR_PATTERN.search(str(error.__cause__)))


def _find_dependent_rows(
    compute_result: ResultFunction, rows: pd.DataFrame, result: Any, column_index: int
) -> BoolArray:
    """Mark the rows whose result changes if the column's missing values are filled."""
    values = rows.iloc[:, column_index]
    is_changed = np.zeros(len(rows), dtype=bool)
    try:
        levels = list(pd.factorize(values, sort=True)[1])
    except TypeError:  # unhashable values
        return is_changed
    positions = np.linspace(0, len(levels) - 1, min(len(levels), _FILL_VALUE_COUNT))
    fill_values = [levels[int(position)] for position in positions]
    if values.dtype.kind == "f":  # a threshold may be outside the observed range
        fill_values += [-1e30, 1e30]
    expected = pd.DataFrame(result).astype(object).to_numpy(na_value=None)
    for value in fill_values:
        filled = rows.copy(deep=False)
        filled.isetitem(column_index, values.fillna(value).array)
        try:
            actual = pd.DataFrame(compute_result(filled)).astype(object)
        except ConfsensError:
            continue
        if actual.shape == expected.shape:
            is_changed |= (actual.to_numpy(na_value=None) != expected).any(axis=1)
    return is_changed

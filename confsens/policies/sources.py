"""Action probabilities from arrays, classifiers, lookup tables and functions.

Action probabilities from a classifier that was fitted outside the package.

Its features are defined by the formula and the classifier alone. `build_design` is
unsuitable, because it fits levels and transforms to the rows of each step.

Detection of a policy function that maps a missing input to an action silently.

`NaN > 0` is False, but `pd.NA > 0` is NA. So the function is called again on nullable
columns, where an unhandled missing value reaches the result or raises an error.
"""

import math
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import CodeType
from typing import Any

import numpy as np
import pandas as pd

from confsens.arrays import BoolArray, IntArray
from confsens.data.episodes import Probability
from confsens.data.preprocessing import MAX_ACTIONS, FormulaContext
from confsens.errors import ConfsensError, DataError, FormulaError, PolicyError
from confsens.formula.columns import (
    CategoricalValues,
    Column,
    coerce_frame,
    convert_column,
    convert_to_floats,
    convert_values,
    factorize_column,
    get_raw_column,
    is_arrow_table,
    is_missing,
    unwrap_values,
)
from confsens.formula.expressions import Expression
from confsens.formula.history import HistoryView, broadcast_to_rows
from confsens.formula.matrices import check_row_wise
from confsens.formula.parsing import Term, format_term, parse_formula
from confsens.formula.rewriting import MISSING_VALUE_FUNCTIONS, format_column_access
from confsens.policies.declarations import FromArray, FromEstimator, Function, Table
from confsens.validation import format_items, may_accept_nan, unwrap_scalar

# The rounding error of a softmax in each dtype, with a margin.
_SUM_TOLERANCES = {"float32": 1e-4, "float16": 4e-3}


def evaluate_array_policy(
    policy: FromArray, view: HistoryView, action_labels: Sequence[Any]
) -> dict[Any, Probability]:
    """Return the probabilities at the decisions of `view`."""
    values, index, name = policy.values, view.history.frame.index, "from_array()"
    if len(values) != len(index):
        raise PolicyError(
            f"{name} has {len(values):,} rows, but the model's data have "
            f"{len(index):,}. Give a row for every row of the data passed to "
            "DecisionModel, including dropped rows. To apply a policy to other data, "
            "use from_column() or from_estimator()."
        )
    if policy.has_index:
        _check_index(values.index, index)
    values = values.iloc[view.rows]
    if isinstance(values, pd.Series):
        return encode_labels(convert_values(values, name), view, f"{name} has")
    if not policy.has_action_labels:
        values = label_matrix(values, action_labels, f"{name} has")
    return read_probabilities(restore_labels(values, action_labels))


def encode_labels(
    values: Column, view: HistoryView, subject: str
) -> dict[Any, Probability]:
    """One-hot encode `values`, the actions at the decisions of `view`."""
    codes, labels = factorize_column(values)
    if len(labels) > MAX_ACTIONS:
        raise PolicyError(
            f"{subject} {len(labels):,} different actions ({format_items(labels, 3)}). "
            "For probabilities, give a matrix or a DataFrame with a column for each "
            "action."
        )
    is_missing = (codes < 0) & (view.required_mask is None or view.required_mask)
    if is_missing.any():
        raise PolicyError(
            f"{subject} no action at {view.describe_row(is_missing.argmax())}. Give "
            "one for every row."
        )
    return {label: codes == code for code, label in enumerate(labels)}


def label_matrix(
    matrix: pd.DataFrame, action_labels: Sequence[Any], subject: str
) -> pd.DataFrame:
    """Name the columns of `matrix` by `action_labels`."""
    if matrix.shape[1] != len(action_labels):
        raise PolicyError(
            f"{subject} {matrix.shape[1]:,} columns, but the model has "
            f"{len(action_labels):,} actions ({format_items(action_labels)}). Give a "
            "column for each of model.actions, or a DataFrame with actions as columns."
        )
    return matrix.set_axis(pd.Index(action_labels, dtype=object), axis=1)


def restore_labels(matrix: pd.DataFrame, action_labels: Sequence[Any]) -> pd.DataFrame:
    """Rename columns such as "1" to the action 1. Arrow's names are always text."""
    return matrix.rename(
        columns={str(x): x for x in action_labels if str(x) not in action_labels}
    )


def read_probabilities(matrix: pd.DataFrame) -> dict[Any, Probability]:
    """Return the columns as float64, without the rounding error of a narrower dtype."""
    columns: dict[Any, Probability] = {
        unwrap_scalar(label): convert_to_floats(
            convert_column(get_raw_column(matrix, label), label), label, "probability"
        )
        for label in matrix.columns
    }
    names = {str(getattr(dtype, "numpy_dtype", dtype)) for dtype in matrix.dtypes}
    if tolerance := max((_SUM_TOLERANCES.get(name, 0) for name in names), default=0):
        total = sum(columns.values())
        divisor = np.where(np.abs(total - 1) <= tolerance, total, 1)
        columns = {label: column / divisor for label, column in columns.items()}
    return columns


def is_permutation(labels: Any, index: pd.Index) -> bool:
    return (
        isinstance(labels, pd.Index)
        and len(labels) == len(index)
        and labels.is_unique
        and bool(labels.isin(index).all())
    )


def _check_index(labels: pd.Index, index: pd.Index) -> None:
    """Raise PolicyError if `labels` contradict alignment with `index` by position."""
    is_default = labels.equals(pd.RangeIndex(len(labels)))
    if not labels.equals(index) and (not is_default or is_permutation(labels, index)):
        raise PolicyError(
            "The index of the values of from_array() differs from that of the data, "
            "so the row order is ambiguous. Pass values.loc[data.index] to align by "
            "label, or values.set_axis(data.index) to align by position."
        )


_INTERCEPT_NAMES = ("Intercept", "const")


@dataclass(frozen=True, eq=False)
class _Feature:
    """One term's values, and the names that a classifier may know it by."""

    names: tuple[str, ...]  # the term's text is first
    values: pd.Series
    is_column: bool
    is_categorical: bool = False
    levels: Sequence[Any] | None = None  # if declared


def evaluate_classifier_policy(
    policy: FromEstimator, view: HistoryView, context: FormulaContext
) -> dict[Any, Probability]:
    """Return `predict_proba` at the required decisions of `view`, and 0 elsewhere."""
    classifier, history, step = policy.classifier, view.history, view.parts[0][0]
    formula = parse_formula(
        policy.formula, history.frame, policy.scope, history.timeline.is_long, False
    )
    is_required = np.broadcast_to(
        view.required_mask is None or view.required_mask, len(view)
    )
    positions = np.flatnonzero(is_required)
    if not len(positions):
        return {}
    context.leakage_checker.check_references(
        "from_estimator()", formula.list_references(step), step
    )
    if may_accept_nan(classifier):
        formula = formula.allow_missing()
    features = [_evaluate_term(term, view, positions) for term in formula.terms]
    names = _get_feature_names(classifier)
    inputs = (
        _build_named_inputs(features, names)
        if names
        else _build_positional_inputs(features, classifier)
    )
    try:
        predicted = np.asarray(classifier.predict_proba(inputs))
    except Exception as error:
        raise PolicyError(
            f"predict_proba failed at step {step + 1} with {error!r}. Check that "
            f"{policy.formula!r} gives the features that the classifier was fitted to."
        ) from error
    matrix = np.zeros((len(view), *predicted.shape[1:]), dtype=predicted.dtype)
    matrix[positions] = predicted
    labels = [unwrap_scalar(label) for label in classifier.classes_]
    return read_probabilities(
        label_matrix(pd.DataFrame(matrix), labels, "predict_proba returned")
    )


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
    product = math.prod(factor.values.astype(float) for factor in factors)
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
    if np.ndim(unwrap_values(value)) != 1 or (
        declared and declared.contrast is not None
    ):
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
        check_row_wise(
            replace(factor, allows_missing=True), replace(view, required_mask=None)
        )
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
    own_names = {name for feature in features for name in feature.names}
    for index, feature in enumerate(features):
        # A term such as site_size is not a dummy of site.
        candidates = [n for n in names if n in feature.names or n not in own_names]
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
    """Return the feature's own column, or its dummies as patsy or pandas name them."""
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


_FILL_VALUE_COUNT = 9
_NA_ERROR_PATTERN = re.compile(r"\bNA(Type)?\b|NaN|missing values")

type ResultFunction = Callable[[pd.DataFrame], Any]


def find_unhandled_missing(
    function: Callable[..., Any],
    compute_result: ResultFunction,
    rows: pd.DataFrame,
    result: Any,
    is_required: BoolArray | bool,
) -> tuple[Hashable, int] | None:
    """Return a column and a row position where a missing value decides `result`.

    `compute_result` calls `function` and aligns its result; `result` is that on `rows`.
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


_PROBED_ROWS = 20


def evaluate_table_policy(
    policy: Table, view: HistoryView
) -> tuple[dict[Any, Probability], IntArray]:
    """Return action probabilities by state, and each decision's state code (or −1)."""
    table = {
        name: convert_column(get_raw_column(policy.frame, name), name)
        for name in policy.frame
    }
    for name, values in table.items():
        if not len(values) or is_missing(values).any():
            raise PolicyError(
                f"The table's column {name!r} has missing values. Fill them in."
            )
    states, table_states = _build_index([table[name] for name in policy.on]).factorize()
    data_states = _build_index([view.get_values(name) for name in policy.on])
    state_codes = table_states.get_indexer(data_states)
    is_unmatched = (state_codes < 0) & (
        True if view.required_mask is None else view.required_mask
    )
    if is_unmatched.any():
        first = int(is_unmatched.argmax())
        raise PolicyError(
            f"The table has no row for {format_items(policy.on)} = "
            f"{unwrap_scalar(data_states[first])!r}, which occurs at "
            f"{view.describe_row(first)}. Add a row for every state in the data."
        )
    actions, labels = factorize_column(table[policy.action])
    keys = states if policy.probability is None else states * len(labels) + actions
    if (is_duplicate := pd.Index(keys).duplicated()).any():
        raise PolicyError(
            f"The table has more than one row for {format_items(policy.on)} = "
            f"{unwrap_scalar(table_states[states[is_duplicate.argmax()]])!r}. Keep one "
            "row per state, or one per state and action with probability=."
        )
    probabilities = np.zeros((len(labels), len(table_states)))
    probabilities[actions, states] = (
        1.0
        if policy.probability is None
        else convert_to_floats(
            table[policy.probability], policy.probability, "probability"
        )
    )
    return dict(zip(labels, probabilities, strict=True)), state_codes


def evaluate_function_policy(
    policy: Function,
    view: HistoryView,
    future_columns: Mapping[Hashable, str],
    action_labels: Sequence[Any] = (),
) -> dict[Any, Probability]:
    """Call the policy function on the step's rows, without `future_columns`."""
    frame = view.history.frame
    future = [name for name in future_columns if name in frame.columns]
    order = np.argsort(view.rows)
    rows = frame.drop(columns=future).iloc[view.rows[order]]
    name = f"The policy function {policy!r}"

    def call_function(rows: pd.DataFrame) -> Any:
        try:
            return policy.function(rows)
        except Exception as error:
            raise PolicyError(
                f"{name} failed at step {view.parts[0][0] + 1} with {error!r}. It is "
                f"given that step's rows without the future columns "
                f"{format_items(future)}."
            ) from error

    def compute_result(rows: pd.DataFrame) -> pd.Series | pd.DataFrame:
        return _read_result(call_function, rows, action_labels, name)

    result = compute_result(rows)
    inverse_order = np.argsort(order)
    if isinstance(result, pd.Series):
        labels = convert_values(result, name).take(inverse_order)
        probabilities = encode_labels(labels, view, f"{name} returned")
    else:
        probabilities = read_probabilities(result.iloc[inverse_order])
    is_required = view.required_mask is None or view.required_mask[order]
    if found := find_unhandled_missing(
        policy.function, compute_result, rows, result, is_required
    ):
        column, position = found
        raise PolicyError(
            f"{name} reads {column!r}, which is missing at "
            f"{view.describe_row(order[position])}. A comparison with a missing value "
            "is false, which selects an action silently. Handle it in the function "
            "with fillna() or isna(), or fill in the values."
        )
    return probabilities


def _read_result(
    function: Callable[[pd.DataFrame], Any],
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
        matrix = pd.DataFrame(
            result if isinstance(result, list) else np.asarray(result)
        )
        result = label_matrix(matrix, action_labels, f"{name} returned")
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


def _build_index(columns: list[Any]) -> pd.Index:
    arrays = []
    for values in map(np.asarray, columns):
        if values.dtype == np.float32:  # match the float64 with the same decimal form
            codes, levels = factorize_column(values)
            values = np.array([*levels, np.nan])[codes]
        arrays.append(values.astype(np.int64) if values.dtype == bool else values)
    return (
        pd.Index(arrays[0]) if len(arrays) == 1 else pd.MultiIndex.from_arrays(arrays)
    )


def _check_shape(result: Any, row_count: int, name: str) -> None:
    is_table = isinstance(result, pd.DataFrame)
    if len(result) != row_count or (len(result.shape) != 1 and not is_table):
        raise PolicyError(
            f"{name} returned shape {result.shape} for {row_count:,} rows. Return a "
            "label for each row it is given, or a matrix with a column for each "
            "action. Add precomputed values to the data as a column."
        )


def _align_result(
    result: Any, rows: pd.DataFrame, function: Callable[..., Any], name: str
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
    value: Any, rows: pd.DataFrame, function: Callable[..., Any], name: str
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

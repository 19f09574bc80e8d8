"""patsy's stateful transforms, such as `bs` and `center`, with picklable state."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import pandas as pd
from patsy.splines import BS
from patsy.state import Standardize

from confsens.errors import LimitError
from confsens.formula.design import MAX_COLUMNS, MAX_ENTRIES
from confsens.formula.operators import promote_bool_to_int, widen_float32

# For each transform, the patsy attribute that holds each parameter of a policy file.
_CUBIC_SPLINE_ATTRIBUTES = {"knots": "_all_knots", "constraints": "_constraints"}
_STATE_ATTRIBUTES = {
    "center": {"mean": "_sum"},
    "standardize": {
        "mean": "current_mean",
        "sum_of_squares": "current_M2",
        "row_count": "current_n",
    },
    "bs": {"knots": "_all_knots", "degree": "_degree"},
    "cr": _CUBIC_SPLINE_ATTRIBUTES,
    "cc": _CUBIC_SPLINE_ATTRIBUTES,
    "te": {"constraints": "_constraints"},
}


def apply_stateful_transform(
    transform: Callable[[], Any],
    states: dict[Hashable, Any],
    key: Hashable,
    /,
    *args: Any,
    **keywords: Any,
) -> Any:
    """Apply `transform`, fitting `states[key]` on first use. NaN rows stay NaN."""
    if not args and "x" in keywords:
        args = (keywords.pop("x"),)
    values, *options = map(widen_float32, args)
    values = promote_bool_to_int(values)
    is_missing = np.asarray(pd.isna(values))
    if is_missing.ndim != 1 or not is_missing.any():
        return _transform_values(transform(), states, key, values, options, keywords)
    if is_missing.all():
        return values
    known = np.asarray(
        _transform_values(
            transform(), states, key, values[~is_missing], options, keywords
        )
    )
    result = np.full((len(values), *known.shape[1:]), np.nan)
    result[~is_missing] = known
    return result


def export_parameters(name: str, state: dict[str, Any]) -> dict[str, Any]:
    """Return the parameters of the fitted transform `name` as Python numbers."""
    parameters = {key: state[x] for key, x in _STATE_ATTRIBUTES[name].items()}
    if name == "center":
        parameters["mean"] = state["_sum"] / state["_count"]
    return {
        key: x if x is None else np.asarray(x, float if np.ndim(x) else int).tolist()
        for key, x in parameters.items()
    }


def import_parameters(name: str, parameters: dict[str, Any]) -> dict[str, Any]:
    """Return the state that `export_parameters` gave `parameters` for."""
    state = {
        _STATE_ATTRIBUTES[name][key]: np.array(x) if isinstance(x, list) else x
        for key, x in parameters.items()
    }
    return state | {"_count": 1} if name == "center" else state


def _transform_values(
    instance: Any,
    states: dict[Hashable, Any],
    key: Hashable,
    values: Any,
    options: list[Any],
    keywords: dict[str, Any],
) -> Any:
    is_fitted = key in states
    if not is_fitted:
        _check_width(keywords.get("df", options[0] if options else None), len(values))
        states[key] = None
        if len(pd.unique(np.ravel(values))) > 1:
            instance.memorize_chunk(values, *options, **keywords)
            instance.memorize_finish()
            # patsy's transforms cannot be pickled, but their state can.
            states[key] = vars(instance)
            if isinstance(instance, Standardize):
                # Round its long doubles, so that a stored policy has the same features.
                parameters = export_parameters("standardize", states[key])
                states[key] = import_parameters("standardize", parameters)
    if states[key] is None:  # constant input
        return np.zeros(len(values))
    vars(instance).update(states[key])
    if is_fitted and isinstance(instance, BS):  # undefined outside the boundary knots
        values = np.clip(values, *instance._all_knots[[0, -1]])
    return instance.transform(values, *options, **keywords)


def _check_width(width: Any, row_count: int) -> None:
    if pd.api.types.is_integer(width) and (
        width > MAX_COLUMNS or width * row_count > MAX_ENTRIES
    ):
        raise LimitError(
            f"df={width:,} on {row_count:,} rows exceeds the limits of "
            f"{MAX_COLUMNS:,} columns and {MAX_ENTRIES:,} entries. Lower df."
        )

"""Validation of arguments and scikit-learn estimators, and helpers for messages."""

import difflib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from confsens.errors import ConfsensError, LimitError

MAX_GAMMA = 1e6
MAX_GAMMAS = 1000


def validate_integer(name: str, value: Any, minimum: int) -> int:
    """Return `value` as an int.

    Raise ConfsensError if it is not an integer >= `minimum`.
    """
    if isinstance(value, bool) or not isinstance(value, Integral) or value < minimum:
        raise ConfsensError(
            f"{name} must be an integer of at least {minimum}, not {value!r}."
        )
    return int(value)


def validate_number(
    name: str, value: Any, minimum: float = -math.inf, maximum: float = math.inf
) -> float:
    """Return `value` as a finite float in [`minimum`, `maximum`]."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise ConfsensError(f"{name} must be a number, not {value!r}.")
    try:
        result = float(value)
    except OverflowError:
        result = math.inf
    if not math.isfinite(result):
        raise ConfsensError(f"{name} must be finite, not {result}.")
    if result < minimum:
        raise ConfsensError(f"{name} must be at least {minimum:g}, not {result:g}.")
    if result > maximum:
        raise ConfsensError(f"{name} must be at most {maximum:g}, not {result:g}.")
    return result


def validate_fraction(name: str, value: Any) -> float:
    """Return `value` as a float strictly between 0 and 1."""
    result = validate_number(name, value)
    if not 0 < result < 1:
        raise ConfsensError(f"{name} must lie between 0 and 1, not {result:g}.")
    return result


def validate_flag(name: str, value: Any) -> bool:
    """Return `value` as a bool. Strings are rejected, since "no" is truthy."""
    if not isinstance(value, bool | np.bool_):
        raise ConfsensError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def validate_choice(name: str, value: Any, allowed: Sequence[str]) -> str:
    """Return `value`. Raise ConfsensError if it is not in `allowed`."""
    if not isinstance(value, str) or value not in allowed:
        raise ConfsensError(
            f"{name} must be one of {format_items(allowed)}, not {value!r}."
        )
    return value


def validate_choices(name: str, value: Any, allowed: Sequence[str]) -> tuple[str, ...]:
    """Return one or more values from `allowed` as a tuple without duplicates."""
    choices = [
        validate_choice(name, choice, allowed) for choice in coerce_list(name, value)
    ]
    return tuple(dict.fromkeys(choices))


def validate_step(name: str, value: Any, n_steps: int) -> int:
    """Return the zero-based index of the one-based step `value`."""
    is_integer = isinstance(value, Integral) and not isinstance(value, bool)
    if not is_integer or not 1 <= int(value) <= n_steps:
        raise ConfsensError(
            f"{name} has {unwrap_scalar(value)!r}, but steps count from 1 and the data "
            f"have {format_step_count(n_steps)}. Give a step in that range."
        )
    return int(value) - 1


def validate_gamma_grid(value: Any, name: str = "gamma") -> tuple[float, ...]:
    """Return one or more values of Γ as a sorted tuple without duplicates."""
    grid = {validate_number(name, item, 1) for item in coerce_list(name, value)}
    if max(grid) > MAX_GAMMA:
        raise LimitError(
            f"{name}={max(grid):g} exceeds the limit of {MAX_GAMMA:,.0f}. Use a "
            "smaller value."
        )
    if len(grid) > MAX_GAMMAS:
        raise LimitError(
            f"{name} has {len(grid):,} values, and the limit is {MAX_GAMMAS:,}. Use a "
            "smaller grid."
        )
    return tuple(sorted(grid))


def coerce_list(name: str, value: Any) -> list[Any]:
    """Return a scalar, or the items of an iterable, as a non-empty list."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, str) or not isinstance(value, Iterable):
        return [value]
    items = list(value)
    if not items:
        raise ConfsensError(f"{name} is empty. Give at least one entry.")
    return items


def format_items(items: Iterable[Any], max_items: int = 8) -> str:
    """Join the reprs of the first `max_items` items for an error message."""
    texts = [repr(unwrap_scalar(item)) for item in items]
    return ", ".join(texts[:max_items]) + (", ..." if len(texts) > max_items else "")


def format_row_count(row_count: Any) -> str:
    return "1 such row" if row_count == 1 else f"{row_count:,} such rows"


def format_step_count(n_steps: int) -> str:
    return "1 step" if n_steps == 1 else f"{n_steps} steps"


def suggest_name(name: Any, candidates: Iterable[Any]) -> str:
    """Return a hint with the closest match to `name`, or else the `candidates`."""
    by_text = {str(item).casefold(): item for item in candidates}
    matches = difflib.get_close_matches(str(name).casefold(), by_text, n=1)
    if matches:
        return f"Did you mean {by_text[matches[0]]!r}?"
    return f"Available: {format_items(by_text.values())}."


def unwrap_scalar(value: Any) -> Any:
    """Convert a numpy scalar to the Python scalar, which has a plain repr."""
    if isinstance(value, np.float32 | np.float16):
        return float(str(value))  # 0.1, where item() gives 0.10000000149
    return value.item() if isinstance(value, np.number | np.bool_ | np.str_) else value


def iter_components(value: Any) -> Iterator[Any]:
    """Yield an estimator and every nested estimator and splitter.

    Unlike `get_params(deep=True)`, this includes the candidates of a parameter grid.
    It excludes the contents of a `FrozenEstimator`, which `clone` does not copy.
    """
    children: Any = ()
    if isinstance(value, dict):
        children = value.values()
    elif isinstance(value, list | tuple):
        children = value
    elif not isinstance(value, type):
        if hasattr(value, "get_params") or hasattr(value, "get_n_splits"):
            yield value
        if hasattr(value, "get_params") and not _is_frozen(value):
            children = value.get_params(deep=False).values()
    for child in children:
        yield from iter_components(child)


def list_frozen_components(estimator: Any) -> list[Any]:
    return list(filter(_is_frozen, iter_components(estimator)))


def selects_columns(estimator: Any) -> bool:
    """Return whether a component is a `ColumnTransformer`."""
    return any(hasattr(each, "remainder") for each in iter_components(estimator))


def may_accept_nan(estimator: Any) -> bool:
    """Return whether any component accepts NaN. A pipeline's own tag does not tell."""
    return any(
        tags.input_tags.allow_nan
        for tags in map(get_tags, iter_components(estimator))
        if tags is not None
    )


def get_tags(estimator: Any) -> Any:
    """Return scikit-learn's tags, or None for an object that does not define them."""
    import sklearn.utils

    try:
        return sklearn.utils.get_tags(estimator)
    except AttributeError:
        return None


def _is_frozen(estimator: Any) -> bool:
    from sklearn.frozen import FrozenEstimator

    return isinstance(estimator, FrozenEstimator)


@dataclass(frozen=True)
class Scale:
    """`effect` completes "a hidden factor … by 2 times", given the decisions."""

    name: str
    parameter: str
    symbol: str
    effect: str


ROSENBAUM = Scale("rosenbaum", "Gamma", "Γ", "changes the odds of {}")
MARGINAL = Scale(
    "marginal", "Lambda", "Λ", "moves the odds of {} from what the records predict"
)

"""Inspection of a scikit-learn estimator and the objects nested in it."""

from collections.abc import Iterator
from typing import Any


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

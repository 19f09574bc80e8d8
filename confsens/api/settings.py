"""The declared settings of an analysis, as values that can be compared and pickled.

They leave out whatever depends on the data, and the seeds.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np
import pandas as pd

from confsens.api.plan import Plan
from confsens.data.declaration import FittedModel, LoggedModel, PropensitySpec, StepSpec
from confsens.formula.expressions import Expression
from confsens.formula.parsing import Formula
from confsens.learning.policy import LearnedRules
from confsens.policies.evaluation import Policy
from confsens.sensitivity.model import Bound


@runtime_checkable
class _Estimator(Protocol):
    """A scikit-learn estimator."""

    def get_params(self, deep: bool) -> dict[str, object]: ...


@dataclass(frozen=True)
class _Declaration:
    """An object compared by its type and `attributes`, and printed as `text`."""

    type_name: str
    attributes: dict[str, Any]
    text: str = field(compare=False)

    def __repr__(self) -> str:
        return self.text


def list_settings(plan: Plan) -> dict[str, Any]:
    """Return the arguments of `plan` and of its model, by name."""
    model, methods = plan.model, plan.methods
    context, fits = model.context, model.fits
    settings = _freeze_fields(context.settings)
    for name in (each.name for each in fields(StepSpec)):
        by_step = [freeze_value(getattr(spec, name)) for spec in context.specs]
        # The length of the longest episode depends on the data.
        while len(by_step) > 1 and by_step[-1] == by_step[-2]:
            by_step.pop()
        settings[f"the model's {name}"] = by_step if len(by_step) > 1 else by_step[0]
    return settings | {
        "higher_is_better": model.higher_is_better,
        "min_propensity": fits.min_propensity,
        "max_weight": fits.max_weight,
        "on_no_overlap": model.on_no_overlap,
        "folds": model.declared_folds,
        "policies": freeze_value(plan.policies.by_name),
        "target": plan.target.name,
        "trim": plan.target.trim,
        f"{plan.axis.name}s": list(plan.axis.values) or None,
        "sensitivity_model": methods.scale.name,
        "gamma": list(methods.gammas),
        "confounded or gamma_power": {
            step + 1: power for step, power in methods.sensitivity.powers.items()
        },
        "basis": freeze_value(methods.basis),
        "penalty": methods.sensitivity.penalty,
        "normalize": any(
            isinstance(e, Bound) and e.normalize for e in methods.estimators
        ),
        "level": plan.intervals.level,
        "n_boot": plan.intervals.n_boot,
    }


def freeze_value(value: Any) -> Any:
    """Convert a declaration to comparable values. An opaque object keeps its name."""
    match value:
        case Formula():
            return f"{value.left_side} ~ {value.right_side}"
        case Expression():
            return value.text
        case FittedModel():  # its formula is compared after parsing
            attributes = {"pooled": value.is_pooled, "estimator": value.estimator}
            return _freeze_object(value, freeze_value(attributes))
        case LearnedRules() | type():
            pass
        case Mapping():
            return {key: freeze_value(item) for key, item in value.items()}
        case list() | tuple() | range():
            return [freeze_value(item) for item in value]
        case np.ndarray():
            return freeze_value(value.tolist())
        case pd.DataFrame():
            return int(pd.util.hash_pandas_object(value, index=False).sum())
        case _ if pd.api.types.is_scalar(value):
            return None if pd.isna(value) else value  # NaN would differ from itself
        case _Estimator():
            parameters = value.get_params(deep=False) | {"random_state": None}
            return _freeze_object(value, freeze_value(parameters))
        case _ if is_dataclass(value):
            return _freeze_object(value, _freeze_fields(value))
    return getattr(value, "__name__", type(value).__name__)


def find_difference(name: str, first: Any, second: Any) -> tuple[str, Any, Any]:
    """Return the name and values of the outermost parts that print differently.

    `first` and `second` are unequal results of `freeze_value`.
    """
    if repr(first) != repr(second):
        return name, first, second
    match first, second:
        case _Declaration(), _Declaration():
            first, second = first.attributes, second.attributes
        case list(), list():
            first, second = dict(enumerate(first)), dict(enumerate(second))
    for key in first if isinstance(first, dict) else ():
        if first[key] != second.get(key):
            return find_difference(f"{name}[{key!r}]", first[key], second.get(key))
    return name, first, second


def _freeze_object(value: Any, attributes: dict[str, Any]) -> _Declaration:
    text = type_name = type(value).__name__
    match value:
        case PropensitySpec():
            text = repr(attributes["formula"] or attributes["model"])
        case LoggedModel():
            text = f"logged(action={value.action!r}, probability={value.probability!r})"
        case Policy() | _Estimator():
            text = repr(value)
    return _Declaration(type_name, attributes, text)


def _freeze_fields(instance: Any) -> dict[str, Any]:
    """Leave out `scope`, the caller's variables, which may derive from the data."""
    names = [each.name for each in fields(instance) if each.name != "scope"]
    return {name: freeze_value(getattr(instance, name)) for name in names}

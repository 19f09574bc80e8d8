"""The declared settings of an analysis, as values that can be compared and pickled.

They leave out whatever depends on the data, and the seeds.
"""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import pandas as pd

from confsens.api.arguments import AnalysisOptions
from confsens.api.learned_rules import LearnedRules
from confsens.api.model import DecisionModel
from confsens.data.declaration import StepSpec
from confsens.formula.expressions import Expression
from confsens.formula.parsing import Formula
from confsens.spec.models import FittedModel


def list_settings(model: DecisionModel, options: AnalysisOptions) -> dict[str, Any]:
    """Return the arguments of `model` and the shared `options`, by name."""
    context, fits = model.context, model.fits
    settings = _freeze_fields(context.settings)
    for field in fields(StepSpec):
        by_step = [freeze_value(getattr(spec, field.name)) for spec in context.specs]
        # The length of the longest episode depends on the data.
        while len(by_step) > 1 and by_step[-1] == by_step[-2]:
            by_step.pop()
        settings[f"the model's {field.name}"] = by_step
    return settings | {
        "higher_is_better": model.higher_is_better,
        "min_propensity": fits.min_propensity,
        "max_weight": fits.max_weight,
        "on_no_overlap": model.on_no_overlap,
        "folds": max((int(split.max()) + 1 for split in fits.splits), default=1),
        "sensitivity_model": options.scale.name,
        "gamma": list(options.gammas),
        "confounded or gamma_power": {
            step + 1: power for step, power in options.confounding.powers.items()
        },
        "basis": freeze_value(options.basis),
        "penalty": options.confounding.penalty,
        "normalize": options.bounds[0].normalize,
        "level": options.bootstrap.level,
        "n_boot": options.bootstrap.n_boot,
    }


def freeze_value(value: Any) -> Any:
    """Convert a declaration to built-in values. An opaque object keeps its name."""
    match value:
        case Formula():
            return f"{value.left_side} ~ {value.right_side}"
        case Expression():
            return value.text
        case FittedModel():  # its formula is compared after parsing
            return value.is_pooled, freeze_value(value.estimator)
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
        case _ if hasattr(value, "get_params"):
            parameters = value.get_params(deep=False) | {"random_state": None}
            return type(value).__name__, freeze_value(parameters)
        case _ if is_dataclass(value):
            return type(value).__name__, _freeze_fields(value)
    return getattr(value, "__name__", type(value).__name__)


def _freeze_fields(instance: Any) -> dict[str, Any]:
    """Leave out `scope`, the caller's variables, which may derive from the data."""
    names = [field.name for field in fields(instance) if field.name != "scope"]
    return {name: freeze_value(getattr(instance, name)) for name in names}

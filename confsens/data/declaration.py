"""Parsing of the declared models into one `StepSpec` per step."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import pandas as pd

from confsens.errors import ConfsensError, FormulaError, issue_warning
from confsens.formula.expressions import Expression
from confsens.formula.parsing import Formula, Term, parse_formula
from confsens.frame.columns import get_raw_column
from confsens.spec.estimators import list_frozen_components, may_accept_nan
from confsens.spec.models import FittedModel, LoggedModel, coerce_model
from confsens.spec.scope import capture_caller_scope


@dataclass(frozen=True, eq=False)
class Settings:
    """The validated `DecisionModel` arguments that control preprocessing."""

    episode: Hashable | None
    time: Hashable | None
    returns: str | None
    discount: float
    family: str | None
    weights: Hashable | None
    cluster: Hashable | None
    terminal: Hashable | None
    missing: str
    competing: Any = None
    competing_effect: str = "total"
    horizon: Any = None
    calendar_time: bool = False

    @property
    def is_direct(self) -> bool:
        return self.competing_effect == "direct"


@dataclass(frozen=True, eq=False)
class PropensitySpec:
    """A propensity or censoring model. Pooled steps share one instance.

    `column` is None for a formula with no left side.
    """

    column: Hashable
    model: FittedModel | LoggedModel
    formula: Formula | None
    optional_terms: tuple[Term, ...] = ()  # which a default Cox model may omit

    @property
    def is_pooled(self) -> bool:
        return isinstance(self.model, FittedModel) and self.model.is_pooled

    @property
    def estimator(self) -> Any:
        return self.model.estimator if isinstance(self.model, FittedModel) else None

    @property
    def probability_columns(self) -> list[Hashable]:
        if not isinstance(self.model, LoggedModel):
            return []
        probability = self.model.probability
        return (
            list(probability.values())
            if isinstance(probability, Mapping)
            else [probability]
        )


@dataclass(frozen=True, eq=False)
class StepSpec:
    """The models declared for one step.

    A direct effect uses one of the nested `competing_models`, which grow in size.
    """

    propensity: PropensitySpec
    censoring: PropensitySpec | None
    reward: Expression
    outcome: Formula
    estimator: Any
    is_event: bool = False
    competing: Expression | None = None
    competing_models: tuple[PropensitySpec, ...] = ()
    is_pooled: bool = False  # of the outcome model

    @property
    def censors_after(self) -> bool:
        """Whether censoring has no column, and so follows the outcome of its row."""
        return self.censoring is not None and self.censoring.column is None

    @property
    def action(self) -> Hashable:
        return self.propensity.column

    @property
    def formulas(self) -> list[Formula]:
        censoring_formula = self.censoring.formula if self.censoring else None
        return [
            f for f in (self.propensity.formula, self.outcome, censoring_formula) if f
        ]


def declare_steps(
    frame: pd.DataFrame,
    propensity: Any,
    outcome: Any,
    censoring: Any,
    horizon: int | None,
    missing: str,
) -> list[StepSpec]:
    """Parse the three model arguments. `horizon` is None unless the data are long."""
    arguments = {"propensity": propensity, "outcome": outcome, "censoring": censoring}
    models = {
        role: [
            None if entry is None and role == "censoring" else coerce_model(role, entry)
            for entry in list_entries(role, declared)
        ]
        for role, declared in arguments.items()
    }
    n_steps = horizon or _count_wide_steps(models, censoring is not None)
    fitted = [m for each in models.values() for m in each if isinstance(m, FittedModel)]
    scope = capture_caller_scope(model.formula for model in fitted)

    @cache
    def parse_text(text: str, is_censoring: bool, action: Hashable | None) -> Formula:
        is_one_sided = is_censoring and not ("~" in text and text.split("~")[0].strip())
        formula = parse_formula(
            text, frame, scope, bool(horizon), not is_one_sided, action
        )
        _warn_if_intercept_removed(formula)
        return formula

    @cache
    def parse_model(model: FittedModel, action: Hashable | None) -> Formula:
        formula = parse_text(model.formula, model in models["censoring"], action)
        if missing != "drop" and may_accept_nan(model.estimator):
            return formula.allow_missing()
        return formula

    parsed = {
        model: parse_model(model, None)
        for model in (*models["propensity"], *models["censoring"])
        if isinstance(model, FittedModel)
    }
    specs = {
        role: _build_propensity_specs(role, models[role], parsed, frame)
        for role in ("propensity", "censoring")
    }
    steps = []
    for propensity_spec, censoring_spec, model in zip(
        expand_to_steps("propensity", specs["propensity"], n_steps),
        expand_to_steps("censoring", specs["censoring"], n_steps),
        expand_to_steps("outcome", models["outcome"], n_steps),
        strict=True,
    ):
        if not isinstance(model, FittedModel):
            raise FormulaError(
                "The outcome model predicts the return to go under each policy, so it "
                "cannot be logged(). Give a formula."
            )
        if (
            model.is_pooled
            and n_steps > 1
            and (not horizon or len(models["outcome"]) > 1)
        ):
            raise FormulaError(
                "A pooled outcome model has the same columns at every step. Give long "
                "data (episode= and time=), and one pooled() model in place of a list."
            )
        if any(hasattr(x, "predict") for x in list_frozen_components(model.estimator)):
            raise ConfsensError(
                "The outcome model has a FrozenEstimator, which is never refitted, so "
                "its predictions are neither out of fold nor specific to the policy. "
                "Pass the unfitted estimator."
            )
        assert propensity_spec is not None
        formula = parse_model(model, propensity_spec.column)
        assert formula.response is not None
        steps.append(
            StepSpec(
                propensity_spec,
                censoring_spec,
                formula.response,
                formula,
                model.estimator,
                is_pooled=model.is_pooled and n_steps > 1,
            )
        )
    actions = [step.action for step in steps]
    if horizon is None and len(set(actions)) < len(actions):
        raise FormulaError(
            "In wide data each step has its own action column, but the propensity "
            f"formulas have {actions}. For long data, give episode= and time=."
        )
    return steps


def list_entries(role: str, declared: Any) -> list[Any]:
    """Return one model, or a list of them by step, as a list."""
    entries = list(declared) if isinstance(declared, list | tuple) else [declared]
    if not entries:
        raise ConfsensError(f"{role} is an empty list. Give an entry for each step.")
    return entries


def expand_to_steps[Entry](
    role: str, entries: Sequence[Entry], n_steps: int
) -> list[Entry]:
    """Pad `entries` to length `n_steps` by repeating the last entry."""
    if len(entries) > n_steps:
        raise ConfsensError(
            f"{role} has {len(entries)} entries, but the data have {n_steps} "
            f"step{'s' * (n_steps > 1)}. Remove the extra entries."
        )
    return [*entries, *[entries[-1]] * (n_steps - len(entries))]


def _warn_if_intercept_removed(formula: Formula) -> None:
    """Warn about "0 +", unless a purely categorical term spans the intercept anyway."""
    categorical_terms = [
        term for term in formula.terms if all(f.text[:2] == "C(" for f in term)
    ]
    if not formula.has_intercept and not categorical_terms:
        issue_warning(
            f"{formula.text!r} removes the intercept, but every model is fitted with "
            "one, so that results are invariant to shifting the outcome. Remove the "
            "'0 +' or '- 1'.",
        )


def _count_wide_steps(models: Mapping[str, list[Any]], has_censoring: bool) -> int:
    n_steps = len(models["propensity"])
    for role in ("outcome", "censoring")[: 1 + has_censoring]:
        if len(models[role]) != n_steps:
            hint = " (None for a step without censoring)" if role == "censoring" else ""
            raise ConfsensError(
                f"propensity has {n_steps} entries and {role} has {len(models[role])}. "
                f"Wide data need one of each for every step{hint}; long data need "
                "episode= and time=."
            )
    return n_steps


def _build_propensity_specs(
    role: str,
    models: Sequence[FittedModel | LoggedModel | None],
    parsed: Mapping[FittedModel, Formula],
    frame: pd.DataFrame,
) -> list[PropensitySpec | None]:
    specs: list[PropensitySpec | None] = []
    shared: dict[tuple[str, bool, int], PropensitySpec] = {}
    for model in models:
        if isinstance(model, FittedModel):
            formula = parsed[model]
            column = formula.response and formula.response.column
            if formula.duration or (formula.response and column is None):
                raise FormulaError(
                    f"The left side of the {role} formula {model.formula!r} must be a "
                    "column. Add the derived values to the data first."
                )
            key = (model.formula, model.is_pooled, id(model.estimator))
            spec = PropensitySpec(column, model, formula)
            specs.append(shared.setdefault(key, spec))
        elif model is None:
            specs.append(None)
        else:
            spec = PropensitySpec(model.action, model, None)
            for name in (spec.column, *spec.probability_columns):
                get_raw_column(frame, name)
            specs.append(spec)
    return specs

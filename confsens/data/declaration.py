"""The declared models, and their parsing into one `StepSpec` per step."""

import keyword
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import pandas as pd

from confsens.errors import ConfsensError, FormulaError, issue_warning
from confsens.formula.columns import get_raw_column
from confsens.formula.expressions import Expression, parse_expression
from confsens.formula.names import capture_caller_scope
from confsens.formula.parsing import Formula, Term, parse_formula
from confsens.validation import list_frozen_components, may_accept_nan


@dataclass(frozen=True, eq=False)
class FittedModel:
    """A model to be fitted from a formula."""

    formula: str
    is_pooled: bool = False
    estimator: Any = None


@dataclass(frozen=True, eq=False)
class LoggedModel:
    """Known probabilities: of the action taken, or of each action by label."""

    action: Hashable
    probability: Hashable | Mapping[Any, Hashable]


type ModelLike = str | FittedModel | LoggedModel
# One model, or one for each step. Only a censoring model may be None at a step.
type ModelsByStep = ModelLike | Sequence[ModelLike | None]


def pooled(formula: str | FittedModel) -> FittedModel:
    """Fit one propensity, censoring or outcome model on all the steps that use it.

    As the outcome, this is fitted Q evaluation: each step's regression uses the
    transitions of all steps. That assumes stationarity. Given the formula's terms and
    the action, the reward and the next terms depend on neither the step nor the past.

    Parameters
    ----------
    formula : str or the result of `sklearn`
        A lag in it requires `initial=`, because all steps share the same columns.

    Examples
    --------
    >>> propensity = pooled("treated ~ severity + lag(treated, initial=0)")
    """
    model = coerce_model("pooled", formula)
    if isinstance(model, LoggedModel):
        raise ConfsensError("Logged probabilities are not fitted: remove pooled().")
    return replace(model, is_pooled=True)


def sklearn(formula: str, estimator: Any) -> FittedModel:
    """Fit a formula's design matrix with a scikit-learn estimator, out of fold.

    Parameters
    ----------
    formula : str
        Its right-hand side defines the features, which are passed as a data frame.
    estimator : scikit-learn estimator
        A classifier with `predict_proba` for a propensity or for censoring, and a
        regressor for an outcome. It is cloned for each fit, and every nested
        `random_state` that is None is set from the model's seed. If it accepts NaN,
        the features may have missing values.
    """
    if isinstance(estimator, type) or not hasattr(estimator, "get_params"):
        raise ConfsensError(
            "sklearn() requires an estimator instance, such as "
            f"RandomForestRegressor(), not {estimator!r}."
        )
    if not isinstance(formula, str):
        raise FormulaError(f"sklearn() requires a formula string, not {formula!r}.")
    return FittedModel(formula, estimator=estimator)


def logged(
    action: Hashable, probability: Hashable | Mapping[Any, Hashable]
) -> LoggedModel:
    """Use recorded probabilities in place of a fitted propensity or censoring model.

    Parameters
    ----------
    action : column name
        The action taken; for censoring, the 0/1 column that indicates censoring.
    probability : column name, or dict of action label to column name
        The probability of the observed action. A dict gives that of every action,
        which enables positivity checks, and `bound="namkoong"` on many actions.

    Examples
    --------
    >>> propensity = logged(action="arm", probability="arm_probability")
    """
    if isinstance(probability, Mapping):
        probability = dict(probability)
    is_mapping = isinstance(probability, dict) and probability
    if not isinstance(probability, Hashable) and not is_mapping:
        raise ConfsensError(
            "logged() requires the name of a column of probabilities, or a dict of "
            f"action to column name, not a {type(probability).__name__}."
        )
    return LoggedModel(action, probability)


def coerce_model(role: str, declared: Any) -> FittedModel | LoggedModel:
    """Convert one entry of `propensity`, `outcome` or `censoring` to a model."""
    if isinstance(declared, str):
        return FittedModel(declared)
    if isinstance(declared, FittedModel | LoggedModel):
        return declared
    raise FormulaError(
        f"{role} must be a formula such as 'y ~ x', or come from pooled(), logged() "
        f"or sklearn(); it is a {type(declared).__name__}."
    )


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


def declare_events(
    frame: pd.DataFrame, specs: Sequence[StepSpec], settings: Settings
) -> list[StepSpec]:
    """Mark the outcome as an event if it is one, and add its other models."""
    has_durations = any(spec.outcome.duration for spec in specs)
    if not has_durations and settings.returns != "event":
        _reject_event_arguments(specs, settings)
        return list(specs)
    if settings.discount != 1:
        raise ConfsensError("The risk of an event is not discounted. Remove discount=.")
    if has_durations:
        _check_durations(specs, settings)
    elif settings.terminal is True and any(spec.censors_after for spec in specs):
        raise ConfsensError(
            "terminal=True and a censoring formula with no left side both claim the "
            "episodes that end early. Mark terminal episodes with a 0/1 column."
        )
    is_long = settings.episode is not None
    if not is_long and len({spec.reward.text for spec in specs}) < len(specs):
        raise FormulaError(
            "With returns='event', each step of wide data needs its own event column "
            "left of '~'. For one final outcome, remove returns=."
        )
    results = []
    for spec, competing in zip(
        specs, _parse_competing(frame, settings, len(specs)), strict=True
    ):
        defaults = _list_default_censoring_models(frame, spec, is_long)
        results.append(
            replace(
                spec,
                is_event=True,
                censoring=spec.censoring or (defaults[-1] if has_durations else None),
                competing=competing,
                competing_models=defaults if competing else (),
            )
        )
    return results


def _reject_event_arguments(specs: Sequence[StepSpec], settings: Settings) -> None:
    is_given = {
        "competing=": settings.competing is not None,
        "horizon=": settings.horizon is not None,
        "A censoring formula with no left side": any(s.censors_after for s in specs),
    }
    if name := next((name for name in is_given if is_given[name]), None):
        raise FormulaError(
            f"{name} is for a time to an event. Write the outcome as 'Surv(time, event)"
            " ~ ...', or pass returns='event'. Otherwise censoring= names a 0/1 "
            "column, as in 'lost ~ age'."
        )


def _check_durations(specs: Sequence[StepSpec], settings: Settings) -> None:
    spec, censoring = specs[0], specs[0].censoring
    problems = {
        "it needs one row and one decision for each episode. For a decision at each "
        "step, put the 0/1 event on the left and pass returns='event'": len(specs) > 1,
        "the outcome is a Cox model. Give a formula, not sklearn()": (
            spec.estimator is not None
        ),
        "censoring is a Cox model of the same times. Give a formula with no left side, "
        "such as '~ age'": censoring is not None
        and (not spec.censors_after or censoring.estimator is not None),
        "terminal= does not apply. Use competing= for an event that precludes the "
        "outcome": settings.terminal is not None,
        f"returns={settings.returns!r} does not apply. Remove it": (
            settings.returns in ("sum", "final")
        ),
        "family= does not apply to a Cox model. Remove it": settings.family is not None,
    }
    for problem, is_present in problems.items():
        if is_present:
            raise ConfsensError(f"With Surv(), {problem}.")


def _parse_competing(
    frame: pd.DataFrame, settings: Settings, n_steps: int
) -> list[Expression | None]:
    entries, is_long = (
        list_entries("competing", settings.competing),
        settings.episode is not None,
    )
    if settings.competing is not None and not is_long and len(entries) != n_steps:
        raise ConfsensError(
            f"competing has {len(entries)} entries, but the data have {n_steps} steps. "
            "Wide data need one for each step (None for a step without it)."
        )
    scope = capture_caller_scope(entry for entry in entries if isinstance(entry, str))

    def parse_entry(entry: Any) -> Expression | None:
        if entry is None:
            return None
        is_column = isinstance(entry, Hashable) and entry in frame.columns
        if not is_column and not isinstance(entry, str):
            raise FormulaError(
                "competing must be a column name or a condition such as 'status == 2', "
                f"not a {type(entry).__name__}."
            )
        text = _quote_name(entry) if is_column else entry
        expression = parse_expression(text, frame, scope, is_long)
        if not expression.references:
            raise FormulaError(f"competing={entry!r} reads no column of the data.")
        return expression

    return expand_to_steps("competing", list(map(parse_entry, entries)), n_steps)


def _list_default_censoring_models(
    frame: pd.DataFrame, spec: StepSpec, is_long: bool
) -> tuple[PropensitySpec, ...]:
    """Return nested models: the action, then the outcome's and the propensity's terms.

    The last is the default, since the weights must be valid without the outcome model.
    """
    action = parse_expression(f"C({_quote_name(spec.action)})", frame, {}, is_long)
    propensity = spec.propensity.formula
    # Each formula has its own instance of a factor, and patsy requires a single one.
    factors: dict[str, Expression] = {}
    terms: dict[frozenset[Expression], Term] = {}
    models = []
    for added in ([(action,)], spec.outcome.terms, propensity and propensity.terms):
        for term in added or ():
            term = tuple(factors.setdefault(factor.text, factor) for factor in term)
            terms.setdefault(frozenset(term), term)
        formula = replace(
            spec.outcome, response=None, duration=None, terms=tuple(terms.values())
        )
        model = FittedModel(f"~ {formula.right_side}")
        models.append(PropensitySpec(None, model, formula))
    *_, required, full = models
    assert required.formula is not None
    optional_terms = formula.terms[len(required.formula.terms) :]
    return *models[:-1], replace(full, optional_terms=optional_terms)


def _quote_name(name: Hashable) -> str:
    is_plain = isinstance(name, str) and name.isidentifier()
    return (
        str(name) if is_plain and not keyword.iskeyword(str(name)) else f"Q({name!r})"
    )

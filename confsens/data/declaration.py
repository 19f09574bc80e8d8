"""The declared models, parsed by step, and the columns that each may read."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate
from operator import or_
from typing import Any

import pandas as pd

from confsens.errors import ConfsensError, FormulaError, issue_warning
from confsens.formula.frames import get_raw_column
from confsens.formula.parsing import (
    Expression,
    Formula,
    Term,
    parse_expression,
    parse_formula,
    starts_with_surv,
)
from confsens.formula.rewriting import capture_caller_scope, quote_column
from confsens.validation import (
    format_step_count,
    list_frozen_components,
    may_accept_nan,
)

# Maps each unavailable column to the reason that error messages give.
type FutureColumns = dict[Hashable, str]


@dataclass(frozen=True, eq=False)
class FittedModel:
    """A model to be fitted from a formula."""

    formula: str
    is_pooled: bool = False
    estimator: Any = None

    def is_same(self, other: object) -> bool:
        return (
            isinstance(other, FittedModel)
            and (other.formula, other.is_pooled) == (self.formula, self.is_pooled)
            and other.estimator is self.estimator
        )

    def clone_estimator(self) -> FittedModel:
        """Return the model with a copy of the estimator, which the user may change."""
        if self.estimator is not None:
            from sklearn.base import clone

            with suppress(Exception):  # the first fit reports that it cannot be cloned
                return replace(self, estimator=clone(self.estimator))
        return self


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
    model = _coerce_model("pooled", formula)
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
        regressor for an outcome. With `Surv`, it is a classifier of the hazard in each
        period, and gets the further feature "period". It is cloned for each fit, and
        every nested `random_state` that is None is set from the model's seed. If it
        accepts NaN, the features may have missing values.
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
    administrative: Any = None
    origin: float | None = None
    decisions: Any = None

    @property
    def is_direct(self) -> bool:
        return self.competing_effect == "direct"

    @property
    def terminal_column(self) -> Hashable | None:
        return None if self.terminal is True else self.terminal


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
        if isinstance(probability, Mapping):
            return list(probability.values())
        return [probability]


@dataclass(frozen=True, eq=False)
class StepSpec:
    """The models declared for one step.

    A direct effect uses one of the nested `competing_models`, which grow in size. The
    censoring that meets the condition `administrative` has the `planned_model`. The
    `entry_model` is for delayed entry.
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
    administrative: Expression | None = None
    planned_model: PropensitySpec | None = None
    entry_model: PropensitySpec | None = None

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
        formulas = (self.propensity.formula, self.outcome, censoring_formula)
        return [formula for formula in formulas if formula]


def declare_steps(
    frame: pd.DataFrame,
    propensity: ModelsByStep,
    outcome: ModelsByStep,
    censoring: ModelsByStep | None,
    settings: Settings,
    n_long_steps: int | None,
) -> tuple[StepSpec, ...]:
    """Parse the three model arguments. `n_long_steps` is None for wide data."""
    arguments = {"propensity": propensity, "outcome": outcome, "censoring": censoring}
    models = {role: _list_models(role, entry) for role, entry in arguments.items()}
    n_steps = n_long_steps or _count_wide_steps(models, censoring is not None)
    is_long = n_long_steps is not None
    fitted = [m for each in models.values() for m in each if isinstance(m, FittedModel)]
    scope = capture_caller_scope(model.formula for model in fitted)
    has_durations = any(
        isinstance(m, FittedModel) and starts_with_surv(m.formula)
        for m in models["outcome"]
    )

    @cache
    def parse_text(text: str, role: str, action: Hashable | None) -> Formula:
        has_left_side = "~" in text and bool(text.split("~")[0].strip())
        is_two_sided = role != "censoring" or has_left_side
        is_hazard = has_durations and role != "propensity"
        formula = parse_formula(
            text, frame, scope, is_long, is_two_sided, action, is_hazard
        )
        _warn_if_intercept_removed(formula)
        return formula

    def parse_model(model: FittedModel, role: str, action: Hashable | None) -> Formula:
        formula = parse_text(model.formula, role, action)
        if settings.missing != "drop" and may_accept_nan(model.estimator):
            return formula.allow_missing()
        return formula

    specs = {
        role: _build_propensity_specs(role, models[role], parse_model, frame)
        for role in ("propensity", "censoring")
    }
    steps = []
    for propensity_spec, censoring_spec, declared in zip(
        expand_to_steps("propensity", specs["propensity"], n_steps),
        expand_to_steps("censoring", specs["censoring"], n_steps),
        expand_to_steps("outcome", models["outcome"], n_steps),
        strict=True,
    ):
        may_pool = n_steps == 1 or (is_long and len(models["outcome"]) == 1)
        model = _validate_outcome_model(declared, may_pool)
        assert propensity_spec is not None
        formula = parse_model(model, "outcome", propensity_spec.column)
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
    if not is_long and len(set(actions)) < len(actions):
        raise FormulaError(
            "In wide data each step has its own action column, but the propensity "
            f"formulas have {actions}. For long data, give episode= and time=."
        )
    steps = _declare_events(frame, steps, settings)
    return tuple(_declare_planned_censoring(frame, steps, settings))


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
            f"{role} has {len(entries)} entries, but the data have "
            f"{format_step_count(n_steps)}. Remove the extra entries."
        )
    return [*entries, *[entries[-1]] * (n_steps - len(entries))]


def _coerce_model(role: str, declared: Any) -> FittedModel | LoggedModel:
    """Convert one entry of `propensity`, `outcome` or `censoring` to a model."""
    if isinstance(declared, str):
        return FittedModel(declared)
    if isinstance(declared, FittedModel | LoggedModel):
        return declared
    raise FormulaError(
        f"{role} must be a formula such as 'y ~ x', or come from pooled(), logged() "
        f"or sklearn(); it is a {type(declared).__name__}."
    )


def _list_models(
    role: str, declared: ModelsByStep | None
) -> list[FittedModel | LoggedModel | None]:
    """Return the entries of `declared` as models. Equal entries become one object."""
    models = [
        None if entry is None and role == "censoring" else _coerce_model(role, entry)
        for entry in list_entries(role, declared)
    ]
    copies = []
    for index, model in enumerate(models):
        if isinstance(model, FittedModel):
            first = next(i for i, other in enumerate(models) if model.is_same(other))
            model = copies[first] if first < index else model.clone_estimator()
        copies.append(model)
    return copies


def _validate_outcome_model(model: object, may_pool: bool) -> FittedModel:
    if not isinstance(model, FittedModel):
        raise FormulaError(
            "The outcome model predicts the return to go under each policy, so it "
            "cannot be logged(). Give a formula."
        )
    if model.is_pooled and not may_pool:
        raise FormulaError(
            "A pooled outcome model has the same columns at every step. Give long "
            "data (episode= and time=), and one pooled() model in place of a list."
        )
    if any(hasattr(x, "predict") for x in list_frozen_components(model.estimator)):
        raise ConfsensError(
            "The outcome model has a FrozenEstimator, which is never refitted, so its "
            "predictions are neither out of fold nor specific to the policy. Pass the "
            "unfitted estimator."
        )
    return model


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
    for role in ["outcome", "censoring"] if has_censoring else ["outcome"]:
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
    parse_model: Callable[[FittedModel, str, None], Formula],
    frame: pd.DataFrame,
) -> list[PropensitySpec | None]:
    """Return a spec for each of `models`. A repeated model repeats its spec."""
    specs: list[PropensitySpec | None] = []
    for index, model in enumerate(models):
        if (first := models.index(model)) < index:
            spec = specs[first]
        elif isinstance(model, FittedModel):
            formula = parse_model(model, role, None)
            column = formula.response and formula.response.column
            if formula.duration or (formula.response and column is None):
                raise FormulaError(
                    f"The left side of the {role} formula {model.formula!r} must be a "
                    "column. Add the derived values to the data first."
                )
            spec = PropensitySpec(column, model, formula)
        elif isinstance(model, LoggedModel):
            spec = PropensitySpec(model.action, model, None)
            for name in (spec.column, *spec.probability_columns):
                get_raw_column(frame, name)
        else:
            spec = None
        specs.append(spec)
    return specs


def _declare_events(
    frame: pd.DataFrame, specs: Sequence[StepSpec], settings: Settings
) -> list[StepSpec]:
    """Mark the outcome as an event if it is one, and add its other models."""
    has_durations = any(spec.outcome.duration for spec in specs)
    if not has_durations and settings.origin is not None:
        raise FormulaError(
            "origin= is for an outcome written as 'Surv(time, event) ~ ...'. Remove "
            "it, and keep only the episodes and rows from that time on."
        )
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
    entries = list_entries("competing", settings.competing)
    if settings.competing is not None and not is_long and len(entries) != len(specs):
        raise ConfsensError(
            f"competing has {len(entries)} entries, but the data have {len(specs)} "
            "steps. Wide data need one for each step (None for a step without it)."
        )
    conditions = parse_conditions("competing", entries, frame, is_long, len(specs))
    results = []
    for spec, competing in zip(specs, conditions, strict=True):
        defaults = _list_default_censoring_models(frame, spec, is_long)
        results.append(
            replace(
                spec,
                is_event=True,
                censoring=spec.censoring or (defaults[-1] if has_durations else None),
                competing=competing,
                competing_models=defaults if competing else (),
                entry_model=defaults[-1] if spec.outcome.entry else None,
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
        "censoring is a hazard model of the same times. Give a formula with no left "
        "side, such as '~ age'": censoring is not None and not spec.censors_after,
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


def _declare_planned_censoring(
    frame: pd.DataFrame, specs: Sequence[StepSpec], settings: Settings
) -> list[StepSpec]:
    """Give planned censoring the censoring formula's terms, and the action."""
    if settings.administrative is None:
        return list(specs)
    is_long = settings.episode is not None
    entries = list_entries("administrative", settings.administrative)
    conditions = parse_conditions("administrative", entries, frame, is_long, len(specs))
    if not any(spec.censoring for spec in specs):
        raise ConfsensError(
            "administrative= marks the part of the censoring that is planned, but the "
            "model has no censoring. Pass censoring= too."
        )

    @cache  # pooled steps share one instance
    def build_model(censoring: PropensitySpec, action: Hashable) -> PropensitySpec:
        if (formula := censoring.formula) is None:
            raise ConfsensError(
                "administrative= splits the censoring between two fitted models, so "
                "censoring= cannot be logged(). Give a formula."
            )
        if action in dict(formula.list_references(0)):
            return replace(censoring)
        terms = _merge_terms(parse_action_term(frame, action, is_long), *formula.terms)
        return replace(censoring, formula=replace(formula, terms=terms))

    return [
        replace(
            spec,
            administrative=condition,
            planned_model=build_model(spec.censoring, spec.action),
        )
        if spec.censoring and condition
        else spec
        for spec, condition in zip(specs, conditions, strict=True)
    ]


def parse_conditions(
    role: str, entries: Sequence[Any], frame: pd.DataFrame, is_long: bool, n_steps: int
) -> list[Expression | None]:
    """Parse column names or conditions into one for each step."""
    scope = capture_caller_scope(entry for entry in entries if isinstance(entry, str))

    def parse_entry(entry: Any) -> Expression | None:
        if entry is None:
            return None
        is_column = isinstance(entry, Hashable) and entry in frame.columns
        if not is_column and not isinstance(entry, str):
            raise FormulaError(
                f"{role} must be a column name or a condition such as 'status == 2', "
                f"not a {type(entry).__name__}."
            )
        text = quote_column(entry) if is_column else entry
        expression = parse_expression(text, frame, scope, is_long)
        if not expression.references:
            raise FormulaError(f"{role}={entry!r} reads no column of the data.")
        return expression

    return expand_to_steps(role, list(map(parse_entry, entries)), n_steps)


def _list_default_censoring_models(
    frame: pd.DataFrame, spec: StepSpec, is_long: bool
) -> tuple[PropensitySpec, ...]:
    """Return nested models: the action, then the outcome's and the propensity's terms.

    The last is the default, since the weights must be valid without the outcome model.
    """
    propensity_terms = spec.propensity.formula.terms if spec.propensity.formula else ()
    action_term = parse_action_term(frame, spec.action, is_long)
    all_terms, formulas = (), []
    for added in ([action_term], spec.outcome.terms, propensity_terms):
        all_terms = _merge_terms(*all_terms, *added)
        formulas.append(
            Formula(spec.outcome.text, None, all_terms, spec.outcome.has_intercept)
        )
    *smaller, full = (
        PropensitySpec(None, FittedModel(f"~ {formula.right_side}"), formula)
        for formula in formulas
    )
    return *smaller, replace(full, optional_terms=all_terms[len(formulas[1].terms) :])


def parse_action_term(frame: pd.DataFrame, action: Hashable, is_long: bool) -> Term:
    return (parse_expression(f"C({quote_column(action)})", frame, {}, is_long),)


def _merge_terms(*terms: Term) -> tuple[Term, ...]:
    """Return the distinct `terms`, with one instance of a factor, as patsy requires."""
    factors: dict[str, Expression] = {}
    distinct: dict[frozenset[Expression], Term] = {}
    for term in terms:
        term = tuple(factors.setdefault(factor.text, factor) for factor in term)
        distinct.setdefault(frozenset(term), term)
    return tuple(distinct.values())


@dataclass(frozen=True, eq=False)
class LeakageChecker:
    """The columns that are unavailable at each step's decision, with reasons.

    `episode_end_columns` are long-format columns that repeat an end-of-episode value on
    every row, so their lags leak too.
    """

    future_columns: tuple[FutureColumns, ...]
    episode_end_columns: Mapping[Hashable, str]
    actions: tuple[Hashable, ...]

    def get_future_columns(self, step: int) -> FutureColumns:
        return {**self.future_columns[step], **self.episode_end_columns}

    def check_references(
        self,
        subject: str,
        references: Iterable[tuple[Hashable, int]],
        step: int,
        may_read_action: bool = False,
    ) -> None:
        """Raise FormulaError if a (column, source step) pair is unknown at `step`."""
        for column, source_step in references:
            reason = self.episode_end_columns.get(column)
            is_allowed = may_read_action and column == self.actions[step]
            if source_step == step and not is_allowed:
                reason = reason or self.future_columns[step].get(column)
            if reason:
                raise FormulaError(
                    f"{subject} reads {column!r} at step {step + 1}, which is the "
                    f"future at that decision (leakage): it is {reason}. Use only "
                    "pre-decision columns (in long data, lag() gives earlier values)."
                )


def build_leakage_checker(
    steps: Sequence[StepSpec],
    is_long: bool,
    terminal: Hashable | None,
    constant_columns: Iterable[Hashable],
) -> LeakageChecker:
    """Infer the post-decision columns from their roles in the formulas."""
    covariates = [_find_covariates(step) for step in steps]
    future_columns = [
        _get_post_decision_columns(step, known, terminal)
        for step, known in zip(steps, accumulate(covariates, or_), strict=True)
    ]
    if not is_long:
        future_columns = _add_later_steps(steps, covariates, future_columns)
    episode_end_columns = dict.fromkeys(
        constant_columns, "an end-of-episode value repeated on every row"
    )
    actions = tuple(step.action for step in steps)
    return LeakageChecker(tuple(future_columns), episode_end_columns, actions)


def find_outcome_columns(steps: Sequence[StepSpec]) -> set[Hashable]:
    """Return the columns that hold the reward at any step."""
    covariates = set().union(*map(_find_covariates, steps))
    return set().union(*(_get_response_columns(s, s.reward, covariates) for s in steps))


def _add_later_steps(
    steps: Sequence[StepSpec],
    covariates: Sequence[set[Hashable]],
    post_decision: Sequence[FutureColumns],
) -> list[FutureColumns]:
    """Add to each step's `post_decision` columns those of wide data's later steps."""
    inputs = [
        columns.union(step.propensity.probability_columns)
        for step, columns in zip(steps, covariates, strict=True)
    ]
    future_columns = []
    for t in range(len(steps)):
        known = set().union(*inputs[: t + 1], *post_decision[:t])
        later_steps = range(len(steps) - 1, t, -1)  # the earliest overwrites the others
        reasons: FutureColumns = {}
        for later in later_steps:
            reason = f"first named by step {later + 1}'s formulas"
            reasons |= dict.fromkeys(inputs[later] - known, reason)
        for later in later_steps:
            for column, reason in post_decision[later].items():
                reasons[column] = f"{reason} of step {later + 1}"
        future_columns.append(reasons | post_decision[t])
    return future_columns


def _get_response_columns(
    step: StepSpec, response: Expression, covariates: set[Hashable]
) -> set[Hashable]:
    """Return its columns, excluding baselines such as y0 in I(y − y0) ~ y0."""
    columns = {r.column for r in response.references if not r.path} - {step.action}
    return columns - covariates or columns


def _find_covariates(step: StepSpec) -> set[Hashable]:
    """Return the right-hand columns that are read at the current step."""
    return {
        reference.column
        for formula in step.formulas
        for factor in formula.factors
        for reference in factor.references
        if not reference.plain_path
    }


def _get_post_decision_columns(
    step: StepSpec, covariates: set[Hashable], terminal: Hashable | None
) -> FutureColumns:
    """Return the columns that `step` records at or after its decision."""
    responses = {
        "the competing event": step.competing,
        "the time of entry": step.outcome.entry,
        "the follow-up time": step.outcome.duration,
        "the outcome": step.reward,
    }
    reasons = {
        column: reason
        for reason, response in responses.items()
        if response is not None
        for column in _get_response_columns(step, response, covariates)
    }
    if len(columns := step.propensity.probability_columns) == 1:
        reasons[columns[0]] = "the probability of the action taken"
    if step.censoring is not None and not step.censors_after:
        reasons[step.censoring.column] = "the censoring indicator"
    reasons[step.action] = "the action"
    if terminal is not None:
        reasons[terminal] = "the terminal indicator"
    return reasons

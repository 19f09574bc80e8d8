"""The arguments that declare a time to an event, and their consistency."""

import keyword
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd

from confsens.data.declaration import (
    PropensitySpec,
    Settings,
    StepSpec,
    expand_to_steps,
    list_entries,
)
from confsens.errors import ConfsensError, FormulaError
from confsens.formula.expressions import Expression, parse_expression
from confsens.formula.parsing import Term
from confsens.spec.models import FittedModel
from confsens.spec.scope import capture_caller_scope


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

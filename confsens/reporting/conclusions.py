"""The plain-English sentences that end a summary."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import pandas as pd

from confsens.data.preprocessing import FormulaContext
from confsens.diagnostics.checks import Finding
from confsens.inference.critical import SEARCH_LIMIT, CriticalGamma
from confsens.inference.estimate import DIFFERENCE, ODDS_RATIO
from confsens.inference.limits import BoundCurves
from confsens.reporting.header import format_step_time, get_time_label
from confsens.reporting.summary import (
    NumberFormat,
    TextBlock,
    format_gamma,
    format_percent,
)
from confsens.reporting.tables import choose_number_format, format_odds_ratio
from confsens.validation import Scale, unwrap_scalar

_MAX_LISTED_TIMES = 6
_SPREAD_TIMES = 4


@dataclass(frozen=True)
class Subject:
    """The noun phrase for one term, and its claims if it is above or below `null`."""

    text: str
    claims_at_null: tuple[str, str] | None = None
    null: float = 0.0

    def format_claim(self, is_above: bool, threshold: float) -> str:
        if threshold == self.null and self.claims_at_null:
            return self.claims_at_null[not is_above]
        return f"{self.text} is {'above' if is_above else 'below'} {threshold:g}"


class NamedTerm(Protocol):
    """The names of a policy and of any baseline, and the words that follow them."""

    @property
    def policies(self) -> tuple[Hashable, ...]: ...

    @property
    def qualifier(self) -> str: ...


@dataclass(frozen=True)
class Wording:
    """The text of a result.

    Attributes
    ----------
    subjects : tuple
        By term. A term without a subject gets no conclusion.
    lines : tuple of pairs
        The header's lines on what is estimated.
    higher_is_better : bool, optional
        For selection. Here and below, None means that no direction was declared, so
        that no text may judge a difference.
    """

    title: str
    axis_label: str
    subjects: tuple[Subject | None, ...] = ()
    lines: tuple[tuple[str, str], ...] = ()
    higher_is_better: bool | None = None


def describe_values(terms: Sequence[NamedTerm], quantity: str) -> tuple[Subject, ...]:
    """`quantity` precedes each policy's name, as "value of" does."""
    return tuple(
        Subject(f"the {quantity} {t.policies[0]!r}{t.qualifier}") for t in terms
    )


def describe_contrasts(
    terms: Sequence[NamedTerm], outcome: str, higher_is_better: bool | None, scale: str
) -> tuple[Subject, ...]:
    above, below = ("beats", "does worse than")[:: 1 if higher_is_better else -1]
    if higher_is_better is None:
        above, below = (f"gives a {x} mean {outcome} than" for x in ("higher", "lower"))
    subjects = []
    for term in terms:
        name, baseline = repr(term.policies[0]), f"{term.policies[1]!r}{term.qualifier}"
        text = f"the {format_measure(scale)} of {name} to {baseline}"
        if scale == DIFFERENCE:
            text = f"{name} minus {baseline}"
        claims = f"{name} {above} {baseline}", f"{name} {below} {baseline}"
        subjects.append(Subject(text, claims, float(scale != DIFFERENCE)))
    return tuple(subjects)


def describe_effects(
    terms: Sequence[NamedTerm],
    contrast: str,
    outcome: str,
    higher_is_better: bool | None,
    scale: str,
) -> tuple[Subject, ...]:
    above, below = ("better", "worse")[:: 1 if higher_is_better else -1]
    if higher_is_better is None:
        above, below = f"higher {outcome}", f"lower {outcome}"
    null = int(scale != DIFFERENCE)
    return tuple(
        Subject(
            text := f"the {format_measure(scale)} of {contrast}{term.qualifier}",
            (f"{text} is above {null} ({above})", f"{text} is below {null} ({below})"),
            null,
        )
        for term in terms
    )


def describe_coefficients(
    names: Sequence[str], has_intercept: bool, qualifiers: Sequence[str]
) -> tuple[Subject | None, ...]:
    """Return the subjects of the coefficients of `by=`, in each group."""
    # The effect where all terms are 0 may describe no one.
    skips_first = has_intercept and len(names) > 1
    return tuple(
        None
        if skips_first and not index
        else Subject(f"the effect's coefficient on {name!r}{qualifier}")
        for qualifier in qualifiers
        for index, name in enumerate(names)
    )


def format_measure(effect_scale: str) -> str:
    return "effect" if effect_scale == DIFFERENCE else effect_scale.replace("_", " ")


def describe_contrast(
    baseline: Hashable, outcome: str, higher_is_better: bool | None, effect_scale: str
) -> tuple[str, str]:
    """Return the header's line on what is compared, and in which direction."""
    text = f"each policy minus {baseline!r}"
    if effect_scale != DIFFERENCE:
        text = f"the {format_measure(effect_scale)} of each policy to {baseline!r}"
    direction = f"{'higher' if higher_is_better else 'lower'} is better"
    if higher_is_better is None:
        direction = f"select_policy() maximises {outcome}"
    return "Contrast", f"{text}; {direction}"


def describe_scale(effect_scale: str) -> list[tuple[str, str]]:
    measure = "odds ratio" if effect_scale == ODDS_RATIO else "ratio"
    text = f"{measure} of the two means; standard errors are of its logarithm"
    return [] if effect_scale == DIFFERENCE else [("Scale", text)]


def build_conclusion_block(sentences: Sequence[str], warning_count: int) -> TextBlock:
    """Open with a pointer to any warnings, so that it is not quoted without them."""
    noun = "warnings" if warning_count > 1 else "warning"
    caveat = (
        [f"What follows is in doubt: see the {noun} above."] if warning_count else []
    )
    return TextBlock([*caveat, *sentences], "Conclusion")


def format_verdict(
    subject: Subject,
    critical: CriticalGamma,
    threshold: float,
    decisions: str,
    scale: Scale,
) -> str:
    """State which side of `threshold` a term is on, and up to which Γ."""
    claim = subject.format_claim(critical.is_above, threshold)
    change = f"a hidden factor {scale.effect.format(decisions)} by"
    if critical.gamma == 1:
        return (
            f"{claim} by the estimate, but the decisions that lack support could"
            " explain that."
        )
    if critical.gamma_joint == 1:
        return (
            f"{claim} by the estimate, but sampling error alone could explain that: "
            f"the critical {scale.parameter} is 1 for the interval "
            f"({format_gamma(critical.gamma)} for the bound)."
        )
    if critical.gamma < 1.01:
        return (
            f"{claim} by the estimate, but the slightest hidden confounding could"
            " explain that."
        )
    if critical.gamma >= SEARCH_LIMIT:
        text = (
            f"{claim} even if {change} {SEARCH_LIMIT:,.0f} times, where the search ends"
        )
    else:
        text = f"{claim} unless {change} more than {format_gamma(critical.gamma)} times"
    if math.isnan(critical.gamma_joint):
        return f"{text} (not allowing for sampling error)."
    if critical.gamma_joint >= SEARCH_LIMIT:
        return f"{text}."
    return f"{text} ({format_gamma(critical.gamma_joint)} allowing for sampling error)."


def format_no_verdict(subject: str, reason: Finding) -> str:
    """Decline a conclusion about `subject`."""
    match reason.code:
        case "small_ess":
            ess = reason.values["ess"]
            text = f"it depends on an effective sample of only {ess:.1f} episodes"
        case "absent_weight":
            fraction = format_percent(reason.values["fraction"])
            text = f"the sample lacks {fraction} of the importance weight"
        case _:
            return f"{subject} cannot be estimated from these data."
    return f"no conclusion is drawn about {subject}: {text}."


def format_range(
    subject: Subject,
    curves: BoundCurves,
    term: int,
    format_number: NumberFormat,
    decisions: str,
    scale: Scale,
) -> str:
    """State a term's bounds at the largest Γ."""
    gamma, lower, upper = (
        curves.gammas[-1],
        curves.lower[term, -1],
        curves.upper[term, -1],
    )
    interval = format_interval(
        curves.joint_ci_lower[term, -1], curves.joint_ci_upper[term, -1], format_number
    )
    is_point = np.isclose(lower, upper, rtol=1e-12, atol=0)
    size = f"between {format_number(lower)} and {format_number(upper)}"
    if is_point:
        size = format_number(curves.estimate[term])
    change = f"a hidden factor {scale.effect.format(decisions)} by"
    if gamma == 1:
        condition = "if nothing hidden affected the decisions"
    elif is_point:
        condition = f"even if {change} {gamma:g} times"
    else:
        condition = f"unless {change} more than {gamma:g} times"
    return f"{subject.text} is {size}{interval}, {condition}."


def format_best_value(
    table: pd.DataFrame, qualifier: str, higher_is_better: bool
) -> str:
    """Name the policy with the extreme value in one group's `table`."""
    format_number = choose_number_format(table)
    estimator = "dr" if "dr" in set(table.estimator) else table.estimator.iloc[0]
    rows = table[table.estimator == estimator]
    best = rows.loc[(rows.estimate * (1 if higher_is_better else -1)).idxmax()]
    extreme = "highest" if higher_is_better else "lowest"
    claim = f"has the {extreme} estimate," if len(rows) > 1 else "is worth"
    interval = format_interval(
        best.joint_ci_lower, best.joint_ci_upper, format_number, ""
    )
    method = f" by the {estimator} estimator" if len(rows) < len(table) else ""
    overlaps = (rows.joint_ci_lower <= best.joint_ci_upper) & (
        rows.joint_ci_upper >= best.joint_ci_lower
    )
    tie = " Its interval overlaps another's." if overlaps.sum() > 1 else ""
    return (
        f"{unwrap_scalar(best.policy)!r} {claim}"
        f" {format_number(best.estimate)}{interval}{qualifier}{method}, if nothing"
        f" hidden affected the decisions.{tie} compare_policies() shows how much"
        " confounding would overturn a choice."
    )


def format_benchmark_conclusion(
    table: pd.DataFrame, decisions: str, scale: Scale
) -> str:
    """Describe a hidden factor as strong as the strongest finite benchmark."""
    top = table.loc[table.gamma.replace(math.inf, 0).idxmax()]
    is_strongest = len(table) > 1 and top.gamma == table.gamma.max()
    rank = ", the strongest of these," if is_strongest else ""
    strength = "without limit"
    if math.isfinite(top.gamma):
        strength = f"by {format_odds_ratio(top.gamma)} times"
    if math.isfinite(top.gamma + top.ci_lower):
        strength += (
            f" ({format_odds_ratio(top.ci_lower)} to {format_odds_ratio(top.ci_upper)})"
        )
    return (
        f"A hidden factor as strong as {top.covariate!r}{rank} "
        f"{scale.effect.format(decisions)} {strength}. A benchmark is context, never a "
        "pass or fail: what is hidden may be stronger than anything recorded."
    )


def finish_sentence(sentence: str, method: str | None) -> str:
    """Attribute `sentence` to `method`, and capitalise only its first letter."""
    text = sentence if method is None else f"by the {method}, {sentence}"
    return text[:1].upper() + text[1:]


def format_interval(
    lower: float,
    upper: float,
    format_number: NumberFormat,
    suffix: str = " allowing for sampling error",
) -> str:
    if np.isnan(lower):
        return ""
    return f" ({format_number(lower)} to {format_number(upper)}{suffix})"


def describe_times(context: FormulaContext, times: Sequence[float]) -> tuple[str, str]:
    first, last = (f"{time:g}" for time in (times[0], times[-1]))
    if get_time_label(context) is None:
        steps = (int(times[0]) - 1, int(times[-1]) - 1)
        first, last = (f"step {t + 1}{format_step_time(context, [t])}" for t in steps)
    text = f"{len(times):,}, from {first} to {last}" if len(times) > 1 else first
    return "Times", f"{text}; tidy() has all" if len(
        times
    ) > _MAX_LISTED_TIMES else text


def select_listed_times(times: Sequence[float]) -> list[float]:
    """Return all of a few `times`, or else some that are evenly spread."""
    if len(times) <= _MAX_LISTED_TIMES:
        return list(times)
    targets = times[-1] * np.arange(1, _SPREAD_TIMES + 1) / _SPREAD_TIMES
    nearest = np.abs(np.subtract.outer(targets, times)).argmin(axis=1)
    return [times[index] for index in np.unique(nearest)]

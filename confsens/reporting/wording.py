"""The words of a summary: the lines that head it, and the sentences that end it."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Protocol

import numpy as np
import pandas as pd

from confsens.data.context import FormulaContext
from confsens.data.declaration import LoggedModel, PropensitySpec
from confsens.data.endings import list_censored_labels
from confsens.data.episodes import Outcome
from confsens.data.follow_up import Ending, FollowUp
from confsens.data.preprocessing import list_propensity_specs
from confsens.diagnostics.checks import Finding
from confsens.formula.frames import has_common_time, read_time_values
from confsens.formula.parsing import Formula, format_term
from confsens.inference.axes import Times
from confsens.inference.bootstrap import BootstrapOptions
from confsens.inference.critical import SEARCH_LIMIT, CriticalGamma
from confsens.inference.estimate import DIFFERENCE, HAZARD_RATIO
from confsens.inference.estimation import Estimation
from confsens.inference.limits import BoundCurves
from confsens.models.fits import NuisanceFits
from confsens.reporting.entry import describe_entry
from confsens.reporting.summary import (
    Block,
    NumberFormat,
    Table,
    TextBlock,
    format_count,
    format_gamma,
    format_percent,
    format_steps,
)
from confsens.reporting.tables import choose_number_format, format_odds_ratio
from confsens.sensitivity.model import Bound, Sensitivity
from confsens.solvers.optimizers import SolverReport
from confsens.validation import ROSENBAUM, Scale, format_items, unwrap_scalar

type KeyValuePairs = list[tuple[str, str]]

_ARMS = {"treated": "treated", "control": "controls"}
_COUNT_HEADERS = {"n": "", "events": "events", "ess": "ESS"}
_SOLVER_ROLES = {
    "cvxpy": "cvxpy, after a Newton presolve",
    "cvxpy-full": "cvxpy, on every row with no presolve",
    "newton": "Newton's method",
    "interior-point": "an interior-point method, without cvxpy",
}

_MAX_LISTED_TIMES = 6
_SPREAD_TIMES = 4


def describe_model(
    context: FormulaContext, fits: NuisanceFits, outcome: Outcome
) -> KeyValuePairs:
    """Describe the data, and each model as it was fitted."""
    specs = list(enumerate(context.specs))
    returns = format_return_name(context)
    if len(specs) > 1 and context.settings.discount != 1:
        returns += f", discounted by {context.settings.discount:g} a step"
    family = "binomial" if outcome.is_binomial else "gaussian"
    if fits.data.has_durations:
        family = "discrete hazard" if fits.data.has_outcome_estimator else "Cox"
    return [
        ("Data", describe_data(context, fits)),
        (
            "Return",
            f"{returns} ({family} models)",
        ),
        *_describe_follow_up(context, fits.data.follow_up),
        *describe_entry(context, fits),
        *describe_by_step(
            "Propensity",
            [
                _format_spec(context, s, t)
                for t, s in enumerate(list_propensity_specs(context, fits.data))
            ],
        ),
        *_describe_censoring(context, fits.data.follow_up),
        *describe_by_step(
            "Outcome",
            [
                _format_formula(context, s.outcome, t, s.estimator)
                + (" (pooled)" if s.is_pooled else "")
                for t, s in specs
            ],
        ),
    ]


def _describe_censoring(
    context: FormulaContext, follow_up: FollowUp | None
) -> KeyValuePairs:
    omitted = follow_up.omitted_terms if follow_up else {}
    models = [spec.censoring for spec in context.specs]
    if (model := models[0]) and model.formula and Ending.CENSORED in omitted:
        formula = model.formula.remove_terms(omitted[Ending.CENSORED])
        models[0] = replace(model, formula=formula)
    texts = [_format_spec(context, model, step) for step, model in enumerate(models)]
    names = {
        Ending.CENSORED: "censoring",
        Ending.PLANNED: "planned censoring",
        Ending.PREVENTED: "competing event",
    }
    omissions = [
        ("", f"the {name} model omits {' + '.join(map(format_term, omitted[ending]))}")
        for ending, name in names.items()
        if omitted.get(ending)
    ]
    conditions = [
        s.administrative.text if s.administrative else None for s in context.specs
    ]
    return [
        *describe_by_step("Censoring", texts),
        *omissions,
        *describe_by_step("Planned", conditions),
    ]


def _describe_follow_up(
    context: FormulaContext, follow_up: FollowUp | None
) -> KeyValuePairs:
    if follow_up is None:
        return []
    counts = np.bincount(follow_up.endings, minlength=len(Ending))
    events, competing, prevented, planned, censored = counts.tolist()
    parts = [format_count(events, "event")]
    if competing + prevented:
        parts.append(format_count(competing + prevented, "competing event"))
    if follow_up.regressors is not None:
        text = f"{planned + censored:,} censored"
        if planned:
            text += f" ({planned:,} as planned)"
        parts.append(f"{text}; the last time is {follow_up.times[-1]:g}")
    pairs = [("Follow-up", ", ".join(parts))]
    labels = list_censored_labels(context.history, context.specs, follow_up)
    if texts := [f"{name} = {format_items(x, 30)}" for name, x in labels.items()]:
        pairs.append(("Censored", "; ".join(texts)))
    if names := dict.fromkeys(s.competing.text for s in context.specs if s.competing):
        effect = "total effect (cumulative incidence)"
        if context.settings.is_direct:
            effect = "direct effect (treated as censoring)"
        pairs.append(("Competing", f"{', '.join(names)}; {effect}"))
    return pairs


def describe_data(context: FormulaContext, fits: NuisanceFits) -> str:
    data, settings = fits.data, context.settings
    parts = [format_count(fits.n_episodes, "episode")]
    if len(fits.steps) > 1:
        count = sum(step.decision_count for step in data.steps)
        parts.append(f"{count:,} decisions over {len(fits.steps)} steps")
    parts.append(f"actions {format_items(context.action_labels)}")
    if data.clusters is not None:
        clusters = format_count(int(data.clusters.max()) + 1, "cluster")
        parts.append(f"{clusters} of {settings.cluster}")
    if settings.weights is not None:
        parts.append(f"weighted by {settings.weights}")
    if not data.is_complete.all():
        parts.append(f"{(~data.is_complete).sum():,} lost to follow-up")
    if context.n_incomplete:
        parts.append(f"{context.n_incomplete:,} more dropped for missing values")
    if context.n_zero_weight:
        parts.append(f"{context.n_zero_weight:,} more dropped for a weight of 0")
    return "; ".join(parts)


def describe_confounding(
    context: FormulaContext, outcome: Outcome, sensitivity: Sensitivity, basis: object
) -> KeyValuePairs:
    scale = sensitivity.model.scale
    pairs, powers, steps = [], sensitivity.powers, sensitivity.steps
    if scale != ROSENBAUM:
        pairs.append(
            ("Sensitivity", f"{scale.name} model, of strength {scale.parameter}")
        )
    has_steps, power = len(context.specs) > 1, sensitivity.censoring_power
    exponents = [(f"at step {t + 1}", p) for t, p in powers.items() if p != 1]
    exponents += [("for drop-out", power)] if power not in (0, 1) else []
    if power or exponents or (powers and has_steps):
        parts = (
            [format_steps(steps) + format_step_time(context, steps)] if steps else []
        )
        text = " and ".join(parts + ["drop-out"] * bool(power))
        text += "".join(f"; {scale.parameter}^{p:g} {where}" for where, p in exponents)
        pairs.append(("Confounded", text))
    if powers and (has_steps or sensitivity.is_memoryless):
        text = "persistent: it may last through an episode"
        if sensitivity.uses_memoryless_pass(outcome):
            text = "memoryless: drawn afresh at each step"
        pairs.append(("Confounder", text))
    if basis is not None or sensitivity.penalty:
        penalty = f", penalty {sensitivity.penalty:g}" if sensitivity.penalty else ""
        pairs.append(("Basis", f"{basis or 'that of the outcome'}{penalty}"))
    return pairs


def describe_methods(
    results: Sequence[Estimation], solver_status: str
) -> KeyValuePairs:
    methods = []
    by_kind: dict[str, list[str]] = {}
    for result in results:
        estimand, text = result.estimand, result.method
        if estimand.estimator.is_cross_fitted:
            text += f" ({describe_folds(estimand.fits)})"
        if isinstance(estimand.estimator, Bound) and estimand.estimator.normalize:
            text += " (normalised)"
        methods.append(text)
        by_kind.setdefault(_format_method(result.options), []).append(result.method)
    kinds = [f"{kind} for {', '.join(names)}" for kind, names in by_kind.items()]
    method = " and ".join(kinds) if len(kinds) > 1 else None
    intervals = describe_intervals(results[0].options, method)
    if results[0].options.n_boot and len(results[0].estimate.value) > 1:
        intervals += "; pointwise in the table, simultaneous in the conclusions"
    return [
        ("Method", ", ".join(methods)),
        *([("Solver", solver_status)] if solver_status else []),
        ("Intervals", intervals),
    ]


def describe_solver(report: SolverReport) -> str:
    grid = f"a grid of {report.threshold_count} thresholds, which errs on the wide side"
    if not report.program_count and report.threshold_count:
        return f"none needed: {grid}"
    if not report.program_count:
        return "none needed: these bounds have a closed form"
    text = (
        f"{_SOLVER_ROLES[report.solver]}: optimal in all {report.program_count:,} "
        f"programs; largest {report.criterion} on all rows {report.largest_error:.0e}"
    )
    return f"{text}; for several steps, {grid}" if report.threshold_count else text


def describe_benchmark_fit(
    context: FormulaContext, response: Hashable, formula: Formula, steps: Sequence[int]
) -> str:
    prefix = f"{format_steps(steps)}: " if len(context.specs) > 1 else ""
    suffix = " (pooled)" if len(steps) > 1 else ""
    return f"{prefix}{response} ~ {formula.right_side}{suffix}"


def describe_folds(fits: NuisanceFits) -> str:
    if not fits.splits:
        return "fitted in sample"
    repeats = f", {len(fits.splits)} splits" if len(fits.splits) > 1 else ""
    return f"{fits.splits[0].max() + 1} folds{repeats}, seed {fits.seed}"


def describe_intervals(options: BootstrapOptions, method: str | None = None) -> str:
    if not options.n_boot:
        return "none (n_boot=0)"
    return f"{100 * options.level:g}%, {method or _format_method(options)}"


def describe_by_step(label: str, texts: Sequence[str | None]) -> KeyValuePairs:
    """Return a line for each run of steps with the same text."""
    runs = [
        (text, list(steps))
        for text, steps in groupby(range(len(texts)), texts.__getitem__)
    ]
    lines = [
        text if len(runs) == 1 else f"{format_steps(steps)}: {text}"
        for text, steps in runs
        if text
    ]
    return [("" if i else label, line) for i, line in enumerate(lines)]


def format_return_name(context: FormulaContext) -> str:
    """Return a short name for the return, for an axis label."""
    if context.specs[0].is_event:
        horizon, label = context.settings.horizon, get_time_label(context)
        if label is None:
            horizon = len(context.specs)
        suffix = "" if horizon is None else Times(label=label).format_value(horizon)
        return f"risk of {format_event_name(context)}{suffix}"
    names = " + ".join(dict.fromkeys(spec.reward.text for spec in context.specs))
    if len(context.specs) == 1:
        return names
    if context.return_type == "sum":
        return f"total {names}"
    return f"final {context.specs[-1].reward.text}"


def format_event_name(context: FormulaContext) -> str:
    names = {spec.reward.text for spec in context.specs}
    return names.pop() if len(names) == 1 else "the event"


def get_time_label(context: FormulaContext) -> str | None:
    """Return the time in `Surv`, or None if the times are steps."""
    duration = context.specs[0].outcome.duration
    return duration.text if duration else None


def _format_method(options: BootstrapOptions) -> str:
    if options.kind == "refit":
        prefix = "Wald, with standard errors from a " * options.is_wald
        return f"{prefix}refit bootstrap, {options.n_boot:,} replicates"
    return "Wald" if options.is_wald else "score bootstrap (saddlepoint)"


def format_step_time(context: FormulaContext, steps: list[int]) -> str:
    """Return the time of a single step, if all episodes agree on it."""
    history, column = context.history, context.settings.time
    if column is None or len(steps) > 1:
        return ""
    timeline, (step,) = history.timeline, steps
    if not has_common_time(timeline, read_time_values(history.frame, column), step):
        return ""
    times = history.frame[column].take(timeline.rows[step]).unique()
    text = f" ({column} = {min(map(str, times), key=len)})"
    return text if text != f" (step = {step + 1})" else ""


def _format_spec(
    context: FormulaContext, spec: PropensitySpec | None, step: int
) -> str | None:
    if spec is None:
        return None
    if isinstance(spec.model, LoggedModel) or spec.formula is None:
        return f"{spec.column}, logged in {format_items(spec.probability_columns, 2)}"
    text = _format_formula(context, spec.formula, step, spec.model.estimator)
    return f"{text} (pooled)" if spec.is_pooled else text


def _format_formula(
    context: FormulaContext, formula: Formula, step: int, estimator: object
) -> str:
    restricted = context.restrict_formula(formula, step, may_read_action=True)
    text = f"{formula.left_side} ~ {restricted.right_side}".strip()
    return text if estimator is None else f"{text} (by {type(estimator).__name__})"


def format_population(target: str, trim: tuple[float, float] | None) -> str:
    """Return the phrase that follows "the effect", which is empty for everyone."""
    if target == "overlap":
        return f" in the overlap population{_format_trim(trim)}"
    if target in _ARMS:
        return f" among the {_ARMS[target]}{_format_trim(trim)}"
    if target != "all":
        return f" among those{_format_trim(trim)} for whom {target}"
    return "" if trim is None else f" among those{_format_trim(trim)}"


def describe_population(
    target: str, trim: tuple[float, float] | None, count: int, total: int, ess: float
) -> str:
    """`count` episodes are in the target, of `total` before trimming."""
    size = f"{count:,}" if trim is None else f"{count:,} of {total:,}"
    text = f"the {size} {_ARMS.get(target, 'episodes')}{_format_trim(trim)}"
    if target == "overlap":
        return (
            f"the overlap population: {text}, weighted by the product of the two "
            f"propensities (effective size {ess:,.0f})"
        )
    return text if target in ("all", *_ARMS) else f"{text} for which {target}"


def describe_target(population: str) -> tuple[tuple[str, str], ...]:
    return (("Target", population),) if population else ()


def describe_pooling(count: int) -> tuple[str, str]:
    return (
        "Imputations",
        f"{count}, pooled by Rubin's rules. Warnings are from all of them, and the "
        "other diagnostics from the one with the smallest ESS",
    )


def build_subgroup_blocks(counts: pd.DataFrame, tests: pd.DataFrame) -> list[Block]:
    """Return the table of each level's arms, and the heterogeneity tests."""
    headers = [
        _COUNT_HEADERS[kind] or arm for kind, arm in counts.columns.str.split("_")
    ]
    rows = [
        [str(term), *(f"{value:,.0f}" for value in values)]
        for term, values in zip(counts.index, counts.to_numpy(), strict=True)
    ]
    sentences = [
        _format_test(str(name), *row)
        for name, row in zip(tests.index, tests.to_numpy(), strict=True)
    ]
    return [
        Table(["term", *headers], rows, 1, "Subgroups"),
        TextBlock(sentences, "Heterogeneity, assuming no hidden confounding", True),
    ]


def label_subgroups(terms: Sequence[object], counts: pd.DataFrame) -> list[str]:
    sizes = counts.n_treated + counts.n_control
    return [f"{term} (n = {sizes[term]:,.0f})" for term in terms]


def _format_test(
    name: str, levels: float, tested: float, statistic: float, p_value: float
) -> str:
    if tested < 2:
        return f"{name}: no test, as fewer than 2 levels have a finite standard error."
    if np.isnan(p_value):
        return (
            f"{name}: no test, as its {tested:.0f} levels outnumber the effective "
            "clusters or the refits. Merge some levels."
        )
    p_text = "p < 0.001" if p_value < 0.001 else f"p = {p_value:.2g}"
    subset = f"{tested:.0f} of " if tested < levels else ""
    text = (
        f"{name}: {p_text} for equal effects in {subset}its {levels:.0f} levels "
        f"(Wald statistic {statistic:.2f})."
    )
    return f"{text} The others have no finite standard error." if subset else text


def _format_trim(trim: tuple[float, float] | None) -> str:
    return f" with a propensity from {trim[0]:g} to {trim[1]:g}" if trim else ""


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


def describe_scale(
    effect_scale: str, follow_up: FollowUp | None = None
) -> KeyValuePairs:
    if effect_scale == DIFFERENCE:
        return []
    text = f"{format_measure(effect_scale)} of the two means"
    if effect_scale == HAZARD_RATIO:
        text = "marginal cumulative hazard ratio by that time"
        if follow_up is not None and Ending.COMPETING in follow_up.endings:
            text += ", of subdistribution hazards"
        text += " (not a Cox coefficient)"
    return [("Scale", f"{text}; standard errors are of its logarithm")]


def build_conclusion_block(sentences: Sequence[str], warning_count: int) -> TextBlock:
    """Open with a pointer to any warnings, so that it is not quoted without them."""
    noun = "warnings" if warning_count > 1 else "warning"
    caveat = (
        [f"What follows is in doubt: see the {noun} above."] if warning_count else []
    )
    return TextBlock([*caveat, *sentences], "Conclusion")


def format_change(sensitivity: Sensitivity, outcome: Outcome, decisions: str) -> str:
    """Return "a hidden factor changes the odds of … by {} times", to be given Γ."""
    scale, choices = sensitivity.model.scale, [decisions] * bool(sensitivity.powers)
    choices += ["drop-out"] * sensitivity.covers_drop_out
    subject, size = "a hidden factor", "{} times"
    if sensitivity.uses_memoryless_pass(outcome):
        subject = "a memoryless hidden factor"
        if sensitivity.covers_drop_out:
            subject = "a hidden factor (memoryless for the decisions)"
    if {sensitivity.censoring_power, *sensitivity.powers.values()} - {0, 1}:
        size = f"the declared powers of a {scale.parameter} of {{}}"
    return f"{subject} {scale.effect.format(' and of '.join(choices))} by {size}"


def format_verdict(
    subject: Subject,
    critical: CriticalGamma,
    threshold: float,
    change: str,
    scale: Scale,
) -> str:
    """State which side of `threshold` a term is on, and up to which Γ."""
    claim = subject.format_claim(critical.is_above, threshold)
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
        limit = change.format(f"{SEARCH_LIMIT:,.0f}")
        text = f"{claim} even if {limit}, where the search ends"
    else:
        size = f"more than {format_gamma(critical.gamma)}"
        text = f"{claim} unless {change.format(size)}"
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
    change: str,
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
    if gamma == 1:
        condition = "if nothing hidden affected the decisions"
    elif is_point:
        condition = "even if " + change.format(f"{gamma:g}")
    else:
        condition = "unless " + change.format(f"more than {gamma:g}")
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


def format_control_conclusion(table: pd.DataFrame, decisions: str, scale: Scale) -> str:
    """State how much confounding the strongest negative control shows."""
    has_limits = table.ci_lower.notna().all()
    top = table.loc[table["ci_lower" if has_limits else "gamma"].idxmax()]
    if not has_limits:
        claim = "Without confidence limits, a negative control sets no lower limit."
    elif top.ci_lower == 1:
        claim = (
            "No negative control shows confounding beyond sampling error. That does not"
            " show that nothing is hidden."
        )
    else:
        claim = (
            f"To explain the negative control {top.covariate!r}, a hidden factor "
            f"{scale.effect.format(decisions)} by at least "
            f"{format_gamma(top.ci_lower)} times, allowing for sampling error."
        )
    return (
        f"{claim} A control reveals only the hidden factors that it shares with the "
        f"outcome, so the true {scale.parameter} may be larger."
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


def format_quantile_warning(name: Hashable, probability: float, size: float) -> str:
    return (
        f"The {probability:g} quantile for {name!r} rests on an effective sample size "
        f"of {size:.1f}, so its interval may be too narrow. Ask for a lower "
        "probability, or use compute_restricted_mean()."
    )


def select_listed_times(times: Sequence[float], origin: float) -> list[float]:
    """Return all of a few `times`, or else some that are evenly spread."""
    if len(times) <= _MAX_LISTED_TIMES:
        return list(times)
    targets = np.linspace(origin, times[-1], _SPREAD_TIMES + 1)[1:]
    nearest = np.abs(np.subtract.outer(targets, times)).argmin(axis=1)
    return [times[index] for index in np.unique(nearest)]

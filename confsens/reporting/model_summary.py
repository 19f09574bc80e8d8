"""The summary of a `DecisionModel`: its formulas and its fitted coefficients."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np
import scipy

from confsens.arrays import FloatArray
from confsens.data.context import FormulaContext, resolve_propensity_formula
from confsens.data.declaration import PropensitySpec
from confsens.data.episodes import Outcome, Stage
from confsens.data.preprocessing import (
    group_propensity_specs,
    list_censoring_specs,
    list_propensity_specs,
)
from confsens.formula.parsing import format_term
from confsens.models.coefficients import (
    PropensityData,
    build_propensity_data,
    fit_intercepts,
    fit_logistic,
)
from confsens.models.fits import NuisanceFits, stack_probabilities
from confsens.reporting.summary import (
    Block,
    KeyValueBlock,
    Summary,
    Table,
    TextBlock,
    format_count,
    format_steps,
)
from confsens.reporting.wording import KeyValuePairs, describe_folds, describe_model
from confsens.validation import format_items, unwrap_scalar

_TITLES = {
    None: "Propensity",
    Stage.PLANNED_BEFORE_OUTCOME: "Planned censoring",
    Stage.BEFORE_OUTCOME: "Censoring",
    Stage.COMPETING: "Competing event",
    Stage.PLANNED_AFTER_OUTCOME: "Planned censoring",
    Stage.AFTER_OUTCOME: "Censoring",
}


def build_model_summary(
    context: FormulaContext, fits: NuisanceFits, outcome: Outcome
) -> Summary:
    """Return the summary of the formulas and the propensity and censoring models."""
    header = [
        *describe_model(context, fits, outcome),
        *_describe_omitted_terms(context),
        ("Folds", describe_folds(fits)),
    ]
    blocks: list[Block] = [KeyValueBlock(header)]
    for stage in _TITLES:
        specs = (
            list_propensity_specs(context, fits.data)
            if stage is None
            else list_censoring_specs(context, stage)
        )
        for spec, steps in group_propensity_specs(specs):
            if spec.formula is not None:
                blocks += _build_fit_blocks(context, fits, stage, spec, steps)
    return Summary("Decision model", blocks)


def _describe_omitted_terms(context: FormulaContext) -> KeyValuePairs:
    """List the terms that are undefined at a step, grouping consecutive steps."""

    def list_omitted_terms(step: int) -> list[str]:
        names = []
        for formula in context.specs[step].formulas:
            defined = context.restrict_formula(formula, step, may_read_action=True)
            names += [format_term(x) for x in formula.terms if x not in defined.terms]
        return list(dict.fromkeys(names))

    lines = [
        f"{format_steps(list(steps))}: {', '.join(names)} (undefined)"
        for names, steps in groupby(range(len(context.specs)), list_omitted_terms)
        if names
    ]
    return [("" if i else "Omitted", line) for i, line in enumerate(lines)]


def _build_fit_blocks(
    context: FormulaContext,
    fits: NuisanceFits,
    stage: Stage | None,
    spec: PropensitySpec,
    steps: Sequence[int],
) -> list[Block]:
    """Return the coefficients and notes of the model that `steps` share."""
    title = _TITLES[stage]
    response = title.lower() if spec.column is None else str(spec.column)
    if stage is not None and stage.follows_outcome and spec.column is not None:
        title += " after the outcome"
    if len(context.specs) > 1:
        title += f", {format_steps(steps)}"
    if spec.estimator is not None:
        name = type(spec.estimator).__name__
        return [TextBlock([f"Fitted by {name}; coefficients are not reported."], title)]
    formula = resolve_propensity_formula(context, spec, steps)
    data = build_propensity_data(context, fits, formula, steps, stage)
    reference, *classes = (
        unwrap_scalar(context.action_labels[code] if stage is None else code)
        for code in data.classes
    )
    decisions = format_count(len(data.class_codes), "decision")
    if not classes:
        text = f"{response} is {reference!r} in all {decisions}, so no model is fitted."
        return [TextBlock([text], title)]
    if data.encoding.group_term and not data.encoding.names:
        return [TextBlock(_describe_fixed_effects(data), title)]

    modelled = repr(classes[0]) if len(classes) == 1 else "each value"
    odds = f"{response} = {modelled} against {reference!r}"
    notes, units = [f"Log odds of {odds}, from {decisions}."], None
    if robust_to := _describe_robust_covariance(context, data):
        notes.append(f"Standard errors are robust to {robust_to}.")
        units = data.units
    notes += _describe_fixed_effects(data)
    names = [] if data.encoding.group_term else ["Intercept"]
    is_kept = [True] * len(names)
    if data.encoding.names:
        fitted = stack_probabilities(fits.get_probabilities(stage), steps)
        model = fit_logistic(data.design, data.class_codes, data.weights, fitted)
        coefficients, std_errors = model.coefficients, model.compute_std_errors(units)
        names += data.encoding.names
        is_kept += model.whitening.is_kept.tolist()
        notes += _describe_degenerate_terms(
            names, is_kept, model.n_separated, std_errors
        )
    else:
        coefficients, std_errors = fit_intercepts(data.class_codes, data.weights, units)

    rows = []
    for index, label in enumerate(classes):
        cells = _format_terms(names, is_kept, coefficients[index], std_errors[index])
        rows += [["" if i else str(label), *row] for i, row in enumerate(cells)]
    header = [response, "term", "coefficient", "std. error", "z", "p"]
    table = Table(header, rows, 2, title)
    if len(classes) == 1:
        table = Table(header[1:], [row[1:] for row in rows], 1, title)
    return [table, TextBlock([" ".join(notes)])]


def _describe_robust_covariance(context: FormulaContext, data: PropensityData) -> str:
    reasons = ["the weights"] if np.ptp(data.weights) > 0 else []
    if context.settings.cluster is not None:
        reasons.append(f"clustering by {context.settings.cluster}")
    return " and ".join(reasons)


def _format_terms(
    names: list[str], is_kept: list[bool], estimates: FloatArray, std_errors: FloatArray
) -> Iterator[list[str]]:
    """Yield a row per term. `estimates` starts with any fixed effects."""
    terms = zip(names, is_kept, estimates[-len(names) :], std_errors, strict=True)
    for name, is_term_kept, estimate, error in terms:
        cells = _format_coefficient(estimate, error) if is_term_kept else ["aliased"]
        yield [name, *cells] + [""] * (4 - len(cells))


def _format_coefficient(estimate: float, std_error: float) -> list[str]:
    if np.isinf(std_error):
        return ["separated"]
    number_format = "z.4f" if 1e-3 <= std_error < 1e5 else "z.3e"
    cells = [format(estimate, number_format), format(std_error, number_format)]
    if std_error == 0:
        return cells
    z = estimate / std_error
    p_value = 2 * scipy.special.ndtr(-abs(z))
    return [*cells, f"{z:z.2f}", f"{p_value:.3f}" if p_value >= 0.001 else "<0.001"]


def _describe_fixed_effects(data: PropensityData) -> list[str]:
    if (groups := data.design.group_codes) is None:
        return []
    sizes, n_classes = np.bincount(groups), len(data.classes)
    text = (
        f"{format_term(data.encoding.group_term)} has an intercept for each of "
        f"{len(sizes):,} levels (not shown), with {sizes.min():,} to "
        f"{sizes.max():,} decisions per level (median {np.median(sizes):,.0f})."
    )
    observed_pairs = np.unique(groups.astype(np.int64) * n_classes + data.class_codes)
    incomplete = sizes[np.bincount(observed_pairs // n_classes) < n_classes]
    if len(incomplete):
        decisions = format_count(int(incomplete.sum()), "decision")
        text += (
            f" In {len(incomplete):,} of them ({decisions}), at least one value is "
            "never observed and has a fitted probability of 0."
        )
    return [text]


def _describe_degenerate_terms(
    names: list[str], is_kept: list[bool], n_separated: int, std_errors: FloatArray
) -> Iterator[str]:
    if aliased := [name for i, name in enumerate(names) if not is_kept[i]]:
        yield (
            f"Aliased terms were dropped: {format_items(aliased)} (constant, or "
            "collinear with other terms)."
        )
    if np.isinf(std_errors).any():
        yield (
            "Separation: at least one value has a fitted probability of 0 in "
            f"{format_count(n_separated, 'decision')}. Terms marked "
            "'separated' have no finite coefficient. If this positivity violation is "
            "random rather than structural, merge rare levels or drop terms."
        )

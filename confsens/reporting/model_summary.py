"""The summary of a `DecisionModel`: its formulas and its fitted coefficients."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import numpy as np
import scipy

from confsens.arrays import BoolArray, FloatArray
from confsens.data.assembly import list_censoring_specs, list_propensity_specs
from confsens.data.declaration import PropensitySpec
from confsens.data.episodes import Stage
from confsens.data.outcome import Outcome
from confsens.data.preprocessing import (
    FormulaContext,
    group_propensity_specs,
    resolve_propensity_formula,
)
from confsens.formula.parsing import format_term
from confsens.models.coefficients import (
    PropensityData,
    build_propensity_data,
    fit_intercepts,
    fit_logistic,
)
from confsens.models.fits import NuisanceFits, stack_probabilities
from confsens.reporting.header import (
    KeyValuePairs,
    describe_folds,
    describe_model,
)
from confsens.reporting.summary import (
    Block,
    KeyValueBlock,
    Summary,
    Table,
    TextBlock,
    blank_repeats,
    format_count,
    format_steps,
)
from confsens.validation import format_items, unwrap_scalar

_TITLES = {
    None: "Propensity",
    Stage.BEFORE_OUTCOME: "Censoring",
    Stage.COMPETING: "Competing event",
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
            available_terms = context.restrict_formula(
                formula, step, may_read_action=True
            ).terms
            names += [
                format_term(term)
                for term in formula.terms
                if term not in available_terms
            ]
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
    title = _TITLES[stage] + f", {format_steps(steps)}" * (len(context.specs) > 1)
    if (estimator := spec.estimator) is not None:
        return [
            TextBlock(
                [
                    f"Fitted by {type(estimator).__name__}; coefficients are not "
                    "reported."
                ],
                title,
            )
        ]
    response = _TITLES[stage].lower() if spec.column is None else str(spec.column)
    data = build_propensity_data(
        context,
        fits,
        resolve_propensity_formula(context, spec, steps),
        steps,
        stage,
    )
    labels = [
        unwrap_scalar(context.action_labels[code] if stage is None else code)
        for code in data.classes
    ]
    decisions = format_count(len(data.class_codes), "decision")
    if len(labels) == 1:
        return [
            TextBlock(
                [
                    f"{response} is {labels[0]!r} in all {decisions}, so no model "
                    "is fitted."
                ],
                title,
            )
        ]
    notes = list(_describe_fixed_effects(data))
    if data.encoding.group_term and not data.encoding.names:
        return [TextBlock(notes, title)]
    robust_to = _describe_robust_covariance(context, data)
    units = data.units if robust_to else None
    if data.encoding.names:
        fitted = stack_probabilities(fits.get_probabilities(stage), steps)
        model = fit_logistic(data.design, data.class_codes, data.weights, fitted)
        coefficients, std_errors = model.coefficients, model.compute_std_errors(units)
        is_kept = model.whitening.is_kept
        notes += _describe_degenerate_terms(
            data, is_kept, model.n_separated, std_errors
        )
    else:
        coefficients, std_errors = fit_intercepts(data.class_codes, data.weights, units)
        is_kept = np.ones(0, dtype=bool)
    modelled_class = f"{labels[1]!r}" if len(labels) == 2 else "each value"
    covariance_note = f" Standard errors are robust to {robust_to}." * bool(robust_to)
    notes.insert(
        0,
        f"Log odds of {response} = {modelled_class} against {labels[0]!r}, "
        f"from {decisions}.{covariance_note}",
    )
    table = _build_coefficient_table(
        data,
        is_kept,
        coefficients,
        std_errors,
        [response, *map(str, labels[1:])],
        title,
    )
    return [table, TextBlock([" ".join(notes)])]


def _describe_robust_covariance(context: FormulaContext, data: PropensityData) -> str:
    reasons = ["the weights"] * bool(np.ptp(data.weights) > 0)
    if context.settings.cluster is not None:
        reasons.append(f"clustering by {context.settings.cluster}")
    return " and ".join(reasons)


def _build_coefficient_table(
    data: PropensityData,
    is_column_kept: BoolArray,
    coefficients: FloatArray,
    std_errors: FloatArray,
    labels: list[str],
    title: str,
) -> Table:
    """`labels` holds the response name, followed by the non-reference classes."""
    intercept = ["Intercept"] * (not data.encoding.group_term)
    names = [*intercept, *data.encoding.names]
    kept_mask = [*map(bool, intercept), *is_column_kept]
    rows = [
        [
            label,
            name,
            *(
                _format_coefficient(estimate, std_error)
                if is_kept
                else ["aliased", "", "", ""]
            ),
        ]
        for label, estimates, class_std_errors in zip(
            labels[1:],
            coefficients[:, -len(names) :],
            std_errors,
            strict=True,
        )
        for name, is_kept, estimate, std_error in zip(
            names, kept_mask, estimates, class_std_errors, strict=True
        )
    ]
    header = [labels[0], "term", "coefficient", "std. error", "z", "p"]
    if len(labels) == 2:
        return Table(header[1:], [row[1:] for row in rows], 1, title)
    return Table(header, blank_repeats(rows, 1), 2, title)


def _format_coefficient(estimate: float, std_error: float) -> list[str]:
    if np.isinf(std_error):
        return ["separated", "", "", ""]
    use_fixed_point = 1e-3 <= std_error < 1e5
    cells = [
        f"{x:z.4f}" if use_fixed_point else f"{x:z.3e}" for x in (estimate, std_error)
    ]
    if std_error == 0:
        return [*cells, "", ""]
    p_value = 2 * scipy.special.ndtr(-abs(estimate / std_error))
    return [
        *cells,
        f"{estimate / std_error:z.2f}",
        f"{p_value:.3f}" if p_value >= 0.001 else "<0.001",
    ]


def _describe_fixed_effects(data: PropensityData) -> Iterator[str]:
    if data.design.group_codes is None:
        return
    sizes, n_classes = np.bincount(data.design.group_codes), len(data.classes)
    observed_pairs = np.unique(
        data.design.group_codes.astype(np.int64) * n_classes + data.class_codes
    )
    lacks_class = np.bincount(observed_pairs // n_classes) < n_classes
    affected_decisions = format_count(int(sizes[lacks_class].sum()), "decision")
    yield (
        f"{format_term(data.encoding.group_term)} has an intercept for each of "
        f"{len(sizes):,} levels (not shown), with {sizes.min():,} to "
        f"{sizes.max():,} decisions per level (median {np.median(sizes):,.0f})."
        + (
            f" In {lacks_class.sum():,} of them ({affected_decisions}), at least one "
            "value is never observed and has a fitted probability of 0."
        )
        * bool(lacks_class.any())
    )


def _describe_degenerate_terms(
    data: PropensityData, kept_mask: BoolArray, n_separated: int, std_errors: FloatArray
) -> Iterator[str]:
    if aliased := [
        name
        for name, is_kept in zip(data.encoding.names, kept_mask, strict=True)
        if not is_kept
    ]:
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

"""The follow-up of `Surv`, with the designs of its hazard models."""

from dataclasses import replace

import numpy as np

from confsens.arrays import BoolArray, FloatArray, IntArray
from confsens.data.context import FormulaContext, resolve_propensity_formula
from confsens.data.declaration import PropensitySpec
from confsens.data.durations import propagate_errors, rank_durations, read_durations
from confsens.data.endings import build_follow_up
from confsens.data.follow_up import Ending, FollowUp
from confsens.formula.parsing import Term

# A term above this hazard ratio determines censoring, as the date of entry does.
_MAX_HAZARD_RATIO = 30
# Quantiles of a term's score that delimit the two groups of that hazard ratio.
_REFERENCE_QUANTILE, _HIGH_RISK_QUANTILE = 0.75, 0.9
# With fewer censored episodes per coefficient, a term must lower the AIC.
_MIN_CENSORED_PER_COEFFICIENT = 10


def assemble_follow_up(context: FormulaContext) -> FollowUp:
    """Return the endings; with `Surv`, also the times and the Cox models' designs."""
    follow_up, spec = build_follow_up(context), context.specs[0]
    if (duration := spec.outcome.duration) is None:
        return follow_up
    times, ranks, tolerances = rank_durations(
        read_durations(context.history, spec),
        propagate_errors(context.history, duration),
    )
    follow_up = replace(follow_up, times=times, ranks=ranks, tolerances=tolerances)
    competing_model = spec.competing_models[-1] if spec.competing_models else None
    models = {
        Ending.PREVENTED: competing_model,
        Ending.PLANNED: spec.planned_model,
        Ending.CENSORED: spec.censoring,
    }
    designs, omitted_terms, stratified = {}, {}, set()
    for ending, model in models.items():
        if model is None or model.formula is None:
            continue
        if spec.action in dict(model.formula.list_references(0)):
            stratified.add(ending)
        if (follow_up.endings == ending).any():
            omitted_terms[ending] = _list_omitted_terms(
                context, model, follow_up, ending
            )
            formula = resolve_propensity_formula(context, model, [0])
            formula = formula.remove_terms(omitted_terms[ending])
            designs[ending] = context.build_whitened(
                formula, [0], use_groups=False
            ).design
    regressors = context.build_regressors(spec.outcome, [0], use_groups=False)
    return replace(
        follow_up,
        regressors=regressors,
        censoring_designs=designs,
        omitted_terms=omitted_terms,
        stratified=frozenset(stratified),
    )


def _list_omitted_terms(
    context: FormulaContext, model: PropensitySpec, follow_up: FollowUp, ending: Ending
) -> tuple[Term, ...]:
    """Return the `optional_terms` of `model` that would make `ending` almost certain.

    Such a term either determines it, or has too many coefficients and overfits.
    """
    formula = resolve_propensity_formula(context, model, [0])
    terms = [term for term in model.optional_terms if term in formula.terms]
    if not terms:
        return ()
    is_censored = follow_up.endings == ending
    # An episode that ends earlier in the order of `Ending` is not at risk at that time.
    exits = follow_up.ranks + (follow_up.endings >= ending)
    counts, at_risk = _count_risk_sets(exits, is_censored)
    residuals = is_censored - np.cumsum(counts / at_risk)[exits]
    count_per_action = is_censored.sum() / len(context.action_labels)
    omitted = []
    for term in terms:
        single = replace(formula, terms=(term,))
        uncached = replace(context, designs={})
        design = uncached.build_whitened(single, [0], use_groups=False).design.dense
        # The score test of a Cox model with this term alone, on whitened columns.
        gradient, column_count = design @ residuals, len(design)
        is_overfitted = (
            count_per_action < _MIN_CENSORED_PER_COEFFICIENT * column_count
            and gradient @ gradient / is_censored.sum() < 2 * column_count
        )
        scores = gradient @ design
        if is_overfitted or _determines_censoring(scores, exits, is_censored):
            omitted.append(term)
    return tuple(omitted)


def _determines_censoring(
    scores: FloatArray, exits: IntArray, is_censored: BoolArray
) -> bool:
    """Return whether censoring ends the follow-up of the highest `scores` abruptly.

    The hazard ratio covers only that group's last exits. There it diverges under
    administrative censoring, even with drop-out, but not under proportional hazards.
    """
    low, high = np.quantile(
        scores, [_REFERENCE_QUANTILE, _HIGH_RISK_QUANTILE], method="lower"
    )
    is_high_risk = (scores >= high) & (scores > scores.min())
    if not is_high_risk.any():
        return False
    last_exits = np.sort(exits[is_high_risk])[-int(2 * is_high_risk.sum() ** 0.5) :]
    is_reference = (scores <= low) & ~is_high_risk & (exits >= last_exits[0])
    if not is_reference.any():
        return False

    def sum_hazards(mask: BoolArray) -> float:
        counts, at_risk = _count_risk_sets(exits[mask], is_censored[mask])
        hazards = -np.log1p(-counts / (at_risk + 0.5))  # finite if all are censored
        return float(hazards[last_exits[0] : last_exits[-1] + 1].sum())

    # One pseudo-count keeps a small reference group from inflating the ratio.
    reference_hazard = sum_hazards(is_reference) + 1 / is_reference.sum()
    return bool(sum_hazards(is_high_risk) > _MAX_HAZARD_RATIO * reference_hazard)


def _count_risk_sets(
    exits: IntArray, is_censored: BoolArray
) -> tuple[np.ndarray, IntArray]:
    """Count the censored episodes, and those at risk, at each value of `exits`."""
    return np.bincount(exits, is_censored), np.bincount(exits)[::-1].cumsum()[::-1]

"""The follow-up of `Surv`, with the designs of its hazard models."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from confsens.arrays import BoolArray, FloatArray, IntArray
from confsens.data.context import FormulaContext, resolve_propensity_formula
from confsens.data.declaration import PropensitySpec, parse_action_term
from confsens.data.durations import propagate_errors, rank_durations, read_durations
from confsens.data.endings import build_follow_up
from confsens.data.entry import check_risk_sets, read_entry_times
from confsens.data.follow_up import Ending, Entry, FollowUp, HazardRegressors
from confsens.data.regressors import Regressors
from confsens.errors import FormulaError, LimitError
from confsens.formula.matrices import CategoricalFactor, evaluate_factor
from confsens.formula.parsing import Expression, Formula, Term, list_references

MAX_STRATA = 1_000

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
        read_durations(context.history, duration),
        propagate_errors(context.history, duration),
    )
    regressors = _build_outcome_regressors(context)
    follow_up = replace(
        follow_up,
        times=times,
        ranks=ranks,
        tolerances=tolerances,
        regressors=regressors,
        origin=context.settings.origin or 0.0,
    )
    if spec.entry_model is not None:
        follow_up = _add_entry(context, spec.entry_model, follow_up)
    competing_model = spec.competing_models[-1] if spec.competing_models else None
    models = {
        Ending.PREVENTED: competing_model,
        Ending.PLANNED: spec.planned_model,
        Ending.CENSORED: spec.censoring,
    }
    designs, omitted_terms = {}, {}
    for ending, model in models.items():
        if model is not None and (follow_up.endings == ending).any():
            omitted = _list_omitted_terms(context, model, follow_up, ending)
            designs[ending] = _build_weight_regressors(context, model, omitted)
            omitted_terms[ending] = omitted
    return replace(follow_up, censoring_designs=designs, omitted_terms=omitted_terms)


def _add_entry(
    context: FormulaContext, model: PropensitySpec, follow_up: FollowUp
) -> FollowUp:
    entries = read_entry_times(context, follow_up)
    factors = _list_strata_factors(context.specs[0].outcome)
    columns = [c for factor in factors for c, _ in list_references(factor, 0)]
    check_risk_sets(context, follow_up, entries, columns)
    ranks = np.minimum(follow_up.count_times(entries, "right"), follow_up.ranks)
    if not ranks.any():
        return follow_up
    entry = Entry(entries, ranks, _build_weight_regressors(context, model))
    return replace(follow_up, entry=entry)


def _build_outcome_regressors(context: FormulaContext) -> HazardRegressors:
    """An outcome formula that names the action has one fit for all actions."""
    spec = context.specs[0]
    formula = context.restrict_formula(spec.outcome, 0, may_read_action=True)
    factors, counterfactuals = _list_strata_factors(formula), {}
    strata = _encode_strata(context, factors)
    if spec.estimator is None:
        formula = formula.remove_terms(formula.strata_terms)
    if any((spec.action, 0) in list_references(factor, 0) for factor in factors):
        counterfactuals = dict(enumerate(strata[1:]))
        # This term makes the actions share their fit, and its coefficient stays 0.
        term = parse_action_term(context.history.frame, spec.action, False)
        if term[0].text not in {factor.text for factor in formula.factors}:
            formula = replace(formula, terms=(*formula.terms, term))
    plain = context.build_regressors(formula, [0], spec.estimator, use_groups=False)
    return HazardRegressors(
        plain.design,
        plain.counterfactual_designs,
        plain.estimator,
        plain.features,
        strata=strata[0],
        stratum_count=int(strata.max()) + 1,
        counterfactual_strata=counterfactuals,
        is_by_action=not plain.counterfactual_designs,
    )


def _build_weight_regressors(
    context: FormulaContext, model: PropensitySpec, omitted: Sequence[Term] = ()
) -> HazardRegressors:
    """A model of censoring or of entry that names the action is fitted for each."""
    formula = resolve_propensity_formula(context, model, [0]).remove_terms(omitted)
    strata, features = _encode_strata(context, _list_strata_factors(formula))[0], None
    if model.estimator is not None:
        features = Regressors(context.build_features(formula, [0])[0])
    slopes = formula.remove_terms(formula.strata_terms)
    return HazardRegressors(
        context.build_whitened(slopes, [0], use_groups=False).design,
        estimator=model.estimator,
        features=features,
        strata=strata,
        stratum_count=int(strata.max()) + 1,
        counterfactual_strata={},
        is_by_action=context.specs[0].action in dict(formula.list_references(0)),
    )


def _list_strata_factors(formula: Formula) -> list[Expression]:
    return list(dict.fromkeys(f for term in formula.strata_terms for f in term))


def _encode_strata(context: FormulaContext, factors: Sequence[Expression]) -> IntArray:
    """Return a row of stratum codes for the action taken, then one for each action.

    It has only the first row, unless one of `factors` reads the action.
    """
    view, action = context.history.build_view([0]), context.specs[0].action
    overrides: list[dict[Hashable, Any]] = [{action: x} for x in context.action_labels]
    codes = np.zeros((1, len(view)), dtype=np.intp)
    for factor in factors:
        views = [view]
        if (action, 0) in list_references(factor, 0):
            views += [replace(view, overrides=each) for each in overrides]
        values = [evaluate_factor(factor, each) for each in views]
        labelled = [value for value in values if isinstance(value, CategoricalFactor)]
        if len(labelled) < len(values):
            raise FormulaError(f"{factor.text!r} must have one label for each row.")
        levels = list(dict.fromkeys(x for value in labelled for x in value.levels))
        codes = codes * len(levels) + [each.recode(levels).codes for each in labelled]
        distinct, codes = np.unique(codes, return_inverse=True)
        if len(distinct) > MAX_STRATA:
            raise LimitError(
                f"With {factor.text}, there are {len(distinct):,} strata, and the "
                f"limit is {MAX_STRATA:,}. Merge levels, or bin the values with pd.cut."
            )
    return codes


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
    entries = np.zeros_like(exits) if follow_up.entry is None else follow_up.entry.ranks
    counts, at_risk = _count_risk_sets(entries, exits, is_censored)
    hazards = np.cumsum(counts / np.maximum(at_risk, 1))
    residuals = is_censored - (hazards[exits] - hazards[entries])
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
        if is_overfitted or _determines_censoring(scores, entries, exits, is_censored):
            omitted.append(term)
    return tuple(omitted)


def _determines_censoring(
    scores: FloatArray, entries: IntArray, exits: IntArray, is_censored: BoolArray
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
        counts, at_risk = _count_risk_sets(
            entries[mask], exits[mask], is_censored[mask]
        )
        hazards = -np.log1p(-counts / (at_risk + 0.5))  # finite if all are censored
        return float(hazards[last_exits[0] : last_exits[-1] + 1].sum())

    # One pseudo-count keeps a small reference group from inflating the ratio.
    reference_hazard = sum_hazards(is_reference) + 1 / is_reference.sum()
    return bool(sum_hazards(is_high_risk) > _MAX_HAZARD_RATIO * reference_hazard)


def _count_risk_sets(
    entries: IntArray, exits: IntArray, is_censored: BoolArray
) -> tuple[np.ndarray, IntArray]:
    """Count the censored episodes, and those at risk, at each value of `exits`."""
    changes = np.bincount(exits)
    changes -= np.bincount(entries, minlength=len(changes))
    return np.bincount(exits, is_censored), changes[::-1].cumsum()[::-1]

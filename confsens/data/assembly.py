"""Assembly of `EpisodeData` and the `Outcome` from a validated `FormulaContext`."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from confsens.arrays import ALL_ROWS, BoolArray, FloatArray, IntArray
from confsens.data import sample
from confsens.data.declaration import LoggedModel, PropensitySpec
from confsens.data.endings import (
    StepEndings,
    build_follow_up,
    compute_rewards,
    find_endings,
    get_censoring_mask,
)
from confsens.data.episodes import (
    MIN_EVENTS_PER_PARAMETER,
    Censoring,
    Ending,
    EpisodeData,
    FollowUp,
    Propensities,
    PropensityDesign,
    Regressors,
    Stage,
    Step,
    build_transitions,
    slice_regressors,
    stack_stage_rows,
)
from confsens.data.outcome import Outcome, build_outcome
from confsens.data.preprocessing import (
    FormulaContext,
    group_propensity_specs,
    read_logged_propensities,
    resolve_propensity_formula,
)
from confsens.errors import DataError, FormulaError
from confsens.formula.parsing import Term


def collapse_constant_actions(data: EpisodeData) -> EpisodeData:
    """Give the later actions a propensity of 1 if they all repeat the first.

    Otherwise the propensity of the one decision would enter the weights at every step.
    """
    first, *later = data.steps
    if not later or len(first.actions) < data.n_episodes or not np.ptp(first.actions):
        return data
    if not all(
        np.array_equal(step.actions, first.actions[step.rows]) for step in later
    ):
        return data
    designs = tuple(
        replace(
            model, steps=(0,), design=model.design.take_rows(slice(data.n_episodes))
        )
        for model in data.propensity_designs
        if 0 in model.steps
    )
    known = {
        t: Propensities(
            np.ones(len(step.actions)),
            {int(a): 1.0 * (step.actions == a) for a in np.unique(step.actions)},
        )
        for t, step in enumerate(later, start=1)
    }
    return replace(
        data,
        propensity_designs=designs,
        logged_propensities={**data.logged_propensities, **known},
        is_point_treatment=True,
    )


def list_propensity_specs(
    context: FormulaContext, data: EpisodeData
) -> list[PropensitySpec | None]:
    """Return each step's propensity model, or None where there is no decision."""
    return [
        None if t and data.is_point_treatment else spec.propensity
        for t, spec in enumerate(context.specs)
    ]


def find_propensity_group(
    context: FormulaContext, data: EpisodeData, step: int
) -> tuple[PropensitySpec, list[int]]:
    """Return the propensity model of `step`, and the steps that share its fit."""
    for spec, steps in group_propensity_specs(list_propensity_specs(context, data)):
        if step in steps:
            return spec, steps
    raise DataError(
        f"No episode ever changes its action, so step {step + 1} has no decision. Use"
        " step=1."
    )


# A term above this hazard ratio determines censoring, as the date of entry does.
_MAX_HAZARD_RATIO = 30
# Quantiles of a term's score that delimit the two groups of that hazard ratio.
_REFERENCE_QUANTILE, _HIGH_RISK_QUANTILE = 0.75, 0.9
# With fewer censored episodes per coefficient, a term must lower the AIC.
_MIN_CENSORED_PER_COEFFICIENT = 10


def list_omitted_terms(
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
    builder, omitted = replace(context.design_builder, cache={}), []
    for term in terms:
        single = replace(formula, terms=(term,))
        design = builder.build_whitened(single, [0], use_groups=False).design.dense
        builder.cache.clear()
        # The score test of a Cox model with this term alone, on whitened columns.
        gradient, column_count = design @ residuals, len(design)
        is_overfitted = (
            count_per_action < _MIN_CENSORED_PER_COEFFICIENT * column_count
            and gradient @ gradient / is_censored.sum() < 2 * column_count
        )
        if is_overfitted or _determines_censoring(
            gradient @ design, exits, is_censored
        ):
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


_CENSORING_LABELS = (0, 1)


def assemble_outcome(context: FormulaContext) -> Outcome:
    """Build every design. The result's `data` holds them."""
    history, specs, settings = context.history, context.specs, context.settings
    rewards = compute_rewards(history, specs, context.return_type, settings)
    pooled = _build_pooled_regressors(context)
    steps = _build_steps(context, pooled)
    is_complete = np.ones(history.timeline.n_episodes, dtype=bool)
    for step in steps:
        for censoring in step.censoring.values():
            episodes = np.arange(len(is_complete))[step.rows][censoring.rows]
            is_complete[episodes[censoring.is_censored]] = False
    propensity_designs, logged_propensities = _build_inputs(context, steps, None)
    censoring_inputs = [_build_inputs(context, steps, stage) for stage in Stage]
    data = EpisodeData(
        steps,
        context.design_builder.weights,
        sample.read_cluster_codes(history, settings.cluster),
        is_complete,
        propensity_designs,
        tuple(design for designs, _ in censoring_inputs for design in designs),
        logged_propensities,
        censoring_inputs[Stage.BEFORE_OUTCOME][1],
        _build_follow_up(context) if specs[0].is_event else None,
        dropped_count=context.n_incomplete,
    )
    if pooled is not None:
        transitions = build_transitions(data, pooled, settings.discount)
        data = replace(data, transitions=transitions)
    return build_outcome(collapse_constant_actions(data), rewards, settings.family)


def list_censoring_specs(
    context: FormulaContext, stage: Stage
) -> list[PropensitySpec | None]:
    """Return each step's logistic model of the censoring at `stage`, if it has one."""
    specs = context.specs
    if stage == Stage.BEFORE_OUTCOME:
        return [None if spec.censors_after else spec.censoring for spec in specs]
    if stage == Stage.AFTER_OUTCOME:
        return [s.censoring if s.censors_after else None for s in specs[:-1]] + [None]
    if not context.settings.is_direct or specs[0].outcome.duration:
        return [None] * len(specs)
    endings = find_endings(context.history, specs, context.settings)
    return [
        _select_competing_model(context, step, int(ended.is_competing.sum()))
        for step, ended in enumerate(endings)
    ]


def _select_competing_model(
    context: FormulaContext, step: int, event_count: int
) -> PropensitySpec | None:
    """Return the largest logistic model that `event_count` events can support.

    A larger one separates them, which would read as a violation of positivity.
    """
    models = context.specs[step].competing_models
    for model in reversed(models[1:]):
        formula = resolve_propensity_formula(context, model, [step])
        design = context.design_builder.build_whitened(formula, [step]).design
        slope_count = len(design.dense) + design.n_groups - 1
        if event_count >= MIN_EVENTS_PER_PARAMETER * slope_count:
            return model
    return models[0] if models else None


def _build_pooled_regressors(context: FormulaContext) -> Regressors | None:
    spec, steps = context.specs[0], range(len(context.specs))
    if not spec.is_pooled or len(steps) == 1:
        return None
    if spec.is_event:
        raise FormulaError(
            "An outcome model cannot be pooled() with returns='event'. Remove "
            "pooled(), or make the event a reward: returns='sum', terminal=True."
        )
    context.leakage_checker.check_references(
        repr(spec.outcome.text), spec.outcome.list_references(0), 0, True
    )
    return context.design_builder.build_regressors(
        spec.outcome,
        steps,
        spec.action,
        np.concatenate(context.actions),
        spec.estimator,
    )


def _build_steps(
    context: FormulaContext, pooled: Regressors | None
) -> tuple[Step, ...]:
    history, specs, steps, start = context.history, context.specs, [], 0
    endings = (
        find_endings(history, specs, context.settings) if specs[0].is_event else None
    )
    models = {stage: list_censoring_specs(context, stage) for stage in Stage}
    for t, (spec, actions) in enumerate(zip(specs, context.actions, strict=True)):
        rows = history.timeline.get_episodes(t)
        censoring: dict[Stage, Censoring] = {}
        for stage in (stage for stage in Stage if models[stage][t]):
            if stage == Stage.BEFORE_OUTCOME:
                is_censored = get_censoring_mask(history, spec, t)[rows]
                censoring[stage] = Censoring(ALL_ROWS, is_censored)
            elif endings:
                is_reached, is_censored = _get_stage_masks(endings[t], stage)
                reached = np.flatnonzero(is_reached[rows])
                censoring[stage] = Censoring(reached, is_censored[rows][reached])
            if censoring[stage].is_censored.all():
                raise DataError(
                    f"Every episode is censored at step {t + 1}, so no outcome is "
                    "observed. The censoring column must be 1 for drop-out and 0 "
                    "otherwise."
                    + f" If follow-up ends there, pass horizon={t}."
                    * bool(endings and t)
                )
        if pooled is None:
            regressors = context.build_regressors(
                spec.outcome, t, actions, spec.estimator
            )
        else:
            regressors = slice_regressors(
                pooled, slice(start, start := start + len(actions))
            )
        steps.append(Step(rows, actions, regressors, censoring))
    return tuple(steps)


def _get_stage_masks(endings: StepEndings, stage: Stage) -> tuple[BoolArray, BoolArray]:
    """Return the episodes that reach `stage`, and those censored at it."""
    if stage == Stage.COMPETING:
        return ~endings.is_censored, endings.is_competing
    return endings.is_continuing | endings.is_lost, endings.is_lost


def _build_follow_up(context: FormulaContext) -> FollowUp:
    """Add the designs of the Cox models, which have no fixed effects."""
    follow_up = build_follow_up(context.history, context.specs, context.settings)
    spec = context.specs[0]
    if spec.outcome.duration is None:
        return follow_up
    competing_model = spec.competing_models[-1] if spec.competing_models else None
    models = {Ending.PREVENTED: competing_model, Ending.CENSORED: spec.censoring}
    builder, designs, omitted_terms = context.design_builder, {}, {}
    for ending, model in models.items():
        if model is not None and (follow_up.endings == ending).any():
            omitted_terms[ending] = list_omitted_terms(
                context, model, follow_up, ending
            )
            formula = resolve_propensity_formula(context, model, [0])
            designs[ending] = builder.build_whitened(
                formula.remove_terms(omitted_terms[ending]), [0], use_groups=False
            ).design
    return replace(
        follow_up,
        regressors=context.build_regressors(
            spec.outcome, 0, context.actions[0], use_groups=False
        ),
        censoring_designs=designs,
        omitted_terms=omitted_terms,
        stratified=frozenset(
            ending
            for ending, model in models.items()
            if model
            and model.formula
            and spec.action in dict(model.formula.list_references(0))
        ),
    )


def _build_inputs(
    context: FormulaContext, steps: Sequence[Step], stage: Stage | None
) -> tuple[tuple[PropensityDesign, ...], dict[int, Propensities]]:
    """Return the designs and the logged probabilities of the actions, or of `stage`."""
    specs: Sequence[PropensitySpec | None] = [spec.propensity for spec in context.specs]
    labels = context.action_labels
    if stage is not None:
        specs, labels = list_censoring_specs(context, stage), _CENSORING_LABELS
    designs, logged, builder = [], {}, context.design_builder
    for spec, shared in group_propensity_specs(specs):
        if isinstance(spec.model, LoggedModel):
            view, (_, codes) = (
                context.history.build_view(shared),
                steps[shared[0]].get_response(stage),
            )
            logged[shared[0]] = read_logged_propensities(
                view, spec.model, codes, labels
            )
            continue
        formula, unwhitener = resolve_propensity_formula(context, spec, shared), None
        if spec.estimator is None:
            whitened = builder.build_whitened(formula, shared)
            design, unwhitener = whitened.design, whitened.whitening.invert_matrix()
        else:
            design = builder.build_features(formula, shared)[0]
        design = design.select_rows(stack_stage_rows([steps[t] for t in shared], stage))
        designs.append(
            PropensityDesign(tuple(shared), design, spec.estimator, unwhitener, stage)
        )
    return tuple(designs), logged

"""From a data frame and its declared models to `EpisodeData` and an `Outcome`."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from confsens.arrays import ALL_ROWS, FloatArray, IndexedColumns, IntArray
from confsens.data.context import FormulaContext, resolve_propensity_formula
from confsens.data.decisions import mark_decisions
from confsens.data.declaration import (
    LoggedModel,
    ModelsByStep,
    PropensitySpec,
    Settings,
    StepSpec,
    build_leakage_checker,
    declare_steps,
    find_outcome_columns,
)
from confsens.data.endings import (
    Records,
    check_event_data,
    check_late_censoring,
    check_planned_censoring,
    check_termination,
    check_wide_censoring,
    is_constant_within_episodes,
    remove_ended_decisions,
    resolve_return_type,
)
from confsens.data.entry import find_unexposed_episodes
from confsens.data.episodes import (
    MIN_EVENTS_PER_PARAMETER,
    Censoring,
    EpisodeData,
    Outcome,
    Propensities,
    PropensityDesign,
    Stage,
    Step,
    build_outcome,
    build_transitions,
    stack_stage_rows,
)
from confsens.data.hazard_designs import assemble_follow_up
from confsens.data.regressors import Regressors, slice_regressors
from confsens.data.sample import (
    Sample,
    drop_episodes,
    find_incomplete_episodes,
    find_missing_terms,
    find_zero_weight_episodes,
    read_cluster_codes,
    read_sampling_weights,
    sort_episodes,
)
from confsens.data.trials import check_trial_clusters
from confsens.errors import DataError, LimitError
from confsens.formula.frames import (
    build_long_timeline,
    build_wide_timeline,
    convert_to_floats,
    factorize_column,
    has_uneven_gaps,
    is_missing,
    read_time_values,
    restore_integer_label,
)
from confsens.formula.history import History, HistoryView
from confsens.validation import format_items, unwrap_scalar, validate_step

MAX_ACTIONS = 1_000  # action codes are stored as int16, and each action has a fit


_CENSORING_LABELS = (0, 1)
# Admits probabilities that were rounded to three decimals.
_SUM_TOLERANCE = 2e-3
_MIN_PROBABILITY = 1e-30  # a smaller logged probability counts as 0


def preprocess_data(
    frame: pd.DataFrame,
    propensity: ModelsByStep,
    outcome: ModelsByStep,
    censoring: ModelsByStep | None,
    settings: Settings,
) -> FormulaContext:
    """Validate the data, and select and sort the episodes."""
    records = _build_records(frame, propensity, outcome, censoring, settings)
    check_trial_clusters(frame, settings)
    # These episodes are dropped first, so that their values are not validated.
    has_zero_weight = find_zero_weight_episodes(records.history, settings.weights)
    if has_zero_weight.any():
        records = drop_episodes(records, has_zero_weight, "has a weight of 0")
    check_planned_censoring(records)
    check_late_censoring(records)
    if records.specs[0].is_event:
        check_event_data(records)
        records = _apply_horizon(records, remove_ended_decisions(records))
    check_termination(records)

    sample, reason = _build_sample(records), "has a missing value"
    if settings.missing == "raise":  # first, since the later outcomes are missing too
        check_wide_censoring(sample)
    sample = drop_episodes(sample, find_incomplete_episodes(sample), reason)
    if settings.missing == "drop":
        sample = drop_episodes(sample, find_missing_terms(sample), reason)
        check_wide_censoring(sample)
    n_incomplete = records.timeline.n_episodes - sample.timeline.n_episodes
    is_unexposed = find_unexposed_episodes(sample)
    sample = drop_episodes(sample, is_unexposed, "ends by the origin or at its entry")
    # Validate before sorting, so that an error names the first invalid row.
    read_sampling_weights(sample.history, settings.weights)

    history = sort_episodes(sample)
    timeline = history.timeline
    weights = read_sampling_weights(history, settings.weights)
    weights = weights / weights.max()  # the mean of huge weights could overflow
    return FormulaContext(
        history,
        sample.specs,
        settings,
        sample.return_type,
        sample.leakage_checker,
        weights / weights.mean(),
        *_encode_actions(history, sample.specs),
        n_incomplete=n_incomplete,
        n_unexposed=int(is_unexposed.sum()),
        n_zero_weight=int(has_zero_weight.sum()),
        has_uneven_gaps=timeline.is_long
        and has_uneven_gaps(timeline, read_time_values(frame, settings.time)),
    )


def find_action_code(label: Any, labels: Sequence[Any]) -> int | None:
    """Return the index of `label`, or None. A widened float32 matches its decimal."""
    if not pd.api.types.is_scalar(label) or pd.isna(label):
        return None
    if label not in labels and isinstance(label, float) and abs(label) < 1e38:
        rounded = np.float32(label)
        label = unwrap_scalar(rounded) if float(rounded) == label else label
    return labels.index(label) if label in labels else None


def group_propensity_specs(
    specs: Sequence[PropensitySpec | None],
) -> list[tuple[PropensitySpec, list[int]]]:
    """Return each propensity or censoring model with the steps that share its fit."""
    groups: dict[int, tuple[PropensitySpec, list[int]]] = {}
    for step, spec in enumerate(specs):
        if spec is not None:
            first = specs.index(spec) if spec.is_pooled else step
            groups.setdefault(first, (spec, []))[1].append(step)
    return list(groups.values())


def _build_records(
    frame: pd.DataFrame,
    propensity: ModelsByStep,
    outcome: ModelsByStep,
    censoring: ModelsByStep | None,
    settings: Settings,
) -> Records:
    """Parse the models, and map the rows of `frame` to episodes and steps."""
    if settings.episode is None:
        timeline = build_wide_timeline([np.ones(len(frame), dtype=bool)])
    else:
        timeline = build_long_timeline(frame, settings.episode, settings.time)
    n_long_steps = timeline.n_steps if timeline.is_long else None
    specs = declare_steps(frame, propensity, outcome, censoring, settings, n_long_steps)
    history = History(frame, timeline, settings.episode)
    if settings.decisions is not None:
        history = mark_decisions(history, specs, settings)
    elif not timeline.is_long and len(specs) > 1:
        masks = [~is_missing(history.get_column(spec.action)) for spec in specs]
        history = replace(history, timeline=build_wide_timeline(masks))
    return Records(history, specs, settings)


def _apply_horizon(records: Records, history: History) -> Records:
    """Return `records` with `history`, without the steps after `horizon`."""
    specs, settings = records.specs, records.settings
    if settings.horizon is not None and not specs[0].outcome.duration:
        specs = specs[: validate_step("horizon", settings.horizon, len(specs)) + 1]
    timeline = history.timeline.truncate_steps(len(specs))
    return Records(replace(history, timeline=timeline), specs, settings)


def _build_sample(records: Records) -> Sample:
    """Find the return type and the future columns, which no formula may read."""
    history, specs, settings = records.history, records.specs, records.settings
    return_type, terminal = resolve_return_type(records), settings.terminal_column
    final_columns = set() if terminal is None else {terminal}
    if return_type == "final":
        final_columns |= find_outcome_columns(specs)
    repeated = [c for c in final_columns if is_constant_within_episodes(history, c)]
    checker = build_leakage_checker(specs, history.timeline.is_long, terminal, repeated)
    sample = Sample(history, specs, settings, return_type, checker)
    for step in range(len(specs)):
        sample.list_formulas(step)  # reports leakage before any missing value
    return sample


def _encode_actions(
    history: History, specs: Sequence[StepSpec]
) -> tuple[tuple[IntArray, ...], tuple[Any, ...]]:
    """Encode each step's actions as indices into one tuple of labels."""
    label_codes: dict[Any, int] = {}
    by_step: list[IntArray] = []
    for step, name in enumerate(spec.action for spec in specs):
        codes, levels = factorize_column(history.build_view([step]).get_values(name))
        if len(levels) > MAX_ACTIONS or len(levels) > max(20, len(codes) / 2):
            raise LimitError(
                f"The action {name!r} takes {len(levels):,} values in {len(codes):,} "
                f"rows ({format_items(levels, 3)}). Actions must be discrete, with at "
                f"most {MAX_ACTIONS:,} levels: bin the values, e.g. with pd.cut."
            )
        labels = map(restore_integer_label, levels)
        global_codes = [label_codes.setdefault(x, len(label_codes)) for x in labels]
        by_step.append(np.array(global_codes, dtype=np.int16)[codes])
    return tuple(by_step), tuple(label_codes)


def assemble_outcome(context: FormulaContext) -> Outcome:
    """Build every design. The result's `data` holds them."""
    specs, settings = context.specs, context.settings
    rewards = context.compute_rewards()
    pooled = _build_pooled_regressors(context)
    models = {stage: list_censoring_specs(context, stage) for stage in Stage}
    steps = _build_steps(context, models, pooled)
    is_complete = np.ones(context.timeline.n_episodes, dtype=bool)
    for step in steps:
        for censoring in step.censoring.values():
            episodes = np.arange(len(is_complete))[step.rows][censoring.rows]
            is_complete[episodes[censoring.is_censored]] = False
    propensities = _list_decision_specs(context, steps)
    propensity_designs, logged_propensities = _build_inputs(
        context, steps, propensities, None
    )
    logged_propensities |= {
        t: _build_certain_propensities(steps[t].actions)
        for t, spec in enumerate(propensities)
        if spec is None
    }
    censoring_inputs = [_build_inputs(context, steps, models[s], s) for s in Stage]
    data = EpisodeData(
        steps,
        context.weights,
        read_cluster_codes(context.history, settings.cluster),
        is_complete,
        propensity_designs,
        tuple(design for designs, _ in censoring_inputs for design in designs),
        logged_propensities,
        censoring_inputs[Stage.BEFORE_OUTCOME][1],
        assemble_follow_up(context) if specs[0].is_event else None,
        dropped_count=context.n_incomplete,
    )
    if pooled is not None:
        transitions = build_transitions(data, pooled, settings.discount)
        data = replace(data, transitions=transitions)
    return build_outcome(_collapse_constant_actions(data), rewards, settings.family)


def list_propensity_specs(
    context: FormulaContext, data: EpisodeData
) -> list[PropensitySpec | None]:
    """Return each step's propensity model, or None where there is no decision."""
    return [
        None if t and data.is_point_treatment else spec
        for t, spec in enumerate(_list_decision_specs(context, data.steps))
    ]


def _list_decision_specs(
    context: FormulaContext, steps: Sequence[Step]
) -> list[PropensitySpec | None]:
    return [
        spec.propensity if step.decision_count else None
        for spec, step in zip(context.specs, steps, strict=True)
    ]


def require_decisions(context: FormulaContext, step: int) -> None:
    """Raise DataError if `step` has no decision, and so no propensity model."""
    if not context.find_decisions(step).any():
        raise DataError(
            f"decisions={context.settings.decisions!r} matches no row at step "
            f"{step + 1}, so it has no propensity model. Choose another step."
        )


def find_propensity_group(
    context: FormulaContext, data: EpisodeData, step: int
) -> tuple[PropensitySpec, list[int]]:
    """Return the propensity model of `step`, and the steps that share its fit."""
    for spec, steps in group_propensity_specs(list_propensity_specs(context, data)):
        if step in steps:
            return spec, steps
    require_decisions(context, step)
    raise DataError(
        f"No episode ever changes its action, so step {step + 1} has no decision. Use"
        " step=1."
    )


def list_censoring_specs(
    context: FormulaContext, stage: Stage
) -> list[PropensitySpec | None]:
    """Return each step's logistic model of the censoring at `stage`, if it has one."""
    specs = context.specs
    if stage != Stage.COMPETING:
        models = [
            (spec.planned_model if stage.is_planned else spec.censoring)
            if (
                context.has_late_censoring(t)
                if stage.follows_outcome
                else not spec.censors_after
            )
            else None
            for t, spec in enumerate(specs)
        ]
        return [*models[:-1], None] if stage.follows_outcome else models
    if not context.settings.is_direct or specs[0].outcome.duration:
        return [None] * len(specs)
    return [
        _select_competing_model(context, step, int(ended.is_competing.sum()))
        for step, ended in enumerate(context.endings)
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
        design = context.build_whitened(formula, [step]).design
        slope_count = len(design.dense) + design.n_groups - 1
        if event_count >= MIN_EVENTS_PER_PARAMETER * slope_count:
            return model
    return models[0] if models else None


def _build_pooled_regressors(context: FormulaContext) -> Regressors | None:
    spec, steps = context.specs[0], range(len(context.specs))
    if not spec.is_pooled or len(steps) == 1:
        return None
    return context.build_regressors(spec.outcome, steps, spec.estimator)


def _build_steps(
    context: FormulaContext,
    censoring_models: Mapping[Stage, Sequence[PropensitySpec | None]],
    pooled: Regressors | None,
) -> tuple[Step, ...]:
    steps, start = [], 0
    for t, (spec, actions) in enumerate(
        zip(context.specs, context.actions, strict=True)
    ):
        censoring = {
            stage: _build_censoring(context, t, stage)
            for stage, models in censoring_models.items()
            if models[t]
        }
        if pooled is None:
            regressors = context.build_regressors(spec.outcome, [t], spec.estimator)
        else:
            regressors = slice_regressors(pooled, slice(start, start + len(actions)))
        start += len(actions)
        rows = context.timeline.get_episodes(t)
        decision_rows = context.get_decision_index(t)
        steps.append(Step(rows, actions, regressors, censoring, decision_rows))
    return tuple(steps)


def _build_censoring(context: FormulaContext, step: int, stage: Stage) -> Censoring:
    """Return the decisions of `step` that reach `stage`, and those censored at it."""
    episodes = context.timeline.get_episodes(step)
    if stage == Stage.COMPETING:
        ended = context.endings[step]
        is_reached, is_censored = ~ended.is_censored, ended.is_competing
    elif stage.follows_outcome:
        ended = context.endings[step]
        is_reached, is_censored = ended.is_continuing | ended.is_lost, ended.is_lost
    else:
        is_censored = context.find_censored(step)
        is_reached = np.ones_like(is_censored)
    if stage.is_planned:
        is_censored = is_censored & context.find_planned(step)
    elif stage.is_drop_out:
        is_reached = is_reached & ~(is_censored & context.find_planned(step))
    is_reached = is_reached[episodes]
    rows = ALL_ROWS if is_reached.all() else np.flatnonzero(is_reached)
    censoring = Censoring(rows, is_censored[episodes][rows])
    if censoring.is_censored.all():
        hint = ""
        if context.endings and step:
            hint = f" If follow-up ends there, pass horizon={step}."
        raise DataError(
            f"Every episode is censored at step {step + 1}, so no outcome is observed. "
            f"The censoring column must be 1 for drop-out and 0 otherwise.{hint}"
        )
    return censoring


def _build_inputs(
    context: FormulaContext,
    steps: Sequence[Step],
    specs: Sequence[PropensitySpec | None],
    stage: Stage | None,
) -> tuple[tuple[PropensityDesign, ...], dict[int, Propensities]]:
    """Return the designs and the logged probabilities of the actions, or of `stage`."""
    labels = context.action_labels if stage is None else _CENSORING_LABELS
    designs, logged = [], {}
    for spec, shared in group_propensity_specs(specs):
        if isinstance(spec.model, LoggedModel):
            (t,) = shared
            index, codes = steps[t].get_response(stage)
            rows = context.timeline.get_decision_rows(t)[index]
            view = HistoryView(context.history, ((t, rows),))
            logged[t] = _read_logged_propensities(view, spec.model, codes, labels)
            if stage is None:
                logged[t] = steps[t].expand_propensities(logged[t])
            continue
        formula, unwhitener = resolve_propensity_formula(context, spec, shared), None
        if spec.estimator is None:
            whitened = context.build_whitened(formula, shared)
            design, unwhitener = whitened.design, whitened.whitening.invert_matrix()
        else:
            design = context.build_features(formula, shared)[0]
        design = design.select_rows(stack_stage_rows([steps[t] for t in shared], stage))
        designs.append(
            PropensityDesign(tuple(shared), design, spec.estimator, unwhitener, stage)
        )
    return tuple(designs), logged


def _read_logged_propensities(
    view: HistoryView, model: LoggedModel, actions: IntArray, labels: Sequence[Any]
) -> Propensities:
    """Read and validate the logged propensities of one step."""
    if not isinstance(model.probability, Mapping):
        taken, by_action = _read_probabilities(view, model.probability), None
    else:
        taken, total, columns = np.zeros(len(view)), np.zeros(len(view)), {}
        for label, name in model.probability.items():
            values = _read_probabilities(view, name)
            total += values
            if (code := find_action_code(unwrap_scalar(label), labels)) is not None:
                np.copyto(taken, values, where=actions == code)
                columns[code] = convert_to_floats(
                    view.history.get_column(name), name, "column"
                )
        by_action = IndexedColumns(dict(sorted(columns.items())), view.rows)
        is_invalid = np.abs(total - 1) > _SUM_TOLERANCE
        if is_invalid.any():
            raise DataError(
                f"The logged probabilities {format_items(model.probability.values())} "
                f"sum to {total[is_invalid][0]:g} at "
                f"{view.describe_first(is_invalid)}. Give a column for "
                "every action, so that they sum to 1."
            )
    if taken.min() < _MIN_PROBABILITY:
        first = int(taken.argmin())
        raise DataError(
            f"{model.action} = {labels[actions[first]]!r} is observed at "
            f"{view.describe_row(first)}, but its logged probability is "
            f"{taken[first]:g} or is not given. It must be in (0, 1]: check the labels "
            "and the columns."
        )
    return Propensities(taken, by_action)


def _read_probabilities(view: HistoryView, name: Hashable) -> FloatArray:
    values = convert_to_floats(view.get_values(name), name, "probability")
    is_invalid = (values < 0) | (values > 1 + 1e-9)
    if is_invalid.any():
        raise DataError(
            f"The probability {name!r} is {values[is_invalid][0]:g} at "
            f"{view.describe_first(is_invalid)}. It must be between 0 and "
            "1; divide percentages by 100."
        )
    return np.minimum(values, 1.0)


def _build_certain_propensities(actions: IntArray) -> Propensities:
    by_action = {int(a): 1.0 * (actions == a) for a in np.unique(actions)}
    return Propensities(np.ones(len(actions)), by_action)


def _collapse_constant_actions(data: EpisodeData) -> EpisodeData:
    """Give the later actions a propensity of 1 if they all repeat the first.

    Otherwise the propensity of the one decision would enter the weights at every step.
    """
    first, *later = data.steps
    if not later or first.decision_count < data.n_episodes or not np.ptp(first.actions):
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
        t: _build_certain_propensities(step.actions)
        for t, step in enumerate(later, start=1)
    }
    return replace(
        data,
        propensity_designs=designs,
        logged_propensities={**data.logged_propensities, **known},
        is_point_treatment=True,
    )

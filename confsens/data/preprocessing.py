"""Validation of a data frame against its declared models, into a `FormulaContext`."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from confsens.arrays import BoolArray, IntArray
from confsens.data import sample, termination
from confsens.data.actions import encode_actions
from confsens.data.declaration import (
    PropensitySpec,
    Settings,
    StepSpec,
    declare_steps,
    expand_to_steps,
    list_entries,
)
from confsens.data.design_builder import DesignBuilder
from confsens.data.endings import check_event_data, remove_ended_decisions
from confsens.data.episodes import Regressors
from confsens.data.event_declaration import declare_events
from confsens.data.leakage import (
    LeakageChecker,
    build_leakage_checker,
    find_outcome_columns,
)
from confsens.errors import DataError
from confsens.formula.history import History
from confsens.formula.parsing import Formula, parse_formula
from confsens.frame.columns import is_missing
from confsens.frame.timeline import (
    build_long_timeline,
    build_wide_timeline,
    has_uneven_gaps,
    read_time_values,
)
from confsens.spec.scope import capture_caller_scope
from confsens.spec.validation import validate_step


@dataclass(frozen=True, eq=False)
class FormulaContext:
    """The data frame and parsed formulas, on which further formulas are evaluated.

    With `rule_step`, a policy applies that step's rule at every step after the first,
    and `original` is the model's own context. With `rule_fold`, a learned policy
    applies that fold's rule to every episode.
    """

    design_builder: DesignBuilder
    specs: tuple[StepSpec, ...]
    leakage_checker: LeakageChecker
    settings: Settings
    return_type: str
    n_incomplete: int
    n_zero_weight: int
    has_uneven_gaps: bool
    actions: tuple[IntArray, ...]  # the codes at each step
    rule_step: int | None = None
    rule_fold: int | None = None
    original: FormulaContext | None = None

    @property
    def history(self) -> History:
        return self.design_builder.history

    @property
    def action_labels(self) -> tuple[Any, ...]:
        return self.design_builder.action_labels

    def get_rule_step(self, step: int) -> int:
        """Return the step whose rule a policy applies to the decisions of `step`."""
        return step if self.rule_step is None or not step else self.rule_step

    def restrict_formula(
        self, formula: Formula, step: int, may_read_action: bool = False
    ) -> Formula:
        """Return the terms that are defined at `step`. Raise on future leakage."""
        restricted = formula.restrict_to_step(
            step, self.leakage_checker.future_columns[step].keys()
        )
        self.leakage_checker.check_references(
            repr(formula.text), restricted.list_references(step), step, may_read_action
        )
        return restricted

    def parse_right_sides(self, role: str, declared: Any) -> list[Formula]:
        """Parse a one-sided formula, or a list of them, into one for each step."""
        texts = list_entries(role, declared)
        scope = capture_caller_scope(text for text in texts if isinstance(text, str))
        frame, is_long = self.history.frame, self.history.timeline.is_long
        formulas: dict[Hashable, Formula] = {}
        indices = expand_to_steps(role, range(len(texts)), len(self.specs))
        # Only a basis may use by_action(), which reads the step's action column.
        actions = [spec.action if role == "basis" else None for spec in self.specs]
        keys = list(zip(indices, actions, strict=True))
        for index, action in dict.fromkeys(keys):
            formulas[index, action] = parse_formula(
                texts[index], frame, scope, is_long, False, action
            )
        return [formulas[key] for key in keys]

    def build_regressors(
        self,
        formula: Formula,
        step: int,
        actions: IntArray,
        estimator: Any = None,
        use_groups: bool = True,
    ) -> Regressors:
        """Build the design of an outcome model or a basis at `step`."""
        restricted = self.restrict_formula(formula, step, may_read_action=True)
        action = self.specs[step].action
        return self.design_builder.build_regressors(
            restricted, [step], action, actions, estimator, use_groups
        )


def preprocess_data(
    frame: pd.DataFrame,
    propensity: Any,
    outcome: Any,
    censoring: Any,
    settings: Settings,
) -> FormulaContext:
    """Validate the data, and select and sort the episodes."""
    history, specs = _build_history(frame, propensity, outcome, censoring, settings)
    specs = declare_events(frame, specs, settings)
    # These episodes are dropped first, so that their values are not validated.
    has_zero_weight = sample.find_zero_weight_episodes(history, settings.weights)
    if has_zero_weight.any():
        history = _drop_episodes(history, has_zero_weight, "has a weight of 0")
        specs = specs[: history.timeline.n_steps]
    if specs[0].is_event:
        check_event_data(history, specs, settings)
        history = remove_ended_decisions(history, specs, settings)
        if settings.horizon is not None and not specs[0].outcome.duration:
            specs = specs[: validate_step("horizon", settings.horizon, len(specs)) + 1]
            history = replace(
                history, timeline=history.timeline.truncate_steps(len(specs))
            )
    termination.check_termination(history, specs, settings)
    return_type = termination.resolve_return_type(history, specs, settings.returns)
    checker = _find_future_columns(history, specs, return_type, settings)
    future_columns = [columns.keys() for columns in checker.future_columns]
    for step, spec in enumerate(specs):
        for formula in spec.formulas:
            references = formula.restrict_to_step(
                step, future_columns[step]
            ).list_references(step)
            is_propensity = formula is spec.propensity.formula
            checker.check_references(
                repr(formula.text), references, step, not is_propensity
            )
    episode_count = history.timeline.n_episodes
    is_incomplete = sample.find_incomplete_episodes(
        history, specs, future_columns, return_type, settings
    )
    history = _drop_episodes(history, is_incomplete, "has a missing value")
    if settings.missing == "drop":
        is_incomplete = sample.find_missing_terms(history, specs, future_columns)
        history = _drop_episodes(history, is_incomplete, "has a missing value")
    specs = specs[: history.timeline.n_steps]
    # Validate before sorting, so that an error names the first invalid row.
    sample.read_sampling_weights(history, settings.weights)
    history = sample.sort_episodes(
        history, specs, future_columns, return_type, settings
    )

    weights = sample.read_sampling_weights(history, settings.weights)
    weights = weights / weights.max()
    views = [history.build_view([step]) for step in range(len(specs))]
    actions, labels = encode_actions(views, [spec.action for spec in specs])
    return FormulaContext(
        DesignBuilder(history, weights / weights.mean(), labels),
        tuple(specs),
        checker,
        settings,
        return_type,
        episode_count - history.timeline.n_episodes,
        int(has_zero_weight.sum()),
        history.timeline.is_long
        and has_uneven_gaps(history.timeline, read_time_values(frame, settings.time)),
        tuple(actions),
    )


def _build_history(
    frame: pd.DataFrame,
    propensity: Any,
    outcome: Any,
    censoring: Any,
    settings: Settings,
) -> tuple[History, list[StepSpec]]:
    if settings.episode is not None:
        timeline = build_long_timeline(frame, settings.episode, settings.time)
        specs = declare_steps(
            frame, propensity, outcome, censoring, timeline.n_steps, settings.missing
        )
        return History(frame, timeline, settings.episode), specs
    specs = declare_steps(frame, propensity, outcome, censoring, None, settings.missing)
    history = History(frame, build_wide_timeline([np.ones(len(frame), dtype=bool)]))
    if len(specs) > 1:
        decision_masks = [
            ~is_missing(history.get_column(spec.action)) for spec in specs
        ]
        history = replace(history, timeline=build_wide_timeline(decision_masks))
    return history, specs


def _find_future_columns(
    history: History, specs: Sequence[StepSpec], return_type: str, settings: Settings
) -> LeakageChecker:
    terminal = None if settings.terminal is True else settings.terminal
    final_columns = [] if terminal is None else [terminal]
    if return_type == "final":
        final_columns += find_outcome_columns(specs)
    repeated = [
        name
        for name in set(final_columns)
        if termination.is_constant_within_episodes(history, name)
    ]
    return build_leakage_checker(specs, history.timeline.is_long, terminal, repeated)


def _drop_episodes(history: History, is_dropped: BoolArray, reason: str) -> History:
    if is_dropped.all():
        raise DataError(
            f"Every episode {reason}, so no episode remains. Check the data."
        )
    if is_dropped.any():
        history = history.select_episodes(np.flatnonzero(~is_dropped))
    timeline = history.timeline
    if timeline.n_episodes < 2:
        raise DataError("The data have only one episode. At least 2 are required.")
    for step in range(timeline.n_steps):
        if not len(timeline.get_decision_rows(step)):
            raise DataError(
                f"No episode has an action at step {step + 1}. Remove that step's "
                "formulas."
            )
    return history


def group_propensity_specs(
    specs: Sequence[PropensitySpec | None],
) -> list[tuple[PropensitySpec, list[int]]]:
    """Return each propensity or censoring model with the steps that share its fit."""
    groups: dict[Hashable, tuple[PropensitySpec, list[int]]] = {}
    for step, spec in enumerate(specs):
        if spec is not None:
            groups.setdefault(spec if spec.is_pooled else step, (spec, []))[1].append(
                step
            )
    return list(groups.values())


def resolve_propensity_formula(
    context: FormulaContext, spec: PropensitySpec, steps: Sequence[int]
) -> Formula:
    """Return the formula to fit. A pooled one must be defined at all of `steps`."""
    assert spec.formula is not None
    if len(steps) == 1:
        return spec.formula.restrict_to_step(
            steps[0], context.leakage_checker.future_columns[steps[0]].keys()
        )
    is_censoring = spec is not context.specs[steps[0]].propensity
    references = spec.formula.list_references(steps[0])
    context.leakage_checker.check_references(
        repr(spec.formula.text), references, steps[0], is_censoring
    )
    return spec.formula

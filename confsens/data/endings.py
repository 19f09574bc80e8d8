"""How each episode ends: termination, events and censoring, and their times."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from confsens.arrays import ALL_ROWS, BoolArray, FloatArray, RowIndex
from confsens.data.decisions import DECISION_COLUMN
from confsens.data.declaration import Settings, StepSpec
from confsens.data.follow_up import Ending, FollowUp
from confsens.errors import DataError
from confsens.formula.frames import (
    Column,
    Timeline,
    convert_series_to_floats,
    convert_to_flags,
    factorize_column,
    has_common_time,
    has_dates,
    has_text_labels,
    read_time_values,
)
from confsens.formula.history import History, broadcast_to_rows
from confsens.formula.parsing import Expression
from confsens.validation import format_row_count

# The labels of a censoring column that places censoring relative to its row's outcome.
CENSORING_LABELS = ("no", "before", "after")


@dataclass(frozen=True, eq=False)
class StepEndings:
    """Masks of one step's active episodes, in the order that applies within a row.

    `is_observed` marks those whose event indicator counts. `is_unknown` marks those of
    them for which it is missing. `is_lost` marks censoring after the row.
    """

    is_at_risk: BoolArray
    is_censored: BoolArray
    is_competing: BoolArray
    is_observed: BoolArray
    is_unknown: BoolArray
    is_event: BoolArray
    is_lost: BoolArray
    is_continuing: BoolArray


@dataclass(frozen=True, eq=False)
class Records:
    """The data with the models declared for them, which say how each episode ends."""

    history: History
    specs: tuple[StepSpec, ...]
    settings: Settings

    @property
    def timeline(self) -> Timeline:
        return self.history.timeline

    @cached_property
    def endings(self) -> list[StepEndings]:
        """Each step's endings, for an event outcome; otherwise an empty list."""
        return _find_endings(self) if self.specs[0].is_event else []

    @cached_property
    def late_censoring_columns(self) -> set[Hashable]:
        """The censoring columns that have the label "after"."""
        names = {spec.censoring.column for spec in self.specs if spec.censoring}
        return {
            name
            for name in names - {None}
            if _has_censoring_labels(column := self.history.get_column(name))
            and (column == "after").any()
        }

    def has_late_censoring(self, step: int) -> bool:
        """Return whether censoring can follow the outcome of `step`."""
        spec = self.specs[step]
        name = spec.censoring and spec.censoring.column
        return spec.censors_after or name in self.late_censoring_columns

    def find_decisions(self, step: int) -> BoolArray:
        """Mark the active episodes that have a decision at `step`."""
        if self.settings.decisions is None:
            return self.timeline.get_decision_mask(step)
        column = np.asarray(self.history.get_column(DECISION_COLUMN))
        return column[self.timeline.rows[step]]

    def get_decision_index(self, step: int) -> RowIndex:
        """Return the rows of the view of `step` that `decisions=` selects."""
        if self.settings.decisions is None or (mask := self.find_decisions(step)).all():
            return ALL_ROWS
        return np.flatnonzero(mask)

    def read_censoring(self, step: int, label: str = "before") -> BoolArray:
        """Mark the active episodes whose censoring column is `label`. 1 is "before"."""
        spec, rows = self.specs[step], self.timeline.rows[step]
        if spec.censoring is None or spec.censors_after:
            return np.zeros(len(rows), dtype=bool)
        name = spec.censoring.column
        values = self.history.get_column(name).take(rows)
        if _has_censoring_labels(values):
            return np.asarray(values == label)
        return convert_to_flags(values, name, "censoring column") & (label == "before")

    def find_censored(self, step: int) -> BoolArray:
        """Mark the active episodes that are censored after the action at `step`."""
        return self.read_censoring(step) & self.timeline.get_decision_mask(step)

    def find_planned(self, step: int) -> BoolArray:
        """Mark the active episodes whose censoring at `step`, if any, is planned."""
        if (condition := self.specs[step].administrative) is None:
            return np.zeros(len(self.timeline.rows[step]), dtype=bool)
        values = evaluate_optional_response(self.history, condition, step)
        if ((values != 0) & (values != 1) & ~np.isnan(values)).any():
            raise DataError(
                f"administrative={condition.text!r} must be 0 or 1, but it has other "
                f"values. Write a condition, such as '{condition.text} == 2'."
            )
        return values == 1

    def find_terminal(self) -> BoolArray:
        """Mark the episodes that terminate after their last decision."""
        is_terminal = np.full(self.timeline.n_episodes, self.settings.terminal is True)
        if (name := self.settings.terminal_column) is not None:
            column = self.history.get_column(name)
            flags = convert_to_flags(column, name, "terminal column")
            for rows in self.timeline.rows:
                is_terminal[: len(rows)] = flags[rows]
        return is_terminal


def _has_censoring_labels(values: Column) -> bool:
    return isinstance(values, pd.Categorical) and set(values.categories) <= set(
        CENSORING_LABELS
    )


def evaluate_response(
    history: History, expression: Expression, step: int, is_required: BoolArray | bool
) -> FloatArray:
    """Evaluate `expression` as numbers, on all the episodes active at `step`."""
    view = history.build_episode_view(step)
    view = replace(view, required_mask=np.broadcast_to(is_required, len(view)))
    values = broadcast_to_rows(expression.evaluate(view), len(view))
    return convert_series_to_floats(values, expression.text, "outcome")


def _find_endings(records: Records) -> list[StepEndings]:
    """Return each step's endings. A missing indicator ends nothing."""
    history, specs, timeline = records.history, records.specs, records.timeline
    events = [_read_indicator(history, s.reward, t) for t, s in enumerate(specs)]
    last_steps = timeline.compute_last_steps()
    if not timeline.is_long:  # follow-up may go on after the last decision
        for step, values in enumerate(events):
            last_steps[~np.isnan(values) & (last_steps < step)] = step
    is_terminal = records.find_terminal()
    is_continuing = np.ones(timeline.n_episodes, dtype=bool)
    results = []
    for step, (spec, values) in enumerate(zip(specs, events, strict=True)):
        active = slice(len(values))
        is_at_risk = is_continuing[active]
        is_censored = is_at_risk & records.find_censored(step)
        is_competing = np.zeros_like(is_censored)
        if spec.competing is not None:
            is_competing = _read_indicator(history, spec.competing, step) == 1
            is_competing &= is_at_risk & ~is_censored
        if spec.outcome.duration and (is_both := is_competing & (values == 1)).any():
            raise DataError(
                "Both the event and the competing event occur at "
                f"{history.describe_first(is_both, 0)}. Make the conditions exclusive, "
                "as in status == 1 and status == 2."
            )
        is_observed = is_at_risk & ~is_censored & ~is_competing
        is_event = is_observed & (values == 1)
        is_last = (last_steps[active] == step) & (step < len(specs) - 1)
        is_lost = is_last & ~is_terminal[active] & spec.censors_after
        if step < len(specs) - 1 and records.has_late_censoring(step):
            is_lost |= records.read_censoring(step, "after")
        is_lost &= is_observed & ~is_event
        is_continuing = is_observed & ~is_event & ~is_lost
        is_continuing &= ~(is_last & is_terminal[active])
        results.append(
            StepEndings(
                is_at_risk,
                is_censored,
                is_competing,
                is_observed,
                is_observed & np.isnan(values),
                is_event,
                is_lost,
                is_continuing,
            )
        )
    return results


def evaluate_optional_response(
    history: History, expression: Expression, step: int
) -> FloatArray:
    """Return `expression`, with NaN where one of its columns is missing."""
    values = evaluate_response(history, expression, step, is_required=False)
    is_unknown = history.build_episode_view(step).find_missing_rows(
        reference
        for reference in expression.references
        if not reference.path and reference.column not in expression.optional_columns
    )
    return np.where(is_unknown, np.nan, values)


def _read_indicator(history: History, expression: Expression, step: int) -> FloatArray:
    """Return the 0/1 indicator of an event, which is NaN where it is missing."""
    values = evaluate_optional_response(history, expression, step)
    if ((values != 0) & (values != 1) & ~np.isnan(values)).any():
        labels = [f"{x:g}" for x in np.unique(values[~np.isnan(values)])[:6]]
        name = expression.text
        raise DataError(
            f"The event indicator {name!r} must be 0 or 1, but it holds "
            f"{', '.join(labels)}. Say which value is the event: write I({name} == 2) "
            f"if 1 is censored and 2 the event, or I({name} == 1) with "
            f"competing='{name} == 2'."
        )
    return values


def remove_ended_decisions(records: Records) -> History:
    """Ignore what wide data hold after an ending. Reject such rows in long data."""
    history, timeline, endings = records.history, records.timeline, records.endings
    if timeline.decision_masks is not None:
        masks = zip(timeline.decision_masks, endings, strict=True)
        decision_masks = tuple(mask & step.is_at_risk for mask, step in masks)
        return replace(history, timeline=Timeline(timeline.rows, decision_masks))
    for step, previous in enumerate(endings[:-1], start=1):
        causes = {
            "the event": previous.is_event,
            "the competing event": previous.is_competing,
            "censoring": previous.is_censored | previous.is_lost,
        }
        for cause, mask in causes.items():
            if (is_late := mask[: len(timeline.rows[step])]).any():
                location = history.describe_first(is_late, step)
                raise DataError(
                    f"The data have a row after {cause}, at {location} "
                    f"({format_row_count(is_late.sum())} at that step). Remove the "
                    "rows after an episode's first ending."
                )
    return history


def build_follow_up(records: Records) -> FollowUp:
    """Return each episode's time and ending. Surviving the last step is censoring."""
    history, specs = records.history, records.specs
    ranks = np.zeros(history.timeline.n_episodes, np.intp)
    codes = np.full(len(ranks), Ending.CENSORED)
    competing = Ending.PREVENTED if records.settings.is_direct else Ending.COMPETING
    for step, endings in enumerate(records.endings):
        active = slice(len(endings.is_event))
        ranks[active][endings.is_at_risk] = step
        # Those that are observed and stop for no other reason are terminal.
        is_stopped = endings.is_observed & ~endings.is_continuing & ~endings.is_lost
        codes[active][is_stopped] = Ending.COMPETING
        codes[active][endings.is_competing] = competing
        codes[active][endings.is_event] = Ending.EVENT
        is_ending = ~endings.is_continuing | (step == len(specs) - 1)
        is_censored = (
            endings.is_at_risk & is_ending & (codes[active] == Ending.CENSORED)
        )
        codes[active][is_censored & records.find_planned(step)] = Ending.PLANNED
    times, tolerances = np.arange(1.0, len(specs) + 1), np.zeros(len(specs))
    return FollowUp(times, ranks, codes.astype(np.int8), tolerances)


def list_censored_labels(
    history: History, specs: Sequence[StepSpec], follow_up: FollowUp
) -> dict[Hashable, list[Any]]:
    """Return the labels of each text status column in censored episodes' last rows."""
    labels: dict[Hashable, dict[Any, None]] = {}
    last_steps = np.minimum(follow_up.ranks, len(specs) - 1)
    for step, (spec, rows) in enumerate(zip(specs, history.timeline.rows, strict=True)):
        is_censored = (follow_up.endings >= Ending.PLANNED) & (last_steps == step)
        for expression in filter(None, (spec.reward, spec.competing)):
            for name in (reference.column for reference in expression.references):
                column = history.get_column(name)
                if isinstance(column, pd.Categorical) and has_text_labels(column):
                    values = column.take(rows[is_censored[: len(rows)]])
                    levels = factorize_column(values)[1]
                    labels.setdefault(name, {}).update(dict.fromkeys(levels))
    return {name: list(levels) for name, levels in labels.items() if levels}


def check_event_data(records: Records) -> None:
    """Raise DataError on a condition that matches no row, or on possible late entry."""
    history, specs, settings = records.history, records.specs, records.settings
    has_match: dict[tuple[str, str], bool] = {}
    for step, spec in enumerate(specs):
        conditions = {"event": spec.reward, "competing event": spec.competing}
        for role, condition in conditions.items():
            if condition is None or condition.column is not None:
                continue
            if not has_match.get(key := (role, condition.text)):
                has_match[key] = 1 in _read_indicator(history, condition, step)
    for (role, text), is_matched in has_match.items():
        if not is_matched:
            raise DataError(
                f"The {role} condition {text!r} matches no row. Check its values "
                f"against the data. If the {role} never occurs, give it as a 0/1 "
                "column, which may be all 0."
            )
    if settings.time is not None and not specs[0].outcome.duration:
        _check_common_origin(history, settings)


def check_planned_censoring(records: Records) -> None:
    """Raise DataError if the condition of `administrative=` matches no row."""
    conditions = [spec.administrative for spec in records.specs if spec.administrative]
    has_match = any(records.find_planned(t).any() for t in range(len(records.specs)))
    if conditions and not has_match and conditions[0].column is None:
        raise DataError(
            f"administrative={conditions[0].text!r} matches no row. Check its values "
            "against the data, or remove it if no censoring is planned."
        )


def check_late_censoring(records: Records) -> None:
    """Raise DataError if the label "after" is in a model that cannot use it."""
    for spec in records.specs:
        model = spec.censoring
        is_late = model is not None and model.column in records.late_censoring_columns
        if is_late and model and not (spec.is_event and model.formula):
            raise DataError(
                f"The censoring column {model.column!r} has the label 'after', which "
                "requires returns='event' and a censoring formula. Otherwise, give a "
                "0/1 column that marks the first row whose outcome is unknown."
            )


def check_wide_censoring(records: Records) -> None:
    """Raise DataError if wide data censor an episode at a step without its action.

    No model covers that step of the episode, so it would count as free of the outcome.
    """
    if records.timeline.is_long or not any(spec.censoring for spec in records.specs):
        return
    last_steps, is_terminal = (
        records.timeline.compute_last_steps(),
        records.find_terminal(),
    )
    is_at_risk = np.ones(len(last_steps), dtype=bool)
    for step in range(len(records.specs)):
        is_censored = records.read_censoring(step)
        is_censored &= ~(is_terminal & (last_steps < step))
        if records.endings:
            is_at_risk = records.endings[step].is_at_risk
            is_censored |= records.endings[step].is_lost
        is_unmodelled = is_at_risk & is_censored & ~records.find_decisions(step)
        if is_unmodelled.any():
            raise DataError(
                f"The episode at {records.history.describe_first(is_unmodelled, step)} "
                "is censored, but has no action "
                f"({format_row_count(is_unmodelled.sum())} at that step). In wide data"
                " censoring is modelled only after an action. Give long data, and mark "
                "the rows that have an action with decisions=."
            )
        is_at_risk = is_at_risk & ~is_censored


def _check_common_origin(history: History, settings: Settings) -> None:
    name, timeline = settings.time, history.timeline
    if settings.calendar_time or has_dates(history.frame, name):
        return
    times, rows = read_time_values(history.frame, name), timeline.rows[0]
    if not has_common_time(timeline, times, 0):
        first, last = history.frame[name].take(
            rows[[times[rows].argmin(), times[rows].argmax()]]
        )
        raise DataError(
            f"Episodes start at different values of {name!r}, from {first} to {last}, "
            "which is ambiguous for the risk of an event. If it is a calendar, and "
            "each episode's follow-up starts at its first row, pass "
            "calendar_time=True. If it is the time since a common origin, these are "
            f"late entries: keep only the episodes that have a row at {name} = {first}."
        )


def check_termination(records: Records) -> None:
    """Require that short episodes are terminal or censored, at their last decision."""
    history, timeline = records.history, records.timeline
    last_steps = timeline.compute_last_steps()
    terminal = records.settings.terminal_column
    # An episode-level indicator refers to the episode's last decision.
    is_episode_level = terminal is not None and (
        not timeline.is_long or is_constant_within_episodes(history, terminal)
    )
    for step, rows in enumerate(timeline.rows):
        is_censored = records.find_censored(step)
        has_later_decision = last_steps[: len(rows)] > step
        if terminal is None:
            is_terminal = ~has_later_decision & ~is_censored
            is_terminal &= records.settings.terminal is True
        else:
            indicators = history.get_column(terminal).take(rows)
            is_terminal = convert_to_flags(indicators, terminal, "terminal column")
            if is_episode_level:
                is_terminal &= ~has_later_decision
        problems = {
            "is marked as censored, but has a later decision. Mark only the last "
            "decision before censoring": is_censored & has_later_decision,
            "is marked as terminal, but has a later decision. Mark only the last row, "
            "or remove the rows after it": is_terminal & has_later_decision,
            "is both censored and terminal. Clear one flag": is_censored & is_terminal,
        }
        if timeline.is_long and step < timeline.n_steps - 1:
            is_explained, example = is_censored | is_terminal, "lost ~ ..."
            if records.endings:
                ended, example = records.endings[step], "~ ..."
                is_explained |= ended.is_event | ended.is_competing
                is_explained |= ended.is_lost | ended.is_unknown
            problems[
                f"is its last, though others run to step {timeline.n_steps}. Declare "
                "why episodes end early: terminal=True (or a 0/1 column) for terminal "
                f"events, such as death or discharge, and censoring={example!r} for "
                "drop-out. Treating censoring as termination biases the estimate"
                + (". Name a competing event in competing=" if records.endings else "")
            ] = ~(has_later_decision | is_explained)
        for problem, mask in problems.items():
            if mask.any():
                location = history.describe_first(mask, step)
                raise DataError(f"The decision at {location} {problem}.")


def is_constant_within_episodes(history: History, name: Hashable) -> bool:
    """Return whether a long-format column is constant within each episode."""
    if not history.timeline.is_long or history.timeline.n_steps == 1:
        return False
    values = history.get_column(name)
    if isinstance(values, pd.Categorical):
        values = np.where(values.codes < 0, np.nan, values.codes + 1.0)
    return _repeats_first_value([values[rows] for rows in history.timeline.rows])


def resolve_return_type(records: Records) -> str:
    """Return "sum" or "final". Raise DataError if the data are ambiguous."""
    history, specs, requested = records.history, records.specs, records.settings.returns
    if len(specs) == 1 or requested == "final":
        return "final"
    if requested == "event":
        return "sum"
    names = [spec.reward.text for spec in specs]
    if not history.timeline.is_long:
        if requested is None and len(set(names)) > 1:
            raise DataError(
                f"The outcome formulas have different left sides, {names}. Pass "
                "returns='sum' to add them up, or returns='final' to use the last."
            )
        if requested == "sum" and len(set(names)) < len(names):
            raise DataError(
                f"returns='sum' would count an outcome twice: the left sides are "
                f"{names}. Give each step its own reward, or pass returns='final'."
            )
        return requested or "final"
    values = [
        evaluate_response(history, spec.reward, step, is_required=False)
        for step, spec in enumerate(specs)
    ]
    if all(np.isnan(early[: len(late)]).all() for early, late in pairwise(values)):
        raise DataError(
            f"The outcome {names[0]!r} is missing on every row before an episode's "
            "last. If it is a final outcome, pass returns='final'."
        )
    if requested is None and _repeats_first_value(values):
        raise DataError(
            f"The outcome {names[0]!r} has the same value on every row of each "
            "episode. Pass returns='final' if it is one final outcome, or "
            "returns='sum' if it is a reward at every step."
        )
    return "sum"


def _repeats_first_value(by_step: list[FloatArray]) -> bool:
    """Return whether each episode repeats its first value, ignoring all-zero data."""
    pairs = [(values, by_step[0][: len(values)]) for values in by_step[1:]]
    is_constant = all(((a == b) | np.isnan(a) | np.isnan(b)).all() for a, b in pairs)
    return is_constant and any(((a == b) & (a != 0)).any() for a, b in pairs)

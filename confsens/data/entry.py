"""Delayed entry and `origin=`: who is ever at risk, and whether enough episodes are."""

import math
from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd

from confsens.arrays import BoolArray, FloatArray
from confsens.data.context import FormulaContext
from confsens.data.durations import propagate_errors, rank_durations, read_durations
from confsens.data.endings import Records
from confsens.data.follow_up import Ending, FollowUp
from confsens.errors import DataError
from confsens.validation import format_row_count, unwrap_scalar

# In a smaller risk set, one failure moves all of the later curve by over a fifth.
_MIN_AT_RISK = 5
# The cumulative hazard, at the average rate, that may pass in such a risk set.
_MAX_SPARSE_HAZARD = 0.05
_ORIGIN_DIGITS = 4


def find_unexposed_episodes(records: Records) -> BoolArray:
    """Mark the episodes that end by the origin, or at their entry.

    Raise DataError if one ends before its entry.
    """
    history, formula = records.history, records.specs[0].outcome
    origin, count = records.settings.origin, records.timeline.n_episodes
    if formula.duration is None or (formula.entry is None and origin is None):
        return np.zeros(count, dtype=bool)
    expressions = list(filter(None, (formula.entry, formula.duration)))
    times = np.array([read_durations(history, each) for each in expressions])
    errors = [propagate_errors(history, each) for each in expressions]
    _, ranks, _ = rank_durations(np.append(times, origin or 0), np.append(errors, 0))
    entries, exits = ranks[:count], ranks[-1 - count : -1]
    if (is_reversed := exits < entries).any():
        entry, exit_time = times[:, is_reversed.argmax()]
        raise DataError(
            f"In {formula.left_side}, the exit {exit_time:g} is before the entry "
            f"{entry:g} at {history.describe_first(is_reversed, 0)} "
            f"({format_row_count(is_reversed.sum())}). Both are times since time 0, "
            "and the exit is not a duration. Correct them, or remove those episodes."
        )
    return (exits <= ranks[-1]) | ((exits == entries) & (formula.entry is not None))


def read_entry_times(context: FormulaContext, follow_up: FollowUp) -> FloatArray:
    """Return the times of entry, and the origin for those who had entered by then."""
    expression, origin = context.specs[0].outcome.entry, follow_up.origin
    assert expression is not None
    entries = read_durations(context.history, expression)
    errors = propagate_errors(context.history, expression)
    _, ranks, _ = rank_durations(np.append(entries, origin), np.append(errors, 0))
    return np.where(ranks[:-1] > ranks[-1], entries, origin)


def check_risk_sets(
    context: FormulaContext,
    follow_up: FollowUp,
    entries: FloatArray,
    strata_columns: Sequence[Hashable],
) -> None:
    """Raise DataError unless each arm of each stratum has enough episodes at risk."""
    assert follow_up.regressors is not None
    exits, is_failure = follow_up.durations, follow_up.endings <= Ending.PREVENTED
    cells = (
        follow_up.regressors.strata * len(context.action_labels) + context.actions[0]
    )
    cell_rows = list(pd.Series(cells).groupby(cells).indices.values())

    def describe_cell(row: int) -> str:
        frame, frame_row = context.history.frame, context.timeline.rows[0][row]
        return " and ".join(
            f"{name} = {unwrap_scalar(frame[name].iloc[frame_row])!r}"
            for name in dict.fromkeys([context.specs[0].action, *strata_columns])
        )

    sparse = [
        (*period, rows[0])
        for rows in cell_rows
        if (
            period := _find_sparse_period(
                follow_up.origin, entries[rows], exits[rows], is_failure[rows]
            )
        )
    ]
    if sparse:
        end, time, count, row = max(sparse)
        size = f"the risk set has only {count}" if count else "nobody is at risk"
        raise DataError(
            f"Among the episodes with {describe_cell(row)}, {size} just after time "
            f"{time:g}, before most have entered. The risk from time "
            f"{follow_up.origin:g} on cannot be estimated from that. Pass "
            f"origin={_round_up(end):.10g} or later to DecisionModel, for risks given "
            "survival to that time."
        )
    for rows in cell_rows:
        if (
            time := _find_gap(entries[rows], exits[rows], is_failure[rows])
        ) is not None:
            late = format_row_count((entries[rows] >= time).sum())
            raise DataError(
                f"Among the episodes with {describe_cell(rows[0])}, nobody is left at "
                f"risk after time {time:g}, but more enter from then on ({late}). "
                "Their chance of surviving to entry cannot be estimated. Remove the "
                f"episodes that enter at {time:g} or later, or merge small strata."
            )


def _find_sparse_period(
    origin: float, entries: FloatArray, exits: FloatArray, is_failure: BoolArray
) -> tuple[float, float, int] | None:
    """Find the small risk sets before the largest one, if they hide or distort a risk.

    Return their end, and the start and the size of the smallest.
    """
    times = np.unique(np.concatenate([[origin], entries, exits]))
    counts = np.searchsorted(np.sort(entries), times, "right")
    counts -= np.searchsorted(np.sort(exits), times, "right")
    limit = min(_MIN_AT_RISK, counts.max() / 2)
    index = np.flatnonzero(counts[: counts.argmax()] < limit)
    if not len(index):
        return None
    starts, stops = times[index], times[index + 1]
    hazard = (stops - starts).sum() * is_failure.sum() / (exits - entries).sum()
    has_failure = np.isin(stops, exits[is_failure]).any()
    smallest = index[counts[index].argmin()]
    if counts[smallest] and not has_failure and hazard <= _MAX_SPARSE_HAZARD:
        return None
    return float(stops[-1]), float(times[smallest]), int(counts[smallest])


def _find_gap(
    entries: FloatArray, exits: FloatArray, is_failure: BoolArray
) -> float | None:
    """Return the first time that no episode outlasts, if one enters afterwards."""
    order = np.argsort(entries)
    starts, ends = entries[order][1:], np.maximum.accumulate(exits[order])[:-1]
    is_gap = (starts > ends) | ((starts == ends) & ~np.isin(ends, exits[~is_failure]))
    return float(ends[is_gap][0]) if is_gap.any() else None


def _round_up(time: float) -> float:
    unit = 10.0 ** (math.floor(math.log10(time)) + 1 - _ORIGIN_DIGITS)
    return math.ceil(round(time / unit, 6)) * unit

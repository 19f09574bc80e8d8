"""The analysis sample: complete cases, canonical order, weights and clusters.

A canonical episode order that depends only on the episodes' contents.

Folds and bootstrap weights are assigned in this order, so they do not depend on row
order, index, episode ids or dtypes.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence, Set
from itertools import chain

import numpy as np
import pandas as pd

from confsens.arrays import BoolArray, FloatArray, IntArray, RowIndex
from confsens.data.declaration import Settings, StepSpec
from confsens.data.endings import (
    compute_rewards,
    find_endings,
    get_reward_masks,
    get_reward_specs,
    read_durations,
)
from confsens.data.leakage import find_outcome_columns
from confsens.errors import DataError
from confsens.formula.columns import (
    Column,
    convert_column,
    convert_to_floats,
    encode_content,
    get_raw_column,
    is_missing,
    is_temporal,
    unwrap_values,
)
from confsens.formula.expressions import Expression
from confsens.formula.history import History, HistoryView
from confsens.formula.parsing import list_reference_ranges
from confsens.formula.timeline import encode_identifiers
from confsens.validation import format_row_count

_SAMPLE_SIZE = 4096

# The episodes that have a value, and those values.
type SortKey = tuple[RowIndex, Column]


def compute_content_order(lengths: IntArray, keys: Iterable[SortKey]) -> IntArray:
    """Sort episodes by descending length, then lexicographically by `keys`.

    `keys` is consumed only while ties remain, so a continuous covariate costs one sort.
    """
    ranks: IntArray = (lengths.max() - lengths).astype(np.int64)
    is_tied = np.ones(len(ranks), dtype=bool)
    for episodes, column in keys:
        if not is_tied[episodes].any():
            continue
        codes = _rank_values(encode_content(column))
        ranks *= codes.max() + 2
        ranks[episodes] += codes + 1  # 0 is left for episodes without a value
        if ranks.max() >= len(ranks) - 1:  # otherwise ties certainly remain
            ranks = _compress_ranks(ranks)
            if ranks.max() == len(ranks) - 1:
                order = np.empty_like(ranks)
                order[ranks] = np.arange(len(ranks))
                return order
            is_tied = np.bincount(ranks)[ranks] > 1
    return np.argsort(ranks, kind="stable")


def _compress_ranks(ranks: IntArray) -> IntArray:
    """Return `_rank_values`, without a sort if the range of `ranks` is small."""
    if ranks.max() > 2 * len(ranks):
        return _rank_values(ranks)
    is_present = np.zeros(ranks.max() + 1, dtype=bool)
    is_present[ranks] = True
    return (np.cumsum(is_present) - 1)[ranks]


def _rank_values(values: np.ndarray) -> IntArray:
    """Return dense ranks, with NaN last."""
    # Hashing is faster than sorting only when there are few distinct values.
    if len(pd.unique(values[:_SAMPLE_SIZE])) < _SAMPLE_SIZE // 2:
        return pd.factorize(values, sort=True, use_na_sentinel=False)[0]
    return np.unique(values, return_inverse=True)[1]


def find_incomplete_episodes(
    history: History,
    specs: Sequence[StepSpec],
    future_columns: Sequence[Set[Hashable]],
    return_type: str,
    settings: Settings,
) -> BoolArray:
    """Return a mask of episodes with a missing input, or raise if missing='raise'."""
    timeline = history.timeline
    incomplete = np.zeros(timeline.n_episodes, dtype=bool)
    missing_masks: dict[Hashable, BoolArray | None] = {}
    for name, source_step, required_mask in _iter_required_values(
        history, specs, future_columns, return_type, settings
    ):
        if name not in missing_masks:
            mask = (
                _encode_clusters(history, name) < 0
                if name == settings.cluster
                else is_missing(history.get_column(name))
            )
            missing_masks[name] = mask if mask.any() else None
        if (missing_mask := missing_masks[name]) is None:
            continue
        rows = timeline.rows[source_step][: len(required_mask)]
        is_incomplete = missing_mask[rows] & required_mask
        if settings.missing == "raise" and is_incomplete.any():
            is_outcome = not specs[0].outcome.duration and any(
                reference.column == name for reference in specs[-1].reward.references
            )
            row = rows[is_incomplete.argmax()]
            value = history.frame[name].iloc[row]
            is_text = isinstance(value, str) and bool(value.strip())
            remedy = "Model drop-out with censoring=, fill" if is_outcome else "Fill"
            hint = (
                " If it is a label, make the column a categorical." if is_text else ""
            )
            raise DataError(
                f"Column {name!r} is {history.describe_invalid_value(name, row)} at "
                f"{history.describe_row(row, source_step)} "
                f"({format_row_count(is_incomplete.sum())} at that step). {remedy} in "
                f"the values, or pass missing='drop' to drop those episodes.{hint}"
            )
        incomplete[: len(is_incomplete)] |= is_incomplete
    return incomplete


def find_missing_terms(
    history: History, specs: Sequence[StepSpec], future_columns: Sequence[Set[Hashable]]
) -> BoolArray:
    """Return a mask of episodes where a term such as x.fillna(z) is still missing."""
    incomplete = np.zeros(history.timeline.n_episodes, dtype=bool)
    for step, spec in enumerate(specs[: history.timeline.n_steps]):
        view, episodes = history.build_view([step]), history.timeline.get_episodes(step)
        for formula in spec.formulas:
            for factor in formula.restrict_to_step(step, future_columns[step]).factors:
                if factor.handled_columns:
                    values = unwrap_values(factor.evaluate(view))
                    if np.shape(values)[:1] == (len(view),):
                        is_nan = is_missing(values).reshape(len(view), -1)
                        incomplete[episodes] |= is_nan.any(axis=1)
    return incomplete


def find_zero_weight_episodes(history: History, name: Hashable | None) -> BoolArray:
    """Return a mask of episodes whose largest absolute weight is 0, ignoring NaN."""
    largest = np.full(history.timeline.n_episodes, np.nan)
    if name is not None:
        weights = convert_to_floats(history.get_column(name), name, "weights column")
        for rows in history.timeline.rows:
            largest[: len(rows)] = np.fmax(largest[: len(rows)], np.abs(weights[rows]))
    return largest == 0


def read_sampling_weights(history: History, name: Hashable | None) -> FloatArray:
    """Return each episode's sampling weight, not normalised."""
    if name is None:
        return np.ones(history.timeline.n_episodes)
    values = convert_to_floats(history.get_column(name), name, "weights column")
    weights = _get_episode_constants(history, values, name, "Weights")
    is_invalid = (weights < 0) | ~np.isfinite(weights)
    if is_invalid.any():
        location = history.describe_row(
            history.timeline.rows[0][is_invalid.argmax()], 0
        )
        raise DataError(
            f"The weight {name!r} is {weights[is_invalid.argmax()]:g} at {location}. "
            "Weights must be finite and non-negative."
        )
    return weights


def read_cluster_codes(history: History, name: Hashable | None) -> IntArray | None:
    """Return each episode's cluster code, numbered by first occurrence."""
    if name is None:
        return None
    codes = _get_episode_constants(
        history, _encode_clusters(history, name), name, "Clusters"
    )
    cluster_codes, distinct = pd.factorize(codes)
    if len(distinct) < 2:
        raise DataError(
            f"Column {name!r} puts every episode in one cluster, but standard errors "
            "require at least 2. Use finer clusters, or remove cluster=."
        )
    return cluster_codes


def sort_episodes(
    history: History,
    specs: Sequence[StepSpec],
    future_columns: Sequence[Set[Hashable]],
    return_type: str,
    settings: Settings,
) -> History:
    """Sort episodes by length, covariates, actions, rewards, then other columns."""
    keys = chain(
        _iter_model_keys(history, specs, future_columns, return_type, settings),
        _iter_remaining_keys(history, settings),
    )
    lengths = history.timeline.compute_last_steps()
    return history.select_episodes(compute_content_order(lengths, keys))


def _iter_model_keys(
    history: History,
    specs: Sequence[StepSpec],
    future_columns: Sequence[Set[Hashable]],
    return_type: str,
    settings: Settings,
) -> Iterator[SortKey]:
    """Yield the models' inputs in an order that is the same for both layouts."""
    timeline = history.timeline

    def read_key(name: Hashable, source_step: int, step: int) -> SortKey:
        episodes = timeline.get_episodes(step)
        return episodes, history.get_column(name).take(
            timeline.rows[source_step][episodes]
        )

    # Lagged actions and rewards are not covariate keys, so that relabelling an action
    # or editing an outcome preserves an order that the covariates determine.
    responses = find_outcome_columns(specs) | {spec.action for spec in specs}
    for step, spec in enumerate(specs):
        references = dict.fromkeys(
            reference
            for formula in spec.formulas
            for reference in formula.restrict_to_step(
                step, future_columns[step]
            ).list_references(step)
        )
        for name, source_step in references:
            if name not in responses:
                yield read_key(name, source_step, step)
    for step, spec in enumerate(specs):
        for name in _list_action_columns(spec):
            yield read_key(name, step, step)
    for rewards in compute_rewards(history, specs, return_type, settings):
        yield slice(len(rewards)), rewards
    if specs[0].outcome.duration:
        yield slice(timeline.n_episodes), read_durations(history, specs[0])


def _iter_remaining_keys(history: History, settings: Settings) -> Iterator[SortKey]:
    """Yield the weights, the cluster and every other column that a rule could read."""
    timeline = history.timeline
    names = [settings.weights, settings.cluster, *sorted(history.frame, key=str)]
    for name in dict.fromkeys(names):
        if name is None or name == settings.episode:
            continue
        try:
            values = get_raw_column(history.frame, name)
            if is_temporal(values):
                if name != settings.cluster:
                    continue
                values = pd.Series(encode_identifiers(values, name))
            column = convert_column(values, name)
        except DataError:  # no formula or rule can read such a column
            continue
        for rows in timeline.rows if timeline.is_long else timeline.rows[:1]:
            yield slice(len(rows)), column.take(rows)


def _list_action_columns(spec: StepSpec) -> list[Hashable]:
    models = filter(None, (spec.propensity, spec.censoring))
    names = [n for each in models for n in (each.column, *each.probability_columns)]
    return [name for name in names if name is not None]


def _iter_required_values(
    history: History,
    specs: Sequence[StepSpec],
    future_columns: Sequence[Set[Hashable]],
    return_type: str,
    settings: Settings,
) -> Iterator[tuple[Hashable, int, BoolArray]]:
    """Yield (column, source step, mask of the episodes that require the value)."""
    timeline = history.timeline
    reward_masks = get_reward_masks(history, specs, return_type, settings)
    reward_specs = get_reward_specs(specs, return_type, timeline.is_long)
    endings = find_endings(history, specs, settings) if specs[0].is_event else None
    # The set of active episodes only shrinks, so each source step is checked once.
    checked_until: dict[Hashable, int] = {}
    for step, spec in enumerate(specs):
        active_mask = np.ones(len(timeline.rows[step]), dtype=bool)
        decision_mask = (
            active_mask
            if timeline.decision_masks is None
            else timeline.decision_masks[step]
        )
        for name in _list_action_columns(spec):
            yield name, step, decision_mask
        for formula in spec.formulas:
            for factor in formula.restrict_to_step(step, future_columns[step]).factors:
                if factor.is_condition:
                    yield from _iter_inputs(history, factor, step, decision_mask)
                    continue
                for name, source_steps in list_reference_ranges(factor, step):
                    if name in factor.optional_columns:
                        continue
                    if len(source_steps) > 1:
                        start = checked_until.get((name, source_steps.start), 0)
                        checked_until[name, source_steps.start] = max(
                            start, source_steps.stop
                        )
                        source_steps = range(
                            max(start, source_steps.start), source_steps.stop
                        )
                    yield from (
                        (name, source_step, decision_mask)
                        for source_step in source_steps
                    )
        responses = [
            (reward_specs[step].reward, reward_masks[step]),
            (spec.outcome.duration, active_mask),
        ]
        if endings:
            is_undecided = endings[step].is_observed & ~endings[step].is_event
            responses.insert(0, (spec.competing, is_undecided))
        for response, mask in responses:
            if response:
                yield from _iter_inputs(history, response, step, mask)
        for name in (settings.weights, settings.cluster):
            if name is not None:
                yield name, step, active_mask


def _iter_inputs(
    history: History, expression: Expression, step: int, mask: BoolArray
) -> Iterator[tuple[Hashable, int, BoolArray]]:
    """Yield the values that `expression` requires for the episodes in `mask`."""
    if expression.allows_missing:
        return
    ranges = list(list_reference_ranges(expression, step))
    if expression.is_condition:
        view = HistoryView(history, ((step, history.timeline.rows[step]),))
        mask = mask & expression.find_undecided_rows(view)
    for name, source_steps in ranges:
        if name not in expression.handled_columns:
            yield from ((name, t, mask) for t in source_steps)


def _encode_clusters(history: History, name: Hashable) -> IntArray:
    return encode_identifiers(get_raw_column(history.frame, name), name)


def _get_episode_constants(
    history: History, values: np.ndarray, name: Hashable, role: str
) -> np.ndarray:
    first = values[history.timeline.rows[0]]
    for step, rows in enumerate(history.timeline.rows[1:], start=1):
        differs = values[rows] != first[: len(rows)]
        if differs.any():
            raise DataError(
                f"{role} must be constant within an episode, but {name!r} changes at "
                f"{history.describe_row(rows[differs.argmax()], step)}. Use each "
                "episode's first value, or correct the data."
            )
    return first

"""The analysis sample: rewards, complete cases, weights, clusters and episode order.

The order depends only on the episodes' contents. Folds and bootstrap weights are
assigned in it, so they do not depend on row order, index, episode ids or dtypes.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import pandas as pd

from confsens.arrays import BoolArray, FloatArray, IntArray, RowIndex
from confsens.data.declaration import (
    LeakageChecker,
    Settings,
    StepSpec,
    find_outcome_columns,
)
from confsens.data.durations import read_durations
from confsens.data.endings import Records, evaluate_response
from confsens.errors import DataError
from confsens.formula.frames import (
    Column,
    convert_column,
    convert_to_floats,
    encode_content,
    encode_identifiers,
    get_raw_column,
    is_missing,
    is_temporal,
    unwrap_values,
)
from confsens.formula.history import History
from confsens.formula.parsing import Expression, Formula, list_reference_ranges
from confsens.validation import format_row_count

_MAX_REWARD = 1e75  # beyond this, fourth moments overflow
_PROBE_SIZE = 4096

# A column, a step, and a mask of the episodes that require its value there.
type RequiredValues = tuple[Hashable, int, BoolArray]
# The episodes that have a value, and those values.
type SortKey = tuple[RowIndex, Column]


@dataclass(frozen=True, eq=False)
class Sample(Records):
    """Records whose `return_type`, "sum" or "final", and future columns are known."""

    return_type: str
    leakage_checker: LeakageChecker

    def resolve_formula(
        self, formula: Formula, steps: Sequence[int], may_read_action: bool = False
    ) -> Formula:
        """Return the terms to fit on `steps`. Raise FormulaError on future leakage.

        One step drops its undefined terms. Several steps must define every term.
        """
        first, checker = steps[0], self.leakage_checker
        if len(steps) == 1:
            formula = formula.restrict_to_step(first, checker.future_columns[first])
        references = formula.list_references(first)
        checker.check_references(repr(formula.text), references, first, may_read_action)
        return formula

    def list_formulas(self, step: int) -> list[Formula]:
        """Return the formulas of `step`, resolved as in `resolve_formula`."""
        spec = self.specs[step]
        return [
            self.resolve_formula(f, [step], f is not spec.propensity.formula)
            for f in spec.formulas
        ]

    def list_reward_terms(self) -> list[tuple[Expression, BoolArray]]:
        """Return each step's reward, with the active episodes for which it counts."""
        is_final, is_wide = self.return_type == "final", not self.timeline.is_long
        rewards = [spec.reward for spec in self.specs]
        if is_final and is_wide:
            rewards = [rewards[-1]] * len(rewards)
        if self.endings:
            masks = [each.is_observed for each in self.endings]
            return list(zip(rewards, masks, strict=True))
        last_steps = self.timeline.compute_last_steps()
        was_censored = np.zeros(len(last_steps), dtype=bool)
        terms = []
        for step, reward in enumerate(rewards):
            is_censored = self.find_censored(step)
            was_censored = was_censored[: len(is_censored)] | is_censored
            mask = ~was_censored
            if is_final:
                mask &= last_steps[: len(mask)] == step
            elif is_wide:
                # After a terminal event, a missing reward means that there was none.
                has_ended = (last_steps < step) & self.find_terminal()
                if has_ended.any():
                    values = evaluate_response(self.history, reward, step, False)
                    mask &= ~(has_ended & np.isnan(values))
            terms.append((reward, mask))
        return terms

    def compute_rewards(self) -> list[FloatArray]:
        """Return each step's rewards, discounted to step 0; 0 where none counts."""
        rewards = []
        for step, (reward, mask) in enumerate(self.list_reward_terms()):
            values = evaluate_response(self.history, reward, step, mask)
            values = np.where(mask, values, 0.0)
            if (is_invalid := ~(np.abs(values) < _MAX_REWARD)).any():
                raise DataError(
                    f"The outcome {reward.text!r} is {values[is_invalid][0]} at "
                    f"{self.history.describe_first(is_invalid, step)}. Correct the "
                    "value, or rescale the outcome."
                )
            rewards.append(values * self.settings.discount**step)
        return rewards


def drop_episodes[R: Records](records: R, is_dropped: BoolArray, reason: str) -> R:
    """Drop episodes, and the steps that only they reach. Raise if too few remain."""
    if is_dropped.all():
        raise DataError(
            f"Every episode {reason}, so no episode remains. Check the data."
        )
    if is_dropped.any():
        history = records.history.select_episodes(np.flatnonzero(~is_dropped))
        specs = records.specs[: history.timeline.n_steps]
        records = replace(records, history=history, specs=specs)
    if records.timeline.n_episodes < 2:
        raise DataError("The data have only one episode. At least 2 are required.")
    for step in range(records.timeline.n_steps):
        if not records.timeline.get_decision_mask(step).any():
            raise DataError(
                f"No episode has an action at step {step + 1}. Remove that step's "
                "formulas."
            )
    return records


def find_incomplete_episodes(sample: Sample) -> BoolArray:
    """Return a mask of episodes with a missing input, or raise if missing='raise'."""
    history, settings = sample.history, sample.settings
    incomplete = np.zeros(history.timeline.n_episodes, dtype=bool)
    missing_masks: dict[Hashable, BoolArray | None] = {}
    for name, step, required_mask in _iter_required_values(sample):
        if name not in missing_masks:
            if name == settings.cluster:
                mask = _encode_clusters(history, name) < 0
            else:
                mask = is_missing(history.get_column(name))
            missing_masks[name] = mask if mask.any() else None
        if (missing_mask := missing_masks[name]) is None:
            continue
        rows = history.timeline.rows[step][: len(required_mask)]
        is_incomplete = missing_mask[rows] & required_mask
        if settings.missing == "raise" and is_incomplete.any():
            raise _build_missing_error(sample, name, step, is_incomplete)
        incomplete[: len(rows)] |= is_incomplete
    return incomplete


def find_missing_terms(sample: Sample) -> BoolArray:
    """Return a mask of episodes where a term such as x.fillna(z) is still missing."""
    incomplete = np.zeros(sample.timeline.n_episodes, dtype=bool)
    for step in range(len(sample.specs)):
        view = sample.history.build_view([step])
        factors = (f for formula in sample.list_formulas(step) for f in formula.factors)
        for factor in (f for f in factors if f.handled_columns):
            values = unwrap_values(factor.evaluate(view))
            if np.shape(values)[:1] == (len(view),):
                is_nan = is_missing(values).reshape(len(view), -1).any(axis=1)
                incomplete[sample.timeline.get_episodes(step)] |= is_nan
    return incomplete


def _build_missing_error(
    sample: Sample, name: Hashable, step: int, is_incomplete: BoolArray
) -> DataError:
    history, spec = sample.history, sample.specs[-1]
    row = history.timeline.rows[step][is_incomplete.argmax()]
    is_reward = any(reference.column == name for reference in spec.reward.references)
    remedy, hint = "Fill", ""
    if is_reward and not spec.outcome.duration:
        remedy = "Model drop-out with censoring=, fill"
    if (
        history.timeline.is_long
        and not sample.find_decisions(step)[is_incomplete.argmax()]
    ):
        hint = " A row without a decision needs it too: carry the last value forward."
    elif (
        history.timeline.is_long
        and name == spec.action
        and sample.settings.decisions is None
    ):
        hint = " If such rows hold no decision, mark those that do with decisions=."
    if isinstance(value := history.frame[name].iloc[row], str) and value.strip():
        hint = " If it is a label, make the column a categorical."
    return DataError(
        f"Column {name!r} is {history.describe_invalid_value(name, row)} at "
        f"{history.describe_row(row, step)} ({format_row_count(is_incomplete.sum())} "
        f"at that step). {remedy} in the values, or pass missing='drop' to drop those "
        f"episodes.{hint}"
    )


def _iter_required_values(sample: Sample) -> Iterator[RequiredValues]:
    """Yield all the values that the models read, in the order of the steps."""
    history, settings = sample.history, sample.settings
    # The set of active episodes only shrinks, so each summed step is checked once.
    checked_until: dict[Hashable, int] = {}
    for step, reward_term in enumerate(sample.list_reward_terms()):
        spec = sample.specs[step]
        decision_mask = sample.timeline.get_decision_mask(step)
        for name in _list_action_columns(spec):
            yield name, step, decision_mask
        for factor in (f for each in sample.list_formulas(step) for f in each.factors):
            for name, steps, mask in _iter_inputs(history, factor, step, decision_mask):
                start = steps.start
                if len(steps) > 1 and not factor.is_condition:
                    start = max(start, checked_until.get((name, steps.start), 0))
                    checked_until[name, steps.start] = max(start, steps.stop)
                yield from ((name, t, mask) for t in range(start, steps.stop))
        active_mask = np.ones_like(decision_mask)
        times = (spec.outcome.duration, spec.outcome.entry)
        responses = [reward_term, *((time, active_mask) for time in times)]
        if sample.endings:
            ended = sample.endings[step]
            responses.insert(0, (spec.competing, ended.is_observed & ~ended.is_event))
        for response, is_counted in responses:
            for name, steps, mask in _iter_inputs(history, response, step, is_counted):
                yield from ((name, t, mask) for t in steps)
        for name in (settings.weights, settings.cluster):
            if name is not None:
                yield name, step, active_mask


def _iter_inputs(
    history: History, expression: Expression | None, step: int, mask: BoolArray
) -> Iterator[tuple[Hashable, range, BoolArray]]:
    """Yield each column that `expression` requires, with its steps and episodes."""
    if expression is None or expression.allows_missing:
        return
    ranges = list(list_reference_ranges(expression, step))
    if expression.is_condition:
        mask = mask & expression.find_undecided_rows(history.build_episode_view(step))
    for name, source_steps in ranges:
        if name not in expression.handled_columns:
            yield name, source_steps, mask


def _list_action_columns(spec: StepSpec) -> list[Hashable]:
    models = filter(None, (spec.propensity, spec.censoring))
    names = [n for each in models for n in (each.column, *each.probability_columns)]
    return [name for name in names if name is not None]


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
        raise DataError(
            f"The weight {name!r} is {weights[is_invalid][0]:g} at "
            f"{history.describe_first(is_invalid, 0)}. Weights must be finite and "
            "non-negative."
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
                f"{history.describe_first(differs, step)}. Use each "
                "episode's first value, or correct the data."
            )
    return first


def sort_episodes(sample: Sample) -> History:
    """Sort episodes by length, covariates, actions, rewards, then other columns."""
    history = sample.history
    keys = chain(
        _iter_model_keys(sample), _iter_remaining_keys(history, sample.settings)
    )
    lengths = history.timeline.compute_last_steps()
    return history.select_episodes(compute_content_order(lengths, keys))


def _iter_model_keys(sample: Sample) -> Iterator[SortKey]:
    """Yield the models' inputs in an order that is the same for both layouts."""
    history, specs, timeline = sample.history, sample.specs, sample.timeline

    def read_key(name: Hashable, source_step: int, step: int) -> SortKey:
        episodes = timeline.get_episodes(step)
        rows = timeline.rows[source_step][episodes]
        return episodes, history.get_column(name).take(rows)

    # Lagged actions and rewards are not covariate keys, so that relabelling an action
    # or editing an outcome preserves an order that the covariates determine.
    responses = find_outcome_columns(specs) | {spec.action for spec in specs}
    for step in range(len(specs)):
        formulas = sample.list_formulas(step)
        references = (r for formula in formulas for r in formula.list_references(step))
        for name, source_step in dict.fromkeys(references):
            if name not in responses:
                yield read_key(name, source_step, step)
    for step, spec in enumerate(specs):
        for name in _list_action_columns(spec):
            yield read_key(name, step, step)
    for rewards in sample.compute_rewards():
        yield slice(len(rewards)), rewards
    for time in filter(None, (specs[0].outcome.duration, specs[0].outcome.entry)):
        yield slice(timeline.n_episodes), read_durations(history, time)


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
    if len(pd.unique(values[:_PROBE_SIZE])) < _PROBE_SIZE // 2:
        return pd.factorize(values, sort=True, use_na_sentinel=False)[0]
    return np.unique(values, return_inverse=True)[1]

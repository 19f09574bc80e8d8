"""The decisions of all steps, stacked as transitions for a pooled outcome model."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from confsens.arrays import ALL_ROWS, FloatArray, IntArray, RowIndex
from confsens.data.episodes import EpisodeData, Regressors, Stage, Step, Transitions
from confsens.data.step_policy import StackedRule, StepPolicy

# Below this discount factor, a step's rewards have underflowed.
MIN_DISCOUNT_FACTOR = 1e-200
_MIN_ROWS_PER_STATE = 4
_CUT_OFF_P_VALUE = 0.001


def build_transitions(
    data: EpisodeData, regressors: Regressors, discount: float
) -> Transitions:
    """Link each stacked decision of long data to the episode's next one."""
    counts = [len(step.actions) for step in data.steps]
    starts, episodes = (
        np.cumsum([0, *counts]),
        np.concatenate([*map(np.arange, counts)]),
    )
    steps = np.repeat(np.arange(len(counts)), counts)
    has_next = episodes < np.array([*counts[1:], 0])[steps]
    is_used = np.concatenate(
        [step.find_uncensored(Stage.BEFORE_OUTCOME) for step in data.steps]
    )
    # Without a cut-off, the longest episodes would all have ended there by chance.
    hazard = 1 - has_next[: starts[-2]].mean()
    is_cut_off = hazard ** counts[-1] < _CUT_OFF_P_VALUE
    is_used[starts[-2] :] &= is_cut_off
    actions = np.concatenate([step.actions for step in data.steps])
    stacked = EpisodeData(
        (Step(ALL_ROWS, actions, regressors),),
        data.weights[episodes],
        None,
        data.is_complete[episodes],
        *((), (), {}, {}),
    )
    return Transitions(
        stacked,
        starts,
        episodes,
        np.where(has_next, starts[steps + 1] + episodes, starts[-1]),
        is_used & (discount**steps > MIN_DISCOUNT_FACTOR),
        discount,
        bool(is_cut_off),
        *find_states(regressors),
    )


def stack_rule(transitions: Transitions, steps: Sequence[StepPolicy]) -> StackedRule:
    """Stack a rule's probabilities at the steps after the first."""
    first, *ends = transitions.starts[1:].tolist()
    taken, counts = transitions.actions[first:], np.diff([first, *ends])

    def stack_steps(values: Sequence[FloatArray | float]) -> FloatArray:
        return np.concatenate(list(map(np.broadcast_to, values, counts, strict=True)))

    observed = stack_steps([step.observed_probability for step in steps])
    has_observed = observed.any()
    actions = {a for step in steps for a in step.action_probabilities}
    parts: dict[int, tuple[RowIndex, FloatArray]] = {}
    for action in sorted(actions | {*np.unique(taken[observed > 0]).tolist()}):
        values = stack_steps([s.action_probabilities.get(action, 0.0) for s in steps])
        if has_observed:
            values = values + observed * (taken == action)
        index = np.flatnonzero(values != 0)
        rows: RowIndex = slice(first, ends[-1])
        if len(index) < len(values):
            rows, values = first + index, values[index]
        parts[action] = (rows, values)
    return _merge_equal_rows(transitions, parts)


def _merge_equal_rows(
    transitions: Transitions, parts: dict[int, tuple[RowIndex, FloatArray]]
) -> StackedRule:
    """Keep one of the rows that have the same state and the same probabilities."""
    index = np.arange(len(transitions.episodes) + 1)
    if transitions.states is None:
        return StackedRule(parts, index)
    rng = np.random.default_rng(0)
    keys = rng.normal(size=transitions.states.max() + 1)[transitions.states]
    for rows, probabilities in parts.values():
        keys[rows] += rng.normal() * probabilities
    codes, code_rows = _factorize_rows(keys)
    representatives = np.append(code_rows[codes], index[-1])
    is_kept = representatives == index
    for action, (rows, probabilities) in parts.items():
        positions = np.flatnonzero(is_kept[rows])
        parts[action] = (index[rows][positions], probabilities[positions])
    return StackedRule(parts, representatives)


def slice_regressors(regressors: Regressors, rows: slice) -> Regressors:
    """Return one step's part of stacked `regressors`, without a copy."""
    return replace(
        regressors,
        design=regressors.design.take_rows(rows),
        counterfactual_designs={
            a: d.take_rows(rows) for a, d in regressors.counterfactual_designs.items()
        },
        features=regressors.features and slice_regressors(regressors.features, rows),
    )


def find_states(regressors: Regressors) -> tuple[IntArray | None, IntArray | None]:
    """Return each row's state and a row for each state, if states repeat often.

    Rows share a state if their designs agree under every action.
    """
    rng, keys = np.random.default_rng(0), np.zeros(regressors.design.n_rows)
    for design in regressors.counterfactual_designs.values() or [regressors.design]:
        keys += design.multiply_columns(rng.normal(size=(1, design.n_columns)))[0]
        if design.group_codes is not None:
            keys += rng.normal(size=design.n_groups)[design.group_codes]
    states, rows = _factorize_rows(keys)
    if _MIN_ROWS_PER_STATE * len(rows) > len(keys):
        return None, None
    return states, rows


def _factorize_rows(keys: FloatArray) -> tuple[IntArray, IntArray]:
    """Return each key's code, and a row for each code."""
    codes, distinct = pd.factorize(keys)
    rows = np.zeros(len(distinct), dtype=np.intp)
    rows[codes] = np.arange(len(codes))
    return codes, rows

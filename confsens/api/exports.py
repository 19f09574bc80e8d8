"""Per-episode and per-decision arrays as data frames in the user's row order."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from confsens.arrays import FloatArray, IntArray
from confsens.data.episodes import EvaluatedPolicy, Stage
from confsens.data.outcome import Outcome
from confsens.data.preprocessing import FormulaContext
from confsens.estimators.backward_pass import (
    PassOptions,
)
from confsens.estimators.base import ScoringTask
from confsens.estimators.cross_fitting import build_request
from confsens.estimators.horizons import get_horizon_time
from confsens.estimators.support import mark_unsupported
from confsens.estimators.weights import Weights, continue_absorbing_actions
from confsens.models.fits import NuisanceFits
from confsens.models.folds import FoldContext, FoldSet, RowSelection
from confsens.models.risk_model import predict_risks


@dataclass(frozen=True, eq=False)
class EpisodeIndex:
    """The data's episode labels, and the row at which each analysed episode starts."""

    labels: pd.Index
    first_rows: IntArray

    def build_frame(
        self, columns: Mapping[Any, FloatArray], names: list[str]
    ) -> pd.DataFrame:
        order = np.argsort(self.first_rows)
        return pd.DataFrame(
            np.column_stack([values[order] for values in columns.values()]),
            self.labels.take(self.first_rows[order]),
            pd.MultiIndex.from_tuples(list(columns), names=names),
        )


def build_episode_index(context: FormulaContext) -> EpisodeIndex:
    frame, column = context.history.frame, context.settings.episode
    labels = frame.index if column is None else pd.Index(frame[column])
    return EpisodeIndex(labels, context.history.timeline.rows[0])


def build_propensity_frame(context: FormulaContext, fits: NuisanceFits) -> pd.DataFrame:
    def build_table(step: int) -> FloatArray:
        fitted, actions = fits.propensities[step], fits.steps[step].actions
        table = np.full((len(context.action_labels), len(actions)), np.nan)
        if fitted.by_action is not None:
            for action, column in enumerate(table):
                column[:] = fitted.by_action.get(action, 0.0)
        table[actions, np.arange(len(actions))] = fitted.taken
        return table

    return _build_action_frame(context, map(build_table, range(len(fits.steps))))


def build_prediction_frame(
    context: FormulaContext,
    fits: NuisanceFits,
    outcome: Outcome,
    policy: EvaluatedPolicy,
) -> pd.DataFrame:
    folds, action_count = FoldSet(fits, fits.splits), len(context.action_labels)
    policy = continue_absorbing_actions(fits, policy)
    if fits.data.has_durations:
        time = get_horizon_time(outcome)
        risks = [predict_risks(folds, action, time) for action in range(action_count)]
        return _build_action_frame(context, [np.array(risks)])
    task = ScoringTask(folds, [policy], outcome)
    return _build_action_frame(context, _predict_returns(task, action_count))


def _predict_returns(task: ScoringTask, action_count: int) -> list[FloatArray]:
    """Return by step the (actions, rows) predictions of the pass of "dr"."""
    fits, (policy,) = task.fits, task.policies
    if not fits.extrapolate:
        policy = mark_unsupported(fits, policy)
    tables: list[FloatArray] = [
        np.zeros((action_count, len(step.actions))) for step in fits.steps
    ]
    for position, fold in enumerate(task.folds.folds):
        is_test = np.zeros(fits.n_episodes, dtype=bool)
        is_test[fold.test_episodes] = True
        request = build_request(
            task, policy, PassOptions(), slice(position, position + 1)
        )
        for (inputs,) in request.record_inputs():
            regression = inputs.regression
            step, table = fits.steps[regression.step], tables[regression.step]
            index = np.flatnonzero(is_test[step.rows])
            rows = RowSelection(index, step.actions[index])
            for action, column in enumerate(table):
                column[index] += regression.predict(action, rows)[0]
        fold.trim_cache(len(task.folds.folds))
    in_sample = FoldContext(fits)
    for t, table in enumerate(tables):
        table /= len(fits.splits) or 1
        for action, column in enumerate(table):
            is_needed = policy[t].action_probabilities.get(action, 0.0) > 0
            is_known = in_sample.find_estimable_rows(t, action, Stage.BEFORE_OUTCOME)
            is_known &= task.outcome.is_pooled or action in fits.observed_actions[t]
            column[~(is_needed | is_known)] = np.nan
    return tables


def _build_action_frame(
    context: FormulaContext, by_step: Iterable[FloatArray]
) -> pd.DataFrame:
    """Arrange each step's (actions, rows) values under the index of the data."""
    frame, timeline = context.history.frame, context.history.timeline
    columns = pd.Index(context.action_labels, name="action")
    is_wide = not timeline.is_long and timeline.n_steps > 1
    step_count = timeline.n_steps if is_wide else 1
    table = np.full((step_count, len(columns), len(frame)), np.nan)
    for t, values in enumerate(by_step):
        table[t if is_wide else 0][:, timeline.get_decision_rows(t)] = values
    if is_wide:
        columns = pd.MultiIndex.from_product(
            [range(1, step_count + 1), columns], names=["step", "action"]
        )
    return pd.DataFrame(table.reshape(-1, len(frame)).T, frame.index, columns)


def build_weight_series(
    context: FormulaContext, fits: NuisanceFits, policy: EvaluatedPolicy
) -> pd.Series:
    frame, steps = context.history.frame, Weights(fits, policy).iterate_steps()
    values = np.full(len(frame), np.nan)
    for rows, step in zip(context.history.timeline.rows, steps, strict=True):
        values[rows] = step.after[: len(rows)]
    return pd.Series(values, frame.index, name="weight")

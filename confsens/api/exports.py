"""Per-episode and per-decision arrays as data frames in the user's row order."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from confsens.arrays import FloatArray, IntArray
from confsens.data.episodes import EvaluatedPolicy
from confsens.data.preprocessing import FormulaContext
from confsens.estimators.weights import iterate_weights
from confsens.models.fits import NuisanceFits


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
    frame, timeline, labels = (
        context.history.frame,
        context.history.timeline,
        context.action_labels,
    )
    is_wide = not timeline.is_long and timeline.n_steps > 1
    table = np.full(
        (timeline.n_steps if is_wide else 1, len(labels), len(frame)), np.nan
    )
    for t, step in enumerate(fits.steps):
        rows, propensities, part = (
            timeline.get_decision_rows(t),
            fits.propensities[t],
            table[t * is_wide],
        )
        if propensities.by_action is not None:
            for action, column in enumerate(part):
                column[rows] = propensities.by_action.get(action, 0.0)
        part[step.actions, rows] = propensities.taken
    columns = pd.Index(labels, name="action")
    if is_wide:
        columns = pd.MultiIndex.from_product(
            [range(1, len(table) + 1), columns], names=["step", "action"]
        )
    return pd.DataFrame(table.reshape(-1, len(frame)).T, frame.index, columns)


def build_weight_series(
    context: FormulaContext, fits: NuisanceFits, policy: EvaluatedPolicy
) -> pd.Series:
    frame, cumulative_weights = context.history.frame, iterate_weights(fits, policy)
    values = np.full(len(frame), np.nan)
    next(cumulative_weights)
    for rows, weights in zip(
        context.history.timeline.rows, cumulative_weights, strict=True
    ):
        values[rows] = weights[: len(rows)]
    return pd.Series(values, frame.index, name="weight")

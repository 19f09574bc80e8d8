"""Sequential trials: a copy of the later rows for each eligible row of long data."""

from collections.abc import Hashable

import numpy as np
import pandas as pd

from confsens.data.decisions import find_matching_rows, parse_row_condition
from confsens.data.declaration import Settings
from confsens.errors import ConfsensError, DataError, LimitError
from confsens.formula.design import MAX_ENTRIES
from confsens.formula.frames import (
    FrameLike,
    build_long_timeline,
    coerce_frame,
    encode_identifiers,
)
from confsens.formula.history import History
from confsens.validation import format_items, unwrap_scalar, validate_integer

_NEW_COLUMNS = ("trial", "trial_episode", "trial_time")
# The key in `DataFrame.attrs` that names the column of people.
_PERSON_KEY = "confsens_person_column"


def stack_trials(
    rows: FrameLike,
    eligible: Hashable,
    *,
    episode: Hashable,
    time: Hashable,
    max_steps: int | None = None,
) -> pd.DataFrame:
    """Start a trial at each eligible row, and stack the trials as long data.

    A person is then in several episodes. Analyse them with
    ``DecisionModel(episode="trial_episode", time="trial_time", cluster=episode)``.
    History terms in that model see only the trial's own rows, so add any earlier
    history to `rows` as columns first.

    Parameters
    ----------
    rows : pandas or polars DataFrame
        Long data, in any order, such as the result of `build_person_periods`.
    eligible : column name or condition
        As in `rule`. Here `lag` and `cumulative` read the person's whole history.
    episode, time : column names
        The person, and the order of that person's rows.
    max_steps : int, optional
        The most rows in a trial. By default it runs to the person's last row.

    Returns
    -------
    pandas.DataFrame
        The columns of `rows`, and three more. `trial` is the value of `time` at the
        eligible row. `trial_episode` numbers the pairs of a person and a trial.
        `trial_time` counts each one's rows from 1.

    Examples
    --------
    >>> rows = pd.DataFrame({"id": "a", "month": [1, 2, 3], "drug": [0, 1, 1]})
    >>> stack_trials(rows, "cumulative(drug) == 0", episode="id", time="month")
      id  month  drug  trial  trial_episode  trial_time
    0  a      1     0      1              1           1
    1  a      2     1      1              1           2
    2  a      3     1      1              1           3
    3  a      2     1      2              2           1
    4  a      3     1      2              2           2
    """
    frame = coerce_frame(rows, "rows")
    if not len(frame):
        raise DataError("rows is empty. Check the filter or the file it came from.")
    if repeated := [name for name in _NEW_COLUMNS if name in frame.columns]:
        raise DataError(
            f"rows already has {format_items(repeated)}, which the result adds. Rename "
            "or drop those columns."
        )
    timeline = build_long_timeline(frame, episode, time)
    history = History(frame, timeline, episode)
    condition = parse_row_condition(history, "eligible", eligible)
    is_eligible = find_matching_rows(history, "eligible", condition)
    steps = np.empty(len(frame), dtype=np.intp)
    for step, index in enumerate(timeline.rows):
        steps[index] = step
    persons = encode_identifiers(frame[episode], episode)
    order = np.lexsort((steps, persons))
    starts = np.flatnonzero(is_eligible[order])
    lengths = (np.bincount(persons)[persons] - steps)[order[starts]]
    if max_steps is not None:
        max_steps = validate_integer("max_steps", max_steps, 1)
        lengths = np.minimum(lengths, min(max_steps, timeline.n_steps))
    column_count = frame.shape[1] + len(_NEW_COLUMNS)
    if (row_count := int(lengths.sum())) * column_count > MAX_ENTRIES:
        raise LimitError(
            f"The {len(starts):,} trials would have {row_count:,} rows and "
            f"{column_count} columns, and the limit is {MAX_ENTRIES:,} entries. Pass a "
            "smaller max_steps=, drop columns, or make fewer rows eligible."
        )
    episodes = np.repeat(np.arange(len(starts)), lengths)
    offsets = np.arange(row_count) - (np.cumsum(lengths) - lengths)[episodes]
    stacked = frame.take(order[starts[episodes] + offsets]).reset_index(drop=True)
    stacked = stacked.assign(
        trial=frame[time].array.take(order[starts][episodes]),
        trial_episode=episodes + 1,
        trial_time=offsets + 1,
    )
    stacked.attrs[_PERSON_KEY] = episode
    return stacked


def check_trial_clusters(frame: pd.DataFrame, settings: Settings) -> None:
    """Raise unless stacked trials keep each person's episodes in one cluster."""
    if settings.episode != "trial_episode":
        return
    cluster, person = settings.cluster, frame.attrs.get(_PERSON_KEY)
    is_known = person in frame.columns
    reason = (
        "A person is in several trials, which share outcomes. As independent episodes "
        "they would give intervals that are too narrow. Pass "
        + (f"cluster={person!r}" if is_known else "the person's id as cluster=")
    )
    if cluster is None:
        raise ConfsensError(f"episode='trial_episode' requires cluster=. {reason}.")
    if not is_known:  # a file or a merge does not keep `attrs`
        if cluster in _NEW_COLUMNS:
            raise DataError(f"cluster={cluster!r} is not the person. {reason}.")
    elif cluster != person:
        counts = frame[[person, cluster]].drop_duplicates()[person].value_counts()
        if counts.max() > 1:
            raise DataError(
                f"cluster={cluster!r} puts {person} {unwrap_scalar(counts.idxmax())!r} "
                f"in {counts.max():,} clusters. {reason}, or a column that is constant "
                "for each person."
            )

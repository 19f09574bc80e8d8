"""Per-decision estimators as loops over the rows of long data, with tabular Q.

The columns are id, t (from 0), s, a, r, w (sampling weight), lost (censored before the
reward), ratio (of the step, with its censoring weight) and target (probability of 1).
"""

import numpy as np


def compute_estimates(data, discount, max_weight=np.inf):
    """Return the estimates of pdis, wpdis and wdr, as in Thomas and Brunskill."""
    episodes = [list(rows.itertuples()) for _, rows in data.groupby("id")]
    step_count = max(map(len, episodes))
    q = _fit_action_values(episodes, step_count, discount)
    sampling_weights = np.array([episode[0].w for episode in episodes])
    products, previous = (
        np.ones(len(episodes)),
        sampling_weights / sampling_weights.sum(),
    )
    pdis = wpdis = wdr = 0.0
    for t in range(step_count):
        rewards, action_values, state_values = np.zeros((3, len(episodes)))
        for i, episode in enumerate(episodes):
            if t < len(episode):
                row = episode[t]
                products[i] *= row.ratio
                rewards[i] = 0.0 if row.lost else row.r
                action_values[i] = q[t, row.s, row.a]
                state_values[i] = _compute_state_value(q, row)
        weights = sampling_weights * np.minimum(products, max_weight)
        current = weights / weights.sum()
        pdis += discount**t * (weights @ rewards) / sampling_weights.sum()
        wpdis += discount**t * (current @ rewards)
        wdr += discount**t * (
            current @ (rewards - action_values) + previous @ state_values
        )
        previous = current
    return [pdis, wpdis, wdr]


def _compute_state_value(q, row):
    return (1 - row.target) * q[row.t, row.s, 0] + row.target * q[row.t, row.s, 1]


def _fit_action_values(episodes, step_count, discount):
    q = {}
    for t in reversed(range(step_count)):
        cells = {}
        for episode in episodes:
            if t < len(episode) and not (row := episode[t]).lost:
                is_last = t + 1 == len(episode)
                later = 0.0 if is_last else _compute_state_value(q, episode[t + 1])
                cell = cells.setdefault((t, row.s, row.a), [])
                cell.append((row.r + discount * later, row.w))
        for key, cell in cells.items():
            targets, weights = zip(*cell, strict=True)
            q[key] = np.average(targets, weights=weights)
    return q

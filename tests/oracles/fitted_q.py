"""A tabular problem with termination, its exact values, and fitted Q by pandas."""

from dataclasses import dataclass

import numpy as np
import pandas as pd


@dataclass
class TabularProblem:
    """`bonus` is paid by state at the last step only, as a final outcome is."""

    n_states: int = 6
    n_actions: int = 3
    n_steps: int = 6
    discount: float = 1.0
    stop_probability: float = 0.1
    bonus: float = 0.0

    def __post_init__(self):
        rng, shape = np.random.default_rng(1), (self.n_states, self.n_actions)
        self.transitions = rng.dirichlet(np.full(self.n_states, 0.4), shape)
        self.rewards = rng.normal(size=shape) + rng.normal(size=(self.n_states, 1))
        self.stops = self.stop_probability * rng.uniform(0, 2, shape)
        self.behaviour = rng.dirichlet(np.full(self.n_actions, 8), self.n_states)
        self.bonuses = self.bonus * np.linspace(0, 1, self.n_states)

    def simulate_data(self, n, seed):
        rng, frames = np.random.default_rng(seed), []
        episodes, states = np.arange(n), rng.integers(self.n_states, size=n)

        def draw_rows(table):
            return (rng.random((len(table), 1)) > table.cumsum(1)[:, :-1]).sum(1)

        for t in range(self.n_steps):
            actions = draw_rows(self.behaviour[states])
            rewards = rng.normal(self.rewards[states, actions])
            rewards += (t == self.n_steps - 1) * self.bonuses[states]
            columns = {"id": episodes, "t": t, "s": states, "a": actions, "r": rewards}
            frames.append(
                pd.DataFrame(columns | {"p": self.behaviour[states, actions]})
            )
            is_kept = rng.random(len(states)) > self.stops[states, actions]
            states = draw_rows(self.transitions[states, actions])[is_kept]
            episodes = episodes[is_kept]
        return pd.concat(frames, ignore_index=True)

    def compute_value(self, tables):
        """`tables` has (states, actions) probabilities, for all steps or for each."""
        tables = np.broadcast_to(tables, (self.n_steps, *self.rewards.shape))
        values = np.vecdot(tables[-1], self.rewards) + self.bonuses
        for table in tables[-2::-1]:
            later = self.discount * (1 - self.stops) * (self.transitions @ values)
            values = np.vecdot(table, self.rewards + later)
        return values.mean()


def evaluate_by_fitted_q(data, tables, discount, weights=None):
    """Return the value by cell means. Every cell must occur, also at the last step."""
    data = data.assign(w=1.0 if weights is None else weights).sort_values(["id", "t"])
    data["next"], n_steps = data.groupby("id").s.shift(-1), data.t.max() + 1
    tables = np.broadcast_to(tables, (n_steps, *np.shape(tables)[-2:]))
    values = np.zeros(tables.shape[1])
    for t in reversed(range(n_steps)):
        rows = data[(data.t == n_steps - 1) == (t == n_steps - 1)]
        targets = rows.r + discount * rows["next"].map(pd.Series(values)).fillna(0)
        sums = pd.DataFrame({"y": targets * rows.w, "w": rows.w}).groupby(
            [rows.s, rows.a]
        )
        q = (sums.y.sum() / sums.w.sum()).unstack().to_numpy()
        values = np.vecdot(tables[t], q)
    first = data[data.t == 0]
    return np.average(values[first.s], weights=first.w)

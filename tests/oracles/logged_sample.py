"""A sample of 3 steps and 3 actions with known propensities and target policy."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import softmax

import confsens as cs

STEPS, ACTIONS = range(3), range(3)


@dataclass
class LoggedSample:
    """Leading axes are (steps, episodes); `x` has an intercept and 2 covariates."""

    x: np.ndarray
    actions: np.ndarray
    behaviour: np.ndarray
    target: np.ndarray
    y: np.ndarray

    policy = cs.stochastic({a: f"target{a}" for a in ACTIONS})

    def build_model(self, **settings):
        steps = [
            pd.DataFrame(
                {"t": t, "a": self.actions[t], "y": self.y * (t == STEPS[-1])}
                | {"x": self.x[t, :, 1], "z": self.x[t, :, 2]}
                | {f"propensity{a}": self.behaviour[t, :, a] for a in ACTIONS}
                | {f"target{a}": self.target[t, :, a] for a in ACTIONS}
            )
            for t in STEPS
        ]
        return cs.DecisionModel(
            pd.concat(steps).reset_index(names="id"),
            cs.logged("a", {a: f"propensity{a}" for a in ACTIONS}),
            "y ~ x + z",
            episode="id",
            time="t",
            returns="final",
            folds=1,
            **settings,
        )


def simulate_logged_sample(n, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, (len(STEPS), n, 3)).cumsum(axis=0)
    x[:, :, 0] = 1
    behaviour, target = softmax(0.4 * x @ rng.normal(size=(2, 3, 3, 3)), axis=-1)
    actions = (rng.random((len(STEPS), n, 1)) > behaviour.cumsum(axis=2)).sum(axis=2)
    y = 0.3 * (x[:, :, 1] * actions).sum(axis=0) + rng.standard_t(5, n)
    return LoggedSample(x, actions, behaviour, target, y)

"""A cohort with an absorbing treatment, simulated forward under any intervention."""

import numpy as np
import pandas as pd
from scipy.special import expit

THRESHOLD = 0.3
CONDITION = f"L > {THRESHOLD}"


def simulate_cohort(n, seed, intervene=None, gamma=1.0):
    """Simulate 4 steps of a marker L, a treatment A and a terminal event Y.

    `intervene(natural, previous, marker, count)` returns the action, where `count` is
    the number of decisions since `CONDITION` first held, including the current one. A
    hidden binary trait multiplies the odds of starting by `gamma`, and raises the risk.
    """
    rng, steps = np.random.default_rng(seed), []
    marker, trait = rng.normal(size=n), rng.choice([-0.5, 0.5], n) * (gamma > 1)
    action, count, is_alive = np.zeros(n, int), np.zeros(n, int), np.ones(n, bool)
    for t in range(4):
        log_odds = 0.7 * marker - 0.8 + np.log(gamma) * trait
        natural = action | (rng.random(n) < expit(log_odds))
        count += (count > 0) | (marker > THRESHOLD)
        if intervene is not None:
            natural = intervene(natural, action, marker, count) * np.ones(n, int)
        action = natural
        event = rng.random(n) < expit(0.6 * marker - 0.7 * action - 2.2 + 4 * trait)
        columns = {"id": np.arange(n), "t": t, "L": marker, "A": action, "Y": 1 * event}
        steps.append(pd.DataFrame(columns)[is_alive])
        is_alive &= ~event
        marker = 0.6 * marker - 0.5 * action + 0.8 * rng.normal(size=n)
    return pd.concat(steps, ignore_index=True)


def compute_true_risk(intervene, gamma=1.0, n=150_000):
    return simulate_cohort(n, 1000, intervene, gamma).Y.sum() / n

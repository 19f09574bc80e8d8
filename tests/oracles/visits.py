"""A cohort whose treatment is decided at visits, and which drops out between them."""

import numpy as np
import pandas as pd
from scipy.special import expit

STEP_COUNT = 5
CONDITION = "L > 0.3"


def simulate_visits(n, seed, intervene=None, gamma=1.0, has_drop_out=True):
    """Simulate a marker L, a treatment A, censoring C, a competing D and an event Y.

    Step 2 has no visit. A is recorded at visits only, and `in_force` on every row.
    `intervene(natural, previous, marker, count)` returns the action at a visit, where
    `count` is the number of visits since `CONDITION` first held at one, including it.
    A hidden trait multiplies the odds of treatment by `gamma`, and raises the risk.
    """
    rng, steps = np.random.default_rng(seed), []
    marker, trait = rng.normal(size=n), rng.choice([-0.5, 0.5], n) * (gamma > 1)
    action, count, is_followed = np.zeros(n, int), np.zeros(n, int), np.ones(n, bool)
    for t in range(STEP_COUNT):
        is_visit = (rng.random(n) < expit(0.5 * marker + 0.3)) & (t != 1)
        propensity = expit(0.7 * marker + 2 * action - 1 + np.log(gamma) * trait)
        chosen = 1 * (rng.random(n) < propensity)
        count += is_visit & ((count > 0) | (marker > 0.3))
        if intervene is not None:
            chosen = intervene(chosen, action, marker, count)
        action = np.where(is_visit, chosen, action)
        lost, died, event = rng.random((3, n))
        lost = has_drop_out * (lost < expit(marker - 0.5 * action - 1.7 - is_visit))
        died = ~lost & (died < expit(0.3 * marker - 3.5))
        event = ~lost & ~died & (event < expit(marker - action - 2 + 3 * trait))
        columns = {
            "id": np.arange(n),
            "t": t + 1,
            "visit": 1 * is_visit,
            "L": marker,
            "A": np.where(is_visit, action, np.nan),
            "in_force": action,
            "p": np.where(
                is_visit, np.where(action, propensity, 1 - propensity), np.nan
            ),
            "C": 1 * lost,
            "D": 1 * died,
            "Y": 1 * event,
        }
        steps.append(pd.DataFrame(columns)[is_followed])
        is_followed &= ~(lost | died | event)
        marker = 0.6 * marker - 0.4 * action + 0.8 * rng.normal(size=n)
    return pd.concat(steps, ignore_index=True)


def compute_true_risk(intervene, gamma=1.0, n=150_000):
    return simulate_visits(n, 1000, intervene, gamma, has_drop_out=False).Y.sum() / n

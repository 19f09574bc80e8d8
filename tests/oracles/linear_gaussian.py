"""A linear Gaussian process, whose values and bounds have closed forms."""

import numpy as np
import pandas as pd
from scipy.optimize import brentq
from scipy.special import expit
from scipy.stats import norm


def compute_normal_shift(gamma):
    """Return the worst-case shift in the mean of a standard normal at `gamma`."""
    return brentq(lambda z: z - (gamma - 1) * (norm.pdf(z) - z * norm.sf(z)), 0, 6)


def simulate_linear_gaussian(n, steps, seed=0, censoring=False):
    """Return long data. The propensity increases with x; the reward is x + a + noise.

    With `censoring`, the censoring probability decreases with x and a, and a
    censored row has no reward.
    """
    rng = np.random.default_rng(seed)
    x, is_uncensored, frames = rng.uniform(-2, 2, n), np.ones(n, dtype=bool), []
    for t in range(1, steps + 1):
        a = (rng.random(n) < expit(0.7 * x)).astype(int)
        censored = censoring & (rng.random(n) < expit(-1.5 - 0.7 * x - 0.5 * a))
        y = np.where(censored, np.nan, x + a + rng.normal(size=n))
        frame = pd.DataFrame({"t": t, "x": x, "a": a, "y": y, "censored": censored * 1})
        frames.append(frame[is_uncensored])
        x, is_uncensored = (
            0.5 * x + 0.5 * a + rng.uniform(-1, 1, n),
            is_uncensored & ~censored,
        )
    return pd.concat(frames).reset_index(names="id")


def compute_static_policy_value(action, steps):
    """Return the value of always taking `action`.

    E[x] starts at 0, and its distance from `action` halves at each step.
    """
    return sum(action * (2 - 0.5**t) for t in range(steps))

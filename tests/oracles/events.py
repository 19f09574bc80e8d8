"""Slow reference implementations for times to an event."""

import numpy as np


def compute_aalen_johansen(durations, status, times, weights=None):
    """Return the cumulative incidence of status 1. Status 0 is censored."""
    durations, status = np.asarray(durations), np.asarray(status)
    weights = np.ones(len(status)) if weights is None else np.asarray(weights)
    survival, steps = 1.0, {}
    for time in np.unique(durations[status > 0]):
        at_risk, is_now = weights[durations >= time].sum(), durations == time
        steps[time] = survival * weights[is_now & (status == 1)].sum() / at_risk
        survival *= 1 - weights[is_now & (status > 0)].sum() / at_risk
    return np.array([sum(x for u, x in steps.items() if u <= time) for time in times])

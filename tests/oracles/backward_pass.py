"""Direct transcription of the in-sample backward pass for one confounded step."""

import numpy as np
from scipy.optimize import root


def predict_least_squares(x, y, rows):
    return x @ np.linalg.lstsq(x[rows], y[rows])[0]


def run_unconfounded_steps(sample, steps, score, fitted, weight, extra_regressor=None):
    """Propagate `score`, `fitted` and `weight` backward through `steps`."""
    limits = (
        (-np.inf, np.inf) if extra_regressor is None else (score.min(), score.max())
    )
    for t in reversed(steps):
        x = sample.x[t]
        if extra_regressor is not None:
            x = np.column_stack([x, extra_regressor])
        total = 0
        for a, target in enumerate(sample.target[t].T):
            is_action = sample.actions[t] == a
            ratio = is_action / sample.behaviour[t][:, a]
            q = np.clip(predict_least_squares(x, fitted, is_action), *limits)
            total += target * np.array([q + ratio * (score - q), q, ratio * weight])
        score, fitted, weight = total
    return score, fitted, weight


def fit_worst_case_mean(x, score, y, weight, rows, gamma):
    """Return κ, the root of the convex program's first-order condition."""

    def compute_gradient(theta):
        fit = x[rows] @ theta
        shortfall = np.minimum(y[rows] - fit, 0)
        residual = score[rows] - fit + (gamma - 1) * weight[rows] * shortfall
        return residual @ x[rows] / rows.sum()

    theta = root(compute_gradient, np.zeros(x.shape[1]), tol=1e-13).x
    assert np.abs(compute_gradient(theta)).max() < 1e-10
    return np.clip(x @ theta, y.min(), y.max())


def compute_lower_bound(sample, y, step, gamma):
    """Return the `tight` lower bound on the mean of `y`; `step` is 0-based."""
    x, actions, ones = sample.x[step], sample.actions[step], np.ones(len(y))
    later = range(step + 1, len(sample.x))
    score, fitted, weight = run_unconfounded_steps(sample, later, y, y, ones)
    kappas = [
        fit_worst_case_mean(x, score, y, weight, actions == a, gamma)
        for a in np.unique(actions)
    ]
    observed_kappa = np.choose(actions, kappas)
    shortfall = np.minimum(y - observed_kappa, 0)
    shortfall_score, _, shortfall_weight = run_unconfounded_steps(
        sample, later, shortfall, shortfall, ones, observed_kappa
    )
    tail_weight = shortfall_weight * (y < observed_kappa)
    total = 0
    for a, kappa in enumerate(kappas):
        is_action, propensity = actions == a, sample.behaviour[step][:, a]
        q = predict_least_squares(x, fitted, is_action)
        mean = np.clip(predict_least_squares(x, score, is_action), y.min(), y.max())
        mean = np.maximum(mean, kappa + max((mean - kappa)[is_action].min(), 0))
        tail_probability = predict_least_squares(x, tail_weight, is_action)
        nu = 1 + (gamma - 1) * np.clip(tail_probability, 0, 1)
        odds = is_action * (1 - propensity) / propensity
        shift = ~is_action * (kappa - mean)
        residual = (score - kappa + (gamma - 1) * shortfall_score) / nu - (score - mean)
        dr_score = q + is_action / propensity * (score - q)
        bound_score = dr_score + shift + odds * residual
        total += sample.target[step][:, a] * np.array([bound_score, q + shift])
    return run_unconfounded_steps(sample, range(step), *total, ones)[0].mean()

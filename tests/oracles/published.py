"""Direct transcriptions of Lemma 2 and equation 4 of Namkoong et al. (2020)."""

import cvxpy as cp
import numpy as np


def minimise_expectile_loss(x, y, weights, gamma, ridge):
    """Fit the ℓ_Γ loss with a term for every row. `ridge` is a matrix."""
    theta = cp.Variable(x.shape[1])
    residuals, weights = y - x @ theta, weights / weights.sum()
    loss = (
        weights
        @ (gamma * cp.square(cp.neg(residuals)) + cp.square(cp.pos(residuals)))
        / 2
    )
    loss += cp.quad_form(theta, ridge, assume_PSD=True) / 2
    problem = cp.Problem(cp.Minimize(loss))
    problem.solve(cp.CLARABEL, tol_gap_abs=1e-11, tol_gap_rel=1e-11, tol_feas=1e-11)
    assert problem.status == cp.OPTIMAL
    return theta.value


def compute_importance_ratios(actions, behaviour, target):
    """Return ρ, shape (steps, episodes), from (steps, episodes, actions) arrays."""
    return np.take_along_axis(target / behaviour, actions[:, :, None], 2)[:, :, 0]


def evaluate_lemma_2(y, rho, gamma):
    return np.mean(y * (gamma * (y < 0) + (y > 0) / gamma) * rho.prod(axis=0))


def evaluate_equation_4(
    y, x, actions, behaviour, target, t, gamma, normalize=False, penalty=0
):
    """Return the lower bound for confounded step `t` (0-based), κ linear in `x`."""
    rho, pi = compute_importance_ratios(actions, behaviour, target), behaviour[t]
    prefix_ratio, weighted = rho[:t].prod(axis=0), y * rho[t + 1 :].prod(axis=0)
    if normalize:
        prefix_ratio /= prefix_ratio.mean()
    terms = pi[np.arange(len(y)), actions[t]] * rho[t] * weighted
    ridge = penalty * np.cov(x.T, bias=True)
    for a in range(pi.shape[1]):
        is_action = actions[t] == a
        theta = minimise_expectile_loss(
            x[is_action], weighted[is_action], 1 / pi[is_action, a], gamma, ridge
        )
        terms += target[t][:, a] * (1 - pi[:, a]) * (x @ theta)
    return np.mean(prefix_ratio * terms)

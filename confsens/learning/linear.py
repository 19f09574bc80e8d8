"""Linear rules: by a convex surrogate for the total score, or by least squares."""

import numpy as np

from confsens.arrays import FloatArray
from confsens.errors import DataError, LimitError
from confsens.learning.tree import compute_advantages
from confsens.solvers.pairwise_logistic import (
    PairwiseLogisticProblem,
    solve_pairwise_logistic,
)

MAX_ACTIONS = 100
MAX_COEFFICIENTS = 2_000


def fit_linear_rule(
    features: FloatArray, scores: FloatArray, solver: str = "cvxpy"
) -> FloatArray:
    """Return β for the rule that takes the action k with the largest β_k · (1, x).

    Each pair of actions contributes a weighted logistic loss. With s the scores, r_i
    their range in row i (both scaled so that the ranges sum to 1), and f_k = β_k z on
    the standardised features with an intercept, it minimises

        Σ_i Σ_{k≠l} ½ (r_i + s_ki − s_li) log(1 + exp(f_li − f_ki))  +  ½ RIDGE ‖β‖²

    The weights are non-negative, so this is convex; with two actions it is outcome
    weighted learning. It is Fisher consistent: an unrestricted f would solve
    E[r | x] Σ_l tanh((f_k − f_l)/2) = Σ_l E[s_k − s_l | x], and so rank the actions as
    their expected scores do. A linear f only approximates that, and need not be the
    best linear rule. (A multinomial logit on the scores less their minimum is
    consistent too, but has several times the regret when the true effects are linear.)
    The ridge keeps β finite and unique under separation and with aliased features.

    Parameters
    ----------
    features : (d, n) array
    scores : (K, n) array
    solver : {"cvxpy", "cvxpy-full", "newton"}

    Returns
    -------
    (K, d + 1) array
        The intercept, then slopes on the features' own scale. Each column sums to 0.

    Raises
    ------
    SolverError
        If the solution fails the gradient check on all rows.
    LimitError
        If K exceeds ``MAX_ACTIONS``, or K (d + 1) exceeds ``MAX_COEFFICIENTS``.
    """
    check_rule_size(len(scores), len(features) + 1)
    advantages = compute_advantages(scores)
    if not advantages.any():
        return np.zeros((len(scores), len(features) + 1))
    design, center, inverse_scale = _standardize_features(features)
    problem = PairwiseLogisticProblem(design, advantages / advantages.max(axis=0).sum())
    coefficients = solve_pairwise_logistic(problem, solver)
    return _unstandardize_coefficients(coefficients, center, inverse_scale)


def fit_least_squares_rule(
    features: FloatArray, values: FloatArray, weights: FloatArray
) -> FloatArray:
    """Regress each action's row of (K, n) `values` on `features`; return (K, d + 1)."""
    check_rule_size(len(values), len(features) + 1)
    if not len(weights):
        return np.zeros((len(values), len(features) + 1))
    design, center, inverse_scale = _standardize_features(features)
    weighted = design * weights
    solution, *_ = np.linalg.lstsq(
        weighted @ design.T, weighted @ values.T, rcond=1e-12
    )
    solution[np.abs(solution) < 1e-13 * np.abs(solution).max()] = 0  # rounding error
    return _unstandardize_coefficients(solution.T, center, inverse_scale)


def check_rule_size(n_actions: int, n_terms: int) -> None:
    if n_actions > MAX_ACTIONS or n_actions * n_terms > MAX_COEFFICIENTS:
        raise LimitError(
            f"A linear rule for {n_actions:,} actions on {n_terms - 1:,} features is "
            f"above the limit of {MAX_ACTIONS} actions or {MAX_COEFFICIENTS:,} "
            "coefficients. Use fewer features, or merge levels or actions. For a "
            "table over one categorical feature, pass stationary=True."
        )


def _unstandardize_coefficients(
    coefficients: FloatArray, center: FloatArray, inverse_scale: FloatArray
) -> FloatArray:
    coefficients[:, 1:] *= inverse_scale
    coefficients[:, 0] -= coefficients[:, 1:] @ center
    return coefficients


def _standardize_features(
    features: FloatArray,
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return the design with an intercept, the means, and 1/sd (0 for a constant)."""
    if not np.isfinite(features).all():
        raise DataError(
            "A feature has missing or infinite values, so a linear rule cannot score "
            "those rows. Impute the values or drop the rows."
        )
    design = np.ones((len(features) + 1, features.shape[1]))
    columns = design[1:]
    columns[:] = features
    center = columns.mean(axis=1)
    columns -= center[:, None]
    scale = np.sqrt(np.vecdot(columns, columns) / columns.shape[1])
    is_varying = scale > 1e-12 * np.abs(center)  # anything less is rounding error
    inverse_scale = np.divide(1, scale, out=np.zeros_like(scale), where=is_varying)
    columns *= inverse_scale[:, None]
    return design, center, inverse_scale

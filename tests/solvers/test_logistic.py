"""The logistic solver's Hessian, and its paths for many rows or slopes."""

import numpy as np
import pytest
from scipy.special import softmax

from confsens.formula.design import Design
from confsens.models.coefficients import fit_intercepts, fit_logistic
from confsens.solvers import logistic
from confsens.solvers.basis import build_basis
from confsens.solvers.logistic import HessianSolver, LogitHessian, sample_rows


def simulate_classes(row_count, class_count, group_count=1):
    """The last column is a rare indicator."""
    rng = np.random.default_rng(0)
    columns = rng.normal(size=(4, row_count))
    columns[-1] = rng.random(row_count) < 0.02
    groups = rng.integers(group_count, size=row_count)
    logits = rng.normal(scale=0.4, size=(class_count, 4)) @ columns
    return Design(columns, groups, group_count), logits + rng.gumbel(size=logits.shape)


def build_weighted_basis(design):
    weights = np.random.default_rng(1).uniform(0.5, 2, design.n_rows)
    return build_basis(design, np.arange(design.n_rows), weights)


@pytest.mark.parametrize(
    ("class_count", "group_count"), [(2, 1), (2, 30), (5, 1), (5, 7), (3, 60)]
)
def test_solutions_match_the_explicit_hessian(class_count, group_count, monkeypatch):
    monkeypatch.setattr(logistic, "_CHUNK_ENTRIES", 0)
    design, logits = simulate_classes(4500, class_count, group_count)
    basis, probabilities = build_weighted_basis(design), softmax(logits, axis=0)
    matrix, p = basis.compute_fitted(np.eye(basis.size)), probabilities[1:]
    curvature = (np.eye(len(p))[:, :, None] - p) * p[:, None] * basis.weights
    hessian = np.block([[matrix * w @ matrix.T for w in row] for row in curvature])
    right = np.random.default_rng(2).normal(size=(2, len(p), basis.size))
    expected = np.linalg.solve(hessian, right.reshape(2, -1).T).T.reshape(right.shape)
    direct = LogitHessian(basis, probabilities).solve_system(right)
    np.testing.assert_allclose(direct, expected, atol=1e-8)

    sample = sample_rows(basis, 1100)
    for budget in (1000, 10):  # the second is exhausted, and forms the Hessian
        monkeypatch.setattr(
            logistic, "_count_affordable_products", lambda *_, b=budget: b
        )
        solver = HessianSolver(basis, probabilities, sample)
        np.testing.assert_allclose(
            solver.solve_system(right, 1e-11), expected, atol=1e-7
        )
        assert ("_hessian" in vars(solver)) == (budget == 10)


@pytest.mark.parametrize("group_count", [1, 3])
@pytest.mark.parametrize("separation", ["none", "rare level", "sets of classes"])
def test_sampling_leaves_the_fit_unchanged(separation, group_count, monkeypatch):
    design, utilities = simulate_classes(4000, 4, group_count)
    if separation == "rare level":
        utilities[2, design.dense[-1] > 0] = -np.inf
    elif separation == "sets of classes":
        utilities[2:] += 100 * np.sign(design.dense[0])
    basis = build_weighted_basis(design)
    targets = utilities.argmax(axis=0)[basis.rows] == np.arange(1, 4)[:, None]
    expected = logistic.fit_logit(basis, targets)
    monkeypatch.setattr(logistic, "_MIN_START_ROWS", 900)
    monkeypatch.setattr(logistic, "_count_affordable_products", lambda *_: 25)
    fit = logistic.fit_logit(basis, targets)
    assert (fit.separation_mask is None) == (separation == "none")
    np.testing.assert_array_equal(fit.separation_mask, expected.separation_mask)
    np.testing.assert_allclose(fit.probabilities, expected.probabilities, atol=1e-7)


def test_binary_fits_of_a_batch_equal_the_separate_fits():
    design, utilities = simulate_classes(500, 3, 4)
    basis = build_weighted_basis(design)
    targets = 1.0 * (utilities[1:] > utilities[0])[:, basis.rows]
    fit = logistic.fit_binary_logits(basis, targets)
    for member, target in enumerate(targets):
        probabilities = logistic.fit_logit(basis, target[None]).probabilities
        np.testing.assert_allclose(fit.probabilities[:, member], probabilities)
        scores = basis.compute_moments((target - probabilities[1:]) * basis.weights)
        step = LogitHessian(basis, probabilities).solve_system(scores[None])
        np.testing.assert_allclose(step, 0, atol=1e-9)


@pytest.mark.parametrize("is_clustered", [False, True])
def test_intercepts_in_closed_form_match_the_iterative_fit(is_clustered):
    rng = np.random.default_rng(3)
    codes, weights, units = rng.integers(5, size=300), np.full(300, 2.0), None
    if is_clustered:
        weights, units = rng.uniform(0.5, 2, 300), np.arange(300) // 7
    model = fit_logistic(Design(np.zeros((0, 300))), codes, weights)
    coefficients, std_errors = fit_intercepts(codes, weights, units)
    np.testing.assert_allclose(coefficients, model.coefficients)
    np.testing.assert_allclose(std_errors, model.compute_std_errors(units))


@pytest.mark.parametrize("seed", range(10))
def test_separation_by_a_tiny_margin_is_detected(seed):
    """The one event lies between close neighbours, which only the square separates."""
    x = np.sort(np.exp(2 * np.random.default_rng(seed).normal(size=130)))
    basis = build_basis(Design(np.array([x, x**2])), np.arange(130), np.ones(130))
    fit = logistic.fit_binary_logits(basis, 1.0 * (np.arange(130) == 85)[None])
    assert fit.separation_mask[1, 0].sum() > 65
    assert not fit.separation_mask[1, 0, 85]

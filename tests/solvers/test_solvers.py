"""Every solver against the ℓ_Γ loss with every row explicit.

With one decision, `namkoong` is a linear function of the program's solution.
"""

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import confsens as cs
from confsens.solvers import expectile
from tests.oracles.published import evaluate_equation_4
from tests.oracles.samples import build_wide_model, compute_bounds, simulate_wide_data
from tests.solvers.patching import transform_solutions

SOLVERS = ["cvxpy", "cvxpy-full", "newton"]
TERMS = "x + z + I(x * z) + I(x ** 2)"


def simulate_data(n=300):
    rng = np.random.default_rng(0)
    x, z = rng.normal(size=(2, n))
    propensity = expit(x)
    a = (rng.random(n) < propensity).astype(int)
    y = x * z + rng.lognormal(size=n) * (1 + np.abs(z))
    taken, group = np.where(a, propensity, 1 - propensity), rng.integers(4, size=n)
    return pd.DataFrame(
        {
            "x": x,
            "z": z,
            "a": a,
            "y": y,
            "p": propensity,
            "taken": taken,
            "group": group,
        }
    )


def build_design(data):
    return np.column_stack([data.x**0, data.x, data.z, data.x * data.z, data.x**2])


def solve_reference(data, x, gamma, penalty=0):
    behaviour = np.column_stack([1 - data.p, data.p])[None]
    target = np.broadcast_to([0.3, 0.7], behaviour.shape)
    arrays = x, data.a.to_numpy()[None], behaviour, target, 0, gamma
    y = data.y.to_numpy()
    return [s * evaluate_equation_4(s * y, *arrays, penalty=penalty) for s in (1, -1)]


def solve_with(data, terms, gamma, solver, **options):
    model = cs.DecisionModel(data, cs.logged("a", "taken"), f"y ~ {terms}", folds=1)
    policy = cs.stochastic({0: 0.3, 1: 0.7})
    return compute_bounds(
        model, policy, gamma, bound="namkoong", solver=solver, **options
    )[0]


@pytest.mark.parametrize("penalty", [0, 0.5])
@pytest.mark.parametrize("gamma", [1.01, 3, 100, 1000])
def test_solvers_match_the_reference_program(gamma, penalty):
    data = simulate_data()
    expected = solve_reference(data, build_design(data), gamma, penalty)
    for solver in SOLVERS:
        actual = solve_with(data, TERMS, gamma, solver, penalty=penalty)
        assert actual == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("gamma", [3, 1000])
def test_solvers_handle_groups_slopes_and_ties(gamma):
    data = simulate_data().assign(y=lambda d: np.maximum(d.y.round(), 2))
    x = np.column_stack([np.eye(4)[data.group], data.x])
    expected = solve_reference(data, x, gamma)
    for solver in SOLVERS:
        actual = solve_with(data, "C(group) + x", gamma, solver)
        assert actual == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("gamma", [3, 1000])
def test_wide_programs_match_the_reference_program(gamma):
    """The program has many more coefficients than explicit hinges, some collinear."""
    data = simulate_data(900).assign(y=lambda d: d.y.round(), site=np.arange(900) % 35)
    x = np.column_stack([np.eye(35)[data.site], np.eye(4)[data.group, 1:]])
    actual = solve_with(data, "C(site) + C(group)", gamma, "cvxpy")
    assert actual == pytest.approx(solve_reference(data, x, gamma), abs=1e-6)


def test_splitting_a_batch_of_programs_changes_nothing(monkeypatch):
    model = build_wide_model(simulate_wide_data(600), repeats=1)
    arguments = (model, cs.always(1), [1.2, 2], 1)
    expected = compute_bounds(*arguments, solver="newton")
    monkeypatch.setattr(expectile, "_MAX_HESSIAN_ENTRIES", 1)
    assert compute_bounds(*arguments, solver="newton") == pytest.approx(expected)


@pytest.mark.parametrize("scale", [1e-9, 1e12])
@pytest.mark.parametrize("gamma", [3, 1000])
def test_bad_scaling_and_aliased_columns_change_nothing(gamma, scale):
    data = simulate_data()
    expected = solve_reference(data, build_design(data), gamma)
    rescaled = data.assign(y=data.y * scale, x=1e4 + data.x, z=1e-8 * data.z)
    for solver in SOLVERS:
        actual = solve_with(rescaled, f"{TERMS} + I(2 * x)", gamma, solver)
        assert actual / scale == pytest.approx(expected, abs=1e-5)


def test_solvers_agree_on_cross_fitted_multistep_bounds():
    model = build_wide_model(simulate_wide_data(1500), repeats=1)
    cvxpy, *others = (
        compute_bounds(model, cs.always(1), [1.2, 2], 2, solver=solver)
        for solver in SOLVERS
    )
    for actual in others:
        assert actual == pytest.approx(cvxpy, abs=1e-7)


def test_solver_failure_raises(monkeypatch):
    def raise_error(self, **options):
        raise cp.SolverError

    monkeypatch.setattr(cp.Problem, "solve", raise_error)
    with pytest.raises(cs.SolverError, match=r"cvxpy did not solve.*newton"):
        solve_with(simulate_data(), TERMS, 3, "cvxpy")


@pytest.mark.parametrize("solver", ["cvxpy", "cvxpy-full"])
@pytest.mark.parametrize(
    "corrupt", [np.zeros_like, lambda x: x + 1e-6, lambda x: x * 1.00001]
)
def test_corrupted_cvxpy_solution_raises(solver, corrupt, monkeypatch):
    transform_solutions(monkeypatch, corrupt)
    with pytest.raises(cs.SolverError, match="failed the optimality check"):
        solve_with(simulate_data(), TERMS, 3, solver)


def test_reported_bound_comes_from_cvxpy(monkeypatch):
    original = solve_with(simulate_data(), TERMS, 3, "cvxpy")
    transform_solutions(monkeypatch, lambda x: x + 2e-9)  # within the tolerance
    shift = solve_with(simulate_data(), TERMS, 3, "cvxpy") - original
    assert shift[0] > 1e-10 and shift[1] < -1e-10


def test_full_program_does_not_use_newton(monkeypatch):
    expected = solve_with(simulate_data(), TERMS, 3, "newton")
    monkeypatch.delattr(expectile, "minimize_by_newton")
    assert solve_with(simulate_data(), TERMS, 3, "cvxpy-full") == pytest.approx(
        expected, abs=1e-7
    )


@pytest.mark.parametrize(
    ("solver", "expected"),
    [
        ("cvxpy", "after a Newton presolve"),
        ("cvxpy-full", "no presolve"),
        ("newton", "Newton's"),
    ],
)
def test_status_line_names_the_role_of_each_solver(solver, expected):
    model = build_wide_model(simulate_wide_data(1000, steps=1), folds=1)
    result = cs.policy_bounds(model, cs.always(1), 2, solver=solver, n_boot=0)
    assert expected in result.diagnostics.solver
    assert "optimal in all 2 programs" in result.diagnostics.solver


@pytest.mark.parametrize("solver", ["cvxpy", "cvxpy-full"])
def test_rows_that_lie_on_the_solution_pass_the_optimality_check(solver):
    rng = np.random.default_rng(14)
    data = pd.DataFrame({"g": rng.integers(8, size=60), "a": np.arange(60) % 2})
    data["y"] = data.g % 3 + (data.g > 4) * rng.integers(3, size=60)
    model = cs.DecisionModel(data, "a ~ 1", "y ~ C(g)", repeats=1)
    actual, expected = (
        cs.treatment_effect(model, 1, 0, gamma=[1.5, 3], n_boot=0, solver=name).tidy()
        for name in (solver, "newton")
    )
    np.testing.assert_allclose(actual.lower, expected.lower, atol=1e-6)

"""The marginal sensitivity model, against linear programs and closed forms."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import confsens as cs
from tests.expected_warnings import allow_warnings
from tests.oracles.marginal_program import solve_marginal_bound
from tests.oracles.populations import StructuralModel, build_population_model
from tests.oracles.samples import (
    build_wide_model,
    compute_bounds,
    get_bounds,
    simulate_wide_data,
)
from tests.oracles.worst_case import HistoryTree
from tests.reporting.helpers import build_long_model, simulate_visits

pytestmark = allow_warnings(
    "small_ess", "few_tail_episodes", "heavy_tail", "in_sample_overfit"
)
compute_marginal_bounds = partial(compute_bounds, sensitivity_model="marginal")

CASES = [
    ({"step_count": 1, "action_count": 3, "branch_count": 4}, {1: 1}),
    ({"step_count": 2, "action_count": 3, "branch_count": 3}, {1: 1, 2: 1}),
    ({"step_count": 2, "action_count": 3, "branch_count": 3}, {1: 1}),
    ({"step_count": 2, "branch_count": 3}, {2: 0.5}),
    ({"step_count": 3, "early_termination": True, "branch_count": 3}, {1: 1, 3: 1}),
    ({"step_count": 3, "forced_actions": True}, {1: 0.5, 2: 1, 3: 1}),
    ({"step_count": 3, "action_count": 3}, {1: 1, 2: 1, 3: 1}),
]


def build_case(case, seed, binary=False):
    structure, powers = CASES[case]
    discount = 1 if binary else 0.9
    scm = StructuralModel(
        10 * case + seed, binary=binary, discount=discount, **structure
    )
    policy = scm.sample_policy(stochastic=seed % 3 > 0, defer_rate=0.2 * (seed % 2))
    options = {"confounded": list(powers), "gamma_power": powers}
    return (
        scm,
        policy,
        *build_population_model([scm], policy, family="gaussian"),
        options,
    )


@pytest.mark.parametrize("binary", [False, True], ids=["general", "closed form"])
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("case", range(len(CASES)))
def test_bounds_equal_linear_program(case, seed, binary):
    scm, policy, model, declared, options = build_case(case, seed, binary)
    strength, solver = [(2, "cvxpy"), (1.3, "newton"), (9, "cvxpy-full")][seed]
    strengths = {t: strength**power for t, power in options["gamma_power"].items()}
    expected = [
        solve_marginal_bound(HistoryTree(scm), policy, strengths, s) for s in (1, -1)
    ]
    actual = compute_marginal_bounds(
        model, declared, strength, solver=solver, **options
    )
    assert_allclose(actual, [expected], rtol=0, atol=1e-6)


@pytest.mark.parametrize("seed", range(3, 6))
@pytest.mark.parametrize("case", range(len(CASES)))
def test_bounds_nest_between_the_models(case, seed):
    """Γ lies inside Λ = Γ, which lies inside Γ = Λ²."""
    *_, model, declared, options = build_case(case, seed)
    inner, outer = compute_bounds(model, declared, [2, 4], **options)
    (middle,) = compute_marginal_bounds(model, declared, 2, **options)
    assert (np.diff([outer[0], middle[0], inner[0]]) >= -1e-7).all()
    assert (np.diff([inner[1], middle[1], outer[1]]) >= -1e-7).all()


@pytest.mark.parametrize("basis", ["~ 1", "~ I(cell % 3)"])
@pytest.mark.parametrize("case", range(len(CASES)))
def test_wrong_basis_or_naive_bound_only_widens(case, basis):
    *_, model, declared, options = build_case(case, 7)
    ((lower, upper),) = compute_marginal_bounds(model, declared, 3, **options)
    wider = compute_marginal_bounds(
        model, declared, 3, basis=basis, bound=["tight", "naive"], **options
    )
    assert (wider[:, 0] <= lower + 1e-7).all() and (wider[:, 1] >= upper - 1e-7).all()


def simulate_gaussian(n, noise=2.0):
    rng = np.random.default_rng(0)
    x = rng.normal(size=n)
    a = 1 * (rng.random(n) < stats.logistic.cdf(x))
    return pd.DataFrame({"x": x, "a": a, "y": x + a + noise * rng.normal(size=n)})


@pytest.mark.parametrize(
    "options", [{}, {"target": "treated"}, {"by": "~ 0 + C(x > 0)"}], ids=str
)
def test_gaussian_effect_has_closed_form_half_width(options):
    model = cs.DecisionModel(simulate_gaussian(40_000), "a ~ x", "y ~ x")
    table = cs.treatment_effect(
        model, 1, 0, gamma=2, sensitivity_model="marginal", **options
    ).tidy()
    expected = 2 * (2 - 1 / 2) * stats.norm.pdf(stats.norm.ppf(1 / 3))
    assert_allclose((table.upper - table.lower) / 2, expected, rtol=0.02)


@pytest.mark.parametrize("confounded", [1, "all"])
def test_solvers_agree(confounded):
    model = build_wide_model(simulate_wide_data(500, 2), repeats=1)
    first, *others = (
        compute_marginal_bounds(model, cs.always(1), [1.5, 4], confounded, solver=name)
        for name in ("cvxpy", "cvxpy-full", "newton")
    )
    assert_allclose(others, [first] * 2, rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", ["marginal", "rosenbaum"])
def test_bounds_meet_the_estimate_as_strength_tends_to_one(name):
    model = build_wide_model(simulate_wide_data(600), repeats=1)
    result = cs.policy_bounds(
        model, cs.always(1), [1, 1 + 1e-7], "all", sensitivity_model=name, n_boot=0
    )
    assert_allclose(get_bounds(result), result.tidy().estimate[0], rtol=0, atol=1e-5)


def test_namkoong_is_refused():
    model = cs.DecisionModel(simulate_gaussian(100), "a ~ x", "y ~ x")
    with pytest.raises(cs.ConfsensError, match=r"'namkoong' is for .*'rosenbaum' only"):
        compute_marginal_bounds(model, cs.always(1), 2, bound="namkoong")


def test_the_bound_is_continuous_in_the_policy():
    model = build_long_model(simulate_visits(4000), folds=2, repeats=1)
    policies = {
        "always": cs.always(1),
        "mixed": cs.mix_policies([(1 - 1e-6, 1), (1e-6, cs.observed())]),
        "stochastic": cs.stochastic({1: 1 - 1e-6, 0: 1e-6}),
    }
    result = cs.policy_bounds(model, policies, 2, "all", sensitivity_model="marginal")
    # A regressor that depended on the step's own action once moved it by 0.15 or more.
    assert np.ptp(result.tidy().lower) < 0.05

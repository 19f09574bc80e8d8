"""Invariance and monotonicity properties of the bounds."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import confsens as cs
from tests.expected_warnings import allow_warnings
from tests.oracles.samples import (
    build_wide_model,
    compute_bounds,
    estimate_value,
    get_bounds,
    simulate_wide_data,
)

DATA = simulate_wide_data(600)
POLICY = cs.by_step([cs.rule("x1 > -0.5", 1, 0), cs.stochastic({0: 0.3, 1: 0.7}), 1])
CASES = [
    ("tight", 1),
    ("tight", 3),
    ("tight", [1, 2]),
    ("namkoong", 2),
    ("naive", "all"),
]


@pytest.fixture(scope="module")
def model():
    return build_wide_model(DATA, repeats=1)


@pytest.mark.parametrize("confounded", [1, 2, 3, "all"])
def test_bounds_converge_to_dr_estimate_at_gamma_one(model, confounded):
    actual, estimate = (
        compute_bounds(model, POLICY, [1, 1 + 1e-7], confounded),
        estimate_value(model, POLICY),
    )
    assert_allclose(actual[0], estimate, rtol=1e-12)
    assert_allclose(actual[1], estimate, rtol=0, atol=1e-6)


@allow_warnings("few_tail_episodes", "basis_misfit", "heavy_tail")
@pytest.mark.parametrize(("bound", "confounded"), CASES)
def test_bounds_widen_with_gamma(model, bound, confounded):
    """Use one call per Γ, since a grid is monotonised before it is reported."""
    actual = np.vstack(
        [
            compute_bounds(model, POLICY, g, confounded, bound=bound)
            for g in (1, 1.5, 3, 6)
        ]
    )
    assert (np.diff(actual[:, 0]) < 0).all()
    assert (np.diff(actual[:, 1]) > 0).all()


@allow_warnings("few_tail_episodes", "basis_misfit", "heavy_tail")
@pytest.mark.parametrize(("bound", "confounded"), CASES)
def test_bounds_swap_under_outcome_negation(bound, confounded):
    original, negated = (
        compute_bounds(
            build_wide_model(data, folds=1), POLICY, 3, confounded, bound=bound
        )
        for data in (DATA, DATA.assign(y=-DATA.y))
    )
    assert_allclose(negated, -original[:, ::-1], rtol=1e-7)


@allow_warnings("few_tail_episodes", "basis_misfit")
@pytest.mark.parametrize("confounded", [1, 3, [1, 2]])
@pytest.mark.parametrize(
    ("shift", "scale"), [(1e6, 1), (3e6, 1), (0, 1e-9), (-5e9, 1e9)]
)
@pytest.mark.slow
def test_tight_bound_is_affine_equivariant(model, confounded, shift, scale):
    transformed_model = build_wide_model(
        DATA.assign(y=shift + scale * DATA.y), repeats=1
    )
    actual = (compute_bounds(transformed_model, POLICY, 3, confounded) - shift) / scale
    assert_allclose(
        actual, compute_bounds(model, POLICY, 3, confounded), rtol=0, atol=1e-6
    )


@allow_warnings("few_tail_episodes", "heavy_tail")
def test_bounds_are_independent_of_batch(model):
    batch = compute_bounds(model, {"a": cs.always(0), "b": POLICY}, [1.5, 3], [1, 2])
    assert_allclose(batch[-1:], compute_bounds(model, POLICY, 3, [1, 2]), rtol=1e-7)


@pytest.mark.parametrize(("bound", "confounded"), CASES)
def test_self_contrast_is_exactly_zero(model, bound, confounded):
    actual = cs.compare_policies(
        model, POLICY, POLICY, gamma=3, confounded=confounded, bound=bound, n_boot=0
    )
    assert get_bounds(actual).tolist() == [[0, 0]]


@pytest.mark.parametrize(("bound", "confounded"), CASES)
def test_observed_policy_bounds_equal_sample_mean(model, bound, confounded):
    actual = compute_bounds(model, cs.observed(), 5, confounded, bound=bound)
    assert_allclose(actual, DATA.y.mean(), rtol=1e-12)


def test_propensity_policy_differs_from_observed_policy():
    """Resampled actions are independent of the confounder, so lower < upper."""
    data = simulate_wide_data(600, steps=1)
    model = cs.DecisionModel(data, "a1 ~ 1", "y ~ 1", folds=1)
    policy = cs.stochastic({0: 1 - data.a1.mean(), 1: data.a1.mean()})
    (estimate, _), (lower, upper) = compute_bounds(model, policy, [1, 3])
    assert estimate == pytest.approx(data.y.mean())
    assert lower + 0.1 < estimate < upper - 0.1


def run_all_analyses(model):
    options = {"gamma": [1, 3], "confounded": 1, "n_boot": 0}
    all_bounds_options = options | {"bound": ["tight", "namkoong", "naive"]}
    estimators = ["dr", "ipw", "wis", "regression"]
    results = [
        cs.policy_value(model, cs.always(1), estimators, n_boot=0),
        cs.policy_bounds(
            model, cs.always(1), normalize=model.n_steps > 1, **all_bounds_options
        ),
        cs.policy_bounds(model, cs.always(1), penalty=0.3, **options),
        cs.policy_bounds(model, cs.always(1), 2, "all", n_boot=0),
        cs.compare_policies(model, cs.always(0), **all_bounds_options),
        cs.treatment_effect(model, 1, 0, by="~ x1", **options),
    ]
    if model.n_steps == 1:
        results.append(
            cs.treatment_effect(model, 1, 0, target="treated", **all_bounds_options)
        )
    columns = ["estimate", "lower", "upper"]
    return np.concatenate(
        [r.tidy().filter(columns).to_numpy().ravel() for r in results]
    )


@allow_warnings("small_ess", "few_tail_episodes", "basis_misfit", "heavy_tail")
@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("is_binary", [False, True])
def test_integer_weights_equal_row_replication(steps, is_binary):
    data = simulate_wide_data(300, steps, seed=1)
    data["count"] = np.random.default_rng(1).integers(1, 5, len(data))
    if is_binary:
        data["y"] = (data.y > data.y.median()).astype(int)
    repeated = data.loc[data.index.repeat(data["count"])]
    assert_allclose(
        run_all_analyses(build_wide_model(data, weights="count", folds=1)),
        run_all_analyses(build_wide_model(repeated, folds=1)),
        rtol=0,
        atol=1e-6,
    )


@allow_warnings("small_ess", "heavy_tail")
@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(seed, marks=pytest.mark.slow if seed > 3 else ())
        for seed in range(12)
    ],
)
@pytest.mark.slow
def test_rounding_does_not_decide_a_tie_on_the_threshold_grid(seed):
    """In a cell of few episodes, κ falls exactly on a knot."""
    data = simulate_wide_data(60, steps=2, seed=seed)
    data = data.assign(g1=data.x1.round(), g2=data.x2.round())

    def compute_table(scale):
        model = cs.DecisionModel(
            data.assign(y=scale * data.y),
            ["a1 ~ 1", "a2 ~ 1"],
            ["y ~ C(g1)", "y ~ C(g2)"],
            on_no_overlap="extrapolate",
        )
        result = cs.policy_bounds(model, cs.always(1), 3, "all", n_boot=0)
        return get_bounds(result) / scale

    assert_allclose(compute_table(3), compute_table(1), rtol=0, atol=1e-6)

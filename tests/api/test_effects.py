"""Average and conditional effects, against closed forms and enumerated truths."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy.special import expit

import confsens as cs
from tests.expected_warnings import allow_warnings
from tests.oracles.linear_gaussian import compute_normal_shift, simulate_linear_gaussian
from tests.oracles.populations import StructuralModel, build_population_model
from tests.oracles.samples import (
    build_wide_model,
    compute_bounds,
    get_bounds,
    simulate_wide_data,
)
from tests.oracles.worst_case import HistoryTree, solve_worst_case_mean


def estimate_effect(model, *arms, **options):
    return cs.treatment_effect(model, *(arms or (1, 0)), n_boot=0, **options)


def test_effects_at_gamma_one_equal_aipw_formulas():
    data = simulate_wide_data(500, steps=1)
    a, y, model = data.a1, data.y, build_wide_model(data, folds=1)
    p = smf.logit("a1 ~ x1", data).fit(disp=False).predict()
    q0, q1 = (smf.ols("y ~ x1", data[a == i]).fit().predict(data) for i in (0, 1))
    data["score"] = q1 - q0 + a * (y - q1) / p - (1 - a) * (y - q0) / (1 - p)
    att = ((a - (1 - a) * p / (1 - p)) * (y - q0)).sum() / a.sum()
    assert_allclose(get_bounds(estimate_effect(model)), data.score.mean(), rtol=1e-8)
    assert_allclose(
        get_bounds(estimate_effect(model, target="treated")), att, rtol=1e-8
    )
    ols_fit, result = (
        smf.ols("score ~ x1", data).fit(),
        estimate_effect(model, by="~ x1"),
    )
    assert_allclose(result.tidy().estimate, ols_fit.params, rtol=1e-8)
    new_data = pd.DataFrame({"x1": [2.0, -1.0, 2.0]})
    assert_allclose(
        result.predict(new_data).estimate, ols_fit.predict(new_data), rtol=1e-8
    )


def test_bounds_match_closed_form_under_normal_noise():
    """The effect is 1 + x and treated rows have higher x, so the ATT exceeds 1."""
    data = simulate_linear_gaussian(100_000, 1).assign(y=lambda d: d.y + d.a * d.x)
    model = cs.DecisionModel(data, "a ~ x", "y ~ x")
    shifts = compute_normal_shift(3) * np.array([-1, 1])
    assert_allclose(
        get_bounds(estimate_effect(model, gamma=3)), [1 + shifts], atol=0.03
    )
    att = 1 + data.x[data.a == 1].mean()
    actual = estimate_effect(model, target="treated", gamma=3)
    assert_allclose(get_bounds(actual), [att + shifts], atol=0.03)
    actual = estimate_effect(model, by="~ x", gamma=3).predict(
        pd.DataFrame({"x": [0.0]})
    )
    assert_allclose(actual[["lower", "upper"]], [1 + shifts], atol=0.03)


@allow_warnings("small_ess", "few_tail_episodes", "heavy_tail", "in_sample_overfit")
@pytest.mark.parametrize("n_actions", [2, 3, 4])
def test_att_bounds_reweight_only_controls(n_actions):
    """Rows with a third action do not contribute to the ATT."""
    structure = {
        "step_count": 1,
        "action_count": n_actions,
        "gammas": {1: 3},
        "branch_count": 5,
    }
    scms = [StructuralModel(seed, **structure) for seed in range(4)]
    total, truth, treated = np.zeros((2, 2)), 0.0, 0.0
    for scm in scms:
        tree, root = HistoryTree(scm), scm.root
        (y0, p0), (y1, p1) = (tree.compute_return_arrays(root, a, None) for a in (0, 1))
        worst = [
            [s * solve_worst_case_mean(s * y0, p0, g) for s in (-1, 1)] for g in (1, 3)
        ]
        propensity = tree.get_propensities(root)[1]
        total, treated = (
            total + propensity * (y1 @ p1 - np.array(worst)),
            treated + propensity,
        )
        for sign, action in [(1, 1), (-1, 0)]:
            successors, table = scm.transitions[root, action]
            means = table @ [reward for reward, _ in successors]
            truth += sign * (scm.confounder_prior * scm.behaviour[root][:, 1]) @ means
    (model,) = build_population_model(scms)
    actual = get_bounds(estimate_effect(model, target="treated", gamma=[1, 3]))
    assert_allclose(actual, total / treated, rtol=0, atol=1e-7)
    assert actual[1, 0] <= truth / treated <= actual[1, 1]


@allow_warnings("small_ess", "in_sample_overfit")
def test_att_differs_from_observed_contrast_with_three_actions():
    data = pd.DataFrame({"a": list("ctx") * 4, "y": [0, 1, 10] * 4})
    model = cs.DecisionModel(data, "a ~ 1", "y ~ 1", folds=1)
    assert_allclose(get_bounds(estimate_effect(model, "t", "c", target="treated")), 1)
    rescaled_contrast = (
        get_bounds(estimate_effect(model, cs.observed(), "c")) / (data.a == "t").mean()
    )
    assert_allclose(rescaled_contrast, 11)


def build_frequency_model(rows):
    """Return a saturated model of `rows`, each of them (x, a, y, frequency)."""
    data = pd.DataFrame(rows, columns=["x", "a", "y", "n"])
    return cs.DecisionModel(data, "a ~ C(x)", "y ~ C(x)", weights="n", folds=1)


def build_opposite_confounding_model():
    """The effect is 0. The outcome is a confounder whose sign depends on x."""
    rows = [
        (x, a, confounder, 2 if (a == confounder) == x else 1)
        for x in (0, 1)
        for a in (0, 1)
        for confounder in (0, 1)
    ]
    return build_frequency_model(rows)


@allow_warnings("small_ess", "few_tail_episodes", "in_sample_overfit")
def test_slope_bounds_allow_group_specific_confounding():
    result = estimate_effect(build_opposite_confounding_model(), by="~ x", gamma=4)
    slope = result.tidy().set_index("term").loc["x"]
    groups = result.predict(pd.DataFrame({"x": [0, 1]}))
    lower, upper = groups.lower.to_numpy(), groups.upper.to_numpy()
    assert [slope.lower, slope.upper] == pytest.approx(
        [lower[1] - upper[0], upper[1] - lower[0]]
    )
    assert slope.lower == pytest.approx(0, abs=1e-9)
    # The slope of the pointwise lower bounds would exclude the true slope, 0.
    assert lower[1] - lower[0] > 0.5


@allow_warnings("small_ess", "few_tail_episodes", "in_sample_overfit")
def test_group_effects_equal_per_group_linear_program():
    scms = [StructuralModel(seed, step_count=1, branch_count=5) for seed in range(3)]
    expected = [
        [
            tree.compute_action_bound(tree.scm.root, 1, None, 3, sign)
            - tree.compute_action_bound(tree.scm.root, 0, None, 3, -sign)
            for sign in (1, -1)
        ]
        for tree in map(HistoryTree, scms)
    ]
    result = estimate_effect(*build_population_model(scms), by="~ C(stratum)", gamma=3)
    actual = result.predict(pd.DataFrame({"stratum": [0, 1, 2]}))
    assert_allclose(actual[["lower", "upper"]], expected, rtol=0, atol=1e-7)


def test_contrast_of_similar_rules_is_narrow_and_valid():
    """The confounder attains the worst case, so the bound equals the truth, 0."""
    rng, n = np.random.default_rng(0), 100_000
    x, confounder = rng.random(n), rng.integers(2, size=n)
    a = (rng.random(n) < expit(np.log(4) * (confounder - 0.5))).astype(int)
    data = pd.DataFrame({"x": x, "a": a, "y": 3 * confounder + x})
    model = cs.DecisionModel(data, "a ~ x", "y ~ x")
    rules = {threshold: cs.rule(f"x > {threshold}", 1, 0) for threshold in (0.5, 0.55)}
    result = (
        cs.compare_policies(model, rules[0.5], rules[0.55], gamma=4).tidy().iloc[-1]
    )
    separate_width = np.diff(compute_bounds(model, rules, 4)).sum()
    assert result.upper - result.lower < 0.06 * separate_width
    assert result.estimate > 10 * result.std_error_lower
    assert abs(result.lower) < 3 * result.std_error_lower


@allow_warnings("small_ess", "few_tail_episodes", "in_sample_overfit")
def test_predicted_bounds_are_valid_under_heteroscedasticity():
    """The effect is 0. The wide bounds at x = 3 dominate the linear projection."""
    rows = [
        (x, a, scale * confounder, 2 if a == confounder else 1)
        for x, scale in enumerate([1, 1, 1, 20])
        for a in (0, 1)
        for confounder in (0, 1)
    ]
    model = build_frequency_model(rows)
    points = pd.DataFrame({"x": [-1, 0, 1.5, 3, 5]})
    actual = estimate_effect(model, by="~ x", gamma=4).predict(points)
    assert (actual.estimate.abs() > 0.5).all()
    assert (actual.lower <= 1e-7).all()
    assert (actual.upper >= 0).all()
    # At the mean of x all projection weights are positive, so the bound is sharp.
    assert actual.lower[2] == pytest.approx(0, abs=1e-7)

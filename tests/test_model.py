"""`DecisionModel` and its keywords."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression

import confsens as cs
from tests.data.helpers import (
    ESTIMATORS,
    assert_same,
    build_long_model,
    build_model,
    compute_bounds,
    estimate_value,
    get_summary_text,
    simulate_cohort,
    simulate_visits,
)
from tests.expected_warnings import WARNING_PATTERNS, allow_warnings

DATA, VISITS = simulate_cohort(), simulate_visits()


@allow_warnings("few_tail_episodes")
def test_longitudinal_example_covers_true_value():
    names = {"id": "patient", "t": "visit", "a": "antibiotics", "y": "reward"}
    data = simulate_visits(600).rename(columns=names)
    model = cs.DecisionModel(
        data.assign(severity=data.x + 2, age=data.patient % 50 + 30),
        propensity="antibiotics ~ severity + age + lag(antibiotics, initial=0)",
        outcome="reward ~ bs(severity, df=4) + age",
        episode="patient",
        time="visit",
        discount=0.99,
    )
    policies = {
        "always": cs.always(1),
        "if severe": cs.rule("severity > 2", then=1, otherwise=0),
    }
    result = cs.policy_bounds(model, policies, gamma=[1, 1.5, 2, 3], confounded=1)
    always = result.tidy().iloc[0]
    assert always.ci_lower < 1 + 0.99 * 1.5 + 0.99**2 * 1.75 < always.ci_upper
    assert "if severe" in get_summary_text(result)


@allow_warnings("few_tail_episodes")
def test_model_data_and_global_random_state_are_not_mutated():
    data, state = DATA.copy(), pickle.dumps(np.random.get_state())  # noqa: NPY002
    model, policy = build_model(data), cs.rule("z > 0.5", 1, 0)
    before = compute_bounds(model, policy)
    pd.testing.assert_frame_equal(data, DATA)
    data.loc[:, ["x", "z"]] = 0.0
    assert_same(compute_bounds(model, policy), before)
    assert_same(compute_bounds(pickle.loads(pickle.dumps(model)), policy), before)
    assert pickle.dumps(np.random.get_state()) == state  # noqa: NPY002
    with pytest.raises(AttributeError, match="cannot be changed"):
        model.higher_is_better = False


def test_seed_repeats_and_folds_determine_splits():
    keywords = [{}, {"seed": 1}, {"repeats": 2}, {"folds": 3}, {"seed": 0}]
    estimates = [
        estimate_value(build_model(DATA, **options), 1) for options in keywords
    ]
    assert estimates[0] == estimates[-1]
    assert len(set(estimates)) == 4


def test_summary_shows_propensity_coefficients():
    slope = smf.logit("a ~ x", DATA).fit(disp=0).params["x"]
    printed_numbers = pd.to_numeric(
        pd.Series(get_summary_text(build_model(DATA, "a ~ x")).split()), "coerce"
    )
    assert (printed_numbers - slope).abs().min() < 0.005


@allow_warnings("few_tail_episodes")
@pytest.mark.parametrize(("scale", "shift"), [(1e6, 0), (1e-6, 0), (1, 1000), (-1, 0)])
@pytest.mark.parametrize("y", [DATA.y, (DATA.y > 2) * 1], ids=["real", "0/1"])
def test_results_are_affine_equivariant(y, scale, shift):
    model, transformed = (
        build_model(DATA.assign(y=outcome)) for outcome in (y, y * scale + shift)
    )
    order = [0, 1, 2, 3, 4] if scale > 0 else [0, 2, 1, 4, 3]
    assert_same(
        (compute_bounds(transformed)[order] - shift) / scale, compute_bounds(model)
    )
    assert_same(
        (estimate_value(transformed, 1, "wis") - shift) / scale,
        estimate_value(model, 1, "wis"),
    )


@allow_warnings("few_tail_episodes")
def test_higher_is_better_does_not_change_estimates():
    assert_same(
        compute_bounds(build_model(DATA, higher_is_better=False)),
        compute_bounds(build_model(DATA)),
    )


@allow_warnings("small_ess", "few_tail_episodes")
def test_constant_rewards_are_estimated_exactly():
    assert_same(compute_bounds(build_model(DATA.assign(y=3.0))), 3)
    model = build_long_model(VISITS.assign(y=VISITS.y * (VISITS.t == 1)), folds=1)
    first = build_model(VISITS[VISITS.t == 1], "a ~ x", "y ~ x", folds=1)
    assert_same(estimate_value(model, 1), estimate_value(first, 1))


@pytest.mark.parametrize(
    ("family", "fit"),
    [(None, smf.logit), ("binomial", smf.logit), ("gaussian", smf.ols)],
)
def test_family_defaults_to_binomial_for_binary_outcome(family, fit):
    data = simulate_cohort(2000).assign(y=lambda d: (d.y > 2) * 1)
    model = build_model(data, outcome="y ~ x", family=family, folds=1)
    expected = fit("y ~ x", data[data.a == 1]).fit(disp=0).predict(data).mean()
    assert estimate_value(model, 1, "regression") == pytest.approx(expected, abs=1e-3)


@allow_warnings("small_ess", "heavy_tail")
def test_pooled_propensity_equals_single_fit_to_all_steps():
    fitted = smf.logit("a ~ x + t", VISITS).fit(disp=0).predict()
    data = VISITS.assign(p=np.where(VISITS.a, fitted, 1 - fitted))
    assert_same(
        estimate_value(
            build_long_model(data, cs.pooled("a ~ x + t"), folds=1), 1, ESTIMATORS
        ),
        estimate_value(
            build_long_model(data, cs.logged("a", "p"), folds=1), 1, ESTIMATORS
        ),
    )


def test_sklearn_linear_models_match_formulas():
    model = build_model(
        DATA,
        cs.sklearn("a ~ x + g", LogisticRegression(alpha=0, tol=1e-10)),
        cs.sklearn("y ~ x + g", LinearRegression()),
        folds=1,
    )
    formula_model = build_model(DATA, "a ~ x + g", "y ~ x + g", folds=1)
    assert_same(
        estimate_value(model, 1, ESTIMATORS),
        estimate_value(formula_model, 1, ESTIMATORS),
    )


def test_stochastic_estimator_is_seeded_and_cloned():
    forest = RandomForestRegressor(3)
    forward, backward = (
        estimate_value(build_model(data, outcome=cs.sklearn("y ~ x", forest)), 1)
        for data in (DATA, DATA[::-1])
    )
    assert forward == backward
    assert forest.random_state is None and not hasattr(forest, "estimators_")


def test_behaviour_policy_value_equals_mean_return():
    data = DATA.assign(p1=0.2 + DATA.z / 2, p0=0.8 - DATA.z / 2)
    columns = {0: "p0", 1: "p1"}
    model = build_model(data, cs.logged("a", columns))
    assert_same(
        estimate_value(model, cs.stochastic(columns), ["ipw", "wis"]), DATA.y.mean()
    )


@allow_warnings("small_ess")
def test_logged_probabilities_support_80_actions():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(
        {"a": rng.integers(0, 80, 2000), "y": rng.random(2000), "p": 1 / 80}
    )
    model = build_model(data, cs.logged("a", "p"), "y ~ 1", folds=1)
    uniform = cs.stochastic(dict.fromkeys(range(80), 1 / 80))
    assert_same(estimate_value(model, uniform), data.groupby("a").y.mean().mean())
    result = cs.policy_value(model, cs.always(7), n_boot=0)
    assert "overlap" in get_summary_text(
        result
    ).lower() and "logged" in get_summary_text(result)
    assert result.diagnostics.overlap.followers.item() == (data.a == 7).sum()


@pytest.mark.parametrize(
    ("probability", "values", "message"),
    [
        ("p", 0.0, r"must be in \(0, 1\]"),
        ("p", 50.0, "divide percentages"),
        ("p", -0.1, "between 0 and 1"),
        ("p", np.nan, "'p' is missing"),
        ("p", "half", "must be numeric"),
        ("q", 0.5, "no column 'q'"),
        ({0: "p", 1: "p"}, 0.4, "sum to 0.8"),
        ({"no": "p", "yes": "p"}, 0.5, "check the labels"),
    ],
)
def test_invalid_logged_probabilities_raise(probability, values, message):
    with pytest.raises(cs.ConfsensError, match=message):
        build_model(DATA.assign(p=values), cs.logged("a", probability))


@allow_warnings("clipped_weights")
def test_min_propensity_clips_logged_propensities():
    data = DATA.assign(p=0.02 + 0.9 * DATA.z)
    model = build_model(data, cs.logged("a", "p"), min_propensity=0.2)
    assert_same(
        estimate_value(model, 1, "ipw"), (data.a * data.y / data.p.clip(0.2)).mean()
    )
    assert (
        "clip"
        in get_summary_text(cs.policy_value(model, cs.always(1), n_boot=0)).lower()
    )


@allow_warnings("unsupported_decisions", "mean_weight")
def test_positivity_is_required_only_for_target_actions():
    data = DATA.assign(a=DATA.a * (DATA.g != "west"))
    model = build_model(data, "a ~ g", "y ~ g", folds=1)
    means = data.groupby(["g", "a"]).y.mean()
    expected = np.mean([means[g, int(g != "west")] for g in data.g])
    assert_same(estimate_value(model, cs.rule("g == 'west'", 0, 1)), expected)
    with pytest.raises(cs.OverlapError, match="extrapolate"):
        estimate_value(model, 1)
    att = cs.treatment_effect(model, 1, 0, target="treated", n_boot=0).tidy()
    treated = data[data.a == 1]
    assert_same(att.estimate, np.mean(treated.y - treated.g.map(means[:, 0])))
    extrapolating = build_model(
        data, "a ~ g", "y ~ x", folds=1, on_no_overlap="extrapolate"
    )
    ols_fit = smf.ols("y ~ x", treated).fit()
    assert_same(
        estimate_value(extrapolating, 1, "regression"), ols_fit.predict(data).mean()
    )


@allow_warnings("small_ess", "few_tail_episodes", "heavy_tail")
def test_action_sets_may_differ_by_step():
    data = VISITS.assign(a=VISITS.a + VISITS.a * (VISITS.t == 2))
    model = build_long_model(data, "a ~ x")
    assert_same(
        compute_bounds(model, cs.by_step([1, 2, 1])),
        compute_bounds(build_long_model(VISITS, "a ~ x")),
    )
    with pytest.raises(cs.OverlapError, match="step 2"):
        estimate_value(model, 1)


def test_gamma_has_no_effect_at_single_action_first_step():
    model = build_long_model(VISITS.assign(a=VISITS.a | (VISITS.t == 1)), "a ~ x")
    estimate, lower, upper, *_ = compute_bounds(model)
    assert_same([lower, upper], estimate)


@allow_warnings("few_tail_episodes", "heavy_tail")
@pytest.mark.parametrize("bootstrap", ["scores", "refit"])
def test_action_with_two_rows_warns_and_gives_finite_results(bootstrap):
    data = simulate_cohort(40)
    data.loc[[3, 8], "a"] = 2
    with pytest.warns(cs.ConfsensWarning, match=WARNING_PATTERNS["small_ess"]):
        result = cs.policy_bounds(
            build_model(data, "a ~ 1", "y ~ x"),
            cs.always(2),
            2,
            n_boot=30,
            bootstrap=bootstrap,
        )
    assert np.isfinite(result.tidy().select_dtypes(float)).all(axis=None)


@allow_warnings("few_tail_episodes", "heavy_tail", "bound_crosses_estimate")
def test_long_horizon_warns_of_small_ess():
    with pytest.warns(cs.ConfsensWarning, match=WARNING_PATTERNS["small_ess"]):
        actual = compute_bounds(build_long_model(simulate_visits(200, steps=15)))
    assert np.isfinite(actual).all()


@allow_warnings("few_tail_episodes", "heavy_tail")
def test_unsorted_gammas_give_nested_bounds():
    table = cs.policy_bounds(
        build_model(DATA), cs.always(1), [5, 1, 2, 100], n_boot=0
    ).tidy()
    assert table.gamma.tolist() == [1, 2, 5, 100]
    assert (np.diff(table.lower) < 0).all() and (np.diff(table.upper) > 0).all()
    assert_same(table.lower[0], table.upper[0])


@allow_warnings("few_tail_episodes")
def test_interval_containing_threshold_has_critical_gamma_one():
    result = cs.policy_bounds(build_model(DATA), cs.always(1), gamma=[1, 2])
    assert result.critical_gamma(result.tidy().estimate[0] - 0.01).gamma_ci.item() == 1

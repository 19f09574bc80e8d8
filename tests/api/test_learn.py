"""Optimality, constraints and argument validation of `learn_policy`."""

import itertools

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import confsens as cs
from tests.expected_warnings import WARNING_PATTERNS, allow_warnings
from tests.learning.helpers import (
    build_trial_model,
    build_visits_model,
    simulate_trial,
    simulate_visits,
)

METHODS = ["tree", "linear", "q"]
STEP_FEATURES = ["~ x", "~ I(lag(a) * lag(x) > 0)"]


def search_trees_exhaustively(data, scores, rows, depth):
    """Return the maximum total score on `rows` over all trees of at most `depth`."""
    best = scores[:, rows].sum(axis=1).max()
    for name in ("u", "v", "kind") if depth else ():
        column = data[name].to_numpy()
        for value in np.unique(column[rows]):
            is_left = column == value if name == "kind" else column <= value
            child_totals = [
                search_trees_exhaustively(data, scores, rows & s, depth - 1)
                for s in (is_left, ~is_left)
            ]
            best = max(best, sum(child_totals))
    return best


@allow_warnings("small_ess")
@pytest.mark.parametrize(
    "seed", [0, 1, 2, *(pytest.param(x, marks=pytest.mark.slow) for x in range(3, 8))]
)
def test_depth_two_trees_equal_brute_force(seed):
    rng, n = np.random.default_rng(seed), 60
    data = pd.DataFrame({"u": rng.normal(size=n), "v": rng.integers(5, size=n)})
    data = data.assign(kind=rng.choice(list("pqr"), n), a=rng.permutation(n) % 3)
    data = data.assign(y=rng.normal(size=n), w=rng.uniform(1, 3, n))
    model = cs.DecisionModel(data, "a ~ 1", "y ~ 1", weights="w", folds=1)
    y, w = data.y.to_numpy(), data.w.to_numpy()
    scores = []
    for is_action in data.a.to_numpy() == np.arange(3)[:, None]:
        mean = np.average(y, weights=w * is_action)
        scores.append(
            w * (mean + is_action * (y - mean) / np.average(is_action, weights=w))
        )
    scores = np.array(scores)
    actions = cs.learn_policy(model, "~ u + v + kind", n_boot=0).predict(data)
    best = search_trees_exhaustively(data, scores, np.ones(n, dtype=bool), 2)
    assert scores[actions, range(n)].sum() == pytest.approx(best)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("higher", [True, False])
def test_each_method_learns_optimal_policy(method, higher):
    data = simulate_trial()
    model = build_trial_model(data, higher_is_better=higher)
    features = "~ age + site" if method == "tree" else "~ I(age > 50) * site"
    policy = cs.learn_policy(model, features, method)
    assert ((policy.predict(data) == "yes") == ((data.gain > 0) == higher)).all()
    text = " ".join(str(policy.summary()).split())
    goal, verb = ("maximise", "raises") if higher else ("minimise", "lowers")
    assert f"Objective {goal} mean y" in text and f"So it {verb} mean y," in text
    assert "better" not in text and "beats" not in text


def test_q_coefficients_equal_backward_least_squares():
    rng, n = np.random.default_rng(0), 300
    data = pd.DataFrame(rng.normal(size=(n, 3)), columns=["x", "m", "y"])
    data[["a1", "a2"]] = rng.integers(2, size=(n, 2))
    data["y"] += data.a2 * data.m + data.a1 * data.x
    model = cs.DecisionModel(data, ["a1 ~ 1", "a2 ~ 1"], ["y ~ x", "y ~ x + m + a1"])
    policy = cs.learn_policy(model, ["~ x", "~ x + m + a1"], "q", n_boot=0)
    target = data.y.to_numpy()
    for step, names in ((2, ["x", "m", "a1"]), (1, ["x"])):
        design = np.column_stack([np.ones(n), data[names]])
        arms = [data[f"a{step}"] == a for a in (0, 1)]
        fits = np.transpose([np.linalg.lstsq(design[r], target[r])[0] for r in arms])
        assert policy.coefficients(step).to_numpy() == pytest.approx(fits, rel=1e-5)
        target = (design @ fits).max(axis=1)


def test_q_learning_warns_of_feature_missing_from_outcome_model():
    model = cs.DecisionModel(simulate_trial(), "drug ~ z", "y ~ z")
    with pytest.warns(
        cs.ConfsensWarning, match=WARNING_PATTERNS["unmodelled_feature"]
    ) as record:
        cs.learn_policy(model, "~ z + age", "q")
    assert "'age'" in str(record[0].message)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("sign", [1, -1])
def test_cost_penalises_its_action(method, sign):
    data = simulate_trial().eval(f"y = {sign} * y")
    model = build_trial_model(data, higher_is_better=sign > 0)
    for cost, treated in ((1.3, data.gain > 0), (2.7, False)):
        policy = cs.learn_policy(
            model, "~ I(age > 50) * site", method, cost={"yes": cost}, n_boot=0
        )
        assert ((policy.predict(data) == "yes") == treated).all()


@pytest.mark.parametrize("method", METHODS)
def test_multistep_policy_uses_backward_induction(method):
    data = simulate_visits()
    model = build_visits_model(data)
    policy = cs.learn_policy(model, STEP_FEATURES, method)
    first, second = data[data.t == 1], data[data.t == 2]
    assert policy.predict(data).equals((first.x > 0).astype(int).rename("a"))
    primed = (first.a * first.x > 0).to_numpy()
    assert policy.predict(data, step=2).equals(pd.Series(1 * primed, second.index))
    assert cs.policy_value(model, policy).tidy().estimate[0] == pytest.approx(
        1, abs=0.1
    )


@pytest.mark.parametrize("method", METHODS)
def test_later_costs_affect_earlier_decisions(method):
    # Treating at both steps gains 3 − 1 = 2: more than 1 × 1.4, less than 2 × 1.4.
    data = simulate_visits()
    model = build_visits_model(data)
    for cost, primed in ((0.6, data.x[data.t == 1] > 0), (1.4, False)):
        policy = cs.learn_policy(model, STEP_FEATURES, method, cost={1: cost}, n_boot=0)
        assert (policy.predict(data) == primed).all()
        assert policy.predict(data, step=2).any()


@allow_warnings("few_tail_episodes", "heavy_tail")
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.slow
def test_deferral_rate_increases_with_gamma(method):
    data = simulate_trial(noise=1.0)
    model, features = build_trial_model(data), "~ I(age > 50) * site"
    policies = [
        cs.learn_policy(model, features, method, gamma=gamma, defer=True, n_boot=0)
        for gamma in (1, 40, 1e4)
    ]
    deferral_rates = [
        (policy.rejected_candidate or policy).predict(data).eq("defer").mean()
        for policy in policies
    ]
    assert deferral_rates[0] < 0.05 < deferral_rates[1] <= deferral_rates[2]


@allow_warnings("few_tail_episodes", "heavy_tail")
def test_deferral_cost_prevents_deferral():
    data = simulate_trial(noise=1.0)
    options = {"gamma": 40, "defer": True, "cost": {cs.observed(): 5}, "n_boot": 0}
    policy = cs.learn_policy(build_trial_model(data), "~ age + site", **options)
    assert "defer" not in set(policy.predict(data))
    del options["cost"]
    without_cost = cs.learn_policy(build_trial_model(data), "~ age + site", **options)
    without_cost = without_cost.rejected_candidate or without_cost
    assert "defer" in set(without_cost.predict(data))


@pytest.mark.parametrize("higher", [True, False])
def test_robust_policy_optimises_worst_case_bound(higher):
    rng, n = np.random.default_rng(0), 900
    data = pd.DataFrame({"g": rng.integers(3, size=n), "a": rng.integers(2, size=n)})
    data["y"] = data.a * (1 - data.g) + rng.normal(size=n) * (0.2 + data.a * data.g)
    model = cs.DecisionModel(
        data, "a ~ C(g)", "y ~ C(g)", folds=1, higher_is_better=higher
    )
    candidates = {
        actions: cs.rule("g == 0", actions[0], cs.rule("g == 1", *actions[1:]))
        for actions in itertools.product([0, 1, cs.observed()], repeat=3)
    }
    named = {str(i): policy for i, policy in enumerate(candidates.values())}
    table = cs.policy_bounds(model, named, gamma=4, n_boot=0, solver="newton").tidy()
    best = list(candidates)[table.lower.argmax() if higher else table.upper.argmin()]
    policy = cs.learn_policy(model, "~ g", gamma=4, defer=True, n_boot=0)
    actual = policy.predict(pd.DataFrame({"g": range(3)})).tolist()
    assert actual == ["defer" if action == cs.observed() else action for action in best]
    assert len(set(actual)) > 1


@allow_warnings("few_tail_episodes")
@pytest.mark.slow
def test_step_with_gamma_power_zero_is_unconfounded():
    model = build_visits_model(simulate_visits(400))
    options = {"method": "q", "gamma": 3, "defer": True, "n_boot": 0}
    last_step, weighted, all_steps = (
        cs.learn_policy(model, STEP_FEATURES, **options, **step_options).coefficients(1)
        for step_options in (
            {"confounded": [2]},
            {"confounded": "all", "gamma_power": {1: 0}},
            {"confounded": "all"},
        )
    )
    pd.testing.assert_frame_equal(last_step, weighted)
    assert (
        all_steps.loc["Intercept", [0, 1]] < last_step.loc["Intercept", [0, 1]]
    ).all()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("features", ["~ age + site", "~ age"])
def test_policy_avoids_actions_that_violate_positivity(method, features):
    data = simulate_trial()
    data["y"] += 9 * (data.drug == "yes")
    data = data[(data.site != "a") | (data.drug == "no")]
    model = cs.DecisionModel(data, "drug ~ site", "y ~ age + site", repeats=1)
    with pytest.warns(
        cs.ConfsensWarning, match=WARNING_PATTERNS["restricted_action"]
    ) as record:
        policy = cs.learn_policy(model, features, method)
    assert "'yes'" in str(record[0].message)
    assert "yes" not in set(policy.predict(data[data.site == "a"]))
    assert cs.diagnose(model, policy).unsupported_rows().empty
    if "site" in features:
        new_data = simulate_trial(seed=1)
        assert ((policy.predict(new_data) == "yes") == (new_data.site != "a")).all()


@allow_warnings("restricted_action")
@pytest.mark.parametrize("method", METHODS)
def test_policy_defers_where_all_actions_violate_positivity(method):
    data = simulate_trial().assign(drug=lambda d: np.where(d.site == "a", "yes", "no"))
    model = cs.DecisionModel(data, "drug ~ site", "y ~ z")
    policy = cs.learn_policy(model, "~ I(z > 0)", method)
    assert set(policy.predict(data)) == {"defer"}
    assert policy.tidy().estimate[0] == 0


@allow_warnings("dropped_episodes")
def test_learning_adjusts_for_censoring():
    # Treated rows with low outcomes are mostly censored: complete cases are biased.
    rng, n = np.random.default_rng(0), 3_000
    data = pd.DataFrame(rng.integers(2, size=(n, 2)), columns=["sick", "a"])
    data["censored"] = rng.binomial(1, expit(4 * data.sick * data.a - 2))
    y = data.a * (1 - 3 * data.sick) + rng.normal(0, 0.3, n)
    data["y"] = y.mask(data.censored == 1)
    adjusted = cs.DecisionModel(data, "a ~ 1", "y ~ 1", censoring="censored ~ sick * a")
    complete_case = cs.DecisionModel(data, "a ~ 1", "y ~ 1", missing="drop")
    actions = [
        cs.learn_policy(m, "~ 1").predict(data)[0] for m in (adjusted, complete_case)
    ]
    assert actions == [0, 1]


def test_leaf_sizes_are_at_least_min_leaf():
    data = simulate_trial(noise=5)
    policy = cs.learn_policy(build_trial_model(data), "~ age + z", depth=3, min_leaf=70)
    sizes = [int(part.split()[0]) for part in str(policy).split("n = ")[1:]]
    assert len(sizes) > 2 and min(sizes) >= 70 and sum(sizes) == len(data)


@pytest.mark.slow
def test_policy_is_invariant_to_row_order_and_n_jobs():
    data = simulate_trial(noise=3)
    first = cs.learn_policy(build_trial_model(data), "~ age + z", gamma=2)
    shuffled = build_trial_model(data.sample(frac=1, random_state=0))
    second = cs.learn_policy(shuffled, "~ age + z", gamma=2, n_jobs=2)
    assert str(first) == str(second)
    pd.testing.assert_frame_equal(first.tidy(), second.tidy())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"features": "~ y"}, "reads 'y' at step 1, which is the future"),
        ({"features": "~ drug"}, "it is the action"),
        ({"features": "~ aeg"}, "not a column.*'age'"),
        ({"features": ["~ age", "~ z"]}, "2 entries, but the data have 1 step"),
        ({"features": "~ I(age - age.mean())"}, "depends on the other rows"),
        ({"method": "forest"}, "method must be"),
        ({"depth": -1}, "depth must be an integer"),
        ({"depth": 11}, "exceeds the limit of 10"),
        ({"method": "q", "min_leaf": 5}, "applies to method='tree' only"),
        ({"gamma": [1, 2]}, "one value of gamma"),
        ({"gamma": 0.5}, "at least 1"),
        ({"cost": 1}, "dict of action to cost"),
        ({"cost": {"Yes": 1}}, "cost names 'Yes', but the actions are 'no', 'yes'"),
        ({"cost": {"yes": np.nan}}, "must be finite"),
        ({"defer": "yes"}, "defer must be"),
    ],
)
def test_invalid_arguments_raise(options, message):
    with pytest.raises(cs.ConfsensError, match=message):
        cs.learn_policy(
            build_trial_model(simulate_trial(100)), **{"features": "~ age", **options}
        )


@pytest.mark.parametrize("method", ["linear", "q"])
def test_depth_is_ignored_with_a_warning_by_other_methods(method):
    model = build_trial_model(simulate_trial())
    with pytest.warns(cs.ConfsensWarning, match=f"{method}' ignores depth=2") as record:
        policy = cs.learn_policy(model, "~ age", method, depth=2, n_boot=0)
    assert record[0].filename == __file__
    assert str(policy) == str(cs.learn_policy(model, "~ age", method, n_boot=0))


def test_too_few_clusters_for_out_of_fold_evaluation_raise():
    model = build_trial_model(simulate_trial(), cluster="site", folds=2)
    with pytest.raises(cs.DataError, match=r"at least 5 clusters.*have 3"):
        cs.learn_policy(model, "~ age")

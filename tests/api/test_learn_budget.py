"""`learn_policy(budget=...)` meets the budget, and comes near the known optimum."""

import numpy as np
import pandas as pd
import pytest

import confsens as cs
from benchmarks.learning import BUDGET_EFFECTS, compute_budget_gain
from tests.expected_warnings import allow_warnings
from tests.learning.helpers import build_visits_model, simulate_visits

for_each_method = pytest.mark.parametrize("method", ["tree", "linear", "q"])
# Linear and Q rules share their budget code, so one of them suffices in most cases.
with_slow_linear = pytest.mark.parametrize(
    "method", ["tree", pytest.param("linear", marks=pytest.mark.slow), "q"]
)
FAST = {"n_boot": 0, "solver": "newton"}


def simulate_trial(effect, n=1_000, propensity=0.5):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.integers(100, size=n) / 100})
    data["a"], data["effect"] = rng.binomial(1, propensity, n), effect(data.x)
    return data.assign(y=data.a * data.effect + rng.normal(0, 0.05, n))


def build_model(data, outcome="y ~ x", propensity="a ~ 1", **options):
    return cs.DecisionModel(data, propensity, outcome, repeats=1, **options)


def predict_resolved(policy, data):
    actions = policy.predict(data)
    return actions.where(actions != "defer", data.a).astype(int)


def get_summary_text(policy):
    return " ".join(str(policy.summary()).split())


@pytest.mark.parametrize(("method", "sign"), [("tree", -1), ("linear", 1), ("q", -1)])
def test_weighted_budget_goes_to_largest_effects(method, sign):
    data = simulate_trial(lambda x: sign * (1 + x))
    data["w"] = np.where(data.x > 0.9, 1.5, 1.0)
    model = build_model(data, weights="w", higher_is_better=sign > 0)
    policy = cs.learn_policy(model, "~ x", method, budget={1: 0.2}, **FAST)
    treated = policy.predict(data)
    share = np.average(treated, weights=data.w)
    assert 0.19 < share <= 0.2
    assert data.x[treated == 1].min() > 0.8
    assert f"a = 1 20% {100 * share:.4g}%" in get_summary_text(policy)


@for_each_method
def test_constant_effect_fills_budget(method):
    # The outcome model has no slope, so every price treats everyone or nobody.
    data = simulate_trial(lambda x: 1.0).assign(y=lambda d: 1.0 * d.a)
    data["x"] = np.random.default_rng(1).normal(size=len(data))
    model = build_model(data, "y ~ x")
    policy = cs.learn_policy(model, "~ x", method, budget={1: 0.033}, **FAST)
    assert policy.predict(data).sum() == 33


@with_slow_linear
def test_level_too_large_for_budget_is_skipped(method):
    site = np.repeat(list("abcd"), [120, 300, 70, 510])
    effect = pd.Series(site).map({"a": 2, "b": 3, "c": 1, "d": 0.5})
    data = simulate_trial(lambda x: effect).assign(site=site)
    model = build_model(data, "y ~ site")
    policy = cs.learn_policy(model, "~ site", method, budget={1: 0.2}, **FAST)
    assert set(data.site[policy.predict(data) == 1]) == {"a", "c"}


@with_slow_linear
def test_two_budgets_are_assigned_by_comparative_advantage(method):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.integers(100, size=1_500) / 100})
    data["a"] = rng.choice(["none", "low", "high"], len(data))
    slopes = {"none": 0, "low": 1, "high": 3}
    data["y"] = data.a.map(slopes) * data.x + rng.normal(0, 0.05, len(data))
    budget = {"high": 0.1, "low": 0.3}
    policy = cs.learn_policy(build_model(data), "~ x", method, budget=budget, **FAST)
    actions = policy.predict(data)
    assert all((actions == a).mean() <= limit for a, limit in budget.items())
    ranked = np.sort(data.x)[::-1]
    optimum = 3 * ranked[:150].sum() + ranked[150:600].sum()
    assert actions.map(slopes) @ data.x > 0.95 * optimum


@with_slow_linear
def test_budget_that_does_not_bind_changes_nothing(method):
    model = build_model(simulate_trial(lambda x: x - 0.7))
    policies = [
        cs.learn_policy(model, "~ x", method, budget=budget, **FAST)
        for budget in (None, {1: 0.6})
    ]
    assert str(policies[0]) == str(policies[1])
    pd.testing.assert_frame_equal(policies[0].tidy(), policies[1].tidy())


def test_out_of_fold_gain_is_that_of_constrained_rule():
    data = simulate_trial(lambda x: 1 + x)
    policy = cs.learn_policy(build_model(data), "~ x", budget={1: 0.2})
    expected = data.effect.nlargest(200).sum() / 1_000 - (data.a * data.effect).mean()
    row = policy.tidy().iloc[0]
    assert row.ci_lower < expected < row.ci_upper < row.ci_lower + 0.25


@with_slow_linear
def test_budget_applies_at_each_step(method):
    data = simulate_visits(600)
    data["z"] = np.random.default_rng(1).integers(30, size=len(data))
    data["y"] += 4 * data.a
    model = cs.DecisionModel(data, "a ~ 1", "y ~ z", episode="id", time="t", repeats=1)
    policy = cs.learn_policy(model, "~ z", method, budget={1: 0.3}, **FAST)
    for step in (1, 2):
        assert 0.25 < policy.predict(data, step=step).mean() <= 0.3
    assert "each step's decisions" in get_summary_text(policy)


def test_practice_must_meet_budget_at_every_step():
    # Practice treats 50% at step 1 and 25% at step 2.
    model = build_visits_model(simulate_visits(600))
    with pytest.warns(cs.ConfsensWarning, match="practice exceeds the budget"):
        policy = cs.learn_policy(
            model, "~ 1", gamma=1.1, confounded=1, budget={1: 0.4}, cost={0: 5}, **FAST
        )
    assert policy.rejected_candidate is None


@with_slow_linear
def test_rule_is_kept_if_practice_exceeds_budget(method):
    data = simulate_trial(lambda x: 1 + x)
    with pytest.warns(cs.ConfsensWarning, match="practice exceeds the budget"):
        policy = cs.learn_policy(
            build_model(data), "~ x", method, gamma=2, budget={1: 0.2}, **FAST
        )
    assert policy.rejected_candidate is None
    assert 0.18 < predict_resolved(policy, data).mean() <= 0.2
    assert "usual practice exceeds the budget" in get_summary_text(policy)


def test_practice_within_budget_replaces_rejected_rule():
    data = simulate_trial(lambda x: 0.0, propensity=0.3)
    policy = cs.learn_policy(build_model(data), "~ x", gamma=2, budget={1: 0.4})
    assert set(policy.predict(data)) == {"defer"}
    share = f"{100 * data.a.mean():.4g}%"
    assert f"a = 1 40% {share} {share}" in get_summary_text(policy)


@allow_warnings("restricted_action")
@with_slow_linear
def test_positivity_consumes_budget(method):
    data = simulate_trial(lambda x: 1 + x)
    data.loc[data.x < 0.15, "a"] = 1
    data["y"] = data.a * data.effect
    model = build_model(data, propensity="a ~ I(x < 0.15)")
    policy = cs.learn_policy(model, "~ x", method, budget={1: 0.3}, **FAST)
    treated = predict_resolved(policy, data)
    assert treated[data.x < 0.15].all() and treated[data.x > 0.9].all()
    assert 0.28 < treated.mean() <= 0.3
    share = f"{(data.x < 0.15).mean():.2%}"
    with pytest.raises(cs.ConfsensError, match=f"no other action in {share}"):
        cs.learn_policy(model, "~ x", method, budget={1: 0.1}, **FAST)


@pytest.mark.parametrize(
    ("budget", "message"),
    [
        (0.2, "budget must be a dict"),
        ({2: 0.2}, "budget names 2"),
        ({cs.observed(): 0.2}, "budget names"),
        ({1: 20}, "share of decisions, must be at most 1"),
        ({1: np.nan}, "must be finite"),
        ({0: 0.5, 1: 0.2}, "sum to 0.7"),
        ({0: 0.6, 1: 0.6}, "closest rule found gives it to 100.00%"),
    ],
)
def test_invalid_budget_is_refused(budget, message):
    model = build_model(simulate_trial(lambda x: x, n=200))
    with pytest.raises(cs.ConfsensError, match=message):
        cs.learn_policy(model, "~ 1", budget=budget)


@pytest.mark.slow
@for_each_method
@pytest.mark.parametrize("case", [c for c in BUDGET_EFFECTS if "rectangle" not in c])
def test_gain_is_within_five_percent_of_optimum(case, method):
    results = pd.DataFrame(compute_budget_gain(seed, case, method) for seed in range(3))
    assert results.gain.mean() > 0.95 and results.share.max() <= 0.2

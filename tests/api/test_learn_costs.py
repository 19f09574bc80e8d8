"""The gain that `learn_policy` reports is net of costs."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import confsens as cs
from tests.expected_warnings import allow_warnings
from tests.learning.helpers import build_visits_model, simulate_visits

BOUND_COLUMNS = ["estimate", "lower", "upper"]


def simulate_binary_trial(n=2_000):
    rng = np.random.default_rng(0)
    x, a = rng.integers(2, size=(2, n))
    return pd.DataFrame({"x": x, "a": a, "y": rng.binomial(1, 0.3 + 0.4 * a * x)})


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("is_binary", [True, False])
def test_known_cost_shifts_bounds_without_widening_them(sign, is_binary):
    # The net gain exceeds the range of a difference between two returns.
    data = simulate_binary_trial()
    if not is_binary:
        data["y"] += np.random.default_rng(1).uniform(size=len(data))
    model = cs.DecisionModel(data, "a ~ x", "y ~ x", higher_is_better=sign > 0)
    policy = cs.learn_policy(model, "~ x", gamma=2, cost={1: 10})
    assert set(policy.predict(data)) == {0}
    gross = cs.compare_policies(model, cs.always(0), gamma=[1, 2]).tidy()
    expected = gross[BOUND_COLUMNS] + sign * 10 * data.a.mean()
    pd.testing.assert_frame_equal(policy.tidy()[BOUND_COLUMNS], expected)
    # The cost of observed practice is estimated, so it adds sampling error.
    std_error = 10 * data.a.std() / np.sqrt(len(data))
    assert policy.tidy().std_error_lower[0] == pytest.approx(std_error, rel=0.1)
    text = " ".join(str(policy.summary()).split())
    assert f"So it {'raises' if sign > 0 else 'lowers'} mean y net of costs" in text
    assert "exclude the costs" not in text
    notes = cs.policy_value(model, policy).diagnostics.notes
    assert "exclude the costs" in " ".join(notes)


def test_practice_pays_the_cost_of_deferring():
    model = cs.DecisionModel(simulate_binary_trial(), "a ~ x", "y ~ x")
    plain = cs.learn_policy(model, "~ 1")
    policy = cs.learn_policy(model, "~ 1", defer=True, cost={cs.observed(): 3})
    assert policy.tidy().estimate[0] == pytest.approx(plain.tidy().estimate[0] + 3)


@pytest.mark.parametrize("method", ["tree", "linear", "q"])
@pytest.mark.parametrize("discount", [1, 0.8])
def test_multistep_interval_covers_net_gain(method, discount):
    model = build_visits_model(simulate_visits(4_000), discount=discount)
    features = ["~ x", "~ I(lag(a) * lag(x) > 0)"]
    policy = cs.learn_policy(model, features, method, cost={1: 0.4}, level=0.999)
    # The policy treats half of the episodes twice; a quarter are primed in practice.
    value = 0.5 * (-1.4 + discount * 2.6)
    practice = -0.5 * 1.4 + discount * 0.25 * (0.25 * 3 - 0.75 * 2 - 0.4)
    row = policy.tidy().iloc[0]
    assert row.ci_lower < value - practice < row.ci_upper < row.ci_lower + 0.3


def test_cost_of_fixed_later_action_is_not_confounded():
    data = simulate_visits(1_000)
    data["y"] = 5 * data.a + np.random.default_rng(1).normal(size=len(data))
    model = build_visits_model(data)
    options = {"gamma": 1.5, "confounded": "all", "solver": "newton"}
    gross, net = (
        cs.learn_policy(model, "~ 1", cost=cost, **options).tidy()[BOUND_COLUMNS]
        for cost in (None, {1: 1})
    )
    pd.testing.assert_frame_equal(net, gross - (2 - 2 * data.a.mean()))


@allow_warnings("few_tail_episodes")
def test_bounds_cover_later_cost_that_is_confounded():
    # `hidden` drives the first action and `sick`, which determines the second's cost.
    rng, n = np.random.default_rng(0), 6_000
    hidden = rng.integers(2, size=n)
    first = rng.binomial(1, expit(np.log(4) * (0.5 - hidden)))
    sick, second = rng.binomial(1, 0.1 + 0.8 * hidden), rng.integers(2, size=n)
    data = pd.DataFrame({"a1": first, "sick": sick, "a2": second})
    data["y"] = first + 10 * (second - 1) * sick + rng.normal(0, 0.1, n)
    model = cs.DecisionModel(
        data, ["a1 ~ 1", "a2 ~ sick + a1"], ["y ~ 1", "y ~ sick * a1"], repeats=1
    )
    options = {"gamma": 4, "confounded": 1, "defer": False}
    policy = cs.learn_policy(model, ["~ 1", "~ sick"], cost={1: 0.5}, **options)
    assert set(policy.predict(data)) == {1}
    assert (policy.predict(data, step=2) == sick).all()
    expected = 0.5 + 2.5 - 0.5 * (0.5 + 0.5 - 1)
    row = policy.tidy().iloc[-1]
    gross = cs.compare_policies(model, policy, gamma=4, confounded=1).tidy().iloc[-1]
    assert row.ci_lower < expected < row.ci_upper
    # The bounds widen by the cost times the range of the counterfactual `sick` rate.
    rate = sick[first == 1].mean()
    rate_range = np.ptp(expit(np.log(rate / (1 - rate)) + np.log([0.25, 4])))
    extra_width = row.upper - row.lower - (gross.upper - gross.lower)
    assert extra_width == pytest.approx(
        0.5 * np.mean(first == 0) * rate_range, rel=0.05
    )


@pytest.mark.parametrize("confounded", [1, 2])
@pytest.mark.slow
def test_costs_with_censoring_and_termination_equal_net_outcome(confounded):
    # The outcome models are saturated, so the two computations agree exactly.
    data = simulate_visits(2_000)
    data["lost"] = np.random.default_rng(1).binomial(1, 0.1 + 0.2 * data.a)
    ended = data.query("t == 1 and (lost == 1 or x == -2)").id
    data = data[(data.t == 1) | ~data.id.isin(ended)]
    gross, net = (
        build_visits_model(
            data.assign(y=y.mask(data.lost == 1)), censoring="lost ~ a", terminal=True
        )
        for y in (data.y, data.y - 0.4 * data.a)
    )
    features = ["~ x", "~ I(lag(a) * lag(x) > 0)"]
    options = {"confounded": confounded, "solver": "newton"}
    policy = cs.learn_policy(gross, features, gamma=1.5, cost={1: 0.4}, **options)
    expected = cs.compare_policies(net, policy, gamma=[1, 1.5], **options).tidy()
    pd.testing.assert_frame_equal(policy.tidy()[BOUND_COLUMNS], expected[BOUND_COLUMNS])


@pytest.mark.parametrize(("method", "sign"), [("tree", -1), ("linear", 1), ("q", -1)])
def test_cost_column_equals_net_outcome(method, sign):
    # The outcome models are saturated, so the two computations agree exactly.
    data = simulate_visits(800).sample(frac=1, random_state=0)
    data["price"] = np.where(data.x > 0, 0.2, 5.0)
    data["y"] = sign * (data.y + 3 * data.a)
    costs = np.where(data.a == 1, data.price, 0.1)
    gross, net = (
        cs.DecisionModel(
            data.assign(y=y),
            "a ~ 1",
            ["y ~ I(x > 0)", "y ~ lag(a) * I(lag(x) > 0) * I(x > 0)"],
            episode="id",
            time="t",
            repeats=1,
            discount=0.8,
            higher_is_better=sign > 0,
        )
        for y in (data.y, data.y - sign * costs)
    )
    policy = cs.learn_policy(gross, "~ I(x > 0)", method, cost={1: "price", 0: 0.1})
    first = data[data.t == 1]
    assert (policy.predict(first) == (first.x > 0)).all()
    expected = cs.compare_policies(net, policy, gamma=1).tidy()
    assert policy.tidy().estimate[0] == pytest.approx(expected.estimate[0])
    assert "column 'price' for a = 1" in str(policy.summary())


@pytest.mark.parametrize(
    ("cost", "message"),
    [
        ("y", "leakage"),
        ("a", "leakage"),
        ("prize", "no column 'prize'"),
        ("price", "'price' is inf"),
        ("label", "must be numeric"),
        (np.ones(200), "not an array"),
        ([1, 2], "has 2 entries"),
    ],
)
def test_invalid_cost_column_is_refused(cost, message):
    data = simulate_binary_trial(200).assign(price=[np.inf] + [1] * 199, label="low")
    with pytest.raises(cs.ConfsensError, match=message):
        cs.learn_policy(cs.DecisionModel(data, "a ~ x", "y ~ x"), "~ x", cost={1: cost})

"""Learned policies, deployed in processes with known dynamics."""

import re

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.tree import DecisionTreeRegressor

import confsens as cs
from benchmarks.learning import (
    BUDGET_DESIGNS,
    HORIZON_DESIGNS,
    build_process_model,
    compute_horizon_gain,
    simulate_process,
)
from confsens.learning.objective import Objective

pytestmark = pytest.mark.filterwarnings("ignore::confsens.ConfsensWarning")
STEP_COUNT, BUDGET = 3, 0.25
SLOW = pytest.mark.slow


def simulate_levels(n, drift, policy=None, exit_rate=0.0, dropout_rate=0.0):
    """Simulate levels x, which the action moves by `drift`, and its absence by −drift.

    Treatment is worth most at high x, where episodes also end or drop out most often.
    The logged rows undersample high initial x, which the weight w undoes.
    """
    rng, frames = np.random.default_rng(policy is None), []
    x, ids = rng.integers(10, 40, n), np.arange(n)
    weights = np.where(x >= 25, 1.5, 1.0)
    is_active = rng.random(n) < (1 / weights if policy is None else 1)
    for step in range(1, STEP_COUNT + 1):
        rows = pd.DataFrame({"id": ids, "t": step, "x": x, "w": weights})
        action = rng.binomial(1, expit(0.4 + (x - 25) / 30))
        if policy is not None:
            predicted = policy.predict(rows, step)
            action = predicted.where(predicted != "defer", action).to_numpy(int)
        is_lost = rng.random(n) < dropout_rate * expit((x - 25) / 5)
        reward = np.where(is_lost, np.nan, action * x / 5 + rng.normal(0, 0.5, n))
        frames.append(rows.assign(a=action, r=reward, lost=1 * is_lost)[is_active])
        is_active &= ~is_lost & (rng.random(n) >= exit_rate * (x > 30) * (1 - action))
        x = (x + drift * (2 * action - 1) + rng.integers(-6, 7, n)).clip(0, 49)
    return pd.concat(frames, ignore_index=True)


def get_printed_shares(policy):
    text = " ".join(str(policy.summary()).split())
    return (
        np.array(re.findall(r"a = \d (?:at step \d )?\d+% ([\d.]+)%", text), float)
        / 100
    )


def assert_budget_is_used(
    drift,
    method,
    stationary,
    features="~ x",
    outcome="r ~ x",
    exit_rate=0.0,
    dropout_rate=0.0,
    **options,
):
    data = simulate_levels(5_000, drift, None, exit_rate, dropout_rate)
    model = cs.DecisionModel(
        data,
        "a ~ x",
        outcome,
        episode="id",
        time="t",
        weights="w",
        repeats=1,
        folds=2,
        terminal=True,
        censoring="lost ~ x" if dropout_rate else None,
    )
    options |= {"budget": {1: BUDGET}, "n_boot": 0, "solver": "newton"}
    policy = cs.learn_policy(model, features, method, stationary=stationary, **options)
    deployed = simulate_levels(40_000, drift, policy, exit_rate)
    shares = deployed.a.mean() if stationary else deployed.groupby("t").a.mean()
    printed = get_printed_shares(policy)
    assert printed.max() <= BUDGET
    # A share's standard error is about 0.01, and a level of x holds about 0.03.
    np.testing.assert_allclose(printed, shares, atol=0.03)
    assert np.mean(shares) > BUDGET - 0.04


@pytest.mark.parametrize("drift", [-4, 4])
@pytest.mark.parametrize("stationary", [False, True])
@pytest.mark.parametrize("method", ["tree", "linear", "q"])
@SLOW
def test_budget_holds_under_the_policy(method, stationary, drift):
    assert_budget_is_used(drift, method, stationary)


@pytest.mark.slow
def test_budget_of_a_table_holds_under_the_policy():
    assert_budget_is_used(4, "q", True, "~ C(x)", cs.pooled("r ~ x"))


@pytest.mark.parametrize("stationary", [False, pytest.param(True, marks=SLOW)])
def test_budget_holds_with_termination_and_censoring(stationary):
    assert_budget_is_used(-4, "q", stationary, exit_rate=0.4, dropout_rate=0.3)


@SLOW
@pytest.mark.parametrize("stationary", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"gamma": 1.5, "confounded": "all", "defer": False},
        {"gamma": 1.5, "confounded": 1},
        {"cost": {1: 1.0}},
        {"outcome": cs.pooled("r ~ x")},
        {"outcome": cs.sklearn("r ~ x", DecisionTreeRegressor(max_depth=4))},
        {"outcome": "r ~ 1", "method": "tree"},
    ],
)
def test_budget_holds_with_other_options(options, stationary):
    assert_budget_is_used(-4, stationary=stationary, **{"method": "q"} | options)


def test_stationary_rule_that_cures_the_treated_state_is_within_budget():
    # Practice leaves 70% of the decisions sick. Treating them all cures them, and then
    # takes 0.7 / 4 of the decisions.
    rng, frames = np.random.default_rng(0), []
    is_sick = rng.random(2_000) < 0.7
    for step in range(4):
        action = rng.random(len(is_sick)) < 0.15
        rows = {"id": range(2_000), "t": step, "sick": 1 * is_sick, "a": 1 * action}
        frames.append(pd.DataFrame(rows).assign(r=-1.0 * is_sick - 0.1 * action))
        is_sick = is_sick & ~action
    data = pd.concat(frames)
    model = cs.DecisionModel(data, "a ~ 1", "r ~ sick", episode="id", time="t")
    policy = cs.learn_policy(
        model, "~ C(sick)", "q", budget={1: 0.2}, stationary=True, n_boot=0
    )
    assert policy.predict(pd.DataFrame({"sick": [0, 1]})).tolist() == [0, 1]


@pytest.mark.slow
def test_tree_is_near_the_optimum_over_twelve_steps():
    # Uncapped scores attain about half of it.
    assert compute_horizon_gain(0, "a cost now, a reward later", 12, n=2_000) > 0.8


@SLOW
@pytest.mark.parametrize("design", HORIZON_DESIGNS)
def test_tree_is_near_the_optimum_in_each_design(design):
    assert np.mean([compute_horizon_gain(seed, design, 12) for seed in range(2)]) > 0.8


def test_capped_scores_still_correct_a_wrong_outcome_model():
    # Only the later weights show the value of the first treatment. A cap of 4 on them
    # attains about a third of the optimum.
    assert compute_horizon_gain(0, "rare treatments in sequence", 3, "r ~ 1") > 0.7


def test_reported_gain_has_uncapped_weights(monkeypatch):
    monkeypatch.setattr(Objective, "max_later_ratio", 1.0)
    rng = np.random.default_rng(0)
    t, episode = np.mgrid[:3, :1_000].reshape(2, -1)
    data = pd.DataFrame({"id": episode, "t": t, "a": rng.integers(2, size=len(t))})
    data["p"], data["r"] = 0.5, 3 * data.a + rng.normal(size=len(t))
    model = cs.DecisionModel(data, cs.logged("a", "p"), "r ~ 1", episode="id", time="t")
    actual = cs.learn_policy(model, "~ 1").tidy().iloc[0]
    expected = cs.compare_policies(model, cs.always(1), gamma=1).tidy().iloc[0]
    assert actual.estimate == pytest.approx(expected.estimate)
    assert actual.std_error_lower == pytest.approx(expected.std_error_lower)


@pytest.mark.slow
def test_stationary_rule_meets_two_budgets():
    dynamics = BUDGET_DESIGNS["withholding raises x"]
    data = simulate_process(dynamics, 0, 800, 4)
    data["a"] *= np.random.default_rng(0).integers(1, 3, len(data))
    model = build_process_model(data.assign(r=data.r * data.a))
    policy = cs.learn_policy(
        model, "~ x", "q", budget={1: 0.2, 2: 0.1}, stationary=True, n_boot=0
    )
    low_dose, high_dose = get_printed_shares(policy)
    assert low_dose <= 0.2 and 0.08 < high_dose <= 0.1

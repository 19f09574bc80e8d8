"""One rule for all steps, and learning with a pooled outcome model."""

import numpy as np
import pandas as pd
import pytest

import confsens as cs
from tests.expected_warnings import allow_warnings
from tests.oracles.fitted_q import TabularProblem

pytestmark = allow_warnings("small_ess", "heavy_tail", "estimate_out_of_range")
OPTIONS = {"episode": "id", "time": "t", "terminal": True, "repeats": 1, "folds": 2}
LOGGED = cs.logged("a", "p")


def build_investment_problem():
    """Action 1 costs 1 in state 0, but leads to state 1, which pays 3 at every step."""
    problem = TabularProblem(2, 2, 5, stop_probability=0)
    problem.rewards = np.array([[0.0, -1.0], [3.0, 2.0]])
    problem.transitions = np.array([[[1.0, 0], [0, 1]], [[0.2, 0.8], [0.2, 0.8]]])
    return problem


INVESTMENT = build_investment_problem()
DATA = INVESTMENT.simulate_data(600, 0)
STATES = pd.DataFrame({"s": [0, 1]})


def build_model(data=DATA, is_pooled=True, **options):
    outcome = cs.pooled("r ~ C(s)") if is_pooled else "r ~ C(s)"
    return cs.DecisionModel(data, LOGGED, outcome, **OPTIONS | options)


def learn_rule(model, features="~ C(s)", method="q", **options):
    return cs.learn_policy(
        model, features, method, stationary=True, n_boot=0, **options
    )


@pytest.mark.parametrize("is_pooled", [True, False])
@pytest.mark.parametrize(
    ("features", "method"),
    [("~ C(s)", "q"), ("~ s", "q"), ("~ s", "linear"), ("~ s", "tree")],
)
def test_the_rule_accepts_a_cost_for_later_rewards(features, method, is_pooled):
    policy = learn_rule(build_model(is_pooled=is_pooled), features, method)
    assert policy.predict(STATES, step=40).tolist() == [1, 0]


def test_lower_is_better_reverses_the_outcome():
    model = build_model(DATA.assign(r=-DATA.r), higher_is_better=False)
    assert learn_rule(model).predict(STATES).tolist() == [1, 0]


def test_rules_by_step_stop_investing_at_the_last_step():
    policy = cs.learn_policy(build_model(), "~ s", "q", n_boot=0)
    assert [policy.predict(STATES, step)[0] for step in (1, 3, 5)] == [1, 1, 0]


def test_later_costs_count_against_the_action_that_leads_to_them():
    # State 1 then pays 3 − 5 under either action.
    model = build_model(DATA.assign(fee=5.0 * DATA.s))
    policy = learn_rule(model, cost={0: "fee", 1: "fee"})
    assert policy.predict(STATES).tolist() == [0, 0]


@pytest.mark.parametrize("sensitivity_model", ["rosenbaum", "marginal"])
def test_a_robust_rule_defers_where_the_gain_is_small(sensitivity_model):
    problem = TabularProblem(2, 2, 2, stop_probability=0)
    problem.rewards = np.array([[0.0, 3.0], [0.0, 0.15]])
    problem.transitions[:] = 0.5
    model = build_model(problem.simulate_data(3000, 0))
    options = {"confounded": "all", "sensitivity_model": sensitivity_model}
    assert learn_rule(model).predict(STATES).tolist() == [1, 1]
    policy = learn_rule(model, gamma=2, **options)
    assert policy.predict(STATES).tolist() == [1, "defer"]


def test_a_table_gives_its_budget_to_the_best_levels():
    problem = TabularProblem(10, 2, 3, stop_probability=0)
    problem.rewards = np.column_stack([np.zeros(10), np.arange(1.0, 11)])
    problem.transitions[:] = 0.1
    data = problem.simulate_data(1000, 0)
    policy = learn_rule(build_model(data), budget={1: 0.35})
    assert policy.predict(pd.DataFrame({"s": range(10)})).tolist() == [0] * 7 + [1] * 3
    assert policy.predict(data[["s"]]).mean() <= 0.35


def test_a_table_prints_plots_and_is_stored(tmp_path):
    policy = learn_rule(build_model())
    assert "if C(s) is in [0]" in str(policy)
    assert sum(bar.get_width() for bar in policy.plot().patches) == len(DATA)
    policy.to_json(tmp_path / "policy.json")
    loaded = cs.load_policy(tmp_path / "policy.json")
    assert str(loaded) == str(policy)
    assert loaded.predict(STATES, step=7).tolist() == [1, 0]


def test_regression_does_not_overrate_a_table_on_its_training_episodes():
    problem = TabularProblem(40, 4, 4, stop_probability=0)
    problem.rewards[:] = 0  # every policy is worth 0
    model = build_model(problem.simulate_data(1000, 0))
    row = cs.policy_value(model, learn_rule(model), "regression").tidy().iloc[0]
    # A fit to all episodes gives about 0.35.
    assert abs(row.estimate) < 2.5 * row.std_error < 0.3


def test_invalid_requests_are_refused():
    with pytest.raises(cs.ConfsensError, match="one formula"):
        learn_rule(build_model(), ["~ s", "~ t"])
    with pytest.raises(cs.FormulaError, match="initial"):
        learn_rule(build_model(), "~ s + lag(s)")


@pytest.mark.slow
@allow_warnings("absent_weight")
def test_the_icu_table_beats_the_behaviour_policy():
    study = cs.datasets.icu(20_000)
    policy = learn_rule(study.model(), "~ C(state)")
    assert study.true_value(policy) > study.true_value("behaviour") + 0.1


def test_a_stationary_policy_labels_every_row_of_long_data():
    policy, shuffled = learn_rule(build_model()), DATA.sample(frac=1, random_state=0)
    assert policy.predict(shuffled).equals((1 - shuffled.s).rename("a"))


@pytest.mark.parametrize(
    ("features", "method", "sensitivity_model", "is_pooled"),
    [("~ C(s)", "q", "marginal", True), ("~ s", "tree", "rosenbaum", False)],
)
def test_a_robust_rule_uses_each_states_spread(
    features, method, sensitivity_model, is_pooled
):
    # The worst case costs about 0.1 in state 0 and 2 in state 1, for an effect of 0.6.
    rng = np.random.default_rng(0)
    episode, t = np.mgrid[:4000, :2].reshape(2, -1)
    data = pd.DataFrame({"id": episode, "t": t, "s": 1 * (episode % 3 > 0), "p": 0.5})
    data["a"] = rng.integers(2, size=len(data))
    data["r"] = 0.6 * data.a + np.where(data.s, 5, 0.2) * rng.laplace(size=len(data))
    options = {"confounded": "all", "sensitivity_model": sensitivity_model}
    model = build_model(data, is_pooled)
    policy = learn_rule(model, features, method, gamma=1.5, **options)
    assert policy.predict(STATES).tolist() == [1, "defer"]

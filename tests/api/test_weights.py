"""The checks on importance weights, their truncation, and the exported arrays."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy.special import expit

import confsens as cs
from tests.data.helpers import (
    build_long_model,
    get_summary_text,
    pivot_to_wide,
    simulate_cohort,
    simulate_visits,
)
from tests.expected_warnings import WARNING_PATTERNS, allow_warnings

VISITS = simulate_visits(400).assign(p1=lambda d: expit(0.5 * d.x))
VISITS = VISITS.assign(p=VISITS.p1.where(VISITS.a == 1, 1 - VISITS.p1))
SHUFFLED = VISITS.sample(frac=1, random_state=0)
WEIGHTS = (VISITS.a / VISITS.p).groupby(VISITS.id).cumprod()


def test_constant_actions_are_one_decision():
    people = simulate_cohort(600).assign(id=range(600))
    rows = people.loc[people.index.repeat(4)].assign(t=np.tile(range(4), 600))
    model = build_long_model(rows, "a ~ x", folds=1, returns="sum")
    long_result = cs.treatment_effect(model, 1, 0)
    one_step = cs.DecisionModel(
        people.assign(y=4 * people.y), "a ~ x", "y ~ x", folds=1
    )
    expected = cs.treatment_effect(one_step, 1, 0).tidy().estimate.item()
    assert long_result.tidy().estimate.item() == pytest.approx(expected)
    assert "there is one decision" in get_summary_text(long_result)
    with pytest.raises(cs.ConfsensError, match="confounded"):
        cs.treatment_effect(model, 1, 0, gamma=2, confounded=2)
    long_policy, expected_policy = (
        cs.learn_policy(m, "~ x", depth=1, cost={1: 2}) for m in (model, one_step)
    )
    assert (long_policy.predict(people) == expected_policy.predict(people)).all()


@pytest.mark.parametrize("seed", range(10))
def test_true_propensities_pass_mean_ratio_test_over_30_steps(seed):
    data = simulate_visits(200, steps=30, seed=seed).assign(
        p0=lambda d: expit(-0.5 * d.x), p1=lambda d: expit(0.5 * d.x)
    )
    model = build_long_model(data, cs.logged("a", {0: "p0", 1: "p1"}))
    findings = cs.diagnose(model, cs.stochastic({0: 0.2, 1: 0.8})).diagnostics.findings
    assert "mean_logged_weight" not in {finding.code for finding in findings}


def test_wrong_logged_probabilities_name_the_column():
    data = simulate_cohort(2000).assign(low=0.3, high=0.8)
    model = cs.DecisionModel(data, cs.logged("a", "low"), "y ~ 1")
    with pytest.warns(cs.ConfsensWarning, match="Check that the logged column"):
        cs.policy_value(model, cs.always(1))
    model = cs.DecisionModel(data, cs.logged("a", "high"), "y ~ 1")
    with pytest.raises(cs.OverlapError, match="check that the logged column"):
        cs.policy_value(model, cs.always(1))


def test_covariate_that_depends_on_the_action_raises():
    rng = np.random.default_rng(0)
    doses, a = rng.normal(size=(2, 3000)), rng.integers(2, size=3000)
    data = pd.DataFrame({"a": a, "p": 0.5, "dose": np.choose(a, doses)})
    data = data.assign(best=doses.argmax(axis=0), y=data.dose + rng.normal(size=3000))
    model = cs.DecisionModel(data, cs.logged("a", "p"), "y ~ dose")
    with pytest.raises(cs.DataError, match=r"depends on the action.*are wrong"):
        cs.policy_value(model, lambda rows: rows.best)


@allow_warnings("small_ess")
def test_max_weight_truncates_cumulative_weights():
    model = build_long_model(SHUFFLED, cs.logged("a", "p"), max_weight=5)
    expected = WEIGHTS.clip(upper=5)
    np.testing.assert_allclose(model.get_weights(cs.always(1)).sort_index(), expected)
    with pytest.warns(cs.ConfsensWarning, match=WARNING_PATTERNS["clipped_weights"]):
        result = cs.policy_value(model, cs.always(1), "wis")
    returns = VISITS.groupby("id").y.sum()
    truncated, raw = (
        np.average(returns, weights=w[VISITS.t == 3]) for w in (expected, WEIGHTS)
    )
    assert result.tidy().estimate.item() == pytest.approx(truncated)
    assert result.diagnostics.clipping.moved.item() == pytest.approx(truncated - raw)


def test_weights_are_under_the_index_of_the_data():
    actual = build_long_model(SHUFFLED, cs.logged("a", "p")).get_weights(cs.always(1))
    expected = WEIGHTS.loc[SHUFFLED.index]
    pd.testing.assert_series_equal(actual, expected, check_names=False)


def test_propensities_match_statsmodels_in_long_and_wide_data():
    expected = smf.logit("a ~ x", VISITS[VISITS.t == 2]).fit(disp=0).predict()
    long = build_long_model(SHUFFLED, "a ~ x").get_propensities()
    assert long.index.equals(SHUFFLED.index)
    np.testing.assert_allclose(long[1].sort_index()[VISITS.t == 2], expected, 1e-6)
    wide = cs.DecisionModel(
        pivot_to_wide(VISITS), ["a1 ~ x1", "a2 ~ x2"], ["y2 ~ x1", "y2 ~ x2"]
    )
    np.testing.assert_allclose(wide.get_propensities()[2, 1], expected, 1e-6)


def test_scores_are_under_episode_ids_and_average_to_the_table():
    model = build_long_model(SHUFFLED, cs.logged("a", "p"))
    scores = cs.policy_value(model, cs.always(1), "ipw").get_scores()
    expected = VISITS.groupby("id").y.sum() * WEIGHTS[VISITS.t == 3].to_numpy()
    np.testing.assert_allclose(scores.iloc[:, 0].sort_index(), expected)
    result = cs.policy_bounds(model, cs.always(1), 1.5, 3)
    assert sorted(result.get_scores().mean()) == pytest.approx(
        result.tidy()[["lower", "estimate", "upper"]].iloc[0].tolist()
    )

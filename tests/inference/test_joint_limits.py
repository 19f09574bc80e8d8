"""Joint limits, the verdicts based on them, and limits that the outcome rules out."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import confsens as cs
from tests.expected_warnings import allow_warnings
from tests.reporting.helpers import normalize_whitespace


def build_trial_model(n, effect=0.0, group_count=10):
    """Each arm of each group has the same noise, so every effect is `effect`."""
    index = np.arange(n)
    data = pd.DataFrame({"a": index % 2, "group": index // 2 % group_count})
    size = n // 2 // group_count
    noise = stats.norm.ppf((index // 2 // group_count + 0.5) / size)
    return cs.DecisionModel(data.assign(y=effect * data.a + noise), "a ~ 1", "y ~ 1")


POLICIES = {f"group {g}": cs.rule(f"group == {g}", 1, 0) for g in range(10)}


def test_joint_limits_of_independent_contrasts_match_sidak():
    model = build_trial_model(20_000)
    table = cs.compare_policies(model, POLICIES, cs.always(0), 1, n_boot=9999).tidy()
    multiples = (table.joint_ci_upper - table.upper) / table.std_error_upper
    # Each limit is the furthest of three, so none is narrower than the normal one.
    ratios = multiples / stats.norm.ppf((1 + 0.95**0.1) / 2)
    assert ratios.min() > 0.99 and ratios.mean() < 1.05


def test_joint_limits_of_identical_policies_equal_pointwise_limits():
    policies = {name: cs.always(1) for name in "abc"}
    table = cs.policy_value(build_trial_model(2000), policies).tidy()
    np.testing.assert_allclose(table.joint_ci_upper, table.ci_upper, atol=0.005)


def test_joint_limits_contain_pointwise_limits_at_each_gamma():
    table = cs.compare_policies(build_trial_model(2000), POLICIES).tidy()
    assert (table.joint_ci_lower < table.ci_lower).all()
    assert (table.joint_ci_upper > table.ci_upper).all()


def test_verdict_uses_joint_limits():
    model = build_trial_model(20_000, effect=0.105)
    result = cs.compare_policies(model, POLICIES, cs.always(0), gamma=1)
    assert (result.tidy().ci_lower > 0).all()
    text = normalize_whitespace(result.summary())
    assert text.count("sampling error alone could explain") == len(POLICIES)


@allow_warnings("small_ess", "heavy_tail", "few_tail_episodes")
def test_policy_with_small_ess_gets_no_verdict_or_rank():
    y = np.random.default_rng(0).normal(size=400)
    data = pd.DataFrame({"a": 1 * (np.arange(400) < 6), "y": y})
    model = cs.DecisionModel(data.assign(y=y + 9 * data.a), "a ~ 1", "y ~ 1")
    policies = {"rare": cs.always(1), "usual": cs.always(0)}
    for analysis in (cs.policy_value, cs.compare_policies):
        text = normalize_whitespace(analysis(model, policies).summary())
        assert "No conclusion is drawn about 'rare'" in text
        assert "'rare' beats" not in text and "'rare' has the highest" not in text


@allow_warnings("small_ess", "heavy_tail", "few_tail_episodes", "inestimable_terms")
@pytest.mark.parametrize("seed", range(5))
def test_risk_difference_limits_respect_range_and_arms(seed):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"a": 1 * (np.arange(60) < 8), "group": np.arange(60) % 2})
    model = cs.DecisionModel(
        data.assign(y=1 * (rng.random(60) < 0.1)), "a ~ 1", "y ~ 1"
    )
    effect = cs.treatment_effect(model, 1, 0, gamma=3).tidy().iloc[0]
    treated, control = (
        cs.policy_bounds(model, {a: cs.always(a) for a in (1, 0)}, 3)
        .tidy()
        .itertuples()
    )
    assert effect.ci_upper <= treated.ci_upper - control.ci_lower + 1e-9
    assert effect.ci_lower >= treated.ci_lower - control.ci_upper - 1e-9
    groups = cs.treatment_effect(model, 1, 0, by="~ 0 + C(group)", gamma=3).tidy()
    assert groups.filter(like="ci_").abs().max(axis=None) <= 1 + 1e-9


@allow_warnings("small_ess", "heavy_tail", "few_tail_episodes", "basis_misfit")
def test_point_bound_and_critical_gamma_allow_for_absent_failures():
    results = [
        cs.policy_bounds(
            cs.datasets.compounding(2000, 8, 4, seed).model(repeats=1),
            cs.always(1),
            4,
            "all",
            n_boot=0,
        )
        for seed in range(7)
    ]
    # The true value is 0.5, at Γ = 4.
    median = sorted(results, key=lambda result: result.tidy().lower.item())[3]
    assert median.tidy().lower.item() < 0.6
    assert median.critical_gamma(0.5).gamma.item() < 4.5


@pytest.mark.filterwarnings("ignore::confsens.ConfsensWarning")
def test_subgroup_without_events_gets_the_bounds_of_its_own_trial():
    index = np.arange(400)
    data = pd.DataFrame({"a": index % 2, "site": index < 80})
    data["y"] = 1 * ((index % 5 == 0) & ~data.site)
    pooled, alone = (
        cs.DecisionModel(rows, "a ~ site", "y ~ site", folds=1)
        for rows in (data, data[data.site])
    )
    actual = cs.treatment_effect(pooled, 1, 0, gamma=5, subgroups="site").tidy()
    expected = cs.treatment_effect(alone, 1, 0, gamma=5).tidy()
    assert expected.upper.item() > 0.02
    assert actual.upper.iloc[-1] == pytest.approx(expected.upper.item(), rel=0.02)

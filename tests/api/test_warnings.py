"""Warnings, notes and interval corrections for unreliable estimates."""

import re

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import confsens as cs
from tests.data.helpers import get_summary_text
from tests.expected_warnings import WARNING_PATTERNS, allow_warnings

ALWAYS_TREAT = cs.always(1)
CAVEAT = "in doubt"
WIDE_INTERVAL_NOTE = "wider than the standard error"


def simulate_trial(n=400, seed=0):
    rng = np.random.default_rng(seed)
    x, noise = rng.normal(size=(2, n))
    return pd.DataFrame({"x": x, "a": np.arange(n) % 2, "y": x + noise})


def test_regular_data_give_no_warning_or_caveat():
    result = cs.policy_bounds(
        cs.DecisionModel(simulate_trial(), "a ~ 1", "y ~ x"), ALWAYS_TREAT
    )
    summary = get_summary_text(result)
    assert not result.diagnostics.warnings
    assert CAVEAT not in summary
    assert WIDE_INTERVAL_NOTE not in summary


@allow_warnings("small_ess", "few_tail_episodes")
@pytest.mark.parametrize("analysis", [cs.policy_value, cs.compare_policies])
def test_conclusion_refers_to_warnings(analysis):
    summary = get_summary_text(
        analysis(cs.DecisionModel(simulate_trial(20), "a ~ 1", "y ~ x"), ALWAYS_TREAT)
    )
    assert f"What follows is {CAVEAT}" in summary.partition("Conclusion")[2]


@allow_warnings("mean_weight")
def test_estimate_outside_return_range_warns():
    data = simulate_trial().assign(p=0.05, y=lambda d: 10 + d.y)
    model = cs.DecisionModel(data, cs.logged("a", "p"), "y ~ x")
    with pytest.warns(
        cs.ConfsensWarning, match=WARNING_PATTERNS["estimate_out_of_range"]
    ):
        cs.policy_value(model, ALWAYS_TREAT, "ipw", n_boot=0)


@allow_warnings(
    "small_ess", "few_tail_episodes", "heavy_tail", "bound_crosses_estimate"
)
def test_bound_crossing_estimate_is_reported():
    collapsed_count = 0
    for seed in range(20):
        model = cs.datasets.compounding(60, 3, 4, seed).model(
            propensity="action ~ 1", outcome="outcome ~ 1", repeats=1
        )
        result = cs.policy_bounds(model, ALWAYS_TREAT, 3, "all", n_boot=0)
        row = result.tidy().iloc[0]
        if 0 < row.lower == row.estimate < 1 or 0 < row.upper == row.estimate < 1:
            collapsed_count += 1
            assert re.search(
                WARNING_PATTERNS["bound_crosses_estimate"], get_summary_text(result)
            )
    assert collapsed_count


def test_dropping_many_episodes_warns():
    data = simulate_trial().assign(y=lambda d: d.y.where(d.x < 1))
    model = cs.DecisionModel(data, "a ~ 1", "y ~ x", missing="drop")
    with pytest.warns(
        cs.ConfsensWarning, match=WARNING_PATTERNS["dropped_episodes"]
    ) as record:
        cs.policy_value(model, ALWAYS_TREAT)
    assert re.search(r"\b1\d%.*censoring=", str(record[0].message))


@allow_warnings("heavy_tail")
def test_rare_event_correction_is_noted():
    data = simulate_trial().assign(y=lambda d: d.index == 1)
    result = cs.policy_value(cs.DecisionModel(data, "a ~ 1", "y ~ 1"), ALWAYS_TREAT)
    assert f"{WIDE_INTERVAL_NOTE} suggests" in get_summary_text(result)


def test_subgroup_without_events_gets_exact_binomial_margin():
    data = simulate_trial().assign(small=lambda d: d.index < 40)
    data["y"] = (data.y > 0) & ~data.small
    model = cs.DecisionModel(data, "a ~ 1", "y ~ small")
    effect = cs.treatment_effect(model, 1, 0, by="~ small")
    (row,) = effect.predict(data.head(1)).itertuples()
    exact_limit = stats.beta.ppf(0.975, 1, 20)
    assert exact_limit <= min(row.ci_upper, -row.ci_lower) < 1.5 * exact_limit


@allow_warnings("small_ess")
def test_regression_interval_ignores_importance_weights():
    data = simulate_trial().assign(
        y=lambda d: d.y > 0, p=lambda d: np.where(d.index == 1, 1e-3, 0.5)
    )
    model = cs.DecisionModel(data, cs.logged("a", "p"), "y ~ x")
    row = cs.policy_value(model, ALWAYS_TREAT, "regression", n_boot=99).tidy().iloc[0]
    assert row.ci_upper - row.ci_lower < 6 * row.std_error


def test_analytic_standard_errors_are_available_with_n_boot_0():
    model = cs.DecisionModel(simulate_trial(), "a ~ x", "y ~ x")
    table = cs.policy_value(model, ALWAYS_TREAT, ["dr", "ipw"], n_boot=0).tidy()
    expected = cs.policy_value(model, ALWAYS_TREAT, ["dr", "ipw"]).tidy().std_error
    assert table.std_error.tolist() == expected.tolist()
    assert table.ci_lower.isna().all()


def test_two_treated_clusters_warn_and_get_one_degree_of_freedom():
    data = simulate_trial(1_200).assign(
        site=lambda d: d.index // 20, a=lambda d: d.site < 2
    )
    model = cs.DecisionModel(data, "a ~ 1", "y ~ 1", cluster="site")
    with pytest.warns(
        cs.ConfsensWarning, match=WARNING_PATTERNS["few_following_clusters"]
    ) as record:
        row = cs.treatment_effect(model, True, False).tidy().iloc[0]
    assert any(re.search(r"\b2 clusters", str(item.message)) for item in record)
    min_margin = stats.t.ppf(0.975, 1) * row.std_error_upper
    assert row.ci_upper - row.estimate >= min_margin * (1 - 1e-9)


def test_few_rows_per_coefficient_in_sample_warns():
    model = cs.DecisionModel(simulate_trial(100), "a ~ 1", "y ~ bs(x, df=9)", folds=1)
    with pytest.warns(
        cs.ConfsensWarning, match=WARNING_PATTERNS["in_sample_overfit"]
    ) as record:
        cs.policy_value(model, ALWAYS_TREAT)
    assert any("5.0" in str(item.message) for item in record)  # rows per coefficient


def test_discounted_rare_events_get_exact_binomial_margin():
    data = simulate_trial().assign(y=0.0)
    data.loc[[0, 2, 4], "y"] = [1, 0.99, 0.98]  # discounted unit rewards
    row = (
        cs.policy_value(cs.DecisionModel(data, "a ~ 1", "y ~ 1"), ALWAYS_TREAT)
        .tidy()
        .iloc[0]
    )
    assert row.ci_upper == pytest.approx(stats.beta.ppf(0.975, 1, 200), rel=0.05)


def test_large_refit_critical_gamma_matches_interval():
    data = simulate_trial(200).assign(y=lambda d: 10 + d.y)
    model = cs.DecisionModel(data, "a ~ x", "y ~ x")
    options = {"bound": "naive", "n_boot": 39}
    critical = cs.policy_bounds(model, ALWAYS_TREAT, 1, **options).critical_gamma(0.05)
    table = cs.policy_bounds(
        model, ALWAYS_TREAT, critical.gamma_ci.item(), **options
    ).tidy()
    assert table.ci_lower.item() == pytest.approx(0.05, rel=0.01)

"""A small version of the coverage study, and checks on its population values."""

import numpy as np
import pytest
from scipy import stats

import confsens as cs
from benchmarks.coverage import chain, scenarios
from benchmarks.coverage.populations import (
    LOGNORMAL,
    Binary,
    Continuous,
    compute_worst_case_mean,
)
from benchmarks.coverage.study import estimate_coverage

# The probability that a correct method fails one check with new seeds.
SIGNIFICANCE_LEVEL = 0.002


def has_coverage(table, nominal_rate):
    n_datasets = table.datasets.iloc[0]
    min_coverage = (
        stats.binom.ppf(SIGNIFICANCE_LEVEL, n_datasets, nominal_rate) / n_datasets
    )
    return table.covered.min() >= min_coverage - 1e-12


def has_calibrated_std_errors(table):
    df = table.datasets.iloc[0] - 1
    high, low = np.sqrt(
        df / stats.chi2.ppf([SIGNIFICANCE_LEVEL, 1 - SIGNIFICANCE_LEVEL], df)
    )
    return table.se_lower.between(low, high).all()


def test_worst_case_mean_equals_expectile():
    grid = LOGNORMAL.ppf((np.arange(200_000) + 0.5) / 200_000)
    expected = stats.expectile(grid, 1 / (1 + 20))
    assert compute_worst_case_mean(LOGNORMAL, 20) == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("step", chain.STEPS)
def test_chain_lower_bound_equals_true_value(step):
    assert chain.compute_bounds([step], 3)[0] == pytest.approx(
        chain.compute_true_value(step, 3), abs=1e-3
    )


@pytest.mark.parametrize("steps", [[1], [2], [3], [2, 3]])
def test_estimated_bounds_are_consistent_for_chain_bounds(steps):
    data = chain.simulate_episodes(60_000, np.random.default_rng(0), steps[0], 3)
    result = cs.policy_bounds(
        chain.build_model(data), cs.always(1), 3, steps, solver="newton"
    )
    row, (lower, upper) = result.tidy().iloc[0], chain.compute_bounds(steps, 3)
    assert row.lower == pytest.approx(lower, abs=3 * row.std_error_lower)
    assert row.upper == pytest.approx(upper, abs=3 * row.std_error_upper)


@pytest.mark.parametrize(
    "scenario",
    [
        scenarios.build_simulator_scenario(
            "autism", cs.datasets.autism, 300, ["adaptive", "aac"], 2
        ),
        scenarios.build_worst_case_scenario(2, n=2000),
        scenarios.build_cluster_scenario("40 sites of 20", [20] * 40),
    ],
    ids=lambda scenario: scenario.name,
)
@pytest.mark.slow
def test_regular_cases_have_nominal_coverage_and_few_warnings(scenario):
    table = estimate_coverage(scenario, range(60))
    assert has_coverage(table, 0.95)
    assert has_calibrated_std_errors(table)
    assert table.flagged.max() <= 0.15


@pytest.mark.slow
def test_ignoring_clusters_causes_undercoverage():
    table = estimate_coverage(
        scenarios.build_cluster_scenario("40 sites", [20] * 40, cluster=None), range(60)
    )
    assert not has_coverage(table, 0.95)
    assert not has_calibrated_std_errors(table)


@pytest.mark.parametrize(
    "scenario",
    [
        scenarios.build_population_scenario("1% events", Binary(-5.2), 200, 10),
        scenarios.build_population_scenario(
            "lognormal", Continuous(LOGNORMAL), 100, 20
        ),
    ],
    ids=lambda scenario: scenario.name,
)
@pytest.mark.slow
def test_rare_events_and_heavy_tails_have_93_percent_coverage(scenario):
    table = estimate_coverage(scenario, range(120))
    assert has_coverage(table, 0.93)


@pytest.mark.parametrize("options", [{}, {"n_boot": 9, "bootstrap": "refit"}], ids=str)
def test_each_estimator_has_nominal_coverage(options):
    table = estimate_coverage(scenarios.build_estimator_scenario(**options), range(40))
    assert has_coverage(table, 0.95)
    assert has_calibrated_std_errors(table)

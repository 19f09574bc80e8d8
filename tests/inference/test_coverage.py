"""Intervals cover their targets, and the coverage study's population values are right.

The tests on `replications` have the power to detect standard errors, or margins, that
are 20% too small. The slow tests repeat harder cases of the study on fewer data sets.
"""

import warnings

import numpy as np
import pandas as pd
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
STRICT_SIGNIFICANCE_LEVEL = 1e-4  # for the many checks on `replications`

# With this much noise the two actions' errors have a squared correlation of about 0.03,
# so each data set counts as two independent replications.
POPULATION = Continuous(stats.norm(scale=2), intercept=2)
POLICIES = {action: cs.always(action) for action in (0, 1)}
DATASET_COUNT = 160
ROW_COUNT = 400
GAMMA = 3
ESTIMATORS = ["ipw", "wis", "regression"]  # "dr" is the tight bound at Γ = 1
QUANTITIES = [("tight", GAMMA), ("tight", 1), *((name, 1) for name in ESTIMATORS)]
SIDES = ["lower", "upper"]


def run_replication(seed):
    """Return a row for each action and each of the `QUANTITIES`."""
    data = POPULATION.simulate_data(ROW_COUNT, np.random.default_rng(seed))
    model = cs.DecisionModel(data, "a ~ x", "y ~ x", folds=2, repeats=1)
    bounds = cs.policy_bounds(
        model, POLICIES, [1, GAMMA], solver="newton", n_boot=199
    ).tidy()
    values = cs.policy_value(model, POLICIES, ESTIMATORS, n_boot=199).tidy()
    for side in SIDES:
        values[side], values[f"std_error_{side}"] = values.estimate, values.std_error
    return pd.concat([bounds, values.assign(bound=values.estimator, gamma=1)])


@pytest.fixture(scope="module")
def replications():
    """Return the results by quantity, with the true values at both extremes.

    `true_lower` and `true_upper` are the policy's values under the worst-case and the
    best-case confounder of strength Γ. Both give the same observed distribution.
    """
    with warnings.catch_warnings(action="ignore", category=cs.ConfsensWarning):
        table = pd.concat(map(run_replication, range(DATASET_COUNT)))
    truths = pd.DataFrame(
        [
            (action, gamma, *POPULATION.compute_bounds(action, gamma))
            for action in POLICIES
            for gamma in (1, GAMMA)
        ],
        columns=["policy", "gamma", "true_lower", "true_upper"],
    )
    return table.merge(truths).groupby(["bound", "gamma"])


@pytest.fixture(params=QUANTITIES, ids=str)
def rows(replications, request):
    return replications.get_group(request.param)


def test_intervals_have_nominal_coverage(rows):
    is_covered = (rows.ci_lower <= rows.true_lower) & (rows.true_upper <= rows.ci_upper)
    min_count = stats.binom.ppf(STRICT_SIGNIFICANCE_LEVEL, len(rows), 0.95)
    assert is_covered.sum() >= min_count


@pytest.mark.parametrize("side", SIDES)
def test_std_errors_match_the_errors(rows, side):
    """Mean z² must be within 0.73 to 1.32. It is 1.56 if they are 20% too small."""
    z = (rows[side] - rows[f"true_{side}"]) / rows[f"std_error_{side}"]
    levels = [STRICT_SIGNIFICANCE_LEVEL, 1 - STRICT_SIGNIFICANCE_LEVEL]
    minimum, maximum = stats.chi2.ppf(levels, len(rows)) / len(rows)
    assert minimum <= (z**2).mean() <= maximum


def test_limits_are_at_least_as_far_as_the_normal_limits(rows):
    z = stats.norm.ppf(0.975)
    assert (rows.ci_lower <= rows.lower - z * rows.std_error_lower).all()
    assert (rows.ci_upper >= rows.upper + z * rows.std_error_upper).all()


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


@pytest.mark.slow
def test_each_estimator_has_nominal_coverage_with_refits():
    scenario = scenarios.build_estimator_scenario(n_boot=9, bootstrap="refit")
    table = estimate_coverage(scenario, range(40))
    assert has_coverage(table, 0.95)
    assert has_calibrated_std_errors(table)

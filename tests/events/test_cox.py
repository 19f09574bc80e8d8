import numpy as np
import pytest
from statsmodels.duration.hazard_regression import PHReg

from confsens.solvers.cox import CoxProblem, RiskSets

TRUTH = np.array([0.8, -0.5])


def simulate_times(n, interval=0.0, end=np.inf):
    rng = np.random.default_rng(0)
    design = rng.normal(size=(2, n))
    times = rng.exponential(4 * np.exp(-TRUTH @ design))
    times = np.ceil(times / interval) * interval if interval else times
    return design, np.minimum(times, end), times <= end


def build_problem(design, times, is_event, weights=None):
    ranks = np.unique(times, return_inverse=True)[1]
    risk_sets = RiskSets(ranks, is_event, 1.0 * ~is_event)
    weights = np.ones(len(times)) if weights is None else weights
    return CoxProblem(design, risk_sets, weights[None], 1e-9)


def test_untied_fit_matches_statsmodels():
    design, times, is_event = simulate_times(2000, end=3)
    problem = build_problem(design, times, is_event)
    coefficients, increments = problem.fit_model()
    expected = PHReg(times, design.T, is_event).fit()
    # Without ties, the two likelihoods differ by O(1/n).
    np.testing.assert_allclose(coefficients[0], expected.params, atol=2e-3)
    errors = np.linalg.norm(
        problem.compute_influence(coefficients).coefficients, axis=1
    )
    np.testing.assert_allclose(errors, expected.bse, rtol=0.06)
    baseline = increments[0].cumsum()
    assert baseline[-2] == pytest.approx(
        expected.baseline_cumulative_hazard[0][1][-1], rel=2e-3
    )


def test_late_entry_and_strata_match_statsmodels():
    design, times, is_event = simulate_times(3000, end=3)
    rng = np.random.default_rng(1)
    strata = rng.integers(3, size=3000)
    times = times * (1 + strata)
    entries = rng.uniform(-1, 2, 3000).clip(0)
    is_seen = times > entries
    design, strata = design[:, is_seen], strata[is_seen]
    times, entries, is_event = times[is_seen], entries[is_seen], is_event[is_seen]
    distinct, ranks = np.unique(times, return_inverse=True)
    entry_ranks = np.searchsorted(distinct, entries, "right")
    risk_sets = RiskSets(ranks, is_event, 1.0 * ~is_event, entry_ranks, strata, 3)
    problem = CoxProblem(design, risk_sets, np.ones((1, len(times))), 1e-9)
    coefficients, _ = problem.fit_model()
    expected = PHReg(times, design.T, is_event, entry=entries, strata=strata).fit()
    np.testing.assert_allclose(coefficients[0], expected.params, atol=5e-3)
    errors = np.linalg.norm(
        problem.compute_influence(coefficients).coefficients, axis=1
    )
    np.testing.assert_allclose(errors, expected.bse, rtol=0.06)


def test_heavy_ties_do_not_shrink_coefficients_as_breslow_does():
    design, times, is_event = simulate_times(20_000, interval=1, end=4)
    breslow = PHReg(times, design.T, is_event, ties="breslow").fit().params
    (actual,) = build_problem(design, times, is_event).fit_model()[0]
    assert breslow[0] < TRUTH[0] - 0.12
    np.testing.assert_allclose(actual, TRUTH, atol=0.04)


def test_time_at_which_everyone_exits_does_not_change_coefficients():
    design, times, is_event = simulate_times(500, end=1)
    actual = build_problem(design, times, np.ones_like(is_event)).fit_model()[0]
    np.testing.assert_allclose(
        actual, build_problem(design, times, is_event).fit_model()[0]
    )


def test_influence_is_the_derivative_in_a_weight():
    design, times, is_event = simulate_times(1000, interval=0.1, end=3)
    problem = build_problem(design, times, is_event)
    coefficients, increments = problem.fit_model()
    influence = problem.compute_influence(coefficients)
    is_early = 1.0 * (np.arange(increments.shape[1]) < 15)
    (projected,) = influence.project_gradient(is_early[None], np.zeros((1, 2)))
    for row in range(5):
        weights = 1 + 0.01 * (np.arange(1000) == row)
        moved = build_problem(design, times, is_event, weights).fit_model()
        expected = influence.coefficients[:, row]
        np.testing.assert_allclose(
            (moved[0] - coefficients)[0] / 0.01, expected, rtol=1e-3
        )
        change = (moved[1] - increments)[0, :15].sum() / 0.01
        assert change == pytest.approx(projected[row], rel=1e-3)

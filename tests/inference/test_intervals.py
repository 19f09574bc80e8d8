"""Standard errors and confidence limits of the public API, against closed forms."""

import re

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import stats

import confsens as cs
from tests.expected_warnings import WARNING_PATTERNS, allow_warnings


def estimate_mean(y, n_boot=999, bootstrap="auto", **columns):
    """Return the value of `cs.observed()`, which is the mean of `y`."""
    data = pd.DataFrame({"a": np.arange(len(y)) % 2, "y": y, **columns})
    model = cs.DecisionModel(data, "a ~ 1", "y ~ 1", **{name: name for name in columns})
    return cs.policy_value(model, cs.observed(), n_boot=n_boot, bootstrap=bootstrap)


def build_rare_event_model(event_count, n=200):
    """Half of the `n` rows are treated, and `event_count` of those have y = 1."""
    data = pd.DataFrame({"a": np.arange(n) < n // 2, "y": np.arange(n) < event_count})
    return cs.DecisionModel(data.astype(int), "a ~ 1", "y ~ 1", folds=1)


def compute_half_event_shift(gamma):
    """Return how far Γ moves Jeffreys's risk for 0 of 100, in the untreated half."""
    risk = 0.5 / 101
    return (gamma * risk / (1 + (gamma - 1) * risk) - risk) / 2


@allow_warnings("small_ess")
@pytest.mark.parametrize("n", [10, 5000])
def test_mean_has_classical_error_and_contains_t_interval(n):
    y = np.random.default_rng(0).normal(size=n)
    row = estimate_mean(y).tidy().iloc[0]
    low, high = stats.ttest_1samp(y, 0).confidence_interval()
    assert row.std_error == pytest.approx(stats.sem(y))
    assert row.ci_lower <= low + 1e-12 and row.ci_upper >= high - 1e-12


@pytest.mark.parametrize("bootstrap", ["scores", "refit"])
def test_light_tailed_interval_has_normal_width(bootstrap):
    y = np.random.default_rng(0).normal(size=500)
    row = estimate_mean(y, 499, bootstrap).tidy().iloc[0]
    assert row.ci_upper - row.ci_lower == pytest.approx(3.92 * stats.sem(y), rel=0.1)


@allow_warnings("heavy_tail")
def test_skewness_widens_interval_on_tail_side_only():
    y = stats.lognorm(1.5).ppf(np.arange(0.5, 100) / 100)
    row, negated = estimate_mean(y).tidy().iloc[0], estimate_mean(-y).tidy().iloc[0]
    for result_row, near_limit, far_limit in [
        (row, row.ci_lower, row.ci_upper),
        (negated, negated.ci_upper, negated.ci_lower),
    ]:
        assert abs(near_limit - result_row.estimate) < 2.2 * result_row.std_error
        assert abs(far_limit - result_row.estimate) > 3 * result_row.std_error


@allow_warnings("few_clusters", "few_following_clusters")
def test_unequal_clusters_get_jackknife_standard_error():
    cluster = np.repeat(np.arange(8), [40, 20, 10, 5, 5, 4, 3, 3])
    y = np.random.default_rng(0).normal(size=len(cluster)) + cluster % 3
    jackknife_deviations = np.array(
        [y[cluster != c].mean() - y.mean() for c in range(8)]
    )
    actual = estimate_mean(y, cluster=cluster).tidy().std_error.item()
    assert actual == pytest.approx(
        np.sqrt(7 / 8 * jackknife_deviations @ jackknife_deviations)
    )


def test_conditional_effects_get_hc3_standard_errors():
    rng, n = np.random.default_rng(0), 60
    data = pd.DataFrame(
        {"a": np.arange(n) % 2, "x": rng.exponential(size=n).repeat(2)[:n]}
    )
    data["y"] = data.a * data.x + rng.normal(size=n)
    means = data.groupby("a").y.mean()
    residuals = data.y - data.a.map(means)
    data["score"] = means[1] - means[0] + (4 * data.a - 2) * residuals
    expected = smf.ols("score ~ x", data).fit(cov_type="HC3").bse * np.sqrt(1 - 1 / n)
    # With known propensities and arms that share x, the nuisance terms are 0.
    model = cs.DecisionModel(data.assign(p=0.5), cs.logged("a", "p"), "y ~ 1", folds=1)
    actual = cs.treatment_effect(model, 1, 0, by="~ x").tidy().std_error_lower
    assert actual.to_numpy() == pytest.approx(expected.to_numpy())


def test_small_n_boot_uses_t_quantile():
    y = np.random.default_rng(0).normal(size=500)
    row = estimate_mean(y, 4, "refit").tidy().iloc[0]
    assert row.ci_upper - row.estimate >= stats.t.ppf(0.975, 3) * row.std_error


@allow_warnings("few_tail_episodes", "heavy_tail")
@pytest.mark.parametrize("event_count", [0, 1])
@pytest.mark.parametrize("gamma", [1, 3, 10])
def test_rare_event_limit_matches_worst_case_exact_binomial(event_count, gamma):
    risk = stats.binomtest(event_count, 100).proportion_ci(method="exact").high
    worst = (risk + gamma * risk / (1 + (gamma - 1) * risk)) / 2
    actual = cs.policy_bounds(
        build_rare_event_model(event_count), cs.always(1), gamma, n_boot=9999
    )
    limit = actual.tidy().ci_upper.item()
    assert limit >= 0.98 * worst
    assert limit - compute_half_event_shift(gamma) * (not event_count) <= 1.3 * worst


@allow_warnings("few_tail_episodes")
def test_zero_event_effect_interval_widens_with_gamma():
    table = cs.treatment_effect(build_rare_event_model(0), 1, 0, gamma=[1, 3]).tidy()
    risk = stats.binomtest(0, 100).proportion_ci(method="exact").high
    shifts = np.array([0, compute_half_event_shift(3)])
    np.testing.assert_allclose([-table.lower, table.upper], [shifts] * 2, atol=3e-4)
    expected = np.array([risk, 2 * risk]) + shifts
    assert -table.ci_lower.to_numpy() == pytest.approx(expected, rel=0.05)
    assert table.ci_upper.to_numpy() == pytest.approx(expected, rel=0.05)


def test_self_contrast_has_no_rare_event_margin():
    result = cs.compare_policies(
        build_rare_event_model(3), cs.always(1), cs.always(1), gamma=[1, 5]
    )
    assert result.tidy()[["ci_lower", "ci_upper"]].to_numpy().tolist() == [[0, 0]] * 2


@allow_warnings("few_following_clusters")
@pytest.mark.parametrize(
    ("sizes", "counts"),
    [
        ([10] * 8, ["8"]),
        ([300] + [10] * 30, ["31", "4"]),
    ],
)
def test_few_effective_clusters_warn(sizes, counts):
    """`counts` has the cluster count and, if smaller, the effective cluster count."""
    cluster = np.repeat(np.arange(len(sizes)), sizes)
    pattern = WARNING_PATTERNS["few_clusters"]
    with pytest.warns(cs.ConfsensWarning, match=pattern) as record:
        estimate_mean(
            np.random.default_rng(0).normal(size=len(cluster)), cluster=cluster
        )
    (message,) = (str(w.message) for w in record if re.search(pattern, str(w.message)))
    assert set(counts) <= set(re.findall(r"\d+", message))

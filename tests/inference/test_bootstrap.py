import numpy as np
import pytest
from scipy import stats

from confsens.inference.bootstrap import (
    ErrorDistribution,
    SamplingUnits,
    merge_blocks,
    run_refit_bootstrap,
)
from confsens.inference.tails import estimate_tail_excess
from confsens.parallel import ParallelConfig

DEVIATE = stats.norm.ppf(0.975)


def compute_influence(sample):
    return (sample - sample.mean()) / len(sample)


def compute_margins(influence, excess=(0.0, 0.0), deviate=DEVIATE):
    std_error = np.linalg.norm(influence)
    distribution = ErrorDistribution.from_influence(
        influence, std_error, np.array(excess)
    )
    return distribution.compute_quantiles(deviate)


@pytest.mark.parametrize("count", [20, 200])
@pytest.mark.parametrize(
    "law", [stats.norm(), stats.expon(), stats.lognorm(1), stats.t(3)]
)
def test_quantiles_match_those_of_simulated_multipliers(law, count):
    rng = np.random.default_rng(0)
    influence = compute_influence(law.rvs(count, random_state=rng))
    extra = np.abs(influence).max()
    errors = rng.exponential(size=(40_000, count)) @ influence
    extras = extra * rng.exponential(size=len(errors))
    expected = np.quantile([extras - errors, extras + errors], 0.975, axis=1)
    assert compute_margins(influence, (extra, extra)) == pytest.approx(expected, 0.03)


def test_the_long_side_has_the_skewness_of_the_studentised_bootstrap():
    rng = np.random.default_rng(0)
    sample = rng.exponential(size=200)
    resampled = rng.choice(sample, size=(40_000, len(sample)))
    pivots = (resampled.mean(axis=1) - sample.mean()) / stats.sem(resampled, axis=1)
    expected = -np.quantile(pivots, 0.025)
    _, above = compute_margins(compute_influence(sample))
    assert above / stats.sem(sample) == pytest.approx(expected, abs=0.06)
    assert expected > DEVIATE + 0.15  # the skew is far more than the tolerance


@pytest.mark.parametrize("events", [0, 1, 4, 30, 500])
def test_one_unobserved_event_gives_the_clopper_pearson_limit(events):
    n = 1000
    rate, influence = events / n, compute_influence(1.0 * (np.arange(n) < events))
    below, above = compute_margins(influence, (rate / n, (1 - rate) / n))
    exact = stats.binomtest(events, n).proportion_ci(0.95, method="exact")
    assert rate + above == pytest.approx(exact.high, rel=0.01)
    assert rate - below == pytest.approx(exact.low, abs=1e-4)


def test_quantiles_increase_with_the_level_and_scale_with_the_influence():
    rng = np.random.default_rng(0)
    influence = rng.lognormal(size=(300, 30)) ** rng.uniform(0.1, 3, (300, 1))
    std_error = influence.std(axis=1) * np.sqrt(30)
    excess = std_error[:, None] * rng.exponential(size=(300, 2)) ** 3
    small, large = (
        ErrorDistribution.from_influence(k * influence, k * std_error, k * excess)
        for k in (1e-100, 1e100)
    )
    quantiles = np.array([small.compute_quantiles(z) for z in np.linspace(1, 8, 30)])
    assert (np.diff(quantiles, axis=0) > 0).all()
    np.testing.assert_allclose(large.compute_quantiles(1.0), 1e200 * quantiles[0])


def test_a_pareto_tail_is_extended_by_its_mean_excess():
    index, n = 0.2, 200
    samples = np.random.default_rng(0).random((4000, n)) ** -index
    excess = estimate_tail_excess(samples)[:, 1] / samples.max(axis=1)
    assert np.mean(excess / (1 + excess)) == pytest.approx(index, abs=0.005)


def test_tails_swap_with_the_sign_and_a_flat_tail_is_not_extended():
    influence = np.r_[np.full(90, -1.0), np.geomspace(2, 20, 10)]
    down, up = estimate_tail_excess(influence)
    assert down == pytest.approx(0, abs=1e-12) and up > 20
    assert estimate_tail_excess(-influence) == pytest.approx([up, down])


def test_blocks_keep_the_sum_and_its_variance():
    values = np.random.default_rng(0).normal(size=(20, 30_000))
    blocks = SamplingUnits(None, 30_000, seed=0).sum_by_block(values)
    assert blocks.shape[1] < values.shape[1]
    assert blocks.sum(axis=1) == pytest.approx(values.sum(axis=1))
    assert (blocks**2).sum() == pytest.approx((values**2).sum(), rel=0.04)


def test_refits_weight_whole_clusters_and_ignore_the_number_of_workers():
    clusters = np.array([0, 0, 1, 2, 2])
    units = SamplingUnits(clusters, len(clusters), seed=3)
    weights = run_refit_bootstrap(np.copy, units, 25, ParallelConfig())
    assert np.array_equal(weights[[0, 3]], weights[[1, 4]])
    assert len(np.unique(weights)) == 3 * 25
    parallel = run_refit_bootstrap(np.copy, units, 25, ParallelConfig(n_jobs=2))
    assert np.array_equal(weights, parallel)


def test_many_statistics_keep_their_variance_and_correlation():
    influence = np.random.default_rng(0).normal(size=(300, 1000)).cumsum(axis=0)
    influence -= influence.mean(axis=1, keepdims=True)
    merged = merge_blocks(influence, 0)
    assert merged.shape[1] < influence.shape[1]
    np.testing.assert_allclose(
        *(np.linalg.norm(x, axis=1) for x in (merged, influence))
    )
    assert np.corrcoef(merged[74], merged[299])[0, 1] == pytest.approx(0.5, abs=0.1)

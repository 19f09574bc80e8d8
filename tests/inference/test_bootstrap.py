import numpy as np
import pytest
from scipy import stats

from confsens.inference.limits import (
    BootstrapDraws,
    BootstrapOptions,
    SamplingUnits,
    compute_percentile_margins,
    draw_errors_and_pivots,
    merge_blocks,
    run_refit_bootstrap,
)
from confsens.inference.tails import estimate_tail_excess
from confsens.parallel import ParallelConfig


def draw_replicates(blocks, n_boot):
    draws = BootstrapDraws(BootstrapOptions(n_boot=n_boot), seed=0)
    return draw_errors_and_pivots(blocks, np.zeros(len(blocks)), draws)


def compute_influence(sample):
    return ((sample - sample.mean()) / len(sample))[None]


def test_replicates_have_the_variance_of_a_mean():
    sample = np.random.default_rng(0).exponential(size=400)
    errors, _ = draw_replicates(compute_influence(sample), 20_000)
    assert errors.std() == pytest.approx(stats.sem(sample), rel=0.02)


def test_studentised_quantiles_match_those_of_resampled_rows():
    rng = np.random.default_rng(0)
    sample = rng.exponential(size=200)
    resampled = rng.choice(sample, size=(40_000, len(sample)))
    expected = (resampled.mean(axis=1) - sample.mean()) / stats.sem(resampled, axis=1)
    _, pivots = draw_replicates(compute_influence(sample), 40_000)
    quantiles = np.quantile(pivots, [0.025, 0.975])
    assert quantiles == pytest.approx(np.quantile(expected, [0.025, 0.975]), abs=0.06)
    assert quantiles.sum() < -0.2  # the skew is far more than the tolerance


def test_replicates_are_independent_of_batch():
    blocks = np.random.default_rng(0).normal(size=(3, 50))
    batched = np.array(draw_replicates(blocks, 99))
    single = np.array(draw_replicates(blocks[2:], 99))
    assert batched[:, 2:] == pytest.approx(single)


@pytest.mark.parametrize("events", [0, 1, 4, 30])
def test_one_unobserved_event_gives_the_clopper_pearson_limit(events):
    n = 1000
    sample = (np.arange(n) < events).astype(float)
    errors, _ = draw_replicates(compute_influence(sample), 19_999)
    rate = events / n
    margins = compute_percentile_margins(errors, np.array([[rate, 1 - rate]]) / n, 0.95)
    exact = stats.binomtest(events, n).proportion_ci(0.95, method="exact")
    assert rate + margins[1, 0] == pytest.approx(exact.high, rel=0.02)
    assert rate - margins[0, 0] == pytest.approx(exact.low, abs=2e-4)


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
    errors, pivots = draw_replicates(merge_blocks(influence, 0), 4000)
    np.testing.assert_allclose(
        errors.std(axis=1), np.linalg.norm(influence, axis=1), rtol=0.04
    )
    np.testing.assert_allclose(pivots.std(axis=1), 1, rtol=0.05)
    assert np.corrcoef(errors[74], errors[299])[0, 1] == pytest.approx(0.5, abs=0.1)

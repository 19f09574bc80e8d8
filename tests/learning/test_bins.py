import numpy as np
import pytest

from confsens.errors import DataError
from confsens.learning.cut_search import MAX_CUTS, bin_features


def compute_cuts(values, categorical=False):
    return bin_features(np.array([values]), np.array([categorical])).cuts[0].tolist()


def test_thresholds_are_shortest_decimals_between_consecutive_values():
    values = [-0.7, 0.1234, 0.1391, 3, 4, 4, 87.3, 131.9]
    assert compute_cuts(values) == [0.0, 0.13, 2.0, 3.5, 50.0, 100.0]


@pytest.mark.parametrize("low", [0.3, -1.0, 0.0, -5e-324, 1.7e308])
def test_adjacent_floats_are_separated(low):
    high = np.nextafter(low, np.inf)
    (threshold,) = compute_cuts([high, low])
    assert low <= threshold < high


@pytest.mark.parametrize("categorical", [False, True])
def test_constant_feature_has_no_cuts(categorical):
    assert compute_cuts([2.0, 2.0, 2.0], categorical) == []


def test_quantile_bins_have_equal_counts():
    values = np.random.default_rng(0).lognormal(size=(1, 10 * (MAX_CUTS + 1)))
    binned = bin_features(values, np.array([False]))
    assert np.bincount(binned.codes[0]).tolist() == [10] * (MAX_CUTS + 1)


def test_point_mass_is_cut_on_both_sides():
    cuts = compute_cuts(np.r_[np.arange(1000.0), np.full(1000, 400.0)])
    assert {399.5, 400.5} <= set(cuts)


def test_left_mask_matches_comparison_of_raw_values():
    rng = np.random.default_rng(0)
    features = np.array([rng.normal(size=900), 3 * rng.integers(300, size=900)])
    binned = bin_features(features, np.array([False, True]))
    for feature, compare in enumerate([np.less_equal, np.equal]):
        assert len(binned.cuts[feature]) >= MAX_CUTS
        for cut, threshold in enumerate(binned.cuts[feature]):
            expected = compare(features[feature], threshold)
            assert np.array_equal(binned.get_left_mask(feature, cut), expected)


def test_missing_values_raise_data_error():
    with pytest.raises(DataError, match="missing or infinite"):
        compute_cuts([1.0, np.nan])

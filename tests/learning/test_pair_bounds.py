"""The bounds on pairs of cuts, against enumeration and the unscreened search."""

import numpy as np
import pytest

from confsens.learning import cut_search
from confsens.learning.cut_search import (
    POSITION_COUNT,
    bin_features,
    bound_child_values,
)
from confsens.learning.tree import fit_tree


@pytest.mark.parametrize("action_count", [2, 3])
def test_bounds_exceed_enumerated_values_by_at_most_one_cell(action_count):
    rng = np.random.default_rng(0)
    positions = rng.integers(POSITION_COUNT, size=(2, 600))
    gains = rng.normal(size=(action_count, 600))
    gains = (gains - gains[0]) / np.ptp(gains, axis=0).sum()
    bounds = bound_child_values(positions, gains)
    is_left = positions[:, None] <= np.arange(POSITION_COUNT)[:, None]
    for root, child, side in np.ndindex(2, 2, 2):
        child_gains = gains[:, None] * (is_left[root] != side)
        left = child_gains @ is_left[child].T
        right = child_gains.sum(axis=2, keepdims=True) - left
        expected = (left.max(axis=0) + right.max(axis=0)).max(axis=1)
        cells = positions[root] // 17 * 16 + positions[child] // 17
        largest_cell = np.bincount(cells, np.ptp(gains, axis=0)).max()
        excess = bounds[root, child, side] - expected
        assert 0 < excess.min() < excess.max() < largest_cell + 1e-4


@pytest.mark.parametrize("case", ["noise", "ties", "disallowed"])
def test_screened_search_equals_full_search(monkeypatch, case):
    rng = np.random.default_rng(1)
    features = np.vstack([rng.integers(3, size=400), rng.integers(110, size=(6, 400))])
    scores, allowed = rng.normal(size=(3, 400)), None
    if case == "ties":
        features[6], scores = features[2], np.sign(scores)
        scores[1] += (features[2] > 50) * (features[3] > 50)
    if case == "disallowed":
        allowed = features[1:4] > 10
    binned = bin_features(features, np.arange(7) == 0)
    masks = [np.arange(400) % 2 == 0, None]

    def fit_trees():
        return [fit_tree(binned, scores, 2, 20, mask, allowed) for mask in masks]

    search_pair, pairs = cut_search._search_pair, []

    def record_pair(node, pair, child_values):
        pairs.append(pair)
        search_pair(node, pair, child_values)

    monkeypatch.setattr(cut_search, "_search_pair", record_pair)
    screened, screened_count = fit_trees(), len(pairs)
    monkeypatch.setattr(cut_search, "_MAX_SCREENED_ROWS", 0)
    assert screened == fit_trees()
    assert case == "disallowed" or screened_count < len(pairs) - screened_count

"""Search for the best action and the best cut at a node shared by several trees."""

from collections.abc import Iterable
from itertools import combinations_with_replacement, pairwise

import numpy as np

from confsens.arrays import FloatArray
from confsens.learning.histograms import (
    Node,
    iterate_interval_values,
    iterate_leaf_values,
)
from confsens.learning.pair_bounds import (
    POSITION_COUNT,
    bound_child_values,
    get_positions,
)

NO_ACTION = -1

# Two values are tied if they differ by less than this fraction of the gain range.
TIE_TOLERANCE = 1e-12
# Penalty per leaf, in units of TIE_TOLERANCE, so that ties go to the smaller tree.
LEAF_PENALTY = 4
# Outside these limits, bounding a pair of features saves too little of its search.
_MIN_SCREENED_BINS = 96
_MIN_SCREENED_FEATURES = 6
_MAX_SCREENED_ACTIONS = 5
_MAX_SCREENED_ROWS = 30_000


def find_best_actions(node: Node) -> list[int]:
    """Return each tree's best allowed action at `node`, or `NO_ACTION` if none."""
    totals = _compute_action_totals(node)
    return [
        _find_first_maximum(total, gain_range)
        if np.isfinite(total).any()
        else NO_ACTION
        for total, gain_range in zip(totals, node.gain_ranges, strict=True)
    ]


def find_best_cuts(node: Node, look_ahead: bool) -> list[tuple[int, int] | None]:
    """Return each tree's best (feature, cut), or None if no cut increases the gain.

    With `look_ahead`, each cut is evaluated with the best further cut of each child.
    """
    features = node.binned.splittable_features
    if not features:
        return [None] * len(node.gain_ranges)
    leaf_penalty = LEAF_PENALTY * TIE_TOLERANCE * node.gain_ranges[:, None, None]
    # Per feature, shape (trees, 2, bins): the best value of each child of each cut.
    child_values = {
        f: np.array(list(iterate_leaf_values(node, (f,)))) for f in features
    }
    # The last bin sends every row left, so it holds the value of the unsplit node.
    unsplit_value = child_values[features[0]][:, 0, -1:] + leaf_penalty[:, 0]
    if look_ahead:
        screened = _list_screened_features(node)
        for pair in combinations_with_replacement(features, 2):
            if not set(pair).issubset(screened):
                _search_pair(node, pair, child_values)
        for tree in range(len(node.gain_ranges) if screened else 0):
            own = slice(tree, tree + 1)
            own_values = {f: values[own] for f, values in child_values.items()}
            _search_screened_pairs(node.select_trees(own), screened, own_values)
    values = np.hstack(
        [unsplit_value, *(child_values[f][:, :, :-1].sum(axis=1) for f in features)]
    )
    candidates: list[tuple[int, int] | None] = [None]
    candidates += [
        (f, cut) for f in features for cut in range(len(node.binned.cuts[f]))
    ]
    return [
        candidates[_find_first_maximum(value, gain_range)]
        for value, gain_range in zip(values, node.gain_ranges, strict=True)
    ]


def _search_pair(
    node: Node, pair: tuple[int, int], child_values: dict[int, FloatArray]
) -> None:
    """Update `child_values` with the cuts by one feature and then by the other."""
    penalties = LEAF_PENALTY * TIE_TOLERANCE * node.gain_ranges
    if pair[0] == pair[1] and not node.binned.is_categorical[pair[0]]:
        intervals = iterate_interval_values(node, pair[0])
        for (left, right, middle), (best_left, best_right), penalty in zip(
            intervals, child_values[pair[0]], penalties, strict=True
        ):
            _update_best_values(best_left, left[:, None] + middle, 0, penalty)
            _update_best_values(best_right, middle + right, 1, penalty)
        return
    for tree, leaves in enumerate(iterate_leaf_values(node, pair)):
        left_left, left_right, right_left, right_right = leaves
        penalty = penalties[tree]
        first_left, first_right = child_values[pair[0]][tree]
        second_left, second_right = child_values[pair[1]][tree]
        _update_best_values(first_left, left_left + left_right, 1, penalty)
        _update_best_values(first_right, right_left + right_right, 1, penalty)
        _update_best_values(second_left, left_left + right_left, 0, penalty)
        _update_best_values(second_right, left_right + right_right, 0, penalty)


def _list_screened_features(node: Node) -> list[int]:
    """Return the features whose pairs cost much less to bound than to search."""
    binned, action_count = node.binned, len(node.gains) + 1
    features = [
        f
        for f in binned.splittable_features
        if _MIN_SCREENED_BINS <= binned.count_bins(f) <= POSITION_COUNT
        and not binned.is_categorical[f]
    ]
    is_worthwhile = (
        len(features) >= _MIN_SCREENED_FEATURES
        and 1 < action_count <= _MAX_SCREENED_ACTIONS
        and binned.codes.shape[1] <= _MAX_SCREENED_ROWS
    )
    return features if is_worthwhile else []


def _search_screened_pairs(
    node: Node, features: list[int], child_values: dict[int, FloatArray]
) -> None:
    """Search pairs of `features`, best bound first, until no bound reaches the optimum.

    `node` has one tree. The bounds ignore the leaf size and the disallowed actions.
    """
    counts, gain_range = (
        list(map(node.binned.count_bins, features)),
        node.gain_ranges[0],
    )
    is_training = node.training_folds[0].repeat(np.diff(node.fold_starts)) > 0
    codes = node.binned.codes[features].compress(is_training, axis=1)
    gains = np.pad(node.gains.compress(is_training, axis=1), ((1, 0), (0, 0)))
    positions = np.array(list(map(get_positions, codes, counts, strict=True)))
    bounds = bound_child_values(positions, gains / gain_range)
    # By root: the best bound of the unsearched pairs, and the exact values so far.
    pending, exact = np.full((2, len(features), 2, POSITION_COUNT), -np.inf)
    cut_positions = [get_positions(np.arange(count - 1), count) for count in counts]
    changed: Iterable[int] = range(len(features))
    best = (
        max(x[0, :, :-1].sum(axis=0).max() for x in child_values.values()) / gain_range
    )
    while True:
        for root in changed:
            values = child_values[features[root]][0, :, :-1]
            exact[root][:, cut_positions[root]] = values / gain_range
            # A child that is too small for a leaf cannot be cut either.
            pending[root] = np.where(
                exact[root] > -np.inf, bounds[root].max(axis=0), -np.inf
            )
        best = max(best, exact.sum(axis=1).max())
        is_open = pending > exact
        totals = np.maximum(pending, exact).sum(axis=1)
        totals[~is_open.any(axis=1)] = -np.inf
        root, position = divmod(int(totals.argmax()), POSITION_COUNT)
        if totals[root, position] == -np.inf or totals[root, position] < best:
            return
        side = int(is_open[root, :, position].argmax())
        child = int(bounds[root, :, side, position].argmax())
        first, second = changed = sorted((root, child))
        _search_pair(node, (features[first], features[second]), child_values)
        bounds[root, child] = bounds[child, root] = -np.inf


def _update_best_values(
    best: FloatArray, split_values: FloatArray, axis: int, penalty: FloatArray
) -> None:
    """Update `best` in place with the maximum of `split_values` along `axis`."""
    np.maximum(best, split_values.max(axis=axis) - penalty.item(), out=best)


def _find_first_maximum(values: FloatArray, gain_range: float) -> int:
    best = values.max()
    # NO_ACTION penalties can be so large that rounding error exceeds TIE_TOLERANCE.
    tolerance = max(TIE_TOLERANCE * gain_range, 4 * np.finfo(float).eps * abs(best))
    return int(np.argmax(values >= best - tolerance))


def _compute_action_totals(node: Node) -> FloatArray:
    """Return each action's total gain, shape (trees, K); -inf if it is disallowed."""
    fold_sums = [node.gains[:, a:b].sum(axis=1) for a, b in pairwise(node.fold_starts)]
    totals = np.zeros((len(node.gain_ranges), len(node.gains) + 1))
    totals[:, 1:] = node.training_folds @ np.array(fold_sums)
    if node.disallowed is not None:
        totals[:, node.disallowed.any(axis=1)] = -np.inf
    return totals

"""The search for the best action and the best cuts at a node that several trees share.

Gains are summed into one histogram per fold and per feature or pair of features. The
cumulative sums of a histogram give the totals of all leaves. Among many numeric
features, `bound_child_values` rules out most pairs before their histograms are built.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import combinations, combinations_with_replacement, pairwise, zip_longest
from math import prod
from typing import Self

import numpy as np

from confsens.arrays import BoolArray, FloatArray, IntArray, make_chunks
from confsens.learning.bins import BinnedFeatures

NO_ACTION = -1

# Two values are tied if they differ by less than this fraction of the gain range.
_TIE_TOLERANCE = 1e-12
# This fraction is subtracted for each leaf, so that ties go to the smaller tree.
_LEAF_PENALTY = 4 * _TIE_TOLERANCE
# Outside these limits, bounding a pair of features saves too little of its search.
_MIN_SCREENED_BINS = 96
_MIN_SCREENED_FEATURES = 6
_MAX_SCREENED_ACTIONS = 5
_MAX_SCREENED_ROWS = 30_000
# The bounds place each feature's bins on this grid of positions.
_BLOCKS = 16
_BLOCK_WIDTH = 17
POSITION_COUNT = _BLOCKS * _BLOCK_WIDTH
# So many pairs' histograms fit the CPU cache.
_PAIRS_PER_BATCH = 32
# Exceeds the rounding error of float32 sums, relative to the total absolute gain.
_ROUNDING_MARGIN = 2e-5
_NO_FEATURES = BinnedFeatures(np.empty((0, 0), np.uint8), (), np.empty(0, bool))


@dataclass(frozen=True, eq=False)
class Node:
    """The rows at a node, sorted by fold, and the trees that share the node.

    Attributes
    ----------
    binned : BinnedFeatures
    gains : (K - 1, n) array
        Scores relative to action 0, which therefore needs no histogram.
    disallowed : (K, n) array or None
        True where an action is not allowed; None if all actions are allowed.
    fold_starts : (folds + 1,) array
        The offset of each fold's first row, followed by n.
    training_folds : (trees, folds) array
        1 if the tree is trained on the fold, else 0.
    gain_ranges : (trees,) array
        An upper bound on the difference in total gain between any two rules.
    min_leaf_size : (trees,) array
    """

    binned: BinnedFeatures
    gains: FloatArray
    disallowed: BoolArray | None
    fold_starts: IntArray
    training_folds: FloatArray
    gain_ranges: FloatArray
    min_leaf_size: IntArray

    @classmethod
    def build_root(
        cls,
        binned: BinnedFeatures,
        advantages: FloatArray,
        fold_ids: IntArray,
        training_folds: FloatArray,
        allowed: BoolArray | None,
        min_leaf_size: IntArray,
    ) -> Self:
        # Folds that train the same trees need only one histogram.
        training_folds, merged = np.unique(training_folds, axis=1, return_inverse=True)
        fold_ids, n_folds = merged[fold_ids], training_folds.shape[1]
        # With rows sorted by fold, only one histogram at a time has to be in cache.
        order = np.argsort(fold_ids.astype(np.min_scalar_type(n_folds)), kind="stable")
        gain_ranges = training_folds @ np.bincount(
            fold_ids, advantages.max(axis=0), n_folds
        )
        return cls(
            binned=binned.take_rows(order),
            gains=(advantages[1:] - advantages[0]).take(order, axis=1),
            disallowed=_take_disallowed(None if allowed is None else ~allowed, order),
            fold_starts=np.searchsorted(fold_ids[order], np.arange(n_folds + 1)),
            training_folds=training_folds,
            gain_ranges=np.where(gain_ranges > 0, gain_ranges, 1.0),
            min_leaf_size=min_leaf_size,
        )

    def build_child(self, row_mask: BoolArray, trees: list[int], depth: int) -> Self:
        """Return the child on `row_mask` for `trees`, with `depth` levels remaining."""
        rows = np.flatnonzero(row_mask)
        binned = self.binned.take_rows(rows) if depth > 0 else _NO_FEATURES
        return replace(
            self,
            # Smaller histograms only save time in the search over feature pairs.
            binned=binned.drop_empty_bins() if depth > 1 else binned,
            gains=self.gains.take(rows, axis=1),
            disallowed=_take_disallowed(self.disallowed, rows),
            fold_starts=np.searchsorted(rows, self.fold_starts),
        ).select_trees(trees)

    def select_trees(self, trees: list[int] | slice) -> Self:
        return replace(
            self,
            training_folds=self.training_folds[trees],
            gain_ranges=self.gain_ranges[trees],
            min_leaf_size=self.min_leaf_size[trees],
        )


def _take_disallowed(disallowed: BoolArray | None, rows: IntArray) -> BoolArray | None:
    subset = None if disallowed is None else disallowed.take(rows, axis=1)
    return subset if subset is not None and subset.any() else None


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
    leaf_penalty = _LEAF_PENALTY * node.gain_ranges[:, None, None]
    # Per feature, shape (trees, 2, bins): the best value of each child of each cut.
    child_values = {
        f: np.array(list(_iterate_leaf_values(node, (f,)))) for f in features
    }
    # The last bin sends every row left, so it holds the value of the unsplit node.
    unsplit_value = child_values[features[0]][:, 0, -1:] + leaf_penalty[:, 0]
    if look_ahead:
        screened = _list_screened_features(node)
        for pair in combinations_with_replacement(features, 2):
            if not set(pair).issubset(screened):
                _search_pair(node, pair, child_values)
        for tree in range(len(node.gain_ranges) if screened else 0):
            trees = slice(tree, tree + 1)
            tree_values = {f: values[trees] for f, values in child_values.items()}
            _search_screened_pairs(node.select_trees(trees), screened, tree_values)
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
    penalties = _LEAF_PENALTY * node.gain_ranges
    if pair[0] == pair[1] and not node.binned.is_categorical[pair[0]]:
        intervals = _iterate_interval_values(node, pair[0])
        for (left, right, middle), (best_left, best_right), penalty in zip(
            intervals, child_values[pair[0]], penalties, strict=True
        ):
            _update_best_values(best_left, left[:, None] + middle, 0, penalty)
            _update_best_values(best_right, middle + right, 1, penalty)
        return
    for tree, leaves in enumerate(_iterate_leaf_values(node, pair)):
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
    counts = [node.binned.count_bins(feature) for feature in features]
    gain_range = node.gain_ranges[0]
    is_training = node.training_folds[0].repeat(np.diff(node.fold_starts)) > 0
    codes = node.binned.codes[features].compress(is_training, axis=1)
    gains = np.pad(node.gains.compress(is_training, axis=1), ((1, 0), (0, 0)))
    positions = np.array(list(map(_compute_positions, codes, counts, strict=True)))
    bounds = bound_child_values(positions, gains / gain_range)
    # By root: the best bound of the unsearched pairs, and the exact values so far.
    pending, exact = np.full((2, len(features), 2, POSITION_COUNT), -np.inf)
    cut_positions = [
        _compute_positions(np.arange(count - 1), count) for count in counts
    ]
    changed: Iterable[int] = range(len(features))
    best = max(x[0, :, :-1].sum(axis=0).max() for x in child_values.values())
    best /= gain_range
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
    # NO_ACTION penalties can be so large that rounding error exceeds _TIE_TOLERANCE.
    tolerance = max(_TIE_TOLERANCE * gain_range, 4 * np.finfo(float).eps * abs(best))
    return int(np.argmax(values >= best - tolerance))


def _compute_action_totals(node: Node) -> FloatArray:
    """Return each action's total gain, shape (trees, K); -inf if it is disallowed."""
    fold_sums = [node.gains[:, a:b].sum(axis=1) for a, b in pairwise(node.fold_starts)]
    totals = np.zeros((len(node.gain_ranges), len(node.gains) + 1))
    totals[:, 1:] = node.training_folds @ np.array(fold_sums)
    if node.disallowed is not None:
        totals[:, node.disallowed.any(axis=1)] = -np.inf
    return totals


def _iterate_leaf_values(
    node: Node, features: tuple[int, ...]
) -> Iterator[list[FloatArray]]:
    """Yield each tree's leaf values for every combination of cuts of `features`.

    Leaves are ordered as in `_compute_leaf_sums`. A leaf that is smaller than
    `min_leaf_size` has the value -inf.
    """
    return _iterate_values(node, features, _compute_leaf_sums)


def _iterate_interval_values(node: Node, feature: int) -> Iterator[list[FloatArray]]:
    """Yield the same for the left, right and middle leaves of two numeric cuts."""

    def compute_sums(left: FloatArray) -> list[FloatArray]:
        return [*_compute_leaf_sums(left), left[:, None, :] - left[:, :, None]]

    return _iterate_values(node, (feature,), compute_sums)


def _iterate_values(
    node: Node,
    features: tuple[int, ...],
    compute_sums: Callable[[FloatArray], list[FloatArray]],
) -> Iterator[list[FloatArray]]:
    shape = tuple(node.binned.count_bins(feature) for feature in features)
    is_categorical = node.binned.is_categorical[list(features)]
    cell_index = node.binned.codes[features[0]].astype(np.intp)
    for feature, n_bins in zip(features[1:], shape[1:], strict=True):
        cell_index *= n_bins
        cell_index += node.binned.codes[feature]

    used_folds = np.flatnonzero(node.training_folds.any(axis=0))
    fold_sums = np.empty((len(used_folds), len(node.gains) + 1, prod(shape)))
    for histogram, fold in zip(fold_sums, used_folds, strict=True):
        start, stop = node.fold_starts[fold : fold + 2]
        _fill_histogram(histogram, cell_index[start:stop], node.gains[:, start:stop])
    _accumulate_bins(fold_sums.reshape(-1, *shape), is_categorical)

    disallowed_counts: list[FloatArray] = []
    if node.disallowed is not None:
        histogram = np.empty((len(node.disallowed) + 1, prod(shape)))
        _fill_histogram(histogram, cell_index, node.disallowed)
        disallowed_counts = compute_sums(
            _accumulate_bins(histogram.reshape(-1, *shape), is_categorical)
        )

    for training_folds, gain_range, min_leaf_size in zip(
        node.training_folds, node.gain_ranges, node.min_leaf_size, strict=True
    ):
        histogram = fold_sums[0]
        if len(fold_sums) > 1:
            histogram = np.tensordot(training_folds[used_folds], fold_sums, 1)
        histogram = histogram.reshape(-1, *shape)
        yield [
            _compute_leaf_value(sums, counts, min_leaf_size, gain_range)
            for sums, counts in zip_longest(compute_sums(histogram), disallowed_counts)
        ]


def _fill_histogram(
    histogram: FloatArray, cell_index: IntArray, columns: FloatArray | BoolArray
) -> None:
    """Fill `histogram` with each cell's row count, then its sum of each column."""
    for sums, column in zip(histogram, [None, *columns], strict=True):
        sums[:] = np.bincount(cell_index, column, minlength=len(sums))


def _accumulate_bins(histogram: FloatArray, is_categorical: BoolArray) -> FloatArray:
    """Convert per-bin sums in place to left-child sums; the last bin gets the total."""
    for axis, has_levels in enumerate(is_categorical.tolist(), start=1):
        by_bin = np.moveaxis(histogram, axis, 0)
        if has_levels:
            by_bin[-1] = by_bin.sum(axis=0)
        elif axis < histogram.ndim - 1 and by_bin[0].size > 400:
            _accumulate_axis(histogram, axis)
        else:
            np.cumsum(by_bin, axis=0, out=by_bin)
    return histogram


def _accumulate_axis(values: FloatArray, axis: int) -> FloatArray:
    """Take cumulative sums in place. Adding slices is faster than `np.cumsum`."""
    for previous, current in pairwise(np.moveaxis(values, axis, 0)):
        current += previous
    return values


def _compute_leaf_sums(histogram: FloatArray) -> list[FloatArray]:
    """Return the sums of the 2 leaves of one cut, or the 4 of two, left to right."""
    leaves = [histogram]
    for axis in range(1, histogram.ndim):
        leaves = [
            child
            for left in leaves
            for child in (left, left.take([-1], axis=axis) - left)
        ]
    return leaves


def _compute_leaf_value(
    sums: FloatArray,
    disallowed_counts: FloatArray | None,
    min_leaf_size: int,
    gain_range: float,
) -> FloatArray:
    """Return the total gain of the best allowed action in each leaf."""
    leaf_size, gains = sums[0], sums[1:]
    if disallowed_counts is None:
        value = gains.max(axis=0, initial=0.0)
    else:
        n_rows, is_allowed = disallowed_counts[0], disallowed_counts[1:] == 0
        # The penalty for one row with NO_ACTION exceeds any difference in gain, so this
        # value is the maximum only if every action is disallowed.
        value = gains.sum(axis=0) / len(is_allowed) - 2 * gain_range * n_rows
        for gain, allowed_mask in zip([0.0, *gains], is_allowed, strict=True):
            np.maximum(value, gain, out=value, where=allowed_mask)
    np.copyto(value, -np.inf, where=leaf_size < min_leaf_size)
    return value


def _compute_positions(bins: IntArray, bin_count: int) -> IntArray:
    """Spread `bin_count` bins evenly over the `POSITION_COUNT` positions."""
    return bins.astype(np.intp) * POSITION_COUNT // bin_count


def bound_child_values(positions: IntArray, gains: FloatArray) -> FloatArray:
    """Bound the total gain of each child of each cut, after its best further cut.

    Each feature's positions are grouped into blocks. The gain of a quadrant is then a
    sum over whole blocks of one feature or the other, which small histograms give
    exactly, plus part of the one cell in which both cuts lie. Only that part is
    bounded, by the cell's positive or negative gains, so the bounds are tight even if
    the gains are pure noise.

    `positions` is (features, rows). `gains` is (actions, rows); its first row is 0, and
    its columns' ranges sum to at most 1. The result's axes are the root's feature, the
    child's feature, the side, and the position of the root's cut.
    """
    count = len(positions)
    left_totals = np.array(
        [[np.bincount(x, g, POSITION_COUNT) for x in positions] for g in gains]
    ).cumsum(axis=-1)
    totals = np.stack([left_totals, left_totals[..., -1:] - left_totals], axis=2)
    bounds = np.full((count, count, 2, POSITION_COUNT), -np.inf, dtype=np.float32)
    for pairs, indices in _iterate_batches(positions):
        roots, children = pairs.ravel(), pairs[::-1].ravel()
        best = bounds[roots, children]
        for a, b in combinations(range(len(gains)), 2):
            highest, lowest = _bound_quadrant_sums(*indices, gains[a] - gains[b])
            # One leaf takes action a, and the other takes b.
            np.maximum(best, totals[b, roots] + highest, out=best)
            np.maximum(best, totals[a, roots] - lowest, out=best)
        bounds[roots, children] = best + _ROUNDING_MARGIN
    return bounds


def _iterate_batches(
    positions: IntArray,
) -> Iterator[tuple[IntArray, tuple[IntArray, IntArray]]]:
    """Yield (2, pairs) features, and the rows' indices in both kinds of histogram."""
    all_pairs = np.array(np.triu_indices(len(positions)))
    blocks = positions // _BLOCK_WIDTH
    for batch in make_chunks(all_pairs.shape[1], _PAIRS_PER_BATCH):
        pairs = all_pairs[:, batch]
        pair_blocks, offsets = blocks[pairs], np.arange(pairs.size).reshape(2, -1, 1)
        strips = positions[pairs] * _BLOCKS
        strips += pair_blocks[::-1]
        strips *= pairs.size
        strips += offsets
        cells = pair_blocks[0] * _BLOCKS
        cells += pair_blocks[1]
        cells += offsets[0] * _BLOCKS**2
        yield pairs, (strips, cells)


def _bound_quadrant_sums(
    strips: IntArray, cells: IntArray, gains: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Bound the sum of `gains` left of any further cut, from above and from below.

    Each result has shape (ordered pairs, sides, positions).
    """
    pair_count = 2 * len(cells)
    shape = (_BLOCKS, _BLOCK_WIDTH, _BLOCKS, pair_count)
    weights = np.tile(gains, pair_count)
    # Axes: the root's block, its position in the block, the child's block, the pair.
    sums = np.bincount(strips.ravel(), weights, np.prod(shape)).reshape(shape)
    sums = _accumulate_axis(sums.astype(np.float32), 1)
    net = sums[:, -1].copy()
    absolute = np.bincount(
        cells.ravel(), np.abs(weights[: cells.size]), len(cells) * _BLOCKS**2
    ).reshape(-1, _BLOCKS, _BLOCKS)
    absolute = np.dstack([absolute.transpose(1, 2, 0), absolute.T]).astype(np.float32)
    # `within` covers the root's block up to its cut, and the child's earlier blocks.
    through = _accumulate_axis(sums.copy(), 2)
    within, after = through - sums, through[:, :, -1:] - through
    cumulative = within[:, -1].cumsum(axis=0)
    earlier_blocks, block_totals = cumulative - within[:, -1], cumulative[-1]

    def swap_features(values: FloatArray) -> FloatArray:
        return np.roll(values.swapaxes(0, 1), len(cells), axis=-1)

    def compute_bound(sign: int, extremum: np.ufunc) -> FloatArray:
        cell = (net + sign * absolute) / 2
        # The reversed pair has the child's own block, outside the root's block.
        left = swap_features(extremum.reduce(within, axis=1)) + cell + earlier_blocks
        right = swap_features(extremum.reduce(after, axis=1)) + cell - earlier_blocks
        sides = [
            extremum.reduce(left[:, None] + within, axis=2),
            extremum.reduce((right + block_totals)[:, None] - within, axis=2),
        ]
        return np.reshape(sides, (2, POSITION_COUNT, -1)).transpose(2, 0, 1)

    return compute_bound(1, np.maximum), compute_bound(-1, np.minimum)

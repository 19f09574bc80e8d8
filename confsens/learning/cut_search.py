"""Binned features, and the search for a node's best action and cuts.

Gains are summed into a histogram for each feature or pair of features, whose cumulative
sums give the totals of all leaves. Among many numeric features, `bound_child_values`
rules out most pairs before their histograms are built.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import combinations, combinations_with_replacement, pairwise, zip_longest
from math import prod
from typing import Self

import numpy as np

from confsens.arrays import BoolArray, FloatArray, IntArray, make_chunks
from confsens.errors import DataError

MAX_CUTS = 256  # a depth-2 search takes time in proportion to its square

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


@dataclass(frozen=True, eq=False)
class BinnedFeatures:
    """Features encoded as bin indices.

    Attributes
    ----------
    codes : (d, n) array
        The bin index of each row. A feature with m cuts has m + 1 bins.
    cuts : tuple of d arrays
        For a numeric feature, increasing thresholds: cut ``c`` sends bins ``<= c`` to
        the left child. For a categorical feature, its levels: cut ``c`` sends only bin
        ``c`` to the left child.
    is_categorical : (d,) array
    """

    codes: IntArray
    cuts: tuple[FloatArray, ...]
    is_categorical: BoolArray

    @property
    def splittable_features(self) -> list[int]:
        """Indices of the features with at least one cut."""
        return [feature for feature, cuts in enumerate(self.cuts) if len(cuts)]

    def count_bins(self, feature: int) -> int:
        return len(self.cuts[feature]) + 1

    def get_left_mask(self, feature: int, cut: int) -> BoolArray:
        codes = self.codes[feature]
        return codes == cut if self.is_categorical[feature] else codes <= cut

    def take_rows(self, rows: IntArray) -> Self:
        """Return the subset `rows`, with the cuts unchanged."""
        return type(self)(self.codes.take(rows, axis=1), self.cuts, self.is_categorical)

    def drop_empty_bins(self) -> Self:
        """Return a copy that keeps the first of any cuts that induce one partition."""
        codes = np.empty_like(self.codes)
        cuts = []
        for feature, old_codes in enumerate(self.codes):
            is_occupied = np.bincount(old_codes) > 0
            new_codes = (is_occupied.cumsum() - 1).astype(codes.dtype)
            codes[feature] = new_codes.take(old_codes)
            bins = np.flatnonzero(is_occupied)
            keep_last = self.is_categorical[feature] and len(bins) > 1
            cuts.append(self.cuts[feature][bins if keep_last else bins[:-1]])
        return type(self)(codes, tuple(cuts), self.is_categorical)


def bin_features(
    features: FloatArray, is_categorical: BoolArray, max_cuts: int = MAX_CUTS
) -> BinnedFeatures:
    """Return the candidate cuts and bin indices of `features`, shape (d, n).

    A numeric feature is cut between consecutive distinct values, or at `max_cuts`
    quantiles if that gives too many cuts. A categorical feature holds integer codes and
    has one-versus-rest cuts. A constant feature has no cuts.
    """
    features = np.asarray(features, dtype=np.float64)
    is_categorical = np.asarray(is_categorical, dtype=bool)
    if not np.isfinite(features).all():
        raise DataError(
            "features contains missing or infinite values, which a tree cannot "
            "split on. Impute them or drop those rows."
        )
    cuts = tuple(
        _find_levels(features[index])
        if has_levels
        else _find_thresholds(features[index], max_cuts)
        for index, has_levels in enumerate(is_categorical)
    )
    code_dtype = np.min_scalar_type(max(map(len, cuts), default=0))
    codes = np.empty(features.shape, dtype=code_dtype)
    for feature, values in enumerate(features):
        codes[feature] = np.searchsorted(cuts[feature], values)
    return BinnedFeatures(codes, cuts, is_categorical)


def _find_levels(values: FloatArray) -> FloatArray:
    levels = np.unique(values)
    return levels if len(levels) > 1 else levels[:0]


def _find_thresholds(values: FloatArray, max_cuts: int) -> FloatArray:
    sorted_values = np.sort(values)
    boundaries = np.flatnonzero(sorted_values[1:] > sorted_values[:-1]) + 1
    if len(boundaries) > max_cuts:
        # Use the nearest boundary, not the next one, so that a point mass (zero doses,
        # a capped score) is cut on both sides.
        ranks = np.linspace(0, len(values), max_cuts + 2)[1:-1]
        nearest = np.searchsorted(
            boundaries[1:] + boundaries[:-1], (2 * ranks).astype(np.intp)
        )
        boundaries = boundaries[np.unique(nearest)]
    gaps = zip(
        sorted_values[boundaries - 1].tolist(),
        sorted_values[boundaries].tolist(),
        strict=True,
    )
    return np.array([find_shortest_decimal(low, high) for low, high in gaps])


def find_shortest_decimal(low: float, high: float) -> float:
    """Return a threshold with few digits that separates `low` from `high`."""
    if low < 0 < high:
        return 0.0
    midpoint = low / 2 + high / 2
    for decimals in range(17):
        rounded = float(f"{midpoint:.{decimals}e}")
        if low < rounded < high:
            return rounded
    # `low` and `high` are adjacent floats; `x <= low` still separates them.
    return low


@dataclass(frozen=True, eq=False)
class Node:
    """The rows at a node. The training rows come first, and only they have gains.

    Attributes
    ----------
    binned : BinnedFeatures
    gains : (K - 1, training rows) array
        Scores relative to action 0, which therefore needs no histogram.
    disallowed : (K, rows) array or None
        True where an action is not allowed; None if all actions are allowed.
    gain_range : float
        An upper bound on the difference in total gain between any two trees.
    min_leaf_size : int
    """

    binned: BinnedFeatures
    gains: FloatArray
    disallowed: BoolArray | None
    gain_range: float
    min_leaf_size: int

    @property
    def training_count(self) -> int:
        return self.gains.shape[1]

    def build_child(self, row_mask: BoolArray, depth: int) -> Self:
        """Return the child on `row_mask`, with `depth` levels remaining."""
        rows, disallowed = np.flatnonzero(row_mask), None
        binned = self.binned.take_rows(rows)
        if self.disallowed is not None and self.disallowed[:, rows].any():
            disallowed = self.disallowed.take(rows, axis=1)
        return replace(
            self,
            # Smaller histograms only save time in the search over feature pairs.
            binned=binned.drop_empty_bins() if depth > 1 else binned,
            gains=self.gains.compress(row_mask[: self.training_count], axis=1),
            disallowed=disallowed,
        )


def find_best_action(node: Node) -> int:
    """Return the best allowed action at `node`, or `NO_ACTION` if there is none."""
    totals = np.append(0.0, node.gains.sum(axis=1))
    if node.disallowed is not None:
        totals[node.disallowed.any(axis=1)] = -np.inf
    if not np.isfinite(totals).any():
        return NO_ACTION
    return _find_first_maximum(totals, node.gain_range)


def find_best_cut(node: Node, look_ahead: bool) -> tuple[int, int] | None:
    """Return the best (feature, cut), or None if no cut increases the gain.

    With `look_ahead`, each cut is evaluated with the best further cut of each child.
    """
    features = node.binned.splittable_features
    if not features:
        return None
    # Per feature, shape (2, bins): the best value of each child of each cut.
    child_values = {
        f: np.array(_compute_leaf_values(node, (f,), _compute_leaf_sums))
        for f in features
    }
    # The last bin sends every row left, so it holds the value of the unsplit node.
    unsplit_value = child_values[features[0]][0, -1] + _LEAF_PENALTY * node.gain_range
    if look_ahead:
        screened = _list_screened_features(node)
        for pair in combinations_with_replacement(features, 2):
            if not set(pair).issubset(screened):
                _search_pair(node, pair, child_values)
        if screened:
            _search_screened_pairs(node, screened, child_values)
    values = np.hstack(
        [unsplit_value, *(child_values[f][:, :-1].sum(axis=0) for f in features)]
    )
    cuts = [(f, cut) for f in features for cut in range(len(node.binned.cuts[f]))]
    return [None, *cuts][_find_first_maximum(values, node.gain_range)]


def _search_pair(
    node: Node, pair: tuple[int, int], child_values: dict[int, FloatArray]
) -> None:
    """Update `child_values` with the cuts by one feature and then by the other."""
    first, second = pair
    # By root feature, the best total of the two leaves in each of its children.
    if first == second and not node.binned.is_categorical[first]:
        left, right, middle = _compute_leaf_values(
            node, (first,), _compute_interval_sums
        )
        best = [(first, [(left[:, None] + middle).max(0), (middle + right).max(1)])]
    else:
        leaves = _compute_leaf_values(node, pair, _compute_leaf_sums)
        left_left, left_right, right_left, right_right = leaves
        best = [
            (
                first,
                [(left_left + left_right).max(1), (right_left + right_right).max(1)],
            ),
            (
                second,
                [(left_left + right_left).max(0), (left_right + right_right).max(0)],
            ),
        ]
    for root, values in best:
        penalized = np.array(values) - _LEAF_PENALTY * node.gain_range
        child_values[root] = np.maximum(child_values[root], penalized)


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
        and node.training_count <= _MAX_SCREENED_ROWS
    )
    return features if is_worthwhile else []


def _search_screened_pairs(
    node: Node, features: list[int], child_values: dict[int, FloatArray]
) -> None:
    """Search pairs of `features`, best bound first, until no bound reaches the optimum.

    The bounds ignore the leaf size and the disallowed actions.
    """
    counts = [node.binned.count_bins(feature) for feature in features]
    codes, gain_range = (
        node.binned.codes[features, : node.training_count],
        node.gain_range,
    )
    gains = np.pad(node.gains, ((1, 0), (0, 0)))
    positions = np.array(list(map(_compute_positions, codes, counts, strict=True)))
    bounds = bound_child_values(positions, gains / gain_range)
    # By root: the best bound of the unsearched pairs, and the exact values so far.
    pending, exact = np.full((2, len(features), 2, POSITION_COUNT), -np.inf)
    cut_positions = [
        _compute_positions(np.arange(count - 1), count) for count in counts
    ]
    changed: Iterable[int] = range(len(features))
    best = max(x[:, :-1].sum(axis=0).max() for x in child_values.values())
    best /= gain_range
    while True:
        for root in changed:
            values = child_values[features[root]][:, :-1]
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


def _find_first_maximum(values: FloatArray, gain_range: float) -> int:
    best = values.max()
    # NO_ACTION penalties can be so large that rounding error exceeds _TIE_TOLERANCE.
    tolerance = max(_TIE_TOLERANCE * gain_range, 4 * np.finfo(float).eps * abs(best))
    return int(np.argmax(values >= best - tolerance))


def _compute_leaf_values(
    node: Node,
    features: tuple[int, ...],
    compute_sums: Callable[[FloatArray], list[FloatArray]],
) -> list[FloatArray]:
    """Return the values of the leaves of `compute_sums`, for all cuts of `features`.

    A leaf that is smaller than `min_leaf_size` has the value -inf.
    """
    sums = compute_sums(_build_histogram(node.binned, features, node.gains))
    disallowed_counts = []
    if node.disallowed is not None:
        histogram = _build_histogram(node.binned, features, node.disallowed)
        disallowed_counts = compute_sums(histogram)
    return [
        _compute_leaf_value(node, leaf_sums, counts)
        for leaf_sums, counts in zip_longest(sums, disallowed_counts)
    ]


def _build_histogram(
    binned: BinnedFeatures, features: tuple[int, ...], columns: FloatArray | BoolArray
) -> FloatArray:
    """Return the row count and the sums of `columns`, left of each cut of `features`.

    `columns` cover the first rows of `binned`. A feature's last bin has the total.
    """
    shape = [binned.count_bins(feature) for feature in features]
    cells = binned.codes[features[0], : columns.shape[1]].astype(np.intp)
    for feature in features[1:]:
        cells *= binned.count_bins(feature)
        cells += binned.codes[feature, : len(cells)]
    sums = [np.bincount(cells, column, prod(shape)) for column in [None, *columns]]
    histogram = np.array(sums, dtype=float).reshape(-1, *shape)
    for axis, feature in enumerate(features, start=1):
        by_bin = np.moveaxis(histogram, axis, 0)
        if binned.is_categorical[feature]:
            by_bin[-1] = by_bin.sum(axis=0)
        else:
            np.cumsum(by_bin, axis=0, out=by_bin)
    return histogram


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


def _compute_interval_sums(histogram: FloatArray) -> list[FloatArray]:
    """Return the sums of the left, right and middle leaves of a feature's two cuts."""
    middle = histogram[:, None, :] - histogram[:, :, None]
    return [*_compute_leaf_sums(histogram), middle]


def _compute_leaf_value(
    node: Node, sums: FloatArray, disallowed_counts: FloatArray | None
) -> FloatArray:
    """Return the total gain of the best allowed action in each leaf."""
    leaf_size, gains = sums[0], sums[1:]
    if disallowed_counts is None:
        value = gains.max(axis=0, initial=0.0)
    else:
        n_rows, is_allowed = disallowed_counts[0], disallowed_counts[1:] == 0
        # The penalty for one row with NO_ACTION exceeds any difference in gain, so this
        # value is the maximum only if every action is disallowed.
        value = gains.sum(axis=0) / len(is_allowed) - 2 * node.gain_range * n_rows
        for gain, allowed_mask in zip([0.0, *gains], is_allowed, strict=True):
            np.maximum(value, gain, out=value, where=allowed_mask)
    np.copyto(value, -np.inf, where=leaf_size < node.min_leaf_size)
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


def _accumulate_axis(values: FloatArray, axis: int) -> FloatArray:
    """Take cumulative sums in place. Adding slices is faster than `np.cumsum`."""
    for previous, current in pairwise(np.moveaxis(values, axis, 0)):
        current += previous
    return values

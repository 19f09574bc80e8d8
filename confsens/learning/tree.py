"""Policy trees: exact search up to depth 2, and two-level lookahead beyond it."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from confsens.arrays import BoolArray, FloatArray, IntArray
from confsens.errors import DataError, LimitError
from confsens.learning.cut_search import (
    BinnedFeatures,
    Node,
    bin_features,
    find_best_action,
    find_best_cut,
)

MAX_DEPTH = 10
MAX_HISTOGRAM_ENTRIES = 50_000_000  # 400 MB for the histograms of one pair of features
MAX_OPERATIONS = 50_000_000_000  # row and cell visits: five to ten minutes on one core
MAX_GUARD_DEPTH = 4
# A guard tree is deepened while it excludes allowed rows above this fraction of all
# rows.
_MAX_FALSE_EXCLUSION_RATE = 0.01
# A description of flagged rows takes a second level if that corrects this many errors
# per flagged row.
_MIN_ERROR_REDUCTION = 0.1


@dataclass(frozen=True)
class Leaf:
    """A terminal node. `action` indexes the scores, or is `NO_ACTION` (-1)."""

    action: int


@dataclass(frozen=True)
class Split:
    """An internal node that tests one feature.

    A row goes left if ``x <= threshold``, or if ``x == threshold`` when the feature is
    categorical.
    """

    feature: int
    threshold: float
    is_categorical: bool
    left: Tree
    right: Tree

    def get_left_mask(self, values: FloatArray) -> BoolArray:
        if self.is_categorical:
            return values == self.threshold
        return values <= self.threshold


type Tree = Leaf | Split
type Path = tuple[tuple[Split, bool], ...]


def predict_tree(tree: Tree, features: FloatArray) -> IntArray:
    """Return the action of `tree` for each row of `features`, shape (d, n)."""
    features = np.asarray(features, dtype=np.float64)
    actions = np.empty(features.shape[1], dtype=np.intp)
    # A recursive closure would keep `features` alive until the next cycle collection.
    pending = [(tree, np.arange(len(actions)))]
    while pending:
        subtree, rows = pending.pop()
        if isinstance(subtree, Leaf):
            actions[rows] = subtree.action
            continue
        left_mask = subtree.get_left_mask(features[subtree.feature].take(rows))
        pending.append((subtree.left, rows.compress(left_mask)))
        pending.append((subtree.right, rows.compress(~left_mask)))
    return actions


def list_nodes(tree: Tree, path: Path = ()) -> Iterator[tuple[Path, Tree]]:
    """Yield (path, node) in preorder; a path holds (split, is_left) pairs."""
    yield path, tree
    if isinstance(tree, Split):
        yield from list_nodes(tree.left, (*path, (tree, True)))
        yield from list_nodes(tree.right, (*path, (tree, False)))


def list_leaves(tree: Tree) -> list[tuple[Path, Leaf]]:
    """Return the (path, leaf) pairs from left to right."""
    return [(path, node) for path, node in list_nodes(tree) if isinstance(node, Leaf)]


def get_path_mask(path: Path, features: FloatArray) -> BoolArray:
    """Return the mask of the rows of `features` that follow `path`."""
    rows = np.ones(features.shape[1], dtype=bool)
    for split, is_left in path:
        rows &= split.get_left_mask(features[split.feature]) == is_left
    return rows


def fit_tree(
    binned: BinnedFeatures,
    scores: FloatArray,
    depth: int,
    min_leaf_size: int,
    training_mask: BoolArray | None = None,
    allowed: BoolArray | None = None,
) -> Tree:
    """Return the tree whose actions maximise the total score.

    Up to depth 2 the result is the exact optimum over the candidate cuts. In a deeper
    tree, each node uses the root cut of the best depth-2 tree at that node. Ties are
    broken by fewer leaves, then by lower feature, cut and action index.

    Parameters
    ----------
    binned : BinnedFeatures
    scores : (K, n) array
    depth : int
        Maximum depth of the tree.
    min_leaf_size : int
        Minimum number of training rows in each child of a split.
    training_mask : (n,) array, optional
        The rows included in the total score and in leaf sizes. Default: all rows.
    allowed : (K, n) array, optional
        A leaf can take an action only if it is allowed in all of the leaf's rows,
        including those outside `training_mask`. A leaf with no such action takes
        ``NO_ACTION``. The search first minimises the number of rows in these leaves,
        and scores each such row at its mean over the actions.

    Raises
    ------
    LimitError
        If ``MAX_DEPTH``, ``MAX_HISTOGRAM_ENTRIES`` or ``MAX_OPERATIONS`` is exceeded.
    """
    min_leaf_size = max(min_leaf_size, 1)
    check_search_size(binned, len(scores), depth, min_leaf_size)
    if training_mask is None:
        training_mask = np.ones(scores.shape[1], dtype=bool)
    rows, disallowed = np.flatnonzero(training_mask), None
    advantages = compute_advantages(scores.take(rows, axis=1))
    if allowed is not None and not allowed.all():
        rows = np.append(rows, np.flatnonzero(~training_mask))
        disallowed = ~allowed.take(rows, axis=1)
    gains = advantages[1:] - advantages[0]
    gain_range = float(advantages.max(axis=0).sum()) or 1.0
    root = Node(binned.take_rows(rows), gains, disallowed, gain_range, min_leaf_size)
    return _grow_subtree(root, depth)


def compute_advantages(scores: FloatArray) -> FloatArray:
    """Return `scores` minus each row's minimum.

    The shift is the same for every rule, so the maximiser is unchanged. It avoids loss
    of precision when the outcome's mean is large relative to the differences.
    """
    scores = np.ascontiguousarray(scores, dtype=np.float64)
    if not np.isfinite(scores).all():
        raise DataError(
            "scores contains missing or infinite values, so the policy objective is "
            "undefined. Check for infinite outcomes, weights or costs, and for "
            "propensities of 0."
        )
    return scores - scores.min(axis=0)


def _grow_subtree(node: Node, depth: int) -> Tree:
    best_cut = find_best_cut(node, look_ahead=depth > 1) if depth > 0 else None
    if best_cut is None:
        return Leaf(find_best_action(node))
    feature, cut = best_cut
    is_left = node.binned.get_left_mask(feature, cut)
    left, right = (
        _grow_subtree(node.build_child(row_mask, depth - 1), depth - 1)
        for row_mask in (is_left, ~is_left)
    )
    threshold = float(node.binned.cuts[feature][cut])
    is_categorical = bool(node.binned.is_categorical[feature])
    return (
        left
        if left == right
        else Split(feature, threshold, is_categorical, left, right)
    )


def check_search_size(
    binned: BinnedFeatures,
    n_actions: int,
    depth: int,
    min_leaf_size: int,
    n_trees: int = 1,
) -> None:
    """Raise LimitError if `n_trees` searches would take too much time or memory."""
    if depth > MAX_DEPTH:
        raise LimitError(
            f"depth={depth} exceeds the limit of {MAX_DEPTH}. Reduce depth; 2 or 3 "
            "gives an interpretable tree."
        )
    bin_counts = [binned.count_bins(feature) for feature in binned.splittable_features]
    if depth < 2 or not bin_counts:
        return
    n_entries = max(bin_counts) ** 2 * n_actions
    if n_entries > MAX_HISTOGRAM_ENTRIES:
        raise LimitError(
            f"A feature with {max(bin_counts) - 1:,} cuts or levels and {n_actions} "
            f"actions requires {n_entries:,} histogram entries, which exceeds the "
            f"limit of {MAX_HISTOGRAM_ENTRIES:,}. Merge levels, round or drop that "
            "feature, or use depth=1."
        )
    n_rows = binned.codes.shape[1]
    n_pairs = len(bin_counts) * (len(bin_counts) + 1) // 2
    n_cells = (sum(bin_counts) ** 2 + sum(size**2 for size in bin_counts)) // 2
    n_passes = 1 + (depth - 2) * n_trees
    n_searches = min(2 ** (depth - 1) - 1, max(n_rows // min_leaf_size, 1)) * n_trees
    n_operations = n_actions * (n_passes * n_pairs * n_rows + n_searches * n_cells)
    if n_operations > MAX_OPERATIONS:
        raise LimitError(
            f"A search with depth={depth} on {len(bin_counts):,} features, {n_rows:,} "
            f"rows and {n_actions} actions requires about {n_operations:.1e} "
            f"operations, which exceeds the limit of {MAX_OPERATIONS:.0e}. Use fewer "
            "or rounded features, a lower depth, or method='linear'."
        )


@dataclass(frozen=True)
class FlaggedLeaf:
    """The `path` to a leaf, its row count, and the number of those that are flagged."""

    path: Path
    n_rows: int
    n_flagged: int


def find_flagged_subgroups(
    features: FloatArray, is_categorical: BoolArray, is_flagged: BoolArray
) -> list[FlaggedLeaf]:
    """Return the leaves that predict `is_flagged` in a tree of depth at most 2.

    They are sorted by decreasing number of flagged rows.
    """
    # Balanced class weights, so that a rare flag is still detected.
    scores = np.array(
        [~is_flagged / (np.sum(~is_flagged) or 1), is_flagged / is_flagged.sum()]
    )
    binned = bin_features(features, is_categorical)
    tree = fit_tree(binned, scores, 1, 1)
    with suppress(LimitError):  # too many levels for a search over pairs
        deeper_tree = fit_tree(binned, scores, 2, 1)
        errors, deeper_errors = (
            np.sum(predict_tree(candidate, features) != is_flagged)
            for candidate in (tree, deeper_tree)
        )
        min_reduction = _MIN_ERROR_REDUCTION * is_flagged.sum()
        if not deeper_errors or errors - deeper_errors > min_reduction:
            tree = deeper_tree
    leaves = []
    for path, leaf in list_leaves(tree):
        if leaf.action == 1:
            flags = is_flagged[get_path_mask(path, features)]
            leaves.append(FlaggedLeaf(path, len(flags), int(flags.sum())))
    return sorted(leaves, key=lambda leaf: -leaf.n_flagged)


def fit_guard_tree(
    features: FloatArray, binned: BinnedFeatures, allowed: BoolArray
) -> Tree:
    """Return a shallow tree that predicts 1 on the most rows, all of them `allowed`."""
    scores = np.array([np.zeros(len(allowed)), allowed])
    allowed_labels = np.array([np.ones_like(allowed), allowed])
    for depth in range(1, MAX_GUARD_DEPTH + 1):
        try:
            tree = fit_tree(binned, scores, depth, 1, allowed=allowed_labels)
        except LimitError:  # only at depth > 1; a shallower guard is conservative
            break
        error_rate = np.mean(predict_tree(tree, features) != allowed)
        if error_rate <= _MAX_FALSE_EXCLUSION_RATE:
            break
    return tree

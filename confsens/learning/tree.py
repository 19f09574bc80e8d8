"""Policy trees: exact search up to depth 2, and two-level lookahead beyond it."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from confsens.arrays import BoolArray, FloatArray, IntArray
from confsens.errors import DataError, LimitError
from confsens.learning.bins import BinnedFeatures, bin_features
from confsens.learning.cut_search import (
    Node,
    find_best_actions,
    find_best_cuts,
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
    fold_ids, folds = np.zeros(scores.shape[1], dtype=np.intp), np.array([[True]])
    if training_mask is not None:
        # The other rows form a second fold, which is held out.
        fold_ids[~training_mask] = 1
        scores, folds = np.where(training_mask, scores, 0.0), np.array([[True, False]])
    return fit_trees(binned, scores, depth, min_leaf_size, fold_ids, folds, allowed)[0]


def fit_trees(
    binned: BinnedFeatures,
    scores: FloatArray,
    depth: int,
    min_leaf_size: int | IntArray,
    fold_ids: IntArray,
    training_folds: BoolArray,
    allowed: BoolArray | None = None,
) -> list[Tree]:
    """Fit one tree per row of `training_folds`, a mask of shape (trees, folds).

    Equivalent to repeated calls of `fit_tree`, but trees share histograms until their
    cuts differ. `min_leaf_size` is a scalar or has one entry per tree.
    """
    advantages = compute_advantages(scores)
    min_leaf_sizes = np.maximum(np.full(len(training_folds), min_leaf_size), 1)
    _check_limits(
        binned, len(advantages), depth, int(min_leaf_sizes.max()), *training_folds.shape
    )
    root = Node.build_root(
        binned, advantages, fold_ids, 1.0 * training_folds, allowed, min_leaf_sizes
    )
    return _grow_subtrees(root, depth)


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


def _grow_subtrees(node: Node, depth: int) -> list[Tree]:
    """Return each tree's subtree rooted at `node`."""
    subtrees: list[Tree] = [Leaf(action) for action in find_best_actions(node)]
    if depth <= 0:
        return subtrees
    trees_by_cut = defaultdict(list)
    for tree, best_cut in enumerate(find_best_cuts(node, look_ahead=depth > 1)):
        if best_cut is not None:
            trees_by_cut[best_cut].append(tree)
    for (feature, cut), trees in trees_by_cut.items():
        threshold = float(node.binned.cuts[feature][cut])
        is_categorical = bool(node.binned.is_categorical[feature])
        left_mask = node.binned.get_left_mask(feature, cut)
        left_subtrees, right_subtrees = (
            _grow_subtrees(node.build_child(row_mask, trees, depth - 1), depth - 1)
            for row_mask in (left_mask, ~left_mask)
        )
        for tree, left, right in zip(trees, left_subtrees, right_subtrees, strict=True):
            split = Split(feature, threshold, is_categorical, left, right)
            subtrees[tree] = left if left == right else split
    return subtrees


def _check_limits(
    binned: BinnedFeatures,
    n_actions: int,
    depth: int,
    min_leaf_size: int,
    n_trees: int,
    n_folds: int,
) -> None:
    if depth > MAX_DEPTH:
        raise LimitError(
            f"depth={depth} exceeds the limit of {MAX_DEPTH}. Reduce depth; 2 or 3 "
            "gives an interpretable tree."
        )
    bin_counts = [binned.count_bins(feature) for feature in binned.splittable_features]
    if depth < 2 or not bin_counts:
        return
    n_entries = max(bin_counts) ** 2 * n_actions * n_folds
    if n_entries > MAX_HISTOGRAM_ENTRIES:
        raise LimitError(
            f"A feature with {max(bin_counts) - 1:,} cuts or levels, {n_actions} "
            f"actions and {n_folds} fold(s) requires {n_entries:,} histogram entries, "
            f"which exceeds the limit of {MAX_HISTOGRAM_ENTRIES:,}. Merge levels, "
            "round or drop that feature, or use depth=1."
        )
    n_rows = binned.codes.shape[1]
    n_pairs = len(bin_counts) * (len(bin_counts) + 1) // 2
    n_cells = (sum(bin_counts) ** 2 + sum(size**2 for size in bin_counts)) // 2
    # Worst case: the trees differ at the root and share no histogram below it.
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

from dataclasses import dataclass

import numpy as np
import pytest

from confsens.errors import DataError, LimitError
from confsens.learning.cut_search import bin_features
from confsens.learning.tree import Leaf, Split, fit_tree, predict_tree


@dataclass
class TreeProblem:
    """A small random problem. Integer scores make exact ties frequent."""

    features: np.ndarray
    categorical: np.ndarray
    scores: np.ndarray
    min_leaf_size: int
    training_mask: np.ndarray
    allowed: np.ndarray

    @classmethod
    def simulate_data(cls, seed, n=30):
        rng = np.random.default_rng(seed)
        d, n_actions = rng.integers(1, 4), rng.integers(2, 5)
        return cls(
            features=rng.integers(rng.integers(2, 7, (d, 1)), size=(d, n)) * 1.0,
            categorical=rng.random(d) < 0.4,
            scores=rng.integers(-3, 4, (n_actions, n)) * 1.0,
            min_leaf_size=int(rng.choice([1, 2, 5])),
            training_mask=rng.random(n) < rng.choice([0.7, 1]),
            allowed=rng.random((n_actions, n)) >= rng.choice([0, 0.04, 0.2]),
        )

    @property
    def binned(self):
        return bin_features(self.features, self.categorical)

    def fit_tree(self, depth):
        return fit_tree(
            self.binned,
            self.scores,
            depth,
            self.min_leaf_size,
            self.training_mask,
            self.allowed,
        )

    def compute_leaf_objective(self, rows, action):
        """Return (-rows with no action, K × score, -leaves), maximised in order."""
        totals = self.scores[:, rows & self.training_mask].sum(axis=1)
        if action == -1:
            return (-rows.sum(), totals.sum(), -1)
        return (0, len(totals) * totals[action], -1)

    def search_exhaustively(self, rows, depth):
        actions = np.flatnonzero(self.allowed[:, rows].all(axis=1)).tolist() or [-1]
        objectives = [self.compute_leaf_objective(rows, action) for action in actions]
        for values, is_categorical in zip(self.features, self.categorical, strict=True):
            for level in np.unique(values) if depth else []:
                left = values == level if is_categorical else values <= level
                children = [rows & left, rows & ~left]
                if all(
                    (child & self.training_mask).sum() >= self.min_leaf_size
                    for child in children
                ):
                    child_objectives = [
                        self.search_exhaustively(child, depth - 1) for child in children
                    ]
                    objectives.append(tuple(np.add(*child_objectives)))
        return max(objectives)

    def validate_and_score(self, tree, rows):
        if isinstance(tree, Leaf):
            is_allowed = self.allowed[:, rows].all(axis=1)
            assert (
                not is_allowed.any() if tree.action == -1 else is_allowed[tree.action]
            )
            assert (rows & self.training_mask).sum() >= self.min_leaf_size
            return self.compute_leaf_objective(rows, tree.action)
        assert tree.left != tree.right
        values = self.features[tree.feature]
        left = (
            values == tree.threshold
            if tree.is_categorical
            else values <= tree.threshold
        )
        children = [(tree.left, rows & left), (tree.right, rows & ~left)]
        return tuple(np.add(*(self.validate_and_score(*child) for child in children)))


def bin_numeric_features(features):
    features = np.array(features, dtype=float)
    return bin_features(features, np.zeros(len(features), dtype=bool))


@pytest.mark.parametrize("depth", [0, 1, 2])
def test_tree_matches_exhaustive_search_with_fewest_leaves(depth):
    all_rows = np.ones(30, dtype=bool)
    for seed in range(200):
        problem = TreeProblem.simulate_data(seed)
        actual = problem.validate_and_score(problem.fit_tree(depth), all_rows)
        assert actual == problem.search_exhaustively(all_rows, depth), seed


def test_deeper_trees_are_feasible_and_at_least_as_good_as_depth_two():
    all_rows = np.ones(60, dtype=bool)
    for seed in range(30):
        problem = TreeProblem.simulate_data(seed, n=60)
        objectives = [
            problem.validate_and_score(problem.fit_tree(d), all_rows) for d in (2, 3, 4)
        ]
        assert objectives[0][:2] <= objectives[1][:2], seed
        assert objectives[0][:2] <= objectives[2][:2], seed


def test_lookahead_finds_interaction_below_root():
    features = np.indices((2, 2, 2, 2)).reshape(4, -1) * 1.0
    _, switch, left, right = features.astype(int)
    expected = np.where(switch, 2, left ^ right)
    scores = np.eye(3)[:, expected] * np.where(switch, 5, 1)
    tree = fit_tree(bin_numeric_features(features), scores, 3, 1)
    assert np.array_equal(predict_tree(tree, features), expected)


@pytest.mark.parametrize("scale", [1e-30, 0.1, 1e30 / 3])
def test_tree_is_invariant_to_score_shift_and_scale(scale):
    for seed in range(40):
        problem = TreeProblem.simulate_data(seed)
        expected = problem.fit_tree(2)
        problem.scores = (problem.scores + np.arange(30) / 3) * scale
        assert problem.fit_tree(2) == expected, seed


def test_true_tree_is_recovered_from_continuous_features():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(3, 5000))
    expected = np.where(features[2] <= 0.4, features[0] <= -0.5, 2)
    scores = np.eye(3)[:, expected] + rng.normal(scale=0.3, size=(3, 5000))
    tree = fit_tree(bin_numeric_features(features), scores, 2, 20)
    assert np.mean(predict_tree(tree, features) == expected) > 0.99


def test_value_equal_to_threshold_goes_left():
    tree = Split(0, 1.5, False, Leaf(0), Split(1, 2.0, True, Leaf(1), Leaf(-1)))
    above = np.nextafter(1.5, 2)
    features = np.array([[1.5, above, above, above], [2, 2, 1, 3]])
    assert predict_tree(tree, features).tolist() == [0, 1, -1, -1]


def test_split_between_adjacent_floats_is_consistent_in_fit_and_predict():
    features = np.array([[0.3, 0.1 + 0.2]])
    tree = fit_tree(bin_numeric_features(features), np.eye(2), 1, 1)
    assert tree == Split(0, 0.3, False, Leaf(0), Leaf(1))
    assert predict_tree(tree, features).tolist() == [0, 1]


@pytest.mark.parametrize(
    ("features", "min_leaf_size"),
    [(np.ones((2, 3)), 1), (np.empty((0, 3)), 1), ([[1, 2, 3]], 2), ([[1, 2, 3]], 9)],
)
def test_tree_without_feasible_cut_is_best_leaf(features, min_leaf_size):
    scores = np.array([[1.0, 0, 0], [0, 1, 1]])
    assert fit_tree(bin_numeric_features(features), scores, 2, min_leaf_size) == Leaf(1)


def test_single_action_is_selected_wherever_allowed():
    allowed = np.array([[True, True, False]])
    tree = fit_tree(
        bin_numeric_features([[1, 2, 3]]), np.ones((1, 3)), 2, 1, allowed=allowed
    )
    assert tree == Split(0, 2.5, False, Leaf(0), Leaf(-1))


def test_missing_scores_raise_only_in_training_rows():
    arguments = (
        bin_numeric_features([[1, 2, 3]]),
        np.array([[0, 0, np.nan], [1, 1, 0]]),
        2,
        1,
    )
    assert fit_tree(*arguments, np.array([True, True, False])) == Leaf(1)
    with pytest.raises(DataError, match="missing or infinite"):
        fit_tree(*arguments)


@pytest.mark.parametrize(
    ("shape", "categorical", "depth", "message"),
    [
        ((1, 5), False, 11, "depth=11 exceeds the limit of 10"),
        ((1, 6000), True, 2, "Merge levels"),
        ((60, 600), False, 10, "fewer or rounded features"),
    ],
)
def test_oversized_search_raises_limit_error(shape, categorical, depth, message):
    features = np.broadcast_to(np.arange(shape[1], dtype=float), shape)
    binned = bin_features(features, np.full(shape[0], categorical))
    with pytest.raises(LimitError, match=message):
        fit_tree(binned, np.zeros((2, shape[1])), depth, 1)

"""`Learner` and the price search, on scores without a model."""

import numpy as np
import pytest
from scipy.optimize import linprog

from confsens.learning.budget import BudgetProblem, search_prices
from confsens.learning.policy import get_training_folds
from confsens.learning.rule_fitting import Decisions, Learner
from confsens.learning.rules import DEFER, TableRule
from confsens.learning.tree import get_path_mask, list_leaves


@pytest.mark.parametrize("method", ["tree", "linear", "q"])
def test_each_fold_rule_meets_budget_on_its_training_rows(method):
    rng, n = np.random.default_rng(0), 500
    features, weights = rng.integers(30, size=(2, n)) / 30, rng.uniform(1, 3, n)
    row_folds, taken = rng.integers(5, size=n), rng.integers(3, size=n)
    scores = rng.normal(size=(4, n)) + np.array([[2], [0], [2], [3]]) * features[0]
    is_supported = np.ones((4, n), dtype=bool)
    is_supported[3] = features[1] < 0.8
    budget, options = {1: 0.25, 2: 0.1}, (DEFER, 0, 1, 2)
    decisions = Decisions(
        features, (), weights, row_folds, options, is_supported, taken
    )
    learner = Learner(method, depth=2, min_leaf=20, solver="newton", sign=1.0)
    for folds in get_training_folds()[[0, -1]]:
        is_training = folds[row_folds]
        # Scores outside the training rows must have no influence.
        masked = np.where(is_training, scores, -50 * scores)
        fits = [learner.fit_rule(decisions, s, folds) for s in (scores, masked)]
        rules = [fit.constrain_rule(budget, weights) for fit in fits]
        if method == "tree":
            for path, _ in list_leaves(rules[0].tree):
                leaf_size = get_path_mask(path, features)[is_training].sum()
                assert len(path) <= 2 and leaf_size >= 20 * folds.mean()
        actions = rules[0].predict_actions(features)
        assert np.array_equal(actions, rules[1].predict_actions(features))
        assert is_supported[3, actions == 2].all()
        resolved = np.where(actions == DEFER, taken, actions)
        shares = [
            np.average(resolved == a, weights=weights * is_training) for a in budget
        ]
        assert shares[0] <= 0.25 and shares[1] <= 0.1 and sum(shares) > 0.2


def test_mixture_of_returned_rules_attains_linear_program_optimum():
    n = 300
    scores = np.random.default_rng(0).normal(size=(3, n)) + np.arange(3)[:, None]
    levels = np.arange(n)[None]  # so a table has an action for each row
    problem = BudgetProblem(
        {1: 0.3, 2: 0.1}, (0, 1, 2), levels, scores, np.ones(n), np.zeros(n, int)
    )

    def fit_rule(priced_scores):
        return TableRule(priced_scores.argmax(axis=0))

    rules = [x.actions for x in search_prices(problem, fit_rule, fit_rule(scores))]
    gains = scores - scores[0]
    optimum = linprog(
        -gains[1:].ravel(),
        np.vstack([np.kron(np.eye(2), np.ones(n)), np.tile(np.eye(n), 2)]),
        np.r_[90, 30, np.ones(n)],
    )
    mixture = linprog(
        [-gains[actions, range(n)].sum() for actions in rules],
        [[np.sum(actions == a) for actions in rules] for a in (1, 2)],
        [90, 30],
        [[1] * len(rules)],
        [1],
    )
    assert mixture.fun == pytest.approx(optimum.fun, rel=0.01)

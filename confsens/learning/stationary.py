"""Approximate policy iteration: learning one rule for all steps."""

import numpy as np

from confsens.arrays import BoolArray, FloatArray, IntArray
from confsens.learning.backward import Learner, get_training_folds
from confsens.learning.objective import Objective
from confsens.learning.option_values import OptionValues, evaluate_options
from confsens.learning.rule_fitting import RuleFitter
from confsens.learning.rules import DEFER, LinearRule, Rule
from confsens.learning.table import fit_table_rule
from confsens.nuisance.folds import FoldContext

_MAX_ITERATIONS = 10
# Iteration stops once a rule changes less than this share of the decisions.
_MIN_CHANGED_SHARE = 0.01


def learn_stationary_rules(
    objective: Objective,
    learner: Learner,
    fitter: RuleFitter,
    episode_folds: IntArray,
    level_count: int,
) -> list[Rule]:
    """Return each fold's rule followed by the final rule. `fitter` has all steps."""
    *rules, final = (
        _iterate_policy(objective, learner, fitter, folds, episode_folds, level_count)
        for folds in get_training_folds()
    )
    if isinstance(final, LinearRule):
        final = final.round_coefficients(fitter.features)
    return [*rules, final]


def _iterate_policy(
    objective: Objective,
    learner: Learner,
    fitter: RuleFitter,
    training_folds: BoolArray,
    episode_folds: IntArray,
    level_count: int,
) -> Rule:
    """Improve on observed practice until the estimated value stops rising."""
    is_training = training_folds[episode_folds]
    fold = FoldContext(objective.fits, None if is_training.all() else is_training)
    use_residuals = learner.method in ("tree", "linear")

    def fit_rule(values: OptionValues) -> Rule:
        scores: FloatArray = values.scores
        match learner.method:
            case "table":
                return fit_table_rule(
                    fitter, scores, values.noise, training_folds, level_count
                )
            case "q":
                return fitter.fit_least_squares_rule(
                    scores, training_folds, objective.sign
                )
            case "linear":
                return fitter.fit_linear_rule(scores, training_folds, objective.solver)
        min_leaf = learner.get_min_leaf(len(fitter.weights))
        return fitter.fit_trees(scores, training_folds[None], learner.depth, min_leaf)[
            0
        ]

    actions = np.full(len(fitter.weights), DEFER)
    values = evaluate_options(objective, fold, actions, use_residuals)
    best, best_value = fit_rule(values), -np.inf
    rule = best
    for _ in range(_MAX_ITERATIONS):
        previous, actions = actions, rule.predict_actions(fitter.features)
        if np.mean(actions != previous) < _MIN_CHANGED_SHARE:
            return rule
        values = evaluate_options(objective, fold, actions, use_residuals)
        if values.value <= best_value:
            break
        best, best_value, rule = rule, values.value, fit_rule(values)
    return best

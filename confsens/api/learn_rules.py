"""Reading the features of `learn_policy`, and fitting its rules to them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from confsens.api.learned_rules import LearnedRules
from confsens.api.model import DecisionModel
from confsens.arrays import FloatArray, IntArray
from confsens.data.features import Features, read_features
from confsens.data.fingerprints import compute_fingerprints
from confsens.errors import ConfsensError
from confsens.formula.parsing import Formula
from confsens.learning import backward
from confsens.learning.backward import Learner, StepFeatures
from confsens.learning.linear import check_rule_size
from confsens.learning.objective import Objective
from confsens.learning.rules import Rule
from confsens.learning.stationary import learn_stationary_rules
from confsens.reporting.rules import build_step_rule

type FeatureReader = Callable[[Formula, tuple[int, ...]], tuple[Features, FloatArray]]


def choose_learner(
    model: DecisionModel,
    formulas: Sequence[Formula],
    learner: Learner,
    stationary: bool,
) -> Learner:
    """Replace a stationary linear or Q rule on one categorical term by a table."""
    if not stationary:
        return learner
    formula = formulas[0]
    if any(other.right_side != formula.right_side for other in formulas):
        raise ConfsensError(
            "A stationary policy has one rule, so give one formula as features."
        )
    if learner.method == "tree" or [*map(len, formula.terms)] != [1]:
        return learner
    features, _ = read_features(model.context, formula, [0], use_dummies=False)
    return replace(learner, method="table") if features.levels else learner


def fit_rules(
    model: DecisionModel,
    formulas: Sequence[Formula],
    objective: Objective,
    learner: Learner,
) -> tuple[LearnedRules, FloatArray]:
    """Return the rules, and their (limits, rules) shares of the budgeted actions."""
    context, use_dummies = model.context, learner.method in ("linear", "q")

    @cache
    def read_steps(
        formula: Formula, steps: tuple[int, ...]
    ) -> tuple[Features, FloatArray]:
        def check_width(column_count: int) -> None:
            if use_dummies:
                check_rule_size(len(objective.get_options(steps[0])), column_count + 1)

        return read_features(context, formula, steps, use_dummies, check_width)

    folds = backward.make_evaluation_folds(model.fits.data, model.fits.seed)
    learn = _learn_one_rule if objective.is_stationary else _learn_step_rules
    fitted = learn(model, formulas, objective, learner, read_steps, folds)
    shares, steps = [], []
    for group, (rules, encoding, values) in zip(
        objective.step_groups, fitted, strict=True
    ):
        shares.append(
            objective.compute_shares(group, rules[-1].predict_actions(values))
        )
        action = context.specs[group[0]].action
        steps.append(
            build_step_rule(rules[-1], encoding, values, action, model.actions)
        )
    learned = LearnedRules(
        learner.method,
        tuple(steps),
        tuple(tuple(rules[:-1]) for rules, _, _ in fitted),
        compute_fingerprints(context, formulas),
        folds,
        _is_stationary=objective.is_stationary,
    )
    learned.set_training_context(context)
    return learned, np.transpose(shares)


def _learn_one_rule(
    model: DecisionModel,
    formulas: Sequence[Formula],
    objective: Objective,
    learner: Learner,
    read_steps: FeatureReader,
    folds: IntArray,
) -> list[tuple[list[Rule], Features, FloatArray]]:
    (steps,) = objective.step_groups
    if len(steps) == 1 and learner.method != "table":
        return _learn_step_rules(model, formulas, objective, learner, read_steps, folds)
    if len(steps) > 1 and not model.context.history.timeline.is_long:
        raise ConfsensError(
            "A stationary policy reads the same columns at every step, so it requires "
            "long data. Pass episode= and time= to DecisionModel."
        )
    encoding, values = read_steps(formulas[0], steps)
    fitter = backward.build_fitter(
        objective, steps, values, encoding.is_categorical, folds
    )
    level_count = len(encoding.get_levels(0)) if learner.method == "table" else 0
    rules = learn_stationary_rules(objective, learner, fitter, folds, level_count)
    fitter.check_budget(rules[-1], model.actions, "")
    return [(rules, encoding, values)]


def _learn_step_rules(
    model: DecisionModel,
    formulas: Sequence[Formula],
    objective: Objective,
    learner: Learner,
    read_steps: FeatureReader,
    folds: IntArray,
) -> list[tuple[list[Rule], Features, FloatArray]]:
    transitions, count = model.fits.data.transitions, objective.costs.n_steps
    encodings, tables = [], []
    for t, formula in enumerate(formulas[:count]):
        if transitions is None or not t:
            encoding, values = read_steps(formula, (t,))
            tables.append(StepFeatures(values, encoding.is_categorical))
        else:
            # A pooled outcome model applies this step's rule at every later decision.
            encoding, stacked = read_steps(formula, tuple(range(1, count)))
            start, stop = transitions.starts[t : t + 2] - transitions.starts[1]
            values = np.ascontiguousarray(stacked[:, start:stop])
            tables.append(StepFeatures(values, encoding.is_categorical, stacked))
        encodings.append(encoding)
    rules = backward.learn_rules(objective, learner, tables, folds, model.actions)
    return list(zip(rules, encodings, (table.values for table in tables), strict=True))

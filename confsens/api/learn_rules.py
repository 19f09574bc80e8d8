"""Reading the features of `learn_policy`, and fitting its rules to them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from confsens.api.learned_rules import LearnedRules
from confsens.api.model import DecisionModel
from confsens.arrays import FloatArray, IntArray
from confsens.data.features import Features, read_covariates, read_features
from confsens.data.fingerprints import compute_fingerprints
from confsens.errors import ConfsensError
from confsens.formula.parsing import Formula
from confsens.learning import backward
from confsens.learning.backward import FittedRules, Learner, StepFeatures
from confsens.learning.bins import BinnedFeatures, bin_features
from confsens.learning.linear import check_rule_size
from confsens.learning.objective import Objective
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
    steps = [
        build_step_rule(
            result.rules[-1],
            encoding,
            values,
            context.specs[group[0]].action,
            model.actions,
        )
        for group, (result, encoding, values) in zip(
            objective.step_groups, fitted, strict=True
        )
    ]
    learned = LearnedRules(
        learner.method,
        tuple(steps),
        tuple(tuple(result.rules[:-1]) for result, _, _ in fitted),
        compute_fingerprints(context, formulas),
        folds,
        _is_stationary=objective.is_stationary,
    )
    learned.set_training_context(context)
    return learned, np.transpose([result.shares for result, _, _ in fitted])


def _learn_one_rule(
    model: DecisionModel,
    formulas: Sequence[Formula],
    objective: Objective,
    learner: Learner,
    read_steps: FeatureReader,
    folds: IntArray,
) -> list[tuple[FittedRules, Features, FloatArray]]:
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
    ends = np.cumsum([len(taken) for taken in objective.costs.taken])
    features = [
        StepFeatures(step_values, encoding.is_categorical)
        for step_values in np.split(values, ends[:-1], axis=1)
    ]
    covariates = _bin_covariates(model, objective, features)
    rules = learn_stationary_rules(
        objective, learner, fitter, covariates, folds, level_count, model.actions
    )
    return [(rules, encoding, values)]


def _learn_step_rules(
    model: DecisionModel,
    formulas: Sequence[Formula],
    objective: Objective,
    learner: Learner,
    read_steps: FeatureReader,
    folds: IntArray,
) -> list[tuple[FittedRules, Features, FloatArray]]:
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
    covariates = _bin_covariates(model, objective, tables)
    rules = backward.learn_rules(
        objective, learner, tables, covariates, folds, model.actions
    )
    return list(zip(rules, encodings, (table.values for table in tables), strict=True))


def _bin_covariates(
    model: DecisionModel, objective: Objective, features: Sequence[StepFeatures]
) -> list[BinnedFeatures]:
    """Return the `covariates` of `Occupancy`, or none if there is no budget."""
    by_step = []
    for t, step_features in enumerate(features if objective.budget else ()):
        encoding, values = read_covariates(model.context, t)
        values = np.vstack([values, step_features.values])
        is_categorical = np.r_[encoding.is_categorical, step_features.is_categorical]
        distinct = [*{row.tobytes(): i for i, row in enumerate(values)}.values()]
        by_step.append(bin_features(values[distinct], is_categorical[distinct]))
    return by_step

"""Approximate policy iteration: learning one rule for all steps."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from confsens.arrays import BoolArray, FloatArray, IntArray, divide_or_zero
from confsens.learning.backward import FittedRules, Learner, get_training_folds
from confsens.learning.bins import BinnedFeatures
from confsens.learning.budget import compute_excess
from confsens.learning.objective import Objective, OptionValues, evaluate_options
from confsens.learning.occupancy import Occupancy
from confsens.learning.rule_fitting import RuleFitter, fit_table_rule
from confsens.learning.rules import DEFER, LinearRule, Rule
from confsens.models.folds import FoldContext

_MAX_ITERATIONS = 10
# Iteration stops once a rule changes less than this share of the decisions.
_MIN_CHANGED_SHARE = 0.01
_MAX_BUDGET_FITS = 8
# The search for a rule's limits stops once it uses all but this fraction of the budget.
_MAX_UNUSED_FRACTION = 0.03

# A rule, and the fitter whose `occupancy` is that rule's own.
type Candidate = tuple[Rule, RuleFitter]


def learn_stationary_rules(
    objective: Objective,
    learner: Learner,
    fitter: RuleFitter,
    covariates: Sequence[BinnedFeatures],
    episode_folds: IntArray,
    level_count: int,
    labels: Sequence[Any],
) -> FittedRules:
    """Return the rules. `fitter` has all steps; the rest is as in `learn_rules`."""
    rules = []
    for folds in get_training_folds():
        occupancy = Occupancy.from_episodes(
            objective.fits, covariates, folds[episode_folds]
        )
        rule, rule_fitter = _iterate_policy(
            objective, learner, fitter, folds, occupancy, level_count
        )
        rules.append(rule)
    if isinstance(rule, LinearRule):
        rules[-1] = rule.round_coefficients(fitter.features)
    return FittedRules(rules, rule_fitter.check_budget(rules[-1], labels, ""))


def _iterate_policy(
    objective: Objective,
    learner: Learner,
    fitter: RuleFitter,
    training_folds: BoolArray,
    occupancy: Occupancy,
    level_count: int,
) -> Candidate:
    """Improve on observed practice until the estimated value stops rising."""
    is_training = occupancy.sampling_weights > 0
    fold = FoldContext(objective.fits, None if is_training.all() else is_training)
    use_residuals = learner.method in ("tree", "linear")

    def fit_rule(values: OptionValues, fitter: RuleFitter) -> Rule:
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

    def improve_rule(values: OptionValues, fitter: RuleFitter) -> Candidate:
        if not fitter.budget:
            return fit_rule(values, fitter), fitter
        return _search_limits(
            partial(fit_rule, values), fitter, values.scores, training_folds, occupancy
        )

    actions = np.full(len(fitter.weights), DEFER)
    values = evaluate_options(objective, fold, actions, use_residuals)
    best, best_value = improve_rule(values, fitter), -np.inf
    candidate = best
    for _ in range(_MAX_ITERATIONS):
        rule, fitter = candidate
        previous, actions = actions, rule.predict_actions(fitter.features)
        if best_value > -np.inf and not fitter.meets_budget(rule, training_folds):
            break
        if np.mean(actions != previous) < _MIN_CHANGED_SHARE:
            return candidate
        values = evaluate_options(objective, fold, actions, use_residuals)
        if values.value <= best_value:
            break
        best = candidate
        if fitter.meets_budget(rule, training_folds):
            best_value = values.value
        candidate = improve_rule(values, fitter)
    return best


def _search_limits(
    fit_rule: Callable[[RuleFitter], Rule],
    fitter: RuleFitter,
    scores: FloatArray,
    training_folds: BoolArray,
    occupancy: Occupancy,
) -> Candidate:
    """Return the best rule found that meets the budget under its own occupancy.

    `fit_rule` meets limits under the occupancy of `fitter`, but its rule produces
    another. So those nominal limits are the unknowns of a bracketed root search.
    """
    rows = np.flatnonzero(training_folds[fitter.row_folds])
    problem = fitter.build_problem(scores, rows)
    limits, has_feasible = problem.limits, False
    candidates: list[tuple[Candidate, FloatArray]] = []
    lower, upper = np.zeros(len(limits)), np.ones(len(limits))
    nominal, is_binding = upper, np.zeros(len(limits), dtype=bool)
    for index in range(_MAX_BUDGET_FITS):
        budget = dict(zip(fitter.budget, nominal.tolist(), strict=True))
        rule = fit_rule(replace(fitter, budget=budget))
        actions = rule.predict_actions(fitter.features)
        rule_fitter = replace(
            fitter, occupancy=occupancy.compute_stacked_weights(actions)
        )
        shares = rule_fitter.compute_shares(rule, training_folds)
        totals = problem.compute_totals(actions[rows])
        used = totals[1:] / problem.total_weight
        totals[1:] = shares * problem.total_weight
        # Tied features allow only a few rules, and then the search returns to one.
        is_repeated = any(np.array_equal(totals, other) for _, other in candidates)
        candidates.append(((rule, rule_fitter), totals))
        is_binding |= shares > limits
        is_full = shares >= (1 - _MAX_UNUSED_FRACTION) * limits
        is_feasible = not compute_excess(fitter.budget, shares)
        if is_feasible and (is_repeated or is_full[is_binding].all()):
            break
        upper = np.where(shares > limits, np.minimum(upper, used), upper)
        # A limit rises only from a feasible rule, since the shares are coupled.
        is_low = is_feasible & is_binding & ~is_full
        lower, has_feasible = (
            np.where(is_low, nominal, lower),
            has_feasible or is_feasible,
        )
        proposal = (1 - _MAX_UNUSED_FRACTION / 2) * limits
        if index:
            # Until a rule is feasible, the steps grow, to bracket the root.
            exponent = 1 if has_feasible else index
            proposal = used * divide_or_zero(proposal, shares) ** exponent
        is_inside = (lower <= proposal) & (proposal < upper)
        proposal = np.where(is_inside, proposal, (lower + upper) / 2)
        nominal = np.where(is_low | (shares > limits), proposal, nominal)
    return problem.select_best(candidates)[0]

"""Rules for several steps: by backward induction, or one rule by policy iteration.

Besides the final policy, one policy is learned for each evaluation fold, without that
fold's episodes. Lists of rules, fits or occupancies have the folds' and then the final.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from confsens.arrays import BoolArray, FloatArray, IntArray, divide_or_zero
from confsens.data.episodes import OBSERVED_STEP, StepPolicy, stack_rule
from confsens.learning.budget import Budget, compute_excess
from confsens.learning.cut_search import BinnedFeatures
from confsens.learning.objective import (
    FoldSubset,
    LaterSteps,
    Objective,
    OptionValues,
    evaluate_options,
)
from confsens.learning.occupancy import Occupancy
from confsens.learning.policy import FOLDS, get_training_folds
from confsens.learning.rule_fitting import Decisions, Learner, RuleFit
from confsens.learning.rules import (
    DEFER,
    Rule,
    TreeRule,
    build_step_policy,
    split_actions,
)
from confsens.learning.tree import Leaf
from confsens.models.fits import NuisanceFits
from confsens.models.folds import FoldContext, FoldSet

# Above this many episodes, outcome models on two folds are as accurate as on four.
_LARGE_SAMPLE_SIZE = 200_000
# These bound the time of a loop, which then returns its last or its best rule.
_MAX_REFITS = 3
_MAX_ITERATIONS = 10
_MAX_BUDGET_FITS = 8
# Policy iteration stops once a rule changes less than this share of the decisions.
_MIN_CHANGED_SHARE = 0.01
# Occupancy weights are estimates, so no share is pursued beyond this relative error.
_SHARE_TOLERANCE = 0.03


@dataclass(frozen=True, eq=False)
class WeightedRule:
    """A rule, and the weights of the decisions under which its budget is counted."""

    rule: Rule
    weights: FloatArray


def fit_policies(
    objective: Objective,
    learner: Learner,
    decisions: Sequence[Decisions],
    episode_folds: IntArray,
    covariates: Sequence[BinnedFeatures],
) -> list[list[WeightedRule]]:
    """Return the rules for each of `decisions`. Only a budget needs `covariates`."""
    masks = get_training_folds()
    occupancies = (
        Occupancy.from_episodes(objective.fits, covariates, is_training)
        for is_training in masks[:, episode_folds]
    )
    if len(objective.step_groups[0]) == 1 and learner.method != "table":
        return _induct_backward(
            objective, learner, decisions, episode_folds, occupancies
        )
    rules = [
        _iterate_policy(objective, learner, decisions[0], masks[index], occupancy)
        for index, occupancy in enumerate(occupancies)
    ]
    return [rules]


def _induct_backward(
    objective: Objective,
    learner: Learner,
    decisions: Sequence[Decisions],
    episode_folds: IntArray,
    occupancies: Iterable[Occupancy],
) -> list[list[WeightedRule]]:
    """Return the rules of each step, which are learned from the last to the first."""
    # After a point treatment, the remaining steps have no decision to learn.
    remaining = (OBSERVED_STEP,) * (len(objective.fits.steps) - len(decisions))
    later = [LaterSteps(remaining)] * (FOLDS + 1)
    folds, budget = _ScoringFolds(objective.fits, episode_folds), objective.budget
    is_q = learner.method == "q"
    rules: list[list[WeightedRule]] = [[] for _ in decisions]
    fits: list[list[RuleFit]] = [[] for _ in decisions]
    for t in reversed(range(len(decisions))):
        weights = decisions[t].weights
        if not len(weights):  # no row of this step holds a decision
            rules[t] = [WeightedRule(TreeRule(Leaf(DEFER)), weights)] * (FOLDS + 1)
        for fit in _fit_step(objective, learner, decisions[t], t, folds, later):
            rules[t].append(WeightedRule(fit.constrain_rule(budget, weights), weights))
            if budget:  # otherwise no fit is repeated, and its scores can be freed
                fits[t].append(fit)
        if not t:
            break
        for index, fold_set in enumerate(folds.by_q_rule if is_q else folds.by_rule):
            policy = _apply_rule(objective, rules[t][index].rule, decisions[t], t)
            later[index] = objective.prepend_step(
                fold_set, t, policy, later[index], use_fitted_values=is_q
            )
    # The budget holds on the histories that the earlier rules produce.
    for index, occupancy in enumerate(occupancies if budget else ()):
        for t in range(1, len(decisions)):
            previous = rules[t - 1][index].rule
            actions = previous.predict_actions(decisions[t - 1].features)
            occupancy = occupancy.advance_step(actions)
            if not fits[t]:
                continue
            initial = rules[t][index].rule
            rules[t][index] = _refit_rule(fits[t][index], initial, budget, occupancy)
    return rules


def _fit_step(
    objective: Objective,
    learner: Learner,
    decisions: Decisions,
    step: int,
    folds: _ScoringFolds,
    later: Sequence[LaterSteps],
) -> Iterator[RuleFit]:
    """Score each rule under its own later rules, so no test fold leaks back."""
    masks, sign = get_training_folds(), objective.sign
    if not len(decisions.weights):
        return
    if learner.method == "q":
        for index, fold_set in enumerate(folds.by_q_rule):
            scores = sign * objective.compute_fitted_values(
                fold_set, step, later[index]
            )
            # A fold's fit has values on its test episodes, and the final fit on all.
            is_scored = ~masks[index, decisions.row_folds] | (index == FOLDS)
            yield learner.fit_rule(decisions, scores, masks[index], is_scored=is_scored)
        return
    groups = [(fold_set, [index]) for index, fold_set in enumerate(folds.by_rule)]
    if not later[0].policy:
        # The last step has no later rules, so its rules share their scores.
        count = FOLDS + (folds.by_rule[-1] is folds.restricted)
        groups[:count] = [(folds.restricted, [*range(count)])]
    for fold_set, indices in groups:
        learner.check_size(decisions, len(indices))
        scores = sign * objective.compute_scores(fold_set, step, later[indices[0]])
        for index in indices:
            yield learner.fit_rule(decisions, scores, masks[index])


def _apply_rule(
    objective: Objective, rule: Rule, decisions: Decisions, step: int
) -> StepPolicy:
    """Return `rule` as a later step of the policies that the earlier steps score."""
    fits = objective.fits
    actions = rule.predict_actions(decisions.features)
    policy = build_step_policy(fits.steps[step].expand_decisions(actions, DEFER))
    scale = np.minimum(objective.max_later_ratio / fits.inverse_propensities[step], 1)
    policy = replace(policy, action_scale=scale)
    if decisions.stacked_features is None:
        return policy
    actions = rule.predict_actions(decisions.stacked_features)
    by_step = split_actions(fits.steps[1:], actions)
    stacked_rule = stack_rule(fits.transitions, list(map(build_step_policy, by_step)))
    return replace(policy, stacked_rule=stacked_rule)


def _refit_rule(
    fit: RuleFit, rule: Rule, budget: Budget, occupancy: Occupancy
) -> WeightedRule:
    """Return the rule of `fit` that meets `budget` under `occupancy`.

    The weights are raked on a rule's actions, at first those of `rule`, so they are
    updated until the new rule's shares are stable.
    """
    decisions = fit.decisions
    actions = [rule.predict_actions(decisions.features)]
    updated = occupancy.compute_weights(*actions)
    for _ in range(_MAX_REFITS):
        weights = updated
        rule = fit.constrain_rule(budget, weights)
        actions.insert(0, rule.predict_actions(decisions.features))
        updated = occupancy.compute_weights(*actions)
        if np.allclose(
            decisions.compute_shares(rule, budget, updated),
            decisions.compute_shares(rule, budget, weights),
            rtol=_SHARE_TOLERANCE,
        ):
            break
    return WeightedRule(rule, weights)


@dataclass(frozen=True, eq=False)
class _ScoringFolds:
    """The folds of the outcome models. All steps share them, and so their caches."""

    fits: NuisanceFits
    episode_folds: IntArray

    @cached_property
    def restricted(self) -> FoldSet:
        """The folds whose outcome models have the same training folds as the rules.

        So a rule's test fold does not leak through its scores either.
        """
        return FoldSet(self.fits, (self.episode_folds,), get_training_folds())

    @cached_property
    def by_rule(self) -> list[FoldSet]:
        """For each rule, the folds that score its training episodes."""
        fits, restricted = self.fits, self.restricted
        is_large = fits.splits and fits.n_episodes > _LARGE_SAMPLE_SIZE
        subsets = [
            self._select_folds(restricted, mask) for mask in get_training_folds()[:-1]
        ]
        return [*subsets, restricted if is_large else FoldSet(fits, fits.splits[:1])]

    @cached_property
    def by_q_rule(self) -> list[FoldSet]:
        """For each rule, the fold that is fitted on its training episodes."""
        splits = get_training_folds()[:-1, self.episode_folds].astype(np.int8)
        subsets = [
            self._select_folds(FoldSet(self.fits, (split,)), np.array([True, False]))
            for split in splits
        ]
        return [*subsets, FoldSet(self.fits, ())]

    def _select_folds(self, folds: FoldSet, mask: BoolArray) -> FoldSet:
        if self.fits.data.has_durations:  # all folds fit their Cox models together
            return folds
        split = folds.splits[0]
        selected = [f for f in folds.folds if mask[split[f.test_episodes][0]]]
        return FoldSubset(self.fits, folds.splits, folds.training_folds, selected)


def _iterate_policy(
    objective: Objective,
    learner: Learner,
    decisions: Decisions,
    training_folds: BoolArray,
    occupancy: Occupancy,
) -> WeightedRule:
    """Improve on observed practice until the estimated value stops rising."""
    is_training = occupancy.sampling_weights > 0
    fold = FoldContext(objective.fits, None if is_training.all() else is_training)
    budget, use_residuals = objective.budget, learner.method in ("tree", "linear")

    def improve_rule(values: OptionValues, weights: FloatArray) -> WeightedRule:
        fit = learner.fit_rule(
            decisions, values.scores, training_folds, noise=values.noise
        )
        if not budget:
            return WeightedRule(fit.constrain_rule(budget, weights), weights)
        return _search_limits(fit, values.scores, budget, weights, occupancy)

    actions = np.full(len(decisions.weights), DEFER)
    values = evaluate_options(objective, fold, actions, use_residuals)
    best = current = improve_rule(values, decisions.weights)
    best_value = -np.inf  # until a rule is feasible
    for _ in range(_MAX_ITERATIONS):
        previous, actions = actions, current.rule.predict_actions(decisions.features)
        is_feasible = decisions.meets_budget(current.rule, budget, current.weights)
        if best_value > -np.inf and not is_feasible:
            break
        if np.mean(actions != previous) < _MIN_CHANGED_SHARE:
            return current
        values = evaluate_options(objective, fold, actions, use_residuals)
        if values.value <= best_value:
            break
        best = current
        if is_feasible:
            best_value = values.value
        current = improve_rule(values, current.weights)
    return best


def _search_limits(
    fit: RuleFit,
    scores: FloatArray,
    budget: Budget,
    weights: FloatArray,
    occupancy: Occupancy,
) -> WeightedRule:
    """Return the best rule found that meets `budget` under its own occupancy.

    `fit` meets limits under `weights`, but its rule produces other weights. So those
    nominal limits are the unknowns of a bracketed root search.
    """
    decisions, rows = fit.decisions, np.flatnonzero(fit.is_training)
    problem = decisions.build_problem(scores, budget, weights, rows)
    limits, has_feasible = problem.limits, False
    rules: list[WeightedRule] = []
    all_totals: list[FloatArray] = []
    lower, upper = np.zeros(len(limits)), np.ones(len(limits))
    nominal, is_binding = upper, np.zeros(len(limits), dtype=bool)
    for index in range(_MAX_BUDGET_FITS):
        nominal_budget = dict(zip(budget, nominal.tolist(), strict=True))
        rule = fit.constrain_rule(nominal_budget, weights)
        actions = rule.predict_actions(decisions.features)
        rules.append(WeightedRule(rule, occupancy.compute_stacked_weights(actions)))
        shares = decisions.compute_shares(rule, budget, rules[-1].weights)
        totals = problem.evaluate_rule(rule).totals
        used = totals[1:] / problem.total_weight
        totals[1:] = shares * problem.total_weight
        # Tied features allow only a few rules, and then the search returns to one.
        is_repeated = any(np.array_equal(totals, other) for other in all_totals)
        all_totals.append(totals)
        is_binding |= shares > limits
        is_full = shares >= (1 - _SHARE_TOLERANCE) * limits
        is_feasible = not compute_excess(budget, shares)
        if is_feasible and (is_repeated or is_full[is_binding].all()):
            break
        upper = np.where(shares > limits, np.minimum(upper, used), upper)
        # A limit rises only from a feasible rule, since the shares are coupled.
        is_low = is_feasible & is_binding & ~is_full
        lower = np.where(is_low, nominal, lower)
        has_feasible |= is_feasible
        proposal = (1 - _SHARE_TOLERANCE / 2) * limits
        if index:
            # Until a rule is feasible, the steps grow, to bracket the root.
            exponent = 1 if has_feasible else index
            proposal = used * divide_or_zero(proposal, shares) ** exponent
        is_inside = (lower <= proposal) & (proposal < upper)
        proposal = np.where(is_inside, proposal, (lower + upper) / 2)
        nominal = np.where(is_low | (shares > limits), proposal, nominal)
    return rules[problem.find_best(np.transpose(all_totals))]

"""Backward induction: learning a rule for each step, from the last to the first.

Besides the final policy, one policy is learned for each evaluation fold, without that
fold's episodes.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from confsens.arrays import BoolArray, FloatArray, IntArray
from confsens.data.episodes import (
    OBSERVED_STEP,
    EpisodeData,
    EvaluatedPolicy,
    StepPolicy,
    stack_rule,
)
from confsens.errors import DataError
from confsens.learning.bins import BinnedFeatures
from confsens.learning.objective import FoldSubset, Objective
from confsens.learning.occupancy import Occupancy
from confsens.learning.rule_fitting import RuleFitter
from confsens.learning.rules import LinearRule, Rule, build_step_policy
from confsens.models.fits import NuisanceFits
from confsens.models.folds import FoldSet, make_splits

METHODS = {"tree": "tree", "linear": "linear rule", "q": "Q rule", "table": "table"}
FOLDS = 5
# Above this many episodes, outcome models on two folds are as accurate as on four.
_LARGE_SAMPLE_SIZE = 200_000
_MAX_REFITS = 3
_SHARE_TOLERANCE = 0.03  # relative

# Signed (options, decisions) scores, and the training folds of the rules that use them.
type ScoreGroup = tuple[FloatArray, BoolArray]


@dataclass(frozen=True)
class Learner:
    """One of `METHODS`, with the options of a tree."""

    method: str
    depth: int
    min_leaf: int | None

    def get_min_leaf(self, n_decisions: int) -> int:
        """Return `min_leaf`; by default 1% of the decisions, and at most 50."""
        return self.min_leaf or int(np.clip(n_decisions // 100, 1, 50))


@dataclass(frozen=True, eq=False)
class StepFeatures:
    """One step's features. `stacked` has them at all steps after the first."""

    values: FloatArray
    is_categorical: BoolArray
    stacked: FloatArray | None = None


@dataclass(frozen=True, eq=False)
class FittedRules:
    """Each fold's rule, then the final rule, whose budgeted actions have `shares`."""

    rules: list[Rule]
    shares: FloatArray


def make_evaluation_folds(data: EpisodeData, seed: int) -> IntArray:
    """Return each episode's fold for out-of-fold evaluation. Clusters are not split."""
    unit, count = "episodes", data.n_episodes
    if data.clusters is not None:
        unit, count = "clusters", int(data.clusters.max()) + 1
    if count < FOLDS:
        raise DataError(
            f"learn_policy requires at least {FOLDS} {unit} for out-of-fold "
            f"evaluation, but the data have {count}. Use more data."
        )
    return make_splits(data, FOLDS, 1, seed)[0]


def get_training_folds() -> BoolArray:
    """Return the (FOLDS + 1, FOLDS) training folds of each fold's and the final policy.

    Fold f's policy is trained on folds f + 1 and f + 2, modulo FOLDS. If two folds
    trained each other's policy, as in cross-validation, their scores would be
    correlated, and intervals that assume independence would be too narrow.
    """
    offsets = (np.arange(FOLDS) - np.arange(FOLDS)[:, None]) % FOLDS
    return np.vstack(
        [(offsets > 0) & (2 * offsets < FOLDS), np.ones(FOLDS, dtype=bool)]
    )


def build_fitter(
    objective: Objective,
    steps: Sequence[int],
    features: FloatArray,
    is_categorical: BoolArray,
    episode_folds: IntArray,
) -> RuleFitter:
    """Return the fitter for the stacked decisions of `steps`."""
    fits = objective.fits
    return RuleFitter(
        features,
        is_categorical,
        np.concatenate([fits.weights[fits.steps[t].rows] for t in steps]),
        np.concatenate([episode_folds[fits.steps[t].rows] for t in steps]),
        objective.get_options(steps[0]),
        np.hstack([objective.find_supported(t) for t in steps]),
        np.concatenate([fits.steps[t].actions for t in steps]),
        objective.budget,
    )


def learn_rules(
    objective: Objective,
    learner: Learner,
    features: Sequence[StepFeatures],
    covariates: Sequence[BinnedFeatures],
    episode_folds: IntArray,
    labels: Sequence[Any],
) -> list[FittedRules]:
    """Return the rules of each step.

    Only a budget needs `covariates`, which are those of `Occupancy`. `labels` names the
    actions in the error for an infeasible budget.
    """
    # After a point treatment, the remaining steps have no decision to learn.
    remaining = (OBSERVED_STEP,) * (len(objective.fits.steps) - len(features))
    later_policies: list[EvaluatedPolicy] = [remaining] * (FOLDS + 1)
    rules_by_step: list[list[Rule]] = []
    scored_steps: list[tuple[_StepLearner, list[ScoreGroup]]] = []
    scoring_folds = _ScoringFolds(objective.fits, episode_folds)
    for t in reversed(range(len(features))):
        own = features[t]
        fitter = build_fitter(
            objective, [t], own.values, own.is_categorical, episode_folds
        )
        step = _StepLearner(objective, learner, t, fitter, scoring_folds)
        groups: Iterable[ScoreGroup] = step.iterate_scores(later_policies)
        if objective.budget:
            groups = list(groups)
            scored_steps.insert(0, (step, groups))
        rules = [rule for group in groups for rule in step.fit_rules(*group)]
        rules_by_step.insert(0, rules)
        if t:
            later_policies = [
                (_apply_rule(objective, rule, own, t), *later)
                for rule, later in zip(rules, later_policies, strict=True)
            ]
    if not objective.budget:
        return [FittedRules(rules, np.empty(0)) for rules in rules_by_step]
    occupancies = [
        Occupancy.from_episodes(objective.fits, covariates, folds[episode_folds])
        for folds in get_training_folds()
    ]
    return _refit_forward(scored_steps, rules_by_step, occupancies, labels)


def _refit_forward(
    scored_steps: Sequence[tuple[_StepLearner, list[ScoreGroup]]],
    rules_by_step: Sequence[list[Rule]],
    occupancies: Sequence[Occupancy],
    labels: Sequence[Any],
) -> list[FittedRules]:
    """Refit each rule to its scores, with the budget on the histories that reach it."""
    results = []
    for (step, groups), initial_rules in zip(scored_steps, rules_by_step, strict=True):
        features, rules = step.fitter.features, list(initial_rules)
        by_rule = [(scores, mask[None]) for scores, folds in groups for mask in folds]
        fitter = step.fitter
        for index, occupancy in enumerate(occupancies if step.step else ()):
            rules[index], fitter = step.refit_rule(
                rules[index], by_rule[index], occupancy
            )
        location = f" at step {step.step + 1}" * (len(scored_steps) > 1)
        shares = fitter.check_budget(rules[-1], labels, location)
        results.append(FittedRules(rules, shares))
        if len(results) < len(scored_steps):
            occupancies = [
                occupancy.advance_step(rule.predict_actions(features))
                for occupancy, rule in zip(occupancies, rules, strict=True)
            ]
    return results


def _apply_rule(
    objective: Objective, rule: Rule, features: StepFeatures, step: int
) -> StepPolicy:
    """Return `rule` as a later step of the policies that the earlier steps score."""
    fits, policy = (
        objective.fits,
        build_step_policy(rule.predict_actions(features.values)),
    )
    scale = np.minimum(objective.max_later_ratio / fits.inverse_propensities[step], 1)
    policy = replace(policy, action_scale=scale)
    if features.stacked is None:
        return policy
    starts = fits.transitions.starts
    by_step = np.split(rule.predict_actions(features.stacked), starts[2:-1] - starts[1])
    stacked_rule = stack_rule(fits.transitions, list(map(build_step_policy, by_step)))
    return replace(policy, stacked_rule=stacked_rule)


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


@dataclass(frozen=True, eq=False)
class _StepLearner:
    objective: Objective
    learner: Learner
    step: int
    fitter: RuleFitter
    folds: _ScoringFolds

    def fit_rules(self, scores: FloatArray, training_folds: BoolArray) -> list[Rule]:
        """Fit a rule to `scores` for each row of `training_folds`."""
        fitter, learner = self.fitter, self.learner
        if learner.method == "tree":
            min_leaf = learner.get_min_leaf(len(fitter.weights))
            return [*fitter.fit_trees(scores, training_folds, learner.depth, min_leaf)]
        return [self._fit_linear_rule(scores, folds) for folds in training_folds]

    def refit_rule(
        self, rule: Rule, group: ScoreGroup, occupancy: Occupancy
    ) -> tuple[Rule, RuleFitter]:
        """Return the rule for the one `group` under `occupancy`, and its fitter.

        The weights are raked on a rule's actions, so they are updated until the new
        rule's shares are stable.
        """
        features, (folds,) = self.fitter.features, group[1]
        actions = [rule.predict_actions(features)]
        updated = replace(self.fitter, occupancy=occupancy.compute_weights(*actions))
        for _ in range(_MAX_REFITS):
            fitter = updated
            (rule,) = replace(self, fitter=fitter).fit_rules(*group)
            actions.insert(0, rule.predict_actions(features))
            updated = replace(fitter, occupancy=occupancy.compute_weights(*actions))
            if not folds[fitter.row_folds].any() or np.allclose(
                updated.compute_shares(rule, folds),
                fitter.compute_shares(rule, folds),
                rtol=_SHARE_TOLERANCE,
            ):
                break
        return rule, fitter

    def iterate_scores(
        self, later_policies: Sequence[EvaluatedPolicy]
    ) -> Iterator[ScoreGroup]:
        """Score each rule under its own later rules, so no test fold leaks back."""
        compute_scores, is_q = self.objective.compute_scores, self.learner.method == "q"
        if is_q:
            compute_scores = self.objective.compute_fitted_values
        fold_sets = self.folds.by_q_rule if is_q else self.folds.by_rule
        groups = [(folds, [rule]) for rule, folds in enumerate(fold_sets)]
        if not is_q and not later_policies[0]:
            # The last step has no later rules, so its rules share their scores.
            count = FOLDS + (fold_sets[-1] is self.folds.restricted)
            groups[:count] = [(self.folds.restricted, [*range(count)])]
        for folds, rules in groups:
            scores = compute_scores(folds, self.step, later_policies[rules[0]])
            yield self.objective.sign * scores, get_training_folds()[rules]

    def _fit_linear_rule(
        self, scores: FloatArray, training_folds: BoolArray
    ) -> LinearRule:
        fitter, is_final = self.fitter, training_folds.all()
        if self.learner.method == "q":
            # A fold's fit has values on its test episodes, and the final fit on all.
            is_valid = ~training_folds[fitter.row_folds] | is_final
            rule = fitter.fit_least_squares_rule(
                scores, training_folds, self.objective.sign, is_valid
            )
        else:
            rule = fitter.fit_linear_rule(scores, training_folds, self.objective.solver)
        return rule.round_coefficients(fitter.features) if is_final else rule

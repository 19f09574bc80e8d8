"""Backward induction: learning a rule for each step, from the last to the first.

Besides the final policy, one policy is learned for each evaluation fold, without that
fold's episodes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from confsens.arrays import BoolArray, FloatArray, IntArray
from confsens.data.episodes import EpisodeData
from confsens.data.step_policy import OBSERVED_STEP, EvaluatedPolicy, StepPolicy
from confsens.data.transitions import stack_rule
from confsens.errors import DataError
from confsens.learning.checkpoints import FoldSubset
from confsens.learning.objective import Objective
from confsens.learning.rule_fitting import RuleFitter
from confsens.learning.rules import LinearRule, Rule, build_step_policy
from confsens.nuisance.fits import NuisanceFits
from confsens.nuisance.folds import FoldSet
from confsens.nuisance.splits import make_splits

METHODS = {"tree": "tree", "linear": "linear rule", "q": "Q rule", "table": "table"}
FOLDS = 5
# Above this many episodes, outcome models on two folds are as accurate as on four.
_LARGE_SAMPLE_SIZE = 200_000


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
    episode_folds: IntArray,
    labels: Sequence[Any],
) -> list[list[Rule]]:
    """Return, by step, each fold's rule followed by the final rule.

    `labels` names the actions in the error for an infeasible budget.
    """
    # After a point treatment, the remaining steps have no decision to learn.
    remaining = (OBSERVED_STEP,) * (len(objective.fits.steps) - len(features))
    later_policies: list[EvaluatedPolicy] = [remaining] * (FOLDS + 1)
    rules_by_step: list[list[Rule]] = []
    scoring_folds = _ScoringFolds(objective.fits, episode_folds)
    for t in reversed(range(len(features))):
        own = features[t]
        fitter = build_fitter(
            objective, [t], own.values, own.is_categorical, episode_folds
        )
        step = _StepLearner(objective, learner, t, fitter, scoring_folds)
        rules = step.fit_rules(later_policies)
        location = f" at step {t + 1}" * (len(features) > 1)
        fitter.check_budget(rules[-1], labels, location)
        rules_by_step.insert(0, rules)
        if t:
            later_policies = [
                (_apply_rule(objective.fits, rule, own), *later)
                for rule, later in zip(rules, later_policies, strict=True)
            ]
    return rules_by_step


def _apply_rule(fits: NuisanceFits, rule: Rule, features: StepFeatures) -> StepPolicy:
    policy = build_step_policy(rule.predict_actions(features.values))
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

    def fit_rules(self, later_policies: Sequence[EvaluatedPolicy]) -> list[Rule]:
        """Fit each rule under its own later rules, so that no test fold leaks back."""
        fitter, learner = self.fitter, self.learner
        if learner.method == "tree":
            min_leaf = learner.get_min_leaf(len(fitter.weights))
            return [
                rule
                for scores, folds in self._iterate_scores(later_policies)
                for rule in fitter.fit_trees(scores, folds, learner.depth, min_leaf)
            ]
        if learner.method == "q":
            rules = [self._fit_q_rule(*pair) for pair in enumerate(later_policies)]
        else:
            rules = [
                fitter.fit_linear_rule(scores, folds, self.objective.solver)
                for scores, training_folds in self._iterate_scores(later_policies)
                for folds in training_folds
            ]
        return [*rules[:-1], rules[-1].round_coefficients(fitter.features)]

    def _iterate_scores(
        self, later_policies: Sequence[EvaluatedPolicy]
    ) -> Iterator[tuple[FloatArray, BoolArray]]:
        """Yield signed scores, with the training folds of the rules that use them."""
        fold_sets, training_folds = self.folds.by_rule, get_training_folds()
        groups = [(folds, [rule]) for rule, folds in enumerate(fold_sets)]
        if not later_policies[0]:
            # The last step has no later rules, so its rules share their scores.
            count = FOLDS + (fold_sets[-1] is self.folds.restricted)
            groups[:count] = [(self.folds.restricted, [*range(count)])]
        for folds, rules in groups:
            later = later_policies[rules[0]]
            scores = self.objective.compute_scores(folds, self.step, later)
            yield self.objective.sign * scores, training_folds[rules]

    def _fit_q_rule(self, index: int, later: EvaluatedPolicy) -> LinearRule:
        folds, training_folds = self.folds.by_q_rule[index], get_training_folds()[index]
        values = self.objective.compute_fitted_values(folds, self.step, later)
        # A fold's fit has values on its test episodes, and the final fit on all.
        is_valid = ~training_folds[self.fitter.row_folds] | training_folds.all()
        sign = self.objective.sign
        return self.fitter.fit_least_squares_rule(
            sign * values, training_folds, sign, is_valid
        )

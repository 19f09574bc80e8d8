"""Learned rules as a policy, evaluated out of fold on their training episodes."""

from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from confsens.arrays import BoolArray, FloatArray, IntArray
from confsens.data.context import FormulaContext
from confsens.data.episodes import EpisodeData, LearningFolds, StepPolicy
from confsens.data.features import UNKNOWN, Features, Fingerprints
from confsens.diagnostics.checks import Finding, build_finding
from confsens.errors import DataError
from confsens.formula.history import ColumnReference
from confsens.learning.rules import DEFER, LinearRule, Rule, TreeRule, build_step_policy
from confsens.learning.tree import Leaf, get_path_mask, list_leaves
from confsens.models.folds import make_splits
from confsens.policies.evaluation import SelfEvaluatingPolicy, get_action_code

FOLDS = 5  # for out-of-fold evaluation; see `get_training_folds`
_RULE_NAMES = {"linear": "linear rule", "q": "Q rule"}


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


@dataclass(frozen=True, eq=False)
class StepRule:
    """The rule of one step, with the metadata and statistics needed to display it.

    `option_counts` maps each option to its number of training rows. For a tree,
    `leaf_sizes` is the number of training rows per leaf, from left to right. For a
    linear rule, `term_means` and `term_stds` are the moments of its terms.
    """

    rule: Rule
    features: Features
    action: Hashable
    action_labels: tuple[Any, ...]
    option_counts: Mapping[int, int]
    leaf_sizes: tuple[int, ...] = ()
    term_means: FloatArray = field(default_factory=lambda: np.zeros(0))
    term_stds: FloatArray = field(default_factory=lambda: np.zeros(0))

    @property
    def row_count(self) -> int:
        return sum(self.option_counts.values())

    def format_option(self, code: int) -> str:
        if code == DEFER:
            return "defer"
        return f"{self.action} = {self.action_labels[code]!r}"


def build_step_rule(
    rule: Rule,
    features: Features,
    values: FloatArray,
    action: Hashable,
    action_labels: tuple[Any, ...],
) -> StepRule:
    """Return a `StepRule` with statistics computed on the feature matrix `values`."""
    frequencies = np.bincount(rule.predict_actions(values) - DEFER).tolist()
    counts = {code: count for code, count in enumerate(frequencies, DEFER) if count}
    step = StepRule(rule, features, action, action_labels, counts)
    if isinstance(rule, TreeRule):
        masks = (get_path_mask(path, values) for path, _ in list_leaves(rule.tree))
        return replace(step, leaf_sizes=tuple(int(mask.sum()) for mask in masks))
    if isinstance(rule, LinearRule):
        terms = values[len(features.levels) :]
        return replace(step, term_means=terms.mean(axis=1), term_stds=terms.std(axis=1))
    return step


@dataclass(frozen=True, eq=False)
class TrainingFolds:
    """Each training episode's fold, and by step the rule learned without each fold."""

    fingerprints: Fingerprints
    episode_folds: IntArray
    rules: tuple[tuple[Rule, ...], ...]


@dataclass(frozen=True, eq=False, repr=False)
class LearnedRules(SelfEvaluatingPolicy):
    """A rule for each step, and for each fold the rules that were learned without it.

    On data with more steps, the last rule applies at the remaining ones. A stationary
    policy has exactly one rule, which was learned for all steps. A policy that was
    loaded from a file has no `_training`, so it is evaluated as a fixed rule.
    """

    _method: str
    _steps: tuple[StepRule, ...]
    _is_stationary: bool
    _training: TrainingFolds | None

    def evaluate_step(self, context: FormulaContext, step: int) -> StepPolicy:
        """Return the decisions at `step`, out of fold for the training episodes."""
        index = min(context.get_rule_step(step), len(self._steps) - 1)
        learned = self._steps[index]
        references = learned.features.formula.list_references(step)
        context.leakage_checker.check_references("The learned policy", references, step)
        features = learned.features.evaluate(context.history.build_view([step]))
        folds = self._get_folds(context)[context.timeline.get_episodes(step)]
        if context.rule_fold is not None:
            folds = np.full(len(folds), context.rule_fold)
        actions = np.empty(len(folds), dtype=np.intp)
        for fold in range(FOLDS + 1):
            rule = learned.rule
            if self._training is not None and fold < FOLDS:
                rule = self._training.rules[index][fold]
            rows = np.flatnonzero(folds == fold)
            actions[rows] = rule.predict_actions(features.take(rows, axis=1))
        policy = build_step_policy(actions)
        labels = learned.action_labels
        probabilities = {
            get_action_code(labels[action], context.action_labels): probability
            for action, probability in policy.action_probabilities.items()
        }
        return replace(policy, action_probabilities=probabilities)

    def list_references(self, step: int) -> list[ColumnReference]:
        factors = self._steps[min(step, len(self._steps) - 1)].features.formula.factors
        return [reference for factor in factors for reference in factor.references]

    def get_learning_folds(self, context: FormulaContext) -> LearningFolds | None:
        folds = self._get_folds(context)
        # No rule has seen the other episodes, which form a last fold.
        is_unseen = np.column_stack([~get_training_folds(), [True] * (FOLDS + 1)])
        return LearningFolds(folds, is_unseen) if (folds < FOLDS).any() else None

    def check_evaluation(
        self, name: Hashable, context: FormulaContext, n_steps: int
    ) -> Iterator[Finding]:
        """Report whether the rule or the procedure is evaluated on these data."""
        is_training = self._get_folds(context) < FOLDS
        if self._training is None:
            yield build_finding("loaded_policy_evaluation", name=name)
        elif is_training.any():
            yield build_finding(
                "out_of_fold_evaluation",
                name=name,
                count=int(is_training.sum()),
                total=len(is_training),
                fraction=get_training_folds()[0].mean(),
            )
        else:
            yield build_finding("fixed_rule_evaluation", name=name)
        if n_steps > len(self._steps) and not self._is_stationary:
            yield build_finding("last_rule_repeated", name=name, count=len(self._steps))

    def drop_fold_rules(self) -> Self:
        """Return the policy that applies the final rules to training episodes too."""
        rules = tuple((step.rule,) * FOLDS for step in self._steps)
        training = self._training and replace(self._training, rules=rules)
        return replace(self, _training=training)

    def defer_everywhere(self) -> Self:
        """Return observed practice: every step's and every fold's rule is `DEFER`."""
        steps = tuple(
            replace(
                step,
                rule=TreeRule(Leaf(DEFER)),
                option_counts={DEFER: step.row_count},
                leaf_sizes=(step.row_count,),
            )
            for step in self._steps
        )
        return replace(self, _steps=steps).drop_fold_rules()

    def _get_folds(self, context: FormulaContext) -> IntArray:
        """Return each episode's fold, or `FOLDS` if it is not a training episode."""
        if self._training is None:
            return np.full(context.timeline.n_episodes, FOLDS)
        matches = self._training.fingerprints.match_episodes(context)
        return np.where(
            matches == UNKNOWN, FOLDS, self._training.episode_folds[matches]
        )

    def __repr__(self) -> str:
        return f"learned {_RULE_NAMES.get(self._method, self._method)}"

"""Learned rules as a policy, evaluated out of fold on their training episodes."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from confsens.arrays import IntArray
from confsens.data.episodes import LearningFolds, StepPolicy
from confsens.data.fingerprints import UNKNOWN, Fingerprints
from confsens.data.preprocessing import FormulaContext
from confsens.diagnostics.checks import Finding, build_finding
from confsens.formula.history import ColumnReference
from confsens.learning.backward import FOLDS, METHODS, get_training_folds
from confsens.learning.rules import Rule, build_step_policy
from confsens.policies.evaluation import SelfEvaluatingPolicy, get_action_code
from confsens.reporting.learning import StepRule, build_deferring_rule


@dataclass(frozen=True, eq=False, repr=False)
class LearnedRules(SelfEvaluatingPolicy):
    """A rule for each step, and for each fold the rules that were learned without it.

    On data with more steps, the last rule applies at the remaining ones. A stationary
    policy has exactly one rule, which was learned for all steps. A policy that was
    loaded from a file has no `_fingerprints`, so it is evaluated as a fixed rule.
    """

    _method: str
    _steps: tuple[StepRule, ...]
    _fold_rules: tuple[tuple[Rule, ...], ...]
    _fingerprints: Fingerprints | None
    _training_episode_folds: IntArray
    _is_stationary: bool = field(default=False, kw_only=True)

    def evaluate_step(self, context: FormulaContext, step: int) -> StepPolicy:
        """Return the decisions at `step`, out of fold for the training episodes."""
        index, history = (
            min(context.get_rule_step(step), len(self._steps) - 1),
            context.history,
        )
        learned = self._steps[index]
        references = learned.features.formula.list_references(step)
        context.leakage_checker.check_references("The learned policy", references, step)
        features = learned.features.evaluate(history.build_view([step]))
        folds = self._get_folds(context)[history.timeline.get_episodes(step)]
        if context.rule_fold is not None:
            folds = np.full(len(folds), context.rule_fold)
        actions = np.empty(len(folds), dtype=np.intp)
        for fold, rule in enumerate((*self._fold_rules[index], learned.rule)):
            rows = np.flatnonzero(folds == fold)
            actions[rows] = rule.predict_actions(features.take(rows, axis=1))
        policy = build_step_policy(actions)
        probabilities = {
            get_action_code(
                learned.action_labels[action], context.action_labels
            ): probability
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
        if self._fingerprints is None:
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

    def drop_fold_rules(self) -> LearnedRules:
        """Return the policy that applies the final rules to training episodes too."""
        fold_rules = tuple((step.rule,) * FOLDS for step in self._steps)
        final = replace(self, _fold_rules=fold_rules)
        final._fold_cache.update(self._fold_cache)
        return final

    def set_training_context(self, context: FormulaContext) -> None:
        """Record that `context` has the training episodes, so they need no matching."""
        self._fold_cache[context] = self._training_episode_folds

    def defer_everywhere(self) -> LearnedRules:
        """Return observed practice: every step's and every fold's rule is `DEFER`."""
        steps = tuple(map(build_deferring_rule, self._steps))
        return replace(self, _steps=steps).drop_fold_rules()

    @cached_property
    def _fold_cache(self) -> WeakKeyDictionary[FormulaContext, IntArray]:
        return WeakKeyDictionary()

    def _get_folds(self, context: FormulaContext) -> IntArray:
        """Return each episode's fold, or `FOLDS` if it is not a training episode."""
        if self._fingerprints is None:
            return np.full(context.history.timeline.n_episodes, FOLDS)
        context = context.original or context
        if context not in self._fold_cache:
            matches = self._fingerprints.match_episodes(context)
            folds = self._training_episode_folds[matches]
            self._fold_cache[context] = np.where(matches == UNKNOWN, FOLDS, folds)
        return self._fold_cache[context]

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_fold_cache"}

    def __repr__(self) -> str:
        return f"learned {METHODS[self._method]}"

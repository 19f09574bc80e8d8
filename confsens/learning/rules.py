"""Learned rules for one step, which map each row to an action code or `DEFER`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from confsens.arrays import FloatArray, IntArray
from confsens.data.episodes import Step, StepPolicy
from confsens.learning.cut_search import NO_ACTION
from confsens.learning.tree import Leaf, Tree, predict_tree

DEFER = NO_ACTION
_MIN_SIGNIFICANT_DIGITS = 6


@dataclass(frozen=True)
class TreeRule:
    """A tree whose leaves hold action codes."""

    tree: Tree

    @classmethod
    def from_options(cls, tree: Tree, options: tuple[int, ...]) -> TreeRule:
        """Build the rule from a tree whose leaves hold indices into `options`."""
        return cls(_recode_leaves(tree, options))

    def predict_actions(self, features: FloatArray) -> IntArray:
        return predict_tree(self.tree, features)


@dataclass(frozen=True, eq=False)
class LinearRule:
    """Selects the option that maximises `sign` times its linear score.

    Scores are an intercept plus a linear function of the trailing features, and ties go
    to the first option. An option with a tree in `guards` is allowed only where that
    tree predicts 1. If no option is allowed, the rule returns `DEFER`.
    """

    options: tuple[int, ...]
    coefficients: FloatArray
    sign: float
    guards: Mapping[int, Tree]

    def compute_scores(self, features: FloatArray) -> FloatArray:
        slopes = self.coefficients[:, 1:]
        terms = features[len(features) - slopes.shape[1] :]
        return self.coefficients[:, :1] + slopes @ terms

    def compute_allowed_scores(self, features: FloatArray) -> FloatArray:
        """Return `sign` times the scores, and −∞ where a guard excludes the option."""
        signed_scores = self.sign * self.compute_scores(features)
        for option, guard in self.guards.items():
            is_disallowed = predict_tree(guard, features) == 0
            signed_scores[self.options.index(option), is_disallowed] = -np.inf
        return signed_scores

    def predict_actions(self, features: FloatArray) -> IntArray:
        signed_scores = self.compute_allowed_scores(features)
        best_actions = np.array(self.options)[signed_scores.argmax(axis=0)]
        return np.where(signed_scores.max(axis=0) > -np.inf, best_actions, DEFER)

    def round_coefficients(self, features: FloatArray) -> LinearRule:
        """Round to the fewest digits that preserve the predictions on `features`."""
        actions = self.predict_actions(features)
        for digits in range(_MIN_SIGNIFICANT_DIGITS, 17):
            rounded = [
                [float(f"{x:.{digits}g}") for x in row] for row in self.coefficients
            ]
            candidate = replace(self, coefficients=np.array(rounded) + 0.0)  # no −0.0
            if np.array_equal(candidate.predict_actions(features), actions):
                return candidate
        return self


@dataclass(frozen=True, eq=False)
class TableRule:
    """An action code for each level of the only feature."""

    actions: IntArray

    def predict_actions(self, features: FloatArray) -> IntArray:
        return self.actions[features[0].astype(np.intp)]


type Rule = TreeRule | LinearRule | TableRule


def build_step_policy(actions: IntArray) -> StepPolicy:
    """Return the deterministic policy that takes `actions`, one code per row."""
    used_codes = np.flatnonzero(np.bincount(actions - DEFER)) + DEFER
    probabilities = {
        code: 1.0 if len(used_codes) == 1 else 1.0 * (actions == code)
        for code in used_codes.tolist()
    }
    observed_probability = probabilities.pop(DEFER, 0.0)
    return StepPolicy(probabilities, observed_probability)


def split_actions(steps: Sequence[Step], actions: IntArray) -> list[IntArray]:
    """Split the stacked decisions' `actions` by step. The other rows get `DEFER`."""
    parts = np.split(actions, np.cumsum([step.decision_count for step in steps])[:-1])
    return [s.expand_decisions(x, DEFER) for s, x in zip(steps, parts, strict=True)]


def _recode_leaves(tree: Tree, options: tuple[int, ...]) -> Tree:
    if isinstance(tree, Leaf):
        return Leaf(DEFER if tree.action == NO_ACTION else options[tree.action])
    return replace(
        tree,
        left=_recode_leaves(tree.left, options),
        right=_recode_leaves(tree.right, options),
    )

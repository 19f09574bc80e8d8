"""A policy that has been evaluated at the recorded decisions."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from confsens.arrays import BoolArray, FloatArray, IntArray, RowIndex, sum_by_group

type Probability = FloatArray | float


@dataclass(frozen=True, eq=False)
class LearningFolds:
    """Each episode's fold. Row f of `is_unseen` marks those that rule f never saw."""

    episode_folds: IntArray
    is_unseen: BoolArray


@dataclass(frozen=True, eq=False)
class StackedRule:
    """By action, the stacked rows at which a rule takes it, and its probabilities.

    Rows with the same state and probabilities have the same value, so `parts` has only
    their entry in `representatives`. Its last entry stands for the end of an episode.

    A learned policy has a rule for each fold of its training episodes. `get_fold_rule`
    applies one of them to every episode.
    """

    parts: Mapping[int, tuple[RowIndex, FloatArray]]
    representatives: IntArray
    learning_folds: LearningFolds | None = None
    get_fold_rule: Callable[[int], StackedRule] | None = None

    def merge_rows(self, values: FloatArray) -> FloatArray:
        """Sum (batch, stacked rows + 1) `values` into the representative rows."""
        return sum_by_group(values, self.representatives)


@dataclass(frozen=True, eq=False)
class StepPolicy:
    """A policy at one step: the probability of each action, and of `observed()`.

    Attributes
    ----------
    uncancelled_probabilities : dict, optional
        Set by a contrast, to the part of each probability that is not shared.
    unsupported_probabilities : dict
        The probability that violates positivity. It is not in `action_probabilities`.
    is_unobservable : array, optional
        The decisions after which censoring is certain.
    has_absent_weight : bool
        Whether the limits must allow for importance weight that the sample lacks.
    action_scale, censoring_scale : array or float
        Factors on the step's weights, which truncate their cumulative product.
    stacked_rule : StackedRule, optional
        For a pooled outcome model, this step's rule at the decisions of all steps.
    """

    action_probabilities: Mapping[int, Probability]
    observed_probability: Probability = 0.0
    uncancelled_probabilities: Mapping[int, Probability] | None = None
    unsupported_probabilities: Mapping[int, Probability] = field(default_factory=dict)
    is_unobservable: BoolArray | None = None
    has_absent_weight: bool = False
    action_scale: Probability = 1.0
    censoring_scale: Probability = 1.0
    stacked_rule: StackedRule | None = None

    @property
    def unsupported_probability(self) -> Probability:
        return sum(self.unsupported_probabilities.values(), 0.0)

    @property
    def has_unsupported(self) -> bool:
        return bool(self.unsupported_probabilities) or self.is_unobservable is not None

    @property
    def confounded_probabilities(self) -> Mapping[int, Probability]:
        """The part of each action's probability that confounding can bias."""
        if self.uncancelled_probabilities is None:
            return self.action_probabilities
        return self.uncancelled_probabilities

    def has_same_probabilities(self, other: StepPolicy) -> bool:
        left, right = self.action_probabilities, other.action_probabilities
        pairs = [(self.observed_probability, other.observed_probability)]
        pairs += [(left.get(a, 0.0), right.get(a, 0.0)) for a in {*left, *right}]
        return all(np.all(np.abs(a - b) <= 1e-14) for a, b in pairs)


type EvaluatedPolicy = tuple[StepPolicy, ...]

OBSERVED_STEP = StepPolicy({}, observed_probability=1.0)


def shares_actions(policy: EvaluatedPolicy, others: Iterable[EvaluatedPolicy]) -> bool:
    """Return whether one of `others` takes an action of `policy` at the same step."""
    return any(
        step.action_probabilities.keys() & other_step.action_probabilities.keys()
        for other in others
        for step, other_step in zip(policy, other, strict=False)
    )

"""The outcome that an estimator scores: rewards by step, and how to model them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from confsens.arrays import BoolArray, FloatArray, take_rows
from confsens.cache import Digestible
from confsens.data.episodes import EpisodeData
from confsens.errors import DataError


@dataclass(frozen=True, eq=False)
class Outcome(Digestible):
    """Discounted rewards by step, each of shape (n_outcomes, episodes still running).

    Attributes
    ----------
    is_binary : bool
        Whether the return to go takes at most two values at every step.
    is_binomial : bool
        Whether formula models use the logit link rather than the identity.
    is_auxiliary : bool
        Whether to fit by least squares even if a scikit-learn estimator is declared.
    extra_regressors : list of (n_outcomes, n_regressors, n_rows) arrays, optional
        Regressors to append to each step's outcome model.
    modifiers : (n_terms, n_episodes) array, optional
        The terms of `by=`, which join the hinge terms wherever those are used.
    lowest_returns : dict of step to (n_outcomes, n_episodes) array
        Each episode's lowest possible return to go, in place of the sample's minimum.
    horizon : Horizon, optional
        For `Surv`, whose rewards are then the events observed by that time.
    is_pooled : bool
        Whether each step's model is fitted on the transitions of all steps.
    """

    data: EpisodeData
    rewards: Sequence[FloatArray]
    is_binary: bool = False
    is_binomial: bool = False
    is_auxiliary: bool = False
    extra_regressors: Sequence[FloatArray] | None = None
    modifiers: FloatArray | None = None
    lowest_returns: Mapping[int, FloatArray] = field(default_factory=dict)
    horizon: Horizon | None = None
    is_pooled: bool = False
    _cache: dict[int, ReturnToGo] = field(
        default_factory=dict, init=False, compare=False
    )

    @property
    def returns(self) -> FloatArray:
        """Each episode's total return, for the first outcome."""
        return self._returns_to_go[0][0]

    @property
    def uncensored_returns(self) -> FloatArray:
        return self.returns[self.data.is_complete]

    @property
    def horizon_weights(self) -> FloatArray | float:
        """The censoring weights of `Surv`, which the policies' weights leave out."""
        return 1.0 if self.horizon is None else self.horizon.censoring_weights

    def get_return_to_go(self, step: int) -> ReturnToGo:
        if step not in self._cache:
            rows = self.data.steps[step].rows
            values = take_rows(self._returns_to_go[step], rows)
            self._cache[step] = _summarize_returns(values, self.data.is_complete[rows])
        return self._cache[step]

    def get_extreme_returns(self, step: int, signs: FloatArray) -> FloatArray:
        """Return the lowest return to go where `signs` is 1, and else the highest."""
        returns = self.get_return_to_go(step)
        lowest = returns.minimum
        if step in self.lowest_returns:
            lowest = take_rows(self.lowest_returns[step], self.data.steps[step].rows)
        elif step == 0 and self.binary_range is not None:
            return np.where(signs > 0, *self.binary_range)
        return np.where(signs > 0, lowest, returns.maximum)

    def get_modifiers(self, step: int) -> FloatArray | None:
        """Return `modifiers` on the step's rows, with a leading batch axis."""
        rows = self.data.steps[step].rows
        return None if self.modifiers is None else take_rows(self.modifiers, rows)[None]

    @cached_property
    def binary_range(self) -> tuple[float, float] | None:
        """The two possible returns of a binary outcome, and otherwise None."""
        if not self.is_binary:
            return None
        returns = self.uncensored_returns
        minimum, maximum = float(returns.min()), float(returns.max())
        if minimum < maximum:
            return minimum, maximum
        return (0.0, 1.0) if minimum in (0, 1) else None

    @cached_property
    def stacked_rewards(self) -> FloatArray:
        """The undiscounted reward of each transition."""
        return self._stack_undiscounted(self.rewards)

    @cached_property
    def stacked_returns(self) -> Outcome:
        """Each transition's return to go, which gives a pooled model its range."""
        assert self.data.transitions is not None
        returns = [self._stack_undiscounted(self._returns_to_go)]
        flags = (self.is_binary, self.is_binomial, self.is_auxiliary)
        return Outcome(self.data.transitions.data, returns, *flags)

    def _stack_undiscounted(self, by_step: Sequence[FloatArray]) -> FloatArray:
        assert self.data.transitions is not None
        discount = self.data.transitions.discount
        return np.hstack([x / (discount**t or 1) for t, x in enumerate(by_step)])

    @cached_property
    def _returns_to_go(self) -> list[FloatArray]:
        return _accumulate_rewards(self.rewards)


@dataclass(frozen=True, eq=False)
class ReturnToGo:
    """The return from one step on, for the episodes that decide at that step.

    `values` has shape (n_outcomes, n_rows). The statistics have shape (n_outcomes, 1)
    and exclude censored episodes.
    """

    values: FloatArray
    minimum: FloatArray
    maximum: FloatArray
    center: FloatArray
    scale: FloatArray


@dataclass(frozen=True, eq=False)
class Horizon:
    """The time by which a `Surv` outcome counts the event, and the censoring by then.

    `is_unobservable` marks the episodes that could hardly be followed so long.
    """

    time: float
    censoring_weights: FloatArray
    is_unobservable: BoolArray | None


def build_outcome(
    data: EpisodeData, rewards: Sequence[FloatArray], family: str | None
) -> Outcome:
    """Return the declared outcome. `family=None` is binomial for a binary return."""
    uncensored = [
        values[data.is_complete[: len(values)]]
        for values in _accumulate_rewards(rewards)
    ]
    is_binary = all(map(_has_two_values, uncensored))
    if family == "binomial" and not is_binary:
        minimum = min(values.min() for values in uncensored)
        maximum = max(values.max() for values in uncensored)
        if minimum < 0 or maximum > 1:
            raise DataError(
                "family='binomial' needs returns between 0 and 1, but they range from "
                f"{minimum:g} to {maximum:g}. Use family='gaussian'."
            )
    is_binomial = is_binary if family is None else family == "binomial"
    is_pooled = data.transitions is not None
    batches = [reward[None] for reward in rewards]
    return Outcome(data, batches, is_binary, is_binomial, is_pooled=is_pooled)


def place_final_rewards(totals: FloatArray, like: Outcome) -> list[FloatArray]:
    """Return rewards that pay (n_outcomes, n_episodes) `totals` at the last step."""
    counts = [reward.shape[1] for reward in like.rewards]
    rewards = [np.zeros((len(totals), count)) for count in counts]
    for reward, count, next_count in zip(
        rewards, counts, [*counts[1:], 0], strict=True
    ):
        reward[:, next_count:count] = totals[:, next_count:count]
    return rewards


def _accumulate_rewards(rewards: Sequence[FloatArray]) -> list[FloatArray]:
    totals = [rewards[-1]]
    for reward in reversed(rewards[:-1]):
        total = reward.copy()
        total[..., : totals[-1].shape[-1]] += totals[-1]
        totals.append(total)
    return totals[::-1]


def _summarize_returns(values: FloatArray, is_complete: BoolArray) -> ReturnToGo:
    is_mixed = is_complete.any() and not is_complete.all()
    known = values[:, is_complete] if is_mixed else values
    minimum, maximum = known.min(1, keepdims=True), known.max(1, keepdims=True)
    scale = np.where(maximum > minimum, known.std(1, keepdims=True), 0.0)
    center = known.mean(1, keepdims=True)
    return ReturnToGo(values, minimum, maximum, center, np.where(scale > 0, scale, 1.0))


def _has_two_values(values: FloatArray) -> bool:
    minimum, maximum = values.min(), values.max()
    distances = np.minimum(values - minimum, maximum - values)
    return bool((distances <= 1e-12 * (maximum - minimum)).all())

"""How far one episode that the sample lacks could move an estimate.

A bootstrap only reweights the observed episodes. If a rare event or a heavy tail
determines the mean, a sample without it has both a low estimate and a small standard
error. Each limit therefore allows for one more episode, as exact binomial limits do.

Confounding multiplies the odds of an event, so a rate of 0 would stay 0 at every Γ. The
bounds therefore allow for an absent event too.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from operator import attrgetter
from typing import Any

import numpy as np

from confsens.arrays import BoolArray, FloatArray, IntArray
from confsens.cache import compute_digest
from confsens.data.episodes import EvaluatedPolicy, Outcome, Stage
from confsens.estimators.scores import BoundGrid, Scores
from confsens.estimators.weights import (
    Weights,
    compute_importance_ratio,
    compute_leaving_probabilities,
    compute_tilted_ratio,
)
from confsens.models.fits import NuisanceFits
from confsens.models.folds import FoldContext, FoldSet, RowSelection
from confsens.models.regressions import FormulaRegression
from confsens.sensitivity.model import Sensitivity

_MIN_BOUNDARY_FRACTION = 0.8
_MAX_ORDER_STATISTICS = 30
_MAX_TAIL_FRACTION = 0.1
# Hill's index is noisy, and at 1 the tail would have no mean.
_MAX_TAIL_INDEX = 2 / 3
# Between these values of Hill's index, the allowance grows from none to all of it. The
# largest tenth of absolute residuals has 0.21 if normal, and 0.5 if exponential.
_LIGHT_INDEX, _HEAVY_INDEX = 0.3, 0.45
_MIN_TAIL_WEIGHTS = 10  # or half of them, since followers can be few
_MIN_PART_SIZE = 100  # an arm or a subgroup of this size has its own tail measured
_MAX_TAIL_EPISODES = 20_000


def find_event_range(outcome: Outcome) -> tuple[float, float] | None:
    """Return the range of a binary return, or of one that is mostly at a boundary.

    Discounting or grades of severity spread the events over several values.
    """
    if outcome.is_binary:
        return outcome.binary_range
    returns = outcome.uncensored_returns
    minimum, maximum = float(returns.min()), float(returns.max())
    fraction = max(float(np.mean(returns == end)) for end in (minimum, maximum))
    is_event = minimum < maximum and fraction > _MIN_BOUNDARY_FRACTION
    return (minimum, maximum) if is_event else None


def find_scale_range(outcome: Outcome) -> tuple[float, float] | None:
    """Return the range of a return with ties at an end, such as a count or a score.

    Such an end belongs to the scale, so any arm can reach it.
    """
    returns = outcome.uncensored_returns
    minimum, maximum = float(returns.min()), float(returns.max())
    count = max(np.count_nonzero(returns == end) for end in (minimum, maximum))
    return (minimum, maximum) if minimum < maximum and count > 1 else None


def has_binomial_units(outcome: Outcome) -> bool:
    """Return whether each sampling unit has one of two returns."""
    return outcome.binary_range is not None and outcome.data.clusters is None


@dataclass(frozen=True, eq=False)
class EventModel:
    """A return that is either low or high, and how `sensitivity` tilts its risks."""

    folds: FoldSet
    sensitivity: Sensitivity | None
    grid: BoundGrid
    event_range: tuple[float, float]
    outcome: Outcome

    @property
    def fits(self) -> NuisanceFits:
        return self.folds.fits

    @property
    def width(self) -> float:
        return self.event_range[1] - self.event_range[0]

    @cached_property
    def is_high(self) -> BoolArray:
        return self.outcome.returns > sum(self.event_range) / 2

    def decompose_weights(self, policy: EvaluatedPolicy) -> FloatArray:
        """Return the importance weights, then the part that each confounded step tilts.

        That part represents the episodes that took another action at the step. If
        drop-out is confounded, a last row has the part that represents it.
        """
        steps = tuple(self.sensitivity.steps if self.sensitivity else ())
        compute = partial(self._decompose_policy_weights, policy, steps)
        if self.outcome.horizon is None:
            weights = compute()
        else:  # a risk curve has the same policies at every horizon
            weights = self.folds.cache.get_or_compute(
                ("weights", policy, steps), compute
            )
            weights = weights * self.outcome.horizon_weights
        if self.sensitivity is None or not self.sensitivity.covers_drop_out:
            return weights
        return np.vstack([weights, weights[0] * self._drop_out_probabilities])

    @cached_property
    def _drop_out_probabilities(self) -> FloatArray:
        """Each episode's probability of drop-out before its return is known."""
        fits, outcome = self.fits, self.outcome
        if outcome.horizon is not None and fits.data.follow_up is not None:
            count = fits.data.follow_up.count_times(outcome.horizon.time)
            return -np.expm1(-fits.censoring_hazards.split_hazards(count)[1, 0])
        staying = np.ones(fits.n_episodes)
        for t, step in enumerate(outcome.data.steps):
            for stage in filter(attrgetter("is_drop_out"), step.censoring):
                staying[step.rows] *= 1 - compute_leaving_probabilities(fits, t, stage)
        return 1 - staying

    def _decompose_policy_weights(
        self, policy: EvaluatedPolicy, steps: tuple[int, ...]
    ) -> FloatArray:
        fits = self.fits
        weights = np.zeros((1 + len(steps), fits.n_episodes))
        weights[0] = Weights(fits, policy).final
        for part, t in zip(weights[1:], steps, strict=True):
            if t >= len(policy):  # after the horizon
                break
            rows, ratio = fits.steps[t].rows, compute_importance_ratio(fits, policy, t)
            odds = compute_tilted_ratio(fits, policy, t)
            part[rows] = weights[0, rows] * odds / np.where(ratio > 0, ratio, 1)
        return weights

    def allow_for_absent_events(
        self, policy: EvaluatedPolicy, scores: Scores, population: FloatArray | float
    ) -> Scores:
        """Widen the bounds by half an event, of a kind that no follower had.

        `population` weights the episodes, and has a mean of 1.
        """
        weights = self.decompose_weights(policy) * population
        is_tilted = (weights[1:] != 0).any(axis=0)
        has_high = (is_tilted & self.is_high).any()
        has_low = (is_tilted & ~self.is_high).any()
        if not is_tilted.any() or (has_high and has_low):
            return scores
        fraction = max(1 - float(self.fits.compute_mean(weights[0] * ~is_tilted)), 0)
        weights *= is_tilted * self.fits.weights
        size = weights[0].sum() ** 2 / (weights[0] @ weights[0])
        risks = np.array([not has_low, not has_high]) / (2 * (size + 1))
        shifts = (self.tilt_risks(risks, weights) - risks) @ [-1, 1]
        return replace(
            scores, values=scores.values + fraction * self.width * shifts[:, None]
        )

    def estimate_excess(self, weights: FloatArray) -> FloatArray:
        """Return the (rows, 2) change of the weighted sum from one more episode."""
        excess = np.zeros((self.grid.n_rows, 2))
        for sign in (1, -1) if weights[0].min() < 0 else (1,):
            arm = weights if sign > 0 else -weights
            positive, raises_value = np.maximum(arm[0], 0), self.is_high == (sign > 0)
            if total := positive.sum():
                rate, size = (
                    positive @ raises_value / total,
                    total**2 / (positive @ positive),
                )
                excess = np.maximum(excess, total * self.add_episode(rate, size, arm))
        return excess

    def choose_end_shares(self, weights: FloatArray, heaviness: float) -> FloatArray:
        """Return the share of `estimate_excess` that a scale's ends get, down and up.

        An arm that is mostly at one end has an event, and gets all of it. Otherwise a
        heavy tail gets the part of the range that lies beyond the arm's own returns.
        """
        shares, returns = np.zeros(2), self.outcome.returns
        for sign in (1, -1):
            if not (is_member := sign * weights[0] > 0).any():
                continue
            arm, own = sign * weights[0, is_member], returns[is_member]
            totals = [arm @ (own == end) for end in self.event_range]
            if max(totals) > _MIN_BOUNDARY_FRACTION * arm.sum():
                return np.ones(2)
            gaps = np.abs(np.subtract(self.event_range, [own.min(), own.max()]))
            shares = np.maximum(shares, heaviness * gaps[::sign] / self.width)
        return shares

    def add_episode(
        self, rate: FloatArray, size: FloatArray, weights: FloatArray
    ) -> FloatArray:
        """Return the (..., rows, 2) change of a mean of `size` episodes from one more.

        `rate` is the fraction of those whose return raises the mean.
        """
        risks = np.stack([1 - rate, rate], axis=-1)[..., None, :]
        augmented = risks + (1 - risks) / np.asarray(size)[..., None, None]
        after, before = self.tilt_risks(
            np.array(np.broadcast_arrays(augmented, risks)), weights
        )
        return self.width * (after - before)

    def tilt_risks(self, risks: FloatArray, weights: FloatArray) -> FloatArray:
        """Return the worst case of the (..., rows, 2) risks of the two returns."""
        risks = risks + np.zeros((self.grid.n_rows, 2))
        if self.sensitivity is None:
            return risks
        # A lower bound inflates the low return's risk, and an upper bound the high's.
        is_inflated = self.grid.row_signs[:, None] == np.array([1, -1])
        gamma = self.grid.row_gammas[:, None]
        positive, sensitivity = np.maximum(weights[0], 0), self.sensitivity
        fractions = np.clip(weights[1:] @ positive / (positive @ positive or 1), 0, 1)

        def tilt_choice(risks: FloatArray, fraction: float, *choice: Any) -> FloatArray:
            strength = np.where(
                is_inflated, sensitivity.compute_strength(gamma, *choice), 1
            )
            tilted, _ = sensitivity.model.tilt_risk(risks, strength)
            return risks + fraction * (tilted - risks)

        if sensitivity.covers_drop_out:
            risks = tilt_choice(risks, fractions[-1], 0, Stage.BEFORE_OUTCOME)
        by_step = list(zip(fractions, sensitivity.steps, strict=False))
        if sensitivity.uses_memoryless_pass(self.outcome):
            # Only the confounder of the step at which an event occurs can tilt it.
            tilted = np.array([tilt_choice(risks, *each) for each in by_step])
            return tilted.max(axis=0)
        for fraction, t in reversed(by_step):
            risks = tilt_choice(risks, fraction, t)
        return risks


def measure_tail_heaviness(
    folds: FoldSet,
    outcome: Outcome,
    policies: Sequence[EvaluatedPolicy],
    populations: Sequence[FloatArray],
    steps: Collection[int],
    is_weighting: bool,
) -> float:
    """Return 0 if all tails are as light as normal ones, rising to 1 for a heavy one.

    A score is a weight times a residual, plus a fitted value. Each is judged apart,
    since a product of light-tailed factors already looks heavy in a sample. Unless the
    estimator `is_weighting`, a weight multiplies a centred residual and skews the score
    far less, so only its square root is judged.
    """
    fits, inputs = folds.fits, (outcome, populations, steps)
    rows = slice(None, None, 1 + (fits.n_episodes - 1) // _MAX_TAIL_EPISODES)
    estimate = partial(_estimate_return_index, fits, rows, *inputs)
    indices = [folds.cache.get_or_compute(("tail", compute_digest(*inputs)), estimate)]
    for policy in policies:
        weights = Weights(fits, policy).final[rows] * fits.weights[rows]
        weights = weights[weights > 0] ** (1 if is_weighting else 0.5)
        count = min(_MIN_TAIL_WEIGHTS, len(weights) // 2)
        indices.append(_estimate_tail_index(weights, count))
    return float(np.interp(max(indices), [_LIGHT_INDEX, _HEAVY_INDEX], [0, 1]))


def _estimate_return_index(
    fits: NuisanceFits,
    episodes: slice,
    outcome: Outcome,
    populations: Sequence[FloatArray],
    steps: Collection[int],
) -> float:
    """Return the largest tail index of the returns and their residuals at `steps`."""
    is_known = np.zeros(fits.n_episodes, dtype=bool)
    is_known[episodes] = outcome.data.is_complete[episodes]
    returns = outcome.returns[is_known]
    samples = [returns - returns.mean()] if len(returns) else []
    for t in steps:
        step = fits.steps[t]
        rows = np.flatnonzero(is_known[step.rows])
        residuals = _compute_residuals(FoldContext(fits, is_known), outcome, t, rows)
        parts = [step.actions[rows] == a for a in fits.observed_actions[t]]
        parts += [weights[step.rows][rows] > 0 for weights in populations]
        samples.append(residuals)
        samples += [residuals[part] for part in parts if part.sum() >= _MIN_PART_SIZE]
    return max(_estimate_tail_index(np.abs(each), 1) for each in samples)


def _compute_residuals(
    fold: FoldContext, outcome: Outcome, step: int, rows: IntArray
) -> FloatArray:
    """Return the return to go minus its linear fit on the outcome formula's terms."""
    linear = replace(outcome, is_binomial=False, is_auxiliary=True)
    target, actions = (
        linear.get_return_to_go(step).values,
        fold.fits.steps[step].actions,
    )
    regression = FormulaRegression(fold, step, linear, target)
    residuals = target[0, rows]
    for action in np.unique(actions[rows]).tolist():
        is_taken = actions[rows] == action
        selection = RowSelection(rows[is_taken], actions[rows[is_taken]])
        residuals[is_taken] -= regression.predict(action, selection)[0]
    rounding = 1e-9 * linear.get_return_to_go(step).scale.item()
    return residuals * (np.abs(residuals) > rounding)


def _estimate_tail_index(values: FloatArray, min_count: int) -> float:
    """Return Hill's index of the largest tenth of `values`, or of `min_count`."""
    count = max(int(len(values) * _MAX_TAIL_FRACTION), min_count, 1)
    if len(values) <= count:
        return np.inf
    tail = np.partition(values, -count - 1)[-count - 1 :]
    logs = np.log(np.maximum(tail, 1e-9 * tail.max() or 1))
    return float(np.mean(logs[1:] - logs[0]))


def combine_excess(
    outcome: Outcome,
    heaviness: float,
    event_excess: FloatArray | None,
    episode_influence: FloatArray,
    unit_influence: FloatArray,
    sizes: FloatArray | None = None,
) -> FloatArray:
    """Return the (terms, rows, 2) change from one more episode, down and up."""
    if event_excess is not None and has_binomial_units(outcome):
        return event_excess
    # Events may affect a whole cluster, or exceed every observed one.
    is_event = find_event_range(outcome) is not None
    influence = unit_influence if is_event else episode_influence
    excess = heaviness * estimate_tail_excess(influence, sizes)
    return excess if event_excess is None else np.maximum(event_excess, excess)


def estimate_tail_excess(
    influence: FloatArray, sizes: FloatArray | None = None
) -> FloatArray:
    """Return the mean excess beyond the minimum and the maximum, on a last axis of 2.

    Each is extrapolated as a Pareto tail, with Hill's index. `sizes` has the number
    of units that each term on the first axis depends on; by default, all of them.
    """
    n_blocks = influence.shape[-1]
    counts = np.full(1, n_blocks) if sizes is None else np.minimum(sizes, n_blocks)
    counts = (counts * _MAX_TAIL_FRACTION).astype(int).clip(1, _MAX_ORDER_STATISTICS)
    counts = counts.reshape(-1, *[1] * influence.ndim)
    ordered, length = np.sort(influence, axis=-1), counts.max() + 1
    tails = np.stack([-ordered[..., :length], ordered[..., ::-1][..., :length]], -2)
    logs = np.log(np.maximum(tails, np.finfo(float).tiny))
    threshold = np.take_along_axis(logs, counts, axis=-1)
    index = np.maximum(logs - threshold, 0).sum(axis=-1) / counts[..., 0]
    index = np.minimum(index, _MAX_TAIL_INDEX)
    return np.maximum(tails[..., 0] * index / (1 - index), 0)

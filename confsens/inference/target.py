"""The target of an analysis: over whom scores are averaged, and on which terms."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import scipy

from confsens.arrays import BoolArray, FloatArray
from confsens.cache import Cache
from confsens.data.episodes import OBSERVED_STEP, EvaluatedPolicy, StepPolicy
from confsens.estimators.scores import BoundGrid
from confsens.estimators.weights import get_propensity_ceiling, truncate_weights
from confsens.models.fits import NuisanceFits
from confsens.models.folds import FoldSet
from confsens.models.propensity_influence import PropensityGradient

# In log odds: the episodes that stand for a trimming boundary.
_BOUNDARY_WIDTH = 0.25


@dataclass(frozen=True, eq=False)
class Population:
    """The `members`, within `trim`, and with overlap weights if `is_overlap`.

    Both refer to the first step's propensity of the first of `actions`, given one of
    the two.
    """

    members: BoolArray | None = None
    actions: tuple[int, int] | None = None
    trim: tuple[float, float] | None = None
    is_overlap: bool = False

    def restrict_to_members(self, members: BoolArray) -> Population:
        kept = members if self.members is None else members & self.members
        return replace(self, members=kept)

    def compute_weights(self, fits: NuisanceFits) -> FloatArray:
        """Return each episode's weight in the population, scaled to a mean of 1."""
        weights = np.ones(fits.n_episodes)
        if self.members is not None:
            weights *= self.members
        if self.actions is not None:
            share, total = self._compute_propensities(fits)
            if self.trim is not None:
                # A cell's proportion that equals a limit is kept despite rounding.
                weights *= share >= self.trim[0] - 1e-12
                weights *= share <= self.trim[1] + 1e-12
            if self.is_overlap:
                weights *= total * share * (1 - share)
        return weights / (fits.compute_mean(weights) or 1)

    def has_influence_function(self, fits: NuisanceFits) -> bool:
        """Return False for overlap weights from a scikit-learn model."""
        return not self.is_overlap or all(
            model.estimator is None for model in fits.data.propensity_designs
        )

    def compute_influence(
        self, folds: FoldSet, terms: FloatArray
    ) -> FloatArray | float:
        """Return the influence of the fitted propensity on the population's weights.

        (rows, episodes) `terms` are the estimates' derivatives in the log weights.
        """
        if self.actions is None:
            return 0.0
        share, _ = self._compute_propensities(folds.fits)
        slopes = np.array([1 - share, share]) * self.is_overlap
        if self.trim is not None:
            inner = scipy.special.expit(
                scipy.special.logit(self.trim) + np.array([1, -1]) * _BOUNDARY_WIDTH
            )
            # Higher log odds add episodes at the lower limit, and remove at the upper.
            flow = (1.0 * (share < inner[0]) - (share > inner[1])) / _BOUNDARY_WIDTH
            slopes += [flow, -flow]
        gradient = PropensityGradient(
            taken={0: np.zeros_like(terms)},
            by_action={
                (0, action): terms * slope
                for action, slope in zip(self.actions, slopes, strict=True)
            },
        )
        return folds.propensity_influence.compute_influence(gradient, len(terms))

    def _compute_propensities(
        self, fits: NuisanceFits
    ) -> tuple[FloatArray, FloatArray]:
        """Return the first action's share of the two propensities, and their sum."""
        assert self.actions is not None
        fits = fits.unconditional or fits
        first, second = (get_propensity_ceiling(fits, 0, a) for a in self.actions)
        total = first + second
        return first / np.where(total > 0, total, 1), total


@dataclass(frozen=True, eq=False)
class Group:
    """One population, in which Σ weight · x · (score − mask · x'β) = 0 defines β.

    A score includes the population's weights, and has a mean of 0 outside `arm_mask`.

    Attributes
    ----------
    population : Population, optional
        By default, everyone.
    arm_mask : (episodes,) array, optional
        Marks those whose first action puts them in the target, such as the treated.
    design, to_terms : arrays, optional
        The orthonormal (terms, episodes) x, and the map from β to the user's terms.
        Without them x is 1, and β is a mean.
    """

    fits: NuisanceFits
    population: Population | None = None
    arm_mask: BoolArray | None = None
    design: FloatArray | None = None
    to_terms: FloatArray | None = None
    cache: Cache = field(default_factory=Cache, init=False)  # for all values of Γ

    @property
    def term_count(self) -> int:
        return 1 if self.design is None else len(self.design)

    @property
    def is_everyone(self) -> bool:
        return self.population is None and self.arm_mask is None

    @cached_property
    def population_weights(self) -> FloatArray:
        if self.population is None:
            return np.broadcast_to(1.0, self.fits.n_episodes)
        return self.population.compute_weights(self.fits)

    @cached_property
    def mask(self) -> FloatArray:
        """Each episode's weight in the target, apart from its sampling weight."""
        weights = self.population_weights
        return (
            weights if self.arm_mask is None else np.where(self.arm_mask, weights, 0.0)
        )

    @property
    def weights(self) -> FloatArray:
        """Each episode's weight in the target."""
        return self.fits.weights * self.mask

    def compute_multipliers(self) -> FloatArray:
        """Return the (terms, episodes) coefficient of each score in each estimate."""
        weights = self.fits.weights
        if self.design is None or self.to_terms is None:
            return self._mean_multipliers
        gram = (self.design * self.weights) @ self.design.T
        return np.linalg.solve(gram, self.to_terms.T).T @ self.design * weights

    @cached_property
    def _mean_multipliers(self) -> FloatArray:
        return self.fits.weights[None] / (self.weights.sum() or 1)

    @property
    def has_fitted_weights(self) -> bool:
        return self.population is not None or self.fits.entry is not None

    def add_weight_influence(self, folds: FoldSet, influence: FloatArray) -> None:
        """Add the influence of the fitted weights to that of the scores, in place."""
        if self.population is not None:
            influence += self.population.compute_influence(folds, influence)
        if self.fits.entry is not None:
            influence += self.fits.entry.compute_influence(influence)

    def compute_values(self, scores: FloatArray, grid: BoundGrid) -> FloatArray:
        """Return each term's value for every row of `scores`.

        With a design, each term occurs twice. First come the bounds on each
        coefficient, in which an episode with a negative multiplier contributes its
        upper score to the lower bound. Then come the least-squares fits of each row.
        """
        multipliers = self.compute_multipliers()
        fitted = multipliers @ scores.T
        if self.design is None:
            return fitted
        negative = np.minimum(multipliers, 0) @ scores.T
        return np.vstack([fitted - negative + negative[:, grid.opposite_rows], fitted])


@dataclass(frozen=True, eq=False)
class Target:
    """The groups of an analysis. They share their fits and their `arm_mask`.

    It owns the nuisance corrections of its own multipliers, so that no other target
    can read them.
    """

    groups: tuple[Group, ...]
    _corrections: Cache = field(default_factory=Cache, init=False)

    @property
    def arm_mask(self) -> BoolArray | None:
        return self.groups[0].arm_mask

    @property
    def has_design(self) -> bool:
        return self.groups[0].design is not None

    @property
    def populations(self) -> list[Population]:
        return [g.population for g in self.groups if g.population is not None]

    def replace_groups(self, **changes: Any) -> Target:
        """Return the target with the same `changes` to the fields of every group."""
        return Target(tuple(replace(group, **changes) for group in self.groups))

    def select_group(self, index: int) -> Target:
        return self if len(self.groups) == 1 else Target((self.groups[index],))

    def stack_multipliers(
        self, grid: BoundGrid, is_reference: bool
    ) -> tuple[FloatArray, Cache]:
        """Return the multipliers of the policies' scores, and their corrections so far.

        Each group has the same number of rows. A design's bounds need the positive and
        the negative multipliers apart. A reference counts only outside `arm_mask`.
        """
        is_split, rows = self.has_design and len(grid) > 0, []
        for group in self.groups:
            values = group.compute_multipliers() * group.population_weights
            if is_reference and group.arm_mask is not None:
                values *= ~group.arm_mask
            rows += [values.clip(min=0), values.clip(max=0)] if is_split else [values]
        store = self._corrections.get_or_compute((is_reference, is_split), Cache)
        return np.vstack(rows), store


def restrict_to_arm(
    fits: NuisanceFits, policy: EvaluatedPolicy, masks: BoolArray
) -> EvaluatedPolicy:
    """Change only the first actions of the episodes in a target such as the treated.

    Row a of (actions, episodes) `masks` marks those that are in the target if they took
    action a. The result's scores, minus those of `build_reference` outside the target,
    have the mean of the target's returns under `policy`.
    """
    actions = fits.steps[0].actions
    is_member = masks[actions, np.arange(len(actions))]
    probabilities = {}
    for action, probability in policy[0].action_probabilities.items():
        others = masks[[a for a in fits.observed_actions[0] if a != action]]
        is_changed = others.any(axis=0) & (is_member | (actions == action))
        if np.any(changed := probability * is_changed):
            probabilities[action] = probability if is_changed.all() else changed
    first = StepPolicy(probabilities, 1 - sum(probabilities.values(), 0.0))
    return truncate_weights(fits, (first, *policy[1:]))


def measure_outside_share(
    fits: NuisanceFits, policies: Iterable[EvaluatedPolicy], members: BoolArray
) -> float:
    """Return the largest propensity outside a policy's and a target's first action.

    It is taken over the `members`, and is 0 where the target holds all other actions.
    """
    if fits.unconditional is None or (masks := fits.target_masks) is None:
        return 0.0
    by_action, largest = fits.unconditional.propensities[0].by_action or {}, 0.0
    for action in {a for policy in policies for a in policy[0].action_probabilities}:
        others = [other for other in by_action if other != action]
        is_partial = members & ~masks[others].all(axis=0)
        for other in others:
            shares = 1 - by_action.get(action, 0.0) - by_action[other]
            largest = shares.max(initial=largest, where=is_partial & masks[other])
    return float(largest)


def build_reference(policy: EvaluatedPolicy) -> EvaluatedPolicy:
    """Return `policy` with its first action left as observed, and the same weights."""
    first = replace(
        OBSERVED_STEP,
        is_unobservable=policy[0].is_unobservable,
        has_absent_weight=policy[0].has_absent_weight,
        censoring_scale=policy[0].censoring_scale,
    )
    return (first, *policy[1:])

"""The score of each option at one step, given the rules of the later steps."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np

from confsens.arrays import BoolArray, FloatArray
from confsens.data.outcome import Outcome
from confsens.data.step_policy import OBSERVED_STEP, EvaluatedPolicy, StepPolicy
from confsens.estimators.base import ScoringTask
from confsens.estimators.cross_fitting import PassOptions
from confsens.estimators.scores import BoundGrid
from confsens.estimators.support import (
    compute_unsupported_probability,
    is_missing_by_chance,
)
from confsens.estimators.truncation import truncate_weights
from confsens.estimators.weights import iterate_weights
from confsens.learning.budget import Budget, compute_excess, compute_shares
from confsens.learning.checkpoints import Checkpoints
from confsens.learning.costs import Costs, NetBound, PassesRunner, run_net_passes
from confsens.learning.rules import DEFER
from confsens.nuisance.fits import NuisanceFits
from confsens.nuisance.folds import FoldSet
from confsens.parallel import ParallelConfig
from confsens.sensitivity.base import Confounding
from confsens.sensitivity.tight import TightBound

_MAX_PARALLEL_STEPS = 2


@dataclass(frozen=True, eq=False)
class Objective:
    """The value to maximise: its worst case at `gamma`, net of `costs`.

    `budget` applies to the decisions of each rule: one step's, or with `is_stationary`
    those of all steps.
    """

    fits: NuisanceFits
    outcome: Outcome
    gamma: float
    gross_bound: TightBound
    costs: Costs
    budget: Budget
    defer: bool
    solver: str
    parallel: ParallelConfig
    is_stationary: bool = False
    _checkpoints: Checkpoints = field(default_factory=Checkpoints, init=False)

    @property
    def sign(self) -> float:
        """1 if higher is better, and −1 otherwise."""
        return self.costs.sign

    @property
    def requires_gain(self) -> bool:
        """Whether the rules are tested for a worst-case gain over observed practice."""
        return self.defer and self.gamma > 1

    @property
    def step_groups(self) -> list[tuple[int, ...]]:
        """The steps of each rule."""
        steps = tuple(range(self.costs.n_steps))
        return [steps] if self.is_stationary else [(t,) for t in steps]

    @property
    def max_later_ratio(self) -> float:
        """The cap on each later step's importance ratio in the learning scores.

        Their product is then at most the cube root of the number of episodes, so the
        bias vanishes as that grows. A cap by step lets passes resume from checkpoints.
        """
        return self.fits.n_episodes ** (1 / 3 / max(self.costs.n_steps - 1, 1))

    @cached_property
    def practice_shares(self) -> FloatArray:
        """The (limits, rules) shares of the budgeted actions in observed practice."""
        fits, shares = self.fits, []
        # A budget refers to the decisions that would occur without censoring.
        cumulative = iterate_weights(fits, (OBSERVED_STEP,) * self.costs.n_steps)
        for steps in self.step_groups:
            weights = np.concatenate(
                [(fits.weights * next(cumulative))[fits.steps[t].rows] for t in steps]
            )
            taken = np.concatenate([fits.steps[t].actions for t in steps])
            shares.append(compute_shares(self.budget, taken, taken, weights))
        return np.transpose(shares)

    @property
    def is_practice_feasible(self) -> bool:
        """Whether observed practice meets the budget wherever a rule must."""
        return not compute_excess(self.budget, self.practice_shares).any()

    @cached_property
    def bound(self) -> TightBound | NetBound:
        if self.costs.compute_magnitude():
            return NetBound(self.gross_bound, self.costs)
        return self.gross_bound

    @property
    def confounding(self) -> Confounding:
        return self.gross_bound.confounding

    def get_options(self, step: int) -> tuple[int, ...]:
        """Return the action codes, preceded by `DEFER` so that it wins ties."""
        by_step = self.fits.observed_actions
        steps = self.step_groups[0] if self.is_stationary else [step]
        return (DEFER,) * self.defer + tuple(
            sorted({a for t in steps for a in by_step[t]})
        )

    def find_supported(self, step: int) -> BoolArray:
        """Return the (options, decisions) mask of the options with support."""
        is_supported = np.array(
            [
                compute_unsupported_probability(self.fits, policy, step) == 0
                for policy in self._build_policies(step, ())
            ]
        )
        is_supported[: self.defer] = True
        if self.is_stationary:
            # A late step may have too few decisions to show every action.
            for row, option in zip(is_supported, self.get_options(step), strict=True):
                row |= option != DEFER and is_missing_by_chance(self.fits, step, option)
        return is_supported

    def compute_scores(
        self, folds: FoldSet, step: int, later: EvaluatedPolicy
    ) -> FloatArray:
        """Return (options, decisions) doubly robust scores under the `later` policy."""
        policies = self._build_policies(step, later)
        results = self._run_passes(folds, policies, PassOptions(first_step=step))
        return np.array([values[-1] for values in results])

    def compute_fitted_values(
        self, folds: FoldSet, step: int, later: EvaluatedPolicy
    ) -> FloatArray:
        """Return (options, decisions) fitted values under the `later` policy."""
        options = PassOptions(use_fitted_values=True, first_step=step)
        policies = self._build_policies(step, later)
        results = np.array(self._run_passes(folds, policies[self.defer :], options))
        values = results[:, -1]
        if self.defer:
            # The observed return would leak the other episodes' outcomes.
            actions = self.fits.steps[step].actions
            taken = np.searchsorted(self.fits.observed_actions[step], actions)
            deferred = results[taken, 0, range(len(taken))]
            values = np.vstack([deferred + self.costs.get_reward(DEFER, step), values])
        return values

    def _build_policies(
        self, step: int, later: EvaluatedPolicy
    ) -> list[EvaluatedPolicy]:
        return [
            (OBSERVED_STEP,) * step
            + (OBSERVED_STEP if option == DEFER else StepPolicy({option: 1.0}), *later)
            for option in self.get_options(step)
        ]

    def _apply_max_weight(self, policy: EvaluatedPolicy) -> EvaluatedPolicy:
        """Truncate at the model's `max_weight`, and keep the caps of `policy`."""
        if np.isinf(self.fits.max_weight):
            return policy
        return tuple(
            replace(step, action_scale=np.minimum(step.action_scale, cap.action_scale))
            for step, cap in zip(
                truncate_weights(self.fits, policy), policy, strict=True
            )
        )

    def _run_passes(
        self, folds: FoldSet, policies: Sequence[EvaluatedPolicy], options: PassOptions
    ) -> list[FloatArray]:
        """Return each policy's scores, whose last row is the worst case."""
        step, grid = options.first_step, BoundGrid.build_two_sided()
        if self.gamma > 1 and any(t >= step for t in self.confounding.steps):
            grid = BoundGrid(np.array([[self.gamma]]), np.array([[self.sign]]))
        policies = list(map(self._apply_max_weight, policies))
        parallel = self.parallel
        run_passes: PassesRunner = self.gross_bound.run_passes
        # Worker processes return no checkpoints, which pays only for short passes or
        # for those that solve programs. Truncated weights depend on the first step.
        use_workers = parallel.n_jobs != 1 and (
            len(grid) > 0 or len(self.fits.steps) - step <= _MAX_PARALLEL_STEPS
        )
        is_resumable = (
            np.isinf(self.fits.max_weight) and not self.fits.data.has_durations
        )
        if is_resumable and not use_workers:
            parallel = replace(parallel, n_jobs=1)
            run_passes = partial(self._checkpoints.run_passes, self.gross_bound)
        if isinstance(self.bound, NetBound):
            run_passes = partial(run_net_passes, run_passes, self.costs)
        task = ScoringTask(folds, policies, self.outcome, grid, self.solver, parallel)
        rows = self.fits.steps[step].rows
        return [scores.values[:, rows] for scores in run_passes(task, options)]

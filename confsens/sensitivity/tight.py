"""The default bound, and the one of "regression": which pass serves which outcome."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np

from confsens.arrays import ALL_ROWS, FloatArray
from confsens.cache import Cache
from confsens.data.episodes import (
    EpisodeData,
    EvaluatedPolicy,
    Outcome,
    build_final_rewards,
)
from confsens.estimators.backward_pass import PassOptions, PassState
from confsens.estimators.base import ScoringTask
from confsens.estimators.outcome_based import (
    DoublyRobust,
    OutcomeBasedEstimator,
    PassRequest,
    Regression,
    build_request,
    iterate_correction_folds,
)
from confsens.estimators.scores import BoundGrid, Scores
from confsens.estimators.survival import Risks, merge_observed
from confsens.estimators.weights import compute_tilted_ratio
from confsens.sensitivity.cancellation import (
    build_cancelled_task,
    differs_only_at_first,
    remove_shared_part,
)
from confsens.sensitivity.choices import (
    find_confounded_actions,
    fit_binary_worst_cases,
    list_choices,
    make_blocks,
    run_confounded_pass,
)
from confsens.sensitivity.drop_out import add_drop_out_shifts
from confsens.sensitivity.memoryless import MemorylessPass, compute_distance_influence
from confsens.sensitivity.model import Bound, find_slice_edges


@dataclass(frozen=True, eq=False)
class PassBound(Bound, OutcomeBasedEstimator):
    """The backward pass, with the model's worst case at each confounded choice."""

    has_clipped_bounds = True
    supports_all_choices = True

    def run_passes(self, task: ScoringTask) -> list[Scores]:
        """Score the policies of each `contrast` together, and then the rest."""
        is_active, scores = self.sensitivity.is_active(task.grid), {}
        for policy in task.policies:
            if policy not in scores and is_active and policy[0].contrast is not None:
                arms = [p for p in task.policies if p[0].contrast is policy[0].contrast]
                results = self._score_contrast(replace(task, policies=arms))
                scores.update(zip(arms, results, strict=True))
        if others := [policy for policy in task.policies if policy not in scores]:
            results = self.score_bounds(replace(task, policies=others))
            scores.update(zip(others, results, strict=True))
        return [scores[policy] for policy in task.policies]

    def score_bounds(self, task: ScoringTask) -> list[Scores]:
        """Return each policy's scores for the task's own outcome."""
        return super().run_passes(task)

    def run_pass(self, request: PassRequest) -> list[PassState]:
        sensitivity, outcome = self.sensitivity, request.outcome
        if not sensitivity.is_active(request.grid):
            return request.run_steps()
        if self._is_memoryless(outcome):
            return MemorylessPass(request, sensitivity).run_steps()
        if not (choices := list_choices(request, sensitivity)):
            return request.run_steps()
        if outcome.is_binary:
            return run_confounded_pass(request, sensitivity, fit_binary_worst_cases)
        states = sensitivity.model.run_general_pass(request, sensitivity, choices)
        return states or self._run_sliced_pass(request)

    def is_stepwise(self, outcome: Outcome, first_step: int) -> bool:
        """Return whether a pass can start from the state of the next step's pass."""
        sensitivity = self.sensitivity
        count = sum(
            sensitivity.covers_choice(t, stage)
            for t, step in enumerate(outcome.data.steps)
            for stage in (None, *step.censoring)
            if t >= first_step
        )
        is_small = count <= sensitivity.model.max_stepwise_choices
        return outcome.is_binary or self._is_memoryless(outcome) or is_small

    def _is_memoryless(self, outcome: Outcome) -> bool:
        """No later history follows the last step, so there both kinds are the same."""
        sensitivity = self.sensitivity
        has_later_history = (
            min(sensitivity.powers, default=0) < len(outcome.rewards) - 1
        )
        return sensitivity.uses_memoryless_pass(outcome) and (
            has_later_history or not self.is_cross_fitted
        )

    def _score_contrast(self, task: ScoringTask) -> Iterator[Scores]:
        """Add to each estimate its bounds' distances after cancellation."""
        pair, row_count = task.policies[0][0].contrast, task.grid.n_rows
        assert pair is not None
        plain = self.score_bounds(replace(task, grid=BoundGrid.build_two_sided()))
        if pair[0] is pair[1]:
            yield from (replace(s, values=s.values.repeat(row_count, 0)) for s in plain)
            return
        sensitivity, count = self.sensitivity, len(task.outcome.rewards)
        if differs_only_at_first((pair[0][:count], pair[1][:count])):
            reduced = [
                remove_shared_part(task.fits, sensitivity, p) for p in task.policies
            ]
            sides = (task.sides.get(policy, 0.0) for policy in task.policies)
            task = replace(
                task, policies=reduced, sides=dict(zip(reduced, sides, strict=True))
            )
        else:
            task, sensitivity = build_cancelled_task(task, sensitivity, pair)
        # A doubly robust bound has the correction of its estimate.
        multipliers = None if self.is_cross_fitted else task.multipliers
        task = replace(task, multipliers=multipliers, corrections=Cache())
        bounds = replace(self, sensitivity=sensitivity).score_bounds(task)
        for estimate, bound in zip(plain, bounds, strict=True):
            values = estimate.values + (bound.values - bound.values[0])
            scores = replace(estimate, values=values, log=bound.log)
            if (correction := bound.nuisance_correction) is not None:
                scores = scores.add_correction(correction - correction[:, :1])
            yield scores

    def _run_sliced_pass(self, request: PassRequest) -> list[PassState]:
        """Bound a general return by the closed form of each slice of its range.

        The return is the sum of its parts between consecutive quantiles. Since
        `tilt_risk` is concave, no part has a worse case than a return with two values,
        the same range and the same mean.
        """
        outcome, sign = request.outcome, request.grid.sign
        edges = find_slice_edges(outcome.uncensored_returns)
        states = request.run_steps()
        for low, high in pairwise(np.unique(edges)):
            part: FloatArray = outcome.returns.clip(low, high)[None] - low
            sliced = Outcome(
                outcome.data, build_final_rewards(part, outcome), is_auxiliary=True
            )
            part_request = replace(request, outcome=sliced, is_traced=False)
            states = [
                request.add_bound_shifts(
                    state,
                    sign * (worst.dr_score - plain.dr_score)[-len(sign) :],
                    sign * (worst.fitted_value - plain.fitted_value)[-len(sign) :],
                )
                for state, worst, plain in zip(
                    states,
                    run_confounded_pass(
                        part_request, self.sensitivity, fit_binary_worst_cases
                    ),
                    part_request.run_steps(),
                    strict=True,
                )
            ]
        return states


@dataclass(frozen=True, eq=False)
class TightBound(PassBound, DoublyRobust):
    """The bound on the doubly robust score."""

    name: str = "tight"

    def can_sweep_steps(self, outcome: Outcome) -> bool:
        """Only the closed form has no fit of its own for each horizon."""
        sensitivity = self.sensitivity
        has_fits = sensitivity.bases or sensitivity.uses_memoryless_pass(outcome)
        return not has_fits and super().can_sweep_steps(outcome)

    def adjust_risks(self, task: ScoringTask, risks: Risks) -> Risks:
        sensitivity = self.sensitivity
        if sensitivity.covers_drop_out and sensitivity.is_active(task.grid):
            return add_drop_out_shifts(task, sensitivity, risks)
        return risks

    def score_risks(
        self, task: ScoringTask, policy: EvaluatedPolicy, risks: Risks
    ) -> Scores:
        """Add the worst case of drop-out, then the decision's closed form."""
        scores = super().score_risks(task, policy, risks)
        fits, grid, fitted, residuals = (
            task.fits,
            task.grid,
            risks.fitted,
            risks.residuals,
        )
        if (shifts := risks.shifts) is not None:
            reduced = remove_shared_part(fits, self.sensitivity, policy)
            total = self.compute_residual_weights(task, reduced) * shifts.residuals
            for action, probability in merge_observed(fits, reduced).items():
                total += probability * shifts.fitted.get(action, 0.0)
            scores.values[1:] += total
            fitted = {a: fitted[a] + shifts.fitted[a] for a in fitted}
            residuals = residuals + shifts.residuals
        if not self.sensitivity.steps or not grid.is_confounded:
            return scores
        strength = self.sensitivity.compute_strength(grid.gamma, 0)
        worst, best = 1.0 * (grid.sign < 0), 1.0 * (grid.sign > 0)
        taken_odds = compute_tilted_ratio(fits, policy, 0)
        for action, probability in find_confounded_actions(fits, policy, 0).items():
            is_taken = fits.steps[0].actions == action
            other_mass = np.where(is_taken, 0.0, probability)
            odds = taken_odds * is_taken
            for block in make_blocks(fits.n_episodes, len(grid)):
                mean = fitted[action][..., block].clip(0, 1)
                worst_case = self.sensitivity.model.compute_binary_worst_case(
                    mean, mean + residuals[..., block], worst, best, strength
                )
                _, shift = worst_case.compute_shifts(other_mass[block], odds[block])
                scores.values[1:, block] += shift
        return scores


@dataclass(frozen=True, eq=False)
class RegressionBound(PassBound, Regression):
    """The fitted value of a memoryless worst case: robust fitted Q evaluation."""

    name: str = Regression.name
    pass_options: PassOptions = field(default=Regression.pass_options, kw_only=True)

    def has_influence_function(self, data: EpisodeData) -> bool:
        is_covered = not self.sensitivity.covers_drop_out
        return is_covered and super().has_influence_function(data)

    def score_bounds(self, task: ScoringTask) -> list[Scores]:
        """Add the influence of the worst-case fits, which is of first order here."""
        results = super().score_bounds(task)
        if task.multipliers is None or not self.sensitivity.is_active(task.grid):
            return results
        for index, policy in enumerate(task.policies):
            request = build_request(task, policy, self.pass_options, ALL_ROWS)
            for fold, multipliers in iterate_correction_folds(
                task.folds, task.multipliers
            ):
                influence = compute_distance_influence(
                    replace(request, folds=[fold], solver="newton"),
                    self.sensitivity,
                    multipliers,
                )
                padded = np.pad(influence, ((0, 0), (1, 0), (0, 0)))
                results[index] = results[index].add_correction(padded)
        return results

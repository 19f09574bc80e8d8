"""The score of each option at a decision, given the rules of the later steps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np

from confsens.arrays import BoolArray, FloatArray, IntArray, take_rows
from confsens.data.episodes import (
    OBSERVED_STEP,
    EpisodeData,
    EvaluatedPolicy,
    Outcome,
    StepPolicy,
    stack_rule,
    stack_stage_rows,
)
from confsens.estimators.backward_pass import (
    BackwardPass,
    PassOptions,
    PassState,
    StepInputs,
)
from confsens.estimators.base import ScoringTask
from confsens.estimators.outcome_based import build_request, list_fold_batches
from confsens.estimators.scores import BoundGrid, Scores
from confsens.estimators.weights import (
    Weights,
    compute_importance_ratio,
    compute_unsupported_probability,
    is_unsampled_action,
    truncate_weights,
)
from confsens.learning.budget import Budget, compute_excess, compute_shares
from confsens.learning.rules import DEFER, build_step_policy, split_actions
from confsens.models.fits import NuisanceFits
from confsens.models.folds import FoldContext, FoldSet
from confsens.models.regressions import LinearModel
from confsens.parallel import ParallelConfig
from confsens.sensitivity.model import Bound, Sensitivity
from confsens.sensitivity.tight import TightBound

# Without programs, worker processes pay only for the passes of the last few steps.
_MAX_PARALLEL_STEPS = 2
# A fitted spread is at least this fraction of the action's mean absolute residual.
_MIN_RELATIVE_SPREAD = 0.1


@dataclass(frozen=True, eq=False)
class Costs:
    """The cost of each action code. That of `DEFER` adds to the observed action's.

    An action's cost has an entry for each step: a number, or one for each decision.
    `sign` is 1 if higher is better and −1 otherwise. `taken` holds each step's observed
    action codes, and `declared` the user's numbers and column names.
    """

    by_action: Mapping[int, Sequence[FloatArray | float]]
    sign: float
    discount: float
    taken: Sequence[IntArray]
    declared: Mapping[int, Sequence[float | str]]

    @property
    def n_steps(self) -> int:
        """The number of steps with a decision."""
        return len(self.taken)

    def compute_magnitude(self) -> float:
        """Return a bound on the absolute cost of one decision, before discounting."""
        return sum(
            max(float(np.abs(cost).max()) for cost in by_step)
            for by_step in self.by_action.values()
        )

    def get_reward(self, action: int, step: int) -> FloatArray | float:
        """Return the discounted change in the return from the entry for `action`."""
        cost = self.by_action[action][step] if action in self.by_action else 0.0
        return -self.sign * self.discount**step * cost

    def compute_option_rewards(self, option: int, step: int) -> FloatArray:
        """Return the signed, discounted reward of `option` at each decision of `step`.

        That of `DEFER` includes the cost of the action taken.
        """
        taken = self.taken[step]
        rewards = np.zeros(len(taken)) + self.get_reward(option, step)
        if option == DEFER:
            for action in self.by_action:
                rewards += (taken == action) * self.get_reward(action, step)
        return rewards

    def compute_rewards(self, policy: StepPolicy, step: int) -> FloatArray:
        """Return the mean reward under `policy`, for each decision."""
        rewards = policy.observed_probability * self.compute_option_rewards(DEFER, step)
        for action, probability in policy.action_probabilities.items():
            rewards += probability * self.get_reward(action, step)
        return rewards


@dataclass(frozen=True, eq=False, kw_only=True)
class NetBound(Bound):
    """The tight bound on the return, plus that on the costs as a second outcome.

    Separate passes keep a binary return's closed form. The sum of two bounds is valid,
    and conservative if costs vary with the history after a confounded step.
    """

    costs: Costs
    name: str = TightBound.name

    is_cross_fitted = True
    supports_durations = True
    supports_all_choices = True

    def compute_scores(self, task: ScoringTask) -> list[Scores]:
        return _score_net_returns(TightBound(self.sensitivity), self.costs, task)

    def has_influence_function(self, data: EpisodeData) -> bool:
        return True

    def compute_range_margin(self, n_steps: int) -> float:
        total = self.costs.compute_magnitude()
        return total * sum(self.costs.discount**step for step in range(n_steps))


def _score_net_returns(
    bound: TightBound,
    costs: Costs,
    task: ScoringTask,
    cost_states: Sequence[PassState] | None = None,
) -> list[Scores]:
    """Return the sum of the `bound` on the return and that on `costs`."""
    step, results = bound.pass_options.first_step, []
    for policy, scores in zip(task.policies, bound.compute_scores(task), strict=True):
        # The first step's cost is known, so it needs no weights and no bound.
        known = np.zeros(task.fits.n_episodes)
        known[task.fits.steps[step].rows] = costs.compute_rewards(policy[step], step)
        scores = replace(scores, values=scores.values + known)
        if cost_task := _build_cost_task(costs, task, policy, step, cost_states):
            (later,) = bound.compute_scores(cost_task)
            scores = replace(
                scores.add_correction(later.nuisance_correction),
                values=scores.values + later.values,
                log=scores.log + later.log,
            )
        results.append(scores)
    return results


def _build_cost_task(
    costs: Costs,
    task: ScoringTask,
    policy: EvaluatedPolicy,
    step: int,
    later_states: Sequence[PassState] | None,
) -> ScoringTask | None:
    """Return the task for the costs after `step`, if `policy` has any.

    A decision's cost depends on its history, so only earlier steps confound it. It is
    therefore a reward of the previous step.
    """
    data = task.outcome.data
    rewards = [np.zeros_like(reward) for reward in task.outcome.rewards]
    for t in range(step + 1, costs.n_steps):
        rewards[t - 1][0, data.steps[t].rows] = costs.compute_rewards(policy[t], t)
    if not any(reward.any() for reward in rewards):
        return None
    return replace(
        task,
        # No cost follows the last action, so its weights would only add noise. Each
        # policy has costs of its own, so no shared path cancels.
        policies=[(replace(policy[0], contrast=None), *policy[1:-1], OBSERVED_STEP)],
        outcome=Outcome(data, rewards, is_auxiliary=True),
        is_traced=False,
        later_states=later_states,
    )


@dataclass(frozen=True, eq=False)
class FoldSubset(FoldSet):
    """The `selected` folds of a set. The other folds' episodes get a score of 0."""

    selected: Sequence[FoldContext] = ()

    @cached_property
    def folds(self) -> list[FoldContext]:
        return list(self.selected)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.fits, self.splits, self.training_folds, self.selected)


@dataclass(frozen=True, eq=False)
class LaterSteps:
    """The `policy` after a step, and each fold's pass state at its first step.

    With the states, each step is updated once for each rule, so that learning is linear
    in the steps. Without them, the pass for the return or the costs starts at the end.
    """

    policy: EvaluatedPolicy
    return_states: Sequence[PassState] | None = None
    cost_states: Sequence[PassState] | None = None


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
        bias vanishes as that grows. A cap by step lets passes reuse the later states.
        """
        return self.fits.n_episodes ** (1 / 3 / max(self.costs.n_steps - 1, 1))

    @cached_property
    def practice_shares(self) -> FloatArray:
        """The (limits, rules) shares of the budgeted actions in observed practice."""
        fits, shares = self.fits, []
        # A budget refers to the decisions that would occur without censoring.
        before = Weights(fits, (OBSERVED_STEP,) * self.costs.n_steps).before
        for steps in self.step_groups:
            weights = np.concatenate(
                [
                    fits.weights[fits.steps[t].rows]
                    * before[t]
                    * fits.steps[t].has_decision
                    for t in steps
                ]
            )
            taken = np.concatenate([fits.steps[t].actions for t in steps])
            shares.append(compute_shares(self.budget, taken, taken, weights))
        return np.transpose(shares)

    @property
    def is_practice_feasible(self) -> bool:
        """Whether observed practice meets the budget wherever a rule must."""
        return not compute_excess(self.budget, self.practice_shares).any()

    @cached_property
    def bound(self) -> Bound:
        if self.costs.compute_magnitude():
            return NetBound(self.sensitivity, costs=self.costs)
        return self.gross_bound

    @property
    def sensitivity(self) -> Sensitivity:
        return self.gross_bound.sensitivity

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
                row |= option != DEFER and is_unsampled_action(self.fits, step, option)
        return take_rows(is_supported, self.fits.steps[step].decision_rows)

    def compute_scores(
        self, folds: FoldSet, step: int, later: LaterSteps
    ) -> FloatArray:
        """Return (options, decisions) doubly robust scores under the `later` policy."""
        policies = self._build_policies(step, later.policy)
        results = self._run_passes(folds, policies, PassOptions(first_step=step), later)
        scores = np.array([values[-1] for values in results])
        return take_rows(scores, self.fits.steps[step].decision_rows)

    def compute_fitted_values(
        self, folds: FoldSet, step: int, later: LaterSteps
    ) -> FloatArray:
        """Return (options, decisions) fitted values under the `later` policy."""
        options = PassOptions(use_fitted_values=True, first_step=step)
        policies = self._build_policies(step, later.policy)[self.defer :]
        results = np.array(self._run_passes(folds, policies, options, later))
        values = results[:, -1]
        if self.defer:
            # The observed return would leak the other episodes' outcomes.
            actions = self.fits.steps[step].actions
            taken = np.searchsorted(self.fits.observed_actions[step], actions)
            deferred = results[taken, 0, range(len(taken))]
            values = np.vstack([deferred + self.costs.get_reward(DEFER, step), values])
        return take_rows(values, self.fits.steps[step].decision_rows)

    def prepend_step(
        self,
        folds: FoldSet,
        step: int,
        policy: StepPolicy,
        later: LaterSteps,
        use_fitted_values: bool,
    ) -> LaterSteps:
        """Return the steps from `step` on, for `folds` to score the previous one."""
        steps = (policy, *later.policy)
        if np.isfinite(self.fits.max_weight):  # truncation depends on the earlier steps
            return LaterSteps(steps)
        whole = (OBSERVED_STEP,) * step + steps
        task = self._build_task(folds, [whole], step, later)
        cost_task = _build_cost_task(self.costs, task, whole, step, later.cost_states)
        options = PassOptions(use_fitted_values, first_step=step, test_only=False)
        return LaterSteps(
            steps,
            self._compute_states(task, options),
            None if cost_task is None else self._compute_states(cost_task, options),
        )

    def _compute_states(
        self, task: ScoringTask, options: PassOptions
    ) -> list[PassState] | None:
        """Return each fold's state, if the previous step's pass can start from it."""
        bound = self.gross_bound
        if self.gamma > 1 and not bound.is_stepwise(
            task.outcome, options.first_step - 1
        ):
            return None
        states = []
        for batch in list_fold_batches(task):
            request = build_request(task, task.policies[0], options, batch)
            states += bound.run_pass(request)
            request.trim_caches(len(task.folds.folds))
        return states

    def _build_policies(
        self, step: int, later: EvaluatedPolicy
    ) -> list[EvaluatedPolicy]:
        build_policy = self.fits.steps[step].build_constant_policy
        return [
            (OBSERVED_STEP,) * step
            + (OBSERVED_STEP if option == DEFER else build_policy(option), *later)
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

    def _build_task(
        self,
        folds: FoldSet,
        policies: Sequence[EvaluatedPolicy],
        step: int,
        later: LaterSteps,
    ) -> ScoringTask:
        """Return the task for the return from `step` on, with its one worst case."""
        grid, parallel = BoundGrid.build_two_sided(), self.parallel
        sensitivity = self.sensitivity
        if self.gamma > 1 and (
            sensitivity.covers_drop_out
            or sensitivity.is_memoryless  # an earlier step reads the history's value
            or any(t >= step for t in sensitivity.steps)
        ):
            grid = BoundGrid(np.array([[self.gamma]]), np.array([[self.sign]]))
        elif later.return_states and len(later.policy) >= _MAX_PARALLEL_STEPS:
            parallel = replace(parallel, n_jobs=1)
        return ScoringTask(
            folds,
            list(map(self._apply_max_weight, policies)),
            self.outcome,
            grid,
            self.solver,
            parallel,
            later_states=later.return_states,
        )

    def _run_passes(
        self,
        folds: FoldSet,
        policies: Sequence[EvaluatedPolicy],
        options: PassOptions,
        later: LaterSteps,
    ) -> list[FloatArray]:
        """Return each policy's scores, whose last row is the worst case."""
        task = self._build_task(folds, policies, options.first_step, later)
        bound = replace(self.gross_bound, pass_options=options)
        if self.costs.compute_magnitude():
            results = _score_net_returns(bound, self.costs, task, later.cost_states)
        else:
            results = bound.compute_scores(task)
        rows = self.fits.steps[options.first_step].rows
        return [scores.values[:, rows] for scores in results]


@dataclass(frozen=True, eq=False)
class OptionValues:
    """The (options, decisions) `scores` of all steps, where higher is better.

    `noise` is the standard deviation of each decision's regression target. `value` is
    the policy's mean score at the first step of the training episodes.
    """

    scores: FloatArray
    noise: FloatArray
    value: float


@dataclass(frozen=True, eq=False)
class _StepValues:
    """Each option's fitted value, and its score. Deferring has the action taken's.

    `target` is the reward plus the next history's fitted value.
    """

    fitted: FloatArray
    scores: FloatArray
    taken: FloatArray
    target: FloatArray
    noise: float


def evaluate_options(
    objective: Objective, fold: FoldContext, actions: IntArray, use_residuals: bool
) -> OptionValues:
    """Score each option, if the stacked decisions after it are `actions`."""
    fits, outcome, options = fold.fits, objective.outcome, objective.get_options(0)
    counts = [len(taken) for taken in objective.costs.taken]
    by_step = split_actions(fits.steps[: len(counts)], actions)
    policy = _build_policy(fits, by_step)
    steps = _score_steps(fold, outcome, policy, options, use_residuals)[: len(counts)]
    # Costs and the allowance for confounding are known once the option is chosen.
    known = [np.zeros((len(options) + 1, count)) for count in counts]
    for t, (index, option) in product(range(len(counts)), enumerate((*options, DEFER))):
        if option == DEFER or option in objective.costs.by_action:
            known[t][index] = objective.costs.compute_option_rewards(option, t)
    for t in objective.sensitivity.steps if objective.gamma > 1 else ():
        known[t][:-1] -= objective.sign * _compute_worst_case_losses(
            objective, fold, t, steps[t]
        )
    positions = np.full(max(options) + 2, -1)
    positions[list(options)] = range(len(options))
    scores = np.hstack([step.scores for step in steps])
    if objective.costs.by_action or objective.gamma > 1:
        scores += np.hstack(known)[:-1]
    rewards = [np.zeros_like(reward) for reward in outcome.rewards]
    for t in range(1, len(counts)):
        chosen = known[t][positions[by_step[t]], np.arange(counts[t])]
        rewards[t - 1][0, fits.steps[t].rows] = chosen
    if any(reward.any() for reward in rewards):
        later = Outcome(
            fits.data, rewards, is_auxiliary=True, is_pooled=outcome.is_pooled
        )
        later_steps = _score_steps(fold, later, policy, options, use_residuals)
        scores += np.hstack([step.scores for step in later_steps[: len(counts)]])
    # A rule that may not defer does so where nothing is allowed.
    first = np.vstack([scores[:, : counts[0]], steps[0].taken + known[0][-1]])
    weights = fits.weights * (fold.is_training is None or fold.is_training)
    value = np.average(
        first[positions[by_step[0]], np.arange(counts[0])],
        weights=weights[fits.steps[0].rows],
    )
    noise = np.repeat([step.noise for step in steps], counts)
    scores *= objective.sign
    rows = stack_stage_rows(fits.steps[: len(counts)], None)
    return OptionValues(
        take_rows(scores, rows), noise[rows], float(objective.sign * value)
    )


def _build_policy(fits: NuisanceFits, by_step: list[IntArray]) -> EvaluatedPolicy:
    steps = [*map(build_step_policy, by_step)]
    steps += [OBSERVED_STEP] * (len(fits.steps) - len(steps))
    if fits.data.transitions is None:
        return tuple(steps)
    rule = stack_rule(fits.transitions, steps[1:])
    return tuple(replace(step, stacked_rule=rule) for step in steps)


def _score_steps(
    fold: FoldContext,
    outcome: Outcome,
    policy: EvaluatedPolicy,
    options: tuple[int, ...],
    use_residuals: bool,
) -> list[_StepValues]:
    """Run the pass with later ratios capped at 1, as Retrace does (Munos et al. 2016).

    A product of uncapped ratios over many steps would leave only noise to learn from.
    """
    backward_pass = BackwardPass([fold], policy, outcome, PassOptions(test_only=False))
    states, results = backward_pass.initial_states, []
    for step in backward_pass.steps:
        (inputs,) = backward_pass.prepare_step(step, states)
        results.insert(0, _score_step(inputs, options, use_residuals))
        update = inputs.apply_policy()
        residuals = update.dr_score - update.fitted_value
        residuals /= np.maximum(compute_importance_ratio(fold.fits, policy, step), 1)
        # Deferring passes the later outcomes through, which the history does not hold.
        offset = results[0].taken - inputs.incoming.fitted_value
        capped = replace(
            update,
            dr_score=update.fitted_value + residuals,
            history_offset=policy[step].observed_probability * offset,
        )
        states = [inputs.merge_update(capped)]
    return results


def _score_step(
    inputs: StepInputs, options: tuple[int, ...], use_residuals: bool
) -> _StepValues:
    fold, regression, actions = inputs.fold, inputs.regression, inputs.rows.actions
    fitted, taken = np.zeros((len(options), len(actions))), np.zeros(len(actions))
    for values, option in zip(fitted, options, strict=True):
        if option != DEFER:
            # In sample, a forest's fit is nearly the outcome, whatever the action.
            values[:] = (
                regression.predict_out_of_sample(option)
                if regression.uses_estimator
                else regression.predict(option, inputs.rows)
            )[0]
            np.copyto(taken, values, where=actions == option)
    is_deferring = np.equal(options, DEFER)[:, None]
    fitted[is_deferring[:, 0]] = taken
    scores = fitted
    if use_residuals:
        inverse = fold.fits.inverse_propensities[inputs.step]
        ratios = np.where(is_deferring, 1, np.equal.outer(options, actions) * inverse)
        ratios = np.minimum(ratios, fold.fits.max_weight)
        scores = fitted + ratios * (inputs.incoming.dr_score[0] - taken)
    rows = fold.get_training_rows(inputs.step, None)
    noise = np.sqrt(np.mean((inputs.incoming.fitted_value[0] - taken)[rows] ** 2))
    (target,) = take_rows(
        inputs.running.history_value, fold.fits.steps[inputs.step].rows
    )
    return _StepValues(fitted, scores, taken, target, float(noise))


def _compute_worst_case_losses(
    objective: Objective, fold: FoldContext, step: int, values: _StepValues
) -> FloatArray:
    """Return how much worse each option can be for those who took another action.

    That is exact for a binary return and a persistent confounder. Otherwise an
    action's residuals have one shape for all histories, and a spread that is fitted on
    the outcome model's terms.
    """
    outcome, sign = objective.outcome, objective.sign
    strength = objective.sensitivity.compute_strength(np.array(objective.gamma), step)
    returns = outcome.get_return_to_go(step)
    tilt = objective.sensitivity.model.tilt_risk
    options, actions = objective.get_options(step), fold.fits.steps[step].actions
    is_other = (
        np.not_equal.outer(options, actions) & np.not_equal(options, DEFER)[:, None]
    )
    is_memoryless = objective.sensitivity.uses_memoryless_pass(outcome)
    if outcome.is_binary and not is_memoryless:
        width = (returns.maximum - returns.minimum).item()
        best = returns.maximum if sign > 0 else returns.minimum
        risks = np.clip(sign * (best - values.fitted) / (width or 1), 0, 1)
        return np.where(is_other, width * (tilt(risks, strength)[0] - risks), 0.0)
    target = values.target if is_memoryless else returns.values[0]
    residuals = sign * (target - values.taken)
    is_complete = fold.fits.data.is_complete
    complete = FoldContext(
        fold.fits, is_complete & (fold.is_training is None or fold.is_training)
    )
    losses = np.zeros(is_other.shape)
    for index, option in enumerate(options):
        if option == DEFER:
            continue
        rows = complete.get_training_rows(step, option)
        centered = residuals - residuals[rows].mean()
        if not centered[rows].any():
            continue
        spreads = _fit_spreads(complete, step, option, np.abs(centered))
        standardized = centered[rows] / spreads[rows]
        # Rows with too small a fitted spread must not inflate the others' losses.
        ordered = np.sort(standardized) / np.abs(standardized).mean()
        # The worst case moves probability to the residuals below some cutoff.
        lower = np.arange(1, len(ordered)) / len(ordered)
        gaps = -np.cumsum(ordered - ordered.mean())[:-1] / len(ordered)
        losses[index] = spreads * np.max(
            (tilt(lower, strength)[0] - lower) * gaps / (lower * (1 - lower))
        )
    return is_other * losses


def _fit_spreads(
    fold: FoldContext, step: int, action: int, absolute_residuals: FloatArray
) -> FloatArray:
    """Return each decision's fitted absolute residual under `action`."""
    mean = absolute_residuals[fold.get_training_rows(step, action)].mean()
    data = fold.fits.steps[step]
    basis = fold.get_basis(
        step,
        data.regressors.design,
        None if data.regressors.counterfactual_designs else action,
    )
    fit = basis.build_fit(
        basis.fit_least_squares(absolute_residuals[None, basis.rows] - mean)
    )
    spreads = (
        mean + LinearModel(fit).predict(data.regressors.get_design(action), None)[0]
    )
    return np.maximum(spreads, _MIN_RELATIVE_SPREAD * mean)

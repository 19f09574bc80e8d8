"""Every option's value at every decision, from one backward pass under a policy."""

from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from confsens.arrays import FloatArray, IntArray
from confsens.data.outcome import Outcome
from confsens.data.step_policy import OBSERVED_STEP, EvaluatedPolicy
from confsens.data.transitions import stack_rule
from confsens.estimators.backward_pass import (
    PassOptions,
    PassState,
    StepInputs,
    run_backward_pass,
)
from confsens.estimators.weights import compute_importance_ratio
from confsens.learning.objective import Objective
from confsens.learning.rules import DEFER, build_step_policy
from confsens.nuisance.fits import NuisanceFits
from confsens.nuisance.folds import FoldContext
from confsens.nuisance.linear_models import LinearModel

# A fitted spread is at least this fraction of the action's mean absolute residual.
_MIN_RELATIVE_SPREAD = 0.1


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
    """Each option's fitted value, and its score. Deferring has the action taken's."""

    fitted: FloatArray
    scores: FloatArray
    taken: FloatArray
    noise: float


def evaluate_options(
    objective: Objective, fold: FoldContext, actions: IntArray, use_residuals: bool
) -> OptionValues:
    """Score each option, if the stacked decisions after it are `actions`."""
    fits, outcome, options = fold.fits, objective.outcome, objective.get_options(0)
    counts = [len(taken) for taken in objective.costs.taken]
    by_step = np.split(actions, np.cumsum(counts)[:-1])
    policy = _build_policy(fits, by_step)
    steps = _score_steps(fold, outcome, policy, options, use_residuals)[: len(counts)]
    # Costs and the allowance for confounding are known once the option is chosen.
    known = [np.zeros((len(options) + 1, count)) for count in counts]
    for t, (index, option) in product(range(len(counts)), enumerate((*options, DEFER))):
        if option == DEFER or option in objective.costs.by_action:
            known[t][index] = objective.costs.compute_option_rewards(option, t)
    for t in objective.confounding.steps if objective.gamma > 1 else ():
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
    return OptionValues(scores, noise, float(objective.sign * value))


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
    results: list[_StepValues] = []

    def record_step(
        inputs: list[StepInputs], states: list[PassState]
    ) -> list[PassState]:
        results.insert(0, _score_step(inputs[0], options, use_residuals))
        (state,), ratio = (
            states,
            compute_importance_ratio(fold.fits, policy, inputs[0].step),
        )
        residuals = (state.dr_score - state.fitted_value) / np.maximum(ratio, 1)
        return [replace(state, dr_score=state.fitted_value + residuals)]

    run_backward_pass(
        [fold], policy, outcome, record_step, PassOptions(test_only=False)
    )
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
    return _StepValues(fitted, scores, taken, float(noise))


def _compute_worst_case_losses(
    objective: Objective, fold: FoldContext, step: int, values: _StepValues
) -> FloatArray:
    """Return how much worse each option can be for those who took another action.

    That is exact for a binary return. Otherwise an action's residuals have one shape
    for all histories, and a spread that is fitted on the outcome model's terms.
    """
    outcome, sign = objective.outcome, objective.sign
    strength = objective.confounding.compute_strength(np.array(objective.gamma), step)
    returns, tilt = outcome.get_return_to_go(step), objective.bound.tilt_probability
    options, actions = objective.get_options(step), fold.fits.steps[step].actions
    is_other = (
        np.not_equal.outer(options, actions) & np.not_equal(options, DEFER)[:, None]
    )
    if outcome.is_binary:
        width = (returns.maximum - returns.minimum).item()
        best = returns.maximum if sign > 0 else returns.minimum
        risks = np.clip(sign * (best - values.fitted) / (width or 1), 0, 1)
        return is_other * width * (tilt(risks, strength) - risks)
    residuals = sign * (returns.values[0] - values.taken)
    is_complete = fold.fits.data.is_complete
    complete = FoldContext(
        fold.fits, is_complete & (fold.is_training is None or fold.is_training)
    )
    losses = np.zeros(is_other.shape)
    for loss, option in zip(losses, options, strict=True):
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
        loss[:] = spreads * np.max(
            (tilt(lower, strength) - lower) * gaps / (lower * (1 - lower))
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

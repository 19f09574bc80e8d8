"""Tan's marginal sensitivity model, and its bound for any number of steps.

The marginal model's bound, for any number of confounded steps.

A backward sweep fits each step's cutoff. A forward sweep then transforms the return,
and the doubly robust value of the change is added to that of the return. Values are
negated for an upper bound. docs/several-steps.md has the derivation.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import batched

import numpy as np

from confsens.arrays import FloatArray, take_rows
from confsens.data.outcome import Outcome, place_final_rewards
from confsens.estimators.backward_pass import PassState, StepInputs, run_backward_pass
from confsens.estimators.cross_fitting import PassRequest
from confsens.estimators.scores import FitLog
from confsens.estimators.support import get_propensity_ceiling
from confsens.estimators.weights import (
    compute_effective_size,
    compute_importance_ratio,
    compute_tilted_ratio,
    iterate_weights,
)
from confsens.models.folds import FoldContext
from confsens.sensitivity import base
from confsens.sensitivity.confounded_step import (
    ActionModel,
    build_shared_model,
    find_confounded_actions,
)
from confsens.sensitivity.model import Sensitivity, SensitivityModel
from confsens.solvers.cvxpy_backend import SolverReport
from confsens.solvers.quantile import (
    QuantileProblem,
    QuantileSolution,
    solve_quantile_problems,
)
from confsens.validation import MARGINAL

# It keeps the fit defined where no training episode follows the policy.
_MIN_WEIGHT = 1e-9

type _SolvedPrograms = Sequence[tuple[ActionModel, QuantileProblem, QuantileSolution]]


@dataclass(frozen=True, eq=False)
class _Tilt:
    """One confounded step of one fold. Arrays have shape (bounds or 1, decisions).

    `cutoff` is the quantile of the total return, for the action taken. `fraction` is
    the part of the episode's weight that represents those who took another action.
    `fits` has each action's model and the weights of its training rows.
    """

    strength: FloatArray
    cutoff: FloatArray
    fraction: FloatArray
    fits: Sequence[tuple[ActionModel, FloatArray]]


def run_quantile_pass(
    request: PassRequest, sensitivity: Sensitivity, steps: Sequence[int]
) -> list[PassState]:
    tilts: dict[FoldContext, dict[int, _Tilt]] = {fold: {} for fold in request.folds}
    sign, actions = request.grid.sign, {}
    for t in steps:
        actions[t] = find_confounded_actions(request.folds[0].fits, request.policy, t)

    def fit_cutoffs(
        inputs: list[StepInputs], states: list[PassState]
    ) -> list[PassState]:
        if (t := inputs[0].step) not in steps:
            return states
        strength = sensitivity.compute_strength(request.grid.gamma, t)
        models = [
            build_shared_model(i, sensitivity, a) for i in inputs for a in actions[t]
        ]
        problems = [_build_problem(model, sign, strength) for model in models]
        solutions, report = solve_quantile_problems(problems, request.solver)
        by_fold = batched(
            zip(models, problems, solutions, strict=True), len(actions[t]), strict=True
        )
        updated = []
        for step, state, solved in zip(inputs, states, by_fold, strict=True):
            tilts[step.fold][t] = _build_tilt(step, solved, sign, strength)
            weight = state.weight
            # Only the programs of earlier confounded steps use the weights k.
            if t > min(steps):
                factor = _compute_weight_factor(tilts[step.fold][t], solved)
                weight = weight * take_rows(factor, step.rows.index)
            updated.append(
                replace(state, weight=weight, log=state.log + FitLog(report))
            )
            report = SolverReport()
        return updated

    return [
        request.add_bound_shifts(state, _estimate_change(request, fold, tilts[fold]))
        for fold, state in zip(
            request.folds, request.run_pass(fit_cutoffs), strict=True
        )
    ]


def _build_problem(
    model: ActionModel, sign: FloatArray, strength: FloatArray
) -> QuantileProblem:
    """Weight each training row by the worst-case weight k of the later steps."""
    inputs, basis = model.step.inputs, model.basis
    weights = take_rows(inputs.incoming.weight, basis.rows) * basis.weights
    weights /= np.maximum(weights.sum(axis=1, keepdims=True), 1e-300)
    fits, floor = inputs.fold.fits, np.full((1, 1), _MIN_WEIGHT)
    if inputs.fold.is_training is not None:
        # One unweighted episode for each coefficient stops a fit from interpolating.
        sizes = np.maximum([[compute_effective_size(w)] for w in weights], 1)
        is_complete = fits.data.is_complete[fits.steps[inputs.step].rows][basis.rows]
        floor = floor + basis.size / sizes * is_complete
    weights += floor * basis.weights
    weights /= weights.mean(axis=1, keepdims=True)
    return QuantileProblem(
        basis.merge_columns(), sign * model.response, weights, 1 / (1 + strength)
    )


def _build_tilt(
    inputs: StepInputs, solved: _SolvedPrograms, sign: FloatArray, strength: FloatArray
) -> _Tilt:
    fits, t, policy = inputs.fold.fits, inputs.step, inputs.policy
    rows, returns = inputs.fold.get_all_rows(t), inputs.outcome.get_return_to_go(t)
    ratio = compute_importance_ratio(fits, policy, t)
    fraction = compute_tilted_ratio(fits, policy, t) / np.where(ratio > 0, ratio, 1)
    accrued = take_rows(inputs.outcome.returns, fits.steps[t].rows) - returns.values
    cutoff = accrued + returns.center
    for model, _, solution in solved:
        predicted = model.predict_raw(sign * solution.coefficients, rows)
        predicted.clip(*model.step.value_range, out=predicted)
        # Later models are also fitted to the episodes that leave the policy here.
        probability = policy[t].confounded_probabilities[model.action]
        is_taken = rows.actions == model.action
        predicted *= returns.scale * np.where(ratio > 0, is_taken, probability)
        cutoff = np.add(cutoff, predicted, out=predicted)
        others = 1 - get_propensity_ceiling(fits, t, model.action)
        fraction += (ratio == 0) * probability * others
    cutoff *= sign
    weighted_fits = [(model, problem.weights) for model, problem, _ in solved]
    return _Tilt(strength, cutoff, fraction, weighted_fits)


def _compute_weight_factor(tilt: _Tilt, solved: _SolvedPrograms) -> FloatArray:
    """Return the factor by which the step changes the weights k."""
    duals = np.zeros_like(tilt.cutoff)
    for model, _, solution in solved:
        duals[:, model.basis.rows] = solution.duals
    # The likelihood ratio is Λ below the cutoff, 1/Λ above it, and between on it.
    return 1 + tilt.fraction * ((1 / tilt.strength - tilt.strength) * duals)


def _estimate_change(
    request: PassRequest, fold: FoldContext, tilts: dict[int, _Tilt]
) -> PassState:
    """Return the test episodes' scores for the worst case minus the return."""
    change_outcome, correction = _transform_returns(request, fold, tilts)
    options = replace(request.options, row_signs=(1.0,) * len(request.grid))
    (state,) = run_backward_pass([fold], request.policy, change_outcome, None, options)
    return replace(state, dr_score=state.dr_score + correction)


def _transform_returns(
    request: PassRequest, fold: FoldContext, tilts: dict[int, _Tilt]
) -> tuple[Outcome, FloatArray]:
    """Return the change in the returns, and the test episodes' propensity terms.

    It empties `tilts`, to release each step's arrays.
    """
    outcome, policy, fits = request.outcome, request.policy, fold.fits
    sign, first, first_tilt = request.grid.sign, request.options.first_step, min(tilts)
    steps, shape = range(first, len(fits.steps)), (len(sign), fits.n_episodes)
    returns = sign * outcome.returns
    correction, offset, cutoff_change = (np.zeros(shape) for _ in range(3))

    def expand_rows(step: int, totals: FloatArray) -> FloatArray:
        """Return `totals` for episodes that decide at `step`, and else `returns`."""
        expanded = returns.copy()
        expanded[:, fits.steps[step].rows] = totals
        return expanded

    def compute_lowest_totals(step: int) -> FloatArray:
        observed = outcome.get_return_to_go(step).values
        decrease = sign * (observed - outcome.get_extreme_returns(step, sign))
        return expand_rows(step, take_rows(returns, fits.steps[step].rows) - decrease)

    # The points that each step transforms: later cutoffs and lowest returns, and Y.
    points = {t: expand_rows(t, tilts[t].cutoff) for t in tilts if t > first_tilt}
    lowest = {t: compute_lowest_totals(t) for t in steps if policy[t].has_unsupported}
    lowest_points = {t: values.copy() for t, values in lowest.items()}
    transformed, scale = returns.copy(), outcome.get_return_to_go(first).scale
    regressors: list[FloatArray] = [np.zeros(0)] * first
    for t, weights in zip(steps, iterate_weights(fits, policy, steps), strict=False):
        rows, columns = fits.steps[t].rows, []
        if t > first_tilt:
            to_go = sign * outcome.get_return_to_go(t).values
            columns.append(take_rows(cutoff_change, rows) / scale)
            columns.append((take_rows(offset, rows) + to_go) / scale)
        if tilt := tilts.pop(t, None):
            cutoff = take_rows(points.pop(t), rows) if t in points else tilt.cutoff
            change = _compute_change(
                take_rows(transformed, rows) - cutoff, tilt.strength
            )
            expected, adjustment = _fit_change(tilt, change)
            expected /= scale
            columns.append(expected)
            adjustment *= weights[rows]
            correction[:, rows] += adjustment
            change *= tilt.fraction
            transformed[:, rows] += change
            later_lowest = [
                values
                for s, values in lowest_points.items()
                if s > t or (s == t and policy[t].is_unobservable is not None)
            ]
            for values in (*points.values(), *later_lowest):
                change = _compute_change(
                    take_rows(values, rows) - cutoff, tilt.strength
                )
                change *= tilt.fraction
                values[:, rows] += change
            if t < steps[-1]:
                cutoff_change[:, rows] = cutoff - tilt.cutoff
                offset[:, rows] = tilt.cutoff - take_rows(returns, rows)
        zeros = np.zeros((len(sign), len(fits.steps[t].actions)))
        regressors.append(np.stack(columns or [zeros], axis=1))
    transformed -= returns
    return Outcome(
        fits.data,
        place_final_rewards(transformed, outcome),
        is_auxiliary=True,
        extra_regressors=regressors,
        lowest_returns={t: lowest_points[t] - lowest[t] for t in lowest},
    ), take_rows(correction, fold.test_episodes)


def _fit_change(tilt: _Tilt, change: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Regress `change` on each action's basis, with the worst-case weights.

    Return the step's expected change given the history, and the term that makes the
    score orthogonal to fitted propensities.
    """
    expected, adjustment = np.zeros((2, *change.shape))
    for model, weights in tilt.fits:
        inputs, basis = model.step.inputs, model.basis
        target = take_rows(change, basis.rows)
        coefficients = basis.fit_weighted_least_squares(target, weights)
        predicted = model.predict_raw(
            coefficients, inputs.fold.get_all_rows(inputs.step)
        )
        predicted.clip(target.min(axis=1, keepdims=True), 0, out=predicted)
        mean_factor, orthogonal_factor = _compute_change_factors(model)
        expected += predicted * mean_factor
        predicted *= orthogonal_factor
        adjustment += predicted
    return expected, adjustment


def _compute_change(distances: FloatArray, strength: FloatArray) -> FloatArray:
    """Return Z − f, given the `distances` f − cutoff, which it overwrites.

    Z has slope Λ below the cutoff and 1/Λ above it.
    """
    # One bound at a time, the temporary array stays small.
    for row, value in zip(distances, strength[:, 0], strict=True):
        np.minimum(row * (value - 1), row * (1 / value - 1), out=row)
    return distances


def _compute_change_factors(model: ActionModel) -> tuple[FloatArray, FloatArray]:
    """Return two factors on the action's fitted change, over the step's rows.

    The first gives the expected change given the history. The second gives the term
    that makes the score orthogonal to fitted propensities.
    """
    inputs = model.step.inputs
    fits, t = inputs.fold.fits, inputs.step
    probability = inputs.policy[t].confounded_probabilities[model.action]
    is_taken = fits.steps[t].actions == model.action
    if fits.propensities[t].by_action is None and len(fits.observed_actions[t]) > 2:
        return probability * np.ones(len(is_taken)), np.zeros(len(is_taken))
    propensity = get_propensity_ceiling(fits, t, model.action)
    return probability * (1 - propensity), probability * (propensity - is_taken)


class Marginal(SensitivityModel):
    """A hidden confounder moves an action's odds by at most Λ from their average."""

    scale = MARGINAL

    def tilt_risk(
        self, risk: FloatArray, strength: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        tilted = np.minimum(strength * risk, 1 - (1 - risk) / strength)
        return tilted, np.where(risk * (1 + strength) < 1, strength, 1 / strength)

    def run_general_pass(
        self, request: PassRequest, sensitivity: Sensitivity, steps: Sequence[int]
    ) -> list[PassState]:
        return run_quantile_pass(request, sensitivity, steps)


class MarginalModel(base.SensitivityModel):
    model_names = ("marginal",)

"""Tan's marginal sensitivity model, and its bound for any number of steps.

A backward sweep fits each step's cutoff. A forward sweep then transforms the return,
and the doubly robust value of the change is added to that of the return. Values are
negated for an upper bound. docs/several-steps.md has the derivation.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from confsens.arrays import FloatArray, take_rows
from confsens.data.episodes import EvaluatedPolicy, Outcome, build_final_rewards
from confsens.estimators.backward_pass import BackwardPass, PassState, StepInputs
from confsens.estimators.outcome_based import PassRequest
from confsens.estimators.scores import FitLog
from confsens.estimators.weights import (
    Weights,
    compute_effective_size,
    compute_importance_ratio,
    compute_tilted_ratio,
    get_propensity_ceiling,
)
from confsens.models.fits import NuisanceFits
from confsens.models.folds import FoldContext
from confsens.sensitivity.model import Sensitivity, SensitivityModel
from confsens.sensitivity.tight import (
    ActionTerms,
    ConfoundedStep,
    build_action_terms,
    build_shared_step,
    find_confounded_actions,
)
from confsens.solvers.basis import OrthonormalBasis
from confsens.solvers.optimizers import SolverReport
from confsens.solvers.quantile import (
    QuantileProblem,
    QuantileSolution,
    solve_quantile_problems,
)
from confsens.validation import MARGINAL

# It keeps the fit defined where no training episode follows the policy.
_MIN_WEIGHT = 1e-9

type _Solved = Mapping[int, tuple[ActionTerms, QuantileProblem, QuantileSolution]]


class Marginal(SensitivityModel):
    """A hidden confounder moves an action's odds by at most Λ from their average."""

    scale = MARGINAL

    def tilt_risk(
        self, risk: FloatArray, strength: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        tilted = np.minimum(strength * risk, 1 - (1 - risk) / strength)
        return tilted, np.where(risk * (1 + strength) < 1, strength, 1 / strength)

    def extend_strength(self, strength: FloatArray, outside_share: float) -> FloatArray:
        """Λ limits each action against all others, so two can move by up to Λ²."""
        return strength * (1 + (strength - 1) * outside_share)

    def run_general_pass(
        self, request: PassRequest, sensitivity: Sensitivity, steps: Sequence[int]
    ) -> list[PassState]:
        """Solve a quantile regression at each confounded step."""
        states, tilts = _fit_cutoffs(request, sensitivity, steps)
        return [
            request.add_bound_shifts(state, *_estimate_change(request, fold, by_step))
            for state, fold, by_step in zip(states, request.folds, tilts, strict=True)
        ]


@dataclass(frozen=True, eq=False)
class _Tilt:
    """One confounded step of one fold. Arrays have shape (bounds or 1, decisions).

    `cutoff` is the quantile of the total return, for the action taken. `fraction` is
    the part of the episode's weight that represents those who took another action.
    `by_action` has each action's terms and the weights of its training rows.
    """

    strength: FloatArray
    cutoff: FloatArray
    fraction: FloatArray
    by_action: Mapping[int, tuple[ActionTerms, FloatArray]]


def _fit_cutoffs(
    request: PassRequest, sensitivity: Sensitivity, steps: Sequence[int]
) -> tuple[list[PassState], list[dict[int, _Tilt]]]:
    """Return each fold's ordinary pass, and its tilts by step."""
    states, sign = request.initial_states, request.grid.sign
    tilts: list[dict[int, _Tilt]] = [{} for _ in request.folds]
    for t in request.steps:
        inputs = request.prepare_step(t, states)
        updates = [each.apply_policy() for each in inputs]
        if t in steps:
            strength = sensitivity.compute_strength(request.grid.gamma, t)
            shared = [build_shared_step(each, sensitivity) for each in inputs]
            by_fold, report = _solve_programs(request, shared, strength)
            updates[0] = updates[0].add_log(FitLog(report))
            for index, (step, solved) in enumerate(zip(shared, by_fold, strict=True)):
                tilts[index][t] = _build_tilt(step, solved, sign, strength)
                # Only the programs of earlier confounded steps use the weights k.
                if t > min(steps):
                    factor = _compute_weight_factor(tilts[index][t], solved)
                    weight = updates[index].weight * factor
                    updates[index] = replace(updates[index], weight=weight)
        states = list(map(StepInputs.merge_update, inputs, updates, strict=True))
    return states, tilts


def _solve_programs(
    request: PassRequest, steps: Sequence[ConfoundedStep], strength: FloatArray
) -> tuple[list[_Solved], SolverReport]:
    """Solve one step's programs for all folds and actions in one call."""
    fits, t = request.folds[0].fits, steps[0].inputs.step
    actions = find_confounded_actions(fits, request.policy, t)
    terms, problems = [], []
    for step, action in product(steps, actions):
        terms.append(build_action_terms(step, action))
        problems.append(
            _build_problem(step, terms[-1].basis, request.grid.sign, strength)
        )
    solutions, report = solve_quantile_problems(problems, request.solver)
    solved = zip(terms, problems, solutions, strict=True)
    return [{action: next(solved) for action in actions} for _ in steps], report


def _build_problem(
    step: ConfoundedStep,
    basis: OrthonormalBasis,
    sign: FloatArray,
    strength: FloatArray,
) -> QuantileProblem:
    """Weight each training row by the worst-case weight k of the later steps."""
    inputs = step.inputs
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
        basis.merge_columns(),
        sign * step.compute_response(basis),
        weights,
        1 / (1 + strength),
    )


def _build_tilt(
    step: ConfoundedStep, solved: _Solved, sign: FloatArray, strength: FloatArray
) -> _Tilt:
    inputs, returns = step.inputs, step.returns
    fits, t, policy = inputs.fold.fits, inputs.step, inputs.policy
    ratio = compute_importance_ratio(fits, policy, t)
    fraction = compute_tilted_ratio(fits, policy, t) / np.where(ratio > 0, ratio, 1)
    accrued = take_rows(inputs.outcome.returns, fits.steps[t].rows) - returns.values
    cutoff = accrued + returns.center
    for action, (terms, _, solution) in solved.items():
        predicted = step.clip_to_range(
            terms.predict_values(sign * solution.coefficients)
        )
        # Later models are also fitted to the episodes that leave the policy here.
        probability = policy[t].confounded_probabilities[action]
        is_taken = fits.steps[t].actions == action
        predicted *= returns.scale * np.where(ratio > 0, is_taken, probability)
        cutoff = np.add(cutoff, predicted, out=predicted)
        others = 1 - get_propensity_ceiling(fits, t, action)
        fraction += (ratio == 0) * probability * others
    cutoff *= sign
    by_action = {
        a: (terms, problem.weights) for a, (terms, problem, _) in solved.items()
    }
    return _Tilt(strength, cutoff, fraction, by_action)


def _compute_weight_factor(tilt: _Tilt, solved: _Solved) -> FloatArray:
    """Return the factor by which the step changes the weights k."""
    duals = np.zeros_like(tilt.cutoff)
    for terms, _, solution in solved.values():
        duals[:, terms.basis.rows] = solution.duals
    # The likelihood ratio is Λ below the cutoff, 1/Λ above it, and between on it.
    return 1 + tilt.fraction * ((1 / tilt.strength - tilt.strength) * duals)


def _estimate_change(
    request: PassRequest, fold: FoldContext, tilts: dict[int, _Tilt]
) -> tuple[FloatArray, FloatArray]:
    """Return the test episodes' g and v for the worst case minus the return."""
    change_outcome, correction = _transform_returns(request, fold, tilts)
    options = replace(request.options, row_signs=(1.0,) * len(request.grid))
    (state,) = BackwardPass([fold], request.policy, change_outcome, options).run_steps()
    return state.dr_score + correction, state.fitted_value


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
    weights = Weights(fits, policy, first_step=first)
    for t in steps:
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
            expected, adjustment = _fit_change(fits, policy, t, tilt, change)
            expected /= scale
            columns.append(expected)
            adjustment *= weights.before[t]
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
        build_final_rewards(transformed, outcome),
        is_auxiliary=True,
        extra_regressors=regressors,
        lowest_returns={t: lowest_points[t] - lowest[t] for t in lowest},
    ), take_rows(correction, fold.test_episodes)


def _fit_change(
    fits: NuisanceFits,
    policy: EvaluatedPolicy,
    step: int,
    tilt: _Tilt,
    change: FloatArray,
) -> tuple[FloatArray, FloatArray]:
    """Regress `change` on each action's basis, with the worst-case weights.

    Return the step's expected change given the history, and the term that makes the
    score orthogonal to fitted propensities.
    """
    expected, adjustment = np.zeros((2, *change.shape))
    for action, (terms, weights) in tilt.by_action.items():
        target = take_rows(change, terms.basis.rows)
        predicted = terms.predict_values(
            terms.basis.fit_weighted_least_squares(target, weights)
        )
        predicted.clip(target.min(axis=1, keepdims=True), 0, out=predicted)
        predicted *= policy[step].confounded_probabilities[action]
        if (
            fits.propensities[step].by_action is None
            and len(fits.observed_actions[step]) > 2
        ):
            expected += predicted  # only the taken action's propensity is logged
            continue
        propensity = get_propensity_ceiling(fits, step, action)
        expected += predicted * (1 - propensity)
        predicted *= propensity - (fits.steps[step].actions == action)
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

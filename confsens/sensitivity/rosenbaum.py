"""Rosenbaum's sensitivity model, and its worst case from the ℓ_Γ program."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import batched

import numpy as np

from confsens.arrays import FloatArray, make_chunks, take_rows
from confsens.data.episodes import OBSERVED_STEP
from confsens.data.outcome import Outcome, place_final_rewards
from confsens.estimators.backward_pass import PassOptions, PassState, run_backward_pass
from confsens.estimators.cross_fitting import PassRequest
from confsens.sensitivity import base
from confsens.sensitivity.confounded_step import (
    TIE_TOLERANCE,
    ActionModel,
    ConfoundedStep,
    ConfoundingAdjustment,
    WorstCaseFit,
    build_action_model,
)
from confsens.sensitivity.model import Sensitivity, SensitivityModel
from confsens.sensitivity.thresholds import run_threshold_pass
from confsens.solvers.cvxpy_backend import SolverReport
from confsens.solvers.expectile import (
    ExpectileProblem,
    ExpectileSolution,
    solve_expectile_problems,
)
from confsens.validation import ROSENBAUM


def fit_expectile_worst_cases(
    solver: str, steps: Sequence[ConfoundedStep], actions: Sequence[int]
) -> tuple[list[list[WorstCaseFit]], SolverReport]:
    """Solve the programs of all folds and actions in one call."""
    models = [build_action_model(step, action) for step in steps for action in actions]
    problems = list(map(_build_problem, models))
    solutions, report = solve_expectile_problems(problems, solver)
    pairs, fits = zip(models, solutions, strict=True), []
    for step, fold_pairs in zip(
        steps, batched(pairs, len(actions), strict=True), strict=True
    ):
        shortfall = _evaluate_shortfall(step, dict(fold_pairs))
        fits.append([_evaluate_worst_case(*pair, shortfall) for pair in fold_pairs])
    return fits, report


def _build_problem(model: ActionModel) -> ExpectileProblem:
    step, basis = model.step, model.basis
    (later_weights,) = take_rows(step.incoming.weight, basis.rows)
    return ExpectileProblem(
        basis,
        model.ols_coefficients,
        model.response,
        step.grid.sign,
        step.excess_strength,
        basis.weights * later_weights,
    )


def _evaluate_shortfall(
    step: ConfoundedStep, solutions: Mapping[ActionModel, ExpectileSolution]
) -> PassState | None:
    """Return the pass for −(y − κ)₋ after the step's action, if anything follows."""
    fold, t = step.inputs.fold, step.inputs.step
    own, *later = step.inputs.policy[t:]
    if not later and t not in fold.fits.censoring_weights:
        return None
    after_action = replace(
        OBSERVED_STEP,
        is_unobservable=own.is_unobservable,
        censoring_scale=own.censoring_scale,
    )
    (state,) = run_backward_pass(
        [fold],
        (OBSERVED_STEP,) * t + (after_action, *later),
        _build_shortfall_outcome(step, _predict_taken_kappa(step, solutions)),
        options=PassOptions(
            first_step=t, test_only=False, row_signs=(1.0,) * len(step.grid)
        ),
    )
    return state.take_rows(fold.fits.steps[t].rows)


def _build_shortfall_outcome(step: ConfoundedStep, kappa: FloatArray) -> Outcome:
    """Return the shortfall as a final reward.

    The return to go that would avoid it is known at each later step, so it joins that
    step's regressors.
    """
    outcome, returns = step.inputs.outcome, step.returns
    data, rows = outcome.data, outcome.data.steps[step.inputs.step].rows
    residuals = step.standardize_signed(returns.values) - kappa
    shortfall, offset, lowest = np.zeros((3, len(kappa), data.n_episodes))
    shortfall[:, rows] = residuals * returns.scale * (residuals < -TIE_TOLERANCE)
    lowest[:, rows] = np.minimum(step.value_range[0] - kappa, 0) * returns.scale
    offset[:, rows] = -residuals * returns.scale
    scale, regressors = outcome.get_return_to_go(0).scale, []
    for t, later in enumerate(data.steps):
        to_go = step.grid.sign * outcome.get_return_to_go(t).values
        regressors.append(((take_rows(offset, later.rows) + to_go) / scale)[:, None])
    return Outcome(
        data,
        place_final_rewards(shortfall, outcome),
        is_auxiliary=True,
        extra_regressors=regressors,
        lowest_returns=dict.fromkeys(range(len(data.steps)), lowest),
    )


def _predict_taken_kappa(
    step: ConfoundedStep, solutions: Mapping[ActionModel, ExpectileSolution]
) -> FloatArray:
    """Return κ for the action taken, so that one pass serves all actions."""
    rows = step.inputs.fold.get_all_rows(step.inputs.step)
    kappa = np.zeros((len(step.grid), len(rows.actions)))
    # Later models are also fitted to the other actions' episodes, which get the mean κ.
    is_other = ~np.isin(rows.actions, [model.action for model in solutions])
    for model, solution in solutions.items():
        weights = (rows.actions == model.action) + is_other / len(solutions)
        kappa += weights * model.predict_value(solution.coefficients, rows)
    return kappa


def _find_min_gap(model: ActionModel, solution: ExpectileSolution) -> FloatArray:
    """Return the least m − κ on the training rows, with both clipped to the range.

    Outside those rows m and κ can cross, which would give a width of 0.
    """
    (lowest, highest), signs = model.step.value_range, model.step.grid.sign
    means = model.basis.compute_fitted(model.mean_coefficients)
    extremes = np.array([means.min(axis=1), means.max(axis=1)])[..., None]
    gaps = [(signs * extremes).min(axis=0) - lowest]
    for rows in make_chunks(means.shape[1]):
        kappa = signs * model.response[:, rows]
        kappa -= solution.residuals[:, rows]
        gaps.append(highest - kappa.max(axis=1, keepdims=True))
        kappa -= signs * means[:, rows]
        gaps.append(-kappa.max(axis=1, keepdims=True))
    return np.maximum(np.min(gaps, axis=0), 0)


def _fit_tail_weight(model: ActionModel, solution: ExpectileSolution) -> FloatArray:
    """Return the least-squares fit of k times the indicator of y < the clipped κ.

    The solver has summed the rows with y < κ, which leaves only the ties to remove.
    """
    step, basis, residuals = model.step, model.basis, solution.residuals
    low, high = (
        step.standardize_unsigned(x)
        for x in (step.returns.minimum, step.returns.maximum)
    )
    is_tied = residuals >= -TIE_TOLERANCE
    is_lower = step.grid.sign[:, 0] > 0
    is_tied[is_lower] |= model.response >= high - TIE_TOLERANCE
    is_tied[~is_lower] |= model.response <= low + TIE_TOLERANCE
    is_tied &= residuals < 0
    moments = solution.compute_active_moments(basis)
    if len(rows := np.flatnonzero(is_tied.any(axis=0))):
        tied = basis.take_rows(rows)
        weights = tied.weights * step.incoming.weight[0, tied.rows]
        moments -= tied.compute_moments(is_tied[:, rows] * weights)
    return moments


def _evaluate_worst_case(
    model: ActionModel, solution: ExpectileSolution, shortfall: PassState | None
) -> WorstCaseFit:
    step, selection = model.step, model.step.inputs.rows
    positions, rows = selection.get_action_rows(model.action)
    weights = step.incoming.weight
    kappa = model.predict_value(solution.coefficients, selection)
    returns = step.standardize_signed(take_rows(step.returns.values, rows))
    residuals = returns - take_rows(kappa, positions)

    tail_fit = _fit_tail_weight(model, solution)
    mean = model.predict_mean(selection)
    tail_probability = take_rows(model.predict_raw(tail_fit, selection), positions)
    curvature = 1 + step.excess_strength * np.clip(tail_probability, 0, 1)
    shortfall_scores = np.minimum(residuals, 0)
    if shortfall is not None:
        shortfall_scores = take_rows(shortfall.dr_score, rows) / step.returns.scale
    scores = step.standardize_signed(take_rows(step.incoming.dr_score, rows))
    scores += step.excess_strength * shortfall_scores - take_rows(kappa, positions)
    return WorstCaseFit(
        np.maximum(mean, kappa + _find_min_gap(model, solution)),
        kappa,
        scores / curvature,
        take_rows(weights, rows) * (residuals < -TIE_TOLERANCE),
    )


class Rosenbaum(SensitivityModel):
    """A hidden confounder multiplies the odds between two actions by at most Γ."""

    scale = ROSENBAUM

    def tilt_risk(
        self, risk: FloatArray, strength: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        denominator = 1 + (strength - 1) * risk
        ratio = strength / denominator
        return ratio * risk, ratio / denominator

    def run_general_pass(
        self, request: PassRequest, sensitivity: Sensitivity, steps: Sequence[int]
    ) -> list[PassState]:
        if len(steps) > 1:
            return run_threshold_pass(request, sensitivity, steps)
        fit_worst_cases = partial(fit_expectile_worst_cases, request.solver)
        return request.run_pass(
            ConfoundingAdjustment(sensitivity, request, fit_worst_cases)
        )


class RosenbaumModel(base.SensitivityModel):
    model_names = ("rosenbaum",)

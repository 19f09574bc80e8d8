"""Rosenbaum's sensitivity model, and its worst case from the ℓ_Γ program."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched

import numpy as np

from confsens.arrays import FloatArray, RowIndex, make_chunks, take_rows
from confsens.data.episodes import OBSERVED_STEP, Outcome, build_final_rewards
from confsens.estimators.backward_pass import BackwardPass, PassOptions, PassState
from confsens.estimators.outcome_based import PassRequest
from confsens.sensitivity.model import Sensitivity, SensitivityModel, WorstCase
from confsens.sensitivity.thresholds import run_threshold_pass
from confsens.sensitivity.tight import (
    TIE_TOLERANCE,
    ActionTerms,
    ConfoundedStep,
    WorstCaseFit,
    build_action_terms,
    run_confounded_pass,
)
from confsens.solvers.expectile import (
    ExpectileProblem,
    ExpectileSolution,
    solve_expectile_problems,
)
from confsens.solvers.optimizers import SolverReport
from confsens.validation import ROSENBAUM


class Rosenbaum(SensitivityModel):
    """A hidden confounder multiplies the odds between two actions by at most Γ."""

    scale = ROSENBAUM
    max_stepwise_steps = 1

    def tilt_risk(
        self, risk: FloatArray, strength: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        denominator = 1 + (strength - 1) * risk
        ratio = strength / denominator
        return ratio * risk, ratio / denominator

    def run_general_pass(
        self, request: PassRequest, sensitivity: Sensitivity, steps: Sequence[int]
    ) -> list[PassState]:
        """Solve the ℓ_Γ program for one confounded step, and use a grid for several."""
        if len(steps) > 1:
            return run_threshold_pass(request, sensitivity, steps)
        fit_worst_cases = partial(_fit_worst_cases, request.solver)
        return run_confounded_pass(request, sensitivity, fit_worst_cases)


@dataclass(frozen=True, eq=False)
class _Program:
    """One action's ℓ_Γ program in one fold. `mean` has the unsigned fit of g."""

    terms: ActionTerms
    mean: FloatArray
    problem: ExpectileProblem


def _fit_worst_cases(
    solver: str, steps: Sequence[ConfoundedStep], actions: Sequence[int]
) -> tuple[list[list[WorstCaseFit]], SolverReport]:
    """Solve the programs of all folds and actions in one call."""
    programs = [_build_program(step, action) for step in steps for action in actions]
    solutions, report = solve_expectile_problems([p.problem for p in programs], solver)
    by_fold = batched(zip(programs, solutions, strict=True), len(actions), strict=True)
    fits = []
    for step, solved in zip(steps, by_fold, strict=True):
        shortfall = _score_shortfall(step, dict(zip(actions, solved, strict=True)))
        fits.append([_build_fit(step, *pair, shortfall) for pair in solved])
    return fits, report


def _build_program(step: ConfoundedStep, action: int) -> _Program:
    terms, grid = build_action_terms(step, action), step.grid
    basis, mean = terms.basis, step.fit_mean(terms.basis)
    (later_weights,) = take_rows(step.inputs.incoming.weight, basis.rows)
    problem = ExpectileProblem(
        basis,
        grid.sign * mean,
        step.compute_response(basis),
        grid.sign,
        grid.gamma - 1,
        basis.weights * later_weights,
    )
    return _Program(terms, mean, problem)


def _build_fit(
    step: ConfoundedStep,
    program: _Program,
    solution: ExpectileSolution,
    shortfall: FloatArray | None,
) -> WorstCaseFit:
    """Return the worst case, with the residual (g − κ + (Γ − 1)·g′) / ν.

    `shortfall` is g′ on all rows, if a later step or censoring makes it a score.
    """
    terms, excess = program.terms, step.grid.gamma - 1
    tail = _fit_tail_weight(step, program.problem, solution)
    fits = list(map(terms.basis.build_fit, (program.mean, solution.coefficients, tail)))
    min_gap = _find_min_gap(step, program, solution)

    def evaluate_rows(rows: RowIndex) -> WorstCase:
        block = terms.take_rows(rows)
        extra = block.build_extra()
        mean, kappa, tail_probability = (f.predict(block.design, extra) for f in fits)
        mean = step.clip_to_range(step.grid.sign * mean)
        kappa = step.clip_to_range(kappa)
        if shortfall is None:
            shortfall_scores = np.minimum(step.get_returns(rows) - kappa, 0)
        else:
            shortfall_scores = take_rows(shortfall, rows) / step.returns.scale
        scores = step.get_scores(rows)
        residuals = scores - kappa + excess * shortfall_scores
        residuals /= 1 + excess * tail_probability.clip(0, 1)
        return WorstCase(scores, np.maximum(mean, kappa + min_gap), kappa, residuals)

    return evaluate_rows


def _find_min_gap(
    step: ConfoundedStep, program: _Program, solution: ExpectileSolution
) -> FloatArray:
    """Return the least m − κ on the training rows, with both clipped to the range.

    Outside those rows m and κ can cross, which would give a width of 0.
    """
    (lowest, highest), signs = step.value_range, step.grid.sign
    means = program.terms.basis.compute_fitted(program.mean)
    extremes = np.array([means.min(axis=1), means.max(axis=1)])[..., None]
    gaps = [(signs * extremes).min(axis=0) - lowest]
    for rows in make_chunks(means.shape[1]):
        kappa = signs * program.problem.response[:, rows]
        kappa -= solution.residuals[:, rows]
        gaps.append(highest - kappa.max(axis=1, keepdims=True))
        kappa -= signs * means[:, rows]
        gaps.append(-kappa.max(axis=1, keepdims=True))
    return np.maximum(np.min(gaps, axis=0), 0)


def _fit_tail_weight(
    step: ConfoundedStep, problem: ExpectileProblem, solution: ExpectileSolution
) -> FloatArray:
    """Return the least-squares fit of k times the indicator of y < the clipped κ.

    The solver has summed the rows with y < κ, which leaves only the ties to remove.
    """
    basis, residuals = problem.basis, solution.residuals
    low = step.standardize_unsigned(step.returns.minimum)
    high = step.standardize_unsigned(step.returns.maximum)
    is_tied = residuals >= -TIE_TOLERANCE
    is_lower = step.grid.sign[:, 0] > 0
    is_tied[is_lower] |= problem.response >= high - TIE_TOLERANCE
    is_tied[~is_lower] |= problem.response <= low + TIE_TOLERANCE
    is_tied &= residuals < 0
    moments = solution.compute_active_moments(basis)
    if len(rows := np.flatnonzero(is_tied.any(axis=0))):
        weights = is_tied[:, rows] * problem.row_weights[rows]
        moments -= basis.take_rows(rows).compute_moments(weights)
    return moments


def _score_shortfall(
    step: ConfoundedStep, solved: Mapping[int, tuple[_Program, ExpectileSolution]]
) -> FloatArray | None:
    """Return the score g′ of −(y − κ)₋ after the step's action, if anything follows."""
    fold, t = step.inputs.fold, step.inputs.step
    current, *later = step.inputs.policy[t:]
    if not later and t not in fold.fits.censoring_weights:
        return None
    after_action = replace(
        OBSERVED_STEP,
        is_unobservable=current.is_unobservable,
        censoring_scale=current.censoring_scale,
    )
    (state,) = BackwardPass(
        [fold],
        (OBSERVED_STEP,) * t + (after_action, *later),
        _build_shortfall_outcome(step, _predict_taken_kappa(step, solved)),
        PassOptions(first_step=t, test_only=False, row_signs=(1.0,) * len(step.grid)),
    ).run_steps()
    return take_rows(state.dr_score, fold.fits.steps[t].rows)


def _predict_taken_kappa(
    step: ConfoundedStep, solved: Mapping[int, tuple[_Program, ExpectileSolution]]
) -> FloatArray:
    """Return κ for the action taken, so that one pass serves all actions."""
    actions = step.inputs.fold.fits.steps[step.inputs.step].actions
    kappa = np.zeros((len(step.grid), len(actions)))
    # Later models are also fitted to the other actions' episodes, which get the mean κ.
    is_other = ~np.isin(actions, list(solved))
    for action, (program, solution) in solved.items():
        predicted = program.terms.predict_values(solution.coefficients)
        weights = (actions == action) + is_other / len(solved)
        kappa += weights * step.clip_to_range(predicted)
    return kappa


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
        build_final_rewards(shortfall, outcome),
        is_auxiliary=True,
        extra_regressors=regressors,
        lowest_returns=dict.fromkeys(range(len(data.steps)), lowest),
    )

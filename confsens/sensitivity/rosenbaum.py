"""Rosenbaum's sensitivity model, and its worst case from the ℓ_Γ program."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched

import numpy as np

from confsens.arrays import FloatArray, RowIndex, make_chunks, take_rows
from confsens.estimators.backward_pass import PassState
from confsens.estimators.outcome_based import PassRequest
from confsens.sensitivity.choices import (
    TIE_TOLERANCE,
    ActionTerms,
    ConfoundedStep,
    WorstCaseFit,
    build_action_terms,
    run_confounded_pass,
)
from confsens.sensitivity.model import (
    Choice,
    Sensitivity,
    SensitivityModel,
    Tilt,
    TiltProblem,
    WorstCase,
)
from confsens.sensitivity.shortfall import Shortfall
from confsens.sensitivity.thresholds import Lookup, locate_points, run_threshold_pass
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
    max_stepwise_choices = 1

    def tilt_risk(
        self, risk: FloatArray, strength: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        denominator = 1 + (strength - 1) * risk
        ratio = strength / denominator
        return ratio * risk, ratio / denominator

    def run_general_pass(
        self, request: PassRequest, sensitivity: Sensitivity, choices: Sequence[Choice]
    ) -> list[PassState]:
        """Solve the ℓ_Γ program for one confounded choice. Use a grid for several."""
        if len(choices) > 1:
            return run_threshold_pass(request, sensitivity, _ThresholdRule())
        fit_worst_cases = partial(_fit_worst_cases, request.solver)
        return run_confounded_pass(request, sensitivity, fit_worst_cases)

    def fit_tilts(
        self, problems: Sequence[TiltProblem], solver: str
    ) -> tuple[list[Tilt], SolverReport]:
        programs = [
            ExpectileProblem(
                each.basis,
                each.basis.fit_least_squares(each.response),
                each.response,
                np.ones_like(each.grid.sign),
                each.grid.gamma - 1,
                each.basis.weights,
            )
            for each in problems
        ]
        solutions, report = solve_expectile_problems(programs, solver)
        return list(map(_build_tilt, problems, solutions, strict=True)), report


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
        cutoffs = [(program.terms, each.coefficients) for program, each in solved]
        shortfall = Shortfall(step, dict(zip(actions, cutoffs, strict=True)))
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
    shortfall: Shortfall,
) -> WorstCaseFit:
    """Return the worst case, with the residual (g − κ + (Γ − 1)·g′) / ν."""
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
        scores = step.get_scores(rows)
        residuals = scores - kappa + excess * shortfall.get_scores(rows, kappa)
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


def _build_tilt(problem: TiltProblem, solution: ExpectileSolution) -> Tilt:
    """Return the line through κ with the slope (1 + (Γ − 1)·1{z < κ}) / ν."""
    excess, kappa = problem.grid.gamma - 1, problem.predict(solution.coefficients)
    tail = problem.basis.fit_least_squares(1.0 * (solution.residuals < -TIE_TOLERANCE))
    normalizer = 1 + excess * problem.predict(tail).clip(0, 1)

    def compute_line(targets: FloatArray) -> tuple[FloatArray, FloatArray]:
        slopes = (1 + excess * (targets < kappa - TIE_TOLERANCE)) / normalizer
        return kappa * (1 - slopes), slopes

    return compute_line


class _ThresholdRule:
    """κ solves Γκ − (Γ − 1)·M(κ) = M(c)."""

    keeps_kinks = False

    def compute_kappa(self, lookup: Lookup, gamma: float) -> FloatArray:
        root_values = evaluate_root_function(lookup.means, lookup.knots, gamma)
        return invert_rows(root_values, lookup.knots, lookup.values)

    def differentiate_kappa(
        self, lookup: Lookup, gamma: float, adjoint: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        knots, kappa = lookup.knots, self.compute_kappa(lookup, gamma)
        root_values = evaluate_root_function(lookup.means, knots, gamma)
        # A root on a knot gets the smaller slope, whichever side rounding puts it on.
        below = locate_points(knots, kappa - TIE_TOLERANCE)
        slopes = np.diff(root_values, append=0) / np.append(np.diff(knots), 1)
        masses = adjoint / slopes.take(below.index).clip(1, gamma)
        roots = locate_points(knots, kappa)
        return masses, (gamma - 1) * roots.distribute_to_knots(masses)


def evaluate_root_function(
    means: FloatArray, knots: FloatArray, gamma: float
) -> FloatArray:
    """Return Γc − (Γ − 1)·M(c) at the knots, which equals the target at c = κ."""
    return gamma * (knots - means) + means


def invert_rows(
    values: FloatArray, knots: FloatArray, targets: FloatArray
) -> FloatArray:
    """Return where each row of increasing `values` equals its `targets`."""
    # Offsets make the rows one increasing sequence, so that one call inverts them all.
    offsets = np.cumsum(values[:, -1:] - values[:, :1] + 1, axis=0) - values[:, -1:]
    return np.interp(
        targets + offsets, (values + offsets).ravel(), np.tile(knots, len(values))
    )

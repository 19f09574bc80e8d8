"""Tan's marginal sensitivity model, and its worst case from a quantile regression.

For any cutoff q, the episodes without a choice have a mean of at least that of
Z = q + (y − q)₊/Λ − Λ(y − q)₋ among those with it. docs/several-steps.md derives that.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import batched

import numpy as np

from confsens.arrays import BoolArray, FloatArray, IntArray, RowIndex, take_rows
from confsens.estimators.backward_pass import PassState
from confsens.estimators.outcome_based import PassRequest
from confsens.estimators.weights import compute_effective_size
from confsens.sensitivity.choices import (
    TIE_TOLERANCE,
    ActionTerms,
    ConfoundedStep,
    WorstCaseFit,
    build_action_terms,
    build_shared_step,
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
from confsens.sensitivity.thresholds import Lookup, run_threshold_pass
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
# Larger than the error of a standardised cutoff.
_TIE_WIDTH = 1e-6


class Marginal(SensitivityModel):
    """A hidden confounder moves an action's odds by at most Λ from their average."""

    scale = MARGINAL
    max_stepwise_choices = 1

    def tilt_risk(
        self, risk: FloatArray, strength: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        tilted = np.minimum(strength * risk, 1 - (1 - risk) / strength)
        return tilted, np.where(risk * (1 + strength) < 1, strength, 1 / strength)

    def extend_strength(self, strength: FloatArray, outside_share: float) -> FloatArray:
        """Λ limits each action against all others, so two can move by up to Λ²."""
        return strength * (1 + (strength - 1) * outside_share)

    def run_general_pass(
        self, request: PassRequest, sensitivity: Sensitivity, choices: Sequence[Choice]
    ) -> list[PassState]:
        """Fit the quantile for one confounded choice. Use a grid for several."""
        if len(choices) > 1:
            return run_threshold_pass(request, sensitivity, _ThresholdRule())
        # A wrong basis only widens this bound, so it needs no check.
        fit_worst_cases = partial(_fit_worst_cases, request.solver)
        untraced = replace(request, is_traced=False)
        return run_confounded_pass(untraced, sensitivity, fit_worst_cases)

    def fit_tilts(
        self, problems: Sequence[TiltProblem], solver: str
    ) -> tuple[list[Tilt], SolverReport]:
        programs = [
            QuantileProblem(
                each.basis.merge_columns(),
                each.response,
                each.basis.weights[None] * len(each.basis.rows),
                1 / (1 + each.grid.gamma),
            )
            for each in problems
        ]
        solutions, report = solve_quantile_problems(programs, solver)
        return list(map(_build_tilt, problems, solutions, strict=True)), report


def _fit_worst_cases(
    solver: str, steps: Sequence[ConfoundedStep], actions: Sequence[int]
) -> tuple[list[list[WorstCaseFit]], SolverReport]:
    """Solve the programs of all folds and actions in one call."""
    terms, problems = [], []
    for step in steps:
        shared = build_shared_step(step.inputs, step.sensitivity)
        for action in actions:
            terms.append(build_action_terms(shared, action))
            problems.append(_build_problem(step, terms[-1].basis))
    solutions, report = solve_quantile_problems(problems, solver)
    triples = zip(terms, problems, solutions, strict=True)
    by_fold, fits = batched(triples, len(actions), strict=True), []
    for step, solved in zip(steps, by_fold, strict=True):
        cutoffs = [(each, solution.coefficients) for each, _, solution in solved]
        shortfall = Shortfall(step, dict(zip(actions, cutoffs, strict=True)))
        fits.append([_build_fit(step, *each, shortfall) for each in solved])
    return fits, report


def _build_problem(step: ConfoundedStep, basis: OrthonormalBasis) -> QuantileProblem:
    """Weight each training row by the weight k of the later steps."""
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
        step.grid.sign * step.compute_response(basis),
        weights,
        1 / (1 + step.grid.gamma),
    )


def _build_fit(
    step: ConfoundedStep,
    terms: ActionTerms,
    problem: QuantileProblem,
    solution: QuantileSolution,
    shortfall: Shortfall,
) -> WorstCaseFit:
    """Return the worst case, whose gap κ − m is the regression of Z − y."""
    strength, basis = step.grid.gamma, terms.basis

    def compute_changes(distances: FloatArray, shortfalls: FloatArray) -> FloatArray:
        return (1 / strength - 1) * distances + (strength - 1 / strength) * shortfalls

    cutoff = step.clip_to_range(basis.compute_fitted(solution.coefficients))
    distances = np.subtract(problem.response, cutoff, out=cutoff)
    changes = compute_changes(distances, np.minimum(distances, 0))
    gap = basis.fit_weighted_least_squares(changes, problem.weights)
    fits = basis.build_fit(solution.coefficients), basis.build_fit(gap)
    min_gap = changes.min(axis=1, keepdims=True)

    def evaluate_rows(rows: RowIndex) -> WorstCase:
        block = terms.take_rows(rows)
        extra, scores = block.build_extra(), step.get_scores(rows)
        cutoff, gap = (fit.predict(block.design, extra) for fit in fits)
        cutoff, gap = step.clip_to_range(cutoff), gap.clip(min_gap, 0)
        changes = compute_changes(scores - cutoff, shortfall.get_scores(rows, cutoff))
        # The mean cancels from both shifts, so it is taken as 0.
        return WorstCase(scores, np.zeros((1, 1)), gap, scores + changes - gap)

    return evaluate_rows


def _build_tilt(problem: TiltProblem, solution: QuantileSolution) -> Tilt:
    """Return the line through the cutoff, with the slope Λ below it and 1/Λ above.

    The targets that tie with the cutoff get the slope that makes the mean 1.
    """
    basis, strength = problem.basis, problem.grid.gamma
    cutoff = problem.predict(solution.coefficients)
    residuals = problem.response - basis.compute_fitted(solution.coefficients)
    is_tied = np.abs(residuals) < _TIE_WIDTH
    totals = np.where(residuals < 0, strength, 1 / strength) * ~is_tied
    tied_mass, other_mass = (
        problem.predict(basis.fit_least_squares(each))
        for each in (1.0 * is_tied, totals)
    )
    tied_slopes = ((1 - other_mass) / np.maximum(tied_mass, 1e-9)).clip(
        1 / strength, strength
    )

    def compute_line(targets: FloatArray) -> tuple[FloatArray, FloatArray]:
        slopes = np.where(targets < cutoff, strength, 1 / strength)
        slopes = np.where(np.abs(targets - cutoff) < _TIE_WIDTH, tied_slopes, slopes)
        return cutoff * (1 - slopes), slopes

    return compute_line


class _ThresholdRule:
    """κ is M(c)/Λ plus the maximum over q ≤ c of φ(q) = (Λ − 1/Λ)·M(q) − (Λ − 1)·q."""

    keeps_kinks = True

    def compute_kappa(self, lookup: Lookup, gamma: float) -> FloatArray:
        best, is_below = _find_cutoffs(lookup, gamma)
        means = np.take_along_axis(lookup.means, best, axis=1)
        means = np.where(is_below, lookup.values, means)
        cutoffs = np.where(is_below, lookup.points, lookup.knots[best])
        return (
            lookup.values / gamma + (gamma - 1 / gamma) * means - (gamma - 1) * cutoffs
        )

    def differentiate_kappa(
        self, lookup: Lookup, gamma: float, adjoint: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        best, is_below = _find_cutoffs(lookup, gamma)
        by_knot, totals = np.zeros(lookup.means.shape), np.vecdot(adjoint, ~is_below)
        np.put_along_axis(by_knot, best, (gamma - 1 / gamma) * totals[:, None], axis=1)
        return adjoint * np.where(is_below, gamma, 1 / gamma), by_knot


def _find_cutoffs(lookup: Lookup, gamma: float) -> tuple[IntArray, BoolArray]:
    """Return each row's knot that maximises the concave φ, and the points below it."""
    # The tolerance keeps rounding from deciding between knots with equal values.
    penalties = (gamma / (gamma + 1) + TIE_TOLERANCE) * lookup.knots
    best = (lookup.means - penalties).argmax(axis=1, keepdims=True)
    return best, lookup.points < lookup.knots[best] - TIE_TOLERANCE

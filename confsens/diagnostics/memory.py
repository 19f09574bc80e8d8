"""A test that can speak against a memoryless confounder, and never for it.

A hidden factor that lasts makes an episode's past predict its next action, reward or
state, beyond the formulas' terms. Each such association is a sum over the episodes.
The outcome formula must also hold the state, so the propensities are tested against it.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import scipy

from confsens.arrays import ALL_ROWS, FloatArray, take_rows
from confsens.data.context import FormulaContext
from confsens.data.episodes import EvaluatedPolicy
from confsens.diagnostics.checks import BASIS_P_VALUE, Finding, build_finding
from confsens.estimators.backward_pass import DEFAULT_OPTIONS, StepInputs
from confsens.estimators.base import ScoringTask
from confsens.estimators.outcome_based import build_request
from confsens.estimators.weights import (
    get_propensity_ceiling,
    has_all_propensities,
    sum_by_cluster,
)
from confsens.formula.parsing import format_term
from confsens.formula.rewriting import quote_column
from confsens.inference.estimand import Estimand
from confsens.models.fits import NuisanceFits
from confsens.models.folds import RowSelection

_MAX_ACTIONS = 3  # the most frequent ones, whose indicators are tested
# A candidate with a smaller relative residual is among the formula's terms already.
_SPAN_TOLERANCE = 1e-6


def check_memory(context: FormulaContext, estimand: Estimand) -> Iterator[Finding]:
    """Test the propensities, earlier actions and rewards as terms of the formulas."""
    fits = estimand.fits
    if len(shares := fits.action_shares) < 2:
        return
    actions = sorted(shares, key=lambda a: -shares[a])[
        : min(_MAX_ACTIONS, len(shares) - 1)
    ]
    if set(context.action_labels) == {0, 1}:
        actions = [context.action_labels.index(1)]
    candidates = _build_candidates(estimand, actions)
    state_terms = _name_state_terms(context)
    with_state = [
        np.vstack([_compute_log_odds(fits, t, actions[0]) * bool(state_terms), values])
        for t, values in enumerate(candidates)
    ]
    sums = {
        "propensity": _sum_action_products(fits, actions, candidates),
        "outcome": [
            _sum_outcome_products(estimand, policy, with_state)
            for policy in estimand.policies
        ],
    }
    earlier_terms = _name_candidates(context, actions)
    test_count = sum(len(part) for parts in sums.values() for part in parts)
    for formula, parts in sums.items():
        names = [state_terms] * (formula == "outcome") + earlier_terms
        statistics = [[_compute_statistic(fits, row) for row in part] for part in parts]
        largest = np.max(statistics, axis=0) if parts else np.zeros(len(names))
        p_values = 2 * test_count * scipy.special.ndtr(-largest)
        terms = [n for n, p in zip(names, p_values, strict=True) if p < BASIS_P_VALUE]
        if terms:
            yield build_finding(
                "confounder_memory",
                formula=formula,
                predicted="action" if formula == "propensity" else "reward or state",
                terms=" + ".join(dict.fromkeys(terms)),
                p_value=max(float(p_values.min()), 1e-300),
            )


def _build_candidates(estimand: Estimand, actions: list[int]) -> list[FloatArray]:
    """Return by step the (candidates, episodes) lags, counts and previous reward."""
    fits, rewards = estimand.fits, estimand.outcome.rewards
    current = np.zeros((2 * len(actions) + 1, fits.n_episodes))
    by_step = []
    for step, (reward,) in zip(fits.steps, rewards, strict=False):
        by_step.append(take_rows(current, step.rows))
        lags, previous = (
            np.zeros((len(actions), fits.n_episodes)),
            np.zeros(fits.n_episodes),
        )
        lags[:, step.rows] = np.equal.outer(actions, step.actions)
        previous[: len(reward)] = reward
        current = np.vstack([lags, current[len(actions) : -1] + lags, previous])
    return by_step


def _compute_log_odds(fits: NuisanceFits, step: int, action: int) -> FloatArray:
    """Return those of `action`, or zeros if its propensity is not known everywhere."""
    if not has_all_propensities(fits, step):
        return np.zeros(len(fits.steps[step].actions))
    propensity = get_propensity_ceiling(fits, step, action)
    return scipy.special.logit(propensity.clip(1e-12, 1 - 1e-12))


def _name_state_terms(context: FormulaContext) -> str:
    """Return the later propensity formulas' terms that the outcome formulas lack."""
    terms: list[str] = []
    for spec in context.specs[1:]:
        if spec.propensity.formula is None:
            return "what the logged probabilities depend on"
        present = set(map(format_term, spec.outcome.terms))
        terms += [
            x
            for x in map(format_term, spec.propensity.formula.terms)
            if x not in present
        ]
    return " + ".join(dict.fromkeys(terms))


def _name_candidates(context: FormulaContext, actions: list[int]) -> list[str]:
    """Return each candidate as a formula's terms. Wide data have a column by step."""
    earlier = context.specs[:-1]
    if not context.timeline.is_long:
        columns = " + ".join(f"C({quote_column(spec.action)})" for spec in earlier)
        return [columns] * 2 * len(actions) + [
            " + ".join(s.reward.text for s in earlier)
        ]
    column, labels = quote_column(earlier[0].action), context.action_labels
    indicators = [f"{column} == {labels[action]!r}" for action in actions]
    if set(labels) == {0, 1}:
        indicators = [column]
    return [
        *(f"lag({text}, initial=0)" for text in indicators),
        *(f"cumulative({text})" for text in indicators),
        f"lag({earlier[0].reward.text}, initial=0)",
    ]


def _sum_action_products(
    fits: NuisanceFits, actions: list[int], candidates: list[FloatArray]
) -> list[FloatArray]:
    """Return, by action, each episode's sums of a candidate times I − p."""
    center = np.hstack(candidates).mean(axis=1, keepdims=True)
    sums = defaultdict[int, FloatArray](
        lambda: np.zeros((len(center), fits.n_episodes))
    )
    for t, (step, values) in enumerate(zip(fits.steps, candidates, strict=False)):
        if has_all_propensities(fits, t):
            for action in actions:
                propensity = get_propensity_ceiling(fits, t, action)
                residuals = (step.actions == action) - propensity
                sums[action][:, step.rows] += (values - center) * residuals
    return list(sums.values())


def _sum_outcome_products(
    estimand: Estimand, policy: EvaluatedPolicy, candidates: list[FloatArray]
) -> FloatArray:
    """Return each episode's sums of a candidate's residual times that of r + v."""
    fits, folds = estimand.fits, estimand.folds
    task = ScoringTask(folds, [policy], estimand.outcome)
    request = build_request(task, policy, DEFAULT_OPTIONS, ALL_ROWS)
    used = [fold for fold in folds.folds if not fold.split_index]
    if not fits.data.has_outcome_estimator:
        used = folds.in_sample.folds
    sums = np.zeros((len(candidates[0]), fits.n_episodes))
    for fold in used:
        totals = np.zeros(sums.shape)
        for (inputs,) in replace(request, folds=[fold]).record_inputs()[1:]:
            products = _multiply_residuals(inputs, candidates[inputs.step])
            totals[:, fits.steps[inputs.step].rows] += products
        sums[:, fold.test_episodes] = totals[:, fold.test_episodes]
    return sums


def _multiply_residuals(inputs: StepInputs, candidates: FloatArray) -> FloatArray:
    fold, t = inputs.fold, inputs.step
    step, products = fold.fits.steps[t], np.zeros(candidates.shape)
    (targets,) = take_rows(inputs.running.fitted_value, step.rows)
    tolerance = _SPAN_TOLERANCE * np.abs(candidates).max(axis=1, keepdims=True)
    for action in inputs.policy[t].action_probabilities:
        if not len(rows := np.flatnonzero(step.actions == action)):
            continue
        design = step.regressors.get_design(action)
        basis = fold.get_basis(t, design, action)
        fit = basis.build_fit(
            basis.fit_least_squares(take_rows(candidates, basis.rows))
        )
        residuals = take_rows(candidates, rows) - fit.predict(design.take_rows(rows))
        residuals *= np.abs(residuals) > tolerance
        (fitted,) = inputs.regression.predict(
            action, RowSelection(rows, step.actions[rows])
        )
        errors = targets[rows] - fitted
        errors *= (
            np.abs(errors) > 1e-9 * inputs.outcome.get_return_to_go(t).scale.item()
        )
        products[:, rows] = residuals * errors
    for update in inputs.censoring:
        products *= update.weights
    return products


def _compute_statistic(fits: NuisanceFits, products: FloatArray) -> float:
    """Return the absolute z of a sum of independent terms with a mean of 0."""
    totals = sum_by_cluster(fits, products * fits.weights, ALL_ROWS)
    return float(abs(totals.sum()) / (np.linalg.norm(totals) or 1))

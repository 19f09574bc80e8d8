"""Overlap and stationarity, for the regression estimator on a pooled outcome model.

That estimate is a weighted sum of the rewards of all transitions. Its weights balance
states and actions, not whole histories, so they do not grow with the horizon.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace

import numpy as np
import scipy

from confsens.arrays import FloatArray
from confsens.data.episodes import MIN_EXPECTED_COUNT, EvaluatedPolicy
from confsens.data.outcome import Outcome
from confsens.diagnostics.checks import Finding, build_finding
from confsens.diagnostics.overlap import StepOverlap
from confsens.estimators.support import find_excluded_when_pooled, has_pooled_table
from confsens.estimators.weights import MIN_ESS, compute_effective_size
from confsens.models.folds import FoldContext
from confsens.models.pooled import PooledAdjoint, get_rule

_STATIONARITY_P_VALUE = 0.001
_MAX_UNFINISHED = 0.01


def check_pooled_model(
    name: Hashable,
    fold: FoldContext,
    outcome: Outcome,
    policy: EvaluatedPolicy,
    overlaps: Sequence[StepOverlap],
) -> tuple[list[StepOverlap], list[Finding]]:
    """Return `overlaps` with the pooled model's weights, and the findings."""
    fits, transitions = fold.fits, fold.fits.transitions
    if fits.data.has_outcome_estimator:  # the formula's linear fit stands in for it
        outcome = replace(outcome, is_auxiliary=True)
    adjoint, results, scores = PooledAdjoint(fold, outcome, policy, 1), [], []
    # The weight of the episodes that have only had observed() decisions so far.
    shares = fits.weights / fits.weights.sum()
    unchanged = shares.copy()
    for t, step in enumerate(fits.steps):
        own, reach = transitions.get_step_rows(t), unchanged[step.rows]
        terms = {
            a: (reach * p)[None] for a, p in policy[t].action_probabilities.items()
        }
        unsupported, unsampled = _measure_unsupported(fold, policy, t, adjoint, reach)
        deficit = 0.0 if has_pooled_table(fits) else overlaps[t].deficit
        adjoint.add_adjoints(terms)
        (weights,), residuals = adjoint.advance_step()
        scores.append(_compute_z_score(fold, t, weights[own], residuals[own]))
        unchanged[step.rows] *= policy[t].observed_probability
        by_episode = np.bincount(transitions.episodes, weights) + unchanged
        # The episodes that have ended count too, as they do in importance weights.
        by_episode += (1 - by_episode.sum()) * shares
        results.append(
            replace(
                overlaps[t],
                followers=int(np.count_nonzero(by_episode)),
                ess=compute_effective_size(np.abs(by_episode)),
                mean_weight=1.0,
                max_weight=float((by_episode / shares).max()),
                unsupported=min(unsupported + deficit, 1.0),
                unsampled=unsampled,
                deficit=deficit,
                clipped=0,
            )
        )
    # The last step has a fit of its own.
    tested = np.array([z for z in scores[:-1] if z is not None])
    p_value = scipy.special.chdtrc(len(tested), tested @ tested) if len(tested) else 1
    findings = []
    if p_value < _STATIONARITY_P_VALUE:
        findings.append(build_finding("nonstationary", name=name, p_value=p_value))
    if not transitions.is_cut_off and (fraction := weights.sum()) > _MAX_UNFINISHED:
        values = {"name": name, "fraction": min(fraction, 1), "step": len(fits.steps)}
        findings.append(build_finding("unfinished_episodes", **values))
    return results, findings


def _measure_unsupported(
    fold: FoldContext,
    policy: EvaluatedPolicy,
    step: int,
    adjoint: PooledAdjoint,
    reach: FloatArray,
) -> tuple[float, float]:
    """Return `StepOverlap.unsupported` and `unsampled`, under the pooled weights."""
    fits, transitions = fold.fits, fold.fits.transitions
    own = transitions.get_step_rows(step)
    undiscounted = adjoint.arrivals.clip(0) / (transitions.discount**step or 1)
    arrivals = undiscounted[0, :-1]
    decisions = [
        (own, reach, a, p) for a, p in policy[step].action_probabilities.items()
    ]
    if arrivals.any():
        rule = get_rule(fold, policy[step])
        (merged,) = rule.merge_rows(undiscounted)
        decisions += [(rows, merged[rows], a, p) for a, (rows, p) in rule.parts.items()]
    states, totals = transitions.states, np.zeros(2)
    counts = (
        np.full(len(arrivals), np.inf)
        if states is None
        else np.bincount(states)[states]
    )
    for rows, weights, action, probability in decisions:
        masses = weights * probability * ~fold.find_pooled_estimable(step, action, rows)
        if masses.any():
            # An empty cell of a small state is no evidence against positivity.
            share = np.minimum(probability, fits.action_shares.get(action, 1.0))
            is_chance = share * counts[rows] <= MIN_EXPECTED_COUNT
            totals += masses.sum(), masses @ is_chance
    # Without their negative part, the weights can sum to more than 1.
    running = reach.sum() + arrivals.sum()
    missing, unsampled = totals / max(running, 1)
    # What the propensities rule out is known at the step's own decisions only.
    weights = reach + arrivals[own]
    excluded = sum(
        float(
            weights
            @ (probability * find_excluded_when_pooled(fits, step, a, probability))
        )
        for a, probability in policy[step].action_probabilities.items()
    )
    return missing + min(running, 1) * excluded / (weights.sum() or 1), unsampled


def _compute_z_score(
    fold: FoldContext, step: int, weights: FloatArray, residuals: FloatArray
) -> float | None:
    """Test that the pooled fit is unbiased at the step's own decisions."""
    terms, clusters = weights * residuals, fold.fits.data.clusters
    if clusters is not None:
        terms = np.bincount(clusters[fold.fits.steps[step].rows], terms)
    if compute_effective_size(np.abs(terms)) < MIN_ESS:
        return None
    return float(terms.sum() / np.linalg.norm(terms))

"""Tests of identities that hold if the propensities are right.

Given the history, a one-step importance ratio ρ has mean 1, and the control variate
ρ·q(H, A) − Σ π̄(a) q(H, a) has mean 0 for any q. Their variances follow from the
propensities, whereas a product of many ratios is too skewed to test.
"""

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from confsens.arrays import FloatArray
from confsens.data.episodes import Stage
from confsens.data.outcome import Outcome
from confsens.data.step_policy import EvaluatedPolicy
from confsens.diagnostics.findings import Finding, build_finding
from confsens.estimators.absent_weights import (
    compute_bernstein_margin,
    measure_weight_deficit,
)
from confsens.estimators.base import Estimator
from confsens.estimators.support import get_propensity_ceiling, mark_unsupported
from confsens.estimators.weights import MIN_ESS, compute_effective_size, iterate_weights
from confsens.nuisance.action_fits import fit_together
from confsens.nuisance.fits import NuisanceFits
from confsens.nuisance.folds import FoldContext
from confsens.nuisance.regressions import OutcomeRegression

_FALSE_ALARM_RATE = 0.02
_MIN_RELATIVE_ERROR = 0.1
_MAX_Z = 5


@dataclass(frozen=True)
class _ControlVariate:
    """A sum of mean 0, with its variance, largest term and total weight."""

    total: float
    variance: float
    largest: float
    weight: float
    ess: float

    def is_significant(self, n_tests: int) -> bool:
        """Apply Bernstein's inequality, which holds however skewed the terms are."""
        rate = _FALSE_ALARM_RATE / (2 * n_tests)
        margin = compute_bernstein_margin(self.variance, self.largest, rate)
        return abs(self.total) > margin


def check_weights(
    name: Hashable,
    fits: NuisanceFits,
    outcome: Outcome,
    policy: EvaluatedPolicy,
    estimators: Sequence[Estimator],
) -> Iterator[Finding]:
    """Run the checks that matter to `estimators`, or with none, to any estimator."""
    findings = list(_check_mean_ratios(name, fits, policy))
    yield from findings
    if any(e.uses_outcome_model for e in estimators) and not fits.extrapolate:
        yield from _check_control_variates(name, fits, outcome, policy)
    # A wrong propensity model explains a deficit, and the outcome model corrects it.
    is_explained = any(finding.code == "mean_weight" for finding in findings)
    if not is_explained and (
        not estimators
        or any(e.uses_propensities and not e.is_weighting for e in estimators)
    ):
        deficit = measure_weight_deficit(fits, outcome, mark_unsupported(fits, policy))
        if deficit > _MIN_RELATIVE_ERROR:
            yield build_finding("absent_weight", name=name, fraction=deficit)


def _check_mean_ratios(
    name: Hashable, fits: NuisanceFits, policy: EvaluatedPolicy
) -> Iterator[Finding]:
    """Test that ρ averages 1 at each step, and over all steps together."""
    steps = {
        t: _sum_control_variate(fits, marked, t, weights, None)
        for t, marked, weights in _iterate_reached(fits, policy)
    }
    pooled = _ControlVariate(
        sum(s.total for s in steps.values()),
        sum(s.variance for s in steps.values()),
        max((s.largest for s in steps.values()), default=0.0),
        sum(s.weight for s in steps.values()),
        0.0,
    )
    for tested, test in [*(([t], s) for t, s in steps.items()), (list(steps), pooled)]:
        mean = 1 + test.total / (test.weight or 1)
        if abs(np.log(max(mean, 1e-9))) * len(
            tested
        ) > _MIN_RELATIVE_ERROR and test.is_significant(len(steps) + 1):
            is_logged = tested[0] in fits.data.logged_propensities
            code = "mean_logged_weight" if is_logged else "mean_weight"
            yield build_finding(code, name=name, steps=tested, mean=mean)
            return


def _check_control_variates(
    name: Hashable, fits: NuisanceFits, outcome: Outcome, policy: EvaluatedPolicy
) -> Iterator[Finding]:
    """Test the outcome formula's control variate where propensities are logged."""
    if not fits.data.logged_propensities:
        return
    # Out of fold, q is independent of the row's own action, so the mean is exactly 0.
    is_first = np.random.default_rng([fits.seed, 6]).random(fits.n_episodes) < 0.5
    linear = replace(outcome, is_binomial=False, is_auxiliary=True)
    for t, marked, weights in _iterate_reached(fits, policy):
        step, target = fits.steps[t], linear.get_return_to_go(t)
        if (
            t not in fits.data.logged_propensities
            or np.count_nonzero(weights) < MIN_ESS
        ):
            continue
        folds = [FoldContext(fits, is_first), FoldContext(fits, ~is_first)]
        first, second = (
            OutcomeRegression(
                fold, t, linear, target.values, stage=Stage.BEFORE_OUTCOME
            )
            for fold in folds
        )
        rows = folds[0].get_all_rows(t)
        fit_together((first, second), marked[t].action_probabilities)
        predictions = {
            a: np.where(
                is_first[step.rows],
                second.predict(a, rows)[0],
                first.predict(a, rows)[0],
            )
            for a in marked[t].action_probabilities
        }
        test = _sum_control_variate(fits, marked, t, weights, predictions)
        rounding = 1e-9 * target.scale.item() * test.weight
        if test.ess < MIN_ESS:
            continue
        if abs(z := test.total / (np.sqrt(test.variance) + rounding)) > _MAX_Z:
            yield build_finding("control_variate", name=name, step=t + 1, z=z)


def _iterate_reached(
    fits: NuisanceFits, policy: EvaluatedPolicy
) -> Iterator[tuple[int, EvaluatedPolicy, FloatArray]]:
    """Yield each step at which `policy` acts, with its followers' sampling weights."""
    marked = mark_unsupported(fits, policy)
    for t, weights in zip(
        range(len(policy)), iterate_weights(fits, policy), strict=False
    ):
        if policy[t].action_probabilities and weights[fits.steps[t].rows].any():
            yield t, marked, (fits.weights * (weights > 0))[fits.steps[t].rows]


def _sum_control_variate(
    fits: NuisanceFits,
    policy: EvaluatedPolicy,
    step: int,
    weights: FloatArray,
    predictions: dict[int, FloatArray] | None,
) -> _ControlVariate:
    """Sum ρ·q − Σ π̄ q, for centred `predictions` q or else for q = 1."""
    actions, probabilities = fits.steps[step].actions, policy[step].action_probabilities
    observed, expected, second_moment, ratio, mass = np.zeros((5, len(actions)))
    center = 0.0
    for action, probability in probabilities.items():
        mass += probability
        if predictions is not None:
            center += float((probability * predictions[action]) @ weights)
    center /= float(mass @ weights) or 1
    for action, probability in probabilities.items():
        term = probability * (
            1.0 if predictions is None else predictions[action] - center
        )
        inverse = (actions == action) / fits.propensities[step].taken
        observed += term * inverse
        ratio += probability * inverse
        expected += term
        second_moment += term**2 / np.maximum(
            get_propensity_ceiling(fits, step, action), 1e-30
        )
    terms = weights * (observed - expected)
    clusters = fits.data.clusters
    totals = (
        terms
        if clusters is None
        else np.bincount(clusters[fits.steps[step].rows], terms)
    )
    # The propensities give only a lower bound if other actions' are not logged, and
    # they ignore clusters, so the observed variance serves where it is larger.
    implied = float(weights**2 @ np.maximum(second_moment - expected**2, 0))
    total = float(terms.sum())
    largest = totals.max() if total > 0 else -totals.min()
    variance = max(implied, float(totals @ totals))
    return _ControlVariate(
        total,
        variance,
        float(largest),
        float(mass @ weights),
        compute_effective_size(weights * ratio),
    )

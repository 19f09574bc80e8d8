"""Tipping points: the critical Γ of the decisions, at fixed strengths of drop-out."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from confsens.errors import ConfsensError
from confsens.inference.critical import SEARCH_LIMIT, START_GAMMAS, CriticalGamma
from confsens.inference.estimation import Estimation, resolve_bootstrap, run_estimation
from confsens.sensitivity.model import Bound

_POINT_COUNT = 6
# The default strengths end between these, the second if drop-out alone never suffices.
_MIN_STRENGTH, _DEFAULT_STRENGTH = 1.5, 10.0


def find_tipping_points(
    result: Estimation, strengths: Sequence[float] | None, threshold: float
) -> dict[float, list[CriticalGamma]]:
    """Return each term's critical Γ, by strength of drop-out."""
    powers = _find_decision_powers(result)
    if strengths is None:
        alone = _replace_sensitivity(result, powers={}, censoring_power=1.0)
        gammas = [each.gamma for each in alone.get_critical_gammas(threshold)]
        end = max((g for g in gammas if g < SEARCH_LIMIT), default=_DEFAULT_STRENGTH)
        strengths = np.geomspace(1, max(end, _MIN_STRENGTH), _POINT_COUNT).tolist()
    return {
        strength: _replace_sensitivity(
            result, powers=powers, censoring_power=0.0, censoring_factor=strength
        ).get_critical_gammas(threshold)
        for strength in strengths
    }


def _find_decision_powers(result: Estimation) -> dict[int, float]:
    """Return the confounded decisions. Raise if `result` has no tipping points."""
    estimator, data = result.estimand.estimator, result.estimand.fits.data
    if not isinstance(estimator, Bound) or not estimator.supports_all_choices:
        raise ConfsensError(
            f"{result.method!r} has no bounds on drop-out. Run the analysis again "
            "without estimator= and bound=."
        )
    if not data.has_durations and not any(step.censoring for step in data.steps):
        raise ConfsensError(
            "Tipping points refer to drop-out, but the model declares none. Pass "
            "censoring= to DecisionModel, or use critical_gamma()."
        )
    sensitivity = estimator.sensitivity
    if not sensitivity.powers and data.n_decision_steps > 1:
        raise ConfsensError(
            "Tipping points need confounded decisions. Run the analysis again with "
            "confounded=['all', 'censoring'], or use critical_gamma()."
        )
    if sensitivity.is_memoryless and not result.estimand.outcome.is_binary:
        raise ConfsensError(
            "With confounded drop-out, memoryless bounds need a return with two values."
            " Run the analysis again with confounder_type='persistent'."
        )
    return dict(sensitivity.powers) or {0: 1.0}


def _replace_sensitivity(result: Estimation, **changes: Any) -> Estimation:
    """Estimate the same contrasts, with `changes` to the fields of `Sensitivity`."""
    estimands = []
    for estimand in (sample.estimand for sample in result.samples):
        bound = estimand.estimator
        assert isinstance(bound, Bound)
        bound = replace(bound, sensitivity=replace(bound.sensitivity, **changes))
        estimands.append(replace(estimand, estimator=bound).prepare_contrasts())
    options = result.options
    if not estimands[0].has_influence_function:
        options = resolve_bootstrap(replace(options, kind="auto"), estimands[0])
    return run_estimation(estimands, result.axis, START_GAMMAS, options, result.scale)

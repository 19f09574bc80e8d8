"""`estimate_risk`: the risk of an event over time, under each policy."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from confsens import validation
from confsens.api import pipeline
from confsens.api.arguments import parse_options, select_estimators
from confsens.api.compare import resolve_baseline
from confsens.api.diagnostics import Diagnostics
from confsens.api.model import DecisionModel
from confsens.api.risk_result import RiskResult
from confsens.errors import ConfsensError
from confsens.estimators.base import Estimator
from confsens.estimators.horizons import (
    get_horizon_time,
    truncate_follow_up,
    validate_times,
)
from confsens.inference.estimate import DIFFERENCE
from confsens.inference.estimation import resolve_bootstrap
from confsens.inference.ratios import RATIO
from confsens.inference.risk_curves import list_times, truncate_at_default_horizon
from confsens.inference.risk_result import CurveResult, run_curve_estimation
from confsens.policies.declarations import Policy, coerce_named_policies
from confsens.reporting.conclusions import RiskWording, describe_curves


def estimate_risk(
    model: DecisionModel,
    policies: Any,
    times: float | Sequence[float] | None = None,
    baseline: Any = None,
    gamma: float | Sequence[float] = 1,
    confounded: int | Sequence[int] | str | None = None,
    *,
    scale: str = "difference",
    estimator: str | Sequence[str] = "dr",
    competing_effect: str | None = None,
    sensitivity_model: str = "rosenbaum",
    gamma_power: Mapping[int, float] | None = None,
    level: float = 0.95,
    n_boot: int = 999,
    bootstrap: str = "auto",
    n_jobs: int = 1,
    progress: bool | None = None,
) -> RiskResult:
    """Estimate and bound the probability of the event by each time, under each policy.

    Parameters
    ----------
    model : DecisionModel
        With a `Surv(time, event)` outcome, or with ``returns="event"``.
    policies : policy, or dict of name to policy
    times : float or list of them, optional
        In long or wide data they are steps, by default all. With `Surv` the default is
        the distinct times, or 200 of their quantiles, up to the model's `horizon` or
        else for as long as every policy has 30 followers at risk. The Cox models are
        fitted to the follow-up until the last of `times`.
    baseline : policy, or one of the names in `policies`, optional
        Each curve is then a contrast with it.
    gamma, confounded, sensitivity_model, gamma_power
        As in `policy_bounds`.
    scale : {"difference", "ratio"}
        Of a contrast.
    estimator : str or list of them
        As in `policy_value`. "wis" is the weighted Kaplan–Meier or Aalen–Johansen
        curve. Only "dr" has bounds. "pdis", "wpdis" and "wdr" need data by step, not
        `Surv`.
    competing_effect : {"total", "direct"}, optional
        By default, that of `model`.
    level, n_boot, bootstrap, n_jobs, progress
        As in `policy_bounds`.

    Returns
    -------
    RiskResult

    Examples
    --------
    >>> import pandas as pd
    >>> import confsens as cs
    >>> cohort = pd.DataFrame({"drug": [0, 1] * 50, "months": range(1, 101)})
    >>> cohort["died"] = cohort.months % 4 != 0
    >>> model = cs.DecisionModel(cohort, "drug ~ 1", "Surv(months, died) ~ 1")
    >>> curves = estimate_risk(model, cs.always(0), times=[20, 60], estimator="wis")
    >>> curves.tidy()[["time", "estimate"]].round(2)
       time  estimate
    0  20.0       0.2
    1  60.0       0.6
    """
    options = parse_options(locals())
    estimators = select_estimators(estimator, options)
    scale = validation.validate_choice("scale", scale, (DIFFERENCE, RATIO))
    if model.fits.data.follow_up is None:
        raise ConfsensError(
            "estimate_risk() needs a time to an event. Write the outcome as "
            "'Surv(time, event) ~ ...', or pass returns='event' to DecisionModel."
        )
    if baseline is None and scale != DIFFERENCE:
        raise ConfsensError(f"scale={scale!r} is for a contrast. Pass baseline= too.")
    if competing_effect is not None:
        model = model._select_competing_effect(competing_effect)
    data, named = model.fits.data, coerce_named_policies(policies)
    names: list[Hashable] = list(named)
    baseline_names = []
    if baseline is not None:
        names, baseline_name, named = resolve_baseline(named, baseline)
        baseline_names = [baseline_name]
    requested = None if times is None else validate_times("times", times, data)
    horizons = requested or _list_default_times(model, named, estimators[0])
    # Overlap after the last time is of no consequence.
    count = model.n_steps if data.has_durations else int(horizons[-1])

    def run_group(
        model: DecisionModel, group: Sequence[Estimator]
    ) -> tuple[list[CurveResult], Diagnostics]:
        evaluated = pipeline.evaluate_policies(model, named)
        truncated = {name: policy[:count] for name, policy in evaluated.items()}
        diagnostics = pipeline.diagnose_overlap(
            model, named, truncated, model.fits, estimators=group
        )
        pipeline.require_valid(model, diagnostics)
        fits, outcome = truncate_follow_up(model.fits, model.outcome, horizons[-1])
        estimands = [
            replace(estimand, outcome=outcome, use_cancellation=scale == DIFFERENCE)
            for estimand in pipeline.build_estimands(
                model,
                group,
                [evaluated[name] for name in names],
                evaluated[baseline_names[0]] if baseline_names else None,
                fits,
            )
        ]
        bootstraps = [resolve_bootstrap(options.bootstrap, e) for e in estimands]
        results = [
            run_curve_estimation(estimand, horizons, options.gammas, resolved, scale)
            for estimand, resolved in zip(estimands, bootstraps, strict=True)
        ]
        return results, diagnostics._add_settings({"times": requested})

    results, diagnostics = pipeline.run_estimators(model, named, estimators, run_group)
    analysis = pipeline.finish_analysis(
        model,
        [result.select_time(-1) for result in results],
        names,
        options,
        diagnostics,
        describe_curves(
            model.context, horizons, baseline_names, model.higher_is_better, scale
        ),
    )
    wording = RiskWording.from_context(
        model.context, names, baseline_names, model.higher_is_better, scale
    )
    return RiskResult.from_analysis(analysis, results, wording)


def _list_default_times(
    model: DecisionModel, named: Mapping[Hashable, Policy], estimator: Estimator
) -> list[float]:
    policies = list(pipeline.evaluate_policies(model, named).values())
    (estimand,) = pipeline.build_estimands(model, [estimator], policies)
    fits, outcome = truncate_at_default_horizon(estimand)
    assert fits.data.follow_up is not None
    return list_times(fits.data.follow_up, get_horizon_time(outcome))

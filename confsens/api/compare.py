"""`compare_policies`: bounds on how much better a policy is than a baseline."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from confsens import validation
from confsens.api import pipeline
from confsens.api.arguments import AnalysisOptions, parse_options, select_estimators
from confsens.api.bounds_result import BoundsResult
from confsens.api.bounds_table import select_gamma
from confsens.api.model import DecisionModel
from confsens.errors import ConfsensError, PolicyError
from confsens.inference.estimate import DIFFERENCE
from confsens.inference.ratios import EFFECT_SCALES, require_scale_defined
from confsens.policies.declarations import (
    Observed,
    Policy,
    coerce_named_policies,
    coerce_policy,
)
from confsens.reporting import conclusions, header

_OBSERVED = Observed()
_DEFAULT_GAMMAS = (1, 1.5, 2, 3)


@dataclass(frozen=True, eq=False, repr=False)
class ComparisonResult(BoundsResult):
    """Bounds on each policy's value minus the baseline's, from `compare_policies`."""

    _default_threshold: ClassVar[float | None] = 0.0

    def select_policy(self, gamma: float = 1) -> Hashable:
        """Return the name of the policy with the best guaranteed gain.

        That is the highest joint lower limit, so it maximises the outcome. With
        ``higher_is_better=False`` or an event, it is the lowest joint upper limit. If
        no limit excludes the baseline, it returns the baseline's name. It follows
        `summary()`: of several methods it uses the first that has bounds, and it skips
        a policy about which no conclusion is drawn.

        Parameters
        ----------
        gamma : float, default 1
            The hidden confounding to allow for: 1, or one of the table's values of Γ.
        """
        result = self._get_verdict_result()
        if not result.options.n_boot:
            raise ConfsensError(
                "select_policy() requires confidence limits, but n_boot=0. Run the "
                "comparison again with n_boot=999."
            )
        curves = result.curves
        gamma = select_gamma(pd.DataFrame({"gamma": curves.gammas}), gamma)
        column, null = curves.gammas.tolist().index(gamma), float(self._is_ratio)
        gains = (
            curves.joint_ci_lower[:, column] - null
            if self._wording.higher_is_better is not False
            else null - curves.joint_ci_upper[:, column]
        )
        # A policy that equals the baseline has a gain of 0 up to rounding error.
        scale = (
            1
            if self._is_ratio
            else np.abs(result.estimand.outcome.uncensored_returns).max()
        )
        candidates = [
            term
            for term, gain in enumerate(gains)
            if gain > 1e-12 * scale and self._get_withheld_reason(term) is None
        ]
        if not candidates:
            return self._baseline_name
        return self._names[max(candidates, key=gains.__getitem__)]

    @property
    def _baseline_name(self) -> Hashable:
        name: Hashable = self._table.baseline.tolist()[0]
        return name


def compare_policies(
    model: DecisionModel,
    policies: Any,
    baseline: Any = _OBSERVED,
    gamma: float | Sequence[float] | None = None,
    confounded: int | Sequence[int] | str | None = None,
    basis: str | Sequence[str] | None = None,
    bound: str | Sequence[str] = "tight",
    solver: str = "cvxpy",
    *,
    scale: str = "difference",
    sensitivity_model: str = "rosenbaum",
    estimator: str | Sequence[str] | None = None,
    gamma_power: Mapping[int, float] | None = None,
    penalty: float = 0.0,
    normalize: bool = False,
    level: float = 0.95,
    n_boot: int = 999,
    bootstrap: str = "auto",
    n_jobs: int = 1,
    progress: bool | None = None,
) -> ComparisonResult:
    """Bound each policy's value minus a baseline's, on paired scores.

    The lower bound is the policy's lower bound minus the baseline's upper bound. Where
    the two differ only at the one confounded step, what they share cancels first.

    Parameters
    ----------
    model : DecisionModel
    policies : policy, or dict of name to policy
    baseline : policy, or one of the names in `policies`
        By default, observed practice.
    gamma : float or list of them, optional
        As in `policy_bounds`. By default (1, 1.5, 2, 3), or 1 if `estimator` is given.
    scale : {"difference", "ratio", "odds_ratio"}
        As in `treatment_effect`. Nothing cancels in a ratio, so for policies that
        often agree its critical Γ can be lower than that of the difference.
    estimator : str or list of them, optional
        At Γ = 1 only, as in `policy_value`; its name fills the `bound` column.
    confounded, basis, bound, solver, gamma_power, penalty, normalize
        As in `policy_bounds`.
    sensitivity_model
        As in `policy_bounds`.
    level, n_boot, bootstrap, n_jobs, progress
        As in `policy_bounds`.

    Returns
    -------
    ComparisonResult
        Its `critical_gamma()` says how much confounding would overturn each verdict.

    Examples
    --------
    >>> import confsens as cs
    >>> study = cs.datasets.compounding(20_000, steps=1, confounding=4)
    >>> result = compare_policies(study.model(), study.policies, baseline="never")
    >>> round(result.critical_gamma().gamma.item())
    4
    """
    if gamma is None:
        gamma = _DEFAULT_GAMMAS if estimator is None else 1
    options = parse_options(locals())
    return run_comparison(model, policies, baseline, options, scale, estimator)


def run_comparison(
    model: DecisionModel,
    policies: Any,
    baseline: Any,
    options: AnalysisOptions,
    scale: str = DIFFERENCE,
    estimator: str | Sequence[str] | None = None,
) -> ComparisonResult:
    estimators = select_estimators(estimator, options)
    scale = validation.validate_choice("scale", scale, EFFECT_SCALES)
    require_scale_defined(model.outcome, scale)
    names, baseline_name, named = resolve_baseline(
        coerce_named_policies(policies), baseline
    )
    outcome_name = header.format_return_name(model.context)
    arguments = baseline_name, outcome_name, model._direction, scale
    analysis = pipeline.analyze_policies(
        model,
        named,
        names,
        estimators,
        options,
        conclusions.describe_contrast(*arguments) + conclusions.describe_scale(scale),
        [baseline_name],
        use_cancellation=scale == DIFFERENCE,
    )
    wording = conclusions.describe_contrasts(names, *arguments)
    return ComparisonResult.from_analysis(
        analysis, names, options.gammas, wording, {"baseline": baseline_name}, scale
    )


def resolve_baseline(
    named: dict[Hashable, Policy], baseline: Any
) -> tuple[list[Hashable], Hashable, dict[Hashable, Policy]]:
    """Return the names to compare, the baseline's name, and all the policies."""
    if isinstance(baseline, Policy) or callable(baseline):
        policy = coerce_policy(baseline)
        name = next((key for key, value in named.items() if value is policy), None)
        if name is None:
            name = repr(policy) + " (baseline)" * (repr(policy) in named)
        return list(named), name, {**named, name: policy}
    if not isinstance(baseline, Hashable) or baseline not in named:
        raise PolicyError(
            f"baseline={baseline!r} is neither a policy, such as always(0), nor one of "
            f"the policies' names. {validation.suggest_name(baseline, named)}"
        )
    return [name for name in named if name != baseline] or [baseline], baseline, named

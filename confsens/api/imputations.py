"""`pool_imputations`: one result from the analyses of several imputed data sets."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from confsens.api.bounds_result import BoundsResult
from confsens.api.diagnostics import Diagnostics
from confsens.api.effect_result import EffectResult
from confsens.api.risk_result import RiskResult
from confsens.api.settings import find_difference
from confsens.api.value import ValueResult
from confsens.errors import ConfsensError
from confsens.inference.result import pool_results
from confsens.inference.risk_result import (
    CurveResult,
    pool_curve_results,
    run_curve_estimation,
)
from confsens.reporting.header import describe_pooling

type Poolable = BoundsResult | ValueResult | RiskResult


def pool_imputations[R: Poolable](results: Iterable[R]) -> R:
    """Pool the same analysis of several imputed data sets by Rubin's rules.

    Estimates and bounds are averaged, ratios on the log scale. Intervals add the
    variance between imputations, with Barnard and Rubin's degrees of freedom.

    Parameters
    ----------
    results : list of results
        Two or more from one of `treatment_effect`, `compare_policies`, `policy_bounds`,
        `policy_value` and `estimate_risk`, with the same arguments. The eligible rows
        may differ. Curves at default times are pooled at those that end first.

    Returns
    -------
    A result of the same kind. `critical_gamma()` searches the pooled bounds.

    Examples
    --------
    >>> import pandas as pd
    >>> import confsens as cs
    >>> trial = pd.DataFrame({"arm": ["a", "b"] * 50, "score": [None, *range(1, 100)]})
    >>> imputed = [trial.fillna(value) for value in (0, 50)]
    >>> models = [cs.DecisionModel(d, "arm ~ 1", "score ~ 1", folds=1) for d in imputed]
    >>> pooled = pool_imputations([cs.treatment_effect(m, "b", "a") for m in models])
    >>> round(pooled.tidy().estimate.item(), 6)
    0.5
    """
    parts: list[Any] = list(results) if isinstance(results, Iterable) else [results]
    _require_matching(parts)
    template = min(parts, key=lambda part: part.diagnostics.overlap.ess.min())
    ordered = [
        template,
        *(p for i, p in enumerate(parts) if i != parts.index(template)),
    ]
    by_method = zip(*(part._results for part in ordered), strict=True)
    diagnostics = _merge_findings([part.diagnostics for part in ordered])
    pooled: Any
    if isinstance(template, RiskResult):
        shortest = min(ordered, key=lambda part: part._results[0].times[-1])
        header = (*shortest._header, describe_pooling(len(parts)))
        analysis = replace(template._analysis, header=header, diagnostics=diagnostics)
        times = shortest._results[0].times
        curves = [
            pool_curve_results([_estimate_at_times(r, times) for r in method_results])
            for method_results in by_method
        ]
        pooled = RiskResult.from_analysis(analysis, curves, template._wording)
        return pooled
    # The first of `ordered` has the smallest sample, so its reason is kept.
    withheld = {k: v for part in reversed(ordered) for k, v in part._withheld.items()}
    changes: dict[str, Any] = {
        "_header": (*template._header, describe_pooling(len(parts))),
        "diagnostics": diagnostics,
        "_withheld": withheld,
    }
    if counts := [p._counts for p in parts if isinstance(p, EffectResult)]:
        changes["_counts"] = sum(counts[1:], counts[0]) / len(counts)
    pooled = replace(template, **changes)
    return pooled._replace_results(tuple(map(pool_results, by_method)))


def _estimate_at_times(result: CurveResult, times: Sequence[float]) -> CurveResult:
    if np.array_equal(result.times, times):
        return result
    return run_curve_estimation(
        result.estimand, times, result.gammas, result.options, result.effect_scale
    )


def _require_matching(parts: Sequence[Any]) -> None:
    for index, part in enumerate(parts):
        if not isinstance(part, BoundsResult | ValueResult | RiskResult):
            raise ConfsensError(
                f"results[{index}] is a {type(part).__name__}. Pass a list of results "
                "of treatment_effect(), compare_policies(), policy_bounds(), "
                "policy_value() or estimate_risk()."
            )
        if _select_last_time(part)._results[0].imputations:
            raise ConfsensError(
                f"results[{index}] is already pooled. Pass every imputation's result "
                "in one call."
            )
    if len(parts) < 2:
        raise ConfsensError(
            f"pool_imputations() needs at least 2 results, not {len(parts)}. Run the "
            "same analysis on each imputed data set, and pass the results as a list."
        )
    expected = _list_settings(parts[0])
    for index, part in enumerate(parts[1:], 1):
        for name, value in _list_settings(part).items():
            if value != expected.get(name):
                setting, first, other = find_difference(name, expected.get(name), value)
                raise ConfsensError(
                    f"The results differ in {setting}: {first!r} in "
                    f"results[0], and {other!r} in results[{index}]. Run the same "
                    "analysis on each imputed data set."
                )
        if isinstance(part, EffectResult):
            _require_same_encoding(parts[0], part, index)


def _select_last_time(part: Poolable) -> BoundsResult | ValueResult:
    return part.select_time() if isinstance(part, RiskResult) else part


def _list_settings(result: Poolable) -> dict[str, Any]:
    part, table = _select_last_time(result), result.tidy()
    return {
        "kind": type(result).__name__,
        "scale": part._results[0].estimate.effect_scale,
        "terms or policies": list(part._names),
        "baseline": table.baseline.iloc[0] if "baseline" in table else None,
        "bound or estimator": [each.method for each in part._results],
        "bootstrap": [each.options.kind for each in part._results],
        **result.diagnostics._settings,
    }


def _require_same_encoding(
    first: EffectResult, other: EffectResult, index: int
) -> None:
    if first._modifiers is None or other._modifiers is None:
        return
    data = first._modifiers.data
    if len(data.columns) and not np.allclose(
        first._modifiers.build_design(data), other._modifiers.build_design(data)
    ):
        raise ConfsensError(
            f"The terms of by= are encoded differently in results[0] and "
            f"results[{index}], so their coefficients are not comparable. Give fixed "
            "centres and knots, as in I(age - 50)."
        )


def _merge_findings(diagnostics: Sequence[Diagnostics]) -> Diagnostics:
    """Add to the first one's findings those that only other imputations have."""
    findings = list(diagnostics[0].findings)
    for other in diagnostics[1:]:
        seen = {(f.code, f.values.get("name")) for f in findings}
        findings += [
            f for f in other.findings if (f.code, f.values.get("name")) not in seen
        ]
    return replace(diagnostics[0], findings=tuple(findings))

"""`pool_imputations`: one result from the analyses of several imputed data sets."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from confsens.api.plan import find_difference
from confsens.api.result import Diagnostics
from confsens.api.results import AnalysisResult
from confsens.data.modifiers import EffectModifiers
from confsens.errors import ConfsensError
from confsens.inference.estimation import pool_estimations
from confsens.reporting.wording import describe_pooling


def pool_imputations[R: AnalysisResult](results: Iterable[R]) -> R:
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
    parts = list(results) if isinstance(results, Iterable) else [results]
    _require_matching(parts)
    # The diagnostics are those of the smallest sample, so it goes first.
    smallest = int(np.argmin([part.diagnostics.overlap.ess.min() for part in parts]))
    parts.insert(0, parts.pop(smallest))
    analyses = [part._analysis for part in parts]
    first, shortest = analyses[0], parts[0]
    if first.axis.name is not None:
        shortest = min(parts, key=lambda part: part._analysis.axis.values[-1])
    by_method = zip(*(analysis.results for analysis in analyses), strict=True)
    pooled = replace(
        first,
        results=tuple(pool_estimations(x, shortest._analysis.axis) for x in by_method),
        diagnostics=_merge_findings([analysis.diagnostics for analysis in analyses]),
        withheld={
            k: v for each in reversed(analyses) for k, v in each.withheld.items()
        },
        method_lines=(*first.method_lines, describe_pooling(len(parts))),
    )
    return shortest.from_analysis(pooled, shortest._wording)


def _require_matching(parts: Sequence[AnalysisResult]) -> None:
    for index, part in enumerate(parts):
        if not isinstance(part, AnalysisResult):
            raise ConfsensError(
                f"results[{index}] is a {type(part).__name__}. Pass a list of results "
                "of treatment_effect(), compare_policies(), policy_bounds(), "
                "policy_value() or estimate_risk()."
            )
        if len(part._analysis.results[0].samples) > 1:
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
        modifiers = parts[0]._analysis.modifiers, part._analysis.modifiers
        for first, other in zip(*modifiers, strict=True):
            _require_same_encoding(first, other, index)


def _list_settings(result: AnalysisResult) -> dict[str, object]:
    analysis = result._analysis
    return {
        "kind": type(result).__name__,
        "scale": analysis.scale,
        "terms or policies": [t.name for t in analysis.select_value(-1).terms],
        "baseline": list(analysis.baseline),
        "bound or estimator": [each.method for each in analysis.results],
        "bootstrap": [each.options.kind for each in analysis.results],
        **analysis.settings,
    }


def _require_same_encoding(
    first: EffectModifiers, other: EffectModifiers, index: int
) -> None:
    data = first.data
    if len(data.columns) and not np.allclose(
        first.build_design(data), other.build_design(data)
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

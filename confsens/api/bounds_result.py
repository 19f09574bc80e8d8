"""The result of any analysis that bounds values or differences over a grid of Γ."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import pandas as pd

from confsens import validation
from confsens.api.benchmark import parse_benchmarks
from confsens.api.bounds_table import build_bounds_frame, select_gamma
from confsens.api.exports import EpisodeIndex
from confsens.api.pipeline import Analysis
from confsens.api.result import Result
from confsens.diagnostics.checks import Finding, build_finding
from confsens.errors import ConfsensError
from confsens.inference.critical import SEARCH_LIMIT, CriticalGamma
from confsens.inference.estimate import DIFFERENCE
from confsens.inference.result import EstimationResult
from confsens.reporting import conclusions
from confsens.reporting.plot_estimates import (
    BoundCurve,
    PlotSpec,
    plot_bound_curves,
    plot_forest,
)
from confsens.reporting.summary import Block, KeyValueBlock, Summary, format_decisions
from confsens.reporting.tables import build_bounds_table, choose_number_format
from confsens.sensitivity.registry import BOUNDS
from confsens.validation import Scale

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, eq=False, repr=False)
class BoundsResult(Result):
    """Bounds on each policy's value, from `policy_bounds`."""

    _names: tuple[Hashable, ...]
    _results: tuple[EstimationResult, ...]
    _wording: conclusions.Wording
    _withheld: Mapping[Hashable, Finding]
    _episode_index: EpisodeIndex

    _key: ClassVar[str] = "policy"
    _default_threshold: ClassVar[float | None] = None

    @classmethod
    def from_analysis(
        cls,
        analysis: Analysis,
        names: Sequence[Hashable],
        gammas: Sequence[float],
        wording: conclusions.Wording,
        constant_columns: Mapping[str, Hashable] | None = None,
        effect_scale: str = DIFFERENCE,
    ) -> Self:
        """Tabulate `analysis`, whose checks ran on differences, on `effect_scale`."""
        results = tuple(r.convert_scale(effect_scale) for r in analysis.results)
        curves = {result.method: result.curves for result in results}
        table = build_bounds_frame(cls._key, names, curves, gammas)
        for column, value in (constant_columns or {}).items():
            table.insert(1, column, [value] * len(table))
        return cls(
            table,
            analysis.header,
            analysis.diagnostics,
            tuple(names),
            results,
            wording,
            analysis.find_withheld_verdicts(names if cls._key == "policy" else [None]),
            analysis.episode_index,
        )

    def get_scores(self) -> pd.DataFrame:
        """Return each episode's scores, under its id or its row's index.

        Columns are indexed by policy, bound, Γ and side ("estimate", "lower" or
        "upper"). The weighted mean of a column is its value in `tidy()`, before nesting
        and clipping. For an effect on the treated, divide that by the fraction treated.
        A conditional effect regresses the scores on `by`. On a ratio scale, these are
        still the scores of the difference.
        """
        columns = {}
        for result in self._results:
            names = self._names if result.conditional is None else ["effect"]
            grid = result.grid
            for name, scores in zip(names, result.get_episode_scores(), strict=True):
                columns[name, result.method, 1.0, "estimate"] = scores.values[0]
                for row in range(1, grid.n_rows):
                    side = "lower" if grid.row_signs[row] > 0 else "upper"
                    columns[name, result.method, grid.row_gammas[row], side] = (
                        scores.values[row]
                    )
        return self._episode_index.build_frame(
            columns, [self._key, "bound", "gamma", "side"]
        )

    def critical_gamma(self, threshold: float | None = None) -> pd.DataFrame:
        """Find how much hidden confounding it takes to reach a threshold.

        The search starts from the table's values of Γ, goes up to 1,000, and locates
        the first crossing to about 0.1%. In a small sample the bound is not monotone in
        Γ, and a crossing that reverses within 2% of Γ can be missed.

        Parameters
        ----------
        threshold : float
            For contrasts and effects it is 0 by default, or 1 on a ratio scale.

        Returns
        -------
        pandas.DataFrame
            Indexed by policy or term. `gamma` is where the bound reaches the threshold
            from the estimate's `side`, and `gamma_ci` where its interval does: 1 if it
            holds the threshold already. Where `at_limit` is True the bound never got
            there, and `gamma` is 1,000. Both are NaN for an inestimable term.
        """
        value = self._resolve_threshold(threshold)
        if value is None:
            raise ConfsensError(
                "critical_gamma() needs a threshold for the policy's value, as in "
                "critical_gamma(0.5). To compare with another policy, use "
                "compare_policies()."
            )
        rows = [
            {
                self._key: name,
                "bound": result.method,
                "gamma": critical.gamma,
                "gamma_ci": critical.gamma_ci,
                "side": "above" if critical.is_above else "below",
                "at_limit": critical.gamma >= SEARCH_LIMIT,
            }
            for result in self._results
            for name, critical in zip(
                self._names, result.get_critical_gammas(value), strict=True
            )
        ]
        return pd.DataFrame(rows).set_index(self._key)

    def summary(self, threshold: float | None = None) -> Summary:
        """Return a report to print; it also has `as_html()` and `as_latex()`.

        Parameters
        ----------
        threshold : float, optional
            A reference value: the closing sentences give the critical Γ for it,
            rounded down. They allow for sampling error by the joint limits.
        """
        blocks = [
            KeyValueBlock(self._header),
            build_bounds_table(self._table, [self._key], self._level, self._scale),
            *self._build_detail_blocks(),
            *self.diagnostics.build_blocks(self._list_conclusions(threshold)),
        ]
        return Summary(self._wording.title, blocks)

    def plot(
        self,
        ax: Axes | None = None,
        *,
        gamma: float | None = None,
        threshold: float | None = None,
        benchmarks: Any = None,
    ) -> Axes:
        """Plot the bounds and intervals against Γ, or side by side at one Γ.

        Side by side, the i-th name is at y = i, so that
        `ax.plot(values, range(n), "x")` adds marks.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            Where to draw; by default, a new figure.
        gamma : float, optional
            One of the table's values of Γ, at which to set the policies side by side.
            A table with a single Γ is drawn so, unless `benchmarks` are given.
        threshold : float, optional
            Drawn as a line, with stars at the critical Γ of each bound and interval.
            For contrasts and effects it is 0 by default, or 1 on a ratio scale.
        benchmarks : result of `benchmark_gamma`, or dict of name to Γ, optional
            Drawn as dotted lines across the curves.

        Returns
        -------
        matplotlib.axes.Axes
        """
        line, label = self._resolve_threshold(threshold), self._wording.axis_label
        spec = PlotSpec(label, self._level, self._scale.symbol, line, self._is_ratio)
        if benchmarks is None and (
            gamma is not None or self._table.gamma.nunique() == 1
        ):
            rows = self._table[self._table.gamma == select_gamma(self._table, gamma)]
            return plot_forest(rows, [self._key], "bound", spec, ax)
        if gamma is not None or self._table.gamma.max() == 1:
            raise ConfsensError(
                "benchmarks= are drawn against a range of Gamma. Run the analysis with "
                "a grid such as gamma=[1, 2, 3], and leave gamma= out of plot()."
            )
        levels = parse_benchmarks(benchmarks, self._scale)
        curves = [
            c for result in self._results for c in self._build_curves(result, line)
        ]
        return plot_bound_curves(curves, levels, spec, ax)

    def _build_detail_blocks(self) -> list[Block]:
        return []

    def _replace_results(self, results: tuple[EstimationResult, ...]) -> Self:
        curves = {result.method: result.curves for result in results}
        gammas = self._table.gamma.unique().tolist()
        numbers = build_bounds_frame(self._key, self._names, curves, gammas)
        table = self._table.assign(**{name: numbers[name] for name in numbers})
        return replace(self, _table=table, _results=results)

    @property
    def _level(self) -> float:
        return self._results[0].options.level

    @property
    def _scale(self) -> Scale:
        return self.diagnostics.scale

    @property
    def _is_ratio(self) -> bool:
        return self._results[0].estimate.effect_scale != DIFFERENCE

    def _resolve_threshold(self, threshold: float | None) -> float | None:
        if threshold is None:
            return 1.0 if self._is_ratio else self._default_threshold
        value = validation.validate_number("threshold", threshold)
        if self._is_ratio and value <= 0:
            raise ConfsensError(
                f"On a ratio scale, threshold must be above 0, not {value:g}. No "
                "effect is threshold=1."
            )
        return value

    def _build_curves(
        self, result: EstimationResult, threshold: float | None
    ) -> list[BoundCurve]:
        indices, gammas = range(len(self._names)), result.curves.gammas.tolist()
        table = build_bounds_frame(
            "term", indices, {result.method: result.curves}, gammas
        )
        critical: Sequence[CriticalGamma | None] = [None] * len(indices)
        if threshold is not None and result.estimand.confounded_steps:
            critical = result.get_critical_gammas(threshold)
        suffix = f", {result.method}" * (len(self._results) > 1)
        return [
            BoundCurve(f"{name}{suffix}", table[table.term == i], critical[i])
            for i, name in enumerate(self._names)
        ]

    def _get_verdict_result(self) -> EstimationResult:
        """Return the first method that has bounds, or else the first method."""
        return max(
            self._results, key=lambda result: bool(result.estimand.confounded_steps)
        )

    def _get_withheld_reason(self, term: int) -> Finding | None:
        """Return why `term` allows no verdict, selection or acceptance, if so."""
        reason = self._withheld.get(self._names[term], self._withheld.get(None))
        if reason is None and not self._get_verdict_result().curves.is_estimable[term]:
            return build_finding("inestimable_terms")
        return reason

    def _list_conclusions(self, threshold: float | None) -> list[str]:
        """Return a sentence for each term, by the first method that has bounds."""
        value = self._resolve_threshold(threshold)
        result = self._get_verdict_result()
        steps, curves = result.estimand.confounded_steps, result.curves
        decisions = format_decisions(steps, len(result.estimand.fits.steps))
        is_bound = any(bound.name == result.method for bound in BOUNDS)
        method = f"{result.method} {'bound' if is_bound else 'estimator'}"
        sentences = []
        for term, subject in enumerate(self._wording.subjects):
            if subject is None:
                continue
            if reason := self._get_withheld_reason(term):
                text = conclusions.format_no_verdict(subject.text, reason)
            elif value is None or not steps or value == curves.estimate[term]:
                format_number = choose_number_format(self._table)
                text = conclusions.format_range(
                    subject, curves, term, format_number, decisions, self._scale
                )
            else:
                critical = result.get_critical_gammas(value)[term]
                text = conclusions.format_verdict(
                    subject, critical, value, decisions, self._scale
                )
            sentences.append(
                conclusions.finish_sentence(
                    text, method if len(self._results) > 1 else None
                )
            )
        return sentences

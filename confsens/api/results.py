"""The results of the analyses: an `Analysis` as tables, summaries and plots."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import pandas as pd

from confsens import validation
from confsens.api.analysis import Analysis
from confsens.api.benchmark import BenchmarkResult, parse_benchmarks
from confsens.api.plan import ESTIMATORS
from confsens.api.result import Result
from confsens.errors import ConfsensError
from confsens.estimators.scores import Scores
from confsens.inference.critical import SEARCH_LIMIT
from confsens.inference.estimate import DIFFERENCE
from confsens.inference.estimation import Estimation
from confsens.inference.limits import BoundCurves
from confsens.inference.tipping import find_tipping_points
from confsens.reporting.plots import (
    BoundCurve,
    PlotSpec,
    plot_bound_curves,
    plot_forest,
    plot_tipping_points,
)
from confsens.reporting.summary import Block, KeyValueBlock, Summary, format_decisions
from confsens.reporting.tables import (
    build_bounds_table,
    build_values_table,
    choose_number_format,
)
from confsens.reporting.wording import (
    Wording,
    finish_sentence,
    format_best_value,
    format_change,
    format_no_verdict,
    format_range,
    format_verdict,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_CURVE_COLUMNS = (
    "lower",
    "upper",
    "std_error_lower",
    "std_error_upper",
    "ci_lower",
    "ci_upper",
    "joint_ci_lower",
    "joint_ci_upper",
)


type Benchmarks = BenchmarkResult | Mapping[Any, float] | None


@dataclass(frozen=True, eq=False, repr=False)
class AnalysisResult(Result):
    """The result of `analyze`, in the words of one public function."""

    _analysis: Analysis
    _wording: Wording
    _method_column: ClassVar[str] = "bound"

    @classmethod
    def from_analysis(cls, analysis: Analysis, wording: Wording) -> Self:
        header = (*analysis.model_lines, *wording.lines, *analysis.method_lines)
        table = cls._build_table(analysis)
        return cls(table, header, analysis.diagnostics, analysis, wording)

    @classmethod
    def _build_table(cls, analysis: Analysis) -> pd.DataFrame:
        return tabulate_analysis(analysis, cls._method_column)

    @property
    def _label_columns(self) -> list[str]:
        return list(self._analysis.terms[0].labels)

    @property
    def _level(self) -> float:
        return self._analysis.results[0].options.level

    def _build_plot_spec(self, threshold: float | None) -> PlotSpec:
        is_ratio, symbol = (
            self._analysis.scale != DIFFERENCE,
            self.diagnostics.scale.symbol,
        )
        label = f"{self._wording.axis_label}\n{self._analysis.qualifier.strip()}"
        return PlotSpec(label.strip(), self._level, symbol, threshold, is_ratio)

    def _iterate_scores(
        self,
    ) -> Iterator[tuple[tuple[Hashable, ...], Estimation, Scores]]:
        """Yield the labels of each cell at each value of the axis, with its scores."""
        analysis = self._analysis
        if len(analysis.results[0].samples) > 1:
            raise ConfsensError(
                "A pooled result has no scores of its own. Call get_scores() on each "
                "imputation's result."
            )
        size = len(analysis.terms) // len(analysis.axis.values) // len(analysis.cells)
        for position, term in enumerate(analysis.terms[::size]):
            labels = (
                {**term.labels, "term": "effect"} if analysis.modifiers else term.labels
            )
            index, cell = divmod(position, len(analysis.cells))
            for result in analysis.results:
                yield (
                    tuple(labels.values()),
                    result,
                    result.select_value(index).scores[cell],
                )

    def _resolve_threshold(self, threshold: float | None) -> float | None:
        is_ratio = self._analysis.scale != DIFFERENCE
        if threshold is None:
            return float(is_ratio) if self._analysis.baseline else None
        value = validation.validate_number("threshold", threshold)
        if is_ratio and value <= 0:
            raise ConfsensError(
                f"On a ratio scale, threshold must be above 0, not {value:g}. No "
                "effect is threshold=1."
            )
        return value


@dataclass(frozen=True, eq=False, repr=False)
class ValueResult(AnalysisResult):
    """Each policy's value by each estimator, from `policy_value`."""

    _method_column = "estimator"

    @classmethod
    def _build_table(cls, analysis: Analysis) -> pd.DataFrame:
        table = super()._build_table(analysis)
        errors = np.array([each.estimate.std_error[:, 0] for each in analysis.results])
        table.insert(list(table).index("estimate") + 1, "std_error", errors.T.ravel())
        bounds = ["gamma", "lower", "upper", "std_error_lower", "std_error_upper"]
        return table.drop(columns=bounds)

    def get_scores(self) -> pd.DataFrame:
        """Return each episode's scores, with a column for each policy and estimator.

        The index is the episode's id, or its row's index. The weighted mean of a column
        is the estimate, before any clipping to the outcome's range.
        """
        columns = {
            (*labels, result.method): scores.values[0]
            for labels, result, scores in self._iterate_scores()
        }
        names = [*self._label_columns, "estimator"]
        return self._analysis.episode_index.build_frame(columns, names)

    def summary(self) -> Summary:
        """Return a report to print; it also has `as_html()` and `as_latex()`."""
        labels = [*self._label_columns, "estimator"]
        blocks = [
            KeyValueBlock(self._header),
            build_values_table(self._table, labels, self._level),
            *self.diagnostics.build_blocks(self._list_conclusions()),
        ]
        return Summary(self._wording.title, blocks)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Plot each policy's value and interval by estimator.

        The i-th policy is at y = i, so `ax.plot(values, range(n), "x")` adds marks.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            Where to draw; by default, a new figure.

        Returns
        -------
        matplotlib.axes.Axes
        """
        spec = self._build_plot_spec(None)
        return plot_forest(self._table, self._label_columns, "estimator", spec, ax)

    def _list_conclusions(self) -> list[str]:
        """Name each group's best policy, among those that allow a verdict."""
        analysis, ranked, sentences = self._analysis, {}, []
        rows = np.arange(len(self._table)).reshape(len(analysis.cells), -1)
        for term, cell in enumerate(analysis.cells):
            if reason := analysis.find_withheld_reason(term):
                subject = f"{cell.policies[0]!r}{cell.qualifier}"
                sentences.append(
                    finish_sentence(format_no_verdict(subject, reason), None)
                )
            else:
                ranked.setdefault(cell.qualifier, []).extend(rows[term])
        is_maximized = self._wording.higher_is_better is not False
        return [
            format_best_value(self._table.take(kept), qualifier, is_maximized)
            for qualifier, kept in ranked.items()
        ] + sentences


@dataclass(frozen=True, eq=False, repr=False)
class BoundsResult(AnalysisResult):
    """Bounds on each policy's value, from `policy_bounds`."""

    def get_scores(self) -> pd.DataFrame:
        """Return each episode's scores, under its id or its row's index.

        Columns are indexed by policy, bound, Γ and side ("estimate", "lower" or
        "upper"). The weighted mean of a column is its value in `tidy()`, before nesting
        and clipping. For an effect on the treated, divide that by the fraction treated.
        A conditional effect regresses the scores on `by`. On a ratio scale, these are
        still the scores of the difference.
        """
        columns, sides = {}, {0: "estimate", 1: "lower", -1: "upper"}
        for labels, result, scores in self._iterate_scores():
            rows = zip(
                result.grid.row_gammas,
                result.grid.row_signs,
                scores.values,
                strict=True,
            )
            for gamma, sign, values in rows:
                columns[*labels, result.method, gamma, sides[sign]] = values
        names = [*self._label_columns, "bound", "gamma", "side"]
        return self._analysis.episode_index.build_frame(columns, names)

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
        value = self._require_threshold(threshold, "critical_gamma")
        rows = [
            {
                **term.labels,
                "bound": result.method,
                "gamma": critical.gamma,
                "gamma_ci": critical.gamma_ci,
                "side": "above" if critical.is_above else "below",
                "at_limit": critical.gamma >= SEARCH_LIMIT,
            }
            for result in self._analysis.results
            for term, critical in zip(
                self._analysis.terms, result.get_critical_gammas(value), strict=True
            )
        ]
        return pd.DataFrame(rows).set_index(self._label_columns[0])

    def compute_tipping_points(
        self,
        censoring_gamma: float | Sequence[float] | None = None,
        threshold: float | None = None,
    ) -> pd.DataFrame:
        """Find the critical Γ of the decisions, at each fixed strength of drop-out.

        The decisions are those of `confounded`, or else the only one. For drop-out
        alone, use ``confounded="censoring"`` and `critical_gamma`.

        Parameters
        ----------
        censoring_gamma : float or list of them, optional
            By default, six strengths from 1 to the one at which drop-out alone reaches
            the threshold, or to 10 if it never does.
        threshold : float
            As in `critical_gamma`.

        Returns
        -------
        pandas.DataFrame
            Indexed by policy or term, with `censoring_gamma`, and `gamma` and
            `gamma_ci` as in `critical_gamma`. They are 1 where drop-out suffices.
        """
        value = self._require_threshold(threshold, "compute_tipping_points")
        strengths = censoring_gamma
        if strengths is not None:
            strengths = validation.validate_gamma_grid(strengths, "censoring_gamma")
        points = find_tipping_points(self._analysis.verdict_result, strengths, value)
        rows = [
            {
                **term.labels,
                "censoring_gamma": strength,
                "gamma": critical[index].gamma,
                "gamma_ci": critical[index].gamma_ci,
            }
            for index, term in enumerate(self._analysis.terms)
            for strength, critical in points.items()
        ]
        return pd.DataFrame(rows).set_index(self._label_columns[0])

    def plot_tipping_points(
        self,
        ax: Axes | None = None,
        *,
        censoring_gamma: float | Sequence[float] | None = None,
        threshold: float | None = None,
    ) -> Axes:
        """Plot which pairs of strengths, of drop-out and of the decisions, overturn it.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            Where to draw; by default, a new figure.
        censoring_gamma, threshold
            As in `compute_tipping_points`.

        Returns
        -------
        matplotlib.axes.Axes
        """
        table = self.compute_tipping_points(censoring_gamma, threshold).reset_index()
        spec = self._build_plot_spec(self._resolve_threshold(threshold))
        return plot_tipping_points(table, self._label_columns, spec, ax)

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
            build_bounds_table(
                self._table, self._label_columns, self._level, self.diagnostics.scale
            ),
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
        benchmarks: Benchmarks = None,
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
        spec = self._build_plot_spec(self._resolve_threshold(threshold))
        has_one_gamma = gamma is not None or len(self._analysis.gammas) == 1
        if benchmarks is None and has_one_gamma:
            rows = self._table[self._table.gamma == self._select_gamma(gamma)]
            return plot_forest(rows, self._label_columns, "bound", spec, ax)
        if gamma is not None or max(self._analysis.gammas) == 1:
            raise ConfsensError(
                "benchmarks= are drawn against a range of Gamma. Run the analysis with "
                "a grid such as gamma=[1, 2, 3], and leave gamma= out of plot()."
            )
        sensitivity = self._analysis.verdict_result.estimand.sensitivity
        assert sensitivity is not None  # a grid of Γ has bounds
        levels = parse_benchmarks(benchmarks, sensitivity)
        curves = [
            curve
            for result in self._analysis.results
            for curve in self._build_curves(result, spec.threshold)
        ]
        return plot_bound_curves(curves, levels, spec, ax)

    def _require_threshold(self, threshold: float | None, method: str) -> float:
        if (value := self._resolve_threshold(threshold)) is None:
            raise ConfsensError(
                f"{method}() needs a threshold for the policy's value, as in "
                f"{method}(threshold=0.5). To compare with another policy, use "
                "compare_policies()."
            )
        return value

    def _select_gamma(self, gamma: float | None) -> float:
        return select_gamma(self._analysis.gammas, gamma)

    def _build_detail_blocks(self) -> list[Block]:
        return []

    def _build_curves(
        self, result: Estimation, threshold: float | None
    ) -> Iterator[BoundCurve]:
        terms, axis_name = self._analysis.terms, self._analysis.axis.name
        index = pd.DataFrame({"term": range(len(terms))})
        table = build_bounds_frame(index, {result.method: result.curves}, result.gammas)
        critical = [None] * len(terms)
        if threshold is not None and result.estimand.is_confounded:
            critical = result.get_critical_gammas(threshold)
        method = [result.method] if len(self._analysis.results) > 1 else []
        for position, term in enumerate(terms):
            parts = [
                f"{k} = {v}" if k == axis_name else v for k, v in term.labels.items()
            ]
            label = ", ".join(map(str, [*parts, *method]))
            yield BoundCurve(label, table[table.term == position], critical[position])

    def _list_conclusions(self, threshold: float | None) -> list[str]:
        """Return a sentence for each term, by the first method that has bounds."""
        analysis, value = self._analysis, self._resolve_threshold(threshold)
        result, scale = analysis.verdict_result, self.diagnostics.scale
        estimand, curves, change = result.estimand, result.curves, ""
        if estimand.sensitivity is not None:
            steps = estimand.confounded_steps
            decisions = format_decisions(steps, len(estimand.fits.steps))
            change = format_change(estimand.sensitivity, estimand.outcome, decisions)
        kind = "estimator" if result.method in ESTIMATORS else "bound"
        method = f"{result.method} {kind}" if len(analysis.results) > 1 else None
        sentences = []
        for term, subject in enumerate(self._wording.subjects):
            if subject is None:
                continue
            if reason := analysis.find_withheld_reason(term):
                text = format_no_verdict(subject.text, reason)
            elif value in (None, curves.estimate[term]) or not estimand.is_confounded:
                format_number = choose_number_format(self._table)
                text = format_range(subject, curves, term, format_number, change)
            else:
                critical = result.get_critical_gammas(value)[term]
                text = format_verdict(subject, critical, value, change, scale)
            sentences.append(finish_sentence(text, method))
        return sentences


@dataclass(frozen=True, eq=False, repr=False)
class ComparisonResult(BoundsResult):
    """Bounds on each policy's value minus the baseline's, from `compare_policies`."""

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
        analysis = self._analysis
        if not analysis.verdict_result.options.n_boot:
            raise ConfsensError(
                "select_policy() requires confidence limits, but n_boot=0. Run the "
                "comparison again with n_boot=999."
            )
        if analysis.subgroups:
            raise ConfsensError(
                "select_policy() chooses for one population, but this comparison has "
                "subgroups=. Run it again with one of them as target=, such as "
                "target='age > 65'."
            )
        gamma = select_gamma(analysis.verdict_result.gammas, gamma)
        term = analysis.find_best_term(
            gamma, self._wording.higher_is_better is not False
        )
        return (
            analysis.baseline[0] if term is None else analysis.cells[term].policies[0]
        )


def tabulate_analysis(analysis: Analysis, method_column: str = "bound") -> pd.DataFrame:
    """Return a row for each cell, method, value of the axis and Γ, in that order."""
    index, axis = analysis.index, analysis.axis
    curves = {result.method: result.curves for result in analysis.results}
    table = build_bounds_frame(index, curves, analysis.gammas, method_column)
    if analysis.baseline and "policy" in index:
        table.insert(1, "baseline", [*analysis.baseline] * len(table))
    if axis.name is None:
        return table
    values = table.pop(axis.name)
    table.insert(list(table).index("gamma"), axis.name, values)
    shape = (len(axis.values), -1, len(analysis.gammas))
    order = np.arange(len(table)).reshape(shape).swapaxes(0, 1).ravel()
    return table.take(order).reset_index(drop=True)


def build_bounds_frame(
    index: pd.DataFrame,
    curves: Mapping[str, BoundCurves],
    gammas: Sequence[float],
    method_column: str = "bound",
) -> pd.DataFrame:
    """Return a row for each term of `index`, each method and each Γ, in that order."""
    reported = slice(int(gammas[0] > 1), None)  # curves always start at Γ = 1
    estimates = np.stack([each.estimate for each in curves.values()], axis=1)
    columns = {
        method_column: np.tile(np.repeat(list(curves), len(gammas)), len(index)),
        "gamma": np.tile(gammas, len(index) * len(curves)),
        "estimate": estimates.repeat(len(gammas)),
    }
    for column in _CURVE_COLUMNS:
        values = [getattr(each, column)[:, reported] for each in curves.values()]
        columns[column] = np.stack(values, axis=1).ravel()
    labels = index.take(np.arange(len(index)).repeat(len(curves) * len(gammas)))
    return pd.DataFrame({**labels.reset_index(drop=True), **columns})


def select_gamma(gammas: Sequence[float], gamma: float | None) -> float:
    """Return the one of `gammas` that matches `gamma`; by default, the largest."""
    grid = np.array(gammas)
    if gamma is None:
        return grid.max()
    matches = grid[np.isclose(grid, validation.validate_number("gamma", gamma))]
    if not len(matches):
        raise ConfsensError(
            f"The table has no gamma={gamma:g}. Choose from "
            f"{validation.format_items(grid)}, or run the analysis again with it."
        )
    return matches[0]

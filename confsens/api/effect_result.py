"""The result of `treatment_effect`."""

from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pandas as pd

from confsens.api import effect_tables
from confsens.api.bounds_result import BoundsResult
from confsens.api.bounds_table import build_bounds_frame, select_gamma
from confsens.arrays import make_chunks
from confsens.data.modifiers import EffectModifiers, build_profile
from confsens.errors import ConfsensError
from confsens.formula.columns import coerce_new_data
from confsens.inference.result import EstimationResult
from confsens.reporting.header import build_subgroup_blocks, label_subgroups
from confsens.reporting.plot_estimates import (
    PlotSpec,
    plot_conditional_effect,
    plot_forest,
)
from confsens.reporting.summary import Block

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_POINTS_PER_BATCH = 500


@dataclass(frozen=True, eq=False, repr=False)
class EffectResult(BoundsResult):
    """An average effect, or the terms of a conditional one, from `treatment_effect`."""

    _modifiers: EffectModifiers | None = None
    _counts: pd.DataFrame = field(default_factory=pd.DataFrame)  # by term, for means
    _subgroup_columns: tuple[Hashable, ...] = ()  # by term

    _key: ClassVar[str] = "term"
    _default_threshold: ClassVar[float | None] = 0.0

    def tidy(self) -> pd.DataFrame:
        """Return the numbers as a data frame; for subgroups, with each arm's counts."""
        if self._subgroup_columns:
            return self._table.join(self._counts, on="term")
        return super().tidy()

    def build_table(self) -> pd.DataFrame:
        """Return a table for a journal, assuming no hidden confounding.

        Returns
        -------
        pandas.DataFrame
            Indexed by term, for the first bound or estimator. Each arm has its crude
            `n` and `events` and its adjusted `risk`; or `n` and `mean`, unless the
            returns are 0 and 1. Then come `difference` and `ratio` (if no return is
            negative) with their intervals, and the `p_value` of the difference.
        """
        result = self._get_mean_result("build_table")
        return effect_tables.build_journal_frame(result, self._counts)

    def compute_e_value(self) -> pd.DataFrame:
        """Return VanderWeele and Ding's E-values, for the first bound or estimator.

        A 0/1 return uses the risk ratio, on every scale. Other returns use the ratio of
        means on a ratio scale, and otherwise exp(0.91 × difference / SD of the return).

        Returns
        -------
        pandas.DataFrame
            Indexed by term. `e_value` is for the estimate, and `e_value_ci` for the
            limit nearer to no effect: 1 if the interval contains no effect.
        """
        result = self._get_mean_result("compute_e_value")
        return effect_tables.build_e_value_frame(result, self._counts.index)

    def compute_heterogeneity(self) -> pd.DataFrame:
        """Test for equal effects at the levels of each column of `subgroups`.

        The test is on the effect's scale, and assumes no hidden confounding.

        Returns
        -------
        pandas.DataFrame
            Indexed by variable: `levels`, `levels_tested` (those with a finite standard
            error), Wald's `statistic`, and its `p_value`, the larger of Welch's and
            Hotelling's. Both are NaN with fewer effective clusters than levels.
        """
        if not self._subgroup_columns:
            raise ConfsensError(
                "This effect has no subgroups to compare. Run treatment_effect() with "
                "subgroups=, such as subgroups=['sex']."
            )
        return effect_tables.build_heterogeneity_frame(
            self._results[0], self._subgroup_columns
        )

    def predict(self, new_data: Any) -> pd.DataFrame:
        """Give the conditional effect, its bounds and intervals, for new rows.

        The bounds are on the effect's linear projection on the `by` design, so they
        hold for the effect itself as far as that design can express it. They widen
        where a row is far from the bulk of the data.

        Parameters
        ----------
        new_data : DataFrame, dict or list of dicts
            With the columns that `by` names.

        Returns
        -------
        pandas.DataFrame
            The columns of `tidy()` but `term` and the joint limits,
            with a row for each row of `new_data`,
            bound and Γ, under the index of `new_data`.
        """
        if self._modifiers is None:
            raise ConfsensError(
                "This effect is one average. To predict, run treatment_effect() with "
                "by=, such as by='~ age'."
            )
        new_data = coerce_new_data(new_data, self._modifiers.encoding.formula.columns)
        points, inverse = np.unique(
            self._modifiers.build_design(new_data).T, axis=0, return_inverse=True
        )
        gammas, frames = sorted(set(self._table.gamma)), []
        for result in self._results:
            assert result.conditional is not None
            result.conditional.check_size(len(points))
        for chunk in make_chunks(len(points), _POINTS_PER_BATCH):
            curves = {
                result.method: result.compute_curves_at(points[chunk])
                for result in self._results
            }
            frames.append(
                build_bounds_frame("term", range(len(points[chunk])), curves, gammas)
            )
        row_count = len(self._results) * len(gammas)
        rows = (inverse.reshape(-1, 1) * row_count + np.arange(row_count)).ravel()
        table = (
            pd.concat(frames)
            .drop(columns=["term", "joint_ci_lower", "joint_ci_upper"])
            .iloc[rows]
        )
        return table.set_axis(new_data.index.repeat(row_count))

    def plot(
        self,
        ax: Axes | None = None,
        *,
        gamma: float | None = None,
        threshold: float | None = None,
        benchmarks: Any = None,
        covariate: Hashable | None = None,
    ) -> Axes:
        """Plot the effect against Γ or, if it is conditional, against a covariate.

        Parameters
        ----------
        ax, gamma, threshold, benchmarks
            As in `BoundsResult.plot`. A conditional effect is drawn at one Γ, by
            default the largest; with `benchmarks`, its terms are drawn against Γ. So
            are subgroups, as a forest plot.
        covariate : column name, optional
            One of the columns that `by` reads; by default the first. The others are
            held at their median or mode, as the axis says.

        Returns
        -------
        matplotlib.axes.Axes
        """
        if covariate is not None and (
            self._modifiers is None or benchmarks is not None
        ):
            raise ConfsensError(
                "covariate= plots a conditional effect at one Gamma. It needs by= in "
                "treatment_effect(), and no benchmarks=."
            )
        if self._subgroup_columns and benchmarks is None:
            terms = label_subgroups(self._table.term.tolist(), self._counts)
            return BoundsResult.plot(
                replace(self, _table=self._table.assign(term=terms)),
                ax,
                gamma=select_gamma(self._table, gamma),
                threshold=threshold,
            )
        if (
            self._modifiers is None
            or self._modifiers.data.empty
            or benchmarks is not None
        ):
            return super().plot(
                ax, gamma=gamma, threshold=threshold, benchmarks=benchmarks
            )
        profile = build_profile(self._modifiers, covariate)
        table = self.predict(profile.rows)
        table["at"] = profile.rows[profile.covariate]
        table = table[table.gamma == select_gamma(self._table, gamma)]
        fixed = ", ".join(
            f"{name} = {_format_value(x)}"
            for name, x in profile.reference_values.items()
        )
        suffix, line = (
            f" (at {fixed})" * bool(fixed),
            self._resolve_threshold(threshold) or 0.0,
        )
        label = self._wording.axis_label
        spec = PlotSpec(label, self._level, self._scale.symbol, line)
        if profile.is_categorical:
            table["at"] = [
                f"{profile.covariate} = {_format_value(x)}" for x in table["at"]
            ]
            spec = replace(spec, label=label + suffix)
            return plot_forest(table, ["at"], "bound", spec, ax)
        return plot_conditional_effect(table, f"{profile.covariate}{suffix}", spec, ax)

    def _build_detail_blocks(self) -> list[Block]:
        if not self._subgroup_columns:
            return []
        return build_subgroup_blocks(self._counts, self.compute_heterogeneity())

    def _get_mean_result(self, method: str) -> EstimationResult:
        if self._modifiers is not None:
            raise ConfsensError(
                f"{method}() needs the means of two arms, but by= gives coefficients. "
                "Use subgroups=, or leave by= out."
            )
        return self._results[0]


def _format_value(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)

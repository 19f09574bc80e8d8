"""The result of `estimate_risk`."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

import numpy as np
import pandas as pd

from confsens import validation
from confsens.api.bounds_result import BoundsResult
from confsens.api.bounds_table import build_bounds_frame, select_gamma
from confsens.api.compare import ComparisonResult
from confsens.api.pipeline import Analysis
from confsens.api.result import Result
from confsens.arrays import FloatArray, IntArray
from confsens.data.episodes import FollowUp
from confsens.errors import ConfsensError
from confsens.estimators.horizons import count_at_risk, validate_times
from confsens.inference.curves import BoundCurves
from confsens.inference.estimate import DIFFERENCE
from confsens.inference.risk_result import CurveResult
from confsens.reporting.conclusions import RiskWording, select_listed_times
from confsens.reporting.plot_estimates import PlotSpec, plot_risk_curves
from confsens.reporting.summary import KeyValueBlock, Summary
from confsens.reporting.tables import build_bounds_table

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_POINTS = 12  # with more times, step curves are a fair picture


@dataclass(frozen=True, eq=False, repr=False)
class RiskResult(Result):
    """Risk curves, or their contrasts with a baseline, from `estimate_risk`.

    The joint limits of `tidy()` are a band for all policies and times, at each Γ.
    """

    _analysis: Analysis
    _results: tuple[CurveResult, ...]
    _wording: RiskWording

    @classmethod
    def from_analysis(
        cls, analysis: Analysis, results: Sequence[CurveResult], wording: RiskWording
    ) -> Self:
        curves = [result.curves for result in results]
        table = _build_table(results, curves, results[0].times, wording)
        return cls(
            table,
            analysis.header,
            analysis.diagnostics,
            analysis,
            tuple(results),
            wording,
        )

    @property
    def _follow_up(self) -> FollowUp:
        follow_up = self._results[0].estimand.fits.data.follow_up
        assert follow_up is not None
        return follow_up

    def compute_restricted_mean(self, horizon: float) -> pd.DataFrame:
        """Return the mean time free of the event up to `horizon`, or its contrasts.

        It is the area under one minus the risk. Under a total effect, that includes
        the time after a competing event.

        Parameters
        ----------
        horizon : float
            A time within the follow-up, which need not be in the table.

        Returns
        -------
        pandas.DataFrame
            The columns of `tidy()`, with `horizon` as the time.
        """
        data = self._results[0].estimand.fits.data
        horizon = validation.validate_number("horizon", horizon, np.finfo(float).tiny)
        (horizon,) = validate_times("horizon", horizon, data)
        curves = [result.compute_restricted_mean(horizon) for result in self._results]
        return _build_table(self._results, curves, [horizon], self._wording)

    def select_time(self, time: float | None = None) -> BoundsResult:
        """Return the bounds at one time, to summarise or to plot against Γ.

        Parameters
        ----------
        time : float, optional
            One of the table's times; by default, the last.

        Returns
        -------
        BoundsResult
        """
        times, wording = np.array(self._results[0].times), self._wording
        index = len(times) - 1
        if time is not None:
            index = int(
                np.abs(times - validation.validate_number("time", time)).argmin()
            )
            tolerance = self._follow_up.get_tolerance(time)
            if not np.isclose(times[index], time, 1e-9, tolerance):
                raise ConfsensError(
                    f"The table has no time={time:g}; the nearest is {times[index]:g}. "
                    "Run estimate_risk() again with it in times=."
                )
        results = tuple(result.select_time(index) for result in self._results)
        return (ComparisonResult if wording.baseline else BoundsResult).from_analysis(
            replace(self._analysis, results=results),
            wording.names,
            self._results[0].gammas,
            wording.describe_time(times[index]),
            dict(zip(["baseline"], wording.baseline, strict=False)),
            wording.effect_scale,
        )

    def critical_gamma(
        self, threshold: float | None = None, *, time: float | None = None
    ) -> pd.DataFrame:
        """Find how much hidden confounding it takes to reach a threshold at one time.

        Parameters
        ----------
        threshold : float
            For a difference it is 0 by default, and for a ratio 1.
        time : float, optional
            One of the table's times; by default, the last.

        Returns
        -------
        pandas.DataFrame
            As in `BoundsResult.critical_gamma`, with a `time` column.
        """
        table = self.select_time(time).critical_gamma(threshold)
        table.insert(0, "time", self._results[0].times[-1] if time is None else time)
        return table

    def summary(self, threshold: float | None = None) -> Summary:
        """Return a report to print; it also has `as_html()` and `as_latex()`.

        Parameters
        ----------
        threshold : float, optional
            As in `BoundsResult.summary`. The closing sentences are about the last time.
        """
        first, table = self._results[0], self._table
        listed = table[table.time.isin(select_listed_times(first.times))]
        listed = listed.assign(
            time=listed.time.map("{:.6g}".format), bound=listed.estimator
        )
        sentences = self.select_time()._list_conclusions(threshold)
        blocks = [
            KeyValueBlock(self._header),
            build_bounds_table(
                listed, ["policy", "time"], first.options.level, self.diagnostics.scale
            ),
            *self.diagnostics.build_blocks(sentences),
        ]
        return Summary(self._wording.title, blocks)

    def plot(
        self, ax: Axes | None = None, *, gamma: float | None = None, joint: bool = False
    ) -> Axes:
        """Plot step curves with their bounds, and the numbers at risk beneath.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            Where to draw; by default, a new figure.
        gamma : float, optional
            One of the table's values of Γ; by default, the largest.
        joint : bool, default False
            Draw the joint band in place of the pointwise intervals.

        Returns
        -------
        matplotlib.axes.Axes
        """
        first, wording = self._results[0], self._wording
        rows = self._table[self._table.gamma == select_gamma(self._table, gamma)]
        if validation.validate_flag("joint", joint):
            rows = rows.assign(
                ci_lower=rows.joint_ci_lower, ci_upper=rows.joint_ci_upper
            )
        curves = {
            f"{name}" + f", {method}" * (len(self._results) > 1): curve
            for (name, method), curve in rows.groupby(
                ["policy", "estimator"], sort=False
            )
        }

        def count_followers(times: FloatArray) -> dict[Hashable, IntArray]:
            policies = (*first.estimand.policies, first.estimand.baseline)
            names = (*wording.names, *wording.baseline)
            return {
                name: count_at_risk(first.estimand.fits, policy or (), times)
                for name, policy in zip(names, policies, strict=False)
            }

        starts, stops = (
            self._follow_up.count_times(first.times, side) for side in ("left", "right")
        )
        has_skipped_times = (starts > np.append(0, stops[:-1])).any()
        null = float(wording.effect_scale != DIFFERENCE) if wording.baseline else None
        symbol = self.diagnostics.scale.symbol
        return plot_risk_curves(
            curves,
            count_followers,
            wording.time_label,
            PlotSpec(wording.axis_label, first.options.level, symbol, null, null == 1),
            ax,
            is_joint=joint,
            is_sparse=len(first.times) <= _MAX_POINTS and bool(has_skipped_times),
        )


def _build_table(
    results: Sequence[CurveResult],
    curves: Sequence[BoundCurves],
    times: Sequence[float],
    wording: RiskWording,
) -> pd.DataFrame:
    """Return a row for each policy, estimator, time and Γ, in that order."""
    count, methods = len(wording.names), [r.estimand.estimator.name for r in results]
    table = build_bounds_frame(
        "policy",
        range(count * len(times)),
        dict(zip(methods, curves, strict=True)),
        results[0].gammas,
    ).rename(columns={"bound": "estimator"})
    time_index, policy_index = np.divmod(table.policy.to_numpy(), count)
    has_durations = results[0].estimand.fits.data.has_durations
    table.insert(
        2, "time", np.array(times, float if has_durations else int)[time_index]
    )
    table["policy"] = pd.Series(list(wording.names)).to_numpy()[policy_index]
    for name in wording.baseline:
        table.insert(1, "baseline", [name] * len(table))
    order = np.lexsort((pd.factorize(table.estimator)[0], policy_index))
    return table.take(order).reset_index(drop=True)

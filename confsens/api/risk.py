"""`estimate_risk`: the risk of an event over time, under each policy."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import product
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from confsens import validation
from confsens.api.analysis import Analysis, analyze
from confsens.api.model import DecisionModel
from confsens.api.plan import (
    Columns,
    Plan,
    Powers,
    Steps,
    parse_contrasts,
    parse_intervals,
    parse_methods,
    parse_policies,
    parse_target,
)
from confsens.api.results import (
    AnalysisResult,
    BoundsResult,
    ComparisonResult,
    select_gamma,
)
from confsens.arrays import FloatArray, IntArray
from confsens.diagnostics.overlap import MIN_ESS_FOR_VERDICT
from confsens.errors import ConfsensError, issue_warning
from confsens.estimators.horizons import count_at_risk, validate_times
from confsens.inference.axes import RestrictedMean, Times, get_follow_up
from confsens.inference.estimate import DIFFERENCE, RATIO
from confsens.inference.event_quantiles import estimate_quantiles
from confsens.inference.sampling_error import find_members
from confsens.inference.significance import compute_curve_p_values
from confsens.models.fits import NuisanceFits
from confsens.policies.declarations import NamedPolicies, PolicyLike
from confsens.reporting.plots import plot_risk_curves
from confsens.reporting.summary import KeyValueBlock, Summary
from confsens.reporting.tables import build_bounds_table
from confsens.reporting.wording import (
    Wording,
    describe_contrast,
    describe_contrasts,
    describe_scale,
    describe_target,
    describe_times,
    describe_values,
    format_event_name,
    format_measure,
    format_quantile_warning,
    get_time_label,
    select_listed_times,
)
from confsens.sensitivity.model import SensitivityModel

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_CONTRAST_LABELS = {DIFFERENCE: "Risk difference", RATIO: "Risk ratio"}

_MAX_POINTS = 12  # with more times, step curves are a fair picture


@dataclass(frozen=True, eq=False, repr=False)
class RiskResult(AnalysisResult):
    """Risk curves, or their contrasts with a baseline, from `estimate_risk`.

    The joint limits of `tidy()` are a band for all policies and times, at each Γ.
    """

    _method_column = "estimator"

    @classmethod
    def _build_table(cls, analysis: Analysis) -> pd.DataFrame:
        has_durations = analysis.results[0].estimand.fits.data.has_durations
        return (
            super()
            ._build_table(analysis)
            .astype({"time": float if has_durations else int})
        )

    def compute_restricted_mean(self, horizon: float) -> pd.DataFrame:
        """Return the mean time free of the event up to `horizon`, or its contrasts.

        It is the area under one minus the risk. Under a total effect, that includes
        the time after a competing event. A time has no odds or hazard, so curves on any
        ratio scale give the ratio of the two means.

        Parameters
        ----------
        horizon : float
            A time within the follow-up, which need not be in the table.

        Returns
        -------
        pandas.DataFrame
            The columns of `tidy()`, with `horizon` as the time.
        """
        analysis = self._analysis
        horizon = validation.validate_number("horizon", horizon, np.finfo(float).tiny)
        axis = RestrictedMean(
            tuple(validate_times("horizon", horizon, self._fits.data))
        )
        scale = DIFFERENCE if analysis.scale == DIFFERENCE else RATIO
        results = tuple(
            result.replace_scale(scale).replace_axis(axis)
            for result in analysis.results
        )
        return self._build_table(replace(analysis, results=results))

    def compute_quantile(self, probability: float = 0.5) -> pd.DataFrame:
        """Return the first time by which the risk reaches `probability`, or contrasts.

        It uses the exact times and each policy's whole follow-up in the model, whatever
        the table's times are. A contrast is the difference of two such times, or their
        ratio on any ratio scale.

        Parameters
        ----------
        probability : float, default 0.5
            Between 0 and 1. The default gives the median.

        Returns
        -------
        pandas.DataFrame
            The labels of `tidy()`, with `quantile`, `gamma`, `estimate`, `lower`,
            `upper`, `ci_lower` and `ci_upper`. A time that is not reached is infinite,
            but its lower bound and limit are at most the end of follow-up. A contrast
            has an estimate of NaN if the data do not show which time is earlier.
        """
        probability = validation.validate_fraction("probability", probability)
        analysis, columns = self._analysis, []
        for result in analysis.results:
            quantiles = estimate_quantiles(result, probability)
            columns.append([asdict(bounds) for bounds, _ in quantiles])
            for cell, (_, size) in zip(analysis.cells, quantiles, strict=True):
                if size < MIN_ESS_FOR_VERDICT and result is analysis.verdict_result:
                    issue_warning(format_quantile_warning(cell.name, probability, size))
        table = self._tabulate_curves(columns)
        table.insert(list(table).index("gamma"), "quantile", probability)
        return table

    def compute_p_value(self) -> pd.DataFrame:
        """Test that a contrast is null at all of the table's times, at each Γ.

        Above Γ = 1, the hypothesis is that the null lies between the bounds at every
        time. The p-value is the smallest 1 − level at which the contrast's own joint
        band excludes the null at some time, so curves that cross do not cancel. It
        uses the default limits also with ``interval="wald"``, whose band is too narrow
        at early times with few events.

        Returns
        -------
        pandas.DataFrame
            A row for each contrast, subgroup, estimator and `gamma`, with `p_value`.
            The rows are not adjusted for each other. It is NaN with ``n_boot=0``, and
            for a contrast that the data cannot estimate.
        """
        if not self._analysis.baseline:
            raise ConfsensError(
                "compute_p_value() tests a contrast, but these curves have no baseline."
                " Run estimate_risk() again with baseline=."
            )
        return self._tabulate_curves(
            [
                [{"p_value": values} for values in compute_curve_p_values(result)]
                for result in self._analysis.results
            ]
        )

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
        analysis, wording = self._analysis, self._wording
        times = np.array(analysis.axis.values)
        index = len(times) - 1
        if time is not None:
            index = int(
                np.abs(times - validation.validate_number("time", time)).argmin()
            )
            tolerance = get_follow_up(self._fits).get_tolerance(time)
            if not np.isclose(times[index], time, 1e-9, tolerance):
                raise ConfsensError(
                    f"The table has no time={time:g}; the nearest is {times[index]:g}. "
                    "Run estimate_risk() again with it in times=."
                )
        count = len(analysis.cells)
        wording = replace(
            wording,
            axis_label=wording.axis_label + analysis.axis.format_value(times[index]),
            subjects=wording.subjects[index * count : (index + 1) * count],
        )
        kind = ComparisonResult if analysis.baseline else BoundsResult
        return kind.from_analysis(analysis.select_value(index), wording)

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
        table.insert(
            0, "time", self._analysis.axis.values[-1] if time is None else time
        )
        return table

    def compute_tipping_points(
        self,
        censoring_gamma: float | Sequence[float] | None = None,
        threshold: float | None = None,
        *,
        time: float | None = None,
    ) -> pd.DataFrame:
        """Find the critical Γ of the decisions at one time, by strength of drop-out.

        Parameters
        ----------
        censoring_gamma, threshold
            As in `BoundsResult.compute_tipping_points`.
        time : float, optional
            One of the table's times; by default, the last.

        Returns
        -------
        pandas.DataFrame
        """
        return self.select_time(time).compute_tipping_points(censoring_gamma, threshold)

    def plot_tipping_points(
        self,
        ax: Axes | None = None,
        *,
        censoring_gamma: float | Sequence[float] | None = None,
        threshold: float | None = None,
        time: float | None = None,
    ) -> Axes:
        """Plot which pairs of strengths overturn the conclusion at one time.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            Where to draw; by default, a new figure.
        censoring_gamma, threshold, time
            As in `compute_tipping_points`.

        Returns
        -------
        matplotlib.axes.Axes
        """
        return self.select_time(time).plot_tipping_points(
            ax, censoring_gamma=censoring_gamma, threshold=threshold
        )

    def summary(self, threshold: float | None = None) -> Summary:
        """Return a report to print; it also has `as_html()` and `as_latex()`.

        Parameters
        ----------
        threshold : float, optional
            As in `BoundsResult.summary`. The closing sentences are about the last time.
        """
        table, times = self._table, self._analysis.axis.values
        origin = get_follow_up(self._fits).origin
        listed = table[table.time.isin(select_listed_times(times, origin))]
        listed = listed.assign(
            time=listed.time.map("{:.6g}".format), bound=listed.estimator
        )
        sentences = self.select_time()._list_conclusions(threshold)
        scale = self.diagnostics.scale
        blocks = [
            KeyValueBlock(self._header),
            build_bounds_table(listed, self._label_columns, self._level, scale),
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
        analysis, axis = self._analysis, self._analysis.axis
        rows = self._table[self._table.gamma == select_gamma(analysis.gammas, gamma)]
        if validation.validate_flag("joint", joint):
            rows = rows.assign(
                ci_lower=rows.joint_ci_lower, ci_upper=rows.joint_ci_upper
            )
        keys = list(analysis.cells[0].labels)
        if len(analysis.results) > 1:
            keys.append("estimator")
        curves = {
            ", ".join(map(str, key)): curve
            for key, curve in rows.groupby(keys, sort=False, dropna=False)
        }
        follow_up = get_follow_up(self._fits)
        starts, stops = (
            follow_up.count_times(axis.values, x) for x in ("left", "right")
        )
        has_skipped_times = bool((starts > np.append(0, stops[:-1])).any())
        return plot_risk_curves(
            curves,
            self._count_at_risk,
            axis.label if isinstance(axis, Times) and axis.label else "step",
            self._build_plot_spec(self._resolve_threshold(None)),
            ax,
            origin=follow_up.origin,
            is_joint=joint,
            is_sparse=len(axis.values) <= _MAX_POINTS and has_skipped_times,
        )

    @property
    def _fits(self) -> NuisanceFits:
        return self._analysis.results[0].estimand.fits

    def _tabulate_curves(
        self, columns: Sequence[Sequence[Mapping[str, FloatArray | float]]]
    ) -> pd.DataFrame:
        """Label `columns`, which are by method and cell, with values from Γ = 1."""
        table, count = self._table, len(self._analysis.gammas)
        labels = table[table.time == table.time.max()].loc[:, :"gamma"]
        frames = [
            pd.DataFrame(values).tail(count)
            for by_method in zip(*columns, strict=True)
            for values in by_method
        ]
        labels = labels.drop(columns="time").reset_index(drop=True)
        return labels.join(pd.concat(frames, ignore_index=True))

    def _count_at_risk(self, times: FloatArray) -> dict[Hashable, IntArray]:
        """Count each policy's followers in each group, and then the baseline's."""
        estimand, cells = self._analysis.results[0].estimand, self._analysis.cells
        declared, counts = list(product(estimand.declared, estimand.target.groups)), {}
        for arm in range(len(cells[0].policies)):
            for cell, (contrast, group) in zip(cells, declared, strict=True):
                label = replace(
                    cell, labels={**cell.labels, "policy": cell.policies[arm]}
                )
                members = np.flatnonzero(find_members(self._fits, contrast[arm], group))
                counts[label.name] = count_at_risk(
                    self._fits, contrast[arm], times, members
                )
        return counts


def estimate_risk(
    model: DecisionModel,
    policies: NamedPolicies,
    times: float | Sequence[float] | None = None,
    baseline: PolicyLike | Hashable = None,
    gamma: float | Sequence[float] = 1,
    confounded: Steps = None,
    *,
    target: str = "all",
    trim: tuple[float, float] | None = None,
    subgroups: Columns = None,
    scale: str = "difference",
    estimator: str | Sequence[str] = "dr",
    competing_effect: str | None = None,
    bound: str | Sequence[str] = "tight",
    sensitivity_model: str | SensitivityModel = "rosenbaum",
    gamma_power: Powers = None,
    confounder_type: str = "persistent",
    level: float = 0.95,
    n_boot: int = 999,
    bootstrap: str = "auto",
    n_jobs: int = 1,
    progress: bool | None = None,
    interval: str = "bootstrap",
) -> RiskResult:
    """Estimate and bound the probability of the event by each time, under each policy.

    Parameters
    ----------
    model : DecisionModel
        With a `Surv(time, event)` outcome, or with ``returns="event"``.
    policies : policy, or dict of name to policy
    times : float or list of them, optional
        In long or wide data they are steps, by default all. With `Surv` the default is
        the distinct times, or 50 to 200 of their quantiles, up to the model's `horizon`
        or else for as long as every policy has 30 followers at risk. The Cox models are
        fitted to the follow-up until the last of `times`.
    baseline : policy, or one of the names in `policies`, optional
        Each curve is then a contrast with it.
    gamma, confounded, bound, sensitivity_model, gamma_power, confounder_type
        As in `policy_bounds`.
    target, trim, subgroups
        As in `treatment_effect`. Here "treated", "control", "overlap" and `trim` need
        first actions of 0 and 1. With `subgroups`, tables have a `subgroup` column.
    scale : {"difference", "ratio", "odds_ratio", "hazard_ratio"}
        Of a contrast. The hazard ratio is log(1 − risk) over the baseline's: the
        marginal cumulative hazard ratio by each time. Under a total effect with a
        competing event, it is of subdistribution hazards.
    estimator : str or list of them
        As in `policy_value`. "wis" is the weighted Kaplan–Meier or Aalen–Johansen
        curve. "dr" has bounds, and for a memoryless confounder "regression" too.
    competing_effect : {"total", "direct"}, optional
        By default, that of `model`.
    level, interval, n_boot, bootstrap, n_jobs, progress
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
    methods = parse_methods(
        model,
        gamma=gamma,
        confounded=confounded,
        bound=bound,
        sensitivity_model=sensitivity_model,
        estimator=estimator,
        gamma_power=gamma_power,
        confounder_type=confounder_type,
    )
    intervals = parse_intervals(level, n_boot, bootstrap, n_jobs, progress, interval)
    if model.fits.data.follow_up is None:
        raise ConfsensError(
            "estimate_risk() needs a time to an event. Write the outcome as "
            "'Surv(time, event) ~ ...', or pass returns='event' to DecisionModel."
        )
    if competing_effect is not None:
        model = model._select_competing_effect(competing_effect)
    context, direction = model.context, model.higher_is_better
    named = (
        parse_policies(policies)
        if baseline is None
        else parse_contrasts(policies, baseline)
    )
    population = parse_target(model, named, target, trim, subgroups)
    values = () if times is None else validate_times("times", times, model.fits.data)
    axis = Times(tuple(values), get_time_label(context))
    analysis = analyze(Plan(model, named, methods, intervals, population, scale, axis))
    event, terms = format_event_name(context), analysis.terms
    wording = Wording(
        f"Risk of {event} over time",
        f"Risk of {event}",
        describe_values(terms, f"risk of {event} under"),
        (
            describe_times(context, analysis.axis.values),
            *describe_target(analysis.population),
        ),
        direction,
    )
    for name in named.baseline:
        measure = _CONTRAST_LABELS.get(scale, format_measure(scale).capitalize())
        wording = replace(
            wording,
            axis_label=f"{measure} for {event}, against {name}",
            subjects=describe_contrasts(terms, "", direction, scale),
            lines=(
                *wording.lines,
                describe_contrast(name, "", direction, scale),
                *describe_scale(scale, model.fits.data.follow_up),
            ),
        )
    return RiskResult.from_analysis(analysis, wording)

"""`treatment_effect`: average and conditional effects, with bounds over Γ."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import starmap
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from confsens.api.analysis import analyze
from confsens.api.model import DecisionModel
from confsens.api.plan import (
    ARM_NAMES,
    Columns,
    Plan,
    Powers,
    Steps,
    parse_arms,
    parse_intervals,
    parse_methods,
    parse_target,
)
from confsens.api.results import Benchmarks, BoundsResult, build_bounds_frame
from confsens.arrays import make_chunks
from confsens.data.modifiers import Profile, build_profile
from confsens.errors import ConfsensError
from confsens.formula.frames import NewData, coerce_new_data
from confsens.inference.estimate import DIFFERENCE
from confsens.inference.estimation import Estimation
from confsens.inference.sampling_error import count_arms, has_events
from confsens.inference.significance import (
    compute_arm_means,
    compute_heterogeneity,
    estimate_e_values,
    tabulate_contrasts,
)
from confsens.policies.declarations import Always, PolicyLike
from confsens.policies.evaluation import Policy
from confsens.reporting.plots import PlotSpec, plot_conditional_effect, plot_forest
from confsens.reporting.summary import Block
from confsens.reporting.wording import (
    Wording,
    build_subgroup_blocks,
    describe_coefficients,
    describe_effects,
    describe_scale,
    format_measure,
    format_return_name,
    label_subgroups,
)
from confsens.sensitivity.model import SensitivityModel

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_POINTS_PER_BATCH = 500


@dataclass(frozen=True, eq=False, repr=False)
class EffectResult(BoundsResult):
    """An average effect, or the terms of a conditional one, from `treatment_effect`."""

    def tidy(self) -> pd.DataFrame:
        """Return the numbers as a data frame; for subgroups, with each arm's counts."""
        if self._has_subgroup_means:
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
        means, contrasts = compute_arm_means(result), tabulate_contrasts(result)
        kind, columns = "risk" if has_events(result.estimand) else "mean", {}
        for arm, values in zip(ARM_NAMES, means, strict=True):
            columns |= dict(self._counts.filter([f"n_{arm}", f"events_{arm}"]).items())
            columns[f"{kind}_{arm}"] = values
        return pd.DataFrame(columns | contrasts)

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
        values = estimate_e_values(self._get_mean_result("compute_e_value"))
        return pd.DataFrame(values.T, self._counts.index, ["e_value", "e_value_ci"])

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
        if not self._analysis.subgroups:
            raise ConfsensError(
                "This effect has no subgroups to compare. Run treatment_effect() with "
                "subgroups=, such as subgroups=['sex']."
            )
        result = self._get_mean_result("compute_heterogeneity")
        codes, names = pd.factorize(
            pd.Series([s.column for s in self._analysis.subgroups])
        )
        by_variable = [np.flatnonzero(codes == code) for code in range(len(names))]
        return pd.DataFrame(
            [
                (len(terms), *compute_heterogeneity(result, terms))
                for terms in by_variable
            ],
            pd.Index(names, name="variable"),
            ["levels", "levels_tested", "statistic", "p_value"],
        )

    def predict(self, new_data: NewData) -> pd.DataFrame:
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
            The columns of `tidy()` but `term` and the joint limits, with a row for each
            row of `new_data`, bound and Γ, under the index of `new_data`. With
            `subgroups`, those rows repeat for each `subgroup`.
        """
        if not self._analysis.modifiers:
            raise ConfsensError(
                "This effect is one average. To predict, run treatment_effect() with "
                "by=, such as by='~ age'."
            )
        analysis = self._analysis
        frame = coerce_new_data(
            new_data, analysis.modifiers[0].encoding.formula.columns
        )
        tables = [
            self._predict_cell(cell, frame) for cell in range(len(analysis.cells))
        ]
        for table, subgroup in zip(tables, analysis.subgroups, strict=False):
            table.insert(0, "subgroup", subgroup.name)
        return pd.concat(tables)

    def plot(
        self,
        ax: Axes | None = None,
        *,
        gamma: float | None = None,
        threshold: float | None = None,
        benchmarks: Benchmarks = None,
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
        modifiers = self._analysis.modifiers
        if covariate is not None and (not modifiers or benchmarks is not None):
            raise ConfsensError(
                "covariate= plots a conditional effect at one Gamma. It needs by= in "
                "treatment_effect(), and no benchmarks=."
            )
        if benchmarks is not None or not (self._has_subgroup_means or modifiers):
            return super().plot(
                ax, gamma=gamma, threshold=threshold, benchmarks=benchmarks
            )
        spec = self._build_plot_spec(self._resolve_threshold(threshold))
        gamma = self._select_gamma(gamma)
        if modifiers and not modifiers[0].data.empty:
            return self._plot_profile(
                build_profile(modifiers[0], covariate), gamma, spec, ax
            )
        rows = self._table[self._table.gamma == gamma]
        if self._has_subgroup_means:
            rows = rows.assign(term=label_subgroups(rows.term.tolist(), self._counts))
        return plot_forest(rows, self._label_columns, "bound", spec, ax)

    @property
    def _has_subgroup_means(self) -> bool:
        return bool(self._analysis.subgroups) and not self._analysis.modifiers

    @cached_property
    def _counts(self) -> pd.DataFrame:
        """Each arm's counts by term, averaged over any imputations."""
        index, tables = pd.Index(self._analysis.index.term), []
        for sample in self._analysis.results[0].samples:
            counts = count_arms(sample.estimand)
            columns = {
                f"{kind}_{name}": values[:, arm]
                for arm, name in enumerate(ARM_NAMES)
                for kind, values in counts.items()
            }
            tables.append(pd.DataFrame(columns, index))
        first, *others = tables
        return sum(others, first) / len(tables) if others else first

    def _predict_cell(self, cell: int, frame: pd.DataFrame) -> pd.DataFrame:
        results, gammas = self._analysis.results, self._analysis.gammas
        design = self._analysis.modifiers[cell].build_design(frame)
        points, inverse = np.unique(design.T, axis=0, return_inverse=True)
        for result in results:
            result.samples[0].conditionals[cell].check_size(len(points))
        tables = []
        for chunk in make_chunks(len(points), _POINTS_PER_BATCH):
            curves = {
                r.method: r.compute_curves_at(cell, points[chunk]) for r in results
            }
            index = pd.DataFrame(index=range(len(points[chunk])))
            tables.append(build_bounds_frame(index, curves, gammas))
        row_count = len(results) * len(gammas)
        rows = (inverse.reshape(-1, 1) * row_count + np.arange(row_count)).ravel()
        table = pd.concat(tables).drop(columns=["joint_ci_lower", "joint_ci_upper"])
        return table.take(rows).set_axis(frame.index.repeat(row_count))

    def _plot_profile(
        self, profile: Profile, gamma: float, spec: PlotSpec, ax: Axes | None
    ) -> Axes:
        table = self.predict(profile.rows)
        table["at"] = profile.rows[profile.covariate]
        table = table[table.gamma == gamma]
        if self._analysis.subgroups:  # each gets a series
            has_methods = len(self._analysis.results) > 1
            table["bound"] = table.subgroup + (
                ", " + table.bound if has_methods else ""
            )
        fixed = ", ".join(starmap(_format_setting, profile.reference_values.items()))
        suffix = f" (at {fixed})" if fixed else ""
        if not profile.is_categorical:
            return plot_conditional_effect(
                table, f"{profile.covariate}{suffix}", spec, ax
            )
        table["at"] = [_format_setting(profile.covariate, x) for x in table["at"]]
        return plot_forest(
            table, ["at"], "bound", replace(spec, label=spec.label + suffix), ax
        )

    def _build_detail_blocks(self) -> list[Block]:
        if not self._has_subgroup_means:
            return []
        return build_subgroup_blocks(self._counts, self.compute_heterogeneity())

    def _get_mean_result(self, method: str) -> Estimation:
        if self._analysis.modifiers:
            raise ConfsensError(
                f"{method}() needs the means of two arms, but by= gives coefficients. "
                "Use subgroups=, or leave by= out."
            )
        return self._analysis.results[0]


def treatment_effect(
    model: DecisionModel,
    treated: PolicyLike,
    control: PolicyLike,
    target: str = "all",
    by: str | None = None,
    gamma: float | Sequence[float] = 1,
    confounded: Steps = None,
    basis: str | Sequence[str] | None = None,
    bound: str | Sequence[str] = "tight",
    solver: str = "cvxpy",
    *,
    scale: str = "difference",
    trim: tuple[float, float] | None = None,
    subgroups: Columns = None,
    sensitivity_model: str | SensitivityModel = "rosenbaum",
    estimator: str | Sequence[str] | None = None,
    gamma_power: Powers = None,
    confounder_type: str = "persistent",
    penalty: float = 0.0,
    normalize: bool = False,
    level: float = 0.95,
    n_boot: int = 999,
    bootstrap: str = "auto",
    n_jobs: int = 1,
    progress: bool | None = None,
    interval: str = "bootstrap",
) -> EffectResult:
    """Estimate and bound the effect of one action against another.

    Parameters
    ----------
    model : DecisionModel
    treated, control : action labels or policies
        With several steps, a label means that action at every step.
    target : {"all", "treated", "control", "overlap"}, or a condition
        The target population: everyone (ATE), the treated (ATT), the controls (ATC),
        or everyone weighted by the product of the two propensities (ATO). With several
        steps, they refer to the first decision. A condition such as ``"age > 65"`` or
        ``"dose == 'high'"`` reads each episode's first row.
    by : str, optional
        Baseline covariates such as ``"~ age + C(sex)"``. The result is then the best
        linear projection of the effect on them, with `predict`.
    scale : {"difference", "ratio", "odds_ratio", "hazard_ratio"}
        How the two means are compared. A ratio needs returns of 0 or more, and an odds
        ratio returns between 0 and 1. A hazard ratio needs a time to an event, and is
        log(1 − risk) over the control's. Standard errors are on the log scale.
    trim : (float, float), optional
        Keep only the episodes whose first propensity of `treated` is in this closed
        range, such as (0.1, 0.9). The models are still fitted on everyone.
    subgroups : column name or list of them, optional
        Baseline columns. The result has a term for each level, and a heterogeneity
        test for each column. The models are recalibrated within each level, as far
        as its size allows. With `by`, each level has its own coefficients.
    estimator : str or list of them, optional
        As in `policy_value` at Γ = 1, and as in `policy_bounds` above it. Its name
        fills the `bound` column.
    gamma, confounded, confounder_type, gamma_power
        As in `policy_bounds`.
    basis, bound, solver, penalty, normalize
        As in `policy_bounds`.
    sensitivity_model
        As in `policy_bounds`.
    level, interval, n_boot, bootstrap, n_jobs, progress
        As in `policy_bounds`.

    Returns
    -------
    EffectResult

    Examples
    --------
    >>> import pandas as pd
    >>> import confsens as cs
    >>> trial = pd.DataFrame({"arm": ["a", "b"] * 50, "score": range(100)})
    >>> model = cs.DecisionModel(trial, "arm ~ 1", "score ~ 1", folds=1)
    >>> treatment_effect(model, "b", "a").tidy()[["term", "estimate"]]
      term  estimate
    0  ATE       1.0
    """
    methods = parse_methods(
        model,
        gamma=gamma,
        confounded=confounded,
        basis=basis,
        bound=bound,
        solver=solver,
        sensitivity_model=sensitivity_model,
        estimator=estimator,
        gamma_power=gamma_power,
        confounder_type=confounder_type,
        penalty=penalty,
        normalize=normalize,
    )
    intervals = parse_intervals(level, n_boot, bootstrap, n_jobs, progress, interval)
    arms = parse_arms(treated, control)
    population = parse_target(model, arms, target, trim, subgroups, by)
    analysis = analyze(Plan(model, arms, methods, intervals, population, scale))
    contrast = _format_contrast(model, list(arms.by_name.values()))
    outcome, measure = format_return_name(model.context), format_measure(scale)
    subjects = describe_effects(
        analysis.terms, contrast, outcome, model._direction, scale
    )
    text = f"{contrast}, in {analysis.population or 'everyone'}"
    if analysis.modifiers:
        formula = analysis.modifiers[0].encoding.formula
        names = analysis.modifiers[0].names
        qualifiers = [
            cell.qualifier if analysis.subgroups else "" for cell in analysis.cells
        ]
        subjects = describe_coefficients(names, formula.has_intercept, qualifiers)
        text += f", by {by}"
    preposition = "on" if scale == DIFFERENCE else "for"
    wording = Wording(
        "Treatment effect under hidden confounding",
        f"{measure.capitalize()} {preposition} {outcome} of {contrast}",
        subjects,
        (("Effect", text), *describe_scale(scale, model.fits.data.follow_up)),
    )
    return EffectResult.from_analysis(analysis, wording)


def _format_contrast(model: DecisionModel, arms: Sequence[Policy]) -> str:
    first, second = (
        repr(arm.action if isinstance(arm, Always) else arm) for arm in arms
    )
    columns = {spec.action for spec in model.context.specs}
    if len(columns) == 1 and all(isinstance(arm, Always) for arm in arms):
        return f"{columns.pop()} = {first} against {second}"
    return f"{first} against {second}"


def _format_setting(name: Hashable, value: object) -> str:
    return f"{name} = {value:.6g}" if isinstance(value, float) else f"{name} = {value}"

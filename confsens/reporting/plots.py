"""Plots of estimates, of importance weights and of propensities."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from confsens.arrays import FloatArray, IntArray
from confsens.diagnostics.balance import (
    ArmDistribution,
    PropensityDistribution,
    PropensityDistributions,
)
from confsens.inference.critical import SEARCH_LIMIT, CriticalGamma
from confsens.reporting.canvas import (
    GREY,
    PLAIN_TEXT,
    AxisName,
    Canvas,
    Style,
    compute_dodge_offsets,
    get_colour,
    get_marker,
    wrap_label,
)
from confsens.reporting.summary import ESTIMATE_COLUMNS, format_gamma, join_labels

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_FILLED_CURVES = 3
_MAX_NAME_LENGTH = 24
_MAX_RATIO = 1000.0  # beyond the estimates, so that one limit cannot flatten the rest
_TABLE_OFFSET, _ROW_HEIGHT = 44, 13  # of the numbers at risk, in points
_END_MARGIN = 1.05  # gives a risk curve's last level some width, so that its jump shows

_INTERVAL_STYLE: Style = {"linestyle": "--", "linewidth": 0.9}
_RISK_INTERVAL_STYLE: Style = {"linestyle": "--", "linewidth": 0.8}
_FOREST_INTERVAL_STYLE: Style = {"linewidth": 1.2, "marker": "|", "markersize": 6}
_FOREST_BOUND_STYLE: Style = {"linewidth": 7, "alpha": 0.55, "solid_capstyle": "butt"}
_CROSSING_STYLE: Style = {"marker": "*", "markersize": 13, "linestyle": ""}
_BENCHMARK_STYLE: Style = {"color": "0.55", "linestyle": ":", "linewidth": 1}
_BENCHMARK_ARROW_STYLE: Style = {
    "arrowstyle": "-",
    "color": "0.55",
    "relpos": (0, 0),
    "linewidth": 0.7,
    "patchA": None,
    "shrinkA": 0,
    "shrinkB": 0,
}

# Weights and sample sizes are both in units of episodes, so they share an axis.
_LABEL = "Episodes, or weight (log scale)"
_METRICS: dict[str, tuple[str, Style]] = {
    "followers": ("followers", {"marker": "s", "ls": ":", "mfc": "white"}),
    "ess": ("effective sample size", {"marker": "o", "ls": "-"}),
    "max_weight": ("largest weight", {"marker": "^", "ls": "--"}),
}
_UNSUPPORTED_STYLE: Style = {"marker": "x", "ls": "", "color": "black", "ms": 11}
_MAX_HISTOGRAMS = 4
_HALF_HEIGHT = 0.46  # of a row, whose height is 1
# The arm with the action is drawn above the other, and rows are numbered from the top.
_DIRECTIONS = (-1, 1)


@dataclass(frozen=True)
class PlotSpec:
    """How a plot presents its estimates.

    `label` names their axis, which is logarithmic if `is_ratio`, and has a line at
    `threshold`. `level` is that of the intervals, and `symbol` is Γ or Λ.
    """

    label: str
    level: float
    symbol: str = "Γ"
    threshold: float | None = None
    is_ratio: bool = False


@dataclass(frozen=True, eq=False)
class BoundCurve:
    """The bounds of one policy or contrast, sorted by Γ and starting at Γ = 1."""

    name: str
    rows: pd.DataFrame
    critical: CriticalGamma | None


def plot_bound_curves(
    curves: Sequence[BoundCurve],
    benchmarks: Mapping[Hashable, float],
    spec: PlotSpec,
    ax: Axes | None,
) -> Axes:
    """Plot bounds and intervals against Γ, marking where they cross the threshold."""
    canvas = Canvas.from_axes(ax)
    tables = _apply_scale(canvas, "y", [curve.rows for curve in curves], spec)
    for index, (curve, rows) in enumerate(zip(curves, tables, strict=True)):
        colour = get_colour(index)
        style: Style = {"color": colour, "marker": get_marker(index), "markersize": 4}
        canvas.add_legend_entry(curve.name, **style)
        outline = _draw_bound_curve(canvas, rows, curve.critical, spec, style)
        if len(curves) <= _MAX_FILLED_CURVES:
            canvas.ax.fill(*outline.T, color=colour, alpha=0.13, linewidth=0)
    canvas.add_legend_entry("lower and upper bound", color=GREY)
    _add_interval_entry(canvas, tables[0], spec, color=GREY, **_INTERVAL_STYLE)
    _draw_threshold(canvas, "y", spec)
    max_gamma = tables[0].gamma.max()
    _set_gamma_scale(canvas, max_gamma)
    _draw_benchmarks(canvas, benchmarks, max_gamma, spec.symbol)
    canvas.ax.margins(x=0.02)
    xlabel = f"{spec.symbol}, the strength of hidden confounding"
    return canvas.label_axes(xlabel, spec.label)


def _draw_bound_curve(
    canvas: Canvas,
    rows: pd.DataFrame,
    critical: CriticalGamma | None,
    spec: PlotSpec,
    style: Style,
) -> FloatArray:
    """Draw the bounds and limits, and return the polygon between the bounds."""
    crossings = {}
    if critical:
        side = "lower" if critical.is_above else "upper"
        crossings = {side: critical.gamma, f"ci_{side}": critical.gamma_ci}
    vertices, colour = {}, style["color"]
    for column in ("lower", "upper", "ci_lower", "ci_upper"):
        points = rows[["gamma", column]].to_numpy(float)
        gamma = crossings.get(column, np.nan)
        crossing = np.array([gamma, spec.threshold], float)
        # Insert the crossing, so that the interpolated line passes through it.
        if 1 < gamma < points[-1, 0]:
            points = np.insert(points, points[:, 0].searchsorted(gamma), crossing, 0)
        if is_bound := column in ("lower", "upper"):
            on_grid = np.isin(points[:, 0], rows.gamma).tolist()
            canvas.ax.plot(*points.T, markevery=on_grid, **style)
        else:
            canvas.ax.plot(*points.T, color=colour, **_INTERVAL_STYLE)
        vertices[column] = points
        if np.isnan(gamma):
            continue
        star: Style = {"color": colour, "mfc": colour if is_bound else "w"}
        star |= _CROSSING_STYLE
        prefix = "critical" if is_bound else "interval:"
        text = f"{prefix} {spec.symbol} {format_gamma(gamma)}"
        if gamma <= points[-1, 0]:
            canvas.ax.plot(*crossing, zorder=5, **star)
        elif gamma < SEARCH_LIMIT:
            text += " (off axis)"
        canvas.add_legend_entry(text, **star)
    return np.vstack([vertices["lower"], vertices["upper"][::-1]])


def _draw_benchmarks(
    canvas: Canvas, benchmarks: Mapping[Hashable, float], max_gamma: float, symbol: str
) -> None:
    """Draw a vertical line per benchmark, shifting labels so they do not overlap."""
    visible = []
    for name, gamma in benchmarks.items():
        if gamma <= max_gamma:
            visible.append((gamma, str(name)))
        else:
            text = f"{name}: {symbol} {gamma:.3g} (off axis)"
            canvas.add_legend_entry(text, **_BENCHMARK_STYLE)
    transform = canvas.ax.xaxis.get_transform().transform
    min_position = 0.0
    for gamma, name in sorted(visible):
        canvas.ax.axvline(gamma, zorder=0, **_BENCHMARK_STYLE)
        start, x, end = transform(np.array([1.0, gamma, max_gamma]))
        position = max((0.02 + (x - start) / (end - start)) / 1.04, min_position)
        min_position = position + 0.055
        if len(name) > _MAX_NAME_LENGTH:
            name = f"{name[: _MAX_NAME_LENGTH - 1]}…"
        canvas.ax.annotate(
            name,
            (gamma, 1),
            (position, 1.04),
            xycoords=("data", "axes fraction"),
            textcoords="axes fraction",
            arrowprops=_BENCHMARK_ARROW_STYLE,
            rotation=45,
            color=GREY,
            fontsize="small",
            **PLAIN_TEXT,
        )


def plot_conditional_effect(
    table: pd.DataFrame, xlabel: str, spec: PlotSpec, ax: Axes | None
) -> Axes:
    """Plot a conditional effect at one Γ against the column ``table["at"]``."""
    canvas = Canvas.from_axes(ax)
    series = table.groupby("bound", sort=False)
    for index, (name, rows) in enumerate(series):
        x, colour = rows["at"], get_colour(index)
        limits = rows[["ci_lower", "ci_upper"]]
        canvas.ax.plot(x, rows.estimate, color=colour, linewidth=2)
        canvas.ax.plot(x, limits, color=colour, **_INTERVAL_STYLE)
        canvas.ax.fill_between(x, rows.lower, rows.upper, color=colour, alpha=0.2, lw=0)
        if len(series) > 1:
            canvas.add_legend_entry(name, color=colour, linewidth=2)
    colour = GREY if len(series) > 1 else get_colour(0)
    _add_estimate_entry(canvas, table, spec, color=colour, linewidth=2)
    _add_bounds_entry(canvas, table, spec, color=colour, linewidth=7, alpha=0.2)
    _add_interval_entry(
        canvas, table, spec, "pointwise interval", color=colour, **_INTERVAL_STYLE
    )
    _draw_threshold(canvas, "y", spec)
    canvas.ax.margins(x=0)
    return canvas.label_axes(xlabel, spec.label)


def plot_forest(
    table: pd.DataFrame,
    row_columns: Sequence[str],
    series_column: str,
    spec: PlotSpec,
    ax: Axes | None,
) -> Axes:
    """Plot `table` at one Γ, with a row per combination of the `row_columns`.

    Each value of `series_column` has its own colour.
    """
    row_groups = table.groupby(list(row_columns), sort=False, dropna=False)
    names = join_labels(row_groups.head(1), row_columns)
    series_count = table[series_column].nunique()
    canvas = Canvas.from_axes(ax, len(names) * (0.6 + 0.55 * series_count))
    (table,) = _apply_scale(canvas, "x", [table.assign(y=row_groups.ngroup())], spec)
    has_bounds = _get_gamma(table) > 1
    offsets = compute_dodge_offsets(series_count, 0.75)
    for index, (name, rows) in enumerate(table.groupby(series_column, sort=False)):
        y = rows.y + offsets[index]
        limits = rows[["ci_lower", "ci_upper"]]
        _draw_segments(canvas, limits, y, index, _FOREST_INTERVAL_STYLE)
        if has_bounds:
            bounds = rows[["lower", "upper"]]
            _draw_segments(canvas, bounds, y, index, _FOREST_BOUND_STYLE)
        canvas.ax.plot(rows.estimate, y, **_get_point_style(index))
        if series_count > 1:
            canvas.add_legend_entry(name, **_get_point_style(index))
    colour = GREY if series_count > 1 else get_colour(0)
    if has_bounds or series_count == 1:
        style = _get_point_style(0) | {"color": colour}
        _add_estimate_entry(canvas, table, spec, **style)
    _add_bounds_entry(canvas, table, spec, color=colour, **_FOREST_BOUND_STYLE)
    _add_interval_entry(canvas, table, spec, color=colour, linewidth=1.2)
    _draw_threshold(canvas, "x", spec)
    canvas.set_row_labels(names)
    return canvas.label_axes(spec.label)


def plot_tipping_points(
    table: pd.DataFrame, label_columns: Sequence[str], spec: PlotSpec, ax: Axes | None
) -> Axes:
    """Plot each term's critical Γ against the strength of drop-out."""
    canvas = Canvas.from_axes(ax)
    top = max(1.3 * np.nanmax(table.gamma.to_numpy(float), initial=1), 1.5)
    names = np.array(join_labels(table, label_columns))
    groups = list(table.groupby(names, sort=False))
    for index, (name, rows) in enumerate(groups):
        colour, x = get_colour(index), rows.censoring_gamma
        style: Style = {"color": colour, "marker": get_marker(index), "markersize": 4}
        canvas.ax.plot(x, rows.gamma, clip_on=False, **style)
        canvas.ax.plot(x, rows.gamma_ci, color=colour, **_INTERVAL_STYLE)
        canvas.add_legend_entry(name, **style)
        if len(groups) <= _MAX_FILLED_CURVES:
            is_reached = rows.gamma < SEARCH_LIMIT
            shade: Style = {"color": colour, "alpha": 0.13, "linewidth": 0}
            canvas.ax.fill_between(x, rows.gamma, top, where=is_reached, **shade)
    canvas.add_legend_entry(f"the bound reaches {spec.threshold:g}", color=GREY)
    if table.gamma_ci.notna().any():
        text = f"its {100 * spec.level:g}% interval does"
        canvas.add_legend_entry(text, color=GREY, **_INTERVAL_STYLE)
    canvas.add_legend_entry("overturned", color=GREY, alpha=0.25, linewidth=8)
    _set_gamma_scale(canvas, table.censoring_gamma.max())
    _set_gamma_scale(canvas, top, "y")
    canvas.ax.set_ylim(1, top)
    canvas.ax.margins(x=0)
    return canvas.label_axes(
        f"{spec.symbol} of drop-out", f"{spec.symbol} of the decisions"
    )


def plot_benchmarks(
    table: pd.DataFrame, level: float, ax: Axes | None, symbol: str
) -> Axes:
    """Plot one row per covariate. Infinite values are clipped to the right edge."""
    label = f"{symbol} of a hidden factor as strong as the covariate"
    spec = PlotSpec(label, level, symbol, threshold=1)
    canvas = Canvas.from_axes(ax, len(table))
    values = table[["gamma", "ci_lower", "ci_upper"]].to_numpy(float)
    x_limit = 1.15 * values[np.isfinite(values)].max(initial=1.1)
    is_finite = np.isfinite(values[:, 0])
    values, y = values.clip(max=x_limit), np.arange(len(table))
    _draw_segments(canvas, values[:, 1:], y, 0, _FOREST_INTERVAL_STYLE)
    style = _get_point_style(0)
    canvas.ax.plot(values[is_finite, 0], y[is_finite], **style)
    canvas.add_legend_entry("estimate", **style)
    # An infinite upper limit ends in an arrow.
    is_open = is_finite & np.isinf(table.ci_upper.to_numpy(float))
    canvas.ax.plot(values[is_open, 2], y[is_open], ">", color=get_colour(0))
    if not is_finite.all():
        style |= {"marker": ">", "markersize": 9}
        canvas.ax.plot(values[~is_finite, 0], y[~is_finite], **style)
        canvas.add_legend_entry("infinite", **style)
    _add_interval_entry(canvas, table, spec, color=get_colour(0), linewidth=1.2)
    _draw_threshold(canvas, "x", spec)
    _set_gamma_scale(canvas, x_limit)
    canvas.set_row_labels(list(table.covariate))
    return canvas.label_axes(label)


def _get_point_style(series_index: int) -> Style:
    return {
        "marker": get_marker(series_index),
        "color": get_colour(series_index),
        "markeredgecolor": "black",
        "markeredgewidth": 0.7,
        "linestyle": "",
    }


def _draw_segments(
    canvas: Canvas, ends: ArrayLike, y: ArrayLike, series_index: int, style: Style
) -> None:
    """Draw each row of `ends` as a Line2D artist, which legend placement avoids."""
    colour = get_colour(series_index)
    canvas.ax.plot(np.asarray(ends).T, np.array([y, y]), color=colour, **style)


def plot_risk_curves(
    curves: Mapping[str, pd.DataFrame],
    count_at_risk: Callable[[FloatArray], Mapping[Hashable, IntArray]],
    time_label: str,
    spec: PlotSpec,
    ax: Axes | None,
    *,
    origin: float,
    is_joint: bool,
    is_sparse: bool,
) -> Axes:
    """Plot each table of `curves`, at one Γ. Only contrasts have a threshold.

    The limits are a band if `is_joint`. A curve that `is_sparse` is drawn as points,
    since it is unknown between them.
    """
    from matplotlib import ticker

    canvas = Canvas.from_axes(ax)
    tables = _apply_scale(canvas, "y", list(curves.values()), spec)
    table = pd.concat(tables)
    end = float(table.time.max())
    limits = (origin, origin + (_END_MARGIN * (end - origin) or 1))
    offsets = (end - origin) * compute_dodge_offsets(len(curves), 0.05)
    for index, (name, rows) in enumerate(zip(curves, tables, strict=True)):
        colour = get_colour(index)
        if is_sparse:
            _draw_points(canvas.ax, rows.time + offsets[index], rows, colour)
        else:
            _draw_steps(canvas.ax, rows, colour, limits, not spec.is_ratio)
        canvas.add_legend_entry(name, color=colour, linewidth=1.8)
    _add_bounds_entry(canvas, table, spec, color=GREY, linewidth=7, alpha=0.25)
    noun = "joint band" if is_joint else "interval"
    _add_interval_entry(canvas, table, spec, noun, color=GREY, **_RISK_INTERVAL_STYLE)
    _draw_threshold(canvas, "y", spec)
    if spec.threshold is None:
        canvas.ax.set_ylim(bottom=0)
    is_integer = bool((table.time % 1 == 0).all())
    locator = ticker.MaxNLocator(7, steps=[1, 2, 5, 10], integer=is_integer)
    ticks = np.asarray(locator.tick_values(origin, end if end > origin else limits[1]))
    ticks = ticks[(ticks >= origin) & (ticks <= end * (1 + 1e-9))]
    canvas.ax.set(xticks=ticks, xlim=limits)
    _draw_numbers_at_risk(canvas, ticks, count_at_risk(ticks), spec.threshold is None)
    return canvas.label_axes(time_label, spec.label)


def _draw_points(ax: Axes, time: pd.Series, rows: pd.DataFrame, colour: str) -> None:
    ax.vlines(time, rows.lower, rows.upper, colour, alpha=0.25, linewidth=7)
    ax.vlines(time, rows.ci_lower, rows.ci_upper, colour, **_RISK_INTERVAL_STYLE)
    ax.plot(time, rows.estimate, "o", color=colour)


def _draw_steps(
    ax: Axes,
    rows: pd.DataFrame,
    colour: str,
    limits: tuple[float, float],
    starts_at_zero: bool,
) -> None:
    values = rows[["time", *ESTIMATE_COLUMNS]].to_numpy(float)
    if starts_at_zero:
        values = np.insert(values, 0, 0, axis=0)
        values[0, 0] = limits[0]
    values = np.vstack([values, values[-1]])
    values[-1, 0] = limits[1]
    time, estimate, lower, upper = values.T[:4]
    ax.fill_between(time, lower, upper, step="post", color=colour, alpha=0.2, lw=0)
    ax.step(time, values[:, 4:], where="post", color=colour, **_RISK_INTERVAL_STYLE)
    ax.step(time, estimate, where="post", color=colour, linewidth=1.8)


def _draw_numbers_at_risk(
    canvas: Canvas,
    ticks: FloatArray,
    counts: Mapping[Hashable, IntArray],
    is_coloured: bool,
) -> None:
    def draw_text(text: str, time: float, row: int, indent: int, **style: Any) -> None:
        canvas.ax.annotate(
            text,
            (time, 0),
            (indent, -_TABLE_OFFSET - row * _ROW_HEIGHT),
            xycoords=("data", "axes fraction"),
            textcoords="offset points",
            annotation_clip=False,
            fontsize="small",
            **PLAIN_TEXT,
            **style,
        )

    left, _ = canvas.ax.get_xlim()
    draw_text("Number at risk", left, 0, -24, ha="right", fontweight="bold")
    for row, (name, numbers) in enumerate(counts.items(), start=1):
        colour = get_colour(row - 1) if is_coloured else "black"
        label, *rest = wrap_label(name, _MAX_NAME_LENGTH).splitlines() or [""]
        draw_text(
            f"{label}…" if rest else label, left, row, -24, ha="right", color=colour
        )
        for time, number in zip(ticks, numbers, strict=True):
            draw_text(f"{number:,}", time, row, 0, ha="center")
    if canvas.owns_figure:
        added_height = len(counts) * _ROW_HEIGHT / 72
        canvas.figure.set_figheight(canvas.figure.get_figheight() + added_height)


def _apply_scale(
    canvas: Canvas, axis_name: AxisName, tables: list[pd.DataFrame], spec: PlotSpec
) -> list[pd.DataFrame]:
    """Give ratios a logarithmic axis, and return `tables` as the axis can draw them.

    A line to 0 or infinity then runs off the edge of the plot.
    """
    from matplotlib import ticker

    if not spec.is_ratio:
        return tables

    def select_finite(columns: list[str]) -> FloatArray:
        values = np.append(pd.concat(tables)[columns], spec.threshold or 1.0)
        return values[np.isfinite(values) & (values > 0)]

    values, estimates = select_finite(ESTIMATE_COLUMNS), select_finite(["estimate"])
    low = max(values.min(), estimates.min() / _MAX_RATIO)
    high = min(values.max(), estimates.max() * _MAX_RATIO)
    margin = max((high / low) ** 0.06, 1.01) if high > low else 10
    low, high = float(low / margin), float(high * margin)
    axis = canvas.set_log_scale(axis_name, is_wide=high / low > 1000)
    canvas.ax.set(**{f"{axis_name}lim": (low, high)})
    if high / low < 10:
        axis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 5, 10]))
        axis.set_minor_locator(ticker.NullLocator())
    return [
        table.assign(**table[ESTIMATE_COLUMNS].clip(low / 1e6, high * 1e6))
        for table in tables
    ]


def _set_gamma_scale(
    canvas: Canvas, max_gamma: float, axis_name: AxisName = "x"
) -> None:
    if max_gamma > 10:
        canvas.set_log_scale(axis_name, is_wide=max_gamma > 1000)


def _draw_threshold(canvas: Canvas, axis_name: AxisName, spec: PlotSpec) -> None:
    if spec.threshold is not None:
        canvas.draw_reference_line(axis_name, spec.threshold, color="black")


def _get_gamma(table: pd.DataFrame) -> float:
    return table.gamma.max() if "gamma" in table else 1


def _add_estimate_entry(
    canvas: Canvas, table: pd.DataFrame, spec: PlotSpec, **style: Any
) -> None:
    text = f"estimate at {spec.symbol} = 1" if _get_gamma(table) > 1 else "estimate"
    canvas.add_legend_entry(text, **style)


def _add_bounds_entry(
    canvas: Canvas, table: pd.DataFrame, spec: PlotSpec, **style: Any
) -> None:
    if (gamma := _get_gamma(table)) > 1:
        canvas.add_legend_entry(f"bounds at {spec.symbol} = {gamma:.4g}", **style)


def _add_interval_entry(
    canvas: Canvas,
    table: pd.DataFrame,
    spec: PlotSpec,
    noun: str = "interval",
    **style: Any,
) -> None:
    if table.ci_lower.notna().any():
        canvas.add_legend_entry(f"{100 * spec.level:g}% {noun}", **style)


def plot_overlap(table: pd.DataFrame, ax: Axes | None) -> Axes:
    """Plot the sample sizes and weights by step, or by policy if there is one step."""
    policies = table.groupby("policy", sort=False, dropna=False)
    is_multistep = table.step.max() > 1
    canvas = Canvas.from_axes(ax, None if is_multistep else 1.3 * policies.ngroups)
    values = table[list(_METRICS)].to_numpy(dtype=float)
    # Zero is undefined on a log scale, so it is drawn below the smallest value.
    zero_position = values[values > 0].min(initial=1) / 3
    offsets = compute_dodge_offsets(policies.ngroups, 0.2)
    for index, (name, rows) in enumerate(policies):
        colour = get_colour(index if is_multistep else 0)
        for column, (_, style) in _METRICS.items():
            sizes = rows[column].clip(lower=zero_position)
            if is_multistep:
                points = np.array([rows.step + offsets[index], sizes])
            else:
                points = np.array([sizes, np.full(len(rows), index)])
            canvas.ax.plot(*points, color=colour, markersize=5, **style)
            if column == "ess":
                canvas.ax.plot(*points[:, rows.unsupported > 0], **_UNSUPPORTED_STYLE)
        if is_multistep:
            canvas.add_legend_entry(name, color=colour, linewidth=3)
    overrides = {"color": GREY} if is_multistep else {"color": get_colour(0), "ls": ""}
    for text, style in _METRICS.values():
        canvas.add_legend_entry(text, **style | overrides)
    if (table.unsupported > 0).any():
        canvas.add_legend_entry("has unsupported decisions", **_UNSUPPORTED_STYLE)
    axis_name = "y" if is_multistep else "x"
    canvas.set_log_scale(axis_name, is_wide=values.max() > 300 * zero_position)
    if (values == 0).any():
        canvas.draw_reference_line(axis_name, zero_position, color="0.75", zorder=0)
        canvas.add_legend_entry("zero", color="0.75", linewidth=0.8)
    if not is_multistep:
        canvas.set_row_labels([name for name, _ in policies])
        return canvas.label_axes(_LABEL)
    canvas.ax.locator_params(axis="x", integer=True)
    return canvas.label_axes("Step", _LABEL)


def plot_propensities(distributions: PropensityDistributions, ax: Axes | None) -> Axes:
    """Draw a row for each step and action, with the arm that took it on top."""
    entries = distributions.entries
    is_histogram = len(entries) <= _MAX_HISTOGRAMS
    row_count = 5 + 2.5 * len(entries) if is_histogram else 1.2 * len(entries)
    canvas, first = Canvas.from_axes(ax, row_count), entries[0]
    is_one_action = len({(e.action, e.other_action) for e in entries}) == 1
    if len(entries) == 1:
        _draw_histograms(canvas, first, 0, -100)
        canvas.ax.yaxis.set_major_formatter(lambda value, _: f"{abs(value):g}")
    else:
        for row, entry in enumerate(entries):
            if is_histogram:
                arms = filter(None, _get_arms(entry))
                peak = max((arm.fractions.max() for arm in arms), default=1)
                _draw_histograms(canvas, entry, row, _HALF_HEIGHT / float(peak))
            else:
                _draw_boxes(canvas, entry, row)
        canvas.set_row_labels(_list_row_labels(entries, is_one_action))
    names = ["took the action", "took another action"]
    xlabel = "Propensity of the action"
    if is_one_action:
        names[0] = f"took {first.action!r}"
        xlabel = f"Propensity of action {first.action!r}"
        if first.other_action is not None:
            names[1] = f"took {first.other_action!r}"
    for index, arm in enumerate(_get_arms(first)):
        count = f" (n = {arm.count:,})" if arm and len(entries) == 1 else ""
        canvas.add_legend_entry(names[index] + count, color=get_colour(index), lw=7)
    if not is_histogram:
        canvas.add_legend_entry("box: quartiles and median", color=GREY, lw=7)
        canvas.add_legend_entry("line: range", color=GREY, lw=1)
    limit = max(entry.limit for entry in entries)
    canvas.ax.set_xlim(-0.01 * limit, 1.01 * limit)
    if distributions.total_count > len(entries):
        xlabel += f" ({len(entries)} of {distributions.total_count:,} rows shown)"
    return canvas.label_axes(xlabel, "Percent of each arm" if len(entries) == 1 else "")


def _get_arms(entry: PropensityDistribution) -> list[ArmDistribution | None]:
    return [entry.with_action, entry.without_action]


def _list_row_labels(
    entries: Sequence[PropensityDistribution], is_one_action: bool
) -> list[str]:
    if is_one_action:
        return [f"Step {entry.step}" for entry in entries]
    if all(entry.step == 1 for entry in entries):
        return [f"Action {entry.action!r}" for entry in entries]
    return [f"Step {entry.step}, action {entry.action!r}" for entry in entries]


def _draw_histograms(
    canvas: Canvas, entry: PropensityDistribution, row: int, height: float
) -> None:
    for index, arm in enumerate(_get_arms(entry)):
        if arm is not None:
            canvas.ax.bar(
                np.linspace(0, entry.limit, len(arm.fractions), endpoint=False),
                _DIRECTIONS[index] * height * arm.fractions,
                entry.limit / len(arm.fractions),
                bottom=row,
                align="edge",
                color=get_colour(index),
                edgecolor="white",
                linewidth=0.4,
            )
    canvas.ax.axhline(row, color=GREY, linewidth=0.6)


def _draw_boxes(canvas: Canvas, entry: PropensityDistribution, row: int) -> None:
    for index, arm in enumerate(_get_arms(entry)):
        if arm is not None:
            low, first, median, third, high = arm.quantiles
            y, colour = row + 0.17 * _DIRECTIONS[index], get_colour(index)
            canvas.ax.plot([low, high], [y, y], color=colour, linewidth=1)
            canvas.ax.barh(y, third - first, 0.28, first, color=colour)
            canvas.ax.plot(median, y, "o", mfc="white", mec=colour, markersize=4)

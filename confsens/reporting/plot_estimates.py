"""Plots of estimates: curves over Γ or a covariate, forest plots and risk curves."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from confsens.arrays import FloatArray, IntArray
from confsens.inference.critical import SEARCH_LIMIT, CriticalGamma
from confsens.reporting.canvas import (
    GREY,
    PLAIN_TEXT,
    Canvas,
    RatioAxis,
    compute_dodge_offsets,
    get_colour,
    get_marker,
    wrap_label,
)
from confsens.reporting.summary import format_gamma

if TYPE_CHECKING:
    from matplotlib.axes import Axes


_MAX_FILLED_CURVES = 3
_INTERVAL_STYLE: dict[str, Any] = {"linestyle": "--", "linewidth": 0.9}
_CROSSING_STYLE: dict[str, Any] = {"marker": "*", "markersize": 13, "linestyle": ""}


@dataclass(frozen=True, eq=False)
class BoundCurve:
    """The bounds of one policy or contrast, sorted by Γ and starting at Γ = 1."""

    name: str
    rows: pd.DataFrame
    critical: CriticalGamma | None


def plot_bound_curves(
    curves: Sequence[BoundCurve],
    label: str,
    level: float,
    threshold: float | None,
    benchmarks: Mapping[Hashable, float],
    ax: Axes | None,
    symbol: str,
    is_ratio: bool = False,
) -> Axes:
    """Plot bounds and intervals against Γ, marking where they cross `threshold`."""
    canvas, max_gamma = Canvas.from_axes(ax), curves[0].rows.gamma.max()
    if is_ratio:
        axis = RatioAxis.from_table(pd.concat([c.rows for c in curves]), threshold)
        curves = [replace(c, rows=axis.clip_table(c.rows)) for c in curves]
        axis.apply_scale(canvas, "y")
    for i, curve in enumerate(curves):
        _draw_bound_curve(
            canvas, curve, i, threshold, len(curves) <= _MAX_FILLED_CURVES, symbol
        )
    canvas.add_legend_entry("lower and upper bound", color=GREY)
    if curves[0].rows.ci_lower.notna().any():
        canvas.add_legend_entry(
            f"{100 * level:g}% interval", color=GREY, **_INTERVAL_STYLE
        )
    if threshold is not None:
        canvas.ax.axhline(threshold, color="black", linewidth=0.8, zorder=1)
    canvas.set_gamma_scale(max_gamma)
    _draw_benchmarks(canvas, benchmarks, max_gamma, symbol)
    canvas.ax.margins(x=0.02)
    return canvas.label_axes(f"{symbol}, the strength of hidden confounding", label)


def plot_conditional_effect(
    table: pd.DataFrame,
    xlabel: str,
    ylabel: str,
    level: float,
    threshold: float,
    ax: Axes | None,
    symbol: str,
) -> Axes:
    """Plot a conditional effect at one Γ against the column ``table["at"]``."""
    canvas, gamma = Canvas.from_axes(ax), table.gamma.max()
    by_bound = list(table.groupby("bound", sort=False))
    for i, (bound_name, rows) in enumerate(by_bound):
        x = rows["at"]
        canvas.ax.plot(x, rows.estimate, color=get_colour(i), linewidth=2)
        canvas.ax.plot(
            x, rows[["ci_lower", "ci_upper"]], color=get_colour(i), **_INTERVAL_STYLE
        )
        canvas.ax.fill_between(
            x, rows.lower, rows.upper, color=get_colour(i), alpha=0.2, linewidth=0
        )
        if len(by_bound) > 1:
            canvas.add_legend_entry(bound_name, color=get_colour(i), linewidth=2)
    colour = GREY if len(by_bound) > 1 else get_colour(0)
    canvas.add_legend_entry(
        "estimate" + f" at {symbol} = 1" * int(gamma > 1), color=colour, linewidth=2
    )
    if gamma > 1:
        canvas.add_legend_entry(
            f"bounds at {symbol} = {gamma:.4g}", color=colour, linewidth=7, alpha=0.2
        )
    if table.ci_lower.notna().any():
        canvas.add_legend_entry(
            f"{100 * level:g}% pointwise interval", color=colour, **_INTERVAL_STYLE
        )
    canvas.ax.axhline(threshold, color="black", linewidth=0.8, zorder=1)
    canvas.ax.margins(x=0)
    return canvas.label_axes(xlabel, ylabel)


def _draw_bound_curve(
    canvas: Canvas,
    curve: BoundCurve,
    series_index: int,
    threshold: float | None,
    is_filled: bool,
    symbol: str,
) -> None:
    ax, rows, colour = canvas.ax, curve.rows, get_colour(series_index)
    line_style: dict[str, Any] = {
        "color": colour,
        "marker": get_marker(series_index),
        "markersize": 4,
    }
    canvas.add_legend_entry(curve.name, **line_style)
    crossings = {}
    if critical_gamma := curve.critical:
        side = "lower" if critical_gamma.is_above else "upper"
        crossings = {side: critical_gamma.gamma, f"ci_{side}": critical_gamma.gamma_ci}
    vertices = {}
    for column in ("lower", "upper", "ci_lower", "ci_upper"):
        x, y = rows.gamma.to_numpy(dtype=float), rows[column].to_numpy()
        is_bound, gamma = column in ("lower", "upper"), crossings.get(column, np.nan)
        # Insert the crossing, so that the interpolated line passes through it.
        if threshold is not None and 1 < gamma < x[-1]:
            index = np.searchsorted(x, gamma)
            x, y = np.insert(x, index, gamma), np.insert(y, index, threshold)
        on_grid = np.isin(x, rows.gamma).tolist()
        style = {**line_style, "markevery": on_grid} if is_bound else _INTERVAL_STYLE
        ax.plot(x, y, **{"color": colour, **style})
        vertices[column] = np.column_stack([x, y])
        if not np.isnan(gamma):
            _draw_crossing(canvas, gamma, threshold, x, colour, is_bound, symbol)
    if is_filled:
        polygon = np.vstack([vertices["lower"], vertices["upper"][::-1]])
        ax.fill(*polygon.T, color=colour, alpha=0.13, linewidth=0)


def _draw_crossing(
    canvas: Canvas,
    gamma: float,
    threshold: Any,
    grid: FloatArray,
    colour: str,
    is_bound: bool,
    symbol: str,
) -> None:
    style = {
        **_CROSSING_STYLE,
        "color": colour,
        "markerfacecolor": colour if is_bound else "w",
    }
    text = f"{'critical' if is_bound else 'interval:'} {symbol} {format_gamma(gamma)}"
    if gamma <= grid[-1]:
        canvas.ax.plot(gamma, threshold, zorder=5, **style)
    elif gamma < SEARCH_LIMIT:
        text += " (off axis)"
    canvas.add_legend_entry(text, **style)


def _draw_benchmarks(
    canvas: Canvas, benchmarks: Mapping[Hashable, float], max_gamma: float, symbol: str
) -> None:
    """Draw a vertical line per benchmark, shifting labels so they do not overlap."""
    ax = canvas.ax
    visible = sorted(
        ((gamma, str(name)) for name, gamma in benchmarks.items() if gamma <= max_gamma)
    )
    transform = ax.xaxis.get_transform().transform
    start, end = transform(np.array([1.0, max_gamma]))
    next_position = 0.0
    for gamma, name in visible:
        ax.axvline(gamma, color="0.55", linestyle=":", linewidth=1, zorder=0)
        label_position = max(
            (0.02 + (transform(np.array([gamma]))[0] - start) / (end - start)) / 1.04,
            next_position,
        )
        next_position = label_position + 0.055
        ax.annotate(
            name if len(name) <= 24 else f"{name[:23]}…",
            (gamma, 1),
            (label_position, 1.04),
            xycoords=("data", "axes fraction"),
            textcoords="axes fraction",
            arrowprops={
                "arrowstyle": "-",
                "color": "0.55",
                "relpos": (0, 0),
                "lw": 0.7,
                "patchA": None,
                "shrinkA": 0,
                "shrinkB": 0,
            },
            rotation=45,
            color=GREY,
            fontsize="small",
            **PLAIN_TEXT,
        )
    for covariate, gamma in benchmarks.items():
        if gamma > max_gamma:
            text = f"{covariate}: {symbol} {gamma:.3g} (off axis)"
            canvas.add_legend_entry(text, color="0.55", linestyle=":", linewidth=1)


_BOUND_STYLE: dict[str, Any] = {"linewidth": 7, "alpha": 0.55, "solid_capstyle": "butt"}
_FOREST_INTERVAL_STYLE: dict[str, Any] = {
    "linewidth": 1.2,
    "marker": "|",
    "markersize": 6,
}


def plot_forest(
    table: pd.DataFrame,
    row_column: str,
    series_column: str,
    label: str,
    level: float,
    threshold: float | None,
    ax: Axes | None,
    symbol: str = "",
    is_ratio: bool = False,
) -> Axes:
    """Plot `table` at one Γ, with one colour per value of `series_column`."""
    row_indices, names = pd.factorize(table[row_column], use_na_sentinel=False)
    series_names = list(dict.fromkeys(table[series_column]))
    canvas = Canvas.from_axes(ax, len(names) * (0.6 + 0.55 * len(series_names)))
    if is_ratio:
        axis = RatioAxis.from_table(table, threshold)
        table = axis.clip_table(table)
        axis.apply_scale(canvas, "x")
    gamma = table.gamma.max() if "gamma" in table else 1
    for i, series_name in enumerate(series_names):
        in_series = (table[series_column] == series_name).to_numpy()
        rows, y = (
            table[in_series],
            row_indices[in_series] + compute_dodge_offsets(len(series_names), 0.75)[i],
        )
        _draw_segments(
            canvas,
            rows.ci_lower,
            rows.ci_upper,
            y,
            color=get_colour(i),
            **_FOREST_INTERVAL_STYLE,
        )
        if gamma > 1:
            _draw_segments(
                canvas, rows.lower, rows.upper, y, color=get_colour(i), **_BOUND_STYLE
            )
        canvas.ax.plot(rows.estimate, y, **_get_point_style(i))
        if len(series_names) > 1:
            canvas.add_legend_entry(series_name, **_get_point_style(i))
    colour = GREY if len(series_names) > 1 else get_colour(0)
    estimate_label = f"estimate at {symbol} = 1" if gamma > 1 else "estimate"
    if gamma > 1 or len(series_names) == 1:
        canvas.add_legend_entry(
            estimate_label, **{**_get_point_style(0), "color": colour}
        )
    if gamma > 1:
        canvas.add_legend_entry(
            f"bounds at {symbol} = {gamma:.4g}", color=colour, **_BOUND_STYLE
        )
    if table.ci_lower.notna().any():
        canvas.add_legend_entry(
            f"{100 * level:g}% interval", color=colour, linewidth=1.2
        )
    if threshold is not None:
        canvas.ax.axvline(threshold, color="black", linewidth=0.8, zorder=1)
    canvas.set_row_labels(list(names))
    return canvas.label_axes(label)


def plot_benchmarks(
    table: pd.DataFrame, level: float, ax: Axes | None, symbol: str
) -> Axes:
    """Plot one row per covariate. Infinite values are clipped to the right edge."""
    canvas = Canvas.from_axes(ax, len(table))
    numbers = table[["gamma", "ci_lower", "ci_upper"]]
    max_finite = numbers[np.isfinite(numbers)].max(axis=None)
    x_limit = 1.15 * float(np.fmax(max_finite, 1.1))
    clipped, y = numbers.clip(upper=x_limit), np.arange(len(table))
    is_finite = np.isfinite(table.gamma).to_numpy()
    _draw_segments(
        canvas,
        clipped.ci_lower,
        clipped.ci_upper,
        y,
        color=get_colour(0),
        **_FOREST_INTERVAL_STYLE,
    )
    canvas.ax.plot(clipped.gamma[is_finite], y[is_finite], **_get_point_style(0))
    canvas.add_legend_entry("estimate", **_get_point_style(0))
    if not is_finite.all():
        arrow_style = {**_get_point_style(0), "marker": ">", "markersize": 9}
        canvas.ax.plot(clipped.gamma[~is_finite], y[~is_finite], **arrow_style)
        canvas.add_legend_entry("infinite", **arrow_style)
    if table.ci_lower.notna().any():
        canvas.add_legend_entry(
            f"{100 * level:g}% interval", color=get_colour(0), linewidth=1.2
        )
    canvas.ax.axvline(1, color="black", linewidth=0.8, zorder=1)
    canvas.set_gamma_scale(x_limit)
    canvas.set_row_labels(list(table.covariate))
    return canvas.label_axes(f"{symbol} of a hidden factor as strong as the covariate")


def _get_point_style(series_index: int) -> dict[str, Any]:
    return {
        "marker": get_marker(series_index),
        "color": get_colour(series_index),
        "markeredgecolor": "black",
        "markeredgewidth": 0.7,
        "linestyle": "",
    }


def _draw_segments(canvas: Canvas, low: Any, high: Any, y: Any, **style: Any) -> None:
    """Draw horizontal segments as Line2D artists, which legend placement avoids."""
    canvas.ax.plot(np.array([low, high]), np.array([y, y]), **style)


_RISK_INTERVAL_STYLE: dict[str, Any] = {"linestyle": "--", "linewidth": 0.8}
_TABLE_OFFSET, _ROW_HEIGHT = 44, 13  # in points
_MAX_NAME_LENGTH = 24
_END_MARGIN = 1.05


def plot_risk_curves(
    curves: Mapping[str, pd.DataFrame],
    labels: tuple[str, str],
    interval_label: str,
    null_value: float | None,
    is_sparse: bool,
    count_at_risk: Callable[[FloatArray], Mapping[Any, IntArray]],
    ax: Axes | None,
    symbol: str,
) -> Axes:
    """Plot each table of `curves`, at one Γ. Contrasts have a `null_value`.

    A curve that `is_sparse` is drawn as points, since it is unknown between them.
    """
    from matplotlib import ticker

    canvas, table = Canvas.from_axes(ax), pd.concat(curves.values())
    ax, gamma, end = canvas.ax, table.gamma.max(), float(table.time.max())
    ratio_axis = RatioAxis.from_table(table, 1.0) if null_value == 1 else None
    for index, (name, rows) in enumerate(curves.items()):
        if ratio_axis is not None:
            rows = ratio_axis.clip_table(rows)
        if is_sparse:
            offset = end * compute_dodge_offsets(len(curves), 0.05)[index]
            _draw_points(ax, rows.assign(time=rows.time + offset), get_colour(index))
        else:
            _draw_curve(ax, rows, get_colour(index), starts_at_zero=ratio_axis is None)
        canvas.add_legend_entry(name, color=get_colour(index), linewidth=1.8)
    if gamma > 1:
        canvas.add_legend_entry(
            f"bounds at {symbol} = {gamma:.4g}", color=GREY, linewidth=7, alpha=0.25
        )
    if table.ci_lower.notna().any():
        canvas.add_legend_entry(interval_label, color=GREY, **_RISK_INTERVAL_STYLE)
    if null_value is None:
        ax.set_ylim(bottom=0)
    else:
        ax.axhline(null_value, color="black", linewidth=0.8, zorder=1)
    if ratio_axis is not None:
        ratio_axis.apply_scale(canvas, "y")
    is_integer = bool((table.time % 1 == 0).all())
    locator = ticker.MaxNLocator(7, steps=[1, 2, 5, 10], integer=is_integer)
    ticks = np.asarray(locator.tick_values(0, end or 1))
    ticks = ticks[(ticks >= 0) & (ticks <= end * (1 + 1e-9))]
    ax.set(xticks=ticks, xlim=(0, _END_MARGIN * end or 1))
    _draw_numbers_at_risk(canvas, ticks, count_at_risk(ticks), null_value is None)
    return canvas.label_axes(*labels)


def _draw_points(ax: Axes, rows: pd.DataFrame, colour: str) -> None:
    ax.vlines(rows.time, rows.lower, rows.upper, colour, alpha=0.25, linewidth=7)
    ax.vlines(rows.time, rows.ci_lower, rows.ci_upper, colour, **_RISK_INTERVAL_STYLE)
    ax.plot(rows.time, rows.estimate, "o", color=colour)


def _draw_curve(
    ax: Axes, rows: pd.DataFrame, colour: str, starts_at_zero: bool
) -> None:
    columns = ["time", "estimate", "lower", "upper", "ci_lower", "ci_upper"]
    values = rows[columns].to_numpy(float)
    if starts_at_zero:
        values = np.vstack([np.zeros(len(columns)), values])
    # The last level gets some width, so that a jump at the last time shows.
    values = np.vstack([values, values[-1]])
    values[-1, 0] *= _END_MARGIN
    time, estimate, lower, upper, *limits = values.T
    ax.fill_between(
        time, lower, upper, step="post", color=colour, alpha=0.2, linewidth=0
    )
    ax.step(
        time, np.transpose(limits), where="post", color=colour, **_RISK_INTERVAL_STYLE
    )
    ax.step(time, estimate, where="post", color=colour, linewidth=1.8)


def _draw_numbers_at_risk(
    canvas: Canvas, ticks: FloatArray, counts: Mapping[Any, IntArray], is_coloured: bool
) -> None:
    def write_text(
        text: str, time: float, row: int, indent: float, **style: Any
    ) -> None:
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

    write_text("Number at risk", 0, 0, -24, ha="right", fontweight="bold")
    for row, (name, numbers) in enumerate(counts.items(), start=1):
        colour = get_colour(row - 1) if is_coloured else "black"
        first_line, *rest = wrap_label(name, _MAX_NAME_LENGTH).splitlines() or [""]
        write_text(first_line + "…" * bool(rest), 0, row, -24, ha="right", color=colour)
        for time, number in zip(ticks, numbers, strict=True):
            write_text(f"{number:,}", time, row, 0, ha="center")
    if canvas.owns_figure:
        figure: Any = canvas.ax.figure
        figure.set_figheight(figure.get_figheight() + len(counts) * _ROW_HEIGHT / 72)

"""Plots of overlap (positivity): importance weights and propensities."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from confsens.diagnostics.balance import (
    ArmDistribution,
    PropensityDistribution,
    PropensityDistributions,
)
from confsens.reporting.canvas import (
    GREY,
    Canvas,
    Style,
    compute_dodge_offsets,
    get_colour,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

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

"""Plots of overlap (positivity) and importance weights, by policy and step."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from confsens.reporting.canvas import GREY, Canvas, compute_dodge_offsets, get_colour

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Weights and sample sizes are both in units of episodes, so they share an axis.
_LABEL = "Episodes, or weight (log scale)"
_METRICS: dict[str, tuple[str, dict[str, Any]]] = {
    "followers": (
        "followers",
        {"marker": "s", "linestyle": ":", "markerfacecolor": "white"},
    ),
    "ess": ("effective sample size", {"marker": "o", "linestyle": "-"}),
    "max_weight": ("largest weight", {"marker": "^", "linestyle": "--"}),
}
_UNSUPPORTED_STYLE: dict[str, Any] = {
    "marker": "x",
    "linestyle": "",
    "color": "black",
    "markersize": 11,
}


def plot_overlap(table: pd.DataFrame, ax: Axes | None) -> Axes:
    """Plot the sample sizes and weights by step, or by policy if there is one step."""
    policies = list(table.groupby("policy", sort=False, dropna=False))
    is_multistep = table.step.max() > 1
    canvas = Canvas.from_axes(ax, None if is_multistep else 1.3 * len(policies))
    values = table[list(_METRICS)].to_numpy(dtype=float)
    # Zero is undefined on a log scale, so it is drawn below the smallest value.
    zero_position = values[values > 0].min(initial=1) / 3
    for i, (name, rows) in enumerate(policies):
        positions = (
            rows.step + compute_dodge_offsets(len(policies), 0.2)[i]
            if is_multistep
            else i
        )
        for j, (column, (_, style)) in enumerate(_METRICS.items()):
            coordinates = (
                np.broadcast_to(positions, len(rows)),
                rows[column].clip(lower=zero_position),
            )
            points = np.array(coordinates if is_multistep else coordinates[::-1])
            canvas.ax.plot(
                *points, color=get_colour(i * is_multistep), markersize=5, **style
            )
            if j == 1:
                canvas.ax.plot(*points[:, rows.unsupported > 0], **_UNSUPPORTED_STYLE)
        if is_multistep:
            canvas.add_legend_entry(name, color=get_colour(i), linewidth=3)
    for text, style in _METRICS.values():
        legend_style = (
            {"color": GREY}
            if is_multistep
            else {"color": get_colour(0), "linestyle": ""}
        )
        canvas.add_legend_entry(text, **{**style, **legend_style})
    if (table.unsupported > 0).any():
        canvas.add_legend_entry("has unsupported decisions", **_UNSUPPORTED_STYLE)
    multiples = (1,) if values.max() > 300 * zero_position else (1, 2, 5)
    canvas.set_log_scale("y" if is_multistep else "x", multiples)
    if (values == 0).any():
        draw_line = canvas.ax.axhline if is_multistep else canvas.ax.axvline
        draw_line(zero_position, color="0.75", linewidth=0.8, zorder=0)
        canvas.add_legend_entry("zero", color="0.75", linewidth=0.8)
    if not is_multistep:
        canvas.set_row_labels([name for name, _ in policies])
        return canvas.label_axes(_LABEL)
    canvas.ax.locator_params(axis="x", integer=True)
    return canvas.label_axes("Step", _LABEL)

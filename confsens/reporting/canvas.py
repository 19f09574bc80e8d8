"""Shared plotting helpers: axes, colours, and labels without mathtext."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, Self, cast

import numpy as np

from confsens.arrays import FloatArray
from confsens.errors import ConfsensError

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

type AxisName = Literal["x", "y"]
type Style = dict[str, Any]

# The Okabe-Ito colour-blind-safe palette, without yellow.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_MARKERS = "osD^vPX<>"
_LABEL_WIDTH = 30
_MAX_FIGURE_HEIGHT = 40

GREY = "0.35"
PLAIN_TEXT: Style = {"parse_math": False, "usetex": False}


def get_colour(series_index: int) -> str:
    return _COLOURS[series_index % len(_COLOURS)]


def get_marker(series_index: int) -> str:
    return _MARKERS[series_index % len(_MARKERS)]


def wrap_label(name: object, width: int = _LABEL_WIDTH) -> str:
    return textwrap.fill(str(name), width, break_on_hyphens=False)


def compute_dodge_offsets(n_series: int, total_width: float = 0.6) -> FloatArray:
    """Return offsets that centre `n_series` series within `total_width`."""
    return (np.arange(n_series) - (n_series - 1) / 2) * total_width / n_series


@dataclass(frozen=True)
class Canvas:
    """A matplotlib Axes and its accumulated legend entries."""

    ax: Axes
    owns_figure: bool
    legend_entries: list[tuple[Line2D, str]] = field(default_factory=list)

    @classmethod
    def from_axes(cls, ax: Axes | None, n_rows: float | None = None) -> Self:
        """Wrap `ax`, or if it is None create a figure sized for `n_rows` rows."""
        from matplotlib import axes, pyplot

        if ax is not None:
            if not isinstance(ax, axes.Axes):
                raise ConfsensError(
                    f"ax must be a single matplotlib Axes, got {type(ax).__name__}. "
                    "Pass the other arguments of plot() by keyword."
                )
            return cls(ax, False)
        height = 4.4
        if n_rows is not None:
            height = min(max(1.3 + 0.36 * n_rows, 2.4), _MAX_FIGURE_HEIGHT)
        _, new_ax = pyplot.subplots(figsize=(8, height), layout="constrained")
        new_ax.spines[["top", "right"]].set_visible(False)
        return cls(new_ax, True)

    @property
    def figure(self) -> Figure:
        """The figure, which may be resized only if `owns_figure`."""
        return cast("Figure", self.ax.get_figure(root=True))

    def add_legend_entry(self, text: object, **style: Any) -> None:
        """Add a line or a marker to the legend."""
        wrapped_text = wrap_label(text)
        # Escape the artist's label in case the user calls ax.legend(), which parses "$"
        # as mathtext and skips labels with a leading underscore.
        label = wrapped_text.replace("$", r"\$")
        if label.startswith("_"):
            label = f"\u200b{label}"
        (handle,) = self.ax.plot([], [], label=label, **style)
        self.legend_entries.append((handle, wrapped_text))

    def draw_reference_line(
        self, axis_name: AxisName, value: float, **style: Any
    ) -> None:
        """Draw a thin line across the plot, behind the data, at `value` on an axis."""
        draw_line = self.ax.axvline if axis_name == "x" else self.ax.axhline
        draw_line(value, **{"linewidth": 0.8, "zorder": 1} | style)

    def set_row_labels(self, names: Sequence[object]) -> None:
        """Label y = i with ``names[i]``, from top to bottom."""
        self.ax.set_yticks(
            range(len(names)), list(map(wrap_label, names)), **PLAIN_TEXT
        )
        self.ax.set_ylim(len(names) - 0.5, -0.5)
        self.ax.tick_params(axis="y", length=0)
        self.ax.grid(axis="x", color="0.92")
        self.ax.set_axisbelow(True)

    def set_log_scale(self, axis_name: AxisName, is_wide: bool) -> Axis:
        """Use a log scale with decimal labels: only powers of 10 if it `is_wide`."""
        from matplotlib import ticker

        self.ax.set(**{f"{axis_name}scale": "log"})
        axis = self.ax.xaxis if axis_name == "x" else self.ax.yaxis
        axis.set_major_locator(ticker.LogLocator(subs=(1,) if is_wide else (1, 2, 5)))
        axis.set_major_formatter("{x:,g}")
        axis.set_minor_formatter(ticker.NullFormatter())
        return axis

    def label_axes(self, xlabel: str, ylabel: str = "") -> Axes:
        """Label the axes and draw the legend, outside the axes if `owns_figure`."""
        self.ax.set_xlabel(wrap_label(xlabel, 64), **PLAIN_TEXT)
        self.ax.set_ylabel(wrap_label(ylabel, 44), **PLAIN_TEXT)
        if self.legend_entries:
            self._draw_legend()
        return self.ax

    def _draw_legend(self) -> None:
        handles, texts = zip(*self.legend_entries, strict=True)
        style: Style = {"loc": "best", "frameon": True}
        if self.owns_figure:
            style = {"loc": "upper left", "bbox_to_anchor": (1.03, 1), "frameon": False}
        # The texts are set afterwards, since legend() would parse them as mathtext.
        legend = self.ax.legend(handles, ["-"] * len(texts), fontsize="small", **style)
        for text_artist, text in zip(legend.get_texts(), texts, strict=True):
            text_artist.set(text=text, **PLAIN_TEXT)
        if self.owns_figure:
            height = legend.get_window_extent().height / self.figure.dpi + 0.8
            self.figure.set_figheight(max(self.figure.get_figheight(), height))

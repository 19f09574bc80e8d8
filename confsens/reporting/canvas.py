"""Shared plotting helpers: axes, colours, and labels without mathtext."""

import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from confsens.arrays import FloatArray
from confsens.errors import ConfsensError

if TYPE_CHECKING:
    from matplotlib.axes import Axes


# The Okabe-Ito colour-blind-safe palette, without yellow.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
_MARKERS = "osD^vPX<>"
_LABEL_WIDTH = 30
_MAX_FIGURE_HEIGHT = 40

GREY = "0.35"
PLAIN_TEXT: dict[str, Any] = {"parse_math": False, "usetex": False}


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
    legend_entries: list[tuple[Any, str]] = field(default_factory=list)

    @classmethod
    def from_axes(cls, ax: Axes | None, n_rows: float | None = None) -> Canvas:
        """Wrap `ax`, or if it is None create a figure sized for `n_rows` rows."""
        from matplotlib import axes, pyplot

        if ax is not None:
            if not isinstance(ax, axes.Axes):
                raise ConfsensError(
                    f"ax must be a single matplotlib Axes, got {type(ax).__name__}. "
                    "Pass the other arguments of plot() by keyword."
                )
            return cls(ax, False)
        height = (
            4.4
            if n_rows is None
            else min(max(1.3 + 0.36 * n_rows, 2.4), _MAX_FIGURE_HEIGHT)
        )
        _, new_ax = pyplot.subplots(figsize=(8, height), layout="constrained")
        new_ax.spines[["top", "right"]].set_visible(False)
        return cls(new_ax, True)

    def add_legend_entry(self, text: object, **style: Any) -> None:
        """Add a line or a marker to the legend."""
        wrapped_text = wrap_label(text)
        # Escape the artist's label in case the user calls ax.legend(), which parses "$"
        # as mathtext and skips labels with a leading underscore.
        label = "\u200b" * wrapped_text.startswith("_") + wrapped_text.replace(
            "$", r"\$"
        )
        (handle,) = self.ax.plot([], [], label=label, **style)
        self.legend_entries.append((handle, wrapped_text))

    def set_row_labels(self, names: Sequence[object]) -> None:
        """Label y = i with ``names[i]``, from top to bottom."""
        self.ax.set_yticks(
            range(len(names)), list(map(wrap_label, names)), **PLAIN_TEXT
        )
        self.ax.set_ylim(len(names) - 0.5, -0.5)
        self.ax.tick_params(axis="y", length=0)
        self.ax.grid(axis="x", color="0.92")
        self.ax.set_axisbelow(True)

    def set_gamma_scale(self, max_gamma: float) -> None:
        """Use a log scale for the Γ axis (x) if `max_gamma` exceeds 10."""
        if max_gamma > 10:
            self.set_log_scale("x", (1, 2, 5) if max_gamma <= 1000 else (1,))

    def set_log_scale(self, axis_name: str, multiples: Sequence[int] = (1,)) -> None:
        """Use a log scale on axis "x" or "y", with decimal tick labels."""
        from matplotlib import ticker

        self.ax.set(**{f"{axis_name}scale": "log"})
        axis = self.ax.xaxis if axis_name == "x" else self.ax.yaxis
        axis.set_major_locator(ticker.LogLocator(subs=multiples))
        axis.set_major_formatter("{x:,g}")
        axis.set_minor_formatter(ticker.NullFormatter())

    def label_axes(self, xlabel: str, ylabel: str = "") -> Axes:
        """Label the axes and draw the legend, outside the axes if `owns_figure`."""
        self.ax.set_xlabel(wrap_label(xlabel, 64), **PLAIN_TEXT)
        self.ax.set_ylabel(wrap_label(ylabel, 44), **PLAIN_TEXT)
        if self.legend_entries:
            self._draw_legend(*zip(*self.legend_entries, strict=True))
        return self.ax

    def _draw_legend(self, handles: Iterable[Any], texts: Sequence[str]) -> None:
        outside_position: dict[str, Any] = {
            "loc": "upper left",
            "bbox_to_anchor": (1.03, 1),
        }
        legend = self.ax.legend(
            handles,
            ["entry"] * len(texts),
            frameon=not self.owns_figure,
            fontsize="small",
            **(outside_position if self.owns_figure else {"loc": "best"}),
        )
        for text_artist, text in zip(legend.get_texts(), texts, strict=True):
            text_artist.set(text=text, **PLAIN_TEXT)
        if self.owns_figure:
            figure: Any = self.ax.figure
            required_height = legend.get_window_extent().height / figure.dpi + 0.8
            figure.set_figheight(max(figure.get_figheight(), required_height))


_COLUMNS = ["estimate", "lower", "upper", "ci_lower", "ci_upper"]
_MAX_RATIO = 1000.0  # beyond the estimates, so that one limit cannot flatten the rest


@dataclass(frozen=True)
class RatioAxis:
    """The visible range. A line to 0 or infinity runs off the edge of the plot."""

    minimum: float
    maximum: float

    @classmethod
    def from_table(cls, table: pd.DataFrame, threshold: float | None) -> RatioAxis:
        def select_finite(columns: list[str]) -> np.ndarray:
            values = np.append(table[columns].to_numpy(float), threshold or 1.0)
            return values[np.isfinite(values) & (values > 0)]

        values, estimates = select_finite(_COLUMNS), select_finite(["estimate"])
        minimum = max(values.min(), estimates.min() / _MAX_RATIO)
        maximum = min(values.max(), estimates.max() * _MAX_RATIO)
        margin = max((maximum / minimum) ** 0.06, 1.01) if maximum > minimum else 10
        return cls(minimum / margin, maximum * margin)

    def clip_table(self, table: pd.DataFrame) -> pd.DataFrame:
        """Move the values that a logarithmic axis cannot draw to beyond its edges."""
        clipped = table[_COLUMNS].clip(self.minimum / 1e6, self.maximum * 1e6)
        return table.assign(**{name: clipped[name] for name in _COLUMNS})

    def apply_scale(self, canvas: Canvas, axis_name: str) -> None:
        from matplotlib import ticker

        span = self.maximum / self.minimum
        canvas.set_log_scale(axis_name, (1, 2, 5) if span <= 1000 else (1,))
        canvas.ax.set(**{f"{axis_name}lim": (self.minimum, self.maximum)})
        if span < 10:
            axis = canvas.ax.xaxis if axis_name == "x" else canvas.ax.yaxis
            axis.set_major_locator(ticker.MaxNLocator(6, steps=[1, 2, 5, 10]))
            axis.set_minor_locator(ticker.NullLocator())

"""Summaries as sequences of blocks, their rendering, and the formats of their values.

A summary renders as text, HTML or LaTeX, and escapes its contents for each.
"""

import html
import math
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import batched, pairwise, starmap, zip_longest
from typing import Self

import pandas as pd

from confsens.inference.critical import SEARCH_LIMIT

ESTIMATE_COLUMNS = ["estimate", "lower", "upper", "ci_lower", "ci_upper"]
LINE_WIDTH = 88
_MIN_LABEL_WIDTH = 8
_MAX_LATEX_ROWS = 36

_LATEX_ESCAPES = str.maketrans(
    {
        **{char: rf"\{char}" for char in "&%$#_{}"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        # At the start of a row, these would be read as arguments of \\.
        "[": "{[}",
        "]": "{]}",
        "*": "{*}",
        "`": "{`}",
        "\n": " ",
        "\r": " ",
        "Γ": r"$\Gamma$",
        "Λ": r"$\Lambda$",
        "×": r"$\times$",
        "−": "$-$",
        "≤": r"$\le$",
        "≥": r"$\ge$",
    }
)


@dataclass(frozen=True)
class KeyValueBlock:
    """Rows of (label, text) pairs."""

    pairs: Sequence[tuple[str, str]]
    title: str = ""


@dataclass(frozen=True)
class Table:
    """Formatted cells. The first `n_label_columns` are text, the others numeric."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    n_label_columns: int = 1
    title: str = ""

    @classmethod
    def from_columns(
        cls,
        labels: Mapping[str, Iterable[object]],
        numbers: Mapping[str, Iterable[object]],
        title: str = "",
        n_grouped: int = 0,
    ) -> Self:
        """Build a table from columns by header.

        The first `n_grouped` labels are blank where they repeat the previous row.
        """
        columns = [*labels.values(), *numbers.values()]
        rows = [list(map(str, row)) for row in zip(*columns, strict=True)]
        cells = rows[:1]
        for previous, row in pairwise(rows):
            count = sum(row[: i + 1] == previous[: i + 1] for i in range(n_grouped))
            cells.append([""] * count + row[count:])
        return cls([*labels, *numbers], cells, len(labels), title)

    def measure_widths(self) -> list[int]:
        """Return the length of each column's longest cell."""
        return [max(map(len, x)) for x in zip(self.header, *self.rows, strict=True)]


@dataclass(frozen=True)
class TextBlock:
    """Paragraphs, rendered as list items if `is_list`."""

    paragraphs: Sequence[str]
    title: str = ""
    is_list: bool = False


@dataclass(frozen=True)
class Verbatim:
    """Preformatted lines, rendered with their indentation."""

    lines: Sequence[str]
    title: str = ""


type Block = KeyValueBlock | Table | TextBlock | Verbatim


@dataclass(frozen=True, repr=False)
class Summary:
    """A printable report. It shows as HTML in a notebook."""

    title: str
    blocks: Sequence[Block]

    def as_text(self) -> str:
        """Plain text, 88 columns wide."""
        parts = [_wrap_text(self.title), "=" * LINE_WIDTH]
        for block in self._get_nonempty_blocks():
            if title := block.title:
                parts += [_wrap_text(title), "-" * min(len(title), LINE_WIDTH)]
            parts += [*_render_text(block), ""]
        return "\n".join(map(str.rstrip, "\n".join(parts).split("\n"))).rstrip()

    def as_html(self) -> str:
        """An HTML fragment, with all text escaped."""
        parts = [_format_element("h3", self.title)]
        for block in self._get_nonempty_blocks():
            if block.title:
                parts.append(_format_element("h4", block.title))
            parts += _render_html(block)
        return "\n".join(['<div class="confsens">', *parts, "</div>"])

    def as_latex(self) -> str:
        """A LaTeX fragment that needs no package, with all text escaped."""
        parts = [rf"\subsection*{{{_escape_latex(self.title)}}}"]
        for block in self._get_nonempty_blocks():
            if block.title:
                parts.append(rf"\subsubsection*{{{_escape_latex(block.title)}}}")
            parts += [*_render_latex(block), ""]
        return "\n".join(parts)

    def _get_nonempty_blocks(self) -> list[Block]:
        return [
            block
            for block in self.blocks
            if not isinstance(block, TextBlock) or block.paragraphs
        ]

    def __repr__(self) -> str:
        return self.as_text()

    def _repr_html_(self) -> str:
        return self.as_html()


def _render_text(block: Block) -> list[str]:
    match block:
        case KeyValueBlock(pairs):
            width = min(max(len(label) for label, _ in pairs) + 2, LINE_WIDTH // 2)
            return [
                _wrap_text(text, f"{label}  ".ljust(width), " " * width)
                for label, text in pairs
            ]
        case Table():
            return _render_text_table(block)
        case Verbatim(lines):
            return list(map(_wrap_verbatim, lines))
        case TextBlock(paragraphs, is_list=True):
            return [_wrap_text(text, "- ", "  ") for text in paragraphs]
        case TextBlock(paragraphs):
            return ["\n\n".join(map(_wrap_text, paragraphs))]


def _wrap_text(text: str, initial_indent: str = "", subsequent_indent: str = "") -> str:
    wrapper = textwrap.TextWrapper(
        LINE_WIDTH, initial_indent, subsequent_indent, break_on_hyphens=False
    )
    return wrapper.fill(text) or initial_indent


def _wrap_verbatim(line: str) -> str:
    """Wrap `line`, indenting continuation lines by 4 more spaces."""
    indent = " " * min(len(line) - len(line.lstrip()) + 4, LINE_WIDTH // 2)
    return _wrap_text(line, "", indent)


def _render_text_table(table: Table) -> list[str]:
    """Return aligned lines. Only label columns are wrapped to fit `LINE_WIDTH`."""
    rows, widths = [table.header, *table.rows], table.measure_widths()
    while table.n_label_columns and sum(widths) + 2 * (len(widths) - 1) > LINE_WIDTH:
        widest = max(range(table.n_label_columns), key=widths.__getitem__)
        if widths[widest] <= _MIN_LABEL_WIDTH:
            break
        widths[widest] -= 1
    template = "  ".join(
        f"{{:{'<' if i < table.n_label_columns else '>'}{width or ''}}}"
        for i, width in enumerate(widths)
    )
    lines = []
    for row in rows:
        cells = [textwrap.wrap(x, widths[i] or 1) or [""] for i, x in enumerate(row)]
        lines += starmap(template.format, zip_longest(*cells, fillvalue=""))
    return lines


def _render_html(block: Block) -> list[str]:
    match block:
        case KeyValueBlock(pairs):
            rows = [
                _format_element("th", key, "left") + _format_element("td", text, "left")
                for key, text in pairs
            ]
        case Table(header, body, n_label_columns):
            rows = [
                "".join(
                    _format_element(tag, x, "left" if i < n_label_columns else "right")
                    for i, x in enumerate(row)
                )
                for tag, row in [("th", header), *(("td", row) for row in body)]
            ]
        case Verbatim(lines):
            return [_format_element("pre", "\n".join(lines))]
        case TextBlock(paragraphs, is_list=True):
            return ["<ul>", *(_format_element("li", x) for x in paragraphs), "</ul>"]
        case TextBlock(paragraphs):
            return [_format_element("p", text) for text in paragraphs]
    return ["<table>", *(f"<tr>{row}</tr>" for row in rows), "</table>"]


def _format_element(name: str, text: str, alignment: str = "") -> str:
    style = f' style="text-align: {alignment}"' if alignment else ""
    return f"<{name}{style}>{html.escape(text)}</{name}>"


def _render_latex(block: Block) -> list[str]:
    match block:
        case KeyValueBlock(pairs):
            return _format_tabular(r"lp{0.7\linewidth}", map(_format_latex_row, pairs))
        case Table():
            return _render_latex_table(block)
        case Verbatim(lines):
            texts = [_escape_latex(line).replace(" ", "~") for line in lines]
            return _format_tabular("l", [rf"\texttt{{{text}}} \\" for text in texts])
        case TextBlock(paragraphs, is_list=True):
            items = [rf"\item {_escape_latex(text)}" for text in paragraphs]
            return [r"\begin{itemize}", *items, r"\end{itemize}"]
        case TextBlock(paragraphs):
            return ["\n\n".join(map(_escape_latex, paragraphs))]


def _render_latex_table(table: Table) -> list[str]:
    """Return as many tabulars as it takes, since one cannot break across pages."""
    widths = table.measure_widths()[: table.n_label_columns]
    column_spec = "".join("l" if n <= 20 else r"p{0.25\linewidth}" for n in widths)
    column_spec += "r" * (len(table.header) - len(widths))
    row_height = math.ceil(max(widths) / 16) if "p" in column_spec else 1
    header, lines = [r"\hline", _format_latex_row(table.header), r"\hline"], []
    for rows in batched(table.rows, _MAX_LATEX_ROWS // row_height or 1, strict=False):
        body = map(_format_latex_row, rows)
        lines += _format_tabular(column_spec, [*header, *body, r"\hline"])
    return lines


def _format_tabular(column_spec: str, lines: Iterable[str]) -> list[str]:
    start = rf"\noindent{{\small\tabcolsep=3pt\begin{{tabular}}{{{column_spec}}}"
    return [start, *lines, r"\end{tabular}}\par\medskip"]


def _format_latex_row(cells: Sequence[str]) -> str:
    return " & ".join(map(_escape_latex, cells)) + r" \\"


def _escape_latex(text: str) -> str:
    return text.translate(_LATEX_ESCAPES).replace("--", "-{}-")


@dataclass(frozen=True)
class NumberFormat:
    """A common precision for a set of numbers; scientific if `decimals` is None."""

    decimals: int | None

    @classmethod
    def from_values(cls, values: Iterable[float]) -> NumberFormat:
        """Choose about 3 significant digits for `values`, and 2 for their range."""
        finite = [float(x) for x in values if math.isfinite(x)]
        max_magnitude = max(map(abs, finite), default=0.0)
        if max_magnitude == 0:
            return cls(3)
        if not 1e-4 <= max_magnitude < 1e9:
            return cls(None)
        value_range = max(finite) - min(finite)
        scale = max_magnitude
        if value_range >= 1e-7 * max_magnitude:  # more than rounding error
            scale = min(scale, 10 * value_range)
        exponent = math.floor(math.log10(scale))
        return cls(max(0, min(3, 3 - exponent), 2 - exponent))

    def __call__(self, value: float) -> str:
        if math.isnan(value):
            return ""
        if self.decimals is None:
            return f"{value:z.3e}"
        return f"{value:z,.{self.decimals}f}"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_steps(steps: Sequence[int]) -> str:
    """Format zero-based `steps` as one-based text."""
    if len(steps) == 1:
        return f"step {steps[0] + 1}"
    if len(steps) > 2 and steps[-1] - steps[0] + 1 == len(steps):
        return f"steps {steps[0] + 1} to {steps[-1] + 1}"
    return f"steps {', '.join(str(t + 1) for t in steps[:-1])} and {steps[-1] + 1}"


def format_decisions(steps: Sequence[int], n_steps: int) -> str:
    """Name the decisions at the zero-based `steps` in plain English."""
    if n_steps == 1:
        return "the decision"
    if len(steps) == n_steps:
        return "each decision"
    if len(steps) == 1:
        return f"decision {steps[0] + 1}" if steps[0] else "the first decision"
    return f"each of decisions {', '.join(str(t + 1) for t in steps)}"


def format_percent(fraction: float) -> str:
    if fraction >= 0.095 or fraction == 0:
        return f"{fraction:.0%}"
    return f"{100 * fraction:.2g}%"


def format_gamma(gamma: float) -> str:
    """Round a critical Γ down, so that the text never overstates robustness."""
    if gamma >= SEARCH_LIMIT:
        return f"over {SEARCH_LIMIT:,.0f}"
    if gamma == 1:
        return "1"
    decimals = 2 if gamma < 10 else 1 if gamma < 100 else 0
    return f"{math.floor(gamma * 10**decimals) / 10**decimals:.{decimals}f}"


def join_labels(table: pd.DataFrame, columns: Sequence[str]) -> list[str]:
    """Return each row's values in `columns`, separated by commas."""
    rows = table[list(columns)].itertuples(index=False)
    return [", ".join(map(str, row)) for row in rows]

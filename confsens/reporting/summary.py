"""Summaries as sequences of blocks, and their rendering as text, HTML and LaTeX."""

import html
import math
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import pandas as pd

from confsens.arrays import make_chunks
from confsens.inference.critical import SEARCH_LIMIT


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
    return (
        f"{fraction:.0%}"
        if fraction >= 0.095 or fraction == 0
        else f"{100 * fraction:.2g}%"
    )


def format_gamma(gamma: float) -> str:
    """Round a critical Γ down, so that the text never overstates robustness."""
    if gamma >= SEARCH_LIMIT:
        return f"over {SEARCH_LIMIT:,.0f}"
    if gamma == 1:
        return "1"
    decimals = 2 if gamma < 10 else 1 if gamma < 100 else 0
    return f"{math.floor(gamma * 10**decimals) / 10**decimals:.{decimals}f}"


ESTIMATE_COLUMNS = ["estimate", "lower", "upper", "ci_lower", "ci_upper"]


def join_labels(table: pd.DataFrame, columns: Sequence[str]) -> list[str]:
    """Return each row's values in `columns`, separated by commas."""
    rows = table[list(columns)].itertuples(index=False)
    return [", ".join(map(str, row)) for row in rows]


def blank_repeats(rows: list[list[str]], n_labels: int) -> list[list[str]]:
    """Blank each row's first `n_labels` cells where they repeat the previous row."""
    result = [list(row) for row in rows]
    for row, previous, output in zip(rows[1:], rows, result[1:], strict=False):
        for i in range(n_labels):
            if row[: i + 1] == previous[: i + 1]:
                output[i] = ""
    return result


LINE_WIDTH = 88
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
        """Build a table from columns by header. See `blank_repeats` for `n_grouped`."""
        columns = [*labels.values(), *numbers.values()]
        rows = [list(map(str, row)) for row in zip(*columns, strict=True)]
        header = [*labels, *numbers]
        return cls(header, blank_repeats(rows, n_grouped), len(labels), title)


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
        lines = [*_wrap_text(self.title), "=" * LINE_WIDTH]
        for block in self._get_nonempty_blocks():
            if block.title:
                lines += [
                    *_wrap_text(block.title),
                    "-" * min(len(block.title), LINE_WIDTH),
                ]
            lines += [*_render_text(block), ""]
        return "\n".join(line.rstrip() for line in lines).rstrip()

    def as_html(self) -> str:
        """An HTML fragment, with all text escaped."""
        parts = [_format_element("h3", self.title)]
        for block in self._get_nonempty_blocks():
            parts += [_format_element("h4", block.title)] * bool(
                block.title
            ) + _render_html(block)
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
        scale = (
            max_magnitude
            if value_range < 1e-7 * max_magnitude
            else min(max_magnitude, 10 * value_range)
        )
        exponent = math.floor(math.log10(scale))
        return cls(max(0, min(3, 3 - exponent), 2 - exponent))

    def __call__(self, value: float) -> str:
        if math.isnan(value):
            return ""
        return (
            f"{value:z.3e}" if self.decimals is None else f"{value:z,.{self.decimals}f}"
        )


def _wrap_text(
    text: str, initial_indent: str = "", subsequent_indent: str = ""
) -> list[str]:
    wrapped = textwrap.wrap(
        text,
        LINE_WIDTH,
        initial_indent=initial_indent,
        subsequent_indent=subsequent_indent,
        break_on_hyphens=False,
    )
    return wrapped or [initial_indent]


def _render_text(block: Block) -> list[str]:
    match block:
        case KeyValueBlock(pairs):
            width = min(max(len(label) for label, _ in pairs) + 2, LINE_WIDTH // 2)
            return [
                line
                for label, text in pairs
                for line in _wrap_text(text, f"{label}  ".ljust(width), " " * width)
            ]
        case Table():
            return _render_text_table(block)
        case Verbatim(lines):
            return [part for line in lines for part in _wrap_verbatim(line)]
        case TextBlock(paragraphs, _, is_list):
            if is_list:
                return [
                    line for text in paragraphs for line in _wrap_text(text, "- ", "  ")
                ]
            return [line for text in paragraphs for line in ["", *_wrap_text(text)]][1:]


def _wrap_verbatim(line: str) -> list[str]:
    """Wrap `line`, indenting continuation lines by 4 more spaces."""
    indent = " " * min(len(line) - len(line.lstrip()) + 4, LINE_WIDTH // 2)
    return _wrap_text(line, "", indent)


def _render_text_table(table: Table) -> list[str]:
    """Return aligned lines. Only label columns are wrapped to fit `WIDTH`."""
    rows = [table.header, *table.rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    while table.n_label_columns and sum(widths) + 2 * (len(widths) - 1) > LINE_WIDTH:
        widest = max(range(table.n_label_columns), key=widths.__getitem__)
        if widths[widest] <= 8:
            break
        widths[widest] -= 1
    lines = []
    for row in rows:
        cells = [
            textwrap.wrap(cell, width or 1) or [""]
            for cell, width in zip(row, widths, strict=True)
        ]
        for line_index in range(max(map(len, cells))):
            parts = [
                cell[line_index] if line_index < len(cell) else "" for cell in cells
            ]
            lines.append(
                "  ".join(
                    part.ljust(width)
                    if i < table.n_label_columns
                    else part.rjust(width)
                    for i, (part, width) in enumerate(zip(parts, widths, strict=True))
                )
            )
    return lines


def _format_element(name: str, text: str, alignment: str = "") -> str:
    style = f' style="text-align: {alignment}"' if alignment else ""
    return f"<{name}{style}>{html.escape(text)}</{name}>"


def _render_html(block: Block) -> list[str]:
    match block:
        case KeyValueBlock(pairs):
            rows = [
                _format_element("th", label, "left")
                + _format_element("td", text, "left")
                for label, text in pairs
            ]
        case Table(header, body, n_label_columns):
            rows = [
                "".join(
                    _format_element(
                        "td" if row_index else "th",
                        cell,
                        "left" if i < n_label_columns else "right",
                    )
                    for i, cell in enumerate(row)
                )
                for row_index, row in enumerate([header, *body])
            ]
        case Verbatim(lines):
            return [_format_element("pre", "\n".join(lines))]
        case TextBlock(paragraphs, _, is_list):
            items = [
                _format_element("li" if is_list else "p", text) for text in paragraphs
            ]
            return ["<ul>", *items, "</ul>"] if is_list else items
    return ["<table>", *(f"<tr>{row}</tr>" for row in rows), "</table>"]


def _escape_latex(text: str) -> str:
    return text.translate(_LATEX_ESCAPES).replace("--", "-{}-")


def _render_latex(block: Block) -> list[str]:
    def format_row(cells: Sequence[str]) -> str:
        return " & ".join(map(_escape_latex, cells)) + r" \\"

    match block:
        case KeyValueBlock(pairs):
            column_spec, lines = r"lp{0.7\linewidth}", list(map(format_row, pairs))
        case Table(header, body, n_label_columns):
            label_widths = [
                max(len(row[i]) for row in [header, *body])
                for i in range(n_label_columns)
            ]
            column_spec = "".join(
                "l" if n <= 20 else r"p{0.25\linewidth}" for n in label_widths
            )
            column_spec += "r" * (len(header) - n_label_columns)
            header_lines = [r"\hline", format_row(header), r"\hline"]
            row_height = (
                math.ceil(max(label_widths, default=1) / 16)
                if "p" in column_spec
                else 1
            )
            # A tabular cannot break across pages, so split long tables.
            return [
                line
                for chunk in make_chunks(
                    len(body), max(_MAX_LATEX_ROWS // row_height, 1)
                )
                for line in _format_tabular(
                    column_spec,
                    [*header_lines, *map(format_row, body[chunk]), r"\hline"],
                )
            ]
        case Verbatim(verbatim_lines):
            column_spec = "l"
            lines = [
                rf"\texttt{{{_escape_latex(line).replace(' ', '~')}}} \\"
                for line in verbatim_lines
            ]
        case TextBlock(paragraphs, _, is_list):
            if not is_list:
                return ["\n\n".join(map(_escape_latex, paragraphs))]
            items = [rf"\item {_escape_latex(text)}" for text in paragraphs]
            return [r"\begin{itemize}", *items, r"\end{itemize}"]
    return _format_tabular(column_spec, lines)


def _format_tabular(column_spec: str, lines: Sequence[str]) -> list[str]:
    start = rf"\noindent{{\small\tabcolsep=3pt\begin{{tabular}}{{{column_spec}}}"
    return [start, *lines, r"\end{tabular}}\par\medskip"]

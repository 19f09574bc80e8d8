"""The balance table, its conclusion and the Love plot."""

import math
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from confsens.diagnostics.balance import MAX_SMD, WorstBalance
from confsens.reporting.canvas import (
    GREY,
    Canvas,
    Style,
    compute_dodge_offsets,
    get_colour,
)
from confsens.reporting.summary import (
    Block,
    NumberFormat,
    Table,
    TextBlock,
    format_count,
    join_labels,
)
from confsens.reporting.tables import describe_worst_balance
from confsens.validation import format_items

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_TABLE_ROWS = 80
_MAX_PLOTTED_TERMS = 40
_MAX_SERIES = 5
_SMD_COLUMNS = ["smd_before", "smd_after"]
_AFTER_STYLE: Style = {"marker": "o", "linestyle": ""}
_BEFORE_STYLE: Style = _AFTER_STYLE | {"markerfacecolor": "white"}
_RISK_SET_TEXT = (
    "After step 1 the arms differ by the effect of their earlier actions. 'risk sets' "
    "is that difference, between those who followed each policy until the step. The "
    "SMDs and the variance ratio are net of it."
)


def build_balance_blocks(
    table: pd.DataFrame, group_columns: Sequence[str] = ()
) -> list[Block]:
    """Return the table of the terms, and what it compares after step 1.

    Here and below, `group_columns` label the rows of separate comparisons.
    """
    title = "Weighted means and standardised differences"
    is_multistep = table.step.max() > 1
    if len(table) > _MAX_TABLE_ROWS:
        title += f" (the largest {_MAX_TABLE_ROWS} of {len(table):,})"
        largest = table.smd_after.abs().nlargest(_MAX_TABLE_ROWS)
        table = table[table.index.isin(largest.index)]
    labels = {name: table[name] for name in [*group_columns, "step", "term"]}
    numbers = {
        "treated": _format_means(table, "mean_treated"),
        "control": _format_means(table, "mean_control"),
        "risk sets": _format_means(table, "risk_set_difference"),
        "SMD before": map(NumberFormat(3), table.smd_before),
        "SMD after": map(NumberFormat(3), table.smd_after),
        "var ratio": map(NumberFormat(2), table.variance_ratio),
    }
    if not is_multistep:
        del labels["step"], numbers["risk sets"]
    block = Table.from_columns(labels, numbers, title, len(labels) - 1)
    return [block, TextBlock([_RISK_SET_TEXT])] if is_multistep else [block]


def build_balance_conclusion(
    table: pd.DataFrame, worst: WorstBalance | None, group_columns: Sequence[str] = ()
) -> Block:
    """State the largest SMD, and which comparisons are undefined or incomplete."""

    def describe_group(index: Hashable) -> str:
        if not group_columns:
            return ""
        return f" ({join_labels(table.loc[[index]], group_columns)[0]})"

    sentences, smds = [], table.smd_after.abs()
    if worst is not None:
        count = int((smds > MAX_SMD).sum())
        sentences.append(
            f"After weighting{describe_group(smds.idxmax())}, "
            f"{describe_worst_balance(worst, table.step.max())}. {count:,} of "
            f"{len(table):,} {'is' if count == 1 else 'are'} above {MAX_SMD:g}."
        )
    if len(undefined := table[smds.isna()]):
        suffix = " with a value" if undefined.missing_count.all() else ""
        sentences.append(
            f"At step {undefined.step.min()}{describe_group(undefined.step.idxmin())} "
            f"an arm has no followers{suffix}, so balance is undefined there."
        )
    if len(incomplete := table[table.missing_count > 0]):
        counts = incomplete.groupby([*group_columns, "term"]).missing_count.sum()
        terms = table.term[table.term.isin(incomplete.term)].unique().tolist()
        sentences.append(
            f"Only the available values are compared for {format_items(terms)}, "
            f"missing in up to {format_count(int(counts.max()), 'row')}."
        )
    sentences.append("Balance on these terms does not rule out hidden confounding.")
    return TextBlock([" ".join(sentences)], "Conclusion")


def plot_balance(
    table: pd.DataFrame, ax: Axes | None, group_columns: Sequence[str] = ()
) -> Axes:
    """Draw a Love plot, with the terms in order of their imbalance before weighting."""
    label = "Standardised mean difference (treated − control)"
    series_columns = list(group_columns)
    step_count = table.step.nunique()
    if step_count > 1 and len(table.groupby([*group_columns, "step"])) > _MAX_SERIES:
        label += f", each term's largest over {step_count:,} steps"
        by_term = table.groupby([*group_columns, "term"], sort=False)[_SMD_COLUMNS]
        table = by_term.agg(_select_largest).reset_index()
    elif step_count > 1:
        series_columns.append("step")
        table = table.assign(step=table.step.map("step {}".format))
    largest = table[_SMD_COLUMNS].abs().groupby(table.term).max().fillna(0)
    if len(largest) > _MAX_PLOTTED_TERMS:
        label += f"; the {_MAX_PLOTTED_TERMS} least balanced of {len(largest):,} terms"
        largest = largest.nlargest(_MAX_PLOTTED_TERMS, "smd_after")
    terms = largest.sort_values("smd_before", ascending=False, kind="stable").index
    table = table[table.term.isin(terms)]
    series = table.groupby(np.array(join_labels(table, series_columns)), sort=False)

    canvas = Canvas.from_axes(ax, len(terms) * (0.55 + 0.25 * len(series)))
    offsets = compute_dodge_offsets(len(series), 0.75)
    for index, (name, rows) in enumerate(series):
        y, colour = terms.get_indexer(rows.term) + offsets[index], get_colour(index)
        canvas.ax.hlines(y, rows.smd_before, rows.smd_after, colour, lw=0.7, alpha=0.4)
        canvas.ax.plot(rows.smd_before, y, color=colour, **_BEFORE_STYLE)
        canvas.ax.plot(rows.smd_after, y, color=colour, **_AFTER_STYLE)
        if len(series) > 1:
            canvas.add_legend_entry(name, color=colour, linewidth=3)
    colour = GREY if len(series) > 1 else get_colour(0)
    canvas.add_legend_entry("before weighting", color=colour, **_BEFORE_STYLE)
    canvas.add_legend_entry("after weighting", color=colour, **_AFTER_STYLE)
    canvas.add_legend_entry(f"±{MAX_SMD:g}", color=GREY, linestyle="--", linewidth=0.8)
    for value, linestyle in (-MAX_SMD, "--"), (MAX_SMD, "--"), (0, "-"):
        canvas.draw_reference_line("x", value, color=GREY, linestyle=linestyle)
    canvas.set_row_labels(list(terms))
    canvas.ax.locator_params(axis="x", nbins=6)
    return canvas.label_axes(label)


def _select_largest(smds: pd.Series) -> float:
    """Return the SMD of the largest magnitude, which is NaN only if all are."""
    return smds.iloc[smds.abs().fillna(-1).argmax()]


def _format_means(table: pd.DataFrame, column: str) -> list[str]:
    """Format `column`, with the precision that suits each row's means."""
    return [
        _choose_mean_format(row["mean_treated"], row["mean_control"])(row[column])
        for row in table.to_dict("records")
    ]


def _choose_mean_format(*means: float) -> NumberFormat:
    """Show 4 significant digits, or 3 decimals for a proportion."""
    magnitude = np.nanmax(np.abs([0.0, *means]))
    if magnitude < 1e-12:  # rounding error of the centring
        return NumberFormat(3)
    if not 1e-3 <= magnitude < 1e9:
        return NumberFormat(None)
    return NumberFormat(min(max(3 - math.floor(math.log10(magnitude)), 0), 3))

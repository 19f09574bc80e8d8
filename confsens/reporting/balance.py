"""The balance table, its conclusion and the Love plot."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from confsens.diagnostics.balance import MAX_SMD, WorstBalance
from confsens.reporting.canvas import GREY, Canvas, compute_dodge_offsets, get_colour
from confsens.reporting.summary import (
    Block,
    NumberFormat,
    Table,
    TextBlock,
    blank_repeats,
    format_count,
)
from confsens.validation import format_items

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MAX_TABLE_ROWS = 80
_MAX_PLOTTED_TERMS = 40
_MAX_PLOTTED_STEPS = 5
_POPULATIONS = {
    "all": "everyone (ATE); SMDs use the pooled unweighted SD",
    "treated": "the treated (ATT); SMDs use their unweighted SD",
    "control": "the controls (ATC); SMDs use their unweighted SD",
    "overlap": "the overlap population (ATO); SMDs use the pooled unweighted SD",
}


def describe_comparison(
    treated: str, control: str, target: str
) -> list[tuple[str, str]]:
    return [
        ("Treated", treated),
        ("Control", control),
        ("Target", _POPULATIONS[target]),
    ]


def describe_worst_balance(worst: WorstBalance, n_steps: int) -> str:
    """Describe the largest SMD, as the continuation of a sentence."""
    where = worst.term + f" at step {worst.step}" * bool(n_steps > 1)
    if worst.policy is not None:
        where += f", for {worst.policy!r}"
    text = f"the largest standardised difference is {worst.smd:.3f} ({where})"
    return text + ", which sampling error could explain" * worst.is_inconclusive


def build_balance_blocks(table: pd.DataFrame) -> list[Block]:
    """Return the table of the terms, and what it compares after step 1."""
    title, is_multistep = (
        "Weighted means and standardised differences",
        table.step.max() > 1,
    )
    if len(table) > _MAX_TABLE_ROWS:
        title += f" (the largest {_MAX_TABLE_ROWS} of {len(table):,})"
        table = table.loc[
            table.smd_after.abs().nlargest(_MAX_TABLE_ROWS).index
        ].sort_index()
    header = ["step", "term", "treated", "control", "risk sets"]
    header += ["SMD before", "SMD after", "var ratio"]
    rows, format_smd = [], NumberFormat(3)
    for row in table.itertuples():
        format_mean = _choose_mean_format(row.mean_treated, row.mean_control)
        rows.append(
            [
                str(row.step),
                row.term,
                format_mean(row.mean_treated),
                format_mean(row.mean_control),
                format_mean(row.risk_set_difference),
                format_smd(row.smd_before),
                format_smd(row.smd_after),
                NumberFormat(2)(row.variance_ratio),
            ]
        )
    if not is_multistep:
        header, *rows = ([*row[1:4], *row[5:]] for row in [header, *rows])
        return [Table(header, rows, 1, title)]
    explanation = (
        "After step 1 the arms differ by the effect of their earlier actions. 'risk "
        "sets' is that difference, between those who followed each policy until the "
        "step. The SMDs and the variance ratio are net of it."
    )
    return [Table(header, blank_repeats(rows, 1), 2, title), TextBlock([explanation])]


def build_balance_conclusion(table: pd.DataFrame, worst: WorstBalance | None) -> Block:
    sentences = []
    if worst is not None:
        count = int((table.smd_after.abs() > MAX_SMD).sum())
        sentences.append(
            f"After weighting, {describe_worst_balance(worst, table.step.max())}. "
            f"{count:,} of {len(table):,} {'is' if count == 1 else 'are'} above "
            f"{MAX_SMD:g}."
        )
    if (is_undefined := table.smd_after.isna()).any():
        sentences.append(
            f"At step {table.step[is_undefined].min()} an arm has no followers"
            + " with a value" * bool(table.missing_count[is_undefined].all())
            + ", so balance is undefined there."
        )
    counts = table.groupby("term", sort=False).missing_count.sum()
    if len(counts := counts[counts > 0]):
        sentences.append(
            "Only the available values are compared for "
            f"{format_items(counts.index.tolist())}, missing in up to "
            f"{format_count(int(counts.max()), 'row')}."
        )
    sentences.append("Balance on these terms does not rule out hidden confounding.")
    return TextBlock([" ".join(sentences)], "Conclusion")


def plot_balance(table: pd.DataFrame, ax: Axes | None) -> Axes:
    """Draw a Love plot, with the terms in order of their imbalance before weighting."""
    label = "Standardised mean difference (treated − control)"
    if (step_count := table.step.nunique()) > _MAX_PLOTTED_STEPS:
        label += f", each term's largest over {step_count:,} steps"
        table = table.groupby("term", sort=False)[["smd_before", "smd_after"]].agg(
            lambda smd: smd.iloc[smd.abs().fillna(-1).argmax()]
        )
        table = table.reset_index().assign(step=0)
    largest = (
        table[["smd_before", "smd_after"]].abs().groupby(table.term).max().fillna(0)
    )
    if len(largest) > _MAX_PLOTTED_TERMS:
        label += f"; the {_MAX_PLOTTED_TERMS} least balanced of {len(largest):,} terms"
        largest = largest.nlargest(_MAX_PLOTTED_TERMS, "smd_after")
    terms = largest.sort_values("smd_before", ascending=False, kind="stable").index
    steps = list(table[table.term.isin(terms)].groupby("step"))
    canvas = Canvas.from_axes(ax, len(terms) * (0.55 + 0.25 * len(steps)))
    before_style: dict[str, Any] = {"marker": "o", "linestyle": "", "mfc": "white"}
    after_style: dict[str, Any] = {"marker": "o", "linestyle": ""}
    offsets = compute_dodge_offsets(len(steps), 0.75)
    for index, (step, rows) in enumerate(steps):
        y, colour = terms.get_indexer(rows.term) + offsets[index], get_colour(index)
        canvas.ax.hlines(y, rows.smd_before, rows.smd_after, colour, lw=0.7, alpha=0.4)
        canvas.ax.plot(rows.smd_before, y, color=colour, **before_style)
        canvas.ax.plot(rows.smd_after, y, color=colour, **after_style)
        if len(steps) > 1:
            canvas.add_legend_entry(f"step {step}", color=colour, linewidth=3)
    legend_colour = GREY if len(steps) > 1 else get_colour(0)
    canvas.add_legend_entry("before weighting", color=legend_colour, **before_style)
    canvas.add_legend_entry("after weighting", color=legend_colour, **after_style)
    threshold_style: dict[str, Any] = {"color": GREY, "linestyle": "--", "lw": 0.8}
    canvas.add_legend_entry(f"±{MAX_SMD:g}", **threshold_style)
    for threshold in (-MAX_SMD, MAX_SMD):
        canvas.ax.axvline(threshold, zorder=1, **threshold_style)
    canvas.ax.axvline(0, color=GREY, linewidth=0.8, zorder=1)
    canvas.set_row_labels(list(terms))
    canvas.ax.locator_params(axis="x", nbins=6)
    return canvas.label_axes(label)


def _choose_mean_format(*means: float) -> NumberFormat:
    """Show 4 significant digits, or 3 decimals for a proportion."""
    magnitude = np.nanmax(np.abs([0.0, *means]))
    if magnitude < 1e-12:  # rounding error of the centring
        return NumberFormat(3)
    if not 1e-3 <= magnitude < 1e9:
        return NumberFormat(None)
    return NumberFormat(min(max(3 - math.floor(math.log10(magnitude)), 0), 3))

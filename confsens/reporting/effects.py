"""The text and tables of target populations, subgroups and pooled imputations."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from confsens.reporting.summary import Block, Table, TextBlock

_ARMS = {"treated": "treated", "control": "controls"}
_COUNT_HEADERS = {"n": "", "events": "events", "ess": "ESS"}


def format_population(target: str, trim: tuple[float, float] | None) -> str:
    """Return the phrase that follows "the effect", which is empty for everyone."""
    if target == "overlap":
        return f" in the overlap population{_format_trim(trim)}"
    if target in _ARMS:
        return f" among the {_ARMS[target]}{_format_trim(trim)}"
    return "" if trim is None else f" among those{_format_trim(trim)}"


def describe_population(
    contrast: str,
    target: str,
    trim: tuple[float, float] | None,
    counts: tuple[int, int, float],
    by: str | None,
) -> list[tuple[str, str]]:
    """`counts` are the episodes in the target, those before trimming, and the ESS."""
    count, total, ess = counts
    size = f"{count:,}" if trim is None else f"{count:,} of {total:,}"
    text = f"the {size} {_ARMS.get(target, 'episodes')}{_format_trim(trim)}"
    if target == "overlap":
        text = (
            f"the overlap population: {text}, weighted by the product of the two "
            f"propensities (effective size {ess:,.0f})"
        )
    elif target == "all" and trim is None:
        text = "everyone"
    return [("Effect", f"{contrast}, in {text}" + (f", by {by}" if by else ""))]


def describe_pooling(count: int) -> tuple[str, str]:
    return (
        "Imputations",
        f"{count}, pooled by Rubin's rules. Warnings are from all of them, and the "
        "other diagnostics from the one with the smallest ESS",
    )


def build_subgroup_blocks(counts: pd.DataFrame, tests: pd.DataFrame) -> list[Block]:
    """Return the table of each level's arms, and the heterogeneity tests."""
    headers = [
        _COUNT_HEADERS[kind] or arm for kind, arm in counts.columns.str.split("_")
    ]
    rows = [
        [str(term), *(f"{value:,.0f}" for value in values)]
        for term, values in zip(counts.index, counts.to_numpy(), strict=True)
    ]
    sentences = [
        _format_test(str(name), *row)
        for name, row in zip(tests.index, tests.to_numpy(), strict=True)
    ]
    return [
        Table(["term", *headers], rows, 1, "Subgroups"),
        TextBlock(sentences, "Heterogeneity, assuming no hidden confounding", True),
    ]


def label_subgroups(terms: Sequence[object], counts: pd.DataFrame) -> list[str]:
    sizes = counts.n_treated + counts.n_control
    return [f"{term} (n = {sizes[term]:,.0f})" for term in terms]


def _format_test(
    name: str, levels: float, tested: float, statistic: float, p_value: float
) -> str:
    if tested < 2:
        return f"{name}: no test, as fewer than 2 levels have a finite standard error."
    if np.isnan(p_value):
        return (
            f"{name}: no test, as its {tested:.0f} levels outnumber the effective "
            "clusters or the refits. Merge some levels."
        )
    p_text = "p < 0.001" if p_value < 0.001 else f"p = {p_value:.2g}"
    subset = f"{tested:.0f} of " * bool(tested < levels)
    text = (
        f"{name}: {p_text} for equal effects in {subset}its {levels:.0f} levels "
        f"(Wald statistic {statistic:.2f})."
    )
    return text + " The others have no finite standard error." * bool(subset)


def _format_trim(trim: tuple[float, float] | None) -> str:
    return f" with a propensity from {trim[0]:g} to {trim[1]:g}" if trim else ""

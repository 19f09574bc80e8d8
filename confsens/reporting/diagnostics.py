"""The diagnostics as tables."""

from collections.abc import Collection

import pandas as pd

from confsens.diagnostics.balance import WorstBalance
from confsens.diagnostics.basis_check import BASIS_P_VALUE
from confsens.diagnostics.estimate_checks import MAX_VARIANCE_SHARE
from confsens.diagnostics.overlap import MIN_SUPPORT
from confsens.estimators.weights import MIN_ESS
from confsens.reporting.balance import describe_worst_balance
from confsens.reporting.formatting import blank_repeats, format_count, format_percent
from confsens.reporting.summary import KeyValueBlock, NumberFormat, Table

_MAX_STEPS = 6
_STATUS = {True: "ok", False: "doubtful", None: "unclear"}
_OVERLAP_HEADER = [
    "policy",
    "step",
    "followers",
    "ESS",
    "mean wt",
    "max wt",
    "propensity",
    "unsupported",
]


def build_overlap_table(overlap: pd.DataFrame, all_steps: bool) -> Table:
    title, last_step = "Overlap and weights", overlap.step.max()
    if last_step > _MAX_STEPS and not all_steps:
        smallest = overlap.groupby("policy", sort=False, dropna=False).ess.idxmin()
        is_shown = (overlap.step < _MAX_STEPS) | (overlap.step == last_step)
        overlap = overlap[is_shown | overlap.index.isin(smallest)]
        title += " (diagnose() shows every step)"
    rows = [
        [
            str(row.policy),
            str(row.step),
            f"{row.followers:,}",
            f"{row.ess:,.0f}" if row.ess >= 100 else f"{row.ess:.1f}",
            _format_weight(row.mean_weight),
            _format_weight(row.max_weight),
            "-".join(
                dict.fromkeys(
                    map(_format_propensity, (row.min_propensity, row.max_propensity))
                )
            ),
            format_percent(row.unsupported),
        ]
        for row in overlap.itertuples()
    ]
    return Table(_OVERLAP_HEADER, blank_repeats(rows, 1), 1, title)


def build_clipping_table(clipping: pd.DataFrame) -> Table:
    format_number = NumberFormat.from_values([*clipping.estimate, *clipping.unclipped])
    rows = [
        [
            str(row.name),
            row.method,
            f"{row.clipped:,}",
            *map(format_number, (row.unclipped, row.estimate, row.moved)),
        ]
        for row in clipping.itertuples()
    ]
    header = ["", "method", "rows clipped", "unclipped", "clipped", "moved by"]
    return Table(header, blank_repeats(rows, 1), 2, "Weight clipping")


def build_conditions_block(
    overlap: pd.DataFrame,
    fit: pd.DataFrame,
    tail_share: float,
    finding_codes: Collection[str],
    balance: WorstBalance | None,
) -> KeyValueBlock:
    """List the conditions of Theorem 3 of Namkoong et al. that the data can check."""
    ratio, support, ess = (
        overlap.max_ratio.max(),
        overlap.min_support.min(),
        overlap.ess.min(),
    )
    conditions: list[tuple[str, bool | None, str]] = [
        ("Sample size", ess >= MIN_ESS, f"the smallest ESS is {ess:,.0f}"),
        (
            "Bounded ratios",
            ratio <= 1 / MIN_SUPPORT,
            f"the largest at any step is {_format_weight(ratio)}",
        ),
        (
            "Positivity",
            support >= MIN_SUPPORT,
            f"each propensity is at least {support:.2g} times the policy's probability",
        ),
    ]
    if "positivity_unchecked" in finding_codes and support >= MIN_SUPPORT:
        conditions.pop()
    if balance is not None:
        text = describe_worst_balance(balance, overlap.step.max())
        is_met = None if balance.is_inconclusive else not balance.is_doubtful
        conditions.append(("Balance", is_met, text))
    if tail_share:
        text = (
            f"one episode accounts for at most {format_percent(tail_share)} of the"
            " variance"
        )
        conditions.append(("Light tail", tail_share <= MAX_VARIANCE_SHARE, text))
    if len(fit):
        rank = (
            "full in every fold"
            if fit.is_full_rank.all()
            else "aliased columns were dropped in some folds"
        )
        count = fit.shortfall_ess.min()
        conditions += [
            ("Basis rank", True, rank),
            (
                "Basis fit",
                not fit.misfits.any(),
                (
                    f"p = {fit.p_value.min():.2g} for misspecification (tested at"
                    f" {BASIS_P_VALUE:g})"
                ),
            ),
            (
                "Worst case",
                "few_tail_episodes" not in finding_codes,
                f"the tail beyond it has {format_count(round(count), 'episode')}",
            ),
        ]
    pairs = [
        (label, f"{_STATUS[is_met]}: {text}") for label, is_met, text in conditions
    ]
    return KeyValueBlock(pairs, "Conditions for valid intervals")


def _format_weight(value: float) -> str:
    return f"{value:.2f}" if 0.01 <= value < 100 else f"{value:.3g}"


def _format_propensity(value: float) -> str:
    decimals = 2 if value >= 0.1 else 3 if value >= 0.001 else 4
    return f"{value:.{decimals}f}"

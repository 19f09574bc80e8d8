"""Tables of estimates, benchmarks, diagnostics and support."""

from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd

from confsens.data.episodes import MAX_UNSUPPORTED
from confsens.diagnostics.balance import WorstBalance
from confsens.diagnostics.basis_check import BASIS_P_VALUE
from confsens.diagnostics.checks import MAX_VARIANCE_SHARE
from confsens.diagnostics.overlap import MIN_SUPPORT
from confsens.estimators.weights import MIN_ESS
from confsens.reporting.balance import describe_worst_balance
from confsens.reporting.summary import (
    Block,
    KeyValueBlock,
    NumberFormat,
    Table,
    blank_repeats,
    format_count,
    format_percent,
)
from confsens.validation import Scale


def choose_number_format(table: pd.DataFrame) -> NumberFormat:
    """Return a common format for the columns of `table` on the outcome scale."""
    columns = table.filter(["estimate", "lower", "upper", "ci_lower", "ci_upper"])
    return NumberFormat.from_values(columns.to_numpy().ravel())


def build_values_table(table: pd.DataFrame, level: float) -> Table:
    headers = {
        "estimate": "estimate",
        "std_error": "std. error",
        **_get_interval_headers(level),
    }
    return _build_table(table, ["policy", "estimator"], headers)


def build_bounds_table(
    table: pd.DataFrame, key_columns: list[str], level: float, scale: Scale
) -> Table:
    label_columns = key_columns + ["bound"] * (table.bound.nunique() > 1)
    if table.gamma.max() == 1 and table.lower.equals(table.upper):
        headers = {"estimate": "estimate", "std_error_lower": "std. error"}
        renamed = table.rename(columns={"bound": "method"})
        return _build_table(
            renamed,
            [*key_columns, "method"][: len(label_columns)],
            headers | _get_interval_headers(level),
        )
    headers = {
        "gamma": scale.parameter,
        "estimate": "estimate",
        "lower": "lower",
        "upper": "upper",
    }
    return _build_table(table, label_columns, headers | _get_interval_headers(level))


def build_benchmarks_table(
    table: pd.DataFrame, measures: Sequence[str], level: float, scale: Scale
) -> Table:
    headers = {
        "gamma": scale.parameter,
        **(_get_interval_headers(level) if table.ci_lower.notna().any() else {}),
    }
    rows = [
        [row["covariate"], measure, *(format_odds_ratio(row[name]) for name in headers)]
        for row, measure in zip(table.to_dict("records"), measures, strict=True)
    ]
    return Table(["covariate", "odds ratio between", *headers.values()], rows, 2)


def format_odds_ratio(value: float) -> str:
    if value < 10:
        return f"{value:.2f}"
    return f"{value:.3g}" if value < 100 or value > 1e6 else f"{value:,.0f}"


def _get_interval_headers(level: float) -> dict[str, str]:
    return {"ci_lower": f"{100 * level:g}% from", "ci_upper": "to"}


def _build_table(
    table: pd.DataFrame, label_columns: list[str], headers: dict[str, str]
) -> Table:
    headers = {
        name: header for name, header in headers.items() if table[name].notna().any()
    }
    format_number = choose_number_format(table)
    rows = [
        [str(row[label]) for label in label_columns]
        + [
            f"{row[name]:.4g}" if name == "gamma" else format_number(row[name])
            for name in headers
        ]
        for row in table.to_dict("records")
    ]
    return Table(
        [*label_columns, *headers.values()],
        blank_repeats(rows, len(label_columns)),
        len(label_columns),
    )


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


# Groups with this fraction of the unsupported decisions are said to hold "most".
_MAJORITY_FRACTION = 0.8


def build_support_blocks(groups: pd.DataFrame) -> list[Block]:
    """Tabulate the groups in which the unsupported decisions concentrate."""
    rows = [
        [str(g.policy), str(g.step), g.where, f"{g.decisions:,}", f"{g.unsupported:,}"]
        for g in groups.itertuples()
    ]
    header = ["policy", "step", "where", "decisions", "unsupported"]
    return (
        [Table(header, blank_repeats(rows, 2), 3, "Positivity violations")]
        if rows
        else []
    )


def describe_support(
    name: object, steps: pd.DataFrame, groups: pd.DataFrame, is_checked: bool
) -> str:
    """`steps` and `groups` are the policy's rows of the two tables of `diagnose`."""
    worst, ess = steps.loc[steps.unsupported.idxmax()], steps.ess.min()
    size = f"an effective sample size of {ess:,.{0 if ess >= 10 else 1}f}"
    if not np.isfinite(steps.max_weight).all():
        return f"These data cannot evaluate {name!r}: its weights overflow."
    if worst.unsupported > 0:
        step = f"at step {worst.step}, " * (len(steps) > 1)
        share = f"{format_percent(worst.unsupported)} of the episodes"
        violation = f"{step}it needs an action that is almost never taken in "
        if worst.deficit:  # the ratios' mean does not identify the rows
            violation += share
        else:
            violation += (
                f"{format_count(int(worst.unsupported_rows), 'decision')} ({share})"
            ) + _describe_groups(
                groups[groups.step == worst.step], worst.unsupported_rows
            )
        if worst.unsupported > 1 - 1e-9:
            return f"These data cannot evaluate {name!r} for anyone: {violation}."
        if worst.unsupported > MAX_UNSUPPORTED:
            return (
                f"These data cannot evaluate {name!r} for everyone: {violation}. Leave "
                "those decisions observed() to evaluate it for the rest."
            )
        scope = f"for nearly everyone, with {size}: {violation}"
    elif is_checked:
        scope = f"for everyone, with {size}"
    else:
        scope = (
            f"with {size}, if its actions were possible everywhere, which the logged "
            "probabilities cannot show"
        )
    if not ess:
        return f"These data cannot evaluate {name!r}: no episode follows it throughout."
    return f"These data can {'barely ' * int(ess < MIN_ESS)}evaluate {name!r} {scope}."


def _describe_groups(groups: pd.DataFrame, total: int) -> str:
    if groups.empty:
        return ""
    count, size = groups.unsupported.sum(), groups.decisions.sum()
    condition = ", or ".join(groups["where"])
    if count == total == size:
        return f", those where {condition}"
    if count >= _MAJORITY_FRACTION * total:
        return f", {'all' if count == total else 'most'} of them where {condition}"
    return f", {count:,} of them where {condition}"

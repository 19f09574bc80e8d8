"""Tables of estimates, benchmarks, diagnostics and support."""

from collections.abc import Collection, Iterable, Sequence

import numpy as np
import pandas as pd

from confsens.data.episodes import MAX_UNSUPPORTED
from confsens.diagnostics.balance import WorstBalance
from confsens.diagnostics.checks import BASIS_P_VALUE, MAX_VARIANCE_SHARE
from confsens.diagnostics.overlap import MIN_SUPPORT
from confsens.estimators.weights import MIN_ESS
from confsens.reporting.summary import (
    ESTIMATE_COLUMNS,
    Block,
    KeyValueBlock,
    NumberFormat,
    Table,
    format_count,
    format_percent,
)
from confsens.validation import Scale

_MAX_STEPS = 6
_STATUS = {True: "ok", False: "doubtful", None: "unclear"}
# Groups with this fraction of the unsupported decisions are said to hold "most".
_MAJORITY_FRACTION = 0.8


def choose_number_format(table: pd.DataFrame) -> NumberFormat:
    """Return a common format for the columns of `table` on the outcome scale."""
    return NumberFormat.from_values(table.filter(ESTIMATE_COLUMNS).to_numpy().ravel())


def build_values_table(
    table: pd.DataFrame, label_columns: Sequence[str], level: float
) -> Table:
    """Tabulate estimates with their standard errors and intervals."""
    headers = {"estimate": "estimate", "std_error": "std. error"}
    return _build_estimates_table(table, label_columns, headers, level)


def build_bounds_table(
    table: pd.DataFrame, key_columns: Sequence[str], level: float, scale: Scale
) -> Table:
    """Tabulate bounds and intervals, or values if every bound equals its estimate."""
    is_point = table.gamma.max() == 1 and table.lower.equals(table.upper)
    label_columns = list(key_columns)
    if table.bound.nunique() > 1:
        label_columns.append("method" if is_point else "bound")
    if is_point:
        values = table.assign(method=table.bound, std_error=table.std_error_lower)
        return build_values_table(values, label_columns, level)
    headers = {name: name for name in ("gamma", "estimate", "lower", "upper")}
    headers["gamma"] = scale.parameter
    return _build_estimates_table(table, label_columns, headers, level)


def _build_estimates_table(
    table: pd.DataFrame,
    label_columns: Sequence[str],
    headers: dict[str, str],
    level: float,
) -> Table:
    """Tabulate the columns in `headers` and the interval, unless they are all NaN."""
    format_number = choose_number_format(table)
    numbers = {
        header: map("{:.4g}".format if name == "gamma" else format_number, table[name])
        for name, header in (headers | _get_interval_headers(level)).items()
        if table[name].notna().any()
    }
    labels = {name: table[name] for name in label_columns}
    return Table.from_columns(labels, numbers, n_grouped=len(labels))


def _get_interval_headers(level: float) -> dict[str, str]:
    return {"ci_lower": f"{100 * level:g}% from", "ci_upper": "to"}


def build_benchmarks_table(
    table: pd.DataFrame, measures: Sequence[str], level: float, scale: Scale
) -> Table:
    """Tabulate each covariate's Γ. `measures` says what each odds ratio compares."""
    headers = {"gamma": scale.parameter}
    if table.ci_lower.notna().any():
        headers |= _get_interval_headers(level)
    return Table.from_columns(
        {"covariate": table.covariate, "odds ratio between": measures},
        {text: map(format_odds_ratio, table[name]) for name, text in headers.items()},
    )


def format_odds_ratio(value: float) -> str:
    if value < 10:
        return f"{value:.2f}"
    return f"{value:.3g}" if value < 100 or value > 1e6 else f"{value:,.0f}"


def build_overlap_table(overlap: pd.DataFrame, all_steps: bool) -> Table:
    """Unless `all_steps`, show the first steps, the last, and each smallest ESS."""
    title, last_step = "Overlap and weights", overlap.step.max()
    if last_step > _MAX_STEPS and not all_steps:
        smallest = overlap.groupby("policy", sort=False, dropna=False).ess.idxmin()
        is_shown = (overlap.step < _MAX_STEPS) | (overlap.step == last_step)
        overlap = overlap[is_shown | overlap.index.isin(smallest)]
        title += " (diagnose() shows every step)"
    propensities = overlap[["min_propensity", "max_propensity"]].to_numpy()
    numbers = {
        "step": overlap.step,
        "followers": map("{:,}".format, overlap.followers),
        "ESS": [f"{x:,.0f}" if x >= 100 else f"{x:.1f}" for x in overlap.ess],
        "mean wt": map(_format_weight, overlap.mean_weight),
        "max wt": map(_format_weight, overlap.max_weight),
        "propensity": map(_format_propensity_range, propensities),
        "unsupported": map(format_percent, overlap.unsupported),
    }
    return Table.from_columns({"policy": overlap.policy}, numbers, title, n_grouped=1)


def describe_worst_balance(worst: WorstBalance, n_steps: int) -> str:
    """Describe the largest SMD, as the continuation of a sentence."""
    where = f"{worst.term} at step {worst.step}" if n_steps > 1 else worst.term
    if worst.policy is not None:
        where += f", for {worst.policy!r}"
    caveat = ", which sampling error could explain" if worst.is_inconclusive else ""
    return f"the largest standardised difference is {worst.smd:.3f} ({where}){caveat}"


def _format_weight(value: float) -> str:
    return f"{value:.2f}" if 0.01 <= value < 100 else f"{value:.3g}"


def _format_propensity_range(ends: Iterable[float]) -> str:
    texts = [f"{p:.{2 if p >= 0.1 else 3 if p >= 0.001 else 4}f}" for p in ends]
    return "-".join(dict.fromkeys(texts))


def build_clipping_table(clipping: pd.DataFrame) -> Table:
    format_number = NumberFormat.from_values([*clipping.estimate, *clipping.unclipped])
    labels = {"": clipping["name"], "method": clipping.method}
    numbers = {
        "rows clipped": map("{:,}".format, clipping.clipped),
        "unclipped": map(format_number, clipping.unclipped),
        "clipped": map(format_number, clipping.estimate),
        "moved by": map(format_number, clipping.moved),
    }
    return Table.from_columns(labels, numbers, "Weight clipping", n_grouped=1)


def build_conditions_block(
    overlap: pd.DataFrame,
    cell_ess: float,
    fit: pd.DataFrame,
    tail_share: float,
    finding_codes: Collection[str],
    balance: WorstBalance | None,
) -> KeyValueBlock:
    """List the conditions of Theorem 3 of Namkoong et al. that the data can check."""
    conditions: dict[str, tuple[bool | None, str]] = {}
    ess = min(overlap.ess.min(), cell_ess)
    conditions["Sample size"] = ess >= MIN_ESS, f"the smallest ESS is {ess:,.0f}"
    ratio = overlap.max_ratio.max()
    text = f"the largest at any step is {_format_weight(ratio)}"
    conditions["Bounded ratios"] = ratio <= 1 / MIN_SUPPORT, text
    support = overlap.min_support.min()
    is_supported = support >= MIN_SUPPORT
    if not (is_supported and "positivity_unchecked" in finding_codes):
        text = f"each propensity is at least {support:.2g} times the policy's"
        conditions["Positivity"] = is_supported, f"{text} probability"
    if balance is not None:
        text = describe_worst_balance(balance, overlap.step.max())
        is_met = None if balance.is_inconclusive else not balance.is_imbalanced
        conditions["Balance"] = is_met, text
    if tail_share:
        share = format_percent(tail_share)
        text = f"one episode accounts for at most {share} of the variance"
        conditions["Light tail"] = tail_share <= MAX_VARIANCE_SHARE, text
    if len(fit):
        text = "full in every fold"
        if not fit.is_full_rank.all():
            text = "aliased columns were dropped in some folds"
        conditions["Basis rank"] = True, text
        p_value = fit.p_value.min()
        text = f"p = {p_value:.2g} for misspecification (tested at {BASIS_P_VALUE:g})"
        conditions["Basis fit"] = not fit.misfits.any(), text
        episodes = format_count(round(fit.shortfall_ess.min()), "episode")
        text = f"the tail beyond it has {episodes}"
        conditions["Worst case"] = "few_tail_episodes" not in finding_codes, text
    return KeyValueBlock(
        [(name, f"{_STATUS[met]}: {text}") for name, (met, text) in conditions.items()],
        "Conditions for valid intervals",
    )


def build_support_blocks(groups: pd.DataFrame) -> list[Block]:
    """Tabulate the groups in which the unsupported decisions concentrate."""
    if groups.empty:
        return []
    labels = {name: groups[name] for name in ("policy", "step", "where")}
    counts = {x: map("{:,}".format, groups[x]) for x in ("decisions", "unsupported")}
    return [Table.from_columns(labels, counts, "Positivity violations", n_grouped=2)]


def describe_support(
    name: object, steps: pd.DataFrame, groups: pd.DataFrame, is_checked: bool
) -> str:
    """`steps` and `groups` are the policy's rows of the two tables of `diagnose`."""
    worst, ess = steps.loc[steps.unsupported.idxmax()], steps.ess.min()
    size = f"an effective sample size of {ess:,.{0 if ess >= 10 else 1}f}"
    if not np.isfinite(steps.max_weight).all():
        return f"These data cannot evaluate {name!r}: its weights overflow."
    if worst.unsupported > 0:
        violation = _describe_violation(worst, groups[groups.step == worst.step])
        if len(steps) > 1:
            violation = f"at step {worst.step}, {violation}"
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
    verb = "barely evaluate" if ess < MIN_ESS else "evaluate"
    return f"These data can {verb} {name!r} {scope}."


def _describe_violation(step: pd.Series, groups: pd.DataFrame) -> str:
    """Say how many decisions of an overlap row lack support, and in which `groups`."""
    text = "it needs an action that is almost never taken in"
    share = f"{format_percent(step.unsupported)} of the episodes"
    if step.deficit:  # the ratios' mean does not identify the rows
        return f"{text} {share}"
    total = int(step.unsupported_rows)
    text += f" {format_count(total, 'decision')} ({share})"
    if groups.empty:
        return text
    count, condition = groups.unsupported.sum(), ", or ".join(groups["where"])
    if count == total:
        quantity = "those" if count == groups.decisions.sum() else "all of them"
    elif count >= _MAJORITY_FRACTION * total:
        quantity = "most of them"
    else:
        quantity = f"{count:,} of them"
    return f"{text}, {quantity} where {condition}"

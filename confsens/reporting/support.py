"""Whether the data can evaluate a policy, and for whom."""

import numpy as np
import pandas as pd

from confsens.data.episodes import MAX_UNSUPPORTED
from confsens.estimators.weights import MIN_ESS
from confsens.reporting.formatting import blank_repeats, format_count, format_percent
from confsens.reporting.summary import Block, Table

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

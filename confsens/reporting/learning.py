"""The header lines, the gain table and the conclusion of a learned policy's summary."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from confsens.arrays import FloatArray
from confsens.learning.backward import Learner
from confsens.learning.objective import Objective
from confsens.reporting.conclusions import (
    finish_sentence,
    format_interval,
)
from confsens.reporting.estimates import build_bounds_table, choose_number_format
from confsens.reporting.header import KeyValuePairs, describe_by_step
from confsens.reporting.rules import StepRule
from confsens.reporting.summary import Block, Table, TextBlock

_METHODS = {
    "linear": "a linear rule, by a convex surrogate for the doubly robust scores",
    "q": "Q-learning: the outcome model's fitted values, regressed on the features",
    "table": "a table: the best lower confidence limit on each level's fitted value",
}


def describe_learner(
    objective: Objective, learner: Learner, steps: Sequence[StepRule], return_name: str
) -> KeyValuePairs:
    method = _METHODS.get(learner.method)
    if method is None:
        min_leaf = min(
            learner.get_min_leaf(sum(step.option_counts.values())) for step in steps
        )
        method = (
            f"a tree of depth {learner.depth} at most on doubly robust scores, with "
            f"{min_leaf:,} or more decisions in a leaf"
        )
    method += "; one rule for all steps" * objective.is_stationary
    verb = "maximise" if objective.sign > 0 else "minimise"
    goal = f"{verb} {_format_target(objective, return_name)}"
    if objective.gamma > 1:
        parameter = objective.bound.scale.parameter
        goal += f", in the worst case at {parameter} = {objective.gamma:g}"
    costs = [
        f"{' then '.join(map(_format_cost, entries))} for {steps[0].format_option(a)}"
        for a, entries in objective.costs.declared.items()
    ]
    return [
        *describe_by_step(
            "Features", [f"~ {step.features.formula.right_side}" for step in steps]
        ),
        ("Learner", method),
        ("Objective", goal + "; may defer" * objective.defer),
        *([("Costs", ", ".join(costs))] if costs else []),
    ]


def _format_target(objective: Objective, return_name: str) -> str:
    # The name of an event's return is already "risk of ...".
    is_event = objective.fits.data.follow_up is not None
    target = f"the {return_name}" if is_event else f"mean {return_name}"
    return f"{target} net of costs" if objective.costs.by_action else target


def _format_cost(entry: float | str) -> str:
    return f"column {entry!r}" if isinstance(entry, str) else f"{float(entry):g}"


def build_budget_blocks(
    objective: Objective, step: StepRule, shares: FloatArray
) -> list[Block]:
    """Return each limit with the policy's (limits, rules) `shares`, and practice's."""
    if not objective.budget:
        return []
    has_steps = shares.shape[1] > 1
    rows = [
        [
            step.format_option(code) + f" at step {t + 1}" * has_steps,
            *(
                f"{100 * x:.4g}%"
                for x in (limit, share, objective.practice_shares[i, t])
            ),
        ]
        for i, (code, limit) in enumerate(objective.budget.items())
        for t, share in enumerate(shares[i])
    ]
    text = "Shares are of the training decisions"
    if objective.costs.n_steps > 1:
        decisions = "each step's decisions" if has_steps else "all steps' decisions"
        text = (
            f"Shares are of {decisions}, estimated under the histories that the policy "
            "would produce"
        )
    text += ", with the sampling weights" * bool(np.ptp(objective.fits.weights)) + "."
    text += " A deferred decision counts as the action taken." * objective.defer
    columns = ["action", "budget", "used", "observed practice"]
    return [Table(columns, rows, title="Budget"), TextBlock([text])]


def build_gain_table(
    table: pd.DataFrame, objective: Objective, level: float, is_rejected: bool
) -> Table:
    subject = "Rejected candidate minus" if is_rejected else "Minus"
    suffix = ", net of costs" * bool(objective.costs.by_action)
    return replace(
        build_bounds_table(table, ["policy"], level, objective.bound.scale),
        title=f"{subject} observed practice, out of fold{suffix}",
    )


def format_learning_conclusion(
    table: pd.DataFrame,
    objective: Objective,
    is_rejected: bool,
    is_unconfirmed: bool,
    no_verdict: str | None,
    return_name: str,
) -> str:
    """Compare a learned policy with practice, at the Γ that it was learned for."""
    row, format_number = table.iloc[-1], choose_number_format(table)
    size = format_number(row.estimate)
    if row.lower != row.upper:
        size = f"between {format_number(row.lower)} and {format_number(row.upper)}"
    size += format_interval(row.ci_lower, row.ci_upper, format_number)
    condition = "if nothing hidden affected the decisions"
    if row.gamma > 1:
        effect = objective.bound.scale.effect.format("a decision")
        condition = f"unless a hidden factor {effect} by over {row.gamma:g} times"
    target = _format_target(objective, return_name)
    text = (
        f"Out of fold, a policy learned this way changes {target} by {size}, "
        f"{condition}."
    )
    reason = "Allowing for sampling error, that does not show a gain in the worst case."
    if no_verdict is not None:
        text, reason = finish_sentence(no_verdict, None), "That shows no gain."
    if is_rejected:
        return (
            f"{text} {reason} So the rule was rejected, and this policy leaves every "
            "decision to usual practice."
        )
    if is_unconfirmed:
        return (
            f"{text} {reason} But usual practice exceeds the budget, so this policy "
            "keeps the rule, which meets it."
        )
    if no_verdict is not None or np.isnan(row.ci_lower):
        return text
    if row.ci_lower <= 0 <= row.ci_upper:
        return f"{text} That does not show a difference from observed practice."
    verb = "raises" if row.ci_lower > 0 else "lowers"
    return f"{text} So it {verb} {target}, compared with observed practice."

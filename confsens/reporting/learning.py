"""A learned policy as text, tables and plots."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from confsens.arrays import FloatArray, make_chunks
from confsens.data.features import Features
from confsens.learning.objective import Objective
from confsens.learning.policy import LearnedRules, StepRule
from confsens.learning.rule_fitting import Learner
from confsens.learning.rules import DEFER, LinearRule, TableRule, TreeRule
from confsens.learning.training import Gain
from confsens.learning.tree import Leaf, Path, Split, Tree, list_leaves
from confsens.reporting.canvas import (
    GREY,
    PLAIN_TEXT,
    Canvas,
    compute_dodge_offsets,
    get_colour,
    wrap_label,
)
from confsens.reporting.summary import Block, Table, TextBlock, Verbatim, format_percent
from confsens.reporting.tables import build_bounds_table, choose_number_format
from confsens.reporting.wording import (
    KeyValuePairs,
    describe_by_step,
    finish_sentence,
    format_change,
    format_interval,
    format_no_verdict,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes


_OPTIONS_PER_TABLE = 3
_METHODS = {
    "linear": "a linear rule, by a convex surrogate for the doubly robust scores",
    "q": "Q-learning: the outcome model's fitted values, regressed on the features",
    "table": "a table: the best lower confidence limit on each level's fitted value",
}
LOADED_POLICY_TEXT = (
    "This policy was loaded from a file. The gain, warnings and notes below were "
    "recorded when it was learned. The file does not identify the training episodes, "
    "so a new analysis evaluates the policy as a fixed rule, which is optimistic on "
    "its training data."
)


def build_coefficient_table(step: StepRule, rule: LinearRule) -> pd.DataFrame:
    """Return the coefficients of `rule`, shape (terms, options)."""
    terms = ["Intercept", *step.features.encoding.names]
    return pd.DataFrame(rule.coefficients.T, terms, rule.options)


def _format_frequency(step: StepRule, count: int) -> str:
    return f"{count:,} ({format_percent(count / step.row_count)})"


def format_split(split: Split, features: Features, is_left: bool = True) -> str:
    """Return the condition for one child of `split`, with the exact threshold."""
    name = features.names[split.feature]
    if split.is_categorical:
        other_levels = features.get_levels(split.feature)
        level = other_levels.pop(int(split.threshold))
        if not is_left and len(other_levels) == 1:
            level, is_left = other_levels[0], True
        return f"{name} {'==' if is_left else '!='} {level!r}"
    return f"{name} {'<=' if is_left else '>'} {_format_exact(split.threshold)}"


def format_condition(path: Path, features: Features) -> str:
    """Return the conjunction of the conditions on `path`, omitting redundant ones."""
    conditions = [
        format_split(split, features, is_left)
        for i, (split, is_left) in enumerate(path)
        if not any(
            later.feature == split.feature
            and later_is_left == (split.is_categorical or is_left)
            for later, later_is_left in path[i + 1 :]
        )
    ]
    return " and ".join(conditions)


def _format_exact(number: float) -> str:
    return repr(float(number)).removesuffix(".0")


def build_rule_blocks(steps: Sequence[StepRule], method: str) -> list[Block]:
    """Return blocks that show each step's rule as if/else code or coefficients."""
    blocks: list[Block] = []
    for t, step in enumerate(steps):
        title = "Rule" if len(steps) == 1 else f"Rule at step {t + 1}"
        if isinstance(step.rule, TreeRule):
            lines = _format_tree_lines(step.rule.tree, step, iter(step.leaf_sizes), "")
            blocks.append(Verbatim(list(lines), title))
        elif isinstance(step.rule, TableRule):
            entries = list(_describe_table(step, step.rule))
            blocks.append(TextBlock(entries, title, is_list=True))
        else:
            blocks += _build_linear_blocks(step, step.rule, method, title)
    if any(DEFER in step.option_counts for step in steps):
        blocks.append(
            TextBlock(["To defer is to leave the decision to usual practice."])
        )
    return blocks


def _describe_table(step: StepRule, rule: TableRule) -> Iterator[str]:
    (name,), levels = step.features.names, step.features.get_levels(0)
    for code in np.unique(rule.actions).tolist():
        chosen = ", ".join(map(repr, compress(levels, rule.actions == code)))
        frequency = _format_frequency(step, step.option_counts.get(code, 0))
        yield f"{step.format_option(code)}, n = {frequency}, if {name} is in [{chosen}]"


def _format_tree_lines(
    tree: Tree, step: StepRule, leaf_sizes: Iterator[int], indent: str
) -> Iterator[str]:
    if isinstance(tree, Leaf):
        frequency = _format_frequency(step, next(leaf_sizes))
        yield f"{indent}{step.format_option(tree.action)}  # n = {frequency}"
        return
    yield f"{indent}if {format_split(tree, step.features)}:"
    yield from _format_tree_lines(tree.left, step, leaf_sizes, indent + "    ")
    yield f"{indent}else:"
    yield from _format_tree_lines(tree.right, step, leaf_sizes, indent + "    ")


def _build_linear_blocks(
    step: StepRule, rule: LinearRule, method: str, title: str
) -> Iterator[Block]:
    extremum = "highest" if rule.sign > 0 else "lowest"
    quantity = "fitted return" if method == "q" else "score"
    yield TextBlock(
        [
            f"Take the option with the {extremum} {quantity} (the first, if tied): its "
            "intercept plus each term times its coefficient."
        ],
        title,
    )
    table = build_coefficient_table(step, rule)
    frequencies = [
        _format_frequency(step, step.option_counts.get(x, 0)) for x in rule.options
    ]
    for chunk in make_chunks(len(rule.options), _OPTIONS_PER_TABLE):
        rows = [
            [term, *map(_format_exact, row[chunk])]
            for term, row in zip(table.index, table.to_numpy(), strict=True)
        ]
        header = ["term", *map(step.format_option, rule.options[chunk])]
        yield Table(header, [*rows, ["chosen in", *frequencies[chunk]]])
    restrictions = []
    for option, guard in rule.guards.items():
        for path, leaf in list_leaves(guard):
            if leaf.action == 0:
                condition = format_condition(path, step.features)
                scope = f"where {condition}" if path else "at this step"
                restrictions.append(f"Never {step.format_option(option)} {scope}.")
    if restrictions:
        yield TextBlock(["Restrictions for positivity (defer if no option remains):"])
        yield TextBlock(restrictions, is_list=True)


def plot_rule(step: StepRule, title: str, ax: Axes | None) -> Axes:
    """Draw one step's rule."""
    rule, n_leaves = step.rule, len(step.leaf_sizes)
    if isinstance(rule, LinearRule):
        canvas = Canvas.from_axes(ax, n_rows=1 + rule.coefficients.shape[1])
        _draw_coefficients(canvas, rule, step)
    elif isinstance(rule, TableRule):
        canvas = Canvas.from_axes(ax, n_rows=len(step.option_counts))
        _draw_option_counts(canvas, step)
    else:
        depth = max(len(path) for path, _ in list_leaves(rule.tree))
        canvas = Canvas.from_axes(ax, n_rows=3 * depth + 1)
        if canvas.owns_figure:
            canvas.figure.set_figwidth(np.clip(1.8 * n_leaves, 5, 40))
        _draw_subtree(canvas.ax, rule.tree, step, enumerate(step.leaf_sizes), 0)
        canvas.ax.set(xlim=(-0.5, n_leaves - 0.5), ylim=(depth + 0.4, -0.4))
        canvas.ax.set_axis_off()
    canvas.ax.set_title(title)
    return canvas.ax


def _get_option_colour(option: int) -> str:
    return GREY if option == DEFER else get_colour(option)


def _draw_option_counts(canvas: Canvas, step: StepRule) -> None:
    options, counts = zip(*step.option_counts.items(), strict=True)
    canvas.ax.barh(range(len(options)), counts, color=get_colour(0))
    canvas.set_row_labels(list(map(step.format_option, options)))
    canvas.label_axes("Training decisions")


def _draw_subtree(
    ax: Axes, tree: Tree, step: StepRule, leaves: Iterator[tuple[int, int]], depth: int
) -> float:
    """Draw `tree` with its leaves at consecutive integer x; return the root's x."""
    if isinstance(tree, Leaf):
        x, size = next(leaves)
        option = wrap_label(step.format_option(tree.action), 20)
        text = f"{option}\nn = {_format_frequency(step, size)}"
        _draw_text_box(
            ax, x, depth, text, edgecolor=_get_option_colour(tree.action), linewidth=2.5
        )
        return x
    child_positions = [
        _draw_subtree(ax, child, step, leaves, depth + 1)
        for child in (tree.left, tree.right)
    ]
    x = sum(child_positions) / 2
    for child_x, edge_label in zip(child_positions, ("yes", "no"), strict=True):
        ax.plot([x, child_x], [depth, depth + 1], color="0.6", linewidth=1)
        _draw_text_box(ax, (x + child_x) / 2, depth + 0.5, edge_label, edgecolor="none")
    _draw_text_box(
        ax, x, depth, wrap_label(format_split(tree, step.features), 28), edgecolor="0.6"
    )
    return x


def _draw_text_box(ax: Axes, x: float, y: float, text: str, **edge_style: Any) -> None:
    box = {"boxstyle": "round,pad=0.4", "facecolor": "white", **edge_style}
    ax.text(x, y, text, ha="center", va="center", size=9, bbox=box, **PLAIN_TEXT)


def _draw_coefficients(canvas: Canvas, rule: LinearRule, step: StepRule) -> None:
    """Draw standardised coefficients of each option relative to the first option."""
    reference, *others = rule.options
    contrasts: FloatArray = rule.sign * (rule.coefficients[1:] - rule.coefficients[0])
    contrasts[:, 0] += contrasts[:, 1:] @ step.term_means
    contrasts[:, 1:] *= step.term_stds
    positions = np.arange(contrasts.shape[1])
    offsets = compute_dodge_offsets(len(others) or 1, 0.8)
    for option, row, offset in zip(others, contrasts, offsets, strict=False):
        colour = _get_option_colour(option)
        canvas.ax.barh(positions + offset, row, 0.8 / len(others), color=colour)
        canvas.add_legend_entry(step.format_option(option), color=colour, linewidth=6)
    canvas.ax.axvline(0, color=GREY, linewidth=0.8)
    names = step.features.encoding.names
    canvas.set_row_labels(["at the mean", *(f"{name} (+1 SD)" for name in names)])
    canvas.label_axes(f"Advantage over {step.format_option(reference)}")


def describe_learner(
    objective: Objective, learner: Learner, rules: LearnedRules, return_name: str
) -> KeyValuePairs:
    steps, method = rules._steps, _METHODS.get(rules._method)
    if method is None:
        min_leaf = min(learner.get_min_leaf(step.row_count) for step in steps)
        method = (
            f"a tree of depth {learner.depth} at most on doubly robust scores, with "
            f"{min_leaf:,} or more decisions in a leaf"
        )
    if objective.is_stationary:
        method += "; one rule for all steps"
    verb = "maximise" if objective.sign > 0 else "minimise"
    goal = f"{verb} {_format_target(objective, return_name)}"
    if objective.gamma > 1:
        parameter = objective.bound.scale.parameter
        goal += f", in the worst case at {parameter} = {objective.gamma:g}"
    if objective.defer:
        goal += "; may defer"
    costs = [
        f"{' then '.join(map(_format_cost, entries))} for {steps[0].format_option(a)}"
        for a, entries in objective.costs.declared.items()
    ]
    return [
        *describe_by_step(
            "Features", [f"~ {step.features.formula.right_side}" for step in steps]
        ),
        ("Learner", method),
        ("Objective", goal),
        *([("Costs", ", ".join(costs))] if costs else []),
    ]


def _format_target(objective: Objective, return_name: str) -> str:
    # The name of an event's return is already "risk of ...".
    is_event = objective.fits.data.follow_up is not None
    target = f"the {return_name}" if is_event else f"mean {return_name}"
    return f"{target} net of costs" if objective.costs.by_action else target


def _format_cost(entry: float | str) -> str:
    return f"column {entry!r}" if isinstance(entry, str) else f"{float(entry):g}"


def _build_budget_blocks(
    objective: Objective, step: StepRule, shares: FloatArray
) -> list[Block]:
    """Return each limit with the policy's (limits, rules) `shares`, and practice's."""
    if not objective.budget:
        return []
    has_steps = shares.shape[1] > 1
    rows = []
    for index, (code, limit) in enumerate(objective.budget.items()):
        for t, share in enumerate(shares[index]):
            suffix = f" at step {t + 1}" if has_steps else ""
            values = limit, share, objective.practice_shares[index, t]
            percentages = [f"{100 * value:.4g}%" for value in values]
            rows.append([step.format_option(code) + suffix, *percentages])
    text = "Shares are of the training decisions"
    if objective.costs.n_steps > 1:
        decisions = "each step's decisions" if has_steps else "all steps' decisions"
        text = (
            f"Shares are of {decisions}, estimated under the histories that the policy "
            "would produce"
        )
    text += ", with the sampling weights." if np.ptp(objective.fits.weights) else "."
    if objective.defer:
        text += " A deferred decision counts as the action taken."
    columns = ["action", "budget", "used", "observed practice"]
    return [Table(columns, rows, title="Budget"), TextBlock([text])]


@dataclass(frozen=True, eq=False)
class GainReport:
    """The comparison with observed practice. `table` has the numbers of `gain`.

    With `is_fallback`, it is for the policy that replaces a rejected candidate.
    """

    objective: Objective
    gain: Gain
    table: pd.DataFrame
    level: float
    return_name: str
    is_fallback: bool = False

    def build_blocks(self, step: StepRule, shares: FloatArray) -> tuple[Block, ...]:
        """Return the tables of the budget, with the policy's `shares`, and the gain."""
        objective = self.objective
        subject = "Rejected candidate minus" if self.is_fallback else "Minus"
        suffix = ", net of costs" if objective.costs.by_action else ""
        table = build_bounds_table(
            self.table, ["policy"], self.level, objective.bound.scale
        )
        title = f"{subject} observed practice, out of fold{suffix}"
        return *_build_budget_blocks(objective, step, shares), replace(
            table, title=title
        )

    def format_conclusion(self) -> str:
        """Compare a learned policy with practice, at the Γ that it was learned for."""
        gain, target = self.gain, _format_target(self.objective, self.return_name)
        size = self._format_size()
        text = f"Out of fold, a policy learned this way changes {target} by {size}."
        reason = (
            "Allowing for sampling error, that does not show a gain in the worst case."
        )
        if gain.withheld_reason is not None:
            sentence = format_no_verdict("the learned policy", gain.withheld_reason)
            text, reason = finish_sentence(sentence, None), "That shows no gain."
        if self.is_fallback:
            return (
                f"{text} {reason} So the rule was rejected, and this policy leaves "
                "every decision to usual practice."
            )
        if gain.is_unconfirmed:
            return (
                f"{text} {reason} But usual practice exceeds the budget, so this "
                "policy keeps the rule, which meets it."
            )
        lower, upper = gain.curves.ci_lower[0, -1], gain.curves.ci_upper[0, -1]
        if gain.withheld_reason is not None or np.isnan(lower):
            return text
        if lower <= 0 <= upper:
            return f"{text} That does not show a difference from observed practice."
        verb = "raises" if lower > 0 else "lowers"
        return f"{text} So it {verb} {target}, compared with observed practice."

    def _format_size(self) -> str:
        """Return the gain with its interval, and the assumption that it needs."""
        row, format_number = self.table.iloc[-1], choose_number_format(self.table)
        size = format_number(row.estimate)
        if row.lower != row.upper:
            size = f"between {format_number(row.lower)} and {format_number(row.upper)}"
        size += format_interval(row.ci_lower, row.ci_upper, format_number)
        if row.gamma == 1:
            return f"{size}, if nothing hidden affected the decisions"
        objective = self.objective
        change = format_change(objective.sensitivity, objective.outcome, "a decision")
        return f"{size}, unless " + change.format(f"over {row.gamma:g}")

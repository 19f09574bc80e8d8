"""The result of `learn_policy`."""

import os
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from confsens.api.diagnostics import Diagnostics
from confsens.api.learned_rules import LearnedRules
from confsens.data.features import build_decision_view, check_complete_history
from confsens.data.preprocessing import FormulaContext
from confsens.diagnostics.checks import Finding, build_finding
from confsens.errors import ConfsensError
from confsens.formula.columns import coerce_new_data
from confsens.learning.rules import DEFER, LinearRule
from confsens.reporting.learning import (
    LOADED_POLICY_TEXT,
    StepRule,
    build_rule_blocks,
    plot_rule,
)
from confsens.reporting.summary import Block, KeyValueBlock, Summary, TextBlock
from confsens.validation import validate_integer, validate_step

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, eq=False, repr=False)
class LearnedPolicy(LearnedRules):
    """A policy from `learn_policy`. Print it for its rules, or pass it to an analysis.

    It is immutable, can be pickled or stored with `to_json`, and holds no row of the
    data.

    Attributes
    ----------
    diagnostics : Diagnostics
        Those of the learned rule's comparison with observed practice.
    rejected_candidate : LearnedPolicy or None
        If the learned rule showed no worst-case gain, that rule. This policy then
        defers everywhere.
    """

    _id_columns: tuple[Hashable, Hashable]
    _header: tuple[tuple[str, str], ...]
    _table: pd.DataFrame
    _comparison: tuple[Block, ...]
    _conclusion: str
    _has_costs: bool
    diagnostics: Diagnostics
    rejected_candidate: LearnedPolicy | None

    def check_evaluation(
        self, name: Hashable, context: FormulaContext, n_steps: int
    ) -> Iterator[Finding]:
        """Report what an analysis of these data evaluates, and what it omits."""
        if self.rejected_candidate is not None:
            yield build_finding("usual_practice_returned", name=name)
            return
        yield from super().check_evaluation(name, context, n_steps)
        if self._has_costs:
            yield build_finding("costs_excluded")

    def predict(self, new_data: Any, step: int | None = None) -> pd.Series:
        """Apply the printed rule to any rows.

        Parameters
        ----------
        new_data : DataFrame, dict, or list of dicts or named tuples
            A row for each decision, with the columns that the features read. Or whole
            episodes of long data, as history terms need: their rows at `step` are used.
            A dict is one row, or maps each column to its values.
        step : int, optional
            Whose rule to apply; by default 1. It is never inferred from a time column.
            A stationary policy accepts any step, and by default labels every row.
            If it has history terms, ``step=1`` declares that rows without earlier rows
            are first decisions.

        Returns
        -------
        pandas.Series
            An action's label for each decision, on the index of `new_data`. Where the
            policy leaves the decision to usual practice it holds "defer" (or
            "(defer)", if an action has that name).
        """
        is_default, step = step is None, 1 if step is None else step
        learned = self._get_step_rule(step)
        formula = learned.features.formula
        all_steps = is_default and self._is_stationary
        new_data = coerce_new_data(new_data, [*formula.columns, *self._id_columns])
        view = build_decision_view(
            new_data, formula, int(step) - 1, *self._id_columns, all_steps=all_steps
        )
        if formula.has_history_terms:
            check_complete_history(
                view, learned.features.time_grid, *self._id_columns, all_steps
            )
        order = np.argsort(view.rows)
        decisions = learned.rule.predict_actions(learned.features.evaluate(view))[order]
        codes, distinct = pd.factorize(decisions)
        labels = pd.Series([self._get_label(code) for code in distinct]).take(codes)
        return labels.set_axis(new_data.index[view.rows[order]]).rename(learned.action)

    def coefficients(self, step: int = 1) -> pd.DataFrame:
        """Return a linear or Q rule's coefficients: terms by options."""
        learned = self._get_step_rule(step)
        if self._method in ("tree", "table"):
            raise ConfsensError(
                f"A {self._method} has no coefficients. Print it for its rules."
            )
        if self.rejected_candidate is not None:
            raise ConfsensError(
                "This policy defers everywhere, so it has no coefficients. Use "
                "rejected_candidate.coefficients() for those of the rejected rule."
            )
        if not isinstance(learned.rule, LinearRule):
            raise ConfsensError(f"The rule at step {step} is a tree. Print the policy.")
        return learned.get_coefficients().rename(columns=self._get_label)

    def tidy(self) -> pd.DataFrame:
        """Return the gain over observed practice, net of any costs.

        The columns are those of `compare_policies`. The estimate and the bounds are out
        of fold, and the limits cover the printed rule's gain. If the candidate was
        rejected, the gain is exactly 0; see `rejected_candidate.tidy()`.
        """
        return self._table.copy()

    def summary(self) -> Summary:
        """Return a report to print; it also has `as_html()` and `as_latex()`."""
        blocks: list[Block] = [
            KeyValueBlock(self._header),
            *build_rule_blocks(self._steps, self._method),
            TextBlock([LOADED_POLICY_TEXT] if self._fingerprints is None else []),
            *self._comparison,
            *self.diagnostics.build_blocks([self._conclusion]),
        ]
        return Summary("A learned policy", blocks)

    def as_latex(self) -> str:
        """Return the summary as LaTeX."""
        return self.summary().as_latex()

    def to_json(self, path: str | os.PathLike[str]) -> None:
        """Write the policy to a JSON file that `load_policy` reads, atomically.

        The file holds the rules, the fitted features and the recorded gain, and no
        training rows. Your own functions in a formula are stored by name only.

        Raises
        ------
        ConfsensError
            If `load_policy` could not read the policy back. Nothing is written.
        PermissionError
            If `path` is read-only. A file with another owner or with hard links keeps
            them, and so is overwritten in place.
        """
        from confsens.api.policy_files import write_policy  # imports msgspec

        write_policy(self, path)

    def plot(self, ax: Axes | None = None, *, step: int = 1) -> Axes:
        """Draw one step's rule on `ax`, or on a new figure, and return the axes."""
        learned = self._get_step_rule(step)
        suffix = f" at step {step} of {len(self._steps)}" * (len(self._steps) > 1)
        return plot_rule(learned, f"The {self!r}{suffix}", ax)

    def _get_step_rule(self, step: int) -> StepRule:
        if self._is_stationary:
            validate_integer("step", step, 1)
            return self._steps[0]
        return self._steps[validate_step("step", step, len(self._steps))]

    def _get_label(self, code: int) -> Any:
        labels = self._steps[0].action_labels
        if code != DEFER:
            return labels[code]
        return "(defer)" if "defer" in labels else "defer"

    def _build_rule_summary(self) -> Summary:
        blocks = build_rule_blocks(self._steps, self._method)
        if self.rejected_candidate is not None:
            blocks.append(TextBlock([self._conclusion]))
        return Summary(f"A {self!r}", blocks)

    def _repr_html_(self) -> str:
        return self._build_rule_summary().as_html()

    def __str__(self) -> str:
        return self._build_rule_summary().as_text()

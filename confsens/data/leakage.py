"""Leakage detection: no formula or policy may read a post-decision column."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import or_

from confsens.data.declaration import StepSpec
from confsens.errors import FormulaError
from confsens.formula.expressions import Expression

# Maps each unavailable column to the reason that error messages give.
type FutureColumns = dict[Hashable, str]


@dataclass(frozen=True, eq=False)
class LeakageChecker:
    """The columns that are unavailable at each step's decision, with reasons.

    `episode_end_columns` are long-format columns that repeat an end-of-episode value on
    every row, so their lags leak too.
    """

    future_columns: tuple[FutureColumns, ...]
    episode_end_columns: Mapping[Hashable, str]
    actions: tuple[Hashable, ...]

    def get_future_columns(self, step: int) -> FutureColumns:
        return {**self.future_columns[step], **self.episode_end_columns}

    def check_references(
        self,
        subject: str,
        references: Iterable[tuple[Hashable, int]],
        step: int,
        may_read_action: bool = False,
    ) -> None:
        """Raise FormulaError if a (column, source step) pair is unknown at `step`."""
        for column, source_step in references:
            reason = self.episode_end_columns.get(column)
            is_allowed = may_read_action and column == self.actions[step]
            if source_step == step and not is_allowed:
                reason = reason or self.future_columns[step].get(column)
            if reason:
                raise FormulaError(
                    f"{subject} reads {column!r} at step {step + 1}, which is the "
                    f"future at that decision (leakage): it is {reason}. Use only "
                    "pre-decision columns (in long data, lag() gives earlier values)."
                )


def build_leakage_checker(
    steps: Sequence[StepSpec],
    is_long: bool,
    terminal: Hashable | None,
    constant_columns: Iterable[Hashable],
) -> LeakageChecker:
    """Infer the post-decision columns from their roles in the formulas."""
    covariates = [_find_covariates(step) for step in steps]
    future_columns = [
        _get_post_decision_columns(step, known, terminal)
        for step, known in zip(steps, accumulate(covariates, or_), strict=True)
    ]
    if not is_long:
        future_columns = _add_later_steps(steps, covariates, future_columns)
    episode_end_columns = dict.fromkeys(
        constant_columns, "an end-of-episode value repeated on every row"
    )
    actions = tuple(step.action for step in steps)
    return LeakageChecker(tuple(future_columns), episode_end_columns, actions)


def find_outcome_columns(steps: Sequence[StepSpec]) -> set[Hashable]:
    """Return the columns that hold the reward at any step."""
    covariates = set().union(*map(_find_covariates, steps))
    return set().union(*(_get_response_columns(s, s.reward, covariates) for s in steps))


def _add_later_steps(
    steps: Sequence[StepSpec],
    covariates: Sequence[set[Hashable]],
    post_decision: Sequence[FutureColumns],
) -> list[FutureColumns]:
    """Add to each step's `post_decision` columns those of wide data's later steps."""
    inputs = [
        columns.union(step.propensity.probability_columns)
        for step, columns in zip(steps, covariates, strict=True)
    ]
    future_columns = []
    for t in range(len(steps)):
        known = set().union(*inputs[: t + 1], *post_decision[:t])
        later_steps = range(len(steps) - 1, t, -1)  # the earliest overwrites the others
        reasons: FutureColumns = {}
        for later in later_steps:
            reason = f"first named by step {later + 1}'s formulas"
            reasons |= dict.fromkeys(inputs[later] - known, reason)
        for later in later_steps:
            for column, reason in post_decision[later].items():
                reasons[column] = f"{reason} of step {later + 1}"
        future_columns.append(reasons | post_decision[t])
    return future_columns


def _get_response_columns(
    step: StepSpec, response: Expression, covariates: set[Hashable]
) -> set[Hashable]:
    """Return its columns, excluding baselines such as y0 in I(y − y0) ~ y0."""
    columns = {r.column for r in response.references if not r.path} - {step.action}
    return columns - covariates or columns


def _find_covariates(step: StepSpec) -> set[Hashable]:
    """Return the right-hand columns that are read at the current step."""
    return {
        reference.column
        for formula in step.formulas
        for factor in formula.factors
        for reference in factor.references
        if not reference.plain_path
    }


def _get_post_decision_columns(
    step: StepSpec, covariates: set[Hashable], terminal: Hashable | None
) -> FutureColumns:
    """Return the columns that `step` records at or after its decision."""
    responses = {
        "the competing event": step.competing,
        "the follow-up time": step.outcome.duration,
        "the outcome": step.reward,
    }
    reasons = {
        column: reason
        for reason, response in responses.items()
        if response is not None
        for column in _get_response_columns(step, response, covariates)
    }
    if len(columns := step.propensity.probability_columns) == 1:
        reasons[columns[0]] = "the probability of the action taken"
    if step.censoring is not None and not step.censors_after:
        reasons[step.censoring.column] = "the censoring indicator"
    reasons[step.action] = "the action"
    if terminal is not None:
        reasons[terminal] = "the terminal indicator"
    return reasons

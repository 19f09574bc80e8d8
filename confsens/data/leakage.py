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
            if source_step == step and not (
                may_read_action and column == self.actions[step]
            ):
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
    covariates = [
        {column for column, is_current in _list_covariate_references(s) if is_current}
        for s in steps
    ]
    cumulative_covariates = accumulate(covariates, or_)
    post_decision = [
        _get_post_decision_columns(step, known)
        for step, known in zip(steps, cumulative_covariates, strict=True)
    ]
    if terminal is not None:
        post_decision = [
            {**each, terminal: "the terminal indicator"} for each in post_decision
        ]
    future_columns = post_decision
    if not is_long:
        future_columns = []
        for step, columns in zip(steps, covariates, strict=True):
            columns.update(step.propensity.probability_columns)
        for t in range(len(steps)):
            known = {step.action for step in steps[:t]}.union(
                *covariates[: t + 1], *post_decision[:t]
            )
            reasons: FutureColumns = {}
            for later in range(len(steps) - 1, t, -1):
                reasons |= dict.fromkeys(
                    covariates[later] - known,
                    f"first named by step {later + 1}'s formulas",
                )
            for later in range(len(steps) - 1, t, -1):
                reasons |= {
                    c: f"{reason} of step {later + 1}"
                    for c, reason in post_decision[later].items()
                }
            future_columns.append(reasons | post_decision[t])
    episode_end_columns = dict.fromkeys(
        constant_columns, "an end-of-episode value repeated on every row"
    )
    return LeakageChecker(
        tuple(future_columns), episode_end_columns, tuple(step.action for step in steps)
    )


def find_outcome_columns(steps: Sequence[StepSpec]) -> set[Hashable]:
    """Return the columns that hold the reward at any step."""
    covariates = {
        column
        for step in steps
        for column, is_current in _list_covariate_references(step)
        if is_current
    }
    return {
        column
        for step in steps
        for column in _get_response_columns(step, step.reward, covariates)
    }


def _get_response_columns(
    step: StepSpec, response: Expression, covariates: set[Hashable]
) -> set[Hashable]:
    """Return its columns, excluding baselines such as y0 in I(y − y0) ~ y0."""
    columns = {
        reference.column for reference in response.references if not reference.path
    }
    columns.discard(step.action)
    return columns - covariates or columns


def _list_covariate_references(step: StepSpec) -> list[tuple[Hashable, bool]]:
    """Return each right-hand column, and whether it is read at the current step."""
    return [
        (reference.column, all(kind == "initial" for kind, _ in reference.path))
        for formula in step.formulas
        for factor in formula.factors
        for reference in factor.references
    ]


def _get_post_decision_columns(
    step: StepSpec, covariates: set[Hashable]
) -> FutureColumns:
    reasons: FutureColumns = dict.fromkeys(
        _get_response_columns(step, step.reward, covariates), "the outcome"
    )
    if len(step.propensity.probability_columns) == 1:
        (column,) = step.propensity.probability_columns
        reasons[column] = "the probability of the action taken"
    if step.censoring is not None and not step.censors_after:
        reasons[step.censoring.column] = "the censoring indicator"
    endings = {
        "the follow-up time": step.outcome.duration,
        "the competing event": step.competing,
    }
    for reason, expression in endings.items():
        if expression is not None:
            reasons = (
                dict.fromkeys(
                    _get_response_columns(step, expression, covariates), reason
                )
                | reasons
            )
    reasons[step.action] = "the action"
    return reasons

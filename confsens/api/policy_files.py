"""Conversion of a `LearnedPolicy` to and from a policy file."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import msgspec
import pandas as pd

from confsens.api.learn import LearnedPolicy
from confsens.api.result import Diagnostics
from confsens.errors import ConfsensError
from confsens.learning.rules import DEFER, TreeRule
from confsens.learning.tree import Leaf
from confsens.reporting.summary import Block, Table, TextBlock
from confsens.storage import schema
from confsens.storage.expression_checker import MAX_POLICY_LENGTH
from confsens.storage.rules import (
    Functions,
    MissingFunctionError,
    decode_step,
    encode_step,
)
from confsens.storage.schema import PathLike, check_condition, check_limit
from confsens.storage.values import (
    decode_labels,
    decode_value,
    encode_value,
    encode_values,
)

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# msgspec, and the constructors of dates, arrays and labels, raise these on bad values.
_CONTENT_ERRORS = (
    msgspec.MsgspecError,
    ValueError,
    TypeError,
    LookupError,
    ArithmeticError,
    RecursionError,
    SyntaxError,
)


@dataclass(frozen=True, eq=False, repr=False)
class RecordedDiagnostics(Diagnostics):
    """The messages that `learn_policy` reported, without the tables behind them."""

    recorded_warnings: tuple[str, ...] = ()
    recorded_notes: tuple[str, ...] = ()

    @property
    def warnings(self) -> tuple[str, ...]:
        return self.recorded_warnings

    @property
    def notes(self) -> tuple[str, ...]:
        return self.recorded_notes

    def plot(self, ax: Axes | None = None, *, show: str = "weights") -> Axes:
        raise ConfsensError(
            "A policy file stores no weights or propensities. Use "
            "diagnose(model, policy).plot()."
        )


def write_policy(policy: LearnedPolicy, path: PathLike) -> None:
    """Write `policy`, after verifying that the content can be loaded."""
    candidate = policy.rejected_candidate
    functions = {
        name: value
        for step in policy._steps
        for factor in step.features.formula.factors
        for name, value in factor.variables.items()
        if callable(value)
    }
    try:
        record = _encode_policy(policy)
        document = schema.Document(
            schema.FORMAT,
            # The lowest version that has the fields, so that more releases read it.
            2 if any(step.features.time_grid for step in record.steps) else 1,
            record,
            None if candidate is None else _encode_policy(candidate),
        )
        content = schema.serialize_document(document)
        _decode_content(content, functions)
    except _CONTENT_ERRORS as error:
        raise ConfsensError(
            f"Cannot store this policy. {_format_reason(error)} To keep the policy as "
            "it is, use pickle."
        ) from error
    schema.write_file(path, content)


def read_policy(path: PathLike, functions: Functions) -> LearnedPolicy:
    content = schema.read_file(path)
    try:
        return _decode_content(content, functions)
    except MissingFunctionError, schema.NewerVersionError:
        raise
    except _CONTENT_ERRORS as error:
        raise ConfsensError(
            f"{str(path)!r} is not a valid policy file. {_format_reason(error)} "
            "Restore the file, or write it again with to_json()."
        ) from error


def _format_reason(error: Exception) -> str:
    return f"{str(error).rstrip('.')}."


def _decode_content(content: bytes, functions: Functions) -> LearnedPolicy:
    document = schema.parse_document(content)
    record = document.rejected_candidate
    candidate = None if record is None else _decode_policy(record, functions, None)
    return _decode_policy(document.policy, functions, candidate)


def _encode_policy(policy: LearnedPolicy) -> schema.Policy:
    episode_column, time_column = policy._id_columns
    method: Any = policy._method
    return schema.Policy(
        method,
        policy._is_stationary,
        encode_values(policy._steps[0].action_labels),
        encode_value(episode_column),
        encode_value(time_column),
        policy._has_costs,
        [encode_step(step) for step in policy._steps],
        schema.Report(
            list(policy._header),
            {str(name): encode_values(x.tolist()) for name, x in policy._table.items()},
            list(map(_encode_block, policy._comparison)),
            list(policy.diagnostics.warnings),
            list(policy.diagnostics.notes),
            policy._conclusion,
        ),
    )


def _decode_policy(
    record: schema.Policy, functions: Functions, candidate: LearnedPolicy | None
) -> LearnedPolicy:
    length = sum(len(f.expression) for x in record.steps for f in x.features.factors)
    check_limit(length, MAX_POLICY_LENGTH, "The total length of the expressions")
    actions = tuple(decode_labels(record.actions, "actions"))
    steps = tuple(decode_step(step, actions, functions) for step in record.steps)
    check_condition(
        len(steps) == 1 or not record.stationary,
        f"A stationary policy must have 1 step, not {len(steps)}.",
    )
    check_condition(
        candidate is None or all(x.rule == TreeRule(Leaf(DEFER)) for x in steps),
        "A policy with a rejected_candidate must defer everywhere.",
    )
    id_columns = decode_value(record.episode_column), decode_value(record.time_column)
    hash(id_columns)  # raises TypeError on a list
    report = record.report
    gain = {name: list(map(decode_value, x)) for name, x in report.gain.items()}
    return LearnedPolicy(
        _method=record.method,
        _steps=steps,
        _training=None,
        _is_stationary=record.stationary,
        _id_columns=id_columns,
        _header=tuple(report.description),
        _table=pd.DataFrame(gain),
        _comparison=tuple(map(_decode_block, report.blocks)),
        _conclusion=report.conclusion,
        _has_costs=record.has_costs,
        diagnostics=RecordedDiagnostics(
            pd.DataFrame(),
            (),
            recorded_warnings=tuple(report.warnings),
            recorded_notes=tuple(report.notes),
        ),
        rejected_candidate=candidate,
    )


def _encode_block(block: Block) -> schema.TextTable | schema.Text:
    if isinstance(block, TextBlock):
        return schema.Text(block.title, list(block.paragraphs), block.is_list)
    assert isinstance(block, Table)
    rows = [list(row) for row in block.rows]
    return schema.TextTable(
        block.title, list(block.header), rows, block.n_label_columns
    )


def _decode_block(record: schema.TextTable | schema.Text) -> Block:
    if isinstance(record, schema.Text):
        return TextBlock(record.paragraphs, record.title, record.is_list)
    width = len(record.header)
    check_condition(
        record.label_column_count <= width
        and all(len(x) == width for x in record.rows),
        f"The rows and label_column_count of a table must fit its {width} columns.",
    )
    return Table(record.header, record.rows, record.label_column_count, record.title)

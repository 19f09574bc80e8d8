"""The policy file of docs/policy-files.md: its records, and its reading and writing.

Every later release must read these records. A change to them requires a new version.
The members of a union are identified by their tag, in the field "type".
"""

import json
import os
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta, Struct

from confsens.arrays import FloatArray
from confsens.errors import ConfsensError, LimitError

FORMAT = "confsens-policy"
VERSION = 2
MAX_FILE_BYTES = 100_000_000
_LINE_WIDTH = 88

type Count = Annotated[int, Meta(ge=0, le=2**53)]
type PathLike = str | os.PathLike[str]
type Matrix = list[list[float]]
type NonEmpty[T] = Annotated[list[T], Meta(min_length=1)]


class Header(Struct):
    """The fields that all versions share."""

    format: str
    version: Annotated[int, Meta(ge=1)]


class Record(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """A JSON object with no other fields than the declared ones."""


class NonFinite(Record, tag="float"):
    value: Literal["inf", "-inf", "nan"]


class TextScalar(Record, tag="scalar"):
    """A scalar that JSON has no type for, as text."""

    kind: Literal["date", "time", "decimal", "timedelta", "bytes"]
    value: str


class Timestamp(Record, tag="timestamp"):
    value: str
    time_zone: str | None = None


class Period(Record, tag="period"):
    ordinal: int
    frequency: str


class Interval(Record, tag="interval"):
    left: Value
    right: Value
    closed: Literal["left", "right", "both", "neither"]


class Collection(Record, tag="collection"):
    kind: Literal["list", "tuple", "set"]
    items: list[Value]


class Dictionary(Record, tag="dictionary"):
    items: list[tuple[Value, Value]]


class NumpyValue(Record, tag="numpy"):
    """A NumPy scalar or array. Its dtype determines the precision of a comparison."""

    dtype: Literal[
        "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32",
        "uint64", "float16", "float32", "float64", "str", "object",
    ]  # fmt: skip
    value: Value


type Value = (
    bool
    | int
    | float
    | str
    | NonFinite
    | TextScalar
    | Timestamp
    | Period
    | Interval
    | Collection
    | Dictionary
    | NumpyValue
    | None
)


class Center(Record, tag="center"):
    mean: NonEmpty[float]


class Standardize(Record, tag="standardize"):
    mean: NonEmpty[float]
    sum_of_squares: NonEmpty[Annotated[float, Meta(ge=0)]]
    row_count: Annotated[int, Meta(ge=2, le=2**53)]


class BSpline(Record, tag="bs"):
    knots: NonEmpty[float]
    degree: Annotated[int, Meta(ge=0, le=25)]


class CubicSpline(Record):
    knots: Annotated[list[float], Meta(min_length=2)]
    constraints: Matrix | None


class NaturalSpline(CubicSpline, tag="cr"):
    pass


class CyclicSpline(CubicSpline, tag="cc"):
    pass


class TensorProduct(Record, tag="te"):
    constraints: Matrix | None


class ConstantInput(Record, tag="constant"):
    """A transform whose training input was constant. It evaluates to 0."""


class Unfitted(Record, tag="unfitted"):
    """A transform inside a history term that is not evaluated at this step."""


type Transform = (
    Center
    | Standardize
    | BSpline
    | NaturalSpline
    | CyclicSpline
    | TensorProduct
    | ConstantInput
    | Unfitted
)


class Factor(Record):
    """An expression, the meaning of its names, and its fitted state."""

    expression: str
    columns: NonEmpty[Value]
    levels: NonEmpty[Value] | None = None
    transforms: list[Transform] = []
    variables: dict[str, Value] = {}
    imports: dict[str, str] = {}
    functions: list[str] = []
    initial_is_label: bool = False


class Categories(Record):
    column: Value
    labels: list[Value]
    ordered: bool
    is_float32: bool = False


class BlockFactor(Record):
    factor: Count
    contrast: Matrix | None = None


class TimeGrid(Record):
    start: float | None
    interval: Annotated[float, Meta(gt=0)] | None
    kind: Literal["number", "duration", "date", "label"] = "number"
    labels: list[Value] = []


class Features(Record):
    formula: str
    factors: list[Factor]
    terms: list[NonEmpty[Count]]
    categories: list[Categories]
    design_columns: list[str]
    design_blocks: list[NonEmpty[BlockFactor]]
    time_grid: TimeGrid | None = None  # from version 2


class ThresholdSplit(Record, tag="threshold"):
    feature: str
    threshold: float
    left: Count
    right: Count


class LevelSplit(Record, tag="level"):
    feature: str
    level: Value
    left: Count
    right: Count


class ActionLeaf(Record, tag="leaf"):
    action: Value
    row_count: Count


class GuardLeaf(Record, tag="leaf"):
    allowed: bool


class TreeRule(Record, tag="tree"):
    nodes: NonEmpty[ThresholdSplit | LevelSplit | ActionLeaf]


class Option(Record):
    action: Value
    intercept: float
    coefficients: list[float]


class Guard(Record):
    action: Value
    nodes: NonEmpty[ThresholdSplit | LevelSplit | GuardLeaf]


class LinearRule(Record, tag="linear"):
    select: Literal["highest", "lowest"]
    options: NonEmpty[Option]
    guards: list[Guard]
    column_means: list[float]
    column_standard_deviations: list[float]


class TableRule(Record, tag="table"):
    actions: NonEmpty[Value]


class ActionCount(Record):
    action: Value
    row_count: Annotated[int, Meta(ge=1, le=2**53)]


class Step(Record):
    action_column: Value
    rule: TreeRule | LinearRule | TableRule
    features: Features
    action_counts: NonEmpty[ActionCount]


class TextTable(Record, tag="table"):
    title: str
    header: NonEmpty[str]
    rows: list[list[str]]
    label_column_count: Count


class Text(Record, tag="text"):
    title: str
    paragraphs: list[str]
    is_list: bool


class Report(Record):
    """What `learn_policy` reported. It has no effect on predictions."""

    description: NonEmpty[tuple[str, str]]
    gain: dict[str, list[Value]]
    blocks: list[TextTable | Text]
    warnings: list[str]
    notes: list[str]
    conclusion: str


class Policy(Record):
    method: Literal["tree", "linear", "q", "table"]
    stationary: bool
    actions: NonEmpty[Value]
    episode_column: Value
    time_column: Value
    has_costs: bool
    steps: NonEmpty[Step]
    report: Report


class Document(Record):
    format: str
    version: int
    policy: Policy
    rejected_candidate: Policy | None


class NewerVersionError(ConfsensError):
    """The file's format version is later than `VERSION`."""


def check_condition(condition: object, message: str) -> None:
    if not condition:
        raise ConfsensError(message)


def check_limit(value: int, limit: int, name: str) -> None:
    if value > limit:
        raise ConfsensError(f"{name} is {value:,}, above the limit of {limit:,}.")


def check_unique(items: Sequence[Any], name: str) -> None:
    check_condition(len(set(items)) == len(items), f"{name} has duplicate entries.")


def get_item[T](items: Sequence[T], index: int, name: str) -> T:
    check_condition(
        index < len(items),
        f"{name} index {index} is out of range for {len(items)} entries.",
    )
    return items[index]


def build_matrix(rows: list[list[float]], column_count: int, name: str) -> FloatArray:
    check_condition(
        rows and all(len(row) == column_count for row in rows),
        f"{name} must have at least one row, and {column_count} values in each.",
    )
    return np.array(rows, dtype=float)


def serialize_document(document: Document) -> bytes:
    return (_format_json(msgspec.to_builtins(document), "") + "\n").encode()


def parse_document(content: bytes) -> Document:
    if len(content) > MAX_FILE_BYTES:
        raise LimitError(f"The file exceeds the limit of {MAX_FILE_BYTES:,} bytes.")
    content = content.removeprefix(b"\xef\xbb\xbf")  # some editors add a BOM
    header = msgspec.json.decode(content, type=Header)
    if header.format != FORMAT:
        raise ConfsensError(f"format is {header.format!r}, not {FORMAT!r}.")
    if header.version > VERSION:
        raise NewerVersionError(
            f"The policy file has format version {header.version}, but this release "
            f"reads versions up to {VERSION}. Upgrade confsens."
        )
    return msgspec.json.decode(content, type=Document)


def read_file(path: PathLike) -> bytes:
    with _validate_path(path).open("rb") as file:
        return file.read(MAX_FILE_BYTES + 1)


def write_file(path: PathLike, content: bytes) -> None:
    """Replace `path` atomically, unless the new file would differ in its metadata."""
    target = _validate_path(path).resolve()
    if not target.parent.is_dir():
        raise ConfsensError(
            f"The directory {str(target.parent)!r} does not exist. Create it first."
        )
    temporary = target.with_name(f".confsens-{uuid.uuid4().hex}.tmp")
    try:
        with temporary.open("xb") as file:
            if target.exists():
                target.open("ab").close()  # a rename would ignore a read-only mode
                temporary.chmod(target.stat().st_mode)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if target.exists() and _get_ownership(target) != _get_ownership(temporary):
            target.write_bytes(content)
        else:
            os.replace(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)


def _get_ownership(path: Path) -> tuple[int, int, int]:
    """Return the owner, the group and the number of hard links."""
    status = path.stat()
    return status.st_uid, status.st_gid, status.st_nlink


def _validate_path(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise ConfsensError(f"path must be a str or a Path, not {type(path).__name__}.")
    result = Path(path).expanduser()
    if result.exists() and not result.is_file():
        raise ConfsensError(f"path {str(path)!r} is not a regular file. Name a file.")
    return result


def _format_json(value: Any, indent: str) -> str:
    """Indent `value`, keeping short objects and lists of numbers on one line."""
    line = json.dumps(value, ensure_ascii=False, allow_nan=False)
    if not isinstance(value, dict | list | tuple) or len(indent + line) <= _LINE_WIDTH:
        return line
    inner = indent + "  "
    if isinstance(value, dict):
        brackets = "{}"
        items = [
            f"{_format_json(key, inner)}: {_format_json(item, inner)}"
            for key, item in value.items()
        ]
    elif all(isinstance(item, int | float) for item in value):
        return line
    else:
        brackets, items = "[]", [_format_json(item, inner) for item in value]
    body = ",\n".join(inner + item for item in items)
    return f"{brackets[0]}\n{body}\n{indent}{brackets[1]}"

"""The policy file format, as documented in docs/policy-files.md.

Every later release must read these records. A change to them requires a new version.
The members of a union are identified by their tag, in the field "type".
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

FORMAT = "confsens-policy"
VERSION = 2

type Count = Annotated[int, Meta(ge=0, le=2**53)]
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

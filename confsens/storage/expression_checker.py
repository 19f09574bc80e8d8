"""Validation of a stored expression against an allowlist, and bounds on its cost.

The tables list the functions, methods and attributes that an expression may use.
Entries may be added but never removed, because existing files depend on them. None may
perform I/O, call a function by name, or allocate memory in proportion to an argument's
value, unless `ExpressionChecker` restricts that argument.
"""

import ast
import builtins
import datetime
import math
import operator
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from numbers import Number, Real
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd

from confsens.errors import FormulaError
from confsens.formula.design import MAX_COLUMNS
from confsens.formula.rewriting import HELPERS
from confsens.storage.schema import check_limit
from confsens.storage.values import MAX_INTEGER_BITS, MAX_TEXT_LENGTH

MAX_LENGTH = 10_000
# Totals over expressions. A step's bounds a prediction, and a policy's bounds loading.
MAX_STEP_LENGTH = 250_000
MAX_POLICY_LENGTH = 2_000_000
MAX_DEPTH = 64
_MAX_VARIABLE_ITEMS = 2_000_000
_MAX_DECIMALS = 300
_DYNAMIC = object()  # a value that is not known until evaluation
# On Python integers, text and lists these can allocate any amount of memory, and a
# column's type is not known until evaluation. So they go through `apply_operator`.
OPERATORS = {"Mult": operator.mul, "Pow": operator.pow, "Mod": operator.mod}
_LINEAR_OPERATORS = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Div": operator.truediv,
    "FloorDiv": operator.floordiv,
}
_CONTAINERS = (list, tuple, set, dict, np.ndarray)


def _qualify_names(module: str, names: str) -> list[str]:
    return [f"{module}.{name}" for name in names.split()]


SPLINES = _qualify_names("patsy", "bs cr cc te")
TRANSFORMS = SPLINES + _qualify_names("patsy", "center standardize scale")
CONTRASTS = _qualify_names("patsy", "Treatment Sum Poly Helmert Diff ContrastMatrix")
# Their first argument is a list of columns.
REDUCTIONS = _qualify_names(
    "numpy",
    "sum mean median min max std any all nansum nanmean nanmedian nanmin nanmax",
)
POWERS = _qualify_names("numpy", "power square")
HISTORY_TERMS = ("lag", "first", "cumulative")

_UNARY_FUNCTIONS = [
    *_qualify_names(
        "numpy",
        "abs absolute fabs sign sqrt cbrt square exp exp2 expm1 log log2 log10 log1p "
        "sin cos tan arcsin arccos arctan sinh cosh tanh arcsinh arctanh floor ceil "
        "trunc rint isnan isfinite logical_not nan_to_num array asarray",
    ),
    *_qualify_names("pandas", "isna isnull notna notnull to_datetime to_numeric"),
    *_qualify_names("pandas", "Timestamp Timedelta"),
    *_qualify_names("math", "log exp sqrt"),
    *_qualify_names("builtins", "abs float int list"),
    "patsy.I",
]
_BINARY_FUNCTIONS = [
    *_qualify_names(
        "numpy",
        "minimum maximum fmin fmax power hypot arctan2 logaddexp logical_and "
        "logical_or logical_xor round isin digitize",
    ),
    "builtins.round",
]
# The largest number of positional arguments, which excludes `out` and `dtype`.
FUNCTIONS = {
    **dict.fromkeys(_UNARY_FUNCTIONS, 1),
    **dict.fromkeys(_BINARY_FUNCTIONS + REDUCTIONS + CONTRASTS, 2),
    **dict.fromkeys(_qualify_names("numpy", "where clip select interp linspace"), 3),
    **dict.fromkeys(["builtins.range", "pandas.cut", "patsy.C"], 3),
    **dict.fromkeys(TRANSFORMS, 7),
}
METHODS = {
    "abs", "clip", "round", "fillna", "combine_first", "isna", "isnull", "notna",
    "notnull", "isin", "between", "where", "mask", "eq", "ne", "lt", "le", "gt", "ge",
    "astype", "map", "apply", "to_numpy", "str.lower", "str.upper", "str.strip",
    "str.len", "str.startswith", "str.endswith", "str.contains", "dt.total_seconds",
    "dt.day_name", "dt.month_name", "dt.normalize",
}  # fmt: skip
ATTRIBUTES = {
    "values", "cat.codes", "dt.year", "dt.quarter", "dt.month", "dt.day", "dt.hour",
    "dt.minute", "dt.dayofweek", "dt.day_of_week", "dt.weekday", "dt.dayofyear",
    "dt.day_of_year", "dt.days", "dt.date",
}  # fmt: skip
ACCESSORS = ("str", "dt", "cat")
KEYWORDS = {
    "x", "df", "knots", "degree", "include_intercept", "lower_bound", "upper_bound",
    "constraints", "center", "rescale", "ddof", "contrast", "levels", "reference",
    "omit", "scores", "col", "k", "initial", "axis", "a_min", "a_max", "min", "max",
    "lower", "upper", "left", "right", "inclusive", "decimals", "ndigits", "value",
    "other", "nan", "default", "bins", "labels", "include_lowest", "ordered", "na",
    "case", "regex", "num", "days", "hours", "unit", "utc",
}  # fmt: skip
DTYPES = {"int", "float", "bool", "str", "category", "int64", "float32", "float64"}
CONSTANTS = _qualify_names("numpy", "pi e inf nan") + _qualify_names("math", "pi e inf")

# The names that a formula can use without an import.
DEFAULT_IMPORTS = {
    "np": "numpy",
    **{n: f"numpy.{n}" for n in ("log", "log2", "log10", "exp", "sqrt")},
    **{
        name.partition(".")[2]: name
        for name in FUNCTIONS
        if name.startswith(("patsy.", "builtins."))
    },
}

_MODULES = {"numpy": np, "pandas": pd, "math": math}
_NAMESPACES = {**_MODULES, "builtins": builtins, "patsy": SimpleNamespace(**HELPERS)}
IMPORTABLE_OBJECTS: dict[str, Any] = {
    **_MODULES,
    **{
        name: getattr(_NAMESPACES[name.partition(".")[0]], name.partition(".")[2])
        for name in FUNCTIONS
    },
}


def parse_source(source: str) -> ast.expr:
    """Parse `source`, within the limits on length and depth."""
    if len(source) > MAX_LENGTH:
        raise FormulaError(f"it is longer than {MAX_LENGTH:,} characters")
    try:
        root = ast.parse(source, mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise FormulaError("it is not a valid Python expression") from error
    nodes: list[ast.AST] = [root]
    for _ in range(MAX_DEPTH):
        nodes = [child for node in nodes for child in ast.iter_child_nodes(node)]
    if nodes:
        raise FormulaError(f"it is nested more than {MAX_DEPTH} levels deep")
    return root


class ExpressionChecker:
    """Raises FormulaError on any syntax or name that is not explicitly allowed.

    `transform_calls` collects (call, qualified name, is inside a history term).
    `generated_item_count` sums the size arguments of `range` and `linspace`.
    """

    def __init__(
        self,
        is_column: Callable[[ast.AST], bool],
        variables: Mapping[str, Any],
        imports: Mapping[str, str],
        functions: Collection[str],
    ) -> None:
        self.is_column, self.variables, self.functions = is_column, variables, functions
        self.imports = {
            name: target
            for name, target in {**DEFAULT_IMPORTS, **imports}.items()
            if name not in variables and name not in functions
        }
        self.transform_calls: list[tuple[ast.Call, str, bool]] = []
        self.generated_item_count = 0
        self._variable_item_count = 0
        self._variable_text_length = 0
        self._history_depth = 0
        self._container_count = 0

    def get_qualified_name(self, node: ast.expr) -> str | None:
        """Return the library object that `node` names, such as "numpy.log"."""
        match node:
            case ast.Name(name):
                return self.imports.get(name)
            case ast.Attribute(ast.Name(name) as base, attribute) if (
                name in self.imports
                and not (self.is_column(node) or self.is_column(base))
            ):
                return f"{self.imports[name]}.{attribute}"
        return None

    def check_node(self, node: ast.expr, allows_spline: bool = False) -> Any:
        """Check `node`, and return its value if that is a known constant."""
        if self.is_column(node):
            return _DYNAMIC
        match node:
            case ast.Constant(bool() | int() | float() | str() | None):
                return node.value
            case ast.Name(name) if name in self.variables:
                return self._check_variable(node, self.variables[name])
            case ast.Attribute() if self.get_qualified_name(node) in CONSTANTS:
                pass
            case ast.Attribute():
                self._check_member(node, ATTRIBUTES)
            case ast.List(items) | ast.Tuple(items) | ast.Set(items):
                return self._check_container(node, items)
            case ast.Dict(keys, values) if all(keys):
                self._check_container(node, [*filter(None, keys), *values])
                return {}
            case ast.UnaryOp(sign, operand):
                value = self.check_node(operand)
                if isinstance(sign, ast.USub) and isinstance(value, int | float):
                    return -value
            case ast.BinOp():
                return self._check_arithmetic(node)
            case ast.BoolOp(_, operands):
                self._check_nodes(operands)
            case ast.IfExp(test, body, orelse):
                self._check_nodes([test, body, orelse])
            case ast.Compare(left, _, comparators):
                # The rewriter duplicates the inner operands of a chained comparison.
                if any(
                    isinstance(child, ast.Compare) and len(child.ops) > 1
                    for operand in comparators[:-1]
                    for child in ast.walk(operand)
                ):
                    raise _build_error(node, "nests chained comparisons")
                self._check_nodes([left, *comparators])
            case ast.Subscript(ast.Attribute(receiver, "str"), index):
                self.check_node(receiver)
                is_slice = isinstance(index, ast.Slice)
                self._check_nodes(ast.iter_child_nodes(index) if is_slice else [index])
            case ast.Call():
                return self._check_call(node, allows_spline)
            case _:
                raise _build_error(node)
        return _DYNAMIC

    def _check_nodes(self, nodes: Iterable[Any]) -> list[Any]:
        return [self.check_node(node) for node in nodes]

    def _check_variable(self, node: ast.expr, value: Any) -> Any:
        """Count every use of a variable, because + concatenates text and lists."""
        items: Any = [value]
        if isinstance(value, _CONTAINERS):
            self._container_count += 1
            items = value.values() if isinstance(value, dict) else value
            if any(isinstance(item, _CONTAINERS) for item in items):
                raise _build_error(node, "is a nested list")
        self._variable_item_count += len(items)
        self._variable_text_length += max(
            (len(item) for item in items if isinstance(item, str | bytes)), default=0
        )
        for total, limit, name in (
            (self._variable_item_count, _MAX_VARIABLE_ITEMS, "item count"),
            (self._variable_text_length, MAX_TEXT_LENGTH, "text length"),
        ):
            check_limit(total, limit, f"the {name} of its variables, over all uses,")
        return value

    def _check_container(self, node: ast.expr, items: list[ast.expr]) -> list[Any]:
        """Allow scalars only, because broadcasting multiplies the sizes of axes."""
        count = self._container_count
        values = self._check_nodes(items)
        if self._container_count > count or any(map(self.is_column, ast.walk(node))):
            raise _build_error(node, "must contain scalar constants only")
        self._container_count += 1
        return values

    def _check_arithmetic(self, node: ast.BinOp) -> Any:
        name = type(node.op).__name__
        if name not in {*OPERATORS, *_LINEAR_OPERATORS, "BitAnd", "BitOr"}:
            raise _build_error(node)
        operands = self._check_nodes([node.left, node.right])
        is_constant = all(isinstance(x, int | float) for x in operands)
        if name in OPERATORS:
            if is_constant:
                return apply_operator(name, *operands)
            for operand in operands:
                if operand is not _DYNAMIC:
                    require_numbers(operand)
        elif is_constant and name in _LINEAR_OPERATORS:
            return _LINEAR_OPERATORS[name](*operands)
        return _DYNAMIC

    def _check_member(self, node: ast.Attribute, allowed: Collection[str]) -> str:
        """Check a method or an attribute of a value, and return its name."""
        name, receiver = node.attr, node.value
        if (
            isinstance(receiver, ast.Attribute)
            and receiver.attr in ACCESSORS
            and not self.is_column(receiver)
        ):
            name, receiver = f"{receiver.attr}.{name}", receiver.value
        if name not in allowed:
            raise _build_error(node)
        self.check_node(receiver)
        return name

    def _check_call(self, node: ast.Call, allows_spline: bool) -> Any:
        function = node.func
        operands = [*node.args, *(keyword.value for keyword in node.keywords)]
        name = function.id if isinstance(function, ast.Name) else None
        if any(keyword.arg is None for keyword in node.keywords):
            raise _build_error(node)
        if name == "Q" and len(operands) == 1:
            self._check_option(operands[0])
        elif name in HISTORY_TERMS:
            self._history_depth += 1
            self._check_nodes(operands)
            self._history_depth -= 1
        elif name in self.functions:
            self._check_nodes(operands)
        else:
            for keyword in node.keywords:
                if keyword.arg not in KEYWORDS:
                    raise _build_error(node, f"has the keyword {keyword.arg!r}")
            target = self.get_qualified_name(function)
            if target is not None and target in FUNCTIONS:
                if len(node.args) > FUNCTIONS[target]:
                    raise _build_error(node, "has too many positional arguments")
                return self._check_function(node, target, operands, allows_spline)
            if not isinstance(function, ast.Attribute):
                raise _build_error(function)
            method = self._check_member(function, METHODS)
            self._check_method(node, method, operands)
        return _DYNAMIC

    def _check_function(
        self, node: ast.Call, name: str, operands: list[ast.expr], allows_spline: bool
    ) -> Any:
        if name in TRANSFORMS:
            self._check_transform(node, name, allows_spline)
        elif name == "patsy.I" and node.args:
            self.check_node(node.args[0], allows_spline)
            self._check_nodes(operands[1:])
        elif name == "patsy.C" or name in CONTRASTS:
            data_count = min(len(node.args), int(name == "patsy.C"))
            self._check_nodes(operands[:data_count])
            for operand in operands[data_count:]:
                self._check_option(operand)
        elif name in REDUCTIONS or name == "numpy.select":
            list_count = 2 if name == "numpy.select" else 1
            for operand in operands[:list_count]:
                if isinstance(operand, ast.List | ast.Tuple):
                    self._check_nodes(operand.elts)
                else:
                    self.check_node(operand)
            options = self._check_nodes(operands[list_count:])
            if name in REDUCTIONS:
                _check_magnitudes(node, options, 1)  # the axis
        else:
            return self._check_size_arguments(node, name, self._check_nodes(operands))
        return _DYNAMIC

    def _check_size_arguments(
        self, node: ast.Call, name: str, values: list[Any]
    ) -> Any:
        """Bound the arguments whose value determines the cost of the call."""
        if name in ("builtins.list", "builtins.range", "numpy.linspace"):
            self._container_count += 1
        if name in ("builtins.range", "numpy.linspace"):
            sizes = values if name == "builtins.range" else values[2:]
            if name == "numpy.linspace" and not (
                len(node.args) >= 2 and all(isinstance(x, Real) for x in values[:2])
            ):
                raise _build_error(node, "must start with two constant numbers")
            _check_magnitudes(node, sizes, 10 * MAX_COLUMNS)
            self.generated_item_count += sum(abs(int(size)) for size in sizes)
        elif name.endswith(".round"):
            _check_magnitudes(node, values[min(len(node.args), 1) :], _MAX_DECIMALS)
        elif name == "pandas.cut":
            names = ["x", "bins", "right"][: len(node.args)]
            names += [str(keyword.arg) for keyword in node.keywords]
            bins = dict(zip(names, values, strict=True)).get("bins")
            if not isinstance(bins, _CONTAINERS):
                raise _build_error(node, "must have a list as bins")
        return _DYNAMIC

    def _check_transform(self, node: ast.Call, name: str, allows_spline: bool) -> None:
        if name in SPLINES and not allows_spline:
            raise _build_error(node, "must be a whole factor, or a transform's input")
        if not isinstance(node.func, ast.Name):
            raise _build_error(node.func)
        self.transform_calls.append((node, name, self._history_depth > 0))
        values = [self.check_node(argument, allows_spline) for argument in node.args]
        sizes = values[1:2] if name in SPLINES[:3] else []
        for keyword in node.keywords:
            if keyword.arg == "constraints":
                self._check_option(keyword.value)
            elif keyword.arg in ("df", "degree"):
                sizes.append(self.check_node(keyword.value))
            else:
                self.check_node(keyword.value)
        _check_magnitudes(node, [x for x in sizes if x is not None], MAX_COLUMNS)

    def _check_method(
        self, node: ast.Call, name: str, operands: list[ast.expr]
    ) -> None:
        argument = operands[0] if len(operands) == 1 else None
        argument_name = getattr(argument, "id", None)
        if name in ("map", "apply") and argument_name in self.functions:
            if self.is_column(operands[0]):
                raise _build_error(node, "names both a column and a function")
            return
        if name == "astype" and argument is not None:
            dtype = getattr(argument, "value", None)
            if argument_name is not None:
                dtype = self.variables.get(argument_name, argument_name)
            elif isinstance(argument, ast.Attribute):
                dtype = str(self.get_qualified_name(argument)).removeprefix("numpy.")
            if isinstance(dtype, str) and dtype in DTYPES:
                return
        values = self._check_nodes(operands)
        # Series.apply calls any method that a string names.
        if name in ("astype", "apply") or (name == "to_numpy" and values):
            raise _build_error(node)
        if name == "map" and not (values and isinstance(values[0], dict)):
            raise _build_error(node, "must have a dict or a named function")
        if name == "round":
            _check_magnitudes(node, values, _MAX_DECIMALS)
        if name == "str.contains" and not (
            node.args
            and isinstance(values[0], str)
            and not re.search(r"[*+?{(]", values[0])
        ):
            raise _build_error(node, "must have a pattern without repetition or groups")

    def _check_option(self, node: ast.expr) -> None:
        """Check a contrast, levels, constraints or a name. These may be nested."""
        if isinstance(node, ast.Name) and (
            node.id in self.variables or self.get_qualified_name(node) in CONTRASTS
        ):
            return
        literal = node
        if (
            isinstance(node, ast.Call)
            and self.get_qualified_name(node.func) == "numpy.array"
            and (len(node.args), node.keywords) == (1, [])
        ):
            literal = node.args[0]
        with suppress(ValueError, TypeError):
            ast.literal_eval(literal)
            if not any(isinstance(child, ast.Call) for child in ast.walk(literal)):
                return
        self.check_node(node)


def apply_operator(name: str, left: Any, right: Any) -> Any:
    """Apply the operator whose `ast` class name is `name`."""
    if not (isinstance(left, int) and isinstance(right, int)):
        return OPERATORS[name](require_numbers(left), require_numbers(right))
    bit_count = left.bit_length() + right.bit_length()
    if name == "Pow":
        bit_count = (left.bit_length() - 1) * max(right, 0)
    if bit_count > MAX_INTEGER_BITS:
        raise FormulaError(f"an integer result exceeds {MAX_INTEGER_BITS:,} bits")
    return OPERATORS[name](left, right)


def require_numbers(value: Any) -> Any:
    """Return `value` as fixed-width numbers or durations, or raise FormulaError."""
    if isinstance(value, int) and value.bit_length() > 63:
        return float(value)
    if isinstance(value, Number | datetime.timedelta):
        return value
    if isinstance(value, pd.Series | np.ndarray | np.generic):
        if value.dtype.kind in "biufm":
            return value
        if pd.api.types.infer_dtype(np.ravel(value)) in (
            "integer", "floating", "mixed-integer-float", "boolean",
        ):  # fmt: skip
            return value.astype(float)
    raise FormulaError("the operands of *, ** and % must be numbers")


def _check_magnitudes(node: ast.expr, values: list[Any], limit: int) -> None:
    if not all(isinstance(x, int | np.integer) and abs(x) <= limit for x in values):
        raise _build_error(node, f"must have constant integer sizes up to {limit:,}")


def _build_error(node: ast.expr, reason: str = "is not allowed") -> FormulaError:
    return FormulaError(f"{ast.unparse(node)[:80]} {reason}")

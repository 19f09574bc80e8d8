"""Resolution of an expression's names, and rewriting of its column accesses.

The rewrite records which columns are read at which steps before any code runs, and lets
a column share its name with a helper such as `C`. `Expression` defines the names in the
generated code that start with an underscore.
"""

import ast
import builtins
import inspect
import keyword
import re
import unicodedata
from collections.abc import Generator, Hashable, Iterable, Mapping
from contextlib import contextmanager
from itertools import pairwise
from types import FrameType, ModuleType
from typing import Any

import cloudpickle
import numpy as np
import pandas as pd
import patsy.builtins

from confsens.errors import ConfsensError, FormulaError
from confsens.formula.frames import CategoricalValues, get_raw_column, suggest_column
from confsens.formula.history import ColumnReference, find_action_columns
from confsens.formula.operators import EQUALITY_FUNCTIONS
from confsens.validation import unwrap_scalar, validate_integer

_PACKAGE = __name__.partition(".")[0]

HELPERS: dict[str, Any] = {
    **{name: getattr(patsy.builtins, name) for name in patsy.builtins.__all__},
    "C": CategoricalValues,
    "np": np,
}
FALLBACKS: dict[str, Any] = {
    **vars(builtins),
    **{name: getattr(np, name) for name in ("log", "log2", "log10", "exp", "sqrt")},
}

_R_FUNCTIONS = {"factor": "C(x)", "ns": "cr(x, df=4)", "poly": "x + I(x**2)"}

TRANSFORM_FUNCTION = "_apply_transform"
_HISTORY_FUNCTIONS = ("lag", "first", "cumulative")
# These would operate across the episodes of one step, not within an episode.
_ROW_ORDER_METHODS = {
    "shift", "diff", "cumsum", "cumprod", "cummax", "cummin", "rolling", "expanding",
    "ewm", "pct_change", "ffill", "bfill", "roll",
}  # fmt: skip
# A column passed to one of these functions or methods may have missing values.
MISSING_VALUE_FUNCTIONS = {
    "fillna", "combine_first", "isna", "isnull", "notna", "notnull", "isnan",
    "isfinite", "nan_to_num", "fmax", "fmin", "nanmax", "nanmin", "nanmean",
    "nanmedian", "nansum",
}  # fmt: skip


class Scope(dict[str, Any]):
    """Variables by name, serialised with cloudpickle to support local functions."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle_scope, (cloudpickle.dumps(dict(self)),)


def capture_caller_scope(texts: Iterable[str]) -> Scope:
    """Return the variables named in `texts` from the first frame outside confsens."""
    frame = inspect.currentframe()
    while frame is not None and _is_package_frame(frame):
        frame = frame.f_back
    variables = {**frame.f_globals, **frame.f_locals} if frame else {}
    # Python stores identifiers in this normal form.
    names = re.findall(r"[^\W\d]\w*", unicodedata.normalize("NFKC", " ".join(texts)))
    return Scope({name: variables[name] for name in names if name in variables})


def _is_package_frame(frame: FrameType) -> bool:
    module = str(frame.f_globals.get("__name__"))
    is_doctest = frame.f_code.co_filename.startswith("<doctest")
    return module.partition(".")[0] == _PACKAGE and not is_doctest


def _unpickle_scope(payload: bytes) -> Scope:
    return Scope(cloudpickle.loads(payload))


def quote_column(name: Hashable) -> str:
    """Return the source of an expression that reads the column `name`."""
    if isinstance(name, str) and name.isidentifier() and not keyword.iskeyword(name):
        return name
    return f"Q({name!r})"


def _normalize_name(name: Any) -> Any:
    return unicodedata.normalize("NFKC", name) if isinstance(name, str) else name


class NameResolver:
    """Resolves the names in `text`, and records the caller's `variables` it uses."""

    def __init__(
        self, text: str, frame: pd.DataFrame, scope: Mapping[str, Any]
    ) -> None:
        self.text, self.frame, self.scope = text, frame, scope
        self.variables = Scope()
        self.bound_names: set[str] = set()

    def get_source_name(self, node: ast.expr) -> Any:
        """Return a name as written. The parser normalises it: "µ" becomes Greek mu."""
        if self.text.isascii():
            return self.match_column(ast.unparse(node))
        return self.match_column(ast.get_source_segment(self.text, node))

    def match_column(self, name: Any) -> Any:
        """Return `name`, or else the only column with the same Unicode normal form."""
        if not isinstance(name, str) or name in self.frame.columns:
            return name
        normalized = _normalize_name(name)
        matches = [x for x in self.frame.columns if _normalize_name(x) == normalized]
        return matches[0] if len(matches) == 1 else name

    def resolve_variable(self, node: ast.Name, is_value: bool) -> ast.expr:
        name = node.id
        if name in self.bound_names or name in ("C", "I"):
            return node
        value = self.scope.get(name)
        if name in self.scope and (is_value or callable(value)):
            if isinstance(value, pd.DataFrame) or (
                isinstance(value, pd.Series | np.ndarray | list)
                and getattr(value, "shape", None) != ()
                and len(value) == len(self.frame)
            ):
                raise FormulaError(
                    f"{self.text!r} uses {name!r}, which is a variable and not a "
                    "column, so its rows cannot be matched to episodes. Add the values "
                    "to the data, and name the column."
                )
            self.variables[name] = value
        elif name not in HELPERS and (
            name not in FALLBACKS or (is_value and name == self.text.strip())
        ):
            raise self.build_name_error(name)
        return node

    def build_name_error(self, name: Any) -> ConfsensError:
        if str(name) in _R_FUNCTIONS and f"{name}(" in self.text:
            return FormulaError(
                f"{self.text!r} calls {name}(), an R function. Use "
                f"{_R_FUNCTIONS[name]}."
            )
        if name == "strata" and re.search(r"strata\s*\(", self.text):
            return FormulaError(
                f"{self.text!r} calls strata(), which gives each level a baseline "
                "hazard. It must be a term of a Surv() outcome formula, or of its "
                "censoring formula. Elsewhere, use C()."
            )
        hint = suggest_column(self.frame, name)
        if any(
            (f"mean {column!r}?" in hint or str(name) in re.split(r"\W", str(column)))
            and not str(column).isidentifier()
            for column in self.frame.columns
        ):
            hint += ' Write a name with spaces or symbols as Q("my column").'
        subject = repr(name)
        if name != self.text:
            subject = f"{self.text!r} names {name!r}, which"
        return FormulaError(f"{subject} is not a column of the data. {hint}")

    def evaluate_constant(self, node: ast.expr) -> Any:
        if isinstance(node, ast.Name) and node.id in self.scope:
            return self.scope[node.id]
        try:
            return ast.literal_eval(node)
        except (ValueError, TypeError) as error:
            raise FormulaError(
                f"In {self.text!r}, {ast.unparse(node)} must be a constant."
            ) from error


def format_column_access(column: Hashable) -> str:
    return f"_view.column({column!r})"


def _parse_code(source: str) -> ast.expr:
    return ast.parse(source, mode="eval").body


def _wrap_node(function: str, node: ast.expr) -> ast.expr:
    return ast.Call(_parse_code(function), [node], [])


def list_logical_operands(node: ast.expr) -> list[ast.expr]:
    """Return the leaves of the tree of and, or and not whose root is `node`."""
    match node:
        case ast.BoolOp(_, children):
            pass
        case ast.BinOp(left, ast.BitAnd() | ast.BitOr(), right):
            children = [left, right]
        case ast.UnaryOp(ast.Not() | ast.Invert(), child) | ast.Call(
            ast.Name("I"), [child]
        ):
            children = [child]
        case _:
            return [node]
    return [leaf for child in children for leaf in list_logical_operands(child)]


class Rewriter(NameResolver, ast.NodeTransformer):
    """Rewrites the syntax tree of `text`, and records its column `references`."""

    def __init__(
        self,
        text: str,
        frame: pd.DataFrame,
        scope: Mapping[str, Any],
        is_long: bool,
        action: Hashable | None,
    ) -> None:
        super().__init__(text, frame, scope)
        self.is_long, self.action = is_long, action
        self.references: list[ColumnReference] = []
        self.path: tuple[tuple[str, int], ...] = ()
        self.handled_columns: set[Hashable] = set()
        # Arithmetic is in float64, except where pandas' rounding decides a comparison.
        self.keeps_float32 = False
        self.logical_operands: set[ast.AST] = set()

    def rewrite_root(self, root: ast.expr) -> ast.expr:
        """Rewrite a whole expression, and find its operands if it is a condition.

        Only the outermost logic counts: np.where() would read an unknown as true.
        """
        match root:
            case ast.Call(ast.Name("C"), [condition, *_]) | condition:
                operands = list_logical_operands(condition)
        self.logical_operands = set(operands) if len(operands) > 1 else set()
        return self.visit(root)

    def visit(self, node: ast.AST) -> Any:
        """Rewrite `node`, and check at run time that it does not aggregate rows."""
        start, outer = len(self.references), self.keeps_float32
        self.keeps_float32 |= isinstance(node, ast.Compare | ast.Attribute)
        is_row_wise, function_name = isinstance(node, ast.Compare), None
        if isinstance(node, ast.Call):
            function_name = getattr(node.func, "attr", getattr(node.func, "id", None))
            is_row_wise = any(
                isinstance(argument, ast.List | ast.Tuple)
                and not all(isinstance(item, ast.Constant) for item in argument.elts)
                for argument in node.args[:1]
            )
        rewritten = super().visit(node)
        self.keeps_float32 = outer
        columns = {reference.column for reference in self.references[start:]}
        if function_name in MISSING_VALUE_FUNCTIONS:
            self.handled_columns |= columns
        if is_row_wise and columns:
            rewritten = _wrap_node("_view.require_rows", rewritten)
        if node in self.logical_operands and columns:
            inputs = [(r.column, r.path) for r in self.references[start:]]
            return _parse_code(
                f"_self.mask_operand(_view, {ast.unparse(rewritten)}, {inputs!r})"
            )
        return rewritten

    def visit_Name(self, node: ast.Name) -> ast.expr:
        name = self.get_source_name(node)
        if name in self.frame.columns and node.id not in self.bound_names:
            return self._rewrite_column(name)
        return self.resolve_variable(node, is_value=True)

    def visit_Lambda(self, node: ast.Lambda) -> ast.AST:
        self.bound_names |= {argument.arg for argument in node.args.args}
        return self.generic_visit(node)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if node.attr in _ROW_ORDER_METHODS:
            raise FormulaError(
                f"{self.text!r} uses {node.attr}, which depends on the order of rows "
                "and would mix episodes. Use lag(), first() or cumulative(), or "
                "precompute the column."
            )
        dotted_name = self.get_source_name(node)
        if dotted_name in self.frame.columns:  # R's `base.line`
            return self._rewrite_column(dotted_name)
        if node.attr in ("map", "apply"):
            receiver = _wrap_node("_ops.decode_labels", self.visit(node.value))
        elif node.attr in ("cat", "str"):
            receiver = self.visit(node.value)
        else:
            receiver = self._rewrite_argument(node.value)
        return ast.Attribute(receiver, node.attr)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        name = node.func.id if isinstance(node.func, ast.Name) else None
        operands = [*node.args, *(keyword.value for keyword in node.keywords)]
        if name == "Q" and len(operands) == 1:
            column = self.evaluate_constant(operands[0])
            return self._rewrite_column(self.match_column(column))
        if name == "by_action":
            return self._rewrite_action_term(operands)
        if name in _HISTORY_FUNCTIONS:
            return self._rewrite_history_term(name, node)
        function_name = getattr(node.func, "attr", name)
        is_equality = function_name in EQUALITY_FUNCTIONS
        arguments = []
        if isinstance(node.func, ast.Name):
            function = self.resolve_variable(node.func, is_value=False)
            resolved = self.variables.get(node.func.id, HELPERS.get(node.func.id))
            if hasattr(resolved, "__patsy_stateful_transform__"):
                function = _parse_code(TRANSFORM_FUNCTION)
                arguments = [
                    _parse_code(f"{name}.__patsy_stateful_transform__"),
                    _parse_code("_view.transform_state"),
                    _parse_code(f"(_self.text, {node.col_offset})"),
                ]
        elif is_equality and isinstance(node.func, ast.Attribute):
            function = self.visit(node.func.value)
        else:
            function = self.visit(node.func)
        if is_equality:  # the wrapper checks the operands, and then decodes their text
            function = _parse_code(
                f"_ops.wrap_function(_view, ({ast.unparse(function)}), "
                f"{function_name!r}, is_attribute={name is None})"
            )
        keeps_labels = is_equality or name in ("C", "I")
        rewrite = self.visit if keeps_labels else self._rewrite_argument
        arguments += map(rewrite, node.args)
        keywords = [ast.keyword(k.arg, rewrite(k.value)) for k in node.keywords]
        return ast.Call(function, arguments, keywords)

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        name = "logical_and" if isinstance(node.op, ast.And) else "logical_or"
        return self._build_operator_call(name, *node.values)

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if isinstance(node.op, ast.Not | ast.Invert):
            return self._build_operator_call("logical_not", node.operand)
        return ast.UnaryOp(
            node.op, self._build_operator_call("promote_bool_to_int", node.operand)
        )

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        if isinstance(node.op, ast.BitXor):
            raise FormulaError(f"In {self.text!r}, write a power as ** and not as ^.")
        if isinstance(node.op, ast.BitOr) and ast.unparse(node.left) == "1":
            raise FormulaError(
                f"{self.text!r} is a random effect, which is not supported. Use "
                "cluster= for the intervals, or C() for an intercept for each level."
            )
        if isinstance(node.op, ast.BitAnd | ast.BitOr):
            name = "logical_and" if isinstance(node.op, ast.BitAnd) else "logical_or"
            return self._build_operator_call(name, node.left, node.right)
        # Products and powers of integers can overflow int64 silently.
        is_product = isinstance(node.op, ast.Mult | ast.Pow)
        promotion = "promote_to_float" if is_product else "promote_bool_to_int"
        left = self._build_operator_call(promotion, node.left)
        right = self._build_operator_call(promotion, node.right)
        if not self.keeps_float32:
            left, right = (_wrap_node("_ops.widen_float32", x) for x in (left, right))
        return ast.BinOp(left, node.op, right)

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        return self._build_operator_call(
            "select_where", node.test, node.body, node.orelse
        )

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        operands = [node.left, *node.comparators]
        if any(
            isinstance(operand, ast.BinOp)
            and isinstance(operand.op, ast.BitAnd | ast.BitOr)
            for operand in operands
        ):
            raise FormulaError(
                f"In {self.text!r}, & and | bind tighter than a comparison. Write "
                "'and' and 'or', or put each comparison in parentheses."
            )
        pairs = pairwise(map(self._rewrite_operand, operands))
        calls = [
            f"_ops.compare(_view, {type(op).__name__!r}, {left}, {right})"
            for op, (left, right) in zip(node.ops, pairs, strict=True)
        ]
        if len(calls) == 1:
            return _parse_code(calls[0])
        return _parse_code(f"_ops.logical_and({', '.join(calls)})")

    def _build_operator_call(self, name: str, *operands: ast.expr) -> ast.expr:
        return _parse_code(
            f"_ops.{name}({', '.join(map(self._rewrite_operand, operands))})"
        )

    def _rewrite_operand(self, node: ast.expr) -> str:
        """Rewrite an operand. A builtin such as `id` counts as a missing column."""
        rewritten = self.visit(node)
        if isinstance(rewritten, ast.Name):
            resolved = {**FALLBACKS, **HELPERS, **self.variables}.get(rewritten.id)
            is_function_or_module = callable(resolved) or isinstance(
                resolved, ModuleType
            )
            if is_function_or_module and rewritten.id not in self.bound_names:
                raise self.build_name_error(rewritten.id)
        return f"({ast.unparse(rewritten)})"

    def _rewrite_argument(self, node: ast.expr) -> ast.expr:
        """Rewrite the input of a function or method, which gets text as text."""
        start, rewritten = len(self.references), self.visit(node)
        if len(self.references) == start or isinstance(node, ast.Starred):
            return rewritten
        return _wrap_node("_view.decode_text", rewritten)

    def _rewrite_column(self, name: Any) -> ast.expr:
        if not isinstance(name, Hashable) or name not in self.frame.columns:
            raise self.build_name_error(name)
        name = unwrap_scalar(name)
        self.references.append(ColumnReference(name, self.path))
        return _parse_code(format_column_access(name))

    def _rewrite_action_term(self, operands: list[ast.expr]) -> ast.expr:
        """Rewrite `by_action`, which reads the action and every action's column."""
        if self.action is None:
            raise FormulaError(
                f"{self.text!r} depends on the action taken, so it is valid only on "
                "the right side of an outcome formula or in basis=. In a propensity "
                "formula or a policy, name the columns themselves."
            )
        if len(operands) != 1:
            raise FormulaError(f"In {self.text!r}, write by_action('score_{{}}').")
        template = self.evaluate_constant(operands[0])
        columns = find_action_columns(template, self.action, self.frame)
        columns = {key: unwrap_scalar(name) for key, name in columns.items()}
        self.references += [
            ColumnReference(name, self.path)
            for name in (self.action, *columns.values())
        ]
        return _parse_code(
            f"_select_by_action(_view, {str(template)!r}, {self.action!r}, {columns!r})"
        )

    def _rewrite_history_term(self, name: str, node: ast.Call) -> ast.expr:
        if not self.is_long:
            raise FormulaError(
                f"{self.text!r} uses {name}(), which requires long data: pass episode= "
                "and time=. In wide data, name the earlier column."
            )
        names = ["col", "k", "initial"] if name == "lag" else ["col"]
        arguments = dict(zip(names, node.args, strict=False))
        arguments.update({str(keyword.arg): keyword.value for keyword in node.keywords})
        if (
            "col" not in arguments
            or set(arguments) - set(names)
            or len(node.args) > len(names)
        ):
            raise FormulaError(
                f"In {self.text!r}, write lag(col, k=1, initial=value), first(col) or "
                "cumulative(col)."
            )
        k = 1
        if "k" in arguments:
            k = validate_integer("A lag's k", self.evaluate_constant(arguments["k"]), 1)
        kind = "strict lag" if name == "lag" and "initial" not in arguments else name
        column, start = arguments["col"], len(self.references)
        with self._enter_history_term(kind, k):
            if isinstance(column, ast.Constant):
                code = ast.unparse(self._rewrite_column(column.value))
            else:
                code = ast.unparse(self.visit(column))
        inner = f"lambda _view: {code}"
        if len(self.references) > start:
            inner = f"lambda _view: _view.require_rows({code})"
        if name == "first":
            return _parse_code(f"_view.get_first({inner})")
        if name == "cumulative":
            # A sum of fitted transforms depends on the view's state: it is not cached.
            is_stateful = f"{TRANSFORM_FUNCTION}(" in code
            key = None if is_stateful else f"(_self.key, {node.col_offset})"
            return _parse_code(f"_view.compute_cumulative({inner}, {key})")
        if "initial" not in arguments:
            return _parse_code(f"_view.compute_lag({inner}, {k})")
        lagged = self.references[-1].column if self.references else None
        if code != format_column_access(lagged):
            lagged = None
        with self._enter_history_term("initial", k):
            initial = self._rewrite_initial(arguments["initial"], lagged)
        return _parse_code(
            f"_view.compute_lag({inner}, {k}, lambda _view: {initial}, {lagged!r})"
        )

    def _rewrite_initial(self, node: ast.expr, lagged: Hashable | None) -> str:
        """Rewrite `initial=`. A string is a column name unless it is a lagged label."""
        text = node.value if isinstance(node, ast.Constant) else None
        if isinstance(text, str) and text in self.frame.columns:
            labels = (
                () if lagged is None else get_raw_column(self.frame, lagged).unique()
            )
            if text not in pd.Index(labels, dtype=object):
                return ast.unparse(self._rewrite_column(text))
        return self._rewrite_operand(node)

    @contextmanager
    def _enter_history_term(self, kind: str, k: int) -> Generator[None]:
        outer = self.path
        self.path = (*outer, (kind, k))
        yield
        self.path = outer

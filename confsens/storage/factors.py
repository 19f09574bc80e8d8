"""Conversion of a formula's factors to and from the schema."""

import ast
import copy
import itertools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import pandas as pd

from confsens.errors import ConfsensError, FormulaError
from confsens.formula.design import MAX_COLUMNS
from confsens.formula.expressions import Expression, normalize_source, parse_expression
from confsens.formula.rewriting import Rewriter, format_column_access
from confsens.spec.scope import Scope
from confsens.storage import allowlist, arithmetic, schema
from confsens.storage.checks import check_condition, check_limit, check_unique
from confsens.storage.expression_checker import ExpressionChecker, parse_source
from confsens.storage.transforms import decode_transforms, encode_transforms
from confsens.storage.values import (
    decode_labels,
    decode_value,
    encode_value,
    encode_values,
)

_ARITHMETIC = "_arithmetic"
_MAX_CANDIDATES = 1_000

type Functions = Mapping[str, Any]


class MissingFunctionError(ConfsensError):
    """A stored expression calls a function that is not in `functions`."""


@dataclass(frozen=True, eq=False)
class DecodedFactor:
    """`width` is the column count of a numeric factor, or None if it is unknown.

    `length` counts the characters of its source and the items that it generates.
    """

    expression: Expression
    levels: list[Any] | None
    transform_state: dict[Any, Any]
    width: int | None
    length: int


def encode_factor(
    expression: Expression, levels: list[Any] | None, transform_state: dict[Any, Any]
) -> schema.Factor:
    """Return the record that parses to the same code as `expression`."""
    with _report_expression(
        expression.text,
        " Precompute the column, or move the code into a named function and pass that "
        "to load_policy(functions=...).",
    ):
        check_condition(not expression.allows_missing, "it allows missing values")
        for record in _list_candidates(expression):
            _, checker, parse = _check_expression(record, expression.variables)
            with suppress(FormulaError):
                if parse().code == _bound_arithmetic(expression, checker).code:
                    break
        else:
            raise FormulaError("its names cannot be resolved without the training data")
        return msgspec.structs.replace(
            record,
            levels=None if levels is None else encode_values(levels),
            transforms=encode_transforms(expression.text, checker, transform_state),
        )


def decode_factor(record: schema.Factor, functions: Functions) -> DecodedFactor:
    for name in record.functions:
        if name not in functions:
            raise MissingFunctionError(
                f"The stored expression {record.expression[:200]!r} calls {name}(), "
                "and a policy file contains no function definitions. If you trust the "
                f"file, pass functions={{{name!r}: {name}}} to load_policy."
            )
    with _report_expression(record.expression):
        root, checker, parse = _check_expression(record, functions)
        states, width = decode_transforms(record, root, checker)
        levels = record.levels and decode_labels(record.levels, "levels")
        length = len(record.expression) + checker.generated_item_count
        return DecodedFactor(parse(), levels, states, width, length)


def parse_factor_text(text: str) -> ast.expr:
    return parse_source(normalize_source(text))


@contextmanager
def _report_expression(text: str, remedy: str = "") -> Iterator[None]:
    try:
        yield
    except (ConfsensError, ArithmeticError) as error:
        raise FormulaError(
            f"The expression {text[:200]!r} is not valid in a policy file: "
            f"{str(error).rstrip('.')}.{remedy}"
        ) from error


def _list_candidates(expression: Expression) -> Iterator[schema.Factor]:
    """Yield records for `expression`, one for each value of what it does not retain.

    The parser inlines the variables in `Q(name)` and `lag(x, k)`, and it reads the data
    to decide whether `initial="A"` is a label or a column.
    """
    columns = list(dict.fromkeys(r.column for r in expression.references))
    variables, imports, functions = {}, {}, []
    for name, value in sorted(expression.variables.items()):
        targets = [k for k, v in allowlist.IMPORTABLE_OBJECTS.items() if v is value]
        if targets:
            if allowlist.DEFAULT_IMPORTS.get(name) not in targets:
                imports[name] = targets[0]
        elif callable(value):
            functions.append(name)
        elif name != _ARITHMETIC:
            variables[name] = encode_value(value)
    lags = sorted({k for r in expression.references for _, k in r.path})
    inlined: dict[str, list[Any]] = {}
    for node in ast.walk(parse_factor_text(expression.text)):
        match node:
            case ast.Call(ast.Name("Q"), [ast.Name(name)]):
                inlined[name] = columns
            case ast.Call(ast.Name("lag"), arguments, keywords):
                for k in arguments[1:2] + [x.value for x in keywords if x.arg == "k"]:
                    if isinstance(k, ast.Name):
                        inlined[k.id] = lags
    inlined = {name: x for name, x in inlined.items() if name not in variables}
    candidates = itertools.product((False, True), *inlined.values())
    for is_label, *values in itertools.islice(candidates, _MAX_CANDIDATES):
        all_variables = variables | dict(
            zip(inlined, encode_values(values), strict=True)
        )
        yield schema.Factor(
            expression.text,
            encode_values(columns),
            variables=dict(sorted(all_variables.items())),
            imports=imports,
            functions=functions,
            initial_is_label=is_label,
        )


def _check_expression(
    record: schema.Factor, functions: Functions
) -> tuple[ast.expr, ExpressionChecker, Any]:
    """Return the checked syntax tree, its checker, and a function that parses it."""
    variables = {name: decode_value(x) for name, x in record.variables.items()}
    scope = _build_scope(record, variables, functions)
    frame = _build_placeholder_frame(record, variables)
    source = normalize_source(record.expression)

    def is_column(node: ast.AST) -> bool:
        """Ask the rewriter, so that both resolve dotted and Unicode names equally."""
        base = node
        while isinstance(base, ast.Attribute):
            base = base.value
        if not isinstance(base, ast.Name):
            return False
        rewriter = Rewriter(source, frame, scope, is_long=True, action=None)
        with suppress(FormulaError):
            code = ast.unparse(rewriter.visit(copy.deepcopy(node)))
            return any(
                code == format_column_access(r.column) for r in rewriter.references
            )
        return False

    root = parse_source(source)
    checker = ExpressionChecker(is_column, variables, record.imports, record.functions)
    checker.check_node(root, allows_spline=True)

    def parse_checked_expression() -> Expression:
        expression = parse_expression(record.expression, frame, scope, True)
        check_condition(expression.references, "it reads no column")
        return _bound_arithmetic(replace(expression, variables=scope), checker)

    return root, checker, parse_checked_expression


def _build_scope(
    record: schema.Factor, variables: dict[str, Any], functions: Functions
) -> Scope:
    names = [*variables, *record.imports, *record.functions]
    check_unique(names, "the list of variables, imports and functions")
    for name in names:
        check_condition(
            name.isidentifier() and not name.startswith("_") and name not in ("C", "I"),
            f"the name {name!r} is reserved or starts with an underscore",
        )
    scope = Scope(variables)
    for name, target in record.imports.items():
        check_condition(
            target in allowlist.IMPORTABLE_OBJECTS,
            f"the import {target} is not allowed",
        )
        scope[name] = allowlist.IMPORTABLE_OBJECTS[target]
    for name in record.functions:
        scope[name] = functions[name]
        check_condition(
            not hasattr(scope[name], "__patsy_stateful_transform__"),
            f"{name} is a custom stateful transform",
        )
    return scope


def _build_placeholder_frame(
    record: schema.Factor, variables: dict[str, Any]
) -> pd.DataFrame:
    """Return a frame that makes the parser resolve names as on the training data."""
    check_limit(len(record.columns), MAX_COLUMNS, "its column count")
    columns = decode_labels(record.columns, "columns")
    for column in columns:  # the rewriter inserts its repr into the code
        try:
            ast.literal_eval(repr(column))
        except ValueError, SyntaxError:
            raise FormulaError(f"the column name {column!r} is not a literal") from None
    values = [x for x in columns if isinstance(x, str) and record.initial_is_label]
    # The parser rejects a list variable that has one item per row.
    lengths = {len(x) for x in variables.values() if pd.api.types.is_list_like(x)}
    row_count = next(n for n in itertools.count(len(values)) if n not in lengths)
    column_values = pd.Series(values, dtype=object).reindex(range(row_count))
    frame = pd.DataFrame(dict.fromkeys(range(len(columns)), column_values))
    return frame.set_axis(pd.Index(columns, dtype=object, tupleize_cols=False), axis=1)


def _bound_arithmetic(expression: Expression, checker: ExpressionChecker) -> Expression:
    """Route products, powers and remainders through `arithmetic`."""
    if _ARITHMETIC in expression.variables:
        return expression

    def build_call(name: str, *arguments: ast.expr) -> ast.Call:
        return ast.Call(ast.Attribute(ast.Name(_ARITHMETIC), name), list(arguments), [])

    class Transformer(ast.NodeTransformer):
        def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
            self.generic_visit(node)
            name = type(node.op).__name__
            if name not in arithmetic.OPERATORS:
                return node
            return build_call(
                "apply_operator", ast.Constant(name), node.left, node.right
            )

        def visit_Call(self, node: ast.Call) -> ast.expr:
            self.generic_visit(node)
            base, dot, attribute = ast.unparse(node.func).partition(".")
            if f"{checker.imports.get(base)}{dot}{attribute}" in allowlist.POWERS:
                node.args = [build_call("require_numbers", x) for x in node.args]
            return node

    return replace(
        expression,
        code=ast.unparse(Transformer().visit(ast.parse(expression.code, mode="eval"))),
        variables=Scope({**expression.variables, _ARITHMETIC: arithmetic}),
    )

"""Conversion of a step's rule and its features to and from the schema."""

import ast
import copy
import itertools
import math
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np
import pandas as pd

from confsens.data.features import Features, TimeGrid
from confsens.errors import ConfsensError, FormulaError
from confsens.formula.design import MAX_COLUMNS
from confsens.formula.frames import normalize_label
from confsens.formula.matrices import DesignEncoding
from confsens.formula.parsing import (
    Expression,
    Formula,
    export_parameters,
    import_parameters,
    normalize_source,
    parse_expression,
)
from confsens.formula.rewriting import Rewriter, Scope, format_column_access
from confsens.learning.policy import StepRule
from confsens.learning.rules import DEFER, LinearRule, TableRule, TreeRule
from confsens.learning.tree import Leaf, Split, Tree, list_leaves
from confsens.storage import expression_checker, schema
from confsens.storage.expression_checker import (
    DEFAULT_IMPORTS,
    IMPORTABLE_OBJECTS,
    MAX_STEP_LENGTH,
    OPERATORS,
    POWERS,
    ExpressionChecker,
    parse_source,
)
from confsens.storage.schema import (
    build_matrix,
    check_condition,
    check_limit,
    check_unique,
    get_item,
)
from confsens.storage.values import (
    decode_labels,
    decode_value,
    encode_value,
    encode_values,
)

MAX_TREE_DEPTH = 256
_SPLITS = (schema.LevelSplit, schema.ThresholdSplit)

_RECORD_TYPES: dict[str, Any] = {
    "center": schema.Center,
    "standardize": schema.Standardize,
    "bs": schema.BSpline,
    "cr": schema.NaturalSpline,
    "cc": schema.CyclicSpline,
    "te": schema.TensorProduct,
}
_ARITHMETIC = "_arithmetic"  # the name of `expression_checker` in a loaded expression
_MAX_CANDIDATES = 1_000

type Functions = Mapping[str, Any]


def encode_step(step: StepRule) -> schema.Step:
    return schema.Step(
        encode_value(step.action),
        _encode_rule(step),
        encode_features(step.features),
        [
            schema.ActionCount(_encode_action(step, code), count)
            for code, count in step.option_counts.items()
        ],
    )


def decode_step(
    record: schema.Step, actions: tuple[Any, ...], functions: Functions
) -> StepRule:
    features = decode_features(record.features, functions)
    counts = {
        _decode_action(actions, x.action): x.row_count for x in record.action_counts
    }
    column = decode_value(record.action_column)
    hash(column)  # raises TypeError on a list
    step = StepRule(TreeRule(Leaf(DEFER)), features, column, actions, counts)
    rule = record.rule
    if isinstance(rule, schema.LinearRule):
        return _decode_linear_rule(step, rule)
    if isinstance(rule, schema.TableRule):
        level_counts = [len(levels) for levels in features.levels.values()]
        check_condition(
            level_counts == [len(rule.actions)] and len(features.names) == 1,
            "A table needs one categorical feature, and an action for each level.",
        )
        codes = [_decode_action(actions, action) for action in rule.actions]
        return replace(step, rule=TableRule(np.array(codes)))
    tree = _decode_tree(
        rule.nodes, features, lambda x: _decode_action(actions, x.action)
    )
    nodes = (rule.nodes[index] for index in _list_preorder(rule.nodes))
    sizes = tuple(x.row_count for x in nodes if isinstance(x, schema.ActionLeaf))
    return replace(step, rule=TreeRule(tree), leaf_sizes=sizes)


def _encode_rule(
    step: StepRule,
) -> schema.TreeRule | schema.LinearRule | schema.TableRule:
    rule, features = step.rule, step.features
    if isinstance(rule, TableRule):
        return schema.TableRule([_encode_action(step, code) for code in rule.actions])
    if isinstance(rule, TreeRule):
        leaves = (
            schema.ActionLeaf(_encode_action(step, leaf.action), size)
            for (_, leaf), size in zip(
                list_leaves(rule.tree), step.leaf_sizes, strict=True
            )
        )
        return schema.TreeRule(_encode_tree(rule.tree, features, leaves))
    guards = []
    for code, tree in rule.guards.items():
        leaves = (schema.GuardLeaf(bool(leaf.action)) for _, leaf in list_leaves(tree))
        nodes = _encode_tree(tree, features, leaves)
        guards.append(schema.Guard(_encode_action(step, code), nodes))
    rows = zip(rule.options, rule.coefficients.tolist(), strict=True)
    return schema.LinearRule(
        "highest" if rule.sign > 0 else "lowest",
        [schema.Option(_encode_action(step, code), x[0], x[1:]) for code, x in rows],
        guards,
        step.term_means.tolist(),
        step.term_stds.tolist(),
    )


def _decode_linear_rule(step: StepRule, rule: schema.LinearRule) -> StepRule:
    actions, features = step.action_labels, step.features
    options = tuple(_decode_action(actions, x.action) for x in rule.options)
    guarded_options = [_decode_action(actions, x.action) for x in rule.guards]
    check_unique(options, "options")
    check_unique(guarded_options, "guards")
    check_condition(set(guarded_options) <= set(options), "A guard has no option.")
    guards = {
        code: _decode_tree(guard.nodes, features, lambda leaf: int(leaf.allowed))
        for code, guard in zip(guarded_options, rule.guards, strict=True)
    }
    width = len(features.encoding.names)
    slopes = build_matrix([x.coefficients for x in rule.options], width, "coefficients")
    coefficients = np.column_stack([[x.intercept for x in rule.options], slopes])
    means, stds = build_matrix(
        [rule.column_means, rule.column_standard_deviations],
        width,
        "column_means and column_standard_deviations",
    )
    sign = 1.0 if rule.select == "highest" else -1.0
    linear_rule = LinearRule(options, coefficients, sign, guards)
    return replace(step, rule=linear_rule, term_means=means, term_stds=stds)


def _encode_action(step: StepRule, code: int) -> schema.Value:
    return None if code == DEFER else encode_value(step.action_labels[code])


def _decode_action(actions: Sequence[Any], record: schema.Value) -> int:
    return DEFER if record is None else _find_label(actions, record, "actions")


def _find_label(labels: Sequence[Any], record: schema.Value, name: str) -> int:
    label = decode_value(record)
    check_condition(label in labels, f"{label!r} is not in {name}.")
    return labels.index(label)


def _encode_tree(
    tree: Tree, features: Features, leaves: Iterator[schema.Record], index: int = 0
) -> list[Any]:
    """Return the nodes in preorder, from `index`. That keeps a deep tree readable."""
    if isinstance(tree, Leaf):
        return [next(leaves)]
    left = _encode_tree(tree.left, features, leaves, index + 1)
    children = index + 1, index + 1 + len(left)
    right = _encode_tree(tree.right, features, leaves, children[1])
    name = features.names[tree.feature]
    if tree.is_categorical:
        level = features.get_levels(tree.feature)[int(tree.threshold)]
        return [schema.LevelSplit(name, encode_value(level), *children), *left, *right]
    return [schema.ThresholdSplit(name, tree.threshold, *children), *left, *right]


def _decode_tree(
    nodes: list[Any], features: Features, decode_leaf: Callable[[Any], int]
) -> Tree:
    subtrees: dict[int, Tree] = {}
    names = features.names
    for index in reversed(_list_preorder(nodes)):
        node = nodes[index]
        if not isinstance(node, _SPLITS):
            subtrees[index] = Leaf(decode_leaf(node))
            continue
        feature = _find_label(names, node.feature, "the feature names")
        is_categorical = feature < len(features.levels)
        check_condition(
            is_categorical == isinstance(node, schema.LevelSplit),
            f"Node {index} has the wrong type of split for {node.feature!r}.",
        )
        threshold = (
            _find_label(features.get_levels(feature), node.level, "levels")
            if isinstance(node, schema.LevelSplit)
            else node.threshold
        )
        children = subtrees[node.left], subtrees[node.right]
        subtrees[index] = Split(feature, float(threshold), is_categorical, *children)
    return subtrees[0]


def _list_preorder(nodes: list[Any]) -> list[int]:
    """Return the indices of `nodes` in preorder, and check that they form a tree."""
    depths, pending = {}, [(0, 0)]
    while pending:
        index, depth = pending.pop()
        node = get_item(nodes, index, "Node")
        check_condition(index not in depths, f"Node {index} has several parents.")
        check_condition(
            depth <= MAX_TREE_DEPTH, f"Tree depth exceeds {MAX_TREE_DEPTH}."
        )
        depths[index] = depth
        if isinstance(node, _SPLITS):
            pending += [(node.right, depth + 1), (node.left, depth + 1)]
    check_condition(len(depths) == len(nodes), "A node is unreachable from node 0.")
    return list(depths)


class MissingFunctionError(ConfsensError):
    """A stored expression calls a function that is not in `functions`."""


@dataclass(frozen=True, eq=False)
class _DecodedFactor:
    """`width` is the column count of a numeric factor, or None if it is unknown.

    `length` counts the characters of its source and the items that it generates.
    """

    expression: Expression
    levels: list[Any] | None
    transform_state: dict[Any, Any]
    width: int | None
    length: int


def encode_features(features: Features) -> schema.Features:
    encoding, factors = features.encoding, features.formula.factors
    levels = {**encoding.levels, **features.levels}
    indices = {factor: index for index, factor in enumerate(factors)}
    return schema.Features(
        features.formula.text,
        [_encode_factor(f, levels.get(f), encoding.transform_state) for f in factors],
        [[indices[factor] for factor in term] for term in features.formula.terms],
        list(_encode_categories(features)),
        list(encoding.names),
        [
            [
                schema.BlockFactor(
                    indices[factor],
                    None if contrast is None else contrast.astype(float).tolist(),
                )
                for factor, contrast in block
            ]
            for block in encoding.blocks
        ],
        _encode_time_grid(features.time_grid),
    )


def decode_features(record: schema.Features, functions: Functions) -> Features:
    check_unique([factor.expression for factor in record.factors], "factors")
    factors = [_decode_factor(factor, functions) for factor in record.factors]
    length = sum(factor.length for factor in factors)
    check_limit(length, MAX_STEP_LENGTH, "The total length of a step's expressions")
    terms = tuple(
        tuple(get_item(factors, index, "A term's factor").expression for index in term)
        for term in record.terms
    )
    check_unique(terms, "terms")
    formula = Formula(record.formula, None, terms, True)
    check_condition(len(formula.factors) == len(factors), "A factor is in no term.")
    levels = {f.expression: f.levels for f in factors if f.levels is not None}
    state = {key: x for factor in factors for key, x in factor.transform_state.items()}
    state |= {("checked", factor.text): True for factor in levels}
    for entry in record.categories:
        labels = pd.Index(
            decode_labels(entry.labels, "labels"),
            dtype=np.float32 if entry.is_float32 else None,
            tupleize_cols=False,
        )
        dtype = pd.CategoricalDtype(labels, entry.ordered)
        state["labels", decode_value(entry.column)] = dtype
    blocks = _decode_blocks(record, factors)
    block_terms = tuple(tuple(factor for factor, _ in block) for block in blocks)
    encoding = DesignEncoding(
        formula=Formula(record.formula, None, block_terms, True),
        names=tuple(record.design_columns),
        terms=(),  # only fitting reads the term of each column
        blocks=blocks,
        levels=levels,
        group_term=(),
        group_keys=np.zeros(0, dtype=np.int64),
        transform_state=state,
    )
    main_effects = [term[0] for term in terms if len(term) == 1]
    features = Features(
        formula,
        {f: levels[f] for f in main_effects if f in levels},
        encoding,
        time_grid=_decode_time_grid(record.time_grid),
    )
    check_unique(features.names, "The list of feature names")
    return features


def _encode_time_grid(grid: TimeGrid) -> schema.TimeGrid | None:
    if grid == TimeGrid():
        return None
    return schema.TimeGrid(
        grid.start, grid.interval, grid.kind, encode_values(grid.labels)
    )


def _decode_time_grid(record: schema.TimeGrid | None) -> TimeGrid:
    if record is None:
        return TimeGrid()
    labels = tuple(decode_labels(record.labels, "time_grid.labels"))
    if record.start is not None:
        limit = pd.Timedelta.max.total_seconds()
        check_condition(
            record.start in range(len(labels))
            if record.kind == "label"
            else record.kind == "number" or abs(record.start) < limit,
            f"time_grid.start is out of range for the kind {record.kind!r}.",
        )
    return TimeGrid(record.start, record.interval, record.kind, labels)


def _decode_blocks(
    record: schema.Features, factors: list[_DecodedFactor]
) -> tuple[Any, ...]:
    blocks, block_widths = [], []
    for block in record.design_blocks:
        parts, widths = [], []
        for entry in block:
            factor = get_item(factors, entry.factor, "A block's factor")
            contrast, width = None, factor.width
            check_condition(
                len(entry.contrast or ()) == len(factor.levels or ()),
                f"The contrast of {factor.expression.text!r} must have one row per "
                "level.",
            )
            if entry.contrast:
                width = len(entry.contrast[0])
                contrast = build_matrix(entry.contrast, width, "contrast")
            parts.append((factor.expression, contrast))
            widths.append(width)
        blocks.append(tuple(parts))
        block_widths.append(widths)
    count = sum(math.prod(1 if x is None else x for x in w) for w in block_widths)
    is_lower_bound = any(None in widths for widths in block_widths)
    name_count = len(record.design_columns)
    check_condition(
        count <= name_count if is_lower_bound else count == name_count,
        f"design_blocks has {count} columns, but design_columns has {name_count}.",
    )
    check_condition(
        name_count <= MAX_COLUMNS, f"design_columns exceeds {MAX_COLUMNS:,} entries."
    )
    return tuple(blocks)


def _encode_categories(features: Features) -> Iterator[schema.Categories]:
    """Yield the categories of each column, without text that predictions do not need.

    The fitted state has every distinct value of a text column, even of an identifier
    or an address that the formula only tests. Other fitted spellings of a required
    label are kept, so that `predict` does not reject them.
    """
    required_labels: set[str] = set()
    coded_columns = set()
    factors = features.formula.factors
    for factor in factors:
        nodes = list(ast.walk(_parse_factor_text(factor.text)))
        values: list[Any] = [
            node.value for node in nodes if isinstance(node, ast.Constant)
        ]
        values += factor.variables.values()
        values += features.levels.get(factor, features.encoding.levels.get(factor, []))
        for value in values:
            items = value if pd.api.types.is_list_like(value) else [value]
            required_labels.update(
                normalize_label(x) for x in items if isinstance(x, str)
            )
        if any(isinstance(x, ast.Attribute) and x.attr == "cat" for x in nodes):
            coded_columns |= {reference.column for reference in factor.references}
        elif any(map(callable, factor.variables.values())):
            # A function receives text as text, but can read a categorical's codes.
            columns = {reference.column for reference in factor.references}
            coded_columns |= columns - features.text_columns
    for column in features.formula.columns:
        dtype = features.encoding.transform_state.get(("labels", column))
        if dtype is None:
            continue
        labels = list(dtype.categories)
        if not dtype.ordered and column not in coded_columns:
            labels = [
                x
                for x in labels
                if not isinstance(x, str) or normalize_label(x) in required_labels
            ]
        yield schema.Categories(
            encode_value(column),
            encode_values(labels),
            bool(dtype.ordered),
            bool(dtype.categories.dtype == np.float32),
        )


def _encode_factor(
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
            transforms=_encode_transforms(expression.text, checker, transform_state),
        )


def _decode_factor(record: schema.Factor, functions: Functions) -> _DecodedFactor:
    for name in record.functions:
        if name not in functions:
            raise MissingFunctionError(
                f"The stored expression {record.expression[:200]!r} calls {name}(), "
                "and a policy file contains no function definitions. If you trust the "
                f"file, pass functions={{{name!r}: {name}}} to load_policy."
            )
    with _report_expression(record.expression):
        root, checker, parse = _check_expression(record, functions)
        states, width = _decode_transforms(record, root, checker)
        levels = record.levels and decode_labels(record.levels, "levels")
        length = len(record.expression) + checker.generated_item_count
        return _DecodedFactor(parse(), levels, states, width, length)


def _parse_factor_text(text: str) -> ast.expr:
    return parse_source(normalize_source(text))


@contextmanager
def _report_expression(text: str, remedy: str = "") -> Generator[None]:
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
        targets = [k for k, v in IMPORTABLE_OBJECTS.items() if v is value]
        if targets:
            if DEFAULT_IMPORTS.get(name) not in targets:
                imports[name] = targets[0]
        elif callable(value):
            functions.append(name)
        elif name != _ARITHMETIC:
            variables[name] = encode_value(value)
    lags = sorted({k for r in expression.references for _, k in r.path})
    inlined: dict[str, list[Any]] = {}
    for node in ast.walk(_parse_factor_text(expression.text)):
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
) -> tuple[ast.expr, ExpressionChecker, Callable[[], Expression]]:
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
            target in IMPORTABLE_OBJECTS,
            f"the import {target} is not allowed",
        )
        scope[name] = IMPORTABLE_OBJECTS[target]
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
    """Route products, powers and remainders through the checker's bounded versions."""
    if _ARITHMETIC in expression.variables:
        return expression

    def build_call(name: str, *arguments: ast.expr) -> ast.Call:
        return ast.Call(ast.Attribute(ast.Name(_ARITHMETIC), name), list(arguments), [])

    class Transformer(ast.NodeTransformer):
        def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
            self.generic_visit(node)
            name = type(node.op).__name__
            if name not in OPERATORS:
                return node
            return build_call(
                "apply_operator", ast.Constant(name), node.left, node.right
            )

        def visit_Call(self, node: ast.Call) -> ast.expr:
            self.generic_visit(node)
            base, dot, attribute = ast.unparse(node.func).partition(".")
            if f"{checker.imports.get(base)}{dot}{attribute}" in POWERS:
                node.args = [build_call("require_numbers", x) for x in node.args]
            return node

    return replace(
        expression,
        code=ast.unparse(Transformer().visit(ast.parse(expression.code, mode="eval"))),
        variables=Scope({**expression.variables, _ARITHMETIC: expression_checker}),
    )


def _encode_transforms(
    text: str, checker: ExpressionChecker, states: dict[Any, Any]
) -> list[schema.Transform]:
    """Return a record for each transform call in the expression `text`."""
    records: list[schema.Transform] = []
    for call, name, _ in _list_calls(checker):
        key = (text, call.col_offset)
        if key not in states:
            records.append(schema.Unfitted())
        elif states[key] is None:
            records.append(schema.ConstantInput())
        else:
            records.append(_RECORD_TYPES[name](**export_parameters(name, states[key])))
    return records


def _decode_transforms(
    factor: schema.Factor, root: ast.expr, checker: ExpressionChecker
) -> tuple[dict[Any, Any], int | None]:
    """Return the states, and the factor's column count (None if it is unknown)."""
    calls = _list_calls(checker)
    check_condition(
        len(calls) == len(factor.transforms),
        f"transforms has {len(factor.transforms)} entries for {len(calls)} calls",
    )
    states: dict[Any, Any] = {}
    widths: dict[ast.expr, int | None] = {}

    def get_width(node: ast.expr) -> int | None:
        if node in widths:
            return widths[node]
        match node:
            case ast.Call(ast.Name("I"), [argument]):
                return get_width(argument)
        names = {child.id for child in ast.walk(node) if isinstance(child, ast.Name)}
        return None if names & set(factor.functions) else 1

    # In reverse order, the inputs of a call precede it.
    for (call, name, is_lagged), record in reversed(
        list(zip(calls, factor.transforms, strict=True))
    ):
        key = (factor.expression, call.col_offset)
        if isinstance(record, schema.Unfitted) and is_lagged:
            continue
        if isinstance(record, schema.ConstantInput):
            states[key], widths[call] = None, 1
            continue
        check_condition(
            type(record) is _RECORD_TYPES[name],
            f"the state of {name}() has another type",
        )
        input_widths = [get_width(argument) for argument in call.args]
        widths[call] = _compute_width(record, call, checker, input_widths or [1])
        states[key] = import_parameters(name, msgspec.structs.asdict(record))
    return states, get_width(root)


def _list_calls(checker: ExpressionChecker) -> list[tuple[ast.Call, str, bool]]:
    """Return the transform calls in source order, with unqualified names."""
    return [
        (call, name.removeprefix("patsy.").replace("scale", "standardize"), is_lagged)
        for call, name, is_lagged in sorted(
            checker.transform_calls, key=lambda entry: entry[0].col_offset
        )
    ]


def _compute_width(
    record: Any, call: ast.Call, checker: ExpressionChecker, input_widths: list[Any]
) -> int | None:
    """Check the shapes in `record`, and return the transform's column count."""
    if isinstance(record, schema.Center | schema.Standardize):
        width = len(record.mean)
        check_condition(
            input_widths[0] in (None, width)
            and len(getattr(record, "sum_of_squares", record.mean)) == width,
            "mean and sum_of_squares must have one value per input column",
        )
        return width
    if isinstance(record, schema.TensorProduct):
        if None in input_widths:
            return None
        width = math.prod(input_widths)
    elif isinstance(record, schema.BSpline):
        check_condition(
            len(record.knots) >= 2 * (record.degree + 1)
            and record.knots == sorted(record.knots),
            "knots must be sorted, and number at least 2 * (degree + 1)",
        )
        options = [k.value for k in call.keywords if k.arg == "include_intercept"]
        has_intercept = any(map(checker.check_node, call.args[4:5] + options))
        width = len(record.knots) - record.degree - 2 + has_intercept
    else:
        check_condition(np.all(np.diff(record.knots) > 0), "knots must be increasing")
        width = len(record.knots) - isinstance(record, schema.CyclicSpline)
    check_condition(width <= MAX_COLUMNS, f"it has more than {MAX_COLUMNS:,} columns")
    if getattr(record, "constraints", None) is not None:
        width -= len(build_matrix(record.constraints, width, "constraints"))
    check_condition(width > 0, "it has no columns")
    return width

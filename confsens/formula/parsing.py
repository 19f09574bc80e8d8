"""Formulas and their factors: parsing, and evaluation at each step."""

import ast
import decimal
import math
import re
from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from types import ModuleType
from typing import Any
from uuid import uuid4

import numpy as np
import pandas as pd
import patsy.parse_formula
from patsy.desc import ModelDesc
from patsy.splines import BS
from patsy.state import Standardize

from confsens.arrays import BoolArray
from confsens.errors import ConfsensError, DataError, FormulaError, LimitError
from confsens.formula import operators
from confsens.formula.design import MAX_COLUMNS, MAX_ENTRIES
from confsens.formula.frames import suggest_column, unwrap_values
from confsens.formula.history import (
    ColumnReference,
    History,
    HistoryView,
    UndefinedLagError,
    broadcast_to_rows,
    select_by_action,
)
from confsens.formula.operators import promote_bool_to_int, widen_float32
from confsens.formula.rewriting import (
    FALLBACKS,
    HELPERS,
    TRANSFORM_FUNCTION,
    Rewriter,
    Scope,
    format_column_access,
)

# For each transform, the patsy attribute that holds each parameter of a policy file.
_CUBIC_SPLINE_ATTRIBUTES = {"knots": "_all_knots", "constraints": "_constraints"}
_STATE_ATTRIBUTES = {
    "center": {"mean": "_sum"},
    "standardize": {
        "mean": "current_mean",
        "sum_of_squares": "current_M2",
        "row_count": "current_n",
    },
    "bs": {"knots": "_all_knots", "degree": "_degree"},
    "cr": _CUBIC_SPLINE_ATTRIBUTES,
    "cc": _CUBIC_SPLINE_ATTRIBUTES,
    "te": {"constraints": "_constraints"},
}


# int() of a Decimal takes time quadratic in its exponent.
MAX_DECIMAL_EXPONENT = 400

MAX_TERMS = 2_000

# The last has the parameter names of R.
_SURV_SIGNATURES = (
    ("time", "event"),
    ("entry", "exit", "event"),
    ("time", "time2", "event"),
)

type Term = tuple[Expression, ...]


@dataclass(frozen=True, eq=False)
class Expression:
    """A parsed expression with its column references. See `parse_expression`.

    It handles the missing values of `handled_columns` itself, as `x.fillna(0)` does.
    With `allows_missing`, any column may have missing values, and so may the result.
    With `is_condition`, it joins operands with and/or, and a column may be missing on
    the rows where the other operands decide the result.
    """

    text: str
    references: tuple[ColumnReference, ...]
    column: Hashable | None  # set when the expression is a bare column name
    code: str = field(repr=False)
    variables: Scope = field(repr=False)
    handled_columns: frozenset[Hashable] = frozenset()
    allows_missing: bool = False
    is_condition: bool = False
    is_stratum: bool = False  # from strata(); it evaluates as C() does

    @property
    def optional_columns(self) -> frozenset[Hashable]:
        """The columns that may have missing values."""
        if self.allows_missing or self.is_condition:
            return frozenset(reference.column for reference in self.references)
        return self.handled_columns

    @property
    def is_stateful(self) -> bool:
        """Whether it fits a transform, such as `center`, to the data."""
        return f"{TRANSFORM_FUNCTION}(" in self.code

    @property
    def has_history_terms(self) -> bool:
        return any(reference.path for reference in self.references)

    @cached_property
    def key(self) -> tuple[str, str]:
        """A cache key. Expressions with equal keys have equal values.

        A function or a container may change between calls, so it gets a unique key.
        """
        is_constant = all(
            np.isscalar(value) or value is np or value is pd
            for value in self.variables.values()
        )
        return self.code, repr(self.variables) if is_constant else uuid4().hex

    def evaluate(self, view: HistoryView) -> Any:
        """Evaluate the expression on the rows of `view`."""
        if self.optional_columns:
            view = replace(view, optional_columns=self.optional_columns)
        value = self._execute(view)
        if self.is_condition and not self.allows_missing:
            self._check_decided(view, value)
        if self._uses_caller_objects and not self.has_history_terms:
            self._check_order_invariant(view, value)
        return value

    def evaluate_condition(self, view: HistoryView, subject: str) -> BoolArray:
        """Return where the expression is true. `subject` names it in an error."""
        value = self.evaluate(view)
        try:
            values = broadcast_to_rows(value, len(view))
            if (is_missing := view.select_required(values.isna().to_numpy())).any():
                raise FormulaError(
                    f"it is missing at {view.describe_first(is_missing)}"
                )
            return operators.to_boolean(values) == 1
        except FormulaError as error:
            raise FormulaError(f"{subject} is not a condition: {error}.") from None

    def find_undecided_rows(self, view: HistoryView) -> BoolArray:
        """Return the rows of `view` where missing values leave a condition unknown."""
        no_rows = np.zeros(len(view), dtype=bool)
        if not view.find_missing_rows(self.references).any():
            return no_rows
        return _find_unknown(self.evaluate(replace(view, required_mask=no_rows)))

    def mask_operand(self, view: HistoryView, value: Any, inputs: list[Any]) -> Any:
        """Return an operand of a condition, with NaN where one of `inputs` is missing.

        `inputs` holds (column, path) pairs. Methods such as `isin` map NaN to False.
        """
        is_unknown = view.find_missing_rows(
            ColumnReference(column, path)
            for column, path in inputs
            if column not in self.handled_columns
        )
        return operators.mask_unknown(is_unknown, value)

    def _check_decided(self, view: HistoryView, value: Any) -> None:
        """Raise DataError, naming the column, if a required row is undecided."""
        if (mask := view.select_required(_find_unknown(value))).any():
            self._execute(
                replace(view, required_mask=mask, optional_columns=self.handled_columns)
            )

    @property
    def _uses_caller_objects(self) -> bool:
        """Whether it uses a function or a container from the caller's scope."""
        return any(
            not (np.isscalar(value) or isinstance(value, ModuleType))
            for value in self.variables.values()
        )

    def _check_order_invariant(self, view: HistoryView, value: Any) -> None:
        """Raise FormulaError unless reversing the rows reverses `value`."""
        parts = tuple((t, rows[::-1]) for t, rows in view.parts[::-1])
        mask = None if view.required_mask is None else view.required_mask[::-1]
        reversed_view = replace(view, parts=parts, required_mask=mask)
        if not _is_reverse_of(value, self._execute(reversed_view), len(view)):
            raise FormulaError(
                f"{self.text!r} changes with the order of the rows, or at random, so "
                "its values cannot be matched to episodes. Use lag(), first() or "
                "cumulative(), or precompute the column."
            )

    def _execute(self, view: HistoryView) -> Any:
        names = FALLBACKS | HELPERS | self.variables | {"_self": self, "_view": view}
        names |= {"_ops": operators, "_select_by_action": select_by_action}
        names[TRANSFORM_FUNCTION] = apply_stateful_transform
        try:
            with (
                np.errstate(all="ignore"),
                decimal.localcontext(Emax=MAX_DECIMAL_EXPONENT),
            ):
                value = eval(self.code, names)
            np.shape(unwrap_values(value))  # raises on a ragged list
            return view.require_rows(value) if self.references else value
        except DataError, LimitError:
            raise
        except Exception as error:
            reason = str(error).rstrip(".") or type(error).__name__
            if "truth value of" in reason:  # from max(x, z), or `if` in a function
                reason = (
                    "it uses a column as a single value. Use the row-wise form, such "
                    "as np.maximum(x, z) or np.where(x > 0, 1, 0)"
                )
            punctuation = "" if reason.endswith("?") else "."
            raise FormulaError(
                f"Cannot evaluate {self.text!r}: {reason}{punctuation}"
            ) from error


def normalize_source(text: str) -> str:
    """Return `text` on one line, as `parse_expression` parses it."""
    return " ".join(text.splitlines()).strip()


def parse_expression(
    text: str,
    frame: pd.DataFrame,
    scope: Mapping[str, Any],
    is_long: bool,
    action: Hashable | None = None,
) -> Expression:
    """Parse `text`, resolving each name to a column, a helper or a variable.

    `action` is the column that `by_action` reads; None makes that term an error.
    """
    source = normalize_source(text)
    try:
        tree = ast.parse(source, mode="eval").body
    except (SyntaxError, ValueError, RecursionError) as error:
        raise FormulaError(
            f"{text!r} is not a Python expression. Write a name with spaces or "
            'punctuation as Q("my column"), and equality as ==.'
        ) from error
    rewriter = Rewriter(source, frame, scope, is_long, action)
    code = ast.unparse(rewriter.rewrite_root(tree))
    references = tuple(dict.fromkeys(rewriter.references))
    is_column = references and code == format_column_access(references[0].column)
    column = references[0].column if is_column else None
    return Expression(
        text,
        references,
        column,
        code,
        rewriter.variables,
        frozenset(rewriter.handled_columns),
        is_condition=bool(rewriter.logical_operands),
    )


def parse_condition(
    text: str, history: History, scope: Mapping[str, Any], subject: str
) -> Expression:
    """Parse a condition. Raise FormulaError if a variable stands in for a column."""
    condition = parse_expression(text, history.frame, scope, history.timeline.is_long)
    if condition.variables and not condition.references:
        name = next(iter(condition.variables))
        raise FormulaError(
            f"{subject} reads no column of the data: {name!r} is a Python variable. "
            f"{suggest_column(history.frame, name)}"
        )
    return condition


def _find_unknown(value: Any) -> BoolArray:
    return np.asarray(pd.isna(unwrap_values(value)))


def _is_reverse_of(value: Any, reversed_value: Any, row_count: int) -> bool:
    forward, backward = (
        np.asarray(unwrap_values(each)) for each in (value, reversed_value)
    )
    if forward.shape[:1] != (row_count,):
        return True  # a constant, or a shape that the caller rejects
    if forward.shape != backward.shape:
        return False
    backward = backward[::-1]
    if forward.dtype.kind == backward.dtype.kind == "f":
        scale = np.abs(forward[np.isfinite(forward)]).max(initial=0)
        return np.allclose(forward, backward, rtol=0, atol=1e-5 * scale, equal_nan=True)
    return pd.Series(forward.ravel()).equals(pd.Series(backward.ravel()))


def apply_stateful_transform(
    transform: Callable[[], Any],
    states: dict[Hashable, Any],
    key: Hashable,
    /,
    *args: Any,
    **keywords: Any,
) -> Any:
    """Apply `transform`, fitting `states[key]` on first use. NaN rows stay NaN."""
    if not args and "x" in keywords:
        args = (keywords.pop("x"),)
    values, *options = map(widen_float32, args)
    values = promote_bool_to_int(values)
    is_missing = np.asarray(pd.isna(values))
    has_missing = is_missing.ndim == 1 and is_missing.any()
    if has_missing and is_missing.all():
        return values
    known = values[~is_missing] if has_missing else values
    instance, is_fitted = transform(), key in states
    if not is_fitted:
        _check_width(keywords.get("df", options[0] if options else None), len(known))
        states[key] = _fit_transform_state(instance, known, options, keywords)
    if states[key] is None:
        transformed = np.zeros(len(known))
    else:
        instance.__dict__.update(states[key])
        if is_fitted and isinstance(instance, BS):  # undefined outside its knots
            known = np.clip(known, *instance._all_knots[[0, -1]])
        transformed = instance.transform(known, *options, **keywords)
    if not has_missing:
        return transformed
    result = np.full((len(values), *np.shape(transformed)[1:]), np.nan)
    result[~is_missing] = transformed
    return result


def _fit_transform_state(
    instance: Any, values: Any, options: list[Any], keywords: dict[str, Any]
) -> dict[str, Any] | None:
    """Return the attributes of the fitted `instance`, which patsy cannot pickle itself.

    Return None if `values` are constant.
    """
    if len(pd.unique(np.ravel(values))) < 2:
        return None
    instance.memorize_chunk(values, *options, **keywords)
    instance.memorize_finish()
    if not isinstance(instance, Standardize):
        return instance.__dict__
    # Round its long doubles, so that a stored policy has the same features.
    parameters = export_parameters("standardize", instance.__dict__)
    return import_parameters("standardize", parameters)


def _check_width(width: Any, row_count: int) -> None:
    if pd.api.types.is_integer(width) and (
        width > MAX_COLUMNS or width * row_count > MAX_ENTRIES
    ):
        raise LimitError(
            f"df={width:,} on {row_count:,} rows exceeds the limits of "
            f"{MAX_COLUMNS:,} columns and {MAX_ENTRIES:,} entries. Lower df."
        )


def export_parameters(name: str, state: dict[str, Any]) -> dict[str, Any]:
    """Return the parameters of the fitted transform `name` as Python numbers."""
    parameters = {key: state[x] for key, x in _STATE_ATTRIBUTES[name].items()}
    if name == "center":
        parameters["mean"] = state["_sum"] / state["_count"]
    return {
        key: x if x is None else np.asarray(x, float if np.ndim(x) else int).tolist()
        for key, x in parameters.items()
    }


def import_parameters(name: str, parameters: dict[str, Any]) -> dict[str, Any]:
    """Return the state that `export_parameters` gave `parameters` for."""
    state = {
        _STATE_ATTRIBUTES[name][key]: np.array(x) if isinstance(x, list) else x
        for key, x in parameters.items()
    }
    return state | {"_count": 1} if name == "center" else state


@dataclass(frozen=True, eq=False)
class Formula:
    """A parsed formula: an optional left-hand side and the right-hand terms.

    `Surv(duration, response)` on the left sets `duration` too, and
    `Surv(entry, duration, response)` also `entry`.
    """

    text: str
    response: Expression | None
    terms: tuple[Term, ...]
    has_intercept: bool
    duration: Expression | None = None
    entry: Expression | None = None

    @property
    def factors(self) -> list[Expression]:
        return list(dict.fromkeys(factor for term in self.terms for factor in term))

    @property
    def columns(self) -> list[Hashable]:
        """The columns that the right-hand side reads, at any step."""
        return list(dict.fromkeys(r.column for f in self.factors for r in f.references))

    @property
    def has_history_terms(self) -> bool:
        return any(factor.has_history_terms for factor in self.factors)

    @property
    def right_side(self) -> str:
        return " + ".join(map(format_term, self.terms)) or "1"

    @property
    def left_side(self) -> str:
        parts = filter(None, (self.entry, self.duration, self.response))
        text = ", ".join(part.text for part in parts)
        return f"Surv({text})" if self.duration else text

    @property
    def strata_terms(self) -> list[Term]:
        """The terms that give a hazard model its baselines, and no coefficient."""
        return [term for term in self.terms if all(f.is_stratum for f in term)]

    def allow_missing(self) -> Formula:
        """Return the formula with missing values allowed on its right-hand side."""
        factors = {f: replace(f, allows_missing=True) for f in self.factors}
        terms = tuple(tuple(factors[f] for f in term) for term in self.terms)
        return replace(self, terms=terms)

    def remove_terms(self, terms: Sequence[Term]) -> Formula:
        return replace(self, terms=tuple(t for t in self.terms if t not in terms))

    def list_references(self, step: int) -> Iterator[tuple[Hashable, int]]:
        """Yield each right-hand column read at `step`, with its last source step."""
        for factor in self.factors:
            yield from list_references(factor, step)

    def restrict_to_step(
        self, step: int, future_columns: Container[Hashable]
    ) -> Formula:
        """Drop the terms that are undefined at `step`."""
        defined_terms = [
            term
            for term in self.terms
            if all(_is_defined_at_step(factor, step, future_columns) for factor in term)
        ]
        return replace(self, terms=tuple(defined_terms))


def parse_formula(
    text: Any,
    frame: pd.DataFrame,
    scope: Mapping[str, Any],
    is_long: bool,
    two_sided: bool,
    action: Hashable | None = None,
    allows_strata: bool = False,
) -> Formula:
    """Parse with patsy's grammar. A one-sided formula may omit its "~".

    `by_action` is valid on the right side if `action`, the action column, is given.
    """
    example = "'y ~ x + z'" if two_sided else "'~ x + z'"
    if not isinstance(text, str):
        raise FormulaError(f"Expected a formula such as {example}, not {text!r}.")
    if re.search(r"(^|[~+:*(-])\s*\.\s*($|[+:*)-])", text):
        raise FormulaError(
            f"{text!r} uses R's '.', which is not supported because it would include "
            "post-decision columns. Name the columns, e.g. with ' + '.join(columns)."
        )
    try:
        tree = patsy.parse_formula.parse_formula(text)
        _check_operators(text, tree)
        tree.args[-1] = _balance_sum(tree.args[-1])
        parsed = ModelDesc.from_formula(tree)
    except ConfsensError:
        raise
    except Exception as error:
        raise FormulaError(
            f"Cannot parse the formula {text!r}: {str(error).splitlines()[0]}. Write "
            'a name with spaces or punctuation as Q("my column").'
        ) from error
    left = [factor.code for term in parsed.lhs_termlist for factor in term.factors]
    if len(left) != two_sided:
        expected = "one column or expression" if two_sided else "nothing"
        raise FormulaError(
            f"The formula {text!r} must have {expected} left of '~', as in {example}."
        )
    left = _split_surv(left[0]) if left else left
    codes = {f.code for term in parsed.rhs_termlist for f in term.factors}
    strata = {code: _split_strata(code) for code in codes if allows_strata}
    strata = {code: arguments for code, arguments in strata.items() if arguments}
    expressions = {
        code: parse_expression(
            code, frame, scope, is_long, None if code in left else action
        )
        for code in sorted((codes - strata.keys()) | set(left))
    }
    for argument in sorted(set().union(*strata.values())):
        factor = parse_expression(f"C({argument})", frame, scope, is_long)
        name = f"strata({argument})"
        expressions[name] = replace(factor, text=name, is_stratum=True)
    for factor in expressions.values():
        if not factor.references:
            raise FormulaError(
                f"In {text!r}, {factor.text!r} reads no column of the data. Check "
                "its spelling."
            )

    def list_factors(code: str) -> list[Expression]:
        names = [f"strata({argument})" for argument in strata.get(code, ())]
        return [expressions[name] for name in names or [code]]

    terms = [
        tuple(dict.fromkeys(x for f in term.factors for x in list_factors(f.code)))
        for term in parsed.rhs_termlist
    ]
    entry, duration, response = [None, None, None, *map(expressions.get, left)][-3:]
    return Formula(
        text, response, tuple(filter(None, terms)), () in terms, duration, entry
    )


def starts_with_surv(text: str) -> bool:
    return bool(re.match(r"\s*Surv\s*\(", text))


def _split_surv(code: str) -> list[str]:
    """Return the arguments of `Surv()` in order, or else `[code]`."""
    if not starts_with_surv(code):
        return [code]
    with suppress(SyntaxError):
        if isinstance(call := ast.parse(code, mode="eval").body, ast.Call):
            named = {keyword.arg: keyword.value for keyword in call.keywords}
            for names in _SURV_SIGNATURES:
                rest = names[len(call.args) :]
                if len(call.args) <= len(names) and named.keys() == set(rest):
                    arguments = [*call.args, *(named[name] for name in rest)]
                    return list(map(ast.unparse, arguments))
    raise FormulaError(
        f"{code!r} must be Surv(time, event), as in Surv(months, status == 1), or with "
        "delayed entry Surv(entry, exit, event)."
    )


def _split_strata(code: str) -> list[str]:
    """Return the arguments of `strata()`, or none if `code` is another factor."""
    if not re.match(r"strata\s*\(", source := normalize_source(code)):
        return []
    with suppress(SyntaxError):
        match ast.parse(source, mode="eval").body:
            case ast.Call(ast.Name(), [_, *_] as arguments, []):
                return [str(ast.get_source_segment(source, x)) for x in arguments]
    raise FormulaError(
        f"{code!r} must list one or more columns, as in strata(site, sex)."
    )


def _check_operators(text: str, tree: Any) -> None:
    """Reject arithmetic that patsy would misparse, and more than MAX_TERMS terms."""
    if len(tree.args) == 2 and tree.args[0].type != "PYTHON_EXPR":
        left = tree.args[0].origin.relevant_code()
        raise FormulaError(
            f"In {text!r}, the left side must be one column or expression. For "
            f"arithmetic, write I({left})."
        )
    nodes = [tree]
    for node in nodes:  # iterative, because a sum of many terms is a deep tree
        nodes += node.args
    sizes: dict[Any, int] = {}
    for node in reversed(nodes):
        parts = [sizes[argument] for argument in node.args]
        size = sum(parts) or 1
        if node.type == "**" and node.args[1].type in ("NUMBER", "ONE"):
            if node.args[0].type == "PYTHON_EXPR":
                raise FormulaError(
                    f"In {text!r}, ** crosses terms and takes no power. Write "
                    f"I({node.origin.relevant_code()})."
                )
            order = min(int(node.args[1].token.extra), parts[0])
            size = sum(math.comb(parts[0], k + 1) for k in range(order))
        elif node.type in (":", "*"):
            size = math.prod(parts) + (size if node.type == "*" else 0)
        elif node.type == "~":
            size = parts[-1]
        if size > MAX_TERMS:
            raise LimitError(
                f"{text[:200]!r} expands to {size:,} terms or more, and the limit is "
                f"{MAX_TERMS:,}. Remove interactions, or use sklearn()."
            )
        sizes[node] = size


def _balance_sum(node: Any) -> Any:
    """Rebalance the parse tree of a long sum to stay within the recursion limit."""
    terms = []
    while node.type == "+" and node.args[-1].type in ("PYTHON_EXPR", ":", "*"):
        if len(node.args) < 2:
            break
        plus, (node, last) = node, node.args
        terms.append(last)

    def build_sum(parts: list[Any]) -> Any:
        if len(parts) == 1:
            return parts[0]
        middle = len(parts) // 2
        halves = [build_sum(parts[:middle]), build_sum(parts[middle:])]
        return type(plus)("+", plus.token, halves, plus.origin)

    return build_sum([node, *reversed(terms)])


def format_term(term: Term) -> str:
    return ":".join(factor.text for factor in term)


def list_references(
    expression: Expression, step: int
) -> Iterator[tuple[Hashable, int]]:
    """Yield each column read at `step`, with its last source step."""
    for name, steps in list_reference_ranges(expression, step):
        yield name, steps[-1]


def list_reference_ranges(
    expression: Expression, step: int
) -> Iterator[tuple[Hashable, range]]:
    """Yield each column that `expression` reads at `step`, with all source steps."""
    for reference in expression.references:
        try:
            source_steps = reference.get_source_steps(step)
        except UndefinedLagError:
            raise FormulaError(
                f"{expression.text!r} is undefined at step {step + 1}. Pass an initial "
                f"value, as in lag({reference.column}, initial=0)."
            ) from None
        if source_steps:
            yield reference.column, source_steps


def _is_defined_at_step(
    expression: Expression, step: int, future_columns: Container[Hashable]
) -> bool:
    """Return False for a lag before step 0, or for first(action) at step 0."""
    try:
        return not any(
            step in reference.get_source_steps(step)
            and reference.column in future_columns
            and reference.path[:1] == (("first", 1),)
            for reference in expression.references
        )
    except UndefinedLagError:
        return False

"""Formula parsing, and the terms that are defined at each step."""

import ast
import math
import re
from collections.abc import Container, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
import patsy.parse_formula
from patsy.desc import ModelDesc

from confsens.errors import ConfsensError, FormulaError, LimitError
from confsens.formula.expressions import Expression, parse_expression
from confsens.formula.history import UndefinedLagError

MAX_TERMS = 2_000

type Term = tuple[Expression, ...]


@dataclass(frozen=True, eq=False)
class Formula:
    """A parsed formula: an optional left-hand side and the right-hand terms.

    `Surv(duration, response)` on the left sets `duration` too.
    """

    text: str
    response: Expression | None
    terms: tuple[Term, ...]
    has_intercept: bool
    duration: Expression | None = None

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
        text = self.response.text if self.response else ""
        return f"Surv({self.duration.text}, {text})" if self.duration else text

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
    expressions = {
        code: parse_expression(
            code, frame, scope, is_long, None if code in left else action
        )
        for code in sorted(codes | set(left))
    }
    for factor in expressions.values():
        if not factor.references:
            raise FormulaError(
                f"In {text!r}, {factor.text!r} reads no column of the data. Check "
                "its spelling."
            )
    terms = [
        tuple(expressions[f.code] for f in term.factors) for term in parsed.rhs_termlist
    ]
    return Formula(
        text,
        expressions[left[-1]] if left else None,
        tuple(term for term in terms if term),
        has_intercept=() in terms,
        duration=expressions[left[0]] if len(left) > 1 else None,
    )


def _split_surv(code: str) -> list[str]:
    """Return the time and the event of `Surv(time, event)`, or else `[code]`."""
    if not re.match(r"Surv\s*\(", code):
        return [code]
    with suppress(SyntaxError):
        if isinstance(call := ast.parse(code, mode="eval").body, ast.Call):
            names = ["time", "event"]
            named = {keyword.arg: keyword.value for keyword in call.keywords}
            if len(call.args) <= 2 and named.keys() == set(names[len(call.args) :]):
                arguments = [*call.args, *(named[n] for n in names[len(call.args) :])]
                return list(map(ast.unparse, arguments))
    raise FormulaError(
        f"{code!r} must be Surv(time, event), as in Surv(months, status == 1). For "
        "intervals (start, stop), give a row for each step and returns='event'."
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

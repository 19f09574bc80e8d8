"""Resolution of the names in an expression to columns, helpers and variables."""

import ast
import builtins
import inspect
import keyword
import re
import unicodedata
from collections.abc import Hashable, Iterable, Mapping
from types import FrameType
from typing import Any

import cloudpickle
import numpy as np
import pandas as pd
import patsy.builtins

from confsens.errors import ConfsensError, FormulaError
from confsens.formula.columns import CategoricalValues, suggest_column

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

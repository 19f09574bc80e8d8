"""Multiplication, powers and remainders of bounded cost, for loaded expressions.

On Python integers, text and lists these operators can allocate any amount of memory,
and the type of a column is not known until the expression is evaluated.
"""

import datetime
import operator
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd

from confsens.errors import FormulaError

OPERATORS = {"Mult": operator.mul, "Pow": operator.pow, "Mod": operator.mod}
MAX_INTEGER_BITS = 1_024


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

"""Consistency checks that the schema's types cannot express."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from confsens.arrays import FloatArray
from confsens.errors import ConfsensError


def check_condition(condition: Any, message: str) -> None:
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

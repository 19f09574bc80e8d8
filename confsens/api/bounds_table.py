"""The tidy table of bounds."""

from collections.abc import Hashable, Mapping, Sequence

import numpy as np
import pandas as pd

from confsens import validation
from confsens.errors import ConfsensError
from confsens.inference.curves import BoundCurves

_CURVE_COLUMNS = (
    "lower",
    "upper",
    "std_error_lower",
    "std_error_upper",
    "ci_lower",
    "ci_upper",
    "joint_ci_lower",
    "joint_ci_upper",
)


def build_bounds_frame(
    key: str,
    names: Sequence[Hashable],
    curves: Mapping[str, BoundCurves],
    gammas: Sequence[float],
) -> pd.DataFrame:
    """Return a row for each name, method and Γ, in that order."""
    reported = slice(int(gammas[0] > 1), None)  # curves always start at Γ = 1
    estimates = np.stack([c.estimate for c in curves.values()], axis=1)
    columns = {
        key: pd.Series(list(names))
        .repeat(len(curves) * len(gammas))
        .reset_index(drop=True),
        "bound": np.tile(np.repeat(list(curves), len(gammas)), len(names)),
        "gamma": np.tile(gammas, len(names) * len(curves)),
        "estimate": estimates.repeat(len(gammas)),
    }
    for column in _CURVE_COLUMNS:
        values = [getattr(c, column)[:, reported] for c in curves.values()]
        columns[column] = np.stack(values, axis=1).ravel()
    return pd.DataFrame(columns)


def select_gamma(table: pd.DataFrame, gamma: float | None) -> float:
    """Return the table's value that matches `gamma`; by default, its largest."""
    grid = table.gamma.unique()
    if gamma is None:
        return grid.max()
    matches = grid[np.isclose(grid, validation.validate_number("gamma", gamma))]
    if not len(matches):
        raise ConfsensError(
            f"The table has no gamma={gamma:g}. Choose from "
            f"{validation.format_items(grid)}, or run the analysis again with it."
        )
    return matches[0]

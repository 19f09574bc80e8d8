"""The base class of results."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pandas as pd

from confsens.api.diagnostics import Diagnostics
from confsens.reporting.summary import LINE_WIDTH, Summary

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, eq=False, repr=False)
class Result(ABC):
    """A finished analysis. It is immutable, and can be pickled.

    Attributes
    ----------
    diagnostics : Diagnostics
    """

    _table: pd.DataFrame
    _header: tuple[tuple[str, str], ...]
    diagnostics: Diagnostics

    def tidy(self) -> pd.DataFrame:
        """Return the numbers as a data frame."""
        return self._table.copy()

    @abstractmethod
    def summary(self) -> Summary:
        """Return a report to print; it also has `as_html()` and `as_latex()`."""

    @abstractmethod
    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the result on `ax`, or on a new figure, and return the axes."""

    def as_latex(self) -> str:
        """Return the summary as LaTeX."""
        return self.summary().as_latex()

    def _repr_html_(self) -> str:
        return self.summary().as_html()

    def __repr__(self) -> str:
        table = self._table.to_string(
            max_rows=30,
            float_format="{:.4g}".format,
            line_width=LINE_WIDTH - 4,
            max_colwidth=30,
        )
        return f"{type(self).__name__}; summary() gives the full report\n{table}"

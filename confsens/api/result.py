"""The base class of results, and the diagnostics that each carries."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import pandas as pd

from confsens import validation
from confsens.diagnostics.balance import PropensityDistributions, WorstBalance
from confsens.diagnostics.checks import Finding
from confsens.errors import ConfsensError, issue_warning
from confsens.reporting import messages
from confsens.reporting.plots import plot_overlap, plot_propensities
from confsens.reporting.summary import LINE_WIDTH, Block, Summary, TextBlock
from confsens.reporting.tables import (
    build_clipping_table,
    build_conditions_block,
    build_overlap_table,
)
from confsens.reporting.wording import build_conclusion_block
from confsens.validation import ROSENBAUM, Scale

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, eq=False, repr=False)
class Diagnostics:
    """Checks on overlap, weights and model fit.

    Attributes
    ----------
    overlap : pandas.DataFrame
        A row for each policy and step: followers, effective sample size, weights,
        the range of the propensities needed, and unsupported and clipped decisions.
    fit : pandas.DataFrame
        For `bound="tight"`, a row for each policy and confounded step at the largest
        Γ: the basis check and the number of episodes below the worst-case mean. It is
        empty for the threshold grid and the marginal model.
    clipping : pandas.DataFrame
        Each estimate with and without `min_propensity` and `max_weight`, if they
        changed any weight.
    tail_share : float
        The largest fraction of any score's variance that is due to one episode.
    cell_ess : float
        The smallest effective sample size of a subgroup or at a `Surv` horizon.
    solver : str
        The solver, its status and the result of the optimality check on all rows.
    balance : object or None
        The largest absolute standardised difference after weighting: `smd`, with its
        `term`, `step` and `policy`. It is None if every propensity is logged, or if no
        covariate is weighted.
    propensities : object
        The histograms and quartiles that `plot(show="propensities")` draws.
    findings : tuple
        Each has a `code`, such as "small_ess", and the `values` in its message.
    """

    overlap: pd.DataFrame
    findings: tuple[Finding, ...]
    fit: pd.DataFrame = field(default_factory=pd.DataFrame)
    clipping: pd.DataFrame = field(default_factory=pd.DataFrame)
    tail_share: float = 0.0
    cell_ess: float = float("inf")
    solver: str = ""
    scale: Scale = ROSENBAUM
    balance: WorstBalance | None = None
    propensities: PropensityDistributions = field(
        default_factory=PropensityDistributions
    )

    def add_findings(self, findings: Iterable[Finding]) -> Diagnostics:
        return replace(self, findings=(*self.findings, *findings))

    def tidy(self) -> pd.DataFrame:
        """Return a copy of `overlap`."""
        return self.overlap.copy()

    @property
    def warnings(self) -> tuple[str, ...]:
        """The messages of the findings that put a result in doubt."""
        return messages.format_findings(self.findings, messages.WARNINGS, self.scale)

    @property
    def notes(self) -> tuple[str, ...]:
        """The messages of the findings that state an assumption."""
        return messages.format_findings(self.findings, messages.NOTES, self.scale)

    def build_blocks(
        self, conclusions: Sequence[str] = (), all_steps: bool = False
    ) -> list[Block]:
        """Return the summary's blocks from the overlap table to the `conclusions`."""
        blocks: list[Block] = []
        if len(self.overlap):
            blocks.append(build_overlap_table(self.overlap, all_steps))
            if len(self.clipping):
                blocks.append(build_clipping_table(self.clipping))
            blocks.append(
                build_conditions_block(
                    self.overlap,
                    self.cell_ess,
                    self.fit,
                    self.tail_share,
                    {finding.code for finding in self.findings},
                    self.balance,
                )
            )
        blocks.append(TextBlock(self.warnings, "Warnings", True))
        blocks.append(TextBlock(self.notes, "Notes", True))
        if conclusions:
            blocks.append(build_conclusion_block(conclusions, len(self.warnings)))
        return blocks

    def summary(self) -> Summary:
        """Show the diagnostics alone, with every step."""
        return Summary("Diagnostics", self.build_blocks(all_steps=True))

    def plot(self, ax: Axes | None = None, *, show: str = "weights") -> Axes:
        """Plot overlap and weights by step, for each policy.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            Where to draw; by default, a new figure.
        show : {"weights", "propensities"}
            The followers, the effective sample size and the largest weight; or the
            distribution of the propensities in each arm, at the decisions that the
            policies reach.

        Returns
        -------
        matplotlib.axes.Axes
        """
        if self.overlap.empty:
            raise ConfsensError(
                "This analysis involves no policy, so it has no overlap to plot. Use "
                "diagnose(model, policies).plot()."
            )
        views = ("weights", "propensities")
        if validation.validate_choice("show", show, views) == "weights":
            return plot_overlap(self.overlap, ax)
        if not self.propensities.entries:
            raise ConfsensError(
                "This result stores no propensities. Use diagnose(model, policies)"
                ".plot(show='propensities')."
            )
        return plot_propensities(self.propensities, ax)

    def issue_warnings(self) -> None:
        for text in self.warnings:
            issue_warning(text)

    def __repr__(self) -> str:
        return repr(self.summary())

    def _repr_html_(self) -> str:
        return self.summary().as_html()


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

"""`policy_value`: each policy's value if nothing hidden affected the decisions."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import pandas as pd

from confsens import validation
from confsens.api import pipeline
from confsens.api.arguments import parse_options
from confsens.api.exports import EpisodeIndex
from confsens.api.model import DecisionModel
from confsens.api.result import Result
from confsens.diagnostics.checks import Finding
from confsens.estimators.registry import ESTIMATORS
from confsens.inference.result import EstimationResult
from confsens.policies.declarations import coerce_named_policies
from confsens.reporting.conclusions import list_value_conclusions
from confsens.reporting.header import format_return_name
from confsens.reporting.plot_estimates import PlotSpec, plot_forest
from confsens.reporting.summary import KeyValueBlock, Summary
from confsens.reporting.tables import build_values_table

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, eq=False, repr=False)
class ValueResult(Result):
    """Each policy's value by each estimator, from `policy_value`."""

    _level: float
    _higher_is_better: bool
    _outcome: str
    _withheld: Mapping[Hashable, Finding]
    _names: tuple[Hashable, ...]
    _results: tuple[EstimationResult, ...]
    _episode_index: EpisodeIndex

    def get_scores(self) -> pd.DataFrame:
        """Return each episode's scores, with a column for each policy and estimator.

        The index is the episode's id, or its row's index. The weighted mean of a column
        is the estimate, before any clipping to the outcome's range.
        """
        scores = {
            (name, result.method): result.get_episode_scores()[i].values[0]
            for i, name in enumerate(self._names)
            for result in self._results
        }
        return self._episode_index.build_frame(scores, ["policy", "estimator"])

    def summary(self) -> Summary:
        """Return a report to print; it also has `as_html()` and `as_latex()`."""
        blocks = [
            KeyValueBlock(self._header),
            build_values_table(self._table, ["policy", "estimator"], self._level),
            *self.diagnostics.build_blocks(
                list_value_conclusions(
                    self._table, self._higher_is_better, self._withheld
                )
            ),
        ]
        return Summary("Policy values, assuming no hidden confounding", blocks)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Plot each policy's value and interval by estimator.

        The i-th policy is at y = i, so `ax.plot(values, range(n), "x")` adds marks.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            Where to draw; by default, a new figure.

        Returns
        -------
        matplotlib.axes.Axes
        """
        spec = PlotSpec(f"Mean {self._outcome}", self._level)
        return plot_forest(self._table, ["policy"], "estimator", spec, ax)

    def _replace_results(self, results: tuple[EstimationResult, ...]) -> Self:
        table = _build_values_frame(self._names, results)
        return replace(self, _table=table, _results=results)


def policy_value(
    model: DecisionModel,
    policies: Any,
    estimator: str | Sequence[str] = "dr",
    *,
    level: float = 0.95,
    n_boot: int = 999,
    bootstrap: str = "auto",
    n_jobs: int = 1,
    progress: bool | None = None,
) -> ValueResult:
    """Estimate each policy's mean return, assuming no hidden confounding.

    Parameters
    ----------
    model : DecisionModel
    policies : policy, or dict of name to policy
    estimator : {"dr", "ipw", "wis", "regression", "pdis", "wpdis", "wdr"} or a list
        "ipw" is the mean of Y ∏ρ, and "wis" divides it by the mean of ∏ρ; both need
        the right propensities. "regression" iterates the outcome models, and needs
        them to be right. "dr" is doubly robust: either suffices. For long
        episodes, "pdis" weights each reward by the ratios up to its own step, "wpdis"
        divides each step's weights by their mean, and "wdr" does so in "dr".
    level, n_boot, bootstrap, n_jobs, progress
        As in `policy_bounds`.

    Returns
    -------
    ValueResult

    Examples
    --------
    >>> import confsens as cs
    >>> trial = pd.DataFrame({"arm": ["a", "b"] * 50, "score": range(100)})
    >>> model = cs.DecisionModel(trial, "arm ~ 1", "score ~ 1", folds=1)
    >>> round(policy_value(model, cs.always("b")).tidy().estimate.item(), 6)
    50.0
    """
    options = parse_options(locals())
    estimators = [
        ESTIMATORS[name]
        for name in validation.validate_choices(
            "estimator", estimator, list(ESTIMATORS)
        )
    ]
    named = coerce_named_policies(policies)
    names = list(named)
    analysis = pipeline.analyze_policies(model, named, names, estimators, options)
    return ValueResult(
        _build_values_frame(names, analysis.results),
        analysis.header,
        analysis.diagnostics,
        options.bootstrap.level,
        model.higher_is_better,
        format_return_name(model.context),
        analysis.find_withheld_verdicts(names),
        tuple(names),
        analysis.results,
        analysis.episode_index,
    )


def _build_values_frame(
    names: Sequence[Hashable], results: Sequence[EstimationResult]
) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "policy": name,
            "estimator": result.method,
            "estimate": result.curves.estimate[i],
            "std_error": result.estimate.std_error[i, 0],
            "ci_lower": result.curves.ci_lower[i, 0],
            "ci_upper": result.curves.ci_upper[i, 0],
            "joint_ci_lower": result.curves.joint_ci_lower[i, 0],
            "joint_ci_upper": result.curves.joint_ci_upper[i, 0],
        }
        for i, name in enumerate(names)
        for result in results
    )

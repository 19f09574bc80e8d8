"""`check_balance`: covariate balance between two arms, before and after weighting."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from confsens.api import pipeline
from confsens.api.effect_target import resolve_target
from confsens.api.model import DecisionModel
from confsens.api.result import Result
from confsens.data.covariates import BalanceTerms
from confsens.diagnostics.balance import measure_balance
from confsens.errors import ConfsensError
from confsens.inference.arm_counts import ARM_NAMES
from confsens.policies.declarations import Policy, coerce_policy
from confsens.reporting import balance
from confsens.reporting.header import describe_data
from confsens.reporting.summary import KeyValueBlock, Summary

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_COLUMNS = [
    "step",
    "term",
    "mean_treated",
    "mean_control",
    "smd_before",
    "smd_after",
    "variance_ratio",
]


@dataclass(frozen=True, eq=False, repr=False)
class BalanceResult(Result):
    """Covariate balance at each step, from `check_balance`."""

    _details: pd.DataFrame

    def summary(self) -> Summary:
        """Return a report to print; it also has `as_html()` and `as_latex()`."""
        blocks = [
            KeyValueBlock(self._header),
            *balance.build_balance_blocks(self._details),
            *self.diagnostics.build_blocks(),
            balance.build_balance_conclusion(self._details, self.diagnostics.balance),
        ]
        return Summary("Covariate balance", blocks)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw a Love plot on `ax`, or on a new figure, and return the axes."""
        return balance.plot_balance(self._table, ax)


@np.errstate(over="ignore", invalid="ignore")  # the summary reports an overflow
def check_balance(
    model: DecisionModel,
    treated: Any,
    control: Any,
    target: str = "all",
    covariates: str | Sequence[str] | None = None,
) -> BalanceResult:
    """Compare the covariates of two arms at each step, before and after weighting.

    An arm is the episodes that followed its policy through the step, uncensored. After
    step 1, the differences are net of the effect of the earlier actions. Like
    `diagnose`, it issues no warnings: they are in its summary.

    Parameters
    ----------
    model : DecisionModel
    treated, control : action labels or policies
        With several steps, a label means that action at every step.
    target : {"all", "treated", "control", "overlap"}
        The population that the weights represent. All but "all" need a single decision
        and two action labels.
    covariates : formula, or a list of them by step, optional
        Such as ``"~ age + I(age**2) + C(site)"``. A list without "~" names columns
        for every step. By default, the terms of the model's propensity, censoring and
        outcome formulas. A term with missing values is compared on the rows that have
        one, and gets a further row for the share that is missing.

    Returns
    -------
    BalanceResult
        Its `tidy()` has a row for each step and term, and for every level of a
        categorical term. `mean_treated`, `mean_control` and `variance_ratio` are after
        weighting. `smd_before` and `smd_after` are standardised mean differences,
        treated minus control, over the same unweighted standard deviation.

    Examples
    --------
    >>> import pandas as pd
    >>> visits = pd.DataFrame({"old": [0, 0, 0, 1, 1, 1] * 20, "y": range(120)})
    >>> visits["drug"] = [0, 0, 1, 0, 1, 1] * 20
    >>> model = DecisionModel(visits, "drug ~ old", "y ~ old")
    >>> table = check_balance(model, 1, 0).tidy()
    >>> table[["term", "mean_treated", "mean_control", "smd_before"]].round(3)
      term  mean_treated  mean_control  smd_before
    0  old           0.5           0.5       0.707
    """
    arms = [coerce_policy(treated), coerce_policy(control)]
    named: dict[Hashable, Policy] = dict(zip(ARM_NAMES, arms, strict=True))
    resolved = resolve_target(model, named, target, None)
    fits, evaluated, is_focal = resolved.fits, resolved.evaluated, resolved.arm_mask
    if resolved.population is not None:
        fits = replace(fits, weights=fits.weights * resolved.compute_weights())
    terms = BalanceTerms(model.context, _join_column_names(model, covariates))
    table = measure_balance(
        fits, terms, evaluated, is_focal, is_contrast=True, include_unweighted=True
    )
    if table.empty:
        raise ConfsensError(
            "There are no covariates to compare: the formulas have no terms. Name some "
            "with covariates=, such as covariates='~ age + C(sex)'."
        )
    diagnostics = pipeline.diagnose_overlap(
        model, named, evaluated, fits, is_focal, balance=table
    )
    header = (
        ("Data", describe_data(model.context, model.fits)),
        *balance.describe_comparison(repr(arms[0]), repr(arms[1]), target),
    )
    return BalanceResult(table[_COLUMNS], header, diagnostics, table)


def _join_column_names(model: DecisionModel, covariates: Any) -> Any:
    """Convert a list without "~" to one formula, so that it is not read by step."""
    if isinstance(covariates, pd.Index):
        covariates = list(covariates)
    if not isinstance(covariates, list | tuple) or not covariates:
        return covariates
    if not all(isinstance(entry, str) and "~" not in entry for entry in covariates):
        return covariates
    columns = model.context.history.frame.columns
    return " + ".join(
        f"Q({name!r})" if name in columns and not name.isidentifier() else name
        for name in covariates
    )

"""`check_balance`: covariate balance between two arms, before and after weighting."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from confsens.api.inputs import Inputs, prepare_inputs
from confsens.api.model import DecisionModel
from confsens.api.plan import (
    Columns,
    Plan,
    parse_arms,
    parse_methods,
    parse_target,
)
from confsens.api.result import Result
from confsens.data.covariates import BalanceTerms
from confsens.diagnostics.balance import find_focal_arm, measure_balance
from confsens.errors import ConfsensError
from confsens.formula.names import quote_column
from confsens.inference.target import Group
from confsens.policies.declarations import PolicyLike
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
_TARGET_NAMES = {
    "all": "everyone (ATE)",
    "treated": "the treated (ATT)",
    "control": "the controls (ATC)",
    "overlap": "the overlap population (ATO)",
}


@dataclass(frozen=True, eq=False, repr=False)
class BalanceResult(Result):
    """Covariate balance at each step, from `check_balance`."""

    _details: pd.DataFrame
    _group_columns: tuple[str, ...]

    def summary(self) -> Summary:
        """Return a report to print; it also has `as_html()` and `as_latex()`."""
        blocks = [
            KeyValueBlock(self._header),
            *balance.build_balance_blocks(self._details, self._group_columns),
            *self.diagnostics.build_blocks(),
            balance.build_balance_conclusion(
                self._details, self.diagnostics.balance, self._group_columns
            ),
        ]
        return Summary("Covariate balance", blocks)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw a Love plot on `ax`, or on a new figure, and return the axes."""
        return balance.plot_balance(self._table, ax, self._group_columns)


@np.errstate(over="ignore", invalid="ignore")  # the summary reports an overflow
def check_balance(
    model: DecisionModel,
    treated: PolicyLike,
    control: PolicyLike,
    target: str = "all",
    covariates: str | Sequence[str] | None = None,
    *,
    trim: tuple[float, float] | None = None,
    subgroups: Columns = None,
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
    target, trim, subgroups
        The population that the weights represent, as in `treatment_effect`. With
        `subgroups`, each level is compared apart, and tables have a `subgroup` column.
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
    methods, arms = parse_methods(model), parse_arms(treated, control)
    population = parse_target(model, arms, target, trim, subgroups)
    inputs = prepare_inputs(Plan(model, arms, methods, target=population))
    terms = BalanceTerms(model.context, _join_column_names(model, covariates))
    tables = [_measure_group(inputs, group, terms) for group in inputs.target.groups]
    for table, subgroup in zip(tables, population.subgroups, strict=False):
        table["subgroup"] = subgroup.name
    table = pd.concat(tables, ignore_index=True)
    if table.empty:
        raise ConfsensError(
            "There are no covariates to compare: the formulas have no terms. Name some "
            "with covariates=, such as covariates='~ age + C(sex)'."
        )
    first, second = map(repr, arms.by_name.values())
    header = (
        ("Data", describe_data(model.context, model.fits)),
        ("Treated", first),
        ("Control", second),
        ("Target", _describe_target(inputs)),
    )
    groups = ("subgroup",) if population.subgroups else ()
    diagnostics = inputs.diagnose_overlap((), table)
    return BalanceResult(
        table[[*groups, *_COLUMNS]], header, diagnostics, table, groups
    )


def _measure_group(inputs: Inputs, group: Group, terms: BalanceTerms) -> pd.DataFrame:
    fits, population = inputs.fits, group.population
    return measure_balance(
        fits,
        terms,
        inputs.policies,
        group.arm_mask,
        population=None if population is None else population.compute_weights(fits),
        is_contrast=True,
        include_unweighted=True,
    )


def _describe_target(inputs: Inputs) -> str:
    target = inputs.plan.target
    text = _TARGET_NAMES.get(target.name, f"those for whom {target.name}")
    if target.trim is not None:
        text += f", with a propensity from {target.trim[0]:g} to {target.trim[1]:g}"
    focal_index = find_focal_arm(inputs.policies.values(), inputs.target.arm_mask)
    owner = "the pooled" if focal_index is None else "their"
    return f"{text}; SMDs use {owner} unweighted SD"


def _join_column_names(
    model: DecisionModel, covariates: str | Sequence[str] | None
) -> str | Sequence[str] | None:
    """Convert a list without "~" to one formula, so that it is not read by step."""
    if isinstance(covariates, pd.Index):
        covariates = list(covariates)
    if not isinstance(covariates, list | tuple) or not covariates:
        return covariates
    if not all(isinstance(entry, str) and "~" not in entry for entry in covariates):
        return covariates
    columns = model.context.history.frame.columns
    return " + ".join(
        quote_column(name) if name in columns else name for name in covariates
    )

"""`diagnose` and `check_balance`: the diagnostics of a plan, without its estimates."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from confsens import validation
from confsens.api.analysis import Inputs, diagnose_clipping, list_cells, prepare_inputs
from confsens.api.model import DecisionModel
from confsens.api.plan import (
    Columns,
    Plan,
    parse_arms,
    parse_estimators,
    parse_intervals,
    parse_methods,
    parse_policies,
    parse_target,
)
from confsens.api.result import Result
from confsens.arrays import BoolArray, FloatArray, IntArray
from confsens.data.covariates import BalanceTerms
from confsens.data.features import Features, read_covariates
from confsens.diagnostics.balance import find_focal_arm, measure_balance
from confsens.diagnostics.overlap import find_unsupported_decisions
from confsens.errors import ConfsensError
from confsens.formula.rewriting import quote_column
from confsens.inference.target import Group
from confsens.learning.tree import find_flagged_subgroups
from confsens.policies.declarations import NamedPolicies, PolicyLike
from confsens.reporting import balance
from confsens.reporting.learning import format_condition
from confsens.reporting.summary import KeyValueBlock, Summary, TextBlock
from confsens.reporting.tables import build_support_blocks, describe_support
from confsens.reporting.wording import describe_data, describe_model

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_GROUP_COLUMNS = ["policy", "step", "where", "decisions", "unsupported"]

_BALANCE_COLUMNS = [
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
class DiagnosisResult(Result):
    """How well the data cover each policy, from `diagnose`."""

    _groups: pd.DataFrame
    _rows: pd.DataFrame
    _row_indices: Mapping[
        Hashable, list[IntArray]
    ]  # in `_rows`, by policy and then by step
    _conclusions: tuple[str, ...]

    def unsupported_rows(
        self, policy: Hashable | None = None, step: int | None = None
    ) -> pd.DataFrame:
        """Return the rows at which a policy violates positivity.

        Only decisions that the policy reaches count: those of episodes that have
        followed it so far.

        Parameters
        ----------
        policy : name, optional
            By default, any of the policies.
        step : int, optional
            By default, any step.

        Returns
        -------
        pandas.DataFrame
            Rows of the model's data, with their index and in their order.
        """
        positions = list(self._row_indices.values())
        if policy is not None:
            if not isinstance(policy, Hashable) or policy not in self._row_indices:
                raise ConfsensError(
                    f"No policy is named {policy!r}. Give one of the names "
                    f"{validation.format_items(self._row_indices)}."
                )
            positions = [self._row_indices[policy]]
        if step is not None:
            t = validation.validate_step("step", step, len(positions[0]))
            positions = [[steps[t]] for steps in positions]
        return self._rows.take(
            _merge_rows([rows for steps in positions for rows in steps])
        )

    def unsupported_groups(self) -> pd.DataFrame:
        """Describe the unsupported rows by the covariates that the models read.

        Returns
        -------
        pandas.DataFrame
            For each policy and step, up to three groups: the condition `where`, the
            `decisions` reached there, and how many of those are `unsupported`.
        """
        return self._groups.copy()

    def summary(self) -> Summary:
        """Return a report to print; it also has `as_html()` and `as_latex()`."""
        overlap, *others = self.diagnostics.build_blocks(all_steps=True)
        blocks = [
            KeyValueBlock(self._header),
            overlap,
            *build_support_blocks(self._groups),
            *others,
            TextBlock(self._conclusions, "Conclusion"),
        ]
        return Summary("What the data can evaluate", blocks)

    def plot(self, ax: Axes | None = None, *, show: str = "weights") -> Axes:
        """Plot overlap and weights by step, as `diagnostics.plot` does."""
        return self.diagnostics.plot(ax, show=show)


@np.errstate(over="ignore", invalid="ignore")  # the summary reports an overflow
def diagnose(
    model: DecisionModel,
    policies: NamedPolicies,
    *,
    level: float = 0.95,
    n_boot: int = 999,
    bootstrap: str = "auto",
    n_jobs: int = 1,
    progress: bool | None = None,
    interval: str = "bootstrap",
) -> DiagnosisResult:
    """Show which policies the data can evaluate, and for whom.

    Unlike the other analyses, it neither refuses a policy that lacks overlap nor
    issues warnings: they are in its summary.

    Parameters
    ----------
    model : DecisionModel
    policies : policy, or dict of name to policy
    level, interval, n_boot, bootstrap, n_jobs, progress
        Accepted so that one set of options serves every analysis. They have no
        effect here.

    Returns
    -------
    DiagnosisResult
        Its `tidy()` has a row for each policy and step. `followers`, `ess`,
        `mean_weight` and `max_weight` describe the importance weights up to that step.
        `unsupported` is the fraction of the episodes whose importance ratio at that
        step would exceed max(1000, n), and `unsupported_rows` their number. `unsampled`
        is the part of it for actions that are absent only by chance, and `deficit` the
        part that only the mean of the logged ratios shows. `clipped` counts the weights
        that `min_propensity` or `max_weight` changed.

    Examples
    --------
    >>> import pandas as pd
    >>> import confsens as cs
    >>> visits = pd.DataFrame({"ward": ["a", "a", "b", "b"] * 50, "y": range(200)})
    >>> visits["drug"] = [0, 1, 0, 0] * 50
    >>> model = DecisionModel(visits, "drug ~ ward", "y ~ ward")
    >>> diagnose(model, {"all": cs.always(1)}).unsupported_groups()
      policy  step        where  decisions  unsupported
    0    all     1  ward == 'b'        100          100
    """
    methods = parse_methods(model)
    intervals = parse_intervals(level, n_boot, bootstrap, n_jobs, progress, interval)
    plan = Plan(model, parse_policies(policies), methods, intervals)
    inputs, fits, history = prepare_inputs(plan), model.fits, model.context.history
    evaluated = inputs.policies
    diagnostics = diagnose_clipping(
        inputs.diagnose_overlap((), inputs.measure_balance()),
        list_cells(plan),
        [inputs.build_estimand(estimator) for estimator in parse_estimators("dr")],
    )
    is_checked = all(step.by_action is not None for step in fits.propensities.values())
    get_covariates = cache(partial(read_covariates, model.context))
    table = diagnostics.tidy()
    table.insert(list(table).index("unsupported") + 1, "unsupported_rows", 0)
    unsupported_rows: dict[Hashable, list[IntArray]] = {name: [] for name in evaluated}
    groups, conclusions = [], []
    for index, (name, policy) in enumerate(evaluated.items()):
        policy_groups = []
        for t, (is_reached, is_unsupported) in enumerate(
            find_unsupported_decisions(fits, policy)
        ):
            unsupported_rows[name].append(
                history.timeline.get_decision_rows(t)[is_unsupported]
            )
            if is_unsupported.any():
                step_groups = _describe_groups(
                    *get_covariates(t), is_reached, is_unsupported
                )
                policy_groups += [(name, t + 1, *group) for group in step_groups]
        rows = table.index[index * len(policy) : (index + 1) * len(policy)]
        table.loc[rows, "unsupported_rows"] = list(map(len, unsupported_rows[name]))
        group_table = pd.DataFrame(policy_groups, columns=_GROUP_COLUMNS)
        conclusions.append(
            describe_support(name, table.loc[rows], group_table, is_checked)
        )
        groups += policy_groups
    kept = _merge_rows([rows for steps in unsupported_rows.values() for rows in steps])
    return DiagnosisResult(
        table,
        tuple(describe_model(model.context, fits, model.outcome)),
        diagnostics,
        pd.DataFrame(groups, columns=_GROUP_COLUMNS),
        history.frame.take(kept),
        {
            name: list(map(kept.searchsorted, steps))
            for name, steps in unsupported_rows.items()
        },
        tuple(conclusions),
    )


def _describe_groups(
    features: Features,
    values: FloatArray,
    is_reached: BoolArray,
    is_unsupported: BoolArray,
) -> list[tuple[str, int, int]]:
    groups = find_flagged_subgroups(
        values.compress(is_reached, axis=1),
        features.is_categorical,
        is_unsupported[is_reached],
    )
    return [
        (format_condition(g.path, features), g.n_rows, g.n_flagged)
        for g in groups
        if g.path
    ]


def _merge_rows(parts: list[IntArray]) -> IntArray:
    return np.unique(np.concatenate(parts))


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
        table[[*groups, *_BALANCE_COLUMNS]], header, diagnostics, table, groups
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

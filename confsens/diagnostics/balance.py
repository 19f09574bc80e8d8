"""Covariate balance: standardised mean differences (SMD) at each step."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from statistics import NormalDist

import numpy as np
import pandas as pd

from confsens.arrays import BoolArray, FloatArray, IntArray, RowIndex
from confsens.data.balance_terms import BalanceTerms, TermColumns
from confsens.data.step_policy import EvaluatedPolicy
from confsens.data.subgroups import Subgroup
from confsens.diagnostics.balance_moments import (
    FOLLOWERS,
    FOLLOWERS_BEFORE,
    RISK_SET,
    RISK_SET_BEFORE,
    Moments,
    StepWeights,
    iterate_step_weights,
)
from confsens.diagnostics.findings import Finding, build_finding
from confsens.diagnostics.overlap import MIN_ESS
from confsens.nuisance.fits import NuisanceFits

MAX_SMD = 0.1
_FALSE_ALARM_RATE = 0.01
_LABEL_TYPES = {
    "step": int,
    "term": str,
    "ess": float,
    "missing_count": int,
    "is_subgroup": bool,
}
_COLUMNS = [
    "mean_treated",
    "mean_control",
    "smd_before",
    "smd_after",
    "variance_ratio",
    "risk_set_difference",
    "std_error",
]


@dataclass(frozen=True)
class WorstBalance:
    """The largest absolute SMD after weighting. `policy` is None for a contrast.

    `is_doubtful` is set if any SMD exceeds both `MAX_SMD` and its sampling error.
    """

    smd: float
    term: str
    step: int
    policy: Hashable | None
    is_doubtful: bool

    @property
    def is_inconclusive(self) -> bool:
        """Whether the difference is large, but within its sampling error."""
        return bool(self.smd > MAX_SMD and not self.is_doubtful)


@dataclass(frozen=True, eq=False)
class _Comparison:
    """One step's weights of one or two arms; in a `subgroup`, those of its `rows`."""

    policy: Hashable | None
    arms: Sequence[StepWeights]
    subgroup: Subgroup | None = None
    rows: IntArray | None = None

    def select_subgroup(self, subgroup: Subgroup, episodes: RowIndex) -> _Comparison:
        rows = np.flatnonzero(subgroup.members[episodes])
        arms = [arm.select_rows(rows) for arm in self.arms]
        return _Comparison(self.policy, arms, subgroup, rows)

    def measure_term(
        self, columns: TermColumns, step: int, focal_index: int | None
    ) -> tuple[list[tuple[Hashable, ...]], FloatArray]:
        """Return the policy and the `_LABEL_TYPES` by column, and the `_COLUMNS`."""
        arms, missing_count = self.arms, 0
        if self.rows is not None:
            columns = columns.select_rows(self.rows)
        if columns.is_missing is not None:
            missing_count = int(columns.is_missing.sum())
            rows = np.flatnonzero(~columns.is_missing)
            arms = [arm.select_rows(rows) for arm in arms]
            columns = columns.select_rows(rows)
        size = float(np.min([arm.sizes[FOLLOWERS] for arm in arms]))
        suffix = f" where {self.subgroup.name}" if self.subgroup else ""
        labels: list[tuple[Hashable, ...]] = [
            (self.policy, step, name + suffix, size, missing_count, bool(self.subgroup))
            for name in columns.names
        ]
        moments = [arm.compute_moments(columns) for arm in arms]
        return labels, _compare_moments(moments, focal_index)


@np.errstate(all="ignore")  # a policy without followers has NaN moments
def measure_balance(
    fits: NuisanceFits,
    terms: BalanceTerms,
    policies: Mapping[Hashable, EvaluatedPolicy],
    is_treated: BoolArray | None = None,
    *,
    is_contrast: bool = False,
    subgroups: Sequence[Subgroup] = (),
    include_unweighted: bool = False,
) -> pd.DataFrame:
    """Return a row for each comparison, step and term.

    With `is_contrast`, the first of two policies is compared with the second. Otherwise
    each is compared with its risk set, which then serves as the control arm. A step
    that changes no weight is included only with `include_unweighted`.

    Within `subgroups`, an SMD above `MAX_SMD` is often sampling error, so only the
    imbalanced terms get a row.
    """
    groups = [list(policies)] if is_contrast else [[name] for name in policies]
    iterators = {
        n: iterate_step_weights(fits, p, is_treated) for n, p in policies.items()
    }
    # The treated population is the arm that is left as observed.
    focal_index = None
    if is_contrast and is_treated is not None:
        focal_index = int(bool(policies[groups[0][0]][0].action_probabilities))
    labels: list[tuple[Hashable, ...]] = []
    blocks: list[FloatArray] = [np.empty((len(_COLUMNS), 0))]
    for t in range(min(map(len, policies.values()))):
        by_group = [(group, [next(iterators[n]) for n in group]) for group in groups]
        is_always_shown = t in fits.censoring_weights or (
            include_unweighted and t < fits.data.n_decision_steps
        )
        comparisons = [
            _Comparison(None if is_contrast else group[0], arms)
            for group, arms in by_group
            if is_always_shown
            or any(policies[n][t].action_probabilities for n in group)
        ]
        comparisons += [
            comparison.select_subgroup(subgroup, fits.steps[t].rows)
            for comparison in comparisons
            for subgroup in subgroups
        ]
        # Only one term's columns are held at a time.
        by_term = [
            [each.measure_term(columns, t + 1, focal_index) for each in comparisons]
            for columns in (terms.iterate_columns(t) if comparisons else ())
        ]
        for term_labels, block in chain.from_iterable(zip(*by_term, strict=True)):
            labels += term_labels
            blocks.append(block)
    table = pd.DataFrame(labels, columns=["policy", *_LABEL_TYPES], dtype=object)
    table = table.astype(_LABEL_TYPES)
    table[_COLUMNS] = np.hstack(blocks).T
    z = -NormalDist().inv_cdf(_FALSE_ALARM_RATE / 2 / max(len(table), 1))
    limits = np.maximum(z * table.std_error, MAX_SMD)
    table["is_imbalanced"] = (table.smd_after.abs() > limits) & (table.ess >= MIN_ESS)
    return table[table.is_imbalanced | ~table.is_subgroup]


def find_worst_balance(table: pd.DataFrame) -> WorstBalance | None:
    if table.smd_after.isna().all():
        return None
    row = table.loc[table.smd_after.abs().idxmax()]
    is_doubtful = bool(table.is_imbalanced.any())
    return WorstBalance(
        abs(float(row.smd_after)), row.term, int(row.step), row.policy, is_doubtful
    )


def check_imbalance(table: pd.DataFrame) -> Iterator[Finding]:
    """Report the largest SMD that sampling error does not explain."""
    if worst := find_worst_balance(table[table.is_imbalanced]):
        yield build_finding(
            "imbalance", term=worst.term, step=worst.step, smd=worst.smd
        )


def _compare_moments(arms: Sequence[Moments], focal_index: int | None) -> FloatArray:
    """Return the `_COLUMNS` of one or two arms.

    Each arm is measured from its own risk set, which removes the effect of the earlier
    actions on the covariates. At step 1 the risk sets are equal, and cancel.
    """
    means = np.array([arm.means for arm in arms])
    variances = np.array([arm.variances for arm in arms])
    signs = np.array([1.0, -1.0])[: len(arms)]
    before = signs @ (means[:, FOLLOWERS_BEFORE] - means[:, RISK_SET_BEFORE])
    after = signs @ (means[:, FOLLOWERS] - means[:, RISK_SET])
    variance = variances[:, RISK_SET_BEFORE].mean(axis=0)
    # Equal variances have a ratio of 1, also where both are 0.
    ratios = np.where(
        variances[:, FOLLOWERS] == variances[:, RISK_SET],
        1.0,
        variances[:, FOLLOWERS] / variances[:, RISK_SET],
    )
    control_mean, variance_ratio = means[0, RISK_SET], ratios[0]
    if len(arms) == 2:
        control_mean, variance_ratio = means[1, FOLLOWERS], ratios[0] / ratios[1]
        within = variances[:, FOLLOWERS_BEFORE]
        within = within.mean(axis=0) if focal_index is None else within[focal_index]
        variance = np.where(within > 0, within, variance)
    inverse_std = np.where(variance == 0, 0.0, 1 / np.sqrt(variance))
    return np.array(
        [
            means[0, FOLLOWERS],
            control_mean,
            before * inverse_std,
            after * inverse_std,
            variance_ratio,
            signs @ means[:, RISK_SET],
            # The sum is an upper bound for any correlation between the arms.
            sum(arm.std_errors for arm in arms) * inverse_std,
        ]
    )

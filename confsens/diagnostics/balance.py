"""Balance between arms: standardised mean differences (SMD) and propensities.

Moments of covariates among a policy's followers and in its risk set.

The risk set of a step is the episodes that followed the policy until that step. If the
step's propensities and censoring model are right, the weighted followers have the risk
set's distribution of the history, whatever the earlier actions did to it.
"""

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from statistics import NormalDist
from typing import Any

import numpy as np
import pandas as pd

from confsens.arrays import BoolArray, FloatArray, IntArray, RowIndex
from confsens.data.covariates import BalanceTerms, TermColumns
from confsens.data.episodes import EvaluatedPolicy, StepPolicy
from confsens.data.modifiers import Subgroup
from confsens.diagnostics.checks import Finding, build_finding
from confsens.diagnostics.overlap import MIN_ESS, compute_population_scale
from confsens.estimators.support import get_propensity_ceiling
from confsens.estimators.weights import (
    compute_importance_ratio,
    iterate_weights,
    select_taken,
)
from confsens.models.fits import NuisanceFits

# The rows of `StepWeights.matrix`. The first four are normalised to sum to 1.
FOLLOWERS_BEFORE, RISK_SET_BEFORE, FOLLOWERS, RISK_SET = range(4)
_NOISE = slice(4, 6)
_VARIANCE_TOLERANCE = 1e-11


@dataclass(frozen=True, eq=False)
class Moments:
    """Means and variances as (4, columns), in the row order of `StepWeights.matrix`.

    `std_errors` are those of the followers' mean minus the risk set's, after weighting.
    """

    means: FloatArray
    variances: FloatArray
    std_errors: FloatArray


@dataclass(frozen=True, eq=False)
class StepWeights:
    """One policy's weights at one step, before and after importance weighting.

    The last two rows of `matrix` are the observed variance of each decision's weight,
    and the variance that the propensities imply, which `ratio_variances` holds for ρ.
    """

    matrix: FloatArray
    ratio_variances: FloatArray
    clusters: IntArray | None

    def __post_init__(self) -> None:
        """Normalise the first four rows of `matrix`, and fill in the last two."""
        matrix = self.matrix
        matrix[:4] /= matrix[:4].sum(axis=1, keepdims=True)  # NaN without followers
        matrix[_NOISE] = (
            (matrix[FOLLOWERS] - matrix[RISK_SET]) ** 2,
            matrix[RISK_SET] ** 2 * self.ratio_variances,
        )

    @cached_property
    def sizes(self) -> FloatArray:
        """The effective sample sizes of the first four rows of `matrix`."""
        return 1 / np.vecdot(self.matrix[:4], self.matrix[:4])

    def select_rows(self, rows: IntArray) -> StepWeights:
        return StepWeights(
            self.matrix.take(rows, axis=1),
            self.ratio_variances[rows],
            None if self.clusters is None else self.clusters[rows],
        )

    @cached_property
    def _noise_totals(self) -> FloatArray:
        return self.matrix[_NOISE].sum(axis=1, keepdims=True)

    def compute_moments(self, columns: TermColumns) -> Moments:
        sums, squares = columns.sum_powers(self.matrix)
        means, center = sums[:4], sums[RISK_SET]
        variances = squares[:4] - means**2
        variances[variances <= _VARIANCE_TOLERANCE * squares[:4]] = 0
        if not columns.is_binary:
            variances /= np.where(self.sizes > 1, 1 - 1 / self.sizes, 1)[:, None]
        noise = (
            squares[_NOISE] - 2 * center * sums[_NOISE] + center**2 * self._noise_totals
        )
        if self.clusters is not None:
            noise = np.vstack([noise, self._compute_cluster_variance(columns, center)])
        std_errors = np.sqrt(noise.max(axis=0).clip(0))
        return Moments(means + columns.offset, variances, std_errors)

    def _compute_cluster_variance(
        self, columns: TermColumns, center: FloatArray
    ) -> FloatArray:
        """Expand the sum over clusters of (Σ difference · (column − center))²."""
        assert self.clusters is not None
        difference, cells = (
            self.matrix[FOLLOWERS] - self.matrix[RISK_SET],
            self.clusters,
        )
        if columns.codes is not None:
            keys = cells.astype(np.int64) * len(columns.names) + columns.codes
            cells = pd.factorize(keys)[0]
        terms = difference if columns.values is None else difference * columns.values
        totals = np.bincount(self.clusters, difference)
        by_row = np.array([np.bincount(cells, terms)[cells], totals[self.clusters]])
        square, cross = columns.sum_columns(difference * by_row)
        return square - 2 * center * cross + center**2 * (totals @ totals)


def iterate_step_weights(
    fits: NuisanceFits, policy: EvaluatedPolicy, is_treated: BoolArray | None
) -> Iterator[StepWeights]:
    """Yield each step's weights. Pass `is_treated` for an effect on the treated."""
    cumulative_weights = iterate_weights(fits, policy)
    after, before = next(cumulative_weights) * fits.weights, fits.data.weights.copy()
    scale = fits.weights * compute_population_scale(fits, policy, is_treated)
    if is_treated is not None:
        after *= is_treated
    for t, step in enumerate(fits.steps):
        matrix = np.empty((6, len(step.actions)))
        matrix[RISK_SET_BEFORE], matrix[RISK_SET] = before[step.rows], after[step.rows]
        following = select_taken(fits, t, policy[t].action_probabilities)
        if t or is_treated is None:
            following += policy[t].observed_probability
        elif not policy[0].action_probabilities:
            following += is_treated
        if t in fits.censoring_weights:
            following *= fits.censoring_weights[t] > 0
        before[step.rows] *= following
        after = next(cumulative_weights) * scale
        matrix[FOLLOWERS_BEFORE], matrix[FOLLOWERS] = (
            before[step.rows],
            after[step.rows],
        )
        clusters = fits.data.clusters
        yield StepWeights(
            matrix,
            _compute_ratio_variance(fits, t, policy[t]),
            None if clusters is None else clusters[step.rows],
        )


def _compute_ratio_variance(
    fits: NuisanceFits, step: int, policy: StepPolicy
) -> FloatArray:
    """Return the variance of ρ given the history, which counts unsampled large ρ."""
    second_moment = np.zeros(len(fits.steps[step].actions))
    for action, probability in policy.action_probabilities.items():
        propensity = get_propensity_ceiling(fits, step, action)
        second_moment += probability**2 / np.maximum(propensity, 1 / fits.n_episodes)
    return np.maximum(second_moment - (1 - policy.observed_probability) ** 2, 0)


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


# These limit the size of a result and of its plot, whatever the size of the data.
MAX_DISTRIBUTIONS = 18
_BIN_COUNT = 40
_FINE_BIN_COUNT = 50 * _BIN_COUNT
_AXIS_LIMITS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)


@dataclass(frozen=True, eq=False)
class ArmDistribution:
    """The fraction of an arm in each of equal bins, and its five-number summary."""

    count: int
    fractions: FloatArray
    quantiles: FloatArray


@dataclass(frozen=True, eq=False)
class PropensityDistribution:
    """The propensity of `action` at the one-based `step`, with bins on [0, `limit`].

    An arm is None if it is empty or its propensities were not logged. `other_action` is
    None unless the step has exactly one other action.
    """

    step: int
    action: Any
    other_action: Any
    limit: float
    takers: ArmDistribution | None
    others: ArmDistribution | None


@dataclass(frozen=True, eq=False)
class PropensityDistributions:
    """The distributions that were kept, of `total_count` pairs of step and action."""

    entries: tuple[PropensityDistribution, ...] = ()
    total_count: int = 0


def measure_propensity_distributions(
    fits: NuisanceFits, policies: Collection[EvaluatedPolicy], labels: Sequence[Any]
) -> PropensityDistributions:
    """Summarise the decisions that some policy reaches, with the sampling weights."""
    fits, masks = fits.unconditional or fits, _find_shown_decisions(fits, policies)
    pairs = [
        (t, action)
        for t, mask in enumerate(masks)
        if mask.any()
        for action in _list_shown_actions(fits, policies, t)
    ]
    # Evenly spaced indices include the first step and the last.
    count = min(len(pairs), MAX_DISTRIBUTIONS)
    entries = []
    for index in np.linspace(0, len(pairs) - 1, count).round().astype(int):
        t, action = pairs[index]
        step, mask = fits.steps[t], masks[t]
        others = [a for a in fits.observed_actions[t] if a != action]
        if fits.propensities[t].by_action is None and len(others) > 1:
            mask = mask & (step.actions == action)
        values = get_propensity_ceiling(fits, t, action)[mask]
        weights, is_taken = (
            fits.data.weights[step.rows][mask],
            step.actions[mask] == action,
        )
        limit = next((x for x in _AXIS_LIMITS if x >= values.max(initial=0)), 1.0)
        limit = 1.0 if len(others) == 1 and limit > 0.2 else limit
        entries.append(
            PropensityDistribution(
                t + 1,
                labels[action],
                labels[others[0]] if len(others) == 1 else None,
                limit,
                _summarize_arm(values[is_taken], weights[is_taken], limit),
                _summarize_arm(values[~is_taken], weights[~is_taken], limit),
            )
        )
    return PropensityDistributions(tuple(entries), len(pairs))


def _find_shown_decisions(
    fits: NuisanceFits, policies: Collection[EvaluatedPolicy]
) -> list[BoolArray]:
    """Mark reached decisions, except later ones that follow a policy with certainty."""
    masks = [np.zeros(len(step.actions), dtype=bool) for step in fits.steps]
    for policy in policies:
        is_reached = np.ones(fits.n_episodes, dtype=bool)
        for t, step in enumerate(fits.steps[: len(policy)]):
            is_following = compute_importance_ratio(fits, policy, t) > 0
            is_open = fits.has_alternative[t] | ~is_following | (t == 0)
            masks[t] |= is_reached[step.rows] & is_open
            is_reached[step.rows] &= is_following
    return masks


def _list_shown_actions(
    fits: NuisanceFits, policies: Collection[EvaluatedPolicy], step: int
) -> list[int]:
    actions = fits.observed_actions[step]
    if len(actions) == 2:
        return actions[1:]  # the other action's propensity is its complement
    used = {a for policy in policies for a in policy[step].action_probabilities}
    return [action for action in actions if action in used] or actions


def _summarize_arm(
    values: FloatArray, weights: FloatArray, limit: float
) -> ArmDistribution | None:
    if not len(values):
        return None
    # A fine histogram gives weighted quartiles without sorting.
    bins = (values * (_FINE_BIN_COUNT / limit)).astype(np.intp)
    totals = np.bincount(bins.clip(0, _FINE_BIN_COUNT - 1), weights, _FINE_BIN_COUNT)
    fractions, low, high = totals / totals.sum(), values.min(), values.max()
    indices = fractions.cumsum().searchsorted([0.25, 0.5, 0.75])
    quartiles = ((indices + 0.5) * limit / _FINE_BIN_COUNT).clip(low, high)
    return ArmDistribution(
        len(values),
        fractions.reshape(_BIN_COUNT, -1).sum(axis=1),
        np.array([low, *quartiles, high]),
    )

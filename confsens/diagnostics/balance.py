"""Balance between arms: standardised mean differences (SMD) and propensities.

The risk set of a step is the episodes that followed the policy until that step. If the
step's propensities and censoring model are right, the weighted followers have the risk
set's distribution of the history, whatever the earlier actions did to it.
"""

from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from statistics import NormalDist

import numpy as np
import pandas as pd

from confsens.arrays import BoolArray, FloatArray, IntArray, RowIndex, take_rows
from confsens.data.covariates import BalanceTerms, TermColumns
from confsens.data.episodes import EvaluatedPolicy, StepPolicy
from confsens.data.modifiers import Subgroup
from confsens.diagnostics.checks import Finding, build_finding
from confsens.diagnostics.overlap import TargetWeights
from confsens.estimators.weights import (
    MIN_ESS,
    Weights,
    get_propensity_ceiling,
    select_taken,
)
from confsens.models.fits import NuisanceFits

# The conventional limit of an acceptable SMD.
MAX_SMD = 0.1
# Over all rows of a balance table.
_FALSE_ALARM_RATE = 0.01
_VARIANCE_TOLERANCE = 1e-11

# The rows of `_Arm.matrix`. "Before" is without the importance weights.
_FOLLOWERS_BEFORE, _RISK_SET_BEFORE, _FOLLOWERS, _RISK_SET = range(4)
_NOISE = slice(4, 6)

_LABEL_TYPES = {
    "policy": object,
    "within": object,
    "step": int,
    "term": str,
    "ess": float,
    "missing_count": int,
}
_STATISTICS = [
    "mean_treated",
    "mean_control",
    "smd_before",
    "smd_after",
    "variance_ratio",
    "risk_set_difference",
    "std_error",
]

# These limit the size of a result and of its plot, whatever the size of the data.
MAX_DISTRIBUTIONS = 18
_BIN_COUNT = 40
_FINE_BIN_COUNT = 50 * _BIN_COUNT
_AXIS_LIMITS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)


@dataclass(frozen=True)
class WorstBalance:
    """The largest absolute SMD after weighting. `policy` is None for a contrast.

    `is_imbalanced` is set if any SMD exceeds both `MAX_SMD` and its sampling error.
    """

    smd: float
    term: str
    step: int
    policy: Hashable | None
    is_imbalanced: bool

    @property
    def is_inconclusive(self) -> bool:
        """Whether the difference is large, but within its sampling error."""
        return bool(self.smd > MAX_SMD and not self.is_imbalanced)


@np.errstate(all="ignore")  # a policy without followers has NaN moments
def measure_balance(
    fits: NuisanceFits,
    terms: BalanceTerms,
    policies: Mapping[Hashable, EvaluatedPolicy],
    is_treated: BoolArray | None = None,
    *,
    population: FloatArray | BoolArray | None = None,
    is_contrast: bool = False,
    subgroups: Sequence[Subgroup] = (),
    include_unweighted: bool = False,
) -> pd.DataFrame:
    """Return a row for each comparison, step and term.

    With `is_contrast`, the first of two policies is compared with the second. Otherwise
    each is compared with its risk set, which then serves as the control arm. A step
    that changes no weight is included only with `include_unweighted`. `is_treated` and
    `population` define the target, as for `diagnose_policy`. The comparison before
    weighting is among the episodes whose weight in `population` is positive.

    Within `subgroups`, an SMD above `MAX_SMD` is often sampling error, so only the
    imbalanced terms get a row. Its column "within" has the subgroup's name.
    """
    groups = [(name, [policy]) for name, policy in policies.items()]
    if is_contrast:
        groups = [(None, list(policies.values()))]
    comparisons = [
        _iterate_comparisons(fits, name, group, is_treated, population)
        for name, group in groups
    ]
    labels, blocks = [], [np.empty((len(_STATISTICS), 0))]
    for t, by_group in enumerate(zip(*comparisons, strict=False)):
        is_always_shown = t in fits.censoring_weights or (
            include_unweighted and t < fits.data.n_decision_steps
        )
        shown = [each for each in by_group if is_always_shown or each.sets_action]
        shown += [
            comparison.select_subgroup(subgroup, fits.steps[t].rows)
            for comparison in shown
            for subgroup in subgroups
        ]
        # Only one term's columns are held at a time.
        by_term = [
            [comparison.measure_term(columns) for comparison in shown]
            for columns in (terms.iterate_columns(t) if shown else ())
        ]
        for term_labels, block in chain.from_iterable(zip(*by_term, strict=True)):
            labels += term_labels
            blocks.append(block)
    return _build_table(labels, np.hstack(blocks))


def find_focal_arm(
    policies: Iterable[EvaluatedPolicy], is_treated: BoolArray | None
) -> int | None:
    """Return the index of the policy whose followers are the target itself, if any."""
    observed = [i for i, p in enumerate(policies) if not p[0].action_probabilities]
    return observed[0] if observed and is_treated is not None else None


def find_worst_balance(table: pd.DataFrame) -> WorstBalance | None:
    if table.smd_after.isna().all():
        return None
    row = table.iloc[table.smd_after.abs().argmax()]
    return WorstBalance(
        abs(float(row.smd_after)),
        row.term if row.within is None else f"{row.term} where {row.within}",
        int(row.step),
        row.policy,
        bool(table.is_imbalanced.any()),
    )


def check_imbalance(table: pd.DataFrame) -> Iterator[Finding]:
    """Report the largest SMD that sampling error does not explain."""
    if worst := find_worst_balance(table[table.is_imbalanced]):
        yield build_finding(
            "imbalance", term=worst.term, step=worst.step, smd=worst.smd
        )


def _build_table(
    labels: Sequence[tuple[Hashable, ...]], statistics: FloatArray
) -> pd.DataFrame:
    columns = {
        name: pd.Series([row[index] for row in labels], dtype=dtype)
        for index, (name, dtype) in enumerate(_LABEL_TYPES.items())
    }
    numbers = dict(zip(_STATISTICS, statistics, strict=True))
    z = -NormalDist().inv_cdf(_FALSE_ALARM_RATE / 2 / max(len(labels), 1))
    limits = np.maximum(z * numbers["std_error"], MAX_SMD)
    is_imbalanced = np.abs(numbers["smd_after"]) > limits
    is_imbalanced &= columns["ess"].to_numpy() >= MIN_ESS
    table = pd.DataFrame({**columns, **numbers, "is_imbalanced": is_imbalanced})
    return table[is_imbalanced | columns["within"].isna().to_numpy()]


@dataclass(frozen=True, eq=False)
class _Moments:
    """Means and variances as (4, columns), in the row order of `_Arm.matrix`.

    `std_errors` are those of the followers' mean minus the risk set's, after weighting.
    """

    means: FloatArray
    variances: FloatArray
    std_errors: FloatArray


class _Arm:
    """One policy's followers and risk set at one step, as weights on its decisions.

    The constructor normalises the first four rows of the (6, decisions) `matrix` in
    place. It fills the last two with the observed variance of each decision's weight,
    and the variance that the propensities imply, which `ratio_variances` holds for ρ.
    """

    def __init__(
        self, matrix: FloatArray, ratio_variances: FloatArray, clusters: IntArray | None
    ) -> None:
        matrix[:4] /= matrix[:4].sum(axis=1, keepdims=True)  # NaN without followers
        observed, implied = matrix[_NOISE]
        np.square(matrix[_FOLLOWERS] - matrix[_RISK_SET], out=observed)
        np.multiply(matrix[_RISK_SET] ** 2, ratio_variances, out=implied)
        self.matrix, self.clusters = matrix, clusters
        self._ratio_variances = ratio_variances
        self._noise_totals = matrix[_NOISE].sum(axis=1, keepdims=True)
        self.effective_sizes = 1 / np.vecdot(matrix[:4], matrix[:4])

    def select_rows(self, rows: IntArray) -> _Arm:
        clusters = None if self.clusters is None else self.clusters[rows]
        matrix = self.matrix.take(rows, axis=1)
        return _Arm(matrix, self._ratio_variances[rows], clusters)

    def compute_moments(self, columns: TermColumns) -> _Moments:
        sums, squares = columns.sum_powers(self.matrix)
        means, center, sizes = sums[:4], sums[_RISK_SET], self.effective_sizes
        variances = squares[:4] - means**2
        variances[variances <= _VARIANCE_TOLERANCE * squares[:4]] = 0
        if not columns.is_binary:
            variances /= np.where(sizes > 1, 1 - 1 / sizes, 1)[:, None]
        noise = squares[_NOISE] - 2 * center * sums[_NOISE]
        noise += center**2 * self._noise_totals
        if self.clusters is not None:
            noise = np.vstack([noise, self._compute_cluster_variance(columns, center)])
        std_errors = np.sqrt(noise.max(axis=0).clip(0))
        return _Moments(means + columns.offset, variances, std_errors)

    def _compute_cluster_variance(
        self, columns: TermColumns, center: FloatArray
    ) -> FloatArray:
        """Expand the sum over clusters of (Σ difference · (column − center))²."""
        assert self.clusters is not None
        difference = self.matrix[_FOLLOWERS] - self.matrix[_RISK_SET]
        cells = self.clusters
        if columns.codes is not None:
            keys = cells.astype(np.int64) * len(columns.names) + columns.codes
            cells = pd.factorize(keys)[0]
        terms = difference if columns.values is None else difference * columns.values
        totals = np.bincount(self.clusters, difference)
        by_row = np.array([np.bincount(cells, terms)[cells], totals[self.clusters]])
        square, cross = columns.sum_columns(difference * by_row)
        return square - 2 * center * cross + center**2 * (totals @ totals)


@dataclass(frozen=True, eq=False)
class _Comparison:
    """One or two `arms` at the one-based `step`; in a `subgroup`, on its `rows`.

    `focal_index` is the arm whose variance standardises the differences, if not both.
    """

    policy: Hashable | None
    step: int
    arms: Sequence[_Arm]
    sets_action: bool
    focal_index: int | None
    subgroup: str | None = None
    rows: IntArray | None = None

    def select_subgroup(self, subgroup: Subgroup, episodes: RowIndex) -> _Comparison:
        rows = np.flatnonzero(subgroup.members[episodes])
        arms = [arm.select_rows(rows) for arm in self.arms]
        return replace(self, arms=arms, subgroup=subgroup.name, rows=rows)

    def measure_term(
        self, columns: TermColumns
    ) -> tuple[list[tuple[Hashable, ...]], FloatArray]:
        """Return the `_LABEL_TYPES` and the `_STATISTICS` of each of `columns`."""
        arms, missing_count = self.arms, 0
        if self.rows is not None:
            columns = columns.select_rows(self.rows)
        if columns.is_missing is not None:
            missing_count = int(columns.is_missing.sum())
            rows = np.flatnonzero(~columns.is_missing)
            arms = [arm.select_rows(rows) for arm in arms]
            columns = columns.select_rows(rows)
        size = float(np.min([arm.effective_sizes[_FOLLOWERS] for arm in arms]))
        labels: list[tuple[Hashable, ...]] = [
            (self.policy, self.subgroup, self.step, name, size, missing_count)
            for name in columns.names
        ]
        moments = [arm.compute_moments(columns) for arm in arms]
        return labels, _compare_moments(moments, self.focal_index)


def _iterate_comparisons(
    fits: NuisanceFits,
    name: Hashable | None,
    policies: Sequence[EvaluatedPolicy],
    is_treated: BoolArray | None,
    population: FloatArray | BoolArray | None,
) -> Iterator[_Comparison]:
    """Yield the comparison of one or two `policies` at each step."""
    focal_index = find_focal_arm(policies, is_treated)
    by_policy = [
        _iterate_arms(TargetWeights(fits, policy, is_treated=is_treated), population)
        for policy in policies
    ]
    for t, arms in enumerate(zip(*by_policy, strict=False)):
        sets_action = any(policy[t].action_probabilities for policy in policies)
        yield _Comparison(name, t + 1, arms, sets_action, focal_index)


def _iterate_arms(
    weights: TargetWeights, population: FloatArray | BoolArray | None
) -> Iterator[_Arm]:
    """Yield the policy's arm at each step."""
    fits, clusters = weights.fits, weights.fits.data.clusters
    # The first step's risk set is the target, without the untreated who represent it.
    members = 1.0 if weights.is_treated is None else weights.is_treated
    unweighted, sampling_weights = fits.data.weights.copy(), fits.weights
    if population is not None:
        unweighted *= population > 0
        sampling_weights = sampling_weights * population
    for t, policy in enumerate(weights.policy):
        rows = fits.steps[t].rows
        scale, is_member = take_rows(weights.scale, rows), take_rows(members, rows)
        following = select_taken(fits, t, policy.action_probabilities)
        following += policy.observed_probability * (1.0 if t else is_member)
        following *= np.greater(fits.censoring_weights.get(t, 1.0), 0)
        matrix = np.empty((6, len(following)))
        matrix[_RISK_SET_BEFORE] = unweighted[rows]
        unweighted[rows] *= following
        matrix[_FOLLOWERS_BEFORE] = unweighted[rows]
        matrix[_RISK_SET] = weights.before[t] * (scale if t else is_member)
        matrix[_FOLLOWERS] = weights.after[t] * scale
        matrix[_FOLLOWERS : _RISK_SET + 1] *= sampling_weights[rows]
        variances = _compute_ratio_variance(fits, t, policy)
        yield _Arm(matrix, variances, None if clusters is None else clusters[rows])


def _compute_ratio_variance(
    fits: NuisanceFits, step: int, policy: StepPolicy
) -> FloatArray:
    """Return the variance of ρ given the history, which counts unsampled large ρ."""
    second_moment = np.zeros(len(fits.steps[step].actions))
    for action, probability in policy.action_probabilities.items():
        propensity = get_propensity_ceiling(fits, step, action)
        second_moment += probability**2 / np.maximum(propensity, 1 / fits.n_episodes)
    return np.maximum(second_moment - (1 - policy.observed_probability) ** 2, 0)


def _compare_moments(arms: Sequence[_Moments], focal_index: int | None) -> FloatArray:
    """Return the `_STATISTICS` of one or two arms.

    Each arm is measured from its own risk set, which removes the effect of the earlier
    actions on the covariates. At step 1 the risk sets are equal, and cancel.
    """
    means = np.array([arm.means for arm in arms])
    variances = np.array([arm.variances for arm in arms])
    signs = np.array([1.0, -1.0])[: len(arms)]
    before = signs @ (means[:, _FOLLOWERS_BEFORE] - means[:, _RISK_SET_BEFORE])
    after = signs @ (means[:, _FOLLOWERS] - means[:, _RISK_SET])
    variance = variances[:, _RISK_SET_BEFORE].mean(axis=0)
    # Equal variances have a ratio of 1, also where both are 0.
    followers, risk_set = variances[:, _FOLLOWERS], variances[:, _RISK_SET]
    ratios = np.where(followers == risk_set, 1.0, followers / risk_set)
    control_mean, variance_ratio = means[0, _RISK_SET], ratios[0]
    if len(arms) == 2:
        control_mean, variance_ratio = means[1, _FOLLOWERS], ratios[0] / ratios[1]
        within = variances[:, _FOLLOWERS_BEFORE]
        within = within.mean(axis=0) if focal_index is None else within[focal_index]
        variance = np.where(within > 0, within, variance)
    inverse_std = np.where(variance == 0, 0.0, 1 / np.sqrt(variance))
    return np.array(
        [
            means[0, _FOLLOWERS],
            control_mean,
            before * inverse_std,
            after * inverse_std,
            variance_ratio,
            signs @ means[:, _RISK_SET],
            # The sum is an upper bound for any correlation between the arms.
            sum(arm.std_errors for arm in arms) * inverse_std,
        ]
    )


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
    action: Hashable
    other_action: Hashable
    limit: float
    with_action: ArmDistribution | None
    without_action: ArmDistribution | None


@dataclass(frozen=True, eq=False)
class PropensityDistributions:
    """The distributions that were kept, of `total_count` pairs of step and action."""

    entries: tuple[PropensityDistribution, ...] = ()
    total_count: int = 0


def measure_propensity_distributions(
    fits: NuisanceFits,
    policies: Collection[EvaluatedPolicy],
    labels: Sequence[Hashable],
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
    indices = np.linspace(0, len(pairs) - 1, count).round().astype(int)
    entries = [
        _measure_distribution(fits, t, action, masks[t], labels)
        for t, action in (pairs[index] for index in indices)
    ]
    return PropensityDistributions(tuple(entries), len(pairs))


def _find_shown_decisions(
    fits: NuisanceFits, policies: Collection[EvaluatedPolicy]
) -> list[BoolArray]:
    """Mark reached decisions, except later ones that follow a policy with certainty."""
    masks = [step.has_decision & (t == 0) for t, step in enumerate(fits.steps)]
    for weights in (Weights(fits, policy) for policy in policies):
        for t in weights.steps[1:]:
            is_open = fits.has_alternative[t] | (weights.ratios[t] == 0)
            masks[t] |= (weights.before[t] > 0) & is_open
    return masks


def _list_shown_actions(
    fits: NuisanceFits, policies: Collection[EvaluatedPolicy], step: int
) -> list[int]:
    actions = fits.observed_actions[step]
    if len(actions) == 2:
        return actions[1:]  # the other action's propensity is its complement
    used = {a for policy in policies for a in policy[step].action_probabilities}
    return [action for action in actions if action in used] or actions


def _measure_distribution(
    fits: NuisanceFits,
    step: int,
    action: int,
    is_shown: BoolArray,
    labels: Sequence[Hashable],
) -> PropensityDistribution:
    others = [labels[a] for a in fits.observed_actions[step] if a != action]
    is_taken = fits.steps[step].actions == action
    if fits.propensities[step].by_action is None and len(others) > 1:
        is_shown = is_shown & is_taken
    values = get_propensity_ceiling(fits, step, action)
    weights = fits.data.weights[fits.steps[step].rows]
    largest = (values * is_shown).max()
    limit = next((x for x in _AXIS_LIMITS if x >= largest), 1.0)
    if len(others) == 1 and limit > 0.2:
        limit = 1.0
    with_action, without_action = (
        _summarize_arm(values[rows], weights[rows], limit)
        for rows in map(np.flatnonzero, (is_shown & is_taken, is_shown & ~is_taken))
    )
    other_action = others[0] if len(others) == 1 else None
    return PropensityDistribution(
        step + 1, labels[action], other_action, limit, with_action, without_action
    )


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

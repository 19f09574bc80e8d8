"""The strength of a covariate in a propensity model, on the log odds scale.

Strength is the least log Γ whose sharp bounds allow for omitting the covariate, if the
outcome equals its contribution to the log odds. It is maximised over pairs of actions,
over both arms, and over a low and a high log odds from the other covariates. With
interactions it depends on the context, that is, on the values of the interacting
covariates, and its 90th percentile is taken.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from confsens.arrays import FloatArray, IntArray, divide_or_zero, make_chunks
from confsens.data.covariates import DesignSplit, encode_distinct_rows
from confsens.models.coefficients import PropensityData

LOWER_QUANTILE, UPPER_QUANTILE = 0.1, 0.9
# In separated data, a log odds ratio above this only reflects the iteration count.
DIVERGENT_LOG_ODDS = 12
_CHUNK_ENTRIES = 2**17
_MAX_LOG_ODDS = 200  # keeps products of odds representable

# Maps (..., values) log odds and their weights to a (...) spread.
type Measure = Callable[[FloatArray, FloatArray], FloatArray]


class _ArmComparison(NamedTuple):
    """An arm's log odds as `deviations` from their mean in the other arm."""

    probabilities: FloatArray
    complements: FloatArray
    deviations: FloatArray
    positive_sum: FloatArray  # of `deviations`, weighted by their mass in this arm
    negative_sum: FloatArray


def compute_least_log_gamma(log_odds: FloatArray, weights: FloatArray) -> FloatArray:
    """Return the strength along the last axis. For two values it is their distance.

    The sharp bound is an expectile of one arm's outcome. It equals the other arm's mean
    when Γ is the ratio of the expected positive and negative deviations from that mean.
    """
    ratios = [
        arm.positive_sum / arm.negative_sum for arm in _compare_arms(log_odds, weights)
    ]
    # The range is an upper limit, which also removes a ratio of two rounding errors.
    return np.log(np.maximum(*ratios)).clip(0, np.ptp(log_odds, axis=-1))


def cap_divergent_values(values: FloatArray, limit: float) -> FloatArray:
    """Set `values` beyond ±`limit` to 1 beyond the others along the last axis.

    A separated level's log odds only reflect the iteration count, so as an outcome they
    would let a few rows decide the strength.
    """
    is_divergent = np.abs(values) > limit
    if not is_divergent.any():
        return values
    others = np.where(is_divergent, 0, values)
    return values.clip(
        others.min(-1, keepdims=True) - 1, others.max(-1, keepdims=True) + 1
    )


def compute_interdecile_ranges(values: FloatArray, weights: FloatArray) -> FloatArray:
    low, high = compute_quantiles(values, weights, [LOWER_QUANTILE, UPPER_QUANTILE])
    return high - low


def compute_value_influence(log_odds: FloatArray, weights: FloatArray) -> FloatArray:
    """Return the derivative of the strength in each value's share of the rows."""
    arm = max(
        _compare_arms(log_odds, weights),
        key=lambda arm: float(arm.positive_sum / arm.negative_sum),
    )
    slopes = arm.probabilities / np.where(
        arm.deviations > 0, arm.positive_sum, arm.negative_sum
    )
    # The second term is the effect through the other arm's mean.
    shares = arm.complements / (arm.complements @ weights)
    return arm.deviations * (slopes - (slopes @ weights) * shares)


@dataclass(frozen=True, eq=False)
class CovariateGrid:
    """The Cartesian product of a covariate's distinct values and its contexts."""

    pairs: IntArray  # (pairs, 2) class indices
    base_log_odds: FloatArray  # of each pair's second class against its first
    columns: IntArray  # negative indices into the coefficients
    own: FloatArray  # (columns, values)
    other: FloatArray  # (columns, contexts)
    group_codes: IntArray | None  # (contexts, values); −1 if the pair is unobserved
    value_codes: IntArray
    value_weights: FloatArray
    context_weights: FloatArray

    def compute_strength(
        self, coefficients: FloatArray, measure: Measure = compute_least_log_gamma
    ) -> FloatArray:
        """Return the strength for each coefficient matrix in a batch."""
        parts = self._iterate_strengths(coefficients, measure)
        return self._summarize_contexts(np.max([p.max(axis=0) for p in parts], axis=0))

    def compute_log_odds_at_strength(
        self, coefficients: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return the values' log odds and weights, in the deciding pair and context."""
        parts = self._iterate_strengths(coefficients[None], compute_least_log_gamma)
        strengths = np.concatenate(list(parts))[:, 0]
        distances = np.abs(strengths - self._summarize_contexts(strengths.max(axis=0)))
        pair, context = np.unravel_index(distances.argmin(), distances.shape)
        log_odds = self._compute_log_odds(coefficients[None], slice(pair, pair + 1))
        return log_odds[0, 0, context], self._joint_weights[context]

    @cached_property
    def _joint_weights(self) -> FloatArray:
        all_contexts = np.ones((len(self.context_weights), 1))
        weights = self.value_weights * (
            all_contexts if self.group_codes is None else self.group_codes >= 0
        )
        return divide_or_zero(weights, weights.sum(axis=1, keepdims=True))

    def _summarize_contexts(self, strengths: FloatArray) -> FloatArray:
        return compute_quantiles(strengths, self.context_weights, [UPPER_QUANTILE])[0]

    def _iterate_strengths(
        self, coefficients: FloatArray, measure: Measure
    ) -> Iterator[FloatArray]:
        """Yield (pairs, batch, contexts) strengths, for a chunk of pairs at a time."""
        pair_entries = len(coefficients) * self._joint_weights.size
        for chunk in make_chunks(len(self.pairs), 1 + _CHUNK_ENTRIES // pair_entries):
            log_odds = self._compute_log_odds(coefficients, chunk)
            yield measure(log_odds, self._joint_weights)

    def _compute_log_odds(self, coefficients: FloatArray, pairs: slice) -> FloatArray:
        """Return (pairs, batch, contexts, values) log odds, centred on the base."""
        by_class = np.pad(coefficients.swapaxes(0, 1), ((1, 0), (0, 0), (0, 0)))
        reference, other = self.pairs[pairs].T
        contrast = by_class[other] - by_class[reference]
        values = np.tensordot(
            contrast[..., None, self.columns] * self.other.T, self.own, 1
        )
        if self.group_codes is not None:
            values = values + contrast[..., self.group_codes]
        means = np.vecdot(values, self._joint_weights)
        values += (self.base_log_odds[pairs, None, None] - means)[..., None]
        return values


@dataclass(frozen=True, eq=False)
class CovariateDesign:
    """A covariate's design columns, with a value and a context code for each row."""

    split: DesignSplit
    data: PropensityData
    value_codes: IntArray
    contexts: IntArray
    weights: FloatArray  # one per row; they sum to 1

    @classmethod
    def from_split(cls, split: DesignSplit, data: PropensityData) -> CovariateDesign:
        own_groups, other_groups = (
            ([part] for part in split.group_parts) if split.group_parts else ([], [])
        )
        values = encode_distinct_rows(
            [*split.covariate_part, *own_groups], len(data.class_codes)
        )
        contexts = encode_distinct_rows(
            [*split.other_part, *other_groups], len(data.class_codes)
        )
        return cls(split, data, values, contexts, data.weights / data.weights.sum())

    @property
    def n_values(self) -> int:
        return int(self.value_codes.max()) + 1

    @property
    def has_interactions(self) -> bool:
        return bool(self.contexts.any())

    def compute_base_log_odds(
        self, pairs: IntArray, coefficients: FloatArray
    ) -> FloatArray:
        """Return the (2, pairs) outer deciles of log odds, at the mean covariate."""
        split, design = self.split, self.data.design
        own = split.covariate_part
        dense = design.dense.copy()
        dense[split.columns] -= (own - (own @ self.weights)[:, None]) * split.other_part
        by_class = np.pad(coefficients, ((1, 0), (0, 0)))
        intercepts, slopes = np.hsplit(by_class, [by_class.shape[1] - len(dense)])
        if design.group_codes is not None:
            intercepts = intercepts[:, design.group_codes]
        if split.group_parts is not None:
            intercepts = (intercepts @ self.weights)[:, None]
        values, quantiles = (
            intercepts + slopes @ dense,
            [LOWER_QUANTILE, UPPER_QUANTILE],
        )
        return np.transpose(
            [
                compute_quantiles(values[j] - values[i], self.weights, quantiles)
                for i, j in pairs
            ]
        )

    def build_grid(
        self,
        pairs: IntArray,
        base_log_odds: FloatArray,
        max_contexts: int,
        max_entries: int,
    ) -> CovariateGrid:
        """Repeat `pairs` for each row of the (bases, pairs) `base_log_odds`."""
        split, group_codes = self.split, None
        contexts, context_weights = _subsample_groups(
            self.contexts, self.data.weights, max_contexts
        )
        values, value_weights = _subsample_groups(
            self.value_codes, self.weights, max_entries // len(contexts)
        )
        if split.group_parts is not None and self.data.design.group_codes is not None:
            own, other = split.group_parts
            keys, first_rows = np.unique(other * len(own) + own, return_index=True)
            query_keys = other[contexts, None] * len(own) + own[values]
            key_indices = (
                pd.Index(keys).get_indexer(query_keys.ravel()).reshape(query_keys.shape)
            )
            group_codes = np.where(
                key_indices < 0,
                -1,
                self.data.design.group_codes[first_rows].astype(int)[key_indices],
            )
        columns = np.flatnonzero(split.columns) - len(split.columns)
        return CovariateGrid(
            np.tile(pairs, (len(base_log_odds), 1)),
            base_log_odds.ravel(),
            columns,
            split.covariate_part[:, values],
            split.other_part[:, contexts],
            group_codes,
            self.value_codes[values],
            value_weights,
            context_weights,
        )


def compute_quantiles(
    values: FloatArray, weights: FloatArray, probabilities: Sequence[float]
) -> list[FloatArray]:
    """Return weighted quantiles along the last axis, vectorised over the other axes."""
    # The tolerance makes ties, such as a weight of exactly 10%, robust to rounding.
    fractions = np.multiply(probabilities, 1 - 1e-9)
    if weights.min() == weights.max():  # a sort is several times faster than argsort
        ranks = np.ceil(fractions * values.shape[-1]).astype(int).clip(1) - 1
        return list(np.moveaxis(np.sort(values, axis=-1)[..., ranks], -1, 0))
    order = np.argsort(values, axis=-1)
    offsets = np.arange(0, weights.size, weights.shape[-1])
    cumulative_weights = weights.take(order + offsets.reshape(*weights.shape[:-1], 1))
    np.cumsum(cumulative_weights, axis=-1, out=cumulative_weights)
    thresholds = cumulative_weights[..., -1:] * fractions
    ranks = (cumulative_weights[..., None, :] >= thresholds[..., None]).argmax(axis=-1)
    quantiles = np.take_along_axis(values, np.take_along_axis(order, ranks, -1), -1)
    return list(np.moveaxis(quantiles, -1, 0))


def _compare_arms(
    log_odds: FloatArray, weights: FloatArray
) -> Iterator[_ArmComparison]:
    centered = log_odds - np.vecdot(log_odds, weights)[..., None]
    contributions = cap_divergent_values(centered, DIVERGENT_LOG_ODDS)
    odds = np.exp(log_odds.clip(-_MAX_LOG_ODDS, _MAX_LOG_ODDS))
    complements = 1 / (1 + odds)
    probabilities = odds * complements
    for outcomes, own, other in (
        (contributions, probabilities, complements),
        (-contributions, complements, probabilities),
    ):
        masses, other_masses = own * weights, other * weights
        means = np.vecdot(outcomes, other_masses) / np.vecdot(other, weights)
        deviations = outcomes - means[..., None]
        # The floor avoids 0 / 0 for constant log odds.
        positive_sum, negative_sum = (
            np.vecdot(np.maximum(signed, 1e-100), masses)
            for signed in (deviations, -deviations)
        )
        yield _ArmComparison(own, other, deviations, positive_sum, negative_sum)


def _subsample_groups(
    group_ids: IntArray, weights: FloatArray, max_groups: int
) -> tuple[IntArray, FloatArray]:
    """Return one row index per group, and the group weights.

    If there are more than `max_groups` groups, return a systematic sample. It is drawn
    by the square roots of the weights, so that a mode does not exclude the rare groups.
    """
    _, rows = np.unique(group_ids, return_index=True)
    group_weights = np.bincount(group_ids, weights)
    if len(rows) <= max_groups:
        return rows, group_weights.astype(float)
    roots = np.sqrt(group_weights)
    sample_points = (np.arange(max_groups) + 0.5) / max_groups * roots.sum()
    sampled_groups, counts = np.unique(
        np.searchsorted(roots.cumsum(), sample_points), return_counts=True
    )
    return rows[sampled_groups], counts * roots[sampled_groups]

"""The strength of a covariate in a propensity model, on the log odds scale.

With the other covariates fixed, the covariate's values give an action different
probabilities. Strength is the log odds ratio between the values that raise it and those
that lower it, each weighted by how far it does so, maximised over pairs of actions. To
first order it is the least log Γ whose bounds allow for omitting the covariate, if the
outcome is linear in that probability. With interactions it depends on the context, that
is, on the values of the interacting covariates, and its 90th percentile is taken.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from confsens.arrays import FloatArray, IntArray, divide_or_zero, make_chunks
from confsens.data.covariates import DesignSplit, encode_distinct_rows
from confsens.nuisance.propensity_data import PropensityData

LOWER_QUANTILE, UPPER_QUANTILE = 0.1, 0.9
_CHUNK_ENTRIES = 2**17
_MAX_LOG_ODDS = 200  # keeps products of odds representable

# Maps (..., values) log odds and their weights to a (...) spread.
type Measure = Callable[[FloatArray, FloatArray], FloatArray]


def compute_log_odds_ratios(log_odds: FloatArray, weights: FloatArray) -> FloatArray:
    """Return the strength along the last axis. For two values it is their distance."""
    probabilities, complements, deviations = _center_probabilities(log_odds, weights)
    above, below = (
        np.log(np.vecdot(side, probabilities) / np.vecdot(side, complements))
        for side in split_by_sign(deviations, weights)
    )
    return np.abs(above - below)


def compute_interdecile_ranges(values: FloatArray, weights: FloatArray) -> FloatArray:
    low, high = _compute_quantiles(values, weights, [LOWER_QUANTILE, UPPER_QUANTILE])
    return high - low


def compute_value_influence(log_odds: FloatArray, weights: FloatArray) -> FloatArray:
    """Return the derivative of the strength in each value's share of the rows."""
    probabilities, complements, deviations = _center_probabilities(log_odds, weights)
    above, below = (
        probabilities / (side @ probabilities) - complements / (side @ complements)
        for side in split_by_sign(deviations, weights)
    )
    slopes = np.where(deviations > 0, above, below)
    return deviations * (slopes - slopes @ weights)


def split_by_sign(deviations: FloatArray, weights: FloatArray) -> Iterator[FloatArray]:
    """Yield `weights` times the positive parts, then times the negative parts.

    If all `deviations` are 0, both are proportional to `weights`.
    """
    for signed in (deviations, -deviations):
        yield np.maximum(signed, 1e-100) * weights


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
        self, coefficients: FloatArray, measure: Measure = compute_log_odds_ratios
    ) -> FloatArray:
        """Return the strength for each coefficient matrix in a batch."""
        parts = self._iterate_strengths(coefficients, measure)
        return self._summarize_contexts(np.max([p.max(axis=0) for p in parts], axis=0))

    def compute_log_odds_at_strength(
        self, coefficients: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return the values' log odds and weights, in the deciding pair and context."""
        parts = self._iterate_strengths(coefficients[None], compute_log_odds_ratios)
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
        return _compute_quantiles(strengths, self.context_weights, [UPPER_QUANTILE])[0]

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

    def build_grid(
        self, pairs: Sequence[tuple[int, int]], max_contexts: int, max_entries: int
    ) -> CovariateGrid:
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
        log_totals = np.log(np.bincount(self.data.class_codes, self.weights))
        return CovariateGrid(
            np.array(pairs),
            np.diff(log_totals[np.array(pairs)])[:, 0],
            columns,
            split.covariate_part[:, values],
            split.other_part[:, contexts],
            group_codes,
            self.value_codes[values],
            value_weights,
            context_weights,
        )


def _compute_quantiles(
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


def _center_probabilities(
    log_odds: FloatArray, weights: FloatArray
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return the probabilities, their complements, and their deviations from the mean.

    `weights` sum to 1 along the last axis.
    """
    odds = np.exp(log_odds.clip(-_MAX_LOG_ODDS, _MAX_LOG_ODDS))
    complements = 1 / (1 + odds)
    probabilities = odds * complements
    means = np.vecdot(probabilities, weights)[..., None]
    return probabilities, complements, probabilities - means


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

"""The strength of a covariate in a propensity model, on the log odds scale.

Strength is the interdecile range (10th to 90th percentile) of the covariate's
contribution to the log odds with the other covariates fixed, maximised over pairs of
actions. With interactions the range depends on the context, that is, on the values of
the interacting covariates, and the strength is its 90th percentile over contexts.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from confsens.arrays import FloatArray, IntArray, make_chunks
from confsens.data.covariates import DesignSplit, encode_distinct_rows
from confsens.nuisance.propensity_data import PropensityData

LOWER_QUANTILE, UPPER_QUANTILE = 0.1, 0.9
_CHUNK_ENTRIES = 2**17


@dataclass(frozen=True, eq=False)
class CovariateGrid:
    """The Cartesian product of a covariate's distinct values and its contexts."""

    pairs: IntArray  # (pairs, 2) class indices
    columns: IntArray  # negative indices into the coefficients
    own: FloatArray  # (columns, values)
    other: FloatArray  # (columns, contexts)
    group_codes: IntArray | None  # (contexts, values); −1 if the pair is unobserved
    value_codes: IntArray
    value_weights: FloatArray
    context_weights: FloatArray

    def compute_strength(self, coefficients: FloatArray) -> FloatArray:
        """Return the strength for each coefficient matrix in a batch."""
        ranges = [part.max(axis=0) for part in self._iterate_ranges(coefficients)]
        return self._summarize_contexts(np.max(ranges, axis=0))

    def get_contributions_at_strength(
        self, coefficients: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return the contributions and weights whose range equals the strength."""
        ranges = np.concatenate(list(self._iterate_ranges(coefficients[None])))[:, 0]
        distances = np.abs(ranges - self._summarize_contexts(ranges.max(axis=0)))
        pair, context = np.unravel_index(distances.argmin(), distances.shape)
        reference, other = np.pad(coefficients, ((1, 0), (0, 0)))[self.pairs[pair]]
        contributions = self._compute_contributions(other - reference)
        return contributions[context], self._joint_weights[context]

    @cached_property
    def _joint_weights(self) -> FloatArray:
        all_contexts = np.ones((len(self.context_weights), 1))
        return self.value_weights * (
            all_contexts if self.group_codes is None else self.group_codes >= 0
        )

    @cached_property
    def _unit_ranges(self) -> FloatArray | None:
        """The ranges at slopes of 1 and −1, if the columns share one own factor."""
        if self.group_codes is not None or (self.own != self.own[0]).any():
            return None
        return _compute_ranges(np.outer([1, -1], self.own[0]), self.value_weights)

    def _summarize_contexts(self, ranges: FloatArray) -> FloatArray:
        weights = self.context_weights
        return compute_weighted_quantiles(ranges, weights, [UPPER_QUANTILE])[0]

    def _iterate_ranges(self, coefficients: FloatArray) -> Iterator[FloatArray]:
        """Yield the (pairs, batch, contexts) ranges, for a chunk of pairs at a time."""
        by_class = np.pad(coefficients.swapaxes(0, 1), ((1, 0), (0, 0), (0, 0)))
        pair_entries = len(coefficients) * self._joint_weights.size
        if self._unit_ranges is not None:
            by_class = by_class[..., self.columns] @ self.other  # slopes, by context
            pair_entries = by_class[0].size
        for chunk in make_chunks(len(self.pairs), 1 + _CHUNK_ENTRIES // pair_entries):
            reference, other = self.pairs[chunk].T
            contrasts = by_class[other] - by_class[reference]
            if self._unit_ranges is None:
                contributions = self._compute_contributions(contrasts)
                yield _compute_ranges(contributions, self._joint_weights)
            else:
                positive, negative = self._unit_ranges
                yield np.maximum(contrasts * positive, -contrasts * negative)

    def _compute_contributions(self, contrast: FloatArray) -> FloatArray:
        values = np.tensordot(
            contrast[..., None, self.columns] * self.other.T, self.own, 1
        )
        return (
            values
            if self.group_codes is None
            else values + contrast[..., self.group_codes]
        )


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
        weights = data.weights / data.weights.sum()
        frequencies = np.bincount(values, weights)
        # A mode frequent enough to span both percentiles is reweighted to 50%, so that
        # a rare indicator is compared between its two values, like a common one.
        if (
            len(frequencies) > 1
            and frequencies.max() > UPPER_QUANTILE - LOWER_QUANTILE - 1e-9
        ):
            is_mode = values == frequencies.argmax()
            weights = weights / np.where(
                is_mode, frequencies.max(), weights[~is_mode].sum()
            )
        return cls(split, data, values, contexts, weights / weights.sum())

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
        return CovariateGrid(
            np.array(pairs),
            columns,
            split.covariate_part[:, values],
            split.other_part[:, contexts],
            group_codes,
            self.value_codes[values],
            value_weights,
            context_weights,
        )


def compute_weighted_quantiles(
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


def _compute_ranges(values: FloatArray, weights: FloatArray) -> FloatArray:
    probabilities = [LOWER_QUANTILE, UPPER_QUANTILE]
    low, high = compute_weighted_quantiles(values, weights, probabilities)
    return high - low


def _subsample_groups(
    group_ids: IntArray, weights: FloatArray, max_groups: int
) -> tuple[IntArray, FloatArray]:
    """Return one row index per group, and the group weights.

    If there are more than `max_groups` groups, return a weighted systematic sample.
    """
    _, rows = np.unique(group_ids, return_index=True)
    group_weights = np.bincount(group_ids, weights)
    if len(rows) <= max_groups:
        return rows, group_weights.astype(float)
    sample_points = (np.arange(max_groups) + 0.5) / max_groups * group_weights.sum()
    sampled_groups, counts = np.unique(
        np.searchsorted(group_weights.cumsum(), sample_points), return_counts=True
    )
    return rows[sampled_groups], counts.astype(float)

"""Content hashes that identify a policy's training episodes in any model's data."""

import hashlib
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import scipy

from confsens.arrays import IntArray, make_chunks
from confsens.data.preprocessing import FormulaContext
from confsens.formula.columns import encode_content, hash_values
from confsens.formula.expressions import Expression
from confsens.formula.history import History
from confsens.formula.parsing import Formula

UNKNOWN = -1
_IGNORED_BITS = 20  # of a float's 52, which leaves about ten significant digits
_SIGNIFICANCE_LEVEL = 1e-3
_CHUNK_SIZE = 32_768  # rows, whose hashes fit the CPU cache

type ColumnNames = tuple[Hashable, ...]
# The columns to hash, and the decimals to round them to first, if any.
type HashKey = tuple[ColumnNames, int | None]


@dataclass(frozen=True, eq=False)
class Fingerprints:
    """Hashes of the training episodes under several keys.

    The first key has every model column. The others round the values or omit columns,
    and so still match after the data were rounded or a column transformed.
    """

    hashes: dict[HashKey, IntArray]
    n_steps: int

    @cached_property
    def digest(self) -> bytes:
        """A hash of the whole content."""
        digest = hashlib.sha256(repr((self.n_steps, list(self.hashes))).encode())
        for hashes in self.hashes.values():
            digest.update(hashes.tobytes())
        return digest.digest()

    def match_episodes(self, context: FormulaContext) -> IntArray:
        """Return each episode's index in the training data, or `UNKNOWN`."""
        if self.digest not in context.episode_matches:
            history = (context.original or context).history
            context.episode_matches[self.digest] = self._compute_matches(history)
        return context.episode_matches[self.digest]

    def _compute_matches(self, history: History) -> IntArray:
        """Match the episodes of `history` under each key in turn.

        Equal hashes count if they are too many for an independent sample, or if one
        data set contains the other. In very discrete data an independent sample can be
        contained too. It is then treated as training data, because out-of-fold
        evaluation is conservative and in-sample evaluation is optimistic.
        """
        indices = np.full(history.timeline.n_episodes, UNKNOWN)
        available = [k for k in self.hashes if set(k[0]) <= set(history.frame.columns)]
        has_exact_match = False
        for key in available:
            if has_exact_match and key[1] is not None:
                continue  # rounding would only add chance matches
            training = self.hashes[key]
            hashes = _hash_episodes(history, [key], self.n_steps)[key]
            codes, distinct = pd.factorize(np.concatenate([training, hashes]))
            old, new = np.split(codes, [len(training)])
            counts = np.array(
                [np.bincount(c, minlength=len(distinct)) for c in (old, new)]
            )
            # Containment under a coarser key is no evidence once the first key has
            # contradicted it, so coarser keys require equal multisets.
            is_contained = (counts == counts.min(axis=0)).all(axis=1)
            is_match = is_contained.any() if key == available[0] else is_contained.all()
            if is_match or _compute_overlap_p_value(counts) < _SIGNIFICANCE_LEVEL:
                indices = np.where(indices == UNKNOWN, _pair_codes(old, new), indices)
                has_exact_match |= key[1] is None
            if (indices != UNKNOWN).all():
                break
        return indices


def compute_fingerprints(
    context: FormulaContext, feature_formulas: Sequence[Formula]
) -> Fingerprints:
    """Hash the episodes of `context`. No data values are stored.

    `context` records that each of its episodes matches itself.
    """
    specs = context.specs
    actions = tuple(spec.action for spec in specs)
    features = _list_columns(x for f in feature_formulas for x in f.factors) + actions
    outcomes = _list_columns(spec.reward for spec in specs)
    covariates = _list_columns(x for s in specs for f in s.formulas for x in f.factors)
    covariates = tuple(name for name in covariates if name not in outcomes)
    all_columns, *subsets = (
        tuple(dict.fromkeys(columns))
        for columns in (
            features + outcomes + covariates,
            features + outcomes,
            features + covariates,
            features,
            outcomes,
        )
    )
    keys = dict.fromkeys(
        [(all_columns, decimals) for decimals in (None, *range(6, 0, -1))]
        + [(columns, None) for columns in subsets]
    )
    hashes = _hash_episodes(context.history, [*keys], len(specs))
    fingerprints = Fingerprints(hashes, len(specs))
    n_episodes = context.history.timeline.n_episodes
    context.episode_matches[fingerprints.digest] = np.arange(n_episodes)
    return fingerprints


def _list_columns(expressions: Iterable[Expression]) -> ColumnNames:
    return tuple(r.column for expression in expressions for r in expression.references)


def _hash_episodes(
    history: History, keys: Sequence[HashKey], n_steps: int
) -> dict[HashKey, IntArray]:
    names = {name for columns, _ in keys for name in columns}
    contents = {name: encode_content(history.get_column(name)) for name in names}
    row_hashes = {key: np.zeros(len(history.frame), dtype=np.uint64) for key in keys}
    for chunk in make_chunks(len(history.frame), _CHUNK_SIZE):
        # Keys that start with the same columns share the hashes of those.
        prefixes: dict[HashKey, IntArray] = {}
        for (columns, decimals), output in row_hashes.items():
            hashes = output[chunk]
            for count, name in enumerate(columns, start=1):
                if (prefix := (columns[:count], decimals)) not in prefixes:
                    bits = _encode_bits(contents[name][chunk], decimals)
                    prefixes[prefix] = hash_values(hashes ^ bits)
                hashes = prefixes[prefix]
            output[chunk] = hashes
    return {key: _combine_rows(history, row_hashes.pop(key), n_steps) for key in keys}


def _combine_rows(history: History, row_hashes: IntArray, n_steps: int) -> IntArray:
    timeline = history.timeline
    hashes = np.zeros(timeline.n_episodes, dtype=np.uint64)
    for rows in timeline.rows[: n_steps if timeline.is_long else 1]:
        hashes[: len(rows)] = hash_values(hashes[: len(rows)] + row_hashes[rows])
    return hashes


def _encode_bits(values: np.ndarray, decimals: int | None) -> IntArray:
    """Return uint64 values that survive a change of dtype or a CSV round trip."""
    if values.dtype == np.uint64:
        return values
    numbers = values.astype(float)
    if decimals is not None:
        with np.errstate(over="ignore"):
            numbers = numbers.round(decimals)
    numbers += 0.0  # removes −0.0
    numbers[np.isnan(numbers)] = np.nan  # NaN has several bit patterns
    return (numbers.view(np.uint64) + (1 << _IGNORED_BITS - 1) >> _IGNORED_BITS) + 1


def _compute_overlap_p_value(counts: IntArray) -> float:
    """Test whether two samples share more hashes than independent samples would.

    `counts` has shape (2, n_hashes). Under independence, the copies of a repeated hash
    fall into the two samples at random. The binomial tail at the mean probability of
    falling into both is a conservative approximation of that permutation test.
    """
    totals = counts.sum(axis=0)
    repeats = totals[totals > 1]
    if not len(repeats):
        return 1.0
    fraction = counts[0].sum() / totals.sum()
    probability = np.mean(1 - fraction**repeats - (1 - fraction) ** repeats)
    shared_count = counts.all(axis=0).sum()
    return float(scipy.special.bdtrc(shared_count - 1, len(repeats), probability))


def _pair_codes(old: IntArray, new: IntArray) -> IntArray:
    """Return an index into `old` for each code in `new`, cycling through duplicates."""
    counts = np.bincount(old, minlength=new.max() + 1)
    occurrence = pd.Series(new).groupby(new).cumcount().to_numpy()
    positions = (np.cumsum(counts) - counts)[new] + occurrence % counts[new].clip(1)
    indices = np.argsort(old, kind="stable").take(positions, mode="clip")
    return np.where(counts[new] > 0, indices, UNKNOWN)

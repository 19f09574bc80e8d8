"""The strength of a recorded covariate as log Γ or log Λ, with its sampling error.

A strength is the least value whose sharp bounds allow for omitting the covariate, if
the outcome equals the covariate's contribution to the log odds of the decision.

For Γ, that contribution is read from one model. The strength is maximised over pairs of
actions, over both arms, and over a low and a high log odds from the other covariates.
With interactions it depends on the context, that is, on the values of the interacting
covariates, and its 90th percentile is taken.

For Λ, a row's odds ratio compares an action's odds in the full model with those in the
model without the covariate. The strength is maximised over actions.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy

from confsens.arrays import BoolArray, FloatArray, IntArray, divide_or_zero, make_chunks
from confsens.data.covariates import DesignSplit, encode_distinct_rows
from confsens.estimators.weights import compute_effective_size
from confsens.formula.design import Design
from confsens.inference.bootstrap import (
    BootstrapOptions,
    SamplingUnits,
    run_refit_bootstrap,
    run_score_bootstrap,
)
from confsens.inference.limits import compute_t_quantile
from confsens.models.coefficients import (
    DIVERGENT_VARIANCE,
    LogisticModel,
    PropensityData,
    fit_logistic,
    fit_within_group_whitening,
)

# The rows beyond these quantiles are too few to decide a strength.
_LOWER_QUANTILE, _UPPER_QUANTILE = 0.1, 0.9
# In separated data, a log Γ or log Λ above these only reflects the iteration count.
_DIVERGENT_LOG_GAMMA, _DIVERGENT_LOG_LAMBDA = 12, 7
# Separated probabilities stop here, so that two of them have an odds ratio of 1.
_MIN_PROBABILITY = 1e-6
_MAX_LOG_ODDS = 200  # keeps products of odds representable
# For Γ, the most contexts and contexts × values: of the estimate, and of a replicate.
_FINE_GRID, _COARSE_GRID = (200, 2_000_000), (12, 300)
# For Λ, the most rows × actions: of the estimate, and of a replicate.
_FINE_ENTRIES, _COARSE_ENTRIES = 2_000_000, 2_000
_CHUNK_ENTRIES = 2**17

# Maps (..., values) log odds and their weights to a (...) spread.
type _Measure = Callable[[FloatArray, FloatArray], FloatArray]
# Maps each model's batch of coefficient errors, and the (batch, rows) multipliers that
# gave them, to the (covariates, batch) errors of the strengths.
type _ErrorStatistic = Callable[[Sequence[FloatArray], FloatArray], FloatArray]


@dataclass(frozen=True, eq=False)
class Covariate:
    """A covariate's design columns, with a value and a context code for each row."""

    split: DesignSplit
    data: PropensityData

    @cached_property
    def value_codes(self) -> IntArray:
        groups = self.split.group_parts or ()
        columns = [*self.split.covariate_part, *groups[:1]]
        return encode_distinct_rows(columns, len(self.weights))

    @cached_property
    def contexts(self) -> IntArray:
        groups = self.split.group_parts or ()
        columns = [*self.split.other_part, *groups[1:]]
        return encode_distinct_rows(columns, len(self.weights))

    @cached_property
    def weights(self) -> FloatArray:
        """The rows' weights, which sum to 1."""
        return self.data.weights / self.data.weights.sum()

    @property
    def n_values(self) -> int:
        return int(self.value_codes.max()) + 1

    @property
    def has_interactions(self) -> bool:
        return bool(self.contexts.any())

    @property
    def is_aliased(self) -> bool:
        """Whether the other terms determine the covariate, wholly or in part."""
        separate, others, joint = (
            fit_within_group_whitening(design, self.data.weights).is_kept.sum()
            for design in (*self.partition_design(), self.data.design)
        )
        return bool(joint < separate + others)

    def partition_design(self) -> tuple[Design, Design]:
        """Return the designs of the terms that read the covariate, and of the rest."""
        design, columns = self.data.design, self.split.columns
        included, excluded = design.dense[columns], design.dense[~columns]
        if self.split.group_parts is None:
            return Design(included), replace(design, dense=excluded)
        return replace(design, dense=included), Design(excluded)


def estimate_log_gammas(
    covariates: Sequence[Covariate],
    model: LogisticModel,
    options: BootstrapOptions,
    units: SamplingUnits,
) -> tuple[FloatArray, FloatArray]:
    """Return each covariate's log Γ, and the margin of its interval.

    A strength is never negative, so noise inflates it, and percentiles of replicates
    would put every covariate above 0. The margin is instead the strength that the error
    of the coefficients alone would give, which is Wald's for a binary covariate.
    """
    pairs, coefficients = np.array(model.competing_pairs), model.coefficients
    grids, coarse_grids = [], []
    for covariate in covariates:
        bases = _compute_base_log_odds(covariate, pairs, coefficients)
        grids.append(_build_grid(covariate, pairs, bases, *_FINE_GRID))
        # The strength of a small error hardly depends on the base, so one suffices.
        base = bases.mean(axis=0, keepdims=True)
        coarse_grids.append(_build_grid(covariate, pairs, base, *_COARSE_GRID))
    strengths = np.array([g.compute_strength(coefficients[None])[0] for g in grids])
    if model.n_separated:
        is_divergent = strengths > _DIVERGENT_LOG_GAMMA
        strengths[is_divergent | _find_unidentified(grids, model)] = np.inf
    if not options.n_boot:
        return strengths, np.full(len(strengths), np.nan)
    compute_errors = partial(_compute_error_strengths, coarse_grids)
    data, no_rows = covariates[0].data, np.arange(0)
    margins = _bootstrap_margins(compute_errors, [model], data, no_rows, options, units)
    normal_quantile = scipy.special.ndtri((1 + options.level) / 2)
    distribution_errors = [
        _compute_distribution_error(covariate, grid, coefficients)
        for covariate, grid in zip(covariates, grids, strict=True)
    ]
    std_errors = np.hypot(margins / normal_quantile, distribution_errors)
    size = compute_effective_size(np.bincount(data.units, data.weights).astype(float))
    return strengths, std_errors * compute_t_quantile(options.level, size - 1)


def estimate_log_lambdas(
    covariates: Sequence[Covariate],
    model: LogisticModel,
    options: BootstrapOptions,
    units: SamplingUnits,
) -> tuple[FloatArray, FloatArray]:
    """Return each covariate's log Λ, and the margin of its interval."""
    data, models = covariates[0].data, [model]
    for covariate in covariates:
        _, reduced = covariate.partition_design()
        models.append(fit_logistic(reduced, data.class_codes, data.weights))
    comparison = _ModelComparison.from_sample(covariates, models, _FINE_ENTRIES)
    strengths = comparison.strengths[:, 0]
    if model.n_separated:
        is_divergent = comparison.measure_separation() >= _LOWER_QUANTILE
        strengths[is_divergent | (strengths > _DIVERGENT_LOG_LAMBDA)] = np.inf
    if not options.n_boot:
        return strengths, np.full(len(strengths), np.nan)
    coarse = _ModelComparison.from_sample(covariates, models, _COARSE_ENTRIES)
    return strengths, _bootstrap_margins(
        coarse.compute_errors, models, data, coarse.rows, options, units
    )


def _bootstrap_margins(
    compute_errors: _ErrorStatistic,
    models: Sequence[LogisticModel],
    data: PropensityData,
    rows: IntArray,
    options: BootstrapOptions,
    units: SamplingUnits,
) -> FloatArray:
    """Return quantiles of `compute_errors`, which gets the multipliers of `rows`."""
    if options.kind == "refit":
        # A worker then receives these arrays only, and not the data frame.
        fits = [(model.design, model.coefficients) for model in models]
        decisions = (data.class_codes, data.weights, data.episodes)
        refit = partial(_compute_refit_errors, compute_errors, fits, *decisions, rows)
        errors = run_refit_bootstrap(refit, units, options.n_boot, options.parallel)
    else:
        unit_count = int(data.units.max()) + 1
        blocks = SamplingUnits(None, unit_count, units.seed).blocks[data.units]
        scores = [model.compute_unit_scores(blocks) for model in models]

        def perturb_scores(by_block: FloatArray) -> FloatArray:
            shifts = [
                model.compute_coefficient_shifts((by_block - 1) @ model_scores)
                for model, model_scores in zip(models, scores, strict=True)
            ]
            return compute_errors(shifts, by_block[:, blocks[rows]])

        errors = run_score_bootstrap(
            perturb_scores, scores[0].shape[0], options.n_boot, units.seed
        )
    return np.quantile(errors, options.level, axis=1, method="weibull")


def _compute_refit_errors(
    compute_errors: _ErrorStatistic,
    fits: Sequence[tuple[Design, FloatArray]],
    class_codes: IntArray,
    weights: FloatArray,
    episodes: IntArray,
    rows: IntArray,
    by_episode: FloatArray,
) -> FloatArray:
    multipliers = by_episode[episodes]
    shifts = [
        fit_logistic(design, class_codes, weights * multipliers).coefficients[None]
        - fit
        for design, fit in fits
    ]
    return compute_errors(shifts, multipliers[None, rows])[:, 0]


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


class _ArmComparison(NamedTuple):
    """An arm's log odds as `deviations` from their mean in the other arm."""

    probabilities: FloatArray
    complements: FloatArray
    deviations: FloatArray
    positive_sum: FloatArray  # of `deviations`, weighted by their mass in this arm
    negative_sum: FloatArray


def _compare_arms(
    log_odds: FloatArray, weights: FloatArray
) -> Iterator[_ArmComparison]:
    centered = log_odds - np.vecdot(log_odds, weights)[..., None]
    contributions = _cap_divergent_values(centered, _DIVERGENT_LOG_GAMMA)
    odds = np.exp(log_odds.clip(-_MAX_LOG_ODDS, _MAX_LOG_ODDS))
    complements = 1 / (1 + odds)
    probabilities = odds * complements
    for outcomes, arm, other in (
        (contributions, probabilities, complements),
        (-contributions, complements, probabilities),
    ):
        masses, other_masses = arm * weights, other * weights
        means = np.vecdot(outcomes, other_masses) / np.vecdot(other, weights)
        deviations = outcomes - means[..., None]
        # The floor avoids 0 / 0 for constant log odds.
        positive_sum, negative_sum = (
            np.vecdot(np.maximum(signed, 1e-100), masses)
            for signed in (deviations, -deviations)
        )
        yield _ArmComparison(arm, other, deviations, positive_sum, negative_sum)


@dataclass(frozen=True, eq=False)
class _CovariateGrid:
    """The Cartesian product of a covariate's distinct values and its contexts."""

    pairs: IntArray  # (pairs, 2) class indices
    base_log_odds: FloatArray  # of each pair's second class against its first
    columns: IntArray  # negative indices into the coefficients
    value_columns: FloatArray  # (columns, values)
    context_columns: FloatArray  # (columns, contexts)
    group_codes: IntArray | None  # (contexts, values); −1 if the pair is unobserved
    value_codes: IntArray
    value_weights: FloatArray
    context_weights: FloatArray

    def compute_strength(
        self, coefficients: FloatArray, measure: _Measure = compute_least_log_gamma
    ) -> FloatArray:
        """Return the strength for each coefficient matrix in a batch."""
        maxima = np.zeros((len(coefficients), len(self.context_weights)))
        for log_odds in self._iterate_log_odds(coefficients):
            # No measure exceeds the range, which rules out most pairs of many actions.
            is_ruled_out = np.ptp(log_odds, axis=-1) <= maxima
            pairs, members, contexts = np.nonzero(~is_ruled_out)
            if len(pairs):
                candidates = log_odds[pairs, members, contexts]
                strengths = measure(candidates, self._joint_weights[contexts])
                np.maximum.at(maxima, (members, contexts), strengths)
        return self._summarize_contexts(maxima)

    def compute_log_odds_at_strength(
        self, coefficients: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return the values' log odds and weights, in the deciding pair and context."""
        parts = self._iterate_log_odds(coefficients[None])
        strengths = np.concatenate(
            [compute_least_log_gamma(part[:, 0], self._joint_weights) for part in parts]
        )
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
        return _compute_quantiles(strengths, self.context_weights, [_UPPER_QUANTILE])[0]

    def _iterate_log_odds(self, coefficients: FloatArray) -> Iterator[FloatArray]:
        """Yield the log odds of a chunk of pairs at a time."""
        pair_entries = len(coefficients) * self._joint_weights.size
        for chunk in make_chunks(len(self.pairs), 1 + _CHUNK_ENTRIES // pair_entries):
            yield self._compute_log_odds(coefficients, chunk)

    def _compute_log_odds(self, coefficients: FloatArray, pairs: slice) -> FloatArray:
        """Return (pairs, batch, contexts, values) log odds, centred on the base."""
        by_class = np.pad(coefficients.swapaxes(0, 1), ((1, 0), (0, 0), (0, 0)))
        reference, other = self.pairs[pairs].T
        contrast = by_class[other] - by_class[reference]
        values = np.tensordot(
            contrast[..., None, self.columns] * self.context_columns.T,
            self.value_columns,
            1,
        )
        if self.group_codes is not None:
            values = values + contrast[..., self.group_codes]
        means = np.vecdot(values, self._joint_weights)
        values += (self.base_log_odds[pairs, None, None] - means)[..., None]
        return values


def _compute_base_log_odds(
    covariate: Covariate, pairs: IntArray, coefficients: FloatArray
) -> FloatArray:
    """Return the (2, pairs) outer deciles of log odds, at the mean covariate."""
    split, design, weights = covariate.split, covariate.data.design, covariate.weights
    deviations = split.covariate_part - (split.covariate_part @ weights)[:, None]
    dense = design.dense.copy()
    dense[split.columns] -= deviations * split.other_part
    intercepts, slopes = _split_coefficients(design, coefficients)
    if split.group_parts is not None:
        intercepts = (intercepts @ weights)[:, None]
    values = intercepts + slopes @ dense
    deciles = [_LOWER_QUANTILE, _UPPER_QUANTILE]
    return np.transpose(
        [_compute_quantiles(values[j] - values[i], weights, deciles) for i, j in pairs]
    )


def _build_grid(
    covariate: Covariate,
    pairs: IntArray,
    base_log_odds: FloatArray,
    max_contexts: int,
    max_entries: int,
) -> _CovariateGrid:
    """Repeat `pairs` for each row of the (bases, pairs) `base_log_odds`."""
    split, row_groups = covariate.split, covariate.data.design.group_codes
    contexts, context_weights = _subsample_groups(
        covariate.contexts, covariate.data.weights, max_contexts
    )
    values, value_weights = _subsample_groups(
        covariate.value_codes, covariate.weights, max_entries // len(contexts)
    )
    group_codes = None
    if split.group_parts is not None and row_groups is not None:
        value_part, context_part = split.group_parts
        context_keys = context_part * len(value_part)
        keys, first_rows = np.unique(context_keys + value_part, return_index=True)
        queries = context_keys[contexts, None] + value_part[values]
        indices = pd.Index(keys).get_indexer(queries.ravel()).reshape(queries.shape)
        group_codes = np.append(row_groups[first_rows].astype(int), -1)[indices]
    return _CovariateGrid(
        np.tile(pairs, (len(base_log_odds), 1)),
        base_log_odds.ravel(),
        np.flatnonzero(split.columns) - len(split.columns),
        split.covariate_part[:, values],
        split.other_part[:, contexts],
        group_codes,
        covariate.value_codes[values],
        value_weights,
        context_weights,
    )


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


def _compute_error_strengths(
    grids: Sequence[_CovariateGrid], shifts: Sequence[FloatArray], _: FloatArray
) -> FloatArray:
    """Return the strengths that the errors of the coefficients alone would give."""
    return np.array([grid.compute_strength(shifts[0]) for grid in grids])


def _find_unidentified(
    grids: Sequence[_CovariateGrid], model: LogisticModel
) -> BoolArray:
    """Mark the covariates whose log odds diverge on at least a tenth of the rows.

    They do so under a random perturbation of the scores.
    """
    perturbations = np.random.default_rng(0).normal(
        size=(5, model.fit.coefficients.size)
    )
    shifts = model.compute_coefficient_shifts(perturbations)
    ranges = [g.compute_strength(shifts, _compute_interdecile_ranges) for g in grids]
    return np.median(ranges, axis=1) > DIVERGENT_VARIANCE


def _compute_interdecile_ranges(values: FloatArray, weights: FloatArray) -> FloatArray:
    low, high = _compute_quantiles(values, weights, [_LOWER_QUANTILE, _UPPER_QUANTILE])
    return high - low


def _compute_distribution_error(
    covariate: Covariate, grid: _CovariateGrid, coefficients: FloatArray
) -> float:
    """Return the standard error that comes from sampling the covariate's values."""
    if covariate.n_values == 2:
        return 0.0
    by_value = compute_value_influence(*grid.compute_log_odds_at_strength(coefficients))
    # Each row maps to its own value, or to the next value that the grid kept.
    indices = np.searchsorted(grid.value_codes[:-1], covariate.value_codes)
    influence = covariate.weights * by_value[indices]
    return float(np.linalg.norm(np.bincount(covariate.data.units, influence)))


@dataclass(frozen=True, eq=False)
class _ModelComparison:
    """The full model, and then the one without each covariate, on a sample of rows."""

    rows: IntArray
    designs: list[Design]
    coefficients: list[FloatArray]
    weights: FloatArray
    sampling_fraction: float
    measures: list[_Measure]

    @classmethod
    def from_sample(
        cls,
        covariates: Sequence[Covariate],
        models: Sequence[LogisticModel],
        max_entries: int,
    ) -> _ModelComparison:
        weights, class_count = covariates[0].weights, len(covariates[0].data.classes)
        row_count = max(max_entries // class_count, 200)
        rows = np.random.default_rng(0).permutation(len(weights))[:row_count]
        return cls(
            rows,
            [model.design.take_rows(rows) for model in models],
            [model.coefficients[None] for model in models],
            weights[rows],
            len(rows) / len(weights),
            [
                _compute_binary_log_lambda
                if covariate.n_values == 2
                else _compute_least_log_lambda
                for covariate in covariates
            ],
        )

    @cached_property
    def strengths(self) -> FloatArray:
        """The (covariates, 1) log Λ of the fitted models."""
        return self._compute_strengths(self.coefficients, self.weights[None])

    def compute_errors(
        self, shifts: Sequence[FloatArray], multipliers: FloatArray
    ) -> FloatArray:
        """Return the absolute change in `strengths` in a batch of replicates."""
        # Rows that represent more than themselves must vary less.
        weights = self.weights * (1 + self.sampling_fraction**0.5 * (multipliers - 1))
        coefficients = list(map(np.add, self.coefficients, shifts, strict=True))
        return np.abs(self._compute_strengths(coefficients, weights) - self.strengths)

    def measure_separation(self) -> FloatArray:
        """Return the largest share of the rows where a covariate excludes an action."""
        full, *reduced = map(
            _compute_probabilities, self.designs, self.coefficients, strict=True
        )
        is_excluded = np.log(np.concatenate(reduced) / full) > _DIVERGENT_LOG_LAMBDA
        return (is_excluded @ self.weights).max(axis=1) / self.weights.sum()

    def _compute_strengths(
        self, coefficients: Sequence[FloatArray], weights: FloatArray
    ) -> FloatArray:
        probabilities = map(
            _compute_probabilities, self.designs, coefficients, strict=True
        )
        full, strengths = next(probabilities), []
        for measure, reduced in zip(self.measures, probabilities, strict=True):
            masses = weights[:, None] * full * (1 - reduced) / reduced
            ratios = reduced * (1 - full) / (full * (1 - reduced))
            strengths.append(measure(ratios, masses).max(axis=1))
        return np.array(strengths)


def _compute_least_log_lambda(ratios: FloatArray, masses: FloatArray) -> FloatArray:
    """Return the least log Λ whose bound on Y = log `ratios` reaches its target mean.

    Along the last axis, `masses` is the distribution that an analysis without the
    covariate assumes, and `ratios` times `masses` is the target. The sharp bound is the
    minimum over t of t + Λ E(Y − t)₊ − E(t − Y)₊ / Λ, so each t gives a quadratic in Λ.
    """
    order = np.argsort(ratios, axis=-1)
    ratios, masses = (np.take_along_axis(x, order, -1) for x in (ratios, masses))
    masses /= masses.sum(axis=-1, keepdims=True)
    ratios /= np.vecdot(ratios, masses)[..., None]
    outcomes = _cap_divergent_values(np.log(ratios), _DIVERGENT_LOG_LAMBDA)
    weighted = masses * outcomes
    below = outcomes * masses.cumsum(axis=-1) - weighted.cumsum(axis=-1)
    above = below + weighted.sum(axis=-1, keepdims=True) - outcomes
    gaps = np.vecdot(weighted, ratios)[..., None] - outcomes
    sums = np.abs(gaps) + np.sqrt(gaps**2 + 4 * np.abs(above * below))
    with np.errstate(divide="ignore", invalid="ignore"):
        # Each form of the root avoids cancellation for its sign of `gaps`.
        roots = np.where(gaps > 0, sums / (2 * above), 2 * below / sums)
    # The extreme ratio is an upper limit, which also removes rounding noise.
    limits = np.abs(np.log(ratios[..., [0, -1]])).max(axis=-1)
    return np.minimum(np.log(np.fmax.reduce(roots, axis=-1, initial=1)), limits)


def _compute_binary_log_lambda(ratios: FloatArray, masses: FloatArray) -> FloatArray:
    """Return an upper quantile of the least log Λ given the other covariates.

    That is the larger |log ratio| of the two values. Weighted by the mass that they
    gain or lose, both values count equally, however rare one of them is.
    """
    changes = masses * np.abs(ratios - 1)
    return _compute_quantiles(np.abs(np.log(ratios)), changes, [_UPPER_QUANTILE])[0]


def _compute_probabilities(design: Design, coefficients: FloatArray) -> FloatArray:
    """Return the (batch, actions, rows) probabilities of the actions."""
    intercepts, slopes = _split_coefficients(design, coefficients)
    log_odds = np.tensordot(slopes, design.dense, 1) + intercepts
    probabilities = scipy.special.softmax(log_odds, axis=1)
    return probabilities.clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)


def _split_coefficients(
    design: Design, coefficients: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Return the rows' intercepts and the slopes, with zeros added for class 0."""
    by_class = np.insert(coefficients, 0, 0, axis=-2)
    groups = [0] if design.group_codes is None else design.group_codes
    return by_class[..., groups], by_class[
        ..., by_class.shape[-1] - len(design.dense) :
    ]


def _cap_divergent_values(values: FloatArray, limit: float) -> FloatArray:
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

"""The sampling error of each cell's mean, or of its coefficients on `by=`.

A unit is an episode or a cluster, and an arm is the episodes that follow one policy.
Vectors are in the coordinates of the orthonormal design.

A coefficient, or the effect at a point, is a weighted sum of scores in which some
weights are negative. Those episodes must contribute their upper score to the lower
bound. A fit of the lower scores alone would be too narrow.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import product

import numpy as np
import pandas as pd

from confsens.arrays import (
    ALL_ROWS,
    BoolArray,
    FloatArray,
    IntArray,
    RowIndex,
    make_chunks,
    sum_by_group,
)
from confsens.data.covariates import encode_distinct_rows
from confsens.data.episodes import EvaluatedPolicy
from confsens.errors import LimitError
from confsens.estimators.scores import BoundGrid, Scores
from confsens.estimators.weights import (
    Weights,
    compute_action_ratio,
    compute_effective_size,
    compute_importance_ratio,
)
from confsens.formula.design import compute_whitener
from confsens.inference.bootstrap import MAX_BLOCKS, SamplingUnits
from confsens.inference.estimand import Contrast, Estimand
from confsens.inference.estimate import Estimate, select_rows
from confsens.inference.tails import (
    EventModel,
    combine_excess,
    find_scale_range,
    has_binomial_units,
)
from confsens.inference.target import Group
from confsens.models.fits import NuisanceFits

# A unit that determines a term alone would otherwise make its variance infinite.
MAX_LEVERAGE = 0.9
_TOLERANCE = 1e-8
_MIN_TRACKED_UNITS = 1_000
_TRACKED_UNITS_PER_TERM = 50

_MAX_BATCH_ENTRIES = 500_000  # of influence values, so that they stay in the CPU cache
_CHUNK_EPISODES = 8_192  # more than MAX_BLOCKS

_ZERO_TOLERANCE = 1e-10  # relative to a term's largest multiplier
MAX_PAIRS = 2e10
_ROWS_PER_BATCH = 256
_MAX_RESIDUAL_ENTRIES = 250_000


def inflate_design(
    design: FloatArray, weights: FloatArray, units: SamplingUnits
) -> FloatArray:
    """Return (I − A)⁻¹ x for each row x, where A is its unit's part of the Gram matrix.

    With it, the sandwich variance is the jackknife's (HC3, or CR3 with clusters).
    """
    if units.clusters is None:
        return design / (
            1 - np.minimum(_compute_row_leverages(design, weights), MAX_LEVERAGE)
        )
    eigenvalues, eigenvectors = _decompose_clusters(design, weights, units)
    inverses = (
        eigenvectors
        / (1 - np.minimum(eigenvalues, MAX_LEVERAGE))[:, None]
        @ eigenvectors.mT
    )
    chunks = make_chunks(design.shape[1], max(1_000_000 // len(design) ** 2, 1))
    return np.hstack(
        [np.matvec(inverses[units.clusters[c]], design[:, c].T).T for c in chunks]
    )


@dataclass(frozen=True, eq=False)
class ArmSupport:
    """What one arm can tell about a linear function of the coefficients.

    Attributes
    ----------
    unidentified : (directions, terms) array
        The directions that the arm does not identify once any one unit is left out.
    gram, high_gram : (terms, terms) arrays
        The sums of squared multipliers: of units, and of episodes with a high return.
    tracked : (terms, units) array
        The multipliers of the units with the highest leverage.
    """

    unidentified: FloatArray
    gram: FloatArray
    high_gram: FloatArray
    tracked: FloatArray

    def find_estimable(self, directions: FloatArray) -> BoolArray:
        loadings = np.abs(directions @ self.unidentified.T).max(axis=1, initial=0)
        return loadings <= 1e-6 * np.linalg.norm(directions, axis=1)

    def compute_variances(self, directions: FloatArray) -> FloatArray:
        """Return the sum of the squared multipliers of the units."""
        return np.maximum(np.vecdot(directions @ self.gram, directions), 0)

    def compute_sizes(self, directions: FloatArray) -> FloatArray:
        """Return Satterthwaite's effective number of units."""
        squares = (directions @ self.tracked) ** 2
        fourth_moments = np.maximum(np.vecdot(squares, squares), 1e-300)
        return np.clip(self.compute_variances(directions) ** 2 / fourth_moments, 1, 1e9)

    def compute_high_rates(self, directions: FloatArray) -> FloatArray:
        """Return the weighted fraction of high returns, if the units are episodes."""
        high, total = (
            np.vecdot(directions @ g, directions) for g in (self.high_gram, self.gram)
        )
        return np.clip(high / np.maximum(total, 1e-300), 0, 1)


def build_arm_support(
    design: FloatArray, weights: FloatArray, is_high: BoolArray, units: SamplingUnits
) -> ArmSupport:
    """`weights` are the importance weights times normalised sampling weights."""
    counts = (weights > 0) / max(int(np.count_nonzero(weights)), 1)
    gram = (design * counts) @ design.T
    vectors, is_spanned = compute_whitener(gram, relative=_TOLERANCE * 1e-2)
    whitener, null_vectors = vectors[is_spanned], vectors[~is_spanned]
    whitened = whitener @ design
    if units.clusters is None:
        sole = whitened.T[_compute_row_leverages(whitened, counts) > 1 - _TOLERANCE]
    else:
        leverages, vectors = _decompose_clusters(whitened, counts, units)
        sole = vectors.mT[leverages > 1 - _TOLERANCE]
    sole = sole @ whitener
    unidentified = np.vstack(
        [
            null_vectors,
            sole / np.linalg.norm(sole, axis=1, keepdims=True),
        ]
    )

    multipliers = design * weights
    totals = units.sum_by_unit(multipliers)
    gram = totals @ totals.T
    leverages = np.vecdot(totals.T @ np.linalg.pinv(gram, hermitian=True), totals.T)
    count = max(_MIN_TRACKED_UNITS, _TRACKED_UNITS_PER_TERM * len(design))
    tracked = totals[:, np.argsort(leverages)[-count:]]
    high_gram = (multipliers * is_high) @ multipliers.T
    return ArmSupport(unidentified, gram, high_gram, tracked)


def compute_degrees_of_freedom(
    arms: Sequence[ArmSupport], directions: FloatArray, unit_count: int
) -> tuple[FloatArray, FloatArray]:
    """Return Welch's degrees of freedom (0 if inestimable) and the effective size."""
    variances = np.array([arm.compute_variances(directions) for arm in arms]) + 1e-300
    sizes = np.array([arm.compute_sizes(directions) for arm in arms])
    shares = variances / variances.sum(axis=0)
    welch = 1 / (shares**2 / np.maximum(sizes - 1, 1)).sum(axis=0)
    is_estimable = np.all([arm.find_estimable(directions) for arm in arms], axis=0)
    return np.minimum(welch, unit_count - 1) * is_estimable, sizes.sum(axis=0)


def _compute_row_leverages(design: FloatArray, weights: FloatArray) -> FloatArray:
    return weights * np.einsum("ji,ji->i", design, design)


def _decompose_clusters(
    design: FloatArray, weights: FloatArray, units: SamplingUnits
) -> tuple[FloatArray, FloatArray]:
    """Return the eigenvalues and eigenvectors of each cluster's Gram matrix."""
    assert units.clusters is not None
    grams = np.zeros((units.count, len(design), len(design)))
    for index, column in enumerate(design):
        grams[:, index] = sum_by_group(design * (column * weights), units.clusters).T
    return np.linalg.eigh(grams)


def estimate_means(
    estimand: Estimand,
    grid: BoundGrid,
    scores: Sequence[Scores],
    values: FloatArray,
    refit_errors: FloatArray,
) -> Estimate:
    """Return the (parts, cells, rows) `values` of `scores`, with their errors.

    The parts are a contrast and its two arms, or a single value.
    """
    estimate = _estimate_part(estimand, grid, scores, values[0], refit_errors[0])
    if not estimand.has_baseline:
        return estimate
    first, second = (
        _estimate_part(
            estimand.select_arm(arm),
            grid,
            [cell.arms[arm] for cell in scores],
            values[1 + arm],
            refit_errors[1 + arm],
        )
        for arm in range(2)
    )
    second = select_rows(second, np.tile(grid.opposite_rows, (len(scores), 1)))
    estimate = replace(estimate, arms=(first, second))
    # After a shared path has cancelled, an arm's bound may leave the returns' range.
    is_cancelled = any(policy[0].contrast for policy in estimand.policies)
    is_plain = estimand.has_influence_function and estimand.target.groups[0].is_everyone
    if is_cancelled or not is_plain:
        return estimate
    no_errors = first.refit_errors[..., :0]
    negated = replace(
        second,
        value=-second.value,
        influence=-second.influence,
        refit_errors=no_errors,
        tail_excess=second.tail_excess[..., ::-1],
        feasible_range=-second.feasible_range[:, ::-1],
    )
    components = (replace(first, refit_errors=no_errors), negated)
    return replace(estimate, components=components)


def count_units(estimand: Estimand, weights: FloatArray) -> float:
    """Return the effective number of episodes or clusters under `weights`."""
    return compute_effective_size(estimand.units.sum_by_unit(weights[None])[0])


def count_following_clusters(estimand: Estimand) -> FloatArray:
    """Return the effective number of clusters that follow each cell's policies."""
    fits, arm_mask = estimand.fits, estimand.target.arm_mask
    if fits.data.clusters is None:
        return np.full(len(estimand.cells), np.inf)
    masks = [] if arm_mask is None else [arm_mask]
    counts = [
        min(
            count_units(estimand, fits.weights * mask)
            for mask in (*masks, *(Weights(fits, p).final > 0 for p in contrast))
        )
        for contrast in estimand.declared
    ]
    return np.repeat(counts, len(estimand.target.groups))


def count_arms(estimand: Estimand) -> dict[str, FloatArray]:
    """Return the (cells, arms) followers `n`, their `events` if any, and their `ess`.

    The counts include the censored.
    """
    fits, outcome, rows = estimand.fits, estimand.outcome, []
    is_event = (outcome.returns == 1) & fits.data.is_complete
    for contrast, group in estimand.cells:
        members = [_find_followers(fits, policy, group) for policy in contrast]
        weights = estimand.list_arm_weights(contrast, group)
        rows.append(
            {
                "n": [mask.sum() for mask in members],
                "events": [is_event[mask].sum() for mask in members],
                "ess": [compute_effective_size(w * fits.weights) for w in weights],
            }
        )
    kinds = ["n", "events", "ess"] if has_events(estimand) else ["n", "ess"]
    return {kind: np.array([row[kind] for row in rows]) for kind in kinds}


def find_members(
    fits: NuisanceFits, policy: EvaluatedPolicy, group: Group
) -> BoolArray:
    """Mark the episodes that are in `group`, or represent it under `policy`."""
    members = group.population_weights > 0
    if group.arm_mask is not None:
        members &= group.arm_mask | (compute_action_ratio(fits, policy, 0) > 0)
    return members


def has_events(estimand: Estimand) -> bool:
    return estimand.outcome.binary_range == (0, 1)


def compute_event_weights(
    estimand: Estimand, events: EventModel, contrast: Contrast, group: Group
) -> FloatArray:
    """Return a cell's decomposed weights as its estimator uses them, signed by arm."""
    fits, estimator = estimand.fits, estimand.estimator

    def decompose_weights(policy: EvaluatedPolicy) -> FloatArray:
        weights = events.decompose_weights(policy)
        if not estimator.is_normalized_by_step:
            return weights
        # Skewed weights usually average below 1, which would understate one more event.
        return weights / (fits.compute_mean(weights[0] * group.population_weights) or 1)

    weights, *baseline = (
        estimand.compute_arm_weights(policy, group, decompose_weights)
        for policy in contrast
    )
    weights = weights - sum(baseline)
    if estimator.uses_propensities:
        return weights
    signs = np.sign(weights) * group.population_weights
    return signs / (fits.compute_mean(np.abs(signs[0])) or 1)


def _estimate_part(
    estimand: Estimand,
    grid: BoundGrid,
    scores: Sequence[Scores],
    values: FloatArray,
    refit_errors: FloatArray,
) -> Estimate:
    """Return the means `values` of `scores`, with jackknife standard errors."""
    events, sums, event_excess = estimand.build_event_model(grid), [], []
    heaviness = estimand.measure_tail_heaviness()
    if ends := None if events else find_scale_range(estimand.outcome):
        events = EventModel(
            estimand.folds, estimand.sensitivity, grid, ends, estimand.outcome
        )
    for (contrast, group), cell, means in zip(
        estimand.cells, scores, values, strict=True
    ):
        (multipliers,) = group.compute_multipliers()
        sums.append(_sum_influence(estimand, group, cell, means, multipliers))
        if events:
            weights = compute_event_weights(estimand, events, contrast, group)
            weights = weights * multipliers
            shares = events.choose_end_shares(weights, heaviness) if ends else 1.0
            event_excess.append(shares * events.estimate_excess(weights))
    std_errors, blocks, episode_blocks = map(np.array, zip(*sums, strict=True))
    degrees_of_freedom, sizes = _count_degrees_of_freedom(estimand)
    std_error = refit_errors.std(axis=2, ddof=1) if refit_errors.size else std_errors
    excess = np.array(event_excess) if events else None
    return Estimate(
        values,
        np.where(degrees_of_freedom[:, None] > 0, std_error, np.nan),
        blocks,
        refit_errors,
        combine_excess(
            estimand.outcome,
            heaviness,
            excess,
            episode_blocks,
            blocks,
            sizes,
        ),
        degrees_of_freedom,
        np.tile(estimand.feasible_range, (len(values), 1)),
        np.tile(estimand.bound_range, (len(values), 1)),
        has_binomial_units(estimand.outcome),
    )


def _sum_influence(
    estimand: Estimand,
    group: Group,
    scores: Scores,
    means: FloatArray,
    multipliers: FloatArray,
) -> list[FloatArray]:
    """Return the standard errors, and the influence by blocks of units and episodes."""
    units, correction = estimand.units, scores.nuisance_correction
    compute = partial(_compute_inflation, units, multipliers, group)
    inflation = group.cache.get_or_compute("inflation", compute)
    # Where no episode's influence depends on another's, it is summed in parts.
    chunks = [ALL_ROWS]
    if units.clusters is None and not group.has_fitted_weights:
        chunks = make_chunks(len(multipliers), _CHUNK_EPISODES)
    squares = np.zeros(len(means))
    blocks = np.zeros((len(means), min(units.count, MAX_BLOCKS)))
    episode_blocks = np.zeros((len(means), min(len(multipliers), MAX_BLOCKS)))
    batches = make_chunks(
        len(means), 1 + _MAX_BATCH_ENTRIES // len(multipliers[chunks[0]])
    )
    for chunk, rows in product(chunks, batches):
        mask = 1.0 if group.is_everyone else group.mask[chunk]
        influence = scores.values[rows, chunk] - means[rows, None] * mask
        influence *= multipliers[chunk]
        group.add_weight_influence(estimand.folds, influence)
        if correction is not None:
            influence += correction[
                0, rows if correction.shape[1] > 1 else ALL_ROWS, chunk
            ]
        totals = units.sum_by_unit(influence)
        totals *= inflation[chunk]
        squares[rows] += np.vecdot(totals, totals)
        sums = units.sum_by_block(totals, chunk)
        blocks[rows] += sums
        episode_blocks[rows] += units.sum_episodes_by_block(influence, sums)
    return [np.sqrt(squares), blocks, episode_blocks]


def _compute_inflation(
    units: SamplingUnits, multipliers: FloatArray, group: Group
) -> FloatArray:
    """Return the factor that makes each unit's influence the jackknife's."""
    leverages = units.sum_by_unit((multipliers * group.mask)[None])[0]
    return np.sqrt(1 - 1 / units.count) / (1 - np.minimum(leverages, MAX_LEVERAGE))


def _count_degrees_of_freedom(
    estimand: Estimand,
) -> tuple[FloatArray, FloatArray | None]:
    """Return each cell's degrees of freedom, and its effective size if restricted."""
    units, weights = estimand.units, estimand.fits.weights
    if not estimand.target.populations:
        unit_count = count_units(estimand, weights)
        sizes = np.minimum(unit_count, count_following_clusters(estimand))
        return np.maximum(sizes - 1, 1.0), None
    design, is_high = np.ones((1, len(weights))), np.zeros(len(weights), bool)
    shares, results = weights / weights.sum(), []
    for contrast, group in estimand.cells:
        arms = [
            build_arm_support(design, shares * arm, is_high, units)
            for arm in estimand.list_arm_weights(contrast, group)
        ]
        results.append(compute_degrees_of_freedom(arms, np.ones((1, 1)), units.count))
    degrees_of_freedom, sizes = np.hstack(results)
    return degrees_of_freedom, sizes


def _find_followers(
    fits: NuisanceFits, policy: EvaluatedPolicy, group: Group
) -> BoolArray:
    is_follower = find_members(fits, policy, group)
    for t, step in enumerate(fits.steps[: len(policy)]):
        is_follower[step.rows] &= compute_importance_ratio(fits, policy, t) > 0
    return is_follower


@dataclass(frozen=True, eq=False)
class ConditionalDesign:
    """An orthonormal (terms, episodes) design, and its map to the user's terms.

    `mask` has the target population's weights, under which `weights` sum to 1.
    `is_high` marks the episodes with a high return.
    """

    columns: FloatArray
    to_terms: FloatArray
    weights: FloatArray
    mask: FloatArray
    arm_weights: list[FloatArray]
    is_high: BoolArray
    units: SamplingUnits

    @cached_property
    def arms(self) -> list[ArmSupport]:
        return self._build_arms(self.units)

    @cached_property
    def episode_arms(self) -> list[ArmSupport]:
        if self.units.clusters is None:
            return self.arms
        return self._build_arms(replace(self.units, clusters=None))

    @cached_property
    def inflated_multipliers(self) -> FloatArray:
        """The multiplier of each residual in each term's jackknife influence."""
        inflated = inflate_design(self.columns, self.weights * self.mask, self.units)
        scales = self.weights * np.sqrt(1 - 1 / self.units.count)
        return self.to_terms @ inflated * scales

    @cached_property
    def spans(self) -> FloatArray:
        """The factor by which each term's feasible range exceeds that of an effect."""
        return np.abs(self.to_terms @ self.columns) @ (self.weights * self.mask)

    @cached_property
    def sign_patterns(self) -> tuple[BoolArray, IntArray]:
        """The distinct masks of negative multipliers, and each term's index.

        All contrasts with one reference level share a mask, and so their residuals.
        """
        multipliers = self.to_terms @ self.columns
        rounding = _ZERO_TOLERANCE * np.abs(multipliers).max(axis=1, keepdims=True)
        is_negative = multipliers < -rounding
        keys = np.array([row.tobytes() for row in is_negative], object)
        codes, _ = pd.factorize(keys)
        return is_negative[np.unique(codes, return_index=True)[1]], codes

    def compute_residuals(self, scores: FloatArray) -> FloatArray:
        """Return (..., episodes) `scores` minus their least-squares fit."""
        flat = scores.reshape(-1, len(self.weights))
        fitted = (flat * self.weights) @ self.columns.T @ self.columns
        return scores - self.mask * fitted.reshape(scores.shape)

    def _build_arms(self, units: SamplingUnits) -> list[ArmSupport]:
        return [
            build_arm_support(self.columns, self.weights * weights, self.is_high, units)
            for weights in self.arm_weights
        ]


@dataclass(frozen=True, eq=False)
class _Coefficients:
    """(terms, rows) values, with errors that are linear in the terms."""

    directions: FloatArray  # the terms, in the coordinates of the orthonormal design
    value: FloatArray
    covariance: FloatArray  # (rows, terms, terms), or its (rows, terms) diagonal
    influence: FloatArray  # by blocks of units
    episode_influence: FloatArray  # by blocks of episodes
    refit_errors: FloatArray


class ConditionalEffect:
    """One cell's effect. Its arrays are laid out as in `Group.compute_values`."""

    def __init__(
        self,
        estimand: Estimand,
        grid: BoundGrid,
        scores: Scores,
        values: FloatArray,
        refit_errors: FloatArray,
    ) -> None:
        self._estimand, self._grid, self._scores = estimand, grid, scores
        ((self._contrast, self._group),) = estimand.cells
        self._design = self._group.cache.get_or_compute("design", self._build_design)
        self._values = np.split(values, 2)
        self._refit_errors = np.split(refit_errors, 2)

    def estimate_terms(self, terms: RowIndex = ALL_ROWS) -> Estimate:
        """Return the bounds on each of the coefficients `terms`."""
        coefficients = self._build_coefficients(terms, is_bound=True)
        return self._build_estimate(coefficients, None, self._design.spans[terms])

    def estimate_at(self, points: FloatArray) -> Estimate:
        """Return the bounds at `points`, which are in the user's terms."""
        estimate = self._build_estimate(self._fits, points, np.ones(len(points)))
        if not len(self._grid):
            return estimate
        # The standard error of the negative weights' term is added whole: conservative.
        multipliers, gap_sums, gap_squares = self._gaps
        shifts, variances = np.zeros((2, len(points), self._grid.n_rows))
        for chunk in make_chunks(multipliers.shape[1], _ROWS_PER_BATCH):
            negative = np.minimum(points @ multipliers[:, chunk], 0)
            shifts += negative @ gap_sums[:, chunk].T
            variances += np.square(negative, out=negative) @ gap_squares[:, chunk].T
        return replace(
            estimate,
            value=estimate.value + shifts,
            std_error=estimate.std_error + np.sqrt(variances),
        )

    def check_size(self, n_points: int) -> None:
        n_rows = self._gaps[0].shape[1] if len(self._grid) else 0
        if n_points * n_rows > MAX_PAIRS:
            raise LimitError(
                f"Bounds at {n_points:,} distinct rows, from {n_rows:,} distinct rows"
                f" of data, exceed the limit of {MAX_PAIRS:.0e} pairs. Predict on a"
                " grid, or round the covariates."
            )

    def _build_design(self) -> ConditionalDesign:
        estimand, group = self._estimand, self._group
        events, weights = estimand.build_event_model(self._grid), estimand.fits.weights
        assert group.design is not None and group.to_terms is not None
        return ConditionalDesign(
            group.design,
            group.to_terms,
            weights / group.weights.sum(),
            group.mask,
            estimand.list_arm_weights(self._contrast, group),
            np.zeros(len(weights), bool) if events is None else events.is_high,
            estimand.units,
        )

    @cached_property
    def _fits(self) -> _Coefficients:
        return self._build_coefficients(ALL_ROWS, is_bound=False)

    @cached_property
    def _gaps(self) -> tuple[FloatArray, FloatArray, FloatArray]:
        """The distinct rows' multipliers, and their opposite minus own scores."""
        values, clusters = self._scores.values, self._estimand.fits.data.clusters
        design = self._design
        gaps = (values[self._grid.opposite_rows] - values) * design.weights
        groups = encode_distinct_rows(list(design.columns), len(design.weights))
        rows = np.unique(groups, return_index=True)[1]
        # A cluster's variance is at most its size times the sum of its members'.
        sizes = 1 if clusters is None else np.bincount(clusters)[clusters]
        multipliers = design.to_terms @ design.columns[:, rows]
        return (
            multipliers,
            sum_by_group(gaps, groups),
            sum_by_group(sizes * gaps**2, groups),
        )

    def _build_coefficients(self, terms: RowIndex, is_bound: bool) -> _Coefficients:
        design, units, folds = self._design, self._estimand.units, self._estimand.folds
        inflated = design.inflated_multipliers[terms]
        rows = np.arange(self._grid.n_rows)
        opposite_rows = self._grid.opposite_rows if is_bound else rows
        parts = []
        if (correction := self._scores.nuisance_correction) is not None:
            parts = list(np.split(correction, len(correction) // len(design.columns)))
            parts = [part[terms] for part in parts]
        # A correction that all rows share is summed once.
        shared: FloatArray | float = 0.0
        if parts and parts[0].shape[1] == 1:
            shared, parts = np.sum(parts, axis=0)[:, 0], []
        covariances, blocks, episode_blocks = [], [], []
        for row, influence in enumerate(self._iterate_residuals(terms, opposite_rows)):
            influence *= inflated
            self._group.add_weight_influence(folds, influence)
            influence += shared
            for part, index in zip(parts, (row, opposite_rows[row]), strict=False):
                influence += part[:, index]
            totals = units.sum_by_unit(influence)
            covariances.append(
                np.vecdot(totals, totals) if is_bound else totals @ totals.T
            )
            blocks.append(units.sum_by_block(totals))
            episode_blocks.append(units.sum_episodes_by_block(influence, blocks[-1]))
        stacked = np.stack(blocks, axis=1)
        return _Coefficients(
            design.to_terms[terms],
            self._values[not is_bound][terms],
            np.array(covariances),
            stacked,
            stacked if units.clusters is None else np.stack(episode_blocks, axis=1),
            self._refit_errors[not is_bound][terms],
        )

    def _iterate_residuals(
        self, terms: RowIndex, opposite_rows: IntArray
    ) -> Iterator[FloatArray]:
        """Yield each row's (terms, episodes) residuals of the terms' own scores."""
        values, design = self._scores.values, self._design
        patterns = np.zeros((1, 1), dtype=bool)
        index = np.zeros(len(design.to_terms[terms]), dtype=np.intp)
        if (opposite_rows != np.arange(len(values))).any():
            patterns, codes = design.sign_patterns
            used, index = np.unique(codes[terms], return_inverse=True)
            patterns = patterns[used]
        batch_size = 1 + _MAX_RESIDUAL_ENTRIES // (len(patterns) * values.shape[1])
        for rows in make_chunks(len(values), batch_size):
            opposite = values[opposite_rows[rows], None]
            scores = np.where(patterns, opposite, values[rows, None])
            yield from (each[index] for each in design.compute_residuals(scores))

    def _build_estimate(
        self, coefficients: _Coefficients, points: FloatArray | None, spans: FloatArray
    ) -> Estimate:
        """Estimate at `points` or, if that is None, each term.

        `spans` scale the feasible range of an effect to that of each point.
        """
        directions, value, influence, episode_influence, errors = (
            array if points is None else np.tensordot(points, array, axes=1)
            for array in (
                coefficients.directions,
                coefficients.value,
                coefficients.influence,
                coefficients.episode_influence,
                coefficients.refit_errors,
            )
        )
        variances = coefficients.covariance
        if points is not None:
            variances = np.vecdot(points @ variances, points).clip(0)
        std_error = np.sqrt(variances).T
        if errors.size:
            std_error = errors.std(axis=2, ddof=1)
        degrees_of_freedom, sizes = compute_degrees_of_freedom(
            self._design.arms, directions, self._estimand.units.count
        )
        event_excess = self._estimate_event_excess(directions)
        return Estimate(
            value,
            np.where(degrees_of_freedom[:, None] > 0, std_error, np.nan),
            influence,
            errors,
            combine_excess(
                self._estimand.outcome,
                self._estimand.measure_tail_heaviness(),
                event_excess,
                episode_influence,
                influence,
                sizes,
            ),
            degrees_of_freedom,
            np.outer(spans, self._estimand.feasible_range),
            np.tile([-np.inf, np.inf], (len(value), 1)),
        )

    def _estimate_event_excess(self, directions: FloatArray) -> FloatArray | None:
        """Treat each arm as an unweighted mean of episodes, of the same variance."""
        if (events := self._estimand.build_event_model(self._grid)) is None:
            return None
        weights = compute_event_weights(
            self._estimand, events, self._contrast, self._group
        )
        excess = []
        for arm, sign in zip(self._design.episode_arms, (1, -1), strict=True):
            variance, size = (
                arm.compute_variances(directions),
                arm.compute_sizes(directions),
            )
            rate = arm.compute_high_rates(directions)
            change = events.add_episode(
                rate if sign > 0 else 1 - rate,
                size,
                sign * weights * self._design.weights,
            )
            excess.append(np.sqrt(variance * size)[:, None, None] * change)
        # A coefficient can weigh an arm negatively, which swaps the two directions.
        largest = np.max(excess, axis=0)
        return np.maximum(largest, largest[:, self._grid.opposite_rows, ::-1])

"""Cross-fitting folds: their number, their episodes, and each one's rows and bases."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd

from confsens.arrays import ALL_ROWS, BoolArray, FloatArray, IntArray, RowIndex
from confsens.cache import Cache, compute_digest
from confsens.data.episodes import EpisodeData, Outcome, Stage
from confsens.errors import ConfsensError
from confsens.formula.design import Design
from confsens.models.fits import NuisanceFits
from confsens.models.propensity_influence import PropensityInfluence
from confsens.randomness import Stream, make_generator
from confsens.solvers.basis import OrthonormalBasis, build_basis

# The default number of folds, and that for formulas with many rows per coefficient.
DEFAULT_FOLDS, LARGE_SAMPLE_FOLDS = 5, 2
# With this many training rows per coefficient, an estimate from two folds differs from
# that from five by about 0.1 of a standard error or less.
_MIN_ROWS_PER_COEFFICIENT = 500
# One split's variance is about half the mean leverage times the sampling variance.
# Splits are added until their noise is this many standard errors, within a cost limit.
_SPLIT_NOISE, _MAX_REPEATS, _MAX_SPLIT_DECISIONS = 0.05, 10, 30_000
# The most hinge terms that join a formula's own coefficients.
MAX_HINGES = 4
# The most array entries that all folds of one analysis keep between passes (80 MB).
_MAX_CACHED_ENTRIES = 10_000_000
# Beyond this, the propensities' influence takes over 20 MB, and is rebuilt if needed.
_MAX_INFLUENCE_EPISODES = 500_000


def choose_split_counts(outcome: Outcome, horizon: float | None) -> tuple[int, int]:
    """Return the default `folds` and `repeats`.

    Two folds serve if half of the data would fit every formula well, also for the
    rarest action. The error of a scikit-learn estimator is not known from its size, so
    it gets 5 folds, and splits by the number of episodes.
    """
    data = outcome.data
    probability_models = (*data.propensity_designs, *data.censoring_designs)
    by_episodes = int(np.clip(10_000 // data.n_episodes, 1, 5))
    if data.has_outcome_estimator or any(
        model.estimator is not None for model in probability_models
    ):
        return DEFAULT_FOLDS, by_episodes
    rows, coefficients = np.array(list(_iterate_fit_sizes(outcome, horizon))).T
    is_large = (rows / 2 >= _MIN_ROWS_PER_COEFFICIENT * coefficients).all()
    leverage = np.minimum(coefficients, rows).sum() / rows.sum() if rows.any() else 1
    affordable = np.clip(
        _MAX_SPLIT_DECISIONS // data.n_decisions, by_episodes, _MAX_REPEATS
    )
    repeats = min(np.ceil(leverage / 2 / _SPLIT_NOISE**2), affordable)
    return LARGE_SAMPLE_FOLDS if is_large else DEFAULT_FOLDS, int(repeats)


def _iterate_fit_sizes(
    outcome: Outcome, horizon: float | None
) -> Iterator[tuple[float, int]]:
    """Yield the informative rows and the coefficients of each action at each step."""
    data = outcome.data
    for t, step in enumerate(data.steps):
        design, values = step.regressors.design, outcome.get_return_to_go(t).values[0]
        is_known = data.is_complete[step.rows]
        if (follow_up := data.follow_up) is not None and follow_up.regressors:
            design, values = follow_up.regressors.design, follow_up.durations
            is_known = follow_up.is_event & (values <= (horizon or np.inf))
        coefficient_count = design.n_columns + design.n_groups + MAX_HINGES
        for action in np.flatnonzero(np.bincount(step.actions)):
            is_used = is_known & (step.actions == action)
            episodes = np.arange(data.n_episodes)[step.rows][is_used]
            yield (
                _count_informative_rows(data, episodes, values[is_used]),
                coefficient_count,
            )


def _count_informative_rows(
    data: EpisodeData, episodes: IntArray, values: FloatArray
) -> float:
    """Return the effective number of independent `episodes` that inform a fit.

    Rows at the median of `values` do not count, so a rare event counts by its events.
    A cluster counts once, and unequal weights lower the count, as in Kish's formula.
    """
    if len(episodes):
        episodes = episodes[values != np.quantile(values, 0.5, method="lower")]
    weights = data.weights[episodes]
    if data.clusters is not None:
        weights = np.bincount(data.clusters[episodes], weights)
    return float(weights.sum() ** 2 / (weights @ weights or 1))


def make_splits(
    data: EpisodeData, folds: int, repeats: int, seed: int
) -> tuple[IntArray, ...]:
    """Return each episode's fold in each of `repeats` splits; none for `folds=1`."""
    if folds == 1:
        return ()
    strata, clusters = _rank_rarest_action(data), data.clusters
    if clusters is not None:
        strata = pd.Series(strata).groupby(clusters).min().to_numpy()
    if len(strata) < folds:
        unit = "episodes" if clusters is None else "clusters"
        raise ConfsensError(
            f"{folds} folds need at least {folds} {unit}, but there are {len(strata)}. "
            "Lower folds=."
        )
    rng = make_generator(seed, Stream.FOLDS)
    splits = []
    for _ in range(repeats):
        shuffled = rng.permutation(len(strata))
        order = shuffled[np.argsort(strata[shuffled], kind="stable")]
        fold = np.empty(len(strata), dtype=np.min_scalar_type(folds))
        fold[order] = np.arange(len(strata)) % folds
        splits.append(fold if clusters is None else fold[clusters])
    return tuple(splits)


def _rank_rarest_action(data: EpisodeData) -> IntArray:
    """Rank each episode by its rarest (step, action), independently of the labels."""
    n = data.n_episodes
    rarest = np.full(n, (n + 1) * n)
    for step in data.steps:
        episodes = np.arange(n)[step.rows]
        counts = np.bincount(step.actions)
        first_episode = np.zeros(len(counts), dtype=np.int64)
        first_episode[step.actions[::-1]] = episodes[::-1]
        keys = (counts * n + first_episode)[step.actions]
        rarest[step.rows] = np.minimum(rarest[step.rows], keys)
    ranks, distinct = pd.factorize(rarest, sort=True)
    return ranks.astype(np.min_scalar_type(len(distinct)))


@dataclass(frozen=True, eq=False)
class RowSelection:
    """Some decisions of one step: their `index` among its rows, and their `actions`."""

    index: RowIndex
    actions: IntArray
    _cache: Cache = field(default_factory=Cache, init=False)

    def get_action_rows(self, action: int) -> tuple[IntArray, IntArray]:
        """Return the rows that took `action`, indexed in the selection and the step."""

        def find_rows() -> tuple[IntArray, IntArray]:
            positions = (self.actions == action).nonzero()[0]
            is_all = isinstance(self.index, slice)
            return positions, positions if is_all else np.asarray(self.index)[positions]

        return self._cache.get_or_compute(action, find_rows)


@dataclass(frozen=True, eq=False)
class FoldContext:
    """One fold. `is_training` marks its training episodes, or is None for all.

    With `rule_fold`, a pooled outcome model evaluates that fold's rule of a learned
    policy. `cache` keeps predictions for one analysis; fits are in `fits.store`.
    """

    fits: NuisanceFits
    is_training: BoolArray | None = None
    test_episodes: RowIndex = ALL_ROWS
    split_index: int = 0
    rule_fold: int | None = None
    cache: Cache = field(default_factory=Cache, init=False)
    _arrays: Cache = field(default_factory=Cache, init=False)

    def __reduce__(self) -> tuple[Any, ...]:
        """Omit the caches."""
        return type(self), (
            self.fits,
            self.is_training,
            self.test_episodes,
            self.split_index,
            self.rule_fold,
        )

    @cached_property
    def digest(self) -> bytes:
        """The digest of what the fold adds to a step's data in determining a fit."""
        return compute_digest(self.is_training, self.fits.weights, self.fits.seed)

    @property
    def is_test(self) -> BoolArray | None:
        """The mask of `test_episodes`, or None if those are all."""
        if isinstance(self.test_episodes, slice):
            return None
        return np.bincount(self.test_episodes, minlength=self.fits.n_episodes) > 0

    @property
    def halves(self) -> list[FoldContext]:
        """Two folds that split the training episodes at random, by cluster."""

        def build_half(is_first: bool) -> FoldContext:
            rng, clusters = make_generator(fits.seed, Stream.HALVES), fits.data.clusters
            is_member = (rng.random(fits.n_episodes) < 0.5) == is_first
            if clusters is not None:
                is_member = is_member[clusters]
            if self.is_training is not None:
                is_member &= self.is_training
            return FoldContext(fits, is_member)

        fits = self.fits
        return [
            self._arrays.get_or_compute(("half", x), partial(build_half, x))
            for x in (True, False)
        ]

    def get_row_arrays[T](self, key: Hashable, compute: Callable[[], T]) -> T:
        """Return a value with an entry for each row, which `trim_cache` may drop."""
        return self._arrays.get_or_compute(key, compute)

    def get_all_rows(self, step: int) -> RowSelection:
        return self._arrays.get_or_compute(
            ("all", step), lambda: RowSelection(ALL_ROWS, self.fits.steps[step].actions)
        )

    def get_test_rows(self, step: int) -> RowSelection:
        """Return the test episodes, at a `step` where every episode decides."""
        actions, index = self.fits.steps[step].actions, self.test_episodes
        return self._arrays.get_or_compute(
            ("test", step), lambda: RowSelection(index, actions[index])
        )

    def get_training_rows(
        self, step: int, action: int | None, stage: Stage | None = None
    ) -> IntArray:
        """Return the training rows that took `action`, or all if there are none.

        With `stage`, only those that pass its censoring count.
        """

        def find_mask() -> BoolArray:
            is_used = restricted = data.find_uncensored(stage)
            if self.is_training is not None:
                restricted = is_used & self.is_training[data.rows]
            # A step that only test episodes reach has no other rows to fit.
            return restricted if restricted.any() else is_used

        def find_rows() -> IntArray:
            mask = self._arrays.get_or_compute(("mask", step, stage), find_mask)
            restricted = mask if action is None else mask & (data.actions == action)
            (rows,) = restricted.nonzero()
            return rows if len(rows) else np.flatnonzero(mask)

        data = self.fits.steps[step]
        return self._arrays.get_or_compute(("rows", step, action, stage), find_rows)

    def get_basis(
        self,
        step: int,
        design: Design,
        action: int | None,
        stage: Stage | None = None,
        penalty: float = 0.0,
        name: Hashable = None,
    ) -> OrthonormalBasis:
        """Return the basis of `design` on the rows of `get_training_rows`.

        A `name` identifies the design at this step and action, which saves hashing it.
        """
        data = self.fits.steps[step]

        def build_training_basis() -> OrthonormalBasis:
            rows = self.get_training_rows(step, action, stage)
            return build_basis(design, rows, self.fits.weights[data.rows], penalty)

        if design is data.regressors.design:
            name = "observed"
        elif action is not None and design is data.regressors.get_design(action):
            name = "counterfactual"
        elif name is None:
            name = compute_digest(design)
        key = ("basis", step, name, action, stage, penalty)
        return self._arrays.get_or_compute(key, build_training_basis)

    def find_estimable_rows(
        self, step: int, action: int, stage: Stage | None = None
    ) -> BoolArray:
        """Mark the rows whose mean under `action` the outcome formula identifies."""
        regressors = self.fits.steps[step].regressors
        design = regressors.get_design(action)
        if self.fits.data.transitions is not None:
            rows = self.fits.transitions.get_step_rows(step)
            return self.find_pooled_estimable(step, action, rows)
        if regressors.estimator is not None:
            return np.ones(design.n_rows, dtype=bool)
        fitted_action = None if regressors.counterfactual_designs else action
        basis = self.get_basis(step, regressors.design, fitted_action, stage)
        return basis.find_estimable_rows(design) & (
            action in self.fits.observed_actions[step]
        )

    def find_pooled_estimable(
        self, step: int, action: int, rows: RowIndex
    ) -> BoolArray:
        """Mark the stacked `rows` at which the pooled fit of `step` identifies it."""
        is_estimable = np.zeros(len(self.fits.transitions.actions[rows]), dtype=bool)
        for is_last in {False, step == len(self.fits.steps) - 1}:
            if action in (masks := self.get_estimable_transitions(is_last)):
                is_estimable |= masks[action][rows]
        return is_estimable

    def get_transition_fold(self, is_last: bool) -> FoldContext:
        """Return the fold of the last step's transitions, or of all earlier ones.

        Where data are cut off, the next decision is unknown. To keep only the episodes
        that ended at that step would select on the outcome, so all of it is set apart.
        Any step can be an event's last, so there the last step's fold has them all.
        """

        def build_fold() -> FoldContext:
            transitions = self.fits.transitions
            is_training = np.arange(transitions.starts[-1]) >= transitions.starts[-2]
            is_training = is_training == is_last
            is_training |= is_last and self.fits.data.follow_up is not None
            return self._select_transitions(is_training)

        return self._arrays.get_or_compute(("transitions", is_last), build_fold)

    def get_continuation_fold(self) -> FoldContext:
        """Return the fold of the transitions that have a next decision."""
        transitions = self.fits.transitions
        return self._arrays.get_or_compute(
            "continuation",
            lambda: self._select_transitions(
                transitions.next_rows < transitions.starts[-1]
            ),
        )

    def _select_transitions(self, mask: BoolArray) -> FoldContext:
        is_training = mask & self.fits.transitions.is_used
        if self.is_training is not None:
            is_training &= self.is_training[self.fits.transitions.episodes]
        return FoldContext(self.fits.stacked, is_training)

    def get_estimable_transitions(self, is_last: bool) -> dict[int, BoolArray]:
        """Mark, by action, the rows whose mean `get_transition_fold` identifies."""

        def find_rows() -> dict[int, BoolArray]:
            fold = self.get_transition_fold(is_last)
            actions = np.unique(self.fits.transitions.actions[fold.is_training])
            return {a: fold.find_estimable_rows(0, a) for a in actions.tolist()}

        return self._arrays.get_or_compute(("estimable", is_last), find_rows)

    def trim_cache(self, n_folds: int) -> None:
        """Drop the per-row arrays if `n_folds` such caches would exceed the limit."""
        folds = [
            self,
            *(x for x in self._arrays.values() if isinstance(x, FoldContext)),
        ]
        cached = (x for fold in folds for x in fold._arrays.values())
        bases = [x for x in cached if isinstance(x, OrthonormalBasis)]
        entry_count = sum(len(basis.rows) * (basis.n_dense + 4) for basis in bases)
        if n_folds * (entry_count + self.fits.n_episodes) > _MAX_CACHED_ENTRIES:
            self._arrays.clear()


@dataclass(frozen=True, eq=False)
class FoldSet:
    """The folds of all `splits`; a single in-sample fold if there is no split.

    Row f of `training_folds` marks the folds that fold f's models are trained on. By
    default, those are all the others. `unweighted` is the source of `reweight`.
    """

    fits: NuisanceFits
    splits: tuple[IntArray, ...]
    training_folds: BoolArray | None = None
    unweighted: FoldSet | None = field(default=None, kw_only=True)

    @cached_property
    def folds(self) -> list[FoldContext]:
        folds = []
        for split_index, split in enumerate(self.splits):
            for fold in np.flatnonzero(np.bincount(split)).tolist():
                is_training, rule_fold = split != fold, None
                if self.training_folds is not None:
                    is_training, rule_fold = self.training_folds[fold][split], fold
                test = np.flatnonzero(split == fold)
                folds.append(
                    FoldContext(self.fits, is_training, test, split_index, rule_fold)
                )
        return folds or [FoldContext(self.fits)]

    @cached_property
    def cache(self) -> Cache:
        """What all folds share during one analysis, keyed by content."""
        return Cache()

    @property
    def propensity_influence(self) -> PropensityInfluence:
        if self.unweighted is not None:
            return self.unweighted.propensity_influence
        build = partial(PropensityInfluence, self.fits)
        return self.cache.get_or_compute(PropensityInfluence, build)

    def trim_influence(self) -> None:
        """Drop `propensity_influence` where its per-row arrays matter to the peak."""
        if self.fits.n_episodes > _MAX_INFLUENCE_EPISODES:
            self.cache.pop(PropensityInfluence, None)

    def reweight(self, weights: FloatArray) -> FoldSet:
        """Average over a population, with the propensities still fitted on everyone."""
        return replace(self, fits=self.fits.reweight(weights), unweighted=self)

    def __reduce__(self) -> tuple[Any, ...]:
        rebuild = partial(FoldSet, unweighted=self.unweighted)
        return rebuild, (self.fits, self.splits, self.training_folds)

    @cached_property
    def in_sample(self) -> FoldSet:
        return FoldSet(self.fits, ())

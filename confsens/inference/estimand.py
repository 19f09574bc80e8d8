"""The quantity to estimate, which can be scored at any Γ on the same folds."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from confsens.arrays import BoolArray, FloatArray
from confsens.data.episodes import EvaluatedPolicy
from confsens.data.outcome import Outcome
from confsens.errors import ConfsensError, LimitError
from confsens.estimators import horizons, support
from confsens.estimators.base import Estimator, ScoringTask
from confsens.estimators.scores import BoundGrid, FitLog, Scores, cancel_common_terms
from confsens.estimators.support import has_pooled_table, mark_unsupported
from confsens.estimators.weights import truncate_weights
from confsens.inference import contrast_scores, ratios
from confsens.inference.bootstrap import SamplingUnits
from confsens.inference.estimate import DIFFERENCE
from confsens.inference.populations import Population
from confsens.inference.projection import Projection
from confsens.inference.rare_events import EventModel, find_event_range
from confsens.models.fits import NuisanceFits
from confsens.models.folds import Cache, FoldSet
from confsens.parallel import SERIAL, ParallelConfig
from confsens.sensitivity.model import Bound, Sensitivity

MAX_SCORES = 1_000_000_000


@dataclass(frozen=True, eq=False)
class Estimand:
    """Each policy's value, minus that of `baseline` if there is one, by `estimator`.

    A ratio `effect_scale` divides by the baseline instead; scores remain differences.
    `populations` has one entry for each policy, or none if all refer to everyone.
    With a `side` of 1 or −1, only the lower or only the upper bounds are valid.
    """

    folds: FoldSet
    outcome: Outcome
    estimator: Estimator
    policies: tuple[EvaluatedPolicy, ...]
    baseline: EvaluatedPolicy | None = None
    projection: Projection = field(default_factory=Projection)
    effect_scale: str = DIFFERENCE
    populations: tuple[Population, ...] = ()
    use_cancellation: bool = True  # a ratio never does: shared terms affect its size
    side: float = 0.0
    cache: Cache = field(default_factory=Cache, init=False)  # for all values of Γ

    @property
    def fits(self) -> NuisanceFits:
        return self.folds.fits

    @property
    def sensitivity(self) -> Sensitivity | None:
        return self.estimator.sensitivity if isinstance(self.estimator, Bound) else None

    @property
    def confounded_steps(self) -> list[int]:
        return self.sensitivity.steps if self.sensitivity else []

    @property
    def has_influence_function(self) -> bool:
        return self.estimator.has_influence_function(self.fits.data) and all(
            p.has_influence_function(self.fits) for p in self.populations
        )

    @cached_property
    def population_weights(self) -> list[FloatArray]:
        return [p.compute_weights(self.fits) for p in self.populations]

    @cached_property
    def projections(self) -> list[Projection]:
        """Each contrast's projection. Its scores include the population's weights."""
        return [
            Projection(subgroup_mask=self.projection.restrict_weights(weights))
            for weights in self.population_weights
        ] or [self.projection] * len(self.policies)

    @cached_property
    def zero_tolerance(self) -> float:
        """The size below which a mean is rounding error, far less than one event."""
        largest = np.abs(self.outcome.uncensored_returns).max() or 1
        return float(largest * min(1e-5, 0.01 / self.fits.n_episodes))

    @cached_property
    def units(self) -> SamplingUnits:
        return SamplingUnits(
            self.fits.data.clusters, self.fits.n_episodes, self.fits.seed
        )

    @cached_property
    def feasible_range(self) -> tuple[float, float]:
        """The range of a value or a contrast, which is finite for a binomial return."""
        minimum, maximum = (0.0, 1.0) if self.outcome.is_binomial else (-np.inf, np.inf)
        if self.outcome.is_binary:
            minimum, maximum = self.outcome.binary_range or (-np.inf, np.inf)
        return self.convert_range(minimum, maximum)

    def convert_range(self, minimum: float, maximum: float) -> tuple[float, float]:
        """Return the estimand's range, given that of the returns."""
        if self.baseline is not None:
            minimum, maximum = minimum - maximum, maximum - minimum
        margin = self.estimator.compute_range_margin(len(self.fits.steps))
        return minimum - margin, maximum + margin

    @cached_property
    def contrasts(self) -> list[tuple[EvaluatedPolicy, ...]]:
        """Each policy with its baseline, after cancellation and the positivity check.

        It is cached, because the folds key their fits by the identity of the policies.
        """
        mark_policy = cache(self._mark_policy)
        if self.baseline is None:
            return [(mark_policy(policy),) for policy in self.policies]
        is_linear = self.use_cancellation and self.effect_scale == DIFFERENCE
        steps = self.confounded_steps if is_linear else []
        cancel_terms = cache(cancel_common_terms)  # subgroups repeat one policy
        pairs = [cancel_terms(p, self.baseline, tuple(steps)) for p in self.policies]
        return [
            pair if pair[0] is pair[1] else tuple(map(mark_policy, pair))
            for pair in pairs
        ]

    def _mark_policy(self, policy: EvaluatedPolicy) -> EvaluatedPolicy:
        """Mark the unsupported decisions, and any weight that the sample lacks."""
        fits, estimator = self.fits, self.estimator
        if fits.extrapolate:
            return policy
        fold = None if estimator.uses_propensities else self.folds.in_sample.folds[0]
        marked = mark_unsupported(fits, policy, fold)
        if fold is not None and has_pooled_table(fits):
            return marked
        if support.has_ratio_deficit(fits, marked) or (
            estimator.is_weighting
            and support.measure_weight_deficit(
                fits, self.outcome, marked, self.population_weights, is_cautious=True
            )
        ):
            return tuple(replace(step, has_absent_weight=True) for step in marked)
        return marked

    def build_grid(self, gammas: Sequence[float]) -> BoundGrid:
        """Return the bounds at `gammas`, and at Γ = 1 if positivity is violated."""
        has_unsupported = False
        for policy in (policy for pair in self.contrasts for policy in pair):
            has_unsupported |= any(
                step.has_unsupported or step.has_absent_weight for step in policy
            )
            has_unsupported |= horizons.check_follow_up(self.fits, policy, self.outcome)
        return BoundGrid.build_two_sided(
            [1.0] * has_unsupported + [g for g in gammas if g > 1]
        )

    def build_event_model(self, grid: BoundGrid) -> EventModel | None:
        event_range = find_event_range(self.outcome)
        if event_range is None:
            return None
        return EventModel(self.folds, self.sensitivity, grid, event_range, self.outcome)

    def get_population_weights(self, index: int) -> FloatArray | float:
        return self.population_weights[index] if self.populations else 1.0

    def replace_scale(self, effect_scale: str) -> Estimand:
        """Return the same contrasts on another scale. Nothing may have cancelled."""
        return self._replace_contrasts(self.contrasts, effect_scale=effect_scale)

    def replace_outcome(self, outcome: Outcome) -> Estimand:
        return self._replace_contrasts(self.contrasts, outcome=outcome)

    def restrict_to_horizon(self, time: float) -> Estimand:
        """Return the estimand for the event by `time`."""
        outcome = horizons.restrict_outcome(self.fits, self.outcome, time)
        if (count := len(outcome.data.steps)) == len(self.policies[0]):
            return self.replace_outcome(outcome)
        policies = tuple(policy[:count] for policy in self.policies)
        baseline = self.baseline and self.baseline[:count]
        return replace(self, outcome=outcome, policies=policies, baseline=baseline)

    def select_policy(self, index: int) -> Estimand:
        return self._replace_contrasts(
            [self.contrasts[index]],
            populations=self.populations[index : index + 1],
        )

    def select_side(self, is_lower: BoolArray) -> Estimand:
        """Skip the bounds that one contrast's mean does not need on that side."""
        if self.projection.design is not None or self.projection.is_masked_mean:
            return self
        return self._replace_contrasts(
            self.contrasts, side=1.0 if is_lower[0] else -1.0
        )

    def select_arm(self, arm: int) -> Estimand:
        """Return the values of each contrast's policy (0) or baseline (1)."""
        return self._replace_contrasts(
            [(pair[arm],) for pair in self.contrasts], effect_scale=DIFFERENCE
        )

    def compute_scores(
        self,
        grid: BoundGrid,
        solver: str = "newton",
        parallel: ParallelConfig = SERIAL,
        is_traced: bool = False,
        with_correction: bool = False,
    ) -> list[Scores]:
        """Return the scores of each policy, or of its contrast with the baseline."""
        task = self.build_task(grid, solver, parallel, is_traced, with_correction)
        if self.fits.data.has_durations:
            horizons.get_horizon_time(self.outcome)
        tables = contrast_scores.score_policies(
            self.estimator, task, self.population_weights
        )
        return self.combine_scores(task, tables)

    def build_task(
        self,
        grid: BoundGrid,
        solver: str = "newton",
        parallel: ParallelConfig = SERIAL,
        is_traced: bool = False,
        with_correction: bool = False,
    ) -> ScoringTask:
        if self.fits.data.has_durations and not self.estimator.supports_durations:
            raise ConfsensError(
                f"{self.estimator.name!r} does not support Surv() outcomes. Use the "
                "default bound and estimator."
            )
        policies = list(dict.fromkeys(p for pair in self.contrasts for p in pair))
        entry_count = len(policies) * grid.n_rows * self.fits.n_episodes
        entry_count *= len(self.populations) or 1
        if entry_count > MAX_SCORES:
            raise LimitError(
                f"These policies and values of gamma need {entry_count:,} scores, above"
                f" the limit of {MAX_SCORES:,}. Split them over several calls."
            )
        multipliers = self._get_multipliers(grid) if with_correction else None
        return ScoringTask(
            self.folds,
            policies,
            self.outcome,
            grid,
            solver,
            parallel,
            is_traced,
            multipliers,
            dict(zip(policies, (self.side, -self.side), strict=False)),
            self.cache.get_or_compute((with_correction, len(grid) > 0), Cache),
        )

    def combine_scores(
        self, task: ScoringTask, tables: Sequence[Sequence[Scores]]
    ) -> list[Scores]:
        """Widen each population's scores of the task's policies, and contrast them."""
        grid, policies = task.grid, task.policies
        for widen_scores in (
            support.widen_for_absent_weight,
            horizons.widen_unobservable,
        ):
            widen = partial(widen_scores, self.fits, self.outcome, grid)
            tables = [list(map(widen, policies, each, strict=True)) for each in tables]
        if grid.is_confounded and (events := self.build_event_model(grid)):
            tables = [
                [
                    events.allow_for_absent_events(p, s, self.get_population_weights(k))
                    for p, s in zip(policies, table, strict=True)
                ]
                for k, table in enumerate(tables)
            ]
        results = []
        for index, pair in enumerate(self.contrasts):
            table = tables[index if self.populations else 0]
            arms = contrast_scores.restrict_to_population(
                grid,
                pair,
                [table[policies.index(policy)] for policy in pair],
                self.projection,
                self.population_weights[index] if self.populations else None,
            )
            scores = contrast_scores.subtract_scores(grid, *arms)
            # A baseline that several contrasts share is counted once, in the first.
            total = sum((s.log for s in table if not index), FitLog())
            log = FitLog(total.solver_report, scores.log.traces)
            results.append(replace(scores, log=log))
        return results

    def project_scores(self, scores: Sequence[Scores], grid: BoundGrid) -> FloatArray:
        """Return the (terms, rows) estimates from `scores`, as differences."""
        return np.vstack(
            [
                projection.compute_values(s.values, grid, self.fits.weights)
                for projection, s in zip(self.projections, scores, strict=True)
            ]
        )

    def project_with_arms(
        self, scores: Sequence[Scores], grid: BoundGrid
    ) -> FloatArray:
        """Stack `project_scores` of the contrasts and, for means, of both arms."""
        arms = zip(*(s.arms for s in scores), strict=True)
        parts = [scores, *(arms if self.projection.design is None else ())]
        return np.array([self.project_scores(part, grid) for part in parts])

    def compute_values(
        self, grid: BoundGrid, parallel: ParallelConfig = SERIAL
    ) -> FloatArray:
        """Return the (terms, rows) estimates on `effect_scale`."""
        scores, scale = self.compute_scores(grid, parallel=parallel), self.effect_scale
        if scale == DIFFERENCE:
            return self.project_scores(scores, grid)
        means = self.project_with_arms(scores, grid)[1:]
        first, second = ratios.clip_means(means, scale, self.zero_tolerance)
        return ratios.divide_means(first, second[:, grid.opposite_rows], scale)

    def refit_values(self, grid: BoundGrid, multipliers: FloatArray) -> FloatArray:
        """Return the estimates after refitting with weights times `multipliers`."""
        return self.refit_models(multipliers).compute_values(grid)

    def refit_models(self, multipliers: FloatArray) -> Estimand:
        if self.estimator.uses_propensities or any(p.actions for p in self.populations):
            return self.replace_fits(self.fits.refit_models(multipliers))
        return self.replace_fits(self.fits.reweight(multipliers))

    def replace_fits(self, fits: NuisanceFits) -> Estimand:
        """Return the estimand under other `fits`, with the same support."""
        estimand = replace(self, folds=replace(self.folds, fits=fits))
        truncate_policy = cache(partial(truncate_weights, fits))
        return estimand._replace_contrasts(
            [tuple(map(truncate_policy, pair)) for pair in self.contrasts]
        )

    def _get_multipliers(self, grid: BoundGrid) -> FloatArray:
        arguments = self.projections, self.population_weights, self.fits.weights, grid
        stack = partial(contrast_scores.stack_multipliers, self.projection, *arguments)
        return self.cache.get_or_compute(("multipliers", len(grid) > 0), stack)

    def _replace_contrasts(
        self, contrasts: list[tuple[EvaluatedPolicy, ...]], **changes: Any
    ) -> Estimand:
        baseline = contrasts[0][1] if len(contrasts[0]) > 1 else None
        policies = tuple(pair[0] for pair in contrasts)
        estimand = replace(self, policies=policies, baseline=baseline, **changes)
        vars(estimand).update(contrasts=contrasts, units=self.units)
        return estimand

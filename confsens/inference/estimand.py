"""The quantity to estimate, which can be scored at any Γ on the same folds."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import chain, groupby, product

import numpy as np

from confsens.arrays import ALL_ROWS, BoolArray, FloatArray
from confsens.cache import Cache
from confsens.data.episodes import (
    EvaluatedPolicy,
    Outcome,
    build_final_rewards,
    build_outcome,
)
from confsens.errors import ConfsensError, DataError, LimitError
from confsens.estimators.base import Estimator, ScoringTask
from confsens.estimators.horizons import (
    check_follow_up,
    get_horizon_time,
    restrict_outcome,
    widen_unobservable,
)
from confsens.estimators.scores import BoundGrid, FitLog, Scores, cancel_common_terms
from confsens.estimators.weights import (
    Weights,
    has_pooled_table,
    has_ratio_deficit,
    list_extreme_returns,
    mark_unsupported,
    measure_weight_deficit,
    truncate_weights,
    widen_for_absent_weight,
)
from confsens.inference.bootstrap import SamplingUnits
from confsens.inference.estimate import DIFFERENCE, clip_means, divide_means
from confsens.inference.tails import (
    EventModel,
    find_event_range,
    measure_tail_heaviness,
)
from confsens.inference.target import Group, Target, build_reference
from confsens.models.fits import NuisanceFits
from confsens.models.folds import FoldSet
from confsens.parallel import SERIAL, ParallelConfig
from confsens.sensitivity.cancellation import describe_cancellation, mark_shared_choices
from confsens.sensitivity.model import Bound, Sensitivity

MAX_SCORES = 1_000_000_000
# A sweep's memory is about 20 bytes for each of these entries. It holds several arrays
# of scores, and for the standard errors a residual at each decision and horizon.
_MAX_SWEEP_ENTRIES, _ARRAYS_PER_ROW = 50_000_000, 8

# A policy, or a policy and its baseline.
type Contrast = tuple[EvaluatedPolicy, ...]
# Each policy's scores, for each of the target's groups.
type _ScoreTables = Sequence[Sequence[Scores]]
# The estimand to score, its times, and the estimand at each of those.
type _Sweep = tuple[Estimand, Sequence[float], Iterable[Estimand]]


@dataclass(frozen=True, eq=False)
class ScoreRequest:
    """What to compute. `is_traced` adds residual traces, for the basis check."""

    grid: BoundGrid
    solver: str = "newton"
    parallel: ParallelConfig = SERIAL
    is_traced: bool = False
    with_correction: bool = False


@dataclass(frozen=True, eq=False)
class Estimand:
    """The value of each of `contrasts` in each group of `target`, by `estimator`.

    A cell is one contrast in one group. Scores have an entry for each cell, with the
    groups innermost. Use `build_estimand` to construct it.

    Attributes
    ----------
    declared : tuple of contrasts
        As they were evaluated on the data.
    contrasts : tuple of contrasts
        The same after cancellation, and with their unsupported decisions marked.
    use_cancellation : bool
        False for a ratio, whose size depends on the terms that two policies share.
    side : float
        With 1 or −1, only the lower or only the upper bounds are valid.
    """

    folds: FoldSet
    outcome: Outcome
    estimator: Estimator
    target: Target
    units: SamplingUnits
    declared: tuple[Contrast, ...]
    contrasts: tuple[Contrast, ...]
    use_cancellation: bool = True
    side: float = 0.0

    @property
    def fits(self) -> NuisanceFits:
        return self.folds.fits

    @property
    def cells(self) -> list[tuple[Contrast, Group]]:
        return list(product(self.contrasts, self.target.groups))

    @property
    def policies(self) -> list[EvaluatedPolicy]:
        """The distinct policies of the contrasts."""
        return list(dict.fromkeys(chain.from_iterable(self.contrasts)))

    @property
    def has_baseline(self) -> bool:
        return len(self.contrasts[0]) > 1

    @property
    def sensitivity(self) -> Sensitivity | None:
        return self.estimator.sensitivity if isinstance(self.estimator, Bound) else None

    @property
    def confounded_steps(self) -> list[int]:
        return self.sensitivity.steps if self.sensitivity else []

    @property
    def is_confounded(self) -> bool:
        """Whether Γ applies to any decision, or to drop-out."""
        return self.sensitivity is not None and self.sensitivity.has_choices

    @property
    def has_influence_function(self) -> bool:
        if self.fits.entry and not self.fits.entry.has_influence_function:
            return False
        return self.estimator.has_influence_function(self.fits.data) and all(
            each.has_influence_function(self.fits) for each in self.target.populations
        )

    @property
    def is_swept(self) -> bool:
        """Whether one sweep scores the event by every time."""
        return self.fits.data.has_durations or self.estimator.can_sweep_steps(
            self.outcome
        )

    @property
    def zero_tolerance(self) -> float:
        """The size below which a mean is rounding error, far less than one event."""
        largest = np.abs(self.outcome.uncensored_returns).max() or 1
        return float(largest * min(1e-5, 0.01 / self.fits.n_episodes))

    @property
    def feasible_range(self) -> tuple[float, float]:
        """The range of a value or a contrast, which is finite for a binomial return."""
        minimum, maximum = (0.0, 1.0) if self.outcome.is_binomial else (-np.inf, np.inf)
        if self.outcome.is_binary:
            minimum, maximum = self.outcome.binary_range or (-np.inf, np.inf)
        return self.convert_range(minimum, maximum)

    @property
    def bound_range(self) -> tuple[float, float]:
        """The range of the returns that the observed rewards can add up to."""
        if not self.estimator.has_clipped_bounds or self.fits.extrapolate:
            return -np.inf, np.inf
        return self.convert_range(*list_extreme_returns(self.outcome)[0][:, 0].tolist())

    def convert_range(self, minimum: float, maximum: float) -> tuple[float, float]:
        """Return the estimand's range, given that of the returns."""
        if self.has_baseline:
            minimum, maximum = minimum - maximum, maximum - minimum
        margin = self.estimator.compute_range_margin(len(self.fits.steps))
        return minimum - margin, maximum + margin

    def build_grid(self, gammas: Sequence[float]) -> BoundGrid:
        """Return the bounds at `gammas`, and at Γ = 1 if those are not the estimate.

        That is so if positivity is violated, or if drop-out has a fixed strength.
        """
        has_unsupported = bool(
            self.sensitivity and self.sensitivity.censoring_factor > 1
        )
        for policy in self.policies:
            has_unsupported |= any(
                step.has_unsupported or step.has_absent_weight for step in policy
            )
            has_unsupported |= check_follow_up(self.fits, policy, self.outcome)
        larger = [gamma for gamma in gammas if gamma > 1]
        return BoundGrid.build_two_sided([1.0, *larger] if has_unsupported else larger)

    def build_event_model(self, grid: BoundGrid) -> EventModel | None:
        event_range = find_event_range(self.outcome)
        if event_range is None:
            return None
        sensitivity = self.sensitivity
        if sensitivity is not None and not sensitivity.is_active(grid):
            sensitivity = None  # which spares a row of weights for each confounded step
        return EventModel(self.folds, sensitivity, grid, event_range, self.outcome)

    def measure_tail_heaviness(self) -> float:
        """Return the share of the allowance for a heavy tail that the limits get."""
        if find_event_range(self.outcome) is not None:
            return 1.0
        step_count = len(self.outcome.data.steps)
        return measure_tail_heaviness(
            self.folds,
            self.outcome,
            self.policies if self.estimator.uses_propensities else [],
            [g.population_weights for g in self.target.groups if g.population],
            sorted({0, *(t for t in self.confounded_steps[-1:] if t < step_count)}),
            self.estimator.is_weighting,
        )

    def replace_outcome(self, outcome: Outcome) -> Estimand:
        """Return the same contrasts for another outcome, which may end earlier."""
        estimand = replace(self, outcome=outcome, target=replace(self.target))
        if (count := len(outcome.data.steps)) == len(self.declared[0][0]):
            return estimand
        # What cancels, and what lacks support, depend on the steps that remain.
        declared = tuple(tuple(p[:count] for p in each) for each in self.declared)
        return replace(estimand, declared=declared).prepare_contrasts()

    def select_time(self, time: float, is_curve: bool = True) -> Estimand:
        """Return the same contrasts for the event by `time`.

        As part of a curve, it has the outcome model that the other times share.
        """
        outcome = restrict_outcome(self.fits, self.outcome, time)
        if is_curve and self.is_swept and not self.fits.data.has_durations:
            outcome = replace(outcome, is_swept=True)
        return self.replace_outcome(outcome)

    def replace_returns(self, returns: FloatArray) -> Estimand:
        """Return the same contrasts for other (episodes,) returns, paid at the end."""
        if self.fits.data.has_durations:
            raise ConfsensError(
                "A Surv() outcome has no return to transform. Use estimate_risk()."
            )
        if (
            returns.shape != self.outcome.returns.shape
            or not np.isfinite(returns).all()
        ):
            raise DataError(
                "replace_returns() needs a finite number for each of the "
                f"{self.fits.n_episodes:,} episodes. Check the function of the returns."
            )
        rewards = build_final_rewards(returns[None].astype(float), self.outcome)
        outcome = build_outcome(self.outcome.data, [each for (each,) in rewards], None)
        # The return to go now depends on the earlier rewards, so it cannot be pooled.
        outcome = replace(outcome, modifiers=self.outcome.modifiers, is_pooled=False)
        return self.replace_outcome(outcome)

    def replace_fits(self, fits: NuisanceFits) -> Estimand:
        """Return the estimand under other `fits`, with the same support."""
        truncated = {p: truncate_weights(fits, p) for p in self.policies}
        return replace(
            self,
            folds=replace(self.folds, fits=fits),
            target=self.target.replace_groups(fits=fits),
            contrasts=tuple(
                tuple(map(truncated.__getitem__, c)) for c in self.contrasts
            ),
        )

    def refit_models(self, multipliers: FloatArray) -> Estimand:
        """Return the estimand with each episode's weight times its multiplier."""
        needs_propensities = any(each.actions for each in self.target.populations)
        if self.estimator.uses_propensities or needs_propensities or self.fits.entry:
            return self.replace_fits(self.fits.refit_models(multipliers))
        return self.replace_fits(self.fits.reweight(multipliers))

    def select_cell(self, index: int, side: float = 0.0) -> Estimand:
        """Return one cell. A plain mean then skips the bounds opposite to `side`."""
        contrast, group = divmod(index, len(self.target.groups))
        is_plain = not self.target.has_design and self.target.arm_mask is None
        return replace(
            self,
            target=self.target.select_group(group),
            declared=(self.declared[contrast],),
            contrasts=(self.contrasts[contrast],),
            side=side if is_plain else 0.0,
        )

    def select_arm(self, arm: int) -> Estimand:
        """Return the values of each contrast's policy (0) or baseline (1)."""
        return replace(
            self,
            declared=tuple((each[arm],) for each in self.declared),
            contrasts=tuple((each[arm],) for each in self.contrasts),
        )

    def prepare_contrasts(self) -> Estimand:
        """Return the estimand with its `contrasts` derived from those declared."""
        steps = self.confounded_steps if self.use_cancellation else []
        mark_policy, contrasts = cache(self._mark_policy), []
        for declared in self.declared:
            pair = declared
            if len(declared) > 1:
                pair = cancel_common_terms(declared[0], declared[1], steps)
                # A target such as the treated subtracts an uncancelled reference.
                is_linear = self.use_cancellation and self.target.arm_mask is None
                if self.sensitivity is not None and (is_linear or pair[0] is pair[1]):
                    pair = mark_shared_choices(self.fits, self.sensitivity, pair)
            is_identity = len(pair) > 1 and pair[0] is pair[1]
            contrasts.append(pair if is_identity else tuple(map(mark_policy, pair)))
        return replace(self, contrasts=tuple(contrasts))

    def compute_scores(self, request: ScoreRequest) -> list[Scores]:
        """Return each cell's scores: those of a policy, minus its baseline's."""
        if self.fits.data.has_durations:
            get_horizon_time(self.outcome)
        (tables,) = self._iterate_tables(request, ())
        return self._combine_tables(request.grid, *tables)

    def iterate_risk_scores(
        self, request: ScoreRequest, times: Sequence[float]
    ) -> Iterator[tuple[Estimand, list[Scores]]]:
        """Yield the estimand and its scores at each of the increasing `times`."""
        for source, horizons, estimands in self._iterate_sweeps(request, times):
            for estimand, tables in zip(
                estimands, source._iterate_tables(request, horizons), strict=True
            ):
                yield estimand, estimand._combine_tables(request.grid, *tables)

    def project_scores(self, scores: Sequence[Scores], grid: BoundGrid) -> FloatArray:
        """Return (parts, cells, terms, rows) values, as in `Group.compute_values`.

        The parts are the contrast and, for a contrast of means, its two arms.
        """
        by_cell = [
            [
                group.compute_values(part.values, grid)
                for part in (cell, *(() if self.target.has_design else cell.arms))
            ]
            for (_, group), cell in zip(self.cells, scores, strict=True)
        ]
        return np.stack(by_cell, axis=1)

    def compute_values(
        self, request: ScoreRequest, scale: str = DIFFERENCE
    ) -> FloatArray:
        """Return the (terms, rows) estimates on `scale`, with no sampling error."""
        values = self.project_scores(self.compute_scores(request), request.grid)
        values = values[:, :, : self.target.groups[0].term_count]
        values = values.reshape(len(values), -1, request.grid.n_rows)
        if scale == DIFFERENCE:
            return values[0]
        first, second = clip_means(values[1:], scale, self.zero_tolerance)
        return divide_means(first, second[:, request.grid.opposite_rows], scale)

    def compute_arm_weights(
        self,
        policy: EvaluatedPolicy,
        group: Group,
        compute_weights: Callable[[EvaluatedPolicy], FloatArray],
    ) -> FloatArray:
        """Return the part of the importance weights that represents `group`."""
        weights = compute_weights(policy)
        if group.arm_mask is not None:
            outside = compute_weights(build_reference(policy)) * ~group.arm_mask
            weights = np.maximum(weights - outside, 0)
        return weights * group.population_weights

    def list_arm_weights(self, contrast: Contrast, group: Group) -> list[FloatArray]:
        """Return each arm's importance weights in `group`, with those of censoring."""

        def compute_weights(policy: EvaluatedPolicy) -> FloatArray:
            return Weights(self.fits, policy).final

        return [
            self.compute_arm_weights(policy, group, compute_weights)
            * self.outcome.horizon_weights
            for policy in contrast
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
        populations = [g.population_weights for g in self.target.groups if g.population]
        if has_ratio_deficit(fits, marked, populations) or (
            estimator.is_weighting
            and measure_weight_deficit(
                fits, self.outcome, marked, populations, is_cautious=True
            )
        ):
            return tuple(replace(step, has_absent_weight=True) for step in marked)
        return marked

    def _iterate_sweeps(
        self, request: ScoreRequest, times: Sequence[float]
    ) -> Iterator[_Sweep]:
        """A sweep over steps ends where cancellation changes, or memory requires it."""
        if self.fits.data.has_durations:
            yield self, times, map(self.select_time, times)
            return
        if len(times) == 1:
            estimand = self.select_time(times[0], is_curve=False)
            yield estimand, (), [estimand]
            return
        data, size = self.fits.data, 0
        score_count = _ARRAYS_PER_ROW * request.grid.n_rows * data.n_episodes
        term_count = sum(2 * group.term_count for group in self.target.groups)
        models = (*data.propensity_designs, *data.censoring_designs)
        is_pooled = any(len(model.steps) > 1 for model in models)
        for _, run in groupby(map(self.select_time, times), _describe_cancellation):
            members: list[Estimand] = []
            for estimand in run:
                read = data if is_pooled else estimand.outcome.data
                added = max(score_count, read.n_decisions * term_count)
                if members and size + added > _MAX_SWEEP_ENTRIES:
                    yield _build_sweep(members)
                    members = []
                size = added + (size if members else 0)
                members.append(estimand)
            yield _build_sweep(members)

    def _iterate_tables(
        self, request: ScoreRequest, times: Sequence[float]
    ) -> Iterator[tuple[_ScoreTables, ...]]:
        """Yield the scores of the policies, and of any references."""
        if self.fits.data.has_durations and not self.estimator.supports_durations:
            raise ConfsensError(
                f"{self.estimator.name!r} does not support Surv() outcomes. Use the "
                "default bound and estimator."
            )
        policies, group_count = self.policies, len(self.target.groups)
        count = len(policies) * group_count * request.grid.n_rows * self.fits.n_episodes
        if count > MAX_SCORES:
            raise LimitError(
                f"These policies and values of gamma need {count:,} scores, above"
                f" the limit of {MAX_SCORES:,}. Split them over several calls."
            )
        sources = [self._score_policies(request, times, is_reference=False)]
        if self.target.arm_mask is not None:
            sources.append(self._score_policies(request, times, is_reference=True))
        return zip(*sources, strict=True)

    def _score_policies(
        self, request: ScoreRequest, times: Sequence[float], is_reference: bool
    ) -> Iterator[_ScoreTables]:
        """Return the tables at each of `times`, or else once for the outcome."""
        keys = self.policies
        task = ScoringTask(
            self.folds,
            list(map(build_reference, keys)) if is_reference else keys,
            self.outcome,
            request.grid,
            request.solver,
            request.parallel,
            request.is_traced and not is_reference,
            sides=dict(zip(keys, (self.side, -self.side), strict=False)),
        )
        if request.with_correction:
            multipliers, store = self.target.stack_multipliers(
                request.grid, is_reference
            )
            task = replace(task, multipliers=multipliers, corrections=store)

        def run_task(task: ScoringTask) -> Iterable[list[Scores]]:
            if times:
                return self.estimator.iterate_scores(task, times)
            return [self.estimator.compute_scores(task)]

        groups = self.target.groups
        size = 0 if task.multipliers is None else len(task.multipliers) // len(groups)
        parts = [slice(k * size, (k + 1) * size) for k in range(len(groups))]
        if self.estimator.uses_outcome_model:
            by_time = (
                [[_select_terms(each, part) for each in scores] for part in parts]
                for scores in run_task(task)
            )
        else:
            tasks = map(partial(_restrict_task, task), groups, parts, strict=True)
            by_time = zip(*map(run_task, tasks), strict=True)
        return by_time

    def _combine_tables(
        self, grid: BoundGrid, tables: _ScoreTables, references: _ScoreTables = ()
    ) -> list[Scores]:
        """Restrict each policy's scores to each group, and take the contrasts."""
        fits, outcome, policies = self.fits, self.outcome, self.policies
        is_active = self.sensitivity is not None and self.sensitivity.is_active(grid)
        events = self.build_event_model(grid) if is_active else None

        def widen_scores(policy: EvaluatedPolicy, scores: Scores) -> Scores:
            scores = widen_for_absent_weight(fits, outcome, grid, policy, scores)
            return widen_unobservable(fits, outcome, grid, policy, scores)

        @cache
        def finish_scores(policy: EvaluatedPolicy, index: int) -> Scores:
            group, position = self.target.groups[index], policies.index(policy)
            scores = widen_scores(policy, tables[index][position])
            if events is not None:
                weights = group.population_weights
                scores = events.allow_for_absent_events(policy, scores, weights)
            if group.arm_mask is not None:
                # Outside the target, both must impute the same returns to cancel.
                reference = references[index][position]
                reference = widen_scores(build_reference(policy), reference)
                scores = _subtract_outside(scores, reference, group.arm_mask)
            if group.population is not None:
                scores = replace(
                    scores, values=scores.values * group.population_weights
                )
            return scores

        # The groups share their fits, and the contrasts a baseline: count those once.
        report = sum((each.log for each in tables[0]), FitLog()).solver_report
        cells = []
        for contrast, index in product(self.contrasts, range(len(tables))):
            arms = [finish_scores(policy, index) for policy in contrast]
            scores = subtract_scores(grid, *arms)
            traces = () if index else scores.log.traces
            log = FitLog(traces=traces) if cells else FitLog(report, traces)
            cells.append(replace(scores, log=log))
        return cells


def build_estimand(
    folds: FoldSet,
    outcome: Outcome,
    estimator: Estimator,
    contrasts: Sequence[Contrast],
    target: Target | None = None,
    use_cancellation: bool = True,
) -> Estimand:
    """Return the estimand of `contrasts`; by default, of their means for everyone."""
    fits = folds.fits
    return Estimand(
        folds,
        outcome,
        estimator,
        Target((Group(fits),)) if target is None else target.replace_groups(fits=fits),
        SamplingUnits(fits.data.clusters, fits.n_episodes, fits.seed),
        tuple(contrasts),
        (),
        use_cancellation,
    ).prepare_contrasts()


def subtract_scores(
    grid: BoundGrid, first: Scores, second: Scores | None = None
) -> Scores:
    """Return `first` minus the opposite bounds of `second`, and keep both as arms."""
    if second is None:
        return first
    values = second.values[grid.opposite_rows]
    np.subtract(first.values, values, out=values)
    traces = tuple(replace(trace, is_baseline=True) for trace in second.log.traces)
    correction, subtracted = first.nuisance_correction, second.nuisance_correction
    if correction is not None and subtracted is not None:
        rows = grid.opposite_rows if subtracted.shape[1] > 1 else ALL_ROWS
        correction = correction - subtracted[:, rows]
    log = first.log + FitLog(traces=traces)
    return Scores(values, log, correction, (first, second))


def _build_sweep(members: Sequence[Estimand]) -> _Sweep:
    return members[-1], [len(each.outcome.rewards) for each in members], members


def _describe_cancellation(estimand: Estimand) -> list[Hashable]:
    fits, outcome, policies = estimand.fits, estimand.outcome, estimand.policies
    return [
        (policies.index(policy), describe_cancellation(fits, outcome, policy))
        for policy in chain.from_iterable(estimand.contrasts)
    ]


def _subtract_outside(scores: Scores, reference: Scores, mask: BoolArray) -> Scores:
    """Remove the returns of those outside `mask`.

    They are a term of each bound's own score, so each loses its own row.
    """
    correction = scores.nuisance_correction
    if correction is not None and reference.nuisance_correction is not None:
        correction = correction - reference.nuisance_correction
    return Scores(scores.values - reference.values * ~mask, scores.log, correction)


def _select_terms(scores: Scores, terms: slice) -> Scores:
    if scores.nuisance_correction is None:
        return scores
    return replace(scores, nuisance_correction=scores.nuisance_correction[terms])


def _restrict_task(task: ScoringTask, group: Group, terms: slice) -> ScoringTask:
    """Make a weighting estimator normalise within the population, if it can."""
    if group.population is None:
        return task
    fits, folds, weights = task.fits, task.folds, group.population_weights
    if all(Weights(fits, policy).final @ weights > 0 for policy in task.policies):
        folds = folds.reweight(weights)
    multipliers = None if task.multipliers is None else task.multipliers[terms]
    return replace(task, folds=folds, multipliers=multipliers, corrections=Cache())

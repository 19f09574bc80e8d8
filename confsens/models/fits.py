"""The fitted propensity and censoring models, from which every analysis starts."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial, reduce
from itertools import accumulate, pairwise
from operator import mul

import numpy as np

from confsens.arrays import (
    BoolArray,
    FloatArray,
    IndexedColumns,
    IntArray,
    RowIndex,
    divide_or_zero,
)
from confsens.cache import Cache, FitStore, compute_digest
from confsens.data.episodes import (
    MIN_EXPECTED_COUNT,
    EpisodeData,
    Propensities,
    PropensityDesign,
    Stage,
    Step,
    Transitions,
)
from confsens.errors import LimitError
from confsens.formula.design import Design
from confsens.models.censoring_hazards import CensoringHazards
from confsens.models.entry import EntryWeights, fit_entry_weights
from confsens.models.observed_hazards import HazardFitter
from confsens.models.sklearn_models import predict_class_probabilities
from confsens.solvers.basis import OrthonormalBasis, build_basis
from confsens.solvers.logistic import fit_logit

type ProbabilityModels = tuple[
    Mapping[int, Propensities], Mapping[Stage, Mapping[int, Propensities]]
]

MAX_COEFFICIENTS = 4_000
MAX_OPERATIONS = 2e13
# The rows next to a boundary are those in which an action is expected this often.
_BOUNDARY_COUNT = 36


@dataclass(frozen=True, eq=False)
class NuisanceFits:
    """`propensities` and `stage_censoring` hold probabilities by step, before clipping.

    With `target_masks`, the first `propensities` are as in `condition_on_target`,
    and `unconditional` holds the original fits. `extrapolate` leaves unsupported
    decisions to the outcome model as it was declared. Copies share `store`, whose keys
    therefore cover all the inputs of a fit. With delayed entry, `weights` include the
    factors of `entry`, and so represent the population at the origin.
    """

    data: EpisodeData
    weights: FloatArray
    splits: tuple[IntArray, ...]
    seed: int
    propensities: Mapping[int, Propensities]
    stage_censoring: Mapping[Stage, Mapping[int, Propensities]]
    min_propensity: float = 0.0
    max_weight: float = np.inf
    extrapolate: bool = False
    target_masks: BoolArray | None = None
    unconditional: NuisanceFits | None = None
    entry: EntryWeights | None = None
    store: FitStore = field(default_factory=FitStore)

    @cached_property
    def cache(self) -> Cache:
        """Small values that are derived from this object alone."""
        return Cache()

    @property
    def steps(self) -> tuple[Step, ...]:
        return self.data.steps

    @property
    def n_episodes(self) -> int:
        return len(self.weights)

    @property
    def transitions(self) -> Transitions:
        assert self.data.transitions is not None
        return self.data.transitions

    @cached_property
    def stacked(self) -> NuisanceFits:
        """The transitions as episodes of one step, for a pooled outcome model."""
        weights = self.weights[self.transitions.episodes]
        return NuisanceFits(
            self.transitions.data, weights, (), self.seed, {}, {}, store=self.store
        )

    @cached_property
    def inverse_propensities(self) -> list[FloatArray]:
        """By step, the inverse clipped propensity of the action taken."""
        return [
            1 / np.maximum(self.propensities[t].taken, self.min_propensity)
            for t in range(len(self.steps))
        ]

    @cached_property
    def stage_weights(self) -> dict[int, dict[Stage, FloatArray]]:
        """Inverse probability of censoring weights, where there is any censoring."""
        by_step: dict[int, dict[Stage, FloatArray]] = {}
        for stage, models in self.stage_censoring.items():
            for t, model in models.items():
                censoring = self.steps[t].censoring[stage]
                if model.taken.min() < 1 or censoring.is_censored.any():
                    weights = np.ones(len(self.steps[t].actions))
                    weights[censoring.rows] = ~censoring.is_censored / np.maximum(
                        model.taken, self.min_propensity
                    )
                    by_step.setdefault(t, {})[stage] = weights
        return by_step

    @cached_property
    def censoring_weights(self) -> dict[int, FloatArray]:
        """The product of each step's `stage_weights`."""
        return {t: reduce(mul, w.values()) for t, w in self.stage_weights.items()}

    @cached_property
    def censoring(self) -> dict[int, Propensities]:
        """The probability of passing all of a step's stages, as that of code 0."""
        products = {}
        for t, stages in self.stage_weights.items():
            taken, uncensored = np.ones((2, len(self.steps[t].actions)))
            for stage in stages:
                censoring = self.steps[t].censoring[stage]
                model = self.stage_censoring[stage][t]
                taken[censoring.rows] *= model.taken
                uncensored[censoring.rows] *= np.where(
                    censoring.is_censored, 1 - model.taken, model.taken
                )
            products[t] = Propensities(taken, {0: uncensored})
        return products

    @property
    def sampling_weights(self) -> FloatArray:
        """The weights without those of entry. A risk set allows for entry itself."""
        return self.weights if self.entry is None else self.weights / self.entry.factors

    @property
    def hazard_fitter(self) -> HazardFitter:
        weights = self.sampling_weights
        return HazardFitter(self.data, weights, self.splits, self.seed, self.store)

    @cached_property
    def censoring_hazards(self) -> CensoringHazards:
        """The models of censoring and of entry, for `Surv`."""
        return CensoringHazards(self.hazard_fitter, self.min_propensity, self.entry)

    def get_probabilities(self, stage: Stage | None) -> Mapping[int, Propensities]:
        """Return the fits of the censoring at `stage`, or of the decisions."""
        if stage is not None:
            return self.stage_censoring[stage]
        return {t: each.at_decisions or each for t, each in self.propensities.items()}

    @cached_property
    def has_alternative(self) -> list[BoolArray]:
        """By step, whether another action had a positive propensity."""
        return [self.propensities[t].taken < 1 - 1e-12 for t in range(len(self.steps))]

    @cached_property
    def observed_actions(self) -> list[list[int]]:
        """By step, the action codes that occur."""
        return [np.flatnonzero(np.bincount(s.actions)).tolist() for s in self.steps]

    @cached_property
    def action_shares(self) -> dict[int, float]:
        """Each action's share of the decisions of all steps."""
        counts = np.bincount(np.concatenate([step.actions for step in self.steps]))
        return dict(enumerate((counts / counts.sum()).tolist()))

    @cached_property
    def rows_beyond_range(self) -> dict[tuple[int, int], BoolArray]:
        """By step and action, the rows outside the range of those that took it."""
        return find_rows_beyond_range(
            self.data, (self.unconditional or self).propensities
        )

    def compute_mean(self, scores: FloatArray) -> FloatArray:
        """Return the weighted mean over episodes."""
        return scores @ self.weights / self.weights.sum()

    def reweight(self, multipliers: FloatArray) -> NuisanceFits:
        """Multiply the weights and keep the propensities.

        No later analysis has these weights, so the result has a separate store.
        """
        return replace(self, weights=self.weights * multipliers, store=FitStore())

    def weight_entries(self, data: EpisodeData) -> NuisanceFits:
        """Fit the weights of delayed entry with the hazard models of `data`."""
        fitter = replace(self.hazard_fitter, data=data)
        entry = fit_entry_weights(fitter)
        return replace(self, weights=fitter.weights * entry.factors, entry=entry)

    def refit_models(self, multipliers: FloatArray | None = None) -> NuisanceFits:
        """Refit afresh, or with each episode's weight multiplied by `multipliers`."""
        if multipliers is not None:
            fits = self.reweight(multipliers)
            if self.entry is not None:
                fits = fits.weight_entries(self.entry.data)
            return fits.replace_models(fits.fit_models(self))
        key = compute_digest(
            "propensities", self.data, self.weights, self.splits, self.seed
        )
        return self.replace_models(self.store.get_or_compute(key, self.fit_models))

    def fit_models(self, previous: NuisanceFits | None = None) -> ProbabilityModels:
        """Fit every propensity and censoring model, warm-starting from `previous`."""
        previous = previous and (previous.unconditional or previous)
        propensities = dict(self.data.logged_propensities)
        censoring: dict[Stage, dict[int, Propensities]] = {stage: {} for stage in Stage}
        censoring[Stage.BEFORE_OUTCOME] |= self.data.logged_censoring
        for model in (*self.data.propensity_designs, *self.data.censoring_designs):
            by_step = propensities if model.stage is None else censoring[model.stage]
            by_step |= _fit_model(self, model, previous)
        return propensities, censoring

    def replace_models(self, models: ProbabilityModels) -> NuisanceFits:
        """Return these settings with the `models` of `fit_models`."""
        propensities, censoring = models
        fits = replace(
            self,
            propensities=propensities,
            stage_censoring=censoring,
            target_masks=None,
            unconditional=None,
        )
        masks = self.target_masks
        return fits if masks is None else fits.condition_on_target(masks)

    def condition_on_target(self, masks: BoolArray) -> NuisanceFits:
        """Condition each first action on that action or one in the target being taken.

        Row a of `masks` marks the episodes that are in the target if they take a.
        """
        first, actions = self.propensities[0], self.steps[0].actions
        assert first.by_action is not None
        in_target = sum(masks[a] * p for a, p in first.by_action.items())
        by_action, taken = {}, np.ones(len(actions))
        for action, propensity in first.by_action.items():
            total = in_target + ~masks[action] * propensity
            by_action[action] = divide_or_zero(propensity, total)
            np.divide(
                first.taken, total, out=taken, where=(actions == action) & (total > 0)
            )
        return replace(
            self,
            propensities={**self.propensities, 0: Propensities(taken, by_action)},
            target_masks=masks,
            unconditional=self,
        )


def fit_nuisance_models(
    data: EpisodeData, weights: FloatArray, splits: tuple[IntArray, ...], seed: int
) -> NuisanceFits:
    """Fit every propensity and censoring model."""
    fits = NuisanceFits(data, weights, splits, seed, {}, {})
    if data.has_late_entry:
        fits = fits.weight_entries(data)
    return fits.replace_models(fits.fit_models())


def _fit_model(
    fits: NuisanceFits, model: PropensityDesign, previous: NuisanceFits | None
) -> dict[int, Propensities]:
    """Return one model's probabilities at each of its steps."""
    rows, codes = read_responses(fits.data, model.steps, model.stage)
    classes, class_codes = encode_classes(codes)
    weights = _concatenate_parts([fits.weights[r] for r in rows])
    splits = [_concatenate_parts([split[r] for r in rows]) for split in fits.splits]
    get_warm_start = None
    if previous is not None:
        fitted = previous.get_probabilities(model.stage)
        get_warm_start = partial(stack_probabilities, fitted, model.steps)
    # Without the level terms, recalibration finds an estimator's stored predictions.
    inputs = (replace(model, level_terms=None), class_codes, weights, splits, fits.seed)
    fit_table = partial(fit_class_probabilities, *inputs, get_warm_start)
    if model.estimator is None:
        table, groups = fit_table()
    else:
        table, groups = fits.store.get_or_compute(compute_digest(*inputs), fit_table)
    if model.level_terms is not None and len(classes) > 1:
        table = recalibrate_classes(table, model.level_terms, class_codes, weights)
    columns = np.arange(len(class_codes)) if groups is None else groups
    taken = np.maximum(table[class_codes, columns], 1e-30)
    by_step = []
    for start, stop in pairwise(accumulate(map(len, codes), initial=0)):
        part = table[:, start:stop] if groups is None else table
        by_action: Mapping[int, FloatArray] = dict(
            zip(classes.tolist(), part, strict=True)
        )
        if groups is not None:
            by_action = IndexedColumns(by_action, groups[start:stop])
        by_step.append(Propensities(taken[start:stop], by_action))
    if len(by_step) > 1:
        by_step = list(map(_remove_absent_actions, by_step, codes, strict=True))
    if model.stage is None:
        pairs = zip(model.steps, by_step, strict=True)
        by_step = [fits.steps[t].expand_propensities(each) for t, each in pairs]
    return dict(zip(model.steps, by_step, strict=True))


def read_responses(
    data: EpisodeData, steps: Sequence[int], stage: Stage | None
) -> tuple[list[RowIndex], list[IntArray]]:
    """Return by step the episodes and the codes of the actions, or of `stage`."""
    episodes: list[RowIndex] = []
    responses = [data.steps[t].get_response(stage) for t in steps]
    for t, (rows, _) in zip(steps, responses, strict=True):
        deciding = data.steps[t].rows
        is_all = isinstance(rows, slice)
        episodes.append(
            deciding if is_all else np.arange(data.n_episodes)[deciding][rows]
        )
    return episodes, [codes for _, codes in responses]


def encode_classes(codes: list[IntArray]) -> tuple[IntArray, IntArray]:
    """Return the distinct `codes`, and each stacked row's index among them."""
    stacked = _concatenate_parts(codes)
    is_present = np.bincount(stacked) > 0
    return np.flatnonzero(is_present), (np.cumsum(is_present) - 1)[stacked]


def stack_probabilities(
    fitted: Mapping[int, Propensities], steps: Sequence[int]
) -> FloatArray:
    """Return a fitted model's (classes, rows) probabilities over its `steps`."""
    return np.hstack([list((fitted[t].by_action or {}).values()) for t in steps])


def _concatenate_parts(parts: list[np.ndarray]) -> np.ndarray:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _remove_absent_actions(fitted: Propensities, codes: IntArray) -> Propensities:
    """Renormalise a pooled fit without the actions that one step structurally lacks."""
    assert fitted.by_action is not None
    observed = set(np.flatnonzero(np.bincount(codes)).tolist())
    absent = [
        action
        for action in fitted.by_action
        if action not in observed
        and fitted.by_action[action].sum() > MIN_EXPECTED_COUNT
    ]
    if not absent:
        return fitted
    by_action = {a: p * (a not in absent) for a, p in fitted.by_action.items()}
    total = np.maximum(np.sum(list(by_action.values()), axis=0), fitted.taken)
    return Propensities(
        fitted.taken / total, {a: p / total for a, p in by_action.items()}
    )


def fit_class_probabilities(
    model: PropensityDesign,
    class_codes: IntArray,
    weights: FloatArray,
    splits: list[IntArray],
    seed: int,
    get_warm_start: Callable[[], FloatArray] | None = None,
) -> tuple[FloatArray, IntArray | None]:
    """Return (classes, rows) probabilities and None, for zero-based `class_codes`.

    If they depend on a group alone, return (classes, groups) and each row's group.
    A formula is fitted once on all rows, so an observed class never has probability 0.
    `get_warm_start` returns the probabilities under other weights.
    """
    design = model.design
    if not class_codes.any():
        return np.ones((1, len(class_codes))), None
    if model.estimator is not None:
        predicted = predict_class_probabilities(
            model.estimator, design, class_codes, weights, splits, seed
        )
        return predicted, None
    if not len(design.dense):
        return _compute_group_proportions(design, class_codes, weights)
    warm_start = get_warm_start() if get_warm_start else None
    return _fit_logistic_probabilities(design, class_codes, weights, warm_start), None


def build_propensity_basis(design: Design, weights: FloatArray) -> OrthonormalBasis:
    """Return a basis on all rows. It shares the columns if they are orthonormal."""
    rows, columns = np.arange(design.n_rows), design.dense
    shares = weights / weights.sum()
    if design.group_codes is None and np.abs(columns @ shares).max() < 1e-10:
        identity, origin = np.eye(len(columns)), np.zeros(1, dtype=np.intp)
        means = np.zeros((len(columns), 1))
        basis = OrthonormalBasis(
            rows, shares, origin, origin, np.ones(1), means, identity, columns
        )
        # Only the identity matrix leaves a random vector unchanged (Freivalds's test).
        vector = np.random.default_rng(0).normal(size=len(columns))
        if np.abs(columns @ (vector @ columns * shares) - vector).max() < 1e-10:
            return basis
    return build_basis(design, rows, weights)


def _fit_logistic_probabilities(
    design: Design,
    class_codes: IntArray,
    weights: FloatArray,
    warm_start: FloatArray | None,
) -> FloatArray:
    n_classes = int(class_codes.max()) + 1
    _check_size(design, n_classes)
    basis = build_propensity_basis(design, weights)
    targets = class_codes[basis.rows] == np.arange(n_classes)[:, None]
    fit = fit_logit(basis, targets[1:], warm_start)
    probabilities = fit.probabilities
    if fit.separation_mask is not None:
        probabilities[fit.separation_mask & ~targets] = 0
        probabilities /= probabilities.sum(axis=0)
    if design.group_codes is None:
        return probabilities
    return probabilities.take(np.argsort(basis.rows), axis=1)


def recalibrate_classes(
    predicted: FloatArray, terms: FloatArray, class_codes: IntArray, weights: FloatArray
) -> FloatArray:
    """Refit on the predicted log odds and `terms`. A probability of 0 stays 0."""
    logs = np.log(np.maximum(predicted, 1 / len(class_codes)))
    design = Design(np.vstack([logs[1:] - logs[0], terms]))
    fitted = _fit_logistic_probabilities(design, class_codes, weights, None)
    fitted *= predicted > 0
    return fitted / fitted.sum(axis=0)


def _compute_group_proportions(
    design: Design, class_codes: IntArray, weights: FloatArray
) -> tuple[FloatArray, IntArray]:
    """Return the maximum-likelihood fit of a design that has only groups."""
    groups = design.group_codes
    if groups is None:
        groups = np.zeros(len(class_codes), dtype=np.intp)
    shape = (int(class_codes.max()) + 1, int(groups.max()) + 1)
    flat = np.ravel_multi_index((class_codes, groups), shape)
    totals = np.bincount(flat, weights, shape[0] * shape[1]).reshape(shape)
    return totals / totals.sum(axis=0), groups


def _check_size(design: Design, n_classes: int) -> None:
    n_slopes = (n_classes - 1) * len(design.dense)
    if n_slopes > MAX_COEFFICIENTS or design.n_rows * n_slopes**2 > MAX_OPERATIONS:
        raise LimitError(
            f"A propensity model with {n_classes} actions and {len(design.dense)}"
            f" columns has {n_slopes:,} slopes on {design.n_rows:,} rows. The limits"
            f" are {MAX_COEFFICIENTS:,} slopes and {MAX_OPERATIONS:.0e} for rows ×"
            " slopes². Merge actions, drop terms, or use logged()."
        )


def find_rows_beyond_range(
    data: EpisodeData, propensities: Mapping[int, Propensities]
) -> dict[tuple[int, int], BoolArray]:
    """Mark, by step and action, the rows beyond the covariate range of that action.

    A smooth model cannot fit a rule such as "never above age 80". It then expects the
    action in rows where it never occurs, and would hide that violation of positivity.
    """
    masks: dict[tuple[int, int], BoolArray] = {}
    for model in data.propensity_designs:
        if not len(columns := model.design.dense):
            continue
        if model.unwhitener is not None:
            columns = model.unwhitener @ columns
        ends = np.cumsum([data.steps[t].decision_count for t in model.steps])
        for t, part in zip(model.steps, np.hsplit(columns, ends[:-1]), strict=True):
            by_action = (propensities[t].at_decisions or propensities[t]).by_action
            for action, mask in _find_empty_tails(data, t, part, by_action or {}):
                is_beyond = data.steps[t].expand_decisions(mask, False)
                masks[t, action] = masks.get((t, action), False) | is_beyond
    return masks


def _find_empty_tails(
    data: EpisodeData, t: int, columns: FloatArray, by_action: Mapping[int, FloatArray]
) -> Iterator[tuple[int, BoolArray]]:
    """Yield each action with a tail of a column in which its absence is significant.

    If it is expected c times in the tail, it is absent with probability e^−c.
    """
    (episodes,), (taken,) = read_responses(data, [t], None)
    test_count = 2 * len(columns) * len(by_action) * len(data.steps)
    limit = MIN_EXPECTED_COUNT + math.log(test_count or 1)
    weights = data.weights[episodes]
    units = None if data.clusters is None else data.clusters[episodes]
    actions = np.flatnonzero(np.bincount(taken)).tolist()
    action_rows = [np.flatnonzero(taken == action) for action in actions]
    # The largest weight is one episode, and a cluster counts at most once.
    scaled = weights / np.array([[weights[rows].max()] for rows in action_rows])
    counts = scaled * [by_action[action] for action in actions]
    for values, cutoffs in _iterate_tails(columns, action_rows):
        rows = np.flatnonzero(values > np.fmin.reduce(cutoffs))
        totals = np.vecdot(counts[:, rows], values[rows] > cutoffs[:, None])
        for index in np.flatnonzero(totals > limit):
            action, is_beyond = actions[index], values > cutoffs[index]
            expected = counts[index, is_beyond]
            if units is not None:
                expected = np.bincount(units[is_beyond], expected).clip(max=1)
            if expected.sum() > limit and _ends_abruptly(
                values[~is_beyond],
                counts[index, ~is_beyond],
                (scaled[index] * (taken == action))[~is_beyond],
            ):
                yield action, is_beyond


def _ends_abruptly(
    values: FloatArray, expected: FloatArray, observed: FloatArray
) -> bool:
    """Return whether the action is about as common as expected at the highest `values`.

    If it is rarer, the model also overestimates it in the tail, where it is absent.
    """
    order = np.argsort(-values)
    count = int(np.searchsorted(expected[order].cumsum(), _BOUNDARY_COUNT))
    is_near = values >= values[order[min(count, len(order) - 1)]]
    total = expected[is_near].sum()
    return bool(
        observed[is_near].sum() > min(total - 2 * math.sqrt(total), 2 * total / 3)
    )


def _iterate_tails(
    columns: FloatArray, action_rows: Sequence[IntArray]
) -> Iterator[tuple[FloatArray, FloatArray]]:
    """Yield each column in both directions, with each action's highest value in it."""
    order = np.concatenate(action_rows)
    starts = np.cumsum([0, *map(len, action_rows[:-1])])
    for column in columns:
        # fmin skips the NaN that a scikit-learn estimator's features may hold.
        values = column.take(order)
        minima, maxima = (f.reduceat(values, starts) for f in (np.fmin, np.fmax))
        rounding = 1e-7 * (abs(minima) + abs(maxima))
        yield -column, rounding - minima
        yield column, maxima + rounding

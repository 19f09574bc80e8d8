"""Fitted Q evaluation: each step's regression on the transitions of all steps.

Q at step t regresses the reward plus the discounted value at step t + 1 of the next
decision. Values are not discounted to the first step. See docs/long-horizons.md.
`build_outcome_regression` chooses between this model and one that is fitted by step.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np

from confsens.arrays import (
    ALL_ROWS,
    BoolArray,
    FloatArray,
    IntArray,
    RowIndex,
    sum_by_group,
    take_rows,
)
from confsens.cache import Cache, compute_digest
from confsens.data.episodes import (
    EvaluatedPolicy,
    Outcome,
    StackedRule,
    Stage,
    StepPolicy,
    Transitions,
    stack_rule,
)
from confsens.data.regressors import Regressors
from confsens.models.curves import CurveRegression
from confsens.models.folds import FoldContext, RowSelection
from confsens.models.regressions import (
    EstimatorRegression,
    FormulaRegression,
    LinearModel,
    OutcomeRegression,
    Predictor,
    uses_estimator,
)

# An action, stacked rows, and the (batch, rows) derivatives in its values there.
type AdjointTerm = tuple[int, RowIndex, FloatArray]


def build_outcome_regression(
    fold: FoldContext,
    step: int,
    outcome: Outcome,
    target: FloatArray,
    later: EvaluatedPolicy = (),
    stage: Stage | None = None,
    use_hinges: bool = False,
) -> OutcomeRegression:
    """Return the declared model of `target`: the return under the policies `later`."""
    if outcome.is_pooled:
        return PooledRegression(fold, step, outcome, target, stage=stage, later=later)
    if outcome.is_swept:
        return CurveRegression(fold, step, outcome, target, stage=stage)
    kind = _choose_regression(fold.fits.steps[step].regressors, outcome)
    return kind(fold, step, outcome, target, stage=stage, use_hinges=use_hinges)


def _choose_regression(
    regressors: Regressors, outcome: Outcome
) -> type[FormulaRegression | EstimatorRegression]:
    return (
        EstimatorRegression
        if uses_estimator(regressors, outcome)
        else FormulaRegression
    )


@dataclass(frozen=True, eq=False)
class PooledRegression(OutcomeRegression):
    """Predicts the estimate's row by fitted Q evaluation of the `later` policies.

    A bound's distance from the estimate depends on the step, so it is regressed on the
    step's own rows.
    """

    later: EvaluatedPolicy = ()

    @cached_property
    def stepwise(self) -> OutcomeRegression | None:
        """The fit to the step's own rows, at a stage that follows Q's reward."""
        if self.stage is None or not self.stage.follows_outcome:
            return None
        kind = _choose_regression(self.regressors, self.outcome)
        return kind(self.fold, self.step, self.outcome, self.target, stage=self.stage)

    def predict(self, action: int, rows: RowSelection) -> FloatArray:
        if self.stepwise is not None:
            return self.stepwise.predict(action, rows)
        transitions = self.fold.fits.transitions
        index = transitions.get_step_rows(self.step, rows.index)
        values = (
            self._q.predict_values(action, index)[None]
            * transitions.discount**self.step
        )
        if len(self.target) == 1:
            return values
        key = self._get_fitted_action(action)
        model = self._fits.get_or_compute(key, partial(self._fit_distances, action))
        design = self.regressors.get_design(action).take_rows(rows.index)
        return values + model.predict(design, None)

    @property
    def _variant(self) -> object:
        return "pooled", self.later

    @cached_property
    def _q(self) -> FittedQ:
        return get_fitted_q(self.fold, self.outcome, self.later)

    @cached_property
    def _distances(self) -> FloatArray:
        return self.target - self.target[:1]

    def _fit_distances(self, action: int) -> LinearModel:
        basis, distances = self.get_basis(action), self._distances
        training = take_rows(distances, basis.rows)
        limits = (
            training.min(axis=1, keepdims=True),
            training.max(axis=1, keepdims=True),
        )
        fit = basis.build_fit(basis.fit_least_squares(training))
        return LinearModel(fit, limits)


@dataclass(frozen=True, eq=False)
class FittedQ:
    """One step's action values. The first source that can estimate a decision does.

    If none can, the last one estimates the row's action in `substitutes` instead.
    """

    transitions: Transitions
    regressors: Regressors
    sources: tuple[Source, ...]
    substitutes: IntArray
    _tables: Cache = field(default_factory=Cache, init=False)

    @property
    def uses_estimator(self) -> bool:
        return self.regressors is self.transitions.regressors.features

    def predict_values(self, action: int, rows: RowIndex) -> FloatArray:
        """Return a new array with the value of `action` at the stacked `rows`."""
        states, state_rows = self.transitions.states, self.transitions.state_rows
        if states is None or state_rows is None:
            return self._predict_rows(action, rows)
        if action not in self._tables:
            self._tables[action] = np.full(len(state_rows), np.nan)
            if not self.uses_estimator:
                self._tables[action] = self._predict_rows(action, state_rows)
        table, states = self._tables[action], states[rows]
        # An estimator is slow, so it predicts only the states that are requested.
        if self.uses_estimator and (is_missing := np.isnan(table[states])).any():
            missing = np.unique(states[is_missing])
            table[missing] = self._predict_rows(action, state_rows[missing])
        return table.take(states)

    def compute_values(
        self, rule: StackedRule, is_needed: BoolArray | None = None
    ) -> FloatArray:
        """Return each transition's value under `rule` at its next decision, or 0.

        Only the values of the `is_needed` transitions are valid; by default all.
        """
        values, parts = np.zeros(len(rule.representatives)), rule.parts
        next_rows = rule.representatives.take(self.transitions.next_rows)
        if is_needed is not None:
            is_next = np.bincount(next_rows, is_needed, len(values)) > 0
            index = np.arange(len(values))
            parts = {
                action: (index[rows][mask], probabilities[mask])
                for action, (rows, probabilities) in parts.items()
                if (mask := is_next[rows]).any()
            }
        for action, (rows, probabilities) in parts.items():
            values[rows] += self.predict_values(action, rows) * probabilities
        return values.take(next_rows)

    def route_rows(
        self, action: int, rows: RowIndex
    ) -> Iterator[tuple[Source, int, RowIndex, RowIndex]]:
        """Yield each source and action in use, with its positions and its rows."""
        first = self.sources[0]
        if action in first.estimable and first.estimable[action][rows].all():
            yield first, action, ALL_ROWS, rows
            return
        if isinstance(rows, slice):
            rows = np.arange(rows.start, rows.stop)
        pending = np.arange(len(rows))
        for source in self.sources:
            if action in source.estimable:
                is_known = source.estimable[action][rows[pending]]
                if len(known := pending[is_known]):
                    yield source, action, known, rows[known]
                pending = pending[~is_known]
        substitutes = self.substitutes[rows[pending]]
        for substitute in np.flatnonzero(np.bincount(substitutes)).tolist():
            positions = pending[substitutes == substitute]
            yield self.sources[-1], substitute, positions, rows[positions]

    def _predict_rows(self, action: int, rows: RowIndex) -> FloatArray:
        values = np.empty(len(self.substitutes[rows]))
        for source, used, positions, subset in self.route_rows(action, rows):
            design = self.regressors.get_design(used).take_rows(subset)
            predicted = source.predictors[used](design)
            if source.recalibrate is not None:
                predicted = source.recalibrate(used, subset, predicted)
            values[positions] = predicted[0]
            if source.offset is not None:
                whitened = self.transitions.regressors.get_design(used)
                values[positions] += source.offset(whitened.take_rows(subset))[0]
        return values


@dataclass(frozen=True, eq=False)
class Source:
    """Each action's fit on the last step's transitions, or on all the earlier ones."""

    is_last: bool
    predictors: Mapping[int, Predictor]
    estimable: Mapping[int, BoolArray]
    recalibrate: Callable[[int, RowIndex, FloatArray], FloatArray] | None = None
    offset: Predictor | None = None


def get_fitted_q(
    fold: FoldContext, outcome: Outcome, later: Sequence[StepPolicy]
) -> FittedQ:
    """Return Q for the step that the policies `later` follow."""
    key = compute_digest("fitted Q", outcome.stacked_returns)
    q = fold.cache.get_or_compute(key, partial(_fit_last_step, fold, outcome))
    for policy in reversed(later):
        rule = get_rule(fold, policy)
        key = compute_digest(key, rule.digest)
        q = fold.cache.get_or_compute(key, partial(_fit_step, fold, outcome, q, rule))
    return q


def get_rule(fold: FoldContext, policy: StepPolicy) -> StackedRule:
    """Return the rule of `policy`, which is constant if it has no `stacked_rule`."""
    if policy.stacked_rule is not None:
        return policy.stacked_rule.select_fold(fold.rule_fold)
    steps = [policy] * (len(fold.fits.steps) - 1)
    key = compute_digest(
        "rule", policy.action_probabilities, policy.observed_probability
    )
    return fold.cache.get_or_compute(
        key, partial(stack_rule, fold.fits.transitions, steps)
    )


def _build_transition_regression(
    fold: FoldContext, outcome: Outcome, later_values: FloatArray | float, is_last: bool
) -> FormulaRegression | EstimatorRegression:
    """Return the regression of the reward plus the discounted `later_values`."""
    transitions = fold.fits.transitions
    target = outcome.stacked_rewards + transitions.discount * later_values
    kind = _choose_regression(transitions.regressors, outcome)
    return kind(fold.get_transition_fold(is_last), 0, outcome.stacked_returns, target)


def _build_offset_regression(
    fold: FoldContext, outcome: Outcome, earlier: FittedQ
) -> FormulaRegression:
    """Return one regression, for all actions, of the last rewards minus `earlier`."""
    last, actions = fold.get_transition_fold(is_last=True), earlier.transitions.actions
    assert last.is_training is not None
    residuals = outcome.stacked_rewards * last.is_training
    for action in fold.get_estimable_transitions(is_last=True):
        rows = np.flatnonzero(last.is_training & (actions == action))
        residuals[0, rows] -= earlier.predict_values(action, rows)
    auxiliary = Outcome(last.fits.data, [residuals], is_auxiliary=True)
    return FormulaRegression(last, 0, auxiliary, residuals, is_shared=True)


def _fit_step(
    fold: FoldContext, outcome: Outcome, later: FittedQ, rule: StackedRule
) -> FittedQ:
    is_training = fold.get_transition_fold(is_last=False).is_training
    values = later.compute_values(rule, is_training if later.uses_estimator else None)
    values, _ = _impute_lost_values(fold, outcome, values)
    source = _fit_source(fold, outcome, values, is_last=False)
    return replace(later, sources=(source,))


def _impute_lost_values(
    fold: FoldContext, outcome: Outcome, values: FloatArray
) -> tuple[FloatArray, OutcomeRegression | None]:
    """Predict the next value where censoring follows the reward. Return the fit too.

    To leave those transitions out would select on the reward.
    """
    transitions = fold.fits.transitions
    if not transitions.is_lost.any():
        return values, None
    kind = _choose_regression(transitions.regressors, outcome)
    regression = kind(
        fold.get_continuation_fold(), 0, outcome.stacked_returns, values[None]
    )
    actions = np.unique(transitions.actions[transitions.is_lost]).tolist()
    return regression.predict_taken(actions, transitions.is_lost)[0], regression


def _fit_last_step(fold: FoldContext, outcome: Outcome) -> FittedQ:
    """Fit the last reward on its own rows, since a cut-off may pay a final one.

    Where they do not suffice, use the earlier steps' rewards, plus a fitted offset.
    """
    transitions = fold.fits.transitions
    earlier = _fit_source(fold, outcome, 0.0, is_last=False)
    regressors = transitions.regressors
    if regressors.features is not None and uses_estimator(regressors, outcome):
        regressors = regressors.features
    counts = np.bincount(transitions.actions)
    by_frequency = sorted(earlier.estimable, key=counts.__getitem__)
    substitutes = np.full(len(transitions.actions), by_frequency[-1])
    for action in by_frequency:
        substitutes[earlier.estimable[action]] = action
    pooled = FittedQ(transitions, regressors, (earlier,), substitutes)
    if not fold.get_estimable_transitions(is_last=True):
        return pooled
    offset = _build_offset_regression(fold, outcome, pooled).get_predictor(0)
    shifted = replace(earlier, offset=offset)
    return replace(pooled, sources=(_fit_source(fold, outcome, 0.0, True), shifted))


def _fit_source(
    fold: FoldContext, outcome: Outcome, later_values: FloatArray | float, is_last: bool
) -> Source:
    regression = _build_transition_regression(fold, outcome, later_values, is_last)
    estimable = fold.get_estimable_transitions(is_last)
    source = Source(
        is_last, {a: regression.get_predictor(a) for a in estimable}, estimable
    )
    has_level_terms = regression.regressors.level_terms is not None
    if isinstance(regression, EstimatorRegression) and has_level_terms:
        return replace(source, recalibrate=regression.recalibrate_predictions)
    return source  # which does not keep the target in memory


class PooledAdjoint:
    """Reverse-mode differentiation through the pooled regressions, first step first.

    Attributes
    ----------
    influence : (batch, episodes) array
        Each episode's influence through the steps that have been passed.
    arrivals : (batch, stacked rows + 1) array
        The derivative in each decision's value at the current step.
    """

    def __init__(
        self, fold: FoldContext, outcome: Outcome, policy: EvaluatedPolicy, batch: int
    ) -> None:
        self._fold, self._outcome, self._policy = fold, outcome, policy
        self._transitions, self._step = fold.fits.transitions, 0
        self._terms: list[AdjointTerm] = []
        self.influence = np.zeros((batch, fold.fits.n_episodes))
        self.arrivals = np.zeros((batch, len(self._transitions.episodes) + 1))

    def add_adjoints(self, adjoints: Mapping[int, FloatArray]) -> None:
        """Add derivatives in the predictions on the rows of the current step."""
        rows = self._transitions.get_step_rows(self._step)
        factor = self._transitions.discount**self._step
        self._terms += [(a, rows, factor * values) for a, values in adjoints.items()]

    def advance_step(self) -> tuple[FloatArray, FloatArray]:
        """Return the derivative in each transition's target, and its residual."""
        fold, outcome, transitions = self._fold, self._outcome, self._transitions
        terms = self._collect_terms()
        later = self._policy[self._step + 1 :]
        weights = np.zeros((len(self.influence), len(transitions.episodes)))
        residuals = np.zeros(len(transitions.episodes))
        self._step, self._terms = self._step + 1, []
        if not terms:
            return weights, residuals
        q, values, imputer = get_fitted_q(fold, outcome, later), np.zeros(1), None
        if later:
            values = get_fitted_q(fold, outcome, later[1:]).compute_values(
                get_rule(fold, later[0])
            )
            values, imputer = _impute_lost_values(fold, outcome, values)
        for source, rows, adjoints in _route_terms(q, terms):
            regression = _build_transition_regression(
                fold, outcome, values, source.is_last
            )
            assert isinstance(regression, FormulaRegression)
            regressions = [regression]
            if source.offset is not None:
                earlier = replace(q, sources=(replace(source, offset=None),))
                regressions.append(_build_offset_regression(fold, outcome, earlier))
            parts = [r.backpropagate_adjoints(adjoints, rows)[:2] for r in regressions]
            weights += sum(part_weights for part_weights, _ in parts)
            residuals += parts[0][1]
            for part_weights, part_residuals in parts:
                self._add_influence(part_weights * part_residuals)
        passed = weights
        if isinstance(imputer, FormulaRegression):
            lost, actions = weights * transitions.is_lost, transitions.actions
            moved, errors, _ = imputer.backpropagate_adjoints(
                {a: lost * (actions == a) for a in np.unique(actions).tolist()}
            )
            self._add_influence(moved * errors)
            passed = weights + moved
        self.arrivals[:] = 0
        self.arrivals[:, transitions.next_rows] = transitions.discount * passed
        self.arrivals[:, -1] = 0
        return weights, residuals

    def _add_influence(self, terms: FloatArray) -> None:
        count = self.influence.shape[1]
        self.influence += sum_by_group(terms, self._transitions.episodes, count)

    def _collect_terms(self) -> list[AdjointTerm]:
        terms = list(self._terms)
        if self.arrivals.any():
            rule = get_rule(self._fold, self._policy[self._step])
            arrivals = rule.merge_rows(self.arrivals)
            terms += [
                (action, rows, take_rows(arrivals, rows) * probabilities)
                for action, (rows, probabilities) in rule.parts.items()
            ]
        states, state_rows = self._transitions.states, self._transitions.state_rows
        if states is None or state_rows is None:
            return terms

        def sum_by_state(rows: RowIndex, values: FloatArray) -> FloatArray:
            codes, count = states[rows], len(state_rows)
            return np.array([np.bincount(codes, row, count) for row in values])

        return [(a, state_rows, sum_by_state(rows, x)) for a, rows, x in terms]


def _route_terms(
    q: FittedQ, terms: list[AdjointTerm]
) -> Iterator[tuple[Source, dict[int, IntArray], dict[int, FloatArray]]]:
    """Yield each source, with the rows and the adjoints of its actions."""
    index = np.arange(len(q.substitutes))
    routes = [
        (source, used, index[subset], take_rows(values, positions))
        for action, rows, values in terms
        for source, used, positions, subset in q.route_rows(action, rows)
    ]
    for source in q.sources:
        rows, adjoints = defaultdict(list), defaultdict(list)
        for route_source, action, subset, values in routes:
            if route_source is source:
                rows[action].append(subset)
                adjoints[action].append(values)
        if rows:
            yield (
                source,
                {action: np.concatenate(parts) for action, parts in rows.items()},
                {action: np.hstack(parts) for action, parts in adjoints.items()},
            )

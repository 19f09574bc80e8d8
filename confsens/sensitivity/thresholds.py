"""The bound for several confounded choices, on a grid of thresholds.

A backward sweep regresses the worst-case truncated mean E[min(return, c)] at each
threshold c, and keeps only the coefficients. A forward sweep weights the residuals by
the adjoint of that recursion. Returns are standardised totals, negated for an upper
bound.

M(c) is that mean among the episodes that made a choice, and U(c) also includes the
others. Both are concave, linear between knots, equal to c below the first knot and
constant above the last. Arrays have shape (rows, knots).
docs/several-steps.md has the derivation.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from confsens.arrays import FloatArray, IntArray, make_chunks, take_rows
from confsens.data.episodes import Probability, Stage
from confsens.estimators.backward_pass import PassState, StepInputs, apply_policies
from confsens.estimators.outcome_based import PassRequest
from confsens.estimators.scores import FitLog
from confsens.estimators.weights import compute_importance_ratio
from confsens.formula.design import Design
from confsens.models.folds import FoldContext
from confsens.sensitivity.choices import (
    build_action_terms,
    build_shared_step,
    compute_odds,
    find_tilted_actions,
)
from confsens.sensitivity.model import Sensitivity
from confsens.solvers.basis import LinearFit, OrthonormalBasis
from confsens.solvers.optimizers import SolverReport

# These knot counts keep the grid's error well below the sampling error.
_MIN_KNOTS = 48
_KNOTS_PER_ROOT_STEP = 10
_DISCRETE_KNOTS = 256  # over all steps, for a return with few values
_MAX_DISCRETE_VALUES = 250
_MAX_EXACT_ENTRIES = 1_000_000  # returns × decisions, up to which each gets a knot
_SPARE_KNOTS = 4  # for the ends of the range
_MAX_QUANTILE_ROWS = 20_000  # more rows hardly move the knots
_MIN_SPACING = 1e-8  # closer knots differ only by rounding
# Rows × knots in one block. Its arrays then fit in the processor's cache, and are under
# the 128 kB from which malloc maps new pages for each one.
_BLOCK_ENTRIES = 16_000


class ThresholdRule(Protocol):
    """A model's worst mean κ of min(return, c), given M at the knots.

    With `keeps_kinks`, κ has kinks only where M does, so knots there make it exact.
    """

    keeps_kinks: bool

    def compute_kappa(self, lookup: Lookup, gamma: float) -> FloatArray:
        """Return κ at `lookup.points`."""

    def differentiate_kappa(
        self, lookup: Lookup, gamma: float, adjoint: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return the adjoints of M at the points and at the knots, given that of κ."""


def run_threshold_pass(
    request: PassRequest, sensitivity: Sensitivity, rule: ThresholdRule
) -> list[PassState]:
    """Add the grid's worst case, minus its unconfounded value, to the ordinary pass."""
    nodes: list[list[Node]] = [[] for _ in request.folds]

    def record_choice(inputs: Sequence[StepInputs]) -> list[PassState]:
        updates, first = apply_policies(inputs), inputs[0]
        # A decision that is left as observed passes every threshold through.
        if first.stage is not None or first.policy[first.step].action_probabilities:
            for by_choice, each in zip(nodes, inputs, strict=True):
                by_choice.append(_build_node(each, sensitivity))
        return updates

    states = request.run_steps(record_choice)
    returns = request.outcome.returns / request.outcome.get_return_to_go(0).scale.item()
    knot_count = count_knots(len(request.steps), returns)
    max_count = _MAX_EXACT_ENTRIES // request.outcome.data.n_decisions
    exact_count = len(_find_distinct(returns)) + _SPARE_KNOTS
    if rule.keeps_kinks and exact_count <= min(max_count, _DISCRETE_KNOTS):
        knot_count = max(knot_count, exact_count)
    log, results = FitLog(SolverReport(threshold_count=knot_count)), []
    for fold, state, by_choice in zip(request.folds, states, nodes, strict=True):
        shifts = []
        for gamma, sign in zip(request.grid.gamma, request.grid.sign, strict=True):
            recursion = _Recursion(request, fold, rule, sign.item(), knot_count)
            for node in by_choice:
                choice, strength = (node.step, node.stage), 1.0
                if sensitivity.covers_choice(*choice):
                    strength = sensitivity.compute_strength(gamma, *choice).item()
                recursion.fit_previous_node(node, strength)
            shifts.append(recursion.compute_shifts())
        scores, values = np.stack(shifts, axis=1)
        results.append(request.add_bound_shifts(state, scores, values).add_log(log))
    return results


def count_knots(n_steps: int, returns: FloatArray) -> int:
    """Each step adds an error of order 1/knots², so the total stays about constant.

    With few distinct `returns` there are large kinks, and the order is 1/knots.
    """
    count = max(_MIN_KNOTS, round(_KNOTS_PER_ROOT_STEP * n_steps**0.5))
    if len(_find_distinct(returns[:_MAX_QUANTILE_ROWS])) <= _MAX_DISCRETE_VALUES:
        return max(count, _DISCRETE_KNOTS // n_steps)
    return count


def choose_knots(
    residuals: FloatArray, weights: FloatArray, shift: float, count: int
) -> FloatArray:
    """Return `count` increasing knots that extend beyond `residuals` at both ends.

    They include each distinct residual, if there are few. Otherwise they are quantiles,
    moved to have the mean `shift`, at levels that are denser in the tails.
    """
    stride = len(residuals) // _MAX_QUANTILE_ROWS + 1
    knots = _find_distinct(residuals[::stride])
    if len(knots) > count - _SPARE_KNOTS:
        levels = (1 - np.cos(np.linspace(0, np.pi, count - 2)[1:-1])) / 2
        levels += 1e-9  # so that rounding does not decide a tie
        knots = np.quantile(
            residuals[::stride],
            levels,
            weights=weights[::stride],
            method="inverted_cdf",
        )
        knots += shift - np.average(residuals, weights=weights)
    knots = _find_distinct(np.append(knots, [residuals.min(), residuals.max()]))
    # Discrete returns leave spare knots.
    spare = np.linspace(knots[0], knots[-1], count - len(knots))[1:-1]
    margin = max(float(knots[-1] - knots[0]), 1) / 4
    knots = np.sort([*knots, *spare, knots[0] - margin, knots[-1] + margin])
    spacing = _MIN_SPACING * np.arange(count)
    return np.maximum.accumulate(knots - spacing) + spacing


def _find_distinct(values: FloatArray) -> FloatArray:
    """Sort `values` and merge near ties, which rounding them could set apart."""
    ordered = np.sort(values)
    return ordered[np.diff(ordered, prepend=-np.inf) > _MIN_SPACING]


@dataclass(frozen=True, eq=False)
class Interpolation:
    """Each point's flat `index` of the knot below it, and its `fraction` above."""

    index: IntArray
    fraction: FloatArray
    knot_count: int

    @classmethod
    def from_positions(cls, positions: FloatArray, knot_count: int) -> Interpolation:
        """`positions` count knots, from 0 at each row's first."""
        whole = np.minimum(np.floor(positions), knot_count - 2)
        positions -= whole
        index = whole.astype(np.intp)
        index += np.arange(len(index))[:, None] * knot_count
        return cls(index, positions, knot_count)

    def take_rows(self, rows: IntArray) -> Interpolation:
        shift = (rows - np.arange(len(rows)))[:, None] * self.knot_count
        return Interpolation(
            self.index[rows] - shift, self.fraction[rows], self.knot_count
        )

    def evaluate_at_points(self, values: FloatArray) -> FloatArray:
        flat = values.ravel()
        left, result = flat.take(self.index), flat[1:].take(self.index)
        result -= left
        result *= self.fraction
        result += left
        return result

    def distribute_to_knots(self, masses: FloatArray) -> FloatArray:
        """Apply the transpose of `evaluate_at_points`."""
        size, index = len(masses) * self.knot_count, self.index.ravel()
        upper = np.bincount(index, (masses * self.fraction).ravel(), size)
        totals = np.bincount(index, masses.ravel(), size) - upper
        totals[1:] += upper[:-1]
        return totals.reshape(-1, self.knot_count)


def locate_points(knots: FloatArray, points: FloatArray) -> Interpolation:
    """Locate `points` among `knots` that all rows share. Outliers go to the ends."""
    positions = np.interp(points, knots, np.arange(len(knots), dtype=float))
    return Interpolation.from_positions(positions, len(knots))


def project_truncated_means(fitted: FloatArray, knots: FloatArray) -> FloatArray:
    """Return valid truncated means, given (knots, rows) `fitted` ones.

    The slopes are made to decrease within [0, 1], and the overall mean is kept.
    """
    widths = np.diff(knots)[:, None]
    slopes = np.diff(fitted, axis=0) / widths
    slopes = np.minimum.accumulate(slopes.clip(0, 1, out=slopes), out=slopes)
    slopes *= widths
    means = np.empty_like(fitted)
    means[-1] = np.maximum(fitted[-1], knots[0])
    means[-2::-1] = means[-1] - np.cumsum(slopes[::-1], axis=0)
    means[0] = knots[0]
    return np.ascontiguousarray(means.clip(knots[0], knots[:, None], out=means).T)


@dataclass(frozen=True, eq=False)
class Branch:
    """One action at one choice, with arrays over the step's rows.

    `probability` includes `observed()` where the action was taken. On a row that made
    another choice, `tilted_fraction` is the part of `probability` that gets the worst
    case. On the others, `tilted_ratio` is the part of `ratio` that represents those.
    """

    basis: OrthonormalBasis
    design: Design
    extra: FloatArray | None
    probability: FloatArray
    ratio: FloatArray
    tilted_fraction: FloatArray
    tilted_ratio: FloatArray


@dataclass(frozen=True, eq=False)
class Node:
    """One choice. The rest of its probability is `unsupported`."""

    step: int
    stage: Stage | None
    branches: Sequence[Branch]
    unsupported: Probability


def _build_node(inputs: StepInputs, sensitivity: Sensitivity) -> Node:
    fits, t, stage = inputs.fold.fits, inputs.step, inputs.stage
    policy, taken = inputs.policy[t], fits.steps[t].actions
    tilted = find_tilted_actions(fits, inputs.policy, t, stage)
    is_deferred = np.broadcast_to(policy.observed_probability, taken.shape) != 0
    if stage is None or inputs.stage_weights is None:
        unsupported, ratio = (
            policy.unsupported_probability,
            compute_importance_ratio(fits, inputs.policy, t),
        )
        actions = [
            *policy.action_probabilities,
            *np.unique(taken[is_deferred]).tolist(),
        ]
        probabilities = {
            a: policy.action_probabilities.get(a, 0.0)
            + np.where(taken == a, policy.observed_probability, 0.0)
            for a in actions
        }
    else:
        unsupported = 0.0 if (mask := policy.is_unobservable) is None else 1.0 * mask
        ratio = inputs.stage_weights * (1 - unsupported)
        probabilities = {
            a: np.where(taken == a, 1.0 - unsupported, 0.0)
            for a in fits.observed_actions[t]
        }
    step, odds, branches = (
        build_shared_step(inputs, sensitivity),
        compute_odds(inputs),
        [],
    )
    for action, probability in probabilities.items():
        terms, mass = build_action_terms(step, action), tilted.get(action, 0.0)
        is_chosen = (taken == action) & fits.steps[t].find_uncensored(stage)
        branches.append(
            Branch(
                terms.basis,
                terms.design,
                terms.build_extra(),
                probability.astype(float),
                ratio * is_chosen,
                mass * ~is_chosen / np.where(probability > 0, probability, 1),
                np.where(is_chosen, mass * odds, 0.0),
            )
        )
    return Node(t, stage, branches, unsupported)


@dataclass(frozen=True, eq=False)
class Lookup:
    """Some rows' `means` M at the `knots`, and their `values` of M at `points`."""

    knots: FloatArray
    means: FloatArray
    points: FloatArray
    values: FloatArray

    def take_rows(self, rows: IntArray) -> Lookup:
        return Lookup(
            self.knots, self.means[rows], self.points[rows], self.values[rows]
        )


# With where its points lie among the knots.
type _Located = tuple[Lookup, Interpolation]


@dataclass(frozen=True, eq=False)
class BranchFit:
    """The `fit` of M − center at the thresholds center + `knots`, the last being ∞.

    `mean` is each row's mean without confounding, and usually its `center`.
    `mean_shift` is how far the later steps' confounding lowers it on average.
    """

    branch: Branch
    mean: FloatArray
    center: FloatArray
    knots: FloatArray
    fit: LinearFit
    rule: ThresholdRule
    gamma: float
    mean_shift: float

    def evaluate_thresholds(
        self, rows: IntArray, thresholds: FloatArray
    ) -> tuple[FloatArray, _Located]:
        """Return U at `thresholds`, for this action alone."""
        branch, knots, center = self.branch, self.knots, self.center[rows, None]
        extra = None if branch.extra is None else take_rows(branch.extra, rows)
        fitted = self.fit.predict(branch.design.take_rows(rows), extra)
        means = project_truncated_means(fitted, knots)
        points = thresholds - center
        interpolation = locate_points(knots, points)
        lookup = Lookup(knots, means, points, interpolation.evaluate_at_points(means))
        # Below the first knot, no return is lower than the threshold itself.
        values, fractions = (
            np.minimum(lookup.values, points),
            branch.tilted_fraction[rows],
        )
        if self.gamma > 1 and len(tilted := np.flatnonzero(fractions)):
            kappa = self.rule.compute_kappa(lookup.take_rows(tilted), self.gamma)
            np.minimum(kappa, values[tilted], out=kappa)
            values[tilted] += fractions[tilted, None] * (kappa - values[tilted])
        values += center
        return values, (lookup, interpolation)

    def compute_residual_weights(
        self, rows: IntArray, located: _Located, adjoint: FloatArray
    ) -> FloatArray:
        """Return the weights of the residuals of `rows`, given the `adjoint` of U."""
        lookup, interpolation = located
        direct = adjoint * self.branch.ratio[rows, None]
        if self.gamma == 1:
            return interpolation.distribute_to_knots(direct)
        tilted = adjoint * self.branch.tilted_ratio[rows, None]
        masses, by_knot = self.rule.differentiate_kappa(lookup, self.gamma, tilted)
        return interpolation.distribute_to_knots(direct + masses - tilted) + by_knot


@dataclass(frozen=True, eq=False)
class NodeFit:
    """`row_of_episode` is −1 for an episode that does not decide at this step.

    `lowest` is each row's total return if its return to go were the lowest.
    """

    unsupported: Probability
    row_of_episode: IntArray
    lowest: FloatArray
    branches: Sequence[BranchFit]

    @property
    def mean_shift(self) -> float:
        return float(np.mean([fit.mean_shift for fit in self.branches]))

    def evaluate_rows(
        self, rows: IntArray, thresholds: FloatArray
    ) -> tuple[FloatArray, list[tuple[BranchFit, IntArray, _Located]]]:
        """Return U at `thresholds`, averaged over the policy's actions."""
        values = np.zeros_like(thresholds)
        lookups: list[tuple[BranchFit, IntArray, _Located]] = []
        if np.ndim(self.unsupported):
            mass = take_rows(self.unsupported, rows)[:, None]
            values += mass * np.minimum(self.lowest[rows, None], thresholds)
        for fit in self.branches:
            if not len(positions := np.flatnonzero(fit.branch.probability[rows])):
                continue
            index = slice(None) if len(positions) == len(rows) else positions
            term, lookup = fit.evaluate_thresholds(rows[index], thresholds[index])
            term *= fit.branch.probability[rows[index], None]
            values[index] += term
            lookups.append((fit, positions, lookup))
        return values, lookups

    def advance_rows(
        self, rows: IntArray, thresholds: FloatArray, weights: FloatArray
    ) -> tuple[FloatArray, FloatArray, FloatArray, FloatArray]:
        """Return the score's terms, U(∞), and the next thresholds and weights."""
        values, lookups = self.evaluate_rows(rows, thresholds)
        terms = np.vecdot(weights, values)
        next_thresholds, next_weights = np.zeros((2, *thresholds.shape))
        for fit, positions, (lookup, interpolation) in lookups:
            if not len(taken := np.flatnonzero(fit.branch.ratio[rows[positions]])):
                continue
            index, taken_lookup = positions[taken], lookup.take_rows(taken)
            center = fit.center[rows[index], None]
            residual_weights = fit.compute_residual_weights(
                rows[index],
                (taken_lookup, interpolation.take_rows(taken)),
                weights[index],
            )
            terms[index] -= np.vecdot(residual_weights, taken_lookup.means + center)
            next_weights[index] = residual_weights
            next_thresholds[index] = center + np.append(fit.knots[:-1], np.inf)
        return terms, values[:, -1], next_thresholds, next_weights


class _Recursion:
    """One bound in one fold. `steps` holds the fitted choices, in time order."""

    def __init__(
        self,
        request: PassRequest,
        fold: FoldContext,
        rule: ThresholdRule,
        sign: float,
        knot_count: int,
    ) -> None:
        self.outcome, self.fold, self.rule = request.outcome, fold, rule
        self.sign, self.knot_count = sign, knot_count
        total = self.outcome.get_return_to_go(0)
        self.scale = total.scale.item()
        self.returns = sign * (self.outcome.returns - total.center.item()) / self.scale
        self.plain_values, self.plain_scores = self.returns.copy(), self.returns.copy()
        self.steps: list[NodeFit] = []

    def fit_previous_node(self, node: Node, gamma: float) -> None:
        fits, step, branches = self.fold.fits, node.step, node.branches
        episodes = np.arange(fits.n_episodes)[fits.steps[step].rows]
        to_go = self.outcome.get_return_to_go(step).values[0] * self.sign / self.scale
        accrued = self.returns[episodes] - to_go
        extreme = self.outcome.get_extreme_returns(step, np.array([[self.sign]]))
        lowest = accrued + extreme.item() * self.sign / self.scale
        branch_fits = [self._fit_branch(b, episodes, accrued, gamma) for b in branches]

        later_scores = self.plain_scores[episodes]
        values = node.unsupported * lowest
        residuals = np.zeros(len(episodes))
        for fit in branch_fits:
            values += fit.branch.probability * fit.mean
            residuals += fit.branch.ratio * (later_scores - fit.mean)
        self.plain_values[episodes] = values
        self.plain_scores[episodes] = values + residuals
        row_of_episode = np.full(fits.n_episodes, -1)
        row_of_episode[episodes] = np.arange(len(episodes))
        self.steps.insert(
            0, NodeFit(node.unsupported, row_of_episode, lowest, branch_fits)
        )

    def compute_shifts(self) -> FloatArray:
        """Return the test episodes' change in the score and in the fitted value."""
        episodes = np.arange(len(self.returns))[self.fold.test_episodes]
        blocks = [self._score_block(episodes[b]) for b in self._make_blocks(episodes)]
        plain = np.array([self.plain_scores[episodes], self.plain_values[episodes]])
        return (np.hstack(blocks) - plain) * self.scale

    def _make_blocks(self, rows: IntArray) -> list[slice]:
        return make_chunks(len(rows), _BLOCK_ENTRIES // self.knot_count)

    def _fit_branch(
        self, branch: Branch, step_episodes: IntArray, accrued: FloatArray, gamma: float
    ) -> BranchFit:
        basis = branch.basis
        episodes = step_episodes[basis.rows]
        target = self.plain_values[episodes] - accrued[basis.rows]
        mean_fit = basis.build_fit(basis.fit_least_squares(target[None]))
        fitted = mean_fit.predict(branch.design, branch.extra)[0]
        # A fit on few rows can extrapolate far beyond every knot.
        spread = np.ptp(target)
        center = mean = accrued + fitted.clip(
            target.min() - spread, target.max() + spread
        )
        if self.rule.keeps_kinks and not basis.n_dense:
            # Cells need no common center, so the knots can be the returns themselves.
            to_go = _find_distinct(self.returns[episodes] - accrued[basis.rows])
            center = accrued if len(to_go) + _SPARE_KNOTS <= self.knot_count else mean
        training_center = center[basis.rows]
        knots = choose_knots(
            self.returns[episodes] - training_center,
            basis.weights * (self.fold.fits.data.is_complete[episodes] + 1e-9),
            self.steps[0].mean_shift if self.steps else 0.0,
            self.knot_count,
        )
        targets = np.empty((self.knot_count, len(episodes)))
        for block in self._make_blocks(episodes):
            centers = training_center[block, None]
            thresholds = centers + np.append(knots[:-1], np.inf)
            targets[:, block] = (
                self._evaluate_future(episodes[block], thresholds) - centers
            ).T
        fit = basis.build_fit(basis.fit_least_squares(targets))
        mean_shift = (targets[-1] + (center - mean)[basis.rows]) @ basis.weights
        return BranchFit(branch, mean, center, knots, fit, self.rule, gamma, mean_shift)

    def _evaluate_future(
        self, episodes: IntArray, thresholds: FloatArray
    ) -> FloatArray:
        """Return U at each episode's next decision, or its truncated return if none."""
        values = np.minimum(self.returns[episodes, None], thresholds)
        pending = np.arange(len(episodes))
        for step in self.steps:
            rows = step.row_of_episode[episodes[pending]]
            if len(deciding := pending[rows >= 0]):
                values[deciding], _ = step.evaluate_rows(
                    rows[rows >= 0], thresholds[deciding]
                )
            if not len(pending := pending[rows < 0]):
                break
        return values

    def _score_block(self, episodes: IntArray) -> FloatArray:
        """Return the orthogonal scores of `episodes`, and their fitted values.

        Each episode carries `weights` on its `thresholds`. They add U where it arrives
        at a decision, and subtract the fitted M of the action with which it leaves.
        """
        thresholds = np.full((len(episodes), self.knot_count), np.inf)
        weights = np.zeros_like(thresholds)
        weights[:, -1] = 1
        scores, fitted = np.zeros(len(episodes)), self.returns[episodes]
        is_started = np.zeros(len(episodes), dtype=bool)
        for step in self.steps:
            rows = step.row_of_episode[episodes]
            if len(active := np.flatnonzero((rows >= 0) & weights.any(axis=1))):
                terms, top, thresholds[active], weights[active] = step.advance_rows(
                    rows[active], thresholds[active], weights[active]
                )
                scores[active] += terms
                fitted[active] = np.where(is_started[active], fitted[active], top)
                is_started[active] = True
        scores += np.vecdot(
            weights, np.minimum(self.returns[episodes, None], thresholds)
        )
        return np.array([scores, fitted])

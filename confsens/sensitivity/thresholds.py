"""Rosenbaum's bound for several confounded steps, on a grid of thresholds.

A backward sweep regresses the worst-case truncated mean E[min(return, c)] at each
threshold c, and keeps only the coefficients. A forward sweep weights the residuals by
the adjoint of that recursion. Returns are standardised totals, negated for an upper
bound.

M(c) is that mean among the episodes with an action, and U(c) also includes those
without it. Both are concave, linear between knots, equal to c below the first knot and
constant above the last. Arrays have shape (rows, knots).
docs/several-steps.md has the derivation.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from confsens.arrays import FloatArray, IntArray, make_chunks, take_rows
from confsens.data.episodes import StepPolicy
from confsens.estimators import weights
from confsens.estimators.backward_pass import PassState, StepInputs
from confsens.estimators.outcome_based import PassRequest
from confsens.estimators.scores import FitLog
from confsens.formula.design import Design
from confsens.models.folds import FoldContext
from confsens.sensitivity.model import Sensitivity
from confsens.sensitivity.tight import (
    TIE_TOLERANCE,
    build_action_terms,
    build_shared_step,
)
from confsens.solvers.basis import LinearFit, OrthonormalBasis
from confsens.solvers.optimizers import SolverReport

# These knot counts keep the grid's error well below the sampling error.
_MIN_KNOTS = 48
_KNOTS_PER_ROOT_STEP = 10
_DISCRETE_KNOTS = 256  # over all steps, for a return with few values
_MAX_DISCRETE_VALUES = 250
_MAX_QUANTILE_ROWS = 20_000  # more rows hardly move the knots
_MIN_SPACING = 1e-8  # closer knots differ only by rounding
# Rows × knots in one block. Its arrays then fit in the processor's cache, and are under
# the 128 kB from which malloc maps new pages for each one.
_BLOCK_ENTRIES = 16_000


def run_threshold_pass(
    request: PassRequest, sensitivity: Sensitivity, steps: Sequence[int]
) -> list[PassState]:
    """Add the grid's worst case, minus its unconfounded value, to the ordinary pass."""
    states = request.initial_states
    branches: list[dict[int, list[Branch]]] = [{} for _ in request.folds]
    for t in request.steps:
        inputs = request.prepare_step(t, states)
        states = [each.merge_update(each.apply_policy()) for each in inputs]
        for by_step, each in zip(branches, inputs, strict=True):
            by_step[t] = list_branches(each, sensitivity)
    returns = request.outcome.returns / request.outcome.get_return_to_go(0).scale.item()
    knot_count = count_knots(len(request.steps), returns)
    log, results = FitLog(SolverReport(threshold_count=knot_count)), []
    for fold, state, by_step in zip(request.folds, states, branches, strict=True):
        shifts = []
        for gamma, sign in zip(request.grid.gamma, request.grid.sign, strict=True):
            recursion = _Recursion(request, fold, sign.item(), knot_count)
            for t, step_branches in by_step.items():
                strength = (
                    sensitivity.compute_strength(gamma, t).item() if t in steps else 1
                )
                recursion.fit_previous_step(t, step_branches, strength)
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
    if len(knots) > count - 4:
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


def evaluate_root_function(
    means: FloatArray, knots: FloatArray, gamma: float
) -> FloatArray:
    """Return Γc − (Γ − 1)·M(c) at the knots, which equals the target at c = κ."""
    return gamma * (knots - means) + means


def invert_rows(
    values: FloatArray, knots: FloatArray, targets: FloatArray
) -> FloatArray:
    """Return where each row of increasing `values` equals its `targets`."""
    # Offsets make the rows one increasing sequence, so that one call inverts them all.
    offsets = np.cumsum(values[:, -1:] - values[:, :1] + 1, axis=0) - values[:, -1:]
    return np.interp(
        targets + offsets, (values + offsets).ravel(), np.tile(knots, len(values))
    )


@dataclass(frozen=True, eq=False)
class Branch:
    """One action at one step, with arrays over the step's rows.

    `probability` includes `observed()` where the action was taken, and `ratio` includes
    the censoring weights. On a row without the action, `tilted_fraction` is the part of
    `probability` that gets the worst case. On a row with it, `tilted_ratio` is the part
    of `ratio` that represents the rows without it.
    """

    basis: OrthonormalBasis
    design: Design
    extra: FloatArray | None
    probability: FloatArray
    ratio: FloatArray
    tilted_fraction: FloatArray
    tilted_ratio: FloatArray


def list_branches(inputs: StepInputs, sensitivity: Sensitivity) -> list[Branch]:
    fits, t, policy = inputs.fold.fits, inputs.step, inputs.policy[inputs.step]
    taken, actions = fits.steps[t].actions, list(policy.action_probabilities)
    is_deferred = np.broadcast_to(policy.observed_probability, taken.shape) > 0
    censoring = weights.get_censoring_weights(fits, inputs.policy, t)
    if policy.is_unobservable is not None:
        censoring = censoring + policy.is_unobservable
    ratio = weights.compute_importance_ratio(fits, inputs.policy, t) * censoring
    tilted_ratio = weights.compute_tilted_ratio(fits, inputs.policy, t) * censoring
    step, branches = build_shared_step(inputs, sensitivity), []
    for action in dict.fromkeys(actions + np.unique(taken[is_deferred]).tolist()):
        terms, is_taken = build_action_terms(step, action), taken == action
        probability = policy.action_probabilities.get(action, 0.0)
        probability = probability + np.where(is_taken, policy.observed_probability, 0.0)
        tilted = policy.confounded_probabilities.get(action, 0.0) * ~is_taken
        branches.append(
            Branch(
                terms.basis,
                terms.design,
                terms.build_extra(),
                probability,
                ratio * is_taken,
                tilted / np.where(probability > 0, probability, 1),
                tilted_ratio * is_taken,
            )
        )
    return branches


@dataclass(frozen=True, eq=False)
class _Lookup:
    """Some rows' M at the knots, and where their thresholds lie among those."""

    means: FloatArray
    interpolation: Interpolation

    def take_rows(self, rows: IntArray) -> _Lookup:
        return _Lookup(self.means[rows], self.interpolation.take_rows(rows))


@dataclass(frozen=True, eq=False)
class BranchFit:
    """The `fit` of M − center at the thresholds center + `knots`, the last being ∞.

    `center` is each row's mean without confounding, and `mean_shift` is how far the
    later steps' confounding lowers it on average.
    """

    branch: Branch
    center: FloatArray
    knots: FloatArray
    fit: LinearFit
    gamma: float
    mean_shift: float

    def evaluate_thresholds(
        self, rows: IntArray, thresholds: FloatArray
    ) -> tuple[FloatArray, _Lookup]:
        """Return U at `thresholds`, for this action alone."""
        branch, knots, center = self.branch, self.knots, self.center[rows, None]
        extra = None if branch.extra is None else take_rows(branch.extra, rows)
        fitted = self.fit.predict(branch.design.take_rows(rows), extra)
        means = project_truncated_means(fitted, knots)
        points = thresholds - center
        interpolation = locate_points(knots, points)
        values = interpolation.evaluate_at_points(means)
        fractions = branch.tilted_fraction[rows]
        if self.gamma > 1 and len(tilted := np.flatnonzero(fractions)):
            root_values = evaluate_root_function(means[tilted], knots, self.gamma)
            kappa = invert_rows(root_values, knots, values[tilted])
            values[tilted] += fractions[tilted, None] * (kappa - values[tilted])
        # Below the first knot, no return is lower than the threshold itself.
        np.minimum(values, points, out=values)
        values += center
        return values, _Lookup(means, interpolation)

    def compute_residual_weights(
        self, rows: IntArray, lookup: _Lookup, adjoint: FloatArray
    ) -> FloatArray:
        """Return the weights of the residuals of `rows`, given the `adjoint` of U."""
        knots, direct = self.knots, adjoint * self.branch.ratio[rows, None]
        if self.gamma == 1:
            return lookup.interpolation.distribute_to_knots(direct)
        tilted = adjoint * self.branch.tilted_ratio[rows, None]
        root_values = evaluate_root_function(lookup.means, knots, self.gamma)
        values = lookup.interpolation.evaluate_at_points(lookup.means)
        kappa = invert_rows(root_values, knots, values)
        roots = locate_points(knots, kappa)
        # A root on a knot gets the smaller slope, whichever side rounding puts it on.
        below = locate_points(knots, kappa - TIE_TOLERANCE)
        slopes = np.diff(root_values, append=0) / np.append(np.diff(knots), 1)
        masses = tilted / slopes.take(below.index).clip(1, self.gamma)
        result = lookup.interpolation.distribute_to_knots(direct + masses - tilted)
        return result + (self.gamma - 1) * roots.distribute_to_knots(masses)


@dataclass(frozen=True, eq=False)
class StepFit:
    """`row_of_episode` is −1 for an episode that does not decide at this step.

    `lowest` is each row's total return if its return to go were the lowest.
    """

    policy: StepPolicy
    row_of_episode: IntArray
    lowest: FloatArray
    branches: Sequence[BranchFit]

    @property
    def mean_shift(self) -> float:
        return float(np.mean([fit.mean_shift for fit in self.branches]))

    def evaluate_rows(
        self, rows: IntArray, thresholds: FloatArray
    ) -> tuple[FloatArray, list[tuple[BranchFit, IntArray, _Lookup]]]:
        """Return U at `thresholds`, averaged over the policy's actions."""
        values = np.zeros_like(thresholds)
        lookups: list[tuple[BranchFit, IntArray, _Lookup]] = []
        if self.policy.unsupported_probabilities:
            mass = np.asarray(self.policy.unsupported_probability)[rows, None]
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
        for fit, positions, lookup in lookups:
            if not len(taken := np.flatnonzero(fit.branch.ratio[rows[positions]])):
                continue
            index, taken_lookup = positions[taken], lookup.take_rows(taken)
            center = fit.center[rows[index], None]
            residual_weights = fit.compute_residual_weights(
                rows[index], taken_lookup, weights[index]
            )
            terms[index] -= np.vecdot(residual_weights, taken_lookup.means + center)
            next_weights[index] = residual_weights
            next_thresholds[index] = center + np.append(fit.knots[:-1], np.inf)
        if self.policy.is_unobservable is not None:
            is_censored = self.policy.is_unobservable[rows]
            truncated = np.minimum(self.lowest[rows, None], next_thresholds)
            terms += is_censored * np.vecdot(next_weights, truncated)
            next_weights[is_censored] = 0
        return terms, values[:, -1], next_thresholds, next_weights


class _Recursion:
    """One bound in one fold. `steps` holds the fitted steps, in time order."""

    def __init__(
        self, request: PassRequest, fold: FoldContext, sign: float, knot_count: int
    ) -> None:
        self.outcome, self.policy, self.fold = request.outcome, request.policy, fold
        self.sign, self.knot_count = sign, knot_count
        total = self.outcome.get_return_to_go(0)
        self.scale = total.scale.item()
        self.returns = sign * (self.outcome.returns - total.center.item()) / self.scale
        self.plain_values, self.plain_scores = self.returns.copy(), self.returns.copy()
        self.steps: list[StepFit] = []

    def fit_previous_step(
        self, step: int, branches: Sequence[Branch], gamma: float
    ) -> None:
        fits, policy = self.fold.fits, self.policy[step]
        episodes = np.arange(fits.n_episodes)[fits.steps[step].rows]
        to_go = self.outcome.get_return_to_go(step).values[0] * self.sign / self.scale
        accrued = self.returns[episodes] - to_go
        extreme = self.outcome.get_extreme_returns(step, np.array([[self.sign]]))
        lowest = accrued + extreme.item() * self.sign / self.scale
        branch_fits = [self._fit_branch(b, episodes, accrued, gamma) for b in branches]

        later_scores = self.plain_scores[episodes]
        if policy.is_unobservable is not None:
            later_scores = np.where(policy.is_unobservable, lowest, later_scores)
        values = policy.unsupported_probability * lowest
        residuals = np.zeros(len(episodes))
        for fit in branch_fits:
            values += fit.branch.probability * fit.center
            residuals += fit.branch.ratio * (later_scores - fit.center)
        self.plain_values[episodes] = values
        self.plain_scores[episodes] = values + residuals
        row_of_episode = np.full(fits.n_episodes, -1)
        row_of_episode[episodes] = np.arange(len(episodes))
        self.steps.insert(0, StepFit(policy, row_of_episode, lowest, branch_fits))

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
        center = accrued + fitted.clip(target.min() - spread, target.max() + spread)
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
        return BranchFit(branch, center, knots, fit, gamma, targets[-1] @ basis.weights)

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

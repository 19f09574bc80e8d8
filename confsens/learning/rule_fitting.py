"""Fitting a rule to given scores on a set of decisions, within a budget."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from math import ceil, prod

import numpy as np

from confsens.arrays import BoolArray, FloatArray, IntArray, divide_or_zero
from confsens.errors import ConfsensError, DataError, LimitError
from confsens.learning.budget import (
    Budget,
    BudgetProblem,
    LinearSearch,
    TreeSearch,
    compute_excess,
    compute_shares,
    compute_usage,
    fill_table,
    search_prices,
)
from confsens.learning.cut_search import BinnedFeatures, bin_features
from confsens.learning.rules import DEFER, LinearRule, Rule, TableRule, TreeRule
from confsens.learning.tree import (
    Tree,
    check_search_size,
    compute_advantages,
    fit_guard_tree,
    fit_tree,
    predict_tree,
)
from confsens.solvers.pairwise_logistic import (
    PairwiseLogisticProblem,
    solve_pairwise_logistic,
)

# The price search refits trees several times, and `TreeSearch` refines their cuts.
_MAX_PRICE_SEARCH_CUTS = 64

MAX_ACTIONS = 100
MAX_COEFFICIENTS = 2_000


@dataclass(frozen=True, eq=False)
class Decisions:
    """The decisions that one rule makes: those of one step, or of all steps stacked.

    Attributes
    ----------
    features : (d, rows) array
    level_counts : tuple
        The number of levels of each categorical feature. These features come first.
    weights, row_folds : (rows,) arrays
    options : tuple of action codes, which may start with `DEFER`
    is_supported : (options, rows) array
    taken : (rows,) array
        The codes of the actions that practice took.
    stacked_features : array, optional
        The features at all steps but the first, where a pooled outcome model applies
        the rule.
    """

    features: FloatArray
    level_counts: tuple[int, ...]
    weights: FloatArray
    row_folds: IntArray
    options: tuple[int, ...]
    is_supported: BoolArray
    taken: IntArray
    stacked_features: FloatArray | None = None

    @property
    def is_categorical(self) -> BoolArray:
        return np.arange(len(self.features)) < len(self.level_counts)

    @property
    def terms(self) -> FloatArray:
        """The features that a linear rule has coefficients for."""
        return self.features[len(self.level_counts) :]

    @cached_property
    def binned(self) -> BinnedFeatures:
        return bin_features(self.features, self.is_categorical)

    @cached_property
    def coarse_binned(self) -> BinnedFeatures:
        if not self.is_supported.all():  # coarse cuts would miss the support's boundary
            return self.binned
        return bin_features(self.features, self.is_categorical, _MAX_PRICE_SEARCH_CUTS)

    @cached_property
    def guards(self) -> dict[int, Tree]:
        """For each option that lacks support somewhere, the tree that allows it."""
        return {
            option: fit_guard_tree(self.features, self.binned, self.is_supported[index])
            for index, option in enumerate(self.options)
            if not self.is_supported[index].all()
        }

    @cached_property
    def is_allowed(self) -> BoolArray:
        """The (options, rows) mask of the options that `guards` allow."""
        is_allowed = np.ones(self.is_supported.shape, dtype=bool)
        for option, guard in self.guards.items():
            is_allowed[self.options.index(option)] = predict_tree(guard, self.features)
        return is_allowed

    def compute_shares(
        self, rule: Rule, budget: Budget, weights: FloatArray
    ) -> FloatArray:
        """Return each budgeted action's share of `weights` under `rule`."""
        if not budget:
            return np.empty(0)
        actions = rule.predict_actions(self.features)
        return compute_shares(budget, actions, self.taken, weights)

    def meets_budget(self, rule: Rule, budget: Budget, weights: FloatArray) -> bool:
        return not compute_excess(budget, self.compute_shares(rule, budget, weights))

    def check_budget(
        self,
        budget: Budget,
        shares: FloatArray,
        weights: FloatArray,
        labels: Sequence[Hashable],
        location: str,
    ) -> None:
        """Raise ConfsensError if the `shares` of the final rule exceed `budget`.

        `labels` are the action labels, and `location` is a phrase such as " at step 2".
        """
        if not compute_excess(budget, shares):
            return
        index = int(np.argmax(shares - np.array([*budget.values()])))
        code, limit = [*budget.items()][index]
        # Where no option is supported, the rule defers.
        is_forced = self.is_supported.any(axis=0) | (self.taken == code)
        for option, is_supported in zip(self.options, self.is_supported, strict=True):
            usage = compute_usage({code: limit}, np.array(option), self.taken)
            is_forced &= ~is_supported | usage.reshape(-1)
        forced_share = np.average(is_forced, weights=weights)
        cause = (
            f"the closest rule found gives it to {shares[index]:.2%} of the decisions. "
            "Raise the budget, or allow a finer rule (more features, a greater depth "
            "or a smaller min_leaf)."
        )
        if forced_share > limit:
            cause = (
                f"positivity leaves no other action in {forced_share:.2%} of the "
                "decisions. Raise the budget, or exclude those episodes."
            )
        elif not self.is_supported.all():
            cause += (
                " Positivity excludes some actions, also wherever the features cannot "
                "distinguish the unsupported decisions; diagnose() identifies them."
            )
        raise ConfsensError(
            f"The budget of {limit:g} for action {labels[code]!r} cannot be met"
            f"{location}: {cause}"
        )

    def build_problem(
        self, scores: FloatArray, budget: Budget, weights: FloatArray, rows: IntArray
    ) -> BudgetProblem:
        return BudgetProblem(
            budget,
            self.options,
            self.features.take(rows, axis=1),
            scores.take(rows, axis=1),
            weights[rows],
            self.taken[rows],
        )


@dataclass(frozen=True)
class Learner:
    """A method, which is "tree", "linear", "q" or "table", and its options.

    A Q rule's coefficients are those of `sign` times the scores, so that they are in
    the outcome's direction.
    """

    method: str
    depth: int
    min_leaf: int | None
    solver: str
    sign: float

    def get_min_leaf(self, n_decisions: int) -> int:
        """Return `min_leaf`; by default 1% of the decisions, and at most 50."""
        return self.min_leaf or int(np.clip(n_decisions // 100, 1, 50))

    def check_size(self, decisions: Decisions, rule_count: int) -> None:
        """Raise LimitError if `rule_count` trees would take too long in all."""
        if self.method == "tree":
            size = self.get_min_leaf(len(decisions.weights))
            option_count = len(decisions.options)
            check_search_size(
                decisions.binned, option_count, self.depth, size, rule_count
            )

    def fit_rule(
        self,
        decisions: Decisions,
        scores: FloatArray,
        training_folds: BoolArray,
        *,
        is_scored: BoolArray | None = None,
        noise: FloatArray | float = 0.0,
    ) -> RuleFit:
        """Fit a rule on the rows of `training_folds`, a mask over the folds.

        Parameters
        ----------
        scores : (options, rows) array
            Unweighted, and higher is better.
        is_scored : (rows,) array, optional
            The rows on which a Q rule regresses `scores`; by default its training rows.
        noise : (rows,) array, optional
            The standard deviation of each score, for a table.
        """
        is_training = training_folds[decisions.row_folds]
        if self.method == "linear":
            return _fit_linear(decisions, scores, is_training, self.solver)
        if self.method == "q":
            return _fit_q(decisions, scores, is_training, self.sign, is_scored)
        if self.method == "table":
            return _fit_table(decisions, scores, is_training, noise)
        # The minimum leaf size is proportional to the training rows.
        size = ceil(self.get_min_leaf(len(is_training)) * training_folds.mean())
        return _fit_tree(decisions, scores, is_training, self.depth, size)


@dataclass(frozen=True, eq=False)
class RuleFit[R: Rule](ABC):
    """The best rule for `scores` on the training rows, which can be given a budget."""

    decisions: Decisions
    scores: FloatArray
    is_training: BoolArray
    unconstrained: R

    def constrain_rule(self, budget: Budget, weights: FloatArray) -> R:
        """Return a rule that meets `budget` under `weights`, on the training rows.

        If the search finds none, the rule has the least excess found.
        """
        weights = weights * self.is_training
        if self.decisions.meets_budget(self.unconstrained, budget, weights):
            return self.unconstrained
        return self._search_rule(budget, weights)

    @abstractmethod
    def _search_rule(self, budget: Budget, weights: FloatArray) -> R:
        """Search for the prices of `budget`, and then fill it."""


@dataclass(frozen=True, eq=False)
class _TreeFit(RuleFit[TreeRule]):
    depth: int
    min_leaf_size: int

    def _search_rule(self, budget: Budget, weights: FloatArray) -> TreeRule:
        decisions, depth, size = self.decisions, self.depth, self.min_leaf_size
        # Other rows matter only where they restrict a leaf's options.
        rows = np.flatnonzero(self.is_training | ~decisions.is_supported.all(axis=0))
        problem = decisions.build_problem(self.scores, budget, weights, rows)
        coarse = decisions.coarse_binned.take_rows(rows)
        is_supported = decisions.is_supported.take(rows, axis=1)
        mask = self.is_training[rows]

        def fit_rule(scores: FloatArray) -> TreeRule:
            weighted = scores * problem.weights
            tree = fit_tree(coarse, weighted, depth, size, mask, is_supported)
            return TreeRule.from_options(tree, decisions.options)

        binned = decisions.binned.take_rows(rows)
        search = TreeSearch(problem, binned, is_supported, depth, size)
        return search.fill_budget(search_prices(problem, fit_rule, self.unconstrained))


def _fit_tree(
    decisions: Decisions,
    scores: FloatArray,
    is_training: BoolArray,
    depth: int,
    size: int,
) -> _TreeFit:
    binned, weighted = decisions.binned, scores * decisions.weights
    tree = fit_tree(binned, weighted, depth, size, is_training, decisions.is_supported)
    rule = TreeRule.from_options(tree, decisions.options)
    return _TreeFit(decisions, scores, is_training, rule, depth, size)


@dataclass(frozen=True, eq=False)
class _LinearFit(RuleFit[LinearRule]):
    """`fit_coefficients` takes the scores of the training rows."""

    fit_coefficients: Callable[[FloatArray], FloatArray]

    def constrain_rule(self, budget: Budget, weights: FloatArray) -> LinearRule:
        rule = super().constrain_rule(budget, weights)
        if self.is_training.all():  # only the final rule is printed
            return rule.round_coefficients(self.decisions.features)
        return rule

    def _search_rule(self, budget: Budget, weights: FloatArray) -> LinearRule:
        decisions, rows = self.decisions, np.flatnonzero(self.is_training)
        problem = decisions.build_problem(self.scores, budget, weights, rows)

        def fit_rule(scores: FloatArray) -> LinearRule:
            coefficients = self.fit_coefficients(scores)
            return replace(self.unconstrained, coefficients=coefficients)

        search = LinearSearch(problem, problem.features[len(decisions.level_counts) :])
        return search.fill_budget(search_prices(problem, fit_rule, self.unconstrained))


def _fit_linear(
    decisions: Decisions, scores: FloatArray, is_training: BoolArray, solver: str
) -> _LinearFit:
    """Fit a linear rule by the convex surrogate."""

    def fit_coefficients(values: FloatArray) -> FloatArray:
        if decisions.guards:
            # An excluded option's score must not move the rule in either direction.
            is_allowed = decisions.is_allowed.compress(is_training, axis=1)
            mean = (values * is_allowed).sum(0) / is_allowed.sum(0).clip(1)
            values = np.where(is_allowed, values, mean)
        terms = decisions.terms.compress(is_training, axis=1)
        return fit_linear_rule(terms, values * decisions.weights[is_training], solver)

    coefficients = fit_coefficients(scores.compress(is_training, axis=1))
    rule = LinearRule(decisions.options, coefficients, 1.0, decisions.guards)
    return _LinearFit(decisions, scores, is_training, rule, fit_coefficients)


def _fit_q(
    decisions: Decisions,
    scores: FloatArray,
    is_training: BoolArray,
    sign: float,
    is_scored: BoolArray | None,
) -> _LinearFit:
    """Fit a linear rule by regressing each option's scores on the terms."""

    def fit_coefficients(mask: BoolArray, values: FloatArray) -> FloatArray:
        terms = decisions.terms.compress(mask, axis=1)
        return fit_least_squares_rule(terms, sign * values, decisions.weights[mask])

    is_scored = is_training if is_scored is None else is_scored
    coefficients = fit_coefficients(is_scored, scores.compress(is_scored, axis=1))
    rule = LinearRule(decisions.options, coefficients, sign, decisions.guards)
    # `scores` may be invalid on the training rows, but their regression is not.
    fitted = sign * rule.compute_scores(decisions.features)
    refit = partial(fit_coefficients, is_training)
    return _LinearFit(decisions, fitted, is_training, rule, refit)


@dataclass(frozen=True, eq=False)
class _TableFit(RuleFit[TableRule]):
    """`is_allowed` has shape (options, levels)."""

    is_allowed: BoolArray

    def _search_rule(self, budget: Budget, weights: FloatArray) -> TableRule:
        rows = np.flatnonzero(self.is_training)
        problem = self.decisions.build_problem(self.scores, budget, weights, rows)
        fit_rule = partial(_choose_actions, self.decisions, rows, self.is_allowed)
        rules = search_prices(problem, fit_rule, self.unconstrained)
        return fill_table(problem, rules, self.is_allowed)


def _fit_table(
    decisions: Decisions,
    scores: FloatArray,
    is_training: BoolArray,
    noise: FloatArray | float,
) -> _TableFit:
    """Give each level the option with the highest lower confidence limit.

    The best of K noisy means exceeds its expectation by about √(2 log K) standard
    errors, so that much is subtracted. An option that was rarely taken then needs a
    large advantage.
    """
    options, rows = decisions.options, np.flatnonzero(is_training)
    levels = decisions.features[0].astype(np.intp)
    shape = (len(options), decisions.level_counts[0])
    cells = np.searchsorted(options, decisions.taken) * shape[1] + levels
    weights = decisions.weights[rows]
    sums, squares = (
        np.bincount(cells[rows], values, prod(shape)).reshape(shape)
        for values in (weights, weights**2)
    )
    precisions = divide_or_zero(sums, np.sqrt(squares))
    is_deferring = np.equal(options, DEFER)
    is_allowed = (precisions > 0) | is_deferring[:, None]
    for index, is_supported in enumerate(decisions.is_supported):
        is_allowed[index, levels[~is_supported]] = False
    margins = divide_or_zero(np.sqrt(2 * np.log(len(options))), precisions)
    row_margins = margins.take(levels, axis=1)
    # Practice is a mixture of the actions, so it has their margins.
    row_margins[is_deferring] = margins.take(cells)
    limits = scores - row_margins * noise
    rule = _choose_actions(decisions, rows, is_allowed, limits.take(rows, axis=1))
    return _TableFit(decisions, limits, is_training, rule, is_allowed)


def _choose_actions(
    decisions: Decisions, rows: IntArray, is_allowed: BoolArray, scores: FloatArray
) -> TableRule:
    """Give each level the allowed option with the highest total `scores` on `rows`."""
    levels = decisions.features[0, rows].astype(np.intp)
    weights, level_count = decisions.weights[rows], is_allowed.shape[1]
    totals = np.array([np.bincount(levels, x * weights, level_count) for x in scores])
    best = np.where(is_allowed, totals, -np.inf).argmax(axis=0)
    actions = np.array(decisions.options)[best]
    return TableRule(np.where(is_allowed.any(axis=0), actions, DEFER))


def fit_linear_rule(
    features: FloatArray, scores: FloatArray, solver: str = "cvxpy"
) -> FloatArray:
    """Return β for the rule that takes the action k with the largest β_k · (1, x).

    Each pair of actions contributes a weighted logistic loss. With s the scores, r_i
    their range in row i (both scaled so that the ranges sum to 1), and f_k = β_k z on
    the standardised features with an intercept, it minimises

        Σ_i Σ_{k≠l} ½ (r_i + s_ki − s_li) log(1 + exp(f_li − f_ki))  +  ½ RIDGE ‖β‖²

    The weights are non-negative, so this is convex; with two actions it is outcome
    weighted learning. It is Fisher consistent: an unrestricted f would solve
    E[r | x] Σ_l tanh((f_k − f_l)/2) = Σ_l E[s_k − s_l | x], and so rank the actions as
    their expected scores do. A linear f only approximates that, and need not be the
    best linear rule. (A multinomial logit on the scores less their minimum is
    consistent too, but has several times the regret when the true effects are linear.)
    The ridge keeps β finite and unique under separation and with aliased features.

    Parameters
    ----------
    features : (d, n) array
    scores : (K, n) array
    solver : {"cvxpy", "cvxpy-full", "newton"}

    Returns
    -------
    (K, d + 1) array
        The intercept, then slopes on the features' own scale. Each column sums to 0.

    Raises
    ------
    SolverError
        If the solution fails the gradient check on all rows.
    LimitError
        If K exceeds ``MAX_ACTIONS``, or K (d + 1) exceeds ``MAX_COEFFICIENTS``.
    """
    check_rule_size(len(scores), len(features) + 1)
    advantages = compute_advantages(scores)
    if not advantages.any():
        return np.zeros((len(scores), len(features) + 1))
    design, center, inverse_scale = _standardize_features(features)
    problem = PairwiseLogisticProblem(design, advantages / advantages.max(axis=0).sum())
    coefficients = solve_pairwise_logistic(problem, solver)
    return _unstandardize_coefficients(coefficients, center, inverse_scale)


def fit_least_squares_rule(
    features: FloatArray, values: FloatArray, weights: FloatArray
) -> FloatArray:
    """Regress each action's row of (K, n) `values` on `features`; return (K, d + 1)."""
    check_rule_size(len(values), len(features) + 1)
    if not len(weights):
        return np.zeros((len(values), len(features) + 1))
    design, center, inverse_scale = _standardize_features(features)
    weighted = design * weights
    solution, *_ = np.linalg.lstsq(
        weighted @ design.T, weighted @ values.T, rcond=1e-12
    )
    solution[np.abs(solution) < 1e-13 * np.abs(solution).max()] = 0  # rounding error
    return _unstandardize_coefficients(solution.T, center, inverse_scale)


def check_rule_size(n_actions: int, n_terms: int) -> None:
    if n_actions > MAX_ACTIONS or n_actions * n_terms > MAX_COEFFICIENTS:
        raise LimitError(
            f"A linear rule for {n_actions:,} actions on {n_terms - 1:,} features is "
            f"above the limit of {MAX_ACTIONS} actions or {MAX_COEFFICIENTS:,} "
            "coefficients. Use fewer features, or merge levels or actions. For a "
            "table over one categorical feature, pass stationary=True."
        )


def _unstandardize_coefficients(
    coefficients: FloatArray, center: FloatArray, inverse_scale: FloatArray
) -> FloatArray:
    coefficients[:, 1:] *= inverse_scale
    coefficients[:, 0] -= coefficients[:, 1:] @ center
    return coefficients


def _standardize_features(
    features: FloatArray,
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return the design with an intercept, the means, and 1/sd (0 for a constant)."""
    if not np.isfinite(features).all():
        raise DataError(
            "A feature has missing or infinite values, so a linear rule cannot score "
            "those rows. Impute the values or drop the rows."
        )
    design = np.ones((len(features) + 1, features.shape[1]))
    columns = design[1:]
    columns[:] = features
    center = columns.mean(axis=1)
    columns -= center[:, None]
    scale = np.sqrt(np.vecdot(columns, columns) / columns.shape[1])
    is_varying = scale > 1e-12 * np.abs(center)  # anything less is rounding error
    inverse_scale = np.divide(1, scale, out=np.zeros_like(scale), where=is_varying)
    columns *= inverse_scale[:, None]
    return design, center, inverse_scale

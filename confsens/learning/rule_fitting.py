"""Fitting a rule to given scores on a set of decisions, within a budget."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from confsens.arrays import BoolArray, FloatArray, IntArray, divide_or_zero
from confsens.errors import ConfsensError
from confsens.learning.bins import BinnedFeatures, bin_features
from confsens.learning.budget import (
    Budget,
    BudgetProblem,
    LinearFiller,
    TreeFiller,
    compute_excess,
    compute_shares,
    compute_usage,
    search_prices,
)
from confsens.learning.linear import fit_least_squares_rule, fit_linear_rule
from confsens.learning.rules import DEFER, LinearRule, Rule, TableRule, TreeRule
from confsens.learning.tree import (
    Tree,
    fit_guard_tree,
    fit_tree,
    fit_trees,
    predict_tree,
)

# The price search refits trees several times, and `TreeFiller` refines their cuts.
_MAX_PRICE_SEARCH_CUTS = 64


@dataclass(frozen=True, eq=False)
class RuleFitter:
    """Fits rules to unweighted (options, rows) scores, where higher is better.

    `training_folds` is a mask over the folds. A rule meets `budget` on the rows of its
    training folds if the search finds one that does, and otherwise has the least excess
    found. The caller checks the final rule, with `check_budget`.

    Attributes
    ----------
    features : (d, rows) array
    is_categorical : (d,) array
    weights, row_folds : (rows,) arrays
    options : tuple of action codes, which may start with `DEFER`
    is_supported : (options, rows) array
    taken : (rows,) array
        The codes of the actions that practice took.
    occupancy : (rows,) array, optional
        The weights under which `budget` is met and allocated; by default `weights`.
    """

    features: FloatArray
    is_categorical: BoolArray
    weights: FloatArray
    row_folds: IntArray
    options: tuple[int, ...]
    is_supported: BoolArray
    taken: IntArray
    budget: Budget
    occupancy: FloatArray | None = None

    @property
    def budget_weights(self) -> FloatArray:
        return self.weights if self.occupancy is None else self.occupancy

    def fit_trees(
        self, scores: FloatArray, training_folds: BoolArray, depth: int, min_leaf: int
    ) -> list[TreeRule]:
        """Fit one tree for each row of `training_folds`, shape (trees, folds)."""
        # The minimum leaf size is proportional to the training rows.
        sizes = np.ceil(min_leaf * training_folds.mean(axis=1)).astype(int)
        trees = fit_trees(
            self._binned,
            scores * self.weights,
            depth,
            sizes,
            self.row_folds,
            training_folds,
            self.is_supported,
        )
        rules = [TreeRule.from_options(tree, self.options) for tree in trees]
        return [
            rule
            if self.meets_budget(rule, folds)
            else self._constrain_tree(rule, scores, folds, depth, size)
            for rule, folds, size in zip(rules, training_folds, sizes, strict=True)
        ]

    def fit_linear_rule(
        self, scores: FloatArray, training_folds: BoolArray, solver: str
    ) -> LinearRule:
        """Fit a linear rule by the convex surrogate."""
        rows = np.flatnonzero(training_folds[self.row_folds])
        terms, weights = self._terms.take(rows, axis=1), self.weights[rows]

        def fit_coefficients(values: FloatArray) -> FloatArray:
            if self.guards:
                # An excluded option's score must not move the rule in either direction.
                is_allowed = self._is_allowed.take(rows, axis=1)
                mean = (values * is_allowed).sum(0) / is_allowed.sum(0).clip(1)
                values = np.where(is_allowed, values, mean)
            return fit_linear_rule(terms, values * weights, None, solver)

        coefficients = fit_coefficients(scores.take(rows, axis=1))
        rule = LinearRule(self.options, coefficients, 1.0, self.guards)
        if self.meets_budget(rule, training_folds):
            return rule
        return self._constrain_linear_rule(rule, scores, rows, fit_coefficients)

    def fit_least_squares_rule(
        self,
        scores: FloatArray,
        training_folds: BoolArray,
        sign: float = 1.0,
        is_valid: BoolArray | None = None,
    ) -> LinearRule:
        """Regress `scores` on the `is_valid` rows, by default the training rows.

        The coefficients are those of `sign` times `scores`, in the outcome's direction.
        """
        is_training = training_folds[self.row_folds]

        def fit_coefficients(values: FloatArray, mask: BoolArray) -> FloatArray:
            terms, weights = self._terms[:, mask], self.weights[mask]
            return fit_least_squares_rule(terms, sign * values, weights)

        is_valid = is_training if is_valid is None else is_valid
        coefficients = fit_coefficients(scores[:, is_valid], is_valid)
        rule = LinearRule(self.options, coefficients, sign, self.guards)
        if self.meets_budget(rule, training_folds):
            return rule
        # `scores` may be invalid on the training rows, but their regression is not.
        return self._constrain_linear_rule(
            rule,
            sign * rule.compute_scores(self.features),
            np.flatnonzero(is_training),
            lambda values: fit_coefficients(values, is_training),
        )

    def meets_budget(self, rule: Rule, training_folds: BoolArray) -> bool:
        if not self.budget:
            return True
        if not training_folds[self.row_folds].any():
            return True
        return not compute_excess(
            self.budget, self.compute_shares(rule, training_folds)
        )

    def compute_shares(self, rule: Rule, training_folds: BoolArray) -> FloatArray:
        """Return each budgeted action's share of the rows of `training_folds`."""
        weights = self.budget_weights * training_folds[self.row_folds]
        actions = rule.predict_actions(self.features)
        return compute_shares(self.budget, actions, self.taken, weights)

    def check_budget(
        self, rule: Rule, labels: Sequence[Any], location: str
    ) -> FloatArray:
        """Return the shares of `rule` on all rows. Raise ConfsensError on any excess.

        `labels` are the action labels, and `location` is a phrase such as " at step 2".
        """
        actions = rule.predict_actions(self.features)
        shares = compute_shares(self.budget, actions, self.taken, self.budget_weights)
        if not compute_excess(self.budget, shares):
            return shares
        index = int(np.argmax(shares - np.array([*self.budget.values()])))
        code, limit = [*self.budget.items()][index]
        # Where no option is supported, the rule defers.
        is_forced = self.is_supported.any(axis=0) | (self.taken == code)
        for option, is_supported in zip(self.options, self.is_supported, strict=True):
            usage = compute_usage({code: limit}, np.array(option), self.taken)
            is_forced &= ~is_supported | usage.reshape(-1)
        forced_share = np.average(is_forced, weights=self.budget_weights)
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
        self, scores: FloatArray, rows: IntArray, is_training: BoolArray | bool = True
    ) -> BudgetProblem:
        """Return the problem on `rows`, of which those in `is_training` count."""
        return BudgetProblem(
            self.budget,
            self.options,
            scores.take(rows, axis=1),
            self.budget_weights[rows] * is_training,
            self.taken[rows],
        )

    @cached_property
    def guards(self) -> dict[int, Tree]:
        """For each option that lacks support somewhere, the tree that allows it."""
        return {
            option: fit_guard_tree(self.features, self._binned, is_supported)
            for option, is_supported in zip(
                self.options, self.is_supported, strict=True
            )
            if not is_supported.all()
        }

    @cached_property
    def _is_allowed(self) -> BoolArray:
        is_allowed = np.ones(self.is_supported.shape, dtype=bool)
        for option, guard in self.guards.items():
            is_allowed[self.options.index(option)] = predict_tree(guard, self.features)
        return is_allowed

    @cached_property
    def _binned(self) -> BinnedFeatures:
        return bin_features(self.features, self.is_categorical)

    @cached_property
    def _coarse_binned(self) -> BinnedFeatures:
        if not self.is_supported.all():  # coarse cuts would miss the support's boundary
            return self._binned
        return bin_features(self.features, self.is_categorical, _MAX_PRICE_SEARCH_CUTS)

    @cached_property
    def _terms(self) -> FloatArray:
        return self.features[self.is_categorical.sum() :]

    def _constrain_tree(
        self,
        rule: TreeRule,
        scores: FloatArray,
        training_folds: BoolArray,
        depth: int,
        min_leaf_size: int,
    ) -> TreeRule:
        is_training = training_folds[self.row_folds]
        # Other rows matter only where they restrict a leaf's options.
        rows = np.flatnonzero(is_training | ~self.is_supported.all(axis=0))
        problem = self.build_problem(scores, rows, is_training[rows])
        features, binned = (
            self.features.take(rows, axis=1),
            self._binned.take_rows(rows),
        )
        coarse = self._coarse_binned.take_rows(rows)
        is_supported = self.is_supported.take(rows, axis=1)
        mask = None if is_training[rows].all() else is_training[rows]

        def fit_priced_tree(prices: FloatArray) -> Tree:
            values = problem.compute_priced_scores(prices) * problem.weights
            tree = fit_tree(coarse, values, depth, min_leaf_size, mask, is_supported)
            return TreeRule.from_options(tree, self.options).tree

        trees = search_prices(
            problem, fit_priced_tree, lambda t: predict_tree(t, features), rule.tree
        )
        filler = TreeFiller(
            problem, features, binned, is_supported, depth, min_leaf_size
        )
        return TreeRule(filler.fill_budget(trees))

    def _constrain_linear_rule(
        self,
        rule: LinearRule,
        scores: FloatArray,
        rows: IntArray,
        fit_coefficients: Callable[[FloatArray], FloatArray],
    ) -> LinearRule:
        problem = self.build_problem(scores, rows)
        features = self.features.take(rows, axis=1)

        def fit_priced_rule(prices: FloatArray) -> LinearRule:
            values = problem.compute_priced_scores(prices)
            return replace(rule, coefficients=fit_coefficients(values))

        rules = search_prices(
            problem, fit_priced_rule, lambda r: r.predict_actions(features), rule
        )
        return LinearFiller(problem, features).fill_budget(rules)


def fit_table_rule(
    fitter: RuleFitter,
    scores: FloatArray,
    noise: FloatArray,
    training_folds: BoolArray,
    level_count: int,
) -> TableRule:
    """Give each level the option with the highest lower confidence limit.

    `noise` is the standard deviation of each decision's score. The best of K noisy
    means exceeds its expectation by about √(2 log K) standard errors, so that much is
    subtracted. An option that was rarely taken then needs a large advantage.
    """
    levels = fitter.features[0].astype(np.intp)
    rows = np.flatnonzero(training_folds[fitter.row_folds])
    weights, training_levels = fitter.weights[rows], levels[rows]
    shape = (len(fitter.options), level_count)
    taken = np.searchsorted(fitter.options, fitter.taken)
    cells = taken[rows] * level_count + training_levels
    sums, squares = (
        np.bincount(cells, values, prod(shape)).reshape(shape)
        for values in (weights, weights**2)
    )
    precisions = divide_or_zero(sums, np.sqrt(squares))
    is_deferring = np.equal(fitter.options, DEFER)
    is_allowed = (precisions > 0) | is_deferring[:, None]
    for allowed, is_supported in zip(is_allowed, fitter.is_supported, strict=True):
        allowed[levels[~is_supported]] = False
    margins = divide_or_zero(np.sqrt(2 * np.log(len(fitter.options))), precisions)
    problem = fitter.build_problem(scores, rows)
    training_noise = noise[rows]
    for values, margin, option in zip(
        problem.scores, margins, fitter.options, strict=True
    ):
        # Practice is a mixture of the actions, so it has their margins.
        by_row = margins.take(cells) if option == DEFER else margin[training_levels]
        values -= by_row * training_noise

    def choose_actions(values: FloatArray) -> IntArray:
        totals = np.array(
            [np.bincount(training_levels, row * weights, level_count) for row in values]
        )
        best = np.where(is_allowed, totals, -np.inf).argmax(axis=0)
        return np.where(is_allowed.any(axis=0), np.array(fitter.options)[best], DEFER)

    actions = choose_actions(problem.scores)
    if not fitter.meets_budget(TableRule(actions), training_folds):
        tables = search_prices(
            problem,
            lambda prices: choose_actions(problem.compute_priced_scores(prices)),
            lambda table: table[training_levels],
            actions,
        )
        actions = _fill_budget(problem, tables, training_levels, is_allowed)
    return TableRule(actions)


def _fill_budget(
    problem: BudgetProblem,
    tables: list[IntArray],
    levels: IntArray,
    is_allowed: BoolArray,
) -> IntArray:
    """From the best of `tables`, change levels by their gain for the budget used."""
    rows, options = np.arange(len(levels)), np.array(problem.options)

    def sum_totals(actions: IntArray) -> FloatArray:
        by_row = problem.compute_row_totals(actions, rows)
        return np.array([np.bincount(levels, x, is_allowed.shape[1]) for x in by_row])

    actions, _ = problem.select_best(
        [(table, problem.compute_totals(table[levels])) for table in tables]
    )
    actions, current = actions.copy(), sum_totals(actions[levels])
    by_option = np.stack([sum_totals(np.full(len(rows), a)) for a in options], axis=1)
    while True:
        changes, totals = by_option - current[:, None], current.sum(axis=1)
        excess = problem.compute_excess(totals[:, None, None] + changes)
        is_useful = is_allowed & (excess == 0) & (changes[0] > 0)
        if not is_useful.any():
            return actions
        usage = changes[1:].clip(0).sum(axis=0) + 1e-12 * problem.total_weight
        best = np.where(is_useful, changes[0] / usage, 0).argmax()
        option, level = np.unravel_index(best, usage.shape)
        actions[level], current[:, level] = options[option], by_option[:, option, level]

"""Budgets on the share of decisions: their prices, and the searches that fill them."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy

from confsens.arrays import BoolArray, FloatArray, IntArray
from confsens.learning.bins import BinnedFeatures, find_shortest_decimal
from confsens.learning.rules import DEFER, LinearRule
from confsens.learning.tree import (
    Leaf,
    Path,
    Split,
    Tree,
    get_path_mask,
    list_leaves,
    predict_tree,
)

# Maps an action code to the largest weighted share of decisions that may get it.
type Budget = Mapping[int, float]

_SHARE_TOLERANCE = 1e-13  # rounding error, so that 1 of 5 meets a limit of 0.2
_VALUE_TOLERANCE = 1e-10
# The search stops at this duality gap, as a fraction of the budget's total price.
_GAP_TOLERANCE = 0.01
_MAX_FITS_PER_LIMIT = 10
_PRICE_CAP_GROWTH = 100.0
_MAX_PRICE_CAP = 1e4  # in units of the initial cap


def compute_usage(budget: Budget, actions: IntArray, taken: IntArray) -> BoolArray:
    """Mark the decisions that get each budgeted action; shape (limits, decisions).

    A deferred decision counts as the action in `taken`.
    """
    return np.where(actions == DEFER, taken, actions) == np.array([*budget])[:, None]


def compute_shares(
    budget: Budget, actions: IntArray, taken: IntArray, weights: FloatArray
) -> FloatArray:
    """Return the weighted share of the decisions that get each budgeted action."""
    return (compute_usage(budget, actions, taken) * weights).sum(axis=1) / weights.sum()


def compute_excess(budget: Budget, shares: FloatArray) -> FloatArray:
    """Return the total of `shares`, shape (limits, ...), above their limits."""
    differences = shares.T - np.array([*budget.values()])
    return np.where(differences > _SHARE_TOLERANCE, differences, 0.0).T.sum(axis=0)


@dataclass(frozen=True, eq=False)
class BudgetProblem:
    """The maximisation of a rule's weighted mean score, subject to `budget`.

    A rule's totals are its weighted sums of the score and of each budgeted action's
    usage. They are additive over rows.

    Attributes
    ----------
    scores : (options, rows) array
        Unweighted, and higher is better.
    weights : (rows,) array
        0 outside the training rows.
    taken : (rows,) array
        The codes of the actions that practice took.
    """

    budget: Budget
    options: tuple[int, ...]
    scores: FloatArray
    weights: FloatArray
    taken: IntArray

    @cached_property
    def limits(self) -> FloatArray:
        return np.array([*self.budget.values()])

    @cached_property
    def total_weight(self) -> float:
        return float(self.weights.sum()) or 1.0

    @cached_property
    def score_range(self) -> float:
        """The largest difference between two options' scores in a training row."""
        ranges = np.ptp(self.scores, axis=0)
        return float(ranges.max(where=self.weights > 0, initial=0.0)) or 1.0

    @cached_property
    def _advantages(self) -> FloatArray:
        """The weighted scores minus each row's mean, indexed by action code.

        The last row serves `DEFER`. If that is no option, it has the mean score.
        """
        table = np.zeros((max(self.options) + 2, len(self.weights)))
        centered = self.scores - self.scores.mean(axis=0)
        table[list(self.options)] = centered * self.weights
        return table

    def compute_row_totals(self, actions: IntArray, rows: IntArray) -> FloatArray:
        """Return the (1 + limits, rows) contributions of `actions` to the totals."""
        usage = compute_usage(self.budget, actions, self.taken[rows])
        return np.vstack([self._advantages[actions, rows], usage * self.weights[rows]])

    def compute_totals(self, actions: IntArray) -> FloatArray:
        return self.compute_row_totals(actions, np.arange(len(actions))).sum(axis=1)

    def compute_priced_scores(self, prices: FloatArray) -> FloatArray:
        """Return the scores, minus the price of the action that each option takes."""
        by_action = np.zeros(max(*self.options, *self.budget) + 1)
        by_action[list(self.budget)] = prices
        scores = self.scores - by_action[list(self.options), None]
        if DEFER in self.options:
            index = self.options.index(DEFER)
            scores[index] = self.scores[index] - by_action[self.taken]
        return scores

    def compute_excess(self, totals: FloatArray) -> FloatArray:
        return compute_excess(self.budget, totals[1:] / self.total_weight)

    def find_best(self, totals: FloatArray) -> int:
        """Return the first column with the least excess, then the highest score."""
        excess = self.compute_excess(totals)
        is_least = excess <= excess.min() * (1 + _VALUE_TOLERANCE)
        values = np.where(is_least, totals[0], -np.inf)
        tolerance = _VALUE_TOLERANCE * self.score_range * self.total_weight
        return int(np.argmax(values >= values.max() - tolerance))

    def select_best[Rule](
        self, candidates: list[tuple[Rule, FloatArray]]
    ) -> tuple[Rule, FloatArray]:
        """Return the (rule, totals) pair that `find_best` selects."""
        return candidates[self.find_best(np.transpose([t for _, t in candidates]))]


def search_prices[Rule](
    problem: BudgetProblem,
    fit_rule: Callable[[FloatArray], Rule],
    predict_actions: Callable[[Rule], IntArray],
    unconstrained: Rule,
) -> list[Rule]:
    """Search for the budget's Lagrange multipliers, by the cutting-plane method.

    A linear program finds the best mixture of the rules so far that meets the budget.
    Its dual solution prices the actions for the next rule.

    Parameters
    ----------
    fit_rule : callable
        Fits a rule under one price per budgeted action, which is to say on
        ``problem.compute_priced_scores(prices)``.
    predict_actions : callable
        Returns a rule's action codes on the rows of `problem`.
    unconstrained : rule
        The rule at prices of 0.

    Returns
    -------
    list of rules
        The rule with the least usage, then the others in the final mixture. They
        bracket the budget, so the caller must still fill it and check it.
    """
    rules, columns, cap = [unconstrained], [], 2.0
    # Values are in units of score_range, so the solver's tolerances are scale-free.
    scale = problem.total_weight * np.r_[problem.score_range, [1] * len(problem.limits)]
    columns.append(problem.compute_totals(predict_actions(unconstrained)) / scale)
    mixture, prices, bound = _solve_mixture(columns, problem.limits, cap)
    for _ in range(_MAX_FITS_PER_LIMIT * len(prices)):
        rules.append(fit_rule(prices * problem.score_range))
        columns.append(problem.compute_totals(predict_actions(rules[-1])) / scale)
        gap = columns[-1][0] - prices @ (columns[-1][1:] - problem.limits) - bound
        is_capped = prices.max() > 0.99 * cap
        has_converged = gap <= _VALUE_TOLERANCE + (
            0 if is_capped else _GAP_TOLERANCE * prices @ problem.limits
        )
        if has_converged and is_capped and cap < _MAX_PRICE_CAP:
            cap, has_converged = cap * _PRICE_CAP_GROWTH, False
        mixture, prices, bound = _solve_mixture(columns, problem.limits, cap)
        if has_converged:
            break
    shares = np.transpose(columns)[1:]
    least_used = np.lexsort([shares.sum(0), compute_excess(problem.budget, shares)])[0]
    indices = dict.fromkeys([least_used, *np.flatnonzero(mixture > 0)])
    return [rules[index] for index in indices]


def _solve_mixture(
    columns: list[FloatArray], limits: FloatArray, price_cap: float
) -> tuple[FloatArray, FloatArray, float]:
    """Return the best mixture, its prices and its value. Excess costs `price_cap`."""
    table, limit_count = np.transpose(columns), len(limits)
    result = scipy.optimize.linprog(
        np.r_[-table[0], [price_cap] * limit_count],
        A_ub=np.hstack([table[1:], -np.eye(limit_count)]),
        b_ub=limits,
        A_eq=[[1] * len(columns) + [0] * limit_count],
        b_eq=[1],
    )
    return result.x[: len(columns)], -result.ineqlin.marginals, -result.fun


_MAX_MOVES_PER_LIMIT = 6
# Margins closer than this fraction of the largest are tied, so that no prediction
# depends on rounding error.
_TIE_TOLERANCE = 1e-10
# Slopes move only if ties leave more than this fraction of a limit unused.
_MAX_UNUSED_FRACTION = 0.02

type _LinearCandidate = tuple[
    LinearRule, FloatArray
]  # with the totals of `BudgetProblem`


@dataclass(frozen=True, eq=False)
class LinearFiller:
    """Improves linear rules on the rows of `problem`, one option at a time."""

    problem: BudgetProblem
    features: FloatArray

    def fill_budget(self, rules: list[LinearRule]) -> LinearRule:
        """Return the best rule that a search from each of `rules` reaches.

        Slopes that are tuned to noisy scores overfit, so intercepts are tried first.
        """
        intercept = np.eye(1, rules[0].coefficients.shape[1])
        # The first rule is at an extreme price, so its slopes are the last resort.
        starts = [self._search_moves(self._break_ties(r), intercept) for r in rules[1:]]
        if not starts or all(self.problem.compute_excess(t) for _, t in starts):
            starts.append(self._search_moves(self._break_ties(rules[0]), intercept))
        rule, totals = self.problem.select_best(starts)
        if self.problem.compute_excess(totals) or self._has_blocking_ties(rule, totals):
            directions = self._list_directions(intercept.shape[1])
            rotated = [
                self._search_moves(r, intercept) for r in self._rotate_rule(rule)
            ]
            starts.append(self.problem.select_best([(rule, totals), *rotated]))
            starts = [self._search_moves(start, directions) for start, _ in starts]
        return self.problem.select_best(starts)[0]

    @cached_property
    def _rows(self) -> IntArray:
        return np.arange(self.features.shape[1])

    def _get_terms(self, column_count: int) -> FloatArray:
        return self.features[len(self.features) - column_count + 1 :]

    def _list_directions(self, column_count: int) -> FloatArray:
        """Return each coefficient's unit vector, and that of the reference level."""
        is_dummy = np.isin(self._get_terms(column_count), (0, 1)).all(axis=1)
        directions = np.eye(column_count)
        if is_dummy.any():
            return np.vstack([directions, np.r_[1, -1.0 * is_dummy]])
        return directions

    def _rotate_rule(self, rule: LinearRule) -> Iterator[LinearRule]:
        """Yield `rule` with one term's slope made negligible or dominant, either way.

        That reorders tied groups, which a line search at a fixed intercept cannot.
        """
        scores = rule.compute_scores(self.features)
        spread = (scores - scores[0]).std(axis=1).max()
        spread = max(spread, 1e-3 * np.abs(scores).max()) or 1.0
        is_budgeted = np.isin(rule.options, list(self.problem.budget))
        for column, term in enumerate(self._get_terms(rule.coefficients.shape[1]), 1):
            if np.isin(term, (0, 1)).all() or not np.ptp(term):
                continue
            for factor in (-100, -0.01, 0.01, 100):
                coefficients = rule.coefficients.copy()
                coefficients[:, column] = is_budgeted * factor * spread / term.std()
                yield replace(rule, coefficients=coefficients)

    def _break_ties(self, rule: LinearRule) -> LinearRule:
        """Shift the intercepts, since the prices can tie options on every row."""
        scale = np.abs(rule.compute_scores(self.features)).max(initial=0.0)
        shifts = 100 * _TIE_TOLERANCE * scale * np.arange(len(rule.options))
        coefficients = rule.coefficients.copy()
        coefficients[:, 0] -= rule.sign * shifts
        return replace(rule, coefficients=coefficients)

    def _has_blocking_ties(self, rule: LinearRule, totals: FloatArray) -> bool:
        """Return whether a budget is unused, and tied rows could account for that."""
        problem = self.problem
        capacities = problem.limits * problem.total_weight
        unused = capacities - totals[1:]
        unused = unused[unused > _MAX_UNUSED_FRACTION * capacities]
        scores = rule.compute_scores(self.features)
        margins = (scores - scores[0]).sum(axis=0)
        order = margins.argsort()
        gaps = np.diff(margins[order], prepend=-np.inf)
        groups = np.cumsum(gaps > _TIE_TOLERANCE * np.abs(scores).max())
        weights = np.bincount(groups, problem.weights[order])[np.bincount(groups) > 1]
        return bool(weights.max(initial=0) > unused.min(initial=np.inf))

    def _search_moves(
        self, rule: LinearRule, directions: FloatArray
    ) -> _LinearCandidate:
        best = rule, self.problem.compute_totals(rule.predict_actions(self.features))
        for _ in range(_MAX_MOVES_PER_LIMIT * len(self.problem.limits)):
            moves = self._list_moves(best[0], directions)
            rule = self.problem.select_best([best, *moves])[0]
            # The totals come from the predictions, so rounding cannot hide an excess.
            totals = self.problem.compute_totals(rule.predict_actions(self.features))
            previous, best = best, self.problem.select_best([best, (rule, totals)])
            if best is previous:
                break
        return best

    def _list_moves(
        self, rule: LinearRule, directions: FloatArray
    ) -> Iterator[_LinearCandidate]:
        """Yield the best step for each option along each of `directions`."""
        problem, rows = self.problem, self._rows
        scores = rule.compute_allowed_scores(self.features)
        scale = np.abs(scores).max(where=np.isfinite(scores), initial=0.0) or 1.0
        terms = self._get_terms(directions.shape[1])
        # With two options, moving the first is the same as moving the second.
        for index in range(len(rule.options) == 2, len(rule.options)):
            others = scores.copy()
            others[index] = -np.inf
            best_other = others.max(axis=0)
            rivals = np.array(rule.options)[others.argmax(axis=0)]
            rivals[np.isinf(best_other)] = DEFER
            own = np.full(len(rows), rule.options[index])
            base = problem.compute_row_totals(rivals, rows)
            changes = problem.compute_row_totals(own, rows) - base
            with np.errstate(invalid="ignore"):  # NaN where no option is allowed
                margins = scores[index] - best_other
            wins = (margins > 0) | ((margins == 0) & (own < rivals))
            for direction in directions:
                used = np.flatnonzero(direction[1:])
                slopes = direction[0] + direction[1:][used] @ terms[used]
                is_movable = np.isfinite(margins) & (slopes != 0)
                if not is_movable.any():
                    continue
                # The totals at a step of −∞, then after each row's breakpoint.
                wins_first = np.where(is_movable, slopes < 0, wins)
                first = base.sum(axis=1) + changes @ wins_first
                movable = np.flatnonzero(is_movable)
                step, totals = self._find_step(
                    -margins[movable] / slopes[movable],
                    first,
                    changes[:, movable] * np.sign(slopes[movable]),
                    scale / np.abs(slopes).max(),
                )
                coefficients = rule.coefficients.copy()
                coefficients[index] += rule.sign * step * direction
                yield replace(rule, coefficients=coefficients), totals

    def _find_step(
        self,
        breakpoints: FloatArray,
        first: FloatArray,
        changes: FloatArray,
        scale: float,
    ) -> tuple[float, FloatArray]:
        """Return the midpoint of the best interval between `breakpoints`."""
        order = breakpoints.argsort()
        points = breakpoints[order]
        padding = 1e-3 * max(scale, np.abs(points[[0, -1]]).max())
        points = np.r_[points[0] - padding, points, points[-1] + padding]
        totals = np.c_[first, changes.take(order, axis=1)].cumsum(axis=1)
        tolerance = _TIE_TOLERANCE * np.maximum(scale, np.abs(points[1:]))
        intervals = np.flatnonzero(np.diff(points) > tolerance)
        best = intervals[self.problem.find_best(totals.take(intervals, axis=1))]
        return float(points[best : best + 2].mean()), totals[:, best]


_MAX_MOVES = 12

type _TreeCandidate = tuple[Tree, FloatArray]  # with the totals of `BudgetProblem`


@dataclass(frozen=True, eq=False)
class _Subtree:
    """A subtree, applied to all the rows of a node.

    `row_totals` has a last row of support penalties. `leaf_rows` holds each leaf's
    training rows, as indices into the node's rows.
    """

    tree: Tree
    row_totals: FloatArray
    leaf_rows: list[IntArray]


@dataclass(frozen=True, eq=False)
class TreeFiller:
    """Improves trees whose leaves hold action codes, on the rows of `problem`.

    A move replaces one node with a leaf, or with any cut between two of its children
    and new leaves. No move breaks `depth`, `min_leaf_size` or `is_supported`.
    """

    problem: BudgetProblem
    features: FloatArray
    binned: BinnedFeatures
    is_supported: BoolArray
    depth: int
    min_leaf_size: int

    def fill_budget(self, trees: list[Tree]) -> Tree:
        """Return the best tree that a search from each of `trees` reaches."""
        candidates = [self._search_moves(tree, is_exact=False) for tree in trees]
        # A bin holds 0.4% of the rows, which is too coarse for a small budget.
        best_tree = self.problem.select_best(candidates)[0]
        return self._search_moves(best_tree, is_exact=True)[0]

    def _search_moves(self, tree: Tree, is_exact: bool) -> _TreeCandidate:
        totals = self.problem.compute_totals(predict_tree(tree, self.features))
        for _ in range(_MAX_MOVES):
            candidates = [(tree, totals)]
            for path, node in _list_nodes(tree):
                candidates += [
                    (_replace_node(path, subtree), new_totals)
                    for subtree, new_totals in self._list_moves(
                        path, node, totals, is_exact
                    )
                ]
            best_tree, totals = self.problem.select_best(candidates)
            if best_tree is tree:
                break
            tree = best_tree
        return tree, totals

    def _list_moves(
        self, path: Path, node: Tree, totals: FloatArray, is_exact: bool
    ) -> Iterator[_TreeCandidate]:
        """Yield replacements for `node`, each with the totals of the whole tree.

        With `is_exact`, only the node's threshold moves, but to any value.
        """
        if is_exact and (isinstance(node, Leaf) or node.is_categorical):
            return
        rows = np.flatnonzero(get_path_mask(path, self.features))
        features = self.features.take(rows, axis=1)
        trees: list[Tree] = (
            [node.left, node.right] if isinstance(node, Split) else [node]
        )
        if not is_exact:
            trees += map(Leaf, self.problem.options)
        subtrees = [self._apply_tree(t, rows, features) for t in dict.fromkeys(trees)]
        current = self._apply_tree(node, rows, features).row_totals.sum(axis=1)
        offset = np.r_[totals, 0] - current
        if is_exact and isinstance(node, Split):
            values, codes = np.unique(features[node.feature], return_inverse=True)
            if best := self._find_cut(subtrees, codes, len(values), False, offset):
                left, right, cut, new_totals = best
                threshold = find_shortest_decimal(*values[cut : cut + 2].tolist())
                yield Split(node.feature, threshold, False, left, right), new_totals
            return
        for subtree in subtrees:
            new_totals = offset + subtree.row_totals.sum(axis=1)
            if new_totals[-1] <= 0:
                yield subtree.tree, new_totals[:-1]
        if len(path) >= self.depth:
            return
        for feature in self.binned.splittable_features:
            codes = self.binned.codes[feature, rows].astype(np.intp)
            has_levels = bool(self.binned.is_categorical[feature])
            bin_count = self.binned.count_bins(feature)
            if best := self._find_cut(subtrees, codes, bin_count, has_levels, offset):
                left, right, cut, new_totals = best
                threshold = float(self.binned.cuts[feature][cut])
                yield Split(feature, threshold, has_levels, left, right), new_totals

    def _apply_tree(self, tree: Tree, rows: IntArray, features: FloatArray) -> _Subtree:
        actions, penalties = np.empty(len(rows), dtype=np.intp), np.zeros(len(rows))
        is_training, leaf_rows = self.problem.weights[rows] > 0, []
        for path, leaf in list_leaves(tree):
            indices = np.flatnonzero(get_path_mask(path, features))
            actions[indices] = leaf.action
            leaf_rows.append(indices[is_training[indices]])
            if leaf.action in self.problem.options:
                # One unsupported row outweighs any number of rows without an option.
                mask = self.is_supported[self.problem.options.index(leaf.action)]
                penalties[indices] = ~mask[rows[indices]] * (len(mask) + 1)
            else:
                penalties[indices] = leaf.action == DEFER
        row_totals = self.problem.compute_row_totals(actions, rows)
        return _Subtree(tree, np.vstack([row_totals, penalties]), leaf_rows)

    def _find_cut(
        self,
        subtrees: list[_Subtree],
        codes: IntArray,
        bin_count: int,
        has_levels: bool,
        offset: FloatArray,
    ) -> tuple[Tree, Tree, int, FloatArray] | None:
        """Return the best valid (left, right, cut, totals) on one feature, if any."""

        def sum_children(bins: IntArray, column: FloatArray | None) -> FloatArray:
            sums = np.bincount(bins, column, bin_count)
            left = (sums if has_levels else sums.cumsum())[:-1]
            return np.array([left, sums.sum() - left])

        # Shapes: (totals, side, subtrees, cuts) and (side, subtrees, cuts).
        sums = np.array(
            [[sum_children(codes, row) for row in s.row_totals] for s in subtrees]
        ).transpose(1, 2, 0, 3)
        is_large = np.ones(sums.shape[1:], dtype=bool)
        for index, subtree in enumerate(subtrees):
            for rows in subtree.leaf_rows:
                sizes = sum_children(codes[rows], None)
                is_large[:, index] &= sizes >= self.min_leaf_size
        is_valid = is_large[0, :, None] & is_large[1]
        is_valid &= ~np.eye(len(subtrees), dtype=bool)[:, :, None]
        is_valid &= offset[-1] + sums[-1, 0, :, None] + sums[-1, 1] <= 0
        left, right, cuts = np.nonzero(is_valid)
        if not len(cuts):
            return None
        totals = (
            offset[:-1, None] + sums[:-1, 0, left, cuts] + sums[:-1, 1, right, cuts]
        )
        best = self.problem.find_best(totals)
        children = subtrees[left[best]].tree, subtrees[right[best]].tree
        return *children, int(cuts[best]), totals[:, best]


def _list_nodes(tree: Tree, path: Path = ()) -> Iterator[tuple[Path, Tree]]:
    yield path, tree
    if isinstance(tree, Split):
        yield from _list_nodes(tree.left, (*path, (tree, True)))
        yield from _list_nodes(tree.right, (*path, (tree, False)))


def _replace_node(path: Path, subtree: Tree) -> Tree:
    """Return the root of `path` with `subtree` at its end, merging equal children."""
    for split, is_left in reversed(path):
        split = (
            replace(split, left=subtree) if is_left else replace(split, right=subtree)
        )
        subtree = split.left if split.left == split.right else split
    return subtree

"""Budgets on the share of decisions, and the searches for a rule that meets one.

`search_prices` finds rules on both sides of the budget. A local search from those then
removes any excess and fills the budget: `LinearSearch`, `TreeSearch` or `fill_table`.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy

from confsens.arrays import BoolArray, FloatArray, IntArray, divide_or_zero
from confsens.learning.cut_search import BinnedFeatures, find_shortest_decimal
from confsens.learning.rules import DEFER, LinearRule, Rule, TableRule, TreeRule
from confsens.learning.tree import Leaf, Path, Split, Tree, get_path_mask, list_nodes

# Maps an action code to the largest weighted share of decisions that may get it.
type Budget = Mapping[int, float]
# A replacement for one node, with the totals of the whole tree.
type _Move = tuple[Tree, FloatArray]
type _MoveLister = Callable[[Path, Tree, FloatArray], Iterator[_Move]]

_SHARE_TOLERANCE = 1e-13  # rounding error, so that 1 of 5 meets a limit of 0.2
_VALUE_TOLERANCE = 1e-10
# The price search stops at this duality gap, as a fraction of the budget's total price.
_GAP_TOLERANCE = 0.01
# An infeasible budget has no finite price, so prices have a cap, which grows if it
# binds. The first cap exceeds any difference between two scores.
_INITIAL_PRICE_CAP = 2.0
_PRICE_CAP_GROWTH = 100.0
_MAX_PRICE_CAP = 1e4
# These bound the time of a search, which then returns its best rule so far.
_MAX_FITS_PER_LIMIT = 10
_MAX_LINEAR_MOVES_PER_LIMIT = 6
_MAX_TREE_MOVES = 12
# Margins closer than this fraction of the largest are tied, so that no prediction
# depends on rounding error.
_TIE_TOLERANCE = 1e-10
# Slopes move only if ties leave more than this fraction of a limit unused.
_MAX_UNUSED_FRACTION = 0.02


def compute_usage(budget: Budget, actions: IntArray, taken: IntArray) -> BoolArray:
    """Mark the decisions that get each budgeted action; shape (limits, decisions).

    A deferred decision counts as the action in `taken`.
    """
    return np.where(actions == DEFER, taken, actions) == np.array([*budget])[:, None]


def compute_shares(
    budget: Budget, actions: IntArray, taken: IntArray, weights: FloatArray
) -> FloatArray:
    """Return the weighted share of the decisions that get each budgeted action."""
    usage = compute_usage(budget, actions, taken) * weights
    return divide_or_zero(usage.sum(axis=1), weights.sum())


def compute_excess(budget: Budget, shares: FloatArray) -> FloatArray:
    """Return the total of `shares`, shape (limits, ...), above their limits."""
    differences = shares.T - np.array([*budget.values()])
    return np.where(differences > _SHARE_TOLERANCE, differences, 0.0).T.sum(axis=0)


@dataclass(frozen=True, eq=False)
class Candidate[R: Rule]:
    """A rule, with its weighted sums of the score and of each budgeted action's usage.

    These `totals` are additive over rows.
    """

    rule: R
    totals: FloatArray


@dataclass(frozen=True, eq=False)
class BudgetProblem:
    """The maximisation of a rule's weighted mean score, subject to `budget`.

    Attributes
    ----------
    features : (d, rows) array
    scores : (options, rows) array
        Unweighted, and higher is better.
    weights : (rows,) array
        0 outside the training rows.
    taken : (rows,) array
        The codes of the actions that practice took.
    """

    budget: Budget
    options: tuple[int, ...]
    features: FloatArray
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

    @cached_property
    def option_totals(self) -> dict[int, FloatArray]:
        """For each option and for `DEFER`, the row totals if every row takes it."""
        return {
            code: self.compute_row_totals(np.full(len(self.weights), code))
            for code in (DEFER, *self.options)
        }

    def compute_row_totals(self, actions: IntArray) -> FloatArray:
        """Return the (1 + limits, rows) contributions of `actions` to the totals."""
        advantages = self._advantages[actions, np.arange(len(actions))]
        usage = compute_usage(self.budget, actions, self.taken)
        return np.vstack([advantages, usage * self.weights])

    def evaluate_rule[R: Rule](self, rule: R) -> Candidate[R]:
        actions = rule.predict_actions(self.features)
        return Candidate(rule, self.compute_row_totals(actions).sum(axis=1))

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

    def select_best[R: Rule](self, candidates: Sequence[Candidate[R]]) -> Candidate[R]:
        """Return the candidate that `find_best` selects."""
        return candidates[self.find_best(np.transpose([c.totals for c in candidates]))]

    def improve_rule[R: Rule](
        self,
        rule: R,
        list_moves: Callable[[Candidate[R]], Iterable[Candidate[R]]],
        max_moves: int,
    ) -> Candidate[R]:
        """Take the best of the moves from `rule`, until none is an improvement."""
        best = self.evaluate_rule(rule)
        for _ in range(max_moves):
            move = self.select_best([best, *list_moves(best)])
            if move is best:
                break
            # The totals come from the predictions, so rounding cannot hide an excess.
            move = self.evaluate_rule(move.rule)
            if self.select_best([best, move]) is best:
                break
            best = move
        return best


def search_prices[R: Rule](
    problem: BudgetProblem, fit_rule: Callable[[FloatArray], R], unconstrained: R
) -> list[R]:
    """Search for the budget's Lagrange multipliers, by the cutting-plane method.

    A linear program finds the best mixture of the rules so far that meets the budget.
    Its dual solution prices the actions for the next rule.

    Parameters
    ----------
    fit_rule : callable
        Fits a rule to scores from which the prices have been subtracted.
    unconstrained : rule
        The rule at prices of 0.

    Returns
    -------
    list of rules
        The rule with the least usage, then the others in the final mixture. They
        bracket the budget, so the caller must still fill it and check it.
    """
    rules, cap = [unconstrained], _INITIAL_PRICE_CAP
    # Values are in units of score_range, so the solver's tolerances are scale-free.
    scale = problem.total_weight * np.r_[problem.score_range, [1] * len(problem.limits)]
    columns = [problem.evaluate_rule(unconstrained).totals / scale]
    mixture, prices, bound = _solve_mixture(columns, problem.limits, cap)
    for _ in range(_MAX_FITS_PER_LIMIT * len(prices)):
        scores = problem.compute_priced_scores(prices * problem.score_range)
        rules.append(fit_rule(scores))
        columns.append(problem.evaluate_rule(rules[-1]).totals / scale)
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


@dataclass(frozen=True, eq=False)
class LinearSearch:
    """Improves linear rules on `terms`, the last features, one option at a time."""

    problem: BudgetProblem
    terms: FloatArray

    def fill_budget(self, rules: list[LinearRule]) -> LinearRule:
        """Return the best rule that a search from each of `rules` reaches.

        Slopes that are tuned to noisy scores overfit, so intercepts are tried first.
        """
        problem, intercept = self.problem, np.eye(1, len(self.terms) + 1)
        # The first rule is at an extreme price, so its slopes are the last resort.
        starts = [self._search_moves(self._break_ties(r), intercept) for r in rules[1:]]
        if all(problem.compute_excess(start.totals) for start in starts):
            starts.append(self._search_moves(self._break_ties(rules[0]), intercept))
        best = problem.select_best(starts)
        if problem.compute_excess(best.totals) or self._has_blocking_ties(best):
            rescaled = [
                self._search_moves(rule, intercept)
                for rule in self._rescale_slopes(best.rule)
            ]
            starts.append(problem.select_best([best, *rescaled]))
            directions = self._list_directions()
            starts = [self._search_moves(start.rule, directions) for start in starts]
        return problem.select_best(starts).rule

    @cached_property
    def _is_dummy(self) -> BoolArray:
        return np.isin(self.terms, (0, 1)).all(axis=1)

    def _list_directions(self) -> FloatArray:
        """Return each coefficient's unit vector, and that of the reference level."""
        directions = np.eye(len(self.terms) + 1)
        if self._is_dummy.any():
            return np.vstack([directions, np.r_[1, -1.0 * self._is_dummy]])
        return directions

    def _rescale_slopes(self, rule: LinearRule) -> Iterator[LinearRule]:
        """Yield `rule` with one term's slope made negligible or dominant, either way.

        That reorders tied groups, which a line search at a fixed intercept cannot.
        """
        scores = rule.compute_scores(self.terms)
        spread = (scores - scores[0]).std(axis=1).max()
        spread = max(spread, 1e-3 * np.abs(scores).max()) or 1.0
        is_budgeted = np.isin(rule.options, list(self.problem.budget))
        for index in np.flatnonzero(~self._is_dummy & (np.ptp(self.terms, axis=1) > 0)):
            for factor in (-100, -0.01, 0.01, 100):
                coefficients = rule.coefficients.copy()
                slope = factor * spread / self.terms[index].std()
                coefficients[:, index + 1] = is_budgeted * slope
                yield replace(rule, coefficients=coefficients)

    def _break_ties(self, rule: LinearRule) -> LinearRule:
        """Shift the intercepts, since the prices can tie options on every row."""
        scale = np.abs(rule.compute_scores(self.terms)).max(initial=0.0)
        shifts = 100 * _TIE_TOLERANCE * scale * np.arange(len(rule.options))
        coefficients = rule.coefficients.copy()
        coefficients[:, 0] -= rule.sign * shifts
        return replace(rule, coefficients=coefficients)

    def _has_blocking_ties(self, candidate: Candidate[LinearRule]) -> bool:
        """Return whether a budget is unused, and tied rows could account for that."""
        problem = self.problem
        capacities = problem.limits * problem.total_weight
        unused = capacities - candidate.totals[1:]
        unused = unused[unused > _MAX_UNUSED_FRACTION * capacities]
        scores = candidate.rule.compute_scores(self.terms)
        margins = (scores - scores[0]).sum(axis=0)
        order = margins.argsort()
        gaps = np.diff(margins[order], prepend=-np.inf)
        groups = np.cumsum(gaps > _TIE_TOLERANCE * np.abs(scores).max())
        weights = np.bincount(groups, problem.weights[order])[np.bincount(groups) > 1]
        return bool(weights.max(initial=0) > unused.min(initial=np.inf))

    def _search_moves(
        self, rule: LinearRule, directions: FloatArray
    ) -> Candidate[LinearRule]:
        max_moves = _MAX_LINEAR_MOVES_PER_LIMIT * len(self.problem.limits)
        return self.problem.improve_rule(
            rule, lambda best: self._list_moves(best.rule, directions), max_moves
        )

    def _list_moves(
        self, rule: LinearRule, directions: FloatArray
    ) -> Iterator[Candidate[LinearRule]]:
        """Yield the best step for each option along each of `directions`."""
        problem = self.problem
        scores = rule.compute_allowed_scores(problem.features)
        scale = np.abs(scores).max(where=np.isfinite(scores), initial=0.0) or 1.0
        # With two options, moving the first is the same as moving the second.
        for index in range(len(rule.options) == 2, len(rule.options)):
            others = scores.copy()
            others[index] = -np.inf
            best_other = others.max(axis=0)
            rivals = np.array(rule.options)[others.argmax(axis=0)]
            rivals[np.isinf(best_other)] = DEFER
            base = problem.compute_row_totals(rivals)
            changes = problem.option_totals[rule.options[index]] - base
            with np.errstate(invalid="ignore"):  # NaN where no option is allowed
                margins = scores[index] - best_other
            wins = (margins > 0) | ((margins == 0) & (rule.options[index] < rivals))
            for direction in directions:
                used = np.flatnonzero(direction[1:])
                slopes = direction[0] + direction[1:][used] @ self.terms[used]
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
                    changes.take(movable, axis=1) * np.sign(slopes[movable]),
                    scale / np.abs(slopes).max(),
                )
                coefficients = rule.coefficients.copy()
                coefficients[index] += rule.sign * step * direction
                yield Candidate(replace(rule, coefficients=coefficients), totals)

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


@dataclass(frozen=True, eq=False)
class _Subtree:
    """A subtree, applied to all the rows of a node.

    `row_totals` has a last row of support penalties. `leaf_masks` mark each leaf's
    training rows.
    """

    tree: Tree
    row_totals: FloatArray
    leaf_masks: list[BoolArray]


@dataclass(frozen=True, eq=False)
class TreeSearch:
    """Improves trees whose leaves hold action codes, on the rows of `problem`.

    A move replaces one node with a leaf, or with any cut between two of its children
    and new leaves. No move breaks `depth`, `min_leaf_size` or `is_supported`.
    """

    problem: BudgetProblem
    binned: BinnedFeatures
    is_supported: BoolArray
    depth: int
    min_leaf_size: int

    def fill_budget(self, rules: list[TreeRule]) -> TreeRule:
        """Return the best tree that a search from each of `rules` reaches."""
        candidates = [self._search_moves(rule, self._list_subtrees) for rule in rules]
        # A bin holds 0.4% of the rows, which is too coarse for a small budget.
        best = self.problem.select_best(candidates)
        return self._search_moves(best.rule, self._list_thresholds).rule

    def _search_moves(
        self, rule: TreeRule, list_moves: _MoveLister
    ) -> Candidate[TreeRule]:
        def list_candidates(best: Candidate[TreeRule]) -> Iterator[Candidate[TreeRule]]:
            for path, node in list_nodes(best.rule.tree):
                for subtree, totals in list_moves(path, node, best.totals):
                    yield Candidate(TreeRule(_replace_node(path, subtree)), totals)

        return self.problem.improve_rule(rule, list_candidates, _MAX_TREE_MOVES)

    def _list_subtrees(
        self, path: Path, node: Tree, totals: FloatArray
    ) -> Iterator[_Move]:
        """Yield each leaf and child of `node`, and each feature's best cut of those."""
        children = [node.left, node.right] if isinstance(node, Split) else [node]
        trees = [*children, *map(Leaf, self.problem.options)]
        rows, subtrees, offset = self._apply_trees(path, node, trees, totals)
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

    def _list_thresholds(
        self, path: Path, node: Tree, totals: FloatArray
    ) -> Iterator[_Move]:
        """Yield `node` with the best threshold between any two values of its rows."""
        if isinstance(node, Leaf) or node.is_categorical:
            return
        children = [node.left, node.right]
        rows, subtrees, offset = self._apply_trees(path, node, children, totals)
        column = self.problem.features[node.feature, rows]
        values, codes = np.unique(column, return_inverse=True)
        if best := self._find_cut(subtrees, codes, len(values), False, offset):
            left, right, cut, new_totals = best
            threshold = find_shortest_decimal(*values[cut : cut + 2].tolist())
            yield Split(node.feature, threshold, False, left, right), new_totals

    @cached_property
    def _option_totals(self) -> dict[int, FloatArray]:
        """`option_totals` of the problem, with a last row of support penalties."""
        row_count = len(self.problem.weights)
        # One unsupported row outweighs any number of rows without an option.
        penalties = {DEFER: np.ones(row_count)}
        for index, code in enumerate(self.problem.options):
            penalties[code] = ~self.is_supported[index] * (row_count + 1.0)
        return {
            code: np.vstack([totals, penalties[code]])
            for code, totals in self.problem.option_totals.items()
        }

    def _apply_trees(
        self, path: Path, node: Tree, trees: list[Tree], totals: FloatArray
    ) -> tuple[IntArray, list[_Subtree], FloatArray]:
        """Return the rows of `node`, `trees` on those, and `totals` without them."""
        features = self.problem.features
        rows = np.flatnonzero(get_path_mask(path, features))
        is_training = self.problem.weights.take(rows) > 0
        subtrees: dict[Tree, _Subtree] = {}
        # Children precede their parents, which combine them.
        nodes = [tree for _, tree in list_nodes(node)]
        for tree in dict.fromkeys([*reversed(nodes), *trees]):
            if isinstance(tree, Leaf):
                row_totals = self._option_totals[tree.action].take(rows, axis=1)
                subtrees[tree] = _Subtree(tree, row_totals, [is_training])
                continue
            left, right = subtrees[tree.left], subtrees[tree.right]
            is_left = tree.get_left_mask(features[tree.feature].take(rows))
            subtrees[tree] = _Subtree(
                tree,
                np.where(is_left, left.row_totals, right.row_totals),
                [mask & is_left for mask in left.leaf_masks]
                + [mask & ~is_left for mask in right.leaf_masks],
            )
        offset = np.append(totals, 0) - subtrees[node].row_totals.sum(axis=1)
        return rows, [subtrees[tree] for tree in dict.fromkeys(trees)], offset

    def _find_cut(
        self,
        subtrees: list[_Subtree],
        codes: IntArray,
        bin_count: int,
        has_levels: bool,
        offset: FloatArray,
    ) -> tuple[Tree, Tree, int, FloatArray] | None:
        """Return the best valid (left, right, cut, totals) on one feature, if any."""

        def sum_children(columns: Iterable[np.ndarray]) -> FloatArray:
            """Return the (sides, columns, cuts) sums of `columns`."""
            sums = np.array([np.bincount(codes, x, bin_count) for x in columns], float)
            left = (sums if has_levels else sums.cumsum(axis=1))[:, :-1]
            return np.array([left, sums.sum(axis=1, keepdims=True) - left])

        # The axes are (sides, subtrees, cuts), and (totals, subtrees, cuts).
        sizes = np.stack([sum_children(s.leaf_masks).min(axis=1) for s in subtrees], 1)
        left, right = np.stack([sum_children(s.row_totals) for s in subtrees], axis=2)
        # From here they are (totals, left subtree, right subtree, cuts).
        totals = (offset[:, None, None] + left)[:, :, None] + right[:, None]
        is_large = sizes >= self.min_leaf_size
        is_valid = is_large[0, :, None] & is_large[1] & (totals[-1] <= 0)
        is_valid &= ~np.eye(len(subtrees), dtype=bool)[:, :, None]
        valid = np.flatnonzero(is_valid)
        if not len(valid):
            return None
        totals = totals[:-1].reshape(len(totals) - 1, -1).take(valid, axis=1)
        best = self.problem.find_best(totals)
        first, second, cut = np.unravel_index(valid[best], is_valid.shape)
        return subtrees[first].tree, subtrees[second].tree, int(cut), totals[:, best]


def _replace_node(path: Path, subtree: Tree) -> Tree:
    """Return the root of `path` with `subtree` at its end, merging equal children."""
    for split, is_left in reversed(path):
        split = (
            replace(split, left=subtree) if is_left else replace(split, right=subtree)
        )
        subtree = split.left if split.left == split.right else split
    return subtree


def fill_table(
    problem: BudgetProblem, rules: list[TableRule], is_allowed: BoolArray
) -> TableRule:
    """From the best of `rules`, change levels by their gain for the budget used.

    `is_allowed` has shape (options, levels).
    """
    levels = problem.features[0].astype(np.intp)

    def sum_by_level(row_totals: FloatArray) -> FloatArray:
        return np.array(
            [np.bincount(levels, x, is_allowed.shape[1]) for x in row_totals]
        )

    best = problem.select_best([problem.evaluate_rule(rule) for rule in rules])
    actions = best.rule.actions.copy()
    current = sum_by_level(problem.compute_row_totals(actions[levels]))
    by_option = np.stack(
        [sum_by_level(problem.option_totals[code]) for code in problem.options], axis=1
    )
    while True:
        changes, totals = by_option - current[:, None], current.sum(axis=1)
        excess = problem.compute_excess(totals[:, None, None] + changes)
        is_useful = is_allowed & (excess == 0) & (changes[0] > 0)
        if not is_useful.any():
            return TableRule(actions)
        usage = changes[1:].clip(0).sum(axis=0) + 1e-12 * problem.total_weight
        cell = np.where(is_useful, changes[0] / usage, 0).argmax()
        option, level = np.unravel_index(cell, usage.shape)
        actions[level] = problem.options[option]
        current[:, level] = by_option[:, option, level]

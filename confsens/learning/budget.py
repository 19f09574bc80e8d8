"""Budgets on the share of decisions that get an action, and the search for prices."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import scipy

from confsens.arrays import BoolArray, FloatArray, IntArray
from confsens.learning.rules import DEFER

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

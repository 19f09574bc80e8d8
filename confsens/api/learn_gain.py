"""The gain of learned rules over observed practice, and its acceptance test."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from confsens.api import pipeline
from confsens.api.arguments import AnalysisOptions
from confsens.api.bounds_table import build_bounds_frame
from confsens.api.compare import ComparisonResult, run_comparison
from confsens.api.diagnostics import Diagnostics
from confsens.api.learned_rules import LearnedRules
from confsens.api.model import DecisionModel
from confsens.inference.estimation import resolve_bootstrap
from confsens.inference.result import run_estimation
from confsens.learning.objective import Objective
from confsens.reporting.conclusions import format_no_verdict
from confsens.spec.policies import Observed

_SELECTION_REPLICATES = 999
_LOWER_LIMITS = ("ci_lower", "joint_ci_lower")
_UPPER_LIMITS = ("ci_upper", "joint_ci_upper")
_VALUE_COLUMNS = "^estimate$|lower$|upper$"


@dataclass(frozen=True, eq=False)
class Gain:
    """The comparison with observed practice. Its warnings have not been issued.

    If the objective requires a positive worst-case gain and the confidence limit does
    not show one, the rules are `is_rejected`. If observed practice exceeds the budget,
    it cannot replace them, and they are `is_unconfirmed` instead. `no_verdict` is the
    sentence that declines any conclusion, if the comparison's guard allows none.
    """

    table: pd.DataFrame
    diagnostics: Diagnostics
    is_rejected: bool
    is_unconfirmed: bool
    no_verdict: str | None


def estimate_gain(
    model: DecisionModel,
    rules: LearnedRules,
    objective: Objective,
    options: AnalysisOptions,
) -> Gain:
    """Return the out-of-fold gain net of costs, with limits for the final rule."""
    bootstrap = options.bootstrap
    has_limits = bootstrap.n_boot > 0
    if objective.requires_gain and not has_limits:
        # n_boot=0 omits the reported limits, but must not change the returned policy.
        bootstrap = replace(bootstrap, n_boot=_SELECTION_REPLICATES, kind="auto")
    options = replace(
        options,
        gammas=tuple(sorted({1.0, objective.gamma})),
        bounds=(objective.bound,),
        bootstrap=bootstrap,
        issues_warnings=False,
    )
    comparison = run_comparison(model, rules, Observed(), options)
    table, comparisons = comparison.tidy(), [comparison]
    if bootstrap.n_boot:
        comparisons.append(_compare_final_rules(model, rules, comparison, options))
        table = _widen_limits(table, comparisons[-1].tidy())
    # The point bound accepts a harmful rule too often where the bound is sharp.
    has_failed = objective.requires_gain and any(
        each.select_policy(objective.gamma) not in each._names for each in comparisons
    )
    if not has_limits:
        table[table.filter([*_LOWER_LIMITS, *_UPPER_LIMITS]).columns] = np.nan
    is_rejected = has_failed and objective.is_practice_feasible
    is_unconfirmed = has_failed and not is_rejected
    reason = comparison._get_withheld_reason(0)
    no_verdict = format_no_verdict("the learned policy", reason) if reason else None
    return Gain(table, comparison.diagnostics, is_rejected, is_unconfirmed, no_verdict)


def build_zero_gain(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` for observed practice itself. Missing limits stay missing."""
    values = table.filter(regex=_VALUE_COLUMNS)
    return table.assign(**values.mask(values.notna(), 0.0))


def _compare_final_rules(
    model: DecisionModel,
    rules: LearnedRules,
    comparison: ComparisonResult,
    options: AnalysisOptions,
) -> ComparisonResult:
    """Repeat `comparison` for the final rules, with its baseline and cached fits."""
    (name,), (result,) = comparison._names, comparison._results
    policies = {name: rules.drop_fold_rules()}
    evaluated = pipeline.evaluate_policies(model, policies)
    # Only errors matter here, and imbalance is never one.
    diagnostics = pipeline.diagnose_overlap(
        model,
        policies,
        evaluated,
        model.fits,
        estimators=options.bounds,
        skip_balance=True,
    )
    pipeline.require_valid(model, diagnostics)
    estimand = replace(result.estimand, policies=(evaluated[name],))
    bootstrap = resolve_bootstrap(options.bootstrap, estimand)
    result = run_estimation(estimand, options.gammas, options.solver, bootstrap)
    curves = {result.method: result.curves}
    table = build_bounds_frame("policy", [name], curves, options.gammas)
    table = table.assign(baseline=comparison._baseline_name)
    return replace(comparison, _table=table, _results=(result,))


def _widen_limits(out_of_fold: pd.DataFrame, in_sample: pd.DataFrame) -> pd.DataFrame:
    """Return `out_of_fold` with intervals that also contain those of `in_sample`.

    The folds' rules have less training data, so they understate the final rule's gain.
    The final rule overstates it on its own training data.
    """
    return out_of_fold.assign(
        **{
            column: extremum(out_of_fold[column], in_sample[column])
            for columns, extremum in (
                (_LOWER_LIMITS, np.minimum),
                (_UPPER_LIMITS, np.maximum),
            )
            for column in columns
            if column in out_of_fold
        }
    )

"""`learn_policy`: the policy with the best value, or the best bound on it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, cast

import numpy as np
import pandas as pd

from confsens import validation
from confsens.api import pipeline
from confsens.api.arguments import AnalysisOptions, parse_options
from confsens.api.bounds_table import build_bounds_frame
from confsens.api.compare import ComparisonResult, run_comparison
from confsens.api.diagnostics import Diagnostics
from confsens.api.learned import LearnedPolicy
from confsens.api.learned_rules import LearnedRules
from confsens.api.model import DecisionModel
from confsens.arrays import FloatArray, IntArray
from confsens.data.declaration import expand_to_steps, list_entries
from confsens.data.features import Features, read_covariates, read_features
from confsens.data.fingerprints import compute_fingerprints
from confsens.data.preprocessing import FormulaContext
from confsens.diagnostics.checks import (
    check_gain,
    check_objective,
    check_q_features,
)
from confsens.errors import ConfsensError
from confsens.formula.columns import convert_to_floats
from confsens.formula.parsing import Formula
from confsens.inference.estimation import resolve_bootstrap
from confsens.inference.result import run_estimation
from confsens.learning import backward
from confsens.learning.backward import FittedRules, Learner, StepFeatures
from confsens.learning.bins import BinnedFeatures, bin_features
from confsens.learning.budget import Budget
from confsens.learning.linear import check_rule_size
from confsens.learning.objective import Costs, Objective
from confsens.learning.rules import DEFER
from confsens.learning.stationary import learn_stationary_rules
from confsens.policies.declarations import Observed
from confsens.reporting import header
from confsens.reporting.conclusions import format_no_verdict
from confsens.reporting.learning import (
    build_budget_blocks,
    build_gain_table,
    build_step_rule,
    describe_learner,
    format_learning_conclusion,
)
from confsens.sensitivity.tight import TightBound


def parse_costs(cost: Any, model: DecisionModel, defer: bool) -> Costs:
    """Return the costs, with each column read at every step's decisions."""
    codes = _index_actions(model)
    if defer:
        codes[Observed()] = DEFER
    declared = _encode_keys(
        "cost",
        cost,
        codes,
        "action to cost (a number in the outcome's units, or a column name), such as "
        f"{{{model.actions[-1]!r}: 0.5}}",
        f"{validation.format_items(model.actions)} (and observed(), with defer=True)",
    )
    data, context = model.fits.data, model.context
    steps = data.steps[: data.n_decision_steps]
    entries = {code: list_entries("A cost", each) for code, each in declared.items()}
    by_action = {
        code: [
            _read_cost(entry, context, t)
            for t, entry in enumerate(expand_to_steps("A cost", each, len(steps)))
        ]
        for code, each in entries.items()
    }
    return Costs(
        by_action,
        1.0 if model.higher_is_better else -1.0,
        context.settings.discount,
        [step.actions for step in steps],
        entries,
    )


def parse_budget(budget: Any, model: DecisionModel) -> Budget:
    """Return the largest share of decisions for each budgeted action's code."""
    declared = _encode_keys(
        "budget",
        budget,
        _index_actions(model),
        "action to the largest share of decisions that may get it, such as "
        f"{{{model.actions[-1]!r}: 0.2}}",
        validation.format_items(model.actions),
    )
    limits = {
        code: validation.validate_number(
            f"The budget for {model.actions[code]!r}, a share of decisions,", x, 0, 1
        )
        for code, x in sorted(declared.items())
    }
    if (
        len(limits) == len(model.actions)
        and (total := sum(limits.values())) < 1 - 1e-12
    ):
        raise ConfsensError(
            f"budget limits every action, and its shares sum to {total:g}, but every "
            "decision needs an action. Raise the shares, or remove one action's limit."
        )
    return limits


def _index_actions(model: DecisionModel) -> dict[Any, int]:
    return {label: code for code, label in enumerate(model.actions)}


def _encode_keys(
    name: str, declared: Any, codes: Mapping[Any, int], usage: str, choices: str
) -> dict[int, Any]:
    if declared is not None and not isinstance(declared, Mapping):
        raise ConfsensError(f"{name} must be a dict of {usage}.")
    for action in declared or {}:
        if action not in codes:
            raise ConfsensError(
                f"{name} names {validation.unwrap_scalar(action)!r}, but the actions "
                f"are {choices}."
            )
    return {codes[action]: value for action, value in (declared or {}).items()}


def _read_cost(entry: Any, context: FormulaContext, step: int) -> FloatArray | float:
    if not isinstance(entry, str):
        if np.ndim(entry):
            raise ConfsensError(
                "A cost must be a number or a column name, not an array. Add the "
                "values to the data as a column, and give its name."
            )
        return validation.validate_number("A cost", entry)
    context.leakage_checker.check_references("cost", [(entry, step)], step)
    values = context.history.build_view([step]).get_values(entry)
    return convert_to_floats(values, entry, "cost column")


type FeatureReader = Callable[[Formula, tuple[int, ...]], tuple[Features, FloatArray]]


def choose_learner(
    model: DecisionModel,
    formulas: Sequence[Formula],
    learner: Learner,
    stationary: bool,
) -> Learner:
    """Replace a stationary linear or Q rule on one categorical term by a table."""
    if not stationary:
        return learner
    formula = formulas[0]
    if any(other.right_side != formula.right_side for other in formulas):
        raise ConfsensError(
            "A stationary policy has one rule, so give one formula as features."
        )
    if learner.method == "tree" or [*map(len, formula.terms)] != [1]:
        return learner
    features, _ = read_features(model.context, formula, [0], use_dummies=False)
    return replace(learner, method="table") if features.levels else learner


def fit_rules(
    model: DecisionModel,
    formulas: Sequence[Formula],
    objective: Objective,
    learner: Learner,
) -> tuple[LearnedRules, FloatArray]:
    """Return the rules, and their (limits, rules) shares of the budgeted actions."""
    context, use_dummies = model.context, learner.method in ("linear", "q")

    @cache
    def read_steps(
        formula: Formula, steps: tuple[int, ...]
    ) -> tuple[Features, FloatArray]:
        def check_width(column_count: int) -> None:
            if use_dummies:
                check_rule_size(len(objective.get_options(steps[0])), column_count + 1)

        return read_features(context, formula, steps, use_dummies, check_width)

    folds = backward.make_evaluation_folds(model.fits.data, model.fits.seed)
    learn = _learn_one_rule if objective.is_stationary else _learn_step_rules
    fitted = learn(model, formulas, objective, learner, read_steps, folds)
    steps = [
        build_step_rule(
            result.rules[-1],
            encoding,
            values,
            context.specs[group[0]].action,
            model.actions,
        )
        for group, (result, encoding, values) in zip(
            objective.step_groups, fitted, strict=True
        )
    ]
    learned = LearnedRules(
        learner.method,
        tuple(steps),
        tuple(tuple(result.rules[:-1]) for result, _, _ in fitted),
        compute_fingerprints(context, formulas),
        folds,
        _is_stationary=objective.is_stationary,
    )
    learned.set_training_context(context)
    return learned, np.transpose([result.shares for result, _, _ in fitted])


def _learn_one_rule(
    model: DecisionModel,
    formulas: Sequence[Formula],
    objective: Objective,
    learner: Learner,
    read_steps: FeatureReader,
    folds: IntArray,
) -> list[tuple[FittedRules, Features, FloatArray]]:
    (steps,) = objective.step_groups
    if len(steps) == 1 and learner.method != "table":
        return _learn_step_rules(model, formulas, objective, learner, read_steps, folds)
    if len(steps) > 1 and not model.context.history.timeline.is_long:
        raise ConfsensError(
            "A stationary policy reads the same columns at every step, so it requires "
            "long data. Pass episode= and time= to DecisionModel."
        )
    encoding, values = read_steps(formulas[0], steps)
    fitter = backward.build_fitter(
        objective, steps, values, encoding.is_categorical, folds
    )
    level_count = len(encoding.get_levels(0)) if learner.method == "table" else 0
    ends = np.cumsum([len(taken) for taken in objective.costs.taken])
    features = [
        StepFeatures(step_values, encoding.is_categorical)
        for step_values in np.split(values, ends[:-1], axis=1)
    ]
    covariates = _bin_covariates(model, objective, features)
    rules = learn_stationary_rules(
        objective, learner, fitter, covariates, folds, level_count, model.actions
    )
    return [(rules, encoding, values)]


def _learn_step_rules(
    model: DecisionModel,
    formulas: Sequence[Formula],
    objective: Objective,
    learner: Learner,
    read_steps: FeatureReader,
    folds: IntArray,
) -> list[tuple[FittedRules, Features, FloatArray]]:
    transitions, count = model.fits.data.transitions, objective.costs.n_steps
    encodings, tables = [], []
    for t, formula in enumerate(formulas[:count]):
        if transitions is None or not t:
            encoding, values = read_steps(formula, (t,))
            tables.append(StepFeatures(values, encoding.is_categorical))
        else:
            # A pooled outcome model applies this step's rule at every later decision.
            encoding, stacked = read_steps(formula, tuple(range(1, count)))
            start, stop = transitions.starts[t : t + 2] - transitions.starts[1]
            values = np.ascontiguousarray(stacked[:, start:stop])
            tables.append(StepFeatures(values, encoding.is_categorical, stacked))
        encodings.append(encoding)
    covariates = _bin_covariates(model, objective, tables)
    rules = backward.learn_rules(
        objective, learner, tables, covariates, folds, model.actions
    )
    return list(zip(rules, encodings, (table.values for table in tables), strict=True))


def _bin_covariates(
    model: DecisionModel, objective: Objective, features: Sequence[StepFeatures]
) -> list[BinnedFeatures]:
    """Return the `covariates` of `Occupancy`, or none if there is no budget."""
    by_step = []
    for t, step_features in enumerate(features if objective.budget else ()):
        encoding, values = read_covariates(model.context, t)
        values = np.vstack([values, step_features.values])
        is_categorical = np.r_[encoding.is_categorical, step_features.is_categorical]
        distinct = [*{row.tobytes(): i for i, row in enumerate(values)}.values()]
        by_step.append(bin_features(values[distinct], is_categorical[distinct]))
    return by_step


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


def learn_policy(
    model: DecisionModel,
    features: str | Sequence[str],
    method: str = "tree",
    depth: int = 2,
    gamma: float = 1,
    confounded: int | Sequence[int] | str | None = None,
    defer: bool | None = None,
    cost: Mapping[Any, float | str | Sequence[float | str]] | None = None,
    *,
    budget: Mapping[Any, float] | None = None,
    stationary: bool = False,
    sensitivity_model: str = "rosenbaum",
    min_leaf: int | None = None,
    gamma_power: Mapping[int, float] | None = None,
    basis: str | Sequence[str] | None = None,
    penalty: float = 0.0,
    solver: str = "cvxpy",
    level: float = 0.95,
    n_boot: int = 999,
    bootstrap: str = "auto",
    n_jobs: int = 1,
    progress: bool | None = None,
) -> LearnedPolicy:
    """Learn the policy with the best value, or the best worst case under confounding.

    Steps are learned by backward induction. No rule picks an action where it violates
    positivity; if no action remains, the rule defers.

    Parameters
    ----------
    model : DecisionModel
    features : formula such as ``"~ age + C(site)"``, or a list of them by step
        What the rules may read. The last entry serves the remaining steps.
    method : {"tree", "linear", "q"}, default "tree"
        A tree or a linear rule on doubly robust scores; or Q-learning, which regresses
        the outcome model's fitted values on the features and takes the best.
    depth : int, default 2
        Of a tree. To depth 2 it is the best over all cuts (256 quantiles of a feature
        with more values); a deeper tree looks two levels ahead at each node.
    gamma : float, default 1
        Above 1, learn for the worst case under hidden confounding of this strength.
    confounded : step, list of steps or "all", optional
        As in `policy_bounds`.
    defer : bool, optional
        Let the rules leave decisions to usual practice, whose value is known whatever
        Γ is. By default, True if `gamma` is above 1. With both, the result defers
        everywhere unless the confidence limit on the worst-case gain shows a gain.
    cost : dict of action label to number or column name, optional
        In the outcome's units, discounted like it, and always counted against the
        action. A column holds each decision's cost, and must be known at the decision.
        A list gives an entry by step. A deferred decision costs what the action then
        taken does, plus any entry for `observed()`. The reported gain is net of costs,
        and observed practice is charged as a policy that always defers.
    budget : dict of action label to share, optional
        The largest share of the decisions that may get the action once the policy runs:
        at each step, under the histories that it produces, and with any sampling
        weights. A deferred decision counts as the action then taken. If observed
        practice exceeds the budget, it never replaces the rule.
    stationary : bool, default False
        Learn one rule for all steps, by policy iteration. It needs long data, and is
        best with a `pooled` outcome model. With "q" or "linear" and one categorical
        feature, such as ``"~ C(state)"``, the rule is a table. A budget then refers to
        the decisions of all steps together.
    min_leaf : int, optional
        The fewest decisions in a leaf: by default 1% of the step's, and 50 at most.
    gamma_power, basis, penalty, solver
        As in `policy_bounds`.
    sensitivity_model
        As in `policy_bounds`.
    level, n_boot, bootstrap, n_jobs, progress
        As in `policy_bounds`, for the comparison with observed practice. With
        `n_boot=0` no limits are reported, and the test of the gain uses 999 replicates.

    Returns
    -------
    LearnedPolicy
        It prints as rules, has `predict`, `summary` and `plot`, and goes into any
        analysis. There, a training episode is evaluated out of fold, which estimates
        the value of the learning procedure and not of the one rule. The intervals of
        its own `tidy` and `summary` cover the gain of the printed rule.

    Examples
    --------
    >>> import numpy as np
    >>> import pandas as pd
    >>> age, drug = np.mgrid[20:80, 0:10].reshape(2, -1)
    >>> trial = pd.DataFrame({"age": age, "drug": drug % 2})
    >>> trial["relief"] = trial.drug * np.where(trial.age < 50, 2, -1)
    >>> model = DecisionModel(trial, "drug ~ 1", "relief ~ I(age < 50)")
    >>> policy = learn_policy(model, "~ age")
    >>> print("\\n".join(str(policy).splitlines()[-4:]))
    if age <= 49.5:
        drug = 1  # n = 300 (50%)
    else:
        drug = 0  # n = 300 (50%)
    >>> policy.predict(pd.DataFrame({"age": [30, 70]})).tolist()
    [1, 0]
    """
    options = parse_options(locals())
    learner = _parse_learner(method, depth, min_leaf)
    if len(options.gammas) > 1:
        raise ConfsensError(
            "A policy is learned for one value of gamma. Give one, then pass the "
            "policy to compare_policies() to evaluate it at several."
        )
    context, (gamma,) = model.context, options.gammas
    defer = gamma > 1 if defer is None else validation.validate_flag("defer", defer)
    costs = parse_costs(cost, model, defer)
    objective = Objective(
        model.fits,
        model.outcome,
        gamma,
        cast(TightBound, options.bounds[0]),
        costs,
        parse_budget(budget, model),
        defer,
        options.solver,
        options.bootstrap.parallel,
        validation.validate_flag("stationary", stationary),
    )
    formulas = context.parse_right_sides("features", features)
    learner = choose_learner(model, formulas, learner, stationary)
    rules, shares = fit_rules(model, formulas, objective, learner)
    gain = estimate_gain(model, rules, objective, options)
    findings = tuple(check_objective(context, objective))
    if learner.method in ("q", "table"):
        formulas = [step.features.formula for step in rules._steps]
        findings += tuple(check_q_features(context, formulas))
    findings += gain.diagnostics.findings
    findings += tuple(
        check_gain(objective, n_boot > 0, gain.is_rejected, gain.is_unconfirmed)
    )
    diagnostics = replace(gain.diagnostics, findings=findings)
    diagnostics.issue_warnings()
    return_name = header.format_return_name(context)
    description = (
        *header.describe_model(context, model.fits, model.outcome),
        *describe_learner(objective, learner, rules._steps, return_name),
        *header.describe_confounding(
            context, options.confounding, basis, options.scale
        ),
    )

    def build_result(rejected: LearnedPolicy | None) -> LearnedPolicy:
        is_fallback, level = rejected is not None, options.bootstrap.level
        return LearnedPolicy(
            **(rules.defer_everywhere() if is_fallback else rules).__getstate__(),
            _id_columns=(context.settings.episode, context.settings.time),
            _header=description,
            _table=build_zero_gain(gain.table) if is_fallback else gain.table,
            _comparison=(
                *build_budget_blocks(
                    objective,
                    rules._steps[0],
                    objective.practice_shares if is_fallback else shares,
                ),
                build_gain_table(gain.table, objective, level, is_fallback),
            ),
            _conclusion=format_learning_conclusion(
                gain.table,
                objective,
                is_fallback,
                gain.is_unconfirmed,
                gain.no_verdict,
                return_name,
            ),
            _has_costs=bool(costs.by_action),
            diagnostics=diagnostics,
            rejected_candidate=rejected,
        )

    candidate = build_result(None)
    return build_result(candidate) if gain.is_rejected else candidate


def _parse_learner(method: Any, depth: Any, min_leaf: Any) -> Learner:
    method = validation.validate_choice("method", method, ["tree", "linear", "q"])
    if min_leaf is not None:
        min_leaf = validation.validate_integer("min_leaf", min_leaf, 1)
        if method != "tree":
            raise ConfsensError("min_leaf applies to method='tree' only. Remove it.")
    return Learner(method, validation.validate_integer("depth", depth, 0), min_leaf)

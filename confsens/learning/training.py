"""From the arguments of `learn_policy` to learned rules, their gain and findings."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from confsens import validation
from confsens.arrays import FloatArray, IntArray, take_rows
from confsens.data.context import FormulaContext
from confsens.data.declaration import expand_to_steps, list_entries
from confsens.data.episodes import EpisodeData, stack_stage_rows
from confsens.data.features import (
    Features,
    compute_fingerprints,
    read_covariates,
    read_features,
)
from confsens.diagnostics.checks import Finding, build_finding
from confsens.errors import ConfsensError, issue_warning
from confsens.formula.frames import convert_to_floats
from confsens.formula.parsing import Formula
from confsens.inference.limits import BoundCurves
from confsens.learning.budget import Budget
from confsens.learning.cut_search import BinnedFeatures, bin_features
from confsens.learning.induction import fit_policies
from confsens.learning.objective import Costs, Objective
from confsens.learning.policy import (
    LearnedRules,
    TrainingFolds,
    build_step_rule,
    make_evaluation_folds,
)
from confsens.learning.rule_fitting import Decisions, Learner, check_rule_size
from confsens.learning.rules import DEFER
from confsens.models.fits import read_responses
from confsens.policies.declarations import Observed

_DEFAULT_DEPTH = 2  # the greatest at which the search is exact


def parse_learner(
    method: str, depth: int | None, min_leaf: int | None, solver: str, sign: float
) -> Learner:
    method = validation.validate_choice("method", method, ["tree", "linear", "q"])
    if min_leaf is not None:
        min_leaf = validation.validate_integer("min_leaf", min_leaf, 1)
        if method != "tree":
            raise ConfsensError("min_leaf applies to method='tree' only. Remove it.")
    if depth is None:
        return Learner(method, _DEFAULT_DEPTH, min_leaf, solver, sign)
    depth = validation.validate_integer("depth", depth, 0)
    if method != "tree":
        issue_warning(
            f"depth applies to method='tree' only, so method={method!r} ignores "
            f"depth={depth}. Remove it."
        )
    return Learner(method, depth, min_leaf, solver, sign)


def parse_costs(
    cost: object, context: FormulaContext, data: EpisodeData, sign: float, defer: bool
) -> Costs:
    """Return the costs, with each column read at every step's decisions."""
    labels = context.action_labels
    codes: dict[Hashable, int] = {label: code for code, label in enumerate(labels)}
    if defer:
        codes[Observed()] = DEFER
    declared = _encode_keys(
        "cost",
        cost,
        codes,
        "action to cost (a number in the outcome's units, or a column name), such as "
        f"{{{labels[-1]!r}: 0.5}}",
        f"{validation.format_items(labels)} (and observed(), with defer=True)",
    )
    taken = [step.actions for step in data.steps[: data.n_decision_steps]]
    entries = {code: list_entries("A cost", each) for code, each in declared.items()}
    by_action = {
        code: [
            _read_cost(entry, context, t)
            for t, entry in enumerate(expand_to_steps("A cost", each, len(taken)))
        ]
        for code, each in entries.items()
    }
    return Costs(by_action, sign, context.settings.discount, taken, entries)


def parse_budget(budget: object, labels: Sequence[Hashable]) -> Budget:
    """Return the largest share of decisions for each budgeted action's code."""
    declared = _encode_keys(
        "budget",
        budget,
        {label: code for code, label in enumerate(labels)},
        "action to the largest share of decisions that may get it, such as "
        f"{{{labels[-1]!r}: 0.2}}",
        validation.format_items(labels),
    )
    limits = {
        code: validation.validate_number(
            f"The budget for {labels[code]!r}, a share of decisions,", share, 0, 1
        )
        for code, share in sorted(declared.items())
    }
    total = sum(limits.values())
    if len(limits) == len(labels) and total < 1 - 1e-12:
        raise ConfsensError(
            f"budget limits every action, and its shares sum to {total:g}, but every "
            "decision needs an action. Raise the shares, or remove one action's limit."
        )
    return limits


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
    """Return the cost at each row of `step`, which is 0 without a decision."""
    is_all = isinstance(context.get_decision_index(step), slice)
    mask = None if is_all else context.find_decisions(step)
    if not isinstance(entry, str):
        if np.ndim(entry):
            raise ConfsensError(
                "A cost must be a number or a column name, not an array. Add the "
                "values to the data as a column, and give its name."
            )
        cost = validation.validate_number("A cost", entry)
        return cost if mask is None else np.where(mask, cost, 0.0)
    context.leakage_checker.check_references("cost", [(entry, step)], step)
    view = replace(context.history.build_view([step]), required_mask=mask)
    costs = convert_to_floats(view.get_values(entry), entry, "cost column")
    return costs if mask is None else np.where(mask, costs, 0.0)


def learn_rules(
    context: FormulaContext,
    formulas: Sequence[Formula],
    objective: Objective,
    learner: Learner,
) -> tuple[LearnedRules, FloatArray]:
    """Return the rules, and their (limits, rules) shares of the budgeted actions."""
    groups, budget = objective.step_groups, objective.budget
    if objective.is_stationary:
        learner = _choose_stationary_learner(context, formulas, learner, len(groups[0]))
    folds = make_evaluation_folds(objective.fits.data, objective.fits.seed)
    encodings, decisions = zip(
        *_read_decisions(context, formulas, objective, learner, folds), strict=True
    )
    covariates = list(_bin_covariates(context, objective, decisions)) if budget else []
    rules_by_group = fit_policies(objective, learner, decisions, folds, covariates)
    labels = context.action_labels
    steps, fold_rules, shares = [], [], []
    for t, (*by_fold, final) in enumerate(rules_by_group):
        shares.append(decisions[t].compute_shares(final.rule, budget, final.weights))
        location = f" at step {t + 1}" if len(groups) > 1 else ""
        decisions[t].check_budget(budget, shares[-1], final.weights, labels, location)
        values, action = decisions[t].features, context.specs[t].action
        if not values.shape[1]:  # without a decision, the rule defers on every row
            values = np.zeros((len(values), len(context.actions[t])))
        steps.append(build_step_rule(final.rule, encodings[t], values, action, labels))
        fold_rules.append(tuple(weighted.rule for weighted in by_fold))
    fingerprints = compute_fingerprints(context, formulas)
    training = TrainingFolds(fingerprints, folds, tuple(fold_rules))
    learned = LearnedRules(
        learner.method, tuple(steps), objective.is_stationary, training
    )
    return learned, np.transpose(shares)


def _choose_stationary_learner(
    context: FormulaContext, formulas: Sequence[Formula], learner: Learner, n_steps: int
) -> Learner:
    """Replace a linear or Q rule on one categorical term by a table."""
    formula = formulas[0]
    if any(other.right_side != formula.right_side for other in formulas):
        raise ConfsensError(
            "A stationary policy has one rule, so give one formula as features."
        )
    if n_steps > 1 and not context.timeline.is_long:
        raise ConfsensError(
            "A stationary policy reads the same columns at every step, so it requires "
            "long data. Pass episode= and time= to DecisionModel."
        )
    if learner.method == "tree" or [*map(len, formula.terms)] != [1]:
        return learner
    features, _ = read_features(context, formula, [0], use_dummies=False)
    return replace(learner, method="table") if features.levels else learner


def _read_decisions(
    context: FormulaContext,
    formulas: Sequence[Formula],
    objective: Objective,
    learner: Learner,
    episode_folds: IntArray,
) -> Iterator[tuple[Features, Decisions]]:
    """Yield the feature encoding and the decisions of each rule."""
    fits, use_dummies = objective.fits, learner.method in ("linear", "q")

    def read_steps(
        formula: Formula, steps: Sequence[int]
    ) -> tuple[Features, FloatArray]:
        def check_width(column_count: int) -> None:
            if use_dummies:
                check_rule_size(len(objective.get_options(steps[0])), column_count + 1)

        return read_features(context, formula, steps, use_dummies, check_width)

    stacked_by_text: dict[str, tuple[Features, FloatArray]] = {}
    for steps in objective.step_groups:
        t, transitions = steps[0], fits.data.transitions
        formula, stacked = formulas[t], None
        if transitions is None or not t:
            encoding, values = read_steps(formula, steps)
        else:
            # A pooled outcome model applies this step's rule at every later decision.
            if formula.text not in stacked_by_text:
                later_steps = tuple(range(1, objective.costs.n_steps))
                stacked_by_text[formula.text] = read_steps(formula, later_steps)
            encoding, stacked = stacked_by_text[formula.text]
            start, stop = transitions.starts[t : t + 2] - transitions.starts[1]
            values = np.ascontiguousarray(stacked[:, start:stop])
        data = [fits.steps[step] for step in steps]
        episodes, taken = read_responses(fits.data, steps, None)
        if stacked is not None:
            stacked = take_rows(stacked, stack_stage_rows(fits.steps[1:], None))
        decisions = Decisions(
            take_rows(values, stack_stage_rows(data, None)),
            tuple(map(len, encoding.levels.values())),
            np.concatenate([fits.weights[rows] for rows in episodes]),
            np.concatenate([episode_folds[rows] for rows in episodes]),
            objective.get_options(t),
            np.hstack([objective.find_supported(step) for step in steps]),
            np.concatenate(taken),
            stacked,
        )
        yield encoding, decisions


def _bin_covariates(
    context: FormulaContext, objective: Objective, decisions: Sequence[Decisions]
) -> Iterator[BinnedFeatures]:
    """Yield each step's distinct covariates and features, for `Occupancy`."""
    for steps, group in zip(objective.step_groups, decisions, strict=True):
        ends = np.cumsum([objective.fits.steps[t].decision_count for t in steps])
        by_step = np.split(group.features, ends[:-1], axis=1)
        for t, features in zip(steps, by_step, strict=True):
            encoding, covariates = read_covariates(context, t)
            features = objective.fits.steps[t].expand_decisions(features, 0)
            values = np.vstack([covariates, features])
            is_categorical = np.append(encoding.is_categorical, group.is_categorical)
            distinct = [*{row.tobytes(): i for i, row in enumerate(values)}.values()]
            yield bin_features(values[distinct], is_categorical[distinct])


def check_rules(
    context: FormulaContext, objective: Objective, rules: LearnedRules
) -> Iterator[Finding]:
    """Report where positivity restricted the rules, and what their scores include."""
    for group in objective.step_groups:
        steps = [t for t in group if objective.fits.steps[t].decision_count]
        if not steps:
            continue
        by_step = [1 - objective.find_supported(t).mean(axis=1) for t in steps]
        worst = int(np.argmax([fractions.max() for fractions in by_step]))
        t, fractions = steps[worst], by_step[worst]
        if fractions.any():
            option = objective.get_options(t)[int(fractions.argmax())]
            yield build_finding(
                "restricted_action",
                step=t + 1,
                column=context.specs[t].action,
                label=context.action_labels[option],
                fraction=fractions.max(),
            )
    if objective.costs.by_action:
        yield build_finding("costs_included")
    last_step = objective.costs.n_steps - 1
    sensitivity = objective.sensitivity
    # A memoryless worst case is monotone in the later values, so induction is exact.
    is_exact = sensitivity.is_memoryless and not objective.is_stationary
    is_early = any(t < last_step for t in sensitivity.steps) and not is_exact
    if objective.gamma > 1 and (
        is_early or (sensitivity.covers_drop_out and last_step)
    ):
        yield build_finding("heuristic_robust_policy")
    # Q-learning can use only the columns that the outcome model reads.
    for t, step in enumerate(rules._steps if rules._method in ("q", "table") else ()):
        outcome = context.restrict_formula(
            context.specs[t].outcome, t, may_read_action=True
        )
        modelled = set(outcome.list_references(t))
        references = step.features.formula.list_references(t)
        if columns := [each[0] for each in references if each not in modelled]:
            distinct = list(dict.fromkeys(columns))
            yield build_finding("unmodelled_feature", step=t + 1, columns=distinct)


@dataclass(frozen=True, eq=False)
class Gain:
    """The out-of-fold value of the rules minus that of observed practice, net of costs.

    If the objective requires a positive worst-case gain and the confidence limit does
    not show one, the rules are `is_rejected`. If observed practice exceeds the budget,
    it cannot replace them, and they are `is_unconfirmed` instead. With a
    `withheld_reason`, the comparison allows no conclusion.
    """

    curves: BoundCurves
    has_limits: bool
    is_rejected: bool
    is_unconfirmed: bool
    withheld_reason: Finding | None

    def build_zero_curves(self) -> BoundCurves:
        """Return the gain of observed practice itself. Missing limits stay missing."""

        def set_to_zero(values: FloatArray) -> FloatArray:
            return np.where(np.isnan(values), np.nan, 0.0)

        return replace(
            self.curves.map_values(set_to_zero),
            std_error_lower=set_to_zero(self.curves.std_error_lower),
            std_error_upper=set_to_zero(self.curves.std_error_upper),
        )


def combine_limits(
    out_of_fold: BoundCurves, in_sample: BoundCurves, has_limits: bool
) -> BoundCurves:
    """Return `out_of_fold` with intervals that contain those of `in_sample`, or none.

    The folds' rules have less training data, so they understate the final rule's gain.
    The final rule overstates it on its own training data.
    """
    limits = {
        "ci_lower": np.minimum(out_of_fold.ci_lower, in_sample.ci_lower),
        "ci_upper": np.maximum(out_of_fold.ci_upper, in_sample.ci_upper),
        "joint_ci_lower": np.minimum(
            out_of_fold.joint_ci_lower, in_sample.joint_ci_lower
        ),
        "joint_ci_upper": np.maximum(
            out_of_fold.joint_ci_upper, in_sample.joint_ci_upper
        ),
    }
    if not has_limits:
        limits = {name: np.full_like(x, np.nan) for name, x in limits.items()}
    return replace(out_of_fold, **limits, raw_limits=None)


def check_gain(objective: Objective, gain: Gain) -> Iterator[Finding]:
    """Report what the limits on the gain cover, and whether it selected the rule."""
    if gain.has_limits:
        yield build_finding("limits_cover_final_rule")
    if gain.is_unconfirmed:
        yield build_finding("unconfirmed_budget_rule")
    is_tested = objective.requires_gain and objective.is_practice_feasible
    if is_tested and not gain.is_rejected:
        yield build_finding("selected_on_gain")

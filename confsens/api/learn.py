"""`learn_policy`: the policy with the best value, or the best bound on it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

from confsens.api.arguments import parse_options
from confsens.api.learn_arguments import parse_budget, parse_costs
from confsens.api.learn_gain import build_zero_gain, estimate_gain
from confsens.api.learn_rules import choose_learner, fit_rules
from confsens.api.learned import LearnedPolicy
from confsens.api.model import DecisionModel
from confsens.diagnostics.learning_checks import (
    check_gain,
    check_objective,
    check_q_features,
)
from confsens.errors import ConfsensError
from confsens.learning.backward import (
    Learner,
)
from confsens.learning.objective import Objective
from confsens.reporting import header
from confsens.reporting.learning import (
    build_budget_blocks,
    build_gain_table,
    describe_learner,
    format_learning_conclusion,
)
from confsens.sensitivity.tight import TightBound
from confsens.spec import validation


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

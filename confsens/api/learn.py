"""`learn_policy`, its result `LearnedPolicy`, and `load_policy`."""

import os
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import pandas as pd

from confsens.api.analysis import Analysis, analyze, prepare_inputs, run_methods
from confsens.api.model import DecisionModel
from confsens.api.plan import (
    Plan,
    Powers,
    Steps,
    parse_contrasts,
    parse_intervals,
    parse_methods,
)
from confsens.api.result import Diagnostics
from confsens.api.results import tabulate_analysis
from confsens.data.context import FormulaContext
from confsens.data.features import build_decision_view, check_complete_history
from confsens.diagnostics.checks import Finding, build_finding
from confsens.errors import ConfsensError
from confsens.formula.frames import NewData, coerce_new_data
from confsens.inference.bootstrap import DEFAULT_REPLICATES
from confsens.inference.limits import BoundCurves
from confsens.learning import training
from confsens.learning.objective import Objective
from confsens.learning.policy import LearnedRules, StepRule
from confsens.learning.rules import DEFER, LinearRule
from confsens.learning.training import Gain
from confsens.policies.declarations import Observed
from confsens.reporting import learning as reporting
from confsens.reporting.summary import Block, KeyValueBlock, Summary, TextBlock
from confsens.reporting.wording import (
    describe_confounding,
    describe_intervals,
    format_return_name,
)
from confsens.sensitivity.tight import TightBound
from confsens.validation import validate_flag, validate_integer, validate_step

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def learn_policy(
    model: DecisionModel,
    features: str | Sequence[str],
    method: str = "tree",
    depth: int | None = None,
    gamma: float = 1,
    confounded: Steps = None,
    defer: bool | None = None,
    cost: Mapping[Any, float | str | Sequence[float | str]] | None = None,
    *,
    budget: Mapping[Any, float] | None = None,
    stationary: bool = False,
    sensitivity_model: str = "rosenbaum",
    min_leaf: int | None = None,
    gamma_power: Powers = None,
    confounder_type: str = "persistent",
    basis: str | Sequence[str] | None = None,
    penalty: float = 0.0,
    solver: str = "cvxpy",
    level: float = 0.95,
    n_boot: int = 999,
    bootstrap: str = "auto",
    n_jobs: int = 1,
    progress: bool | None = None,
    interval: str = "bootstrap",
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
    depth : int, optional
        Of a tree; by default 2. To depth 2 it is the best over all cuts (256 quantiles
        of a feature with more values); a deeper tree looks two levels ahead at each
        node. The other methods ignore it, with a warning.
    gamma : float, default 1
        Above 1, learn for the worst case under hidden confounding of this strength.
    confounded : step, "all", "censoring", or a list of them, optional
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
    sensitivity_model, confounder_type
        As in `policy_bounds`.
    level, interval, n_boot, bootstrap, n_jobs, progress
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
    methods = parse_methods(
        model,
        gamma=gamma,
        confounded=confounded,
        basis=basis,
        solver=solver,
        sensitivity_model=sensitivity_model,
        gamma_power=gamma_power,
        confounder_type=confounder_type,
        penalty=penalty,
    )
    intervals = parse_intervals(level, n_boot, bootstrap, n_jobs, progress, interval)
    context, sign = model.context, 1.0 if model.higher_is_better else -1.0
    learner = training.parse_learner(method, depth, min_leaf, methods.solver, sign)
    if len(methods.gammas) > 1:
        raise ConfsensError(
            "A policy is learned for one value of gamma. Give one, then pass the "
            "policy to compare_policies() to evaluate it at several."
        )
    (gamma,) = methods.gammas
    defer = gamma > 1 if defer is None else validate_flag("defer", defer)
    objective = Objective(
        model.fits,
        model.outcome,
        gamma,
        cast(TightBound, methods.estimators[0]),
        training.parse_costs(cost, context, model.fits.data, sign, defer),
        training.parse_budget(budget, model.actions),
        defer,
        methods.solver,
        intervals.parallel,
        validate_flag("stationary", stationary),
    )
    formulas = context.parse_right_sides("features", features)
    rules, shares = training.learn_rules(context, formulas, objective, learner)
    methods = replace(
        methods, gammas=tuple(sorted({1.0, gamma})), estimators=(objective.bound,)
    )
    plan = Plan(model, parse_contrasts(rules, Observed()), methods, intervals)
    analysis, gain = _estimate_gain(plan, rules, objective)
    findings = (
        *training.check_rules(context, objective, rules),
        *analysis.diagnostics.findings,
        *training.check_gain(objective, gain),
    )
    diagnostics = replace(analysis.diagnostics, findings=findings)
    diagnostics.issue_warnings()
    return_name = format_return_name(context)
    table = _tabulate_curves(analysis, gain.curves)
    report = reporting.GainReport(objective, gain, table, intervals.level, return_name)
    candidate = LearnedPolicy(
        rules._method,
        rules._steps,
        rules._is_stationary,
        rules._training,
        _id_columns=(context.settings.episode, context.settings.time),
        _header=(
            *analysis.model_lines,
            *reporting.describe_learner(objective, learner, rules, return_name),
            *describe_confounding(context, model.outcome, methods.sensitivity, basis),
            (
                "Intervals",
                describe_intervals(
                    analysis.results[0].options if gain.has_limits else intervals
                ),
            ),
        ),
        _table=table,
        _comparison=report.build_blocks(rules._steps[0], shares),
        _conclusion=report.format_conclusion(),
        _has_costs=bool(objective.costs.by_action),
        diagnostics=diagnostics,
        rejected_candidate=None,
    )
    if not gain.is_rejected:
        return candidate
    report = replace(report, is_fallback=True)
    return replace(
        candidate.defer_everywhere(),
        _table=_tabulate_curves(analysis, gain.build_zero_curves()),
        _comparison=report.build_blocks(rules._steps[0], objective.practice_shares),
        _conclusion=report.format_conclusion(),
        rejected_candidate=candidate,
    )


def _estimate_gain(
    plan: Plan, rules: LearnedRules, objective: Objective
) -> tuple[Analysis, Gain]:
    """Run `plan` out of fold, and for any limits on the final rules in sample too."""
    has_limits = plan.intervals.n_boot > 0 or plan.intervals.is_wald
    if objective.requires_gain and not has_limits:
        # n_boot=0 omits the reported limits, but must not change the returned policy.
        intervals = replace(plan.intervals, n_boot=DEFAULT_REPLICATES, kind="auto")
        plan = replace(plan, intervals=intervals)
    analysis = analyze(plan, issues_warnings=False)
    analyses = [analysis]
    if has_limits or objective.requires_gain:
        final = parse_contrasts(rules.drop_fold_rules(), Observed())
        inputs = prepare_inputs(replace(plan, policies=final))
        # Only errors matter here, and imbalance is never one.
        run = run_methods(inputs, plan.methods.estimators, checks_balance=False)
        analyses.append(replace(analysis, results=tuple(run.results)))
    # The point bound accepts a harmful rule too often where the bound is sharp.
    has_failed = objective.requires_gain and any(
        each.find_best_term(objective.gamma, objective.sign > 0) is None
        for each in analyses
    )
    curves = [each.results[0].curves for each in analyses]
    return analysis, Gain(
        training.combine_limits(curves[0], curves[-1], has_limits),
        has_limits,
        is_rejected=has_failed and objective.is_practice_feasible,
        is_unconfirmed=has_failed and not objective.is_practice_feasible,
        withheld_reason=analysis.find_withheld_reason(0),
    )


def _tabulate_curves(analysis: Analysis, curves: BoundCurves) -> pd.DataFrame:
    result = replace(analysis.results[0], selected_curves=curves)
    return tabulate_analysis(replace(analysis, results=(result,)))


def load_policy(
    path: str | os.PathLike[str],
    *,
    functions: Mapping[str, Callable[..., Any]] | None = None,
) -> LearnedPolicy:
    """Read a policy that `LearnedPolicy.to_json` wrote.

    Neither loading nor predicting runs code from the file. Its expressions may use only
    columns, constants, operators, a fixed list of functions, and `functions`.

    Parameters
    ----------
    path : str or path-like
    functions : dict of name to function, optional
        Your own functions that the feature formulas call. The file has only their
        names, and it determines their arguments.

    Returns
    -------
    LearnedPolicy
        It predicts and prints as the original does. It cannot identify its training
        episodes, so an analysis evaluates it as a fixed rule, which is optimistic on
        the training data. `tidy` and `summary` report the gain recorded at training.

    Raises
    ------
    ConfsensError
        If the file is damaged, has a newer format version, or calls a function that is
        not in `functions`.
    """
    from confsens.api.policy_files import read_policy  # imports msgspec

    functions = {} if functions is None else functions
    if not isinstance(functions, Mapping) or not all(map(callable, functions.values())):
        raise ConfsensError(
            "functions must be a dict of name to function, such as {'bmi': bmi}."
        )
    return read_policy(path, functions)


@dataclass(frozen=True, eq=False, repr=False)
class LearnedPolicy(LearnedRules):
    """A policy from `learn_policy`. Print it for its rules, or pass it to an analysis.

    It is immutable, can be pickled or stored with `to_json`, and holds no row of the
    data.

    Attributes
    ----------
    diagnostics : Diagnostics
        Those of the learned rule's comparison with observed practice.
    rejected_candidate : LearnedPolicy or None
        If the learned rule showed no worst-case gain, that rule. This policy then
        defers everywhere.
    """

    _id_columns: tuple[Hashable, Hashable]
    _header: tuple[tuple[str, str], ...]
    _table: pd.DataFrame
    _comparison: tuple[Block, ...]
    _conclusion: str
    _has_costs: bool
    diagnostics: Diagnostics
    rejected_candidate: LearnedPolicy | None

    def check_evaluation(
        self, name: Hashable, context: FormulaContext, n_steps: int
    ) -> Iterator[Finding]:
        """Report what an analysis of these data evaluates, and what it omits."""
        if self.rejected_candidate is not None:
            yield build_finding("usual_practice_returned", name=name)
            return
        yield from super().check_evaluation(name, context, n_steps)
        if self._has_costs:
            yield build_finding("costs_excluded")

    def predict(self, new_data: NewData, step: int | None = None) -> pd.Series:
        """Apply the printed rule to any rows.

        Parameters
        ----------
        new_data : DataFrame, dict, or list of dicts or named tuples
            A row for each decision, with the columns that the features read. Or whole
            episodes of long data, as history terms need: their rows at `step` are used.
            A dict is one row, or maps each column to its values.
        step : int, optional
            Whose rule to apply; by default 1. It is never inferred from a time column.
            A stationary policy accepts any step, and by default labels every row.
            If it has history terms, ``step=1`` declares that rows without earlier rows
            are first decisions.

        Returns
        -------
        pandas.Series
            An action's label for each decision, on the index of `new_data`. Where the
            policy leaves the decision to usual practice it holds "defer" (or
            "(defer)", if an action has that name).
        """
        all_steps = step is None and self._is_stationary
        step = 1 if step is None else step
        learned = self._get_step_rule(step)
        formula = learned.features.formula
        frame = coerce_new_data(new_data, [*formula.columns, *self._id_columns])
        view = build_decision_view(
            frame, formula, int(step) - 1, *self._id_columns, all_steps=all_steps
        )
        if formula.has_history_terms:
            check_complete_history(
                view, learned.features.time_grid, *self._id_columns, all_steps
            )
        order = np.argsort(view.rows)
        decisions = learned.rule.predict_actions(learned.features.evaluate(view))[order]
        codes, distinct = pd.factorize(decisions)
        labels = pd.Series([self._get_label(code) for code in distinct]).take(codes)
        return labels.set_axis(frame.index[view.rows[order]]).rename(learned.action)

    def coefficients(self, step: int = 1) -> pd.DataFrame:
        """Return a linear or Q rule's coefficients: terms by options."""
        learned = self._get_step_rule(step)
        if self._method in ("tree", "table"):
            raise ConfsensError(
                f"A {self._method} has no coefficients. Print it for its rules."
            )
        if self.rejected_candidate is not None:
            raise ConfsensError(
                "This policy defers everywhere, so it has no coefficients. Use "
                "rejected_candidate.coefficients() for those of the rejected rule."
            )
        if not isinstance(learned.rule, LinearRule):
            raise ConfsensError(f"The rule at step {step} is a tree. Print the policy.")
        table = reporting.build_coefficient_table(learned, learned.rule)
        return table.rename(columns=self._get_label)

    def tidy(self) -> pd.DataFrame:
        """Return the gain over observed practice, net of any costs.

        The columns are those of `compare_policies`. The estimate and the bounds are out
        of fold, and the limits cover the printed rule's gain. If the candidate was
        rejected, the gain is exactly 0; see `rejected_candidate.tidy()`.
        """
        return self._table.copy()

    def summary(self) -> Summary:
        """Return a report to print; it also has `as_html()` and `as_latex()`."""
        blocks: list[Block] = [
            KeyValueBlock(self._header),
            *reporting.build_rule_blocks(self._steps, self._method),
            TextBlock([reporting.LOADED_POLICY_TEXT] if self._training is None else []),
            *self._comparison,
            *self.diagnostics.build_blocks([self._conclusion]),
        ]
        return Summary("A learned policy", blocks)

    def as_latex(self) -> str:
        """Return the summary as LaTeX."""
        return self.summary().as_latex()

    def to_json(self, path: str | os.PathLike[str]) -> None:
        """Write the policy to a JSON file that `load_policy` reads, atomically.

        The file holds the rules, the fitted features and the recorded gain, and no
        training rows. Your own functions in a formula are stored by name only.

        Raises
        ------
        ConfsensError
            If `load_policy` could not read the policy back. Nothing is written.
        PermissionError
            If `path` is read-only. A file with another owner or with hard links keeps
            them, and so is overwritten in place.
        """
        from confsens.api.policy_files import write_policy  # imports msgspec

        write_policy(self, path)

    def plot(self, ax: Axes | None = None, *, step: int = 1) -> Axes:
        """Draw one step's rule on `ax`, or on a new figure, and return the axes."""
        learned = self._get_step_rule(step)
        suffix = (
            f" at step {step} of {len(self._steps)}" if len(self._steps) > 1 else ""
        )
        return reporting.plot_rule(learned, f"The {self!r}{suffix}", ax)

    def _get_step_rule(self, step: int) -> StepRule:
        if self._is_stationary:
            validate_integer("step", step, 1)
            return self._steps[0]
        return self._steps[validate_step("step", step, len(self._steps))]

    def _get_label(self, code: int) -> Any:
        labels = self._steps[0].action_labels
        if code != DEFER:
            return labels[code]
        return "(defer)" if "defer" in labels else "defer"

    def _build_rule_summary(self) -> Summary:
        blocks = reporting.build_rule_blocks(self._steps, self._method)
        if self.rejected_candidate is not None:
            blocks.append(TextBlock([self._conclusion]))
        return Summary(f"A {self!r}", blocks)

    def _repr_html_(self) -> str:
        return self._build_rule_summary().as_html()

    def __str__(self) -> str:
        return self._build_rule_summary().as_text()

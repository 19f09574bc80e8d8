"""`analyze`: from a plan to every method's estimates, with their diagnostics."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import chain, compress, product

import numpy as np
import pandas as pd

from confsens import validation
from confsens.api.model import DecisionModel, EpisodeIndex, build_episode_index
from confsens.api.plan import (
    ARM_NAMES,
    TARGET_NAMES,
    Methods,
    Plan,
    PolicySet,
    TargetPlan,
    list_settings,
)
from confsens.api.result import Diagnostics
from confsens.arrays import FloatArray
from confsens.data.covariates import BalanceTerms
from confsens.data.episodes import MAX_UNSUPPORTED, EvaluatedPolicy, Outcome
from confsens.data.modifiers import EffectModifiers, Subgroup, read_modifiers
from confsens.diagnostics.balance import (
    check_imbalance,
    find_worst_balance,
    measure_balance,
    measure_propensity_distributions,
)
from confsens.diagnostics.checks import (
    Finding,
    build_finding,
    check_action_memory,
    check_data,
    check_estimates,
    check_variance_shares,
    find_unexplained_actions,
    find_wide_margins,
    list_basis_findings,
    measure_clipping,
    measure_variance_shares,
    run_basis_checks,
)
from confsens.diagnostics.memory import check_memory
from confsens.diagnostics.overlap import MIN_ESS_FOR_VERDICT, diagnose_policy
from confsens.errors import (
    ConfsensError,
    DataError,
    LimitError,
    OverlapError,
    PolicyError,
)
from confsens.estimators.base import Estimator
from confsens.estimators.horizons import add_modifiers
from confsens.estimators.scores import FitLog
from confsens.estimators.weights import (
    compute_effective_size,
    continue_absorbing_actions,
)
from confsens.inference.axes import Axis
from confsens.inference.estimand import Estimand, build_estimand
from confsens.inference.estimate import DIFFERENCE
from confsens.inference.estimation import Estimation, resolve_bootstrap, run_estimation
from confsens.inference.sampling_error import count_arms
from confsens.inference.target import (
    Group,
    Target,
    measure_outside_share,
    restrict_to_arm,
)
from confsens.learning.policy import LearnedRules
from confsens.models.fits import NuisanceFits
from confsens.models.folds import FoldContext, FoldSet
from confsens.policies.declarations import GracePeriod
from confsens.policies.evaluation import Policy, list_nested_policies
from confsens.policies.terms import add_policy_terms
from confsens.reporting.messages import ERRORS, format_findings, format_overlap_error
from confsens.reporting.wording import (
    describe_confounding,
    describe_methods,
    describe_model,
    describe_population,
    describe_solver,
    format_population,
)
from confsens.sensitivity.model import Bound
from confsens.validation import ROSENBAUM

_REFUSALS = (DataError, LimitError, OverlapError)


@dataclass(frozen=True, eq=False)
class Cell:
    """One policy or effect, in one group.

    Attributes
    ----------
    labels : dict of column to value
        Its entries in a table.
    policies : tuple of names
        Its policy, and then any baseline.
    qualifier : str
        The words that follow its name in a sentence, such as " among the treated".
    """

    labels: Mapping[str, Hashable]
    policies: tuple[Hashable, ...]
    qualifier: str

    @property
    def name(self) -> Hashable:
        """What the diagnostics call it."""
        first, *others = self.labels.values()
        return f"{first} where {others[0]}" if others else first


@dataclass(frozen=True, eq=False)
class Analysis:
    """A finished analysis, which is all that a result reads.

    Its terms are by the axis's value, then by cell, then by a coefficient of `by=`.

    Attributes
    ----------
    results : tuple of Estimation
        One for each method.
    withheld : dict of cell index to Finding
        Why the weights allow no conclusion about a cell.
    settings : dict
        The declared arguments, which pooling compares.
    population, qualifier : str
        Describe the target as a header line and as a phrase. Empty for everyone.
    model_lines, method_lines : tuple of pairs
        The start and the end of the summary's header.
    """

    results: tuple[Estimation, ...]
    cells: tuple[Cell, ...]
    gammas: tuple[float, ...]
    diagnostics: Diagnostics
    withheld: Mapping[int, Finding]
    settings: Mapping[str, object]
    population: str
    qualifier: str
    model_lines: tuple[tuple[str, str], ...]
    method_lines: tuple[tuple[str, str], ...]
    episode_index: EpisodeIndex
    subgroups: tuple[Subgroup, ...]
    modifiers: tuple[EffectModifiers, ...]

    @property
    def axis(self) -> Axis:
        return self.results[0].axis

    @property
    def scale(self) -> str:
        return self.results[0].scale

    @property
    def baseline(self) -> tuple[Hashable, ...]:
        return self.cells[0].policies[1:]

    @property
    def verdict_result(self) -> Estimation:
        """The first method that has bounds, or else the first method."""
        return max(self.results, key=lambda each: each.estimand.is_confounded)

    @cached_property
    def terms(self) -> list[Cell]:
        """A cell for each term, with the labels of its coefficient and axis value."""
        cells, axis = self.cells, self.axis
        if self.modifiers:
            cells = [
                replace(
                    cell, labels=_label_coefficient(cell, name, bool(self.subgroups))
                )
                for cell in cells
                for name in self.modifiers[0].names
            ]
        if axis.name is None:
            return list(cells)
        return [
            Cell(
                {**cell.labels, axis.name: value},
                cell.policies,
                cell.qualifier + axis.format_value(value),
            )
            for value, cell in product(axis.values, cells)
        ]

    @property
    def index(self) -> pd.DataFrame:
        """The labels of each term."""
        return pd.DataFrame([term.labels for term in self.terms])

    def select_value(self, index: int) -> Analysis:
        """Return the analysis at one value of its axis."""
        suffix = self.axis.format_value(self.axis.values[index])
        return replace(
            self,
            results=tuple(result.select_value(index) for result in self.results),
            cells=tuple(replace(c, qualifier=c.qualifier + suffix) for c in self.cells),
        )

    def find_withheld_reason(self, term: int) -> Finding | None:
        """Return why `term` allows no verdict, selection or acceptance, if so."""
        size = len(self.modifiers[0].names) if self.modifiers else 1
        reason = self.withheld.get(term // size % len(self.cells))
        if reason is None and not self.verdict_result.curves.is_estimable[term]:
            return build_finding("inestimable_terms")
        return reason

    def find_best_term(self, gamma: float, higher_is_better: bool) -> int | None:
        """Return the contrast whose joint limit at `gamma` shows the largest gain."""
        result, is_ratio = self.verdict_result, self.scale != DIFFERENCE
        curves, column = result.curves, result.gammas.index(gamma)
        gains = curves.joint_ci_lower[:, column] - is_ratio
        if not higher_is_better:
            gains = is_ratio - curves.joint_ci_upper[:, column]
        # A policy that equals the baseline has a gain of 0 up to rounding error.
        returns = result.estimand.outcome.uncensored_returns
        tolerance = 1e-12 * (1 if is_ratio else np.abs(returns).max())
        candidates = [
            term
            for term, gain in enumerate(gains)
            if gain > tolerance and self.find_withheld_reason(term) is None
        ]
        return max(candidates, key=gains.__getitem__, default=None)


@dataclass(frozen=True, eq=False)
class MethodRun:
    """The results of the methods that shared `inputs`, and the checks before them."""

    inputs: Inputs
    results: Sequence[Estimation]
    diagnostics: Diagnostics


def analyze(plan: Plan, issues_warnings: bool = True) -> Analysis:
    """Run `plan`, check its results, and warn of what puts them in doubt."""
    model, methods, target = plan.model, plan.methods, plan.target
    settings = list_settings(plan)
    evaluated = evaluate_policies(model, plan.policies)
    if not plan.axis.values:
        singles = [(policy,) for policy in evaluated.values()]
        folds = FoldSet(model.fits, model.fits.splits)
        estimand = build_estimand(folds, model.outcome, methods.estimators[0], singles)
        plan = replace(plan, axis=plan.axis.choose_values(estimand))
    run, cells = _run_all_methods(plan, evaluated), list_cells(plan)
    diagnostics, indices = run.diagnostics, plan.axis.checked_indices
    for index in indices:
        # The checks are on the scale of the returns.
        checked = [r.select_value(index).replace_scale(DIFFERENCE) for r in run.results]
        suffix = plan.axis.format_value(plan.axis.values[index])
        names = [f"{c.name}{suffix}" if len(indices) > 1 else c.name for c in cells]
        diagnostics = _diagnose_results(diagnostics, names, checked, methods)
    diagnostics = diagnose_clipping(diagnostics, cells, [r.estimand for r in checked])
    diagnostics = diagnostics.add_findings(_check_confounder_type(model, checked))
    fits, sizes = run.inputs.model.fits, _measure_cell_sizes(checked[0].estimand)
    diagnostics = replace(diagnostics, cell_ess=float(sizes.min()))
    analysis = Analysis(
        tuple(run.results),
        cells,
        methods.gammas,
        diagnostics,
        _find_withheld_verdicts(cells, diagnostics.findings, sizes),
        settings,
        _describe_population(run.inputs),
        format_population(target.name, target.trim),
        tuple(describe_model(model.context, fits, run.inputs.model.outcome)),
        (
            *describe_confounding(
                model.context,
                checked[0].estimand.outcome,
                methods.sensitivity,
                methods.basis,
            ),
            *describe_methods(run.results, diagnostics.solver),
        ),
        build_episode_index(model.context),
        target.subgroups,
        tuple(run.inputs.modifiers),
    )
    last_terms = analysis.terms[-len(checked[0].curves.estimate) :]
    if inestimable := list(compress(last_terms, ~checked[0].curves.is_estimable)):
        names = [term.name for term in inestimable]
        unit = "episode" if fits.data.clusters is None else "cluster"
        finding = build_finding("inestimable_terms", names=names, unit=unit)
        analysis = replace(analysis, diagnostics=diagnostics.add_findings([finding]))
    if issues_warnings:
        analysis.diagnostics.issue_warnings()
    return analysis


def run_methods(
    inputs: Inputs, estimators: Sequence[Estimator], checks_balance: bool = True
) -> MethodRun:
    """Require overlap and a valid bootstrap, and then estimate."""
    plan, methods = inputs.plan, inputs.plan.methods
    balance = inputs.measure_balance() if checks_balance else None
    diagnostics = inputs.diagnose_overlap(estimators, balance)
    inputs.require_valid(diagnostics)
    estimands = list(map(inputs.build_estimand, estimators))
    options = [resolve_bootstrap(plan.intervals, each) for each in estimands]
    results = [
        run_estimation(
            [each], plan.axis, methods.gammas, resolved, plan.scale, methods.solver
        )
        for each, resolved in zip(estimands, options, strict=True)
    ]
    return MethodRun(inputs, results, diagnostics)


def diagnose_clipping(
    diagnostics: Diagnostics, cells: Sequence[Cell], estimands: Sequence[Estimand]
) -> Diagnostics:
    """Add how far `min_propensity` and `max_weight` moved each estimate, if at all."""
    overlap, fits = diagnostics.overlap, estimands[0].fits
    if not overlap.clipped.any() or not np.isfinite(overlap.max_weight).all():
        return diagnostics
    is_set = {
        "min_propensity": fits.min_propensity > 0,
        "max_weight": fits.max_weight < np.inf,
    }
    option, rows, findings = " or ".join(filter(is_set.get, is_set)), [], []
    for estimand in estimands:
        method = estimand.estimator.name
        for cell, before, after in zip(cells, *measure_clipping(estimand), strict=True):
            is_involved = [name in cell.policies for name in overlap.policy]
            count = int(overlap.clipped[is_involved].sum())
            rows.append((cell.name, method, count, before, after, after - before))
            if count:
                values = {"name": cell.name, "count": count, "option": option}
                findings.append(build_finding("clipped_weights", **values))
    columns = ["name", "method", "clipped", "unclipped", "estimate", "moved"]
    clipping = pd.DataFrame(rows, columns=columns)
    return replace(diagnostics.add_findings(findings), clipping=clipping)


def list_cells(plan: Plan) -> tuple[Cell, ...]:
    target, cells = plan.target, []
    for names, subgroup in product(plan.policies.contrasts, target.subgroups or [None]):
        labels = {"policy": names[0]}
        qualifier = format_population(target.name, target.trim)
        if plan.policies.is_effect:
            labels = {"term": TARGET_NAMES.get(target.name, target.name)}
        if subgroup is not None:
            labels["term" if plan.policies.is_effect else "subgroup"] = subgroup.name
            qualifier += f" where {subgroup.name}"
        cells.append(Cell(labels, names, qualifier))
    return tuple(cells)


def _run_all_methods(
    plan: Plan, evaluated: Mapping[Hashable, EvaluatedPolicy]
) -> MethodRun:
    """Run the methods together, or apart if one needs other terms or is refused.

    A refusal is raised only if no method has a result.
    """
    estimators, inputs = plan.methods.estimators, prepare_inputs(plan, evaluated)
    errors: dict[Estimator, ConfsensError] = {}
    extended, terms = inputs, []
    if unweighted := [each for each in estimators if not each.uses_propensities]:
        try:
            model, terms = condition_on_inputs(plan, evaluated)
            extended = prepare_inputs(replace(plan, model=model)) if terms else inputs
        except _REFUSALS as error:
            errors = dict.fromkeys(unweighted, error)
    if len(estimators) > 1 and not (terms or errors):
        with suppress(*_REFUSALS):
            return run_methods(inputs, estimators)
    runs, findings = {}, []
    for estimator in (each for each in estimators if each not in errors):
        source = extended if estimator in unweighted else inputs
        try:
            runs[estimator] = run_methods(source, [estimator])
        except _REFUSALS as error:
            errors[estimator] = error
            continue
        findings += runs[estimator].diagnostics.findings
        if source is not inputs:
            findings.append(build_finding("policy_terms", terms=", ".join(terms)))
    if not runs:
        raise errors[estimators[0]]
    findings += [
        build_finding("refused_estimator", method=estimator.name, reason=str(error))
        for estimator, error in errors.items()
    ]
    # The overlap table shows the importance weights, if any estimator uses them.
    shown = runs[max(runs, key=lambda estimator: estimator.uses_propensities)]
    results = [run.results[0] for run in runs.values()]
    return MethodRun(
        inputs, results, replace(shown.diagnostics, findings=tuple(findings))
    )


def _diagnose_results(
    diagnostics: Diagnostics,
    names: Sequence[Hashable],
    results: Sequence[Estimation],
    methods: Methods,
) -> Diagnostics:
    findings, rows, log = [], [], FitLog()
    fits, gamma = results[0].estimand.fits, max(methods.gammas)
    for result in results:
        is_wide = find_wide_margins(result, -1).reshape(len(names), -1).any(axis=1)
        for name, scores, has_wide_margin in zip(
            names, result.scores, is_wide.tolist(), strict=True
        ):
            checks = run_basis_checks(fits, methods.sensitivity, scores.log.traces)
            findings += list_basis_findings(name, checks, gamma, has_wide_margin)
            rows += [{"policy": name, **asdict(check)} for check in checks]
            log += scores.log
        findings += check_estimates(names, result)
    shares = np.max(list(map(measure_variance_shares, results)), axis=0)
    findings += check_variance_shares(names, shares, fits.n_episodes)
    return replace(
        diagnostics.add_findings(findings),
        fit=pd.DataFrame(rows),
        tail_share=max(diagnostics.tail_share, float(shares.max())),
        solver=describe_solver(log.solver_report) if gamma > 1 else "",
    )


def _check_confounder_type(
    model: DecisionModel, results: Sequence[Estimation]
) -> Iterator[Finding]:
    """Test a memoryless assumption on the first method that relies on it."""
    for estimand in (result.estimand for result in results):
        sensitivity = estimand.sensitivity
        if sensitivity and sensitivity.is_memoryless and sensitivity.powers:
            if not sensitivity.uses_memoryless_pass(estimand.outcome):
                yield build_finding("memoryless_unused")
            elif len(estimand.outcome.rewards) > 1:
                yield build_finding("memoryless_assumed")
                yield from check_memory(model.context, estimand)
            return


def _measure_cell_sizes(estimand: Estimand) -> FloatArray:
    """Return each cell's effective size, where the overlap table overstates it.

    That is so in a subgroup, and with late censoring. Elsewhere it is infinite.
    """
    target = estimand.target
    if not target.has_design and (target.populations or estimand.outcome.horizon):
        return count_arms(estimand)["ess"].min(axis=1)
    return np.full(len(estimand.cells), np.inf)


def _find_withheld_verdicts(
    cells: Sequence[Cell], findings: Sequence[Finding], sizes: FloatArray
) -> dict[int, Finding]:
    """Return by cell the smallest effective sample, or else any absent weight."""
    reasons = [each for each in findings if each.code in ("absent_weight", "small_ess")]
    by_cell = [[r for r in reasons if r.values["name"] in c.policies] for c in cells]
    for found, size in zip(by_cell, sizes, strict=True):
        found.append(build_finding("small_ess", ess=size))
    withheld = {}
    for index, found in enumerate(by_cell):
        decisive = [r for r in found if r.values.get("ess", 0) < MIN_ESS_FOR_VERDICT]
        if decisive:
            withheld[index] = min(decisive, key=lambda r: r.values.get("ess", np.inf))
    return withheld


def _describe_population(inputs: Inputs) -> str:
    target, fits = inputs.plan.target, inputs.fits
    if target.name == "all" and target.trim is None:
        return ""
    group = Group(fits, target.population, inputs.target.arm_mask)
    untrimmed = target.population and replace(target.population, trim=None)
    total = np.count_nonzero(replace(group, population=untrimmed).weights)
    count, size = np.count_nonzero(group.weights), compute_effective_size(group.weights)
    return describe_population(target.name, target.trim, int(count), int(total), size)


def _label_coefficient(
    cell: Cell, name: str, has_subgroups: bool
) -> dict[str, Hashable]:
    subgroup = {"subgroup": cell.labels["term"]} if has_subgroups else {}
    return {"term": name, **subgroup}


@dataclass(frozen=True, eq=False)
class Inputs:
    """A plan's policies and target, under the fits that its estimators use.

    `model` is calibrated within any subgroups. For a target such as the treated,
    `policies` are those of `restrict_to_arm`.
    """

    plan: Plan
    model: DecisionModel
    folds: FoldSet
    outcome: Outcome
    policies: Mapping[Hashable, EvaluatedPolicy]
    target: Target
    modifiers: Sequence[EffectModifiers]  # by group

    @property
    def fits(self) -> NuisanceFits:
        return self.folds.fits

    @property
    def population_weights(self) -> FloatArray | None:
        """The weights of the whole target population, unless it is everyone."""
        population = self.plan.target.population
        return None if population is None else population.compute_weights(self.fits)

    def build_estimand(self, estimator: Estimator) -> Estimand:
        contrasts = [
            tuple(self.policies[name] for name in names)
            for names in self.plan.policies.contrasts
        ]
        if isinstance(estimator, Bound) and self.target.arm_mask is not None:
            members = np.any([g.population_weights for g in self.target.groups], axis=0)
            share = measure_outside_share(self.fits, self.policies.values(), members)
            sensitivity = replace(estimator.sensitivity, outside_share=share)
            estimator = replace(estimator, sensitivity=sensitivity)
        is_linear = self.plan.scale == DIFFERENCE
        return build_estimand(
            self.folds, self.outcome, estimator, contrasts, self.target, is_linear
        )

    def measure_balance(self) -> pd.DataFrame | None:
        """Return the balance of the model's terms, unless all weights are logged."""
        if not self.fits.data.propensity_designs:
            return None
        return measure_balance(
            self.fits,
            BalanceTerms(self.model.context),
            self._list_relevant_steps(),
            self.target.arm_mask,
            population=self.population_weights,
            is_contrast=self.plan.policies.is_effect,
            subgroups=self.plan.target.subgroups,
        )

    def diagnose_overlap(
        self, estimators: Sequence[Estimator], balance: pd.DataFrame | None
    ) -> Diagnostics:
        """Return the diagnostics of overlap for `estimators`, and of `balance`."""
        model, fits, policies = self.model, self.fits, self._list_relevant_steps()
        sensitivity = self.plan.methods.sensitivity
        findings, rows = list(check_data(model.context, fits, sensitivity)), []
        population = self.population_weights
        for name, policy in policies.items():
            steps, found = diagnose_policy(
                name,
                fits,
                model.outcome,
                policy,
                estimators,
                self.target.arm_mask,
                population,
            )
            rows += [{"policy": name, **asdict(step)} for step in steps]
            findings += [*found, *self._check_declaration(name)]
        if balance is not None:
            findings += check_imbalance(balance)
        return Diagnostics(
            pd.DataFrame(rows),
            tuple(findings),
            scale=self.plan.methods.scale,
            balance=None if balance is None else find_worst_balance(balance),
            propensities=measure_propensity_distributions(
                fits, policies.values(), model.actions
            ),
        )

    def require_valid(self, diagnostics: Diagnostics) -> None:
        """Raise if positivity fails, or if a finding is an error."""
        overlap = diagnostics.overlap
        if not np.isfinite(overlap.max_weight).all():
            raise OverlapError(
                "The importance weights overflow. Use fewer steps, a policy closer to "
                "the observed one, or max_weight=."
            )
        violations = overlap.unsupported - overlap.unsampled
        if not self.fits.extrapolate and violations.max() > MAX_UNSUPPORTED:
            # With numbers as the policies' names, a row would be all floats.
            worst = overlap.astype(object).loc[violations.idxmax()]
            spec = self.model.context.specs[worst.step - 1]
            is_logged = spec.propensity.formula is None
            has_censoring = bool(self.fits.censoring_weights)
            raise OverlapError(format_overlap_error(worst, is_logged, has_censoring))
        _raise_errors(diagnostics.findings)

    def _list_relevant_steps(self) -> dict[Hashable, EvaluatedPolicy]:
        count = self.plan.axis.count_steps(self.fits)
        return {name: policy[:count] for name, policy in self.policies.items()}

    def _check_declaration(self, name: Hashable) -> Iterator[Finding]:
        step_count = self.fits.data.n_decision_steps
        for nested in list_nested_policies(self.plan.policies.by_name[name]):
            if isinstance(nested, LearnedRules):
                yield from nested.check_evaluation(name, self.model.context, step_count)
            elif isinstance(nested, GracePeriod) and nested.steps:
                yield build_finding("grace_period", name=name)


def evaluate_policies(
    model: DecisionModel, policies: PolicySet
) -> dict[Hashable, EvaluatedPolicy]:
    """Evaluate each policy on the data, and name the policy in any error."""
    evaluated = {}
    for name, policy in policies.by_name.items():
        try:
            _check_grace_periods(model, policy)
            evaluated[name] = continue_absorbing_actions(
                model.fits, model.evaluate_policy(policy)
            )
        except PolicyError as error:
            raise PolicyError(f"In {name!r}: {error}") from error.__cause__
    return evaluated


def prepare_inputs(
    plan: Plan, evaluated: Mapping[Hashable, EvaluatedPolicy] | None = None
) -> Inputs:
    """Resolve the plan's target. `evaluated` has its policies, if they are at hand."""
    model, declared, levels = plan.model, plan.target, plan.target.list_levels()
    if model.fits.entry is not None and (levels or declared.by is not None):
        columns = [*levels]
        if declared.by is not None:
            columns += [
                *read_modifiers(model.context, declared.by, model.fits.weights)[1]
            ]
        model, evaluated = model._extend_entry_weights(np.array(columns, float)), None
    policies = evaluated or evaluate_policies(model, plan.policies)
    if levels:
        steps = chain.from_iterable(policies.values())
        actions = {action for step in steps for action in step.action_probabilities}
        model = model._recalibrate_fits(np.array(levels), sorted(actions))
        policies = evaluate_policies(model, plan.policies)
    fits, outcome = plan.axis.restrict_data(model.fits, model.outcome)
    arm_mask = None
    if (masks := declared.arm_masks) is not None:
        if len(fits.observed_actions[0]) > 2:
            fits = fits.condition_on_target(masks)
        policies = {n: restrict_to_arm(fits, p, masks) for n, p in policies.items()}
        arm_mask = masks[fits.steps[0].actions, np.arange(fits.n_episodes)]
    groups = [Group(fits, each, arm_mask) for each in declared.list_populations()]
    _require_members(declared, groups)
    terms, modifiers = np.array(levels, dtype=float), []
    if declared.by is not None:
        designs = [
            read_modifiers(model.context, declared.by, g.weights) for g in groups
        ]
        modifiers = [each for each, _, _ in designs]
        groups = [
            replace(group, design=design, to_terms=to_terms)
            for group, (_, design, to_terms) in zip(groups, designs, strict=True)
        ]
        terms = designs[0][1]
        if levels:
            terms = np.vstack([terms * level for level in levels])
    if len(terms):
        outcome = replace(outcome, modifiers=terms)
        fits, outcome = add_modifiers(fits, outcome, levels)
    target, folds = Target(tuple(groups)), FoldSet(fits, fits.splits)
    return Inputs(plan, model, folds, outcome, policies, target, modifiers)


def condition_on_inputs(
    plan: Plan, evaluated: Mapping[Hashable, EvaluatedPolicy]
) -> tuple[DecisionModel, list[str]]:
    """Return the model whose outcome formulas have the policies' inputs, and those."""
    model, named = plan.model, plan.policies.by_name
    fold, opaque_actions = FoldContext(model.fits), {}
    for name, policy in evaluated.items():
        opaque_actions[name] = find_unexplained_actions(named[name], policy, fold)
        _raise_errors(check_action_memory(name, policy, fold, opaque_actions[name]))
    context, terms = add_policy_terms(model.context, named, opaque_actions)
    return model._replace_outcome_terms(context, terms) if terms else model, terms


def _require_members(declared: TargetPlan, groups: Sequence[Group]) -> None:
    fits, population = groups[0].fits, declared.population
    if population is not None and population.actions is not None:
        kept = fits.steps[0].actions[population.compute_weights(fits) > 0]
        for name, action in zip(ARM_NAMES, population.actions, strict=True):
            if action not in kept:
                raise OverlapError(
                    f"With target={declared.name!r} and trim={declared.trim!r}, no "
                    f"episode of the {name} arm has a propensity in range. Inspect "
                    "model.get_propensities(), and widen trim= or simplify the "
                    "propensity formula."
                )
    pairs = zip(declared.subgroups, groups, strict=False)
    if empty := [subgroup.name for subgroup, g in pairs if not g.weights.any()]:
        raise DataError(
            "The target population has no episode with "
            f"{validation.format_items(empty)}. Merge rare levels of subgroups=, "
            "or change target= or trim=."
        )


def _raise_errors(findings: Iterable[Finding]) -> None:
    if errors := format_findings(findings, ERRORS, ROSENBAUM):
        raise DataError(errors[0])


def _check_grace_periods(model: DecisionModel, policy: Policy) -> None:
    """Refuse a grace period whose action could never be required."""
    for nested in list_nested_policies(policy):
        if isinstance(nested, GracePeriod) and (
            nested.steps and model.fits.data.n_decision_steps == 1
        ):
            raise PolicyError(
                f"A grace period with steps={nested.steps} needs several decisions, "
                "but no episode has a choice after step 1. Use data with a row for "
                "each decision, in which some episodes take the action later."
            )

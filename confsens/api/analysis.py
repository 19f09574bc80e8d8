"""`analyze`: from a plan to every method's estimates, with their diagnostics."""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import compress, product

import numpy as np
import pandas as pd

from confsens.api.exports import EpisodeIndex, build_episode_index
from confsens.api.inputs import (
    Inputs,
    condition_on_inputs,
    evaluate_policies,
    prepare_inputs,
)
from confsens.api.plan import TARGET_NAMES, Methods, Plan
from confsens.api.result import Diagnostics
from confsens.api.settings import list_settings
from confsens.data.episodes import EvaluatedPolicy
from confsens.data.modifiers import EffectModifiers, Subgroup
from confsens.diagnostics.basis_check import list_basis_findings, run_basis_checks
from confsens.diagnostics.checks import (
    Finding,
    build_finding,
    check_estimates,
    check_variance_shares,
    find_wide_margins,
    measure_clipping,
    measure_variance_shares,
)
from confsens.diagnostics.overlap import MIN_ESS_FOR_VERDICT
from confsens.errors import ConfsensError, DataError, LimitError, OverlapError
from confsens.estimators.base import Estimator
from confsens.estimators.scores import FitLog
from confsens.estimators.weights import compute_effective_size
from confsens.inference.axes import Axis
from confsens.inference.estimand import Estimand, build_estimand
from confsens.inference.estimate import DIFFERENCE
from confsens.inference.estimation import Estimation, resolve_bootstrap, run_estimation
from confsens.inference.means import count_arms
from confsens.inference.target import Group
from confsens.models.folds import FoldSet
from confsens.reporting.header import (
    describe_confounding,
    describe_methods,
    describe_model,
    describe_population,
    describe_solver,
    format_population,
)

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
    population : str
        Describes the target, and is empty for everyone.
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
        return max(self.results, key=lambda each: bool(each.estimand.confounded_steps))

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
    # The checks are on the scale of the returns, at the axis's last value.
    checked = [each.select_value(-1).replace_scale(DIFFERENCE) for each in run.results]
    diagnostics = _diagnose_results(run.diagnostics, cells, checked, methods)
    diagnostics = diagnose_clipping(diagnostics, cells, [r.estimand for r in checked])
    fits = run.inputs.model.fits
    analysis = Analysis(
        tuple(run.results),
        cells,
        methods.gammas,
        diagnostics,
        _find_withheld_verdicts(cells, diagnostics.findings, checked[0].estimand),
        settings,
        _describe_population(run.inputs),
        tuple(describe_model(model.context, fits, run.inputs.model.outcome)),
        (
            *describe_confounding(model.context, methods.sensitivity, methods.basis),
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
    cells: Sequence[Cell],
    results: Sequence[Estimation],
    methods: Methods,
) -> Diagnostics:
    names, findings, rows, log = [cell.name for cell in cells], [], [], FitLog()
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
        tail_share=float(shares.max()),
        solver=describe_solver(log.solver_report) if gamma > 1 else "",
    )


def _find_withheld_verdicts(
    cells: Sequence[Cell], findings: Sequence[Finding], estimand: Estimand
) -> dict[int, Finding]:
    """Return by cell the smallest effective sample, or else any absent weight."""
    reasons = [each for each in findings if each.code in ("absent_weight", "small_ess")]
    by_cell = [[r for r in reasons if r.values["name"] in c.policies] for c in cells]
    target = estimand.target
    # A subgroup or late censoring leaves fewer episodes than the overlap table shows.
    if not target.has_design and (target.populations or estimand.outcome.horizon):
        sizes = count_arms(estimand)["ess"].min(axis=1)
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

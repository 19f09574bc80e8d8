"""The stages that the analyses share: policies, overlap, estimation and diagnostics."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from itertools import compress

import numpy as np
import pandas as pd

from confsens.api.arguments import AnalysisOptions
from confsens.api.diagnostics import Diagnostics
from confsens.api.exports import EpisodeIndex, build_episode_index
from confsens.api.model import DecisionModel
from confsens.api.settings import freeze_value, list_settings
from confsens.arrays import BoolArray, FloatArray
from confsens.data.covariates import BalanceTerms
from confsens.data.episodes import MAX_UNSUPPORTED, EvaluatedPolicy
from confsens.diagnostics.balance import (
    check_imbalance,
    find_worst_balance,
    measure_balance,
    measure_propensity_distributions,
)
from confsens.diagnostics.basis_check import list_basis_findings, run_basis_checks
from confsens.diagnostics.checks import (
    Finding,
    build_finding,
    check_action_memory,
    check_data,
    check_estimates,
    check_variance_shares,
    find_unexplained_actions,
    find_wide_margins,
    measure_clipping,
    measure_variance_shares,
)
from confsens.diagnostics.overlap import MIN_ESS_FOR_VERDICT, diagnose_policy
from confsens.errors import (
    ConfsensError,
    DataError,
    LimitError,
    OverlapError,
    PolicyError,
)
from confsens.estimators.base import Estimator
from confsens.estimators.scores import FitLog
from confsens.estimators.weights import continue_absorbing_actions
from confsens.inference.estimand import Estimand
from confsens.inference.estimation import resolve_bootstrap
from confsens.inference.result import EstimationResult, run_estimation
from confsens.learning.policy import LearnedRules
from confsens.models.fits import NuisanceFits
from confsens.models.folds import FoldContext, FoldSet
from confsens.policies.declarations import GracePeriod, Policy, list_nested_policies
from confsens.policies.terms import add_policy_terms
from confsens.reporting import header, messages
from confsens.validation import ROSENBAUM

_REFUSALS = (DataError, LimitError, OverlapError)

type GroupRunner[R] = Callable[
    [DecisionModel, Sequence[Estimator]], tuple[list[R], Diagnostics]
]


@dataclass(frozen=True, eq=False)
class Analysis:
    """Each method's result, with the diagnostics and the header of the summary."""

    results: tuple[EstimationResult, ...]
    diagnostics: Diagnostics
    header: tuple[tuple[str, str], ...]
    episode_index: EpisodeIndex

    def find_withheld_verdicts(
        self, names: Sequence[Hashable]
    ) -> dict[Hashable, Finding]:
        """Return the reason why the weights allow no conclusion about a name, if any.

        A policy that is not among `names` is a baseline, and counts for all of them.
        """
        reasons = [
            finding
            for finding in self.diagnostics.findings
            if finding.code == "absent_weight"
            or (
                finding.code == "small_ess"
                and finding.values["ess"] < MIN_ESS_FOR_VERDICT
            )
        ]
        # The last reason for a name is kept, which is its smallest sample.
        reasons.sort(key=lambda reason: -reason.values.get("ess", np.inf))
        return {
            name: reason
            for name in names
            for reason in reasons
            if reason.values["name"] == name or reason.values["name"] not in names
        }


def evaluate_policies(
    model: DecisionModel, policies: Mapping[Hashable, Policy]
) -> dict[Hashable, EvaluatedPolicy]:
    """Evaluate each policy on the data, and name the policy in any error."""
    evaluated = {}
    for name, policy in policies.items():
        try:
            _check_grace_periods(model, policy)
            evaluated[name] = continue_absorbing_actions(
                model.fits, model.evaluate_policy(policy)
            )
        except PolicyError as error:
            raise PolicyError(f"In {name!r}: {error}") from error.__cause__
    return evaluated


def diagnose_overlap(
    model: DecisionModel,
    policies: Mapping[Hashable, Policy],
    evaluated: Mapping[Hashable, EvaluatedPolicy],
    fits: NuisanceFits,
    is_treated: BoolArray | None = None,
    estimators: Sequence[Estimator] = (),
    *,
    balance: pd.DataFrame | None = None,
    skip_balance: bool = False,
    population: FloatArray | None = None,
) -> Diagnostics:
    """Return the diagnostics of overlap, weights and balance, for the `estimators`.

    `balance` replaces the result of `measure_balance` on the model's own terms.
    """
    findings, rows = list(check_data(model.context, fits)), []
    for name, policy in evaluated.items():
        steps, found = diagnose_policy(
            name, fits, model.outcome, policy, estimators, is_treated, population
        )
        rows += [{"policy": name, **asdict(step)} for step in steps]
        findings += found
        n_steps = fits.data.n_decision_steps
        for nested in list_nested_policies(policies[name]):
            if isinstance(nested, LearnedRules):
                findings += nested.check_evaluation(name, model.context, n_steps)
            elif isinstance(nested, GracePeriod) and nested.steps:
                findings.append(build_finding("grace_period", name=name))
    if balance is None and fits.data.propensity_designs and not skip_balance:
        terms = BalanceTerms(model.context)
        balance = measure_balance(fits, terms, evaluated, is_treated)
    return Diagnostics(
        pd.DataFrame(rows),
        (*findings, *(() if balance is None else check_imbalance(balance))),
        balance=None if balance is None else find_worst_balance(balance),
        propensities=measure_propensity_distributions(
            fits, evaluated.values(), model.actions
        ),
        _settings={"policies": freeze_value(policies)},
    )


def build_estimands(
    model: DecisionModel,
    estimators: Sequence[Estimator],
    policies: Sequence[EvaluatedPolicy],
    baseline: EvaluatedPolicy | None = None,
    fits: NuisanceFits | None = None,
) -> list[Estimand]:
    """Return an estimand for each estimator. They share their folds' cached fits."""
    folds = FoldSet(fits or model.fits, model.fits.splits)
    return [
        Estimand(folds, model.outcome, e, tuple(policies), baseline) for e in estimators
    ]


def analyze_policies(
    model: DecisionModel,
    policies: Mapping[Hashable, Policy],
    names: Sequence[Hashable],
    estimators: Sequence[Estimator],
    options: AnalysisOptions,
    description: header.KeyValuePairs | None = None,
    baseline: Sequence[Hashable] = (),
    use_cancellation: bool = True,
) -> Analysis:
    """Estimate the value of each of `names`, minus that of a name in `baseline`."""

    def run_group(
        model: DecisionModel, group: Sequence[Estimator]
    ) -> tuple[list[EstimationResult], Diagnostics]:
        evaluated = evaluate_policies(model, policies)
        diagnostics = diagnose_overlap(
            model, policies, evaluated, model.fits, estimators=group
        )
        estimands = [
            replace(estimand, use_cancellation=use_cancellation)
            for estimand in build_estimands(
                model,
                group,
                [evaluated[name] for name in names],
                evaluated[baseline[0]] if baseline else None,
            )
        ]
        return run_estimands(model, estimands, options, diagnostics), diagnostics

    results, diagnostics = run_estimators(model, policies, estimators, run_group)
    return finish_analysis(
        model, results, names, options, diagnostics, description or []
    )


def run_estimators[R](
    model: DecisionModel,
    policies: Mapping[Hashable, Policy],
    estimators: Sequence[Estimator],
    run_group: GroupRunner[R],
) -> tuple[list[R], Diagnostics]:
    """Run `estimators` together, or apart if one needs other terms or is refused.

    A refusal is raised only if no estimator has a result.
    """
    errors: dict[Estimator, ConfsensError] = {}
    extended, terms = model, list[str]()
    if unweighted := [each for each in estimators if not each.uses_propensities]:
        try:
            extended, terms = _condition_on_inputs(model, policies)
        except _REFUSALS as error:
            errors = dict.fromkeys(unweighted, error)
    if len(estimators) > 1 and not (terms or errors):
        with suppress(*_REFUSALS):
            return run_group(model, estimators)
    results, parts, findings = [], [], list[Finding]()
    for estimator in (each for each in estimators if each not in errors):
        is_extended = bool(terms) and estimator in unweighted
        try:
            (result,), diagnostics = run_group(
                extended if is_extended else model, [estimator]
            )
        except _REFUSALS as error:
            errors[estimator] = error
            continue
        results.append(result)
        parts.append((estimator.uses_propensities, diagnostics))
        findings += diagnostics.findings
        if is_extended:
            findings.append(build_finding("policy_terms", terms=", ".join(terms)))
    if not results:
        raise errors[estimators[0]]
    findings += [
        build_finding("refused_estimator", method=estimator.name, reason=str(error))
        for estimator, error in errors.items()
    ]
    # The overlap table shows the importance weights, if any estimator uses them.
    _, diagnostics = max(parts, key=lambda part: part[0])
    return results, replace(diagnostics, findings=tuple(findings))


def _condition_on_inputs(
    model: DecisionModel, policies: Mapping[Hashable, Policy]
) -> tuple[DecisionModel, list[str]]:
    """Return the model whose outcome formulas have the policies' inputs, and those."""
    fold, opaque_actions = FoldContext(model.fits), {}
    for name, policy in evaluate_policies(model, policies).items():
        opaque_actions[name] = find_unexplained_actions(policies[name], policy, fold)
        _raise_errors(check_action_memory(name, policy, fold, opaque_actions[name]))
    context, terms = add_policy_terms(model.context, policies, opaque_actions)
    return model._replace_outcome_terms(context, terms) if terms else model, terms


def run_estimands(
    model: DecisionModel,
    estimands: Sequence[Estimand],
    options: AnalysisOptions,
    diagnostics: Diagnostics,
) -> list[EstimationResult]:
    """Require overlap and a valid bootstrap, and then estimate."""
    require_valid(model, diagnostics)
    resolved = [
        resolve_bootstrap(options.bootstrap, estimand) for estimand in estimands
    ]
    return [
        run_estimation(estimand, options.gammas, options.solver, bootstrap)
        for estimand, bootstrap in zip(estimands, resolved, strict=True)
    ]


def require_valid(model: DecisionModel, diagnostics: Diagnostics) -> None:
    """Raise if positivity fails, or if a finding is an error."""
    _require_overlap(model, diagnostics.overlap)
    _raise_errors(diagnostics.findings)


def _raise_errors(findings: Iterable[Finding]) -> None:
    if errors := messages.format_findings(findings, messages.ERRORS, ROSENBAUM):
        raise DataError(errors[0])


def finish_analysis(
    model: DecisionModel,
    results: Sequence[EstimationResult],
    names: Sequence[Hashable],
    options: AnalysisOptions,
    diagnostics: Diagnostics,
    description: header.KeyValuePairs,
    terms: Sequence[Hashable] | None = None,
) -> Analysis:
    """Check `results`, issue the warnings, and write the header.

    `names` label the policies, and `terms` the coefficients of a conditional effect.
    """
    diagnostics = replace(diagnostics, scale=options.scale)
    diagnostics = diagnostics._add_settings(list_settings(model, options))
    diagnostics = _diagnose_results(diagnostics, names, results, options)
    diagnostics = diagnose_clipping(diagnostics, names, [r.estimand for r in results])
    if inestimable := list(compress(terms or (), ~results[0].curves.is_estimable)):
        unit = "episode" if model.fits.data.clusters is None else "cluster"
        finding = build_finding("inestimable_terms", names=inestimable, unit=unit)
        diagnostics = replace(diagnostics, findings=(*diagnostics.findings, finding))
    if options.issues_warnings:
        diagnostics.issue_warnings()
    lines = (
        *header.describe_model(model.context, model.fits, model.outcome),
        *description,
        *header.describe_confounding(
            model.context, options.confounding, options.basis, options.scale
        ),
        *header.describe_methods(results, diagnostics.solver),
    )
    return Analysis(
        tuple(results), diagnostics, lines, build_episode_index(model.context)
    )


def diagnose_clipping(
    diagnostics: Diagnostics, names: Sequence[Hashable], estimands: Sequence[Estimand]
) -> Diagnostics:
    """Add how far `min_propensity` and `max_weight` moved each estimate, if at all."""
    overlap = diagnostics.overlap
    if not overlap.clipped.any() or not np.isfinite(overlap.max_weight).all():
        return diagnostics
    rows, findings, fits = [], list(diagnostics.findings), estimands[0].fits
    is_set = {
        "min_propensity": fits.min_propensity > 0,
        "max_weight": fits.max_weight < np.inf,
    }
    option = " or ".join(name for name in is_set if is_set[name])
    for estimand in estimands:
        for name, before, after in zip(names, *measure_clipping(estimand), strict=True):
            is_involved = [
                policy == name or policy not in names for policy in overlap.policy
            ]
            count = int(overlap.clipped[is_involved].sum())
            rows.append(
                (name, estimand.estimator.name, count, before, after, after - before)
            )
            if count:
                findings.append(
                    build_finding(
                        "clipped_weights", name=name, count=count, option=option
                    )
                )
    columns = ["name", "method", "clipped", "unclipped", "estimate", "moved"]
    return replace(
        diagnostics,
        findings=tuple(findings),
        clipping=pd.DataFrame(rows, columns=columns),
    )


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


def _require_overlap(model: DecisionModel, overlap: pd.DataFrame) -> None:
    if not np.isfinite(overlap.max_weight).all():
        raise OverlapError(
            "The importance weights overflow. Use fewer steps, a policy closer to the "
            "observed one, or max_weight=."
        )
    worst = overlap.loc[(overlap.unsupported - overlap.unsampled).idxmax()]
    if (
        model.on_no_overlap == "raise"
        and worst.unsupported - worst.unsampled > MAX_UNSUPPORTED
    ):
        is_logged = model.context.specs[worst.step - 1].propensity.formula is None
        has_censoring = bool(model.fits.censoring_weights)
        raise OverlapError(
            messages.format_overlap_error(worst, is_logged, has_censoring)
        )


def _diagnose_results(
    diagnostics: Diagnostics,
    names: Sequence[Hashable],
    results: Sequence[EstimationResult],
    options: AnalysisOptions,
) -> Diagnostics:
    findings, rows, log = list(diagnostics.findings), [], FitLog()
    fits, gamma = results[0].estimand.fits, max(options.gammas)
    for result in results:
        is_wide = find_wide_margins(result, -1).reshape(len(names), -1).any(axis=1)
        for name, scores, has_wide_margin in zip(
            names, result.scores, is_wide.tolist(), strict=True
        ):
            checks = run_basis_checks(fits, options.confounding, scores.log.traces)
            findings += list_basis_findings(name, checks, gamma, has_wide_margin)
            rows += [{"policy": name, **asdict(check)} for check in checks]
            log += scores.log
        findings += check_estimates(names, result)
    shares = np.max(list(map(measure_variance_shares, results)), axis=0)
    findings += check_variance_shares(names, shares, fits.n_episodes)
    return replace(
        diagnostics,
        findings=tuple(findings),
        fit=pd.DataFrame(rows),
        tail_share=float(shares.max()),
        solver=(header.describe_solver(log.solver_report) if gamma > 1 else ""),
    )

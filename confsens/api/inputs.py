"""The inputs of a plan's estimators: its policies and its target, on the data."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import chain

import numpy as np
import pandas as pd

from confsens import validation
from confsens.api.model import DecisionModel
from confsens.api.plan import ARM_NAMES, Plan, PolicySet, TargetPlan
from confsens.api.result import Diagnostics
from confsens.arrays import FloatArray
from confsens.data.covariates import BalanceTerms
from confsens.data.episodes import MAX_UNSUPPORTED, EvaluatedPolicy
from confsens.data.modifiers import EffectModifiers, read_modifiers
from confsens.data.outcome import Outcome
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
    find_unexplained_actions,
)
from confsens.diagnostics.overlap import diagnose_policy
from confsens.errors import DataError, OverlapError, PolicyError
from confsens.estimators.base import Estimator
from confsens.estimators.horizons import add_modifiers
from confsens.estimators.weights import continue_absorbing_actions
from confsens.inference.estimand import Estimand, build_estimand
from confsens.inference.estimate import DIFFERENCE
from confsens.inference.target import Group, Target, restrict_to_arm
from confsens.learning.policy import LearnedRules
from confsens.models.fits import NuisanceFits
from confsens.models.folds import FoldContext, FoldSet
from confsens.policies.declarations import GracePeriod
from confsens.policies.evaluation import Policy, list_nested_policies
from confsens.policies.terms import add_policy_terms
from confsens.reporting.messages import ERRORS, format_findings, format_overlap_error
from confsens.validation import ROSENBAUM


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
        findings, rows = list(check_data(model.context, fits)), []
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
            worst = overlap.loc[violations.idxmax()]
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

"""The population of `treatment_effect`, from `target`, `trim` and `subgroups`."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from confsens import validation
from confsens.api import pipeline
from confsens.api.diagnostics import Diagnostics
from confsens.api.model import DecisionModel
from confsens.arrays import BoolArray, FloatArray
from confsens.data.covariates import BalanceTerms
from confsens.data.episodes import OBSERVED_STEP, EvaluatedPolicy, StepPolicy
from confsens.data.modifiers import Subgroup
from confsens.diagnostics.balance import measure_balance
from confsens.errors import ConfsensError, DataError, OverlapError
from confsens.estimators.base import Estimator
from confsens.estimators.weights import truncate_weights
from confsens.inference.populations import Population
from confsens.models.fits import NuisanceFits
from confsens.policies.declarations import Always, Observed, Policy
from confsens.policies.evaluation import get_action_code

TERM_NAMES = {"all": "ATE", "treated": "ATT", "control": "ATC", "overlap": "ATO"}


@dataclass(frozen=True, eq=False)
class EffectTarget:
    """The two policies, and whom their means refer to.

    `arm_mask` marks the treated or the controls, for an effect in that arm.
    `population` is set if the propensity trims or weights the episodes.
    """

    fits: NuisanceFits
    named: Mapping[Hashable, Policy]
    evaluated: Mapping[Hashable, EvaluatedPolicy]
    arm_mask: BoolArray | None = None
    population: Population | None = None

    def compute_weights(self) -> FloatArray:
        """Return each episode's weight in the target population."""
        weights = (self.population or Population()).compute_weights(self.fits)
        return weights if self.arm_mask is None else weights * self.arm_mask

    def list_populations(self, subgroups: Sequence[Subgroup]) -> tuple[Population, ...]:
        """Return the population of each term, or none if there is no restriction."""
        if not subgroups:
            return (self.population,) if self.population else ()
        weights = self.compute_weights()
        if empty := [s.name for s in subgroups if not weights[s.members].any()]:
            raise DataError(
                "The target population has no episode with "
                f"{validation.format_items(empty)}. Merge rare levels of subgroups=, "
                "or change target= or trim=."
            )
        population = self.population or Population()
        return tuple(replace(population, members=s.members) for s in subgroups)

    def diagnose_overlap(
        self,
        model: DecisionModel,
        estimators: Sequence[Estimator],
        subgroups: Sequence[Subgroup],
    ) -> Diagnostics:
        """Diagnose the policies with their probabilities weighted by the population."""
        evaluated, mask = self.evaluated, self.arm_mask
        weights = self.population and self.population.compute_weights(self.fits)
        balance = None
        if self.fits.data.propensity_designs:
            terms = BalanceTerms(model.context)
            balance = measure_balance(
                self.fits,
                terms,
                evaluated,
                mask,
                is_contrast=True,
                subgroups=subgroups,
                population=weights,
            )
        return pipeline.diagnose_overlap(
            model,
            self.named,
            evaluated,
            self.fits,
            mask,
            estimators,
            balance=balance,
            population=weights,
        )


def resolve_target(
    model: DecisionModel, named: Mapping[Hashable, Policy], target: Any, trim: Any
) -> EffectTarget:
    """Validate `target` and `trim` for the policies "treated" and "control"."""
    target = validation.validate_choice("target", target, list(TERM_NAMES))
    result = EffectTarget(model.fits, named, pipeline.evaluate_policies(model, named))
    if target == "all" and trim is None:
        return result
    argument = "trim=" if target == "all" else f"target={target!r}"
    actions = _get_action_pair(model, named, argument)
    if target in named:
        result = _restrict_to_arm(result, len(model.actions), actions, target)
    if trim is None and target != "overlap":
        return result
    population = Population(None, actions, _validate_trim(trim), target == "overlap")
    kept = model.fits.steps[0].actions[population.compute_weights(result.fits) > 0]
    if absent := [n for n, a in zip(named, actions, strict=True) if a not in kept]:
        raise OverlapError(
            f"With target={target!r} and trim={trim!r}, no episode of the {absent[0]} "
            "arm has a propensity in range. Inspect model.get_propensities(), and "
            "widen trim= or simplify the propensity formula."
        )
    return replace(result, population=population)


def _validate_trim(trim: Any) -> tuple[float, float] | None:
    if trim is None:
        return None
    limits = [
        validation.validate_number("trim", limit, 0, 1)
        for limit in validation.coerce_list("trim", trim)
    ]
    if len(limits) != 2 or limits[0] >= limits[1]:
        raise ConfsensError(
            "trim must be the lowest and the highest propensity to keep, such as "
            f"(0.1, 0.9), not {trim!r}."
        )
    return limits[0], limits[1]


def _get_action_pair(
    model: DecisionModel, named: Mapping[Hashable, Policy], argument: str
) -> tuple[int, int]:
    labels = [arm.action for arm in named.values() if isinstance(arm, Always)]
    if model.fits.data.n_decision_steps > 1 or len(set(labels)) < 2:
        raise ConfsensError(
            f"{argument} needs a single decision and two different action labels. "
            "Otherwise, use target='all', or compare_policies() against observed()."
        )
    if len(model.actions) > 2 and model.fits.propensities[0].by_action is None:
        raise ConfsensError(
            f"With more than two actions, {argument} needs the probabilities "
            "of both. Give logged() a dict of action to column."
        )
    treated, control = (get_action_code(label, model.actions) for label in labels)
    return treated, control


def _restrict_to_arm(
    everyone: EffectTarget, action_count: int, pair: tuple[int, int], arm: str
) -> EffectTarget:
    """Contrast `observed()` with the other action, among those who took either."""
    fits, actions = everyone.fits, everyone.fits.steps[0].actions
    own, other = pair if arm == "treated" else pair[::-1]
    policy = StepPolicy({other: 1.0})
    if action_count > 2:
        fits = fits.condition_on_pair(pair)
        is_either = np.isin(actions, pair).astype(float)
        policy = StepPolicy({other: is_either}, observed_probability=1 - is_either)
    later = (OBSERVED_STEP,) * (len(fits.steps) - 1)
    evaluated = {
        name: truncate_weights(fits, (OBSERVED_STEP if name == arm else policy, *later))
        for name in everyone.named
    }
    named = {**everyone.named, arm: Observed()}
    return EffectTarget(fits, named, evaluated, actions == own)

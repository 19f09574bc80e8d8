"""`treatment_effect`: average and conditional effects, with bounds over Γ."""

from collections.abc import Hashable, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import pandas as pd

from confsens import validation
from confsens.api import pipeline
from confsens.api.arguments import parse_options, select_estimators
from confsens.api.diagnostics import Diagnostics
from confsens.api.effect_result import EffectResult
from confsens.api.effect_target import TERM_NAMES, EffectTarget, resolve_target
from confsens.api.model import DecisionModel
from confsens.data.modifiers import Subgroup, read_modifiers, read_subgroups
from confsens.diagnostics.checks import build_finding
from confsens.diagnostics.overlap import MIN_ESS_FOR_VERDICT
from confsens.errors import ConfsensError
from confsens.estimators.base import Estimator
from confsens.estimators.horizons import add_modifiers
from confsens.estimators.weights import compute_effective_size
from confsens.inference.arm_counts import count_arms
from confsens.inference.estimate import DIFFERENCE
from confsens.inference.projection import Projection
from confsens.inference.ratios import EFFECT_SCALES, require_scale_defined
from confsens.inference.result import EstimationResult
from confsens.models.recalibration import recalibrate_models
from confsens.policies.declarations import Always, Policy, coerce_policy
from confsens.reporting import conclusions, header
from confsens.reporting.header import describe_population, format_population


def treatment_effect(
    model: DecisionModel,
    treated: Any,
    control: Any,
    target: str = "all",
    by: str | None = None,
    gamma: float | Sequence[float] = 1,
    confounded: int | Sequence[int] | str | None = None,
    basis: str | Sequence[str] | None = None,
    bound: str | Sequence[str] = "tight",
    solver: str = "cvxpy",
    *,
    scale: str = "difference",
    trim: tuple[float, float] | None = None,
    subgroups: Hashable | Sequence[Hashable] | None = None,
    sensitivity_model: str = "rosenbaum",
    estimator: str | Sequence[str] | None = None,
    gamma_power: Mapping[int, float] | None = None,
    penalty: float = 0.0,
    normalize: bool = False,
    level: float = 0.95,
    n_boot: int = 999,
    bootstrap: str = "auto",
    n_jobs: int = 1,
    progress: bool | None = None,
) -> EffectResult:
    """Estimate and bound the effect of one action against another.

    Parameters
    ----------
    model : DecisionModel
    treated, control : action labels or policies
        With several steps, a label means that action at every step.
    target : {"all", "treated", "control", "overlap"}
        The target population: everyone (ATE), the treated (ATT), the controls (ATC),
        or everyone weighted by the product of the two propensities (ATO). All but the
        first need a single decision.
    by : str, optional
        Baseline covariates such as ``"~ age + C(sex)"``. The result is then the best
        linear projection of the effect on them, with `predict`.
    scale : {"difference", "ratio", "odds_ratio"}
        How the two means are compared. A ratio needs returns of 0 or more, and an odds
        ratio returns between 0 and 1. Their standard errors are on the log scale.
    trim : (float, float), optional
        Keep only the episodes whose propensity of `treated` is in this closed range,
        such as (0.1, 0.9). The models are still fitted on everyone.
    subgroups : column name or list of them, optional
        Baseline columns. The result has a term for each level, and a heterogeneity
        test for each column. The models are recalibrated within each level, as far
        as its size allows.
    estimator : str or list of them, optional
        At Γ = 1 only, as in `policy_value`; its name fills the `bound` column.
    gamma, confounded, basis, bound, solver, gamma_power, penalty, normalize
        As in `policy_bounds`.
    sensitivity_model
        As in `policy_bounds`.
    level, n_boot, bootstrap, n_jobs, progress
        As in `policy_bounds`.

    Returns
    -------
    EffectResult

    Examples
    --------
    >>> import pandas as pd
    >>> import confsens as cs
    >>> trial = pd.DataFrame({"arm": ["a", "b"] * 50, "score": range(100)})
    >>> model = cs.DecisionModel(trial, "arm ~ 1", "score ~ 1", folds=1)
    >>> treatment_effect(model, "b", "a").tidy()[["term", "estimate"]]
      term  estimate
    0  ATE       1.0
    """
    arguments = locals()
    options = parse_options(arguments)
    scale = validation.validate_choice("scale", scale, EFFECT_SCALES)
    require_scale_defined(model.outcome, scale)
    if by is not None:
        _check_conditional_options(scale, target, trim, subgroups)
    named: dict[Hashable, Policy] = {
        "treated": coerce_policy(treated),
        "control": coerce_policy(control),
    }
    contrast = _format_contrast(model, list(named.values()))
    levels = [] if subgroups is None else read_subgroups(model.context, subgroups)

    @cache
    def prepare_target(model: DecisionModel) -> tuple[DecisionModel, EffectTarget]:
        model = _recalibrate_model(model, named, levels) if levels else model
        return model, resolve_target(model, named, target, trim)

    calibrated, population = prepare_target(model)
    if levels:
        options = parse_options(arguments | {"model": calibrated})  # for its bases
    trim = population.population.trim if population.population else None
    names = [level.name for level in levels] or [TERM_NAMES[target]]
    modifiers, projection = None, Projection(subgroup_mask=population.arm_mask)
    design = np.array([level.members for level in levels], float) if levels else None
    if by is not None:
        weights = projection.restrict_weights(population.fits.weights)
        modifiers, design, to_terms = read_modifiers(model.context, by, weights)
        projection = Projection(design, to_terms, population.arm_mask)

    def run_group(
        model: DecisionModel, group: Sequence[Estimator]
    ) -> tuple[list[EstimationResult], Diagnostics]:
        model, population = prepare_target(model)
        outcome = model.outcome
        outcome = outcome if design is None else replace(outcome, modifiers=design)
        members = [level.members for level in levels]
        fits, outcome = add_modifiers(population.fits, outcome, members)
        policies = [population.evaluated["treated"]] * len(names)
        estimands = [
            replace(
                estimand,
                outcome=outcome,
                projection=projection,
                populations=population.list_populations(levels),
                use_cancellation=scale == DIFFERENCE,
            )
            for estimand in pipeline.build_estimands(
                model, group, policies, population.evaluated["control"], fits
            )
        ]
        diagnostics = population.diagnose_overlap(model, group, levels)
        results = pipeline.run_estimands(model, estimands, options, diagnostics)
        return results, diagnostics._add_settings({"target": target, "trim": trim})

    estimators = select_estimators(estimator, options)
    results, diagnostics = pipeline.run_estimators(model, named, estimators, run_group)
    description = describe_population(
        contrast, target, trim, _count_population(population), by
    ) + conclusions.describe_scale(scale)
    terms = names if modifiers is None else modifiers.names
    analysis = pipeline.finish_analysis(
        calibrated,
        results,
        names,
        options,
        diagnostics,
        description,
        terms if modifiers or results[0].estimand.populations else None,
    )
    phrase = format_population(target, trim)
    wording = conclusions.describe_effect(
        contrast,
        header.format_return_name(model.context),
        model._direction,
        [f"{phrase} where {level.name}" for level in levels] or [phrase],
        scale,
    )
    if modifiers is not None:
        wording = conclusions.describe_coefficients(
            wording, terms, modifiers.encoding.formula.has_intercept
        )
    result = EffectResult.from_analysis(
        analysis, terms, options.gammas, wording, effect_scale=scale
    )
    if modifiers is not None:
        return replace(result, _modifiers=modifiers)
    return _attach_counts(result, levels)


def _check_conditional_options(
    scale: str, target: Any, trim: Any, subgroups: Any
) -> None:
    conflicts = {
        f"scale={scale!r}": scale != DIFFERENCE,
        "target='overlap'": target == "overlap",
        "trim=": trim is not None,
        "subgroups=": subgroups is not None,
    }
    if options := [option for option in conflicts if conflicts[option]]:
        raise ConfsensError(
            f"by= fits a linear model of the difference, and cannot take {options[0]}. "
            "Leave by= out, and use subgroups= for the effect at each level."
        )


def _recalibrate_model(
    model: DecisionModel, named: Mapping[Hashable, Policy], levels: Sequence[Subgroup]
) -> DecisionModel:
    """Return a copy of `model` whose fits are calibrated within each of `levels`."""
    actions = {
        action
        for policy in pipeline.evaluate_policies(model, named).values()
        for step in policy
        for action in step.action_probabilities
    }
    members, recalibrated = np.array([level.members for level in levels]), copy(model)
    recalibrated._store_fits(
        model.context,
        *recalibrate_models(model.fits, model.outcome, members, sorted(actions)),
    )
    return recalibrated


def _count_population(target: EffectTarget) -> tuple[int, int, float]:
    """Return the episodes in the target, those before trimming, and the ESS."""
    weights = target.compute_weights() * target.fits.weights
    total = np.count_nonzero(replace(target, population=None).compute_weights())
    return int(np.count_nonzero(weights)), int(total), compute_effective_size(weights)


def _attach_counts(result: EffectResult, levels: Sequence[Subgroup]) -> EffectResult:
    """Count each term's arms, and withhold the verdict where one is too small."""
    counts = pd.DataFrame(
        count_arms(result._results[0].estimand), pd.Index(result._names, name="term")
    )
    sizes = counts.filter(like="ess_").min(axis=1)
    is_small = (sizes < MIN_ESS_FOR_VERDICT) & result._results[0].curves.is_estimable
    withheld = {
        name: build_finding("small_ess", ess=ess)
        for name, ess in sizes[is_small].items()
    }
    return replace(
        result,
        _counts=counts,
        _subgroup_columns=tuple(level.column for level in levels),
        _withheld={**result._withheld, **withheld},
    )


def _format_contrast(model: DecisionModel, arms: list[Policy]) -> str:
    labels = [repr(arm.action if isinstance(arm, Always) else arm) for arm in arms]
    columns = {spec.action for spec in model.context.specs}
    is_static = len(columns) == 1 and all(isinstance(arm, Always) for arm in arms)
    return f"{columns.pop()} = " * is_static + f"{labels[0]} against {labels[1]}"

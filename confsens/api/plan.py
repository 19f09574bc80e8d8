"""The plan of an analysis: a public function's arguments, validated and typed.

They leave out whatever depends on the data, and the seeds.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass, replace
from numbers import Integral
from typing import Any, Protocol, runtime_checkable

import numpy as np
import pandas as pd

from confsens import validation
from confsens.api.model import DecisionModel
from confsens.arrays import BoolArray
from confsens.data.declaration import FittedModel, LoggedModel, PropensitySpec, StepSpec
from confsens.data.modifiers import Subgroup, evaluate_target_condition, read_subgroups
from confsens.data.regressors import Regressors
from confsens.errors import ConfsensError, DataError, LimitError, PolicyError
from confsens.estimators.base import Estimator
from confsens.estimators.importance_sampling import (
    InverseProbabilityWeighting,
    PerDecisionImportanceSampling,
    WeightedImportanceSampling,
    WeightedPerDecisionImportanceSampling,
)
from confsens.estimators.outcome_based import (
    DoublyRobust,
    Regression,
    WeightedDoublyRobust,
)
from confsens.formula.parsing import Expression, Formula
from confsens.inference.axes import Axis
from confsens.inference.bootstrap import BootstrapOptions
from confsens.inference.estimate import DIFFERENCE, EFFECT_SCALES
from confsens.inference.target import Population
from confsens.learning.policy import LearnedRules
from confsens.parallel import ParallelConfig
from confsens.policies.declarations import (
    Always,
    NamedPolicies,
    PolicyLike,
    coerce_named_policies,
    coerce_policy,
)
from confsens.policies.evaluation import Policy, get_action_code
from confsens.sensitivity.marginal import Marginal
from confsens.sensitivity.model import Bound, Sensitivity, SensitivityModel
from confsens.sensitivity.published import NaiveBound, NamkoongBound
from confsens.sensitivity.rosenbaum import Rosenbaum
from confsens.sensitivity.tight import RegressionBound, TightBound
from confsens.solvers.expectile import SOLVERS
from confsens.validation import Scale

MAX_REPLICATES = 1_000_000
TARGET_NAMES = {"all": "ATE", "treated": "ATT", "control": "ATC", "overlap": "ATO"}
ARM_NAMES = ("treated", "control")

ESTIMATORS: dict[str, Estimator] = {
    estimator.name: estimator
    for estimator in (
        DoublyRobust(),
        InverseProbabilityWeighting(),
        WeightedImportanceSampling(),
        Regression(),
        PerDecisionImportanceSampling(),
        WeightedPerDecisionImportanceSampling(),
        WeightedDoublyRobust(),
    )
}
SENSITIVITY_MODELS: dict[str, SensitivityModel] = {
    model.scale.name: model for model in (Rosenbaum(), Marginal())
}
BOUNDS: list[type[Bound]] = [TightBound, NamkoongBound, NaiveBound]

CENSORING = "censoring"

type Steps = int | str | Sequence[int | str] | None
type Powers = Mapping[int | str, float] | None
type Columns = Hashable | Sequence[Hashable] | None


@dataclass(frozen=True, eq=False)
class PolicySet:
    """The policies to report, by `names`. `baseline` holds one more name, or none.

    With `is_effect`, they are the two arms of one treatment, named as in `ARM_NAMES`.
    """

    by_name: Mapping[Hashable, Policy]
    names: tuple[Hashable, ...]
    baseline: tuple[Hashable, ...] = ()
    is_effect: bool = False

    @property
    def contrasts(self) -> list[tuple[Hashable, ...]]:
        return [(name, *self.baseline) for name in self.names]


@dataclass(frozen=True, eq=False)
class Methods:
    """The estimators or bounds to run, at each of `gammas`. `basis` is as declared."""

    estimators: tuple[Estimator, ...]
    sensitivity: Sensitivity
    gammas: tuple[float, ...]
    solver: str
    basis: str | Sequence[str] | None

    @property
    def scale(self) -> Scale:
        return self.sensitivity.model.scale


@dataclass(frozen=True, eq=False)
class TargetPlan:
    """Whom the estimates refer to. `name` is the argument `target`.

    Attributes
    ----------
    population : Population, optional
        Set by `trim`, by overlap weights or by a condition on covariates.
    arm_masks : (actions, episodes) array, optional
        Row a marks the episodes that are in the target if their first action is a.
    """

    name: str = "all"
    population: Population | None = None
    arm_masks: BoolArray | None = None
    subgroups: tuple[Subgroup, ...] = ()
    by: str | None = None

    @property
    def trim(self) -> tuple[float, float] | None:
        return None if self.population is None else self.population.trim

    def list_populations(self) -> list[Population | None]:
        """Return the population of each subgroup, or else the one of the target."""
        population = self.population or Population()
        return [
            population.restrict_to_members(each.members) for each in self.subgroups
        ] or [self.population]

    def list_levels(self) -> list[BoolArray]:
        """Return the sets of episodes within which the models must be calibrated."""
        levels = [subgroup.members for subgroup in self.subgroups]
        members = None if self.population is None else self.population.members
        if members is None:
            return levels
        return [*([each & members for each in levels] or [members]), ~members]


@dataclass(frozen=True, eq=False)
class Plan:
    """Everything that `analyze` needs. `scale` is that of the contrasts."""

    model: DecisionModel
    policies: PolicySet
    methods: Methods
    intervals: BootstrapOptions = field(default_factory=BootstrapOptions)
    target: TargetPlan = field(default_factory=TargetPlan)
    scale: str = DIFFERENCE
    axis: Axis = field(default_factory=Axis)

    def __post_init__(self) -> None:
        scale = validation.validate_choice("scale", self.scale, EFFECT_SCALES)
        if scale == DIFFERENCE:
            return
        if not self.policies.baseline:
            raise ConfsensError(
                f"scale={scale!r} is for a contrast. Pass baseline= too."
            )
        if self.target.by is not None:
            raise ConfsensError(
                f"by= fits a linear model of the difference, and cannot take "
                f"scale={scale!r}. Leave by= out, and use subgroups= for the effect at "
                "each level."
            )


def require_model(model: object) -> None:
    if not isinstance(model, DecisionModel):
        raise ConfsensError(
            "The first argument must be a DecisionModel, not a "
            f"{type(model).__name__}. Build one with DecisionModel(data, propensity, "
            "outcome)."
        )


def parse_policies(policies: NamedPolicies) -> PolicySet:
    named = coerce_named_policies(policies)
    return PolicySet(named, tuple(named))


def parse_contrasts(policies: NamedPolicies, baseline: object) -> PolicySet:
    """`baseline` is a policy, or one of the names in `policies`."""
    named = coerce_named_policies(policies)
    if isinstance(baseline, Policy) or callable(baseline):
        policy = coerce_policy(baseline)
        name = next((key for key, value in named.items() if value is policy), None)
        if name is None:
            name = f"{policy!r} (baseline)" if repr(policy) in named else repr(policy)
        return PolicySet({**named, name: policy}, tuple(named), (name,))
    if not isinstance(baseline, Hashable) or baseline not in named:
        raise PolicyError(
            f"baseline={baseline!r} is neither a policy, such as always(0), nor one of "
            f"the policies' names. {validation.suggest_name(baseline, named)}"
        )
    names = tuple(name for name in named if name != baseline)
    return PolicySet(named, names or (baseline,), (baseline,))


def parse_arms(treated: PolicyLike, control: PolicyLike) -> PolicySet:
    named: dict[Hashable, Policy] = {
        "treated": coerce_policy(treated),
        "control": coerce_policy(control),
    }
    return PolicySet(named, ARM_NAMES[:1], ARM_NAMES[1:], is_effect=True)


def parse_intervals(
    level: float = 0.95,
    n_boot: int = 999,
    bootstrap: str = "auto",
    n_jobs: int = 1,
    progress: bool | None = None,
    interval: str = "bootstrap",
) -> BootstrapOptions:
    n_boot = validation.validate_integer("n_boot", n_boot, 0)
    if n_boot == 1:
        raise ConfsensError(
            "One replicate gives no interval. Use n_boot=999, or 0 for none."
        )
    if n_boot > MAX_REPLICATES:
        raise LimitError(
            f"n_boot may be at most {MAX_REPLICATES:,}; 999 is usually enough."
        )
    kind = validation.validate_choice(
        "bootstrap", bootstrap, ("auto", "scores", "refit")
    )
    level = validation.validate_fraction("level", level)
    if isinstance(n_jobs, bool) or not isinstance(n_jobs, Integral) or n_jobs == 0:
        raise ConfsensError(
            f"n_jobs must be a number of workers, or -1 for all, not {n_jobs!r}."
        )
    if progress is not None:
        progress = validation.validate_flag("progress", progress)
    interval = validation.validate_choice("interval", interval, ("bootstrap", "wald"))
    parallel = ParallelConfig(int(n_jobs), progress)
    return BootstrapOptions(level, n_boot, kind, parallel, interval == "wald")


def parse_methods(
    model: DecisionModel,
    *,
    gamma: float | Sequence[float] = 1,
    confounded: Steps = None,
    basis: str | Sequence[str] | None = None,
    bound: str | Sequence[str] = "tight",
    solver: str = "cvxpy",
    sensitivity_model: str | SensitivityModel = "rosenbaum",
    estimator: str | Sequence[str] | None = None,
    gamma_power: Powers = None,
    confounder_type: str = "persistent",
    penalty: float = 0.0,
    normalize: bool = False,
) -> Methods:
    """Validate the arguments of these names, which are as in `compare_policies`."""
    require_model(model)
    gammas = validation.validate_gamma_grid(gamma)
    solver = validation.validate_choice("solver", solver, list(SOLVERS))
    penalty = validation.validate_number("penalty", penalty, 0)
    choices = _parse_confounded_choices(model, gammas, confounded)
    powers = _parse_powers(choices, gamma_power, model.n_steps)
    if max(gammas) ** max(powers.values(), default=1) > validation.MAX_GAMMA:
        raise LimitError(
            f"gamma_power takes a step's Gamma past {validation.MAX_GAMMA:,.0f}."
            " Lower it."
        )
    kinds = ("persistent", "memoryless")
    kind = validation.validate_choice("confounder_type", confounder_type, kinds)
    sensitivity = Sensitivity(
        parse_sensitivity_model(sensitivity_model),
        {t: power for t, power in powers.items() if isinstance(t, int)},
        penalty=penalty,
        censoring_power=powers.get(CENSORING, 0.0),
        is_memoryless=kind == "memoryless",
    )
    sensitivity = replace(sensitivity, bases=_parse_bases(model, sensitivity, basis))
    bounds = _parse_bounds(model, sensitivity, bound, normalize)
    estimators = _select_estimators(model, estimator, bounds, max(gammas) > 1)
    if basis is not None or penalty:
        _require_basis_use("penalty" if basis is None else "basis", model, estimators)
    return Methods(estimators, sensitivity, gammas, solver, basis)


def parse_estimators(estimator: str | Sequence[str]) -> tuple[Estimator, ...]:
    names = validation.validate_choices("estimator", estimator, list(ESTIMATORS))
    return tuple(ESTIMATORS[name] for name in names)


def parse_sensitivity_model(declared: str | SensitivityModel) -> SensitivityModel:
    if isinstance(declared, SensitivityModel):
        declared.check_tilt()
        return declared
    names = list(SENSITIVITY_MODELS)
    name = validation.validate_choice("sensitivity_model", declared, names)
    return SENSITIVITY_MODELS[name]


def parse_target(
    model: DecisionModel,
    policies: PolicySet,
    target: str = "all",
    trim: tuple[float, float] | None = None,
    subgroups: Columns = None,
    by: str | None = None,
) -> TargetPlan:
    """Validate the arguments of these names, which are as in `treatment_effect`."""
    require_model(model)
    context, action_count = model.context, len(model.actions)
    members = arm_masks = None
    is_condition = isinstance(target, str) and target not in TARGET_NAMES
    if is_condition and (not target.isidentifier() or target in context.history.frame):
        members, arm_masks = _parse_condition(model, target)
    else:
        label = "target, if it is not a condition such as 'age > 65',"
        target = validation.validate_choice(label, target, list(TARGET_NAMES))
    population = None if members is None else Population(members)
    if target in ARM_NAMES:
        pair = _find_action_pair(model, policies, f"target={target!r}")
        is_arm = np.arange(action_count) == pair[ARM_NAMES.index(target)]
        arm_masks = np.broadcast_to(is_arm[:, None], (action_count, model.n_episodes))
    if trim is not None or target == "overlap":
        argument = "target='overlap'" if target == "overlap" else "trim="
        pair = _find_action_pair(model, policies, argument)
        population = Population(members, pair, _parse_trim(trim), target == "overlap")
    levels = () if subgroups is None else tuple(read_subgroups(context, subgroups))
    return TargetPlan(target, population, arm_masks, levels, by)


def _parse_condition(
    model: DecisionModel, text: str
) -> tuple[BoolArray | None, BoolArray | None]:
    """Factor a condition into members, by their covariates, and masks by action."""
    condition = evaluate_target_condition(model.context, text)
    if not condition.reads_action:
        return (None if condition.mask.all() else condition.mask), None
    _require_first_propensities(model, f"target={text!r}")
    masks = np.zeros((len(model.actions), model.n_episodes), dtype=bool)
    for action, mask in condition.masks_by_action.items():
        masks[action] = mask
    members = masks.any(axis=0)
    # No estimate depends on the masks of the other episodes, so they copy a member's.
    masks[:, ~members] = masks[:, [members.argmax()]]
    has_arms = not masks[list(condition.masks_by_action)].all()
    return (None if members.all() else members), (masks if has_arms else None)


def _find_action_pair(
    model: DecisionModel, policies: PolicySet, argument: str
) -> tuple[int, int]:
    """Return the codes of the first actions that make an episode treated or control."""
    observed = [model.actions[code] for code in model.fits.observed_actions[0]]
    if policies.is_effect:
        labels = [p.action for p in policies.by_name.values() if isinstance(p, Always)]
        need = "two different action labels"
    else:
        labels = [1, 0] if set(observed) == {0, 1} else []
        need = f"first actions of 0 and 1, not {validation.format_items(observed)}"
    if len(set(labels)) < 2:
        column = model.context.specs[0].action
        raise ConfsensError(
            f"{argument} needs {need}, to know who is treated. Recode the action as 0 "
            "and 1, or name both arms in treatment_effect(). For those who took one "
            f'action, write target="{column} == {observed[-1]!r}".'
        )
    _require_first_propensities(model, argument)
    treated, control = (get_action_code(label, model.actions) for label in labels)
    return treated, control


def _require_first_propensities(model: DecisionModel, argument: str) -> None:
    """Raise unless every episode has a first decision, with all its propensities."""
    fits = model.fits
    if count := fits.n_episodes - fits.steps[0].decision_count:
        raise DataError(
            f"{argument} refers to the first decision, but {count:,} of the episodes "
            "have no action at step 1. Leave those out of the data."
        )
    if len(fits.observed_actions[0]) > 2 and fits.propensities[0].by_action is None:
        raise ConfsensError(
            f"With more than two actions, {argument} needs the probabilities "
            "of all. Give logged() a dict of action to column."
        )


def _parse_trim(trim: object) -> tuple[float, float] | None:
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


def _parse_bases(
    model: DecisionModel, sensitivity: Sensitivity, basis: str | Sequence[str] | None
) -> dict[int, Regressors]:
    if basis is None and not sensitivity.penalty:
        return {}
    context = model.context
    formulas = [spec.outcome for spec in context.specs]
    if basis is not None:
        formulas = context.parse_right_sides("basis", basis)
    return {
        t: context.build_regressors(
            formulas[t], [t], use_groups=not sensitivity.penalty
        )
        for t, step in enumerate(model.fits.steps)
        if any(sensitivity.covers_choice(t, stage) for stage in (None, *step.censoring))
    }


def _require_basis_use(
    argument: str, model: DecisionModel, estimators: Sequence[Estimator]
) -> None:
    names = [each.name for each in estimators]
    if model.fits.data.has_durations:
        subject = "Surv(), whose bounds have a closed form"
    elif set(names) == {"naive"}:
        subject = "bound='naive', which only rescales weights"
    elif not any(isinstance(each, Bound) for each in estimators):
        subject = f"estimator={validation.format_items(names)}, which has no bounds"
    else:
        return
    raise ConfsensError(f"{argument}= does not apply to {subject}. Remove it.")


def _select_estimators(
    model: DecisionModel,
    estimator: str | Sequence[str] | None,
    bounds: tuple[Bound, ...],
    is_bounded: bool,
) -> tuple[Estimator, ...]:
    """Return the bounds, or the estimators that `estimator` names, with any bounds."""
    if estimator is None:
        return bounds
    estimators, sensitivity = parse_estimators(estimator), bounds[0].sensitivity
    is_default = [bound.name for bound in bounds] == ["tight"]
    if (is_bounded or not is_default) and [e.name for e in estimators] == ["dr"]:
        return bounds
    # A bound gives the same estimate, and also a critical Γ.
    bounded: dict[str, Estimator] = {"dr": replace(bounds[0], name="dr")}
    has_fitted_values = not model.fits.data.has_durations
    if sensitivity.uses_memoryless_pass(model.outcome) and has_fitted_values:
        bounded[Regression.name] = RegressionBound(sensitivity)
    if not is_default or (
        is_bounded and any(e.name not in bounded for e in estimators)
    ):
        raise ConfsensError(
            "estimator= is for gamma=1, which assumes no hidden confounding. For"
            " bounds, leave it out and choose with bound=. Only 'regression' has bounds"
            " too: for confounded decisions with confounder_type='memoryless', without"
            " Surv(), and with confounded drop-out only if the return has two values."
        )
    return tuple(bounded.get(each.name, each) for each in estimators)


def _parse_bounds(
    model: DecisionModel,
    sensitivity: Sensitivity,
    declared: str | Sequence[str],
    normalize: bool,
) -> tuple[Bound, ...]:
    by_name, model_name = {b.name: b for b in BOUNDS}, sensitivity.model.scale.name
    names = validation.validate_choices("bound", declared, list(by_name))
    available = {
        bound.name: bound
        for bound in BOUNDS
        if bound.model_names is None or model_name in bound.model_names
    }
    if absent := [name for name in names if name not in available]:
        models = " or ".join(map(repr, by_name[absent[0]].model_names or ()))
        raise ConfsensError(
            f"bound={absent[0]!r} is for sensitivity_model={models} only. "
            f"Under {model_name!r}, use {validation.format_items(available)}."
        )
    bounds = [available[name] for name in names]
    limited = [bound.name for bound in bounds if not bound.supports_all_choices]
    if limited and (sensitivity.covers_drop_out or sensitivity.is_memoryless):
        raise ConfsensError(
            f"bound={limited[0]!r} covers neither drop-out nor a memoryless confounder."
            " Use the default bound."
        )
    normalize = validation.validate_flag("normalize", normalize)
    if normalize and not any(bound.supports_normalize for bound in bounds):
        names = tuple(bound.name for bound in BOUNDS if bound.supports_normalize)
        raise ConfsensError(
            f"normalize=True applies to bound={validation.format_items(names)} only."
            " Remove it."
        )
    if normalize and model.n_steps == 1:
        raise ConfsensError(
            "normalize=True applies to the weights of earlier steps, but this model "
            "has one step. Remove it."
        )
    return tuple(
        bound(sensitivity, bound.name, normalize and bound.supports_normalize)
        for bound in bounds
    )


def require_censoring(model: DecisionModel, argument: str) -> None:
    if not any(spec.censoring for spec in model.context.specs):
        raise ConfsensError(
            f"{argument} refers to drop-out, but the model declares none. Pass "
            "censoring= to DecisionModel."
        )


def _parse_confounded_choices(
    model: DecisionModel, gammas: Sequence[float], confounded: Steps
) -> list[int | str]:
    """Return the zero-based steps, followed by `CENSORING` if it is named."""
    n_steps = model.fits.data.n_decision_steps
    deciding = [t for t in range(n_steps) if model.fits.steps[t].decision_count]
    if confounded is None:
        if n_steps == 1 or len(deciding) == 1:
            return [min(deciding, default=0)]
        if max(gammas) > 1:
            raise ConfsensError(
                f"The data have {n_steps} steps, so say which decisions may be "
                "confounded: confounded=1, confounded=[1, 2] or confounded='all'."
            )
        return []
    entries = validation.coerce_list("confounded", confounded)
    label = "confounded, if it is not a step or a list of steps,"
    names = {
        validation.validate_choice(label, entry, ["all", CENSORING])
        for entry in entries
        if isinstance(entry, str)
    }
    steps = {
        validation.validate_step("confounded", entry, n_steps)
        for entry in entries
        if not isinstance(entry, str)
    }
    if empty := steps.difference(deciding):
        raise ConfsensError(
            f"confounded= names step {min(empty) + 1}, at which no row holds a "
            "decision, so nothing would be bounded. The steps with decisions are "
            f"{validation.format_items([t + 1 for t in deciding])}."
        )
    if CENSORING in names:
        require_censoring(model, f"confounded={CENSORING!r}")
    return [*(range(n_steps) if "all" in names else sorted(steps)), *names - {"all"}]


def _parse_powers(
    choices: list[int | str], gamma_power: object, n_steps: int
) -> dict[int | str, float]:
    if gamma_power is not None and not isinstance(gamma_power, Mapping):
        raise ConfsensError(
            "gamma_power must be a dict of step to power, such as {2: 0.5}."
        )
    powers = dict.fromkeys(choices, 1.0)
    for key, power in (gamma_power or {}).items():
        choice, name = key, repr(key)
        if key != CENSORING:
            choice = validation.validate_step("gamma_power", key, n_steps)
            name = f"step {key}"
        if choice not in powers:
            raise ConfsensError(f"gamma_power names {name}. Add it to confounded= too.")
        powers[choice] = validation.validate_number("gamma_power", power, 0, 20)
    if choices and not any(powers.values()):
        raise ConfsensError(
            "gamma_power leaves no step confounded. Use gamma=1 for that."
        )
    return {choice: power for choice, power in powers.items() if power > 0}


@runtime_checkable
class _Estimator(Protocol):
    """A scikit-learn estimator."""

    def get_params(self, deep: bool) -> dict[str, object]: ...


@dataclass(frozen=True)
class _Declaration:
    """An object compared by its type and `attributes`, and printed as `text`."""

    type_name: str
    attributes: dict[str, Any]
    text: str = field(compare=False)

    def __repr__(self) -> str:
        return self.text


def list_settings(plan: Plan) -> dict[str, Any]:
    """Return the arguments of `plan` and of its model, by name."""
    model, methods = plan.model, plan.methods
    context, fits = model.context, model.fits
    settings = _freeze_fields(context.settings)
    for name in (each.name for each in fields(StepSpec)):
        by_step = [freeze_value(getattr(spec, name)) for spec in context.specs]
        # The length of the longest episode depends on the data.
        while len(by_step) > 1 and by_step[-1] == by_step[-2]:
            by_step.pop()
        settings[f"the model's {name}"] = by_step if len(by_step) > 1 else by_step[0]
    return settings | {
        "higher_is_better": model.higher_is_better,
        "min_propensity": fits.min_propensity,
        "max_weight": fits.max_weight,
        "on_no_overlap": model.on_no_overlap,
        "folds": model.declared_folds,
        "policies": freeze_value(plan.policies.by_name),
        "target": plan.target.name,
        "trim": plan.target.trim,
        f"{plan.axis.name}s": list(plan.axis.values) or None,
        "sensitivity_model": methods.scale.name,
        "sensitivity_model's attributes": freeze_value(vars(methods.sensitivity.model)),
        "gamma": list(methods.gammas),
        "confounded or gamma_power": {
            step + 1: power for step, power in methods.sensitivity.powers.items()
        },
        "the power of drop-out": methods.sensitivity.censoring_power,
        "confounder_type": "memoryless"
        if methods.sensitivity.is_memoryless
        else "persistent",
        "basis": freeze_value(methods.basis),
        "penalty": methods.sensitivity.penalty,
        "normalize": any(
            isinstance(e, Bound) and e.normalize for e in methods.estimators
        ),
        "level": plan.intervals.level,
        "n_boot": plan.intervals.n_boot,
        "interval": "wald" if plan.intervals.is_wald else "bootstrap",
    }


def freeze_value(value: Any) -> Any:
    """Convert a declaration to comparable values. An opaque object keeps its name."""
    match value:
        case Formula():
            return f"{value.left_side} ~ {value.right_side}"
        case Expression():
            return value.text
        case FittedModel():  # its formula is compared after parsing
            attributes = {"pooled": value.is_pooled, "estimator": value.estimator}
            return _freeze_object(value, freeze_value(attributes))
        case LearnedRules() | type():
            pass
        case Mapping():
            return {key: freeze_value(item) for key, item in value.items()}
        case list() | tuple() | range():
            return [freeze_value(item) for item in value]
        case np.ndarray():
            return freeze_value(value.tolist())
        case pd.DataFrame():
            hashes = pd.util.hash_pandas_object(value, index=False)  # ty: ignore[not-callable]
            return int(hashes.sum())
        case _ if pd.api.types.is_scalar(value):
            return None if pd.isna(value) else value  # NaN would differ from itself
        case _Estimator():
            parameters = value.get_params(deep=False) | {"random_state": None}
            return _freeze_object(value, freeze_value(parameters))
        case _ if is_dataclass(value):
            return _freeze_object(value, _freeze_fields(value))
    return getattr(value, "__name__", type(value).__name__)


def find_difference(name: str, first: Any, second: Any) -> tuple[str, Any, Any]:
    """Return the name and values of the outermost parts that print differently.

    `first` and `second` are unequal results of `freeze_value`.
    """
    if repr(first) != repr(second):
        return name, first, second
    match first, second:
        case _Declaration(), _Declaration():
            first, second = first.attributes, second.attributes
        case list(), list():
            first, second = dict(enumerate(first)), dict(enumerate(second))
    for key in first if isinstance(first, dict) else ():
        if first[key] != second.get(key):
            return find_difference(f"{name}[{key!r}]", first[key], second.get(key))
    return name, first, second


def _freeze_object(value: Any, attributes: dict[str, Any]) -> _Declaration:
    text = type_name = type(value).__name__
    match value:
        case PropensitySpec():
            text = repr(attributes["formula"] or attributes["model"])
        case LoggedModel():
            text = f"logged(action={value.action!r}, probability={value.probability!r})"
        case Policy() | _Estimator():
            text = repr(value)
    return _Declaration(type_name, attributes, text)


def _freeze_fields(instance: Any) -> dict[str, Any]:
    """Leave out `scope`, the caller's variables, which may derive from the data."""
    names = [each.name for each in fields(instance) if each.name != "scope"]
    return {name: freeze_value(getattr(instance, name)) for name in names}

"""Validation of the arguments that the analyses share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

from confsens import validation
from confsens.api.model import DecisionModel
from confsens.errors import ConfsensError, LimitError
from confsens.estimators.base import Estimator
from confsens.estimators.registry import ESTIMATORS
from confsens.inference.bootstrap import BootstrapOptions
from confsens.parallel import ParallelConfig
from confsens.sensitivity.model import Bound, Sensitivity, SensitivityModel
from confsens.sensitivity.registry import BOUNDS, SENSITIVITY_MODELS
from confsens.solvers.expectile import SOLVERS
from confsens.validation import ROSENBAUM, Scale, validate_step

MAX_REPLICATES = 1_000_000


@dataclass(frozen=True, eq=False)
class AnalysisOptions:
    """The validated arguments of an analysis. `basis` is as the user gave it."""

    bootstrap: BootstrapOptions
    gammas: tuple[float, ...]
    solver: str
    confounding: Sensitivity
    bounds: tuple[Bound, ...]
    basis: Any
    issues_warnings: bool = True

    @property
    def scale(self) -> Scale:
        return self.bounds[0].scale


def parse_options(arguments: Mapping[str, Any]) -> AnalysisOptions:
    """Validate a public function's `locals()`. Absent options get defaults."""
    model = arguments["model"]
    if not isinstance(model, DecisionModel):
        raise ConfsensError(
            "The first argument must be a DecisionModel, not a "
            f"{type(model).__name__}. Build one with DecisionModel(data, propensity, "
            "outcome)."
        )
    gammas = validation.validate_gamma_grid(arguments.get("gamma", 1))
    solver = validation.validate_choice(
        "solver", arguments.get("solver", "newton"), list(SOLVERS)
    )
    bootstrap = _parse_bootstrap(arguments)
    confounding = _parse_confounding(model, gammas, arguments)
    bounds = _parse_bounds(confounding, arguments)
    options = AnalysisOptions(
        bootstrap, gammas, solver, confounding, bounds, arguments.get("basis")
    )
    if model.fits.data.has_durations:
        _reject_basis_options(options, "Surv(), whose bounds have a closed form")
    if all(bound.name == "naive" for bound in bounds):
        _reject_basis_options(options, "bound='naive', which only rescales weights")
    if bounds[0].normalize and model.n_steps == 1:
        raise ConfsensError(
            "normalize=True applies to the weights of earlier steps, but this model "
            "has one step. Remove it."
        )
    return options


def select_estimators(estimator: Any, options: AnalysisOptions) -> Sequence[Estimator]:
    """Return the bounds, or at Γ = 1 the point estimators that `estimator` names."""
    if estimator is None:
        return options.bounds
    names = validation.validate_choices("estimator", estimator, list(ESTIMATORS))
    estimators = [ESTIMATORS[name] for name in names]
    is_bounded = max(options.gammas) > 1
    if is_bounded and len(estimators) == 1 and estimators[0].default_bound:
        return options.bounds
    if is_bounded or [bound.name for bound in options.bounds] != ["tight"]:
        raise ConfsensError(
            "estimator= is for gamma=1, which assumes no hidden confounding. For"
            " bounds, leave it out and choose with bound=."
        )
    if not any(point_estimator.default_bound for point_estimator in estimators):
        _reject_basis_options(options, f"estimator={estimator!r}, which has no bounds")
    for index, point_estimator in enumerate(estimators):
        if point_estimator.default_bound:
            # The bound gives the same estimate, and also a critical Γ.
            estimators[index] = replace(options.bounds[0], name=point_estimator.name)
    return estimators


def _reject_basis_options(options: AnalysisOptions, subject: str) -> None:
    if options.basis is not None or options.confounding.penalty:
        name = "penalty" if options.basis is None else "basis"
        raise ConfsensError(f"{name}= does not apply to {subject}. Remove it.")


def _parse_bootstrap(arguments: Mapping[str, Any]) -> BootstrapOptions:
    n_boot = validation.validate_integer("n_boot", arguments["n_boot"], 0)
    if n_boot == 1:
        raise ConfsensError(
            "One replicate gives no interval. Use n_boot=999, or 0 for none."
        )
    if n_boot > MAX_REPLICATES:
        raise LimitError(
            f"n_boot may be at most {MAX_REPLICATES:,}; 999 is usually enough."
        )
    kind = validation.validate_choice(
        "bootstrap", arguments["bootstrap"], ("auto", "scores", "refit")
    )
    level = validation.validate_fraction("level", arguments["level"])
    n_jobs, progress = arguments["n_jobs"], arguments["progress"]
    if isinstance(n_jobs, bool) or not isinstance(n_jobs, Integral) or n_jobs == 0:
        raise ConfsensError(
            f"n_jobs must be a number of workers, or -1 for all, not {n_jobs!r}."
        )
    if progress is not None:
        progress = validation.validate_flag("progress", progress)
    return BootstrapOptions(level, n_boot, kind, ParallelConfig(int(n_jobs), progress))


def _parse_confounding(
    model: DecisionModel, gammas: Sequence[float], arguments: Mapping[str, Any]
) -> Sensitivity:
    penalty = validation.validate_number("penalty", arguments.get("penalty", 0), 0)
    steps = _parse_confounded_steps(model, gammas, arguments.get("confounded"))
    powers = _parse_powers(steps, arguments.get("gamma_power"), model.n_steps)
    if max(gammas) ** max(powers.values(), default=1) > validation.MAX_GAMMA:
        raise LimitError(
            f"gamma_power takes a step's Gamma past {validation.MAX_GAMMA:,.0f}."
            " Lower it."
        )
    context, basis = model.context, arguments.get("basis")
    formulas = [spec.outcome for spec in context.specs]
    if basis is not None:
        formulas = context.parse_right_sides("basis", basis)
    bases = {}
    for t in powers:
        step = model.fits.steps[t]
        bases[t] = step.regressors
        if basis is not None or penalty:
            bases[t] = context.build_regressors(
                formulas[t], t, step.actions, use_groups=not penalty
            )
    sensitivity_model = arguments.get("sensitivity_model", ROSENBAUM.name)
    if not isinstance(sensitivity_model, SensitivityModel):
        names = list(SENSITIVITY_MODELS)
        name = validation.validate_choice("sensitivity_model", sensitivity_model, names)
        sensitivity_model = SENSITIVITY_MODELS[name]
    use_hinges = basis is None and not penalty
    return Sensitivity(sensitivity_model, powers, bases, penalty, use_hinges)


def _parse_bounds(
    sensitivity: Sensitivity, arguments: Mapping[str, Any]
) -> tuple[Bound, ...]:
    by_name, model_name = {b.name: b for b in BOUNDS}, sensitivity.model.scale.name
    names = validation.validate_choices(
        "bound", arguments.get("bound", "tight"), list(by_name)
    )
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
    normalize = validation.validate_flag("normalize", arguments.get("normalize", False))
    if normalize and not any(bound.supports_normalize for bound in bounds):
        names = tuple(bound.name for bound in BOUNDS if bound.supports_normalize)
        raise ConfsensError(
            f"normalize=True applies to bound={validation.format_items(names)} only."
            " Remove it."
        )
    return tuple(
        bound(sensitivity, normalize=normalize and bound.supports_normalize)
        for bound in bounds
    )


def _parse_confounded_steps(
    model: DecisionModel, gammas: Sequence[float], confounded: Any
) -> list[int]:
    n_steps = model.fits.data.n_decision_steps
    if confounded is None:
        if n_steps == 1:
            return [0]
        if max(gammas) > 1:
            raise ConfsensError(
                f"The data have {n_steps} steps, so say which decisions may be "
                "confounded: confounded=1, confounded=[1, 2] or confounded='all'."
            )
        return []
    if isinstance(confounded, str):
        name = "confounded, if it is not a step or a list of steps,"
        validation.validate_choice(name, confounded, ["all"])
        return list(range(n_steps))
    steps = validation.coerce_list("confounded", confounded)
    return sorted({validate_step("confounded", step, n_steps) for step in steps})


def _parse_powers(steps: list[int], gamma_power: Any, n_steps: int) -> dict[int, float]:
    if gamma_power is not None and not isinstance(gamma_power, Mapping):
        raise ConfsensError(
            "gamma_power must be a dict of step to power, such as {2: 0.5}."
        )
    powers = dict.fromkeys(steps, 1.0)
    for step, power in (gamma_power or {}).items():
        t = validate_step("gamma_power", step, n_steps)
        if t not in powers:
            raise ConfsensError(
                f"gamma_power names step {step}. Add it to confounded= too."
            )
        powers[t] = validation.validate_number("gamma_power", power, 0, 20)
    if steps and not any(powers.values()):
        raise ConfsensError(
            "gamma_power leaves no step confounded. Use gamma=1 for that."
        )
    return {t: power for t, power in powers.items() if power > 0}

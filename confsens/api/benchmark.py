"""`benchmark_gamma`: recorded covariates, measured as if they were hidden."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from confsens import validation
from confsens.api.model import DecisionModel
from confsens.api.plan import (
    CENSORING,
    SENSITIVITY_MODELS,
    Columns,
    parse_intervals,
    require_censoring,
    require_model,
)
from confsens.api.result import Diagnostics, Result
from confsens.arrays import FloatArray
from confsens.data.context import resolve_propensity_formula
from confsens.data.covariates import find_factors, split_design
from confsens.data.follow_up import Ending
from confsens.data.preprocessing import find_propensity_group, require_decisions
from confsens.diagnostics.benchmarks import (
    Covariate,
    estimate_log_gammas,
    estimate_log_lambdas,
)
from confsens.diagnostics.checks import Finding, build_finding, check_clusters
from confsens.diagnostics.negative_controls import estimate_control_strength
from confsens.errors import ConfsensError, DataError, FormulaError
from confsens.formula.parsing import Formula, format_term
from confsens.inference.bootstrap import BootstrapOptions, SamplingUnits
from confsens.models.coefficients import (
    PropensityData,
    build_drop_out_data,
    build_propensity_data,
    fit_logistic,
)
from confsens.reporting.plots import plot_benchmarks
from confsens.reporting.summary import (
    KeyValueBlock,
    Summary,
    TextBlock,
    format_decisions,
    format_steps,
)
from confsens.reporting.tables import build_benchmarks_table
from confsens.reporting.wording import (
    describe_benchmark_fit,
    describe_data,
    describe_intervals,
    format_benchmark_conclusion,
    format_control_conclusion,
)
from confsens.sensitivity.model import Sensitivity, SensitivityModel
from confsens.validation import MARGINAL, Scale

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_CONTROL = "(negative control)"


@dataclass(frozen=True, eq=False, repr=False)
class BenchmarkResult(Result):
    """Covariates and negative controls as strengths, from `benchmark_gamma`."""

    _level: float
    _measures: tuple[str, ...]
    _conclusions: tuple[str, ...]
    _step: int | None  # None for drop-out

    def summary(self) -> Summary:
        """Return a report to print; it also has `as_html()` and `as_latex()`."""
        scale = self.diagnostics.scale
        blocks = [
            KeyValueBlock(self._header),
            build_benchmarks_table(self._table, self._measures, self._level, scale),
            *self.diagnostics.build_blocks(),
            TextBlock(self._conclusions, "Conclusion"),
        ]
        return Summary(f"Recorded covariates on the scale of {scale.parameter}", blocks)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Plot each covariate's Γ with its interval.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            Where to draw; by default, a new figure.

        Returns
        -------
        matplotlib.axes.Axes
        """
        table = self._table.assign(covariate=self._list_labels())
        return plot_benchmarks(table, self._level, ax, self.diagnostics.scale.symbol)

    def _list_labels(self) -> list[str]:
        pairs = zip(self._table.covariate, self._measures, strict=True)
        return [f"{name} {kind}" if kind == _CONTROL else name for name, kind in pairs]


def parse_benchmarks(
    benchmarks: object, sensitivity: Sensitivity
) -> dict[Hashable, float]:
    """Return each name's Γ from a plot's `benchmarks=` argument."""
    scale = sensitivity.model.scale
    if isinstance(benchmarks, BenchmarkResult):
        if benchmarks.diagnostics.scale != scale:
            raise ConfsensError(
                f"The benchmarks are not on the scale of {scale.parameter}. Pass "
                f"sensitivity_model={scale.name!r} to benchmark_gamma() too."
            )
        power, choice = sensitivity.censoring_power, "drop-out"
        if (step := benchmarks._step) is not None:
            power, choice = (
                sensitivity.powers.get(step, bool(sensitivity.powers)),
                "a decision",
            )
        if not power:
            raise ConfsensError(
                f"The benchmarks measure {choice}, which this analysis does not treat "
                "as confounded. Change step= in benchmark_gamma(), or confounded=."
            )
        gammas = benchmarks.tidy().gamma ** (1 / power)
        return dict(zip(benchmarks._list_labels(), gammas, strict=True))
    if benchmarks is not None and not isinstance(benchmarks, Mapping):
        raise ConfsensError(
            "benchmarks must be the result of benchmark_gamma(), or a dict of name to "
            f"Gamma such as {{'age': 1.4}}, not a {type(benchmarks).__name__}."
        )
    return {
        name: validation.validate_number(f"The benchmark {name!r}", gamma, 1)
        for name, gamma in (benchmarks or {}).items()
    }


def benchmark_gamma(
    model: DecisionModel,
    covariates: Hashable | Iterable[Hashable | Iterable[Hashable]] = None,
    step: int | str = 1,
    *,
    negative_controls: Columns = None,
    sensitivity_model: str = "rosenbaum",
    formula: str | None = None,
    level: float = 0.95,
    n_boot: int = 999,
    bootstrap: str = "auto",
    n_jobs: int = 1,
    progress: bool | None = None,
) -> BenchmarkResult:
    """Return the Γ of a hidden confounder as strong as a recorded covariate.

    It is the least Γ whose bounds allow for omitting the covariate, if the outcome is
    linear in its contribution to the log odds. For two values, that is their odds ratio
    (exp|β|). With several actions it is the largest over pairs. A benchmark is context,
    never a pass or fail.

    Parameters
    ----------
    model : DecisionModel
    covariates : column name, or list of them
        Each refers to all the terms that read it, such as ``bs(age, df=4)`` and
        ``age:sex``. Name an earlier value as ``"lag(dose)"``. An entry that is itself
        a list is taken together.
    step : int or "censoring", default 1
        The decision. A pooled fit is measured over all the steps that share it.
        "censoring" measures the covariates on drop-out, over all steps or times.
    negative_controls : column name, or list of them, optional
        Outcomes that the action cannot cause, and that no formula reads. Each gets the
        least Γ that explains its association with the decision. Only `ci_lower` is a
        lower limit on Γ, and only for hidden factors that the control shares with the
        outcome. The limits of several controls hold together. A value of 1 does not
        show that nothing is hidden.
    sensitivity_model : {"rosenbaum", "marginal"}
        "marginal" gives the least such Λ, from the odds of an action in the full model
        against those in the model without the covariate.
    formula : str, optional
        A right side to fit in place of the model's own: needed for logged
        propensities, and for a covariate that the model leaves out. The fit is always
        logistic, also where the model uses a scikit-learn estimator.
    level, n_boot, bootstrap, n_jobs, progress
        As in `policy_bounds`. "auto" perturbs the logistic fit's scores.

    Returns
    -------
    BenchmarkResult

    Notes
    -----
    An outcome that depends only on a covariate's extremes can need a larger Γ. Where a
    covariate interacts, its odds ratio differs between episodes, and the 90th
    percentile is given. One that rules an action out for a tenth of the rows has an
    infinite Γ.

    Examples
    --------
    >>> import confsens as cs
    >>> frame = pd.DataFrame({"old": [0, 0, 1, 1], "treated": [0, 1, 0, 1], "y": 1.0})
    >>> frame = frame.loc[frame.index.repeat([40, 40, 20, 60])]
    >>> model = cs.DecisionModel(frame, "treated ~ old", "y ~ old")
    >>> benchmark_gamma(model, ["old"]).tidy()[["covariate", "gamma"]]
      covariate  gamma
    0       old    3.0
    """
    require_model(model)
    options = parse_intervals(level, n_boot, bootstrap, n_jobs, progress)
    name = validation.validate_choice(
        "sensitivity_model", sensitivity_model, list(SENSITIVITY_MODELS)
    )
    sensitivity, context, fits = SENSITIVITY_MODELS[name], model.context, model.fits
    t = None
    if not isinstance(step, str):
        t = validation.validate_step("step", step, model.n_steps)
    elif validation.validate_choice("step, if it is not a number,", step, [CENSORING]):
        require_censoring(model, f"step={CENSORING!r}")
    parts = []
    if covariates is not None:
        parts.append(
            _measure_covariates(
                model, covariates, t, formula, sensitivity.scale, options
            )
        )
    if negative_controls is not None:
        parts.append(
            _measure_controls(model, negative_controls, t, sensitivity, options)
        )
    if covariates is None and (formula is not None or not parts):
        raise ConfsensError(
            "Give covariates, negative_controls= or both. formula= is for covariates."
        )
    findings = (*check_clusters(fits), *(x for part in parts for x in part.findings))
    diagnostics = Diagnostics(pd.DataFrame(), findings, scale=sensitivity.scale)
    diagnostics.issue_warnings()
    kind = "refit" if options.kind == "refit" else "score"
    method = f"{kind} bootstrap, {options.n_boot:,} replicates"
    header = (
        ("Data", describe_data(context, fits)),
        *(part.line for part in parts),
        ("Intervals", describe_intervals(options, method)),
    )
    return BenchmarkResult(
        pd.concat([part.table for part in parts], ignore_index=True),
        header,
        diagnostics,
        options.level,
        tuple(measure for part in parts for measure in part.measures),
        tuple(part.conclusion for part in parts),
        t,
    )


@dataclass(frozen=True, eq=False)
class _Benchmarks:
    """Some rows of the table, with their line of the header and their conclusion."""

    table: pd.DataFrame
    measures: Sequence[str]
    line: tuple[str, str]
    conclusion: str
    findings: Sequence[Finding] = ()


def _measure_covariates(
    model: DecisionModel,
    covariates: object,
    step: int | None,
    formula: str | None,
    scale: Scale,
    options: BootstrapOptions,
) -> _Benchmarks:
    """Measure `covariates` on the decision at `step`, or without one on drop-out."""
    context, fits, is_marginal = model.context, model.fits, scale == MARGINAL
    entries = [
        validation.coerce_list("An entry of covariates", entry)
        for entry in validation.coerce_list("covariates", covariates)
    ]
    groups = {" + ".join(map(str, names)): names for names in entries}
    if step is None:
        fitted_formula, steps = _resolve_censoring_formula(model, formula)
        data = build_drop_out_data(context, fits, fitted_formula, steps)
        spec, location = context.specs[steps[0]].censoring, "for drop-out"
        response = choice = "drop-out"
    else:
        fitted_formula, steps = _resolve_formula(model, step, formula)
        data = build_propensity_data(context, fits, fitted_formula, steps)
        spec, location = context.specs[step].propensity, f"at {format_steps(steps)}"
        response, choice = spec.column, format_decisions(steps, model.n_steps)
    if len(data.classes) == 1:
        raise DataError(
            f"Only one action occurs {location}, so there are no odds to compare."
            " Choose another step."
        )
    measured = [
        _build_covariate(model, names, data, location) for names in groups.values()
    ]
    logistic_model = fit_logistic(data.design, data.class_codes, data.weights)
    if not logistic_model.competing_pairs:
        raise DataError(
            f"The covariates predict every action {location} perfectly, so there are no"
            " odds to compare. Choose another step, or pass a simpler formula=."
        )
    units = SamplingUnits(fits.data.clusters, fits.n_episodes, fits.seed)
    estimate = estimate_log_lambdas if is_marginal else estimate_log_gammas
    table = _build_table(
        list(groups), *estimate(measured, logistic_model, options, units)
    )
    estimator = spec.estimator if spec and formula is None else None
    return _Benchmarks(
        table,
        [_describe_measure(each, is_marginal) for each in measured],
        (
            "Logistic fit",
            describe_benchmark_fit(context, response, fitted_formula, steps),
        ),
        format_benchmark_conclusion(table, choice, scale),
        list(_list_findings(table, measured, estimator, is_marginal)),
    )


def _measure_controls(
    model: DecisionModel,
    controls: object,
    step: int | None,
    sensitivity: SensitivityModel,
    options: BootstrapOptions,
) -> _Benchmarks:
    if step is None:
        raise ConfsensError(
            "negative_controls= measures the confounding of a decision, and not of "
            "drop-out. Give step= a number."
        )
    names = validation.coerce_list("negative_controls", controls)
    # The largest lower limit is the one that is read, so all must hold together.
    options = replace(options, level=1 - (1 - options.level) / len(names))
    rows = [
        (
            str(name),
            *estimate_control_strength(
                model.context, model.fits, name, step, sensitivity, options
            ),
        )
        for name in names
    ]
    table = pd.DataFrame(rows, columns=["covariate", "gamma", "ci_lower"])
    # A control can be confounded far less than the outcome, so it gives no upper limit.
    table["ci_upper"] = table.ci_lower * np.inf
    decision = format_decisions([step], model.n_steps)
    return _Benchmarks(
        table,
        [_CONTROL] * len(names),
        (
            "Controls",
            f"the critical {sensitivity.scale.parameter} of each one's association",
        ),
        format_control_conclusion(table, decision, sensitivity.scale),
    )


def _resolve_censoring_formula(
    model: DecisionModel, declared: str | None
) -> tuple[Formula, list[int]]:
    """Return the formula whose steps have the most drop-out, and those steps."""
    context, follow_up = model.context, model.fits.data.follow_up
    formulas = [s.censoring.formula if s.censoring else None for s in context.specs]
    if declared is not None:
        formulas = context.parse_right_sides("formula", declared)
    counts = [
        sum(c.is_censored.sum() for s, c in step.censoring.items() if s.is_drop_out)
        for step in model.fits.steps
    ]
    omitted = ()
    if follow_up is not None and model.fits.data.has_durations:
        counts = [follow_up.is_lost.sum()]
        omitted = () if declared else follow_up.omitted_terms.get(Ending.CENSORED, ())
    groups: dict[str, tuple[Formula, list[int]]] = {}
    for t in compress(range(len(counts)), counts):
        if (formula := formulas[t]) is None:
            raise ConfsensError(
                "The probabilities of censoring are logged, so there is no formula to "
                "measure covariates in. Give one, as in formula='~ age + severity'."
            )
        formula = context.restrict_formula(formula, t, True).remove_terms(omitted)
        groups.setdefault(formula.right_side, (formula, []))[1].append(t)
    if not groups:
        raise DataError("No episode drops out, so there are no odds to compare.")
    return max(groups.values(), key=lambda group: sum(counts[t] for t in group[1]))


def _resolve_formula(
    model: DecisionModel, step: int, declared: str | None
) -> tuple[Formula, list[int]]:
    """Return the formula to fit, and the steps that share the fit."""
    context = model.context
    if declared is not None:
        require_decisions(context, step)
        formula = context.parse_right_sides("formula", declared)[step]
        return context.restrict_formula(formula, step), [step]
    spec, steps = find_propensity_group(context, model.fits.data, step)
    if spec.formula is None:
        raise ConfsensError(
            f"The propensities at step {step + 1} are logged, so there is no formula "
            "to measure covariates in. Give one, as in formula='~ age + severity'."
        )
    return resolve_propensity_formula(context, spec, steps), steps


def _build_covariate(
    model: DecisionModel, names: Sequence[Any], data: PropensityData, location: str
) -> Covariate:
    encoding = data.encoding
    factors = find_factors(model.context, names, encoding.formula.factors, location)
    split = split_design(encoding, data.view, factors).take_rows(data.rows)
    covariate = Covariate(split, data)
    if covariate.n_values == 1:
        raise DataError(
            f"{validation.format_items(names)} does not vary {location}, so it cannot"
            " affect the decision. Choose another covariate or step."
        )
    if covariate.is_aliased:
        others = [
            format_term(term)
            for term in encoding.formula.terms
            if factors.isdisjoint(term)
        ]
        raise FormulaError(
            f"{validation.format_items(names)} is aliased with the other terms"
            f" {location} ({validation.format_items(others)}), which determine it"
            " wholly or in part. Take them together in a list, or pass formula="
            " without the aliased terms."
        )
    return covariate


def _describe_measure(covariate: Covariate, is_marginal: bool) -> str:
    """Name the two things whose odds are compared."""
    if is_marginal:
        return "with and without it"
    return "its two values" if covariate.n_values == 2 else "high and low values"


def _build_table(
    labels: list[str], log_gammas: FloatArray, margins: FloatArray
) -> pd.DataFrame:
    lower = np.maximum(np.where(np.isinf(log_gammas), 0, log_gammas) - margins, 0)
    with np.errstate(over="ignore"):
        gamma, ci_lower, ci_upper = np.exp([log_gammas, lower, log_gammas + margins])
    return pd.DataFrame(
        {
            "covariate": labels,
            "gamma": gamma,
            "ci_lower": ci_lower,
            "ci_upper": ci_upper,
        }
    )


def _list_findings(
    table: pd.DataFrame,
    covariates: Sequence[Covariate],
    estimator: object,
    is_marginal: bool,
) -> Iterator[Finding]:
    data = covariates[0].data
    for name in table.covariate[np.isinf(table.gamma)]:
        yield build_finding("infinite_benchmark", name=name)
    if estimator is not None:
        yield build_finding("logistic_benchmark", estimator=type(estimator).__name__)
    if is_marginal:
        yield build_finding("marginal_benchmark")
        return
    if len(data.classes) > 2:
        yield build_finding("largest_pair")
    has_interactions = [covariate.has_interactions for covariate in covariates]
    if names := list(table.covariate[has_interactions]):
        yield build_finding("interacting_covariate", names=names)
    if any(covariate.split.group_parts for covariate in covariates):
        yield build_finding("many_levels", term=format_term(data.encoding.group_term))

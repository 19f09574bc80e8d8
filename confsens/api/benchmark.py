"""`benchmark_gamma`: recorded covariates, measured as if they were hidden."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from confsens import validation
from confsens.api.model import DecisionModel
from confsens.api.plan import parse_intervals, require_model
from confsens.api.result import Diagnostics, Result
from confsens.arrays import FloatArray
from confsens.data.covariates import find_factors, split_design
from confsens.data.preprocessing import (
    find_propensity_group,
    resolve_propensity_formula,
)
from confsens.diagnostics.benchmarks import (
    Covariate,
    estimate_log_gammas,
    estimate_log_lambdas,
)
from confsens.diagnostics.checks import Finding, build_finding, check_clusters
from confsens.errors import ConfsensError, DataError, FormulaError
from confsens.formula.parsing import Formula, format_term
from confsens.inference.bootstrap import SamplingUnits
from confsens.models.coefficients import (
    PropensityData,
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
)
from confsens.validation import MARGINAL, ROSENBAUM, Scale

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True, eq=False, repr=False)
class BenchmarkResult(Result):
    """The odds ratios of recorded covariates on a decision, from `benchmark_gamma`."""

    _level: float
    _measures: tuple[str, ...]
    _decision: str

    def summary(self) -> Summary:
        """Return a report to print; it also has `as_html()` and `as_latex()`."""
        scale = self.diagnostics.scale
        blocks = [
            KeyValueBlock(self._header),
            build_benchmarks_table(self._table, self._measures, self._level, scale),
            *self.diagnostics.build_blocks(),
            TextBlock(
                [format_benchmark_conclusion(self._table, self._decision, scale)],
                "Conclusion",
            ),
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
        return plot_benchmarks(
            self._table, self._level, ax, self.diagnostics.scale.symbol
        )


def parse_benchmarks(benchmarks: object, scale: Scale) -> dict[Hashable, float]:
    """Return each name's Γ from a plot's `benchmarks=` argument."""
    if isinstance(benchmarks, BenchmarkResult):
        if benchmarks.diagnostics.scale != scale:
            raise ConfsensError(
                f"The benchmarks are not on the scale of {scale.parameter}. Pass "
                f"sensitivity_model={scale.name!r} to benchmark_gamma() too."
            )
        return benchmarks.tidy().set_index("covariate").gamma.to_dict()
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
    covariates: Hashable | Iterable[Hashable | Iterable[Hashable]],
    step: int = 1,
    *,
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
    step : int, default 1
        The decision. A pooled fit is measured over all the steps that share it.
    sensitivity_model : {"rosenbaum", "marginal"}
        "marginal" gives the least such Λ, from the odds of an action in the full model
        against those in the model without the covariate.
    formula : str, optional
        A right side to fit in place of the propensity formula's: needed for logged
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
    scales = {each.name: each for each in (ROSENBAUM, MARGINAL)}
    name = validation.validate_choice(
        "sensitivity_model", sensitivity_model, list(scales)
    )
    is_marginal = scales[name] == MARGINAL
    t = validation.validate_step("step", step, model.n_steps)
    entries = [
        validation.coerce_list("An entry of covariates", entry)
        for entry in validation.coerce_list("covariates", covariates)
    ]
    groups = {" + ".join(map(str, names)): names for names in entries}
    fitted_formula, steps = _resolve_formula(model, t, formula)
    fits, location = model.fits, f"at {format_steps(steps)}"
    data = build_propensity_data(model.context, fits, fitted_formula, steps)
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
    declared = model.context.specs[t].propensity.model
    estimator = getattr(declared, "estimator", None) if formula is None else None
    findings = (
        *check_clusters(fits),
        *_list_findings(table, measured, estimator, is_marginal),
    )
    diagnostics = Diagnostics(pd.DataFrame(), findings, scale=scales[name])
    diagnostics.issue_warnings()
    context, kind = model.context, "refit" if options.kind == "refit" else "score"
    method = f"{kind} bootstrap, {options.n_boot:,} replicates"
    rows = (
        ("Data", describe_data(context, fits)),
        ("Logistic fit", describe_benchmark_fit(context, fitted_formula, steps)),
        ("Intervals", describe_intervals(options, method)),
    )
    measures = tuple(_describe_measure(each, is_marginal) for each in measured)
    decision = format_decisions(steps, model.n_steps)
    return BenchmarkResult(table, rows, diagnostics, options.level, measures, decision)


def _resolve_formula(
    model: DecisionModel, step: int, declared: str | None
) -> tuple[Formula, list[int]]:
    """Return the formula to fit, and the steps that share the fit."""
    context = model.context
    if declared is not None:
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
    split = split_design(encoding, data.view, factors)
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

"""`policy_value`, `policy_bounds` and `compare_policies`."""

from collections.abc import Hashable, Sequence
from dataclasses import replace

from confsens.api.analysis import analyze
from confsens.api.model import DecisionModel
from confsens.api.plan import (
    Columns,
    Plan,
    Powers,
    Steps,
    parse_contrasts,
    parse_estimators,
    parse_intervals,
    parse_methods,
    parse_policies,
    parse_target,
)
from confsens.api.results import BoundsResult, ComparisonResult, ValueResult
from confsens.inference.estimate import DIFFERENCE
from confsens.policies.declarations import NamedPolicies, Observed, PolicyLike
from confsens.reporting.wording import (
    Wording,
    describe_contrast,
    describe_contrasts,
    describe_scale,
    describe_target,
    describe_values,
    format_measure,
    format_return_name,
)
from confsens.sensitivity.model import SensitivityModel

_OBSERVED = Observed()
_DEFAULT_GAMMAS = (1, 1.5, 2, 3)


def policy_value(
    model: DecisionModel,
    policies: NamedPolicies,
    estimator: str | Sequence[str] = "dr",
    *,
    target: str = "all",
    trim: tuple[float, float] | None = None,
    subgroups: Columns = None,
    level: float = 0.95,
    n_boot: int = 999,
    bootstrap: str = "auto",
    n_jobs: int = 1,
    progress: bool | None = None,
    interval: str = "bootstrap",
) -> ValueResult:
    """Estimate each policy's mean return, assuming no hidden confounding.

    Parameters
    ----------
    model : DecisionModel
    policies : policy, or dict of name to policy
    estimator : {"dr", "ipw", "wis", "regression", "pdis", "wpdis", "wdr"} or a list
        "ipw" is the mean of Y ∏ρ, and "wis" divides it by the mean of ∏ρ; both need
        the right propensities. "regression" iterates the outcome models, and needs
        them to be right. "dr" is doubly robust: either suffices. For long
        episodes, "pdis" weights each reward by the ratios up to its own step, "wpdis"
        divides each step's weights by their mean, and "wdr" does so in "dr".
    target, trim, subgroups
        As in `treatment_effect`. Here "treated", "control", "overlap" and `trim` need
        first actions of 0 and 1. With `subgroups`, tables have a `subgroup` column.
    level, interval, n_boot, bootstrap, n_jobs, progress
        As in `policy_bounds`.

    Returns
    -------
    ValueResult

    Examples
    --------
    >>> import pandas as pd
    >>> import confsens as cs
    >>> trial = pd.DataFrame({"arm": ["a", "b"] * 50, "score": range(100)})
    >>> model = cs.DecisionModel(trial, "arm ~ 1", "score ~ 1", folds=1)
    >>> round(policy_value(model, cs.always("b")).tidy().estimate.item(), 6)
    50.0
    """
    methods = replace(parse_methods(model), estimators=parse_estimators(estimator))
    intervals = parse_intervals(level, n_boot, bootstrap, n_jobs, progress, interval)
    named = parse_policies(policies)
    population = parse_target(model, named, target, trim, subgroups)
    analysis = analyze(Plan(model, named, methods, intervals, population))
    wording = Wording(
        "Policy values, assuming no hidden confounding",
        f"Mean {format_return_name(model.context)}",
        lines=describe_target(analysis.population),
        higher_is_better=model.higher_is_better,
    )
    return ValueResult.from_analysis(analysis, wording)


def policy_bounds(
    model: DecisionModel,
    policies: NamedPolicies,
    gamma: float | Sequence[float] = (1, 1.5, 2, 3),
    confounded: Steps = None,
    basis: str | Sequence[str] | None = None,
    bound: str | Sequence[str] = "tight",
    solver: str = "cvxpy",
    *,
    target: str = "all",
    trim: tuple[float, float] | None = None,
    subgroups: Columns = None,
    sensitivity_model: str | SensitivityModel = "rosenbaum",
    estimator: str | Sequence[str] | None = None,
    gamma_power: Powers = None,
    confounder_type: str = "persistent",
    penalty: float = 0.0,
    normalize: bool = False,
    level: float = 0.95,
    n_boot: int = 999,
    bootstrap: str = "auto",
    n_jobs: int = 1,
    progress: bool | None = None,
    interval: str = "bootstrap",
) -> BoundsResult:
    """Bound each policy's value, allowing for hidden confounding of strength Γ.

    Γ is the most that a hidden factor can multiply the odds between two actions, for
    two people with the same recorded history. At Γ = 1 nothing is hidden. For the
    episodes that took another action, the lowest mean return κ is the root of
    E[k·((Y − κ) − (Γ − 1)(Y − κ)₋)] = 0, where k is the weight of the later steps.

    Parameters
    ----------
    model : DecisionModel
    policies : policy, or dict of name to policy
    gamma : float or list of them, each at least 1
    confounded : step, "all", "censoring", or a list of them, optional
        What Γ applies to: the decisions of some steps, all decisions, or drop-out, as
        in ``["all", "censoring"]``. Needed with several steps and Γ > 1.
    basis : str or list of str by step, optional
        What κ may depend on, such as ``"~ bs(age, df=4)"``. By default, the right
        side of the outcome formula, with hinges of its fitted mean.
    bound : {"tight", "namkoong", "naive"} or a list of them
        "tight" is cross-fitted and doubly robust. The other two are Theorem 2 and
        Lemma 2 of Namkoong et al. (2020).
    solver : {"cvxpy", "cvxpy-full", "newton"}
        "cvxpy" solves the program after a presolve has aggregated most rows, and
        "cvxpy-full" solves it on every row, which is slow. "newton" does not use
        cvxpy. All are exact, and pass the same optimality check on all rows. The
        marginal model's program uses cvxpy only with "cvxpy-full".
    target, trim, subgroups
        As in `treatment_effect`. Here "treated", "control", "overlap" and `trim` need
        first actions of 0 and 1. With `subgroups`, tables have a `subgroup` column.
    sensitivity_model : {"rosenbaum", "marginal"} or SensitivityModel
        With "marginal", `gamma` holds Λ: the most that a hidden factor can move an
        action's odds from those given the recorded history alone. Columns keep their
        names. The program is then a quantile regression, and "namkoong" does not apply.
    estimator : {"dr", "regression"} or a list of them, optional
        For a memoryless confounder, "regression" bounds the fitted value alone.
    gamma_power : dict of step or "censoring" to float, optional
        ``{2: 0.5}`` gives step 2 the strength Γ ** 0.5.
    confounder_type : {"persistent", "memoryless"}
        Whether the decisions' hidden factor may last through an episode, or is drawn
        afresh at each step. The second narrows the bounds, but needs outcome formulas
        that hold the whole state. It does not concern drop-out.
    penalty : float, default 0
        A ridge on the basis: `penalty` / 2 times the variance of its part of κ.
    normalize : bool, default False
        For "namkoong", divide the weights of the earlier steps by their mean.
    level : float, default 0.95
        The interval runs from the lower bound's lower limit to the upper bound's upper
        limit, each at (1 − level)/2.
    interval : {"bootstrap", "wald"}
        The bootstrap allows for skewness, rare events and heavy tails. "wald" is each
        bound ∓ z times its standard error, on the log scale for ratios. It matches
        other software, but is too narrow in those cases.
    n_boot : int, default 999
        Replicates of the refit bootstrap; the score bootstrap needs none. 0 gives no
        bootstrap intervals, nor errors that need refits.
    bootstrap : {"auto", "scores", "refit"}
        Reweight the scores, or refit every model. "auto" refits only where it must,
        and there "scores" is an error: it would ignore a scikit-learn model's error.
    n_jobs : int, default 1
        Workers, through joblib. The numbers do not depend on it.
    progress : bool, optional
        Show a progress bar; by default, once a run has taken a few seconds.

    Returns
    -------
    BoundsResult

    Examples
    --------
    >>> import confsens as cs
    >>> study = cs.datasets.compounding(5000, steps=1, confounding=4)
    >>> result = policy_bounds(study.model(), cs.always(1), gamma=[1, 4])
    >>> result.tidy()[["gamma", "lower", "upper"]].round(1)
       gamma  lower  upper
    0    1.0    0.7    0.7
    1    4.0    0.5    0.8
    """
    methods = parse_methods(
        model,
        gamma=gamma,
        confounded=confounded,
        basis=basis,
        bound=bound,
        solver=solver,
        sensitivity_model=sensitivity_model,
        estimator=estimator,
        gamma_power=gamma_power,
        confounder_type=confounder_type,
        penalty=penalty,
        normalize=normalize,
    )
    intervals = parse_intervals(level, n_boot, bootstrap, n_jobs, progress, interval)
    named = parse_policies(policies)
    population = parse_target(model, named, target, trim, subgroups)
    analysis = analyze(Plan(model, named, methods, intervals, population))
    wording = Wording(
        "Bounds on policy values under hidden confounding",
        f"Mean {format_return_name(model.context)}",
        describe_values(analysis.terms, "value of"),
        describe_target(analysis.population),
    )
    return BoundsResult.from_analysis(analysis, wording)


def compare_policies(
    model: DecisionModel,
    policies: NamedPolicies,
    baseline: PolicyLike | Hashable = _OBSERVED,
    gamma: float | Sequence[float] | None = None,
    confounded: Steps = None,
    basis: str | Sequence[str] | None = None,
    bound: str | Sequence[str] = "tight",
    solver: str = "cvxpy",
    *,
    target: str = "all",
    trim: tuple[float, float] | None = None,
    subgroups: Columns = None,
    scale: str = "difference",
    sensitivity_model: str | SensitivityModel = "rosenbaum",
    estimator: str | Sequence[str] | None = None,
    gamma_power: Powers = None,
    confounder_type: str = "persistent",
    penalty: float = 0.0,
    normalize: bool = False,
    level: float = 0.95,
    n_boot: int = 999,
    bootstrap: str = "auto",
    n_jobs: int = 1,
    progress: bool | None = None,
    interval: str = "bootstrap",
) -> ComparisonResult:
    """Bound each policy's value minus a baseline's, on paired scores.

    The lower bound is the policy's lower bound minus the baseline's upper bound. What
    they share cancels first: their path until the first decision at which they differ.

    Parameters
    ----------
    model : DecisionModel
    policies : policy, or dict of name to policy
    baseline : policy, or one of the names in `policies`
        By default, observed practice.
    gamma : float or list of them, optional
        As in `policy_bounds`. By default (1, 1.5, 2, 3), or 1 if `estimator` is given.
    scale : {"difference", "ratio", "odds_ratio", "hazard_ratio"}
        As in `treatment_effect`. Nothing cancels in a ratio, so for policies that
        often agree its critical Γ can be lower than that of the difference.
    target, trim, subgroups
        As in `treatment_effect`. Here "treated", "control", "overlap" and `trim` need
        first actions of 0 and 1. With `subgroups`, tables have a `subgroup` column.
    estimator : str or list of them, optional
        As in `policy_value` at Γ = 1, and as in `policy_bounds` above it. Its name
        fills the `bound` column.
    confounded, basis, bound, solver, gamma_power, penalty, normalize
        As in `policy_bounds`.
    sensitivity_model, confounder_type
        As in `policy_bounds`.
    level, interval, n_boot, bootstrap, n_jobs, progress
        As in `policy_bounds`.

    Returns
    -------
    ComparisonResult
        Its `critical_gamma()` says how much confounding would overturn each verdict.

    Examples
    --------
    >>> import confsens as cs
    >>> study = cs.datasets.compounding(20_000, steps=1, confounding=4)
    >>> result = compare_policies(study.model(), study.policies, baseline="never")
    >>> round(result.critical_gamma().gamma.item())
    4
    """
    if gamma is None:
        gamma = _DEFAULT_GAMMAS if estimator is None else 1
    methods = parse_methods(
        model,
        gamma=gamma,
        confounded=confounded,
        basis=basis,
        bound=bound,
        solver=solver,
        sensitivity_model=sensitivity_model,
        estimator=estimator,
        gamma_power=gamma_power,
        confounder_type=confounder_type,
        penalty=penalty,
        normalize=normalize,
    )
    intervals = parse_intervals(level, n_boot, bootstrap, n_jobs, progress, interval)
    named = parse_contrasts(policies, baseline)
    population = parse_target(model, named, target, trim, subgroups)
    analysis = analyze(Plan(model, named, methods, intervals, population, scale))
    outcome, direction = format_return_name(model.context), model._direction
    (baseline_name,), measure = named.baseline, format_measure(scale)
    label = "policy minus" if scale == DIFFERENCE else f"{measure} of policy to"
    wording = Wording(
        "Policies against a baseline, under hidden confounding",
        f"Mean {outcome}: {label} {baseline_name}",
        describe_contrasts(analysis.terms, outcome, direction, scale),
        (
            describe_contrast(baseline_name, outcome, direction, scale),
            *describe_target(analysis.population),
            *describe_scale(scale, model.fits.data.follow_up),
        ),
        direction,
    )
    return ComparisonResult.from_analysis(analysis, wording)

"""`policy_bounds`: how low and how high each policy's value could be."""

from collections.abc import Mapping, Sequence
from typing import Any

from confsens.api import pipeline
from confsens.api.arguments import parse_options
from confsens.api.bounds_result import BoundsResult
from confsens.api.model import DecisionModel
from confsens.policies.declarations import coerce_named_policies
from confsens.reporting.conclusions import describe_values
from confsens.reporting.header import format_return_name


def policy_bounds(
    model: DecisionModel,
    policies: Any,
    gamma: float | Sequence[float] = (1, 1.5, 2, 3),
    confounded: int | Sequence[int] | str | None = None,
    basis: str | Sequence[str] | None = None,
    bound: str | Sequence[str] = "tight",
    solver: str = "cvxpy",
    *,
    sensitivity_model: str = "rosenbaum",
    gamma_power: Mapping[int, float] | None = None,
    penalty: float = 0.0,
    normalize: bool = False,
    level: float = 0.95,
    n_boot: int = 999,
    bootstrap: str = "auto",
    n_jobs: int = 1,
    progress: bool | None = None,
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
    confounded : int, list of int or "all", optional
        The steps that may be confounded. Needed with several steps and Γ > 1.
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
    sensitivity_model : {"rosenbaum", "marginal"}
        With "marginal", `gamma` holds Λ: the most that a hidden factor can move an
        action's odds from those given the recorded history alone. Columns keep their
        names. The program is then a quantile regression, and "namkoong" does not apply.
    gamma_power : dict of step to float, optional
        ``{2: 0.5}`` gives step 2 the strength Γ ** 0.5.
    penalty : float, default 0
        A ridge on the basis: `penalty` / 2 times the variance of its part of κ.
    normalize : bool, default False
        For "namkoong", divide the weights of the earlier steps by their mean.
    level : float, default 0.95
        The interval runs from the lower bound's lower limit to the upper bound's upper
        limit, each at (1 − level)/2.
    n_boot : int, default 999
        Bootstrap replicates; 0 gives no intervals, nor errors that need refits.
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
    options = parse_options(locals())
    named = coerce_named_policies(policies)
    names = list(named)
    analysis = pipeline.analyze_policies(model, named, names, options.bounds, options)
    wording = describe_values(names, format_return_name(model.context))
    return BoundsResult.from_analysis(analysis, names, options.gammas, wording)

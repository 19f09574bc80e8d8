"""Options combine: a combination is refused only where it has no meaning."""

import itertools
from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import confsens as cs

pytestmark = pytest.mark.filterwarnings("ignore::confsens.ConfsensWarning")
ESTIMATORS = ["dr", "ipw", "wis", "regression", "pdis", "wpdis", "wdr"]
FACTORS = {
    "analysis": ["value", "compare", "effect", "risk"],
    "layout": ["one step", "three actions", "wide", "long", "pooled"],
    "outcome": ["continuous", "positive", "binary", "missing", "event"],
    "method": [*ESTIMATORS, "tight", "naive", "namkoong"],
    "sensitivity_model": ["rosenbaum", "marginal"],
    "target": ["all", "treated", "control", "overlap", "trim", "x > -0.5", "a1 == 1"],
    "scale": ["difference", "ratio", "odds_ratio"],
    "subgroups": [None, "sex"],
}
# Each refusal's message, and why that combination has no meaning.
REFUSALS = {
    "needs returns of 0 or more": "a ratio of means that may change sign",
    "needs returns between 0 and 1": "odds of a mean that is no probability",
    "is for sensitivity_model='rosenbaum'": "Theorem 2 is a result in that model",
    "needs a time to an event": "a risk curve of an outcome that has no time",
    "needs first actions of 0 and 1": "nothing says which of three actions is treated",
}


def is_meaningful(
    analysis, layout, outcome, method, sensitivity_model, target, scale, subgroups
):
    is_probability = outcome in ("binary", "event")
    has_pair = analysis == "effect" or layout != "three actions"
    return (
        (scale == "difference" or analysis == "value" or is_probability
         or (scale, outcome) == ("ratio", "positive"))
        and (method, sensitivity_model) != ("namkoong", "marginal")
        and (analysis != "risk" or outcome == "event")
        and (has_pair or target not in ("treated", "control", "overlap", "trim"))
    )  # fmt: skip


@cache
def build_model(layout, outcome):
    rng, n = np.random.default_rng(0), 500
    x, sex, steps = rng.normal(size=n), rng.integers(2, size=n), []
    for t in (1, 2):
        a = 1 * (rng.random(n) < expit(0.5 * x))
        a[(rng.random(n) < 0.25) & (layout == "three actions")] = 2
        mean, lost = 0.4 * x + 0.5 * (a == 1) - 0.5, 1 * (rng.random(n) < 0.1)
        y = {
            "continuous": mean + rng.normal(size=n),
            "positive": rng.gamma(4, np.exp(mean / 2)),
            "missing": np.where(lost, np.nan, mean + rng.normal(size=n)),
        }.get(outcome, 1.0 * (rng.random(n) < expit(mean - 0.5)))
        columns = {"id": range(n), "t": t, "x": x, "sex": sex, "a1": a, "y": y}
        steps.append(pd.DataFrame(columns | {"lost": lost}))
        x = 0.5 * x + rng.normal(size=n)
    options = {"folds": 2, "repeats": 1}
    if outcome == "missing":
        options["censoring"] = "lost ~ x"
    if layout in ("one step", "three actions"):
        if outcome != "event":
            return cs.DecisionModel(steps[0], "a1 ~ x", "y ~ x", **options)
        data = steps[0].assign(months=rng.integers(1, 9, n), y=rng.random(n) < 0.7)
        return cs.DecisionModel(
            data, "a1 ~ x", "Surv(months, y) ~ x", horizon=4, **options
        )
    options["returns"] = {"binary": "final", "event": "event"}.get(outcome, "sum")
    has_ended = {"missing": steps[0].lost, "event": steps[0].y}.get(outcome, 0 * sex)
    steps[1] = steps[1][has_ended == 0]
    if layout == "wide":
        data = steps[0].join(steps[1].rename(columns={"a1": "a"}).add_suffix("2"))
        if outcome == "missing":
            options["censoring"] = ["lost ~ x", "lost2 ~ x2"]
        return cs.DecisionModel(
            data, ["a1 ~ x", "a2 ~ x2"], ["y ~ x", "y2 ~ x2"], **options
        )
    declare = cs.pooled if layout == "pooled" else str
    data, formulas = pd.concat(steps), (declare("a1 ~ x"), declare("y ~ x"))
    if (layout, outcome) == ("pooled", "binary"):  # its rewards must add up
        data, options["returns"] = data.assign(y=data.y * (data.t == 2)), "sum"
    return cs.DecisionModel(data, *formulas, episode="id", time="t", **options)


def run_analysis(
    analysis, layout, outcome, method, sensitivity_model, target, scale, subgroups
):
    model, arms = (
        build_model(layout, outcome),
        {"on": cs.always(1), "off": cs.always(0)},
    )
    options = {"trim": (0.3, 0.7)} if target == "trim" else {"target": target}
    options |= {"subgroups": subgroups, "n_boot": 19}
    if method in ESTIMATORS:
        options["estimator"] = method
        if analysis == "value":
            return cs.policy_value(model, arms, **options)
    else:
        steps = 1 if method == "namkoong" else "all"
        options |= {"gamma": [1, 1.5], "confounded": steps, "bound": method}
    options["sensitivity_model"] = sensitivity_model
    match analysis:
        case "value":
            return cs.policy_bounds(model, arms, **options)
        case "compare":
            return cs.compare_policies(model, arms, "off", scale=scale, **options)
        case "effect":
            return cs.treatment_effect(model, 1, 0, scale=scale, **options)
    return cs.estimate_risk(model, arms, baseline="off", scale=scale, **options)


def draw_combinations():
    """Draw combinations until every pair of values has occurred in a meaningful one."""
    rng, seen, chosen = np.random.default_rng(0), set(), []
    candidates = [c for c in itertools.product(*FACTORS.values()) if is_meaningful(*c)]
    candidates = [candidates[i] for i in rng.permutation(len(candidates))[:3000]]
    pairs = {c: set(itertools.combinations(enumerate(c), 2)) for c in candidates}
    while (
        new := pairs[best := max(candidates, key=lambda c: len(pairs[c] - seen))] - seen
    ):
        chosen.append(best)
        seen |= new
    return chosen


@pytest.mark.parametrize("combination", draw_combinations(), ids=str)
def test_a_meaningful_combination_gives_ordered_finite_results(combination):
    table = run_analysis(*combination).tidy()
    columns = ["ci_lower", "lower", "estimate", "upper", "ci_upper"]
    values = table.filter(columns).to_numpy()
    assert np.isfinite(table.estimate).all()
    assert (np.diff(values) >= -1e-9).all()
    if combination[-1] is not None:
        assert len(table.get("subgroup", table.get("term")).unique()) == 2


def test_the_other_combinations_are_refused_for_a_listed_reason():
    rng = np.random.default_rng(1)
    others = [c for c in itertools.product(*FACTORS.values()) if not is_meaningful(*c)]
    for index in rng.choice(len(others), 150):
        with pytest.raises(cs.ConfsensError, match="|".join(REFUSALS)):
            run_analysis(*others[index])

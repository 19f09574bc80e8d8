"""Calls across the whole interface, whose tables `test_snapshots.py` holds fixed.

After a deliberate change to the statistics, run ``python -m tests.snapshots.calls``.
"""

import json
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn.linear_model import LogisticRegression, Ridge

import confsens as cs

PATH = Path(__file__).with_name("tables.json")
TREAT, CONTROL = cs.always(1), cs.always(0)
ARMS = {"treat": TREAT, "control": CONTROL}
ADAPTIVE = cs.rule("x > 0", 1, 0)
MARGINAL = {"sensitivity_model": "marginal"}


def simulate_people(n=600, seed=1):
    """One decision, with an outcome of every kind."""
    rng = np.random.default_rng(seed)
    x, z = rng.normal(size=(2, n))
    group = rng.choice(["a", "b", "c"], n)
    p = expit(0.7 * x - 0.4 * z)
    a = (rng.random(n) < p).astype(int)
    event_time = rng.exponential(10 * np.exp(0.5 * a - 0.4 * x))
    other_time, exit_time = rng.exponential([[40], [25]], (2, n))
    times = np.array([exit_time, event_time, other_time])
    return pd.DataFrame(
        {
            "x": x,
            "z": z,
            "group": group,
            "p": np.where(a, p, 1 - p),
            "a": a,
            "dose": np.digitize(0.5 * x + rng.logistic(size=n), [-0.7, 0.7]),
            "y": x + a * (1 + 0.5 * z) + rng.gamma(4, 0.5, n),
            "d": (rng.random(n) < expit(x - 0.6 * a - 0.5)).astype(int),
            "lost": (rng.random(n) < expit(0.5 * x - 2)).astype(int),
            "months": times.min(axis=0).round(1) + 0.1,
            "status": times.argmin(axis=0),
            "w": rng.uniform(0.5, 2, n),
            "site": rng.integers(60, size=n),
        }
    )


def simulate_visits(n=500, step_count=3, seed=2):
    """Long data, with rewards and an event."""
    rng = np.random.default_rng(seed)
    x, steps = rng.normal(size=n), []
    for t in range(1, step_count + 1):
        a = (rng.random(n) < expit(0.5 * x)).astype(int)
        r = 0.5 * x + a * (0.3 + 0.6 * x) + rng.normal(size=n)
        d = (rng.random(n) < expit(0.5 * x - 0.5 * a - 1.5)).astype(int)
        lost = (rng.random(n) < 0.07).astype(int)
        row = {"id": range(n), "t": t, "x": x, "a": a, "r": r, "d": d, "lost": lost}
        steps.append(pd.DataFrame(row))
        x = 0.6 * x - 0.3 * a + rng.normal(size=n)
    return pd.concat(steps, ignore_index=True)


def drop_rows_after(visits, ends):
    return visits[ends.groupby(visits.id).cumsum() - ends == 0]


def build_point(outcome="y ~ x + z", propensity="a ~ x + z", data=None, **options):
    data = simulate_people() if data is None else data
    options = {"folds": 3, "repeats": 2} | options
    return cs.DecisionModel(data, propensity, outcome, **options)


def build_long(outcome="r ~ x", propensity="a ~ x", data=None, **options):
    data = simulate_visits() if data is None else data
    options = {"folds": 3, "repeats": 1, "episode": "id", "time": "t"} | options
    return cs.DecisionModel(data, propensity, outcome, **options)


def build_survival(**options):
    return build_point("Surv(months, status == 1) ~ x + z", **options)


def build_events(**options):
    visits = simulate_visits()
    visits["d"] *= 1 - visits.lost
    visits = drop_rows_after(visits, visits.d + visits.lost)
    return build_long(
        "d ~ x", data=visits, returns="event", censoring="lost ~ x", **options
    )


def build_missing_outcome():
    people = simulate_people()
    people.loc[people.lost == 1, "y"] = np.nan
    return build_point(data=people, censoring="lost ~ x + a")


def build_flexible():
    return build_point(
        cs.sklearn("y ~ x + z", Ridge()),
        cs.sklearn("a ~ x + z", LogisticRegression(tol=1e-10)),
    )


def build_pooled():
    return build_long(cs.pooled("r ~ x"), cs.pooled("a ~ x"))


def estimate_effect(model, **options):
    return cs.treatment_effect(model, 1, 0, **options)


def pool_effects():
    people = simulate_people()
    noise = np.random.default_rng(3).normal(0, 0.3, (3, len(people)))
    models = [build_point(data=people.assign(z=people.z + e)) for e in noise]
    return cs.pool_imputations([estimate_effect(m, gamma=[1, 2]) for m in models])


ONE_STEP = ["dr", "regression", "ipw", "wis"]
EVERY_ESTIMATOR = [*ONE_STEP, "wdr", "pdis", "wpdis"]
CALLS = {
    "value": lambda: cs.policy_value(build_point(), ARMS, ONE_STEP),
    "value_long": lambda: cs.policy_value(build_long(), ADAPTIVE, EVERY_ESTIMATOR),
    "value_pooled": lambda: cs.policy_value(
        build_pooled(), ADAPTIVE, ["dr", "regression", "wdr"]
    ),
    "value_stochastic": lambda: cs.policy_value(
        build_long(discount=0.9, max_weight=8),
        cs.mix_policies([(0.7, 1), (0.3, 0)]),
        ["dr", "wpdis"],
    ),
    "value_events": lambda: cs.policy_value(build_events(), ARMS, ONE_STEP),
    "value_refit": lambda: cs.policy_value(
        build_point(), TREAT, bootstrap="refit", n_boot=49
    ),
    "bounds": lambda: cs.policy_bounds(build_point(), ARMS, [1, 2]),
    "bounds_published": lambda: cs.policy_bounds(
        build_point(), TREAT, [1, 2], bound=["namkoong", "naive"], n_boot=49
    ),
    "bounds_three_actions": lambda: cs.policy_bounds(
        build_point(propensity="dose ~ x"), cs.always(2), [1, 1.5]
    ),
    "bounds_basis": lambda: cs.policy_bounds(
        build_point(), TREAT, [2], basis="~ bs(x, df=4) + z", penalty=0.01
    ),
    "bounds_middle_step": lambda: cs.policy_bounds(build_long(), ADAPTIVE, [1, 2], 2),
    "bounds_every_step": lambda: cs.policy_bounds(build_long(), TREAT, [1, 1.5], "all"),
    "bounds_marginal_steps": lambda: cs.policy_bounds(
        build_long(), TREAT, [1, 1.5], "all", gamma_power={1: 0.5}, **MARGINAL
    ),
    "bounds_pooled": lambda: cs.policy_bounds(build_pooled(), TREAT, [1, 1.5], 1),
    "bounds_events": lambda: cs.policy_bounds(build_events(), TREAT, [1, 2], "all"),
    "compare": lambda: cs.compare_policies(
        build_point(), {"adaptive": ADAPTIVE, "treat": TREAT}, gamma=[1, 2]
    ),
    "compare_long": lambda: cs.compare_policies(
        build_long(), ADAPTIVE, TREAT, [1, 1.5], 3
    ),
    "compare_estimators": lambda: cs.compare_policies(
        build_long(), TREAT, CONTROL, estimator=["wdr", "wpdis"]
    ),
    "compare_grace_period": lambda: cs.compare_policies(
        build_events(), cs.allow_grace_period("x > 0", 1, 2), CONTROL, 1, scale="ratio"
    ),
    "effect": lambda: estimate_effect(build_point(), gamma=[1, 1.5, 3]),
    "effect_marginal": lambda: estimate_effect(build_point(), gamma=[1, 2], **MARGINAL),
    "effect_weights_clusters": lambda: estimate_effect(
        build_point(weights="w", cluster="site"), gamma=[1, 2]
    ),
    "effect_logged": lambda: estimate_effect(
        build_point(propensity=cs.logged("a", "p"), min_propensity=0.1), gamma=[1, 2]
    ),
    "effect_treated": lambda: estimate_effect(
        build_point(), target="treated", gamma=[1, 2]
    ),
    "effect_overlap": lambda: estimate_effect(
        build_point(), target="overlap", gamma=[1, 2]
    ),
    "effect_trimmed": lambda: estimate_effect(
        build_point(), trim=(0.2, 0.8), estimator=ONE_STEP
    ),
    "effect_subgroups": lambda: estimate_effect(
        build_point(), subgroups="group", gamma=[1, 2]
    ),
    "effect_by": lambda: estimate_effect(build_point(), by="~ z", gamma=[1, 2]),
    "effect_odds_ratio": lambda: estimate_effect(
        build_point("d ~ x + z"), scale="odds_ratio", gamma=[1, 2]
    ),
    "effect_binary_marginal": lambda: estimate_effect(
        build_point("d ~ x + z"), gamma=[1, 2], **MARGINAL
    ),
    "effect_missing_outcome": lambda: estimate_effect(
        build_missing_outcome(), gamma=[1, 2]
    ),
    "effect_sklearn": lambda: estimate_effect(build_flexible(), gamma=[1, 2]),
    "effect_survival": lambda: estimate_effect(
        build_survival(horizon=8), gamma=[1, 2], scale="ratio"
    ),
    "effect_imputations": pool_effects,
    "risk": lambda: cs.estimate_risk(
        build_survival(competing="status == 2"), ARMS, [3, 6, 9], gamma=[1, 2]
    ),
    "risk_contrast": lambda: cs.estimate_risk(
        build_survival(), TREAT, [3, 9], CONTROL, estimator=["dr", "wis", "regression"]
    ),
    "risk_steps": lambda: cs.estimate_risk(
        build_events(), TREAT, None, CONTROL, [1, 1.5], "all", scale="ratio", **MARGINAL
    ),
    "balance": lambda: cs.check_balance(build_point(), 1, 0, "treated"),
    "diagnose": lambda: cs.diagnose(build_long(), ARMS),
    "benchmark": lambda: cs.benchmark_gamma(build_point(), ["x", "z"], n_boot=199),
    "learn_tree": lambda: cs.learn_policy(build_point(), "~ x + z", gamma=1.2),
    "learn_budget": lambda: cs.learn_policy(
        build_point(), "~ x + z", "linear", budget={1: 0.4}
    ),
    "learn_steps": lambda: cs.learn_policy(build_long(), "~ x", depth=1),
    "learn_stationary": lambda: cs.learn_policy(
        build_pooled(), "~ x", depth=1, stationary=True
    ),
}


def compute_table(name):
    """Return a call's `tidy()` as a dict of columns."""
    with warnings.catch_warnings(action="ignore", category=cs.ConfsensWarning):
        return CALLS[name]().tidy().to_dict("list")


if __name__ == "__main__":
    lines = [f"{json.dumps(n)}: {json.dumps(compute_table(n))}" for n in CALLS]
    PATH.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")

"""Simulations of `learn_policy` with known policy values, as Markdown tables.

Run with ``python -m benchmarks.learning [--datasets N] [--jobs N] [--table NAME]``.
"""

import argparse
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from scipy import special
from sklearn.neighbors import KNeighborsRegressor
from threadpoolctl import threadpool_limits

import confsens as cs
from benchmarks.tables import print_header, print_row

CONFOUNDING = 4.0
NULL_CASES = {
    "tree, depth 0": {"depth": 0},
    "tree, depth 2": {},
    "linear": {"method": "linear"},
    "q": {"method": "q"},
    "tree, depth 1, 2 steps": {"depth": 1, "steps": 2},
    "tree, depth 1, wrong propensity": {"depth": 1, "propensity": "a ~ 1"},
    "tree, depth 1, 3 nearest neighbours": {
        "depth": 1,
        "outcome": cs.sklearn("y ~ x + z", KNeighborsRegressor(3)),
    },
}
# The treatment's effect as a function of x and frailty.
CLINIC_EFFECTS = {
    "some": lambda x, frail: np.where(x > 0.7, 2.5, 0.2) + 2.0 * (frail - 0.5),
    "none": lambda x, frail: 0.2 + 2.0 * (frail - 0.5),
    # The bound on withholding treatment is almost sharp, and just below 0.
    "borderline": lambda x, frail: np.full(len(x), 0.05),
}
CLINIC_CASES = [
    ("some", 1_000),
    ("some", 2_000),
    ("some", 10_000),
    ("none", 1_000),
    ("none", 10_000),
    ("borderline", 1_000),
    ("borderline", 10_000),
]
COVERAGE_CASES = {
    "tree, depth 2": {},
    "linear": {"method": "linear"},
    "q": {"method": "q"},
    "q, lower is better": {"method": "q", "sign": -1},
    "q, with a cost": {"method": "q", "cost": 0.5},
}
BUDGET = 0.2
BUDGET_EFFECTS = {
    "smooth in x": lambda data: 2 * data.x,
    "constant": lambda data: 1.0,
    # x has 2 levels and z has 8, so 3 of the 8 cells with x = 1 fit in the budget.
    "discrete, with ties": lambda data: 0.5 + data.x,
    "x + z": lambda data: data.x + data.z,
    "a rectangle in x and z": lambda data: 0.5 + (data.x > 0.5) * (data.z > 0.5),
}


@dataclass(frozen=True)
class Dynamics:
    """The mean reward and mean next x given (x, action), and P(a = 1) given x."""

    compute_reward: Callable
    compute_next_mean: Callable
    compute_propensity: Callable


STATE_NOISE = 0.6
HORIZON_DESIGNS = {
    "treatment lowers x": Dynamics(
        lambda x, a: -x + 0.5 * a * (x - 1),
        lambda x, a: 0.8 * x - 0.6 * a + 0.3,
        lambda x: np.full(len(x), 0.5),
    ),
    "no delayed effect": Dynamics(
        lambda x, a: a * x, lambda x, a: 0.5 * x, lambda x: special.expit(0.8 * x)
    ),
    "a cost now, a reward later": Dynamics(
        lambda x, a: 2 * (x > 0.5) - 0.9 * a,
        lambda x, a: 0.6 * x + 0.8 * a - 0.3,
        lambda x: special.expit(-0.5 * x),
    ),
    "rare treatments in sequence": Dynamics(
        lambda x, a: a * (6 * (x > 1) - 1),
        lambda x, a: 0.2 * x + 2 * a - 0.5,
        lambda x: np.full(len(x), 0.15),
    ),
}
# Treatment is worth most at high x, which a budgeted policy makes more or less common.
BUDGET_DESIGNS = {
    "withholding raises x": Dynamics(
        lambda x, a: a * (2 + x),
        lambda x, a: 0.7 * x - 0.8 * a + 0.5,
        lambda x: special.expit(1 + 0.3 * x),
    ),
    "withholding lowers x": Dynamics(
        lambda x, a: a * (2 + x),
        lambda x, a: 0.6 * x + 0.8 * a - 0.4,
        lambda x: special.expit(0.5 - 0.3 * x),
    ),
}


def build_null_model(seed, steps, propensity, outcome, n=400):
    """Return a model of rewards that are pure noise, so every policy has value 0."""
    rng = np.random.default_rng([seed, 1])
    x, z = rng.normal(size=(2, n * steps)).round(1)
    data = pd.DataFrame({"x": x, "z": z, "y": rng.normal(size=n * steps)})
    data["a"] = rng.binomial(1, special.expit(x))
    data["id"], data["t"] = np.divmod(np.arange(n * steps), steps)
    return cs.DecisionModel(
        data, propensity, outcome, episode="id", time="t", repeats=1, seed=seed
    )


def compute_null_intervals(
    seed, steps=1, propensity="a ~ x", outcome="y ~ x + z", **options
):
    """Return (estimate, lower, upper) for a learned policy's value and its gain.

    The gain is relative to the behaviour policy. Both true values are 0.
    """
    model = build_null_model(seed, steps, propensity, outcome)
    policy = cs.learn_policy(model, "~ x + z", **options)
    columns = ["estimate", "ci_lower", "ci_upper"]
    tables = cs.policy_value(model, policy).tidy(), policy.tidy()
    return [table[columns].to_numpy()[0] for table in tables]


def simulate_clinic(seed, n, robust_gain="some"):
    """Simulate confounding by indication, with frailty as the unobserved confounder.

    Frailty multiplies the odds of treatment by `CONFOUNDING` and lowers the outcome, so
    the estimated effect is biased downward. `robust_gain` is a key of `CLINIC_EFFECTS`.
    With "some", the effect for x > 0.7 is large enough to be robust to that
    confounding. The propensity does not depend on x.
    """
    rng = np.random.default_rng([seed, 2])
    x, frail = rng.uniform(-1, 1, n).round(2), rng.binomial(1, 0.5, n)
    treated = rng.binomial(1, special.expit(np.log(CONFOUNDING) * (frail - 0.5)))
    effect = CLINIC_EFFECTS[robust_gain](x, frail)
    y = -4.0 * frail + treated * effect + rng.normal(0, 0.5, n)
    return pd.DataFrame({"x": x, "a": treated, "y": y, "effect": effect})


def compute_true_gain(policy, population):
    """Return the true value of `policy` minus that of the behaviour policy."""
    predicted = policy.predict(population)
    actions = predicted.where(predicted != "defer", population.a).astype(int)
    return float(np.mean((actions - population.a) * population.effect))


def compute_clinic_gains(seed, n, robust_gain="some", **options):
    """Return the true gains of three policies, and the robust policy's limits.

    They are the policy for Γ = 1, the robust candidate, and the returned robust policy.
    """
    data = simulate_clinic(seed, n, robust_gain)
    population = simulate_clinic(10**6, 100_000, robust_gain)
    model = cs.DecisionModel(data, "a ~ x", "y ~ x + I(x > 0.7)", seed=seed)
    standard = cs.learn_policy(model, "~ x", n_boot=0)
    robust = cs.learn_policy(model, "~ x", gamma=CONFOUNDING, **options)
    candidate, row = robust.rejected_candidate or robust, robust.tidy().iloc[-1]
    return {
        "standard": compute_true_gain(standard, population),
        "candidate": compute_true_gain(candidate, population),
        "robust": compute_true_gain(robust, population),
        "ci_lower": row.ci_lower,
        "ci_upper": row.ci_upper,
        "candidate_bound": candidate.tidy().lower.iloc[-1],
    }


def simulate_weak_modifiers(seed, n, feature_count=20):
    """Simulate a trial with many weak effect modifiers: a steep learning curve."""
    rng = np.random.default_rng([seed, 3])
    features = rng.normal(size=(n, feature_count)).round(1)  # fewer cuts to search
    effect, treated = features.sum(axis=1) / feature_count**0.5, rng.integers(2, size=n)
    y = (treated - 0.5) * effect + rng.normal(size=n)
    data = pd.DataFrame(features).add_prefix("x")
    return data.assign(a=treated, y=y, effect=effect)


def compute_rule_intervals(seed, n=400, sign=1, cost=0.0, **options):
    """Return the printed rule's true gain, its limits, and the out-of-fold limits.

    The last are those of `compare_policies` on the training data; NaN with a `cost`.
    """
    data = simulate_weak_modifiers(seed, n)
    population = simulate_weak_modifiers(10**6, 50_000)
    terms = " + ".join(data.filter(like="x").columns)
    model = cs.DecisionModel(
        data.assign(y=sign * data.y),
        "a ~ 1",
        f"y ~ {terms}",
        higher_is_better=sign > 0,
        seed=seed,
    )
    costs = {1: cost} if cost else None
    policy = cs.learn_policy(model, f"~ {terms}", cost=costs, **options)
    population["effect"] = sign * (population.effect - cost)
    row = policy.tidy().iloc[0]
    comparison = cs.compare_policies(model, policy, gamma=1).tidy().iloc[0]
    return {
        "gain": compute_true_gain(policy, population),
        "ci_lower": row.ci_lower,
        "ci_upper": row.ci_upper,
        "out_of_fold_lower": np.nan if cost else comparison.ci_lower,
        "out_of_fold_upper": np.nan if cost else comparison.ci_upper,
    }


def simulate_budget_trial(seed, n, case):
    """Simulate a trial whose effect is `BUDGET_EFFECTS[case]`, with noise sd 0.5."""
    rng = np.random.default_rng([seed, 4])
    data = pd.DataFrame({"x": rng.uniform(size=n), "z": rng.uniform(size=n)})
    if case == "discrete, with ties":
        data = (data * [2, 8]).astype(int)
    data["effect"], data["a"] = BUDGET_EFFECTS[case](data), rng.integers(2, size=n)
    return data.assign(y=data.z + data.a * data.effect + rng.normal(0, 0.5, n))


def compute_budget_gain(seed, case, method, n=20_000):
    """Return the share of the best possible gain, the share treated, and a time ratio.

    The gain is over treating nobody, on new data. The optimum treats the `BUDGET` with
    the largest effects, in whole cells if the features are discrete. The ratio is of
    CPU time, with the budget to without it.
    """
    data = simulate_budget_trial(seed, n, case)
    population = simulate_budget_trial(10**6, 200_000, case)
    model = cs.DecisionModel(data, "a ~ 1", "y ~ x + z", repeats=1, seed=seed)
    times = [time.process_time()]
    for budget in (None, {1: BUDGET}):
        policy = cs.learn_policy(model, "~ x + z", method, budget=budget)
        times.append(time.process_time())
    share = 3 / 16 if case == "discrete, with ties" else BUDGET
    best_effects = population.effect.nlargest(int(share * len(population)))
    return {
        "gain": policy.predict(population) @ population.effect / best_effects.sum(),
        "share": policy.predict(data).mean(),
        "time_ratio": (times[2] - times[1]) / (times[1] - times[0]),
    }


def simulate_process(dynamics, seed, n, step_count, policy=None):
    """Simulate long data under `policy`, or else under the logging propensity."""
    rng, frames = np.random.default_rng([seed, 5]), []
    x = rng.normal(size=n)
    for step in range(1, step_count + 1):
        rows = pd.DataFrame({"id": range(n), "t": step, "x": x})
        action = rng.binomial(1, dynamics.compute_propensity(x))
        if policy is not None:
            predicted = policy.predict(rows, step)
            action = predicted.where(predicted != "defer", action).to_numpy(int)
        reward = dynamics.compute_reward(x, action) + rng.normal(size=n)
        frames.append(rows.assign(a=action, r=reward))
        x = rng.normal(dynamics.compute_next_mean(x, action), STATE_NOISE)
    return pd.concat(frames, ignore_index=True)


def build_process_model(data, outcome="r ~ x", **options):
    return cs.DecisionModel(
        data, "a ~ x", outcome, episode="id", time="t", repeats=1, **options
    )


def compute_optimal_value(dynamics, step_count):
    """Return the best policy's value, by dynamic programming on a grid of x."""
    grid = np.linspace(-7, 7, 561)
    means = np.array([dynamics.compute_next_mean(grid, a) for a in (0, 1)])
    kernels = special.softmax(-0.5 * ((grid - means[..., None]) / STATE_NOISE) ** 2, 2)
    rewards = np.array([dynamics.compute_reward(grid, a) for a in (0, 1)])
    values = np.zeros(len(grid))
    for _ in range(step_count):
        values = (rewards + kernels @ values).max(axis=0)
    return special.softmax(-0.5 * grid**2) @ values


def compute_horizon_gain(seed, design, step_count, outcome="r ~ x", n=4_000):
    """Return the default tree's gain over practice, as a share of the best possible."""
    dynamics, size = HORIZON_DESIGNS[design], 50_000
    model = build_process_model(
        simulate_process(dynamics, seed, n, step_count), outcome
    )
    practice, learned = (
        simulate_process(dynamics, 10**6, size, step_count, policy).r.sum() / size
        for policy in (None, cs.learn_policy(model, "~ x", n_boot=0))
    )
    return (learned - practice) / (
        compute_optimal_value(dynamics, step_count) - practice
    )


def compute_deployed_shares(seed, design, method, stationary, n=6_000, step_count=6):
    """Return the shares that a budgeted policy treats once it runs, by rule."""
    dynamics = BUDGET_DESIGNS[design]
    model = build_process_model(simulate_process(dynamics, seed, n, step_count))
    policy = cs.learn_policy(
        model, "~ x", method, budget={1: BUDGET}, stationary=stationary, n_boot=0
    )
    deployed = simulate_process(dynamics, 10**6, 50_000, step_count, policy)
    shares = deployed.groupby("t").a.mean().to_numpy()
    return shares.mean(keepdims=True) if stationary else shares


def _run_replication(function, *arguments, **options):
    with (
        warnings.catch_warnings(action="ignore", category=cs.ConfsensWarning),
        threadpool_limits(1),
    ):
        return function(*arguments, **options)


def _run_replications(function, n_datasets, jobs, *arguments, **options):
    return Parallel(jobs)(
        delayed(_run_replication)(function, seed, *arguments, **options)
        for seed in range(n_datasets)
    )


def _print_null_table(n_datasets, jobs):
    print(f"\nPure noise: 95% intervals on {n_datasets} data sets of 400 episodes.")
    print_header(
        "learner",
        "value covered",
        "gain covered",
        "widths",
        "mean estimate",
        "its std. error",
    )
    for name, options in NULL_CASES.items():
        intervals = _run_replications(
            compute_null_intervals, n_datasets, jobs, **options
        )
        estimates, lower, upper = np.transpose(intervals)
        value_coverage, gain_coverage = np.mean((lower <= 0) & (upper >= 0), axis=1)
        print_row(
            name,
            f"{value_coverage:.1%}",
            f"{gain_coverage:.1%}",
            ", ".join(f"{width:.2f}" for width in np.mean(upper - lower, axis=1)),
            f"{estimates[0].mean():.4f}",
            f"{estimates[0].std() / np.sqrt(n_datasets):.4f}",
        )


def _print_clinic_table(n_datasets, jobs):
    print(f"\nTrue gain at Gamma = {CONFOUNDING:g}, on {n_datasets} data sets.")
    print_header(
        "robust gain",
        "episodes",
        "Gamma = 1",
        "candidate",
        "returned",
        "returned is worse",
        "gain covered",
        "width",
        "selected by point bound",
        "that is worse",
    )
    for robust_gain, n in CLINIC_CASES:
        rows = pd.DataFrame(
            _run_replications(compute_clinic_gains, n_datasets, jobs, n, robust_gain)
        )
        by_point_bound = rows.candidate.where(rows.candidate_bound > 0, 0.0)
        print_row(
            robust_gain,
            f"{n:,}",
            f"{rows.standard.mean():.3f}",
            f"{rows.candidate.mean():.3f}",
            f"{rows.robust.mean():.3f}",
            f"{(rows.robust < 0).mean():.1%}",
            f"{rows.robust.between(rows.ci_lower, rows.ci_upper).mean():.1%}",
            f"{(rows.ci_upper - rows.ci_lower).mean():.2f}",
            f"{by_point_bound.mean():.3f}",
            f"{(by_point_bound < 0).mean():.1%}",
        )


def _print_coverage_table(n_datasets, jobs):
    print(f"\nThe printed rule's gain: {n_datasets} data sets of 400 episodes.")
    print_header(
        "learner", "true gain", "covered", "width", "covered out of fold", "its width"
    )
    for name, options in COVERAGE_CASES.items():
        rows = pd.DataFrame(
            _run_replications(compute_rule_intervals, n_datasets, jobs, **options)
        )
        cells = []
        for prefix in ("ci", "out_of_fold"):
            lower, upper = rows[f"{prefix}_lower"], rows[f"{prefix}_upper"]
            coverage, width = rows.gain.between(lower, upper), upper - lower
            is_missing = width.isna().all()
            cells += (
                ["", ""]
                if is_missing
                else [f"{coverage.mean():.1%}", f"{width.mean():.3f}"]
            )
        print_row(name, f"{rows.gain.mean():.3f}", *cells)


def _print_budget_table(n_datasets, jobs):
    print(f"\nA budget of {BUDGET:.0%}: {n_datasets} data sets of 20,000 episodes.")
    print_header(
        "effect", "method", "mean gain", "least gain", "largest share", "time ratio"
    )
    for case, method in product(BUDGET_EFFECTS, ["tree", "linear", "q"]):
        rows = pd.DataFrame(
            _run_replications(compute_budget_gain, n_datasets, jobs, case, method)
        )
        print_row(
            case,
            method,
            f"{rows.gain.mean():.1%}",
            f"{rows.gain.min():.1%}",
            f"{rows.share.max():.2%}",
            f"{rows.time_ratio.median():.1f}",
        )


def _print_horizon_table(n_datasets, jobs):
    print(f"\nShare of the best gain: {n_datasets} data sets of 4,000 episodes.")
    print_header("design", "outcome model", "3 steps", "12 steps")
    for outcome, design in product(["r ~ x", "r ~ 1"], HORIZON_DESIGNS):
        gains = [
            _run_replications(
                compute_horizon_gain, n_datasets, jobs, design, step_count, outcome
            )
            for step_count in (3, 12)
        ]
        print_row(design, f"`{outcome}`", *(f"{np.mean(x):.0%}" for x in gains))


def _print_deployment_table(n_datasets, jobs):
    print(f"\nDeployed shares: {n_datasets} data sets of 6,000 episodes and 6 steps.")
    print_header("design", "method", "stationary", "mean", "least", "largest")
    for case in product(BUDGET_DESIGNS, ["tree", "linear", "q"], [False, True]):
        shares = _run_replications(compute_deployed_shares, n_datasets, jobs, *case)
        print_row(
            *map(str, case), *(f"{f(shares):.1%}" for f in (np.mean, np.min, np.max))
        )


def main():
    tables = {
        "null": _print_null_table,
        "harm": _print_clinic_table,
        "coverage": _print_coverage_table,
        "budget": _print_budget_table,
        "deployment": _print_deployment_table,
        "horizon": _print_horizon_table,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--datasets", type=int, default=400, help="default 400 a row")
    parser.add_argument("--jobs", type=int, default=1, help="workers; default 1")
    parser.add_argument("--table", choices=tables, help="default: all tables")
    options = parser.parse_args()
    if options.datasets < 1:
        parser.error("--datasets must be at least 1")
    for name in [options.table] if options.table else tables:
        tables[name](options.datasets, options.jobs)


if __name__ == "__main__":
    main()

"""Simulated data with known optimal policies, and an evaluator of printed rules."""

import numpy as np
import pandas as pd
from scipy.special import expit

import confsens as cs


def simulate_trial(n=600, seed=0, noise=0.3):
    """Simulate a drug with effect 2 if age > 50 and site != "c", and -1 otherwise."""
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(
        {"age": rng.integers(20, 80, n), "site": rng.choice(list("abc"), n)}
    )
    data["z"] = rng.normal(size=n).round(1)
    data["drug"] = np.where(rng.random(n) < expit(data.z / 2), "yes", "no")
    data["gain"] = np.where((data.age > 50) & (data.site != "c"), 2.0, -1.0)
    data["y"] = data.z + (data.drug == "yes") * data.gain + rng.normal(0, noise, n)
    return data


def build_trial_model(data, **options):
    outcome = "y ~ z + I(age > 50) * site"
    return cs.DecisionModel(data, "drug ~ z", outcome, repeats=1, **options)


def simulate_visits(n=1_500, seed=0):
    """Simulate two steps whose optimal policy requires backward induction.

    Treatment at step 1 has reward -1. Treatment at step 2 has reward 3 if step 1 was
    treated with x > 0, and -2 otherwise. The behaviour policy treats with probability
    0.25 at step 2, so treatment at step 1 has a negative advantage under it.
    """
    rng = np.random.default_rng(seed)
    x = rng.choice([-2.0, -1.0, 1.0, 2.0], (2, n))
    a = rng.binomial(1, [[0.5], [0.25]], (2, n))
    y = np.array([-1.0 * a[0], a[1] * np.where(a[0] * x[0] > 0, 3, -2)])
    columns = {"x": x, "a": a, "y": y + rng.normal(0, 0.2, (2, n))}
    columns["t"], columns["id"] = np.mgrid[1:3, :n]
    return pd.DataFrame({name: values.ravel() for name, values in columns.items()})


def build_visits_model(data, **options):
    outcome = ["y ~ I(x > 0)", "y ~ lag(a) * I(lag(x) > 0)"]
    return cs.DecisionModel(
        data, "a ~ 1", outcome, episode="id", time="t", repeats=1, **options
    )


def execute_printed_tree(policy, data, action):
    """Return the action for each row from executing the printed tree as Python."""
    lines = str(policy).split("\n----\n")[1].split("\n\n")[0]
    code = compile(lines.replace("defer  #", f"{action} = 'defer' #"), "rule", "exec")
    actions = []
    for row in data.to_dict("records"):
        exec(code, {"I": lambda x: x, "C": lambda x: x}, row)
        actions.append(row[action])
    return actions


def make_fixed_policy(policy):
    """Return the full-sample rule as a callable policy, without per-fold rules."""
    return lambda rows: policy.predict(rows).to_numpy()

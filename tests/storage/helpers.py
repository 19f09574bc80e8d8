"""Data and policies for the tests of policy files."""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd

import confsens as cs

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures" / "v1"


def compute_ratio(numerator, denominator):
    return numerator / (1 + denominator**2)


FUNCTIONS = {"compute_ratio": compute_ratio}


def convert_columns(data):
    """Return `data` with the dtypes that CSV does not preserve."""
    grade = pd.Categorical(data.grade, ["low", "mid", "high"], ordered=True)
    return data.assign(grade=grade, day=pd.to_datetime(data.day))


def simulate_data(row_count=400, seed=0):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(
        {
            "id": np.arange(row_count) // 2,
            "t": np.arange(row_count) % 2,
            "x": rng.normal(size=row_count).round(3),
            "z": rng.uniform(1, 5, row_count).round(3),
            "site": rng.choice(["north", "south", "west"], row_count),
            "grade": rng.choice(["low", "mid", "high"], row_count),
            "day": rng.choice(["2020-01-01", "2020-06-01"], row_count),
            "flag": rng.random(row_count) < 0.5,
            "dose": rng.integers(3, size=row_count),
            "a": rng.choice(["drug", "wait"], row_count),
        }
    )
    effect = data.x + 1.5 * (data.site == "north") - 0.5
    data["y"] = (data.a == "drug") * effect + rng.normal(0, 0.5, row_count)
    return convert_columns(data)


def learn_test_policy(data, features, is_long=False, propensity="a ~ 1", **options):
    layout = {"episode": "id", "time": "t"} if is_long else {}
    with warnings.catch_warnings(action="ignore", category=cs.ConfsensWarning):
        model = cs.DecisionModel(data, propensity, "y ~ x + site", **layout)
        scope = {"cs": cs, "model": model, "features": features, **FUNCTIONS}
        scope |= options.pop("variables", {})
        scope["options"] = {"n_boot": 0, **options}
        # learn_policy reads a formula's variables from its caller's scope.
        return eval("cs.learn_policy(model, features, **options)", scope)

"""Common usage patterns and mistakes in rules, formulas and options."""

import numpy as np
import pandas as pd
import pytest

import confsens as cs
from tests.expected_warnings import allow_warnings

RNG = np.random.default_rng(0)
VISITS = pd.DataFrame(
    {
        "id": np.repeat(np.arange(100), 2),
        "week": np.tile([3, 4], 100),
        "x": RNG.normal(size=200),
        "a": RNG.integers(2, size=200),
        "y": RNG.normal(size=200),
    }
)


def build_long_model(propensity="a ~ x", data=VISITS):
    return cs.DecisionModel(data, propensity, "y ~ x", episode="id", time="week")


def estimate_values(policy):
    return (
        cs.policy_value(build_long_model(), policy, n_boot=0).tidy().estimate.tolist()
    )


@allow_warnings("small_ess")
def test_rule_in_comprehension_captures_local_function():
    def double_values(x):
        return 2 * x

    rules = {
        threshold: cs.rule(f"double_values(x) > {2 * threshold}", 1, 0)
        for threshold in (0, 1)
    }
    assert estimate_values(rules) == estimate_values(
        {c: cs.rule(f"x > {c}", 1, 0) for c in (0, 1)}
    )


def test_rule_with_step_dependent_threshold_raises():
    with pytest.raises(cs.FormulaError, match="depends on the other rows"):
        estimate_values(cs.rule("x > x.median()", 1, 0))


def test_r_function_error_suggests_equivalent():
    with pytest.raises(cs.FormulaError, match=r"calls factor\(\).* Use C\(x\)"):
        build_long_model("a ~ factor(week)")


def test_missing_marker_error_suggests_categorical():
    data = VISITS.assign(region=np.where(VISITS.x > 0, "NA", "EU"))
    with pytest.raises(cs.DataError, match="make the column a categorical"):
        build_long_model("a ~ region", data)
    assert (
        build_long_model("a ~ region", data.astype({"region": "category"})).n_episodes
        == 100
    )


@allow_warnings("few_tail_episodes", "small_ess")
def test_header_shows_time_of_confounded_step():
    result = cs.policy_bounds(
        build_long_model(), cs.always(1), 2, confounded=2, n_boot=0
    )
    assert "step 2 (week = 4)" in str(result.summary())


def test_diagnose_accepts_shared_analysis_options():
    options = {
        "level": 0.9,
        "n_boot": 0,
        "bootstrap": "auto",
        "n_jobs": 1,
        "progress": False,
    }
    table = cs.diagnose(build_long_model(), cs.always(1), **options).tidy()
    assert table.followers[0] == VISITS.a[::2].sum()

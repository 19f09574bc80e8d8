"""Bounds on an enumerated population are invariant to censoring and missing actions."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import confsens as cs
from tests.expected_warnings import allow_warnings
from tests.oracles.populations import (
    StructuralModel,
    build_long_frame,
    build_population_model,
    build_saturated_model,
)
from tests.oracles.samples import compute_bounds, get_bounds

# The diagnostics treat each enumerated path as one sampled episode.
pytestmark = allow_warnings(
    "small_ess", "few_tail_episodes", "heavy_tail", "in_sample_overfit"
)


def add_censoring(data):
    """Split episodes by censoring step; the hazard depends on history and action."""
    rates = np.random.default_rng(0).uniform(0, 0.6, (data.cell.max() + 1, 2))
    data = data.assign(rate=rates[data.cell, data.a], censored=0)
    parts = []
    for censoring_step in range(1, data.step.max() + 2):
        part = data[data.step <= censoring_step].copy()
        part["censored"] = (part.step == censoring_step).astype(int)
        probability = pd.Series(
            np.where(part.censored, part.rate, 1 - part.rate), part.index
        )
        part["weight"] *= probability.groupby(part.episode).transform("prod")
        part["reward"] = part.reward.where(part.censored == 0)
        length = part.groupby("episode").step.transform("max")
        part["episode"] = part.episode * 10 + censoring_step
        parts.append(part[length >= censoring_step - 1])
    return pd.concat(parts, ignore_index=True)


@pytest.mark.parametrize("binary", [False, True], ids=["general", "closed form"])
@pytest.mark.parametrize("confounded", [1, 2, 3, [1, 3], "all"])
def test_censoring_weights_recover_uncensored_bounds(confounded, binary):
    scm = StructuralModel(0, step_count=3, early_termination=True, binary=binary)
    data, (policy,) = build_long_frame([scm], [scm.sample_policy(True, defer_rate=0.2)])
    censored_model = build_saturated_model(
        add_censoring(data), censoring="censored ~ C(cell):C(a)", family="gaussian"
    )
    actual, expected = (
        cs.compare_policies(
            model,
            policy,
            gamma=[1, 3],
            confounded=confounded,
            bound=["tight", "naive"],
            n_boot=0,
        )
        for model in (censored_model, build_saturated_model(data, family="gaussian"))
    )
    assert_allclose(get_bounds(actual), get_bounds(expected), rtol=0, atol=1e-7)


@pytest.mark.parametrize("confounded", [1, 2, 3, "all"])
def test_missing_action_is_equivalent_to_no_decision(confounded):
    """In wide data, forced actions and those after termination are set to NaN."""
    scm = StructuralModel(
        2, step_count=3, early_termination=True, forced_actions=True, branch_count=3
    )
    policy = scm.sample_policy()
    data, _ = build_long_frame([scm], [policy])
    is_forced = data.groupby("cell").a.transform("nunique") == 1
    assert is_forced[data.step == 2].any()
    data["a"] = data.a.where(~is_forced)
    wide = data.pivot(
        index="episode", columns="step", values=["cell", "a", "target0_1"]
    )
    wide.columns = [f"{name}_{step}" for name, step in wide.columns]
    wide = wide.fillna({f"cell_{t}": -1 for t in (2, 3)})
    wide = wide.join(data.groupby("episode").agg({"reward": "sum", "weight": "first"}))
    model = cs.DecisionModel(
        wide,
        [f"a_{t} ~ C(cell_{t})" for t in (1, 2, 3)],
        [f"reward ~ C(cell_{t})" for t in (1, 2, 3)],
        weights="weight",
        folds=1,
    )
    rules = cs.by_step([cs.rule(f"target0_1_{t} == 1", 1, 0) for t in (1, 2, 3)])
    options = {"bound": ["tight", "naive"]}
    expected = compute_bounds(
        *build_population_model([scm], policy), [1, 3], confounded, **options
    )
    actual = compute_bounds(model, rules, [1, 3], confounded, **options)
    assert_allclose(actual, expected, rtol=0, atol=1e-7)

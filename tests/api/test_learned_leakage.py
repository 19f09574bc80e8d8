"""Out-of-fold evaluation of a learned policy has no leakage on null data."""

import numpy as np
import pandas as pd
import pytest

import confsens as cs


def simulate_null_data(seed, n, n_features, propensity):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(rng.normal(size=(n, n_features))).add_prefix("x")
    return data.assign(a=rng.random(n) < propensity, y=rng.normal(size=n))


@pytest.mark.slow  # test_outcome_does_not_affect_its_own_fold_rule is exact
def test_evaluation_fold_does_not_leak_through_training_scores():
    terms, gains = " + ".join(f"x{j}" for j in range(30)), []
    for seed in range(60):
        data = simulate_null_data(seed, 1_000, 30, 0.1)
        model = cs.DecisionModel(data, "a ~ 1", f"y ~ {terms}", repeats=1)
        policy = cs.learn_policy(model, f"~ {terms}", "linear", n_boot=0)
        gains.append(policy.tidy().estimate.item())
    assert abs(np.mean(gains)) < 3 * np.std(gains) / np.sqrt(len(gains))


@pytest.mark.parametrize(
    "perturb_data",
    [
        lambda d: d.assign(y=d.y.clip(-1, 1)),
        lambda d: d.assign(x2=d.x2.clip(0)),
        lambda d: d.astype({"x0": "float32"}),
        lambda d: d.round(4),
    ],
)
def test_perturbed_training_data_are_evaluated_out_of_fold(perturb_data):
    data = simulate_null_data(0, 500, 3, 0.5)
    policy = cs.learn_policy(cs.DecisionModel(data, "a ~ 1", "y ~ x2"), "~ x0 + x1")
    model = cs.DecisionModel(perturb_data(data), "a ~ 1", "y ~ x2")
    notes = " ".join(cs.policy_value(model, policy, n_boot=0).diagnostics.notes)
    assert "learned from 500 of these 500 episodes" in notes

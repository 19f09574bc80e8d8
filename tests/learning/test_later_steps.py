"""Passes that start from the later steps' states, against passes from the last step."""

import numpy as np
import pandas as pd
import pytest

import confsens as cs
from confsens.estimators.backward_pass import StepInputs
from confsens.learning.objective import LaterSteps, Objective

pytestmark = pytest.mark.filterwarnings("ignore::confsens.errors.ConfsensWarning")


def build_model(step_count, is_binary=False):
    rng = np.random.default_rng(0)
    t, episode = np.mgrid[:step_count, :200].reshape(2, -1)
    x, a = rng.normal(size=len(t)), rng.integers(2, size=len(t))
    y = a * x + rng.normal(size=len(t))
    if is_binary:
        y = 1.0 * (y > 0) * (t == step_count - 1)
    data = pd.DataFrame({"id": episode, "t": t, "x": x, "a": a, "y": y})
    return cs.DecisionModel(data, "a ~ 1", "y ~ x", episode="id", time="t", repeats=1)


@pytest.mark.parametrize(
    ("is_binary", "options"),
    [
        (False, {"cost": {1: 0.2}, "defer": True}),
        (False, {"gamma": 1.3, "confounded": 3, "solver": "newton"}),
        (False, {"gamma": 1.3, "confounded": 1, "sensitivity_model": "marginal"}),
        (True, {"gamma": 1.3, "confounded": "all"}),
    ],
)
def test_resumed_passes_equal_full_passes(monkeypatch, is_binary, options):
    compute_values, resumed_steps = Objective.compute_fitted_values, set()

    def compare_passes(self, folds, step, later):
        actual = compute_values(self, folds, step, later)
        if later.return_states:
            expected = compute_values(self, folds, step, LaterSteps(later.policy))
            np.testing.assert_allclose(actual, expected, atol=1e-9)
            resumed_steps.add(step)
        return actual

    monkeypatch.setattr(Objective, "compute_fitted_values", compare_passes)
    cs.learn_policy(build_model(4, is_binary), "~ x", "q", n_boot=0, **options)
    assert resumed_steps == {0, 1, 2}


def test_update_count_is_linear_in_step_count(monkeypatch):
    apply_policy, counts = StepInputs.apply_policy, []

    def count_update(*arguments):
        counts[-1] += 1
        return apply_policy(*arguments)

    monkeypatch.setattr(StepInputs, "apply_policy", count_update)
    for step_count in (3, 5, 7):
        counts.append(0)
        cs.learn_policy(build_model(step_count), "~ x", depth=1, n_boot=0)
    assert counts[2] - counts[1] == counts[1] - counts[0] > 0

"""Passes that resume from checkpoints, against passes from the last step."""

import numpy as np
import pandas as pd
import pytest

import confsens as cs
from confsens.estimators import backward_pass
from confsens.learning.objective import Checkpoints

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
        (False, {"gamma": 1.3, "confounded": 3, "sensitivity_model": "marginal"}),
        (True, {"gamma": 1.3, "confounded": "all"}),
    ],
)
def test_resumed_passes_equal_full_passes(monkeypatch, is_binary, options):
    run_passes, first_steps = Checkpoints.run_passes, set()

    def compare_passes(self, bound, task, pass_options):
        actual = run_passes(self, bound, task, pass_options)
        expected = bound.run_passes(task, pass_options)
        for resumed, full in zip(actual, expected, strict=True):
            np.testing.assert_allclose(resumed.values, full.values, atol=1e-9)
        first_steps.add(pass_options.first_step)
        return actual

    monkeypatch.setattr(Checkpoints, "run_passes", compare_passes)
    cs.learn_policy(build_model(4, is_binary), "~ x", "q", n_boot=0, **options)
    assert first_steps == {0, 1, 2, 3}


def test_update_count_is_linear_in_step_count(monkeypatch):
    apply_policy, counts = backward_pass._apply_policy, []

    def count_update(*arguments):
        counts[-1] += 1
        return apply_policy(*arguments)

    monkeypatch.setattr(backward_pass, "_apply_policy", count_update)
    for step_count in (3, 5, 7):
        counts.append(0)
        cs.learn_policy(build_model(step_count), "~ x", depth=1, n_boot=0)
    assert counts[2] - counts[1] == counts[1] - counts[0] > 0

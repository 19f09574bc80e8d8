"""Bounds when more than one decision is confounded."""

import itertools

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import confsens as cs
from tests.expected_warnings import allow_warnings
from tests.oracles.populations import StructuralModel, build_population_model
from tests.oracles.recursion import compute_nested_bound
from tests.oracles.samples import (
    assert_slightly_wider,
    build_wide_model,
    compute_bounds,
    simulate_wide_data,
)
from tests.oracles.worst_case import HistoryTree


@allow_warnings("small_ess", "few_tail_episodes", "heavy_tail")
@pytest.mark.parametrize("step", [1, 2, 3])
def test_steps_with_gamma_power_zero_are_unconfounded(step):
    model = build_wide_model(simulate_wide_data(400), repeats=1)
    powers = {t: 0 for t in (1, 2, 3) if t != step}
    actual = compute_bounds(model, cs.always(1), 3, "all", gamma_power=powers)
    assert_allclose(actual, compute_bounds(model, cs.always(1), 3, step), rtol=1e-9)


@allow_warnings("small_ess", "few_tail_episodes", "heavy_tail", "in_sample_overfit")
@pytest.mark.parametrize("binary", [False, True], ids=["general", "closed form"])
@pytest.mark.parametrize(
    ("seed", "structure", "powers", "gamma"),
    [
        (0, {"step_count": 2, "action_count": 3, "branch_count": 3}, {1: 1, 2: 1}, 2),
        (1, {"step_count": 2, "branch_count": 3}, {1: 1, 2: 0.5}, 30),
        (
            2,
            {"step_count": 3, "early_termination": True, "branch_count": 3},
            {1: 1, 3: 1},
            4,
        ),
        (3, {"step_count": 3, "forced_actions": True}, {1: 0.5, 2: 1, 3: 1}, 3),
        *(
            (s, {"step_count": 2, "action_count": 3}, {1: 1, 2: 1}, s)
            for s in (4, 5, 6)
        ),
        *((s, {"step_count": 3}, {1: 1, 2: 1, 3: 1}, s / 4) for s in (7, 8, 9)),
    ],
)
def test_tight_bound_matches_nested_recursion(seed, structure, powers, gamma, binary):
    scm = StructuralModel(
        seed, binary=binary, discount=1 if binary else 0.9, **structure
    )
    policy = scm.sample_policy(stochastic=scm.step_count == 2, defer_rate=0.15)
    gammas = {step: gamma**power for step, power in powers.items()}
    expected = [
        compute_nested_bound(HistoryTree(scm), policy, gammas, sign) for sign in (1, -1)
    ]
    model, declared = build_population_model([scm], policy, family="gaussian")
    actual = compute_bounds(model, declared, gamma, list(powers), gamma_power=powers)
    assert_slightly_wider(actual[0], expected, 0 if binary else 0.01)


def enumerate_confounded_population(steps, gamma, outcomes=(0, 1)):
    """Return a population whose outcome is a Bernoulli(0.5) confounder.

    Its odds ratio on every action is exactly `gamma`.
    """
    match_probability = np.sqrt(gamma) / (1 + np.sqrt(gamma))
    rows = []
    for episode, (confounder, *actions) in enumerate(
        itertools.product((0, 1), repeat=steps + 1)
    ):
        weight = np.prod(
            [
                match_probability if a == confounder else 1 - match_probability
                for a in actions
            ]
        )
        rows += [
            (episode, t, a, outcomes[confounder] * (t == steps), weight)
            for t, a in enumerate(actions, 1)
        ]
    return pd.DataFrame(rows, columns=["id", "t", "a", "y", "weight"])


def build_cumulative_model(data):
    cells = "C(cumulative(a))"
    return cs.DecisionModel(
        data,
        f"a ~ {cells}",
        f"y ~ {cells}",
        episode="id",
        time="t",
        weights="weight",
        folds=1,
    )


@allow_warnings("small_ess", "few_tail_episodes", "heavy_tail", "in_sample_overfit")
@pytest.mark.parametrize("steps", range(1, 9))
def test_bound_is_sharp_when_every_step_is_confounded(steps):
    model = build_cumulative_model(enumerate_confounded_population(steps, 4))
    (estimate, _), (lower, _) = compute_bounds(model, cs.always(1), [1, 4], "all")
    assert estimate == pytest.approx(2**steps / (1 + 2**steps), abs=1e-10)
    assert lower == pytest.approx(0.5, abs=1e-9)
    assert compute_bounds(model, cs.always(0), 4, "all")[0, 1] == pytest.approx(
        0.5, abs=1e-9
    )


@allow_warnings("small_ess", "few_tail_episodes", "in_sample_overfit")
def test_closed_form_equals_general_backward_pass():
    """Perturbing one return by 1e-9 gives 3 values, which disables the closed form."""
    data = enumerate_confounded_population(3, 4, outcomes=(-2.0, 5.0))
    perturbed = data.assign(y=data.y + 1e-9 * (data.index == 2))
    closed_form, general = (
        compute_bounds(build_cumulative_model(frame), cs.always(1), [2, 4], "all")
        for frame in (data, perturbed)
    )
    for actual, expected in zip(general, closed_form, strict=True):
        assert_slightly_wider(actual, expected, 0.01)

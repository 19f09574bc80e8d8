"""The bounds contain the true contrast in 1,500 structural causal models.

Each case stacks 50 models as strata, and gets per-stratum bounds with `by=`.
A confounder of strength Γ is also within the marginal model at Λ = Γ.
"""

import numpy as np
import pandas as pd
import pytest

import confsens as cs
from tests.expected_warnings import allow_warnings
from tests.oracles.populations import StructuralModel, build_population_model

# The diagnostics treat each enumerated path as one sampled episode.
pytestmark = allow_warnings("heavy_tail", "in_sample_overfit")

STRUCTURES = [
    {"step_count": 1, "action_count": 3, "gammas": {1: 1}, "branch_count": 3},
    {"step_count": 2, "gammas": {1: 1}, "discount": 0.7},
    {"step_count": 2, "gammas": {2: 1}, "action_count": 3, "early_termination": True},
    {"step_count": 2, "gammas": {1: 1, 2: 1}},
    {
        "step_count": 2,
        "gammas": {1: 1, 2: 0.5},
        "action_count": 3,
        "early_termination": True,
    },
    {"step_count": 2, "gammas": {1: 1, 2: 1}, "binary": True},
    {
        "step_count": 3,
        "gammas": {2: 1},
        "early_termination": True,
        "forced_actions": True,
    },
    {
        "step_count": 3,
        "gammas": {1: 1, 3: 1},
        "early_termination": True,
        "discount": 0.9,
    },
    {"step_count": 3, "gammas": {1: 1, 2: 1, 3: 1}, "early_termination": True},
    {
        "step_count": 3,
        "gammas": {1: 1, 2: 1, 3: 1},
        "early_termination": True,
        "binary": True,
    },
]
MODEL_COUNT = 50


@pytest.mark.parametrize("case", range(len(STRUCTURES)))
@pytest.mark.parametrize(
    ("gamma", "name"),
    [
        pytest.param(2, "rosenbaum", marks=pytest.mark.slow),
        (12, "rosenbaum"),
        (3, "marginal"),
    ],
)
@allow_warnings("inestimable_terms")
def test_bounds_contain_true_contrast(case, gamma, name):
    powers = STRUCTURES[case]["gammas"]
    structure = STRUCTURES[case] | {"gammas": {t: gamma**p for t, p in powers.items()}}
    seeds = 10_000 * gamma + MODEL_COUNT * case + np.arange(MODEL_COUNT)
    scms = [
        StructuralModel(seed, is_fresh=seed % 4 == 0, **structure)
        for seed in seeds.tolist()
    ]
    first, second, truths = {}, {}, []
    for i, scm in enumerate(scms):
        policy_options = {"stochastic": i % 2, "defer_rate": 0.25 * (i % 3 == 0)}
        policy, alternative = (
            scm.sample_policy(**policy_options),
            scm.sample_policy(**policy_options),
        )
        # The policies differ at one step only, so their common terms can cancel.
        alternative = {
            h: (alternative if len(h) == min(powers) else policy)[h] for h in policy
        }
        first, second = first | policy, second | alternative
        truths.append(
            scm.compute_true_value(policy)
            - np.array([scm.compute_true_value(), scm.compute_true_value(alternative)])
        )
    model, first, second = build_population_model(scms, first, second)
    methods = ["tight", "naive", "namkoong"][
        : 2 if len(powers) > 1 or name == "marginal" else 3
    ]
    for baseline, truth in zip(
        [cs.observed(), second], np.transpose(truths), strict=True
    ):
        actual = cs.treatment_effect(
            model,
            first,
            baseline,
            by="~ 0 + C(stratum)",
            gamma=gamma,
            confounded=list(powers),
            gamma_power=powers,
            bound=methods,
            solver="newton",
            sensitivity_model=name,
            n_boot=0,
        ).predict(pd.DataFrame({"stratum": seeds}))
        for method in methods:
            method_rows = actual[actual.bound == method]
            assert (method_rows.lower <= truth + 1e-8).all()
            assert (method_rows.upper >= truth - 1e-8).all()
        # Control: the estimate at Γ = 1 is biased.
        assert np.abs(method_rows.estimate - truth).max() > 0.01

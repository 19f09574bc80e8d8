"""`select_policy`, on problems where the order of the policies' values is known."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import confsens as cs
from tests.data.helpers import get_summary_text

pytestmark = pytest.mark.filterwarnings("ignore::confsens.ConfsensWarning")

POLICIES = {"never": 0, "half": cs.stochastic({0: 0.5, 1: 0.5}), "always": 1}


def simulate_study(effect, n=600, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=n)
    a = 1 * (rng.random(n) < expit(0.5 * x))
    y = 10 + x + effect * a + rng.normal(size=n)
    return pd.DataFrame({"x": x, "a": a, "y": y, "z": rng.random(n)})


def run_comparison(data, policies=POLICIES, higher_is_better=True, **keywords):
    model = cs.DecisionModel(
        data, "a ~ x", "y ~ x", repeats=1, higher_is_better=higher_is_better
    )
    keywords = {"gamma": 1, "solver": "newton", "n_boot": 199, **keywords}
    return cs.compare_policies(model, policies, **keywords)


@pytest.mark.parametrize("scale", ["difference", "ratio"])
@pytest.mark.parametrize(
    ("higher_is_better", "expected"), [(True, "always"), (False, "never")]
)
def test_best_policy_is_selected_until_gamma_explains_it(
    scale, higher_is_better, expected
):
    result = run_comparison(
        simulate_study(1),
        higher_is_better=higher_is_better,
        scale=scale,
        gamma=[1.2, 50],
    )
    assert result.select_policy() == result.select_policy(1.2) == expected
    assert result.select_policy(gamma=50) == "observed"
    with pytest.raises(cs.ConfsensError, match="no gamma=2"):
        result.select_policy(2)


def test_joint_limits_decide():
    policies = {i: cs.rule(f"{i} <= 8 * z < {i + 1}", 1, 0) for i in range(8)}
    counts = {"pointwise": 0, "joint": 0}
    for effect in np.linspace(0, 0.6, 13):
        result = run_comparison(simulate_study(effect), policies, baseline=cs.always(0))
        table = result.tidy().set_index("policy")
        is_better = table.joint_ci_lower.max() > 0
        expected = table.joint_ci_lower.idxmax() if is_better else "always(0)"
        assert result.select_policy() == expected
        counts["pointwise"] += table.ci_lower.max() > 0
        counts["joint"] += is_better
    assert counts["pointwise"] > counts["joint"] > 0


@pytest.mark.parametrize("scale", ["difference", "ratio"])
def test_copy_of_the_baseline_is_not_selected(scale):
    policies = {"copy": cs.rule("x > -99", 1, 0), "current": 1}
    result = run_comparison(
        simulate_study(1), policies, baseline="current", scale=scale
    )
    assert result.select_policy() == "current"


def test_first_bound_decides():
    data = simulate_study(1)
    data["y"] += 100  # the naive bound widens with the level of the outcome
    assert (
        run_comparison(data, gamma=1.2, bound=["tight", "naive"]).select_policy(1.2)
        == "always"
    )
    assert (
        run_comparison(data, gamma=1.2, bound=["naive", "tight"]).select_policy(1.2)
        == "observed"
    )


def test_policy_without_a_verdict_is_not_selected():
    data = simulate_study(1, n=200)
    data.loc[:6, "a"] = 2
    data.loc[:6, "y"] += 1000  # ties would mark an end of the scale, for every arm
    result = run_comparison(data, {"rare": 2, "common": 1}, baseline=cs.always(0))
    assert result.tidy().set_index("policy").joint_ci_lower.idxmax() == "rare"
    assert "o conclusion is drawn about 'rare'" in get_summary_text(result)
    assert result.select_policy() == "common"


def test_confidence_limits_are_required():
    with pytest.raises(cs.ConfsensError, match="n_boot=0"):
        run_comparison(simulate_study(1), n_boot=0).select_policy()


@pytest.mark.parametrize(
    ("higher_is_better", "expected"), [(None, "never"), (True, "always")]
)
def test_direction_of_a_risk_contrast(higher_is_better, expected):
    data = simulate_study(2).assign(months=lambda rows: np.exp(10 - rows.y), event=1)
    model = cs.DecisionModel(
        data, "a ~ x", "Surv(months, event) ~ x", higher_is_better=higher_is_better
    )
    curves = cs.estimate_risk(model, POLICIES, [0.5], cs.observed(), n_boot=99)
    assert curves.select_time().select_policy() == expected


@pytest.mark.slow
def test_error_rate_when_every_policy_is_slightly_worse():
    policies = {i: cs.rule(f"{i} <= 8 * z < {i + 1}", 1, 0) for i in range(8)}
    policies |= {"always": 1, "high": cs.rule("x > 0", 1, 0)}
    selected = [
        run_comparison(
            simulate_study(-1e-6, seed=seed),
            policies,
            baseline=cs.always(0),
            n_boot=999,
        ).select_policy()
        for seed in range(600)
    ]
    error_rate = np.mean([name != "always(0)" for name in selected])
    print(f"error rate: {error_rate:.3f}")
    assert error_rate <= 0.05

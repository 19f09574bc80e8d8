"""Decisions without support get the lowest and the highest return."""

import numpy as np
import pandas as pd
import pytest

import confsens as cs
from benchmarks.coverage.irregular import simulate_quadratic
from tests.expected_warnings import allow_warnings
from tests.oracles.samples import get_bounds

pytestmark = allow_warnings("basis_misfit", "few_tail_episodes")


def build_contraindicated_data(excluded_count=16, n=2000):
    """Alternate the action, but never treat the first `excluded_count` rows."""
    index = np.arange(n)
    is_excluded = index < excluded_count
    y = np.random.default_rng(0).integers(11, size=n)
    return pd.DataFrame(
        {"excluded": is_excluded, "a": index % 2 * ~is_excluded, "y": 1.0 * y}
    )


def build_model(data, **settings):
    return cs.DecisionModel(data, "a ~ excluded", "y ~ 1", folds=1, **settings)


@pytest.mark.parametrize("bound", ["tight", "naive", "namkoong"])
def test_bounds_at_gamma_one_equal_manski_bounds(bound):
    data = build_contraindicated_data()
    supported_part = 0.992 * data.y[data.a == 1].mean()
    actual = get_bounds(
        cs.policy_bounds(build_model(data), cs.always(1), 1, bound=bound)
    )
    np.testing.assert_allclose(actual, [[supported_part, supported_part + 0.08]], 1e-5)


@pytest.mark.parametrize("estimator", ["dr", "ipw", "wis", "regression"])
def test_value_interval_contains_manski_bounds_with_sampling_error(estimator):
    data = build_contraindicated_data(1600, 200_000)
    row = cs.policy_value(build_model(data), cs.always(1), estimator).tidy().iloc[0]
    lower = 0.992 * data.y[data.a == 1].mean()
    margin = 1.96 * data.y[data.a == 1].sem()
    assert row.ci_lower == pytest.approx(lower - margin, abs=margin / 4)
    assert row.ci_upper == pytest.approx(lower + 0.08 + margin, abs=margin / 4)


def test_more_than_one_percent_raises_unless_extrapolated():
    data = build_contraindicated_data(24)
    with pytest.raises(cs.OverlapError, match=r"1\.2%"):
        cs.policy_value(build_model(data), cs.always(1))
    with pytest.warns(cs.ConfsensWarning, match="violate positivity"):
        result = cs.policy_bounds(
            build_model(data, on_no_overlap="extrapolate"), cs.always(1), 1
        )
    np.testing.assert_allclose(get_bounds(result), data.y[data.a == 1].mean(), 1e-5)


def test_unsupported_decision_at_later_step_keeps_earlier_rewards():
    first = build_contraindicated_data().assign(id=range(2000), t=1)
    second = first.assign(t=2)
    first = first.assign(a=np.arange(2000) // 2 % 2, y=100.0)
    model = build_model(pd.concat([first, second]), episode="id", time="t")
    result = cs.policy_bounds(model, cs.by_step([cs.observed(), 1]), 1, 2)
    lower = 100 + 0.992 * second.y[second.a == 1].mean()
    np.testing.assert_allclose(get_bounds(result), [[lower, lower + 0.08]], 1e-6)


def test_logged_probability_of_one_rules_out_other_actions():
    data = build_contraindicated_data(400).assign(p=lambda d: 0.5 + 0.5 * d.excluded)
    model = cs.DecisionModel(data, cs.logged("a", "p"), "y ~ 1")
    with pytest.raises(cs.OverlapError, match="20%"):
        cs.policy_value(model, cs.always(1))


def test_never_logged_action_widens_bounds_by_its_probability():
    model = cs.DecisionModel(build_contraindicated_data(0), "a ~ 1", "y ~ 1")
    policy = cs.stochastic({0: 0.5, 1: 0.4999, 2: 0.0001})
    ((lower, upper),) = get_bounds(cs.policy_bounds(model, policy, 1))
    assert upper - lower == pytest.approx(0.0001 * 10)


def test_never_logged_action_in_a_rare_branch_is_bounded():
    data = build_contraindicated_data(0).assign(rare=lambda d: d.index < 8)
    model = cs.DecisionModel(data, "a ~ 1", "y ~ 1")
    result = cs.policy_bounds(model, cs.rule("rare", 2, 1), 1)
    ((lower, upper),) = get_bounds(result)
    assert upper - lower == pytest.approx(0.004 * 10)
    assert f"{upper:.3f}" in str(result.summary())


@pytest.mark.parametrize("formula", ["a ~ x", "a ~ z + x"])
def test_cutoff_that_a_smooth_propensity_misses_is_unsupported(formula):
    rng = np.random.default_rng(0)
    x, z, y = rng.normal(size=(3, 3000))
    data = pd.DataFrame({"x": x, "z": x + z, "y": y})
    data["a"] = rng.integers(2, size=3000) * (x < 1)
    model = cs.DecisionModel(data, formula, "y ~ x")
    with pytest.raises(cs.OverlapError, match=f"{np.mean(x >= 1):.0%}"):
        cs.treatment_effect(model, 1, 0)
    assert not cs.diagnose(model, cs.always(0)).tidy().unsupported.any()


@pytest.mark.parametrize("estimator", ["dr", "ipw", "wis"])
def test_behaviour_policy_is_never_refused(estimator):
    rng = np.random.default_rng(0)
    p = np.where(np.arange(2000) < 1000, 1e-6, 0.5)
    data = pd.DataFrame({"p0": 1 - p, "p1": p, "a": 1 * (rng.random(2000) < p)})
    data["y"] = rng.normal(size=2000)
    columns = {0: "p0", 1: "p1"}
    model = cs.DecisionModel(data, cs.logged("a", columns), "y ~ 1")
    table = cs.policy_value(model, cs.stochastic(columns), estimator).tidy()
    assert table.estimate.item() == pytest.approx(data.y.mean(), abs=0.005)


def test_regression_bounds_or_refuses_empty_cells():
    index = np.arange(4000)
    data = pd.DataFrame({"state": index // 20, "a": index % 2, "p": 0.5})
    data["y"] = np.random.default_rng(0).integers(2, size=4000) * 100.0

    def estimate_value(empty_count):
        emptied = data.assign(a=data.a * (data.state >= empty_count))
        model = cs.DecisionModel(emptied, cs.logged("a", "p"), "y ~ C(state)")
        return cs.policy_value(model, cs.always(1), "regression").diagnostics

    assert estimate_value(1).overlap.unsupported.item() == pytest.approx(1 / 200)
    with pytest.raises(cs.OverlapError, match="20%"):
        estimate_value(40)


@allow_warnings("small_ess")
@pytest.mark.parametrize("estimator", ["ipw", "wis"])
def test_weighting_without_followers_raises(estimator):
    episode, time = np.divmod(np.arange(40), 2)
    data = pd.DataFrame({"id": episode, "t": time, "a": (episode + time) % 2})
    model = cs.DecisionModel(
        data.assign(y=episode + time), "a ~ 1", "y ~ 1", episode="id", time="t"
    )
    with pytest.raises(cs.OverlapError, match="follow"):
        cs.policy_value(model, cs.always(1), estimator)


def test_action_that_fades_out_is_not_a_cutoff():
    data = simulate_quadratic(2000, np.random.default_rng(0))
    model = cs.DecisionModel(data, "a ~ x", "y ~ x + I(x**2)")
    row = cs.treatment_effect(model, 1, 0).tidy().iloc[0]
    assert (data.x.abs() > data.x[data.a == 0].abs().max()).mean() > 0.01
    assert row.ci_lower < 1 < row.ci_upper < row.ci_lower + 0.3


def test_the_error_names_a_policy_that_is_a_number():
    model = build_model(build_contraindicated_data(200))
    with pytest.raises(cs.OverlapError, match=r"\b7\b(?!\.0)"):
        cs.policy_value(model, {7: cs.always(1)})

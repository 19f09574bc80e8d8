"""Both sensitivity models over several steps, with each feature of the data and API."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit, logit
from sklearn.linear_model import LinearRegression, LogisticRegression

import confsens as cs
from benchmarks.coverage.markov import Chain
from tests.data.helpers import get_summary_text, pivot_to_wide, simulate_cohort
from tests.expected_warnings import allow_warnings
from tests.oracles.populations import (
    StructuralModel,
    build_long_frame,
    build_saturated_model,
)
from tests.oracles.samples import assert_slightly_wider, compute_bounds

pytestmark = allow_warnings(
    "small_ess", "heavy_tail", "in_sample_overfit", "few_tail_episodes"
)
both_models = pytest.mark.parametrize("name", ["rosenbaum", "marginal"])
MARGINAL = {"sensitivity_model": "marginal"}


def assert_close_to_truth(result, expected):
    row = result.tidy().iloc[0]
    assert row.lower == pytest.approx(expected[0], abs=3.5 * row.std_error_lower)
    assert row.upper == pytest.approx(expected[1], abs=3.5 * row.std_error_upper)
    assert row.upper - row.lower == pytest.approx(np.ptp(expected), rel=0.03)


@both_models
@pytest.mark.parametrize("outcome", ["continuous", "0/1"])
@pytest.mark.slow
def test_20_steps_match_dynamic_programming(name, outcome):
    chain = Chain(20, outcome)
    data = chain.simulate_data(20_000, np.random.default_rng(0))
    result = cs.policy_bounds(
        chain.build_model(data, folds=1), cs.always(1), 2, "all", sensitivity_model=name
    )
    assert_close_to_truth(result, chain.compute_bounds(name, 2))


@both_models
@pytest.mark.parametrize(
    "feature",
    [
        "censoring",
        *(
            pytest.param(x, marks=pytest.mark.slow)
            for x in ("sklearn", "logged", "clusters")
        ),
    ],
)
def test_cross_fitted_bounds_match_dynamic_programming(name, feature):
    chain, rng = Chain(3, "continuous"), np.random.default_rng(1)
    data = chain.simulate_data(30_000, rng)
    p = chain.propensities[data.s]
    data = data.assign(p=np.where(data.a, p, 1 - p), site=data.id % 500, lost=0)
    settings = {"propensity": "a ~ C(s)", "outcome": "y ~ C(s)"}
    if feature == "censoring":
        data["lost"] = 1 * (rng.random(len(data)) < 0.1 * data.s)
        data = data[data.groupby("id").lost.cumsum() == data.lost]
        data["y"] = data.y.mask(data.lost == 1)
    settings |= {
        "censoring": {"censoring": "lost ~ C(s)"},
        "sklearn": {
            "propensity": cs.sklearn("a ~ C(s)", LogisticRegression()),
            "outcome": cs.sklearn("y ~ C(s)", LinearRegression()),
        },
        "logged": {"propensity": cs.logged("a", "p")},
        "clusters": {"cluster": "site"},
    }[feature]
    model = cs.DecisionModel(data, episode="id", time="t", folds=2, **settings)
    result = cs.policy_bounds(model, cs.always(1), 2, "all", sensitivity_model=name)
    assert_close_to_truth(result, chain.compute_bounds(name, 2))


@both_models
def test_unsupported_action_equals_one_with_the_extreme_return(name):
    """A never-logged action counts as a logged one that has the worst return."""
    data, _ = build_long_frame([StructuralModel(0, branch_count=3)], [])
    data = data.assign(reward=data.reward + 0.1 * (data.episode % 3) * (data.step - 1))
    mixed = cs.by_step([1, cs.stochastic({1: 0.992, 2: 0.008})])
    actual = compute_bounds(
        build_saturated_model(data), mixed, 2, "all", sensitivity_model=name
    )[0]
    last, expected = data[data.step == 2], []
    for side, extreme in enumerate([last.reward.min(), last.reward.max()]):
        copies = data.assign(episode=data.episode + 1000, weight=data.weight * 1e-9)
        copies.loc[last.index, ["a", "reward"]] = 2, extreme
        model = build_saturated_model(
            pd.concat([data, copies]), on_no_overlap="extrapolate"
        )
        with pytest.warns(cs.ConfsensWarning, match="positivity"):
            bounds = compute_bounds(model, mixed, 2, "all", sensitivity_model=name)
        expected.append(bounds[0, side])
    # The cutoffs are fitted without the unsupported decisions, which only widens.
    assert_slightly_wider(actual, expected, 0.02, 1e-4)


@both_models
def test_skipped_decision_in_wide_data_equals_a_forced_action(name):
    long = Chain(3, "count").simulate_data(3000, np.random.default_rng(2))
    data = pivot_to_wide(long).rename(columns={"y2": "y"})
    cells = ["C(s0)", "C(s1)", "C(s2)"]
    is_skipped, results = data.s1 == 0, []
    for action in (np.nan, 1):
        model = cs.DecisionModel(
            data.assign(a1=data.a1.mask(is_skipped, action)),
            [f"a{t} ~ {terms}" for t, terms in enumerate(cells)],
            [f"y ~ {terms}" for terms in cells],
            folds=1,
        )
        results.append(
            compute_bounds(model, cs.always(1), 2, "all", sensitivity_model=name)
        )
    assert_allclose(*results, atol=0.01)


@both_models
@pytest.mark.parametrize("method", ["tree", "linear", "q"])
@pytest.mark.slow
def test_robust_learner_keeps_a_large_gain_over_two_steps(name, method):
    data = Chain(2, "continuous").simulate_data(3000, np.random.default_rng(3))
    data["y"] += 4 * data.a * np.sign(data.s - 0.5)
    model = Chain(2, "continuous").build_model(data, repeats=1)
    policy = cs.learn_policy(
        model, "~ C(s)", method, gamma=1.5, confounded="all", sensitivity_model=name
    )
    assert policy.predict(pd.DataFrame({"s": range(3)}), step=2).tolist() == [0, 1, 1]
    assert policy.tidy().ci_lower.iloc[-1] > 0


def test_summary_plot_and_critical_value_are_on_the_scale_of_lambda():
    model = cs.DecisionModel(simulate_cohort(600), "a ~ x", "y ~ x", repeats=1)
    result = cs.treatment_effect(model, 1, 0, gamma=[1, 2], **MARGINAL)
    text = get_summary_text(result)
    assert "Lambda" in text and "Gamma" not in text and "duality gap" in text
    assert result.plot().get_xlabel().startswith("Λ")
    critical = result.critical_gamma().gamma.item()
    at_critical = cs.treatment_effect(model, 1, 0, gamma=critical, **MARGINAL).tidy()
    assert at_critical.lower.item() == pytest.approx(0, abs=2e-3)
    with pytest.raises(cs.ConfsensError, match="not on the scale of Lambda"):
        result.plot(benchmarks=cs.benchmark_gamma(model, "x"))


@pytest.mark.parametrize("bootstrap", ["scores", "refit"])
@pytest.mark.slow
def test_marginal_benchmark_compares_full_and_reduced_odds(bootstrap):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"old": rng.random(3000) < 0.3, "y": rng.normal(size=3000)})
    data["a"] = 1 * (rng.random(3000) < expit(1.2 * data.old - 0.5))
    model = cs.DecisionModel(data, "a ~ old", "y ~ 1")
    result = cs.benchmark_gamma(
        model, "old", n_boot=499, bootstrap=bootstrap, **MARGINAL
    )
    row, old = result.tidy().iloc[0], data.a[data.old]
    assert np.log(row.gamma) == pytest.approx(logit(old.mean()) - logit(data.a.mean()))
    # The delta method, for a subgroup's log odds minus everyone's.
    influence = data.old * (data.a - old.mean()) / old.var() / len(old) - (
        data.a - data.a.mean()
    ) / data.a.var() / len(data)
    margin = 1.96 * np.linalg.norm(influence)
    assert np.log(row.ci_upper / row.gamma) == pytest.approx(margin, rel=0.15)
    assert "scale of Lambda" in get_summary_text(result)

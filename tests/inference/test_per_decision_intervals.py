"""The standard errors and confidence limits of pdis, wpdis and wdr."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import confsens as cs
from benchmarks.coverage import horizons
from benchmarks.coverage.study import estimate_coverage
from tests.estimators.test_per_decision import (
    LAYOUT,
    LOGGED,
    NAMES,
    TARGET,
    simulate_episodes,
)
from tests.expected_warnings import allow_warnings
from tests.inference.test_nuisance_correction import (
    assert_matches_jackknife,
    simulate_visits,
)
from tests.oracles.per_decision import compute_estimates

pytestmark = allow_warnings(
    "small_ess",
    "heavy_tail",
    "mean_weight",
    "few_clusters",
    "few_following_clusters",
    "in_sample_overfit",
)


@pytest.mark.parametrize("unit", ["id", "site"])
def test_wpdis_standard_error_is_jackknife_with_skewed_weights(unit):
    data = simulate_episodes(episode_count=80).eval("site = id % 12")
    data = data.assign(target=1.0, ratio=data.a / data.p)
    model = cs.DecisionModel(data, LOGGED, "r ~ 1", weights="w", cluster=unit, **LAYOUT)
    row = cs.policy_value(model, cs.always(1), "wpdis", n_boot=0).tidy().iloc[0]
    weights, rewards = (
        data.pivot(index=["id", "site", "w"], columns="t", values=column)
        for column in ("ratio", "r")
    )
    weights = (
        weights.fillna(1).cumprod(axis=1).mul(weights.reset_index().w.values, axis=0)
    )
    numerators = (weights * rewards).groupby(unit).sum()
    denominators = weights.groupby(unit).sum()
    left_out = (numerators.sum() - numerators) / (denominators.sum() - denominators)
    errors = left_out.sum(axis=1) - compute_estimates(data.assign(s=0), 1.0)[1]
    expected = np.sqrt((1 - 1 / len(errors)) * (errors**2).sum())
    assert row.std_error == pytest.approx(expected, rel=1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("censoring", [None, "lost ~ x"])
def test_standard_errors_with_fitted_propensities_match_jackknife(censoring):
    assert_matches_jackknife(
        simulate_visits(3, bool(censoring)),
        lambda model, **options: cs.policy_value(model, cs.always(1), NAMES, **options),
        "estimate",
        "std_error",
        censoring=censoring,
        returns="sum",
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"by": "~ group"}, {"subgroups": "group"}], ids=str
)
def test_conditional_standard_errors_match_jackknife(options):
    data = simulate_visits(2)
    data["group"] = 1 * (data.groupby("id").x.transform("first") > 0)
    assert_matches_jackknife(
        data,
        lambda model, n_boot: cs.treatment_effect(
            model, 1, 0, estimator=NAMES, n_boot=n_boot, **options
        ),
        "estimate",
        "std_error_lower",
        returns="sum",
    )


def test_standard_errors_with_saturated_propensities_equal_that_of_dr():
    # All four are then the nonparametric g-formula, and share its influence function.
    history = "C(s):C(lag(s, initial=0)):C(lag(a, initial=0))"
    data = simulate_episodes(steps=2, episode_count=5000).assign(r=lambda d: d.r + 5)
    model = cs.DecisionModel(data, f"a ~ {history}", "r ~ 1", folds=1, **LAYOUT)
    table = cs.policy_value(model, TARGET, ["dr", *NAMES], n_boot=0).tidy()
    np.testing.assert_allclose(table.estimate, table.estimate[0])
    np.testing.assert_allclose(table.std_error, table.std_error[0], rtol=0.03)


@allow_warnings("unsupported_decisions", "absent_weight")
@pytest.mark.parametrize("name", ["wpdis", "wdr"])
def test_upper_limit_without_events_is_binomial_if_mean_weight_is_low(name):
    # 50 followers of equal weight, whose importance weights average 0.25 and not 1.
    data = pd.DataFrame({"a": [1] * 50 + [0] * 350, "p": 0.5})
    data["y"] = 1 * (data.index >= 390)
    model = cs.DecisionModel(
        data, LOGGED, "y ~ 1", folds=1, on_no_overlap="extrapolate"
    )
    row = cs.policy_value(model, cs.always(1), name).tidy().iloc[0]
    assert row.ci_upper == pytest.approx(stats.beta.ppf(0.975, 1, 50), rel=0.1)


def test_dynamic_programming_value_matches_simulation():
    problem = horizons.Problem(20, 0.0, 20_000)
    data = problem.simulate_data(np.random.default_rng(0))
    returns = (data.r * horizons.DISCOUNT**data.t).groupby(data.id).sum()
    expected = problem.compute_value(horizons.BEHAVIOR)
    assert returns.mean() == pytest.approx(expected, abs=3 * returns.sem())


@pytest.mark.slow
@pytest.mark.parametrize("scenario", horizons.SCENARIOS[:2], ids=lambda s: s.name)
def test_intervals_cover_tabular_value(scenario):
    assert (estimate_coverage(scenario, range(400)).covered >= 0.93).all()

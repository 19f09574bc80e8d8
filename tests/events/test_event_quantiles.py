"""`compute_quantile`, against Kaplan–Meier curves and order statistics."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import confsens as cs
from benchmarks.coverage.curve_summaries import WeibullCohort
from benchmarks.coverage.event_populations import tilt_risk
from benchmarks.coverage.events import POLICIES
from tests.oracles.events import compute_aalen_johansen

COLUMNS = ["ci_lower", "lower", "estimate", "upper", "ci_upper"]
WIS = {"estimator": "wis"}


def simulate_data(n=300, **options):
    return WeibullCohort(**options).simulate_data(n, np.random.default_rng(0))


def build_model(data, **options):
    return cs.DecisionModel(data, "a ~ 1", "Surv(time, status) ~ 1", folds=1, **options)


def censor_rows(data, end):
    return data.assign(
        time=np.minimum(data.time, end), status=data.status * (data.time <= end)
    )


def find_quantile(arm, probability=0.5):
    times = np.unique(arm.time)
    risks = compute_aalen_johansen(arm.time, arm.status, times)
    return np.append(times, np.inf)[np.searchsorted(risks, probability - 1e-12)]


def test_wis_gives_the_kaplan_meier_quantile_past_the_last_time():
    data = simulate_data()
    curves = cs.estimate_risk(build_model(data), POLICIES[1], times=1, **WIS)
    table = curves.compute_quantile(0.6)
    assert list(table)[:4] == ["policy", "estimator", "quantile", "gamma"]
    assert table.estimate.item() == find_quantile(data[data.a == 1], 0.6)


def test_uncensored_limits_are_the_binomial_order_statistics():
    data = pd.DataFrame({"a": [0, 1] * 100, "time": np.arange(1, 201), "status": 1})
    curves = cs.estimate_risk(build_model(data), POLICIES[1], 10, **WIS)
    lower, upper = 2 * (stats.binom.ppf([0.025, 0.975], 100, 0.5) + np.array([0, 1]))
    actual = curves.compute_quantile()[COLUMNS].iloc[0].tolist()
    assert actual == [lower, 100, 100, 100, upper]


@pytest.mark.parametrize("model", ["rosenbaum", "marginal"])
def test_bounds_invert_the_opposite_closed_form(model):
    data = pd.DataFrame({"a": [0, 1] * 50, "time": np.arange(1, 101), "status": 1})
    curves = cs.estimate_risk(
        build_model(data), POLICIES[1], 30, gamma=3, sensitivity_model=model
    )
    risks = np.arange(1, 51) / 50
    expected = [
        2 + 2 * np.searchsorted(risks + tilt_risk(risks, 3, side, model), 2 * 0.405)
        for side in (1, -1)
    ]
    assert (
        curves.compute_quantile(0.405)[["lower", "upper"]].iloc[0].tolist() == expected
    )


def test_an_unreached_quantile_is_only_known_to_exceed_follow_up():
    data = simulate_data(hazard_ratio=0.1, interval=1, end=5)
    model, median = build_model(data), find_quantile(data[data.a == 0])

    def compute_row(policies, probability=0.5, **options):
        curves = cs.estimate_risk(model, policies, 2, **WIS, **options)
        return curves.compute_quantile(probability).iloc[0]

    assert compute_row(POLICIES[1])[COLUMNS].tolist() == [5, 5, *[np.inf] * 3]
    later = compute_row(POLICIES, baseline=0)
    assert later[COLUMNS[1:]].tolist() == [5 - median, *[np.inf] * 3]
    earlier = compute_row(POLICIES, baseline=1, scale="hazard_ratio")
    assert earlier[COLUMNS[:-1]].tolist() == [0, 0, 0, median / 5]
    neither = compute_row(POLICIES, 0.95, baseline=0)[COLUMNS].astype(float)
    np.testing.assert_equal(neither.tolist(), np.array([-1, -1, np.nan, 1, 1]) * np.inf)


def test_each_arm_and_subgroup_has_its_own_follow_up():
    data = simulate_data(interval=0.5).assign(site=np.arange(300) % 2)
    data = censor_rows(data, np.where((data.site == 1) & (data.a == 0), 1, 8))
    curves = cs.estimate_risk(
        build_model(data), POLICIES, 1, 0, subgroups="site", **WIS
    )
    first, second = curves.compute_quantile().itertuples()
    medians = data.groupby(["site", "a"]).apply(find_quantile)
    assert first.estimate == medians[0, 1] - medians[0, 0]
    # The controls' median exceeds 1, and may be on either side of the treated's.
    assert np.isnan(second.estimate)
    assert (second.lower, second.upper) == (-np.inf, medians[1, 1] - 1)


def test_steps_agree_with_kaplan_meier_and_a_policy_equals_itself():
    data = simulate_data(interval=1, end=5).astype({"time": int})
    rows = data.loc[data.index.repeat(data.time)].reset_index(names="id")
    rows["t"] = rows.groupby("id").cumcount() + 1
    rows["event"] = rows.status * (rows.t == rows.time)
    rows["p"] = np.where(rows.t == 1, 0.5, 1.0)
    model = cs.DecisionModel(
        rows,
        cs.logged("a", "p"),
        "event ~ 1",
        episode="id",
        time="t",
        returns="event",
        censoring="~ 1",
    )
    curves = cs.estimate_risk(model, POLICIES, 1, POLICIES[0], **WIS)
    itself, other = curves.compute_quantile(0.6)[COLUMNS].to_numpy()
    assert not itself.any()
    assert other[2] == np.diff(data.groupby("a").apply(find_quantile, 0.6)).item()


def test_pooling_inverts_the_pooled_curve():
    data = simulate_data(interval=0.5)
    shifted = censor_rows(data.assign(time=data.time + 0.5), 8)
    pooled = cs.pool_imputations(
        cs.estimate_risk(build_model(each), POLICIES[0], np.arange(1, 17) / 2, **WIS)
        for each in (data, shifted)
    )
    table = pooled.tidy()
    expected = [table.time[table[name] >= 0.5].min() for name in reversed(COLUMNS)]
    assert pooled.compute_quantile()[COLUMNS].iloc[0].tolist() == expected


def test_a_quantile_that_few_episodes_determine_gets_a_warning():
    data = pd.DataFrame({"a": [0, 1] * 50, "time": [1] * 92 + [2, 2, 3, 3, 4, 4, 5, 5]})
    model = build_model(data.assign(status=1 * (data.time > 1)))
    curves = cs.estimate_risk(model, POLICIES[1], 1, **WIS)
    with pytest.warns(cs.ConfsensWarning, match="effective sample size of 4.0"):
        curves.compute_quantile()
    with pytest.raises(cs.ConfsensError, match="between 0 and 1, not 50"):
        curves.compute_quantile(50)

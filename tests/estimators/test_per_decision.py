"""The estimates of pdis, wpdis and wdr."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import confsens as cs
from benchmarks.coverage import horizons
from benchmarks.coverage.event_populations import Visits
from confsens.api.plan import ESTIMATORS
from confsens.data.episodes import OBSERVED_STEP, StepPolicy
from confsens.estimators.base import ScoringTask
from confsens.estimators.outcome_based import _normalize_ratios
from confsens.models.folds import FoldSet
from tests.expected_warnings import allow_warnings
from tests.oracles.per_decision import compute_estimates

pytestmark = allow_warnings(
    "small_ess", "in_sample_overfit", "heavy_tail", "clipped_weights", "mean_weight"
)
NAMES = ["pdis", "wpdis", "wdr"]
LAYOUT = {"episode": "id", "time": "t", "returns": "sum", "terminal": True}
TARGET = cs.stochastic({0: "target_0", 1: "target_1"})
LOGGED = cs.logged("a", "p")


def estimate_values(model, policy, names=NAMES):
    return cs.policy_value(model, policy, names, n_boot=0).tidy().estimate.to_numpy()


def simulate_episodes(steps=4, episode_count=300, is_censored=False):
    """Return episodes of unequal length, with the columns that the oracle reads."""
    rng = np.random.default_rng(0)
    data = horizons.Problem(steps, 0.3, episode_count).simulate_data(rng)
    data = data[data.t < rng.integers(1, 2 * steps + 1, episode_count)[data.id]]
    data = data.assign(lost=is_censored & (rng.random(len(data)) < 0.1))
    data = data[data.groupby("id").lost.cumsum() <= data.lost]
    return data.assign(
        r=data.r.mask(data.lost),
        w=rng.uniform(0.5, 2, episode_count)[data.id],
        target=data.target_1,
        ratio=np.where(data.a, data.target_1, data.target_0) / data.p,
    )


def test_estimates_match_hand_calculation():
    data = pd.DataFrame(
        [
            (1, 0, 1, 0.5, 1.0),  # cumulative weights 2 and 8
            (1, 1, 1, 0.25, 4.0),
            (2, 0, 1, 0.25, 3.0),  # ends, and keeps the weight 4
            (3, 0, 0, 0.5, 5.0),  # deviates
            (3, 1, 1, 0.5, 10.0),
            (4, 0, 1, 0.5, 2.0),  # weights 2 and 0
            (4, 1, 0, 0.5, 6.0),
        ],
        columns=["id", "t", "a", "p", "r"],
    )
    model = cs.DecisionModel(data, LOGGED, "r ~ 1", discount=0.5, folds=1, **LAYOUT)
    # The discounted Q is 3.5 at step 2. At step 1 it is the mean of 4.5, 3 and 5.5.
    q = 13 / 3
    expected = [
        (2 * 1 + 4 * 3 + 2 * 2) / 4 + 8 * 2 / 4,
        (2 * 1 + 4 * 3 + 2 * 2) / 8 + 8 * 2 / 12,
        q + (2 * (4.5 - q) + 4 * (3 - q) + 2 * (5.5 - q)) / 8 + 8 * (2 - 3.5) / 12,
    ]
    np.testing.assert_allclose(estimate_values(model, cs.always(1)), expected)


@pytest.mark.parametrize(
    "settings", [{}, {"max_weight": 3}, {"min_propensity": 0.45}], ids=str
)
def test_estimates_match_loop_oracle(settings):
    data = simulate_episodes()
    model = cs.DecisionModel(
        data.sample(frac=1, random_state=0),
        LOGGED,
        "r ~ C(s)",
        weights="w",
        discount=0.9,
        folds=1,
        **LAYOUT,
        **settings,
    )
    data["ratio"] *= data.p / data.p.clip(settings.get("min_propensity"))
    expected = compute_estimates(data, 0.9, settings.get("max_weight", np.inf))
    np.testing.assert_allclose(estimate_values(model, TARGET), expected)


def test_censored_estimates_match_loop_oracle():
    data = simulate_episodes(is_censored=True)
    model = cs.DecisionModel(
        data, LOGGED, "r ~ C(s)", censoring="lost ~ 1", folds=1, **LAYOUT
    )
    data["ratio"] *= ~data.lost / (1 - data.groupby("t").lost.transform("mean"))
    expected = compute_estimates(data.assign(w=1.0), 1.0)
    np.testing.assert_allclose(estimate_values(model, TARGET), expected)


def test_observed_decisions_have_ratio_one():
    data = simulate_episodes(steps=3)
    model = cs.DecisionModel(data, LOGGED, "r ~ C(s)", folds=1, **LAYOUT)
    mean_return = data.groupby("id").r.sum().mean()
    np.testing.assert_allclose(estimate_values(model, cs.observed()), mean_return)
    data = data.assign(w=1.0, ratio=data.ratio.mask(data.t == 1, 1.0))
    actual = estimate_values(model, cs.by_step([TARGET, cs.observed(), TARGET]))
    np.testing.assert_allclose(actual[:2], compute_estimates(data, 1.0)[:2])


def test_one_step_equals_ipw_wis_and_normalized_aipw():
    data = simulate_episodes(steps=1)
    model = cs.DecisionModel(data, LOGGED, "r ~ s", folds=1)
    treated = data[data.a == 1]
    fitted = np.polynomial.Polynomial.fit(treated.s, treated.r, 1)
    residual = np.average(treated.r - fitted(treated.s), weights=1 / treated.p)
    expected = estimate_values(model, cs.always(1), ["ipw", "wis"])
    np.testing.assert_allclose(
        estimate_values(model, cs.always(1)),
        [*expected, fitted(data.s).mean() + residual],
    )


@pytest.mark.parametrize(
    "options",
    [
        {"target": "treated"},
        {"target": "overlap"},
        {"subgroups": "s"},
        {"by": "~ s"},
        {"scale": "ratio"},
    ],
    ids=str,
)
def test_one_step_effects_equal_ipw_and_wis(options):
    data = simulate_episodes(steps=1, episode_count=2000).eval("r = r + 3")
    model = cs.DecisionModel(data, "a ~ s", "r ~ s", weights="w", folds=1)
    names = ["ipw", "wis", "dr", *NAMES]
    table = cs.treatment_effect(
        model, 1, 0, estimator=names, n_boot=0, **options
    ).tidy()
    values, errors = (
        table.pivot(index="term", columns="bound", values=column)
        for column in ("estimate", "std_error_lower")
    )
    np.testing.assert_allclose(values[NAMES[:2]], values[names[:2]])
    np.testing.assert_allclose(values.wdr, values.dr, atol=1e-3)
    np.testing.assert_allclose(errors[NAMES], errors[names[:3]], rtol=0.02)


def test_cross_fitted_wdr_equals_dr_if_mean_weights_are_one():
    data = simulate_episodes(steps=2)
    # With saturated propensities, the weights of a static policy average exactly 1.
    model = cs.DecisionModel(
        data, "a ~ C(lag(a, initial=0))", "r ~ s", repeats=2, **LAYOUT
    )
    dr, wdr = estimate_values(model, cs.always(1), ["dr", "wdr"])
    assert wdr == pytest.approx(dr, rel=1e-9)


def test_normalized_ratios_turn_dr_into_wdr():
    data = simulate_episodes(is_censored=True)
    model = cs.DecisionModel(
        data, LOGGED, "r ~ s", censoring="lost ~ s", folds=1, **LAYOUT
    )
    mixed = StepPolicy({1: 0.6}, observed_probability=0.4)
    policy = (mixed, OBSERVED_STEP, mixed, StepPolicy({0: 1.0}))
    task = ScoringTask(FoldSet(model.fits, ()), [policy], model.outcome)
    normalized_task = replace(task, policies=[_normalize_ratios(task, policy)])
    (wdr,) = ESTIMATORS["wdr"].compute_scores(task)
    (dr,) = ESTIMATORS["dr"].compute_scores(normalized_task)
    assert wdr.values.mean() == pytest.approx(dr.values.mean(), rel=1e-10)


@allow_warnings("unsupported_decisions")
def test_unsupported_decisions_get_extreme_returns_to_go():
    episode, time = np.divmod(np.arange(4000), 2)
    is_excluded = (episode < 16) & (time == 1)
    data = pd.DataFrame({"id": episode, "t": time, "excluded": is_excluded})
    data["a"] = np.where(time, episode // 2 % 2, episode % 2) * ~is_excluded
    data["r"] = np.random.default_rng(0).integers(11, size=4000) * 1.0
    model = cs.DecisionModel(data, "a ~ excluded", "r ~ 1", folds=1, **LAYOUT)
    table = cs.compare_policies(model, cs.always(1), estimator=NAMES, n_boot=0).tidy()
    np.testing.assert_allclose(table.upper - table.lower, 0.008 * 10, rtol=1e-6)
    first = data.r[(time == 0) & (episode % 2 == 1)].mean()
    second = data.r[(time == 1) & (episode % 4 == 3) & ~is_excluded].mean()
    expected = first + 0.992 * second - 2 * data.r.mean()
    np.testing.assert_allclose(table.lower, expected, atol=2e-3)


def test_step_without_followers_raises_or_uses_outcome_model():
    episode, time = np.divmod(np.arange(80), 2)
    data = pd.DataFrame({"id": episode, "t": time, "a": (episode + time) % 2})
    data["r"] = episode + time
    model = cs.DecisionModel(data, "a ~ 1", "r ~ 1", folds=1, **LAYOUT)
    for name in NAMES[:2]:
        with pytest.raises(cs.OverlapError, match=r"through step 2.*'wdr'"):
            cs.policy_value(model, cs.always(1), name)
    with pytest.warns(cs.ConfsensWarning, match="effective sample size of 0"):
        actual = estimate_values(model, cs.always(1), "wdr")
    assert actual.item() == pytest.approx(data[data.a == 1].groupby("t").r.mean().sum())


@pytest.mark.parametrize("is_lost_after", [False, True])
def test_saturated_risk_curves_equal_weighted_aalen_johansen(is_lost_after):
    data = Visits(2, is_lost_after).simulate_data(3000, np.random.default_rng(0))
    history = "C(severity):C(lag(severity, initial=0)):C(lag(a, initial=0))"
    model = cs.DecisionModel(
        data,
        f"a ~ {history}",
        f"event ~ {history}:C(a)",
        competing="competing",
        censoring=f"{'' if is_lost_after else 'lost'} ~ {history}:C(a)",
        episode="id",
        time="t",
        returns="event",
        folds=1,
    )
    expected = cs.estimate_risk(model, cs.always(0), estimator="wis", n_boot=0).tidy()
    for name in NAMES:
        actual = cs.estimate_risk(model, cs.always(0), estimator=name, n_boot=0).tidy()
        np.testing.assert_allclose(actual.estimate, expected.estimate, atol=1e-9)
        np.testing.assert_allclose(
            actual.std_error_lower, expected.std_error_lower, rtol=0.03
        )


def test_compare_policies_subtracts_values_and_refuses_bounds():
    model = cs.DecisionModel(simulate_episodes(2), LOGGED, "r ~ s", folds=1, **LAYOUT)
    table = cs.compare_policies(model, TARGET, cs.always(0), estimator=NAMES).tidy()
    expected = estimate_values(model, TARGET) - estimate_values(model, cs.always(0))
    assert table.bound.tolist() == NAMES
    np.testing.assert_allclose(table.estimate, expected)
    with pytest.raises(cs.ConfsensError, match="estimator= is for gamma=1"):
        cs.compare_policies(model, TARGET, gamma=2, confounded=1, estimator="wdr")

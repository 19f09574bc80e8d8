"""Risk curves for a decision at each step."""

import joblib
import numpy as np
import pandas as pd
import pytest

import confsens as cs
from benchmarks.coverage.event_populations import Visits
from benchmarks.coverage.events import (
    POLICIES,
    build_event_model,
    compute_population_bounds,
)
from confsens.models.regressions import MIN_FITTED_PROBABILITY
from tests.oracles.events import compute_aalen_johansen

LAYOUT = {"episode": "id", "time": "t", "returns": "event"}


def simulate_visits(population, n=2000, seed=0):
    return population.simulate_data(n, np.random.default_rng(seed))


@pytest.mark.parametrize("is_lost_after", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"gamma": [1, 2]},
        {"gamma": 2, "sensitivity_model": "marginal", "competing_effect": "direct"},
        {"estimator": ["wis", "ipw", "regression"]},
        {"estimator": ["dr", "wis", "ipw", "regression"], "competing_effect": "direct"},
    ],
)
def test_curves_match_dynamic_programming(is_lost_after, options):
    population = Visits(3, is_lost_after)
    model = build_event_model(population, simulate_visits(population, 20_000), folds=1)
    table = cs.estimate_risk(
        model, POLICIES, confounded="all", n_boot=0, **options
    ).tidy()
    expected = compute_population_bounds(population, table, options)
    for side, bound in zip(("lower", "upper"), expected, strict=True):
        assert ((table[side] - bound).abs() < 3.5 * table[f"std_error_{side}"]).all()
    assert (table.std_error_upper < 0.1 * table.upper).all()


@pytest.mark.parametrize("is_lost_after", [False, True])
@pytest.mark.parametrize("effect", ["total", "direct"])
def test_saturated_estimators_agree_exactly(is_lost_after, effect):
    data = simulate_visits(Visits(2, is_lost_after), 3000)
    history = "C(severity):C(lag(severity, initial=0)):C(lag(a, initial=0))"
    model = cs.DecisionModel(
        data,
        f"a ~ {history}",
        f"event ~ {history}:C(a)",
        competing="competing",
        censoring=f"{'' if is_lost_after else 'lost'} ~ {history}:C(a)",
        folds=1,
        **LAYOUT,
    )
    estimators = ["dr", "wis", "ipw", "regression"]
    table = cs.estimate_risk(
        model, cs.always(0), 2, estimator=estimators, competing_effect=effect
    ).tidy()
    np.testing.assert_allclose(table.estimate[:3], table.estimate[0], atol=1e-9)
    # Regression alone depends on the fit of a cell with no event.
    assert abs(table.estimate[3] - table.estimate[0]) < MIN_FITTED_PROBABILITY
    np.testing.assert_allclose(
        table.std_error_lower, table.std_error_lower[0], rtol=0.02
    )


def test_crude_wis_is_aalen_johansen_censored_at_deviation():
    data = simulate_visits(Visits(is_lost_after=True))
    model = cs.DecisionModel(
        data, "a ~ 1", "event ~ 1", competing="competing", censoring="~ 1", **LAYOUT
    )
    last = data[data.groupby("id").a.cummin() == 1].groupby("id").tail(1)
    status = last.event.fillna(0) + 2 * last.competing
    actual = cs.estimate_risk(model, cs.always(1), estimator="wis").tidy()
    assert actual.time.tolist() == [1, 2, 3, 4]
    np.testing.assert_allclose(
        actual.estimate, compute_aalen_johansen(last.t + 1, status, actual.time)
    )


@pytest.mark.parametrize("is_lost_after", [False, True])
@pytest.mark.parametrize("is_carried_forward", [False, True])
@pytest.mark.slow
def test_wide_data_equal_long_data(is_lost_after, is_carried_forward):
    population = Visits(3, is_lost_after)
    data = simulate_visits(population)
    wide = data.pivot(index="id", columns="t")
    wide.columns = [f"{name}{t}" for name, t in wide.columns]
    for t in (1, 2) if is_carried_forward else ():
        had_event = wide[f"event{t - 1}"] == 1
        wide.loc[had_event, [f"event{t}", f"a{t}"]] = 1
    model = cs.DecisionModel(
        wide,
        [f"a{t} ~ severity{t}" for t in range(3)],
        [f"event{t} ~ severity{t}" for t in range(3)],
        returns="event",
        competing=[f"competing{t}" for t in range(3)],
        censoring=[
            f"{'' if is_lost_after else f'lost{t}'} ~ severity{t} + a{t}"
            for t in range(3)
        ],
        folds=1,
    )
    for options in (
        {"gamma": 2, "confounded": "all"},
        {"estimator": "wis", "competing_effect": "direct"},
    ):
        actual, expected = (
            cs.estimate_risk(each, POLICIES, n_boot=0, **options).tidy()
            for each in (model, build_event_model(population, data, folds=1))
        )
        pd.testing.assert_frame_equal(actual, expected, atol=1e-7)


def test_horizon_equals_the_curve_at_that_step():
    population = Visits(is_lost_after=True)
    data = simulate_visits(population)
    short, full = (
        build_event_model(population, data, folds=1, horizon=h) for h in (2, None)
    )
    actual = cs.policy_value(short, cs.always(1), ["dr", "wis"]).tidy()
    expected = cs.estimate_risk(full, cs.always(1), 2, estimator=["dr", "wis"]).tidy()
    np.testing.assert_allclose(actual.estimate, expected.estimate)
    assert not short.higher_is_better


def test_terminal_episodes_are_a_competing_event():
    data = simulate_visits(Visits(3))
    formulas = ("a ~ severity", "event ~ severity")
    options = {"censoring": "lost ~ severity + a", "folds": 1, **LAYOUT}
    models = (
        cs.DecisionModel(
            data.fillna({"event": 0}), *formulas, terminal=True, **options
        ),
        cs.DecisionModel(data, *formulas, competing="competing", **options),
    )
    actual, expected = (
        cs.estimate_risk(model, POLICIES, estimator=["dr", "wis"], n_boot=0)
        .tidy()
        .estimate
        for model in models
    )
    np.testing.assert_allclose(actual, expected)


def test_workers_do_not_change_the_curves():
    model = build_event_model(Visits(), simulate_visits(Visits(2)), repeats=1)
    with joblib.parallel_config(backend="threading"):
        serial, parallel = (
            cs.estimate_risk(
                model, POLICIES, gamma=2, confounded=1, n_jobs=count
            ).tidy()
            for count in (1, 2)
        )
    pd.testing.assert_frame_equal(parallel, serial, check_exact=True)

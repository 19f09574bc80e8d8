"""One backward sweep for all horizons, and a pooled model of an event."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import confsens as cs
from benchmarks.coverage.event_populations import Registry, Visits
from benchmarks.coverage.events import (
    POLICIES,
    build_event_model,
    compute_population_bounds,
)

pytestmark = pytest.mark.filterwarnings("ignore::confsens.ConfsensWarning")
LAYOUT = {"episode": "id", "time": "t", "returns": "event", "competing": "competing"}
REGISTRY = Registry(4, event_log_odds=-1, has_crossing=True)
SLOW = pytest.mark.slow
BOUNDS = {"gamma": [1, 2], "confounded": "all"}
# These rules first differ at step 2, after which the event becomes the usual return.
LATE_RULES = {
    "start": cs.by_step([0, cs.rule("marker > -0.5", 1, 0)]),
    "never": cs.always(0),
}


def build_registry_model(n, outcome=Registry.terms, is_lost_after=False, **options):
    data = REGISTRY.simulate_data(n, np.random.default_rng(0))
    data["a"] = np.where(data.id % 2, data.a, np.arange(len(data)) % 3 == 0)
    if is_lost_after:
        data = data[(data.lost == 0)]
    censoring = f"{'' if is_lost_after else 'lost'} ~ marker + a"
    options = {"censoring": censoring, "folds": 2, "repeats": 1} | options
    return cs.DecisionModel(
        data, "a ~ marker + previous", f"event ~ {outcome}", **LAYOUT, **options
    )


@pytest.mark.parametrize(
    ("policies", "model_options", "options"),
    [
        (POLICIES, {}, BOUNDS),
        (POLICIES, {"is_lost_after": True}, {"gamma": 2, "confounded": "censoring"}),
        (POLICIES, {"outcome": "marker + age + a", "max_weight": 8}, BOUNDS),
        (POLICIES, {"competing_effect": "direct", "folds": 1}, {"subgroups": "sex"}),
        (POLICIES, {}, {"target": "treated", "baseline": 0, **BOUNDS}),
        (LATE_RULES, {"is_lost_after": True}, {"baseline": "never", **BOUNDS}),
        (
            {1: cs.by_step([1, cs.observed()])},
            {},
            {"baseline": cs.observed(), **BOUNDS},
        ),
    ],
)
def test_a_sweep_equals_a_pass_for_each_horizon(
    policies, model_options, options, monkeypatch
):
    model = build_registry_model(600, **model_options)
    swept = cs.estimate_risk(model, policies, **options)
    monkeypatch.setattr("confsens.inference.estimand._MAX_SWEEP_ENTRIES", 1)
    separate = cs.estimate_risk(model, policies, **options)
    pd.testing.assert_frame_equal(swept.tidy(), separate.tidy(), atol=1e-9, rtol=0)


def test_the_critical_gamma_at_an_early_time_agrees_with_the_curve():
    model = build_registry_model(3000)
    curves = cs.estimate_risk(model, POLICIES, baseline=0, **BOUNDS)
    gamma = curves.critical_gamma(time=1).gamma.item()
    table = cs.estimate_risk(model, POLICIES, [1, 4], 0, gamma, "all").tidy()
    assert gamma > 1.1
    assert table.query("time == 1").upper.iloc[-1] == pytest.approx(0, abs=2e-4)


def test_a_sweep_is_as_precise_as_a_logistic_fit_for_each_horizon():
    model = build_registry_model(3000)
    swept = cs.estimate_risk(model, POLICIES, **BOUNDS).tidy()
    separate = pd.concat(
        cs.estimate_risk(model, POLICIES, time, **BOUNDS).tidy() for time in range(1, 5)
    ).sort_values(["policy", "time", "gamma"], ignore_index=True)
    for side in ("lower", "upper"):
        errors = separate[f"std_error_{side}"]
        assert (swept[f"std_error_{side}"] < 1.05 * errors).all()
        assert ((swept[side] - separate[side]).abs() < 0.3 * errors).all()


def simulate_crossing(n, rng):
    """Return 3 steps in which x first raises the event, and then lowers it.

    It also raises treatment and censoring. The second result has the treated's risks.
    """

    def compute_hazards(x, a, t):
        return expit([-3 + 0.5 * x, -2 + (1.5, 0, -1.5)[t] * x - 0.4 * a])

    ids, x, frames = np.arange(n), rng.uniform(-2, 2, n), []
    grid, risks, survival = np.linspace(-2, 2, 4001), [0], 1
    for t in range(3):
        a, lost = 1 * (rng.random((2, len(x))) < expit([0.8 * x + 0.5, x - 2.5]))
        competing, event = rng.random((2, len(x))) < compute_hazards(x, a, t)
        columns = {"x": x, "a": a, "lost": lost, "competing": competing, "event": event}
        frames.append(pd.DataFrame({"id": ids, "t": t, **columns}))
        ids, x = (each[~(competing | event | (lost == 1))] for each in (ids, x))
        competing, event = compute_hazards(grid, 1, t)
        risks.append(risks[-1] + np.mean(survival * (1 - competing) * event))
        survival = survival * (1 - competing) * (1 - event)
    return pd.concat(frames), np.array(risks[1:])


@pytest.mark.parametrize(
    ("weight_terms", "outcome_terms", "biased"),
    [("1", "x", "wis"), ("x", "1", "regression")],
)
def test_the_swept_curve_is_doubly_robust(weight_terms, outcome_terms, biased):
    data, expected = simulate_crossing(60_000, np.random.default_rng(0))
    model = cs.DecisionModel(
        data,
        f"a ~ {weight_terms}",
        f"event ~ {outcome_terms}",
        censoring=f"lost ~ {weight_terms}",
        **LAYOUT,
    )
    table = cs.estimate_risk(model, cs.always(1), estimator=["dr", biased]).tidy()
    errors = {
        name: np.abs(rows.estimate - expected) / rows.std_error_lower
        for name, rows in table.groupby("estimator")
    }
    assert errors["dr"].max() < 3
    assert errors[biased].max() > 10


@pytest.mark.parametrize("is_lost_after", [pytest.param(False, marks=SLOW), True])
@pytest.mark.parametrize(
    "options",
    [{"gamma": [1, 2]}, {"estimator": "regression", "competing_effect": "direct"}],
)
def test_a_pooled_event_matches_dynamic_programming(is_lost_after, options):
    population = Visits(4, is_lost_after)
    data = population.simulate_data(30_000, np.random.default_rng(0))
    model = build_event_model(population, data, is_pooled=True, folds=1)
    table = cs.estimate_risk(model, POLICIES, confounded="all", **options).tidy()
    expected = compute_population_bounds(population, table, options)
    for side, bound in zip(("lower", "upper"), expected, strict=True):
        assert ((table[side] - bound).abs() < 3.5 * table[f"std_error_{side}"]).all()
    assert (table.std_error_upper < 0.1 * table.upper).all()


@pytest.mark.slow
def test_a_pooled_regression_has_the_standard_errors_of_refits():
    population = Visits(3, is_lost_after=True)
    data = population.simulate_data(1500, np.random.default_rng(0))
    model = build_event_model(population, data, is_pooled=True)
    scores, refits = (
        cs.estimate_risk(
            model, cs.always(1), estimator="regression", bootstrap=kind, n_boot=300
        ).tidy()
        for kind in ("scores", "refit")
    )
    np.testing.assert_allclose(scores.std_error_lower, refits.std_error_lower, rtol=0.1)


def test_wdr_equals_dr_where_the_weights_average_one():
    data = REGISTRY.simulate_data(1000, np.random.default_rng(0))
    data = data.assign(a=1, lost=0).fillna(0).assign(p=1.0)
    model = cs.DecisionModel(
        data, cs.logged("a", "p"), "event ~ age", censoring="~ 1", **LAYOUT
    )
    table = cs.estimate_risk(model, cs.always(1), estimator=["dr", "wdr"]).tidy()
    table = table.pivot(index="time", columns="estimator", values="estimate")
    np.testing.assert_allclose(table.wdr, table.dr, atol=1e-9)

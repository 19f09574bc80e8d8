"""Conditions that match no row, text statuses, and options that a model cannot use."""

import numpy as np
import pandas as pd
import pytest

import confsens as cs
from benchmarks.coverage.event_populations import Cohort

DATA = Cohort(interval=0.5).simulate_data(200, np.random.default_rng(0))
DATA = DATA.assign(no_event=0, ill=DATA.status == 1)
SURV = "Surv(time, status == 1) ~ x"


def build_model(outcome=SURV, data=DATA, **options):
    return cs.DecisionModel(data, "a ~ x", outcome, folds=1, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"outcome": "Surv(time, status > 2) ~ x"},
        {"competing": "status == 3"},
        {"outcome": "I(status == 3) ~ x", "returns": "event"},
    ],
)
def test_condition_that_matches_no_row_is_an_error(options):
    with pytest.raises(cs.DataError, match=r"matches no row.*0/1 column"):
        build_model(**options)


def test_indicator_column_may_be_all_0():
    model = build_model("Surv(time, no_event) ~ x", horizon=2)
    assert not model.outcome.returns.any()
    build_model(competing="no_event")


def test_condition_may_match_only_after_the_horizon():
    data = pd.DataFrame({"id": np.arange(80) // 2, "t": np.arange(80) % 2})
    data = data.assign(a=data.id % 2, x=data.id % 5, status=data.t * (data.id % 3))
    layout = {"episode": "id", "time": "t", "returns": "event", "horizon": 1}
    assert not build_model("I(status == 2) ~ 1", data, **layout).outcome.returns.any()


def test_summary_lists_the_censored_labels():
    labels = np.array(["alive", "stroke", "dead"], dtype=object)[DATA.status]
    labels[:3] = "stroke (fatal)"
    model = build_model(
        "Surv(time, status == 'stroke') ~ x",
        DATA.assign(status=labels),
        competing="status == 'dead'",
    )
    for result in (model, cs.estimate_risk(model, cs.observed(), 2, n_boot=0)):
        assert "status = 'alive', 'stroke (fatal)'\n" in str(result.summary())
    assert "Censored" not in str(build_model().summary())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"family": "binomial"}, "family= does not apply"),
        ({"repeats": 3}, "no split to repeat"),
        ({"calendar_time": True}, "time= column of long data"),
        ({"outcome": "time ~ x", "discount": 0.9}, "discount= applies between steps"),
        ({"outcome": "time ~ x", "terminal": True}, "terminal= applies between steps"),
        (
            {"outcome": "ill ~ x", "returns": "event", "censoring": "~ x"},
            "no left side applies between steps",
        ),
    ],
)
def test_unusable_model_option_is_an_error(options, message):
    with pytest.raises(cs.ConfsensError, match=message):
        build_model(**options)


@pytest.mark.parametrize(
    ("outcome", "options", "message"),
    [
        (SURV, {"gamma": 2, "penalty": 1}, "penalty= does not apply to Surv"),
        (SURV, {"gamma": 2, "basis": "~ x"}, "basis= does not apply to Surv"),
        ("time ~ x", {"bound": "naive", "penalty": 1}, "apply to bound='naive'"),
        ("time ~ x", {"estimator": "wis", "basis": "~ x"}, "apply to estimator='wis'"),
        ("time ~ x", {"bound": "namkoong", "normalize": True}, "has one step"),
    ],
)
def test_unusable_analysis_option_is_an_error(outcome, options, message):
    model = build_model(outcome, horizon=3 if outcome == SURV else None)
    with pytest.raises(cs.ConfsensError, match=message):
        cs.treatment_effect(model, 1, 0, **options)

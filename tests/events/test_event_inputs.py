"""Times to an event as people hold them, and the errors for bad ones."""

import numpy as np
import pandas as pd
import pytest

import confsens as cs
from benchmarks.coverage.event_populations import Cohort, Visits

COHORT = Cohort(interval=0.1).simulate_data(300, np.random.default_rng(0)).round(1)
VISITS = Visits().simulate_data(300, np.random.default_rng(0))
SURV = "Surv(time, status == 1) ~ x"


def replace_value(data, column, value, row=3):
    return data.assign(**{column: data[column].mask(data.index == row, value)})


def estimate_cohort(data=COHORT, outcome=SURV, times=(0.7, 3), **options):
    model = cs.DecisionModel(
        data, "a ~ x", outcome, **{"competing": "status == 2", "repeats": 1} | options
    )
    return cs.estimate_risk(model, cs.always(1), times, n_boot=0).tidy().estimate


def estimate_visits(data=VISITS, times=None, **options):
    options = {
        "censoring": "lost ~ severity",
        "competing": "competing",
        "folds": 1,
    } | options
    model = cs.DecisionModel(
        data,
        "a ~ severity",
        "event ~ severity",
        episode="id",
        time="t",
        returns="event",
        **options,
    )
    return cs.estimate_risk(model, cs.observed(), times, n_boot=0).tidy().estimate


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (COHORT.sample(frac=1, random_state=0).set_axis(["p"] * 300), {}),
        (COHORT.convert_dtypes(dtype_backend="pyarrow"), {}),
        (COHORT.astype({"time": "float32", "status": "int8"}), {}),
        (COHORT.assign(time=COHORT.time * 10).round(1), {"times": [30, 7, 7]}),
        (
            COHORT.assign(
                status=COHORT.status.map({0: "alive", 1: "stroke", 2: "dead"})
            ),
            {
                "outcome": "Surv(time, status == 'stroke') ~ x",
                "competing": "status == 'dead'",
            },
        ),
        (
            COHORT.assign(
                ill=COHORT.status == 1, **{"other death": COHORT.status == 2}
            ),
            {"outcome": "Surv(event=ill, time=time) ~ x", "competing": "other death"},
        ),
        (
            COHORT.assign(start=5, stop=COHORT.time + 5),
            {"outcome": "Surv(np.round(stop - start, 1), status == 1) ~ x"},
        ),
        (
            pd.concat([COHORT, replace_value(COHORT, "time", np.nan)[3:4]]),
            {"missing": "drop"},
        ),
        (COHORT, {"censoring": "~ a + x"}),
    ],
)
def test_ordinary_cohorts_give_the_clean_answer(data, options):
    np.testing.assert_allclose(
        estimate_cohort(data, **options), estimate_cohort(), atol=1e-8
    )


def test_values_after_an_ending_do_not_matter():
    expected = estimate_visits()
    np.testing.assert_allclose(estimate_visits(VISITS.fillna(0)), expected)
    np.testing.assert_allclose(
        estimate_visits(VISITS.fillna({"competing": 1})), expected
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": replace_value(COHORT, "time", -1)}, "'time' is -1 at row 3"),
        ({"data": replace_value(COHORT, "time", np.nan)}, "'time' is missing at row 3"),
        ({"data": replace_value(COHORT, "time", np.inf)}, "'time' is inf"),
        (
            {"data": replace_value(COHORT, "status", np.nan)},
            "'status' is missing at row 3",
        ),
        (
            {
                "data": COHORT.assign(dead=1 + (COHORT.status == 1)),
                "outcome": "Surv(time, dead) ~ x",
            },
            "must be 0 or 1, but it holds 1, 2.*dead == 2",
        ),
        ({"data": COHORT.assign(time=pd.to_timedelta(COHORT.time, "D"))}, "dt.days"),
        ({"competing": "status > 0"}, "Both the event and the competing event"),
        ({"times": 7}, "times=7 is past the end of follow-up, at 6"),
        ({"times": -1}, "times must be at least 0"),
        ({"horizon": 6.5}, "horizon=6.5 is past the end of follow-up"),
        (
            {"data": COHORT[(COHORT.a == 0) | (COHORT.time < 2.5)]},
            "nobody is left uncensored",
        ),
        ({"outcome": "Surv(time, status == 1) ~ x + time"}, "the follow-up time"),
        ({"outcome": "Surv(x, x, time, status) ~ x"}, r"must be Surv\(time, event\)"),
        ({"censoring": "status ~ x"}, "no left side"),
        ({"discount": 0.9}, "not discounted"),
        ({"outcome": "time ~ x"}, "competing= is for a time to an event"),
        ({"outcome": "time ~ x", "competing": None}, "needs a time to an event"),
        ({"competing": None, "competing_effect": "direct"}, "none is declared"),
    ],
)
def test_bad_cohorts_raise_an_error_that_names_the_cause(options, message):
    with pytest.raises(cs.ConfsensError, match=message):
        estimate_cohort(**options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {
                "data": replace_value(
                    VISITS, "event", 1, VISITS.id[VISITS.t == 1].iloc[0]
                )
            },
            "row after the event",
        ),
        ({"data": VISITS.assign(event=VISITS.event + 1)}, "must be 0 or 1"),
        (
            {"data": replace_value(VISITS, "event", np.nan, VISITS.event.idxmax())},
            "'event' is missing",
        ),
        ({"censoring": None, "data": VISITS.fillna(0)}, "censoring='~ ...'"),
        ({"data": VISITS.assign(lost=VISITS.lost | (VISITS.t == 3))}, "horizon=3"),
        ({"censoring": "~ severity", "terminal": True}, "both claim"),
        ({"times": 5}, "times"),
        ({"horizon": 5}, "horizon"),
    ],
)
def test_bad_steps_raise_an_error_that_names_the_cause(options, message):
    with pytest.raises(cs.ConfsensError, match=message):
        estimate_visits(**options)


@pytest.mark.filterwarnings("ignore:One episode accounts")
def test_default_times_stop_where_30_followers_remain():
    data = COHORT[(COHORT.a == 0) | (COHORT.time < 2.5)]
    model = cs.DecisionModel(data, "a ~ x", SURV)
    for action in (0, 1):
        times = (
            cs.estimate_risk(model, cs.always(action), estimator="wis", n_boot=0)
            .tidy()
            .time
        )
        assert times.max() == data.time[data.a == action].nlargest(30).min()


def test_other_analyses_need_a_horizon():
    with pytest.raises(cs.ConfsensError, match=r"DecisionModel\(horizon=\)"):
        cs.treatment_effect(cs.DecisionModel(COHORT, "a ~ x", SURV), 1, 0)

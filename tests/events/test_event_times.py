"""Times that differ by rounding error, and episodes that start at different times."""

import numpy as np
import pandas as pd
import pytest

import confsens as cs
from benchmarks.coverage.event_populations import Cohort, Visits
from confsens.frame.timeline import rank_durations

COHORT = Cohort(interval=0.1).simulate_data(400, np.random.default_rng(1)).round(1)
COHORT["entry"] = np.random.default_rng(1).uniform(20, 90, 400).round(1)
COHORT["exit"] = (COHORT.entry + COHORT.time).round(1)
VISITS = Visits().simulate_data(200, np.random.default_rng(1))
TIMES = np.array([0.1, 0.7, 2.3, 6])
OFFSETS = VISITS.id % 3


def build_cohort_model(data=COHORT, duration="time", **options):
    outcome = f"Surv({duration}, status == 1) ~ x"
    return cs.DecisionModel(data, "a ~ x", outcome, folds=1, **options)


def estimate_curves(model, times=TIMES):
    return cs.estimate_risk(
        model, cs.observed(), times, estimator=["dr", "wis", "ipw"], n_boot=0
    )


def build_visits_model(times, **options):
    return cs.DecisionModel(
        VISITS.assign(t=times),
        "a ~ severity",
        "event ~ severity",
        episode="id",
        time="t",
        returns="event",
        competing="competing",
        censoring="lost ~ severity",
        folds=1,
        **options,
    )


@pytest.mark.parametrize(
    ("data", "duration", "times"),
    [
        (COHORT, "exit - entry", TIMES),
        (COHORT, "(exit + 1950) - (entry + 1950)", TIMES),
        (COHORT.astype({"entry": "float32", "exit": "float32"}), "exit - entry", TIMES),
        (
            COHORT.assign(time=COHORT.time.astype("float32").astype(float)),
            "time",
            TIMES,
        ),
        (COHORT.assign(time=(COHORT.time / 12).astype("float32")), "time", TIMES / 12),
        (COHORT, "time", TIMES.astype("float32")),
        (COHORT, "time", TIMES * (1 - 1e-15)),
        (COHORT, "time", TIMES * (1 + 1e-15)),
        (COHORT, "time * 1e-9", TIMES * 1e-9),
    ],
)
def test_rounding_error_does_not_change_the_risk(data, duration, times):
    model = build_cohort_model(data, duration, horizon=times[1])
    actual, expected = (
        estimate_curves(model, times),
        estimate_curves(build_cohort_model()),
    )
    np.testing.assert_allclose(actual.tidy().estimate, expected.tidy().estimate)
    np.testing.assert_array_equal(actual.tidy().time.unique(), times)
    np.testing.assert_array_equal(
        model.outcome.returns.sum(), len(COHORT.query("status == 1 and time <= 0.7"))
    )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_default_times_are_decimals(dtype):
    data = COHORT.astype({"entry": dtype, "exit": dtype})
    curves = estimate_curves(build_cohort_model(data, "exit - entry"), None)
    times = curves.tidy().time.unique()
    np.testing.assert_array_equal(times, np.unique(COHORT.time))


def test_distinct_durations_are_not_merged_into_long_runs():
    days = np.arange(100_000.0)
    np.testing.assert_array_equal(rank_durations(days)[0], days)
    durations = np.random.default_rng(0).exponential(size=200_000).astype("float32")
    times, ranks, tolerance = rank_durations(durations.astype(float))
    assert (np.diff(times) > 0).all()
    assert np.abs(times[ranks] - durations).max() <= tolerance < 1e-4


@pytest.mark.parametrize(
    "times",
    [VISITS.t + OFFSETS, pd.to_timedelta(VISITS.t + OFFSETS, "D")],
    ids=["numbers", "durations"],
)
def test_different_first_times_are_ambiguous(times):
    with pytest.raises(cs.DataError, match=r"calendar_time=True.*late entries"):
        build_visits_model(times)


@pytest.mark.parametrize(
    ("times", "options"),
    [
        (VISITS.t + 2010 + OFFSETS, {"calendar_time": True}),
        (pd.to_datetime(VISITS.t + OFFSETS, unit="D"), {}),
        (pd.to_datetime(VISITS.t + OFFSETS, unit="D").dt.to_period("D"), {}),
        (pd.to_datetime(VISITS.t + OFFSETS, unit="D").dt.date, {}),
        ((VISITS.t + 1) / 10 + 7.3 * OFFSETS - 7.3 * OFFSETS, {}),
    ],
)
def test_each_clock_starts_at_the_first_row(times, options):
    actual, expected = (
        cs.estimate_risk(model, cs.observed(), n_boot=0).tidy().estimate
        for model in (
            build_visits_model(times, **options),
            build_visits_model(VISITS.t),
        )
    )
    np.testing.assert_allclose(actual, expected)


def test_rows_at_times_that_differ_by_rounding_error_are_duplicates():
    with pytest.raises(cs.DataError, match="more than one row"):
        build_visits_model(np.array([0, 0.3, 0.1 + 0.2, 0.6])[VISITS.t])

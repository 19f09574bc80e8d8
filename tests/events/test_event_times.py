"""Times that differ by rounding error, and episodes that start at different times."""

import numpy as np
import pandas as pd
import pytest

import confsens as cs
from benchmarks.coverage.event_populations import Cohort, Visits
from confsens.data.durations import rank_durations

COHORT = Cohort(interval=0.1).simulate_data(400, np.random.default_rng(1)).round(1)
COHORT["entry"] = np.random.default_rng(1).uniform(20, 90, 400).round(1)
COHORT["exit"] = (COHORT.entry + COHORT.time).round(1)
YEARS = COHORT.assign(entry=COHORT.entry + 1980, exit=COHORT.exit + 1980).astype(
    {"entry": "float32", "exit": "float32"}
)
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
        (YEARS, "exit - entry", TIMES),
        (YEARS, "12 * (exit - entry)", 12 * TIMES),
        (YEARS.astype(float), "np.minimum(exit, 2100) - entry", TIMES),
        (YEARS.assign(time=YEARS.exit - YEARS.entry), "time", TIMES),
        (COHORT, "time", TIMES.astype("float32")),
        (COHORT, "time", TIMES * (1 - 1e-15)),
        (COHORT, "time", TIMES * (1 + 1e-15)),
        (COHORT, "time * 1e-9", TIMES * 1e-9),
    ],
)
@pytest.mark.slow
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
    times, ranks, tolerances = rank_durations(durations.astype(float))
    assert (np.diff(times) > 0).all()
    np.testing.assert_allclose(times[ranks], durations, rtol=1e-2)
    assert np.abs(times[ranks] - durations).max() < 1e-4
    assert (times[1:] - tolerances[1:] > times[:-1] + tolerances[:-1]).all()


@pytest.mark.parametrize(
    "durations",
    [
        1e12 + np.arange(50),
        10_000 + np.arange(50) / 2,
        1 + 3e-7 * np.arange(1, 50),  # each is within the error of the next
        np.logspace(-12, 12, 50).astype("float32").astype(float),
    ],
)
def test_distinct_durations_keep_their_ranks(durations):
    ranks = rank_durations(durations)[1]
    np.testing.assert_array_equal(ranks, np.arange(len(durations)))


@pytest.mark.parametrize(("code", "dtype"), [(88888, "float32"), (1e10, "float64")])
def test_code_for_event_free_rows_does_not_merge_early_times(code, dtype):
    rng = np.random.default_rng(0)
    is_event = rng.random(300) < 0.6
    times = np.where(is_event, rng.weibull(0.7, 300), code).astype(dtype)
    data = pd.DataFrame({"a": [0, 1] * 150, "t": times, "e": is_event})
    model = cs.DecisionModel(data, "a ~ 1", "Surv(t, e) ~ 1", folds=1)
    expected = (times[:, None] <= TIMES).mean(axis=0)
    actual = estimate_curves(model).tidy().groupby("time").estimate.median()
    np.testing.assert_allclose(actual, expected)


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

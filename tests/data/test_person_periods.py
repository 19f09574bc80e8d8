from datetime import timedelta

import numpy as np
import pandas as pd
import polars as pl
import pytest

import confsens as cs

ORIGIN = pd.Timestamp("2020-01-01")
EVENTS = ["stroke", "death"]
DATES = ["start", "end", *EVENTS, "date"]


def to_dates(days):
    return ORIGIN + pd.to_timedelta(days, unit="D")


def build_rows(people, measurements=None, **options):
    names = {"episode": "id", "time": "date", "start": "start", "end": "end"}
    options = names | {"events": EVENTS} | options
    return cs.build_person_periods(people, measurements, **options)


def simulate_tables(seed=0, n=40):
    """Dates are multiples of 5 days, so that many fall on a boundary or are tied."""
    rng = np.random.default_rng(seed)
    start, length = 5 * rng.integers(0, 73, n), 5 * rng.integers(0, 30, n)
    people = pd.DataFrame({"id": range(n), "age": rng.integers(40, 90, n)})
    people = people.assign(start=to_dates(start), end=to_dates(start + length))
    for name in EVENTS:
        days = 5 * rng.integers(1, 30, n)
        people[name] = to_dates(np.where(days <= length, start + days, np.nan))
    ids = rng.integers(0, n, 8 * n)
    days = start[ids] + 5 * rng.integers(-4, 30, len(ids))
    measurements = pd.DataFrame({"id": ids, "date": to_dates(days)}).drop_duplicates()
    for name, values in {"ldl": np.arange(999) / 4, "drug": ["a", "b"]}.items():
        column = pd.Series(rng.choice(values, len(measurements)), measurements.index)
        measurements[name] = column.where(rng.random(len(column)) < 0.6)
    return people, measurements


def build_expected_rows(people, measurements, offset):
    """Apply the definition to one person and period at a time."""
    rows, records = [], measurements.sort_values("date").to_dict("records")
    for person in people.to_dict("records"):
        events = sorted((x for x in EVENTS if pd.notna(person[x])), key=person.get)
        exit_date = person[events[0]] if events else person["end"]
        own, period, is_last = [x for x in records if x["id"] == person["id"]], 0, False
        previous = []
        while not is_last:
            opening, closing = (person["start"] + offset(period + k) for k in (0, 1))
            period, is_last = period + 1, closing >= exit_date
            known = [x for x in own if x["date"] <= opening]
            row = {"id": person["id"], "period": period, "period_start": opening}
            row |= {name: person[name] for name in ("age", "start")}
            for name in ("ldl", "drug"):
                row[name] = [np.nan, *(x[name] for x in known if pd.notna(x[name]))][-1]
            row["measured"], previous = int(len(known) > len(previous)), known
            row |= {name: int(is_last and [name] == events[:1]) for name in EVENTS}
            fraction = min((exit_date - opening) / (closing - opening), 1)
            label = "before" if fraction < 0.5 else "after"
            row["censored"] = label if is_last and not events else "no"
            rows.append(row)
    return pd.DataFrame(rows)


def assert_same_rows(actual, expected):
    def normalize_values(frame):
        return frame.astype(object).where(frame.notna(), None)

    pd.testing.assert_frame_equal(normalize_values(actual), normalize_values(expected))


@pytest.mark.parametrize(
    ("period", "offset"),
    [
        ("30D", lambda k: timedelta(30 * k)),
        ("2W", lambda k: timedelta(14 * k)),
        (timedelta(hours=250), lambda k: timedelta(hours=250 * k)),
        ("1M", lambda k: pd.DateOffset(months=k)),
        (pd.DateOffset(months=3), lambda k: pd.DateOffset(months=3 * k)),
    ],
)
def test_rows_follow_the_definition(period, offset):
    people, measurements = simulate_tables(n=60)
    expected = build_expected_rows(people, measurements, offset)
    shuffled = (x.sample(frac=1, random_state=0) for x in (people, measurements))
    assert_same_rows(build_rows(*shuffled, period=period), expected)


@pytest.mark.parametrize("seed", range(3))
def test_a_later_measurement_never_changes_an_earlier_period(seed):
    people, measurements = simulate_tables(seed)
    cutoff = measurements.date.quantile(0.5, interpolation="lower")
    later = measurements.date > cutoff
    changed = measurements.assign(ldl=measurements.ldl.mask(later, -1))
    before, after = (build_rows(people, x) for x in (measurements, changed))
    is_earlier = before.period_start <= cutoff
    assert_same_rows(after[is_earlier], before[is_earlier])
    assert (after.ldl == -1).any()


def convert_dates(frame, convert):
    return frame.assign(**{x: convert(frame[x]) for x in DATES if x in frame})


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: convert_dates(x, lambda d: d.dt.date),
        lambda x: convert_dates(x, lambda d: d.dt.as_unit("s" if "age" in x else "ns")),
        lambda x: convert_dates(x, lambda d: d.astype("date32[pyarrow]")),
        lambda x: convert_dates(x, lambda d: d.dt.tz_localize("Europe/London")),
        lambda x: convert_dates(
            x,
            lambda d: d.dt.tz_localize("US/Eastern").dt.tz_convert(
                "US/Eastern" if d.name == "start" else "Asia/Tokyo"
            ),
        ),
        lambda x: x.convert_dtypes(),
        lambda x: x.convert_dtypes(dtype_backend="pyarrow"),
        lambda x: x.astype("category"),
        lambda x: x.astype(object),
        lambda x: x.set_axis(["row"] * len(x)),
        lambda x: x if "age" in x else pd.concat([x, x]),
        lambda x: x if "age" in x else x.fillna({"drug": ""}).astype({"id": float}),
        lambda x: x if "age" in x else [x.drop(columns=c) for c in ("drug", "ldl")],
        pl.from_pandas,
    ],
)
def test_the_form_of_the_tables_does_not_matter(convert):
    tables = simulate_tables()
    expected, actual = (
        build_rows(*x).drop(columns=["start", "period_start"])
        for x in (tables, map(convert, tables))
    )
    assert_same_rows(actual, expected)


def test_text_ids_and_an_event_that_nobody_has():
    people, measurements = (
        x.assign(id=x.id.map("p{:02d}".format)) for x in simulate_tables()
    )
    people["death"] = pd.NaT
    expected = build_expected_rows(people, measurements, lambda k: timedelta(30 * k))
    assert_same_rows(build_rows(people.assign(death=np.nan), measurements), expected)


def test_omitted_rows_are_reported():
    people, measurements = simulate_tables()
    expected = build_rows(people, measurements)
    with pytest.warns(cs.ConfsensWarning, match="repeats the row of id 0"):
        assert_same_rows(
            build_rows(pd.concat([people, people[:1]]), measurements), expected
        )
    with pytest.warns(cs.ConfsensWarning, match="is not in people, such as 0"):
        rows = build_rows(people[1:], measurements)
    assert_same_rows(rows, expected[expected.id > 0].reset_index(drop=True))


PERSON = {"id": 7, "start": 0, "end": 100, "stroke": np.nan, "death": np.nan}
MEASUREMENT = {"id": 7, "date": 0, "ldl": 3.0}


def build_table(default, changes):
    frame = pd.DataFrame([default | each for each in changes])
    is_text = {x: pd.api.types.is_string_dtype(frame[x]) for x in frame}
    return convert_dates(frame, lambda d: d if is_text[d.name] else to_dates(d))


@pytest.mark.parametrize(
    ("people", "measurements", "message"),
    [
        ([{"end": -1}], [{}], "id 7, start is 2020-01-01 and end is 2019-12-31: the"),
        ([{"end": np.nan}], [{}], "needs an end"),
        ([{"start": np.nan}], [{}], "needs a start"),
        ([{"death": 101}], [{}], "death is 2020-04-11 .* after the end of follow-up"),
        ([{"stroke": 0}], [{}], "on or before the start"),
        ([{}, {"start": 50}], [{}], "id 7, with the overlapping intervals"),
        ([{}, {"start": 200, "end": 300}], [{}], "separate intervals"),
        ([{"start": "01/02/2020"}], [{}], "text, such as '01/02/2020'.*to_datetime"),
        ([{}], [{"date": "2020-01-01"}], "'date' must hold dates, but it holds text"),
        ([{}], [{"date": np.nan}], "id 7 has no 'date'"),
        ([{}], [{}, {"ldl": 4}], "both 3.0, 4.0 on 2020-01-01 for id 7"),
        ([{}], [{"id": "007"}], "No 'id' of measurements is in people"),
        ([{}], [{"id": None}], "'id' of measurements is missing"),
        ([{"ldl": 1}], [{}], "Several tables have a column 'ldl'"),
        ([{"period": 1}], [{}], "has a column 'period', but the result adds"),
    ],
)
def test_ambiguous_tables_are_refused(people, measurements, message):
    tables = build_table(PERSON, people), build_table(MEASUREMENT, measurements)
    with pytest.raises(cs.DataError, match=message):
        build_rows(*tables)


def test_a_conflict_that_no_period_reads_is_accepted():
    changes = [{"date": -5}, {"date": -5, "ldl": 4}, {"ldl": 5}]
    rows = build_rows(build_table(PERSON, [{}]), build_table(MEASUREMENT, changes))
    assert rows.ldl.tolist() == [5] * 4


def test_invalid_arguments_and_sizes_are_refused():
    people = build_table(PERSON, [{}])
    for period in (30, "30", "0D", "-1D", "monthly", "9999999999D", None):
        with pytest.raises(cs.ConfsensError, match="period must be"):
            build_rows(people, period=period)
    with pytest.raises(cs.DataError, match="'start' has the time zone UTC and 'end'"):
        build_rows(people.assign(start=people.start.dt.tz_localize("UTC")))
    with pytest.raises(cs.DataError, match="Did you mean 'stroke'"):
        build_rows(people, events="strok")
    with pytest.raises(cs.LimitError, match="to 9999-12-31, has 97,155 periods"):
        build_rows(people.assign(end=pd.Timestamp("9999-12-31")))
    many = people.loc[[0] * 30_000].assign(id=range(30_000))
    with pytest.raises(cs.LimitError, match="72,000,000 rows"):
        build_rows(many, period="1h")


def test_follow_up_that_ends_inside_one_period_is_reported():
    people = build_table(PERSON, [{"id": i, "end": 365} for i in range(50)])
    with pytest.warns(cs.ConfsensWarning, match="in period 13.*horizon=12"):
        build_rows(people)


def build_model(rows, censoring="censored ~ x", **options):
    options = {"returns": "event", "horizon": 3, "folds": 1} | options
    return cs.DecisionModel(
        rows,
        "a ~ 1",
        "stroke ~ x",
        episode="id",
        time="period",
        censoring=censoring,
        **options,
    )


def test_partial_periods_do_not_bias_the_risk():
    rng, n = np.random.default_rng(0), 60_000
    x = rng.integers(2, size=n)
    event, end = rng.exponential(30 / np.array([[0.1 + 0.1 * x], [0.1 + 0.3 * x]]))[
        :, 0
    ]
    people = pd.DataFrame(
        {"id": range(n), "x": x, "a": np.arange(n) % 2, "start": ORIGIN}
    )
    people["end"] = to_dates(np.minimum(event, end).clip(max=120))
    people["stroke"] = people.end.where(event < end.clip(max=120))
    rows = build_rows(people, events="stroke")
    truth = 1 - np.exp([-0.3, -0.6]).mean()

    def compute_z_score(model):
        row = cs.policy_value(model, cs.observed(), interval="wald").tidy().iloc[0]
        return (row.estimate - truth) / row.std_error

    assert abs(compute_z_score(build_model(rows))) < 3
    # To count every partial period in full understates the risk.
    assert compute_z_score(build_model(rows, "~ x")) < -5


def test_censoring_after_the_outcome_is_validated():
    rows = build_rows(simulate_tables()[0]).assign(x=0, a=lambda x: x.id % 2)
    with pytest.raises(cs.DataError, match="label 'after', which requires"):
        build_model(rows, returns="sum", horizon=None)
    rows.loc[(rows.period == 2).idxmax() - 1, "censored"] = "after"
    with pytest.raises(cs.DataError, match="a row after censoring"):
        build_model(rows, competing="death")

"""The new data that a learned policy accepts, before and after it is stored."""

import json

import numpy as np
import pandas as pd
import pytest

import confsens as cs
from tests.storage.helpers import FIXTURE_DIRECTORY, learn_test_policy, simulate_data

DATA = simulate_data()
VISITS = DATA.assign(id=DATA.index // 4, t=DATA.index % 4 * 6)  # months 0 to 18


def learn_and_load(directory, *arguments, **options):
    """Return a learned policy and its stored copy."""
    policy = learn_test_policy(*arguments, **options)
    policy.to_json(directory / "policy.json")
    return policy, cs.load_policy(directory / "policy.json")


@pytest.mark.parametrize("term", ["lag(x, initial=0)", "first(x)", "cumulative(x)"])
def test_rows_without_their_history_raise(term, tmp_path):
    features = f"~ x + {term}"
    for policy in learn_and_load(tmp_path, VISITS, features, True, stationary=True):
        for rows, message in [
            (VISITS[VISITS.t == 12], "starts at t = 12"),
            (VISITS[VISITS.t >= 6], "starts at t = 6"),
            (VISITS.drop(8), r"starts at t = 6 \(episode 2"),
            (VISITS.drop(9), r"skips from t = 0 to 12 \(episode 2"),
            (VISITS[["x"]], "pass step=1"),
        ]:
            with pytest.raises(cs.DataError, match=message):
                policy.predict(rows)
        expected = policy.predict(VISITS)
        for mask in (VISITS.t == 0, VISITS.t <= VISITS.id % 4 * 6):
            assert policy.predict(VISITS[mask]).equals(expected[mask])
        first_rows = VISITS.loc[VISITS.t == 0, ["x"]]
        assert policy.predict(first_rows, step=1).equals(expected[first_rows.index])


def test_rule_of_one_step_checks_the_history_that_it_reads(tmp_path):
    for policy in learn_and_load(tmp_path, VISITS, "~ x + lag(x)", True, depth=1):
        with pytest.raises(cs.DataError, match="starts at t = 6"):
            policy.predict(VISITS[VISITS.t >= 6], step=2)
        assert policy.predict(VISITS.drop(10), 2).equals(policy.predict(VISITS, 2))


@pytest.mark.parametrize(
    "times",
    [VISITS.t + VISITS.id, pd.to_datetime(VISITS.t, unit="D")],
    ids=["staggered", "dates"],
)
def test_calendar_times_require_a_step_for_single_rows(times, tmp_path):
    data, features = VISITS.assign(t=times), "~ x + lag(x, initial=0)"
    later = data.assign(t=data.t + (data.t.max() - data.t.min()))
    for policy in learn_and_load(tmp_path, data, features, True, stationary=True):
        assert policy.predict(later).equals(policy.predict(data))
        with pytest.raises(cs.DataError, match="pass step=1"):
            policy.predict(data[VISITS.t == 12])


LABELS = ["baseline", "month 6", "month 12", "month 18"]
DATES = pd.Timestamp("2021-01-01") + pd.to_timedelta(VISITS.t, unit="D")
TIMES = {
    "duration": pd.to_timedelta(VISITS.t + 1, unit="h"),
    "ordered": pd.Categorical.from_codes(VISITS.t // 6, LABELS, ordered=True),
    "unordered": VISITS.t.astype("category"),
    "one late start": VISITS.t + 6 * (VISITS.id == 0),
    "one long interval": VISITS.t + 6 * (VISITS.index == 3),
    "date": DATES,
    "date object": DATES.dt.date,
    "period": DATES.dt.to_period("D"),
}


def learn_lag_policies(directory, data):
    return learn_and_load(directory, data, "~ lag(x, initial=0)", True, stationary=True)


@pytest.mark.parametrize("kind", TIMES)
@pytest.mark.slow
def test_omitted_rows_raise_for_every_kind_of_time(kind, tmp_path):
    data = VISITS.assign(t=TIMES[kind])
    rows = data[data.id > 0]
    for policy in learn_lag_policies(tmp_path, data):
        assert len(policy.predict(rows)) == len(rows)
        with pytest.raises(cs.DataError, match=r"skips from .*\(episode 2"):
            policy.predict(rows.drop(9))
        if not kind.startswith(("date", "period")):
            with pytest.raises(cs.DataError, match=r"starts at .*\(episode 2"):
                policy.predict(rows.drop(8))


def test_durations_are_compared_in_any_resolution(tmp_path):
    data = VISITS.assign(t=TIMES["duration"].dt.as_unit("s"))
    for policy in learn_lag_policies(tmp_path, data):
        actual = policy.predict(data.assign(t=data.t.dt.as_unit("ns")))
        assert actual.equals(policy.predict(data))
        with pytest.raises(cs.DataError, match="Convert it to durations"):
            policy.predict(VISITS)


def test_ordered_times_are_compared_by_label(tmp_path):
    data = VISITS.assign(t=TIMES["ordered"])
    late = data[VISITS.t > 0]
    for policy in learn_lag_policies(tmp_path, data):
        with pytest.raises(cs.DataError, match=r"t = month 6 .*started at baseline"):
            policy.predict(late.assign(t=late.t.cat.remove_unused_categories()))
    path = tmp_path / "policy.json"
    document = json.loads(path.read_text())
    document["policy"]["steps"][0]["features"]["time_grid"]["start"] = 4
    path.write_text(json.dumps(document))
    with pytest.raises(cs.ConfsensError, match="start is out of range"):
        cs.load_policy(path)


def test_named_tuples_are_records():
    policy = learn_test_policy(DATA, "~ x + site")
    records, expected = list(DATA.itertuples()), policy.predict(DATA).tolist()
    assert policy.predict(records).tolist() == expected
    assert policy.predict(records[0]).tolist() == expected[:1]


def test_file_is_version_2_only_with_a_time_grid(tmp_path):
    path = tmp_path / "policy.json"
    for features, version in [("~ x", 1), ("~ lag(x, initial=0)", 2)]:
        learn_test_policy(VISITS, features, True, stationary=True).to_json(path)
        document = json.loads(path.read_text())
        assert document["version"] == version
    del document["policy"]["steps"][0]["features"]["time_grid"]
    path.write_text(json.dumps(document | {"version": 1}))
    assert len(cs.load_policy(path).predict(VISITS)) == len(VISITS)
    with pytest.raises(cs.DataError, match="pass step=1"):
        cs.load_policy(path).predict(VISITS[VISITS.t == 12])


@pytest.mark.parametrize(
    "features",
    [
        "I(site != 'west')",
        "I(site in names)",
        "site.isin(['west'])",
        "np.where(site.eq('west'), x, 0)",
        "site.map({'west': 1}).fillna(0)",
    ],
)
def test_another_spelling_of_a_label_raises(features, tmp_path):
    variables = {"names": ["west"]}
    for policy in learn_and_load(tmp_path, DATA, features, variables=variables):
        for labels in (["West"], ["north", "west "], pd.Categorical(["WEST"])):
            with pytest.raises(cs.DataError, match="differs from the formula's 'west'"):
                policy.predict({"site": labels, "x": 1.0})
        with pytest.raises(cs.DataError, match="has bytes"):
            policy.predict({"site": b"west", "x": 1.0})
        actual = policy.predict({"site": ["east", "South"], "x": 1.0})
        assert actual.equals(policy.predict({"site": ["south"] * 2, "x": 1.0}))


def test_lagged_label_with_another_spelling_raises(tmp_path):
    features = "~ I(lag(site, initial='none') == 'west')"
    for policy in learn_and_load(tmp_path, VISITS, features, True, stationary=True):
        with pytest.raises(cs.DataError, match="'WEST'"):
            policy.predict(VISITS.assign(site=VISITS.site.str.upper()))


def test_formula_that_normalises_a_label_accepts_any_spelling(tmp_path):
    for policy in learn_and_load(tmp_path, DATA, "I(site.str.lower() == 'north')"):
        rows = DATA.assign(site=DATA.site.str.title())
        assert policy.predict(rows).equals(policy.predict(DATA))


def test_labels_that_are_declared_distinct_are_accepted(tmp_path):
    genotypes = DATA.site.map({"north": "AA", "south": "Aa", "west": "aa"})
    data = DATA.assign(gene=genotypes.astype("category"))
    for policy in learn_and_load(tmp_path, data, "I(gene == 'AA')"):
        actions = [policy.predict({"gene": x}).item() for x in ("AA", "Aa", "aa")]
        assert actions == ["drug", "wait", "wait"]
        with pytest.raises(cs.DataError, match="'aA'"):
            policy.predict({"gene": "aA"})
    # Release 0.2.0 stored only the labels that the formula names.
    path = tmp_path / "policy.json"
    document = json.loads(path.read_text())
    document["policy"]["steps"][0]["features"]["categories"][0]["labels"] = ["AA"]
    path.write_text(json.dumps(document))
    rows = data[data.gene != "AA"]
    assert set(cs.load_policy(path).predict(rows)) == {"wait"}


def test_records_give_the_same_actions_as_a_frame():
    policy, rows = cs.load_policy(FIXTURE_DIRECTORY / "tree.json"), DATA[:20]
    expected = policy.predict(rows)
    assert policy.predict(rows.to_dict("records")).equals(expected)
    assert policy.predict(rows.to_dict("list")).equals(expected)
    assert policy.predict(rows.iloc[7]).equals(expected[7:8])
    assert policy.predict({**rows.iloc[0], "tags": ["a", "b"]}).equals(expected[:1])
    for records, message in [
        ([], "at least one row"),
        ({"x": [0, 1], "site": ["west"]}, "not a table"),
        ([rows.iloc[0].to_dict(), {"x": 0}], "is missing at row 1"),
    ]:
        with pytest.raises(cs.DataError, match=message):
            policy.predict(records)


@pytest.mark.parametrize(
    ("features", "dtype"),
    [
        ("v", int),
        ("v", bool),
        ("v", "category"),
        ("x:v", bool),
        ("C(v)", int),
        ("center(v)", int),
        ("v.isin([1])", int),
        ("v.map({0: 2, 1: 5})", int),
        ("v.map({True: 5}).fillna(0)", bool),
    ],
)
def test_booleans_and_0_1_are_interchangeable(features, dtype, tmp_path):
    values = 1 * (DATA.site == "north")
    data = DATA.assign(v=values.astype(dtype))
    for policy in learn_and_load(tmp_path, data, features, depth=1):
        expected = policy.predict(data)
        assert expected.nunique() == 2
        for other in (int, float, bool, "boolean"):
            assert policy.predict(data.assign(v=values.astype(other))).equals(expected)


def test_number_other_than_0_or_1_for_a_boolean_raises():
    with pytest.raises(cs.DataError, match="a level that the fitted data never had"):
        learn_test_policy(DATA, "flag").predict({"flag": np.array([0, 2])})


def test_calendar_time_admits_a_later_cohort():
    data = pd.DataFrame({"id": np.arange(600) // 2, "t": np.arange(600) % 2 + 2020})
    data["x"], data["y"] = np.random.default_rng(0).normal(size=(2, 600))
    data["a"] = np.arange(600) % 3 == 0
    model = cs.DecisionModel(
        data, "a ~ 1", "y ~ x", episode="id", time="t", calendar_time=True
    )
    policy = cs.learn_policy(model, "~ lag(x, initial=0)", stationary=True, n_boot=0)
    assert policy.predict(data.assign(t=data.t + 5)).equals(policy.predict(data))

"""Comparisons of labels, and conditions on columns with missing values."""

import numpy as np
import pandas as pd
import pytest

import confsens as cs
from tests.data.helpers import (
    assert_same,
    build_long_model,
    build_model,
    estimate_value,
    simulate_cohort,
    simulate_visits,
)

pytestmark = pytest.mark.filterwarnings("ignore::confsens.ConfsensWarning")

DATA = simulate_cohort(300).assign(
    raw=lambda d: d.g.str.encode("ascii"),
    died=lambda d: 1 * (d.z < 0.6),
    time=lambda d: d.k / 10,
)
# The cause and the score are recorded only for those who died.
COMPLETE = DATA.assign(cause=DATA.g, score=DATA.x)
PARTIAL = DATA.assign(
    cause=DATA.g.where(DATA.died == 1), score=DATA.x.where(DATA.died == 1)
)
UNDECIDED_ROW = DATA.index[DATA.died == 1][3]
UNDECIDED = PARTIAL.assign(cause=PARTIAL.cause.mask(DATA.index == UNDECIDED_ROW))
CONDITION = "died == 1 and cause.isin(['west'])"
MODEL_ARGUMENTS = [
    {"outcome": f"Surv(time, {CONDITION}) ~ x", "horizon": 5},
    {"outcome": "Surv(time, z > 0.8) ~ x", "competing": CONDITION, "horizon": 5},
    {"outcome": f"I({CONDITION}) ~ x", "returns": "event"},
    {"outcome": f"I({CONDITION}) ~ x"},
    {"outcome": f"y ~ x + I({CONDITION})"},
    {"outcome": f"y ~ x + C({CONDITION})"},
]


def estimate_treated_value(data, arguments, **keywords):
    return estimate_value(
        build_model(data, "a ~ x", folds=1, **arguments, **keywords), 1
    )


@pytest.fixture(scope="module")
def model():
    return build_model(PARTIAL.assign(category=DATA.raw.astype("category")), folds=1)


@pytest.mark.parametrize(
    "condition",
    [
        "raw != 'west'",
        "'west' == raw",
        "raw > 'south'",
        "raw not in ('west', 'north')",
        "raw == g",
        "raw.values == 'west'",
        "raw.isin({'west'})",
        "raw.isin(values=[b'north', 'west'])",
        "raw.eq('west')",
        "raw.ne(g)",
        "raw.map({'west': 1}).fillna(0)",
        "raw.apply(lambda label: label == 'west')",
        "np.isin(raw, ['west'])",
        "np.equal(raw, 'west')",
        "category.isin(['west'])",
        "g.isin([b'west'])",
        "g.str.lower() == b'west'",
    ],
)
def test_comparison_of_bytes_with_text_raises(model, condition):
    with pytest.raises(cs.DataError, match=r"has bytes.*\.str\.decode"):
        estimate_value(model, cs.rule(condition, 1, 0))


@pytest.mark.parametrize(
    "condition", ["raw.between('a', 'p')", "raw.str.contains('w')"]
)
def test_text_method_on_bytes_raises(model, condition):
    with pytest.raises(cs.ConfsensError, match="bytes"):
        estimate_value(model, cs.rule(condition, 1, 0))


@pytest.mark.parametrize(
    "condition",
    ["raw == b'west'", "raw.isin([b'west'])", "raw.str.decode('ascii') == 'west'"],
)
def test_comparison_of_one_type_is_accepted(model, condition):
    expected = estimate_value(model, cs.rule("g == 'west'", 1, 0))
    assert_same(estimate_value(model, cs.rule(condition, 1, 0)), expected)


@pytest.mark.parametrize("dtype", ["category", object])
def test_column_of_numbers_and_labels_requires_declaration(dtype):
    labels = DATA.g.map({"north": 2, "south": "none", "west": "many"}).astype(dtype)
    data = DATA.assign(count=labels)
    with pytest.raises(cs.DataError, match=r"'count' mixes numbers.*C\(count\)"):
        build_model(data, "a ~ x:count")
    assert_same(
        estimate_treated_value(data, {"outcome": "y ~ C(count)"}),
        estimate_treated_value(data, {"outcome": "y ~ g"}),
    )
    model = build_model(data, "a ~ I(count == 'none')")
    assert "count" in cs.check_balance(model, 1, 0).summary().as_text()
    assert cs.diagnose(model, cs.always(1)).summary().as_text()


def test_numeric_initial_value_is_not_a_mixed_column():
    data = simulate_visits().assign(g=lambda d: np.where(d.x > 0, "high", "low"))
    actual, expected = (
        estimate_value(build_long_model(data, f"a ~ lag(g, initial={x})", folds=1), 1)
        for x in ("0", "'none'")
    )
    assert_same(actual, expected)


@pytest.mark.parametrize(
    "condition",
    [
        "died == 1 and score > 0",
        "(score > 0) & (died == 1)",
        "died == 0 or cause == 'west'",
        "not (died and cause.str.startswith('w'))",
        "k > 50 or (died == 1 and ~score.between(-1, 1))",
    ],
)
def test_rule_accepts_missing_values_where_it_is_decided(model, condition):
    policy = cs.rule(condition, 1, 0)
    expected = estimate_value(build_model(COMPLETE, folds=1), policy)
    assert_same(estimate_value(model, policy), expected)


@pytest.mark.parametrize(
    "condition",
    [
        "died == 1 or score > 0",
        "died == 0 and cause.isin(['west'])",
        "died == 0 and ~score.between(-1, 1)",
        "died == 0 and np.where(score > 0, 1, 0)",
        "np.where(died == 0 and score > 0, 1, 0)",
    ],
)
def test_undecided_rule_raises(model, condition):
    with pytest.raises(cs.DataError, match=r"'(score|cause)' is missing at row"):
        estimate_value(model, cs.rule(condition, 1, 0))


@pytest.mark.parametrize("arguments", MODEL_ARGUMENTS)
def test_model_requires_only_the_values_that_decide_a_condition(arguments):
    expected = estimate_treated_value(COMPLETE, arguments)
    assert_same(estimate_treated_value(PARTIAL, arguments), expected)
    with pytest.raises(
        cs.DataError, match=f"'cause' is missing at row {UNDECIDED_ROW},"
    ):
        estimate_treated_value(UNDECIDED, arguments)
    assert_same(
        estimate_treated_value(UNDECIDED, arguments, missing="drop"),
        estimate_treated_value(COMPLETE.drop(UNDECIDED_ROW), arguments),
    )


def test_conditions_with_history_terms_accept_missing_values():
    data = simulate_visits().assign(is_tested=lambda d: d.x > -0.5, score=lambda d: d.x)
    partial = data.assign(score=data.score.where(data.is_tested))
    condition = "lag(is_tested, initial=False) and lag(score, initial=0).between(0, 1)"
    propensity = cs.pooled(f"a ~ x + I({condition})")
    model, expected_model = (
        build_long_model(frame, propensity, folds=1) for frame in (partial, data)
    )
    for policy in (
        cs.rule(condition, 1, 0),
        cs.allow_grace_period(condition, 1, steps=1),
    ):
        assert_same(
            estimate_value(model, policy), estimate_value(expected_model, policy)
        )
    with pytest.raises(cs.DataError, match="'score' is missing"):
        estimate_value(
            model, cs.rule("x < 9 and lag(score, initial=0).isin([0])", 1, 0)
        )


def test_learned_policy_accepts_missing_values_where_a_feature_is_decided(tmp_path):
    data = PARTIAL.assign(
        y=DATA.a * np.where(PARTIAL.cause == "west", 1, -1) + DATA.z / 9
    )
    model = build_model(data, "a ~ 1", f"y ~ I({CONDITION})")
    cs.learn_policy(model, f"~ I({CONDITION})", n_boot=0).to_json(
        tmp_path / "rule.json"
    )
    policy = cs.load_policy(tmp_path / "rule.json")
    rows = pd.DataFrame({"died": [0, 1, 1], "cause": [None, "west", "north"]})
    assert policy.predict(rows).tolist() == [0, 1, 0]
    assert policy.predict({"died": 0, "cause": None}).tolist() == [0]
    with pytest.raises(cs.DataError, match="'cause' is missing"):
        policy.predict(rows.assign(died=1))


@pytest.mark.parametrize(
    "condition",
    [
        "g.isin(['north', 'West'])",
        "g.isin(values={'West'})",
        "np.isin(g, np.array(['north', 'West']))",
        "g.eq('West')",
        "g.ne(other='West')",
        "np.equal('West', g)",
        "np.not_equal(g, 'West')",
        "g.map({'north': 1, 'West': 1}).fillna(0)",
        "g.replace('West', 'north').eq('north')",
    ],
)
def test_misspelled_label_in_a_function_raises(model, condition):
    message = "Did you mean 'west'"
    with pytest.raises(cs.FormulaError, match=message):
        estimate_value(model, cs.rule(condition, 1, 0))
    for outcome in (f"y ~ I({condition})", f"Surv(time, {condition}) ~ x"):
        with pytest.raises(cs.FormulaError, match=message):
            build_model(DATA, "a ~ x", outcome)


@pytest.mark.parametrize(
    "condition",
    [
        "g.isin(['west', None])",
        "g.isin(['west', 'overseas'])",
        "g.str.upper().isin(['WEST'])",
        "g.replace({'west': 'other'}).eq('other')",
        "g.map({'west': 1, 'east': 1}).fillna(0)",
        "declared.isin(['west', 'east'])",
    ],
)
def test_derived_and_declared_labels_are_accepted(condition):
    dtype = pd.CategoricalDtype(["east", "north", "south", "west"])
    model = build_model(DATA.assign(declared=DATA.g.astype(dtype)), folds=1)
    expected = estimate_value(model, cs.rule("g == 'west'", 1, 0))
    assert_same(estimate_value(model, cs.rule(condition, 1, 0)), expected)


def test_isin_with_text_on_a_numeric_column_raises(model):
    with pytest.raises(cs.FormulaError, match="Remove the quotes"):
        estimate_value(model, cs.rule("died.isin(['1'])", 1, 0))


def test_policy_file_may_name_a_label_that_was_never_fitted(tmp_path):
    data = DATA.assign(y=DATA.a * np.where(DATA.g == "west", 1, -1) + DATA.z / 9)
    model, path = build_model(data, "a ~ 1", "y ~ g"), tmp_path / "rule.json"
    cs.learn_policy(model, "~ g.isin(['west'])", n_boot=0).to_json(path)
    path.write_text(path.read_text().replace("['west']", "['west', 'east']"))
    rows = pd.DataFrame({"g": ["north", "west"]})
    assert "east" in path.read_text()
    assert cs.load_policy(path).predict(rows).tolist() == [0, 1]

"""Each policy type, compared with directly computed importance weights."""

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
from tests.expected_warnings import allow_warnings

DATA = simulate_cohort().sample(frac=1, random_state=0)
DATA = DATA.assign(
    half=0.5,
    rest=1 - DATA.z,
    grade=pd.cut(DATA.z, [0, 0.3, 0.3001, 1], labels=["low", "unused", "high"]),
    partial=DATA.z.where(DATA.x > 0),
)
WEST, HIGH = DATA.g == "west", DATA.x > 0
TABLE = pd.DataFrame({"g": ["west", "north", "south", "moon"], "do": [1, 0, 0, 7]})
MIXED = pd.DataFrame(
    {"g": ["west", "west", "north", "south"], "do": [1, 0, 0, 0], "p": [0.7, 0.3, 1, 1]}
)
PAIRS = (
    DATA[["g", "k"]].drop_duplicates().assign(do=lambda d: (d.k > 50) & (d.g == "west"))
)


@pytest.fixture(scope="module")
def model():
    return build_model(DATA, cs.logged("a", "half"))


def assert_treatment_probability(model, policy, probability):
    ratio = (
        np.where(DATA.a == 1, probability, 1 - np.asarray(probability, dtype=float))
        / 0.5
    )
    assert_same(estimate_value(model, policy, "ipw"), np.mean(ratio * DATA.y))


def make_rule(condition):
    return cs.rule(condition, then=1, otherwise=0)


@allow_warnings("mean_weight")
@pytest.mark.parametrize(
    ("policy", "probability"),
    [
        (cs.always(1), 1),
        (cs.always(np.False_), 0),
        (make_rule("z > 0.4"), DATA.z > 0.4),
        (
            make_rule("x > 0 and not g == 'west' or k < 30"),
            HIGH & ~WEST | (DATA.k < 30),
        ),
        (make_rule("(x > 0) & ~(g != 'west')"), HIGH & WEST),
        (make_rule("30 < k <= 50"), DATA.k.between(31, 50)),
        (make_rule("g not in ['north', 'south']"), WEST),
        (make_rule("g.str.startswith('w')"), WEST),
        (make_rule("grade > 'unused'"), DATA.z > 0.3),
        (make_rule("(x > 0) + (g == 'west') >= 2"), HIGH & WEST),
        (make_rule("x > 0 and np.log(x) > -1"), np.exp(-1) < DATA.x),
        (make_rule("x <= 0 or np.log(x) > -1"), ~HIGH | (np.exp(-1) < DATA.x)),
        (cs.rule("x > 0", make_rule("partial > 0.5"), 0), DATA.partial > 0.5),
        (cs.rule("x > 0", 1, cs.observed()), np.where(HIGH, 1, 0.5)),
        (cs.rule("x > 0", cs.stochastic({1: "z", 0: "rest"}), 0), HIGH * DATA.z),
        (
            cs.rule("g == 'west'", cs.from_table(MIXED[:2], "do", "p", on="g"), 0),
            WEST * 0.7,
        ),
        (cs.rule("x > 99", cs.from_table(MIXED[:2], "do", "p", on="g"), 0), 0),
        (cs.rule("x > 0", lambda rows: rows.partial * 0 + 1, 0), HIGH),
        (cs.stochastic({0: 0.25, 1: 0.75}), 0.75),
        (cs.stochastic({1: "z", 0: "rest"}), DATA.z),
        (cs.from_table(TABLE, action="do", on="g"), WEST),
        (cs.from_table(MIXED, action="do", probability="p", on="g"), WEST * 0.7),
        (cs.from_table(PAIRS, action="do", on=["k", "g"]), WEST & (DATA.k > 50)),
        (lambda rows: 1, 1),
        (lambda rows: rows.x > 0, HIGH),
        (lambda rows: np.where(rows.x > 0, 1, 0), HIGH),
        (lambda rows: [int(x > 0) for x in rows.x], HIGH),
        (lambda rows: (rows.sort_values("z").x > 0) * 1, HIGH),
        (lambda rows: pd.Series(np.where(rows.x > 0, 1, 0)), HIGH),
        (lambda rows: pd.DataFrame({1: rows.z, 0: rows.rest}), DATA.z),
        (lambda rows: {1: rows.z.to_numpy(), 0: rows.rest}, DATA.z),
    ],
    ids=lambda each: repr(each)[:40] if isinstance(each, cs.Policy) else "",
)
def test_policy_gives_expected_action_probabilities(model, policy, probability):
    assert_treatment_probability(model, policy, probability)


@allow_warnings("mean_weight")
@pytest.mark.parametrize(
    "index", [[0] * 200, [f"p{i % 9}" for i in range(200)], range(400, 0, -2)]
)
def test_function_result_is_aligned_under_any_index(index):
    model = build_model(DATA.set_axis(index), cs.logged("a", "half"))
    assert_treatment_probability(model, lambda rows: (rows.x > 0) * 1, HIGH)


@allow_warnings("mean_weight")
def test_rule_captures_variables_at_declaration(model):
    rules = {}
    for cut in (0, 1):
        rules[cut] = cs.rule("x > cut", 1, 0)
    assert_treatment_probability(model, rules[0], HIGH)


@allow_warnings("small_ess")
def test_by_step_applies_last_entry_to_remaining_steps():
    data = simulate_visits(steps=4).assign(half=0.5)
    model = build_long_model(data, cs.logged("a", "half"))
    ratio = np.select(
        [data.t == 1, data.t == 2], [2 * data.a, 1], 2 * (data.a == (data.x > 0))
    )
    by_episode = data.assign(ratio=ratio).groupby("id")
    assert_same(
        estimate_value(
            model, cs.by_step([1, cs.observed(), make_rule("x > 0")]), "wis"
        ),
        np.average(by_episode.y.sum(), weights=by_episode.ratio.prod()),
    )


@allow_warnings("mean_weight")
def test_contrast_of_identical_policies_is_zero(model):
    table = cs.compare_policies(
        model, make_rule("x > 0"), lambda rows: rows.x > 0
    ).tidy()
    assert (table[["estimate", "lower", "upper", "ci_lower", "ci_upper"]] == 0).all(
        axis=None
    )


@pytest.mark.parametrize(
    ("policy", "message"),
    [
        (cs.always(2), "action 2, which never occurs.*are 0, 1"),
        (cs.always("1"), "action '1', which never occurs"),
        (cs.rule("x > 99", 2, 0), "action 2, which never occurs"),
        (make_rule("y > 0"), "leakage.*it is the outcome"),
        (make_rule("a == 1"), "leakage.*it is the action"),
        (make_rule("half > 0"), "leakage.*it is the probability of the action taken"),
        (make_rule("partial > 0.5"), r"'partial' is missing at row \d+"),
        (make_rule("np.log(x) > 0"), r"missing at row \d+"),
        (make_rule("not np.log(x) > 0"), r"missing at row \d+"),
        (make_rule("k"), "neither true nor false"),
        (make_rule("x > 0 & k > 3"), "bind tighter"),
        (make_rule("x = 0"), "equality as =="),
        (make_rule("g > 'north'"), "no order"),
        (make_rule("g == 1"), "never 1"),
        (make_rule("g == k"), "holds text"),
        (make_rule("g in ['West']"), "Did you mean 'west'"),
        (make_rule("k == '50'"), "Remove the quotes"),
        (make_rule("type == 'A'"), "'type', which is not a column"),
        (make_rule("grad == 'low'"), "Did you mean 'grade'"),
        (cs.stochastic({0: 0.5, 1: 0.6}), "sum to 1.1"),
        (cs.stochastic({0: -0.5, 1: 1.5}), "probability -0.5"),
        (cs.stochastic({0: "z", 1: "z"}), "must sum to 1"),
        (cs.stochastic({1: "zz"}), "no column 'zz'"),
        (cs.from_table(TABLE[:2], "do", on="g"), "no row for 'g' = 'south'"),
        (cs.from_table(MIXED, "do", on="g"), "more than one row for 'g' = 'west'"),
        (cs.from_table(MIXED[1:], "do", "p", on="g"), "sum to 0.3 at row"),
        (cs.by_step([1, 0]), "2 entries, but the data end at step 1"),
        (lambda rows: [1, 0], r"shape \(2,\) for 200 rows"),
        (lambda rows: np.max([rows.x, rows.z]) > 1, r"single value.*np\.maximum"),
        (lambda rows: None, "returned no action"),
        (lambda rows: rows.partial * 0, "returned no action at row"),
        (lambda rows: rows.z, "never occurs"),
        (lambda rows: 1 / 0, "failed at step 1 with ZeroDivisionError"),
        (lambda rows: pd.Series(1, range(500, 700)), "index that cannot be matched"),
    ],
)
def test_invalid_policy_raises(model, policy, message):
    with pytest.raises(cs.ConfsensError, match=message):
        estimate_value(model, policy)


def test_caller_variable_does_not_mask_misspelt_column(model):
    for Grade in ["low"]:  # noqa: B007
        with pytest.raises(cs.ConfsensError, match=r"reads no column.*mean 'grade'"):
            estimate_value(model, cs.rule("Grade == 'low'", 1, 0))


def test_lag_in_rule_requires_initial_value():
    with pytest.raises(cs.ConfsensError, match=r"undefined at step 1.*initial=0"):
        estimate_value(build_long_model(simulate_visits()), make_rule("lag(a) == 1"))

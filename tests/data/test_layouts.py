"""Episodes, steps and returns, in the long and the wide layout."""

import numpy as np
import pandas as pd
import pytest

import confsens as cs
from tests.data.helpers import (
    ESTIMATORS,
    assert_same,
    build_long_model,
    build_model,
    compute_bounds,
    estimate_value,
    get_summary_text,
    pivot_to_wide,
    simulate_cohort,
    simulate_visits,
)
from tests.expected_warnings import allow_warnings

DATA, UNEVEN = simulate_visits(), simulate_visits(300, uneven=True)
WIDE_PROPENSITY = ["a1 ~ x1", "a2 ~ x2 + a1", "a3 ~ x3 + a2"]
DAY = pd.Timestamp("2020-03-01")


def build_wide_model(data, left="y{t}", **keywords):
    outcome = [f"{left} ~ x{{t}}".format(t=t) for t in (1, 2, 3)]
    return build_model(data, WIDE_PROPENSITY, outcome, **keywords)


def is_last(data):
    return data.t == data.groupby("id").t.transform("max")


@pytest.fixture(scope="module")
def expected():
    return compute_bounds(build_long_model(DATA))


@allow_warnings("few_tail_episodes", "heavy_tail", "small_ess")
@pytest.mark.parametrize(
    "times",
    [
        [2, 10, 18],
        [-0.5, 0.0, 0.5],
        pd.date_range(DAY, periods=3, freq="MS"),
        pd.date_range(DAY, periods=3, freq="W", tz="Europe/Paris"),
        pd.date_range(DAY, periods=3).date,
        pd.array(pd.date_range(DAY, periods=3), dtype="timestamp[s][pyarrow]"),
        pd.array(pd.date_range(DAY, periods=3).date, dtype="date32[pyarrow]"),
        pd.period_range(DAY, periods=3, freq="M"),
        pd.to_timedelta([2, 10, 18], unit="h"),
        pd.Categorical(["pre", "mid", "end"], ["pre", "mid", "end"], ordered=True),
        pd.Categorical([2, 10, 18], [18, 2, 10]),
        pd.Categorical(pd.date_range(DAY, periods=3)),
    ],
)
def test_steps_are_invariant_to_time_dtype_and_row_order(times, expected):
    data = DATA.assign(t=pd.Series(times).take(DATA.t - 1).array)
    model = build_long_model(data.sample(frac=1, random_state=0))
    assert_same(compute_bounds(model), expected)
    assert not model.context.has_uneven_gaps


@allow_warnings("small_ess")
@pytest.mark.parametrize("zone", [None, "UTC"])
def test_uneven_time_intervals_are_reported(zone):
    days = (DAY + pd.to_timedelta(DATA.t**3, unit="D")).dt.tz_localize(zone)
    result = cs.policy_value(
        build_long_model(DATA.assign(t=days)), cs.always(1), n_boot=0
    )
    assert "uneven" in get_summary_text(result).lower()


@allow_warnings("few_tail_episodes", "heavy_tail", "small_ess")
@pytest.mark.parametrize(
    "ids",
    [
        "P" + (999 - DATA.id).astype(str),
        (DATA.id * 7).astype(str),
        DATA.id.astype("category"),
        DATA.id + 2**62,
        DATA.id / 4,
        DAY + pd.to_timedelta(DATA.id, unit="D"),
        pd.Series(list(zip(DATA.id // 10, DATA.id % 10, strict=True))),
    ],
)
def test_results_are_invariant_to_episode_id_dtype(ids, expected):
    assert_same(compute_bounds(build_long_model(DATA.assign(id=ids))), expected)


def binarize(data):
    """Binarise `x` and `y`, so that many episodes tie in the content order."""
    return data.assign(x=(data.x > 0) * 1, y=(data.y > 1) * 1)


@allow_warnings("few_tail_episodes", "small_ess")
@pytest.mark.parametrize("data", [DATA, UNEVEN, binarize(DATA), binarize(UNEVEN)])
@pytest.mark.slow
def test_wide_and_long_agree_with_default_folds(data):
    table = pivot_to_wide(data).sample(frac=1, random_state=0)
    table = table.fillna({"y2": 0, "y3": 0})
    keywords = {"discount": 0.9, "repeats": None}
    assert_same(
        compute_bounds(build_wide_model(table, returns="sum", **keywords)),
        compute_bounds(build_long_model(data, terminal=True, **keywords)),
    )


@allow_warnings("heavy_tail")
@pytest.mark.parametrize("data", [UNEVEN, binarize(UNEVEN)])
def test_final_outcome_representations_agree(data):
    final = data.groupby("id").y.last()
    steps = data.groupby("id").size()
    repeated = data.assign(y=data.id.map(final))
    keywords = {"terminal": True, "discount": 0.8}
    models = [
        build_long_model(repeated, returns="final", **keywords),
        build_long_model(data, returns="final", **keywords),
        build_long_model(
            data.assign(y=data.y.where(is_last(data))), returns="final", **keywords
        ),
        build_long_model(data.assign(y=data.y * is_last(data)), **keywords),
        build_wide_model(pivot_to_wide(data).assign(y=final), left="y", discount=0.8),
    ]
    assert_same(
        estimate_value(models[0], cs.observed()), (final * 0.8 ** (steps - 1)).mean()
    )
    expected = compute_bounds(models[0])
    for model in models[1:]:
        assert_same(compute_bounds(model), expected)


@allow_warnings("few_tail_episodes", "small_ess")
@pytest.mark.parametrize("seed", range(8))
def test_results_are_invariant_to_row_order_with_ties(seed):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame(
        {
            "a": [0, 1] * 30,
            "y": [0, 0, 0, 0, 1, 1] * 10,
            "g": rng.choice(list("pqr"), 60),
        }
    ).assign(z=rng.random(60))
    shuffled = data.sample(frac=1, random_state=seed)
    assert_same(
        compute_bounds(
            build_model(shuffled, "a ~ g", "y ~ g"), cs.rule("z > 0.5", 1, 0)
        ),
        compute_bounds(build_model(data, "a ~ g", "y ~ g"), cs.rule("z > 0.5", 1, 0)),
    )


def test_single_step_long_data_match_single_decision():
    data = simulate_cohort().assign(id=range(200), t=1)
    assert_same(
        compute_bounds(build_long_model(data, "a ~ x")),
        compute_bounds(build_model(data, "a ~ x", "y ~ x")),
    )


def test_observed_value_is_mean_discounted_return():
    model = build_long_model(UNEVEN, terminal=True, discount=0.5)
    total = (UNEVEN.y * 0.5 ** (UNEVEN.t - 1)).sum() / UNEVEN.id.nunique()
    assert_same(estimate_value(model, cs.observed(), ESTIMATORS), total)


@allow_warnings("few_tail_episodes", "small_ess")
def test_last_formula_applies_to_remaining_steps():
    model = build_long_model(DATA, ["a ~ 1", "a ~ x"], ["y ~ 1", "y ~ x"])
    explicit = build_long_model(
        DATA, ["a ~ 1", "a ~ x", "a ~ x"], ["y ~ 1", "y ~ x", "y ~ x"]
    )
    assert_same(compute_bounds(model), compute_bounds(explicit))
    assert "steps 2 and 3: a ~ x" in get_summary_text(model)


@allow_warnings("small_ess")
def test_wide_step_without_decision_keeps_its_reward():
    table = pivot_to_wide(DATA)
    table["a2"] = table.a2.where(table.x2 > -0.5)
    model = build_model(
        table,
        ["a1 ~ 1", "a2 ~ 1", "a3 ~ 1"],
        ["y1 ~ 1", "y2 ~ 1", "y3 ~ 1"],
        returns="sum",
        folds=1,
    )
    ratio = (table[["a1", "a2", "a3"]] / table[["a1", "a2", "a3"]].mean()).fillna(1)
    total = table.y1 + table.y2 + table.y3
    assert_same(
        estimate_value(model, 1, "wis"), np.average(total, weights=ratio.prod(axis=1))
    )


@allow_warnings("few_tail_episodes")
def test_episodes_ending_before_confounded_step_add_no_width():
    model = build_long_model(UNEVEN, terminal=True, folds=1)
    short = UNEVEN[UNEVEN.groupby("id").t.transform("max") < 3]
    doubled = pd.concat([UNEVEN, short.assign(id=short.id + 1000)])
    policy = cs.by_step([cs.observed(), cs.observed(), 1])
    widths = []
    for each in (model, build_long_model(doubled, terminal=True, folds=1)):
        row = cs.policy_bounds(each, policy, 2, confounded=3, n_boot=0).tidy()
        widths.append((row.upper - row.lower).item() * each.n_episodes)
    assert widths[0] > 0
    assert_same(*widths)


@allow_warnings("few_tail_episodes")
@pytest.mark.parametrize("marked_rows", ["last row", "every row", "early ends"])
def test_terminal_column_matches_terminal_true(marked_rows):
    early = UNEVEN.groupby("id").t.transform("max") < 3
    ended = {
        "last row": is_last(UNEVEN),
        "every row": early,
        "early ends": early & is_last(UNEVEN),
    }
    assert_same(
        compute_bounds(
            build_long_model(UNEVEN.assign(end=ended[marked_rows]), terminal="end")
        ),
        compute_bounds(build_long_model(UNEVEN, terminal=True)),
    )


@allow_warnings("few_tail_episodes")
def test_wide_terminal_column_refers_to_last_decision():
    table = pivot_to_wide(UNEVEN).fillna({"y2": 0, "y3": 0})
    marked = build_wide_model(
        table.assign(died=table.a3.isna()), returns="sum", terminal="died"
    )
    assert_same(
        compute_bounds(marked), compute_bounds(build_wide_model(table, returns="sum"))
    )


@pytest.mark.parametrize(
    ("data", "keywords", "message"),
    [
        (pd.concat([DATA, DATA[4:5]]), {}, "Episode 1 has more than one row at t = 2"),
        (DATA.astype({"t": str}), {}, "time 't' holds text.*to_numeric"),
        (DATA.assign(t="week " + DATA.t.astype(str)), {}, "time 't' holds text"),
        (DATA.assign(t=DATA.t.mask(DATA.index == 3)), {}, "'t' is missing.* row 3"),
        (DATA.assign(t=DATA.t.replace(3, np.inf)), {}, "infinite in row 2"),
        (DATA.assign(id=DATA.id.mask(DATA.index == 3)), {}, "'id' is missing in row 3"),
        (UNEVEN, {}, "terminal=True.*censoring="),
        (UNEVEN.assign(end=0), {"terminal": "end"}, "terminal=True.*censoring="),
        (DATA.assign(end=DATA.t == 1), {"terminal": "end"}, "has a later decision"),
        (DATA.assign(end=2), {"terminal": "end"}, "must be 0 or 1"),
        (DATA.assign(y=DATA.id % 2), {}, "same value on every row.*returns='final'"),
        (DATA.assign(y=DATA.y.where(DATA.t == 3)), {}, "returns='final'"),
        (DATA, {"propensity": ["a ~ 1"] * 4}, "4 entries, but the data have 3 steps"),
    ],
)
def test_ambiguous_long_data_raise(data, keywords, message):
    with pytest.raises(cs.ConfsensError, match=message):
        build_long_model(data, **keywords)


def test_repeated_reward_is_summed_on_request():
    model = build_long_model(DATA.assign(y=DATA.id % 2), returns="sum")
    assert_same(estimate_value(model, cs.observed()), 1.5)


@pytest.mark.parametrize(
    ("propensity", "outcome", "keywords", "message"),
    [
        (["a1 ~ 1", "a2 ~ 1"], ["y1 ~ 1", "y2 ~ 1"], {}, "returns='sum'.*'final'"),
        (["a1 ~ 1", "a2 ~ 1"], ["y2 ~ 1"] * 2, {"returns": "sum"}, "twice"),
        (["a1 ~ 1", "a2 ~ 1"], "y2 ~ 1", {}, "one of each for every step"),
        (["a1 ~ 1", "a1 ~ 1"], ["y2 ~ 1"] * 2, {}, "its own action column"),
        ("a2 ~ lag(a1)", "y2 ~ 1", {}, "requires long data"),
        ("a1 ~ 1", "y1 ~ 1", {"episode": "x1"}, "both episode= and time="),
    ],
)
def test_ambiguous_wide_data_raise(propensity, outcome, keywords, message):
    with pytest.raises(cs.ConfsensError, match=message):
        build_model(pivot_to_wide(DATA), propensity, outcome, **keywords)


@pytest.mark.parametrize("decimals", [0, 3, 6])
def test_results_are_invariant_to_row_order_in_large_data(decimals):
    data = simulate_cohort(6000).round({"y": decimals})
    shuffled = data.sample(frac=1, random_state=0)
    assert_same(
        compute_bounds(build_model(shuffled)), compute_bounds(build_model(data))
    )

"""History terms compared with pandas' groupby, and leakage detection."""

import numpy as np
import pandas as pd
import pytest

import confsens as cs
from tests.data.helpers import (
    assert_same,
    build_long_model,
    build_model,
    compute_bounds,
    estimate_value,
    get_summary_text,
    pivot_to_wide,
    simulate_visits,
)
from tests.expected_warnings import allow_warnings

DATA = simulate_visits(200, steps=4, uneven=True).assign(
    base=lambda d: np.sin(d.id),
    g=lambda d: pd.cut(d.x, [-9, -0.4, 0.6, 9], labels=["low", "mid", "high"]),
)
DATA["w"] = DATA.g.astype(str)


def shift_within_episode(values, k=1):
    return values.groupby(DATA.id).shift(k)


def sum_earlier_steps(values):
    return values.groupby(DATA.id).cumsum() - values


ORACLES = {
    "lag(x, initial=0)": shift_within_episode(DATA.x).fillna(0),
    "lag('x', 1, -2)": shift_within_episode(DATA.x).fillna(-2),
    "lag(x, k=2, initial=base)": shift_within_episode(DATA.x, 2).fillna(DATA.base),
    "lag(x, initial='base')": shift_within_episode(DATA.x).fillna(DATA.base),
    "lag(x, 9, initial=x)": DATA.x,
    "lag(y, initial=0)": shift_within_episode(DATA.y).fillna(0),
    "lag(lag(x, initial=1), initial=2)": shift_within_episode(
        shift_within_episode(DATA.x).fillna(1)
    ).fillna(2),
    "lag(x * a, initial=0)": shift_within_episode(DATA.x * DATA.a).fillna(0),
    "I(x - lag(x, initial=x))": DATA.x - shift_within_episode(DATA.x).fillna(DATA.x),
    "first(x)": DATA.groupby("id").x.transform("first"),
    "cumulative(a)": sum_earlier_steps(DATA.a),
    "cumulative(y > 0)": sum_earlier_steps((DATA.y > 0) * 1),
    "cumulative(lag(x, initial=1))": sum_earlier_steps(
        shift_within_episode(DATA.x).fillna(1)
    ),
    "lag(cumulative(x), initial=0)": shift_within_episode(
        sum_earlier_steps(DATA.x)
    ).fillna(0),
    "I(cumulative(a) - cumulative(x))": sum_earlier_steps(DATA.a - DATA.x),
    "lag(w, initial='none')": shift_within_episode(DATA.w).fillna("none"),
    "lag(w, initial=0)": shift_within_episode(DATA.w).fillna("none"),
    "lag(g, initial=w)": shift_within_episode(DATA.w).fillna(DATA.w),
    "C(lag(a, initial=2))": shift_within_episode(DATA.a).fillna(2).astype("category"),
    "first(g)": DATA.groupby("id").w.transform("first"),
    "I(lag(w, initial=0) == 'mid')": shift_within_episode(DATA.w) == "mid",
    "I(lag(g, initial='low') >= 'mid')": shift_within_episode(DATA.w).isin(
        ["mid", "high"]
    ),
}


@allow_warnings("in_sample_overfit", "small_ess")
@pytest.mark.parametrize("wrap", [str, cs.pooled], ids=["by step", "pooled"])
@pytest.mark.parametrize("term", ORACLES)
def test_history_term_matches_groupby(term, wrap):
    data = DATA.assign(precomputed=ORACLES[term]).sample(frac=1, random_state=0)
    actual, expected = (
        build_long_model(
            data, wrap(f"a ~ {each}"), f"y ~ {each}", terminal=True, folds=1
        )
        for each in (term, "precomputed")
    )
    assert_same(estimate_value(actual, 1), estimate_value(expected, 1))


@allow_warnings("heavy_tail", "mean_weight", "small_ess", "absent_weight")
@pytest.mark.parametrize("term", [t for t in ORACLES if ORACLES[t].dtype == float])
@pytest.mark.slow
def test_history_term_in_rule_matches_groupby(term):
    model = build_long_model(DATA.assign(precomputed=ORACLES[term]), terminal=True)
    assert_same(
        estimate_value(model, cs.rule(f"{term} > 0.3", 1, 0)),
        estimate_value(model, cs.rule("precomputed > 0.3", 1, 0)),
    )


@allow_warnings("few_tail_episodes", "small_ess")
def test_undefined_lag_is_dropped_and_reported():
    model = build_long_model(DATA, "a ~ x + lag(a) + x:lag(x, 2)", terminal=True)
    explicit = ["a ~ x", "a ~ x + lag(a)", "a ~ x + lag(a) + x:lag(x, 2)"]
    assert_same(
        compute_bounds(model),
        compute_bounds(build_long_model(DATA, explicit, terminal=True)),
    )
    assert "step 1: a ~ x step 2: a ~ x + lag(a) steps 3" in get_summary_text(model)


@allow_warnings("basis_misfit", "few_tail_episodes", "small_ess", "heavy_tail")
@pytest.mark.parametrize("term", ["standardize({})", "cr({}, df=3)", "bs({}, df=3)"])
def test_stateful_transform_accepts_constant_first_step(term):
    formula = "y ~ " + term.format("cumulative(x)")
    assert_same(
        compute_bounds(build_long_model(DATA, outcome=formula, terminal=True)),
        compute_bounds(
            build_long_model(DATA, outcome=["y ~ 1", formula], terminal=True)
        ),
    )


def test_missing_value_in_cumulative_drops_affected_episodes():
    data = DATA.assign(z=DATA.x.mask((DATA.id < 20) & (DATA.t == 2)))
    model = build_long_model(
        data, outcome="y ~ cumulative(z)", terminal=True, missing="drop"
    )
    assert model.n_episodes == 200 - ((DATA.id < 20) & (DATA.t == 3)).sum()


@allow_warnings("few_tail_episodes")
def test_lagged_action_rule_agrees_across_layouts():
    data = simulate_visits(steps=2)
    wide = build_model(
        pivot_to_wide(data),
        ["a1 ~ x1", "a2 ~ x2 + a1"],
        ["y1 ~ x1", "y2 ~ x2"],
        returns="sum",
    )
    first_rules = cs.rule("x > 0", 1, 0), cs.rule("x1 > 0", 1, 0)
    assert_same(
        compute_bounds(
            build_long_model(data),
            cs.by_step([first_rules[0], cs.rule("lag(a) == 1", 0, 1)]),
        ),
        compute_bounds(wide, cs.by_step([first_rules[1], cs.rule("a1 == 1", 0, 1)])),
    )


@pytest.mark.parametrize(
    ("propensity", "message"),
    [
        (cs.pooled("a ~ lag(a)"), "undefined at step 1.*initial=0"),
        ("a ~ lag(x, initial='zero')", "initial='zero' is not a number"),
        ("a ~ lag(x, -1)", "k must be an integer of at least 1"),
        ("a ~ lag(x, 0)", "k must be an integer of at least 1"),
        ("a ~ lag(x, fill=0)", r"write lag\(col, k=1, initial=value\)"),
        ("a ~ cumulative(w)", "must be numeric"),
        ("a ~ x.shift(1)", "order of rows"),
        ("a ~ np.cumsum(x)", "order of rows"),
        ("a ~ a", "leakage.*it is the action"),
        ("a ~ x:C(a)", "leakage.*it is the action"),
        ("a ~ I(y > 0)", "leakage.*it is the outcome"),
        ("a ~ lag(x, initial=y)", "leakage.*it is the outcome"),
    ],
)
def test_invalid_history_term_raises(propensity, message):
    with pytest.raises(cs.ConfsensError, match=message):
        build_long_model(DATA, propensity, terminal=True)


@pytest.mark.parametrize("left", ["y", "np.exp(y)", "I(y - 2 * a)"])
@pytest.mark.parametrize("term", ["y", "lag(y)"])
def test_repeated_final_outcome_is_leakage_on_every_row(left, term):
    data = DATA.assign(y=DATA.groupby("id").y.transform("last"))
    with pytest.raises(cs.ConfsensError, match=r"reads 'y'.*future"):
        build_long_model(
            data, f"a ~ {term}", f"{left} ~ x", terminal=True, returns="final"
        )


def test_change_score_may_adjust_for_baseline():
    data = DATA[DATA.t == 1]
    assert_same(
        compute_bounds(build_model(data, "a ~ x", "I(y - x) ~ x")),
        compute_bounds(build_model(data.assign(y=data.y - data.x), "a ~ x", "y ~ x")),
    )


@pytest.mark.parametrize("column", ["a1", "a2", "y1", "y2", "x2", "p2"])
def test_later_wide_column_is_leakage(column):
    table = pivot_to_wide(simulate_visits(steps=2)).assign(p2=0.5)
    second = cs.logged("a2", {0: "p2", 1: "p2"})
    outcome = ["y1 ~ x1", "y2 ~ x2"]
    model = build_model(table, ["a1 ~ x1", second], outcome, returns="sum")
    lookup = pd.DataFrame({column: [0, 1], "do": [0, 1]})
    for policy in (
        cs.rule(f"{column} > 0", 1, 0),
        cs.stochastic({1: column}),
        cs.from_table(lookup, "do", on=column),
        lambda rows: (rows[column] > 0) * 1,
    ):
        with pytest.raises(
            cs.ConfsensError, match=f"future.*{column}|{column}.*future"
        ):
            estimate_value(model, policy)
    with pytest.raises(cs.ConfsensError, match="future"):
        cs.policy_bounds(model, cs.always(1), confounded=1, basis="~ y2")
    if column[0] in "ay":
        with pytest.raises(cs.ConfsensError, match="future"):
            build_model(table, [f"a1 ~ {column}", second], outcome, returns="sum")

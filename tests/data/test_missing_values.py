"""Missing values that do not affect the result are accepted, and others are not."""

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import confsens as cs
from confsens.data.features import read_covariates
from tests.data.helpers import (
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

COMPLETE = simulate_cohort(600)
DATA = COMPLETE.assign(
    lab=COMPLETE.z.where(COMPLETE.k % 5 > 0),
    backup=COMPLETE.z.where(COMPLETE.index % 10 > 0),
    region=COMPLETE.g.where(COMPLETE.k % 4 > 0),
)


def test_zero_weight_episodes_are_not_validated():
    data = simulate_visits(400, 2).assign(w=lambda d: 1.0 * (d.id % 5 > 0))
    expected = estimate_value(build_long_model(data[data.w > 0]), 1)
    data.loc[data.w == 0, ["x", "a", "y"]] = np.nan
    model = build_long_model(data.drop(index=1), weights="w")  # episode 0 ends early
    assert_same(estimate_value(model, 1), expected)
    assert "80 more dropped for a weight of 0" in get_summary_text(model)


def build_wide_model(data, **keywords):
    formulas = ["a1 ~ x1", "a2 ~ x2"], ["y1 ~ x1", "y2 ~ x2"]
    return build_model(data, *formulas, **{"returns": "sum", **keywords})


@pytest.mark.parametrize("terminal", ["died", True])
def test_wide_rewards_after_terminal_event_may_be_missing(terminal):
    data = pivot_to_wide(simulate_visits(600, 2, uneven=True))
    data["died"] = data.a2.isna()
    assert_same(
        estimate_value(build_wide_model(data, terminal=terminal), 1),
        estimate_value(build_wide_model(data.fillna({"y2": 0})), 1),
    )
    for keywords in ({}, {"terminal": terminal, "returns": "final"}):
        with pytest.raises(cs.DataError, match="'y2' is missing"):
            build_wide_model(data, **keywords)


@pytest.mark.parametrize("missing", ["raise", "drop"])
@pytest.mark.parametrize(
    ("term", "values"),
    [
        ("lab.fillna(2)", DATA.lab.fillna(2)),
        ("lab.notna()", DATA.lab.notna()),
        ("np.where(np.isnan(lab), 2, lab)", DATA.lab.fillna(2)),
        ("center(lab.fillna(x))", DATA.lab.fillna(DATA.x)),
        ("region.fillna('n/a')", DATA.region.fillna("unknown")),
        ("C(region.fillna('unknown'))", DATA.region.fillna("unknown")),
    ],
)
def test_term_may_handle_missing_values(term, values, missing):
    model = build_model(DATA, f"a ~ x + {term}", f"y ~ x + {term}", missing=missing)
    clean_model = build_model(DATA.assign(v=values), "a ~ x + v", "y ~ x + v")
    assert_same(estimate_value(model, 1), estimate_value(clean_model, 1))


def test_history_term_and_rule_may_handle_missing_values():
    data = simulate_visits(400, 2).assign(lab=lambda d: d.x.where(d.id % 3 > 0))
    data["filled"] = data.lab.fillna(0)
    actual, expected = (
        estimate_value(
            build_long_model(data, outcome=f"y ~ x + cumulative({term})"),
            cs.rule(f"{term} > 0", 1, 0),
        )
        for term in ("lab.fillna(0)", "filled")
    )
    assert_same(actual, expected)


def test_effect_modifier_may_handle_missing_values():
    model = build_model(DATA.assign(filled=DATA.lab.fillna(0)))
    actual, expected = (
        cs.treatment_effect(model, 1, 0, by=by, n_boot=0)
        .predict(model.context.history.frame)
        .estimate
        for by in ("~ lab.fillna(0)", "~ filled")
    )
    assert_same(actual, expected)


def test_value_that_stays_missing_raises_or_is_dropped():
    outcome = "y ~ lab.fillna(backup)"
    with pytest.raises(cs.DataError, match=r"is nan at row \d+"):
        build_model(DATA, outcome=outcome)
    with pytest.raises(cs.DataError, match="'lab' is missing"):
        build_model(DATA, outcome="y ~ lab.isna() + lab.between(0, 1)")
    model = build_model(DATA, outcome=outcome, missing="drop")
    assert model.n_episodes == DATA.lab.fillna(DATA.backup).count()


@pytest.mark.parametrize(
    "term", ["lab", "np.sqrt(lab)", "np.where(lab > 0.5, 1, 0)", "center(lab)"]
)
def test_estimator_receives_nan(term):
    imputer = SimpleImputer(strategy="constant", fill_value=0, add_indicator=True)
    outcome = cs.sklearn(
        f"y ~ x + a + {term}", make_pipeline(imputer, LinearRegression())
    )
    values = eval(term, {"np": np, "center": lambda v: v}, {"lab": DATA.lab})
    data = DATA.assign(v=pd.Series(values).where(DATA.lab.notna()))
    filled = cs.sklearn("y ~ x + a + v.fillna(0) + v.isna()", LinearRegression())
    clean_model = build_model(data, outcome=filled)
    model = build_model(DATA, outcome=outcome)
    assert_same(estimate_value(model, 1), estimate_value(clean_model, 1))


def test_estimator_with_nan_supports_diagnostics():
    classifier = make_pipeline(SimpleImputer(), LogisticRegression())
    model = build_model(
        DATA,
        cs.sklearn("a ~ x + lab + region", classifier),
        cs.sklearn("y ~ x + lab + region", HistGradientBoostingRegressor(max_iter=5)),
        folds=2,
    )
    assert model.n_episodes == len(DATA)
    assert np.isfinite(compute_bounds(model)).all()
    assert str(model.summary())
    assert str(cs.benchmark_gamma(model, ["x", "lab"]).summary())
    features, values = read_covariates(model.context, 0)
    assert "lab.isna()" in features.names
    assert np.isfinite(values).all()


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (LogisticRegression(), r"'lab' is missing at row \d+"),
        (
            make_pipeline(StandardScaler(), LogisticRegression()),
            "'lab' are missing: add an imputer",
        ),
    ],
)
def test_estimator_that_rejects_nan_raises(estimator, message):
    with pytest.raises(cs.ConfsensError, match=message):
        build_model(DATA, cs.sklearn("a ~ x + lab", estimator))

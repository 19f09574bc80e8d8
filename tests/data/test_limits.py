"""Input that exceeds a documented limit raises LimitError before any fitting."""

import numpy as np
import pandas as pd
import pytest

import confsens as cs
from confsens.data.features import read_features
from tests.data.helpers import (
    assert_same,
    build_long_model,
    build_model,
    estimate_value,
    simulate_cohort,
)
from tests.expected_warnings import allow_warnings

DATA = simulate_cohort(6000).assign(
    patient=lambda d: d.index, name=lambda d: "P" + d.patient.astype(str)
)
MANY_TERMS = " + ".join(f"I(x + {i})" for i in range(40))


@pytest.mark.parametrize(
    ("outcome", "message"),
    [
        ("y ~ C(patient)", "6,000 levels for 6,000 rows.*cluster="),
        ("y ~ name", "6,000 levels"),
        ("y ~ C(patient):x", "6,000 rows × 6,000 columns"),
        ("y ~ C(k):C(patient % 50):x", "6,000 rows × 3,500 columns"),
        (f"y ~ ({MANY_TERMS})**20", "terms or more, and the limit is 2,000"),
        ("y ~ " + MANY_TERMS.replace(") +", ") *"), "terms or more"),
        ("y ~ bs(x, df=1000000)", "limit"),
    ],
    ids=range(7),
)
def test_oversized_design_raises(outcome, message):
    with pytest.raises(cs.LimitError, match=message):
        build_model(DATA, "a ~ 1", outcome)


@allow_warnings("in_sample_overfit")
def test_high_cardinality_term_is_stored_as_codes():
    data = DATA.assign(state=DATA.index // 2 % 1500, a=DATA.index % 2)
    model = build_model(data, "a ~ C(state)", "y ~ C(state)", folds=1)
    assert model.fits.steps[0].regressors.design.dense.size == 0
    assert_same(estimate_value(model, 1), data.y[data.a == 1].mean())


def test_too_many_steps_raise():
    data = pd.DataFrame({"id": 0, "t": np.arange(10_001), "a": 0, "y": 0})
    with pytest.raises(cs.LimitError, match="10,001 steps and the limit is 10,000"):
        build_long_model(data, "a ~ 1", "y ~ 1")


def test_too_many_actions_raise():
    with pytest.raises(cs.LimitError, match="1,001 values"):
        build_model(DATA.assign(a=DATA.index % 1001))
    with pytest.raises(cs.PolicyError, match="6,000 different actions"):
        estimate_value(build_model(DATA), lambda rows: rows.z)


def test_too_many_gammas_raise():
    with pytest.raises(cs.LimitError, match=r"1,001 values.*smaller grid"):
        cs.policy_bounds(build_model(DATA), cs.always(1), np.linspace(1, 2, 1001))


def test_feature_width_is_checked_before_allocation(monkeypatch):
    context = build_model(DATA).context
    (formula,) = context.parse_right_sides("features", "~ x + C(patient % 1200)")
    monkeypatch.delattr("confsens.formula.matrices._build_dense_columns")

    def reject_width(column_count):
        raise cs.LimitError(f"{column_count} columns")

    with pytest.raises(cs.LimitError, match="1200 columns"):
        read_features(context, formula, [0], True, reject_width)


def test_wide_q_rule_raises_before_allocation(monkeypatch):
    model = build_model(DATA)
    monkeypatch.delattr("confsens.formula.matrices._build_dense_columns")
    with pytest.raises(cs.LimitError, match="2 actions on 1,199 features"):
        cs.learn_policy(model, "~ C(patient % 1200)", method="q")


def test_too_many_splits_raise():
    with pytest.raises(cs.LimitError, match="folds × repeats"):
        build_model(DATA, repeats=10**9)

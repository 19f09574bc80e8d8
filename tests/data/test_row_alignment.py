"""Rules, terms and policy functions give one value per row, for the right row."""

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

ORIGINAL = simulate_cohort(400)
SHUFFLED = ORIGINAL.sample(frac=1, random_state=3)
REDUCTIONS = [
    "np.min([x, z]) > 0",
    "k > 40 and np.min([x, z]) > 0",
    "k > np.sum((x, z))",
    "(x > 0).any()",
    "max(x, z) > 1",
    "1 if x.mean() > 0 else k > 40",
]


@pytest.mark.parametrize("expression", REDUCTIONS)
def test_reduction_to_scalar_raises(expression):
    message = r"single value.*np\.maximum\(x, z\)"
    with pytest.raises(cs.FormulaError, match=message):
        estimate_value(build_model(ORIGINAL), cs.rule(expression, 1, 0))
    for formula in (f"y ~ C({expression})", f"I({expression}) ~ 1"):
        with pytest.raises(cs.FormulaError, match=message):
            build_model(ORIGINAL, "a ~ 1", formula)


def test_reduction_inside_lag_raises():
    with pytest.raises(cs.FormulaError, match="single value"):
        build_long_model(simulate_visits(), outcome="y ~ lag(x.mean())")


@pytest.mark.parametrize(
    ("condition", "mask"),
    [
        ("np.min([x, z], axis=0) > 0.2", (ORIGINAL.x > 0.2) & (ORIGINAL.z > 0.2)),
        ("x > x.median()", ORIGINAL.x > ORIGINAL.x.median()),
        ("x > np.max([-1, 0])", ORIGINAL.x > 0),
    ],
)
def test_row_wise_rule_is_accepted(condition, mask):
    model = build_model(ORIGINAL.assign(mask=mask))
    assert_same(
        estimate_value(model, cs.rule(condition, 1, 0)),
        estimate_value(model, cs.rule("mask", 1, 0)),
    )


@pytest.mark.parametrize("row_count", range(200, 206))
@pytest.mark.parametrize("term", ["I(x / x.std())", "pd.qcut(x, 3)"])
def test_dependence_on_other_rows_is_named_at_any_row_count(term, row_count):
    model = build_model(ORIGINAL[:row_count])
    with pytest.raises(cs.FormulaError, match="depends on the other rows"):
        cs.treatment_effect(model, 1, 0, by=f"~ {term}", n_boot=0)


def build_probabilities(values):
    return pd.DataFrame({0: np.asarray(values <= 0), 1: np.asarray(values > 0)})


@pytest.mark.parametrize(
    "function",
    [
        lambda rows: (SHUFFLED.x > 0).to_numpy(),
        lambda rows: (SHUFFLED.x > 0).tolist(),
        lambda rows: SHUFFLED.x > 0,
        lambda rows: ORIGINAL.x.loc[rows.index] > 0,
        lambda rows: rows.sort_index().x > 0,
        lambda rows: rows.reset_index().x > 0,
        lambda rows: build_probabilities(rows.x),
        lambda rows: dict(build_probabilities(rows.x).items()),
    ],
)
def test_function_result_is_aligned_on_shuffled_frame(function):
    model = build_model(SHUFFLED)
    expected = estimate_value(model, cs.rule("x > 0", 1, 0))
    assert_same(estimate_value(model, function), expected)


def test_precomputed_default_index_is_positional_if_labels_differ():
    data = SHUFFLED[:300]
    model, probabilities = build_model(data), build_probabilities(data.x)
    assert_same(
        estimate_value(model, lambda rows: probabilities),
        estimate_value(model, cs.rule("x > 0", 1, 0)),
    )


@pytest.mark.parametrize("result", [ORIGINAL.x > 0, build_probabilities(SHUFFLED.x)])
def test_precomputed_index_that_fits_labels_and_positions_raises(result):
    with pytest.raises(cs.PolicyError, match=r"by label.*by position"):
        estimate_value(build_model(SHUFFLED), lambda rows: result)

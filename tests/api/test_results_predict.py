"""Bounds on a conditional effect at new rows."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import confsens as cs
from tests.oracles.linear_gaussian import compute_normal_shift
from tests.reporting.helpers import build_model, simulate_single_step

FAST_OPTIONS = {"gamma": 3, "solver": "newton", "n_boot": 199}


@pytest.mark.parametrize("target", ["all", "treated"])
def test_predicted_bounds_equal_recentred_intercept_bounds(target):
    model = build_model(simulate_single_step(), weights="w")
    recentred = cs.treatment_effect(
        model, 1, 0, target, by="~ I(x - 2)", **FAST_OPTIONS
    ).tidy()
    result = cs.treatment_effect(model, 1, 0, target, by="~ x", **FAST_OPTIONS)
    actual, intercept = (
        result.predict(pd.DataFrame({"x": [2.0]})).iloc[0],
        recentred.iloc[0],
    )
    for column in ("estimate", "lower", "upper"):
        assert actual[column] == pytest.approx(intercept[column])
    for column in ("std_error_lower", "std_error_upper"):
        assert intercept[column] < actual[column] < 1.6 * intercept[column]


def test_bounds_match_closed_form_under_heteroscedasticity():
    data = simulate_single_step(20_000, log_odds=lambda d: 0 * d.x)
    data["y"] = data.x + np.exp(0.7 * data.x) * data.z
    model = cs.DecisionModel(data, "a ~ 1", "y ~ bs(x, df=6)", folds=1)
    points = pd.DataFrame({"x": [-2.0, -1.5, 0.0, 2.0]})
    table = cs.treatment_effect(model, 1, 0, by="~ x", **FAST_OPTIONS).predict(points)
    # Half of each potential outcome is counterfactual; its mean shifts to an expectile.
    shift = compute_normal_shift(3)
    # The projection at a point weights x by 1 + point · x; the sign selects the bound.
    weighted_scales = [
        stats.norm.expect(lambda x, p=p: abs(1 + p * x) * np.exp(0.7 * x), lb=-9, ub=9)
        for p in points.x
    ]
    np.testing.assert_allclose(
        (table.upper - table.lower) / 2, shift * np.array(weighted_scales), rtol=0.1
    )


def test_saturated_design_bounds_equal_subgroup_bounds():
    data = simulate_single_step()
    model = cs.DecisionModel(data, "a ~ g", "y ~ g", folds=1)
    result = cs.treatment_effect(model, 1, 0, by="~ g", **FAST_OPTIONS)
    actual = result.predict(pd.DataFrame({"g": ["r"]}))
    subgroup_model = cs.DecisionModel(data[data.g == "r"], "a ~ 1", "y ~ 1", folds=1)
    expected = cs.treatment_effect(subgroup_model, 1, 0, **FAST_OPTIONS).tidy()
    np.testing.assert_allclose(actual[["lower", "upper"]], expected[["lower", "upper"]])


def test_too_many_distinct_points_raise():
    data = simulate_single_step(150_000)
    result = cs.treatment_effect(build_model(data), 1, 0, by="~ x", **FAST_OPTIONS)
    with pytest.raises(cs.LimitError, match="Predict on a grid"):
        result.predict(data)

"""`compute_p_value`, against the joint band and the multivariate normal."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import confsens as cs
from benchmarks.coverage.curve_summaries import WeibullCohort, build_model
from benchmarks.coverage.events import POLICIES


@pytest.fixture(scope="module")
def model():
    return build_model(WeibullCohort(0.6, interval=2), 400, 1)


@pytest.mark.parametrize("scale", ["difference", "hazard_ratio"])
def test_the_band_excludes_the_null_at_the_p_value(model, scale):
    options = {"baseline": 0, "gamma": [1, 1.2], "scale": scale}
    first, last = cs.estimate_risk(model, POLICIES, **options).compute_p_value().p_value
    assert first < last < 0.5
    for factor in (0.98, 1.02):
        curves = cs.estimate_risk(model, POLICIES, level=1 - factor * last, **options)
        limit = curves.tidy().query("gamma > 1").joint_ci_upper.min()
        assert (limit < (scale != "difference")) == (factor > 1)


def test_crossing_curves_get_the_p_value_of_the_largest_statistic():
    """Without censoring, the two differences of proportions are bivariate normal."""
    counts = np.array([[3000, 4000, 3000], [3140, 3720, 3140]])
    data = {
        "a": np.repeat([0, 1], 10_000),
        "time": np.repeat([1, 2, 3] * 2, counts.ravel()),
        "status": 1,
    }
    model = cs.DecisionModel(pd.DataFrame(data), "a ~ 1", "Surv(time, status) ~ 1")
    curves = cs.estimate_risk(model, POLICIES, [1, 2], 0, estimator="wis")
    risks = counts.cumsum(axis=1)[:, :2] / 10_000
    covariance = sum(np.minimum.outer(r, r) - np.outer(r, r) for r in risks) / 10_000
    size = np.full(2, 0.014)
    expected = 1 - stats.multivariate_normal(cov=covariance).cdf(
        size, lower_limit=-size
    )
    # The limits allow for one more event in 140, and the sampler has an error of 1%.
    assert curves.compute_p_value().p_value.item() == pytest.approx(expected, rel=0.06)


def test_each_contrast_has_its_own_test(model):
    options = {"baseline": POLICIES[0], "estimator": ["wis", "ipw"]}
    table = cs.estimate_risk(model, POLICIES, **options).compute_p_value()
    alone = cs.estimate_risk(model, {1: POLICIES[1]}, **options).compute_p_value()
    assert list(table) == ["policy", "baseline", "estimator", "gamma", "p_value"]
    np.testing.assert_allclose(table.p_value, [1, 1, *alone.p_value])


def test_curves_without_a_baseline_are_an_error(model):
    curves = cs.estimate_risk(model, POLICIES, 2, estimator="wis")
    with pytest.raises(cs.ConfsensError, match="again with baseline="):
        curves.compute_p_value()

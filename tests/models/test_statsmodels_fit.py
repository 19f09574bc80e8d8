import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

import confsens as cs


@pytest.fixture(scope="module")
def data():
    rng, n = np.random.default_rng(0), 600
    frame = pd.DataFrame({"x": rng.normal(size=n), "site": rng.integers(20, size=n)})
    frame["a"] = rng.binomial(1, expit(frame.x))
    frame["dose"] = frame.a + rng.binomial(1, 0.4, n)
    frame = frame.assign(y=rng.normal(size=n), w=rng.uniform(1, 3, n), p=0.5)
    return frame.assign(id=np.arange(n) // 2, t=np.arange(n) % 2).sample(
        frac=1, random_state=0
    )


def test_fit_equals_statsmodels_logit_under_the_data_index(data):
    actual = cs.DecisionModel(data, "a ~ x + C(site)", "y ~ x").get_propensity_fit()
    expected = smf.logit("a ~ x + C(site)", data).fit(disp=0)
    pd.testing.assert_series_equal(actual.params, expected.params, check_like=True)
    pd.testing.assert_series_equal(actual.bse, expected.bse, check_like=True)
    pd.testing.assert_series_equal(actual.fittedvalues, expected.fittedvalues)
    assert "C(site)[T.19]" in str(actual.summary())


def test_multinomial_fit_names_the_actions(data):
    labelled = data.assign(dose=data.dose.map({0: "a", 1: "b", 2: "c"}))
    actual = cs.DecisionModel(labelled, "dose ~ x", "y ~ x").get_propensity_fit()
    expected = smf.mnlogit("dose ~ x", data).fit(disp=0)
    np.testing.assert_allclose(actual.params, expected.params)
    assert "y=b" in str(actual.summary())


def test_weighted_fit_equals_a_binomial_glm(data):
    actual = cs.DecisionModel(data, "a ~ x", "y ~ x", weights="w").get_propensity_fit()
    expected = smf.glm(
        "a ~ x", data, family=sm.families.Binomial(), var_weights=data.w
    ).fit(cov_type="HC0")
    np.testing.assert_allclose(actual.params, expected.params, rtol=1e-6)
    np.testing.assert_allclose(actual.bse, expected.bse, rtol=1e-5)


def test_clustered_fit_has_cluster_robust_errors(data):
    actual = cs.DecisionModel(
        data, "a ~ x", "y ~ x", cluster="site"
    ).get_propensity_fit()
    expected = smf.logit("a ~ x", data).fit(
        disp=0, cov_type="cluster", cov_kwds={"groups": data.site}
    )
    np.testing.assert_allclose(actual.bse, expected.bse)


@pytest.mark.parametrize("is_pooled", [False, True])
def test_fit_uses_the_rows_of_its_steps_without_aliased_columns(data, is_pooled):
    formula = "a ~ x + I(2 * x)"
    propensity = cs.pooled(formula) if is_pooled else formula
    model = cs.DecisionModel(data, propensity, "y ~ x", episode="id", time="t")
    expected = smf.logit("a ~ x", data if is_pooled else data[data.t == 1]).fit(disp=0)
    pd.testing.assert_series_equal(model.get_propensity_fit(2).params, expected.params)


@pytest.mark.parametrize(
    ("propensity", "options", "message"),
    [
        (cs.logged("a", "p"), {}, "logged"),
        (cs.sklearn("a ~ x", LogisticRegression()), {}, "scikit-learn"),
        ("dose ~ x", {"weights": "w"}, "ignores weights"),
        ("a ~ dose", {}, "separated"),
        ("p ~ x", {}, "only one action"),
    ],
)
def test_unsupported_model_raises(data, propensity, options, message):
    model = cs.DecisionModel(data, propensity, "y ~ x", **options)
    with pytest.raises(cs.ConfsensError, match=message):
        model.get_propensity_fit()

"""Design matrices compared with patsy and statsmodels, and formula validation."""

import pickle

import numpy as np
import patsy
import pytest
import statsmodels.formula.api as smf

import confsens as cs
from confsens.formula.matrices import build_design
from tests.data.helpers import (
    ESTIMATORS,
    assert_same,
    build_model,
    compute_bounds,
    estimate_value,
    simulate_cohort,
)
from tests.expected_warnings import allow_warnings

DATA = simulate_cohort(400).assign(flag=lambda d: d.z > 0.5, cell=lambda d: d.k % 20)


@pytest.mark.parametrize(
    "terms",
    [
        "x + k + g + flag",
        "g * flag * x",
        "x:g",
        "g:flag",
        "g / x",
        "(x + z + g)**2 - x:z",
        "C(g, Treatment('west')) + C(k > 50, Sum):x",
        "C(g, Helmert) + C(cell % 4, Poly)",
        "C(g, levels=['west', 'north', 'south'])",
        "bs(x, df=5):flag + cr(z, df=4, constraints='center')",
        "te(cr(x, df=3), cr(z, df=3))",
        "center(k) + standardize(x) + np.log(z) + I(k**2) + I(x > 0)",
    ],
)
def test_design_matches_patsy(terms):
    context = build_model(DATA).context
    view = context.history.build_view([0])
    design, encoding = build_design(
        context.parse_right_sides("terms", terms)[0], view, False
    )
    expected = patsy.dmatrix(terms, DATA, return_type="dataframe").iloc[view.rows]
    assert sorted(encoding.names) == sorted(expected.columns[1:])
    np.testing.assert_allclose(
        design.dense.T, expected[list(encoding.names)], atol=1e-9
    )


@allow_warnings("in_sample_overfit", "unsupported_decisions")
@pytest.mark.parametrize(
    "terms",
    [
        "x + g",
        "C(cell) + x",
        "0 + C(cell) + g:x",
        "C(cell % 9) * flag + z",
        "bs(x, df=4)",
    ],
)
def test_in_sample_estimates_match_statsmodels(terms):
    model = build_model(
        DATA, f"a ~ {terms}", f"y ~ {terms}", folds=1, on_no_overlap="extrapolate"
    )
    propensity = smf.logit(f"a ~ {terms}", DATA).fit(disp=0).predict()
    mean = smf.wls(f"y ~ {terms}", DATA, weights=DATA.a).fit().predict(DATA)
    ratio = DATA.a / propensity
    expected = [
        (mean + ratio * (DATA.y - mean)).mean(),
        (ratio * DATA.y).mean(),
        np.average(DATA.y, weights=ratio),
        mean.mean(),
    ]
    assert_same(estimate_value(model, 1, ESTIMATORS), expected)


@pytest.mark.parametrize(
    "terms", ["a + x", "a + a:x + g", "C(a):bs(x, df=3) + I(a * k)", "center(a) * z"]
)
def test_outcome_formula_with_action_matches_ols(terms):
    fit = smf.ols(f"y ~ {terms}", DATA).fit()
    model = build_model(DATA, outcome=f"y ~ {terms}", folds=1)
    assert_same(
        estimate_value(model, 1, "regression"), fit.predict(DATA.assign(a=1)).mean()
    )


def test_intercept_only_effect_is_difference_of_means():
    model = build_model(DATA, "a ~ 1", "y ~ 1", folds=1)
    effect = cs.treatment_effect(model, 1, 0, n_boot=0).tidy().estimate.item()
    assert_same(effect, DATA.groupby("a").y.mean().diff().iloc[1])


@pytest.mark.parametrize(
    "extra", ["I(x + 0)", "I(2 * x - k)", "one", "word", "C(g)", "standardize(one)"]
)
def test_aliased_covariates_do_not_change_results(extra):
    data, terms = DATA.assign(one=1, word="same"), f"x + k + g + {extra}"
    model = build_model(data, f"a ~ {terms}", f"y ~ {terms}")
    assert_same(compute_bounds(model), compute_bounds(build_model(data)))


def test_rare_level_and_spline_extrapolation_are_stable():
    data = DATA.copy()
    data.loc[[data.a.idxmax(), data.a.idxmin()], "g"] = "rare"
    actual = compute_bounds(build_model(data, outcome="y ~ bs(x, df=4) + k + g"))
    np.testing.assert_allclose(actual, compute_bounds(build_model(DATA)), atol=0.15)


def test_nested_caller_function_works_on_workers():
    def build_model_and_rule(power):
        def apply_power(values):
            return np.abs(values) ** power

        model = cs.DecisionModel(
            DATA, "a ~ apply_power(x)", "y ~ apply_power(x)", repeats=1
        )
        return model, cs.rule("apply_power(x) > power / 4", 1, 0)

    def estimate_table(model, policy, n_jobs):
        keywords = {"n_boot": 4, "bootstrap": "refit", "n_jobs": n_jobs}
        return cs.policy_value(model, {"it": policy}, **keywords).tidy().iloc[:, 2:]

    inline_model = build_model(DATA, "a ~ I(x**2)", "y ~ I(x**2)")
    expected = estimate_table(inline_model, cs.rule("x**2 > 0.5", 1, 0), 1)
    assert_same(estimate_table(*build_model_and_rule(2), 2), expected)
    assert_same(
        estimate_table(*pickle.loads(pickle.dumps(build_model_and_rule(2))), 1),
        expected,
    )


EXTERNAL_ARRAY = DATA.x.to_numpy()
EXTERNAL_DICT = {"x": EXTERNAL_ARRAY}


def shift_rows(values):
    return values.shift(fill_value=0)


@pytest.mark.parametrize(
    ("term", "message"),
    [
        ("I(k * EXTERNAL_ARRAY)", "is a variable and not a column"),
        ("I(k * EXTERNAL_DICT['x'])", "changes with the order of the rows"),
        ("shift_rows(x)", "changes with the order of the rows"),
    ],
)
def test_values_not_aligned_with_rows_raise(term, message):
    with pytest.raises(cs.FormulaError, match=message):
        cs.DecisionModel(DATA, f"a ~ {term}", "y ~ 1")


def test_prediction_data_may_lack_labels():
    model = build_model(DATA)
    result = cs.treatment_effect(
        model, 1, 0, by="~ I(g == 'west') + center(x)", n_boot=0
    )
    north = (DATA.g == "north").to_numpy()
    assert_same(
        result.predict(DATA[north]).estimate, result.predict(DATA).estimate[north]
    )


def test_formula_supports_hundreds_of_covariates():
    names = [f"v{i}" for i in range(700)]
    data = DATA.reindex(columns=[*DATA.columns, *names], fill_value=1.0)
    model = build_model(data, "a ~ x + k + g + " + " + ".join(names))
    assert_same(compute_bounds(model), compute_bounds(build_model(DATA)))


def test_removing_intercept_warns_and_has_no_effect():
    with pytest.warns(cs.ConfsensWarning, match="removes the intercept"):
        model = build_model(DATA, "a ~ x + k + g - 1")
    assert_same(compute_bounds(model), compute_bounds(build_model(DATA)))


@pytest.mark.parametrize(
    ("outcome", "message"),
    [
        ("y ~ .", "R's '.'.*Name the columns"),
        ("y ~ . - k", "R's '.'"),
        ("y ~ x + x**2", r"I\(x\*\*2\)"),
        ("y ~ x^2", r"power as \*\*"),
        ("y - x ~ k", r"I\(y - x\)"),
        ("y - 1 ~ k", r"I\(y - 1\)"),
        ("y ~ x + (1 | flag)", "random effect.*cluster="),
        ("y ~ flg", "Did you mean 'flag'"),
        ("y ~ I(id == 3):x", "'id', which is not a column"),
        ("y ~ x +", "Cannot parse"),
        ("~ x", "left of '~'"),
        ("y ~ `x`", r"Q\("),
        ("y ~ np.log(g)", "Cannot evaluate"),
        ("y ~ I(g == 'West')", "never 'West'. Did you mean 'west'"),
        ("y ~ I(a * (x - x.mean()))", "depends on the other rows"),
        ("y ~ C(g, levels=['north'])", "omit 'south'"),
        (cs.logged("a", "x"), "cannot be logged"),
        (None, "must be a formula"),
    ],
)
def test_invalid_formula_raises(outcome, message):
    with pytest.raises(cs.ConfsensError, match=message):
        build_model(DATA, outcome=outcome)

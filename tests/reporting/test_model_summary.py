import numpy as np
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from sklearn.tree import DecisionTreeClassifier

import confsens as cs
from confsens.reporting.summary import Table
from tests.reporting.helpers import (
    build_long_model,
    build_model,
    normalize_whitespace,
    simulate_single_step,
    simulate_visits,
)

DATA = simulate_single_step()


def get_tables(model):
    return [block for block in model.summary().blocks if isinstance(block, Table)]


def assert_table_matches(table, coefficients, std_errors):
    actual = np.array(
        [row[table.n_label_columns : table.n_label_columns + 2] for row in table.rows],
        float,
    )
    np.testing.assert_allclose(
        actual, np.c_[coefficients, std_errors], atol=6e-5, rtol=6e-4
    )


def test_coefficients_are_on_original_covariate_scale():
    formula = "a ~ I(100 * x + 2000) + b * z + g"
    (table,) = get_tables(build_model(DATA, formula))
    expected, names = (
        smf.logit(formula, DATA).fit(disp=0),
        [row[0] for row in table.rows],
    )
    assert sorted(names) == sorted(expected.params.index)
    assert_table_matches(table, expected.params[names], expected.bse[names])


def test_multinomial_reference_class_is_first_action():
    model = build_model(DATA, "m ~ x + b")
    expected = smf.mnlogit("m ~ x + b", DATA).fit(disp=0)
    assert_table_matches(
        get_tables(model)[0], np.ravel(expected.params.T), np.ravel(expected.bse.T)
    )
    assert "against 0, from 1,500 decisions" in normalize_whitespace(model.summary())


def test_weighted_std_errors_match_sandwich_estimator():
    model = build_model(DATA, weights="w")
    glm = smf.glm("a ~ x + b", DATA, family=sm.families.Binomial(), var_weights=DATA.w)
    expected = glm.fit(cov_type="HC0")
    assert_table_matches(
        get_tables(model)[0], expected.params, expected.bse * np.sqrt(1500 / 1499)
    )
    assert "robust to the weights" in normalize_whitespace(model.summary())


def test_weighted_multinomial_std_errors_equal_clustered_replication():
    data = DATA.assign(w=DATA.w.round() + 1, id=range(len(DATA)))
    replicated = data.loc[data.index.repeat(data.w)]
    (weighted,) = get_tables(build_model(data, "m ~ x + b", weights="w"))
    assert (
        weighted.rows
        == get_tables(build_model(replicated, "m ~ x + b", cluster="id"))[0].rows
    )


@pytest.mark.parametrize("formula", ["a ~ x + b", "a ~ x + b + C(cell)"])
def test_clustered_std_errors_match_statsmodels(formula):
    (table,) = get_tables(build_model(DATA, formula, cluster="site"))
    cov_kwds = {"groups": DATA.site, "use_correction": False}
    expected = smf.logit(formula, DATA).fit(
        disp=0, cov_type="cluster", cov_kwds=cov_kwds
    )
    names = [row[0] for row in table.rows]
    assert_table_matches(
        table, expected.params[names], expected.bse[names] * np.sqrt(60 / 59)
    )


def test_fixed_effects_are_summarised_and_collinear_terms_are_aliased():
    model = build_model(DATA.assign(half=DATA.cell // 10), "m ~ C(cell) + half + x")
    (table,) = get_tables(model)
    assert [row[2] for row in table.rows[::2]] == ["aliased", "aliased"]
    expected = smf.mnlogit("m ~ C(cell) + x", DATA).fit(disp=0)
    slopes = Table(table.header, table.rows[1::2], 2)
    assert_table_matches(slopes, expected.params.loc["x"], expected.bse.loc["x"])
    assert "an intercept for each of 20 levels" in normalize_whitespace(model.summary())


def test_aliased_columns_are_named():
    text = normalize_whitespace(build_model(DATA, "a ~ x + I(2 * x) + b").summary())
    assert "Aliased terms were dropped: 'I(2 * x)'" in text


def test_separation_is_reported_and_other_coefficients_are_estimated():
    data = DATA.assign(a=DATA.a.where(DATA.g != "r", 0))
    model = build_model(data, "a ~ g + x")
    (table,) = get_tables(model)
    assert table.rows.pop(2)[:2] == ["g[T.r]", "separated"]
    expected = smf.logit("a ~ g + x", data[data.g != "r"]).fit(disp=0)
    assert_table_matches(table, expected.params, expected.bse)
    assert f"of 0 in {(data.g == 'r').sum()} decisions" in normalize_whitespace(
        model.summary()
    )


def test_summary_lists_per_step_fits_and_omitted_lags():
    model = build_long_model(simulate_visits(200))
    assert [len(table.rows) for table in get_tables(model)] == [2, 3, 3]
    assert "Omitted step 1: lag(a) (undefined)" in normalize_whitespace(model.summary())


def test_pooled_fit_has_one_table():
    data = simulate_visits(200)
    (table,) = get_tables(build_long_model(data, cs.pooled("a ~ x")))
    expected = smf.logit("a ~ x", data).fit(disp=0)
    assert table.title == "Propensity, steps 1 to 3"
    assert_table_matches(table, expected.params, expected.bse)


def test_censoring_coefficients_are_log_odds_of_being_censored():
    data = DATA.assign(lost=(DATA.m == 2).astype(int))
    expected = smf.logit("lost ~ x + a", data).fit(disp=0)
    assert_table_matches(
        get_tables(build_model(data, censoring="lost ~ x + a"))[1],
        expected.params,
        expected.bse,
    )


def test_models_without_coefficients_have_explanatory_note():
    learner = cs.sklearn("a ~ x", DecisionTreeClassifier(max_depth=1))
    assert "Fitted by DecisionTreeClassifier" in normalize_whitespace(
        build_model(DATA, learner).summary()
    )
    data = simulate_visits(100)
    data.loc[data.t == 0, "a"] = 0
    assert "a is 0 in all 100 decisions" in normalize_whitespace(
        build_long_model(data).summary()
    )

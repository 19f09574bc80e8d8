"""Hazard models with strata(), and with scikit-learn classifiers."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.tree import DecisionTreeClassifier
from statsmodels.duration.hazard_regression import PHReg

import confsens as cs
from benchmarks.coverage.entry import LateCohort

POLICIES = {0: cs.always(0), 1: cs.always(1)}


def simulate_sites(n):
    """Each site has its own shape of the hazards of the event and of censoring."""
    rng = np.random.default_rng(0)
    x, site, a = rng.normal(size=n), rng.integers(3, size=n), rng.integers(2, size=n)
    shape = np.array([0.5, 1, 3])[site]
    event = (rng.exponential(size=n) / np.exp(0.6 * x - 0.5 * a)) ** (1 / shape)
    lost = np.minimum(1.5 * rng.exponential(size=n) ** shape, 2)
    data = pd.DataFrame({"x": x, "site": site, "a": a, "sex": rng.integers(2, size=n)})
    return data.assign(t=np.minimum(event, lost), d=1 * (event <= lost), true=event)


def estimate_table(model, times, estimator, **options):
    return cs.estimate_risk(
        model, POLICIES, times, estimator=estimator, **options
    ).tidy()


@pytest.mark.parametrize(
    ("terms", "columns"),
    [
        ("a + strata(site)", ["site"]),
        ("strata(a)", ["a"]),
        ("strata(site, a)", ["site", "a"]),
        ("a + strata(site) + strata(sex)", ["site", "sex"]),
    ],
)
def test_stratified_predictions_match_statsmodels(terms, columns):
    data = simulate_sites(1500)
    model = cs.DecisionModel(
        data, "a ~ 1", f"Surv(t, d) ~ x + {terms}", horizon=0.8, folds=1
    )
    actual = model.get_outcome_predictions(cs.observed())

    def encode_strata(rows):
        return rows[columns].to_numpy() @ 10 ** np.arange(len(columns))

    names, strata = ["x"] if "a" in columns else ["x", "a"], encode_strata(data)
    is_event = data.d * (data.t <= 0.8)
    fit = PHReg(data.t, data[names], is_event, strata=strata).fit()
    risks = np.exp(data[names].to_numpy() @ fit.params)
    baselines = {
        s: sum(
            1 / risks[(strata == s) & (data.t >= t)].sum()
            for t in data.t[(strata == s) & (is_event == 1)]
        )
        for s in np.unique(strata)
    }
    for action in POLICIES:
        rows = data.assign(a=action)
        hazards = np.exp(rows[names].to_numpy() @ fit.params)
        hazards *= [baselines[s] for s in encode_strata(rows)]
        np.testing.assert_allclose(actual[action], -np.expm1(-hazards), atol=0.01)


def test_default_censoring_model_inherits_strata():
    data = simulate_sites(12_000)
    model = cs.DecisionModel(data, "a ~ 1", "Surv(t, d) ~ x + strata(site)")
    assert "~ C(a) + x + strata(site)" in str(model.summary())
    table = estimate_table(model, [0.3, 0.9], ["wis", "dr", "regression"])
    expected = [
        (data.true[data.a == row.policy] <= row.time).mean()
        for row in table.itertuples()
    ]
    assert (abs(table.estimate - expected) < 3 * table.std_error_lower).all()
    # The weights are exactly those of a Kaplan–Meier curve of censoring in each site.
    model = cs.DecisionModel(
        data, "a ~ 1", "Surv(t, d) ~ 1", censoring="~ strata(site)"
    )
    actual = estimate_table(model, 0.9, "ipw").estimate
    rows = data.sort_values("t")
    at_risk = rows.groupby("site").cumcount(ascending=False) + 1
    uncensored = (1 - (1 - rows.d) / at_risk).groupby(rows.site).cumprod()
    weighted = (rows.d * (rows.t <= 0.9) / uncensored).fillna(0)
    np.testing.assert_allclose(actual, weighted.groupby(rows.a).mean(), rtol=1e-6)


def test_level_that_an_arm_or_a_fold_lacks_gets_the_average_baseline():
    data = simulate_sites(600)
    row = data.index[(data.a == 1) & (data.t > 1)][0]
    data.loc[row, ["site", "x"]] = 9, 0.0
    model = cs.DecisionModel(data, "a ~ 1", "Surv(t, d) ~ strata(site)", horizon=0.8)
    risks = model.get_outcome_predictions(cs.observed())
    np.testing.assert_allclose(risks.loc[row], risks.mean(), atol=0.02)


@pytest.mark.parametrize(
    ("propensity", "outcome", "message"),
    [
        ("a ~ strata(site)", "Surv(t, d) ~ x", "Elsewhere, use C"),
        ("a ~ x", "t ~ strata(site)", "Elsewhere, use C"),
        ("a ~ x", "Surv(t, d) ~ strata()", "one or more columns"),
        ("a ~ x", "Surv(t, d) ~ strata(x)", "levels|strata, and the limit"),
        ("a ~ x", cs.sklearn("Surv(t, d) ~ x", LinearRegression()), "predict_proba"),
    ],
)
def test_invalid_hazard_models_name_their_cause(propensity, outcome, message):
    with pytest.raises(cs.ConfsensError, match=message):
        model = cs.DecisionModel(simulate_sites(1200), propensity, outcome)
        estimate_table(model, 1, "dr")


@pytest.mark.slow
def test_classifiers_learn_hazards_that_linear_formulas_miss():
    rng, n = np.random.default_rng(0), 8000
    x = rng.uniform(-2, 2, n)
    is_high = abs(x) > 1
    a = 1 * (rng.random(n) < np.where(is_high, 0.75, 0.25))
    rates = np.where(is_high, [[0.7], [0.8]], [[0.1], [0.1]])
    times = rng.exponential(1 / np.vstack([rates, np.full(n, 0.2)]))
    data = pd.DataFrame({"x": x, "a": a, "t": times.min(0), "status": times.argmin(0)})
    expected = np.mean([r / (r + 0.2) * -np.expm1(-2 * (r + 0.2)) for r in (0.8, 0.1)])
    tree = DecisionTreeClassifier(max_leaf_nodes=4, min_samples_leaf=100)
    formula, options = "Surv(t, status == 1) ~ x", {"competing": "status == 2"}

    def compute_errors(propensity, outcome, estimator, **arguments):
        model = cs.DecisionModel(data, propensity, outcome, **options, **arguments)
        table = estimate_table(model, 2, estimator, n_boot=0)
        return abs(table.estimate - expected).max()

    assert compute_errors("a ~ 1", formula, "dr") > 0.08
    assert compute_errors("a ~ 1", cs.sklearn(formula, tree), "dr", folds=2) < 0.03
    propensity, censoring = "a ~ I(abs(x) > 1)", cs.sklearn("~ x", tree)
    assert compute_errors(propensity, formula, "wis", censoring="~ x") > 0.05
    assert compute_errors(propensity, formula, "wis", censoring=censoring) < 0.03


def test_classifier_predictions_are_out_of_fold():
    data = simulate_sites(600).assign(noise=np.random.default_rng(1).random(600))
    outcome = cs.sklearn("Surv(t, d) ~ noise", DecisionTreeClassifier())
    model = cs.DecisionModel(data, "a ~ 1", outcome, horizon=0.8, repeats=1)
    risks = model.get_outcome_predictions(cs.observed()).to_numpy()[data.index, data.a]
    assert abs(np.corrcoef(risks, data.d * (data.t <= 0.8))[0, 1]) < 0.13


def test_classifier_serves_delayed_entry_with_the_refit_bootstrap():
    population = LateCohort()
    data = population.simulate_data(6000, np.random.default_rng(0))
    outcome = cs.sklearn("Surv(entry, time, status == 1) ~ x + a", LogisticRegression())
    model = cs.DecisionModel(data, "a ~ x", outcome, competing="status == 2", folds=2)
    table = estimate_table(model, 4, ["dr", "regression"], n_boot=0)
    expected = [population.compute_risk(policy, [4])[0] for policy in table.policy]
    np.testing.assert_allclose(table.estimate, expected, atol=0.035)
    with pytest.raises(cs.ConfsensError, match="bootstrap='scores'"):
        estimate_table(model, 4, "dr", bootstrap="scores")


@pytest.mark.parametrize("estimator", ["wis", "regression"])
def test_scores_do_not_stand_for_the_error_of_a_classifier(estimator):
    model = cs.DecisionModel(
        simulate_sites(300),
        "a ~ 1",
        cs.sklearn("Surv(t, d) ~ x", LogisticRegression()),
        censoring=cs.sklearn("~ x", LogisticRegression()),
        folds=2,
        repeats=1,
    )
    with pytest.raises(cs.ConfsensError, match="bootstrap='scores'"):
        estimate_table(model, 0.5, estimator, bootstrap="scores")
    assert (estimate_table(model, 0.5, estimator, n_boot=4).std_error_lower > 0).all()


@pytest.mark.parametrize("estimator", ["dr", "regression"])
def test_large_sample_shortcuts_keep_the_standard_errors(monkeypatch, estimator):
    data = LateCohort().simulate_data(12_000, np.random.default_rng(0))

    def compute_errors():
        model = cs.DecisionModel(data, "a ~ 1", "Surv(time, status == 1) ~ x")
        return estimate_table(model, [0.5, 4], estimator).std_error_lower

    monkeypatch.setattr("confsens.inference.sampling_error._CHUNK_EPISODES", 12_000)
    expected = compute_errors()
    monkeypatch.setattr("confsens.inference.sampling_error._CHUNK_EPISODES", 5000)
    monkeypatch.setattr("confsens.models.risk_model._MAX_GRADIENT_ROWS", 2000)
    actual = compute_errors()
    assert (actual != expected).all()
    np.testing.assert_allclose(actual, expected, rtol=0.005)

"""The terms, the size and the time range of the default censoring models."""

import numpy as np
import pandas as pd
import pytest
from scipy import special
from sklearn.tree import DecisionTreeClassifier

import confsens as cs
from benchmarks.coverage.event_populations import Cohort, Visits

ARMS = {0: cs.always(0), 1: cs.always(1)}
NOISE_TERMS = " + ".join(f"z{index}" for index in range(40))


def simulate_cohort(row_count, study_end=np.inf):
    """Sample a binary x that raises treatment, drop-out and the hazard of the event."""
    rng = np.random.default_rng(0)
    x = rng.integers(2, size=row_count)
    a = 1 * (rng.random(row_count) < special.expit(1.5 * x - 0.75))
    event_times = rng.exponential(1 / np.where(x, 0.6, 0.05))
    exit_times = rng.exponential(1 / np.where(x, 0.3 + 0.4 * a, 0.04))
    exit_times = np.minimum(exit_times, study_end + rng.random(row_count))
    times = np.minimum(event_times, exit_times)
    return pd.DataFrame({"x": x, "a": a, "t": times, "e": event_times <= exit_times})


def add_noise_columns(data, seed):
    noise = np.random.default_rng(seed).normal(size=(len(data), 40))
    return data.join(pd.DataFrame(noise, data.index).add_prefix("z"))


@pytest.mark.parametrize(
    ("propensity", "predictors", "biased"),
    [("a ~ x", "1", "regression"), ("a ~ 1", "x", "wis")],
)
def test_dr_needs_the_confounder_in_one_formula_only(propensity, predictors, biased):
    outcome = f"Surv(t, e) ~ {predictors}"
    model = cs.DecisionModel(simulate_cohort(8000), propensity, outcome, folds=1)
    table = cs.estimate_risk(model, ARMS, 2, estimator=["dr", biased], n_boot=0).tidy()
    expected = 1 - (np.exp(-1.2) + np.exp(-0.1)) / 2
    z_scores = ((table.estimate - expected) / table.std_error_lower).abs()
    largest = z_scores.groupby(table.estimator).max()
    assert largest["dr"] < 3 < largest[biased]


def test_default_formula_has_each_term_once():
    data = simulate_cohort(400).assign(site=np.arange(400) % 3)
    model = cs.DecisionModel(data, "a ~ C(site) * x", "Surv(t, e) ~ x * C(a)")
    assert "~ C(a) + x + x:C(a) + C(site) + C(site):x\n" in str(model.summary())


def test_default_formula_allows_the_propensitys_missing_values():
    data = simulate_cohort(300)
    data["z"] = np.where(data.index % 5, data.index % 7, np.nan)
    classifier = DecisionTreeClassifier(min_samples_leaf=60)
    propensity = cs.sklearn("a ~ x + z", classifier)
    model = cs.DecisionModel(data, propensity, "Surv(t, e) ~ x", horizon=1, repeats=1)
    assert "~ C(a) + x + z\n" in str(model.summary())
    assert model.outcome.horizon_weights.mean() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("seed", range(2))
def test_few_drop_outs_do_not_fit_many_covariates(seed):
    rng = np.random.default_rng(seed)
    event_times = rng.exponential(4, 600)
    exit_times = np.where(np.arange(600) < 10, rng.uniform(0, 0.5, 600), 3)
    data = pd.DataFrame({"t": np.minimum(event_times, exit_times), "a": [0, 1] * 300})
    data = add_noise_columns(data.assign(e=event_times <= exit_times), seed)
    outcome = f"Surv(t, e) ~ {NOISE_TERMS}"
    model = cs.DecisionModel(data, "a ~ 1", outcome, horizon=3, folds=1)
    # The true weights are at most 1 / (1 − 10/600).
    assert model.outcome.horizon_weights.max() < 1.1
    assert model.outcome.horizon.is_unobservable is None


def test_few_competing_events_by_step_do_not_fit_many_covariates():
    data = Visits(steps=2).simulate_data(600, np.random.default_rng(0))
    excluded_ids = data.id[data.competing == 1].sample(frac=0.8, random_state=0)
    data = add_noise_columns(data[~data.id.isin(excluded_ids)], 0)
    model = cs.DecisionModel(
        data,
        f"a ~ severity + {NOISE_TERMS}",
        "event ~ severity",
        episode="id",
        time="t",
        returns="event",
        competing="competing",
        competing_effect="direct",
        censoring="lost ~ severity",
        folds=1,
    )
    row = cs.estimate_risk(model, cs.observed(), 2, n_boot=0).tidy().iloc[0]
    assert row.lower == row.upper


@pytest.mark.parametrize("estimator", ["dr", "wis", "ipw", "regression"])
def test_follow_up_after_the_last_time_is_ignored(estimator):
    data = simulate_cohort(1500, study_end=2)
    truncated = data.assign(t=data.t.clip(upper=2), e=data.e & (data.t <= 2))

    def compute_estimates(rows, horizon=None):
        formulas = "a ~ x", "Surv(t, e) ~ x"
        model = cs.DecisionModel(rows, *formulas, horizon=horizon, folds=1)
        curves = cs.estimate_risk(model, ARMS, [1, 2], estimator=estimator, n_boot=0)
        return curves.tidy().estimate

    expected = compute_estimates(truncated)
    np.testing.assert_allclose(compute_estimates(data), expected, atol=1e-4)
    np.testing.assert_allclose(compute_estimates(data, 0.5), expected, atol=1e-4)


def test_restricted_mean_does_not_depend_on_the_times_of_the_curve():
    data = Cohort(interval=0.5).simulate_data(500, np.random.default_rng(0))
    model = cs.DecisionModel(data, "a ~ x", "Surv(time, status == 1) ~ x", folds=1)
    actual, expected = (
        cs.estimate_risk(model, ARMS, time, n_boot=0).compute_restricted_mean(4)
        for time in (1, 5)
    )
    pd.testing.assert_frame_equal(actual, expected)


def test_default_times_span_the_horizon():
    data = simulate_cohort(3000)
    model = cs.DecisionModel(data, "a ~ x", "Surv(t, e) ~ 1", horizon=0.4, folds=1)
    times = cs.estimate_risk(model, cs.always(0), n_boot=0).tidy().time
    assert len(times) == 201 and times.max() == 0.4
    assert times.diff().max() < 0.02


@pytest.mark.filterwarnings("ignore::confsens.ConfsensWarning")
@pytest.mark.parametrize("estimator", ["dr", "wis"])
def test_curve_is_constant_after_survival_reaches_0(estimator):
    # Each arm ends with an event: arm 0 at time 40, and arm 1 at time 120.
    times = np.r_[np.arange(1, 41), 3 * np.arange(1, 41)]
    data = pd.DataFrame({"a": np.repeat([0, 1], 40), "t": times, "e": times % 4 != 1})
    model = cs.DecisionModel(data, "a ~ 1", "Surv(t, e) ~ 1", folds=1)
    curves = cs.estimate_risk(model, cs.always(0), [40, 70, 200], estimator=estimator)
    table = curves.tidy()
    np.testing.assert_allclose(table.estimate, 1)
    assert table.ci_lower.max() < 1
    means = [curves.compute_restricted_mean(t).estimate.item() for t in (40, 200)]
    assert means[1] == pytest.approx(means[0])


@pytest.mark.filterwarnings("ignore::confsens.ConfsensWarning")
@pytest.mark.parametrize("estimator", ["dr", "wis"])
def test_curve_by_step_is_constant_after_survival_reaches_0(estimator):
    index = np.arange(200)
    lengths = np.where(index % 2, 4, 1 + index // 2 % 2)
    data = pd.DataFrame({"id": index.repeat(lengths)})
    data = data.assign(t=data.groupby("id").cumcount() + 1, a=data.id % 2)
    data["y"] = (data.t == lengths[data.id]) & (data.id % 4 != 1)
    model = cs.DecisionModel(
        data, "a ~ 1", "y ~ 1", episode="id", time="t", returns="event", folds=1
    )
    curves = cs.estimate_risk(model, cs.always(0), estimator=estimator, n_boot=0)
    np.testing.assert_allclose(curves.tidy().estimate, [0.5, 1, 1, 1], atol=1e-6)


def simulate_staggered_entry(drop_out_rate, seed=0):
    """Sample 4 years of entry into a study that ends at 4.5. z raises drop-out."""
    rng = np.random.default_rng(seed)
    entry, z = rng.uniform(0, 4, 1200), rng.normal(size=1200)
    event_times = rng.exponential(5, 1200)
    drop_out_times = rng.exponential(size=1200) / (drop_out_rate * np.exp(0.7 * z))
    exit_times = np.minimum(4.5 - entry, drop_out_times)
    return pd.DataFrame(
        {
            "a": 1 * (rng.random(1200) < special.expit(0.3 * (entry - 2 + z))),
            "entry": entry,
            "year": np.floor(entry),
            "z": z,
            "t": np.minimum(event_times, exit_times),
            "e": event_times <= exit_times,
        }
    )


@pytest.mark.parametrize("drop_out_rate", [1e-9, 0.1])
@pytest.mark.parametrize("term", ["entry", "C(year)", "bs(entry, df=4)"])
def test_default_omits_a_term_that_determines_censoring(term, drop_out_rate):
    data = simulate_staggered_entry(drop_out_rate)
    formulas = f"a ~ {term} + z", "Surv(t, e) ~ 1"
    model = cs.DecisionModel(data, *formulas, folds=1)
    explicit = cs.DecisionModel(data, *formulas, censoring="~ C(a) + z", folds=1)
    assert "Censoring   ~ C(a) + z\n" in str(model.summary())
    assert f"the censoring model omits {term}\n" in str(model.summary())
    actual, expected = (
        cs.estimate_risk(each, ARMS, 3, n_boot=0).tidy() for each in (model, explicit)
    )
    pd.testing.assert_frame_equal(actual, expected)
    assert (abs(actual.estimate + np.expm1(-0.6)) < 3 * actual.std_error_lower).all()


@pytest.mark.parametrize(
    ("outcome_terms", "censoring"), [("entry", None), ("1", "~ entry")]
)
def test_declared_terms_are_not_omitted(outcome_terms, censoring):
    data, outcome = simulate_staggered_entry(1e-9), f"Surv(t, e) ~ {outcome_terms}"
    model = cs.DecisionModel(data, "a ~ entry", outcome, censoring=censoring, folds=1)
    with pytest.raises(cs.OverlapError, match="pass a censoring formula without it"):
        cs.estimate_risk(model, ARMS, 3)


@pytest.mark.parametrize(
    ("is_predictive", "terms"), [(False, ""), (True, " + C(site)")]
)
def test_factor_with_few_drop_outs_per_level_must_predict_them(is_predictive, terms):
    data = simulate_cohort(600)
    data["site"] = np.arange(600) % 20 + 20 * data.x * is_predictive
    model = cs.DecisionModel(data, "a ~ C(site)", "Surv(t, e) ~ 1", folds=1)
    assert f"Censoring   ~ C(a){terms}\n" in str(model.summary())


def test_imputations_that_omit_different_terms_are_pooled():
    data = simulate_staggered_entry(0.1)
    models = [
        cs.DecisionModel(rows, "a ~ entry", "Surv(t, e) ~ 1", horizon=1, folds=1)
        for rows in (data, data.assign(entry=data.entry.to_numpy()[::-1]))
    ]
    assert ["omits" in str(model.summary()) for model in models] == [True, False]
    results = [cs.treatment_effect(model, 1, 0) for model in models]
    expected = np.mean([result.tidy().estimate.item() for result in results])
    assert cs.pool_imputations(results).tidy().estimate.item() == pytest.approx(
        expected
    )

"""Effects in subgroups: small levels, recalibration, balance and heterogeneity."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit
from sklearn.linear_model import LinearRegression, LogisticRegression
from statsmodels.stats import multivariate

import confsens as cs
from tests.expected_warnings import WARNING_PATTERNS, allow_warnings
from tests.reporting.helpers import normalize_whitespace


def simulate_trial(n=400):
    rng, index = np.random.default_rng(0), np.arange(n)
    data = pd.DataFrame({"a": index % 2, "site": index // 10, "x": rng.normal(size=n)})
    return data.assign(y=3 * data.a + rng.normal(size=n))


def estimate_by_group(data, group, gamma=1, **settings):
    model = cs.DecisionModel(data.assign(group=group), "a ~ 1", "y ~ 1", **settings)
    return cs.treatment_effect(model, 1, 0, by="~ 0 + C(group)", gamma=gamma)


@pytest.mark.parametrize(
    ("rows", "cluster"),
    [([0], None), ([0, 1, 2, 4, 6, 8], None), (range(10), "site")],
    ids=["one episode", "one treated episode", "one cluster"],
)
def test_inestimable_level_is_uninformative(rows, cluster):
    data = simulate_trial()
    with pytest.warns(cs.ConfsensWarning, match=WARNING_PATTERNS["inestimable_terms"]):
        result = estimate_by_group(
            data, data.index.isin(rows), cluster=cluster, repeats=1
        )
    rest, level = result.tidy().itertuples()
    assert 2.5 < rest.ci_lower < rest.ci_upper < 3.5
    assert (level.ci_lower, level.ci_upper) == (-np.inf, np.inf)
    assert np.isnan(level.std_error_lower)
    assert result.critical_gamma().gamma.isna().tolist() == [False, True]
    assert "cannot be estimated" in normalize_whitespace(result.summary())


def test_small_level_has_its_own_degrees_of_freedom():
    data = simulate_trial()
    row = estimate_by_group(data, data.index < 6).tidy().iloc[1]
    assert row.ci_upper - row.estimate >= stats.t.ppf(0.975, 5) * row.std_error_upper


@allow_warnings("few_clusters", "few_following_clusters")
def test_common_event_in_few_clusters_has_about_students_margin():
    data = simulate_trial(4000).assign(site=lambda d: d.index // 100)
    data["y"] = 1 * (data.y - 3 * data.a > 0)
    table = estimate_by_group(data, data.site < 10, cluster="site").tidy()
    assert ((table.ci_upper - table.estimate) / table.std_error_upper).max() < 3


@allow_warnings("few_tail_episodes")
@pytest.mark.parametrize("is_binary", [False, True])
def test_tidy_and_predict_agree(is_binary):
    data = simulate_trial()
    data = data.assign(y=1 * (data.y > 3.5)) if is_binary else data
    result = estimate_by_group(data, data.site % 3, gamma=2)
    columns = ["lower", "upper", "ci_lower", "ci_upper"]
    predicted = result.predict(pd.DataFrame({"group": range(3)}))
    np.testing.assert_allclose(predicted[columns], result.tidy()[columns], atol=1e-6)


def simulate_confounded_levels(n=3000, level_count=2, step_count=1):
    """No effect. `x` confounds the odd levels, and `z` the even ones."""
    rng, size = np.random.default_rng(1), n * step_count
    step, episode = np.divmod(np.arange(size), n)
    data = pd.DataFrame({"id": episode, "t": step, "level": episode % level_count})
    data["x"], data["z"] = rng.normal(size=(2, size))
    confounder = np.where(data.level % 2, data.x, data.z)
    event_time, exit_time = rng.exponential(np.exp([-confounder, 1 - confounder / 2]))
    return data.assign(
        a=rng.binomial(1, expit(0.8 * confounder)),
        y=confounder + rng.normal(0, 0.5, size),
        event=rng.binomial(1, expit(2 * confounder)),
        time=np.minimum(event_time, exit_time),
        died=event_time < exit_time,
    )


def assert_no_effect(model, null_value=0, **options):
    result = cs.treatment_effect(model, 1, 0, subgroups="level", n_boot=0, **options)
    table = result.tidy()
    assert ((table.estimate - null_value).abs() < 3.5 * table.std_error_lower).all()
    assert not result.diagnostics.balance.is_imbalanced


ESTIMATORS = {"estimator": ["dr", "wis", "regression"]}


@allow_warnings("heavy_tail")
@pytest.mark.parametrize(
    ("outcome", "settings", "options"),
    [
        ("y ~ x + z", {}, ESTIMATORS),
        ("y ~ a + x + z", {}, ESTIMATORS),
        ("y ~ x + z", {}, {"target": "treated"}),
        ("y ~ x + z", {}, {"target": "overlap", "trim": (0.2, 0.8)}),
        ("event ~ x + z", {}, {"scale": "ratio", "null_value": 1}),
        ("Surv(time, died) ~ x + z", {"horizon": 1}, ESTIMATORS),
    ],
)
def test_each_level_is_adjusted_for_its_own_confounder(outcome, settings, options):
    data = simulate_confounded_levels()
    model = cs.DecisionModel(data, "a ~ x + z", outcome, folds=2, repeats=1, **settings)
    assert_no_effect(model, **options)


@allow_warnings("heavy_tail")
@pytest.mark.parametrize("declare", [str, cs.pooled])
def test_levels_are_adjusted_at_every_step(declare):
    data = simulate_confounded_levels(step_count=2)
    formulas = map(declare, ["a ~ x + z", "y ~ x + z"])
    model = cs.DecisionModel(data, *formulas, episode="id", time="t", folds=1)
    assert_no_effect(model, **ESTIMATORS)


@allow_warnings("heavy_tail")
def test_many_levels_are_adjusted_by_their_discriminants(monkeypatch):
    monkeypatch.setattr("confsens.models.recalibration._MAX_EXTRA_COLUMNS", 0)
    data = simulate_confounded_levels(level_count=4)
    assert_no_effect(cs.DecisionModel(data, "a ~ x + z", "y ~ x + z", folds=1))


@allow_warnings("heavy_tail")
@pytest.mark.parametrize("is_pooled", [False, True])
def test_sklearn_models_are_recalibrated(is_pooled):
    outcome = cs.sklearn("y ~ x + z", LinearRegression())
    model = cs.DecisionModel(
        simulate_confounded_levels(step_count=1 + is_pooled),
        cs.sklearn("a ~ x + z", LogisticRegression()),
        cs.pooled(outcome) if is_pooled else outcome,
        **{"episode": "id", "time": "t", "folds": 2, "repeats": 1},
    )
    result = cs.treatment_effect(model, 1, 0, subgroups="level", n_boot=0, **ESTIMATORS)
    # The shared models have a bias of about 0.35 for each step.
    assert result.tidy().estimate.abs().max() < 0.15 * (1 + is_pooled)


@allow_warnings("heavy_tail")
def test_large_levels_equal_separate_analyses():
    data = simulate_confounded_levels()

    def estimate_effect(frame, **options):
        model = cs.DecisionModel(frame, "a ~ x + z", "y ~ x + z", folds=1)
        names = ["ipw", "regression"]
        result = cs.treatment_effect(model, 1, 0, estimator=names, n_boot=0, **options)
        return result.tidy()[["estimate", "std_error_lower"]]

    expected = pd.concat(estimate_effect(frame) for _, frame in data.groupby("level"))
    actual = estimate_effect(data, subgroups="level")
    np.testing.assert_allclose(actual.estimate, expected.estimate, atol=1e-5)
    np.testing.assert_allclose(actual.std_error_lower, expected.std_error_lower, 0.01)


@allow_warnings("heavy_tail")
def test_small_level_keeps_the_shared_models():
    data = simulate_confounded_levels(1000).assign(level=lambda d: d.id < 12)
    model = cs.DecisionModel(data, "a ~ x + z", "y ~ x + z", folds=1)
    options = {"estimator": "regression", "n_boot": 0}
    scores = cs.treatment_effect(model, 1, 0, **options).get_scores().iloc[:, 0]
    result = cs.treatment_effect(model, 1, 0, subgroups="level", **options)
    np.testing.assert_allclose(
        result.tidy().estimate, scores.groupby(data.level).mean()
    )


@allow_warnings("heavy_tail")
def test_imbalance_within_a_level_is_reported():
    data = simulate_confounded_levels(4000)
    data["x"] = data.x.where(data.level == 1, -data.z)  # cancels over the two levels
    model = cs.DecisionModel(data, "a ~ 1", "y ~ x", folds=1)
    assert cs.treatment_effect(model, 1, 0, n_boot=0).diagnostics.balance.smd < 0.1
    result = cs.treatment_effect(model, 1, 0, subgroups="level", n_boot=0)
    assert result.diagnostics.balance.is_imbalanced
    assert "x where level = " in normalize_whitespace(result.summary())


@allow_warnings("heavy_tail")
def test_sampling_error_within_levels_is_not_imbalance():
    data = simulate_trial(2000).assign(level=lambda d: d.index // 80)
    model = cs.DecisionModel(data, "a ~ 1", "y ~ x", folds=1)
    result = cs.treatment_effect(model, 1, 0, subgroups="level", n_boot=0)
    assert result.diagnostics.balance.term == "x"
    assert not result.diagnostics.balance.is_imbalanced


def run_crossed_trial(cluster_count, level_count):
    """Return a trial with two rows for each cluster, level and arm, and its result."""
    shape = (cluster_count, level_count, 2, 2)
    site, level, action, _ = np.indices(shape).reshape(4, -1)
    outcomes = np.random.default_rng(2).normal(size=shape)
    data = pd.DataFrame({"site": site, "level": level, "a": action})
    data = data.assign(y=outcomes.ravel(), p=0.5)
    model = cs.DecisionModel(
        data, cs.logged("a", "p"), "y ~ 1", cluster="site", folds=1
    )
    result = cs.treatment_effect(model, 1, 0, subgroups="level", estimator="ipw")
    return np.diff(outcomes.mean(axis=3))[..., 0], result


@allow_warnings("few_clusters", "heavy_tail")
def test_heterogeneity_across_clusters_is_hotellings_test():
    effects, result = run_crossed_trial(20, 8)
    expected = multivariate.test_mvmean(np.diff(effects, axis=1)).pvalue
    assert result.compute_heterogeneity().p_value.item() == pytest.approx(expected)


@allow_warnings("few_clusters", "few_following_clusters", "heavy_tail")
def test_more_levels_than_clusters_have_no_heterogeneity_test():
    _, result = run_crossed_trial(10, 12)
    assert result.compute_heterogeneity().p_value.isna().all()
    assert "outnumber the effective clusters" in normalize_whitespace(result.summary())


def test_levels_with_different_confounders_among_many_covariates_are_unbiased():
    rng = np.random.default_rng(0)
    covariates, levels = rng.normal(size=(1400, 8)), np.arange(1400) % 4
    confounder = covariates[np.arange(1400), levels]
    data = pd.DataFrame(covariates).add_prefix("x")
    terms = " + ".join(data)
    data = data.assign(
        level=levels,
        a=rng.binomial(1, expit(confounder)),
        y=confounder + 0.3 * rng.normal(size=1400),
    )
    model = cs.DecisionModel(data, f"a ~ {terms}", f"y ~ {terms}", repeats=1)
    table = cs.treatment_effect(model, 1, 0, subgroups="level", n_boot=0).tidy()
    assert table.estimate.abs().max() < 0.15  # 3 standard errors; the true effect is 0

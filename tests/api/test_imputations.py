"""Pooling against Rubin's rules as published."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import special, stats
from sklearn.linear_model import LogisticRegression, Ridge

import confsens as cs
from confsens.api.imputations import pool_imputations

EVENTS = np.array([300, 360, 420])


@pytest.fixture(scope="module")
def models():
    a, index = np.repeat([1, 0], 1000), np.tile(np.arange(1000), 2)
    frames = [
        pd.DataFrame({"a": a, "x": index % 2, "y": 1 * (index < np.where(a, k, 200))})
        for k in EVENTS
    ]
    return [cs.DecisionModel(frame, "a ~ 1", "y ~ 1", folds=1) for frame in frames]


@pytest.mark.parametrize(
    ("scale", "link"), [("difference", np.array), ("ratio", np.log)]
)
def test_pooled_effect_follows_rubins_rules(models, scale, link):
    results = [
        cs.treatment_effect(m, 1, 0, gamma=[1, 2], scale=scale, n_boot=399)
        for m in models
    ]
    rows, pooled = (
        pd.concat([r.tidy().head(1) for r in results]),
        pool_imputations(results),
    )
    between = 4 / 3 * link(rows.estimate).var(ddof=1)
    total = np.mean(rows.std_error_lower**2) + between
    fraction = between / total
    observed = 2000 / 2002 * 1999 * (1 - fraction)
    quantile = stats.t.isf(0.025, 1 / (fraction**2 / 2 + 1 / observed))
    row = pooled.tidy().iloc[0]
    assert link(row.estimate) == pytest.approx(link(rows.estimate).mean())
    assert row.std_error_lower == pytest.approx(np.sqrt(total))
    margin = link(row.estimate) - link(row.ci_lower)
    assert 1 <= margin / (quantile * np.sqrt(total)) * (1 + 1e-9) < 1.06

    gamma, risks = pooled.critical_gamma().gamma.item(), EVENTS / 1000
    first = (risks + special.expit(special.logit(risks) - np.log(gamma))) / 2
    second = (0.2 + special.expit(special.logit(0.2) + np.log(gamma))) / 2
    assert link(first).mean() == pytest.approx(link(second), rel=1e-3)
    assert pooled.build_table().ratio.item() == pytest.approx(stats.gmean(EVENTS / 200))
    assert "3, pooled by Rubin's rules" in str(pooled.summary())


@pytest.mark.parametrize(
    "analyse", [cs.policy_value, cs.policy_bounds, cs.compare_policies]
)
def test_pooling_returns_the_same_kind(models, analyse):
    policies = {"treat": cs.always(1), "control": cs.always(0)}
    results = [analyse(model, policies, n_boot=99) for model in models]
    pooled = pool_imputations(results)
    table = pooled.tidy()
    assert type(pooled) is type(results[0])
    assert list(table) == list(results[0].tidy())
    expected = np.mean([result.tidy().estimate for result in results], axis=0)
    assert table.estimate.tolist() == pytest.approx(expected)
    assert (table.joint_ci_lower <= table.ci_lower).all()
    assert pooled.plot(Figure().subplots()).lines
    with pytest.raises(cs.ConfsensError, match="each imputation"):
        pooled.get_scores()


def test_pooled_predictions_average_the_imputations(models):
    results = [cs.treatment_effect(model, 1, 0, by="~ x") for model in models]
    predicted = pool_imputations(results).predict(pd.DataFrame({"x": [0, 1]}))
    assert predicted.estimate.tolist() == pytest.approx([0.16, 0.16])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gamma": 2}, r"gamma: \[1.0\] in results\[0\], and \[2.0\]"),
        ({"scale": "ratio"}, "differ in scale"),
        ({"target": "treated"}, "'ATT'"),
        ({"trim": (0.1, 0.9)}, "differ in trim"),
    ],
)
def test_mismatched_results_name_the_difference(models, options, message):
    first = cs.treatment_effect(models[0], 1, 0, n_boot=0)
    second = cs.treatment_effect(models[1], 1, 0, n_boot=0, **options)
    with pytest.raises(cs.ConfsensError, match=message):
        pool_imputations([first, second])
    with pytest.raises(cs.ConfsensError, match="at least 2"):
        pool_imputations(first)


def simulate_imputation(seed):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"x": rng.normal(size=300), "a": rng.integers(2, size=300)})
    data = data.assign(
        y=rng.normal(size=300), time=rng.geometric(0.3, 300) / (seed + 2)
    )
    data = data.assign(w=1 + data.index % 3, v=1 + data.index % 2, site=data.index // 3)
    return data[data.x > -1.5].assign(died=lambda d: d.index % 5 > 0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": "v"}, "weights: 'w' in .*'v' in"),
        ({"cluster": "site"}, "differ in cluster"),
        ({"max_weight": 50}, "differ in max_weight"),
        ({"min_propensity": 0.01}, "differ in min_propensity"),
        (
            {"propensity": "a ~ 1"},
            r"propensity: 'a ~ x' in results\[0\], and 'a ~ 1' in",
        ),
        (
            {"outcome": cs.sklearn("y ~ x", Ridge(alpha=2))},
            r"estimator.*Ridge\(alpha=2\)",
        ),
        (
            {"propensity": cs.sklearn("a ~ x", LogisticRegression())},
            r"'estimator'\]: None in .* LogisticRegression\(\) in",
        ),
    ],
)
def test_different_model_settings_are_refused(options, message):
    shared = {"propensity": "a ~ x", "weights": "w", "folds": 2, "repeats": 1}
    shared["outcome"] = cs.sklearn("y ~ x", Ridge())
    models = [
        cs.DecisionModel(simulate_imputation(0), **shared | changes)
        for changes in ({}, options)
    ]
    with pytest.raises(cs.ConfsensError, match=message):
        pool_imputations([cs.treatment_effect(m, 1, 0, n_boot=0) for m in models])


def test_different_policies_with_one_name_are_refused(models):
    results = [
        cs.policy_value(model, {"plan": cs.rule("x > 0", action, 0)}, n_boot=0)
        for action, model in enumerate(models[:2])
    ]
    with pytest.raises(cs.ConfsensError, match=r"policies.*'then'\]: always\(0\) in"):
        pool_imputations(results)
    results[1] = cs.policy_value(models[1], {"plan": cs.always(1)}, n_boot=0)
    with pytest.raises(cs.ConfsensError, match=r"rule\(x > 0\)} in .*always\(1\)} in"):
        pool_imputations(results)


def test_curves_pool_over_different_rows_and_default_times():
    models = [
        cs.DecisionModel(frame, "a ~ x", "Surv(time, died) ~ x", folds=1)
        for frame in map(simulate_imputation, range(2))
    ]
    assert models[0].n_episodes != models[1].n_episodes

    def estimate_curve(model, times=None):
        return cs.estimate_risk(model, cs.always(1), times, estimator="wis", n_boot=19)

    results = [estimate_curve(model) for model in models]
    assert results[0].tidy().time.max() != results[1].tidy().time.max()
    table = pool_imputations(results).tidy()
    assert table.time.max() == min(result.tidy().time.max() for result in results)
    last = [estimate_curve(model, table.time.max()).tidy().estimate for model in models]
    assert table.estimate.iloc[-1] == pytest.approx(np.mean(last))
    with pytest.raises(cs.ConfsensError, match="differ in times"):
        pool_imputations(map(estimate_curve, models, [0.5, 1], strict=True))

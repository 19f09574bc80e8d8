"""Weights, clusters, missing values and censoring, in every analysis."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import confsens as cs
from tests.data.helpers import (
    ESTIMATORS,
    assert_same,
    build_long_model,
    build_model,
    compute_bounds,
    estimate_value,
    get_summary_text,
    pivot_to_wide,
    simulate_cohort,
    simulate_visits,
)
from tests.expected_warnings import allow_warnings

DATA = simulate_cohort().assign(n=lambda d: d.k % 4)
VISITS = simulate_visits().assign(n=lambda d: d.id % 4)
RULE = cs.rule("x > 0", 1, 0)
BOUNDS = {"gamma": 2, "confounded": 1, "bound": ["tight", "namkoong", "naive"]}
ANALYSES = {
    "value": lambda m, **k: cs.policy_value(
        m, {"a": RULE, "b": cs.observed()}, ESTIMATORS, **k
    ),
    "bounds": lambda m, **k: cs.policy_bounds(m, RULE, **BOUNDS, **k),
    "contrast": lambda m, **k: cs.compare_policies(m, RULE, gamma=2, confounded=1, **k),
    "effect": lambda m, **k: cs.treatment_effect(m, 1, 0, gamma=2, **k),
    "att": lambda m, **k: cs.treatment_effect(m, 1, 0, target="treated", gamma=2, **k),
    "cate": lambda m, **k: cs.treatment_effect(m, 1, 0, by="~ x", gamma=2, **k),
}


def compute_estimates(name, model):
    return ANALYSES[name](model, n_boot=0).tidy().filter(["estimate", "lower", "upper"])


def repeat_rows(data):
    rows = data.loc[data.index.repeat(data.n)]
    copy = rows.groupby(level=0).cumcount()
    return rows.assign(id=rows.get("id", 0) + 1000 * copy.to_numpy())


@allow_warnings("few_tail_episodes", "small_ess")
@pytest.mark.parametrize("name", ANALYSES)
def test_integer_weights_equal_repeated_rows(name):
    data = DATA.assign(lost=DATA.z > 0.8, y=DATA.y.mask(DATA.z > 0.8))
    keywords = {"folds": 1, "censoring": "lost ~ a + x"}
    assert_same(
        compute_estimates(name, build_model(data, weights="n", **keywords)),
        compute_estimates(name, build_model(repeat_rows(data), **keywords)),
    )


@allow_warnings("few_tail_episodes", "small_ess")
@pytest.mark.parametrize("name", ["value", "bounds", "contrast"])
def test_integer_weights_equal_repeated_episodes(name):
    assert_same(
        compute_estimates(name, build_long_model(VISITS, weights="n", folds=1)),
        compute_estimates(name, build_long_model(repeat_rows(VISITS), folds=1)),
    )


@allow_warnings("few_tail_episodes")
def test_results_are_invariant_to_weight_scale():
    model = build_model(DATA, weights="n")
    assert_same(
        compute_bounds(build_model(DATA.assign(n=DATA.n * 1e-7), weights="n")),
        compute_bounds(model),
    )
    assert f"{(DATA.n == 0).sum()} more dropped for a weight of 0" in get_summary_text(
        model
    )


@allow_warnings("few_tail_episodes")
@pytest.mark.parametrize("name", ANALYSES)
def test_duplicates_within_cluster_add_no_precision(name):
    data = DATA.assign(family=DATA.index, n=6)
    once, copied = (
        ANALYSES[name](model, n_boot=60).tidy().filter(like="std_error")
        for model in (
            build_model(data),
            build_model(repeat_rows(data), cluster="family"),
        )
    )
    # Ignoring the clusters would divide them by √6.
    np.testing.assert_allclose(copied, once, rtol=0.35)


def test_folds_keep_clusters_whole_for_any_labels():
    data = DATA.assign(site=DATA.k % 25)
    model = build_model(data, cluster="site")
    folds = pd.Series(model.fits.splits[0]).groupby(model.fits.data.clusters)
    assert (folds.nunique() == 1).all()
    renamed = data.assign(site="S" + (99 - data.site).astype(str))[::-1]
    assert_same(
        compute_bounds(build_model(renamed, cluster="site")), compute_bounds(model)
    )


@allow_warnings("dropped_episodes", "few_tail_episodes", "small_ess")
@pytest.mark.parametrize("column", ["x", "a", "y", "w", "site"])
def test_missing_drop_removes_and_counts_whole_episodes(column):
    data = VISITS.assign(w=VISITS.n + 1, site=VISITS.id % 30)
    incomplete = data.assign(
        **{column: data[column].mask((data.id < 9) & (data.t == 2))}
    )
    keywords = {"weights": "w", "cluster": "site"}
    model = build_long_model(incomplete, missing="drop", **keywords)
    assert_same(
        compute_bounds(model),
        compute_bounds(build_long_model(data[data.id >= 9], **keywords)),
    )
    assert "9 more dropped for missing values" in get_summary_text(model)
    with pytest.raises(cs.ConfsensError, match=f"'{column}' is missing at episode"):
        build_long_model(incomplete, **keywords)


def simulate_censoring(n):
    """Simulate long data in which low `x` raises the probability of censoring."""
    data = simulate_visits(n)
    retention = expit(1.5 + data.x)
    lost = np.random.default_rng(1).random(len(data)) > retention
    data = data.assign(
        lost=lost, y=data.y.mask(lost), p=np.where(lost, 1 - retention, retention)
    )
    return data[data.groupby("id").lost.cumsum() == data.lost]


@allow_warnings("dropped_episodes")
@pytest.mark.parametrize(
    "censoring", ["lost ~ x", cs.pooled("lost ~ x + a"), cs.logged("lost", "p")]
)
def test_censoring_model_corrects_informative_censoring(censoring):
    data, truth = simulate_censoring(20_000), 1 + 1.5 + 1.75
    model = build_long_model(data, outcome="y ~ 1", censoring=censoring)
    table = cs.policy_value(model, {"all": 1, "seen": cs.observed()}).tidy()
    observed_value = simulate_visits(20_000).y.sum() / 20_000
    assert (abs(table.estimate - [truth, observed_value]) < 3 * table.std_error).all()
    complete_case_model = build_long_model(data, terminal=True, missing="drop")
    assert estimate_value(complete_case_model, 1) > truth + 5 * table.std_error[0]


@allow_warnings("few_tail_episodes", "small_ess")
def test_censoring_agrees_across_layouts():
    data = simulate_censoring(400)
    wide = build_model(
        pivot_to_wide(data),
        ["a1 ~ x1", "a2 ~ x2 + a1", "a3 ~ x3 + a2"],
        ["y1 ~ x1", "y2 ~ x2", "y3 ~ x3"],
        censoring=["lost1 ~ x1", "lost2 ~ x2", "lost3 ~ x3"],
        returns="sum",
    )
    assert_same(
        compute_bounds(wide),
        compute_bounds(build_long_model(data, censoring="lost ~ x")),
    )


@allow_warnings("few_tail_episodes", "small_ess")
def test_outcomes_of_censored_rows_are_ignored():
    data = simulate_censoring(400)
    assert_same(
        compute_bounds(build_long_model(data.fillna({"y": 999}), censoring="lost ~ x")),
        compute_bounds(build_long_model(data, censoring="lost ~ x")),
    )


@pytest.mark.parametrize(
    ("columns", "keywords", "message"),
    [
        ({"n": -VISITS.n}, {"weights": "n"}, "-1 at episode 1.*non-negative"),
        ({"n": np.inf}, {"weights": "n"}, "finite"),
        ({"n": 0}, {"weights": "n"}, "Every episode has a weight of 0"),
        ({}, {"weights": "t"}, "Weights must be constant within an episode"),
        ({}, {"weights": VISITS.n}, "Expected a column name"),
        ({}, {"cluster": "t"}, "Clusters must be constant within an episode"),
        ({"n": 1}, {"cluster": "n"}, "one cluster"),
        ({}, {"cluster": "n"}, "5 folds need at least 5 clusters"),
        ({"x": np.nan}, {"missing": "drop"}, "Every episode has a missing value"),
        ({"lost": VISITS.t == 1}, {"censoring": "lost ~ x"}, "has a later decision"),
        (
            {"lost": VISITS.t == 3},
            {"censoring": "lost ~ x"},
            "Every episode is censored",
        ),
        ({"lost": 2}, {"censoring": "lost ~ x"}, "must be 0 or 1"),
        ({"lost": 0}, {"censoring": "lost ~ y"}, "future"),
        ({}, {"family": "binomial"}, "between 0 and 1"),
    ],
)
def test_invalid_sample_raises(columns, keywords, message):
    with pytest.raises(cs.ConfsensError, match=message):
        build_long_model(VISITS.assign(**columns), **keywords)

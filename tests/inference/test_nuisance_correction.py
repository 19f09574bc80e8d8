"""Standard errors that include the nuisance fits, against the jackknife of refits."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.linear_model import LinearRegression, LogisticRegression

import confsens as cs
from confsens.models.propensity_influence import PropensityGradient, PropensityInfluence
from tests.expected_warnings import allow_warnings

pytestmark = allow_warnings(
    "basis_misfit", "few_tail_episodes", "mean_weight", "heavy_tail"
)
ESTIMATORS = ["dr", "ipw", "wis", "regression"]
CLUSTER_COUNT = 40


def simulate_visits(steps, is_censored=False, n=4000):
    """The propensity and the mean are quadratic in x, so linear formulas are wrong."""
    rng, frames = np.random.default_rng(0), []
    x, is_present = rng.uniform(-2, 2, n), np.ones(n, dtype=bool)
    for t in range(steps):
        a = 1 * (rng.random(n) < expit(0.6 * x**2 + 0.3 * x - 0.7))
        is_lost = is_censored & (rng.random(n) < expit(x - 2))
        y = np.where(is_lost, np.nan, 10 + a + x + x**2 + rng.normal(size=n))
        frame = {"id": range(n), "t": t, "x": x, "a": a, "y": y, "lost": 1 * is_lost}
        frames.append(pd.DataFrame(frame)[is_present])
        x, is_present = 0.5 * x + rng.uniform(-1, 1, n), is_present & ~is_lost
    return pd.concat(frames).assign(site=lambda d: d.id % CLUSTER_COUNT)


def build_model(data, **settings):
    settings = {"episode": "id", "time": "t", "cluster": "site", **settings}
    return cs.DecisionModel(data, "a ~ x", "y ~ x", folds=1, **settings)


def assert_matches_jackknife(data, run_analysis, value, std_error, **settings):
    def compute_table(rows):
        return run_analysis(build_model(rows, **settings), n_boot=0).tidy()

    values = [compute_table(data[data.site != s])[value] for s in range(CLUSTER_COUNT)]
    expected = np.std(values, axis=0) * np.sqrt(CLUSTER_COUNT - 1)
    np.testing.assert_allclose(compute_table(data)[std_error], expected, rtol=0.03)


@pytest.mark.parametrize(
    ("steps", "censoring"), [(1, None), (3, None), (2, "lost ~ x")]
)
def test_value_standard_errors_match_jackknife(steps, censoring):
    assert_matches_jackknife(
        simulate_visits(steps, bool(censoring)),
        partial(cs.policy_value, policies=cs.always(1), estimator=ESTIMATORS),
        "estimate",
        "std_error",
        censoring=censoring,
    )


@pytest.mark.parametrize("options", [{}, {"target": "treated"}, {"by": "~ x"}], ids=str)
def test_effect_standard_errors_match_jackknife(options):
    estimate_effect = partial(cs.treatment_effect, treated=1, control=0, **options)
    assert_matches_jackknife(
        simulate_visits(1), estimate_effect, "estimate", "std_error_lower"
    )


@pytest.mark.parametrize(("steps", "confounded"), [(1, 1), (2, 1), (2, 2)])
@pytest.mark.slow
def test_published_bound_standard_errors_match_jackknife(steps, confounded):
    options = {"gamma": 2, "confounded": confounded, "solver": "newton"}
    compute_bounds = partial(
        cs.policy_bounds, policies=cs.always(1), bound=["naive", "namkoong"], **options
    )
    assert_matches_jackknife(
        simulate_visits(steps), compute_bounds, "lower", "std_error_lower"
    )


def test_marginal_naive_standard_error_matches_jackknife():
    options = {"gamma": 2, "confounded": "all", "sensitivity_model": "marginal"}
    compute_bounds = partial(
        cs.policy_bounds, policies=cs.always(1), bound="naive", **options
    )
    assert_matches_jackknife(
        simulate_visits(2), compute_bounds, "lower", "std_error_lower"
    )


def test_estimator_outcome_with_wrong_propensity_matches_formula_standard_error():
    rng = np.random.default_rng(0)
    x = rng.normal(size=4000)
    a = 1 * (rng.random(4000) < expit(1.5 * x))
    data = pd.DataFrame({"x": x, "a": a, "y": x + rng.normal(size=4000)})
    actual, expected = (
        cs.treatment_effect(cs.DecisionModel(data, "a ~ 1", outcome, folds=1), 1, 0)
        .tidy()
        .std_error_lower.item()
        for outcome in (cs.sklearn("y ~ x", LinearRegression()), "y ~ x")
    )
    assert actual == pytest.approx(expected, rel=0.02)


def test_namkoong_interval_does_not_depend_on_outcome_origin():
    data = simulate_visits(1)
    original, shifted = (
        cs.policy_bounds(
            build_model(data.assign(y=data.y + c)), cs.always(1), 2, bound="namkoong"
        )
        .tidy()
        .eval("ci_upper - ci_lower")
        .item()
        for c in (0, 1e4)
    )
    assert shifted == pytest.approx(original, rel=0.05)


def test_weighting_with_estimator_propensity_requires_refits():
    propensity = cs.sklearn("a ~ x", LogisticRegression())
    model = cs.DecisionModel(simulate_visits(1, n=400), propensity, "y ~ x")
    with pytest.raises(cs.ConfsensError, match="scikit-learn"):
        cs.policy_value(model, cs.always(1), "ipw", bootstrap="scores")


@pytest.mark.parametrize("terms", ["x", "1", "x + C(site)"])
def test_a_folds_own_propensity_gradient_counts_less(terms):
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(3000, 2)), columns=["x", "y"])
    data["a"], data["site"] = rng.integers(3, size=3000), rng.integers(20, size=3000)
    fits = cs.DecisionModel(data, f"a ~ {terms}", "y ~ 1", folds=3).fits
    influence, split = PropensityInfluence(fits), fits.splits[0]
    taken, other = rng.normal(size=(2, 2, 3000))

    def build_gradient(weights):
        return PropensityGradient({0: taken * weights}, {}, {(0, 1): other * weights})

    actual = influence.compute_influence(build_gradient(1), 2, split)
    for fold in range(3):
        expected = influence.compute_influence(
            build_gradient(np.where(split == fold, 0.75, 1.125)), 2
        )
        assert actual[:, split == fold] == pytest.approx(expected[:, split == fold])

"""Fitted propensities, tested through the IPW estimate."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy.special import softmax

import confsens as cs
from tests.expected_warnings import allow_warnings
from tests.oracles.samples import compute_bounds, estimate_value

TERMS = "x + C(site)"


def simulate_visits(n_actions, n=400):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"id": np.tile(np.arange(n), 2), "t": np.repeat([1, 2], n)})
    data["x"], data["site"] = rng.normal(size=2 * n), rng.integers(3, size=2 * n)
    log_odds = np.outer(0.3 * data.x * data.t + 0.2 * data.site, np.arange(n_actions))
    data["a"] = (rng.random((2 * n, 1)) > softmax(log_odds, 1).cumsum(1)).sum(1)
    data["y"] = rng.normal(1, size=2 * n)
    return data.assign(w=rng.integers(1, 4, n)[data.id])


def select_observed_propensity(data, p):
    """Return the probability of the observed action, given `p` = P(a = 1)."""
    return pd.Series(np.where(data.a, p, 1 - p), data.index)


def fit_logit(data, terms):
    p = smf.logit(f"a ~ {terms}", data).fit(disp=False).predict()
    return select_observed_propensity(data, p)


def fit_weighted_glm(data, terms):
    family = sm.families.Binomial()
    p = smf.glm(f"a ~ {terms}", data, family=family, var_weights=data.w).fit().mu
    return select_observed_propensity(data, p)


def fit_multinomial(data, terms):
    p = smf.mnlogit(f"a ~ {terms}", data).fit(disp=False).predict()
    return pd.Series(p[np.arange(len(data)), data.a], data.index)


def fit_replicated_multinomial(data, terms):
    return (
        fit_multinomial(data.loc[data.index.repeat(data.w)], terms)
        .groupby(level=0)
        .max()
    )


@pytest.mark.parametrize("terms", [TERMS, "C(site)", "1"])
@pytest.mark.parametrize("is_pooled", [False, True], ids=["by step", "pooled"])
@pytest.mark.parametrize(
    ("n_actions", "weights", "fit"),
    [
        (2, None, fit_logit),
        (2, "w", fit_weighted_glm),
        (3, None, fit_multinomial),
        (3, "w", fit_replicated_multinomial),
    ],
)
def test_propensities_equal_statsmodels(n_actions, weights, fit, is_pooled, terms):
    data, formula = simulate_visits(n_actions), f"a ~ {terms}"
    parts = [data] if is_pooled else [part for _, part in data.groupby("t")]
    data["rho"] = 1 / n_actions / pd.concat([fit(part, terms) for part in parts])
    episodes = data.groupby("id").agg({"rho": "prod", "y": "sum", "w": "first"})
    expected = np.average(
        episodes.rho * episodes.y, weights=episodes.w if weights else None
    )
    model = cs.DecisionModel(
        data,
        cs.pooled(formula) if is_pooled else formula,
        "y ~ 1",
        episode="id",
        time="t",
        weights=weights,
    )
    uniform = cs.stochastic(dict.fromkeys(range(n_actions), 1 / n_actions))
    assert estimate_value(model, uniform, "ipw") == pytest.approx(expected, rel=1e-7)


@allow_warnings("few_tail_episodes")
def test_complete_separation_gives_propensity_one():
    data = simulate_visits(2).assign(a=lambda d: (d.x > 0.2).astype(int))
    model = cs.DecisionModel(data, "a ~ x", "y ~ x")
    behaviour_policy = cs.rule("x > 0.2", 1, 0)
    assert estimate_value(model, behaviour_policy, "ipw") == pytest.approx(
        data.y.mean(), rel=1e-9
    )
    np.testing.assert_allclose(
        compute_bounds(model, behaviour_policy, 5), data.y.mean(), rtol=1e-9
    )
    with pytest.raises(cs.ConfsensError, match="extrapolate"):
        estimate_value(model, cs.always(1))


def test_separated_site_does_not_affect_other_sites():
    data = simulate_visits(2)
    data.loc[data.site == 0, "a"] = 1
    propensity = fit_logit(data[data.site > 0], TERMS).reindex(data.index, fill_value=1)
    model = cs.DecisionModel(data, f"a ~ {TERMS}", "y ~ 1")
    expected = (data.a * data.y / propensity).mean()
    assert estimate_value(model, cs.always(1), "ipw") == pytest.approx(
        expected, rel=1e-7
    )


@pytest.mark.parametrize("bound", ["tight", "namkoong", "naive"])
def test_gamma_has_no_effect_at_single_action_step(bound):
    data = simulate_visits(2)
    data.loc[data.t == 2, "a"] = 1
    model = cs.DecisionModel(data, "a ~ x", "y ~ x", episode="id", time="t")
    at_gamma_1, at_gamma_5 = compute_bounds(model, cs.always(1), [1, 5], 2, bound=bound)
    np.testing.assert_allclose(at_gamma_5, at_gamma_1, rtol=1e-10)


@allow_warnings("clipped_weights")
def test_min_propensity_clips_fitted_propensities():
    data = simulate_visits(2)
    model = cs.DecisionModel(data, f"a ~ {TERMS}", "y ~ 1", min_propensity=0.45)
    expected = (data.a * data.y / fit_logit(data, TERMS).clip(lower=0.45)).mean()
    assert estimate_value(model, cs.always(1), "ipw") == pytest.approx(
        expected, rel=1e-7
    )

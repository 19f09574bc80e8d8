"""Fitting many actions or folds as one batch gives the models of fitting each alone."""

import numpy as np
import pandas as pd
import pytest

import confsens as cs
from confsens.models import regressions as action_fits
from tests.expected_warnings import allow_warnings


@allow_warnings("small_ess", "heavy_tail")
@pytest.mark.parametrize("response", ["y", "I(y > 0)", "I(y > 2.5)"])
@pytest.mark.parametrize("terms", ["x + z", "x + C(site)", "C(site)"])
def test_a_batch_equals_separate_fits(response, terms, monkeypatch):
    rng, shares = np.random.default_rng(0), np.array([0.5, 0.25, 0.12, 0.1, 0.03])
    data = pd.DataFrame(rng.normal(size=(300, 3)), columns=["x", "z", "y"])
    data["a"], data["w"] = rng.choice(5, 300, p=shares), rng.integers(1, 4, 300)
    data["site"] = rng.choice(list("abc"), 300, p=[0.6, 0.33, 0.07])
    data["y"] += data.x**2 - 1
    model = cs.DecisionModel(
        data, "a ~ 1", f"{response} ~ {terms}", weights="w", repeats=1
    )
    policy = cs.stochastic(dict.fromkeys(range(5), 0.2))
    actual = cs.policy_value(model, policy).get_scores()
    monkeypatch.setattr(action_fits, "MIN_MEMBERS", np.inf)
    expected = cs.policy_value(model, policy).get_scores()
    assert actual.to_numpy() == pytest.approx(expected.to_numpy(), abs=1e-6)


@allow_warnings("small_ess", "heavy_tail")
@pytest.mark.parametrize("estimator", ["dr", "wdr"])
@pytest.mark.parametrize("response", ["y", "I(y > 1.5)"])
@pytest.mark.parametrize("terms", ["x", "C(site) + C(ward)"])
@pytest.mark.slow
def test_a_batch_of_folds_equals_separate_fits(estimator, response, terms, monkeypatch):
    """Some folds lack a cell of the two factors, where a hinge is then aliased."""
    rng = np.random.default_rng(1)
    data = pd.DataFrame(rng.normal(size=(400, 2)), columns=["x", "y"])
    data = data.assign(id=np.arange(400) // 2, t=np.arange(400) % 2)
    data["site"], data["ward"] = rng.choice(2, (2, 400), p=[0.87, 0.13])
    data["a"] = rng.integers(2, size=400)
    model = cs.DecisionModel(
        data, "a ~ 1", f"{response} ~ {terms}", episode="id", time="t"
    )
    policy = cs.stochastic({0: 0.3, 1: 0.7})
    actual = cs.policy_value(model, policy, estimator).get_scores()
    monkeypatch.setattr(action_fits, "MIN_MEMBERS", np.inf)
    expected = cs.policy_value(model, policy, estimator).get_scores()
    assert actual.to_numpy() == pytest.approx(expected.to_numpy(), abs=1e-6)

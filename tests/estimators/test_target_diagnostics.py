"""Overlap and balance in a target population, for a policy with two decisions."""

import numpy as np
import pandas as pd
import pytest

import confsens as cs
from confsens.data.covariates import BalanceTerms
from confsens.data.episodes import StepPolicy
from confsens.diagnostics.balance import measure_balance
from confsens.diagnostics.overlap import diagnose_policy
from confsens.estimators.weights import Weights

# At step 1, action 0 with probability 0.6, and else that of the treated. Then action 1.
POLICY = (StepPolicy({0: 0.6}, observed_probability=0.4), StepPolicy({1: 1.0}))


@pytest.fixture(scope="module")
def model():
    """Saturated propensities, so that the weights balance exactly."""
    rng = np.random.default_rng(0)
    episode, time = np.divmod(np.arange(2000), 2)
    data = pd.DataFrame({"id": episode, "t": time, "x": episode % 2})
    data["a"] = 1 * (rng.random(len(data)) < 0.3 + 0.4 * data.x)
    data["r"] = rng.normal(size=len(data))
    propensity = "a ~ C(x):C(lag(a, initial=0))"
    return cs.DecisionModel(data, propensity, "r ~ x", episode="id", time="t", folds=1)


def assert_diagnostics(model, expected_weights, is_treated=None, population=None):
    fits = model.fits
    steps, findings = diagnose_policy(
        "policy", fits, model.outcome, POLICY, (), is_treated, population
    )
    assert not findings
    assert [step.mean_weight for step in steps] == pytest.approx([1, 1])
    assert steps[-1].followers == np.count_nonzero(expected_weights > 1e-9)
    share = 1 if population is None else population.mean()
    assert steps[-1].max_weight == pytest.approx(expected_weights.max() * share)
    assert steps[-1].ess == pytest.approx(
        expected_weights.sum() ** 2 / (expected_weights @ expected_weights)
    )
    terms = BalanceTerms(model.context, "~ x")
    table = measure_balance(
        fits, terms, {"policy": POLICY}, is_treated, population=population
    )
    np.testing.assert_allclose(table.smd_after, [0, 0], atol=1e-9)


def test_weights_among_the_treated(model):
    is_treated = model.fits.steps[0].actions == 1
    observed_first = (StepPolicy({}, observed_probability=1.0), POLICY[1])
    expected = Weights(model.fits, POLICY).final
    expected = expected - ~is_treated * Weights(model.fits, observed_first).final
    assert_diagnostics(model, expected / is_treated.mean(), is_treated=is_treated)


def test_weights_in_a_population(model):
    is_member = model.fits.propensities[0].by_action[1] > 0.5
    expected = Weights(model.fits, POLICY).final * is_member / is_member.mean()
    assert_diagnostics(model, expected, population=is_member)

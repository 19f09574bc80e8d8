"""Occupancy weights, against shares that have a closed form."""

import numpy as np
import pandas as pd
import pytest

import confsens as cs
from confsens.data.features import read_covariates
from confsens.learning.cut_search import bin_features
from confsens.learning.occupancy import Occupancy
from confsens.learning.rules import DEFER


def build_occupancy(data, is_training=True, **options):
    """Return the first step's occupancy, and the stacked values of x."""
    model = cs.DecisionModel(
        data, "a ~ 1", "r ~ x", episode="id", time="t", folds=1, **options
    )
    values = [read_covariates(model.context, t)[1] for t in range(data.t.nunique())]
    covariates = [bin_features(x, np.zeros(len(x), bool)) for x in values]
    occupancy = Occupancy.from_episodes(model.fits, covariates, is_training)
    return occupancy, np.hstack(values)[0]


def test_weights_follow_a_markov_chain_with_deferral_and_censoring():
    rng, n, frames = np.random.default_rng(0), 4_000, []
    probabilities = np.array([[0.3, 0.1], [0.9, 0.4]])  # of x = 1, given x and a
    x, is_active = rng.integers(2, size=n), np.ones(n, bool)
    for t in range(5):
        a, lost = rng.binomial(1, 0.3, n), rng.binomial(1, 0.02 + 0.3 * x)
        rows = pd.DataFrame({"id": range(n), "t": t, "x": x, "a": a, "lost": lost})
        frames.append(rows.assign(r=np.where(lost, np.nan, a))[is_active])
        x, is_active = rng.binomial(1, probabilities[x, a]), is_active & (lost == 0)
    occupancy, x = build_occupancy(pd.concat(frames), censoring="lost ~ x")
    weights = occupancy.compute_stacked_weights(np.where(x == 1, 0, DEFER))
    shares = [0.5]
    for _ in range(4):
        shares.append(0.9 * shares[-1] + (0.7 * 0.3 + 0.3 * 0.1) * (1 - shares[-1]))
    assert weights.sum() == pytest.approx(5 * n, rel=1e-3)
    assert np.average(x, weights=weights) == pytest.approx(np.mean(shares), abs=0.02)


def test_large_sample_keeps_an_effect_that_skips_a_step():
    # The first action sets x at step 3, and no covariate of step 2 shows it.
    rng, n = np.random.default_rng(0), 24_000
    a, x = rng.integers(2, size=(2, 3, n))
    x[2] = a[0]
    t, episode = np.mgrid[:3, :n].reshape(2, -1)
    data = pd.DataFrame({"id": episode, "t": t, "x": x.ravel(), "a": a.ravel()})
    is_training = np.arange(n) % 2 == 0
    occupancy, x = build_occupancy(data.assign(r=data.x), is_training)
    weights = occupancy.compute_stacked_weights(np.ones(3 * n, int)).reshape(3, n)
    assert np.average(x[-n:], weights=weights[2]) > 0.99
    assert ((weights > 0) == is_training).all()

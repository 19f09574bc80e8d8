"""The default number of folds."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression, LogisticRegression

import confsens as cs

ROW_COUNT = 16_000


@pytest.fixture(scope="module")
def data():
    rng, index = np.random.default_rng(0), np.arange(ROW_COUNT)
    x, noise = rng.normal(size=(2, ROW_COUNT))
    is_rare = rng.random(ROW_COUNT) < 0.1
    columns = {"x": x, "a": index % 2, "y": x + noise, "rare": is_rare.astype(int)}
    return pd.DataFrame(columns).assign(
        site=index // 160,
        w=1 + 50 * is_rare,
        months=rng.exponential(size=ROW_COUNT),
        died=1,
        lost=(rng.random(ROW_COUNT) < 0.5).astype(int),
    )


def count_folds(data, propensity="a ~ x", outcome="y ~ x", **options):
    model = cs.DecisionModel(data, propensity, outcome, **options)
    return model.fits.splits[0].max() + 1


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, 2),
        ({"outcome": "Surv(months, died) ~ x"}, 2),
        ({"folds": 3}, 3),
        ({"folds": 5}, 5),
        ({"propensity": "rare ~ x"}, 5),
        ({"outcome": "rare ~ x"}, 5),
        ({"outcome": "I(rare * y) ~ x"}, 5),
        ({"outcome": "Surv(months, rare) ~ x"}, 5),
        ({"outcome": "Surv(months, died) ~ x", "horizon": 0.1}, 5),
        ({"outcome": "y ~ x + C(site)"}, 5),
        ({"cluster": "site"}, 5),
        ({"weights": "w"}, 5),
        ({"censoring": "lost ~ x"}, 5),
        ({"outcome": cs.sklearn("y ~ x", LinearRegression())}, 5),
        ({"propensity": cs.sklearn("a ~ x", LogisticRegression())}, 5),
    ],
)
def test_two_folds_need_many_rows_for_each_coefficient(data, arguments, expected):
    assert count_folds(data, **arguments) == expected


def test_a_small_sample_keeps_five_folds(data):
    assert count_folds(data[:8_000]) == 5


@pytest.mark.parametrize(("late_count", "expected"), [(ROW_COUNT, 2), (500, 5)])
def test_the_smallest_step_decides(data, late_count, expected):
    steps = [data.assign(t=1), data[:late_count].assign(t=2, y=lambda d: d.y + 1)]
    visits = pd.concat(steps).reset_index(names="id")
    assert count_folds(visits, episode="id", time="t", terminal=True) == expected


def test_imputations_are_compared_by_their_declared_folds(data):
    frames = [data, data.assign(y=data.y * (data.y > 0.3))]
    assert [count_folds(frame) for frame in frames] == [2, 5]

    def estimate_effect(frame, **options):
        model = cs.DecisionModel(frame, "a ~ x", "y ~ x", **options)
        return cs.treatment_effect(model, 1, 0)

    first, second = map(estimate_effect, frames)
    cs.pool_imputations([first, second])
    with pytest.raises(cs.ConfsensError, match="folds"):
        cs.pool_imputations([first, estimate_effect(frames[1], folds=2)])

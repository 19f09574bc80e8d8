"""The content order of episodes, which determines folds and bootstrap weights."""

import numpy as np
import pandas as pd
import pytest

from confsens.data.sample import compute_content_order
from tests.data.helpers import (
    build_long_model,
    build_model,
    simulate_cohort,
    simulate_visits,
)

DISCRETE = simulate_cohort().assign(
    x=lambda d: (d.x > 0) * 1,
    k=lambda d: d.k % 2,
    y=lambda d: d.y.round(),
    z=range(200),
)


def get_ordered_values(model, column):
    history = model.context.history
    return history.frame[column].to_numpy()[history.timeline.rows[0]].tolist()


@pytest.mark.parametrize("level_count", [2, 50, 10_000])
def test_order_matches_lexsort(level_count):
    rng = np.random.default_rng(0)
    lengths, columns = (
        rng.integers(3, size=5_000),
        rng.integers(level_count, size=(70, 5_000)),
    )
    actual = compute_content_order(lengths, [(slice(None), c) for c in columns])
    np.testing.assert_array_equal(actual, np.lexsort([*columns[::-1], -lengths]))


@pytest.mark.parametrize(
    "convert",
    [
        lambda d: d.sample(frac=1, random_state=0).reset_index(drop=True),
        lambda d: d.astype({"x": bool, "k": "int8", "a": float}),
        lambda d: d.astype(object),
        lambda d: d.convert_dtypes(dtype_backend="pyarrow"),
        lambda d: d.assign(g=pd.Categorical(d.g, ["west", "moon", "south", "north"])),
        lambda d: d.assign(k=pd.Categorical(d.k, [1, 0])),
        lambda d: d.assign(y=1e6 + 0.1 * d.y),
    ],
)
def test_order_of_discrete_data_is_invariant_to_representation(convert):
    actual = get_ordered_values(build_model(convert(DISCRETE)), "z")
    assert actual == get_ordered_values(build_model(DISCRETE), "z")


@pytest.mark.parametrize(
    "edit",
    [
        lambda d: d.assign(y=d.y.mask(d.index == 3, 1e3)),
        lambda d: d.assign(y=-d.y),
        lambda d: d.assign(a=1 - d.a),
    ],
)
def test_distinct_covariates_determine_order(edit):
    data = simulate_visits(uneven=True)
    data.loc[data.t == 1, "x"] = 0.0  # ties that lag(a) or lag(y) would break first
    data = data[data.id.duplicated(keep=False)].reset_index(drop=True)
    actual, expected = (
        build_long_model(frame, "a ~ lag(a) + lag(y) + x", terminal=True)
        for frame in (edit(data), data)
    )
    assert get_ordered_values(actual, "id") == get_ordered_values(expected, "id")


def test_order_is_invariant_to_episode_ids_used_as_clusters():
    data = DISCRETE.assign(t=1)
    actual, expected = (
        build_long_model(data.assign(id=ids), "a ~ x", cluster="id")
        for ids in (-data.z, data.z)
    )
    assert get_ordered_values(actual, "z") == get_ordered_values(expected, "z")

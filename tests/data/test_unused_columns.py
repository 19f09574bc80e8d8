"""A column that nothing reads has no effect, whatever its type."""

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import confsens as cs
from confsens.formula import frames
from tests.data.helpers import assert_same, build_model, estimate_value, simulate_cohort

# Discrete model columns leave ties, which the episode order breaks by other columns.
DATA = simulate_cohort(300).assign(y=lambda d: 1 * (d.y > 2))
POLARS = pl.from_pandas(DATA).with_columns(
    extra=pl.concat_list("g", "g"),
    record=pl.struct("g", "k"),
    clock=pl.col("k").cast(pl.Time),
    vector=pl.concat_list("x", "z"),
)
FRAMES = {
    "polars": POLARS.with_columns(extra=pl.col("k").cast(pl.Int128)),
    "arrow": pa.table(POLARS),
    "pandas": pa.table(POLARS).to_pandas(types_mapper=pd.ArrowDtype),
}


def build_discrete_model(data):
    return build_model(data, "a ~ g", "y ~ g", folds=1)


@pytest.mark.parametrize("name", FRAMES)
def test_column_of_an_unsupported_type_raises_only_if_it_is_used(name):
    model = build_discrete_model(FRAMES[name])
    expected = estimate_value(build_discrete_model(DATA), cs.rule("x > 0", 1, 0))
    for policy in (
        cs.rule("x > 0", 1, 0),
        lambda rows: rows.vector.map(lambda vector: vector[0]) > 0,
    ):
        assert_same(estimate_value(model, policy), expected)
    assert cs.diagnose(model, cs.always(1)).summary().as_text()
    with pytest.raises(cs.ConfsensError, match=r"'extra'.*cannot be converted"):
        estimate_value(model, cs.rule("extra > 0", 1, 0))


@pytest.mark.parametrize("name", FRAMES)
def test_predict_converts_only_the_feature_columns(name, monkeypatch):
    policy = cs.learn_policy(build_discrete_model(DATA), "~ g", depth=1, n_boot=0)
    converted, convert_column = [], frames._convert_arrow_column

    def record_conversion(column):
        converted.append(column)
        return convert_column(column)

    monkeypatch.setattr(frames, "_convert_arrow_column", record_conversion)
    pd.testing.assert_series_equal(policy.predict(FRAMES[name]), policy.predict(DATA))
    assert len(converted) == 1


def test_arrow_table_keeps_its_pandas_index():
    data = DATA.set_axis(DATA.index * 2 + 1)
    frame = frames.coerce_frame(pa.Table.from_pandas(data), "data")
    pd.testing.assert_frame_equal(frame, data)
    data = data.set_axis([f"row {index}" for index in data.index // 4])
    frame = frames.coerce_frame(pa.Table.from_pandas(data), "data")
    assert frame.index.tolist() == data.index.tolist()

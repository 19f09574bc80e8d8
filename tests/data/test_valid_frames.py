"""Every valid representation of a data set gives the clean result, with no error."""

from decimal import Decimal
from functools import cache

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st

import confsens as cs
from tests.data.helpers import assert_same, build_model, simulate_visits


def convert_to_arrow(values, arrow_type):
    array = pa.array(values.tolist(), arrow_type)
    return pd.Series(pd.arrays.ArrowExtensionArray(array))


def convert_to_polars(frame):
    result = pl.from_arrow(pa.Table.from_pandas(frame, preserve_index=False))
    if frame.t.dtype == "category":  # only an Enum keeps the order
        return result.cast({"t": pl.Enum(frame.t.cat.categories.tolist())})
    return result


def build_converters(*dtypes):
    return [lambda values, dtype=dtype: values.astype(dtype) for dtype in dtypes]


FLOAT_CONVERTERS = [
    *build_converters(
        float, "float32", "Float32", "Float64", "double[pyarrow]", object
    ),
    lambda values: values.map(Decimal),
]
TEXT_CONVERTERS = [
    *build_converters("str", object, "string[python]"),
    lambda values: convert_to_arrow(values, pa.string_view()),
]
CATEGORICAL_CONVERTERS = [
    lambda values: values.astype("category").cat.add_categories("unused"),
    lambda values: convert_to_arrow(values, pa.dictionary(pa.int8(), pa.string())),
]
ID_CONVERTERS = [
    *build_converters("int16", float, "Int64", "category"),
    lambda ids: ids.astype("uint64") + np.uint64(2**63),
    lambda ids: ids.map(lambda x: Decimal(10**20 + x)),
    lambda ids: "P-" + ids.astype(str),
    lambda ids: ids.map(lambda x: f"{'qQ'[x % 2]}{x // 2}").astype("category"),
    lambda ids: pd.to_datetime(ids, unit="D"),
]
TIME_CONVERTERS = [
    lambda times: 8 * times - 6,
    lambda times: (times / 10).astype("float32"),
    lambda times: pd.to_datetime(times, unit="D", utc=True),
    lambda times: pd.to_timedelta(times, unit="h"),
    lambda times: pd.Categorical.from_codes(times - 1, ["pre", "post"], ordered=True),
]
ACTIONS = [
    ([0, 1], "int8"),
    ([False, True], "boolean"),
    (["placebo", "drug"], "str"),
    (["t", "T"], "category"),
    ([0.1, 0.7], "float32"),
]
TEXT_LABELS = [["u", "v", "w"], ["A", "A*", "B"], ["Pena", "Peña", "<5"]]
CATEGORICAL_LABELS = [["TT", "Tt", "tt"], ["NA", "EU", "EU "], ["1", "01", "1.0"]]
NAMES = ["x", "µg", "Intercept", "C", "lag", "base.line", "dose (mg)", "年齢", "class"]
INDEX_BUILDERS = [
    lambda frame: frame,
    lambda frame: frame.reset_index(drop=True),
    lambda frame: frame.set_axis(frame.index % 7),
    lambda frame: frame.set_axis("r" + frame.index.astype(str)),
    lambda frame: frame.set_axis(pd.MultiIndex.from_arrays(divmod(frame.index, 2))),
    convert_to_polars,
]

CLEAN = simulate_visits(300, 2).assign(
    x=lambda d: (d.x * 2**16).round() / 2**16,  # exact in float32
    y=lambda d: (d.y * 2**16).round() / 2**16,
    g=lambda d: d.id % 3,
    site=lambda d: d.id % 50,
)


def compute_results(frame, name, group_term, group, actions):
    """Return estimates and standard errors, which use every column."""
    term = f"Q({name!r})" if name in ("dose (mg)", "class") else name
    control, treated = actions
    model = build_model(
        frame,
        f"a ~ {term} + {group_term} + C(lag(a))",
        f"y ~ {term} * {group_term}",
        episode="id",
        time="t",
        cluster="site",
        folds=1,  # relabelling may change the folds
    )
    policies = {
        "rule": cs.rule(f"{term} > 0 or g == {group!r}", treated, control),
        "function": lambda rows: pd.Series(np.where(rows[name] > 0, treated, control)),
    }
    return cs.policy_value(model, policies, n_boot=0).tidy()[["estimate", "std_error"]]


@cache
def compute_clean_results():
    return compute_results(CLEAN, "x", "C(g)", 1, [0, 1])


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.data())
def test_valid_frame_gives_clean_results(data):
    def draw_from(options):
        return options[data.draw(st.integers(0, len(options) - 1))]

    labels = draw_from(TEXT_LABELS + CATEGORICAL_LABELS)
    converters = CATEGORICAL_CONVERTERS
    if labels in TEXT_LABELS:
        converters = converters + TEXT_CONVERTERS
    (actions, action_dtype), name = draw_from(ACTIONS), draw_from(NAMES)
    frame = CLEAN.sample(frac=1, random_state=data.draw(st.integers(0, 99)))
    index, frame = frame.index, frame.reset_index(drop=True)
    columns = {
        "id": draw_from(ID_CONVERTERS)(frame.id),
        "site": draw_from(ID_CONVERTERS)(frame.site),
        "t": draw_from(TIME_CONVERTERS)(frame.t),
        name: draw_from(FLOAT_CONVERTERS)(frame.x),
        "y": draw_from(FLOAT_CONVERTERS)(frame.y),
        "g": draw_from(converters)(frame.g.map(dict(enumerate(labels)))),
        "a": frame.a.map(dict(enumerate(actions))).astype(action_dtype),
    }
    frame = draw_from(INDEX_BUILDERS)(pd.DataFrame(columns).set_axis(index))
    actual = compute_results(frame, name, draw_from(["g", "C(g)"]), labels[1], actions)
    assert_same(actual, compute_clean_results())

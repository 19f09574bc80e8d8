"""Identifiers, labels, names and float32 values reach expressions unchanged."""

import unicodedata
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import confsens as cs
from tests.data.helpers import (
    assert_same,
    build_long_model,
    build_model,
    estimate_value,
    simulate_cohort,
    simulate_visits,
)

DATA = simulate_cohort(400).assign(level=lambda d: d.k % 3, site=lambda d: d.index % 40)
VISITS = simulate_visits(400, 2)
LARGE_ID_BUILDERS = {
    "uint64": lambda ids: ids.astype("uint64") + np.uint64(2**63),
    "object": lambda ids: ids.astype(object) + 10**25,
    "decimal": lambda ids: ids.map(lambda x: Decimal(10**19 + x)),
    "nullable": lambda ids: ids.astype("Int64") + 2**60,
    "arrow": lambda ids: ids.astype("int64[pyarrow]") + 2**60,
}


def estimate_with_outcome(data, outcome):
    model = cs.DecisionModel(data, "a ~ x", outcome, folds=1)
    return estimate_value(model, 1, "regression")


def assert_rule_matches_mask(data, condition, mask, build=build_model):
    model = build(data.assign(mask=mask))
    assert 0 < np.mean(mask) < 1
    assert_same(
        estimate_value(model, cs.rule(condition, 1, 0)),
        estimate_value(model, cs.rule("mask", 1, 0)),
    )


@pytest.mark.parametrize("build_ids", LARGE_ID_BUILDERS.values(), ids=LARGE_ID_BUILDERS)
def test_large_ids_stay_distinct(build_ids):
    visits = VISITS.assign(id=build_ids(VISITS.id), t=build_ids(VISITS.t))
    assert_same(
        estimate_value(build_long_model(visits), 1),
        estimate_value(build_long_model(VISITS), 1),
    )
    data = DATA.assign(site=build_ids(DATA.site).where(DATA.index > 0))
    if data.site.dtype == float:  # pandas itself converts uint64 with NaN
        data = DATA.assign(site=build_ids(DATA.site))
    model = build_model(data, cluster="site", missing="drop")
    assert len(set(model.fits.data.clusters)) == 40


@pytest.mark.parametrize("build_ids", LARGE_ID_BUILDERS.values(), ids=LARGE_ID_BUILDERS)
def test_large_ids_work_in_terms_rules_and_tables(build_ids):
    data = DATA.assign(level=build_ids(DATA.level))
    assert_same(
        estimate_with_outcome(data, "y ~ C(level)"),
        estimate_with_outcome(DATA, "y ~ C(level)"),
    )
    assert_rule_matches_mask(data, f"level == {data.level.max()}", DATA.level == 2)
    table = pd.DataFrame({"level": build_ids(pd.Series(range(3))), "do": [0, 1, 0]})
    assert_same(
        estimate_value(build_model(data), cs.from_table(table, "do", on="level")),
        estimate_value(build_model(DATA), cs.rule("level == 1", 1, 0)),
    )


def test_case_variants_in_ids_require_categorical_dtype():
    data = DATA.assign(site=[f"{'aA'[i % 2]}{i // 2}" for i in DATA.site])
    for keywords in ({"cluster": "site"}, {"outcome": "y ~ C(site)"}):
        with pytest.raises(cs.DataError, match=r"str\.lower.*astype\('category'\)"):
            build_model(data, **keywords)
    declared = data.astype({"site": "category"})
    assert len(set(build_model(declared, cluster="site").fits.data.clusters)) == 40
    assert_same(
        estimate_with_outcome(declared, "y ~ C(site)"),
        estimate_with_outcome(DATA, "y ~ C(site)"),
    )


@pytest.mark.parametrize("dtype", ["float32", "Float32", "float32[pyarrow]"])
@pytest.mark.parametrize(
    ("condition", "compute_mask"),
    [
        ("d.between(0.3, 0.7)", lambda d: d.between(0.3, 0.7)),
        ("d.le(0.3)", lambda d: d <= 0.3),
        ("np.isclose(d, 0.3, 0, 0)", lambda d: np.isclose(d, 0.3, 0, 0)),
        ("d / 3 == 0.7 / 3", lambda d: d / 3 == 0.7 / 3),
        ("d * 10 >= 7", lambda d: d * 10 >= 7),
    ],
)
def test_float32_rule_matches_pandas(dtype, condition, compute_mask):
    values = DATA.z.round(1).astype("float32")
    mask = compute_mask(values)
    assert_rule_matches_mask(DATA.assign(d=values.astype(dtype)), condition, mask)


def test_lag_keeps_float32_precision():
    data = VISITS.assign(d=VISITS.x.round(1).astype("float32"))
    mask = data.groupby("id").d.shift(fill_value=0.1) <= 0.1
    assert_rule_matches_mask(data, "lag(d, initial=0.1) <= 0.1", mask, build_long_model)


@pytest.mark.parametrize("dtypes", [["float32"], ["float16"], ["float32", "category"]])
def test_narrow_float_actions_equal_their_literals(dtypes):
    data = DATA.assign(a=np.where(DATA.a, 0.3, 0.1), half=0.5)
    for dtype in dtypes:
        data = data.astype({"a": dtype})
    propensity = cs.logged("a", {0.1: "half", 0.3: "half"})
    model = build_model(data, propensity, "y ~ z * C(a)")
    clean_model = build_model(
        DATA.assign(half=0.5), cs.logged("a", "half"), "y ~ z * C(a)"
    )
    assert model.actions == (0.1, 0.3)
    label = np.float32(0.3)
    for policy in (0.3, label, label.item(), lambda rows: np.full(len(rows), label)):
        assert_same(estimate_value(model, policy), estimate_value(clean_model, 1))


def test_float32_states_match_table_keys():
    table = pd.DataFrame({"level": [0.0, 0.1, 0.2], "do": [0, 1, 0]})
    model = build_model(DATA.assign(level=(DATA.level / 10).astype("float32")))
    assert_same(
        estimate_value(model, cs.from_table(table, "do", on="level")),
        estimate_value(model, cs.rule("level == 0.1", 1, 0)),
    )


@pytest.mark.parametrize("condition", ["rank > 1", "1 < rank", "rank >= 0"])
def test_ordered_numeric_categories_keep_their_order(condition):
    data = DATA.assign(rank=pd.Categorical(DATA.level, [2, 1, 0], ordered=True))
    assert_rule_matches_mask(data, condition, DATA.level == 0)


def test_lag_of_ordered_categories_requires_ranked_initial_value():
    data = VISITS.assign(rank=pd.Categorical(VISITS.id % 3, [2, 1, 0], ordered=True))
    mask = (data.t == 2) & (data.id % 3 == 0)
    assert_rule_matches_mask(data, "lag(rank, initial=2) > 1", mask, build_long_model)
    with pytest.raises(cs.FormulaError, match="not one of the ordered categories"):
        estimate_value(
            build_long_model(data), cs.rule("lag(rank, initial=9) > 1", 1, 0)
        )


def score_region(values):
    return values.map({"north": 1, "south": 7, "west": 2})


@pytest.mark.parametrize(
    ("term", "dtype"),
    [
        ("g.map({'north': 1, 'south': 7, 'west': 2})", "category"),
        ("I(2 * g.map({'north': 1, 'south': 7, 'west': 2}))", "str"),
        ("g.replace({'north': 1, 'south': 7, 'west': 2})", object),
        ("score_region(g)", "str"),
    ],
)
def test_text_mapped_to_numbers_is_numeric(term, dtype):
    assert_same(
        estimate_with_outcome(DATA.astype({"g": dtype}), f"y ~ {term}"),
        estimate_with_outcome(DATA.assign(s=score_region(DATA.g)), "y ~ s"),
    )


MONTHS = pd.to_datetime("2021-" + (DATA.level + 1).astype(str) + "-01")


@pytest.mark.parametrize(
    ("term", "values"),
    [
        ("C(v)", MONTHS),
        ("C(v)", MONTHS.dt.tz_localize("UTC")),
        ("C(v)", MONTHS.dt.date),
        ("C(v)", MONTHS.dt.to_period("M")),
        ("C(v)", MONTHS.astype("date32[pyarrow]")),
        ("C(v)", MONTHS - MONTHS.min()),
        ("C(v)", MONTHS.astype(str)),
        ("C(v.dt.month)", MONTHS),
        ("v", MONTHS.astype("category")),
        ("v", pd.Categorical.from_codes(DATA.level, ["B", "B*", "b"])),
        ("v", np.array(["Mendez", "Méndez", "Mèndez"])[DATA.level]),
        (
            "v",
            pd.arrays.ArrowExtensionArray(
                pa.array(np.array(["Rr", "RR", "rr"])[DATA.level]).dictionary_encode()
            ),
        ),
    ],
)
def test_declared_labels_are_taken_as_given(term, values):
    model = build_model(
        DATA.assign(v=values), f"a ~ x + {term}", f"y ~ {term}", folds=1
    )
    clean_model = build_model(DATA, "a ~ x + C(level)", "y ~ C(level)", folds=1)
    assert_same(estimate_value(model, 1), estimate_value(clean_model, 1))
    assert str(model.summary())


@pytest.mark.parametrize(
    "name",
    ["µmol", "ﬁbrinogen", "ＢＭＩ", unicodedata.normalize("NFD", "âge"), "Intercept"],
)
def test_column_name_needs_no_quoting(name):
    model = build_model(DATA.rename(columns={"x": name}), f"a ~ {name}", f"y ~ {name}")
    clean_model = build_model(DATA, "a ~ x", "y ~ x")
    assert_same(
        estimate_value(model, cs.rule(f"{name} > 0", 1, 0)),
        estimate_value(clean_model, cs.rule("x > 0", 1, 0)),
    )
    effects = cs.treatment_effect(model, 1, 0, by=f"~ {name}", n_boot=0).tidy()
    assert effects.term.is_unique


def test_names_with_equal_normal_form_stay_distinct():
    data = DATA.rename(columns={"x": "\u00b5", "z": "\u03bc"})
    assert_rule_matches_mask(
        data,
        "\u00b5 > \u03bc",
        DATA.x > DATA.z,
        lambda frame: build_model(frame, "a ~ \u00b5 + g", "y ~ k"),
    )


def test_polars_frames_work_wherever_a_frame_is_taken():
    frame, table = pl.from_pandas(DATA), {"level": [0, 1, 2], "do": [1, 0, 1]}
    model, clean_model = build_model(frame), build_model(DATA)
    expected = estimate_value(clean_model, cs.rule("level != 1", 1, 0))
    for policy in (
        cs.from_table(pl.DataFrame(table), "do", on="level"),
        lambda rows: pl.from_pandas(rows)["level"] != 1,
        lambda rows: pl.DataFrame({"0": rows.level == 1, "1": rows.level != 1}),
    ):
        assert_same(estimate_value(model, policy), expected)
    effect = cs.treatment_effect(model, 1, 0, by="~ g", n_boot=0)
    pd.testing.assert_frame_equal(effect.predict(frame), effect.predict(DATA))
    policy = cs.learn_policy(model, "~ x + g", depth=1, n_boot=0)
    pd.testing.assert_series_equal(policy.predict(frame), policy.predict(DATA))
    with pytest.raises(cs.DataError, match=r"LazyFrame\. Call collect"):
        build_model(frame.lazy())


def test_polars_ids_with_nulls_stay_distinct():
    ids = [None, *(2**60 + site for site in DATA.site[1:])]
    frame = pl.from_pandas(DATA).with_columns(site=pl.Series(ids))
    model = build_model(frame, cluster="site", missing="drop")
    assert len(set(model.fits.data.clusters)) == 40

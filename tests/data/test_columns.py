"""Column conversion: equivalent representations agree, and invalid ones raise."""

import io
from decimal import Decimal
from functools import cache

import numpy as np
import pandas as pd
import pytest

import confsens as cs
from tests.data.helpers import (
    assert_same,
    build_long_model,
    build_model,
    compute_bounds,
    estimate_value,
    get_summary_text,
    simulate_cohort,
    simulate_visits,
)
from tests.expected_warnings import allow_warnings

DATA = simulate_cohort()


@pytest.fixture(scope="module")
def expected():
    return compute_bounds(build_model(DATA))


def replace_value(column, entry):
    values = DATA[column].astype(object)
    values[7] = entry
    return DATA.assign(**{column: values})


REPRESENTATIONS = {
    "shuffled": lambda d: d.sample(frac=1, random_state=1),
    "one index label": lambda d: d.set_axis([0] * len(d)),
    "text index": lambda d: d.set_axis([f"p{i}" for i in d.index]),
    "two-level index": lambda d: d.set_index(["g", "k"], drop=False),
    "nullable": lambda d: d.convert_dtypes(),
    "arrow": lambda d: d.convert_dtypes(dtype_backend="pyarrow"),
    "int8": lambda d: d.astype({"k": "int8", "a": "uint8"}),
    "objects": lambda d: d.astype(object),
    "decimals": lambda d: d.assign(x=d.x.map(Decimal)),
    "sparse": lambda d: d.astype({"a": "Sparse[int]", "x": "Sparse[float]"}),
    "unused levels": lambda d: d.assign(
        g=pd.Categorical(d.g, ["west", "moon", "south", "north"])
    ),
    "other labels": lambda d: d.replace({"g": {"north": "z", "west": "<b>"}}),
    "unused columns": lambda d: d.assign(
        missing=np.nan, day=pd.Timestamp("2020-01-01"), lists=[[1]] * len(d)
    ),
    "rescaled covariates": lambda d: d.assign(x=d.x * 1e-9, k=d.k + 1e7),
}


@allow_warnings("few_tail_episodes")
@pytest.mark.parametrize("convert", REPRESENTATIONS.values(), ids=REPRESENTATIONS)
def test_results_are_invariant_to_frame_representation(convert, expected):
    assert_same(compute_bounds(build_model(convert(DATA))), expected)


@cache
def compute_reference_bounds(outcome):
    return compute_bounds(build_model(DATA, outcome=outcome))


@pytest.mark.parametrize("outcome", ["y ~ x", "y ~ x * a", "y ~ x * C(a)"])
@pytest.mark.parametrize(
    ("labels", "dtype"),
    [
        ([False, True], bool),
        ([False, True], "boolean"),
        ([False, True], "bool[pyarrow]"),
        (["no", "yes"], "str"),
        (["b", "a"], object),
        ([5.0, 0.5], float),
        (["no", "yes"], pd.CategoricalDtype(["never", "yes", "no"])),
    ],
)
def test_results_are_invariant_to_action_labels(labels, dtype, outcome):
    data = DATA.assign(a=pd.Series(np.array(labels)[DATA.a]).astype(dtype))
    model = build_model(data, outcome=outcome)
    assert set(model.actions) == set(labels)
    assert_same(compute_bounds(model, labels[1]), compute_reference_bounds(outcome))


def test_numeric_actions_are_categorical():
    dose = np.random.default_rng(1).integers(0, 3, len(DATA))
    text_model = build_model(DATA.assign(a=np.array(["none", "low", "high"])[dose]))
    assert_same(
        compute_bounds(build_model(DATA.assign(a=5 * dose)), 10),
        compute_bounds(text_model, "high"),
    )


@allow_warnings("few_tail_episodes")
def test_swapping_treated_and_control_negates_effect():
    model = build_model(DATA)
    forward, backward = (
        cs.treatment_effect(model, *arms, gamma=2, n_boot=0).tidy()
        for arms in [(1, 0), (0, 1)]
    )
    assert_same(
        forward[["estimate", "lower", "upper"]],
        -backward[["estimate", "upper", "lower"]],
    )


@allow_warnings("few_tail_episodes")
@pytest.mark.parametrize("name", ["C", "I", "Q", "weights", "propensity", "lag", "âge"])
def test_column_may_shadow_helper_name(name, expected):
    terms = f"{name} + I(k * 1) + C(Q('g'))"
    model = build_model(
        DATA.rename(columns={"x": name}), f"a ~ {terms}", f"y ~ {terms}"
    )
    assert_same(compute_bounds(model), expected)


@allow_warnings("few_tail_episodes")
@pytest.mark.parametrize(
    "name", ["blood pressure", "x-ray", "m²", "class", "dose (mg)", "50%"]
)
def test_non_identifier_names_require_q(name, expected):
    data = DATA.rename(columns={"x": name, "a": "the arm", "y": "the score"})
    terms = f"Q({name!r}) + k + g"
    model = build_model(data, f"Q('the arm') ~ {terms}", f"Q('the score') ~ {terms}")
    assert_same(compute_bounds(model), expected)
    with pytest.raises(cs.ConfsensError, match=r'Q\("my column"\)'):
        build_model(data, f"Q('the arm') ~ {name}", "Q('the score') ~ 1")


@allow_warnings("few_tail_episodes")
def test_dotted_names_need_no_quoting(expected):
    data = DATA.rename(columns={"x": "base.poll"})
    model = build_model(data, "a ~ base.poll + k + g", "y ~ base.poll + k + g")
    assert_same(compute_bounds(model), expected)


@allow_warnings("basis_misfit")
@pytest.mark.parametrize("term", ["I(k**2)", "I(k * k)", "I(k**12)", "I(k**-1)"])
def test_integer_arithmetic_does_not_overflow(term):
    int8_model, float_model = (
        build_model(DATA.astype({"k": dtype}), outcome=f"y ~ {term}")
        for dtype in ("int8", float)
    )
    assert_same(compute_bounds(int8_model), compute_bounds(float_model))


@pytest.mark.parametrize("condition", ["d > 0.1", "d == 0.1", "0.1 >= d", "d in [0.1]"])
def test_float32_values_equal_their_literals(condition):
    data = DATA.assign(d=DATA.z.round(1))
    policy = cs.rule(condition, 1, 0)
    float32_model = build_model(data.astype({"d": "float32"}))
    assert_same(
        estimate_value(float32_model, policy), estimate_value(build_model(data), policy)
    )


def test_negated_boolean_outcome_is_numeric():
    data = DATA.assign(died=DATA.y > 2)
    model = build_model(data, outcome="I(-died) ~ x")
    assert_same(estimate_value(model, cs.observed()), -data.died.mean())


@allow_warnings("few_tail_episodes")
def test_missing_markers_leave_column_numeric():
    model = build_model(replace_value("k", "n/a"), missing="drop")
    assert_same(compute_bounds(model), compute_bounds(build_model(DATA.drop(7))))
    assert "1 more dropped" in get_summary_text(model)


@allow_warnings("few_tail_episodes")
@pytest.mark.parametrize(
    "labels",
    [["<65", "65+", "65+"], ["10 mg", "20 mg", "none"], ["18-24", "25-34", "35+"]],
)
def test_ranges_and_doses_are_labels(labels):
    codes = pd.factorize(DATA.g)[0]
    label_codes = pd.factorize(np.array(labels))[0]
    assert_same(
        compute_bounds(build_model(DATA.assign(g=np.array(labels)[codes]))),
        compute_bounds(
            build_model(DATA.assign(g=np.array(list("abc"))[label_codes][codes]))
        ),
    )


@allow_warnings("few_tail_episodes")
def test_categorical_may_have_na_label(expected):
    data = DATA.replace({"g": {"north": "NA"}})
    with pytest.raises(cs.ConfsensError, match=r"missing \(stored as 'NA'\)"):
        build_model(data)
    assert_same(compute_bounds(build_model(data.astype({"g": "category"}))), expected)


@pytest.mark.parametrize("column", ["x", "g", "a", "y"])
@pytest.mark.parametrize("missing", [np.nan, None, pd.NA, "", " ", "n/a"])
def test_missing_value_error_names_row(column, missing):
    with pytest.raises(
        cs.ConfsensError, match=f"'{column}' is missing.* row 7.*'drop'"
    ):
        build_model(replace_value(column, missing))


@pytest.mark.parametrize(
    "term", ["x", "center(x)", "I(x > 2)", "bs(x, df=4)", "C(x > 0)"]
)
@pytest.mark.parametrize(
    ("entry", "description"), [(np.nan, "missing"), (-np.inf, "-inf")]
)
def test_invalid_value_inside_term_names_row(term, entry, description):
    with pytest.raises(cs.ConfsensError, match=f"'x' is {description} at row 7"):
        build_model(replace_value("x", entry), f"a ~ {term}", "y ~ 1")


@pytest.mark.parametrize(
    "term",
    [
        "np.log(a * 0 + z * 0)",
        "I(np.log(x) > 0)",
        "I(1 if np.sqrt(x) > 1 else 0)",
        "I(z / 0)",
    ],
)
def test_non_finite_term_error_names_row(term):
    with pytest.raises(cs.ConfsensError, match=r"is (nan|-?inf) at row \d+"):
        build_model(DATA, outcome=f"y ~ {term}")


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (
            DATA.x.round(2).astype(str).str.replace(".", ","),
            "stored as text.*decimal=",
        ),
        (DATA.k.astype(str) + "%", r"stored as text, such as '\d+%'"),
        (DATA.k.astype(str) + " kg", r"stored as text, such as '\d+ kg'"),
        ("$" + (DATA.k * 1000).map("{:,}".format), "stored as text"),
        (DATA.k.astype(str), "stored as text"),
        (replace_value("x", "unknown").x, "stored as text, such as 'unknown'"),
        (replace_value("x", "<0.1").x, "stored as text, such as '<0.1'"),
        (replace_value("g", "North").g, "'North', 'north'.*case, surrounding spaces"),
        (replace_value("g", "north ").g, "'north', 'north '.*case, surrounding spaces"),
        (pd.to_datetime(DATA.k, unit="D"), "dates or durations.*to a number"),
        (pd.to_datetime(DATA.k, unit="D", utc=True), "dates or durations"),
        (pd.to_datetime(DATA.k, unit="D").dt.date, "dates or durations"),
        (pd.to_timedelta(DATA.k, unit="D"), "dates or durations"),
        (pd.to_datetime(DATA.k, unit="D").astype(str), "dates as text"),
        (DATA.x * 1j, "neither real numbers nor labels"),
        (DATA.x.map(lambda x: [x]), "neither real numbers nor labels"),
        (DATA.x * 1e200, "rescale"),
    ],
)
def test_invalid_covariate_raises(values, message):
    with pytest.raises(cs.ConfsensError, match=f"'x'.*{message}"):
        build_model(DATA.assign(x=values))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (DATA.assign(y=DATA.g), "outcome 'y' must be numeric"),
        (replace_value("y", np.inf), "'y' is inf at row 7"),
        (DATA.assign(y=DATA.y * 1e90), "rescale the outcome"),
        (DATA.assign(a=DATA.z), "must be discrete"),
        (DATA.iloc[:0], "empty"),
        (DATA.iloc[:1], "only one episode"),
        (DATA.to_dict(), "must be a pandas or polars DataFrame"),
        (DATA.rename(columns={"x": "X"}), "'x'.*Did you mean 'X'"),
        (DATA.set_index("x"), "reset_index"),
        (DATA.rename(columns={"z": "x"}), "Several columns are named 'x'"),
    ],
)
def test_invalid_frame_raises(data, message):
    with pytest.raises(cs.ConfsensError, match=message):
        build_model(data)


def test_missing_value_error_names_episode_and_step():
    data = simulate_visits()
    data.loc[(data.id == 4) & (data.t == 2), "x"] = np.nan
    with pytest.raises(cs.ConfsensError, match="'x' is missing at episode 4, step 2"):
        build_long_model(data)


@allow_warnings("few_tail_episodes", "unsupported_decisions")
@pytest.mark.parametrize(
    "pair",
    [
        ("A+", "A-"),
        ("<b>", "<i>"),
        ("1.5 mg", "15 mg"),
        ("west", "west."),
        ("a b", "a  b"),
    ],
)
def test_similar_rare_labels_stay_distinct(pair):
    data = replace_value("g", "rare")
    renamed = data.replace({"g": {"west": pair[0], "rare": pair[1]}})
    assert_same(compute_bounds(build_model(renamed)), compute_bounds(build_model(data)))


@pytest.mark.parametrize(
    ("content", "remedy"),
    [(DATA.to_csv(sep=";"), "sep="), ("Title,,,,,,\n" + DATA.to_csv(), "skiprows=")],
    ids=["semicolons", "title"],
)
def test_misparsed_csv_error_suggests_read_option(content, remedy):
    with pytest.raises(cs.ConfsensError, match=remedy):
        build_model(pd.read_csv(io.StringIO(content)))


def test_numeric_text_error_quotes_value_from_any_step():
    data = simulate_visits().astype({"x": str})
    data.loc[0, "x"] = "#DIV/0!"
    with pytest.raises(cs.ConfsensError, match="such as '#DIV/0!'"):
        build_long_model(data)


@allow_warnings("few_tail_episodes")
def test_case_variants_are_ambiguous_unless_categorical(expected):
    data = DATA.replace({"g": {"north": "AA", "south": "Aa", "west": "aa"}})
    with pytest.raises(cs.DataError, match=r"str\.lower.*astype\('category'\)"):
        build_model(data)
    assert_same(compute_bounds(build_model(data.astype({"g": "category"}))), expected)

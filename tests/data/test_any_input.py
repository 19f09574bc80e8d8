"""Valid input gives finite results. Invalid input may also raise ConfsensError."""

import os
from contextlib import suppress
from functools import cache

import numpy as np
import pandas as pd
import pytest
from hypothesis import event, given, settings
from hypothesis import strategies as st
from scipy.special import expit

import confsens as cs
from tests.data.helpers import pivot_to_wide, simulate_visits
from tests.expected_warnings import allow_warnings

# Random data trigger the statistical diagnostics in every test of this module.
pytestmark = allow_warnings(
    "absent_weight",
    "refused_estimator",
    "basis_misfit",
    "bound_crosses_estimate",
    "clipped_weights",
    "dropped_episodes",
    "estimate_out_of_range",
    "few_clusters",
    "few_following_clusters",
    "few_tail_episodes",
    "heavy_tail",
    "in_sample_overfit",
    "mean_weight",
    "small_ess",
    "unsupported_decisions",
)

MAX_EXAMPLES = int(os.environ.get("CONFSENS_EXAMPLES", 40))
SMALL_SIZES = (60, 25, 8, 3)
INVALID_VALUES = [
    np.nan,
    None,
    pd.NA,
    pd.NaT,
    np.inf,
    -np.inf,
    0,
    -1,
    0.5,
    1e-300,
    1e60,
    1e300,
    2**70,
    True,
    "",
    "n/a",
    "1,5",
    "word",
    b"bytes",
    (1, 2),
    [1],
    1j,
    pd.Timestamp("2020"),
]
DTYPES = [
    object,
    str,
    "string",
    "category",
    bool,
    "boolean",
    "int8",
    "uint64",
    "Int64",
    "Float32",
    "float16",
    "float64[pyarrow]",
    "string[pyarrow]",
    "Sparse[float]",
    "datetime64[s]",
    "timedelta64[s]",
]
TERMS = [
    "1",
    "x",
    "g",
    "k",
    "C(k)",
    "C(id)",
    "t",
    "x:g",
    "g*C(k)",
    "I(x**2)",
    "I(x > 0)",
    "bs(x, df=4)",
    "cr(x, df=3)",
    "standardize(k)",
    "C(g, Sum)",
    "C(k, Poly)",
    "I(g == 'u')",
]
HISTORY_TERMS = [
    "lag(a)",
    "lag(a, initial=0)",
    "lag(y, 2, initial=x)",
    "lag(g, initial='u')",
    "first(g)",
    "first(a)",
    "cumulative(x)",
    "C(cumulative(k))",
    "center(lag(x))",
]
MALFORMED_TERMS = [
    "a",
    "a:x",
    "C(a):g",
    "y",
    "np.log(x)",
    "x/k",
    "0",
    "C()",
    "I()",
    "C(x, 3)",
    "C(g, levels=3)",
    "Q()",
    "Q([1])",
    "lag()",
    "bs(g)",
    "center()",
    "np.c_[g, g]",
    "I([x, k])",
    "I([x, 1])",
    "I(x.mean())",
    "I({1: x})",
    "I(x[0])",
    "I(x in k)",
    "I(g in 3)",
    "C(C(g))",
    "I(-g)",
    "pd.cut(x, 3)",
    "lag(1, initial=x)",
    "I(x if g else k)",
    "I(None):x",
    "(x)**0",
]
UNCHECKED_CONDITIONS = [
    "x > 0",
    "g == 'u'",
    "k in (0, 1) and not x < 1",
    "lag(a, initial=0) == 1",
    "k",
    "cumulative(y) > first(x)",
    "True",
    "None",
    "[x]",
    "[x, 1]",
    "",
    "x > g",
    "C(g)",
    "1 / k > 1",
]
ARBITRARY_VALUES = st.sampled_from(
    [*INVALID_VALUES, {}, {1: []}, [[]], (None,), np.ones((2, 2)), pd.Series([1]), len]
)
UNCHECKED_ACTIONS = st.sampled_from([1, 0, 1, 0, 1, 0, True, 2, "1"])
UNCHECKED_POLICIES = st.recursive(
    UNCHECKED_ACTIONS.map(cs.always)
    | st.sampled_from(
        [
            cs.observed(),
            cs.stochastic({0: 0.3, 1: 0.7}),
            cs.stochastic({0: "p", 1: "p"}),
            cs.stochastic({0: "q", 1: "q"}),
            cs.from_table(pd.DataFrame({"k": range(3), "do": [0, 1, 0]}), "do", on="k"),
            cs.from_table(pd.DataFrame({"g": ["u", "v"], "do": [0, 1]}), "do", on="g"),
            lambda rows: rows.x > 0,
            lambda rows: rows.k,
        ]
    ),
    lambda inner: (
        st.builds(cs.rule, st.sampled_from(UNCHECKED_CONDITIONS), inner, inner)
        | st.lists(inner, min_size=1, max_size=2).map(cs.by_step)
    ),
    max_leaves=3,
)
OUTCOME_TRANSFORMS = [
    lambda data: data.y,
    lambda data: data.y > 1,
    lambda data: data.y.round(),
    lambda data: np.exp(4 * data.y),
]
# Few folds and replicates run the same code as many, in a fraction of the time.
FAST_FITS = {"repeats": 1, "folds": 2}
KEYWORDS = {
    "returns": ["sum", "final"],
    "discount": [0.9, 0],
    "family": ["gaussian", "binomial"],
    "higher_is_better": [False],
    "weights": ["w"],
    "cluster": ["w", "id"],
    "missing": ["drop"],
    "min_propensity": [0.1],
    "on_no_overlap": ["extrapolate"],
    "folds": [1, 5],
}


@cache
def simulate_frame(n, steps, seed, is_uneven):
    data = simulate_visits(n, steps, seed, is_uneven)
    rng, last = np.random.default_rng(seed), ~data.id.duplicated(keep="last")
    return data.assign(
        g=rng.choice(["u", "v"], len(data)),
        k=rng.integers(0, 3, len(data)),
        w=data.id % 7,
        lost=last & (data.id % 5 == 1),
        p=expit((data.a - 0.5) * data.x),  # the probability of the action taken
        q=0.5,
    )


@st.composite
def frames(draw, steps, sizes=SMALL_SIZES):
    seed, n = draw(st.integers(0, 9)), draw(st.sampled_from(sizes))
    data = simulate_frame(n, steps, seed, draw(st.booleans()))
    return data.assign(y=draw(st.sampled_from(OUTCOME_TRANSFORMS)))


@st.composite
def corrupt_frames(draw, data):
    data = data.copy()
    for name in draw(st.lists(st.sampled_from(list(data)), min_size=1, max_size=2)):
        values = data[name].astype(object).tolist()
        if draw(st.booleans()):
            size = draw(st.sampled_from([1, 1, 5, len(data)]))
            values[:size] = [draw(st.sampled_from(INVALID_VALUES))] * len(values[:size])
            data[name] = pd.Series(values, data.index, dtype=object)
        if draw(st.booleans()):
            with suppress(Exception), np.errstate(all="ignore"):
                data[name] = data[name].astype(draw(st.sampled_from(DTYPES)))
    return data


def right_sides(terms):
    return st.lists(st.sampled_from(terms), min_size=1, max_size=3).map(" + ".join)


@st.composite
def models(draw, steps, excluded_terms=()):
    available = TERMS + HISTORY_TERMS if steps > 1 else TERMS
    terms = [t for t in available if t not in excluded_terms]
    propensity = f"a ~ {draw(right_sides(terms))}"
    keywords = {
        "propensity": draw(
            st.sampled_from(
                [propensity, propensity, cs.pooled(propensity), cs.logged("a", "p")]
            )
        ),
        "outcome": f"y ~ {draw(right_sides([*terms, 'a']))}",
        "censoring": draw(st.sampled_from([None, None, "lost ~ x + a"])),
        **FAST_FITS,
    }
    if steps > 1:
        keywords |= {"episode": "id", "time": "t", "terminal": True}
    optional = {name: st.sampled_from(values) for name, values in KEYWORDS.items()}
    if steps == 1:
        del optional["discount"]
    return keywords | draw(st.fixed_dictionaries({}, optional=optional))


@st.composite
def analyses(draw, policies=UNCHECKED_POLICIES):
    shared = {"n_boot": draw(st.sampled_from([0, 2]))}
    shared["bootstrap"] = draw(st.sampled_from(["auto", "refit"]))
    bounds = {
        "gamma": draw(st.sampled_from([2, [1, 50]])),
        "bound": draw(st.sampled_from(["tight", "tight", "namkoong", "naive"])),
        "solver": draw(st.sampled_from(["newton", "newton", "cvxpy"])),
    }
    policy_arguments = {"policies": draw(policies), **shared}
    steps = {"confounded": draw(st.sampled_from([1, 1, "all"]))}
    effect = {
        "treated": 1,
        "control": 0,
        "target": draw(st.sampled_from(["all", "treated"])),
    }
    effect["by"] = draw(st.sampled_from([None, "~ x"]))
    return draw(
        st.sampled_from(
            [
                (
                    cs.policy_value,
                    {
                        "estimator": ["dr", "ipw", "wis", "regression"],
                        **policy_arguments,
                    },
                ),
                (cs.policy_bounds, policy_arguments | bounds | steps),
                (cs.compare_policies, policy_arguments | bounds | steps),
                (cs.treatment_effect, effect | bounds | steps | shared),
            ]
        )
    )


@st.composite
def wide_frames(draw, sizes=SMALL_SIZES):
    data = pivot_to_wide(draw(frames(2, sizes))[["id", "t", "x", "a", "y", "lost"]])
    return data.reindex(columns=["x1", "a1", "x2", "a2", "y1", "lost1"])


@st.composite
def wide_models(draw):
    return {
        "propensity": [
            "a1 ~ x1",
            draw(st.sampled_from(["a2 ~ x2 + a1", "a2 ~ 1"])),
        ],
        "outcome": [
            "y1 ~ x1",
            draw(st.sampled_from(["y1 ~ x2 * a2", "y1 ~ C(a1)"])),
        ],
        "censoring": draw(st.sampled_from([None, None, ["lost1 ~ 1", None]])),
        "missing": draw(st.sampled_from(["drop", "raise"])),
        **FAST_FITS,
    }


def assert_finite(data, keywords, analysis):
    call, arguments = analysis
    model = cs.DecisionModel(data, **keywords)
    assert str(model.summary())
    result = call(model, **arguments)
    assert " nan" not in str(result.summary())
    table = result.tidy().select_dtypes("number")
    if not arguments.get("n_boot"):
        table = table.filter(["estimate", "lower", "upper"])
    if "inestimable_terms" in {f.code for f in result.diagnostics.findings}:
        table = table.drop(columns=table.filter(like="std_error").columns)
    assert not table.isna().any(axis=None)


def assert_finite_or_rejected(data, keywords, analysis):
    try:
        assert_finite(data, keywords, analysis)
    except cs.ConfsensError as error:
        event(type(error).__name__)


def valid_policies(steps):
    conditions = ["x > 0", "g == 'u'", "k in (0, 1) and not x < 1", "True"]
    if steps > 1:
        conditions += ["lag(a, initial=0) == 1", "cumulative(y) > first(x)"]
    leaves = [
        cs.always(0),
        cs.always(True),
        cs.observed(),
        cs.stochastic({0: 0.3, 1: 0.7}),
        cs.stochastic({0: "q", 1: "q"}),
        cs.from_table(pd.DataFrame({"k": range(3), "do": [0, 1, 0]}), "do", on="k"),
        cs.from_table(pd.DataFrame({"g": ["u", "v"], "do": [0, 1]}), "do", on="g"),
        lambda rows: rows.x > 0,
    ]
    return st.recursive(
        st.sampled_from(leaves),
        lambda inner: (
            st.builds(cs.rule, st.sampled_from(conditions), inner, inner)
            | st.lists(inner, min_size=1, max_size=steps).map(cs.by_step)
        ),
        max_leaves=3,
    )


@st.composite
def valid_analyses(draw, steps, policies):
    call, arguments = draw(analyses(policies))
    if arguments.get("bound") == "namkoong":
        arguments["confounded"] = 1
    if steps > 1 and arguments.get("confounded") == "all":
        # Each replicate would repeat a slow search. The small frames still cover it.
        arguments["n_boot"] = 0
    if steps > 1 and "target" in arguments:
        arguments["target"] = "all"
    return call, arguments


@st.composite
def valid_models(draw, steps, data):
    # Terms with rare levels violate positivity.
    keywords = draw(models(steps, excluded_terms=["C(id)", "C(cumulative(k))"]))
    formula = getattr(keywords["propensity"], "formula", "")
    if any(term in formula for term in ("lag(a)", "lag(x)", "first(a)")):
        keywords["propensity"] = formula  # undefined at step 1, so it cannot be pooled
    if keywords.get("family") == "binomial" and (steps > 1 or data.y.dtype != bool):
        del keywords["family"]
    return keywords


CONSTANT_POLICY = st.just(cs.always(1))
STEPS = st.sampled_from([1, 3])


@settings(max_examples=MAX_EXAMPLES)
@given(st.data(), STEPS)
def test_valid_input_gives_finite_results(draw, steps):
    data = draw.draw(frames(steps, sizes=[600]))
    keywords = draw.draw(valid_models(steps, data))
    assert_finite(
        data, keywords, draw.draw(valid_analyses(steps, valid_policies(steps)))
    )


@settings(max_examples=MAX_EXAMPLES)
@given(st.data())
@pytest.mark.slow
def test_valid_wide_frames_give_finite_results(draw):
    data = draw.draw(wide_frames(sizes=[200]))
    keywords = draw.draw(wide_models())
    call, arguments = draw.draw(valid_analyses(2, CONSTANT_POLICY))
    if arguments.get("by"):
        arguments["by"] = "~ x1"
    assert_finite(data, keywords, (call, arguments))


@allow_warnings("inestimable_terms")
@settings(max_examples=MAX_EXAMPLES)
@given(st.data(), STEPS)
def test_invalid_options_and_tiny_frames_fail_cleanly(draw, steps):
    assert_finite_or_rejected(
        draw.draw(frames(steps)), draw.draw(models(steps)), draw.draw(analyses())
    )


@settings(max_examples=MAX_EXAMPLES)
@given(st.data(), STEPS)
def test_corrupt_values_and_dtypes_fail_cleanly(draw, steps):
    data = draw.draw(frames(steps).flatmap(corrupt_frames))
    assert_finite_or_rejected(
        data,
        draw.draw(models(steps)),
        draw.draw(analyses(CONSTANT_POLICY | UNCHECKED_POLICIES)),
    )


@allow_warnings("intercept_removed")
@settings(max_examples=MAX_EXAMPLES)
@given(st.data(), STEPS)
def test_malformed_formulas_fail_cleanly(draw, steps):
    keywords = draw.draw(models(steps))
    malformed = st.sampled_from(MALFORMED_TERMS) | st.text(
        "xkg1 +-*:/()~,.'[]IC", max_size=8
    )
    keywords["outcome"] += " + " + draw.draw(malformed)
    assert_finite_or_rejected(
        draw.draw(frames(steps)), keywords, draw.draw(analyses(CONSTANT_POLICY))
    )


@settings(max_examples=MAX_EXAMPLES)
@given(st.data())
@pytest.mark.slow
def test_corrupt_wide_frames_fail_cleanly(draw):
    data = draw.draw(wide_frames().flatmap(corrupt_frames))
    keywords = draw.draw(wide_models())
    assert_finite_or_rejected(data, keywords, draw.draw(analyses(CONSTANT_POLICY)))


@settings(max_examples=MAX_EXAMPLES)
@given(st.data(), ARBITRARY_VALUES)
def test_arbitrary_argument_values_fail_cleanly(draw, value):
    keywords = {
        "propensity": "a ~ x",
        "outcome": "y ~ x",
        "episode": "id",
        "time": "t",
        **FAST_FITS,
    }
    arguments = {
        "policies": cs.always(1),
        "gamma": 2,
        "confounded": 1,
        "n_boot": 0,
        "solver": "newton",
    }
    others = [
        "basis",
        "bound",
        "gamma_power",
        "penalty",
        "level",
        "progress",
        "policy_result",
        "policy_probability",
    ]
    name = draw.draw(
        st.sampled_from(
            [*keywords, *KEYWORDS, "terminal", "censoring", "seed", *arguments, *others]
        )
    )
    if name == "policy_result":
        arguments["policies"] = lambda rows: value
    elif name == "policy_probability":
        arguments["policies"] = cs.stochastic({1: value})
    else:
        (arguments if name in [*arguments, *others] else keywords)[name] = value
    assert_finite_or_rejected(
        simulate_visits(30, 2), keywords, (cs.policy_bounds, arguments)
    )

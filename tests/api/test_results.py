"""Every result is immutable, picklable, printable and plottable."""

import dataclasses
import pickle
import re
import warnings

import pytest
from matplotlib.figure import Figure

import confsens as cs
from tests.expected_warnings import WARNING_PATTERNS, allow_warnings
from tests.reporting.helpers import (
    build_model,
    normalize_whitespace,
    simulate_single_step,
)

POLICY_NAME = "<b>50%_$x$</b> " + "a long name " * 9
FAST_OPTIONS = {"gamma": [1, 2], "solver": "newton", "n_boot": 49}
ANALYSES = {
    "value": lambda m, p: cs.policy_value(m, p, ["dr", "wis"], n_boot=9),
    "bounds": lambda m, p: cs.policy_bounds(
        m, p, bound=["tight", "naive"], **FAST_OPTIONS
    ),
    "comparison": lambda m, p: cs.compare_policies(m, p, **FAST_OPTIONS),
    "effect": lambda m, p: cs.treatment_effect(m, 1, 0, by="~ x + g", **FAST_OPTIONS),
    "benchmark": lambda m, p: cs.benchmark_gamma(m, ["x", "b"]),
}


@pytest.fixture(scope="module", params=ANALYSES)
def result(request):
    def double_values(x):
        return 2 * x

    data = simulate_single_step(300).assign(**{"<b>": lambda d: d.z})
    model = cs.DecisionModel(
        data,
        "a ~ double_values(x) + b + Q('<b>')",
        "y ~ x",
        folds=1,
        cluster="site",
        weights="w",
        min_propensity=0.2,
    )
    policies = {POLICY_NAME: lambda rows: (rows.x > 0).astype(int), 7: cs.always(1)}
    with warnings.catch_warnings():
        pattern = f".*{WARNING_PATTERNS['clipped_weights']}"
        warnings.filterwarnings("ignore", pattern, cs.ConfsensWarning)
        return ANALYSES[request.param](model, policies)


def test_results_are_frozen(result):
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.diagnostics = None
    table = result.tidy()
    table["ci_lower"] = -99.0
    assert (result.tidy().ci_lower != -99).all()


def test_results_pickle_before_and_after_critical_gamma_search(result):
    before_search = pickle.loads(pickle.dumps(result))
    text = str(result.summary())
    after_search = pickle.loads(pickle.dumps(result))
    assert str(before_search.summary()) == str(after_search.summary()) == text


def test_text_is_ascii_within_88_columns_and_ends_with_period(result):
    for printable in (result, result.summary(), result.diagnostics):
        assert max(map(len, str(printable).splitlines())) <= 88
        assert str(printable).isascii()
    assert str(result.summary()).endswith(".")


def test_user_text_is_escaped(result):
    assert "&lt;b&gt;" in result._repr_html_()
    assert "<b>" not in result._repr_html_()
    assert r"\textless{}b\textgreater{}" in result.as_latex()
    assert "50%" not in result.as_latex()


def test_plot_uses_given_axes(result):
    ax = Figure().subplots()
    assert result.plot(ax=ax) is ax
    assert ax.lines
    ax.figure.draw_without_rendering()


@allow_warnings("heavy_tail")
def test_heavy_tail_is_reported_once_for_all_estimators():
    data = simulate_single_step(300)
    data.loc[data.a.idxmax(), "y"] = 60
    result = cs.policy_value(build_model(data), cs.always(1), ["dr", "ipw"], n_boot=0)
    assert (
        sum(
            bool(re.search(WARNING_PATTERNS["heavy_tail"], message))
            for message in result.diagnostics.warnings
        )
        == 1
    )
    assert "doubtful: one episode accounts for" in normalize_whitespace(
        result.summary()
    )


def test_conclusion_omits_intercept():
    result = cs.treatment_effect(
        build_model(simulate_single_step(300)), 1, 0, by="~ x", **FAST_OPTIONS
    )
    conclusion = normalize_whitespace(result.summary()).split("Conclusion")[1]
    assert "coefficient on 'x'" in conclusion
    assert "Intercept" not in conclusion

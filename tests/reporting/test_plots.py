import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from matplotlib.figure import Figure

import confsens as cs
from tests.expected_warnings import allow_warnings
from tests.reporting.helpers import (
    NAMES_WITH_MARKUP,
    build_long_model,
    build_model,
    simulate_single_step,
    simulate_visits,
)

DATA = simulate_single_step(500)
MODEL = build_model(DATA)
FAST_OPTIONS = {"solver": "newton", "n_boot": 99}
POLICIES = {name: cs.always(i % 2) for i, name in enumerate(NAMES_WITH_MARKUP)}


@pytest.fixture
def ax():
    return Figure().subplots()


@pytest.fixture(scope="module")
def effect():
    return cs.treatment_effect(MODEL, 1, 0, gamma=[2, 8], **FAST_OPTIONS)


def get_legend_labels(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def is_drawn(ax, x, y):
    actual = np.vstack([line.get_xydata() for line in ax.lines])
    expected = np.column_stack(np.broadcast_arrays(x, y)).astype(float)
    return np.isclose(expected[:, None], actual).all(axis=2).any(axis=1).all()


def test_curves_contain_table_values_and_start_at_estimate(effect, ax):
    table = effect.tidy()
    effect.plot(ax)
    for column in ("lower", "upper", "ci_lower", "ci_upper"):
        assert is_drawn(ax, table.gamma, table[column])
    assert is_drawn(ax, 1, table.estimate)


def test_markers_are_at_critical_gamma_and_its_confidence_limit(effect, ax):
    expected = effect.critical_gamma(0.2).iloc[0]
    effect.plot(ax, threshold=0.2)
    actual = np.vstack([x.get_xydata() for x in ax.lines if x.get_marker() == "*"])
    np.testing.assert_allclose(
        actual, [[expected.gamma, 0.2], [expected.gamma_ci, 0.2]]
    )


def test_benchmarks_are_drawn_in_range_and_listed_in_legend_otherwise(effect, ax):
    benchmarks = cs.benchmark_gamma(MODEL, "b", n_boot=0)
    assert is_drawn(
        effect.plot(ax, benchmarks=benchmarks), benchmarks.tidy().gamma, [0, 1]
    )
    ax = effect.plot(Figure().subplots(), benchmarks={"near": 2, "far": 50})
    assert [text.get_text() for text in ax.texts] == ["near"]
    assert "far: Γ 50 (off axis)" in get_legend_labels(ax)


def test_single_gamma_plot_has_one_labelled_row_per_policy(ax):
    result = cs.policy_bounds(MODEL, POLICIES, gamma=2, solver="newton", n_boot=0)
    result.plot(ax).figure.draw_without_rendering()
    assert [label.get_text() for label in ax.get_yticklabels()] == NAMES_WITH_MARKUP
    assert is_drawn(ax, result.tidy().lower, range(5))
    assert get_legend_labels(ax) == ["estimate at Γ = 1", "bounds at Γ = 2"]


def test_legend_labels_are_not_parsed_as_mathtext_after_redraw(ax):
    cs.policy_bounds(MODEL, POLICIES, gamma=[1, 2], **FAST_OPTIONS).plot(ax)
    ax.figure.draw_without_rendering()
    entries = get_legend_labels(ax)
    assert entries[:5] == NAMES_WITH_MARKUP
    ax.legend()
    ax.figure.draw_without_rendering()
    assert len(get_legend_labels(ax)) == len(entries)


def test_conditional_effect_fixes_other_covariates_at_median_or_mode(ax):
    result = cs.treatment_effect(
        MODEL, 1, 0, by="~ x + g", gamma=[1, 2], **FAST_OPTIONS
    )
    mode, median = DATA.g.mode()[0], DATA.x.quantile(0.5, interpolation="lower")
    endpoints = pd.DataFrame({"x": [DATA.x.min(), DATA.x.max()], "g": mode})
    assert is_drawn(
        result.plot(ax), endpoints.x, result.predict(endpoints).ci_lower.iloc[1::2]
    )
    assert ax.get_xlabel() == f"x (at g = {mode})"
    levels = result.predict(pd.DataFrame({"x": median, "g": list("pqr")}))
    ax = result.plot(Figure().subplots(), covariate="g")
    assert is_drawn(ax, levels.upper.iloc[1::2], range(3))
    with pytest.raises(cs.ConfsensError, match="does not read a column 'z'"):
        result.plot(covariate="z")


@allow_warnings("small_ess")
def test_overlap_is_drawn_by_step(ax):
    diagnostics = cs.policy_value(
        build_long_model(simulate_visits(200)), {"_a": cs.always(1)}
    ).diagnostics
    table = diagnostics.overlap
    diagnostics.plot(ax)
    for column in ("followers", "ess", "max_weight"):
        assert is_drawn(ax, table.step, table[column])
    assert get_legend_labels(ax)[0] == "_a"


@allow_warnings("infinite_benchmark")
def test_infinite_benchmark_is_clipped_to_axis_limit():
    model = build_model(DATA.assign(a=DATA.a * DATA.b))
    ax = cs.benchmark_gamma(model, ["x", "b"]).plot()
    pyplot.close(ax.figure)
    assert "infinite" in get_legend_labels(ax)
    assert np.isfinite(ax.get_xlim()).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gamma": 3}, "no gamma=3. Choose from 2.0, 8.0"),
        ({"benchmarks": [2]}, "dict of name to Gamma"),
        ({"benchmarks": {"x": 0.5}}, "'x' must be at least 1"),
        ({"benchmarks": {"x": 2}, "gamma": 2}, "against a range of Gamma"),
        ({"covariate": "x"}, "needs by="),
        ({"ax": 2}, "a single matplotlib Axes"),
    ],
)
def test_invalid_plot_options_raise(effect, options, message):
    with pytest.raises(cs.ConfsensError, match=message):
        effect.plot(**options)

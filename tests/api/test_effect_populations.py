"""Target populations, subgroups, E-values and the journal table."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import special, stats

import confsens as cs
from confsens.inference.significance import compute_e_values
from tests.expected_warnings import allow_warnings

# Stratum, action, events, episodes. The propensities are 0.05, 0.5 and 0.75.
CELLS = [(0, 1, 30, 50), (0, 0, 95, 950), (1, 1, 120, 300), (1, 0, 60, 300)]
CELLS += [(2, 1, 90, 300), (2, 0, 40, 100)]
SIZES, PROPENSITIES = np.array([1000, 600, 400]), np.array([0.05, 0.5, 0.75])
RISKS = np.array([[0.6, 0.4, 0.3], [0.1, 0.2, 0.4]])
TILTS = {
    "rosenbaum": lambda p, g: special.expit(special.logit(p) + np.log(g)),
    "marginal": lambda p, g: (np.minimum if g > 1 else np.maximum)(
        g * p, 1 - (1 - p) / g
    ),
}


def build_frame(cells):
    rows = [(s, a, int(i < k)) for s, a, k, n in cells for i in range(n)]
    return pd.DataFrame(rows, columns=["s", "a", "y"])


@pytest.fixture(scope="module")
def model():
    return cs.DecisionModel(build_frame(CELLS), "a ~ C(s)", "y ~ C(s)", folds=1)


def simulate_data(n, slope=1.0):
    rng = np.random.default_rng(0)
    x, group = rng.normal(size=n), rng.integers(2, size=n)
    a = 1 * (rng.random(n) < special.expit(slope * x))
    y = x + a * (1 + 3 * x) + rng.normal(size=n)
    return pd.DataFrame({"x": x, "g": group, "a": a, "y": y})


@pytest.mark.parametrize("sensitivity_model", TILTS)
@pytest.mark.parametrize(
    ("target", "trim", "shares"),
    [
        ("control", None, [0 * SIZES, 1 - PROPENSITIES]),
        (
            "overlap",
            None,
            PROPENSITIES * (1 - PROPENSITIES) * [PROPENSITIES, 1 - PROPENSITIES],
        ),
        ("all", (0.1, 0.9), np.array([PROPENSITIES, 1 - PROPENSITIES]) * [0, 1, 1]),
        ("treated", (0.1, 0.9), [PROPENSITIES * [0, 1, 1], 0 * SIZES]),
    ],
)
def test_bounds_match_closed_form(model, target, trim, shares, sensitivity_model):
    treated, controls = np.array(shares) * SIZES
    tilt, expected = TILTS[sensitivity_model], []
    for gamma in (1, 0.5, 2):
        first = treated @ RISKS[0] + controls @ tilt(RISKS[0], gamma)
        second = controls @ RISKS[1] + treated @ tilt(RISKS[1], 1 / gamma)
        expected.append(first / second)
    table = cs.treatment_effect(
        model,
        1,
        0,
        target,
        gamma=2,
        trim=trim,
        scale="ratio",
        n_boot=0,
        sensitivity_model=sensitivity_model,
    ).tidy()
    assert table.loc[0, ["estimate", "lower", "upper"]].tolist() == pytest.approx(
        expected
    )


def test_overlap_weighting_matches_its_formula_and_jackknife():
    data = simulate_data(400)
    design, a, y = (
        np.c_[np.ones(400), data.x],
        data.a.to_numpy(),
        data.y.to_numpy(),
    )

    def estimate_effect(rows):
        coefficients = np.zeros(2)
        for _ in range(7):
            p = special.expit(design @ coefficients)
            hessian = design.T * (rows * p * (1 - p)) @ design
            coefficients += np.linalg.solve(hessian, (rows * (a - p)) @ design)
        return np.average(y, weights=rows * a * (1 - p)) - np.average(
            y, weights=rows * (1 - a) * p
        )

    jackknife = np.std([estimate_effect(rows) for rows in 1 - np.eye(400)]) * 399**0.5
    model = cs.DecisionModel(data, "a ~ x", "y ~ x")
    row = cs.treatment_effect(model, 1, 0, "overlap", estimator="wis").tidy().iloc[0]
    assert row.estimate == pytest.approx(estimate_effect(np.ones(400)))
    assert row.std_error_lower == pytest.approx(jackknife, rel=0.03)


def test_trimming_removes_a_positivity_violation():
    data = build_frame([(0, 0, 95, 950), *CELLS[2:]])
    model = cs.DecisionModel(data, "a ~ C(s)", "y ~ C(s)", folds=1)
    with pytest.raises(cs.OverlapError):
        cs.treatment_effect(model, 1, 0)
    result = cs.treatment_effect(model, 1, 0, trim=(0.1, 0.9))
    assert result.tidy().lower.item() == pytest.approx(0.6 * 0.2 - 0.4 * 0.1)
    overlap = result.diagnostics.overlap
    assert overlap.followers.tolist() == [600, 400]
    assert overlap.mean_weight.tolist() == pytest.approx([1, 1])
    assert overlap.min_propensity.tolist() == pytest.approx([0.5, 0.25])
    assert "the 1,000 of 1,950 episodes" in str(result.summary())


def test_subgroups_match_each_stratum(model):
    result = cs.treatment_effect(
        model, 1, 0, subgroups="s", scale="odds_ratio", n_boot=0
    )
    table, logs = result.tidy(), np.subtract(*special.logit(RISKS))
    assert table.term.tolist() == ["s = 0", "s = 1", "s = 2"]
    assert table.estimate.tolist() == pytest.approx(np.exp(logs))
    assert table.events_treated.tolist() == [30, 120, 90]
    assert table.ess_control.tolist() == pytest.approx([950, 300, 100])
    variances = (
        np.array([1 / k + 1 / (n - k) for *_, k, n in CELLS]).reshape(3, 2).sum(1)
    )
    woolf = np.sum((logs - np.average(logs, weights=1 / variances)) ** 2 / variances)
    assert result.compute_heterogeneity().statistic.item() == pytest.approx(
        woolf, rel=0.05
    )
    assert result.critical_gamma().gamma.tolist() == pytest.approx(
        np.exp(abs(logs)), rel=2e-3
    )
    labels = result.plot(Figure().subplots()).get_yticklabels()
    assert labels[0].get_text() == "s = 0 (n = 1,000)"


@allow_warnings("inestimable_terms", "heavy_tail")
def test_a_level_with_one_episode_is_inestimable():
    data = simulate_data(300, 0.3)
    data.loc[0, "g"] = 2
    model = cs.DecisionModel(data, "a ~ x", "y ~ x", repeats=1)
    result = cs.treatment_effect(model, 1, 0, subgroups=["g"], confounded=1)
    assert result.tidy().loc[2, ["ci_lower", "ci_upper"]].tolist() == [-np.inf, np.inf]
    assert result.compute_heterogeneity().levels_tested.item() == 2
    assert result.compute_e_value().e_value.isna().tolist() == [False, False, True]
    assert "'g = 2'" in " ".join(result.diagnostics.warnings)


def test_e_values_match_published_figures():
    lower, upper = np.array(
        [[10.73, 8.02, 0.8, 0.71, 0.9], [10.73, 14.36, 0.8, 0.91, 2]]
    )
    expected = [20.94777, 15.52336, 1.809017, 1.428571, 1]
    assert compute_e_values(lower, upper).tolist() == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("scale", ["difference", "odds_ratio"])
def test_table_and_e_value_of_a_trial(scale):
    data = build_frame([(0, 1, 400, 2000), (0, 0, 500, 2000)])
    result = cs.treatment_effect(
        cs.DecisionModel(data, "a ~ 1", "y ~ 1", folds=1), 1, 0, scale=scale
    )
    row = result.build_table().loc["ATE"]
    assert row.iloc[:7].tolist() == pytest.approx(
        [2000, 400, 0.2, 2000, 500, 0.25, -0.05]
    )
    assert row.ratio == pytest.approx(0.8)
    z = 0.05 / np.sqrt((0.2 * 0.8 + 0.25 * 0.75) / 2000)
    assert stats.norm.isf(row.p_value / 2) == pytest.approx(z, rel=0.05)
    e_values, limit = result.compute_e_value().loc["ATE"], 1 / row.ratio_ci_upper
    assert e_values.tolist() == pytest.approx(
        [1.809017, limit + np.sqrt(limit**2 - limit)]
    )


def test_continuous_outcome_has_means_and_a_standardised_e_value():
    data = simulate_data(300, 0)
    result = cs.treatment_effect(
        cs.DecisionModel(data, "a ~ 1", "y ~ 1", folds=1), 1, 0
    )
    table, means = result.build_table(), data.groupby("a").y.mean()
    assert table.mean_control.item() == pytest.approx(means[0])
    assert "ratio" not in table
    ratio = np.exp(0.91 * (means[1] - means[0]) / data.y.std())
    assert result.compute_e_value().e_value.item() == pytest.approx(
        ratio + np.sqrt(ratio**2 - ratio)
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trim": 0.1}, r"such as \(0.1, 0.9\)"),
        ({"trim": (0.8, 0.9)}, "widen trim="),
        ({"trim": (0.1, 0.9), "subgroups": "s"}, "no episode with 's = 0'"),
        ({"trim": (0.1, 0.6), "by": "~ s"}, "constant or collinear"),
        ({"subgroups": "y"}, "leakage"),
        ({"subgroups": "ss"}, "'ss'"),
    ],
)
def test_invalid_populations_name_the_cause(model, options, message):
    with pytest.raises(cs.ConfsensError, match=message):
        cs.treatment_effect(model, 1, 0, **options)


def test_table_ratio_allows_for_unsupported_decisions_that_cancel_in_a_difference():
    model = cs.DecisionModel(
        build_frame([*CELLS, (3, 0, 2, 18)]), "a ~ C(s)", "y ~ C(s)", folds=1
    )
    arms = cs.always(1), cs.rule("s == 3", 1, 0)
    table = cs.treatment_effect(model, *arms).build_table()
    expected = cs.treatment_effect(model, *arms, scale="ratio").tidy()
    assert expected.lower.item() < expected.upper.item()
    np.testing.assert_allclose(
        table[["ratio_ci_lower", "ratio_ci_upper"]], expected[["ci_lower", "ci_upper"]]
    )

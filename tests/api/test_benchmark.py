import warnings

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy.optimize import brentq
from scipy.special import expit
from scipy.stats import expectile, norm
from sklearn.tree import DecisionTreeClassifier

import confsens as cs
from confsens.diagnostics import benchmarks
from confsens.diagnostics.benchmarks import (
    compute_least_log_gamma,
    compute_value_influence,
)
from tests.expected_warnings import WARNING_PATTERNS
from tests.reporting.helpers import (
    build_long_model,
    build_model,
    normalize_whitespace,
    simulate_single_step,
    simulate_visits,
)

DATA = simulate_single_step()
NORMAL_NODES = norm.ppf((np.arange(10_000) + 0.5) / 10_000)


def compute_benchmarks(model, covariates, **options):
    return cs.benchmark_gamma(model, covariates, n_boot=0, **options).tidy().gamma


def fit_logit(formula, data=DATA, **options):
    return smf.logit(formula, data).fit(disp=0, **options)


def compute_log_gamma(contributions, other_log_odds):
    """Search for the least log Γ whose expectile bound reaches the other arm's mean."""
    other_log_odds = np.atleast_1d(other_log_odds) + contributions.mean()
    centered = np.asarray(contributions - contributions.mean())

    def compute_gap(log_gamma, outcomes, log_odds):
        bound = expectile(outcomes, expit(-log_gamma), weights=expit(log_odds))
        return bound - np.average(outcomes, weights=expit(-log_odds))

    return max(
        brentq(compute_gap, 0, 10, (sign * centered, sign * (base + centered)))
        for base in np.quantile(other_log_odds, [0.1, 0.9], method="inverted_cdf")
        for sign in (1, -1)
    )


@pytest.mark.parametrize(("bootstrap", "n_boot"), [("auto", 4000), ("refit", 400)])
def test_binary_covariate_gives_odds_ratio_and_wald_interval(bootstrap, n_boot):
    result = cs.benchmark_gamma(
        build_model(DATA), "b", bootstrap=bootstrap, n_boot=n_boot
    )
    table, fit = result.tidy(), fit_logit("a ~ x + b")
    assert list(table) == ["covariate", "gamma", "ci_lower", "ci_upper"]
    assert table.gamma.item() == pytest.approx(np.exp(fit.params.b))
    margins = np.diff(np.log(table[["ci_lower", "gamma", "ci_upper"]]))
    # Three standard errors of a 95% quantile from n_boot replicates.
    np.testing.assert_allclose(margins, 1.96 * fit.bse.b, rtol=3 / np.sqrt(n_boot))


def test_rare_indicator_gives_odds_ratio():
    data = DATA.assign(rare=DATA.z > 1.7)
    expected = np.exp(abs(fit_logit("a ~ x + rare", data).params["rare[T.True]"]))
    assert compute_benchmarks(
        build_model(data, "a ~ x + rare"), "rare"
    ).item() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("terms", "entry"),
    [
        ("x", "x"),
        ("x + I(x ** 2)", "x"),
        ("bs(x, df=4)", "x"),
        ("g", "g"),
        ("C(cell)", "cell"),
        ("x * b", ["x", "b"]),
        ("I(x * b)", ["x", "b"]),
        ("C(cell) + x", ["cell", "x"]),
    ],
)
def test_nonbinary_covariate_gives_least_covering_gamma(terms, entry):
    fit = fit_logit(f"a ~ z + {terms}")
    expected = np.exp(
        compute_log_gamma(
            fit.fittedvalues - fit.params.z * DATA.z, fit.params.z * DATA.z
        )
    )
    actual = compute_benchmarks(build_model(DATA, f"a ~ z + {terms}"), [entry])
    assert actual.item() == pytest.approx(expected)


SHAPES = {
    "Gaussian": lambda quantile: 0.6 * norm.ppf(quantile),
    "strong Gaussian": lambda quantile: 1.3 * norm.ppf(quantile),
    "rare binary": lambda quantile: 1.5 * (quantile > 0.97),
    "skewed": lambda quantile: 0.4 * np.exp(norm.ppf(quantile)),
    "zero-inflated": lambda quantile: np.maximum(-np.log(4 * quantile), 0),
    "rare level": lambda quantile: 0.1 * (quantile > 0.6) + 2.5 * (quantile > 0.98),
}


@pytest.mark.parametrize("sensitivity_model", ["rosenbaum", "marginal"])
@pytest.mark.parametrize("intercept", [-0.5, 2])
@pytest.mark.parametrize("shape", SHAPES)
def test_benchmark_is_least_value_that_covers(shape, intercept, sensitivity_model):
    # Sampling weights make the frame a population, in which both true means are 0.
    u = np.repeat(SHAPES[shape]((np.arange(200) + 0.5) / 200), 2)
    action = np.tile([0, 1], 200)
    weights = expit((2 * action - 1) * (u + intercept))
    data = pd.DataFrame(
        {"u": u, "a": action, "y": (u - u.mean()) / u.std(), "w": weights}
    )
    full, reduced = (
        cs.DecisionModel(data, formula, "y ~ 1", weights="w", folds=1)
        for formula in ("a ~ u", "a ~ 1")
    )
    options = {"sensitivity_model": sensitivity_model}
    gamma = compute_benchmarks(full, "u", **options).item()
    with warnings.catch_warnings(action="ignore", category=cs.ConfsensWarning):
        treated, control = (
            cs.policy_bounds(
                reduced, cs.always(a), gamma=gamma, n_boot=0, **options
            ).tidy()
            for a in (1, 0)
        )
    margins = [-treated.lower.item(), control.upper.item()]
    # Both arms cover the true mean, and one of them has no slack.
    assert min(margins) == pytest.approx(0, abs=1e-4)


@pytest.mark.parametrize("sensitivity_model", ["rosenbaum", "marginal"])
def test_noise_covariate_gives_benchmark_near_one(sensitivity_model):
    data = simulate_single_step(20_000, log_odds=lambda d: d.x)
    model = build_model(data, "a ~ x + z")
    assert (
        1
        <= compute_benchmarks(model, "z", sensitivity_model=sensitivity_model).item()
        < 1.15
    )


def test_lambda_covers_binary_covariate_that_others_predict():
    # In this weighted population, u equals x in 90% of the rows, and the effect is 0.
    x, u, action = np.tile(np.indices((2, 2, 2)).reshape(3, -1), 50)
    weights = np.where(u == x, 0.9, 0.1) * expit((2 * action - 1) * (1.2 * u - 0.6))
    data = pd.DataFrame({"x": x, "u": u, "a": action, "y": 3.0 * u, "w": weights})
    full, reduced = (
        cs.DecisionModel(data, formula, "y ~ x", weights="w", folds=1)
        for formula in ("a ~ x + u", "a ~ x")
    )
    options = {"sensitivity_model": "marginal", "n_boot": 0}
    gamma = cs.benchmark_gamma(full, "u", **options).tidy().gamma.item()
    with warnings.catch_warnings(action="ignore", category=cs.ConfsensWarning):
        row = cs.treatment_effect(reduced, 1, 0, gamma=gamma, **options).tidy()
    assert -0.1 < row.lower.item() <= 1e-6
    assert gamma < np.exp(1.2)


def test_value_influence_equals_numerical_derivative():
    rng = np.random.default_rng(0)
    log_odds, weights = rng.exponential(size=8), rng.dirichlet(np.ones(8))
    shifted = weights + 1e-7 * (np.eye(8) - weights)
    for signed in (log_odds, -log_odds):
        changes = compute_least_log_gamma(signed, shifted) - compute_least_log_gamma(
            signed, weights
        )
        actual = compute_value_influence(signed, weights)
        np.testing.assert_allclose(actual, changes / 1e-7, atol=1e-4)


@pytest.mark.parametrize("sensitivity_model", ["rosenbaum", "marginal"])
def test_small_separated_level_leaves_benchmark_finite(sensitivity_model):
    data = DATA.assign(g=DATA.g.mask(DATA.index.isin(DATA.index[DATA.a == 1][:3]), "s"))
    model = build_model(data, "a ~ x + g")
    assert (
        compute_benchmarks(model, "g", sensitivity_model=sensitivity_model).item() < 2
    )


@pytest.mark.parametrize("sensitivity_model", ["rosenbaum", "marginal"])
def test_large_separated_level_gives_infinite_benchmark(sensitivity_model):
    model = build_model(DATA.assign(a=DATA.a * (DATA.cell > 3)), "a ~ C(cell)")
    with pytest.warns(cs.ConfsensWarning, match=WARNING_PATTERNS["infinite_benchmark"]):
        gamma = compute_benchmarks(model, "cell", sensitivity_model=sensitivity_model)
    assert gamma.item() == np.inf


def test_interacting_covariate_uses_90th_percentile():
    data = simulate_single_step(40_000, log_odds=lambda d: d.x * (0.2 + 0.6 * d.b))
    actual = np.log(compute_benchmarks(build_model(data, "a ~ x * b"), ["x", "b"]))
    # The odds ratio of b is exp(0.6 |x|), and |x| has a 90th percentile of 1.645.
    np.testing.assert_allclose(
        actual,
        [compute_log_gamma(0.8 * NORMAL_NODES, 0), 0.6 * 1.645],
        rtol=0.08,
    )


def test_saturated_model_gives_within_cell_odds_ratio():
    data = simulate_single_step(8000)
    propensities = data.groupby(["cell", "b"]).a.mean().unstack()
    log_odds_ratios = np.log(propensities / (1 - propensities)).diff(axis=1)[1].abs()
    expected = np.quantile(log_odds_ratios[data.cell], 0.9, method="inverted_cdf")
    actual = compute_benchmarks(build_model(data, "a ~ C(cell):C(b)"), "b")
    assert np.log(actual.item()) == pytest.approx(expected)


def test_multinomial_benchmark_is_maximum_over_action_pairs():
    slopes = smf.mnlogit("m ~ x + b", DATA).fit(disp=0).params.loc["b"]
    assert slopes.min() < 0 < slopes.max()
    actual = compute_benchmarks(build_model(DATA, "m ~ x + b"), "b")
    assert actual.item() == pytest.approx(np.exp(np.ptp(slopes)))


def test_skipping_action_pairs_leaves_the_maximum_unchanged(monkeypatch):
    model = build_model(DATA.assign(m=DATA.m + 3 * DATA.a), "m ~ x * b + z")
    monkeypatch.setattr(benchmarks, "_CHUNK_ENTRIES", 10**9)
    expected = cs.benchmark_gamma(model, ["x", "z"], n_boot=40).tidy()
    # With one pair in each chunk, the earlier pairs rule out later ones.
    monkeypatch.setattr(benchmarks, "_CHUNK_ENTRIES", 0)
    actual = cs.benchmark_gamma(model, ["x", "z"], n_boot=40).tidy()
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-10)


def test_action_pairs_without_overlap_are_excluded():
    data = DATA.assign(a=DATA.a.where(DATA.g != "r", 2), r=DATA.g == "r")
    expected = np.exp(fit_logit("a ~ b", data[~data.r]).params.b)
    with pytest.warns(
        cs.ConfsensWarning, match=WARNING_PATTERNS["infinite_benchmark"]
    ) as record:
        table = cs.benchmark_gamma(build_model(data, "a ~ r + b"), ["b", "r"]).tidy()
    assert "'r'" in str(record[0].message)
    np.testing.assert_allclose(table.gamma, [expected, np.inf], rtol=1e-6)
    assert 1 < table.ci_lower[0] < expected < table.ci_upper[0] < 2 * expected
    assert table.notna().all(axis=None)


def test_lag_benchmark_uses_step_fit_or_pooled_fit():
    data = simulate_visits()
    data["lagged"] = data.groupby("id").a.shift(fill_value=0)
    last_step_ratio = np.exp(
        fit_logit("a ~ x + lagged", data[data.t == 2]).params.lagged
    )
    actual = compute_benchmarks(build_long_model(data), ["lag(a)", "a"], step=3)
    np.testing.assert_allclose(actual, last_step_ratio)
    pooled = build_long_model(data, cs.pooled("a ~ x + lag(a, initial=0)"))
    pooled_ratio = np.exp(fit_logit("a ~ x + lagged", data).params.lagged)
    assert compute_benchmarks(pooled, "lag(a)").item() == pytest.approx(pooled_ratio)


def test_column_and_its_lag_are_distinct_covariates():
    data = simulate_visits()
    data["lagged"] = data.groupby("id").x.shift()
    rows = data[data.t == 1]
    fit = fit_logit("a ~ x + lagged", rows)
    expected = [
        compute_log_gamma(contributions, fit.fittedvalues - contributions)
        for contributions in (fit.params.x * rows.x, fit.params.lagged * rows.lagged)
    ]
    actual = compute_benchmarks(
        build_long_model(data, "a ~ x + lag(x)"), ["x", "lag(x)"], step=2
    )
    np.testing.assert_allclose(np.log(actual), expected)


def test_integer_weights_equal_row_replication():
    data = DATA.assign(w=DATA.w.round() + 1)
    repeated = build_model(data.loc[data.index.repeat(data.w)])
    actual = compute_benchmarks(build_model(data, weights="w"), ["x", "b"])
    np.testing.assert_allclose(actual, compute_benchmarks(repeated, ["x", "b"]))


def test_intervals_account_for_weights_and_clusters():
    data = DATA.assign(id=range(1500)).loc[DATA.index.repeat(3)].reset_index()
    model = build_model(data, weights="w", cluster="id")
    row = cs.benchmark_gamma(model, "b", n_boot=4000).tidy().iloc[0]
    glm = smf.glm("a ~ x + b", DATA, family=sm.families.Binomial(), var_weights=DATA.w)
    std_error = glm.fit(cov_type="HC0").bse.b
    assert np.log(row.ci_upper / row.gamma) == pytest.approx(1.96 * std_error, rel=0.05)


@pytest.mark.slow
def test_intervals_cover_strong_and_null_covariates():
    truth, covered = np.exp([compute_log_gamma(1.5 * NORMAL_NODES, 0), 0, 0]), []
    for seed in range(100):
        data = simulate_single_step(500, seed, lambda d: 1.5 * d.x)
        model = build_model(data, "a ~ x + g + bs(z, df=3)")
        table = cs.benchmark_gamma(model, ["x", "g", "z"], n_boot=99).tidy()
        covered.append((table.ci_lower <= truth) & (truth <= table.ci_upper))
    assert np.mean(covered, axis=0).min() >= 0.89  # 95%, less 2.75 standard errors


def test_logged_and_sklearn_propensities_use_logistic_fit():
    expected = np.exp(fit_logit("a ~ x + b").params.b)
    logged = build_model(DATA.assign(p=0.5), cs.logged(action="a", probability="p"))
    with pytest.raises(cs.ConfsensError, match=r"are logged.*formula="):
        compute_benchmarks(logged, "b")
    assert compute_benchmarks(logged, "b", formula="~ x + b").item() == pytest.approx(
        expected
    )
    learner = cs.sklearn("a ~ x + b", DecisionTreeClassifier(max_depth=1))
    result = cs.benchmark_gamma(build_model(DATA, learner), "b")
    assert result.tidy().gamma.item() == pytest.approx(expected)
    assert "a logistic fit of the same formula" in normalize_whitespace(
        result.summary()
    )


@pytest.mark.parametrize(
    ("formula", "covariates", "message"),
    [
        ("a ~ x", "b", "'b' is not in the formula.*pass formula="),
        ("a ~ x", "sight", "no column 'sight'. Did you mean 'site'"),
        ("a ~ x", [], "covariates is empty"),
        ("a ~ I(x * b)", "x", r"mixes 'x' with 'b'.*\[\['x', 'b'\]\]"),
        ("a ~ x + twice", "x", "is aliased with"),
        ("a ~ C(cell) + half", "cell", "is aliased with"),
        ("a ~ C(cell) + half", "half", "is aliased with"),
        ("a ~ x + one", "one", "does not vary"),
        ("b ~ x + same", "x", "predict every action"),
    ],
)
def test_invalid_covariates_raise(formula, covariates, message):
    data = DATA.assign(twice=2 * DATA.x, half=DATA.cell // 10, one=1, same=DATA.b)
    with pytest.raises(cs.ConfsensError, match=message):
        compute_benchmarks(build_model(data, formula), covariates)


def test_benchmark_formula_rejects_outcome_leakage():
    with pytest.raises(cs.FormulaError, match="'y'"):
        compute_benchmarks(build_model(DATA), "y", formula="~ x + y")


def test_summary_states_that_benchmark_is_not_a_test():
    text = normalize_whitespace(
        cs.benchmark_gamma(build_model(DATA), ["b", ["x", "b"]]).summary()
    )
    assert "as strong as 'x + b', the strongest of these" in text
    assert "A benchmark is context, never a pass or fail" in text.split("Conclusion")[1]

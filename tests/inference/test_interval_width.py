"""Intervals are as wide as the sampling error needs, ordered, and stable over seeds."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import special, stats

import confsens as cs
from benchmarks.coverage.widths import Design
from tests.snapshots.calls import build_point, build_survival

pytestmark = pytest.mark.filterwarnings("ignore::confsens.ConfsensWarning")
ORDERED = ["ci_lower", "lower", "estimate", "upper", "ci_upper"]


def build_trial(treated_events, control_events, size=500):
    events = [np.arange(size) < count for count in (treated_events, control_events)]
    data = pd.DataFrame({"a": np.repeat([1, 0], size), "y": 1 * np.concatenate(events)})
    return cs.DecisionModel(data, "a ~ 1", "y ~ 1")


@pytest.mark.slow
def test_many_covariates_do_not_widen_the_interval():
    design, rows = Design("normal", 1, 15, 200), []
    for seed in range(40):
        model = design.build_model(seed, repeats=2)
        rows.append(cs.treatment_effect(model, 1, 0).tidy().iloc[0])
    table, spread = pd.DataFrame(rows), 0.16  # of the estimate, in 400 data sets
    assert table.std_error_lower.mean() == pytest.approx(spread, rel=0.08)
    assert (table.ci_upper - table.ci_lower).mean() < 1.15 * 3.92 * spread


def test_a_nearly_separated_level_does_not_inflate_the_standard_error():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": rng.normal(size=2000), "a": rng.integers(2, size=2000)})
    data["y"] = rng.binomial(1, special.expit(3 * data.x))
    data["is_rare"] = data.index < 6
    data.loc[:5, ["x", "a", "y"]] = [[2, 1, 1], [0, 0, 0], [-1, 0, 1]] + [
        [-1, 0, 0]
    ] * 3
    errors = [
        cs.treatment_effect(cs.DecisionModel(data, "a ~ x", formula), 1, 0)
        .tidy()
        .std_error_lower[0]
        for formula in ("y ~ x", "y ~ x + is_rare")
    ]
    assert errors[1] == pytest.approx(errors[0], rel=0.03)


@pytest.mark.parametrize("seed", range(3))
def test_regression_that_is_least_squares_has_about_its_robust_interval(seed):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"x": rng.normal(size=100), "a": np.arange(100) % 2})
    data["y"] = data.x + data.a + rng.normal(size=100)
    model = cs.DecisionModel(data, "a ~ 1", "y ~ x + a")
    row = cs.treatment_effect(model, 1, 0, estimator="regression").tidy().iloc[0]
    fit = smf.ols("y ~ x + a", data).fit(cov_type="HC3", use_t=True)
    expected = np.ptp(fit.conf_int().loc["a"])
    assert row.estimate == pytest.approx(fit.params["a"])
    assert row.ci_upper - row.ci_lower == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize("events", [(20, 8), (15, 5), (15, 3), (40, 30), (4, 25)])
def test_rare_event_ratios_are_near_the_exact_conditional_limits(events):
    model = build_trial(*events, size=2000)
    row = cs.treatment_effect(model, 1, 0, scale="ratio").tidy().iloc[0]
    shares = np.array(stats.binomtest(events[0], sum(events)).proportion_ci())
    assert [row.ci_lower, row.ci_upper] == pytest.approx(shares / (1 - shares), 0.12)


@pytest.mark.parametrize("events", [(20, 8), (30, 5), (15, 0), (60, 20)])
def test_small_p_values_are_near_those_of_the_exact_test(events):
    table = cs.treatment_effect(build_trial(*events, 2000), 1, 0).build_table()
    expected = stats.binomtest(events[0], sum(events)).pvalue
    assert np.log(table.p_value.iloc[0] / expected) == pytest.approx(0, abs=np.log(1.5))


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.slow
def test_every_scale_reaches_the_null_at_the_level_of_the_p_value(seed):
    rng = np.random.default_rng(seed)
    results = {"difference": [], "ratio": [], "odds_ratio": []}
    data = pd.DataFrame({"x": rng.normal(size=150), "site": np.arange(150) // 3})
    data["a"] = rng.binomial(1, special.expit(data.x))
    risks = special.expit(rng.uniform(-3, 1) + rng.choice([-1, 1]) * data.a + data.x)
    models = [
        cs.DecisionModel(
            data.assign(y=rng.binomial(1, risks)),
            "a ~ x",
            "y ~ x",
            cluster="site" if seed % 2 else None,
            repeats=1,
        )
        for _ in range(1 if seed < 6 else 2)
    ]

    def estimate_effect(**options):
        effects = [cs.treatment_effect(model, 1, 0, **options) for model in models]
        return cs.pool_imputations(effects) if effects[1:] else effects[0]

    p_value = estimate_effect().build_table().p_value.iloc[0]
    for scale, excludes_null in results.items():
        for rate in (0.99 * p_value, min(1.01 * p_value, 0.999)):
            row = estimate_effect(scale=scale, level=1 - rate).tidy().iloc[0]
            null = scale != "difference"
            excludes_null.append(not row.ci_lower <= null <= row.ci_upper)
    assert list(results.values()) == [[False, p_value < 0.99]] * 3


def test_without_folds_the_seed_changes_no_pointwise_limit():
    data = Design("normal", 1, 2, 80).simulate_data(np.random.default_rng(0))
    tables = [
        cs.treatment_effect(
            cs.DecisionModel(data, "a1 ~ x1", "y ~ x1", folds=1, seed=seed),
            1,
            0,
            gamma=[1, 2],
        ).tidy()[ORDERED]
        for seed in range(2)
    ]
    pd.testing.assert_frame_equal(*tables)


@pytest.mark.parametrize("count", [200, 1500])
def test_the_seed_moves_a_limit_by_a_small_part_of_the_standard_error(count):
    design = Design("normal", 1, 8, count)
    table = pd.concat(
        cs.treatment_effect(design.build_model(0, seed=seed), 1, 0).tidy()
        for seed in range(8)
    )
    assert table.ci_lower.std() < 0.12 * table.std_error_lower.mean()


@pytest.mark.parametrize("level_count", [2, 10])
def test_joint_level_of_independent_terms_is_sidaks_for_any_seed(level_count):
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"y": rng.normal(size=1000), "a": np.arange(1000) % 2})
    data["g"] = data.index // 2 % level_count
    for seed in range(3):
        model = cs.DecisionModel(data, "a ~ 1", "y ~ C(g)", folds=1, seed=seed)
        table = cs.treatment_effect(
            model, 1, 0, by="~ 0 + C(g)", interval="wald"
        ).tidy()
        deviates = (table.joint_ci_upper - table.upper) / table.std_error_upper
        expected = stats.norm.ppf((1 + 0.95 ** (1 / level_count)) / 2)
        assert deviates.tolist() == pytest.approx([expected] * level_count, abs=0.006)


@pytest.mark.parametrize("seed", range(12))
def test_limits_bounds_and_estimate_are_ordered_and_tight_bounds_are_in_range(seed):
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"x": rng.normal(size=40)})
    data["a"] = rng.binomial(1, special.expit(data.x))
    data["y"] = [rng.binomial(1, 0.93, 40), rng.random(40) ** 4, data.x.abs()][seed % 3]
    model = cs.DecisionModel(data, "a ~ x", "y ~ x", repeats=1)
    options = {"gamma": [1, 3, 500], "interval": ["bootstrap", "wald"][seed % 2]}
    bounds = ["tight", "naive", "namkoong"]
    table = cs.policy_bounds(model, cs.always(1), bound=bounds, **options).tidy()
    assert (np.diff(table[ORDERED], axis=1) >= 0).all()
    tight = table[table.bound == "tight"]
    assert (tight.lower >= np.minimum(data.y.min(), tight.estimate)).all()
    assert (tight.upper <= np.maximum(data.y.max(), tight.estimate)).all()
    assert table[table.bound == "naive"].upper.max() > data.y.max() or seed % 3 == 0
    values = cs.policy_value(model, cs.always(1), ["ipw", "wis", "dr"]).tidy()
    assert (np.diff(values[["ci_lower", "estimate", "ci_upper"]], axis=1) >= 0).all()


def test_a_bound_may_exceed_every_observed_return_of_several_steps():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"id": np.arange(3000) // 10, "t": np.arange(3000) % 10})
    data["r"] = data["a"] = rng.binomial(1, 0.3, 3000)
    model = cs.DecisionModel(data, "a ~ 1", "r ~ 1", episode="id", time="t")
    assert data.groupby("id").r.sum().max() < 9
    row = cs.policy_bounds(model, cs.always(1), 2, confounded=1).tidy().iloc[-1]
    assert [row.lower, row.upper] == pytest.approx([10, 10])


@pytest.mark.parametrize("n_boot", [0, 999])
@pytest.mark.parametrize("scale", ["difference", "ratio", "odds_ratio"])
def test_wald_limits_are_each_bound_and_its_standard_error(scale, n_boot):
    options = {"scale": scale, "gamma": [1, 2], "interval": "wald", "n_boot": n_boot}
    result = cs.treatment_effect(build_trial(60, 30), 1, 0, level=0.9, **options)
    table, deviate = result.tidy(), stats.norm.ppf(0.95)
    convert = np.array if scale == "difference" else np.log
    for side, sign in (("lower", -1), ("upper", 1)):
        expected = convert(table[side]) + sign * deviate * table[f"std_error_{side}"]
        np.testing.assert_allclose(convert(table[f"ci_{side}"]), expected)
    assert "90%, Wald" in str(result.summary())


def test_wald_p_value_and_critical_gamma_follow_the_wald_limits():
    model = build_trial(60, 30)
    result = cs.treatment_effect(model, 1, 0, interval="wald")
    row, gamma = result.tidy().iloc[0], result.critical_gamma().gamma_ci.iloc[0]
    expected = 2 * stats.norm.sf(row.estimate / row.std_error_lower)
    assert result.build_table().p_value.iloc[0] == pytest.approx(expected, rel=1e-3)
    table = cs.treatment_effect(model, 1, 0, gamma=gamma, interval="wald").tidy()
    assert table.ci_lower.iloc[-1] == pytest.approx(0, abs=1e-4)


def test_every_analysis_takes_wald_intervals():
    model, options = build_point(), {"interval": "wald"}
    value = cs.policy_value(model, cs.always(1), **options).tidy().iloc[0]
    assert value.ci_upper - value.estimate == pytest.approx(
        1.96 * value.std_error, 1e-4
    )
    for result in (
        cs.compare_policies(model, cs.always(1), **options),
        cs.estimate_risk(build_survival(), cs.always(1), times=[2], **options),
    ):
        row = result.tidy().iloc[0]
        expected = 1.96 * row.std_error_upper
        assert row.ci_upper - row.upper == pytest.approx(expected, 1e-4)
    assert "Wald" in str(cs.learn_policy(model, "~ 1", **options).summary())
    with pytest.raises(cs.ConfsensError, match="interval"):
        cs.policy_value(model, cs.always(1), interval="normal")


@pytest.mark.parametrize("options", [{}, {"subgroups": "group"}])
def test_an_arm_with_no_count_gets_the_limit_of_one_with_no_event(options):
    data = pd.DataFrame({"a": np.repeat([1, 0], [100, 300]), "y": 0})
    data["group"] = data.index % 2
    data.loc[300:, "y"] = [1] * 99 + [2]
    model = cs.DecisionModel(data, "a ~ 1", "y ~ 1")
    table = cs.policy_value(model, cs.always(1), **options).tidy()
    exact = stats.binomtest(0, 100 // len(table)).proportion_ci().high
    assert table.ci_upper.between(exact, 2.2 * exact).all()
    ratio = cs.treatment_effect(model, 1, 0, scale="ratio").tidy().iloc[0]
    assert 0 < ratio.ci_upper < 0.5


def test_a_rare_end_of_the_scale_that_only_the_other_arm_shows_is_allowed_for():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"a": np.repeat([1, 0], [60, 240])})
    data["y"] = np.where(data.index < 292, rng.uniform(0.7, 0.9, 300), 0)
    model = cs.DecisionModel(data, "a ~ 1", "y ~ 1")
    row = cs.policy_value(model, cs.always(1)).tidy().iloc[0]
    assert row.ci_lower < 0.8 * (1 - 8 / 240)

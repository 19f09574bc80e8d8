"""Risk curves for one decision, against independent answers."""

import pickle

import numpy as np
import pandas as pd
import pytest
from statsmodels.duration.survfunc import CumIncidenceRight, SurvfuncRight

import confsens as cs
from benchmarks.coverage.event_populations import Cohort
from benchmarks.coverage.events import (
    POLICIES,
    build_event_model,
    compute_population_bounds,
)
from tests.oracles.events import compute_aalen_johansen

TIMES = [1, 3, 5]
VALUES = ["estimate", "lower", "upper"]
LIMITS = [
    "joint_ci_lower",
    "ci_lower",
    "lower",
    "estimate",
    "upper",
    "ci_upper",
    "joint_ci_upper",
]


def simulate_cohort(n=600, seed=0, **options):
    return Cohort(**options).simulate_data(n, np.random.default_rng(seed))


def build_model(data, **options):
    return build_event_model(Cohort(), data, **options)


def build_crude_model(data, **options):
    return cs.DecisionModel(data, "a ~ 1", "Surv(time, status == 1) ~ 1", **options)


@pytest.mark.parametrize("interval", [0, 0.5])
def test_crude_wis_equals_kaplan_meier(interval):
    data = simulate_cohort(interval=interval)
    arm = data[data.a == 0]
    expected = SurvfuncRight(arm.time, arm.status == 1)
    curves = cs.estimate_risk(
        build_crude_model(data), cs.always(0), expected.surv_times, estimator="wis"
    )
    actual = curves.tidy()
    np.testing.assert_allclose(1 - actual.estimate, expected.surv_prob, atol=1e-12)
    # Greenwood's formula lacks the corrections for leverage.
    assert (
        (actual.std_error_lower / expected.surv_prob_se)
        .between(1, 1 + 1 / len(arm))
        .all()
    )


@pytest.mark.parametrize("interval", [0, 0.5])
def test_crude_wis_equals_aalen_johansen(interval):
    data = simulate_cohort(interval=interval).assign(w=np.arange(600) % 3 + 1)
    arm = data[data.a == 1]
    model = build_crude_model(data, competing="status == 2", weights="w")
    actual = cs.estimate_risk(model, cs.always(1), estimator="wis").tidy()
    expected = compute_aalen_johansen(arm.time, arm.status, actual.time, arm.w)
    np.testing.assert_allclose(actual.estimate, expected, atol=1e-12)
    library = CumIncidenceRight(arm.time, arm.status, freq_weights=arm.w)
    assert actual.estimate.iloc[-1] == pytest.approx(library.cinc[0][-1])


@pytest.mark.parametrize(
    ("population", "options"),
    [
        (Cohort(), {}),
        (Cohort(interval=1), {"sensitivity_model": "marginal"}),
        (Cohort(interval=1), {"competing_effect": "direct"}),
        (Cohort(interval=0.25), {"baseline": 0}),
        (Cohort(interval=0.25), {"baseline": 0, "scale": "ratio"}),
    ],
)
def test_bounds_match_population_bounds(population, options):
    model = build_model(population.simulate_data(20_000, np.random.default_rng(1)))
    table = cs.estimate_risk(
        model, POLICIES, TIMES, gamma=[1, 3], n_boot=0, **options
    ).tidy()
    expected = compute_population_bounds(population, table, options)
    for side, bound in zip(("lower", "upper"), expected, strict=True):
        errors = (
            np.log(table[side] / bound) if "scale" in options else table[side] - bound
        )
        assert (errors.abs() < 3.5 * table[f"std_error_{side}"]).all()
    assert table.std_error_lower.max() < (0.06 if "scale" in options else 0.015)


@pytest.mark.filterwarnings("ignore::confsens.ConfsensWarning")
@pytest.mark.parametrize(
    ("wrong", "biased", "unbiased"),
    [
        (
            {"propensity_curvature": 0.8, "censoring_curvature": 0.5},
            "wis",
            "regression",
        ),
        ({"event_curvature": -0.9}, "regression", "wis"),
    ],
)
def test_dr_is_right_when_either_set_of_models_is(wrong, biased, unbiased):
    population = Cohort(interval=0.25, **wrong)
    model = build_model(population.simulate_data(60_000, np.random.default_rng(2)))
    table = cs.estimate_risk(
        model, POLICIES, 5, estimator=["dr", biased, unbiased], n_boot=0
    ).tidy()
    errors = table.estimate - compute_population_bounds(population, table, {})[0]
    worst = (errors / table.std_error_lower).abs().groupby(table.estimator).max()
    assert max(worst["dr"], worst[unbiased]) < 3 < worst[biased]


def test_wrong_hazards_only_widen_the_bounds():
    population = Cohort(interval=0.5, event_curvature=-0.9)
    model = build_model(population.simulate_data(40_000, np.random.default_rng(3)))
    table = cs.estimate_risk(model, POLICIES, 5, gamma=5, n_boot=0).tidy()
    lower, upper = compute_population_bounds(population, table, {})
    assert (table.lower < lower + 2 * table.std_error_lower).all()
    assert (table.upper > upper - 2 * table.std_error_upper).all()
    assert (table.upper - table.lower).sum() > (upper - lower).sum()


@pytest.mark.parametrize("estimator", ["dr", "wis", "regression"])
@pytest.mark.slow
def test_standard_errors_match_refits(estimator):
    model = build_model(simulate_cohort(400, interval=1), folds=1)
    scores, refits = (
        cs.estimate_risk(
            model, cs.always(1), [2, 4], estimator=estimator, bootstrap=kind, n_boot=150
        ).tidy()
        for kind in ("scores", "refit")
    )
    np.testing.assert_allclose(
        scores.std_error_lower, refits.std_error_lower, rtol=0.18
    )


@pytest.mark.filterwarnings("ignore::confsens.ConfsensWarning")
@pytest.mark.parametrize("seed", range(4))
def test_curves_are_monotone_nested_and_within_0_and_1(seed):
    data = simulate_cohort(
        80, seed, interval=0.25 * (seed % 2), event_rate=0.3 / 4**seed
    )
    table = cs.estimate_risk(
        build_model(data), POLICIES, gamma=[1, 2, 10], n_boot=99
    ).tidy()
    values = table[LIMITS].to_numpy().reshape(2, -1, 3, len(LIMITS))
    assert values.min() >= 0 and values.max() <= 1
    for differences in (
        np.diff(values, axis=1),
        np.diff(values, axis=3),
        -np.diff(values[..., :3], axis=2),
        np.diff(values[..., 4:], axis=2),
    ):
        assert differences.min() > -1e-12
    assert (table.ci_upper > table.ci_lower).all()


def test_contrasts_are_those_of_the_curves():
    model = build_model(simulate_cohort(300, interval=0.1))
    control, treated = (
        cs.estimate_risk(model, POLICIES, n_boot=0)
        .tidy()
        .estimate.to_numpy()
        .reshape(2, -1)
    )
    difference, ratio = (
        cs.estimate_risk(model, POLICIES, baseline=0, scale=scale, n_boot=0)
        .tidy()
        .estimate
        for scale in ("difference", "ratio")
    )
    np.testing.assert_allclose(difference, treated - control, atol=1e-12)
    np.testing.assert_allclose(ratio[5:], treated[5:] / control[5:])


def test_other_analyses_read_the_risk_by_the_horizon():
    model = build_model(simulate_cohort(), horizon=4)
    curves = cs.estimate_risk(model, POLICIES, 4, baseline=0, gamma=2)
    effect = cs.treatment_effect(model, 1, 0, gamma=2)
    columns = [*VALUES, "ci_lower", "ci_upper"]
    np.testing.assert_allclose(curves.tidy()[columns], effect.tidy()[columns])
    assert curves.critical_gamma().gamma.item() == pytest.approx(
        effect.critical_gamma().gamma.item()
    )
    assert cs.estimate_risk(model, POLICIES, n_boot=0).tidy().time.max() == 4
    assert "lower is better" in str(curves.summary())


def test_learner_lowers_the_risk():
    model = build_model(simulate_cohort(4000, interval=0.5), horizon=4)
    policy = cs.learn_policy(model, "~ x", depth=0)
    assert policy.predict(pd.DataFrame({"x": [0.0]})).item() == 1
    assert policy.tidy().ci_upper.item() < 0


@pytest.mark.parametrize("estimator", ["dr", "wis", "ipw", "regression"])
def test_weights_equal_repeated_rows_in_any_order(estimator):
    data = simulate_cohort(400).assign(w=np.arange(400) % 3 + 1)
    repeated = data.loc[data.index.repeat(data.w)].sample(frac=1, random_state=0)
    weighted, expected = (
        cs.estimate_risk(model, POLICIES, TIMES, estimator=estimator, n_boot=0)
        .tidy()
        .estimate
        for model in (
            build_model(data, weights="w", folds=1),
            build_model(repeated, folds=1),
        )
    )
    np.testing.assert_allclose(weighted, expected, atol=1e-8)


def test_duplicates_within_clusters_do_not_narrow_the_intervals():
    data = simulate_cohort(300, interval=0.5).assign(site=range(300))
    single, clustered = (
        cs.estimate_risk(model, POLICIES, TIMES, n_boot=0).tidy().std_error_lower
        for model in (
            build_model(data, folds=1),
            build_model(pd.concat([data] * 4), cluster="site", folds=1),
        )
    )
    np.testing.assert_allclose(clustered, single, rtol=0.02)


def test_restricted_mean_is_the_mean_of_uncensored_times():
    data = simulate_cohort(interval=0.01).assign(status=1)
    curves = cs.estimate_risk(
        build_crude_model(data), {"practice": cs.observed()}, 2, n_boot=0
    )
    actual, expected = (
        curves.compute_restricted_mean(4.005),
        data.time.clip(upper=4.005),
    )
    assert actual.estimate.item() == pytest.approx(expected.mean())
    assert actual.std_error_lower.item() == pytest.approx(expected.sem(), rel=2e-3)


def test_restricted_mean_bounds_integrate_the_population_bounds():
    population = Cohort(interval=0.5)
    model = build_model(population.simulate_data(20_000, np.random.default_rng(4)))
    means = [
        [
            5 - population.compute_risk(a, np.arange(0, 5, 0.5), 2, side).sum() / 2
            for side in (1, -1)
        ]
        for a in (0, 1)
    ]
    for options, expected in (
        ({}, means),
        ({"baseline": 0}, [np.subtract(means[1], means[0][::-1])]),
        ({"baseline": 0, "scale": "ratio"}, [np.divide(means[1], means[0][::-1])]),
    ):
        curves = cs.estimate_risk(model, POLICIES, 5, gamma=2, n_boot=0, **options)
        table = curves.compute_restricted_mean(5)
        errors = table[["lower", "upper"]].to_numpy() - expected
        assert (np.abs(errors) < 3 * table[["std_error_lower", "std_error_upper"]]).all(
            axis=None
        )


def test_people_without_follow_up_widen_the_bounds():
    data = simulate_cohort(2000, interval=0.5).assign(late=np.arange(2000) < 16)
    data.loc[data.late, ["time", "status"]] = 0.25, 0
    data.loc[data.late, "time"] += np.arange(16) / 100
    curves = cs.estimate_risk(
        build_model(data, censoring="~ x + a + late"), cs.observed(), 4
    )
    (width,) = curves.tidy().eval("upper - lower")
    assert 0.008 <= width <= 0.0161


def test_result_prints_plots_and_pickles():
    data = simulate_cohort(interval=0.25)
    names = {"<b>$x$</b>": cs.always(1), "50%_rule": cs.rule("x > 0", 1, 0)}
    curves = cs.estimate_risk(build_model(data), names, gamma=[1, 2])
    assert (
        "<b>" not in curves.summary().as_html() and r"50\%\_rule" in curves.as_latex()
    )
    pd.testing.assert_frame_equal(
        pickle.loads(pickle.dumps(curves)).tidy(), curves.tidy()
    )
    ax = curves.plot()
    ax.figure.canvas.draw()
    texts = [text.get_text() for text in ax.texts]
    at_risk = [
        f"{((data.a == 1) & (data.time >= time)).sum()}" for time in ax.get_xticks()
    ]
    assert texts[: len(at_risk) + 2] == ["Number at risk", "<b>$x$</b>", *at_risk]


@pytest.mark.parametrize("options", [{}, {"baseline": 0, "scale": "ratio"}])
def test_pooled_curves_follow_rubins_rules(options):
    data, rng = simulate_cohort(interval=0.5), np.random.default_rng(0)
    imputed = [data.assign(x=data.x + rng.normal(0, 0.5, 600)) for _ in range(3)]
    imputed[0].loc[data.status.idxmax(), "status"] = 1  # an imputed cause
    parts = [
        cs.estimate_risk(
            build_model(each, folds=1), POLICIES, TIMES, gamma=2, **options
        )
        for each in imputed
    ]
    pooled, link = cs.pool_imputations(parts), np.log if options else np.positive
    for get_table in (lambda r: r.tidy(), lambda r: r.compute_restricted_mean(5)):
        tables, actual = list(map(get_table, parts)), get_table(pooled)
        values = link([table.lower for table in tables])
        within = np.mean([table.std_error_lower**2 for table in tables], axis=0)
        np.testing.assert_allclose(link(actual.lower), values.mean(axis=0))
        expected = within + 4 / 3 * values.var(axis=0, ddof=1)
        np.testing.assert_allclose(actual.std_error_lower**2, expected)
    assert "Rubin" in str(pooled.summary())
    with pytest.raises(cs.ConfsensError, match="differ in times"):
        cs.pool_imputations(
            [
                parts[0],
                cs.estimate_risk(
                    build_model(data, folds=1), POLICIES, 5, gamma=2, **options
                ),
            ]
        )


@pytest.mark.parametrize("estimator", ["dr", "wis"])
def test_subgroups_and_targets_match_their_own_cohorts(estimator):
    data = simulate_cohort(12_000, interval=0.5).assign(is_high=lambda rows: rows.x > 0)
    model = build_model(data, horizon=4)
    actual = cs.treatment_effect(
        model, 1, 0, subgroups="is_high", estimator=estimator
    ).build_table()
    x = np.linspace(-2, 2, 4001)
    event, competing = Cohort().compute_rates(x, 0)
    risk = event / (event + competing) * -np.expm1(-4 * (event + competing))
    np.testing.assert_allclose(
        actual.risk_control, [risk[x < 0].mean(), risk[x > 0].mean()], atol=0.035
    )
    treated = cs.treatment_effect(
        model, 1, 0, "treated", estimator=estimator
    ).build_table()
    expected = np.average(risk, weights=Cohort().compute_propensity(x))
    assert treated.risk_control.item() == pytest.approx(expected, abs=0.025)


@pytest.mark.parametrize(("interval", "is_thinned"), [(0, True), (0.05, False)])
def test_large_data_get_fewer_quantiles_of_the_same_curve(
    interval, is_thinned, monkeypatch
):
    population = Cohort(interval)
    data = population.simulate_data(1500, np.random.default_rng(0))
    model = build_event_model(population, data, folds=1)
    full = cs.estimate_risk(model, cs.always(1), n_boot=0).tidy()
    monkeypatch.setattr("confsens.inference.axes._MAX_DEFAULT_SCORES", 1)
    table = cs.estimate_risk(model, cs.always(1), n_boot=0).tidy()
    assert (len(table) <= 50) == is_thinned
    assert table.time.max() == full.time.max()
    expected = full.set_index("time").estimate[table.time]
    np.testing.assert_allclose(table.estimate, expected, atol=1e-3)

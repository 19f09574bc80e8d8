import pickle
import re

import numpy as np
import pandas as pd
import pytest

import confsens as cs
from benchmarks.coverage.entry import CONTINUOUS, LateCohort, build_entry_model
from confsens.estimators.horizons import count_at_risk
from confsens.inference.estimand import ScoreRequest

POLICIES = {0: cs.always(0), 1: cs.always(1)}
POPULATION = LateCohort()
OUTCOME = "Surv(entry, time, status == 1) ~ x"
TIMES = [1.0, 2.0, 5.0]


def simulate_cohort(n, population=POPULATION):
    return population.simulate_data(n, np.random.default_rng(0))


def build_model(data, **options):
    return build_entry_model(POPULATION, data, **{"repeats": 1, **options})


def compute_incidence(data, time, origin=0):
    """The left-truncated Aalen–Johansen estimate, one time after another."""
    risk, survival = 0.0, 1.0
    for t in np.unique(data.time[(data.time > origin) & (data.time <= time)]):
        at_risk = data.weight[(data.entry < t) & (data.time >= t)].sum()
        ended = data[(data.time == t) & (data.entry < t)]
        risk += survival * ended.weight[ended.status == 1].sum() / at_risk
        survival *= 1 - ended.weight[ended.status > 0].sum() / at_risk
    return risk


@pytest.fixture(
    scope="module",
    params=[POPULATION, pytest.param(CONTINUOUS, marks=pytest.mark.slow)],
)
def large_model(request):
    return build_model(simulate_cohort(20_000, request.param).eval("is_high = x > 0"))


@pytest.mark.parametrize("origin", [None, 0.5])
def test_wis_without_covariates_is_the_truncated_aalen_johansen_curve(origin):
    data = simulate_cohort(600)
    data.loc[data.index[:5], "time"] = data.entry[:5]
    data["weight"] = 1 + (data.x > 0)
    model = cs.DecisionModel(
        data,
        "a ~ 1",
        "Surv(entry, time, status == 1) ~ 1",
        competing="status == 2",
        weights="weight",
        origin=origin,
    )
    table = cs.estimate_risk(model, POLICIES, TIMES, estimator="wis").tidy()
    expected = [
        compute_incidence(data[data.a == row.policy], row.time, origin or 0)
        for row in table.itertuples()
    ]
    np.testing.assert_allclose(table.estimate, expected, rtol=1e-9)
    count = (data.time <= data.entry.clip(origin or 0)).sum()
    assert model.n_episodes == len(data) - count
    assert f"{count} more episodes with no time at risk" in str(model.summary())
    policy, times = model.evaluate_policy(cs.always(1)), np.array([1.0, 1.1, 2.0])
    assert count_at_risk(model.fits, policy, times).tolist() == [
        ((data.a == 1) & (data.entry < t) & (data.time >= t)).sum() for t in times
    ]


@pytest.mark.parametrize(
    "effect", ["total", pytest.param("direct", marks=pytest.mark.slow)]
)
def test_estimators_recover_the_population_at_the_origin(large_model, effect):
    options = {"times": TIMES, "competing_effect": effect}
    result = cs.estimate_risk(
        large_model, POLICIES, estimator=["dr", "wis", "regression"], **options
    )
    table = result.tidy()
    expected = [
        POPULATION.compute_risk(row.policy, [row.time], is_direct=effect == "direct")[0]
        for row in table.itertuples()
    ]
    assert table.std_error_lower.max() < 0.012
    assert (abs(table.estimate - expected) < 3 * table.std_error_lower).all()
    assert "not doubly robust" in " ".join(str(result.summary()).split())
    assert not result.diagnostics.warnings
    assert "imbalance" not in {each.code for each in result.diagnostics.findings}
    ipw = cs.estimate_risk(large_model, POLICIES, estimator="ipw", n_boot=0, **options)
    wis = table[table.estimator == "wis"]
    np.testing.assert_allclose(ipw.tidy().estimate, wis.estimate, atol=0.012)


def test_bounds_match_those_of_the_population(large_model):
    table = cs.estimate_risk(large_model, POLICIES, TIMES, gamma=[2]).tidy()
    for row in table.itertuples():
        for name, side in (("lower", -1), ("upper", 1)):
            (expected,) = POPULATION.compute_risk(row.policy, [row.time], 2, side)
            error = getattr(row, f"std_error_{name}")
            assert getattr(row, name) == pytest.approx(expected, abs=3 * error)


@pytest.mark.slow
def test_target_and_subgroups_are_those_of_the_origin(large_model):
    x = np.linspace(-2, 2, 2001)
    event, competing = POPULATION.compute_rates(x, 0)
    risks = event / (event + competing) * -np.expm1(-5 * (event + competing))
    for options, masks in (
        ({"target": "treated"}, [POPULATION.compute_propensity(x)]),
        ({"subgroups": "is_high"}, [x <= 0, x > 0]),
    ):
        table = cs.estimate_risk(
            large_model, cs.always(0), 5, estimator=["dr", "wis"], **options
        ).tidy()
        for _, rows in table.groupby("estimator"):
            expected = [np.average(risks, weights=mask) for mask in masks]
            assert (abs(rows.estimate - expected) < 3 * rows.std_error_lower).all()


@pytest.mark.parametrize(
    ("estimator", "tolerance"), [("regression", 0.02), ("wis", 0.1)]
)
def test_influence_is_the_derivative_through_every_fit(estimator, tolerance):
    # Censoring is left out, since the influence omits its model.
    population = LateCohort(interval=0.25, event_rate=0.3, censoring_rate=1e-9)
    model = build_model(simulate_cohort(900, population), folds=1)
    result = cs.estimate_risk(model, cs.always(1), 4, estimator=estimator)
    (estimation,) = result._analysis.results
    estimand, request = estimation.estimand, ScoreRequest(estimation.grid)
    influence = estimation.estimate.influence[0, 0]
    rows = np.arange(0, 900, 110)
    steps = [1 + 1e-3 * (np.arange(900) == row) for row in rows]
    moved = [estimand.refit_models(s).compute_values(request)[0, 0] for s in steps]
    expected = (np.array(moved) - estimation.estimate.value[0, 0]) / 1e-3
    error = np.linalg.norm(influence[rows] - expected) / np.linalg.norm(expected)
    assert error < tolerance


def test_origin_without_entry_restarts_the_curve():
    data = simulate_cohort(500).drop(columns="entry")
    later = data[data.time > 1].assign(time=lambda rows: rows.time - 1)
    formulas = "a ~ x", "Surv(time, status == 1) ~ x"
    first, second = (
        cs.estimate_risk(
            cs.DecisionModel(rows, *formulas, origin=origin, folds=1),
            POLICIES,
            1 + (origin or 0),
            gamma=[1, 2],
        ).compute_restricted_mean(0.5 + (origin or 0))
        for rows, origin in ((data, 1), (later, None))
    )
    columns = ["estimate", "lower", "ci_lower", "ci_upper"]
    np.testing.assert_allclose(first[columns], second[columns], rtol=1e-6)


def test_model_with_entry_survives_pickling_and_serves_an_effect_by_covariate():
    model = build_model(simulate_cohort(500), horizon=3)
    expected = cs.treatment_effect(model, 1, 0, by="~ x").tidy()
    actual = cs.treatment_effect(pickle.loads(pickle.dumps(model)), 1, 0, by="~ x")
    pd.testing.assert_frame_equal(actual.tidy(), expected)


def test_early_gap_offers_an_origin_that_works():
    data = simulate_cohort(800, CONTINUOUS).query("entry > 0")
    with pytest.raises(cs.DataError, match="nobody is at risk") as error:
        build_model(data)
    (origin,) = re.findall(r"origin=([\d.]+)", str(error.value))
    assert 0 < float(origin) < 0.5
    build_model(data, origin=float(origin))


def test_early_failure_among_few_is_an_error():
    data = simulate_cohort(800).query("a == 0 or entry > 0")
    early = pd.DataFrame({"x": 0, "a": 1, "entry": 0, "time": [1e-4, 4], "status": 1})
    with pytest.raises(
        cs.DataError, match=r"a = 1, the risk set has only 1 .* origin="
    ):
        build_model(pd.concat([data, early], ignore_index=True))


def test_covariates_that_rule_out_early_entry_are_refused():
    data = simulate_cohort(2000).query("x < 1 or entry > 2")
    model = cs.DecisionModel(data, "a ~ x", f"{OUTCOME} + I(x >= 1)", repeats=1)
    with pytest.raises(cs.OverlapError, match="later origin="):
        cs.estimate_risk(model, POLICIES, 4)


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"entry": lambda d: d.entry + 7 * (d.x > 1.9)}, {}, "is before the entry"),
        (
            {"entry": "2020-01-31"},
            {},
            "dates as text, such as '2020-01-31'.*to_datetime",
        ),
        ({"time": pd.Timestamp("2020-01-31")}, {}, r"holds dates.*\.dt\.days"),
        ({"entry": lambda d: d.entry.mask(d.x > 1.9)}, {}, "Column 'entry' is"),
        (
            {
                "entry": lambda d: d.entry + 7 * (d.x > 1.9),
                "time": lambda d: d.time + 7 * (d.x > 1.9),
            },
            {},
            "nobody is left at risk after time 6",
        ),
        ({}, {"origin": 1, "horizon": 0.5}, "horizon=0.5 is before origin=1"),
        ({}, {"origin": 7}, "Every episode ends by the origin"),
        ({}, {"censoring": "~ entry"}, "the time of entry"),
    ],
)
def test_invalid_times_name_their_cause(columns, options, message):
    with pytest.raises(cs.ConfsensError, match=message):
        build_model(simulate_cohort(400).assign(**columns), **options)


def test_origin_needs_surv():
    with pytest.raises(cs.FormulaError, match="origin= is for"):
        cs.DecisionModel(simulate_cohort(50), "a ~ x", "time ~ x", origin=1)


def test_bounds_that_entry_would_invalidate_are_refused():
    model = build_model(simulate_cohort(400))
    with pytest.raises(cs.ConfsensError, match="cannot be combined with delayed entry"):
        cs.estimate_risk(model, POLICIES, 2, gamma=2, confounded="censoring")
    with pytest.raises(cs.ConfsensError, match=r"too narrow\. Use bound='tight'"):
        cs.estimate_risk(model, POLICIES, 2, gamma=2, bound="namkoong")
    with pytest.raises(cs.ConfsensError, match="bootstrap='scores'"):
        cs.estimate_risk(model, POLICIES, 2, estimator="ipw", bootstrap="scores")


@pytest.mark.reference
def test_channing_house_matches_r(reference):
    data = reference("channing.csv").query("exit >= entry")
    formulas = "sex ~ 1", "Surv(entry, exit, cens) ~ 1"
    with pytest.raises(cs.DataError, match=r"sex = 'Male'.* origin=8"):
        cs.DecisionModel(data, *formulas)
    with pytest.raises(cs.DataError, match=r"sex = 'Male'.* origin=8"):
        cs.DecisionModel(data, *formulas, origin=760)
    model = cs.DecisionModel(data, *formulas, origin=816, repeats=1)
    policies = {sex: cs.always(sex) for sex in ("Female", "Male")}
    survival = np.array([0.864439, 0.503328, 0.804531, 0.454373])
    errors = np.array([0.042260, 0.041105, 0.072170, 0.071066])
    result = cs.estimate_risk(model, policies, [900, 1020], estimator="wis")
    assert model.n_episodes == 451
    np.testing.assert_allclose(1 - result.tidy().estimate, survival, atol=5e-7)
    np.testing.assert_allclose(result.tidy().std_error_lower, errors, rtol=0.05)
    np.testing.assert_allclose(
        result.compute_restricted_mean(1080).estimate, [188.1895, 175.0924], atol=5e-5
    )
    for estimator in ("dr", "regression"):
        table = cs.estimate_risk(
            model, policies, [900, 1020], estimator=estimator
        ).tidy()
        assert (abs(1 - table.estimate - survival) < errors).all()


def simulate_ages(last_entry, n=4000):
    """Return the survivors to a uniform age of entry, with Gompertz mortality."""
    rng = np.random.default_rng(0)
    x, entry = rng.normal(size=n), rng.uniform(45, last_entry, n)
    age = 45 + np.log1p(rng.exponential(size=n) * 15 / np.exp(x)) / 0.1
    data = pd.DataFrame({"a": np.arange(n) % 2, "x": x, "entry": entry})
    data = data.assign(exit=np.minimum(age, entry + 15), died=age < entry + 15)
    return data[age > entry]


def estimate_by_age(data):
    model = cs.DecisionModel(
        data, "a ~ x", "Surv(entry, exit, died) ~ x", origin=50, folds=1
    )
    return cs.estimate_risk(model, cs.always(1), np.arange(50.5, 60.1, 0.5))


@pytest.mark.filterwarnings("ignore::confsens.ConfsensWarning")
def test_a_warning_offers_a_last_entry_that_removes_it():
    data, pattern = simulate_ages(100), r"enter by time ([\d.]+) raises"
    (last,) = re.findall(pattern, " ".join(estimate_by_age(data).diagnostics.warnings))
    kept = estimate_by_age(data[data.entry <= float(last)])
    assert float(last) > 60
    assert not re.search(pattern, " ".join(kept.diagnostics.warnings))


@pytest.mark.filterwarnings("ignore::confsens.ConfsensWarning")
def test_the_plot_and_the_summary_start_at_the_origin():
    curves = estimate_by_age(simulate_ages(60))
    assert curves.plot().get_xlim() == pytest.approx((50, 60), abs=0.5)
    listed = re.findall(
        r"^\S*\s+(5\d\.?\d?|60) +0\.", str(curves.summary()), re.MULTILINE
    )
    assert listed == ["52.5", "55", "57.5", "60"]

"""`scale="hazard_ratio"`, against Kaplan–Meier curves and closed forms."""

import numpy as np
import pytest
from statsmodels.duration.survfunc import SurvfuncRight

import confsens as cs
from benchmarks.coverage.event_populations import Cohort, Visits
from benchmarks.coverage.events import POLICIES, build_event_model
from tests.expected_warnings import allow_warnings

SCALE = {"scale": "hazard_ratio"}


def simulate_data(population, n=600, seed=0):
    return population.simulate_data(n, np.random.default_rng(seed))


def get_summary_text(result):
    return " ".join(str(result.summary()).split())


def test_wald_limits_follow_from_greenwood_variances():
    data = simulate_data(Cohort())
    model = cs.DecisionModel(data, "a ~ 1", "Surv(time, status == 1) ~ 1")
    options = {"estimator": "wis", "interval": "wald", **SCALE}
    (row,) = cs.estimate_risk(model, POLICIES, 4, 0, **options).tidy().itertuples()
    hazards, variance = [], 0
    for _, arm in data.groupby("a"):
        curve = SurvfuncRight(arm.time, arm.status == 1)
        index = np.searchsorted(curve.surv_times, 4, "right") - 1
        survival, error = curve.surv_prob[index], curve.surv_prob_se[index]
        hazards.append(-np.log(survival))
        variance += (error / survival / hazards[-1]) ** 2
    assert row.estimate == pytest.approx(hazards[1] / hazards[0])
    # Greenwood's formula lacks the correction for leverage.
    limits = row.estimate * np.exp(1.96 * np.sqrt(variance) * np.array([-1, 1]))
    np.testing.assert_allclose([row.ci_lower, row.ci_upper], limits, rtol=1e-3)


@allow_warnings("heavy_tail")
@pytest.mark.parametrize(
    ("population", "sensitivity_model"),
    [(Cohort(), "marginal"), (Visits(2), "rosenbaum")],
)
def test_bounds_divide_opposite_bounds_of_the_arms(population, sensitivity_model):
    model = build_event_model(population, simulate_data(population), repeats=1)
    options = {"gamma": 2, "confounded": "all", "sensitivity_model": sensitivity_model}
    risks = cs.estimate_risk(model, POLICIES, 2, **options).tidy()
    hazards = -np.log(1 - risks[["estimate", "lower", "upper"]].to_numpy())
    ratio = cs.estimate_risk(model, POLICIES, 2, 0, **options, **SCALE).tidy()
    np.testing.assert_allclose(
        ratio[["estimate", "lower", "upper"]].iloc[0],
        hazards[1] / hazards[0, [0, 2, 1]],
    )


def test_bound_reaches_the_threshold_at_the_critical_gamma():
    model = build_event_model(Cohort(), simulate_data(Cohort()), horizon=4, repeats=1)
    effect = cs.treatment_effect(model, 1, 0, **SCALE)
    gamma = effect.critical_gamma(1.5).gamma.item()
    curves = cs.estimate_risk(model, POLICIES, 4, 0, gamma, **SCALE)
    assert curves.tidy().upper.item() == pytest.approx(1.5, rel=2e-3)
    assert effect.build_table().hazard_ratio.item() == effect.tidy().estimate.item()
    assert curves.plot().get_ylabel().startswith("Hazard ratio")


@pytest.mark.parametrize("effect", ["total", "direct"])
def test_summary_names_the_hazards(effect):
    data = simulate_data(Cohort())
    model = build_event_model(Cohort(), data, horizon=4, competing_effect=effect)
    options = {"estimator": "wis", **SCALE}
    for result in (
        cs.estimate_risk(model, POLICIES, 4, 0, **options),
        cs.compare_policies(model, POLICIES, 0, **options),
        cs.treatment_effect(model, 1, 0, **options),
    ):
        text = get_summary_text(result)
        assert "marginal cumulative hazard ratio by that time" in text
        assert ("subdistribution" in text) == (effect == "total")


def test_outcome_without_times_is_an_error():
    data = simulate_data(Cohort()).eval("died = 1 * (status == 1)")
    model = cs.DecisionModel(data, "a ~ x", "died ~ x")
    with pytest.raises(cs.DataError, match=r"needs a time to an event.*scale='ratio'"):
        cs.treatment_effect(model, 1, 0, **SCALE)

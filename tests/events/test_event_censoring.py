"""Censoring that depends on the arm, on a subgroup or on the date of entry."""

import numpy as np
import pandas as pd
import pytest

import confsens as cs
from confsens.inference.axes import Axis
from confsens.inference.estimand import ScoreRequest
from confsens.inference.estimation import estimate_sample

ARMS = {0: cs.always(0), 1: cs.always(1)}


def build_cohort(event_times, censoring_times, **columns):
    observed = {
        "t": np.minimum(event_times, censoring_times),
        "e": event_times <= censoring_times,
    }
    return pd.DataFrame(observed | columns)


def simulate_visits(n=2000):
    """Sample a hazard of 0.1 for 6 steps. Late entrants are censored after step 3."""
    rng = np.random.default_rng(0)
    event_steps, is_late = rng.geometric(0.1, n), rng.random(n) < 0.4
    ids = np.arange(n).repeat(np.minimum(event_steps, np.where(is_late, 3, 6)))
    data = pd.DataFrame(
        {"id": ids, "late": is_late[ids], "a": rng.integers(2, size=len(ids))}
    )
    steps = data.groupby("id").cumcount() + 1
    return data.assign(month=3 * steps, y=steps == event_steps[ids])


def build_visits_model(data):
    layout = {"episode": "id", "time": "month", "returns": "event"}
    return cs.DecisionModel(
        data, "a ~ 1", "y ~ 1", censoring="~ late", folds=1, **layout
    )


def test_each_arm_has_its_own_censoring_hazard():
    rng, a = np.random.default_rng(0), np.arange(10_000) % 2
    event_times = np.where(a, 10 * rng.weibull(0.5, len(a)), 6 * rng.weibull(2, len(a)))
    data = build_cohort(event_times, rng.uniform(3 * a, 15 - 9 * a), a=a)
    model = cs.DecisionModel(data, "a ~ 1", "Surv(t, e) ~ a", folds=1)
    table = cs.estimate_risk(model, ARMS, 5, estimator=["dr", "ipw"], n_boot=0).tidy()
    expected = -np.expm1(-np.repeat([(5 / 6) ** 2, 0.5**0.5], 2))
    assert ((table.estimate - expected).abs() < 2.5 * table.std_error_lower).all()


@pytest.mark.parametrize("estimator", ["dr", "wis"])
@pytest.mark.parametrize("last_time", [3, 7])
def test_subgroup_relies_on_its_own_follow_up(estimator, last_time):
    rng, n = np.random.default_rng(0), 10_000
    site, a = rng.integers(2, size=(2, n))
    censoring_times = np.where(site, rng.uniform(1, last_time, n), 10)
    data = build_cohort(
        rng.exponential(10 * np.exp(site * a)), censoring_times, a=a, site=site
    )
    model = cs.DecisionModel(data, "a ~ site", "Surv(t, e) ~ 1", horizon=6, folds=1)
    effect = cs.treatment_effect(model, 1, 0, subgroups="site", estimator=estimator)
    table, expected = effect.tidy(), [0, np.exp(-0.6) - np.exp(-0.6 / np.e)]
    assert ((table.ci_lower < expected) & (expected < table.ci_upper)).all()
    widths = (table.ci_upper - table.ci_lower).tolist()
    assert widths[0] < 0.07 and (widths[1] == 2 if last_time < 6 else widths[1] < 0.15)
    assert any("no follow-up" in note for note in effect.diagnostics.notes) == (
        last_time < 6
    )


def test_date_of_entry_may_determine_censoring():
    rng = np.random.default_rng(0)
    entry = rng.uniform(0, 8, 3000)
    data = build_cohort(
        rng.exponential(10, 3000), 10 - entry, a=np.arange(3000) % 2, entry=entry
    )
    model = cs.DecisionModel(data, "a ~ 1", "Surv(t, e) ~ entry", folds=1)
    row = cs.estimate_risk(model, cs.always(1), 1.5).tidy().iloc[0]
    assert row.ci_lower < -np.expm1(-0.15) < row.ci_upper
    with pytest.raises(cs.OverlapError, match="pass a censoring formula without it"):
        cs.estimate_risk(model, cs.always(1), 5)


def test_steps_after_the_last_time_need_no_overlap():
    model = build_visits_model(simulate_visits())
    curves = cs.estimate_risk(model, cs.always(0), 2)
    assert curves.diagnostics.overlap.step.tolist() == [1, 2]
    assert "step 2 (month = 6)" in str(curves.summary())
    row = curves.compute_restricted_mean(3).iloc[0]
    assert row.ci_lower < 1 + 0.9 + 0.81 < row.ci_upper
    assert not curves.plot().lines[0].get_drawstyle().startswith("steps")
    with pytest.raises(cs.OverlapError, match="Censoring that is certain"):
        cs.estimate_risk(model, cs.observed(), 5)


def test_missed_visits_are_warned_of():
    data = simulate_visits().query("month != 6 or y or id % 2 == 0")
    with pytest.warns(cs.ConfsensWarning, match="not one point in time"):
        cs.estimate_risk(build_visits_model(data), cs.observed(), 1)


def test_each_subgroup_has_its_own_nuisance_correction_in_a_search():
    rng = np.random.default_rng(0)
    site, a = rng.integers(2, size=(2, 600))
    times = rng.exponential(10, 600), rng.uniform(4, 12, 600)
    data = build_cohort(*times, a=a, site=site, x=rng.normal(size=600))
    model = cs.DecisionModel(data, "a ~ 1", "Surv(t, e) ~ x", horizon=5, folds=1)
    effect = cs.treatment_effect(model, 1, 0, subgroups="site", estimator="regression")
    (result,) = effect._analysis.results
    for index, expected in enumerate(effect.tidy().std_error_lower):
        cell, request = result.estimand.select_cell(index), ScoreRequest(result.grid)
        actual = estimate_sample(cell, Axis(), request, result.options).estimate
        assert actual.std_error[0, 0] == pytest.approx(expected)

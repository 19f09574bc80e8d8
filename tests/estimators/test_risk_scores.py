"""The outcome-based estimators with `Surv`."""

import numpy as np
import pytest

import confsens as cs
from benchmarks.coverage.event_populations import Cohort
from confsens.api.plan import ESTIMATORS
from confsens.data.episodes import StepPolicy
from confsens.estimators.base import ScoringTask
from confsens.models.folds import FoldSet

TIMES = [1, 3]


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    cohort = Cohort().simulate_data(500, rng)[["a", "time", "status"]]
    return cohort.assign(z=rng.normal(size=500), p=rng.uniform(0.3, 0.7, 500))


@pytest.fixture(scope="module")
def model(data):
    return cs.DecisionModel(
        data, cs.logged("a", "p"), "Surv(time, status == 1) ~ z", horizon=3, folds=1
    )


def estimate_curve(model, estimator):
    return cs.estimate_risk(model, cs.always(1), TIMES, estimator=estimator).tidy()


def test_wdr_divides_the_residual_term_by_the_mean_weight(data, model):
    wdr, dr, fitted = (estimate_curve(model, e) for e in ("wdr", "dr", "regression"))
    mean_weight = np.mean((data.a == 1) / data.p)
    assert mean_weight != pytest.approx(1, abs=0.01)
    expected = fitted.estimate + (dr.estimate - fitted.estimate) / mean_weight
    np.testing.assert_allclose(wdr.estimate, expected, rtol=1e-10)
    value = cs.policy_value(model, cs.always(1), "wdr").tidy()
    assert value.estimate.item() == pytest.approx(expected.iloc[-1])


def test_wdr_has_the_standard_error_of_dr_if_the_weights_average_1(data):
    model = cs.DecisionModel(data, "a ~ 1", "Surv(time, status == 1) ~ z", horizon=3)
    wdr, dr = estimate_curve(model, "wdr"), estimate_curve(model, "dr")
    np.testing.assert_allclose(wdr.estimate, dr.estimate)
    np.testing.assert_allclose(wdr.std_error_lower, dr.std_error_lower, rtol=0.01)


@pytest.mark.parametrize("name", ["dr", "regression", "wdr"])
def test_one_sweep_corrects_several_populations(model, name):
    def sweep_corrections(multipliers):
        policies, folds = [(StepPolicy({1: 1.0}),)], FoldSet(model.fits, ())
        task = ScoringTask(folds, policies, model.outcome, multipliers=multipliers)
        sweep = ESTIMATORS[name].iterate_scores(task, TIMES)
        return np.array([scores.nuisance_correction for (scores,) in sweep])

    multipliers = np.random.default_rng(1).dirichlet(np.ones(500), 2)
    expected = np.hstack([sweep_corrections(row[None]) for row in multipliers])
    np.testing.assert_allclose(sweep_corrections(multipliers), expected, atol=1e-15)

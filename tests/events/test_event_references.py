"""Published values for times to an event."""

import numpy as np
import pytest

import confsens as cs

pytestmark = pytest.mark.reference

COVARIATES = """sex + race + age + I(age**2) + C(education) + smokeintensity
    + I(smokeintensity**2) + smokeyrs + I(smokeyrs**2) + C(exercise) + C(active)
    + wt71 + I(wt71**2)"""
ARMS = {"no quit": cs.always(0), "quit": cs.always(1)}


def estimate_nhefs(data, covariates, estimator):
    model = cs.DecisionModel(
        data, f"qsmk ~ {covariates}", f"Surv(survtime, death) ~ {covariates}"
    )
    return cs.estimate_risk(model, ARMS, 120, estimator=estimator)


@pytest.mark.parametrize(
    ("covariates", "survival", "restricted_mean"),
    [
        ("1", [0.820150, 0.761682], [109.8543, 104.7407]),
        (COVARIATES, [0.804693, 0.806573], [108.9902, 107.9345]),
    ],
)
def test_nhefs_kaplan_meier(reference, covariates, survival, restricted_mean):
    curves = estimate_nhefs(reference("nhefs_survival.csv"), covariates, "wis")
    np.testing.assert_allclose(1 - curves.tidy().estimate, survival, atol=5e-7)
    np.testing.assert_allclose(
        curves.compute_restricted_mean(120).estimate, restricted_mean, atol=5e-5
    )


def test_nhefs_doubly_robust(reference):
    table = estimate_nhefs(reference("nhefs_survival.csv"), COVARIATES, "dr").tidy()
    np.testing.assert_allclose(1 - table.estimate, [0.802685, 0.809594], atol=0.005)
    np.testing.assert_allclose(table.std_error_lower, [0.0113, 0.0183], rtol=0.1)


@pytest.mark.parametrize(
    ("effect", "expected"),
    [
        ("total", [0.224988, 0.268426, 0.166813]),
        ("direct", [0.267756, 0.333817, 0.186540]),
    ],
)
def test_iterated_conditional_expectations(reference, effect, expected):
    model = cs.DecisionModel(
        reference("gformula_ice_compdata.csv.gz"),
        "A2 ~ L1 + L2 + A1",
        "Y ~ L1 + L2 + A1 + A2",
        episode="id",
        time="t0",
        returns="event",
        competing="D",
        censoring="C ~ L1 + L2 + A1 + A2",
    )
    policies = {
        "observed": cs.observed(),
        "never": cs.always(0),
        "always": cs.always(1),
    }
    curves = cs.estimate_risk(
        model, policies, 4, estimator="regression", competing_effect=effect, n_boot=0
    )
    np.testing.assert_allclose(curves.tidy().estimate, expected, atol=5e-7)

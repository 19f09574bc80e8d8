"""Hazard ratios and medians, against R's survival package."""

import numpy as np
import pytest

import confsens as cs
from benchmarks.coverage.events import POLICIES

pytestmark = pytest.mark.reference


@pytest.fixture(scope="module")
def rotterdam(reference):
    return cs.DecisionModel(
        reference("rotterdam.csv").query("nodes > 0"),
        """hormon ~ age + meno + size + C(grade) + np.log1p(nodes) + np.log1p(pgr)
        + np.log1p(er) + chemo""",
        "Surv(dtime, death) ~ 1",
        censoring="~ hormon",
    )


def test_rotterdam_hazard_ratio(rotterdam):
    curves = cs.estimate_risk(
        rotterdam, POLICIES, 1826, 0, estimator="wis", scale="hazard_ratio"
    )
    expected = np.log(0.726623) / np.log(0.606811)
    assert curves.tidy().estimate.item() == pytest.approx(expected, abs=3e-6)


def test_rotterdam_medians(rotterdam):
    curves = cs.estimate_risk(rotterdam, POLICIES, 1826, estimator="wis")
    table = curves.compute_quantile(0.5)
    assert table.estimate.tolist() == [2475, np.inf]
    assert table.lower.tolist() == [2475, 6270]  # the last treated patient's time


def test_channing_medians_with_delayed_entry(reference):
    data = reference("channing.csv").query("exit > entry and exit > 816")
    model = cs.DecisionModel(data, "sex ~ 1", "Surv(entry, exit, cens) ~ 1", origin=816)
    arms = {sex: cs.always(sex) for sex in ("Female", "Male")}
    curves = cs.estimate_risk(model, arms, 1020, estimator="wis")
    assert curves.compute_quantile(0.5).estimate.tolist() == [1021, 1009]

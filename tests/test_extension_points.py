"""The interfaces that docs/code.md describes, with its examples run as written."""

import re
from pathlib import Path

import numpy as np
import pytest
from sklearn.linear_model import LinearRegression

import confsens as cs
from confsens.api import plan as arguments
from confsens.data.outcome import Outcome
from confsens.estimators.backward_pass import run_backward_pass
from confsens.estimators.registry import ESTIMATORS
from confsens.models.folds import FoldContext
from confsens.sensitivity.registry import BOUNDS
from tests.oracles.samples import build_wide_model, estimate_value, simulate_wide_data

CODE_PAGE = Path(__file__).parents[1] / "docs" / "code.md"


@pytest.fixture(scope="module")
def examples():
    namespace = {}
    for block in re.findall(r"```python\n(.*?)```", CODE_PAGE.read_text("utf-8"), re.S):
        exec(block, namespace)
    return namespace


@pytest.fixture(scope="module")
def data():
    return simulate_wide_data(2000, steps=1)


def test_registered_estimator_gets_intervals_and_a_summary(examples, data, monkeypatch):
    monkeypatch.setitem(ESTIMATORS, "unadjusted", examples["Unadjusted"]())
    result = cs.treatment_effect(
        build_wide_model(data), 1, 0, estimator="unadjusted", n_boot=49
    )
    row, means = result.tidy().iloc[0], data.groupby("a1").y.agg(["mean", "sem"])
    assert row.estimate == pytest.approx(means["mean"].diff().iloc[1])
    assert row.std_error_lower == pytest.approx(np.hypot(*means["sem"]), rel=0.3)
    assert "unadjusted" in str(result.summary())


def test_registered_sensitivity_model_gets_a_critical_gamma(
    examples, data, monkeypatch
):
    monkeypatch.setattr(arguments, "BOUNDS", [*BOUNDS, examples["ShiftBound"]])
    result = cs.treatment_effect(
        build_wide_model(data), 1, 0, gamma=[1, 2], bound="shift"
    )
    expected = np.exp(result.tidy().estimate[0] / 2)
    assert result.critical_gamma().gamma.item() == pytest.approx(expected, rel=1e-3)
    assert "shift" in str(result.summary())


def test_backward_pass_scores_several_outcomes_at_once():
    data = simulate_wide_data(500)
    model = build_wide_model(data, folds=1)
    rewards = [np.vstack([reward, reward**2]) for reward in model.outcome.rewards]
    policy = cs.policy_bounds(model, cs.stochastic({0: 0.5, 1: 0.5}), 1, n_boot=0)
    (evaluated,) = policy._results[0].estimand.policies
    outcome = Outcome(model.fits.data, rewards)
    (state,) = run_backward_pass([FoldContext(model.fits)], evaluated, outcome)
    expected = [
        estimate_value(
            build_wide_model(data.assign(y=y), folds=1), cs.stochastic({0: 0.5, 1: 0.5})
        )
        for y in (data.y, data.y**2)
    ]
    assert state.dr_score.mean(axis=1) == pytest.approx(expected)


def test_critical_gamma_search_reuses_the_outcome_models(data, monkeypatch):
    fitted, fit = [], LinearRegression.fit
    monkeypatch.setattr(
        LinearRegression,
        "fit",
        lambda self, *args: fitted.append(self) or fit(self, *args),
    )
    model = cs.DecisionModel(
        data, "a1 ~ x1", cs.sklearn("y ~ x1", LinearRegression()), repeats=1
    )
    result = cs.treatment_effect(model, 1, 0, gamma=[1, 2])
    fit_count = len(fitted)
    assert result.critical_gamma().gamma.item() > 2
    assert len(fitted) == fit_count > 0


def test_delta_method_gives_the_standard_error_of_a_ratio(data):
    data = data.assign(p=0.5, a1=np.random.default_rng(0).integers(2, size=len(data)))[
        :900
    ]
    model = cs.DecisionModel(data, cs.logged("a1", "p"), "y ~ 1", folds=1)
    policies = {"treated": cs.always(1), "control": cs.always(0)}
    estimate = cs.policy_bounds(model, policies, 1)._results[0].estimate
    top, bottom = estimate.value[:, 0]
    jacobian = np.array([[1 / bottom, -top / bottom**2]])
    ratio = estimate.apply_delta_method(np.array([[top / bottom]]), jacobian)
    arms = data.groupby("a1").y.agg(["mean", "sem"])
    expected = top / bottom * np.hypot(*(arms["sem"] / arms["mean"]))
    assert ratio.std_error.item() == pytest.approx(expected, rel=0.05)

"""The interfaces that docs/code.md describes, with its examples run as written."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression

import confsens as cs
from confsens.api import plan
from confsens.api.analysis import analyze
from confsens.api.plan import ESTIMATORS
from confsens.data.episodes import Outcome
from confsens.estimators.backward_pass import BackwardPass
from confsens.models.folds import FoldContext
from confsens.sensitivity.marginal import Marginal
from confsens.sensitivity.model import SensitivityModel
from confsens.sensitivity.rosenbaum import Rosenbaum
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


def test_new_estimand_equals_the_analysis_of_each_indicator(examples, data):
    model, policy = build_wide_model(data, folds=1), cs.always(1)
    result = examples["estimate_exceedance"](model, policy, [1, 3], gamma=[1, 2])
    columns = ["lower", "upper", "std_error_lower", "std_error_upper"]
    for threshold, table in result.tidy().groupby("threshold"):
        outcome = f"I(1.0 * (y > {threshold})) ~ x1"
        other = cs.DecisionModel(data, "a1 ~ x1", outcome, folds=1)
        expected = cs.policy_bounds(other, policy, [1, 2]).tidy()
        np.testing.assert_allclose(table[columns], expected[columns], atol=1e-7)
    assert "under 'always(1)' at threshold = 3 is above 0.1" in " ".join(
        str(result.summary(0.1)).split()
    )
    assert result.critical_gamma(0.1).threshold.tolist() == [1, 3]
    assert result.get_scores().shape == (len(data), 6)


def test_every_value_of_an_axis_is_checked(examples, data):
    class Exponentials(examples["Axis"]):
        name = "rate"

        def select_estimand(self, estimand, value):
            return estimand.replace_returns(np.exp(value * estimand.outcome.returns))

    model, policies = build_wide_model(data), plan.parse_policies(cs.always(1))

    def list_names(values):
        axis, methods = Exponentials(np.array(values)), plan.parse_methods(model)
        analysis = analyze(plan.Plan(model, policies, methods, axis=axis), False)
        findings = analysis.diagnostics.findings
        return [each.values["name"] for each in findings if each.code == "heavy_tail"]

    assert list_names([0.1, 4]) == list_names([4, 0.1]) == ["always(1) at rate = 4.0"]
    with pytest.raises(cs.DataError, match="a finite number for each"):
        list_names([np.nan])


@pytest.mark.parametrize(
    ("tilt", "message"),
    [
        (lambda p, s: (p ** (1 / s), p ** (1 / s - 1) / s), "finite slope"),
        (lambda p, s: (s * p, s), "between the risk and 1"),
        (lambda p, s: (np.sqrt(p), s), "at strength 1"),
        (lambda p, s: (np.where((p > 0.5) & (s > 1), 1, p), s), "concave"),
    ],
)
def test_an_invalid_tilt_is_refused(examples, data, tilt, message):
    class Invalid(examples["RiskRatio"]):
        tilt_risk = staticmethod(tilt)

    with pytest.raises(cs.ConfsensError, match=message):
        cs.treatment_effect(build_wide_model(data), 1, 0, sensitivity_model=Invalid())


def test_pooling_compares_the_parameters_of_a_sensitivity_model(examples, data):
    model, results = build_wide_model(data, folds=1), []
    for parameter in (1, 2):
        declared = examples["RiskRatio"]()
        declared.parameter = parameter
        results.append(cs.treatment_effect(model, 1, 0, sensitivity_model=declared))
    with pytest.raises(cs.ConfsensError, match="sensitivity_model's attributes"):
        cs.pool_imputations(results)


@pytest.fixture(scope="module")
def trial():
    """Equal arms with risks of 0.3 and 0.2, which are also events by time 1."""
    event = np.repeat([1, 0, 1, 0], [300, 700, 200, 800])
    return pd.DataFrame(
        {"a": np.repeat([1, 0], 1000), "event": event, "time": 2.0 - event}
    )


def test_new_sensitivity_model_gets_a_critical_strength(examples, trial):
    model = cs.DecisionModel(trial, "a ~ 1", "event ~ 1", folds=1)
    result = cs.compare_policies(
        model,
        cs.always(1),
        cs.always(0),
        [1, 1.05],
        sensitivity_model=examples["RiskRatio"](),
    )
    # Half of each arm's population has the worst case: 1 − 0.7·R, and 0.2·R.
    assert result.tidy().lower.iloc[-1] == pytest.approx(0.1 - 0.45 * 0.05)
    critical = result.critical_gamma().iloc[0]
    assert critical.gamma == pytest.approx(1 + 0.1 / 0.45, rel=1e-3)
    assert "risk ratio model, of strength R" in str(result.summary())


def test_new_sensitivity_model_bounds_a_survival_outcome(examples, trial):
    model = cs.DecisionModel(
        trial, "a ~ 1", "Surv(time, event) ~ 1", horizon=1.5, folds=1
    )
    result = cs.policy_bounds(
        model, cs.always(1), 1.2, sensitivity_model=examples["RiskRatio"]()
    )
    row = result.tidy().iloc[-1]
    assert (row.lower, row.upper) == pytest.approx((0.23, 0.33), abs=1e-6)
    assert row.ci_lower < row.lower < row.upper < row.ci_upper


def test_published_bounds_refuse_a_new_sensitivity_model(examples, trial):
    model = cs.DecisionModel(trial, "a ~ 1", "event ~ 1")
    with pytest.raises(cs.ConfsensError, match="Under 'risk ratio', use 'tight'"):
        cs.policy_bounds(
            model,
            cs.always(1),
            2,
            bound="naive",
            sensitivity_model=examples["RiskRatio"](),
        )


@pytest.mark.parametrize("confounded", [1, 2, "all"])
@pytest.mark.parametrize(
    "built_in", [Marginal(), Rosenbaum()], ids=["tan", "rosenbaum"]
)
def test_default_general_bound_contains_the_sharp_one(built_in, confounded):
    """With saturated models and a slice for each value, the marginal one is exact."""

    class ClosedFormOnly(SensitivityModel):
        scale, tilt_risk = built_in.scale, built_in.tilt_risk

    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.integers(2, size=(600, 3)), columns=["a1", "x", "a2"])
    data["y"] = (data.x + rng.integers(4, size=600)).clip(0, 3) ** 2
    model = cs.DecisionModel(
        data, ["a1 ~ 1", "a2 ~ a1 * x"], ["y ~ 1", "y ~ a1 * x"], folds=1
    )
    sharp, sliced = (
        cs.policy_bounds(
            model, cs.always(1), 2, confounded, sensitivity_model=each, n_boot=0
        )
        .tidy()
        .iloc[-1]
        for each in (built_in, ClosedFormOnly())
    )
    assert sliced.estimate == pytest.approx(sharp.estimate)
    if isinstance(built_in, Marginal):
        assert (sliced.lower, sliced.upper) == pytest.approx((sharp.lower, sharp.upper))
    else:
        assert sliced.lower < sharp.lower < sharp.upper < sliced.upper


def test_backward_pass_scores_several_outcomes_at_once():
    data = simulate_wide_data(500)
    model = build_wide_model(data, folds=1)
    rewards = [np.vstack([reward, reward**2]) for reward in model.outcome.rewards]
    policy = cs.policy_bounds(model, cs.stochastic({0: 0.5, 1: 0.5}), 1, n_boot=0)
    (evaluated,) = policy._analysis.results[0].estimand.policies
    outcome = Outcome(model.fits.data, rewards)
    (state,) = BackwardPass([FoldContext(model.fits)], evaluated, outcome).run_steps()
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

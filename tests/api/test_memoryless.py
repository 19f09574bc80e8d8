"""Memoryless confounders in samples, and the marginal bound over many steps."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit
from sklearn.ensemble import HistGradientBoostingRegressor

import confsens as cs
from benchmarks.coverage import autoregression
from confsens.inference.estimand import ScoreRequest
from confsens.sensitivity.marginal import Marginal
from confsens.sensitivity.model import SensitivityModel

MEMORYLESS = {"confounded": "all", "confounder_type": "memoryless", "solver": "newton"}


def get_codes(result):
    return {finding.code for finding in result.diagnostics.findings}


def flatten_summary(result):
    return " ".join(str(result.summary()).split())


@pytest.fixture(scope="module")
def frame():
    return autoregression.simulate_data(3000, 5, np.random.default_rng(0))


def build_model(frame, outcome="r ~ x", propensity="a ~ x"):
    return cs.DecisionModel(
        frame, propensity, outcome, episode="id", time="t", folds=2, repeats=1
    )


@pytest.mark.parametrize(
    ("outcome", "estimator", "name"),
    [
        ("r ~ x", "dr", "rosenbaum"),
        ("r ~ x", "regression", "marginal"),
        (cs.pooled("r ~ C(x)"), "regression", "rosenbaum"),
        (
            cs.sklearn("r ~ x", HistGradientBoostingRegressor(max_iter=30)),
            "dr",
            "marginal",
        ),
    ],
)
def test_bounds_move_as_in_dynamic_programming(frame, outcome, estimator, name):
    model = build_model(frame, outcome)
    result = cs.policy_bounds(
        model,
        cs.always(1),
        3,
        estimator=estimator,
        sensitivity_model=name,
        **MEMORYLESS,
    )
    row = result.tidy().iloc[0]
    expected = autoregression.compute_memoryless_bounds(5, name, 3)
    assert [row.lower, row.upper] - row.estimate == pytest.approx(expected, rel=0.1)
    value = cs.policy_value(model, cs.always(1), estimator).tidy().estimate.item()
    assert row.estimate == pytest.approx(value)
    assert "confounder_memory" not in get_codes(result)


def test_a_model_without_a_program_gets_sliced_bounds(frame):
    class Sliced(SensitivityModel):
        scale, tilt_risk = Marginal.scale, Marginal.tilt_risk

    result = cs.policy_bounds(
        build_model(frame), cs.always(1), 3, sensitivity_model=Sliced(), **MEMORYLESS
    )
    row = result.tidy().iloc[0]
    ratios = ([row.lower, row.upper] - row.estimate) / (
        autoregression.compute_memoryless_bounds(5, "marginal", 3)
    )
    assert ((ratios > 0.95) & (ratios < 1.4)).all()


@pytest.mark.parametrize("outcome", ["r ~ C(x)", cs.pooled("r ~ C(x)")])
def test_a_regression_bounds_influence_is_its_derivative_in_the_weights(frame, outcome):
    is_treated = np.random.default_rng(3).random(len(frame)) < 0.4
    rows = frame.assign(a=1 * is_treated, r=1.0 * (frame.r > 2), x=frame.x.clip(-1, 1))
    model = build_model(rows[rows.t < 3], outcome)
    options = MEMORYLESS | {"gamma": 8, "estimator": "regression"}
    result = cs.policy_bounds(model, cs.always(1), **options)._analysis.results[0]
    estimand, request = result.estimand, ScoreRequest(result.grid)
    (scores,) = estimand.compute_scores(replace(request, with_correction=True))
    influence = (scores.values - result.estimate.value.T) / 3000
    influence += scores.nuisance_correction[0]
    errors = np.linalg.norm(influence, axis=1)
    assert errors[2] > 1.3 * errors[0]  # so the estimate's influence would not do
    random = np.random.default_rng(1).normal(size=(3, 3000))
    for direction in (*influence / errors[:, None], *random):
        above, below = (
            estimand.refit_models(1 + size * direction).compute_values(request)[0]
            for size in (0.01, -0.01)
        )
        differences = (above - below) / 0.02 - influence @ direction
        assert (np.abs(differences) < 0.3 * errors * direction.std()).all()


def test_a_summary_states_the_assumption_and_claims_no_support(frame):
    model, policy = build_model(frame[frame.t < 2]), cs.always(1)
    text = flatten_summary(cs.compare_policies(model, policy, gamma=2, **MEMORYLESS))
    assert "memoryless: drawn afresh at each step" in text
    assert "The data cannot confirm that" in text
    assert "persistent" in flatten_summary(cs.policy_bounds(model, policy, 2, 1))


@pytest.mark.filterwarnings("ignore:At step:confsens.ConfsensWarning")
def test_a_lasting_frailty_is_reported_with_terms_that_remove_the_warning(frame):
    rng = np.random.default_rng(2)
    frailty = rng.choice([-1, 1], 3000)[frame.id]
    dose = np.where(rng.random(len(frame)) < expit(1 + 0.7 * frailty), "high", "low")
    rows = frame.assign(a=dose, r=frame.r + 0.5 * frailty)
    with pytest.warns(cs.ConfsensWarning, match="speak against a memoryless"):
        result = cs.policy_bounds(build_model(rows), cs.always("high"), 2, **MEMORYLESS)
    terms = {
        each.values["formula"]: each.values["terms"]
        for each in result.diagnostics.findings
        if each.code == "confounder_memory"
    }
    assert "cumulative(a == 'high')" in terms["propensity"]
    model = build_model(
        rows, f"r ~ x + {terms['outcome']}", f"a ~ x + {terms['propensity']}"
    )
    assert "confounder_memory" not in get_codes(
        cs.policy_bounds(model, cs.always("high"), 2, **MEMORYLESS)
    )


def test_a_state_that_only_the_propensity_reads_is_named(frame):
    model = build_model(frame[frame.t < 2], "r ~ lag(r, initial=0)")
    with pytest.warns(cs.ConfsensWarning, match="Add x to that formula"):
        cs.policy_bounds(model, cs.always(1), 2, **MEMORYLESS)


@pytest.mark.filterwarnings("ignore::confsens.ConfsensWarning")
@pytest.mark.parametrize("is_stationary", [False, True])
@pytest.mark.slow
def test_learning_and_selection_confirm_a_gain_only_if_memoryless(frame, is_stationary):
    # Treating everyone gains midway between what the two confounders can take away.
    memoryless = autoregression.compute_memoryless_bounds(5, "marginal", 5)[0]
    gain = -(memoryless + autoregression.compute_persistent_bounds(5, 5)[0]) / 2
    effect = gain / 5 / (1 - frame.a.mean())
    model = build_model(frame.assign(r=frame.r + effect * frame.a))
    options = MEMORYLESS | {"gamma": 5, "sensitivity_model": "marginal"}
    for kind, is_confirmed in (("persistent", False), ("memoryless", True)):
        options["confounder_type"] = kind
        comparison = cs.compare_policies(model, {"treat": cs.always(1)}, **options)
        assert (comparison.select_policy(5) == "treat") == is_confirmed
    policy = cs.learn_policy(model, "~ x", depth=1, stationary=is_stationary, **options)
    assert policy.rejected_candidate is None
    assert (policy.predict(frame[frame.t == 4], 5) == 1).mean() > 0.7
    assert "memoryless" in flatten_summary(policy)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::confsens.ConfsensWarning")
def test_the_persistent_marginal_bound_stays_near_sharp_at_20_steps():
    distances = []
    for seed in range(10):
        data = autoregression.simulate_data(5000, 20, np.random.default_rng(seed))
        model = autoregression.build_model(data)
        result = cs.policy_bounds(
            model, cs.always(1), 5, "all", sensitivity_model="marginal"
        )
        distances.append(result.tidy()[["lower", "upper"]].to_numpy()[0])
    ratios = np.median(distances, axis=0) / autoregression.compute_persistent_bounds(
        20, 5
    )
    assert ((ratios > 0.95) & (ratios < 1.25)).all()

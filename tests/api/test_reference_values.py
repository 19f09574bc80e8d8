"""Published estimates, and those of other packages, on the reference data."""

import numpy as np
import pandas as pd
import pytest

import confsens as cs
from tests.data.helpers import NHEFS
from tests.expected_warnings import allow_warnings
from tests.oracles.samples import (
    assert_slightly_wider,
    compute_bounds,
    estimate_value,
    get_bounds,
)

pytestmark = pytest.mark.reference

# At Γ = 2: "always 1", then "a_t = s_t".
TREE_BOUNDS = [
    (1, [[-2.336472, -1.932677], [-1.245599, -0.836305]]),
    (2, [[-2.322249, -1.973729], [-1.210754, -0.856029]]),
    (3, [[-2.367318, -1.945168], [-1.172854, -0.897972]]),
    ([1, 2], [[-2.483510, -1.727266], [-1.421882, -0.655727]]),
    ("all", [[-2.658398, -1.496380], [-1.557564, -0.510346]]),
]
MARGINAL_TREE_BOUNDS = [
    (1, [[-2.458179, -1.741121], [-1.434803, -0.663322]]),
    (2, [[-2.437064, -1.840435], [-1.357802, -0.687018]]),
    (3, [[-2.488217, -1.792273], [-1.266621, -0.787913]]),
    ([1, 2], [[-2.705944, -1.353215], [-1.772083, -0.321501]]),
    ("all", [[-2.979248, -1.010639], [-2.013020, -0.047218]]),
]
NHEFS_MODELS = f"qsmk ~ {NHEFS}", f"wt82_71 ~ qsmk + qsmk:smokeintensity + {NHEFS}"


def build_wide_tree_model(data):
    names = ["s1", "a1", "s2", "a2", "s3"]
    cells = [":".join(f"C({name})" for name in names[:k]) for k in (1, 3, 5)]
    model = cs.DecisionModel(
        data,
        [f"a{t} ~ {cell}" for t, cell in enumerate(cells, 1)],
        [f"y ~ {cell}" for cell in cells],
        weights="n",
        folds=1,
    )
    return model, cs.by_step([cs.rule(f"s{t} == 1", 1, 0) for t in (1, 2, 3)])


def build_long_tree_model(data):
    history, steps = "h", []
    for t in (1, 2, 3):
        s, a = data[f"s{t}"], data[f"a{t}"]
        history = history + s.astype(str)
        steps.append(
            data[["n"]].assign(t=t, s=s, a=a, history=history, y=data.y * (t == 3))
        )
        history = history + a.astype(str)
    model = cs.DecisionModel(
        pd.concat(steps).reset_index(names="id"),
        "a ~ history",
        "y ~ history",
        episode="id",
        time="t",
        weights="n",
        folds=1,
    )
    return model, cs.rule("s == 1", 1, 0)


@pytest.fixture(scope="module", params=[build_wide_tree_model, build_long_tree_model])
def tree(request, reference):
    model, match_state = request.param(reference("tree.csv"))
    return model, {"always": cs.always(1), "match_state": match_state}


@allow_warnings("small_ess", "heavy_tail", "in_sample_overfit")
def test_tree_values_match_reference(tree):
    actual = cs.policy_value(*tree, ["dr", "ipw", "wis", "regression"], n_boot=0).tidy()
    expected = actual.policy.map({"always": -2.160443, "match_state": -1.036555})
    np.testing.assert_allclose(actual.estimate, expected, rtol=0, atol=1e-6)


@allow_warnings("small_ess", "few_tail_episodes", "in_sample_overfit")
@pytest.mark.parametrize("solver", ["cvxpy", "newton"])
@pytest.mark.parametrize(("confounded", "expected"), TREE_BOUNDS)
def test_tree_bounds_match_reference(tree, confounded, expected, solver):
    actual = compute_bounds(*tree, 2, confounded, solver=solver)
    for pair in zip(actual, expected, strict=True):
        assert_slightly_wider(*pair, 0 if isinstance(confounded, int) else 0.01, 1e-6)


@allow_warnings("small_ess", "heavy_tail", "in_sample_overfit")
@pytest.mark.parametrize(("confounded", "expected"), MARGINAL_TREE_BOUNDS)
def test_marginal_tree_bounds_match_reference(tree, confounded, expected):
    actual = compute_bounds(*tree, 2, confounded, sensitivity_model="marginal")
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-6)


def test_nhefs_complete_case_effects_match_reference(reference):
    data = reference("nhefs.csv").dropna(subset="wt82_71")
    model = cs.DecisionModel(data, *NHEFS_MODELS, folds=1)
    names = ["wis", "regression", "dr"]
    actual = cs.treatment_effect(model, 1, 0, estimator=names, n_boot=0).tidy()
    assert actual.set_index("bound").estimate.to_dict() == pytest.approx(
        {"wis": 3.440535, "regression": 3.517374, "dr": 3.457284}, abs=5e-7
    )
    # The reference is the standard error of the scores, without the nuisance terms.
    scores = cs.treatment_effect(model, 1, 0).get_scores().iloc[:, 0]
    assert scores.sem() == pytest.approx(0.49, abs=0.005)


def test_nhefs_censoring_weighted_effect_matches_reference(reference):
    data = reference("nhefs.csv").assign(
        censored=lambda d: d.wt82_71.isna().astype(int)
    )
    model = cs.DecisionModel(
        data, *NHEFS_MODELS, censoring=f"censored ~ qsmk + {NHEFS}", folds=1
    )
    actual = cs.treatment_effect(model, 1, 0, estimator="wis", n_boot=0).tidy()
    assert actual.estimate.item() == pytest.approx(3.496493, abs=5e-7)


@allow_warnings("few_tail_episodes", "heavy_tail")
def test_nhanes_mercury_bounds_match_reference(reference):
    terms = (
        "gender + age + income + income_missing + C(race) + education + smoking_ever"
        " + smoking_now"
    )
    model = cs.DecisionModel(
        reference("nhanes_fish.csv"),
        f"fish_level ~ {terms}",
        f"np.log2(mercury) ~ {terms}",
        folds=1,
    )
    gammas = np.exp([0, 1, 2])
    actual = get_bounds(
        cs.treatment_effect(model, "high", "low", gamma=gammas, n_boot=0)
    )
    np.testing.assert_allclose(actual[0], 1.80269, rtol=0, atol=5e-6)
    # From Yadlowsky's implementation, which uses a different estimator.
    np.testing.assert_allclose(actual[1:], [[1.33, 2.33], [0.87, 2.79]], atol=0.15)
    marginal = get_bounds(
        cs.treatment_effect(
            model, "high", "low", gamma=gammas[1:], sensitivity_model="marginal"
        )
    )
    # Dorn, Guo and Kallus's estimator, and bootsens, whose bounds are not sharp.
    np.testing.assert_allclose(marginal[0], [0.95, 2.69], atol=0.1)
    assert (marginal[:, 0] > [0.8948, 0.1247]).all()
    assert (marginal[:, 1] < [2.7618, 3.6149]).all()


@allow_warnings("small_ess", "heavy_tail")
@pytest.mark.parametrize(
    ("estimator", "expected"),
    [("wis", [0.1426495, 0.1272867]), ("regression", [0.1799592, 0.1430362])],
)
def test_ctn0027_matches_ltmle(reference, estimator, expected):
    terms = "methadone*dose_prev + increase_prev + opioid_prev + age + male"
    model = cs.DecisionModel(
        reference("ctn0027_weekly.csv"),
        f"increase ~ {terms}",
        f"dropout ~ {terms} + increase",
        episode="id",
        time="week",
        terminal=True,
        folds=1,
    )
    below_max_dose = "dose_prev < np.where(methadone == 1, 100, 32)"
    policies = [cs.always(0), cs.rule(f"opioid_prev == 1 and {below_max_dose}", 1, 0)]
    actual = [estimate_value(model, policy, estimator) for policy in policies]
    assert actual == pytest.approx(expected, abs=5e-8)


@allow_warnings("small_ess", "in_sample_overfit")
def test_table_20_1_regimes_all_have_value_60(reference):
    model = cs.DecisionModel(
        reference("whatif_table20_1.csv"),
        ["A0 ~ 1", "A1 ~ A0*L1"],
        ["Y ~ 1", "Y ~ A0*L1"],
        weights="n",
        folds=1,
    )
    regimes = {f"{a}{b}": cs.by_step([a, b]) for a in (0, 1) for b in (0, 1)}
    actual = cs.policy_value(
        model, regimes, ["dr", "ipw", "wis", "regression"], n_boot=0
    )
    np.testing.assert_allclose(actual.tidy().estimate, np.full(16, 60), atol=1e-8)

"""`target=`, `trim=` and `subgroups=` in every analysis, against independent truths."""

from collections import defaultdict

import numpy as np
import pandas as pd
import pytest

import confsens as cs
from tests.oracles.populations import (
    CONFOUNDER_LEVELS,
    TERMINAL,
    StructuralModel,
    build_population_model,
)
from tests.oracles.worst_case import HistoryTree, solve_worst_case_mean
from tests.snapshots.calls import ARMS, build_point, build_survival, simulate_people

# Exact populations have few rows, with uneven weights.
pytestmark = pytest.mark.filterwarnings("ignore::confsens.ConfsensWarning")
NUMBERS = ["estimate", "lower", "upper", "ci_lower", "ci_upper"]


def compute_true_value(scm, policy, first_actions):
    """Return the value among those who would take one of `first_actions`."""
    behaviour, prior = scm.behaviour[scm.root], scm.confounder_prior
    joint = prior * behaviour[:, first_actions].sum(axis=1)

    def compute_value(history, joint):
        probabilities = scm.behaviour[history]
        if policy[history] is not None:
            probabilities = np.tile(policy[history], (CONFOUNDER_LEVELS, 1))
        elif history == scm.root:
            kept = probabilities * np.isin(range(scm.action_count), first_actions)
            probabilities = kept / kept.sum(axis=1, keepdims=True)
        total = 0.0
        for action in range(scm.action_count):
            successors, table = scm.transitions[history, action]
            for (reward, state), transition in zip(successors, table.T, strict=True):
                path = (*history, (action, reward, state))
                mass = joint * probabilities[:, action] * transition
                if state == TERMINAL:
                    total += mass.sum() * scm.compute_return(path)
                else:
                    total += compute_value(path, mass)
        return total

    return compute_value(scm.root, joint) / joint.sum()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("action_count", "actions"), [(2, [1]), (3, [2]), (3, [0, 2])])
def test_bounds_among_those_with_a_first_action_equal_a_linear_program(
    seed, action_count, actions
):
    scm = StructuralModel(seed, 2, action_count, {1: 2.0})
    policy, tree = scm.sample_policy(stochastic=True), HistoryTree(scm)
    model, declared = build_population_model([scm], policy)
    target = " or ".join(f"a == {action}" for action in actions)
    row = (
        cs.policy_bounds(model, declared, 2, 1, target=target, n_boot=0).tidy().iloc[0]
    )
    propensities, expected = tree.get_propensities(scm.root), defaultdict(float)
    total = sum(propensities[action] for action in actions)
    for action, probability in enumerate(policy[scm.root]):
        values, masses = tree.compute_return_arrays(scm.root, action, policy)
        share = propensities[action] / total if action in actions else 0.0
        for side, sign in (("lower", 1), ("upper", -1)):
            worst = sign * solve_worst_case_mean(sign * values, masses, 2)
            expected[side] += probability * (
                share * values @ masses + (1 - share) * worst
            )
    assert [row.lower, row.upper] == pytest.approx(list(expected.values()), abs=1e-6)


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(x, marks=pytest.mark.slow) for x in (2, 3))]
)
@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize("sensitivity_model", ["rosenbaum", "marginal"])
@pytest.mark.parametrize("steps", [[2], [1, 3], [2, 3], [1, 2, 3]])
def test_bounds_among_the_treated_contain_the_truth_with_later_confounding(
    seed, binary, sensitivity_model, steps
):
    scm = StructuralModel(seed, 3, gammas=dict.fromkeys(steps, 2.0), binary=binary)
    policy = scm.sample_policy(stochastic=seed % 2, defer_rate=0.2)
    model, declared = build_population_model([scm], policy)
    options = {"sensitivity_model": sensitivity_model, "n_boot": 0}
    bounds = {
        target: cs.policy_bounds(model, declared, 2, steps, target=target, **options)
        .tidy()[["lower", "upper"]]
        .to_numpy()[0]
        for target in ("control", "treated", "all")
    }
    for action, target in enumerate(("control", "treated")):
        lower, upper = bounds[target]
        assert lower - 1e-7 <= compute_true_value(scm, policy, [action]) <= upper + 1e-7
    # No width is lost or gained by splitting the population.
    share = HistoryTree(scm).get_propensities(scm.root)[1]
    mixture = share * bounds["treated"] + (1 - share) * bounds["control"]
    assert mixture == pytest.approx(
        bounds["all"], abs=0.02 * np.ptp(bounds["all"]) + 1e-7
    )


@pytest.mark.parametrize(
    "estimator", ["dr", "regression", "ipw", "wis", "pdis", "wpdis", "wdr"]
)
def test_every_estimator_gives_the_value_among_the_treated(estimator):
    scm = StructuralModel(5, 3, early_termination=True)
    policy = scm.sample_policy(stochastic=True)
    model, declared = build_population_model([scm], policy)
    result = cs.policy_value(model, declared, estimator, target="treated", n_boot=0)
    expected = compute_true_value(scm, policy, [1])
    assert result.tidy().estimate.item() == pytest.approx(expected, abs=1e-6)


@pytest.fixture(scope="module")
def model():
    return build_point(data=simulate_people().eval("old = z > 0.2"))


def test_a_condition_on_the_action_is_the_effect_on_the_treated(model):
    expected = cs.treatment_effect(model, 1, 0, "treated", gamma=[1, 2]).tidy()
    for result in (
        cs.treatment_effect(model, 1, 0, "a == 1", gamma=[1, 2]),
        cs.compare_policies(model, ARMS, "control", [1, 2], target="a != 0"),
        cs.compare_policies(model, ARMS, "control", [1, 2], target="treated"),
    ):
        np.testing.assert_allclose(result.tidy()[NUMBERS], expected[NUMBERS], atol=1e-7)


@pytest.mark.parametrize(
    ("condition", "target"), [("old", "all"), ("old and a == 1", "treated")]
)
def test_a_condition_on_covariates_is_that_subgroup(model, condition, target):
    levels = cs.treatment_effect(model, 1, 0, target, gamma=[1, 2], subgroups="old")
    expected = levels.tidy().query("term == 'old = True'")
    actual = cs.treatment_effect(model, 1, 0, condition, gamma=[1, 2]).tidy()
    np.testing.assert_allclose(actual[NUMBERS], expected[NUMBERS], atol=1e-6)


def test_a_condition_that_mixes_the_action_and_covariates_is_a_mixture_of_strata():
    rng = np.random.default_rng(0)
    old = rng.integers(2, size=800)
    a = 1 * (rng.random(800) < 0.3 + 0.3 * old)
    data = pd.DataFrame({"old": old, "a": a, "y": a * old + rng.gamma(2, size=800)})
    model = cs.DecisionModel(data, "a ~ old", "y ~ old", folds=1)
    parts = ["old == 1", "old == 0 and a == 1"]
    first, second, both = (
        cs.treatment_effect(model, 1, 0, text, gamma=2).tidy()[NUMBERS[:3]]
        for text in (*parts, "old == 1 or a == 1")
    )
    sizes = [len(data.query(text)) for text in parts]
    np.testing.assert_allclose(both, np.average([first, second], 0, sizes), atol=1e-6)


@pytest.mark.parametrize(
    "options", [{"trim": (0.2, 0.8)}, {"target": "overlap"}, {"subgroups": "group"}]
)
def test_values_in_a_target_differ_by_its_effect(model, options):
    values = cs.policy_value(model, ARMS, **options).tidy()
    treated, control = values.estimate.to_numpy().reshape(2, -1)
    expected = cs.treatment_effect(model, 1, 0, **options).tidy().estimate
    np.testing.assert_allclose(treated - control, expected, atol=1e-9)


@pytest.mark.parametrize(
    "options", [{"trim": (0.2, 0.8)}, {"target": "overlap"}, {"target": "old"}]
)
def test_a_constant_by_is_the_mean_of_the_target(model, options):
    mean = cs.treatment_effect(model, 1, 0, **options).tidy()
    intercept = cs.treatment_effect(model, 1, 0, by="~ 1", **options).tidy()
    assert intercept.estimate[0] == pytest.approx(mean.estimate[0])
    assert intercept.std_error_lower[0] == pytest.approx(
        mean.std_error_lower[0], rel=0.01
    )


def test_by_within_subgroups_regresses_each_level_s_scores(model):
    result = cs.treatment_effect(model, 1, 0, by="~ z", subgroups="group")
    people, scores = simulate_people(), result.get_scores()
    for level, rows in people.groupby("group"):
        name = f"group = {level}"
        column = scores.xs(name, axis=1, level="subgroup").iloc[rows.index, 0]
        slope, intercept = np.polyfit(rows.z, column * len(rows) / len(people), 1)
        table = result.tidy().query("subgroup == @name")
        assert table.estimate.tolist() == pytest.approx([intercept, slope])
        predicted = result.predict({"z": 2.0}).query("subgroup == @name")
        assert predicted.estimate.item() == pytest.approx(intercept + 2 * slope)


def test_subgroup_curves_and_restricted_means_are_kaplan_meier_s():
    from statsmodels.duration.survfunc import SurvfuncRight

    people = simulate_people()
    model = cs.DecisionModel(
        people, "a ~ 1", "Surv(months, status == 1) ~ 1", censoring="~ 1", folds=1
    )
    curves = cs.estimate_risk(
        model, cs.observed(), [4, 8], estimator="wis", subgroups="group"
    )
    means = curves.compute_restricted_mean(8).set_index("subgroup").estimate
    for level, rows in people.groupby("group"):
        name, fit = f"group = {level}", SurvfuncRight(rows.months, rows.status == 1)
        survival = np.append(1, fit.surv_prob)
        expected = 1 - survival[np.searchsorted(fit.surv_times, [4, 8], "right")]
        actual = curves.tidy().query("subgroup == @name").estimate
        # The censoring weights are fitted within each level, but not saturated.
        np.testing.assert_allclose(actual, expected, atol=2e-3)
        area = np.diff(np.r_[0, fit.surv_times.clip(max=8), 8]) @ survival
        assert means[name] == pytest.approx(area, abs=0.02)


@pytest.mark.parametrize(
    "options", [{"target": "treated"}, {"subgroups": "group"}, {"trim": (0.2, 0.8)}]
)
def test_a_curve_in_a_target_ends_at_the_effect_at_that_horizon(options):
    model = build_survival(horizon=8)
    curves = cs.estimate_risk(model, ARMS, [8], "control", [1, 2], **options).tidy()
    expected = cs.treatment_effect(model, 1, 0, gamma=[1, 2], **options).tidy()
    np.testing.assert_allclose(curves[NUMBERS], expected[NUMBERS], atol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "treat"}, "if it is not a condition"),
        ({"target": "y > 0"}, "'y'"),
        ({"target": "treated"}, 'write target="dose == 2"'),
        ({"trim": (0.1, 0.9)}, "first actions of 0 and 1"),
    ],
)
def test_an_unclear_target_is_refused_with_a_remedy(options, message):
    with pytest.raises(cs.ConfsensError, match=message):
        cs.policy_value(build_point(propensity="dose ~ x"), cs.always(0), **options)


def test_selection_needs_one_population(model):
    result = cs.compare_policies(model, ARMS, gamma=1, subgroups="group")
    with pytest.raises(cs.ConfsensError, match="one of them as target="):
        result.select_policy()


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("is_binary", [True, False])
def test_marginal_bounds_hold_for_a_target_of_one_among_three_actions(seed, is_binary):
    rng = np.random.default_rng(seed)
    common, rare = rng.uniform([0.15, 0.03], [0.4, 0.1])
    behaviour = np.array([[common, rare], [rare, common]])
    behaviour = np.c_[behaviour, 1 - behaviour.sum(axis=1)]
    odds = [p / (1 - p) for p in (behaviour, behaviour.mean(axis=0))]
    strength = np.exp(np.abs(np.log(odds[0] / odds[1])).max())
    hidden, action, noise = np.indices((2, 3, 2)).reshape(3, -1)
    outcome = hidden + (0 if is_binary else noise / 10)
    data = pd.DataFrame({"a": action, "y": outcome, "w": behaviour[hidden, action]})
    model = cs.DecisionModel(data, "a ~ 1", "y ~ 1", weights="w", folds=1)
    table = cs.policy_bounds(
        model,
        cs.always(0),
        strength,
        target="a == 1",
        sensitivity_model="marginal",
        n_boot=0,
    ).tidy()
    truth = np.average(outcome, weights=data.w * (action == 1))
    assert table.lower.min() <= truth <= table.upper.max()


def test_a_small_target_has_the_overlap_of_its_own_rows():
    rng = np.random.default_rng(0)
    x = rng.random(5000)
    data = pd.DataFrame({"x": x, "a": rng.integers(2, size=5000), "y": x})
    model = cs.DecisionModel(data, "a ~ 1", "y ~ x")
    result = cs.policy_value(model, cs.always(1), target="x < 0.015")
    row, share = result.diagnostics.overlap.iloc[0], data.a[x < 0.015].mean()
    assert [row.max_ratio, row.max_weight] == pytest.approx([1 / share] * 2)
    assert [row.min_support, row.mean_weight] == pytest.approx([share, 1])
    assert "doubtful" not in str(result.summary())
    assert "for whom x < 0.015" in result.plot().get_xlabel()


def test_sample_size_check_counts_the_smallest_subgroup():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"a": np.arange(400) % 2, "y": rng.normal(size=400)})
    model = cs.DecisionModel(data.assign(g=data.index < 12), "a ~ 1", "y ~ 1")
    summary = str(cs.treatment_effect(model, 1, 0, subgroups="g").summary())
    assert "doubtful: the smallest ESS is 6" in summary


def test_restricted_mean_of_odds_ratio_curves_is_a_ratio_of_means():
    model = build_survival()
    ratio, odds = (
        cs.estimate_risk(model, cs.always(1), baseline=cs.always(0), scale=scale)
        .compute_restricted_mean(2)
        .estimate
        for scale in ("ratio", "odds_ratio")
    )
    assert odds.tolist() == pytest.approx(ratio.tolist())

"""Drop-out, memoryless confounders and cancellation, on exact populations."""

import numpy as np
import pandas as pd
import pytest

import confsens as cs
from benchmarks.coverage.autoregression import compute_lowest_means
from tests.oracles.mechanisms import Mechanism

pytestmark = pytest.mark.filterwarnings("ignore::confsens.ConfsensWarning")

MODELS = ("rosenbaum", "marginal")
TOLERANCE = 1e-6
BOTH = ["all", "censoring"]
# Each policy, and the same rule as a function of the step and the state.
ALWAYS = cs.always(1), lambda step, state: 1
LATE = cs.rule("(t >= 1) & (s == 1)", 0, 1), lambda t, s: int(not (t >= 1 and s == 1))


def compute_bounds(model, policy, gamma, confounded, baseline=None, **options):
    options |= {
        "gamma": gamma,
        "confounded": confounded,
        "n_boot": 0,
        "solver": "newton",
    }
    if baseline is None:
        result = cs.policy_bounds(model, policy, **options)
    else:
        result = cs.compare_policies(model, policy, baseline, **options)
    return result.tidy()[["lower", "upper"]].to_numpy()[0]


def assert_inside(inner, bounds):
    assert bounds[0] - TOLERANCE <= np.min(inner)
    assert np.max(inner) <= bounds[1] + TOLERANCE


@pytest.mark.parametrize("outcome", ["continuous", "final", "event"])
@pytest.mark.parametrize(("seed", "is_worst"), [(0, True), (1, False), (2, None)])
def test_no_drop_out_mechanism_escapes_its_bound(outcome, seed, is_worst):
    strength, confounded = (2.5, BOTH) if seed else (1.0, "censoring")
    mechanism = Mechanism(seed, outcome, 3, strength, 2.5, is_worst=is_worst)
    model, truth = mechanism.build_model(), mechanism.compute_value(ALWAYS[1])
    for name in MODELS:
        bounds = compute_bounds(
            model, ALWAYS[0], 2.5, confounded, sensitivity_model=name
        )
        assert_inside(truth, bounds)
    if is_worst is not None:  # so that the mechanism is a real test
        assert abs(compute_bounds(model, ALWAYS[0], 1, None)[0] - truth) > 0.01


@pytest.mark.parametrize("is_worst", [True, False])
@pytest.mark.parametrize("planned_rate", [0, 0.2])
def test_the_worst_drop_out_attains_the_bound_on_a_risk(is_worst, planned_rate):
    mechanism = Mechanism(
        3, "event", 3, 1, 3, is_worst=is_worst, planned_rate=planned_rate
    )
    bounds = compute_bounds(mechanism.build_model(), ALWAYS[0], 3, "censoring")
    assert bounds[int(is_worst)] == pytest.approx(mechanism.compute_value(ALWAYS[1]))


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("solver", ["cvxpy", "cvxpy-full"])
def test_the_bound_on_a_missing_outcome_is_sharp(name, solver):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"arm": rng.integers(2, size=200), "y": rng.gamma(2, size=200)}
    )
    frame["lost"] = 1 * (rng.random(200) < 0.2 + 0.2 * frame.arm)
    frame["y"] = frame.y.mask(frame.lost == 1)
    model = cs.DecisionModel(frame, "arm ~ 1", "y ~ 1", censoring="lost ~ arm", folds=1)

    def compute_arm_bound(arm, sign):
        rows = frame[frame.arm == arm]
        values = sign * rows.y.dropna().to_numpy()
        masses = np.full(len(values), 1 / len(values))
        gap = compute_lowest_means(values, masses, name, 3) - values.mean()
        return sign * (values.mean() + rows.lost.mean() * gap)

    row = cs.treatment_effect(
        model,
        1,
        0,
        gamma=3,
        confounded="censoring",
        sensitivity_model=name,
        solver=solver,
    ).tidy()
    expected = [compute_arm_bound(1, s) - compute_arm_bound(0, -s) for s in (1, -1)]
    assert [row.lower.item(), row.upper.item()] == pytest.approx(
        expected, abs=TOLERANCE
    )


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    ("outcome", "drop_out"), [("continuous", None), ("final", None), ("event", 1.0)]
)
def test_memoryless_bounds_equal_dynamic_programming(name, outcome, drop_out):
    mechanism = Mechanism(4, outcome, 3, 2, drop_out, is_memoryless=True)
    model = mechanism.build_model()
    deferring = cs.by_step([cs.always(1), cs.observed(), cs.always(0)])
    mixed = cs.stochastic({0: 0.3, 1: 0.7})
    for policy, probability in (
        LATE,
        (deferring, lambda step, _: (1, None, 0)[step]),
        (mixed, lambda *_: 0.7),
    ):
        expected = [
            mechanism.solve_memoryless(probability, name, 2, s) for s in (1, -1)
        ]
        options = {"sensitivity_model": name, "confounder_type": "memoryless"}
        bounds = compute_bounds(model, policy, 2, "all", **options)
        assert bounds == pytest.approx(expected, abs=1e-5)
    fitted = compute_bounds(model, mixed, 2, "all", estimator="regression", **options)
    assert fitted == pytest.approx(expected, abs=1e-4)  # a logistic fit's floor
    assert_inside(
        bounds, compute_bounds(model, mixed, 2, "all", sensitivity_model=name)
    )


@pytest.mark.parametrize("name", MODELS)
def test_pooled_memoryless_bounds_equal_dynamic_programming(name):
    mechanism = Mechanism(5, "continuous", 3, 2, is_memoryless=True)
    model = mechanism.build_model(cs.pooled("r ~ C(s):C(t)"))
    expected = [mechanism.solve_memoryless(LATE[1], name, 2, s) for s in (1, -1)]
    options = {"sensitivity_model": name, "confounder_type": "memoryless"}
    assert compute_bounds(model, LATE[0], 2, "all", **options) == pytest.approx(
        expected
    )


@pytest.mark.parametrize("seed", range(4))
def test_no_memoryless_mechanism_with_drop_out_escapes_its_bound(seed):
    outcome, name = ("event", "final")[seed // 2], MODELS[seed == 3]
    mechanism = Mechanism(
        seed, outcome, 3, 3, 3, True, bool(seed % 2), 0.1 * (seed == 0)
    )
    model, options = mechanism.build_model(), {"sensitivity_model": name}
    bounds = compute_bounds(
        model, ALWAYS[0], 3, BOTH, confounder_type="memoryless", **options
    )
    assert_inside(mechanism.compute_value(ALWAYS[1]), bounds)
    persistent = compute_bounds(model, ALWAYS[0], 3, BOTH, **options)
    assert_inside(bounds, persistent)
    assert np.ptp(bounds) < np.ptp(persistent) - 0.01


@pytest.mark.parametrize("outcome", ["continuous", "event"])
@pytest.mark.parametrize(
    ("seed", "settings"),
    [
        (0, {"is_worst": True}),
        (1, {"is_worst": False, "drop_out_strength": 2.0}),
        (2, {"is_memoryless": True}),
    ],
)
def test_cancellation_narrows_a_contrast_and_keeps_the_truth(outcome, seed, settings):
    mechanism = Mechanism(seed, outcome, 3, 2, **settings)
    model = mechanism.build_model()
    truth = mechanism.compute_value(LATE[1]) - mechanism.compute_value(ALWAYS[1])
    arguments = 2, BOTH if mechanism.drop_out_strength else "all"
    options = {
        "sensitivity_model": MODELS[seed % 2],
        "confounder_type": "memoryless" if mechanism.is_memoryless else "persistent",
    }
    bounds = compute_bounds(model, LATE[0], *arguments, ALWAYS[0], **options)
    first, second = (
        compute_bounds(model, p, *arguments, **options) for p, _ in (LATE, ALWAYS)
    )
    assert_inside(truth, bounds)
    assert np.ptp(bounds) < np.ptp(first - second[::-1]) - 0.01
    same = compute_bounds(model, ALWAYS[0], *arguments, cs.always(1), **options)
    assert same == pytest.approx([0, 0], abs=1e-12)


@pytest.mark.parametrize("outcome", ["continuous", "event"])
def test_policies_that_differ_only_at_first_keep_the_truth(outcome):
    mechanism = Mechanism(7, outcome, 3, 2, 2, is_worst=outcome == "event")
    later = [cs.always(1)] * 2
    policy, baseline = (
        cs.by_step([cs.stochastic({0: 1 - p, 1: p}), *later]) for p in (0.9, 0.6)
    )
    difference = mechanism.compute_value(ALWAYS[1]) - mechanism.compute_value(
        lambda step, _: int(step > 0)
    )
    model = mechanism.build_model()
    bounds = compute_bounds(model, policy, 2, BOTH, baseline)
    assert_inside(0.3 * difference, bounds)
    whole = compute_bounds(
        model, ALWAYS[0], 2, BOTH, cs.by_step([cs.always(0), *later])
    )
    assert bounds == pytest.approx(0.3 * whole, abs=1e-3)


def test_cancellation_equals_the_bound_of_those_who_differ():
    mechanism = Mechanism(6, "event", 3, 2, is_worst=True)
    model, rule = mechanism.build_model(), cs.rule("first(s) == 1", 0, 1)
    bounds = compute_bounds(model, rule, 2, "all", ALWAYS[0])
    subgroup = compute_bounds(model, cs.always(0), 2, "all", ALWAYS[0], target="s == 1")
    assert bounds == pytest.approx(subgroup / 2, abs=1e-5)

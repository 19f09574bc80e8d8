import numpy as np
import pandas as pd
import pytest

import confsens as cs
from confsens.policies.declarations import allow_grace_period
from tests.oracles.target_trial import (
    CONDITION,
    THRESHOLD,
    compute_true_risk,
    simulate_cohort,
)

PROPENSITY = "A ~ L + lag(A, initial=0)"
# Each policy, with the same intervention written for the simulator.
STRATEGIES = {
    "always": (cs.always(1), lambda natural, previous, marker, count: 1),
    "never": (cs.always(0), lambda natural, previous, marker, count: 0),
    "natural": (cs.observed(), None),
    "start": (
        cs.rule(f"{CONDITION} or lag(A, initial=0) == 1", 1, 0),
        lambda natural, previous, marker, count: previous | (marker > THRESHOLD),
    ),
    "unless": (
        cs.rule(CONDITION, 1, cs.observed()),
        lambda natural, previous, marker, count: natural | (marker > THRESHOLD),
    ),
    "grace": (
        allow_grace_period(CONDITION, 1, 1),
        lambda natural, previous, marker, count: natural | (count > 1),
    ),
    "deferred": (
        allow_grace_period(CONDITION, 1, 2, before=0),
        lambda natural, previous, marker, count: (natural | (count > 2)) & (count > 0),
    ),
}
POLICIES = {name: policy for name, (policy, _) in STRATEGIES.items()}


def build_model(data, propensity=PROPENSITY, outcome="Y ~ L", **options):
    options = {"episode": "id", "time": "t", "terminal": True, "folds": 2, **options}
    return cs.DecisionModel(data, propensity, outcome, repeats=1, **options)


@pytest.fixture(scope="module")
def cohort():
    return simulate_cohort(12_000, 0)


@pytest.fixture(scope="module")
def true_risks():
    return np.array([compute_true_risk(f) for _, f in STRATEGIES.values()])


@pytest.mark.parametrize("propensity", [PROPENSITY, cs.pooled(PROPENSITY)])
def test_strategies_match_the_simulated_risks(cohort, true_risks, propensity):
    result = cs.policy_value(build_model(cohort, propensity), POLICIES, n_boot=99)
    table = result.tidy()
    assert (abs(table.estimate - true_risks) < 3.5 * table.std_error).all()
    assert table.std_error.max() < 0.012
    assert not result.diagnostics.overlap.unsupported.any()
    assert not result.diagnostics.balance.is_imbalanced
    assert [
        finding.values["name"]
        for finding in result.diagnostics.findings
        if finding.code == "observed_after_intervention"
    ] == ["deferred"]


def test_bounds_contain_the_risks_under_a_hidden_trait():
    names = ["always", "unless", "grace", "deferred"]
    model = build_model(simulate_cohort(12_000, 0, gamma=4))
    table = cs.policy_bounds(
        model, {n: POLICIES[n] for n in names}, [1, 4], confounded="all", n_boot=99
    ).tidy()
    truth = np.array([compute_true_risk(STRATEGIES[n][1], 4) for n in names])
    point, bounds = (table[table.gamma == gamma] for gamma in (1, 4))
    assert point.ci_lower.iloc[0] > truth[0]
    assert ((bounds.lower < truth) & (truth < bounds.upper)).all()


@pytest.mark.parametrize("sensitivity_model", ["rosenbaum", "marginal"])
def test_decisions_without_an_alternative_are_not_tilted(cohort, sensitivity_model):
    model = build_model(cohort[cohort.id < 1500], cs.pooled(PROPENSITY))
    stay_on = cs.rule("lag(A, initial=0) == 1", 1, cs.observed())
    row = cs.policy_bounds(
        model, stay_on, 5, "all", sensitivity_model=sensitivity_model, n_boot=99
    ).tidy().iloc[-1]  # fmt: skip
    assert row.upper - row.lower == pytest.approx(0, abs=1e-9)


def test_unreached_histories_do_not_distort_the_limits(cohort):
    model = build_model(cohort[cohort.id < 1500], outcome="Y ~ L + A")
    policies = {name: POLICIES[name] for name in ("never", "deferred")}
    table = cs.policy_bounds(model, policies, 1, n_boot=99).tidy()
    np.testing.assert_allclose(table.lower, table.estimate, atol=1e-12)
    np.testing.assert_allclose(table.upper, table.estimate, atol=1e-12)


@pytest.mark.parametrize(
    "policy", [cs.rule(CONDITION, 1, 0), allow_grace_period(CONDITION, 1, 1, after=0)]
)
def test_stopping_violates_positivity(cohort, policy):
    with pytest.raises(cs.OverlapError, match="violate positivity"):
        cs.policy_value(build_model(cohort[cohort.id < 1500]), policy)


def list_expected_phases(conditions, actions, steps):
    """Return "before", "usual", "required" or "after" for one episode's decisions."""
    phases = []
    for t in range(len(actions)):
        if not any(conditions[: t + 1]):
            phases.append("before")
        elif 1 in actions[(start := conditions.index(True)) : t]:
            phases.append("after")
        else:
            phases.append("usual" if t - start < steps else "required")
    return phases


def compute_expected_weights(data, steps):
    """Return the weights of the grace period with before=0 and after=2."""
    labels, weights = {"before": 0, "required": 1, "after": 2}, []
    for _, rows in data.groupby("id"):
        phases = list_expected_phases(list(rows.x > 0), list(rows.a), steps)
        ratios = [
            1 if phase == "usual" else 3 * (action == labels[phase])
            for phase, action in zip(phases, rows.a, strict=True)
        ]
        weights.append(pd.Series(np.cumprod(ratios), rows.index))
    return pd.concat(weights).loc[data.index]


@pytest.fixture(scope="module")
def visits():
    rng, n = np.random.default_rng(0), 400
    data = pd.DataFrame({"id": np.repeat(range(n), 4), "t": np.tile(range(4), n)})
    return data.assign(
        x=rng.normal(size=4 * n), a=rng.integers(3, size=4 * n), y=data.t, p=1 / 3
    )


def build_logged_model(data):
    return cs.DecisionModel(data, cs.logged("a", "p"), "y ~ 1", episode="id", time="t")


@pytest.mark.parametrize("steps", [0, 1, 2, 9])
def test_grace_period_follows_its_definition(visits, steps):
    policy = allow_grace_period("x > 0", 1, steps, before=0, after=2)
    model = build_logged_model(visits.sample(frac=1, random_state=0))
    np.testing.assert_allclose(
        model.get_weights(policy).sort_index(), compute_expected_weights(visits, steps)
    )


def test_wide_data_count_decisions_not_steps(visits):
    visits = visits[(visits.t != 1) | (visits.id % 3 > 0)]
    wide = visits.pivot(index="id", columns="t", values=["x", "a", "p"])
    wide.columns = [f"{name}{t}" for name, t in wide.columns]
    model = cs.DecisionModel(
        wide.assign(y=wide.index),
        [cs.logged(f"a{t}", f"p{t}") for t in range(4)],
        ["y ~ 1"] * 4,
    )
    policy = allow_grace_period([f"x{t} > 0" for t in range(4)], 1, 2, 0, 2)
    expected = compute_expected_weights(visits, 2)[visits.t == 3]
    np.testing.assert_allclose(model.get_weights(policy), expected)


def test_nested_grace_period_reads_the_whole_history_of_its_branch_only(visits):
    is_eligible = visits.id % 2 == 0
    data = visits.assign(eligible=is_eligible, x=visits.x.where(is_eligible))
    model, grace = build_logged_model(data), allow_grace_period("x > 0", 1, 1, 0, 2)
    expected = compute_expected_weights(visits, 1).where(is_eligible, 1)
    nested = cs.rule("eligible", grace, cs.observed())
    np.testing.assert_allclose(model.get_weights(nested), expected)
    # The period starts at step 1, although the policy applies only from step 2.
    late = model.get_weights(cs.by_step([cs.observed(), nested]))
    has_started = data.id.isin(data.id[(data.t == 0) & (data.x > 0)])
    np.testing.assert_allclose(late[has_started], expected[has_started])
    with pytest.raises(cs.DataError, match="'x' is missing"):
        model.get_weights(grace)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((True, 1, 1), "condition must be a string"),
        (("x > 0", cs.observed(), 1), "action must be a label"),
        (("x > 0", 1, -1), "steps"),
        (("x > 0", 1, 1.5), "steps"),
        (("x > 0", 7, 1), "never occurs"),
        ((["x > 0"] * 5, 1, 1), "5 conditions"),
        (("a > 0", 1, 1), "leakage"),
        (("x > x.median()", 1, 1), "depends on the other rows"),
    ],
)
def test_invalid_grace_period_is_refused(visits, arguments, message):
    with pytest.raises(cs.ConfsensError, match=message):
        build_logged_model(visits).get_weights(allow_grace_period(*arguments))


def test_grace_period_needs_a_later_choice(visits):
    model = build_logged_model(visits.assign(a=visits.id % 3))
    with pytest.raises(cs.PolicyError, match="no episode has a choice after step 1"):
        cs.policy_value(model, allow_grace_period("x > 0", 1, 1))

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import confsens as cs
from tests.expected_warnings import allow_warnings
from tests.oracles.visits import CONDITION, compute_true_risk, simulate_visits

PROPENSITY = "A ~ L + lag(A, initial=0)"
# Each policy, with the same intervention written for the simulator.
STRATEGIES = {
    "always": (cs.always(1), lambda natural, previous, marker, count: 1),
    "natural": (cs.observed(), None),
    "start": (
        cs.rule(f"{CONDITION} or lag(A, initial=0) == 1", 1, 0),
        lambda natural, previous, marker, count: previous | (marker > 0.3),
    ),
    "grace": (
        cs.allow_grace_period(CONDITION, 1, 1, before=0),
        lambda natural, previous, marker, count: (natural | (count > 1)) & (count > 0),
    ),
}
POLICIES = {name: policy for name, (policy, _) in STRATEGIES.items()}


def build_model(data, propensity=None, outcome="Y ~ L", **options):
    defaults = {
        "episode": "id",
        "time": "t",
        "decisions": "visit == 1",
        "returns": "event",
        "competing": "D",
        "censoring": cs.pooled("C ~ L + A + visit"),
        "folds": 2,
        "repeats": 1,
    }
    propensity = propensity or cs.pooled(PROPENSITY)
    return cs.DecisionModel(data, propensity, outcome, **defaults | options)


def estimate_values(model, policies, **options):
    return cs.policy_value(model, policies, interval="wald", **options).tidy()


@pytest.fixture(scope="module")
def visits():
    return simulate_visits(1500, 0)


@allow_warnings("heavy_tail")
@pytest.mark.parametrize(
    "names",
    [["grace"], pytest.param(["always", "natural", "start"], marks=pytest.mark.slow)],
)
def test_risks_match_the_truth_with_drop_out_between_visits(names):
    data, policies = (
        simulate_visits(20_000, 1),
        {name: POLICIES[name] for name in names},
    )
    truth = [compute_true_risk(STRATEGIES[name][1]) for name in names]
    table = estimate_values(build_model(data, outcome="Y ~ 1"), policies)
    assert (abs(table.estimate - truth) < 3.5 * table.std_error).all()
    # The test has the power to detect drop-out that is not weighted.
    ignored = estimate_values(
        build_model(data, outcome="Y ~ 1", censoring="C ~ 1"), policies
    )
    assert (truth - ignored.estimate > 3.5 * ignored.std_error).any()


@allow_warnings("heavy_tail")
@pytest.mark.slow
def test_bounds_contain_the_risk_under_a_hidden_trait():
    model = build_model(
        simulate_visits(12_000, 2, gamma=4, has_drop_out=False), PROPENSITY
    )
    table = cs.policy_bounds(model, cs.always(1), [1, 4], "all", interval="wald").tidy()
    truth = compute_true_risk(STRATEGIES["always"][1], gamma=4)
    assert table.ci_lower[0] > truth
    assert table.lower[1] < truth < table.upper[1]


def test_weights_follow_their_definition(visits):
    data = visits.assign(q=np.where(visits.C, 0.25, 0.75))
    model = build_model(
        data.sample(frac=1, random_state=0),
        cs.logged("A", "p"),
        censoring=cs.logged("C", "q"),
    )
    expected = {}
    for _, rows in data[data.id < 300].groupby("id"):
        weight, count, has_started = 1.0, 0, False
        for row in rows.itertuples():
            if row.visit:
                count += count > 0 or row.L > 0.3
                if not count:
                    weight *= (row.A == 0) / row.p
                elif has_started or count > 1:
                    weight *= (row.A == 1) / row.p
                has_started |= count > 0 and row.A == 1
            weight *= (1 - row.C) / 0.75
            expected[row.Index] = weight
    weights = model.get_weights(POLICIES["grace"])
    np.testing.assert_allclose(weights[list(expected)], list(expected.values()))


def test_propensities_are_fitted_on_decisions_with_the_action_in_force(visits):
    import statsmodels.formula.api as smf

    data = visits.assign(previous=visits.groupby("id").in_force.shift(fill_value=0))
    expected = smf.logit("A ~ L + previous", data[data.visit == 1]).fit(disp=0)
    model = build_model(visits)
    propensities = model.get_propensities()[1]
    np.testing.assert_allclose(propensities[data.visit == 1], expected.predict(), 1e-6)
    assert propensities[data.visit == 0].isna().all()
    np.testing.assert_allclose(model.get_propensity_fit().params, expected.params, 1e-6)
    assert f"{data.visit.sum():,} decisions" in str(model.summary())


@allow_warnings("heavy_tail")
@pytest.mark.parametrize(
    "outcome",
    [pytest.param("Y ~ L", marks=pytest.mark.slow), "Y ~ L + A + cumulative(A)"],
)
def test_a_missing_action_is_the_one_in_force(visits, outcome):
    labelled = visits.in_force.where((visits.visit == 1) | (visits.t == 1))
    variants = [
        (visits.assign(A=visits.in_force), "visit", 1),
        (visits, "A.notna()", 1),
        (visits.assign(A=visits.A.astype("boolean")), "visit == 1", True),
    ]
    if outcome == "Y ~ L":
        text = labelled.map({0: "no", 1: "yes"}).fillna("")
        variants.append((visits.assign(A=text), "visit == 1", "yes"))
    expected, *others = (
        estimate_values(
            build_model(data, "A ~ L + lag(A)", outcome, decisions=decisions, folds=1),
            cs.always(action),
        )[["estimate", "std_error"]]
        for data, decisions, action in variants
    )
    for table in others:
        np.testing.assert_allclose(table, expected, 1e-6)


def simulate_panel(n):
    """Three steps, at which treatment lasts only for that step."""
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"id": np.repeat(range(n), 3), "t": np.tile([1, 2, 3], n)})
    x, is_visit = rng.normal(size=3 * n), rng.random(3 * n) < 0.6
    action = 1.0 * (rng.random(3 * n) < expit(0.5 * x))
    reward = x + is_visit * action * (x - 0.5) * 4 + rng.normal(size=3 * n)
    return data.assign(
        x=x, visit=is_visit, a=np.where(is_visit, action, np.nan), y=reward
    )


@pytest.fixture(scope="module")
def panel():
    return simulate_panel(600)


def build_panel_model(data, outcome="y ~ x", **options):
    options = {"episode": "id", "time": "t", "decisions": "visit"} | options
    return cs.DecisionModel(data, "a ~ x", outcome, **options)


def test_long_data_equal_wide_data_with_missing_actions(panel):
    data = panel.assign(y=1 * (panel.groupby("id").y.transform("sum") > 0))
    wide = data.pivot(index="id", columns="t", values=["x", "a", "y"])
    wide.columns = [f"{name}{t}" for name, t in wide.columns]
    steps = [1, 2, 3]
    models = [
        build_panel_model(data, returns="final", folds=1),
        cs.DecisionModel(
            wide,
            [f"a{t} ~ x{t}" for t in steps],
            [f"y3 ~ x{t}" for t in steps],
            folds=1,
        ),
    ]
    for analyze in (
        lambda m: cs.policy_bounds(m, cs.always(1), [1, 2], "all", interval="wald"),
        lambda m: cs.policy_value(m, cs.always(0), estimator="wis", interval="wald"),
    ):
        long, expected = (
            analyze(model).tidy().select_dtypes("number") for model in models
        )
        np.testing.assert_allclose(long, expected, 1e-5)


@pytest.mark.parametrize(
    ("method", "stationary"), [("tree", False), ("q", False), ("linear", True)]
)
def test_rules_are_learned_on_decisions_only(panel, method, stationary):
    # Step 2 has no decision, and the other rows would favour the opposite rule.
    data = panel.assign(visit=panel.visit & (panel.t != 2))
    data["a"] = data.a.where(data.visit, 1.0 * (data.id % 2))
    data["y"] = data.y.where(data.visit, data.a * (0.5 - data.x) * 4)
    model = build_panel_model(data, folds=2, repeats=1)
    options = {"depth": 1} if method == "tree" else {"method": method}
    policy = cs.learn_policy(
        model, "~ x", stationary=stationary, interval="wald", **options
    )
    new = pd.DataFrame({"x": [-1, 0, 1, 2]})
    for step in (1, 3):
        assert policy.predict(new, step=step).tolist() == [0, 0, 1, 1]


@pytest.mark.slow
def test_budget_is_a_share_of_the_decisions():
    panel = simulate_panel(6000)  # a later step's share is estimated with weights
    # Everyone gains. With the other rows in its denominator, the share would be 1/3.
    data = panel.assign(y=panel.a.fillna(0) * (10 + panel.x))
    policy = cs.learn_policy(
        build_panel_model(data, folds=2, repeats=1),
        "~ x",
        depth=1,
        budget={1: 0.2},
        interval="wald",
    )
    for step in (1, 2, 3):
        rows = panel[panel.visit & (panel.t == step)]
        assert 0.17 < policy.predict(rows[["x"]], step=step).mean() <= 0.21


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"decisions": None}, "'A' is missing .* with decisions="),
        ({}, {"decisions": "visit == 2"}, "matches no row"),
        ({}, {"decisions": "t > 0"}, "'A' is missing at"),
        ({}, {"decisions": "A == 1 or t > 0"}, "leakage"),
        ({}, {"decisions": "C == 0"}, "leakage"),
        ({}, {"episode": None, "time": None}, "requires episode= and time="),
        ({"L": lambda x: x.L.where(x.visit == 1)}, {}, "carry the last value forward"),
        ({"A": lambda x: x.A + 1}, {}, "before any decision"),
    ],
)
def test_invalid_decisions_are_refused(visits, changes, options, message):
    with pytest.raises(cs.ConfsensError, match=message):
        build_model(visits.assign(**changes), "A ~ L", **options)


def test_analyses_that_need_a_decision_say_so(visits):
    model = build_model(visits)
    with pytest.raises(cs.DataError, match="matches no row at step 2"):
        model.get_propensity_fit(2)
    with pytest.raises(cs.DataError, match="refers to the first decision"):
        cs.treatment_effect(model, 1, 0, target="treated")
    with pytest.raises(cs.FormulaError, match="depends on the other rows"):
        model.get_weights(cs.rule("L > L.median()", 1, 0))


@pytest.mark.parametrize("censoring", [["c1 ~ 1", "c2 ~ 1", None], ["~ 1"] * 3])
def test_wide_censoring_without_an_action_is_refused(censoring):
    wide = pd.DataFrame({f"a{t}": np.arange(40.0) // t % 2 for t in (1, 2, 3)})
    wide = wide.assign(c1=0, c2=0, y1=0.0, y2=0.0, y3=wide.index % 2.0)
    wide.loc[0, ["a2", "a3", "c2", "y3"]] = [np.nan, np.nan, 1, np.nan]
    with pytest.raises(cs.DataError, match="row 0, step 2 is censored, but has no"):
        cs.DecisionModel(
            wide,
            [f"a{t} ~ 1" for t in (1, 2, 3)],
            [f"y{t} ~ 1" for t in (1, 2, 3)],
            returns="event",
            censoring=censoring,
        )


@allow_warnings("heavy_tail", "small_ess")
def test_only_a_step_with_decisions_can_be_confounded(visits):
    data = visits.assign(A=visits.A.fillna(0), visit=1 * (visits.t == visits.t.min()))
    model = build_model(data, "A ~ L")
    with pytest.raises(cs.ConfsensError, match="names step 2, at which no row"):
        cs.policy_bounds(model, cs.always(1), gamma=2, confounded=2)
    default, first = (
        cs.policy_bounds(
            model, cs.always(1), gamma=2, confounded=steps, n_boot=0
        ).tidy()
        for steps in (None, 1)
    )
    assert (default.lower < default.upper).all()
    pd.testing.assert_frame_equal(default, first)

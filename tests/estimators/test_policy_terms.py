"""`regression` for policies that read what the outcome formula lacks."""

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline

import confsens as cs
from tests.expected_warnings import allow_warnings

pytestmark = allow_warnings("small_ess", "refused_estimator", "nonstationary")
STEP_COUNT = 5


def simulate_episodes(choose_actions, episode_count=4000, seed=0):
    """x is the whole state, and treatment raises it. z and site affect nothing."""
    rng, frames = np.random.default_rng(seed), []
    z, x = rng.normal(size=(2, episode_count))
    site = rng.choice(["north", "south", "east"], episode_count)
    for step in range(STEP_COUNT):
        rows = pd.DataFrame({"id": range(episode_count), "t": step, "x": x, "z": z})
        frames.append(rows.assign(site=site, is_high=1 * (z > 0)))
        action = np.asarray(choose_actions(frames, rng), int)
        frames[-1] = frames[-1].assign(a=action, r=action * x + rng.normal(size=len(x)))
        x = 0.9 * x + action - 0.5 + 0.5 * rng.normal(size=episode_count)
    return pd.concat(frames, ignore_index=True)


def compute_true_value(choose_actions):
    return simulate_episodes(choose_actions, 100_000, 1).r.sum() / 100_000


def choose_at_random(frames, rng):
    return rng.integers(2, size=len(frames[-1]))


def follow_grace_period(frames, rng):
    """Within one decision of the first x over 0, start treatment and keep it."""
    start = np.array([*(f.x > 0 for f in frames), np.ones(len(frames[0]))]).argmax(0)
    waited = len(frames) - 1 - start
    return np.where(waited == 0, choose_at_random(frames, rng), waited > 0)


DATA = simulate_episodes(choose_at_random)
SITES = pd.DataFrame({"site": ["north", "south", "east"], "a": [1, 0, 0]})
CASES = {
    "threshold": (cs.rule("z > 0.5", 1, 0), lambda f, _: f[-1].z > 0.5),
    "label": (cs.rule("site == 'north'", 1, 0), lambda f, _: f[-1].site == "north"),
    "conjunction": (
        cs.rule("z > 0 and site != 'east'", 1, 0),
        lambda f, _: (f[-1].z > 0) & (f[-1].site != "east"),
    ),
    "table": (cs.from_table(SITES, "a", on="site"), lambda f, _: f[-1].site == "north"),
    "column": (cs.from_column("is_high"), lambda f, _: f[-1].is_high),
    "first": (cs.rule("first(x) > 0", 1, 0), lambda f, _: f[0].x > 0),
    "grace period": (cs.allow_grace_period("x > 0", 1, 1, 0), follow_grace_period),
}


def build_model(outcome="r ~ x", data=DATA):
    return cs.DecisionModel(data, "a ~ 1", outcome, episode="id", time="t", folds=2)


def estimate_value(model, policy, estimator="regression"):
    return cs.policy_value(model, policy, estimator, n_boot=0).tidy().estimate.tolist()


@pytest.mark.parametrize("outcome", ["r ~ x", cs.pooled("r ~ x")], ids=str)
@pytest.mark.parametrize("case", CASES)
def test_value_is_the_simulated_truth(case, outcome):
    policy, choose_actions = CASES[case]
    result = cs.policy_value(build_model(outcome), policy, "regression")
    row = result.tidy().iloc[0]
    assert abs(row.estimate - compute_true_value(choose_actions)) < 3 * row.std_error
    assert row.std_error < 0.25
    assert "is crossed with" in str(result.summary())


def test_wide_data_pass_an_input_through_a_step_that_ignores_it():
    wide = DATA.pivot(index=["id", "z"], columns="t", values=["x", "a", "r"])
    wide = wide.set_axis([f"{name}{t}" for name, t in wide], axis=1).reset_index()
    steps = range(STEP_COUNT)
    model = cs.DecisionModel(
        wide,
        [f"a{t} ~ 1" for t in steps],
        [f"r{t} ~ x{t}" for t in steps],
        returns="sum",
    )
    rule = cs.rule("z > 0", 1, 0)
    policy = cs.by_step([rule, rule, 0, rule])
    assert estimate_value(model, policy) == pytest.approx(
        estimate_value(build_model(), policy)
    )
    expected = compute_true_value(lambda f, _: (f[-1].z > 0) & (len(f) != 3))
    assert estimate_value(model, policy) == pytest.approx([expected], abs=0.3)


def test_added_terms_equal_the_crossed_formula():
    policy = cs.rule("is_high == 1", 1, 0)
    assert estimate_value(build_model(), policy) == pytest.approx(
        estimate_value(build_model("r ~ x * is_high"), policy)
    )


def test_formula_that_names_the_inputs_is_fitted_as_written():
    model = build_model("r ~ x + is_high")
    assert estimate_value(model, cs.rule("is_high == 1", 1, 0)) == pytest.approx(
        estimate_value(model, lambda rows: rows.is_high)
    )


def test_other_estimators_keep_the_declared_formula():
    model, policy = build_model(), CASES["threshold"][0]
    assert estimate_value(model, policy, ["regression", "dr"]) == pytest.approx(
        [*estimate_value(model, policy), *estimate_value(model, policy, "dr")]
    )


def test_classifier_and_scikit_learn_outcome_get_the_terms_too():
    classifier = LogisticRegression(alpha=1e-6).fit(DATA[["is_high"]], DATA.is_high)
    model = build_model(cs.sklearn("r ~ x", LinearRegression()))
    actual = estimate_value(model, cs.from_estimator(classifier, "~ is_high"))
    assert actual == pytest.approx([compute_true_value(CASES["column"][1])], abs=0.3)


def test_estimator_that_would_drop_the_terms_is_refused():
    selector = make_column_transformer(("passthrough", ["x"]))
    model = build_model(
        cs.sklearn("r ~ x", make_pipeline(selector, LinearRegression()))
    )
    with pytest.raises(cs.ConfsensError, match=r"ColumnTransformer.*is_high"):
        estimate_value(model, cs.from_column("is_high"))


@pytest.mark.parametrize("outcome", ["r ~ x", cs.pooled("r ~ x")], ids=str)
@pytest.mark.parametrize(
    "policy",
    [
        lambda rows: rows.z > 1,
        lambda rows: rows.z + rows.x > 0,
        cs.from_array(DATA.is_high),
    ],
)
def test_opaque_policy_with_a_persistent_input_is_refused(policy, outcome):
    model = build_model(outcome)
    with pytest.raises(cs.DataError, match="predicts its next action"):
        estimate_value(model, policy)
    assert len(estimate_value(model, policy, ["regression", "dr"])) == 1


@pytest.mark.parametrize("episode_count", [150, 4000])
@pytest.mark.parametrize(
    "policy",
    [
        lambda rows: rows.z > 1,
        lambda rows: np.abs(rows.z) > 1,
        lambda rows: rows.z + rows.x > 0,
        lambda rows: (rows.z > 0) & (rows.site == "north"),
        lambda rows: {1: np.sin(rows.z) ** 2, 0: np.cos(rows.z) ** 2},
    ],
)
def test_opaque_function_of_the_terms_is_accepted(policy, episode_count):
    model = build_model("r ~ x + z + site", DATA[DATA.id < episode_count])
    assert np.isfinite(estimate_value(model, policy))


def test_column_is_carried_through_the_steps_that_ignore_it():
    data = DATA.assign(recommended=DATA.is_high * (DATA.t % 2 == 0))
    model, rule = build_model(data=data), cs.rule("is_high == 1", 1, 0)
    assert estimate_value(model, cs.from_column("recommended")) == pytest.approx(
        estimate_value(model, cs.by_step([rule, 0, rule, 0, rule]))
    )
    with pytest.raises(cs.DataError, match="predicts its next action"):
        estimate_value(model, lambda rows: rows.recommended)


@pytest.mark.parametrize("step_count", [1, STEP_COUNT])
def test_unexplained_action_of_a_function_becomes_a_term(step_count):
    """Treatment is worth ±1 by a fresh coin, which only the policy reads."""
    data = DATA[DATA.t < step_count].copy()
    data["coin"] = np.random.default_rng(0).choice([-1, 1], len(data))
    data["r"] = data.a * data.coin + data.z
    actual = estimate_value(build_model(data=data), lambda rows: rows.coin > 0)
    assert actual == pytest.approx([step_count / 2], rel=0.15)


@pytest.mark.parametrize("outcome", ["r ~ site", cs.pooled("r ~ site")], ids=str)
def test_column_that_the_cells_determine_adds_no_term(outcome):
    data = DATA.assign(p=DATA.site.map({"north": 0.2, "south": 0.5, "east": 0.9}))
    model = build_model(outcome, data.assign(q=1 - data.p))
    policy = cs.stochastic({0: "q", 1: "p"})
    result = cs.policy_value(model, policy, "regression", n_boot=0)
    assert not any("is crossed with" in note for note in result.diagnostics.notes)


def test_rules_that_differ_in_a_variable_get_their_own_terms():
    def build_rule(cutoff):
        return cs.rule("z > cutoff", 1, 0)

    model, cutoffs = build_model(), (-1.0, 0.0, 1.0)
    literal = cs.by_step([cs.rule(f"z > {cutoff}", 1, 0) for cutoff in cutoffs])
    actual = estimate_value(model, cs.by_step(list(map(build_rule, cutoffs))))
    assert actual == pytest.approx(estimate_value(model, literal))


def test_later_feature_of_a_learned_policy_is_no_term_of_an_earlier_step():
    """The first action acts through m alone, so conditioning on m would erase it."""
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.integers(2, size=(4000, 2)), columns=["a1", "a2"])
    data["x"], data["m"] = rng.normal(size=4000), data.a1 + rng.normal(size=4000)
    data["y"] = data.m + data.a2
    model = cs.DecisionModel(data, ["a1 ~ 1", "a2 ~ 1"], ["y ~ x", "y ~ m"], folds=2)
    policy = cs.learn_policy(model, ["~ x", "~ m"], depth=1, n_boot=0)
    assert estimate_value(model, policy) == pytest.approx([2], abs=0.1)

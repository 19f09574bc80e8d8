"""Out-of-fold evaluation of learned policies, and matching of training episodes."""

import io

import numpy as np
import pandas as pd
import pytest

import confsens as cs
from benchmarks.learning import compute_null_intervals
from confsens.data.features import UNKNOWN, compute_fingerprints
from confsens.learning.policy import FOLDS, get_training_folds
from tests.expected_warnings import allow_warnings
from tests.learning.helpers import (
    build_trial_model,
    build_visits_model,
    make_fixed_policy,
    simulate_trial,
    simulate_visits,
)


def simulate_noise(n=300, seed=0, levels=None):
    rng = np.random.default_rng(seed)
    x, y = rng.normal(size=(2, n))
    if levels:
        x, y = rng.integers(levels, size=n), 1 * (y > 0)
    return pd.DataFrame({"x": x, "a": rng.integers(2, size=n), "y": y})


def build_model(data, outcome="y ~ 1", **options):
    return cs.DecisionModel(data, "a ~ 1", outcome, **{"repeats": 1, **options})


def get_treatment_mask(policy, model):
    """Return, by row label, whether the evaluated policy chooses action 1."""
    probability = policy.evaluate_step(model.context, 0).action_probabilities.get(
        1, 0.0
    )
    history = model.context.history
    index = history.frame.index[history.timeline.rows[0]]
    return pd.Series(probability == 1, index).sort_index()


def get_notes(model, policy):
    return " ".join(cs.diagnose(model, policy).diagnostics.notes)


@pytest.fixture(scope="module")
def overfitted():
    return cs.learn_policy(build_model(simulate_noise()), "~ x", depth=4, min_leaf=1)


def test_overfitted_tree_shows_no_gain_on_training_data(overfitted):
    model = build_model(simulate_noise())
    policies = {"out of fold": overfitted, "in sample": make_fixed_policy(overfitted)}
    out_of_fold, in_sample = cs.policy_value(model, policies).tidy().itertuples()
    assert out_of_fold.ci_lower < 0 < out_of_fold.ci_upper and in_sample.ci_lower > 0
    assert "value of the learning procedure" in get_notes(model, overfitted)


def round_trip_csv(data):
    return pd.read_csv(io.StringIO(data.to_csv(float_format="%.14g")), index_col=0)


@pytest.mark.parametrize(
    "rebuild",
    [
        lambda d: build_model(d.sample(frac=1, random_state=0)),
        lambda d: build_model(d, "y ~ x", folds=3, seed=7),
        lambda d: build_model(d, folds=1),
        lambda d: build_model(d.convert_dtypes().assign(extra=1)),
        lambda d: build_model(round_trip_csv(d)),
        lambda d: build_model(d.assign(y=5 - 2 * d.y)),
        lambda d: build_model(d.rename(columns={"y": "v"}), "v ~ 1"),
        lambda d: build_model(d[d.x > 0]),
    ],
)
def test_training_episodes_are_matched_by_content(overfitted, rebuild):
    original = get_treatment_mask(overfitted, build_model(simulate_noise()))
    actual = get_treatment_mask(overfitted, rebuild(simulate_noise()))
    assert actual.equals(original[actual.index])
    assert (actual != overfitted.predict(simulate_noise())[actual.index]).mean() > 0.2


def test_new_episodes_of_superset_use_final_rule(overfitted):
    data = pd.concat([simulate_noise(), simulate_noise(seed=1)], ignore_index=True)
    actual = get_treatment_mask(overfitted, build_model(data))
    assert actual[:300].equals(
        get_treatment_mask(overfitted, build_model(simulate_noise()))
    )
    assert (actual[300:] == overfitted.predict(data)[300:]).all()
    assert "learned from 300 of these" in get_notes(build_model(data), overfitted)


@pytest.mark.parametrize("levels", [None, 200, 2_000])
def test_independent_data_are_not_matched(levels):
    policy = cs.learn_policy(
        build_model(simulate_noise(levels=levels)), "~ x", n_boot=0
    )
    for seed, n in enumerate([40, 300, 300, 2_000], start=1):
        data = simulate_noise(n, seed, levels)
        assert "evaluated as a fixed rule" in get_notes(build_model(data), policy)
        assert (
            get_treatment_mask(policy, build_model(data)) == policy.predict(data)
        ).all()


def match_episodes(training, data, outcome="y ~ x"):
    """Return a mask, in the row order of `data`, of the matched episodes."""
    context = build_model(training, outcome).context
    fingerprints = compute_fingerprints(
        context, context.parse_right_sides("features", "~ x")
    )
    context = build_model(data, outcome).context
    is_matched = fingerprints.match_episodes(context) != UNKNOWN
    return is_matched[np.argsort(context.history.timeline.rows[0])]


@pytest.mark.parametrize("levels", [2, 20])
def test_independent_discrete_data_of_similar_size_are_not_matched(levels):
    training = simulate_noise(levels=levels)
    for seed in range(1, 11):
        assert not match_episodes(training, simulate_noise(300, seed, levels)).any()


@pytest.mark.parametrize("row_count", [40, 2_000])
def test_discrete_data_with_containment_are_treated_as_training_data(row_count):
    # Content cannot distinguish these samples from a subset or a superset.
    data = simulate_noise(row_count, seed=1, levels=2)
    assert match_episodes(simulate_noise(levels=2), data).all()


@pytest.mark.parametrize("decimals", [0, 1, 2])
def test_independent_trials_sorted_by_arm_are_not_matched(decimals):
    training, *trials = (
        simulate_noise(400, seed).assign(a=np.repeat([0, 1], 200)).round(decimals)
        for seed in range(11)
    )
    assert not any(match_episodes(training, data).any() for data in trials)


def test_containment_of_features_alone_is_not_a_match():
    training, data = (
        simulate_noise(row_count, seed).assign(x=lambda d: d.x > 0)
        for seed, row_count in enumerate([1_000, 100])
    )
    assert not match_episodes(training, data).any()


def test_partial_overlap_is_matched_without_the_index():
    data = simulate_noise(570)
    actual = match_episodes(data[:300], data[270:].reset_index(drop=True))
    np.testing.assert_array_equal(actual, np.arange(300) < 30)


def test_bootstrap_resample_is_matched():
    data = simulate_noise()
    assert match_episodes(data, data.sample(frac=1, replace=True, random_state=0)).all()


@pytest.mark.parametrize("decimals", [1, 3, 6])
def test_rounded_training_data_are_matched(decimals):
    assert match_episodes(simulate_noise(), simulate_noise().round(decimals)).all()


def test_chance_matches_in_rounded_data_are_ignored():
    training, new = simulate_noise().round(2), simulate_noise(20_000, seed=1).round(2)
    assert not training.duplicated().any() and len(training.merge(new)) > 5
    policy = cs.learn_policy(build_model(training), "~ x", n_boot=0)
    assert "evaluated as a fixed rule" in get_notes(build_model(new), policy)


@allow_warnings("small_ess")
def test_small_training_set_is_matched_in_large_superset():
    policy = cs.learn_policy(build_model(simulate_noise(30)), "~ x", n_boot=0)
    data = pd.concat([simulate_noise(30), simulate_noise(5_000, seed=1)])
    assert "learned from 30 of these" in get_notes(build_model(data), policy)


@pytest.mark.parametrize("levels", [2, 20, 200])
def test_duplicate_episodes_are_matched(levels):
    data = simulate_noise(levels=levels)
    policy = cs.learn_policy(build_model(data), "~ x", n_boot=0)
    shuffled = data.sample(frac=1, random_state=0).reset_index(drop=True)
    comparison = cs.compare_policies(build_model(shuffled), policy, gamma=1).tidy()
    assert comparison.estimate[0] == pytest.approx(policy.tidy().estimate[0])
    assert "evaluated out of fold" in get_notes(build_model(data[::2]), policy)
    superset = pd.concat([data, simulate_noise(100, 1, levels)], ignore_index=True)
    assert "value of the learning procedure" in get_notes(build_model(superset), policy)


@allow_warnings("bound_crosses_estimate", "heavy_tail")
@pytest.mark.parametrize("method", ["q", "linear"])
@pytest.mark.parametrize("options", [{}, {"gamma": 2, "defer": True}])
def test_outcome_does_not_affect_its_own_fold_rule(method, options):
    # `x` determines the content order, so every episode keeps its fold.
    data = (
        simulate_noise()
        .assign(y=lambda d: np.exp(d.y))
        .sort_values("y", ignore_index=True)
    )
    choices = []
    for y in (1e2, 1e5):
        model = build_model(data.assign(y=data.y.mask(data.index == 299, y)), "y ~ x")
        policy = cs.learn_policy(model, "~ x", method, n_boot=0, **options)
        policy = policy.rejected_candidate or policy
        own_fold = policy._training.episode_folds[
            model.context.history.timeline.rows[0] == 299
        ].item()
        choices.append([rule.coefficients for rule in policy._training.rules[0]])
    unchanged = [np.allclose(*pair, atol=1e-3) for pair in zip(*choices, strict=True)]
    is_used = get_training_folds()[:FOLDS]
    if method == "linear":  # each training fold's scores have their own training folds
        is_used = is_used | is_used @ is_used
    assert unchanged == list(~is_used[:, own_fold])
    assert unchanged[own_fold]


def test_no_two_folds_train_each_other():
    learns_from = get_training_folds()[:FOLDS]
    assert learns_from.any(axis=1).all() and not (learns_from & learns_from.T).any()


def test_cluster_is_evaluated_out_of_fold():
    # Each cluster has its own effect, which x predicts only within that cluster.
    data = simulate_noise(1_200).assign(x=np.arange(1_200) // 12)
    data["y"] += (
        9 * (data.a - 0.5) * np.random.default_rng(1).choice([-1, 1], 100)[data.x]
    )
    limits = [
        cs.learn_policy(build_model(data, **options), "~ C(x)", "linear")
        .tidy()
        .ci_lower[0]
        for options in ({"cluster": "x"}, {})
    ]
    assert limits[0] < 0 < 3 < limits[1]


@allow_warnings("heavy_tail")
@pytest.mark.slow
def test_intervals_cover_on_pure_noise():
    intervals = np.array([compute_null_intervals(seed, depth=1) for seed in range(100)])
    covered = (intervals[..., 1] <= 0) & (intervals[..., 2] >= 0)
    assert covered.mean(axis=0).min() >= 0.9  # two binomial errors below 95%
    estimates = intervals[:, 0, 0]
    assert abs(estimates.mean()) < 3 * estimates.std() / 10


def test_learned_policy_works_in_analyses_and_nested_policies():
    data = simulate_trial()
    model = build_trial_model(data)
    policy = cs.learn_policy(model, "~ age + site")
    truth = np.mean(data.z + data.gain.clip(0))
    policies = {
        "alone": policy,
        "by step": cs.by_step([policy]),
        "in a rule": cs.rule("age > 40", then=policy, otherwise="no"),
    }
    bounds = cs.policy_bounds(model, policies, gamma=2, bound=["tight", "naive"])
    tight = bounds.tidy().query("bound == 'tight'")
    assert tight.estimate.tolist() == pytest.approx([truth] * 3, abs=0.1)
    assert (
        sum("value of the learning procedure" in n for n in bounds.diagnostics.notes)
        == 3
    )
    assert cs.compare_policies(model, policy, policy).tidy().upper.eq(0).all()


def test_actions_are_matched_by_label_on_new_data():
    policy = cs.learn_policy(build_trial_model(simulate_trial()), "~ age + site")
    other = simulate_trial(seed=1)
    other.loc[::5, "drug"] = "a third"
    model = cs.DecisionModel(other, "drug ~ 1", "y ~ z")
    table = cs.policy_value(
        model, {"it": policy, "same": make_fixed_policy(policy)}
    ).tidy()
    assert table.estimate[0] == pytest.approx(table.estimate[1])
    with pytest.raises(cs.PolicyError, match="action 'no', which never occurs"):
        cs.policy_value(build_trial_model(other.replace("no", "none")), policy)
    with pytest.raises(cs.FormulaError, match="The learned policy reads 'age'"):
        cs.policy_value(cs.DecisionModel(other, "drug ~ 1", "age ~ 1"), policy)


def test_last_rule_applies_to_later_steps():
    data = simulate_visits(300)
    first = data[data.t == 1].assign(y=lambda d: d.a * d.x)
    policy = cs.learn_policy(build_model(first), "~ x")
    policies = {"learned": policy, "written": cs.rule("x > 0", 1, 0)}
    result = cs.policy_value(build_visits_model(simulate_visits(300, seed=1)), policies)
    assert result.tidy().estimate[0] == pytest.approx(result.tidy().estimate[1])
    assert "last rule applies at any later step" in " ".join(result.diagnostics.notes)

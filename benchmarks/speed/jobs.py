"""The main confsens jobs. Each takes a size and returns the function to time."""

import numpy as np

import confsens as cs
from benchmarks.speed import studies
from confsens.learning.cut_search import bin_features
from confsens.learning.tree import fit_tree, predict_tree

GAMMA_GRID = np.linspace(1.5, 7, 12)


def prepare_sepsis_sweep(n):
    study = cs.datasets.sepsis(n, confounding=5)

    def run_job():
        model = study.model(on_no_overlap="extrapolate")
        first, second = study.policies["with"], study.policies["without"]
        return summarize_result(
            cs.compare_policies(model, first, second, GAMMA_GRID, 1)
        )

    return run_job


def summarize_result(result):
    str(result.summary())
    return result.tidy().estimate[0]


def prepare_effect(n, simulate=studies.simulate_single_step, folds=None, **options):
    data = simulate(n)

    def run_job():
        model = studies.build_single_step_model(data, folds=folds)
        return summarize_result(cs.treatment_effect(model, 1, 0, **options))

    return run_job


def prepare_effect_with_bounds(n):
    return prepare_effect(n, gamma=[1, 1.5, 2, 3])


def prepare_effect_with_five_folds(n):
    return prepare_effect(n, folds=5, gamma=[1, 1.5, 2, 3])


def prepare_large_effect(n):
    """The critical Γ is beyond the table, so the summary must search for it."""
    return prepare_effect(n, studies.simulate_linear_effect, gamma=[1, 1.5, 2, 3])


def prepare_marginal_effect(n):
    return prepare_effect(n, gamma=[1, 1.5, 2, 3], sensitivity_model="marginal")


def prepare_many_actions(action_count):
    """Value a random policy on 1,500 episodes of 20 steps."""
    data, rng = studies.simulate_visits(1_500, 20), np.random.default_rng(5)
    data = data.assign(a=rng.integers(action_count, size=len(data)), p=1 / action_count)
    shares = np.linspace(0.8, 1.2, action_count) / action_count

    def run_job():
        model = cs.DecisionModel(
            data, cs.logged("a", "p"), "y ~ severity + age", episode="id", time="visit"
        )
        return summarize_result(
            cs.policy_value(model, cs.stochastic(dict(enumerate(shares))))
        )

    return run_job


def prepare_three_confounded_steps(n):
    data = studies.simulate_visits(n, 3)

    def run_job():
        model = studies.build_visits_model(data)
        return summarize_result(
            cs.compare_policies(model, cs.always(1), confounded="all")
        )

    return run_job


def prepare_long_horizon(n):
    """`n` is the number of decisions in 5,000 episodes, so it sets the horizon."""
    data = studies.simulate_visits(5_000, max(n // 5_000, 2))
    policy = cs.by_step([1, cs.rule("severity > 2.5", 1, cs.observed())])

    def run_job():
        model = studies.build_visits_model(data)
        return summarize_result(cs.policy_bounds(model, policy, 2, 1))

    return run_job


def prepare_policy_learning(n):
    data = studies.simulate_single_step(n)

    def run_job():
        policy = cs.learn_policy(
            studies.build_single_step_model(data), f"~ {studies.TERMS}"
        )
        str(policy.summary())
        return lambda: compute_true_gain(data, policy.predict(data))

    return run_job


def compute_true_gain(data, actions):
    """Return the true gain of `actions` over never treating, for single-step data."""
    return np.mean(np.asarray(actions) * (0.5 + data.x0 - (data.x1 > 0)))


def prepare_tree_search(n):
    features, scores = studies.simulate_discrete_scores(n)
    features = features.astype(float)

    def run_job():
        tree = fit_tree(bin_features(features, [False] * len(features)), scores, 2, 1)
        return lambda: scores[predict_tree(tree, features), np.arange(n)].mean()

    return run_job

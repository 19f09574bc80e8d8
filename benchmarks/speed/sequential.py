"""Policy learning and pooled outcome models, from the frame to the printed summary."""

from functools import partial

import numpy as np

import confsens as cs
from benchmarks.speed import studies


def count_summary_characters(result):
    return len(str(result.summary()))


def prepare_long_learning(n, **options):
    """`n` is the number of decisions in 1,000 episodes, so it sets the horizon."""
    data = studies.simulate_visits(1_000, max(n // 1_000, 2))

    def run_job():
        model = studies.build_visits_model(data)
        policy = cs.learn_policy(model, "~ severity + age", **options)
        return count_summary_characters(policy)

    return run_job


def prepare_wide_tree(n):
    data = studies.simulate_single_step(n)
    noise = np.random.default_rng(5).normal(size=(36, n))
    data = data.assign(**{f"x{j}": values for j, values in enumerate(noise, start=14)})
    features = "~ " + " + ".join(f"x{j}" for j in range(50))

    def run_job():
        policy = cs.learn_policy(studies.build_single_step_model(data), features)
        return count_summary_characters(policy)

    return run_job


def prepare_pooled_value(n, estimator):
    study = cs.datasets.icu(n)

    def run_job():
        policy = study.policies["behaviour"]
        value = cs.policy_value(study.model(), policy, estimator=estimator)
        return count_summary_characters(value)

    return run_job


def prepare_stationary_table(n):
    study = cs.datasets.icu(n)

    def run_job():
        policy = cs.learn_policy(study.model(), "~ C(state)", "q", stationary=True)
        return count_summary_characters(policy)

    return run_job


JOBS = [
    *(
        (
            f"learn_policy, {method}, 30 steps",
            30_000,
            partial(prepare_long_learning, method=method),
        )
        for method in ("tree", "linear", "q")
    ),
    ("learn_policy, depth-2 tree on 50 features", 5_000, prepare_wide_tree),
    *(
        (
            f"policy_value, pooled {estimator}",
            20_000,
            partial(prepare_pooled_value, estimator=estimator),
        )
        for estimator in ("regression", "dr")
    ),
    ("learn_policy, stationary table", 20_000, prepare_stationary_table),
]

"""The same jobs in other packages, with linear and logistic models and five folds."""

import numpy as np
from sklearn.linear_model import LinearRegression, LogisticRegression

from benchmarks.speed import jobs, studies


def prepare_doubleml_effect(n, simulate=studies.simulate_single_step):
    from doubleml import DoubleMLData, DoubleMLIRM

    data = simulate(n)

    def run_job():
        doubleml_data = DoubleMLData(data, "y", "a", studies.COVARIATES)
        estimator = DoubleMLIRM(
            doubleml_data, LinearRegression(), LogisticRegression(), n_folds=5
        )
        estimator.fit().sensitivity_analysis()
        str(estimator.summary) + estimator.sensitivity_summary
        return estimator.coef[0]

    return run_job


def prepare_doubleml_large_effect(n):
    return prepare_doubleml_effect(n, studies.simulate_linear_effect)


def prepare_econml_effect(n):
    from econml.dr import LinearDRLearner

    data = studies.simulate_single_step(n)

    def run_job():
        estimator = LinearDRLearner(**_build_nuisance_options()).fit(
            data.y, data.a, W=data[studies.COVARIATES]
        )
        estimator.ate_interval()
        return estimator.ate()

    return run_job


def prepare_econml_tree(n):
    from econml.policy import DRPolicyTree

    data = studies.simulate_single_step(n)
    features = data[studies.COVARIATES]

    def run_job():
        estimator = DRPolicyTree(max_depth=2, **_build_nuisance_options()).fit(
            data.y, data.a, X=features
        )
        return lambda: jobs.compute_true_gain(data, estimator.predict(features))

    return run_job


def prepare_pystreed_tree(n):
    from pystreed import STreeDInstanceCostSensitiveClassifier

    features, scores = studies.simulate_discrete_scores(n)
    cuts = np.hstack([column[:, None] <= np.arange(31) for column in features])
    cuts, costs = cuts.astype(np.int32), (scores.max() - scores).T

    def run_job():
        estimator = STreeDInstanceCostSensitiveClassifier(max_depth=2, time_limit=600)
        estimator.fit(cuts, costs)
        return lambda: scores[estimator.predict(cuts), np.arange(n)].mean()

    return run_job


def _build_nuisance_options():
    return {
        "model_regression": LinearRegression(),
        "model_propensity": LogisticRegression(),
        "cv": 5,
        "random_state": 0,
    }

"""Composite and unusual scikit-learn estimators: types, weights, seeds and names."""

import numpy as np
import pytest
import sklearn
from scipy.special import expit
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.dummy import DummyRegressor
from sklearn.ensemble import StackingClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression, RidgeClassifier
from sklearn.model_selection import GridSearchCV, ShuffleSplit
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.tree import ExtraTreeRegressor

import confsens as cs
from confsens.formula.design import Design
from confsens.models.sklearn_models import fit_mean_model
from tests.data.helpers import assert_same, build_model, estimate_value, simulate_cohort

DATA = simulate_cohort(600).assign(w=lambda d: 1 + d.k % 4, event=lambda d: d.z > 0.8)


def estimate_with(estimator, formula="y ~ x", data=DATA, **keywords):
    outcome = formula if estimator is None else cs.sklearn(formula, estimator)
    model = build_model(data, "a ~ x", outcome, folds=1, **keywords)
    return estimate_value(model, 1, "regression")


def test_classifier_with_late_predict_proba_gives_probabilities():
    stack = StackingClassifier([("base", LogisticRegression())], cv=2)
    expected = estimate_with(None, "event ~ x")
    assert estimate_with(stack, "event ~ x") == pytest.approx(expected, abs=0.02)
    assert build_model(DATA, cs.sklearn("a ~ x", stack), folds=2).n_episodes == 600


def test_classifier_without_probabilities_raises():
    with pytest.raises(cs.ConfsensError, match="no predict_proba"):
        estimate_with(RidgeClassifier(), "event ~ x")
    with pytest.raises(cs.ConfsensError, match="no predict_proba"):
        build_model(DATA, cs.sklearn("a ~ x", RidgeClassifier()))


@pytest.mark.parametrize(
    "estimator",
    [
        make_pipeline(make_pipeline(LinearRegression())),
        GridSearchCV(make_pipeline(LinearRegression()), {}, cv=2),
    ],
)
def test_weights_reach_nested_estimator(estimator):
    assert_same(estimate_with(estimator, weights="w"), estimate_with(None, weights="w"))


def test_weights_follow_metadata_routing():
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(LinearRegression().set_fit_request(sample_weight=True))
        actual = estimate_with(pipeline, weights="w")
    assert_same(actual, estimate_with(None, weights="w"))


def test_sampling_weights_require_sample_weight():
    with pytest.raises(cs.ConfsensError, match="must accept sample_weight"):
        estimate_with(KNeighborsRegressor(), weights="w")


def test_refit_bootstrap_resamples_rows_without_sample_weight():
    outcome = cs.sklearn("y ~ x", KNeighborsRegressor(15))
    actual, expected = (
        cs.policy_value(
            build_model(DATA, "a ~ x", each, folds=2),
            cs.always(1),
            "regression",
            n_boot=60,
        )
        .tidy()
        .std_error.item()
        for each in (outcome, "y ~ x")
    )
    assert actual == pytest.approx(expected, rel=0.2)


def test_proportions_are_resampled_without_sample_weight():
    design = Design(np.random.default_rng(0).normal(size=(1, 4000)))
    predict = fit_mean_model(
        KNeighborsClassifier(50), design, np.linspace(0, 0.4, 4000), np.ones(4000), 0
    )
    assert predict(design).mean() == pytest.approx(0.2, abs=0.025)  # 4 standard errors


def test_seed_reaches_splitters_and_grid_candidates():
    splitter, trees = ShuffleSplit(1), [ExtraTreeRegressor(max_depth=d) for d in (3, 4)]
    search = GridSearchCV(
        Pipeline([("model", trees[0])]), {"model": trees}, cv=splitter
    )
    assert len({estimate_with(search) for _ in range(3)}) == 1
    assert splitter.random_state is trees[1].random_state is None


def test_frozen_outcome_model_raises():
    frozen = FrozenEstimator(LinearRegression().fit(DATA[["x"]], DATA.y))
    for estimator in (frozen, make_pipeline(frozen)):
        with pytest.raises(cs.ConfsensError, match=r"FrozenEstimator.*unfitted"):
            estimate_with(estimator)


def test_frozen_propensity_model_equals_logged_probabilities():
    classifier = LogisticRegression().fit(DATA[["x"]].to_numpy(), DATA.a)
    probabilities = classifier.predict_proba(DATA[["x"]].to_numpy())
    data = DATA.assign(p=probabilities[DATA.index, DATA.a])
    assert_same(
        estimate_value(
            build_model(data, cs.sklearn("a ~ x", FrozenEstimator(classifier))), 1
        ),
        estimate_value(build_model(data, cs.logged("a", "p")), 1),
    )
    classifier.fit(DATA[["x"]], DATA.a + 1)
    with pytest.raises(cs.ConfsensError, match=r"classes 1, 2.*logged\(\)"):
        build_model(data, cs.sklearn("a ~ x", FrozenEstimator(classifier)))


def test_column_transformer_selects_by_name():
    data = DATA.assign(**{"base line": DATA.x})
    selector = make_column_transformer(("passthrough", ["base line", "a"]))
    pipeline = make_pipeline(selector, LinearRegression())
    assert_same(
        estimate_with(pipeline, "y ~ x + Q('base line') + z + g + a", data),
        estimate_with(None, "y ~ x + a"),
    )
    with pytest.raises(cs.ConfsensError, match=r"columns \['g\[T.south\]'"):
        estimate_with(pipeline, "y ~ g")


class FirstColumnRegressor(RegressorMixin, BaseEstimator):
    def fit(self, features, target):
        return self

    def predict(self, features):
        return features[:, 0]


def test_estimator_may_index_features_as_array():
    selector = FunctionTransformer(lambda features: features[:, :1])
    pipeline = make_pipeline(selector, LinearRegression())
    assert_same(estimate_with(pipeline, "y ~ x + z"), estimate_with(None))
    assert_same(estimate_with(FirstColumnRegressor(), "y ~ z"), DATA.z.mean())


@pytest.mark.parametrize(
    "estimator",
    [
        GridSearchCV(
            make_pipeline(LogisticRegression()),
            {"logisticregression__alpha": [1e-4, 1e3]},
            scoring="neg_log_loss",
            cv=3,
        ),
        CalibratedClassifierCV(make_pipeline(LogisticRegression()), cv=3),
        CalibratedClassifierCV(KNeighborsClassifier(100), cv=3),
    ],
    ids=["search", "calibrated pipeline", "calibrated without weights"],
)
def test_proportions_reach_every_part_of_a_wrapper(estimator):
    design = Design(np.random.default_rng(0).normal(size=(1, 3000)))
    expected = expit(2 * design.dense[0] - 1)
    predict = fit_mean_model(estimator, design, expected, np.ones(3000), 0)
    assert np.abs(predict(design) - expected).mean() < 0.04


def test_search_over_a_pipeline_is_scored_with_sampling_weights():
    data = DATA.assign(w=np.where(DATA.y > DATA.y.median(), 50.0, 1.0))
    candidates = [data.y.mean(), np.average(data.y, weights=data.w)]
    search = GridSearchCV(
        make_pipeline(DummyRegressor(strategy="constant")),
        {"dummyregressor__constant": candidates},
    )
    assert_same(estimate_with(search, data=data, weights="w"), candidates[1])


def test_wrapper_that_would_ignore_sampling_weights_raises():
    calibrated = CalibratedClassifierCV(KNeighborsClassifier())
    with pytest.raises(cs.ConfsensError, match="must accept sample_weight"):
        estimate_with(calibrated, "event ~ x", weights="w")

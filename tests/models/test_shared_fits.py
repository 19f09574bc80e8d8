"""A second analysis of one model reuses its fits, and gives the same results."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from threading import Lock

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression, Ridge

import confsens as cs
from confsens import cache
from confsens.solvers.cox import CoxProblem
from tests.snapshots import calls

pytestmark = pytest.mark.filterwarnings("ignore::confsens.ConfsensWarning")

MARGINAL = {"sensitivity_model": "marginal"}
TREAT, CONTROL = cs.always(1), cs.always(0)
ADAPTIVE = cs.rule("x > 0", 1, 0)
POINT_ANALYSES = [
    lambda m: cs.treatment_effect(m, 1, 0, gamma=[1, 2]),
    lambda m: cs.treatment_effect(m, 1, 0, gamma=[1.2], **MARGINAL),
    lambda m: cs.treatment_effect(m, 1, 0, subgroups="group"),
    lambda m: cs.treatment_effect(m, 1, 0, by="~ z"),
    lambda m: cs.treatment_effect(m, 1, 0, target="treated"),
    lambda m: cs.policy_value(m, ADAPTIVE),
]
LONG_ANALYSES = [
    lambda m: cs.policy_value(m, ADAPTIVE),
    lambda m: cs.policy_value(m, cs.stochastic({0: 0.5, 1: 0.5}), "wdr"),
    lambda m: cs.policy_bounds(m, ADAPTIVE, [1.5], 2),
    lambda m: cs.policy_bounds(m, TREAT, [1.5], 2, **MARGINAL),
]


def count_calls(monkeypatch, owner, name):
    """Return a list that gains an entry at each call of the method `name`."""
    method, entries = getattr(owner, name), []

    def record_call(self, X=None, y=None):
        entries.append(name)
        return method(self, X) if y is None else method(self, X, y)

    monkeypatch.setattr(owner, name, record_call)
    return entries


@pytest.fixture
def fit_calls(monkeypatch):
    return count_calls(monkeypatch, Ridge, "fit")


def build_point(outcome=None, **options):
    outcome = outcome or cs.sklearn("y ~ x + z", Ridge())
    return calls.build_point(outcome, folds=2, repeats=1, **options)


def build_long(outcome):
    return calls.build_long(outcome, data=calls.simulate_visits(300), folds=2)


def test_later_analyses_of_one_decision_fit_no_estimator(fit_calls, monkeypatch):
    propensity = cs.sklearn("a ~ x + z", LogisticRegression())
    model = build_point(propensity=propensity)
    classifier_calls = count_calls(monkeypatch, LogisticRegression, "fit")
    first, *later = POINT_ANALYSES
    first(model)
    assert len(fit_calls) == 12  # actions × folds × (all rows and two halves)
    for analyze in later:
        str(analyze(model).summary())
    cs.compare_policies(model, TREAT, CONTROL, [1, 1.1], **MARGINAL).critical_gamma()
    model.get_outcome_predictions(1)
    assert len(fit_calls) == 12
    assert not classifier_calls


@pytest.mark.parametrize("wrap", [lambda outcome: outcome, cs.pooled])
@pytest.mark.slow
def test_an_equal_policy_fits_no_estimator(wrap, fit_calls):
    model = build_long(wrap(cs.sklearn("r ~ x", Ridge())))
    for analyze in LONG_ANALYSES:
        analyze(model)
    assert fit_calls
    fit_calls.clear()
    for analyze in reversed(LONG_ANALYSES):
        analyze(model)
    cs.policy_value(model, cs.rule("x <= 0", 0, 1), "wdr")
    assert not fit_calls
    cs.policy_value(model, cs.rule("x > 0.5", 1, 0))
    assert fit_calls


def test_a_repeated_analysis_fits_no_cox_model(monkeypatch):
    cox_calls = count_calls(monkeypatch, CoxProblem, "fit_model")
    model = build_point("Surv(months, status == 1) ~ x + z", horizon=6)

    def run_analyses():
        cs.estimate_risk(model, {"treat": 1}, times=[2, 4])
        cs.treatment_effect(model, 1, 0)
        cs.treatment_effect(model, 1, 0, subgroups="group")

    run_analyses()
    assert cox_calls
    cox_calls.clear()
    run_analyses()
    cs.policy_bounds(model, ADAPTIVE, [2])
    assert not cox_calls


@pytest.mark.parametrize(
    ("build_model", "outcome", "analyses"),
    [
        (build_point, None, POINT_ANALYSES),
        (build_point, "y ~ x + z", POINT_ANALYSES),
        (build_point, "d ~ x + z", POINT_ANALYSES),
        (build_long, "r ~ x", LONG_ANALYSES),
        (build_long, cs.pooled("r ~ x"), LONG_ANALYSES),
        (build_long, cs.sklearn("r ~ x", Ridge()), LONG_ANALYSES),
    ],
)
@pytest.mark.slow
def test_results_do_not_depend_on_earlier_analyses(build_model, outcome, analyses):
    model = build_model(outcome)
    pickled = pickle.dumps(model)
    expected = [analyze(pickle.loads(pickled)).tidy() for analyze in analyses]
    for analyze, table in reversed(list(zip(analyses, expected, strict=True))):
        pd.testing.assert_frame_equal(analyze(model).tidy(), table, check_exact=True)


def test_threads_share_the_store(fit_calls):
    expected = cs.policy_value(build_point(), ADAPTIVE).tidy()
    model = build_point()
    with joblib.parallel_config("threading"):
        tables = [cs.policy_value(model, ADAPTIVE, n_jobs=2).tidy()]
    fit_calls.clear()
    with ThreadPoolExecutor(3) as pool:
        frames = list(pool.map(model.get_outcome_predictions, [ADAPTIVE] * 3))
    tables.append(cs.policy_value(model, ADAPTIVE).tidy())
    assert not fit_calls
    assert all(frame.equals(frames[0]) for frame in frames)
    assert all(table.equals(expected) for table in tables)


@pytest.mark.slow
def test_the_store_is_not_pickled_and_omits_bootstrap_refits():
    model = build_point()
    cs.policy_value(model, TREAT)
    cs.policy_value(model, TREAT, "regression", n_boot=19)
    byte_count = model.fits.store.byte_count
    cs.policy_value(model, TREAT, ["dr", "regression"], bootstrap="refit", n_boot=29)
    assert model.fits.store.byte_count == byte_count > 0
    assert pickle.loads(pickle.dumps(model)).fits.store.byte_count == 0


@pytest.mark.parametrize("limit", [0, 20_000])
def test_the_store_evicts_the_oldest_fits_beyond_its_limit(
    limit, fit_calls, monkeypatch
):
    expected = cs.policy_value(build_point(), TREAT).tidy()
    monkeypatch.setattr(cache, "MAX_STORE_BYTES", limit)
    model = build_point()
    cs.policy_value(model, TREAT)
    cs.policy_bounds(model, CONTROL, [2])
    assert limit / 2 <= model.fits.store.byte_count <= limit
    fit_calls.clear()
    assert cs.policy_value(model, TREAT).tidy().equals(expected)
    assert len(fit_calls) == 2


def test_the_stored_size_does_not_grow_with_the_rows():
    models = [build_point(data=calls.simulate_people(n)) for n in (6_000, 12_000)]
    for model in models:
        cs.treatment_effect(model, 1, 0, gamma=[2])
    small, large = (model.fits.store.byte_count for model in models)
    assert large == pytest.approx(small, rel=0.01)


def test_digests_tell_contents_apart():
    values = np.arange(6.0)
    distinct = [values, values.reshape(2, 3), values.reshape(3, 2).T, values[::-1]]
    distinct += [values.view(np.int64), (1, 2), ((1,), 2), (12,), "1", 1, {1: 2}, None]
    distinct += [print, print]  # opaque objects never match
    assert len(set(map(cache.compute_digest, distinct))) == len(distinct)
    matrix = values.reshape(3, 2).T
    assert cache.compute_digest(matrix) == cache.compute_digest(matrix.copy())


def test_a_fit_of_unknown_size_is_not_stored():
    class LockingRidge(Ridge):
        def fit(self, X, y):
            self.lock_ = Lock()  # which cannot be pickled
            return super().fit(X, y)

    model = build_point(cs.sklearn("y ~ x + z", LockingRidge()))
    predictions = model.get_outcome_predictions(1)
    assert predictions.equals(build_point().get_outcome_predictions(1))
    assert model.fits.store.byte_count == 0


@pytest.mark.parametrize(
    "build_model",
    [
        calls.build_events,
        calls.build_flexible,
        calls.build_pooled,
        lambda: calls.build_survival(horizon=5, competing="status == 2"),
        lambda: build_point("y ~ a * x + C(site)", propensity=cs.logged("a", "p")),
    ],
)
def test_equal_models_have_equal_digests(build_model):
    """A field that cannot be hashed would silently prevent all reuse."""
    assert build_model().outcome.digest == build_model().outcome.digest

"""Policies from columns, arrays, classifiers and mixtures, against direct weights."""

import pickle

import numpy as np
import pandas as pd
import patsy
import polars as pl
import pytest
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeClassifier

import confsens as cs
from tests.data.helpers import (
    assert_same,
    build_long_model,
    build_model,
    compute_bounds,
    pivot_to_wide,
    simulate_cohort,
    simulate_visits,
)

DATA = simulate_cohort().sample(frac=1, random_state=0)
DATA = DATA.assign(half=0.5, best=1 * (DATA.x > 0), partial=DATA.z.where(DATA.x > 0))
DATA = DATA.assign(site=DATA.g.where(DATA.x > 0), k_size=DATA.z)
MATRIX = np.column_stack([1 - DATA.z, DATA.z])
VISITS = simulate_visits().sample(frac=1, random_state=0).assign(half=0.5)
LOGGED = cs.logged("a", "half")


@pytest.fixture(scope="module")
def model():
    return build_model(DATA, LOGGED)


def compute_ratios(data, probability):
    return np.where(data.a == 1, probability, 1 - np.asarray(probability)) / 0.5


def assert_probability(model, policy, probability):
    assert_same(model.get_weights(policy), compute_ratios(DATA, probability))


def assert_long_probability(model, policy, data, probability):
    ratios = data.assign(ratio=compute_ratios(data, probability)).sort_values("t")
    expected = ratios.groupby("id").ratio.cumprod()
    assert_same(model.get_weights(policy)[expected.index], expected)


def fit_classifier(features, labels=DATA.a):
    return LogisticRegression(max_iter=1000).fit(features, labels)


@pytest.mark.parametrize(
    ("policy", "probability"),
    [
        (cs.from_column("best"), DATA.best),
        (cs.from_array(DATA.best), DATA.best),
        (cs.from_array(DATA[["best"]].convert_dtypes()), DATA.best),
        (cs.from_array(list(DATA.x > 0)), DATA.best),
        (cs.from_array(pl.Series(DATA.best.to_numpy())), DATA.best),
        (cs.from_array(MATRIX), DATA.z),
        (cs.from_array(MATRIX.tolist(), actions=[1, 0]), 1 - DATA.z),
        (cs.from_array(pd.DataFrame({1: DATA.z, 0: 1 - DATA.z})), DATA.z),
        (cs.from_array(pl.DataFrame({"1": MATRIX[:, 1], "0": MATRIX[:, 0]})), DATA.z),
        (cs.rule("x > 0", cs.from_array(DATA.partial * 0 + 1), 0), DATA.best),
        (lambda rows: np.column_stack([1 - rows.z, rows.z]), DATA.z),
        (lambda rows: [[1 - z, z] for z in rows.z], DATA.z),
        (
            cs.mix_policies(
                [
                    (0.5, cs.mix_policies([(0.6, 1), (0.4, 0)])),
                    (0.5, cs.from_array(MATRIX)),
                ]
            ),
            0.3 + 0.5 * DATA.z,
        ),
    ],
)
def test_probabilities(model, policy, probability):
    assert_probability(model, policy, probability)


def test_rounding_is_accepted_only_for_narrow_dtypes(model):
    rounded = MATRIX * (1 + 2e-5)
    assert_probability(model, cs.from_array(rounded.astype(np.float32)), DATA.z)
    with pytest.raises(cs.PolicyError, match=r"sum to 1\.00002"):
        model.get_weights(cs.from_array(rounded))


def test_array_follows_shuffled_long_data_with_dropped_episodes():
    data = VISITS.assign(x=VISITS.x.mask((VISITS.id < 10) & (VISITS.t == 2)))
    probability = np.random.default_rng(0).random(len(data))
    matrix = np.column_stack([1 - probability, probability])
    matrix[data.id < 10] = np.nan
    policy, is_kept = cs.from_array(matrix), data.id >= 10
    matrix[:] = 0  # the policy holds a copy
    model = build_long_model(data, LOGGED, missing="drop")
    assert_long_probability(model, policy, data[is_kept], probability[is_kept])


def test_wide_data_take_a_source_for_each_step():
    wide = pivot_to_wide(VISITS[VISITS.t < 3])
    wide = wide.assign(r1=wide.x1 > 0, r2=wide.x2 > 0)
    logged = [cs.logged("a1", "half1"), cs.logged("a2", "half2")]
    model = build_model(wide, logged, ["y2 ~ x1", "y2 ~ x2"])
    expected = 4 * ((wide.a1 == wide.r1) & (wide.a2 == wide.r2))
    arrays = cs.by_step([cs.from_array(wide.r1), cs.from_array(wide.r2)])
    for policy in (cs.from_column(["r1", "r2"]), arrays):
        assert_same(model.get_weights(policy), expected)
    with pytest.raises(cs.FormulaError, match="leakage"):
        model.get_weights(cs.from_column("a2"))


@pytest.mark.parametrize(
    ("features", "formula"),
    [
        (DATA[["z", "x"]], "~ x + z"),
        (DATA[["z", "x"]].to_numpy(), "~ z + x"),
        (DATA[["x"]].assign(log_k=np.log(DATA.k)), "~ x + np.log(k)"),
        (pd.get_dummies(DATA[["x", "k_size", "g"]]), "~ g + x + k_size"),
        (pd.get_dummies(DATA[["x", "g"]], drop_first=True), "~ C(g) + x"),
        (patsy.dmatrix("x * z + g", DATA, return_type="dataframe"), "~ x * z + g"),
        (
            np.column_stack([DATA.x, DATA.g == "north", DATA.g == "south"]),
            "~ x + C(g, levels=['west', 'north', 'south'])",
        ),
    ],
)
def test_classifier_receives_its_training_features(model, features, formula):
    classifier = fit_classifier(features)
    expected = classifier.predict_proba(features)[:, 1]
    policy = cs.from_estimator(classifier, formula)
    classifier.fit(features, 1 - DATA.a)  # the policy holds a copy
    assert_probability(model, pickle.loads(pickle.dumps(policy)), expected)


def test_pipeline_receives_text_and_classes_map_by_label():
    labels = pd.Categorical.from_codes(DATA.a, ["wait", "treat"])
    encoder = make_column_transformer((OneHotEncoder(), ["g"]), remainder="passthrough")
    pipeline = make_pipeline(encoder, LogisticRegression()).fit(
        DATA[["g", "x"]], labels
    )
    model = build_model(DATA.assign(a=labels), LOGGED)
    assert model.actions == tuple(pipeline.classes_[::-1])
    expected = pipeline.predict_proba(DATA[["g", "x"]])[:, 0]
    assert_probability(model, cs.from_estimator(pipeline, "~ x + g"), expected)


def test_classifier_features_do_not_depend_on_the_levels_at_a_step():
    data = VISITS.assign(
        previous=VISITS.sort_values("t").groupby("id").x.shift().fillna(0)
    )
    features = pd.get_dummies(data[["previous", "t"]], columns=["t"], drop_first=True)
    features = features.rename(columns={"previous": "lag(x, initial=0)"})
    classifier = fit_classifier(features, data.a)
    policy = cs.from_estimator(classifier, "~ lag(x, initial=0) + C(t)")
    expected = classifier.predict_proba(features)[:, 1]
    assert_long_probability(build_long_model(data, LOGGED), policy, data, expected)


def test_classifier_with_missing_features(model):
    tree = DecisionTreeClassifier(max_depth=2).fit(DATA[["partial"]], DATA.a)
    expected = tree.predict_proba(DATA[["partial"]])[:, 1]
    assert_probability(model, cs.from_estimator(tree, "~ partial"), expected)
    classifier = fit_classifier(DATA[["z"]].to_numpy())
    policy = cs.from_estimator(classifier, "~ I(partial + 0)")
    expected = classifier.predict_proba(DATA[["z"]].to_numpy())[:, 1] * DATA.best
    assert_probability(model, cs.rule("x > 0", policy, 0), expected)
    with pytest.raises(cs.DataError, match="'partial' is missing"):
        model.get_weights(policy)


def test_mixture_draws_at_each_decision():
    policy = cs.mix_policies([(0.8, cs.observed()), (0.2, 1), (0, "unused")])
    model = build_long_model(VISITS, LOGGED)
    assert_long_probability(model, policy, VISITS, 0.8 * 0.5 + 0.2)


def test_bounds_of_a_mixture_with_observed_are_linear():
    model = build_model(DATA)
    mixture = cs.mix_policies([(0.8, cs.observed()), (0.2, 1)])
    expected = 0.8 * DATA.y.mean() + 0.2 * compute_bounds(model)[:3]
    assert_same(compute_bounds(model, mixture)[:3], expected)


def test_learned_policy_in_a_mixture_is_evaluated_out_of_fold():
    model = build_model(DATA)
    learned = cs.learn_policy(model, "~ x", n_boot=0)
    mixture = cs.mix_policies([(0.5, cs.observed()), (0.5, learned)])
    assert_same(model.get_weights(mixture), 0.5 + 0.5 * model.get_weights(learned))
    findings = cs.policy_value(model, mixture, n_boot=0).diagnostics.findings
    assert "out_of_fold_evaluation" in [finding.code for finding in findings]


@pytest.mark.parametrize(
    "function",
    [
        lambda rows: rows.partial > 0.5,
        lambda rows: (rows.partial < 2).astype(int),
        lambda rows: np.where(rows.partial.between(0.3, 0.6), 1, 0),
        lambda rows: [int(value > 0.5) for value in rows.partial],
        lambda rows: {1: 1.0 * (rows.partial > 0.5), 0: 1.0 * ~(rows.partial > 0.5)},
        lambda rows: rows.site == "west",
    ],
)
def test_function_with_an_unhandled_missing_input_is_refused(model, function):
    with pytest.raises(
        cs.PolicyError, match=r"reads '(partial|site)', which is missing"
    ):
        model.get_weights(function)


def fill_missing(values):
    return values.fillna(0)


@pytest.mark.parametrize(
    "policy",
    [
        lambda rows: fill_missing(rows.partial) > 0.5,
        lambda rows: np.where(
            rows.partial.isna(), 0, np.where(rows.partial > 0.5, 1, 0)
        ),
        lambda rows: np.where(rows.x > 0, np.where(rows.partial > 0.5, 1, 0), 0),
        cs.rule("x > 0", lambda rows: rows.partial > 0.5, 0),
    ],
)
def test_function_with_a_handled_or_unused_missing_input(model, policy):
    assert_probability(model, policy, DATA.partial > 0.5)


def build_classifier_policy(formula, features=DATA[["x", "z"]]):
    return cs.from_estimator(fit_classifier(features), formula)


@pytest.mark.parametrize(
    ("build_policy", "message"),
    [
        (lambda: cs.from_column("a"), "leakage"),
        (lambda: cs.from_column("bets"), "mean 'best'"),
        (lambda: cs.from_column("partial"), "'partial' is missing"),
        (lambda: cs.from_column(DATA.best), "from_array"),
        (lambda: cs.from_array(MATRIX[1:]), "199 rows, but the model's data have 200"),
        (lambda: cs.from_array(DATA.best.sort_index()), "row order is ambiguous"),
        (lambda: cs.from_array(DATA.best.sort_values()), "row order is ambiguous"),
        (lambda: cs.from_array(DATA.partial * 0), "no action at row"),
        (lambda: cs.from_array(np.ones((200, 3)) / 3), "3 columns.*2 actions"),
        (lambda: cs.from_array(MATRIX[..., None]), r"shape \(200, 2, 1\)"),
        (lambda: cs.from_array(MATRIX, [1, 1]), "one distinct label"),
        (lambda: cs.from_array(DATA.best, [0, 1]), "omit actions"),
        (lambda: lambda rows: np.ones((len(rows), 3)), "returned 3 columns"),
        (lambda: cs.mix_policies([(0.8, 0), (0.3, 1)]), "sum to 1"),
        (lambda: cs.mix_policies([(-1, 0), (2, 1)]), "non-negative"),
        (lambda: cs.mix_policies([(cs.observed(), 1)]), r"\(weight, policy\)"),
        (lambda: cs.mix_policies([(0.5, 0), (0.5, cs.from_column("y"))]), "leakage"),
        (lambda: cs.from_estimator(LogisticRegression(), "~ x"), r"Call fit\(\)"),
        (lambda: build_classifier_policy("~ x + y"), "leakage"),
        (lambda: build_classifier_policy("~ x + k"), "fitted to the features"),
        (lambda: build_classifier_policy("~ x + center(z)"), "Pipeline"),
        (lambda: build_classifier_policy("~ x + I(z - z.mean())"), "other rows"),
        (lambda: build_classifier_policy("~ x", MATRIX), "2 features.*gives 1"),
        (lambda: build_classifier_policy("~ g", MATRIX), "training levels"),
        (
            lambda: build_classifier_policy(
                "~ g", pd.get_dummies(DATA[["g"]])[["g_west"]]
            ),
            "reference level",
        ),
    ],
)
def test_invalid_policy_is_refused(model, build_policy, message):
    with pytest.raises(cs.ConfsensError, match=message):
        model.get_weights(build_policy())

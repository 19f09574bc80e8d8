"""`by_action`, compared with regressions on columns that are selected directly."""

import pickle

import numpy as np
import pandas as pd
import patsy
import pytest
from sklearn.linear_model import LinearRegression

import confsens as cs
from tests.data.helpers import (
    assert_same,
    build_long_model,
    build_model,
    estimate_value,
    pivot_to_wide,
    simulate_visits,
)

pytestmark = pytest.mark.filterwarnings("ignore::confsens.ConfsensWarning")

LOGGED = cs.logged("a", "p")


def simulate_log(n=400, action_count=4):
    rng = np.random.default_rng(0)
    scores, a = rng.random((n, action_count)), rng.integers(action_count, size=n)
    x = rng.normal(size=n)
    y = x + 3 * scores[np.arange(n), a] + rng.normal(size=n)
    columns = {"x": x, "a": a, "y": y, "p": 1 / action_count, "score_total": y}
    for action, score in enumerate(scores.T):
        columns[f"score_{action}"] = score
        columns[f"genre_{action}"] = rng.choice(
            ["jazz", "pop", "rock"][action % 2 :], n
        )
    return pd.DataFrame(columns).sample(frac=1, random_state=0)


DATA = simulate_log()


def select_columns(data, actions):
    rows = data.to_dict("records")
    return data.assign(
        **{
            name: [row[f"{name}_{a}"] for row, a in zip(rows, actions, strict=True)]
            for name in ("score", "genre")
        }
    )


@pytest.mark.parametrize("estimator", [None, LinearRegression()])
@pytest.mark.parametrize(
    "terms",
    [
        "x + score",
        "x * score + I(score**2)",
        "cr(score, df=3, constraints='center')",
        "C(genre) + genre:score",
        "I(genre == 'jazz')",
    ],
)
def test_regression_matches_least_squares(terms, estimator):
    design = patsy.dmatrix(terms, select_columns(DATA, DATA.a))
    coefficients = np.linalg.lstsq(design, DATA.y)[0]
    target = pd.concat(select_columns(DATA, np.full(len(DATA), a)) for a in (1, 2))
    expected = np.mean(patsy.dmatrix(design.design_info, target) @ coefficients)
    for name in ("score", "genre"):
        terms = terms.replace(name, f"by_action('{name}_{{}}')")
    outcome = f"y ~ {terms}"
    outcome = outcome if estimator is None else cs.sklearn(outcome, estimator)
    model = pickle.loads(pickle.dumps(build_model(DATA, LOGGED, outcome, folds=1)))
    policy = cs.stochastic({1: 0.5, 2: 0.5})
    assert_same(estimate_value(model, policy, "regression"), expected)


@pytest.mark.parametrize(
    ("labels", "template"),
    [
        (list("dcba"), "{}_s"),
        ([0.0, 5.0, 10.0, 0.5], "s{}"),
        ([1, 2, 3, 10], "s{:02d}"),
    ],
)
def test_labels_name_the_columns(labels, template):
    names = {
        f"score_{i}": template.format(label).removesuffix(".0")
        for i, label in enumerate(labels)
    }
    data = DATA.rename(columns=names).assign(a=np.array(labels)[DATA.a])
    model = build_model(data, LOGGED, f"y ~ bs(by_action('{template}'), df=4)", folds=1)
    expected = build_model(DATA, LOGGED, "y ~ bs(by_action('score_{}'), df=4)", folds=1)
    assert_same(estimate_value(model, labels[1]), estimate_value(expected, 1))


def test_outcome_and_basis_match_an_explicit_term_in_long_and_wide_data():
    data = simulate_visits(steps=2)
    data = data.assign(s_0=data.x**2, s_1=np.sin(data.x))
    data["y"] = data.groupby("id").y.transform("last")

    def compute_bounds(model, basis):
        result = cs.policy_bounds(
            model, cs.always(1), 2, "all", basis, solver="newton", n_boot=0
        )
        return result.tidy()[["estimate", "lower", "upper"]].to_numpy()

    def compute_long_bounds(term):
        model = build_long_model(data, "a ~ x", f"y ~ {term}", returns="final", folds=1)
        return compute_bounds(model, f"~ x + {term}")

    expected = compute_long_bounds("I(a * s_1 + (1 - a) * s_0)")
    assert_same(compute_long_bounds("by_action('s_{}')"), expected)
    terms = ["by_action('s_{}1')", "by_action('s_{}2')"]
    outcomes = [f"y2 ~ {term}" for term in terms]
    wide = build_model(pivot_to_wide(data), ["a1 ~ x1", "a2 ~ x2"], outcomes, folds=1)
    basis = [f"~ x1 + {terms[0]}", f"~ x2 + {terms[1]}"]
    assert_same(compute_bounds(wide, basis), expected)


def test_missing_values_are_refused_dropped_or_filled():
    data = DATA.assign(score_2=DATA.score_2.mask(DATA.x > 1))
    outcome = "y ~ by_action('score_{}')"
    with pytest.raises(cs.DataError, match="'score_2' is missing"):
        build_model(data, LOGGED, outcome)
    model = build_model(data, LOGGED, outcome, missing="drop")
    assert model.n_episodes == (DATA.x <= 1).sum()
    filled = build_model(data, LOGGED, f"{outcome}.fillna(0)", folds=1)
    expected = build_model(data.fillna(0), LOGGED, outcome, folds=1)
    assert_same(estimate_value(filled, 2), estimate_value(expected, 2))


@pytest.mark.parametrize(
    ("propensity", "outcome", "message"),
    [
        ("a ~ by_action('score_{}')", "y ~ x", "only on the right side of an outcome"),
        (LOGGED, "by_action('score_{}') ~ x", "only on the right side"),
        (LOGGED, "y ~ by_action('price_{}')", "lack 'price_0', 'price_1'"),
        (LOGGED, "y ~ by_action('score')", "one {} for the action"),
        (LOGGED, "y ~ by_action('score_{:s}')", "cannot format the action 0"),
        (LOGGED, "y ~ by_action()", "write by_action"),
    ],
)
def test_invalid_term_is_refused(propensity, outcome, message):
    with pytest.raises(cs.FormulaError, match=message):
        build_model(DATA, propensity, outcome)


def test_columns_of_mixed_types_are_refused():
    with pytest.raises(cs.FormulaError, match="'score_1' holds labels"):
        build_model(DATA.assign(score_1="high"), LOGGED, "y ~ by_action('score_{}')")

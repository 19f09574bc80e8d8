"""Splines and contrasts in effect modifiers and learned policies."""

import numpy as np
import pandas as pd
import patsy
import pytest

import confsens as cs
from tests.data.helpers import assert_same, build_model, simulate_cohort

DATA = simulate_cohort(500)
DATA["g"] = pd.Categorical(DATA.g, ["east", "north", "south", "west"])
BOUNDARY = pd.DataFrame({"x": [DATA.x.min(), DATA.x.max()]})


@pytest.fixture(scope="module")
def model():
    return build_model(DATA)


def predict_effect(model, by, frame=DATA):
    return cs.treatment_effect(model, 1, 0, by=by, n_boot=0).predict(frame).estimate


def test_b_spline_is_constant_beyond_training_range(model):
    formula = "~ bs(x, df=5)"
    assert_same(
        predict_effect(model, formula, 3 * BOUNDARY),
        predict_effect(model, formula, BOUNDARY),
    )
    policy = cs.learn_policy(model, formula, method="q", n_boot=0)
    assert policy.predict(3 * BOUNDARY).equals(policy.predict(BOUNDARY))


@pytest.mark.parametrize(
    ("by", "equivalent"),
    [
        ("cr(x, df=5)", "cr(x, df=4, constraints='center')"),
        ("cc(z, df=4)", "0 + cc(z, df=4)"),
        ("g * cr(x, df=3)", "g * cr(x, df=2, constraints='center')"),
        (
            "cr(x, df=3) + cr(z, df=3)",
            "0 + cr(x, df=3) + cr(z, 2, constraints='center')",
        ),
        ("bs(x, df=5, include_intercept=True)", "bs(x, df=4)"),
        ("bs(x=x, df=4) + center(x=z)", "bs(x, 4) + z"),
        ("C(data=g, contrast=Sum) + Q(name='x')", "g + x"),
    ],
)
def test_equivalent_modifiers_predict_equal_effects(model, by, equivalent):
    assert_same(predict_effect(model, by), predict_effect(model, equivalent))


def test_collinear_modifier_raises(model):
    with pytest.raises(
        cs.FormulaError, match=r"'I\(2 \* z\)' is constant or collinear"
    ):
        predict_effect(model, "cr(x, df=4) + z + I(2 * z)")


@pytest.mark.parametrize(
    "term",
    [
        "C(g, Treatment('east'))",
        "C(g, Poly([1, 2, 4, 8]))",
        "C(g, [[0], [1], [3], [9]])",
    ],
)
def test_contrast_may_refer_to_unused_category(model, term):
    context = model.context
    (formula,) = context.parse_right_sides("terms", term)
    design, _ = context.build_features(formula, [0])
    expected = np.asarray(patsy.dmatrix(term, DATA))[context.history.timeline.rows[0]]
    assert_same(design.dense.T, expected[:, 1:])

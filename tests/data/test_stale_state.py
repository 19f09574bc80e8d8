"""A result depends neither on earlier calls nor on later changes to an argument."""

import numpy as np
import pytest
from sklearn.linear_model import Ridge

import confsens as cs
from confsens.data.features import read_features
from tests.data.helpers import (
    assert_same,
    build_long_model,
    build_model,
    estimate_value,
    simulate_cohort,
    simulate_visits,
)

COHORT = simulate_cohort()


def compute_lower_bound(model, basis, name="x", labels=()):
    result = cs.policy_bounds(model, cs.always(1), gamma=2, basis=basis, n_boot=0)
    return result.tidy().lower.item()


def test_changing_the_estimator_does_not_change_the_model():
    estimator = Ridge()
    model = build_model(COHORT, outcome=cs.sklearn("y ~ x + k", estimator))
    estimator.set_params(alpha=1e9)
    expected = build_model(COHORT, outcome=cs.sklearn("y ~ x + k", Ridge()))
    assert_same(estimate_value(model, 1), estimate_value(expected, 1))


def test_basis_follows_a_variable_that_names_a_column():
    model = build_model(COHORT)
    compute_lower_bound(model, "~ Q(name)", name="z")
    assert_same(
        compute_lower_bound(model, "~ Q(name)", name="x"),
        compute_lower_bound(model, "~ x"),
    )


def test_basis_follows_a_modified_list():
    model, labels = build_model(COHORT), ["north"]
    compute_lower_bound(model, "~ I(g in labels)", labels=labels)
    labels[0] = "south"
    assert_same(
        compute_lower_bound(model, "~ I(g in labels)", labels=labels),
        compute_lower_bound(model, "~ I(g == 'south')"),
    )


@pytest.mark.parametrize("summand", ["center(x)", "standardize(x)", "g == 'high'"])
def test_cumulative_features_are_the_same_on_new_data(summand):
    data = simulate_visits().assign(g=lambda d: np.where(d.x > 1, "high", "low"))
    context = build_long_model(data).context
    formula = context.parse_right_sides("features", f"~ cumulative({summand})")[0]
    for step in (1, 2):
        features, values = read_features(context, formula, [step], use_dummies=True)
    history = build_long_model(data).context.history
    assert_same(features.evaluate(history.build_view([2])), values)

"""Errors for invalid arguments name the argument and the valid values."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression

import confsens as cs
from tests.data.helpers import (
    build_long_model,
    build_model,
    simulate_cohort,
    simulate_visits,
)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"returns": "mean"}, "returns must be one of 'sum', 'final'"),
        ({"discount": 1.1}, "discount must be at most 1"),
        ({"discount": np.nan}, "discount must be finite"),
        ({"family": "poisson"}, "family must be one of"),
        ({"higher_is_better": "no"}, "True or False"),
        ({"missing": "ignore"}, "missing must be one of 'raise', 'drop'"),
        ({"min_propensity": 0.9}, "at most 0.5"),
        ({"on_no_overlap": "warn"}, "'raise', 'extrapolate'"),
        ({"folds": 0}, "folds must be an integer of at least 1"),
        ({"folds": 500}, "500 folds need at least 500 episodes"),
        ({"repeats": 1.5}, "repeats must be an integer"),
        ({"seed": None}, "seed must be an integer"),
        ({"propensity": []}, "empty list"),
        ({"propensity": "I(x > 0) ~ k"}, "must be a column"),
        ({"propensity": cs.sklearn("a ~ x", LinearRegression())}, "no predict_proba"),
    ],
)
def test_invalid_model_argument_raises(keywords, message):
    with pytest.raises(cs.ConfsensError, match=message):
        build_model(simulate_cohort(), **keywords)


@pytest.fixture(scope="module")
def model():
    return build_long_model(simulate_visits())


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"gamma": 0.5}, "gamma must be at least 1"),
        ({"gamma": []}, "gamma is empty"),
        ({"gamma": "2"}, "gamma must be a number"),
        ({"gamma": 1e7}, "limit of 1,000,000. Use a smaller value"),
        ({"gamma": 10**400}, "gamma must be finite"),
        ({"confounded": None}, "3 steps, so say which.*confounded='all'"),
        ({"confounded": 0}, "steps count from 1"),
        ({"confounded": [1, 4]}, "has 4.*3 steps"),
        ({"confounded": "first"}, "must be one of 'all'"),
        ({"gamma_power": {2: 0.5}}, "Add it to confounded="),
        ({"bound": "namkoong", "confounded": "all"}, "bound='tight'"),
        ({"basis": "y ~ x"}, "nothing left of '~'"),
        ({"solver": "osqp"}, "solver must be one of"),
        ({"level": 95}, "between 0 and 1"),
        ({"n_boot": 1}, "One replicate"),
        ({"n_boot": 10**7}, "at most 1,000,000"),
        ({"n_jobs": 0}, "-1 for all"),
        ({"policies": [cs.always(1)]}, "dict of named policies"),
        ({"policies": cs.observed}, "Call it"),
    ],
)
def test_invalid_analysis_argument_raises(model, keywords, message):
    with pytest.raises(cs.ConfsensError, match=message):
        cs.policy_bounds(
            model, **{"policies": cs.always(1), "confounded": 1, **keywords}
        )


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: cs.always([1, 0]), "by_step"),
        (lambda: cs.always(np.nan), "single label"),
        (lambda: cs.rule(pd.Series([True]), 1, 0), "must be a string"),
        (lambda: cs.stochastic([0.5, 0.5]), "dict of action to probability"),
        (lambda: cs.by_step([]), "an entry for each step"),
        (lambda: cs.from_table(simulate_cohort(), "A", on="g"), "Did you mean 'a'"),
        (lambda: cs.sklearn("y ~ x", LinearRegression), "estimator instance"),
        (lambda: cs.logged("a", np.ones(3)), "name of a column"),
        (lambda: cs.pooled(cs.logged("a", "p")), "remove pooled"),
        (
            lambda: cs.policy_value(simulate_cohort(), cs.always(1)),
            "must be a DecisionModel",
        ),
    ],
)
def test_invalid_declaration_raises(declare, message):
    with pytest.raises(cs.ConfsensError, match=message):
        declare()

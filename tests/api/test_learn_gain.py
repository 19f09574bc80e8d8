"""The fallback to observed practice, and the interval for the printed rule's gain."""

import pickle

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy.stats import binom

import confsens as cs
from benchmarks.learning import (
    compute_clinic_gains,
    compute_rule_intervals,
    simulate_clinic,
)
from confsens.reporting.tables import choose_number_format
from tests.expected_warnings import allow_warnings
from tests.learning.helpers import build_visits_model, simulate_visits

METHODS = ["tree", "linear", "q"]
VALUE_COLUMNS = ["estimate", "lower", "upper", "ci_lower", "ci_upper"]

# A rule that defers almost everywhere has few followers of its fixed actions.
pytestmark = allow_warnings("few_tail_episodes", "heavy_tail", "bound_crosses_estimate")


def build_clinic_model(data, sign=1):
    return cs.DecisionModel(
        data.assign(y=sign * data.y),
        "a ~ x",
        "y ~ x + I(x > 0.7)",
        higher_is_better=sign > 0,
        repeats=1,
    )


def get_summary_text(policy):
    return " ".join(str(policy.summary()).split())


def test_robust_policy_keeps_a_robust_gain():
    rows = pd.DataFrame([compute_clinic_gains(seed, 5_000) for seed in range(3)])
    assert rows.standard.max() < 0 < rows.ci_lower.min()
    assert rows.robust.between(rows.ci_lower, rows.ci_upper).all()
    assert rows.robust.equals(rows.candidate)


def test_robust_policy_is_not_worse_than_practice():
    rows = pd.DataFrame(compute_clinic_gains(seed, 1_000, "none") for seed in range(5))
    assert rows.candidate.mean() < 0
    assert (rows.robust == 0).all()


@pytest.mark.slow
def test_harm_rate_at_sharp_bound_is_within_one_sided_level():
    rows = pd.DataFrame(
        compute_clinic_gains(seed, 1_000, "borderline", solver="newton")
        for seed in range(40)
    )
    critical_count = binom.ppf(0.99, len(rows), 0.025)
    assert (rows.robust < 0).sum() <= critical_count
    assert ((rows.candidate < 0) & (rows.candidate_bound > 0)).sum() > critical_count


@pytest.mark.parametrize("robust_gain", ["some", "borderline"])
@pytest.mark.slow
def test_selection_is_invariant_to_direction_and_n_boot(robust_gain):
    data = simulate_clinic(0, 5_000, robust_gain)
    expected = cs.learn_policy(build_clinic_model(data), "~ x", gamma=4)
    assert (expected.rejected_candidate is None) == (robust_gain == "some")
    for sign, options in ((-1, {}), (1, {"n_boot": 0, "bootstrap": "refit"})):
        model = build_clinic_model(data, sign)
        actual = cs.learn_policy(model, "~ x", gamma=4, **options)
        assert actual.predict(data).equals(expected.predict(data))
        assert actual.tidy().ci_lower.isna().all() == bool(options)


@allow_warnings("unmodelled_feature")
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.slow
def test_rejected_policy_equals_practice_everywhere(method):
    data = simulate_visits(400)
    data["y"] = np.random.default_rng(1).normal(size=len(data))
    model, options = build_visits_model(data), {"gamma": 1.2, "confounded": 2}
    policy = pickle.loads(
        pickle.dumps(cs.learn_policy(model, "~ x", method, **options))
    )
    for step in (1, 2):
        assert set(policy.predict(data, step)) == {"defer"}
        ax = policy.plot(step=step)
        assert [text.get_text().split()[0] for text in ax.texts] == ["defer"]
        plt.close(ax.figure)
    assert str(policy).count("defer  # n = 400") == 2
    assert (policy.tidy()[VALUE_COLUMNS] == 0).all(axis=None)
    for other in (model, build_visits_model(simulate_visits(300, seed=1))):
        result = cs.compare_policies(other, policy, **options)
        assert (result.tidy()[VALUE_COLUMNS] == 0).all(axis=None)
        assert "defers everywhere" in " ".join(result.diagnostics.notes)
    with pytest.raises(cs.ConfsensError, match="no coefficients"):
        policy.coefficients()


def test_summary_shows_the_rejected_candidate():
    model = build_clinic_model(simulate_clinic(0, 1_000, "none"))
    policy = cs.learn_policy(model, "~ x", gamma=4)
    text, table = get_summary_text(policy), policy.rejected_candidate.tidy()
    assert "Rejected candidate minus observed practice" in text
    assert "the rule was rejected" in text
    limit = table.ci_lower.iloc[-1]
    assert limit < 0 and choose_number_format(table)(limit) in text


def test_deferral_is_the_default_only_above_gamma_one():
    data = simulate_clinic(0, 1_000, "none")
    model = build_clinic_model(data)
    for options in ({}, {"gamma": 4, "defer": False}):
        policy = cs.learn_policy(model, "~ x", **options)
        assert policy.rejected_candidate is None
        assert "defer" not in set(policy.predict(data))
    assert "may defer" in get_summary_text(cs.learn_policy(model, "~ x", defer=True))


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.slow
def test_interval_covers_gain_of_printed_rule(sign):
    rows = pd.DataFrame(
        compute_rule_intervals(seed, sign=sign, method="q") for seed in range(30)
    )
    assert rows.gain.between(rows.ci_lower, rows.ci_upper).mean() >= 0.93
    assert (rows.ci_lower <= rows.out_of_fold_lower).all()
    assert (rows.ci_upper >= rows.out_of_fold_upper).all()


@allow_warnings("small_ess")
def test_rule_with_too_small_an_effective_sample_is_rejected():
    data = pd.DataFrame({"a": 1 * (np.arange(200) % 25 == 0)})
    data["y"] = 50 * data.a + np.random.default_rng(0).normal(size=len(data))
    model = cs.DecisionModel(data, "a ~ 1", "y ~ 1")
    policy = cs.learn_policy(model, "~ 1", gamma=1.2)
    candidate = policy.rejected_candidate
    assert candidate.tidy().ci_lower.min() > 0
    comparison = cs.compare_policies(model, candidate, gamma=1.2)
    assert comparison.select_policy(1.2) == "observed"
    assert "effective sample of only" in get_summary_text(policy)
    assert "the rule was rejected" in get_summary_text(policy)

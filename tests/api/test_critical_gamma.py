"""The critical Γ, verified by evaluating the bounds at the reported value."""

from functools import partial

import numpy as np
import pandas as pd
import pytest

import confsens as cs
from tests.expected_warnings import allow_warnings
from tests.reporting.helpers import (
    build_long_model,
    build_model,
    normalize_whitespace,
    simulate_single_step,
    simulate_visits,
)

MODEL = build_model(simulate_single_step(600), folds=2, repeats=1)
LONG_MODEL = build_long_model(simulate_visits(400))
ARMS = {"all": cs.always(1), "none": cs.always(0)}
FAST_OPTIONS = {"solver": "newton", "n_boot": 199}

estimate_effect = partial(cs.treatment_effect, MODEL, 1, 0, **FAST_OPTIONS)
compare_arms = partial(
    cs.compare_policies, policies=ARMS, baseline="none", **FAST_OPTIONS
)
CASES = {
    "effect": (estimate_effect, 0),
    "effect from below": (estimate_effect, 2.5),
    "effect on the treated": (partial(estimate_effect, target="treated"), 0),
    "conditional effect": (partial(estimate_effect, by="~ x"), 0),
    "naive": (partial(estimate_effect, bound="naive"), 0),
    "against observed": (partial(cs.compare_policies, MODEL, ARMS, **FAST_OPTIONS), 0),
    "value threshold": (partial(cs.policy_bounds, MODEL, ARMS, **FAST_OPTIONS), 0.5),
    "a later step": (partial(compare_arms, LONG_MODEL, confounded=2), 2),
    "two steps": (
        partial(compare_arms, LONG_MODEL, confounded=[1, 3], gamma_power={3: 0.5}),
        2,
    ),
}


@allow_warnings("few_tail_episodes", "heavy_tail")
@pytest.mark.parametrize("case", CASES)
def test_bound_and_interval_cross_threshold_at_critical_gamma(case):
    run_analysis, threshold = CASES[case]
    critical_gammas = run_analysis(gamma=1).critical_gamma(threshold)
    assert not critical_gammas.empty
    for name, critical in critical_gammas.iterrows():
        assert 1 < critical.gamma_ci < critical.gamma < 1000
        side, sign = ("lower", 1) if critical.side == "above" else ("upper", -1)
        for column, gamma in (
            (side, critical.gamma),
            (f"ci_{side}", critical.gamma_ci),
        ):
            # The sample bound is discontinuous in Γ, so bracket the crossing.
            table = run_analysis(gamma=[gamma / 1.002, gamma * 1.002]).tidy()
            before, after = sign * (table[table.iloc[:, 0] == name][column] - threshold)
            assert before > 0 > after


def test_refit_interval_equals_threshold_at_critical_gamma():
    run_analysis = partial(estimate_effect, bound="namkoong", n_boot=20)
    critical = run_analysis().critical_gamma().iloc[0]
    table = run_analysis(gamma=[critical.gamma_ci, critical.gamma]).tidy()
    np.testing.assert_allclose([table.ci_lower[0], table.lower[1]], 0, atol=5e-3)


def test_interval_containing_threshold_is_reported_as_gamma_one():
    result = estimate_effect()
    threshold = result.tidy().estimate.item() - 0.05
    assert result.critical_gamma(threshold).gamma_ci.item() == 1
    assert "the critical Gamma is 1 for the interval" in normalize_whitespace(
        result.summary(threshold)
    )


def test_search_is_capped_at_1000():
    result = cs.policy_bounds(MODEL, cs.always(1), gamma=1, **FAST_OPTIONS)
    critical = result.critical_gamma(-1e6).iloc[0]
    assert (critical.gamma, critical.gamma_ci, critical.at_limit) == (1000, 1000, True)
    assert "1,000 times, where the search ends" in normalize_whitespace(
        result.summary(-1e6)
    )


@pytest.mark.parametrize(
    ("higher_is_better", "expected"),
    [(True, "beats"), (False, "does worse than"), (None, "gives a higher mean y than")],
)
def test_direction_changes_conclusion_but_not_critical_gamma(
    higher_is_better, expected
):
    model = build_model(
        simulate_single_step(600), folds=2, repeats=1, higher_is_better=higher_is_better
    )
    result = compare_arms(model)
    assert result.critical_gamma().equals(compare_arms(MODEL).critical_gamma())
    text = normalize_whitespace(result.summary())
    assert f"'all' {expected} 'none' unless" in text
    assert ("better" in text) == (higher_is_better is not None)
    assert ("select_policy() maximises y" in text) == (higher_is_better is None)
    assert result.select_policy() == ("none" if higher_is_better is False else "all")


def test_summary_rounds_critical_gamma_down():
    result = estimate_effect(n_boot=0)
    reported_gamma = float(
        normalize_whitespace(result.summary()).split("more than ")[1].split()[0]
    )
    resolution = 0.01 if reported_gamma < 10 else 0.1  # three significant digits
    assert 0 <= result.critical_gamma().gamma.item() - reported_gamma < resolution
    assert "not allowing for sampling error" in normalize_whitespace(result.summary())


def test_undefined_critical_gamma_raises():
    with pytest.raises(cs.ConfsensError, match="needs a threshold"):
        cs.policy_bounds(MODEL, ARMS, gamma=1).critical_gamma()
    with pytest.raises(cs.ConfsensError, match="no step was declared confounded"):
        compare_arms(LONG_MODEL, gamma=1).critical_gamma()
    with pytest.raises(cs.ConfsensError, match="'wis' has no bounds"):
        estimate_effect(estimator="wis", n_boot=0).critical_gamma()


@pytest.mark.filterwarnings("ignore::confsens.ConfsensWarning")
@pytest.mark.slow
def test_a_limit_with_jumps_gives_the_first_crossing_for_any_table():
    rng = np.random.default_rng(20)
    x, z = rng.normal(size=800), rng.integers(0, 2, 800)
    g = rng.choice(list("abcd"), 800, p=[0.5, 0.3, 0.17, 0.03])
    w, cluster = rng.lognormal(0, 0.8, 800), rng.integers(0, 30, 800)
    rng.integers(0, 60, 800)  # unused draws reproduce a sample with large jumps
    a = (rng.random(800) < 1 / (1 + np.exp(0.3 * z - 0.6 * x))).astype(int)
    rng.normal(size=800)
    y = rng.poisson(np.exp(0.6 * (0.5 * x + a * (1 + 0.5 * z))))
    data = pd.DataFrame({"x": x, "z": z, "g": g, "w": w, "c": cluster, "a": a, "y": y})
    model = cs.DecisionModel(
        data, "a ~ x + z", "y ~ x + g", weights="w", cluster="c", repeats=1
    )

    table = cs.treatment_effect(model, 1, 0, gamma=np.geomspace(2, 5, 46)).tidy()
    first = table.gamma[table.ci_lower <= 0].min()
    assert 2 < first < 5
    for gammas in ([1, 1.5, 2, 3], [1, 2, 5], [50]):
        result = cs.treatment_effect(model, 1, 0, gamma=gammas)
        assert first / 1.021 < result.critical_gamma().gamma_ci.item() <= first

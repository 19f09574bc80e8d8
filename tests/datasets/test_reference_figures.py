"""The analyses reproduce the population values of the simulators.

Each tolerance is four standard errors plus the error of the reference value. Standard
errors come from a fixed asymptotic standard deviation (the standard error times √n),
not from the result under test, which could otherwise pass by having a large variance.
For sepsis and autism it was measured with separate plug-in estimators and rounded up.
"""

import numpy as np
import pytest

import confsens as cs

SEPSIS_N = 100_000
# The sepsis reference is simulated, and ties between actions can break either way.
SEPSIS_REFERENCE_ERROR = 0.005
AUTISM_N = 40_000
AUTISM_SD = 41
AAC_SD = 9
COMPOUNDING_N = 40_000


def approx_within_four_se(expected, asymptotic_sd, n, reference_error=0.0):
    return pytest.approx(expected, abs=4 * asymptotic_sd / np.sqrt(n) + reference_error)


def compute_bounds(model, policies, **options):
    result = cs.policy_bounds(model, policies, n_boot=0, **options)
    table = result.tidy()
    return table[table.gamma == options["gamma"]].set_index("policy")


def build_sepsis_model(confounding):
    """Return the reference specification: saturated at step 1, true propensities."""
    study = cs.datasets.sepsis(SEPSIS_N, confounding)
    model = study.model(outcome=["reward ~ C(state)", "reward ~ 1"], folds=2)
    return model, study.policies


@pytest.fixture(scope="module")
def sepsis_gamma_2():
    return build_sepsis_model(confounding=2)


@pytest.fixture(scope="module")
def sepsis_gamma_5():
    return build_sepsis_model(confounding=5)


@pytest.fixture(scope="module")
def sepsis_bounds(sepsis_gamma_2):
    model, policies = sepsis_gamma_2
    selected = {name: policies[name] for name in ("with", "without")}
    methods = ["naive", "namkoong", "tight"]
    return compute_bounds(model, selected, gamma=2, confounded=1, bound=methods)


@pytest.mark.slow
def test_sepsis_importance_sampling_is_biased_as_in_the_reference(sepsis_gamma_2):
    table = cs.policy_value(*sepsis_gamma_2, estimator="ipw", n_boot=0).tidy()
    estimates = table.set_index("policy").estimate[["with", "without", "optimal"]]
    assert list(estimates) == approx_within_four_se(
        [0.174, 0.041, 0.163], 0.8, SEPSIS_N, SEPSIS_REFERENCE_ERROR
    )


@pytest.mark.parametrize(
    ("bound", "asymptotic_sd", "expected"),
    [
        ("naive", 1.7, {"with": [0.041, 0.394], "without": [-0.136, 0.238]}),
        ("namkoong", 1.0, {"with": [0.118, 0.249], "without": [-0.012, 0.099]}),
        ("tight", 1.0, {"with": [0.119, 0.242], "without": [-0.011, 0.096]}),
    ],
)
@pytest.mark.slow
def test_sepsis_bounds_match_the_reference(
    sepsis_bounds, bound, asymptotic_sd, expected
):
    table = sepsis_bounds[sepsis_bounds.bound == bound]
    for name, expected_bounds in expected.items():
        actual = [table.lower[name], table.upper[name]]
        assert actual == approx_within_four_se(
            expected_bounds, asymptotic_sd, SEPSIS_N, SEPSIS_REFERENCE_ERROR
        )


@pytest.mark.parametrize(
    ("bound", "asymptotic_sd", "expected"),
    [("naive", 4, 1.6), ("namkoong", 26, 3.8), ("tight", 31, 4.0)],
)
@pytest.mark.slow
def test_sepsis_critical_gamma_matches_the_reference(
    sepsis_gamma_5, bound, asymptotic_sd, expected
):
    model, policies = sepsis_gamma_5
    result = cs.compare_policies(
        model,
        {"with": policies["with"]},
        baseline=policies["without"],
        gamma=2,
        confounded=1,
        bound=bound,
        n_boot=0,
    )
    actual = result.critical_gamma().gamma.item()
    assert actual == approx_within_four_se(
        expected, asymptotic_sd, SEPSIS_N, reference_error=0.05
    )


def test_sepsis_default_model_bounds_contain_true_value():
    n = 10_000
    study = cs.datasets.sepsis(n)
    table = compute_bounds(study.model(), study.policies, gamma=2, confounded=1)
    tolerance = 4 / np.sqrt(n)
    for name, row in table.iterrows():
        assert row.lower - tolerance < study.true_value(name) < row.upper + tolerance


# Estimating nine coefficients per action increases the variance in a small sample.
@pytest.mark.parametrize(("n", "asymptotic_sd"), [(300, 48), (AUTISM_N, AUTISM_SD)])
def test_autism_lower_bound_is_sharp_and_aac_is_point_identified(n, asymptotic_sd):
    study = cs.datasets.autism(n)
    table = compute_bounds(study.model(), study.policies, gamma=2, confounded=2)
    adaptive, aac = table.loc["adaptive"], table.loc["aac"]
    assert adaptive.estimate == approx_within_four_se(42.16, asymptotic_sd, n)
    assert adaptive.lower == approx_within_four_se(38.73, asymptotic_sd, n)
    assert aac.estimate == approx_within_four_se(40.93, AAC_SD, n)
    assert [aac.lower, aac.upper] == pytest.approx([aac.estimate] * 2)


def test_autism_critical_gamma_matches_closed_form():
    study = cs.datasets.autism(AUTISM_N, confounding=1, effect=2.6)
    result = cs.compare_policies(
        study.model(), study.policies, baseline="aac", confounded=2, n_boot=0
    )
    # The bound is 4.4 − 10(Γ − 1)/(Γ + 1), whose slope at its root is −1.57.
    asymptotic_sd = AUTISM_SD / 1.57
    assert result.critical_gamma().gamma["adaptive"] == approx_within_four_se(
        18 / 7, asymptotic_sd, AUTISM_N
    )


def compute_compounding_sd(steps, estimate_slope=1.0):
    """Return the asymptotic SD of a bound on "always" at Γ = 4 (delta method)."""
    estimate = 2**steps / (1 + 2**steps)
    adherence_probability = ((2 / 3) ** steps + (1 / 3) ** steps) / 2
    return estimate_slope * np.sqrt(estimate * (1 - estimate) / adherence_probability)


@pytest.mark.parametrize("steps", [1, 3, 5])
def test_compounding_bound_over_all_steps_equals_true_value(steps):
    study = cs.datasets.compounding(COMPOUNDING_N, steps, confounding=4)
    table = compute_bounds(study.model(), study.policies, gamma=4, confounded="all")
    estimate = 2**steps / (1 + 2**steps)
    assert table.estimate["always"] == approx_within_four_se(
        estimate, compute_compounding_sd(steps), COMPOUNDING_N
    )
    # The bound shifts the log odds by nearly a constant, which amplifies errors.
    asymptotic_sd = compute_compounding_sd(steps, 0.25 / (estimate * (1 - estimate)))
    actual = [table.lower["always"], table.upper["never"]]
    assert actual == approx_within_four_se([0.5, 0.5], asymptotic_sd, COMPOUNDING_N)


def test_compounding_bound_over_first_step_excludes_true_value():
    study = cs.datasets.compounding(COMPOUNDING_N, steps=3, confounding=4)
    table = compute_bounds(study.model(), study.policies, gamma=4, confounded=1)
    # The bound is (m + m/(4 − 3m))/2, whose slope at m = 8/9 is 1.625.
    asymptotic_sd = compute_compounding_sd(3, estimate_slope=1.625)
    assert table.lower["always"] == approx_within_four_se(
        7 / 9, asymptotic_sd, COMPOUNDING_N
    )

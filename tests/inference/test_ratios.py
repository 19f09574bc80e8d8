"""Ratio scales against closed forms, and where an arm has no event."""

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import confsens as cs
from confsens.inference.estimand import ScoreRequest
from confsens.inference.estimate import concatenate_estimates
from confsens.inference.limits import build_bound_curves, find_joint_levels
from tests.expected_warnings import allow_warnings

pytestmark = [allow_warnings("heavy_tail", "few_tail_episodes")]


def build_trial(treated_events, control_events, size=400):
    y = np.r_[np.arange(size) < treated_events, np.arange(size) < control_events]
    data = pd.DataFrame({"a": np.repeat([1, 0], size), "y": 1 * y})
    return cs.DecisionModel(data, "a ~ 1", "y ~ 1", folds=1)


def tilt_risk(risk, gamma):
    return special.expit(special.logit(risk) + np.log(gamma))


@pytest.mark.parametrize(
    ("scale", "expected", "variance"),
    [
        ("ratio", 1.5, 1 / 1200 + 1 / 800 - 2 / 4000),
        ("odds_ratio", 12 / 7, 1 / 1200 + 1 / 2800 + 1 / 800 + 1 / 3200),
    ],
)
def test_large_trial_matches_katz_and_woolf(scale, expected, variance):
    model = build_trial(1200, 800, 4000)
    row = cs.treatment_effect(model, 1, 0, scale=scale).tidy().iloc[0]
    assert row.estimate == pytest.approx(expected)
    assert row.std_error_lower == pytest.approx(np.sqrt(variance), rel=0.01)
    margins = np.log([expected / row.ci_lower, row.ci_upper / expected])
    assert (margins / np.sqrt(variance) / 1.96).tolist() == pytest.approx(
        [1.07, 1.07], abs=0.1
    )


@pytest.mark.parametrize(("target", "share"), [("all", 0.5), ("treated", 0.0)])
def test_lower_ratio_pairs_opposite_bounds(target, share):
    result = cs.treatment_effect(
        build_trial(120, 60), 1, 0, target, gamma=2, scale="ratio"
    )
    expected = [
        ((1 - share) * 0.3 + share * tilt_risk(0.3, 1 / gamma))
        / (share * 0.15 + (1 - share) * tilt_risk(0.15, gamma))
        for gamma in (2, 0.5)
    ]
    assert result.tidy()[["lower", "upper"]].iloc[0].tolist() == pytest.approx(expected)
    # No effect remains where Γ is the crude odds ratio.
    odds_ratio = (0.3 / 0.7) / (0.15 / 0.85)
    assert result.critical_gamma().gamma.item() == pytest.approx(odds_ratio, rel=2e-3)


def test_shared_decisions_do_not_cancel_in_a_ratio():
    model = build_trial(120, 60)
    policies = {"mostly": cs.stochastic({1: 0.9, 0: 0.1}), "always": cs.always(1)}
    bounds = cs.policy_bounds(model, policies, 2).tidy()
    table = cs.compare_policies(
        model, policies, policies["always"], 2, scale="ratio"
    ).tidy()
    assert table.lower[0] == pytest.approx(bounds.lower[0] / bounds.upper[1])
    identity = table.loc[1, ["lower", "upper", "ci_lower", "ci_upper"]]
    assert identity.tolist() == pytest.approx([1] * 4)


def test_concatenated_terms_without_events_have_valid_limits():
    estimates = []
    for events in [(0, 0), (12, 0), (0, 12), (30, 20)]:
        effect = cs.treatment_effect(build_trial(*events), 1, 0, gamma=2)
        result = effect._analysis.results[0].replace_scale("ratio")
        values = result.estimand.compute_values(ScoreRequest(result.grid), "ratio")
        np.testing.assert_allclose(values, result.estimate.value)
        estimates.append(result.estimate)
    estimate = concatenate_estimates(estimates)
    curves = build_bound_curves(
        estimate,
        result.grid,
        result.options,
        True,
        find_joint_levels(estimate, result.grid, result.options, 0),
    )
    np.testing.assert_allclose(curves.estimate, [np.nan, np.inf, 0, 1.5])
    assert (curves.ci_lower[[0, 2]] == 0).all()
    assert np.isinf(curves.ci_upper[:2]).all()
    # The exact conditional limit, given 12 events that are all in one arm.
    exact = 1 / (1 / stats.beta.ppf(0.025, 12, 1) - 1)
    limits = [curves.ci_lower[1, 0], 1 / curves.ci_upper[2, 0]]
    assert limits == pytest.approx([exact, exact], rel=0.05)
    assert (curves.joint_ci_lower <= curves.ci_lower).all()
    assert (curves.joint_ci_upper >= curves.ci_upper).all()
    assert (curves.lower <= curves.upper).all()


@pytest.mark.parametrize("events", [(0, 0), (12, 0)])
def test_summary_and_plot_without_events(events):
    from matplotlib.figure import Figure

    result = cs.treatment_effect(
        build_trial(*events), 1, 0, gamma=[1, 2], scale="ratio"
    )
    expected = "is above 1" if events[0] else "cannot be estimated"
    assert expected in " ".join(str(result.summary()).split())
    assert result.plot(Figure().subplots()).get_yscale() == "log"
    assert result.plot(Figure().subplots(), gamma=2).get_xscale() == "log"


def test_refit_bootstrap_agrees_with_scores():
    model = build_trial(120, 60)
    scores, refit = (
        cs.treatment_effect(model, 1, 0, scale="ratio", bootstrap=kind, n_boot=150)
        .tidy()
        .iloc[0]
        for kind in ("scores", "refit")
    )
    assert refit.std_error_lower == pytest.approx(scores.std_error_lower, rel=0.2)
    assert refit.ci_lower == pytest.approx(scores.ci_lower, rel=0.1)


def test_invalid_scale_arguments_name_the_remedy():
    data = pd.DataFrame({"a": [0, 1] * 50, "y": np.arange(100.0)})
    model = cs.DecisionModel(data, "a ~ 1", "y ~ 1")
    with pytest.raises(cs.DataError, match=r"from 0 to 99.*scale='ratio'"):
        cs.treatment_effect(model, 1, 0, scale="odds_ratio")
    with pytest.raises(cs.ConfsensError, match="threshold must be above 0"):
        cs.treatment_effect(model, 1, 0, scale="ratio").critical_gamma(0)
    with pytest.raises(cs.ConfsensError, match="subgroups="):
        cs.treatment_effect(model, 1, 0, by="~ 1", scale="ratio")
    negative = cs.DecisionModel(data.assign(y=data.y - 1), "a ~ 1", "y ~ 1")
    with pytest.raises(cs.DataError, match=r"0 or more.*scale='difference'"):
        cs.compare_policies(negative, cs.always(1), scale="ratio")

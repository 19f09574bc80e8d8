"""Importance weight that the sample lacks, against simulated truths."""

import numpy as np
import pandas as pd
import pytest

import confsens as cs
from tests.expected_warnings import allow_warnings

pytestmark = allow_warnings(
    "small_ess",
    "heavy_tail",
    "absent_weight",
    "estimate_out_of_range",
    "mean_weight",
    "unsupported_decisions",
    "refused_estimator",
)
LONG = {"episode": "id", "time": "t", "terminal": True, "folds": 2, "repeats": 1}


def list_codes(result):
    return [finding.code for finding in result.diagnostics.findings]


def simulate_log(row_count, blind_share, seed=0, item_count=3):
    """For `blind_share` of the users, the logger never shows item 0, which fails."""
    rng = np.random.default_rng(seed)
    is_blind = rng.random(row_count) < blind_share
    item = rng.integers(1 * is_blind, item_count)
    data = pd.DataFrame({"item": item, "p": 1 / (item_count - is_blind)})
    data["y"] = rng.binomial(1, np.where(item == 0, 0.6, 0.5))
    return data, 0.6 * (1 - blind_share)


def build_chain(lengths, seed, missing_share=0, offset=0, **options):
    """Each action 1 pays 1, so `always(1)` is worth the mean length plus `offset`."""
    rng = np.random.default_rng(seed)
    data = pd.DataFrame({"id": np.repeat(np.arange(len(lengths)), lengths), "p": 0.5})
    data["t"] = data.groupby("id").cumcount()
    data["a"] = rng.integers(2, size=len(data))
    data["r"] = data.a + 0.1 * rng.normal(size=len(data))
    data["r"] += offset * (data.t == lengths[data.id] - 1)
    is_missing = rng.random(len(lengths)) < missing_share
    data["r"] = data.r.mask(is_missing[data.id] & (data.t == 0))
    return cs.DecisionModel(data, cs.logged("a", "p"), "r ~ 1", **LONG, **options)


@pytest.mark.parametrize("estimator", ["dr", "ipw", "regression"])
def test_large_deficit_in_logged_ratios_is_refused(estimator):
    model = cs.DecisionModel(
        simulate_log(3000, 0.3)[0], cs.logged("item", "p"), "y ~ 1"
    )
    with pytest.raises(cs.OverlapError, match=r"ratios average .* less"):
        cs.policy_value(model, cs.always(0), estimator)


def test_diagnose_reports_the_deficit():
    model = cs.DecisionModel(
        simulate_log(9000, 0.3)[0], cs.logged("item", "p"), "y ~ 1"
    )
    result = cs.diagnose(model, cs.always(0))
    assert result.tidy().unsupported.item() == pytest.approx(0.3, abs=0.04)
    assert "cannot evaluate" in str(result.summary())


def test_small_deficit_in_logged_ratios_is_bounded():
    data, expected = simulate_log(200_000, 0.008)
    # A policy near the logger's has ratios that are precise enough to show it.
    model = cs.DecisionModel(data, cs.logged("item", "p"), "y ~ 1", folds=2)
    uniform = cs.stochastic(dict.fromkeys(range(3), 1 / 3))
    row = cs.policy_bounds(model, uniform, 1).tidy().iloc[0]
    assert row.upper - row.lower == pytest.approx(0.008 / 3, rel=0.1)
    assert row.ci_lower < (expected + 1) / 3 < row.ci_upper


def test_extrapolation_accepts_a_deficit():
    model = cs.DecisionModel(
        simulate_log(3000, 0.3)[0],
        cs.logged("item", "p"),
        "y ~ 1",
        on_no_overlap="extrapolate",
    )
    assert "unsupported_decisions" in list_codes(cs.policy_value(model, cs.always(0)))


def test_complete_logs_show_no_deficit():
    for seed in range(40):
        data, _ = simulate_log(300, 0, seed)
        model = cs.DecisionModel(data, cs.logged("item", "p"), "y ~ 1", folds=1)
        result = cs.policy_value(model, cs.always(0), ["dr", "wis"], n_boot=0)
        assert not any("absent" in code for code in list_codes(result))


@pytest.mark.parametrize("estimator", ["ipw", "wis", "pdis", "wpdis"])
def test_weighting_limits_allow_for_absent_trajectories(estimator):
    """The truth is above every observed return, which it does not need to respect."""
    lengths = np.repeat([3, 20], 400)
    policy = cs.stochastic({0: 0.01, 1: 0.99})
    result = cs.policy_value(build_chain(lengths, 0), policy, estimator)
    row = result.tidy().iloc[0]
    assert row.ci_lower < 0.99 * lengths.mean() < row.ci_upper < 1.3 * lengths.mean()
    assert "bounded_absent_weight" in list_codes(result)


@pytest.mark.parametrize("bound", ["naive", "namkoong"])
def test_weighting_bounds_allow_for_absent_trajectories(bound):
    lengths = np.repeat([3, 20], 400)
    model = build_chain(lengths, 0)
    table = cs.policy_bounds(model, cs.always(1), [1, 2], 1, bound=bound).tidy()
    assert (table.ci_lower < lengths.mean()).all()
    assert (table.ci_upper > lengths.mean()).all()


@pytest.mark.parametrize("offset", [-100, 100])
def test_limits_among_the_treated_allow_for_absent_trajectories(offset):
    lengths = np.repeat([3, 20], 1000)
    model = build_chain(lengths, 0, offset=offset)
    table = cs.policy_value(model, cs.always(1), ["ipw", "wis"], target="a == 1").tidy()
    expected = offset + lengths.mean()
    assert ((table.ci_lower < expected) & (expected < table.ci_upper)).all()


def test_deficit_in_a_small_subgroup_is_bounded():
    """Among everyone, the deficit of 2% is within sampling error."""
    blind, expected = simulate_log(1000, 0.4)
    complete, _ = simulate_log(19_000, 0, seed=1)
    data = pd.concat([blind.assign(site="a"), complete.assign(site="b")])
    model = cs.DecisionModel(data, cs.logged("item", "p"), "y ~ 1", folds=2, repeats=1)
    row = cs.policy_value(model, cs.always(0), subgroups="site").tidy().iloc[0]
    assert row.ci_lower < expected < row.ci_upper


def test_absent_weight_withholds_the_verdict_and_the_selection():
    """A third of the people have two steps, and none of those was treated twice."""
    is_long, index = np.arange(1500) < 500, np.arange(1500)
    first = np.where(is_long, index % 25 == 0, index % 2 == 0)
    data = pd.DataFrame({"id": index, "t": 1, "a": 1 * first, "is_long": is_long})
    second = data[is_long].assign(t=2, a=1 * (index[is_long] % 25 == 1))
    data = pd.concat([data, second])
    data["p"] = np.where(data.is_long, np.where(data.a, 0.04, 0.96), 0.5)
    data["r"] = data.a + np.cos(data.id)
    model = cs.DecisionModel(data, cs.logged("a", "p"), "r ~ 1", **LONG)
    result = cs.compare_policies(model, {"all": cs.always(1)}, gamma=1)
    assert result.diagnostics.overlap.ess.min() > 30 and result.tidy().ci_lower[0] > 0
    assert result.select_policy() == "observed"
    assert "No conclusion is drawn" in str(result.summary())


def test_clipping_is_not_a_deficit():
    model = build_chain(np.full(2000, 3), 0, max_weight=4)
    with pytest.warns(cs.ConfsensWarning, match="clipped"):
        result = cs.policy_value(model, cs.always(1), ["dr", "wis"])
    assert not any("absent" in code for code in list_codes(result))


@pytest.mark.parametrize("outcome", ["r ~ x", cs.pooled("r ~ x")])
def test_a_step_with_few_rows_is_a_small_share_of_the_episodes(outcome):
    rng, lengths = np.random.default_rng(0), np.repeat([1, 2, 3, 4], [1750, 218, 28, 4])
    data = pd.DataFrame({"id": np.repeat(range(2000), lengths)})
    data["t"], data["x"] = data.groupby("id").cumcount(), rng.normal(size=len(data))
    data["a"] = np.where(data.t < 3, rng.integers(2, size=len(data)), data.x > 0)
    data["r"] = data.a + 0.5 * rng.normal(size=len(data))
    model = cs.DecisionModel(data, "a ~ x", outcome, **LONG)
    result = cs.policy_value(
        model, cs.stochastic({0: 0.5, 1: 0.5}), ["dr", "regression"]
    )
    assert 0 < result.diagnostics.overlap.unsupported.max() < 0.004
    assert result.tidy().estimate.tolist() == pytest.approx(
        [lengths.mean() / 2] * 2, abs=0.05
    )


def test_refused_estimator_does_not_lose_the_others():
    model = build_chain(np.full(200, 14), 0)
    result = cs.policy_value(model, cs.always(1), ["ipw", "dr", "wpdis"])
    assert result.tidy().estimator.tolist() == ["dr"]
    assert sum("There is no result" in x for x in result.diagnostics.warnings) == 2
    with pytest.raises(cs.OverlapError, match="No episode follows"):
        cs.policy_value(model, cs.always(1), ["ipw", "wpdis"])


def test_rows_far_beyond_every_observed_ratio_are_unsupported():
    """The deficit of 3% is within sampling error, but the probabilities show it."""
    index = np.arange(2000)
    data = pd.DataFrame({"p1": np.where(index < 60, 0.002, 0.5), "y": index % 3})
    data = data.assign(p0=1 - data.p1, a=(index >= 60) * (index % 2))
    model = cs.DecisionModel(data, cs.logged("a", {0: "p0", 1: "p1"}), "y ~ 1")
    assert (
        cs.diagnose(model, cs.always(1))
        .unsupported_rows()
        .index.equals(data.index[:60])
    )


def test_deficit_from_dropped_episodes_is_not_refused():
    data, _ = simulate_log(6000, 0)
    data["y"] = data.y.mask((data.item == 0) & (data.index % 5 < 2))
    model = cs.DecisionModel(data, cs.logged("item", "p"), "y ~ 1", missing="drop")
    with pytest.warns(cs.ConfsensWarning, match="missing='drop' removed"):
        result = cs.policy_value(model, cs.always(0))
    assert result.tidy().estimate.item() == pytest.approx(0.6, abs=0.04)


def test_dropped_episodes_do_not_hide_absent_trajectories():
    """No long episode follows the policy, and a short follower has the weight 64."""
    lengths = np.repeat([6, 20], 1000)
    model = build_chain(lengths, 0, missing_share=0.02, missing="drop")
    row = cs.policy_value(model, cs.always(1), "wis").tidy().iloc[0]
    assert row.ci_lower < lengths.mean() < row.ci_upper


@pytest.mark.parametrize("blind_share", [0, 0.3])
def test_dropped_episodes_do_not_hide_a_deficit_in_logged_ratios(blind_share):
    """With ratios of 20, a dropped share of 2% could hold 40% of the weight."""
    data, expected = simulate_log(20_000, blind_share, item_count=20)
    data["y"] = data.y.mask(data.index % 50 == 0)
    model = cs.DecisionModel(
        data, cs.logged("item", "p"), "y ~ 1", missing="drop", folds=2, repeats=1
    )
    result = cs.policy_value(model, cs.always(0))
    row = result.tidy().iloc[0]
    assert row.ci_lower < expected < row.ci_upper
    assert ("bounded_absent_weight" in list_codes(result)) == (blind_share > 0)


def test_separated_late_step_of_a_small_trial_is_bounded():
    lengths = np.repeat([1, 2], [92, 8])
    data = pd.DataFrame({"id": np.repeat(range(100), lengths)})
    data["t"], data["x"] = data.groupby("id").cumcount(), np.cos(data.index)
    data["a"] = np.where(data.t == 0, data.id % 2, data.x > 0)
    model = cs.DecisionModel(data.assign(r=data.a), "a ~ x", "r ~ 1", **LONG)
    row = cs.policy_bounds(model, cs.stochastic({0: 0.5, 1: 0.5}), 1).tidy().iloc[0]
    assert row.upper - row.lower == pytest.approx(0.04, abs=0.01)
    assert row.ci_lower < 0.54 < row.ci_upper

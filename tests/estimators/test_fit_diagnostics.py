import numpy as np
import pandas as pd
import pytest

import confsens as cs
from tests.expected_warnings import allow_warnings


def test_contrast_diagnostics_count_shared_rows_once():
    simulation = cs.datasets.autism(1_000)
    model = simulation.model()
    marginal_fit = cs.policy_bounds(
        model, simulation.policies, 3, 2, n_boot=0
    ).diagnostics.fit
    comparison = cs.compare_policies(model, simulation.policies, "aac", 3, 2, n_boot=0)
    fit = comparison.diagnostics.fit
    assert fit.shortfall_ess.item() == pytest.approx(marginal_fit.shortfall_ess.min())
    assert fit.p_value.item() >= marginal_fit.p_value.min()


@allow_warnings("small_ess")
def test_att_ess_weights_controls_by_treatment_odds():
    counts = {(0, 0): 900, (0, 1): 10, (1, 0): 20, (1, 1): 80}
    data = pd.DataFrame(np.repeat(list(counts), list(counts.values()), axis=0))
    data = data.set_axis(["x", "a"], axis=1).assign(y=np.sin(data.index))
    effect = cs.treatment_effect(
        cs.DecisionModel(data, "a ~ x", "y ~ x"), 1, 0, "treated"
    )
    odds = np.repeat([10 / 900, 80 / 20], [900, 20])
    expected = [90, odds.sum() ** 2 / (odds**2).sum()]
    assert effect.diagnostics.overlap.ess.tolist() == pytest.approx(expected)


@allow_warnings("basis_misfit")
@pytest.mark.parametrize(("cluster", "expects_misfit"), [("site", False), (None, True)])
def test_cluster_effects_trigger_basis_misfit_only_if_undeclared(
    cluster, expects_misfit
):
    rng = np.random.default_rng(0)
    misfit_count = 0
    for _ in range(10):
        site = np.repeat(np.arange(30), 100)
        x, site_effect = rng.normal(size=(2, 30))[:, site]
        data = pd.DataFrame({"site": site, "x": x, "a": rng.integers(2, size=3_000)})
        data["y"] = x + site_effect + rng.normal(size=3_000)
        model = cs.DecisionModel(data, "a ~ 1", "y ~ x", cluster=cluster, repeats=1)
        result = cs.policy_bounds(model, cs.always(1), 2, solver="newton", n_boot=0)
        misfit_count += result.diagnostics.fit.misfits.item()
    assert (misfit_count > 0) == expects_misfit

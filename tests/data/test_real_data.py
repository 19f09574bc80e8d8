"""Real data sets, from `read_csv` to a summary, compared with direct calculations."""

import numpy as np
import pytest
import statsmodels.formula.api as smf

import confsens as cs
from tests.data.helpers import NHEFS, assert_same, estimate_value, get_summary_text
from tests.expected_warnings import allow_warnings


@allow_warnings("small_ess")
@pytest.mark.reference
def test_frequency_weighted_table(reference):
    data = reference("whatif_table20_1.csv")
    model = cs.DecisionModel(
        data, ["A0 ~ 1", "A1 ~ A0 * L1"], ["Y ~ 1"] * 2, weights="n", folds=1
    )
    assert_same(
        estimate_value(model, cs.by_step([1, cs.rule("L1 == 1", 1, 0)]), "wis"), 60
    )


@pytest.mark.reference
def test_two_stage_trial_with_censored_outcomes(reference):
    data = reference("ctn0030_long.csv")
    models = cs.logged("counseling", "propensity"), "success ~ age + male"
    layout = {"episode": "id", "time": "stage", "returns": "final"}
    with pytest.raises(cs.ConfsensError, match=r"293 such rows.*censoring="):
        cs.DecisionModel(data, *models, terminal=True, **layout)
    data["left"] = ~data.id.duplicated(keep=False)
    model = cs.DecisionModel(data, *models, censoring="left ~ 1", **layout)
    uncensored = data[~data.left].groupby("id")
    followers = uncensored.success.last()[uncensored.counseling.min() == 1]
    assert_same(estimate_value(model, 1, "wis"), followers.mean())
    assert "293 lost to follow-up" in get_summary_text(model)


@pytest.mark.reference
def test_text_actions_with_many_covariates(reference):
    data = reference("rhc.csv.gz")
    terms = " + ".join(data.columns[4:])
    model = cs.DecisionModel(data, f"rhc ~ {terms}", "death_d30 ~ age", folds=1)
    treated = (data.rhc == "Yes") * 1
    propensity_fit = smf.logit(f"treated ~ {terms}", data.assign(treated=treated)).fit(
        disp=0
    )
    expected = np.average(data.death_d30, weights=treated / propensity_fit.predict())
    assert_same(estimate_value(model, "Yes", "wis"), expected)
    assert "'Yes' against 'No'" in get_summary_text(
        cs.treatment_effect(model, "Yes", "No")
    )


@allow_warnings("few_tail_episodes", "small_ess")
@pytest.mark.reference
def test_text_ids_with_repeated_final_outcome(reference):
    data = reference("campaign_long.csv")
    models = cs.pooled("d_gone_neg ~ lag(d_gone_neg, initial=0) + week"), "demprcnt ~ 1"
    with pytest.raises(cs.ConfsensError, match="returns='final'"):
        cs.DecisionModel(data, *models, episode="id", time="week")
    model = cs.DecisionModel(data, *models, episode="id", time="week", returns="final")
    assert_same(estimate_value(model, cs.observed()), data.demprcnt.mean())
    assert "113 episodes" in get_summary_text(
        cs.policy_bounds(model, cs.always(0), confounded=1)
    )


@pytest.mark.reference
def test_wide_trial_with_change_score(reference):
    data = reference("bmi_wide.csv")
    change = "I(month12BMI - baselineBMI)"
    model = cs.DecisionModel(
        data,
        ["A1 ~ 1", "A2 ~ 1"],
        [f"{change} ~ baselineBMI", f"{change} ~ baselineBMI + month4BMI + A1"],
        higher_is_better=False,
    )
    followers = data[(data.A1 == "CD") & (data.A2 == "MR")]
    expected = (followers.month12BMI - followers.baselineBMI).mean()
    assert_same(estimate_value(model, cs.by_step(["CD", "MR"]), "wis"), expected)
    with pytest.raises(cs.ConfsensError, match="first named by step 2"):
        estimate_value(model, cs.rule("month4BMI > 35", "MR", "CD"))


def test_nhefs_with_digit_categoricals():
    data = pytest.importorskip("causaldata").nhefs.load_pandas().data
    model = cs.DecisionModel(
        data.assign(lost=data.wt82_71.isna()),
        f"qsmk ~ {NHEFS}",
        "wt82_71 ~ 1",
        censoring=f"lost ~ qsmk + {NHEFS}",
        folds=1,
    )
    effect = estimate_value(model, 1, "wis") - estimate_value(model, 0, "wis")
    assert effect == pytest.approx(3.496493, abs=1e-6)
    assert_same(
        estimate_value(model, cs.rule("sex == 1 and education > 3", 1, 0)),
        estimate_value(model, cs.rule("sex == '1' and education in ['4', '5']", 1, 0)),
    )

import pickle

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy.special import expit

import confsens as cs
from confsens.api.diagnose import check_balance
from tests.oracles.target_trial import simulate_cohort
from tests.reporting.helpers import (
    NAMES_WITH_MARKUP,
    build_model,
    normalize_whitespace,
    simulate_single_step,
)

DATA = simulate_single_step(1500)
MODEL = build_model(DATA)
COVARIATES = "~ z + g + x:g"


def build_cohort_model(propensity, n=6000):
    options = {"episode": "id", "time": "t", "terminal": True}
    return cs.DecisionModel(simulate_cohort(n, 0), propensity, "Y ~ L", **options)


def assert_table_matches(table, data, after, before, focal_index):
    """`after` and `before` have each arm's weights. `focal_index` selects the SD."""
    columns = {"z": data.z, "g[p]": data.g == "p", "x:g[r]": data.x * (data.g == "r")}
    for term, x in columns.items():
        ddof = int(x.dtype != bool)
        means = [np.average(x, weights=w) for w in (*after, *before)]
        variances = [np.cov(x, aweights=w, ddof=ddof) for w in (*after, *before)]
        within = variances[2:] if focal_index is None else variances[2 + focal_index]
        std = np.sqrt(np.mean(within))
        smds = [(means[2] - means[3]) / std, (means[0] - means[1]) / std]
        expected = [1, *means[:2], *smds, variances[0] / variances[1]]
        actual = table.set_index("term").loc[term]
        np.testing.assert_allclose(actual, expected, rtol=1e-8)


@pytest.mark.reference
def test_lalonde_matches_cobalt(reference):
    terms = "age + educ + race + re74 + re75"
    model = cs.DecisionModel(reference("lalonde.csv"), f"treat ~ {terms}", "re78 ~ 1")
    result = check_balance(model, 1, 0, target="treated")
    table = result.tidy().set_index("term")[["smd_before", "smd_after"]].round(4)
    assert table.loc[["age", "educ", "re74"]].to_numpy().tolist() == [
        [-0.3094, 0.1112],
        [0.0550, -0.0641],
        [-0.7211, -0.0039],
    ]
    assert table.smd_after["race[black]"] == -0.0120
    assert round(result.diagnostics.overlap.ess.iloc[1], 1) == 108.2


@pytest.mark.parametrize("target", ["all", "treated", "control", "overlap"])
@pytest.mark.parametrize("action", ["a", "m"])
def test_table_matches_a_direct_computation(action, target):
    is_lost = np.random.default_rng(1).random(len(DATA)) < expit(DATA.z - 2)
    data = DATA.assign(lost=1 * is_lost)
    model = build_model(data, f"{action} ~ x + b", weights="w", censoring="lost ~ z")
    p = model.get_propensities()
    tilts = {"treated": p[1], "control": p[0], "overlap": p[1] * p[0] / (p[1] + p[0])}
    after = [model.get_weights(a) * data.w * tilts.get(target, 1) for a in (1, 0)]
    before = [data.w * (weights > 0) for weights in after]
    table = check_balance(model, 1, 0, target, COVARIATES).tidy()
    focal_index = {"treated": 0, "control": 1}.get(target)
    assert_table_matches(table, data, after, before, focal_index)
    assert list(table.term[1:4]) == ["g[p]", "g[q]", "g[r]"]


@pytest.mark.parametrize(
    ("target", "trim"),
    [
        ("all", None),
        ("all", (0.3, 0.7)),
        ("overlap", None),
        ("treated", (0.3, 0.7)),
        ("z > -0.5", None),
        ("z > -0.5", (0.3, 0.7)),
        ("a == 1", None),
        ("a == 0 and z > -0.5", None),
    ],
)
@pytest.mark.parametrize("subgroups", [None, "b"])
def test_target_populations_match_a_direct_computation(target, trim, subgroups):
    """The propensities are logged, since fitted ones are recalibrated in a subgroup."""
    p = expit(0.6 * DATA.x + 0.9 * DATA.b - 0.3)
    logged = cs.logged("a", {0: "p0", 1: "p1"})
    model = build_model(DATA.assign(p0=1 - p, p1=p), logged, weights="w")
    is_kept = p.between(*trim or (0, 1)) & ((DATA.z > -0.5) | ("z" not in target))
    tilts = {"overlap": p * (1 - p), "treated": p, "a == 1": p}
    tilt = 1 - p if target.startswith("a == 0") else tilts.get(target, 1)
    focal_index = {"treated": 0, "a == 1": 0, "a == 0 and z > -0.5": 1}.get(target)
    table = check_balance(
        model, 1, 0, target, COVARIATES, trim=trim, subgroups=subgroups
    ).tidy()
    parts, masks = [table], [True]
    if subgroups:
        parts = [part.drop(columns="subgroup") for _, part in table.groupby("subgroup")]
        masks = [DATA.b == level for level in sorted(DATA.b.unique())]
    for part, is_member in zip(parts, masks, strict=True):
        before = [DATA.w * (is_kept & is_member & (DATA.a == a)) for a in (1, 0)]
        after = [before[0] * tilt / p, before[1] * tilt / (1 - p)]
        assert_table_matches(part, DATA, after, before, focal_index)


def test_overlap_weights_balance_the_propensity_terms_exactly():
    table = check_balance(MODEL, 1, 0, "overlap").tidy()
    assert table.smd_before.min() > 0.3
    np.testing.assert_allclose(table.smd_after, 0, atol=1e-7)


def test_smds_ignore_units_and_change_sign_with_the_arms():
    model = build_model(DATA.assign(z=DATA.x * 1e-3 + 1e5, constant=0.1))
    table = check_balance(model, 0, 1, covariates=["z", "constant"]).tidy()
    expected = check_balance(MODEL, 1, 0).tidy().smd_after[0]
    np.testing.assert_allclose(table.smd_after, [-expected, 0], rtol=1e-4)


def test_effects_of_earlier_actions_are_not_imbalance():
    model = build_cohort_model(cs.pooled("A ~ L + lag(A, initial=0) + bs(t, df=3)"))
    result = check_balance(model, 1, 0)
    table = result.tidy()
    marker = table[table.term == "L"]
    assert (marker.mean_treated - marker.mean_control).iloc[1:].max() < -0.4
    assert marker.smd_before.min() > 0.1
    assert not result.diagnostics.balance.is_imbalanced
    assert not table[table.term != "L"].smd_after.any()
    assert "net of it" in normalize_whitespace(result.summary())


def test_omitted_confounder_is_found_at_its_step():
    formulas = ["A ~ L", "A ~ lag(A)", "A ~ L + lag(A)"]
    diagnostics = check_balance(build_cohort_model(formulas), 1, 0).diagnostics
    (finding,) = [each for each in diagnostics.findings if each.code == "imbalance"]
    assert (finding.values["term"], finding.values["step"]) == ("L", 2)


@pytest.mark.parametrize("target", ["all", "treated"])
def test_analysis_summary_reports_the_worst_difference(target):
    model = build_model(DATA, "a ~ b")
    worst = check_balance(model, 1, 0, target).tidy().smd_after.abs().max()
    summary = cs.treatment_effect(model, 1, 0, target, n_boot=99).summary()
    text = f"Balance doubtful: the largest standardised difference is {worst:.3f} (x)"
    assert text in normalize_whitespace(summary)


def test_single_policy_is_compared_with_the_population():
    balance = cs.diagnose(build_model(DATA, "a ~ 1"), {"all": 1}).diagnostics.balance
    expected = (DATA.x[DATA.a == 1].mean() - DATA.x.mean()) / DATA.x.std()
    assert (balance.policy, balance.smd) == ("all", pytest.approx(expected))


def test_sampling_error_is_not_reported_as_imbalance():
    data = DATA.assign(a=DATA.site % 2)  # randomised by cluster
    data["v"] = np.random.default_rng(0).normal(size=60)[data.site]
    for model, covariates in [
        (build_model(DATA[:150]), "~ z + w + C(site)"),
        (build_model(data, "a ~ 1", cluster="site"), "~ v + C(site // 3)"),
    ]:
        balance = check_balance(model, 1, 0, covariates=covariates).diagnostics.balance
        assert balance.smd > 0.15
        assert not balance.is_imbalanced


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "att"}, "target"),
        ({"target": "control", "treated": cs.observed()}, "two different action"),
        ({"covariates": "~ y"}, "leakage"),
        ({"covariates": "~ 1"}, "no covariates"),
        ({"treated": 5}, "never occurs"),
    ],
)
def test_invalid_arguments_are_refused(options, message):
    with pytest.raises(cs.ConfsensError, match=message):
        check_balance(MODEL, **{"treated": 1, "control": 0, **options})


def test_love_plot_draws_every_level_as_text():
    labels = pd.Series(NAMES_WITH_MARKUP)[DATA.cell % 5].to_numpy()
    result = check_balance(build_model(DATA.assign(g=labels)), 1, 0, covariates="x + g")
    ax = result.plot(Figure().subplots())
    ax.figure.draw_without_rendering()
    terms = [label.get_text() for label in ax.get_yticklabels()]
    table = result.tidy().set_index("term")
    assert set(terms) == {"x", *(f"g[{name}]" for name in NAMES_WITH_MARKUP)}
    for line, column in zip(ax.lines, ["smd_before", "smd_after"], strict=False):
        drawn_terms = [terms[int(y)] for y in line.get_ydata()]
        np.testing.assert_allclose(line.get_xdata(), table[column][drawn_terms])
    assert "<b>" not in result.summary().as_html()


def test_propensity_plot_draws_the_histogram_of_each_arm():
    model = build_model(DATA, weights="w")
    ax = cs.diagnose(model, cs.always(0)).plot(Figure().subplots(), show="propensities")
    for bars, action, sign in zip(ax.containers, (1, 0), (1, -1), strict=True):
        rows = DATA[DATA.a == action]
        values = model.get_propensities()[1][rows.index]
        totals, _ = np.histogram(values, len(bars), (0, 1), weights=rows.w)
        np.testing.assert_allclose(bars.datavalues, sign * 100 * totals / rows.w.sum())


def test_propensities_of_many_actions_are_stored_as_quartiles():
    model = build_model(DATA, "site ~ x")
    policy = cs.stochastic(dict.fromkeys(range(60), 1 / 60))
    diagnostics = cs.diagnose(model, policy).diagnostics
    entry = diagnostics.propensities.entries[-1]
    values = model.get_propensities()[entry.action][DATA.site != entry.action]
    expected = values.quantile([0, 0.25, 0.5, 0.75, 1])
    np.testing.assert_allclose(entry.without_action.quantiles, expected, atol=1e-4)
    assert len(pickle.dumps(diagnostics.propensities)) < 20_000
    ax = diagnostics.plot(Figure().subplots(), show="propensities")
    assert "18 of 60" in ax.get_xlabel()


def test_policy_names_do_not_change_balance():
    policies = [cs.always(0), cs.always(1)]
    first, second = (
        cs.diagnose(MODEL, dict(zip(names, policies, strict=True))).diagnostics.balance
        for names in (["control", "treated"], ["old", "new"])
    )
    assert (first.smd, first.term) == (second.smd, second.term)


def test_unmodelled_covariates_use_available_values():
    data = DATA.assign(
        lab=DATA.z.mask(DATA.x > 1), stage=DATA.g.mask(DATA.index % 7 == 0)
    )
    model = build_model(data)
    result = check_balance(model, 1, 0, covariates="~ lab + center(lab) + stage")
    table = result.tidy().set_index("term")
    weights = model.get_weights(1)
    for term, values in {
        "lab": data.lab.dropna(),
        "stage[r]": data.stage.dropna() == "r",
        "lab[(missing)]": data.lab.isna(),
    }.items():
        expected = np.average(values, weights=weights[values.index])
        assert table.mean_treated[term] == pytest.approx(expected)
    assert table.smd_after["center(lab)"] == pytest.approx(table.smd_after["lab"])
    text = normalize_whitespace(result.summary())
    assert "Only the available values are compared for 'lab'" in text
    assert f"up to {data.lab.isna().sum()} rows" in text


def test_covariate_without_values_in_one_arm_has_undefined_balance():
    model = build_model(DATA.assign(dose=DATA.z.where(DATA.a == 1)))
    result = check_balance(model, 1, 0, covariates=["dose"])
    assert result.tidy().smd_after.isna().tolist() == [True, False]
    assert "no followers with a value" in normalize_whitespace(result.summary())

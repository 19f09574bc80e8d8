"""Bounds on drop-out with `Surv`, planned censoring, tipping points and benchmarks."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import confsens as cs
from benchmarks.coverage import drop_out

pytestmark = pytest.mark.filterwarnings("ignore::confsens.ConfsensWarning")

ARMS = {"control": cs.always(0), "treated": cs.always(1)}


def get_bounds(result):
    return result.tidy()[["lower", "upper"]].to_numpy()


@pytest.fixture(scope="module")
def trial():
    return drop_out.simulate_trial(1500, np.random.default_rng(0))


@pytest.fixture(scope="module")
def missing_model():
    rng = np.random.default_rng(1)
    frame = pd.DataFrame({"x": rng.normal(size=800), "a": rng.integers(2, size=800)})
    frame["lost"] = 1 * (rng.random(800) < expit(frame.x - 1.2))
    frame["y"] = (frame.x + 0.6 * frame.a + rng.normal(size=800)).mask(frame.lost == 1)
    return cs.DecisionModel(
        frame, "a ~ x", "y ~ x", censoring="lost ~ x + a", repeats=1
    )


@pytest.mark.parametrize("name", ["rosenbaum", "marginal"])
@pytest.mark.parametrize("confounded", ["censoring", [1, "censoring"]])
def test_surv_equals_person_periods(trial, name, confounded):
    frame = trial.assign(time=np.ceil(3 * trial.time))
    rows = frame.loc[frame.index.repeat(frame.time.astype(int))].reset_index()
    rows["t"] = rows.groupby("index").cumcount() + 1
    for column, status in (("y", "event"), ("d", "other")):
        rows[column] = 1 * ((rows.t == rows.time) & (rows.status == status))
    shared = {"administrative": "status == 'study end'", "folds": 1, "censoring": "~ a"}
    by_time = cs.DecisionModel(
        frame,
        "a ~ 1",
        "Surv(time, status == 'event') ~ 1",
        competing="status == 'other'",
        **shared,
    )
    by_step = cs.DecisionModel(
        rows,
        "a ~ 1",
        "y ~ 1",
        episode="index",
        time="t",
        returns="event",
        competing="d",
        **shared,
    )
    first, second = (
        get_bounds(
            cs.estimate_risk(
                m, ARMS, [2, 4], None, 3, confounded, sensitivity_model=name
            )
        )
        for m in (by_time, by_step)
    )
    assert first == pytest.approx(second, abs=1e-6)


@pytest.mark.parametrize(("name", "gamma"), [("rosenbaum", 3), ("marginal", 10)])
def test_surv_bounds_move_as_the_differential_equation_does(name, gamma):
    frame = drop_out.simulate_trial(60_000, np.random.default_rng(2))
    result = cs.estimate_risk(
        drop_out.build_trial_model(frame),
        ARMS,
        1.5,
        None,
        gamma,
        "censoring",
        sensitivity_model=name,
    )
    expected = [
        drop_out.compute_risk_bounds(arm, 1.5, name, gamma)
        - drop_out.compute_risk_bounds(arm, 1.5, name, 1)
        for arm in (0, 1)
    ]
    shifts = get_bounds(result) - result.tidy().estimate.to_numpy()[:, None]
    assert shifts == pytest.approx(np.array(expected), rel=0.04)


def test_the_worst_drop_out_attains_the_bound_in_continuous_time():
    rng, n = np.random.default_rng(3), 100_000
    event_times = rng.exponential(1 / 0.5, n)
    losses = rng.exponential(1 / np.where(event_times > 1, 0.9, 0.3))
    frame = pd.DataFrame(
        {"time": np.minimum(event_times, losses), "a": np.arange(n) % 2}
    )
    frame["event"] = event_times <= losses
    model = cs.DecisionModel(frame, "a ~ 1", "Surv(time, event) ~ 1")
    row = cs.estimate_risk(model, cs.observed(), 1, None, 3, "censoring").tidy().iloc[0]
    truth = -np.expm1(-0.5)
    assert (
        abs(row.lower - truth) < 3 * row.std_error_lower < (row.estimate - truth) / 10
    )


def test_planned_censoring_is_never_tilted(trial):
    is_censored = "(status != 'event') & (status != 'other')"
    model = drop_out.build_trial_model(trial, administrative=is_censored)
    curves = cs.estimate_risk(model, ARMS, 1.5, None, 5, "censoring")
    # The means of equal scores can differ by the rounding of a matrix product.
    scores = curves.select_time().get_scores()
    lower, upper = (scores.xs(x, axis=1, level="side") for x in ("lower", "upper"))
    assert lower.equals(upper)
    split, merged = (
        np.ptp(get_bounds(cs.estimate_risk(m, ARMS, 1.5, None, 5, "censoring")), axis=1)
        for m in (
            drop_out.build_trial_model(trial),
            drop_out.build_trial_model(trial, None),
        )
    )
    assert (split < 0.95 * merged).all()


def test_contrasts_and_restricted_means_take_each_arms_worst_case(trial):
    model = drop_out.build_trial_model(trial.assign(time=np.ceil(8 * trial.time)))
    options = {"times": 8, "gamma": 2, "confounded": "censoring"}
    arms = cs.estimate_risk(model, ARMS, **options)
    contrast = cs.estimate_risk(model, ARMS, baseline="control", **options)
    control, treated = get_bounds(arms)
    assert get_bounds(contrast)[0] == pytest.approx(treated - control[::-1])
    curve = cs.estimate_risk(model, ARMS["treated"], range(1, 9), None, 2, "censoring")
    mean = curve.compute_restricted_mean(8)
    assert mean.lower.item() == pytest.approx(8 - curve.tidy().upper[:-1].sum())
    half = cs.estimate_risk(
        model, cs.rule("x > 0", 1, 0), baseline=ARMS["control"], **options
    )
    assert np.ptp(get_bounds(half)) < 0.75 * np.ptp(get_bounds(contrast))


def test_tipping_points_lie_on_the_frontier(missing_model):
    effect = cs.treatment_effect(
        missing_model, 1, 0, gamma=2, confounded=[1, "censoring"]
    )
    table = effect.compute_tipping_points(censoring_gamma=[1, 1.5, 50])
    assert list(table) == ["censoring_gamma", "gamma", "gamma_ci"]
    alone = cs.treatment_effect(missing_model, 1, 0).critical_gamma()
    assert table.gamma.iloc[0] == pytest.approx(alone.gamma.item(), rel=0.01)
    assert table.gamma.iloc[2] == 1 < table.gamma_ci.iloc[1] < table.gamma.iloc[1]
    gamma = table.gamma.iloc[1]
    check = cs.treatment_effect(
        missing_model,
        1,
        0,
        gamma=gamma,
        confounded=[1, "censoring"],
        gamma_power={"censoring": np.log(1.5) / np.log(gamma)},
    )
    assert check.tidy().lower.item() == pytest.approx(0, abs=0.003)


def test_the_tipping_plot_ends_where_drop_out_suffices(trial):
    model = drop_out.build_trial_model(trial)
    curves = cs.estimate_risk(model, ARMS, [1, 1.5], "control", 2, "censoring")
    ax = curves.plot_tipping_points()
    x, y = ax.lines[0].get_data()
    plt.close("all")
    assert np.asarray(x)[-1] == pytest.approx(curves.critical_gamma().gamma.item())
    assert np.asarray(y)[-1] == pytest.approx(1, abs=0.01)
    assert (np.diff(y) < 0).all()


@pytest.mark.parametrize("confounded", ["censoring", [1, "censoring"]])
def test_an_arm_that_both_policies_share_cancels(trial, missing_model, confounded):
    """In a trial, treating all minus practice is the controls' share of the effect."""
    frame = missing_model.context.history.frame
    rows = frame.assign(t=0, y=frame.y.round()), frame.assign(t=1).query("lost == 0")
    visits = pd.concat(rows).rename_axis("id").reset_index()
    options = {"censoring": "lost ~ a", "folds": 1}
    models = (
        cs.DecisionModel(frame, "a ~ 1", "y ~ 1", **options),
        cs.DecisionModel(visits, "a ~ 1", "y ~ 1", episode="id", time="t", **options),
        cs.DecisionModel(
            trial, "a ~ 1", "Surv(time, status == 'event') ~ 1", horizon=1, folds=1
        ),
    )
    for model in models:
        options = {"gamma": 2, "confounded": confounded}
        share = model.get_propensities()[0].iloc[0]
        effect = get_bounds(
            cs.treatment_effect(model, 1, 0, target="control", **options)
        )
        gain = get_bounds(cs.compare_policies(model, cs.always(1), **options))
        # Two confounded choices use the grid, whose knots depend on the policy.
        tolerance = 1e-6 if confounded == "censoring" else 1e-3
        assert gain == pytest.approx(share * effect, abs=tolerance)


def test_a_power_enters_the_conclusion_and_the_benchmarks(missing_model):
    options = {"confounded": "censoring", "gamma_power": {"censoring": 0.5}}
    effect = cs.treatment_effect(
        missing_model, 1, 0, gamma=[1, 1e4], n_boot=0, **options
    )
    assert "by the declared powers of a Gamma of" in " ".join(
        str(effect.summary()).split()
    )
    benchmarks = cs.benchmark_gamma(missing_model, "a", step="censoring", n_boot=0)
    ax = effect.plot(benchmarks=benchmarks)
    expected = pytest.approx(benchmarks.tidy().gamma.item() ** 2)
    assert any(list(line.get_xdata()) == [expected] * 2 for line in ax.lines)
    plt.close("all")
    with pytest.raises(cs.ConfsensError, match="measure a decision"):
        effect.plot(benchmarks=cs.benchmark_gamma(missing_model, "x", n_boot=0))


def test_the_summary_names_drop_out(missing_model):
    text = str(
        cs.treatment_effect(
            missing_model, 1, 0, gamma=2, confounded="censoring"
        ).summary()
    )
    assert "changes the odds of drop-out by more than" in " ".join(text.split())
    assert "covers the decisions only" not in text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"confounded": "dropout"}, "'censoring'"),
        ({"gamma_power": {"censoring": 2}}, "Add it to confounded="),
        ({"confounded": "censoring", "bound": "naive"}, "default bound"),
        ({"confounder_type": "fresh"}, "'memoryless'"),
        ({"estimator": "regression"}, "confounder_type='memoryless'"),
    ],
)
def test_invalid_options_name_the_remedy(missing_model, options, message):
    with pytest.raises(cs.ConfsensError, match=message):
        cs.policy_bounds(missing_model, cs.always(1), gamma=2, **options)


def test_drop_out_must_be_declared(trial):
    model = cs.DecisionModel(trial, "a ~ 1", "time ~ 1")
    for call in (
        lambda: cs.policy_bounds(model, cs.always(1), confounded="censoring"),
        lambda: cs.treatment_effect(model, 1, 0).compute_tipping_points(),
        lambda: cs.benchmark_gamma(model, "x", step="censoring"),
        lambda: cs.DecisionModel(trial, "a ~ 1", "time ~ 1", administrative="x > 0"),
    ):
        with pytest.raises(cs.ConfsensError, match="censoring="):
            call()
    with pytest.raises(cs.DataError, match="matches no row"):
        drop_out.build_trial_model(trial, "time > 99")


def test_a_binary_covariates_benchmark_is_its_ratio_on_drop_out():
    rng, n = np.random.default_rng(4), 20_000
    frame = pd.DataFrame({"old": rng.integers(2, size=n), "a": rng.integers(2, size=n)})
    event_times = rng.exponential(1 / (0.2 + 0.4 * frame.old))
    losses = rng.exponential(1 / (0.1 * 2.5**frame.old))
    frame = frame.assign(
        time=np.minimum(event_times, losses), event=event_times <= losses
    )
    model = cs.DecisionModel(frame, "a ~ 1", "Surv(time, event) ~ old", horizon=3)
    row = cs.benchmark_gamma(model, "old", step="censoring").tidy().iloc[0]
    assert row.ci_lower < 2.5 < row.ci_upper < 2.8
    frame["lost"] = 1 * (losses < 2)
    model = cs.DecisionModel(frame, "a ~ 1", "time ~ 1", censoring="lost ~ old")
    rates = frame.groupby("old").lost.mean()
    odds = rates / (1 - rates)
    row = cs.benchmark_gamma(model, "old", step="censoring").tidy().iloc[0]
    assert row.gamma == pytest.approx(odds[1] / odds[0])


def test_a_negative_controls_strength_is_its_odds_ratio():
    counts = {(0, 0): 600, (0, 1): 100, (1, 0): 200, (1, 1): 100}
    frame = pd.DataFrame(
        [key for key, n in counts.items() for _ in range(n)], columns=["a", "fracture"]
    )
    frame = frame.assign(y=np.arange(1000) % 7, noise=np.arange(1000) % 2, fixed=1)
    model = cs.DecisionModel(frame, "a ~ 1", "y ~ 1", folds=1)
    result = cs.benchmark_gamma(model, negative_controls="fracture")
    both = cs.benchmark_gamma(model, negative_controls=["fracture", "noise"]).tidy()
    strong = result.tidy().iloc[0]
    assert strong.gamma == pytest.approx(3, rel=0.002)
    # Woolf's lower limit of the odds ratio is 2.18.
    assert strong.ci_lower == pytest.approx(2.18, rel=0.03)
    assert both.ci_lower[1] == 1 < both.ci_lower[0] < strong.ci_lower  # joint limits
    assert "by at least 2.1" in " ".join(str(result.summary()).split())
    cs.treatment_effect(model, 1, 0, gamma=[1, 4]).plot(benchmarks=result)
    result.plot()
    plt.close("all")
    for name, message in (
        ("fixed", "constant"),
        ("a", "formulas"),
        ("y", "another outcome"),
        ("fractur", "fracture"),
    ):
        with pytest.raises(cs.ConfsensError, match=message):
            cs.benchmark_gamma(model, negative_controls=name)


@pytest.mark.reference
@pytest.mark.parametrize(
    ("name", "gamma", "expected"),
    [
        ("rosenbaum", 2, [[0.245407, 0.260660], [0.125369, 0.132599]]),
        ("marginal", 2, [[0.244864, 0.264442], [0.125247, 0.133531]]),
        ("rosenbaum", 1e6, [[0.238722, 0.332707], [0.122605, 0.191571]]),
    ],
)
def test_actg175_matches_its_reference_values(reference, name, gamma, expected):
    frame = reference("actg175.csv").query("arms < 2")
    frame = frame.assign(step=np.ceil(frame.days / 90))
    model = cs.DecisionModel(
        frame, "arms ~ 1", "Surv(step, cens) ~ 1", horizon=8, folds=1
    )
    options = {"gamma": gamma, "confounded": "censoring", "sensitivity_model": name}
    bounds = get_bounds(cs.policy_bounds(model, ARMS, **options))
    assert bounds == pytest.approx(np.array(expected), abs=1e-5)
    effect = cs.treatment_effect(model, 1, 0, **options)
    assert effect.critical_gamma().at_limit.item()
    assert "where the search ends" in " ".join(str(effect.summary()).split())

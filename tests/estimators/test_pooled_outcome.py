"""Pooled outcome models: fitted Q evaluation."""

import numpy as np
import pandas as pd
import pytest
from sklearn.tree import DecisionTreeRegressor

import confsens as cs
from confsens.models.folds import FoldContext
from confsens.models.pooled import get_fitted_q
from tests.oracles.fitted_q import TabularProblem, evaluate_by_fitted_q

PROBLEM = TabularProblem(discount=0.9, bonus=5)
DATA = PROBLEM.simulate_data(1500, 0)
BEST, WORST = (np.eye(3)[f(PROBLEM.rewards, 1)] for f in (np.argmax, np.argmin))
SOFT = 0.7 * BEST + 0.1
LOGGED = cs.logged("a", "p")


def build_model(data=DATA, outcome="r ~ C(s)", discount=0.9, **options):
    options = {"episode": "id", "time": "t", "terminal": True, "repeats": 1} | options
    propensity = options.pop("propensity", LOGGED)
    return cs.DecisionModel(
        data, propensity, cs.pooled(outcome), discount=discount, **options
    )


def build_policy(table):
    states, actions = np.nonzero(table)
    frame = pd.DataFrame({"s": states, "a": actions, "p": table[states, actions]})
    return cs.from_table(frame, "a", "p", on="s")


def estimate_value(model, policy, estimator="regression", **options):
    return cs.policy_value(model, policy, estimator, **options).tidy().iloc[0]


@pytest.mark.parametrize(
    "outcome",
    ["r ~ C(s)", "r ~ C(s) * C(a)", cs.sklearn("r ~ s + a", DecisionTreeRegressor())],
)
def test_regression_equals_fitted_q_by_cell_means(outcome):
    model = build_model(outcome=outcome, folds=1)
    actual = estimate_value(model, build_policy(SOFT), n_boot=0).estimate
    assert actual == pytest.approx(evaluate_by_fitted_q(DATA, SOFT, 0.9), abs=1e-9)


def test_a_linear_formula_equals_least_squares_iteration():
    data = DATA.assign(x=np.random.default_rng(0).normal(DATA.s)).sort_values(
        ["id", "t"]
    )
    data["next"], coefficients = data.groupby("id").x.shift(-1), np.zeros(2)
    for t in reversed(range(6)):
        rows = data[((data.t == 5) == (t == 5)) & (data.a == 1)]
        later = np.nan_to_num(np.polyval(coefficients, rows["next"]))
        coefficients = np.polyfit(rows.x, rows.r + 0.9 * later, 1)
    expected = np.polyval(coefficients, data.x[data.t == 0]).mean()
    actual = estimate_value(build_model(data, "r ~ x"), cs.always(1)).estimate
    assert actual == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize(
    "policy",
    [
        cs.by_step([*map(build_policy, [BEST, WORST, WORST, BEST])]),
        cs.rule("t in [1, 2]", build_policy(WORST), build_policy(BEST)),
        lambda rows: np.where(
            rows.t.isin([1, 2]), WORST.argmax(1)[rows.s], BEST.argmax(1)[rows.s]
        ),
    ],
)
def test_a_policy_may_depend_on_the_step(policy):
    expected = evaluate_by_fitted_q(DATA, [BEST, WORST, WORST, BEST, BEST, BEST], 0.9)
    assert estimate_value(build_model(), policy).estimate == pytest.approx(expected)


def test_a_hidden_dependence_on_the_step_is_reported():
    actions = np.where(DATA.t % 2, WORST.argmax(1)[DATA.s], BEST.argmax(1)[DATA.s])
    model = build_model(DATA.assign(planned=actions))
    with pytest.warns(cs.ConfsensWarning, match="residuals depend on the step"):
        cs.policy_value(model, lambda rows: rows.planned, "regression")


def test_the_standard_error_is_that_of_the_oracle_by_finite_differences():
    data, rng = DATA, np.random.default_rng(0)
    value, slopes = evaluate_by_fitted_q(data, SOFT, 0.9), []
    result = cs.policy_value(build_model(data), build_policy(SOFT), "regression")
    for signs in rng.choice([-1e-4, 1e-4], (40, 1500)):
        changed = evaluate_by_fitted_q(data, SOFT, 0.9, 1 + signs[data.id])
        slopes.append((changed - value) / 1e-4)
    # The root mean square of 40 normal draws has a relative error of 11%.
    expected = np.sqrt(np.mean(np.square(slopes)))
    assert result.tidy().std_error.item() == pytest.approx(expected, rel=0.3)


@pytest.mark.parametrize("estimator", ["regression", "dr"])
def test_a_reward_that_only_the_cut_off_pays_is_not_diluted(estimator):
    problem = TabularProblem(stop_probability=0, bonus=20)
    problem.rewards[:] = 0
    model = build_model(problem.simulate_data(1500, 0), discount=1, returns="final")
    row = estimate_value(model, build_policy(SOFT), estimator)
    expected = problem.compute_value(SOFT)  # pooling would give a sixth of it
    assert abs(row.estimate - expected) < 3 * row.std_error < expected / 2


def test_sampling_weights_equal_repeated_episodes():
    data = DATA.assign(w=1 + DATA.id % 3)
    actual = estimate_value(build_model(data, weights="w"), build_policy(SOFT)).estimate
    assert actual == pytest.approx(evaluate_by_fitted_q(data, SOFT, 0.9, data.w))


def test_censored_transitions_are_left_out():
    is_lost = np.random.default_rng(0).random(len(DATA)) < 0.02 * DATA.s
    data = DATA.assign(lost=is_lost.astype(int)).sort_values(["id", "t"])
    data = data[data.groupby("id").lost.cumsum() - data.lost == 0]
    data = data.assign(r=data.r.mask(data.lost == 1))
    model = build_model(data, censoring=cs.pooled("lost ~ s"))
    target = (SOFT + PROBLEM.behaviour) / 2
    table = cs.policy_value(model, build_policy(target), ["regression", "dr"]).tidy()
    errors = table.estimate - PROBLEM.compute_value(target)
    assert (errors.abs() < 3 * table.std_error).all()


def test_a_discount_of_zero_leaves_the_first_reward():
    first = DATA[DATA.t == 0]
    means = first.groupby(["s", "a"]).r.mean().unstack().to_numpy()
    expected = np.vecdot(SOFT, means)[first.s].mean()
    actual = estimate_value(build_model(discount=0), build_policy(SOFT)).estimate
    assert actual == pytest.approx(expected)


def test_a_sparse_table_needs_pooling():
    problem = TabularProblem(60, 4, 20, stop_probability=0.02)
    data, best = problem.simulate_data(400, 0), np.eye(4)[problem.rewards.argmax(1)]
    row = estimate_value(build_model(data, discount=1), build_policy(best))
    expected = problem.compute_value(best)
    assert abs(row.estimate - expected) < 3 * row.std_error < expected / 2
    unpooled = cs.DecisionModel(
        data, LOGGED, "r ~ C(s)", episode="id", time="t", terminal=True
    )
    with pytest.raises(cs.OverlapError):
        cs.policy_value(unpooled, build_policy(best), "regression")


def test_an_action_that_a_state_never_has_is_refused():
    data = DATA.assign(a=DATA.a.mask((DATA.s == 2) & (DATA.a == 1), 0))
    with pytest.raises(cs.OverlapError, match="positivity"):
        cs.policy_value(build_model(data), cs.always(1), "regression")


@pytest.mark.parametrize("sensitivity_model", ["rosenbaum", "marginal"])
@pytest.mark.parametrize("confounded", [1, "all"])
@pytest.mark.slow
def test_bounds_agree_with_those_of_full_tables(sensitivity_model, confounded):
    data = TabularProblem(3, 2, 3).simulate_data(6000, 0)
    options = {"episode": "id", "time": "t", "terminal": True}
    pooled, unpooled = (
        cs.policy_bounds(
            cs.DecisionModel(data, LOGGED, outcome, **options),
            cs.always(1),
            2,
            confounded,
            sensitivity_model=sensitivity_model,
        ).tidy()
        for outcome in (cs.pooled("r ~ C(s)"), "r ~ C(s)")
    )
    columns = ["lower", "upper", "ci_lower", "ci_upper"]
    assert pooled[columns].to_numpy() == pytest.approx(unpooled[columns], abs=0.02)


def test_one_step_is_unaffected():
    first = DATA[DATA.t == 0]
    pooled, plain = (
        estimate_value(cs.DecisionModel(first, LOGGED, outcome), cs.always(1), "dr")
        for outcome in (cs.pooled("r ~ s"), "r ~ s")
    )
    assert pooled.equals(plain)


@pytest.mark.parametrize(
    ("outcome", "options", "message"),
    [
        ([cs.pooled("r ~ s"), "r ~ s"], {}, "in place of a list"),
        (cs.pooled("r ~ lag(s)"), {}, "initial"),
    ],
)
def test_invalid_declarations_are_refused(outcome, options, message):
    with pytest.raises(cs.FormulaError, match=message):
        cs.DecisionModel(
            DATA, LOGGED, outcome, episode="id", time="t", terminal=True, **options
        )


def test_a_rule_must_be_defined_at_every_later_step():
    policy = cs.by_step([0, 0, cs.rule("lag(s, 2) > 1", 1, 0)])
    with pytest.raises(cs.PolicyError, match=r"rule of step 6.*initial"):
        cs.policy_value(build_model(), policy)


@pytest.mark.slow
def test_the_icu_behaviour_policy_is_within_two_percent():
    study = cs.datasets.icu(20_000)
    row = estimate_value(study.model(), study.policies["behaviour"])
    assert row.estimate == pytest.approx(study.true_value("behaviour"), rel=0.02)


def test_the_longest_episode_does_not_decide_the_value():
    problem = TabularProblem(3, 2, 100)
    problem.stops[:] = [0.6, 0.05]
    data = problem.simulate_data(1000, 0)
    changed = data.assign(r=data.r.mask(data.t == data.t.max(), 100))
    with pytest.warns(cs.ConfsensWarning, match="omits any later rewards"):
        first, second = (
            estimate_value(build_model(x, discount=1), cs.always(1))
            for x in (data, changed)
        )
    problem.n_steps = data.t.max() + 1
    assert first.estimate == pytest.approx(second.estimate)
    assert (
        first.ci_lower
        < problem.compute_value(
            [
                0,
                1,
            ]
        )
        < first.ci_upper
    )


@pytest.mark.filterwarnings("ignore::confsens.ConfsensWarning")
@pytest.mark.parametrize(
    ("policy", "term"),
    [
        (cs.rule("cumulative(a) < 2", 1, 0), "cumulative(a) < 2"),
        (cs.allow_grace_period("s > 2", 1, steps=1), "the phase of grace_period"),
        (cs.rule("t <= 2", 1, 0), "t <= 2"),
    ],
)
def test_regression_adds_memory_that_the_formula_lacks(policy, term):
    model = build_model(DATA.assign(t=DATA.t + DATA.id % 2))
    result = cs.policy_value(model, policy, "regression", n_boot=0)
    assert any(term in note for note in result.diagnostics.notes)


def test_estimators_that_accept_empty_cells_do_so_together():
    problem = TabularProblem(100, 8, 4)
    data = problem.simulate_data(700, 0)
    policy, names = build_policy(problem.behaviour), ["regression", "wpdis"]
    result = cs.policy_value(build_model(data, discount=1), policy, names)
    assert result.diagnostics.overlap.unsupported.max() > 0.01
    assert (result.tidy().ci_lower < problem.compute_value(problem.behaviour)).all()


@pytest.mark.parametrize("copies", [1, 8])
def test_estimator_predicts_only_the_policy_action_at_each_state(copies):
    """With 8 copies of each value of x, the rows form repeated states."""
    predicted_counts = []

    class CountingTree(DecisionTreeRegressor):
        def predict(self, X):
            predicted_counts.append(len(X))
            return super().predict(X)

    data = DATA.assign(x=np.arange(len(DATA)) // copies)
    model = build_model(data.assign(s=data.x % 3), cs.sklearn("r ~ x", CountingTree()))
    policy = model.evaluate_policy(build_policy(np.eye(3)))
    is_training = np.arange(model.fits.n_episodes) % 2 == 0
    fold = FoldContext(model.fits, is_training)
    last = get_fitted_q(fold, model.outcome, ())
    assert (last.transitions.states is None) == (copies == 1)
    predicted_counts.clear()
    get_fitted_q(fold, model.outcome, policy[-1:])
    # The training episodes have half of the next decisions, which have one action each.
    next_count = len(data) - model.fits.n_episodes
    assert 0 < sum(predicted_counts) <= min(0.55 * next_count, data.x.nunique())

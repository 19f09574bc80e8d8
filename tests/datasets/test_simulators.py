"""Properties of the simulators that do not depend on the estimators."""

import pickle
from functools import partial

import numpy as np
import pandas as pd
import pytest

from confsens.datasets import autism, compounding, sepsis
from confsens.datasets.sepsis import (
    COMPONENTS,
    IS_NONTERMINAL,
    LEVEL_COUNTS,
    N_ACTIONS,
    N_STATES,
    NORMAL_LEVELS,
    REWARDS,
    build_transitions,
    compute_initial_distribution,
    compute_optimal_action_values,
)
from confsens.errors import ConfsensError

SIMULATORS = {
    "sepsis": sepsis,
    "autism": autism,
    "compounding": partial(compounding, steps=3, confounding=4),
}
parametrize_simulators = pytest.mark.parametrize(
    "simulate", SIMULATORS.values(), ids=SIMULATORS.keys()
)
SEPSIS_POLICIES = ["with", "without", "optimal"]


def assert_mean_close(values, expected):
    """Assert that the mean of i.i.d. `values` is within 4 SE of `expected`."""
    values = np.asarray(values, dtype=float)
    assert values.mean() == pytest.approx(
        expected, abs=4 * values.std() / np.sqrt(len(values))
    )


@parametrize_simulators
def test_data_are_determined_by_seed(simulate):
    data = simulate(200, seed=1).data
    pd.testing.assert_frame_equal(data, simulate(200, seed=1).data)
    assert not data.equals(simulate(200, seed=2).data)


@parametrize_simulators
def test_global_random_state_is_unchanged(simulate):
    before = pickle.dumps(np.random.get_state())  # noqa: NPY002
    simulate(50)
    assert pickle.dumps(np.random.get_state()) == before  # noqa: NPY002


@parametrize_simulators
def test_single_episode_is_supported(simulate):
    assert not simulate(1).data.empty


@parametrize_simulators
def test_simulation_survives_pickle_round_trip(simulate):
    study = simulate(20)
    copy = pickle.loads(pickle.dumps(study))
    for name in study.policies:
        assert copy.true_value(name) == study.true_value(name)


@parametrize_simulators
@pytest.mark.parametrize(
    ("argument", "value"),
    [
        ("n", 0),
        ("n", 2.5),
        ("confounding", 0.5),
        ("confounding", np.nan),
        ("confounding", "strong"),
        ("seed", -1),
    ],
)
def test_invalid_argument_error_names_parameter(simulate, argument, value):
    with pytest.raises(ConfsensError, match=rf"\b{argument}\b"):
        simulate(**{"n": 10, argument: value})


def test_invalid_steps_or_effect_error_names_parameter():
    with pytest.raises(ConfsensError, match="steps"):
        compounding(10, steps=0, confounding=2)
    with pytest.raises(ConfsensError, match="effect"):
        autism(10, effect=np.nan)


def test_unknown_policy_error_lists_valid_names():
    with pytest.raises(ConfsensError, match=r"'best'.*'adaptive', 'aac'"):
        autism(10).true_value("best")


@pytest.fixture(scope="module")
def sepsis_data():
    return sepsis(100_000).data


@pytest.fixture(scope="module")
def unconfounded_sepsis():
    return sepsis(100_000, confounding=1)


@pytest.fixture(scope="module")
def transitions():
    return build_transitions()


@pytest.fixture(scope="module")
def action_values():
    return compute_optimal_action_values()


def get_state_index(**levels):
    """Return the index of the state with `levels`, otherwise normal and untreated."""
    levels = dict.fromkeys(LEVEL_COUNTS, 0) | NORMAL_LEVELS | levels
    return np.ravel_multi_index(list(levels.values()), list(LEVEL_COUNTS.values()))


def build_sepsis_policy(action_values, name, step):
    """Return action probabilities by state, independently of the simulator's code."""
    table = np.full((N_STATES, 8), 0.05 / 7)
    table[np.arange(len(table)), action_values.argmax(axis=1)] = 0.95
    if step > 1 or name == "optimal":
        return table
    merged, zeros = table[:, :4] + table[:, 4:], np.zeros((len(table), 4))
    return np.hstack([zeros, merged] if name == "with" else [merged, zeros])


def test_sepsis_has_74_initial_states():
    assert np.count_nonzero(compute_initial_distribution()) == 74


def test_sepsis_transitions_are_distributions(transitions):
    assert transitions.min() >= 0
    np.testing.assert_allclose(transitions.sum(axis=2), 1)


@pytest.mark.parametrize(
    ("levels", "action", "vital", "expected"),
    [
        ({"heart_rate": 2}, 4, "heart_rate", [0, 0.5, 0.5]),
        ({"on_antibiotics": 1}, 0, "heart_rate", [0, 0.9, 0.1]),
        ({"oxygen": 0}, 2, "oxygen", [0.3, 0.7]),
        ({"diabetic": 1, "blood_pressure": 0}, 1, "blood_pressure", [0.1, 0.5, 0.4]),
        # Antibiotics apply first; vasopressors then reverse 70% of their effect.
        ({"blood_pressure": 2}, 5, "blood_pressure", [0, 0.15, 0.85]),
        ({"diabetic": 1}, 1, "glucose", [0, 0, 0.5, 0.5, 0]),
        ({"diabetic": 1, "glucose": 4}, 0, "glucose", [0, 0, 0, 0.3, 0.7]),
        # The published simulator's "up" move leads to level 1.
        ({"glucose": 3}, 0, "glucose", [0, 0.1, 0.1, 0.8, 0]),
    ],
)
def test_sepsis_transitions_match_published_probabilities(
    transitions, levels, action, vital, expected
):
    probabilities = transitions[get_state_index(**levels), action]
    next_level = COMPONENTS[vital][::N_ACTIONS]
    np.testing.assert_allclose(
        np.bincount(next_level, probabilities), expected, atol=1e-12
    )


def test_sepsis_optimal_values_solve_the_bellman_equation(transitions, action_values):
    next_values = REWARDS + 0.99 * action_values.max(axis=1)
    backup = np.einsum("sac,ca->sa", transitions, next_values.reshape(-1, 8))
    # The values are rounded to nine decimals, on both sides of the equation.
    np.testing.assert_allclose(
        action_values[IS_NONTERMINAL], backup[IS_NONTERMINAL], rtol=0, atol=1e-9
    )


def test_sepsis_true_values_match_the_reference():
    # The reference has three decimals and was simulated with 1,000,000 episodes,
    # whose returns have a standard deviation below 0.6.
    values = [sepsis(1).true_value(name) for name in SEPSIS_POLICIES]
    assert values == pytest.approx([0.142, 0.072, 0.141], abs=0.0005 + 4 * 0.0006)


@pytest.mark.parametrize("name", SEPSIS_POLICIES)
@pytest.mark.slow
def test_sepsis_rollouts_agree_with_the_true_value(transitions, action_values, name):
    n, rng = 40_000, np.random.default_rng(0)
    state_values = REWARDS + action_values.max(axis=1)
    ranked = np.argsort(state_values.reshape(-1, 8).T, kind="stable")
    cumulative = np.take_along_axis(transitions, ranked[None], axis=2).cumsum(axis=2)

    state = rng.choice(N_STATES, n, p=compute_initial_distribution())
    u, returns = rng.random((n, 1)), np.zeros(n)
    for step in range(1, 6):
        probabilities = build_sepsis_policy(action_values, name, step)[state]
        action = (probabilities.cumsum(axis=1) > rng.random((n, 1))).argmax(axis=1)
        rank = (cumulative[state, action] > u).argmax(axis=1)
        state = ranked[action, rank] * 8 + action
        returns = np.where(returns == 0, 0.99 ** (step - 1) * REWARDS[state], returns)
    assert_mean_close(returns, sepsis(1).true_value(name))


@pytest.mark.parametrize("name", SEPSIS_POLICIES)
def test_sepsis_importance_sampling_is_unbiased_without_confounding(
    unconfounded_sepsis, action_values, name
):
    study = unconfounded_sepsis
    data = study.data
    propensity = data.filter(like="probability_").to_numpy()[data.index, data.action]
    first, later = (
        build_sepsis_policy(action_values, name, t)[data.state, data.action]
        for t in (1, 2)
    )
    ratio = pd.Series(np.where(data.step == 1, first, later) / propensity)
    returns = (data.reward * 0.99 ** (data.step - 1)).groupby(data.patient).sum()
    assert_mean_close(
        ratio.groupby(data.patient).prod() * returns, study.true_value(name)
    )


@pytest.mark.parametrize("step", [1, 2, 5])
def test_sepsis_logged_probabilities_match_frequencies(sepsis_data, step):
    rows = sepsis_data[sepsis_data.step == step]
    np.testing.assert_allclose(rows.filter(like="probability_").sum(axis=1), 1)
    for action in range(8):
        propensity = rows[f"probability_{action}"]
        residual = (rows.action == action) - propensity
        assert_mean_close(residual, 0)
        # Inverse propensity weighting makes the check sensitive to rare actions.
        assert_mean_close(residual / propensity, 0)


def test_sepsis_episodes_end_with_a_reward_or_at_step_five(sepsis_data):
    last = ~sepsis_data.duplicated("patient", keep="last")
    assert last.equals((sepsis_data.reward != 0) | (sepsis_data.step == 5))
    assert (sepsis_data.groupby("patient").cumcount() + 1 == sepsis_data.step).all()


def test_sepsis_components_encode_state_index(sepsis_data):
    components = sepsis_data[list(LEVEL_COUNTS)].to_numpy().T
    state_index = np.ravel_multi_index(components, list(LEVEL_COUNTS.values()))
    np.testing.assert_array_equal(state_index, sepsis_data.state)
    treatments = sepsis_data.eval(
        "4*on_antibiotics + 2*on_ventilation + on_vasopressors"
    )
    previous = sepsis_data.groupby("patient").action.shift(fill_value=0)
    np.testing.assert_array_equal(treatments, previous)


@pytest.mark.parametrize("effect", [0.95, 2.6, -1])
def test_autism_true_values_match_closed_form(effect):
    study = autism(1, effect=effect)
    assert study.true_value("aac") == pytest.approx(40.93)
    assert study.true_value("adaptive") == pytest.approx(34.93 + 4 * effect)


@pytest.mark.parametrize(("confounding", "adaptive"), [(1, 38.73), (2, 42.16)])
def test_autism_confounding_biases_adaptive_policy_upward(confounding, adaptive):
    data = autism(100_000, confounding).data
    assert_mean_close(data.y36[data.a2 == -1], adaptive)
    assert_mean_close(data.y36[data.a1 == -1], 40.93)


def test_autism_second_decision_follows_therapy_only():
    data = autism(20_000).data
    assert (data.a2 == 0).equals(data.a1 == -1)
    assert_mean_close(data.a1, 0)
    assert_mean_close(data.a2[data.a1 == 1], 0)


def test_autism_covariates_match_population_moments():
    data = autism(20_000).data
    groups = {"african_american": 0.23, "caucasian": 0.48, "hispanic": 0.05}
    for column, proportion in {"male": 0.83, "asian": 0.19, **groups}.items():
        assert_mean_close(data[column], proportion)
    assert_mean_close(data.age**2, 1.2**2)


@pytest.mark.parametrize("steps", [1, 3, 6])
def test_compounding_bias_grows_with_the_horizon(steps):
    study = compounding(50_000, steps, confounding=4)
    episodes = study.data.groupby("episode")[["action", "outcome"]].sum()
    odds = 4 ** (steps / 2)
    assert_mean_close(episodes.outcome, study.true_value("always"))
    assert_mean_close(episodes.outcome[episodes.action == steps], odds / (1 + odds))
    assert_mean_close(episodes.outcome[episodes.action == 0], 1 / (1 + odds))

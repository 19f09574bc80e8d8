"""Sepsis management, with an unobserved prognosis that confounds the first decision."""

from functools import cache

import numpy as np
import pandas as pd

from confsens.arrays import FloatArray, IntArray
from confsens.datasets import sepsis_dynamics as dynamics
from confsens.datasets.sepsis_confounder import (
    build_transition_table,
    compute_first_action_values,
)
from confsens.datasets.sepsis_dynamics import ANTIBIOTICS, N_ACTIONS, VASOPRESSORS
from confsens.datasets.simulation import (
    Simulation,
    compute_tilted_probability,
    draw_categories,
)
from confsens.spec.models import logged
from confsens.spec.policies import Policy, by_step, from_table
from confsens.spec.validation import validate_integer, validate_number

N_STEPS = 5
# Antibiotics are more likely at step 1 if the confounder u exceeds this threshold.
PROGNOSIS_THRESHOLD = 0.5 + 0.75 / 5**0.5
PROBABILITY_COLUMNS = {action: f"probability_{action}" for action in range(N_ACTIONS)}


def sepsis(n: int, confounding: float = 2.0, seed: int = 0) -> Simulation:
    """Simulate up to five treatment decisions for patients with sepsis.

    Each action switches antibiotics, ventilation and vasopressors on or off. An
    episode ends early with death (reward −1) or discharge (reward 1), and rewards
    are discounted by 0.99. One unobserved variable per patient shifts all of their
    transitions towards better or worse states. At step 1 only, the behaviour policy is
    more likely to give antibiotics to patients with a good prognosis.

    The policy "optimal" gives the best action of the infinite-horizon problem
    probability 0.95 and is uniform over the others. "with" and "without" differ from it
    only in always and never giving antibiotics at step 1.

    Parameters
    ----------
    n : int
        Number of patients.
    confounding : float, default 2.0
        The true Γ of the first decision; 1 means no confounding.
    seed : int, default 0
        Seed of the simulation's own random generator.

    Returns
    -------
    Simulation
        Its default model has the true propensities and is saturated in the state. Its
        data have a row per decision:

        - ``patient``, ``step``;
        - ``state``: an integer code for the eight components that follow;
        - ``diabetic``; ``heart_rate`` and ``blood_pressure`` (0 to 2, normal 1);
          ``oxygen`` (0 or 1, normal 1); ``glucose`` (0 to 4, normal 2);
        - ``on_antibiotics``, ``on_ventilation``, ``on_vasopressors``: the treatments
          of the previous step;
        - ``action``: 4 × antibiotics + 2 × ventilation + vasopressors;
        - ``reward``: the reward received after the action;
        - ``probability_0`` to ``probability_7``: the propensity of each action
          given the observed history, marginalised over the confounder.

    Notes
    -----
    In the published simulator an upward fluctuation of a non-diabetic's glucose sets
    it to min(1, level + 1). The published figures depend on that, so it is kept.

    References
    ----------
    Oberst and Sontag (2019). Counterfactual off-policy evaluation with Gumbel-max
    structural causal models. International Conference on Machine Learning.

    Namkoong, Keramati, Yadlowsky and Brunskill (2020). Off-policy policy evaluation
    for sequential decisions under unobserved confounding.

    Examples
    --------
    >>> study = sepsis(1000)
    >>> round(study.true_value("with"), 2), round(study.true_value("without"), 2)
    (0.14, 0.07)
    """
    n = validate_integer("n", n, 1)
    tilted_probability = compute_tilted_probability(
        validate_number("confounding", confounding, 1)
    )
    rng = np.random.default_rng(validate_integer("seed", seed, 0))

    data = _build_frame(*_draw_episodes(n, tilted_probability, rng), tilted_probability)
    table_policies = {
        name: _convert_to_policy(table)
        for name, table in _build_first_step_policies().items()
    }
    policies = {
        "with": by_step([table_policies["with"], table_policies["optimal"]]),
        "without": by_step([table_policies["without"], table_policies["optimal"]]),
        "optimal": table_policies["optimal"],
    }
    model_arguments = {
        "propensity": logged(action="action", probability=dict(PROBABILITY_COLUMNS)),
        "outcome": "reward ~ C(state)",
        "episode": "patient",
        "time": "step",
        "terminal": True,
        "discount": dynamics.DISCOUNT,
    }
    return Simulation(data, policies, model_arguments, _compute_true_values)


def _build_soft_optimal_policy() -> FloatArray:
    """Return action probabilities, shape (states, actions), like all policies here."""
    best_action = dynamics.compute_optimal_action_values().argmax(axis=1)
    return np.where(
        np.arange(N_ACTIONS) == best_action[:, None], 0.95, 0.05 / (N_ACTIONS - 1)
    )


@cache
def _build_first_step_policies() -> dict[str, FloatArray]:
    soft_optimal, action = _build_soft_optimal_policy(), np.arange(N_ACTIONS)
    merged = soft_optimal + soft_optimal[:, action ^ ANTIBIOTICS]
    has_antibiotics = action & ANTIBIOTICS > 0
    return {
        "with": merged * has_antibiotics,
        "without": merged * ~has_antibiotics,
        "optimal": soft_optimal,
    }


def _build_first_behaviour_policy(antibiotics_probability: float) -> FloatArray:
    tables = _build_first_step_policies()
    return (
        antibiotics_probability * tables["with"]
        + (1 - antibiotics_probability) * tables["without"]
    )


def _build_later_behaviour_policy() -> FloatArray:
    soft_optimal = _build_soft_optimal_policy()
    return (
        0.85 * soft_optimal
        + 0.15 * soft_optimal[:, np.arange(N_ACTIONS) ^ VASOPRESSORS]
    )


def _draw_episodes(
    n: int, tilted_probability: float, rng: np.random.Generator
) -> tuple[IntArray, IntArray]:
    """Return states and actions by patient and step, with −1 after termination.

    `states` has one extra column, for the state after the last action.
    """
    states = np.full((n, N_STEPS + 1), -1, dtype=np.int16)
    actions = np.full((n, N_STEPS), -1, dtype=np.int8)
    states[:, 0] = rng.choice(
        dynamics.N_STATES, n, p=dynamics.compute_initial_distribution()
    )
    u = rng.random(n)
    interval = build_transition_table().find_intervals(u)

    has_good_prognosis = u > PROGNOSIS_THRESHOLD
    for group, probability in [
        (has_good_prognosis, tilted_probability),
        (~has_good_prognosis, 1 - tilted_probability),
    ]:
        behaviour_policy = _build_first_behaviour_policy(probability)
        actions[group, 0] = draw_categories(behaviour_policy, states[group, 0], rng)

    active_patients = np.arange(n)
    for step in range(N_STEPS):
        state = states[active_patients, step]
        if step > 0:
            actions[active_patients, step] = draw_categories(
                _build_later_behaviour_policy(), state, rng
            )
        next_state = build_transition_table().get_next_states(
            state, actions[active_patients, step], interval[active_patients]
        )
        states[active_patients, step + 1] = next_state
        active_patients = active_patients[dynamics.get_nonterminal_mask()[next_state]]
    return states, actions


def _build_frame(
    states: IntArray, actions: IntArray, tilted_probability: float
) -> pd.DataFrame:
    has_decision = actions >= 0
    patient, step = np.nonzero(has_decision)
    state = states[:, :-1][has_decision].astype(int)
    # The initial state is independent of u, so u is marginalised over its prior.
    marginal_probability = (
        1 - PROGNOSIS_THRESHOLD
    ) * tilted_probability + PROGNOSIS_THRESHOLD * (1 - tilted_probability)
    behaviour_policy = np.vstack(
        [
            _build_first_behaviour_policy(marginal_probability),
            _build_later_behaviour_policy(),
        ]
    )
    policy_row = state + dynamics.N_STATES * (step > 0)
    columns = {
        "patient": patient,
        "step": step + 1,
        "state": state,
        **{name: level[state] for name, level in dynamics.get_components().items()},
        "action": actions[has_decision].astype(int),
        "reward": dynamics.get_rewards()[states[:, 1:][has_decision]],
        **{
            name: behaviour_policy[:, a][policy_row]
            for a, name in PROBABILITY_COLUMNS.items()
        },
    }
    return pd.DataFrame(columns, copy=False)


def _convert_to_policy(table: FloatArray) -> Policy:
    nonterminal = np.flatnonzero(dynamics.get_nonterminal_mask())
    frame = pd.DataFrame(
        {
            "state": np.repeat(nonterminal, N_ACTIONS),
            "action": np.tile(np.arange(N_ACTIONS), len(nonterminal)),
            "probability": table[nonterminal].ravel(),
        }
    )
    return from_table(frame, action="action", probability="probability", on="state")


@cache
def _compute_true_values() -> dict[str, float]:
    action_values = compute_first_action_values(_build_soft_optimal_policy(), N_STEPS)
    initial_distribution = dynamics.compute_initial_distribution()
    return {
        name: float(initial_distribution @ (table * action_values).sum(axis=1))
        for name, table in _build_first_step_policies().items()
    }

"""Sepsis management, with an unobserved prognosis that confounds the first decision.

The sepsis decision process of Oberst and Sontag (2019), as exact tables.

A state is a patient's condition (diabetes and four vital signs) and the treatments
of the previous step. Its index is ``condition * N_ACTIONS + previous action``, and
an action's index is the sum of its treatments' bits.

Sepsis transitions as a deterministic function of the confounder u in [0, 1).

Next states are sorted by increasing value and sampled by inverse CDF, with the same u
at every step. The CDF values of all states and actions partition [0, 1) into intervals
within which all transitions are constant, so an integral over u is a finite sum.
"""

from dataclasses import dataclass
from functools import cache, reduce
from itertools import product

import numpy as np
import pandas as pd

from confsens.arrays import BoolArray, FloatArray, IntArray
from confsens.data.declaration import logged
from confsens.datasets.simulation import (
    Simulation,
    compute_tilted_probability,
    draw_categories,
)
from confsens.policies.declarations import Policy, by_step, from_table
from confsens.validation import validate_integer, validate_number

DISCOUNT = 0.99

ANTIBIOTICS, VENTILATION, VASOPRESSORS = 4, 2, 1
N_ACTIONS = 8

LEVEL_COUNTS = {
    "diabetic": 2,
    "heart_rate": 3,
    "blood_pressure": 3,
    "oxygen": 2,
    "glucose": 5,
    "on_antibiotics": 2,
    "on_ventilation": 2,
    "on_vasopressors": 2,
}
NORMAL_LEVELS = {"heart_rate": 1, "blood_pressure": 1, "oxygen": 1, "glucose": 2}
N_VITALS = 3 * 3 * 2 * 5
N_CONDITIONS = 2 * N_VITALS
N_STATES = N_CONDITIONS * N_ACTIONS

# Values are rounded before they are ranked, so that ties are broken by index and not
# by platform-dependent rounding error.
TIE_DECIMALS = 9


@cache
def get_components() -> dict[str, IntArray]:
    """Return the level of each component in every state."""
    grid = np.indices(tuple(LEVEL_COUNTS.values()), dtype=np.int8)
    return dict(
        zip(LEVEL_COUNTS, grid.reshape(len(LEVEL_COUNTS), N_STATES), strict=True)
    )


@cache
def get_rewards() -> IntArray:
    """Return the reward for entering each state: −1 death, 1 discharge, else 0."""
    n_abnormal = np.sum(
        [get_components()[vital] != level for vital, level in NORMAL_LEVELS.items()],
        axis=0,
    )
    untreated = np.arange(N_STATES) % N_ACTIONS == 0
    return np.select([n_abnormal >= 3, (n_abnormal == 0) & untreated], [-1, 1], 0)


def get_nonterminal_mask() -> BoolArray:
    """Return the mask of states that are neither death nor discharge."""
    return get_rewards() == 0


def compute_initial_distribution() -> FloatArray:
    """Return the probability of each initial state."""
    heart_rate = pressure = np.array([0.25, 0.5, 0.25])
    oxygen = np.array([0.2, 0.8])
    untreated = np.eye(N_ACTIONS)[0]
    by_diabetes = [
        prevalence * reduce(np.kron, [heart_rate, pressure, oxygen, glucose, untreated])
        for prevalence, glucose in [
            (0.8, np.array([0.05, 0.15, 0.6, 0.15, 0.05])),
            (0.2, np.array([0.01, 0.05, 0.15, 0.6, 0.19])),
        ]
    ]
    # Rejection sampling of terminal states is equivalent to conditioning.
    probability = np.concatenate(by_diabetes) * get_nonterminal_mask()
    return probability / probability.sum()


def build_transitions() -> FloatArray:
    """Return transition probabilities, shape (states, actions, next conditions)."""
    table = np.zeros((2, N_VITALS, N_ACTIONS, N_ACTIONS, 2, N_VITALS))
    actions = range(N_ACTIONS)
    for diabetic, previous, action in product((0, 1), actions, actions):
        withdrawn = previous & ~action
        # The vitals are independent, so their joint matrix is a Kronecker product.
        table[diabetic, :, previous, action, diabetic] = reduce(
            np.kron,
            [
                _build_heart_rate_matrix(action, withdrawn),
                _build_blood_pressure_matrix(action, withdrawn, bool(diabetic)),
                _build_oxygen_matrix(action, withdrawn),
                _build_glucose_matrix(action, bool(diabetic)),
            ],
        )
    return table.reshape(N_STATES, N_ACTIONS, N_CONDITIONS)


@cache
def compute_optimal_action_values() -> FloatArray:
    """Return the infinite-horizon optimal value of each state and action."""
    by_action = np.ascontiguousarray(
        build_transitions()[get_nonterminal_mask()].swapaxes(0, 1)
    )
    action_values = np.zeros((N_STATES, N_ACTIONS))
    # Policy iteration converges exactly in a few iterations; value iteration needs
    # thousands at this discount.
    nonterminal = np.flatnonzero(get_nonterminal_mask())
    greedy_action = np.zeros(len(nonterminal), dtype=int)
    while True:
        policy_transitions = np.zeros((len(nonterminal), N_CONDITIONS, N_ACTIONS))
        rows = np.arange(len(nonterminal))
        policy_transitions[rows, :, greedy_action] = by_action[greedy_action, rows]
        transition_matrix = policy_transitions.reshape(len(nonterminal), N_STATES)
        next_values = get_rewards().astype(float)
        next_values[nonterminal] = DISCOUNT * np.linalg.solve(
            np.eye(len(nonterminal)) - DISCOUNT * transition_matrix[:, nonterminal],
            transition_matrix @ get_rewards(),
        )
        action_values[nonterminal] = np.einsum(
            "asc,ca->sa", by_action, next_values.reshape(N_CONDITIONS, N_ACTIONS)
        )
        improvement = (
            action_values[nonterminal].max(axis=1)
            - action_values[nonterminal, greedy_action]
        )
        if improvement.max() < 1e-12:
            return action_values.round(TIE_DECIMALS)
        greedy_action = action_values[nonterminal].argmax(axis=1)


def _build_matrix(
    n_levels: int, probabilities: dict[tuple[int, int], float]
) -> FloatArray:
    """Return a transition matrix from off-diagonal {(from, to): probability}."""
    matrix = np.eye(n_levels)
    for (origin, target), probability in probabilities.items():
        matrix[origin, origin] -= probability
        matrix[origin, target] += probability
    return matrix


def _build_drift_matrix(
    n_levels: int, down: float = 0.0, up: float = 0.0
) -> FloatArray:
    """Return the transition matrix of a random walk with steps of one level."""
    decreases = {(level + 1, level): down for level in range(n_levels - 1)}
    increases = {(level, level + 1): up for level in range(n_levels - 1)}
    return _build_matrix(n_levels, decreases | increases)


def _build_antibiotic_matrix(action: int, withdrawn: int) -> FloatArray:
    if action & ANTIBIOTICS:
        return _build_matrix(3, {(2, 1): 0.5})
    if withdrawn & ANTIBIOTICS:
        return _build_matrix(3, {(1, 2): 0.1})
    return np.eye(3)


def _build_vasopressor_matrix(
    action: int, withdrawn: int, diabetic: bool
) -> FloatArray:
    if action & VASOPRESSORS and diabetic:
        return _build_matrix(3, {(0, 1): 0.5, (0, 2): 0.4, (1, 2): 0.9})
    if action & VASOPRESSORS:
        return _build_drift_matrix(3, up=0.7)
    if withdrawn & VASOPRESSORS:
        return _build_drift_matrix(3, down=0.05 if diabetic else 0.1)
    return np.eye(3)


def _build_heart_rate_matrix(action: int, withdrawn: int) -> FloatArray:
    if (action | withdrawn) & ANTIBIOTICS:
        return _build_antibiotic_matrix(action, withdrawn)
    return _build_drift_matrix(3, down=0.1, up=0.1)


def _build_blood_pressure_matrix(
    action: int, withdrawn: int, diabetic: bool
) -> FloatArray:
    if (action | withdrawn) & (ANTIBIOTICS | VASOPRESSORS):
        antibiotic_matrix = _build_antibiotic_matrix(action, withdrawn)
        return antibiotic_matrix @ _build_vasopressor_matrix(
            action, withdrawn, diabetic
        )
    return _build_drift_matrix(3, down=0.1, up=0.1)


def _build_oxygen_matrix(action: int, withdrawn: int) -> FloatArray:
    if action & VENTILATION:
        return _build_drift_matrix(2, up=0.7)
    if withdrawn & VENTILATION:
        return _build_drift_matrix(2, down=0.1)
    return _build_drift_matrix(2, down=0.1, up=0.1)


def _build_glucose_matrix(action: int, diabetic: bool) -> FloatArray:
    if action & VASOPRESSORS:
        return _build_drift_matrix(5, up=0.5 if diabetic else 0.0)
    if diabetic:
        return _build_drift_matrix(5, down=0.3, up=0.3)
    # The published simulator's "up" move is to min(1, level + 1), which is level 1
    # from anywhere. The published figures depend on it, so it is kept.
    up = _build_matrix(5, {(level, 1): 0.1 for level in range(5)})
    return _build_drift_matrix(5, down=0.1) + up - np.eye(5)


@dataclass(frozen=True, eq=False)
class TransitionTable:
    """The next state for each state, action and interval of u."""

    upper_edges: FloatArray
    # One entry per transition with positive probability, sorted by `_encode_key` of its
    # state, action and last interval.
    transition_keys: IntArray
    next_states: IntArray

    @property
    def widths(self) -> FloatArray:
        """The probability of each interval."""
        return np.diff(self.upper_edges, prepend=0.0)

    def find_intervals(self, u: FloatArray) -> IntArray:
        """Return the index of the interval that contains each `u`."""
        return np.searchsorted(self.upper_edges, u, side="right")

    def get_next_states(
        self, state: IntArray, action: IntArray, interval: IntArray
    ) -> IntArray:
        """Return the next states. The arguments are broadcast together."""
        key = _encode_key(state, action, interval, len(self.upper_edges))
        return self.next_states[np.searchsorted(self.transition_keys, key)]


@cache
def build_transition_table() -> TransitionTable:
    """Tabulate the transitions from every nonterminal state."""
    nonterminal = np.flatnonzero(get_nonterminal_mask())
    state_values = get_rewards() + compute_optimal_action_values().max(axis=1)
    ranked_conditions = np.argsort(
        state_values.reshape(N_CONDITIONS, N_ACTIONS).T, kind="stable"
    )
    probabilities = np.take_along_axis(
        build_transitions()[nonterminal], ranked_conditions[None], axis=2
    )

    row, action, rank = np.nonzero(probabilities)
    # The probabilities are short decimals, so rounding recovers their exact sums.
    cumulative = probabilities.cumsum(axis=2)[row, action, rank].round(12)
    upper_edges, last_interval = np.unique(cumulative, return_inverse=True)
    return TransitionTable(
        upper_edges,
        transition_keys=_encode_key(
            nonterminal[row], action, last_interval, len(upper_edges)
        ),
        next_states=ranked_conditions[action, rank] * N_ACTIONS + action,
    )


def compute_first_action_values(later_policy: FloatArray, steps: int) -> FloatArray:
    """Return the exact expected return by first state and first action.

    `later_policy` gives each action's probability by state, from step 2 on. Because u
    is constant over steps, the recursion runs per interval and is averaged at the end.
    """
    nonterminal = np.flatnonzero(get_nonterminal_mask())
    table, rewards = build_transition_table(), get_rewards()
    action_values = np.zeros((N_STATES, N_ACTIONS))
    # Intervals are processed in chunks so that the arrays fit in the CPU cache.
    for interval in np.array_split(np.arange(len(table.widths)), 100):
        next_states = table.get_next_states(
            nonterminal[:, None, None], np.arange(N_ACTIONS)[:, None], interval
        )
        flat_index = next_states * len(interval) + np.arange(len(interval))
        next_values = np.repeat(rewards[:, None].astype(float), len(interval), axis=1)
        for _ in range(steps - 1):
            value = np.einsum(
                "sa,sab->sb", later_policy[nonterminal], next_values.take(flat_index)
            )
            next_values[nonterminal] = DISCOUNT * value
        action_values[nonterminal] += (
            next_values.take(flat_index) @ table.widths[interval]
        )
    return action_values


def _encode_key(
    state: IntArray, action: IntArray, interval: IntArray, n_intervals: int
) -> IntArray:
    return (state.astype(np.int64) * N_ACTIONS + action) * n_intervals + interval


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
        "discount": DISCOUNT,
    }
    return Simulation(data, policies, model_arguments, _compute_true_values)


def _build_soft_optimal_policy() -> FloatArray:
    """Return action probabilities, shape (states, actions), like all policies here."""
    best_action = compute_optimal_action_values().argmax(axis=1)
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
    states[:, 0] = rng.choice(N_STATES, n, p=compute_initial_distribution())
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
        active_patients = active_patients[get_nonterminal_mask()[next_state]]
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
    policy_row = state + N_STATES * (step > 0)
    columns = {
        "patient": patient,
        "step": step + 1,
        "state": state,
        **{name: level[state] for name, level in get_components().items()},
        "action": actions[has_decision].astype(int),
        "reward": get_rewards()[states[:, 1:][has_decision]],
        **{
            name: behaviour_policy[:, a][policy_row]
            for a, name in PROBABILITY_COLUMNS.items()
        },
    }
    return pd.DataFrame(columns, copy=False)


def _convert_to_policy(table: FloatArray) -> Policy:
    nonterminal = np.flatnonzero(get_nonterminal_mask())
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
    initial_distribution = compute_initial_distribution()
    return {
        name: float(initial_distribution @ (table * action_values).sum(axis=1))
        for name, table in _build_first_step_policies().items()
    }

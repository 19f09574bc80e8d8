"""Sepsis management, with an unobserved prognosis that confounds the first decision.

This is the decision process of Oberst and Sontag (2019), as exact tables. A state is a
patient's condition (diabetes and four vital signs) and the treatments of the previous
step. Its index is ``condition * N_ACTIONS + previous action``, and an action's index is
the sum of its treatments' bits.

The confounder u in [0, 1) determines the transitions: next states are sorted by
increasing value and sampled by inverse CDF, with the same u at every step. The CDF
values of all states and actions partition [0, 1) into intervals within which all
transitions are constant, so an integral over u is a finite sum.
"""

from dataclasses import dataclass
from functools import cache, cached_property, reduce
from itertools import product

import numpy as np
import pandas as pd

from confsens.arrays import FloatArray, IntArray
from confsens.data.declaration import logged
from confsens.datasets.simulation import (
    Simulation,
    build_table_policy,
    compute_tilted_probability,
    draw_categories,
)
from confsens.policies.declarations import by_step
from confsens.validation import validate_integer

N_STEPS = 5
DISCOUNT = 0.99
# Antibiotics are more likely at step 1 if the confounder u exceeds this threshold.
PROGNOSIS_THRESHOLD = 0.5 + 0.75 / 5**0.5
# Values are rounded before they are ranked, so that ties are broken by index and not
# by platform-dependent rounding error.
TIE_DECIMALS = 9

ANTIBIOTICS, VENTILATION, VASOPRESSORS = 4, 2, 1
N_ACTIONS = 8
ACTIONS = np.arange(N_ACTIONS)
PROBABILITY_COLUMNS = {action: f"probability_{action}" for action in range(N_ACTIONS)}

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

# By state: each component's level, and the reward on entry (−1 death, 1 discharge).
_LEVELS = np.indices(list(LEVEL_COUNTS.values()), np.int8).reshape(-1, N_STATES)
COMPONENTS = dict(zip(LEVEL_COUNTS, _LEVELS, strict=True))
_N_ABNORMAL = np.sum([COMPONENTS[v] != x for v, x in NORMAL_LEVELS.items()], axis=0)
_IS_UNTREATED = np.arange(N_STATES) % N_ACTIONS == 0
REWARDS = np.select([_N_ABNORMAL >= 3, (_N_ABNORMAL == 0) & _IS_UNTREATED], [-1, 1], 0)
IS_NONTERMINAL = REWARDS == 0
_NONTERMINAL_INDEX = np.cumsum(IS_NONTERMINAL) - 1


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
    tilted_probability = compute_tilted_probability(confounding)
    rng = np.random.default_rng(validate_integer("seed", seed, 0))

    process = _get_process()
    states, actions = _draw_episodes(process, n, tilted_probability, rng)
    data = _build_frame(process, states, actions, tilted_probability)
    first = {
        name: build_table_policy(table * IS_NONTERMINAL[:, None])
        for name, table in process.first_policies.items()
    }
    policies = {
        "with": by_step([first["with"], first["optimal"]]),
        "without": by_step([first["without"], first["optimal"]]),
        "optimal": first["optimal"],
    }
    model_arguments = {
        "propensity": logged(action="action", probability=dict(PROBABILITY_COLUMNS)),
        "outcome": "reward ~ C(state)",
        "episode": "patient",
        "time": "step",
        "terminal": True,
        "discount": DISCOUNT,
    }
    return Simulation(data, policies, model_arguments, _get_true_values)


@dataclass(frozen=True, eq=False)
class _Process:
    """The transitions and the policies, which have shape (states, actions).

    `next_conditions` is by nonterminal state, action and interval of u, and the
    intervals end at `upper_edges`.
    """

    upper_edges: FloatArray
    next_conditions: IntArray
    optimal: FloatArray

    @cached_property
    def first_policies(self) -> dict[str, FloatArray]:
        """The evaluated policies at step 1. Later, they all follow `optimal`."""
        merged = self.optimal + self.optimal[:, ACTIONS ^ ANTIBIOTICS]
        has_antibiotics = ACTIONS & ANTIBIOTICS > 0
        return {
            "with": np.where(has_antibiotics, merged, 0.0),
            "without": np.where(has_antibiotics, 0.0, merged),
            "optimal": self.optimal,
        }

    @cached_property
    def later_behaviour(self) -> FloatArray:
        return 0.85 * self.optimal + 0.15 * self.optimal[:, ACTIONS ^ VASOPRESSORS]

    def build_first_behaviour(self, antibiotics_probability: float) -> FloatArray:
        return (
            antibiotics_probability * self.first_policies["with"]
            + (1 - antibiotics_probability) * self.first_policies["without"]
        )

    @cached_property
    def true_values(self) -> dict[str, float]:
        """The policies' values. As u is constant, the recursion runs per interval."""
        widths = np.diff(self.upper_edges, prepend=0.0)
        later_policy = self.optimal[IS_NONTERMINAL]
        action_values = np.zeros((N_STATES, N_ACTIONS))
        # Intervals are processed in chunks so that the arrays fit in the CPU cache.
        for intervals in np.array_split(np.arange(len(widths)), 100):
            conditions = self.next_conditions[..., intervals].astype(int)
            next_states = conditions * N_ACTIONS + ACTIONS[:, None]
            flat_index = next_states * len(intervals) + np.arange(len(intervals))
            values = np.outer(REWARDS, np.ones(len(intervals)))
            for _ in range(N_STEPS - 1):
                later = np.vecmat(later_policy, values.take(flat_index))
                values[IS_NONTERMINAL] = DISCOUNT * later
            action_values[IS_NONTERMINAL] += values.take(flat_index) @ widths[intervals]
        return {
            name: float(compute_initial_distribution() @ np.vecdot(p, action_values))
            for name, p in self.first_policies.items()
        }


@cache  # a constant, which takes too long to build at import or in every call
def _get_process() -> _Process:
    action_values = compute_optimal_action_values()
    state_values = REWARDS + action_values.max(axis=1)
    ranked_conditions = np.argsort(
        state_values.reshape(N_CONDITIONS, N_ACTIONS).T, kind="stable"
    )
    probabilities = np.take_along_axis(
        build_transitions()[IS_NONTERMINAL], ranked_conditions[None], axis=2
    )
    row, action, rank = np.nonzero(probabilities)
    # The probabilities are short decimals, so rounding recovers their exact sums.
    cumulative = probabilities.cumsum(axis=2)[row, action, rank].round(12)
    upper_edges, last_interval = np.unique(cumulative, return_inverse=True)
    shape = len(probabilities), N_ACTIONS, len(upper_edges)
    # Each transition fills the intervals since the end of the one before it.
    ends = np.ravel_multi_index((row, action, last_interval), shape)
    conditions = ranked_conditions[action, rank].astype(np.uint8)
    is_best = action_values.argmax(axis=1, keepdims=True) == ACTIONS
    return _Process(
        upper_edges,
        conditions.repeat(np.diff(ends, prepend=-1)).reshape(shape),
        np.where(is_best, 0.95, 0.05 / (N_ACTIONS - 1)),
    )


def _get_true_values() -> dict[str, float]:
    return _get_process().true_values


def _draw_episodes(
    process: _Process, n: int, tilted_probability: float, rng: np.random.Generator
) -> tuple[IntArray, IntArray]:
    """Return states and actions by patient and step, with −1 after termination.

    `states` has one extra column, for the state after the last action.
    """
    states = np.full((n, N_STEPS + 1), -1, dtype=np.int16)
    actions = np.full((n, N_STEPS), -1, dtype=np.int8)
    states[:, 0] = rng.choice(N_STATES, n, p=compute_initial_distribution())
    u = rng.random(n)
    intervals = np.searchsorted(process.upper_edges, u, side="right")

    has_good_prognosis = u > PROGNOSIS_THRESHOLD
    for group, probability in [
        (has_good_prognosis, tilted_probability),
        (~has_good_prognosis, 1 - tilted_probability),
    ]:
        behaviour = process.build_first_behaviour(probability)
        actions[group, 0] = draw_categories(behaviour, states[group, 0], rng)

    active = np.arange(n)
    for step in range(N_STEPS):
        state = states[active, step]
        if step > 0:
            actions[active, step] = draw_categories(process.later_behaviour, state, rng)
        row, action = _NONTERMINAL_INDEX[state], actions[active, step]
        condition = process.next_conditions[row, action, intervals[active]]
        states[active, step + 1] = condition.astype(int) * N_ACTIONS + action
        active = active[IS_NONTERMINAL[states[active, step + 1]]]
    return states, actions


def _build_frame(
    process: _Process, states: IntArray, actions: IntArray, tilted_probability: float
) -> pd.DataFrame:
    has_decision = actions >= 0
    patient, step = np.nonzero(has_decision)
    state = states[:, :-1][has_decision].astype(int)
    # The initial state is independent of u, so u is marginalised over its prior.
    first_behaviour = process.build_first_behaviour(
        (1 - PROGNOSIS_THRESHOLD) * tilted_probability
        + PROGNOSIS_THRESHOLD * (1 - tilted_probability)
    )
    behaviour = np.vstack([first_behaviour, process.later_behaviour])
    row = state + N_STATES * (step > 0)
    columns = {
        "patient": patient,
        "step": step + 1,
        "state": state,
        **{name: level[state] for name, level in COMPONENTS.items()},
        "action": actions[has_decision].astype(int),
        "reward": REWARDS[states[:, 1:][has_decision]],
        **{name: behaviour[:, a][row] for a, name in PROBABILITY_COLUMNS.items()},
    }
    return pd.DataFrame(columns, copy=False)


def compute_optimal_action_values() -> FloatArray:
    """Return the infinite-horizon optimal value of each state and action."""
    transitions = build_transitions()[IS_NONTERMINAL]
    rows = np.arange(len(transitions))
    greedy = np.zeros_like(rows)
    # Policy iteration converges exactly in a few iterations; value iteration needs
    # thousands at this discount.
    while True:
        matrix = np.zeros((len(rows), N_CONDITIONS, N_ACTIONS))
        matrix[rows, :, greedy] = transitions[rows, greedy]
        matrix = matrix.reshape(len(rows), N_STATES)
        next_values = REWARDS.astype(float)
        next_values[IS_NONTERMINAL] = DISCOUNT * np.linalg.solve(
            np.eye(len(rows)) - DISCOUNT * matrix[:, IS_NONTERMINAL], matrix @ REWARDS
        )
        values = np.vecdot(transitions, next_values.reshape(-1, N_ACTIONS).T)
        if (values.max(axis=1) - values[rows, greedy]).max() < 1e-12:
            break
        greedy = values.argmax(axis=1)
    action_values = np.zeros((N_STATES, N_ACTIONS))
    action_values[IS_NONTERMINAL] = values.round(TIE_DECIMALS)
    return action_values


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
    probability = np.concatenate(by_diabetes) * IS_NONTERMINAL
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

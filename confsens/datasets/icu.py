"""A large tabular problem, in the shape of the studies of dosing in intensive care."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import scipy

from confsens.api.learn import LearnedPolicy
from confsens.arrays import FloatArray, IntArray
from confsens.data.declaration import logged, pooled
from confsens.datasets.simulation import Simulation, build_table_policy, draw_categories
from confsens.validation import validate_integer

N_SEVERITIES, N_PHENOTYPES, N_DOSES, N_STEPS = 15, 50, 5, 20
N_STATES, N_ACTIONS = N_SEVERITIES * N_PHENOTYPES, N_DOSES**2
_SEVERITIES, _PHENOTYPES = np.divmod(np.arange(N_STATES), N_PHENOTYPES)
_SEVERITY_CHANGES = np.arange(-2, 3)
_PHENOTYPE_PERSISTENCE = 0.5
_POPULATION_SEED = 2018


def icu(n: int, features: int = 0, seed: int = 0) -> Simulation:
    """Simulate up to 20 dosing decisions, with 750 states and 25 actions.

    A state is one of 15 severities and 50 phenotypes, and an action is one of 5 doses
    for each of two drugs. The further the doses are from those that the state needs,
    the faster severity rises. Practice is centred on doses that are often wrong. A stay
    ends with discharge or death, or is cut off at step 20. Its last row has the reward:
    1 for survival, which after a cut-off depends on severity. Nothing is confounded.

    Parameters
    ----------
    n : int
        Number of patients.
    features : int, default 0
        Number of continuous columns ``x1``, ``x2``, ...: noisy measures of the state.
    seed : int, default 0
        Seed of the sample. The population is always the same.

    Returns
    -------
    Simulation
        Its policies are "behaviour", "optimal" (for the first step, and used at all)
        and "cautious", which follows "optimal" at 20% of the decisions. Its default
        model has the true propensities and a pooled table of outcomes. Its data have
        ``patient``, ``step``, ``state``, ``severity``, ``action``, ``reward`` and
        ``probability_0`` to ``probability_24``. `true_value` also takes a learned
        policy that reads only ``state`` and ``severity``.

    References
    ----------
    Komorowski, Celi, Badawi, Gordon and Faisal (2018). The Artificial Intelligence
    Clinician learns optimal treatment strategies for sepsis in intensive care. Only the
    problem's dimensions are theirs.

    Examples
    --------
    >>> study = icu(100)
    >>> round(study.true_value("behaviour"), 2), round(study.true_value("optimal"), 2)
    (0.64, 0.9)
    """
    n = validate_integer("n", n, 1)
    feature_count = validate_integer("features", features, 0)
    rng = np.random.default_rng(validate_integer("seed", seed, 0))
    population = _build_population()
    tables = population.build_policy_tables()
    data = _draw_stays(population, n, rng)
    states = data.state.to_numpy()
    probabilities = {a: f"probability_{a}" for a in range(N_ACTIONS)}
    columns = {x: population.behaviour[states, a] for a, x in probabilities.items()}
    columns |= _draw_features(population, states, feature_count, rng)
    model_arguments = {
        "propensity": logged("action", probabilities),
        "outcome": pooled("reward ~ C(state)"),
        "episode": "patient",
        "time": "step",
        "terminal": True,
    }
    return Simulation(
        pd.concat([data, pd.DataFrame(columns, copy=False)], axis=1),
        {name: build_table_policy(table) for name, table in tables.items()},
        model_arguments,
        partial(population.evaluate_tables, tables),
        population.evaluate_learned_policy,
    )


@dataclass(frozen=True, eq=False)
class _Population:
    """The doses that each state needs, and probabilities by state and action.

    `changes` has a last axis of `_SEVERITY_CHANGES`, and is for those who stay.
    """

    needed_doses: IntArray
    behaviour: FloatArray
    discharge: FloatArray
    death: FloatArray
    changes: FloatArray
    final_survival: FloatArray  # by state, after the cut-off

    def build_policy_tables(self) -> dict[str, FloatArray]:
        action_values = self._compute_action_values(self.final_survival)
        for _ in range(N_STEPS - 1):
            action_values = self._compute_action_values(action_values.max(axis=1))
        optimal = np.eye(N_ACTIONS)[action_values.argmax(axis=1)]
        cautious = 0.8 * self.behaviour + 0.2 * optimal
        return {"behaviour": self.behaviour, "cautious": cautious, "optimal": optimal}

    def evaluate_tables(self, tables: dict[str, FloatArray]) -> dict[str, float]:
        return {name: self._compute_value([t] * N_STEPS) for name, t in tables.items()}

    def evaluate_learned_policy(self, policy: LearnedPolicy) -> float:
        states = pd.DataFrame({"state": np.arange(N_STATES), "severity": _SEVERITIES})
        tables = []
        for step in range(1, N_STEPS + 1):
            decisions = policy.predict(states, step).to_numpy()[:, None]
            table = decisions == np.arange(N_ACTIONS)
            is_deferred = ~table.any(axis=1, keepdims=True)
            tables.append(np.where(is_deferred, self.behaviour, table))
        return self._compute_value(tables)

    def _compute_value(self, tables: list[FloatArray]) -> float:
        """Return the probability of survival under each step's action probabilities."""
        values = self.final_survival
        for table in reversed(tables):
            values = np.vecdot(table, self._compute_action_values(values))
        return float(values.mean())

    def _compute_action_values(self, values: FloatArray) -> FloatArray:
        """Return the probability of survival, given that from each next state."""
        by_severity = values.reshape(N_SEVERITIES, N_PHENOTYPES)
        redrawn = (1 - _PHENOTYPE_PERSISTENCE) * by_severity.mean(axis=1, keepdims=True)
        mixed = _PHENOTYPE_PERSISTENCE * by_severity + redrawn
        severities = _change_severity(_SEVERITIES[:, None], _SEVERITY_CHANGES)
        later = np.matvec(self.changes, mixed[severities, _PHENOTYPES[:, None]])
        return self.discharge + (1 - self.discharge - self.death) * later


def _build_population() -> _Population:
    expit, softmax = scipy.special.expit, scipy.special.softmax
    severities = _SEVERITIES[:, None]
    rng = np.random.default_rng([_POPULATION_SEED, 0])
    needed = rng.integers(N_DOSES - 1, size=(N_PHENOTYPES, 2))[_PHENOTYPES]
    needed += severities > N_SEVERITIES // 2
    rng = np.random.default_rng([_POPULATION_SEED, 1])
    habitual = np.clip(needed + rng.integers(-1, 2, needed.shape), 0, N_DOSES - 1)
    doses = np.column_stack(np.divmod(np.arange(N_ACTIONS), N_DOSES))
    errors = np.linalg.norm(doses - needed[:, None], axis=2)
    drift = 0.45 * errors[..., None] - 0.8
    return _Population(
        needed,
        behaviour=softmax(-np.linalg.norm(doses - habitual[:, None], axis=2), axis=1),
        discharge=np.tile(0.25 * expit(1 - 0.45 * severities), N_ACTIONS),
        death=0.3 * expit(0.4 * severities + 0.3 * errors - 6.5),
        changes=softmax(-((_SEVERITY_CHANGES - drift) ** 2) / 2, axis=2),
        final_survival=expit(2.5 - 0.3 * _SEVERITIES),
    )


def _change_severity(severities: IntArray, changes: IntArray) -> IntArray:
    return np.clip(severities + changes, 0, N_SEVERITIES - 1)


def _draw_stays(
    population: _Population, n: int, rng: np.random.Generator
) -> pd.DataFrame:
    change_table = population.changes.reshape(N_STATES * N_ACTIONS, -1)
    patients, states = np.arange(n), rng.integers(N_STATES, size=n)
    steps = []
    for step in range(1, N_STEPS + 1):
        actions = draw_categories(population.behaviour, states, rng)
        uniform = rng.random(len(states))
        discharge = population.discharge[states, actions]
        rewards = uniform < discharge
        is_staying = uniform > discharge + population.death[states, actions]
        changes = draw_categories(change_table, states * N_ACTIONS + actions, rng)
        phenotypes = np.where(
            rng.random(len(states)) < _PHENOTYPE_PERSISTENCE,
            _PHENOTYPES[states],
            rng.integers(N_PHENOTYPES, size=len(states)),
        )
        severities = _change_severity(_SEVERITIES[states], _SEVERITY_CHANGES[changes])
        next_states = severities * N_PHENOTYPES + phenotypes
        if step == N_STEPS:
            is_alive = rng.random(len(states)) < population.final_survival[next_states]
            rewards |= is_staying & is_alive
        columns = {"patient": patients, "step": step, "state": states}
        columns |= {"severity": _SEVERITIES[states], "action": actions.astype(int)}
        steps.append(pd.DataFrame(columns | {"reward": rewards.astype(int)}))
        patients, states = patients[is_staying], next_states[is_staying]
    return pd.concat(steps).sort_values(["patient", "step"], ignore_index=True)


def _draw_features(
    population: _Population, states: IntArray, count: int, rng: np.random.Generator
) -> dict[str, FloatArray]:
    """Return linear functions of the severity and the needed doses, plus noise."""
    latent = np.column_stack([_SEVERITIES, population.needed_doses])
    latent = (latent - latent.mean(axis=0)) / latent.std(axis=0)
    loadings = np.random.default_rng([_POPULATION_SEED, 2]).normal(size=(count, 3))
    return {
        f"x{index}": rng.normal((latent @ loading)[states])
        for index, loading in enumerate(loadings, start=1)
    }

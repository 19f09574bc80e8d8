"""The result type of the simulators, and the sampling helpers that they share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from confsens.api.learn import LearnedPolicy
from confsens.api.model import DecisionModel
from confsens.arrays import FloatArray, IntArray
from confsens.errors import ConfsensError
from confsens.policies.declarations import from_table
from confsens.policies.evaluation import Policy
from confsens.validation import validate_number


@dataclass(frozen=True, eq=False, repr=False)
class Simulation:
    """A simulated study, with policies whose true values are known.

    Attributes
    ----------
    data : pandas.DataFrame
        The observed data, which exclude the confounder.
    policies : dict of str to Policy
        The policies that the study compares, by name.
    """

    data: pd.DataFrame
    policies: dict[str, Policy]
    _model_arguments: Mapping[str, Any]
    _true_values: Callable[[], Mapping[str, float]]
    _evaluate_learned: Callable[[LearnedPolicy], float] | None = None

    def true_value(self, name: str | LearnedPolicy) -> float:
        """Return a policy's expected return in the population, without simulation.

        Parameters
        ----------
        name : str
            One of the keys of `policies`. For `icu`, it may also be a learned policy.

        Returns
        -------
        float
            The exact value, which depends on neither the sample nor the strength
            of confounding.
        """
        if isinstance(name, LearnedPolicy) and self._evaluate_learned:
            return self._evaluate_learned(name)
        values = self._true_values()
        if not isinstance(name, str) or name not in values:
            valid_names = ", ".join(map(repr, values))
            raise ConfsensError(
                f"Unknown policy name={name!r}. Valid names are {valid_names}."
            )
        return values[name]

    def model(self, **overrides: Any) -> DecisionModel:
        """Build a model of `data` with this study's default formulas.

        Parameters
        ----------
        **overrides
            Arguments of `DecisionModel`, which replace the study's defaults.

        Returns
        -------
        DecisionModel
        """
        arguments: dict[str, Any] = {"data": self.data, **self._model_arguments}
        return DecisionModel(**arguments | overrides)

    def __repr__(self) -> str:
        return f"Simulation({len(self.data):,} rows, policies={list(self.policies)})"


def draw_categories(
    table: FloatArray, rows: IntArray, rng: np.random.Generator
) -> IntArray:
    """Draw a column of `table` with the probabilities in each of its `rows`."""
    uniform, categories = rng.random(len(rows)), np.zeros(len(rows), dtype=np.int8)
    for cumulative in table.cumsum(axis=1).T[:-1]:
        categories += uniform >= cumulative[rows]
    return categories


def compute_tilted_probability(confounding: float) -> float:
    """Validate Γ and return √Γ/(1 + √Γ), whose odds are Γ times its complement's."""
    return 1 / (1 + validate_number("confounding", confounding, 1) ** -0.5)


def build_table_policy(table: FloatArray) -> Policy:
    """Return the policy with the probabilities `table`, of shape (states, actions)."""
    states, actions = np.nonzero(table)
    frame = pd.DataFrame({"state": states, "action": actions})
    frame["probability"] = table[states, actions]
    return from_table(frame, "action", "probability", on="state")

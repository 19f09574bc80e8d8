"""A confounder that acts at every step, so that its bias grows with the horizon."""

import numpy as np
import pandas as pd

from confsens.datasets.simulation import Simulation, compute_tilted_probability
from confsens.policies.declarations import always
from confsens.validation import validate_integer


def compounding(n: int, steps: int, confounding: float, seed: int = 0) -> Simulation:
    """Simulate actions with no effect, whose bias grows with each confounded step.

    An unobserved U is Bernoulli(0.5), and the outcome is U. Each action is 1 with
    probability √Γ/(1 + √Γ) if U = 1 and 1/(1 + √Γ) otherwise. Every policy has value
    0.5, but over T steps an estimate of "always" that ignores U converges to
    Γ^(T/2)/(1 + Γ^(T/2)).

    Parameters
    ----------
    n : int
        Number of episodes.
    steps : int
        Number of decisions in each episode, T.
    confounding : float
        The true Γ of each step; 1 means no confounding.
    seed : int, default 0
        Seed of the simulation's own random generator.

    Returns
    -------
    Simulation
        Its policies are "always" and "never". Its data have a row per decision:
        ``episode``, ``step``, ``action`` and ``outcome`` (0 before the last step).
        Its default model is correctly specified for any number of steps.

    References
    ----------
    Namkoong, Keramati, Yadlowsky and Brunskill (2020). Off-policy policy evaluation
    for sequential decisions under unobserved confounding. Section 3.

    Examples
    --------
    >>> study = compounding(100, steps=3, confounding=4)
    >>> study
    Simulation(300 rows, policies=['always', 'never'])
    >>> study.true_value("always")
    0.5
    """
    n = validate_integer("n", n, 1)
    steps = validate_integer("steps", steps, 1)
    tilted_probability = compute_tilted_probability(confounding)
    rng = np.random.default_rng(validate_integer("seed", seed, 0))

    confounder = rng.integers(2, size=n)
    propensity = np.where(confounder == 1, tilted_probability, 1 - tilted_probability)
    action = rng.random((n, steps)) < propensity[:, None]
    outcome = np.zeros((n, steps), dtype=int)
    outcome[:, -1] = confounder

    data = pd.DataFrame(
        {
            "episode": np.repeat(np.arange(n), steps),
            "step": np.tile(np.arange(1, steps + 1), n),
            "action": action.ravel().astype(int),
            "outcome": outcome.ravel(),
        }
    )
    policies = {"always": always(1), "never": always(0)}
    # The actions are exchangeable given U, so their sum is sufficient for U and a model
    # saturated in the sum is correctly specified.
    model_arguments = {
        "propensity": "action ~ C(cumulative(action))",
        "outcome": "outcome ~ C(cumulative(action))",
        "episode": "episode",
        "time": "step",
        "returns": "final",
    }
    return Simulation(data, policies, model_arguments, _get_true_values)


def _get_true_values() -> dict[str, float]:
    return {"always": 0.5, "never": 0.5}

"""A two-stage trial for minimally verbal children, confounded at its second stage."""

from functools import partial

import numpy as np
import pandas as pd

from confsens.arrays import FloatArray, IntArray
from confsens.datasets.simulation import Simulation, compute_tilted_probability
from confsens.policies.declarations import by_step, rule
from confsens.validation import validate_integer, validate_number

THERAPY, DEVICE = 1, -1
NO_DECISION = 0

AGE_SD = 1.2
MALE_PROPORTION = 0.83
# The groups are mutually exclusive; the remaining 5% are the reference group.
GROUP_PROPORTIONS = {
    "african_american": 0.23,
    "caucasian": 0.48,
    "hispanic": 0.05,
    "asian": 0.19,
}
COVARIATES = ("age", "male", *GROUP_PROPORTIONS)
COVARIATE_MEANS = (0.0, MALE_PROPORTION, *GROUP_PROPORTIONS.values())

# An intercept, then a coefficient for each centred covariate.
WEEK_0_COEFFICIENTS = np.array([29.5, -5.1, -16.3, 0.0, 14.3, -11.8, 0.5])
WEEK_12_COEFFICIENTS = np.array([23.46, 1.4, -3.0, 16.6, 11.1, 6.5, 22.5])
TREND_COEFFICIENTS = np.array([22.758, 1.20, 4.33, 12.33, 4.00, 7.53, 7.47])
CONFOUNDER_EFFECT = 5.0


def autism(
    n: int, confounding: float = 2.0, effect: float = 0.95, seed: int = 0
) -> Simulation:
    """Simulate slow responders in a trial of two communication interventions.

    Children are randomised to behavioural therapy (BLI) or a speech device (AAC).
    At week 12 a clinician either adds the device to therapy or intensifies therapy,
    and is more likely to add it for the children who would benefit. That benefit is
    unobserved. The outcome is the number of utterances at week 36.

    "aac" gives the device throughout and has value 40.93. "adaptive" starts with
    therapy, adds the device, and has value 34.93 + 4 × `effect`. With the defaults it
    has the lower true value but the higher unadjusted estimate. The confounder is the
    worst case, so the lower bound at Γ = `confounding` on step 2 is the true value.

    Parameters
    ----------
    n : int
        Number of children, all of them slow responders.
    confounding : float, default 2.0
        The true Γ of the second decision; 1 means no confounding.
    effect : float, default 0.95
        The mean benefit θ of adding the device. Each child's own is θ ± 5.
    seed : int, default 0
        Seed of the simulation's own random generator.

    Returns
    -------
    Simulation
        Its default model is correctly specified. Its data have a row per child:

        - ``age`` (centred), and the indicators ``male``, ``african_american``,
          ``caucasian``, ``hispanic`` and ``asian``;
        - ``y0``, ``y12``, ``y24``, ``y36``: utterances at those weeks;
        - ``a1``: 1 for therapy, −1 for the device;
        - ``a2``: 1 intensifies therapy, −1 adds the device, and 0 marks the
          children who began with the device and so have no second decision.

    References
    ----------
    Lu, Nahum-Shani, Kasari, Lynch, Oslin, Pelham, Fabiano and Almirall (2016).
    Comparing dynamic treatment regimes using repeated-measures outcomes: modeling
    considerations in SMART studies. Statistics in Medicine 35(10).

    Namkoong, Keramati, Yadlowsky and Brunskill (2020). Off-policy policy evaluation
    for sequential decisions under unobserved confounding.

    Examples
    --------
    >>> study = autism(300)
    >>> round(study.true_value("adaptive"), 2), round(study.true_value("aac"), 2)
    (38.73, 40.93)
    """
    n = validate_integer("n", n, 1)
    tilted_probability = compute_tilted_probability(confounding)
    effect = validate_number("effect", effect)
    rng = np.random.default_rng(validate_integer("seed", seed, 0))

    covariates = _draw_covariates(n, rng)
    design = np.column_stack([np.ones(n), covariates.to_numpy(float) - COVARIATE_MEANS])
    confounder = rng.choice([-CONFOUNDER_EFFECT, CONFOUNDER_EFFECT], size=n)

    a1 = rng.choice([DEVICE, THERAPY], size=n)
    adds_device = rng.random(n) < np.where(
        confounder > 0, tilted_probability, 1 - tilted_probability
    )
    a2 = np.where(a1 == THERAPY, np.where(adds_device, DEVICE, THERAPY), NO_DECISION)

    y0, y12, y24, y36 = _compute_outcomes(
        design, a1, a2, effect + confounder, rng.normal(size=(4, n))
    )
    data = covariates.assign(y0=y0, a1=a1, y12=y12, a2=a2, y24=y24, y36=y36)

    # Both policies share the second-stage rule, which gives a feasible action for
    # either value of a1.
    use_device = rule(f"a1 == {THERAPY}", then=DEVICE, otherwise=NO_DECISION)
    policies = {
        "adaptive": by_step([THERAPY, use_device]),
        "aac": by_step([DEVICE, use_device]),
    }
    # Outcome models are fitted per action and a2 determines a1, so neither is a term.
    baseline = " + ".join([*COVARIATES, "y0"])
    model_arguments = {
        "propensity": ["a1 ~ 1", "a2 ~ a1"],
        "outcome": [f"y36 ~ {baseline}", f"y36 ~ {baseline} + y12"],
    }
    return Simulation(
        data, policies, model_arguments, partial(_compute_true_values, effect)
    )


def _draw_covariates(n: int, rng: np.random.Generator) -> pd.DataFrame:
    group = np.searchsorted(np.cumsum(list(GROUP_PROPORTIONS.values())), rng.random(n))
    age = rng.normal(scale=AGE_SD, size=n)
    indicators = {"male": rng.random(n) < MALE_PROPORTION}
    indicators |= {name: group == i for i, name in enumerate(GROUP_PROPORTIONS)}
    return pd.DataFrame({"age": age, **pd.DataFrame(indicators, dtype=int)})


def _compute_outcomes(
    design: FloatArray,
    a1: IntArray,
    a2: IntArray,
    device_effect: FloatArray | float,
    noise: FloatArray,
) -> tuple[FloatArray, FloatArray, FloatArray, FloatArray]:
    """Return the outcomes of slow responders at weeks 0, 12, 24 and 36."""
    y0 = design @ WEEK_0_COEFFICIENTS + noise[0]
    y12 = design @ WEEK_12_COEFFICIENTS + 0.3 * y0 - a1 + noise[1]
    trend = (
        design @ TREND_COEFFICIENTS
        + 0.2 * y0
        - 1.8 * a1
        - device_effect * (a1 + 1) * a2
    )
    y24 = trend + 0.2 * y12 + noise[2]
    y36 = 2 * trend - 0.6 * y12 + noise[3]
    return y0, y12, y24, y36


def _compute_true_values(effect: float) -> dict[str, float]:
    # The outcome is linear given the actions, so its mean is its value with the centred
    # covariates, the confounder and the noise at zero.
    mean_design_row = np.eye(1, len(WEEK_0_COEFFICIENTS))
    a1, a2 = np.array([THERAPY, DEVICE]), np.array([DEVICE, NO_DECISION])
    *_, (adaptive, aac) = _compute_outcomes(
        mean_design_row, a1, a2, effect, np.zeros(4)
    )
    return {"adaptive": float(adaptive), "aac": float(aac)}

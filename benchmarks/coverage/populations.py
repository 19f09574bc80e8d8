"""Single-step populations whose bounds are computed by quadrature.

In each, x is standard normal and the propensity is expit(x / 2).
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
from scipy import optimize, special, stats

from confsens.arrays import FloatArray, IntArray

NORMAL = stats.norm()
LOGNORMAL = stats.lognorm(1.0)

_NODES, _QUADRATURE_WEIGHTS = special.roots_hermitenorm(80)
_QUADRATURE_WEIGHTS = _QUADRATURE_WEIGHTS / _QUADRATURE_WEIGHTS.sum()


def compute_propensity(x: FloatArray) -> FloatArray:
    return special.expit(x / 2)


@cache
def compute_worst_case_mean(noise: Any, gamma: float) -> float:
    """Return the κ with E[Y − κ] = (Γ − 1) E[(Y − κ)₋]; 1/Γ gives the best case."""

    def evaluate_estimating_equation(kappa: float) -> float:
        shortfall = noise.expect(lambda y: kappa - y, ub=kappa)
        return noise.mean() - kappa - (gamma - 1) * shortfall

    return optimize.brentq(evaluate_estimating_equation, *noise.ppf([1e-6, 1 - 1e-6]))


class Population:
    """A conditional distribution of the outcome y given x and the action a."""

    def sample_outcomes(
        self, x: FloatArray, a: FloatArray, rng: np.random.Generator
    ) -> FloatArray:
        raise NotImplementedError

    def compute_conditional_bound(
        self, x: FloatArray, a: FloatArray | int, gamma: float
    ) -> FloatArray:
        """Return the lower bound on E[Y(a) | x, A ≠ a]."""
        raise NotImplementedError

    def simulate_data(self, n: int, rng: np.random.Generator) -> pd.DataFrame:
        x = rng.normal(size=n)
        a = (rng.random(n) < compute_propensity(x)).astype(int)
        return pd.DataFrame({"x": x, "a": a, "y": self.sample_outcomes(x, a, rng)})

    def compute_bounds(self, a: int, gamma: float) -> FloatArray:
        """Return the sharp bounds on the value of always taking `a`."""
        propensity = compute_propensity(_NODES) if a else 1 - compute_propensity(_NODES)
        observed_part = propensity * self.compute_conditional_bound(_NODES, a, 1)
        return np.array(
            [
                _QUADRATURE_WEIGHTS
                @ (
                    observed_part
                    + (1 - propensity) * self.compute_conditional_bound(_NODES, a, g)
                )
                for g in (gamma, 1 / gamma)
            ]
        )

    def compute_ate_bounds(self, gamma: float) -> FloatArray:
        return self.compute_bounds(1, gamma) - self.compute_bounds(0, gamma)[::-1]

    def compute_observed_mean(self) -> float:
        propensity = compute_propensity(_NODES)
        return _QUADRATURE_WEIGHTS @ (
            propensity * self.compute_conditional_bound(_NODES, 1, 1)
            + (1 - propensity) * self.compute_conditional_bound(_NODES, 0, 1)
        )

    def compute_att_bounds(self, gamma: float) -> FloatArray:
        return (self.compute_observed_mean() - self.compute_bounds(0, gamma)[::-1]) / (
            _QUADRATURE_WEIGHTS @ compute_propensity(_NODES)
        )


@dataclass(frozen=True)
class Continuous(Population):
    """A location-scale outcome, with a mean that is linear in x by default.

    y = intercept + x + a(1 + x/2) + curvature · (x² − 1)
        + exp(heteroscedasticity · x) · noise
    """

    noise: Any = NORMAL
    intercept: float = 0.0
    curvature: float = 0.0
    heteroscedasticity: float = 0.0

    def sample_outcomes(
        self, x: FloatArray, a: FloatArray, rng: np.random.Generator
    ) -> FloatArray:
        return self._compute_outcome(x, a, self.noise.rvs(len(x), random_state=rng))

    def compute_conditional_bound(
        self, x: FloatArray, a: FloatArray | int, gamma: float
    ) -> FloatArray:
        return self._compute_outcome(x, a, compute_worst_case_mean(self.noise, gamma))

    def _compute_outcome(
        self, x: FloatArray, a: FloatArray | int, noise: FloatArray | float
    ) -> FloatArray:
        trend = self.intercept + x + a * (1 + x / 2) + self.curvature * (x**2 - 1)
        return trend + np.exp(self.heteroscedasticity * x) * noise


@dataclass(frozen=True)
class Binary(Population):
    """logit P(y = 1) = log_odds + x/2 + a/2. The worst case divides the odds by Γ."""

    log_odds: float

    def sample_outcomes(
        self, x: FloatArray, a: FloatArray, rng: np.random.Generator
    ) -> FloatArray:
        return (rng.random(len(x)) < self.compute_conditional_bound(x, a, 1)).astype(
            float
        )

    def compute_conditional_bound(
        self, x: FloatArray, a: FloatArray | int, gamma: float
    ) -> FloatArray:
        return special.expit(self.log_odds + x / 2 + a / 2 - np.log(gamma))


@dataclass(frozen=True)
class Counts(Population):
    """y is Poisson with log mean x + a/2."""

    def sample_outcomes(
        self, x: FloatArray, a: FloatArray, rng: np.random.Generator
    ) -> FloatArray:
        return rng.poisson(np.exp(x + a / 2)).astype(float)

    def compute_conditional_bound(
        self, x: FloatArray, a: FloatArray | int, gamma: float
    ) -> FloatArray:
        mean = kappa = np.exp(x + a / 2)
        for _ in range(50):
            # For a Poisson count, E[y; y ≤ k] = mean · P(y ≤ k − 1).
            mass, moment = stats.poisson.cdf([kappa, kappa - 1], mean) * (gamma - 1)
            kappa = mean * (1 + moment) / (1 + mass)
        return kappa


def simulate_clustered(
    sizes: IntArray, by_site: bool, rng: np.random.Generator
) -> pd.DataFrame:
    """Sample `Continuous()` with intraclass correlation 0.3 in x and in the noise.

    With `by_site`, all treatments in a site are assigned from one uniform draw.
    """
    site = np.repeat(np.arange(len(sizes)), sizes)
    site_effects = rng.normal(size=(2, len(sizes)))[:, site]
    x, noise = np.sqrt(0.3) * site_effects + np.sqrt(0.7) * rng.normal(
        size=site_effects.shape
    )
    uniform = rng.random(len(x))
    a = ((uniform[site] if by_site else uniform) < compute_propensity(x)).astype(int)
    y = Continuous().compute_conditional_bound(x, a, 1) + noise
    return pd.DataFrame({"site": site, "x": x, "a": a, "y": y})


def simulate_weighted(n: int, rng: np.random.Generator) -> pd.DataFrame:
    """Sample about `n` rows of `Continuous()`, oversampling y > 0.5 fourfold."""
    data = Continuous().simulate_data(2 * n, rng)
    data["w"] = np.where(data.y > 0.5, 1.25, 5.0)
    return data[rng.random(len(data)) < 1 / data.w]


def simulate_censored(n: int, rng: np.random.Generator) -> pd.DataFrame:
    """Sample `Continuous()` with about 25% of outcomes censored, mostly at low x."""
    data = Continuous().simulate_data(n, rng)
    is_censored = rng.random(n) < special.expit(-1.2 - 0.7 * data.x)
    return data.assign(lost=is_censored.astype(int), y=data.y.mask(is_censored))

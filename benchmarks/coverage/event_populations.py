"""Times to an event, with informative censoring, a competing event and exact risks.

A bound is the risk under the worst confounder that leaves the observed data unchanged.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np
import pandas as pd
from scipy import special

import confsens as cs


def tilt_risk(risk, gamma, side, model):
    """Return the extreme risk of those who took another action. `side` is ±1."""
    if model == "rosenbaum":
        return risk / (risk + (1 - risk) * float(gamma) ** -side)
    limits = risk * float(gamma) ** side, 1 - (1 - risk) * float(gamma) ** -side
    return np.minimum(*limits) if side > 0 else np.maximum(*limits)


@dataclass(frozen=True)
class Cohort:
    """One decision with exponential times, rounded up to `interval` if that is set.

    The three curvatures add x² to a linear predictor, which the formulas then miss.
    """

    interval: float = 0.0
    event_rate: float = 0.1
    propensity_curvature: float = 0.0
    event_curvature: float = 0.0
    censoring_curvature: float = 0.0

    def compute_propensity(self, x):
        return special.expit(0.6 * x + self.propensity_curvature * (x**2 - 1))

    def compute_rates(self, x, a):
        log_risk = 0.7 * x - 0.4 * a + self.event_curvature * (x**2 - 1)
        return self.event_rate * np.exp(log_risk), 0.05 * np.exp(0.4 * x + 0.3 * a)

    def simulate_data(self, n, rng):
        x = rng.uniform(-2, 2, n)
        a = 1 * (rng.random(n) < self.compute_propensity(x))
        log_risk = 0.6 * x + 0.3 * a + self.censoring_curvature * (x**2 - 1)
        rates = np.array([0.08 * np.exp(log_risk), *self.compute_rates(x, a)])
        times = rng.exponential(1 / rates)
        times[0] = np.minimum(times[0], 6)
        cause, failure = 1 + times[1:].argmin(axis=0), times[1:].min(axis=0)
        if self.interval:
            failure, times = (
                np.ceil(t / self.interval) * self.interval for t in (failure, times)
            )
        status = cause * (failure <= times[0])
        return pd.DataFrame(
            {"x": x, "a": a, "time": np.minimum(failure, times[0]), "status": status}
        )

    def compute_risk(
        self, action, times, gamma=1, side=1, model="rosenbaum", is_direct=False
    ):
        nodes, weights = np.polynomial.legendre.leggauss(200)
        x = 2 * nodes[:, None]
        event, competing = self.compute_rates(x, action)
        total = event + competing * (not is_direct)
        risk = event / total * -np.expm1(-total * np.asarray(times))
        share = np.abs(1 - action - self.compute_propensity(x))
        mixed = share * risk + (1 - share) * tilt_risk(risk, gamma, side, model)
        return weights @ mixed / 2


@dataclass(frozen=True)
class Visits:
    """A decision at each step, on a severity of 0 or 1 that treatment lowers.

    With `is_lost_after`, censoring follows the row's outcome and has no column.
    """

    steps: int = 4
    is_lost_after: bool = False

    @staticmethod
    def compute_probabilities(severity, a):
        """Return those of treatment, censoring, competing, the event and relapse."""
        return special.expit(
            np.broadcast_arrays(
                0.8 * severity - 0.4,
                -2.6 + 1.2 * severity - 0.3 * a,
                -3 + 0.8 * severity + 0.3 * a,
                -2.5 + 1.3 * severity - 0.6 * a,
                -0.5 + 1.5 * severity - a,
            )
        )

    def simulate_data(self, n, rng):
        ids, severity, frames = np.arange(n), rng.integers(2, size=n), []
        for t in range(self.steps):
            a = 1 * (rng.random(len(ids)) < self.compute_probabilities(severity, 0)[0])
            chances = self.compute_probabilities(severity, a)[1:]
            lost, competing, event, relapse = rng.random(chances.shape) < chances
            is_censored = lost & (not self.is_lost_after)
            columns = {
                "severity": severity,
                "a": a,
                "lost": 1 * is_censored,
                "competing": np.where(is_censored, np.nan, competing),
                "event": np.where(is_censored | competing, np.nan, event),
            }
            frames.append(pd.DataFrame({"id": ids, "t": t, **columns}))
            stays = ~(lost | competing | event)
            ids, severity = ids[stays], 1 * relapse[stays]
        return pd.concat(frames, ignore_index=True)

    def compute_risk(
        self, action, times, gamma=1, side=1, model="rosenbaum", is_direct=False
    ):
        """Return the risks by dynamic programming, with every step confounded."""
        treated, _, competing, event, relapse = self.compute_probabilities(
            np.arange(2), action
        )
        share, values, risks = np.abs(1 - action - treated), np.zeros(2), []
        for _ in range(self.steps):
            later = values[0] + relapse * (values[1] - values[0])
            risk = (1 - competing * (not is_direct)) * (event + (1 - event) * later)
            values = share * risk + (1 - share) * tilt_risk(risk, gamma, side, model)
            risks.append(values.mean())
        return np.array(risks)[np.asarray(times, dtype=int) - 1]


@dataclass(frozen=True)
class Registry:
    """Monthly records, with a treatment that seldom changes and a moving marker.

    With `has_crossing`, the effects of age and of treatment on the event change sign
    within the first third of the steps.
    """

    steps: int = 36
    event_log_odds: float = -4.6
    has_crossing: bool = False
    terms = "age + sex + score + marker"

    def build_model(self, data, outcome=terms, weights=terms, **options):
        """`outcome` and `weights` are the covariates of those models."""
        return cs.DecisionModel(
            data,
            [f"a ~ {weights}", f"a ~ {weights} + previous"],
            f"event ~ {outcome}",
            episode="id",
            time="t",
            returns="event",
            competing="competing",
            censoring=f"lost ~ {weights} + a",
            **options,
        )

    def compute_hazards(self, t, age, sex, score, marker, a):
        """Return the probabilities of the competing event and of the event."""
        sign = np.clip(1 - 6 * t / self.steps, -1, 1) if self.has_crossing else 1
        log_odds = sign * (0.6 * age - 0.5 * a) + 0.2 * sex + 0.3 * score + 0.5 * marker
        return special.expit([-5.3 + 0.5 * age, self.event_log_odds + log_odds])

    def compute_risk(self, action, times, gamma=1, side=1, **_):
        """Return the risks by simulating a million followers, without confounding."""
        assert gamma == 1
        return _simulate_risks(self, action)[np.asarray(times, dtype=int) - 1]

    def simulate_data(self, n, rng, action=None):
        """With `action`, everyone always takes it and nobody is censored."""
        age, score, marker = rng.normal(size=(3, n))
        people = pd.DataFrame(
            {"id": np.arange(n), "age": age, "sex": rng.integers(2, size=n)}
        ).assign(score=score, marker=marker, previous=0)
        frames = []
        for t in range(self.steps):
            age, sex, score, marker, previous = people.to_numpy()[:, 1:].T
            draws = rng.random((4, len(people)))
            log_odds = 0.4 * marker + 0.2 * age + (8 * previous - 4 if t else 0)
            a = 1 * (draws[0] < special.expit(log_odds))
            lost = draws[1] < special.expit(-4.6 + 0.5 * marker + 0.2 * age)
            if action is not None:
                a, lost = np.full_like(a, action), np.zeros_like(lost)
            competing, event = draws[2:] < self.compute_hazards(
                t, age, sex, score, marker, a
            )
            frames.append(
                people.assign(
                    t=t,
                    a=a,
                    lost=1 * lost,
                    competing=np.where(lost, np.nan, competing),
                    event=np.where(lost | competing, np.nan, event),
                )
            )
            marker = 0.8 * marker - 0.1 * a + 0.6 * rng.normal(size=len(a))
            people = people.assign(marker=marker, previous=a)
            people = people[~(lost | competing | event)]
        return pd.concat(frames, ignore_index=True)


@cache
def _simulate_risks(population, action, n=1_000_000):
    data = population.simulate_data(n, np.random.default_rng(2**31), action)
    return data.groupby("t").event.sum().cumsum().to_numpy() / n

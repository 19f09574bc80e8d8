"""Scenarios for delayed entry. The targets are those of the population at time 0."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
from scipy import special

import confsens as cs
from benchmarks.coverage import events
from benchmarks.coverage.event_populations import Cohort

LAST_ENTRY, STUDY_END = 3, 6


@dataclass(frozen=True)
class LateCohort(Cohort):
    """A cohort that records only those who survive to an entry that depends on x and a.

    With `has_uniform_entry`, the package's model of entry is wrong. With
    `hidden_odds_ratio`, a hidden factor multiplies the odds of treatment by that, and
    the hazard of the event by 3. The risks are then the counterfactual ones.
    """

    interval: float = 0.25
    event_rate: float = 0.15
    censoring_rate: float = 0.08
    has_uniform_entry: bool = False
    hidden_odds_ratio: float = 1.0

    def simulate_entries(self, x, a, rng):
        if self.has_uniform_entry:
            last = LAST_ENTRY * special.expit(1 + x - a)
            return rng.uniform(-0.3 * last, last).clip(0)
        is_late = rng.exponential(size=len(x)) > 0.3 * np.exp(-0.4 * x + 0.5 * a)
        delays = rng.exponential(2 * np.exp(0.5 * x - 0.5 * a))
        return is_late * np.minimum(delays, LAST_ENTRY)

    def round_times(self, times):
        return (
            np.ceil(times / self.interval) * self.interval if self.interval else times
        )

    def compute_hidden_factor(self, u):
        return 3 ** (u - 0.5) if self.hidden_odds_ratio > 1 else 1

    def simulate_data(self, n, rng):
        size = 3 * n
        x, u = rng.uniform(-2, 2, size), rng.integers(2, size=size)
        log_odds = special.logit(self.compute_propensity(x))
        log_odds += (u - 0.5) * np.log(self.hidden_odds_ratio)
        a = 1 * (rng.random(size) < special.expit(log_odds))
        event, competing = self.compute_rates(x, a)
        lost = self.censoring_rate * np.exp(0.6 * x + 0.3 * a)
        rates = np.array([lost, event * self.compute_hidden_factor(u), competing])
        entry, times = self.simulate_entries(x, a, rng), rng.exponential(1 / rates)
        cause, failure = 1 + times[1:].argmin(axis=0), times[1:].min(axis=0)
        entry, lost, failure = map(self.round_times, (entry, times[0], failure))
        end = np.minimum(entry + lost, STUDY_END)
        data = pd.DataFrame({"x": x, "a": a, "entry": entry})
        data = data.assign(
            time=np.minimum(failure, end), status=cause * (failure <= end)
        )
        return data[data.time > data.entry].head(n)

    def compute_risk(self, action, times, *args, **options):
        if self.hidden_odds_ratio == 1:
            return super().compute_risk(action, times, *args, **options)
        rates = self.event_rate * self.compute_hidden_factor(np.arange(2))
        risks = [Cohort(event_rate=r).compute_risk(action, times) for r in rates]
        return np.mean(risks, axis=0)


def build_entry_model(_, data, **options):
    outcome = "Surv(entry, time, status == 1) ~ x"
    return cs.DecisionModel(data, "a ~ x", outcome, competing="status == 2", **options)


build_scenario = partial(
    events.build_scenario, model_options=events.ONE_SPLIT, build_model=build_entry_model
)
UNIFORM, SHORT = LateCohort(has_uniform_entry=True), LateCohort(censoring_rate=0.3)
CONTINUOUS, HIDDEN = LateCohort(interval=0), LateCohort(hidden_odds_ratio=2)
SCENARIOS = [
    build_scenario("entry, dr and tight", LateCohort(), 1000),
    build_scenario("entry, wis", LateCohort(), 1000, [1], estimator="wis"),
    # Its rows at Gamma = 1 ignore the confounder, and must cover too rarely.
    build_scenario("entry, hidden confounder", HIDDEN, 1000),
    build_scenario("wrong entry model, dr", UNIFORM, 1000, [1]),
    build_scenario("short follow-up, wis", SHORT, 1000, [1], estimator="wis"),
    build_scenario("entry, continuous times", CONTINUOUS, 1000),
]

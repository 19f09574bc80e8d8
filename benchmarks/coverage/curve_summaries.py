"""Scenarios for hazard ratios, quantiles and the test of a whole curve.

A test's row is covered where its p-value is at least 0.05. So `covered` is one minus
the size under a null, and one minus the power otherwise.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import optimize, special

import confsens as cs
from benchmarks.coverage.event_populations import Visits
from benchmarks.coverage.events import POLICIES, CurveErrors, build_event_model
from benchmarks.coverage.study import Scenario


@dataclass(frozen=True)
class WeibullCohort:
    """One decision, with Weibull times that are rounded up to any `interval`.

    The treated have the cumulative hazard `hazard_ratio` × `rate` × 3 × (t / 3) **
    `shape`, at x = 0. Failing before one's own median multiplies the odds of treatment
    by `confounding`, which is the worst case at that time.
    """

    hazard_ratio: float = 0.7
    shape: float = 1.0
    rate: float = 0.3
    confounding: float = 1.0
    interval: float = 0.0
    log_odds: float = 0.0
    end: float = 8.0

    def compute_parameters(self, x, a):
        """Return the cumulative hazard at time 3, and the shape."""
        return 3 * self.rate * np.exp(0.4 * x) * self.hazard_ratio**a, self.shape**a

    def simulate_data(self, n, rng):
        x, exposure = rng.uniform(-2, 2, n), rng.exponential(size=n)
        hidden = np.log(self.confounding) * np.sign(np.log(2) - exposure) / 2
        a = 1 * (rng.random(n) < special.expit(self.log_odds + 0.5 * x + hidden))
        hazard, shape = self.compute_parameters(x, a)
        failure = 3 * (exposure / hazard) ** (1 / shape)
        loss = np.minimum(rng.exponential(12 * np.exp(-0.4 * x - 0.3 * a)), self.end)
        if self.interval:
            failure, loss = (
                np.ceil(np.array([failure, loss]) / self.interval) * self.interval
            )
        time, status = np.minimum(failure, loss), 1 * (failure <= loss)
        return pd.DataFrame({"x": x, "a": a, "time": time, "status": status})

    def compute_risk(self, action, time):
        nodes, weights = np.polynomial.legendre.leggauss(50)
        hazard, shape = self.compute_parameters(2 * nodes, action)
        return weights @ -np.expm1(-hazard * (time / 3) ** shape) / 2

    def compute_quantile(self, action, probability):
        time = optimize.brentq(
            lambda t: self.compute_risk(action, t) - probability, 0, 1e3
        )
        return np.ceil(time / self.interval) * self.interval if self.interval else time


def build_model(population, n, seed):
    data = population.simulate_data(n, np.random.default_rng(seed))
    if isinstance(population, Visits):
        return build_event_model(population, data, repeats=1)
    return cs.DecisionModel(data, "a ~ x", "Surv(time, status) ~ x", repeats=1)


def compute_summaries(population, time, probability):
    """Return the true hazard ratio, the treated's quantile, and its difference."""
    if isinstance(population, Visits):
        curves = [
            population.compute_risk(a, range(1, population.steps + 1)) for a in (0, 1)
        ]
        risks = [curve[time - 1] for curve in curves]
        quantiles = [1 + np.searchsorted(curve, probability) for curve in curves]
    else:
        risks = [population.compute_risk(a, time) for a in (0, 1)]
        quantiles = [population.compute_quantile(a, probability) for a in (0, 1)]
    return {
        "hazard ratio": np.log1p(-risks[1]) / np.log1p(-risks[0]),
        "quantile": quantiles[1],
        "difference of quantiles": quantiles[1] - quantiles[0],
    }


def build_summary_scenario(name, population, n, time=3, probability=0.5, **options):
    def run_analysis(seed):
        model = build_model(population, n, seed)

        def estimate_risk(*arguments, **keywords):
            return cs.estimate_risk(model, *arguments, **keywords, **options)

        ratio = estimate_risk(POLICIES, time, 0, scale="hazard_ratio")
        tables = [
            ratio.tidy(),
            estimate_risk(POLICIES[1], time).compute_quantile(probability),
            estimate_risk(POLICIES, time, 0).compute_quantile(probability),
        ]
        return CurveErrors(pd.concat(tables), ratio.diagnostics)

    return Scenario(
        f"{name}, n = {n:,}",
        run_analysis,
        lambda: compute_summaries(population, time, probability),
    )


def build_test_scenario(name, population, n, **options):
    def run_analysis(seed):
        model = build_model(population, n, seed)
        curves = cs.estimate_risk(model, POLICIES, baseline=0, **options)
        table = curves.compute_p_value()
        table = table.assign(lower=table.p_value, upper=table.p_value)
        table = table.assign(ci_lower=0.0, ci_upper=table.p_value)
        table = table.assign(std_error_lower=np.nan, std_error_upper=np.nan)
        return CurveErrors(table, curves.diagnostics)

    return Scenario(f"test, {name}, n = {n:,}", run_analysis, lambda: {"p": 0.05})


WIS = {"estimator": "wis"}
# At time 2 the treated's risk is just below 0.5, and the controls' just above it.
KNIFE_EDGE = WeibullCohort(0.99, rate=0.338, interval=1)
# Few are treated, and the first events are rare.
UNBALANCED = WeibullCohort(1, rate=0.03, log_odds=-1.5, interval=0.25)
SCENARIOS = [
    build_summary_scenario("continuous", WeibullCohort(), 200),
    build_summary_scenario("yearly ties", WeibullCohort(interval=1), 1000),
    build_summary_scenario("ties, risks near 0.5", KNIFE_EDGE, 2000, **WIS),
    build_summary_scenario(
        "median past follow-up", WeibullCohort(end=3.2), 150, time=2, **WIS
    ),
    build_summary_scenario("confounded", WeibullCohort(confounding=2), 200, gamma=2),
    build_summary_scenario(
        "confounded, half-yearly ties",
        WeibullCohort(confounding=2, interval=0.5),
        2000,
        gamma=2,
    ),
    build_summary_scenario("4 steps", Visits(), 1000, probability=0.16, **WIS),
    build_test_scenario("null", WeibullCohort(1, interval=0.5), 400),
    build_test_scenario("null, continuous", WeibullCohort(1), 100, **WIS),
    build_test_scenario("null, few events", UNBALANCED, 300, **WIS),
    build_test_scenario(
        "null, confounded", WeibullCohort(1, confounding=2, interval=0.5), 2000, gamma=2
    ),
    build_test_scenario("crossing hazards", WeibullCohort(1, 1.6, interval=0.5), 400),
]

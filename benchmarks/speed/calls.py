"""Each public call with its defaults, its printed summary and its plot."""

import io
import time
import warnings
from functools import partial

import numpy as np
from matplotlib.figure import Figure
from sklearn.ensemble import HistGradientBoostingRegressor
from threadpoolctl import threadpool_limits

import confsens as cs
from benchmarks.speed import studies
from benchmarks.speed.measure import MAX_RUNS
from benchmarks.tables import print_header, print_row

SIZES = (2_000, 50_000)
ALWAYS_TREAT = cs.always(1)
COIN = cs.stochastic({0: 0.5, 1: 0.5})
FEATURES = f"~ {studies.TERMS}"


def print_call_table():
    print_header("call", *(f"{n:,} rows: call, summary, plot" for n in SIZES))
    for name, (prepare, run) in CALLS.items():
        _time_stages(run, prepare(SIZES[0]))  # loads the libraries
        cells = []
        for size in SIZES:
            # Each run needs its own model, since a model keeps its fits.
            runs = [_time_stages(run, prepare(size))]
            while len(runs) < MAX_RUNS and np.sum(runs) < 1:
                runs.append(_time_stages(run, prepare(size)))
            cells.append(", ".join(f"{seconds:.2f}" for seconds in np.min(runs, 0)))
        print_row(name, *cells)


@threadpool_limits.wrap(limits=1)
def _time_stages(run, inputs):
    """Return the CPU seconds of the call, its printed summary and its drawn plot."""
    times = [time.process_time()]
    with warnings.catch_warnings(action="ignore"):
        result = run(inputs)
        times.append(time.process_time())
        str(result.summary())
        times.append(time.process_time())
        if hasattr(result, "plot"):
            figure = Figure()
            result.plot(figure.subplots())
            figure.savefig(io.BytesIO(), format="raw")
            times.append(time.process_time())
    return np.diff(times)


def _build_single_step_model(n, actions=2):
    return studies.build_single_step_model(studies.simulate_single_step(n, actions))


def _build_binary_model(n):
    data = studies.simulate_single_step(n)
    return studies.build_single_step_model(data.assign(y=data.y > 0))


def _build_long_model(n, steps=5, **options):
    data = studies.simulate_visits(n // steps, steps)
    return studies.build_visits_model(data, **options)


def _build_boosted_model(n):
    outcome = cs.sklearn(f"y {FEATURES}", HistGradientBoostingRegressor(max_iter=20))
    return cs.DecisionModel(studies.simulate_single_step(n), f"a {FEATURES}", outcome)


def _simulate_wide_data(n):
    wide = studies.simulate_visits(n // 3, 3).pivot(index="id", columns="visit")
    return wide.set_axis([f"{name}{t}" for name, t in wide.columns], axis=1)


def _build_wide_model(data):
    propensity = [f"a{t} ~ severity{t} + age0 + site0" for t in range(3)]
    outcome = [f"y2 ~ severity{t} + age0 + site0" for t in range(3)]
    return cs.DecisionModel(data, propensity, outcome)


def _make_value_call(estimator):
    return partial(cs.policy_value, policies=ALWAYS_TREAT, estimator=estimator)


def _make_bounds_call(**options):
    return partial(cs.policy_bounds, policies=ALWAYS_TREAT, **options)


def _make_effect_call(**options):
    return partial(
        cs.treatment_effect, treated=1, control=0, gamma=[1, 1.5, 2, 3], **options
    )


def _make_learning_call(**options):
    return lambda model: cs.learn_policy(model, FEATURES, **options)


def _run_comparison(model):
    return cs.compare_policies(model, cs.rule("x0 > 0", 1, 0))


CALLS = {
    "DecisionModel, one decision": (
        studies.simulate_single_step,
        studies.build_single_step_model,
    ),
    "DecisionModel, 8 actions": (
        partial(studies.simulate_single_step, actions=8),
        studies.build_single_step_model,
    ),
    "DecisionModel, long": (
        lambda n: studies.simulate_visits(n // 5, 5),
        studies.build_visits_model,
    ),
    "DecisionModel, wide": (_simulate_wide_data, _build_wide_model),
    "policy_value, dr": (_build_single_step_model, _make_value_call("dr")),
    "policy_value, dr, 0/1 outcome": (_build_binary_model, _make_value_call("dr")),
    "policy_value, dr, boosted trees": (_build_boosted_model, _make_value_call("dr")),
    **{
        f"policy_value, {estimator}, 20 steps{', pooled' * is_pooled}": (
            partial(_build_long_model, steps=20, is_pooled=is_pooled),
            partial(cs.policy_value, policies=COIN, estimator=estimator),
        )
        for estimator, is_pooled in [
            *((name, False) for name in ("dr", "pdis", "wpdis", "wdr")),
            *((name, True) for name in ("dr", "regression")),
        ]
    },
    "policy_value, ipw": (_build_single_step_model, _make_value_call("ipw")),
    "policy_value, wis": (_build_single_step_model, _make_value_call("wis")),
    "policy_value, regression": (
        _build_single_step_model,
        _make_value_call("regression"),
    ),
    "policy_bounds, tight": (_build_single_step_model, _make_bounds_call()),
    "policy_bounds, tight, 0/1 outcome": (_build_binary_model, _make_bounds_call()),
    "policy_bounds, tight, step 1 of 5": (
        _build_long_model,
        _make_bounds_call(confounded=1),
    ),
    "policy_bounds, tight, 3 steps of 5": (
        _build_long_model,
        _make_bounds_call(confounded=[1, 2, 3]),
    ),
    "policy_bounds, namkoong": (
        _build_single_step_model,
        _make_bounds_call(bound="namkoong"),
    ),
    "policy_bounds, naive": (
        _build_single_step_model,
        _make_bounds_call(bound="naive"),
    ),
    "compare_policies": (_build_single_step_model, _run_comparison),
    "treatment_effect, marginal": (
        _build_single_step_model,
        _make_effect_call(sensitivity_model="marginal"),
    ),
    "treatment_effect, ratio, 0/1 outcome": (
        _build_binary_model,
        _make_effect_call(scale="ratio"),
    ),
    "treatment_effect, ATT": (
        _build_single_step_model,
        _make_effect_call(target="treated"),
    ),
    "treatment_effect, by=": (
        _build_single_step_model,
        _make_effect_call(by="~ x0 + x1"),
    ),
    "benchmark_gamma": (
        _build_single_step_model,
        lambda model: cs.benchmark_gamma(model, ["x0", "x1"]),
    ),
    "check_balance": (_build_single_step_model, lambda m: cs.check_balance(m, 1, 0)),
    "diagnose": (
        _build_single_step_model,
        lambda model: cs.diagnose(model, ALWAYS_TREAT),
    ),
    "learn_policy, q": (_build_single_step_model, _make_learning_call(method="q")),
    "learn_policy, linear": (
        _build_single_step_model,
        _make_learning_call(method="linear"),
    ),
    "learn_policy, tree": (_build_single_step_model, _make_learning_call()),
    "learn_policy, tree, budget": (
        _build_single_step_model,
        _make_learning_call(budget={1: 0.2}),
    ),
    "learn_policy, stationary tree": (
        _build_long_model,
        partial(cs.learn_policy, features="~ severity + age", stationary=True),
    ),
    "learn_policy, robust tree": (
        _build_single_step_model,
        _make_learning_call(gamma=2, defer=True),
    ),
}

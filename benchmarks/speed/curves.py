"""The cost of risk curves, up to the printed summary."""

from functools import partial

import numpy as np
import patsy
from causaldata import nhefs
from sklearn.linear_model import LinearRegression, LogisticRegression
from statsmodels.discrete.discrete_model import Logit

import confsens as cs
from benchmarks.coverage.event_populations import Cohort, Registry, Visits
from benchmarks.coverage.events import POLICIES, build_event_model
from benchmarks.speed import studies
from benchmarks.speed.measure import WARM_UP_SIZE, measure_job
from benchmarks.tables import print_header, print_row

GAMMAS = [1, 1.5, 2, 3]
COVARIATES = """sex + race + age + I(age**2) + education + exercise + active + wt71
    + I(wt71**2) + smokeintensity + I(smokeintensity**2) + smokeyrs + I(smokeyrs**2)"""


def load_nhefs():
    data = nhefs.load_pandas().data
    month = (data.yrdth - 83) * 12 + data.modth
    return data.assign(months=month.where(data.death == 1, 120).astype(int))


def summarize_curves(model, **options):
    result = cs.estimate_risk(model, POLICIES, **options)
    result.summary().as_text()
    return result.tidy().estimate.iloc[-1]


def prepare_nhefs_curves(_):
    data, outcome = load_nhefs(), f"Surv(months, death) ~ {COVARIATES}"
    return lambda: summarize_curves(
        cs.DecisionModel(data, f"qsmk ~ {COVARIATES}", outcome),
        times=range(1, 121),
        gamma=GAMMAS,
    )


def prepare_pooled_logistic(includes_design, _):
    people = load_nhefs()
    data = people.loc[people.index.repeat(people.months)]
    data = data.assign(t=data.groupby(level=0).cumcount()).reset_index()
    data["event"] = data.death * (data.t == data.months - 1)
    build_design = partial(
        patsy.dmatrices, f"event ~ qsmk * (t + I(t**2)) + {COVARIATES}", data
    )
    design = build_design()

    def run_job():
        arrays = map(np.asarray, build_design() if includes_design else design)
        return Logit(*arrays).fit(disp=False).params[0]

    return run_job


def prepare_cohort(n):
    """Use continuous times, a competing event and 10 more covariates."""
    rng = np.random.default_rng(0)
    noise = {name: rng.normal(size=n) for name in studies.COVARIATES}
    data, terms = Cohort().simulate_data(n, rng).assign(**noise), f"x + {studies.TERMS}"
    formulas = f"a ~ {terms}", f"Surv(time, status == 1) ~ {terms}"
    return lambda: summarize_curves(
        cs.DecisionModel(data, *formulas, competing="status == 2"), gamma=GAMMAS
    )


def prepare_steps(steps, n):
    population = Visits(steps)
    data = population.simulate_data(n, np.random.default_rng(0))
    return lambda: summarize_curves(
        build_event_model(population, data), gamma=GAMMAS, confounded="all"
    )


def prepare_registry(steps, gamma, n):
    population = Registry(steps if n > WARM_UP_SIZE else 3)
    data = population.simulate_data(n, np.random.default_rng(0))
    return lambda: summarize_curves(
        population.build_model(data), gamma=gamma, confounded="all"
    )


def prepare_cleverly_curves(steps, n):
    """Spare cleverly the reshaping, earlier lags and the competing event's curves."""
    from cleverly import CausalStudy, LongitudinalTreatment, RegimeMean

    steps = steps if n > WARM_UP_SIZE else 3
    data = Registry(steps).simulate_data(n, np.random.default_rng(0))
    data["observed"] = 1 * ((data.lost == 0) & (data.competing == 0))
    variables, baseline = ["marker", "a", "observed", "event"], ["age", "sex", "score"]
    wide = data.pivot(index="id", columns="t", values=variables)
    wide.columns = [f"{name}{t}" for name, t in wide.columns]
    wide = wide.join(data[data.t == 0].set_index("id")[baseline])
    markers, actions, observed, events = (
        [f"{name}{t}" for t in range(steps)] for name in variables
    )

    def run_job():
        design = LongitudinalTreatment(
            outcome=events,
            treatment=actions,
            baseline=baseline,
            time_varying=[[name] for name in markers],
            censoring=observed,
            markov_order=1,
        )
        CausalStudy(wide, design=design).identify(
            RegimeMean({"always": 1, "never": 0})
        ).estimate(
            outcome_learner=LogisticRegression(C=1.0),
            pseudo_learner=LinearRegression(),
            treatment_learner=LogisticRegression(C=1.0),
            censoring_learner=LogisticRegression(C=1.0),
            cross_fit=False,
            random_state=0,
        ).summary()

    return run_job


def print_sweep_tables():
    jobs = {"two curves": 1, "with bounds at two Γ": [1.2, 1.5]}
    peer = measure_job(partial(prepare_cleverly_curves, 36), 10_000)
    print_header("10,000 people, 36 months", "time, memory", "times faster")
    print_row("cleverly, without cross-fitting", str(peer), "")
    for name, gamma in jobs.items():
        own = measure_job(partial(prepare_registry, 36, gamma), 10_000)
        print_row(name, str(own), f"{peer.seconds / own.seconds:.1f}")
    print()
    print_header("100,000 people, 60 months", "time, memory")
    for name, gamma in jobs.items():
        print_row(name, str(measure_job(partial(prepare_registry, 60, gamma), 100_000)))


def print_curve_tables():
    own = measure_job(prepare_nhefs_curves, 0)
    print_header("NHEFS", "time, memory", "times as long")
    print_row("all curves, bounds and bands", str(own), "")
    for name, includes_design in (("from the frame", True), ("from arrays", False)):
        peer = measure_job(partial(prepare_pooled_logistic, includes_design), 0)
        print_row(
            f"one pooled logistic fit, {name}",
            str(peer),
            f"{peer.seconds / own.seconds:.1f}",
        )
    print()
    print_header("curves", "episodes", "time, memory")
    for n in (10_000, 100_000, 1_000_000):
        print_row("Surv", f"{n:,}", str(measure_job(prepare_cohort, n)))
    for steps in (4, 8):
        print_row(
            f"{steps} steps",
            "20,000",
            str(measure_job(partial(prepare_steps, steps), 20_000)),
        )

"""The cost of each sensitivity model, against the doubly robust value and a peer."""

from functools import partial
from itertools import product
from unittest import mock

from sklearn.linear_model import LinearRegression, LogisticRegression

import confsens as cs
from benchmarks.speed import studies
from benchmarks.speed.measure import measure_job
from benchmarks.tables import print_header, print_row

FIXED_KNOT_COUNT = 48
NAMES = ("marginal", "rosenbaum")


def prepare_all_confounded(name, steps, n, kind="persistent"):
    """Bound a stochastic policy at one strength. With `name=None`, only value it."""
    data, policy = studies.simulate_visits(n, steps), cs.stochastic({0: 0.5, 1: 0.5})

    @mock.patch(
        "confsens.sensitivity.thresholds.count_knots", lambda *_: FIXED_KNOT_COUNT
    )
    def run_job():
        model = studies.build_visits_model(data)
        if name is None:
            return cs.policy_value(model, policy).tidy().estimate[0]
        options = {"sensitivity_model": name, "confounder_type": kind}
        return cs.policy_bounds(model, policy, 1.2, "all", **options).tidy().lower[0]

    return run_job


def prepare_icu_bound(name, policy_name, n):
    """Bound a memoryless confounder at one strength, or with `name=None` value only."""
    study = cs.datasets.icu(n)
    policy = study.policies[policy_name]

    def run_job():
        if name is None:
            return len(str(cs.policy_value(study.model(), policy).summary()))
        options = {"sensitivity_model": name, "confounder_type": "memoryless"}
        result = cs.policy_bounds(study.model(), policy, 1.5, "all", **options)
        return len(str(result.summary()))

    return run_job


def prepare_marginal_effect(n):
    data = studies.simulate_linear_effect(n)

    def run_job():
        model = studies.build_single_step_model(data)
        result = cs.treatment_effect(model, 1, 0, gamma=2, sensitivity_model="marginal")
        str(result.summary())
        return result.tidy().eval("upper - lower")[0] / 2

    return run_job


def prepare_cleverly_effect(n):
    from cleverly import ATE, CausalStudy, PointTreatment

    data = studies.simulate_linear_effect(n)

    def run_job():
        design = PointTreatment(
            outcome="y", treatment="a", adjustment=tuple(studies.COVARIATES)
        )
        result = (
            CausalStudy(data, design=design)
            .identify(ATE(reference=0))
            .estimate(
                outcome_learner=LinearRegression(),
                # cleverly 0.1.7 reads C, whose default is no longer a number.
                treatment_learner=LogisticRegression(C=1.0),
                n_folds=5,
                q_bounds=(data.y.min() - 1, data.y.max() + 1),
                random_state=0,
            )
        )
        (row,) = result.sensitivity.marginal_bounds(2.0).rows
        return (row.upper - row.lower) / 2

    return run_job


JOBS = [
    *(
        (f"marginal effect, {n:,} rows", n, prepare_marginal_effect)
        for n in (2_000, 5_000)
    ),
    *(
        (
            f"{name}, 20 confounded steps",
            20_000,
            partial(prepare_all_confounded, name, 20),
        )
        for name in NAMES
    ),
]


def print_step_tables():
    def measure_steps(name, steps, n, kind="persistent"):
        job = partial(prepare_all_confounded, name, steps, kind=kind)
        return measure_job(job, n, 100)

    print_header("model", "5 steps", "50 steps", "ratio", "20 steps", "times dr")
    baseline = measure_steps(None, 20, 20_000)
    for kind, name in product(("persistent", "memoryless"), NAMES):
        short, long = (measure_steps(name, steps, 5_000, kind) for steps in (5, 50))
        large = measure_steps(name, 20, 20_000, kind)
        print_row(
            f"{name}, {kind}",
            str(short),
            str(long),
            f"{long.seconds / short.seconds:.1f}",
            str(large),
            f"{large.seconds / baseline.seconds:.1f}",
        )
    print()
    print_header("policy", "dr", *(f"{name}, times dr" for name in NAMES))
    for policy_name in ("optimal", "cautious"):
        value, *bounds = (
            measure_job(partial(prepare_icu_bound, name, policy_name), 20_000, 3_000)
            for name in (None, *NAMES)
        )
        ratios = (f"{each.seconds / value.seconds:.1f}" for each in bounds)
        print_row(policy_name, str(value), *ratios)


def print_model_tables():
    print_header("rows", "confsens", "cleverly", "times faster", "half-widths")
    for n in (2_000, 5_000, 20_000):
        own = measure_job(prepare_marginal_effect, n)
        peer = measure_job(prepare_cleverly_effect, n, 200)
        print_row(
            f"{n:,}",
            str(own),
            str(peer),
            f"{peer.seconds / own.seconds:.0f}",
            f"{own.result:.4f}, {peer.result:.4f}",
        )

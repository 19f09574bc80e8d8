"""Each stage's share of the CPU time of an effect with bounds and its summary."""

import time
import warnings
from collections import Counter
from contextlib import ExitStack
from pkgutil import resolve_name
from unittest import mock

from threadpoolctl import threadpool_limits

from benchmarks.speed import jobs
from benchmarks.speed.measure import TIME_BUDGET_SECONDS, WARM_UP_SIZE
from benchmarks.tables import print_header, print_row

SIZES = (20_000, 1_000_000)
REST = "bootstrap, basis check, critical Γ and the rest"
# A stage's time excludes that of the stages that its function calls.
STAGES = {
    "solving the ℓ_Γ programs": (
        "confsens.sensitivity.rosenbaum.solve_expectile_problems"
    ),
    "the bounds' scores": ("confsens.sensitivity.tight._add_worst_cases"),
    "outcome models, with hinge terms": "confsens.estimators.outcome_based.cross_fit",
    "reading the frame, and the propensity model": (
        "benchmarks.speed.studies.build_single_step_model"
    ),
    "the nuisance fits' part of the standard error": (
        "confsens.estimators.outcome_based.list_pass_corrections"
    ),
    "overlap": "confsens.api.analysis.Inputs.diagnose_overlap",
    "balance": "confsens.api.analysis.Inputs.measure_balance",
}


def print_stage_table():
    print_header(
        "stage of the effect with 4 values of Γ", *(f"{n:,} rows" for n in SIZES)
    )
    by_size = list(map(_measure_stages, SIZES))
    for stage in (*STAGES, REST):
        print_row(stage, *(f"{each[stage] / each.total():.0%}" for each in by_size))


@threadpool_limits.wrap(limits=1)
def _measure_stages(size):
    seconds, callers = Counter(), []

    def add_timer(stage, function):
        def run_timed(*arguments, **options):
            callers.append(stage)
            start = time.process_time()
            result = function(*arguments, **options)
            elapsed = time.process_time() - start
            seconds[callers.pop()] += elapsed
            if callers:
                seconds[callers[-1]] -= elapsed
            return result

        return run_timed

    with warnings.catch_warnings(action="ignore"), ExitStack() as stack:
        jobs.prepare_effect_with_bounds(WARM_UP_SIZE)()
        run_job = add_timer(REST, jobs.prepare_effect_with_bounds(size))
        for stage, name in STAGES.items():
            stack.enter_context(mock.patch(name, add_timer(stage, resolve_name(name))))
        while seconds.total() < TIME_BUDGET_SECONDS:
            run_job()
    return seconds

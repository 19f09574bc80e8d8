"""Print speed tables: python -m benchmarks.speed [table ...]."""

import argparse
from functools import cache

from benchmarks.speed import (
    calls,
    curves,
    jobs,
    models,
    peers,
    scripts,
    sequential,
    stages,
    wide_inputs,
)
from benchmarks.speed.measure import measure_job
from benchmarks.tables import print_header, print_row

DOUBLEML = ("DoubleML", peers.prepare_doubleml_effect)
PEER_JOBS = [
    *(
        ("effect, 4 values of Γ", n, jobs.prepare_effect_with_bounds, *DOUBLEML)
        for n in (2_000, 20_000, 100_000, 1_000_000)
    ),
    *(
        ("the same, with 5 folds", n, jobs.prepare_effect_with_five_folds, *DOUBLEML)
        for n in (100_000, 1_000_000)
    ),
    *(
        (
            "the same, critical Γ beyond them",
            n,
            jobs.prepare_large_effect,
            "DoubleML",
            peers.prepare_doubleml_large_effect,
        )
        for n in (100_000, 1_000_000)
    ),
    *(
        ("effect, 4 values of Λ", n, jobs.prepare_marginal_effect, *DOUBLEML)
        for n in (100_000, 1_000_000)
    ),
    (
        "doubly robust effect",
        1_000_000,
        jobs.prepare_effect,
        "EconML",
        peers.prepare_econml_effect,
    ),
    (
        "depth-2 policy",
        1_000_000,
        jobs.prepare_policy_learning,
        "EconML",
        peers.prepare_econml_tree,
    ),
    (
        "exact depth-2 search",
        100_000,
        jobs.prepare_tree_search,
        "pystreed",
        peers.prepare_pystreed_tree,
    ),
]
# Each has a name, a size, and a smaller size for the warm-up.
SCALING_JOBS = [
    ("rows: effect, 4 values of Γ", 100_000, 1_000, jobs.prepare_effect_with_bounds),
    ("episodes: sepsis, 12 values of Γ", 10_000, 1_000, jobs.prepare_sepsis_sweep),
    ("episodes: 3 confounded steps", 6_000, 300, jobs.prepare_three_confounded_steps),
    ("decisions, in 5,000 episodes", 50_000, 1_000, jobs.prepare_long_horizon),
    ("actions: `dr`, 1,500 episodes of 20 steps", 5, 2, jobs.prepare_many_actions),
]


def print_peer_table():
    print_header("job", "rows", "confsens", "peer", "times faster", "results")
    measure_peer = cache(measure_job)
    for name, n, job, peer, peer_job in PEER_JOBS:
        measurement, peer_measurement = measure_job(job, n), measure_peer(peer_job, n)
        print_row(
            name,
            f"{n:,}",
            str(measurement),
            f"{peer}: {peer_measurement}",
            f"{peer_measurement.seconds / measurement.seconds:.1f}",
            f"{measurement.result:.4f}, {peer_measurement.result:.4f}",
        )
    own, peer = scripts.measure_scripts()
    print_row(
        "whole script",
        "2,000",
        f"{own:.2f} s",
        f"DoubleML: {peer:.2f} s",
        f"{peer / own:.1f}",
        "",
    )


def print_scaling_table():
    print_header("job", "size", "at that size", "at ten times", "time ratio")
    for name, n, warm_up_size, job in SCALING_JOBS:
        small, large = (measure_job(job, size, warm_up_size) for size in (n, 10 * n))
        ratio = large.seconds / small.seconds
        print_row(name, f"{n:,}", str(small), str(large), f"{ratio:.1f}")


def print_demanding_table():
    print_header("job", "size", "time, memory")
    for name, n, job in [*wide_inputs.JOBS, *sequential.JOBS]:
        print_row(name, f"{n:,}", str(measure_job(job, n)))
    measurement = measure_job(jobs.prepare_many_actions, 25, 2)
    print_row("`dr`, 25 actions, 20 steps", "1,500", str(measurement))


TABLES = {
    "peers": print_peer_table,
    "scaling": print_scaling_table,
    "demanding": print_demanding_table,
    "steps": models.print_step_tables,
    "models": models.print_model_tables,
    "curves": curves.print_curve_tables,
    "sweep": curves.print_sweep_tables,
    # Last, because they run in this process, whose peak memory the workers inherit.
    "calls": calls.print_call_table,
    "stages": stages.print_stage_table,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "tables", nargs="*", help=f"of {', '.join(TABLES)}; default all"
    )
    for table in parser.parse_args().tables or TABLES:
        TABLES[table]()

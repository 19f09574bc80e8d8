"""Measures a job's CPU time and peak memory in a new single-threaded process."""

import multiprocessing
import os
import resource
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

WARM_UP_SIZE = 1_000
TIME_BUDGET_SECONDS = 3
MAX_RUNS = 5


@dataclass(frozen=True)
class Measurement:
    seconds: float
    megabytes: float
    result: float | None

    def __str__(self):
        decimals = 3 if self.seconds < 1 else 2
        return f"{self.seconds:.{decimals}f} s, {self.megabytes:,.0f} MB"


def measure_job(job, size, warm_up_size=WARM_UP_SIZE):
    """Measure the function returned by `job(size)`, which prepares the data.

    That function returns a number, or a callable that computes one after timing ends.
    """
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_measure_in_worker, job, size, warm_up_size).result()


def _measure_in_worker(job, size, warm_up_size):
    warnings.simplefilter("ignore")
    job(warm_up_size)()  # warm up, to exclude lazy imports from the timing
    run, times = job(size), []
    while len(times) < MAX_RUNS and sum(times) < TIME_BUDGET_SECONDS:
        start = time.process_time()
        result = run()
        times.append(time.process_time() - start)
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return Measurement(min(times), megabytes, result() if callable(result) else result)

import io
import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import joblib
import numpy as np
import pandas as pd
import pytest
import sklearn
import threadpoolctl
from distributed import Client, LocalCluster, get_task_stream

import confsens as cs
from confsens import parallel


@pytest.fixture(scope="module")
def run_analyses():
    """Return a function of `n_jobs` that runs a Γ grid and a refit bootstrap."""
    simulation = cs.datasets.autism(1_500)

    def squash_values(x):  # local, so the standard pickle module cannot serialise it
        return np.tanh(x / 50)

    data = simulation.data.assign(z=np.linspace(-90, 90, len(simulation.data)))
    models = (
        simulation.model(),
        cs.DecisionModel(data, "a1 ~ squash_values(z)", "y36 ~ z"),
    )

    def run_with_jobs(n_jobs):
        grid = cs.policy_bounds(
            models[0], simulation.policies, np.linspace(1, 3, 20), 2, n_jobs=n_jobs
        )
        refits = cs.policy_bounds(
            models[1], cs.always(1), 2, bound="namkoong", n_boot=39, n_jobs=n_jobs
        )
        return pd.concat([grid.tidy(), refits.tidy()])

    return run_with_jobs


@pytest.fixture(scope="module")
def serial(run_analyses):
    return run_analyses(1)


def test_results_are_independent_of_n_jobs(run_analyses, serial):
    pd.testing.assert_frame_equal(serial, run_analyses(2), check_exact=True)


@pytest.mark.slow
def test_dask_backend_uses_all_workers_and_matches_serial(run_analyses, serial):
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        ) as cluster,
        Client(cluster),
        get_task_stream() as stream,
        joblib.parallel_config(backend="dask"),
    ):
        distributed_result = run_analyses(-1)
    pd.testing.assert_frame_equal(serial, distributed_result, check_exact=True)
    assert len({task["worker"] for task in stream.data}) == 2


@pytest.mark.parametrize("progress", [True, False])
def test_progress_option_controls_progress_bar(progress, capsys):
    simulation = cs.datasets.compounding(200, steps=1, confounding=2)
    cs.policy_value(
        simulation.model(),
        cs.always(1),
        "wis",
        n_boot=19,
        bootstrap="refit",
        progress=progress,
    )
    assert ("bootstrap" in capsys.readouterr().err) == progress


def test_default_progress_bar_skips_redirected_stream(capsys, monkeypatch):
    monkeypatch.setattr(parallel, "_PROGRESS_DELAY_SECONDS", 0)
    list(parallel.ParallelConfig(progress=None).map_jobs(abs, range(5), "jobs"))
    assert not capsys.readouterr().err


@pytest.mark.parametrize("backend", ["loky", "threading"])
def test_workers_share_sklearn_configuration(backend):
    with sklearn.config_context(working_memory=77), joblib.parallel_config(backend):
        configs = parallel.ParallelConfig(2).map_jobs(
            lambda _: sklearn.get_config(), range(2), "jobs"
        )
        assert [config["working_memory"] for config in configs] == [77, 77]


def test_jobs_run_with_one_blas_thread():
    (libraries,) = parallel.ParallelConfig().map_jobs(
        lambda _: threadpoolctl.threadpool_info(), [0], "jobs"
    )
    assert {x["num_threads"] for x in libraries if x["user_api"] == "blas"} == {1}


def test_threaded_solves_leave_warning_filters_unchanged():
    model = cs.datasets.compounding(600, steps=1, confounding=2).model()
    cs.policy_bounds(model, cs.always(1), 2, n_boot=0)  # imports may add filters
    expected = list(warnings.filters)
    with joblib.parallel_config("threading"):
        cs.policy_bounds(model, cs.always(1), 2, n_boot=8, bootstrap="refit", n_jobs=2)
    assert warnings.filters == expected


THREADED_SCRIPT = """
import signal, sys, threading, time
from concurrent.futures import ThreadPoolExecutor
import threadpoolctl
import confsens as cs
from confsens.parallel import ParallelConfig

model = cs.datasets.compounding(300, steps=1, confounding=2).model(repeats=1)
def solve_programs(_=None):
    cs.policy_bounds(model, cs.always(1), 2, solver="cvxpy-full", n_boot=0)
solve_programs()

# The first job starts before the second, and ends before it.
first_started, second_started, first_ended = (threading.Event() for _ in range(3))
def run_first():
    job = lambda _: (first_started.set(), second_started.wait(30))
    list(ParallelConfig().map_jobs(job, [0], "jobs"))
    first_ended.set()
def run_second():
    first_started.wait(30)
    job = lambda _: (second_started.set(), first_ended.wait(30))
    list(ParallelConfig().map_jobs(job, [0], "jobs"))
def run_short_jobs(_):
    list(ParallelConfig().map_jobs(abs, range(100), "jobs"))
def count_blas_threads():
    libraries = threadpoolctl.threadpool_info()
    return {x["num_threads"] for x in libraries if x["user_api"] == "blas"}

# Only one living thread may set OpenBLAS's limit, so a temporary thread sets it here.
for library in threadpoolctl.ThreadpoolController().lib_controllers:
    worker = threading.Thread(target=library.set_num_threads, args=[2])
    worker.start(), worker.join()
with ThreadPoolExecutor(4) as pool:
    list(pool.map(lambda run: run(), [run_first, run_second]))
    list(pool.map(solve_programs, range(8)))
    sys.setswitchinterval(1e-4)  # so that jobs start while others restore the limit
    list(pool.map(run_short_jobs, range(8)))
print(count_blas_threads())
try:
    signal.raise_signal(signal.SIGINT)
    time.sleep(1)
except KeyboardInterrupt:
    print("interrupted")
"""


def test_threaded_calls_leave_blas_threads_and_interrupts_unchanged():
    output = subprocess.check_output([sys.executable, "-c", THREADED_SCRIPT], text=True)
    assert output.split() == ["{2}", "interrupted"]


def test_package_never_replaces_the_warning_filters():
    sources = Path(cs.__file__).parent.rglob("*.py")
    assert not [path for path in sources if "catch_warnings(" in path.read_text()]


def test_default_progress_bar_shows_in_a_notebook(monkeypatch):
    class OutStream(io.StringIO):
        """Like ipykernel's stream, it is not a terminal."""

    monkeypatch.setattr(parallel, "_PROGRESS_DELAY_SECONDS", 0)
    iostream = SimpleNamespace(OutStream=OutStream)
    monkeypatch.setitem(sys.modules, "ipykernel.iostream", iostream)
    monkeypatch.setattr(sys, "stderr", stream := OutStream())
    list(parallel.ParallelConfig(progress=None).map_jobs(abs, range(5), "jobs"))
    assert "jobs" in stream.getvalue()


@pytest.mark.parametrize("progress", [None, True])
def test_jobs_run_without_a_standard_error_stream(progress, monkeypatch):
    monkeypatch.setattr(sys, "stderr", None)
    results = parallel.ParallelConfig(progress=progress).map_jobs(abs, [-1], "jobs")
    assert list(results) == [1]


def test_jobs_run_on_a_backend_without_generators():
    with joblib.parallel_config("multiprocessing"):
        assert list(parallel.ParallelConfig().map_jobs(abs, [-1, -2], "jobs")) == [1, 2]

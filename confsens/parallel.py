"""Parallel execution with joblib, and progress bars with tqdm."""

import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from threading import Lock
from typing import Any

from joblib import Parallel, delayed
from joblib.parallel import get_active_backend
from threadpoolctl import get_cached_controller
from tqdm import tqdm

_PROGRESS_DELAY_SECONDS = 3
_BLAS_LOCK = Lock()


@dataclass(frozen=True)
class ParallelConfig:
    """The `n_jobs` and `progress` arguments. `progress=None` delays the bar."""

    n_jobs: int = 1
    progress: bool | None = False

    def map_jobs[Job, Result](
        self, function: Callable[[Job], Result], jobs: Sequence[Job], label: str
    ) -> Iterator[Result]:
        """Return an iterator over `function(job)` for each job, in order."""
        # sklearn.utils.parallel would import scikit-learn, and it calls catch_warnings,
        # which is not thread-safe.
        sklearn = sys.modules.get("sklearn")
        config = sklearn.get_config() if sklearn else None
        is_lazy = get_active_backend()[0].supports_return_generator
        parallel = Parallel(self.n_jobs, return_as="generator" if is_lazy else "list")
        return iter(
            tqdm(
                parallel(delayed(_run_job)(function, job, config) for job in jobs),
                desc=label,
                total=len(jobs),
                disable=not self._shows_progress(),
                delay=0 if self.progress else _PROGRESS_DELAY_SECONDS,
                leave=False,
            )
        )

    def _shows_progress(self) -> bool:
        """By default, show the bar in a terminal or a notebook, but not in a log."""
        if sys.stderr is None:
            return False
        if self.progress is None:
            # tqdm.auto detects notebooks too, but warns in those without ipywidgets.
            iostream = sys.modules.get("ipykernel.iostream")
            if iostream and isinstance(sys.stderr, iostream.OutStream):
                return True
            return sys.stderr.isatty()
        return self.progress


class _SerialConfig(ParallelConfig):
    """Runs nested jobs in the calling worker, without joblib's overhead."""

    def map_jobs[Job, Result](
        self, function: Callable[[Job], Result], jobs: Sequence[Job], label: str
    ) -> Iterator[Result]:
        return map(function, jobs)


SERIAL = _SerialConfig()


def _run_job[Job, Result](
    function: Callable[[Job], Result], job: Job, sklearn_config: dict[str, Any] | None
) -> Result:
    with _limit_blas_threads(), ExitStack() as stack:
        # A job that uses scikit-learn has imported it, at the latest when unpickled.
        if sklearn_config and (sklearn := sys.modules.get("sklearn")):
            stack.enter_context(sklearn.config_context(**sklearn_config))
        return function(job)


@contextmanager
def _limit_blas_threads() -> Generator[None]:
    """Run BLAS on one thread, since the thread count changes its rounding errors.

    The limit is process-wide, so a job that recorded another job's limit would later
    restore a 1. Hence the lock, and only libraries without a limit are selected.
    """
    limits = ExitStack()
    with _BLAS_LOCK:
        blas = get_cached_controller().select(user_api="blas")
        if paths := [x.filepath for x in blas.lib_controllers if x.num_threads > 1]:
            limits.enter_context(blas.select(filepath=paths).limit(limits=1))
    try:
        yield
    finally:
        with _BLAS_LOCK:
            limits.close()

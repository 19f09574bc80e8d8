"""Parallel execution with joblib, and progress bars with tqdm."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from joblib import Parallel, delayed
from threadpoolctl import get_cached_controller
from tqdm import tqdm

_PROGRESS_DELAY_SECONDS = 3


@dataclass(frozen=True)
class ParallelConfig:
    """The `n_jobs` and `progress` arguments. `progress=None` delays the bar."""

    n_jobs: int = 1
    progress: bool | None = False

    def map_jobs[Job, Result](
        self, function: Callable[[Job], Result], jobs: Sequence[Job], label: str
    ) -> Iterator[Result]:
        """Return an iterator over `function(job)` for each job, in order."""
        parallel = Parallel(self.n_jobs, return_as="generator")
        # sklearn.utils.parallel would import scikit-learn, and it calls catch_warnings,
        # which is not thread-safe.
        sklearn = sys.modules.get("sklearn")
        config = sklearn.get_config() if sklearn else None
        return iter(
            tqdm(
                parallel(delayed(_run_job)(function, job, config) for job in jobs),
                desc=label,
                total=len(jobs),
                # None makes tqdm disable the bar on a redirected stream.
                disable=None if self.progress is None else not self.progress,
                delay=0 if self.progress else _PROGRESS_DELAY_SECONDS,
                leave=False,
            )
        )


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
    with ExitStack() as stack:
        if sklearn_config is not None:
            from sklearn import config_context

            stack.enter_context(config_context(**sklearn_config))
        # BLAS partitions sums by thread, so the thread count changes rounding errors.
        stack.enter_context(get_cached_controller().limit(limits=1, user_api="blas"))
        return function(job)

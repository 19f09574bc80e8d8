"""Fixtures for the tests and for the examples in docstrings."""

import os
from pathlib import Path

import matplotlib
import pandas as pd
import pytest
from hypothesis import settings
from threadpoolctl import threadpool_limits

REFERENCE_DATA = Path(
    os.environ.get("CONFSENS_REFERENCE_DATA", Path(__file__).parent / "../shared/data")
)

matplotlib.use("Agg")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _limit_native_threads():
    """Limit BLAS and OpenMP to 1 thread, since each core runs a test worker."""
    with threadpool_limits(1):
        yield


@pytest.fixture(scope="session")
def reference():
    """Return a reader for the reference data sets, which are not distributed."""

    def read_dataset(name):
        if not (REFERENCE_DATA / name).exists():
            pytest.skip(f"{name} is not distributed: set CONFSENS_REFERENCE_DATA")
        return pd.read_csv(REFERENCE_DATA / name)

    return read_dataset

"""A whole script, from starting Python and reading a CSV file to the printed text."""

import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.speed import studies

RUN_COUNT = 4
OWN = f"""
import confsens as cs
model = cs.DecisionModel(data, "a ~ {studies.TERMS}", "y ~ {studies.TERMS}")
print(cs.treatment_effect(model, 1, 0, gamma=[1, 1.5, 2, 3]).summary())
"""
DOUBLEML = """
from doubleml import DoubleMLData, DoubleMLIRM
from sklearn.linear_model import LinearRegression, LogisticRegression
learners = LinearRegression(), LogisticRegression()
fit = DoubleMLIRM(DoubleMLData(data, "y", "a"), *learners)
print(fit.fit().summary, fit.sensitivity_analysis().sensitivity_summary)
"""


def measure_scripts():
    """Return the least CPU seconds of each script. The first run compiles bytecode."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory) / "data.csv"
        studies.simulate_single_step(2_000).to_csv(path, index=False)
        prefix = f"import pandas as pd; data = pd.read_csv({str(path)!r})"
        return [
            min(_time_script(prefix + code, directory) for _ in range(RUN_COUNT))
            for code in (OWN, DOUBLEML)
        ]


def _time_script(code, cache_directory):
    settings = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": cache_directory}
    environment = os.environ | settings | {"OMP_NUM_THREADS": "1"}
    start = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    command = [sys.executable, "-c", code]
    subprocess.run(command, env=environment, check=True, capture_output=True)
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start

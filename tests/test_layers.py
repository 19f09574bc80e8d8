import ast
import subprocess
import sys
from pathlib import Path

import pytest

import confsens

PACKAGE = Path(confsens.__file__).parent
LAYERS = ["errors", "arrays", "cache", "randomness"]
LAYERS += ["parallel", "validation", "formula", "data", "policies"]
LAYERS += ["solvers", "models", "estimators", "sensitivity", "inference"]
LAYERS += ["diagnostics", "learning", "reporting", "storage", "api", "datasets"]


def list_imports(layer):
    for path in [*PACKAGE.glob(f"{layer}.py"), *PACKAGE.glob(f"{layer}/*.py")]:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                yield from (f"{node.module}.{alias.name}" for alias in node.names)
            elif isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_only_from_those_before_it(layer):
    imported = {
        n.split(".")[1] for n in list_imports(layer) if n.startswith("confsens.")
    }
    assert imported <= set(LAYERS[: LAYERS.index(layer) + 1])


@pytest.mark.parametrize(
    ("library", "layers"), [("patsy", {"formula"}), ("cvxpy", {"solvers"})]
)
def test_a_library_stays_in_its_layer(library, layers):
    importers = {
        x for x in LAYERS if any(n.startswith(library) for n in list_imports(x))
    }
    assert importers == layers


def test_import_does_not_load_slow_libraries():
    code = "import sys, confsens; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    slow = {
        "cvxpy",
        "matplotlib",
        "msgspec",
        "sklearn",
        "statsmodels",
        "scipy.stats",
        "scipy.linalg",
    }
    assert not slow & set(loaded)

"""`load_policy` rejects damaged files and expressions outside the allowlist."""

import json
from functools import reduce
from operator import getitem

import pandas as pd
import pytest

from confsens import ConfsensError
from confsens.api.learn import load_policy
from tests.storage.helpers import FIXTURE_DIRECTORY, FUNCTIONS, simulate_data

STEP = "policy.steps.0"
FACTORS = f"{STEP}.features.factors"


def write_modified_fixture(directory, name, field, value):
    document = json.loads((FIXTURE_DIRECTORY / f"{name}.json").read_bytes())
    *parents, key = (int(x) if x.isdigit() else x for x in field.split("."))
    reduce(getitem, parents, document)[key] = value
    path = directory / "policy.json"
    path.write_text(json.dumps(document))
    return path


def write_factor(directory, expression, **fields):
    """Write the "guards" fixture with `expression` in place of its factor z."""
    factor = {"expression": expression, "columns": ["z", "site"], **fields}
    return write_modified_fixture(directory, "guards", f"{FACTORS}.1", factor)


@pytest.mark.parametrize(
    ("name", "field", "value", "message"),
    [
        ("tree", "version", 99, "version 99.*Upgrade confsens"),
        ("tree", "version", "1", "Expected `int`"),
        ("tree", "format", "other", "format is 'other'"),
        ("tree", "policy.unknown", 1, "unknown field"),
        ("tree", "policy.steps", [], "length >= 1"),
        ("tree", "policy.actions", ["drug", "drug"], "duplicate"),
        ("tree", "policy.actions", ["drug", "other"], "'wait' is not in actions"),
        ("tree", f"{STEP}.rule.nodes.0.left", 99, "out of range"),
        ("tree", f"{STEP}.rule.nodes.0.left", 0, "several parents"),
        ("tree", f"{STEP}.rule.nodes.0.feature", "age", "not in the feature names"),
        ("tree", f"{STEP}.features.terms.0", [9], "out of range"),
        ("tree", "policy.report.blocks.0.rows.0", ["1"], "must fit"),
        ("history", "policy.stationary", True, "must have 1 step"),
        ("guards", f"{STEP}.rule.options.0.intercept", float("nan"), "malformed"),
        ("guards", f"{STEP}.rule.options.0.coefficients", [1], "4 values in each"),
        ("guards", f"{FACTORS}.2.levels", ["north"], "one row per level"),
        ("guards", f"{STEP}.features.design_columns", ["x"], "design_blocks has 4"),
        ("linear_splines", f"{FACTORS}.0.transforms", [], "0 entries for 1 calls"),
        ("linear_splines", f"{FACTORS}.0.transforms.0.degree", 2, "design_blocks"),
        ("linear_splines", f"{FACTORS}.0.transforms.0.knots.0", 99, "sorted"),
        ("linear_splines", f"{FACTORS}.1.transforms.0.constraints", [[1]], "4 values"),
        ("linear_splines", f"{FACTORS}.4.transforms.0", {"type": "unfitted"}, "type"),
    ],
)
def test_damaged_field_is_rejected(name, field, value, message, tmp_path):
    with pytest.raises(ConfsensError, match=message):
        load_policy(write_modified_fixture(tmp_path, name, field, value))


def test_invalid_json_is_rejected(tmp_path):
    content = (FIXTURE_DIRECTORY / "tree.json").read_bytes()
    for damaged in (b"", content[:-20], b"\x80\x04", b"[]", b'{"a":' * 100_000):
        (tmp_path / "policy.json").write_bytes(damaged)
        with pytest.raises(ConfsensError, match="not a valid policy file"):
            load_policy(tmp_path / "policy.json")


@pytest.mark.parametrize(
    ("expression", "fields"),
    [
        ("z + eval('1')", {}),
        ("z + eval('1')", {"variables": {"eval": 1}}),
        ("z + eval('1')", {"imports": {"eval": "numpy"}}),
        ("f(z)", {"imports": {"f": "builtins.print"}}),
        ("z + _view", {"variables": {"_view": 1}}),
        ("z + np .sinc('é')", {"columns": ["z", "np.sinc"]}),
        ("z.__class__", {}),
        ("z.to_csv()", {}),
        ("z.apply('to_csv')", {}),
        (
            "z.apply(compute_ratio)",
            {"functions": ["compute_ratio"], "columns": ["z", "compute_ratio"]},
        ),
        ("z.astype('U99')", {}),
        ("np.log(z, out=z)", {}),
        ("np.ones(3) + z", {}),
        ("(lambda: z)()", {}),
        ("[value for value in z]", {}),
        ("f'{z}'", {}),
        ("(y := z)", {}),
        ("z + 9**9**9", {}),
        ("z + (1 << 99)", {}),
        ("z + 1 / 0", {}),
        ("z in [0] * 99", {}),
        ("z + round(5, -10**9)", {}),
        ("z in range(10**12)", {}),
        ("z + np.array([[1], [2]])", {}),
        ("site.str.contains('(a+)+$')", {}),
        ("0 < (0 < z < 1) < 1", {}),
        ("bs(z, df=10**9)", {"transforms": [{"type": "constant"}]}),
        pytest.param("-" * 100 + "z", {}, id="depth"),
        pytest.param("z" + " + z" * 5_000, {}, id="length"),
    ],
)
def test_expression_outside_the_allowlist_is_rejected(expression, fields, tmp_path):
    with pytest.raises(ConfsensError, match=r"expression .* is not valid in a policy"):
        load_policy(write_factor(tmp_path, expression, **fields), functions=FUNCTIONS)


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("z + abs(9) ** abs(9999)", "exceeds 1,024 bits"),
        ("site.str.lower() * 99", "must be numbers"),
        ("np.power(site, 2)", "must be numbers"),
    ],
)
def test_arithmetic_is_bounded_at_prediction(expression, message, tmp_path):
    policy = load_policy(write_factor(tmp_path, expression))
    with pytest.raises(ConfsensError, match=message):
        policy.predict(simulate_data(10))


def build_decimal(text):
    return {"type": "scalar", "kind": "decimal", "value": text}


def build_list(items):
    return {"type": "collection", "kind": "list", "items": items}


@pytest.mark.parametrize(
    ("expression", "value", "message"),
    [
        ("z + round(v)", build_decimal("7e888888"), "exponent is 888,888"),
        ("z + int(1 / v)", build_decimal("1e-888888"), "exponent is 888,888"),
        ("z in v", build_list([build_decimal("1e5000")]), "exponent is 5,000"),
        ("z + v", 2**2000, "bit count is 2,001"),
        ("site == v", "n" * 10_001, "length of a text is 10,001"),
        ("site == v + v + v", "n" * 4_000, "text length .* is 12,000"),
        (" or ".join(["z in v"] * 201), build_list([0] * 10_000), "item count"),
    ],
    ids=["large", "small", "nested", "integer", "text", "repeated", "items"],
)
def test_oversized_variable_is_rejected(expression, value, message, tmp_path):
    with pytest.raises(ConfsensError, match=message):
        load_policy(write_factor(tmp_path, expression, variables={"v": value}))


@pytest.mark.parametrize("expression", ["z + int(v**3000)", "z + int(v / (1 / v))"])
def test_decimal_result_is_bounded_at_prediction(expression, tmp_path):
    variables = {"v": build_decimal("1e300")}
    policy = load_policy(write_factor(tmp_path, expression, variables=variables))
    with pytest.raises(ConfsensError, match="Overflow"):
        policy.predict(simulate_data(10))


def test_total_expression_length_is_limited(tmp_path):
    path = write_factor(tmp_path, " or ".join(["z in range(20000)"] * 13))
    with pytest.raises(ConfsensError, match="total length of a step's expressions"):
        load_policy(path)
    path = write_factor(tmp_path, f"site == '{'n' * 9_000}'")
    document = json.loads(path.read_text())
    document["policy"]["steps"] *= 250
    path.write_text(json.dumps(document))
    with pytest.raises(ConfsensError, match="total length of the expressions"):
        load_policy(path)


def test_function_must_be_passed_by_name():
    path = FIXTURE_DIRECTORY / "q_contrasts.json"
    with pytest.raises(ConfsensError, match=r"functions=\{'compute_ratio'"):
        load_policy(path)
    with pytest.raises(ConfsensError, match="dict of name to function"):
        load_policy(path, functions={"compute_ratio": pd.NA})

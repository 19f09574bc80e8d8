"""The tables of a fixed set of calls change only when the statistics are meant to."""

import json

import pandas as pd
import pytest

from tests.snapshots.calls import CALLS, PATH, compute_table

EXPECTED = json.loads(PATH.read_text(encoding="utf-8"))


@pytest.mark.parametrize("name", CALLS)
def test_a_table_matches_its_snapshot(name):
    actual, expected = pd.DataFrame(compute_table(name)), pd.DataFrame(EXPECTED[name])
    pd.testing.assert_frame_equal(actual, expected, rtol=0, atol=1e-6)

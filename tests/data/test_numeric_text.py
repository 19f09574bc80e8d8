"""The remedy that an error gives for numbers stored as text."""

import pandas as pd
import pytest

import confsens as cs


@pytest.mark.parametrize("outcome", ["y ~ visits", "visits ~ 1"])
@pytest.mark.parametrize(("label", "is_convertible"), [("9", True), ("9+", False)])
def test_to_numeric_is_suggested_only_if_it_converts(outcome, label, is_convertible):
    visits = ["6", "7", "8", label] * 30
    data = pd.DataFrame({"visits": visits, "a": [0, 1, 1] * 40, "y": range(120)})
    with pytest.raises(cs.DataError) as error:
        cs.DecisionModel(data, "a ~ 1", outcome)
    assert ("pd.to_numeric" in str(error.value)) == is_convertible
    assert ("Replace such values" in str(error.value)) != is_convertible

import numpy as np
import pandas as pd
import pytest

import confsens as cs


def test_pooled_propensity_is_zero_for_action_absent_at_step():
    first, second = np.tile([0, 1], 300), np.repeat([0, 1, 2], 200)
    data = pd.DataFrame({"a": np.ravel([first, second], order="F"), "y": range(1_200)})
    data["id"], data["t"] = np.divmod(data.index, 2)
    model = cs.DecisionModel(data, cs.pooled("a ~ 1"), "y ~ 1", episode="id", time="t")
    table = cs.diagnose(model, cs.by_step([1, cs.observed()])).tidy()
    assert table.max_weight[0] == pytest.approx(2)

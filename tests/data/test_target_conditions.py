"""The condition of `target=`, on each episode's first row."""

import numpy as np
import pandas as pd
import pytest

import confsens as cs
from confsens.data.modifiers import evaluate_target_condition


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"id": np.arange(200) // 2, "t": np.arange(200) % 2})
    return frame.assign(
        x=rng.normal(size=200),
        z=np.where(np.arange(200) == 4, np.nan, 1.0),
        a=rng.choice(["no", "yes"], 200),
        y=rng.normal(size=200),
    )


@pytest.fixture(scope="module")
def context(data):
    return cs.DecisionModel(data, "a ~ x", "y ~ x", episode="id", time="t").context


def test_baseline_condition_reads_first_rows(data, context):
    threshold = 0.5
    target = evaluate_target_condition(context, "x > threshold")
    first = data.iloc[context.history.timeline.rows[0]]
    np.testing.assert_array_equal(target.mask, first.x > threshold)
    assert not target.reads_action


@pytest.mark.parametrize("action", ["a", "first(a)"])
def test_action_condition_has_a_mask_for_each_action(data, context, action):
    target = evaluate_target_condition(context, f"{action} == 'yes' and x > 0")
    first = data.iloc[context.history.timeline.rows[0]]
    np.testing.assert_array_equal(target.mask, (first.a == "yes") & (first.x > 0))
    assert target.reads_action
    assert not target.masks_by_action[context.action_labels.index("no")].any()
    treated_mask = target.masks_by_action[context.action_labels.index("yes")]
    np.testing.assert_array_equal(treated_mask, first.x > 0)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("y > 0", "reads 'y', which is recorded after.*the outcome.*baseline columns"),
        ("first(y) > 0", "reads 'y'"),
        ("lag(x) > 0", "undefined at step 1"),
        ("z > 0", "'z' is missing at episode 2"),
        ("a == 'Yes'", "Did you mean 'yes'"),
        ("x", "is not a condition"),
        ("x > 100", "matches no episode"),
    ],
)
def test_invalid_condition_names_the_cause(context, text, message):
    with pytest.raises(cs.ConfsensError, match=message):
        evaluate_target_condition(context, text)


def test_wide_condition_cannot_read_a_later_step(data):
    wide = data.pivot(index="id", columns="t", values=["x", "a", "y"]).infer_objects()
    wide.columns = [f"{name}{step}" for name, step in wide.columns]
    model = cs.DecisionModel(wide, ["a0 ~ x0", "a1 ~ x1"], ["y1 ~ x0", "y1 ~ x1"])
    for text in ("x1 > 0", "a1 == 'yes'"):
        with pytest.raises(cs.FormulaError, match=r"recorded after.*step 2"):
            evaluate_target_condition(model.context, text)

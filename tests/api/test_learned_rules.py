"""How a learned policy prints, predicts, plots and pickles."""

import pickle

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import confsens as cs
from tests.expected_warnings import allow_warnings
from tests.learning.helpers import (
    build_trial_model,
    build_visits_model,
    execute_printed_tree,
    simulate_trial,
    simulate_visits,
)


@pytest.fixture(scope="module")
def tree():
    return cs.learn_policy(build_trial_model(simulate_trial()), "~ age + site")


@allow_warnings("few_tail_episodes", "heavy_tail")
@pytest.mark.parametrize(
    ("depth", "scale"), [(0, 1), (1, 1), (2, 1), (3, 1), (3, 1e-9 / 3), (3, 1e12 / 7)]
)
def test_printed_tree_reproduces_predict(depth, scale):
    data = simulate_trial(300, noise=4).assign(x=lambda d: d.z * scale, constant=1.0)
    options = {"depth": depth, "gamma": 1.5, "defer": True, "n_boot": 0}
    policy = cs.learn_policy(
        build_trial_model(data), "~ constant + x + site", **options
    )
    policy = policy.rejected_candidate or policy
    lines = str(policy).splitlines()
    thresholds = [float(line.split("<= ")[1][:-1]) for line in lines if "<=" in line]
    boundary_values = [
        x
        for threshold in thresholds
        for x in (threshold, np.nextafter(threshold, np.inf))
    ]
    new_data = pd.concat([data, *(data.head(12).assign(x=x) for x in boundary_values)])
    assert thresholds or depth < 2
    assert policy.predict(new_data).tolist() == execute_printed_tree(
        policy, new_data, "drug"
    )


@pytest.mark.parametrize("method", ["linear", "q"])
def test_printed_coefficients_reproduce_predict(method):
    data = simulate_trial().assign(timestamp=lambda d: 1e9 + d.age / 7)
    model = cs.DecisionModel(data, "drug ~ z", "y ~ timestamp + z")
    policy = cs.learn_policy(model, "~ timestamp + z", method)
    rows = {
        line.split()[0]: line.split()[1:] for line in str(policy).splitlines() if line
    }
    printed = np.array(
        [rows[term] for term in ("Intercept", "timestamp", "z")], dtype=float
    )
    scores = printed[0] + data[["timestamp", "z"]].to_numpy() @ printed[1:]
    actions = np.array(["no", "yes"])[scores.argmax(axis=1)]
    assert policy.predict(data).tolist() == actions.tolist()
    assert 0.1 < np.mean(actions == "yes") < 0.9


@allow_warnings("unmodelled_feature")
@pytest.mark.parametrize("method", ["tree", "linear", "q"])
@pytest.mark.parametrize("features", ["~ 1", "~ constant"])
def test_constant_features_give_best_constant_action(method, features):
    data = simulate_trial().assign(constant=3, y=lambda d: d.y + 2 * (d.drug == "yes"))
    policy = cs.learn_policy(build_trial_model(data), features, method, n_boot=0)
    assert set(policy.predict(data)) == {"yes"}
    figure = policy.plot().figure
    assert any("yes" in label.get_text() for label in figure.findobj(plt.Text))
    plt.close(figure)


def test_predictions_preserve_index_and_action_dtype():
    data = simulate_trial().assign(drug=lambda d: d.drug == "yes")
    new_data = pd.DataFrame(
        {"age": [70, 30, 70], "site": list("aac")}, index=list("qqp")
    )
    actual = cs.learn_policy(build_trial_model(data), "~ age + site").predict(new_data)
    expected = pd.Series([True, False, False], new_data.index, name="drug")
    pd.testing.assert_series_equal(actual, expected)


@allow_warnings("restricted_action")
def test_deferral_is_distinct_from_action_named_defer():
    data = simulate_trial().assign(
        drug=lambda d: np.where(d.site == "a", "defer", "act")
    )
    policy = cs.learn_policy(cs.DecisionModel(data, "drug ~ site", "y ~ 1"), "~ 1")
    assert set(policy.predict(data)) == {"(defer)"}


@pytest.mark.parametrize(
    ("new_data", "step", "message"),
    [
        ({"age": [50]}, 1, "no column 'site'"),
        ({"age": [np.nan], "site": ["a"]}, 1, "'age' is missing at row 0"),
        ({"age": [50], "site": ["d"]}, 1, "a level that the fitted data never had"),
        ({"age": ["old"], "site": ["a"]}, 1, "the same kind of values"),
        ({"age": [50], "site": ["a"]}, 2, "steps count from 1"),
        ({}, 1, "at least one row"),
    ],
)
def test_invalid_new_data_raise(tree, new_data, step, message):
    with pytest.raises(cs.ConfsensError, match=message):
        tree.predict(pd.DataFrame(new_data), step=step)


def test_history_terms_require_earlier_rows():
    data = simulate_visits()
    policy = cs.learn_policy(
        build_visits_model(data), "~ x + lag(a) + lag(x)", n_boot=0
    )
    new_data = pd.DataFrame({"id": list("ppqq"), "t": [2, 1, 1, 2], "x": [-1, 1, 1, 1]})
    new_data["a"] = [None, 1, 0, None]
    assert policy.predict(new_data, step=2).to_dict() == {0: 1, 3: 0}
    assert policy.predict(pd.DataFrame({"x": [-1, 1]})).tolist() == [0, 1]
    with pytest.raises(cs.DataError, match="reads earlier values of 'a'"):
        policy.predict(data[data.t == 2], step=2)


def test_pickling_preserves_transforms_and_folds():
    def halve_values(x):
        return x / 2

    data = simulate_trial(noise=2)
    model = build_trial_model(data)
    policy = cs.learn_policy(
        model, "~ center(halve_values(age)) + cr(z, df=3)", "linear"
    )
    expected = cs.policy_value(model, policy).tidy()
    restored = pickle.loads(pickle.dumps(policy))
    assert restored.predict(data.tail(5)).equals(policy.predict(data).tail(5))
    assert str(restored.summary()) == str(policy.summary())
    pd.testing.assert_frame_equal(cs.policy_value(model, restored).tidy(), expected)
    with pytest.raises(AttributeError):
        policy.diagnostics = None


@pytest.mark.parametrize("method", ["tree", "q"])
def test_labels_are_escaped_in_all_formats(method):
    data = simulate_trial().replace({"yes": "<b>x</b>", "no": "50%_dose", "c": r"$\x$"})
    policy = cs.learn_policy(build_trial_model(data), "~ age + site", method)
    summary = policy.summary()
    assert max(map(len, summary.as_text().splitlines())) <= 88
    assert "&lt;b&gt;x" in summary.as_html() and "<b>" not in summary.as_html()
    assert r"50\%\_dose" in policy.as_latex()
    figure, ax = plt.subplots()
    assert policy.plot(ax) is ax
    figure.canvas.draw()  # raises if the site label is parsed as mathtext
    assert "<b>x</b>" in str([t.get_text() for t in ax.findobj(plt.Text)])
    plt.close(figure)


def test_tree_coefficients_raise(tree):
    with pytest.raises(cs.ConfsensError, match="A tree has no coefficients"):
        tree.coefficients()

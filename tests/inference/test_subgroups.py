"""Conditional effects in subgroups that have few episodes or clusters."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import confsens as cs
from tests.expected_warnings import WARNING_PATTERNS, allow_warnings
from tests.reporting.helpers import normalize_whitespace


def simulate_trial(n=400):
    rng, index = np.random.default_rng(0), np.arange(n)
    data = pd.DataFrame({"a": index % 2, "site": index // 10, "x": rng.normal(size=n)})
    return data.assign(y=3 * data.a + rng.normal(size=n))


def estimate_by_group(data, group, gamma=1, **settings):
    model = cs.DecisionModel(data.assign(group=group), "a ~ 1", "y ~ 1", **settings)
    return cs.treatment_effect(model, 1, 0, by="~ 0 + C(group)", gamma=gamma)


@pytest.mark.parametrize(
    ("rows", "cluster"),
    [([0], None), ([0, 1, 2, 4, 6, 8], None), (range(10), "site")],
    ids=["one episode", "one treated episode", "one cluster"],
)
def test_inestimable_level_is_uninformative(rows, cluster):
    data = simulate_trial()
    with pytest.warns(cs.ConfsensWarning, match=WARNING_PATTERNS["inestimable_terms"]):
        result = estimate_by_group(data, data.index.isin(rows), cluster=cluster)
    rest, level = result.tidy().itertuples()
    assert 2.5 < rest.ci_lower < rest.ci_upper < 3.5
    assert (level.ci_lower, level.ci_upper) == (-np.inf, np.inf)
    assert np.isnan(level.std_error_lower)
    assert result.critical_gamma().gamma.isna().tolist() == [False, True]
    assert "cannot be estimated" in normalize_whitespace(result.summary())


def test_small_level_has_its_own_degrees_of_freedom():
    data = simulate_trial()
    row = estimate_by_group(data, data.index < 6).tidy().iloc[1]
    assert row.ci_upper - row.estimate >= stats.t.ppf(0.975, 5) * row.std_error_upper


@allow_warnings("few_clusters", "few_following_clusters")
def test_common_event_in_few_clusters_has_about_students_margin():
    data = simulate_trial(4000).assign(site=lambda d: d.index // 100)
    data["y"] = 1 * (data.y - 3 * data.a > 0)
    table = estimate_by_group(data, data.site < 10, cluster="site").tidy()
    assert ((table.ci_upper - table.estimate) / table.std_error_upper).max() < 3


@allow_warnings("few_tail_episodes")
@pytest.mark.parametrize("is_binary", [False, True])
def test_tidy_and_predict_agree(is_binary):
    data = simulate_trial()
    data = data.assign(y=1 * (data.y > 3.5)) if is_binary else data
    result = estimate_by_group(data, data.site % 3, gamma=2)
    columns = ["lower", "upper", "ci_lower", "ci_upper"]
    predicted = result.predict(pd.DataFrame({"group": range(3)}))
    np.testing.assert_allclose(predicted[columns], result.tidy()[columns], atol=1e-6)

"""Tables and plots accept further label columns, such as a subgroup."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

from confsens.diagnostics.balance import WorstBalance
from confsens.reporting import balance
from confsens.reporting.plots import PlotSpec, plot_forest
from confsens.reporting.tables import build_bounds_table, build_values_table
from confsens.validation import ROSENBAUM


def build_frame(**levels):
    index = pd.MultiIndex.from_product(levels.values(), names=list(levels))
    return index.to_frame(index=False)


def build_balance_frame(step_count):
    table = build_frame(
        subgroup=["young", "old"], step=range(1, step_count + 1), term=["x", "z"]
    )
    return table.assign(
        mean_treated=1.0,
        mean_control=2.0,
        risk_set_difference=0.0,
        smd_before=0.5,
        smd_after=np.linspace(0, 0.2, len(table)),
        variance_ratio=1.0,
        missing_count=np.where(table.term == "z", 3, 0),
    )


ESTIMATES = build_frame(subgroup=["young", "old"], policy=["b", "a"]).assign(
    bound="tight",
    gamma=2.0,
    estimate=[1.0, 2.0, 3.0, 4.0],
    std_error=0.1,
    lower=0.5,
    upper=4.5,
    ci_lower=0.0,
    ci_upper=5.0,
)
LABEL_COLUMNS = ["subgroup", "policy"]


def test_estimate_tables_show_each_subgroup_once():
    expected = [["young", "b"], ["", "a"], ["old", "b"], ["", "a"]]
    for table in (
        build_values_table(ESTIMATES, LABEL_COLUMNS, 0.95),
        build_bounds_table(ESTIMATES, LABEL_COLUMNS, 0.95, ROSENBAUM),
    ):
        assert [row[: table.n_label_columns] for row in table.rows] == expected


def test_forest_plot_has_a_row_per_combination_of_labels():
    spec = PlotSpec("Mean", 0.95)
    ax = plot_forest(ESTIMATES, LABEL_COLUMNS, "bound", spec, Figure().subplots())
    labels = [label.get_text() for label in ax.get_yticklabels()]
    assert labels == ["young, b", "young, a", "old, b", "old, a"]
    points = next(line for line in ax.lines if line.get_marker() == "o")
    assert points.get_xydata().tolist() == [[1, 0], [2, 1], [3, 2], [4, 3]]


def test_balance_table_and_conclusion_name_the_subgroup():
    table = build_balance_frame(2)
    table.loc[2, "smd_after"] = np.nan
    block, _ = balance.build_balance_blocks(table, ["subgroup"])
    assert [row[:3] for row in block.rows[3:5]] == [["", "", "z"], ["old", "1", "x"]]
    worst = WorstBalance(0.2, "z", 2, None, is_imbalanced=True)
    (text,) = balance.build_balance_conclusion(table, worst, ["subgroup"]).paragraphs
    assert text.startswith("After weighting (old), the largest")
    assert "At step 2 (young) an arm has no followers" in text
    assert "missing in up to 6 rows" in text


@pytest.mark.parametrize(
    ("step_count", "expected"),
    [
        (1, ["young", "old"]),
        (2, ["young, step 1", "young, step 2", "old, step 1", "old, step 2"]),
        (3, ["young", "old"]),
    ],
)
def test_love_plot_has_a_series_per_subgroup(step_count, expected):
    table = build_balance_frame(step_count)
    ax = balance.plot_balance(table, Figure().subplots(), ["subgroup"])
    assert [text.get_text() for text in ax.get_legend().get_texts()][:-3] == expected

"""Runs a scenario on simulated data sets and summarises the coverage of intervals."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from joblib import Parallel, delayed

import confsens as cs
from confsens.arrays import FloatArray

# The population quantity for each result row: a scalar, or (lower, upper) bounds.
type Targets = Mapping[str, float | FloatArray]


@dataclass(frozen=True)
class Scenario:
    """An analysis to run for each seed, and the target of each row of its result."""

    name: str
    run_analysis: Callable[[int], Any]
    compute_targets: Callable[[], Targets]
    datasets: int = 400
    is_joint: bool = False  # all rows have one target, which their joint limits cover
    # A control variate for each seed, with mean 0 and variance 1.
    compute_control: Callable[[int], float] | None = None


def estimate_coverage(
    scenario: Scenario, seeds: Sequence[int], jobs: int = 1
) -> pd.DataFrame:
    """Return, for each target, the proportion of intervals that contain it.

    `too_high` and `too_low` are the non-coverage rates on each side. `flagged` is the
    proportion of results with a warning. `se_lower` and `se_upper` are the ratios of
    each bound's mean standard error to its standard deviation across data sets.
    `margin_lower` and `margin_upper` are each limit's mean distance from its bound, in
    multiples of 1.96 of those standard deviations.
    """
    replications = Parallel(jobs)(
        delayed(_run_replication)(scenario, seed) for seed in seeds
    )
    by_row = pd.concat(replications).groupby(level=0)
    return pd.DataFrame(
        {
            "scenario": scenario.name,
            "target": label,
            **_summarise_replications(rows, target),
        }
        for (label, target), (_, rows) in zip(
            scenario.compute_targets().items(), by_row, strict=True
        )
    )


def _run_replication(scenario: Scenario, seed: int) -> pd.DataFrame:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", cs.ConfsensWarning)
        try:
            result = scenario.run_analysis(seed)
        except cs.OverlapError:  # it has no interval, and `datasets` omits it
            return pd.DataFrame()
    table = result.tidy().reset_index(drop=True)
    if "lower" not in table:
        for side in ("lower", "upper"):
            table[side], table[f"std_error_{side}"] = table.estimate, table.std_error
    if scenario.is_joint:
        table = table.head(1).assign(
            ci_lower=table.joint_ci_lower.max(), ci_upper=table.joint_ci_upper.min()
        )
    if scenario.compute_control:
        table["control"] = scenario.compute_control(seed)
    return table.assign(flagged=bool(result.diagnostics.warnings))


def _estimate_spread(rows: pd.DataFrame, side: str) -> float:
    """Return a bound's standard deviation, using the control's known variance."""
    bounds = rows[side].to_numpy()
    if "control" not in rows:
        return bounds.std(ddof=1)
    control = rows.control.to_numpy()
    slope, _ = np.polyfit(control, bounds, 1)
    return np.hypot(slope, (bounds - slope * control).std(ddof=2))


@np.errstate(invalid="ignore")  # a ratio's bounds can be infinite
def _summarise_replications(
    rows: pd.DataFrame, target: float | FloatArray
) -> dict[str, float]:
    low, high = np.broadcast_to(target, 2)
    covered = (rows.ci_lower <= low) & (rows.ci_upper >= high)
    lower_spread, upper_spread = (_estimate_spread(rows, s) for s in ("lower", "upper"))
    return {
        "datasets": len(rows),
        "low": low,
        "high": high,
        "covered": covered.mean(),
        "too_high": (rows.ci_lower > low).mean(),
        "too_low": (rows.ci_upper < high).mean(),
        "flagged": rows.flagged.mean(),
        "se_lower": rows.std_error_lower.mean() / lower_spread,
        "se_upper": rows.std_error_upper.mean() / upper_spread,
        "width": (rows.ci_upper - rows.ci_lower).median(),
        "margin_lower": (rows.lower - rows.ci_lower).mean() / 1.96 / lower_spread,
        "margin_upper": (rows.ci_upper - rows.upper).mean() / 1.96 / upper_spread,
    }

"""Print the coverage study's tables in Markdown, each row as it completes."""

import argparse

from benchmarks.coverage import (
    curve_summaries,
    effects,
    entry,
    events,
    horizons,
    irregular,
    scenarios,
    widths,
    worst_cases,
)
from benchmarks.coverage.study import estimate_coverage
from benchmarks.tables import print_row

TABLES = {
    "widths": widths.SCENARIOS,
    "irregular": irregular.SCENARIOS,
    **scenarios.TABLES,
    "effects": effects.SCENARIOS,
    "events": events.SCENARIOS,
    "entry": entry.SCENARIOS,
    "curve_summaries": curve_summaries.SCENARIOS,
    "horizons": horizons.SCENARIOS,
    "worst_cases": worst_cases.SCENARIOS,
}

# Column heading -> format string for a row of `estimate_coverage`.
COLUMNS = {
    "scenario": "{scenario}",
    "target": "{target}",
    "population": "{population}",
    "data sets": "{datasets}",
    "covered": "{covered:.1%}",
    "too high, too low": "{too_high:.1%}, {too_low:.1%}",
    "flagged": "{flagged:.1%}",
    "SE / spread": "{se_lower:.2f}, {se_upper:.2f}",
    "margin / 1.96 spread": "{margin_lower:.2f}, {margin_upper:.2f}",
    "median width": "{width:.3g}",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"of {', '.join(TABLES)}; default all")
    parser.add_argument("--datasets", type=int, help="default 400, or 2,000")
    parser.add_argument("--jobs", type=int, default=1, help="workers; default 1")
    parser.add_argument(
        "--seed", type=int, default=0, help="seed of the first data set"
    )
    parser.add_argument("--match", default="", help="run scenarios with this text")
    options = parser.parse_args()
    if unknown := [name for name in options.names if name not in TABLES]:
        parser.error(f"unknown table {unknown[0]!r}; choose from {', '.join(TABLES)}")
    if options.datasets is not None and options.datasets < 2:
        parser.error("--datasets must be at least 2")
    for name in options.names or TABLES:
        print(f"\n### {name}\n")
        print_row(*COLUMNS)
        print_row(*["---"] * len(COLUMNS))
        for scenario in TABLES[name]:
            if options.match not in scenario.name:
                continue
            n_datasets = options.datasets or scenario.datasets
            seeds = range(options.seed, options.seed + n_datasets)
            for row in estimate_coverage(scenario, seeds, options.jobs).to_dict(
                "records"
            ):
                population_bounds = dict.fromkeys(
                    f"{row[side]:.3f}" for side in ("low", "high")
                )
                row["population"] = " to ".join(population_bounds)
                print_row(*[cell.format(**row) for cell in COLUMNS.values()])


if __name__ == "__main__":
    main()

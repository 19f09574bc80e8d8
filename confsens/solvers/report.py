"""What the solvers did, for the summary."""

from dataclasses import dataclass


@dataclass(frozen=True)
class SolverReport:
    """The number of programs solved, and their largest `criterion` on all rows.

    `solver` names the one that ran. `threshold_count` is the size of the threshold
    grid, if one was used.
    """

    program_count: int = 0
    largest_error: float = 0.0
    criterion: str = ""
    solver: str = ""
    threshold_count: int = 0

    def __add__(self, other: SolverReport) -> SolverReport:
        return SolverReport(
            self.program_count + other.program_count,
            max(self.largest_error, other.largest_error),
            self.criterion or other.criterion,
            self.solver or other.solver,
            max(self.threshold_count, other.threshold_count),
        )

"""The two optimisers that the programs share: a Newton line search, and cvxpy."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy

from confsens.arrays import FloatArray, IntArray
from confsens.errors import SolverError
from confsens.solvers.basis import OrthonormalBasis

MAX_ITERATIONS = 500
_MAX_HALVINGS = 60
_ARMIJO_FRACTION = 1e-4
_RELATIVE_ROUNDING = 1e-13


@dataclass(frozen=True, eq=False)
class Iterate:
    """(batch, size) coefficients, with their (batch,) loss and its gradient."""

    coefficients: FloatArray
    loss: FloatArray
    gradient: FloatArray

    def compute_decrements(self, direction: FloatArray) -> FloatArray:
        """Return the squared Newton decrements, given the Newton `direction`."""
        return -np.vecdot(direction, self.gradient)


def search_line[T: Iterate](
    evaluate: Callable[[FloatArray], T], start: T, direction: FloatArray
) -> T:
    """Halve each member's step along `direction` until its loss falls enough."""
    decrements = start.compute_decrements(direction)
    # Near the minimum, the decrease is smaller than the rounding error of the loss.
    magnitude = 1 + np.abs(start.loss) + np.abs(start.coefficients).max(axis=1)
    ceiling = start.loss + _RELATIVE_ROUNDING * magnitude
    length = np.ones(len(direction))
    for _ in range(_MAX_HALVINGS):
        trial = evaluate(start.coefficients + length[:, None] * direction)
        is_accepted = trial.loss <= ceiling - _ARMIJO_FRACTION * length * decrements
        if is_accepted.all():
            break
        length[~is_accepted] /= 2
    return trial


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


type SolverOptions = Mapping[str, Mapping[str, Any]]
# Values with their row and column indices, which broadcast against each other.
type SparseEntries = tuple[FloatArray, IntArray, IntArray]


def list_design_entries(
    basis: OrthonormalBasis, rows: IntArray, scales: FloatArray
) -> list[SparseEntries]:
    """Return the block-diagonal matrix of (batch, count) `rows` × `scales`."""
    groups = basis.row_groups[rows]
    dense = np.array([basis.get_dense_columns(i, r).T for i, r in enumerate(rows)])
    variables = np.arange(len(rows) * basis.size).reshape(len(rows), -1)
    index = np.arange(rows.size).reshape(rows.shape)
    intercepts = np.take_along_axis(variables, groups, axis=1)
    slopes = variables[:, None, basis.n_groups :]
    return [
        (scales / basis.group_norms[groups], index, intercepts),
        (scales[..., None] * dense, index[..., None], slopes),
    ]


def build_sparse_matrix(
    entries: list[SparseEntries], shape: tuple[int, int]
) -> scipy.sparse.csc_array:
    flat = [[array.ravel() for array in np.broadcast_arrays(*each)] for each in entries]
    values, rows, columns = map(np.concatenate, zip(*flat, strict=True))
    return scipy.sparse.csc_array((values, (rows, columns)), shape=shape)


def minimize_with_cvxpy(
    objective: Any, constraints: list[Any], solvers: SolverOptions, description: str
) -> None:
    """Try `solvers` in order until one is optimal, which sets the variables' values."""
    import cvxpy as cp  # which takes most of a second

    class CheckedProblem(cp.Problem):
        def unpack_results(self, solution: Any, chain: Any, inverse_data: Any) -> None:
            # cvxpy would warn of an inaccurate solution, although it is never
            # used. A warnings filter to hide that is not thread-safe.
            result = chain.invert(solution, inverse_data)
            if result.status != cp.OPTIMAL:
                self._status = result.status
                raise cp.SolverError(result.status)
            self.unpack(result)

    problem = CheckedProblem(cp.Minimize(objective), constraints)
    for solver, options in solvers.items():
        try:
            problem.solve(solver=solver, **options)
        except cp.SolverError:
            continue
        if problem.status == cp.OPTIMAL:
            return
    raise SolverError(
        f"cvxpy did not solve {description} (status: {problem.status}). Use a smaller "
        "gamma, fewer terms, or solver='newton'."
    )

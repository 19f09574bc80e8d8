"""The ℓ_Γ program: its loss, its presolve, its cvxpy form and its optimality check.

In an orthonormal basis, ½ Σ u [(g − xθ)² + (Γ − 1) k (y − xθ)₋²] is a constant plus

    ½ ‖θ − ols_coefficients‖² + ½ Σ hinge_weights · (y − xθ)₋²

where `ols_coefficients` is the least-squares fit of g and hinge_weights = (Γ − 1) u k.

A row whose residual has a known sign contributes a quadratic term or nothing, so any
number of such rows sum to one quadratic form. The other rows keep explicit hinges.
Newton's method finds those signs, cvxpy solves the reduced program, and the gradient on
all rows then checks its solution.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, islice

import numpy as np

from confsens.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    find_smallest_entries,
    make_chunks,
)
from confsens.errors import SolverError
from confsens.formula.design import compute_whitener
from confsens.solvers.basis import ArrowheadMatrix, OrthonormalBasis
from confsens.solvers.optimizers import (
    MAX_ITERATIONS,
    Iterate,
    SolverOptions,
    SolverReport,
    SparseEntries,
    build_sparse_matrix,
    list_design_entries,
    minimize_with_cvxpy,
    search_line,
)

GRADIENT_TOLERANCE = 1e-8
_ROUNDING_TOLERANCE = 1e-13
# Up to this many multiplications, one product for all programs beats a loop over them.
_MAX_SHARED_PRODUCTS, _PRODUCTS_PER_ROW = 270_000, 45
_MAX_MERGED_ENTRIES = 1_000_000  # bounds the memory of each batch's copy of a basis
_START_ROWS, _START_ITERATIONS = 2_000, 3
# Each attempt's explicit rows, and the relative gradient at which its presolve ends.
_ATTEMPTS = ((8, 1e-5), (64, 1e-13), (1024, 1e-13))
_MAX_POLISHED_GRADIENT = 2e-7  # a larger error is cvxpy's failure, and is reported
# Limits on one batch of programs. Combining their Hessians is quadratic in its size.
_MAX_HESSIAN_ENTRIES, _MAX_BATCH_SIZE = 4_000_000, 48
# OSQP would replace the process's SIGINT handler, which is not thread-safe.
_CLARABEL: SolverOptions = {
    "CLARABEL": {"tol_gap_abs": 1e-13, "tol_gap_rel": 1e-13, "tol_feas": 1e-11}
}

type _Solutions = list[ExpectileIterate]


@dataclass(frozen=True, eq=False)
class ExpectileIterate(Iterate):
    """The loss at `coefficients`, and the quadratic piece that they lie in.

    A row is active if its residual r is negative. With z = (x, response), the sums over
    the active rows are `gram` = Σ w z z', `moments` = Σ w r z and `squares` = Σ w r².
    `relative_gradient` is the largest over the batch.
    """

    residuals: FloatArray
    is_active: BoolArray
    gram: ArrowheadMatrix
    moments: FloatArray
    squares: FloatArray
    relative_gradient: float

    @property
    def is_optimal(self) -> bool:
        return self.relative_gradient <= GRADIENT_TOLERANCE


@dataclass(frozen=True, eq=False)
class ExpectileProblem:
    """A batch of programs on the same rows, each for y = `signs` × `response`.

    `response` is standardised, and has one row or one for each program. The hinge
    weights are (batch, 1) `strengths`, Γ − 1, times the shared `row_weights` w.
    """

    basis: OrthonormalBasis
    ols_coefficients: FloatArray
    response: FloatArray
    signs: FloatArray
    strengths: FloatArray
    row_weights: FloatArray

    @cached_property
    def augmented(self) -> OrthonormalBasis:
        """The columns z, which give the residuals at the coefficients (−θ, sign)."""
        basis = self.basis.append_columns(self.response[:, None])
        is_small = basis.columns.size <= _MAX_MERGED_ENTRIES
        return basis.merge_columns() if is_small else basis

    @cached_property
    def curvature_scale(self) -> FloatArray:
        return 1 + self.strengths[:, 0] * self.row_weights.sum()

    def build_empty_iterate(self) -> ExpectileIterate:
        """Return the minimum of the piece in which no row is active."""
        basis, ols = self.basis, self.ols_coefficients
        batch, width = len(ols), basis.n_dense + 1
        shape, zeros = (batch, len(basis.rows)), np.zeros(batch)
        gram = ArrowheadMatrix(
            np.zeros((batch, basis.n_groups)),
            np.zeros((batch, width, basis.n_groups)),
            np.zeros((batch, width, width)),
        )
        moments = np.zeros((batch, basis.size + 1))
        return ExpectileIterate(
            ols,
            zeros,
            moments[:, 1:],
            np.broadcast_to(0.0, shape),
            np.zeros(shape, dtype=bool),
            gram,
            moments,
            zeros,
            np.inf,
        )

    def evaluate_loss(
        self, coefficients: FloatArray, known: ExpectileIterate
    ) -> ExpectileIterate:
        """Compute every residual, and update `known` by the rows that change side."""
        vector = np.concatenate([-coefficients, self.signs], axis=1)
        residuals = self.augmented.compute_fitted(vector)
        is_active = residuals < 0
        # Increments, unlike the quadratic form itself, have no cancellation near θ.
        step = np.zeros(vector.shape)
        step[:, :-1] = known.coefficients - coefficients
        gram, moments = known.gram, known.moments + known.gram.multiply_vectors(step)
        squares = known.squares + np.vecdot(step, known.moments + moments)
        changes = is_active.view(np.int8) - known.is_active.view(np.int8)
        if len(changed := np.flatnonzero(changes.any(axis=0))):
            change = self.sum_changes(changes, changed)
            added = change.multiply_vectors(vector)
            gram, moments = gram + change, moments + added
            squares += np.vecdot(vector, added)
        offset = coefficients - self.ols_coefficients
        loss = (np.vecdot(offset, offset) + self.strengths[:, 0] * squares) / 2
        gradient = offset - self.strengths * moments[:, :-1]
        scale = self.curvature_scale * (1 + np.abs(coefficients).max(axis=1))
        relative = float((np.abs(gradient).max(axis=1) / scale).max())
        return ExpectileIterate(
            coefficients,
            loss,
            gradient,
            residuals,
            is_active,
            gram,
            moments,
            squares,
            relative,
        )

    def sum_changes(self, changes: IntArray, rows: IntArray) -> ArrowheadMatrix:
        """Return Σ change · w z z'. (batch, rows) `changes` are 0 outside `rows`."""
        basis, weights = self.augmented, self.row_weights
        if len(rows) * (_PRODUCTS_PER_ROW + basis.n_dense**2) <= _MAX_SHARED_PRODUCTS:
            row_weights = changes.take(rows, axis=1) * weights[rows]
            return basis.take_rows(rows).compute_gram(row_weights)
        # Neighbouring bounds have nearly the same rows, so one can build on another.
        # The largest Γ comes last, and has the fewest active rows.
        following: dict[float, int] = {}
        counts, totals = changes.copy(), np.eye(len(changes))
        for member, sign in reversed(list(enumerate(self.signs[:, 0].tolist()))):
            if sign in following and basis.has_shared_columns:
                difference = changes[member] - changes[following[sign]]
                if np.count_nonzero(difference) < np.count_nonzero(changes[member]):
                    counts[member] = difference
                    totals[member] += totals[following[sign]]
            following[sign] = member
        return basis.sum_outer_products(counts, weights).combine_members(totals)

    def build_hessian(self, gram: ArrowheadMatrix) -> ArrowheadMatrix:
        """Return the Hessian of the piece whose active rows have `gram`."""
        strengths = self.strengths[:, None]
        return ArrowheadMatrix(
            1 + self.strengths * gram.diagonal,
            strengths * gram.cross[:, :-1],
            np.eye(self.basis.n_dense) + strengths * gram.dense[:, :-1, :-1],
        )

    def compute_direction(self, iterate: ExpectileIterate) -> FloatArray:
        """Return the step to the minimum of the piece that `iterate` lies in."""
        return -self.build_hessian(iterate.gram).solve_system(iterate.gradient)

    def take_members(self, members: slice) -> ExpectileProblem:
        """Return some programs of the batch. Their basis cannot `build_fit`."""

        def select_members(values: FloatArray) -> FloatArray:
            return values if len(values) == 1 else values[members]

        return ExpectileProblem(
            self.basis.take_members(members),
            self.ols_coefficients[members],
            select_members(self.response),
            select_members(self.signs),
            select_members(self.strengths),
            self.row_weights,
        )


@dataclass(frozen=True, eq=False)
class ExpectileSolution:
    """θ, the residuals, and the groups' part of Σ w x x' where those are negative."""

    coefficients: FloatArray
    residuals: FloatArray
    diagonal: FloatArray
    cross: FloatArray

    def compute_active_moments(self, basis: OrthonormalBasis) -> FloatArray:
        """Return Σ w x over the rows with a negative residual."""
        norms = basis.group_norms  # the coefficients of the constant 1
        return np.hstack([self.diagonal * norms, self.cross @ norms])


def solve_expectile_problems(
    problems: Sequence[ExpectileProblem], solver: str
) -> tuple[list[ExpectileSolution], SolverReport]:
    """Return each problem's solution. Raise SolverError unless all are optimal."""
    if not problems:
        return [], SolverReport()
    batches = list(map(_split_problem, problems))
    solutions = SOLVERS[solver](list(chain.from_iterable(batches)))
    gradient = float(np.max([solution.relative_gradient for solution in solutions]))
    if not all(solution.is_optimal for solution in solutions):
        raise SolverError(
            f"cvxpy's solution failed the optimality check (gradient {gradient:.1e}). "
            "Use a smaller gamma, a simpler basis, or solver='newton'."
        )
    parts = iter(solutions)
    joined = [_join_solutions(list(islice(parts, len(each)))) for each in batches]
    count = sum(len(solution.coefficients) for solution in joined)
    return joined, SolverReport(count, gradient, "gradient", solver)


def _join_solutions(iterates: _Solutions) -> ExpectileSolution:
    parts = [
        (each.coefficients, each.residuals, each.gram.diagonal, each.gram.cross[:, :-1])
        for each in iterates
    ]
    if not parts[1:]:
        return ExpectileSolution(*parts[0])
    return ExpectileSolution(*map(np.concatenate, zip(*parts, strict=True)))


def _split_problem(problem: ExpectileProblem) -> list[ExpectileProblem]:
    """Return batches whose Hessians, one for each program, fit in memory."""
    entry_count = problem.basis.size * (1 + problem.basis.n_dense)
    batch_size = min(max(_MAX_HESSIAN_ENTRIES // entry_count, 1), _MAX_BATCH_SIZE)
    chunks = make_chunks(len(problem.ols_coefficients), batch_size)
    return list(map(problem.take_members, chunks))


def _solve_by_newton(problems: Sequence[ExpectileProblem]) -> _Solutions:
    return [minimize_by_newton(problem) for problem in problems]


def _solve_reduced(problems: Sequence[ExpectileProblem]) -> _Solutions:
    """Newton's method selects the active set, and cvxpy solves for θ from it."""
    solutions: dict[int, ExpectileIterate] = {}
    pending = dict(enumerate(problems))
    for row_count, tolerance in _ATTEMPTS:
        iterates = [minimize_by_newton(each, tolerance) for each in pending.values()]
        rows = [_find_nearest_rows(each.residuals, row_count) for each in iterates]
        solved = _solve_programs(list(pending.values()), iterates, rows)
        solutions.update(zip(pending, solved, strict=True))
        pending = {i: problems[i] for i in pending if not solutions[i].is_optimal}
        if not pending:
            break
    return list(solutions.values())


def _find_nearest_rows(residuals: FloatArray, count: int) -> IntArray:
    """Return each program's `count` rows with the residuals nearest to 0."""
    return find_smallest_entries(map(np.abs, residuals), min(count, residuals.shape[1]))


def _solve_full(problems: Sequence[ExpectileProblem]) -> _Solutions:
    """cvxpy solves with every row explicit, and no presolve."""
    iterates = [problem.build_empty_iterate() for problem in problems]
    rows = [np.indices(iterate.is_active.shape)[1] for iterate in iterates]
    return _solve_programs(problems, iterates, rows)


def _solve_programs(
    problems: Sequence[ExpectileProblem],
    iterates: Sequence[ExpectileIterate],
    explicit_rows: Sequence[IntArray],
) -> _Solutions:
    programs = map(_build_hinge_program, problems, iterates, explicit_rows, strict=True)
    coefficients = _solve_hinge_programs(list(programs))
    evaluate = ExpectileProblem.evaluate_loss
    solutions = map(evaluate, problems, coefficients, iterates, strict=True)
    return list(map(_polish_solution, problems, solutions, strict=True))


def _polish_solution(
    problem: ExpectileProblem, solution: ExpectileIterate
) -> ExpectileIterate:
    """Move a nearly optimal solution to the minimum of its own quadratic piece.

    At a hinge whose residual is 0, as ties give, an interior-point method is accurate
    only to the root of its tolerance.
    """
    if solution.is_optimal or not solution.relative_gradient < _MAX_POLISHED_GRADIENT:
        return solution
    step = problem.compute_direction(solution)
    return problem.evaluate_loss(solution.coefficients + step, solution)


SOLVERS: dict[str, Callable[[Sequence[ExpectileProblem]], _Solutions]] = {
    "cvxpy": _solve_reduced,
    "cvxpy-full": _solve_full,
    "newton": _solve_by_newton,
}


def minimize_by_newton(
    problem: ExpectileProblem, tolerance: float = _ROUNDING_TOLERANCE
) -> ExpectileIterate:
    """Return an iterate with a relative gradient under `tolerance`.

    The loss is piecewise quadratic, so a full step within one piece is exact.
    """
    start = _choose_start(problem)
    iterate = problem.evaluate_loss(start, problem.build_empty_iterate())
    for _ in range(MAX_ITERATIONS):
        previous = iterate.relative_gradient
        evaluate = partial(problem.evaluate_loss, known=iterate)
        iterate = search_line(evaluate, iterate, problem.compute_direction(iterate))
        # A residual that is 0 up to rounding can change sign in every iteration.
        is_stalled = iterate.is_optimal and iterate.relative_gradient >= previous
        if is_stalled or iterate.relative_gradient <= tolerance:
            return iterate
    raise SolverError(
        "Newton's method did not converge on the ℓ_Γ program. Use a smaller gamma, a "
        "simpler basis or a penalty."
    )


def _choose_start(problem: ExpectileProblem) -> FloatArray:
    """Return the least-squares fit plus about the best constant, from a subsample."""
    basis, stride = problem.augmented, len(problem.row_weights) // _START_ROWS + 1
    rows, start = slice(None, None, stride), problem.ols_coefficients.copy()
    residuals = basis.take_rows(rows).compute_fitted(np.hstack([-start, problem.signs]))
    weights = stride * problem.row_weights[rows] * problem.strengths
    shift = np.zeros((len(start), 1))
    for _ in range(_START_ITERATIONS):
        active = weights * (residuals < shift)
        shift[:, 0] = np.vecdot(active, residuals) / (1 + active.sum(axis=1))
    start[:, : basis.n_groups] += shift * basis.group_norms
    return start


@dataclass(frozen=True, eq=False)
class _HingeProgram:
    """Minimise ½ θ'Hθ + linear'θ + ½ ‖(design·θ − response)₊‖² over the whole batch.

    With `subspace`, the coefficients are its first row plus θ times its other rows.
    """

    hessian: list[SparseEntries]
    linear: FloatArray  # (batch, size)
    design: list[SparseEntries]
    response: FloatArray  # (batch, explicit rows)
    subspace: FloatArray | None = None  # (batch, 1 + size, coefficients)

    def compute_coefficients(self, solution: FloatArray) -> FloatArray:
        theta = solution.reshape(self.linear.shape)
        if self.subspace is None:
            return theta
        return self.subspace[:, 0] + np.vecmat(theta, self.subspace[:, 1:])


def _build_hinge_program(
    problem: ExpectileProblem, iterate: ExpectileIterate, explicit_rows: IntArray
) -> _HingeProgram:
    """Keep (batch, count) `explicit_rows` as hinges, and sum the other active rows."""
    basis, (batch, size) = problem.basis, problem.ols_coefficients.shape
    member = np.arange(batch)[:, None]
    removed = np.zeros(iterate.is_active.shape, dtype=np.int8)
    removed[member, explicit_rows] -= iterate.is_active[member, explicit_rows]
    gram = iterate.gram + problem.sum_changes(removed, np.unique(explicit_rows))
    hessian = problem.build_hessian(gram)
    moments = np.hstack([gram.cross[:, -1], gram.dense[:, -1, :-1]])
    scales = np.sqrt(problem.strengths * problem.row_weights[explicit_rows])
    response = np.take_along_axis(problem.response, explicit_rows, axis=1)
    response = response * problem.signs * scales
    linear = -problem.ols_coefficients - problem.signs * problem.strengths * moments
    if size > explicit_rows.shape[1]:
        design = _build_dense_design(basis, explicit_rows) * scales[..., None]
        return _build_subspace_program(hessian, linear, design, response)
    variables = np.arange(batch * size).reshape(batch, size)
    intercepts, slopes = variables[:, : basis.n_groups], variables[:, basis.n_groups :]
    entries = [
        (hessian.diagonal, intercepts, intercepts),
        (hessian.cross, slopes[..., None], intercepts[:, None]),
        (hessian.cross, intercepts[:, None], slopes[..., None]),
        ((hessian.dense + hessian.dense.mT) / 2, slopes[..., None], slopes[:, None]),
    ]
    design = list_design_entries(basis, explicit_rows, scales)
    return _HingeProgram(entries, linear, design, response)


def _build_dense_design(basis: OrthonormalBasis, rows: IntArray) -> FloatArray:
    """Return the (batch, count, size) basis vectors at (batch, count) `rows`."""
    is_member = basis.row_groups[rows][..., None] == np.arange(basis.n_groups)
    dense = [basis.get_dense_columns(i, r).T for i, r in enumerate(rows)]
    return np.concatenate([is_member / basis.group_norms, dense], axis=2)


def _build_subspace_program(
    hessian: ArrowheadMatrix,
    linear: FloatArray,
    design: FloatArray,
    response: FloatArray,
) -> _HingeProgram:
    """Return the same program with one variable for each hinge, and H = I.

    The gradient vanishes only at −H⁻¹ linear plus a combination of the rows of
    design·H⁻¹. cvxpy's time and memory then do not depend on the coefficients.
    """
    subspace = hessian.solve_systems(np.concatenate([-linear[:, None], design], axis=1))
    # Hinges can be collinear.
    whitener, is_spanned = compute_whitener(subspace[:, 1:] @ design.mT, relative=1e-14)
    subspace[:, 1:] = (whitener * is_spanned[..., None]) @ subspace[:, 1:]
    fitted = design @ subspace.mT
    index = np.arange(response.size).reshape(response.shape)
    return _HingeProgram(
        [(np.ones(index.shape), index, index)],
        np.zeros(index.shape),
        [(fitted[..., 1:], index[:, :, None], index[:, None])],
        response - fitted[..., 0],
        subspace,
    )


def _solve_hinge_programs(programs: Sequence[_HingeProgram]) -> list[FloatArray]:
    """Solve `programs` as one block-diagonal cvxpy problem, and return each θ."""
    import cvxpy as cp

    column_starts = np.cumsum([0] + [program.linear.size for program in programs])
    row_starts = np.cumsum([0] + [program.response.size for program in programs])
    n_coefficients, n_hinges = int(column_starts[-1]), int(row_starts[-1])
    # One variable holds θ and the slack of the hinges, which compiles the fastest.
    size, hinges = n_coefficients + n_hinges, np.arange(n_hinges)
    slack = n_coefficients + hinges
    hessian: list[SparseEntries] = [(np.ones(n_hinges), slack, slack)]
    design: list[SparseEntries] = [(-np.ones(n_hinges), hinges, slack)]
    for program, top, left in zip(programs, row_starts, column_starts, strict=False):
        hessian += [(values, i + left, j + left) for values, i, j in program.hessian]
        design += [(values, i + top, j + left) for values, i, j in program.design]
    linear = np.concatenate([*(p.linear.ravel() for p in programs), np.zeros(n_hinges)])
    response = np.concatenate([program.response.ravel() for program in programs])

    variable = cp.Variable(size)
    curvature = build_sparse_matrix(hessian, (size, size)) / 2
    minimize_with_cvxpy(
        cp.quad_form(variable, curvature, assume_PSD=True) + linear @ variable,
        [build_sparse_matrix(design, (n_hinges, size)) @ variable <= response],
        _CLARABEL,
        "the ℓ_Γ program",
    )
    solutions = np.split(np.asarray(variable.value), column_starts[1:])
    return [
        program.compute_coefficients(solution)
        for solution, program in zip(solutions, programs, strict=False)
    ]

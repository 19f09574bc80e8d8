"""Damped Newton minimisation of a batch of convex losses."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from confsens.arrays import FloatArray
from confsens.errors import SolverError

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


@dataclass(frozen=True, eq=False)
class NewtonStep[T: Iterate]:
    """One iteration. `decrements` are the squared Newton decrements at `previous`."""

    previous: T
    current: T
    decrements: FloatArray
    is_damped: bool

    @property
    def decrement(self) -> float:
        return float(self.decrements.max())


def run_newton[T: Iterate](
    evaluate: Callable[[FloatArray], T],
    compute_direction: Callable[[T], FloatArray],
    has_converged: Callable[[NewtonStep[T]], bool],
    start: FloatArray,
    failure_message: str,
    max_iterations: int = MAX_ITERATIONS,
) -> NewtonStep[T]:
    """Iterate from `start` with a backtracking line search, and return the last step.

    Raises SolverError with `failure_message` after `max_iterations`.
    """
    current = evaluate(start)
    for _ in range(max_iterations):
        step = _search_line(evaluate, current, compute_direction(current))
        if has_converged(step):
            return step
        current = step.current
    raise SolverError(failure_message)


def _search_line[T: Iterate](
    evaluate: Callable[[FloatArray], T], start: T, direction: FloatArray
) -> NewtonStep[T]:
    slope = np.vecdot(direction, start.gradient)
    # Near the minimum, the decrease is smaller than the rounding error of the loss.
    magnitude = 1 + np.abs(start.loss) + np.abs(start.coefficients).max(axis=1)
    ceiling = start.loss + _RELATIVE_ROUNDING * magnitude
    length = np.ones(len(direction))
    for _ in range(_MAX_HALVINGS):
        trial = evaluate(start.coefficients + length[:, None] * direction)
        is_accepted = trial.loss <= ceiling + _ARMIJO_FRACTION * length * slope
        if is_accepted.all():
            break
        length[~is_accepted] /= 2
    return NewtonStep(start, trial, -slope, bool(length.min() < 1))

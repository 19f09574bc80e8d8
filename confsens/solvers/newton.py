"""The line search of a damped Newton method, for a batch of convex losses."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from confsens.arrays import FloatArray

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

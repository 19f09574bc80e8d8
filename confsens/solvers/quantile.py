"""Weighted quantile regression, and its optimality check.

The program minimises Σ w·max(τ r, (τ − 1) r) over θ, where r = y − xθ. Its dual
maximises Σ w·d·y over d in [τ − 1, τ], subject to Σ w·d·x = 0.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from confsens.arrays import FloatArray, IntArray
from confsens.solvers.basis import OrthonormalBasis

GAP_TOLERANCE = 1e-6


@dataclass(frozen=True, eq=False)
class QuantileSolution:
    """(batch, size) coefficients θ, and (batch, rows) dual variables d."""

    coefficients: FloatArray
    duals: FloatArray


@dataclass(frozen=True, eq=False)
class QuantileProblem:
    """A batch of programs on the same rows.

    `basis` has no extra columns, `response` is standardised, and `level` (τ) has shape
    (batch, 1). `weights` are positive with a mean of 1, in one row if they are shared.
    """

    basis: OrthonormalBasis
    response: FloatArray
    weights: FloatArray
    level: FloatArray

    @cached_property
    def blocks(self) -> list[tuple[slice, QuantileProblem]]:
        """Views of the programs on blocks of rows that fit in the CPU cache."""
        response, weights = self.response, self.weights
        return [
            (
                rows,
                QuantileProblem(basis, response[:, rows], weights[:, rows], self.level),
            )
            for rows, basis in self.basis.split_rows()
        ]

    def take_members(self, members: IntArray) -> QuantileProblem:
        """Return the programs at the sorted indices `members` of the batch."""
        if len(members) == len(self.level):
            return self
        weights = self.weights if len(self.weights) == 1 else self.weights[members]
        return QuantileProblem(
            self.basis, self.response[members], weights, self.level[members]
        )

    def compute_residuals(self, coefficients: FloatArray) -> FloatArray:
        fitted = self.basis.compute_fitted(coefficients)
        return np.subtract(self.response, fitted, out=fitted)

    def compute_gap(self, solution: QuantileSolution) -> float:
        """Return the largest duality gap or dual infeasibility, per row."""
        gaps, moments = np.zeros(len(self.level)), np.zeros_like(solution.coefficients)
        for rows, block in self.blocks:
            residuals = block.compute_residuals(solution.coefficients)
            weighted_duals = block.weights * solution.duals[:, rows]
            moments += block.basis.compute_moments(weighted_duals)
            gaps += self.level[:, 0] * np.vecdot(block.weights, residuals)
            gaps -= np.vecdot(weighted_duals, residuals)
            gaps -= np.vecdot(block.weights, np.minimum(residuals, 0, out=residuals))
        return float(np.max([gaps.max(), np.abs(moments).max()])) / len(self.basis.rows)

"""Per-episode scores, and the layout of their rows."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from confsens.arrays import FloatArray, IntArray
from confsens.data.episodes import EvaluatedPolicy
from confsens.solvers.optimizers import SolverReport


@dataclass(frozen=True, eq=False)
class BoundGrid:
    """The bounds to compute, as (bounds, 1) arrays. `sign` is 1 for a lower bound.

    An array of scores or estimates has row 0 for the point estimate, followed by one
    row for each bound. Without rows of their own, the bounds at Γ = 1 are row 0.
    The index properties assume a grid from `build_two_sided`.
    """

    gamma: FloatArray
    sign: FloatArray

    @classmethod
    def build_two_sided(cls, gammas: Sequence[float] = ()) -> BoundGrid:
        """Return the lower and the upper bound at each of the increasing `gammas`."""
        gamma = np.repeat(np.asarray(gammas, dtype=float), 2)[:, None]
        return cls(gamma, np.tile([1.0, -1.0], len(gammas))[:, None])

    def __len__(self) -> int:
        return len(self.gamma)

    @cached_property
    def n_rows(self) -> int:
        return 1 + len(self)

    @cached_property
    def is_confounded(self) -> bool:
        return bool((self.gamma > 1).any())

    @cached_property
    def lower_rows(self) -> IntArray:
        """The row of the lower bound at each Γ, starting with Γ = 1."""
        return self._find_rows(1)

    @cached_property
    def upper_rows(self) -> IntArray:
        """The row of the upper bound at each Γ, starting with Γ = 1."""
        return self._find_rows(-1)

    @cached_property
    def opposite_rows(self) -> IntArray:
        """The permutation of rows that swaps each lower bound with its upper bound."""
        return np.arange(self.n_rows) + self.row_signs.astype(int)

    @cached_property
    def row_signs(self) -> FloatArray:
        """1 for a lower bound's row, −1 for an upper bound's, 0 for the estimate's."""
        return np.append(0.0, self.sign)

    @cached_property
    def row_gammas(self) -> FloatArray:
        return np.append(1.0, self.gamma)

    def _find_rows(self, sign: int) -> IntArray:
        rows = np.flatnonzero(self.row_signs == sign)
        return rows if (self.gamma[:1] == 1).any() else np.append(0, rows)


@dataclass(frozen=True, eq=False)
class ResidualTrace:
    """Test rows of one action's worst-case fit at the largest Γ, for diagnostics."""

    step: int
    action: int
    rows: IntArray
    kappa: FloatArray
    residuals: FloatArray
    shortfall_sums: FloatArray  # over all rows: of the values, then of their squares
    is_full_rank: bool
    is_baseline: bool = False
    is_drop_out: bool = False


@dataclass(frozen=True, eq=False)
class FitLog:
    """The solver statistics and residual traces of some fits."""

    solver_report: SolverReport = field(default_factory=SolverReport)
    traces: tuple[ResidualTrace, ...] = ()

    def __add__(self, other: FitLog) -> FitLog:
        return FitLog(
            self.solver_report + other.solver_report, self.traces + other.traces
        )


@dataclass(frozen=True, eq=False)
class Scores:
    """One policy's (rows, episodes) scores. The weighted mean of a row estimates it.

    `nuisance_correction` is each episode's influence through the fitted formula models.
    It has shape (terms, rows or 1, episodes), with a term for each row of the task's
    multipliers. A contrast keeps the scores of its two policies in `arms`.
    """

    values: FloatArray
    log: FitLog = field(default_factory=FitLog)
    nuisance_correction: FloatArray | None = None
    arms: tuple[Scores, ...] = ()

    def select_horizon(self, index: int) -> Scores:
        """Return one entry of an axis of horizons, which precedes the episodes'."""
        correction = self.nuisance_correction
        return Scores(
            self.values[:, index].copy(),
            self.log,
            None if correction is None else correction[:, :, index],
        )

    def add_correction(self, correction: FloatArray | None) -> Scores:
        if correction is None:
            return self
        if self.nuisance_correction is not None:
            correction = self.nuisance_correction + correction
        return replace(self, nuisance_correction=correction)


def cancel_common_terms(
    first: EvaluatedPolicy, second: EvaluatedPolicy, confounded_steps: Collection[int]
) -> tuple[EvaluatedPolicy, EvaluatedPolicy]:
    """Restrict confounding to the probabilities on which the policies differ.

    That is valid if they differ only at the one confounded step: the value is then
    linear in that step's probabilities, with the same unknown coefficients for both.
    """
    differing_steps = [
        t for t in range(len(first)) if not first[t].has_same_probabilities(second[t])
    ]
    if not differing_steps:
        shared = tuple(replace(step, uncancelled_probabilities={}) for step in first)
        return shared, shared
    if len(confounded_steps) > 1 or differing_steps != list(confounded_steps):
        return first, second
    (step,) = differing_steps
    return _subtract_shared(first, second, step), _subtract_shared(second, first, step)


def _subtract_shared(
    policy: EvaluatedPolicy, other: EvaluatedPolicy, step: int
) -> EvaluatedPolicy:
    # Nothing cancels against observed(), which depends on the hidden confounder.
    subtracted = other[step].action_probabilities
    excess = {
        action: np.maximum(probability - subtracted.get(action, 0.0), 0.0)
        for action, probability in policy[step].action_probabilities.items()
    }
    excess = {action: value for action, value in excess.items() if np.any(value)}
    changed = replace(policy[step], uncancelled_probabilities=excess)
    return (*policy[:step], changed, *policy[step + 1 :])

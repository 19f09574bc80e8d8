"""The adjustment that turns a confounded step's doubly robust update into a bound."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from confsens.arrays import FloatArray, take_rows
from confsens.data.step_policy import EvaluatedPolicy, Probability
from confsens.estimators.backward_pass import PassState, StepInputs
from confsens.estimators.cross_fitting import PassRequest
from confsens.estimators.scores import BoundGrid, FitLog, ResidualTrace
from confsens.estimators.weights import get_inverse_propensities
from confsens.nuisance.fits import NuisanceFits
from confsens.sensitivity.action_model import ConfoundedStep
from confsens.sensitivity.base import Confounding
from confsens.solvers.report import SolverReport

_MAX_TRACED_ROWS = 10_000


@dataclass(frozen=True, eq=False)
class WorstCaseFit:
    """One action's worst case. `mean` (m) and `kappa` cover the evaluated rows.

    The rest cover those of them that took the action. `residuals` are their influence
    on κ. `tail_weight` is their weight k where the return is below κ.
    """

    mean: FloatArray
    kappa: FloatArray
    residuals: FloatArray
    tail_weight: FloatArray
    likelihood_ratio: FloatArray | None = None  # for an earlier confounded step


# Maps each fold's step, and the actions, to their fits by fold and then by action.
type WorstCaseFitter = Callable[
    [Sequence[ConfoundedStep], Sequence[int]],
    tuple[list[list[WorstCaseFit]], SolverReport],
]


def find_confounded_actions(
    fits: NuisanceFits, policy: EvaluatedPolicy, step: int
) -> dict[int, Probability]:
    """Return the probabilities of the actions that had an alternative at `step`."""
    has_alternative, actions = fits.has_alternative[step], fits.steps[step].actions
    return {
        action: probability
        for action, probability in policy[step].confounded_probabilities.items()
        if np.any((has_alternative | (actions != action)) & (probability > 0))
    }


@dataclass(frozen=True, eq=False)
class ConfoundingAdjustment:
    """A `StepAdjustment` for the bounds that `request` asks for."""

    confounding: Confounding
    request: PassRequest
    fit_worst_cases: WorstCaseFitter

    def __call__(
        self, inputs: list[StepInputs], states: list[PassState]
    ) -> list[PassState]:
        t, confounding, grid = inputs[0].step, self.confounding, self.request.grid
        if t not in confounding.powers or not (
            probabilities := find_confounded_actions(
                inputs[0].fold.fits, self.request.policy, t
            )
        ):
            return states
        grid = BoundGrid(confounding.compute_strength(grid.gamma, t), grid.sign)
        settings = (confounding.bases[t], confounding.penalty, confounding.use_hinges)
        steps = [
            ConfoundedStep(i, grid, self._take_bounds(i.incoming), *settings)
            for i in inputs
        ]
        fits, report = self.fit_worst_cases(steps, list(probabilities))
        states = [
            self._update_state(state, step, probabilities, step_fits)
            for state, step, step_fits in zip(states, steps, fits, strict=True)
        ]
        return [replace(states[0], log=states[0].log + FitLog(report)), *states[1:]]

    def _take_bounds(self, state: PassState) -> PassState:
        """Return a view of `state` without the row of the point estimate."""
        return state.map_arrays(lambda values: values[-len(self.request.grid) :])

    def _update_state(
        self,
        state: PassState,
        step: ConfoundedStep,
        probabilities: Mapping[int, Probability],
        fits: Sequence[WorstCaseFit],
    ) -> PassState:
        n_rows = self.request.grid.n_rows
        state = state.map_arrays(
            lambda values: values if len(values) == n_rows else values.repeat(n_rows, 0)
        )
        bounds, traces = self._take_bounds(state), []
        for (action, probability), fit in zip(probabilities.items(), fits, strict=True):
            odds = _add_worst_case(bounds, step, action, probability, fit)
            if self.request.is_traced and step.inputs.fold.split_index == 0:
                traces.append(_build_trace(step, action, fit, odds))
        return replace(
            state, log=state.log + FitLog(traces=tuple(traces)), is_adjusted=True
        )


def _add_worst_case(
    state: PassState,
    step: ConfoundedStep,
    action: int,
    probability: Probability,
    fit: WorstCaseFit,
) -> FloatArray:
    """Add one action's terms to `state` in place. Return its odds o."""
    fits, t, selection = step.inputs.fold.fits, step.inputs.step, step.inputs.rows
    positions, rows = selection.get_action_rows(action)
    unit = step.grid.sign * step.returns.scale
    shift = fit.kappa - fit.mean
    shift *= take_rows(probability, selection.index) * (selection.actions != action)
    shift *= unit
    state.fitted_value[:] += shift
    state.dr_score[:] += shift

    odds = (1 - fits.propensities[t].taken[rows]) * take_rows(probability, rows)
    odds *= get_inverse_propensities(fits, step.inputs.policy, t)[rows]
    scores = step.standardize_signed(take_rows(step.incoming.dr_score, rows))
    ordinary_residuals = scores - take_rows(fit.mean, positions)
    state.dr_score[:, positions] += unit * odds * (fit.residuals - ordinary_residuals)
    if fit.likelihood_ratio is not None:
        weights = take_rows(step.incoming.weight, rows)
        state.weight[:, positions] += odds * weights * (fit.likelihood_ratio - 1)
    return odds


def _build_trace(
    step: ConfoundedStep, action: int, fit: WorstCaseFit, odds: FloatArray
) -> ResidualTrace:
    """Record a subsample of the test rows with positive `odds`, at the largest Γ."""
    fold, t = step.inputs.fold, step.inputs.step
    episodes = fold.fits.steps[t].rows
    positions, rows = step.inputs.rows.get_action_rows(action)
    is_used = odds > 0
    if fold.is_training is not None:
        is_used &= ~fold.is_training[episodes][rows]
    kappa = take_rows(fit.kappa, positions)
    returns = step.standardize_signed(take_rows(step.returns.values, rows))
    shortfall = (fit.tail_weight * np.maximum(kappa - returns, 0))[-2:]
    shortfall *= is_used * odds * fold.fits.weights[episodes][rows]
    kept = np.flatnonzero(is_used)
    kept = kept[:: len(kept) // _MAX_TRACED_ROWS + 1]
    n_columns = step.regressors.design.n_columns
    return ResidualTrace(
        t,
        action,
        rows[kept],
        take_rows(kappa[-2:], kept),
        take_rows(fit.residuals[-2:], kept),
        np.array([shortfall.sum(axis=1), np.vecdot(shortfall, shortfall)]),
        len(step.get_base_basis(action).columns) == n_columns,
    )

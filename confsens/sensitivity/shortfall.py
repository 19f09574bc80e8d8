"""The inner pass, which scores how far the return falls short of a fitted cutoff."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from confsens.arrays import FloatArray, RowIndex, take_rows
from confsens.data.episodes import OBSERVED_STEP, Outcome, build_final_rewards
from confsens.estimators.backward_pass import BackwardPass, PassOptions
from confsens.sensitivity.choices import TIE_TOLERANCE, ActionTerms, ConfoundedStep

# By action, its terms and the (bounds, size) coefficients of the signed cutoff.
type Cutoffs = Mapping[int, tuple[ActionTerms, FloatArray]]


class Shortfall:
    """The standardised score g′ of −(y − cutoff)₋, after the one confounded choice."""

    def __init__(self, step: ConfoundedStep, cutoffs: Cutoffs) -> None:
        self._step, self._scores = step, _run_inner_pass(step, cutoffs)

    def get_scores(self, rows: RowIndex, cutoff: FloatArray) -> FloatArray:
        if self._scores is None:
            return np.minimum(self._step.get_returns(rows) - cutoff, 0)
        return take_rows(self._scores, rows) / self._step.returns.scale


def _run_inner_pass(step: ConfoundedStep, cutoffs: Cutoffs) -> FloatArray | None:
    """Return the scores on all rows, if a step or censoring follows the choice."""
    inputs, t = step.inputs, step.inputs.step
    current, *later = inputs.policy[t:]
    if not later and not inputs.censoring:
        return None
    after_action = replace(
        OBSERVED_STEP,
        is_unobservable=current.is_unobservable,
        censoring_scale=current.censoring_scale,
    )
    inner = BackwardPass(
        [inputs.fold],
        (OBSERVED_STEP,) * t + (after_action, *later),
        _build_shortfall_outcome(step, _predict_taken_cutoffs(step, cutoffs)),
        PassOptions(first_step=t, test_only=False, row_signs=(1.0,) * len(step.grid)),
    )
    if inputs.stage is None:
        (state,) = inner.run_steps()
    else:  # with more than two returns, drop-out is the last stage of its step
        options = replace(inner.options, first_step=t + 1)
        (state,) = replace(inner, options=options).run_steps()
        state = state.add_reward(inner.outcome.rewards[t])
    return take_rows(state.dr_score, inputs.fold.fits.steps[t].rows)


def _predict_taken_cutoffs(step: ConfoundedStep, cutoffs: Cutoffs) -> FloatArray:
    """Return the cutoff of the action taken, so that one pass serves all actions."""
    actions = step.inputs.fold.fits.steps[step.inputs.step].actions
    taken = np.zeros((len(step.grid), len(actions)))
    # Later models are also fitted to the other actions' episodes, which get the mean.
    is_other = ~np.isin(actions, list(cutoffs))
    for action, (terms, coefficients) in cutoffs.items():
        weights = (actions == action) + is_other / len(cutoffs)
        taken += weights * step.clip_to_range(terms.predict_values(coefficients))
    return taken


def _build_shortfall_outcome(step: ConfoundedStep, cutoff: FloatArray) -> Outcome:
    """Return the shortfall as a final reward.

    The return to go that would avoid it is known at each later step, so it joins that
    step's regressors.
    """
    outcome, returns = step.inputs.outcome, step.returns
    data, rows = outcome.data, outcome.data.steps[step.inputs.step].rows
    residuals = step.standardize_signed(returns.values) - cutoff
    shortfall, offset, lowest = np.zeros((3, len(cutoff), data.n_episodes))
    shortfall[:, rows] = residuals * returns.scale * (residuals < -TIE_TOLERANCE)
    lowest[:, rows] = np.minimum(step.value_range[0] - cutoff, 0) * returns.scale
    offset[:, rows] = -residuals * returns.scale
    scale, regressors = outcome.get_return_to_go(0).scale, []
    for t, later in enumerate(data.steps):
        to_go = step.grid.sign * outcome.get_return_to_go(t).values
        regressors.append(((take_rows(offset, later.rows) + to_go) / scale)[:, None])
    return Outcome(
        data,
        build_final_rewards(shortfall, outcome),
        is_auxiliary=True,
        extra_regressors=regressors,
        lowest_returns=dict.fromkeys(range(len(data.steps)), lowest),
    )

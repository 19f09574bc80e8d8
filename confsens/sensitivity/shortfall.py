"""The outcome −(y − κ)₋, which the steps after a confounded one must also evaluate."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from confsens.arrays import FloatArray, take_rows
from confsens.data.outcome import Outcome
from confsens.errors import LimitError
from confsens.estimators.base import ScoringTask
from confsens.sensitivity.base import Confounding
from confsens.sensitivity.worst_case import TIE_TOLERANCE, ActionModel, ConfoundedStep

MAX_ROUNDS = 4
MAX_CONFOUNDED_STEPS = 5
MAX_ROW_VISITS = 2e11


@dataclass(frozen=True, eq=False)
class ShortfallThreshold:
    """The threshold below which the return to go of `original` has a shortfall.

    At step t, `sign` times that return is compared with `offset + sign * return[t]`.
    The threshold is known at step t, so it joins that step's regressors.
    """

    original: Outcome
    offset: FloatArray
    sign: FloatArray

    def compute_regressor(self, step: int) -> FloatArray:
        offset = take_rows(self.offset, self.original.data.steps[step].rows)
        threshold = offset + self.sign * self.original.get_return_to_go(step).values
        return (threshold / self.original.get_return_to_go(0).scale)[:, None]


def build_shortfall_outcome(
    step: ConfoundedStep,
    models: Sequence[ActionModel],
    solutions: Sequence[FloatArray],
    parent: ShortfallThreshold | None,
) -> tuple[Outcome, ShortfallThreshold]:
    """Return the shortfall as a reward at each episode's end, with its threshold.

    `parent` is the threshold of the step's own outcome, if that is a shortfall too.
    """
    outcome, t, returns = step.inputs.outcome, step.inputs.step, step.returns
    data, rows = outcome.data, outcome.data.steps[t].rows
    kappa = _predict_taken_kappa(step, dict(zip(models, solutions, strict=True)))
    residuals = step.standardize_signed(returns.values) - kappa
    shortfall, offset, lowest = np.zeros((3, len(kappa), data.n_episodes))
    shortfall[:, rows] = np.where(
        residuals < -TIE_TOLERANCE, residuals * returns.scale, 0.0
    )
    lowest[:, rows] = np.minimum(step.value_range[0] - kappa, 0) * returns.scale
    kappa = kappa * returns.scale + step.grid.sign * returns.center
    if parent is None:
        offset[:, rows] = kappa - step.grid.sign * returns.values
        threshold = ShortfallThreshold(outcome, offset, step.grid.sign)
    else:
        # The shortfall of a shortfall is the shortfall from the sum of the two κ.
        offset[:, rows] = kappa + take_rows(parent.offset, rows)
        threshold = ShortfallThreshold(parent.original, offset, parent.sign)

    counts = [reward.shape[1] for reward in outcome.rewards]
    rewards = [np.zeros((len(kappa), count)) for count in counts]
    for reward, count, next_count in zip(
        rewards, counts, [*counts[1:], 0], strict=True
    ):
        reward[:, next_count:count] = shortfall[:, next_count:count]
    regressors = [threshold.compute_regressor(s) for s in range(len(counts))]
    return (
        Outcome(
            data,
            rewards,
            is_auxiliary=True,
            extra_regressors=regressors,
            lowest_returns=lowest,
        ),
        threshold,
    )


def _predict_taken_kappa(
    step: ConfoundedStep, solutions: Mapping[ActionModel, FloatArray]
) -> FloatArray:
    """Return κ for the action taken, so that one pass serves all actions."""
    rows = step.inputs.fold.get_all_rows(step.inputs.step)
    kappa = np.zeros((len(step.grid), len(rows.actions)))
    # Later models are also fitted to the other actions' episodes, which get the mean κ.
    is_other = ~np.isin(rows.actions, [model.action for model in solutions])
    for model, coefficients in solutions.items():
        weights = (rows.actions == model.action) + is_other / len(solutions)
        kappa += weights * model.predict_value(coefficients, rows)
    return kappa


def check_nesting_limits(task: ScoringTask, confounding: Confounding) -> None:
    """Raise LimitError if the nested passes, exponential in the steps, are too many."""
    n_steps = len(confounding.steps)
    if task.outcome.is_binary or not task.grid.is_confounded or n_steps < 2:
        return
    remedy = (
        "Choose fewer confounded steps, values of gamma or repeats, or use a 0/1 "
        "outcome or bound='naive', which have no such limit."
    )
    if n_steps > MAX_CONFOUNDED_STEPS:
        raise LimitError(
            f"{n_steps} confounded steps exceed the limit of {MAX_CONFOUNDED_STEPS}: "
            f"the work grows about fivefold with each. {remedy}"
        )
    n_decisions = sum(len(step.actions) for step in task.fits.steps)
    n_passes = len(task.grid) * len(task.folds.folds) * len(task.policies)
    visits = (MAX_ROUNDS + 1) ** (n_steps - 1) * n_decisions * n_passes
    if visits > MAX_ROW_VISITS:
        raise LimitError(
            f"{n_steps} confounded steps on {n_decisions:,} decisions need about"
            f" {visits:.0e} row visits, above the limit of {MAX_ROW_VISITS:.0e}."
            f" {remedy}"
        )

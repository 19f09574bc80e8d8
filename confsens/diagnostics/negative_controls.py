"""The least confounding that explains an association which the action cannot cause."""

from collections.abc import Hashable
from dataclasses import replace

import numpy as np

from confsens.arrays import FloatArray
from confsens.data.context import FormulaContext
from confsens.data.declaration import find_outcome_columns
from confsens.data.endings import evaluate_optional_response
from confsens.data.episodes import OBSERVED_STEP, Outcome, build_outcome
from confsens.errors import DataError, FormulaError
from confsens.estimators.weights import truncate_weights
from confsens.formula.frames import convert_to_floats
from confsens.formula.parsing import parse_expression
from confsens.formula.rewriting import quote_column
from confsens.inference.axes import Axis
from confsens.inference.bootstrap import BootstrapOptions
from confsens.inference.critical import START_GAMMAS
from confsens.inference.estimand import build_estimand
from confsens.inference.estimation import resolve_bootstrap, run_estimation
from confsens.models.fits import NuisanceFits
from confsens.models.folds import FoldSet
from confsens.sensitivity.model import Sensitivity, SensitivityModel
from confsens.sensitivity.tight import TightBound
from confsens.validation import format_row_count


def estimate_control_strength(
    context: FormulaContext,
    fits: NuisanceFits,
    name: Hashable,
    step: int,
    model: SensitivityModel,
    options: BootstrapOptions,
) -> tuple[float, float]:
    """Return the critical Γ of the effect on the column `name`, and its lower limit.

    Each action at `step` is compared with the most frequent one, by joint limits.
    """
    data = fits.steps[step]
    counts = np.bincount(data.get_response(None)[1], minlength=1)
    reference = int(counts.argmax())
    fits = replace(fits, data=replace(fits.data, follow_up=None, transitions=None))
    outcome = _build_control_outcome(context, fits, name, step)
    policies = {
        a: truncate_weights(
            fits, (*[OBSERVED_STEP] * step, data.build_constant_policy(a))
        )
        for a in np.flatnonzero(counts).tolist()
    }
    contrasts = [
        (p, policies[reference]) for a, p in policies.items() if a != reference
    ]
    if not contrasts:
        raise DataError(
            f"Only one action occurs at step {step + 1}, so a negative control has no "
            "association with it. Choose another step."
        )
    bound = TightBound(Sensitivity(model, {step: 1.0}))
    estimand = build_estimand(FoldSet(fits, fits.splits), outcome, bound, contrasts)
    options = resolve_bootstrap(options, estimand)
    result = run_estimation([estimand], Axis(), START_GAMMAS, options)
    critical = [(c.gamma, c.gamma_joint) for c in result.get_critical_gammas(0.0)]
    gamma, lower_limit = np.max(critical, axis=0).tolist()
    return gamma, lower_limit


def _build_control_outcome(
    context: FormulaContext, fits: NuisanceFits, name: Hashable, step: int
) -> Outcome:
    """Pay the control at `step`. Censoring counts only if it hides the control."""
    values = _read_control(context, name, step)
    is_missing = np.isnan(values)
    *earlier, last = fits.steps[: step + 1]
    stages, is_complete = {}, np.ones(fits.n_episodes, dtype=bool)
    if is_missing.any():
        stages = {
            s: each for s, each in last.censoring.items() if not s.follows_outcome
        }
        is_complete[: len(values)] = ~context.find_censored(step)
    steps = (
        *(replace(s, censoring={}) for s in earlier),
        replace(last, censoring=stages),
    )
    rewards: list[FloatArray] = [np.zeros(len(r)) for r in context.timeline.rows[:step]]
    data = replace(fits.data, steps=steps, is_complete=is_complete)
    outcome = build_outcome(data, [*rewards, np.nan_to_num(values)], None)
    return replace(outcome, is_auxiliary=data.has_outcome_estimator)


def _read_control(context: FormulaContext, name: Hashable, step: int) -> FloatArray:
    """Return the control for the running episodes, and 0 for those with no decision."""
    history, spec = context.history, context.specs[step]
    used = {r for f in context.list_formulas(step) for r in f.list_references(step)}
    responses = {spec.action, *find_outcome_columns(context.specs)}
    if name in responses or (name, step) in used:
        raise FormulaError(
            f"The negative control {name!r} is in the model's formulas. It must be "
            "another outcome, which they neither model nor adjust for."
        )
    convert_to_floats(history.get_column(name), name, "negative control")
    expression = parse_expression(
        quote_column(name), history.frame, {}, history.timeline.is_long
    )
    is_deciding = context.find_decisions(step)
    values = evaluate_optional_response(history, expression, step)
    is_unexplained = ~np.isfinite(values) & is_deciding
    is_unexplained &= ~(context.find_censored(step) & np.isnan(values))
    if is_unexplained.any():
        raise DataError(
            f"The negative control {name!r} is missing or infinite at "
            f"{history.describe_first(is_unexplained, step)} "
            f"({format_row_count(is_unexplained.sum())}). Fill in the values, or build "
            "the model without those episodes."
        )
    if not np.ptp(values[is_deciding & ~np.isnan(values)]):
        raise DataError(
            f"The negative control {name!r} is constant at step {step + 1}, so it "
            "cannot show confounding. Choose another column."
        )
    return np.where(is_deciding, values, 0.0)

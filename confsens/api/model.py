"""`DecisionModel`: the data and the declared models, checked and fitted once."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from confsens import validation
from confsens.arrays import BoolArray, FloatArray, IntArray
from confsens.data.context import FormulaContext
from confsens.data.declaration import Settings
from confsens.data.episodes import (
    OBSERVED_STEP,
    EpisodeData,
    EvaluatedPolicy,
    Outcome,
    Stage,
)
from confsens.data.preprocessing import assemble_outcome, preprocess_data
from confsens.errors import ConfsensError, DataError, LimitError
from confsens.estimators.base import ScoringTask
from confsens.estimators.horizons import (
    get_horizon_time,
    truncate_follow_up,
    validate_times,
)
from confsens.estimators.outcome_based import predict_action_values
from confsens.estimators.weights import (
    Weights,
    continue_absorbing_actions,
    mark_unsupported,
    truncate_weights,
)
from confsens.formula.frames import coerce_frame, get_raw_column
from confsens.models.coefficients import fit_with_statsmodels
from confsens.models.fits import NuisanceFits, fit_nuisance_models
from confsens.models.folds import (
    DEFAULT_FOLDS,
    FoldContext,
    FoldSet,
    choose_split_counts,
    make_splits,
)
from confsens.models.recalibration import recalibrate_models
from confsens.models.risk_model import predict_risks
from confsens.policies.declarations import ByStep, PolicyLike, coerce_policy
from confsens.policies.evaluation import Policy, attach_stacked_rules, evaluate_policy
from confsens.reporting.model_summary import build_model_summary
from confsens.reporting.summary import Summary
from confsens.validation import selects_columns

MAX_FITS = 10_000


class DecisionModel:
    """Recorded decisions, with their propensity and outcome models.

    It validates the data, builds the designs and fits the propensities, once. It is
    immutable, and does not modify `data`. Its analyses share their fits of the outcome
    and censoring models, of which it keeps the most recently used 256 MB. Fits in
    worker processes are not kept.

    Parameters
    ----------
    data : pandas.DataFrame
        A row for each episode, or with `episode` and `time` a row for each decision.
    propensity : formula, `pooled`, `logged`, `sklearn`, or a list of them by step
        The action and what it depended on, as in ``"treated ~ age + severity"``.
    outcome : formula, `pooled`, `sklearn`, or a list of them by step
        The reward, and what predicts the return to go. It is fitted for each
        action, unless it names the current action. For a time to an event after one
        decision, write ``"Surv(months, status == 1) ~ age"``, or with delayed entry
        ``"Surv(entry, exit, status == 1) ~ age"``. There and in its censoring formula,
        ``strata(site)`` gives each level its own baseline hazard.
    episode, time : column names, optional
        Give both for long data. Steps count from 1 within an episode, in time order.
    calendar_time : bool, default False
        `time` is a calendar, and each episode's clock starts at its first row. Dates
        imply it. Otherwise, with an event outcome, all episodes must start at one time.
    decisions : column name or condition, optional
        Marks the rows of long data that hold a decision, such as ``"visit == 1"``. The
        other rows may have a missing action, and a grace period does not count them.
    returns : {"sum", "final", "event"}, optional
        Add the rewards up, use the last one, or end the episode at its first 1. By
        default long data are summed, and wide data with one left side use it once.
    discount : float, default 1
        The factor by which each step's reward counts less than the one before.
    family : {"gaussian", "binomial"}, optional
        Of the outcome models; by default binomial where the return has two values.
    higher_is_better : bool, optional
        Sets the direction of conclusions, selection and learning, and changes no sign.
        For an event it is False by default. Otherwise, unless it is given, conclusions
        say "higher" and "lower", and selection and learning maximise the outcome.
    weights, cluster : column names, optional
        Sampling weights and clusters, constant within an episode.
    terminal : True or column name, optional
        Episodes that end early are terminal, not censored: all, or those marked 1.
    censoring : formula, `pooled`, `logged`, `sklearn`, or a list by step, optional
        A model for a 0/1 column that marks drop-out after that row's action. For one
        decision, that means a missing outcome; a time to an event needs `Surv`. For an
        event, a formula with no left side censors whoever ends early without one, and
        the column may hold "no", "before" or "after", relative to the outcome. With
        `Surv`, the default is the action plus the terms of the outcome and propensity
        formulas, except the propensity's terms that determine or overfit censoring.
    administrative : column name or condition, or a list by step, optional
        Marks the censoring that is planned, such as ``"reason == 'study end'"``. It has
        a model of its own, with the censoring formula's terms and the action, and Γ
        never applies to it. Censoring with a missing reason is drop-out.
    competing : column name or condition, or a list by step, optional
        An event that precludes the outcome, such as ``"status == 2"``.
    competing_effect : {"total", "direct"}, default "total"
        The cumulative incidence, or the risk had the competing event been prevented.
    horizon : float, optional
        The time by which analyses read the risk of an event: by default the last step.
        With `Surv`, every analysis of the outcome but `estimate_risk` requires it,
        and the Cox models ignore later follow-up.
    origin : float, optional
        With `Surv`, risks are those given survival to this time; by default, time 0.
        Episodes that end by then are left out, and times do not restart at it.
    missing : {"raise", "drop"}, default "raise"
        With "drop", episodes that lack a value in use are left out and counted.
    min_propensity : float, optional
        Clips the propensities in the importance weights from below.
    max_weight : float, optional
        Truncates the cumulative importance weights. It must be at least 1.
    on_no_overlap : {"raise", "extrapolate"}, default "raise"
        A decision violates positivity if its importance ratio would exceed
        max(1000, n). With "raise", such decisions get the lowest and the highest return
        in the bounds and limits, and over 1% of them at a step is an error. With
        "extrapolate", the outcome model predicts them.
    folds : int, optional
        For cross-fitting; 1 fits in sample. By default 5, or 2 if every model is a
        formula and each action at each step has 1,000 rows for each coefficient of its
        outcome model. Only uncensored rows count, a cluster counts once, and a binary
        outcome counts by its rarer value.
    repeats : int, optional
        Splits to average over: by default as many as make their noise a twentieth of a
        standard error, and at most 10. Large data and scikit-learn models get fewer.
    seed : int, default 0
        For folds and the bootstrap. Row order does not matter.

    Examples
    --------
    >>> import pandas as pd
    >>> trial = pd.DataFrame({"arm": ["a", "b"] * 10, "score": range(20)})
    >>> model = DecisionModel(trial, "arm ~ 1", "score ~ 1")
    >>> model
    DecisionModel(20 episodes, 1 step, actions 'a', 'b')
    """

    context: FormulaContext
    fits: NuisanceFits
    outcome: Outcome
    higher_is_better: bool
    _direction: bool | None  # higher_is_better, if it was passed or an event implies it
    on_no_overlap: str
    declared_folds: int | None

    def __init__(
        self,
        data: pd.DataFrame,
        propensity: Any,
        outcome: Any,
        *,
        episode: Hashable | None = None,
        time: Hashable | None = None,
        calendar_time: bool = False,
        decisions: Hashable | None = None,
        returns: str | None = None,
        discount: float = 1.0,
        family: str | None = None,
        higher_is_better: bool | None = None,
        weights: Hashable | None = None,
        cluster: Hashable | None = None,
        terminal: Hashable | None = None,
        censoring: Any = None,
        administrative: Any = None,
        competing: Any = None,
        competing_effect: str = "total",
        horizon: float | None = None,
        origin: float | None = None,
        missing: str = "raise",
        min_propensity: float | None = None,
        max_weight: float | None = None,
        on_no_overlap: str = "raise",
        folds: int | None = None,
        repeats: int | None = None,
        seed: int = 0,
    ) -> None:
        if isinstance(terminal, bool | np.bool_):
            terminal = True if terminal else None
        settings = Settings(
            episode,
            time,
            _validate_optional_choice("returns", returns, ("sum", "final", "event")),
            validation.validate_number("discount", discount, 0, 1),
            _validate_optional_choice("family", family, ("gaussian", "binomial")),
            weights,
            cluster,
            terminal,
            validation.validate_choice("missing", missing, ("raise", "drop")),
            competing,
            _validate_competing_effect(competing_effect, competing),
            horizon,
            validation.validate_flag("calendar_time", calendar_time),
            administrative,
            None if origin is None else validation.validate_number("origin", origin, 0),
            decisions,
        )
        data = coerce_frame(data, "data (the first argument of DecisionModel)")
        _check_frame(data, settings)
        propensity_floor = 0.0
        if min_propensity is not None:
            propensity_floor = validation.validate_number(
                "min_propensity", min_propensity, 0, 0.5
            )
        weight_limit = np.inf
        if max_weight is not None:
            weight_limit = validation.validate_number("max_weight", max_weight, 1)
        if folds is not None:
            folds = validation.validate_integer("folds", folds, 1)
        seed = validation.validate_integer("seed", seed, 0)
        if repeats is not None:
            repeats = validation.validate_integer("repeats", repeats, 1)
            if folds == 1 and repeats > 1:
                raise ConfsensError(
                    "folds=1 fits in sample, so there is no split to repeat. Remove "
                    "repeats=, or raise folds=."
                )
        if (folds or DEFAULT_FOLDS) * (repeats or 1) > MAX_FITS:
            raise LimitError(
                f"folds × repeats may be at most {MAX_FITS:,}, since each fits every "
                "outcome model again. 5 folds and the default repeats are enough."
            )
        vars(self).update(
            declared_folds=folds,
            on_no_overlap=validation.validate_choice(
                "on_no_overlap", on_no_overlap, ("raise", "extrapolate")
            ),
        )
        context = preprocess_data(
            data.copy(deep=False), propensity, outcome, censoring, settings
        )
        _reject_multistep_options(context)
        direction = False if context.specs[0].is_event else None
        if higher_is_better is not None:
            direction = validation.validate_flag("higher_is_better", higher_is_better)
        vars(self).update(_direction=direction, higher_is_better=direction is not False)
        returns_outcome = assemble_outcome(context)
        episodes = returns_outcome.data
        horizon = _read_horizon(context, episodes)
        default_folds, default_repeats = choose_split_counts(returns_outcome, horizon)
        folds, repeats = folds or default_folds, repeats or default_repeats
        splits = make_splits(episodes, folds, repeats, seed)
        fits = replace(
            fit_nuisance_models(episodes, episodes.weights, splits, seed),
            min_propensity=propensity_floor,
            max_weight=weight_limit,
            extrapolate=self.on_no_overlap == "extrapolate",
        )
        self._store_fits(context, fits, returns_outcome)

    def _store_fits(
        self, context: FormulaContext, fits: NuisanceFits, outcome: Outcome
    ) -> None:
        if (time := _read_horizon(context, fits.data)) is not None:
            fits, outcome = truncate_follow_up(fits, outcome, time)
        vars(self).update(context=context, fits=fits, outcome=outcome)

    def _select_competing_effect(self, effect: str) -> DecisionModel:
        """Return the model for the total or the direct effect, on the same folds."""
        settings = self.context.settings
        if (
            _validate_competing_effect(effect, settings.competing)
            == settings.competing_effect
        ):
            return self
        context = replace(
            self.context, settings=replace(settings, competing_effect=effect)
        )
        outcome, model = assemble_outcome(context), copy(self)
        fits = replace(self.fits, data=outcome.data).refit_models()
        model._store_fits(context, fits, outcome)
        return model

    def _replace_outcome_terms(
        self, context: FormulaContext, terms: Sequence[str]
    ) -> DecisionModel:
        """Return the model whose outcome formulas have `terms`, as in `context`."""
        if any(selects_columns(spec.estimator) for spec in context.specs):
            raise DataError(
                "The outcome model has a ColumnTransformer, which could drop the "
                f"policies' inputs that 'regression' needs: {', '.join(terms)}. Add "
                "those to its formula and its columns, or use 'dr'."
            )
        outcome, model = assemble_outcome(context), copy(self)
        model._store_fits(context, replace(self.fits, data=outcome.data), outcome)
        return model

    def _extend_entry_weights(self, terms: FloatArray) -> DecisionModel:
        """Return the model whose weights of delayed entry also depend on `terms`."""
        data, model = self.fits.data, copy(self)
        assert data.follow_up is not None
        extended = replace(data, follow_up=data.follow_up.add_terms(terms))
        fits = self.fits.weight_entries(extended).refit_models()
        model._store_fits(self.context, fits, self.outcome)
        return model

    def _recalibrate_fits(self, levels: BoolArray, actions: list[int]) -> DecisionModel:
        """Return the model whose fits for `actions` are calibrated within `levels`."""
        fits, outcome = recalibrate_models(self.fits, self.outcome, levels, actions)
        model = copy(self)
        model._store_fits(self.context, fits, outcome)
        return model

    @property
    def n_episodes(self) -> int:
        """The number of episodes analysed."""
        return self.fits.n_episodes

    @property
    def n_steps(self) -> int:
        """The length of the longest episode."""
        return len(self.fits.steps)

    @property
    def actions(self) -> tuple[Any, ...]:
        """The labels of the actions that occur, at any step."""
        return self.context.action_labels

    def summary(self) -> Summary:
        """Show each step's effective formulas and the propensity coefficients."""
        return build_model_summary(self.context, self.fits, self.outcome)

    def get_propensities(self) -> pd.DataFrame:
        """Return each action's propensity before clipping, under the index of the data.

        There is a column for each action; in wide data, for each step and action. An
        entry is NaN if its row was not analysed, or if its probability was not logged.
        """
        return build_propensity_frame(self.context, self.fits)

    def get_weights(self, policy: Any) -> pd.Series:
        """Return the importance weights of `policy`, under the index of the data.

        A row's weight is the product of the importance ratios and censoring weights up
        to its step; in wide data, over all steps. It reflects `min_propensity` and
        `max_weight`, but not the sampling weights. A row that was not analysed is NaN.

        Parameters
        ----------
        policy : policy or action label
        """
        evaluated = self.evaluate_policy(coerce_policy(policy))
        return build_weight_series(self.context, self.fits, evaluated)

    def get_outcome_predictions(self, policy: PolicyLike) -> pd.DataFrame:
        """Return each action's predicted return, under the index of the data.

        These are the out-of-fold predictions that "dr" uses, averaged over the splits.
        A row's entry is the expected return from its step on, discounted to the first
        step, if that action is taken and `policy` is followed afterwards. With `Surv`,
        it is the risk by the horizon. The columns are those of `get_propensities`.

        An entry is NaN if its row was not analysed, or if the outcome model cannot
        identify it and "dr" does not need it. Overlap is not checked: see `diagnose`.

        Parameters
        ----------
        policy : policy or action label
            It matters only at the steps after the first.

        Examples
        --------
        >>> trial = pd.DataFrame({"arm": ["a", "b"] * 10, "score": range(20)})
        >>> model = DecisionModel(trial, "arm ~ 1", "score ~ 1", folds=1)
        >>> model.get_outcome_predictions("a").head(2)
        action    a     b
        0       9.0  10.0
        1       9.0  10.0
        """
        evaluated = self.evaluate_policy(coerce_policy(policy))
        return build_prediction_frame(self.context, self.fits, self.outcome, evaluated)

    def evaluate_policy(self, policy: Policy) -> EvaluatedPolicy:
        """Return the probabilities of `policy` at every decision in the data."""
        evaluated = evaluate_policy(policy, self.context)
        if (transitions := self.fits.data.transitions) is not None:
            evaluated = attach_stacked_rules(
                policy, evaluated, self.context, transitions
            )
        # Only by_step() can ask for another action after the one decision.
        if self.fits.data.is_point_treatment and not isinstance(policy, ByStep):
            evaluated = (evaluated[0], *[OBSERVED_STEP] * (self.n_steps - 1))
        return truncate_weights(self.fits, evaluated)

    def get_propensity_fit(self, step: int = 1) -> Any:
        """Fit one step's propensity model with statsmodels, and return its results.

        The fit is a `Logit` or an `MNLogit`, or with `weights` a binomial `GLM`. Its
        reference class is the first of `actions`, and aliased columns are left out.
        Standard errors are robust to `weights` and `cluster`. A logged, scikit-learn,
        separated or weighted multinomial model raises `ConfsensError`. It is fitted to
        the design matrix, so its `predict` takes those columns in order, not the data.

        Parameters
        ----------
        step : int, default 1
            A pooled model is fitted on all the steps that share it.
        """
        t = validation.validate_step("step", step, self.n_steps)
        return fit_with_statsmodels(self.context, self.fits, t)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError("A DecisionModel cannot be changed. Build a new one.")

    def __delattr__(self, name: str) -> None:
        self.__setattr__(name, None)

    def __repr__(self) -> str:
        steps = f"{self.n_steps} step{'s' * (self.n_steps > 1)}"
        actions = validation.format_items(self.actions)
        return (
            f"DecisionModel({self.n_episodes:,} episodes, {steps}, actions {actions})"
        )


def _read_horizon(context: FormulaContext, data: EpisodeData) -> float | None:
    """Return the validated `horizon` of a `Surv` outcome, if there is one."""
    if not data.has_durations or context.settings.horizon is None:
        return None
    return validate_times("horizon", [context.settings.horizon], data)[0]


def _validate_optional_choice(
    name: str, value: Any, allowed: tuple[str, ...]
) -> str | None:
    return None if value is None else validation.validate_choice(name, value, allowed)


def _validate_competing_effect(effect: Any, competing: Any) -> str:
    validation.validate_choice("competing_effect", effect, ("total", "direct"))
    if effect == "direct" and competing is None:
        raise ConfsensError(
            "competing_effect='direct' prevents the competing event, but none is "
            "declared. Pass competing= to DecisionModel."
        )
    return str(effect)


def _check_frame(data: pd.DataFrame, settings: Settings) -> None:
    if data.empty:
        raise DataError(
            "The data are empty. Check the filter or the file they came from."
        )
    for name in (settings.weights, settings.cluster, settings.terminal):
        if name is not None and name is not True:
            get_raw_column(data, name)
    if (settings.episode is None) != (settings.time is None):
        raise ConfsensError(
            "Long data need both episode= and time=. For a row per episode give "
            "neither, and use cluster= for rows that belong together."
        )
    if settings.calendar_time and settings.time is None:
        raise ConfsensError(
            "calendar_time=True describes the time= column of long data. Give "
            "episode= and time=, or remove it."
        )


def _reject_multistep_options(context: FormulaContext) -> None:
    """Raise ConfsensError on an option that the one declared step cannot use."""
    settings, (spec, *later_specs) = context.settings, context.specs
    # Long data may happen to have one step, and horizon= may have removed later ones.
    if settings.time is not None or later_specs or settings.horizon is not None:
        return
    is_given = {
        "discount=": settings.discount != 1,
        "terminal=": settings.terminal is not None,
        "A censoring formula with no left side": (
            spec.censors_after and not spec.outcome.duration
        ),
    }
    if name := next(filter(is_given.get, is_given), None):
        raise ConfsensError(
            f"{name} applies between steps, but this model has one step. Remove it, "
            "or give episode= and time= if the rows are the steps of episodes."
        )


@dataclass(frozen=True, eq=False)
class EpisodeIndex:
    """The data's episode labels, and the row at which each analysed episode starts."""

    labels: pd.Index
    first_rows: IntArray

    def build_frame(
        self, columns: Mapping[Any, FloatArray], names: list[str]
    ) -> pd.DataFrame:
        order = np.argsort(self.first_rows)
        return pd.DataFrame(
            np.column_stack([values[order] for values in columns.values()]),
            self.labels.take(self.first_rows[order]),
            pd.MultiIndex.from_tuples(list(columns), names=names),
        )


def build_episode_index(context: FormulaContext) -> EpisodeIndex:
    frame, column = context.history.frame, context.settings.episode
    labels = frame.index if column is None else pd.Index(frame[column])
    return EpisodeIndex(labels, context.history.timeline.rows[0])


def build_propensity_frame(context: FormulaContext, fits: NuisanceFits) -> pd.DataFrame:
    def build_table(step: int) -> FloatArray:
        fitted, actions = fits.propensities[step], fits.steps[step].actions
        table = np.full((len(context.action_labels), len(actions)), np.nan)
        if fitted.by_action is not None:
            for action, column in enumerate(table):
                column[:] = fitted.by_action.get(action, 0.0)
        table[actions, np.arange(len(actions))] = fitted.taken
        return table

    return _build_action_frame(context, map(build_table, range(len(fits.steps))))


def build_prediction_frame(
    context: FormulaContext,
    fits: NuisanceFits,
    outcome: Outcome,
    policy: EvaluatedPolicy,
) -> pd.DataFrame:
    folds, action_count = FoldSet(fits, fits.splits), len(context.action_labels)
    policy = continue_absorbing_actions(fits, policy)
    if fits.data.has_durations:
        time = get_horizon_time(outcome)
        risks = [predict_risks(folds, action, time) for action in range(action_count)]
        return _build_action_frame(context, [np.array(risks)])
    task = ScoringTask(folds, [policy], outcome)
    return _build_action_frame(context, _predict_returns(task, action_count))


def _predict_returns(task: ScoringTask, action_count: int) -> list[FloatArray]:
    """Return by step the (actions, rows) predictions of the pass of "dr"."""
    fits, (policy,) = task.fits, task.policies
    if not fits.extrapolate:
        policy = mark_unsupported(fits, policy)
    tables = predict_action_values(task, policy, action_count)
    in_sample = FoldContext(fits)
    for t, table in enumerate(tables):
        for action, column in enumerate(table):
            is_needed = policy[t].action_probabilities.get(action, 0.0) > 0
            is_known = in_sample.find_estimable_rows(t, action, Stage.BEFORE_OUTCOME)
            is_known &= task.outcome.is_pooled or action in fits.observed_actions[t]
            column[~(is_needed | is_known)] = np.nan
    return tables


def _build_action_frame(
    context: FormulaContext, by_step: Iterable[FloatArray]
) -> pd.DataFrame:
    """Arrange each step's (actions, rows) values under the index of the data."""
    frame, timeline = context.history.frame, context.history.timeline
    columns = pd.Index(context.action_labels, name="action")
    is_wide = not timeline.is_long and timeline.n_steps > 1
    step_count = timeline.n_steps if is_wide else 1
    table = np.full((step_count, len(columns), len(frame)), np.nan)
    for t, values in enumerate(by_step):
        index = context.get_decision_index(t)
        rows = timeline.get_decision_rows(t)[index]
        table[t if is_wide else 0][:, rows] = values[:, index]
    if is_wide:
        columns = pd.MultiIndex.from_product(
            [range(1, step_count + 1), columns], names=["step", "action"]
        )
    return pd.DataFrame(table.reshape(-1, len(frame)).T, frame.index, columns)


def build_weight_series(
    context: FormulaContext, fits: NuisanceFits, policy: EvaluatedPolicy
) -> pd.Series:
    frame, steps = context.history.frame, Weights(fits, policy).iterate_steps()
    values = np.full(len(frame), np.nan)
    for rows, step in zip(context.history.timeline.rows, steps, strict=True):
        values[rows] = step.after[: len(rows)]
    return pd.Series(values, frame.index, name="weight")

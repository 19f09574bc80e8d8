"""Validation of a data frame against its declared models, into a `FormulaContext`."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from confsens.arrays import BoolArray, FloatArray, IndexedColumns, IntArray
from confsens.data import sample
from confsens.data.declaration import (
    LoggedModel,
    PropensitySpec,
    Settings,
    StepSpec,
    declare_events,
    declare_steps,
    expand_to_steps,
    list_entries,
)
from confsens.data.endings import (
    check_event_data,
    check_termination,
    is_constant_within_episodes,
    remove_ended_decisions,
    resolve_return_type,
)
from confsens.data.episodes import Propensities, Regressors
from confsens.data.leakage import (
    LeakageChecker,
    build_leakage_checker,
    find_outcome_columns,
)
from confsens.errors import DataError, LimitError
from confsens.formula.columns import convert_to_floats, factorize_column, is_missing
from confsens.formula.design import MAX_ENTRIES, Design, Whitening, fit_whitening
from confsens.formula.history import History, HistoryView
from confsens.formula.matrices import (
    ActionColumns,
    CounterfactualDesign,
    DesignEncoding,
    build_design,
    iterate_action_columns,
)
from confsens.formula.names import capture_caller_scope
from confsens.formula.parsing import Formula, parse_formula
from confsens.formula.timeline import (
    build_long_timeline,
    build_wide_timeline,
    has_uneven_gaps,
    read_time_values,
)
from confsens.validation import format_items, unwrap_scalar, validate_step

MAX_ACTIONS = 1_000
# Admits probabilities that were rounded to three decimals.
_SUM_TOLERANCE = 2e-3


def encode_actions(
    views: Sequence[HistoryView], columns: Sequence[Hashable]
) -> tuple[list[IntArray], tuple[Any, ...]]:
    """Encode each step's actions as indices into one tuple of labels."""
    label_codes: dict[Any, int] = {}
    by_step: list[IntArray] = []
    for view, name in zip(views, columns, strict=True):
        codes, levels = factorize_column(view.get_values(name))
        if len(levels) > MAX_ACTIONS or len(levels) > max(20, len(codes) / 2):
            raise LimitError(
                f"The action {name!r} takes {len(levels):,} values in {len(codes):,} "
                f"rows ({format_items(levels, 3)}). Actions must be discrete, with at "
                f"most {MAX_ACTIONS:,} levels: bin the values, e.g. with pd.cut."
            )
        # Missing values make an integer column float; restore the integer labels.
        levels = [int(x) if isinstance(x, float) and x % 1 == 0 else x for x in levels]
        global_codes = [
            label_codes.setdefault(level, len(label_codes)) for level in levels
        ]
        by_step.append(np.array(global_codes, dtype=np.int16)[codes])
    return by_step, tuple(label_codes)


def find_action_code(label: Any, labels: Sequence[Any]) -> int | None:
    """Return the index of `label`, or None. A widened float32 matches its decimal."""
    if not pd.api.types.is_scalar(label) or pd.isna(label):
        return None
    if label not in labels and isinstance(label, float) and abs(label) < 1e38:
        rounded = np.float32(label)
        label = unwrap_scalar(rounded) if float(rounded) == label else label
    return labels.index(label) if label in labels else None


def read_logged_propensities(
    view: HistoryView, model: LoggedModel, actions: IntArray, labels: Sequence[Any]
) -> Propensities:
    """Read and validate the logged propensities of one step."""
    if not isinstance(model.probability, Mapping):
        taken, by_action = _read_probabilities(view, model.probability), None
    else:
        taken, total, columns = np.zeros(len(view)), np.zeros(len(view)), {}
        for label, name in model.probability.items():
            values = _read_probabilities(view, name)
            total += values
            if (code := find_action_code(unwrap_scalar(label), labels)) is not None:
                np.copyto(taken, values, where=actions == code)
                columns[code] = convert_to_floats(
                    view.history.get_column(name), name, "column"
                )
        by_action = IndexedColumns(dict(sorted(columns.items())), view.rows)
        is_invalid = np.abs(total - 1) > _SUM_TOLERANCE
        if is_invalid.any():
            raise DataError(
                f"The logged probabilities {format_items(model.probability.values())} "
                f"sum to {total[is_invalid.argmax()]:g} at "
                f"{view.describe_row(int(is_invalid.argmax()))}. Give a column for "
                "every action, so that they sum to 1."
            )
    if taken.min() < 1e-30:
        first = int(taken.argmin())
        raise DataError(
            f"{model.action} = {labels[actions[first]]!r} is observed at "
            f"{view.describe_row(first)}, but its logged probability is "
            f"{taken[first]:g} or is not given. It must be in (0, 1]: check the labels "
            "and the columns."
        )
    return Propensities(taken, by_action)


def _read_probabilities(view: HistoryView, name: Hashable) -> FloatArray:
    values = convert_to_floats(view.get_values(name), name, "probability")
    is_invalid = (values < 0) | (values > 1 + 1e-9)
    if is_invalid.any():
        raise DataError(
            f"The probability {name!r} is {values[is_invalid.argmax()]:g} at "
            f"{view.describe_row(int(is_invalid.argmax()))}. It must be between 0 and "
            "1; divide percentages by 100."
        )
    return np.minimum(values, 1.0)


@dataclass(frozen=True, eq=False)
class WhitenedDesign:
    """A whitened design, with the encoding and whitening that produced it."""

    design: Design
    encoding: DesignEncoding
    whitening: Whitening


@dataclass(frozen=True, eq=False)
class DesignBuilder:
    """Builds designs on one history, cached by formula terms and steps."""

    history: History
    weights: FloatArray
    action_labels: tuple[Any, ...]
    cache: dict[Hashable, WhitenedDesign] = field(default_factory=dict)

    def build_whitened(
        self, formula: Formula, steps: Sequence[int], use_groups: bool = True
    ) -> WhitenedDesign:
        """Build the whitened design on the stacked decisions of `steps`."""
        factor_keys = tuple(factor.key for factor in formula.factors)
        key = (formula.right_side, factor_keys, tuple(steps), use_groups)
        grouped = self.cache.get((*key[:-1], True))
        if grouped is not None and grouped.design.group_codes is None:
            return grouped
        if key not in self.cache:
            raw_design, encoding = build_design(
                formula, self.history.build_view(steps), use_groups
            )
            weights = [
                self.weights[self.history.timeline.get_episodes(t)] for t in steps
            ]
            whitening = fit_whitening(raw_design.dense, np.concatenate(weights))
            self.cache[key] = WhitenedDesign(
                whitening.transform_design(raw_design), encoding, whitening
            )
        return self.cache[key]

    def build_features(
        self, formula: Formula, steps: Sequence[int]
    ) -> tuple[Design, DesignEncoding]:
        """Build the dense, unwhitened design for a scikit-learn estimator."""
        view = replace(self.history.build_view(steps), keeps_nan=True)
        design, encoding = build_design(formula, view, use_groups=False)
        # A numeric column keeps its own name, without Q().
        names = tuple(
            name
            if len(term) > 1 or term[0].column is None or term[0] in encoding.levels
            else str(term[0].column)
            for name, term in zip(encoding.names, encoding.terms, strict=True)
        )
        is_weighted = bool(np.ptp(self.weights) > 0)
        design = replace(design, column_names=names, has_sampling_weights=is_weighted)
        return design, encoding

    def build_regressors(
        self,
        formula: Formula,
        steps: Sequence[int],
        action: Hashable,
        actions: IntArray,
        estimator: Any = None,
        use_groups: bool = True,
    ) -> Regressors:
        """Build an outcome or basis design, per action if it includes the action."""
        whitened = self.build_whitened(formula, steps, use_groups)
        design, matrix = whitened.design, whitened.whitening.matrix
        view = self.history.build_view(steps)
        counterfactuals: dict[int, Design] = {}
        if columns := self._encode_actions(whitened.encoding, view, action, actions):
            base = _remove_action_columns(design, matrix, columns, actions)
            counterfactuals = {
                a: CounterfactualDesign(base, c, matrix) for a, c in columns.items()
            }
        if estimator is None:
            return Regressors(design, counterfactuals)
        raw, encoding = self.build_features(formula, steps)
        view = replace(view, keeps_nan=True)
        columns = self._encode_actions(encoding, view, action, actions)
        features = Regressors(
            raw, {a: CounterfactualDesign(raw, c) for a, c in columns.items()}
        )
        return Regressors(design, counterfactuals, estimator, features)

    def _encode_actions(
        self,
        encoding: DesignEncoding,
        view: HistoryView,
        action: Hashable,
        actions: IntArray,
    ) -> dict[int, ActionColumns]:
        """Return the columns that depend on the action, by action; none if none do."""
        step, _ = view.parts[-1]
        factors = [
            factor
            for factor in encoding.formula.factors
            if any(
                r.column == action and step in r.get_source_steps(step)
                for r in factor.references
            )
        ]
        if not factors:
            return {}
        encoding.check_row_wise_factors(replace(view, parts=view.parts[:1]), factors)
        codes = np.flatnonzero(np.bincount(actions)).tolist()
        overrides = [{action: self.action_labels[code]} for code in codes]
        by_action = {}
        for code, columns in zip(
            codes,
            iterate_action_columns(encoding, view, factors, overrides),
            strict=True,
        ):
            width = len(columns.varying) + (columns.group_codes is not None)
            if len(codes) * width * len(view) > MAX_ENTRIES:
                raise LimitError(
                    f"{encoding.formula.text!r} includes the action, so it requires "
                    f"{len(codes)} designs of {len(view):,} × {width:,}, above the "
                    f"limit of {MAX_ENTRIES:,} entries. Remove {action!r} to fit each "
                    "action separately."
                )
            by_action[code] = columns
        return by_action


def _remove_action_columns(
    whitened: Design,
    matrix: FloatArray,
    by_action: Mapping[int, ActionColumns],
    actions: IntArray,
) -> Design:
    """Return `whitened` as it would be with the action's own columns set to 0."""
    if not len(next(iter(by_action.values())).index):
        return whitened
    dense = whitened.dense.copy()
    for action, columns in by_action.items():
        rows = np.flatnonzero(actions == action)
        shift = matrix[:, columns.varying_index] @ columns.varying[:, rows]
        dense[:, rows] -= (
            shift + (matrix[:, columns.index] @ columns.constants)[:, None]
        )
    return replace(whitened, dense=dense)


@dataclass(frozen=True, eq=False)
class FormulaContext:
    """The data frame and parsed formulas, on which further formulas are evaluated.

    With `rule_step`, a policy applies that step's rule at every step after the first,
    and `original` is the model's own context. With `rule_fold`, a learned policy
    applies that fold's rule to every episode.
    """

    design_builder: DesignBuilder
    specs: tuple[StepSpec, ...]
    leakage_checker: LeakageChecker
    settings: Settings
    return_type: str
    n_incomplete: int
    n_zero_weight: int
    has_uneven_gaps: bool
    actions: tuple[IntArray, ...]  # the codes at each step
    rule_step: int | None = None
    rule_fold: int | None = None
    original: FormulaContext | None = None
    # The results of `Fingerprints.match_episodes`, by digest.
    episode_matches: dict[bytes, IntArray] = field(default_factory=dict)

    @property
    def history(self) -> History:
        return self.design_builder.history

    @property
    def action_labels(self) -> tuple[Any, ...]:
        return self.design_builder.action_labels

    def get_rule_step(self, step: int) -> int:
        """Return the step whose rule a policy applies to the decisions of `step`."""
        return step if self.rule_step is None or not step else self.rule_step

    def restrict_formula(
        self, formula: Formula, step: int, may_read_action: bool = False
    ) -> Formula:
        """Return the terms that are defined at `step`. Raise on future leakage."""
        restricted = formula.restrict_to_step(
            step, self.leakage_checker.future_columns[step].keys()
        )
        self.leakage_checker.check_references(
            repr(formula.text), restricted.list_references(step), step, may_read_action
        )
        return restricted

    def parse_right_sides(self, role: str, declared: Any) -> list[Formula]:
        """Parse a one-sided formula, or a list of them, into one for each step."""
        texts = list_entries(role, declared)
        scope = capture_caller_scope(text for text in texts if isinstance(text, str))
        frame, is_long = self.history.frame, self.history.timeline.is_long
        formulas: dict[Hashable, Formula] = {}
        indices = expand_to_steps(role, range(len(texts)), len(self.specs))
        # Only a basis may use by_action(), which reads the step's action column.
        actions = [spec.action if role == "basis" else None for spec in self.specs]
        keys = list(zip(indices, actions, strict=True))
        for index, action in dict.fromkeys(keys):
            formulas[index, action] = parse_formula(
                texts[index], frame, scope, is_long, False, action
            )
        return [formulas[key] for key in keys]

    def build_regressors(
        self,
        formula: Formula,
        step: int,
        actions: IntArray,
        estimator: Any = None,
        use_groups: bool = True,
    ) -> Regressors:
        """Build the design of an outcome model or a basis at `step`."""
        restricted = self.restrict_formula(formula, step, may_read_action=True)
        action = self.specs[step].action
        return self.design_builder.build_regressors(
            restricted, [step], action, actions, estimator, use_groups
        )


def preprocess_data(
    frame: pd.DataFrame,
    propensity: Any,
    outcome: Any,
    censoring: Any,
    settings: Settings,
) -> FormulaContext:
    """Validate the data, and select and sort the episodes."""
    history, specs = _build_history(frame, propensity, outcome, censoring, settings)
    specs = declare_events(frame, specs, settings)
    # These episodes are dropped first, so that their values are not validated.
    has_zero_weight = sample.find_zero_weight_episodes(history, settings.weights)
    if has_zero_weight.any():
        history = _drop_episodes(history, has_zero_weight, "has a weight of 0")
        specs = specs[: history.timeline.n_steps]
    if specs[0].is_event:
        check_event_data(history, specs, settings)
        history = remove_ended_decisions(history, specs, settings)
        if settings.horizon is not None and not specs[0].outcome.duration:
            specs = specs[: validate_step("horizon", settings.horizon, len(specs)) + 1]
            history = replace(
                history, timeline=history.timeline.truncate_steps(len(specs))
            )
    check_termination(history, specs, settings)
    return_type = resolve_return_type(history, specs, settings.returns)
    checker = _find_future_columns(history, specs, return_type, settings)
    future_columns = [columns.keys() for columns in checker.future_columns]
    for step, spec in enumerate(specs):
        for formula in spec.formulas:
            references = formula.restrict_to_step(
                step, future_columns[step]
            ).list_references(step)
            is_propensity = formula is spec.propensity.formula
            checker.check_references(
                repr(formula.text), references, step, not is_propensity
            )
    episode_count = history.timeline.n_episodes
    is_incomplete = sample.find_incomplete_episodes(
        history, specs, future_columns, return_type, settings
    )
    history = _drop_episodes(history, is_incomplete, "has a missing value")
    if settings.missing == "drop":
        is_incomplete = sample.find_missing_terms(history, specs, future_columns)
        history = _drop_episodes(history, is_incomplete, "has a missing value")
    specs = specs[: history.timeline.n_steps]
    # Validate before sorting, so that an error names the first invalid row.
    sample.read_sampling_weights(history, settings.weights)
    history = sample.sort_episodes(
        history, specs, future_columns, return_type, settings
    )

    weights = sample.read_sampling_weights(history, settings.weights)
    weights = weights / weights.max()
    views = [history.build_view([step]) for step in range(len(specs))]
    actions, labels = encode_actions(views, [spec.action for spec in specs])
    return FormulaContext(
        DesignBuilder(history, weights / weights.mean(), labels),
        tuple(specs),
        checker,
        settings,
        return_type,
        episode_count - history.timeline.n_episodes,
        int(has_zero_weight.sum()),
        history.timeline.is_long
        and has_uneven_gaps(history.timeline, read_time_values(frame, settings.time)),
        tuple(actions),
    )


def _build_history(
    frame: pd.DataFrame,
    propensity: Any,
    outcome: Any,
    censoring: Any,
    settings: Settings,
) -> tuple[History, list[StepSpec]]:
    if settings.episode is not None:
        timeline = build_long_timeline(frame, settings.episode, settings.time)
        specs = declare_steps(
            frame, propensity, outcome, censoring, timeline.n_steps, settings.missing
        )
        return History(frame, timeline, settings.episode), specs
    specs = declare_steps(frame, propensity, outcome, censoring, None, settings.missing)
    history = History(frame, build_wide_timeline([np.ones(len(frame), dtype=bool)]))
    if len(specs) > 1:
        decision_masks = [
            ~is_missing(history.get_column(spec.action)) for spec in specs
        ]
        history = replace(history, timeline=build_wide_timeline(decision_masks))
    return history, specs


def _find_future_columns(
    history: History, specs: Sequence[StepSpec], return_type: str, settings: Settings
) -> LeakageChecker:
    terminal = None if settings.terminal is True else settings.terminal
    final_columns = [] if terminal is None else [terminal]
    if return_type == "final":
        final_columns += find_outcome_columns(specs)
    repeated = [
        name
        for name in set(final_columns)
        if is_constant_within_episodes(history, name)
    ]
    return build_leakage_checker(specs, history.timeline.is_long, terminal, repeated)


def _drop_episodes(history: History, is_dropped: BoolArray, reason: str) -> History:
    if is_dropped.all():
        raise DataError(
            f"Every episode {reason}, so no episode remains. Check the data."
        )
    if is_dropped.any():
        history = history.select_episodes(np.flatnonzero(~is_dropped))
    timeline = history.timeline
    if timeline.n_episodes < 2:
        raise DataError("The data have only one episode. At least 2 are required.")
    for step in range(timeline.n_steps):
        if not len(timeline.get_decision_rows(step)):
            raise DataError(
                f"No episode has an action at step {step + 1}. Remove that step's "
                "formulas."
            )
    return history


def group_propensity_specs(
    specs: Sequence[PropensitySpec | None],
) -> list[tuple[PropensitySpec, list[int]]]:
    """Return each propensity or censoring model with the steps that share its fit."""
    groups: dict[Hashable, tuple[PropensitySpec, list[int]]] = {}
    for step, spec in enumerate(specs):
        if spec is not None:
            groups.setdefault(spec if spec.is_pooled else step, (spec, []))[1].append(
                step
            )
    return list(groups.values())


def resolve_propensity_formula(
    context: FormulaContext, spec: PropensitySpec, steps: Sequence[int]
) -> Formula:
    """Return the formula to fit. A pooled one must be defined at all of `steps`."""
    assert spec.formula is not None
    if len(steps) == 1:
        return spec.formula.restrict_to_step(
            steps[0], context.leakage_checker.future_columns[steps[0]].keys()
        )
    is_censoring = spec is not context.specs[steps[0]].propensity
    references = spec.formula.list_references(steps[0])
    context.leakage_checker.check_references(
        repr(spec.formula.text), references, steps[0], is_censoring
    )
    return spec.formula

"""Validation of a data frame against its models, and the designs built on it."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from confsens.arrays import FloatArray, IntArray
from confsens.data.declaration import (
    ModelsByStep,
    PropensitySpec,
    Settings,
    StepSpec,
    declare_steps,
    expand_to_steps,
    list_entries,
)
from confsens.data.endings import (
    Records,
    check_event_data,
    check_termination,
    is_constant_within_episodes,
    remove_ended_decisions,
    resolve_return_type,
)
from confsens.data.episodes import Regressors
from confsens.data.leakage import (
    build_leakage_checker,
    find_outcome_columns,
)
from confsens.data.sample import (
    Sample,
    drop_episodes,
    find_incomplete_episodes,
    find_missing_terms,
    find_zero_weight_episodes,
    read_sampling_weights,
    sort_episodes,
)
from confsens.errors import LimitError
from confsens.formula.columns import (
    factorize_column,
    is_missing,
    restore_integer_label,
)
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
from confsens.formula.parsing import Formula, list_references, parse_formula
from confsens.formula.timeline import (
    build_long_timeline,
    build_wide_timeline,
    has_uneven_gaps,
    read_time_values,
)
from confsens.validation import format_items, unwrap_scalar, validate_step

MAX_ACTIONS = 1_000  # action codes are stored as int16, and each action has a fit


@dataclass(frozen=True, eq=False)
class WhitenedDesign:
    """A whitened design, with the encoding and whitening that produced it."""

    design: Design
    encoding: DesignEncoding
    whitening: Whitening


@dataclass(frozen=True, eq=False)
class FormulaContext(Sample):
    """The sorted analysis sample, on which formulas and policies are evaluated.

    With `rule_step`, a policy applies that step's rule at every step after the first,
    and `original` is the model's own context. With `rule_fold`, a learned policy
    applies that fold's rule to every episode.
    """

    weights: FloatArray  # with a mean of 1
    actions: tuple[IntArray, ...]  # the codes at each step
    action_labels: tuple[Any, ...]
    n_incomplete: int
    n_zero_weight: int
    has_uneven_gaps: bool
    rule_step: int | None = None
    rule_fold: int | None = None
    original: FormulaContext | None = None
    # The results of `build_whitened`, by terms and steps.
    designs: dict[Hashable, WhitenedDesign] = field(default_factory=dict)
    # The results of `Fingerprints.match_episodes`, by digest.
    episode_matches: dict[bytes, IntArray] = field(default_factory=dict)

    def get_rule_step(self, step: int) -> int:
        """Return the step whose rule a policy applies to the decisions of `step`."""
        return step if self.rule_step is None or not step else self.rule_step

    def restrict_formula(
        self, formula: Formula, step: int, may_read_action: bool = False
    ) -> Formula:
        """Return the terms that are defined at `step`. Raise on future leakage."""
        return self.resolve_formula(formula, [step], may_read_action)

    def parse_right_sides(self, role: str, declared: Any) -> list[Formula]:
        """Parse a one-sided formula, or a list of them, into one for each step."""
        texts = list_entries(role, declared)
        scope = capture_caller_scope(text for text in texts if isinstance(text, str))
        frame, is_long = self.history.frame, self.timeline.is_long
        indices = expand_to_steps(role, range(len(texts)), len(self.specs))
        # Only a basis may use by_action(), which reads the step's action column.
        actions = [spec.action if role == "basis" else None for spec in self.specs]
        keys = list(zip(indices, actions, strict=True))
        formulas = {
            (i, action): parse_formula(texts[i], frame, scope, is_long, False, action)
            for i, action in dict.fromkeys(keys)
        }
        return [formulas[key] for key in keys]

    def build_whitened(
        self, formula: Formula, steps: Sequence[int], use_groups: bool = True
    ) -> WhitenedDesign:
        """Build the whitened design on the stacked decisions of `steps`, once."""
        key = (formula.right_side, *(f.key for f in formula.factors), *steps)
        grouped = self.designs.get((key, True))
        if grouped is not None and grouped.design.group_codes is None:
            return grouped
        if (key, use_groups) not in self.designs:
            view = self.history.build_view(steps)
            raw, encoding = build_design(formula, view, use_groups)
            weights = [self.weights[self.timeline.get_episodes(t)] for t in steps]
            whitening = fit_whitening(raw.dense, np.concatenate(weights))
            design = whitening.transform_design(raw)
            self.designs[key, use_groups] = WhitenedDesign(design, encoding, whitening)
        return self.designs[key, use_groups]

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
        estimator: Any = None,
        use_groups: bool = True,
    ) -> Regressors:
        """Build an outcome or basis design, per action if it includes the action."""
        formula = self.resolve_formula(formula, steps, may_read_action=True)
        whitened = self.build_whitened(formula, steps, use_groups)
        design, matrix = whitened.design, whitened.whitening.matrix
        view = self.history.build_view(steps)
        actions = np.concatenate([self.actions[t] for t in steps])
        counterfactuals: dict[int, Design] = {}
        if columns := self._build_action_columns(whitened.encoding, view, actions):
            base = _remove_action_columns(design, matrix, columns, actions)
            counterfactuals = {
                a: CounterfactualDesign(base, c, matrix) for a, c in columns.items()
            }
        if estimator is None:
            return Regressors(design, counterfactuals)
        raw, encoding = self.build_features(formula, steps)
        view = replace(view, keeps_nan=True)
        columns = self._build_action_columns(encoding, view, actions)
        features = Regressors(
            raw, {a: CounterfactualDesign(raw, c) for a, c in columns.items()}
        )
        return Regressors(design, counterfactuals, estimator, features)

    def _build_action_columns(
        self, encoding: DesignEncoding, view: HistoryView, actions: IntArray
    ) -> dict[int, ActionColumns]:
        """Return the columns that depend on the action, by action; none if none do."""
        step, _ = view.parts[-1]
        action = self.specs[step].action
        factors = [
            factor
            for factor in encoding.formula.factors
            if (action, step) in list_references(factor, step)
        ]
        if not factors:
            return {}
        encoding.check_row_wise_factors(replace(view, parts=view.parts[:1]), factors)
        codes = np.flatnonzero(np.bincount(actions)).tolist()
        overrides = [{action: self.action_labels[code]} for code in codes]
        all_columns = iterate_action_columns(encoding, view, factors, overrides)
        by_action = {}
        for code, columns in zip(codes, all_columns, strict=True):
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


def preprocess_data(
    frame: pd.DataFrame,
    propensity: ModelsByStep,
    outcome: ModelsByStep,
    censoring: ModelsByStep | None,
    settings: Settings,
) -> FormulaContext:
    """Validate the data, and select and sort the episodes."""
    records = _build_records(frame, propensity, outcome, censoring, settings)
    # These episodes are dropped first, so that their values are not validated.
    has_zero_weight = find_zero_weight_episodes(records.history, settings.weights)
    if has_zero_weight.any():
        records = drop_episodes(records, has_zero_weight, "has a weight of 0")
    if records.specs[0].is_event:
        check_event_data(records)
        records = _apply_horizon(records, remove_ended_decisions(records))
    check_termination(records)

    sample, reason = _build_sample(records), "has a missing value"
    sample = drop_episodes(sample, find_incomplete_episodes(sample), reason)
    if settings.missing == "drop":
        sample = drop_episodes(sample, find_missing_terms(sample), reason)
    # Validate before sorting, so that an error names the first invalid row.
    read_sampling_weights(sample.history, settings.weights)

    history = sort_episodes(sample)
    timeline = history.timeline
    weights = read_sampling_weights(history, settings.weights)
    weights = weights / weights.max()  # the mean of huge weights could overflow
    return FormulaContext(
        history,
        sample.specs,
        settings,
        sample.return_type,
        sample.leakage_checker,
        weights / weights.mean(),
        *_encode_actions(history, sample.specs),
        n_incomplete=records.timeline.n_episodes - timeline.n_episodes,
        n_zero_weight=int(has_zero_weight.sum()),
        has_uneven_gaps=timeline.is_long
        and has_uneven_gaps(timeline, read_time_values(frame, settings.time)),
    )


def find_action_code(label: Any, labels: Sequence[Any]) -> int | None:
    """Return the index of `label`, or None. A widened float32 matches its decimal."""
    if not pd.api.types.is_scalar(label) or pd.isna(label):
        return None
    if label not in labels and isinstance(label, float) and abs(label) < 1e38:
        rounded = np.float32(label)
        label = unwrap_scalar(rounded) if float(rounded) == label else label
    return labels.index(label) if label in labels else None


def group_propensity_specs(
    specs: Sequence[PropensitySpec | None],
) -> list[tuple[PropensitySpec, list[int]]]:
    """Return each propensity or censoring model with the steps that share its fit."""
    groups: dict[int, tuple[PropensitySpec, list[int]]] = {}
    for step, spec in enumerate(specs):
        if spec is not None:
            first = specs.index(spec) if spec.is_pooled else step
            groups.setdefault(first, (spec, []))[1].append(step)
    return list(groups.values())


def resolve_propensity_formula(
    context: FormulaContext, spec: PropensitySpec, steps: Sequence[int]
) -> Formula:
    """Return the formula to fit on `steps`. A censoring model may read the action."""
    assert spec.formula is not None
    is_censoring = spec is not context.specs[steps[0]].propensity
    return context.resolve_formula(spec.formula, steps, is_censoring)


def _build_records(
    frame: pd.DataFrame,
    propensity: ModelsByStep,
    outcome: ModelsByStep,
    censoring: ModelsByStep | None,
    settings: Settings,
) -> Records:
    """Parse the models, and map the rows of `frame` to episodes and steps."""
    if settings.episode is None:
        timeline = build_wide_timeline([np.ones(len(frame), dtype=bool)])
    else:
        timeline = build_long_timeline(frame, settings.episode, settings.time)
    n_long_steps = timeline.n_steps if timeline.is_long else None
    specs = declare_steps(frame, propensity, outcome, censoring, settings, n_long_steps)
    history = History(frame, timeline, settings.episode)
    if not timeline.is_long and len(specs) > 1:
        masks = [~is_missing(history.get_column(spec.action)) for spec in specs]
        history = replace(history, timeline=build_wide_timeline(masks))
    return Records(history, specs, settings)


def _apply_horizon(records: Records, history: History) -> Records:
    """Return `records` with `history`, without the steps after `horizon`."""
    specs, settings = records.specs, records.settings
    if settings.horizon is not None and not specs[0].outcome.duration:
        specs = specs[: validate_step("horizon", settings.horizon, len(specs)) + 1]
    timeline = history.timeline.truncate_steps(len(specs))
    return Records(replace(history, timeline=timeline), specs, settings)


def _build_sample(records: Records) -> Sample:
    """Find the return type and the future columns, which no formula may read."""
    history, specs, settings = records.history, records.specs, records.settings
    return_type, terminal = resolve_return_type(records), settings.terminal_column
    final_columns = set() if terminal is None else {terminal}
    if return_type == "final":
        final_columns |= find_outcome_columns(specs)
    repeated = [c for c in final_columns if is_constant_within_episodes(history, c)]
    checker = build_leakage_checker(specs, history.timeline.is_long, terminal, repeated)
    sample = Sample(history, specs, settings, return_type, checker)
    for step in range(len(specs)):
        sample.list_formulas(step)  # reports leakage before any missing value
    return sample


def _encode_actions(
    history: History, specs: Sequence[StepSpec]
) -> tuple[tuple[IntArray, ...], tuple[Any, ...]]:
    """Encode each step's actions as indices into one tuple of labels."""
    label_codes: dict[Any, int] = {}
    by_step: list[IntArray] = []
    for step, name in enumerate(spec.action for spec in specs):
        codes, levels = factorize_column(history.build_view([step]).get_values(name))
        if len(levels) > MAX_ACTIONS or len(levels) > max(20, len(codes) / 2):
            raise LimitError(
                f"The action {name!r} takes {len(levels):,} values in {len(codes):,} "
                f"rows ({format_items(levels, 3)}). Actions must be discrete, with at "
                f"most {MAX_ACTIONS:,} levels: bin the values, e.g. with pd.cut."
            )
        labels = map(restore_integer_label, levels)
        global_codes = [label_codes.setdefault(x, len(label_codes)) for x in labels]
        by_step.append(np.array(global_codes, dtype=np.int16)[codes])
    return tuple(by_step), tuple(label_codes)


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
